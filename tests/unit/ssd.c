/* The ssd op and the gated conv against their definitions, worked out in double precision. */
#include <math.h>

#include "graphs.h"

/* A span holds parts of several heads, and a group ends inside one. */
enum { ROWS = 70, N_HEADS = 6, HEAD = 13, GROUPS = 2, STATE = 9, TAPS = 3, CUT = 11 };
enum { WIDTH = N_HEADS * HEAD, B = WIDTH, C = B + GROUPS * STATE, STEP = C + GROUPS * STATE };
enum { GATE = STEP + N_HEADS, OTHER_GATE = GATE + WIDTH, COLS = OTHER_GATE + WIDTH };

static struct {
    float rows[ROWS][COLS], a[N_HEADS], d[N_HEADS], step_bias[N_HEADS];
    float taps[TAPS][WIDTH], gains[WIDTH];
} drawn;

static double expected[ROWS][WIDTH];

static WeightId given(Graph *g, const float *values, int cols, int rows) {
    return qn_graph_weight(g, "given", qn_type(TYPE_F32), cols, rows, values);
}

/* Starts a layer whose input, for token i, is row i. */
static ValueId drawn_layer(Graph *g) {
    uint64_t seed = 5;
    float *numbers = (float *)&drawn;
    for (size_t i = 0; i < sizeof(drawn) / sizeof(float); i++) numbers[i] = 2 * random_float(&seed);
    for (int head = 0; head < N_HEADS; head++) drawn.a[head] = -powf(6, (float)head - 3);
    drawn.rows[20][STEP] = 25; /* where softplus has become a line, and then 0 */
    drawn.rows[21][STEP] = -200;
    const ValueId x = qn_embed(g, "rows", (Embed){.tokens = given(g, *drawn.rows, COLS, ROWS)});
    qn_graph_begin_layer(g, x);
    return x;
}

/* Each token comes after some wrong ones that were cut off, so every state is replayed too. */
static void check_rows(Maker *m, ValueId out) {
    static const int32_t wrong[CUT] = {3, 20, 1, 4, 21, 5, 9, 2, 6, 8, 7};
    static float identity[WIDTH][WIDTH]; /* a model's last op cannot keep state */
    for (int i = 0; i < WIDTH; i++) identity[i][i] = 1;
    qn_graph_end_layer(&m->g, out);
    out = qn_linear(&m->g, "out",
                    (Linear){out, .parts = {{.weight = given(&m->g, *identity, WIDTH, WIDTH)}}});
    QuernContext *ctx = context_for(finish_model(m, out, NULL),
                                    (QuernContextParams){.length = ROWS + CUT, .rollback = true});
    for (int32_t row = 0; row < ROWS; row++) {
        assert_ok(quern_eval(ctx, &(QuernBatch){.n_rows = 1 + row % CUT, .tokens = wrong}, &err));
        assert_int_equal(quern_sequence_cut(ctx, 0, row), row);
        assert_ok(quern_eval(ctx, &(QuernBatch){.n_rows = 1, .tokens = &row}, &err));
        const float *got = quern_logits(ctx, 0);
        double largest = 1;
        for (int i = 0; i < WIDTH; i++) largest = fmax(largest, fabs(expected[row][i]));
        for (int i = 0; i < WIDTH; i++)
            if (!(fabs(got[i] - expected[row][i]) <= 1e-5 * largest))
                fail_msg("row %d, channel %d: %.9g, not %.9g", row, i, got[i], expected[row][i]);
    }
    quern_context_free(ctx);
}

static void scan_channel(int channel, double min_step, double max_step) {
    const int head = channel / HEAD, group = head / (N_HEADS / GROUPS);
    double state[STATE] = {0};
    for (int row = 0; row < ROWS; row++) {
        const float *in = drawn.rows[row];
        const double x = in[channel], gate = in[GATE + channel];
        const double free_step = log1p(exp((double)in[STEP + head] + drawn.step_bias[head]));
        const double step = fmin(fmax(free_step, min_step), max_step);
        double y = drawn.d[head] * x;
        for (int n = 0; n < STATE; n++) {
            state[n] = state[n] * exp(step * drawn.a[head]) + step * x * in[B + group * STATE + n];
            y += state[n] * in[C + group * STATE + n];
        }
        expected[row][channel] = y * gate / (1 + exp(-gate));
    }
}

static ValueId scan(Graph *g, float min_step, float max_step) {
    const ValueId x = drawn_layer(g);
    for (int i = 0; i < WIDTH; i++) scan_channel(i, min_step, max_step ? max_step : INFINITY);
    Ssd op = {.n_heads = N_HEADS, .head_size = HEAD, .n_groups = GROUPS, .size = STATE};
    op.in = qn_slice(g, x, 0, STEP);
    op.step = qn_slice(g, x, STEP, N_HEADS);
    op.gate = qn_slice(g, x, GATE, WIDTH);
    op.a = given(g, drawn.a, 1, N_HEADS);
    op.d = given(g, drawn.d, 1, N_HEADS);
    op.step_bias = given(g, drawn.step_bias, N_HEADS, 1);
    op.min_step = min_step;
    op.max_step = max_step;
    return qn_ssd(g, "scan", op);
}

TEST(ssd_with_free_steps) {
    Maker m = {0};
    check_rows(&m, scan(&m.g, 0, 0));
}

TEST(ssd_with_limited_steps) {
    Maker m = {0};
    check_rows(&m, scan(&m.g, 0.25f, 1.5f));
}

TEST(each_group_of_a_norm_has_its_own_weights) {
    enum { GROUP = WIDTH / GROUPS };
    Maker m = {0};
    Normalize op = {.in = scan(&m.g, 0, 0), .norm.epsilon = 0.5f, .group = GROUP};
    op.norm.weight = given(&m.g, drawn.gains, GROUP, GROUPS);
    for (int row = 0; row < ROWS; row++)
        for (int first = 0; first < WIDTH; first += GROUP) {
            double *y = expected[row] + first, mean_square = 0;
            for (int i = 0; i < GROUP; i++) mean_square += y[i] * y[i] / GROUP;
            for (int i = 0; i < GROUP; i++)
                y[i] *= drawn.gains[first + i] / sqrt(mean_square + 0.5);
        }
    check_rows(&m, qn_normalize(&m.g, "groups", op));
}

TEST(a_gated_conv_has_no_activation) {
    Maker m = {0};
    const ValueId x = drawn_layer(&m.g);
    Conv op = {.taps = given(&m.g, *drawn.taps, TAPS * WIDTH, 1)};
    op.in = qn_slice(&m.g, x, 0, WIDTH);
    op.in_gate = qn_slice(&m.g, x, GATE, WIDTH);
    op.out_gate = qn_slice(&m.g, x, OTHER_GATE, WIDTH);
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < WIDTH; i++) {
            double sum = 0;
            for (int back = 0; back < TAPS && back <= row; back++) {
                const float *in = drawn.rows[row - back];
                sum += (double)drawn.taps[TAPS - 1 - back][i] * in[i] * in[GATE + i];
            }
            expected[row][i] = sum * drawn.rows[row][OTHER_GATE + i];
        }
    check_rows(&m, qn_conv(&m.g, "conv", op));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ssd_with_free_steps),
        cmocka_unit_test(ssd_with_limited_steps),
        cmocka_unit_test(each_group_of_a_norm_has_its_own_weights),
        cmocka_unit_test(a_gated_conv_has_no_activation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
