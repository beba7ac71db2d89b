/* The compiled shaders. */
#pragma once

#include "base/common.h"

/* Those that the build's compiler could not make have a size of 0. */
typedef enum ShaderId {
    SHADER_ATTEND,
    SHADER_COMBINE,
    SHADER_CONV,
    SHADER_COOP,
    SHADER_DELTA,
    SHADER_EMBED,
    SHADER_GROUP,
    SHADER_LIMITS,
    SHADER_LIMITS_DOT,
    SHADER_MATVEC,
    SHADER_MATVEC_DOT,
    SHADER_MERGE,
    SHADER_NORM,
    SHADER_POOL,
    SHADER_PREPARE,
    SHADER_ROUTE,
    SHADER_SCAN,
    SHADER_STORE,
    SHADER_TILE,
    N_SHADERS
} ShaderId;

typedef struct Shader {
    const uint32_t *code;
    size_t size;
} Shader;

extern const Shader qn_vk_shaders[N_SHADERS];
