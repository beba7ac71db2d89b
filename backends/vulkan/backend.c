/* The back end's table. Contexts on other threads may share the device, so each entry takes its
 * lock.
 */
#include <stdlib.h>

#include "backends/gpu/ops.h"
#include "backends/gpu/weight.h"
#include "program.h"

#define LOCKED(gpu, statement)                                                                     \
    do {                                                                                           \
        pthread_mutex_t *lock = &(gpu)->lock;                                                      \
        pthread_mutex_lock(lock);                                                                  \
        statement;                                                                                 \
        pthread_mutex_unlock(lock);                                                                \
    } while (0)

static QuernStatus measure(Device *device, Pool *pool, DeviceLimits *limits, QuernError *err) {
    (void)pool;
    QuernStatus status;
    LOCKED((Gpu *)device, status = qn_vk_measure((Gpu *)device, limits, err));
    return status;
}

static void weight_free(Device *device, DeviceWeight *weight) {
    Gpu *gpu = (Gpu *)device;
    if (weight)
        LOCKED(gpu, (qn_vk_region_free((Region *)((GpuWeight *)weight)->buffer),
                     gpu->n_freed_weights++));
    free(weight);
}

static QuernStatus weight_new(Device *device, DeviceWeight **out, const Weight *weight,
                              const WeightData *data, QuernError *err) {
    GpuWeight *w = malloc(sizeof(*w));
    if (!w) return FAIL_MEMORY(err);
    QuernStatus status;
    LOCKED((Gpu *)device, status = qn_vk_weight_new((Gpu *)device, w, weight, data, err));
    if (status)
        weight_free(device, (DeviceWeight *)w);
    else
        *out = (DeviceWeight *)w;
    return status;
}

static QuernStatus buffer_new(Device *device, DeviceBuffer **out, size_t size, size_t unit,
                              QuernError *err) {
    Region *region = NULL;
    QuernStatus status;
    LOCKED((Gpu *)device, status = qn_vk_region_new((Gpu *)device, &region, size, unit, err));
    *out = (DeviceBuffer *)region;
    return status;
}

static void buffer_free(Device *device, DeviceBuffer *buffer) {
    LOCKED((Gpu *)device, qn_vk_region_free((Region *)buffer));
}

static void buffer_write(DeviceBuffer *buffer, size_t offset, const void *data, size_t size) {
    Region *region = (Region *)buffer;
    LOCKED(region->gpu, qn_vk_write(region, offset, data, size));
}

static void buffer_copy(DeviceBuffer *buffer, size_t to, size_t from, size_t size) {
    Region *region = (Region *)buffer;
    LOCKED(region->gpu, qn_vk_copy(region, to, from, size));
}

static QuernStatus buffer_read(DeviceBuffer *buffer, size_t offset, void *data, size_t size,
                               QuernError *err) {
    Region *region = (Region *)buffer;
    QuernStatus status;
    LOCKED(region->gpu, status = qn_vk_read(region, offset, data, size, err));
    return status;
}

static QuernStatus program_new(Device *device, Program **out, const Bindings *bindings,
                               QuernError *err) {
    GpuProgram *program = NULL;
    QuernStatus status;
    LOCKED((Gpu *)device, status = qn_vk_program_new((Gpu *)device, &program, bindings, err));
    *out = (Program *)program;
    return status;
}

static void program_free(Program *program) {
    GpuProgram *p = (GpuProgram *)program;
    if (p) LOCKED(qn_vk_program_gpu(p), qn_vk_program_free(p));
}

static void run(Program *program, int first_op, int end_op) {
    GpuProgram *p = (GpuProgram *)program;
    LOCKED(qn_vk_program_gpu(p), qn_vk_run(p, first_op, end_op));
}

const Backend qn_vulkan_backend = {
    .describe = qn_vk_describe,
    .supports = qn_gpu_supports,
    .program_bytes = qn_vk_program_bytes,
    .open = qn_vk_open,
    .close = qn_vk_close,
    .measure = measure,
    .weight_new = weight_new,
    .weight_free = weight_free,
    .buffer_new = buffer_new,
    .buffer_free = buffer_free,
    .write = buffer_write,
    .copy = buffer_copy,
    .read = buffer_read,
    .program_new = program_new,
    .program_free = program_free,
    .run = run,
};
