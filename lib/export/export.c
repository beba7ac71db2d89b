/* Tensors are cut into pieces of whole rows, and pieces are gathered into batches that lie together
 * in the file. While the threads encode one batch, one of them first writes the batch before it. */
#include "export/export.h"

#include <assert.h>
#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/half.h"
#include "base/output.h"
#include "base/pages.h"
#include "base/pool.h"
#include "format/gguf_write.h"
#include "quant/encode.h"
#include "quant/lanes.h"

enum {
    PIECE_VALUES = 1 << 17, /* unless one row is longer */
    STEP_VALUES = 1 << 11,  /* floats at a time, so that they stay in the first-level cache */
    BATCH_BYTES = 16 << 20,
    BATCH_PIECES = 512,
    QUANTIZATION_VERSION = 2,
};

typedef struct Piece {
    const GgufTensor *tensor; /* the source's */
    const WeightType *type;   /* the new one */
    int64_t first_row, n_rows;
    uint8_t *out;
    int64_t bad_index; /* of the first weight that cannot be stored, or -1 */
    float bad_value;
    TensorError error;
} Piece;

typedef struct Export {
    const Source *source;
    const ExportParams *params;
    Gguf header;
    GgufWriter *writer;
    Pool *pool;

    uint8_t *memory; /* two batches, then a piece of input for each thread */
    size_t memory_size, batch_capacity, input_capacity;

    size_t next_tensor; /* where the next piece starts */
    int64_t next_row;
    Piece pieces[BATCH_PIECES];
    int n_pieces;
    uint64_t done, total; /* weights */

    const uint8_t *unwritten; /* the batch before */
    size_t unwritten_size;
    QuernStatus write_status;
    QuernError *err;
} Export;

static const WeightType *new_type(const Gguf *model, const ExportParams *params, size_t i) {
    return params->types ? params->types[i] : model->tensors[i].type;
}

static QuernStatus make_header(Gguf *header, const Gguf *model, const ExportParams *params,
                               QuernError *err) {
    for (size_t i = 0; i < model->n_keys; i++) TRY(qn_gguf_set(header, model->keys[i], err));
    if (params->preset) {
        TRY(qn_gguf_set_u32(header, "general.quantization_version", QUANTIZATION_VERSION, err));
        TRY(qn_gguf_set_u32(header, "general.file_type", params->preset->id, err));
    }
    for (size_t i = 0; i < params->n_keys; i++) TRY(qn_gguf_set(header, params->keys[i], err));
    for (size_t i = 0; i < model->n_tensors; i++) {
        const GgufTensor *t = &model->tensors[i];
        const WeightType *type = new_type(model, params, i);
        TRY(qn_gguf_add_tensor(header, t->name, type, t->n_dims, t->dims, err));
    }
    return QUERN_OK;
}

QuernStatus qn_export_size(const Source *source, const ExportParams *params, size_t *size,
                           QuernError *err) {
    Gguf header = {0};
    const QuernStatus status = make_header(&header, qn_source_gguf(source), params, err);
    if (!status) *size = qn_gguf_file_size(&header);
    qn_gguf_close(&header);
    TRY(status);
    return *size ? QUERN_OK
                 : FAIL(err, QUERN_ERR_ARGUMENT, "general.alignment: not a valid alignment");
}

/* Returns n if every magnitude is within the limit. As integers, NaNs lie beyond infinity. */
static size_t first_beyond(const float *values, size_t n, float limit) {
    const int32_t limit_bits = (int32_t)f32_bits(limit);
    int32_t any = 0;
    for (size_t i = 0; i < n; i++) any |= limit_bits - (int32_t)(f32_bits(values[i]) & INT32_MAX);
    if (any >= 0) return n;
    size_t i = 0;
    while (i < n && fabsf(values[i]) <= limit) i++;
    return i;
}

