/* Prompts, and a generation that is given its logits by hand: no model runs. */
#include "generate/generation.h"

#include <math.h>

#include "scratch.h"
#include "tiny.h"

enum { N_IDS = 20, SPACE = 12, NEWLINE = 14, E_FIRST = 15, E_SECOND = 16, END = -1 };

static int32_t PROMPT_IDS[] = {TINY_X, TINY_Y, TINY_X};
static const Prompt PROMPT = {.ids = PROMPT_IDS, .length = COUNT(PROMPT_IDS)};

TEST(a_prompt_is_refused_with_the_numbers) {
    assert_ok(qn_prompt_check(PROMPT, TINY_Y + 1, 3, &err));
    assert_refused(qn_prompt_check((Prompt){0}, N_IDS, 3, &err), "it has 0 tokens");
    assert_refused(qn_prompt_check(PROMPT, TINY_Y, 3, &err), "id 11 at position 1 is outside");
    assert_refused(qn_prompt_check((Prompt){.ids = (int32_t[]){-1}, .length = 1}, N_IDS, 3, &err),
                   "id -1");
    assert_refused(qn_prompt_check(PROMPT, N_IDS, 2, &err), "its 3 tokens exceed the context of 2");
    assert_int_equal(qn_prompt_check(PROMPT, N_IDS, 2, NULL), QUERN_ERR_FULL);
}

TEST(prompts_have_in_common_what_comes_before_their_first_difference) {
    for (int32_t length = 0; length <= PROMPT.length; length++) {
        Prompt copy;
        assert_ok(qn_prompt_copy(&copy, qn_prompt_prefix(PROMPT, length), &err));
        assert_int_equal(qn_prompt_common(PROMPT, copy), length);
        for (int32_t changed = length; changed-- > 0;) {
            copy.ids[changed] = TINY_A;
            assert_int_equal(qn_prompt_common(copy, PROMPT), changed);
            copy.ids[changed] = PROMPT_IDS[changed];
        }
        qn_prompt_free(&copy);
        assert_int_equal(qn_prompt_common(copy, PROMPT), 0);
    }
}

/* A token, a picture of two tiles of 2 by 3 with a mark before each and after both, a token, a
 * picture of one such tile without marks, and two tokens. */
enum { PICTURED_LENGTH = 25 };

static Prompt pictured(uint32_t flags) {
    TileSpan spans[] = {
        {.start = 2, .lead = 1, .digest = {1}},
        {.start = 9, .tile = 1, .lead = 1, .trail = 1, .digest = {1}},
        {.start = 17, .digest = {2}},
    };
    for (size_t i = 0; i < COUNT(spans); i++) {
        spans[i].width = 2;
        spans[i].height = 3;
        spans[i].flags = flags;
    }
    int32_t ids[PICTURED_LENGTH];
    for (int i = 0; i < PICTURED_LENGTH; i++) ids[i] = TINY_X;
    const Prompt borrowed = {
        .ids = ids, .length = COUNT(ids), .spans = spans, .n_spans = COUNT(spans)};
    Prompt prompt;
    assert_ok(qn_prompt_copy(&prompt, borrowed, &err));
    return prompt;
}

TEST(a_match_ends_before_another_picture_and_never_inside_a_two_way_tile) {
    for (uint32_t flags = 0; flags <= TILE_TWO_WAY; flags++) {
        Prompt a = pictured(flags), b = pictured(flags);
        assert_int_equal(qn_prompt_common(a, b), PICTURED_LENGTH);
        assert_int_equal(qn_prompt_common(a, qn_prompt_prefix(b, 12)), flags ? 9 : 12);
        assert_int_equal(qn_prompt_common(qn_prompt_prefix(a, 12), b), flags ? 9 : 12);
        assert_int_equal(qn_prompt_common(a, qn_prompt_prefix(b, 15)), 15);
        assert_int_equal(qn_prompt_prefix(a, 9).n_spans, 1);
        b.spans[2].digest[PICTURE_DIGEST_SIZE - 1] = 1;
        assert_int_equal(qn_prompt_common(a, b), 17);
        b.spans[1].width = 3;
        b.spans[1].height = 2;
        assert_int_equal(qn_prompt_common(a, b), 9);
        b.n_spans = 0; /* the same ids, as text */
        assert_int_equal(qn_prompt_common(a, b), 2);
        assert_int_equal(qn_prompt_common(b, a), 2);
        assert_int_equal(qn_prompt_bytes(a) - qn_prompt_bytes(b), 3 * sizeof(TileSpan));
        assert_refused(qn_prompt_check(a, N_IDS, 24, &err), "25 tokens, of which pictures take 18");
        qn_prompt_free(&a);
        qn_prompt_free(&b);
    }
}

