/* Cameras store rows as the sensor lies, and note in EXIF or XMP which way is up. */
#include <errno.h>
#include <stdlib.h>

#include "image/raster.h"

#include <libexif/exif-data.h> /* last, since it replaces MIN and MAX */

enum { MAX_EXIF_BYTES = 1 << 16 }; /* libexif looks no further */

/* By the value of the tag. */
static const Orientation orientations[] = {
    [2] = {.flip_x = true},
    [3] = {.flip_x = true, .flip_y = true},
    [4] = {.flip_y = true},
    [5] = {.transpose = true},
    [6] = {.flip_y = true, .transpose = true},
    [7] = {.flip_x = true, .flip_y = true, .transpose = true},
    [8] = {.flip_x = true, .transpose = true},
};

/* Leaves `value` as it is if the tag is absent. */
static QuernStatus read_exif(uint32_t *value, Text exif, QuernError *err) {
    /* libexif wants the header that EXIF has in a JPEG file. In others it may or may not have it.
     */
    const Text header = TEXT("Exif\0\0");
    if (text_starts(exif, header)) exif = (Text){exif.data + header.size, exif.size - header.size};
    const size_t size = MIN(exif.size, MAX_EXIF_BYTES);
    uint8_t *block = malloc(header.size + size);
    ExifData *data = block ? exif_data_new() : NULL;
    if (!data) {
        free(block);
        return FAIL_MEMORY(err);
    }
    memcpy(block, header.data, header.size);
    memcpy(block + header.size, exif.data, size);
    exif_data_unset_option(data, EXIF_DATA_OPTION_FOLLOW_SPECIFICATION); /* it would add tags */
    errno = 0;
    exif_data_load_data(data, block, header.size + size);

    const ExifEntry *entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
    const bool lost = !entry && errno == ENOMEM; /* libexif skips what it has no memory for */
    const ExifByteOrder order = exif_data_get_byte_order(data);
    if (entry && entry->format == EXIF_FORMAT_SHORT && entry->size >= 2)
        *value = exif_get_short(entry->data, order);
    if (entry && entry->format == EXIF_FORMAT_LONG && entry->size >= 4)
        *value = exif_get_long(entry->data, order);
    exif_data_unref(data);
    free(block);
    return lost ? FAIL_MEMORY(err) : QUERN_OK;
}

/* As an attribute or as an element; 0 if it is neither. */
static uint32_t read_xmp(Text xmp) {
    const Text forms[] = {TEXT("tiff:Orientation=\""), TEXT("tiff:Orientation>")};
    for (size_t i = 0; i < COUNT(forms) && xmp.size; i++) {
        const char *found = memmem(xmp.data, xmp.size - 1, forms[i].data, forms[i].size);
        if (found) return (uint32_t)(found[forms[i].size] - '0');
    }
    return 0;
}

QuernStatus qn_find_orientation(Orientation *orientation, const Raster *raster, QuernError *err) {
    uint32_t value = read_xmp(raster->xmp);
    if (raster->exif.size) TRY(read_exif(&value, raster->exif, err));
    *orientation = orientations[value < COUNT(orientations) ? value : 0];
    return QUERN_OK;
}

QuernStatus qn_turn_upright(Image *image, Orientation orientation, QuernError *err) {
    if (!orientation.flip_x && !orientation.flip_y && !orientation.transpose) return QUERN_OK;
    const int width = image->size.width, height = image->size.height;
    Image upright;
    TRY(qn_image_new(&upright, orientation.transpose ? (ImageSize){height, width} : image->size,
                     err));

    /* Where the upright picture starts in the stored one, and its steps there, in pixels. */
    const ptrdiff_t corner =
        orientation.flip_x * (width - 1) + orientation.flip_y * (ptrdiff_t)(height - 1) * width;
    const ptrdiff_t along_x = orientation.flip_x ? -1 : 1,
                    along_y = orientation.flip_y ? -width : width;
    const ptrdiff_t right = orientation.transpose ? along_y : along_x;
    const ptrdiff_t down = orientation.transpose ? along_x : along_y;

    /* In strips, so that the stored rows that a transposition crosses stay in the cache. */
    enum { STRIP = 64 };
    const ImageSize size = upright.size;
    for (int left = 0; left < size.width; left += STRIP)
        for (ptrdiff_t y = 0; y < size.height; y++) {
            const uint8_t *from = image->rgb + 3 * (corner + y * down);
            uint8_t *to = upright.rgb + 3 * y * size.width;
            for (int x = left; x < MIN(left + STRIP, size.width); x++)
                memcpy(to + 3 * x, from + 3 * x * right, 3);
        }
    qn_image_free(image);
    *image = upright;
    return QUERN_OK;
}
