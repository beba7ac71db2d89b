/* Properties of any chain of samplers. tests/tools/test_samplers.py compares them with llama.cpp.
 */
#include "base/math.h"
#include "sample/candidates.h"
#include "sample/dry.h"
#include "scratch.h"
#include "tiny.h"

enum { VOCAB = 400, STEPS = 40, TINY_VOCAB = 20 };

#define ANY(seed, ...) any_of(seed, (const float[]){__VA_ARGS__}, COUNT(((float[]){__VA_ARGS__})))

static float any_of(uint64_t *seed, const float *values, size_t count) {
    return values[random_below(seed, count)];
}

static QuernSampler *make(const Sampling *sampling, int32_t vocab_size) {
    QuernSampler *sampler;
    assert_ok(qn_sampler_new(&sampler, vocab_size, sampling, &err));
    return sampler;
}

static Sampling wild_sampling(uint64_t *seed) {
    Sampling s = {.base.seed = *seed, .order.given = random_below(seed, 3)};
    s.order.count = (uint8_t)random_below(seed, MAX_SAMPLERS + 1);
    for (int i = 0; i < s.order.count; i++)
        s.order.stages[i] = (uint8_t)random_below(seed, N_SAMPLER_STAGES);
    s.base.temperature = ANY(seed, 0, 1e-40f, 0.7f, 1, 1e6f);
    s.base.top_k = (int32_t)ANY(seed, 0, 0, 1, 30, 1e9f);
    s.base.top_p = ANY(seed, 1e-30f, 0.9f, 1);
    s.base.min_p = ANY(seed, 0, 0.01f, 1);
    s.base.repeat_penalty = ANY(seed, 1e-6f, 1, 1, 1e6f);
    s.frequency_penalty = ANY(seed, 0, 0, -1e6f, 1);
    s.dry.multiplier = ANY(seed, 0, -1e6f, 0.8f, 1e6f);
    s.dry.base = ANY(seed, 1, 1.75f, 1e6f);
    s.dry.allowed_length = (int32_t)ANY(seed, 0, 2, 2e9f);
    s.top_n_sigma = ANY(seed, 0, 0, 1e-30f, 2, 1e6f);
    s.typical_p = ANY(seed, 0, 0, 1e-30f, 0.8f);
    s.xtc_probability = ANY(seed, 0, 0.5f, 9);
    s.xtc_threshold = ANY(seed, -1, 0, 0.1f, 0.5f);
    s.dynatemp_range = ANY(seed, 0, 0, 0.5f, 1e6f);
    s.dynatemp_exponent = ANY(seed, -1e6f, 0, 1, 1e6f);
    s.adaptive_target = ANY(seed, -1, 0, 0.4f, 7);
    s.adaptive_decay = ANY(seed, -1, 0.9f, 7);
    s.min_keep = (int32_t)ANY(seed, 0, 0, 5, 2e9f);
    s.mirostat = (int32_t)ANY(seed, 0, 0, 0, 0, 1, 2);
    s.mirostat_tau = ANY(seed, -1e6f, 0, 5, 1e6f);
    s.mirostat_eta = ANY(seed, -1e6f, 0.1f, 1e6f);
    return s;
}

/* The twin takes the steps apart, and so never takes the short cut for long lists. */
TEST(any_settings_and_logits_leave_allowed_tokens_and_the_pick_is_one_of_them) {
    for (uint64_t round = 0, seed = 1; round < 400; round++) {
        Sampling s = wild_sampling(&seed);
        s.biases = (LogitBias[]){{1, -INFINITY}, {2, 3}};
        s.n_biases = 2;
        QuernSampler *sampler = make(&s, VOCAB), *twin = make(&s, VOCAB);
        int32_t history[STEPS];
        for (int n = 0; n < 12; n++) {
            float logits[VOCAB];
            const float scale = ANY(&seed, 0, 1, 4, 4, 300, FLT_MAX);
            for (int id = 0; id < VOCAB; id++) logits[id] = scale * random_float(&seed);
            logits[5] = ANY(&seed, NAN, -INFINITY, -INFINITY, INFINITY);
            const int32_t preview = quern_sample(sampler, logits, history, n);
            assert_ok(qn_sample_next(sampler, logits, history, n, &history[n], &err));
            assert_int_equal(history[n], preview);

            Candidates list;
            double temperature;
            int seen[VOCAB] = {0};
            assert_ok(qn_sampler_narrow(twin, logits, history, n, &list, &temperature, &err));
            assert_true(temperature > 0 && isfinite(temperature));
            for (const Candidate *c = list.at; c < list.at + list.n; c++)
                assert_true(isfinite(c->logit) && logits[c->id] > -INFINITY && !seen[c->id]++);
            assert_true(seen[history[n]] && !seen[1]);
            qn_sampler_accept(twin, history[n]);
        }
        quern_sampler_free(sampler);
        quern_sampler_free(twin);
    }
}