TEST(a_tile_with_axes_takes_as_many_rope_positions_as_its_longer_side) {
    Prompt plain = pictured(0), turned = pictured(TILE_HAS_AXES);
    for (int32_t at = 0; at <= PICTURED_LENGTH; at++) {
        assert_int_equal(qn_prompt_rope_offset(plain, at), 0);
        assert_int_equal(qn_prompt_rope_offset(turned, at),
                         -3 * ((at >= 8) + (at >= 15) + (at >= 23)));
    }
    qn_prompt_free(&plain);
    qn_prompt_free(&turned);
}

/* Greedy, with room in the context for so many new tokens. */
static Generation started(const QuernVocab *vocab, GenerationParams params, int32_t room) {
    Generation g;
    params.sampling.vocab = vocab;
    assert_ok(qn_generation_init(&g, PROMPT, &params, N_IDS, PROMPT.length + room, &err));
    assert_null(g.sampler);
    assert_ok(qn_generation_start(&g, &err));
    return g;
}

/* Offers logits that favour this token. */
static void offer(Generation *g, int32_t token) {
    float logits[N_IDS] = {0};
    logits[token] = 1;
    assert_ok(qn_generation_sample(g, logits, &err));
    assert_ok(qn_generation_take(g, logits, false, &err));
}

static void assert_shows(Generation *g, const char *expected) {
    bool marked;
    const Text text = qn_stream_take(&g->stream, g->finish != FINISH_NOT_YET, &marked);
    assert_int_equal(text.size, strlen(expected));
    if (text.size) assert_memory_equal(text.data, expected, text.size);
}

TEST(each_finish_reason_and_which_comes_first) {
    static const Text stop = {"bc", 2};
    static const struct {
        GenerationParams params;
        int32_t room, offered[6];
        Finish finish;
        const char *text;
    } cases[] = {
        {{.n_predict = -1}, 9, {TINY_A, TINY_EOS, END}, FINISH_EOS, "a"},
        {{.n_predict = 2}, 9, {TINY_A, TINY_EOS, END}, FINISH_EOS, "a"},
        {{.n_predict = 2}, 9, {TINY_A, TINY_B, END}, FINISH_LIMIT, "ab"},
        {{.n_predict = 2}, 2, {TINY_A, TINY_B, END}, FINISH_LIMIT, "ab"},
        {{.n_predict = 3}, 2, {TINY_A, TINY_B, END}, FINISH_CONTEXT, "ab"},
        {{.n_predict = -1}, 2, {TINY_A, TINY_B, END}, FINISH_CONTEXT, "ab"},
        {{.n_predict = INT32_MAX}, 1, {TINY_A, END}, FINISH_CONTEXT, "a"},
        {{.n_predict = 0}, 9, {END}, FINISH_LIMIT, ""},
        {{.n_predict = 0}, 0, {END}, FINISH_LIMIT, ""},
        {{.n_predict = 1}, 0, {END}, FINISH_CONTEXT, ""},
        {{2, .stops = &stop, .n_stops = 1}, 2, {TINY_AB, TINY_C, END}, FINISH_STOP, "a"},
        {{1, .stops = &stop, .n_stops = 1}, 9, {TINY_AB, END}, FINISH_LIMIT, "ab"},
        {{5, .n_indent = 1},
         9,
         {NEWLINE, SPACE, TINY_A, NEWLINE, TINY_B, END},
         FINISH_INDENT,
         "\n a\n"},
    };
    QuernVocab *vocab = tiny_vocab();
    for (size_t i = 0; i < COUNT(cases); i++) {
        Generation g = started(vocab, cases[i].params, cases[i].room);
        int32_t n = 0;
        for (; cases[i].offered[n] != END; n++) {
            assert_int_equal(g.finish, FINISH_NOT_YET);
            offer(&g, cases[i].offered[n]);
            assert_int_equal(qn_generation_last(&g), cases[i].offered[n]);
        }
        assert_int_equal(g.finish, cases[i].finish);
        assert_true(g.n_predicted == n && g.sequence.length == PROMPT.length + n);
        assert_int_equal(qn_prompt_common(g.sequence, PROMPT), PROMPT.length);
        assert_shows(&g, cases[i].text);
        qn_generation_free(&g);
    }
    quern_vocab_close(vocab);
}

