/* The wkv, shift and mix ops against their definitions, worked out in double precision. */
#include <math.h>

#include "graphs.h"

enum { ROWS = 70, HEADS = 4, SIZE = 38, WIDTH = HEADS * SIZE };
enum { R, K, V, W, A, GATE, N_INPUTS };
enum { BONUS, K_K, K_A, GAINS, BIASES, N_TABLES };

static float inputs[ROWS][N_INPUTS][WIDTH], tables[N_TABLES][WIDTH];

static void draw(uint64_t seed) {
    for (int i = 0; i < WIDTH; i++) {
        for (int table = 0; table < N_TABLES; table++) tables[table][i] = random_float(&seed);
        for (int row = 0; row < ROWS; row++) {
            for (int part = 0; part < N_INPUTS; part++) inputs[row][part][i] = random_float(&seed);
            inputs[row][W][i] = 5 * inputs[row][W][i] - 2;
            inputs[row][A][i] = fabsf(inputs[row][A][i]);
        }
    }
    inputs[9][W][0] = 1e30f;
    inputs[9][W][1] = -1e30f;
    for (int i = 0; i < WIDTH; i++) inputs[5][K][i] = 0;
}

static WeightId given(Maker *m, const float *values, int cols, int rows) {
    return qn_graph_weight(&m->g, "given", qn_type(TYPE_F32), cols, rows, values);
}

/* Token i gets row i of the inputs. */
static void begin(Maker *m, ValueId parts[N_INPUTS]) {
    const ValueId all =
        qn_embed(&m->g, "input", (Embed){.tokens = given(m, **inputs, N_INPUTS * WIDTH, ROWS)});
    for (int i = 0; i < N_INPUTS; i++) parts[i] = qn_slice(&m->g, all, i * WIDTH, WIDTH);
    qn_graph_begin_layer(&m->g, all);
}

/* Runs in passes of nine rows, with a detour before each that is cut off again. */
static void check(Maker *m, ValueId out, int width, const double *expected) {
    enum { PASS = 9 };
    qn_graph_end_layer(&m->g, out);
    const ValueId copy = qn_mix(&m->g, "copy", (Mix){.from = out});
    QuernContext *ctx = context_for(finish_model(m, copy, NULL),
                                    (QuernContextParams){.length = 2 * ROWS, .rollback = true});
    for (int first = 0; first < ROWS; first += PASS) {
        int32_t tokens[PASS] = {0};
        bool wanted[PASS];
        assert_ok(quern_eval(ctx, &(QuernBatch){PASS, .tokens = tokens}, &err));
        assert_int_equal(quern_sequence_cut(ctx, 0, first), first);
        const int n = MIN(PASS, ROWS - first);
        for (int i = 0; i < n; i++) tokens[i] = first + i, wanted[i] = true;
        assert_ok(quern_eval(ctx, &(QuernBatch){n, tokens, .wanted = wanted}, &err));
        for (int i = 0; i < n * width; i++) {
            const double got = quern_logits(ctx, 0)[i], want = expected[first * width + i];
            if (!(fabs(got - want) <= 1e-5 * MAX(fabs(want), 1)))
                fail_msg("row %d: %.9g, not %.9g", first + i / width, got, want);
        }
    }
    quern_context_free(ctx);
}

static void normalize(double *y, int own) {
    double mean = 0, variance = 0;
    for (int j = 0; j < SIZE; j++) mean += y[j] / SIZE;
    for (int j = 0; j < SIZE; j++) variance += (y[j] - mean) * (y[j] - mean) / SIZE;
    for (int j = 0; j < SIZE; j++)
        y[j] = (y[j] - mean) / sqrt(variance + 0.01) * tables[GAINS][own + j] +
               tables[BIASES][own + j];
}

