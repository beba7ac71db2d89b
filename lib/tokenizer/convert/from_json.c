/* Reads a tokenizer.json. */
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tokenizer/convert/spec.h"
#include "tokenizer/unicode.h"

typedef struct Reader {
    TokenizerSpec *spec;
    json_t *tokenizer, *model;
    Text *spellings;
    TokenIndex index; /* of the model's own tokens */
} Reader;

#define NUL_ESCAPE "\\u0000"
#define MASK_ESCAPE "\\ufdd0" /* a noncharacter */
#define NUL_MASK "\xef\xb7\x90"

static bool contains(Text text, Text part) {
    return text.size && memmem(text.data, text.size, part.data, part.size);
}

static void mask_keys(char *json, size_t size) {
    for (size_t at = 0; at < size; at++) {
        if (json[at] != '"') continue;
        size_t end = at + 1;
        while (end < size && json[end] != '"') end += json[end] == '\\' ? 2 : 1;
        size_t next = end + 1;
        while (next < size && isspace((uint8_t)json[next])) next++;
        for (; next < size && json[next] == ':' && at < end; at += json[at] == '\\' ? 2 : 1)
            if (text_starts((Text){json + at, end - at}, TEXT(NUL_ESCAPE)))
                memcpy(json + at, MASK_ESCAPE, TEXT(MASK_ESCAPE).size);
        at = end;
    }
}

QuernStatus qn_spec_parse(TokenizerSpec *spec, json_t **tokenizer, Text text, const char *path,
                          QuernError *err) {
    spec->masks_nul = text.size <= JSON_MAX_BYTES && contains(text, TEXT(NUL_ESCAPE)) &&
                      !contains(text, TEXT(MASK_ESCAPE)) && !contains(text, TEXT(NUL_MASK));
    if (!spec->masks_nul) return qn_json_parse(tokenizer, text.data, text.size, path, err);
    /* Once it has been parsed, the copy has room for every token that must be unmasked. */
    buffer_add(&spec->unmasked, text.data, text.size);
    if (spec->unmasked.failed) return FAIL_MEMORY(err);
    mask_keys((char *)spec->unmasked.data, text.size);
    spec->unmasked.size = 0;
    return qn_json_parse(tokenizer, spec->unmasked.data, text.size, path, err);
}

static Text unmask(TokenizerSpec *spec, Text key) {
    if (!spec->masks_nul || !contains(key, TEXT(NUL_MASK))) return key;
    uint8_t *out = spec->unmasked.data + spec->unmasked.size;
    size_t size = 0;
    for (size_t at = 0; at < key.size;) {
        const bool masked = text_starts((Text){key.data + at, key.size - at}, TEXT(NUL_MASK));
        out[size++] = masked ? 0 : key.data[at];
        at += masked ? TEXT(NUL_MASK).size : 1;
    }
    spec->unmasked.size += size;
    return text_at(out, size);
}

/* Hugging Face's JSON parser divides a number's digits by a power of ten, which can miss by a unit
 * in the last place. That decides ties between a word's spellings, so do likewise, starting from
 * the shortest digits, which are what tokenizer files hold. */
static double as_parsed_there(double score) {
    char text[40];
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(text, sizeof(text), "%.*e", digits - 1, fabs(score));
        if (strtod(text, NULL) == fabs(score)) break;
    }
    uint64_t digits = 0;
    const char *c = text;
    int places = -1;
    for (; *c != 'e'; c++) {
        if (*c < '0' || *c > '9') continue;
        digits = digits * 10 + (*c - '0');
        places++;
    }
    for (places -= (int)strtol(c + 1, NULL, 10); places > 0 && digits % 10 == 0; places--)
        digits /= 10;
    if (places <= 0) return score;
    snprintf(text, sizeof(text), "1e%d", places);
    return copysign((double)digits / strtod(text, NULL), score);
}

static TokenType plain_type(const Reader *r, Text text) {
    const bool is_byte = qn_spelled_byte(text) >= 0 && field_flag(r->model, "byte_fallback", false);
    return is_byte ? TOKEN_BYTE : TOKEN_NORMAL;
}

static QuernStatus read_scored_tokens(Reader *r, const json_t *vocab, QuernError *err) {
    for (size_t id = 0; id < json_array_size(vocab); id++) {
        const json_t *entry = json_array_get(vocab, id), *score = json_array_get(entry, 1);
        if (!json_is_string(json_array_get(entry, 0)) || !json_is_number(score))
            return FAIL(err, QUERN_ERR_FORMAT, "token %zu: is not a string and a score", id);
        const Text text = json_as_text(json_array_get(entry, 0));
        const SpecToken token = {text, as_parsed_there(json_number_value(score)),
                                 plain_type(r, text)};
        TRY(qn_spec_set(r->spec, (int64_t)id, token, err));
    }
    return QUERN_OK;
}

