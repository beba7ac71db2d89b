/* How a model's processor resizes a picture and cuts it into tiles, each of which its tower encodes
 * alone. */
#pragma once

#include "image/resize.h"

typedef enum TilingRule {
    TILING_SQUARE, /* Gemma 3: one square of `side` */
    TILING_GRID,   /* Idefics3: squares of `side` that cover it, and then one of all of it */
    TILING_AREA,   /* Qwen: the nearest multiples of `unit`, with an area between the bounds */
    TILING_BUDGET, /* Gemma 4: the largest multiples of `unit` within max_pixels */
} TilingRule;

typedef struct Tiling {
    TilingRule rule;
    Filter filter;
    int side;
    int longest_edge; /* that a grid's picture is first resized to; 0 for no grid, only the whole */
    bool no_splitting; /* only the whole too, but by way of longest_edge: do_image_splitting off */
    int unit;          /* the side of the square that becomes one row of the text model */
    int64_t min_pixels, max_pixels;
    float mean[3], std[3]; /* a value is (byte / 255 - mean) / std */
} Tiling;

/* Whether a tile's size follows its picture's. */
static inline bool tiles_vary(TilingRule rule) {
    return rule == TILING_AREA || rule == TILING_BUDGET;
}

typedef struct TilePlan {
    int n_tiles;
    int rows, columns; /* of a grid, whose tiles come first, row after row; 0 without one */
    ImageSize tile;    /* all have this size */
} TilePlan;

/* Refuses a shape that the processor would. */
QuernStatus qn_plan_tiles(TilePlan *plan, const Tiling *tiling, ImageSize size, QuernError *err);

/* Makes one tile, in memory that does not depend on the number of tiles. `pool` may be NULL. */
QuernStatus qn_cut_tile(Image *tile, const Tiling *tiling, const Image *image, int index,
                        Pool *pool, QuernError *err);
