/* Windows and recurrent layers: what sequences keep, and how they are copied and cut. */
#include <math.h>
#include <string.h>

#include "stateful.h"

enum { TOKENS = 400 };

static QuernContext *open_context(int kinds, const char *isa, QuernContextParams params) {
    if (!params.length) params.length = TOKENS;
    return context_for(stateful_model(kinds, isa), params);
}

static int32_t text[TOKENS];
static const int all_kinds[] = {SLIDING, RECURRENT, MIXED, SLIDING | LONG_ROPE, MIXED | LONG_ROPE};
static float expected[2 * LONG_ROPE][TOKENS][VOCAB]; /* scalar, one row at a time, no rollback */

/* Never switches LongRoPE's frequencies: a text that has the long ones has them from its start. */
static void record(int kinds, int length) {
    QuernContext *ctx = open_context(kinds, "scalar", (QuernContextParams){.threads = 1});
    qn_sequence_expect(ctx, 0, length);
    for (int i = 0; i < length; i++) {
        assert_ok(quern_eval(ctx, &(QuernBatch){.n_rows = 1, .tokens = text + i}, &err));
        memcpy(expected[kinds][i], quern_logits(ctx, 0), sizeof(expected[0][0]));
    }
    quern_context_free(ctx);
    assert_true(isfinite(expected[kinds][length - 1][0]));
}

static int set_up(void **state) {
    (void)state;
    uint64_t seed = 3;
    for (int i = 0; i < TOKENS; i++) text[i] = (int32_t)random_below(&seed, VOCAB);
    for (size_t i = 0; i < COUNT(all_kinds); i++) {
        const int kinds = all_kinds[i];
        record(kinds, TOKENS);
        if (!(kinds & LONG_ROPE)) continue;
        const float as_long = expected[kinds][SHORT_CONTEXT - 1][0];
        record(kinds, SHORT_CONTEXT);
        assert_true(expected[kinds][SHORT_CONTEXT - 1][0] != as_long);
    }
    return 0;
}

static void continue_text(QuernContext *ctx, int kinds, int n) {
    const int first = quern_sequence_length(ctx, 0);
    assert_ok(quern_eval(ctx, &(QuernBatch){.n_rows = n, .tokens = text + first}, &err));
    assert_memory_equal(quern_logits(ctx, -1), expected[kinds][first + n - 1],
                        sizeof(float[VOCAB]));
}

TEST(bits_do_not_depend_on_passes_or_instruction_set) {
    static const char *const isas[] = {"scalar", "avx2", "avx512", "neon"};
    static const int pass_rows[] = {1, 3, 33, 512};
    for (size_t isa = 0; isa < COUNT(isas); isa++)
        for (size_t i = 0; i < COUNT(pass_rows); i++) {
            const QuernContextParams params = {
                .pass_rows = pass_rows[i], .threads = 1 + (int)i % 3, .rollback = i % 2};
            QuernContext *ctx = open_context(MIXED, isas[isa], params);
            for (int done = 0; ctx && done < TOKENS; done += 100) continue_text(ctx, MIXED, 100);
            quern_context_free(ctx);
        }
}

enum { SEQUENCES = 3, MOST_ROWS = 60 };

/* How much of a sequence is the text, and the longest that it has been since it was empty. */
typedef struct Track {
    int right, longest;
} Track;

/* Mostly cuts off the wrong tokens, as speculation does; sometimes goes deeper. */
static void cut_back(QuernContext *ctx, int seq, Track *t, uint64_t *seed) {
    int target = t->right - (random_below(seed, 4) ? 0 : (int)random_below(seed, 20));
    if (target < 0 || target > TOKENS - MOST_ROWS - ROLLBACK) target = 0;
    const int kept = quern_sequence_cut(ctx, seq, target);
    if (kept != target) assert_true(kept == 0 && target < t->longest - ROLLBACK);
    *t = (Track){kept, kept ? t->longest : 0};
}

static void run_round(QuernContext *ctx, int kinds, Track *tracks, uint64_t *seed) {
    int32_t tokens[MOST_ROWS], sequences[MOST_ROWS], positions[MOST_ROWS], next[SEQUENCES];
    bool wanted[MOST_ROWS];
    for (int s = 0; s < SEQUENCES; s++) next[s] = quern_sequence_length(ctx, s);
    const int most = random_below(seed, 4) ? 20 : MOST_ROWS, n = 1 + (int)random_below(seed, most);
    for (int i = 0; i < n; i++) {
        const int s = sequences[i] = (int)random_below(seed, SEQUENCES);
        positions[i] = next[s]++;
        wanted[i] = positions[i] == tracks[s].right && random_below(seed, 20);
        tokens[i] = (text[positions[i]] + !wanted[i]) % VOCAB;
        tracks[s] = (Track){tracks[s].right + wanted[i], MAX(tracks[s].longest, next[s])};
    }
    assert_ok(quern_eval(ctx, &(QuernBatch){n, tokens, sequences, positions, wanted}, &err));
    for (int i = 0; i < n; i++)
        if (wanted[i])
            assert_memory_equal(quern_logits(ctx, i), expected[kinds][positions[i]],
                                sizeof(float[VOCAB]));
}

