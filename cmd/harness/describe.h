/* Describes a model in llama-bench's words, since results are grouped and joined on them. */
#pragma once

#include "format/gguf.h"
#include "row.h"

/* Sets model_type ("llama 1B Q4_K - Medium"), model_size and model_n_params. */
void describe_model(Row *row, const Gguf *gguf);

/* Sets mmproj_type ("idefics3 F16") and mmproj_size. */
void describe_tower(Row *row, const Gguf *gguf, const char *projector);
