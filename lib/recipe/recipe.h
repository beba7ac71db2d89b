/* Choosing a type for every tensor of a model, from a preset and the user's exceptions. */
#pragma once

#include "base/output.h"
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
    const WeightType *const *listed; /* a type for each tensor, or NULL for none */
    bool pure;                       /* the preset's base type for all */
    const Preset *preset;            /* NULL keeps each tensor's type */
    const WeightType *const *kept;   /* for each tensor, the type that it keeps; NULL for its own */
    bool has_imatrix;                /* some presets choose otherwise then */

    /* Unless NULL, told of each override that loses in all the tensors that it matches. */
    void (*report_idle)(const char *pattern);
} Recipe;

/* Fills `types` with one entry for each of the model's tensors; those that are never quantized keep
 * theirs. Only keys, names and shapes are read. `wanted`, unless NULL, gets the choices from before
 * any fallback. An override that covers no tensor is QUERN_ERR_ARGUMENT. */
QuernStatus qn_choose_types(const Gguf *model, const Recipe *recipe, const WeightType **types,
                            const WeightType **wanted, QuernError *err);

/* QUANT_NEVER for a tensor that keeps its type whatever the recipe. */
QuantRole qn_tensor_role(const GgufTensor *tensor);

/* The layers from this one on predict further tokens, and no plain run reaches them. INT32_MAX if
 * there are none. Only keys are read, so it serves for any architecture. */
int32_t qn_first_prediction_layer(const Gguf *model);

/* file.c: the choices for one model, as JSON. */

/* Reads the text of such a file, or if json.data is NULL, the tensor types of the GGUF at `path`.
 * `listed` gets an entry for each of the model's tensors, NULL if the file does not name it, and
 * *preset the file's, or NULL. *n_foreign counts the file's quantizable tensors that the model
 * lacks. */
QuernStatus qn_recipe_read(const char *path, Text json, const Gguf *model,
                           const WeightType **listed, const Preset **preset, size_t *n_foreign,
                           QuernError *err);

/* Does not commit the file. `preset` may be NULL. */
QuernStatus qn_recipe_write(OutputFile *file, const Gguf *model, const WeightType *const *types,
                            const Preset *preset, QuernError *err);
