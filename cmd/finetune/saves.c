/* The files of a run: its state, its adapter and its plot. */
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>
#include <zlib.h>

#include "base/clock.h"
#include "common/outputs.h"
#include "job.h"
#include "model/source/peft.h"

/* An adapter of many experts has gigabytes of state, so saves get only a share of the time. */
enum { SECONDS_BETWEEN_SAVES = 60, WORK_PER_SAVE = 20 };

static bool exists(const char *path) {
    return !access(path, F_OK);
}

static uint32_t name_digest(const char *name) {
    return (uint32_t)crc32_z(0, (const Bytef *)name, strlen(name));
}

static bool is_resumed(const FinetuneJob *job) {
    return job->saved.file.data;
}

static QuernStatus advise_restart(QuernStatus status, QuernError *err) {
    if (status) qn_error_hint(err, "--restart discards it, and --state names another file");
    return status;
}

static QuernStatus new_origin(RunOrigin *origin, QuernError *err) {
    *origin = (RunOrigin){.time = time(NULL)};
    if (flags.seed < 0 && getentropy(&origin->seed, sizeof(origin->seed)))
        return FAIL_ERRNO(err, "random seed");
    origin->seed &= INT32_MAX; /* so that -s can repeat it */
    return QUERN_OK;
}

static QuernStatus open_saved_run(FinetuneJob *job, QuernError *err) {
    const char *path = job->state_path;
    if (!exists(path)) {
        if (flags.resume) report_warning("%s: does not exist, so the run starts afresh", path);
        return QUERN_OK;
    }
    if (qn_saved_run_sniff(path, err)) {
        qn_error_hint(err, "--state names another file");
        return err->status;
    }
    if (flags.restart) return QUERN_OK;
    if (!flags.resume) {
        qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: holds a run that has not ended", path);
        qn_error_hint(err, "--resume goes on with it, and --restart discards it");
        return QUERN_ERR_ARGUMENT;
    }
    TRY(advise_restart(qn_saved_run_open(&job->saved, path, err), err));
    job->origin = job->saved.header.origin;
    return QUERN_OK;
}

/* Two runs would replace each other's saves. Each save is a new file, so the lock is on a byte of
 * the folder that stands for the name, and a killed run leaves nothing behind. A folder takes only
 * shared locks, so the run then looks for another's. Where there are no locks it goes on. */
static QuernStatus claim_name(int *claim, const char *path, QuernError *err) {
    const char *name = file_name_of(path);
    char folder[PATH_MAX];
    TRY(qn_path(folder, err, "%.*s.", (int)(name - path), path));
    struct flock byte = {.l_type = F_RDLCK, .l_start = name_digest(name), .l_len = 1};
    *claim = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (*claim < 0 || fcntl(*claim, F_OFD_SETLK, &byte)) return QUERN_OK;
    byte.l_type = F_WRLCK;
    if (fcntl(*claim, F_OFD_GETLK, &byte) || byte.l_type == F_UNLCK) return QUERN_OK;
    return FAIL(err, QUERN_ERR_IO, "%s: another run is writing it", path);
}

QuernStatus find_saved_run(FinetuneJob *job, QuernError *err) {
    TRY(new_origin(&job->origin, err));
    if (flags.state)
        TRY(qn_path(job->state_path, err, "%s", flags.state));
    else if (flags.output && !names_stream(flags.output))
        TRY(qn_path(job->state_path, err, "%s.state", flags.output));
    if (*job->state_path && !flags.dry_run) {
        if (flags.output && !names_stream(flags.output))
            TRY(claim_name(&job->claims[0], flags.output, err));
        if (!flags.output || !same_place(flags.output, job->state_path)) /* refused later */
            TRY(claim_name(&job->claims[1], job->state_path, err));
        TRY(open_saved_run(job, err));
    }
    if (flags.seed >= 0) job->origin.seed = flags.seed;
    return QUERN_OK;
}

/* Outputs */

static void protect_file(FinetuneJob *job, const char *folder, const char *name) {
    char path[PATH_MAX];
    FileId id;
    if (!qn_path(path, NULL, "%s%s", folder, name) && qn_file_id(&id, path))
        buffer_add(&job->inputs, &id, sizeof(id));
}

