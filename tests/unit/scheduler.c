/* What a scheduler reuses, refuses and gives up, one case at a time. */
#include <sched.h>
#include <semaphore.h>

#include "grammar/grammar.h"
#include "serve/engine.h"
#include "served.h"

#define EACH_MODEL(model)                                                                          \
    for (int kinds = FULL; kinds <= MIXED && ((model) = model_of_kind(kinds));                     \
         kinds++, quern_model_close(model))

TEST(a_repeated_prompt_and_growing_conversations_stay_warm) {
    enum { TALKS = 2, REPLY = 40, QUESTION = 25 };
    QuernModel *model;
    uint64_t seed = 1;
    EACH_MODEL(model) {
        Scheduler *s =
            scheduler_for(model, (SchedulerParams){.context = {.length = 2 * LONGEST, 1}});
        int32_t ids[TALKS][LONGEST];
        Result r;
        for (int talk = 0; talk < TALKS; talk++) {
            random_ids(ids[talk], LONGEST, &seed);
            ids[talk][0] = talk;
            assert_int_equal(run_checked(s, model, probe(ids[talk], 100, REPLY), &r), 0);
            assert_int_equal(run_checked(s, model, probe(ids[talk], 100, REPLY), &r), 99);
        }
        /* Templates rewrite replies, so only the earlier prompt comes again. */
        for (int n = 100; n < 250; n += REPLY + QUESTION)
            for (int talk = 0; talk < TALKS; talk++) {
                const Prompt next = probe(ids[talk], n + REPLY + QUESTION, REPLY);
                assert_true(run_checked(s, model, next, &r) >= n);
            }
        Prompt cold = probe(ids[1], 295, 1);
        cold.cold = true;
        assert_int_equal(run_checked(s, model, cold, &r), 0);
        qn_scheduler_free(s);
    }
}

TEST(a_common_prefix_is_computed_once) {
    enum { N = 4, STEM = 150, OWN = 40 };
    QuernModel *model;
    uint64_t seed = 2;
    EACH_MODEL(model) {
        Scheduler *s =
            scheduler_for(model, (SchedulerParams){.context = {.length = LONGEST, N, 64}});
        int32_t ids[N + 1][STEM + OWN];
        Prompt prompts[N + 1];
        for (int i = 0; i <= N; i++) {
            random_ids(ids[i], STEM + OWN, &seed);
            if (i) memcpy(ids[i], ids[0], STEM * sizeof(int32_t));
            ids[i][STEM] = i;
            prompts[i] = probe(ids[i], STEM + OWN, 20);
        }
        Result results[N], plain;
        finish_job(submit(s, prompts, N), results, N);
        for (int i = 0; i < N; i++) {
            decode_plainly(&plain, model, NULL, prompts[i]);
            assert_same(&results[i], &plain);
            assert_int_equal(results[i].timings.n_cached, i ? STEM : 0);
        }
        const SchedulerStats stats = qn_scheduler_stats(s);
        assert_int_equal(stats.prompt_tokens, STEM + N * OWN);
        assert_true(stats.decode_turns > 3 * stats.decode_passes);
        qn_scheduler_free(s);

        /* One after another, a model that forgets learns from the second where they part. */
        s = scheduler_for(model, (SchedulerParams){.context = {.length = 2 * LONGEST, 1}});
        for (int i = 0; i <= N; i++)
            assert_int_equal(run_checked(s, model, prompts[i], &plain), i > !!kinds ? STEM : 0);
        qn_scheduler_free(s);
    }
}

TEST(the_cache_that_was_used_longest_ago_goes_first) {
    QuernModel *model = model_of_kind(FULL);
    Scheduler *s = scheduler_for(model, (SchedulerParams){.context.sequences = 1});
    int32_t ids[3][LONGEST];
    uint64_t seed = 3;
    for (int i = 0; i < 3; i++) {
        random_ids(ids[i], LONGEST, &seed);
        ids[i][0] = i;
    }
    Result r;
    const int order[] = {0, 1, 0, 2, 0}, cached[] = {0, 0, 224, 0, 224};
    for (size_t i = 0; i < COUNT(order); i++)
        assert_int_equal(run_checked(s, model, probe(ids[order[i]], 224, 0), &r), cached[i]);
    assert_in_range(run_checked(s, model, probe(ids[1], 224, 0), &r), 0, 128);
    qn_scheduler_free(s);
    quern_model_close(model);
}

