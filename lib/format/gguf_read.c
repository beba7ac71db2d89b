/* Parsing and validating GGUF files, and gathering the shards of split ones. */
#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "format/gguf_internal.h"
#include "format/sniff.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read in place");

/* The bytes of an empty string, which bound a count before anything is allocated. */
enum { MIN_STRING = 8 };

typedef struct Reader {
    const uint8_t *data;
    size_t size, at;
    const char *kind, *name; /* of the entry being read, once that is known */
    size_t n_tensors;
    QuernError *err;
} Reader;

static QuernStatus incomplete(const Reader *r, size_t needed) {
    char entry[256] = "the header";
    if (r->name) snprintf(entry, sizeof(entry), "%s '%.200s'", r->kind, r->name);
    qn_error_set(r->err, QUERN_ERR_FORMAT,
                 "incomplete or damaged: it has %zu bytes, but %s needs at least %zu", r->size,
                 entry, needed);
    qn_error_hint(r->err, "download or copy it again");
    return QUERN_ERR_FORMAT;
}

/* Whether the last byte read and all that follow are zeros, judging a long run by its two ends. A
 * downloader that sets the size first leaves them where it stopped. */
static bool in_zero_tail(const Reader *r) {
    assert(r->at > 0 && r->at <= r->size);
    const size_t start = r->at - 1;
    for (size_t i = 0; i < MIN(r->size - start, 1 << 20); i++)
        if (r->data[start + i] || r->data[r->size - 1 - i]) return false;
    return true;
}

/* Adds the likely cause to a fault that zeros could explain. */
static QuernStatus blame_zeros(const Reader *r, QuernStatus status) {
    if (status != QUERN_ERR_FORMAT || !in_zero_tail(r)) return status;
    size_t start = r->at;
    while (start && !r->data[start - 1]) start--;
    char what[128];
    snprintf(what, sizeof(what), "incomplete: only zeros follow the first %zu of its %zu bytes",
             start, r->size);
    qn_error_prefix(r->err, what);
    qn_error_hint(r->err, "download or copy it again");
    return status;
}

static inline QuernStatus need(const Reader *r, size_t count, size_t each) {
    size_t end;
    if (!checked_mul(count, each, &end) || !checked_add(end, r->at, &end)) end = SIZE_MAX;
    return end <= r->size ? QUERN_OK : incomplete(r, end);
}

static inline QuernStatus read_bytes(Reader *r, void *out, size_t size) {
    TRY(need(r, size, 1));
    memcpy(out, r->data + r->at, size);
    r->at += size;
    return QUERN_OK;
}

static inline QuernStatus read_text(Reader *r, Text *text) {
    uint64_t size;
    TRY(read_bytes(r, &size, sizeof(size)));
    TRY(need(r, size, 1));
    if (size > GGUF_MAX_LENGTH)
        return FAIL(r->err, QUERN_ERR_FORMAT,
                    "the string at byte %zu has %" PRIu64 " bytes; the limit is %d", r->at, size,
                    GGUF_MAX_LENGTH);
    *text = (Text){(const char *)r->data + r->at, size};
    r->at += size;
    return QUERN_OK;
}

static QuernStatus read_name(Reader *r, const char *kind, size_t limit, Text *name) {
    const size_t start = r->at;
    r->kind = kind;
    r->name = NULL;
    TRY(read_text(r, name));
    if (!name->size || memchr(name->data, 0, name->size))
        return blame_zeros(
            r, FAIL(r->err, QUERN_ERR_FORMAT, "the %s at byte %zu has no valid name", kind, start));
    if (name->size > limit)
        return FAIL(r->err, QUERN_ERR_FORMAT, "%s '%.*s' has a name of %zu bytes; the limit is %zu",
                    kind, (int)MIN(name->size, 200), name->data, name->size, limit);
    return QUERN_OK;
}

static QuernStatus read_value(Reader *r, Gguf *gguf, GgufKey *key) {
    const bool is_text = key->type == GGUF_STRING;
    const size_t each = qn_gguf_types[key->type].size;
    const size_t limit = is_text ? GGUF_MAX_STRINGS : GGUF_MAX_LENGTH;
    TRY(need(r, key->count, is_text ? MIN_STRING : each));
    if (key->count > limit)
        return FAIL(r->err, QUERN_ERR_FORMAT, "key '%.200s' has %zu elements; the limit is %zu",
                    key->name, key->count, limit);
    if (!is_text) {
        key->data = r->data + r->at;
        r->at += key->count * each;
        return QUERN_OK;
    }
    Text *texts = qn_gguf_alloc(gguf, key->count * each);
    if (!texts) return FAIL_MEMORY(r->err);
    for (size_t i = 0; i < key->count; i++) TRY(read_text(r, &texts[i]));
    key->data = texts;
    return QUERN_OK;
}

