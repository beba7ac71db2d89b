/* Taking the lines through the embedder. Where a failure would lose the results, the input is read
 * twice: once to check every line, and once to run them. */
#include <libgen.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "cli/escape.h"
#include "common/outputs.h"
#include "flags.h"
#include "job.h"
#include "lines.h"
#include "tokenizer/encode.h"

static const EmbedFlags *const flags = &embed_flags;

/* What the model reads of a line. */
typedef struct ParsedLine {
    Text line, query, text; /* the query's data is NULL if the text is read alone */
} ParsedLine;

static void advise_on_length(const EmbedJob *job, QuernError *err) {
    const int32_t most = quern_model_context_length(job->model);
    if (qn_embedder_max_tokens(job->embedder) < most)
        qn_error_hint(err, "-c raises the limit, up to %d; --truncate cuts to fit", most);
    else if (!flags->params.truncate)
        qn_error_hint(err, "--truncate cuts to fit");
}

static QuernStatus take_query(EmbedJob *job, QuernError *err) {
    char *text = strdup(flags->query);
    if (!text) return FAIL_MEMORY(err);
    job->query = (Text){text, flags->escape ? unescape(text, strlen(text)) : strlen(text)};
    QuernStatus status = check_utf8(text, job->query.size, err);
    if (!status && job->awaits_query)
        status = qn_embedder_add(job->embedder, NULL, job->query, err);
    if (status == QUERN_ERR_FULL) advise_on_length(job, err);
    if (status) qn_error_prefix(err, "--query");
    return status;
}

/* With --pooling rank and no --query a line brings its own, before a tab, as in llama-embedding. */
static QuernStatus read_line(const EmbedJob *job, ParsedLine *r, char *line, size_t size,
                             QuernError *err) {
    if (flags->escape) size = unescape(line, size);
    TRY(check_utf8(line, size, err));
    *r = (ParsedLine){.line = {line, size}, .text = {line, size}};
    if (job->kind.pooling == POOLING_RANK) r->query = job->query;
    if (flags->pooling != POOLING_RANK || flags->query) return QUERN_OK;
    const Text mark = text_of(flags->pair_separator);
    const char *found = memmem(line, size, mark.data, mark.size);
    if (!found) return QUERN_OK;
    r->query = (Text){line, found - line};
    r->text = (Text){found + mark.size, size - r->query.size - mark.size};
    if (!memmem(r->text.data, r->text.size, mark.data, mark.size)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "has several %s, and one parts a query from its text",
                text_equal(mark, TEXT("\t")) ? "tabs" : "separators");
}

static const Text *query_of(const ParsedLine *r) {
    return r->query.data ? &r->query : NULL;
}

static QuernStatus blame(const EmbedJob *job, const Lines *lines, QuernStatus status,
                         QuernError *err) {
    if (status == QUERN_ERR_FULL) advise_on_length(job, err);
    lines_blame(lines, err);
    return status;
}

static QuernStatus open_input(Lines *lines, Input *input, QuernError *err) {
    if (!input->path)
        TRY(lines_of(lines, "-p", flags->prompt, err));
    else if (!input->copy)
        TRY(lines_open(lines, input->path, flags->line_buffered, err));
    else
        lines_replay(lines, input->name, input->copy);
    input->copy = NULL;
    lines->separator = flags->separator;
    return QUERN_OK;
}

/* Checking */

/* The output's folder comes before /tmp, which is often memory. */
static QuernStatus choose_copy_folder(char *folder, QuernError *err) {
    const char *chosen = getenv("TMPDIR");
    if (chosen && *chosen) return qn_path(folder, err, "%s", chosen);
    if (!flags->output || names_stream(flags->output)) return qn_path(folder, err, "/tmp");
    char output[PATH_MAX];
    TRY(qn_path(output, err, "%s", flags->output));
    return qn_path(folder, err, "%s", dirname(output));
}

static QuernStatus check_lines(EmbedJob *job, Lines *lines, QuernError *err) {
    for (;;) {
        char *line;
        size_t size;
        TRY(lines_next(lines, &line, &size, err));
        if (!line) return QUERN_OK;
        ParsedLine r;
        int n_rows;
        QuernStatus status = read_line(job, &r, line, size, err);
        if (!status) status = qn_embedder_check(job->embedder, query_of(&r), r.text, &n_rows, err);
        if (status) return blame(job, lines, status, err);
        job->n_rows += n_rows;
        const double share = lines_progress(lines);
        if (share >= 0) progress_show("checking", share, 1);
    }
}

