#include "run/state_file.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "graph/cache_types.h"
#include "run/head.h"
#include "run/state_scrub.h"

/* Raise it whenever a back end changes what lies where in a page or a slot, or any bit of it.
 * Version 1 has no checkpoints, nor their count. Version 2 has no pictures, and is still what a
 * text without any is saved as. */
enum { TEXT_VERSION = 2, VERSION = 3 };

static const char MAGIC[8] = {'Q', 'U', 'E', 'R', 'N', 'S', 'E', 'Q'};

typedef struct Header {
    char magic[8];
    uint32_t version;
    StateIdentity identity;
    Extent first;
    uint64_t file_size;
} Header;

_Static_assert(sizeof(Header) == 64, "the header has no padding");

typedef struct PicturesHeader {
    uint32_t tower;
    int32_t n_spans;
} PicturesHeader;

_Static_assert(sizeof(TileSpan) == 60, "nor has a span");

/* The units of a cache that a file can have: entries of the page table, which its sequences
 * share, or a recurrent slot for each sequence. */
typedef struct Units {
    StateKind state;
    int count;
    size_t size;
    const Backend *backend;
} Units;

static Units units_of(const QuernContext *ctx, CacheId id, const SavedExtents *extents) {
    const StateKind state = ctx->graph->caches[id].kind;
    if (!extents->each->length || !cache_unit(&ctx->plan, ctx->graph, id)) return (Units){0};
    return (Units){
        .state = state,
        .count = state < N_PAGE_KINDS ? DIV_UP(extents->each->length, PAGE) : extents->count,
        .size = cache_unit(&ctx->plan, ctx->graph, id),
        .backend = cache_device(&ctx->executor, id)->backend,
    };
}

static int first_page(const Extent *extent, StateKind state) {
    return state == STATE_WINDOW ? extent->first_page : 0;
}

/* The longest sequence that has a unit; -1 if it has slid out of every window. */
static int holder_of(const SavedExtents *extents, StateKind state, int index) {
    if (state >= N_PAGE_KINDS) return index;
    for (int i = 0; i < extents->count; i++) {
        const Extent *e = &extents->each[i];
        if (index >= first_page(e, state) && index < DIV_UP(e->length, PAGE)) return i;
    }
    return -1;
}

static size_t unit_offset(const QuernContext *ctx, Units units, int seq, int index) {
    const bool paged = units.state < N_PAGE_KINDS;
    return (paged ? cache_table(&ctx->cache, units.state, seq)[index] : seq) * units.size;
}

static size_t saved_bytes(const QuernContext *ctx, const SavedExtents *extents) {
    size_t size = 0;
    for (CacheId id = 1; id < ctx->graph->n_caches; id++) {
        const Units units = units_of(ctx, id, extents);
        for (int i = 0; i < units.count; i++)
            if (holder_of(extents, units.state, i) >= 0) size += units.size;
    }
    return size;
}

static bool has_magic(const MappedFile *file) {
    return !memcmp(file->data, MAGIC, MIN(file->size, sizeof(MAGIC)));
}

/* Writing */

QuernStatus qn_state_check_path(const char *path, size_t *size, QuernError *err) {
    MappedFile old = {0};
    if (qn_file_id(&old.id, path)) TRY(qn_file_map(&old, path, err));
    const bool foreign = old.size && (old.size < sizeof(MAGIC) || !has_magic(&old));
    *size = old.size;
    qn_file_unmap(&old);
    if (!foreign) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: not a cache that quern saved, so it is not replaced",
                path);
}

QuernStatus qn_state_create(OutputFile **file, const char *path, QuernError *err) {
    size_t size;
    TRY(qn_state_check_path(path, &size, err));
    return qn_output_open_private(file, path, err);
}

typedef struct Writer {
    QuernContext *ctx;
    const SavedSequence *seqs;
    SavedExtents extents;
    OutputFile *file;
    uint32_t sum;
} Writer;

static QuernStatus put(Writer *w, const void *data, size_t size, QuernError *err) {
    if (!size) return QUERN_OK;
    w->sum = (uint32_t)crc32_z(w->sum, data, size);
    return qn_output_write(w->file, data, size, err);
}

