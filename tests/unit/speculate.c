/* Speculation on several sequences of one context, and the drafters on their own. */
#include <string.h>

#include "generate/drafter.h"
#include "stateful.h"

enum { SEQUENCES = 3, LENGTH = 130, PROMPT = 9 };

typedef struct Story {
    int32_t expected[LENGTH], tokens[LENGTH];
    QuernSampler *sampler;
} Story;

static void eval(QuernContext *ctx, int32_t seq, const int32_t *tokens, int n) {
    int32_t sequences[LENGTH];
    for (int i = 0; i < n; i++) sequences[i] = seq;
    const QuernBatch batch = {.n_rows = n, .tokens = tokens, .sequences = sequences};
    assert_ok(quern_eval(ctx, &batch, &err));
}

/* A random prompt and sampler, and what plain decoding makes of them. */
static void make_text(Story *t, QuernModel *model, uint64_t *seed) {
    const QuernSamplerParams params = {.seed = *seed,
                                       .temperature = 0.7f * (float)random_below(seed, 4),
                                       .top_k = 5 * (int32_t)random_below(seed, 3),
                                       .repeat_penalty = 1 + (float)random_below(seed, 2),
                                       .repeat_window = 3};
    assert_ok(quern_sampler_new(&t->sampler, VOCAB, &params, &err));
    QuernContext *ctx =
        context_for(qn_model_retain(model), (QuernContextParams){.length = LENGTH, .threads = 1});
    for (int i = 0; i < LENGTH; i++) {
        t->expected[i] = i < PROMPT
                             ? (int32_t)random_below(seed, VOCAB)
                             : quern_sample(t->sampler, quern_logits(ctx, 0), t->expected, i);
        eval(ctx, 0, &t->expected[i], 1);
    }
    quern_context_free(ctx);
}

static Turn start(Speculator *s, QuernContext *ctx, int32_t seq, Story *t) {
    Turn turn = {t->sampler, t->tokens, .n_tokens = PROMPT, .max_tokens = LENGTH, .seq = seq};
    memcpy(t->tokens, t->expected, (PROMPT + 1) * sizeof(int32_t));
    quern_sequence_drop(ctx, seq);
    eval(ctx, seq, t->tokens, PROMPT);
    assert_ok(qn_speculator_start(s, &turn, &err));
    turn.n_tokens++;
    return turn;
}

typedef struct Counts {
    int drafted, accepted;
} Counts;

/* Runs two texts in turn on each sequence, so that they join and leave at different times. */
static Counts run_texts(QuernModel *model, SpeculatorParams params, Story *texts) {
    params.context = (QuernContextParams){
        .length = SEQUENCES * LENGTH, .sequences = SEQUENCES, .threads = 3, .rollback = true};
    QuernContext *ctx = context_for(qn_model_retain(model), params.context);
    Speculator *s;
    assert_ok(qn_speculator_new(&s, ctx, &params, &err));
    Turn turns[SEQUENCES];
    for (int seq = 0; seq < SEQUENCES; seq++) turns[seq] = start(s, ctx, seq, &texts[seq]);

    Counts counts = {0};
    for (int n = SEQUENCES, n_started = n; n;) {
        assert_ok(qn_speculate(s, turns, n, &err));
        for (Turn *turn = turns + n; turn-- > turns;) {
            const Story *text = (Story *)((char *)turn->tokens - offsetof(Story, tokens));
            counts.drafted += turn->n_drafted;
            counts.accepted += turn->n_accept;
            turn->n_tokens += turn->n_accept + 1;
            assert_in_range(turn->n_drafted, turn->n_accept, params.most);
            assert_in_range(turn->n_tokens, PROMPT, LENGTH);
            assert_memory_equal(turn->tokens, text->expected, turn->n_tokens * sizeof(int32_t));
            if (turn->n_tokens < LENGTH) continue;
            *turn =
                n_started <= SEQUENCES ? start(s, ctx, turn->seq, &texts[n_started++]) : turns[--n];
        }
    }
    qn_speculator_free(s);
    quern_context_free(ctx);
    return counts;
}

