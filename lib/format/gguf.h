/* A GGUF file in memory: its keys and its list of tensors. One is either read from a file or built
 * key by key, and can be edited either way. */
#pragma once

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "quant/types.h"

typedef enum GgufType {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
    N_GGUF_TYPES
} GgufType;

typedef struct GgufTypeInfo {
    const char *name;
    size_t size; /* of an element in memory */
} GgufTypeInfo;

extern const GgufTypeInfo qn_gguf_types[N_GGUF_TYPES];

typedef struct GgufKey {
    const char *name;
    GgufType type; /* of the elements, for an array */
    bool is_array;
    size_t count;     /* 1 for a scalar */
    const void *data; /* Text[count] for strings; otherwise packed numbers, maybe unaligned */
} GgufKey;

enum { GGUF_MAX_DIMS = 4, GGUF_MAX_NAME = 63 };

typedef struct GgufTensor {
    char name[GGUF_MAX_NAME + 1];
    const WeightType *type;
    int n_dims;
    int64_t dims[GGUF_MAX_DIMS]; /* the contiguous one first; unused ones are 1 */
    size_t size;                 /* in bytes */
    const uint8_t *data;         /* in a mapped file; NULL for a tensor that was added */
} GgufTensor;

typedef struct Gguf {
    GgufKey *keys;
    GgufTensor *tensors;
    size_t n_keys, n_tensors;
    MappedFile *files;     /* the shards that it was read from */
    size_t *shard_tensors; /* how many tensors each of them holds */
    size_t n_files;
    struct GgufStore *store;
} Gguf;

/* Maps and validates a file. Any shard of a split model opens the whole of it, and the
 * split.* keys are left out. A failure leaves `gguf` zeroed. */
QuernStatus qn_gguf_open(Gguf *gguf, const char *path, QuernError *err);

/* Reads a file's keys alone, so its tensors may be missing or of types that we lack. */
QuernStatus qn_gguf_open_keys(Gguf *gguf, const char *path, QuernError *err);

/* Names a shard, counted from 0, in PATH_MAX bytes. `path` is "a", "a.gguf" or any shard's name. */
QuernStatus qn_gguf_shard_path(char *shard_path, const char *path, size_t shard, size_t n_shards,
                               QuernError *err);

/* A zeroed Gguf is an empty one. */
void qn_gguf_close(Gguf *gguf);

/* Each returns NULL for an absent name. Adding or removing entries moves the others. */
const GgufKey *qn_gguf_key(const Gguf *gguf, const char *name);
const GgufTensor *qn_gguf_tensor(const Gguf *gguf, const char *name);

/* Element i of a key. Integers and booleans convert to either kind of number; each returns false
 * if the key is NULL, has no such element, or holds something else. */
bool qn_gguf_int(const GgufKey *key, size_t i, int64_t *value);
bool qn_gguf_real(const GgufKey *key, size_t i, double *value);
bool qn_gguf_text(const GgufKey *key, size_t i, Text *value);

/* Setters copy what they are given, and replace a key of the same name where it stands. */
QuernStatus qn_gguf_set(Gguf *gguf, GgufKey key, QuernError *err);
QuernStatus qn_gguf_set_u32(Gguf *gguf, const char *name, uint32_t value, QuernError *err);
QuernStatus qn_gguf_set_f32(Gguf *gguf, const char *name, float value, QuernError *err);
QuernStatus qn_gguf_set_bool(Gguf *gguf, const char *name, bool value, QuernError *err);
QuernStatus qn_gguf_set_string(Gguf *gguf, const char *name, const char *value, QuernError *err);
QuernStatus qn_gguf_copy_keys(Gguf *gguf, const Gguf *from, QuernError *err);
void qn_gguf_remove(Gguf *gguf, const char *name);

/* Has one that is being built count as split, into shards that hold no tensors yet and map no file.
 */
QuernStatus qn_gguf_add_shards(Gguf *gguf, size_t n_shards, QuernError *err);

/* What the start of each tensor is a multiple of. */
QuernStatus qn_gguf_alignment(const Gguf *gguf, size_t *alignment, QuernError *err);

/* Appends a tensor's record, working out its size. */
QuernStatus qn_gguf_add_tensor(Gguf *gguf, const char *name, const WeightType *type, int n_dims,
                               const int64_t *dims, QuernError *err);

/* The N of a name that starts "blk.N"; otherwise -1. */
int qn_tensor_layer(const char *name);

static inline int64_t tensor_rows(const GgufTensor *t) {
    return t->dims[1] * t->dims[2] * t->dims[3];
}