/* `raw` has room for two units. */
static QuernStatus put_unit(Writer *w, CacheId id, Units units, int index, uint8_t *raw,
                            QuernError *err) {
    const int holder = holder_of(&w->extents, units.state, index);
    if (holder < 0) return QUERN_OK;
    const size_t offset = unit_offset(w->ctx, units, w->seqs[holder].seq, index);
    TRY(units.backend->read(w->ctx->executor.caches[id], offset, raw, units.size, err));

    const Extent *extent = &w->extents.each[holder];
    uint8_t *clean = raw + units.size;
    if (w->ctx->cache.has_encoder && !extent->floor) /* nothing has been written to its pages yet */
        memset(clean, 0, units.size);
    else if (units.state == STATE_RECURRENT)
        TRY(qn_scrub_slot(w->ctx, id, extent, clean, raw, err));
    else if (index == extent->length / PAGE)
        TRY(qn_scrub_page(w->ctx, id, extent->length % PAGE, clean, raw, err));
    else
        clean = raw;
    return put(w, clean, units.size, err);
}

static QuernStatus put_cache(Writer *w, CacheId id, QuernError *err) {
    const Units units = units_of(w->ctx, id, &w->extents);
    uint8_t *raw = malloc(2 * units.size + 1);
    QuernStatus status = raw ? QUERN_OK : FAIL_MEMORY(err);
    for (int i = 0; i < units.count && !status; i++) status = put_unit(w, id, units, i, raw, err);
    free(raw);
    return status;
}

/* After a cut the latest recurrent state is that of other tokens. So that a file does not show
 * whether there was one, every sequence that has a log goes on from that. */
static Extent saved_extent(const Cache *cache, SavedSequence saved) {
    Extent extent = saved.length ? qn_cache_extent(cache, saved.seq) : (Extent){0};
    extent.length = saved.length;
    extent.rewound = saved.length && cache->recurrent && cache->rollback;
    return extent;
}

QuernStatus qn_state_write(QuernContext *ctx, const SavedSequence *seqs, int n_seqs,
                           const int32_t *tokens, const SavedPictures *pictures,
                           const StateIdentity *identity, OutputFile *file, size_t *size,
                           QuernError *err) {
    Writer w = {.ctx = ctx, .seqs = seqs, .extents.count = n_seqs, .file = file};
    Extent *records = w.extents.each;
    for (int i = 0; i < n_seqs; i++) records[i] = saved_extent(&ctx->cache, seqs[i]);
    const uint32_t n_checkpoints = n_seqs - 1;
    const size_t token_bytes = seqs->length * sizeof(*tokens);
    PicturesHeader p = {.tower = pictures ? pictures->tower : 0};
    while (pictures && p.n_spans < pictures->n_spans &&
           pictures->spans[p.n_spans].start < seqs->length)
        p.n_spans++;
    const size_t span_bytes = p.n_spans * sizeof(TileSpan);
    *size = sizeof(Header) + token_bytes + (p.n_spans ? sizeof(p) + span_bytes : 0) +
            sizeof(n_checkpoints) + n_checkpoints * sizeof(Extent) + saved_bytes(ctx, &w.extents) +
            sizeof(w.sum);
    Header h = {.version = p.n_spans ? VERSION : TEXT_VERSION,
                .identity = *identity,
                .first = *records,
                .file_size = *size};
    memcpy(h.magic, MAGIC, sizeof(MAGIC));

    TRY(qn_output_reserve(file, *size, err));
    TRY(put(&w, &h, sizeof(h), err));
    TRY(put(&w, tokens, token_bytes, err));
    if (p.n_spans) {
        TRY(put(&w, &p, sizeof(p), err));
        TRY(put(&w, pictures->spans, span_bytes, err));
    }
    TRY(put(&w, &n_checkpoints, sizeof(n_checkpoints), err));
    TRY(put(&w, records + 1, n_checkpoints * sizeof(Extent), err));
    for (CacheId id = 1; id < ctx->graph->n_caches; id++) TRY(put_cache(&w, id, err));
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
    if (h->version < 1 || h->version > VERSION)
        return FAIL(err, QUERN_ERR_FORMAT, "a saved cache of version %u: this quern reads 1 to %d",
                    h->version, VERSION);
    if (h->file_size != file->size)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: it has %zu bytes, and its header says %llu",
                    file->size < h->file_size ? "incomplete" : "damaged", file->size,
                    (unsigned long long)h->file_size);
    memcpy(&sum, file->data + file->size - sizeof(sum), sizeof(sum));
    if (sum == crc32_z(0, file->data, file->size - sizeof(sum))) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "damaged: its checksum does not match");
}

static const char *type_name(uint32_t id) {
    return is_cache_type(id) ? qn_type(id)->name : "unknown";
}

static QuernStatus check_identity(const Header *h, const StateIdentity *own, QuernError *err) {
    const StateIdentity *saved = &h->identity;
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
    if ((h->version > 1 ? saved->bf16_inputs : 0) != own->bf16_inputs)
        return FAIL(err, QUERN_ERR_FORMAT, "saved with --bf16-inputs %s",
                    own->bf16_inputs ? "off" : "on");
    if (saved->layout != own->layout)
        return FAIL(err, QUERN_ERR_FORMAT, "saved with its layers on other back ends");
    return QUERN_OK;
}

