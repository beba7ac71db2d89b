/* The options of calibration, and the steps that it adds to a run of quern-quantize. */
#include "quantize/calibrate.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/output.h"
#include "model/embedding.h"
#include "quantize/sample.h"

/* Stands for a type that is still to be chosen. No quantizable tensor has it. */
#define UNCHOSEN qn_type(TYPE_I8)

#define MARK_KEY "quantize.calibration.chunks_count"

/* One value of --bpw or --size. */
typedef struct Limit {
    char name[32];
    double bits;
    size_t bytes;
} Limit;

static struct {
    const char *state;
    int32_t bf16_inputs;
    Limit limits[MAX_RUNGS];
    int n_limits;
    bool rescale_norms;
} given;

static struct {
    CalibrationParams params;
    char state[PATH_MAX];
    Calibration *calibration;
    bool is_used; /* by a rung */
    int n_unreached;
} work;

static QuernStatus take_limits(const char *text, bool in_bits, QuernError *err) {
    for (given.n_limits = 0; given.n_limits < MAX_RUNGS; text++) {
        Limit *limit = &given.limits[given.n_limits++];
        const size_t size = strcspn(text, ",");
        if (size + sizeof("bpw") > sizeof(limit->name))
            return FAIL(err, QUERN_ERR_ARGUMENT, "'%.200s' is too long for a number", text);
        *limit = (Limit){0};
        memcpy(limit->name, text, size);
        TRY(in_bits ? parse_real(limit->name, 1, 32, &limit->bits, err)
                    : parse_size(&limit->bytes, limit->name, err));
        if (in_bits) memcpy(limit->name + size, "bpw", sizeof("bpw"));
        text += size;
        if (!*text) return QUERN_OK;
    }
    return FAIL(err, QUERN_ERR_ARGUMENT, "lists more than %d values", MAX_RUNGS);
}

static QuernStatus take_bits(void *target, const char *text, QuernError *err) {
    (void)target;
    return take_limits(text, true, err);
}

static QuernStatus take_sizes(void *target, const char *text, QuernError *err) {
    (void)target;
    return take_limits(text, false, err);
}

const Option calibration_options[] = {
    {.group = sample_options},
    {.names = "--bpw",
     .value = "X",
     OPT_CALL(take_bits, NULL),
     .help = "in the place of TYPE, the best types within this many bits per weight"},
    {.names = "--size",
     .value = "BYTES",
     OPT_CALL(take_sizes, NULL),
     .help = "or within this file size, such as 350M or 4GiB; either may be a list"},
    {.names = "--rescale-norms",
     OPT_SET(&given.rescale_norms),
     .help = "move outliers' scale from the last norm to the output matrix; this keeps the "
             "probabilities, but not the logits or the fit of adapters"},
    {.names = "--keep-norms",
     OPT_CLEAR(&given.rescale_norms),
     .help = "do not, which is the default"},
    BF16_INPUTS_OPTION(&given.bf16_inputs, "on"),
    {.names = "--state",
     .value = "FILE",
     OPT_STRING(&given.state),
     .complete = COMPLETE_FILE,
     .help = "keep finished work here for good, rather than in OUT.calibration until the end"},
    {0},
};

bool has_budget(void) {
    return given.n_limits;
}

int name_budgets(Rung *rungs) {
    for (int i = 0; i < given.n_limits; i++)
        snprintf(rungs[i].name, sizeof(rungs[i].name), "%s", given.limits[i].name);
    return given.n_limits;
}

