/* Ops against their definitions, worked out in double precision. */
#include <math.h>
#include <string.h>

#include "backends/gpu/ops.h"
#include "graphs.h"
#include "run/selftest/case.h"

enum { ROWS = 24 };

static void *keep(Maker *m, size_t n_floats) {
    return m->data[m->n_data++] = calloc(n_floats, sizeof(float));
}

static WeightId given(Maker *m, const float *values, int cols, int rows) {
    void *data = memcpy(keep(m, (size_t)cols * rows), values, sizeof(float) * cols * rows);
    return qn_graph_weight(&m->g, "given", qn_type(TYPE_F32), cols, rows, data);
}

/* Token i gets row i of `values`. */
static ValueId input(Maker *m, const float *values, int cols) {
    return qn_embed(&m->g, "input", (Embed){.tokens = given(m, values, cols, ROWS)});
}

static void fill(float *values, size_t n, float spread, uint64_t seed) {
    for (size_t i = 0; i < n; i++) values[i] = spread * random_float(&seed);
}

/* Runs tokens 0 to ROWS - 1, and copies every row's output. */
static void run(Maker *m, ValueId out, float *rows) {
    assert_int_not_equal(out, 0);
    const size_t size = sizeof(float) * ROWS * m->g.values[out].width;
    QuernContext *ctx =
        context_for(finish_model(m, out, NULL), (QuernContextParams){.length = ROWS});
    int32_t tokens[ROWS];
    bool wanted[ROWS];
    for (int i = 0; i < ROWS; i++) tokens[i] = i, wanted[i] = true;
    assert_ok(quern_eval(ctx, &(QuernBatch){ROWS, tokens, .wanted = wanted}, &err));
    memcpy(rows, quern_logits(ctx, 0), size);
    quern_context_free(ctx);
}

static void assert_close(double got, double want, double tolerance) {
    if (!(fabs(got - want) <= tolerance * MAX(fabs(want), 1)))
        fail_msg("%.9g, not %.9g", got, want);
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double activated(Activation activation, double x, double u, Curve c) {
    switch (activation) {
    case ACT_SILU: return x * sigmoid(x) * u;
    case ACT_GELU_TANH: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) * u;
    case ACT_GELU: return x / 2 * erfc(-x / sqrt(2)) * u;
    case ACT_SIGMOID: return sigmoid(x) * u;
    case ACT_SOFTPLUS: return (fmax(x, 0) + log1p(exp(-fabs(x)))) * u;
    case ACT_TANH: return c.limit * tanh(x / c.limit) * u;
    case ACT_RELU: return fmax(x, 0) * u;
    case ACT_RELU_SQUARED: return fmax(x, 0) * x * u;
    case ACT_XIELU:
        return (c.linear * x +
                (x > 0 ? c.above * x * x : c.below * (expm1(fmin(x, c.limit)) - x))) *
               u;
    case ACT_CLAMPED_SILU:
        x = fmin(x, c.limit);
        return x * sigmoid(c.linear * x) * (fmax(fmin(u, c.limit), -c.limit) + 1);
    default: return x * u;
    }
}

TEST(activations_are_accurate_from_tiny_to_huge_inputs) {
    enum { N = 64 };
    float x[ROWS], slopes[N], gates[N], out[ROWS][N];
    for (int i = 0; i < ROWS; i++) x[i] = ldexpf(1, i - 12);
    fill(slopes, N, 1, 1);
    fill(gates, N, 1, 2);
    for (Activation a = 0; a < N_ACTIVATIONS; a++) {
        Maker m = {0};
        const Curve curve = {a == ACT_XIELU ? -1e-6f : 7, 1.702f, 0.8f, 1.9f};
        Linear op = {.in = input(&m, x, 1), .activation = a, .curve = curve, .gated = true};
        op.parts[0].weight = given(&m, slopes, 1, N);
        op.parts[1].weight = given(&m, gates, 1, N);
        run(&m, qn_linear(&m.g, "out", op), out[0]);
        for (int i = 0; i < ROWS; i++)
            for (int j = 0; j < N; j++) {
                /* Some curves are a difference of terms as large as their input. */
                const double in = x[i] * slopes[j], times = x[i] * gates[j];
                const double want = activated(a, in, times, curve);
                const double size = fmax(fabs(want), fabs(in * times));
                assert_close(out[i][j] / size, want / size, 1e-6);
            }
    }
}

