/* Laying out a GGUF file's header and shards, and padding its tensors as they come. */
#include "format/gguf_write.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/output.h"
#include "format/gguf_internal.h"

struct GgufWriter {
    const Gguf *gguf;
    size_t alignment;
    size_t tensor, filled; /* the tensor being written, and how many of its bytes have come */
    size_t shard, n_shards;
    size_t *ends; /* one past each shard's last tensor */
    OutputFile **files;
};

/* Collects a header, or with no buffer only measures it. */
typedef struct Sink {
    char *buffer;
    size_t size;
} Sink;

/* What one file holds. */
typedef struct Part {
    size_t first, end;      /* tensors */
    size_t shard, n_shards; /* both 0 for an unsplit file */
} Part;

static void put(Sink *sink, const void *data, size_t size) {
    if (sink->buffer && size) memcpy(sink->buffer + sink->size, data, size);
    sink->size += size;
}

static void put_u32(Sink *sink, uint32_t value) {
    put(sink, &value, sizeof(value));
}

static void put_u64(Sink *sink, uint64_t value) {
    put(sink, &value, sizeof(value));
}

static void put_text(Sink *sink, const char *data, size_t size) {
    put_u64(sink, size);
    put(sink, data, size);
}

static void put_key(Sink *sink, const GgufKey *key) {
    put_text(sink, key->name, strlen(key->name));
    if (key->is_array) put_u32(sink, GGUF_ARRAY);
    put_u32(sink, key->type);
    if (key->is_array) put_u64(sink, key->count);
    if (key->type != GGUF_STRING) put(sink, key->data, key->count * qn_gguf_types[key->type].size);
    Text text;
    for (size_t i = 0; qn_gguf_text(key, i, &text); i++) put_text(sink, text.data, text.size);
}

/* Later shards get only the alignment, without which they could not be read. */
static bool belongs_in(Part part, const char *name) {
    if (part.shard) return !strcmp(name, GGUF_ALIGNMENT_KEY);
    return strcmp(name, GGUF_SHARD_KEY) != 0 && strcmp(name, GGUF_SHARDS_KEY) != 0 &&
           strcmp(name, GGUF_TOTAL_KEY) != 0;
}

static void put_split_keys(Sink *sink, const Gguf *gguf, Part part) {
    const uint16_t shard = part.shard, n_shards = part.n_shards;
    const int32_t total = (int32_t)gguf->n_tensors;
    put_key(sink, &(GgufKey){GGUF_SHARD_KEY, GGUF_U16, .count = 1, .data = &shard});
    put_key(sink, &(GgufKey){GGUF_SHARDS_KEY, GGUF_U16, .count = 1, .data = &n_shards});
    put_key(sink, &(GgufKey){GGUF_TOTAL_KEY, GGUF_I32, .count = 1, .data = &total});
}

/* Returns the size of the data that the header announces. */
static size_t put_header(Sink *sink, const Gguf *gguf, Part part, size_t alignment) {
    size_t n_keys = part.n_shards ? 3 : 0;
    for (size_t i = 0; i < gguf->n_keys; i++) n_keys += belongs_in(part, gguf->keys[i].name);
    put(sink, "GGUF", 4);
    put_u32(sink, 3);
    put_u64(sink, part.end - part.first);
    put_u64(sink, n_keys);
    for (size_t i = 0; i < gguf->n_keys; i++)
        if (belongs_in(part, gguf->keys[i].name)) put_key(sink, &gguf->keys[i]);
    if (part.n_shards) put_split_keys(sink, gguf, part);

    size_t offset = 0;
    for (size_t i = part.first; i < part.end; i++) {
        const GgufTensor *t = &gguf->tensors[i];
        put_text(sink, t->name, strlen(t->name));
        put_u32(sink, t->n_dims);
        put(sink, t->dims, t->n_dims * sizeof(*t->dims));
        put_u32(sink, t->type->id);
        put_u64(sink, offset);
        offset += ROUND_UP(t->size, alignment);
    }
    sink->size = ROUND_UP(sink->size, alignment);
    return offset;
}

static size_t part_size(const Gguf *gguf, Part part) {
    size_t alignment;
    if (qn_gguf_alignment(gguf, &alignment, NULL)) return 0;
    Sink sink = {0};
    const size_t data_size = put_header(&sink, gguf, part, alignment);
    return sink.size + data_size;
}

size_t qn_gguf_file_size(const Gguf *gguf) {
    return part_size(gguf, (Part){.end = gguf->n_tensors});
}

size_t qn_gguf_shard_size(const Gguf *gguf, size_t shard, size_t first_tensor, size_t n_tensors) {
    return part_size(gguf, (Part){first_tensor, first_tensor + n_tensors, shard, shard + 1});
}

static QuernStatus write_header(const GgufWriter *w, Part part, QuernError *err) {
    Sink measure = {0};
    const size_t data_size = put_header(&measure, w->gguf, part, w->alignment);
    TRY(qn_output_reserve(w->files[part.shard], measure.size + data_size, err));

    Sink sink = {.buffer = calloc(1, measure.size)};
    if (!sink.buffer) return FAIL_MEMORY(err);
    put_header(&sink, w->gguf, part, w->alignment);
    const QuernStatus status = qn_output_write(w->files[part.shard], sink.buffer, sink.size, err);
    free(sink.buffer);
    return status;
}

