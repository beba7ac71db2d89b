/* The tokens that an embedder runs for a text, or for a query and a text. */
#include <stdlib.h>
#include <utf8proc.h>

#include "run/context.h"
#include "run/embed_internal.h"
#include "tokenizer/vocab.h"

struct EmbedReader {
    const TextFormat *format;
    Encoder *encoders[2]; /* for the query and the text, so that the ids of both last */
    Buffer lowered, filled;
};

/* Templates */

enum { QUERY, DOCUMENT, N_SLOTS };
static const char *const slot_names[N_SLOTS] = {"{query}", "{document}"};

/* The slot that starts there, or N_SLOTS. */
static int slot_at(Text text, size_t at) {
    int slot = 0;
    while (slot < N_SLOTS &&
           !text_starts((Text){text.data + at, text.size - at}, text_of(slot_names[slot])))
        slot++;
    return slot;
}

/* From the start of the first slot to the end of the last. */
static QuernStatus find_slots(Text template, size_t *first, size_t *end, QuernError *err) {
    int counts[N_SLOTS] = {0};
    *first = *end = 0;
    for (size_t at = 0; at < template.size; at++) {
        const int slot = slot_at(template, at);
        if (slot == N_SLOTS) continue;
        if (!*end) *first = at;
        *end = at + strlen(slot_names[slot]);
        counts[slot]++;
    }
    if (MIN(counts[QUERY], counts[DOCUMENT]) >= 1 && MAX(counts[QUERY], counts[DOCUMENT]) <= 4)
        return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT,
                RERANK_TEMPLATE_KEY ": needs {query} and {document}, each from 1 to 4 times");
}

QuernStatus qn_divide_template(TextFormat *f, Text template, QuernError *err) {
    size_t first, end, body_first = 0, body_end = template.size;
    Encoded all;
    TRY(find_slots(template, &first, &end, err));
    TRY(qn_encoder_new(&f->pair.encoder, f->vocab, NULL, QUERN_PARSE_SPECIAL | ENCODE_RANGES, err));
    TRY(qn_encode(f->pair.encoder, (Chunk){template, true, true}, &all, err));
    for (size_t i = 0; i < all.count && !f->pair.after.count; i++) {
        if (f->vocab->types[all.ids[i]] != TOKEN_CONTROL) continue;
        const Range bytes = all.ranges[i];
        if (bytes.end <= first) {
            f->pair.before = (Encoded){.ids = all.ids, .count = i + 1};
            body_first = bytes.end;
        } else if (bytes.start >= end) {
            f->pair.after = (Encoded){.ids = all.ids + i, .count = all.count - i};
            body_end = bytes.start;
        } else if (f->literal) {
            return FAIL(err, QUERN_ERR_UNSUPPORTED,
                        RERANK_TEMPLATE_KEY ": has control tokens between its slots, so they "
                                            "cannot be read as plain text");
        }
    }
    f->pair.body = (Text){template.data + body_first, body_end - body_first};
    return QUERN_OK;
}

QuernStatus qn_text_format_init(TextFormat *f, const Source *source, QuernError *err) {
    f->before.ids = qn_vocab_affix(f->vocab, false, &f->before.count);
    f->after.ids = qn_vocab_affix(f->vocab, true, &f->after.count);
    if (!f->model->causal || f->model->pooling != POOLING_RANK) return QUERN_OK;
    /* A folder's vocabulary has only the templates that the folder spells out. */
    const GgufKey *key = qn_gguf_key(&f->vocab->gguf, RERANK_TEMPLATE_KEY);
    if (!key) key = qn_gguf_key(qn_source_gguf(source), RERANK_TEMPLATE_KEY);
    Text template;
    return qn_gguf_text(key, 0, &template) ? qn_divide_template(f, template, err) : QUERN_OK;
}

void qn_text_format_free(TextFormat *f) {
    qn_encoder_free(f->pair.encoder);
}

/* In one scan, so that a query that spells a slot's name keeps it. */
static Text fill_template(Buffer *out, Text template, const Text values[N_SLOTS]) {
    out->size = 0;
    for (size_t at = 0; at < template.size;) {
        const int slot = slot_at(template, at);
        const Text piece = slot == N_SLOTS ? (Text){template.data + at, 1} : values[slot];
        buffer_add(out, piece.data, piece.size);
        at += slot == N_SLOTS ? 1 : strlen(slot_names[slot]);
    }
    return out->data ? text_at(out->data, out->size) : TEXT("");
}

/* Reading */

static Text lowercase(Buffer *out, Text text) {
    out->size = 0;
    for (size_t at = 0; at < text.size;) {
        int32_t code;
        uint8_t bytes[4] = {text.data[at]};
        const ssize_t size =
            utf8proc_iterate((const uint8_t *)text.data + at, (ssize_t)(text.size - at), &code);
        buffer_add(out, bytes, size > 0 ? utf8proc_encode_char(utf8proc_tolower(code), bytes) : 1);
        at += MAX(size, 1);
    }
    return out->size ? text_at(out->data, out->size) : TEXT("");
}

