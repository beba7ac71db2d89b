/* JPEG, through libjpeg. That library makes up whatever a file lacks and only warns, so most of
 * this is about telling damage from the blemishes that sound files have. */
#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

#include <jerror.h> /* needs jpeglib.h's settings */

#include "image/raster.h"

/* A scan of a few bytes can cost a pass over the whole picture. Encoders write 10 to 20. */
enum { MAX_SCANS = 64 };

typedef struct Jpeg {
    struct jpeg_decompress_struct info; /* first, so that a callback can cast it */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    Text file;
    Raster *raster;
    bool ran_out;  /* libjpeg has asked for more than the file holds */
    bool finished; /* every row is decoded */
    QuernStatus status;
    QuernError *err;
} Jpeg;

static _Noreturn void leave(Jpeg *jpeg, QuernStatus status) {
    jpeg->status = status;
    longjmp(jpeg->escape, 1);
}

/* Describes libjpeg's latest message. */
static QuernStatus failure(Jpeg *jpeg) {
    const int code = jpeg->errors.msg_code;
    if (jpeg->ran_out) return FAIL_CUT(jpeg->err, "JPEG");
    char message[JMSG_LENGTH_MAX];
    jpeg->errors.format_message((j_common_ptr)jpeg, message);
    if (code == JERR_BAD_PRECISION || code == JERR_SOF_UNSUPPORTED || code == JERR_IMAGE_TOO_BIG)
        return FAIL(jpeg->err, QUERN_ERR_UNSUPPORTED,
                    "this kind of JPEG file is not supported (%s)", message);
    return FAIL(jpeg->err, QUERN_ERR_FORMAT, "the JPEG file is damaged (%s)", message);
}

/* Some phones put data of their own where the end marker belongs. */
static void on_error(j_common_ptr info) {
    Jpeg *jpeg = (Jpeg *)info;
    leave(jpeg, jpeg->finished ? QUERN_OK : failure(jpeg));
}

/* Cameras leave a few stray bytes after a scan, or pad it with zeros. But much unused data means
 * that the decoder lost its way, and filled the picture too soon. */
static bool is_padding(const Jpeg *jpeg, size_t n_skipped) {
    enum { FEW = 64 };
    if (jpeg->ran_out) return false;
    if (!jpeg->info.input_scan_number || n_skipped <= MAX(FEW, jpeg->file.size / 100)) return true;
    const uint8_t *end = jpeg->info.src->next_input_byte;
    const size_t n = MIN(n_skipped - FEW, (size_t)(end - (const uint8_t *)jpeg->file.data));
    for (size_t i = 1; i <= n; i++)
        if (*(end - i)) return false;
    return true;
}

static void on_message(j_common_ptr info, int level) {
    Jpeg *jpeg = (Jpeg *)info;
    if (level >= 0) return; /* a trace */
    switch (jpeg->errors.msg_code) {
    case JWRN_ADOBE_XFORM:
    case JWRN_JFIF_MAJOR:
    case JWRN_NOT_SEQUENTIAL: return;
    case JWRN_EXTRANEOUS_DATA:
        if (is_padding(jpeg, (unsigned)jpeg->errors.msg_parm.i[0])) return;
        break;
    case JWRN_JPEG_EOF:
        /* Perhaps only the end marker is missing. Huffman's decoder warns again if it is more. */
        jpeg->ran_out = true;
        if (jpeg->info.input_scan_number && !jpeg->info.arith_code) return;
        break;
    default: break;
    }
    leave(jpeg, failure(jpeg));
}

static void on_progress(j_common_ptr info) {
    Jpeg *jpeg = (Jpeg *)info;
    if (jpeg->info.input_scan_number > MAX_SCANS)
        leave(jpeg, FAIL(jpeg->err, QUERN_ERR_UNSUPPORTED, "the JPEG file has more than %d scans",
                         MAX_SCANS));
}

