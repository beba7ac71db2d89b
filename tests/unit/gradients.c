/* The CPU's steps of training against their definitions, in double precision. quern-ops holds the
 * other instruction sets to the same bits. */
#include <math.h>
#include <string.h>

#include "graph/gradients.h"
#include "graph/outer.h"
#include "graphs.h"
#include "run/selftest/case.h"

enum { PAD = 3, MOST_BUFFERS = 16 };

typedef struct Bench {
    Device *cpu;
    Pool *pool;
    Trainer *t;
    DeviceWeight *weight;
    uint64_t seed;
    float *buffers[MOST_BUFFERS];
    int n_buffers;
} Bench;

static Bench open_bench(const char *isa, int threads) {
    Bench b = {0};
    assert_ok(qn_device_open(&b.cpu, &(QuernModelParams){.device = "cpu", .isa = isa}, 0, &err));
    assert_ok(qn_pool_new(&b.pool, threads, &err));
    assert_ok(qn_trainer_new(&b.t, b.cpu, b.pool, &err));
    return b;
}

static void close_bench(Bench *b) {
    for (int i = 0; i < b->n_buffers; i++) free(b->buffers[i]);
    b->cpu->backend->weight_free(b->cpu, b->weight);
    qn_trainer_free(b->t);
    qn_pool_free(b->pool);
    b->cpu->backend->close(b->cpu);
}

static float *at(FloatRows x, int row, int col) {
    return x.data + row * x.stride + col;
}

/* Between the rows lie NaNs, which a step must not read. */
static FloatRows random_floats(Bench *b, int rows, int cols) {
    const FloatRows x = {malloc(sizeof(float) * rows * (cols + PAD)), cols + PAD};
    b->buffers[b->n_buffers++] = x.data;
    for (int i = 0; i < rows * (cols + PAD); i++)
        x.data[i] = i % (cols + PAD) < cols ? random_float(&b->seed) : NAN;
    return x;
}

static FloatRows zeros(Bench *b, int rows, int cols) {
    const FloatRows x = random_floats(b, rows, cols);
    for (int row = 0; row < rows; row++) memset(at(x, row, 0), 0, cols * sizeof(float));
    return x;
}

/* Gives the weights as floats. */
static FloatRows load(Bench *b, const WeightType *type, int cols, int rows, const void *blocks,
                      WeightUse use) {
    const Weight w = {.type = type, .cols = cols, .rows = rows, .uses = use};
    assert_ok(qn_case_weight(&b->weight, b->cpu, b->pool, &w, blocks, &err));
    const FloatRows floats = zeros(b, rows, cols), looked_up = zeros(b, 1, cols);
    for (int row = 0; row < rows; row++) {
        qn_decode(type, at(floats, row, 0), (const uint8_t *)blocks + row * type_bytes(type, cols),
                  cols);
        qn_train_lookup(b->t, b->weight, row, looked_up.data);
        for (int i = 0; i < cols; i++) assert_true(looked_up.data[i] == *at(floats, row, i));
    }
    return floats;
}

typedef struct Error {
    double squares, power, along;
} Error;

static void count(Error *e, double got, double want) {
    e->squares += (got - want) * (got - want);
    e->power += want * want;
    e->along += got * want;
}

static void assert_within(Error e, double nmse) {
    if (!(e.squares <= nmse * e.power)) fail_msg("NMSE %g, over %g", e.squares / e.power, nmse);
}

static Error product_error(const WeightProduct *p, FloatRows w, int cols, bool transposed) {
    Error e = {0};
    w.data = at(w, p->first_output, 0);
    for (int row = 0; row < p->n_rows; row++)
        for (int i = 0; i < (transposed ? cols : p->n_outputs); i++) {
            double sum = 0;
            for (int j = 0; j < (transposed ? p->n_outputs : cols); j++)
                sum += transposed ? (double)*at(p->out, row, j) * *at(w, j, i)
                                  : (double)*at(p->in, row, j) * *at(w, i, j);
            count(&e, *at(transposed ? p->in : p->out, row, i), sum);
        }
    return e;
}