/* Takes out the experts of each group that enough others beat. */
static void close_groups(const Route *op, const double *scores, const float *bias, int n,
                         bool *taken) {
    const int size = n / op->n_groups;
    double sums[MAX_EXPERTS] = {0};
    for (int e = 0; e < n; e++) {
        int rank = 0;
        for (int other = e / size * size; other < (e / size + 1) * size; other++) {
            const double lead = (scores[other] + bias[other]) - (scores[e] + bias[e]);
            rank += lead > 0 || (lead == 0 && other < e);
        }
        if (rank < op->n_summed) sums[e / size] += scores[e] + bias[e];
    }
    for (int e = 0; e < n; e++) {
        int rank = 0;
        for (int other = 0, own = e / size; other < op->n_groups; other++)
            rank += sums[other] > sums[own] || (sums[other] == sums[own] && other < own);
        taken[e] = rank >= op->n_open_groups;
    }
}

static void check_routes(const Route *op, const float *logits, const float *bias, int n,
                         const float *out) {
    double scores[MAX_EXPERTS], all = 0, chosen_sum = 0;
    int chosen[MAX_EXPERTS];
    bool taken[MAX_EXPERTS] = {0};
    for (int e = 0; e < n; e++) all += exp(logits[e]);
    for (int e = 0; e < n; e++)
        scores[e] = op->scoring == SCORE_SOFTMAX   ? exp(logits[e]) / all
                    : op->scoring == SCORE_SIGMOID ? sigmoid(logits[e])
                                                   : logits[e];
    if (op->n_groups) close_groups(op, scores, bias, n, taken);
    for (int i = 0; i < op->n_chosen; i++) {
        int best = -1;
        for (int e = 0; e < n; e++)
            if (!taken[e] && (best < 0 || scores[e] + bias[e] > scores[best] + bias[best]))
                best = e;
        taken[chosen[i] = best] = true;
        if (op->scoring == SCORE_SOFTMAX_CHOSEN) scores[best] = exp(scores[best]);
        chosen_sum += scores[best];
    }
    if (!op->normalized && op->scoring != SCORE_SOFTMAX_CHOSEN) chosen_sum = 1;
    for (int i = 0; i < op->n_chosen; i++) {
        assert_int_equal((int)out[op->n_chosen + i], chosen[i]);
        assert_close(out[i], scores[chosen[i]] / chosen_sum * op->scale, 1e-6);
    }
}

/* The first row's logits are all equal, so without a bias it shows who wins a tie. */
TEST(routes_for_any_count_and_scoring) {
    static const int counts[] = {8, 31, 40, 71, 128, 129};
    static float logits[ROWS * 129], bias[129], out[ROWS][2 * 6];
    for (size_t c = 0; c < COUNT(counts); c++)
        for (int variant = 0; variant < 12; variant++) {
            const int n = counts[c];
            const bool biased = variant & 1;
            fill(logits, (size_t)ROWS * n, 4, variant);
            memset(logits, 0, n * sizeof(float));
            fill(bias, n, biased ? 0.5f : 0, 99);
            Maker m = {0};
            Route op = {
                .n_chosen = 6, .scoring = variant / 4, .normalized = variant & 2, .scale = 2.5f};
            op.in = input(&m, logits, n);
            if (biased) op.selection_bias = given(&m, bias, n, 1);
            run(&m, qn_route(&m.g, "routes", op), out[0]);
            for (int row = 0; row < ROWS; row++)
                check_routes(&op, logits + row * n, bias, n, out[row]);
        }
}

