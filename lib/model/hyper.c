/* Walks a family's rows of hyper-parameters: from a GGUF, from config.json, and into a GGUF. */
#include "model/hyper.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "model/family.h"

/* These loop with `trait` and `p`. */
#define EACH_TRAIT(h) for (const Trait *const *trait = (h)->family->traits; *trait; trait++)
#define EACH_PARAM(h)                                                                              \
    EACH_TRAIT(h) for (const Param *p = (*trait)->params; p && (p->key || p->config); p++)

enum { NAME_SIZE = 128 };

/* Entry `index` of "first|second"; its data is NULL past the end. */
static Text list_entry(const char *list, int index) {
    for (; list && index; index--) {
        list = strchr(list, '|');
        if (list) list++;
    }
    return (Text){list, list ? strcspn(list, "|") : 0};
}

/* Each has "ARCHITECTURE.key" or "key" in `name` if it returns true. */
static bool key_name(char name[NAME_SIZE], const Hyper *h, const Param *p, int spelling) {
    const Text key = list_entry(p->key, spelling);
    if (key.data) snprintf(name, NAME_SIZE, "%s.%.*s", h->family->name, (int)key.size, key.data);
    return key.data;
}

static bool config_name(char name[NAME_SIZE], const Param *p, int spelling) {
    const Text key = list_entry(p->config, spelling);
    if (key.data) snprintf(name, NAME_SIZE, "%.*s", (int)key.size, key.data);
    return key.data;
}

/* Fields. `layer` matters to PARAM_LAYERS alone, and is 0 for the others. */

static void store(Hyper *h, const Param *p, int layer, double value) {
    void *field = (char *)h + p->field;
    if (!p->field) return;
    switch (p->kind) {
    case PARAM_INT:
    case PARAM_CHOICE: *(int *)field = (int)value; break;
    case PARAM_REAL: *(float *)field = (float)value; break;
    case PARAM_BOOL:
    case PARAM_GIVEN:
    case PARAM_LAYERS: ((bool *)field)[layer] = value != 0; break;
    }
}

static double load(const Hyper *h, const Param *p, int layer) {
    const void *field = (const char *)h + p->field;
    if (p->kind == PARAM_INT || p->kind == PARAM_CHOICE) return *(const int *)field;
    if (p->kind == PARAM_REAL) return *(const float *)field;
    return ((const bool *)field)[layer];
}

static int n_values(const Param *p, int n_layers) {
    return p->kind == PARAM_LAYERS ? n_layers : 1;
}

static void store_all(Hyper *h, const Param *p, double value) {
    for (int i = 0; i < n_values(p, MAX_LAYERS); i++) store(h, p, i, value);
}

void qn_hyper_init(Hyper *h, const Family *family) {
    memset(h, 0, sizeof(*h));
    h->family = family;
    EACH_PARAM(h) store_all(h, p, p->fallback);
}

QuernStatus qn_hyper_settle(Hyper *h, QuernError *err) {
    EACH_TRAIT(h) {
        if ((*trait)->settle) TRY((*trait)->settle(h, err));
    }
    return QUERN_OK;
}

/* Checking values, whichever file they come from. */

static QuernStatus wrong_kind(const Hyper *h, const Param *p, const char *name, QuernError *err) {
    static const char *const kinds[] = {[PARAM_INT] = "a whole number",
                                        [PARAM_REAL] = "a number",
                                        [PARAM_BOOL] = "true or false",
                                        [PARAM_CHOICE] = "a string"};
    if (p->kind != PARAM_LAYERS)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: not %s", name, kinds[p->kind]);
    return FAIL(err, QUERN_ERR_FORMAT, "%s: not a list with an entry for each of %d layers", name,
                h->n_layers);
}

static QuernStatus take_number(Hyper *h, const Param *p, const char *name, double value,
                               QuernError *err) {
    if (p->kind == PARAM_INT && value != floor(value)) return wrong_kind(h, p, name, err);
    if (p->kind == PARAM_BOOL && value != 0 && value != 1) return wrong_kind(h, p, name, err);
    const bool fits = value >= p->min && value <= p->max;
    if (p->kind == PARAM_BOOL) {
        if (!fits && !p->field)
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: %s is not supported", name,
                        value ? "true" : "false");
    } else if (!fits && p->min == p->max) {
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: %.10g is not supported, only %.10g", name,
                    value, p->min);
    } else if (!fits) {
        return FAIL(err, QUERN_ERR_FORMAT, "%s: %.10g is not between %.10g and %.10g", name, value,
                    p->min, p->max);
    }
    store(h, p, 0, value);
    return QUERN_OK;
}

