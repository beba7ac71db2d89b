/* quern-imatrix: an importance matrix from a text, or from merging others. */
#include <stdlib.h>
#include <string.h>

#include "base/output.h"
#include "cli/json_out.h"
#include "common/corpus.h"
#include "common/flags.h"
#include "common/outputs.h"
#include "model/source/derive.h"
#include "run/context.h"
#include "saves.h"
#include "statistics.h"
#include "study/importance.h"
#include "study/perplexity.h"

static const char *text_path, *output;
static StringList in_files;
static int32_t chunk_length, max_chunks, format, bf16_inputs;
static bool parse_special, with_perplexity, show_statistics;
static Saves saves;
static ImportanceParams params;

typedef struct ImatrixJob {
    const char *model_path;
    Imatrix imatrix;
    Chunks chunks;
    Source *source;
    QuernModel *model;
    QuernContext *ctx;
    Buffer inputs;     /* of FileId */
    OutputFile *trial; /* shows before the work that the output can be written */
    Scores scores;     /* with --ppl */
} ImatrixJob;

/* Results */

static size_t count_unreached(const ImatrixEntry *e) {
    size_t n = 0;
    for (size_t i = 0; i < e->n_counts; i++) n += e->counts[i] == 0;
    return n;
}

static json_t *entry_json(const ImatrixEntry *e) {
    const size_t columns = e->n_sums / e->n_counts;
    json_t *counts = json_array(), *unreached = json_array();
    for (size_t i = 0; i < e->n_counts; i++) {
        list_add(&counts, json_integer((json_int_t)MIN(e->counts[i], 0x1p62)));
        if (e->counts[i] == 0) list_add(&unreached, json_integer((json_int_t)i));
    }
    return json_pack("{so sI so so}", "name", json_text(e->name), "columns", (json_int_t)columns,
                     "counts", counts, "unreached", unreached);
}

static json_t *imatrix_json(const Imatrix *m) {
    json_t *entries = json_array(), *datasets = json_array();
    for (size_t i = 0; i < m->n_entries; i++) list_add(&entries, entry_json(&m->entries[i]));
    for (size_t i = 0; i < m->n_datasets; i++) list_add(&datasets, json_text(m->datasets[i]));
    return json_pack("{so si si so so}", "output", json_text(output), "chunks",
                     (int)qn_imatrix_chunks(m), "chunk_size", m->chunk_size, "datasets", datasets,
                     "entries", entries);
}

static void print_unreached(const ImatrixEntry *e) {
    print_escaped(stdout, e->name, strlen(e->name));
    printf(": %zu of %zu experts never reached:", count_unreached(e), e->n_counts);
    for (size_t i = 0; i < e->n_counts; i++)
        if (e->counts[i] == 0) printf(" %zu", i);
    putchar('\n');
}

static QuernStatus print_summary(const Imatrix *m, Estimate perplexity, QuernError *err) {
    json_t *object = imatrix_json(m);
    if (with_perplexity) {
        object_add(&object, "ppl", json_real(perplexity.value));
        object_add(&object, "ppl_error", json_real(perplexity.error));
    }
    return print_json(object, err);
}

static QuernStatus report(const Imatrix *m, Estimate perplexity, QuernError *err) {
    const bool prints = !cli.json && cli.verbosity >= 0 && !qn_is_stdout(output);
    size_t n_partial = 0;
    for (size_t i = 0; i < m->n_entries; i++) {
        if (!count_unreached(&m->entries[i])) continue;
        if (prints) print_unreached(&m->entries[i]);
        n_partial++;
    }
    if (n_partial)
        report_warning("in %zu tensor%s the text never reached some experts; more varied text may",
                       n_partial, n_partial == 1 ? "" : "s");
    if (cli.json) return print_summary(m, perplexity, err);
    if (with_perplexity)
        printf("Final estimate: PPL = %.4f +/- %.5f\n", perplexity.value, perplexity.error);
    if (!prints) return QUERN_OK;
    print_escaped(stdout, output, strlen(output));
    printf(": %zu tensors, from %u chunk%s of %d tokens\n", m->n_entries, qn_imatrix_chunks(m),
           qn_imatrix_chunks(m) == 1 ? "" : "s", m->chunk_size);
    return QUERN_OK;
}

/* The work */

static void after_chunk(void *imatrix, size_t done, size_t total) {
    if (done) saves_update(&saves, imatrix, done == total);
    progress_show("running", (double)done, (double)total);
}

static void show_scoring(void *arg, size_t done, size_t total) {
    (void)arg;
    progress_show("scoring", (double)done, (double)total);
}

