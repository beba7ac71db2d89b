/* What a graph can have beyond a plain decoder's shape: caches that ops name, rows of floats in,
 * several outputs, and rows whose angle and reach are not their position. */
#include <math.h>
#include <string.h>

#include "graphs.h"

enum { ROWS = 300, KEY = 36, VALUE = 70, QUERIES = 4, KEYS = 2 };
enum { QKV = (QUERIES + KEYS) * KEY + KEYS * VALUE, OUT = QUERIES * VALUE };
static const Heads HEADS = {QUERIES, KEYS, KEY, VALUE};
static const float SCALE = 0.3f;

static float qkv[ROWS][QKV], frequencies[KEY / 2];
static bool all_wanted[ROWS];

static int set_up(void **state) {
    (void)state;
    uint64_t seed = 3;
    for (int i = 0; i < KEY / 2; i++) frequencies[i] = ldexpf(1, -i);
    for (int row = 0; row < ROWS; row++) {
        for (int i = 0; i < QKV; i++) qkv[row][i] = random_float(&seed);
        all_wanted[row] = true;
    }
    return 0;
}

static ValueId attend(Graph *g, ValueId in, Attend op) {
    const Rope rope = {.frequencies = qn_graph_constant(g, "rope", frequencies, KEY / 2)};
    op.in = qn_rope_store(g, "queries", (RopeStore){.in = in, .heads = HEADS, .rope = rope});
    op.heads = HEADS;
    op.scale = SCALE;
    return qn_attend(g, "heads", qn_cache_of(g, op.in), op);
}

/* A model with no vocabulary, whose input is queries, keys and values. */
static QuernModel *attention_model(bool bidirectional, const char *isa) {
    Maker m = {0};
    const ValueId in = qn_graph_input(&m.g, QKV);
    qn_graph_begin_layer(&m.g, in);
    const ValueId out = attend(&m.g, in, (Attend){.bidirectional = bidirectional});
    qn_graph_end_layer(&m.g, out);
    return finish_model(&m, out, isa);
}

static QuernContext *open_attention(bool bidirectional, const char *isa, int pass_rows) {
    const QuernContextParams params = {ROWS, 2, pass_rows, .key_type = "f32", .value_type = "f32"};
    return context_for(attention_model(bidirectional, isa), params);
}

/* The score of two heads that are rotated `apart` positions from each other. */
static double score(const float *query, const float *key, int apart) {
    double sum = 0;
    for (int i = 0, j = KEY / 2; j < KEY; i++, j++) {
        const double angle = (double)apart * frequencies[i];
        sum += (query[i] * cos(angle) - query[j] * sin(angle)) * key[i];
        sum += (query[i] * sin(angle) + query[j] * cos(angle)) * key[j];
    }
    return sum * SCALE;
}

/* Compares a row's output with attention over the rows before `end`, by its definition. */
static void assert_attends(const float *got, int row, int end, const RopePosition *rope_positions) {
    for (int q = 0; q < QUERIES; q++) {
        const int head = q / (QUERIES / KEYS);
        double sums[VALUE] = {0}, total = 0;
        for (int seen = 0; seen < end; seen++) {
            const float *key = qkv[seen] + (QUERIES + head) * KEY;
            const float *value = qkv[seen] + (QUERIES + KEYS) * KEY + head * VALUE;
            const int apart =
                rope_positions ? rope_positions[row].t - rope_positions[seen].t : row - seen;
            const double share = exp(score(qkv[row] + q * KEY, key, apart));
            for (int d = 0; d < VALUE; d++) sums[d] += share * value[d];
            total += share;
        }
        for (int d = 0; d < VALUE; d++)
            assert_true(fabs(got[q * VALUE + d] - sums[d] / total) < 1e-5);
    }
}