static QuernStatus take_choice(Hyper *h, const Param *p, const char *name, int layer, Text value,
                               QuernError *err) {
    Text choice;
    for (int i = 0; (choice = list_entry(p->choices, i)).data; i++) {
        if (choice.size != value.size || memcmp(choice.data, value.data, value.size) != 0) continue;
        store(h, p, layer, i);
        return QUERN_OK;
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: '%.*s' is not supported; quern has %s", name,
                (int)MIN(value.size, 64), value.data, p->choices);
}

/* From a GGUF */

static QuernStatus read_key(Hyper *h, const Param *p, const Gguf *gguf, QuernError *err) {
    char name[NAME_SIZE];
    const GgufKey *key = NULL;
    for (int i = 0; !key && key_name(name, h, p, i); i++) key = qn_gguf_key(gguf, name);
    if (!key) {
        if (p->need != KEY_REQUIRED || !key_name(name, h, p, 0)) return QUERN_OK;
        return FAIL(err, QUERN_ERR_FORMAT, "%s: the key is missing", name);
    }
    if (key->is_array != (p->kind == PARAM_LAYERS) ||
        key->count != (size_t)n_values(p, h->n_layers))
        return wrong_kind(h, p, name, err);

    Text text;
    double number;
    if (p->kind == PARAM_CHOICE)
        return qn_gguf_text(key, 0, &text) ? take_choice(h, p, name, 0, text, err)
                                           : wrong_kind(h, p, name, err);
    for (size_t i = 0; i < key->count; i++) {
        if (!qn_gguf_real(key, i, &number)) return wrong_kind(h, p, name, err);
        if (p->kind != PARAM_LAYERS) return take_number(h, p, name, number, err);
        store(h, p, (int)i, number);
    }
    return QUERN_OK;
}

/* Most files leave the vocabulary's size to be seen from the embeddings. */
static QuernStatus find_vocab(Hyper *h, const Gguf *gguf, QuernError *err) {
    const GgufTensor *embeddings = qn_gguf_tensor(gguf, "token_embd.weight");
    if (!embeddings) return FAIL(err, QUERN_ERR_FORMAT, "token_embd.weight: the tensor is missing");
    const int64_t rows = embeddings->dims[1];
    if (rows < 1 || rows > MAX_VOCAB)
        return FAIL(err, QUERN_ERR_FORMAT, "token_embd.weight: %lld rows is not between 1 and %d",
                    (long long)rows, MAX_VOCAB);
    const GgufKey *tokens = qn_gguf_key(gguf, "tokenizer.ggml.tokens");
    if (tokens && tokens->count != (size_t)rows)
        return FAIL(err, QUERN_ERR_FORMAT, "token_embd.weight: %lld rows for %zu tokens",
                    (long long)rows, tokens->count);
    if (!h->vocab) h->vocab = (int)rows;
    return QUERN_OK;
}

QuernStatus qn_hyper_from_gguf(Hyper *h, const Gguf *gguf, QuernError *err) {
    Text name;
    const Family *family;
    if (qn_gguf_text(qn_gguf_key(gguf, "general.type"), 0, &name) &&
        (name.size != 5 || memcmp(name.data, "model", 5) != 0))
        return FAIL(err, QUERN_ERR_FORMAT, "general.type is '%.*s', not a model",
                    (int)MIN(name.size, 64), name.data);
    if (!qn_gguf_text(qn_gguf_key(gguf, "general.architecture"), 0, &name))
        return FAIL(err, QUERN_ERR_FORMAT, "general.architecture: the key is missing");
    TRY(qn_family_named(&family, name, err));
    qn_hyper_init(h, family);
    EACH_PARAM(h) TRY(read_key(h, p, gguf, err));
    TRY(find_vocab(h, gguf, err));
    return qn_hyper_settle(h, err);
}

/* From config.json */

static const json_t *config_value(const json_t *config, const char *name) {
    const char *dot = strchr(name, '.');
    if (!dot) return json_object_get(config, name);
    return config_value(json_object_getn(config, name, dot - name), dot + 1);
}

static QuernStatus take_json_choice(Hyper *h, const Param *p, const char *name, int layer,
                                    const json_t *value, QuernError *err) {
    if (!json_is_string(value)) return wrong_kind(h, p, name, err);
    return take_choice(h, p, name, layer,
                       (Text){json_string_value(value), json_string_length(value)}, err);
}

