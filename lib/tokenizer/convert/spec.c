#include "tokenizer/convert/spec.h"

#include <stdio.h>
#include <stdlib.h>

#include "tokenizer/keys.h"
#include "tokenizer/unicode.h"

QuernStatus qn_spec_set(TokenizerSpec *spec, int64_t id, SpecToken token, QuernError *err) {
    if (id < 0 || id >= MAX_TOKENS)
        return FAIL(err, QUERN_ERR_FORMAT, "token '%.*s': its id is not from 0 to %d",
                    SHOWN(token.text), MAX_TOKENS - 1);
    const SpecToken gap = {.score = -1000, .type = TOKEN_UNUSED};
    while (spec_size(spec) <= id) {
        buffer_add(&spec->tokens, &gap, sizeof(gap));
        if (spec->tokens.failed) return FAIL_MEMORY(err);
    }
    spec_tokens(spec)[id] = token;
    return QUERN_OK;
}

int32_t qn_spec_find(const TokenizerSpec *spec, Text text) {
    for (int32_t id = spec_size(spec) - 1; text.size && id >= 0; id--)
        if (text_equal(spec_tokens(spec)[id].text, text)) return id;
    return NO_TOKEN;
}

/* llama.cpp takes these for control tokens even if they are not marked special. */
static bool looks_special(Text text) {
    static const char *const ends[][2] = {
        {"<|", "|>"},
        {"<\uff5c", "\uff5c>"},
        {"<unused", ">"},
    };
    static const char *const names[] = {"<pad>", "<mask>", "<2mass>", "[@BOS@]"};
    for (size_t i = 0; i < COUNT(ends); i++)
        if (text_starts(text, text_of(ends[i][0])) && text_ends(text, text_of(ends[i][1])))
            return true;
    for (size_t i = 0; i < COUNT(names); i++)
        if (text_equal(text, text_of(names[i]))) return true;
    return false;
}

QuernStatus qn_spec_add(TokenizerSpec *spec, int32_t id, Text text, const json_t *flags,
                        QuernError *err) {
    const bool special = field_flag(flags, "special", false);
    SpecToken token = {text, -1000, special || looks_special(text) ? TOKEN_CONTROL : TOKEN_USER};
    if (id >= 0 && id < spec_size(spec) && spec_tokens(spec)[id].text.data) {
        const SpecToken old = spec_tokens(spec)[id];
        token.score = old.score;
        if (old.type == TOKEN_UNKNOWN) token.type = old.type;
    }
    TRY(qn_spec_set(spec, id, token, err));

    json_error_t why;
    json_t *entry = json_pack_ex(&why, 0, "{si ss%}", "id", id, "content", text.data, text.size);
    if (!entry && json_error_code(&why) == json_error_invalid_utf8)
        return FAIL(err, QUERN_ERR_FORMAT, "added token %d: is not valid UTF-8", id);
    if (!entry) return FAIL_MEMORY(err);
    static const char *const names[] = {"special", "normalized",  "lstrip",
                                        "rstrip",  "single_word", "verbatim"};
    int failed = 0;
    for (size_t i = 0; i < COUNT(names); i++)
        if (field_flag(flags, names[i], i == 1 && !special))
            failed |= json_object_set_new(entry, names[i], json_true());
    failed |= json_array_append_new(json_object_get(spec->pipeline, "added_tokens"), entry);
    return failed ? FAIL_MEMORY(err) : QUERN_OK;
}

/* Strings that are gathered one after another, and get their addresses at the end. */
typedef struct Strings {
    Buffer bytes, texts;
    size_t start; /* of the one being written */
} Strings;

static void add_text(Strings *s, Text text) {
    buffer_add(&s->bytes, text.data, text.size);
}

static void end_string(Strings *s) {
    buffer_add(&s->texts, &(Text){NULL, s->bytes.size - s->start}, sizeof(Text));
    s->start = s->bytes.size;
}