TEST(keys_and_values_can_differ_in_size) {
    const Batch batch = {ROWS, .wanted = all_wanted, .inputs = {qkv[0]}};
    QuernContext *scalar = open_attention(false, "scalar", 1),
                 *best = open_attention(false, NULL, 0);
    assert_ok(qn_eval(scalar, &batch, &err));
    assert_ok(qn_eval(best, &batch, &err));
    for (int row = 0; row < ROWS; row += 23)
        assert_attends(qn_output(best, 0, row), row, row + 1, NULL);
    assert_memory_equal(qn_output(scalar, 0, 0), qn_output(best, 0, 0), sizeof(float[ROWS][OUT]));
    quern_context_free(scalar);
    quern_context_free(best);
}

static void attend_to(float out[ROWS][OUT], const float *in, const char *isa,
                      QuernContextParams params) {
    params.length = ROWS;
    QuernContext *ctx = context_for(attention_model(false, isa), params);
    assert_ok(qn_eval(ctx, &(Batch){ROWS, .wanted = all_wanted, .inputs = {in}}, &err));
    memcpy(out, qn_output(ctx, 0, 0), sizeof(float[ROWS][OUT]));
    quern_context_free(ctx);
}

/* One dimension of each key is 12, and adds the same to all scores. Unrotated, it would set a step
 * of 1.5 for the others, which lie between -1 and 1. */
TEST(a_four_bit_cache_bears_a_large_dimension) {
    static float in[ROWS][QKV], exact[ROWS][OUT], rounded[ROWS][OUT], again[ROWS][OUT];
    memcpy(in, qkv, sizeof(in));
    for (int row = 0; row < ROWS; row++)
        for (int head = 0; head < KEYS; head++) in[row][(QUERIES + head) * KEY + KEY / 2 - 1] = 12;
    attend_to(exact, *in, NULL, (QuernContextParams){.key_type = "f32", .value_type = "f32"});

    static const char *const types[][2] = {{"q4_0", "f32"}, {"f32", "q4_0"}, {"q4_0", "q4_0"}};
    for (size_t i = 0; i < COUNT(types); i++) {
        QuernContextParams params = {.key_type = types[i][0], .value_type = types[i][1]};
        attend_to(rounded, *in, NULL, params);
        double error = 0, power = 0;
        for (int row = 0; row < ROWS; row++)
            for (int d = 0; d < OUT; d++) {
                error += pow(rounded[row][d] - exact[row][d], 2);
                power += pow(exact[row][d], 2);
            }
        assert_true(error > 0 && error < 0.02 * power);
        params.pass_rows = 1;
        attend_to(again, *in, "scalar", params);
        assert_memory_equal(again, rounded, sizeof(again));
    }
}

/* Rows 20 to 59 and 240 to 269 stand for images, whose rows share one angle and see each other. */
TEST(a_row_has_its_slot_its_angle_and_its_reach_apart) {
    bool joined[ROWS];
    RopePosition rope_positions[ROWS];
    for (int row = 0, next = 0; row < ROWS; row++) {
        joined[row] = (row >= 20 && row < 59) || (row >= 240 && row < 269);
        rope_positions[row] = (RopePosition){.t = next, .y = row};
        next += !joined[row];
    }
    const Batch batch = {ROWS, .wanted = all_wanted, .inputs = {qkv[0]},
                         .rope_positions = rope_positions, .joined = joined};
    for (int both_ways = 0; both_ways < 2; both_ways++) {
        QuernContext *whole = open_attention(both_ways, NULL, 0);
        QuernContext *cut = open_attention(both_ways, NULL, 40);
        assert_ok(qn_eval(whole, &batch, &err));
        assert_ok(qn_eval(cut, &batch, &err));
        for (int row = 0; row < ROWS; row += 10) {
            int last = row;
            while (both_ways && joined[last]) last++;
            assert_attends(qn_output(whole, 0, row), row, last + 1, rope_positions);
        }
        assert_memory_equal(qn_output(whole, 0, 0), qn_output(cut, 0, 0), sizeof(float[ROWS][OUT]));
        quern_context_free(whole);
        quern_context_free(cut);
    }
}