TEST(the_transposed_product_reads_part_of_a_matrix_of_any_type) {
    enum { ROWS = 5, FIRST = 77, OUTPUTS = 280 };
    for (int i = 0; i < 2 * N_TYPE_IDS; i++) {
        const WeightType *type = qn_type(i / 2);
        if (!type || !multiplies(type)) continue;
        Bench b = open_bench(NULL, 1);
        const int cols = ROUND_UP(141, type->block_values), rows = FIRST + OUTPUTS + 2;
        uint8_t *blocks = malloc(rows * type_bytes(type, cols));
        qn_case_blocks(blocks, rows * type_bytes(type, cols), type, &b.seed);
        const FloatRows w = load(&b, type, cols, rows, blocks, i % 2 ? USE_MATRIX : USE_LOOKUP);
        free(blocks);
        const WeightProduct p = {
            b.weight,      FIRST, OUTPUTS, zeros(&b, ROWS, cols), random_floats(&b, ROWS, OUTPUTS),
            .n_rows = ROWS};
        /* It adds, so twice with halves is the same. */
        for (int j = 0; j < ROWS * (OUTPUTS + PAD); j++) p.out.data[j] /= 2;
        assert_ok(qn_train_transposed(b.t, &p, &err) || qn_train_transposed(b.t, &p, &err));
        for (int j = 0; j < ROWS * (OUTPUTS + PAD); j++) p.out.data[j] *= 2;
        assert_within(product_error(&p, w, cols, true), type->unpack ? 3e-4 : 1e-12);
        close_bench(&b);
    }
}

enum { ROWS = 100, COLS = 96, OUTPUTS = 300 };

static FloatRows load_random(Bench *b, TypeId type) {
    void *blocks = random_rows(&b->seed, type, COLS, OUTPUTS, 0.2f);
    const FloatRows w = load(b, qn_type(type), COLS, OUTPUTS, blocks, USE_MATRIX);
    free(blocks);
    return w;
}

static WeightProduct whole_product(Bench *b) {
    return (WeightProduct){.weight = b->weight,
                           .n_outputs = OUTPUTS,
                           .in = zeros(b, ROWS, COLS),
                           .out = random_floats(b, ROWS, OUTPUTS),
                           .n_rows = ROWS};
}

TEST(rounding_is_unbiased_for_heavy_tails_of_any_size) {
    const float sizes[] = {1e-12f, 1, 1e9f};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        Bench b = open_bench(NULL, 2);
        const FloatRows w = load_random(&b, TYPE_Q8_0);
        const WeightProduct p = whole_product(&b);
        for (int j = 0; j < ROWS * (OUTPUTS + PAD); j++)
            p.out.data[j] *= sizes[i] * expf(4 * random_float(&b.seed));
        for (int row = 0; row < ROWS; row += 2) *at(p.out, row, row) = -300 * sizes[i];
        assert_ok(qn_train_transposed(b.t, &p, &err));
        const Error e = product_error(&p, w, COLS, true);
        assert_within(e, 3e-4);
        assert_true(fabs(e.along / e.power - 1) < 1e-3);
        close_bench(&b);
    }
}

/* Parallel vectors reach Cauchy's bound, and a lone pair that of a saturating addition. */
TEST(sums_of_sixteen_bits_never_overflow) {
    Bench b = open_bench(NULL, 1);
    float values[64][64];
    for (int i = 0; i < 64; i++)
        for (int j = 0; j < 64; j++) values[i][j] = (i * 16 + i / 4) % 64 <= j ? 1 : 0;
    uint8_t blocks[sizeof(values)];
    qn_type(TYPE_Q8_0)->encode(blocks, values[0], 64 * 64);
    const FloatRows w = load(&b, qn_type(TYPE_Q8_0), 64, 64, blocks, USE_MATRIX);
    const WeightProduct p = {b.weight,     0, 64, zeros(&b, 128, 64), zeros(&b, 128, 64),
                             .n_rows = 128};
    for (int row = 0; row < 128; row++)
        for (int i = 0; i < 64; i++) *at(p.out, row, i) = values[i][row / 2] * (row % 2 ? -1 : 1);
    assert_ok(qn_train_transposed(b.t, &p, &err));
    for (int row = 0; row < 128; row++) {
        WeightProduct one = p;
        one.in.data = at(p.in, row, 0), one.out.data = at(p.out, row, 0), one.n_rows = 1;
        assert_within(product_error(&one, w, 64, true), 1e-3);
    }
    close_bench(&b);
}