static QuernStatus take_json(Hyper *h, const Param *p, const char *name, const json_t *value,
                             QuernError *err) {
    if (p->kind == PARAM_GIVEN) {
        if (!p->field)
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: the key is not supported", name);
        store(h, p, 0, true);
        return QUERN_OK;
    }
    if (p->kind == PARAM_CHOICE) return take_json_choice(h, p, name, 0, value, err);
    if (p->kind == PARAM_LAYERS) {
        if (json_array_size(value) != (size_t)h->n_layers) return wrong_kind(h, p, name, err);
        for (int i = 0; i < h->n_layers; i++)
            TRY(take_json_choice(h, p, name, i, json_array_get(value, i), err));
        return QUERN_OK;
    }
    if (p->kind == PARAM_BOOL && json_is_boolean(value))
        return take_number(h, p, name, json_is_true(value), err);
    if (p->kind != PARAM_BOOL && json_is_number(value))
        return take_number(h, p, name, json_number_value(value), err);
    return wrong_kind(h, p, name, err);
}

/* As in transformers, a key that is left out gets its class's default and a null one does not. */
static QuernStatus read_setting(Hyper *h, const Param *p, const ModelType *type,
                                const json_t *config, QuernError *err) {
    char name[NAME_SIZE];
    bool is_null = false;
    for (int i = 0; config_name(name, p, i); i++) {
        const json_t *value = config_value(config, name);
        if (value && !json_is_null(value)) return take_json(h, p, name, value, err);
        is_null |= value != NULL;
    }
    for (const ClassDefault *d = type->defaults; d->field && !is_null; d++) {
        if (d->field != p->field) continue;
        store_all(h, p, d->value);
        return QUERN_OK;
    }
    if (p->need != KEY_REQUIRED || !config_name(name, p, 0)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: a value is needed", name);
}

QuernStatus qn_hyper_from_config(Hyper *h, const json_t *config, QuernError *err) {
    const char *name = json_string_value(json_object_get(config, "model_type"));
    const Family *family;
    const ModelType *type;
    if (!name) return FAIL(err, QUERN_ERR_FORMAT, "model_type: a value is needed");
    TRY(qn_family_of_type(&family, &type, name, err));
    const json_t *rope = json_object_get(config, "rope_parameters");
    if (rope && !json_is_null(rope) && !json_is_object(rope))
        return FAIL(err, QUERN_ERR_FORMAT, "rope_parameters or rope_scaling: not an object");
    qn_hyper_init(h, family);
    EACH_PARAM(h) TRY(read_setting(h, p, type, config, err));
    if (type->adjust) type->adjust(h);
    EACH_TRAIT(h) {
        if ((*trait)->convert) TRY((*trait)->convert(h, err));
    }
    return qn_hyper_settle(h, err);
}

/* Into a GGUF */

static bool is_default(const Hyper *h, const Param *p) {
    for (int i = 0; i < n_values(p, h->n_layers); i++)
        if ((float)load(h, p, i) != (float)p->fallback) return false;
    return true;
}

static QuernStatus write_key(const Hyper *h, const Param *p, Gguf *gguf, QuernError *err) {
    static const GgufType types[] = {[PARAM_INT] = GGUF_U32,
                                     [PARAM_REAL] = GGUF_F32,
                                     [PARAM_BOOL] = GGUF_BOOL,
                                     [PARAM_CHOICE] = GGUF_STRING,
                                     [PARAM_LAYERS] = GGUF_BOOL};
    char name[NAME_SIZE];
    if (!p->field || !key_name(name, h, p, 0) || (p->need == KEY_RARE && is_default(h, p)))
        return QUERN_OK;
    GgufKey key = {name, types[p->kind], p->kind == PARAM_LAYERS, n_values(p, h->n_layers),
                   (const char *)h + p->field};
    Text choice;
    if (p->kind == PARAM_CHOICE) {
        choice = list_entry(p->choices, hyper_int(h, p->field));
        key.data = &choice;
    }
    return qn_gguf_set(gguf, key, err);
}

QuernStatus qn_hyper_write(const Hyper *h, Gguf *gguf, QuernError *err) {
    TRY(qn_gguf_set_string(gguf, "general.architecture", h->family->name, err));
    TRY(qn_gguf_set_string(gguf, "general.type", "model", err));
    EACH_PARAM(h) TRY(write_key(h, p, gguf, err));
    return QUERN_OK;
}
