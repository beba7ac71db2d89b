/* A graph with two entry points: an encoder before a decoder. */
#include "graphs.h"
#include "run/state_file.h"
#include "scratch.h"

enum { VOCAB = 40, SIZE = 8, WIDTH = 3 * SIZE, END = 1, START = 0, N_INPUT = 45, LENGTH = 50 };

static float table[VOCAB][WIDTH];

static const Heads HEADS = {.n_query = 1, .n_kv = 1, .size = SIZE};

static ValueId embed(Maker *m) {
    uint64_t seed = 1;
    for (int i = 0; i < VOCAB * WIDTH; i++) table[i / WIDTH][i % WIDTH] = random_float(&seed);
    const WeightId id = qn_graph_weight(&m->g, "table", qn_type(TYPE_F32), WIDTH, VOCAB, table);
    return qn_embed(&m->g, "rows", (Embed){.tokens = id});
}

/* A layer in which the input's rows are their own queries, keys and values. */
static ValueId attend(Maker *m, ValueId x, CacheId cache, Scope scope) {
    qn_graph_begin_layer(&m->g, x);
    const ValueId in = qn_rope_store_in(&m->g, "q", cache, (RopeStore){.in = x, .heads = HEADS});
    const Attend op = {.in = in, .heads = HEADS, .scope = scope};
    const ValueId out = qn_attend(&m->g, "heads", qn_cache_of(&m->g, in), op);
    qn_graph_end_layer(&m->g, out);
    return out;
}

static int32_t text[LENGTH];

static void write_text(void) {
    for (int i = 0; i < LENGTH; i++) text[i] = 2 + i * 7 % (VOCAB - 2);
    text[N_INPUT - 1] = END;
    text[N_INPUT] = START;
}

static QuernStatus feed(QuernContext *ctx, int32_t seq, const int32_t *tokens, int n,
                        QuernError *err) {
    int32_t sequences[LENGTH];
    for (int i = 0; i < n; i++) sequences[i] = seq;
    return quern_eval(ctx, &(QuernBatch){.n_rows = n, .tokens = tokens, .sequences = sequences},
                      err);
}

static QuernContext *encoder_decoder(int length) {
    Maker m = {.g = {.input_end = END, .answer_start = START}};
    qn_graph_next_entry(&m.g, 0, ENTRY_ENCODER);
    const CacheId cache = qn_cache_of(&m.g, attend(&m, embed(&m), 0, SEES_ALL));
    qn_graph_next_entry(&m.g, 0, ENTRY_MAIN);
    const ValueId x = attend(&m, embed(&m), cache, SEES_INPUT);
    const WeightId out = qn_graph_weight(&m.g, "out", qn_type(TYPE_F32), SIZE, VOCAB, table[1]);
    const ValueId logits = qn_linear(&m.g, "logits", (Linear){.in = x, .parts = {{.weight = out}}});
    write_text();
    return context_for(finish_model(&m, logits, NULL),
                       (QuernContextParams){.length = length, .sequences = 2});
}

TEST(copies_of_an_unfinished_input_go_their_own_ways) {
    QuernContext *ctx = encoder_decoder(4 * LENGTH);
    float expected[VOCAB];
    assert_ok(feed(ctx, 0, text, LENGTH, &err));
    memcpy(expected, quern_logits(ctx, -1), sizeof(expected));

    quern_sequence_drop(ctx, 0);
    assert_ok(feed(ctx, 0, text, 40, &err));
    assert_ok(quern_sequence_copy(ctx, 1, 0, &err));
    assert_ok(feed(ctx, 0, text + 40, LENGTH - 41, &err));
    assert_ok(feed(ctx, 1, (int32_t[]){9, END, START, text[LENGTH - 1]}, 4, &err));
    assert_memory_not_equal(quern_logits(ctx, -1), expected, sizeof(expected));
    assert_ok(feed(ctx, 0, text + LENGTH - 1, 1, &err));
    assert_memory_equal(quern_logits(ctx, -1), expected, sizeof(expected));
    quern_context_free(ctx);
}

TEST(an_unfinished_input_is_saved_as_its_tokens_alone) {
    QuernContext *ctx = encoder_decoder(LENGTH);
    float expected[VOCAB];
    assert_ok(feed(ctx, 0, text, LENGTH, &err)); /* which soils the pages */
    memcpy(expected, quern_logits(ctx, -1), sizeof(expected));
    quern_sequence_drop(ctx, 0);
    assert_ok(feed(ctx, 0, text, 40, &err));

    const StateIdentity identity = {0};
    OutputFile *out;
    size_t size;
    assert_ok(qn_state_create(&out, "slot", &err));
    assert_ok(
        qn_state_write(ctx, &(SavedSequence){0, 40}, 1, text, NULL, &identity, out, &size, &err));
    assert_ok(qn_output_commit(out, &err));
    qn_output_close(out);
    quern_context_free(ctx);

    StateFile file;
    ctx = encoder_decoder(LENGTH);
    assert_ok(qn_state_open(&file, "slot", ctx, &identity, &err));
    const uint8_t *end = (const uint8_t *)file.mapped.data + size - sizeof(uint32_t);
    assert_true(file.cache < end && !file.n_input);
    for (const uint8_t *byte = file.cache; byte < end; byte++) assert_int_equal(*byte, 0);
    qn_state_load(ctx, (int32_t[]){1}, 1, &file);
    assert_ok(feed(ctx, 1, text + 40, LENGTH - 40, &err));
    assert_memory_equal(quern_logits(ctx, -1), expected, sizeof(expected));
    qn_file_unmap(&file.mapped);
    quern_context_free(ctx);
}

TEST(an_encoded_input_is_kept_whole_or_not_at_all) {
    QuernContext *ctx = encoder_decoder(LENGTH);
    assert_ok(feed(ctx, 0, text, LENGTH, &err));
    assert_int_equal(quern_sequence_cut(ctx, 0, N_INPUT), N_INPUT);
    assert_refused(feed(ctx, 0, text, 1, &err), "token 0 must follow");
    assert_ok(feed(ctx, 0, text + N_INPUT, 1, &err));
    assert_int_equal(quern_sequence_cut(ctx, 0, N_INPUT - 1), 0);
    quern_context_free(ctx);
}

TEST(the_logits_of_an_input_lead_to_the_answer) {
    QuernContext *ctx = encoder_decoder(LENGTH);
    QuernSampler *sampler;
    assert_ok(quern_sampler_new(&sampler, VOCAB, &(QuernSamplerParams){.temperature = 2}, &err));
    assert_ok(feed(ctx, 0, text, N_INPUT - 1, &err));
    for (int i = N_INPUT - 1; i <= N_INPUT; i++) {
        assert_int_equal(quern_sample(sampler, quern_logits(ctx, -1), text, i), text[i]);
        assert_ok(feed(ctx, 0, text + i, 1, &err));
    }
    assert_int_equal(qn_sequence_floor(ctx, 0), N_INPUT);
    quern_sampler_free(sampler);
    quern_context_free(ctx);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(copies_of_an_unfinished_input_go_their_own_ways),
        SCRATCH_TEST(an_unfinished_input_is_saved_as_its_tokens_alone),
        cmocka_unit_test(an_encoded_input_is_kept_whole_or_not_at_all),
        cmocka_unit_test(the_logits_of_an_input_lead_to_the_answer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