static QuernStatus read_text(ImatrixJob *job, QuernError *err) {
    const int64_t limit = max_chunks > 0 ? (int64_t)params.first_chunk + max_chunks : 0;
    const ChunkParams cut = {chunk_length, (int32_t)MIN(limit, INT32_MAX), params.first_chunk + 1,
                             .parse_special = parse_special};
    FileId id;
    TRY(read_chunks(&job->chunks, &id, text_path, job->model_path, &cut, err));
    buffer_add(&job->inputs, &id, sizeof(id));
    const char *name = file_name_of(text_path);
    size_t size;
    char *valid = valid_utf8(name, strlen(name), &size);
    const QuernStatus status =
        valid ? qn_imatrix_add_dataset(&job->imatrix, (Text){valid, size}, err) : FAIL_MEMORY(err);
    free(valid);
    return status;
}

static QuernStatus merge_file(ImatrixJob *job, const char *path, QuernError *err) {
    FileId id;
    if (qn_file_id(&id, path)) buffer_add(&job->inputs, &id, sizeof(id));
    return qn_imatrix_merge(&job->imatrix, path, err);
}

/* Commas part names, as for llama-imatrix, unless the whole is a file's name. */
static QuernStatus merge_files(ImatrixJob *job, const char *names, QuernError *err) {
    FileId id;
    if (qn_file_id(&id, names)) return merge_file(job, names, err);
    for (;; names++) {
        char path[PATH_MAX];
        const size_t size = strcspn(names, ",");
        TRY(qn_path(path, err, "%.*s", (int)size, names));
        TRY(merge_file(job, path, err));
        names += size;
        if (!*names) return QUERN_OK;
    }
}

static QuernStatus read_inputs(ImatrixJob *job, QuernError *err) {
    if (job->model_path) {
        TRY(open_model_source(&job->source, job->model_path, err));
        TRY(qn_source_split_latents(&job->source, err));
        add_model_files(&job->inputs, job->source);
    }

    if (text_path || option_typed("-c")) job->imatrix.chunk_size = chunk_length;
    for (size_t i = 0; i < in_files.count; i++) TRY(merge_files(job, in_files.items[i], err));
    if (job->source) TRY(qn_check_importance(&job->imatrix, job->source, err));
    return text_path ? read_text(job, err) : QUERN_OK;
}

static QuernStatus run_model(ImatrixJob *job, QuernError *err) {
    EngineFlags engine = engine_flags();
    Source *source = job->source;
    job->source = NULL;
    engine.context.length = chunk_length;
    engine.context.bf16_inputs = bf16_inputs;
    TRY(load_model(&job->model, source, engine.model, &engine.context, err));
    const Graph *graph = qn_model_graph(job->model);
    if (graph->max_positions && chunk_length > graph->max_positions) {
        qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: has %d positions, too few for chunks of %d",
                     job->model_path, graph->max_positions, chunk_length);
        qn_error_hint(err, "give -c %d", graph->max_positions);
        return QUERN_ERR_ARGUMENT;
    }
    if (with_perplexity && has_entry(graph, ENTRY_ENCODER))
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "--ppl: an encoder-decoder does not predict a text");
    TRY(quern_context_new(&job->ctx, job->model, &engine.context, err));
    params.progress = after_chunk;
    params.progress_arg = &job->imatrix;
    return qn_gather_importance(&job->imatrix, job->ctx, &job->chunks, &params, err);
}

/* A run of its own, since gathering would have to hold a whole chunk's logits. */
static QuernStatus score_text(ImatrixJob *job, QuernError *err) {
    Chunks used = job->chunks;
    used.tokens += chunk_start(&used, params.first_chunk);
    used.count -= params.first_chunk;
    const ScoreParams scoring = {.chunks = &used,
                                 .tested = &job->ctx,
                                 .n_tested = 1,
                                 .vocab_size = quern_model_vocab_size(job->model),
                                 .batch = engine_flags().batch,
                                 .progress = show_scoring};
    TRY(qn_score(&scoring, &job->scores, err));
    if (job->scores.finite) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: its logits are not finite", job->model_path);
}