QuernStatus check_calibration_flags(QuernError *err) {
    static const char *const dependent[] = {
        "--bpw",           "--size",  "--chunks",      "--ctx-size", "--keep-norms",
        "--rescale-norms", "--state", "--bf16-inputs", "--seed",     "--save-sample"};
    static const char *const conflicts[][2] = {
        {"--calibrate", "--imatrix"}, {"--bpw", "--size"}, {"--bpw", "--recipe"},
        {"--size", "--recipe"},       {"--bpw", "--pure"}, {"--size", "--pure"},
        {"--size", "--keep-split"},
    };
    for (size_t i = 0; i < COUNT(dependent); i++)
        if (!option_given("--calibrate") && option_given(dependent[i]))
            return FAIL(err, QUERN_ERR_ARGUMENT, "%s: needs --calibrate", dependent[i]);
    for (size_t i = 0; i < COUNT(conflicts); i++)
        if (option_given(conflicts[i][0]) && option_given(conflicts[i][1]))
            return FAIL(err, QUERN_ERR_ARGUMENT, "%s and %s: give only one of them",
                        conflicts[i][0], conflicts[i][1]);
    return check_sample_flags(err);
}

/* An output in its place would end the run by replacing the work that was to be kept. */
static QuernStatus check_state(const QuantizeJob *job, QuernError *err) {
    if (!strcmp(given.state, "-"))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--state: is read back, so it must be a named file");
    EACH_RUNG(rung, job) {
        if (job->checks_output && same_place(given.state, rung->output))
            return FAIL(err, QUERN_ERR_ARGUMENT, "--state: %s is OUT too", given.state);
        if (flags.recipe_out && same_place(given.state, rung->recipe_path))
            return FAIL(err, QUERN_ERR_ARGUMENT, "--state: %s is --save-recipe's file too",
                        given.state);
    }
    return QUERN_OK;
}

/* A ladder may have an F16 rung, which is written plainly. */
static bool has_work(const QuantizeJob *job, const Rung *rung) {
    for (size_t i = 0; i < job->model->n_tensors; i++)
        if (rung->types[i] != job->model->tensors[i].type && rung->types[i]->unpack) return true;
    return has_budget();
}

/* A prediction block reads the output matrix through a norm of its own, and an embedder's vectors
 * come from the norm that would change. */
static QuernStatus check_rescaling(const QuantizeJob *job, QuernError *err) {
    for (size_t i = 0; i < job->model->n_keys; i++)
        if (text_ends(text_of(job->model->keys[i].name), TEXT(".pooling_type")) &&
            qn_source_predicts(job->source))
            return FAIL(err, QUERN_ERR_ARGUMENT, "--rescale-norms: would spoil the vectors of %s",
                        job->input);
    if (qn_first_prediction_layer(job->model) == INT32_MAX) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "--rescale-norms: would spoil the prediction block of %s",
                job->input);
}

QuernStatus open_calibration(QuantizeJob *job, QuernError *err) {
    if (!option_given("--calibrate")) return QUERN_OK;
    if (given.state) TRY(check_state(job, err));
    if (given.rescale_norms) TRY(check_rescaling(job, err));
    /* OpenBLAS would otherwise start threads that are never used. */
    setenv("OPENBLAS_NUM_THREADS", "1", 1);
    setenv("OMP_NUM_THREADS", "1", 1);
    TRY(open_sample(job, &work.params, err));
    flags.recipe.has_imatrix = true;
    /* quern-convert-check expects more than rounding of a file with this key. */
    qn_gguf_remove(&flags.keys, MARK_KEY);
    return qn_gguf_set_u32(&flags.keys, MARK_KEY, work.params.n_chunks, err);
}

QuernStatus plan_calibration(QuantizeJob *job, Rung *rung, QuernError *err) {
    /* A dry run does not calibrate, and plain rounding's errors are not this file's. */
    if (option_given("--calibrate") && flags.dry_run) rung->params.errors = NULL;
    if (!has_budget()) return choose_types(job, rung, NULL, err);

    const size_t n = job->model->n_tensors;
    for (size_t i = 0; i < n; i++) rung->listed[i] = UNCHOSEN;
    TRY(choose_types(job, rung, rung->listed, err));
    for (size_t i = 0; i < n; i++) {
        if (rung->wanted[i] == UNCHOSEN && job->model->tensors[i].type != UNCHOSEN)
            rung->types[i] = rung->wanted[i] = qn_smallest_type(&job->model->tensors[i]);
        else
            rung->fixed[i] = rung->types[i];
    }
    rung->params.preset = qn_preset_named("F16"); /* any takes the same room in the header */
    return QUERN_OK;
}

