#include "train/saved_run.h"

#include <assert.h>
#include <stdlib.h>
#include <zlib.h>

#define MAGIC "QNTRAIN\n"
enum { VERSION = 1, MAX_SETTINGS = 256 };

static_assert(sizeof(SavedHeader) == 120 && sizeof(Losses) == 16, "the layout of version 1");

static size_t file_size(const SavedHeader *h) {
    return sizeof(*h) + h->n_settings * sizeof(RunSetting) +
           ((size_t)h->progress.step + 1) * sizeof(Losses) +
           (2 + h->n_moments) * h->n_values * sizeof(float) + sizeof(uint32_t);
}

/* Reading */

static QuernStatus map_saved_run(MappedFile *file, const char *path, QuernError *err) {
    TRY(qn_file_map(file, path, err));
    if (text_starts(text_at(file->data, file->size), TEXT(MAGIC))) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: is not the state of a training run", path);
}

QuernStatus qn_saved_run_sniff(const char *path, QuernError *err) {
    MappedFile file = {0};
    const QuernStatus status = map_saved_run(&file, path, err);
    qn_file_unmap(&file);
    return status;
}

static QuernStatus damaged(const SavedRun *saved, QuernError *err) {
    return FAIL(err, QUERN_ERR_FORMAT, "%s: is damaged or incomplete", saved->path);
}

static bool is_sound(const SavedHeader *h, size_t size) {
    const TrainProgress *p = &h->progress;
    if (p->step < 0 || p->step > MAX_TRAIN_STEPS) return false;
    if (p->judged != p->step && p->judged != p->step - 1) return false;
    if (p->kept_step < -1 || p->kept_step > p->step) return false;
    return h->n_settings <= MAX_SETTINGS && h->n_moments <= 2 && h->n_values <= size &&
           file_size(h) == size;
}

QuernStatus qn_saved_run_open(SavedRun *saved, const char *path, QuernError *err) {
    *saved = (SavedRun){.path = path};
    const MappedFile *file = &saved->file;
    TRY(map_saved_run(&saved->file, path, err));
    if (file->size < sizeof(SavedHeader)) return damaged(saved, err);
    memcpy(&saved->header, file->data, sizeof(SavedHeader));
    if (saved->header.version != VERSION)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: has version %u, and this release reads %d",
                    path, saved->header.version, VERSION);
    if (!is_sound(&saved->header, file->size)) return damaged(saved, err);
    uint32_t sum;
    memcpy(&sum, file->data + file->size - sizeof(sum), sizeof(sum));
    const bool is_whole = sum == crc32_z(0, file->data, file->size - sizeof(sum));
    qn_file_release(file->data, file->size);
    return is_whole ? QUERN_OK : damaged(saved, err);
}

static const RunSetting *saved_settings(const SavedRun *saved) {
    return (const RunSetting *)(saved->file.data + sizeof(SavedHeader));
}

QuernStatus qn_saved_run_check(const SavedRun *saved, const RunIdentity *run, QuernError *err) {
    if (run->n_settings > saved->header.n_settings) return damaged(saved, err);
    for (size_t i = 0; i < run->n_settings; i++) {
        const RunSetting *ours = &run->settings[i], *theirs = &saved_settings(saved)[i];
        if (strncmp(ours->name, theirs->name, sizeof(ours->name)) != 0) return damaged(saved, err);
        if (!strncmp(ours->value, theirs->value, sizeof(ours->value))) continue;
        if (ours->name[0] != '-')
            return FAIL(err, QUERN_ERR_ARGUMENT, "%s: was saved for %s", saved->path, ours->name);
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: was saved with %s %.*s, not %s", saved->path,
                    ours->name, (int)sizeof(theirs->value), theirs->value, ours->value);
    }
    return QUERN_OK;
}

/* What follows the settings. */
enum { N_ARRAYS = 4 };

typedef struct SavedArray {
    void *data;
    size_t size;
} SavedArray;

static void list_arrays(SavedArray arrays[N_ARRAYS], const TrainLoop *t) {
    const size_t size = t->parameters->count * sizeof(float);
    arrays[0] = (SavedArray){t->losses, ((size_t)t->progress.step + 1) * sizeof(Losses)};
    arrays[1] = (SavedArray){t->parameters->values, size};
    arrays[2] = (SavedArray){t->kept, size};
    arrays[3] = (SavedArray){t->moments, count_moments(&t->params.optimizer) * size};
}

