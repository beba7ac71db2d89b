/* quern-embed: a vector or a score for each line of text. */
#include <stdlib.h>
#include <unistd.h>

#include "base/output.h"
#include "common/input.h"
#include "common/outputs.h"
#include "flags.h"
#include "job.h"
#include "run/model.h"
#include "tokenizer/tokens.h"

static const EmbedFlags *const flags = &embed_flags;

/* What a name may suggest. quern-embed writes only the first three, and .json as JSON lines. */
static const char *const format_words[] = {
    "npy",   "jsonl",       "json", "json+", "array", "raw", "csv", "tsv",
    "md",    "sql",         "npz",  "bin",   "pt",    "pkl", "h5",  "parquet",
    "arrow", "safetensors", "gguf", "gz",    "xz",    "zst", NULL,
};
static const char *const *const unwritten_formats = format_words + 3;

static const char *output_name(void) {
    return flags->output ? flags->output : "-";
}

static const char *output_suffix(void) {
    const char *dot = strrchr(output_name(), '.');
    return dot ? dot + 1 : "";
}

static bool writes_npy(void) {
    if (flags->format != FORMAT_BY_NAME) return flags->format == FORMAT_NPY;
    return !strcasecmp(output_suffix(), "npy");
}

/* Whether each line's result reaches its reader as soon as it is made. */
static bool streams_results(void) {
    return !flags->top && !writes_npy() && names_stream(output_name());
}

/* llama-embedding's flags, beside ours. */
static int check_llama_usage(void) {
    if (flags->llama_format &&
        (flags->format != FORMAT_BY_NAME || writes_npy() || cli.json || flags->top))
        return report_usage(
            "--embd-output-format: does not go with --output-format, --json, --top or .npy");
    if (flags->line_buffered && flags->llama_format && flags->llama_format != LLAMA_RAW)
        return report_usage("--line-buffered: of --embd-output-format's formats it takes only raw");
    if (option_given("--cls-separator") && (flags->pooling != POOLING_RANK || flags->query))
        return report_usage("--cls-separator: needs --pooling rank, and no --query");
    const char *text = flags->prompt ? flags->prompt : "";
    if ((strstr(text, "\\n") || strstr(text, "\\t")) && !flags->escape &&
        !option_given("--no-escape"))
        report_warning("-p: \\n and \\t are plain text here, unlike in llama-embedding; write "
                       "$'...' in the shell, or give --no-escape");
    return EXIT_OK;
}

static int check_usage(int n_operands) {
    const bool has_files = n_operands || flags->files.count;
    if (flags->prompt && has_files) return report_usage("-p and files: give only one of them");
    if (!flags->prompt && !has_files && !flags->line_buffered && isatty(STDIN_FILENO))
        return report_usage("no text: give -p TEXT or a file, or pipe lines in");
    if (is_one_of(output_name(), format_words))
        return report_usage("-o %s: takes a file, such as ./%s; --output-format chooses the format",
                            flags->output, flags->output);
    if (flags->format == FORMAT_BY_NAME && !flags->llama_format &&
        is_one_of(output_suffix(), unwritten_formats))
        return report_usage(
            "%s: the formats are jsonl and npy; name it so, or give --output-format",
            flags->output);
    if (flags->line_buffered && !streams_results()) {
        const char *output = writes_npy() ? "npy output" : "a file";
        return report_usage("--line-buffered: does not go with %s, which is written at the end",
                            flags->top ? "--top" : output);
    }
    if (writes_npy() && (cli.json || flags->top))
        return report_usage("%s: does not go with npy output", flags->top ? "--top" : "--json");
    if (writes_npy() && qn_is_stdout(output_name()) && isatty(STDOUT_FILENO))
        return report_usage("npy output: is not for a terminal; give -o FILE");
    if (flags->query && flags->pooling == POOLING_NONE)
        return report_usage("--query: needs one vector for each line, not --pooling none");
    return check_llama_usage();
}

