#include <float.h>
#include <math.h>

#include "base/half.h"
#include "check.h"
#include "quant/presets.h"
#include "quant/search.h"

enum { N = 1024 };

// NOLINTBEGIN(bugprone-macro-parentheses)
#define EACH_TYPE(type, field)                                                                     \
    for (int id = 0; id < N_TYPE_IDS; id++)                                                        \
        for (const WeightType *type = qn_type(id); (type) && (type)->field; (type) = NULL)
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

TEST(every_weight_up_to_the_limit_stays_close) {
    uint64_t seed = 2;
    EACH_TYPE(type, encode) {
        const float sizes[] = {type->limit, 1, 1e-3f, 1e-6f, 1e-20f, FLT_MIN, FLT_TRUE_MIN};
        const int steps = type->unpack ? qn_search_params[id].highest : 128;
        for (size_t k = 0; k < COUNT(sizes) * N_PATTERNS; k++) {
            const float size = sizes[k / N_PATTERNS];
            float x[N], y[N];
            fill(x, N, k % N_PATTERNS, size, &seed);
            round_trip(type, y, x, N);
            /* Two steps of a code, or the least half. */
            const float allowed = k % N_PATTERNS == ZERO ? 0 : size / steps * 2 + 0x1p-24f * steps;
            for (int i = 0; i < N; i++)
                if (!(fabsf(y[i] - x[i]) <= allowed))
                    fail_msg("%s, case %zu: %g became %g", type->name, k, x[i], y[i]);
        }
    }
}

/* Models that were trained for a type hold such weights. */
TEST(weights_that_a_small_block_can_hold_are_kept_exactly) {
    uint64_t seed = 3;
    EACH_TYPE(type, encode) {
        if (type->block_values != SPAN) continue;
        const SearchParams *p = &qn_search_params[id];
        float x[N], y[N];
        for (int i = 0; i < N; i++) {
            const int any = p->lowest + (int)random_below(&seed, p->highest - p->lowest + 1);
            const int code = i % SPAN == 3 ? p->lowest : i % SPAN == 9 ? p->highest : any;
            x[i] = f16_to_f32(0x2000 + i / SPAN * 37) * code - 0.125f * type->has_min;
        }
        round_trip(type, y, x, N);
        for (int i = 0; i < N; i++) assert_true(x[i] == y[i]);
    }
}

TEST(a_block_does_not_depend_on_its_neighbours) {
    uint64_t seed = 4;
    EACH_TYPE(type, encode) {
        float x[N];
        uint8_t together[4 * N], alone[4 * N];
        fill(x, N, SPIKY, 1, &seed);
        type->encode(together, x, N);
        for (int i = 0; i < N; i += type->block_values)
            type->encode(alone + type_bytes(type, i), x + i, type->block_values);
        assert_memory_equal(together, alone, type_bytes(type, N));
    }
}

TEST(the_search_finds_the_same_on_every_instruction_set) {
    if (qn_best_search() == qn_search_base) skip();
    uint64_t seed = 5;
    EACH_TYPE(type, encode) {
        for (int round = 0; type->unpack && round < 600; round++) {
            float x[MAX_BLOCK_VALUES];
            const float size = ldexpf(type->limit, -(int)random_below(&seed, round % 5 ? 40 : 170));
            fill(x, MAX_BLOCK_VALUES, round % N_PATTERNS, size, &seed);
            Found base = {0}, best = {0};
            qn_search_base(&base, x, &qn_search_params[id]);
            qn_best_search()(&best, x, &qn_search_params[id]);
            assert_memory_equal(&base, &best, sizeof(Found));
        }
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
        cmocka_unit_test(weights_that_a_small_block_can_hold_are_kept_exactly),
        cmocka_unit_test(a_block_does_not_depend_on_its_neighbours),
        cmocka_unit_test(the_search_finds_the_same_on_every_instruction_set),
        cmocka_unit_test(presets_are_found_by_name_alias_and_number),
        cmocka_unit_test(every_type_has_a_fallback_that_fits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