/* Gives the next bytes, or NULL if there are too few. */
static const void *take(Text *rest, size_t size) {
    if (size > rest->size) return NULL;
    const char *start = rest->data;
    *rest = (Text){start + size, rest->size - size};
    return start;
}

static bool add_record(SavedExtents *extents, const Extent *extent, const Cache *cache) {
    if (!extent || extents->count == MAX_SAVED || (uint32_t)extent->long_rope > 1) return false;
    if (extents->count) { /* a checkpoint shares the pages of the one before */
        const Extent *longer = &extents->each[extents->count - 1];
        if (extent->length < 1 || extent->length > longer->length) return false;
        if (extent->long_rope != longer->long_rope) return false;
    }
    extents->each[extents->count++] = *extent;
    return qn_cache_allows(cache, extent);
}

/* Version 1 tells LongRoPE's factors by a checksum of one 64-bit flag for each rope_store op. */
static Extent first_record(const Header *h, const Graph *g) {
    Extent extent = h->first;
    if (h->version > 1) return extent;
    uint32_t all_short = 0;
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++)
        if (op->kind == OP_ROPE_STORE)
            all_short = (uint32_t)crc32_z(all_short, (const uint8_t[8]){0}, 8);
    extent.long_rope = h->identity.old_rope != all_short;
    return extent;
}

/* What lies between the header and the checksum. */
static Text body_of(const StateFile *file) {
    const size_t size = file->mapped.size - sizeof(Header) - sizeof(uint32_t);
    return text_at(file->mapped.data + sizeof(Header), size);
}

/* `least` is where the span before it ends. */
static bool is_sound(const TileSpan *s, int32_t least, int32_t n_tokens) {
    if (s->start < least || s->start >= MIN(n_tokens, MAX_CONTEXT)) return false;
    if (s->width < 1 || s->height < 1 || (int64_t)s->width * s->height > MAX_CONTEXT) return false;
    if (s->lead < 0 || s->lead > s->start - least || s->trail < 0 || s->trail > 1) return false;
    return s->tile >= 0 && s->flags <= (TILE_TWO_WAY | TILE_HAS_AXES);
}

static bool find_pictures(StateFile *file, Text *rest) {
    const PicturesHeader *h = take(rest, sizeof(*h));
    const TileSpan *spans = h && h->n_spans > 0 ? take(rest, h->n_spans * sizeof(*spans)) : NULL;
    if (!spans) return false;
    for (int32_t i = 0; i < h->n_spans; i++)
        if (!is_sound(&spans[i], i ? span_end(&spans[i - 1]) : 0, file->n_tokens)) return false;
    file->pictures = (SavedPictures){spans, h->n_spans, h->tower};
    return true;
}

static bool find_text(StateFile *file, Text *rest) {
    const Header *h = (const Header *)file->mapped.data;
    file->n_tokens = h->first.length;
    file->tokens = file->n_tokens < 0 ? NULL : take(rest, file->n_tokens * sizeof(int32_t));
    return file->tokens && (h->version <= TEXT_VERSION || find_pictures(file, rest));
}

static QuernStatus lengths_disagree(QuernError *err) {
    return FAIL(err, QUERN_ERR_FORMAT, "damaged: its lengths do not agree");
}

/* Returns false if the parts do not fit together. */
static bool find_parts(StateFile *file, const QuernContext *ctx) {
    const Header *h = (const Header *)file->mapped.data;
    Text rest = body_of(file);
    const Extent first = first_record(h, ctx->graph);
    if (!add_record(&file->extents, &first, &ctx->cache) || !find_text(file, &rest)) return false;
    const uint32_t *n_checkpoints = h->version > 1 ? take(&rest, sizeof(uint32_t)) : &(uint32_t){0};
    if (!n_checkpoints) return false;
    for (uint32_t i = 0; i < *n_checkpoints; i++)
        if (!add_record(&file->extents, take(&rest, sizeof(Extent)), &ctx->cache)) return false;
    if (ctx->cache.has_encoder) file->n_input = first.floor;
    file->cache = (const uint8_t *)rest.data;
    return rest.size == saved_bytes(ctx, &file->extents);
}