TEST(requests_that_each_need_the_whole_context_all_finish) {
    enum { N = 3 };
    QuernModel *model;
    uint64_t seed = 4;
    EACH_MODEL(model) {
        Scheduler *s = scheduler_for(model, (SchedulerParams){.context.sequences = N});
        int32_t ids[N][10];
        Prompt prompts[N];
        for (int i = 0; i < N; i++) {
            random_ids(ids[i], 10, &seed);
            prompts[i] = probe(ids[i], 10, -1);
        }
        Result results[N], plain;
        finish_job(submit(s, prompts, N), results, N);
        for (int i = 0; i < N; i++) {
            decode_plainly(&plain, model, NULL, prompts[i]);
            assert_same(&results[i], &plain);
            assert_int_equal(results[i].finish, FINISH_CONTEXT);
        }
        assert_in_range(qn_scheduler_stats(s).preemptions, 2, 4);
        qn_scheduler_free(s);
    }
}

/* A request that holds the engine at each of its tokens, until the test lets it go on. */
typedef struct Gate {
    sem_t reached, opened;
    Scheduler *scheduler;
    Job *job;
    int n_left;
} Gate;

static Text wait_at_gate(const void *arg, int32_t id) {
    Gate *gate = (Gate *)arg;
    (void)id;
    sem_post(&gate->reached);
    sem_wait(&gate->opened);
    return TEXT("");
}

static const int32_t ZEROS[LONGEST + 1], ONE[] = {1};

static void start_gate(Gate *gate, SchedulerParams params, int n_tokens) {
    QuernModel *model = model_of_kind(FULL);
    *gate = (Gate){.scheduler = scheduler_for(model, params), .n_left = n_tokens};
    quern_model_close(model);
    sem_init(&gate->reached, 0, 0);
    sem_init(&gate->opened, 0, 0);
    const Prompt prompt = {
        ONE, 1, n_tokens, .stream = true, .spell = wait_at_gate, .spell_arg = gate};
    gate->job = submit(gate->scheduler, &prompt, 1);
    sem_wait(&gate->reached);
}

static void step_gate(Gate *gate, int n_tokens) {
    while (n_tokens--) {
        sem_post(&gate->opened);
        if (--gate->n_left) sem_wait(&gate->reached);
    }
}

static void open_gate(Gate *gate) {
    for (; gate->n_left; gate->n_left--) sem_post(&gate->opened);
}

/* Nobody has read the gate's events until now, and that held up nothing. */
static Result end_gate(Gate *gate) {
    Result result;
    open_gate(gate);
    finish_job(gate->job, &result, 1);
    qn_scheduler_free(gate->scheduler);
    return result;
}

TEST(streams_and_short_prompts_flow_past_a_long_prompt) {
    Gate gate;
    start_gate(&gate, (SchedulerParams){.context = {.length = LONGEST, 3, 16}}, 40);
    const Prompt slow = probe(ZEROS, 300, 1), quick = probe((int32_t[]){2, 3, 4}, 3, 1);
    Job *slow_job = submit(gate.scheduler, &slow, 1),
        *quick_job = submit(gate.scheduler, &quick, 1);
    step_gate(&gate, 6);

    Event event;
    SlotState slots[3];
    qn_scheduler_slots(gate.scheduler, 0, slots);
    assert_true(slots[0].busy && slots[1].busy && !slots[2].busy);
    assert_in_range(slots[1].n_cached, 16, 6 * 16);
    assert_int_equal(qn_job_wait(slow_job, 0.001, &event), WAITED_TIMEOUT);
    assert_int_equal(qn_job_wait(quick_job, 0, &event), WAITED_EVENT);
    assert_int_equal(event.finish, FINISH_LIMIT);
    open_gate(&gate);
    qn_job_close(slow_job);
    qn_job_close(quick_job);
    assert_int_equal(end_gate(&gate).n_tokens, 40);
}

static void *close_job(void *job) {
    qn_job_close(job);
    return NULL;
}

/* Closing waits for the engine, which waits at the gate. */
static void cancel_at_gate(Gate *gate, Job *job) {
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, close_job, job), 0);
    while (!job->cancelled) sched_yield();
    step_gate(gate, 1);
    pthread_join(thread, NULL);
}

TEST(cancelling_stops_one_request_whether_queued_in_its_prompt_or_streaming) {
    Gate gate;
    start_gate(&gate, (SchedulerParams){.context = {.length = 2 * LONGEST, 3, 16}}, 20);
    Scheduler *s = gate.scheduler;
    const Prompt streaming = probe(ONE, 1, 300), reading = probe(ZEROS, 300, 1);
    Job *jobs[3];
    for (int i = 0; i < 3; i++) jobs[i] = submit(s, i ? &reading : &streaming, 1);
    step_gate(&gate, 3);
    for (int i = 3; i-- > 0;) {
        SchedulerStats stats = qn_scheduler_stats(s);
        assert_true(stats.waiting == (i == 2) && stats.running == MIN(i + 2, 3));
        cancel_at_gate(&gate, jobs[i]);
        stats = qn_scheduler_stats(s);
        assert_true(stats.cancelled == 3 - i && !stats.finished);
    }
    Job *again = submit(s, &reading, 1);
    open_gate(&gate);
    Result r;
    finish_job(again, &r, 1);
    assert_in_range(r.timings.n_cached, 32, 100);
    assert_int_equal(end_gate(&gate).n_tokens, 20);
}