/* The biases are large enough to make scores negative, which must still beat a closed group. */
TEST(routes_keep_to_the_best_groups) {
    enum { N = 48 };
    static const int groups[][2] = {{2, 1}, {8, 3}, {8, 8}, {24, 3}};
    static float logits[ROWS * N], bias[N], out[ROWS][2 * 6];
    for (size_t c = 0; c < COUNT(groups); c++)
        for (int variant = 0; variant < 8; variant++) {
            fill(logits, (size_t)ROWS * N, 4, variant);
            memset(logits, 0, N * sizeof(float));
            fill(bias, N, variant & 1 ? 1 : 0, 99);
            Maker m = {0};
            Route op = {.n_chosen = 6,
                        .scoring = variant & 2 ? SCORE_SIGMOID : SCORE_SOFTMAX,
                        .scale = 1,
                        .n_groups = groups[c][0],
                        .n_open_groups = groups[c][1],
                        .n_summed = variant & 4 ? 2 : 1};
            op.in = input(&m, logits, N);
            op.selection_bias = given(&m, bias, N, 1);
            run(&m, qn_route(&m.g, "routes", op), out[0]);
            for (int row = 0; row < ROWS; row++)
                check_routes(&op, logits + row * N, bias, N, out[row]);
        }
}

TEST(gathers_pieces_in_any_order) {
    enum { SIZE = 5, WIDTH = 4 * SIZE, N = 6 };
    float in[ROWS][WIDTH], out[ROWS][N * SIZE];
    const float order[N] = {3, 0, 0, 2, 3, 0};
    fill(in[0], (size_t)ROWS * WIDTH, 1, 7);
    Maker m = {0};
    Gather op = {.in = input(&m, in[0], WIDTH), .size = SIZE};
    op.order = qn_graph_constant(&m.g, "order", order, N);
    run(&m, qn_gather(&m.g, "out", op), out[0]);
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < N * SIZE; i++)
            assert_true(out[row][i] == in[row][(int)order[i / SIZE] * SIZE + i % SIZE]);
}

TEST(joins_a_slice_and_a_whole_value) {
    enum { WIDTH = 7, FIRST = 2, PART = 3 };
    float in[ROWS][WIDTH], out[ROWS][PART + WIDTH];
    fill(in[0], (size_t)ROWS * WIDTH, 1, 8);
    Maker m = {0};
    const ValueId whole = input(&m, in[0], WIDTH);
    run(&m, qn_join(&m.g, "out", (Join){qn_slice(&m.g, whole, FIRST, PART), whole}), out[0]);
    for (int row = 0; row < ROWS; row++) {
        assert_memory_equal(out[row], in[row] + FIRST, PART * sizeof(float));
        assert_memory_equal(out[row] + PART, in[row], sizeof(in[row]));
    }
}

TEST(routes_stay_in_range_on_nans) {
    float logits[ROWS][5], out[ROWS][6];
    for (int i = 0; i < ROWS * 5; i++) logits[i / 5][i % 5] = i % 3 ? NAN : -INFINITY;
    Maker m = {0};
    run(&m, qn_route(&m.g, "routes", (Route){.in = input(&m, logits[0], 5), .n_chosen = 3}),
        out[0]);
    for (int row = 0; row < ROWS; row++) {
        const float *e = out[row] + 3;
        for (int i = 0; i < 3; i++) assert_true(e[i] >= 0 && e[i] < 5 && e[i] != e[(i + 1) % 3]);
    }
}

enum { EXPERTS = 3, COLS = 10, OUTPUTS = 21, RANK = 2 };

static struct {
    float x[ROWS][COLS], logits[ROWS][EXPERTS], w[EXPERTS][OUTPUTS][COLS];
    float a[EXPERTS][RANK][COLS], b[EXPERTS][OUTPUTS][RANK], bias[EXPERTS][OUTPUTS];
} d;

static double adapted(int row, int expert, int output, double scale) {
    double sum = d.bias[expert][output];
    for (int i = 0; i < COLS; i++) {
        double w = d.w[expert][output][i];
        for (int r = 0; r < RANK; r++) w += scale * d.b[expert][output][r] * d.a[expert][r][i];
        sum += w * d.x[row][i];
    }
    return sum;
}

