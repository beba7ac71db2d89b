/* Telling a file's format, and the steps from its raster to upright RGB. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "config.h"
#include "image/raster.h"

#if QN_HAVE_IMAGES

static bool holds_at(Text file, size_t offset, const char *magic) {
    return offset <= file.size &&
           text_starts((Text){file.data + offset, file.size - offset}, text_of(magic));
}

static const char *foreign_format(Text file) {
    static const struct {
        size_t offset;
        const char *magic, *name;
    } formats[] = {
        {0, "GIF8", "a GIF picture"},       {4, "ftypavi", "an AVIF picture"},
        {16, "avif", "an AVIF picture"},    {20, "avif", "an AVIF picture"},
        {4, "ftyphe", "a HEIC picture"},    {4, "ftypmif1", "a HEIC picture"},
        {4, "ftypmsf1", "a HEIC picture"},  {4, "ftyp", "a video"},
        {4, "JXL ", "a JPEG XL picture"},   {0, "\xff\x0a", "a JPEG XL picture"},
        {4, "jP  ", "a JPEG 2000 picture"}, {0, "BM", "a BMP picture"},
        {0, "II*", "a TIFF picture"},       {0, "MM", "a TIFF picture"},
        {0, "%PDF", "a PDF document"},      {0, "version https://git-lfs", "a Git LFS pointer"},
        {0, "data:", "a data URI"},
    };
    if (!file.size) return "an empty file";
    for (size_t i = 0; i < COUNT(formats); i++)
        if (holds_at(file, formats[i].offset, formats[i].magic)) return formats[i].name;

    /* A page may hold a drawing, so it is looked for first. */
    char start[1024] = "";
    memcpy(start, file.data, MIN(file.size, sizeof(start) - 1));
    if (strcasestr(start, "<html") || strcasestr(start, "<!doctype html")) return "an HTML page";
    return strstr(start, "<svg") ? "an SVG drawing" : NULL;
}

static QuernStatus read_raster(Raster *raster, Text file, QuernError *err) {
    if (file.size > MAX_IMAGE_BYTES)
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "the file has %zu bytes, and a picture's limit is %d MiB", file.size,
                    MAX_IMAGE_BYTES >> 20);
    if (holds_at(file, 0, "\xff\xd8")) return qn_read_jpeg(raster, file, err);
    if (holds_at(file, 0, "\x89PNG")) return qn_read_png(raster, file, err);
    if (holds_at(file, 0, "RIFF") && holds_at(file, 8, "WEBP"))
        return qn_read_webp(raster, file, err);

    const char *name = foreign_format(file);
    if (!name) return FAIL(err, QUERN_ERR_FORMAT, "not a JPEG, PNG or WebP picture");
    return FAIL(err, QUERN_ERR_FORMAT, "%s, not a JPEG, PNG or WebP picture", name);
}

QuernStatus qn_raster_set_size(Raster *raster, uint32_t width, uint32_t height, QuernError *err) {
    if (MAX(width, height) > MAX_IMAGE_SIDE || (uint64_t)width * height > MAX_IMAGE_PIXELS)
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "the picture has %" PRIu32 " x %" PRIu32
                    " pixels, and the limit is %d in all and %d on a side",
                    width, height, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE);
    raster->size = (ImageSize){(int)width, (int)height};
    return QUERN_OK;
}

QuernStatus qn_raster_allocate(Raster *raster, int channels, QuernError *err) {
    raster->channels = channels;
    raster->pixels = calloc((size_t)raster->size.width * raster->size.height, channels);
    return raster->pixels ? QUERN_OK : FAIL_MEMORY(err);
}

/* As formulas, signatures and icons often are: ink of one colour, on nothing. */
static bool drawn_in_alpha(const uint8_t *rgba, size_t n) {
    bool alpha_varies = false;
    for (size_t i = 1; i < n; i++) {
        if (memcmp(rgba + 4 * i, rgba, 3) != 0) return false;
        alpha_varies |= rgba[4 * i + 3] != rgba[3];
    }
    return alpha_varies;
}

/* Turns RGBA into RGB, in place. */
static void flatten(Raster *raster) {
    const size_t n = (size_t)raster->size.width * raster->size.height;
    uint8_t *pixels = raster->pixels;
    const bool ink = drawn_in_alpha(pixels, n);
    const bool light_ink = ink && pixels[0] + pixels[1] + pixels[2] > 3 * 128;
    const unsigned behind = light_ink ? 0 : 255;
    for (size_t i = 0; i < n; i++) {
        const unsigned alpha = ink ? pixels[4 * i + 3] : 255;
        for (int c = 0; c < 3; c++)
            pixels[3 * i + c] = (pixels[4 * i + c] * alpha + behind * (255 - alpha) + 127) / 255;
    }
}

static QuernStatus read_file(Raster *raster, Orientation *orientation, Text file, QuernError *err) {
    errno = 0;
    QuernStatus status = read_raster(raster, file, err);
    /* Not all of the libraries have another way to say that the fault was not the file's. */
    if (status && errno == ENOMEM) status = FAIL_MEMORY(err);
    if (!status) status = qn_find_orientation(orientation, raster, err);
    free(raster->texts);
    if (status) free(raster->pixels);
    return status;
}

QuernStatus qn_image_measure(ImageSize *size, Text file, QuernError *err) {
    Raster raster = {.headers_only = true};
    Orientation orientation;
    TRY(read_file(&raster, &orientation, file, err));
    *size =
        orientation.transpose ? (ImageSize){raster.size.height, raster.size.width} : raster.size;
    return QUERN_OK;
}

QuernStatus qn_image_decode(Image *image, Text file, QuernError *err) {
    Raster raster = {0};
    Orientation orientation;
    *image = (Image){0};
    TRY(read_file(&raster, &orientation, file, err));
    if (raster.channels == 4) flatten(&raster);
    *image = (Image){raster.size, raster.pixels};
    const QuernStatus status = qn_turn_upright(image, orientation, err);
    if (status) qn_image_free(image);
    return status;
}

#else

QuernStatus qn_image_measure(ImageSize *size, Text file, QuernError *err) {
    (void)file;
    *size = (ImageSize){0};
    return FAIL(err, QUERN_ERR_UNSUPPORTED,
                "this build cannot read pictures: it needs -Dimages=enabled");
}

QuernStatus qn_image_decode(Image *image, Text file, QuernError *err) {
    *image = (Image){0};
    return qn_image_measure(&image->size, file, err);
}

#endif
