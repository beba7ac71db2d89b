#include "format/npy.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

QuernStatus qn_npy_begin(OutputFile *file, int n_dims, const int64_t *shape, QuernError *err) {
    /* The magic, version 1.0, and the 16-bit length of the text that follows. */
    enum { PREFIX = 10 };
    char header[256] = "\x93NUMPY\1";
    if (n_dims > NPY_MAX_DIMS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "npy: %d dimensions; the limit is %d", n_dims,
                    NPY_MAX_DIMS);

    size_t length = PREFIX, data_size = sizeof(float);
    length += sprintf(header + length, "{'descr': '<f4', 'fortran_order': False, 'shape': (");
    for (int d = 0; d < n_dims; d++) {
        if (shape[d] < 0 || !checked_mul(data_size, shape[d], &data_size) || data_size > INT64_MAX)
            return FAIL(err, QUERN_ERR_ARGUMENT, "npy: a dimension of %" PRId64 " is out of range",
                        shape[d]);
        length += sprintf(header + length, "%" PRId64 ", ", shape[d]);
    }
    length += sprintf(header + length, ")}");

    const size_t size = ROUND_UP(length + 1, 64);
    memset(header + length, ' ', size - length);
    header[size - 1] = '\n';
    header[PREFIX - 2] = (char)(size - PREFIX);
    TRY(qn_output_reserve(file, size + data_size, err));
    return qn_output_write(file, header, size, err);
}