TEST(a_gradient_that_is_not_finite_spoils_its_own_row) {
    Bench b = open_bench(NULL, 1);
    load_random(&b, TYPE_Q4_0);
    const WeightProduct p = whole_product(&b);
    *at(p.out, 1, 5) = NAN;
    *at(p.out, 2, 299) = INFINITY;
    assert_ok(qn_train_transposed(b.t, &p, &err));
    for (int row = 0; row < 4; row++)
        for (int i = 0; i < COLS; i++)
            assert_int_equal(!isfinite(*at(p.in, row, i)), row == 1 || row == 2);
    close_bench(&b);
}

TEST(the_forward_product_has_the_bits_of_a_linear_op) {
    const TypeId types[] = {TYPE_F16, TYPE_Q4_1, TYPE_Q8_0};
    for (size_t i = 0; i < COUNT(types); i++) {
        Bench b = open_bench(NULL, 3);
        load_random(&b, types[i]);
        WeightProduct p = whole_product(&b);
        p.in = random_floats(&b, ROWS, COLS);
        p.is_output = true;
        assert_ok(qn_train_product(b.t, &p, &err));

        Maker m = {0};
        const WeightId matrix = weight(&m, types[i], COLS, OUTPUTS);
        const ValueId out = qn_linear(
            &m.g, "product", (Linear){qn_graph_input(&m.g, COLS), .parts = {{.weight = matrix}}});
        QuernContext *ctx =
            context_for(finish_model(&m, out, NULL), (QuernContextParams){.length = 1});
        assert_ok(qn_eval(ctx, &(Batch){1, .inputs = {at(p.in, ROWS - 1, 0)}}, &err));
        assert_memory_equal(qn_output(ctx, 0, 0), at(p.out, ROWS - 1, 0), sizeof(float[OUTPUTS]));
        quern_context_free(ctx);
        close_bench(&b);
    }
}

/* Every way of rounding follows every other, and must take over only its own. */
TEST(forward_products_share_an_input) {
    Bench b = open_bench(NULL, 2);
    const FloatRows w = load_random(&b, TYPE_Q8_0);
    WeightProduct p = whole_product(&b);
    const WeightProduct other = whole_product(&b);
    p.in = random_floats(&b, ROWS, COLS);
    p.n_outputs = 40;
    const char *const ways = "eerreoortrete";
    for (const char *way = ways; *way; way++) {
        p.first_output += 13;
        p.rough = *way == 'r';
        p.is_output = *way == 'o';
        p.same_input = way > ways;
        assert_ok(*way == 't' ? qn_train_transposed(b.t, &other, &err)
                              : qn_train_product(b.t, &p, &err));
        if (*way == 't') continue;
        assert_within(product_error(&p, w, COLS, false), p.rough       ? 3e-4
                                                         : p.is_output ? 1e-8
                                                                       : 3e-5);
    }
    close_bench(&b);
}

/* As in real models, the large columns have small weights, so the others give the result. */
TEST(a_rough_product_bears_columns_that_are_large_in_every_row) {
    Bench b = open_bench(NULL, 2);
    float *values = random_rows(&b.seed, TYPE_F32, COLS, OUTPUTS, 0.2f);
    for (int i = 0; i < COLS * OUTPUTS; i += 48) values[i] /= 30;
    void *blocks = malloc(type_bytes(qn_type(TYPE_Q8_0), COLS * OUTPUTS));
    qn_type(TYPE_Q8_0)->encode(blocks, values, COLS * OUTPUTS);
    const FloatRows w = load(&b, qn_type(TYPE_Q8_0), COLS, OUTPUTS, blocks, USE_MATRIX);
    free(values);
    free(blocks);
    WeightProduct p = whole_product(&b);
    p.rough = true;
    assert_ok(qn_train_product(b.t, &p, &err));
    for (int i = 0; i < OUTPUTS; i++) assert_true(*at(p.out, 0, i) == 0);
    p.in = random_floats(&b, ROWS, COLS);
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < COLS; i += 48) *at(p.in, row, i) += 30;
    assert_ok(qn_train_product(b.t, &p, &err));
    assert_within(product_error(&p, w, COLS, false), 1e-3);
    close_bench(&b);
}

