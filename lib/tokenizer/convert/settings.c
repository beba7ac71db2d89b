/* What the settings beside a tokenizer change in it: further added tokens, and a few of its steps.
 */
#include <stdio.h>
#include <stdlib.h>

#include "tokenizer/convert/spec.h"

/* Added tokens */

typedef struct Listed {
    int32_t id;
    Text text;
    const json_t *flags; /* NULL for one from added_tokens.json */
} Listed;

static int32_t id_in_key(const char *key) {
    char *end;
    const long id = strtol(key, &end, 10);
    return *key && !*end && id >= 0 && id < MAX_TOKENS ? (int32_t)id : NO_TOKEN;
}

static json_t *described_tokens(const TokenizerSpec *spec) {
    return json_object_get(spec->settings[TOKENIZER_CONFIG], "added_tokens_decoder");
}

static void list_tokens(json_t *numbered, json_t *described, Buffer *list) {
    const char *key;
    json_t *value;
    json_object_foreach(numbered, key, value) {
        const Listed token = {json_as_id(value, MAX_TOKENS), text_of(key), NULL};
        if (token.text.size) buffer_add(list, &token, sizeof(token));
    }
    json_object_foreach(described, key, value) {
        const Listed token = {id_in_key(key), field_text(value, "content"), value};
        if (token.text.size) buffer_add(list, &token, sizeof(token));
    }
}

typedef struct Adder {
    TokenizerSpec *spec;
    int64_t room;    /* for tokens in the model's embeddings */
    json_t *entries; /* the pipeline's added tokens, by spelling, or by id for a tokenizer.model */
    json_t *raw, *special; /* flags */
    Buffer listed;
    Text *spellings;
    TokenIndex index; /* made when a token is first missed */
} Adder;

static Text entry_key(const Adder *a, const json_t *entry, char number[16]) {
    if (!a->spec->from_sentencepiece) return field_text(entry, "content");
    snprintf(number, 16, "%d", json_as_id(json_object_get(entry, "id"), MAX_TOKENS));
    return text_of(number);
}

/* Adds a token, in the place of any entry that it already has. */
static QuernStatus put_token(Adder *a, int32_t id, Text text, const json_t *flags,
                             QuernError *err) {
    TRY(qn_spec_add(a->spec, id, text, flags, err));
    json_t *added = json_object_get(a->spec->pipeline, "added_tokens");
    const size_t last = json_array_size(added) - 1;
    json_t *entry = json_array_get(added, last);
    char number[16];
    const Text key = entry_key(a, entry, number);
    json_t *old = json_object_getn(a->entries, key.data, key.size);
    const bool failed = old ? json_object_clear(old) || json_object_update(old, entry) ||
                                  json_array_remove(added, last)
                            : json_object_setn(a->entries, key.data, key.size, entry);
    return failed ? FAIL_MEMORY(err) : QUERN_OK;
}

static QuernStatus find_in_model(Adder *a, Text text, int32_t *id, QuernError *err) {
    if (!a->spellings) {
        const int32_t count = spec_size(a->spec);
        if (!(a->spellings = calloc(count, sizeof(Text)))) return FAIL_MEMORY(err);
        TokenIndex index;
        TRY(qn_index_init(&index, a->spellings, count, err));
        for (int32_t i = count - 1; i >= 0; i--) {
            a->spellings[i] = spec_tokens(a->spec)[i].text;
            if (a->spellings[i].data) qn_index_add(&index, i);
        }
        a->index = index;
    }
    const TokenIndex index = a->index;
    *id = qn_index_find(&index, text);
    return QUERN_OK;
}

/* As in transformers, the spelling decides the id, and a new token gets the next. One for which the
 * model has no row, such as a padding token named after training, stays plain text. */
static QuernStatus add_spelled(Adder *a, Text text, const json_t *flags, bool overrides,
                               QuernError *err) {
    const json_t *entry = json_object_getn(a->entries, text.data, text.size);
    if (!text.size || (entry && !overrides)) return QUERN_OK;
    int32_t id = json_as_id(json_object_get(entry, "id"), MAX_TOKENS);
    if (!entry) TRY(find_in_model(a, text, &id, err));
    if (id == NO_TOKEN && spec_size(a->spec) >= a->room) return QUERN_OK;
    return put_token(a, id == NO_TOKEN ? spec_size(a->spec) : id, text, flags, err);
}

