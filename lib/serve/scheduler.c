/* A scheduler's life, its engine's loop, and what the engine tells the other threads. */
#include <assert.h>
#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"
#include "serve/engine.h"

enum {
    DEFAULT_SLOTS = 4,
    DEFAULT_WAITING = 1024,
    LEAST_SPARES = 2,
    DRAFT_READS = 512, /* of a prompt: the draft model reads it in one go, while streams wait */
    TEXT_BYTES = 16,   /* a token's text is kept in up to three places until its job closes */
};

/* These two need the lock. */

static void show_stats(Scheduler *s) {
    s->stats.running = s->ctx ? s->n_running : s->n_members + (s->long_text != NULL);
    if (s->ctx) s->stats.pages_used = s->stats.pages - qn_context_spare_pages(s->ctx);
    s->shown = s->stats;
    for (int slot = 0; s->ctx && slot < s->info.slots; slot++)
        s->shown_slots[slot] = (SlotState){.owner = s->prefixes.cached[slot].owner,
                                           .n_cached = quern_sequence_length(s->ctx, slot)};
    for (int i = 0; i < s->n_running; i++) {
        const Task *task = s->running[i];
        SlotState *state = &s->shown_slots[task->slot];
        state->busy = true;
        state->n_prompt = task->gen.n_prompt;
        state->n_predicted = task->timings.n_predicted;
    }
}

static void show_text(Task *task, bool at_end) {
    bool marked;
    const Text text = qn_stream_take(&task->gen.stream, at_end, &marked);
    if (text.size) buffer_add(&task->out.text, text.data, text.size);
    task->out.timings = task->timings;
    if (task->slot >= 0) task->out.slot = task->slot;
}

QuernStatus qn_task_show(Scheduler *s, Task *task, const TokenLogprob *logprobs) {
    Output *out = &task->out;
    const int32_t token = qn_generation_last(&task->gen);
    const size_t logprobs_size = logprobs_bytes(task);
    TRY(qn_charge_matcher(task));
    TRY(qn_account_charge(task->request.account, unread_bytes(task) + TEXT_BYTES, &task->error));
    pthread_mutex_lock(&s->lock);
    show_text(task, false);
    const bool fits = buffer_room(&out->tokens, sizeof(int32_t)) &&
                      buffer_room(&out->logprobs, logprobs_size) &&
                      buffer_room(&out->text_ends, sizeof(size_t)) && !out->text.failed;
    if (fits) {
        buffer_add(&out->tokens, &token, sizeof(int32_t));
        buffer_add(&out->logprobs, logprobs, logprobs_size);
        buffer_add(&out->text_ends, &out->text.size, sizeof(size_t));
    }
    if (task->request.stream) pthread_cond_signal(&task->job->news);
    pthread_mutex_unlock(&s->lock);
    return fits ? QUERN_OK : FAIL_MEMORY(&task->error);
}

static void count_ending(Scheduler *s, const Task *task, Finish finish) {
    if (task->kind != TASK_PROMPT && task->kind != TASK_TEXT) return;
    if (finish != FINISH_FAILED)
        s->stats.finished++;
    else if (task->job->cancelled)
        s->stats.cancelled++;
    else
        s->stats.failed++;
}

void qn_task_end(Scheduler *s, Task *task, Finish finish) {
    assert(finish && !task->out.finish);
    const int slot = task->slot;
    if (slot >= 0) {
        if (!task->gen.n_predicted) task->timings.prompt_seconds = qn_seconds() - task->started;
        qn_vacate(s, task);
    }
    s->n_ended++;
    qn_generation_stop(&task->gen);
    qn_account_refund(task->request.account, task->matcher_bytes);

    pthread_mutex_lock(&s->lock);
    show_text(task, true);
    if (task->out.text.failed) {
        qn_error_set(&task->error, QUERN_ERR_MEMORY, "out of memory");
        finish = FINISH_FAILED;
    }
    if (slot >= 0) task->out.slot = slot;
    if (finish == FINISH_STOP) task->out.stop = *task->gen.stream.stop;
    qn_generation_free(&task->gen);
    task->out.finish = finish;
    count_ending(s, task, finish);
    show_stats(s);
    s->n_live--;
    if (!--task->job->n_live) LIST_REMOVE(task->job, live);
    pthread_cond_signal(&task->job->news);
    pthread_mutex_unlock(&s->lock);
}

