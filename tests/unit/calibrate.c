/* The parts of calibration. With models as arguments, it checks their tapes instead. */
#include <math.h>

#include "quant/encode.h"
#include "scratch.h"
#include "study/calibrate/allot.h"
#include "study/calibrate/blas.h"
#include "study/calibrate/descent.h"
#include "study/calibrate/feedback.h"
#include "study/calibrate/internal.h"
#include "study/calibrate/sums.h"

enum { COLS = 512, ROWS = 11, N_INPUTS = 96, N_VALUES = ROWS * COLS };

static float inputs[N_INPUTS * COLS], square[COLS * COLS], weights[N_VALUES];
static Pool *pool;

/* Fewer inputs than columns, so that H is singular, with a dead column and an outlying one. */
static void make_problem(Metric *metric) {
    uint64_t seed = 1;
    if (qn_blas_open(2, NULL)) skip();
    if (!pool) assert_ok(qn_pool_new(&pool, 2, &err));
    for (int i = 0; i < N_INPUTS * COLS; i++)
        inputs[i] = random_float(&seed) * (float)(i % COLS == 7 ? 30 : i % COLS != 300);
    for (int i = 0; i < N_VALUES; i++) weights[i] = random_float(&seed) + random_float(&seed);
    memset(square, 0, sizeof(square));
    qn_add_square(square, COLS, COLS, N_INPUTS, inputs, COLS);
    assert_ok(qn_metric_init(metric, COLS, pool, &err));
}

static double output_error(const WeightType *type, const uint8_t *blocks) {
    static float decoded[N_VALUES];
    double sum = 0;
    qn_decode(type, decoded, blocks, N_VALUES);
    for (int row = 0; row < ROWS; row++) {
        for (int t = 0; t < N_INPUTS; t++) {
            double miss = 0;
            for (int j = 0; j < COLS; j++)
                miss += (decoded[row * COLS + j] - weights[row * COLS + j]) * inputs[t * COLS + j];
            sum += miss * miss;
        }
    }
    return sum;
}

static bool can_round(const WeightType *type) {
    return type && type->unpack;
}

TEST(feedback_beats_weighted_rounding_in_every_type) {
    static uint8_t blocks[2 * N_VALUES];
    Metric metric;
    make_problem(&metric);
    Rounder *rounder = qn_rounder_new(COLS);
    for (int id = 0; id < N_TYPE_IDS; id++) {
        const WeightType *type = qn_type(id);
        if (!can_round(type)) continue;
        qn_metric_factor(&metric, square, (Damping){0.01f, 0.1f, 0}, qn_grain(type));
        assert_true(metric.usable);
        for (int row = 0; row < ROWS; row++)
            qn_encode_weighted(type, blocks + type_bytes(type, row * COLS), weights + row * COLS,
                               metric.importance, COLS);
        const double plain = output_error(type, blocks);
        qn_round_rows(rounder, &metric, type, weights, ROWS, blocks);
        const double ratio = output_error(type, blocks) / plain;
        if (!(ratio < 0.5)) fail_msg("%s: %g of the plain error", type->name, ratio);
    }
    qn_rounder_free(rounder);
    qn_metric_free(&metric);
}

/* No scale is smaller than the least half, 2^-24. */
TEST(extreme_rows_stay_finite_and_close) {
    static float rows[4][COLS], decoded[4][COLS];
    static uint8_t blocks[2 * N_VALUES];
    Metric metric;
    make_problem(&metric);
    qn_metric_factor(&metric, square, (Damping){0.01f, 0.1f, 0}, COARSEST_GRAIN);
    Rounder *rounder = qn_rounder_new(COLS);
    for (int id = 0; id < N_TYPE_IDS; id++) {
        const WeightType *type = qn_type(id);
        if (!can_round(type)) continue;
        const float sizes[4] = {0, 1e-38f, 1e-3f, MIN(type->limit, 1e6f)};
        for (int i = 0; i < 4 * COLS; i++)
            rows[i / COLS][i % COLS] = sizes[i / COLS] * weights[i] / 2;
        qn_round_rows(rounder, &metric, type, rows[0], 4, blocks);
        for (int row = 0; row < 4; row++) {
            qn_decode(type, decoded[row], blocks + type_bytes(type, row * COLS), COLS);
            for (int j = 0; j < COLS; j++)
                if (!(fabsf(decoded[row][j] - rows[row][j]) <= 2 * sizes[row] + 0x1p-20f))
                    fail_msg("%s: %g for %g", type->name, decoded[row][j], rows[row][j]);
        }
    }
    qn_rounder_free(rounder);
    qn_metric_free(&metric);
}

