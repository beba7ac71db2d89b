#include "common/drafting.h"

#include <stdlib.h>

/* Its index takes up to 24 bytes for each token. */
enum { MAX_CORPUS_BYTES = 128 << 20 };

QuernStatus check_draft_model(const char *path, const QuernVocab *target, QuernError *err) {
    QuernVocab *vocab;
    TRY(quern_vocab_open(&vocab, path, err));
    const QuernStatus status = qn_check_draft_vocab(target, vocab, err);
    if (status) qn_error_prefix(err, path);
    quern_vocab_close(vocab);
    return status;
}

QuernStatus draft_corpus_read(DraftCorpus *c, const char *path, QuernError *err) {
    TextInput input;
    TRY(input_open(&input, path, err));
    c->id = input.id;
    QuernStatus status = input_read_text(&input, MAX_CORPUS_BYTES, &c->text, &c->size, err);
    if (!status && !c->size) status = FAIL(err, QUERN_ERR_FORMAT, "%s: is empty", input.name);
    input_close(&input);
    return status;
}

QuernStatus draft_corpus_tokenize(DraftCorpus *c, const QuernVocab *vocab, QuernError *err) {
    size_t count;
    free(c->tokens);
    c->tokens = NULL;
    TRY(quern_tokenize(vocab, c->text, c->size, QUERN_PARSE_SPECIAL, &c->tokens, &count, err));
    c->n_tokens = (int32_t)MIN(count, INT32_MAX);
    return QUERN_OK;
}

void draft_corpus_free(DraftCorpus *c) {
    free(c->text);
    free(c->tokens);
}
