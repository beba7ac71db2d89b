/* Who runs, and on which pages.
 *
 * A task is let in when its prompt fits beside those that are running. Nothing is set aside for
 * what it will predict, since most texts end long before their limit. If the pages do run out, the
 * youngest task goes back to the queue and later computes the same bits again. The oldest always
 * fits once it is alone, so every task ends. */
#include <stdlib.h>

#include "base/clock.h"
#include "serve/engine.h"

/* A shorter prefix is not worth waiting for, or keeping a copy of. */
enum { LEAST_SHARED = PAGE };

static int32_t length_of(const Scheduler *s, const Task *task) {
    return quern_sequence_length(s->ctx, task->slot);
}

/* The earlier task that has yet to read the longest part of this one's text. */
static Task *find_leader(const Scheduler *s, const Task *task, int32_t have, int32_t *n_shared) {
    Task *leader = NULL;
    *n_shared = 0;
    for (int i = 0; i < s->n_running && s->running[i]->ticket < task->ticket; i++) {
        Task *other = s->running[i];
        if (other->decoding) continue;
        const int32_t common = qn_common_length(other->text, reusable(task));
        if (common < have + LEAST_SHARED || common <= MAX(*n_shared, length_of(s, other))) continue;
        leader = other;
        *n_shared = common;
    }
    return leader;
}

/* After a slot has taken what the cache had for it. */
static void plan_reading(Scheduler *s, Task *task, Match match, int32_t had) {
    const int32_t length = length_of(s, task);
    if (!task->first_token) {
        task->timings.n_cached += length - had;
        s->stats.cached_tokens += length - had;
    }
    task->leader = task->prompt.cold ? NULL : find_leader(s, task, length, &task->n_shared);
    task->fork = match.common >= LEAST_SHARED && length < match.common / 2 ? match.common : 0;
}

void qn_catch_up(Scheduler *s) {
    for (int i = 0; i < s->n_running; i++) {
        Task *task = s->running[i];
        if (!task->n_shared || (task->leader && length_of(s, task->leader) < task->n_shared))
            continue;
        const int32_t had = length_of(s, task);
        const Match match = qn_prefixes_match(&s->prefixes, reusable(task), false);
        if (match.length > had) qn_prefixes_adopt(&s->prefixes, task->slot, match);
        plan_reading(s, task, match, had);
    }
}

/* With one to spare, for a shared page that has to be copied or for the first new tokens. */
static int pages_to_read(const Task *task, int32_t have) {
    return DIV_UP(task->text.count, PAGE) - DIV_UP(have, PAGE) + 1;
}

static bool fits(Scheduler *s, const Task *task) {
    if (!s->n_running) return true;
    if (s->crowded) return false;
    int32_t have = 0, n_shared = 0;
    if (!task->prompt.cold) {
        have = qn_prefixes_match(&s->prefixes, reusable(task), true).length;
        find_leader(s, task, have, &n_shared);
    }
    int needed = pages_to_read(task, MAX(have, n_shared));
    for (int i = 0; i < s->n_running; i++) {
        const Task *other = s->running[i];
        needed += pages_to_read(other, MAX(length_of(s, other), other->n_shared));
    }
    return needed <= qn_prefixes_room(&s->prefixes);
}

static QuernStatus equip(Scheduler *s, Task *task) {
    if (task->started) return QUERN_OK;
    task->started = qn_seconds();
    return qn_sampler_new(&task->sampler, s->info.vocab_size, &task->prompt.sampling, &task->error);
}

static QuernStatus seat(Scheduler *s, Task *task, int slot) {
    TRY(equip(s, task));
    int32_t *ids = realloc(task->text.ids, task->max_tokens * sizeof(*ids));
    if (!ids) return FAIL_MEMORY(&task->error);
    task->text.ids = ids;

    const Match match = task->prompt.cold ? (Match){.seq = -1}
                                          : qn_prefixes_match(&s->prefixes, reusable(task), false);
    qn_prefixes_claim(&s->prefixes, slot, task->text, match);
    task->slot = slot;
    int at = s->n_running++;
    for (; at && s->running[at - 1]->ticket > task->ticket; at--)
        s->running[at] = s->running[at - 1];
    s->running[at] = task;
    plan_reading(s, task, match, 0);
    return QUERN_OK;
}