TEST(solving_undoes_the_damped_matrix) {
    static float rows[N_VALUES], tile[COLS * TILE_WIDTH];
    Metric metric;
    make_problem(&metric);
    qn_metric_factor(&metric, square, (Damping){0.01f, 0.1f, 0}, (Grain){16, 1});
    for (int i = 0; i < N_VALUES; i++) {
        const int j = i % COLS;
        double sum = metric.added[j] * weights[i];
        for (int k = 0; k < COLS; k++)
            sum += square[MAX(j, k) * COLS + MIN(j, k)] * weights[i - j + k];
        rows[i] = (float)sum;
    }
    qn_metric_solve(&metric, rows, ROWS, tile);
    for (int i = 0; i < N_VALUES; i++) assert_float_equal(rows[i], weights[i], 2e-3);
    qn_metric_free(&metric);
}

/* The massive token has nothing in its other columns, so only its rounding could spoil their sums.
 */
TEST(a_massive_token_does_not_coarsen_the_others) {
    enum { WIDTH = SPAN, TOKENS = 64 };
    static float x[TOKENS][WIDTH], copy[TOKENS][WIDTH], sums[WIDTH][WIDTH];
    uint64_t seed = 5;
    Device *cpu;
    Metric metric;
    Summer summer;
    make_problem(&metric);
    for (int i = WIDTH; i < TOKENS * WIDTH; i++) x[i / WIDTH][i % WIDTH] = random_float(&seed);
    x[0][0] = 1000;
    memcpy(copy, x, sizeof(x));
    assert_ok(qn_device_open(&cpu, &(QuernModelParams){.device = "cpu"}, 0, &err));
    assert_ok(qn_summer_init(&summer, (OuterSums){WIDTH, 0, sums[0], sums[0]}, cpu, pool, &err));
    qn_summer_add(&summer, copy[0], copy[0], TOKENS);
    qn_summer_flush(&summer);
    for (int j = 0; j < WIDTH; j++) {
        double want = 0;
        for (int t = 0; t < TOKENS; t++) want += (double)x[t][j] * x[t][0];
        assert_true(fabs(sums[j][0] - want) < 0.2);
    }
    qn_summer_free(&summer);
    cpu->backend->close(cpu);
    qn_metric_free(&metric);
}

TEST(damping_grows_as_needed_and_hopeless_matrices_are_unusable) {
    const Damping slight = {0.01f, 0, 0};
    Metric metric;
    make_problem(&metric);
    memset(square, 0, sizeof(square));
    qn_metric_factor(&metric, square, slight, COARSEST_GRAIN);
    assert_false(metric.usable);

    for (int j = 0; j < COLS; j++) square[j * COLS + j] = 1;
    square[COLS] = 1.5f;
    qn_metric_factor(&metric, square, slight, COARSEST_GRAIN);
    assert_true(metric.usable);
    assert_float_equal(metric.added[0], 0.64, 1e-6);

    const float hopeless[] = {100, INFINITY, NAN};
    for (size_t i = 0; i < COUNT(hopeless); i++) {
        square[COLS] = hopeless[i];
        qn_metric_factor(&metric, square, slight, COARSEST_GRAIN);
        assert_false(metric.usable);
    }
    qn_metric_free(&metric);
}

#ifdef __x86_64__
TEST(the_search_is_the_same_with_avx2) {
    static Descent both[2];
    static const TypeId ids[] = {TYPE_Q4_0, TYPE_Q5_1,   TYPE_Q3_K,
                                 TYPE_Q4_K, TYPE_IQ4_XS, TYPE_NVFP4};
    float pivots[SPAN];
    uint64_t seed = 2;
    if (!__builtin_cpu_supports("avx2")) skip();
    for (size_t k = 0; k < COUNT(ids); k++) {
        both[0] = (Descent){.type = qn_type(ids[k]), .n_rows = TILE_WIDTH, .pivots = pivots};
        for (int j = 0; j < SPAN; j++) {
            pivots[j] = 2 + random_float(&seed);
            for (int i = 0; i < SPAN; i++) both[0].feeds[j][i] = random_float(&seed) / 8;
            for (int row = 0; row < TILE_WIDTH; row++) {
                both[0].aims[j][row] = random_float(&seed);
                both[0].scale_unit[row] = 0x1p-8f;
                both[0].min_unit[row] = -0x1p-6f;
            }
        }
        memcpy(&both[1], &both[0], sizeof(Descent));
        qn_descend_base(&both[0]);
        qn_descend_avx2(&both[1]);
        assert_memory_equal(&both[0], &both[1], sizeof(Descent));
    }
}
#endif

