/* quern-batched-bench: throughput of parallel sequences. */
#include <stdlib.h>

#include "base/clock.h"
#include "common/flags.h"
#include "harness/harness.h"
#include "harness/layouts.h"
#include "harness/settings.h"
#include "harness/stats.h"

enum { WARMUP_TOKENS = 16 };

static Axis prompts = {.field = "pp", .initial = "128", .max = MAX_TEST_TOKENS};
static Axis gens = {.field = "tg", .initial = "32", .max = MAX_TEST_TOKENS};
static Axis sequences = {.field = "pl", .initial = "1,2,4,8", .min = 1, .max = 1 << 16};
static bool shared_prompt, separate;

typedef struct Test {
    int pp, tg, pl;
    int n_prompts;
} Test;

static Test test_of(const Row *row) {
    const int pl = row_int(row, "pl");
    return (Test){row_int(row, "pp"), row_int(row, "tg"), pl, shared_prompt ? 1 : pl};
}

static int64_t cached_tokens(Test t) {
    return (int64_t)t.n_prompts * t.pp + (int64_t)t.pl * t.tg;
}

static size_t count_steps(Test t) {
    return (size_t)t.tg * (separate ? (size_t)t.pl : 1);
}

static void note_overrides(const json_t *rows) {
    char *overrides = describe_overrides();
    for (size_t i = 0; overrides && i < json_array_size(rows); i++)
        row_set_text(json_array_get(rows, i), "overrides", overrides);
    free(overrides);
}

static QuernStatus plan(json_t *rows, QuernError *err) {
    TRY(settings_plan(rows, err));
    Axis *const axes[] = {&prompts, &gens, &sequences};
    for (size_t i = 0; i < COUNT(axes); i++)
        TRY(sweep_cross(rows, axes[i]->field, axis_values(axes[i]), err));

    for (size_t i = 0; i < json_array_size(rows); i++) {
        Row *row = json_array_get(rows, i);
        const int64_t tokens = cached_tokens(test_of(row));
        if (!tokens)
            return FAIL(err, QUERN_ERR_ARGUMENT, "nothing to measure: -npp and -ntg are both 0");
        row_set_int(row, "n_kv", tokens);
        row_set_int(row, "n_kv_max", settings.context ? settings.context : tokens);
        row_set_int(row, "is_pp_shared", shared_prompt);
        if (separate) row_set_int(row, "is_tg_separate", 1);
        if (!row_int(row, "n_threads_batch"))
            row_set_int(row, "n_threads_batch", row_int(row, "n_threads"));
    }
    note_overrides(rows);
    return QUERN_OK;
}

/* In seconds: of each repetition's two phases, and of every step of generation. */
typedef struct Times {
    double *prompt, *gen, *steps;
} Times;

static QuernStatus run_once(Engine *engine, Test t, Times times, size_t repetition,
                            QuernError *err) {
    for (int s = 0; s < t.pl; s++) quern_sequence_drop(engine->ctx, s);
    const double start = qn_seconds();
    TRY(engine_feed(engine, t.n_prompts, t.pp, err));
    times.prompt[repetition] = t.pp ? qn_seconds() - start : 0;
    for (int s = t.n_prompts; s < t.pl; s++) TRY(quern_sequence_copy(engine->ctx, s, 0, err));

    times.gen[repetition] = 0;
    double *steps = times.steps + repetition * count_steps(t);
    for (size_t i = 0; i < count_steps(t); i++) {
        const double before = qn_seconds();
        TRY(separate ? engine_step(engine, (int32_t)(i / (size_t)t.tg), err)
                     : engine_feed(engine, t.pl, 1, err));
        steps[i] = qn_seconds() - before;
        times.gen[repetition] += steps[i];
    }
    return QUERN_OK;
}

static QuernStatus time_test(Engine *engine, Test t, Times times, QuernError *err) {
    if (!settings.no_warmup) {
        harness_progress("warmup run", 0);
        TRY(run_once(engine, (Test){MIN(t.pp, WARMUP_TOKENS), MIN(t.tg, 1), t.pl, 1}, times, 0,
                     err));
    }
    for (int i = 0; i < settings.repetitions; i++) {
        harness_progress("run", i + 1);
        TRY(run_once(engine, t, times, (size_t)i, err));
    }
    return QUERN_OK;
}

typedef struct PhaseFields {
    const char *time, *speed, *stddev, *samples;
} PhaseFields;

/* The speed is the tokens over the mean time, so that a row's columns agree with each other.
 * Returns that time, and leaves speeds in the place of the samples. */
static double note_phase(Row *row, PhaseFields fields, double *samples, double tokens) {
    const size_t n = (size_t)settings.repetitions;
    const double mean = summarize(samples, n).mean;
    json_t *list = json_array();
    for (size_t i = 0; i < n; i++) {
        json_array_append_new(list, json_real(samples[i]));
        samples[i] = tokens ? tokens / samples[i] : 0;
    }
    json_object_set_new(row, fields.samples, list);
    row_set_real(row, fields.time, mean);
    row_set_real(row, fields.speed, tokens ? tokens / mean : 0);
    row_set_real(row, fields.stddev, summarize(samples, n).stddev);
    return mean;
}

