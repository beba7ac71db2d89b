#include <math.h>
#include <stdlib.h>

#include "check.h"

enum { VOCAB = 200 };

static QuernSampler *new_sampler(int32_t vocab_size, QuernSamplerParams params) {
    QuernSampler *sampler;
    assert_ok(quern_sampler_new(&sampler, vocab_size, &params, &err));
    return sampler;
}

static int32_t pick(QuernSamplerParams params, const float *logits, int32_t vocab_size,
                    const int32_t *history, size_t n_history) {
    QuernSampler *sampler = new_sampler(vocab_size, params);
    const int32_t token = quern_sample(sampler, logits, history, n_history);
    quern_sampler_free(sampler);
    return token;
}

/* What each token's chance should be, straight from the definitions. */
static void chances(const QuernSamplerParams *p, const float *logits, double *chance) {
    int order[VOCAB];
    for (int i = 0; i < VOCAB; i++) {
        int rank = 0;
        for (int j = 0; j < VOCAB; j++)
            rank += logits[j] > logits[i] || (logits[j] == logits[i] && j < i);
        order[rank] = i;
        chance[i] = 0;
    }
    const int k = p->top_k ? p->top_k : VOCAB;
    double total = 0, sum = 0, scale = 0;
    for (int i = 0; i < k; i++) total += exp((double)logits[order[i]]);
    for (int i = 0; i < k && !(p->top_p && sum / total >= p->top_p); i++) {
        const double logit = logits[order[i]];
        if (exp(logit - logits[order[0]]) < p->min_p) break;
        sum += exp(logit);
        scale += chance[order[i]] = exp(logit / p->temperature);
    }
    for (int i = 0; i < VOCAB; i++) chance[i] /= scale;
}

static void check_counts(const int *counts, const double *chance, int draws) {
    double chi_square = 0;
    int freedom = -1;
    for (int i = 0; i < VOCAB; i++) {
        const double expected = chance[i] * draws;
        if (expected == 0) assert_int_equal(counts[i], 0);
        if (expected < 10) continue;
        assert_true(counts[i] > 0);
        chi_square += (counts[i] - expected) * (counts[i] - expected) / expected;
        freedom++;
    }
    assert_true(freedom >= 4);
    if (chi_square > freedom + 5 * sqrt(2.0 * freedom))
        fail_msg("chi-square of %g with %d degrees of freedom", chi_square, freedom);
}

TEST(draws_follow_the_distribution) {
    enum { DRAWS = 20000 };
    static const QuernSamplerParams cases[] = {
        {.temperature = 1},
        {.temperature = 0.5f},
        {.temperature = 2, .top_k = 7},
        {.temperature = 3, .top_p = 0.6f},
        {.temperature = 3, .min_p = 0.3f},
        {.temperature = 1.5f, .top_k = 30, .top_p = 0.5f, .min_p = 0.2f},
        {.temperature = 0.8f, .top_k = 40, .top_p = 0.95f, .min_p = 0.05f},
    };
    static const int32_t history[DRAWS];
    uint64_t seed = 1;
    for (size_t c = 0; c < COUNT(cases); c++) {
        float logits[VOCAB];
        double chance[VOCAB];
        int by_position[VOCAB] = {0}, by_seed[VOCAB] = {0};
        /* Coarse values, so that there are ties at the cuts. */
        for (int i = 0; i < VOCAB; i++) logits[i] = roundf(32 * random_float(&seed)) / 8;
        chances(&cases[c], logits, chance);
        QuernSamplerParams params = cases[c];
        QuernSampler *sampler = new_sampler(VOCAB, params);
        for (int i = 0; i < DRAWS; i++) {
            by_position[quern_sample(sampler, logits, history, i)]++;
            params.seed = i;
            by_seed[pick(params, logits, VOCAB, NULL, 0)]++;
        }
        quern_sampler_free(sampler);
        check_counts(by_position, chance, DRAWS);
        check_counts(by_seed, chance, DRAWS);
    }
}

/* Right odds at each step would not do if the noise of one step told of another's. */
TEST(draws_at_nearby_positions_and_seeds_are_independent) {
    enum { DRAWS = 20000, N = 14 };
    static const int32_t history[2 * DRAWS];
    float logits[N];
    double single[N], total = 0, chance[VOCAB] = {0};
    for (int i = 0; i < N; i++) total += single[i] = exp(logits[i] = 0.1f * (float)i);
    for (int i = 0; i < N * N; i++) chance[i] = single[i / N] * single[i % N] / (total * total);

    QuernSampler *first = new_sampler(N, (QuernSamplerParams){.seed = 8, .temperature = 1});
    QuernSampler *second = new_sampler(N, (QuernSamplerParams){.seed = 9, .temperature = 1});
    int by_position[VOCAB] = {0}, by_seed[VOCAB] = {0};
    for (int at = 0; at < 2 * DRAWS; at += 2) {
        const int32_t token = quern_sample(first, logits, history, at);
        by_position[token * N + quern_sample(first, logits, history, at + 1)]++;
        by_seed[token * N + quern_sample(second, logits, history, at)]++;
    }
    quern_sampler_free(first);
    quern_sampler_free(second);
    check_counts(by_position, chance, DRAWS);
    check_counts(by_seed, chance, DRAWS);
}

