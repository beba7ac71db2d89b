/* The weight-type table. */
#pragma once

#include "base/common.h"

/* As numbered in GGUF files. */
typedef enum TypeId {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q4_1 = 3,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q2_K = 10,
    TYPE_Q3_K = 11,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_IQ2_XXS = 16,
    TYPE_IQ2_XS = 17,
    TYPE_IQ3_XXS = 18,
    TYPE_IQ1_S = 19,
    TYPE_IQ4_NL = 20,
    TYPE_IQ3_S = 21,
    TYPE_IQ2_S = 22,
    TYPE_IQ4_XS = 23,
    TYPE_I8 = 24,
    TYPE_I16 = 25,
    TYPE_I32 = 26,
    TYPE_I64 = 27,
    TYPE_F64 = 28,
    TYPE_IQ1_M = 29,
    TYPE_BF16 = 30,
    TYPE_TQ1_0 = 34,
    TYPE_TQ2_0 = 35,
    TYPE_MXFP4 = 39,
    TYPE_NVFP4 = 40,
    TYPE_Q1_0 = 41,
    TYPE_Q2_0 = 42,
    N_TYPE_IDS
} TypeId;

#define F16_MAX 65504.0f

enum { SPAN = 32, MAX_BLOCK_VALUES = 256 };

/* Thirty-two weights of any quantized type, in one form that loses nothing: with g = i / group,
 * weight i is scale[g] * code[i], plus min[g] if the type has one. Products are defined on it.
 *
 * Codes are the format's own integers: less the type's fixed offset (Q4_0's run from -8 to 7), as
 * stored where there is a min (Q4_K's run from 0 to 15), or looked up in the type's table. Tables
 * with fractions are made whole by a power of two: FP4 is doubled, IQ1 multiplied by eight.
 *
 * Every field is filled: a group of 32 has its scale and min twice, and an absent min is zero. */
typedef struct Span {
    int8_t code[SPAN];
    float scale[2], min[2];
} Span;

/* Counts are multiples of block_values, and blocks need no alignment. */
typedef void WeightUnpacker(Span *out, const void *blocks, size_t n_values);
typedef void WeightDecoder(float *out, const void *blocks, size_t n_values);
typedef void WeightEncoder(void *blocks, const float *values, size_t n_values);

/* What every rounding to a type keeps, however its scales were chosen: the order of the weights
 * that share a scale, their signs, or seven signs of eight where the parity gives the last. */
typedef enum Keeps { KEEPS_ORDER, KEEPS_SIGNS, KEEPS_SEVEN_SIGNS, KEEPS_NOTHING } Keeps;

/* What rounding to a type loses, by which a conversion is judged. */
typedef struct TypeLoss {
    double error;    /* squared, as a share of the weights' squares, on usual weights */
    double smallest; /* the magnitude under which the type, or its scale, runs out of precision */
    /* In a type that has no zero, a weight that towers over its group lifts all the others. This is
     * the most error that they get, over its square. */
    float spill;
    Keeps keeps;
} TypeLoss;

/* Any bytes make a valid block but for its scales, so random weights need to know where those are.
 * All zeros describe a block that starts with its only half. */
typedef struct ScaleBytes {
    int16_t d, min; /* offsets of halves; -1 and 0 for none */
    /* Small scales that would make weights too large under any normal d: each of these bytes keeps
     * some bits and has others set. */
    uint8_t first, count, keep, set;
} ScaleBytes;

typedef struct WeightType {
    const char *name; /* as llama.cpp prints it: "f16", "q4_0", "q4_K", "iq4_xs" */
    TypeId id;
    int block_values, block_bytes;
    float limit; /* `encode` takes finite values up to this magnitude */
    TypeLoss loss;
    WeightDecoder *decode; /* NULL if unpack serves */
    WeightEncoder *encode; /* NULL if we lack one */

    /* Quantized types only. */
    WeightUnpacker *unpack;
    int group;       /* weights that share a scale: 16 or 32 */
    TypeId fallback; /* for rows that its blocks do not fit: shorter, and at least as precise */
    ScaleBytes scales;
    bool has_min;
} WeightType;

/* Each returns NULL for a type that we do not know. Names match in either case. */
const WeightType *qn_type(int id);
const WeightType *qn_type_named(const char *name);

/* Works for every type. */
void qn_decode(const WeightType *type, float *out, const void *blocks, size_t n_values);

static inline size_t type_bytes(const WeightType *type, size_t n_values) {
    return n_values / (size_t)type->block_values * (size_t)type->block_bytes;
}

/* The code tables of IQ4_NL and IQ4_XS, and of MXFP4 and NVFP4. */
extern const int8_t qn_iq4_codes[16], qn_fp4_codes[16];