QuernStatus qn_embed_reader_new(EmbedReader **reader, const Embedder *e, QuernError *err) {
    EmbedReader *r = *reader = calloc(1, sizeof(*r));
    if (!r) return FAIL_MEMORY(err);
    r->format = qn_embedder_format(e);
    for (size_t i = 0; i < COUNT(r->encoders); i++)
        TRY(qn_encoder_new(&r->encoders[i], r->format->vocab, NULL,
                           r->format->literal ? 0 : QUERN_PARSE_SPECIAL, err));
    return QUERN_OK;
}

void qn_embed_reader_free(EmbedReader *r) {
    if (!r) return;
    for (size_t i = 0; i < COUNT(r->encoders); i++) qn_encoder_free(r->encoders[i]);
    free(r->lowered.data);
    free(r->filled.data);
    free(r);
}

static QuernStatus encode(EmbedReader *r, int part, Text text, Encoded *ids, QuernError *err) {
    if (r->format->model->lowercase) text = lowercase(&r->lowered, text);
    if (r->lowered.failed) return FAIL_MEMORY(err);
    return qn_encode(r->encoders[part], (Chunk){text, true, true}, ids, err);
}

/* Hugging Face's "longest_first": the shorter part loses tokens only beyond half of the room. */
static void cut_to_fit(Encoded parts[2], size_t room) {
    const int shorter = parts[0].count > parts[1].count;
    parts[shorter].count = MIN(parts[shorter].count, room / 2);
    parts[!shorter].count = room - parts[shorter].count;
}

static void append(EmbedTokens *tokens, Encoded part) {
    for (size_t i = 0; i < part.count; i++) tokens->ids[tokens->count++] = part.ids[i];
}

static QuernStatus read_parts(EmbedReader *r, const EmbedInput *in, Encoded parts[2],
                              QuernError *err) {
    if (in->ids) {
        parts[1] = (Encoded){.ids = in->ids, .count = in->n_ids};
        return qn_check_ids(in->ids, in->n_ids, r->format->vocab_size, "ids", err);
    }
    if (in->query && r->format->pair.encoder) {
        const Text text =
            fill_template(&r->filled, r->format->pair.body, (Text[]){*in->query, in->text});
        return r->filled.failed ? FAIL_MEMORY(err) : encode(r, 1, text, &parts[1], err);
    }
    if (in->query) TRY(encode(r, 0, *in->query, &parts[0], err));
    return encode(r, 1, in->text, &parts[1], err);
}

QuernStatus qn_embed_read(EmbedReader *r, const EmbedInput *in, EmbedTokens *tokens,
                          QuernError *err) {
    const TextFormat *f = r->format;
    Encoded parts[2] = {0};
    TRY(read_parts(r, in, parts, err));

    /* BERT reads "[CLS] query [SEP] text [SEP]", with the text in its second segment. RoBERTa has
     * one segment, and reads "<s> query </s> </s> text </s>". */
    Encoded before = {0}, after = {0};
    size_t n_separators = 0;
    if (!in->ids && in->query && f->pair.encoder) {
        before = f->pair.before;
        after = f->pair.after;
    } else if (!in->ids) {
        before = f->before;
        after = f->after;
        if (in->query) n_separators = qn_vocab_separators(f->vocab);
    }
    const size_t n_added = before.count + (n_separators + 1) * after.count;
    const size_t n_tokens = n_added + parts[0].count + parts[1].count, limit = f->max_tokens;
    if (!n_tokens) return FAIL(err, QUERN_ERR_ARGUMENT, "it has 0 tokens, and needs at least 1");
    if (n_tokens > limit && (!f->truncate || n_added >= limit))
        return FAIL(err, QUERN_ERR_FULL, "its %zu tokens%s exceed the limit of %zu", n_tokens,
                    in->query ? ", with the query's," : "", limit);
    if (n_tokens > limit) cut_to_fit(parts, limit - n_added);

    const size_t n_kept = MIN(n_tokens, limit);
    int32_t *ids = realloc(tokens->ids, n_kept * sizeof(*ids));
    if (!ids) return FAIL_MEMORY(err);
    *tokens = (EmbedTokens){.ids = ids, .n_cut = (int)MIN(n_tokens - n_kept, INT32_MAX)};
    append(tokens, before);
    append(tokens, parts[0]);
    for (size_t i = 0; i < n_separators; i++) append(tokens, after);
    tokens->n_first = n_separators == 1 ? tokens->count : (int)n_kept;
    append(tokens, parts[1]);
    append(tokens, after);
    while (tokens->count > 1 && ids[tokens->count - 1] == f->model->skipped_token) tokens->count--;
    return QUERN_OK;
}
