/* Contexts, batches and the same-bits contract, on a small model that mixes many weight types. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "graphs.h"

enum { VOCAB = 50, WIDTH = 256, HIDDEN = 288, LAYERS = 2, TOKENS = 600 };
static const Heads HEADS = {.n_query = 4, .n_kv = 2, .size = 64};

static Norm norm(Maker *m) {
    return (Norm){.weight = weight(m, TYPE_F32, WIDTH, 1), .epsilon = 1e-5f};
}

static ValueId layer(Maker *m, ValueId x, int window) {
    Graph *g = &m->g;
    qn_graph_begin_layer(g, x);
    Linear qkv = {.in = x, .norm = norm(m)};
    qkv.parts[0].weight = weight(m, TYPE_Q4_K, WIDTH, HEADS.n_query * HEADS.size);
    qkv.parts[1].weight = weight(m, TYPE_F16, WIDTH, HEADS.n_kv * HEADS.size);
    qkv.parts[2].weight = weight(m, TYPE_Q6_K, WIDTH, HEADS.n_kv * HEADS.size);
    const Rope rope = {.frequencies = weight(m, TYPE_F32, HEADS.size / 2, 1), .scale = 1};
    const RopeStore store = {.in = qn_linear(g, "qkv", qkv), .heads = HEADS, .rope = rope};
    const Attend attend = {
        .in = qn_rope_store(g, "queries", store), .heads = HEADS, .scale = 0.1f, .window = window};
    Linear out = {.in = qn_attend(g, "heads", qn_cache_of(g, attend.in), attend), .residual = x};
    out.parts[0].weight = weight(m, TYPE_Q5_K, WIDTH, WIDTH);
    x = qn_linear(g, "attention", out);

    Linear up = {.in = x, .norm = norm(m), .activation = ACT_SILU, .gated = true};
    up.parts[0].weight = weight(m, TYPE_Q4_0, WIDTH, HIDDEN);
    up.parts[1].weight = weight(m, TYPE_Q5_1, WIDTH, HIDDEN);
    Linear down = {.in = qn_linear(g, "hidden", up), .residual = x};
    down.parts[0].weight = weight(m, TYPE_Q8_0, HIDDEN, WIDTH);
    x = qn_linear(g, "out", down);
    qn_graph_end_layer(g, x);
    return x;
}

/* NULL if this CPU lacks the instruction set. */
static QuernModel *open_model(const char *isa) {
    Maker m = {0};
    const WeightId table = weight(&m, TYPE_Q5_0, WIDTH, VOCAB);
    ValueId x = qn_embed(&m.g, "embeddings", (Embed){.tokens = table});
    for (int i = 0; i < LAYERS; i++) x = layer(&m, x, i ? 0 : 300);
    const Linear head = {.in = x, .norm = norm(&m), .parts = {{.weight = table}}};
    return finish_model(&m, qn_linear(&m.g, "logits", head), isa);
}

static QuernContext *open_context(const char *isa, QuernContextParams params) {
    if (!params.length) params.length = TOKENS;
    return context_for(open_model(isa), params);
}

static int32_t text[TOKENS];
static bool all_wanted[TOKENS];
typedef float Logits[TOKENS][VOCAB];
static Logits expected; /* scalar, one thread, one row at a time */

static void eval_text(QuernContext *ctx, Logits out) {
    const QuernBatch batch = {.n_rows = TOKENS, .tokens = text, .wanted = all_wanted};
    assert_ok(quern_eval(ctx, &batch, &err));
    for (int i = 0; i < TOKENS; i++) memcpy(out[i], quern_logits(ctx, i), sizeof(out[i]));
    quern_context_free(ctx);
}

static int set_up(void **state) {
    (void)state;
    uint64_t seed = 7;
    for (int i = 0; i < TOKENS; i++) {
        text[i] = (int32_t)random_below(&seed, VOCAB);
        all_wanted[i] = true;
    }
    eval_text(open_context("scalar", (QuernContextParams){.threads = 1, .pass_rows = 1}), expected);
    return !isfinite(expected[TOKENS - 1][0]) || expected[TOKENS - 1][0] == expected[0][0];
}

/* Appends the text's next n tokens to a sequence, and checks the last one's logits. */
static void continue_text(QuernContext *ctx, int32_t seq, int n) {
    int32_t sequences[TOKENS];
    const int first = quern_sequence_length(ctx, seq);
    for (int i = 0; i < n; i++) sequences[i] = seq;
    const QuernBatch batch = {.n_rows = n, .tokens = text + first, .sequences = sequences};
    assert_ok(quern_eval(ctx, &batch, &err));
    assert_memory_equal(quern_logits(ctx, -1), expected[first + n - 1], sizeof(expected[0]));
}

