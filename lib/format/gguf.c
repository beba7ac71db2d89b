/* The in-memory form: storage, lookups and editing. */
#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/math.h"
#include "format/gguf_internal.h"

const GgufTypeInfo qn_gguf_types[N_GGUF_TYPES] = {
    [GGUF_U8] = {"u8", 1},
    [GGUF_I8] = {"i8", 1},
    [GGUF_U16] = {"u16", 2},
    [GGUF_I16] = {"i16", 2},
    [GGUF_U32] = {"u32", 4},
    [GGUF_I32] = {"i32", 4},
    [GGUF_F32] = {"f32", 4},
    [GGUF_BOOL] = {"bool", 1},
    [GGUF_STRING] = {"string", sizeof(Text)},
    [GGUF_ARRAY] = {"array", 0},
    [GGUF_U64] = {"u64", 8},
    [GGUF_I64] = {"i64", 8},
    [GGUF_F64] = {"f64", 8},
};

typedef struct Block {
    struct Block *next;
    max_align_t data[];
} Block;

/* An open-addressed table with two slots for each entry that its list has room for. */
typedef struct Index {
    uint32_t *slots; /* an entry's place in the list plus one, or 0 */
    size_t capacity;
    const char *(*name)(const Gguf *gguf, size_t i);
} Index;

typedef struct GgufStore {
    Block *blocks;
    Index keys, tensors;
} GgufStore;

static const char *key_name(const Gguf *gguf, size_t i) {
    return gguf->keys[i].name;
}

static const char *tensor_name(const Gguf *gguf, size_t i) {
    return gguf->tensors[i].name;
}

static GgufStore *store_of(Gguf *gguf) {
    if (!gguf->store && (gguf->store = malloc(sizeof(GgufStore))))
        *gguf->store = (GgufStore){.keys.name = key_name, .tensors.name = tensor_name};
    return gguf->store;
}

void *qn_gguf_alloc(Gguf *gguf, size_t size) {
    GgufStore *store = store_of(gguf);
    Block *block = store && checked_add(size, sizeof(Block), &size) ? malloc(size) : NULL;
    if (!block) return NULL;
    block->next = store->blocks;
    store->blocks = block;
    return block->data;
}

void qn_gguf_close(Gguf *gguf) {
    for (size_t i = 0; i < gguf->n_files; i++) qn_file_unmap(&gguf->files[i]);
    if (gguf->store) {
        for (Block *block = gguf->store->blocks, *next; block; block = next) {
            next = block->next;
            free(block);
        }
        free(gguf->store->keys.slots);
        free(gguf->store->tensors.slots);
    }
    free(gguf->store);
    free(gguf->keys);
    free(gguf->tensors);
    *gguf = (Gguf){0};
}

/* The slot that holds `name`, or else the empty one where it belongs. */
static uint32_t *find_slot(const Gguf *gguf, const Index *index, const char *name) {
    assert(index->capacity && !(index->capacity & (index->capacity - 1)));
    uint64_t hash = 0;
    for (const char *c = name; *c; c++) hash = hash64(hash ^ (uint8_t)*c);
    for (;; hash++) {
        uint32_t *slot = &index->slots[hash & (2 * index->capacity - 1)];
        if (!*slot || !strcmp(index->name(gguf, *slot - 1), name)) return slot;
    }
}

static void fill_index(const Gguf *gguf, Index *index, size_t count) {
    memset(index->slots, 0, 2 * index->capacity * sizeof(*index->slots));
    for (size_t i = 0; i < count; i++) *find_slot(gguf, index, index->name(gguf, i)) = i + 1;
}

/* Returns the list, with room for one more entry in it and its index, or NULL. */
static void *make_room(const Gguf *gguf, Index *index, void *list, size_t count, size_t size) {
    if (count < index->capacity) return list;
    Index grown = {.capacity = MAX(2 * count, 32), .name = index->name};
    if (!(grown.slots = malloc(2 * grown.capacity * sizeof(*grown.slots)))) return NULL;
    fill_index(gguf, &grown, count);
    void *larger = realloc(list, grown.capacity * size);
    if (!larger) {
        free(grown.slots);
        return NULL;
    }
    free(index->slots);
    *index = grown;
    return larger;
}

