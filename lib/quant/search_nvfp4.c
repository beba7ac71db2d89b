/* The search for NVFP4, whose scales have only eight values to an octave. Each group tries all that
 * lie within an octave of the one at which its largest weight just fits. Compiled once for each
 * instruction set. */
#include "quant/e4m3.h"
#include "quant/trial.h"

enum { GROUP = 16, N_SCALES = 2 * N_TRIALS };

/* Of 0, 1, 2, 3, 4, 6, 8 and 12: floats with one bit of fraction. A sum with a large number rounds
 * to the spacing of floats there. */
static ALWAYS_INLINE Floats nearest_fp4(Floats steps) {
    const Floats within = lesser(steps, splat(12));
    const Floats large = (Floats)((Mask)greater(within, splat(2)) & 0x7f800000) * 0x1p22f;
    return (within + large) - large;
}

/* scales_from(first)[l] is e4m3_scale(first + l). */
static ALWAYS_INLINE Floats scales_from(int first) {
    Mask stored;
    for (int l = 0; l < LANES; l++) stored[l] = first + l;
    return choose(stored < 8, __builtin_convertvector(stored, Floats) * E4M3_LEAST,
                  (Floats)((stored << 20) + E4M3_BIAS));
}

static ALWAYS_INLINE int best_scale(const float *sizes, const float *shares, float peak) {
    const int lowest = e4m3_nearest(peak / 12) - (N_SCALES / 2 - 1);
    const int first = MIN(MAX(lowest, 0), E4M3_HIGHEST + 1 - N_SCALES);
    Floats best = splat(INFINITY);
    for (int k = 0; k < N_SCALES; k += LANES) {
        const Floats scale = scales_from(first + k), per_step = inverse(scale);
        Floats cost = splat(0x1p-100f); /* so that a tagged zero is not subnormal, and slow */
        for (int i = 0; i < GROUP; i++) {
            const Floats e = sizes[i] - scale * nearest_fp4(sizes[i] * per_step);
            cost += e * e * shares[i];
        }
        best = lesser(tagged(cost, k), best);
    }
    return first + least_tag(best);
}

void FOR_THIS_ISA(qn_search_nvfp4)(const WeightType *type, Found *found, const float *weights,
                                   const float *importance) {
    (void)type;
    float codes[MAX_BLOCK_VALUES];
    for (int g = 0, at = 0; g < MAX_GROUPS; g++, at += GROUP) {
        float sizes[GROUP], shares[GROUP];
        const float peak = load_magnitudes(sizes, weights + at, GROUP);
        load_shares(shares, importance ? importance + at : NULL, GROUP);
        const int stored = best_scale(sizes, shares, peak);
        found->scale_factor[g] = (int8_t)stored;
        found->scale[g] = e4m3_scale(stored);
        found->min[g] = 0;
        const Floats per_step = inverse(splat(found->scale[g]));
        for (int i = 0; i < GROUP; i += LANES)
            store_floats(codes + at + i, nearest_fp4(load_floats(sizes + i) * per_step));
    }
    for (int i = 0; i < MAX_BLOCK_VALUES; i++)
        found->code[i] = (int8_t)copysignf(codes[i], weights[i]);
}