TEST(a_full_queue_refuses_whole_jobs) {
    Gate gate;
    start_gate(&gate, (SchedulerParams){.context.sequences = 1, .max_waiting = 3}, 3);
    Scheduler *s = gate.scheduler;
    const Prompt p = probe(ZEROS, 5, 5), prompts[] = {p, p, p, p, p};
    Job *refused, *first = submit(s, prompts, 2);
    assert_int_equal(qn_submit_prompts(s, &refused, prompts, 2, NULL), QN_ERR_BUSY);
    assert_int_equal(qn_submit_prompts(s, &refused, prompts, 5, NULL), QUERN_ERR_ARGUMENT);
    assert_null(refused);
    const SchedulerStats stats = qn_scheduler_stats(s);
    assert_true(stats.running == 1 && stats.waiting == 2 && stats.refused == 2);

    open_gate(&gate);
    Result results[2];
    finish_job(first, results, 2);
    assert_true(results[0].n_tokens == 5 && results[1].n_tokens == 5);
    assert_int_equal(end_gate(&gate).finish, FINISH_LIMIT);
}

TEST(a_large_job_keeps_no_smaller_one_out_of_the_queue) {
    Gate gate;
    start_gate(&gate, (SchedulerParams){.context.sequences = 1, .max_waiting = 5}, 3);
    const Prompt p = probe(ZEROS, 5, 5), prompts[] = {p, p, p, p, p};
    Job *refused,
        *jobs[] = {submit(gate.scheduler, prompts, 5), submit(gate.scheduler, prompts, 2)};
    assert_int_equal(qn_submit_prompts(gate.scheduler, &refused, prompts, 2, NULL), QN_ERR_BUSY);
    open_gate(&gate);
    for (size_t i = 0; i < COUNT(jobs); i++) qn_job_close(jobs[i]);
    end_gate(&gate);
}

/* Turns. The engine itself submits one job at another's first token, and notes its counters at the
 * newcomer's, so that nothing depends on the clock. */

enum { ROOMY = 8192 };

typedef struct Race {
    Scheduler *scheduler;
    const Prompt *prompts; /* submitted at the first token of `starter` */
    size_t n_prompts;
    Job *_Atomic job;
    SchedulerStats seen; /* at the first token of `finisher` */
    sem_t submitted;
} Race;

static Text starter(const void *arg, int32_t id) {
    Race *race = (Race *)arg;
    Job *job;
    (void)id;
    if (race->job) return TEXT("");
    if (qn_submit_prompts(race->scheduler, &job, race->prompts, race->n_prompts, NULL)) abort();
    race->job = job;
    sem_post(&race->submitted);
    return TEXT("");
}

static Text finisher(const void *arg, int32_t id) {
    Race *race = (Race *)arg;
    (void)id;
    if (!race->seen.running) race->seen = race->scheduler->stats;
    return TEXT("");
}

/* Sums up the tokens and logprobs of all the results, in whatever order they come. */
static uint64_t digest(Job *job) {
    uint64_t sum = 0;
    for (Event e; qn_job_wait(job, 100, &e) == WAITED_EVENT;) {
        assert_int_equal(e.finish, FINISH_LIMIT);
        sum += qn_hash_text(
            (Text){(const char *)e.logprobs, e.n_tokens * (N_PROBS + 1) * sizeof(*e.logprobs)});
    }
    qn_job_close(job);
    return sum;
}

/* The second job comes at the first one's first token. Both must give what they do alone. */
static Race run_race(QuernModel *model, QuernContextParams context, Prompt *first, size_t n_first,
                     Prompt *second, size_t n_second, SchedulerStats *at_end) {
    Scheduler *s = scheduler_for(model, (SchedulerParams){.context = context});
    const uint64_t alone[] = {digest(submit(s, first, n_first)),
                              digest(submit(s, second, n_second))};
    qn_scheduler_free(s);

    Race race = {scheduler_for(model, (SchedulerParams){.context = context}), second, n_second,
                 .job = NULL};
    sem_init(&race.submitted, 0, 0);
    first->spell = starter;
    second[n_second - 1].spell = finisher;
    first->spell_arg = second[n_second - 1].spell_arg = &race;
    assert_int_equal(digest(submit(race.scheduler, first, n_first)), alone[0]);
    sem_wait(&race.submitted);
    assert_int_equal(digest(race.job), alone[1]);
    *at_end = qn_scheduler_stats(race.scheduler);
    qn_scheduler_free(race.scheduler);
    first->spell = second[n_second - 1].spell = NULL;
    first->spell_arg = second[n_second - 1].spell_arg = NULL;
    return race;
}

