/* Picture files, through decoding and one rule of tiling. */
#include <stdlib.h>

#include "fuzz.h"
#include "image/tiling.h"

enum { MAX_PIXELS = 1 << 18 }; /* more would only slow the search down */

static QuernError err;

static const Tiling tilings[] = {
    {.rule = TILING_SQUARE, .filter = FILTER_BILINEAR, .side = 7},
    {.rule = TILING_GRID, .filter = FILTER_LANCZOS, .side = 8, .longest_edge = 13},
    {.rule = TILING_AREA, .filter = FILTER_BICUBIC, .unit = 4, .min_pixels = 64, .max_pixels = 400},
    {.rule = TILING_BUDGET, .filter = FILTER_BICUBIC, .unit = 6, .max_pixels = 360},
};

static void cut_tiles(const Image *image, const Tiling *tiling) {
    TilePlan plan;
    if (!OK(qn_plan_tiles(&plan, tiling, image->size, &err))) return;
    for (int i = 0; i < plan.n_tiles; i++) {
        Image tile;
        if (qn_cut_tile(&tile, tiling, image, i, NULL, NULL)) abort();
        touch(tile.rgb, (size_t)plan.tile.width * plan.tile.height * 3);
        qn_image_free(&tile);
    }
}

void fuzz_image(Text input) {
    ImageSize size;
    Image image;
    if (!OK(qn_image_measure(&size, input, &err)) || size.width * size.height > MAX_PIXELS) return;
    if (!OK(qn_image_decode(&image, input, &err))) return;
    if (image.size.width != size.width || image.size.height != size.height) abort();
    touch(image.rgb, (size_t)size.width * size.height * 3);
    cut_tiles(&image, &tilings[input.size % COUNT(tilings)]);
    qn_image_free(&image);
}