/* Two adapters of one weight, which add up to a scale of 0.5. */
static Linear adapted_product(Maker *m, int n_experts) {
    fill((float *)&d, sizeof(d) / sizeof(float), 1, 4);
    Linear op = {.in = input(m, d.x[0], COLS)};
    op.parts[0].weight = given(m, d.w[0][0], COLS, n_experts * OUTPUTS);
    op.parts[0].bias = given(m, d.bias[0], OUTPUTS, n_experts);
    const WeightId a = given(m, d.a[0][0], COLS, n_experts * RANK);
    const WeightId b = given(m, d.b[0][0], RANK, n_experts * OUTPUTS);
    qn_graph_adapt(&m->g, (Adapter){op.parts[0].weight, a, b, 0.75f});
    qn_graph_adapt(&m->g, (Adapter){op.parts[0].weight, a, b, -0.25f});
    return op;
}

TEST(adapters_add_to_their_weight) {
    Maker m = {0};
    float out[ROWS][OUTPUTS];
    run(&m, qn_linear(&m.g, "out", adapted_product(&m, 1)), out[0]);
    for (int row = 0; row < ROWS; row++)
        for (int o = 0; o < OUTPUTS; o++) assert_close(out[row][o], adapted(row, 0, o, 0.5), 1e-5);
}

/* With all of them chosen, the result is the softmax's mixture. */
TEST(adapted_experts_combine_by_their_weights) {
    Maker m = {0};
    float out[ROWS][OUTPUTS];
    Experts op = {.linear = adapted_product(&m, EXPERTS), .combined = true};
    const Route route = {.in = input(&m, d.logits[0], EXPERTS), .n_chosen = EXPERTS};
    op.routes = qn_route(&m.g, "routes", route);
    run(&m, qn_experts(&m.g, "out", op), out[0]);
    for (int row = 0; row < ROWS; row++)
        for (int o = 0; o < OUTPUTS; o++) {
            double sum = 0, all = 0;
            for (int e = 0; e < EXPERTS; e++) {
                sum += exp(d.logits[row][e]) * adapted(row, e, o, 0.5);
                all += exp(d.logits[row][e]);
            }
            assert_close(out[row][o], sum / all, 1e-5);
        }
}

static QuernContext *open_encoder(QuernContextParams params) {
    const Heads heads = {2, 2, 4, 4};
    Maker m = {.g.kind = MODEL_ENCODER};
    Embed embed = {.tokens = weight(&m, TYPE_F32, 24, ROWS)};
    embed.positions = weight(&m, TYPE_F32, 24, 8);
    const ValueId x = qn_embed(&m.g, "input", embed);
    qn_graph_begin_layer(&m.g, x);
    const ValueId queries = qn_rope_store(&m.g, "queries", (RopeStore){.in = x, .heads = heads});
    const ValueId out = qn_attend(&m.g, "out", qn_cache_of(&m.g, queries),
                                  (Attend){.in = queries, .heads = heads, .bidirectional = true});
    qn_graph_end_layer(&m.g, out);
    return context_for(finish_model(&m, qn_pool(&m.g, "pooled", (Pooler){out, POOL_FIRST}), NULL),
                       params);
}

