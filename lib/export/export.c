/* Tensors are cut into pieces of whole rows, and pieces are gathered into batches that lie together
 * in each file. A piece is read once, and becomes a part of every output. While the threads encode
 * one batch, some of them first write the batch before it. */
#include "export/export.h"

#include <assert.h>
#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/output.h"
#include "base/pages.h"
#include "base/pool.h"
#include "export/scan.h"
#include "format/gguf_write.h"
#include "model/source/maker.h"
#include "quant/encode.h"
#include "tokenizer/edits.h"

enum {
    PIECE_VALUES = 1 << 17,     /* unless one row is longer */
    THREAD_BYTES = 2 << 20,     /* of a batch; nothing hides the writing of the last one */
    BATCH_BYTES = 16 << 20,     /* at most for each output, */
    MAX_BATCH_BYTES = 64 << 20, /* and for all, unless one piece is larger */
    BATCH_PIECES = 512,
    CACHE_LINE = 64,
    QUANTIZATION_VERSION = 2,
};

/* What one output makes of a piece. */
typedef struct Part {
    const WeightType *type; /* the new one */
    uint8_t *out;
    int64_t bad_index; /* of the first weight that cannot be stored, or -1 */
    float bad_value;
    TensorError error;
} Part;

typedef struct Piece {
    size_t tensor;
    int64_t first_row, n_rows;
    Part *parts; /* one for each output */
} Piece;

typedef struct Output {
    const ExportParams *params;
    Gguf header;
    GgufWriter *writer;
    Text batch, unwritten; /* the second is the batch before */
    QuernError write_error;
} Output;

