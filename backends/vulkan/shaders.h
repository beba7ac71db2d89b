/* The compiled shaders. */
#pragma once

#include "backends/gpu/record.h"

/* These follow the shared kernels. Those that the compiler could not make have a size of 0. */
typedef enum ShaderId {
    SHADER_ATTEND = N_SHARED_KERNELS,
    SHADER_COOP,
    SHADER_LIMITS,
    SHADER_LIMITS_DOT,
    SHADER_MATVEC,
    SHADER_MATVEC_DOT,
    SHADER_PREPARE,
    SHADER_TILE,
    N_SHADERS
} ShaderId;

typedef struct Shader {
    const uint32_t *code;
    size_t size;
} Shader;

extern const Shader qn_vk_shaders[N_SHADERS];
