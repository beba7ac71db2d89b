/* Writing NumPy's .npy files. */
#pragma once

#include "base/file.h"

enum { NPY_MAX_DIMS = 8 };

/* Starts a float32 array in a newly opened output, and reserves its room. The caller then writes
 * the values with qn_output_write(), last dimension fastest, and commits. */
QuernStatus qn_npy_begin(OutputFile *file, int n_dims, const int64_t *shape, QuernError *err);
