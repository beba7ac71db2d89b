/* Which pages a task runs on.
 *
 * A task is let in when its prompt fits beside those that are running. Nothing is set aside for
 * what it will predict, since most texts end long before their limit. If the pages do run out, a
 * younger task goes back to the queue and later computes the same bits again. The oldest always
 * fits once it is alone, so every task ends. */
#include <stdlib.h>

#include "base/clock.h"
#include "serve/engine.h"

/* A shorter prefix is not worth waiting for, or keeping a copy of. */
enum { LEAST_SHARED = PAGE };

/* A prompt that has so many times more to read than another lends it the pages meanwhile. */
enum { FAR_LONGER = 8 };

static int32_t length_of(const Scheduler *s, const Task *task) {
    return quern_sequence_length(s->ctx, task->slot);
}

/* The earlier task that has yet to read the longest part of this one's text. */
static Task *find_leader(const Scheduler *s, const Task *task, int32_t have, int32_t *n_shared) {
    Task *leader = NULL;
    const uint64_t ticket = task->slot < 0 ? task->job->ticket : task->ticket;
    *n_shared = 0;
    for (int i = 0; i < s->n_running && s->running[i]->ticket < ticket; i++) {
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
static void plan_reading(Scheduler *s, Task *task, Match match) {
    const int32_t length = length_of(s, task);
    qn_sequence_expect(s->ctx, task->slot, task->text.count);
    if (!task->first_token) {
        /* What it read itself before a pause does not count as cached. */
        Timings *t = &task->timings;
        t->n_prompt = MIN(t->n_prompt, length);
        s->stats.cached_tokens += MAX(length - t->n_prompt - t->n_cached, 0);
        t->n_cached = length - t->n_prompt;
    }
    task->leader = task->prompt.cold ? NULL : find_leader(s, task, length, &task->n_shared);
    task->fork = match.common >= LEAST_SHARED && length < match.common / 2 ? match.common : 0;
}

void qn_catch_up(Scheduler *s) {
    for (int i = 0; i < s->n_running; i++) {
        Task *task = s->running[i];
        if (!task->n_shared || (task->leader && length_of(s, task->leader) < task->n_shared))
            continue;
        const Match match = qn_prefixes_match(&s->prefixes, reusable(task), false);
        if (match.length > length_of(s, task)) qn_prefixes_adopt(&s->prefixes, task->slot, match);
        plan_reading(s, task, match);
    }
}

/* With one to spare, for a shared page that has to be copied or for the first new tokens. */
static int pages_to_read(const Task *task, int32_t have) {
    return DIV_UP(task->text.count, PAGE) - DIV_UP(have, PAGE) + 1;
}

/* Small tasks may pass one that waits for pages. It waits only for those that came before it,
 * though, and then takes what it needs from the others. */
bool qn_fits(Scheduler *s, const Task *task) {
    const Job *job = task->job;
    if (task->kind != TASK_PROMPT || !s->n_running) return true;
    if (!job->n_running && job->ticket < s->running[0]->ticket) return true;
    if (is_crowded(s, job)) return false;
    int32_t have = 0, n_shared = 0;
    if (!task->prompt.cold) {
        have = qn_prefixes_match(&s->prefixes, reusable(task), true).length;
        find_leader(s, task, have, &n_shared);
    }
    const int own = pages_to_read(task, MAX(have, n_shared));
    int needed = own;
    for (int i = 0; i < s->n_running; i++) {
        const Task *other = s->running[i];
        const int pages = pages_to_read(other, MAX(length_of(s, other), other->n_shared));
        if (job->n_running || n_shared || pages < FAR_LONGER * own) needed += pages;
    }
    return needed <= qn_prefixes_room(&s->prefixes);
}

QuernStatus qn_charge_matcher(Task *task) {
    const Matcher *matcher = task->prompt.sampling.matcher;
    const size_t size = matcher ? qn_matcher_bytes(matcher) : 0;
    if (size <= task->matcher_bytes) return QUERN_OK;
    TRY(qn_account_charge(task->prompt.account, size - task->matcher_bytes, &task->error));
    task->matcher_bytes = size;
    return QUERN_OK;
}

/* A sampler and a matcher can be large, so a task has them only from its start to its end. */
static QuernStatus equip(Scheduler *s, Task *task) {
    if (task->started) return QUERN_OK;
    task->started = qn_seconds();
    Prompt *p = &task->prompt;
    TRY(qn_account_charge(p->account, 0, &task->error)); /* a refused job costs no more work */
    if (p->grammar) TRY(qn_matcher_new(&p->sampling.matcher, p->grammar, &task->error));
    TRY(qn_charge_matcher(task));
    return qn_sampler_new(&task->sampler, s->info.vocab_size, &p->sampling, &task->error);
}

void qn_unequip(Task *task) {
    quern_sampler_free(task->sampler);
    qn_matcher_free(task->prompt.sampling.matcher);
    qn_account_refund(task->prompt.account, task->matcher_bytes);
}

QuernStatus qn_seat(Scheduler *s, Task *task, int slot) {
    TRY(equip(s, task));
    int32_t *ids = realloc(task->text.ids, task->max_tokens * sizeof(*ids));
    if (!ids) return FAIL_MEMORY(&task->error);
    task->text.ids = ids;

    /* Even a cold task goes on from where it paused. */
    Tokens sought = reusable(task);
    if (task->prompt.cold) sought.count = MIN(sought.count, task->reached);
    const Match match = qn_prefixes_match(&s->prefixes, sought, false);
    qn_prefixes_claim(&s->prefixes, slot, task->text, match);
    task->slot = slot;
    int at = s->n_running++;
    for (; at && s->running[at - 1]->ticket > task->ticket; at--)
        s->running[at] = s->running[at - 1];
    s->running[at] = task;
    task->job->n_running++;
    plan_reading(s, task, match);

    /* A turn brings at least as much that is new as it has to compute again. */
    const int32_t lost = MAX(task->reached - length_of(s, task), 0);
    task->credit = lost + MAX(lost, TURN_ROWS);
    task->n_read = 0;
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
    task->job->n_running--;
    task->slot = -1;
    task->decoding = task->drafting = false;
}

void qn_vacate(Scheduler *s, Task *task) {
    leave(s, task, task->text.ids);
    task->text.ids = NULL;
}

void qn_unseat(Scheduler *s, Task *task) {
    task->reached = length_of(s, task);
    int32_t *ids = qn_copy_ids(task->text.ids, task->text.count);
    if (!ids) quern_sequence_drop(s->ctx, task->slot);
    leave(s, task, ids);
}

bool qn_make_room(Scheduler *s) {
    const int n_sequences = s->prefixes.n_sequences;
    memset(s->growth, 0, n_sequences * sizeof(*s->growth));
    for (int i = 0; i < s->n_running; i++) s->growth[s->running[i]->slot] = s->running[i]->n_rows;
    for (; !qn_context_has_room(s->ctx, s->growth); s->stats.evictions++)
        if (!qn_prefixes_evict(&s->prefixes)) return false;
    return true;
}
