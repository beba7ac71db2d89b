/* What embed.c, which runs texts, shares with embed_text.c, which tokenizes them. */
#pragma once

#include "run/embed.h"
#include "tokenizer/encode.h"

/* How a text becomes tokens. It does not change once the embedder is made. */
typedef struct TextFormat {
    const Embedding *model;
    const QuernVocab *vocab;
    int32_t vocab_size;
    int max_tokens;
    bool truncate, literal;
    Encoded before, after; /* a text */

    /* A reranker's template. What lies between the control tokens on either side of its slots is
     * tokenized with the query and the text, and is what truncation cuts. */
    struct {
        Encoder *encoder; /* that holds the ids; NULL if there is no template */
        Encoded before, after;
        Text body;
    } pair;
} TextFormat;

/* Fills in the tokens that go around a text. Free the format even after a failure. */
QuernStatus qn_text_format_init(TextFormat *format, const Source *source, QuernError *err);
void qn_text_format_free(TextFormat *format);

/* The step of that which fills in `pair`. The template must outlast the format. */
QuernStatus qn_divide_template(TextFormat *format, Text template, QuernError *err);

const TextFormat *qn_embedder_format(const Embedder *embedder);
