/* The CPU's matrix products: what their panels take, and what outliers in their inputs cost. */
#include <math.h>
#include <string.h>

#include "backends/cpu/panel.h"
#include "base/half.h"
#include "graphs.h"

enum { ROWS = 13, COLS = 1024, OUTPUTS = 64, SPIKE = 77 };

typedef float Outputs[ROWS][OUTPUTS];

TEST(every_quantized_type_has_panels_as_small_as_its_blocks) {
    for (int id = 0; id < N_TYPE_IDS; id++) {
        const WeightType *type = qn_type(id);
        if (!type || !type->unpack) continue;
        assert_int_equal(layouts[id].block_values, type->block_values);
        assert_int_equal(layouts[id].block_bytes, type->block_bytes);
        assert_int_equal(layouts[id].group, type->group);
        assert_int_equal(layouts[id].has_min, type->has_min);
    }
}

typedef struct Setup {
    TypeId type;
    const void *weights;
    bool is_last; /* the product is the model's output */
    const char *isa;
    int pass_rows, threads;
    bool bf16_inputs;
} Setup;

static void multiply(Outputs out, const float *in, Setup s) {
    Maker m = {0};
    const WeightId matrix =
        qn_graph_weight(&m.g, "matrix", qn_type(s.type), COLS, OUTPUTS, s.weights);
    ValueId x = qn_graph_input(&m.g, COLS);
    x = qn_linear(&m.g, "product", (Linear){x, .parts = {{.weight = matrix}}});
    qn_graph_output(&m.g, x);
    if (!s.is_last)
        x = qn_linear(&m.g, "head",
                      (Linear){x, .parts = {{.weight = weight(&m, TYPE_F32, OUTPUTS, 1)}}});
    const QuernContextParams params = {ROWS, .pass_rows = s.pass_rows, .threads = s.threads,
                                       .bf16_inputs = s.bf16_inputs};
    QuernContext *ctx = context_for(finish_model(&m, x, s.isa), params);
    bool wanted[ROWS];
    memset(wanted, true, sizeof(wanted));
    assert_ok(qn_eval(ctx, &(Batch){ROWS, .wanted = wanted, .inputs = {in}}, &err));
    memcpy(out, qn_output(ctx, 1, 0), sizeof(Outputs));
    quern_context_free(ctx);
}

/* The mean squared difference from the product in exact arithmetic. */
static double rounding_error(const float *in, Setup s) {
    static float weights[OUTPUTS][COLS];
    Outputs out;
    multiply(out, in, s);
    qn_decode(qn_type(s.type), weights[0], s.weights, OUTPUTS * COLS);
    double error = 0;
    for (int row = 0; row < ROWS; row++)
        for (int o = 0; o < OUTPUTS; o++) {
            double sum = 0;
            for (int i = 0; i < COLS; i++) sum += (double)weights[o][i] * in[row * COLS + i];
            error += pow(out[row][o] - sum, 2);
        }
    return error / (ROWS * OUTPUTS);
}

/* Rounded once, a span with such an outlier would have 300 times the error of all the others. */
TEST(an_outlier_costs_its_neighbours_no_precision) {
    static const TypeId types[] = {TYPE_Q8_0, TYPE_Q6_K, TYPE_Q4_K, TYPE_IQ3_S};
    uint64_t seed = 1;
    float *plain = random_rows(&seed, TYPE_F32, COLS, ROWS, 1), spiky[ROWS][COLS];
    memcpy(spiky, plain, sizeof(spiky));
    for (int row = 0; row < ROWS; row++) spiky[row][SPIKE * row] = 100;
    for (size_t i = 0; i < COUNT(types); i++) {
        void *weights = random_rows(&seed, types[i], COLS, OUTPUTS, 1);
        Setup s = {types[i], .weights = weights};
        const double usual = rounding_error(plain, s);
        assert_true(rounding_error(spiky[0], s) < 1.2 * usual);
        s.is_last = true;
        if (types[i] == TYPE_Q8_0) assert_true(rounding_error(plain, s) < 1e-3 * usual);
        free(weights);
    }
    free(plain);
}

/* Odd rows have an outlier each. Even ones have none, and are so small that their sums underflow.
 */
TEST(a_row_keeps_its_bits_beside_rows_with_outliers) {
    uint64_t seed = 2;
    float *in = random_rows(&seed, TYPE_F32, COLS, ROWS, 1);
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < COLS; i++) in[row * COLS + i] *= row % 2 ? 1 : 0x1p-98f;
    for (int row = 1; row < ROWS; row += 2) in[row * COLS + COLS - row * row] = 500;
    uint8_t *weights = random_rows(&seed, TYPE_MXFP4, COLS, OUTPUTS, 1);
    for (int block = 0; block < OUTPUTS * COLS / SPAN; block++)
        weights[block * qn_type(TYPE_MXFP4)->block_bytes] = 40; /* a scale of 2^-88 */

    Outputs alone, together;
    multiply(alone, in, (Setup){TYPE_MXFP4, weights, .isa = "scalar", .pass_rows = 1});
    assert_true(alone[0][0] == 0 && alone[1][0] != 0);
    for (int rows = 1; rows <= ROWS; rows++) {
        multiply(together, in, (Setup){TYPE_MXFP4, weights, .pass_rows = rows, .threads = rows});
        assert_memory_equal(together, alone, sizeof(alone));
    }
    free(weights);
    free(in);
}

/* The first inputs lie halfway between two values of BF16, and go to the even one. */
TEST(bf16_inputs_give_the_product_of_rounded_ones) {
    uint64_t seed = 3;
    float *in = random_rows(&seed, TYPE_F32, COLS, ROWS, 1), rounded[ROWS * COLS];
    void *weights = random_rows(&seed, TYPE_BF16, COLS, OUTPUTS, 1);
    for (int i = 0; i < ROWS * COLS; i++) rounded[i] = bf16_to_f32(f32_to_bf16(in[i]));
    in[0] = 0x1.01p0f, rounded[0] = 1;
    in[1] = 0x1.03p0f, rounded[1] = 0x1.04p0f;

    Outputs want, got;
    multiply(want, rounded, (Setup){TYPE_BF16, weights, .isa = "scalar"});
    multiply(got, in, (Setup){TYPE_BF16, weights, .isa = "scalar", .bf16_inputs = true});
    assert_memory_equal(got, want, sizeof(want));
    free(weights);
    free(in);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_quantized_type_has_panels_as_small_as_its_blocks),
        cmocka_unit_test(an_outlier_costs_its_neighbours_no_precision),
        cmocka_unit_test(a_row_keeps_its_bits_beside_rows_with_outliers),
        cmocka_unit_test(bf16_inputs_give_the_product_of_rounded_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