static const int32_t *long_text(void) {
    static int32_t ids[2 * ROOMY];
    random_ids(ids, COUNT(ids), &(uint64_t){6});
    return ids;
}

TEST(a_job_that_holds_every_slot_gives_one_up_at_once) {
    enum { N = 12, SLOTS = 3 };
    QuernModel *model;
    const int32_t *ids = long_text();
    EACH_MODEL(model) {
        for (int pinned = 0; pinned < 2; pinned++) {
            Prompt many[N], small = probe(ids + 100, 10, 3);
            for (int i = 0; i < N; i++) {
                many[i] = probe(ids, 20, 40);
                many[i].sampling.base.seed = i;
            }
            small.pinned = pinned;
            SchedulerStats end;
            const QuernContextParams context = {.length = LONGEST, .sequences = SLOTS};
            const Race race = run_race(model, context, many, N, &small, 1, &end);
            assert_in_range(race.seen.predicted_tokens, 1, 3 * SLOTS);
            assert_int_equal(end.preemptions, 1);
        }
    }
}

TEST(a_job_that_holds_every_page_gives_some_up_at_once) {
    enum { N = 4, EACH = 250 };
    QuernModel *model = model_of_kind(FULL);
    const int32_t *ids = long_text();
    Prompt many[N], other = probe(ids + ROOMY, 480, 3);
    for (int i = 0; i < N; i++) many[i] = probe(ids + i * EACH, EACH, 100);
    SchedulerStats end;
    const QuernContextParams context = {.length = N * EACH, .sequences = N + 1, .pass_rows = 1024};
    const Race race = run_race(model, context, many, N, &other, 1, &end);
    assert_true(race.seen.finished == 0 && race.seen.preemptions > 0);
    quern_model_close(model);
}

TEST(a_task_that_holds_the_only_slot_pauses_after_its_turn_and_loses_nothing) {
    QuernModel *model;
    const int32_t *ids = long_text();
    EACH_MODEL(model) {
        Prompt endless = probe(ids, 40, 400), small = probe(ids + 100, 50, 30);
        SchedulerStats end;
        const QuernContextParams context = {.length = 1024, .sequences = 1};
        const Race race = run_race(model, context, &endless, 1, &small, 1, &end);
        assert_in_range(race.seen.predicted_tokens, 100, TURN_ROWS / TOKEN_ROWS + 2);
        assert_true(end.preemptions == 1 && end.prompt_tokens == 40 + 50 + 1);

        /* The same slot by name: one owner's requests keep their order, and another's need not. */
        endless.pinned = small.pinned = true;
        for (small.owner = 0; small.owner < 2; small.owner++) {
            run_race(model, context, &endless, 1, &small, 1, &end);
            assert_int_equal(end.preemptions, small.owner);
        }
    }
}

static void count_passing(int slots, int length, int other_length) {
    const int32_t *ids = long_text();
    Gate gate;
    start_gate(&gate, (SchedulerParams){.context = {.length = ROOMY, slots, 128}}, 1);
    Race race = {.scheduler = gate.scheduler};
    Prompt large = probe(ids, length, 1), other = probe(ids + ROOMY, other_length, 1);
    other.spell = finisher;
    other.spell_arg = &race;
    Job *jobs[] = {submit(gate.scheduler, &large, 1), submit(gate.scheduler, &other, 1)};
    open_gate(&gate);
    for (size_t i = 0; i < COUNT(jobs); i++) digest(jobs[i]);
    assert_in_range(race.seen.prompt_tokens, other_length, length / 2);
    assert_in_range(qn_scheduler_stats(gate.scheduler).prompt_tokens, length,
                    length + 3 * other_length);
    end_gate(&gate);
}

TEST(a_prompt_that_fills_the_context_lets_a_shorter_one_pass) {
    count_passing(4, ROOMY - 1, 700);
    count_passing(1, ROOMY - 1, 300);
}

