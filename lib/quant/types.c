#include "quant/types.h"

#include <float.h>
#include <strings.h>

#include "quant/codecs.h"
#include "quant/e4m3.h"

/* A row starts with what every type has. */
// clang-format off
#define PLAIN(ID, text, bytes, ...) [TYPE_##ID] = {                                                \
    text, TYPE_##ID, 1, bytes, .decode = qn_decode_##ID, KEEPS(NOTHING), LOSES(__VA_ARGS__)}
#define QUANT(ID, text, values, n_grouped, FALLBACK, ...) [TYPE_##ID] = {                          \
    text, TYPE_##ID, values, sizeof(Block##ID), .unpack = qn_unpack_##ID, .group = (n_grouped),    \
    .fallback = TYPE_##FALLBACK, LOSES(__VA_ARGS__)}
#define LOSES(usual, ...) .loss.error = (usual), .loss.smallest = __VA_ARGS__

/* Any of these may follow. */
#define ENCODE(ID, largest) .encode = qn_encode_##ID, .limit = (largest)
#define SPILL(most) .loss.spill = (most)
#define KEEPS(WHAT) .loss.keeps = KEEPS_##WHAT
#define MIN_AT(ID, field) .has_min = true, .scales.min = offsetof(Block##ID, field)
#define D_AT(ID, field) .scales.d = offsetof(Block##ID, field)
#define NO_D .scales.d = (-1)
#define SMALL_SCALES(ID, field, kept, ones)                                                        \
    .scales.first = offsetof(Block##ID, field), .scales.count = sizeof(((Block##ID *)0)->field),   \
    .scales.keep = (kept), .scales.set = (ones)

/* The limits of F16 and BF16 are the last floats that do not round to infinity. */
static const WeightType types[N_TYPE_IDS] = {
    /*    id    name  bytes error   smallest */
    PLAIN(F32,  "f32",  4,  0,      0,    ENCODE(F32, FLT_MAX)),
    PLAIN(F16,  "f16",  2,  4.3e-8, 6e-8, ENCODE(F16, 0x1.ffdffep15f)),
    PLAIN(BF16, "bf16", 2,  2.8e-6, 0,    ENCODE(BF16, 0x1.fefffep127f)),
    PLAIN(F64,  "f64",  8,  0,      0),
    PLAIN(I8,   "i8",   1,  0,      0),
    PLAIN(I16,  "i16",  2,  0,      0),
    PLAIN(I32,  "i32",  4,  0,      0),
    PLAIN(I64,  "i64",  8,  0,      0),

    /*    id       name     values  group  fallback error   smallest */
    QUANT(Q4_0,    "q4_0",     32,   32,   F16,     7.4e-3, 4e-6,
          ENCODE(Q4_0, 8 * F16_MAX)),
    QUANT(Q4_1,    "q4_1",     32,   32,   F16,     6.1e-3, 4e-6,
          ENCODE(Q4_1, F16_MAX), MIN_AT(Q4_1, m)),
    QUANT(Q5_0,    "q5_0",     32,   32,   F16,     1.8e-3, 4e-6,
          ENCODE(Q5_0, 16 * F16_MAX)),
    QUANT(Q5_1,    "q5_1",     32,   32,   F16,     1.4e-3, 4e-6,
          ENCODE(Q5_1, F16_MAX), MIN_AT(Q5_1, m)),
    QUANT(Q8_0,    "q8_0",     32,   32,   F16,     2.9e-5, 4e-6,
          ENCODE(Q8_0, 127 * F16_MAX)),
    QUANT(Q2_K,    "q2_K",    256,   16,   Q4_0,    8.8e-2, 1e-4,
          ENCODE(Q2_K, 15 * F16_MAX), D_AT(Q2_K, d), MIN_AT(Q2_K, dmin)),
    QUANT(Q3_K,    "q3_K",    256,   16,   Q4_0,    2.3e-2, 1e-4,
          ENCODE(Q3_K, 4 * 32 * F16_MAX), D_AT(Q3_K, d)),
    QUANT(Q4_K,    "q4_K",    256,   32,   Q5_0,    5.1e-3, 1e-4,
          ENCODE(Q4_K, 63 * F16_MAX), MIN_AT(Q4_K, dmin)),
    QUANT(Q5_K,    "q5_K",    256,   32,   Q5_1,    1.3e-3, 1e-4,
          ENCODE(Q5_K, 63 * F16_MAX), MIN_AT(Q5_K, dmin)),
    QUANT(Q6_K,    "q6_K",    256,   16,   Q8_0,    3.2e-4, 1e-4,
          ENCODE(Q6_K, 32 * 127 * F16_MAX), D_AT(Q6_K, d), SMALL_SCALES(Q6_K, sc, 0x1e, 0x01)),
    QUANT(IQ1_S,   "iq1_s",   256,   32,   IQ4_NL,  0.25,   1e-4,
          ENCODE(IQ1_S, 15 * F16_MAX), SPILL(0.5f), KEEPS(NOTHING)),
    QUANT(IQ1_M,   "iq1_m",   256,   16,   IQ4_NL,  0.2,    1e-4,
          ENCODE(IQ1_M, 15 * F16_MAX), NO_D, SMALL_SCALES(IQ1_M, sc, 0x02, 0x20),
          SPILL(0.5f), KEEPS(NOTHING)),
    QUANT(IQ2_XXS, "iq2_xxs", 256,   32,   IQ4_NL,  0.12,   1e-4,
          ENCODE(IQ2_XXS, 128 * F16_MAX), SPILL(2.5f), KEEPS(SEVEN_SIGNS)),
    QUANT(IQ2_XS,  "iq2_xs",  256,   16,   IQ4_NL,  9e-2,   1e-4,
          ENCODE(IQ2_XS, 128 * F16_MAX), SPILL(1.3f), KEEPS(SEVEN_SIGNS)),
    QUANT(IQ2_S,   "iq2_s",   256,   16,   IQ4_NL,  7e-2,   1e-4,
          ENCODE(IQ2_S, 128 * F16_MAX), SPILL(1.3f), KEEPS(SIGNS)),
    QUANT(IQ3_XXS, "iq3_xxs", 256,   32,   IQ4_NL,  4.5e-2, 1e-4,
          ENCODE(IQ3_XXS, 400 * F16_MAX), SPILL(0.3f), KEEPS(SEVEN_SIGNS)),
    QUANT(IQ3_S,   "iq3_s",   256,   32,   IQ4_NL,  2.8e-2, 1e-4,
          ENCODE(IQ3_S, 400 * F16_MAX), KEEPS(SIGNS)),
    QUANT(IQ4_NL,  "iq4_nl",   32,   32,   F16,     5.9e-3, 4e-6,
          ENCODE(IQ4_NL, 127 * F16_MAX)),
    QUANT(IQ4_XS,  "iq4_xs",  256,   32,   IQ4_NL,  5.9e-3, 1e-4,
          ENCODE(IQ4_XS, 127 * 32 * F16_MAX), SMALL_SCALES(IQ4_XS, sh, 0x00, 0xaa)),
    QUANT(TQ1_0,   "tq1_0",   256,   32,   Q4_0,    0.19,   4e-6,
          ENCODE(TQ1_0, F16_MAX), D_AT(TQ1_0, d)),
    QUANT(TQ2_0,   "tq2_0",   256,   32,   Q4_0,    0.19,   4e-6,
          ENCODE(TQ2_0, F16_MAX), D_AT(TQ2_0, d)),
    QUANT(MXFP4,   "mxfp4",    32,   32,   F16,     1.3e-2, 0,
          ENCODE(MXFP4, 0x1p50f), NO_D, SMALL_SCALES(MXFP4, e, 0x00, 120)),
    QUANT(NVFP4,   "nvfp4",    64,   16,   Q4_0,    1e-2,   3e-3,
          ENCODE(NVFP4, 12 * E4M3_MOST), NO_D, SMALL_SCALES(NVFP4, sc, 0x00, 4)),
    QUANT(Q1_0,    "q1_0",    128,   32,   Q4_0,    0.37,   4e-6,
          ENCODE(Q1_0, F16_MAX), SPILL(1)),
    QUANT(Q2_0,    "q2_0",     64,   32,   Q4_0,    0.13,   4e-6,
          ENCODE(Q2_0, F16_MAX)),
};
// clang-format on

const WeightType *qn_type(int id) {
    return id >= 0 && id < N_TYPE_IDS && types[id].name ? &types[id] : NULL;
}

const WeightType *qn_type_named(const char *name) {
    for (int id = 0; id < N_TYPE_IDS; id++)
        if (types[id].name && !strcasecmp(types[id].name, name)) return &types[id];
    return NULL;
}

static void decode_span(float *restrict out, const Span *span, bool has_min) {
    for (int h = 0; h < 2; h++) {
        /* Adding a negative zero changes nothing, not even the sign of a zero. */
        const float scale = span->scale[h], min = has_min ? span->min[h] : -0.0f;
        for (int i = 16 * h; i < 16 * h + 16; i++) out[i] = scale * span->code[i] + min;
    }
}

void qn_decode(const WeightType *type, float *out, const void *blocks, size_t n_values) {
    if (type->decode) {
        type->decode(out, blocks, n_values);
        return;
    }
    Span spans[MAX_BLOCK_VALUES / SPAN];
    for (size_t first = 0; first < n_values; first += MAX_BLOCK_VALUES) {
        const size_t n = MIN(n_values - first, MAX_BLOCK_VALUES);
        type->unpack(spans, (const uint8_t *)blocks + type_bytes(type, first), n);
        for (size_t j = 0; j < n / SPAN; j++)
            decode_span(out + first + j * SPAN, &spans[j], type->has_min);
    }
}