static QuernStatus read_numbered_tokens(Reader *r, json_t *vocab, QuernError *err) {
    for (void *it = json_object_iter(vocab); it; it = json_object_iter_next(vocab, it)) {
        const Text text =
            unmask(r->spec, (Text){json_object_iter_key(it), json_object_iter_key_len(it)});
        const int32_t id = json_as_id(json_object_iter_value(it), MAX_TOKENS);
        if (id >= 0 && id < spec_size(r->spec) && spec_tokens(r->spec)[id].text.data)
            return FAIL(err, QUERN_ERR_FORMAT, "token '%.*s': shares the id %d", SHOWN(text), id);
        TRY(qn_spec_set(r->spec, id, (SpecToken){text, -1e9, plain_type(r, text)}, err));
    }
    return QUERN_OK;
}

static QuernStatus read_tokens(Reader *r, QuernError *err) {
    json_t *vocab = json_object_get(r->model, "vocab");
    TRY(r->spec->kind == SPEC_UNIGRAM ? read_scored_tokens(r, vocab, err)
                                      : read_numbered_tokens(r, vocab, err));
    const int32_t count = spec_size(r->spec);
    if (!count) return FAIL(err, QUERN_ERR_FORMAT, "model.vocab: is missing or empty");
    r->spellings = calloc(count, sizeof(Text));
    if (!r->spellings) return FAIL_MEMORY(err);
    TokenIndex index;
    TRY(qn_index_init(&index, r->spellings, count, err));
    for (int32_t id = count - 1; id >= 0; id--) {
        r->spellings[id] = spec_tokens(r->spec)[id].text;
        if (r->spellings[id].data) qn_index_add(&index, id);
    }
    r->index = index;
    return QUERN_OK;
}

/* A merge is saved as "a b" or as ["a", "b"]. */
static bool read_pair(const json_t *merge, Text pair[2]) {
    const Text both = json_as_text(merge);
    const char *space = memchr(both.data, ' ', both.size);
    for (int i = 0; i < 2; i++) pair[i] = json_as_text(json_array_get(merge, i));
    if (!space) return json_array_size(merge) == 2;
    pair[0] = (Text){both.data, space - both.data};
    pair[1] = (Text){space + 1, both.size - pair[0].size - 1};
    return true;
}

static QuernStatus read_merge(Reader *r, const json_t *merge, size_t rank, Buffer *both,
                              QuernError *err) {
    Text pair[2];
    if (text_starts(json_as_text(merge), TEXT("#version"))) return QUERN_OK;
    if (!read_pair(merge, pair))
        return FAIL(err, QUERN_ERR_FORMAT, "merge %zu: is not a pair", rank);
    const size_t skip = MIN(field_text(r->model, "continuing_subword_prefix").size, pair[1].size);
    both->size = 0;
    buffer_add(both, pair[0].data, pair[0].size);
    buffer_add(both, pair[1].data + skip, pair[1].size - skip);
    const int32_t ids[2] = {qn_index_find(&r->index, pair[0]), qn_index_find(&r->index, pair[1])};
    buffer_add(&r->spec->merges, ids, sizeof(ids));
    if (both->failed || r->spec->merges.failed) return FAIL_MEMORY(err);
    const int32_t result = qn_index_find(&r->index, text_at(both->data, both->size));
    if (ids[0] == NO_TOKEN || ids[1] == NO_TOKEN || result == NO_TOKEN)
        return FAIL(err, QUERN_ERR_FORMAT, "merge '%.*s %.*s': needs a token that is missing",
                    SHOWN(pair[0]), SHOWN(pair[1]));
    /* llama.cpp merges such vocabularies by score, so give it the same order. */
    double *score = &spec_tokens(r->spec)[result].score;
    *score = MAX(*score, -1.0 - (double)rank);
    return QUERN_OK;
}

static QuernStatus read_merges(Reader *r, QuernError *err) {
    const json_t *merges = json_object_get(r->model, "merges");
    if (!json_is_array(merges)) return FAIL(err, QUERN_ERR_FORMAT, "model.merges: is missing");
    if (json_number_value(json_object_get(r->model, "dropout")) > 0)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "model.dropout: makes the ids random");
    Buffer both = {0};
    QuernStatus status = QUERN_OK;
    for (size_t rank = 0; !status && rank < json_array_size(merges); rank++)
        status = read_merge(r, json_array_get(merges, rank), rank, &both, err);
    free(both.data);
    r->spec->has_merges = true;
    return status;
}

