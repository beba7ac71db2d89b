/* Walks a family's rows of hyper-parameters, and checks their values. */
#include "model/hyper.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/param.h"

static bool is_row(const Param *p) {
    return p && (p->key || p->config);
}

static bool replaces(const Param *later, const Param *p) {
    if (p->field && p->field == later->field) return true;
    if (p->key || later->key) return p->key && later->key && !strcmp(p->key, later->key);
    return !strcmp(p->config, later->config);
}

static bool is_replaced(const Trait *const *later, const Param *p) {
    for (; *later; later++)
        for (const Param *other = (*later)->params; is_row(other); other++)
            if (replaces(other, p)) return true;
    return false;
}

/* The walk takes the family's traits, then the rows that all of text have, and ends at -1. */
bool qn_next_param(const Hyper *h, ParamWalk *w) {
    const Trait *const *traits = h->family->traits;
    const Param *last = h->family->tower ? NULL : qn_embedding_params;
    while (w->trait >= 0) {
        const Trait *trait = traits[w->trait];
        if (w->param)
            w->param++;
        else
            w->param = trait ? trait->params : last;
        if (!is_row(w->param))
            *w = (ParamWalk){.trait = trait ? w->trait + 1 : -1};
        else if (!is_replaced(trait ? traits + w->trait + 1 : traits, w->param))
            return true;
    }
    return false;
}

bool qn_param_key(char name[KEY_SIZE], const Hyper *h, const Param *p, int spelling) {
    const Text key = qn_spelling(p->key, spelling);
    if (!key.data) return false;
    if (*key.data == '/')
        snprintf(name, KEY_SIZE, "%.*s", (int)key.size - 1, key.data + 1);
    else
        snprintf(name, KEY_SIZE, "%s.%.*s", h->family->name, (int)key.size, key.data);
    return true;
}

/* Fields */

static int count_for(const Param *p, int n_layers) {
    if (!is_list(p)) return 1;
    return p->length ? p->length : n_layers;
}

static void store(Hyper *h, const Param *p, int index, double value) {
    void *field = (char *)h + p->field;
    assert(index >= 0 && index < count_for(p, MAX_LAYERS));
    if (!p->field) return;
    switch (p->kind) {
    case PARAM_INT:
    case PARAM_INTS:
    case PARAM_CHOICE: ((int *)field)[index] = (int)value; break;
    case PARAM_REAL:
    case PARAM_REALS: ((float *)field)[index] = (float)value; break;
    case PARAM_BOOL:
    case PARAM_GIVEN:
    case PARAM_LAYERS: ((bool *)field)[index] = value != 0; break;
    }
}

double qn_param_value(const Hyper *h, const Param *p, int index) {
    const void *field = (const char *)h + p->field;
    if (p->kind == PARAM_INT || p->kind == PARAM_INTS || p->kind == PARAM_CHOICE)
        return ((const int *)field)[index];
    if (p->kind == PARAM_REAL || p->kind == PARAM_REALS) return ((const float *)field)[index];
    return ((const bool *)field)[index];
}

int qn_param_count(const Hyper *h, const Param *p) {
    return count_for(p, h->n_layers);
}

void qn_param_fill(Hyper *h, const Param *p, double value) {
    for (int i = 0; i < count_for(p, MAX_LAYERS); i++)
        store(h, p, i, value_from_number(p, value, i));
}

void qn_hyper_init(Hyper *h, const Family *family) {
    memset(h, 0, sizeof(*h));
    h->family = family;
    h->one = 1;
    for (ParamWalk w = {0}; qn_next_param(h, &w);) qn_param_fill(h, w.param, w.param->fallback);
}

QuernStatus qn_hyper_settle(Hyper *h, QuernError *err) {
    for (const Trait *const *trait = h->family->traits; *trait; trait++)
        if ((*trait)->settle) TRY((*trait)->settle(h, err));
    /* Zero the lists past the last layer, so that one model gives one Hyper however they were
     * spelled. */
    for (ParamWalk w = {0}; qn_next_param(h, &w);)
        for (int i = qn_param_count(h, w.param); i < count_for(w.param, MAX_LAYERS); i++)
            store(h, w.param, i, 0);
    for (int layer = 0; h->family->vary && layer < h->n_layers; layer++) {
        Hyper varied = *h;
        TRY(h->family->vary(&varied, layer, err));
    }
    return QUERN_OK;
}

