#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/output.h"
#include "common/escape.h"
#include "common/outputs.h"
#include "flags.h"
#include "lines.h"
#include "results.h"
#include "run/model.h"
#include "text/tokens.h"

static const EmbedFlags *const flags = &embed_flags;

typedef struct Job {
    const char **files;
    FileId *file_ids;
    size_t n_files;
    Text query; /* its data is NULL without one */

    Embedding kind;
    QuernModel *model;
    QuernVocab *vocab;
    Embedder *embedder;
    bool awaits_query; /* the next result is the query's own vector */
    Results results;
} Job;

static bool writes_npy(void) {
    if (flags->format != FORMAT_BY_NAME) return flags->format == FORMAT_NPY;
    return flags->output && text_ends(text_of(flags->output), TEXT(".npy"));
}

static int check_usage(int n_operands) {
    const bool has_files = n_operands || flags->files.count;
    if (flags->prompt && has_files) return report_usage("-p and files: give only one of them");
    if (!flags->prompt && !has_files && !flags->line_buffered && isatty(STDIN_FILENO))
        return report_usage("no text: give -p TEXT or a file, or pipe lines in");
    if (writes_npy() && (cli.json || flags->top))
        return report_usage("%s: does not go with npy output", flags->top ? "--top" : "--json");
    if (writes_npy() && qn_is_stdout(flags->output ? flags->output : "-") && isatty(STDOUT_FILENO))
        return report_usage("npy output: is not for a terminal; give -o FILE");
    if (flags->query && flags->pooling == POOLING_NONE)
        return report_usage("--query: needs one vector for each line, not --pooling none");
    return EXIT_OK;
}

/* A file that is not there should not cost the work on those before it. */
static QuernStatus list_files(Job *job, int n_operands, char **operands, QuernError *err) {
    const size_t most = flags->files.count + n_operands + 1;
    job->files = calloc(most, sizeof(*job->files));
    job->file_ids = calloc(most, sizeof(*job->file_ids));
    if (!job->files || !job->file_ids) return FAIL_MEMORY(err);
    for (size_t i = 0; i < flags->files.count; i++)
        job->files[job->n_files++] = flags->files.items[i];
    for (int i = 0; i < n_operands; i++) job->files[job->n_files++] = operands[i];
    if (!job->n_files && !flags->prompt) job->files[job->n_files++] = "-";

    for (size_t i = 0; i < job->n_files; i++) {
        if (!strcmp(job->files[i], "-"))
            qn_file_id(&job->file_ids[i], "/dev/stdin");
        else if (!qn_file_id(&job->file_ids[i], job->files[i]))
            return FAIL_ERRNO(err, "%s", job->files[i]);
    }
    return QUERN_OK;
}

static QuernStatus choose_output(Job *job, const Source *source, QuernError *err) {
    const Embedding *kind = &job->kind;
    const char *name = qn_source_name(source);
    const bool ranks = kind->pooling == POOLING_RANK;
    job->results = (Results){.npy = writes_npy(),
                             .scores = ranks || flags->query,
                             .nested = kind->pooling == POOLING_NONE,
                             .top = flags->top};
    if (ranks && kind->n_labels == 1 && !flags->query && flags->pooling != POOLING_RANK) {
        qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: is a reranker, and there is no --query", name);
        qn_error_hint(err, "--pooling rank scores each line alone");
        return QUERN_ERR_ARGUMENT;
    }
    if (flags->query && job->results.nested)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--query: %s does not pool; give --pooling", name);
    if (flags->query && !ranks && flags->params.normalizing == NORMALIZE_OFF)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--no-normalize: %s scores by cosines", name);
    if (flags->top && (ranks ? kind->n_labels != 1 : !flags->query))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--top: needs one score for each line%s",
                    ranks ? "" : ", so give --query");
    if (ranks && !kind->has_pooler)
        report_warning("%s: has no pooler, which llama.cpp's converter drops, so its scores are "
                       "not the checkpoint's; quern-convert keeps it",
                       name);
    return open_model_output(&job->results.file, flags->output ? flags->output : "-", source,
                             job->file_ids, job->n_files, err);
}

