/* A text as consecutive runs of tokens, cut as llama.cpp cuts it for perplexity and for importance
 * matrices. Each chunk is meant to run alone, from position 0. Tools get one from a file with
 * read_chunks(), in common/corpus.h. */
#pragma once

#include "format/gguf.h"

typedef struct ChunkParams {
    int32_t length;     /* tokens in each */
    int32_t limit;      /* the most chunks; 0 or less takes all */
    int32_t minimum;    /* a text of fewer is refused, whatever the limit; 0 stands for 1 */
    bool parse_special; /* read the spelling of a control token as that token */
    int32_t stride;     /* if not 0, chunks overlap and start this far apart */
    bool keep_newline;
} ChunkParams;

typedef struct Chunks {
    int32_t *tokens; /* chunks_span() of them, as they stand in the text */
    int32_t length, count;
    int32_t bos; /* -1 if the model starts a text with none */
    int32_t stride;
} Chunks;

static inline size_t chunk_start(const Chunks *chunks, int32_t index) {
    return (size_t)index * (chunks->stride ? chunks->stride : chunks->length);
}

static inline size_t chunks_span(const Chunks *chunks) {
    return chunk_start(chunks, chunks->count - 1) + chunks->length;
}

/* Drops one newline from the end, tokenizes the text once, with BOS if the model adds one, and
 * leaves out the tokens after the last whole chunk. Messages call the text `name`. */
QuernStatus qn_chunks_cut(Chunks *chunks, const QuernVocab *vocab, Text text, const char *name,
                          const ChunkParams *params, QuernError *err);

/* Accepts a zeroed struct, and one that failed to be cut. */
void qn_chunks_free(Chunks *chunks);

/* Writes the `length` tokens to run for a chunk: BOS, if there is one, replaces its first. */
void qn_chunk_tokens(const Chunks *chunks, int32_t index, int32_t *tokens);

/* What `bos` is for a vocabulary. */
int32_t qn_opening_token(const QuernVocab *vocab);
