/* Whose turn it is. Jobs wait in one line, and a job goes to its back whenever one of its tasks
 * starts. A free slot goes to the job with the fewest tasks running, and then to the first in line.
 *
 * A job with nothing running need not wait for a large one to end. It takes a slot or pages from a
 * job that has several tasks running, or from a task that has had the engine to itself for a turn.
 * That task keeps its cache where there is room, and later goes on with the same bits. */
#include "base/clock.h"
#include "serve/engine.h"

/* To take pages from a task costs it as many rows again, so its turn is longer by so many times
 * that. */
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
        if (task->text.long_rope || !qn_text_is_long(s->ctx, task->text.count)) continue;
        put_back(s, task, task->ticket);
        task->text.long_rope = true;
    }
}

/* Ends a prompt that is past its time limit and in this task's way, if there is one. */
static bool clear_way(Scheduler *s, const Task *task) {
    if (task->kind != TASK_PROMPT || !task->prompt.n_predict) return false;
    for (int i = 0; i < s->n_running; i++) {
        Task *other = s->running[i];
        const double limit = other->prompt.max_prompt_seconds;
        if (limit <= 0 || other->first_token || !other->timings.n_prompt ||
            other->ticket > task->job->ticket ||
            (task->prompt.pinned && task->prompt.slot != other->slot) ||
            qn_seconds() - other->started <= limit)
            continue;
        qn_task_end(s, other, FINISH_TIME);
        return true;
    }
    return false;
}

/* One owner's requests for one slot run in order, each to its end. */
static bool must_follow(const Task *task, const Task *other) {
    if (!task->prompt.pinned || task->text.owner != other->text.owner) return false;
    if (other->prompt.pinned) return other->prompt.slot == task->prompt.slot;
    return task->kind != TASK_PROMPT && other->slot == task->prompt.slot;
}

static Task *occupant(const Scheduler *s, int slot) {
    for (int i = 0; i < s->n_running; i++)
        if (s->running[i]->slot == slot) return s->running[i];
    return NULL;
}

static bool follows_paused(const Scheduler *s, const Task *task) {
    for (const Job *job = s->queue; job && task->prompt.pinned && !task->started; job = job->next)
        if (job->waiting->started && must_follow(task, job->waiting)) return true;
    return false;
}

static int free_slot(const Scheduler *s, const Task *task) {
    if (!task->prompt.pinned) return qn_prefixes_choose(&s->prefixes, task->text);
    const Task *other = occupant(s, task->prompt.slot);
    const bool needs_slot = task->kind == TASK_PROMPT || task->kind == TASK_RESTORE;
    return other && (needs_slot || must_follow(task, other)) ? -1 : task->prompt.slot;
}

/* The running task that may have to give way to this one, or NULL. */
static Task *find_rival(const Scheduler *s, const Task *task, bool has_slot) {
    if (task->job->n_running) return NULL;
    Task *rival = task->prompt.pinned && !has_slot ? occupant(s, task->prompt.slot) : greediest(s);
    if (must_follow(task, rival)) return NULL;
    if (rival->job->n_running > 1) return is_crowded(s, task->job) ? NULL : rival;
    if (s->n_running > 1 || rival->credit > 0) return NULL;

    /* The spares cannot keep the caches of a whole line of paused jobs. */
    for (const Job *job = s->queue; job; job = job->next)
        if (job != task->job && !job->n_running && job->waiting->started) return NULL;
    return rival;
}

static bool owes_pages(const Scheduler *s, const Task *rival, const Task *task) {
    if (rival->job->n_running == 1)
        return -rival->credit >= (int64_t)TURNS_PER_LOSS * task->text.count;
    int64_t held = 0;
    for (int i = 0; i < s->n_running; i++)
        if (s->running[i]->job == rival->job) held += s->running[i]->text.count;
    return held > task->text.count;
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
