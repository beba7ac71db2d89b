/* The devices that this build can use on this machine. */
#pragma once

#include "base/error.h"

typedef struct DeviceInfo {
    char name[16];         /* "cpu", "cuda0", "vulkan0" */
    const char *backend;   /* "CPU", "CUDA", "Vulkan" */
    char description[128]; /* the maker's name for the hardware */
    char identity[256];    /* of a GPU: all that tells its card, driver and settings from others */
    const char *isa;       /* the instruction set or optional instructions in use; may be NULL */
    const char *trouble;   /* why it cannot be used, or NULL */
    size_t free_memory;
    size_t granule;   /* an allocation of over half of this takes a multiple of it; may be 0 */
    bool is_gpu;      /* one that can be used, and not software that imitates one */
    bool is_discrete; /* a GPU with memory of its own */
    bool is_nvidia;
} DeviceInfo;

/* Describes the index-th device, or returns false past the last. */
bool qn_device_info(int index, DeviceInfo *info);

typedef struct Backend Backend;

/* Takes a device's own name, or NULL for the CPU; run/choose.h knows "auto". `backend` may be NULL.
 */
QuernStatus qn_device_find(DeviceInfo *info, const Backend **backend, const char *name,
                           QuernError *err);

/* What can be told without waking a driver. */
typedef struct MachineGpus {
    bool has_gpu;
    bool has_nvidia; /* a card that the user has not hidden, whether or not it can be used */
} MachineGpus;

MachineGpus qn_machine_gpus(void);

/* Why CUDA lists no device. */
const char *qn_nvidia_trouble(void);

/* Formats the path of a file in the user's cache folder into PATH_MAX bytes. */
QuernStatus qn_device_cache_path(char *path, const char *name, bool make_folders, QuernError *err);

typedef struct DeviceLimits {
    double bytes_per_second; /* read from memory */
    double int8_macs_per_second, f32_macs_per_second;
} DeviceLimits;

/* Measures the ceilings of the device, instruction set and threads that `params` select. It takes
 * about a second. */
QuernStatus qn_device_limits(const QuernModelParams *params, DeviceLimits *limits, QuernError *err);
