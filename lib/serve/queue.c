/* Whose turn it is. Jobs wait in one line, and a job goes to its back whenever one of its tasks
 * starts. A free slot goes to the job with the fewest tasks running, and then to the first in line.
 *
 * A job with nothing running need not wait for a large one to end. It takes a slot or pages from a
 * job that has several tasks running, or from a task that has had the engine to itself for a turn.
 * That task keeps its cache where there is room, and later goes on with the same bits. */
#include <assert.h>

#include "base/clock.h"
#include "serve/engine.h"

/* A task that loses pages has to compute them again. So it keeps them until it has overrun its turn
 * by this many times the rows that it would lose. */
enum { TURNS_PER_LOSS = 4 };

void qn_queue_add(Scheduler *s, Job *job) {
    Job **link = &s->queue;
    while (*link && (*link)->ticket < job->ticket) link = &(*link)->next;
    job->next = *link;
    *link = job;
}

static void leave_line(Scheduler *s, const Job *job) {
    Job **link = &s->queue;
    while (*link != job) link = &(*link)->next;
    *link = job->next;
}

Task *qn_queue_take(Scheduler *s, Job *job) {
    Task *task = job->waiting;
    assert(task);
    leave_line(s, job);
    job->waiting = task->next;
    task->ticket = job->ticket;
    job->ticket = s->n_tickets++;
    if (job->waiting) qn_queue_add(s, job);
    return task;
}

static void put_back(Scheduler *s, Task *task, uint64_t ticket) {
    Job *job = task->job;
    qn_unseat(s, task);
    if (job->waiting) leave_line(s, job);
    task->next = job->waiting;
    job->waiting = task;
    job->ticket = ticket;
    qn_queue_add(s, job);
}

/* The youngest task of the job that has the most running. It is the oldest of all only if alone. */
static Task *greediest(const Scheduler *s) {
    assert(s->n_running > 0);
    Task *found = s->running[s->n_running - 1];
    for (int i = s->n_running - 1; i-- > 0;)
        if (s->running[i]->job->n_running > found->job->n_running) found = s->running[i];
    return found;
}

void qn_preempt(Scheduler *s) {
    Task *task = greediest(s);
    task->job->crowded_until = s->n_ended + 1;
    put_back(s, task, task->ticket);
    s->stats.preemptions++;
}

void qn_switch_factors(Scheduler *s) {
    for (int i = s->n_running; i-- > 0;) {
        Task *task = s->running[i];
        if (task->long_rope || !qn_text_is_long(s->ctx, task->gen.sequence.length)) continue;
        put_back(s, task, task->ticket);
        task->long_rope = true;
    }
}

void qn_shift_text(Scheduler *s, Task *task) {
    quern_sequence_cut(s->ctx, task->slot, task->gen.discard.first);
    put_back(s, task, s->n_tickets++);
    qn_generation_shift(&task->gen);
    task->long_rope = qn_text_is_long(s->ctx, task->gen.sequence.length);
    task->timings.shifted = true;
}

/* A prefill has to have done some work before its time limit counts. */
static bool is_late(const Task *task) {
    const double limit = task->request.max_prompt_seconds;
    if (limit <= 0 || task->gen.n_predicted || !task->timings.n_prompt) return false;
    return qn_seconds() - task->started > limit;
}

/* Ends a prefill that is past its time limit and in this task's way, if there is one. */
static bool clear_way(Scheduler *s, const Task *task) {
    if (task->kind != TASK_PROMPT || !task->gen.params.n_predict) return false;
    for (int i = 0; i < s->n_running; i++) {
        Task *other = s->running[i];
        const bool came_first = other->ticket <= task->job->ticket;
        const bool slot_would_do = !task->request.pinned || task->request.slot == other->slot;
        if (!came_first || !slot_would_do || !is_late(other)) continue;
        qn_task_end(s, other, FINISH_TIME);
        return true;
    }
    return false;
}

/* One owner's requests for one slot run in order, each to its end. */
static bool must_follow(const Task *task, const Task *other) {
    if (!task->request.pinned || task->request.owner != other->request.owner) return false;
    if (other->request.pinned) return other->request.slot == task->request.slot;
    return task->kind != TASK_PROMPT && other->slot == task->request.slot;
}