TEST(dry_finds_what_a_plain_search_does) {
    for (uint64_t round = 0, seed = 2; round < 500; round++) {
        DryParams p = {.multiplier = 1, .base = 2};
        p.allowed_length = (int32_t)random_below(&seed, 4);
        p.window = 10 * (int32_t)random_below(&seed, 3);
        Dry *dry;
        assert_ok(qn_dry_new(&dry, &p, NULL, 3, &err));
        for (int again = 0; again < 3; again++) { /* histories that have nothing in common */
            int32_t history[STEPS];
            const int n = (int)random_below(&seed, STEPS + 1);
            for (int i = 0; i < n; i++) history[i] = (int32_t)random_below(&seed, 1 + round % 3);
            assert_ok(qn_dry_scan(dry, history, n, &err));
            const int first = p.window && p.window < n ? n - p.window : 0;
            float wanted[3] = {0};
            for (int next = first + 1; next < n; next++) {
                int length = 0;
                while (next - length > first &&
                       history[next - 1 - length] == history[n - 1 - length])
                    length++;
                if (length < p.allowed_length) continue;
                const float penalty = ldexpf(1, length - p.allowed_length);
                wanted[history[next]] = MAX(wanted[history[next]], penalty);
            }
            for (int id = 0; id < 3; id++) assert_true(qn_dry_penalize(dry, id, 0) == -wanted[id]);
        }
        qn_dry_free(dry);
    }
}

/* Anything worse than linear in the window, or in the breakers too, would take hours. */
TEST(dry_takes_a_million_equal_tokens_and_the_most_breakers) {
    enum { LONG = 1 << 20 };
    static int32_t history[LONG];
    static char texts[MAX_BREAKERS][MAX_BREAKER_BYTES];
    Text breakers[MAX_BREAKERS];
    for (int i = 0; i < MAX_BREAKERS; i++) {
        breakers[i] = (Text){memset(texts[i], 'a', MAX_BREAKER_BYTES), MAX_BREAKER_BYTES};
        texts[i][2 + i % 16] = "bcxy"[i / 16 % 4];
        texts[i][MAX_BREAKER_BYTES - 1] = "xy"[i / 64];
    }
    for (int i = 0; i < LONG; i++) history[i] = TINY_A;
    QuernVocab *vocab = tiny_vocab();
    const DryParams p = {1, 1.75f, 2, .breakers = breakers, .n_breakers = MAX_BREAKERS};
    Dry *dry;
    assert_ok(qn_dry_new(&dry, &p, vocab, TINY_VOCAB, &err));
    assert_ok(qn_dry_scan(dry, history, LONG, &err));
    assert_true(qn_dry_penalize(dry, TINY_A, 0) == -FLT_MAX);
    assert_true(qn_dry_penalize(dry, TINY_B, 0) == 0);
    qn_dry_free(dry);
    quern_vocab_close(vocab);
}

TEST(xtc_strikes_as_often_as_asked_and_apart_from_the_draw) {
    const float logits[] = {logf(0.6f), logf(0.32f), logf(0.08f)};
    const double chances[] = {0.75 * 0.6, 0.75 * 0.32 + 0.25 * 0.8, 0.75 * 0.08 + 0.25 * 0.2};
    const Sampling s = {.base.temperature = 1, .xtc_probability = 0.25f, .xtc_threshold = 0.1f};
    QuernSampler *sampler = make(&s, 3);
    enum { DRAWS = 40000 };
    int counts[3] = {0};
    for (int i = 0; i < DRAWS; i++) {
        counts[quern_sample(sampler, logits, NULL, 0)]++;
        qn_sampler_drop(sampler, 1);
    }
    for (int id = 0; id < 3; id++)
        assert_true(fabs((double)counts[id] / DRAWS - chances[id]) < 0.01);
    quern_sampler_free(sampler);
}

TEST(dropped_tokens_still_count_for_the_noise) {
    const Sampling s = {.base = {.seed = 5, .temperature = 1}};
    const float logits[VOCAB] = {0};
    const int32_t history[STEPS] = {0};
    QuernSampler *whole = make(&s, VOCAB), *shifted = make(&s, VOCAB);
    qn_sampler_drop(shifted, 7);
    qn_sampler_drop(shifted, 3);
    for (int n = 10; n < STEPS; n++)
        assert_int_equal(quern_sample(whole, logits, history, n),
                         quern_sample(shifted, logits, history, n - 10));
    quern_sampler_free(whole);
    quern_sampler_free(shifted);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_settings_and_logits_leave_allowed_tokens_and_the_pick_is_one_of_them),
        cmocka_unit_test(dry_finds_what_a_plain_search_does),
        SCRATCH_TEST(dry_takes_a_million_equal_tokens_and_the_most_breakers),
        cmocka_unit_test(xtc_strikes_as_often_as_asked_and_apart_from_the_draw),
        cmocka_unit_test(dropped_tokens_still_count_for_the_noise),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
