/* A LoRA adapter as the peft library saves it, seen as the adapter GGUF that it converts to. */
#pragma once

#include "model/source/source.h"

#define PEFT_CONFIG_NAME "adapter_config.json"
#define PEFT_WEIGHTS_NAME "adapter_model.safetensors"

enum { MAX_LORA_RANK = 4096 };

/* Opens a GGUF file or a checkpoint folder as an adapter's base. A folder's settings are enough,
 * but weights that can be read also show whether the embeddings that an adapter carries are its
 * own. */
QuernStatus qn_source_base(Source **base, const char *path, QuernError *err);

/* The tensors are F32, held in memory, and laid out for `model`, which may be of any kind and may
 * lack its tensors. */
QuernStatus qn_source_peft(Source **source, const char *folder, const Source *model,
                           QuernError *err);

/* An adapter has this key if what was left out of it would have changed the vision tower. */
#define LACKS_TOWER_KEY "adapter.lora.lacks_tower"

static inline bool lacks_tower_pairs(const Source *adapter) {
    return qn_gguf_key(qn_source_gguf(adapter), LACKS_TOWER_KEY) != NULL;
}
