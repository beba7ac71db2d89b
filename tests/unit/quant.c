#include <float.h>
#include <math.h>

#include "base/half.h"
#include "check.h"
#include "export/scan.h"
#include "quant/e4m3.h"
#include "quant/presets.h"
#include "quant/search.h"

enum { N = 1024 };

// NOLINTBEGIN(bugprone-macro-parentheses)
#define EACH_TYPE(type, field)                                                                     \
    for (int id = 0; id < N_TYPE_IDS; id++)                                                        \
        for (const WeightType *type = qn_type(id); (type) && (type)->field; (type) = NULL)
#define EACH_SEARCHED(type) EACH_TYPE(type, encode) if ((type)->unpack)
// NOLINTEND(bugprone-macro-parentheses)

typedef enum Pattern { BELL, SPIKY, POSITIVE, CONSTANT, SPARSE, ZERO, N_PATTERNS } Pattern;

/* Magnitudes stay within `largest`. */
static void fill(float *x, int n, Pattern pattern, float largest, uint64_t *seed) {
    for (int i = 0; i < n; i++) {
        const float a = random_float(seed), b = random_float(seed);
        const float values[] = {(a + b) / 2, a * a * a * b, 0.75f + a / 4, -1, i % 97 ? 0 : a, 0};
        x[i] = largest * values[pattern];
    }
}

/* Blocks go to an odd address, which the sanitizers then check. */
static void round_trip(const WeightType *type, float *out, const float *x, size_t n) {
    uint8_t blocks[1 + 4 * N];
    type->encode(blocks + 1, x, n);
    qn_decode(type, out, blocks + 1, n);
}

TEST(types_are_found_by_id_and_name) {
    EACH_TYPE(type, name) {
        assert_int_equal(type->id, id);
        assert_ptr_equal(qn_type_named(type->name), type);
        assert_true(!type->unpack != !type->decode);
    }
    assert_ptr_equal(qn_type_named("Q4_k"), qn_type(TYPE_Q4_K));
    assert_true(!qn_type(-1) && !qn_type(4) && !qn_type(N_TYPE_IDS) && !qn_type_named("q4"));
}

TEST(spans_keep_the_promises_that_kernels_rely_on) {
    uint64_t seed = 1;
    EACH_TYPE(type, unpack) {
        uint8_t blocks[1 + 2 * N];
        for (size_t i = 0; i < sizeof(blocks); i++) blocks[i] = random_below(&seed, 256);
        Span spans[N / SPAN];
        memset(spans, 0x55, sizeof(spans));
        type->unpack(spans, blocks + 1, N);
        for (const Span *s = spans; s < spans + COUNT(spans); s++) {
            if (type->group == 32) {
                assert_int_equal(f32_bits(s->scale[0]), f32_bits(s->scale[1]));
                assert_int_equal(f32_bits(s->min[0]), f32_bits(s->min[1]));
            }
            for (int i = 0; i < SPAN; i++)
                assert_true(type->has_min ? s->code[i] >= 0 : s->min[i / 16] == 0);
        }
    }
}

TEST(the_vector_halves_equal_the_scalar_ones) {
    const WeightType *f16 = qn_type(TYPE_F16);
    for (uint32_t h = 0; h < 0x10000; h++) {
        float wide;
        f16->decode(&wide, &(uint16_t){h}, 1);
        assert_int_equal(f32_bits(wide), f32_bits(f16_to_f32(h)));
        if ((h & 0x7fff) >= 0x7bff) continue;
        const float middle = (wide + f16_to_f32(h + 1)) / 2;
        const float x[] = {wide, middle, nextafterf(middle, 0), nextafterf(middle, 2 * middle)};
        uint16_t halves[COUNT(x)];
        f16->encode(halves, x, COUNT(x));
        for (size_t i = 0; i < COUNT(x); i++) assert_int_equal(halves[i], f32_to_f16(x[i]));
    }
    assert_int_equal(f32_to_f16(nextafterf(f16->limit, INFINITY)), 0x7c00);
    assert_int_equal(f32_to_bf16(nextafterf(qn_type(TYPE_BF16)->limit, INFINITY)), 0x7f80);
}

typedef enum Stress { EVEN, UNEVEN, ONE_OF_EACH, NONE_AT_ALL, VAST, SLIGHT, N_STRESSES } Stress;