/* Adds up x^2 and (x - y)^2, each times its importance if there is one, in a fixed order. */
static ALWAYS_INLINE void add_squares(double *weights, double *errors, const float *x,
                                      const float *y, const float *importance, size_t n) {
    Floats xx = {0}, ee = {0};
    size_t i = 0;
    for (; i + LANES <= n; i += LANES) {
        const Floats w = importance ? load_floats(importance + i) : splat(1);
        const Floats value = load_floats(x + i), e = value - load_floats(y + i);
        xx += w * value * value;
        ee += w * e * e;
    }
    for (; i < n; i++) {
        const float w = importance ? importance[i] : 1, e = x[i] - y[i];
        xx[0] += w * x[i] * x[i];
        ee[0] += w * e * e;
    }
    for (int l = 0; l < LANES; l++) {
        *weights += xx[l];
        *errors += ee[l];
    }
}

static void measure(Piece *p, const uint8_t *blocks, const float *values, const float *importance,
                    size_t n) {
    float stored[STEP_VALUES];
    TensorError *sums = &p->error;
    assert(n <= STEP_VALUES);
    qn_decode(p->type, stored, blocks, n);
    add_squares(&sums->weights, &sums->errors, values, stored, NULL, n);
    if (importance)
        add_squares(&sums->important_weights, &sums->important_errors, values, stored, importance,
                    n);
}

/* The importance of n weights, from number `first` of a tensor, given that of its columns. */
static const float *spread_importance(float *out, const float *columns, const GgufTensor *t,
                                      size_t first, size_t n) {
    const size_t width = t->dims[0];
    for (size_t done = 0, count; done < n; done += count) {
        const size_t row = (first + done) / width, column = (first + done) % width;
        const size_t matrix = row / t->dims[1] % t->dims[2];
        count = MIN(n - done, width - column);
        memcpy(out + done, columns + matrix * width + column, count * sizeof(float));
    }
    return out;
}

/* A tensor that keeps its type is copied, and decoded only to be checked. */
static void make_piece(const Export *e, Piece *p, uint8_t *input) {
    const ExportParams *params = e->params;
    const GgufTensor *t = p->tensor;
    const size_t index = t - qn_source_gguf(e->source)->tensors;
    const size_t start = p->first_row * t->dims[0], n_values = p->n_rows * t->dims[0];
    const float *columns = params->importance ? params->importance[index] : NULL;
    const bool supplied =
        params->supply && params->supply(params->supply_arg, index, type_bytes(p->type, start),
                                         type_bytes(p->type, n_values), p->out);
    const bool copy = t->type == p->type && !supplied;
    if (copy) input = p->out;
    qn_source_read(e->source, t, p->first_row, p->n_rows, input);

    for (size_t first = 0; first < n_values; first += STEP_VALUES) {
        const size_t n = MIN(n_values - first, STEP_VALUES);
        float values[STEP_VALUES], spread[STEP_VALUES];
        qn_decode(t->type, values, input + type_bytes(t->type, first), n);
        const size_t bad = first_beyond(values, n, copy ? FLT_MAX : p->type->limit);
        if (bad < n) {
            p->bad_index = (int64_t)(first + bad);
            p->bad_value = values[bad];
            return;
        }
        if (copy) continue;
        uint8_t *blocks = p->out + type_bytes(p->type, first);
        const float *importance =
            columns ? spread_importance(spread, columns, t, start + first, n) : NULL;
        if (!supplied) qn_encode_weighted(p->type, blocks, values, importance, n);
        if (params->errors) measure(p, blocks, values, importance, n);
    }
}

/* Task 0 writes the batch before, and each of the others encodes a piece. */
static void run_task(void *arg, int task, int thread) {
    Export *e = arg;
    if (task)
        make_piece(e, &e->pieces[task - 1],
                   e->memory + 2 * e->batch_capacity + thread * e->input_capacity);
    else if (e->unwritten_size && e->writer)
        e->write_status = qn_gguf_writer_append(e->writer, e->unwritten, e->unwritten_size, e->err);
}

static void add_error(const Export *e, const Piece *p) {
    TensorError *sums = &e->params->errors[p->tensor - qn_source_gguf(e->source)->tensors];
    sums->weights += p->error.weights;
    sums->errors += p->error.errors;
    sums->important_weights += p->error.important_weights;
    sums->important_errors += p->error.important_errors;
}

