#include "model/source/peft_config.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "model/source/peft.h"
#include "tokenizer/regex.h"

enum { MAX_PATTERNS = 4096, MAX_PATTERN_BYTES = 1024 };

static const double max_alpha = 1e9;

typedef struct Pattern {
    Regex *regex;
    double value;
} Pattern;

/* Those that are read, that the tensors' names repeat, or that bear on training alone. */
static const char *const known_keys[] = {"peft_type",
                                         "r",
                                         "lora_alpha",
                                         "rank_pattern",
                                         "alpha_pattern",
                                         "use_rslora",
                                         "bias",
                                         "init_lora_weights",
                                         "target_parameters",
                                         "ensure_weight_tying",
                                         "target_modules",
                                         "exclude_modules",
                                         "layers_to_transform",
                                         "layers_pattern",
                                         "fan_in_fan_out",
                                         "auto_mapping",
                                         "base_model_name_or_path",
                                         "revision",
                                         "peft_version",
                                         "task_type",
                                         "inference_mode",
                                         "lora_dropout",
                                         "runtime_config",
                                         "megatron_core",
                                         "qalora_group_size",
                                         "eva_config",
                                         "corda_config",
                                         "astra_config",
                                         "loftq_config",
                                         "lora_ga_config",
                                         NULL};

static bool is_listed(const char *word, const char *const *list) {
    while (word && *list && strcmp(word, *list) != 0) list++;
    return word && *list;
}

/* As Python tests a value. */
static bool is_set(const json_t *value) {
    return json_is_true(value) || json_number_value(value) != 0 || json_string_length(value) ||
           json_array_size(value) || json_object_size(value);
}

static QuernStatus refuse(const char *key, const json_t *value, QuernError *err) {
    char *text = json_dumps(value, JSON_ENCODE_ANY);
    qn_error_set(err, QUERN_ERR_UNSUPPORTED, "%.64s: %.100s is not supported", key,
                 text ? text : "the value");
    qn_error_hint(err, "merge the adapter with peft's merge_and_unload(), and convert the result");
    free(text);
    return QUERN_ERR_UNSUPPORTED;
}

static QuernStatus check_settings(json_t *json, QuernError *err) {
    static const struct {
        const char *key, *values[4];
    } choices[] = {
        {"peft_type", {"LORA"}},
        {"bias", {"none"}},
        /* The others, such as PiSSA, change the base model's weights when the adapter loads. */
        {"init_lora_weights", {"gaussian", "eva", "orthogonal"}},
    };
    if (!json_is_string(json_object_get(json, "peft_type")))
        return FAIL(err, QUERN_ERR_FORMAT, "peft_type: a value is needed");
    const char *key;
    json_t *value;
    for (size_t i = 0; i < COUNT(choices); i++) {
        value = json_object_get(json, choices[i].key);
        if (json_is_string(value) && !is_listed(json_string_value(value), choices[i].values))
            return refuse(choices[i].key, value, err);
    }
    json_object_foreach(json, key, value) {
        if (is_set(value) && !is_listed(key, known_keys)) return refuse(key, value, err);
    }
    return QUERN_OK;
}

static QuernStatus take_number(double *number, const char *key, const json_t *value, double limit,
                               QuernError *err) {
    *number = json_number_value(value);
    if (json_is_number(value) && fabs(*number) <= limit) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: needs a number of at most %g", key, limit);
}

/* A pattern matches the end of a name, from a dot or from the start. */
static QuernStatus add_pattern(Buffer *patterns, const char *text, double value, QuernError *err) {
    char whole[MAX_PATTERN_BYTES + 16];
    if (strlen(text) > MAX_PATTERN_BYTES)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "a pattern has over %d bytes", MAX_PATTERN_BYTES);
    snprintf(whole, sizeof(whole), "^(.*\\.)?(%s)$", text);
    Pattern pattern = {.value = value};
    TRY(qn_regex_compile(&pattern.regex, text_of(whole), err));
    buffer_add(patterns, &pattern, sizeof(pattern));
    if (!patterns->failed) return QUERN_OK;
    qn_regex_free(pattern.regex);
    return FAIL_MEMORY(err);
}

