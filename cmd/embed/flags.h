/* The command line of quern-embed. */
#pragma once

#include "common/flags.h"
#include "results.h"

typedef enum Format { FORMAT_BY_NAME = -1, FORMAT_JSONL, FORMAT_NPY } Format;

typedef struct EmbedFlags {
    StringList files;
    const char *prompt, *query, *output;
    int32_t format;  /* a Format */
    int32_t pooling; /* a PoolingType */
    int32_t causal;  /* what --attention says, or -1 */
    int32_t top;
    int32_t norm; /* NORM_NONE, or one that the embedder lacks */
    LlamaFormat llama_format;
    const char *separator;      /* between texts; NULL for lines */
    const char *pair_separator; /* between a query and its text */
    bool escape, line_buffered, shows_tokens;
    EmbedParams params; /* of the context, only the length and the cache types */
} EmbedFlags;

extern EmbedFlags embed_flags;
extern const Option embed_options[];
