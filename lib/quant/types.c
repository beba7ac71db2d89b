#include "quant/types.h"

#include <float.h>
#include <strings.h>

#include "quant/codecs.h"

#define PLAIN(ID, text, bytes, ...) [TYPE_##ID] = {text, TYPE_##ID, 1, bytes, .decode = __VA_ARGS__}
#define QUANT(ID, text, values, Block, ...)                                                        \
    [TYPE_##ID] = {text, TYPE_##ID, values, sizeof(Block), .group = __VA_ARGS__}
#define ENCODE(name, largest) .encode = qn_encode_##name, .limit = (largest)

/* The limits of F16 and BF16 are the last floats that do not round to infinity. */
// clang-format off
static const WeightType types[N_TYPE_IDS] = {
    PLAIN(F32,  "f32",  4, qn_decode_f32,  ENCODE(f32, FLT_MAX)),
    PLAIN(F16,  "f16",  2, qn_decode_f16,  ENCODE(f16, 0x1.ffdffep15f)),
    PLAIN(BF16, "bf16", 2, qn_decode_bf16, ENCODE(bf16, 0x1.fefffep127f)),
    PLAIN(F64,  "f64",  8, qn_decode_f64),
    PLAIN(I8,   "i8",   1, qn_decode_i8),
    PLAIN(I16,  "i16",  2, qn_decode_i16),
    PLAIN(I32,  "i32",  4, qn_decode_i32),
    PLAIN(I64,  "i64",  8, qn_decode_i64),

    /*    id       name     values  block      group  has_min */
    QUANT(Q4_0,    "q4_0",     32, BlockQ4_0,    32, false, qn_unpack_q4_0, ENCODE(q4_0, 8 * F16_MAX)),
    QUANT(Q4_1,    "q4_1",     32, BlockQ4_1,    32, true,  qn_unpack_q4_1, ENCODE(q4_1, F16_MAX)),
    QUANT(Q5_0,    "q5_0",     32, BlockQ5_0,    32, false, qn_unpack_q5_0, ENCODE(q5_0, 16 * F16_MAX)),
    QUANT(Q5_1,    "q5_1",     32, BlockQ5_1,    32, true,  qn_unpack_q5_1, ENCODE(q5_1, F16_MAX)),
    QUANT(Q8_0,    "q8_0",     32, BlockQ8_0,    32, false, qn_unpack_q8_0, ENCODE(q8_0, 127 * F16_MAX)),
    QUANT(Q2_K,    "q2_K",    256, BlockQ2_K,    16, true,  qn_unpack_q2_k, ENCODE(q2_k, 15 * F16_MAX)),
    QUANT(Q3_K,    "q3_K",    256, BlockQ3_K,    16, false, qn_unpack_q3_k, ENCODE(q3_k, 4 * 32 * F16_MAX)),
    QUANT(Q4_K,    "q4_K",    256, BlockQ4_K,    32, true,  qn_unpack_q4_k, ENCODE(q4_k, 63 * F16_MAX)),
    QUANT(Q5_K,    "q5_K",    256, BlockQ5_K,    32, true,  qn_unpack_q5_k, ENCODE(q5_k, 63 * F16_MAX)),
    QUANT(Q6_K,    "q6_K",    256, BlockQ6_K,    16, false, qn_unpack_q6_k, ENCODE(q6_k, 32 * 127 * F16_MAX)),
    QUANT(IQ1_S,   "iq1_s",   256, BlockIQ1_S,   32, false, qn_unpack_iq1_s),
    QUANT(IQ1_M,   "iq1_m",   256, BlockIQ1_M,   16, false, qn_unpack_iq1_m),
    QUANT(IQ2_XXS, "iq2_xxs", 256, BlockIQ2_XXS, 32, false, qn_unpack_iq2_xxs, ENCODE(iq2_xxs, 128 * F16_MAX)),
    QUANT(IQ2_XS,  "iq2_xs",  256, BlockIQ2_XS,  16, false, qn_unpack_iq2_xs, ENCODE(iq2_xs, 128 * F16_MAX)),
    QUANT(IQ2_S,   "iq2_s",   256, BlockIQ2_S,   16, false, qn_unpack_iq2_s, ENCODE(iq2_s, 128 * F16_MAX)),
    QUANT(IQ3_XXS, "iq3_xxs", 256, BlockIQ3_XXS, 32, false, qn_unpack_iq3_xxs, ENCODE(iq3_xxs, 400 * F16_MAX)),
    QUANT(IQ3_S,   "iq3_s",   256, BlockIQ3_S,   32, false, qn_unpack_iq3_s, ENCODE(iq3_s, 400 * F16_MAX)),
    QUANT(IQ4_NL,  "iq4_nl",   32, BlockIQ4_NL,  32, false, qn_unpack_iq4_nl, ENCODE(iq4_nl, 127 * F16_MAX)),
    QUANT(IQ4_XS,  "iq4_xs",  256, BlockIQ4_XS,  32, false, qn_unpack_iq4_xs, ENCODE(iq4_xs, 127 * 32 * F16_MAX)),
    QUANT(TQ1_0,   "tq1_0",   256, BlockTQ1_0,   32, false, qn_unpack_tq1_0),
    QUANT(TQ2_0,   "tq2_0",   256, BlockTQ2_0,   32, false, qn_unpack_tq2_0),
    QUANT(MXFP4,   "mxfp4",    32, BlockMXFP4,   32, false, qn_unpack_mxfp4, ENCODE(mxfp4, 0x1p50f)),
    QUANT(NVFP4,   "nvfp4",    64, BlockNVFP4,   16, false, qn_unpack_nvfp4),
    QUANT(Q1_0,    "q1_0",    128, BlockQ1_0,    32, false, qn_unpack_q1_0),
    QUANT(Q2_0,    "q2_0",     64, BlockQ2_0,    32, false, qn_unpack_q2_0),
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