enum { N_TENSORS = 6, N_OFFERS = 4 };

static double cheapest_by_force(const Offers *offers, size_t budget) {
    double cheapest = INFINITY;
    for (int choice = 0; choice < 1 << 2 * N_TENSORS; choice++) {
        double cost = 0;
        size_t bytes = 0;
        for (int i = 0; i < N_TENSORS; i++) {
            cost += offers[i].costs[choice >> 2 * i & 3];
            bytes += offers[i].bytes[choice >> 2 * i & 3];
        }
        if (bytes <= budget) cheapest = MIN(cheapest, cost);
    }
    return cheapest;
}

TEST(allotting_is_as_cheap_as_trying_everything) {
    uint64_t seed = 3;
    for (int round = 0; round < 40; round++) {
        const uint32_t largest = round % 2 ? 1000 : 1000000000;
        Offers offers[N_TENSORS] = {0};
        for (int i = 0; i < N_TENSORS; i++)
            for (int id = 0; id < N_TYPE_IDS; id++) {
                offers[i].bytes[id] = random_below(&seed, largest);
                offers[i].costs[id] = id < N_OFFERS ? (double)random_below(&seed, 1000) : INFINITY;
            }
        const size_t budget = (size_t)random_below(&seed, largest) * 4;
        const bool fits = isfinite(cheapest_by_force(offers, budget));
        assert_int_equal(qn_allot(offers, N_TENSORS, budget, NULL) == QUERN_OK, fits);
        double cost = 0;
        size_t bytes = 0;
        for (int i = 0; fits && i < N_TENSORS; i++) {
            cost += offers[i].costs[offers[i].chosen];
            bytes += offers[i].bytes[offers[i].chosen];
        }
        assert_true(bytes <= budget);
        assert_true(cost <= cheapest_by_force(offers, budget - budget / 16384 * N_TENSORS));
    }
}

static int count_records(uint64_t fingerprint) {
    Journal *journal;
    assert_ok(qn_journal_open(&journal, "state", fingerprint, NULL, &err));
    const uint8_t *first = qn_journal_find(journal, 1, 5), *second = qn_journal_find(journal, 2, 6);
    if (first) assert_memory_equal(first, "first", 5);
    if (second) assert_memory_equal(second, "second", 6);
    qn_journal_close(journal, false);
    return (first != NULL) + (second != NULL);
}

TEST(a_journal_keeps_only_whole_and_current_records) {
    enum { MAGIC = 20, HEADER = 32, FIRST_END = HEADER + 24 + 5, SIZE = FIRST_END + 24 + 6 };
    Journal *journal, *other;
    assert_ok(qn_journal_open(&journal, "state", 7, NULL, &err));
    assert_refused(qn_journal_open(&other, "state", 7, NULL, &err), "another calibration");
    assert_ok(qn_journal_add(journal, 1, "first", 5, &err));
    assert_ok(qn_journal_add(journal, 2, "second", 6, &err));
    qn_journal_close(journal, false);

    MappedFile file;
    uint8_t bytes[SIZE];
    assert_ok(qn_file_map(&file, "state", &err));
    assert_int_equal(file.size, SIZE);
    memcpy(bytes, file.data, SIZE);
    qn_file_unmap(&file);
    assert_int_equal(count_records(7), 2);
    assert_int_equal(count_records(8), 0);
    assert_int_equal(visit_files(false), 0);

    for (int at = MAGIC; at < SIZE; at += 3) {
        put_file("state", bytes, at);
        assert_int_equal(count_records(7), at >= FIRST_END);
        bytes[at] ^= 0x80;
        put_file("state", bytes, SIZE);
        assert_int_equal(count_records(7), at >= FIRST_END);
        bytes[at] ^= 0x80;
    }
    put_text("state", "notes");
    assert_refused(qn_journal_open(&journal, "state", 7, NULL, &err), "left alone");
    assert_file_holds("state", "notes");
}

static bool keeps_all(const void *arg, const Journal *journal, uint64_t key) {
    (void)arg, (void)journal, (void)key;
    return true;
}