static void leave(Scheduler *s, Task *task, int32_t *ids_to_keep) {
    qn_speculator_stop(s->speculator, task->slot);
    qn_prefixes_release(&s->prefixes, task->slot, ids_to_keep);
    int n = 0;
    for (int i = 0; i < s->n_running; i++) {
        Task *other = s->running[i];
        if (other->leader == task) other->leader = NULL;
        if (other != task) s->running[n++] = other;
    }
    s->n_running = n;
    task->slot = -1;
    task->decoding = task->drafting = false;
}

void qn_vacate(Scheduler *s, Task *task) {
    leave(s, task, task->text.ids);
    task->text.ids = NULL;
}

void qn_preempt(Scheduler *s) {
    Task *task = s->running[s->n_running - 1];
    const size_t size = task->text.count * sizeof(int32_t);
    int32_t *ids = malloc(size);
    if (ids)
        memcpy(ids, task->text.ids, size);
    else
        quern_sequence_drop(s->ctx, task->slot);
    leave(s, task, ids);
    if (!task->first_token) task->timings.n_cached = task->timings.n_prompt = 0;

    Task **link = &s->queue;
    while (*link && (*link)->ticket < task->ticket) link = &(*link)->next;
    task->next = *link;
    *link = task;
    s->crowded = true;
    s->stats.preemptions++;
}

bool qn_make_room(Scheduler *s) {
    const int n_sequences = s->prefixes.n_sequences;
    memset(s->growth, 0, n_sequences * sizeof(*s->growth));
    for (int i = 0; i < s->n_running; i++) s->growth[s->running[i]->slot] = s->running[i]->n_rows;
    for (; !qn_cache_has_room(&s->ctx->cache, s->growth, n_sequences); s->stats.evictions++)
        if (!qn_prefixes_evict(&s->prefixes)) return false;
    return true;
}

/* Ends a prompt that is past its time limit and in this task's way, if there is one. */
static bool clear_way(Scheduler *s, const Task *task) {
    if (task->kind != TASK_PROMPT || !task->prompt.n_predict) return false;
    for (int i = 0; i < s->n_running; i++) {
        Task *other = s->running[i];
        const double limit = other->prompt.max_prompt_seconds;
        if (limit <= 0 || other->first_token || !other->timings.n_prompt ||
            other->ticket > task->ticket ||
            (task->prompt.pinned && task->prompt.slot != other->slot) ||
            qn_seconds() - other->started <= limit)
            continue;
        qn_task_end(s, other, FINISH_TIME);
        return true;
    }
    return false;
}

static int free_slot(const Scheduler *s, const Task *task) {
    if (!task->prompt.pinned) return qn_prefixes_choose(&s->prefixes, task->text);
    return s->prefixes.holdings[task->prompt.slot].busy ? -1 : task->prompt.slot;
}

/* A task may pass those that wait for a slot of their own, but not one that waits for pages: a long
 * prompt would never get them. */
void qn_admit(Scheduler *s) {
    for (Task **link = &s->queue, *task; (task = *link);) {
        const int slot = free_slot(s, task);
        if (slot >= 0 && (task->kind != TASK_PROMPT || fits(s, task))) {
            *link = task->next;
            if (task->kind != TASK_PROMPT)
                qn_task_end(s, task, qn_slot_act(s, task) ? FINISH_FAILED : FINISH_EOS);
            else if (seat(s, task, slot))
                qn_task_end(s, task, FINISH_FAILED);
        } else if (clear_way(s, task)) {
            link = &s->queue;
        } else if (slot < 0) {
            link = &task->next;
        } else {
            break;
        }
    }
}
