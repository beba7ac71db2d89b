/* The GGUF format has the f32 tensors NAME.in_sum2 and NAME.counts for each entry.
 *
 * The old one is a run of 32-bit numbers, and of strings that start with their length: the number
 * of entries; for each its name, its chunks, its number of values, and each value's mean times the
 * chunks; and then, perhaps, the chunks in all and the text's name. */
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/output.h"
#include "format/gguf_write.h"
#include "format/imatrix.h"
#include "format/sniff.h"

enum { USUAL_CHUNK_SIZE = 512 };

static const char sums_suffix[] = ".in_sum2", counts_suffix[] = ".counts";
static const char datasets_key[] = "imatrix.datasets", chunks_key[] = "imatrix.chunk_count",
                  chunk_size_key[] = "imatrix.chunk_size";

/* Reading */

/* Adds stored floats to `to`. A single one stands for all. */
static QuernStatus add_floats(double *to, size_t n, const uint8_t *from, size_t n_stored,
                              double factor, const char *name, QuernError *err) {
    for (size_t i = 0; i < n; i++) {
        float value;
        memcpy(&value, from + i % n_stored * sizeof(value), sizeof(value));
        if (!(value >= 0 && value <= FLT_MAX))
            return FAIL(err, QUERN_ERR_FORMAT, "entry %s: value %zu is %g", name, i, value);
        to[i] += value * factor;
    }
    return QUERN_OK;
}

/* Writes what stands before `suffix`, if the tensor's name ends with that. */
static bool stem_of(char *stem, const GgufTensor *t, const char *suffix) {
    const int length = (int)strlen(t->name) - (int)strlen(suffix);
    if (length <= 0 || strcmp(t->name + length, suffix) != 0) return false;
    snprintf(stem, GGUF_MAX_NAME + 1, "%.*s", length, t->name);
    return true;
}

static QuernStatus merge_tensor(Imatrix *imatrix, const Gguf *file, const GgufTensor *t,
                                size_t *n_merged, QuernError *err) {
    char name[GGUF_MAX_NAME + 1], other_name[sizeof(name) + sizeof(sums_suffix)];
    const bool is_sums = stem_of(name, t, sums_suffix);
    if (!is_sums && !stem_of(name, t, counts_suffix)) return QUERN_OK;
    snprintf(other_name, sizeof(other_name), "%s%s", name, is_sums ? counts_suffix : sums_suffix);
    const GgufTensor *other = qn_gguf_tensor(file, other_name);
    if (!other) return FAIL(err, QUERN_ERR_FORMAT, "tensor %s is missing", other_name);
    if (!is_sums) return QUERN_OK;
    if (t->type->id != TYPE_F32 || other->type->id != TYPE_F32)
        return FAIL(err, QUERN_ERR_FORMAT, "entry %s: its tensors are not f32", name);

    ImatrixEntry *e;
    const size_t n_sums = t->size / sizeof(float), n_counts = other->size / sizeof(float);
    TRY(qn_imatrix_entry(imatrix, name, n_sums, n_counts, &e, err));
    TRY(add_floats(e->sums, n_sums, t->data, n_sums, 1, name, err));
    ++*n_merged;
    return add_floats(e->counts, e->n_counts, other->data, n_counts, 1, other_name, err);
}

static int32_t count_key(const Gguf *file, const char *name) {
    int64_t value;
    return qn_gguf_int(qn_gguf_key(file, name), 0, &value) ? MAX(0, MIN(value, INT32_MAX)) : 0;
}

static QuernStatus merge_gguf(Imatrix *imatrix, const Gguf *file, QuernError *err) {
    size_t n_merged = 0;
    for (size_t i = 0; i < file->n_tensors; i++)
        TRY(merge_tensor(imatrix, file, &file->tensors[i], &n_merged, err));
    if (!n_merged)
        return FAIL(err, QUERN_ERR_FORMAT, "is a GGUF file, but not an importance matrix");
    Text name;
    for (size_t i = 0; qn_gguf_text(qn_gguf_key(file, datasets_key), i, &name); i++)
        TRY(qn_imatrix_add_dataset(imatrix, name, err));
    const int32_t chunk_size = count_key(file, chunk_size_key);
    imatrix->n_tokens += (double)count_key(file, chunks_key) * chunk_size;
    if (!imatrix->chunk_size) imatrix->chunk_size = chunk_size;
    return QUERN_OK;
}

typedef struct Cursor {
    const MappedFile *file;
    size_t at;
} Cursor;

static QuernStatus take_bytes(Cursor *c, size_t size, const uint8_t **bytes, QuernError *err) {
    if (size > c->file->size - c->at)
        return FAIL(err, QUERN_ERR_FORMAT, "is incomplete: it has %zu bytes and needs at least %zu",
                    c->file->size, c->at + size);
    *bytes = c->file->data + c->at;
    c->at += size;
    return QUERN_OK;
}

