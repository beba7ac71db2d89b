/* Runs the tower a tile at a time, and keeps the latest rows: a windowed or recurrent model, or a
 * context shift, may have to read them again. */
#include <stdlib.h>

#include "generate/prompt_batch.h"

enum { NO_READER = -1 };

typedef struct EncodedTile {
    struct EncodedTile *older;
    uint8_t digest[PICTURE_DIGEST_SIZE];
    int32_t tile, owner;
    int32_t reader; /* the sequence that it was made ready for, until that has read it */
    size_t n_floats;
    float rows[];
} EncodedTile;

struct TileEncoder {
    Vision *vision;
    size_t kept_bytes;
    EncodedTile *newest;
    int64_t n_encoded;

    /* The pixels of one picture, from its first tile to its last. */
    Image image;
    uint8_t image_digest[PICTURE_DIGEST_SIZE];
    int32_t image_owner, image_reader;
};

QuernStatus qn_tiles_new(TileEncoder **tiles, Vision *vision, size_t kept_bytes, QuernError *err) {
    *tiles = malloc(sizeof(**tiles));
    if (!*tiles) return FAIL_MEMORY(err);
    **tiles = (TileEncoder){.vision = vision, .kept_bytes = kept_bytes};
    return QUERN_OK;
}

void qn_tiles_free(TileEncoder *e) {
    if (!e) return;
    for (EncodedTile *t = e->newest, *older; t; t = older) {
        older = t->older;
        free(t);
    }
    qn_image_free(&e->image);
    free(e);
}

int64_t qn_tiles_encoded(const TileEncoder *e) {
    return e ? e->n_encoded : 0;
}

static bool same_digest(const uint8_t *a, const uint8_t *b) {
    return !memcmp(a, b, PICTURE_DIGEST_SIZE);
}

static size_t floats_of(const TileEncoder *e, const TileSpan *span) {
    return (size_t)span_rows(span) * qn_vision_info(e->vision)->row_width;
}

static bool holds(const TileEncoder *e, const EncodedTile *t, const TileSpan *span, int32_t owner) {
    return t->tile == span->tile && t->owner == owner && same_digest(t->digest, span->digest) &&
           t->n_floats == floats_of(e, span);
}

const float *qn_tiles_rows(const TileEncoder *e, const PromptPiece *piece, const TileSpan *span) {
    for (const EncodedTile *t = e ? e->newest : NULL; t; t = t->older)
        if (holds(e, t, span, piece->owner)) return t->rows;
    return NULL;
}

void qn_tiles_release(TileEncoder *e, int32_t seq) {
    for (EncodedTile *t = e ? e->newest : NULL; t; t = t->older)
        if (t->reader == seq) t->reader = NO_READER;
}

/* Takes a tile out of the list; NULL if it is not there. */
static EncodedTile *take_kept(TileEncoder *e, const TileSpan *span, int32_t owner) {
    EncodedTile **link = &e->newest;
    while (*link && !holds(e, *link, span, owner)) link = &(*link)->older;
    EncodedTile *found = *link;
    if (found) *link = found->older;
    return found;
}

static void drop_oldest(TileEncoder *e) {
    size_t bytes = 0;
    for (EncodedTile **link = &e->newest; *link;) {
        EncodedTile *t = *link;
        if (t->reader == NO_READER) bytes += t->n_floats * sizeof(float);
        if (t->reader != NO_READER || bytes <= e->kept_bytes) {
            link = &t->older;
        } else {
            *link = t->older;
            free(t);
        }
    }
}

static void drop_image(TileEncoder *e) {
    qn_image_free(&e->image);
    e->image = (Image){0};
}

void qn_tiles_leave(TileEncoder *e, int32_t seq) {
    qn_tiles_release(e, seq);
    if (e && e->image_reader == seq) drop_image(e);
}

static QuernStatus cut_tile(TileEncoder *e, Image *tile, const Picture *picture, int index,
                            int32_t owner, QuernError *err) {
    const Tiling *tiling = &qn_vision_info(e->vision)->tiling;
    if (!e->image.rgb || e->image_owner != owner ||
        !same_digest(e->image_digest, picture->digest)) {
        drop_image(e);
        TRY(qn_image_decode(&e->image, picture->file, err));
        memcpy(e->image_digest, picture->digest, sizeof(e->image_digest));
        e->image_owner = owner;
    }
    TRY(qn_cut_tile(tile, tiling, &e->image, index, qn_vision_pool(e->vision), err));
    if (index == picture->plan.n_tiles - 1) drop_image(e);
    return QUERN_OK;
}

/* A span that came from a saved file may name a picture that nobody has given. */
static const Picture *find_picture(const TileEncoder *e, Pictures pictures, const TileSpan *span) {
    for (size_t i = 0; i < pictures.count; i++) {
        const Picture *p = &pictures.each[i];
        const ImageSize grid = tile_grid(&qn_vision_info(e->vision)->tiling, p->plan.tile);
        if (same_digest(p->digest, span->digest) && span->tile < p->plan.n_tiles &&
            grid.width == span->width && grid.height == span->height)
            return p;
    }
    return NULL;
}

static QuernStatus lacks_picture(const TileSpan *span, QuernError *err) {
    return FAIL(err, QUERN_ERR_ARGUMENT, "prompt: the picture at position %d is not at hand",
                span->start);
}

static QuernStatus encode(TileEncoder *e, EncodedTile **result, const PromptPiece *piece,
                          const TileSpan *span, QuernError *err) {
    const Picture *picture = find_picture(e, piece->pictures, span);
    if (!picture) return lacks_picture(span, err);
    EncodedTile *t = malloc(sizeof(*t) + floats_of(e, span) * sizeof(float));
    if (!t) return FAIL_MEMORY(err);
    *t = (EncodedTile){.tile = span->tile, .owner = piece->owner, .n_floats = floats_of(e, span)};
    memcpy(t->digest, span->digest, sizeof(t->digest));

    Image tile = {0};
    e->image_reader = piece->seq;
    QuernStatus status = cut_tile(e, &tile, picture, span->tile, piece->owner, err);
    if (!status) status = qn_vision_encode(e->vision, &tile, t->rows, err);
    qn_image_free(&tile);
    if (status) {
        qn_error_prefix(err, picture->name);
        drop_image(e);
        free(t);
        return status;
    }
    e->n_encoded++;
    *result = t;
    return QUERN_OK;
}

QuernStatus qn_tiles_prepare(TileEncoder *e, const PromptPiece *piece, QuernError *err) {
    const TileSpan *span = qn_prompt_next_span(piece->prompt, piece->first);
    if (!span || MAX(span->start, piece->first) >= piece->end) return QUERN_OK;
    if (!e) return lacks_picture(span, err);
    qn_tiles_release(e, piece->seq);
    EncodedTile *t = take_kept(e, span, piece->owner);
    if (!t) {
        drop_oldest(e);
        TRY(encode(e, &t, piece, span, err));
    }
    t->reader = piece->seq;
    t->older = e->newest;
    e->newest = t;
    return QUERN_OK;
}
