#include <math.h>
#include <string.h>
#include <strings.h>

#include "base/clock.h"
#include "cli/json_out.h"
#include "common/flags.h"
#include "ops/self_test.h"
#include "ops/training.h"

static bool perf, self_test;
static const char *only_op, *only_type;
static int32_t only_rows;

/* The ops that have cases, the steps of training, and then NULL. */
static const char *op_choices[N_OP_KINDS + N_TRAIN_STEPS + 1];

static QuernModelParams device;
static DeviceLimits limits;
static int n_run, n_failed, n_skipped, exit_status;

static bool stop(const QuernError *err) {
    exit_status = report_error(err);
    return false;
}

/* A case of an op, or else of a step of training. */
typedef struct Entry {
    const Case *op;
    const TrainCase *step;
    const char *name;
    const WeightType *type;
    int rows;
} Entry;

/* Prints a case with the fields of its result, or with the same as text. */
static bool print_result(const Entry *c, json_t *fields, const char *text) {
    char shape[160];
    if (c->op)
        qn_case_describe(c->op, shape, sizeof(shape));
    else
        train_case_describe(c->step, shape, sizeof(shape));
    if (!cli.json) {
        json_decref(fields);
        printf("%-10s %-7s %-52s %s\n", c->name, c->type->name, shape, text);
        return flush_output();
    }
    QuernError err;
    json_t *line = json_pack("{ss ss ss}", "op", c->name, "type", c->type->name, "case", shape);
    if (json_object_update_new(line, fields)) {
        json_decref(line);
        line = NULL;
    }
    return print_json(line, &err) ? stop(&err) : flush_output();
}

/* For an op or a type that the device leaves to the CPU. */
static bool skip(void) {
    n_skipped++;
    return true;
}

static bool check(const Entry *c) {
    CaseResult r;
    QuernError err;
    if (c->op ? qn_case_check(&r, c->op, &device, &err)
              : train_case_check(&r, c->step, &device, &err))
        return stop(&err);
    if (r.skipped) return skip();
    n_failed += !r.ok;
    if (r.ok && !cli.json && cli.verbosity <= 0) return true;
    char text[128] = "ok";
    if (!r.ok)
        snprintf(text, sizeof(text), "FAILED: of %zu values, %zu differ and %zu are not finite",
                 r.n_values, r.different, r.not_finite);
    if (strcmp(device.device, "cpu") != 0)
        snprintf(text + strlen(text), sizeof(text) - strlen(text), " (error %.1e)", r.error);
    return print_result(c,
                        json_pack("{sb sI sI sI sf}", "ok", r.ok, "values", (json_int_t)r.n_values,
                                  "different", (json_int_t)r.different, "crc32", (json_int_t)r.crc,
                                  "error", r.error),
                        text);
}

static QuernStatus run_op(const CaseRun *run, QuernError *err) {
    qn_pass_run(run->ctx, run->op);
    return qn_pass_read(run->ctx, qn_context_graph(run->ctx)->ops[run->op].out, run->output, 1,
                        err);
}

/* The best of as many runs as fit in a third of a second, and of at least three. */
static QuernStatus best_seconds(const CaseRun *op, TrainRun *step, double *best, QuernError *err) {
    const double begin = qn_seconds();
    *best = INFINITY;
    for (int i = 0; i < 3 || qn_seconds() - begin < 1.0 / 3; i++) {
        const double start = qn_seconds();
        TRY(step ? train_run_step(step, err) : run_op(op, err));
        *best = fmin(*best, qn_seconds() - start);
    }
    return QUERN_OK;
}

static bool measure(const Entry *c) {
    CaseRun op = {0};
    TrainRun *step = NULL;
    QuernError err;
    double seconds = 0;
    QuernStatus status = c->op ? qn_case_run(&op, c->op, &device, &err)
                               : train_run_new(&step, c->step, &device, &err);
    if (!status && (op.ctx || step)) status = best_seconds(&op, step, &seconds, &err);
    qn_case_run_free(&op);
    train_run_free(step);
    if (status) return stop(&err);
    if (!seconds) return skip();

    const CaseCost cost = c->op ? qn_case_cost(c->op) : train_case_cost(c->step);
    const double bytes = cost.bytes / seconds, macs = cost.macs / seconds;
    const bool int8 = (!c->op || c->op->n_parts) && c->type->unpack;
    const double of_memory = bytes / limits.bytes_per_second;
    const double of_arithmetic =
        macs / (int8 ? limits.int8_macs_per_second : limits.f32_macs_per_second);
    char text[96];
    snprintf(text, sizeof(text), "%8.2f ms %6.1f GB/s %3.0f%% %7.1f GMAC/s %3.0f%%", seconds * 1e3,
             bytes / 1e9, 100 * of_memory, macs / 1e9, 100 * of_arithmetic);
    return print_result(c,
                        json_pack("{sf sf sf sf sf}", "seconds", seconds, "bytes_per_second", bytes,
                                  "memory_share", of_memory, "macs_per_second", macs,
                                  "arithmetic_share", of_arithmetic),
                        text);
}

static bool is_chosen(const Entry *c) {
    return (!only_op || !strcmp(only_op, c->name)) &&
           (!only_type || !strcasecmp(only_type, c->type->name)) &&
           (!only_rows || only_rows == c->rows);
}