/* jpeg_save_markers() would take time in the square of their number. */
static boolean on_app1(j_decompress_ptr info) {
    Jpeg *jpeg = (Jpeg *)info;
    const uint8_t *at = info->src->next_input_byte;
    const size_t left = info->src->bytes_in_buffer;
    const size_t length = left < 2 ? 2 : MAX(at[0] << 8 | at[1], 2);
    if (length > left) leave(jpeg, FAIL_CUT(jpeg->err, "JPEG"));
    info->src->skip_input_data(info, (long)length);
    if (info->input_scan_number) return TRUE; /* measuring would not have seen it */

    const Text body = text_at(at + 2, length - 2);
    if (text_starts(body, TEXT("Exif\0\0")) && !jpeg->raster->exif.size) jpeg->raster->exif = body;
    if (text_starts(body, TEXT("http://ns.adobe.com/xap/1.0/\0"))) jpeg->raster->xmp = body;
    return TRUE;
}

/* Whether all scans were there. An encoder may leave out fine detail, but then it ends the file. */
static bool has_its_scans(const Jpeg *jpeg) {
    const struct jpeg_decompress_struct *info = &jpeg->info;
    for (int c = 0; c < info->num_components; c++) {
        if (!info->comp_info[c].quant_table) return false; /* set by a component's first scan */
        for (int k = 0; k < DCTSIZE2 && info->progressive_mode && jpeg->ran_out; k++)
            if (info->coef_bits[c][k]) return false;
    }
    return true;
}

/* Inks are stored inverted, as Adobe began to. Pillow and browsers assume so with or without
 * Adobe's marker. */
static void cmyk_to_rgb(uint8_t *rgb, const uint8_t *cmyk, int width) {
    for (int x = 0; x < width; x++)
        for (int c = 0; c < 3; c++)
            rgb[3 * x + c] = (cmyk[4 * x + c] * cmyk[4 * x + 3] + 127) / 255;
}

static QuernStatus read_jpeg(Jpeg *jpeg) {
    struct jpeg_decompress_struct *info = &jpeg->info;
    Raster *raster = jpeg->raster;
    jpeg_create_decompress(info);
    info->progress = &jpeg->progress;
    jpeg_mem_src(info, (const uint8_t *)jpeg->file.data, jpeg->file.size);
    jpeg_set_marker_processor(info, JPEG_APP0 + 1, on_app1);
    jpeg_read_header(info, TRUE);
    TRY(qn_raster_set_size(raster, info->image_width, info->image_height, jpeg->err));
    if (raster->headers_only) return QUERN_OK;

    const int width = raster->size.width;
    const bool cmyk = info->out_color_space == JCS_CMYK;
    if (!cmyk) info->out_color_space = JCS_RGB;
    jpeg_start_decompress(info); /* reads all scans, if there are several */
    if (!has_its_scans(jpeg)) return FAIL_CUT(jpeg->err, "JPEG");

    TRY(qn_raster_allocate(raster, 3, jpeg->err));
    JSAMPARRAY inks = info->mem->alloc_sarray((j_common_ptr)info, JPOOL_IMAGE, 4 * width, 1);
    for (size_t y = 0; y < info->output_height; y++) {
        uint8_t *row = raster->pixels + 3 * y * width;
        jpeg_read_scanlines(info, cmyk ? inks : &row, 1);
        if (cmyk) cmyk_to_rgb(row, inks[0], width);
    }
    jpeg->finished = true;
    jpeg_finish_decompress(info); /* finds data that was left over */
    return QUERN_OK;
}

/* A function of its own, since longjmp() spoils the variables of the one that it returns to. */
static QuernStatus try_reading(Jpeg *jpeg) {
    if (setjmp(jpeg->escape)) return jpeg->status;
    return read_jpeg(jpeg);
}

QuernStatus qn_read_jpeg(Raster *raster, Text file, QuernError *err) {
    Jpeg jpeg = {
        .progress.progress_monitor = on_progress, .file = file, .raster = raster, .err = err};
    jpeg.info.err = jpeg_std_error(&jpeg.errors);
    jpeg.errors.error_exit = on_error;
    jpeg.errors.emit_message = on_message;
    const QuernStatus status = try_reading(&jpeg);
    jpeg_destroy_decompress(&jpeg.info);
    return status;
}