static QuernStatus read_key(Reader *r, Gguf *gguf) {
    Text text;
    TRY(read_name(r, "key", GGUF_MAX_KEY_NAME, &text));
    char *name = qn_gguf_alloc(gguf, text.size + 1);
    if (!name) return FAIL_MEMORY(r->err);
    memcpy(name, text.data, text.size);
    name[text.size] = '\0';
    r->name = name;
    if (qn_gguf_key(gguf, name))
        return FAIL(r->err, QUERN_ERR_FORMAT, "key '%.200s' appears twice", name);

    uint32_t type;
    uint64_t count = 1;
    TRY(read_bytes(r, &type, sizeof(type)));
    const bool is_array = type == GGUF_ARRAY;
    if (is_array) {
        TRY(read_bytes(r, &type, sizeof(type)));
        TRY(read_bytes(r, &count, sizeof(count)));
    }
    if (type == GGUF_ARRAY)
        return FAIL(r->err, QUERN_ERR_UNSUPPORTED, "key '%.200s' holds nested arrays", name);
    if (type >= N_GGUF_TYPES)
        return FAIL(r->err, QUERN_ERR_FORMAT, "key '%.200s' has the unknown value type %" PRIu32,
                    name, type);
    GgufKey key = {name, type, is_array, .count = count};
    TRY(read_value(r, gguf, &key));
    return qn_gguf_adopt(gguf, key, r->err);
}

static QuernStatus read_version(Reader *r) {
    while (r->at < MIN(r->size, 4)) {
        const size_t i = r->at++;
        if (r->data[i] != (uint8_t)("GGUF"[i]))
            return blame_zeros(r, FAIL(r->err, QUERN_ERR_FORMAT, "is not a GGUF file"));
    }
    uint32_t version;
    TRY(need(r, GGUF_HEADER_BYTES - r->at, 1));
    TRY(read_bytes(r, &version, sizeof(version)));
    if (version == 2 || version == 3) return QUERN_OK;
    if (!version) return blame_zeros(r, FAIL(r->err, QUERN_ERR_FORMAT, "its version is 0"));
    if (__builtin_bswap32(version) <= 3)
        return FAIL(r->err, QUERN_ERR_UNSUPPORTED,
                    "is a big-endian GGUF file; quern reads little-endian ones");
    return FAIL(r->err, QUERN_ERR_UNSUPPORTED, "is GGUF version %" PRIu32 "; quern reads 2 and 3",
                version);
}

static QuernStatus read_count(Reader *r, const char *what, size_t *count) {
    uint64_t n;
    TRY(read_bytes(r, &n, sizeof(n)));
    if (n > GGUF_MAX_ENTRIES)
        return FAIL(r->err, QUERN_ERR_FORMAT, "its %s count is %" PRIu64 "; the limit is %d", what,
                    n, GGUF_MAX_ENTRIES);
    *count = n;
    return QUERN_OK;
}

static QuernStatus read_keys(Reader *r, Gguf *gguf) {
    size_t n_keys;
    TRY(read_version(r));
    TRY(read_count(r, "tensor", &r->n_tensors));
    TRY(read_count(r, "key", &n_keys));
    for (size_t i = 0; i < n_keys; i++) TRY(read_key(r, gguf));
    return QUERN_OK;
}

static QuernStatus unknown_type(const Reader *r, uint32_t id) {
    char known[512];
    size_t length = 0;
    for (int i = 0; i < N_TYPE_IDS && length < sizeof(known); i++)
        if (qn_type(i))
            length += snprintf(known + length, sizeof(known) - length, " %s", qn_type(i)->name);
    return FAIL(r->err, QUERN_ERR_UNSUPPORTED,
                "tensor '%s' has the unknown type %" PRIu32 "; the known types are%s", r->name, id,
                known);
}

/* Reads the record of a tensor whose data must start at `expected`. */
static QuernStatus read_record(Reader *r, Gguf *gguf, char *name, size_t expected) {
    Text text;
    TRY(read_name(r, "tensor", GGUF_MAX_NAME, &text));
    memcpy(name, text.data, text.size);
    name[text.size] = '\0';
    r->name = name;

    uint32_t n_dims, id;
    int64_t dims[GGUF_MAX_DIMS];
    uint64_t offset;
    TRY(read_bytes(r, &n_dims, sizeof(n_dims)));
    if (n_dims > GGUF_MAX_DIMS)
        return FAIL(r->err, QUERN_ERR_FORMAT,
                    "tensor '%s' has %" PRIu32 " dimensions; the limit is %d", name, n_dims,
                    GGUF_MAX_DIMS);
    TRY(read_bytes(r, dims, n_dims * sizeof(*dims)));
    TRY(read_bytes(r, &id, sizeof(id)));
    TRY(read_bytes(r, &offset, sizeof(offset)));
    const WeightType *type = id < N_TYPE_IDS ? qn_type((int)id) : NULL;
    if (!type) return unknown_type(r, id);

    QuernStatus status = qn_gguf_add_tensor(gguf, name, type, (int)n_dims, dims, r->err);
    if (!status && offset != expected)
        status = FAIL(r->err, QUERN_ERR_FORMAT,
                      "tensor '%s' starts at offset %" PRIu64 ", but belongs at %zu", name, offset,
                      expected);
    return offset < expected || !offset ? blame_zeros(r, status) : status;
}