static QuernStatus decode_base64(Text text, Buffer *out, QuernError *err) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    uint32_t bits = 0;
    for (size_t i = 0; i < text.size && text.data[i] != '='; i++) {
        const char *digit = text.data[i] ? strchr(digits, text.data[i]) : NULL;
        if (!digit) return FAIL(err, QUERN_ERR_FORMAT, "precompiled_charsmap: is not base64");
        bits = bits << 6 | (uint32_t)(digit - digits);
        if (i % 4) buffer_add(out, &(uint8_t){bits >> (6 - i % 4 * 2)}, 1);
    }
    return out->failed ? FAIL_MEMORY(err) : QUERN_OK;
}

/* Notes what the standard keys can say of a normalizer or a pre-tokenizer. */
static QuernStatus survey(TokenizerSpec *spec, json_t *step, QuernError *err) {
    json_t *list = json_object_get(step, "normalizers");
    if (!list) list = json_object_get(step, "pretokenizers");
    for (size_t i = 0; i < json_array_size(list); i++)
        TRY(survey(spec, json_array_get(list, i), err));
    if (field_is(step, "type", "BertNormalizer")) spec->bert = step;
    spec->byte_level |= field_is(step, "type", "ByteLevel");
    spec->space_prefix |=
        field_is(step, "type", "Prepend") ||
        (field_is(step, "type", "Metaspace") && field_flag(step, "add_prefix_space", true) &&
         !field_is(step, "prepend_scheme", "never"));
    spec->squeezes_spaces |= field_is(step, "type", "WhitespaceSplit") ||
                             field_is(json_object_get(step, "pattern"), "Regex", " {2,}");
    if (!field_is(step, "type", "Precompiled")) return QUERN_OK;
    if (spec->charsmap.size)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "normalizer 'Precompiled': appears twice");
    TRY(decode_base64(field_text(step, "precompiled_charsmap"), &spec->charsmap, err));
    json_object_del(step, "precompiled_charsmap");
    return QUERN_OK;
}

/* Old files do not name their model's type. */
static QuernStatus read_kind(Reader *r, const char **type, QuernError *err) {
    const Text name = field_text(r->model, "type");
    if (!json_is_object(r->model))
        return FAIL(err, QUERN_ERR_FORMAT, "is not a tokenizer: it has no model");
    if (name.size ? text_equal(name, TEXT("BPE")) : json_object_get(r->model, "merges") != NULL) {
        *type = "BPE";
        const bool spm = !r->spec->byte_level && field_flag(r->model, "byte_fallback", false);
        r->spec->kind = spm ? SPEC_SPM : SPEC_BPE;
    } else if (name.size ? text_equal(name, TEXT("Unigram"))
                         : json_is_array(json_object_get(r->model, "vocab"))) {
        *type = "Unigram";
        r->spec->kind = SPEC_UNIGRAM;
    } else if (name.size ? text_equal(name, TEXT("WordPiece"))
                         : json_object_get(r->model, "continuing_subword_prefix") != NULL) {
        *type = "WordPiece";
        r->spec->kind = SPEC_WORDPIECE;
    } else {
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "model '%.*s': is not BPE, WordPiece or Unigram",
                    SHOWN(name));
    }
    return QUERN_OK;
}

static QuernStatus describe_model(Reader *r, const char *type, QuernError *err) {
    static const char *const kept[] = {"byte_fallback",      "fuse_unk",
                                       "ignore_merges",      "continuing_subword_prefix",
                                       "end_of_word_suffix", "max_input_chars_per_word"};
    TokenizerSpec *spec = r->spec;
    const json_t *unknown = json_object_get(r->model, "unk_token");
    spec->unknown = json_is_string(unknown)
                        ? qn_index_find(&r->index, json_as_text(unknown))
                        : json_as_id(json_object_get(r->model, "unk_id"), spec_size(spec));
    json_t *model = json_object_get(spec->pipeline, "model");
    int failed = json_object_set_new(model, "type", json_string(type)) |
                 json_object_set_new(model, "size", json_integer(spec_size(spec)));
    if (spec->unknown != NO_TOKEN)
        failed |= json_object_set_new(model, "unk_id", json_integer(spec->unknown));
    for (size_t i = 0; i < COUNT(kept); i++) {
        json_t *value = json_object_get(r->model, kept[i]);
        if (json_is_true(value) || json_is_number(value) || json_string_length(value))
            failed |= json_object_set(model, kept[i], value);
    }
    return failed ? FAIL_MEMORY(err) : QUERN_OK;
}

/* As in Hugging Face, a token that the model lacks gets the next id, whatever the file says. */
static QuernStatus read_added_tokens(Reader *r, QuernError *err) {
    const json_t *tokens = json_object_get(r->tokenizer, "added_tokens");
    json_t *seen = json_object();
    QuernStatus status = seen ? QUERN_OK : FAIL_MEMORY(err);
    for (size_t i = 0; !status && i < json_array_size(tokens); i++) {
        const json_t *token = json_array_get(tokens, i);
        const Text text = field_text(token, "content");
        if (!text.size || json_object_getn(seen, text.data, text.size)) continue;
        const int32_t id = qn_index_find(&r->index, text);
        status =
            json_object_setn_new(seen, text.data, text.size, json_true())
                ? FAIL_MEMORY(err)
                : qn_spec_add(r->spec, id == NO_TOKEN ? spec_size(r->spec) : id, text, token, err);
    }
    json_decref(seen);
    return status;
}

