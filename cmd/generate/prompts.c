/* Reads lines while there is room for them, runs a batch, and writes the results that are due. */
#include "prompts.h"
#include "run/model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "batcher.h"
#include "line_feed.h"
#include "run/context.h"

enum { DEFAULT_PARALLEL = 8, MAX_PARALLEL = 1024 };

/* Results wait for the lines before them. Past either bound, no more lines are read. */
enum { MAX_WAITING = 4096, MAX_WAITING_BYTES = 32 << 20 };

/* Without -c, the cache is sized for requests of at most this length on average. */
enum { USUAL_LENGTH = 8192 };

static int32_t n_parallel;

const Option prompts_options[] = {
    {.names = "--prompts",
     .value = "FILE",
     OPT_STRING(&generation_flags.prompts_file),
     .complete = COMPLETE_FILE,
     .help = "answer each JSON line of a file, or of standard input for -, with a JSON line"},
    {.names = "-np --parallel",
     .value = "N",
     OPT_INT(&n_parallel, -1, MAX_PARALLEL),
     .help = "how many of them run at once (default: 8)"},
    {0},
};

const char prompts_manual[] =
    "With --prompts each line is an object with \"prompt\", a string or a list of ids, or with "
    "\"messages\". Its result is the object of --json, on one line, in the order of the input, and "
    "is written as soon as those before it are. On the CPU it equals that of a run of its own. The "
    "flags give the defaults, -c is the context of each line, and a line may set:\n\n"
    "  id            any value, which is copied to the result\n"
    "  n_predict     or max_tokens, or max_completion_tokens\n"
    "  seed          without it or -s, each line draws its own\n"
    "  temperature   and any sampling flag that takes a number, as top_k\n"
    "  stop          a string or a list\n"
    "  grammar, json_schema, logit_bias, ignore_eos\n"
    "  tools, chat_template_kwargs\n"
    "  images        a list of files, which are to \"prompt\" as --image is;\n"
    "                in \"messages\", the URL of an image_url part names a file\n\n"
    "A line that is bad, or has any other field, gives {\"error\": \"why\", \"line\": N}. The "
    "others still run, and the exit status is 1. A text that was cut short gets those two fields "
    "beside its own. Blank lines are skipped. docs/pipelines.md has more.";

/* They are about one prompt, or about a person who watches. */
static const char *const lone_flags[] = {
    "--prompt",
    "--file",
    "--binary-file",
    "--prompt-ids",
    "--image",
    "--logits",
    "--context-shift",
    "--keep",
    "--prompt-cache",
    "--prompt-cache-all",
    "--prompt-cache-ro",
    "--display-prompt",
    "--verbose-prompt",
    "--interactive",
    "--interactive-first",
    "--multiline-input",
    "--in-prefix",
    "--in-suffix",
    "--in-prefix-bos",
    "--color",
};

/* A line, from when it is read until its result is written. */
typedef struct Entry {
    size_t line;
    Request *request; /* NULL once it is over */
    char *result;
} Entry;

typedef struct Pipeline {
    Generator g;
    RequestReader reader;
    Batcher *batcher;
    LineFeed feed;
    QuernError feed_error; /* reported after the results of the lines before it */

    Entry entries[MAX_WAITING]; /* a ring */
    size_t n_read, n_written, waiting_bytes;

    size_t n_failed;
    int64_t n_prompt, n_computed, n_predicted;
} Pipeline;

/* Setting up */

static int check_usage(void) {
    const char *path = generation_flags.prompts_file;
    if (!n_parallel && option_given("--parallel"))
        return report_usage("-np 0: at least one line must run at a time");
    for (size_t i = 0; i < COUNT(lone_flags); i++)
        if (option_typed(lone_flags[i]))
            return report_usage("%s: does not go with --prompts", lone_flags[i]);

    struct stat in, out;
    if (!(strcmp(path, "-") ? stat(path, &in) : fstat(STDIN_FILENO, &in)) &&
        !fstat(STDOUT_FILENO, &out) && S_ISREG(in.st_mode) && in.st_dev == out.st_dev &&
        in.st_ino == out.st_ino)
        return report_failure("%s: is also the output", path);
    QuernError err;
    return input_check(path, &err) ? report_error(&err) : EXIT_OK;
}