static QuernStatus plan_shards(GgufWriter *w, const char *path, const GgufWriteParams *params,
                               QuernError *err) {
    if (params->n_shards > GGUF_MAX_SHARDS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: %zu shards; the limit is %d", path,
                    params->n_shards, GGUF_MAX_SHARDS);
    if (params->n_shards && !strcmp(path, "-"))
        return FAIL(err, QUERN_ERR_ARGUMENT, "standard output: cannot hold a split file");
    w->n_shards = MAX(params->n_shards, 1);
    w->ends = calloc(w->n_shards, sizeof(*w->ends));
    w->files = calloc(w->n_shards, sizeof(*w->files));
    if (!w->ends || !w->files) return FAIL_MEMORY(err);

    size_t end = 0;
    for (size_t i = 0; i < w->n_shards; i++) {
        end += params->n_shards ? params->shard_tensors[i] : w->gguf->n_tensors;
        w->ends[i] = end;
    }
    if (end != w->gguf->n_tensors)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: the shards take %zu of %zu tensors", path, end,
                    w->gguf->n_tensors);
    return QUERN_OK;
}

static QuernStatus open_files(GgufWriter *w, const char *path, const GgufWriteParams *params,
                              QuernError *err) {
    TRY(qn_gguf_alignment(w->gguf, &w->alignment, err));
    TRY(plan_shards(w, path, params, err));
    if (params->first_shard_only) w->n_shards = 1;
    for (size_t i = 0; i < w->n_shards; i++) {
        char name[PATH_MAX];
        TRY(params->n_shards ? qn_gguf_shard_path(name, path, i, params->n_shards, err)
                             : qn_path(name, err, "%s", path));
        TRY(qn_output_open(&w->files[i], name, params->inputs, params->n_inputs, err));
        TRY(write_header(w, (Part){i ? w->ends[i - 1] : 0, w->ends[i], i, params->n_shards}, err));
    }
    return QUERN_OK;
}

QuernStatus qn_gguf_writer_open(GgufWriter **writer, const Gguf *gguf, const char *path,
                                const GgufWriteParams *params, QuernError *err) {
    *writer = NULL;
    GgufWriter *w = calloc(1, sizeof(*w));
    if (!w) return FAIL_MEMORY(err);
    w->gguf = gguf;
    const QuernStatus status = open_files(w, path, params ? params : &(GgufWriteParams){0}, err);
    if (status)
        qn_gguf_writer_close(w);
    else
        *writer = w;
    return status;
}

static QuernStatus write_zeros(OutputFile *file, size_t size, QuernError *err) {
    static const char zeros[4096];
    for (size_t done = 0; done < size; done += sizeof(zeros))
        TRY(qn_output_write(file, zeros, MIN(size - done, sizeof(zeros)), err));
    return QUERN_OK;
}

QuernStatus qn_gguf_writer_append(GgufWriter *w, const void *data, size_t size, QuernError *err) {
    for (size_t done = 0; done < size;) {
        if (w->tensor == w->ends[w->n_shards - 1])
            return FAIL(err, QUERN_ERR_ARGUMENT, "GGUF output: %zu bytes follow the last tensor",
                        size - done);
        while (w->tensor == w->ends[w->shard]) w->shard++;
        assert(w->shard < w->n_shards);
        const size_t whole = w->gguf->tensors[w->tensor].size;
        const size_t piece = MIN(size - done, whole - w->filled);
        TRY(qn_output_write(w->files[w->shard], (const char *)data + done, piece, err));
        done += piece;
        w->filled += piece;
        if (w->filled < whole) break;
        TRY(write_zeros(w->files[w->shard], ROUND_UP(whole, w->alignment) - whole, err));
        w->tensor++;
        w->filled = 0;
    }
    return QUERN_OK;
}

static QuernStatus check_complete(const GgufWriter *w, QuernError *err) {
    if (w->tensor == w->ends[w->n_shards - 1]) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "GGUF output: tensor '%s' has %zu of %zu bytes",
                w->gguf->tensors[w->tensor].name, w->filled, w->gguf->tensors[w->tensor].size);
}

QuernStatus qn_gguf_writer_commit_all(GgufWriter *const *writers, size_t n_writers,
                                      QuernError *err) {
    for (size_t i = 0; i < n_writers; i++) TRY(check_complete(writers[i], err));
    Buffer files = {0};
    for (size_t i = 0; i < n_writers; i++)
        buffer_add(&files, writers[i]->files, writers[i]->n_shards * sizeof(OutputFile *));
    const QuernStatus status = files.failed
                                   ? FAIL_MEMORY(err)
                                   : qn_output_commit_all((OutputFile **)files.data,
                                                          BUFFER_COUNT(files, OutputFile *), err);
    free(files.data);
    return status;
}

QuernStatus qn_gguf_writer_commit(GgufWriter *w, QuernError *err) {
    return qn_gguf_writer_commit_all(&w, 1, err);
}

void qn_gguf_writer_close(GgufWriter *w) {
    if (!w) return;
    for (size_t i = 0; w->files && i < w->n_shards; i++) qn_output_close(w->files[i]);
    free(w->files);
    free(w->ends);
    free(w);
}