TEST(a_prompt_that_waits_for_pages_holds_up_no_other_and_is_not_starved) {
    Gate gate;
    start_gate(&gate, (SchedulerParams){.context = {.length = 1024, 3}}, 500);
    step_gate(&gate, 400);
    const int32_t *ids = long_text();
    const Prompt large = probe(ids, 1020, 1), small = probe(ids + ROOMY, 10, 900);
    Job *large_job = submit(gate.scheduler, &large, 1),
        *small_job = submit(gate.scheduler, &small, 1);
    step_gate(&gate, 3);
    const SchedulerStats stats = qn_scheduler_stats(gate.scheduler);
    assert_true(stats.running == 2 && stats.waiting == 1);
    open_gate(&gate);
    Event event;
    assert_int_equal(qn_job_wait(large_job, 100, &event), WAITED_EVENT);
    const double large_started = large_job->tasks->started;
    assert_int_equal(qn_job_wait(small_job, 100, &event), WAITED_EVENT);
    assert_true(large_started < small_job->tasks->first_token + event.timings.predict_seconds);
    qn_job_close(large_job);
    qn_job_close(small_job);
    qn_job_close(gate.job);
    qn_scheduler_free(gate.scheduler);
}

/* Owners */

static Result run_as(Scheduler *s, int32_t owner, Prompt prompt) {
    prompt.owner = owner;
    return run(s, prompt);
}

TEST(a_right_guess_at_anothers_text_fares_as_a_wrong_one_does) {
    QuernModel *model;
    const int32_t *ids = long_text();
    EACH_MODEL(model) {
        Result results[2][4];
        for (int right = 0; right < 2; right++) {
            Scheduler *s =
                scheduler_for(model, (SchedulerParams){.context = {.length = 2048, 3, 32}});
            const Prompt secret = probe(ids + (right ? 0 : ROOMY), 150, 5);
            Prompt both[] = {secret, probe(ids, 150, 5)};
            both[1].owner = 1;
            finish_job(submit(s, both, 2), results[right], 2);
            assert_ok(
                qn_slot_erase(s, &(SlotAction){.slot = 1, .owner = 1}, &(SlotReport){0}, &err));
            results[right][2] = run_as(s, 1, probe(ids, 160, 5));
            results[right][3] = run_as(s, 1, probe(ids, 100, 5));
            assert_int_equal(run(s, secret).timings.n_cached, 149);
            qn_scheduler_free(s);
        }
        for (int i = 1; i < 4; i++) {
            assert_int_equal(results[1][i].slot, results[0][i].slot);
            assert_int_equal(results[1][i].timings.n_cached, results[0][i].timings.n_cached);
            assert_true(i == 3 || !results[1][i].timings.n_cached);
        }
    }
}

TEST(an_owner_sees_saves_and_erases_only_its_own_part_of_a_slot) {
    QuernModel *model;
    const int32_t *ids = long_text();
    EACH_MODEL(model) {
        Scheduler *s = scheduler_for(model, (SchedulerParams){.context.sequences = 1});
        SlotReport report;
        SlotState shown;
        run_as(s, 1, probe(ids, 70, 0));
        run_as(s, 2, probe(ids, 90, 0));
        for (int32_t owner = 0; owner < 3; owner++) {
            const SlotAction action = {.owner = owner, .path = "slot"};
            qn_scheduler_slots(s, owner, &shown);
            assert_int_equal(shown.n_cached, owner == 2 ? 90 : 0);
            assert_ok(qn_slot_save(s, &action, &report, &err));
            assert_int_equal(report.n_tokens, owner ? 50 + 20 * owner : 0);
            assert_ok(qn_slot_erase(s, &action, &report, &err));
            assert_int_equal(report.n_tokens, owner ? 50 + 20 * owner : 0);
        }
        assert_ok(qn_slot_restore(s, &(SlotAction){.owner = 2, .path = "slot"}, &report, &err));
        assert_int_equal(run_as(s, 2, probe(ids, 91, 0)).timings.n_cached, 90);
        assert_int_equal(run_as(s, 1, probe(ids, 91, 0)).timings.n_cached, 0);
        qn_scheduler_free(s);
    }
}

TEST(results_are_charged_until_they_are_read) {
    enum { N = 300 };
    for (int reads = 0; reads < 2; reads++) {
        Gate gate;
        start_gate(&gate, (SchedulerParams){.context.length = 2 * LONGEST}, N + 2);
        Budget budget = {.limit = 4 * ALLOWANCE};
        Account account = {.budget = &budget}, other = {.budget = &budget};
        assert_ok(qn_account_charge(&other, 3 * ALLOWANCE, &err));
        assert_ok(qn_account_charge(&account, ALLOWANCE - 100 * N, &err));
        Prompt prompt = probe(ZEROS, 5, N);
        prompt.n_probs = VOCAB;
        prompt.stream = true;
        prompt.account = &account;
        Job *job = submit(gate.scheduler, &prompt, 1);
        Event event = {0};
        for (int i = 0; i <= N; i++) {
            step_gate(&gate, 1);
            while (reads && qn_job_wait(job, 0, &event) == WAITED_EVENT) continue;
        }
        open_gate(&gate);
        while (qn_job_wait(job, 100, &event) == WAITED_EVENT) continue;
        assert_int_equal(event.finish, reads ? FINISH_LIMIT : FINISH_FAILED);
        assert_true(reads || event.error->status == QN_ERR_BUSY);
        qn_job_close(job);
        assert_refused(qn_account_charge(&other, 1, &err), "one request may hold");
        qn_account_refund(&account, SIZE_MAX);
        assert_int_equal(budget.used, 3 * ALLOWANCE);
        end_gate(&gate);
    }
}

