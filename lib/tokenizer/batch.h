/* Byte-level BPE on many words at once. Within one word, each merge waits for a read of the merge
 * table that the one before it chose. Words that merge in step overlap those reads. */
#pragma once

#include "base/buffer.h"
#include "tokenizer/merges.h"

enum { MAX_GAPS = 128, PLACE_BITS = 5, N_PLACES = 1 << PLACE_BITS };

/* A place in the ids, and the number of gaps before it. */
typedef struct BatchMark {
    size_t n_ids, n_gaps;
} BatchMark;

/* A symbol stays in the place of its first byte. The places before the word and after it hold a
 * symbol that merges with nothing. */
typedef struct BatchWord {
    uint32_t priorities[N_PLACES]; /* the rank of a merge with the next symbol, above the place */
    int32_t ids[N_PLACES];
    uint8_t previous[N_PLACES], next[N_PLACES];
} BatchWord;

/* Room in the ids for a word's, or else for a copy of earlier ones. */
typedef struct Gap {
    size_t start, end;
    const BatchWord *word;
    BatchMark from, to;
} Gap;

/* A zeroed Batch is an empty one. */
typedef struct Batch {
    BatchWord words[MAX_GAPS];
    Gap gaps[MAX_GAPS];
    size_t n_words, n_gaps;
    size_t spare[MAX_GAPS + 1]; /* how much of the first n gaps was not needed */
} Batch;

/* Takes a word, and appends a gap for its ids. Returns false if the batch is full, or if the word
 * is too long or has a byte with no token. */
bool qn_batch_add(Batch *batch, const QuernVocab *vocab, Text word, Buffer *ids);

/* Appends a gap for the ids between two earlier places. Returns false if the batch is full. */
bool qn_batch_repeat(Batch *batch, BatchMark from, BatchMark to, Buffer *ids);

/* Empties the batch: fills the gaps, and closes what is left of them. */
void qn_batch_merge(Batch *batch, const Merges *merges, Buffer *ids);

/* Where the latest qn_batch_merge() moved a place to. */
static inline size_t batch_moved(const Batch *batch, BatchMark mark) {
    return mark.n_ids - batch->spare[mark.n_gaps];
}