static bool visit(const Entry *c) {
    if (!is_chosen(c)) return true;
    n_run++;
    if (c->step && strcmp(device.device, "cpu") != 0) return skip();
    return (perf ? measure : check)(c);
}

static bool is_not_chosen(const Entry *c) {
    return !is_chosen(c);
}

typedef bool EntryVisit(const Entry *c);

static bool visit_op(const Case *c, void *arg) {
    const Entry entry = {.op = c, .name = qn_op_names[c->kind], .type = c->type, .rows = c->rows};
    return (*(EntryVisit **)arg)(&entry);
}

static bool visit_step(const TrainCase *c, void *arg) {
    const Entry entry = {
        .step = c, .name = train_step_names[c->step], .type = c->type, .rows = c->rows};
    return (*(EntryVisit **)arg)(&entry);
}

static bool each_entry(CaseSet set, EntryVisit *function) {
    return qn_each_case(set, visit_op, &function) && each_train_case(set, visit_step, &function);
}

static int run(int n_operands, char **operands) {
    (void)n_operands, (void)operands;
    if (self_test && (perf || only_op || only_type || only_rows))
        return report_usage(
            "--self-test: has its own cases, so takes no --perf, --op, --type or --rows");
    if (self_test) return run_self_tests(flag_device());
    const CaseSet set = perf ? CASES_TIMED : CASES_CHECKED;
    if (each_entry(set, is_not_chosen))
        return report_usage("--op, --type and --rows: no case matches");

    QuernError err;
    static DeviceInfo chosen;
    device = engine_flags().model;
    device.device = flag_device();
    if (settle_device(&device, &chosen, &err)) return report_error(&err);
    device.gpu_layers = INT32_MAX;
    if (perf && qn_device_limits(&device, &limits, &err)) return report_error(&err);
    if (perf && !cli.json)
        printf("limits: %.1f GB/s, %.0f int8 GMAC/s, %.0f f32 GMAC/s\n",
               limits.bytes_per_second / 1e9, limits.int8_macs_per_second / 1e9,
               limits.f32_macs_per_second / 1e9);

    /* While this is open, cases share what the device has compiled. */
    Device *held;
    if (qn_device_open(&held, &device, 0, &err)) return report_error(&err);
    each_entry(set, visit);
    held->backend->close(held);
    if (exit_status) return exit_status;
    n_run -= n_skipped;
    if (!perf && !cli.json) printf("%d of %d cases agree\n", n_run - n_failed, n_run);
    if (n_skipped && !cli.json)
        printf("%d more have ops or types that the CPU would run\n", n_skipped);
    return n_failed ? EXIT_CHECK : EXIT_OK;
}

static const Option options[] = {
    {.names = "--perf", OPT_SET(&perf), .help = "time the ops instead of checking them"},
    {.names = "--self-test",
     OPT_SET(&self_test),
     .help = "run the brief test that -dev auto relies on, and remember the result"},
    {.names = "-o --op",
     .value = "NAME",
     OPT_STRING(&only_op),
     .choices = op_choices,
     .help = "only this op"},
    {.names = "--type",
     .value = "TYPE",
     OPT_STRING(&only_type),
     .help = "only this weight or cache type, such as q4_K"},
    {.names = "--rows",
     .value = "N",
     OPT_INT(&only_rows, 1, INT32_MAX),
     .help = "only cases with this many rows"},
    {.heading = "Engine", .group = cpu_options},
    {.group = device_options},
    {0},
};

static const Tool tool = {
    .name = "ops",
    .summary = "check and time each op on a device",
    .usage = "[options]",
    .description =
        "Runs every op, with every weight and cache type, at awkward sizes, and compares the "
        "result with that of the scalar code on one thread. On the CPU the two must be the same "
        "bits; on a GPU, which -dev has to name, the squared error must be within the tolerance "
        "for its kind of op. It prints the cases that fail, or all of them with -v, and exits 3 if "
        "any does. "
        "The checksums that --json adds are the same on every CPU. The exception is the cases "
        "marked bf16-inputs on AVX-512, which may use AVX512-BF16 and so get a tolerance.\n\n"
        "The steps of quern-finetune come last, and a GPU passes over them: product and transposed "
        "multiply by a weight, gemm by an adapter, causal and causal_bwd are attention and its "
        "gradients, and slopes the activations with theirs.\n\n"
        "The other tools take a GPU by default only if it is a discrete card and has passed a "
        "self-test, which is a part of these cases. They run that on first use, and remember the "
        "result for the card, its driver and this build. --self-test runs it again, on the GPU "
        "that -dev names or else on every discrete card, and exits 3 if one computes wrongly.\n\n"
        "With --perf it measures the device's limits, then times each op at the sizes of a real "
        "model. The percentages are shares of the memory and the arithmetic limit; an op can reach "
        "only one of them. --json prints an object on a line for each case.",
    .examples =
        (const Example[]){
            {"Check the AVX2 kernels.", "quern-ops --isa avx2"},
            {"Give a card that was passed over another chance.", "quern-ops --self-test"},
            {"Time the products of one type.", "quern-ops --perf --op linear --type q4_K"},
            {0},
        },
    .options = options,
    .run = run,
};

static bool offer_op(const Entry *c) {
    const char **choice = op_choices;
    while (*choice && *choice != c->name) choice++;
    *choice = c->name;
    return true;
}

int main(int argc, char **argv) {
    each_entry(CASES_CHECKED, offer_op);
    return tool_main(&tool, argc, argv);
}