TEST(aborting_ends_what_runs_and_what_waits) {
    Gate gate;
    start_gate(&gate, (SchedulerParams){.context.sequences = 1}, 50);
    const Prompt prompt = probe(ZEROS, 5, 5);
    Job *refused, *waiting = submit(gate.scheduler, &prompt, 1);
    qn_scheduler_abort(gate.scheduler);
    assert_refused(qn_submit_prompts(gate.scheduler, &refused, &prompt, 1, &err), "shutting down");
    open_gate(&gate);
    Result r;
    finish_job(waiting, &r, 1);
    assert_true(r.status == QN_ERR_BUSY && r.slot == -1);
    r = end_gate(&gate);
    assert_true(r.status == QN_ERR_BUSY && r.n_tokens < 5);
}

TEST(a_late_prompt_gives_way_only_to_a_request_that_wants_tokens) {
    for (int n_predict = 0; n_predict < 2; n_predict++) {
        Gate gate;
        start_gate(&gate, (SchedulerParams){.context = {.length = LONGEST, 2, 16}}, 10);
        Prompt prompts[] = {probe(ZEROS, 300, 3), probe(ZEROS, 301, n_predict)};
        prompts[0].max_prompt_seconds = 1e-9;
        prompts[0].pinned = prompts[1].pinned = true;
        prompts[0].slot = 1;
        prompts[1].slot = 7;
        Job *job = submit(gate.scheduler, prompts, 2);
        open_gate(&gate);
        Result r[2];
        finish_job(job, r, 2);
        assert_int_equal(r[0].finish, n_predict ? FINISH_TIME : FINISH_LIMIT);
        assert_true(r[1].finish == FINISH_LIMIT && r[1].slot == 1);
        assert_true(r[1].timings.n_cached >= r[0].timings.n_prompt);
        end_gate(&gate);
    }
}

TEST(prediction_runs_out_of_time_only_after_a_newline) {
    QuernVocab *vocab = tiny_vocab();
    QuernModel *model = model_of_kind(FULL);
    Scheduler *s = scheduler_for(model, (SchedulerParams){.vocab = vocab});
    Prompt prompt = probe(ZEROS, 5, -1);
    prompt.sampling.base.temperature = 50;
    prompt.max_predict_seconds = 1e-9;
    const Result r = run(s, prompt);
    assert_int_equal(r.finish, FINISH_TIME);
    assert_ptr_equal(strchr(r.text, '\n'), r.text + r.size - 1);
    qn_scheduler_free(s);
    quern_model_close(model);
    quern_vocab_close(vocab);
}

TEST(a_grammar_holds_under_speculation_and_its_failure_is_its_own) {
    enum { N = 4 };
    static const char gbnf[] = "root ::= (\"ab\" [cx] | \"é \"){25} \"y\"";
    QuernVocab *vocab = tiny_vocab();
    QuernModel *model = model_of_kind(MIXED);
    Lexicon *lexicon;
    Grammar *grammar;
    assert_ok(qn_lexicon_new(&lexicon, vocab, VOCAB, &err));
    assert_ok(qn_grammar_new(&grammar, lexicon, gbnf, strlen(gbnf), &err));
    Prompt prompts[N];
    for (int i = 0; i < N; i++) {
        prompts[i] = probe(ZEROS, 5, -1);
        prompts[i].sampling.base.seed = i;
        prompts[i].sampling.base.top_k = 2 * i;
        prompts[i].grammar = grammar;
    }
    prompts[0].sampling.biases = &(LogitBias){TINY_Y, -INFINITY};
    prompts[0].sampling.n_biases = 1;

    const SchedulerParams params = {.vocab = vocab,
                                    .drafting = {.lookup = true, .least = 6, .most = 15}};
    Scheduler *s = scheduler_for(model, params);
    Result results[N], plain;
    finish_job(submit(s, prompts, N), results, N);
    assert_true(results[0].status == QUERN_ERR_ARGUMENT && results[0].size == 75);
    for (int i = 1; i < N; i++) {
        assert_ok(qn_matcher_new(&prompts[i].sampling.matcher, grammar, &err));
        decode_plainly(&plain, model, vocab, prompts[i]);
        qn_matcher_free(prompts[i].sampling.matcher);
        assert_same(&results[i], &plain);
        assert_true(plain.finish == FINISH_EOS && plain.size == 76 && plain.text[75] == 'y');
        assert_true(results[i].timings.n_accepted > 0);
    }
    qn_scheduler_free(s);
    qn_grammar_free(grammar);
    qn_lexicon_free(lexicon);
    quern_model_close(model);
    quern_vocab_close(vocab);
}

