/* Uploads weights at their own width. A file's blocks are not aligned, so each row is regrouped:
 * all its blocks' first field, then all their second. The kernels' decoders read the result. */
#include "weight.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"

enum { MAX_FIELDS = 4, TASK_BYTES = 256 << 10 };

/* Bytes of a block, and the room that they get if that is more. */
typedef struct Field {
    uint8_t at, size, room;
} Field;

/* Floats have no fields. Their rows are only padded to whole spans. */
static const Field fields[N_TYPE_IDS][MAX_FIELDS + 1] = {
    [TYPE_Q4_0] = {{2, 16, 0}, {0, 2, 0}},
    [TYPE_Q4_1] = {{4, 16, 0}, {0, 4, 0}},
    [TYPE_Q5_0] = {{6, 16, 0}, {2, 4, 0}, {0, 2, 0}},
    [TYPE_Q5_1] = {{8, 16, 0}, {4, 4, 0}, {0, 4, 0}},
    [TYPE_Q8_0] = {{2, 32, 0}, {0, 2, 0}},
    [TYPE_IQ4_NL] = {{2, 16, 0}, {0, 2, 0}},
    [TYPE_MXFP4] = {{1, 16, 0}, {0, 1, 0}},
    [TYPE_Q2_K] = {{16, 64, 0}, {0, 16, 0}, {80, 4, 0}},
    [TYPE_Q3_K] = {{32, 64, 0}, {0, 32, 0}, {96, 14, 16}},
    [TYPE_Q4_K] = {{16, 128, 0}, {0, 16, 0}},
    [TYPE_Q5_K] = {{48, 128, 0}, {16, 32, 0}, {0, 16, 0}},
    [TYPE_Q6_K] = {{0, 128, 0}, {128, 64, 0}, {192, 16, 0}, {208, 2, 0}},
    [TYPE_IQ4_XS] = {{8, 128, 0}, {0, 8, 0}},
};

bool qn_gpu_has_type(const Weight *w) {
    return w->uses == USE_VECTOR || fields[w->type->id][0].size ||
           (multiplies(w->type) && !w->type->unpack);
}

static size_t row_stride(const Weight *w) {
    if (!w->type->unpack) return type_bytes(w->type, ROUND_UP((size_t)w->cols, SPAN));
    const Field *f = fields[w->type->id];
    size_t block = 0;
    do block += MAX(f->size, f->room);
    while ((++f)->size);
    return ROUND_UP(block * (w->cols / w->type->block_values), 16);
}

static void regroup(const Weight *w, uint8_t *out, const uint8_t *row, size_t stride) {
    const size_t n_blocks = w->cols / w->type->block_values, size = type_bytes(w->type, w->cols);
    if (!w->type->unpack) {
        memcpy(out, row, size);
        memset(out + size, 0, stride - size);
    }
    for (const Field *f = fields[w->type->id]; f->size; f++)
        for (size_t i = 0; i < n_blocks; i++, out += MAX(f->size, f->room))
            memcpy(out, row + i * w->type->block_bytes + f->at, f->size);
}

/* Some rows on their way to staging memory. */
typedef struct Upload {
    const Weight *weight;
    const WeightData *data;
    size_t row_bytes, stride;
    int first_row, n_rows, task_rows;
    uint8_t *out;
    uint8_t *read; /* task_rows for each thread, unless the rows are mapped */
} Upload;

static void upload_task(void *arg, int task, int thread) {
    const Upload *u = arg;
    const int first = task * u->task_rows, n = MIN(u->task_rows, u->n_rows - first);
    uint8_t *own = u->read ? u->read + u->row_bytes * u->task_rows * thread : NULL;
    const uint8_t *rows = own ? own : u->data->mapped + (u->first_row + first) * u->row_bytes;
    if (own) u->data->read(u->data->arg, u->first_row + first, n, own);
    for (int i = 0; i < n; i++)
        regroup(u->weight, u->out + (first + i) * u->stride, rows + i * u->row_bytes, u->stride);
    if (!own) qn_file_release(rows, n * u->row_bytes);
}

static QuernStatus upload_matrix(const Uploader *to, GpuBuffer *buffer, const Weight *w,
                                 const WeightData *data, QuernError *err) {
    Upload u = {w, data, type_bytes(w->type, w->cols), .stride = row_stride(w)};
    u.task_rows = (int)DIV_UP(TASK_BYTES, u.row_bytes);
    if (!data->mapped) u.read = malloc(u.row_bytes * u.task_rows * qn_pool_threads(data->pool));
    if (!data->mapped && !u.read) return FAIL_MEMORY(err);
    for (; u.first_row < w->rows; u.first_row += u.n_rows) {
        size_t size = (w->rows - u.first_row) * u.stride;
        u.out = to->stage(buffer, u.first_row * u.stride, &size, u.stride);
        if (!u.out) break;
        u.n_rows = (int)(size / u.stride);
        qn_pool_deal(data->pool, DIV_UP(u.n_rows, u.task_rows), upload_task, &u);
    }
    free(u.read);
    return QUERN_OK;
}

static size_t vector_bytes(const Weight *w) {
    return sizeof(float) * w->cols * w->rows;
}

static QuernStatus upload_vector(const Uploader *to, GpuBuffer *buffer, const Weight *w,
                                 const WeightData *data, QuernError *err) {
    uint8_t *values = malloc(vector_bytes(w));
    if (!values) return FAIL_MEMORY(err);
    data->read(data->arg, 0, w->rows, values);
    for (size_t done = 0, size; (size = vector_bytes(w) - done); done += size) {
        uint8_t *out = to->stage(buffer, done, &size, sizeof(float));
        if (!out) break;
        memcpy(out, values + done, size);
    }
    free(values);
    return QUERN_OK;
}

QuernStatus qn_gpu_weight_size(const Uploader *to, const Weight *w, size_t *size, size_t *unit,
                               QuernError *err) {
    if (!qn_gpu_has_type(w))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s cannot run the type %s", to->device,
                    w->type->name);
    const bool is_vector = w->uses == USE_VECTOR;
    *unit = is_vector ? vector_bytes(w) : row_stride(w);
    *size = is_vector ? *unit : *unit * w->rows;
    if (is_vector || *unit <= to->staging) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: rows of %zu bytes are too long", to->device,
                *unit);
}

QuernStatus qn_gpu_upload(const Uploader *to, GpuBuffer *buffer, const Weight *w,
                          const WeightData *data, QuernError *err) {
    return (w->uses == USE_VECTOR ? upload_vector : upload_matrix)(to, buffer, w, data, err);
}