/* Seeds are promised to give the same text for ever, and drafts rely on the same noise. */
TEST(noise_depends_on_seed_position_and_token_alone) {
    static const int32_t history[300];
    uint64_t seed = 2;
    for (size_t position = 0; position < COUNT(history); position++) {
        float logits[VOCAB];
        double best_score = -INFINITY;
        int32_t best = -1;
        for (int32_t id = 0; id < VOCAB; id++) {
            logits[id] = 3 * random_float(&seed);
            const uint64_t bits = hash64(hash64(hash64(42) ^ position) + id);
            const double score = logits[id] / 0.75 - log(-log(ldexp((double)bits, -64)));
            if (score > best_score) best = id;
            best_score = MAX(best_score, score);
        }
        QuernSamplerParams params = {.seed = 42, .temperature = 0.75f};
        assert_int_equal(pick(params, logits, VOCAB, history, position), best);
        /* Taking a loser away changes nothing. */
        params.banned = &(int32_t){(best + 1) % VOCAB};
        params.n_banned = 1;
        assert_int_equal(pick(params, logits, VOCAB, history, position), best);
    }
}

TEST(greedy_finds_the_first_maximum_anywhere) {
    for (int32_t size = 1; size <= VOCAB; size += 7)
        for (int32_t at = 0; at < size; at++) {
            float logits[VOCAB] = {0};
            logits[at] = logits[size - 1] = 1;
            assert_int_equal(pick((QuernSamplerParams){0}, logits, size, NULL, 0), at);
        }
}

TEST(penalty_applies_once_inside_its_window) {
    const float positive[] = {3, 2, 1}, negative[] = {-1, -1.5f, -9};
    const int32_t history[] = {0, 0, 0, -5, 99, 2};
    QuernSamplerParams params = {.repeat_penalty = 1.4f};
    assert_int_equal(pick(params, positive, 3, history, 6), 0);
    params.repeat_penalty = 1.6f;
    assert_int_equal(pick(params, positive, 3, history, 6), 1);
    assert_int_equal(pick(params, negative, 3, history, 6), 1);
    params.repeat_window = 4;
    QuernSampler *sampler = new_sampler(3, params);
    assert_int_equal(quern_sample(sampler, positive, history, 6), 1);
    assert_int_equal(quern_sample(sampler, positive, history + 3, 3), 0);
    quern_sampler_free(sampler);
    params.repeat_window = 3;
    assert_int_equal(pick(params, positive, 3, history, 6), 0);
}

TEST(nan_and_banned_tokens_are_never_picked) {
    const float mixed[] = {9, NAN, -INFINITY, -1e30f, NAN}, hopeless[] = {NAN, NAN, NAN};
    const float infinite[] = {1, NAN, INFINITY, -3e38f};
    for (int i = 0; i < 64; i++) {
        const QuernSamplerParams params = {.seed = i,
                                           .temperature = i & 1   ? 1
                                                          : i & 2 ? 1e-40f
                                                                  : 0,
                                           .top_k = i & 4 ? 2 : 0,
                                           .top_p = i & 8 ? 0.9f : 0,
                                           .min_p = i & 16 ? 1 : 0,
                                           .repeat_penalty = i & 32 ? 2 : 0,
                                           .banned = (int32_t[]){0},
                                           .n_banned = 1};
        const int32_t history[] = {0, 1, 2};
        assert_int_equal(pick(params, mixed, 5, history, 3), 3);
        assert_int_equal(pick(params, hopeless, 3, history, 3), 1);
        assert_int_equal(pick(params, infinite, 4, history, 3), 2);
    }
}

TEST(impossible_parameters_are_refused) {
    const QuernSamplerParams cases[] = {
        {.temperature = -1},
        {.temperature = NAN},
        {.top_k = -1},
        {.top_p = 1.5f},
        {.min_p = 2},
        {.repeat_penalty = INFINITY},
        {.repeat_window = -1},
        {.banned = (int32_t[]){2}, .n_banned = 1},
        {.banned = (int32_t[]){1, 0}, .n_banned = 2},
    };
    QuernSampler *sampler;
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_int_equal(quern_sampler_new(&sampler, 2, &cases[i], NULL), QUERN_ERR_ARGUMENT);
    assert_int_equal(quern_sampler_new(&sampler, 0, NULL, NULL), QUERN_ERR_ARGUMENT);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_the_distribution),
        cmocka_unit_test(draws_at_nearby_positions_and_seeds_are_independent),
        cmocka_unit_test(noise_depends_on_seed_position_and_token_alone),
        cmocka_unit_test(greedy_finds_the_first_maximum_anywhere),
        cmocka_unit_test(penalty_applies_once_inside_its_window),
        cmocka_unit_test(nan_and_banned_tokens_are_never_picked),
        cmocka_unit_test(impossible_parameters_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