static QuernStatus check_piece(const Export *e, const Piece *p) {
    if (p->bad_index < 0) return QUERN_OK;
    const long long row = p->first_row + p->bad_index / p->tensor->dims[0];
    const long long column = p->bad_index % p->tensor->dims[0];
    if (isfinite(p->bad_value)) {
        qn_error_set(e->err, QUERN_ERR_FORMAT,
                     "tensor %s: the weight at row %lld, column %lld is %g, too large for %s",
                     p->tensor->name, row, column, p->bad_value, p->type->name);
        qn_error_hint(e->err, "give this tensor the type bf16 or f32");
    } else {
        qn_error_set(e->err, QUERN_ERR_FORMAT,
                     "tensor %s: the weight at row %lld, column %lld is %s", p->tensor->name, row,
                     column, isnan(p->bad_value) ? "NaN" : "infinite");
    }
    qn_error_prefix(e->err, qn_source_name(e->source));
    return QUERN_ERR_FORMAT;
}

static int64_t rows_per_piece(const GgufTensor *t) {
    return MAX(1, PIECE_VALUES / MAX(1, t->dims[0]));
}

/* Lays out the next pieces in `out`, and returns their size. */
static size_t plan_batch(Export *e, uint8_t *out) {
    const Gguf *model = qn_source_gguf(e->source);
    size_t size = 0;
    e->n_pieces = 0;
    while (e->next_tensor < model->n_tensors && e->n_pieces < BATCH_PIECES) {
        const GgufTensor *t = &model->tensors[e->next_tensor];
        if (!t->size || e->next_row == tensor_rows(t)) {
            e->next_tensor++;
            e->next_row = 0;
            continue;
        }
        const WeightType *type = new_type(model, e->params, e->next_tensor);
        const int64_t n_rows = MIN(rows_per_piece(t), tensor_rows(t) - e->next_row);
        const size_t piece_size = type_bytes(type, n_rows * t->dims[0]);
        assert(piece_size <= e->batch_capacity); /* or an empty batch would end the file early */
        if (size + piece_size > e->batch_capacity) break;
        e->pieces[e->n_pieces++] =
            (Piece){t, type, e->next_row, n_rows, out + size, .bad_index = -1};
        size += piece_size;
        e->next_row += n_rows;
        e->done += n_rows * t->dims[0];
    }
    return size;
}

static QuernStatus write_tensors(Export *e) {
    for (int turn = 0;; turn ^= 1) {
        uint8_t *batch = e->memory + turn * e->batch_capacity;
        const size_t size = plan_batch(e, batch);
        qn_pool_deal(e->pool, 1 + e->n_pieces, run_task, e);
        TRY(e->write_status);
        if (!e->n_pieces) return QUERN_OK;
        for (int i = 0; i < e->n_pieces; i++) TRY(check_piece(e, &e->pieces[i]));
        for (int i = 0; i < e->n_pieces && e->params->errors; i++) add_error(e, &e->pieces[i]);
        e->unwritten = batch;
        e->unwritten_size = size;
        if (e->params->progress) e->params->progress(e->params->progress_arg, e->done, e->total);
    }
}

/* Checks that there is an encoder for each tensor, and finds how large a piece can be. */
static QuernStatus survey(Export *e) {
    const Gguf *model = qn_source_gguf(e->source);
    e->batch_capacity = BATCH_BYTES;
    for (size_t i = 0; i < model->n_tensors; i++) {
        const GgufTensor *t = &model->tensors[i];
        const WeightType *type = new_type(model, e->params, i);
        if (type != t->type && !type->encode)
            return FAIL(e->err, QUERN_ERR_UNSUPPORTED,
                        "tensor %s: quern reads %s but cannot write it", t->name, type->name);
        if (!t->size) continue;
        const size_t n_values = MIN(rows_per_piece(t), tensor_rows(t)) * t->dims[0];
        e->batch_capacity = MAX(e->batch_capacity, type_bytes(type, n_values));
        e->input_capacity = MAX(e->input_capacity, ROUND_UP(type_bytes(t->type, n_values), 64));
        e->total += tensor_rows(t) * t->dims[0];
    }
    e->batch_capacity = ROUND_UP(e->batch_capacity, 64);
    return QUERN_OK;
}