static QuernStatus read_tensors(Reader *r, Gguf *gguf, size_t alignment) {
    const size_t first = gguf->n_tensors;
    char name[GGUF_MAX_NAME + 1];
    size_t data_size = 0;
    for (size_t i = 0; i < r->n_tensors; i++) {
        const QuernStatus status = read_record(r, gguf, name, data_size);
        r->name = NULL;
        TRY(status);
        data_size += ROUND_UP(gguf->tensors[first + i].size, alignment);
    }

    size_t at = ROUND_UP(r->at, alignment);
    const size_t end = at + data_size;
    /* A tail of zeros may parse, as empty strings or a scalar, but the file is then longer than its
     * header says. */
    if (end < r->size && in_zero_tail(r))
        return blame_zeros(r, FAIL(r->err, QUERN_ERR_FORMAT, "its header accounts for %zu", end));
    for (size_t i = first; i < gguf->n_tensors; i++) {
        GgufTensor *t = &gguf->tensors[i];
        const size_t next = at + ROUND_UP(t->size, alignment);
        if (next > r->size) {
            qn_error_set(r->err, QUERN_ERR_FORMAT,
                         "incomplete: it has %zu of %zu bytes, and lacks the end of tensor '%s'",
                         r->size, end, t->name);
            qn_error_hint(r->err, "download or copy it again");
            return QUERN_ERR_FORMAT;
        }
        t->data = r->data + at;
        at = next;
    }
    return QUERN_OK;
}

/* One file whose keys have been read. */
typedef struct Shard {
    MappedFile file;
    Reader reader;
    size_t alignment;
    int64_t number, count, total; /* its split.* keys; `total` is -1 if absent */
} Shard;

static QuernStatus take_split_key(Gguf *gguf, const char *name, int64_t limit, int64_t *value,
                                  QuernError *err) {
    const GgufKey *key = qn_gguf_key(gguf, name);
    if (key && (key->is_array || !qn_gguf_int(key, 0, value) || *value < 0 || *value > limit))
        return FAIL(err, QUERN_ERR_FORMAT, "key '%s' is not a number from 0 to %" PRId64, name,
                    limit);
    qn_gguf_remove(gguf, name);
    return QUERN_OK;
}

static QuernStatus read_shard_keys(Shard *shard, Gguf *keys, QuernError *err) {
    shard->reader = (Reader){.data = shard->file.data, .size = shard->file.size, .err = err};
    TRY(read_keys(&shard->reader, keys));
    TRY(blame_zeros(&shard->reader, qn_gguf_alignment(keys, &shard->alignment, err)));
    TRY(take_split_key(keys, GGUF_SHARDS_KEY, GGUF_MAX_SHARDS, &shard->count, err));
    TRY(take_split_key(keys, GGUF_SHARD_KEY, GGUF_MAX_SHARDS, &shard->number, err));
    TRY(take_split_key(keys, GGUF_TOTAL_KEY, GGUF_MAX_ENTRIES, &shard->total, err));
    if (shard->count <= 1) { /* merging leaves a count of 0 */
        shard->count = 1;
        shard->number = 0;
        shard->total = -1;
    }
    return QUERN_OK;
}

static QuernStatus in_file(const char *path, QuernStatus status, QuernError *err) {
    if (status) qn_error_prefix(err, path);
    return status;
}

/* The caller unmaps the shard's file, whether or not this fails. */
static QuernStatus open_shard(Shard *shard, Gguf *keys, const char *path, QuernError *err) {
    *shard = (Shard){.total = -1};
    TRY(qn_file_map(&shard->file, path, err));
    TRY(qn_refuse_other_kind(shard->file.data, shard->file.size, path, "a GGUF file", err));
    return in_file(path, read_shard_keys(shard, keys, err), err);
}

size_t qn_gguf_shard_suffix(const char *path, size_t *shard, size_t *n_shards) {
    static const char pattern[] = "-#####-of-#####.gguf";
    const size_t length = sizeof(pattern) - 1;
    if (strlen(path) < length) return 0;
    const char *suffix = path + strlen(path) - length;
    for (size_t i = 0; i < length; i++)
        if (pattern[i] == '#' ? suffix[i] < '0' || suffix[i] > '9' : suffix[i] != pattern[i])
            return 0;
    *shard = strtoul(suffix + 1, NULL, 10) - 1;
    *n_shards = strtoul(suffix + 10, NULL, 10);
    return length;
}