static QuernStatus fits_memory(const QuernModel *model, const QuernContextParams *params,
                               bool *fits, QuernError *err) {
    const Graph *graph = qn_model_graph(model);
    Capacity capacity;
    Plan plan = {0};
    TRY(qn_capacity_for(&capacity, model, params, err));
    const QuernStatus status = qn_plan_init(&plan, graph, capacity, err);
    *fits = !status && qn_placement_fits(qn_model_placement(model), graph, &plan, (Footprint){0});
    qn_plan_free(&plan);
    return status;
}

/* Each line may be as long as in a run of its own. The cache holds one such at least, and as many
 * as may run at once if memory allows; otherwise they take turns when it fills. */
static QuernStatus make_context(Generator *g, QuernError *err) {
    QuernContextParams params = g->engine.context;
    Capacity lone;
    TRY(qn_capacity_for(&lone, g->model, &params, err));
    g->length = lone.positions;
    const int32_t trained = quern_model_context_length(g->model);
    if (g->length > trained)
        report_warning("-c %d: the model was made for %d tokens", g->length, trained);

    const int64_t each = g->default_length ? MIN(g->length, USUAL_LENGTH) : g->length;
    params.sequences = n_parallel + KEPT_SEQUENCES;
    params.length = (int32_t)MIN(each * n_parallel, MAX_CONTEXT);
    while (params.length > g->length) {
        bool fits;
        TRY(fits_memory(g->model, &params, &fits, err));
        if (fits) break;
        params.length -= DIV_UP(params.length, 4);
    }
    params.length = MAX(params.length, g->length);
    return quern_context_new(&g->ctx, g->model, &params, err);
}

static QuernStatus load(Pipeline *p, QuernError *err) {
    Generator *g = &p->g;
    /* -n 0 needs no sampler, but a line may ask for more. */
    if (!generation_flags.predict) TRY(take_sampling_defaults(g->source, err));
    Source *source = g->source;
    g->source = NULL;
    QuernContextParams expected = g->engine.context;
    expected.sequences = n_parallel + KEPT_SEQUENCES;
    TRY(load_model(&g->model, source, g->engine.model, &expected, err));
    p->reader = (RequestReader){
        .g = g, .graph = qn_model_graph(g->model), .vocab_size = quern_model_vocab_size(g->model)};
    const Sampling sampling = generator_params(g).sampling;
    TRY(qn_generation_check_sampling(&sampling, p->reader.vocab_size, err));
    generator_allow_pictures(g);
    TRY(make_context(g, err));
    return batcher_new(&p->batcher, g->ctx, n_parallel, g->engine.batch, err);
}

/* Results */

static double rate(int64_t tokens, double seconds) {
    return tokens > 0 && seconds > 0 ? (double)tokens / seconds : 0;
}

static json_t *describe(Pipeline *p, const Entry *entry) {
    Request *r = entry->request;
    const Generation *gen = &r->gen;
    json_t *result = r->id ? json_pack("{sO}", "id", r->id) : json_object();
    if (!r->err.status) {
        const double prompt_ts = rate(r->n_computed, r->prompt_seconds);
        const double gen_ts = rate(gen->n_predicted - 1, gen->predict_seconds);
        if (json_object_update_new(result, generation_result(gen, prompt_ts, gen_ts))) {
            json_decref(result);
            return NULL;
        }
        if (gen->sequence.n_spans) add_tile_counts(&result, gen->sequence.n_spans, r->n_encoded);
        p->n_prompt += gen->n_prompt;
        p->n_computed += r->n_computed;
        p->n_predicted += gen->n_predicted;
        if (!generation_check_ending(gen, r->has_schema, &r->err) &&
            gen->finish == FINISH_CONTEXT && gen->params.n_predict == PREDICT_TO_END)
            report_warning("%s: line %zu: context: full at %d tokens, after %d new ones",
                           p->feed.name, entry->line, gen->max_length, gen->n_predicted);
    }
    if (!r->err.status) return result;
    p->n_failed++;
    report_failure("%s: line %zu: %s", p->feed.name, entry->line, r->err.message);
    object_add(&result, "error", json_text(r->err.message));
    object_add(&result, "line", json_integer((json_int_t)entry->line));
    return result;
}

static void free_request(Entry *entry) {
    if (entry->request) request_free(entry->request);
    free(entry->request);
    entry->request = NULL;
}

/* A request that is over shrinks to its result at once, as it may have long to wait. */
static QuernStatus settle(Pipeline *p, Entry *entry, QuernError *err) {
    if (!entry->request || !request_is_over(entry->request)) return QUERN_OK;
    json_auto_t *result = describe(p, entry);
    entry->result = dump_json(result, 0);
    if (!entry->result) return FAIL_MEMORY(err);
    p->waiting_bytes += strlen(entry->result);
    free_request(entry);
    return QUERN_OK;
}

