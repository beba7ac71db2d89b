/* Sources that are made from another: with adapters merged in, or without some layers. Each call
 * replaces *source with one that owns it, and must be closed even on failure. Weights are worked
 * out as they are read. */
#pragma once

#include "model/source/source.h"

/* Adapted tensors become F32, so that a sum is rounded only by whoever stores it. The model gives
 * what it gave with the adapters applied, so adapted embeddings are parted from a tied output. */
QuernStatus qn_source_merge(Source **source, const QuernAdapter *adapters, size_t n_adapters,
                            QuernError *err);

/* `pruned` has MAX_LAYERS entries. The other layers are renumbered, and keep their settings.
 * Refuses a choice that the keys cannot describe, to quern or to llama.cpp. */
QuernStatus qn_source_prune(Source **source, const bool *pruned, QuernError *err);

/* Gives an older file of latent attention the attn_k_b and attn_v_b that the family runs, in place
 * of its attn_kv_b. It leaves any other source as it is. */
QuernStatus qn_source_split_latents(Source **source, QuernError *err);

/* For those who write a model again, and so cannot take that. */
QuernStatus qn_refuse_joined_latents(const Gguf *gguf, QuernError *err);

/* The tensor of the file or checkpoint that this one was made from; in any other source, itself. */
const GgufTensor *qn_source_original(const Source *source, const GgufTensor *tensor);
