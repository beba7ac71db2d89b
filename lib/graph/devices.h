/* The devices that this build can use on this machine. */
#pragma once

#include "base/error.h"

typedef struct DeviceInfo {
    char name[16];         /* "cpu", "cuda0", "vulkan0" */
    const char *backend;   /* "CPU", "CUDA", "Vulkan" */
    char description[128]; /* the maker's name for the hardware */
    const char *isa;       /* the instruction set or optional instructions in use; may be NULL */
    const char *trouble;   /* why it cannot be used, or NULL */
    size_t free_memory;
    size_t granule; /* an allocation of over half of this takes a multiple of it; may be 0 */
    bool is_gpu;    /* one that can be used, and not software that imitates one */
} DeviceInfo;

/* Describes the index-th device, or returns false past the last. */
bool qn_device_info(int index, DeviceInfo *info);

typedef struct Backend Backend;

/* Takes a name as QuernModelParams does. `backend` may be NULL. */
QuernStatus qn_device_find(DeviceInfo *info, const Backend **backend, const char *name,
                           QuernError *err);

typedef struct DeviceLimits {
    double bytes_per_second; /* read from memory */
    double int8_macs_per_second, f32_macs_per_second;
} DeviceLimits;

/* Measures the ceilings of the device, instruction set and threads that `params` select. It takes
 * about a second. */
QuernStatus qn_device_limits(const QuernModelParams *params, DeviceLimits *limits, QuernError *err);
