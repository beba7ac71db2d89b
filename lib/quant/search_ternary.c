/* The search for the types in which a whole block has one scale: TQ1_0, TQ2_0, Q2_0 and Q1_0.
 * Compiled once for each instruction set. */
#include "quant/trial.h"

/* As in a model that was trained to be so. No importance may trade that away. */
static ALWAYS_INLINE bool is_ternary(const Weighted *b) {
    Floats between = {0};
    for (int i = 0; i < b->n; i += LANES) {
        const Floats size = load_floats(b->size + i);
        between = greater(lesser(size, b->peak - size), between);
    }
    return greatest_lane(between) == 0;
}

/* Returns the scale as it is stored. */
static ALWAYS_INLINE uint16_t search_ternary(int8_t *restrict codes, const Weighted *b,
                                             bool has_two) {
    const uint16_t d = finite_half(is_ternary(b) ? b->peak : ternary_scale(b, has_two));
    const float sign = copysignf(1, f16_to_f32(d)), half = 0.5f * fabsf(f16_to_f32(d));
    for (int i = 0; i < b->n; i++) {
        const float x = sign * b->x[i];
        codes[i] = (int8_t)((x > half) - (x < -half) + (has_two & (x > 3 * half)));
    }
    return d;
}

/* There is no zero, so a scale that suits one important outlier would lift every other weight. At
 * twice their plain mean, the block is as far off as one of zeros. */
static ALWAYS_INLINE uint16_t search_binary(int8_t *restrict codes, const Weighted *b) {
    for (int i = 0; i < b->n; i++) codes[i] = b->x[i] < 0 ? -1 : 1;
    const float most = 2 * sum_of(b->size, b->n) / (float)b->n;
    return finite_half(MIN(b->mean, most));
}

/* Codes run from -1 to `highest`, but have no zero if `binary`. */
static ALWAYS_INLINE void search(int n, int highest, bool binary, Found *found,
                                 const float *weights, const float *importance) {
    for (int at = 0; at < MAX_BLOCK_VALUES; at += n) {
        Weighted b;
        load_weighted(&b, weights + at, importance ? importance + at : NULL, n);
        const uint16_t d = binary ? search_binary(found->code + at, &b)
                                  : search_ternary(found->code + at, &b, highest == 2);
        found->d[at / n] = d;
        for (int g = at / SPAN; g < (at + n) / SPAN; g++) found->scale[g] = f16_to_f32(d);
    }
    memset(found->min, 0, sizeof(found->min));
}

void FOR_THIS_ISA(qn_search_ternary)(const WeightType *type, Found *found, const float *weights,
                                     const float *importance) {
    if (type->id == TYPE_Q1_0)
        search(128, 1, true, found, weights, importance);
    else if (type->id == TYPE_Q2_0)
        search(64, 2, false, found, weights, importance);
    else
        search(256, 1, false, found, weights, importance);
}