static void end_early(Scheduler *s, Task *task) {
    qn_error_set(&task->error, QN_ERR_BUSY, "the request was stopped before its end");
    qn_task_end(s, task, FINISH_FAILED);
}

static void end_cancelled(Scheduler *s, bool all) {
    Task *text = s->long_text;
    if (text && (all || text->job->cancelled)) {
        s->long_text = NULL;
        end_early(s, text);
    }
    for (int i = s->n_running; i-- > 0;)
        if (all || s->running[i]->job->cancelled) end_early(s, s->running[i]);
    for (Job **link = &s->queue, *job; (job = *link);) {
        if (!all && !job->cancelled) {
            link = &job->next;
            continue;
        }
        *link = job->next;
        for (Task *task = job->waiting, *next; task; task = next) {
            next = task->next;
            end_early(s, task);
        }
    }
}

/* Waits until there is work, and returns false when there will be no more. */
static bool take_news(Scheduler *s) {
    pthread_mutex_lock(&s->lock);
    show_stats(s);
    while (!s->n_live && !s->closing) pthread_cond_wait(&s->wake, &s->lock);
    Job *fresh = s->inbox;
    const bool has_cancels = s->has_cancels, aborting = s->aborting, has_work = s->n_live;
    s->inbox = NULL;
    s->inbox_end = &s->inbox;
    s->has_cancels = false;
    pthread_mutex_unlock(&s->lock);

    for (Job *next; fresh; fresh = next) {
        next = fresh->next;
        fresh->serial = fresh->ticket = s->n_tickets++;
        qn_queue_add(s, fresh);
    }
    if (has_cancels || aborting) end_cancelled(s, aborting);
    return has_work;
}

static void *run_engine(void *arg) {
    Scheduler *s = arg;
    while (take_news(s)) {
        if (s->embedder) {
            qn_embed_texts(s);
            continue;
        }
        qn_admit(s);
        qn_show_stats(s);
        qn_read_prompts(s);
        qn_decode_round(s);
    }
    return NULL;
}

void qn_show_stats(Scheduler *s) {
    pthread_mutex_lock(&s->lock);
    show_stats(s);
    pthread_mutex_unlock(&s->lock);
}

static int slot_count(const SchedulerParams *params) {
    return params->context.sequences ? params->context.sequences : DEFAULT_SLOTS;
}

/* Rollback lets a copy of a prompt give up its last token, whose logits a repeat needs. */
QuernContextParams qn_scheduler_context(const SchedulerParams *params) {
    QuernContextParams context = params->context;
    const int slots = MIN(MAX(slot_count(params), 1), MAX_SLOTS);
    context.sequences = slots + MAX(slots, LEAST_SPARES);
    context.rollback = true;
    return context;
}

static QuernStatus set_up_decoder(Scheduler *s, QuernModel *model, QuernError *err) {
    const QuernContextParams context = qn_scheduler_context(&s->params);
    TRY(quern_context_new(&s->ctx, model, &context, err));
    TRY(qn_prefixes_init(&s->prefixes, s->ctx, s->info.slots, err));
    const Capacity *c = qn_context_capacity(s->ctx);
    s->info.max_tokens = c->positions;
    s->stats.pages = c->pages[STATE_FULL];

    s->batch.ctx = s->ctx;
    s->growth = calloc(c->sequences, sizeof(*s->growth));
    if (!s->growth) return FAIL_MEMORY(err);

    /* With no drafter, a round of speculation is plain decoding. */
    SpeculatorParams *drafting = &s->params.drafting;
    if (!drafting->most ||
        !(drafting->lookup || drafting->n_corpus || drafting->model || drafting->head))
        *drafting = (SpeculatorParams){0};
    drafting->context = s->params.draft_context ? s->params.draft_context(context) : context;
    drafting->vocab = s->params.vocab;
    if (!drafting->most_read) drafting->most_read = DRAFT_READS;
    return qn_speculator_new(&s->speculator, s->ctx, drafting, err);
}

