#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "base/pages.h"
#include "cpu.h"

extern const Backend qn_cpu_backend;

static bool describe(int index, DeviceInfo *info) {
    Kernels best;
    if (index || qn_cpu_kernels(&best, NULL, NULL)) return false;
    *info = (DeviceInfo){
        .name = "cpu", .backend = "CPU", .isa = best.isa, .free_memory = qn_memory_available()};
    if (!qn_os_cpu_name(info->description, sizeof(info->description)))
        strcpy(info->description, "CPU");
    return true;
}

/* Packed weights cannot be dropped and read again as a file's pages can. A model that nearly fills
 * memory therefore packs only a part, and leaves room for the cache and for paging the rest. */
static QuernStatus pack_budget(size_t *budget, size_t weight_bytes, QuernError *err) {
    const size_t available = qn_memory_available();
    *budget = weight_bytes < available / 10 * 8 ? SIZE_MAX : available / 2;
    const char *forced = getenv("QUERN_PACK_BYTES");
    if (!forced || !*forced) return QUERN_OK;
    *budget = strtoull(forced, NULL, 10);
    if (!forced[strspn(forced, "0123456789")]) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "QUERN_PACK_BYTES=%s: not a number of bytes", forced);
}

static void close_device(Device *device) {
    CpuDevice *cpu = (CpuDevice *)device;
    qn_cpu_arena_release(cpu->arena);
    free(cpu);
}

static QuernStatus open_device(Device **out, int index, const QuernModelParams *params,
                               size_t weight_bytes, QuernError *err) {
    (void)index;
    CpuDevice *cpu = calloc(1, sizeof(*cpu));
    if (!cpu) return FAIL_MEMORY(err);
    cpu->base.backend = &qn_cpu_backend;
    cpu->expected = weight_bytes;
    QuernStatus status = qn_cpu_kernels(&cpu->kernels, params->isa, err);
    if (!status) status = pack_budget(&cpu->pack_budget, weight_bytes, err);
    if (status)
        close_device(&cpu->base);
    else
        *out = &cpu->base;
    return status;
}

static QuernStatus buffer_new(Device *device, DeviceBuffer **out, size_t size, size_t unit,
                              QuernError *err) {
    (void)device, (void)unit;
    CpuBuffer *buffer = malloc(sizeof(*buffer));
    if (buffer) *buffer = (CpuBuffer){.data = qn_pages_alloc(size), .size = size};
    if (!buffer || !buffer->data) {
        free(buffer);
        return FAIL(err, QUERN_ERR_MEMORY, "a buffer of %zu bytes: out of memory", size);
    }
    *out = (DeviceBuffer *)buffer;
    return QUERN_OK;
}

static uint8_t *bytes_of(DeviceBuffer *buffer) {
    return ((CpuBuffer *)buffer)->data;
}

static void buffer_free(Device *device, DeviceBuffer *buffer) {
    (void)device;
    if (buffer) qn_pages_free(bytes_of(buffer), ((CpuBuffer *)buffer)->size);
    free(buffer);
}

static void buffer_write(DeviceBuffer *buffer, size_t offset, const void *data, size_t size) {
    memcpy(bytes_of(buffer) + offset, data, size);
}

static void buffer_copy(DeviceBuffer *buffer, size_t to, size_t from, size_t size) {
    memcpy(bytes_of(buffer) + to, bytes_of(buffer) + from, size);
}

static QuernStatus buffer_read(DeviceBuffer *buffer, size_t offset, void *data, size_t size,
                               QuernError *err) {
    (void)err;
    memcpy(data, bytes_of(buffer) + offset, size);
    return QUERN_OK;
}

const Backend qn_cpu_backend = {
    .describe = describe,
    .open = open_device,
    .close = close_device,
    .measure = qn_cpu_measure,
    .weight_new = qn_cpu_weight_new,
    .weight_free = qn_cpu_weight_free,
    .weight_lock = qn_cpu_weight_lock,
    .buffer_new = buffer_new,
    .buffer_free = buffer_free,
    .write = buffer_write,
    .copy = buffer_copy,
    .read = buffer_read,
    .program_new = qn_cpu_program_new,
    .program_free = qn_cpu_program_free,
    .run = qn_cpu_run,
};