const GgufKey *qn_gguf_key(const Gguf *gguf, const char *name) {
    const uint32_t place = gguf->n_keys ? *find_slot(gguf, &gguf->store->keys, name) : 0;
    return place ? &gguf->keys[place - 1] : NULL;
}

const GgufTensor *qn_gguf_tensor(const Gguf *gguf, const char *name) {
    const uint32_t place = gguf->n_tensors ? *find_slot(gguf, &gguf->store->tensors, name) : 0;
    return place ? &gguf->tensors[place - 1] : NULL;
}

typedef union Number {
    uint64_t u64;
    int64_t i64;
    int32_t i32;
    int16_t i16;
    int8_t i8;
    float f32;
    double f64;
} Number;

static bool load_number(const GgufKey *key, size_t i, Number *number) {
    if (!key || i >= key->count || key->type == GGUF_STRING) return false;
    const size_t size = qn_gguf_types[key->type].size;
    number->u64 = 0;
    memcpy(number, (const char *)key->data + i * size, size);
    return true;
}

bool qn_gguf_int(const GgufKey *key, size_t i, int64_t *value) {
    Number n;
    if (!load_number(key, i, &n)) return false;
    switch (key->type) {
    case GGUF_F32:
    case GGUF_F64: return false;
    case GGUF_I8: *value = (int64_t)n.i8; return true;
    case GGUF_I16: *value = n.i16; return true;
    case GGUF_I32: *value = n.i32; return true;
    case GGUF_I64: *value = n.i64; return true;
    case GGUF_BOOL: *value = n.u64 != 0; return true;
    default:
        if (n.u64 > INT64_MAX) return false;
        *value = n.i64;
        return true;
    }
}

bool qn_gguf_real(const GgufKey *key, size_t i, double *value) {
    Number n;
    int64_t whole;
    if (!load_number(key, i, &n)) return false;
    if (qn_gguf_int(key, i, &whole))
        *value = (double)whole;
    else if (key->type == GGUF_F32)
        *value = n.f32;
    else if (key->type == GGUF_F64)
        *value = n.f64;
    else
        *value = (double)n.u64; /* too large for an int64_t */
    return true;
}

bool qn_gguf_text(const GgufKey *key, size_t i, Text *value) {
    if (!key || i >= key->count || key->type != GGUF_STRING) return false;
    *value = ((const Text *)key->data)[i];
    return true;
}

QuernStatus qn_gguf_alignment(const Gguf *gguf, size_t *alignment, QuernError *err) {
    const GgufKey *key = qn_gguf_key(gguf, GGUF_ALIGNMENT_KEY);
    int64_t value = 32;
    if (key && (key->type != GGUF_U32 || key->is_array || !qn_gguf_int(key, 0, &value)))
        return FAIL(err, QUERN_ERR_FORMAT, "key '%s' is not a u32", key->name);
    if (value < 1 || value > GGUF_MAX_ALIGNMENT || value & (value - 1))
        return FAIL(err, QUERN_ERR_FORMAT, "key '%s' is %" PRId64 ", not a power of two up to %d",
                    GGUF_ALIGNMENT_KEY, value, GGUF_MAX_ALIGNMENT);
    *alignment = value;
    return QUERN_OK;
}

QuernStatus qn_gguf_adopt(Gguf *gguf, GgufKey key, QuernError *err) {
    GgufStore *store = store_of(gguf);
    GgufKey *keys =
        store ? make_room(gguf, &store->keys, gguf->keys, gguf->n_keys, sizeof(*keys)) : NULL;
    if (!keys) return FAIL_MEMORY(err);
    gguf->keys = keys;
    uint32_t *slot = find_slot(gguf, &store->keys, key.name);
    if (!*slot) *slot = ++gguf->n_keys;
    keys[*slot - 1] = key;
    return QUERN_OK;
}

static char *append(char *to, const void *data, size_t size) {
    if (size) memcpy(to, data, size);
    return to + size;
}