/* Puts a copy of `ids` at `index` in a list. */
static QuernStatus insert_ids(const TokenizerSpec *spec, json_t *list, size_t *index,
                              const json_t *ids, size_t first, QuernError *err) {
    if (json_array_size(ids) < first || !json_is_array(ids))
        return FAIL(err, QUERN_ERR_FORMAT, "post_processor: a special token has no id");
    for (size_t i = first; i < json_array_size(ids); i++) {
        const int32_t id = json_as_id(json_array_get(ids, i), spec_size(spec));
        if (id == NO_TOKEN)
            return FAIL(err, QUERN_ERR_FORMAT, "post_processor: an id is out of range");
        if (json_array_insert_new(list, (*index)++, json_integer(id))) return FAIL_MEMORY(err);
    }
    return QUERN_OK;
}

/* Each post-processor wraps what the earlier ones made. */
static QuernStatus read_post_processor(TokenizerSpec *spec, const json_t *json, QuernError *err) {
    json_t *before = json_object_get(spec->pipeline, "before");
    json_t *after = json_object_get(spec->pipeline, "after");
    size_t front = 0, back = json_array_size(after);
    const Text type = field_text(json, "type");
    if (json_is_absent(json) || text_equal(type, TEXT("ByteLevel"))) return QUERN_OK;
    if (text_equal(type, TEXT("Sequence"))) {
        const json_t *list = json_object_get(json, "processors");
        for (size_t i = 0; i < json_array_size(list); i++)
            TRY(read_post_processor(spec, json_array_get(list, i), err));
        return QUERN_OK;
    }
    if (text_equal(type, TEXT("BertProcessing")) || text_equal(type, TEXT("RobertaProcessing"))) {
        spec->doubles_separator = text_equal(type, TEXT("RobertaProcessing"));
        TRY(insert_ids(spec, before, &front, json_object_get(json, "cls"), 1, err));
        return insert_ids(spec, after, &back, json_object_get(json, "sep"), 1, err);
    }
    if (!text_equal(type, TEXT("TemplateProcessing")))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "post-processor '%.*s': is not one that quern has",
                    SHOWN(type));
    const json_t *single = json_object_get(json, "single"), *pair = json_object_get(json, "pair");
    spec->doubles_separator = json_object_get(json_array_get(pair, 2), "SpecialToken") &&
                              json_object_get(json_array_get(pair, 3), "SpecialToken");
    int n_texts = 0;
    for (size_t i = 0; i < json_array_size(single); i++) {
        const json_t *special = json_object_get(json_array_get(single, i), "SpecialToken");
        const Text name = field_text(special, "id");
        const json_t *token =
            json_object_getn(json_object_get(json, "special_tokens"), name.data, name.size);
        n_texts += !special;
        if (special)
            TRY(insert_ids(spec, n_texts ? after : before, n_texts ? &back : &front,
                           json_object_get(token, "ids"), 0, err));
    }
    return n_texts == 1
               ? QUERN_OK
               : FAIL(err, QUERN_ERR_UNSUPPORTED, "TemplateProcessing: must hold the text once");
}

static QuernStatus read_all(Reader *r, QuernError *err) {
    static const char *const parts[] = {"normalizer", "pre_tokenizer"};
    TokenizerSpec *spec = r->spec;
    for (size_t i = 0; i < COUNT(parts); i++) {
        json_t *part = json_object_get(r->tokenizer, parts[i]);
        TRY(survey(spec, part, err));
        if (!json_is_absent(part) && json_object_set(spec->pipeline, parts[i], part))
            return FAIL_MEMORY(err);
    }
    const char *type;
    TRY(read_kind(r, &type, err));
    TRY(read_tokens(r, err));
    if (spec->kind == SPEC_BPE || spec->kind == SPEC_SPM) TRY(read_merges(r, err));
    TRY(describe_model(r, type, err));
    TRY(read_added_tokens(r, err));
    return read_post_processor(spec, json_object_get(r->tokenizer, "post_processor"), err);
}

QuernStatus qn_spec_from_json(TokenizerSpec *spec, json_t *tokenizer, QuernError *err) {
    Reader r = {.spec = spec, .tokenizer = tokenizer, .model = json_object_get(tokenizer, "model")};
    const QuernStatus status = read_all(&r, err);
    free(r.spellings);
    free(r.index.slots);
    return status;
}
