/* Saving, restoring and erasing a slot. The caller's thread does what is slow and needs no context:
 * hashing the weights, checking a file, and waiting for the disk. */
#include "base/clock.h"
#include "base/output.h"
#include "serve/engine.h"

static QuernStatus restore(Scheduler *s, Task *task) {
    const StateFile *file = task->to_restore;
    const int room = qn_prefixes_room(&s->prefixes);
    if (DIV_UP(file->n_tokens, PAGE) > room)
        return FAIL(&task->error, QN_ERR_BUSY, "its %d tokens: running requests leave no room",
                    file->n_tokens);
    task->report.n_tokens = file->n_tokens;
    return qn_prefixes_restore(&s->prefixes, task->request.slot, task->request.owner, file,
                               &s->stats.evictions, &task->error);
}

/* `seq` is -1 for an empty text. */
static QuernStatus save(Scheduler *s, Task *task, int seq) {
    SavedSequence list[MAX_SAVED] = {0};
    const int count = seq < 0 ? 1 : qn_prefixes_gather(&s->prefixes, task->request.slot, seq, list);
    const Prompt text = seq < 0 ? (Prompt){0} : qn_prefixes_held(&s->prefixes, seq).prompt;
    const SavedPictures pictures = {text.spans, text.n_spans, s->tower_identity};
    return qn_state_write(s->ctx, list, count, text.ids, &pictures, &s->identity, task->to_save,
                          &task->report.n_bytes, &task->error);
}

QuernStatus qn_slot_act(Scheduler *s, Task *task) {
    if (task->kind == TASK_RESTORE) return restore(s, task);
    const int seq = qn_prefixes_find(&s->prefixes, task->request.slot, task->request.owner);
    task->report.n_tokens = quern_sequence_length(s->ctx, seq);
    if (task->kind == TASK_SAVE) return save(s, task, seq);
    qn_prefixes_erase(&s->prefixes, task->request.slot, task->request.owner);
    return QUERN_OK;
}

static QuernStatus check_slot(const Scheduler *s, int32_t slot, QuernError *err) {
    if (s->info.encoder)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "the model is an encoder: it keeps no cache");
    if (slot >= 0 && slot < s->info.slots) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "slot %d: there are 0 to %d", slot, s->info.slots - 1);
}

static QuernStatus identify(Scheduler *s, QuernError *err) {
    pthread_mutex_lock(&s->identity_lock);
    const QuernStatus status =
        s->has_identity ? QUERN_OK : qn_state_identify(s->ctx, &s->identity, err);
    if (!s->has_identity && s->vision) s->tower_identity = qn_vision_identity(s->vision);
    s->has_identity = !status;
    pthread_mutex_unlock(&s->identity_lock);
    return status;
}

static QuernStatus ask_engine(Scheduler *s, TaskKind kind, const SlotAction *action,
                              OutputFile *to_save, const StateFile *to_restore, SlotReport *report,
                              QuernError *err) {
    Job *job;
    TRY(qn_job_new(s, &job, kind, 1, err));
    Task *task = job->tasks;
    task->request =
        (CompletionRequest){.owner = action->owner, .slot = action->slot, .pinned = true};
    task->to_save = to_save;
    task->to_restore = to_restore;
    TRY(qn_job_start(&job, QUERN_OK, err));

    Event event = {0};
    QuernStatus status = QUERN_OK;
    while (!status && qn_job_wait(job, 0.05, &event) == WAITED_TIMEOUT)
        if (action->check) status = action->check(action->arg, err);
    if (!status) *report = task->report;
    if (event.error) status = event.error->status;
    if (event.error && err) *err = *event.error;
    qn_job_close(job);
    return status;
}

QuernStatus qn_slot_save(Scheduler *s, const SlotAction *action, SlotReport *report,
                         QuernError *err) {
    const double start = qn_seconds();
    OutputFile *file = NULL;
    TRY(check_slot(s, action->slot, err));
    QuernStatus status = qn_state_create(&file, action->path, err);
    if (!status) status = identify(s, err);
    if (!status) status = ask_engine(s, TASK_SAVE, action, file, NULL, report, err);
    if (!status) status = qn_output_commit(file, err);
    qn_output_close(file);
    report->seconds = qn_seconds() - start;
    return status;
}

QuernStatus qn_slot_restore(Scheduler *s, const SlotAction *action, SlotReport *report,
                            QuernError *err) {
    const double start = qn_seconds();
    StateFile file;
    TRY(check_slot(s, action->slot, err));
    TRY(identify(s, err));
    TRY(qn_state_open(&file, action->path, s->ctx, &s->identity, err));
    QuernStatus status =
        qn_state_check_tower(&file, action->path, s->vision ? &s->tower_identity : NULL, err);
    if (!status) status = ask_engine(s, TASK_RESTORE, action, NULL, &file, report, err);
    if (status == QN_ERR_BUSY) qn_error_prefix(err, action->path);
    report->n_bytes = file.mapped.size;
    report->seconds = qn_seconds() - start;
    qn_file_unmap(&file.mapped);
    return status;
}

QuernStatus qn_slot_erase(Scheduler *s, const SlotAction *action, SlotReport *report,
                          QuernError *err) {
    const double start = qn_seconds();
    TRY(check_slot(s, action->slot, err));
    TRY(ask_engine(s, TASK_ERASE, action, NULL, NULL, report, err));
    report->seconds = qn_seconds() - start;
    return QUERN_OK;
}