TEST(cuts_and_copies_leave_no_trace) {
    for (size_t i = 0; i < COUNT(all_kinds); i++) {
        const int kinds = all_kinds[i];
        const QuernContextParams params = {SEQUENCES * TOKENS, SEQUENCES, .pass_rows = 40,
                                           .threads = 1, .rollback = kinds & RECURRENT};
        QuernContext *ctx = open_context(kinds, NULL, params);
        Track tracks[SEQUENCES] = {0};
        uint64_t seed = 17;
        int deepest = 0;
        for (int round = 0; round < 1000; round++) {
            run_round(ctx, kinds, tracks, &seed);
            for (int s = 0; s < SEQUENCES; s++) cut_back(ctx, s, &tracks[s], &seed);
            deepest = MAX(deepest, tracks[0].right);
            const int to = (int)random_below(&seed, 5 * SEQUENCES), from = round % SEQUENCES;
            if (to >= SEQUENCES) continue;
            assert_ok(quern_sequence_copy(ctx, to, from, &err));
            tracks[to] = tracks[from];
        }
        assert_true(deepest > 3 * WINDOW);
        quern_context_free(ctx);
    }
}

TEST(long_rope_switches_back_after_a_cut) {
    const int kinds = SLIDING | LONG_ROPE;
    QuernContext *ctx = open_context(kinds, NULL, (QuernContextParams){0});
    continue_text(ctx, kinds, SHORT_CONTEXT + 5);
    assert_int_equal(quern_sequence_cut(ctx, 0, SHORT_CONTEXT - 5), SHORT_CONTEXT - 5);
    for (int i = 0; i < 10; i++) continue_text(ctx, kinds, 1);
    quern_context_free(ctx);
}

TEST(long_rope_needs_room_for_the_history_that_it_shared) {
    const int kinds = SLIDING | LONG_ROPE;
    QuernContext *ctx = open_context(kinds, NULL, (QuernContextParams){3 * PAGE, .sequences = 2});
    continue_text(ctx, kinds, SHORT_CONTEXT - 1);
    assert_ok(quern_sequence_copy(ctx, 1, 0, &err));
    continue_text(ctx, kinds, 1);
    const QuernBatch next = {.n_rows = 1, .tokens = text + SHORT_CONTEXT};
    assert_int_equal(quern_eval(ctx, &next, NULL), QUERN_ERR_FULL);
    assert_int_equal(quern_sequence_length(ctx, 0), SHORT_CONTEXT);
    quern_sequence_drop(ctx, 1);
    continue_text(ctx, kinds, 1);
    quern_context_free(ctx);
}

TEST(every_length_can_go_back_sixteen) {
    QuernContext *ctx = open_context(MIXED, NULL, (QuernContextParams){.rollback = true});
    continue_text(ctx, MIXED, ROLLBACK);
    for (int length = ROLLBACK; length < 150; length++) {
        assert_int_equal(quern_sequence_cut(ctx, 0, length - ROLLBACK), length - ROLLBACK);
        continue_text(ctx, MIXED, ROLLBACK + 1);
    }
    quern_context_free(ctx);
}

TEST(a_cut_that_cannot_be_made_keeps_nothing) {
    static const int kinds_and_depth[][2] = {{RECURRENT, 1}, {SLIDING, ROLLBACK + PAGE}};
    for (size_t i = 0; i < COUNT(kinds_and_depth); i++) {
        const int kinds = kinds_and_depth[i][0];
        QuernContext *ctx = open_context(kinds, NULL, (QuernContextParams){0});
        continue_text(ctx, kinds, 200);
        assert_int_equal(quern_sequence_cut(ctx, 0, 200), 200);
        assert_int_equal(quern_sequence_cut(ctx, 0, 200 - kinds_and_depth[i][1]), 0);
        continue_text(ctx, kinds, 50);
        quern_context_free(ctx);
    }
}

TEST(windows_free_their_pages) {
    QuernContext *ctx =
        open_context(SLIDING, NULL, (QuernContextParams){.length = 100000, .pass_rows = 64});
    const int n_pages = ctx->plan.capacity.pages[STATE_WINDOW];
    assert_true(n_pages * PAGE < TOKENS / 2);
    assert_int_equal(ctx->graph->caches[1].kind, STATE_WINDOW);
    assert_int_equal(ctx->graph->caches[2].kind, STATE_FULL);
    assert_int_equal(ctx->graph->n_caches, 3);
    continue_text(ctx, SLIDING, TOKENS);
    quern_sequence_drop(ctx, 0);
    assert_int_equal(ctx->cache.pages[STATE_WINDOW].n_spare, n_pages);
    quern_context_free(ctx);
}

TEST(a_saved_sequence_is_rewound_only_where_a_log_is_kept) {
    const Extent cut = {.length = 70, .floor = 70, .rewound = 1};
    assert_false(qn_cache_allows(&(Cache){.recurrent = true}, &cut));
    assert_true(qn_cache_allows(&(Cache){.recurrent = true, .rollback = true}, &cut));
    assert_true(qn_cache_allows(&(Cache){0}, &cut));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_saved_sequence_is_rewound_only_where_a_log_is_kept),
        cmocka_unit_test(bits_do_not_depend_on_passes_or_instruction_set),
        cmocka_unit_test(cuts_and_copies_leave_no_trace),
        cmocka_unit_test(long_rope_switches_back_after_a_cut),
        cmocka_unit_test(long_rope_needs_room_for_the_history_that_it_shared),
        cmocka_unit_test(every_length_can_go_back_sixteen),
        cmocka_unit_test(a_cut_that_cannot_be_made_keeps_nothing),
        cmocka_unit_test(windows_free_their_pages),
    };
    return cmocka_run_group_tests(tests, set_up, NULL);
}