static QuernStatus prepare(Job *job, Source *source, QuernError *err) {
    TRY(qn_source_embedding(source, &job->kind, err));
    if (flags->pooling != POOLING_DECLARED) {
        TRY(qn_source_set_pooling(source, flags->pooling, err));
        TRY(qn_source_embedding(source, &job->kind, err));
    }
    TRY(choose_output(job, source, err));
    return quern_vocab_open(&job->vocab, qn_source_name(source), err);
}

static QuernStatus take_result(void *arg, const Embedded *result, QuernError *err) {
    Job *job = arg;
    if (!job->awaits_query) return results_take(&job->results, result, err);
    job->awaits_query = false;
    if (result->n_cut) report_note("--query: cut to %d tokens", result->n_tokens);
    job->results.query = malloc(result->width * sizeof(float));
    if (!job->results.query) return FAIL_MEMORY(err);
    memcpy(job->results.query, result->values, result->width * sizeof(float));
    return QUERN_OK;
}

static QuernStatus load(Job *job, const char *path, QuernError *err) {
    const EngineFlags engine = engine_flags();
    Source *source;
    TRY(qn_source_open(&source, path, 0, err));
    const QuernStatus status = prepare(job, source, err);
    if (status) {
        qn_source_close(source);
        return status;
    }
    EmbedParams params = flags->params;
    params.context.threads = engine.context.threads;
    params.context.pass_rows = engine.context.pass_rows;
    const int longest = params.context.length ? params.context.length : job->kind.max_tokens;
    const QuernContextParams expected =
        qn_embedder_context(&params, MAX(longest, params.context.pass_rows));
    TRY(load_model(&job->model, source, engine.model, &expected, err));

    params.sink = take_result;
    params.arg = job;
    job->awaits_query = flags->query && job->kind.pooling != POOLING_RANK;
    if (job->awaits_query) params.normalizing = NORMALIZE_ON;
    TRY(qn_embedder_new(&job->embedder, job->model, job->vocab, &params, err));
    job->results.width = job->awaits_query ? 1 : qn_embedder_width(job->embedder);
    return results_begin(&job->results, err);
}

static void advise_on_length(const Job *job, QuernError *err) {
    const int32_t most = quern_model_context_length(job->model);
    const int32_t given = flags->params.context.length;
    if ((given ? given : job->kind.max_tokens) < most)
        qn_error_hint(err, "-c raises the limit, up to %d; --truncate cuts to fit", most);
    else if (!flags->params.truncate)
        qn_error_hint(err, "--truncate cuts to fit");
}