TEST(bad_prompts_are_refused_with_the_numbers) {
    QuernModel *model = model_of_kind(FULL);
    Scheduler *s = scheduler_for(model, (SchedulerParams){0});
    const Text long_stop = {(const char *)ZEROS, MAX_STOP_BYTES + 1};
    const struct {
        Prompt prompt;
        const char *message;
    } cases[] = {
        {{.ids = ZEROS}, "input 1: prompt: it has 0 tokens"},
        {{.ids = ZEROS, LONGEST + 1}, "its 401 tokens exceed the context of 400"},
        {{.ids = (int32_t[]){1, 20}, 2}, "id 20 at position 1 is outside the vocabulary of 20"},
        {{ONE, 1, .n_probs = 101}, "the range is 0 to 100"},
        {{ONE, 1, .n_stops = 65}, "65 stop strings"},
        {{ONE, 1, .stops = &long_stop, .n_stops = 1}, "1025 bytes"},
        {{ONE, 1, .sampling.base.top_p = 2}, "top_p of 2"},
        {{ONE, 1, .sampling = {.biases = &(LogitBias){20, 1}, .n_biases = 1}}, "token 20"},
    };
    Job *job;
    for (size_t i = 0; i < COUNT(cases); i++) {
        const Prompt pair[] = {probe(ONE, 1, 1), cases[i].prompt};
        assert_refused(qn_submit_prompts(s, &job, pair, 2, &err), cases[i].message);
    }
    assert_refused(qn_submit_texts(s, &job, &(EmbedInput){0}, 1, &err), "not an encoder");
    assert_int_equal(qn_scheduler_stats(s).prompt_tokens, 0);
    const Result r = run(s, probe(ZEROS, LONGEST, 1));
    assert_true(r.finish == FINISH_CONTEXT && !r.n_tokens);
    qn_scheduler_free(s);
    assert_refused(qn_scheduler_new(&s, model, &(SchedulerParams){.context.sequences = 257}, &err),
                   "257 slots");
    quern_model_close(model);
}

enum { TEXTS = 300, TINY_WIDTH = 32 };

static QuernStatus keep_vector(void *arg, const Embedded *result, QuernError *err) {
    (void)err;
    memcpy((float *)arg + result->index * TINY_WIDTH, result->values, TINY_WIDTH * sizeof(float));
    return QUERN_OK;
}

TEST(texts_share_passes_and_get_the_vectors_that_they_would_alone) {
    QuernVocab *vocab = tiny_vocab();
    QuernModel *model = tiny_model(TINY_BERT, 1);
    static const char words[] = "abc x.y bca ab c yx b abca. x y c a b";
    static float alone[TEXTS][TINY_WIDTH];
    const EmbedParams params = {.context.threads = 1, .sink = keep_vector, .arg = alone};
    const Text query = TEXT("x y");
    EmbedInput texts[TEXTS];
    Embedder *embedder;
    assert_ok(qn_embedder_new(&embedder, model, vocab, &params, &err));
    for (int i = 0; i < TEXTS; i++) {
        texts[i] = (EmbedInput){.query = i % 3 ? NULL : &query, .text = {words + i % 17, i % 19}};
        assert_ok(qn_embedder_add(embedder, texts[i].query, texts[i].text, &err));
        assert_ok(qn_embedder_flush(embedder, &err));
    }
    qn_embedder_free(embedder);
    int32_t *ids;
    assert_ok(quern_tokenize(vocab, texts[7].text.data, texts[7].text.size, QUERN_ADD_SPECIAL, &ids,
                             &texts[7].n_ids, &err));
    texts[7].ids = ids;

    Scheduler *s = scheduler_for(model, (SchedulerParams){.context.length = 64, .vocab = vocab});
    Job *jobs[2], *dropped;
    assert_ok(qn_submit_texts(s, &jobs[0], texts, TEXTS / 2, &err));
    assert_ok(qn_submit_texts(s, &dropped, texts, TEXTS, &err));
    assert_ok(qn_submit_texts(s, &jobs[1], texts + TEXTS / 2, TEXTS / 2, &err));
    qn_job_close(dropped);
    int n_results = 0;
    for (int j = 0; j < 2; j++) {
        for (Event e; qn_job_wait(jobs[j], 100, &e) == WAITED_EVENT; n_results++)
            assert_memory_equal(e.embedded.values, alone[j * TEXTS / 2 + e.index], sizeof(*alone));
        qn_job_close(jobs[j]);
    }
    const SchedulerStats stats = qn_scheduler_stats(s);
    assert_int_equal(n_results, TEXTS);
    assert_int_equal(stats.finished + stats.cancelled, 2 * TEXTS);
    assert_in_range(stats.prompt_passes, 1, stats.prompt_tokens / 400 + 3);

    texts[1] = (EmbedInput){.ids = ZEROS, .n_ids = 65};
    assert_refused(qn_submit_texts(s, &dropped, texts, 2, &err), "input 1: its 65 tokens exceed");
    assert_refused(qn_submit_prompts(s, &dropped, &(Prompt){.ids = ONE, 1}, 1, &err), "an encoder");
    free(ids);
    qn_scheduler_free(s);
    quern_model_close(model);
    quern_vocab_close(vocab);
}

