/* Whether two models mean the same by their ids. A draft that does not would never change the
 * output, but would only waste time, and the user should hear why. */
#include "generate/speculate.h"
#include "tokenizer/vocab.h"

/* A tuned model often gives some of its base model's padding rows to chat or tool markers. */
enum { MAX_UNSHARED = 128, MAX_SHOWN = 60 };

static QuernStatus refuse(QuernError *err) {
    qn_error_hint(err, "a draft model needs the target's tokenizer; lookup needs no draft model");
    return QUERN_ERR_ARGUMENT;
}

QuernStatus qn_check_draft_vocab(const QuernVocab *target, const QuernVocab *draft,
                                 QuernError *err) {
    int32_t unshared = 0;
    for (int32_t id = 0; id < MAX(target->n_tokens, draft->n_tokens); id++) {
        if (is_padding(target, id) || is_padding(draft, id)) {
            unshared += is_padding(target, id) != is_padding(draft, id);
            continue;
        }
        const Text ours = target->stored[id], theirs = draft->stored[id];
        if (text_equal(ours, theirs)) continue;
        qn_error_set(err, QUERN_ERR_ARGUMENT,
                     "the vocabulary differs: token %d is '%.*s', but the target's is '%.*s'", id,
                     (int)MIN(theirs.size, MAX_SHOWN), theirs.data, (int)MIN(ours.size, MAX_SHOWN),
                     ours.data);
        return refuse(err);
    }
    if (unshared <= MAX_UNSHARED) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_ARGUMENT,
                 "the vocabulary differs: %d tokens are in only one of the two models", unshared);
    return refuse(err);
}
