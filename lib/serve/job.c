/* A request thread's side: checking and copying a job, reading its events, and closing it. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/os.h"
#include "serve/engine.h"

enum { LONGEST_WAIT = 1 << 24 }; /* seconds */

/* How full the queue is to a job of this size. No other counts for more than it, so that a large
 * one cannot keep small ones out. This and the next need the lock. */
static size_t queue_length(const Scheduler *s, size_t n_tasks) {
    size_t length = 0;
    for (const Job *job = LIST_FIRST(&s->live); job; job = LIST_NEXT(job, live))
        length += MIN(job->n_live, n_tasks);
    return length;
}

static QuernStatus check_queue(Scheduler *s, size_t n_tasks, QuernError *err) {
    const size_t limit = (size_t)s->info.slots + s->params.max_waiting;
    if (!n_tasks || n_tasks > limit)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%zu inputs in one request: the range is 1 to %zu",
                    n_tasks, limit);
    if (!s->aborting && queue_length(s, n_tasks) + n_tasks <= limit) return QUERN_OK;
    s->n_refused += (int64_t)n_tasks;
    if (s->aborting) return FAIL(err, QN_ERR_BUSY, "shutting down: no new request is taken");
    return FAIL(err, QN_ERR_BUSY, "the queue is full: it has no room for %zu more of %zu", n_tasks,
                limit);
}

QuernStatus qn_job_new(Scheduler *s, Job **out, TaskKind kind, size_t n_tasks, QuernError *err) {
    *out = NULL;
    if (s->info.encoder != (kind == TASK_TEXT))
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    s->info.encoder ? "the model is an encoder: it predicts no tokens"
                                    : "the model is not an encoder: it gives no vectors or scores");
    pthread_mutex_lock(&s->lock);
    const QuernStatus status = check_queue(s, n_tasks, err);
    pthread_mutex_unlock(&s->lock);
    TRY(status);

    Job *job = calloc(1, sizeof(*job) + n_tasks * sizeof(Task));
    if (!job || pthread_cond_init(&job->news, NULL)) {
        free(job);
        return FAIL_MEMORY(err);
    }
    job->scheduler = s;
    job->n_tasks = job->n_unread = n_tasks;
    job->waiting = job->tasks;
    for (size_t i = 0; i < n_tasks; i++)
        job->tasks[i] = (Task){.job = job,
                               .next = i + 1 < n_tasks ? &job->tasks[i + 1] : NULL,
                               .kind = kind,
                               .slot = -1,
                               .out.slot = -1};
    *out = job;
    return QUERN_OK;
}

QuernStatus qn_job_start(Job **job, QuernStatus status, QuernError *err) {
    Job *j = *job;
    Scheduler *s = j->scheduler;
    pthread_mutex_lock(&s->lock);
    if (!status) status = check_queue(s, j->n_tasks, err);
    if (!status) {
        *s->inbox_end = j;
        s->inbox_end = &j->next;
        LIST_INSERT_HEAD(&s->live, j, live);
        s->n_live += j->n_live = j->n_tasks;
        pthread_cond_signal(&s->wake);
    }
    pthread_mutex_unlock(&s->lock);
    if (!status) return QUERN_OK;
    qn_job_close(j);
    *job = NULL;
    return status;
}

void qn_job_close(Job *job) {
    if (!job) return;
    Scheduler *s = job->scheduler;
    pthread_mutex_lock(&s->lock);
    job->cancelled = true;
    s->has_cancels |= job->n_live > 0;
    while (job->n_live) pthread_cond_wait(&job->news, &s->lock);
    pthread_mutex_unlock(&s->lock);

    for (Task *task = job->tasks; task < job->tasks + job->n_tasks; task++) {
        const Output *out = &task->out;
        void *const blocks[] = {task->copies,     task->text.ids,     task->to_embed.ids,
                                out->tokens.data, out->logprobs.data, out->text.data,
                                task->values,     out->text_ends.data};
        for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    }
    pthread_cond_destroy(&job->news);
    free(job->tokens.data);
    free(job->logprobs.data);
    free(job->text.data);
    free(job);
}

/* Prompts */

static QuernStatus check_ids(const SchedulerInfo *info, const Prompt *p, QuernError *err) {
    if (!p->n_ids)
        return FAIL(err, QUERN_ERR_ARGUMENT, "prompt: it has 0 tokens, and needs at least 1");
    if (p->n_ids > (size_t)info->max_tokens)
        return FAIL(err, QUERN_ERR_FULL, "prompt: its %zu tokens exceed the context of %d",
                    p->n_ids, info->max_tokens);
    return qn_check_ids(p->ids, p->n_ids, info->vocab_size, "prompt", err);
}