/* `own` and `shared` are where the head and its key head start. */
static void step(WkvRule rule, double s[SIZE][SIZE], int row, int own, int shared, double *y) {
    float(*in)[WIDTH] = inputs[row];
    const float *v = in[V] + shared;
    double u[SIZE], length = 0, recalled[SIZE] = {0}, b = 0;
    for (int i = 0; i < SIZE; i++) {
        u[i] = (double)in[K][shared + i] * tables[K_K][own + i];
        length = hypot(length, u[i]);
    }
    for (int i = 0; i < SIZE; i++) {
        u[i] = rule == WKV_7 && length ? u[i] / length : 0;
        for (int j = 0; j < SIZE; j++) recalled[j] += u[i] * s[i][j];
    }
    for (int i = 0; i < SIZE; i++) {
        const double r = in[R][own + i], w = in[W][own + i], a = in[A][own + i];
        const double d = exp(rule == WKV_6   ? -exp(w)
                             : rule == WKV_7 ? -exp(-0.5) / (1 + exp(-w))
                                             : -fmin(exp(w), 5));
        double k = in[K][shared + i];
        if (rule == WKV_7) k *= 1 + (a - 1) * tables[K_A][own + i];
        if (rule == WKV_GATED) k *= 1 - d;
        b += r * k * tables[BONUS][own + i];
        for (int j = 0; j < SIZE; j++) {
            const double old = s[i][j];
            s[i][j] = d * old - a * u[i] * recalled[j] + k * v[j];
            y[j] += r * (rule == WKV_6 ? old : s[i][j]);
        }
    }
    for (int j = 0; j < SIZE; j++)
        y[j] = rule == WKV_GATED ? y[j] / sqrt(SIZE) : y[j] + (rule == WKV_6) * b * v[j];
    if (rule != WKV_GATED) normalize(y, own);
    for (int j = 0; j < SIZE; j++) y[j] = (y[j] + (rule == WKV_7) * b * v[j]) * in[GATE][own + j];
}

static Wkv wkv_of(Maker *m, WkvRule rule, int n_kv) {
    ValueId in[N_INPUTS];
    begin(m, in);
    Wkv op = {.rule = rule, .r = in[R], .w = in[W], .gate = in[GATE]};
    op.heads = (Heads){.n_query = HEADS, .n_kv = n_kv, .size = SIZE};
    op.k = qn_slice(&m->g, in[K], 0, n_kv * SIZE);
    op.v = qn_slice(&m->g, in[V], 0, n_kv * SIZE);
    if (rule == WKV_GATED) return op;
    op.bonus = given(m, tables[BONUS], SIZE, HEADS);
    op.norm =
        (Norm){.weight = given(m, tables[GAINS], WIDTH, 1), .centered = true, .epsilon = 0.01f};
    op.norm.bias = given(m, tables[BIASES], WIDTH, 1);
    if (rule == WKV_6) return op;
    op.a = in[A];
    op.k_k = given(m, tables[K_K], WIDTH, 1);
    op.k_a = given(m, tables[K_A], WIDTH, 1);
    return op;
}

TEST(each_rule_follows_its_definition_through_cuts) {
    static double expected[ROWS][WIDTH];
    for (WkvRule rule = WKV_6; rule <= WKV_GATED; rule++)
        for (int group = 1; group <= 2; group++) {
            draw(rule);
            memset(expected, 0, sizeof(expected));
            for (int head = 0; head < HEADS; head++) {
                double s[SIZE][SIZE] = {0};
                for (int row = 0; row < ROWS; row++)
                    step(rule, s, row, head * SIZE, head / group * SIZE,
                         expected[row] + head * SIZE);
            }
            Maker m = {0};
            check(&m, qn_wkv(&m.g, "wkv", wkv_of(&m, rule, HEADS / group)), WIDTH, *expected);
        }
}

TEST(a_token_shift_mixes_each_row_with_the_one_before) {
    static double expected[ROWS][2 * WIDTH];
    draw(7);
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < 2 * WIDTH; i++) {
            const int part = i / WIDTH, at = i % WIDTH;
            const double now = inputs[row][R][at], before = row ? inputs[row - 1][R][at] : 0;
            const double share = 0.25 + tables[part][at] + inputs[row][K + part][at];
            expected[row][i] = now + (before - now) * share;
        }
    Maker m = {0};
    ValueId in[N_INPUTS];
    begin(&m, in);
    Mix op = {.from = in[R], .shares = given(&m, *tables, WIDTH, 2), .share = 0.25f};
    op.to = qn_shift(&m.g, "shift", (Shift){in[R]});
    op.extra = qn_slice(&m.g, m.g.layers->in, K * WIDTH, 2 * WIDTH);
    check(&m, qn_mix(&m.g, "mix", op), 2 * WIDTH, *expected);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_rule_follows_its_definition_through_cuts),
        cmocka_unit_test(a_token_shift_mixes_each_row_with_the_one_before),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
