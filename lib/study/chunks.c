/* Tokenizing a text and cutting it into chunks. */
#include "study/chunks.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "tokenizer/vocab.h"

int32_t qn_opening_token(const QuernVocab *vocab) {
    return vocab->before.count ? vocab->before.ids[0] : -1;
}

QuernStatus qn_chunks_cut(Chunks *chunks, const QuernVocab *vocab, Text text, const char *name,
                          const ChunkParams *params, QuernError *err) {
    *chunks = (Chunks){.length = params->length, .bos = qn_opening_token(vocab)};
    if (params->length <= 0)
        return FAIL(err, QUERN_ERR_ARGUMENT, "chunks of %d tokens: too short", params->length);
    if (!params->keep_newline && text.size && text.data[text.size - 1] == '\n') text.size--;

    const unsigned flags = QUERN_ADD_SPECIAL | (params->parse_special ? QUERN_PARSE_SPECIAL : 0);
    int32_t *tokens;
    size_t n_tokens;
    TRY(quern_tokenize(vocab, text.data, text.size, flags, &tokens, &n_tokens, err));
    n_tokens -= vocab->after.count;

    const size_t needed = (size_t)MAX(params->minimum, 1) * params->length;
    if (n_tokens < needed) {
        free(tokens);
        qn_error_set(err, QUERN_ERR_ARGUMENT,
                     "%s: too short: it has %zu tokens, and a context of %d needs at least %zu",
                     name, n_tokens, params->length, needed);
        qn_error_hint(err, "give a longer text, or a smaller context with -c");
        return QUERN_ERR_ARGUMENT;
    }
    const size_t limit = params->limit > 0 ? params->limit : INT32_MAX;
    chunks->tokens = tokens;
    size_t count = n_tokens / params->length;
    if (params->stride) { /* llama.cpp puts no BOS at the start of these */
        count = MAX(DIV_UP(n_tokens - params->length, params->stride), 1);
        chunks->stride = params->stride;
        chunks->bos = -1;
    }
    chunks->count = (int32_t)MIN(count, limit);
    return QUERN_OK;
}

void qn_chunks_free(Chunks *chunks) {
    free(chunks->tokens);
    *chunks = (Chunks){0};
}

void qn_chunk_tokens(const Chunks *chunks, int32_t index, int32_t *tokens) {
    assert(index >= 0 && index < chunks->count);
    memcpy(tokens, chunks->tokens + chunk_start(chunks, index), chunks->length * sizeof(*tokens));
    if (chunks->bos >= 0) tokens[0] = chunks->bos;
}