QuernStatus qn_gguf_set(Gguf *gguf, GgufKey key, QuernError *err) {
    const size_t name_size = strlen(key.name) + 1;
    if (!key.is_array) key.count = 1;
    if (name_size == 1 || name_size > GGUF_MAX_KEY_NAME + 1 || key.type >= N_GGUF_TYPES ||
        key.type == GGUF_ARRAY ||
        key.count > (key.type == GGUF_STRING ? GGUF_MAX_STRINGS : GGUF_MAX_LENGTH))
        return FAIL(err, QUERN_ERR_ARGUMENT, "key '%.200s' cannot be stored in GGUF", key.name);

    /* One block holds the elements, the name, and the bytes of any strings. */
    const Text *texts = key.data;
    const size_t n_texts = key.type == GGUF_STRING ? key.count : 0;
    const size_t data_size = key.count * qn_gguf_types[key.type].size;
    size_t size = data_size + name_size;
    for (size_t i = 0; i < n_texts; i++) size += texts[i].size;
    void *block = qn_gguf_alloc(gguf, size);
    if (!block) return FAIL_MEMORY(err);

    char *name = append(block, key.data, data_size), *end = append(name, key.name, name_size);
    for (size_t i = 0; i < n_texts; i++) {
        ((Text *)block)[i].data = end;
        end = append(end, texts[i].data, texts[i].size);
    }
    key.name = name;
    key.data = block;
    return qn_gguf_adopt(gguf, key, err);
}

QuernStatus qn_gguf_set_u32(Gguf *gguf, const char *name, uint32_t value, QuernError *err) {
    return qn_gguf_set(gguf, (GgufKey){name, GGUF_U32, .data = &value}, err);
}

QuernStatus qn_gguf_set_f32(Gguf *gguf, const char *name, float value, QuernError *err) {
    return qn_gguf_set(gguf, (GgufKey){name, GGUF_F32, .data = &value}, err);
}

QuernStatus qn_gguf_set_bool(Gguf *gguf, const char *name, bool value, QuernError *err) {
    return qn_gguf_set(gguf, (GgufKey){name, GGUF_BOOL, .data = &value}, err);
}

QuernStatus qn_gguf_set_string(Gguf *gguf, const char *name, const char *value, QuernError *err) {
    const Text text = {value, strlen(value)};
    return qn_gguf_set(gguf, (GgufKey){name, GGUF_STRING, .data = &text}, err);
}

QuernStatus qn_gguf_copy_keys(Gguf *gguf, const Gguf *from, QuernError *err) {
    for (size_t i = 0; i < from->n_keys; i++) TRY(qn_gguf_set(gguf, from->keys[i], err));
    return QUERN_OK;
}

void qn_gguf_remove(Gguf *gguf, const char *name) {
    const GgufKey *key = qn_gguf_key(gguf, name);
    if (!key) return;
    const size_t i = key - gguf->keys;
    memmove(&gguf->keys[i], key + 1, (--gguf->n_keys - i) * sizeof(*key));
    fill_index(gguf, &gguf->store->keys, gguf->n_keys);
}

static QuernStatus refill_index(const Gguf *gguf, Index *index, size_t count, QuernError *err) {
    if (!index->slots) return QUERN_OK;
    fill_index(gguf, index, count);
    for (size_t i = 0; i < count; i++)
        if (*find_slot(gguf, index, index->name(gguf, i)) != i + 1)
            return FAIL(err, QUERN_ERR_FORMAT, "%.200s: the file has it under two names",
                        index->name(gguf, i));
    return QUERN_OK;
}

QuernStatus qn_gguf_reindex(Gguf *gguf, QuernError *err) {
    size_t n_keys = 0, n_tensors = 0, shard = 0;
    for (size_t i = 0; i < gguf->n_keys; i++)
        if (*gguf->keys[i].name) gguf->keys[n_keys++] = gguf->keys[i];
    for (size_t i = 0, shard_end = 0; i < gguf->n_tensors; i++) {
        while (i == shard_end && shard < gguf->n_files) shard_end += gguf->shard_tensors[shard++];
        if (*gguf->tensors[i].name)
            gguf->tensors[n_tensors++] = gguf->tensors[i];
        else if (shard)
            gguf->shard_tensors[shard - 1]--;
    }
    gguf->n_keys = n_keys;
    gguf->n_tensors = n_tensors;
    TRY(refill_index(gguf, &gguf->store->keys, n_keys, err));
    return refill_index(gguf, &gguf->store->tensors, n_tensors, err);
}