static GgufWriteParams write_params(const FinetuneJob *job) {
    return (GgufWriteParams){.inputs = (const FileId *)job->inputs.data,
                             .n_inputs = BUFFER_COUNT(job->inputs, FileId)};
}

static QuernStatus open_output(const FinetuneJob *job, OutputFile **file, const char *path,
                               QuernError *err) {
    const GgufWriteParams params = write_params(job);
    return qn_output_open(file, path, params.inputs, params.n_inputs, err);
}

/* An adapter that is there already stays until this run has ended well. */
static QuernStatus name_partial(FinetuneJob *job, QuernError *err) {
    if (!flags.output || names_stream(flags.output)) return QUERN_OK;
    const uint64_t output = name_digest(flags.output);
    const bool has_name = is_resumed(job) && job->origin.output == output;
    if (!has_name) job->origin.partial = 0;
    job->origin.output = output;
    for (uint32_t *n = &job->origin.partial;; ++*n) {
        TRY(*n ? qn_path(job->partial_path, err, "%s.partial_%u", flags.output, *n)
               : qn_path(job->partial_path, err, "%s", flags.output));
        if (has_name || !exists(job->partial_path)) return QUERN_OK;
    }
}

QuernStatus check_outputs(FinetuneJob *job, QuernError *err) {
    const char *start = flags.learner.start;
    if (start) {
        protect_file(job, start, "");
        protect_file(job, start, "/" PEFT_CONFIG_NAME);
        protect_file(job, start, "/" PEFT_WEIGHTS_NAME);
    }
    if (job->inputs.failed) return FAIL_MEMORY(err);
    TRY(name_partial(job, err));
    const char *const paths[] = {
        flags.output, flags.plot, *job->state_path ? job->state_path : NULL,
        job->origin.partial && *job->partial_path ? job->partial_path : NULL};
    for (size_t i = 0; i < COUNT(paths); i++) {
        if (!paths[i] || (names_stream(paths[i]) && !qn_is_stdout(paths[i]))) continue;
        for (size_t j = 0; j < i; j++)
            if (paths[j] && same_place(paths[i], paths[j]))
                return FAIL(err, QUERN_ERR_ARGUMENT, "%s: is named for two outputs", paths[i]);
        OutputFile *file;
        TRY(open_output(job, &file, paths[i], err));
        qn_output_close(file);
    }
    if (flags.output && qn_is_stdout(flags.output) && qn_garbles(STDOUT_FILENO))
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "standard output: binary output is not for a terminal");
    return QUERN_OK;
}

/* What the result depends on. Saved runs hold this list, so a change to it needs a new version. */

static void PRINTF_LIKE(3, 4)
    add_setting(FinetuneJob *job, const char *name, const char *format, ...) {
    RunSetting setting = {0};
    va_list values;
    va_start(values, format);
    snprintf(setting.name, sizeof(setting.name), "%s", name);
    vsnprintf(setting.value, sizeof(setting.value), format, values);
    va_end(values);
    buffer_add(&job->settings, &setting, sizeof(setting));
}

static void add_digest(FinetuneJob *job, const char *name, uint64_t digest) {
    add_setting(job, name, "%016llx", (unsigned long long)digest);
}

/* With as few digits as tell it from every other float. */
static void add_real(FinetuneJob *job, const char *name, float value) {
    char text[32] = "";
    for (int digits = 6; digits <= 9 && (!*text || strtof(text, NULL) != value); digits++)
        snprintf(text, sizeof(text), "%.*g", digits, value);
    add_setting(job, name, "%s", text);
}

static void add_limit(FinetuneJob *job, const char *name, int32_t limit) {
    if (limit && limit < INT32_MAX)
        add_setting(job, name, "%d", limit);
    else
        add_setting(job, name, "unset");
}

