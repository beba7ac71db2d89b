/* The options of calibration, and the steps that it adds to a run of quern-quantize. */
#include "quantize/calibrate.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/output.h"
#include "common/corpus.h"
#include "study/calibrate/calibrate.h"

/* Stands for a type that is still to be chosen. No quantizable tensor has it. */
#define UNCHOSEN qn_type(TYPE_I8)

static struct {
    const char *text, *state;
    int32_t n_chunks, length, bf16_inputs;
    double bits;
    size_t bytes;
    bool rescale_norms;
} given;

static struct {
    Chunks chunks;
    char state[PATH_MAX];
    const WeightType **fixed; /* by tensor; NULL where the budget decides */
    Calibration *calibration;
    int n_unreached;
} work;

static QuernStatus take_bits(void *target, const char *text, QuernError *err) {
    return parse_real(text, 1, 32, target, err);
}

const Option calibration_options[] = {
    {.names = "--calibrate",
     .value = "TEXT",
     OPT_STRING(&given.text),
     .complete = COMPLETE_FILE,
     .help = "run the model on this text file, and round its weights to keep its outputs"},
    {.names = "--bpw",
     .value = "X",
     OPT_CALL(take_bits, &given.bits),
     .help = "in the place of TYPE, the best types within this many bits per weight"},
    {.names = "--size",
     .value = "BYTES",
     OPT_CALL(parse_size, &given.bytes),
     .help = "or within this file size, such as 350M or 4GiB"},
    {.names = "--chunks",
     .value = "N",
     OPT_INT(&given.n_chunks, 2, 1 << 20),
     .help = "the most chunks to take, evenly spread over the text (default: 32,768 tokens' worth, "
             "or down to half of that for a very wide model)"},
    {.names = "-c --ctx-size",
     .value = "N",
     OPT_INT(&given.length, 16, MAX_PASS_ROWS),
     .initial = "512",
     .help = "tokens in a chunk"},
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
    return given.bits > 0 || given.bytes;
}

QuernStatus check_calibration_flags(QuernError *err) {
    static const char *const dependent[] = {"--bpw",      "--size",       "--chunks",
                                            "--ctx-size", "--keep-norms", "--rescale-norms",
                                            "--state",    "--bf16-inputs"};
    static const char *const conflicts[][2] = {
        {"--calibrate", "--imatrix"}, {"--bpw", "--size"}, {"--bpw", "--recipe"},
        {"--size", "--recipe"},       {"--bpw", "--pure"}, {"--size", "--pure"},
        {"--size", "--keep-split"},
    };
    for (size_t i = 0; i < COUNT(dependent); i++)
        if (!given.text && option_given(dependent[i]))
            return FAIL(err, QUERN_ERR_ARGUMENT, "%s: needs --calibrate TEXT", dependent[i]);
    for (size_t i = 0; i < COUNT(conflicts); i++)
        if (option_given(conflicts[i][0]) && option_given(conflicts[i][1]))
            return FAIL(err, QUERN_ERR_ARGUMENT, "%s and %s: give only one of them",
                        conflicts[i][0], conflicts[i][1]);
    return QUERN_OK;
}

static QuernStatus read_text(QuantizeJob *job, QuernError *err) {
    ChunkLimits limits;
    /* OpenBLAS would otherwise start threads that are never used. */
    setenv("OPENBLAS_NUM_THREADS", "1", 1);
    setenv("OMP_NUM_THREADS", "1", 1);
    TRY(qn_chunk_limits(job->source, &limits, err));
    if (given.length > limits.longest && option_given("--ctx-size"))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--ctx-size: the model takes at most %d tokens",
                    limits.longest);
    const ChunkParams params = {.length = MIN(given.length, limits.longest), .minimum = 2};
    if (!given.n_chunks) given.n_chunks = MAX(limits.usual_tokens / params.length, 2);
    FileId *id = &job->inputs[job->params.n_inputs++];
    const QuernStatus status = read_chunks(&work.chunks, id, given.text, job->input, &params, err);
    /* A text that is too short is no mistake in the command. */
    if (status != QUERN_ERR_ARGUMENT) return status;
    err->status = QUERN_ERR_FORMAT;
    return QUERN_ERR_FORMAT;
}

/* An output in its place would end the run by replacing the work that was to be kept. */
static QuernStatus check_state(const QuantizeJob *job, QuernError *err) {
    if (!strcmp(given.state, "-"))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--state: is read back, so it must be a named file");
    if (job->checks_output && same_place(given.state, job->output))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--state: %s is OUT too", given.state);
    if (flags.recipe_out && same_place(given.state, flags.recipe_out))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--state: %s is --save-recipe's file too",
                    given.state);
    return QUERN_OK;
}

