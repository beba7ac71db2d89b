/* Opening and closing a source, and reading its rows from a mapped file or through its Maker. */
#include "model/source/source.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

#include "base/math.h"
#include "format/gguf_layouts.h"
#include "model/source/maker.h"

QuernStatus qn_source_new(Source **source, const char *name, QuernError *err) {
    *source = calloc(1, sizeof(Source));
    if (*source) (*source)->name = strdup(name);
    return qn_source_finish(source, *source && (*source)->name ? QUERN_OK : FAIL_MEMORY(err));
}

QuernStatus qn_source_add_file(Source *source, FileId id, QuernError *err) {
    FileId *files = reallocarray(source->files, source->n_files + 1, sizeof(FileId));
    if (!files) return FAIL_MEMORY(err);
    files[source->n_files++] = id;
    source->files = files;
    return QUERN_OK;
}

QuernStatus qn_source_finish(Source **source, QuernStatus status) {
    if (!status) return QUERN_OK;
    qn_source_close(*source);
    *source = NULL;
    return status;
}

/* Each key has a checksum of its own, so their order does not count. */
static uint32_t sum_keys(const Gguf *gguf) {
    uint32_t total = 0;
    Text family = TEXT("");
    qn_gguf_text(qn_gguf_key(gguf, "general.architecture"), 0, &family);
    for (size_t k = 0; k < gguf->n_keys; k++) {
        const GgufKey *key = &gguf->keys[k];
        if (!text_starts(text_of(key->name), family)) continue;
        uLong sum = crc32_z(0, (const Bytef *)key->name, strlen(key->name));
        Text text;
        for (size_t i = 0; qn_gguf_text(key, i, &text); i++)
            if (text.size) sum = crc32_z(sum, (const Bytef *)text.data, text.size);
        if (key->type != GGUF_STRING && key->count)
            sum = crc32_z(sum, key->data, key->count * qn_gguf_types[key->type].size);
        total += (uint32_t)hash64(sum);
    }
    return total;
}

uint32_t qn_source_keys_sum(const Source *source) {
    return sum_keys(&source->gguf) - source->respelled_sum;
}

static QuernStatus open_gguf(Source *source, unsigned flags, QuernError *err) {
    TRY(qn_gguf_open(&source->gguf, source->name, err));
    for (size_t i = 0; i < source->gguf.n_files; i++)
        TRY(qn_source_add_file(source, source->gguf.files[i].id, err));
    if (flags & SOURCE_AS_STORED) return QUERN_OK;
    const uint32_t stored_sum = sum_keys(&source->gguf);
    const QuernStatus status = qn_gguf_standardize(&source->gguf, &source->n_dropped, err);
    source->respelled_sum = sum_keys(&source->gguf) - stored_sum;
    if (status) qn_error_prefix(err, source->name);
    return status;
}

QuernStatus qn_source_open(Source **source, const char *path, unsigned flags, QuernError *err) {
    struct stat info;
    const bool is_folder = !stat(path, &info) && S_ISDIR(info.st_mode);
    TRY(qn_source_new(source, path, err));
    return qn_source_finish(source, is_folder ? qn_open_checkpoint(*source, flags, err)
                                              : open_gguf(*source, flags, err));
}

void qn_source_close(Source *source) {
    if (!source) return;
    if (source->head != source) qn_source_close(source->head);
    if (source->maker) source->maker->free(source->maker);
    qn_gguf_close(&source->gguf);
    free(source->files);
    free(source->name);
    free(source);
}

const char *qn_source_name(const Source *source) {
    return source->name;
}

const Gguf *qn_source_gguf(const Source *source) {
    return &source->gguf;
}

size_t qn_source_dropped(const Source *source) {
    return source->n_dropped;
}

const FileId *qn_source_files(const Source *source, size_t *n_files) {
    *n_files = source->n_files;
    return source->files;
}

const uint8_t *qn_source_mapped(const Source *source, const GgufTensor *tensor) {
    const Maker *maker = source->maker;
    if (!maker || tensor->data) return tensor->data; /* an adapter's tensors come this way too */
    return maker->mapped ? maker->mapped(maker, tensor, tensor - source->gguf.tensors) : NULL;
}

/* Touching a page maps its neighbours too, among them ones that the last read gave up. */
void qn_release_behind(const uint8_t *tensor, size_t offset, size_t size) {
    const size_t behind = MIN(offset, (size_t)2 << 20);
    qn_file_release(tensor + offset - behind, behind + size);
}

void qn_source_read(const Source *source, const GgufTensor *tensor, int64_t first_row,
                    int64_t n_rows, void *out) {
    assert(first_row >= 0 && n_rows >= 0 && first_row + n_rows <= tensor_rows(tensor));
    const uint8_t *mapped = qn_source_mapped(source, tensor);
    if (!mapped) {
        source->maker->read(source->maker, tensor, tensor - source->gguf.tensors, first_row, n_rows,
                            out);
        return;
    }
    const size_t row_size = type_bytes(tensor->type, tensor->dims[0]);
    memcpy(out, mapped + first_row * row_size, n_rows * row_size);
    qn_release_behind(mapped, first_row * row_size, n_rows * row_size);
}

float *qn_source_floats(const Source *source, const GgufTensor *tensor) {
    const size_t n = tensor->dims[0] * tensor_rows(tensor);
    float *values = reallocarray(NULL, n, sizeof(float));
    void *stored = values && tensor->type->id != TYPE_F32 ? malloc(tensor->size) : values;
    if (!stored) {
        free(values);
        return NULL;
    }
    qn_source_read(source, tensor, 0, tensor_rows(tensor), stored);
    if (stored == values) return values;
    qn_decode(tensor->type, values, stored, n);
    free(stored);
    return values;
}
