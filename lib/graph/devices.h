/* The devices that this build can use on this machine. */
#pragma once

#include "base/error.h"

typedef struct DeviceInfo {
    char name[16];         /* "cpu" */
    const char *backend;   /* "CPU" */
    char description[128]; /* the maker's name for the hardware */
    const char *isa;       /* the instruction set in use, for a CPU */
    size_t free_memory;
} DeviceInfo;

/* Describes the index-th device, or returns false past the last. */
bool qn_device_info(int index, DeviceInfo *info);

typedef struct DeviceLimits {
    double bytes_per_second; /* read from memory */
    double int8_macs_per_second, f32_macs_per_second;
} DeviceLimits;

/* Measures the ceilings of the device, instruction set and threads that `params` select. It takes
 * about a second. */
QuernStatus qn_device_limits(const QuernModelParams *params, DeviceLimits *limits, QuernError *err);
