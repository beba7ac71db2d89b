/* The steps of encode.h, with the best search for this CPU, for 256 weights at a time. */
#include "quant/encode.h"

#include <assert.h>
#include <string.h>

#include "base/half.h"
#include "quant/codebook.h"
#include "quant/search.h"

#ifdef __x86_64__
#define BEST(name) (__builtin_cpu_supports("avx2") ? name##_avx2 : name##_base)
#else
#define BEST(name) name##_base
#endif

Search *qn_best_search(void) {
    return BEST(qn_search);
}

const Codes *qn_codes(const WeightType *type) {
    return &qn_schemes[type->id].codes;
}

bool qn_is_ternary(const WeightType *type) {
    return qn_schemes[type->id].scaling == AS_BLOCK_HALF;
}

void qn_find_scales(const WeightType *type, Found *found, const float *weights,
                    const float *importance) {
    qn_best_search()(type, found, weights, importance);
}

static int8_t nearest_code(const Codes *allowed, float steps) {
    if (allowed->levels) {
        int below = 0;
        for (int k = 1; k < allowed->n_levels; k++)
            below += 2 * steps > (float)(allowed->levels[k - 1] + allowed->levels[k]);
        return allowed->levels[below];
    }
    const float within = MIN(MAX(steps, (float)allowed->lowest), (float)allowed->highest);
    /* Floats next to this constant are whole numbers, so adding it rounds to the nearest. */
    return (int8_t)((within + 0x1.8p23f) - 0x1.8p23f);
}

static void round_unit(const Codebook *book, int8_t *codes, const float *steps,
                       const float *importance, int n) {
    float shares[SPAN] = {0}, rounded[SPAN], top = 0;
    assert(n <= (int)COUNT(shares));
    for (int i = 0; importance && i < n; i++) top = MAX(top, importance[i]);
    for (int i = 0; i < n; i++)
        shares[i] = importance && top > 0 ? MAX(importance[i] / top, LEAST_IMPORTANCE) : 1;
    (book->is_signed ? BEST(qn_round_shifted) : BEST(qn_round_runs))(book, rounded, steps, shares,
                                                                     n);
    for (int i = 0; i < n; i++) codes[i] = (int8_t)rounded[i];
}

void qn_round_codes(const WeightType *type, int8_t *codes, const float *steps,
                    const float *importance, size_t n) {
    const Codes allowed = *qn_codes(type);
    if (allowed.unit == 1) {
        for (size_t i = 0; i < n; i++) codes[i] = nearest_code(&allowed, steps[i]);
        return;
    }
    const Codebook *book = qn_codebook(type->id);
    for (size_t i = 0; i < n; i += allowed.unit)
        round_unit(book, codes + i, steps + i, importance ? importance + i : NULL, allowed.unit);
}

void qn_pack_block(const WeightType *type, void *block, const Found *found, int index) {
    qn_schemes[type->id].pack(block, found, index);
}

/* Least squares shrinks weights by about their relative squared error, which under four bits is 2
 * to 10%. Unlike noise, that adds up through a model's layers, so a block of 256 is stretched back.
 * With importance it gains nothing. */
static void undo_shrinking(const WeightType *type, Found *found, const float *weights) {
    float xx[16] = {0}, xy[16] = {0}, whole = 0, kept = 0;
    for (int at = 0; at < MAX_BLOCK_VALUES; at += 16) {
        const float scale = found->scale[at / type->group], min = found->min[at / type->group];
        for (int i = 0; i < 16; i++) {
            xx[i] += weights[at + i] * weights[at + i];
            xy[i] += weights[at + i] * (scale * found->code[at + i] + min);
        }
    }
    for (int i = 0; i < 16; i++) {
        whole += xx[i];
        kept += xy[i];
    }
    if (!(kept > 0 && kept < whole)) return;
    const float stretch = MIN(whole / kept, 1.125f);
    found->d[0] = finite_half(f16_to_f32(found->d[0]) * stretch);
    if (type->has_min) found->m[0] = finite_half(f16_to_f32(found->m[0]) * stretch);
}

/* Fewer than 256 values, followed by zeros. */
static const float *padded(float *copy, const float *values, size_t n) {
    if (n == MAX_BLOCK_VALUES) return values;
    memset(copy, 0, MAX_BLOCK_VALUES * sizeof(float));
    return memcpy(copy, values, n * sizeof(float));
}

void qn_encode_weighted(const WeightType *type, void *blocks, const float *weights,
                        const float *importance, size_t n) {
    if (!type->unpack) {
        type->encode(blocks, weights, n);
        return;
    }
    assert(n % type->block_values == 0);
    uint8_t *out = blocks;
    for (size_t first = 0; first < n; first += MAX_BLOCK_VALUES) {
        const size_t count = MIN(n - first, MAX_BLOCK_VALUES);
        float copies[2][MAX_BLOCK_VALUES];
        Found found;
        qn_find_scales(type, &found, padded(copies[0], weights + first, count),
                       importance ? padded(copies[1], importance + first, count) : NULL);
        if (!importance && 8 * type->block_bytes < 4 * type->block_values && !qn_is_ternary(type))
            undo_shrinking(type, &found, weights + first);
        for (int i = 0; i * (size_t)type->block_values < count; i++, out += type->block_bytes)
            qn_pack_block(type, out, &found, i);
    }
}