static QuernStatus add_special(Adder *a, json_t *token, QuernError *err) {
    if (!json_is_object(token)) return add_spelled(a, json_as_text(token), a->special, false, err);
    if (json_object_set(token, "special", json_true())) return FAIL_MEMORY(err);
    return add_spelled(a, field_text(token, "content"), token, false, err);
}

static QuernStatus add_named(Adder *a, QuernError *err) {
    static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    for (size_t i = 0; i < COUNT(roles); i++)
        TRY(add_special(a, qn_spec_named(a->spec, roles[i]), err));

    const char *key;
    json_t *token, *more = qn_spec_named(a->spec, "extra_special_tokens");
    json_object_foreach(a->spec->settings[TOKENIZER_CONFIG], key, token) {
        if (text_ends(text_of(key), TEXT("_token")))
            TRY(add_special(a, qn_spec_named(a->spec, key), err));
    }
    json_object_foreach(more, key, token) TRY(add_special(a, token, err));
    if (!json_is_array(more)) more = qn_spec_named(a->spec, "additional_special_tokens");
    for (size_t i = 0; i < json_array_size(more); i++)
        TRY(add_special(a, json_array_get(more, i), err));
    return QUERN_OK;
}

static int compare_ids(const void *a, const void *b) {
    return ((const Listed *)a)->id - ((const Listed *)b)->id;
}

/* A tokenizer.model has its added tokens beside it, under their ids. A tokenizer.json has them
 * inside, but the settings may change them or name more. */
static QuernStatus add_tokens(Adder *a, QuernError *err) {
    const TokenizerSpec *spec = a->spec;
    const json_t *added = json_object_get(spec->pipeline, "added_tokens");
    for (size_t i = 0; i < json_array_size(added); i++) {
        char number[16];
        const Text key = entry_key(a, json_array_get(added, i), number);
        if (json_object_setn(a->entries, key.data, key.size, json_array_get(added, i)))
            return FAIL_MEMORY(err);
    }
    json_t *described = described_tokens(spec);
    const bool superseded = described && !spec->from_sentencepiece;
    list_tokens(superseded ? NULL : spec->settings[ADDED_TOKENS], described, &a->listed);
    if (a->listed.failed) return FAIL_MEMORY(err);
    Listed *listed = (Listed *)a->listed.data;
    const size_t count = BUFFER_COUNT(a->listed, Listed);

    if (spec->from_sentencepiece) {
        for (size_t i = 0; i < count; i++)
            TRY(put_token(a, listed[i].id, listed[i].text,
                          listed[i].flags ? listed[i].flags : a->raw, err));
        return QUERN_OK;
    }
    if (count) qsort(listed, count, sizeof(*listed), compare_ids);
    for (size_t i = 0; i < count; i++)
        TRY(add_spelled(a, listed[i].text, listed[i].flags, listed[i].flags != NULL, err));
    return add_named(a, err);
}

json_t *qn_spec_named(const TokenizerSpec *spec, const char *name) {
    json_t *config = json_object_get(spec->settings[TOKENIZER_CONFIG], name);
    json_t *map = json_object_get(spec->settings[SPECIAL_MAP], name);
    /* The older file has the last word until the newer one lists the added tokens. */
    if (json_is_absent(config) || json_is_absent(map)) return json_is_absent(map) ? config : map;
    return described_tokens(spec) ? config : map;
}

/* Steps */

/* Whether transformers builds the tokenizer with this class, and so from these settings. */
static bool has_class(const TokenizerSpec *spec, const char *class, const char *model_type) {
    const Text named = field_text(spec->settings[TOKENIZER_CONFIG], "tokenizer_class");
    if (named.size) return text_starts(named, text_of(class));
    return field_is(spec->settings[MODEL_CONFIG], "model_type", model_type);
}

static int set_bert_flags(const TokenizerSpec *spec) {
    static const char *const names[][2] = {{"do_lower_case", "lowercase"},
                                           {"strip_accents", "strip_accents"},
                                           {"tokenize_chinese_chars", "handle_chinese_chars"}};
    int failed = 0;
    for (size_t i = 0; i < COUNT(names); i++) {
        json_t *value = json_object_get(spec->settings[TOKENIZER_CONFIG], names[i][0]);
        if (json_is_boolean(value)) failed |= json_object_set(spec->bert, names[i][1], value);
    }
    return failed;
}