static void add_optimizer(FinetuneJob *job) {
    static const char *const decays[] = {"cosine", "linear", "constant"};
    const Optimizer *o = &job->params.optimizer;
    const RateSchedule *s = &job->params.schedule;
    add_setting(job, "--opt", "%s", o->kind == OPTIMIZER_SGD ? "sgd" : "adamw");
    add_real(job, "--lr", s->peak);
    add_real(job, "--lr-min", s->least);
    add_setting(job, "--schedule", "%s", decays[s->decay]);
    add_setting(job, "--warmup-steps", "%d", s->n_warmup);
    add_real(job, "--weight-decay", o->weight_decay);
    add_real(job, "--clip", o->max_norm);
    add_real(job, "--adam-beta1", o->beta1);
    add_real(job, "--adam-beta2", o->beta2);
    add_real(job, "--adam-epsilon", o->epsilon);
    add_real(job, "--momentum", o->momentum);
}

static RunIdentity identity_of(const FinetuneJob *job) {
    return (RunIdentity){.origin = job->origin,
                         .settings = (const RunSetting *)job->settings.data,
                         .n_settings = BUFFER_COUNT(job->settings, RunSetting)};
}

static QuernStatus check_identity(const FinetuneJob *job, QuernError *err) {
    if (job->settings.failed) return FAIL_MEMORY(err);
    const RunIdentity run = identity_of(job);
    if (!is_resumed(job) || !qn_saved_run_check(&job->saved, &run, err)) return QUERN_OK;
    qn_error_hint(err, "resume with the same command, or discard it with --restart");
    return err->status;
}

/* A cause comes before what follows from it, so that a message names the cause. */
QuernStatus identify_run(FinetuneJob *job, QuernError *err) {
    const TrainParams *p = &job->params;
    uint64_t model;
    if (!*job->state_path) return QUERN_OK;
    TRY(qn_model_digest(job->source, &model, err));
    add_digest(job, "another model", model);
    add_setting(job, "--seed", "%u", job->origin.seed);
    add_limit(job, "--ctx-size", flags.context);
    if (flags.val_split < 0)
        add_limit(job, "--val-split", 0);
    else
        add_real(job, "--val-split", flags.val_split);
    add_digest(job, "other data or another template", job->training.digest);
    add_digest(job, "other held-out data", job->held_out.digest);
    add_setting(job, "--no-shuffle", "%s", p->shuffles ? "unset" : "set");
    add_limit(job, "--batch", p->limits.n_texts);
    add_limit(job, "--batch-size", p->limits.n_rows);
    add_limit(job, "--ubatch-size", flags.pass_rows);
    add_limit(job, "--epochs", flags.epochs || flags.steps ? flags.epochs : USUAL_EPOCHS);
    add_limit(job, "--steps", p->schedule.n_steps);
    add_limit(job, "--eval-every", p->eval_every);
    add_setting(job, "--keep", "%s", p->keeps_last ? "last" : "best");
    add_optimizer(job);
    const LearnerParams *given = &flags.learner;
    add_setting(job, "--lora", "%s", given->start ? "set" : "unset");
    add_limit(job, "--rank", given->start ? 0 : given->rank);
    add_real(job, "--alpha", given->start ? 0 : given->alpha);
    add_setting(job, "--targets", "%s", given->targets && !given->start ? given->targets : "unset");
    return check_identity(job, err);
}

/* The state stays until the adapter is whole, so the disk needs room for both. */
static QuernStatus check_room(const FinetuneJob *job, QuernError *err) {
    const RunIdentity run = identity_of(job);
    OutputFile *state = NULL, *adapter = NULL;
    QuernStatus status =
        *job->state_path ? open_output(job, &state, job->state_path, err) : QUERN_OK;
    if (state) status = qn_output_reserve(state, qn_saved_run_size(&job->loop, &run), err);
    if (!status && *job->partial_path) status = open_output(job, &adapter, flags.output, err);
    if (adapter) status = qn_output_reserve(adapter, qn_gguf_file_size(&job->adapter), err);
    qn_output_close(state);
    qn_output_close(adapter);
    return status;
}

