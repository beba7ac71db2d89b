/* Ids to text. */
#include <stdlib.h>

#include "tokenizer/encode.h"
#include "tokenizer/vocab.h"

/* No piece is longer than its spelling. */
static size_t write_piece(const QuernVocab *v, int32_t id, uint8_t *out) {
    Text text = v->unescaped ? v->unescaped[id] : v->stored[id];
    const uint8_t *data = (const uint8_t *)text.data;
    if (v->types[id] == TOKEN_UNUSED) return 0;
    if (v->types[id] == TOKEN_BYTE && qn_spelled_byte(text) >= 0) {
        *out = qn_spelled_byte(text);
        return 1;
    }
    if (v->types[id] != TOKEN_NORMAL || v->unescaped) {
        memcpy(out, data, text.size);
        return text.size;
    }
    const bool ends_word = v->word_end.size && text_ends(text, v->word_end);
    if (ends_word) text.size -= v->word_end.size;
    size_t n = 0;
    for (size_t at = 0; at < text.size;) {
        if (data[at] < 0x80 && v->space.size != 1) {
            out[n++] = data[at++];
            continue;
        }
        const Char c = read_char(data + at, text.size - at);
        const int byte = v->spells_bytes && c.size > 1 ? qn_char_byte(c.code) : -1;
        if (byte >= 0 || (c.size == v->space.size && !memcmp(data + at, v->space.data, c.size))) {
            out[n++] = byte >= 0 ? byte : ' ';
            at += c.size;
        } else {
            out[n++] = data[at++];
        }
    }
    if (ends_word) out[n++] = ' ';
    return n;
}

QuernStatus qn_pieces_build(QuernVocab *v, QuernError *err) {
    size_t total = 0;
    for (int32_t id = 0; id < v->n_tokens; id++) total += v->stored[id].size;
    if (total > INT32_MAX)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "tokens: take %zu bytes; the limit is %d", total,
                    INT32_MAX);
    v->pieces = malloc(total + 1);
    v->piece_starts = calloc(v->n_tokens + 1, sizeof(*v->piece_starts));
    if (!v->pieces || !v->piece_starts) return FAIL_MEMORY(err);
    for (int32_t id = 0; id < v->n_tokens; id++) {
        const uint32_t start = v->piece_starts[id];
        v->piece_starts[id + 1] = start + write_piece(v, id, v->pieces + start);
    }
    return QUERN_OK;
}

Text qn_token_piece(const QuernVocab *v, int32_t id) {
    return text_at(v->pieces + v->piece_starts[id], v->piece_starts[id + 1] - v->piece_starts[id]);
}

Text qn_decode_token(const QuernVocab *v, int32_t previous, int32_t id) {
    const Text piece = qn_token_piece(v, id);
    if (v->added_space == SPACE_NEVER || v->flags[id] & TOKEN_BREAKS) return piece;
    const bool fresh = previous == NO_TOKEN ||
                       (v->added_space == SPACE_AFTER_BREAKS && v->flags[previous] & TOKEN_BREAKS);
    return fresh && text_starts(piece, TEXT(" ")) ? (Text){piece.data + 1, piece.size - 1} : piece;
}

const char *quern_token_text(const QuernVocab *v, int32_t id, size_t *size) {
    const bool shown = id >= 0 && id < v->n_tokens && v->types[id] != TOKEN_CONTROL &&
                       v->types[id] != TOKEN_UNKNOWN;
    const Text piece = shown ? qn_token_piece(v, id) : TEXT("");
    *size = piece.size;
    return piece.data;
}

bool quern_token_ends_text(const QuernVocab *v, int32_t id) {
    return id >= 0 && id < v->n_tokens && v->flags[id] & TOKEN_STOPS;
}
