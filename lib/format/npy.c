/* A .npy file is a magic, a version, a header in Python's syntax, and the array's values. */
#include "format/npy.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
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

/* Reading */

enum { MAGIC_SIZE = 6, MAX_HEADER = 4096 };

bool qn_is_npy(const uint8_t *bytes, size_t size) {
    return size >= MAGIC_SIZE && !memcmp(bytes, "\x93NUMPY", MAGIC_SIZE);
}

/* The header is a Python dictionary. Returns where a key's value starts, or "". */
static const char *value_of(const char *header, const char *key) {
    const char *at = strstr(header, key);
    if (!at) return "";
    at += strlen(key);
    return at + strspn(at, "'\": ");
}

static QuernStatus parse_type(NpyArray *array, const char *header, QuernError *err) {
    static const struct {
        char spelling[4];
        TypeId id;
    } types[] = {{"<f2", TYPE_F16}, {"<f4", TYPE_F32}, {"<f8", TYPE_F64}, {"<i2", TYPE_I16},
                 {"<i4", TYPE_I32}, {"<u4", TYPE_I32}, {"<i8", TYPE_I64}, {"<u8", TYPE_I64}};
    const char *spelling = value_of(header, "descr");
    const size_t length = strcspn(spelling, "'\"");
    for (size_t i = 0; i < COUNT(types); i++) {
        if (length != 3 || memcmp(spelling, types[i].spelling, length) != 0) continue;
        array->type = qn_type(types[i].id);
        array->is_integer = spelling[1] != 'f';
        return QUERN_OK;
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED,
                "the type '%.*s' is not supported; save float32 or int32, little-endian",
                (int)MIN(length, 16), spelling);
}

static QuernStatus parse_shape(NpyArray *array, const char *header, QuernError *err) {
    const char *at = value_of(header, "shape");
    int n_long = 0;
    array->count = 1;
    if (*at++ != '(') return FAIL(err, QUERN_ERR_FORMAT, "the header has no shape");
    while (*(at += strspn(at, ", ")) != ')') {
        char *end;
        const long long size = strtoll(at, &end, 10);
        if (end == at || size < 0 || array->n_dims == NPY_MAX_DIMS ||
            !checked_mul(array->count, size, &array->count))
            return FAIL(err, QUERN_ERR_FORMAT, "the shape is damaged");
        array->shape[array->n_dims++] = size;
        if (size > 1) n_long++;
        at = end;
    }
    /* With one dimension above 1 at most, both orders are the same. */
    if (*value_of(header, "fortran_order") == 'F' || n_long < 2) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "it is in Fortran order; use numpy.ascontiguousarray");
}

static QuernStatus parse(NpyArray *array, const uint8_t *bytes, size_t size, QuernError *err) {
    if (!qn_is_npy(bytes, size)) return FAIL(err, QUERN_ERR_FORMAT, "not a NumPy array");
    const int version = size > MAGIC_SIZE ? bytes[MAGIC_SIZE] : 1;
    const size_t start = version == 1 ? 10 : 12;
    uint32_t length = 0;
    if (size >= start) memcpy(&length, bytes + 8, start - 8);
    if (version < 1 || version > 3 || length >= MAX_HEADER)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "a header of version %d and %u bytes", version,
                    length);
    if (size < start + length)
        return FAIL(err, QUERN_ERR_FORMAT, "incomplete: it ends in its header");

    char header[MAX_HEADER];
    memcpy(header, bytes + start, length);
    header[length] = '\0';
    TRY(parse_type(array, header, err));
    TRY(parse_shape(array, header, err));
    array->data = bytes + start + length;
    const size_t stored = (size - start - length) / array->type->block_bytes;
    if (stored >= array->count) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "incomplete: it has %zu of its %zu values", stored,
                array->count);
}

QuernStatus qn_npy_parse(NpyArray *array, const uint8_t *bytes, size_t size, const char *name,
                         QuernError *err) {
    *array = (NpyArray){0};
    const QuernStatus status = parse(array, bytes, size, err);
    if (status) qn_error_prefix(err, name);
    return status;
}
