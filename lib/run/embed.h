/* Texts in, vectors or scores out. Texts wait until they fill a pass, and a text's result does not
 * depend on which others shared it. */
#pragma once

#include "model/embedding.h"

typedef struct Embedder Embedder;

/* Texts in a pass. Each takes at least a page of every layer's cache. */
enum { MAX_EMBED_BATCH = 128 };

typedef struct Embedded {
    size_t index;        /* counts the texts that were taken, from 0 */
    int n_tokens, n_cut; /* those that ran, and those that truncation left out */
    int n_rows, width;   /* one row; or without pooling, one for each token */
    const float *values;
} Embedded;

/* A text, or a query and a text to be read together; or else ids, to which nothing is added. */
typedef struct EmbedInput {
    const Text *query; /* may be NULL */
    Text text;
    const int32_t *ids;
    size_t n_ids;
} EmbedInput;

/* Gets the results in order. Each lasts for the call. */
typedef QuernStatus EmbedSink(void *arg, const Embedded *result, QuernError *err);

typedef enum Normalizing { NORMALIZE_DECLARED, NORMALIZE_ON, NORMALIZE_OFF } Normalizing;

typedef struct EmbedParams {
    /* Its `length` is the most tokens in one text: by default, what the model was tuned for, or
     * as many as a decoder has memory for. The cache is f32 by default, and an encoder's pass is
     * never shorter than a text. */
    QuernContextParams context;
    Normalizing normalizing; /* vectors to unit length; scores through a sigmoid */
    int dimensions; /* to cut vectors to, after which they are normalized by default; or 0 */
    bool truncate;
    bool literal; /* the spelling of a control token is plain text */
    EmbedSink *sink;
    void *arg;
} EmbedParams;

/* The context that an embedder makes. */
QuernContextParams qn_embedder_context(const EmbedParams *params, const Embedding *model);

/* The vocabulary must outlast the embedder. */
QuernStatus qn_embedder_new(Embedder **embedder, QuernModel *model, const QuernVocab *vocab,
                            const EmbedParams *params, QuernError *err);
void qn_embedder_free(Embedder *embedder);

/* The values in a row of a result. */
int qn_embedder_width(const Embedder *embedder);
int qn_embedder_max_tokens(const Embedder *embedder);

/* Takes a text, or a query and a text to be read together, and may deliver results, its own too.
 * One that is too long gives QUERN_ERR_FULL and changes nothing. */
QuernStatus qn_embedder_add(Embedder *embedder, const Text *query, Text text, QuernError *err);

/* Fails as qn_embedder_add() would, but takes nothing. Sets the rows that its result would have. */
QuernStatus qn_embedder_check(Embedder *embedder, const Text *query, Text text, int *n_rows,
                              QuernError *err);

/* Delivers every result that is still owed. After a failure they are dropped. */
QuernStatus qn_embedder_flush(Embedder *embedder, QuernError *err);

/* qn_embedder_add() in two steps, of which the first can run on any thread that has a reader. */

typedef struct EmbedReader EmbedReader;

typedef struct EmbedTokens {
    int32_t *ids; /* release them with free(), even after a failure */
    int count, n_cut;
    int n_first; /* in the first segment */
} EmbedTokens;

/* Free the reader even after a failure. */
QuernStatus qn_embed_reader_new(EmbedReader **reader, const Embedder *embedder, QuernError *err);
void qn_embed_reader_free(EmbedReader *reader);

/* `tokens` is zeroed, or holds an earlier result. */
QuernStatus qn_embed_read(EmbedReader *reader, const EmbedInput *input, EmbedTokens *tokens,
                          QuernError *err);

/* Whether a text needs several passes, as only a decoder's can. */
bool qn_embedder_is_long(const Embedder *embedder, const EmbedTokens *tokens);

/* For a text that does not. False if the pass has no room, which a flush always makes. */
bool qn_embedder_put(Embedder *embedder, const EmbedTokens *tokens);

/* For one that does: runs its next pass, adds to `*n_done`, and delivers the result after the last.
 * Short texts may run meanwhile. A count of 0 starts a text, and gives up any earlier long one. */
QuernStatus qn_embedder_advance(Embedder *embedder, const EmbedTokens *tokens, int *n_done,
                                QuernError *err);
