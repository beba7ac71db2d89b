/* The breakers are kept in a trie, so that neither their number nor the vocabulary's size bears on
 * the time that a token takes. For each way to split a breaker there is a path: the head's bytes
 * from last to first, then the tail's tokens, then END. */
#include "sample/breakers.h"

#include <stdlib.h>

#include "base/math.h"
#include "tokenizer/encode.h"

enum { END = 256, FIRST_TOKEN };    /* the symbols after the bytes */
enum { NO_NODE, ROOT, FIRST_NODE }; /* the other nodes are named by the edge that leads to them */
enum { UNKNOWN, ABSENT, PRESENT };

static uint64_t edge_key(uint32_t node, uint32_t symbol) {
    return (uint64_t)node << 32 | symbol;
}

static uint32_t find_slot(const Breakers *b, uint64_t key) {
    size_t slot = hash64(key) & b->mask;
    while (b->edges[slot] && b->edges[slot] != key) slot = (slot + 1) & b->mask;
    return (uint32_t)slot;
}

static uint32_t follow(const Breakers *b, uint32_t node, uint32_t symbol) {
    const uint32_t slot = find_slot(b, edge_key(node, symbol));
    return b->edges[slot] ? FIRST_NODE + slot : NO_NODE;
}

static uint32_t extend(Breakers *b, uint32_t node, uint32_t symbol) {
    const uint32_t slot = find_slot(b, edge_key(node, symbol));
    b->edges[slot] = edge_key(node, symbol);
    return FIRST_NODE + slot;
}

static QuernStatus add_breaker(Breakers *b, Encoder *encoder, Text text, QuernError *err) {
    for (size_t split = 1; split <= text.size; split++) {
        const Chunk rest = {{text.data + split, text.size - split}, .first = true, .last = true};
        Encoded tail = {0};
        if (rest.text.size) TRY(qn_encode(encoder, rest, &tail, err));
        uint32_t node = ROOT;
        for (size_t i = split; i--;) node = extend(b, node, (uint8_t)text.data[i]);
        for (size_t i = 0; i < MIN(tail.count, MAX_BREAKER_TAIL); i++)
            node = extend(b, node, FIRST_TOKEN + tail.ids[i]);
        extend(b, node, END);
    }
    return QUERN_OK;
}

QuernStatus qn_breakers_init(Breakers *b, const Text *texts, size_t n_texts,
                             const QuernVocab *vocab, QuernError *err) {
    *b = (Breakers){0};
    if (!vocab || !n_texts) return QUERN_OK;
    size_t most_edges = 0, n_slots = 1;
    for (size_t i = 0; i < n_texts; i++)
        for (size_t split = 1; split <= cut_breaker(texts[i]).size; split++)
            most_edges += split + MAX_BREAKER_TAIL + 1;
    while (n_slots <= most_edges + most_edges / 4) n_slots *= 2;
    *b = (Breakers){.vocab = vocab,
                    .edges = calloc(n_slots, sizeof(*b->edges)),
                    .mask = n_slots - 1,
                    .inside = calloc(qn_vocab_size(vocab), sizeof(*b->inside))};
    if (!b->edges || !b->inside) return FAIL_MEMORY(err);

    Encoder *encoder;
    TRY(qn_encoder_new(&encoder, vocab, NULL, 0, err));
    QuernStatus status = QUERN_OK;
    for (size_t i = 0; i < n_texts && !status; i++)
        status = add_breaker(b, encoder, cut_breaker(texts[i]), err);
    qn_encoder_free(encoder);
    return status;
}

void qn_breakers_free(Breakers *b) {
    free(b->edges);
    free(b->inside);
}

static bool has_text(const Breakers *b, int32_t id) {
    return b->vocab && id >= 0 && id < qn_vocab_size(b->vocab);
}

static bool holds_breaker(const Breakers *b, Text piece) {
    for (size_t end = 1; end <= piece.size; end++) {
        uint32_t node = ROOT;
        for (size_t i = end; i-- && (node = follow(b, node, (uint8_t)piece.data[i]));)
            if (follow(b, node, END)) return true;
    }
    return false;
}

bool qn_breaker_is_inside(Breakers *b, int32_t id) {
    if (!has_text(b, id)) return false;
    if (b->inside[id] == UNKNOWN)
        b->inside[id] = holds_breaker(b, qn_token_piece(b->vocab, id)) ? PRESENT : ABSENT;
    return b->inside[id] == PRESENT;
}

int32_t qn_breaker_length(Breakers *b, const int32_t *tokens, int32_t n_tokens) {
    if (!has_text(b, tokens[0])) return 0;
    const Text piece = qn_token_piece(b->vocab, tokens[0]);
    int32_t longest = qn_breaker_is_inside(b, tokens[0]);
    uint32_t head = ROOT;
    for (size_t i = piece.size; i-- && (head = follow(b, head, (uint8_t)piece.data[i]));) {
        uint32_t node = head;
        for (int32_t n = 1; node && n < n_tokens && tokens[n] >= 0; n++) {
            node = follow(b, node, FIRST_TOKEN + (uint32_t)tokens[n]);
            if (node && follow(b, node, END)) longest = MAX(longest, n + 1);
        }
    }
    return longest;
}