static QuernStatus finish_strings(Strings *s, QuernError *err) {
    if (!buffer_room(&s->bytes, 1) || s->bytes.failed || s->texts.failed) return FAIL_MEMORY(err);
    Text *texts = (Text *)s->texts.data;
    for (size_t i = 0, at = 0; i < BUFFER_COUNT(s->texts, Text); at += texts[i++].size)
        texts[i].data = (const char *)s->bytes.data + at;
    return QUERN_OK;
}

static QuernStatus set_array(Gguf *gguf, const char *name, GgufType type, const Buffer *items,
                             QuernError *err) {
    if (items->failed) return FAIL_MEMORY(err);
    const size_t count = items->size / qn_gguf_types[type].size;
    return qn_gguf_set(gguf, (GgufKey){name, type, true, count, items->data}, err);
}

/* A token as llama.cpp wants it. */
static void spell_for_ggml(const TokenizerSpec *spec, const SpecToken *token, Strings *out) {
    Text text = token->text;
    if (token->type == TOKEN_NORMAL && spec->kind == SPEC_WORDPIECE) {
        const Text inner =
            field_text(json_object_get(spec->pipeline, "model"), "continuing_subword_prefix");
        if (inner.size && text.size > inner.size && text_starts(text, inner))
            text = (Text){text.data + inner.size, text.size - inner.size};
        else
            add_text(out, TEXT(SPACE_MARK));
    }
    while (token->type == TOKEN_USER && !spec->byte_level) {
        const char *mark = memmem(text.data, text.size, SPACE_MARK, 3);
        if (!mark) break;
        add_text(out, (Text){text.data, mark - text.data});
        add_text(out, TEXT(" "));
        text = (Text){mark + 3, text.size - (mark + 3 - text.data)};
    }
    add_text(out, text);
}

typedef struct Lists {
    Strings stored, merges;
    Buffer own, types, scores, exact_scores;
    TokenIndex index;
    char (*fillers)[32];
} Lists;

/* llama.cpp needs every spelling to be there and to differ from the others. */
static QuernStatus fill_gaps(Lists *l, int32_t count, QuernError *err) {
    Text *stored = (Text *)l->stored.texts.data;
    l->fillers = calloc(count + 1, sizeof(*l->fillers));
    if (!l->fillers) return FAIL_MEMORY(err);
    TRY(qn_index_init(&l->index, stored, count, err));
    for (int32_t id = count - 1; id >= 0; id--)
        if (stored[id].size && qn_index_add(&l->index, id) != id) stored[id].size = 0;
    for (int32_t id = 0; id < count; id++) {
        for (int attempt = 0; !stored[id].size; attempt++) {
            snprintf(l->fillers[id], sizeof(l->fillers[id]), attempt ? "[PAD%d.%d]" : "[PAD%d]", id,
                     attempt);
            stored[id] = text_of(l->fillers[id]);
            if (qn_index_add(&l->index, id) != id) stored[id].size = 0;
        }
    }
    return QUERN_OK;
}