static QuernStatus add_input(EmbedJob *job, const char *path, QuernError *err) {
    TRY(input_check(path, err));
    qn_file_id(&job->input_ids[job->n_inputs], strcmp(path, "-") ? path : "/dev/stdin");
    job->inputs[job->n_inputs++].path = path;
    return QUERN_OK;
}

/* A file that cannot be read should not cost a download, or the work on those before it. */
static QuernStatus list_inputs(EmbedJob *job, int n_operands, char **operands, QuernError *err) {
    const size_t most = flags->files.count + n_operands + 1;
    job->inputs = calloc(most, sizeof(*job->inputs));
    job->input_ids = calloc(most, sizeof(*job->input_ids));
    if (!job->inputs || !job->input_ids) return FAIL_MEMORY(err);
    for (size_t i = 0; i < flags->files.count; i++) TRY(add_input(job, flags->files.items[i], err));
    for (int i = 0; i < n_operands; i++) TRY(add_input(job, operands[i], err));
    if (flags->prompt) job->n_inputs = 1;
    return job->n_inputs ? QUERN_OK : add_input(job, "-", err);
}

static QuernStatus choose_output(EmbedJob *job, const Source *source, QuernError *err) {
    const Embedding *kind = &job->kind;
    const char *name = qn_source_name(source);
    const bool ranks = kind->pooling == POOLING_RANK;
    job->results = (Results){.npy = writes_npy(),
                             .llama_format = flags->llama_format,
                             .norm = flags->norm,
                             .scores = ranks || flags->query,
                             .nested = kind->pooling == POOLING_NONE,
                             .top = flags->top};
    if (ranks && kind->n_labels == 1 && !flags->query && flags->pooling != POOLING_RANK) {
        qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: is a reranker, and there is no --query", name);
        qn_error_hint(err, "--pooling rank scores lines that hold a query, a tab and a text");
        return QUERN_ERR_ARGUMENT;
    }
    if (flags->query && job->results.nested)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--query: %s does not pool; give --pooling", name);
    if (job->results.scores && flags->norm != NORM_NONE)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--embd-normalize %d: is for vectors, not scores",
                    flags->norm);
    if (flags->query && !ranks && flags->params.normalizing == NORMALIZE_OFF)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--no-normalize: %s scores by cosines", name);
    if (ranks && option_given("--embd-normalize") && flags->params.normalizing == NORMALIZE_ON) {
        qn_error_set(err, QUERN_ERR_ARGUMENT, "--embd-normalize 2: %s gives scores, not vectors",
                     name);
        qn_error_hint(err, "-1 leaves them raw, and --normalize puts them through a sigmoid");
        return QUERN_ERR_ARGUMENT;
    }
    if (flags->top && (ranks ? kind->n_labels != 1 : !flags->query))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--top: needs one score for each line%s",
                    ranks ? "" : ", so give --query");
    if (flags->causal >= 0 && flags->causal != kind->causal)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "--attention: %s is always %scausal", name,
                    kind->causal ? "" : "non-");
    if (kind->caveat) report_warning("%s: %s", name, kind->caveat);
    return open_model_output(&job->results.file, output_name(), source, job->input_ids,
                             job->n_inputs, err);
}

static QuernStatus prepare(EmbedJob *job, Source *source, QuernError *err) {
    TRY(qn_source_embed(source, flags->pooling, err));
    TRY(qn_source_embedding(source, &job->kind, err));
    TRY(choose_output(job, source, err));
    return open_model_vocab(&job->vocab, qn_source_name(source), err);
}

static QuernStatus take_result(void *arg, const Embedded *result, QuernError *err) {
    EmbedJob *job = arg;
    if (!job->awaits_query) return results_take(&job->results, result, err);
    job->awaits_query = false;
    if (result->n_cut) report_note("--query: cut to %d tokens", result->n_tokens);
    job->results.query = malloc(result->width * sizeof(float));
    if (!job->results.query) return FAIL_MEMORY(err);
    memcpy(job->results.query, result->values, result->width * sizeof(float));
    return QUERN_OK;
}

