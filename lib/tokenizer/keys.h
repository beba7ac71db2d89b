/* The names of a tokenizer's GGUF keys. docs/tokenizers.md describes our own. */
#pragma once

#define GGML_KEY(name) "tokenizer.ggml." name
#define QUERN_KEY(name) "tokenizer.quern." name

enum { PIPELINE_VERSION = 1 };
