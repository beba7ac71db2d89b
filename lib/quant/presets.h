/* Presets such as Q4_K_M: which type each tensor of a model gets. The choices are llama.cpp's, so
 * that a preset's name promises the same size and speed in both programs. */
#pragma once

#include "quant/types.h"

typedef struct Preset {
    const char *name;
    int id;      /* the value of general.file_type */
    TypeId base; /* for tensors that no rule covers */
    const struct PresetRule *rules;
    const char *label; /* as llama-bench prints it */
    TypeId namesake;   /* the type that it is known by; 0 if that is its base */
} Preset;

extern const Preset qn_presets[]; /* ends with a NULL name */

/* Each returns NULL for a preset that we do not know. A name may be in either case, an alias such
 * as Q4_K, or an id in decimal. */
const Preset *qn_preset(int id);
const Preset *qn_preset_named(const char *name);

const WeightType *qn_preset_namesake(const Preset *preset);

/* For a value of general.file_type; NULL if we do not know it. */
const char *qn_file_type_label(int64_t id);

typedef enum QuantRole {
    QUANT_NEVER, /* small or sensitive: it keeps its type */
    QUANT_OTHER,
    QUANT_EMBEDDING,
    QUANT_OUTPUT,
    QUANT_QUERY,
    QUANT_KEY,
    QUANT_VALUE, /* fused with other projections or not */
    QUANT_ATTN_OUT,
    QUANT_GATE_UP,
    QUANT_DOWN,
} QuantRole;

/* `dims` has four entries, the contiguous one first. */
QuantRole qn_quant_role(const char *name, const int64_t *dims);

/* All that a choice depends on. qn_choose_types() gathers it from a GGUF's keys and tensors. */
typedef struct TensorFacts {
    QuantRole role; /* embeddings that double as the output count as the output */
    const int64_t *dims;
    int64_t index, count; /* its layer, or its place where some layers lack the role */
    int64_t place;        /* among the tensors of its role, of which a layer may have several */
    int64_t heads_per_kv, n_experts;
    bool is_70b, is_falcon, has_imatrix;
} TensorFacts;

/* The type that a preset wants for a tensor that may be quantized, before any fallback. */
const WeightType *qn_preset_type(const Preset *preset, const TensorFacts *tensor);

/* `type` if its blocks fit rows of this length, or else the type that stands in for it. */
const WeightType *qn_fit_type(const WeightType *type, int64_t row_length);
