/* How a model's rows become one vector or score for a text. */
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
    POOLING_RANK, /* through the classifier */
} PoolingType;

extern const char *const qn_pooling_names[]; /* from POOLING_NONE on; ends with NULL */

enum { MAX_DENSE = 2 };

typedef struct Embedding {
    int pooling;               /* a PoolingType */
    bool unit_length, sigmoid; /* what is done to vectors, and to scores */
    bool lowercase;            /* before the tokenizer sees the text */
    int max_tokens;            /* that it was tuned for, if fewer than it has positions */
    int n_labels, n_segments;
    bool matryoshka;    /* it was trained so that the start of a vector is a vector too */
    bool centers;       /* a vector goes through a layer norm before it is cut */
    const char *caveat; /* what the file lacks, for a warning; or NULL */

    /* A decoder's. It gives a row for each token, and leaves the pooling to its caller. */
    bool causal;
    bool headless;     /* it has no output matrix, so it cannot predict text */
    bool yes_no;       /* its one score is the first of two outputs less the second */
    int skipped_token; /* at the end of a text; or -1 */

    /* Read only by the families. */
    struct {
        int in, out;
    } dense[MAX_DENSE]; /* sentence-transformers' modules after the pooling */
    int activation;     /* among the family's choices */
    bool has_pooler;
    int head_pools_first;
    int padding, first_position, stored_positions;
    int global_every, experts_every; /* layers */
    int yes_token, no_token, stored_labels;
} Embedding;

/* Readies a model to give vectors or scores. Call it before the model is loaded. */
QuernStatus qn_source_embed(Source *source, PoolingType pooling, QuernError *err);

/* Refuses a model that predicts text, or has no pooling. Here `max_tokens` is never 0. */
QuernStatus qn_source_embedding(const Source *source, Embedding *embedding, QuernError *err);

/* Whether its graph ends in logits. A model that will not load counts as one that does. */
bool qn_source_predicts(const Source *source);

/* For what needs logits: refuses any other model, and leaves other faults for loading to find. */
QuernStatus qn_source_need_decoder(const Source *source, QuernError *err);

/* Refuses to cut vectors of `width` values to a size that the model was not made for. */
QuernStatus qn_check_dimensions(const Embedding *embedding, int width, int dimensions,
                                QuernError *err);

/* Leaves the shorter vector at the start of the row. */
void qn_shorten_vector(const Embedding *embedding, float *row, int width, int dimensions,
                       bool unit_length);
void qn_make_unit(float *row, int width);

/* For converting: each sums up, under "embedding" in `config`, what sentence-transformers would do
 * with the folder. The second is for decoders, and leaves alone one that has no Pooling module. The
 * third also knows Qwen3's classifiers and rerankers. */
QuernStatus qn_embedding_gather(json_t *config, Source *source, QuernError *err);
QuernStatus qn_gather_pooled(json_t *config, Source *source, QuernError *err);
QuernStatus qn_gather_reranker(json_t *config, Source *source, QuernError *err);

#define RERANK_TEMPLATE_KEY "tokenizer.chat_template.rerank"
