/* Turns a checkpoint's generation settings into general.sampling.* keys. */
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "model/source/maker.h"
#include "tokenizer/fields.h"

#define SAMPLING_KEY(name) "general.sampling." name

typedef struct Setting {
    const char *name, *key; /* in the checkpoint, and after general.sampling. */
    GgufType type;
    double min, max;
    double dumped; /* what old versions of transformers put in every config.json; or NAN */
} Setting;

/* llama.cpp's names and types. Of two rows for one key, the later wins. */
static const Setting settings[] = {
    {"temperature", "temp", GGUF_F32, 0, FLT_MAX, 1},
    {"top_k", "top_k", GGUF_I32, -1, INT32_MAX, 50},
    {"top_p", "top_p", GGUF_F32, 0, 1, 1},
    {"min_p", "min_p", GGUF_F32, 0, 1, NAN},
    {"repetition_penalty", "penalty_repeat", GGUF_F32, FLT_MIN, FLT_MAX, 1},
    {"penalty_repeat", "penalty_repeat", GGUF_F32, FLT_MIN, FLT_MAX, NAN},
    {"penalty_last_n", "penalty_last_n", GGUF_I32, -1, INT32_MAX, NAN},
    {"xtc_probability", "xtc_probability", GGUF_F32, 0, 1, NAN},
    {"xtc_threshold", "xtc_threshold", GGUF_F32, 0, 1, NAN},
    {"mirostat", "mirostat", GGUF_I32, 0, 2, NAN},
    {"mirostat_tau", "mirostat_tau", GGUF_F32, 0, FLT_MAX, NAN},
    {"mirostat_eta", "mirostat_eta", GGUF_F32, 0, FLT_MAX, NAN},
};

/* These change the text of transformers, and llama.cpp has no keys for them. They leave the logits
 * alone, so the model converts; they keep their names, with their JSON as a string. The tools that
 * sample apply typical_p, and refuse the rest by name. Numbers from `low` to `high` ask for
 * nothing. */
static const struct {
    const char *name;
    double low, high;
} keyless[] = {
    {"num_beams", 0, 1},
    {"penalty_alpha", 0, 0},
    {"dola_layers", NAN, NAN},
    {"guidance_scale", 1, 1},
    {"typical_p", 1, INFINITY},
    {"top_h", NAN, NAN},
    {"epsilon_cutoff", 0, 0},
    {"eta_cutoff", 0, 0},
    {"no_repeat_ngram_size", 0, 0},
    {"encoder_no_repeat_ngram_size", 0, 0},
    {"encoder_repetition_penalty", 1, 1},
    {"exponential_decay_length_penalty", NAN, NAN},
    {"min_length", 0, 1}, /* it counts the prompt */
    {"min_new_tokens", 0, 0},
    {"begin_suppress_tokens", NAN, NAN},
    {"bad_words_ids", NAN, NAN},
    {"force_words_ids", NAN, NAN},
    {"sequence_bias", NAN, NAN},
    {"forced_bos_token_id", NAN, NAN},
    {"forced_eos_token_id", NAN, NAN},
    {"stop_strings", NAN, NAN},
    {"token_healing", NAN, NAN},
    {"watermarking_config", NAN, NAN},
};

typedef char KeyName[64];

static QuernStatus set_number(Gguf *gguf, const char *name, GgufType type, double value,
                              QuernError *err) {
    if (type == GGUF_F32) return qn_gguf_set_f32(gguf, name, (float)value, err);
    return qn_gguf_set(gguf, (GgufKey){name, GGUF_I32, .data = &(int32_t){(int32_t)value}}, err);
}

static QuernStatus convert_setting(Gguf *gguf, const Setting *s, const json_t *value,
                                   QuernError *err) {
    const double number = json_number_value(value);
    const bool whole = s->type == GGUF_I32;
    if (!json_is_number(value) || (whole && number != floor(number)))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: not a %snumber", s->name, whole ? "whole " : "");
    if (number < s->min || number > s->max)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: %.10g is out of range", s->name, number);
    KeyName key;
    snprintf(key, sizeof(key), SAMPLING_KEY("%s"), s->key);
    return set_number(gguf, key, s->type, number, err);
}

static bool asks_for_nothing(const json_t *value, double low, double high) {
    if (json_is_number(value))
        return json_number_value(value) >= low && json_number_value(value) <= high;
    return json_is_absent(value) || json_is_false(value) ||
           (json_is_array(value) && !json_array_size(value));
}

static QuernStatus keep_as_json(Gguf *gguf, const char *name, const json_t *value,
                                QuernError *err) {
    KeyName key;
    snprintf(key, sizeof(key), SAMPLING_KEY("%s"), name);
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_SORT_KEYS | JSON_REAL_PRECISION(15));
    const QuernStatus status = text ? qn_gguf_set_string(gguf, key, text, err) : FAIL_MEMORY(err);
    free(text);
    return status;
}

/* With `dumped`, a default of transformers is no choice of the model's makers. */
static QuernStatus convert(Gguf *gguf, const json_t *json, bool dumped, int context,
                           QuernError *err) {
    /* transformers penalizes every token of the text. llama.cpp has no value for "all", and sets
     * aside room for the number that it is given. */
    const json_t *penalty = qn_model_setting(json, "repetition_penalty");
    if (json_is_number(penalty) && json_number_value(penalty) != 1)
        TRY(set_number(gguf, SAMPLING_KEY("penalty_last_n"), GGUF_I32, MIN(context, 1 << 24), err));

    for (const Setting *s = settings; s < settings + COUNT(settings); s++) {
        const json_t *value = qn_model_setting(json, s->name);
        if (json_is_absent(value) || (dumped && json_number_value(value) == s->dumped)) continue;
        TRY(convert_setting(gguf, s, value, err));
    }
    const char *sequence = json_string_value(qn_model_setting(json, "sequence"));
    if (sequence) TRY(qn_gguf_set_string(gguf, SAMPLING_KEY("sequence"), sequence, err));

    const json_t *samples = qn_model_setting(json, "do_sample");
    if (!json_is_absent(samples) && !json_is_boolean(samples))
        return FAIL(err, QUERN_ERR_FORMAT, "do_sample: not true or false");
    if (json_is_false(samples) && !dumped) TRY(qn_gguf_set_f32(gguf, SAMPLING_KEY("temp"), 0, err));

    for (size_t i = 0; i < COUNT(keyless); i++) {
        const json_t *value = qn_model_setting(json, keyless[i].name);
        if (!asks_for_nothing(value, keyless[i].low, keyless[i].high))
            TRY(keep_as_json(gguf, keyless[i].name, value, err));
    }
    return QUERN_OK;
}

QuernStatus qn_convert_sampling(Source *source, int context, QuernError *err) {
    json_t *json;
    TRY(qn_source_json(source, "generation_config.json", &json, err));
    const bool older = !json; /* models kept these in config.json, where transformers then looks */
    if (older) TRY(qn_json_load_optional(&json, source->name, "config.json", err));
    const QuernStatus status = convert(&source->gguf, json, older, context, err);
    json_decref(json);
    if (!status) return QUERN_OK;
    qn_error_prefix(err, older ? "config.json" : "generation_config.json");
    qn_error_prefix(err, source->name);
    return status;
}
