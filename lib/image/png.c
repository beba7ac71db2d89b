/* PNG, through libpng. It is kept from all chunks but those of the pixels, so it applies no gamma
 * and unpacks no text. */
#include <ctype.h>
#include <png.h>
#include <stdlib.h>
#include <zlib.h>

#include "image/raster.h"

enum { MAX_TEXT = 1 << 18 }; /* that is unpacked of one chunk */

typedef struct Png {
    png_structp reader;
    png_infop info;
    Text unread;
    size_t allowance; /* of bytes that libpng may still take for the row at hand */
    Raster *raster;
    QuernStatus status;
    QuernError *err;
} Png;

static Text after(Text text, size_t n) {
    n = MIN(n, text.size);
    return (Text){text.data + n, text.size - n};
}

/* What follows the first such byte, or nothing. */
static Text after_byte(Text text, char byte) {
    const char *found = memchr(text.data, byte, text.size);
    return after(text, found ? (size_t)(found - text.data) + 1 : text.size);
}

/* Puts the start of a tEXt, zTXt or iTXt chunk's text in MAX_TEXT bytes, or as much of it as is
 * sound. It has no data if memory ran out. */
static Text unpack_text(char *text, char kind, Text chunk) {
    Text rest = after_byte(chunk, 0); /* the keyword */
    const bool deflated = kind == 'z' || (kind == 'i' && rest.size && rest.data[0]);
    if (kind == 'z') rest = after(rest, 1);                               /* the method */
    if (kind == 'i') rest = after_byte(after_byte(after(rest, 2), 0), 0); /* and a translation */
    uLongf size = deflated ? MAX_TEXT : MIN(rest.size, MAX_TEXT);
    if (!deflated)
        memcpy(text, rest.data, size);
    else if (uncompress((Bytef *)text, &size, (const Bytef *)rest.data, rest.size) == Z_MEM_ERROR)
        return (Text){0};
    return (Text){text, size};
}

/* ImageMagick's form of EXIF is three lines of heading and then hexadecimal. Decodes in place. */
static Text decode_profile(char *bytes, Text text) {
    for (int line = 0; line < 3; line++) text = after_byte(text, '\n');
    size_t n_digits = 0;
    for (size_t i = 0; i < text.size; i++) {
        const int c = (uint8_t)text.data[i];
        if (!isxdigit(c)) continue;
        const int digit = isdigit(c) ? c - '0' : tolower(c) - 'a' + 10;
        bytes[n_digits / 2] = (char)(n_digits % 2 ? bytes[n_digits / 2] | digit : digit << 4);
        n_digits++;
    }
    return (Text){bytes, n_digits / 2};
}

/* It may come after the pixels, where libpng would get only by decoding them. */
static QuernStatus find_metadata(Raster *raster, Text file, QuernError *err) {
    enum { SIGNATURE = 8, HEAD = 8, CHECKSUM = 4 };
    for (Text rest = after(file, SIGNATURE); rest.size >= HEAD;) {
        const char *type = rest.data + 4;
        const Text chunk = {rest.data + HEAD, png_get_uint_32((png_const_bytep)rest.data)};
        if (chunk.size > rest.size - HEAD || !memcmp(type, "IEND", 4)) break;
        rest = after(rest, HEAD + chunk.size + CHECKSUM);

        if (!memcmp(type, "eXIf", 4)) raster->exif = chunk;
        if (memcmp(type, "tEXt", 4) != 0 && memcmp(type + 1, "TXt", 3) != 0) continue;
        const bool xmp = !raster->xmp.data && text_starts(chunk, TEXT("XML:com.adobe.xmp\0"));
        const bool exif = !raster->exif.data && text_starts(chunk, TEXT("Raw profile type exif\0"));
        if (!xmp && !exif) continue;
        if (!raster->texts && !(raster->texts = malloc(2 * MAX_TEXT))) return FAIL_MEMORY(err);
        char *place = raster->texts + (xmp ? 0 : MAX_TEXT);
        const Text text = unpack_text(place, type[0], chunk);
        if (!text.data) return FAIL_MEMORY(err);
        if (xmp)
            raster->xmp = text;
        else
            raster->exif = decode_profile(place, text);
    }
    return QUERN_OK;
}

static void on_error(png_structp reader, const char *message) {
    Png *png = png_get_error_ptr(reader);
    if (!png->status)
        png->status = FAIL(png->err, QUERN_ERR_FORMAT, "the PNG file is damaged (%s)", message);
    png_longjmp(reader, 1);
}

static void on_warning(png_structp reader, const char *message) {
    (void)reader, (void)message;
}

static void on_read(png_structp reader, png_bytep data, size_t size) {
    Png *png = png_get_io_ptr(reader);
    if (size > png->unread.size) png->status = FAIL_CUT(png->err, "PNG");
    if (png->status || size > png->allowance) png_error(reader, "more data than pixels");
    memcpy(data, png->unread.data, size);
    png->unread = after(png->unread, size);
    png->allowance -= size;
}

static QuernStatus read_png(Png *png) {
    png_structp reader = png->reader;
    Raster *raster = png->raster;
    png_set_read_fn(reader, png, on_read);
    png_set_keep_unknown_chunks(reader, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_chunk_malloc_max(reader, 0); /* it would refuse long chunks, even to skip them */
    png_set_user_limits(reader, PNG_UINT_31_MAX, PNG_UINT_31_MAX); /* ours have a better message */
    png_read_info(reader, png->info);
    TRY(qn_raster_set_size(raster, png_get_image_width(reader, png->info),
                           png_get_image_height(reader, png->info), png->err));
    if (raster->headers_only) return QUERN_OK;

    /* Pillow takes the high byte too, except of grey, which it clips to white. */
    png_set_strip_16(reader);
    png_set_expand(reader);
    png_set_gray_to_rgb(reader);
    const int n_passes = png_set_interlace_handling(reader);
    png_read_update_info(reader, png->info);
    TRY(qn_raster_allocate(raster, png_get_channels(reader, png->info), png->err));

    const size_t width = raster->size.width;
    for (int pass = 0; pass < n_passes; pass++)
        for (int y = 0; y < raster->size.height; y++) {
            /* With the last row libpng inflates all that follows it, however much that is. */
            png->allowance = 16 * width + (1 << 17);
            png_read_row(reader, raster->pixels + y * width * raster->channels, NULL);
        }
    return QUERN_OK;
}

/* A function of its own, since longjmp() spoils the variables of the one that it returns to. */
static QuernStatus try_reading(Png *png) {
    if (setjmp(png_jmpbuf(png->reader))) return png->status;
    return read_png(png);
}

QuernStatus qn_read_png(Raster *raster, Text file, QuernError *err) {
    Png png = {.unread = file, .allowance = SIZE_MAX, .raster = raster, .err = err};
    png.reader = png_create_read_struct(PNG_LIBPNG_VER_STRING, &png, on_error, on_warning);
    png.info = png_create_info_struct(png.reader);
    const QuernStatus status = png.info ? try_reading(&png) : FAIL_MEMORY(err);
    png_destroy_read_struct(&png.reader, &png.info, NULL);
    return status ? status : find_metadata(raster, file, err);
}