static size_t count_weights(const GgufTensor *t) {
    return tensor_rows(t) * t->dims[0];
}

/* --bpw counts the tensors, as the report does; --size the whole file. The types are the smallest
 * so far. */
static QuernStatus find_budget(const QuantizeJob *job, const Rung *rung, Budget *budget,
                               QuernError *err) {
    const Gguf *model = job->model;
    const Limit *limit = &given.limits[rung - job->rungs];
    size_t n_weights = 0, least = 0;
    *budget = (Budget){.alignment = 1};
    if (limit->bytes) {
        const bool realigned = qn_gguf_key(&flags.keys, "general.alignment");
        TRY(qn_gguf_alignment(realigned ? &flags.keys : model, &budget->alignment, err));
        TRY(qn_export_size(job->source, &rung->params, &least, err));
    }
    size_t tensors = 0;
    for (size_t i = 0; i < model->n_tensors; i++) {
        n_weights += count_weights(&model->tensors[i]);
        tensors += padded_bytes(&model->tensors[i], rung->types[i], budget->alignment);
    }
    if (!limit->bytes) least = tensors;
    const size_t allowed =
        limit->bytes ? limit->bytes : (size_t)(limit->bits * (double)n_weights / 8);
    budget->bytes = allowed - (least - tensors);
    if (allowed >= least) return QUERN_OK;
    if (limit->bytes)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--size: this model takes at least %zu bytes", least);
    return FAIL(err, QUERN_ERR_ARGUMENT, "--bpw: this model takes at least %.2f bits per weight",
                ceil(800.0 * (double)least / (double)n_weights) / 100);
}

/* general.file_type has no number for a free mixture, so it names the commonest type. */
static const Preset *nearest_preset(const QuantizeJob *job, const Rung *rung) {
    size_t counts[N_TYPE_IDS] = {0};
    for (size_t i = 0; i < job->model->n_tensors; i++)
        counts[rung->types[i]->id] += count_weights(&job->model->tensors[i]);
    const Preset *best = qn_presets;
    for (const Preset *p = qn_presets; p->name; p++)
        if (counts[p->base] > counts[best->base]) best = p;
    return best;
}

static void report_forecast(const char *name, const Forecast *f) {
    report_detail("%s: predicted divergence %.3g; without feedback %.3g, and measured %.3g", name,
                  f->calibrated, f->plain, f->measured);
}

static void report_choice(const Choice *choice) {
    if (choice->preset_name) {
        report_forecast("the best mixture", &choice->mixture);
        report_forecast(choice->preset_name, &choice->preset);
        report_detail("keeping %s", choice->keeps_preset ? choice->preset_name : "the mixture");
    } else if (choice->mixture.calibrated > 0) {
        report_detail("the best mixture: predicted divergence %.3g; no other preset fits",
                      choice->mixture.calibrated);
    }
    if (choice->recent)
        report_note("this budget takes %s, which older releases of llama.cpp cannot run",
                    choice->recent->name);
}

static QuernStatus spend_budget(const QuantizeJob *job, Rung *rung, Budget budget,
                                QuernError *err) {
    memcpy(rung->types, rung->fixed, job->model->n_tensors * sizeof(*rung->types));
    Choice choice;
    TRY(qn_calibration_choose(work.calibration, rung->types, budget, &choice, err));
    report_choice(&choice);
    for (size_t i = 0; i < job->model->n_tensors; i++)
        if (!rung->fixed[i]) rung->wanted[i] = rung->types[i];
    rung->params.preset = nearest_preset(job, rung);
    return QUERN_OK;
}

static void show_progress(void *arg, const char *stage, double done, double total) {
    (void)arg;
    progress_show(stage, done, total);
}