typedef struct Export {
    const Source *source;
    const Gguf *model;
    Output *outputs;
    int n_outputs;
    Pool *pool;
    const Scanner *scanner;

    uint8_t *memory; /* two batches, then a piece of input for each thread */
    size_t memory_size, batch_capacity, input_capacity;

    size_t next_tensor; /* where the next piece starts */
    int64_t next_row;
    Piece pieces[BATCH_PIECES];
    Part *parts;
    int n_pieces;
    uint64_t done, total; /* weights */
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
    qn_honour_tokenizer_edits(header, model);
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

/* A clamp's limit is infinite on a side that it leaves open. */
static float largest_copied(const GgufTensor *t) {
    const Text name = text_of(t->name);
    const bool is_limit = text_ends(name, TEXT("put_min")) || text_ends(name, TEXT("put_max"));
    return is_limit ? INFINITY : FLT_MAX;
}

/* A tensor that keeps its type is copied, and decoded only to be checked. */
static void make_part(const Export *e, const Piece *piece, int output, const uint8_t *input) {
    const ExportParams *params = e->outputs[output].params;
    const size_t index = piece->tensor;
    const GgufTensor *t = &e->model->tensors[index];
    Part *p = &piece->parts[output];
    const size_t start = piece->first_row * t->dims[0], n_values = piece->n_rows * t->dims[0];
    const float *columns = params->importance ? params->importance[index] : NULL;
    const bool supplied =
        params->supply && params->supply(params->supply_arg, index, type_bytes(p->type, start),
                                         type_bytes(p->type, n_values), p->out);
    const bool copy = t->type == p->type && !supplied;
    if (copy && input != p->out) memcpy(p->out, input, type_bytes(t->type, n_values));

    const float limit = copy ? largest_copied(t) : p->type->limit;
    const size_t input_size = type_bytes(t->type, n_values);
    const size_t input_step = type_bytes(t->type, MAX_SCANNED);
    const size_t output_step = type_bytes(p->type, MAX_SCANNED);
    for (size_t step = 0, first = 0; first < n_values; step++, first += MAX_SCANNED) {
        const size_t n = MIN(n_values - first, MAX_SCANNED), at = step * input_step;
        _Alignas(CACHE_LINE) float values[MAX_SCANNED], spread[MAX_SCANNED];
        const size_t bad = e->scanner->read(t->type, values, input + at, n, limit);
        if (bad < n) {
            p->bad_index = (int64_t)(first + bad);
            p->bad_value = values[bad];
            return;
        }
        if (copy) continue;
        /* Memory delivers the next step while this one is encoded. */
        for (size_t i = at + input_step; i < MIN(at + 2 * input_step, input_size); i += CACHE_LINE)
            __builtin_prefetch(input + i);
        uint8_t *blocks = p->out + step * output_step;
        const float *importance =
            columns ? spread_importance(spread, columns, t, start + first, n) : NULL;
        if (!supplied) qn_encode_weighted(p->type, blocks, values, importance, n);
        if (params->errors) e->scanner->measure(p->type, &p->error, blocks, values, importance, n);
    }
}

/* An earlier output's part that has the very bytes and errors that this one's would, or NULL. */
static const Part *find_twin(const Export *e, const Piece *piece, int output) {
    const ExportParams *own = e->outputs[output].params;
    for (int i = 0; i < output; i++) {
        const ExportParams *other = e->outputs[i].params;
        if (piece->parts[i].type == piece->parts[output].type && !own->supply && !other->supply &&
            own->importance == other->importance && !own->errors == !other->errors)
            return &piece->parts[i];
    }
    return NULL;
}

/* Rows that are to be encoded are read where they are mapped, if they are. */
static void make_piece(const Export *e, const Piece *piece, uint8_t *buffer) {
    const GgufTensor *t = &e->model->tensors[piece->tensor];
    const size_t row_size = type_bytes(t->type, t->dims[0]), offset = piece->first_row * row_size;
    const bool copied = piece->parts[0].type == t->type && !e->outputs[0].params->supply;
    const uint8_t *mapped = copied ? NULL : qn_source_mapped(e->source, t);
    if (copied) buffer = piece->parts[0].out; /* which saves a copy */
    if (!mapped) qn_source_read(e->source, t, piece->first_row, piece->n_rows, buffer);
    const uint8_t *input = mapped ? mapped + offset : buffer;
    for (int i = 0; i < e->n_outputs; i++) {
        const Part *twin = find_twin(e, piece, i);
        Part *p = &piece->parts[i];
        if (!twin) {
            make_part(e, piece, i, input);
            continue;
        }
        memcpy(p->out, twin->out, type_bytes(p->type, piece->n_rows * t->dims[0]));
        p->error = twin->error;
    }
    if (mapped) qn_release_behind(mapped, offset, piece->n_rows * row_size);
}

/* The first tasks write the batch before, and each of the others encodes a piece. */
static void run_task(void *arg, int task, int thread) {
    Export *e = arg;
    if (task >= e->n_outputs) {
        make_piece(e, &e->pieces[task - e->n_outputs],
                   e->memory + 2 * e->batch_capacity + thread * e->input_capacity);
        return;
    }
    Output *o = &e->outputs[task];
    if (o->writer)
        (void)qn_gguf_writer_append(o->writer, o->unwritten.data, o->unwritten.size,
                                    &o->write_error);
}

static void add_error(TensorError *sums, const TensorError *more) {
    sums->weights += more->weights;
    sums->errors += more->errors;
    sums->important_weights += more->important_weights;
    sums->important_errors += more->important_errors;
}

static QuernStatus check_part(const Export *e, const Piece *piece, const Part *p) {
    if (p->bad_index < 0) return QUERN_OK;
    const GgufTensor *t = &e->model->tensors[piece->tensor];
    const long long row = piece->first_row + p->bad_index / t->dims[0];
    const long long column = p->bad_index % t->dims[0];
    if (isfinite(p->bad_value)) {
        qn_error_set(e->err, QUERN_ERR_FORMAT,
                     "tensor %s: the weight at row %lld, column %lld is %g, too large for %s",
                     t->name, row, column, p->bad_value, p->type->name);
        qn_error_hint(e->err, "give this tensor the type bf16 or f32");
    } else {
        qn_error_set(e->err, QUERN_ERR_FORMAT,
                     "tensor %s: the weight at row %lld, column %lld is %s", t->name, row, column,
                     isnan(p->bad_value) ? "NaN" : "infinite");
    }
    qn_error_prefix(e->err, qn_source_name(e->source));
    return QUERN_ERR_FORMAT;
}

static int64_t rows_per_piece(const GgufTensor *t) {
    return MAX(1, PIECE_VALUES / MAX(1, t->dims[0]));
}

/* The bytes of some rows of a tensor, in all the outputs together. */
static size_t piece_size(const Export *e, size_t tensor, int64_t n_rows) {
    size_t size = 0;
    for (int i = 0; i < e->n_outputs; i++)
        size += type_bytes(new_type(e->model, e->outputs[i].params, tensor),
                           n_rows * e->model->tensors[tensor].dims[0]);
    return size;
}

static void choose_pieces(Export *e) {
    size_t size = 0;
    e->n_pieces = 0;
    while (e->next_tensor < e->model->n_tensors && e->n_pieces < BATCH_PIECES) {
        const GgufTensor *t = &e->model->tensors[e->next_tensor];
        if (!t->size || e->next_row == tensor_rows(t)) {
            e->next_tensor++;
            e->next_row = 0;
            continue;
        }
        const int64_t n_rows = MIN(rows_per_piece(t), tensor_rows(t) - e->next_row);
        size += piece_size(e, e->next_tensor, n_rows);
        if (size > e->batch_capacity) {
            assert(e->n_pieces); /* an empty batch would end the files early */
            return;
        }
        Part *parts = e->parts + (size_t)e->n_pieces * e->n_outputs;
        e->pieces[e->n_pieces++] = (Piece){e->next_tensor, e->next_row, n_rows, parts};
        e->next_row += n_rows;
        e->done += n_rows * t->dims[0];
    }
}

/* Each output's parts lie together, so that one call writes them. */
static void lay_out_parts(Export *e, uint8_t *out) {
    for (int i = 0; i < e->n_outputs; i++) {
        const uint8_t *start = out;
        for (const Piece *piece = e->pieces; piece < e->pieces + e->n_pieces; piece++) {
            const WeightType *type = new_type(e->model, e->outputs[i].params, piece->tensor);
            piece->parts[i] = (Part){.type = type, .out = out, .bad_index = -1};
            out += type_bytes(type, piece->n_rows * e->model->tensors[piece->tensor].dims[0]);
        }
        e->outputs[i].batch = text_at(start, out - start);
    }
}

static QuernStatus finish_batch(Export *e, int output) {
    Output *o = &e->outputs[output];
    if (o->write_error.status) {
        if (e->err) *e->err = o->write_error;
        return o->write_error.status;
    }
    for (const Piece *piece = e->pieces; piece < e->pieces + e->n_pieces; piece++) {
        const Part *p = &piece->parts[output];
        TRY(check_part(e, piece, p));
        if (o->params->errors) add_error(&o->params->errors[piece->tensor], &p->error);
    }
    o->unwritten = o->batch;
    return QUERN_OK;
}

static QuernStatus write_tensors(Export *e) {
    const ExportParams *first = e->outputs[0].params;
    for (int turn = 0;; turn ^= 1) {
        choose_pieces(e);
        lay_out_parts(e, e->memory + turn * e->batch_capacity);
        qn_pool_deal(e->pool, e->n_outputs + e->n_pieces, run_task, e);
        for (int i = 0; i < e->n_outputs; i++) TRY(finish_batch(e, i));
        if (!e->n_pieces) return QUERN_OK;
        if (first->progress) first->progress(first->progress_arg, e->done, e->total);
    }
}

/* Finds how large a piece can be. */
static void survey(Export *e) {
    const size_t each = MIN((size_t)qn_pool_threads(e->pool) * THREAD_BYTES, BATCH_BYTES);
    e->batch_capacity = MIN(e->n_outputs * each, MAX_BATCH_BYTES);
    for (size_t i = 0; i < e->model->n_tensors; i++) {
        const GgufTensor *t = &e->model->tensors[i];
        if (!t->size) continue;
        const int64_t n_rows = MIN(rows_per_piece(t), tensor_rows(t));
        const size_t input_size = type_bytes(t->type, n_rows * t->dims[0]);
        e->batch_capacity = MAX(e->batch_capacity, piece_size(e, i, n_rows));
        e->input_capacity = MAX(e->input_capacity, ROUND_UP(input_size, 64));
        e->total += tensor_rows(t) * t->dims[0];
    }
    e->batch_capacity = ROUND_UP(e->batch_capacity, 64);
}

static QuernStatus check_encoders(const Export *e, const ExportParams *params) {
    for (size_t i = 0; i < e->model->n_tensors; i++) {
        const GgufTensor *t = &e->model->tensors[i];
        const WeightType *type = new_type(e->model, params, i);
        if (type != t->type && !type->encode)
            return FAIL(e->err, QUERN_ERR_UNSUPPORTED,
                        "tensor %s: quern reads %s but cannot write it", t->name, type->name);
    }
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

static QuernStatus open_writer(const Export *e, Output *o, const char *path) {
    GgufWriteParams write = {.shard_tensors = o->params->shard_tensors,
                             .n_shards = o->params->n_shards};
    FileId *inputs = qn_export_inputs(e->source, o->params, &write.n_inputs);
    if (!inputs) return FAIL_MEMORY(e->err);
    write.inputs = inputs;
    if (o->params->keep_split && e->model->n_files > 1) {
        write.shard_tensors = e->model->shard_tensors;
        write.n_shards = e->model->n_files;
    }
    const QuernStatus status = qn_gguf_writer_open(&o->writer, &o->header, path, &write, e->err);
    free(inputs);
    return status;
}

static QuernStatus prepare(Export *e, const ExportTarget *targets, int n_targets) {
    e->model = qn_source_gguf(e->source);
    e->outputs = calloc(n_targets, sizeof(*e->outputs));
    if (!e->outputs) return FAIL_MEMORY(e->err);
    e->n_outputs = n_targets;
    for (int i = 0; i < n_targets; i++) {
        Output *o = &e->outputs[i];
        o->params = targets[i].params;
        TRY(make_header(&o->header, e->model, o->params, e->err));
        TRY(check_encoders(e, o->params));
    }
    return QUERN_OK;
}

static QuernStatus commit(const Export *e) {
    GgufWriter **writers = calloc(e->n_outputs, sizeof(*writers));
    if (!writers) return FAIL_MEMORY(e->err);
    size_t count = 0;
    for (int i = 0; i < e->n_outputs; i++)
        if (e->outputs[i].writer) writers[count++] = e->outputs[i].writer;
    const QuernStatus status = qn_gguf_writer_commit_all(writers, count, e->err);
    free(writers);
    return status;
}

static QuernStatus export(Export *e, const ExportTarget *targets, int n_targets) {
    const ExportParams *first = targets[0].params;
    TRY(prepare(e, targets, n_targets));
    for (int i = 0; i < n_targets; i++) {
        TensorError *errors = targets[i].params->errors;
        if (errors) memset(errors, 0, e->model->n_tensors * sizeof(*errors));
        if (targets[i].path) TRY(open_writer(e, &e->outputs[i], targets[i].path));
    }
    TRY(first->affinity ? qn_pool_placed(&e->pool, first->affinity, e->err)
                        : qn_pool_new(&e->pool, first->threads, e->err));
    survey(e);
    e->scanner = qn_best_scanner();
    e->memory_size = 2 * e->batch_capacity + qn_pool_threads(e->pool) * e->input_capacity;
    e->memory = qn_pages_alloc(e->memory_size);
    e->parts = calloc((size_t)BATCH_PIECES * n_targets, sizeof(*e->parts));
    if (!e->memory || !e->parts) return FAIL_MEMORY(e->err);

    qn_pool_enter(e->pool);
    const QuernStatus status = write_tensors(e);
    qn_pool_leave(e->pool);
    return status ? status : commit(e);
}

static QuernStatus finish(Export *e, QuernStatus status) {
    free(e->parts);
    qn_pages_free(e->memory, e->memory_size);
    qn_pool_free(e->pool);
    for (int i = 0; i < e->n_outputs; i++) {
        qn_gguf_writer_close(e->outputs[i].writer);
        qn_gguf_close(&e->outputs[i].header);
    }
    free(e->outputs);
    return status;
}

QuernStatus qn_export_all(const Source *source, const ExportTarget *targets, int n_targets,
                          QuernError *err) {
    Export e = {.source = source, .err = err};
    return finish(&e, export(&e, targets, n_targets));
}

QuernStatus qn_export(const Source *source, const char *path, const ExportParams *params,
                      QuernError *err) {
    return qn_export_all(source, &(ExportTarget){path, params}, 1, err);
}

/* Standard output may be a file, in which no room can be claimed without a trace. */
static QuernStatus check_stdout_room(const Gguf *header, QuernError *err) {
    struct stat info;
    struct statvfs disk;
    const size_t size = qn_gguf_file_size(header);
    if (fstat(STDOUT_FILENO, &info) || !S_ISREG(info.st_mode) || fstatvfs(STDOUT_FILENO, &disk) ||
        !disk.f_blocks || size <= disk.f_bfree * disk.f_frsize)
        return QUERN_OK;
    errno = ENOSPC;
    return FAIL_ERRNO(err, "standard output: writing %zu bytes", size);
}

static QuernStatus check_path(const Export *e, Output *o, const char *path) {
    if (!path) return QUERN_OK;
    if (qn_is_stdout(path)) return check_stdout_room(&o->header, e->err);
    /* Opening sends the header, which a pipe or a device would not give back. */
    struct stat info;
    const bool is_stream = !stat(path, &info) && !S_ISREG(info.st_mode) && !S_ISDIR(info.st_mode);
    return is_stream ? QUERN_OK : open_writer(e, o, path);
}

QuernStatus qn_export_check_all(const Source *source, const ExportTarget *targets, int n_targets,
                                QuernError *err) {
    Export e = {.source = source, .err = err};
    QuernStatus status = prepare(&e, targets, n_targets);
    for (int i = 0; i < n_targets && !status; i++)
        status = check_path(&e, &e.outputs[i], targets[i].path);
    return finish(&e, status);
}

QuernStatus qn_export_check(const Source *source, const char *path, const ExportParams *params,
                            QuernError *err) {
    return qn_export_check_all(source, &(ExportTarget){path, params}, 1, err);
}