static void check_bits(const char *isa, int threads, int pass_rows) {
    static Logits got;
    QuernContext *ctx =
        open_context(isa, (QuernContextParams){.threads = threads, .pass_rows = pass_rows});
    if (!ctx) return;
    if (pass_rows > 128) { /* a pass is that full only if few of its rows are wanted */
        continue_text(ctx, 0, TOKENS);
        quern_sequence_drop(ctx, 0);
    }
    eval_text(ctx, got);
    assert_memory_equal(got, expected, sizeof(got));
}

TEST(bits_do_not_depend_on_threads_rows_or_instruction_set) {
    static const char *const vector_isas[] = {"avx2", "avx512", "neon"};
    static const int threads_and_rows[][2] = {{1, 1}, {2, 1}, {4, 1},  {3, 2},   {2, 3},  {4, 4},
                                              {1, 5}, {3, 8}, {2, 33}, {1, 512}, {4, 512}};
    check_bits("scalar", 3, 512);
    for (size_t isa = 0; isa < COUNT(vector_isas); isa++)
        for (size_t i = 0; i < COUNT(threads_and_rows); i++)
            check_bits(vector_isas[isa], threads_and_rows[i][0], threads_and_rows[i][1]);
}

TEST(other_cache_types_keep_their_own_bits) {
    static const char *const types[][2] = {{"f32", "q8_0"}, {"q8_0", "f32"}};
    static Logits one_by_one, together;
    for (size_t i = 0; i < COUNT(types); i++) {
        QuernContextParams params = {.key_type = types[i][0], .value_type = types[i][1]};
        eval_text(open_context("scalar", params), together);
        params.pass_rows = 1;
        eval_text(open_context(NULL, params), one_by_one);
        assert_memory_equal(one_by_one, together, sizeof(together));

        double error = 0, power = 0;
        for (int t = 0; t < TOKENS; t++)
            for (int v = 0; v < VOCAB; v++) {
                error += pow(together[t][v] - expected[t][v], 2);
                power += pow(expected[t][v], 2);
            }
        assert_true(error > 0 && error < 0.01 * power);
    }
}

/* Sequences 0 to 2 follow the text and 3 is noise. They are mixed, copied and cut at random, so the
 * text meets every neighbour and lands on pages that hold stale tokens. */
TEST(bits_do_not_depend_on_batch_mates_or_pages) {
    enum { SEQUENCES = 4, NOISE = 3, ROWS = 70 };
    QuernContext *ctx = open_context(
        NULL, (QuernContextParams){.length = SEQUENCES * TOKENS, .sequences = 4, .threads = 3});
    uint64_t seed = 11;
    for (int round = 0; round < 200; round++) {
        int32_t tokens[ROWS], sequences[ROWS], positions[ROWS], next[SEQUENCES];
        bool wanted[ROWS];
        for (int s = 0; s < SEQUENCES; s++) {
            if (quern_sequence_length(ctx, s) > TOKENS - ROWS || !random_below(&seed, 30))
                quern_sequence_cut(ctx, s, (int32_t)random_below(&seed, TOKENS - ROWS));
            next[s] = quern_sequence_length(ctx, s);
        }
        const int n = 1 + (int)random_below(&seed, round % 2 ? ROWS : 6);
        for (int i = 0, s = 0; i < n; i++) {
            if (!random_below(&seed, 3)) s = (int)random_below(&seed, SEQUENCES);
            sequences[i] = s;
            positions[i] = next[s]++;
            tokens[i] = s == NOISE ? (int32_t)random_below(&seed, VOCAB) : text[positions[i]];
            wanted[i] = random_below(&seed, 2);
        }
        assert_ok(quern_eval(ctx, &(QuernBatch){n, tokens, sequences, positions, wanted}, &err));
        for (int i = 0; i < n; i++) {
            assert_int_equal(quern_logits(ctx, i) != NULL, wanted[i]);
            if (wanted[i] && sequences[i] != NOISE)
                assert_memory_equal(quern_logits(ctx, i), expected[positions[i]],
                                    sizeof(expected[0]));
        }
        const int32_t to = (int32_t)random_below(&seed, 8 * SEQUENCES);
        if (to < SEQUENCES) assert_ok(quern_sequence_copy(ctx, to, round % NOISE, &err));
    }
    quern_context_free(ctx);
}