TEST(every_kind_of_state_gives_plain_tokens_as_target_and_as_draft) {
    uint64_t seed = 1;
    for (int kinds = SLIDING; kinds <= MIXED; kinds++) {
        QuernModel *model = stateful_model(kinds, NULL);
        Story texts[SEQUENCES + 1];
        for (size_t i = 0; i < COUNT(texts); i++) make_text(&texts[i], model, &seed);

        /* Its own guesses are all right only if it reads the text and the noise as the target does.
         */
        Counts c =
            run_texts(model, (SpeculatorParams){.model = model, .least = 15, .most = 15}, texts);
        assert_true(c.accepted == c.drafted && c.accepted > 4 * 110);

        QuernModel *draft = stateful_model(kinds % MIXED + 1, NULL);
        const int least = 5 * kinds;
        c = run_texts(model, (SpeculatorParams){.model = draft, .least = least, .most = 15}, texts);
        assert_in_range(c.accepted, 10, c.drafted / 2);

        const SpeculatorParams all = {.lookup = true,
                                      .corpus = texts[0].expected,
                                      .n_corpus = LENGTH,
                                      .model = draft,
                                      .most = 15};
        run_texts(model, all, texts);
        quern_model_close(draft);
        for (size_t i = 0; i < COUNT(texts); i++) quern_sampler_free(texts[i].sampler);
        quern_model_close(model);
    }
}

static Guess guess(Drafter *drafter, const Turn *turn, int depth) {
    Guess g;
    assert_ok(drafter->guess(drafter, turn, depth, &g, &err));
    return g;
}

TEST(a_draft_model_forgets_the_guesses_that_were_wrong) {
    uint64_t seed = 2;
    const QuernContextParams params = {.length = LENGTH, .threads = 1};
    QuernModel *model = stateful_model(MIXED, NULL);
    QuernContext *ctx = context_for(model, params);
    Story t;
    make_text(&t, model, &seed);
    Turn turn = {t.sampler, t.tokens, .n_tokens = PROMPT, .max_tokens = LENGTH};
    memcpy(t.tokens, t.expected, sizeof(t.tokens));
    Drafter *drafter;
    const SpeculatorParams drafting = {.model = model, .context = params};
    assert_ok(qn_model_drafter(&drafter, ctx, &drafting, &err));
    assert_ok(drafter->start(drafter, &turn, &err));

    while (turn.n_tokens + MAX_DRAFT < LENGTH) {
        const int n_right = (int)random_below(&seed, 6);
        t.tokens[turn.n_tokens + n_right] = (t.tokens[turn.n_tokens + n_right] + 1) % VOCAB;
        for (int depth = 0, n = 1 + (int)random_below(&seed, MAX_DRAFT); depth < n; depth++) {
            const Guess g = guess(drafter, &turn, depth);
            if (depth <= n_right) assert_int_equal(g.token, t.expected[turn.n_tokens + depth]);
            assert_in_range(g.rows, 1, n_right + 7);
        }
        memcpy(t.tokens, t.expected, sizeof(t.tokens));
        turn.n_tokens += n_right + 1;
    }
    drafter->free(drafter);
    quern_sampler_free(t.sampler);
    quern_context_free(ctx);
}

/* What follows the latest of the longest matches, by trying every place. */
static int32_t plain_lookup(const int32_t *source, int n_source, const int32_t *text, int n_text) {
    int32_t token = -1;
    for (int place = 1, best = 1; place < n_source; place++) {
        int n = 0;
        while (n < MIN(32, MIN(place, n_text)) && source[place - 1 - n] == text[n_text - 1 - n])
            n++;
        if (n >= best) token = source[place];
        best = MAX(best, n);
    }
    return token;
}

