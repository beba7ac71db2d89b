/* What a scheduler reuses of its KV cache, what it evicts, and what it keeps apart by owner. */
#include "scheduler.h"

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
                const CompletionRequest next = probe(ids[talk], n + REPLY + QUESTION, REPLY);
                assert_true(run_checked(s, model, next, &r) >= n);
            }
        CompletionRequest cold = probe(ids[1], 295, 1);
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
        CompletionRequest prompts[N + 1];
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

/* Owners */

static Result run_as(Scheduler *s, int32_t owner, CompletionRequest prompt) {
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
            const CompletionRequest secret = probe(ids + (right ? 0 : ROOMY), 150, 5);
            CompletionRequest both[] = {secret, probe(ids, 150, 5)};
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

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(a_repeated_prompt_and_growing_conversations_stay_warm),
        SCRATCH_TEST(a_common_prefix_is_computed_once),
        SCRATCH_TEST(the_cache_that_was_used_longest_ago_goes_first),
        SCRATCH_TEST(a_right_guess_at_anothers_text_fares_as_a_wrong_one_does),
        SCRATCH_TEST(an_owner_sees_saves_and_erases_only_its_own_part_of_a_slot),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