static QuernStatus take_count(Cursor *c, uint32_t least, uint32_t most, const char *what,
                              uint32_t *count, QuernError *err) {
    const uint8_t *bytes;
    TRY(take_bytes(c, sizeof(*count), &bytes, err));
    memcpy(count, bytes, sizeof(*count));
    if (*count >= least && *count <= most) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT,
                "is not a sound importance matrix: byte %zu gives %u as %s, not %u to %u",
                c->at - sizeof(*count), *count, what, least, most);
}

static QuernStatus merge_old_entry(Imatrix *imatrix, Cursor *c, QuernError *err) {
    char name[GGUF_MAX_NAME + 1] = "";
    uint32_t length, chunks, n_sums;
    const uint8_t *bytes;
    TRY(take_count(c, 1, GGUF_MAX_NAME, "a name's length", &length, err));
    TRY(take_bytes(c, length, &bytes, err));
    memcpy(name, bytes, length);
    TRY(take_count(c, 0, INT32_MAX, "a number of chunks", &chunks, err));
    TRY(take_count(c, 1, INT32_MAX, "a number of values", &n_sums, err));
    TRY(take_bytes(c, n_sums * sizeof(float), &bytes, err));

    ImatrixEntry *e;
    TRY(qn_imatrix_entry(imatrix, name, n_sums, 1, &e, err));
    for (size_t i = 0; i < e->n_counts; i++)
        e->counts[i] += (double)MAX(chunks, 1) * imatrix->chunk_size;
    return add_floats(e->sums, n_sums, bytes, n_sums, imatrix->chunk_size, name, err);
}

static QuernStatus merge_old(Imatrix *imatrix, const MappedFile *file, QuernError *err) {
    Cursor c = {file, 0};
    uint32_t n_entries, chunks, length;
    const uint8_t *name;
    if (!imatrix->chunk_size) imatrix->chunk_size = USUAL_CHUNK_SIZE;
    TRY(take_count(&c, 1, MAX_IMATRIX_ENTRIES, "the number of entries", &n_entries, err));
    for (uint32_t i = 0; i < n_entries; i++) TRY(merge_old_entry(imatrix, &c, err));
    if (c.at == file->size) return QUERN_OK;
    TRY(take_count(&c, 0, INT32_MAX, "the number of chunks", &chunks, err));
    imatrix->n_tokens += (double)chunks * imatrix->chunk_size;
    if (c.at == file->size) return QUERN_OK;
    TRY(take_count(&c, 0, INT32_MAX, "a name's length", &length, err));
    TRY(take_bytes(&c, length, &name, err));
    return length ? qn_imatrix_add_dataset(imatrix, (Text){(const char *)name, length}, err)
                  : QUERN_OK;
}

static QuernStatus merge_file(Imatrix *imatrix, const MappedFile *file, const char *path,
                              QuernError *err) {
    QuernStatus status;
    if (file->size >= 4 && !memcmp(file->data, "GGUF", 4)) {
        Gguf gguf;
        TRY(qn_gguf_open(&gguf, path, err));
        status = merge_gguf(imatrix, &gguf, err);
        qn_gguf_close(&gguf);
    } else {
        /* A number of entries ends in zeros, but its first bytes can spell another kind's magic. */
        if (file->size < 4 || file->data[2] || file->data[3])
            TRY(qn_refuse_other_kind(file->data, file->size, path, "an importance matrix", err));
        status = merge_old(imatrix, file, err);
    }
    if (status) qn_error_prefix(err, path);
    return status;
}

QuernStatus qn_imatrix_merge(Imatrix *imatrix, const char *path, QuernError *err) {
    MappedFile file;
    TRY(qn_file_map(&file, path, err));
    const QuernStatus status = merge_file(imatrix, &file, path, err);
    qn_file_unmap(&file);
    return status;
}

/* Writing */

typedef struct ImatrixWriter {
    const Imatrix *imatrix;
    float *floats; /* room for the largest entry */
    Text *datasets;
    Gguf header;
    GgufWriter *writer;
    OutputFile *file;
    QuernError *err;
} ImatrixWriter;

static QuernStatus narrow(ImatrixWriter *w, const ImatrixEntry *e, size_t i, double value) {
    if (!(value <= FLT_MAX))
        return FAIL(w->err, QUERN_ERR_FORMAT, "entry %s: value %zu is %g, which f32 cannot hold",
                    e->name, i, value);
    w->floats[i] = (float)value;
    return QUERN_OK;
}

static QuernStatus add_record(ImatrixWriter *w, const ImatrixEntry *e, const char *suffix,
                              size_t n) {
    char name[sizeof(e->name) + sizeof(sums_suffix)];
    snprintf(name, sizeof(name), "%s%s", e->name, suffix);
    const int64_t dims[] = {(int64_t)(n / e->n_counts), (int64_t)e->n_counts};
    const int n_dims = e->n_counts > 1 ? 2 : 1;
    return qn_gguf_add_tensor(&w->header, name, qn_type(TYPE_F32), n_dims, dims, w->err);
}

