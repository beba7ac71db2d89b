#include "study/check/tolerance.h"

#include <math.h>

/* `smallest` is the magnitude under which the type, or its 16-bit scale, runs out of precision. */
static const struct {
    double typical, smallest;
} losses[N_TYPE_IDS] = {
    [TYPE_F16] = {4.3e-8, 6e-8},    [TYPE_BF16] = {2.8e-6, 0},       [TYPE_Q8_0] = {2.9e-5, 4e-6},
    [TYPE_Q6_K] = {3.2e-4, 1e-4},   [TYPE_Q5_K] = {1.3e-3, 1e-4},    [TYPE_Q5_1] = {1.4e-3, 4e-6},
    [TYPE_Q5_0] = {1.8e-3, 4e-6},   [TYPE_Q4_K] = {5.1e-3, 1e-4},    [TYPE_IQ4_NL] = {5.9e-3, 4e-6},
    [TYPE_IQ4_XS] = {5.9e-3, 1e-4}, [TYPE_Q4_1] = {6.1e-3, 4e-6},    [TYPE_Q4_0] = {7.4e-3, 4e-6},
    [TYPE_NVFP4] = {1e-2, 3e-3},    [TYPE_MXFP4] = {1.3e-2, 0},      [TYPE_Q3_K] = {2.3e-2, 1e-4},
    [TYPE_IQ3_S] = {2.8e-2, 1e-4},  [TYPE_IQ3_XXS] = {4.5e-2, 1e-4}, [TYPE_IQ2_S] = {7e-2, 1e-4},
    [TYPE_Q2_K] = {8.8e-2, 1e-4},   [TYPE_IQ2_XS] = {9e-2, 1e-4},    [TYPE_IQ2_XXS] = {0.12, 1e-4},
    [TYPE_IQ1_M] = {0.2, 1e-4},     [TYPE_IQ1_S] = {0.25, 1e-4},     [TYPE_Q1_0] = {0.37, 4e-6},
    [TYPE_Q2_0] = {0.7, 4e-6},      [TYPE_TQ1_0] = {0.7, 4e-6},      [TYPE_TQ2_0] = {0.7, 4e-6},
};

/* These have no zero, so a weight that towers over its group lifts all the others. This is the most
 * error that they get, over its square. */
static const float spills[N_TYPE_IDS] = {
    [TYPE_IQ3_XXS] = 0.3f, [TYPE_IQ2_S] = 1.3f, [TYPE_IQ2_XS] = 1.3f, [TYPE_IQ2_XXS] = 2.5f,
    [TYPE_IQ1_M] = 0.5f,   [TYPE_IQ1_S] = 0.5f, [TYPE_Q1_0] = 1,
};

/* F32 loses nothing, but converters work out some tensors in different ways. */
#define EXACT 1e-12

/* Zeros have an error of 1 and unrelated values one of 2, so the coarse types get less room. */
TypeLimits qn_type_limits(const WeightType *type, double repairs) {
    const double smallest = losses[type->id].smallest;
    const double typical = MAX(losses[type->id].typical, EXACT) + (type->unpack ? repairs / 2 : 0);
    const bool searched = type->unpack && (type->id != TYPE_Q8_0 || repairs > 0);
    const double room = !searched ? 24 : repairs > 0 ? INFINITY : 40;
    return (TypeLimits){
        .typical = typical,
        .tensor = MIN(6 * typical, 0.35 + 1.5 * typical),
        .stretch = MIN(room * typical, MIN(0.75 + 2 * typical, 1.5)),
        .floor = smallest * smallest,
        .n_forgiven = searched ? 4 : 0,
        .spill = spills[type->id],
    };
}

/* Rounding shrinks values by about its error, and chance adds a part that falls with their count.
 */
double qn_scale_limit(const TypeLimits *limits, double count) {
    return (limits->n_forgiven ? 1e-2 : 1e-3) + limits->tensor + 6 * sqrt(limits->stretch / count);
}

double qn_tensor_noise(const TensorResult *t) {
    const double own = t->error <= t->limit ? t->error : qn_type_limits(t->type, 0).typical;
    return own + (t->type->unpack || t->source_is_quantized ? INPUT_NOISE : 0);
}

double qn_precision_noise(const WeightType *type) {
    return 8 * qn_type_limits(type, 0).typical;
}

/* Two float32 programs differ by less than this, through the order of their sums. */
#define FLOAT_NMSE 1e-6

/* Even unrelated outputs reach only 2. */
#define MOST_NMSE 1.8

/* The share of choices that noise tips grows with its amplitude, not its square; and by chance it
 * may tip a few, each of which can spoil a position. */
static double limit(Noisy run, double gain, double tipping) {
    const double few = run.noise > 1e-9 ? 3.0 / run.n_positions : 0;
    const double tipped = run.routed ? tipping * sqrt(run.noise) + few : 0;
    return MIN(FLOAT_NMSE + gain * run.noise + tipped, MOST_NMSE);
}

double qn_layer_limit(Noisy run) {
    return limit(run, 400, 10);
}

double qn_logits_limit(Noisy run) {
    return limit(run, 2000, 30);
}
