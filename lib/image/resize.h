/* Antialiased resizing, to the bytes that torchvision gives on a CPU. Pillow's weights have more
 * bits, so its bytes can differ by a level after each pass. */
#pragma once

#include "base/pool.h"
#include "image/image.h"

typedef enum Filter { FILTER_BILINEAR, FILTER_BICUBIC, FILTER_LANCZOS } Filter;

enum { MAX_RESIZES = 3 };

/* Resizes, one after another, and then a crop. All sizes are within the limits of a picture. */
typedef struct Resizing {
    Filter filter;
    int n_sizes; /* at least one */
    ImageSize sizes[MAX_RESIZES];
    int left, top;
    ImageSize crop;
} Resizing;

/* Computes only what the crop needs, and holds a few rows of each size for each thread. `pool` may
 * be NULL. */
QuernStatus qn_image_resize(Image *result, const Image *image, const Resizing *resizing, Pool *pool,
                            QuernError *err);