static void check_gemm(Gemm g) {
    Bench b = open_bench(NULL, 2);
    g.a = g.a_transposed ? random_floats(&b, g.k, g.m) : random_floats(&b, g.m, g.k);
    g.b = g.b_transposed ? random_floats(&b, g.n, g.k) : random_floats(&b, g.k, g.n);
    uint64_t seed_of_c = b.seed;
    g.c = random_floats(&b, g.m, g.n);
    assert_ok(qn_train_gemm(b.t, &g, &err));
    Error e = {0};
    for (int i = 0; i < g.m; i++)
        for (int j = 0; j < g.n; j++) {
            double sum = 0;
            for (int k = 0; k < g.k; k++)
                sum += (double)*(g.a_transposed ? at(g.a, k, i) : at(g.a, i, k)) *
                       *(g.b_transposed ? at(g.b, j, k) : at(g.b, k, j));
            count(&e, *at(g.c, i, j), random_float(&seed_of_c) + g.scale * sum);
        }
    assert_within(e, 1e-12);
    close_bench(&b);
}

TEST(thin_products_take_every_shape_and_transposition) {
    const int sizes[][3] = {{1, 1, 1}, {37, 1100, 8}, {8, 1104, 37}, {530, 3, 41}, {50, 70, 600}};
    for (size_t i = 0; i < 4 * COUNT(sizes); i++) {
        const int *size = sizes[i / 4];
        check_gemm((Gemm){.a_transposed = i & 1,
                          .b_transposed = i & 2,
                          .m = size[0],
                          .n = size[1],
                          .k = size[2],
                          .scale = -1.5f});
    }
}

enum { TOKENS = 171 };

static double dot(const float *a, const float *b, int n) {
    double sum = 0;
    for (int i = 0; i < n; i++) sum += (double)a[i] * b[i];
    return sum;
}

static void add_times(float *out, const float *in, int n, double factor) {
    for (int i = 0; i < n; i++) out[i] += (float)(factor * in[i]);
}

/* Adds one query's part of the output and of the gradients, over the keys from `first`. */
static void define_query(const TextAttention *a, const AttentionGradients *g, int first, int row,
                         int head) {
    const int size = a->heads.size, width = a->heads.value_size;
    const int kv = head / (a->heads.n_query / a->heads.n_kv);
    const float *query = at(a->queries, row, head * size), *given = at(g->out, row, head * width);
    double weights[TOKENS], slopes[TOKENS], total = a->sinks ? exp((double)a->sinks[head]) : 0,
                                            mean = 0;
    for (int j = first; j <= row; j++) {
        double score = a->scale * dot(query, at(a->keys, j, kv * size), size);
        slopes[j] = a->score_limit ? pow(cosh(score / a->score_limit), -2) : 1;
        if (a->score_limit) score = a->score_limit * tanh(score / a->score_limit);
        total += weights[j] = exp(score);
        mean += weights[j] * dot(given, at(a->values, j, kv * width), width);
    }
    for (int j = first; j <= row; j++) {
        const float *value = at(a->values, j, kv * width);
        const double p = weights[j] / total;
        const double of_dot = p * (dot(given, value, width) - mean / total) * slopes[j] * a->scale;
        add_times(at(a->out, row, head * width), value, width, p);
        add_times(at(g->values, j, kv * width), given, width, p);
        add_times(at(g->keys, j, kv * size), query, size, of_dot);
        add_times(at(g->queries, row, head * size), at(a->keys, j, kv * size), size, of_dot);
    }
}

static void assert_close(FloatRows got, FloatRows want) {
    Error e = {0};
    for (int row = 0; row < TOKENS; row++)
        for (int i = 0; i < (int)want.stride - PAD; i++)
            count(&e, *at(got, row, i), *at(want, row, i));
    assert_within(e, 1e-11);
}