QuernStatus qn_saved_run_restore(const SavedRun *saved, TrainLoop *t, QuernError *err) {
    const SavedHeader *h = &saved->header;
    if (h->n_values != t->parameters->count ||
        h->n_moments != count_moments(&t->params.optimizer) ||
        h->progress.step > t->params.schedule.n_steps)
        return damaged(saved, err);
    t->progress = h->progress;
    SavedArray arrays[N_ARRAYS];
    list_arrays(arrays, t);
    const uint8_t *at = (const uint8_t *)(saved_settings(saved) + h->n_settings);
    for (size_t i = 0; i < N_ARRAYS; at += arrays[i++].size) {
        memcpy(arrays[i].data, at, arrays[i].size);
        qn_file_release(at, arrays[i].size);
    }
    /* The order of the texts follows from the seed. */
    for (int32_t step = 0; step < t->progress.step; step++)
        qn_loader_next(&t->loader, t->params.limits);
    return QUERN_OK;
}

/* Writing */

static SavedHeader header_of(const TrainLoop *t, const RunIdentity *run) {
    SavedHeader header = {.version = VERSION,
                          .n_settings = (uint32_t)run->n_settings,
                          .n_values = t->parameters->count,
                          .n_moments = count_moments(&t->params.optimizer),
                          .origin = run->origin,
                          .progress = t->progress};
    memcpy(header.magic, MAGIC, sizeof(header.magic));
    return header;
}

size_t qn_saved_run_size(const TrainLoop *t, const RunIdentity *run) {
    SavedHeader header = header_of(t, run);
    header.progress.step = t->params.schedule.n_steps;
    return file_size(&header);
}

static QuernStatus write_summed(OutputFile *file, const void *data, size_t size, uint32_t *sum,
                                QuernError *err) {
    *sum = (uint32_t)crc32_z(*sum, data, size);
    return qn_output_write(file, data, size, err);
}

QuernStatus qn_saved_run_write(OutputFile *file, const TrainLoop *t, const RunIdentity *run,
                               QuernError *err) {
    const SavedHeader header = header_of(t, run);
    SavedArray arrays[N_ARRAYS];
    uint32_t sum = 0;
    list_arrays(arrays, t);
    TRY(write_summed(file, &header, sizeof(header), &sum, err));
    TRY(write_summed(file, run->settings, run->n_settings * sizeof(RunSetting), &sum, err));
    for (size_t i = 0; i < N_ARRAYS; i++)
        TRY(write_summed(file, arrays[i].data, arrays[i].size, &sum, err));
    TRY(qn_output_write(file, &sum, sizeof(sum), err));
    return qn_output_commit(file, err);
}

/* Digests */

static uLong sum_shape(uLong sum, const char *name, const int64_t *dims, int n_dims) {
    sum = crc32_z(sum, (const Bytef *)name, strlen(name));
    return crc32_z(sum, (const Bytef *)dims, n_dims * sizeof(*dims));
}

QuernStatus qn_model_digest(const Source *source, uint64_t *digest, QuernError *err) {
    enum { READ_BYTES = 1 << 20 };
    const Gguf *gguf = qn_source_gguf(source);
    Buffer rows = {0};
    uLong sum = 0;
    for (size_t i = 0; i < gguf->n_tensors; i++) {
        const GgufTensor *t = &gguf->tensors[i];
        const size_t row_size = type_bytes(t->type, t->dims[0]);
        const int64_t at_once = (int64_t)DIV_UP(READ_BYTES, row_size);
        if (!buffer_reuse(&rows, at_once * row_size)) break;
        sum = sum_shape(sum, t->name, t->dims, t->n_dims);
        for (int64_t row = 0; row < tensor_rows(t); row += at_once) {
            const int64_t n_rows = MIN(at_once, tensor_rows(t) - row);
            qn_source_read(source, t, row, n_rows, rows.data);
            sum = crc32_z(sum, rows.data, n_rows * row_size);
        }
    }
    free(rows.data);
    *digest = (uint64_t)qn_source_keys_sum(source) << 32 | sum;
    return rows.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

uint64_t qn_adapter_digest(const Parameters *p) {
    uLong shapes = crc32_z(0, (const Bytef *)&p->alpha, sizeof(p->alpha));
    for (int i = 0; i < p->n; i++)
        shapes = sum_shape(shapes, p->each[i].name, p->each[i].dims, p->each[i].n_dims);
    return (uint64_t)shapes << 32 | crc32_z(0, (const Bytef *)p->values, p->count * sizeof(float));
}