QuernStatus qn_gguf_shard_path(char *shard_path, const char *path, size_t shard, size_t n_shards,
                               QuernError *err) {
    size_t length = strlen(path), unused;
    const size_t suffix = qn_gguf_shard_suffix(path, &unused, &unused);
    if (suffix)
        length -= suffix;
    else if (text_ends(text_of(path), TEXT(".gguf")))
        length -= strlen(".gguf");
    return qn_path(shard_path, err, "%.*s-%05zu-of-%05zu.gguf", (int)length, path, shard + 1,
                   n_shards);
}

/* Opens shard `number` of the set that `path` belongs to, and leaves its name in `own_path`. */
static QuernStatus open_sibling(Shard *shard, Gguf *keys, char *own_path, const char *path,
                                int64_t number, int64_t count, QuernError *err) {
    *shard = (Shard){0};
    TRY(qn_gguf_shard_path(own_path, path, number, count, err));
    if (access(own_path, F_OK) && errno == ENOENT)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: shard %" PRId64 " of %" PRId64 " is missing",
                    own_path, number + 1, count);
    TRY(open_shard(shard, keys, own_path, err));
    if (shard->number != number || shard->count != count)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: holds shard %" PRId64 " of %" PRId64 ", not the one in its name", own_path,
                    shard->number + 1, shard->count);
    return QUERN_OK;
}

/* Reads the model's keys, which are in its first shard, whichever one `path` names. */
static QuernStatus open_first(Shard *shard, Gguf *gguf, char *own_path, const char *path,
                              bool keys_only, QuernError *err) {
    TRY(qn_path(own_path, err, "%s", path));
    TRY(open_shard(shard, gguf, path, err));
    const int64_t number = shard->number, count = shard->count;
    if (count == 1 || (keys_only && !number)) return QUERN_OK;

    size_t named_number, named_count;
    if (!qn_gguf_shard_suffix(path, &named_number, &named_count) ||
        named_number != (size_t)number || named_count != (size_t)count || number >= count)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: holds one shard of a split model, so its name must end in "
                    "-%05" PRId64 "-of-%05" PRId64 ".gguf",
                    path, number + 1, count);
    if (!number) return QUERN_OK;
    qn_gguf_close(gguf);
    qn_file_unmap(&shard->file);
    return open_sibling(shard, gguf, own_path, path, 0, count, err);
}

/* Moves the shard's mapping into the Gguf. */
static void keep_file(Gguf *gguf, Shard *shard) {
    gguf->shard_tensors[gguf->n_files] = shard->reader.n_tensors;
    gguf->files[gguf->n_files++] = shard->file;
    shard->file = (MappedFile){0};
}

static QuernStatus open_model(Gguf *gguf, Shard *shard, const char *path, bool keys_only,
                              QuernError *err) {
    char own_path[PATH_MAX];
    TRY(open_first(shard, gguf, own_path, path, keys_only, err));
    const int64_t count = shard->count, total = shard->total;
    gguf->files = qn_gguf_alloc(gguf, count * sizeof(*gguf->files));
    gguf->shard_tensors = qn_gguf_alloc(gguf, count * sizeof(*gguf->shard_tensors));
    if (!gguf->files || !gguf->shard_tensors) return FAIL_MEMORY(err);

    for (int64_t number = 0; number < count; number++) {
        if (number) {
            Gguf keys = {0};
            const QuernStatus status =
                open_sibling(shard, &keys, own_path, path, number, count, err);
            qn_gguf_close(&keys);
            TRY(status);
        }
        keep_file(gguf, shard);
        if (keys_only) return QUERN_OK;
        TRY(in_file(own_path, read_tensors(&shard->reader, gguf, shard->alignment), err));
    }
    if (total >= 0 && (size_t)total != gguf->n_tensors)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: its shards hold %zu tensors, not %" PRId64, path,
                    gguf->n_tensors, total);
    return QUERN_OK;
}

static QuernStatus open_or_clear(Gguf *gguf, const char *path, bool keys_only, QuernError *err) {
    Shard shard = {0};
    *gguf = (Gguf){0};
    const QuernStatus status = open_model(gguf, &shard, path, keys_only, err);
    qn_file_unmap(&shard.file);
    if (status) qn_gguf_close(gguf);
    return status;
}

QuernStatus qn_gguf_open(Gguf *gguf, const char *path, QuernError *err) {
    return open_or_clear(gguf, path, false, err);
}

QuernStatus qn_gguf_open_keys(Gguf *gguf, const char *path, QuernError *err) {
    return open_or_clear(gguf, path, true, err);
}