TEST(an_encoder_takes_whole_sequences) {
    const int32_t tokens[] = {1, 2, 3, 4, 5, 1, 2, 3, 4, 6, 1, 2, 3, 4, 5};
    const int32_t sequences[] = {0, 0, 0, 0, 0, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1};
    QuernContext *ctx = open_encoder((QuernContextParams){100, 3, .pass_rows = 2});
    const Batch mixed = {3, tokens, .sequences = (int32_t[]){0, 1, 0}};
    const Batch whole = {15, tokens, .sequences = sequences};
    assert_int_equal(quern_eval(ctx, &(QuernBatch){15, tokens, .sequences = sequences}, NULL),
                     QUERN_ERR_UNSUPPORTED);
    assert_int_equal(qn_eval(ctx, &mixed, NULL), QUERN_ERR_ARGUMENT);
    assert_ok(qn_eval(ctx, &whole, &err));
    assert_memory_equal(quern_logits(ctx, 4), quern_logits(ctx, 14), sizeof(float[8]));
    assert_memory_not_equal(quern_logits(ctx, 4), quern_logits(ctx, 9), sizeof(float[8]));
    assert_int_equal(qn_eval(ctx, &(Batch){.n_rows = 1, .tokens = tokens}, NULL),
                     QUERN_ERR_ARGUMENT);
    quern_context_free(ctx);
}

/* A bit for each id in a list, none of which may come twice. */
static unsigned id_set(const int *ids, int n) {
    unsigned set = 0;
    for (int i = 0; i < n; i++) {
        assert_false(ids[i] && set >> ids[i] & 1);
        set |= 1u << ids[i];
    }
    return set & ~1u;
}

/* Of an op whose inputs and weights are both numbered from 1. */
static void assert_operands(Op op, int n_inputs, int n_weights) {
    ValueId inputs[MAX_INPUTS];
    WeightId weights[MAX_OP_WEIGHTS];
    assert_int_equal(id_set(inputs, qn_op_inputs(&op, inputs)), (2u << n_inputs) - 2);
    assert_int_equal(id_set(weights, qn_op_tensors(&op, weights)), (2u << n_weights) - 2);
}

TEST(the_table_lists_each_operand_once) {
    const Norm norm = {.weight = 1, .bias = 2};
    const Linear linear = {.in = 1,
                           .norm = norm,
                           .parts = {{3, 4, 2}, {5, 6, 3}, {7, 8, 4}},
                           .times = 5,
                           .residual = 6};
    const RopeStore store = {.in = 1,
                             .query_norm = norm,
                             .key_norm = {.weight = 3, .bias = 4},
                             .value_norm = {.weight = 5, .bias = 6},
                             .rope = {.frequencies = 7, .long_frequencies = 8}};
    assert_operands((Op){OP_EMBED, .embed = {.tokens = 1, .positions = 2, .segments = 3}}, 0, 3);
    assert_operands((Op){OP_NORM, .norm = {1, norm, .gate = 2, .residual = 3}}, 3, 2);
    assert_operands((Op){OP_LINEAR, .linear = linear}, 6, 8);
    assert_operands((Op){OP_EXPERTS, .experts = {linear, .routes = 7}}, 7, 8);
    assert_operands((Op){OP_ROPE_STORE, .rope_store = store}, 1, 8);
    assert_operands((Op){OP_ATTEND, .attend = {1, .gates = 2, .sinks = 1}}, 2, 1);
    assert_operands((Op){OP_ROUTE, .route = {1, .selection_bias = 1, .expert_scales = 2}}, 1, 2);
    assert_operands((Op){OP_CONV, .conv = {1, .taps = 1, .bias = 2}}, 1, 2);
    assert_operands((Op){OP_SCAN, .scan = {1, 2, 3, 4, 5, .a = 1, .d = 2}}, 5, 2);
    assert_operands((Op){OP_DELTA, .delta = {1, 2, 3, .a = 1, .alpha_bias = 2}}, 3, 2);
    assert_operands((Op){OP_GATHER, .gather = {1, .order = 1}}, 1, 1);
    assert_operands((Op){OP_POOL, .pool = {.in = 1}}, 1, 0);
}