static QuernStatus take_patterns(Buffer *patterns, const json_t *json, const char *key,
                                 double limit, QuernError *err) {
    json_t *object = json_object_get(json, key), *value;
    if ((is_set(object) && !json_is_object(object)) || json_object_size(object) > MAX_PATTERNS)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: needs an object of at most %d patterns", key,
                    MAX_PATTERNS);
    const char *text;
    json_object_foreach(object, text, value) {
        double number;
        TRY(take_number(&number, key, value, limit, err));
        const QuernStatus status = add_pattern(patterns, text, number, err);
        if (status) qn_error_prefix(err, key);
        TRY(status);
    }
    return QUERN_OK;
}

static QuernStatus take_settings(PeftConfig *c, QuernError *err) {
    const json_t *rank = json_object_get(c->json, "r");
    const json_t *alpha = json_object_get(c->json, "lora_alpha");
    TRY(check_settings(c->json, err));
    if (rank) TRY(take_number(&c->rank, "r", rank, MAX_LORA_RANK, err));
    if (alpha) TRY(take_number(&c->alpha, "lora_alpha", alpha, max_alpha, err));
    c->rank_stabilized = is_set(json_object_get(c->json, "use_rslora"));
    c->ties_adapters = is_set(json_object_get(c->json, "ensure_weight_tying"));
    TRY(take_patterns(&c->rank_patterns, c->json, "rank_pattern", MAX_LORA_RANK, err));
    return take_patterns(&c->alpha_patterns, c->json, "alpha_pattern", max_alpha, err);
}

QuernStatus qn_peft_config_load(PeftConfig *config, const char *path, QuernError *err) {
    *config = (PeftConfig){.rank = 8, .alpha = 8}; /* peft's defaults */
    TRY(qn_json_load(&config->json, path, err));
    const QuernStatus status = take_settings(config, err);
    if (status) qn_error_prefix(err, path);
    return status;
}

static void free_patterns(Buffer *list) {
    const Pattern *patterns = (const Pattern *)list->data;
    for (size_t i = 0; i < BUFFER_COUNT(*list, Pattern); i++) qn_regex_free(patterns[i].regex);
    free(list->data);
}

void qn_peft_config_free(PeftConfig *config) {
    free_patterns(&config->rank_patterns);
    free_patterns(&config->alpha_patterns);
    json_decref(config->json);
}

/* The first pattern that matches sets the value. */
static QuernStatus match(const Buffer *list, const char *name, double *value, QuernError *err) {
    const Pattern *patterns = (const Pattern *)list->data;
    RegexScratch *scratch = NULL;
    int found = 0;
    for (size_t i = 0; !found && i < BUFFER_COUNT(*list, Pattern); i++) {
        Range range;
        found = qn_regex_find(patterns[i].regex, &scratch, (const uint8_t *)name, strlen(name), 0,
                              &range);
        if (found) *value = patterns[i].value;
    }
    qn_regex_scratch_free(scratch);
    if (found >= 0) return QUERN_OK;
    return FAIL(err, QUERN_ERR_MEMORY,
                "%s: out of memory or steps in matching rank_pattern or alpha_pattern", name);
}

QuernStatus qn_peft_rank_and_alpha(const PeftConfig *config, const char *name, double *rank,
                                   double *alpha, QuernError *err) {
    *rank = config->rank;
    *alpha = config->alpha;
    TRY(match(&config->rank_patterns, name, rank, err));
    return match(&config->alpha_patterns, name, alpha, err);
}

bool qn_peft_targets_parameter(const PeftConfig *config, const char *name) {
    const json_t *targets = json_object_get(config->json, "target_parameters");
    const Text whole = text_of(name);
    for (size_t i = 0; i < json_array_size(targets); i++) {
        const Text target = text_of_json(json_array_get(targets, i));
        if (!text_ends(whole, target)) continue;
        if (target.size == whole.size || name[whole.size - target.size - 1] == '.') return true;
    }
    return false;
}
