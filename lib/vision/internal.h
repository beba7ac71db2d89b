/* The inside of a Vision, for the files of this folder. */
#pragma once

#include <pthread.h>

#include "vision/vision.h"

struct Vision {
    Source *source;
    Hyper hyper;
    VisionInfo info;
    int max_patches; /* of a tile, by its settings */
    /* The values of POSITION_EMBD, MEAN_BIAS and MEAN_SCALE, where it has them. */
    float *positions, *mean_biases, *mean_scales;

    const QuernContext *beside;
    QuernModel *encoder, *projector;
    QuernContext *projecting;
    QuernContext *encoding; /* sized for the latest tile, and on the threads of the other */

    pthread_mutex_t lock; /* of the rest */
    uint32_t identity;
    uint8_t *chunk; /* room for a row or more of any tensor */
    size_t chunk_bytes;
};

/* Only one layer's keys and values are kept, so rounding them would save little. */
static inline QuernContextParams encoder_params(int n_patches) {
    return (QuernContextParams){.length = n_patches, .key_type = "f32", .value_type = "f32"};
}
