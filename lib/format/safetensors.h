/* The tensors of a Hugging Face checkpoint folder, mapped and validated. */
#pragma once

#include "base/file.h"
#include "quant/types.h"

#define SAFE_INDEX_NAME "model.safetensors.index.json"
#define SAFE_SINGLE_NAME "model.safetensors"

enum { SAFE_MAX_DIMS = 8 };

typedef struct SafeTensor {
    char *name;
    char dtype[16];         /* as the file spells it: "BF16", "I64", "F8_E4M3" */
    const WeightType *type; /* f32, f16 or bf16; NULL for any other dtype */
    int n_dims;
    int64_t shape[SAFE_MAX_DIMS]; /* in PyTorch's order: the contiguous one last */
    size_t size;                  /* in bytes */
    const uint8_t *data;          /* in a mapped file, and maybe unaligned */
} SafeTensor;

typedef struct Safetensors {
    SafeTensor *tensors; /* sorted by name */
    MappedFile *files;   /* all that were read, the index too */
    size_t n_tensors, n_files;
} Safetensors;

/* Reads what model.safetensors.index.json lists and nothing else, or without an index,
 * model.safetensors. A failure leaves `set` zeroed. */
QuernStatus qn_safetensors_open(Safetensors *set, const char *folder, QuernError *err);

/* The same for one file of the folder. */
QuernStatus qn_safetensors_open_file(Safetensors *set, const char *folder, const char *name,
                                     QuernError *err);

/* Adds the model.safetensors of a subfolder, whose tensors get names such as
 * "2_Dense/linear.weight".
 */
QuernStatus qn_safetensors_add_module(Safetensors *set, const char *folder, const char *module,
                                      QuernError *err);

/* Accepts a zeroed struct. */
void qn_safetensors_close(Safetensors *set);

/* Returns NULL for an absent name. */
const SafeTensor *qn_safetensors_find(const Safetensors *set, const char *name);

/* Call it on each tensor that will be used: it refuses, by name, one whose `type` is NULL. */
QuernStatus qn_safetensors_usable(const SafeTensor *tensor, QuernError *err);

/* Whether a path within a checkpoint's folder is one of those that are read beside the weights. */
bool qn_is_checkpoint_file(const char *name);
