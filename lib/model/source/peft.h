/* A LoRA adapter as the peft library saves it, seen as the adapter GGUF that it converts to. */
#pragma once

#include "model/source/source.h"

#define PEFT_CONFIG_NAME "adapter_config.json"
#define PEFT_WEIGHTS_NAME "adapter_model.safetensors"

enum { MAX_LORA_RANK = 4096 };

/* The tensors are F32, held in memory, and laid out for `model`, which may be of any kind and may
 * lack its tensors. */
QuernStatus qn_source_peft(Source **source, const char *folder, const Source *model,
                           QuernError *err);
