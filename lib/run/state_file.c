#include "run/state_file.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

/* Raise it whenever a back end changes what lies where in a page or a slot, or any bit of it. */
enum { VERSION = 1 };

static const char MAGIC[8] = "QUERNSEQ";

typedef struct Header {
    char magic[8];
    uint32_t version;
    StateIdentity identity;
    Extent extent;
    uint32_t zero;
    uint64_t file_size;
} Header;

_Static_assert(sizeof(Header) == 64, "the header has no padding");

/* The units of a layer's cache that a sequence has: entries of its table, or its one slot. */
typedef struct Units {
    int first, end;
    size_t size;
    const Backend *backend;
} Units;

static Units units_of(const QuernContext *ctx, int layer, const Extent *extent) {
    const Executor *e = &ctx->executor;
    const StateKind state = ctx->graph->layers[layer].state;
    const size_t size = cache_unit(&ctx->plan, ctx->graph, layer);
    if (!size || !extent->length) return (Units){0};
    return (Units){
        .first = state == STATE_WINDOW ? extent->first_page : 0,
        .end = state < N_PAGE_KINDS ? DIV_UP(extent->length, PAGE) : 1,
        .size = size,
        .backend = e->stations[layer_side(e->placement, ctx->graph, layer)].device->backend,
    };
}

static size_t unit_number(const QuernContext *ctx, int layer, int seq, int index) {
    const StateKind state = ctx->graph->layers[layer].state;
    return state < N_PAGE_KINDS ? cache_table(&ctx->cache, state, seq)[index] : seq;
}

static size_t file_size(const QuernContext *ctx, const Extent *extent) {
    size_t size = sizeof(Header) + extent->length * sizeof(int32_t) + sizeof(uint32_t);
    for (int i = 0; i < ctx->graph->n_layers; i++) {
        const Units units = units_of(ctx, i, extent);
        size += (units.end - units.first) * units.size;
    }
    return size;
}

static bool has_magic(const MappedFile *file) {
    return !memcmp(file->data, MAGIC, MIN(file->size, sizeof(MAGIC)));
}

/* Writing */

QuernStatus qn_state_create(OutputFile **file, const char *path, QuernError *err) {
    MappedFile old = {0};
    if (qn_file_id(&old.id, path)) TRY(qn_file_map(&old, path, err));
    const bool foreign = old.size && !has_magic(&old);
    qn_file_unmap(&old);
    if (!foreign) return qn_output_open(file, path, NULL, 0, err);
    return FAIL(err, QUERN_ERR_FORMAT, "%s: not a cache that quern saved, so it is not replaced",
                path);
}

typedef struct Writer {
    OutputFile *file;
    uint32_t sum;
} Writer;

static QuernStatus put(Writer *w, const void *data, size_t size, QuernError *err) {
    if (!size) return QUERN_OK;
    w->sum = (uint32_t)crc32_z(w->sum, data, size);
    return qn_output_write(w->file, data, size, err);
}

static QuernStatus put_layer(Writer *w, QuernContext *ctx, int layer, int seq, const Extent *extent,
                             QuernError *err) {
    const Units units = units_of(ctx, layer, extent);
    void *unit = malloc(units.size + 1);
    QuernStatus status = unit ? QUERN_OK : FAIL_MEMORY(err);
    for (int i = units.first; i < units.end && !status; i++) {
        const size_t offset = unit_number(ctx, layer, seq, i) * units.size;
        status = units.backend->read(ctx->executor.caches[layer], offset, unit, units.size, err);
        if (!status) status = put(w, unit, units.size, err);
    }
    free(unit);
    return status;
}

QuernStatus qn_state_write(QuernContext *ctx, int32_t seq, const int32_t *tokens,
                           const StateIdentity *identity, OutputFile *file, size_t *size,
                           QuernError *err) {
    Header h = {
        .version = VERSION, .identity = *identity, .extent = qn_cache_extent(&ctx->cache, seq)};
    memcpy(h.magic, MAGIC, sizeof(MAGIC));
    *size = h.file_size = file_size(ctx, &h.extent);
    Writer w = {.file = file};
    TRY(qn_output_reserve(file, *size, err));
    TRY(put(&w, &h, sizeof(h), err));
    TRY(put(&w, tokens, h.extent.length * sizeof(*tokens), err));
    for (int i = 0; i < ctx->graph->n_layers; i++) TRY(put_layer(&w, ctx, i, seq, &h.extent, err));
    return qn_output_write(file, &w.sum, sizeof(w.sum), err);
}

