/* Finds the tokens to which a checkpoint's settings give a role. */
#include <stdio.h>
#include <stdlib.h>

#include "tokenizer/convert/spec.h"
#include "tokenizer/keys.h"

/* Ids are saved as a number, as a string of digits, or as a list of either. */
static size_t count_ids(const json_t *ids) {
    return json_is_array(ids) ? json_array_size(ids) : !json_is_absent(ids);
}

static const json_t *entry_of(const json_t *ids, size_t i) {
    return json_is_array(ids) ? json_array_get(ids, i) : ids;
}

/* NO_TOKEN for an id outside the vocabulary, which no model can predict. -1 is a common one. */
static int32_t id_at(const TokenizerSpec *spec, const json_t *ids, size_t i) {
    int64_t id;
    return qn_json_digits(entry_of(ids, i), &id) && id >= 0 && id < spec_size(spec) ? (int32_t)id
                                                                                    : NO_TOKEN;
}

static QuernStatus check_ids(const json_t *ids, SettingsFile file, const char *name,
                             QuernError *err) {
    int64_t id;
    for (size_t i = 0; i < count_ids(ids); i++)
        if (!qn_json_digits(entry_of(ids, i), &id))
            return FAIL(err, QUERN_ERR_FORMAT, "%s: %s: not a token's id, or a list of ids",
                        qn_settings_files[file], name);
    return QUERN_OK;
}

static QuernStatus check_settings(const TokenizerSpec *spec, QuernError *err) {
    static const char *const names[] = {"bos_token_id", "eos_token_id", "pad_token_id",
                                        "suppress_tokens"};
    for (SettingsFile file = MODEL_CONFIG; file <= GENERATION; file++)
        for (size_t i = 0; i < COUNT(names); i++)
            TRY(check_ids(qn_model_setting(spec->settings[file], names[i]), file, names[i], err));
    return QUERN_OK;
}

/* The token with a role, by its spelling in the tokenizer's settings or its id in the model's. */
static int32_t configured_id(const TokenizerSpec *spec, const char *role, int32_t otherwise) {
    char name[32];
    snprintf(name, sizeof(name), "%s_token", role);
    const json_t *token = qn_spec_named(spec, name);
    const int32_t spelled = qn_spec_find(spec, json_is_object(token) ? field_text(token, "content")
                                                                     : json_as_text(token));
    if (spelled != NO_TOKEN) return spelled;
    snprintf(name, sizeof(name), "%s_token_id", role);
    for (int i = GENERATION; i >= MODEL_CONFIG; i--) {
        const int32_t id = id_at(spec, qn_model_setting(spec->settings[i], name), 0);
        if (id != NO_TOKEN) return id;
    }
    return otherwise < spec_size(spec) ? otherwise : NO_TOKEN;
}

/* The token with this spelling, if the model lists it among those that end a text. GLM ends its
 * turn by starting another's, and llama.cpp stops there only if a key names the token. */
static int32_t listed_stop(const TokenizerSpec *spec, const char *spelling) {
    const int32_t id = qn_spec_find(spec, text_of(spelling));
    for (SettingsFile file = MODEL_CONFIG; file <= GENERATION; file++) {
        const json_t *ids = qn_model_setting(spec->settings[file], "eos_token_id");
        for (size_t i = 0; i < count_ids(ids); i++)
            if (id_at(spec, ids, i) == id) return id;
    }
    return NO_TOKEN;
}

static int32_t first_of(int32_t id, int32_t otherwise) {
    return id != NO_TOKEN ? id : otherwise;
}

/* GGUF has a key for one end token; the pipeline lists the others. generation_config.json overrides
 * config.json, which may keep a class's default id that is ordinary text in this vocabulary. */
