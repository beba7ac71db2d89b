/* How much a faithful file may differ from its checkpoint: some multiple of what a fresh rounding
 * does. docs/checking.md has the measurements behind these figures. */
#pragma once

#include "study/check/check.h"
#include "study/check/order.h"

typedef struct TypeLimits {
    Method method;
    double typical;  /* the relative error of rounding normally distributed weights */
    double upstream; /* that of the earlier tensors which calibration makes up for; else 0 */
    double floor;    /* a squared error for each value that is not counted: tiny values underflow */
    int block_values; /* judged together */
    int n_forgiven;   /* values in a block that a search for scales may have given up */
    float spill;      /* times the square of its largest value, an error that is forgiven too */
    int group;        /* values that share a scale */
    Keeps keeps;
    bool is_float;
    bool has_high_floor; /* one that usual weights come near */
} TypeLimits;

/* The relative squared error of rounding normally distributed weights to a type. */
double qn_typical_error(const WeightType *type);

/* Calibration also moves weights to make up for the errors of earlier layers. `upstream` is the
 * typical error of the coarsest type that can come before this tensor. */
TypeLimits qn_type_limits(const WeightType *type, Method method, double upstream);

/* The squared error allowed in a tensor, a block and one lost value. `fresh` is that of a fresh
 * rounding, and `energy` the sum of the checkpoint's squares; for a value, their means in its row.
 */
double qn_tensor_limit(const TypeLimits *limits, double fresh, double energy);
double qn_block_limit(const TypeLimits *limits, double fresh, double energy);
double qn_value_limit(const TypeLimits *limits, double fresh, double energy);

/* The floor that counts over a whole tensor, whose values have this mean square. */
double qn_tensor_floor(const TypeLimits *limits, double energy);

/* The range of the best-fitting factor between `count` values and their source. `fresh` is a
 * relative error. */
void qn_scale_limits(const TypeLimits *limits, double fresh, double count, double *least,
                     double *most);

/* What a program that keeps its activations in a 16-bit type adds to the error of a product. */
double qn_precision_noise(const WeightType *type);

/* What quantized products add by rounding their inputs. */
#define INPUT_NOISE 1e-4

/* And what a float32 program differs from another by, in one product. */
#define FLOAT_NOISE 1e-11

typedef struct NoiseModel {
    Method method;
    double noise; /* in each product, that a fresh rounding does not share */
    bool routed;  /* the model chooses among experts, and noise tips some of its choices */
    int32_t n_positions;
} NoiseModel;

/* The limits of the last two stages, given the same figure for a fresh rounding. */
double qn_layer_limit(NoiseModel run, double fresh);
double qn_logits_limit(NoiseModel run, double fresh);
double qn_divergence_limit(NoiseModel run, double fresh);

/* A constant has an NMSE of 1 or more, so no output that is further off than this passes. */
#define MOST_NMSE 0.9
