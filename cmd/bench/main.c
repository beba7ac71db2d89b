/* quern-bench: prompt and generation speed over a sweep of settings. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "baseline.h"
#include "harness/harness.h"
#include "harness/layouts.h"
#include "harness/settings.h"
#include "pictures.h"
#include "results.h"
#include "run/model.h"
#include "save.h"
#include "speculation.h"

static Axis prompts = {.initial = "512", .max = MAX_TEST_TOKENS};
static Axis gens = {.initial = "128", .max = MAX_TEST_TOKENS};
static Axis pairs = {.max = MAX_TEST_TOKENS};
static Axis depths = {.initial = "0", .max = MAX_TEST_TOKENS};
static Axis embeddings = {.max = 1};
static bool want_limits;
static const char *baseline_path, *save_folder;
static double max_regression = NAN;

static json_t *baseline;
static int longest_test;

/* What the latest row left behind. */
static struct {
    const Row *row;
    int room, most_tokens; /* that its context can hold, and has held */
    DeviceLimits limits;
    double limits_time;
} latest;

static QuernStatus add_pair(void *axis, const char *text, QuernError *err) {
    const char *comma = strchr(text, ',');
    if (!comma || strchr(comma + 1, ',') || strchr(text, '-'))
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%s' is not a pair of numbers, as in 512,128", text);
    return axis_add(axis, text, err);
}

static QuernStatus set_percent(void *target, const char *text, QuernError *err) {
    const size_t size = strlen(text);
    char *number = strndup(text, size - (size && text[size - 1] == '%'));
    const QuernStatus status = number ? parse_real(number, 0, 100, target, err) : FAIL_MEMORY(err);
    free(number);
    return status;
}

static int number_at(Axis *axis, size_t i) {
    return (int)json_integer_value(json_array_get(axis->values, i));
}

static void add_test(json_t *tests, int prompt, int gen) {
    if (prompt || gen)
        json_array_append_new(tests, json_pack("{si si}", "n_prompt", prompt, "n_gen", gen));
    longest_test = MAX(longest_test, prompt + gen);
}

static QuernStatus plan(json_t *rows, QuernError *err) {
    if (!isnan(max_regression) && !baseline_path)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--max-regression: needs --baseline");
    json_auto_t *tests = json_array();
    for (size_t i = 0; i < json_array_size(axis_values(&prompts)); i++)
        add_test(tests, number_at(&prompts, i), 0);
    for (size_t i = 0; i < json_array_size(axis_values(&gens)); i++)
        add_test(tests, 0, number_at(&gens, i));
    for (size_t i = 0; i < json_array_size(pairs.values); i += 2)
        add_test(tests, number_at(&pairs, i), number_at(&pairs, i + 1));
    if (!longest_test)
        return FAIL(err, QUERN_ERR_ARGUMENT, "nothing to measure: -p and -n are both 0");

    TRY(settings_plan(rows, err));
    if (embeddings.values) TRY(sweep_cross(rows, "embeddings", embeddings.values, err));
    for (size_t i = 0; i < json_array_size(rows); i++)
        row_make_boolean(json_array_get(rows, i), "embeddings");
    TRY(sweep_cross(rows, "n_depth", axis_values(&depths), err));
    return sweep_cross(rows, NULL, tests, err);
}

static bool agrees_with_latest(const Row *row, const char *const *fields) {
    while (*fields && rows_same(row, latest.row, *fields)) fields++;
    return !*fields;
}

/* Prompts may have threads of their own. */
static bool same_ceilings(const Row *row) {
    const bool apart = json_object_get(row, "n_threads_batch") || row_text(row, "cpu_mask_batch");
    return rows_share_threads(row, latest.row) &&
           (!apart || rows_agree(row, latest.row, "n_prompt"));
}

