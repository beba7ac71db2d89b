/* Checkpoints whose weights are 8-bit floats, each times the scale of its block. */
#pragma once

#include <jansson.h>

#include "format/safetensors.h"

/* What quantization_config says. */
typedef struct Fp8Config {
    bool enabled;
    int64_t block_rows, block_cols; /* 0 if it names no blocks */
    float e4m3[256], e5m2[256];     /* the value of each code */
} Fp8Config;

/* A stack of matrices, as it is stored. A scale for each row, or one for all, is a kind of block.
 */
typedef struct Fp8Tensor {
    const SafeTensor *codes, *scales;
    const float *values;
    int64_t rows, cols, block_rows, block_cols;
    int64_t scales_per_matrix; /* 0 if all matrices share one scale */
} Fp8Tensor;

/* Takes an FP8 quantization_config out of `config`, and refuses other methods by name. */
QuernStatus qn_fp8_take_config(Fp8Config *fp8, json_t *config, QuernError *err);

bool qn_is_fp8(const SafeTensor *tensor);

/* Whether a tensor is a scale for rounding activations or caches, which quern does in its own way.
 */
bool qn_is_activation_scale(const char *name);

/* Finds the scales of a tensor, and checks them. */
QuernStatus qn_fp8_open(Fp8Tensor *t, const Fp8Config *fp8, const Safetensors *set,
                        const SafeTensor *codes, QuernError *err);

/* Gives n weights, from number `first` in the stored order. */
void qn_fp8_decode(const Fp8Tensor *t, float *out, int64_t first, int64_t n);
