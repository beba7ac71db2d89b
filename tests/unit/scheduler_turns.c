/* Whose turn it is in a scheduler: preemption, and short requests that pass long ones. */
#include "scheduler.h"

TEST(requests_that_each_need_the_whole_context_all_finish) {
    enum { N = 3 };
    QuernModel *model;
    uint64_t seed = 4;
    EACH_MODEL(model) {
        Scheduler *s = scheduler_for(model, (SchedulerParams){.context.sequences = N});
        int32_t ids[N][10];
        CompletionRequest prompts[N];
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

TEST(streams_and_short_prompts_flow_past_a_long_prompt) {
    Gate gate;
    start_gate(&gate, (SchedulerParams){.context = {.length = LONGEST, 3, 16}}, 40);
    const CompletionRequest slow = probe(ZEROS, 300, 1), quick = probe((int32_t[]){2, 3, 4}, 3, 1);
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

/* The engine itself submits one job at another's first token, and notes its counters at the
 * newcomer's, so that nothing depends on the clock. */

typedef struct Race {
    Scheduler *scheduler;
    const CompletionRequest *prompts; /* submitted at the first token of `starter` */
    size_t n_prompts;
    Job *_Atomic job;
    SchedulerStats seen; /* at the first token of `finisher`, which is not counted yet */
    sem_t submitted;
} Race;

static Text starter(const void *arg, int32_t id) {
    Race *race = (Race *)arg;
    Job *job;
    (void)id;
    if (race->job) return TEXT("");
    if (qn_submit_completions(race->scheduler, &job, race->prompts, race->n_prompts, NULL)) abort();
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
static Race run_race(QuernModel *model, QuernContextParams context, CompletionRequest *first,
                     size_t n_first, CompletionRequest *second, size_t n_second,
                     SchedulerStats *at_end) {
    Scheduler *s = scheduler_for(model, (SchedulerParams){.context = context});
    const uint64_t alone[] = {digest(submit(s, first, n_first)),
                              digest(submit(s, second, n_second))};
    qn_scheduler_free(s);

    Race race = {scheduler_for(model, (SchedulerParams){.context = context}), second, n_second,
                 .job = NULL};
    sem_init(&race.submitted, 0, 0);
    first->params.spell = starter;
    second[n_second - 1].params.spell = finisher;
    first->params.spell_arg = second[n_second - 1].params.spell_arg = &race;
    assert_int_equal(digest(submit(race.scheduler, first, n_first)), alone[0]);
    sem_wait(&race.submitted);
    assert_int_equal(digest(race.job), alone[1]);
    *at_end = qn_scheduler_stats(race.scheduler);
    qn_scheduler_free(race.scheduler);
    first->params.spell = second[n_second - 1].params.spell = NULL;
    first->params.spell_arg = second[n_second - 1].params.spell_arg = NULL;
    return race;
}

TEST(a_job_that_holds_every_slot_gives_one_up_at_once) {
    enum { N = 12, SLOTS = 3 };
    QuernModel *model;
    const int32_t *ids = long_text();
    EACH_MODEL(model) {
        for (int pinned = 0; pinned < 2; pinned++) {
            CompletionRequest many[N], small = probe(ids + 100, 10, 3);
            for (int i = 0; i < N; i++) {
                many[i] = probe(ids, 20, 40);
                many[i].params.sampling.base.seed = i;
            }
            small.pinned = pinned;
            SchedulerStats end;
            const QuernContextParams context = {.length = LONGEST, .sequences = SLOTS};
            const Race race = run_race(model, context, many, N, &small, 1, &end);
            assert_in_range(race.seen.predicted_tokens, 1, 3 * SLOTS - 1);
            assert_int_equal(end.preemptions, 1);
        }
    }
}

TEST(a_job_that_holds_every_page_gives_some_up_at_once) {
    enum { N = 4, EACH = 250 };
    QuernModel *model = model_of_kind(FULL);
    const int32_t *ids = long_text();
    CompletionRequest many[N], other = probe(ids + ROOMY, 480, 3);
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
        CompletionRequest endless = probe(ids, 40, 400), small = probe(ids + 100, 50, 30);
        SchedulerStats end;
        const QuernContextParams context = {.length = 1024, .sequences = 1};
        const Race race = run_race(model, context, &endless, 1, &small, 1, &end);
        assert_in_range(race.seen.predicted_tokens, 100, TURN_ROWS / TOKEN_ROWS + 1);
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
    CompletionRequest large = probe(ids, length, 1), other = probe(ids + ROOMY, other_length, 1);
    other.params.spell = finisher;
    other.params.spell_arg = &race;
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
    const CompletionRequest large = probe(ids, 1020, 1), small = probe(ids + ROOMY, 10, 900);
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
    assert_true(large_started < small_job->tasks->gen.first_token + event.timings.predict_seconds);
    qn_job_close(large_job);
    qn_job_close(small_job);
    qn_job_close(gate.job);
    qn_scheduler_free(gate.scheduler);
}

TEST(a_late_prompt_gives_way_only_to_a_request_that_wants_tokens) {
    for (int n_predict = 0; n_predict < 2; n_predict++) {
        Gate gate;
        start_gate(&gate, (SchedulerParams){.context = {.length = LONGEST, 2, 16}}, 10);
        CompletionRequest prompts[] = {probe(ZEROS, 300, 3), probe(ZEROS, 301, n_predict)};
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

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(requests_that_each_need_the_whole_context_all_finish),
        SCRATCH_TEST(streams_and_short_prompts_flow_past_a_long_prompt),
        SCRATCH_TEST(a_job_that_holds_every_slot_gives_one_up_at_once),
        SCRATCH_TEST(a_job_that_holds_every_page_gives_some_up_at_once),
        SCRATCH_TEST(a_task_that_holds_the_only_slot_pauses_after_its_turn_and_loses_nothing),
        SCRATCH_TEST(a_prompt_that_fills_the_context_lets_a_shorter_one_pass),
        SCRATCH_TEST(a_prompt_that_waits_for_pages_holds_up_no_other_and_is_not_starved),
        SCRATCH_TEST(a_late_prompt_gives_way_only_to_a_request_that_wants_tokens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
