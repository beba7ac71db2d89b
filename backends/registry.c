/* The one file that names the back ends. */
#include <string.h>

#include "graph/backend.h"

extern const Backend qn_cpu_backend;

static const Backend *const backends[] = {&qn_cpu_backend};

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

QuernStatus qn_device_open(Device **device, const QuernModelParams *params, size_t weight_bytes,
                           QuernError *err) {
    const QuernModelParams p = params ? *params : (QuernModelParams){0};
    for (int i = 0;; i++) {
        DeviceInfo info;
        int index = i;
        const Backend *backend = find(&index, &info);
        if (!backend) return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: no such device", p.device);
        if (!p.device || !strcmp(p.device, info.name))
            return backend->open(device, index, &p, weight_bytes, err);
    }
}

QuernStatus qn_device_limits(const QuernModelParams *params, DeviceLimits *limits,
                             QuernError *err) {
    Device *device;
    TRY(qn_device_open(&device, params, 0, err));
    const QuernStatus status = device->backend->measure(device, limits, err);
    device->backend->close(device);
    return status;
}
