/* The text goes through the vocabulary's own normalizers and splitters, which may drop any amount
 * of it. Only the model is replaced: a piece needs at least its length over the longest token's. */
#include "tokenizer/length.h"

#include <stdlib.h>

#include "tokenizer/vocab.h"

/* Less text than this is cheap to tokenize, and a longer piece is worth a look at every token. */
enum { LARGE = 64 << 10 };

/* A vocabulary whose model counts. */
typedef struct Counter {
    QuernVocab vocab; /* first, so that the model can find the rest */
    ModelRun *model;  /* the real one */
    size_t limit;
    size_t n_tokens, n_bytes; /* of the large pieces, and of the others */
} Counter;

/* Whether a byte is sure to be part of some token, rather than dropped or merged into an unknown.
 */
static bool is_spelled(const QuernVocab *v, uint8_t byte) {
    if (v->from_bytes) return v->byte_ids[byte] != NO_TOKEN;
    return byte < 0x80 && v->lone_ids[byte] != NO_TOKEN;
}

/* Without this a character of several bytes may be unknown, and join its neighbours. */
static bool falls_back(const QuernVocab *v) {
    bool all = v->byte_fallback && !v->skip_missing;
    for (int byte = 0; all && byte < 256; byte++) all = v->byte_ids[byte] != NO_TOKEN;
    return all;
}

/* The most bytes that one token can stand for, if it has only those that are `present`. */
static size_t longest_token(const QuernVocab *v, const bool present[256]) {
    bool allowed[256] = {0};
    for (int byte = 0; byte < 256; byte++) {
        uint8_t spelling[4] = {byte};
        const ssize_t size = v->from_bytes ? utf8proc_encode_char(qn_byte_char(byte), spelling) : 1;
        for (ssize_t i = 0; i < size; i++) allowed[spelling[i]] |= present[byte];
    }
    size_t longest = 1;
    for (int32_t id = 0; id < v->n_tokens; id++) {
        const uint8_t *spelling = (const uint8_t *)v->spellings[id].data;
        size_t at = 0, n_bytes = 0;
        for (; at < v->spellings[id].size && allowed[spelling[at]]; at++)
            n_bytes += !v->from_bytes || !is_continuation(spelling[at]);
        if (at == v->spellings[id].size) longest = MAX(longest, n_bytes);
    }
    return longest;
}

/* Unigram joins a run of unknown tokens even where the text spells them. */
static bool spells_unknown(const QuernVocab *v, const Slice *piece) {
    if (v->unknown == NO_TOKEN) return false;
    const Text unknown = v->spellings[v->unknown];
    return memmem(piece->data, piece->size, unknown.data, unknown.size);
}

static size_t counted(const Counter *c) {
    return c->n_tokens + c->n_bytes / MAX(c->vocab.max_spelling, 1);
}

static void count_piece(Encoder *e, const Slice *piece) {
    Counter *c = (Counter *)e->vocab;
    const QuernVocab *v = &c->vocab;
    if (counted(c) > c->limit) return;
    if (c->model == qn_wordpiece) { /* a word of any length may be one unknown token */
        c->n_tokens += v->unknown != NO_TOKEN;
        return;
    }
    if (c->model == qn_unigram && spells_unknown(v, piece)) return;
    size_t n_bytes = 0;
    for (size_t at = 0; at < piece->size; at++) n_bytes += is_spelled(v, piece->data[at]);
    if (piece->size < LARGE) {
        c->n_bytes += n_bytes;
        return;
    }
    bool present[256] = {0};
    for (size_t at = 0; at < piece->size; at++) present[piece->data[at]] = true;
    c->n_tokens += (falls_back(v) ? piece->size : n_bytes) / longest_token(v, present);
}

/* Marks inside words change which characters BPE knows. */
static bool can_count(const QuernVocab *v) {
    return v->model == qn_wordpiece || (!v->word_inner.size && !v->word_end.size);
}

QuernStatus qn_encoder_least(const Encoder *like, Text text, size_t limit, size_t *least,
                             QuernError *err) {
    const QuernVocab *v = like->vocab;
    *least = 0;
    if (text.size < LARGE || text.size <= limit || !can_count(v)) return QUERN_OK;
    Counter *c = malloc(sizeof(*c));
    if (!c) return FAIL_MEMORY(err);
    *c = (Counter){.vocab = *v, .model = v->model, .limit = limit};
    c->vocab.model = count_piece;

    Encoder *e;
    Encoded added;
    const unsigned flags = like->add_special * QUERN_ADD_SPECIAL |
                           like->parse_special * QUERN_PARSE_SPECIAL |
                           like->wants_ranges * ENCODE_RANGES;
    QuernStatus status = qn_encoder_new(&e, &c->vocab, NULL, flags, err);
    if (!status) {
        e->origins = like->origins;
        e->tolerances = like->tolerances;
        status = qn_encode(e, (Chunk){text, true, true}, &added, err);
    }
    if (!status) *least = added.count + counted(c);
    qn_encoder_free(e);
    free(c);
    return status;
}

QuernStatus qn_least_tokens(const QuernVocab *vocab, Text text, unsigned flags, size_t limit,
                            size_t *least, QuernError *err) {
    Encoder *e;
    TRY(qn_encoder_new(&e, vocab, NULL, flags, err));
    const QuernStatus status = qn_encoder_least(e, text, limit, least, err);
    qn_encoder_free(e);
    return status;
}
