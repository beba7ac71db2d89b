/* What the sampler does beyond quern.h, and the logprobs of a step. */
#include <math.h>

#include "grammar/grammar.h"
#include "sample/sampler.h"
#include "scratch.h"
#include "tiny.h"

enum { VOCAB = 700, HISTORY = 60, TINY_VOCAB = 20 };

static int32_t pick(Sampling sampling, const float *logits, int32_t vocab_size,
                    const int32_t *history, size_t n_history) {
    QuernSampler *sampler;
    assert_ok(qn_sampler_new(&sampler, vocab_size, &sampling, &err));
    const int32_t token = quern_sample(sampler, logits, history, n_history);
    assert_int_equal(quern_sample(sampler, logits, history, n_history), token);
    quern_sampler_free(sampler);
    return token;
}

static bool skips(const Sampling *s, SamplerStage stage) {
    return !memchr(s->order.stages, (int)stage, s->order.count);
}

/* Does to the logits what the biases and penalties should. */
static void adjust(float *logits, const Sampling *s, const int32_t *history) {
    const int window = s->base.repeat_window ? s->base.repeat_window : HISTORY;
    for (int32_t id = 0; id < VOCAB; id++) {
        float bias = 0, count = 0, *logit = &logits[id];
        for (size_t i = 0; i < s->n_biases; i++)
            if (s->biases[i].id == id) bias += s->biases[i].bias;
        *logit += bias;
        for (int i = HISTORY - window; i < HISTORY; i++) count += history[i] == id;
        if (count == 0 || skips(s, STAGE_PENALTIES)) continue;
        *logit = *logit > 0 ? *logit / s->base.repeat_penalty : *logit * s->base.repeat_penalty;
        *logit -= count * s->frequency_penalty + s->presence_penalty;
    }
}

TEST(biases_penalties_and_skipped_stages_equal_plain_sampling_of_changed_logits) {
    for (uint64_t round = 0, seed = 1; round < 1000; round++) {
        float logits[VOCAB];
        int32_t history[HISTORY];
        LogitBias biases[12];
        for (int id = 0; id < VOCAB; id++) logits[id] = (id < 20 ? 9.f : 3.f) * random_float(&seed);
        for (int i = 0; i < HISTORY; i++) history[i] = (int32_t)random_below(&seed, 30);
        for (size_t i = 0; i < COUNT(biases); i++) {
            biases[i].id = (int32_t)random_below(&seed, 40);
            biases[i].bias = i % 4 ? 8 * random_float(&seed) : -INFINITY;
        }
        Sampling s = {.base = {.seed = round, 0, 30, 0.9f, 0.02f, 1.2f}, .biases = biases};
        s.base.temperature = 0.8f * (float)random_below(&seed, 3);
        s.base.repeat_window = 15 * (int32_t)random_below(&seed, 3);
        s.order.given = true;
        for (const char *letter = "ekpmt"; *letter; letter++)
            if (round % 2 == 0 || random_below(&seed, 2))
                assert_ok(qn_add_sampler(&s.order, (Text){letter, 1}, &err));
        s.presence_penalty = (float)random_below(&seed, 3) - 1;
        s.frequency_penalty = 0.5f * (float)random_below(&seed, 3);
        s.n_biases = random_below(&seed, COUNT(biases) + 1);
        const int32_t token = pick(s, logits, VOCAB, history, HISTORY);

        const Sampling plain = {
            .base = {.seed = round,
                     .temperature = skips(&s, STAGE_TEMPERATURE) ? 1 : s.base.temperature,
                     .top_k = skips(&s, STAGE_TOP_K) ? 0 : s.base.top_k,
                     .top_p = skips(&s, STAGE_TOP_P) ? 0 : s.base.top_p,
                     .min_p = skips(&s, STAGE_MIN_P) ? 0 : s.base.min_p}};
        adjust(logits, &s, history);
        assert_int_equal(token, pick(plain, logits, VOCAB, history, HISTORY));
    }
}