static Task *occupant(const Scheduler *s, int slot) {
    for (int i = 0; i < s->n_running; i++)
        if (s->running[i]->slot == slot) return s->running[i];
    return NULL;
}

/* Whether a new task has to let a preempted one go on first. */
static bool follows_paused(const Scheduler *s, const Task *task) {
    if (!task->request.pinned || task->started) return false;
    for (const Job *job = s->queue; job; job = job->next)
        if (job->waiting->started && must_follow(task, job->waiting)) return true;
    return false;
}

/* The slot that a task could start in now, or -1. */
static int free_slot(const Scheduler *s, const Task *task) {
    if (!task->request.pinned) return qn_prefixes_choose(&s->prefixes, cache_key(task));
    const Task *other = occupant(s, task->request.slot);
    const bool needs_slot = task->kind == TASK_PROMPT || task->kind == TASK_RESTORE;
    return other && (needs_slot || must_follow(task, other)) ? -1 : task->request.slot;
}

/* The running task that may have to give way to this one, or NULL. */
static Task *find_rival(const Scheduler *s, const Task *task, bool has_slot) {
    if (task->job->n_running) return NULL;
    const bool awaits_own_slot = task->request.pinned && !has_slot;
    Task *rival = awaits_own_slot ? occupant(s, task->request.slot) : greediest(s);
    if (must_follow(task, rival)) return NULL;
    if (rival->job->n_running > 1) return is_crowded(s, task->job) ? NULL : rival;
    if (s->n_running > 1 || rival->credit > 0) return NULL;

    /* The spares cannot keep the caches of a whole line of paused jobs. */
    for (const Job *job = s->queue; job; job = job->next)
        if (job != task->job && !job->n_running && job->waiting->started) return NULL;
    return rival;
}

/* Whether the rival has had enough, of time or of the cache, that the task may take its pages. */
static bool owes_pages(const Scheduler *s, const Task *rival, const Task *task) {
    if (rival->job->n_running == 1)
        return -rival->credit >= (int64_t)TURNS_PER_LOSS * task->gen.sequence.length;
    int64_t held = 0;
    for (int i = 0; i < s->n_running; i++)
        if (s->running[i]->job == rival->job) held += s->running[i]->gen.sequence.length;
    return held > task->gen.sequence.length;
}

static void start(Scheduler *s, Job *job, int slot) {
    Task *task = qn_queue_take(s, job);
    if (task->kind != TASK_PROMPT)
        qn_task_end(s, task, qn_slot_act(s, task) ? FINISH_FAILED : FINISH_EOS);
    else if (qn_seat(s, task, slot))
        qn_task_end(s, task, FINISH_FAILED);
}

/* Returns whether the job's next task started, or another made way for it. */
static bool advance(Scheduler *s, Job *job) {
    const Task *task = job->waiting;
    if (follows_paused(s, task)) return false;
    const int slot = free_slot(s, task);
    if (slot >= 0 && qn_fits(s, task)) {
        start(s, job, slot);
        return true;
    }
    if (clear_way(s, task)) return true;

    Task *rival = find_rival(s, task, slot >= 0);
    if (!rival) return false;

    /* A task that has a slot and did not start lacks pages. */
    const bool has_pages = slot < 0 && qn_fits(s, task);
    if (!has_pages && !owes_pages(s, rival, task)) return false;
    if (!has_pages) rival->job->crowded_until = s->n_ended + 1;
    qn_prefixes_keep(&s->prefixes, rival->slot, false);
    put_back(s, rival, s->n_tickets++);
    s->stats.preemptions++;
    if (has_pages || qn_fits(s, task)) start(s, job, free_slot(s, task));
    return true;
}

static bool advance_one(Scheduler *s) {
    for (int n_running = 0; n_running <= s->n_running; n_running++)
        for (Job *job = s->queue; job; job = job->next)
            if (job->n_running == n_running && advance(s, job)) return true;
    return false;
}

void qn_admit(Scheduler *s) {
    do {
        /* Of the idle caches, those that paused tasks will go on from are the last to go. */
        for (const Job *job = s->queue; job; job = job->next)
            if (job->waiting->started) qn_prefixes_refresh(&s->prefixes, reusable(job->waiting));
    } while (advance_one(s));
}