static QuernStatus check_input(EmbedJob *job, Input *input, const char *folder, QuernError *err) {
    Lines lines;
    QuernStatus status = open_input(&lines, input, err);
    if (!status) status = lines_keep(&lines, folder, err);
    if (!status) status = check_lines(job, &lines, err);
    *input = (Input){input->path, lines.input.name, lines.number, lines.copy};
    lines_close(&lines);
    if (input->copy && !input->n_lines) { /* it would only hold a descriptor */
        fclose(input->copy);
        input->copy = NULL;
    }
    return status;
}

static QuernStatus check_all(EmbedJob *job, QuernError *err) {
    char folder[PATH_MAX];
    TRY(choose_copy_folder(folder, err));
    for (size_t i = 0; i < job->n_inputs; i++) TRY(check_input(job, &job->inputs[i], folder, err));
    return QUERN_OK;
}

/* Running */

static QuernStatus show_tokens(const EmbedJob *job, const ParsedLine *r, QuernError *err) {
    const EmbedInput input = {.query = query_of(r), .text = r->text};
    EmbedReader *reader = NULL;
    EmbedTokens tokens = {0};
    QuernStatus status = qn_embed_reader_new(&reader, job->embedder, err);
    if (!status) status = qn_embed_read(reader, &input, &tokens, err);
    progress_clear();
    for (int i = 0; !status && i < tokens.count; i++) {
        const Text piece = qn_token_piece(job->vocab, tokens.ids[i]);
        fprintf(stderr, "%6d -> '", tokens.ids[i]);
        print_escaped(stderr, piece.data, piece.size);
        fputs(i + 1 < tokens.count ? "'\n" : "'\n\n", stderr);
    }
    free(tokens.ids);
    qn_embed_reader_free(reader);
    return status;
}

static QuernStatus run_line(EmbedJob *job, const Lines *lines, char *line, size_t size,
                            QuernError *err) {
    ParsedLine r;
    QuernStatus status = read_line(job, &r, line, size, err);
    if (status) return blame(job, lines, status, err);
    TRY(results_expect(&job->results, r.line, err));
    /* Other failures come from the earlier lines that this one pushes out. */
    status = qn_embedder_add(job->embedder, query_of(&r), r.text, err);
    if (status == QUERN_ERR_FULL || status == QUERN_ERR_ARGUMENT)
        return blame(job, lines, status, err);
    TRY(status);
    if (flags->shows_tokens) TRY(show_tokens(job, &r, err));
    return flags->line_buffered ? qn_embedder_flush(job->embedder, err) : QUERN_OK;
}

static void show_progress(const EmbedJob *job, const Lines *lines, const Input *input) {
    if (!flags->output && !flags->top && isatty(STDOUT_FILENO)) return;
    const double share =
        job->checks_first ? (double)lines->number / (double)input->n_lines : lines_progress(lines);
    if (share >= 0) progress_show(lines->input.name, share, 1);
}

/* Lines that were added to a file after its check are left out. */
static QuernStatus run_input(EmbedJob *job, Input *input, QuernError *err) {
    const size_t most = job->checks_first ? input->n_lines : SIZE_MAX;
    if (!most) return QUERN_OK;
    Lines lines;
    QuernStatus status = open_input(&lines, input, err);
    while (!status && lines.number < most) {
        char *line;
        size_t size;
        status = lines_next(&lines, &line, &size, err);
        if (!line) break;
        status = run_line(job, &lines, line, size, err);
        show_progress(job, &lines, input);
    }
    lines_close(&lines);
    return status;
}

static QuernStatus run_all(EmbedJob *job, QuernError *err) {
    if (flags->query) TRY(take_query(job, err));
    if (job->checks_first) TRY(check_all(job, err));
    TRY(results_begin(&job->results, job->n_rows, err));
    for (size_t i = 0; i < job->n_inputs; i++) TRY(run_input(job, &job->inputs[i], err));
    return QUERN_OK;
}

QuernStatus feed_lines(EmbedJob *job, QuernError *err) {
    const Results *r = &job->results;
    const double start = qn_seconds();
    /* In a stream the lines before a bad one get their results, however they fell into batches. */
    const QuernStatus status = run_all(job, err);
    const QuernStatus flushed = qn_embedder_flush(job->embedder, status ? NULL : err);
    progress_clear();
    TRY(status ? status : flushed);
    if (job->checks_first && r->n_rows != job->n_rows)
        return FAIL(err, QUERN_ERR_IO, "the input: changed while it was being read");
    TRY(results_end(&job->results, err));
    if (r->n_cut) report_note("%zu of %zu lines were cut", r->n_cut, r->n_texts);
    report_detail("%zu lines, %zu tokens, %.0f tokens a second", r->n_texts, r->n_tokens,
                  (double)r->n_tokens / (qn_seconds() - start));
    return QUERN_OK;
}
