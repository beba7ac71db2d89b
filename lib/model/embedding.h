/* How an encoder's rows become one vector or score for a text. */
#pragma once

#include <jansson.h>

#include "model/source/source.h"

/* GGUF's numbering. */
typedef enum PoolingType {
    POOLING_DECLARED = -1, /* whichever the model asks for */
    POOLING_NONE,
    POOLING_MEAN,
    POOLING_CLS,
    POOLING_LAST,
    POOLING_RANK, /* the first token's row, through the classifier */
} PoolingType;

extern const char *const qn_pooling_names[]; /* from POOLING_NONE on; ends with NULL */

typedef struct Embedding {
    int pooling;               /* a PoolingType */
    bool unit_length, sigmoid; /* what is done to vectors, and to scores */
    bool lowercase;            /* before the tokenizer sees the text */
    int max_tokens;            /* that it was tuned for, if fewer than it has positions */
    int n_labels, n_segments;
    bool has_pooler;

    /* Read only by families/bert.c. */
    bool causal;
    int gelu; /* 0 for the exact one */
    int padding, first_position, stored_positions;
} Embedding;

/* Refuses a model that is not an encoder. Here `max_tokens` is never 0. */
QuernStatus qn_source_embedding(const Source *source, Embedding *embedding, QuernError *err);

/* For what needs logits: refuses an encoder, and leaves any other fault for loading to find. */
QuernStatus qn_source_need_decoder(const Source *source, QuernError *err);

/* Overrides an encoder's pooling. Call it before the model is loaded. */
QuernStatus qn_source_set_pooling(Source *source, PoolingType pooling, QuernError *err);

/* For converting: sums up, under "embedding" in `config`, what sentence-transformers would do with
 * the folder. */
QuernStatus qn_embedding_gather(json_t *config, Source *source, QuernError *err);