static void check_attention(TextAttention a, int threads) {
    static const int32_t lengths[] = {1, 138, 32};
    const Heads h = a.heads;
    const int queries = h.n_query * h.size, keys = h.n_kv * h.size;
    const int values = h.n_kv * h.value_size, out = h.n_query * h.value_size;
    Bench b = open_bench(NULL, threads);
    a.lengths = lengths, a.n_texts = COUNT(lengths);
    a.queries = random_floats(&b, TOKENS, queries);
    a.keys = random_floats(&b, TOKENS, keys);
    a.values = random_floats(&b, TOKENS, values);
    a.out = random_floats(&b, TOKENS, out);
    a.log_sums = random_floats(&b, TOKENS, h.n_query).data;
    const AttentionGradients got = {
        random_floats(&b, TOKENS, out), random_floats(&b, TOKENS, queries),
        random_floats(&b, TOKENS, keys), random_floats(&b, TOKENS, values)};
    assert_ok(qn_train_attend(b.t, &a, &err) || qn_train_attend_backward(b.t, &a, &got, &err));

    TextAttention defined = a;
    defined.out = zeros(&b, TOKENS, out);
    const AttentionGradients want = {got.out, zeros(&b, TOKENS, queries), zeros(&b, TOKENS, keys),
                                     zeros(&b, TOKENS, values)};
    for (int text = 0, start = 0; text < a.n_texts; start += lengths[text++])
        for (int row = start; row < start + lengths[text]; row++)
            for (int head = 0; head < h.n_query; head++)
                define_query(&defined, &want, a.window ? MAX(start, row - a.window + 1) : start,
                             row, head);
    assert_close(a.out, defined.out);
    assert_close(got.queries, want.queries);
    assert_close(got.keys, want.keys);
    assert_close(got.values, want.values);
    close_bench(&b);
}

TEST(attention_and_its_gradients_follow_their_definitions) {
    const TextAttention cases[] = {
        {.heads = {4, 2, 18, 10}, .scale = 0.9f},
        {.heads = {2, 2, 16, 32}, .scale = 0.5f, .window = 3, .sinks = (const float[]){-1, 2}},
        {.heads = {2, 1, 6, 6}, .scale = 3, .window = 70, .score_limit = 2},
        {.heads = {1, 1, MAX_HEAD_SIZE, MAX_HEAD_SIZE}, .scale = 0.1f, .window = 9},
    };
    /* Threads that outnumber the heads divide the work another way. */
    for (size_t i = 0; i < 2 * COUNT(cases); i++) check_attention(cases[i / 2], i % 2 ? 6 : 1);
}

static double curve_at(Activation activation, double x, Curve c) {
    switch (activation) {
    case ACT_SILU: return x / (1 + exp(-x));
    case ACT_GELU_TANH: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case ACT_GELU: return x / 2 * erfc(-x / M_SQRT2);
    case ACT_SIGMOID: return 1 / (1 + exp(-x));
    case ACT_SOFTPLUS: return log1p(exp(x));
    case ACT_TANH: return c.limit * tanh(x / c.limit);
    case ACT_XIELU:
        return c.linear * x + (x > 0 ? c.above * x * x : c.below * (expm1(fmin(x, c.limit)) - x));
    case ACT_CLAMPED_SILU: return fmin(x, c.limit) / (1 + exp(-c.linear * fmin(x, c.limit)));
    case ACT_RELU: return fmax(x, 0);
    case ACT_RELU_SQUARED: return fmax(x, 0) * x;
    default: return x;
    }
}

TEST(slopes_are_the_derivatives_of_the_activations) {
    enum { N = 501 };
    Bench b = open_bench(NULL, 1);
    float x[N], out[N], slopes[N];
    for (int i = 0; i < N; i++) x[i] = (i % 10 ? 6.0f : 100.0f) * random_float(&b.seed);
    for (Activation a = 0; a < N_ACTIVATIONS; a++) {
        const Curve c = {a == ACT_XIELU ? -0.5f : 3, 1.7f, 0.8f, 0.6f};
        qn_train_activate(b.t, out, slopes, x, N, a, c);
        for (int i = 0; i < N; i++) {
            const double slope = (curve_at(a, x[i] + 1e-6, c) - curve_at(a, x[i] - 1e-6, c)) / 2e-6;
            assert_true(fabs(out[i] - curve_at(a, x[i], c)) < 2e-6 * (1 + fabsf(out[i])));
            assert_true(fabs(slopes[i] - slope) < 2e-6 * (1 + fabs(slope)));
        }
        memcpy(slopes, x, sizeof(x));
        qn_train_activate(b.t, slopes, NULL, slopes, N, a, c);
        assert_memory_equal(slopes, out, sizeof(out));
    }

    memcpy(out, x, sizeof(x));
    const float sum = qn_train_exp(b.t, out, N, 16);
    double want = 0;
    for (int i = 0; i < N; i++) {
        const double e = exp((double)(x[i] - 16));
        assert_true(fabs(out[i] - e) < 1e-6 * e + 1e-37);
        want += e;
    }
    assert_true(fabs(sum / want - 1) < 1e-6);
    close_bench(&b);
}