static QuernStatus check_prompt(const Scheduler *s, const Prompt *p, QuernError *err) {
    TRY(check_ids(&s->info, p, err));
    if (p->n_probs < 0 || p->n_probs > MAX_PROBS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%d probabilities for a token: the range is 0 to %d",
                    p->n_probs, MAX_PROBS);
    if (p->n_stops > MAX_STOPS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%zu stop strings: the limit is %d", p->n_stops,
                    MAX_STOPS);
    for (size_t i = 0; i < p->n_stops; i++)
        if (p->stops[i].size > MAX_STOP_BYTES)
            return FAIL(err, QUERN_ERR_ARGUMENT, "a stop string of %zu bytes: the limit is %d",
                        p->stops[i].size, MAX_STOP_BYTES);

    /* A sampler is as large as the vocabulary, so a task that waits does not keep one. */
    QuernSampler *sampler;
    TRY(qn_sampler_new(&sampler, s->info.vocab_size, &p->sampling, err));
    quern_sampler_free(sampler);
    return QUERN_OK;
}

static void *put(uint8_t **at, const void *data, size_t size) {
    void *start = *at;
    if (size) memcpy(start, data, size);
    *at += size;
    return start;
}

/* Moves what the task's prompt points to into blocks of its own. */
static QuernStatus copy_prompt(Task *task, QuernError *err) {
    Prompt *p = &task->prompt;
    Sampling *sampling = &p->sampling;
    const size_t biases_size = sampling->n_biases * sizeof(LogitBias);
    const size_t banned_size = sampling->base.n_banned * sizeof(int32_t);
    size_t size = p->n_stops * sizeof(Text) + biases_size + banned_size;
    for (size_t i = 0; i < p->n_stops; i++) size += p->stops[i].size;
    TRY(qn_account_charge(p->account, sizeof(*task) + size + p->n_ids * sizeof(int32_t), err));
    const bool is_long = qn_text_is_long(task->job->scheduler->ctx, (int)p->n_ids);
    uint8_t *at = task->copies = malloc(size + 1);
    task->text = (Tokens){malloc(p->n_ids * sizeof(int32_t)), (int32_t)p->n_ids, p->owner,
                          .long_rope = is_long};
    if (!at || !task->text.ids) return FAIL_MEMORY(err);

    memcpy(task->text.ids, p->ids, p->n_ids * sizeof(int32_t));
    Text *stops = put(&at, p->stops, p->n_stops * sizeof(Text));
    sampling->biases = put(&at, sampling->biases, biases_size);
    sampling->base.banned = put(&at, sampling->base.banned, banned_size);
    task->stream = (TextStream){.stops = stops, .min_indent = MAX(p->n_indent, 0)};
    for (size_t i = 0; i < p->n_stops; i++) {
        const Text stop = p->stops[i];
        if (stop.size)
            stops[task->stream.n_stops++] = (Text){put(&at, stop.data, stop.size), stop.size};
    }
    p->ids = NULL;
    p->stops = NULL;
    return QUERN_OK;
}

static QuernStatus take_prompt(const Scheduler *s, Task *task, const Prompt *given,
                               QuernError *err) {
    Prompt *p = &task->prompt;
    *p = *given;
    p->sampling.vocab = s->params.vocab;
    p->sampling.matcher = NULL;
    TRY(check_prompt(s, p, err));
    p->n_probs = MIN(p->n_probs, s->info.vocab_size);
    p->slot = (int32_t)((uint32_t)p->slot % s->info.slots);
    const int32_t room = s->info.max_tokens - (int32_t)p->n_ids;
    task->max_tokens = (int32_t)p->n_ids + (p->n_predict < 0 ? room : MIN(p->n_predict, room));
    return copy_prompt(task, err);
}

QuernStatus qn_submit_prompts(Scheduler *s, Job **job, const Prompt *prompts, size_t n_prompts,
                              QuernError *err) {
    TRY(qn_job_new(s, job, TASK_PROMPT, n_prompts, err));
    QuernStatus status = QUERN_OK;
    for (size_t i = 0; i < n_prompts && !status; i++) {
        status = take_prompt(s, &(*job)->tasks[i], &prompts[i], err);
        if (status) qn_name_input(*job, i, err);
    }
    return qn_job_start(job, status, err);
}