const Hyper *qn_layer_hyper(const Hyper *h, int layer, Hyper *room) {
    if (!h->family->vary || layer < 0) return h;
    *room = *h;
    (void)h->family->vary(room, layer, NULL); /* settling has seen it succeed */
    return room;
}

bool qn_is_mtp_tensor(const Hyper *h, const char *name) {
    const int layer = qn_tensor_layer(name);
    return layer >= h->n_layers && layer < h->n_layers + h->n_mtp_layers;
}

/* Checking values, whichever file they come from. */

QuernStatus qn_param_refuse(const Hyper *h, const Param *p, const char *name, QuernError *err) {
    static const char *const kinds[] = {
        [PARAM_INT] = "a whole number",  [PARAM_REAL] = "a number",
        [PARAM_BOOL] = "true or false",  [PARAM_CHOICE] = "a string",
        [PARAM_LAYERS] = "an entry",     [PARAM_GIVEN] = "a value",
        [PARAM_INTS] = "a whole number", [PARAM_REALS] = "a number"};
    if (!is_list(p)) return FAIL(err, QUERN_ERR_FORMAT, "%s: not %s", name, kinds[p->kind]);
    if (p->length)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: not a list with %s in each of at most %d places",
                    name, kinds[p->kind], p->length);
    return FAIL(err, QUERN_ERR_FORMAT, "%s: not a list with %s for each of %d layers", name,
                kinds[p->kind], h->n_layers);
}

QuernStatus qn_param_take_length(const Hyper *h, const Param *p, const char *name, size_t length,
                                 QuernError *err) {
    const bool fits = p->length ? length <= (size_t)p->length : length == (size_t)h->n_layers;
    return is_list(p) && fits ? QUERN_OK : qn_param_refuse(h, p, name, err);
}

static QuernStatus check_range(const Param *p, const char *name, double value, QuernError *err) {
    if (value >= p->min && value <= p->max) return QUERN_OK;
    if (p->kind == PARAM_BOOL && p->field) return QUERN_OK;
    if (p->kind == PARAM_BOOL)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: %s is not supported", name,
                    value ? "true" : "false");
    if (p->min == p->max)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: %.10g is not supported, only %.10g", name,
                    value, p->min);
    return FAIL(err, QUERN_ERR_FORMAT, "%s: %.10g is not between %.10g and %.10g", name, value,
                p->min, p->max);
}

static bool kind_takes(const Param *p, double value) {
    switch (p->kind) {
    case PARAM_CHOICE: return false;
    case PARAM_REAL:
    case PARAM_REALS: return true;
    case PARAM_BOOL: return value == 0 || value == 1;
    case PARAM_LAYERS: return value == floor(value) && value >= 0 && value <= MAX_TRAINED_CONTEXT;
    default: return value == floor(value);
    }
}

QuernStatus qn_param_take_number(Hyper *h, const Param *p, const char *name, int index,
                                 double value, QuernError *err) {
    if (!kind_takes(p, value) || (p->length && index == WHOLE))
        return qn_param_refuse(h, p, name, err);
    if (p->kind != PARAM_LAYERS) TRY(check_range(p, name, value, err));
    if (index == WHOLE)
        qn_param_fill(h, p, value);
    else
        store(h, p, index, value);
    return QUERN_OK;
}

QuernStatus qn_param_take_choice(Hyper *h, const Param *p, const char *name, int index, Text value,
                                 QuernError *err) {
    if (p->kind != (index == WHOLE ? PARAM_CHOICE : PARAM_LAYERS))
        return qn_param_refuse(h, p, name, err);
    Text choice;
    for (int i = 0; (choice = qn_spelling(p->choices, i)).data; i++) {
        if (!text_equal(choice, value)) continue;
        store(h, p, MAX(index, 0), i);
        return QUERN_OK;
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: '%.*s' is not supported; quern has %s", name,
                (int)MIN(value.size, 64), value.data, p->choices);
}