TEST(stale_slots_add_nothing_even_as_nans) {
    QuernContext *ctx = open_context(NULL, (QuernContextParams){0});
    uint8_t nans[1024];
    memset(nans, 0xff, sizeof(nans));
    for (CacheId i = 1; i <= LAYERS; i++) {
        for (size_t at = 0; at < cache_bytes(&ctx->plan, ctx->graph, i); at += sizeof(nans))
            cache_device(&ctx->executor, i)
                ->backend->write(ctx->executor.caches[i], at, nans, sizeof(nans));
    }
    for (int n = 1; n < 30; n++) continue_text(ctx, 0, n);
    quern_context_free(ctx);
}

TEST(a_shared_prefix_is_stored_once) {
    enum { SEQUENCES = 16, PREFIX = 500, OWN = 6 };
    QuernContext *ctx = open_context(
        NULL, (QuernContextParams){.length = PREFIX + SEQUENCES * OWN, .sequences = SEQUENCES});
    continue_text(ctx, 0, PREFIX);
    const int spare = ctx->cache.pages[STATE_FULL].n_spare;
    for (int s = 1; s < SEQUENCES; s++) assert_ok(quern_sequence_copy(ctx, s, 0, &err));
    assert_int_equal(ctx->cache.pages[STATE_FULL].n_spare, spare);
    for (int s = 0; s < SEQUENCES; s++) continue_text(ctx, s, OWN);
    assert_int_equal(ctx->cache.pages[STATE_FULL].n_spare, spare - (SEQUENCES - 1));
    for (int s = 0; s < SEQUENCES; s++) quern_sequence_drop(ctx, s);
    assert_int_equal(ctx->cache.pages[STATE_FULL].n_spare, ctx->plan.capacity.pages[STATE_FULL]);
    quern_context_free(ctx);
}

TEST(by_default_the_last_row_of_each_sequence_is_wanted) {
    QuernContext *ctx = open_context(NULL, (QuernContextParams){.sequences = 2});
    const int32_t tokens[] = {text[0], text[0], text[1], text[1], text[2]};
    const QuernBatch batch = {
        .n_rows = 5, .tokens = tokens, .sequences = (int32_t[]){0, 1, 1, 0, 0}};
    assert_ok(quern_eval(ctx, &batch, &err));
    assert_true(!quern_logits(ctx, 0) && !quern_logits(ctx, 1) && !quern_logits(ctx, 3));
    assert_true(!quern_logits(ctx, 5) && !quern_logits(ctx, -6));
    assert_memory_equal(quern_logits(ctx, 2), expected[1], sizeof(expected[0]));
    assert_memory_equal(quern_logits(ctx, 4), expected[2], sizeof(expected[0]));
    assert_int_equal(quern_sequence_cut(ctx, 0, 100), 3);
    assert_int_equal(quern_sequence_cut(ctx, 0, -1), 0);
    quern_context_free(ctx);
}

TEST(a_refused_batch_says_why_and_changes_nothing) {
    int32_t ones[100];
    for (int i = 0; i < 100; i++) ones[i] = 1;
    const struct {
        QuernBatch batch;
        QuernStatus status;
        const char *words;
    } cases[] = {
        {{.n_rows = 0, .tokens = text}, QUERN_ERR_ARGUMENT, "0 rows"},
        {{.n_rows = 2, .tokens = (int32_t[]){1, VOCAB}}, QUERN_ERR_ARGUMENT, "token 50"},
        {{.n_rows = 1, .tokens = (int32_t[]){-1}}, QUERN_ERR_ARGUMENT, "0 to 49"},
        {{1, text, .sequences = (int32_t[]){2}}, QUERN_ERR_ARGUMENT, "sequence 2"},
        {{1, text, .positions = (int32_t[]){3}}, QUERN_ERR_ARGUMENT, "is 90"},
        {{.n_rows = 39, .tokens = text}, QUERN_ERR_FULL, "129 tokens: the context holds only 128"},
        {{100, text, .sequences = ones}, QUERN_ERR_FULL, "100 more tokens"},
    };
    QuernContext *ctx = open_context(NULL, (QuernContextParams){.length = 128, .sequences = 2});
    continue_text(ctx, 0, 90);
    for (size_t i = 0; i < COUNT(cases); i++) {
        QuernError err;
        assert_int_equal(quern_eval(ctx, &cases[i].batch, &err), cases[i].status);
        assert_non_null(strstr(err.message, cases[i].words));
        assert_memory_equal(quern_logits(ctx, -1), expected[89], sizeof(expected[0]));
    }
    assert_int_equal(quern_sequence_copy(ctx, 2, 0, NULL), QUERN_ERR_ARGUMENT);
    assert_int_equal(quern_sequence_copy(ctx, 0, -1, NULL), QUERN_ERR_ARGUMENT);
    continue_text(ctx, 0, 38);
    quern_context_free(ctx);
}

