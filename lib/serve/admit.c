/* Which pages a task runs on.
 *
 * A task is let in when its prompt fits beside those that are running. Nothing is set aside for
 * what it will predict, since most texts end long before their limit. If the pages do run out, a
 * younger task goes back to the queue and later computes the same bits again. The oldest always
 * fits once it is alone, so every task ends. */
#include <assert.h>

#include "base/clock.h"
#include "serve/engine.h"

/* A shorter prefix is not worth waiting for, or keeping a copy of. */
enum { LEAST_SHARED = PAGE };

/* A newcomer may use the pages that a running prefill has yet to fill, if that needs this many
 * times more of them, since the newcomer should be done by then. */
enum { FAR_LONGER = 8 };

/* The earlier task whose prefill will compute the longest prefix of this one, beyond the `have`
 * tokens that are cached. This one then waits and shares those pages. */
static Task *find_leader(const Scheduler *s, const Task *task, int32_t have, int32_t *n_shared) {
    Task *leader = NULL;
    const uint64_t ticket = task->slot < 0 ? task->job->ticket : task->ticket;
    *n_shared = 0;
    for (int i = 0; i < s->n_running && s->running[i]->ticket < ticket; i++) {
        Task *other = s->running[i];
        if (other->decoding) continue;
        const int32_t common = qn_common_length(cache_key(other), reusable(task));
        const bool is_worth_waiting = common >= have + LEAST_SHARED;
        const bool is_still_to_come = common > cached_length(s, other);
        if (!is_worth_waiting || !is_still_to_come || common <= *n_shared) continue;
        leader = other;
        *n_shared = common;
    }
    return leader;
}

/* The end of a prompt's last picture, where other questions about it will part; or 0. */
static int32_t after_pictures(Prompt prompt) {
    if (!prompt.n_spans) return 0;
    return qn_prompt_past_picture(prompt, span_end(&prompt.spans[prompt.n_spans - 1]));
}

/* After a slot has taken what the cache had for it. */
static void plan_reading(Scheduler *s, Task *task, Match match) {
    const int32_t length = cached_length(s, task);
    qn_sequence_expect(s->ctx, task->slot, task->gen.sequence.length);
    if (!task->gen.n_predicted) {
        /* What it read itself before a pause does not count as cached. */
        Timings *t = &task->timings;
        t->n_prompt = MIN(t->n_prompt, length);
        s->stats.cached_tokens += MAX(length - t->n_prompt - t->n_cached, 0);
        t->n_cached = length - t->n_prompt;
    }
    task->leader = task->request.cold ? NULL : find_leader(s, task, length, &task->n_shared);

    /* Another text shared much with this one, but could not be cut back to there. A copy at that
     * place will serve the next prompt with the same start. */
    const bool missed_much = match.common >= LEAST_SHARED && length < match.common / 2;
    task->fork = missed_much ? match.common : after_pictures(task->gen.sequence);
}

void qn_catch_up(Scheduler *s) {
    for (int i = 0; i < s->n_running; i++) {
        Task *task = s->running[i];
        if (!task->n_shared) continue;
        if (task->leader && cached_length(s, task->leader) < task->n_shared) continue;
        const Match match = qn_prefixes_match(&s->prefixes, reusable(task), false);
        if (match.length > cached_length(s, task))
            qn_prefixes_adopt(&s->prefixes, task->slot, match);
        plan_reading(s, task, match);
    }
}

/* With one to spare, for a shared page that has to be copied or for the first new tokens. */
static int pages_to_read(const Task *task, int32_t have) {
    return DIV_UP(task->gen.sequence.length, PAGE) - DIV_UP(have, PAGE) + 1;
}

/* Small tasks may pass one that waits for pages. It waits only for those that came before it,
 * though, and then takes what it needs from the others. */