QuernStatus begin_saving(FinetuneJob *job, QuernError *err) {
    add_digest(job, "another starting adapter", qn_adapter_digest(job->loop.parameters));
    TRY(check_identity(job, err));
    TRY(check_room(job, err));
    if (is_resumed(job))
        TRY(advise_restart(qn_saved_run_restore(&job->saved, &job->loop, err), err));
    else if (flags.restart && exists(job->state_path) && unlink(job->state_path))
        return FAIL_ERRNO(err, "%s", job->state_path);
    qn_file_unmap(&job->saved.file);
    job->saved = (SavedRun){0};
    if (job->origin.partial && *job->partial_path)
        report_warning("%s: exists, and will be replaced when this run ends", flags.output);
    job->next_save = qn_seconds() + SECONDS_BETWEEN_SAVES;
    return QUERN_OK;
}

/* Saving */

static QuernStatus write_state(const FinetuneJob *job, QuernError *err) {
    const RunIdentity run = identity_of(job);
    OutputFile *file;
    TRY(open_output(job, &file, job->state_path, err));
    const QuernStatus status = qn_saved_run_write(file, &job->loop, &run, err);
    qn_output_close(file);
    return status;
}

static QuernStatus write_adapter(const FinetuneJob *job, const char *path, QuernError *err) {
    const GgufWriteParams params = write_params(job);
    return qn_adapter_file_write(&job->adapter, job->loop.parameters, job->loop.kept, path, &params,
                                 err);
}

static QuernStatus write_plot(const FinetuneJob *job, QuernError *err) {
    OutputFile *file;
    if (!flags.plot || !job->loop.progress.step) return QUERN_OK;
    TRY(open_output(job, &file, flags.plot, err));
    const QuernStatus status =
        write_loss_plot(file, &job->loop, file_name_of(job->model_path), err);
    qn_output_close(file);
    return status;
}

/* The state comes first: it records that the adapter beside it is this run's own. */
static QuernStatus save(const FinetuneJob *job, QuernError *err) {
    if (*job->state_path) TRY(write_state(job, err));
    if (*job->partial_path && job->loop.progress.kept_step >= 0)
        TRY(write_adapter(job, job->partial_path, err));
    return flags.plot && !names_stream(flags.plot) ? write_plot(job, err) : QUERN_OK;
}

void save_if_due(FinetuneJob *job) {
    const int32_t step = job->loop.progress.step;
    const double start = qn_seconds();
    const bool is_due = flags.save_every ? step % flags.save_every == 0 : start >= job->next_save;
    if (!is_due || !step || step == job->params.schedule.n_steps) return;
    QuernError err;
    if (save(job, &err)) report_warning("%s; the run goes on", err.message);
    const double end = qn_seconds();
    job->next_save = end + MAX(SECONDS_BETWEEN_SAVES, WORK_PER_SAVE * (end - start));
}

QuernStatus save_stopped(FinetuneJob *job, QuernError *err) {
    TRY(save(job, err));
    if (*job->state_path)
        report_warning("stopped after step %d of %d; --resume goes on from %s",
                       job->loop.progress.step, job->params.schedule.n_steps, job->state_path);
    return QUERN_OK;
}

void save_diverged(FinetuneJob *job, QuernError *failure) {
    const int32_t kept_step = job->loop.progress.kept_step;
    const char *advice = exists(job->state_path) ? "--restart with a lower --lr" : "a lower --lr";
    QuernError err;
    if (write_plot(job, &err)) report_error(&err);
    if (kept_step < 0)
        qn_error_hint(failure, "quern-gguf verify checks the weights of a model or an adapter");
    else if (!*job->partial_path)
        qn_error_hint(failure, "try %s", advice);
    else if (write_adapter(job, job->partial_path, &err))
        report_error(&err);
    else
        qn_error_hint(failure, "try %s; the adapter of step %d is kept in %s", advice, kept_step,
                      job->partial_path);
}

QuernStatus save_finished(FinetuneJob *job, QuernError *err) {
    if (flags.output && write_adapter(job, flags.output, err)) {
        if (*job->state_path && !write_state(job, NULL))
            qn_error_hint(err, "the run is saved, and --resume will write the adapter");
        return err->status;
    }
    if (job->origin.partial && *job->partial_path) unlink(job->partial_path);
    if (*job->state_path) unlink(job->state_path);
    return write_plot(job, err);
}