static void fill_importance(float *w, int n, Stress stress, uint64_t *seed) {
    for (int i = 0; i < n; i++) {
        const float a = ldexpf(1, -(int)random_below(seed, 10));
        const float values[] = {3, a, i % 29 == 0, 0, FLT_MAX * a, FLT_MIN * a};
        w[i] = values[stress];
    }
}

/* How many levels lie between zero and the largest weight, at the least. */
static float steps_of(const WeightType *type) {
    if (!type->unpack) return 128;
    const Codes *codes = qn_codes(type);
    if (qn_is_ternary(type)) return (float)codes->highest;
    return codes->unit > 1 ? 1.6f : codes->levels ? 5 : (float)codes->highest;
}

TEST(every_weight_up_to_the_limit_stays_close) {
    uint64_t seed = 2;
    EACH_TYPE(type, encode) {
        const float sizes[] = {type->limit, 1, 1e-3f, 1e-6f, 1e-20f, FLT_MIN, FLT_TRUE_MIN};
        const float steps = steps_of(type), top = type->unpack ? qn_codes(type)->highest : steps;
        for (size_t k = 0; k < COUNT(sizes) * N_PATTERNS; k++) {
            const float size = sizes[k / N_PATTERNS];
            float x[N], y[N];
            fill(x, N, k % N_PATTERNS, size, &seed);
            round_trip(type, y, x, N);
            /* Two steps of a code, or the least scale. */
            const float least = type->id == TYPE_NVFP4 ? E4M3_LEAST : 0x1p-24f * top;
            const float allowed = k % N_PATTERNS == ZERO ? 0 : size / steps * 2 + least;
            for (int i = 0; i < N; i++)
                if (!(fabsf(y[i] - x[i]) <= allowed))
                    fail_msg("%s, case %zu: %g became %g", type->name, k, x[i], y[i]);
        }
    }
}

static double weighted_error(const WeightType *type, const float *x, const float *used,
                             const float *judged) {
    uint8_t blocks[4 * N];
    float y[N];
    double error = 0;
    qn_encode_weighted(type, blocks, x, used, N);
    qn_decode(type, y, blocks, N);
    for (int i = 0; i < N; i++) error += (double)judged[i] * (x[i] - y[i]) * (x[i] - y[i]);
    return error;
}

TEST(importance_lowers_the_weighted_error_and_never_ruins_the_plain_one) {
    uint64_t seed = 6;
    EACH_SEARCHED(type) {
        float x[N], w[N], ones[N];
        fill(x, N, BELL, 1, &seed);
        fill_importance(ones, N, EVEN, &seed);
        const double plain = weighted_error(type, x, NULL, ones);
        for (Stress stress = 0; stress < N_STRESSES; stress++) {
            fill_importance(w, N, stress, &seed);
            const double with = weighted_error(type, x, w, w);
            const bool tells = stress == UNEVEN || stress == ONE_OF_EACH || stress == VAST;
            if (tells && !(with < weighted_error(type, x, NULL, w)))
                fail_msg("%s, case %d: no gain", type->name, stress);
            if (!(weighted_error(type, x, w, ones) < plain * (tells ? 16 : 1.05)))
                fail_msg("%s, case %d: the plain error grew", type->name, stress);
        }
    }
}

/* Models that were trained for a type hold such weights. */
TEST(weights_that_a_block_without_factors_can_hold_are_kept_exactly) {
    uint64_t seed = 3;
    EACH_SEARCHED(type) {
        if (qn_schemes[type->id].scaling == AS_FACTORS) continue;
        const Codes *c = qn_codes(type);
        const int size = type->block_values;
        float x[N], y[N];
        for (int i = 0; i < N; i++) {
            const int any = c->levels
                                ? c->levels[random_below(&seed, c->n_levels)]
                                : c->lowest + (int)random_below(&seed, c->highest - c->lowest + 1);
            const int at = i % type->group, code = at == 3 ? c->lowest : at == 9 ? c->highest : any;
            const int step = type->id == TYPE_MXFP4 ? i / size % 16 * 0x400 : i / size * 37;
            const float scale =
                type->id == TYPE_NVFP4 ? e4m3_scale(i / 16 * 2) : f16_to_f32(0x2000 + step);
            x[i] = scale * code - 0.125f * type->has_min;
        }
        round_trip(type, y, x, N);
        for (int i = 0; i < N; i++) assert_true(x[i] == y[i]);
    }
}