TEST(a_layer_keeps_the_state_that_the_table_gives_its_op) {
    for (int in_layer = 0; in_layer < 2; in_layer++) {
        Maker m = {0};
        const ValueId in = qn_embed(&m.g, "in", (Embed){.tokens = weight(&m, TYPE_F32, 33, ROWS)});
        if (in_layer) qn_graph_begin_layer(&m.g, in);
        const Conv conv = {.in = in, .taps = weight(&m, TYPE_F32, 4 * 33, 1)};
        const ValueId out = qn_conv(&m.g, "conv", conv);
        if (in_layer) {
            qn_graph_end_layer(&m.g, out);
            assert_int_equal(m.g.caches[1].kind, STATE_RECURRENT);
            /* Four taps of 33 channels, padded to whole spans. */
            assert_int_equal(qn_state_bytes(&m.g, &(Capacity){0}, 100, 1), sizeof(float[4][64]));
        } else {
            assert_string_equal(m.g.failure.message, "conv: state outside a layer");
        }
        qn_graph_free(&m.g);
        for (int i = 0; i < m.n_data; i++) free(m.data[i]);
    }
}

/* `why` is empty for an op that a GPU runs. */
static void assert_gpu_says(Op op, const char *why) {
    Weight weights[] = {{.uses = 0},
                        {"common", qn_type(TYPE_Q8_0), .uses = USE_MATRIX},
                        {"rare", qn_type(TYPE_IQ1_S), .uses = USE_MATRIX}};
    QuernError err = {0};
    strcpy(op.name, "tested");
    assert_int_equal(qn_gpu_supports(&(Graph){.weights = weights}, &op, &err), !*why);
    assert_string_equal(err.message, why);
}

/* Each N_ or + 1 stands for a value that is added after the kernels were written. */
TEST(a_gpu_refuses_a_field_or_a_type_that_its_kernels_lack) {
    assert_gpu_says((Op){OP_LINEAR, .linear.parts = {{.weight = 1}}}, "");
    assert_gpu_says((Op){OP_LINEAR, .linear.parts = {{.weight = 1}, {.weight = 2}}},
                    "it cannot run the type iq1_s of rare");
    assert_gpu_says((Op){OP_LINEAR, .linear.activation = ACT_CLAMPED_SILU}, "");
    assert_gpu_says((Op){OP_EXPERTS, .linear.activation = N_ACTIVATIONS},
                    "it cannot run the activation of tested");
    assert_gpu_says((Op){OP_ROUTE, .route.n_groups = 2}, "it cannot run the groups of tested");
    assert_gpu_says((Op){OP_ROUTE, .route.scoring = SCORE_SOFTMAX_CHOSEN + 1},
                    "it cannot run the scoring of tested");
    assert_gpu_says((Op){OP_POOL, .pool.pooling = POOL_LAST + 1},
                    "it cannot run the pooling of tested");
}

static bool note_kind(const Case *c, void *has_case) {
    ((bool *)has_case)[c->kind] = true;
    return true;
}

TEST(the_self_test_reaches_every_op_that_a_gpu_runs) {
    bool has_case[N_OP_KINDS] = {0};
    qn_each_case(CASES_BRIEF, note_kind, has_case);
    for (OpKind kind = 0; kind < N_OP_KINDS; kind++)
        if (!has_case[kind] && qn_gpu_supports(&(Graph){0}, &(Op){.kind = kind}, NULL))
            fail_msg("%s has no case in the self-test", qn_op_names[kind]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(activations_are_accurate_from_tiny_to_huge_inputs),
        cmocka_unit_test(routes_for_any_count_and_scoring),
        cmocka_unit_test(routes_keep_to_the_best_groups),
        cmocka_unit_test(gathers_pieces_in_any_order),
        cmocka_unit_test(joins_a_slice_and_a_whole_value),
        cmocka_unit_test(routes_stay_in_range_on_nans),
        cmocka_unit_test(adapters_add_to_their_weight),
        cmocka_unit_test(adapted_experts_combine_by_their_weights),
        cmocka_unit_test(an_encoder_takes_whole_sequences),
        cmocka_unit_test(the_table_lists_each_operand_once),
        cmocka_unit_test(a_layer_keeps_the_state_that_the_table_gives_its_op),
        cmocka_unit_test(a_gpu_refuses_a_field_or_a_type_that_its_kernels_lack),
        cmocka_unit_test(the_self_test_reaches_every_op_that_a_gpu_runs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
