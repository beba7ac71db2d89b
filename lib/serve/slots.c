/* Saving, restoring and erasing a slot. The caller's thread does what is slow and needs no context:
 * hashing the weights, checking a file, and waiting for the disk. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/output.h"
#include "serve/engine.h"

static QuernStatus restore(Scheduler *s, int slot, const StateFile *file, QuernError *err) {
    const int needed = DIV_UP(file->n_tokens, PAGE), room = qn_prefixes_room(&s->prefixes);
    if (needed > room)
        return FAIL(err, QN_ERR_BUSY, "its %d tokens: running requests leave room for %d",
                    file->n_tokens, room * PAGE);
    int32_t *ids = malloc((file->n_tokens + 1) * sizeof(*ids));
    if (!ids) return FAIL_MEMORY(err);
    memcpy(ids, file->tokens, file->n_tokens * sizeof(*ids));

    qn_prefixes_erase(&s->prefixes, slot);
    while (s->ctx->cache.pages[STATE_FULL].n_spare < needed && qn_prefixes_evict(&s->prefixes))
        s->stats.evictions++;
    qn_state_load(s->ctx, slot, file);
    qn_prefixes_release(&s->prefixes, slot, ids);
    return QUERN_OK;
}

QuernStatus qn_slot_act(Scheduler *s, Task *task) {
    const int slot = task->prompt.slot;
    if (task->kind == TASK_RESTORE) TRY(restore(s, slot, task->to_restore, &task->error));
    task->report.n_tokens = quern_sequence_length(s->ctx, slot);
    if (task->kind == TASK_ERASE) qn_prefixes_erase(&s->prefixes, slot);
    if (task->kind != TASK_SAVE) return QUERN_OK;
    return qn_state_write(s->ctx, slot, s->prefixes.holdings[slot].ids, &s->identity, task->to_save,
                          &task->report.n_bytes, &task->error);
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
    s->has_identity = !status;
    pthread_mutex_unlock(&s->identity_lock);
    return status;
}

static QuernStatus ask_engine(Scheduler *s, TaskKind kind, int32_t slot, OutputFile *to_save,
                              const StateFile *to_restore, const Waiter *waiter, SlotReport *report,
                              QuernError *err) {
    Job *job;
    TRY(qn_job_new(s, &job, kind, 1, err));
    Task *task = job->tasks;
    task->prompt = (Prompt){.pinned = true, .slot = slot};
    task->to_save = to_save;
    task->to_restore = to_restore;
    TRY(qn_job_start(&job, QUERN_OK, err));

    Event event = {0};
    QuernStatus status = QUERN_OK;
    while (!status && qn_job_wait(job, 0.05, &event) == WAITED_TIMEOUT)
        if (waiter) status = waiter->check(waiter->arg, err);
    if (!status) *report = task->report;
    if (event.error) status = event.error->status;
    if (event.error && err) *err = *event.error;
    qn_job_close(job);
    return status;
}

QuernStatus qn_slot_save(Scheduler *s, int32_t slot, const char *path, const Waiter *waiter,
                         SlotReport *report, QuernError *err) {
    const double start = qn_seconds();
    OutputFile *file = NULL;
    TRY(check_slot(s, slot, err));
    QuernStatus status = qn_state_create(&file, path, err);
    if (!status) status = identify(s, err);
    if (!status) status = ask_engine(s, TASK_SAVE, slot, file, NULL, waiter, report, err);
    if (!status) status = qn_output_commit(file, err);
    qn_output_close(file);
    report->seconds = qn_seconds() - start;
    return status;
}

QuernStatus qn_slot_restore(Scheduler *s, int32_t slot, const char *path, const Waiter *waiter,
                            SlotReport *report, QuernError *err) {
    const double start = qn_seconds();
    StateFile file;
    TRY(check_slot(s, slot, err));
    TRY(identify(s, err));
    TRY(qn_state_open(&file, path, s->ctx, &s->identity, err));
    const QuernStatus status = ask_engine(s, TASK_RESTORE, slot, NULL, &file, waiter, report, err);
    if (status == QN_ERR_BUSY) qn_error_prefix(err, path);
    report->n_bytes = file.mapped.size;
    report->seconds = qn_seconds() - start;
    qn_file_unmap(&file.mapped);
    return status;
}

QuernStatus qn_slot_erase(Scheduler *s, int32_t slot, const Waiter *waiter, SlotReport *report,
                          QuernError *err) {
    const double start = qn_seconds();
    TRY(check_slot(s, slot, err));
    TRY(ask_engine(s, TASK_ERASE, slot, NULL, NULL, waiter, report, err));
    report->seconds = qn_seconds() - start;
    return QUERN_OK;
}
