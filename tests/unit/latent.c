/* Latent attention and products by heads, against their definitions in double precision. */
#include <math.h>

#include "graphs.h"

enum { ROWS = 300, HEADS = 3, PLAIN = 10, TURNED = 6, RANK = 72, VALUE = 5 };
enum { QUERY = PLAIN + TURNED, KEY = RANK + TURNED, WIDTH = HEADS * QUERY + KEY };

static float in[ROWS][WIDTH], gains[RANK], frequencies[TURNED / 2];
static float to_keys[HEADS][RANK][PLAIN], to_values[HEADS][VALUE][RANK];

static WeightId filled(Maker *m, void *data, int cols, int rows, float spread) {
    for (int i = 0; i < cols * rows; i++) ((float *)data)[i] = spread * random_float(&m->seed);
    return qn_graph_weight(&m->g, "weight", qn_type(TYPE_F32), cols, rows, data);
}

static QuernModel *build(void) {
    Maker m = {0};
    Graph *g = &m.g;
    const ValueId x = qn_embed(g, "input", (Embed){.tokens = filled(&m, in, WIDTH, ROWS, 1)});
    qn_graph_begin_layer(g, x);
    RopeStore store = {.heads = {HEADS, 1, KEY, RANK}, .rope.adjacent = true};
    store.in = qn_slice(g, x, 0, HEADS * QUERY);
    store.latent = qn_slice(g, x, HEADS * QUERY, KEY);
    store.key_norm.weight = filled(&m, gains, RANK, 1, 1);
    store.rope.frequencies = filled(&m, frequencies, TURNED / 2, 1, 0.05f);
    const ValueId queries = qn_rope_store(g, "queries", store);

    Linear absorb = {.in = qn_slice(g, queries, 0, HEADS * PLAIN), .n_heads = HEADS};
    absorb.parts[0].weight = filled(&m, to_keys, PLAIN, HEADS * RANK, 0.3f);
    Attend attend = {.in = qn_linear(g, "absorbed", absorb), .heads = store.heads};
    attend.turned = qn_slice(g, queries, HEADS * PLAIN, HEADS * TURNED);
    Linear expand = {.in = qn_attend(g, "mixed", qn_cache_of(g, queries), attend),
                     .n_heads = HEADS};
    expand.parts[0].weight = filled(&m, to_values, RANK, HEADS * VALUE, 0.3f);
    const ValueId out = qn_linear(g, "out", expand);
    qn_graph_end_layer(g, out);
    return finish_model(&m, out, NULL);
}

/* Every head's keys and values, as the form that is not absorbed has them. */
static double keys[ROWS][HEADS][PLAIN], values[ROWS][HEADS][VALUE];

static void expand_latent(int row) {
    const float *latent = in[row] + HEADS * QUERY;
    double squares = 0;
    for (int r = 0; r < RANK; r++) squares += (double)latent[r] * latent[r];
    for (int r = 0; r < RANK; r++) {
        const double x = latent[r] / sqrt(squares / RANK) * gains[r];
        for (int h = 0; h < HEADS; h++) {
            for (int d = 0; d < PLAIN; d++) keys[row][h][d] += x * to_keys[h][r][d];
            for (int d = 0; d < VALUE; d++) values[row][h][d] += x * to_values[h][d][r];
        }
    }
}

static double score(int row, int head, int position) {
    const float *query = in[row] + head * QUERY;
    double s = 0;
    for (int d = 0; d < PLAIN; d++) s += query[d] * keys[position][head][d];
    for (int pair = 0; pair < TURNED / 2; pair++) {
        const float *q = query + PLAIN + 2 * pair, *k = in[position] + WIDTH - TURNED + 2 * pair;
        const double angle = (double)frequencies[pair] * (row - position);
        s += (q[0] * k[0] + q[1] * k[1]) * cos(angle) + (q[0] * k[1] - q[1] * k[0]) * sin(angle);
    }
    return s;
}

/* The squared error over the squared result. */
static double error_with(const char *key_type) {
    const QuernContextParams params = {.length = ROWS, .key_type = key_type};
    QuernContext *ctx = context_for(build(), params);
    memset(keys, 0, sizeof(keys));
    memset(values, 0, sizeof(values));
    int32_t tokens[ROWS];
    bool wanted[ROWS];
    for (int i = 0; i < ROWS; i++) tokens[i] = i, wanted[i] = true, expand_latent(i);
    assert_ok(qn_eval(ctx, &(Batch){.n_rows = ROWS, .tokens = tokens, .wanted = wanted}, &err));

    double error = 0, size = 0;
    for (int i = 0; i < ROWS * HEADS; i += 2) {
        const int row = i / HEADS, head = i % HEADS;
        double sums[VALUE] = {0}, all = 0;
        for (int position = 0; position <= row; position++) {
            const double weight = exp(score(row, head, position));
            for (int d = 0; d < VALUE; d++) sums[d] += weight * values[position][head][d];
            all += weight;
        }
        for (int d = 0; d < VALUE; d++) {
            error += pow(quern_logits(ctx, row)[head * VALUE + d] - sums[d] / all, 2);
            size += pow(sums[d] / all, 2);
        }
    }
    const size_t page = type_bytes(qn_type_named(key_type), PAGE * ROUND_UP(KEY, SPAN));
    assert_int_equal(cache_unit(&ctx->plan, ctx->graph, 1), page);
    quern_context_free(ctx);
    return error / size;
}

TEST(each_cache_type_holds_one_copy_and_loses_only_its_rounding) {
    assert_true(error_with("f32") < 1e-11);
    assert_true(error_with("f16") < 1e-6);
    assert_true(error_with("q8_0") < 5e-4);
    assert_true(error_with("q4_0") < 5e-2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_cache_type_holds_one_copy_and_loses_only_its_rounding),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