static QuernStatus list_stops(TokenizerSpec *spec, int32_t eos, QuernError *err) {
    const bool overridden = count_ids(qn_model_setting(spec->settings[GENERATION], "eos_token_id"));
    json_t *stops = json_array();
    int failed = json_object_set_new(spec->pipeline, "stops", stops);
    for (SettingsFile file = MODEL_CONFIG; !failed && file <= GENERATION; file++) {
        const json_t *ids = qn_model_setting(spec->settings[file], "eos_token_id");
        for (size_t i = 0; i < count_ids(ids); i++) {
            const int32_t id = id_at(spec, ids, i);
            if (id == NO_TOKEN || id == eos) continue;
            if (file == MODEL_CONFIG && overridden && spec_tokens(spec)[id].type != TOKEN_CONTROL)
                continue;
            failed |= json_array_append_new(stops, json_integer(id));
        }
    }
    return failed ? FAIL_MEMORY(err) : QUERN_OK;
}

static QuernStatus write_suppressed(const TokenizerSpec *spec, Gguf *gguf, QuernError *err) {
    const json_t *settings = spec->settings[spec->settings[GENERATION] ? GENERATION : MODEL_CONFIG];
    const json_t *ids = qn_model_setting(settings, "suppress_tokens");
    int32_t *kept = calloc(count_ids(ids) + 1, sizeof(*kept));
    if (!kept) return FAIL_MEMORY(err);
    GgufKey key = {GGML_KEY("suppress_tokens"), GGUF_I32, true, 0, kept};
    for (size_t i = 0; i < count_ids(ids); i++) {
        const int32_t id = id_at(spec, ids, i);
        if (id != NO_TOKEN) kept[key.count++] = id;
    }
    const QuernStatus status = key.count ? qn_gguf_set(gguf, key, err) : QUERN_OK;
    free(kept);
    return status;
}

QuernStatus qn_spec_write_ids(TokenizerSpec *spec, Gguf *gguf, QuernError *err) {
    TRY(check_settings(spec, err));
    const int32_t before = id_at(spec, json_object_get(spec->pipeline, "before"), 0);
    const int32_t after = id_at(spec, json_object_get(spec->pipeline, "after"), 0);
    const bool separates = spec->kind == SPEC_WORDPIECE || spec->doubles_separator;
    /* llama.cpp can put only BOS before text, so that is what the post-processor's token is. */
    const int32_t bos = first_of(before, configured_id(spec, "bos", spec->bos));
    const int32_t eos = configured_id(spec, "eos", first_of(spec->eos, after));
    const struct {
        const char *key;
        int32_t id;
    } roles[] = {
        {GGML_KEY("bos_token_id"), bos},
        {GGML_KEY("eos_token_id"), eos},
        {GGML_KEY("eot_token_id"), configured_id(spec, "eot", listed_stop(spec, "<|user|>"))},
        {GGML_KEY("eom_token_id"),
         configured_id(spec, "eom", listed_stop(spec, "<|observation|>"))},
        {GGML_KEY("unknown_token_id"),
         first_of(spec->unknown, configured_id(spec, "unk", NO_TOKEN))},
        {GGML_KEY("seperator_token_id"), configured_id(spec, "sep", separates ? after : NO_TOKEN)},
        {GGML_KEY("padding_token_id"), configured_id(spec, "pad", spec->padding)},
        {GGML_KEY("mask_token_id"), configured_id(spec, "mask", NO_TOKEN)},
    };
    for (size_t i = 0; i < COUNT(roles); i++)
        if (roles[i].id != NO_TOKEN) TRY(qn_gguf_set_u32(gguf, roles[i].key, roles[i].id, err));

    const json_t *config = spec->settings[TOKENIZER_CONFIG];
    const bool add_bos = bos != NO_TOKEN && field_flag(config, "add_bos_token", before != NO_TOKEN);
    const bool add_eos = eos != NO_TOKEN && field_flag(config, "add_eos_token", after != NO_TOKEN);
    if (before != NO_TOKEN && after != NO_TOKEN)
        TRY(qn_gguf_set_bool(gguf, GGML_KEY("add_sep_token"), spec->doubles_separator, err));
    TRY(qn_gguf_set_bool(gguf, GGML_KEY("add_bos_token"), add_bos, err));
    TRY(qn_gguf_set_bool(gguf, GGML_KEY("add_eos_token"), add_eos, err));
    TRY(write_suppressed(spec, gguf, err));
    return list_stops(spec, eos, err);
}
