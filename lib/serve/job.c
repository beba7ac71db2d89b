/* A request thread's side: checking and copying a job, reading its events, and closing it. */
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
        void *const blocks[] = {task->copies,       task->to_embed.ids, out->tokens.data,
                                out->logprobs.data, out->text.data,     task->values,
                                out->text_ends.data};
        for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
        qn_generation_free(&task->gen);
    }
    pthread_cond_destroy(&job->news);
    free(job->tokens.data);
    free(job->logprobs.data);
    free(job->text.data);
    free(job);
}

/* Completions */

static QuernStatus check_params(const Scheduler *s, const GenerationParams *p, QuernError *err) {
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
    TRY(qn_generation_check_shift(&p->shift, qn_context_graph(s->ctx), err));
    return qn_generation_check_sampling(&p->sampling, s->info.vocab_size, err);
}

static void *put(uint8_t **at, const void *data, size_t size) {
    void *start = *at;
    if (size) memcpy(start, data, size);
    *at += size;
    return start;
}

static size_t copied_bytes(const GenerationParams *p) {
    size_t size = p->n_stops * sizeof(Text) + qn_sampling_bytes(&p->sampling);
    for (size_t i = 0; i < p->n_stops; i++) size += p->stops[i].size;
    return size;
}

/* Moves what the parameters point to into a block of copied_bytes(), in falling order of alignment.
 * Empty stop strings are left out. */
static void copy_arrays(GenerationParams *p, uint8_t *at) {
    Text *stops = put(&at, p->stops, p->n_stops * sizeof(Text));
    at = qn_sampling_copy(&p->sampling, at);
    size_t n_stops = 0;
    for (size_t i = 0; i < p->n_stops; i++) {
        const Text stop = p->stops[i];
        if (stop.size) stops[n_stops++] = (Text){put(&at, stop.data, stop.size), stop.size};
    }
    p->stops = stops;
    p->n_stops = n_stops;
}

static QuernStatus take_prompt(const Scheduler *s, Task *task, const CompletionRequest *given,
                               Prompt prompt, QuernError *err) {
    const SchedulerInfo *info = &s->info;
    GenerationParams params = given->params;
    params.sampling.vocab = s->params.vocab;
    params.sampling.matcher = NULL;
    TRY(qn_prompt_check(prompt, info->vocab_size, info->max_tokens, err));
    TRY(qn_check_spans(s, prompt, err));
    TRY(check_params(s, &params, err));
    params.n_probs = MIN(params.n_probs, info->vocab_size);

    task->request = *given;
    task->request.prompt = (Prompt){0};
    task->request.params = (GenerationParams){0};
    task->request.slot = (int32_t)((uint32_t)given->slot % info->slots);
    task->long_rope = qn_text_is_long(s->ctx, prompt.length);

    const size_t size = copied_bytes(&params);
    TRY(qn_account_charge(given->account, sizeof(*task) + size + qn_prompt_bytes(prompt), err));
    task->copies = malloc(size + 1);
    if (!task->copies) return FAIL_MEMORY(err);
    copy_arrays(&params, task->copies);
    return qn_generation_init(&task->gen, prompt, &params, info->vocab_size, info->max_tokens, err);
}

static QuernStatus take_completion(const Scheduler *s, Task *task, const CompletionRequest *given,
                                   QuernError *err) {
    const Graph *graph = qn_context_graph(s->ctx);
    if (!has_entry(graph, ENTRY_ENCODER)) return take_prompt(s, task, given, given->prompt, err);
    Prompt text;
    QuernStatus status = qn_prompt_copy(&text, given->prompt, err);
    if (!status) status = qn_prompt_start_answer(&text, graph, err);
    if (!status) status = take_prompt(s, task, given, text, err);
    qn_prompt_free(&text);
    return status;
}

QuernStatus qn_submit_completions(Scheduler *s, Job **job, const CompletionRequest *completions,
                                  size_t n_completions, QuernError *err) {
    TRY(qn_job_new(s, job, TASK_PROMPT, n_completions, err));
    QuernStatus status = QUERN_OK;
    for (size_t i = 0; i < n_completions && !status; i++) {
        status = take_completion(s, &(*job)->tasks[i], &completions[i], err);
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
    return task->request.stream && task->out.n_read < BUFFER_COUNT(task->out.tokens, int32_t);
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

/* Frees what a stream has read, once that is half of its buffers, so that moving the rest to the
 * front takes linear time over the whole stream. */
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
    qn_account_refund(task->request.account, out->n_read * unread_bytes(task));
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
        .n_probs = task->gen.params.n_probs,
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
