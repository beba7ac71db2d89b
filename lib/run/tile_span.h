/* The positions of a text that hold the rows of one tile of a picture. Saved slots hold these as
 * they are. A span names its picture by a digest, so a text that is kept needs no pixels. */
#pragma once

#include <stdint.h>

enum { PICTURE_DIGEST_SIZE = 32 };

typedef enum TileFlags {
    TILE_TWO_WAY = 1,  /* its rows see each other, and so are read together or not at all */
    TILE_HAS_AXES = 2, /* RoPE turns them by their places in the grid */
} TileFlags;

typedef struct TileSpan {
    int32_t start;
    int32_t width, height; /* of the grid that its rows form */
    int32_t tile;          /* which of its picture's */
    int32_t lead, trail;   /* the tokens before and after it that belong to the picture too */
    uint32_t flags;
    uint8_t digest[PICTURE_DIGEST_SIZE];
} TileSpan;

static inline int32_t span_rows(const TileSpan *span) {
    return span->width * span->height;
}

static inline int32_t span_end(const TileSpan *span) {
    return span->start + span_rows(span);
}