static QuernStatus make_imatrix(ImatrixJob *job, QuernError *err) {
    TRY(read_inputs(job, err));
    if (show_statistics) return print_statistics(&job->imatrix, err);
    if (job->inputs.failed) return FAIL_MEMORY(err);
    const FileId *inputs = (const FileId *)job->inputs.data;
    const size_t n_inputs = BUFFER_COUNT(job->inputs, FileId);
    TRY(qn_output_open(&job->trial, output, inputs, n_inputs, err));
    saves.output = output;
    saves.format = format;
    saves.inputs = inputs;
    saves.n_inputs = n_inputs;
    if (text_path) {
        TRY(saves_begin(&saves, err));
        TRY(run_model(job, err));
    }
    progress_clear();
    TRY(qn_imatrix_write(&job->imatrix, output, format, inputs, n_inputs, err));
    saves_finish(&saves);
    if (with_perplexity) TRY(score_text(job, err));
    progress_clear();
    return report(&job->imatrix, job->scores.perplexity, err);
}

/* llama-imatrix shows the file and stops, whatever else it is given. */
static int settle_statistics(void) {
    static const char *const idle[] = {"-f", "-o", "--output-format"};
    if (!in_files.count) return report_usage("--show-statistics: needs a matrix, with --in-file");
    for (size_t i = 0; i < COUNT(idle); i++)
        if (option_typed(idle[i])) report_warning("%s: no effect with --show-statistics", idle[i]);
    text_path = NULL;
    return EXIT_OK;
}

static int check_usage(void) {
    static const char *const for_text[] = {
        "--chunks",      "--from-chunk", "--process-output", "--parse-special", "--lora",
        "--lora-scaled", "--ppl"};
    static const char *const for_engine[] = {
        "-b", "-ub", "-ctk", "-ctv", "-dev", "-ngl", "--isa", "-ofreq", "--save-frequency"};
    if (!text_path && !in_files.count) return report_usage("no input: give -f TEXT or --in-file");
    for (size_t i = 0; !text_path && i < COUNT(for_text); i++) {
        if (!option_given(for_text[i])) continue;
        if (!show_statistics) return report_usage("%s: needs a text, with -f", for_text[i]);
        report_warning("%s: no effect with --show-statistics", for_text[i]);
    }
    if (!max_chunks) return report_usage("--chunks: 0 would run nothing");
    if ((cli.json || with_perplexity) && !show_statistics && qn_is_stdout(output))
        return report_usage("%s: the matrix itself goes to standard output",
                            cli.json ? "--json" : "--ppl");
    if (with_perplexity && chunk_length < 3) return report_usage("--ppl: needs -c of 3 or more");
    if (text_path && (saves.output_frequency || saves.save_frequency) && names_stream(output))
        return report_usage("%s: needs a file as the output",
                            saves.output_frequency ? "--output-frequency" : "--save-frequency");
    for (size_t i = 0; !text_path && i < COUNT(for_engine); i++)
        if (option_typed(for_engine[i]))
            report_warning("%s: no effect, since no model runs without -f", for_engine[i]);
    return EXIT_OK;
}

static int run(int n_operands, char **operands) {
    (void)n_operands;
    (void)operands;
    ImatrixJob job = {0};
    QuernError err;
    int status = show_statistics ? settle_statistics() : EXIT_OK;
    if (!status) status = check_usage();
    if (!status && (text_path || option_typed("-m") || option_typed("-hf")))
        status = find_model(&job.model_path, false);
    if (!status && make_imatrix(&job, &err)) status = report_error(&err);
    if (saves.lost_snapshot) status = EXIT_FAILED;
    qn_output_close(job.trial);
    quern_context_free(job.ctx);
    quern_model_close(job.model);
    qn_source_close(job.source);
    qn_chunks_free(&job.chunks);
    qn_imatrix_free(&job.imatrix);
    free(job.inputs.data);
    return status;
}

