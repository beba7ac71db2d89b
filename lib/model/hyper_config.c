/* Hyper-parameters from config.json. */
#include <stdio.h>
#include <string.h>

#include "format/safetensors.h"
#include "model/param.h"

static bool config_name(char name[KEY_SIZE], const Param *p, int spelling) {
    const Text key = qn_spelling(p->config, spelling);
    if (key.data) snprintf(name, KEY_SIZE, "%.*s", (int)key.size, key.data);
    return key.data;
}

static const json_t *config_value(const json_t *config, const char *name) {
    const char *dot = strchr(name, '.');
    if (!dot) return json_object_get(config, name);
    return config_value(json_object_getn(config, name, dot - name), dot + 1);
}

static QuernStatus take_value(Hyper *h, const Param *p, const char *name, int index,
                              const json_t *value, QuernError *err) {
    const Text text = {json_string_value(value), json_string_length(value)};
    if (text.data) return qn_param_take_choice(h, p, name, index, text, err);
    if (p->kind == PARAM_BOOL && json_is_boolean(value))
        return qn_param_take_number(h, p, name, index, json_is_true(value), err);
    if (p->kind != PARAM_BOOL && json_is_number(value))
        return qn_param_take_number(h, p, name, index, json_number_value(value), err);
    return qn_param_refuse(h, p, name, err);
}

static QuernStatus take_json(Hyper *h, const Param *p, const char *name, const json_t *value,
                             QuernError *err) {
    if (p->kind == PARAM_GIVEN) {
        if (json_is_array(value) && !json_array_size(value)) return QUERN_OK;
        qn_param_fill(h, p, true);
        return p->field ? QUERN_OK
                        : FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: the key is not supported", name);
    }
    if (!json_is_array(value)) return take_value(h, p, name, WHOLE, value, err);
    TRY(qn_param_take_length(h, p, name, json_array_size(value), err));
    for (size_t i = 0; i < json_array_size(value); i++)
        TRY(take_value(h, p, name, (int)i, json_array_get(value, i), err));
    return QUERN_OK;
}

static bool take_default(Hyper *h, const Param *p, const ClassDefault *d) {
    while (d && d->field && d->field != p->field) d++;
    if (!d || !d->field) return false;
    qn_param_fill(h, p, d->value);
    return true;
}

/* As in transformers, a key that is left out gets its class's default and a null one does not,
 * unless it is a list that the class works out. */
static QuernStatus read_setting(Hyper *h, const Param *p, const ModelType *type,
                                const json_t *config, QuernError *err) {
    char name[KEY_SIZE];
    bool is_null = false;
    for (int i = 0; config_name(name, p, i); i++) {
        if (strchr(name, '#')) return QUERN_OK;
        const json_t *value = config_value(config, name);
        if (value && !json_is_null(value)) return take_json(h, p, name, value, err);
        is_null |= value && p->kind != PARAM_LAYERS;
    }
    if (!is_null && (take_default(h, p, type->defaults) || take_default(h, p, h->family->defaults)))
        return QUERN_OK;
    if (p->need != KEY_REQUIRED || !config_name(name, p, 0)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: a value is needed", name);
}

json_t *qn_config_get(const json_t *config, const char *name) {
    json_t *value = json_object_get(config, name);
    return json_is_null(value) ? NULL : value;
}

/* A model that also sees or hears keeps its text settings apart, but for these. */
static json_t *copy_text_settings(const json_t *config) {
    static const char *const outer[] = {
        "tie_word_embeddings", "quantization_config",  "is_causal", "transformers_weights",
        "configuration_files", "backbone_hidden_size", "embedding", "vision_config"};
    const json_t *text = json_object_get(config, "text_config");
    json_t *copy = json_deep_copy(json_is_object(text) ? text : config);
    for (size_t i = 0; copy && json_is_object(text) && i < COUNT(outer); i++) {
        json_t *value = qn_config_get(config, outer[i]);
        if (!value || !json_object_set(copy, outer[i], value)) continue;
        json_decref(copy);
        return NULL;
    }
    return copy;
}

/* Leaves one spelling for the rows to read. */
static QuernStatus respell(json_t *config, const Family *family, const ModelType *type,
                           QuernError *err) {
    if (type->rope && !qn_config_get(config, "rope_parameters") &&
        json_object_set_new(config, "rope_parameters", json_loads(type->rope, 0, NULL)))
        return FAIL_MEMORY(err);
    if (family->respell) TRY(family->respell(config, err));
    if (json_object_size(json_object_get(config, "quantization_config"))) {
        qn_error_set(err, QUERN_ERR_UNSUPPORTED, "quantization_config: the weights are quantized");
        qn_error_hint(err, "start from the model's F32, F16 or BF16 checkpoint");
        return QUERN_ERR_UNSUPPORTED;
    }
    /* The older name, which transformers prefers where both are given. */
    json_t *scaling = qn_config_get(config, "rope_scaling");
    if (scaling && (!json_is_object(scaling) || json_object_size(scaling)) &&
        json_object_set(config, "rope_parameters", scaling))
        return FAIL_MEMORY(err);
    const json_t *rope = qn_config_get(config, "rope_parameters");
    if (rope && !json_is_object(rope))
        return FAIL(err, QUERN_ERR_FORMAT, "rope_parameters or rope_scaling: not an object");
    return QUERN_OK;
}

/* What transformers reads for a model of any type. */
static QuernStatus check_common_settings(Hyper *h, const ModelType *type, json_t *config,
                                         QuernError *err) {
    static const Param params[] = {
        {ONLY(GIVEN), NULL, "per_layer_config"},
        {ONLY(GIVEN), NULL, "configuration_files"},
        {ONLY(CHOICE), NULL, "transformers_weights",
         .choices = SAFE_SINGLE_NAME "|" SAFE_INDEX_NAME},
    };
    const json_t *by_layer = json_object_get(config, "per_layer_config");
    if (json_is_object(by_layer) && !json_object_size(by_layer))
        json_object_del(config, "per_layer_config");
    for (size_t i = 0; i < COUNT(params); i++) TRY(read_setting(h, &params[i], type, config, err));
    return QUERN_OK;
}

static QuernStatus read_settings(Hyper *h, const ModelType *type, json_t *config, QuernError *err) {
    TRY(respell(config, h->family, type, err));
    TRY(check_common_settings(h, type, config, err));
    for (ParamWalk w = {0}; qn_next_param(h, &w);) TRY(read_setting(h, w.param, type, config, err));
    if (type->adjust) type->adjust(h);
    for (const Trait *const *trait = h->family->traits; *trait; trait++)
        if ((*trait)->convert) TRY((*trait)->convert(h, err));
    return qn_hyper_settle(h, err);
}

QuernStatus qn_hyper_of_type(Hyper *h, const Family *family, const ModelType *type,
                             const json_t *config, QuernError *err) {
    qn_hyper_init(h, family);
    h->config.given = true;
    json_t *copy = family->tower ? json_deep_copy(config) : copy_text_settings(config);
    const QuernStatus status = copy ? read_settings(h, type, copy, err) : FAIL_MEMORY(err);
    json_decref(copy);
    return status;
}

QuernStatus qn_hyper_from_config(Hyper *h, const json_t *config, QuernError *err) {
    const Family *family;
    const ModelType *type;
    TRY(qn_family_of_config(&family, &type, config, err));
    return qn_hyper_of_type(h, family, type, config, err);
}