TEST(a_block_does_not_depend_on_its_neighbours) {
    uint64_t seed = 4;
    EACH_TYPE(type, encode) {
        float x[N], w[N];
        uint8_t together[4 * N], alone[4 * N];
        fill(x, N, SPIKY, 1, &seed);
        fill_importance(w, N, UNEVEN, &seed);
        qn_encode_weighted(type, together, x, w, N);
        for (int i = 0; i < N; i += type->block_values)
            qn_encode_weighted(type, alone + type_bytes(type, i), x + i, w + i, type->block_values);
        assert_memory_equal(together, alone, type_bytes(type, N));
    }
}

/* Any weights and importance that the search accepts. NULL stands for none. */
static const float *fill_case(const WeightType *type, float *x, float *w, int round,
                              uint64_t *seed) {
    const float size = ldexpf(type->limit, -(int)random_below(seed, round % 5 ? 40 : 170));
    fill(x, MAX_BLOCK_VALUES, round % N_PATTERNS, size, seed);
    fill_importance(w, MAX_BLOCK_VALUES, random_below(seed, N_STRESSES), seed);
    return random_below(seed, 3) ? w : NULL;
}

static void assert_decodes_as_found(const WeightType *type, const Found *found) {
    uint8_t blocks[2 * MAX_BLOCK_VALUES];
    float y[MAX_BLOCK_VALUES];
    for (int i = 0; i < MAX_BLOCK_VALUES / type->block_values; i++)
        qn_pack_block(type, blocks + i * type->block_bytes, found, i);
    qn_decode(type, y, blocks, MAX_BLOCK_VALUES);
    for (int i = 0; i < MAX_BLOCK_VALUES; i++) {
        const float promised =
            found->scale[i / type->group] * found->code[i] + found->min[i / type->group];
        if (y[i] != promised || !isfinite(y[i]))
            fail_msg("%s, weight %d: %g, not %g", type->name, i, y[i], promised);
    }
}

TEST(blocks_hold_what_was_found_and_any_other_allowed_codes) {
    uint64_t seed = 7;
    EACH_SEARCHED(type) {
        for (int round = 0; round < 60; round++) {
            float x[MAX_BLOCK_VALUES], w[MAX_BLOCK_VALUES];
            const float *importance = fill_case(type, x, w, round, &seed);
            Found found;
            qn_find_scales(type, &found, x, importance);
            assert_decodes_as_found(type, &found);

            fill(x, MAX_BLOCK_VALUES, BELL, round ? 2.0f * qn_codes(type)->highest : 1e30f, &seed);
            qn_round_codes(type, found.code, x, importance, MAX_BLOCK_VALUES);
            assert_decodes_as_found(type, &found);

            int8_t again[MAX_BLOCK_VALUES];
            for (int i = 0; i < MAX_BLOCK_VALUES; i++) x[i] = found.code[i] + 0.2f;
            qn_round_codes(type, again, x, NULL, MAX_BLOCK_VALUES);
            assert_memory_equal(again, found.code, sizeof(again));
        }
    }
}

TEST(the_search_finds_the_same_on_every_instruction_set) {
    if (qn_best_search() == qn_search_base) skip();
    uint64_t seed = 5;
    EACH_SEARCHED(type) {
        for (int round = 0; round < 200; round++) {
            float x[MAX_BLOCK_VALUES], w[MAX_BLOCK_VALUES];
            const float *importance = fill_case(type, x, w, round, &seed);
            Found base = {0}, best = {0};
            qn_search_base(type, &base, x, importance);
            qn_best_search()(type, &best, x, importance);
            assert_memory_equal(&base, &best, sizeof(Found));
        }
    }
}