/* `scheme` is Metaspace's name for where a space goes, or NULL in a byte-level tokenizer. */
static int set_prefix(TokenizerSpec *spec, json_t *step, bool wanted, const char *scheme) {
    const json_t *list = json_object_get(step, "normalizers");
    if (!list) list = json_object_get(step, "pretokenizers");
    int failed = 0;
    for (size_t i = 0; i < json_array_size(list); i++)
        failed |= set_prefix(spec, json_array_get(list, i), wanted, scheme);

    if (!scheme && field_is(step, "type", "ByteLevel"))
        return json_object_set(step, "add_prefix_space", json_boolean(wanted));
    if (!scheme) return failed;
    if (field_is(step, "type", "SentencePiece")) {
        failed = json_object_set(step, "add_dummy_prefix", json_boolean(wanted));
    } else if (field_is(step, "type", "Metaspace")) {
        json_object_del(step, "add_prefix_space");
        failed =
            json_object_set_new(step, "prepend_scheme", json_string(wanted ? scheme : "never"));
    } else if (field_is(step, "type", "Prepend")) {
        failed = json_object_set_new(step, "prepend", json_string("")); /* so it is not wanted */
    } else {
        return failed;
    }
    spec->space_prefix = wanted;
    return failed;
}

static int apply_prefix_setting(TokenizerSpec *spec) {
    const json_t *config = spec->settings[TOKENIZER_CONFIG];
    const json_t *setting = json_object_get(config, "add_prefix_space");
    const bool wanted = json_is_true(setting), llama = has_class(spec, "LlamaTokenizer", "llama");
    const char *scheme = NULL;
    if (!json_is_boolean(setting)) return 0;
    if (llama || has_class(spec, "XLMRobertaTokenizer", "xlm-roberta")) {
        if (wanted == spec->space_prefix) return 0;
        scheme = llama && !field_flag(config, "legacy", false) ? "first" : "always";
    } else if (!has_class(spec, "GPT2Tokenizer", "gpt2") &&
               !has_class(spec, "RobertaTokenizer", "roberta") &&
               !has_class(spec, "Qwen2Tokenizer", "qwen2")) {
        return 0;
    }
    return set_prefix(spec, json_object_get(spec->pipeline, "normalizer"), wanted, scheme) |
           set_prefix(spec, json_object_get(spec->pipeline, "pre_tokenizer"), wanted, scheme);
}

/* T5 was trained on text with no spaces at its ends, but Flan-T5's file makes tokens of them. */
static int split_at_spaces(TokenizerSpec *spec) {
    json_t *step = json_object_get(spec->pipeline, "pre_tokenizer");
    if (!has_class(spec, "T5Tokenizer", "t5") || !field_is(step, "type", "Metaspace")) return 0;
    return json_object_set_new(spec->pipeline, "pre_tokenizer",
                               json_pack("{ss s[{ss} O]}", "type", "Sequence", "pretokenizers",
                                         "type", "WhitespaceSplit", step));
}

static QuernStatus apply_to_steps(TokenizerSpec *spec, QuernError *err) {
    const json_t *config = spec->settings[TOKENIZER_CONFIG];
    if (field_flag(config, "split_special_tokens", false))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: split_special_tokens: true is not supported",
                    qn_settings_files[TOKENIZER_CONFIG]);
    if (json_array_size(json_object_get(config, "fast_tokenizer_files")))
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "%s: fast_tokenizer_files: the key is not supported",
                    qn_settings_files[TOKENIZER_CONFIG]);
    if (spec->bert && has_class(spec, "BertTokenizer", "bert") && set_bert_flags(spec))
        return FAIL_MEMORY(err);
    return apply_prefix_setting(spec) || split_at_spaces(spec) ? FAIL_MEMORY(err) : QUERN_OK;
}

QuernStatus qn_spec_apply_settings(TokenizerSpec *spec, int64_t n_rows, QuernError *err) {
    TRY(apply_to_steps(spec, err));
    Adder a = {.spec = spec,
               .room = n_rows,
               .entries = json_object(),
               .raw = json_pack("{sb}", "normalized", 0),
               .special = json_pack("{sb}", "special", 1)};
    if (!n_rows &&
        !qn_json_int(qn_model_setting(spec->settings[MODEL_CONFIG], "vocab_size"), &a.room))
        a.room = MAX_TOKENS;
    const QuernStatus status =
        a.entries && a.raw && a.special ? add_tokens(&a, err) : FAIL_MEMORY(err);
    json_decref(a.entries);
    json_decref(a.raw);
    json_decref(a.special);
    free(a.listed.data);
    free(a.spellings);
    free(a.index.slots);
    return status;
}