/* As in Gemma 4's tower: the first half of a head turns by x, and the second by y. */
TEST(each_half_of_a_head_can_turn_by_its_own_axis) {
    enum { QUARTER = KEY / 4 };
    Maker m = {0};
    const Rope rope = {.frequencies = qn_graph_constant(&m.g, "rope", frequencies, KEY / 2),
                       .y = {.first = QUARTER, .end = 2 * QUARTER},
                       .x = {.end = QUARTER},
                       .by_halves = true};
    const RopeStore op = {
        .in = qn_graph_input(&m.g, KEY), .heads = {.n_query = 1, .size = KEY}, .rope = rope};
    qn_graph_begin_layer(&m.g, op.in);
    const ValueId out = qn_rope_store(&m.g, "queries", op);
    qn_graph_end_layer(&m.g, out);
    QuernContext *ctx = context_for(finish_model(&m, out, NULL), (QuernContextParams){.length = 1});
    const RopePosition at = {.t = 3, .y = 700, .x = 5};
    assert_ok(qn_eval(ctx, &(Batch){.n_rows = 1, .inputs = {qkv[0]}, .rope_positions = &at}, &err));
    for (int half = 0; half < 2; half++) {
        const float *in = qkv[0] + half * KEY / 2, *got = qn_output(ctx, 0, 0) + half * KEY / 2;
        for (int i = 0, j = QUARTER; i < QUARTER; i++, j++) {
            const double angle = (half ? at.y : at.x) * (double)frequencies[half * QUARTER + i];
            assert_true(fabs(got[i] - (in[i] * cos(angle) - in[j] * sin(angle))) < 1e-5);
            assert_true(fabs(got[j] - (in[i] * sin(angle) + in[j] * cos(angle))) < 1e-5);
        }
    }
    quern_context_free(ctx);
}

TEST(a_supplied_row_escapes_the_scale_and_the_adapters_of_the_table) {
    enum { WIDTH = 32, VOCAB = 5, RANK = 2 };
    Maker m = {0};
    const WeightId table = weight(&m, TYPE_F32, WIDTH, VOCAB),
                   a = weight(&m, TYPE_F32, RANK, VOCAB);
    qn_graph_adapt(
        &m.g, (Adapter){.base = table, .a = a, .b = weight(&m, TYPE_F32, RANK, WIDTH), .scale = 1});
    const ValueId out = qn_embed(&m.g, "embeddings", (Embed){.tokens = table, .scale = 3});
    m.g.supply = (Supply){.n_parts = 1, .values = {out}};
    QuernContext *ctx = context_for(finish_model(&m, out, NULL), (QuernContextParams){.length = 3});
    const Batch batch = {.n_rows = 3,
                         .tokens = (int32_t[]){1, 1, 1},
                         .wanted = all_wanted,
                         .supplied = (const float *[]){NULL, qkv[0], NULL}};
    assert_ok(qn_eval(ctx, &batch, &err));
    assert_memory_equal(qn_output(ctx, 0, 1), qkv[0], sizeof(float[WIDTH]));
    assert_memory_equal(qn_output(ctx, 0, 0), qn_output(ctx, 0, 2), sizeof(float[WIDTH]));
    assert_memory_not_equal(qn_output(ctx, 0, 0), qkv[0], sizeof(float[WIDTH]));
    quern_context_free(ctx);
}

TEST(a_batch_that_does_not_fit_the_model_is_refused) {
    const int32_t two[] = {0, 1};
    const struct {
        Batch batch;
        const char *words;
    } cases[] = {
        {{.n_rows = 2}, "no rows for input 0"},
        {{2, .tokens = two, .inputs = {qkv[0]}}, "token 0"},
        {{1, .inputs = {qkv[0]}, .rope_positions = (RopePosition[]){{.x = -1}}},
         "rope position -1"},
        {{2, .inputs = {qkv[0]}, .joined = all_wanted}, "row 1: it is joined to no row"},
        {{2, .sequences = two, .inputs = {qkv[0]}, .joined = all_wanted}, "row 0: it is joined"},
        {{ROWS, .inputs = {qkv[0]}, .joined = all_wanted}, "row 8: a pass joins up to 8 rows"},
    };
    QuernContext *ctx = open_attention(true, NULL, 8);
    for (size_t i = 0; i < COUNT(cases); i++) {
        QuernError err;
        assert_int_equal(qn_eval(ctx, &cases[i].batch, &err), QUERN_ERR_ARGUMENT);
        assert_non_null(strstr(err.message, cases[i].words));
        assert_int_equal(quern_sequence_length(ctx, 0), 0);
    }
    assert_int_equal(quern_context_length(ctx), ROWS);
    quern_context_free(ctx);
}

