/* NumPy's .npy files. */
#pragma once

#include "base/output.h"
#include "quant/types.h"

enum { NPY_MAX_DIMS = 8 };

/* Starts a float32 array in a newly opened output, and reserves its room. The caller then writes
 * the values with qn_output_write(), last dimension fastest, and commits. */
QuernStatus qn_npy_begin(OutputFile *file, int n_dims, const int64_t *shape, QuernError *err);

/* Floats of 16, 32 or 64 bits, or integers, with the last dimension fastest. */
typedef struct NpyArray {
    const WeightType *type;
    bool is_integer;
    int n_dims;
    int64_t shape[NPY_MAX_DIMS];
    size_t count;
    const uint8_t *data; /* maybe unaligned */
} NpyArray;

bool qn_is_npy(const uint8_t *bytes, size_t size);

/* The array points into `bytes`. Messages call it `name`. */
QuernStatus qn_npy_parse(NpyArray *array, const uint8_t *bytes, size_t size, const char *name,
                         QuernError *err);
