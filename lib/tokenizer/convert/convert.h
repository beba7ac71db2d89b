/* Turns a Hugging Face tokenizer into the keys of a GGUF file. */
#pragma once

#include "format/gguf.h"

enum { MAX_TOKENIZER_FILES = 32 };

/* The files that a conversion read, so that no output replaces one. */
typedef struct TokenizerFiles {
    FileId ids[MAX_TOKENIZER_FILES];
    size_t count;
} TokenizerFiles;

/* Sets every tokenizer.* key, chat templates included, from a checkpoint folder or a bare
 * tokenizer.json. The vocabulary is padded with unused tokens to `n_rows`, the rows of the model's
 * embedding, and refused if it has more; 0 takes it as it is. `files` may be NULL. */
QuernStatus qn_tokenizer_convert(Gguf *gguf, const char *path, int64_t n_rows,
                                 TokenizerFiles *files, QuernError *err);

/* The first half of that: it neither checks that the tokenizer can run nor names its splitter. */
QuernStatus qn_tokenizer_keys(Gguf *gguf, const char *path, int64_t n_rows, TokenizerFiles *files,
                              QuernError *err);
