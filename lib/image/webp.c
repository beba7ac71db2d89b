/* WebP, through libwebp. Of an animation it takes the first frame. */
#include <webp/decode.h>
#include <webp/demux.h>

#include "image/raster.h"

#define FAIL_DAMAGED(err) FAIL(err, QUERN_ERR_FORMAT, "the WebP file is damaged")

static Text find_chunk(const WebPDemuxer *demuxer, const char *name) {
    WebPChunkIterator found;
    if (!WebPDemuxGetChunk(demuxer, name, 1, &found)) return (Text){0};
    const Text chunk = text_at(found.chunk.bytes, found.chunk.size);
    WebPDemuxReleaseChunkIterator(&found);
    return chunk;
}

/* A frame may cover only part of the canvas, and the rest is transparent. */
static QuernStatus draw_frame(Raster *raster, const WebPIterator *frame, QuernError *err) {
    const ImageSize size = raster->size;
    const bool opaque =
        !frame->has_alpha && frame->width == size.width && frame->height == size.height;
    WebPDecoderConfig config;
    if (!WebPInitDecoderConfig(&config))
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "libwebp is not the version that quern was built for");
    TRY(qn_raster_allocate(raster, opaque ? 3 : 4, err));

    const int stride = size.width * raster->channels;
    const size_t start = (size_t)frame->y_offset * stride + frame->x_offset * raster->channels;
    config.output.colorspace = opaque ? MODE_RGB : MODE_RGBA;
    config.output.is_external_memory = true;
    config.output.u.RGBA = (WebPRGBABuffer){.rgba = raster->pixels + start,
                                            .stride = stride,
                                            .size = (size_t)size.height * stride - start};
    const VP8StatusCode code = WebPDecode(frame->fragment.bytes, frame->fragment.size, &config);
    if (code == VP8_STATUS_OUT_OF_MEMORY) return FAIL_MEMORY(err);
    return code == VP8_STATUS_OK ? QUERN_OK : FAIL_DAMAGED(err);
}

static QuernStatus read_webp(Raster *raster, const WebPDemuxer *demuxer, QuernError *err) {
    TRY(qn_raster_set_size(raster, WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_WIDTH),
                           WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_HEIGHT), err));
    raster->exif = find_chunk(demuxer, "EXIF");
    raster->xmp = find_chunk(demuxer, "XMP ");
    if (raster->headers_only) return QUERN_OK;

    WebPIterator frame;
    if (!WebPDemuxGetFrame(demuxer, 1, &frame)) return FAIL_DAMAGED(err);
    const QuernStatus status = draw_frame(raster, &frame, err);
    WebPDemuxReleaseIterator(&frame);
    return status;
}

QuernStatus qn_read_webp(Raster *raster, Text file, QuernError *err) {
    const WebPData data = {(const uint8_t *)file.data, file.size};
    WebPDemuxState state = WEBP_DEMUX_PARSE_ERROR;
    WebPDemuxer *demuxer = WebPDemuxPartial(&data, &state);
    QuernStatus status;
    if (state == WEBP_DEMUX_PARSING_HEADER || state == WEBP_DEMUX_PARSED_HEADER)
        status = FAIL_CUT(err, "WebP");
    else
        status = demuxer ? read_webp(raster, demuxer, err) : FAIL_DAMAGED(err);
    WebPDemuxDelete(demuxer);
    return status;
}
