/* The prompt of a check, where no reference brings its own tokens. */
#include <stdlib.h>

#include "run/context.h"
#include "study/check/reference.h"
#include "tokenizer/vocab.h"

enum { USUAL_LENGTH = 512 };

static int32_t choose_length(const Graph *g, int32_t context_length) {
    int64_t length = USUAL_LENGTH;
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++)
        if (op->kind == OP_ATTEND && op->attend.window < context_length)
            length = MAX(length, op->attend.window + MAX(op->attend.window / 8, 128));
    const bool encodes = g->kind == MODEL_ENCODER || has_entry(g, ENTRY_ENCODER);
    return (int32_t)MIN(length, encodes ? MIN(context_length, MAX_ENCODER_PROMPT) : context_length);
}

static QuernStatus tokenize(Reference *r, const QuernVocab *vocab, Text text, QuernError *err) {
    size_t count;
    TRY(quern_tokenize(vocab, text.data, text.size, QUERN_ADD_SPECIAL | QUERN_PARSE_SPECIAL,
                       &r->tokens, &count, err));
    r->n_tokens = (int32_t)MIN(count, INT32_MAX);
    return QUERN_OK;
}

/* Repeats the tokens between those that the model wants around a text. */
static QuernStatus stretch(Reference *r, const QuernVocab *vocab, int32_t length, QuernError *err) {
    const int32_t before = (int32_t)vocab->before.count, after = (int32_t)vocab->after.count;
    const int32_t body = r->n_tokens - before - after;
    if (body < 1) return FAIL(err, QUERN_ERR_FORMAT, "the tokenizer gives no tokens for a text");
    int32_t *tokens = calloc(length, sizeof(*tokens));
    if (!tokens) return FAIL_MEMORY(err);
    for (int32_t i = 0; i < length; i++) {
        if (i < before)
            tokens[i] = r->tokens[i];
        else if (i >= length - after)
            tokens[i] = r->tokens[r->n_tokens - (length - i)];
        else
            tokens[i] = r->tokens[before + (i - before) % body];
    }
    free(r->tokens);
    r->tokens = tokens;
    r->n_tokens = length;
    return QUERN_OK;
}

static QuernStatus own_prompt(Reference *r, const QuernVocab *vocab, int32_t length,
                              QuernError *err) {
    Buffer text = {0};
    for (const ProbeText *p = qn_probe_texts; p->text; p++) {
        buffer_add(&text, p->text, strlen(p->text));
        buffer_add(&text, "\n\n", 2);
    }
    const QuernStatus status =
        text.failed ? FAIL_MEMORY(err) : tokenize(r, vocab, text_at(text.data, text.size), err);
    free(text.data);
    return status ? status : stretch(r, vocab, length, err);
}

QuernStatus qn_make_prompt(Reference *r, const Check *c, const Graph *graph, int32_t context_length,
                           QuernError *err) {
    const CheckParams *p = c->params;
    const int32_t length = p->length ? p->length : choose_length(graph, context_length);
    QuernVocab *vocab;
    TRY(qn_vocab_load(&vocab, qn_source_gguf(c->checkpoint), err));
    const QuernStatus status =
        p->text.data ? tokenize(r, vocab, p->text, err) : own_prompt(r, vocab, length, err);
    if (!status && !qn_input_length(graph, r->tokens, r->n_tokens))
        qn_split_text(graph, r->tokens, r->n_tokens);
    quern_vocab_close(vocab);
    return status;
}