TEST(earlier_state_is_bound_to_new_settings_only_by_new_work) {
    const Migration migration = {.fingerprints = {7, 7, 7}, .keeps = keeps_all};
    Journal *journal;
    assert_ok(qn_journal_open(&journal, "state", 7, NULL, &err));
    assert_ok(qn_journal_add(journal, 1, "first", 5, &err));
    qn_journal_close(journal, false);
    for (uint64_t fingerprint = 8; fingerprint <= 9; fingerprint++) {
        assert_ok(qn_journal_open(&journal, "state", fingerprint, &migration, &err));
        assert_non_null(qn_journal_find(journal, 1, 5));
        if (fingerprint == 9) assert_ok(qn_journal_add(journal, 2, "second", 6, &err));
        qn_journal_close(journal, false);
    }
    assert_int_equal(count_records(9), 2);
}

static char **models;

/* Longer than a pass of wanted rows, and than the tiny models' windows. */
enum { LENGTH = 150, N_CHUNKS = 2 };

static void check_tape(const char *path) {
    Source *source;
    OpRunner runner;
    Tape tape;
    uint64_t seed = 4;
    assert_ok(qn_source_open(&source, path, 0, &err));
    assert_ok(qn_op_runner_open(&runner, source, LENGTH, 1, false, &err));
    runner.exact = true;
    assert_ok(qn_tape_init(&tape, &runner, N_CHUNKS, LENGTH, &err));
    for (size_t i = 0; i < tape_rows(&tape); i++)
        tape.tokens[i] = (int32_t)random_below(&seed, runner.graph->vocab_size);
    assert_ok(qn_tape_play(&tape, 0, runner.graph->n_ops, &err));

    QuernModel *model;
    QuernContext *ctx;
    bool wanted[LENGTH];
    memset(wanted, true, LENGTH);
    assert_ok(quern_model_open(&model, path, &(QuernModelParams){.threads = 1}, &err));
    assert_ok(quern_context_new(&ctx, model, &(QuernContextParams){.length = LENGTH, .threads = 1},
                                &err));
    const QuernBatch last = {LENGTH, tape.tokens + (N_CHUNKS - 1) * LENGTH, .wanted = wanted};
    assert_ok(quern_eval(ctx, &last, &err));
    const size_t n = (size_t)LENGTH * output_width(runner.graph);
    if (memcmp(quern_logits(ctx, 0), tape.values[main_output(runner.graph)] + (N_CHUNKS - 1) * n,
               n * sizeof(float)) != 0)
        fail_msg("%s: the tape has other logits", path);

    quern_context_free(ctx);
    quern_model_close(model);
    qn_tape_free(&tape);
    qn_op_runner_close(&runner);
    qn_source_close(source);
}

TEST(a_tape_gives_the_bits_of_a_plain_run) {
    for (char **path = models; *path; path++) check_tape(*path);
}

static int32_t former_tokens(int rows, int cols) {
    Weight matrices[] = {[1] = {.rows = rows, .cols = cols}};
    Op op = {.kind = OP_LINEAR, .out = 1, .linear.parts[0].weight = 1};
    return qn_former_tokens(
        &(Graph){.ops = &op, .n_ops = 1, .weights = matrices, .entries = {{.outputs = {2}}}});
}

TEST(only_very_wide_models_get_less_text) {
    assert_int_equal(former_tokens(4096, 14336), 32768);
    assert_in_range(former_tokens(3584, 18944), 24576, 25600);
    assert_int_equal(former_tokens(8192, 28672), 16384);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tapes[] = {cmocka_unit_test(a_tape_gives_the_bits_of_a_plain_run)};
    const struct CMUnitTest parts[] = {
        cmocka_unit_test(feedback_beats_weighted_rounding_in_every_type),
        cmocka_unit_test(extreme_rows_stay_finite_and_close),
        cmocka_unit_test(solving_undoes_the_damped_matrix),
        cmocka_unit_test(a_massive_token_does_not_coarsen_the_others),
        cmocka_unit_test(damping_grows_as_needed_and_hopeless_matrices_are_unusable),
#ifdef __x86_64__
        cmocka_unit_test(the_search_is_the_same_with_avx2),
#endif
        cmocka_unit_test(only_very_wide_models_get_less_text),
        cmocka_unit_test(allotting_is_as_cheap_as_trying_everything),
        SCRATCH_TEST(a_journal_keeps_only_whole_and_current_records),
        SCRATCH_TEST(earlier_state_is_bound_to_new_settings_only_by_new_work),
    };
    models = argv + 1;
    const int failed = argc > 1 ? cmocka_run_group_tests(tapes, NULL, NULL)
                                : cmocka_run_group_tests(parts, NULL, NULL);
    qn_pool_free(pool);
    return failed;
}