/* Reading */

static QuernStatus check_whole(const MappedFile *file, QuernError *err) {
    const Header *h = (const Header *)file->data;
    if (!file->size) return FAIL(err, QUERN_ERR_FORMAT, "the file is empty");
    if (!has_magic(file)) return FAIL(err, QUERN_ERR_FORMAT, "not a cache that quern saved");
    uint32_t sum;
    if (file->size < sizeof(*h) + sizeof(sum))
        return FAIL(err, QUERN_ERR_FORMAT, "incomplete: its %zu bytes end inside the header",
                    file->size);
    if (h->version != VERSION)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "a saved cache of version %u: this quern reads version %d", h->version,
                    VERSION);
    if (h->file_size != file->size)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: it has %zu bytes, and its header says %llu",
                    file->size < h->file_size ? "incomplete" : "damaged", file->size,
                    (unsigned long long)h->file_size);
    memcpy(&sum, file->data + file->size - sizeof(sum), sizeof(sum));
    if (sum == crc32_z(0, file->data, file->size - sizeof(sum))) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "damaged: its checksum does not match");
}

static const char *type_name(uint32_t id) {
    return id == TYPE_F32 || id == TYPE_F16 || id == TYPE_Q8_0 ? qn_type(id)->name : "unknown";
}

static QuernStatus check_identity(const StateIdentity *saved, const StateIdentity *own,
                                  QuernError *err) {
    if (saved->weights != own->weights)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "saved with another model: the weights or their keys differ");
    if (saved->adapters != own->adapters)
        return FAIL(err, QUERN_ERR_FORMAT, "saved with other adapters, or at other scales");
    if (saved->key_type != own->key_type || saved->value_type != own->value_type)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "saved with %s keys and %s values, but the cache has %s and %s",
                    type_name(saved->key_type), type_name(saved->value_type),
                    type_name(own->key_type), type_name(own->value_type));
    if (saved->settings != own->settings)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "saved with a context length that picks the model's other rope factors");
    if (saved->layout != own->layout)
        return FAIL(err, QUERN_ERR_FORMAT, "saved with its layers on other back ends");
    return QUERN_OK;
}

static QuernStatus check_file(StateFile *file, const QuernContext *ctx,
                              const StateIdentity *identity, QuernError *err) {
    TRY(check_whole(&file->mapped, err));
    const Header *h = (const Header *)file->mapped.data;
    TRY(check_identity(&h->identity, identity, err));
    if (h->extent.length > ctx->plan.capacity.positions)
        return FAIL(err, QUERN_ERR_FULL, "its %d tokens exceed the context of %d", h->extent.length,
                    ctx->plan.capacity.positions);
    if (!qn_cache_allows(&ctx->cache, &h->extent) || file_size(ctx, &h->extent) != h->file_size)
        return FAIL(err, QUERN_ERR_FORMAT, "damaged: its lengths do not agree");
    file->tokens = (const int32_t *)(h + 1);
    file->n_tokens = h->extent.length;
    return qn_check_ids(file->tokens, file->n_tokens, ctx->graph->vocab_size, "damaged", err)
               ? QUERN_ERR_FORMAT
               : QUERN_OK;
}

QuernStatus qn_state_open(StateFile *file, const char *path, const QuernContext *ctx,
                          const StateIdentity *identity, QuernError *err) {
    *file = (StateFile){0};
    TRY(qn_file_map(&file->mapped, path, err));
    const QuernStatus status = check_file(file, ctx, identity, err);
    if (!status) return QUERN_OK;
    if (err) err->status = status;
    qn_error_prefix(err, path);
    qn_file_unmap(&file->mapped);
    return status;
}

void qn_state_load(QuernContext *ctx, int32_t seq, const StateFile *file) {
    const Extent *extent = &((const Header *)file->mapped.data)->extent;
    const uint8_t *data = (const uint8_t *)(file->tokens + file->n_tokens);
    qn_cache_fill(&ctx->cache, seq, extent);
    for (int layer = 0; layer < ctx->graph->n_layers; layer++) {
        const Units units = units_of(ctx, layer, extent);
        for (int i = units.first; i < units.end; i++, data += units.size)
            units.backend->write(ctx->executor.caches[layer],
                                 unit_number(ctx, layer, seq, i) * units.size, data, units.size);
    }
}
