/* Choosing a type for every tensor of a model, from a preset and the user's exceptions. */
#pragma once

#include "format/gguf.h"
#include "quant/presets.h"

typedef struct TypeOverride {
    const char *pattern; /* a regular expression, sought anywhere in a tensor's name */
    const WeightType *type;
} TypeOverride;

/* Only `preset` is needed. Earlier fields win over later ones. */
typedef struct Recipe {
    bool leave_output; /* output.weight keeps its type */
    const WeightType *embedding, *output;
    const TypeOverride *overrides; /* the first match counts */
    size_t n_overrides;
    bool pure;            /* the preset's base type for all */
    const Preset *preset; /* NULL keeps each tensor's type */
} Recipe;

/* Fills `types` with one entry for each of the model's tensors; those that are never quantized keep
 * theirs. Only keys, names and shapes are read. `wanted`, unless NULL, gets the choices from before
 * any fallback. An override that covers no tensor is QUERN_ERR_ARGUMENT. */
QuernStatus qn_choose_types(const Gguf *model, const Recipe *recipe, const WeightType **types,
                            const WeightType **wanted, QuernError *err);