static QuernStatus check_work(const QuantizeJob *job, QuernError *err) {
    for (size_t i = 0; i < job->model->n_tensors; i++)
        if (job->types[i] != job->model->tensors[i].type && job->types[i]->unpack) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "--calibrate: no tensor gets a new quantized type");
}

/* A prediction block reads the output matrix through a norm of its own. */
static QuernStatus check_rescaling(const QuantizeJob *job, QuernError *err) {
    if (qn_first_prediction_layer(job->model) == INT32_MAX) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "--rescale-norms: would spoil the prediction block of %s",
                job->input);
}

QuernStatus plan_calibration(QuantizeJob *job, QuernError *err) {
    const size_t n = job->model->n_tensors;
    if (given.state) TRY(check_state(job, err));
    if (given.rescale_norms) TRY(check_rescaling(job, err));
    if (given.text) {
        TRY(read_text(job, err));
        flags.recipe.has_imatrix = true;
        /* A dry run does not calibrate, and plain rounding's errors are not this file's. */
        if (flags.dry_run) job->params.errors = NULL;
        /* quern-convert-check expects more than rounding of a file with this key. */
        TRY(qn_gguf_set_u32(&flags.keys, "quantize.calibration.chunks_count",
                            MIN(given.n_chunks, work.chunks.count), err));
    }
    if (!has_budget()) {
        TRY(choose_types(job, err));
        return given.text ? check_work(job, err) : QUERN_OK;
    }

    for (size_t i = 0; i < n; i++) job->listed[i] = UNCHOSEN;
    flags.recipe.listed = job->listed;
    TRY(choose_types(job, err));
    work.fixed = calloc(n + 1, sizeof(*work.fixed));
    if (!work.fixed) return FAIL_MEMORY(err);
    for (size_t i = 0; i < n; i++) {
        if (job->wanted[i] == UNCHOSEN && job->model->tensors[i].type != UNCHOSEN)
            job->types[i] = job->wanted[i] = qn_smallest_type(&job->model->tensors[i]);
        else
            work.fixed[i] = job->types[i];
    }
    job->params.preset = qn_preset_named("F16"); /* any takes the same room in the header */
    return QUERN_OK;
}

static size_t count_weights(const GgufTensor *t) {
    return tensor_rows(t) * t->dims[0];
}

/* --bpw counts the tensors, as the report does; --size the whole file. The types are the smallest
 * so far. */
static QuernStatus find_budget(const QuantizeJob *job, Budget *budget, QuernError *err) {
    const Gguf *model = job->model;
    size_t n_weights = 0, least = 0;
    *budget = (Budget){.alignment = 1};
    if (given.bytes) {
        const bool realigned = qn_gguf_key(&flags.keys, "general.alignment");
        TRY(qn_gguf_alignment(realigned ? &flags.keys : model, &budget->alignment, err));
        TRY(qn_export_size(job->source, &job->params, &least, err));
    }
    size_t tensors = 0;
    for (size_t i = 0; i < model->n_tensors; i++) {
        n_weights += count_weights(&model->tensors[i]);
        tensors += padded_bytes(&model->tensors[i], job->types[i], budget->alignment);
    }
    if (!given.bytes) least = tensors;
    const size_t allowed = given.bytes ? given.bytes : (size_t)(given.bits * (double)n_weights / 8);
    budget->bytes = allowed - (least - tensors);
    if (allowed >= least) return QUERN_OK;
    if (given.bytes)
        return FAIL(err, QUERN_ERR_ARGUMENT, "--size: this model takes at least %zu bytes", least);
    return FAIL(err, QUERN_ERR_ARGUMENT, "--bpw: this model takes at least %.2f bits per weight",
                ceil(800.0 * (double)least / (double)n_weights) / 100);
}

/* general.file_type has no number for a free mixture, so it names the commonest type. */
static const Preset *nearest_preset(const QuantizeJob *job) {
    size_t counts[N_TYPE_IDS] = {0};
    for (size_t i = 0; i < job->model->n_tensors; i++)
        counts[job->types[i]->id] += count_weights(&job->model->tensors[i]);
    const Preset *best = qn_presets;
    for (const Preset *p = qn_presets; p->name; p++)
        if (counts[p->base] > counts[best->base]) best = p;
    return best;
}