/* Bandwidth drifts, so a measurement serves only the rows that follow it closely. */
static QuernStatus update_limits(const Engine *engine, const Row *row, QuernError *err) {
    if (agrees_with_latest(row, CHOICES("devices", "backends", "gpu_info", "isa")) &&
        same_ceilings(row) && qn_seconds() < latest.limits_time + 10)
        return QUERN_OK;
    latest.row = NULL;
    TRY(engine_limits(engine, row, &latest.limits, err));
    latest.limits_time = qn_seconds();
    return QUERN_OK;
}

/* Tests at one depth share a context, since filling it takes longer than they do. */
static QuernStatus prepare(Engine *engine, const Row *row, int length, QuernError *err) {
    const int depth = row_int(row, "n_depth");
    const bool reuse = depth && engine->ctx && length <= latest.room &&
                       agrees_with_latest(row, CHOICES("n_depth", "n_batch", "n_ubatch", "type_k",
                                                       "type_v", "bf16_inputs")) &&
                       rows_share_threads(row, latest.row);
    if (!reuse) {
        engine_stop(engine);
        if (want_limits) TRY(update_limits(engine, row, err));
        const int most =
            settings.context ? settings.context : quern_model_context_length(engine->model);
        latest.room = depth ? MAX(length, MIN(depth + longest_test, most)) : length;
        TRY(engine_start(engine, row, latest.room, 1, err));
        latest.most_tokens = 0;
    }
    latest.row = row;
    latest.most_tokens = MAX(latest.most_tokens, length);
    return QUERN_OK;
}

static QuernStatus return_to_depth(Engine *engine, int depth, QuernError *err) {
    const int kept = quern_sequence_cut(engine->ctx, 0, depth);
    if (kept < depth) harness_progress("depth run", 0);
    return engine_feed(engine, 1, depth - kept, err);
}

static QuernStatus run_test(Engine *engine, int prompt, int gen, QuernError *err) {
    TRY(engine_feed(engine, 1, prompt, err));
    for (int i = 0; i < gen; i++) TRY(engine_feed(engine, 1, 1, err));
    return QUERN_OK;
}

static QuernStatus time_test(Engine *engine, const Row *row, double *ns, QuernError *err) {
    const int prompt = row_int(row, "n_prompt"), gen = row_int(row, "n_gen");
    const int depth = row_int(row, "n_depth");
    if (!settings.no_warmup) {
        TRY(return_to_depth(engine, depth, err));
        harness_progress("warmup run", 0);
        TRY(run_test(engine, MIN(prompt, rows_per_pass(row)), MIN(gen, 1), err));
    }
    for (int i = 0; i < settings.repetitions; i++) {
        TRY(return_to_depth(engine, depth, err));
        harness_progress(prompt ? "prompt run" : "generation run", i + 1);
        const double start = qn_seconds();
        TRY(run_test(engine, prompt, gen, err));
        ns[i] = round(1e9 * (qn_seconds() - start));
    }
    return QUERN_OK;
}

static void note_text_ceiling(const Engine *engine, Row *row) {
    const CostModel model = engine_cost_model(engine, row, latest.limits);
    const int prompt = row_int(row, "n_prompt"), tokens = prompt + row_int(row, "n_gen");
    const int depth = row_int(row, "n_depth"), batch = row_int(row, "n_batch");
    Cost cost = {0};
    for (int at = 0, rows; at < tokens; at += rows) {
        const int left_in_batch = at < prompt ? MIN(batch - at % batch, prompt - at) : 1;
        rows = MIN(left_in_batch, rows_per_pass(row));
        cost_add_pass(&cost, &model, depth + at, rows, rows == left_in_batch);
    }
    note_ceiling(row, &cost, model.limits, tokens);
}

