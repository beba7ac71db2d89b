/* The one file that names the back ends. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "backends/backends.h"
#include "graph/backend.h"

extern const Backend qn_cpu_backend, qn_cuda_backend, qn_vulkan_backend;

/* The CPU, and then the best first. A device's name is its back end's and perhaps a number. */
static const struct {
    const char *name;
    const Backend *backend;
} backends[] = {
    {"cpu", &qn_cpu_backend},
#if QN_HAVE_CUDA || defined(QN_EMULATED_CUDA)
    {"cuda", &qn_cuda_backend},
#endif
#if QN_HAVE_VULKAN
    {"vulkan", &qn_vulkan_backend},
#endif
};

bool qn_device_info(int index, DeviceInfo *info) {
    for (size_t i = 0; i < COUNT(backends); i++)
        for (int own = 0; backends[i].backend->describe(own, info); own++)
            if (!index--) return true;
    return false;
}

const char *qn_nvidia_trouble(void) {
    for (size_t i = 0; i < COUNT(backends); i++)
        if (!strcmp(backends[i].name, "cuda")) return backends[i].backend->why_none();
    return "this build of quern has no CUDA";
}

/* It wakes no other device than the one named. *index is its number within its back end. */
static const Backend *find_named(const char *name, int *index, DeviceInfo *info) {
    if (!name) name = "cpu";
    for (size_t i = 0; i < COUNT(backends); i++) {
        const size_t length = strlen(backends[i].name);
        if (strncasecmp(name, backends[i].name, length) != 0) continue;
        *index = (int)MIN(strtoul(name + length, NULL, 10), INT32_MAX);
        if (backends[i].backend->describe(*index, info) && strcasecmp(name, info->name) == 0)
            return backends[i].backend;
    }
    return NULL;
}

QuernStatus qn_device_find(DeviceInfo *info, const Backend **backend, const char *name,
                           QuernError *err) {
    int index;
    const Backend *found = find_named(name, &index, info);
    if (backend) *backend = found;
    if (!found) return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: no such device", name);
    return info->trouble ? FAIL(err, QUERN_ERR_IO, "%s: %s", name, info->trouble) : QUERN_OK;
}

QuernStatus qn_device_open(Device **device, const QuernModelParams *params, size_t weight_bytes,
                           QuernError *err) {
    DeviceInfo info;
    int index;
    const Backend *backend = find_named(params->device, &index, &info);
    if (!backend) return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: no such device", params->device);
    return backend->open(device, index, params, weight_bytes, err);
}

QuernStatus qn_device_limits(const QuernModelParams *params, DeviceLimits *limits,
                             QuernError *err) {
    Device *device;
    TRY(qn_device_open(&device, params, 0, err));
    Pool *pool = NULL;
    Affinity affinity;
    QuernStatus status = qn_affinity_init(&affinity, params->threads, ALL_CORES, params->cpus, err);
    if (!status) status = qn_pool_placed(&pool, &affinity, err);
    if (!status) {
        qn_pool_enter(pool);
        status = device->backend->measure(device, pool, limits, err);
        qn_pool_leave(pool);
    }
    qn_pool_free(pool);
    device->backend->close(device);
    return status;
}
