/* Reading NumPy's .npz files: zip archives of .npy files, stored or deflated. */
#pragma once

#include "format/npy.h"

bool qn_is_npz(const uint8_t *bytes, size_t size);

/* Finds the array that was saved as `key`, and checks its CRC; if there is none, array->data is
 * NULL. A stored array points into `bytes`, and a deflated one into *inflated, which the caller
 * frees even on failure. Messages call the archive `name`. */
QuernStatus qn_npz_find(NpyArray *array, void **inflated, const uint8_t *bytes, size_t size,
                        const char *key, const char *name, QuernError *err);
