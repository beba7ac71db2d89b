/* GGUF files that are laid out otherwise than llama.cpp's, as many of Ollama's are. */
#pragma once

#include "format/gguf.h"

/* Gives a model that was just read the standard names and keys, in memory, and leaves out the
 * tensors that text does not need. A standard file stays as it is. `n_dropped` may be NULL. */
QuernStatus qn_gguf_standardize(Gguf *gguf, size_t *n_dropped, QuernError *err);

/* A vision file holds a tower, and no text model. */
#define TOWER_ARCHITECTURE "clip"
bool qn_is_vision_file(const Gguf *gguf);
QuernStatus qn_refuse_vision_file(const Gguf *gguf, QuernError *err);