/* Returns false if the output is lost, which tool_main() reports. */
static bool write_results(Pipeline *p) {
    for (Entry *e; (e = &p->entries[p->n_written % MAX_WAITING])->result; p->n_written++) {
        puts(e->result);
        p->waiting_bytes -= strlen(e->result);
        free(e->result);
        e->result = NULL;
    }
    return flush_output();
}

/* Running */

static bool has_room(const Pipeline *p) {
    return batcher_count(p->batcher) < n_parallel && p->n_read - p->n_written < MAX_WAITING &&
           p->waiting_bytes < MAX_WAITING_BYTES;
}

static bool is_blank(Text line) {
    for (size_t i = 0; i < line.size; i++)
        if (line.data[i] != ' ' && line.data[i] != '\t') return false;
    return true;
}

/* Takes the lines that have arrived. It waits for one only when no result is owed. */
static QuernStatus take_lines(Pipeline *p, QuernError *err) {
    while (has_room(p) && !p->feed.ended) {
        Text line;
        QuernError trouble = {0};
        const QuernStatus status = feed_next(&p->feed, p->n_read == p->n_written, &line, &trouble);
        if (status && p->feed.ended) p->feed_error = trouble;
        if (!line.data && status != QUERN_ERR_FULL) break;
        if (!status && is_blank(line)) continue;

        Request *r = calloc(1, sizeof(*r));
        if (!r) return FAIL_MEMORY(err);
        Entry *entry = &p->entries[p->n_read++ % MAX_WAITING];
        *entry = (Entry){.line = p->feed.number, .request = r};
        if (status || request_read(r, &p->reader, line, &trouble)) r->err = trouble;
        if (!request_is_over(r)) batcher_add(p->batcher, r);
        TRY(settle(p, entry, err));
    }
    return QUERN_OK;
}

static void report_totals(const Pipeline *p, double seconds) {
    char line[256];
    snprintf(line, sizeof(line),
             "%zu lines, %zu failed: %" PRId64 " prompt tokens, %" PRId64
             " of them computed, %" PRId64 " new, at %.1f t/s in all",
             p->n_read, p->n_failed, p->n_prompt, p->n_computed, p->n_predicted,
             rate(p->n_computed + p->n_predicted, seconds));
    if (generation_flags.timings)
        report_asked("%s", line);
    else if (!option_given("--no-perf"))
        report_note("%s", line);
}

static QuernStatus run_lines(Pipeline *p, QuernError *err) {
    const double start = qn_seconds();
    while (!p->feed.ended || p->n_written < p->n_read) {
        TRY(take_lines(p, err));
        if (!write_results(p)) return QUERN_OK;
        if (!batcher_count(p->batcher)) continue;
        TRY(batcher_step(p->batcher, p->g.tower.tiles, err));
        for (size_t i = p->n_written; i < p->n_read; i++)
            TRY(settle(p, &p->entries[i % MAX_WAITING], err));
        if (!write_results(p)) return QUERN_OK;
        if (p->feed.file_size && !isatty(STDOUT_FILENO))
            progress_show("prompts", feed_progress(&p->feed), 1);
    }
    progress_clear();
    report_totals(p, qn_seconds() - start);
    *err = p->feed_error;
    return err->status;
}

static int run_pipeline(Pipeline *p) {
    QuernError err;
    QuernStatus status = feed_open(&p->feed, generation_flags.prompts_file, MAX_PROMPT_BYTES, &err);
    if (!status) status = load(p, &err);
    if (!status) status = run_lines(p, &err);
    batcher_free(p->batcher);
    for (Entry *entry = p->entries; entry < p->entries + MAX_WAITING; entry++) {
        free_request(entry);
        free(entry->result);
    }
    feed_close(&p->feed);
    if (status) return report_error(&err);
    return p->n_failed ? EXIT_FAILED : EXIT_OK;
}

bool prompts_wanted(void) {
    if (!generation_flags.prompts_file && option_typed("--parallel") && abs(n_parallel) != 1)
        report_warning("-np: no effect without --prompts, since one prompt is one sequence");
    return generation_flags.prompts_file;
}

int run_prompts(void) {
    static Pipeline pipeline;
    int status = check_usage();
    if (status) return status;
    if (n_parallel <= 0) n_parallel = DEFAULT_PARALLEL;
    status = generator_open(&pipeline.g);
    if (!status) status = run_pipeline(&pipeline);
    generator_close(&pipeline.g);
    return status;
}