QuernStatus qn_gguf_add_shards(Gguf *gguf, size_t n_shards, QuernError *err) {
    assert(!gguf->n_files);
    gguf->files = qn_gguf_alloc(gguf, n_shards * sizeof(*gguf->files));
    gguf->shard_tensors = qn_gguf_alloc(gguf, n_shards * sizeof(*gguf->shard_tensors));
    if (!gguf->files || !gguf->shard_tensors) return FAIL_MEMORY(err);
    memset(gguf->files, 0, n_shards * sizeof(*gguf->files));
    memset(gguf->shard_tensors, 0, n_shards * sizeof(*gguf->shard_tensors));
    gguf->n_files = n_shards;
    return QUERN_OK;
}

static QuernStatus measure_tensor(GgufTensor *t, const int64_t *dims, QuernError *err) {
    /* Far above any real tensor, and low enough that no sum of sizes can overflow. */
    const size_t max_values = (size_t)1 << 40;
    size_t n_values = 1;
    for (int d = 0; d < GGUF_MAX_DIMS; d++) {
        t->dims[d] = d < t->n_dims ? dims[d] : 1;
        if (t->dims[d] < 1)
            return FAIL(err, QUERN_ERR_FORMAT, "tensor '%s' has a dimension of %" PRId64, t->name,
                        t->dims[d]);
        if (!checked_mul(n_values, t->dims[d], &n_values) || n_values > max_values)
            return FAIL(err, QUERN_ERR_FORMAT, "tensor '%s' is too large: over 2^40 values",
                        t->name);
    }
    if (t->dims[0] % t->type->block_values)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "tensor '%s' has rows of %" PRId64 " values, but %s needs a multiple of %d",
                    t->name, t->dims[0], t->type->name, t->type->block_values);
    t->size = type_bytes(t->type, n_values);
    return QUERN_OK;
}

QuernStatus qn_gguf_add_tensor(Gguf *gguf, const char *name, const WeightType *type, int n_dims,
                               const int64_t *dims, QuernError *err) {
    const size_t length = strlen(name);
    if (!length || length > GGUF_MAX_NAME)
        return FAIL(err, QUERN_ERR_FORMAT, "tensor '%.200s' needs a name of 1 to %d bytes", name,
                    GGUF_MAX_NAME);
    if (n_dims < 0 || n_dims > GGUF_MAX_DIMS)
        return FAIL(err, QUERN_ERR_FORMAT, "tensor '%s' has %d dimensions; the limit is %d", name,
                    n_dims, GGUF_MAX_DIMS);
    if (gguf->n_tensors == GGUF_MAX_ENTRIES)
        return FAIL(err, QUERN_ERR_FORMAT, "tensor '%s' is past the limit of %d tensors", name,
                    GGUF_MAX_ENTRIES);
    GgufTensor tensor = {.type = type, .n_dims = n_dims};
    memcpy(tensor.name, name, length + 1);
    TRY(measure_tensor(&tensor, dims, err));

    GgufStore *store = store_of(gguf);
    GgufTensor *tensors =
        store ? make_room(gguf, &store->tensors, gguf->tensors, gguf->n_tensors, sizeof(tensor))
              : NULL;
    if (!tensors) return FAIL_MEMORY(err);
    gguf->tensors = tensors;
    uint32_t *slot = find_slot(gguf, &store->tensors, tensor.name);
    if (*slot) return FAIL(err, QUERN_ERR_FORMAT, "tensor '%s' appears twice", tensor.name);
    tensors[gguf->n_tensors] = tensor;
    *slot = ++gguf->n_tensors;
    return QUERN_OK;
}

int qn_tensor_layer(const char *name) {
    if (strncmp(name, "blk.", 4) != 0) return -1;
    const long layer = strtol(name + 4, NULL, 10);
    return layer >= 0 && layer <= INT_MAX ? (int)layer : -1;
}