FileId *qn_export_inputs(const Source *source, const ExportParams *params, size_t *n_inputs) {
    size_t n_own;
    const FileId *own = qn_source_files(source, &n_own);
    *n_inputs = n_own + params->n_inputs;
    FileId *inputs = calloc(*n_inputs + 1, sizeof(FileId));
    for (size_t i = 0; inputs && i < *n_inputs; i++)
        inputs[i] = i < n_own ? own[i] : params->inputs[i - n_own];
    return inputs;
}

static QuernStatus open_writer(Export *e, const char *path) {
    const Gguf *model = qn_source_gguf(e->source);
    const ExportParams *params = e->params;
    GgufWriteParams write = {.shard_tensors = params->shard_tensors, .n_shards = params->n_shards};
    FileId *inputs = qn_export_inputs(e->source, params, &write.n_inputs);
    if (!inputs) return FAIL_MEMORY(e->err);
    write.inputs = inputs;
    if (params->keep_split && model->n_files > 1) {
        write.shard_tensors = model->shard_tensors;
        write.n_shards = model->n_files;
    }
    const QuernStatus status = qn_gguf_writer_open(&e->writer, &e->header, path, &write, e->err);
    free(inputs);
    return status;
}

static QuernStatus prepare(Export *e, const char *path) {
    TRY(make_header(&e->header, qn_source_gguf(e->source), e->params, e->err));
    TRY(survey(e));
    return path ? open_writer(e, path) : QUERN_OK;
}

static QuernStatus export(Export *e, const char *path) {
    TRY(prepare(e, path));
    TRY(qn_pool_new(&e->pool, e->params->threads, e->err));
    e->memory_size = 2 * e->batch_capacity + qn_pool_threads(e->pool) * e->input_capacity;
    e->memory = qn_pages_alloc(e->memory_size);
    if (!e->memory) return FAIL_MEMORY(e->err);

    for (size_t i = 0; e->params->errors && i < e->header.n_tensors; i++)
        e->params->errors[i] = (TensorError){0};
    TRY(write_tensors(e));
    return path ? qn_gguf_writer_commit(e->writer, e->err) : QUERN_OK;
}

static QuernStatus finish(Export *e, QuernStatus status) {
    qn_pages_free(e->memory, e->memory_size);
    qn_pool_free(e->pool);
    qn_gguf_writer_close(e->writer);
    qn_gguf_close(&e->header);
    return status;
}

QuernStatus qn_export(const Source *source, const char *path, const ExportParams *params,
                      QuernError *err) {
    Export e = {.source = source, .params = params, .err = err};
    return finish(&e, export(&e, path));
}

/* Standard output may be a file, in which no room can be claimed without a trace. */
static QuernStatus check_stdout_room(const Export *e) {
    struct stat info;
    struct statvfs disk;
    const size_t size = qn_gguf_file_size(&e->header);
    if (fstat(STDOUT_FILENO, &info) || !S_ISREG(info.st_mode) || fstatvfs(STDOUT_FILENO, &disk) ||
        !disk.f_blocks || size <= disk.f_bfree * disk.f_frsize)
        return QUERN_OK;
    errno = ENOSPC;
    return FAIL_ERRNO(e->err, "standard output: writing %zu bytes", size);
}

QuernStatus qn_export_check(const Source *source, const char *path, const ExportParams *params,
                            QuernError *err) {
    Export e = {.source = source, .params = params, .err = err};
    /* Opening sends the header, which a pipe or a device would not give back. */
    struct stat info;
    const bool is_stream =
        path && (qn_is_stdout(path) ||
                 (!stat(path, &info) && !S_ISREG(info.st_mode) && !S_ISDIR(info.st_mode)));
    QuernStatus status = prepare(&e, is_stream ? NULL : path);
    if (!status && path && qn_is_stdout(path)) status = check_stdout_room(&e);
    return finish(&e, status);
}