static void show_checking(void *arg, uint64_t done, uint64_t total) {
    show_progress(arg, "checking", (double)done, (double)total);
}

static void report_outcome(void *arg, const GgufTensor *tensor, const Outcome *o) {
    (void)arg;
    work.n_unreached = MAX(work.n_unreached, o->n_unreached);
    if (!o->n_matrices) return;
    report_detail("%s: %.2f of the error without feedback; %d of %d matri%s rounded without it",
                  tensor->name, o->plain_error > 0 ? o->error / o->plain_error : 1, o->n_plain,
                  o->n_matrices, o->n_matrices == 1 ? "x" : "ces");
}

/* Beside the first output, if that is a file. A ladder's rungs share it. */
static QuernStatus name_state(const QuantizeJob *job, const char **state, QuernError *err) {
    const char *output = job->rungs[0].output;
    struct stat info;
    *state = given.state;
    if (given.state || !job->checks_output || qn_is_stdout(output) ||
        (!stat(output, &info) && !S_ISREG(info.st_mode)))
        return QUERN_OK;
    *state = work.state;
    TRY(qn_path(work.state, err, "%s.calibration", output));
    EACH_RUNG(rung, job) {
        if (flags.recipe_out && same_place(work.state, rung->recipe_path))
            return FAIL(err, QUERN_ERR_ARGUMENT, "--save-recipe: %s holds the work until the end",
                        rung->recipe_path);
    }
    return QUERN_OK;
}

/* The state stays until the last output is whole, so all have to fit together. */
static QuernStatus check_room(const QuantizeJob *job, const Rung *rungs, int n_rungs,
                              const char *state, QuernError *err) {
    OutputFile *rooms[MAX_RUNGS] = {0};
    const bool knows_disk = state || job->checks_output;
    QuernStatus status = check_export(job, rungs, n_rungs, err);
    for (int i = 0; i < n_rungs && !status; i++)
        if (has_work(job, &rungs[i]))
            status = qn_calibration_check(work.calibration, state, rungs[i].types,
                                          knows_disk ? &rooms[i] : NULL, err);
    if (!status && check_export(job, rungs, n_rungs, err)) {
        qn_error_hint(err,
                      "it fits alone, but not beside the calibration's state; --state FILE can "
                      "put that on another disk");
        status = err->status;
    }
    for (int i = 0; i < n_rungs; i++) qn_output_close(rooms[i]);
    return status;
}

typedef struct Retyping {
    const Gguf *model;
    const WeightType *const *types;
} Retyping;

/* Has the export check a tensor's weights against its new type, without encoding them. */
static bool skip_encoding(void *arg, size_t tensor, size_t offset, size_t size, void *out) {
    const Retyping *r = arg;
    (void)offset, (void)size, (void)out;
    return r->types[tensor] != r->model->tensors[tensor].type;
}

static QuernStatus check_weights(const QuantizeJob *job, QuernError *err) {
    Retyping retypings[MAX_RUNGS];
    ExportParams params[MAX_RUNGS];
    ExportTarget targets[MAX_RUNGS];
    const int n = has_budget() ? 1 : job->n_rungs;
    for (int i = 0; i < n; i++) {
        retypings[i] = (Retyping){job->model, job->rungs[i].types};
        params[i] = job->rungs[i].params;
        params[i].errors = NULL;
        params[i].progress = show_checking;
        if (has_budget()) {
            params[i].types = NULL;
        } else {
            params[i].supply = skip_encoding;
            params[i].supply_arg = &retypings[i];
        }
        targets[i] = (ExportTarget){.params = &params[i]};
    }
    return qn_export_all(job->source, targets, n, err);
}