static QuernStatus check_file(StateFile *file, const QuernContext *ctx,
                              const StateIdentity *identity, int32_t most_tokens, QuernError *err) {
    TRY(check_whole(&file->mapped, err));
    const Header *h = (const Header *)file->mapped.data;
    TRY(check_identity(h, identity, err));
    if (h->first.length > most_tokens)
        return FAIL(err, QUERN_ERR_FULL, "its %d tokens exceed the context of %d", h->first.length,
                    most_tokens);
    if (!find_parts(file, ctx)) return lengths_disagree(err);
    return qn_check_ids(file->tokens, file->n_tokens, ctx->graph->vocab_size, "damaged", err)
               ? QUERN_ERR_FORMAT
               : QUERN_OK;
}

static QuernStatus name_and_unmap(StateFile *file, const char *path, QuernStatus status,
                                  QuernError *err) {
    if (!status) return QUERN_OK;
    if (err) err->status = status;
    qn_error_prefix(err, path);
    qn_file_unmap(&file->mapped);
    return status;
}

static QuernStatus open_up_to(StateFile *file, const char *path, const QuernContext *ctx,
                              const StateIdentity *identity, int32_t most_tokens, QuernError *err) {
    *file = (StateFile){0};
    TRY(qn_file_map(&file->mapped, path, err));
    return name_and_unmap(file, path, check_file(file, ctx, identity, most_tokens, err), err);
}

QuernStatus qn_state_open(StateFile *file, const char *path, const QuernContext *ctx,
                          const StateIdentity *identity, QuernError *err) {
    return open_up_to(file, path, ctx, identity, ctx->plan.capacity.positions, err);
}

QuernStatus qn_state_open_long(StateFile *file, const char *path, const QuernContext *ctx,
                               const StateIdentity *identity, QuernError *err) {
    return open_up_to(file, path, ctx, identity, MAX_CONTEXT, err);
}

static QuernStatus check_text(StateFile *file, QuernError *err) {
    TRY(check_whole(&file->mapped, err));
    Text rest = body_of(file);
    return find_text(file, &rest) ? QUERN_OK : lengths_disagree(err);
}

QuernStatus qn_state_open_text(StateFile *file, const char *path, QuernError *err) {
    *file = (StateFile){0};
    TRY(qn_file_map(&file->mapped, path, err));
    return name_and_unmap(file, path, check_text(file, err), err);
}

QuernStatus qn_state_check_tower(const StateFile *file, const char *path, const uint32_t *tower,
                                 QuernError *err) {
    if (!file->pictures.n_spans || (tower && *tower == file->pictures.tower)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: saved with pictures, %s", path,
                tower ? "by another vision tower or with other settings of it"
                      : "and there is no vision tower");
}

/* Those of a file's sequences that are loaded, and the place of each among them, or -1. */
typedef struct Loaded {
    SavedExtents extents;
    int places[MAX_SAVED];
} Loaded;

static Loaded cut_extents(const SavedExtents *saved, int most, int32_t length) {
    Loaded loaded = {0};
    for (int i = 0; i < saved->count; i++) {
        Extent extent = saved->each[i];
        loaded.places[i] = -1;
        if (loaded.extents.count == most || length < extent.floor) continue;
        extent.rewound |= length < extent.length;
        extent.length = MIN(extent.length, length);
        loaded.places[i] = loaded.extents.count;
        loaded.extents.each[loaded.extents.count++] = extent;
    }
    return loaded;
}

void qn_state_load_start(QuernContext *ctx, const int32_t *seqs, int n_seqs, const StateFile *file,
                         int32_t length) {
    const Loaded loaded = cut_extents(&file->extents, n_seqs, length);
    for (int i = 0; i < loaded.extents.count; i++) {
        const Extent *extent = &loaded.extents.each[i];
        qn_cache_fill(&ctx->cache, seqs[i], extent, seqs, i);
        qn_cache_set_text(&ctx->cache, seqs[i], file->tokens, extent->long_rope);
        if (ctx->head) qn_head_forget(ctx->head, seqs[i]);
    }

    const uint8_t *data = file->cache;
    for (CacheId id = 1; id < ctx->graph->n_caches; id++) {
        const Units units = units_of(ctx, id, &file->extents);
        const bool paged = units.state < N_PAGE_KINDS;
        for (int i = 0; i < units.count; i++) {
            if (holder_of(&file->extents, units.state, i) < 0) continue;
            const int holder =
                paged ? holder_of(&loaded.extents, units.state, i) : loaded.places[i];
            if (holder >= 0)
                units.backend->write(ctx->executor.caches[id],
                                     unit_offset(ctx, units, seqs[holder], i), data, units.size);
            data += units.size;
        }
    }
}

void qn_state_load(QuernContext *ctx, const int32_t *seqs, int n_seqs, const StateFile *file) {
    qn_state_load_start(ctx, seqs, n_seqs, file, file->n_tokens);
}
