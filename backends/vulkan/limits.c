/* Measures a device's bandwidth and arithmetic. */
#include <math.h>

#include "base/clock.h"
#include "gpu.h"

enum { GROUP_BYTES = THREADS * LIMIT_ROUNDS * 16 };

/* Several times any GPU's caches. */
#define DATA_BYTES ((size_t)1 << 30)

typedef struct Meter {
    Gpu *gpu;
    Region *data, *args;
    VkCommandBuffer commands;
    size_t n_groups; /* that read all the data */
} Meter;

static double seconds_for(Meter *m, Kernel kernel, size_t n_groups, int repeats) {
    const VkCommandBufferBeginInfo begin = {VK_TYPE(COMMAND_BUFFER_BEGIN_INFO)};
    if (!ATTEMPT(m->gpu, qn_vk.BeginCommandBuffer(m->commands, &begin), "recording"))
        return INFINITY;
    for (int i = 0; i < repeats; i++) {
        qn_vk_dispatch(m->gpu, m->commands, kernel, (Push){.args = m->args->spread.first},
                       n_groups);
        qn_vk_barrier(m->commands);
    }
    (void)ATTEMPT(m->gpu, qn_vk.EndCommandBuffer(m->commands), "recording");
    const double start = qn_seconds();
    qn_vk_wait(m->gpu, qn_vk_queue(m->gpu, m->commands));
    return qn_seconds() - start;
}

/* Workgroups a second. The work doubles until it takes long enough to time. */
static double rate_of(Meter *m, ShaderId shader, uint32_t mode) {
    const Kernel kernel = {shader, .count = mode};
    size_t n_groups = 1;
    int repeats = 1;
    seconds_for(m, kernel, 1, 1); /* a driver may compile it only now */
    for (;;) {
        const double seconds = seconds_for(m, kernel, n_groups, repeats);
        if (seconds > 0.1) return (double)n_groups * repeats / seconds;
        if (n_groups < m->n_groups)
            n_groups = MIN(2 * n_groups, m->n_groups);
        else
            repeats *= 2;
    }
}

static QuernStatus measure(Meter *m, DeviceLimits *limits, QuernError *err) {
    Gpu *gpu = m->gpu;
    const size_t room = MIN(gpu->limits.allocation, qn_vk_free_memory(gpu->card, gpu->held) / 2);
    m->n_groups = MAX(MIN(DATA_BYTES, room) / GROUP_BYTES, 1);
    const size_t size = m->n_groups * GROUP_BYTES;
    TRY(qn_vk_region_new(gpu, &m->data, size, size, err));
    TRY(qn_vk_region_new(gpu, &m->args, sizeof(LimitArgs), sizeof(LimitArgs), err));
    TRY(qn_vk_commands_new(gpu, &m->commands, 1, err));
    qn_vk_clear(gpu, m->data->pieces[0], size);
    qn_vk_write(m->args, 0, &(LimitArgs){m->data->spread.first}, sizeof(LimitArgs));

    const double macs = (double)THREADS * LIMIT_ROUNDS * LIMIT_MACS;
    limits->bytes_per_second = GROUP_BYTES * rate_of(m, SHADER_LIMITS, LIMIT_READ);
    limits->f32_macs_per_second = macs * rate_of(m, SHADER_LIMITS, LIMIT_F32);
    limits->int8_macs_per_second = gpu->limits.dot
                                       ? macs * rate_of(m, SHADER_LIMITS_DOT, LIMIT_INT8)
                                       : limits->f32_macs_per_second;
    return gpu_status(gpu, err);
}

QuernStatus qn_vk_measure(Gpu *gpu, DeviceLimits *limits, QuernError *err) {
    Meter m = {.gpu = gpu};
    const QuernStatus status = measure(&m, limits, err);
    qn_vk_region_free(m.data);
    qn_vk_region_free(m.args);
    qn_vk.FreeCommandBuffers(gpu->device, gpu->commands, 1, &m.commands);
    return status;
}
