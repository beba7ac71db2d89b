/* The one file that names the back ends. */
#include <string.h>
#include <unistd.h>

#include "backends/backends.h"
#include "graph/backend.h"

extern const Backend qn_cpu_backend, qn_vulkan_backend;

/* The CPU is first, so that asking for it wakes no driver. Then the best come first. */
static const Backend *const backends[] = {
    &qn_cpu_backend,
#if QN_HAVE_VULKAN
    &qn_vulkan_backend,
#endif
};

/* Devices are numbered through all back ends; *index becomes the number within the one returned. */
static const Backend *find(int *index, DeviceInfo *info) {
    int skip = *index;
    for (size_t i = 0; i < COUNT(backends); i++)
        for (*index = 0; backends[i]->describe(*index, info); ++*index)
            if (!skip--) return backends[i];
    return NULL;
}

bool qn_device_info(int index, DeviceInfo *info) {
    return find(&index, info);
}

/* Waking the drivers takes a tenth of a second, which a machine with no GPU should not pay. */
static bool has_gpu_node(void) {
    return !access("/dev/dri", F_OK) || !access("/dev/nvidiactl", F_OK) ||
           !access("/dev/dxg", F_OK);
}

static const Backend *find_named(const char *name, int *index, DeviceInfo *info) {
    const bool automatic = name && strcmp(name, "auto") == 0;
    if (automatic && !has_gpu_node()) name = NULL;
    for (int i = 0;; i++) {
        *index = i;
        const Backend *backend = find(index, info);
        if (!backend) return automatic ? find_named(NULL, index, info) : NULL;
        if (!name || (automatic ? info->is_gpu : strcmp(name, info->name) == 0)) return backend;
    }
}

QuernStatus qn_device_find(DeviceInfo *info, const Backend **backend, const char *name,
                           QuernError *err) {
    int index;
    const Backend *found = find_named(name, &index, info);
    if (backend) *backend = found;
    return found ? QUERN_OK : FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: no such device", name);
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
    const QuernStatus status = device->backend->measure(device, limits, err);
    device->backend->close(device);
    return status;
}