bool qn_fits(Scheduler *s, const Task *task) {
    const Job *job = task->job;
    if (task->kind != TASK_PROMPT || !s->n_running) return true;
    if (!job->n_running && job->ticket < s->running[0]->ticket) return true;
    if (is_crowded(s, job)) return false;
    int32_t have = 0, n_shared = 0;
    if (!task->request.cold) {
        have = qn_prefixes_match(&s->prefixes, reusable(task), true).length;
        find_leader(s, task, have, &n_shared);
    }
    const int own = pages_to_read(task, MAX(have, n_shared));
    int needed = own;
    for (int i = 0; i < s->n_running; i++) {
        const Task *other = s->running[i];
        const int pages = pages_to_read(other, MAX(cached_length(s, other), other->n_shared));
        const bool lends_pages = !job->n_running && !n_shared && pages >= FAR_LONGER * own;
        if (!lends_pages) needed += pages;
    }
    return needed <= qn_prefixes_room(&s->prefixes);
}

QuernStatus qn_charge_matcher(Task *task) {
    const Matcher *matcher = task->gen.matcher;
    const size_t size = matcher ? qn_matcher_bytes(matcher) : 0;
    if (size <= task->matcher_bytes) return QUERN_OK;
    TRY(qn_account_charge(task->request.account, size - task->matcher_bytes, &task->error));
    task->matcher_bytes = size;
    return QUERN_OK;
}

/* A task that was preempted has started already. */
static QuernStatus start_generation(Task *task) {
    if (task->started) return QUERN_OK;
    task->started = qn_seconds();
    /* This fails if the account has been refused before, and then no more work is spent on it. */
    TRY(qn_account_charge(task->request.account, 0, &task->error));
    TRY(qn_generation_start(&task->gen, &task->error));
    return qn_charge_matcher(task);
}

QuernStatus qn_seat(Scheduler *s, Task *task, int slot) {
    assert(task->slot < 0 && s->n_running < s->info.slots);
    TRY(start_generation(task));

    /* Even a cold task goes on from where it paused. */
    CacheKey sought = reusable(task);
    if (task->request.cold && task->reached < sought.prompt.length)
        sought.prompt = qn_prompt_prefix(sought.prompt, task->reached);
    const Match match = qn_prefixes_match(&s->prefixes, sought, false);
    qn_prefixes_claim(&s->prefixes, slot, cache_key(task), &task->gen.sequence, match);
    task->slot = slot;
    int at = s->n_running++;
    for (; at && s->running[at - 1]->ticket > task->ticket; at--)
        s->running[at] = s->running[at - 1];
    s->running[at] = task;
    task->job->n_running++;
    plan_reading(s, task, match);

    /* Its turn covers what it has to compute again and as much new work, so that tasks that preempt
     * each other still make progress. */
    const int32_t lost = MAX(task->reached - cached_length(s, task), 0);
    task->credit = lost + MAX(lost, TURN_ROWS);
    task->n_read = 0;
    return QUERN_OK;
}

static void leave(Scheduler *s, Task *task, Prompt kept) {
    qn_speculator_stop(s->speculator, task->slot);
    qn_release_tiles(s, task);
    qn_prefixes_release(&s->prefixes, task->slot, kept);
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
    leave(s, task, task->gen.sequence);
    task->gen.sequence = (Prompt){0};
}

void qn_unseat(Scheduler *s, Task *task) {
    task->reached = cached_length(s, task);
    Prompt copy;
    if (qn_prompt_copy(&copy, task->gen.sequence, NULL)) quern_sequence_drop(s->ctx, task->slot);
    leave(s, task, copy);
}

bool qn_make_room(Scheduler *s) {
    const int n_sequences = s->prefixes.n_sequences;
    memset(s->growth, 0, n_sequences * sizeof(*s->growth));
    for (int i = 0; i < s->n_running; i++) s->growth[s->running[i]->slot] = s->running[i]->n_rows;
    for (; !qn_context_has_room(s->ctx, s->growth); s->stats.evictions++)
        if (!qn_prefixes_evict(&s->prefixes)) return false;
    return true;
}
