/* How much a faithful file may differ from its checkpoint. docs/checking.md has the measurements
 * behind these figures. */
#pragma once

#include "study/check/check.h"

/* In squared error over the squares of the values. */
typedef struct TypeLimits {
    double typical; /* rounding normally distributed weights to the nearest */
    double tensor, stretch;
    double floor;   /* a squared error for each value that is not counted: tiny values underflow */
    int n_forgiven; /* values in a stretch that a search for scales may have given up */
    float spill;    /* times the square of its largest value, an error that is forgiven too */
} TypeLimits;

/* Calibration also moves weights to make up for the errors of earlier layers. For such a file,
 * `repairs` is what is typical of its coarsest type; otherwise it is 0. */
TypeLimits qn_type_limits(const WeightType *type, double repairs);

/* How far the best-fitting factor between `count` values and their source may be from 1. */
double qn_scale_limit(const TypeLimits *limits, double count);

/* What a tensor adds to the error of a product that it is in. A faulty one counts as typical. */
double qn_tensor_noise(const TensorResult *tensor);

/* The same for a program that keeps its activations in a 16-bit type. */
double qn_precision_noise(const WeightType *type);

/* What quantized products add by rounding their inputs. */
#define INPUT_NOISE 1e-4

/* And what a float32 program differs from another by, in one product. */
#define FLOAT_NOISE 1e-11

typedef struct Noisy {
    double noise;
    bool routed; /* the model chooses among experts, and noise tips some of its choices */
    int32_t n_positions;
} Noisy;

/* The NMSE that noise may become in a layer's output, and in the logits. */
double qn_layer_limit(Noisy run);
double qn_logits_limit(Noisy run);