TEST(jobs_take_turns_to_put_a_text_into_a_pass) {
    QuernVocab *vocab = tiny_vocab();
    QuernModel *model = tiny_model(TINY_BERT, 1);
    Scheduler *s = scheduler_for(model, (SchedulerParams){.context.length = 64, .vocab = vocab});
    const size_t sizes[] = {TEXTS, 2};
    Job *jobs[2];
    for (int j = 0; j < 2; j++) {
        assert_ok(qn_job_new(s, &jobs[j], TASK_TEXT, sizes[j], &err));
        for (size_t i = 0; i < sizes[j]; i++)
            jobs[j]->tasks[i].to_embed = (EmbedTokens){qn_copy_ids(ZEROS, 60), 60, .n_first = 60};
    }
    /* Both reach the engine at once. */
    pthread_mutex_lock(&s->lock);
    s->inbox = jobs[0];
    jobs[0]->next = jobs[1];
    s->inbox_end = &jobs[1]->next;
    for (int j = 0; j < 2; j++) {
        s->n_live += jobs[j]->n_live = sizes[j];
        LIST_INSERT_HEAD(&s->live, jobs[j], live);
    }
    pthread_cond_signal(&s->wake);
    pthread_mutex_unlock(&s->lock);

    for (int j = 0; j < 2; j++)
        for (Event e; qn_job_wait(jobs[j], 100, &e) == WAITED_EVENT;)
            assert_int_equal(e.finish, FINISH_EOS);
    assert_true(jobs[1]->tasks[1].ticket < jobs[0]->tasks[2].ticket);
    for (int j = 0; j < 2; j++) qn_job_close(jobs[j]);
    qn_scheduler_free(s);
    quern_model_close(model);
    quern_vocab_close(vocab);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(a_repeated_prompt_and_growing_conversations_stay_warm),
        SCRATCH_TEST(a_common_prefix_is_computed_once),
        SCRATCH_TEST(the_cache_that_was_used_longest_ago_goes_first),
        SCRATCH_TEST(requests_that_each_need_the_whole_context_all_finish),
        SCRATCH_TEST(streams_and_short_prompts_flow_past_a_long_prompt),
        SCRATCH_TEST(cancelling_stops_one_request_whether_queued_in_its_prompt_or_streaming),
        SCRATCH_TEST(a_full_queue_refuses_whole_jobs),
        SCRATCH_TEST(a_large_job_keeps_no_smaller_one_out_of_the_queue),
        SCRATCH_TEST(a_job_that_holds_every_slot_gives_one_up_at_once),
        SCRATCH_TEST(a_job_that_holds_every_page_gives_some_up_at_once),
        SCRATCH_TEST(a_task_that_holds_the_only_slot_pauses_after_its_turn_and_loses_nothing),
        SCRATCH_TEST(a_prompt_that_fills_the_context_lets_a_shorter_one_pass),
        SCRATCH_TEST(a_prompt_that_waits_for_pages_holds_up_no_other_and_is_not_starved),
        SCRATCH_TEST(a_right_guess_at_anothers_text_fares_as_a_wrong_one_does),
        SCRATCH_TEST(an_owner_sees_saves_and_erases_only_its_own_part_of_a_slot),
        SCRATCH_TEST(results_are_charged_until_they_are_read),
        SCRATCH_TEST(aborting_ends_what_runs_and_what_waits),
        SCRATCH_TEST(a_late_prompt_gives_way_only_to_a_request_that_wants_tokens),
        SCRATCH_TEST(prediction_runs_out_of_time_only_after_a_newline),
        SCRATCH_TEST(a_grammar_holds_under_speculation_and_its_failure_is_its_own),
        SCRATCH_TEST(bad_prompts_are_refused_with_the_numbers),
        SCRATCH_TEST(texts_share_passes_and_get_the_vectors_that_they_would_alone),
        SCRATCH_TEST(jobs_take_turns_to_put_a_text_into_a_pass),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