TEST(time_runs_out_only_after_a_newline_and_yields_to_the_limit) {
    QuernVocab *vocab = tiny_vocab();
    for (int32_t limit = 3; limit <= 4; limit++) {
        Generation g = started(vocab, (GenerationParams){limit, .max_predict_seconds = 1000}, 9);
        offer(&g, TINY_A);
        g.first_token -= 2000;
        offer(&g, TINY_B);
        assert_int_equal(g.finish, FINISH_NOT_YET);
        offer(&g, NEWLINE);
        assert_int_equal(g.finish, limit == 3 ? FINISH_LIMIT : FINISH_TIME);
        qn_generation_free(&g);
    }
    quern_vocab_close(vocab);
}

TEST(text_waits_for_a_whole_character_and_for_what_may_be_a_stop_string) {
    QuernVocab *vocab = tiny_vocab();
    const Text stop = TEXT("bc");
    Generation g = started(vocab, (GenerationParams){-1, .stops = &stop, .n_stops = 1}, 9);
    const int32_t tokens[] = {TINY_AB, E_FIRST, E_SECOND, TINY_B, TINY_C};
    const char *const shown[] = {"a", "b", "é", "", ""};
    for (size_t i = 0; i < COUNT(tokens); i++) {
        offer(&g, tokens[i]);
        assert_shows(&g, shown[i]);
    }
    assert_ptr_equal(g.stream.stop, &stop);
    qn_generation_free(&g);
    quern_vocab_close(vocab);
}

static Text spell_as(const void *text, int32_t id) {
    (void)id;
    return text_of(text);
}

TEST(text_comes_from_the_vocabulary_or_its_stand_in) {
    Generation g = started(NULL, (GenerationParams){.n_predict = 2}, 9);
    offer(&g, TINY_EOS);
    offer(&g, TINY_A);
    assert_int_equal(g.finish, FINISH_LIMIT);
    assert_shows(&g, "");
    qn_generation_free(&g);

    QuernVocab *vocab = tiny_vocab();
    g = started(vocab, (GenerationParams){-1, .spell = spell_as, .spell_arg = "word"}, 9);
    offer(&g, TINY_A);
    offer(&g, TINY_EOS);
    assert_shows(&g, "word");
    qn_generation_free(&g);
    quern_vocab_close(vocab);
}

TEST(a_grammar_chooses_the_tokens_but_the_logprobs_are_the_models) {
    static const char gbnf[] = "root ::= \"xy\"";
    QuernVocab *vocab = tiny_vocab();
    Lexicon *lexicon;
    Grammar *grammar;
    assert_ok(qn_lexicon_new(&lexicon, vocab, N_IDS, &err));
    assert_ok(qn_grammar_new(&grammar, lexicon, gbnf, strlen(gbnf), &err));
    Generation g = started(vocab, (GenerationParams){-1, .grammar = grammar, .n_probs = 1}, 9);
    const float logits[N_IDS] = {[TINY_A] = 2};
    const float log_total = logf(N_IDS - 1 + expf(2));
    while (!g.finish) {
        TokenLogprob logprobs[2];
        assert_int_equal(qn_matcher_is_complete(g.matcher), g.n_predicted == 2);
        assert_ok(qn_generation_sample(&g, logits, &err));
        qn_generation_logprobs(&g, logits, logprobs);
        assert_ok(qn_generation_take(&g, logits, false, &err));
        assert_true(logprobs[0].id == qn_generation_last(&g) && logprobs[1].id == TINY_A);
        assert_true(fabsf(logprobs[0].logprob + log_total) < 1e-5f);
        assert_true(fabsf(logprobs[1].logprob + log_total - 2) < 1e-5f);
    }
    assert_int_equal(g.finish, FINISH_EOS);

    /* A scheduler frees the large parts first, and reads the rest of the text afterwards. */
    qn_generation_stop(&g);
    assert_shows(&g, "xy");
    qn_generation_free(&g);
    qn_generation_free(&g);
    qn_grammar_free(grammar);
    qn_lexicon_free(lexicon);
    quern_vocab_close(vocab);
}

