/* Tiny model files of seeded random weights, with a vocabulary of 20 awkward tokens. */
#pragma once

#include "format/gguf_write.h"
#include "tokenizer/tokens.h"

enum { TINY_EOS = 2, TINY_A, TINY_B, TINY_C, TINY_AB, TINY_ABC, TINY_X = 10, TINY_Y };

#define TINY_SIZES                                                                                 \
    "\"vocab_size\": 20, \"hidden_size\": 32, \"intermediate_size\": 32,"                          \
    "\"num_hidden_layers\": 2, \"num_attention_heads\": 2"
#define TINY_LLAMA(more) "{\"model_type\": \"llama\", " TINY_SIZES more "}"
#define TINY_BERT "{\"model_type\": \"bert\", \"max_position_embeddings\": 64, " TINY_SIZES "}"

/* Gives every tensor, all F32, its values. Closes `gguf`. */
void write_random(Gguf *gguf, const char *path, uint64_t seed);

/* These leave vocab.gguf and model.gguf in the working folder. */
QuernVocab *tiny_vocab(void);
QuernModel *tiny_model(const char *config, uint64_t seed);