TEST(lookups_find_the_longest_matching_suffix) {
    enum { N = 300 };
    for (uint64_t round = 0, seed = 3; round < 10; round++) {
        int32_t all[2 * N], *text = all + N;
        for (int i = 0, back = 0; i < 2 * N; i++) { /* noise, and copies of earlier stretches */
            if (!random_below(&seed, 12))
                back = (int)random_below(&seed, 2) * (int)random_below(&seed, i + 1);
            all[i] = back ? all[i - back] : (int32_t)random_below(&seed, 30);
        }
        Turn turn = {.tokens = text, .n_tokens = 1, .max_tokens = N};
        Drafter *own, *corpus;
        assert_ok(qn_lookup_drafter(&own, 1, &err));
        assert_ok(qn_corpus_drafter(&corpus, all, N, &err));
        assert_ok(own->start(own, &turn, &err));
        for (; turn.n_tokens + 3 < N; turn.n_tokens++) {
            const int depth = turn.n_tokens % 4, n = turn.n_tokens + depth;
            assert_int_equal(guess(own, &turn, depth).token,
                             plain_lookup(text, turn.n_tokens, text, n));
            assert_int_equal(guess(corpus, &turn, depth).token, plain_lookup(all, N, text, n));
        }
        own->free(own);
        corpus->free(corpus);
    }
}

TEST(drafts_yield_the_last_room_in_a_shared_context) {
    uint64_t seed = 4;
    SpeculatorParams params = {
        .context = {.length = LENGTH, .sequences = 2, .threads = 1}, .least = 15, .most = 15};
    QuernContext *ctx = context_for(params.model = stateful_model(SLIDING, NULL), params.context);
    Speculator *s;
    assert_ok(qn_speculator_new(&s, ctx, &params, &err));
    Story t;
    make_text(&t, params.model, &seed);
    eval(ctx, 1, t.expected, LENGTH);
    Turn turn = start(s, ctx, 0, &t);
    QuernStatus status;
    while (!(status = qn_speculate(s, &turn, 1, NULL))) turn.n_tokens += turn.n_accept + 1;

    assert_int_equal(status, QUERN_ERR_FULL);
    assert_memory_equal(t.tokens, t.expected, turn.n_tokens * sizeof(int32_t));
    const QuernBatch plain = {.n_rows = 1, .tokens = t.tokens};
    assert_int_equal(quern_eval(ctx, &plain, NULL), QUERN_ERR_FULL);
    qn_speculator_free(s);
    quern_sampler_free(t.sampler);
    quern_context_free(ctx);
}

TEST(misuse_is_refused) {
    uint64_t seed = 5;
    QuernModel *model = stateful_model(RECURRENT, NULL);
    SpeculatorParams params = {.context = {.length = LENGTH, .threads = 1}, .most = 16};
    QuernContext *ctx = context_for(model, params.context);
    Speculator *s;
    assert_int_equal(qn_speculator_new(&s, ctx, &params, NULL), QUERN_ERR_ARGUMENT);
    params.most = 15;
    assert_int_equal(qn_speculator_new(&s, ctx, &params, NULL), QUERN_ERR_ARGUMENT);
    quern_context_free(ctx);

    params.context.rollback = true;
    ctx = context_for(model = stateful_model(RECURRENT, NULL), params.context);
    assert_ok(qn_speculator_new(&s, ctx, &params, &err));
    Story t;
    make_text(&t, model, &seed);
    const Turn good = start(s, ctx, 0, &t);
    Turn bad[] = {good, good, good, good, good};
    bad[2].seq = 1;
    bad[3].n_tokens++;
    bad[4].max_tokens = good.n_tokens;
    assert_int_equal(qn_speculate(s, bad, 2, NULL), QUERN_ERR_ARGUMENT);
    for (int i = 2; i < 5; i++)
        assert_int_equal(qn_speculate(s, bad + i, 1, NULL), QUERN_ERR_ARGUMENT);
    assert_ok(qn_speculate(s, bad, 1, &err));
    qn_speculator_free(s);
    quern_sampler_free(t.sampler);
    quern_context_free(ctx);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kind_of_state_gives_plain_tokens_as_target_and_as_draft),
        cmocka_unit_test(a_draft_model_forgets_the_guesses_that_were_wrong),
        cmocka_unit_test(lookups_find_the_longest_matching_suffix),
        cmocka_unit_test(drafts_yield_the_last_room_in_a_shared_context),
        cmocka_unit_test(misuse_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