TEST(the_tokens_of_a_round_are_taken_one_by_one_while_their_logits_are_finite) {
    QuernVocab *vocab = tiny_vocab();
    Generation g = started(vocab, (GenerationParams){.n_predict = 5}, 9);
    const Turn turn = qn_generation_turn(&g, 7);
    assert_true(turn.seq == 7 && turn.n_tokens == 3 && turn.max_tokens == 8);
    memcpy(turn.tokens + turn.n_tokens, (int32_t[]){TINY_A, TINY_B, TINY_C}, 3 * sizeof(int32_t));

    const float logits[N_IDS] = {[TINY_C] = NAN};
    assert_ok(qn_generation_take(&g, logits, true, &err));
    assert_ok(qn_generation_take(&g, logits, false, &err));
    assert_refused(qn_generation_take(&g, logits, false, &err), "position 4: the logits");
    assert_int_equal(g.n_predicted, 2);
    assert_shows(&g, "a"); /* the marked text comes apart from the rest */
    assert_shows(&g, "b");
    qn_generation_free(&g);
    quern_vocab_close(vocab);
}

TEST(an_endless_text_keeps_its_start_and_takes_no_more_memory) {
    QuernVocab *vocab = tiny_vocab();
    const GenerationParams params = {.n_predict = -1, .shift = {.on = true, .n_keep = -1}};
    Generation g = started(vocab, params, 13);
    for (int i = 0; i < 5000; i++) {
        if (qn_generation_is_full(&g)) qn_generation_shift(&g);
        offer(&g, i % 2 ? TINY_B : TINY_A);
        assert_shows(&g, i % 2 ? "b" : "a");
    }
    assert_int_equal(qn_prompt_common(g.sequence, PROMPT), PROMPT.length);
    assert_int_equal(g.n_dropped + g.sequence.length, PROMPT.length + 5000);
    assert_true(g.stream.capacity < 300 && !g.predicted.data);
    qn_generation_free(&g);
    quern_vocab_close(vocab);
}

TEST(a_shift_keeps_or_drops_each_picture_whole) {
    static const struct {
        int32_t n_keep, n_discard, first, count, n_spans, last_start;
    } cases[] = {
        {0, 1, 0, 1, 3, 16},  {0, 2, 0, 16, 1, 1}, {1, 7, 1, 15, 1, 2},   {1, 16, 1, 16, 1, 1},
        {2, 1, 16, 1, 3, 16}, {8, 2, 16, 7, 2, 9}, {18, 1, 23, 1, 3, 17},
    };
    Prompt prompt = pictured(0);
    for (size_t i = 0; i < COUNT(cases); i++) {
        const GenerationParams params = {
            .n_predict = -1,
            .shift = {.on = true, .n_keep = cases[i].n_keep, .n_discard = cases[i].n_discard}};
        Generation g;
        assert_ok(qn_generation_init(&g, prompt, &params, N_IDS, PICTURED_LENGTH + 3, &err));
        assert_ok(qn_generation_start(&g, &err));
        while (!qn_generation_is_full(&g)) offer(&g, TINY_A);
        qn_generation_shift(&g);
        assert_int_equal(g.discard.first, cases[i].first);
        assert_int_equal(g.n_dropped, cases[i].count);
        assert_int_equal(g.max_length, PICTURED_LENGTH + 3);
        assert_int_equal(g.sequence.n_spans, cases[i].n_spans);
        assert_int_equal(g.sequence.spans[g.sequence.n_spans - 1].start, cases[i].last_start);
        qn_generation_free(&g);
    }
    qn_prompt_free(&prompt);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(a_prompt_is_refused_with_the_numbers),
        SCRATCH_TEST(prompts_have_in_common_what_comes_before_their_first_difference),
        SCRATCH_TEST(a_match_ends_before_another_picture_and_never_inside_a_two_way_tile),
        SCRATCH_TEST(a_tile_with_axes_takes_as_many_rope_positions_as_its_longer_side),
        SCRATCH_TEST(a_shift_keeps_or_drops_each_picture_whole),
        SCRATCH_TEST(each_finish_reason_and_which_comes_first),
        SCRATCH_TEST(time_runs_out_only_after_a_newline_and_yields_to_the_limit),
        SCRATCH_TEST(text_waits_for_a_whole_character_and_for_what_may_be_a_stop_string),
        SCRATCH_TEST(text_comes_from_the_vocabulary_or_its_stand_in),
        SCRATCH_TEST(a_grammar_chooses_the_tokens_but_the_logprobs_are_the_models),
        SCRATCH_TEST(the_tokens_of_a_round_are_taken_one_by_one_while_their_logits_are_finite),
        SCRATCH_TEST(an_endless_text_keeps_its_start_and_takes_no_more_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
