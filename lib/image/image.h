/* Picture files, to the pixels that Pillow would give transformers. */
#pragma once

#include "base/error.h"
#include "base/text.h"

enum { MAX_IMAGE_BYTES = 256 << 20, MAX_IMAGE_PIXELS = 1 << 27, MAX_IMAGE_SIDE = 1 << 16 };

typedef struct ImageSize {
    int width, height;
} ImageSize;

/* Upright, with three bytes for each pixel, row after row. */
typedef struct Image {
    ImageSize size;
    uint8_t *rgb;
} Image;

/* Both take a JPEG, PNG or WebP file, and refuse one past the limits. The first reads only its
 * headers, and gives the upright size. A message does not name the file.
 *
 * Transparent pixels show the colour that they hide, unless that would leave one flat colour: a
 * drawing made of alpha alone gets a backdrop. */
QuernStatus qn_image_measure(ImageSize *size, Text file, QuernError *err);
QuernStatus qn_image_decode(Image *image, Text file, QuernError *err);

/* Leaves the pixels unset. The size is within the limits. */
QuernStatus qn_image_new(Image *image, ImageSize size, QuernError *err);

/* Accepts a zeroed image. */
void qn_image_free(Image *image);