/* A long list is cut after the draw, and a short one before it. */
TEST(a_tail_of_hopeless_tokens_does_not_change_the_nucleus) {
    enum { SHORT = 200 };
    for (uint64_t round = 0, seed = 3; round < 3000; round++) {
        float logits[VOCAB];
        const float spread = (float)random_below(&seed, 4); /* with 0, top_p falls on a boundary */
        for (int id = 0; id < VOCAB; id++)
            logits[id] = id < SHORT ? spread * random_float(&seed) : -200;
        Sampling s = {.base = {.seed = round, .temperature = 1.5f}};
        s.base.top_p = (float)(1 + random_below(&seed, 15)) / 16;
        s.base.min_p = 0.1f * (float)random_below(&seed, 2);
        assert_int_equal(pick(s, logits, VOCAB, NULL, 0), pick(s, logits, SHORT, NULL, 0));
    }
}

TEST(impossible_biases_and_penalties_are_refused) {
    const Sampling cases[] = {
        {.presence_penalty = NAN},
        {.frequency_penalty = INFINITY},
        {.biases = &(LogitBias){-1, 0}, .n_biases = 1},
        {.biases = &(LogitBias){0, NAN}, .n_biases = 1},
        {.biases = &(LogitBias){0, INFINITY}, .n_biases = 1},
        {.biases = (LogitBias[]){{0, -INFINITY}, {1, -INFINITY}}, .n_biases = 2},
    };
    QuernSampler *sampler;
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_int_equal(qn_sampler_new(&sampler, 2, &cases[i], NULL), QUERN_ERR_ARGUMENT);
}

#define BIT(id) (1u << (id))

TEST(infill_pools_prefixes_and_ends_the_text_when_unsure) {
    static const struct {
        float chances[TINY_VOCAB];
        bool ignore_eos;
        unsigned picked;
    } cases[] = {
        {{[TINY_A] = 0.5f, [TINY_AB] = 0.2f, [TINY_ABC] = 0.15f, [TINY_X] = 0.15f},
         .picked = BIT(TINY_A)},
        {{[TINY_A] = 0.15f, [TINY_AB] = 0.3f, [TINY_ABC] = 0.1f, [TINY_X] = 0.45f},
         .picked = BIT(TINY_AB) | BIT(TINY_X)},
        {{[TINY_A] = 0.75f, [TINY_X] = 0.25f}, .picked = BIT(TINY_A)},
        {{[TINY_A] = 0.8f, [TINY_EOS] = 0.2f}, .picked = BIT(TINY_EOS)},
        {{[TINY_A] = 0.9f, [TINY_EOS] = 0.1f}, .picked = BIT(TINY_A) | BIT(TINY_EOS)},
        {{[TINY_A] = 1.1f, 1, 1, [9] = 1, 1, 1}, .picked = BIT(TINY_EOS)},
        {{[TINY_A] = 1.1f, 1, 1, [9] = 1, 1, 1}, true, BIT(TINY_A)},
    };
    QuernVocab *vocab = tiny_vocab();
    for (size_t i = 0; i < COUNT(cases); i++) {
        float logits[TINY_VOCAB];
        for (int id = 0; id < TINY_VOCAB; id++) logits[id] = logf(cases[i].chances[id]);
        Sampling s = {.base.temperature = 1, .vocab = vocab};
        assert_ok(qn_read_samplers(&s.order, TEXT("infill;temperature"), false, &err));
        s.ignore_eos = cases[i].ignore_eos;
        unsigned picked = 0;
        for (; s.base.seed < 200; s.base.seed++)
            picked |= BIT(pick(s, logits, TINY_VOCAB, NULL, 0));
        assert_int_equal(picked, cases[i].picked);
        s.base.temperature = 0;
        assert_int_equal(BIT(pick(s, logits, TINY_VOCAB, NULL, 0)), i == 1   ? BIT(TINY_AB)
                                                                    : i == 4 ? BIT(TINY_A)
                                                                             : picked);
    }
    quern_vocab_close(vocab);
}