TEST(impossible_contexts_are_refused) {
    static const QuernContextParams cases[] = {
        {.length = -1},
        {.length = MAX_CONTEXT + 1},
        {.length = 8, .sequences = MAX_SEQUENCES + 1},
        {.length = 8, .pass_rows = -2},
        {.length = 8, .threads = 5000},
        {.length = 8, .key_type = "q4_1"},
        {.length = 8, .value_type = "nothing"},
    };
    QuernModel *model = open_model(NULL);
    for (size_t i = 0; i < COUNT(cases); i++) {
        QuernContext *ctx;
        assert_int_not_equal(quern_context_new(&ctx, model, &cases[i], NULL), QUERN_OK);
        assert_null(ctx);
    }
    quern_model_close(model);
}

typedef struct Watch {
    const char *name;
    float rows[TOKENS][WIDTH];
    int n_rows;
} Watch;

static void watch(void *arg, const Op *op, const float *rows, int n_rows) {
    Watch *w = arg;
    if (strcmp(op->name, w->name) != 0) return;
    memcpy(w->rows[w->n_rows], rows, n_rows * sizeof(w->rows[0]));
    w->n_rows += n_rows;
}

TEST(layers_can_run_one_at_a_time) {
    static Watch between = {.name = "blk.0.out"};
    QuernContext *ctx = open_context(NULL, (QuernContextParams){.pass_rows = 100});
    const Batch batch = {.n_rows = TOKENS, .tokens = text, .wanted = all_wanted};
    const Probe first = {.end_op = ctx->graph->layers[0].end_op, .observe = watch, .arg = &between};
    assert_ok(qn_eval_probe(ctx, &batch, &first, &err));
    assert_int_equal(between.n_rows, TOKENS);
    assert_null(quern_logits(ctx, 0));

    quern_sequence_drop(ctx, 0);
    assert_ok(qn_eval_probe(ctx, &batch, &(Probe){1, .input = between.rows[0]}, &err));
    assert_memory_equal(quern_logits(ctx, 0), expected, sizeof(expected));
    quern_context_free(ctx);
}

/* Also the witness that a product is near its value in exact arithmetic, type by type. */
TEST(a_replaced_weight_takes_effect) {
    static Watch heads = {.name = "blk.0.heads"}, in = {.name = "embeddings"};
    static Watch out = {.name = "blk.0.attention"};
    static float decoded[WIDTH][WIDTH];
    QuernContext *ctx = open_context(NULL, (QuernContextParams){0});
    const WeightId id = ctx->graph->ops[4].linear.parts[0].weight;
    uint64_t seed = 5;
    for (int type = 0; type < N_TYPE_IDS; type++) {
        if (!qn_type(type) || !qn_type(type)->encode) continue;
        void *rows = random_rows(&seed, type, WIDTH, WIDTH, 1);
        qn_decode(qn_type(type), decoded[0], rows, WIDTH * WIDTH);
        assert_ok(qn_model_replace_weight(ctx->model, id, qn_type(type), rows, &err));
        free(rows);
        for (Watch **w = (Watch *[]){&in, &heads, &out, NULL}; *w; w++) {
            (*w)->n_rows = 0;
            quern_sequence_drop(ctx, 0);
            const Batch batch = {.n_rows = 1, .tokens = text};
            assert_ok(qn_eval_probe(ctx, &batch, &(Probe){.observe = watch, .arg = *w}, &err));
        }
        double error = 0, power = 0;
        for (int o = 0; o < WIDTH; o++) {
            double sum = in.rows[0][o];
            for (int i = 0; i < WIDTH; i++) sum += (double)decoded[o][i] * heads.rows[0][i];
            error += pow(out.rows[0][o] - sum, 2);
            power += sum * sum;
        }
        /* Rounding inputs to 255 levels of their largest costs about 3e-5. */
        assert_true(error < power * (qn_type(type)->unpack ? 1e-4 : 1e-12));
    }
    quern_context_free(ctx);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bits_do_not_depend_on_threads_rows_or_instruction_set),
        cmocka_unit_test(other_cache_types_keep_their_own_bits),
        cmocka_unit_test(bits_do_not_depend_on_batch_mates_or_pages),
        cmocka_unit_test(stale_slots_add_nothing_even_as_nans),
        cmocka_unit_test(a_shared_prefix_is_stored_once),
        cmocka_unit_test(by_default_the_last_row_of_each_sequence_is_wanted),
        cmocka_unit_test(a_refused_batch_says_why_and_changes_nothing),
        cmocka_unit_test(impossible_contexts_are_refused),
        cmocka_unit_test(layers_can_run_one_at_a_time),
        cmocka_unit_test(a_replaced_weight_takes_effect),
    };
    return cmocka_run_group_tests(tests, set_up, NULL);
}
