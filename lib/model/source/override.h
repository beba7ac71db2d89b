/* Changing a source's keys before a model loads from it. No file is touched. */
#pragma once

#include "model/source/source.h"

/* Sets each of these keys, and removes the source's other spellings of it. */
QuernStatus qn_source_override(Source *source, const Gguf *keys, QuernError *err);

/* Zero leaves a setting as the model has it. */
typedef struct RopeOverride {
    const char *scaling; /* "none", "linear" or "yarn" */
    float base, factor;
    int32_t original_context;
    float attn_factor; /* multiplies the model's own */
    float beta_fast, beta_slow;
    enum { RAMP_AS_SCALING, RAMP_OFF, RAMP_ON } ramp; /* YaRN without it is linear scaling */
} RopeOverride;

/* A factor also stretches the model's context length. A model without RoPE is left as it is, and
 * *applies says so. */
QuernStatus qn_source_override_rope(Source *source, RopeOverride rope, bool *applies,
                                    QuernError *err);