static QuernStatus append(ImatrixWriter *w, const ImatrixEntry *e, const double *values, size_t n) {
    for (size_t i = 0; i < n; i++) TRY(narrow(w, e, i, values[i]));
    return qn_gguf_writer_append(w->writer, w->floats, n * sizeof(float), w->err);
}

static QuernStatus write_gguf(ImatrixWriter *w, const char *path, const GgufWriteParams *params) {
    const Imatrix *m = w->imatrix;
    const GgufKey datasets = {datasets_key, GGUF_STRING, true, m->n_datasets, w->datasets};
    TRY(qn_gguf_set_string(&w->header, "general.type", "imatrix", w->err));
    TRY(qn_gguf_set(&w->header, datasets, w->err));
    TRY(qn_gguf_set_u32(&w->header, chunks_key, qn_imatrix_chunks(m), w->err));
    TRY(qn_gguf_set_u32(&w->header, chunk_size_key, MAX(m->chunk_size, 1), w->err));
    for (size_t i = 0; i < m->n_entries; i++) {
        TRY(add_record(w, &m->entries[i], sums_suffix, m->entries[i].n_sums));
        TRY(add_record(w, &m->entries[i], counts_suffix, m->entries[i].n_counts));
    }
    TRY(qn_gguf_writer_open(&w->writer, &w->header, path, params, w->err));
    for (size_t i = 0; i < m->n_entries; i++) {
        const ImatrixEntry *e = &m->entries[i];
        TRY(append(w, e, e->sums, e->n_sums));
        TRY(append(w, e, e->counts, e->n_counts));
    }
    return qn_gguf_writer_commit(w->writer, w->err);
}

static QuernStatus put_count(ImatrixWriter *w, size_t count) {
    return qn_output_write(w->file, &(uint32_t){(uint32_t)count}, sizeof(uint32_t), w->err);
}

static QuernStatus put_string(ImatrixWriter *w, const char *text) {
    TRY(put_count(w, strlen(text)));
    return qn_output_write(w->file, text, strlen(text), w->err);
}

static QuernStatus write_old(ImatrixWriter *w, const char *path, const GgufWriteParams *params) {
    const Imatrix *m = w->imatrix;
    TRY(qn_output_open(&w->file, path, params->inputs, params->n_inputs, w->err));
    TRY(put_count(w, m->n_entries));
    for (size_t k = 0; k < m->n_entries; k++) {
        const ImatrixEntry *e = &m->entries[k];
        double most = 1;
        for (size_t i = 0; i < e->n_counts; i++) most = fmax(most, e->counts[i]);
        const double chunks = fmin(ceil(most / MAX(m->chunk_size, 1)), INT32_MAX);
        TRY(put_string(w, e->name));
        TRY(put_count(w, (size_t)chunks));
        TRY(put_count(w, e->n_sums));
        for (size_t i = 0; i < e->n_sums; i++) TRY(narrow(w, e, i, qn_imatrix_mean(e, i) * chunks));
        TRY(qn_output_write(w->file, w->floats, e->n_sums * sizeof(float), w->err));
    }
    TRY(put_count(w, qn_imatrix_chunks(m)));
    TRY(put_string(w, m->n_datasets ? m->datasets[m->n_datasets - 1] : ""));
    return qn_output_commit(w->file, w->err);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const ImatrixEntry *)a)->name, ((const ImatrixEntry *)b)->name);
}

QuernStatus qn_imatrix_write(Imatrix *imatrix, const char *path, ImatrixFormat format,
                             const FileId *inputs, size_t n_inputs, QuernError *err) {
    if (!imatrix->n_entries) return FAIL(err, QUERN_ERR_ARGUMENT, "%s: there are no entries", path);
    qsort(imatrix->entries, imatrix->n_entries, sizeof(ImatrixEntry), compare_names);
    size_t largest = 1;
    for (size_t i = 0; i < imatrix->n_entries; i++)
        largest = MAX(largest, imatrix->entries[i].n_sums);
    ImatrixWriter w = {.imatrix = imatrix,
                       .floats = calloc(largest, sizeof(float)),
                       .datasets = calloc(imatrix->n_datasets + 1, sizeof(Text)),
                       .err = err};
    for (size_t i = 0; w.datasets && i < imatrix->n_datasets; i++)
        w.datasets[i] = (Text){imatrix->datasets[i], strlen(imatrix->datasets[i])};

    const GgufWriteParams params = {.inputs = inputs, .n_inputs = n_inputs};
    QuernStatus status;
    if (!w.floats || !w.datasets)
        status = FAIL_MEMORY(err);
    else if (format == IMATRIX_DAT)
        status = write_old(&w, path, &params);
    else
        status = write_gguf(&w, path, &params);
    qn_output_close(w.file);
    qn_gguf_writer_close(w.writer);
    qn_gguf_close(&w.header);
    free(w.datasets);
    free(w.floats);
    return status;
}