void qn_name_input(const Job *job, size_t index, QuernError *err) {
    char name[32];
    snprintf(name, sizeof(name), "input %zu", index);
    if (job->n_tasks > 1 || job->tasks->kind == TASK_TEXT) qn_error_prefix(err, name);
}

/* Events */

static bool has_token(const Task *task) {
    return task->prompt.stream && task->out.n_read < BUFFER_COUNT(task->out.tokens, int32_t);
}

/* Takes the tasks in turn, so that none holds up the others. */
static Task *find_news(Job *job) {
    for (size_t i = 0; i < job->n_tasks; i++) {
        Task *task = &job->tasks[job->cursor++ % job->n_tasks];
        if (!task->out.all_read && (task->out.finish || has_token(task))) return task;
    }
    return NULL;
}

/* The engine may move the buffers of a task that is running, so their part is copied. */
static const void *part_of(const Buffer *whole, size_t first, size_t size, Buffer *copy) {
    if (!size) return "";
    if (!copy) return whole->data + first;
    void *room = buffer_reuse(copy, size);
    return room ? memcpy(room, whole->data + first, size) : NULL;
}

static void fail_event(Task *task, Event *event) {
    static const QuernError no_memory = {QUERN_ERR_MEMORY, "out of memory", ""};
    *event = (Event){.index = event->index,
                     .slot = event->slot,
                     .finish = FINISH_FAILED,
                     .text = {"", 0},
                     .error = &no_memory};
    task->out.all_read = true;
}

/* A stream holds only what is unread. Moving that costs no more than reading did. */
static void drop_read(Task *task) {
    Output *out = &task->out;
    if (2 * out->n_read < BUFFER_COUNT(out->tokens, int32_t)) return;
    Buffer *const buffers[] = {&out->tokens, &out->text_ends, &out->logprobs};
    const size_t sizes[] = {sizeof(int32_t), sizeof(size_t), logprobs_bytes(task)};
    for (size_t i = 0; i < COUNT(buffers); i++) {
        Buffer *b = buffers[i];
        b->size -= out->n_read * sizes[i];
        memmove(b->data, b->data + out->n_read * sizes[i], b->size);
    }
    qn_account_refund(task->prompt.account, out->n_read * unread_bytes(task));
    out->n_read = 0;
}

static void read_event(Job *job, Task *task, Event *event) {
    Output *out = &task->out;
    const bool last = !has_token(task);
    const size_t n = last ? BUFFER_COUNT(out->tokens, int32_t) - out->n_read : 1;
    const size_t text_end = last ? out->text.size : ((size_t *)out->text_ends.data)[out->n_read];
    const size_t text_size = text_end - out->text_read;
    const size_t logprobs = logprobs_bytes(task);
    *event = (Event){
        .index = task - job->tasks,
        .slot = out->slot,
        .timings = out->timings,
        .text = {part_of(&out->text, out->text_read, text_size, last ? NULL : &job->text),
                 text_size},
        .n_tokens = (int32_t)n,
        .n_probs = task->prompt.n_probs,
    };
    if (n)
        event->tokens = part_of(&out->tokens, out->n_read * sizeof(int32_t), n * sizeof(int32_t),
                                last ? NULL : &job->tokens);
    if (n && logprobs)
        event->logprobs = part_of(&out->logprobs, out->n_read * logprobs, n * logprobs,
                                  last ? NULL : &job->logprobs);
    out->n_read += n;
    out->text_read = text_end;
    out->all_read = last;
    if (!last) drop_read(task);
    if (last) {
        event->finish = out->finish;
        event->stop = out->stop;
        event->embedded = out->embedded;
        event->error = out->finish == FINISH_FAILED ? &task->error : NULL;
    }
    if (!event->text.data || (n && !event->tokens) || (n && logprobs && !event->logprobs))
        fail_event(task, event);
    job->n_unread -= out->all_read;
}

Waited qn_job_wait(Job *job, double seconds, Event *event) {
    if (!job->n_unread) return WAITED_ALL;
    const double end = qn_seconds() + (seconds > 0 ? MIN(seconds, LONGEST_WAIT) : 0);
    pthread_mutex_t *lock = &job->scheduler->lock;
    pthread_mutex_lock(lock);
    Task *task;
    bool late = false;
    while (!(task = find_news(job)) && !late) late = !qn_os_wait_until(&job->news, lock, end);
    if (task) read_event(job, task, event);
    pthread_mutex_unlock(lock);
    return task ? WAITED_EVENT : WAITED_TIMEOUT;
}
