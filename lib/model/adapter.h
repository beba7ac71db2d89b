/* LoRA adapters, as llama.cpp's convert_lora_to_gguf.py writes them. */
#pragma once

#include "model/source/source.h"

/* Opens an adapter, checks it against the model, and adds it to a graph that has no ops yet. The
 * graph's new weights point into `file`; close that even on failure. */
QuernStatus qn_adapter_open(Gguf *file, QuernAdapter adapter, const Source *model, Graph *graph,
                            QuernError *err);

/* Once the graph is finished: refuses an adapter of a weight that no op could adapt. */
QuernStatus qn_adapter_check_used(const Gguf *file, const char *path, const Graph *graph,
                                  QuernError *err);