static QuernStatus set_up(Scheduler *s, QuernModel *model, QuernError *err) {
    const Source *source = qn_model_source(model);
    s->info.slots = slot_count(&s->params);
    s->info.vocab_size = quern_model_vocab_size(model);
    s->info.encoder = source && qn_source_need_decoder(source, NULL);
    if (s->info.slots < 1 || s->info.slots > MAX_SLOTS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%d slots: the range is 1 to %d", s->info.slots,
                    MAX_SLOTS);
    if (s->params.max_waiting < 0)
        return FAIL(err, QUERN_ERR_ARGUMENT, "a queue of %d: the least is 1",
                    s->params.max_waiting);
    if (!s->params.max_waiting) s->params.max_waiting = DEFAULT_WAITING;
    TRY((s->info.encoder ? qn_texts_init : set_up_decoder)(s, model, err));

    show_stats(s);
    errno = qn_thread_start(&s->thread, run_engine, s);
    s->has_thread = !errno;
    return s->has_thread ? QUERN_OK : FAIL_ERRNO(err, "starting the engine");
}

QuernStatus qn_scheduler_new(Scheduler **scheduler, QuernModel *model,
                             const SchedulerParams *params, QuernError *err) {
    Scheduler *s = malloc(sizeof(*s));
    *scheduler = NULL;
    if (!s) return FAIL_MEMORY(err);
    *s = (Scheduler){.params = *params,
                     .identity_lock = PTHREAD_MUTEX_INITIALIZER,
                     .lock = PTHREAD_MUTEX_INITIALIZER,
                     .wake = PTHREAD_COND_INITIALIZER,
                     .inbox_end = &s->inbox};
    const QuernStatus status = set_up(s, model, err);
    if (status)
        qn_scheduler_free(s);
    else
        *scheduler = s;
    return status;
}

static void raise_flag(Scheduler *s, bool *flag) {
    pthread_mutex_lock(&s->lock);
    *flag = true;
    pthread_cond_signal(&s->wake);
    pthread_mutex_unlock(&s->lock);
}

void qn_scheduler_abort(Scheduler *s) {
    raise_flag(s, &s->aborting);
}

/* A failure may also be a lack of memory on the host, from which the scheduler can recover. */
void qn_check_device(Scheduler *s, const QuernError *failure) {
    if (failure->status != QUERN_ERR_IO && (!s->ctx || qn_context_is_healthy(s->ctx))) return;
    pthread_mutex_lock(&s->lock);
    if (!s->device_failure.status) s->device_failure = *failure;
    s->aborting = true;
    pthread_mutex_unlock(&s->lock);
}

QuernStatus qn_scheduler_health(Scheduler *s, QuernError *err) {
    pthread_mutex_lock(&s->lock);
    const QuernStatus status = s->device_failure.status;
    if (status && err) *err = s->device_failure;
    pthread_mutex_unlock(&s->lock);
    return status;
}

void qn_scheduler_free(Scheduler *s) {
    if (!s) return;
    raise_flag(s, &s->closing);
    if (s->has_thread) pthread_join(s->thread, NULL);
    qn_speculator_free(s->speculator);
    qn_prefixes_free(&s->prefixes);
    qn_close_tower(s);
    quern_context_free(s->ctx);
    qn_embedder_free(s->embedder);
    qn_batch_free(&s->batch);
    free(s->growth);
    pthread_cond_destroy(&s->wake);
    pthread_mutex_destroy(&s->lock);
    pthread_mutex_destroy(&s->identity_lock);
    free(s);
}

const SchedulerInfo *qn_scheduler_info(const Scheduler *s) {
    return &s->info;
}

SchedulerStats qn_scheduler_stats(Scheduler *s) {
    pthread_mutex_lock(&s->lock);
    SchedulerStats stats = s->shown;
    stats.waiting = (int)s->n_live - stats.running;
    stats.refused = s->n_refused;
    pthread_mutex_unlock(&s->lock);
    return stats;
}

void qn_scheduler_slots(Scheduler *s, int32_t owner, SlotState *slots) {
    pthread_mutex_lock(&s->lock);
    for (int i = 0; i < s->info.slots; i++) {
        const SlotState *state = &s->shown_slots[i];
        slots[i] =
            state->owner == owner ? *state : (SlotState){.busy = state->busy, .owner = owner};
    }
    pthread_mutex_unlock(&s->lock);
}
