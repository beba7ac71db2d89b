/* The limits for tensors, blocks, single values, layers and logits. */
#include "study/check/tolerance.h"

#include <math.h>

#include "quant/encode.h"

/* F32 loses nothing, but converters work out some tensors in different ways. */
#define EXACT 1e-12

/* How many times a fresh rounding's error each test allows. Choosing scales by importance raises
 * the plain error on purpose, and error feedback raises it further. */
static const struct {
    double tensor, block, value, shrinking, layer, logits;
} gains[N_METHODS] = {
    [METHOD_PLAIN] = {2, 10, 200, 2, 3, 6},
    [METHOD_IMPORTANCE] = {3, 60, 200, 3, 3, 6},
    [METHOD_CALIBRATED] = {3, 20, 150, 3, 3, 2},
};

/* What calibration adds to a tensor's error, in units of the error that it makes up for. */
#define REPAIRS 3

double qn_typical_error(const WeightType *type) {
    return MAX(type->loss.error, EXACT);
}

TypeLimits qn_type_limits(const WeightType *type, Method method, double upstream) {
    const double smallest = type->loss.smallest;
    if (!type->unpack) method = METHOD_PLAIN;
    const bool calibrated = method == METHOD_CALIBRATED;
    const bool searched = calibrated || (method == METHOD_IMPORTANCE && type->id != TYPE_Q8_0);
    const int n_forgiven = calibrated ? 2 : 4;

    /* Weights that suit a ternary type do so by training, not by luck, and no quantizer loses any.
     */
    const bool fresh_decides = type->unpack && qn_is_ternary(type) && !calibrated;
    return (TypeLimits){
        .method = method,
        .typical = fresh_decides ? EXACT : qn_typical_error(type),
        .upstream = calibrated ? upstream : 0,
        .floor = smallest * smallest,
        .block_values = type->unpack ? type->block_values : MAX_BLOCK_VALUES,
        .n_forgiven = searched ? n_forgiven : 0,
        .spill = type->loss.spill,
        .group = type->group,
        .keeps = calibrated ? KEEPS_NOTHING : type->loss.keeps,
        .is_float = !type->unpack,
        .has_high_floor = type->id == TYPE_NVFP4,
    };
}

/* A file may have been quantized from BF16, which matters where the type happens to be exact. */
static double expected_error(const TypeLimits *limits, double fresh, double energy) {
    const double detour = limits->is_float ? 0 : qn_type(TYPE_BF16)->loss.error;
    return fresh + (REPAIRS * limits->upstream + detour) * energy;
}

/* Zeros have a relative error of 1 and unrelated values one of 2, so coarse types get less room. */

double qn_tensor_limit(const TypeLimits *limits, double fresh, double energy) {
    const double gain = limits->is_float ? 6 : gains[limits->method].tensor;
    const double most = limits->method == METHOD_CALIBRATED ? 0.35 : 0.1;

    /* Weights that were quantized once may happen to suit our way of rounding, and not another. */
    fresh = MAX(fresh, 0.75 * limits->typical * energy);
    return MIN(gain * expected_error(limits, fresh, energy), most * energy + 1.5 * fresh);
}

double qn_block_limit(const TypeLimits *limits, double fresh, double energy) {
    const double gain = limits->is_float ? 24 : gains[limits->method].block;

    /* A scale that is fitted to one important weight may be off by half, however fine the type.
     * Only ternary weights leave nothing to fit. */
    const bool is_exact = fresh == 0 && limits->typical == EXACT;
    if (limits->method == METHOD_IMPORTANCE && limits->n_forgiven && !is_exact)
        return 0.75 * energy + 2 * MAX(fresh, limits->typical * energy);

    /* A block with an outlier may happen to suit one way of rounding, and not another. */
    fresh = MAX(fresh, limits->typical * energy);
    const double most = limits->method == METHOD_CALIBRATED ? 0.6 : 0.75;
    return MIN(gain * expected_error(limits, fresh, energy), most * energy + 2 * fresh);
}

double qn_value_limit(const TypeLimits *limits, double fresh, double energy) {
    if (limits->is_float) return INFINITY;
    const double others = limits->upstream + qn_type(TYPE_BF16)->loss.error;
    const double limit = gains[limits->method].value * (fresh + others * energy + limits->floor);

    /* Now and then a repair cancels a weight of ordinary size, but not an outlier. */
    return limits->upstream > 0 ? MAX(limit, 12 * energy) : limit;
}

/* A high floor would hide as much as the rounding loses, where few groups are small enough to need
 * it. So it fades from four times its magnitude on. */
double qn_tensor_floor(const TypeLimits *limits, double energy) {
    const double reach = 16 * limits->floor;
    return limits->has_high_floor && energy > reach ? limits->floor * reach / energy
                                                    : limits->floor;
}

/* Least squares shrinks values by about their error, and clipping outliers by a little more. Some
 * quantizers stretch them back. Chance adds a part that falls with their count. */
void qn_scale_limits(const TypeLimits *limits, double fresh, double count, double *least,
                     double *most) {
    const double error = MAX(fresh, limits->typical);
    const double chance = 1e-3 + 15 * sqrt((error + limits->upstream) / count);
    const double clipping = limits->n_forgiven ? 5e-3 : 0;
    *least = 1 - gains[limits->method].shrinking * error - limits->upstream - clipping - chance;
    *most = 1 + error / 2 + chance;
}

double qn_precision_noise(const WeightType *type) {
    return 8 * qn_typical_error(type);
}

/* Two float32 programs differ by less than this, through the order of their sums. */
#define FLOAT_NMSE 1e-6

/* What noise may become, in a model that magnifies it `gain` times. The share of choices that it
 * tips grows with its amplitude, not its square; and by chance it may tip a few, each of which can
 * spoil a position. */
static double from_noise(NoiseModel run, double fresh, double gain, double tipping) {
    const double few = run.noise + fresh > 1e-9 ? 3.0 / run.n_positions : 0;
    const double tipped = run.routed ? tipping * sqrt(run.noise) + few : 0;
    return FLOAT_NMSE + gain * run.noise + tipped;
}

/* Over few positions, either rounding may be lucky. */
static double from_rounding(NoiseModel run, double fresh, double gain) {
    return gain * (1 + 32.0 / run.n_positions) * fresh;
}

double qn_layer_limit(NoiseModel run, double fresh) {
    return from_rounding(run, fresh, gains[run.method].layer) + from_noise(run, fresh, 400, 10);
}

double qn_logits_limit(NoiseModel run, double fresh) {
    return from_rounding(run, fresh, gains[run.method].logits) + from_noise(run, fresh, 2000, 30);
}

double qn_divergence_limit(NoiseModel run, double fresh) {
    return from_rounding(run, fresh, gains[run.method].logits) +
           10 * from_noise(run, fresh, 2000, 30);
}