static void note_times(Row *row, Test t, Times times) {
    static const PhaseFields prompt = {"t_pp", "speed_pp", "stddev_speed_pp", "samples_t_pp"};
    static const PhaseFields gen = {"t_tg", "speed_tg", "stddev_speed_tg", "samples_t_tg"};
    double total = note_phase(row, prompt, times.prompt, (double)t.n_prompts * t.pp);
    total += note_phase(row, gen, times.gen, (double)t.pl * t.tg);
    row_set_real(row, "t", total);
    row_set_real(row, "speed", (double)cached_tokens(t) / total);

    const size_t n_steps = (size_t)settings.repetitions * count_steps(t);
    if (!n_steps) return;
    row_set_real(row, "step_p50_ms", 1e3 * quantile(times.steps, n_steps, 0.5));
    row_set_real(row, "step_p99_ms", 1e3 * quantile(times.steps, n_steps, 0.99));
}

static QuernStatus measure(Engine *engine, Row *row, QuernError *err) {
    const Test t = test_of(row);
    TRY(engine_start(engine, row, cached_tokens(t), t.pl, err));
    const size_t n = (size_t)settings.repetitions;
    double *samples = calloc(n * (2 + count_steps(t)), sizeof(*samples));
    if (!samples) return FAIL_MEMORY(err);

    const Times times = {samples, samples + n, samples + 2 * n};
    const QuernStatus status = time_test(engine, t, times, err);
    if (!status) {
        note_times(row, t, times);
        engine_note_memory(engine, row, cached_tokens(t));
    }
    free(samples);
    return status;
}

static void name_test(char *text, const Row *row, const char *field) {
    (void)field;
    const Test t = test_of(row);
    snprintf(text, CELL_SIZE, "PP %d, TG %d, B %d", t.pp, t.tg, t.pl);
}

enum { PANEL_GEN, PANEL_STEP, PANEL_PROMPT };

static void place(Panel *panels, Row *row) {
    if (row_int(row, "pp")) json_array_append(panels[PANEL_PROMPT].rows, row);
    if (!row_int(row, "tg")) return;
    json_array_append(panels[PANEL_GEN].rows, row);
    static const char *const series[][2] = {{"median", "step_p50_ms"},
                                            {"99th percentile", "step_p99_ms"}};
    for (size_t i = 0; i < COUNT(series); i++) {
        Row *point = json_copy(row);
        row_set_text(point, "origin", series[i][0]);
        row_set_real(point, "step_ms", row_real(row, series[i][1]));
        json_array_append_new(panels[PANEL_STEP].rows, point);
    }
}

static int run(int n_operands, char **operands) {
    (void)n_operands, (void)operands;
    static const Benchmark benchmark = {
        .sheet = {.layout = &batched_layout},
        .name = name_test,
        .measure = measure,
        .dimensions = plot_dimensions,
        .panels = {[PANEL_GEN] = {"Generation", "tokens per second, over all sequences", "speed_tg",
                                  "stddev_speed_tg", NULL},
                   [PANEL_STEP] = {"Latency", "milliseconds per step", "step_ms", "", NULL},
                   [PANEL_PROMPT] = {"Prompt processing", "tokens per second", "speed_pp",
                                     "stddev_speed_pp", NULL}},
        .place = place,
    };
    QuernError err = {0};
    json_auto_t *rows = json_array();
    return plan(rows, &err) ? report_usage_error(&err) : harness_run(&benchmark, rows);
}

static const Option options[] = {
    {.heading = "Tests"},
    {.names = "-npp --n-pp",
     LIST_OF(prompts),
     .initial = "128",
     .help = "prompt tokens of each sequence"},
    {.names = "-ntg --n-tg",
     LIST_OF(gens),
     .initial = "32",
     .help = "tokens that each sequence generates"},
    {.names = "-npl --n-pl",
     LIST_OF(sequences),
     .initial = "1,2,4,8",
     .help = "parallel sequences"},
    {.names = "-pps --pp-shared",
     OPT_SET(&shared_prompt),
     .help = "process one prompt, which all sequences share"},
    {.names = "-tgs --tg-separate",
     OPT_SET(&separate),
     .help = "generate for one sequence after another, a token at a time"},
    {.names = "-r --repetitions",
     .value = "N",
     OPT_INT(&settings.repetitions, 1, MAX_SWEEP),
     .initial = "3",
     .help = "timed runs of each test"},
    {.group = sweep_options},
    {.heading = "Changing the models", .group = override_options},
    {.group = output_options},
    {0},
};

static const Tool tool = {
    .name = "batched-bench",
    .summary = "measure the throughput of parallel sequences",
    .usage = "-m MODEL [options]\n--shape NAME [--type PRESET] [options]",
    .description =
        "Processes a prompt of random tokens for each sequence, then generates for all of "
        "them together, as llama-batched-bench does. " LISTS_HELP,
    .sections =
        (const Section[]){
            {"Columns",
             "PP and TG are the prompt and generated tokens of each of B sequences, and N_KV is "
             "the "
             "tokens in the cache at the end. T_PP, T_TG and T are the mean times of the prompts, "
             "of "
             "generation and of both; S_PP, S_TG and S are their speeds over all sequences. P50 "
             "and "
             "P99 are the median and 99th percentile of the time of one step of generation."},
            {"Failures", FAILURES_HELP},
            {0}},
    .examples =
        (const Example[]){
            {"Draw throughput and latency from 1 to 32 sequences.",
             "quern-batched-bench -m model.gguf -npl '1-32*2' --plot batched.svg"},
            {"Time 8 and 16 continuations of one long prompt.",
             "quern-batched-bench -m model.gguf -npp 2048 -ntg 64 -npl 8,16 -pps -o jsonl"},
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