static ValueId project(Maker *m, ValueId in, int width, ValueId residual) {
    const WeightId matrix = weight(m, TYPE_F32, m->g.values[in].width, width);
    return qn_linear(&m->g, "product",
                     (Linear){in, .parts = {{.weight = matrix}}, .residual = residual});
}

static void keep_rows(void *arg, const Op *op, const float *rows, int n_rows) {
    float **next = arg;
    if (strcmp(op->name, "blk.0.heads") != 0) return;
    memcpy(*next, rows, sizeof(float[OUT]) * n_rows);
    *next += OUT * n_rows;
}

/* The second output is a slice of an early value, whose room later values would otherwise take. */
TEST(tokens_and_floats_go_in_and_several_outputs_come_out) {
    enum { N = 50, FIRST = 7, WIDTH = 5 };
    Maker m = {0};
    const ValueId supplied = qn_graph_input(&m.g, QKV), late = qn_graph_input(&m.g, QKV);
    ValueId x = qn_embed(&m.g, "tokens", (Embed){.tokens = weight(&m, TYPE_F32, 8, N)});
    x = project(&m, x, QKV, supplied);
    for (int layer = 0; layer < 3; layer++) {
        qn_graph_begin_layer(&m.g, x);
        const ValueId heads = attend(&m.g, x, (Attend){0});
        if (!layer) qn_graph_output(&m.g, qn_slice(&m.g, heads, FIRST, WIDTH));
        x = project(&m, heads, QKV, layer ? x : late);
        qn_graph_end_layer(&m.g, x);
    }
    qn_graph_output(&m.g, late);
    QuernContext *ctx = context_for(finish_model(&m, project(&m, x, N, 0), NULL),
                                    (QuernContextParams){N, .pass_rows = 16});
    int32_t tokens[N];
    bool wanted[N];
    for (int i = 0; i < N; i++) tokens[i] = i, wanted[i] = i % 3;
    const Batch batch = {N, tokens, .wanted = wanted, .inputs = {qkv[0], qkv[N]}};
    static float heads[N][OUT];
    float *next = heads[0];
    assert_ok(qn_eval_probe(ctx, &batch, &(Probe){.observe = keep_rows, .arg = &next}, &err));
    quern_sequence_drop(ctx, 0);
    assert_ok(qn_eval(ctx, &batch, &err));
    for (int i = 0; i < N; i++) {
        assert_int_equal(qn_output(ctx, 1, i) != NULL, wanted[i]);
        if (!wanted[i]) continue;
        assert_memory_equal(qn_output(ctx, 1, i), heads[i] + FIRST, sizeof(float[WIDTH]));
        assert_memory_equal(qn_output(ctx, 2, i), qkv[N + i], sizeof(qkv[0]));
    }
    const Probe without_an_output = {.first_layer = 2, .input = qkv[0]};
    assert_int_equal(qn_eval_probe(ctx, &batch, &without_an_output, NULL), QUERN_ERR_ARGUMENT);
    quern_context_free(ctx);
}

/* Layer 0 has three caches, layer 2 reads one of them, and layer 3 reads a value of layer 1. */
static QuernModel *open_tangled(void) {
    Maker m = {0};
    Graph *g = &m.g;
    ValueId x = qn_graph_input(g, QKV), kept = 0;
    for (int layer = 0; layer < 5; layer++) {
        qn_graph_begin_layer(g, x);
        if (!layer) {
            x = project(&m, attend(g, x, (Attend){.window = 9}), QKV, x);
            x = qn_conv(g, "first", (Conv){.in = x, .taps = weight(&m, TYPE_F32, 2 * QKV, 1)});
            x = project(&m, attend(g, x, (Attend){.window = 9}), QKV, x);
            x = qn_conv(g, "second", (Conv){.in = x, .taps = weight(&m, TYPE_F32, 3 * QKV, 1)});
        }
        if (layer == 1) x = kept = project(&m, x, QKV, 0);
        if (layer == 2)
            x = qn_attend(g, "old", 1, (Attend){qn_slice(g, x, 0, QUERIES * KEY), .heads = HEADS});
        x = project(&m, x, QKV, layer == 3 ? kept : 0);
        qn_graph_end_layer(g, x);
    }
    return finish_model(&m, x, NULL);
}

