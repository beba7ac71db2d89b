/* Uploads weights through the stream's staging buffers. */
#include "backends/gpu/weight.h"

#include "gpu.h"

static uint8_t *stage(GpuBuffer *buffer, size_t offset, size_t *size, size_t unit) {
    const Region *region = (const Region *)buffer;
    size_t left;
    const Piece to = qn_vk_locate(region, offset, &left);
    *size = MIN(*size, MIN(left, region->gpu->limits.staging) / unit * unit);
    return qn_vk_stage(region->gpu, to, *size);
}

QuernStatus qn_vk_weight_new(Gpu *gpu, GpuWeight *out, const Weight *w, const WeightData *data,
                             QuernError *err) {
    const Uploader uploader = {gpu->card->name, gpu->limits.staging, stage};
    Region *region = NULL;
    size_t size, unit;
    QuernStatus status = qn_gpu_weight_size(&uploader, w, &size, &unit, err);
    if (!status) status = qn_vk_region_new(gpu, &region, size, unit, err);
    *out = (GpuWeight){(GpuBuffer *)region, w->type};
    if (!status) status = qn_gpu_upload(&uploader, out->buffer, w, data, err);
    if (!status) status = gpu_status(gpu, err);
    if (status) qn_error_prefix(err, w->name);
    return status;
}