/* Whatever would stop the work should show now, and not in an hour. */
static QuernStatus check_ahead(const QuantizeJob *job, const Budget *budgets, const char *state,
                               QuernError *err) {
    for (int i = 0; i < given.n_limits; i++) {
        const Rung *rung = &job->rungs[i];
        memcpy(rung->types, rung->fixed, job->model->n_tensors * sizeof(*rung->types));
        TRY(qn_calibration_guess(work.calibration, rung->types, budgets[i], err));
    }
    TRY(check_room(job, job->rungs, job->n_rungs, state, err));
    const bool reads_no_weights =
        flags.dry_run && flags.skip_errors && !has_budget() && !flags.sample_out;
    return reads_no_weights ? QUERN_OK : check_weights(job, err);
}

static void report_run(const Rung *rung) {
    if (work.n_unreached)
        report_warning("%s: never reached up to %d experts of a layer, which were rounded plainly",
                       sample_name(), work.n_unreached);
    if (given.rescale_norms && !qn_calibration_rescales(work.calibration, rung->types))
        report_warning("--rescale-norms: no effect without a quantized output matrix after a norm");
}

/* A run leaves its weights in the calibration's model, so each rung starts with a new one. */
static QuernStatus reopen(const QuantizeJob *job, QuernError *err) {
    CalibrationParams params = work.params;
    params.rescale_norms = given.rescale_norms;
    params.bf16_inputs = given.bf16_inputs;
    params.threads = job->affinity.threads;
    params.progress = show_progress;
    params.report = report_outcome;
    qn_calibration_close(work.calibration, false);
    work.calibration = NULL;
    work.n_unreached = 0;
    work.is_used = false;
    return qn_calibration_open(&work.calibration, job->source, &params, err);
}

static QuernStatus calibrate_rung(const QuantizeJob *job, Rung *rung, Budget budget,
                                  const char *state, QuernError *err) {
    if (work.is_used) TRY(reopen(job, err));
    work.is_used = true;
    TRY(qn_calibration_resume(work.calibration, flags.dry_run ? given.state : state, err));
    TRY(save_sample(work.calibration, err));
    if (flags.dry_run && !has_budget()) return QUERN_OK;
    report_note("calibrating%s%s on %d chunks of %d tokens, %d of them the model's own",
                job->n_rungs > 1 ? " " : "", job->n_rungs > 1 ? rung->name : "",
                work.params.n_chunks, work.params.length,
                work.params.n_chunks - work.params.n_text_chunks);
    if (has_budget()) TRY(spend_budget(job, rung, budget, err));
    if (flags.dry_run) return QUERN_OK;

    /* Only now are the types known, and how much of the state is of use. */
    TRY(check_room(job, rung, 1, state, err));
    TRY(qn_calibration_run(work.calibration, rung->types, err));
    report_run(rung);
    rung->params.supply = qn_calibration_supply;
    rung->params.supply_arg = work.calibration;
    return QUERN_OK;
}

QuernStatus calibrate(QuantizeJob *job, QuernError *err) {
    Budget budgets[MAX_RUNGS] = {0};
    const char *state;
    bool any_work = false;
    EACH_RUNG(rung, job) any_work |= has_work(job, rung);
    if (!any_work)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--calibrate: no tensor gets a new quantized type");
    for (int i = 0; i < given.n_limits; i++)
        TRY(find_budget(job, &job->rungs[i], &budgets[i], err));
    TRY(name_state(job, &state, err));
    TRY(open_sample_file(job, state, err));
    TRY(reopen(job, err));
    TRY(check_ahead(job, budgets, state, err));

    EACH_RUNG(rung, job) {
        if (!has_work(job, rung))
            rung->params.n_keys--; /* MARK_KEY, which is the last */
        else if (!flags.dry_run || has_budget() || (flags.sample_out && !work.is_used))
            TRY(calibrate_rung(job, rung, budgets[rung - job->rungs], state, err));
        TRY(write_rungs(job, rung, 1, err));
    }
    return QUERN_OK;
}

void close_calibration(bool finished) {
    qn_calibration_close(work.calibration, finished && !given.state);
    close_sample();
}