static QuernStatus write_tokens(const TokenizerSpec *spec, Lists *l, Gguf *gguf, QuernError *err) {
    const SpecToken *tokens = spec_tokens(spec);
    const int32_t count = spec_size(spec);
    bool own_spellings = false, own_scores = false;
    for (int32_t id = 0; id < count; id++) {
        if (tokens[id].text.data) spell_for_ggml(spec, &tokens[id], &l->stored);
        end_string(&l->stored);
    }
    TRY(finish_strings(&l->stored, err));
    TRY(fill_gaps(l, count, err));
    for (int32_t id = 0; id < count; id++) {
        const SpecToken *token = &tokens[id];
        const Text stored = ((const Text *)l->stored.texts.data)[id];
        const float score = (float)token->score;
        buffer_add(&l->own, token->text.data ? &token->text : &stored, sizeof(Text));
        buffer_add(&l->types, &(int32_t){token->type}, sizeof(int32_t));
        buffer_add(&l->scores, &score, sizeof(score));
        buffer_add(&l->exact_scores, &token->score, sizeof(token->score));
        own_spellings |= token->text.data && !text_equal(token->text, stored);
        own_scores |= score != token->score;
    }
    TRY(set_array(gguf, GGML_KEY("tokens"), GGUF_STRING, &l->stored.texts, err));
    TRY(set_array(gguf, GGML_KEY("token_type"), GGUF_I32, &l->types, err));
    if (spec->kind == SPEC_SPM || spec->kind == SPEC_UNIGRAM)
        TRY(set_array(gguf, GGML_KEY("scores"), GGUF_F32, &l->scores, err));
    if (own_spellings) TRY(set_array(gguf, QUERN_KEY("tokens"), GGUF_STRING, &l->own, err));
    return own_scores ? set_array(gguf, QUERN_KEY("scores"), GGUF_F64, &l->exact_scores, err)
                      : QUERN_OK;
}

static QuernStatus write_merges(const TokenizerSpec *spec, Lists *l, Gguf *gguf, QuernError *err) {
    const int32_t *ids = (const int32_t *)spec->merges.data;
    const bool spelled = spec->kind == SPEC_BPE || spec->kind == SPEC_GEMMA4;
    bool own = !spelled;
    for (size_t i = 0; spelled && i < BUFFER_COUNT(spec->merges, int32_t); i++) {
        const Text part = spec_tokens(spec)[ids[i]].text;
        own |= !part.size || memchr(part.data, ' ', part.size);
        add_text(&l->merges, part);
        if (i % 2)
            end_string(&l->merges);
        else
            add_text(&l->merges, TEXT(" "));
    }
    TRY(finish_strings(&l->merges, err));
    if (spelled) TRY(set_array(gguf, GGML_KEY("merges"), GGUF_STRING, &l->merges.texts, err));
    return own ? set_array(gguf, QUERN_KEY("merges"), GGUF_I32, &spec->merges, err) : QUERN_OK;
}

static QuernStatus write_settings(const TokenizerSpec *spec, Gguf *gguf, QuernError *err) {
    if (spec->charsmap.size)
        TRY(set_array(gguf, GGML_KEY("precompiled_charsmap"), GGUF_U8, &spec->charsmap, err));
    if (spec->kind == SPEC_WORDPIECE) {
        const bool lower = field_flag(spec->bert, "lowercase", spec->bert);
        TRY(qn_gguf_set_bool(gguf, GGML_KEY("normalizer.lowercase"), lower, err));
        return qn_gguf_set_bool(gguf, GGML_KEY("normalizer.strip_accents"),
                                field_flag(spec->bert, "strip_accents", lower), err);
    }
    if (spec->kind == SPEC_UNIGRAM)
        TRY(qn_gguf_set_bool(gguf, GGML_KEY("remove_extra_whitespaces"), spec->squeezes_spaces,
                             err));
    return qn_gguf_set_bool(gguf, GGML_KEY("add_space_prefix"), spec->space_prefix, err);
}

QuernStatus qn_spec_write(const TokenizerSpec *spec, Gguf *gguf, QuernError *err) {
    static const char *const names[] = {"gpt2", "llama", "bert", "t5", "gemma4", "rwkv"};
    Lists l = {0};
    QuernStatus status = qn_gguf_set_string(gguf, GGML_KEY("model"), names[spec->kind], err);
    if (!status) status = write_tokens(spec, &l, gguf, err);
    if (!status && spec->has_merges) status = write_merges(spec, &l, gguf, err);
    if (!status) status = write_settings(spec, gguf, err);
    void *const blocks[] = {
        l.stored.bytes.data, l.stored.texts.data, l.merges.bytes.data, l.merges.texts.data,
        l.own.data,          l.types.data,        l.scores.data,       l.exact_scores.data,
        l.index.slots,       l.fillers,
    };
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    return status;
}
