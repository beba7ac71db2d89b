/* Finds a GPU's limits, given a way to time its three loops. */
#pragma once

#include "graph/devices.h"

/* A back end extends this. */
typedef struct Meter {
    /* Times one of the LIMIT_ loops. After a failure it returns infinity. */
    double (*seconds_for)(struct Meter *meter, uint32_t limit, size_t n_groups, int repeats);
    size_t size; /* of the data that LIMIT_READ reads */
} Meter;

size_t qn_gpu_meter_bytes(size_t room);
DeviceLimits qn_gpu_measure(Meter *meter);