TEST(a_matcher_is_the_same_as_masking_first) {
    static const char gbnf[] = "root ::= ([a-c]+ [.xy] [ \\n]*)+";
    QuernVocab *vocab = tiny_vocab();
    Lexicon *lexicon;
    Grammar *grammar;
    Matcher *matcher;
    assert_ok(qn_lexicon_new(&lexicon, vocab, VOCAB, &err));
    assert_ok(qn_grammar_new(&grammar, lexicon, gbnf, strlen(gbnf), &err));
    assert_ok(qn_matcher_new(&matcher, grammar, &err));
    for (uint64_t round = 0, seed = 4; round < 30; round++) {
        const Sampling plain = {
            .base = {.seed = round, (float)(round % 3), round % 5, 0.8f, 0.05f, 1.3f},
            .presence_penalty = 0.5f,
            .biases = &(LogitBias){TINY_X, 2},
            .n_biases = 1,
            .vocab = vocab,
            .ignore_eos = true};
        Sampling held = plain;
        held.matcher = matcher;
        QuernSampler *sampler;
        assert_ok(qn_sampler_new(&sampler, VOCAB, &held, &err));
        qn_matcher_reset(matcher);
        int32_t history[HISTORY];
        for (int n = 0; n < HISTORY; n++) {
            float logits[VOCAB], masked[VOCAB];
            for (int id = 0; id < VOCAB; id++) {
                logits[id] = 3 * random_float(&seed);
                masked[id] = qn_matcher_allows(matcher, id) ? logits[id] : -INFINITY;
            }
            assert_ok(qn_sample_next(sampler, logits, history, n, &history[n], &err));
            assert_int_equal(history[n], pick(plain, masked, VOCAB, history, n));
        }
        quern_sampler_free(sampler);
    }
    qn_matcher_free(matcher);
    qn_grammar_free(grammar);
    qn_lexicon_free(lexicon);
    quern_vocab_close(vocab);
}

TEST(logprobs_are_the_log_softmax_in_order) {
    enum { BEST = 10 };
    for (uint64_t round = 0, seed = 2; round < 200; round++) {
        float logits[VOCAB];
        const int32_t n = BEST + (int32_t)random_below(&seed, VOCAB - BEST);
        double total = 0;
        for (int id = 0; id < n; id++) {
            logits[id] = roundf((float)(1 + round) * 4 * random_float(&seed)) / 8; /* with ties */
            if (id % 7 == 1) logits[id] = id % 2 ? -INFINITY : NAN;
            if (isfinite(logits[id])) total += exp(logits[id]);
        }
        TokenLogprob logprobs[BEST + 1];
        qn_token_logprobs(logits, n, 3, logprobs, BEST);
        assert_int_equal(logprobs[0].id, 3);
        for (int i = 0; i <= BEST; i++) {
            const float logit = logits[logprobs[i].id];
            assert_true(isfinite(logprobs[i].logprob));
            if (!isfinite(logit)) continue;
            assert_true(fabs(logprobs[i].logprob - (logit - log(total))) < 2e-5);
            int rank = 1;
            for (int id = 0; id < n; id++)
                rank += logits[id] > logit || (logits[id] == logit && id < logprobs[i].id);
            if (i) assert_int_equal(rank, i);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(
            biases_penalties_and_skipped_stages_equal_plain_sampling_of_changed_logits),
        cmocka_unit_test(a_tail_of_hopeless_tokens_does_not_change_the_nucleus),
        cmocka_unit_test(impossible_biases_and_penalties_are_refused),
        SCRATCH_TEST(infill_pools_prefixes_and_ends_the_text_when_unsure),
        SCRATCH_TEST(a_matcher_is_the_same_as_masking_first),
        cmocka_unit_test(logprobs_are_the_log_softmax_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