static QuernStatus measure(Engine *engine, Row *row, QuernError *err) {
    if (row_is_true(row, "embeddings") && qn_model_graph(engine->model)->kind != MODEL_ENCODER)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "-embd 1: only an encoder gives embeddings");
    const int tokens = row_int(row, "n_prompt") + row_int(row, "n_gen");
    TRY(prepare(engine, row, row_int(row, "n_depth") + tokens, err));

    const size_t n = (size_t)settings.repetitions;
    double *samples = calloc(n, sizeof(*samples));
    const QuernStatus status = samples ? time_test(engine, row, samples, err) : FAIL_MEMORY(err);
    if (!status) note_samples(row, samples, n, tokens);
    free(samples);
    TRY(status);

    engine_note_memory(engine, row, latest.most_tokens);
    if (want_limits) note_text_ceiling(engine, row);
    if (baseline) baseline_compare(baseline, row);
    return QUERN_OK;
}

/* A baseline is drawn as more series, beside the results that it matched. */
static void place(Panel *panels, Row *row) {
    json_t *rows = panels[!row_int(row, "n_gen") ? 0 : !row_int(row, "n_prompt") ? 1 : 2].rows;
    row_set_text(row, "origin", "quern");
    json_array_append(rows, row);
    if (isnan(row_real(row, "baseline_ts"))) return;
    Row *old = json_copy(row);
    const char *name = strcmp(baseline_path, "-") ? file_name_of(baseline_path) : "baseline";
    const char *suffix = strstr(name, ".json");
    json_object_set_new(
        old, "origin", json_stringn_nocheck(name, suffix ? (size_t)(suffix - name) : strlen(name)));
    row_set_real(old, "avg_ts", row_real(row, "baseline_ts"));
    row_set_real(old, "stddev_ts", fmax(row_real(row, "baseline_stddev_ts"), 0));
    json_array_append_new(rows, old);
}

static int judge(const json_t *rows) {
    int status = EXIT_OK, compared = 0;
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const Row *row = json_array_get(rows, i);
        if (isnan(row_real(row, "avg_ts"))) continue;
        char test[CELL_SIZE];
        test_cell(test, row, NULL);
        const char *model = row_text(row, "model_filename");
        const double loss = 100 * (1 - row_real(row, "ratio"));
        compared += !isnan(loss);
        if (isnan(loss))
            report_warning("%s, %s: not in the baseline with these settings", model, test);
        if (loss > max_regression) {
            report_failure("%s, %s: %.1f%% slower than the baseline, past the limit of %g%%", model,
                           test, loss, max_regression);
            status = EXIT_CHECK;
        }
    }
    if (!compared && !isnan(max_regression))
        return report_failure("--max-regression: no row could be compared with the baseline");
    return status;
}

static int run(int n_operands, char **operands) {
    (void)n_operands, (void)operands;
    if (pictures_wanted() && speculation_wanted())
        return report_usage("pictures and speculation: give the flags of only one of them");
    if (pictures_wanted()) return pictures_run(want_limits);
    if (save_folder) return save_shapes(save_folder);
    if (speculation_wanted()) return speculation_run(axis_values(&gens));
    Benchmark benchmark = {
        .sheet = {.layout = &bench_layout, .limits = want_limits, .baseline = baseline_path},
        .name = test_cell,
        .measure = measure,
        .dimensions = plot_dimensions,
        .panels = {{"Prompt processing", "tokens per second", "avg_ts", "stddev_ts", NULL},
                   {"Generation", "tokens per second", "avg_ts", "stddev_ts", NULL},
                   {"Prompt and generation", "tokens per second", "avg_ts", "stddev_ts", NULL}},
        .place = place,
        .n_inputs = baseline_path != NULL,
    };
    QuernError err = {0};
    json_auto_t *rows = json_array();
    if (plan(rows, &err)) return report_usage_error(&err);
    if (baseline_path && baseline_read(&baseline, benchmark.inputs, baseline_path, &err))
        return report_error(&err);

    const int status = harness_run(&benchmark, rows);
    const int verdict = baseline && sweep_has(rows, "avg_ts") ? judge(rows) : EXIT_OK;
    json_decref(baseline);
    return status ? status : verdict;
}