/* No whole spans or groups, and more rows than wait for one pass. */
enum { OUTER_COLS = 133, OUTER_TARGETS = 5, OUTER_ROWS = 1601, OUTER_FIRST = 70 };
typedef float OuterResult[OUTER_COLS + OUTER_TARGETS][OUTER_COLS];

static void sum_outer(OuterResult out, const float *x, const float *targets, const char *isa,
                      int threads) {
    Bench b = open_bench(isa, threads);
    Outer *outer;
    const OuterSums sums = {OUTER_COLS, OUTER_TARGETS, out[0], out[OUTER_COLS]};
    assert_ok(qn_outer_new(&outer, sums, b.cpu, b.pool, &err));
    qn_outer_add(outer, x, targets, OUTER_FIRST);
    qn_outer_add(outer, x + OUTER_FIRST * OUTER_COLS, targets + OUTER_FIRST * OUTER_TARGETS,
                 OUTER_ROWS - OUTER_FIRST);
    qn_outer_flush(outer);
    qn_outer_free(outer);
    close_bench(&b);
}

TEST(outer_products_are_those_of_rows_that_were_rounded_once) {
    static float x[OUTER_ROWS * OUTER_COLS], targets[OUTER_ROWS * OUTER_TARGETS];
    static OuterResult got, scalar;
    uint64_t seed = 1;
    for (int i = 0; i < OUTER_ROWS * OUTER_COLS; i++)
        x[i] = ldexpf(random_float(&seed), i % OUTER_COLS % 20);
    for (int i = 0; i < OUTER_ROWS * OUTER_TARGETS; i++)
        targets[i] = x[(i / OUTER_TARGETS + 1) * OUTER_COLS - 1];
    sum_outer(got, x, targets, NULL, 3);
    sum_outer(scalar, x, targets, "scalar", 1);
    assert_memory_equal(got, scalar, sizeof(got));
    for (int i = 0; i < OUTER_TARGETS; i++)
        assert_memory_equal(got[OUTER_COLS + i], got[OUTER_COLS - 1], sizeof(*got));
    for (int i = 0; i < OUTER_COLS; i++)
        for (int j = 0; j <= i; j++) {
            double want = 0;
            for (const float *row = x; row < x + COUNT(x); row += OUTER_COLS)
                want += (double)row[i] * row[j];
            assert_true(fabs(got[i][j] - want) < 3e-3 * sqrt((double)got[i][i] * got[j][j]));
        }
}

int main(int argc, char **argv) {
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_transposed_product_reads_part_of_a_matrix_of_any_type),
        cmocka_unit_test(rounding_is_unbiased_for_heavy_tails_of_any_size),
        cmocka_unit_test(sums_of_sixteen_bits_never_overflow),
        cmocka_unit_test(a_gradient_that_is_not_finite_spoils_its_own_row),
        cmocka_unit_test(the_forward_product_has_the_bits_of_a_linear_op),
        cmocka_unit_test(forward_products_share_an_input),
        cmocka_unit_test(a_rough_product_bears_columns_that_are_large_in_every_row),
        cmocka_unit_test(thin_products_take_every_shape_and_transposition),
        cmocka_unit_test(attention_and_its_gradients_follow_their_definitions),
        cmocka_unit_test(outer_products_are_those_of_rows_that_were_rounded_once),
        cmocka_unit_test(slopes_are_the_derivatives_of_the_activations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
