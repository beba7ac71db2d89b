/* How weights lie on a GPU, and how they get there. */
#pragma once

#include "record.h"

/* Queues a copy to a buffer and returns the bytes for it, which must be filled before the next
 * call. It may lower *size, to whole units. NULL after a failure, which the device keeps. */
typedef uint8_t *Stage(GpuBuffer *buffer, size_t offset, size_t *size, size_t unit);

typedef struct Uploader {
    const char *device; /* its name */
    size_t staging;     /* the most that `stage` gives */
    Stage *stage;
} Uploader;

bool qn_gpu_has_type(const Weight *weight);

/* The size of a weight's buffer and its unit, or why the device cannot have it. */
QuernStatus qn_gpu_weight_size(const Uploader *uploader, const Weight *weight, size_t *size,
                               size_t *unit, QuernError *err);
QuernStatus qn_gpu_upload(const Uploader *uploader, GpuBuffer *buffer, const Weight *weight,
                          const WeightData *data, QuernError *err);