static QuernStatus load(EmbedJob *job, const char *path, QuernError *err) {
    EngineFlags engine = engine_flags();
    Source *source;
    TRY(open_model_source(&source, path, err));
    const QuernStatus status = prepare(job, source, err);
    if (status) {
        qn_source_close(source);
        return status;
    }
    EmbedParams params = flags->params;
    set_cpu_flags(&engine.model, &params.context);
    params.context.pass_rows = engine.context.pass_rows;
    params.context.bf16_inputs = engine.context.bf16_inputs;
    const QuernContextParams expected = qn_embedder_context(&params, &job->kind);
    TRY(load_model(&job->model, source, engine.model, &expected, err));

    params.sink = take_result;
    params.arg = job;
    job->awaits_query = flags->query && job->kind.pooling != POOLING_RANK;
    if (job->awaits_query) params.normalizing = NORMALIZE_ON;
    TRY(qn_embedder_new(&job->embedder, job->model, job->vocab, &params, err));
    job->results.width = job->awaits_query ? 1 : qn_embedder_width(job->embedder);
    return QUERN_OK;
}

static int run_job(EmbedJob *job, int n_operands, char **operands) {
    QuernError err;
    const char *path;
    if (list_inputs(job, n_operands, operands, &err) || check_output(output_name(), &err))
        return report_error(&err);
    const int status = find_model(&path, false);
    if (status) return status;
    return load(job, path, &err) || feed_lines(job, &err) ? report_error(&err) : EXIT_OK;
}

static int run(int n_operands, char **operands) {
    if (check_usage(n_operands)) return EXIT_USAGE;
    EmbedJob job = {.checks_first = !streams_results()};
    const int status = run_job(&job, n_operands, operands);
    results_free(&job.results);
    qn_embedder_free(job.embedder);
    quern_vocab_close(job.vocab);
    quern_model_close(job.model);
    free((char *)job.query.data);
    for (size_t i = 0; i < job.n_inputs; i++)
        if (job.inputs[i].copy) fclose(job.inputs[i].copy);
    free(job.inputs);
    free(job.input_ids);
    return status;
}

static const Section sections[] = {
    {"Input",
     "Each line is one text, an empty one too, so results and lines always pair up. A line ends "
     "with LF or CRLF, loses a byte-order mark at its start, must be UTF-8 without NUL, and may "
     "have up to 16 MiB. Files may be gzipped. Those of -f are read before the operands.\n\n"
     "A line with more tokens than the model was tuned for is an error. With --truncate its end is "
     "cut, as sentence-transformers does unasked; of a query and a line, the longer is cut "
     "first.\n\n"
     "For an output file, .npy or --top, every line is checked before any is run. A pipe is copied "
     "meanwhile to a nameless file in TMPDIR, or else in the output's folder or /tmp. JSON lines "
     "on "
     "standard output come as they are made, up to the first bad line.\n\n"
     "Lines are packed into passes of -ub tokens. An encoder takes a longer line in one pass, and "
     "a decoder in several. On the CPU a line's result is the same to the bit whatever its "
     "neighbours, the threads or the passes."},
    {"Scores",
     "A reranker (a cross-encoder) reads the query and each line together. With any other model "
     "the score is the cosine of their two vectors. A classifier with several labels gives a score "
     "for each, with or without a query.\n\n"
     "With --pooling rank and no --query, a line with a tab holds its own query before the tab."},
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
     "token. Single scores make an array of one dimension.\n\n"
     "--embd-output-format gives llama-embedding's layouts. Its plain text and json+ end with the "
     "cosine of every pair, and so keep all vectors in memory."},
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
    .description = "Runs an embedding model or a reranker on each line of the files, or of "
                   "standard input, and writes its vector as JSON lines or a .npy file. With "
                   "--query it writes a score. Pooling and normalizing are as the model declares; "
                   "any language model runs with --pooling.",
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
