/* What the reader of each format gives: a picture as its file stores it. */
#pragma once

#include "image/image.h"

typedef struct Raster {
    bool headers_only; /* the one field that the caller sets */
    ImageSize size;
    Text exif, xmp;  /* either may say how to turn it */
    char *texts;     /* owned; holds those two where the file has them packed */
    int channels;    /* RGB or RGBA */
    uint8_t *pixels; /* owned */
} Raster;

/* The caller frees what the raster owns, after a failure too. */
typedef QuernStatus RasterReader(Raster *raster, Text file, QuernError *err);
RasterReader qn_read_jpeg, qn_read_png, qn_read_webp;

/* Refuses a size past the limits. */
QuernStatus qn_raster_set_size(Raster *raster, uint32_t width, uint32_t height, QuernError *err);

/* The pixels are zeros, and take no memory until they are written. */
QuernStatus qn_raster_allocate(Raster *raster, int channels, QuernError *err);

#define FAIL_CUT(err, format) FAIL(err, QUERN_ERR_FORMAT, "the " format " file is cut short")

/* What makes a picture upright: flips of its stored axes, and then an exchange of the two. */
typedef struct Orientation {
    bool flip_x, flip_y, transpose;
} Orientation;

/* Metadata that makes no sense counts as none. */
QuernStatus qn_find_orientation(Orientation *orientation, const Raster *raster, QuernError *err);

/* Replaces the image, or on failure leaves it. */
QuernStatus qn_turn_upright(Image *image, Orientation orientation, QuernError *err);