static const Option options[] = {
    {.group = model_options},
    {.names = "-f --file -bf --binary-file",
     .value = "FILE",
     OPT_STRING(&text_path),
     .complete = COMPLETE_FILE,
     .help = "the text, plain or gzipped, or - for standard input"},
    {.names = "-c --ctx-size",
     .value = "N",
     OPT_INT(&chunk_length, 1, MAX_CONTEXT),
     .initial = "512",
     .help = "tokens in a chunk"},
    {.names = "--chunks",
     .value = "N",
     OPT_INT(&max_chunks, -1, INT32_MAX),
     .initial = "-1",
     .help = "the most chunks to run; -1 for all"},
    {.names = "--from-chunk --chunk",
     .value = "N",
     OPT_INT(&params.first_chunk, 0, INT32_MAX - 1),
     .help = "skip this many chunks"},
    {.names = "--parse-special",
     OPT_SET(&parse_special),
     .help = "read the spelling of a control token as that token"},
    {.names = "--process-output",
     OPT_SET(&params.with_output),
     .help = "cover the output matrix too, or the embeddings tied to it"},
    {.names = "--in-file",
     .value = "FILE",
     OPT_LIST(&in_files),
     .complete = COMPLETE_FILE,
     .help = "an importance matrix to add in; may be repeated, or list several with commas"},
    {.names = "--show-statistics",
     OPT_SET(&show_statistics),
     .help = "describe each tensor and layer of --in-file, and write nothing"},
    {.names = "--ppl",
     OPT_SET(&with_perplexity),
     .help = "then run the text again for its perplexity"},
    {.names = "--no-ppl", OPT_CLEAR(&with_perplexity), .help = "do not; the default"},
    BF16_INPUTS_OPTION(&bf16_inputs, "on"),
    {.heading = "Output"},
    {.names = "-o --output --output-file",
     .value = "FILE",
     OPT_STRING(&output),
     .initial = "imatrix.gguf",
     .complete = COMPLETE_FILE,
     .help = "the file to write, or - for standard output; its name does not choose the format"},
    {.names = "--output-format",
     .value = "NAME",
     OPT_INDEX(&format, CHOICES("gguf", "dat")),
     .initial = "gguf",
     .help = "dat is the old format, which has no count for each expert"},
    {.names = "-ofreq --output-frequency",
     .value = "N",
     OPT_INT(&saves.output_frequency, 0, INT32_MAX),
     .initial = "0",
     .help = "save the unfinished matrix every N chunks; 0 for never"},
    {.names = "--save-frequency",
     .value = "N",
     OPT_INT(&saves.save_frequency, 0, INT32_MAX),
     .initial = "0",
     .help = "keep a copy every N chunks, as FILE.at_CHUNKS; 0 for never"},
    {.group = engine_options},
    {0},
};

static const Section sections[] = {
    {"Output",
     "The file appears whole or not at all, and its bytes depend on neither the threads nor the "
     "CPU, except that BF16 weights need --bf16-inputs off to give the same bytes on a CPU with "
     "AVX512-BF16. Standard output gets a line for each tensor with experts that the text never "
     "reached, and a summary. Such experts are quantized as if all their columns mattered "
     "equally.\n\n"
     "With --json it gets an object with output, chunks, chunk_size, datasets and entries. Each "
     "entry has name, columns, counts (the rows that reached each expert) and unreached (the "
     "experts' numbers). --ppl adds ppl and ppl_error."},
    {"Saves during a run",
     "Each save appears whole or not at all, and counts the chunks of --in-file too. "
     "--output-frequency saves to the output's name if no file has it. Otherwise the old file "
     "stays "
     "until the run ends, and saves go to an unused name, FILE.partial_1, which is then removed. "
     "To "
     "go on from a save of N chunks, give it as --in-file, with --from-chunk N."},
    {"Statistics",
     "The figures are llama-imatrix's, over the mean square of each column's inputs, without the "
     "experts that were never reached. With --json there are tensors and layers. A tensor has "
     "name, "
     "layer, n, sum, min, max, mean, stddev, active (the share above 1e-5), entropy (in bits), "
     "entropy_norm (over log2 n), zd (the share more than a standard deviation above the mean) and "
     "cossim (with the same tensor of the layer before, or 0). A layer has layer, and the means of "
     "sum, zd and cossim, weighted by n."},
    {"Merging",
     "Files count in proportion to their tokens. The old format does not record the length of its "
     "chunks, so they are taken to be as long as those of -c or of the files before. Without -f, a "
     "model serves only to check that the files fit it."},
    {0},
};

static const Example examples[] = {
    {"Make a matrix and use it.",
     "quern-imatrix -m model-f16.gguf -f text.txt --chunks 100 -o imatrix.gguf &&\n"
     "quern-quantize --imatrix imatrix.gguf model-f16.gguf model-q3.gguf Q3_K_M"},
    {"See which tensors meet the largest inputs.",
     "quern-imatrix --in-file imatrix.gguf --show-statistics"},
    {"Merge two.", "quern-imatrix --in-file prose.gguf --in-file code.dat -o both.gguf"},
    {0},
};

static const Tool tool = {
    .name = "imatrix",
    .summary = "measure how much each weight matters",
    .usage = "[options] -m MODEL -f TEXT\n"
             "[options] --in-file FILE...",
    .description = "Runs a model on a text, and sums the squares of the inputs of each column of "
                   "each matrix. quern-quantize and llama-quantize take the result as --imatrix. "
                   "As in llama.cpp, the text loses one final newline.",
    .sections = sections,
    .examples = examples,
    .options = options,
    .run = run,
};

int main(int argc, char **argv) {
    return tool_main(&tool, argc, argv);
}