/* Groups of very different sizes share a block's units, which puts lines far from their weights. */
TEST(the_search_in_integers_loses_little_to_the_one_in_floats) {
    uint64_t seed = 8;
    EACH_SEARCHED(type) {
        if (qn_codes(type)->levels) continue;
        for (Pattern pattern = BELL; pattern <= POSITIVE; pattern++) {
            double integers = 0, floats = 0;
            for (int round = 0; round < 16; round++) {
                float x[N], ones[N];
                for (int i = 0; i < N; i += SPAN)
                    fill(x + i, SPAN, pattern,
                         ldexpf(round % 2 ? 1 : -1, -(i / SPAN % 8) * (round % 3)), &seed);
                fill_importance(ones, N, EVEN, &seed);
                integers += weighted_error(type, x, NULL, ones);
                floats += weighted_error(type, x, ones, ones);
            }
            if (!(integers < 1.5 * floats))
                fail_msg("%s, case %d: %g, and %g in floats", type->name, pattern, integers,
                         floats);
        }
    }
}

TEST(every_scanner_reads_and_measures_alike) {
    const Scanner *const scanners[] = {&qn_scanner_base, qn_best_scanner()};
    uint64_t seed = 9;
    EACH_TYPE(type, encode) {
        const size_t n = MAX_SCANNED - (type->unpack ? 0 : 3);
        float x[MAX_SCANNED], w[MAX_SCANNED], y[MAX_SCANNED], read[MAX_SCANNED];
        uint8_t blocks[1 + 4 * MAX_SCANNED];
        fill(x, MAX_SCANNED, BELL, 1, &seed);
        fill_importance(w, MAX_SCANNED, UNEVEN, &seed);
        type->encode(blocks + 1, x, n);
        qn_decode(type, y, blocks + 1, n);
        double errors = 0;
        size_t largest = 0;
        for (size_t i = 0; i < n; i++) {
            errors += (double)w[i] * (x[i] - y[i]) * (x[i] - y[i]);
            if (fabsf(y[i]) > fabsf(y[largest])) largest = i;
        }
        const float peak = fabsf(y[largest]);
        TensorError sums[2] = {0};
        for (int k = 0; k < 2; k++) {
            const Scanner *s = scanners[k];
            assert_int_equal(s->read(type, read, blocks + 1, n, nextafterf(peak, 0)), largest);
            assert_int_equal(s->read(type, read, blocks + 1, n, peak), n);
            assert_memory_equal(read, y, n * sizeof(float));
            s->measure(type, &sums[k], blocks + 1, x, w, n);
        }
        assert_memory_equal(&sums[0], &sums[1], sizeof(TensorError));
        assert_true(fabs(sums[0].important_errors - errors) <= 1e-5 * errors);
    }
}

TEST(presets_are_found_by_name_alias_and_number) {
    for (const Preset *p = qn_presets; p->name; p++) {
        assert_ptr_equal(qn_preset(p->id), p);
        assert_ptr_equal(qn_preset_named(p->name), p);
    }
    assert_string_equal(qn_preset_named("q4_k")->name, "Q4_K_M");
    assert_string_equal(qn_preset_named("17")->name, "Q5_K_M");
    assert_true(!qn_preset_named("") && !qn_preset_named("7b") && !qn_preset_named("IQ3"));
}

TEST(every_type_has_a_fallback_that_fits) {
    EACH_TYPE(type, unpack) {
        assert_ptr_equal(qn_fit_type(type, 512), type);
        assert_int_equal(qn_fit_type(type, 100)->id, TYPE_F16);
        assert_true(qn_fit_type(type, 288)->block_values <= 32);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(types_are_found_by_id_and_name),
        cmocka_unit_test(spans_keep_the_promises_that_kernels_rely_on),
        cmocka_unit_test(the_vector_halves_equal_the_scalar_ones),
        cmocka_unit_test(every_weight_up_to_the_limit_stays_close),
        cmocka_unit_test(importance_lowers_the_weighted_error_and_never_ruins_the_plain_one),
        cmocka_unit_test(blocks_hold_what_was_found_and_any_other_allowed_codes),
        cmocka_unit_test(weights_that_a_block_without_factors_can_hold_are_kept_exactly),
        cmocka_unit_test(a_block_does_not_depend_on_its_neighbours),
        cmocka_unit_test(the_search_finds_the_same_on_every_instruction_set),
        cmocka_unit_test(the_search_in_integers_loses_little_to_the_one_in_floats),
        cmocka_unit_test(every_scanner_reads_and_measures_alike),
        cmocka_unit_test(presets_are_found_by_name_alias_and_number),
        cmocka_unit_test(every_type_has_a_fallback_that_fits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