static const Option options[] = {
    {.heading = "Tests"},
    {.names = "-p --n-prompt",
     LIST_OF(prompts),
     .initial = "512",
     .help = "tokens of prompt to process"},
    {.names = "-n --n-gen",
     LIST_OF(gens),
     .initial = "128",
     .help = "tokens to generate, one at a time"},
    {.names = "-pg --prompt-gen",
     .value = "PP,TG",
     OPT_CALL(add_pair, &pairs),
     .help = "a prompt and then generation, timed as one"},
    {.names = "-d --n-depth",
     LIST_OF(depths),
     .initial = "0",
     .help = "tokens in the context before each test"},
    {.names = "-embd --embeddings",
     LIST_OF(embeddings),
     .help = "1 makes sure that the model is an encoder, whose embeddings are timed either way"},
    {.names = "-r --repetitions",
     .value = "N",
     OPT_INT(&settings.repetitions, 1, MAX_SWEEP),
     .initial = "5",
     .help = "timed runs of each test"},
    {.group = speculation_options},
    {.group = picture_options},
    {.group = sweep_options},
    {.group = output_options},
    {.names = "--save-shapes",
     .value = "DIR",
     OPT_STRING(&save_folder),
     .complete = COMPLETE_FOLDER,
     .help = "time nothing, but write each shape as DIR/SHAPE-TYPE.gguf, for other programs"},
    {.heading = "Comparing"},
    {.names = "--limits",
     OPT_SET(&want_limits),
     .help = "measure the machine, and show each result as a share of its ceiling"},
    {.names = "--baseline",
     .value = "FILE",
     OPT_STRING(&baseline_path),
     .complete = COMPLETE_FILE,
     .help = "compare with earlier JSON or JSONL results, quern's or llama-bench's"},
    {.names = "--max-regression",
     .value = "PERCENT",
     OPT_CALL(set_percent, &max_regression),
     .help = "exit 3 if a row is slower than its baseline by more than this"},
    {0},
};

static const Tool tool = {
    .name = "bench",
    .summary = "measure prompt and generation speed over a sweep of settings",
    .usage = "-m MODEL [options]\n--shape NAME [--type PRESET] [options]\n[-m MODEL] --mmproj FILE "
             "[--image-size LIST] [options]",
    .description =
        "Times what llama-bench times (random tokens, the last position's logits, no sampling) and "
        "writes the same fields in the same formats. " LISTS_HELP,
    .sections =
        (const Section[]){
            {"Failures", FAILURES_HELP},
            {"Baselines",
             "A row is compared with the baseline's row for the same test, threads, batch sizes "
             "and "
             "cache types, whose model has the same file name or else the same size and parameter "
             "count. The ratio is of mean speeds, and has Welch's 95% confidence interval if both "
             "sides ran at least twice."},
            {"Speculation", SPECULATION_HELP},
            {"Pictures", PICTURES_HELP},
            {0}},
    .examples =
        (const Example[]){
            {"Time a prompt of 512 tokens and the generation of 128.", "quern-bench -m model.gguf"},
            {"See how near the machine's limits a model would run, without downloading it.",
             "quern-bench --shape qwen3-0.6b --type Q4_0,Q8_0 --limits"},
            {"Draw speed against threads.",
             "quern-bench -m model.gguf -t '1-16*2' --plot threads.svg"},
            {"Fail if anything has become more than 5% slower.",
             "quern-bench -m model.gguf --baseline before.json --max-regression 5"},
            {"See what each drafter gains on your own prompts.",
             "quern-bench -m large.gguf -md small.gguf --prompts prompts.jsonl"},
            {0}},
    .options = options,
    .run = run,
};

int main(int argc, char **argv) {
    harness_init();
    const int status = tool_main(&tool, argc, argv);
    settings_free();
    return status;
}