static QuernStatus spend_budget(QuantizeJob *job, Budget budget, QuernError *err) {
    memcpy(job->types, work.fixed, job->model->n_tensors * sizeof(*job->types));
    TRY(qn_calibration_choose(work.calibration, job->types, budget, err));
    for (size_t i = 0; i < job->model->n_tensors; i++)
        if (!work.fixed[i]) job->wanted[i] = job->types[i];
    job->params.preset = nearest_preset(job);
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

/* Beside the output, if that is a file. */
static QuernStatus name_state(const QuantizeJob *job, const char **state, QuernError *err) {
    struct stat info;
    *state = given.state;
    if (given.state || !job->checks_output || qn_is_stdout(job->output) ||
        (!stat(job->output, &info) && !S_ISREG(info.st_mode)))
        return QUERN_OK;
    *state = work.state;
    TRY(qn_path(work.state, err, "%s.calibration", job->output));
    if (flags.recipe_out && same_place(work.state, flags.recipe_out))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--save-recipe: %s holds the work until the end",
                    flags.recipe_out);
    return QUERN_OK;
}

/* The state stays until the output is whole, so the two have to fit together. */
static QuernStatus check_room(const QuantizeJob *job, const char *state, QuernError *err) {
    OutputFile *room = NULL;
    const bool knows_disk = state || job->checks_output;
    TRY(check_export(job, err));
    QuernStatus status =
        qn_calibration_check(work.calibration, state, job->types, knows_disk ? &room : NULL, err);
    if (!status && check_export(job, err)) {
        qn_error_hint(err,
                      "it fits alone, but not beside the calibration's state; --state FILE can "
                      "put that on another disk");
        status = err->status;
    }
    qn_output_close(room);
    return status;
}

/* Has the export check a tensor's weights against its new type, without encoding them. */
static bool skip_encoding(void *arg, size_t tensor, size_t offset, size_t size, void *out) {
    const QuantizeJob *job = arg;
    (void)offset, (void)size, (void)out;
    return job->types[tensor] != job->model->tensors[tensor].type;
}

static QuernStatus check_weights(QuantizeJob *job, QuernError *err) {
    ExportParams params = job->params;
    params.errors = NULL;
    params.progress = show_checking;
    if (has_budget()) {
        params.types = NULL;
    } else {
        params.supply = skip_encoding;
        params.supply_arg = job;
    }
    return qn_export(job->source, NULL, &params, err);
}

/* Whatever would stop the work should show now, and not in an hour. */
static QuernStatus check_ahead(QuantizeJob *job, Budget budget, const char *state,
                               QuernError *err) {
    if (has_budget()) {
        memcpy(job->types, work.fixed, job->model->n_tensors * sizeof(*job->types));
        TRY(qn_calibration_guess(work.calibration, job->types, budget, err));
    }
    TRY(check_room(job, state, err));
    const bool reads_no_weights = flags.dry_run && flags.skip_errors && !has_budget();
    return reads_no_weights ? QUERN_OK : check_weights(job, err);
}

static void report_run(const QuantizeJob *job) {
    if (work.n_unreached)
        report_warning("%s: never reached up to %d experts of a layer, which were rounded plainly",
                       given.text, work.n_unreached);
    if (given.rescale_norms && !qn_calibration_rescales(work.calibration, job->types))
        report_warning("--rescale-norms: no effect without a quantized output matrix after a norm");
}

QuernStatus calibrate(QuantizeJob *job, QuernError *err) {
    if (!given.text) return QUERN_OK;
    Budget budget = {0};
    const char *state;
    const CalibrationParams params = {
        .text = &work.chunks,
        .n_chunks = given.n_chunks,
        .rescale_norms = given.rescale_norms,
        .bf16_inputs = given.bf16_inputs,
        .threads = thread_count(),
        .progress = show_progress,
        .report = report_outcome,
    };
    if (has_budget()) TRY(find_budget(job, &budget, err));
    TRY(name_state(job, &state, err));
    TRY(qn_calibration_open(&work.calibration, job->source, &params, err));
    TRY(check_ahead(job, budget, state, err));
    if (flags.dry_run && !has_budget()) return QUERN_OK;

    TRY(qn_calibration_resume(work.calibration, flags.dry_run ? given.state : state, err));
    report_note("calibrating on %d chunks of %d tokens", MIN(given.n_chunks, work.chunks.count),
                work.chunks.length);
    if (has_budget()) TRY(spend_budget(job, budget, err));
    if (flags.dry_run) return QUERN_OK;

    /* Only now are the types known, and how much of the state is of use. */
    TRY(check_room(job, state, err));
    TRY(qn_calibration_run(work.calibration, job->types, err));
    report_run(job);
    job->params.supply = qn_calibration_supply;
    job->params.supply_arg = work.calibration;
    return QUERN_OK;
}

void close_calibration(bool finished) {
    qn_calibration_close(work.calibration, finished && !given.state);
    qn_chunks_free(&work.chunks);
    free(work.fixed);
}