static QuernStatus take_query(Job *job, QuernError *err) {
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

static QuernStatus take_line(Job *job, const Lines *lines, char *text, size_t size,
                             QuernError *err) {
    const bool is_pair = flags->query && job->kind.pooling == POOLING_RANK;
    if (flags->escape) size = unescape(text, size);
    QuernStatus status = check_utf8(text, size, err);
    const bool is_text = !status;
    if (is_text)
        status =
            qn_embedder_add(job->embedder, is_pair ? &job->query : NULL, (Text){text, size}, err);
    if (status == QUERN_ERR_FULL) advise_on_length(job, err);
    if (!is_text || status == QUERN_ERR_FULL || status == QUERN_ERR_ARGUMENT)
        lines_blame(lines, err);
    TRY(status);
    TRY(results_expect(&job->results, (Text){text, size}, err));
    return flags->line_buffered ? qn_embedder_flush(job->embedder, err) : QUERN_OK;
}

/* Closes the lines. */
static QuernStatus take_lines(Job *job, Lines *lines, QuernStatus status, QuernError *err) {
    const bool shows_progress = flags->output || flags->top || !isatty(STDOUT_FILENO);
    while (!status) {
        char *text;
        size_t size;
        status = lines_next(lines, &text, &size, err);
        if (!text) break;
        status = take_line(job, lines, text, size, err);
        const double share = shows_progress ? lines_progress(lines) : -1;
        if (share >= 0) progress_show(lines->input.name, share, 1);
    }
    lines_close(lines);
    return status;
}

static QuernStatus take_all(Job *job, QuernError *err) {
    Lines lines;
    if (flags->query) TRY(take_query(job, err));
    if (flags->prompt)
        TRY(take_lines(job, &lines, lines_of(&lines, "-p", flags->prompt, err), err));
    for (size_t i = 0; i < job->n_files; i++)
        TRY(take_lines(job, &lines, lines_open(&lines, job->files[i], flags->line_buffered, err),
                       err));
    return QUERN_OK;
}

static QuernStatus embed(Job *job, QuernError *err) {
    const Results *r = &job->results;
    const double start = qn_seconds();
    /* The lines before a bad one get their results, however they fell into batches. */
    const QuernStatus status = take_all(job, err);
    const QuernStatus flushed = qn_embedder_flush(job->embedder, status ? NULL : err);
    progress_clear();
    TRY(status ? status : flushed);
    TRY(results_end(&job->results, err));
    if (r->n_cut) report_note("%zu of %zu lines were cut", r->n_cut, r->n_texts);
    report_detail("%zu lines, %zu tokens, %.0f tokens a second", r->n_texts, r->n_tokens,
                  (double)r->n_tokens / (qn_seconds() - start));
    return QUERN_OK;
}

static int run(int n_operands, char **operands) {
    const char *path = NULL;
    int status = check_usage(n_operands);
    if (!status) status = find_model(&path, false);
    if (status) return status;

    Job job = {0};
    QuernError err;
    if (list_files(&job, n_operands, operands, &err) || load(&job, path, &err) || embed(&job, &err))
        status = report_error(&err);
    results_free(&job.results);
    qn_embedder_free(job.embedder);
    quern_vocab_close(job.vocab);
    quern_model_close(job.model);
    free((char *)job.query.data);
    free(job.files);
    free(job.file_ids);
    return status;
}

static const Section sections[] = {
    {"Input",
     "Each line is one text, an empty one too, so results and lines always pair up. A line ends "
     "with LF or CRLF, loses a byte-order mark at its start, must be UTF-8 without NUL, and may "
     "have up to 16 MiB. Files may be gzipped. Those of -f are read before the operands.\n\n"
     "A line with more tokens than the model was tuned for is an error, after the results of the "
     "lines before it. With --truncate its end is cut, as sentence-transformers does unasked; of a "
     "query and a line, the longer is cut first.\n\n"
     "Lines are packed into passes of -ub tokens, or of the most that a line may have. On the CPU "
     "a "
     "line's result is the same to the bit whatever its neighbours, the threads or the passes."},
    {"Scores",
     "A reranker (a cross-encoder) reads the query and each line together. With any other encoder "
     "the score is the cosine of their two vectors. A classifier with several labels gives a score "
     "for each, with or without a query."},
    {"Output",
     "JSON lines hold one object for each line, in the order of the input unless --top is "
     "given:\n\n"
     "  index      the line's place in all the input, from 0\n"
     "  n_tokens   the tokens that ran\n"
     "  n_cut      those that --truncate left out, if any\n"
     "  embedding  the vector; with --pooling none, one for each token\n"
     "  score      in its place; or scores, for several labels\n"
     "  text       the line, beside a score\n\n"
     "A .npy file holds float32 values, with a row for each line, or with --pooling none for each "
     "token. Single scores make an array of one dimension. The header holds the number of rows, so "
     "on standard output they wait in memory for the last."},
    {0},
};

static const Example examples[] = {
    {"Embed each line of a file.",
     "quern-embed -hf sentence-transformers/all-MiniLM-L6-v2 notes.txt -o notes.npy"},
    {"Print the three lines that best answer a question.",
     "quern-embed -hf cross-encoder/ms-marco-MiniLM-L6-v2 --query 'What is a quern?' --top 3 "
     "notes.txt | jq -r .text"},
    {0},
};

static const Tool tool = {
    .name = "embed",
    .summary = "turn lines of text into vectors, or rank them",
    .usage = "(-m PATH | -hf REPO) [options] [FILE...]",
    .description = "Runs an encoder of the BERT family on each line of the files, or of standard "
                   "input, and writes its vector as JSON lines or a .npy file. With --query it "
                   "writes a score. Pooling and normalizing are as the model declares.",
    .sections = sections,
    .examples = examples,
    .options = embed_options,
    .max_operands = ANY_NUMBER,
    .operand_files = COMPLETE_FILE,
    .run = run,
};

int main(int argc, char **argv) {
    return tool_main(&tool, argc, argv);
}
