/* The tokens of a calibration: chunks of the user's text among those of the model's own sample. */
#include <math.h>
#include <stdlib.h>

#include "study/calibrate/sample.h"
#include "tokenizer/encode.h"
#include "tokenizer/unicode.h"
#include "tokenizer/vocab.h"

/* Aiming and fallbacks are judged on the last tokens, which are never more than this share. */
enum { HELD_CHUNKS_ONE_IN = 16 };

static int held_chunks(int n_chunks) {
    return DIV_UP(n_chunks, HELD_CHUNKS_ONE_IN);
}

int qn_text_chunks(int n_chunks, double share) {
    return MIN(MAX((int)lround(share * n_chunks), 1), n_chunks - held_chunks(n_chunks));
}

void qn_spread_chunk(const Chunks *text, int index, int n_taken, int32_t *tokens) {
    qn_chunk_tokens(text, (int32_t)((int64_t)index * text->count / n_taken), tokens);
}

/* The text's chunks lie evenly among those that are not held out. */
static QuernStatus blend(Calibration *c, QuernError *err) {
    const int n_text = c->params.n_text_chunks;
    const int n_held = has_sample(c) ? held_chunks(c->n_chunks) : 0, n_open = c->n_chunks - n_held;
    int32_t **own = calloc(c->n_chunks, sizeof(*own));
    if (!own) return FAIL_MEMORY(err);
    int n_own = 0;
    for (int i = 0; i < c->n_chunks; i++) {
        int32_t *chunk = c->tokens + (size_t)i * c->length;
        const int n_placed = i - n_own;
        if (i < n_open && n_placed < (i + 1LL) * n_text / n_open)
            qn_spread_chunk(c->params.text, n_placed, n_text, chunk);
        else
            own[n_own++] = chunk;
    }
    const QuernStatus status = n_own ? qn_write_sample(c, own, n_own, n_held, err) : QUERN_OK;
    free(own);
    return status;
}

static QuernStatus fill_tokens(Calibration *c, QuernError *err) {
    if (!has_sample(c)) return blend(c, err);
    const uint8_t *saved = qn_journal_find(c->journal, TOKENS_KEY, tokens_bytes(c));
    if (saved) {
        memcpy(c->tokens, saved, tokens_bytes(c));
        return QUERN_OK;
    }
    TRY(qn_check_sample_room(c, err));
    TRY(blend(c, err));
    return qn_journal_add(c->journal, TOKENS_KEY, c->tokens, tokens_bytes(c), err);
}

/* Pricing looks tokens up before any pass has checked them. */
QuernStatus qn_find_tokens(Calibration *c, QuernError *err) {
    TRY(fill_tokens(c, err));
    const int32_t vocab_size = c->runner.graph->vocab_size;
    for (size_t i = 0; i < (size_t)c->n_chunks * c->length; i++)
        if (c->tokens[i] < 0 || c->tokens[i] >= vocab_size)
            return FAIL(err, QUERN_ERR_FORMAT, "%s: has %d tokens, but the text has token %d",
                        qn_source_name(c->source), vocab_size, c->tokens[i]);
    return QUERN_OK;
}

/* Pieces and chunks may end inside a character. Zeros would make the text look binary. */
static void keep_characters(Buffer *text) {
    size_t size = 0;
    for (size_t at = 0; at < text->size;) {
        const Char c = read_char(text->data + at, text->size - at);
        if (c.code && !is_invalid(c)) {
            memmove(text->data + size, text->data + at, c.size);
            size += c.size;
        }
        at += c.size;
    }
    text->size = size;
}

QuernStatus qn_calibration_save_text(const Calibration *c, OutputFile *file, QuernError *err) {
    const QuernVocab *vocab = c->params.vocab;
    const int32_t *end = c->tokens + (size_t)c->n_chunks * c->length;
    const bool has_bos = qn_opening_token(vocab) >= 0;
    Buffer text = {0};
    int32_t previous = NO_TOKEN;
    /* Whoever reads the text adds the first BOS. */
    for (const int32_t *id = c->tokens + has_bos; id < end; id++) {
        if (*id < 0 || *id >= vocab->n_tokens) continue;
        /* A chunk that follows another in the file should not run on from its last word. */
        const bool opens_chunk = id > c->tokens && (id - c->tokens) % c->length == 0;
        if (opens_chunk && !has_bos) buffer_add(&text, "\n\n", 2);
        const Text piece = qn_decode_token(vocab, previous, *id);
        buffer_add(&text, piece.data, piece.size);
        previous = *id;
    }
    keep_characters(&text);
    const QuernStatus status =
        text.failed ? FAIL_MEMORY(err) : qn_output_write(file, text.data, text.size, err);
    free(text.data);
    return status;
}