TEST(a_layer_can_have_several_caches_and_a_copy_takes_them_all) {
    QuernContext *ctx = context_for(open_tangled(), (QuernContextParams){ROWS, .sequences = 2});
    const Graph *g = qn_context_graph(ctx);
    assert_int_equal(g->n_caches, 4);
    assert_int_equal(g->caches[1].kind, STATE_FULL); /* one of its two readers has no window */
    assert_int_equal(g->caches[2].kind, STATE_RECURRENT);
    assert_int_equal(g->caches[3].kind, STATE_WINDOW);

    assert_ok(qn_eval(ctx, &(Batch){70, .inputs = {qkv[0]}}, &err));
    assert_ok(quern_sequence_copy(ctx, 1, 0, &err));
    float twice[2][QKV];
    for (int i = 0; i < 2; i++) memcpy(twice[i], qkv[70], sizeof(qkv[0]));
    assert_ok(qn_eval(ctx, &(Batch){2, .sequences = (int32_t[]){1, 0}, .inputs = {*twice}}, &err));
    assert_memory_equal(qn_output(ctx, 0, 0), qn_output(ctx, 0, 1), sizeof(qkv[0]));
    quern_context_free(ctx);
}

TEST(a_range_of_layers_runs_only_with_all_that_it_reads) {
    QuernContext *ctx = context_for(open_tangled(), (QuernContextParams){.length = ROWS});
    const Graph *g = qn_context_graph(ctx);
    const int sources[] = {0, 1, 0, 1, 4};
    for (int layer = 0; layer < g->n_layers; layer++) {
        const Probe alone = {layer, qkv[0], .end_op = g->layers[layer].end_op};
        assert_int_equal(qn_first_source(g, layer, alone.end_op), sources[layer]);
        assert_int_equal(qn_eval_probe(ctx, &(Batch){1, .inputs = {qkv[0]}}, &alone, NULL),
                         sources[layer] == layer ? QUERN_OK : QUERN_ERR_ARGUMENT);
    }
    quern_context_free(ctx);
}

TEST(attention_must_match_the_cache_that_it_names) {
    for (CacheId cache = 0; cache < 3; cache++) {
        Graph g = {0};
        const ValueId in = qn_graph_input(&g, QKV);
        qn_graph_begin_layer(&g, in);
        const ValueId queries = qn_rope_store(&g, "queries", (RopeStore){in, .heads = HEADS});
        qn_attend(&g, "heads", cache, (Attend){queries, .heads = {QUERIES, KEYS, KEY, KEY}});
        assert_string_equal(g.failure.message, "heads: its cache stores no such heads");
        qn_graph_free(&g);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(keys_and_values_can_differ_in_size),
        cmocka_unit_test(a_four_bit_cache_bears_a_large_dimension),
        cmocka_unit_test(a_row_has_its_slot_its_angle_and_its_reach_apart),
        cmocka_unit_test(each_half_of_a_head_can_turn_by_its_own_axis),
        cmocka_unit_test(a_supplied_row_escapes_the_scale_and_the_adapters_of_the_table),
        cmocka_unit_test(a_batch_that_does_not_fit_the_model_is_refused),
        cmocka_unit_test(tokens_and_floats_go_in_and_several_outputs_come_out),
        cmocka_unit_test(a_layer_can_have_several_caches_and_a_copy_takes_them_all),
        cmocka_unit_test(a_range_of_layers_runs_only_with_all_that_it_reads),
        cmocka_unit_test(attention_must_match_the_cache_that_it_names),
    };
    return cmocka_run_group_tests(tests, set_up, NULL);
}
