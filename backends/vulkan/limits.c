/* Measures a device's bandwidth and arithmetic. */
#include <math.h>

#include "backends/gpu/meter.h"
#include "base/clock.h"
#include "gpu.h"

typedef struct GpuMeter {
    Meter base;
    Gpu *gpu;
    Region *data, *args;
    VkCommandBuffer commands;
} GpuMeter;

static double seconds_for(Meter *base, uint32_t limit, size_t n_groups, int repeats) {
    GpuMeter *m = (GpuMeter *)base;
    const bool dot = limit == LIMIT_INT8 && m->gpu->limits.dot;
    const Kernel kernel = {dot ? SHADER_LIMITS_DOT : SHADER_LIMITS,
                           .count = limit == LIMIT_INT8 && !dot ? LIMIT_F32 : limit};
    const VkCommandBufferBeginInfo begin = {VK_TYPE(COMMAND_BUFFER_BEGIN_INFO)};
    if (!ATTEMPT(m->gpu, qn_vk.BeginCommandBuffer(m->commands, &begin), "recording"))
        return INFINITY;
    for (int i = 0; i < repeats; i++) {
        qn_vk_dispatch(m->gpu, m->commands, kernel, (Push){.args = m->args->base.spread.first},
                       n_groups);
        qn_vk_barrier(m->commands);
    }
    (void)ATTEMPT(m->gpu, qn_vk.EndCommandBuffer(m->commands), "recording");
    const double start = qn_seconds();
    qn_vk_queue(m->gpu, m->commands, &(ShaderWork){0});
    qn_vk_finish(m->gpu);
    return qn_seconds() - start;
}

static QuernStatus measure(GpuMeter *m, DeviceLimits *limits, QuernError *err) {
    Gpu *gpu = m->gpu;
    const size_t room = MIN(gpu->limits.allocation, qn_vk_free_memory(gpu->card, gpu->held) / 2);
    const size_t size = m->base.size = qn_gpu_meter_bytes(room);
    TRY(qn_vk_region_new(gpu, &m->data, size, size, err));
    TRY(qn_vk_region_new(gpu, &m->args, sizeof(LimitArgs), sizeof(LimitArgs), err));
    TRY(qn_vk_commands_new(gpu, &m->commands, 1, err));
    qn_vk_clear(gpu, m->data->pieces[0], size);
    qn_vk_write(m->args, 0, &(LimitArgs){m->data->base.spread.first}, sizeof(LimitArgs));
    *limits = qn_gpu_measure(&m->base);
    return gpu_status(gpu, err);
}

QuernStatus qn_vk_measure(Gpu *gpu, DeviceLimits *limits, QuernError *err) {
    GpuMeter m = {.base.seconds_for = seconds_for, .gpu = gpu};
    const QuernStatus status = measure(&m, limits, err);
    qn_vk_region_free(m.data);
    qn_vk_region_free(m.args);
    qn_vk.FreeCommandBuffers(gpu->device, gpu->commands, 1, &m.commands);
    return status;
}
