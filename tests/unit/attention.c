/* The attend op against its definition, worked out in double precision. */
#include <math.h>

#include "graphs.h"

enum { ROWS = 300, QUERIES = 4, KEYS = 2, SIZE = 8, REACH = 40 };
enum { OUT = QUERIES * SIZE, WIDTH = OUT + 2 * KEYS * SIZE };

static float in[ROWS][WIDTH], biases[QUERIES][2 * REACH + 1];

static double score(const Attend *op, int row, int head, int position) {
    const float *query = in[row] + head * SIZE;
    const float *key = in[position] + OUT + head / (QUERIES / KEYS) * SIZE;
    double s = 0;
    for (int d = 0; d < SIZE; d++) s += (double)query[d] * key[d];
    if (op->growth) s *= 1 + op->growth * log1p(floor((double)row / op->growth_step));
    if (op->score_limit) s = op->score_limit * tanh(s / op->score_limit);
    if (op->biases) s += biases[head][REACH + MIN(MAX(position - row, -REACH), REACH)];
    return s;
}

static double attended(const Attend *op, int row, int head, int d) {
    double sum = 0, all = 0;
    for (int position = 0; position < (op->bidirectional ? ROWS : row + 1); position++) {
        if (op->window && abs(position - row) >= op->window) continue;
        const double weight = exp(score(op, row, head, position));
        sum += weight * in[position][OUT + (KEYS + head / (QUERIES / KEYS)) * SIZE + d];
        all += weight;
    }
    return sum / all;
}

/* Any nonzero `biases` asks for them. */
static void check(Attend op) {
    Maker m = {.g.kind = op.bidirectional ? MODEL_ENCODER : MODEL_DECODER};
    for (size_t i = 0; i < (size_t)ROWS * WIDTH; i++)
        in[i / WIDTH][i % WIDTH] = random_float(&m.seed);
    for (int head = 0; head < QUERIES; head++)
        for (int i = 0; i <= 2 * REACH; i++) biases[head][i] = 2 * random_float(&m.seed);

    const WeightId table = qn_graph_weight(&m.g, "in", qn_type(TYPE_F32), WIDTH, ROWS, in);
    const ValueId x = qn_embed(&m.g, "input", (Embed){.tokens = table});
    qn_graph_begin_layer(&m.g, x);
    op.heads = (Heads){QUERIES, KEYS, SIZE, SIZE};
    op.in = qn_rope_store(&m.g, "queries", (RopeStore){.in = x, .heads = op.heads});
    if (op.biases)
        op.biases =
            qn_graph_weight(&m.g, "biases", qn_type(TYPE_F32), 2 * REACH + 1, QUERIES, biases);
    const ValueId out = qn_attend(&m.g, "out", qn_cache_of(&m.g, op.in), op);
    qn_graph_end_layer(&m.g, out);

    const QuernContextParams params = {.length = ROWS, .key_type = "f32", .value_type = "f32"};
    QuernContext *ctx = context_for(finish_model(&m, out, NULL), params);
    int32_t tokens[ROWS];
    bool wanted[ROWS];
    for (int i = 0; i < ROWS; i++) tokens[i] = i, wanted[i] = true;
    assert_ok(qn_eval(ctx, &(Batch){.n_rows = ROWS, .tokens = tokens, .wanted = wanted}, &err));
    for (int row = 0; row < ROWS; row += 3) {
        const float *got = quern_logits(ctx, row);
        for (int i = 0; i < OUT; i++)
            assert_true(fabs(got[i] - attended(&op, row, i / SIZE, i % SIZE)) < 1e-5);
    }
    quern_context_free(ctx);
}

TEST(scores_can_be_limited) {
    check((Attend){.score_limit = 1.5f});
    check((Attend){.score_limit = 1.5f, .window = 37});
}

TEST(biases_follow_the_distance) {
    check((Attend){.biases = 1});
    check((Attend){.biases = 1, .bidirectional = true});
}

TEST(a_window_can_look_both_ways) {
    check((Attend){.window = 1, .bidirectional = true});
    check((Attend){.window = 37, .bidirectional = true});
}

TEST(the_scale_can_grow_with_the_position) {
    check((Attend){.growth = 0.5f, .growth_step = 50});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scores_can_be_limited),
        cmocka_unit_test(biases_follow_the_distance),
        cmocka_unit_test(a_window_can_look_both_ways),
        cmocka_unit_test(the_scale_can_grow_with_the_position),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
