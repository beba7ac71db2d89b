/* Text to ids and back in bulk: in chunks, on several threads, with offsets. */
#pragma once

#include "base/buffer.h"
#include "tokenizer/regex.h"

typedef struct Encoder Encoder;
typedef struct WordCache WordCache;

/* Remembers the ids of words. Encoders on any threads may share one, if they have the same
 * vocabulary and flags. `text_size` is what is expected, or 0. It never takes more than 96 MiB. */
QuernStatus qn_words_new(WordCache **cache, size_t text_size, QuernError *err);
void qn_words_free(WordCache *cache);

/* A full cache still works, but learns little. Renew it while no encoder is running. */
bool qn_words_is_full(const WordCache *cache);
QuernStatus qn_words_renew(WordCache *cache, QuernError *err);

/* Joins QUERN_ADD_SPECIAL and QUERN_PARSE_SPECIAL. */
enum { ENCODE_RANGES = 1 << 16 };

/* Serves one thread at a time. `cache` may be NULL. */
QuernStatus qn_encoder_new(Encoder **encoder, const QuernVocab *vocab, WordCache *cache,
                           unsigned flags, QuernError *err);
void qn_encoder_free(Encoder *encoder);

/* A chunk of a text, which was divided only where qn_find_cut() allowed. */
typedef struct Chunk {
    Text text;
    bool first, last;
} Chunk;

/* It lasts until the encoder is used again. */
typedef struct Encoded {
    const int32_t *ids;
    const Range *ranges; /* with ENCODE_RANGES, the bytes of the chunk that each id stands for */
    size_t count;
} Encoded;

QuernStatus qn_encode(Encoder *encoder, Chunk chunk, Encoded *result, QuernError *err);

/* Finds a late place where a chunk can end, whatever follows it; 0 if there is none. */
QuernStatus qn_find_cut(Encoder *encoder, Chunk chunk, size_t *cut, QuernError *err);

/* The same, but quick: it goes by rules alone, and looks at only the last `reach` bytes. */
size_t qn_cut_near_end(const Encoder *encoder, Text text, size_t reach);

/* Whether the rules let a text be divided before this byte. They then do so for any part of it that
 * has the two bytes on each side. */
bool qn_can_cut(const Encoder *encoder, Text text, size_t at);

/* How many ids come before a place. */
typedef struct IdTally {
    uint32_t at, n_ids;
} IdTally;

/* Tokenizes a stretch from the middle of a text, of under 1 GiB, and lists tallies in order: at
 * most of its cuts, if the encoder has a cache. A tally means something only where qn_can_cut(). */
QuernStatus qn_tally(Encoder *encoder, Text text, Buffer *tallies, QuernError *err);

int32_t qn_vocab_size(const QuernVocab *vocab);

/* The token that ends a text, or -1. */
int32_t qn_vocab_eos(const QuernVocab *vocab);

/* Whether the model's makers ask that it is never sampled. Any id may be asked about. */
bool qn_vocab_suppresses(const QuernVocab *vocab, int32_t id);

/* The tokens that QUERN_ADD_SPECIAL puts before text, or after it. */
const int32_t *qn_vocab_affix(const QuernVocab *vocab, bool after, size_t *count);

/* How many times the tokens that go after text come between the two texts of a pair. */
int qn_vocab_separators(const QuernVocab *vocab);

/* Whether it is known to ignore capitals. */
bool qn_vocab_is_uncased(const QuernVocab *vocab);

/* Like quern_token_text(), but control tokens give their spelling. The id must be in range. */
Text qn_token_piece(const QuernVocab *vocab, int32_t id);

/* The same, less any space that encoding put there. `previous` is -1 at the start of the text. */
Text qn_decode_token(const QuernVocab *vocab, int32_t previous, int32_t id);
