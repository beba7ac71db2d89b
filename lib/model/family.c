/* The list of families, and the walk through the tensors that a model of one may have. */
#include "model/tower.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define FAMILY(name) extern const Family qn_##name;
#include "model/families/list.h"
#include "model/towers/list.h"
#undef FAMILY

static const Family *const families[] = {
#define FAMILY(name) &qn_##name,
#include "model/families/list.h"
};

static const Family *const towers[] = {
#include "model/towers/list.h"
#undef FAMILY
};

const Family *qn_family_at(size_t index) {
    return index < COUNT(families) ? families[index] : NULL;
}

Text qn_spelling(const char *list, int index) {
    for (; list && index; index--) {
        list = strchr(list, '|');
        if (list) list++;
    }
    return (Text){list, list ? strcspn(list, "|") : 0};
}

void qn_list_add(char list[LIST_SIZE], const char *item) {
    const size_t used = strlen(list);
    snprintf(list + used, LIST_SIZE - used, "%s%s", used ? ", " : "", item);
}

QuernStatus qn_family_named(const Family **family, Text name, QuernError *err) {
    char known[LIST_SIZE] = "";
    for (size_t i = 0; i < COUNT(families); i++) {
        if (!families[i]->forward) continue; /* it only converts, for another of its name */
        *family = families[i];
        if (text_equal(name, text_of(families[i]->name))) return QUERN_OK;
        qn_list_add(known, families[i]->name);
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "architecture '%.*s' is not supported; quern has %s",
                (int)MIN(name.size, 64), name.data, known);
}

QuernStatus qn_tower_named(const Family **family, Text projector, QuernError *err) {
    char known[LIST_SIZE] = "";
    for (size_t i = 0; i < COUNT(towers); i++) {
        *family = towers[i];
        if (text_equal(projector, text_of(towers[i]->tower->projector))) return QUERN_OK;
        qn_list_add(known, towers[i]->tower->projector);
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "projector type '%.*s' is not supported; quern has %s",
                (int)MIN(projector.size, 64), projector.data, known);
}

static QuernStatus find_type(const Family **family, const ModelType **type, const json_t *config,
                             const Family *const *list, size_t count, QuernError *err) {
    const char *name = json_string_value(json_object_get(config, "model_type"));
    if (!name) return FAIL(err, QUERN_ERR_FORMAT, "model_type: a value is needed");
    char known[LIST_SIZE] = "", item[64];
    for (size_t i = 0; i < count; i++) {
        *family = list[i];
        for (*type = list[i]->types; (*type)->name; ++*type) {
            if ((*type)->fits && !(*type)->fits(config)) continue;
            Text spelling;
            for (int j = 0; (spelling = qn_spelling((*type)->name, j)).data; j++) {
                snprintf(item, sizeof(item), "%.*s", (int)spelling.size, spelling.data);
                if (!strcmp(item, name)) return QUERN_OK;
                if (!j) qn_list_add(known, item);
            }
        }
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%smodel_type '%.64s' is not supported; quern has %s",
                list == towers ? "the vision tower of " : "", name, known);
}

QuernStatus qn_family_of_config(const Family **family, const ModelType **type, const json_t *config,
                                QuernError *err) {
    return find_type(family, type, config, families, COUNT(families), err);
}

QuernStatus qn_tower_of_config(const Family **family, const ModelType **type, const json_t *config,
                               QuernError *err) {
    if (!json_is_object(json_object_get(config, "vision_config")))
        return FAIL(err, QUERN_ERR_FORMAT, "has no vision tower: config.json has no vision_config");
    return find_type(family, type, config, towers, COUNT(towers), err);
}

/* Moves to the next row of any trait, and round to the next layer after the last. */
static bool next_row(const Hyper *h, Slot *slot, int first_layer, int end_layer) {
    const Trait *const *traits = h->family->traits;
    if (slot->row)
        slot->row++;
    else
        *slot = (Slot){.row = traits[0]->tensors, .layer = first_layer};
    while (!slot->row || !slot->row->role) {
        if (!traits[++slot->trait]) {
            slot->trait = 0;
            slot->layer++;
        }
        if (slot->layer == end_layer) return false;
        slot->row = traits[slot->trait]->tensors;
    }
    return true;
}

static Presence presence_of(const Hyper *h, const Slot *slot) {
    const Trait *const *trait = &h->family->traits[slot->trait];
    const bool in_layers = strchr(slot->row->name, '#');
    if (in_layers != (slot->layer >= 0)) return ABSENT;
    for (const Trait *const *later = trait + 1; *later; later++)
        for (const TensorRow *row = (*later)->tensors; row && row->role; row++)
            if (row->role == slot->row->role) return ABSENT;
    return (*trait)->presence ? (*trait)->presence(h, slot->layer, slot->row->role) : NEEDED;
}

void qn_spell_name(char *out, size_t size, Text pattern, int layer, int expert,
                   const char *const endings[2]) {
    const bool bare = pattern.size && pattern.data[pattern.size - 1] == '$';
    size_t used = 0;
    if (bare) pattern.size--;
    for (size_t i = 0; i < pattern.size && used + 1 < size; i++) {
        const char c = pattern.data[i];
        if (c == '#' || c == '@')
            used += snprintf(out + used, size - used, "%d", c == '#' ? layer : expert);
        else
            out[used++] = c == '{' ? pattern.data[i + 1 + expert] : c;
        if (c == '{') i += strcspn(pattern.data + i, "}");
    }
    if (used < size) snprintf(out + used, size - used, "%s", endings[bare]);
}

static bool next_slot(const Hyper *h, Slot *slot, int first_layer, int end_layer) {
    static const char *const endings[2][2] = {{".weight", ""}, {".bias", "_bias"}};
    /* A weight's bias comes right after it. Otherwise move on to a row that this model has. */
    slot->is_bias = slot->row && !slot->is_bias && slot->row->flags & (BIAS | MAYBE_BIAS);
    if (!slot->is_bias) {
        do {
            if (!next_row(h, slot, first_layer, end_layer)) return false;
        } while (presence_of(h, slot) == ABSENT);
    }

    const TensorRow *row = slot->row;
    slot->optional = row->flags & OPTIONAL || (slot->is_bias && row->flags & MAYBE_BIAS) ||
                     presence_of(h, slot) == ALLOWED;
    slot->stored_layer = row->stored_layer ? row->stored_layer(h, slot->layer) : slot->layer;
    qn_spell_name(slot->name, sizeof(slot->name), qn_spelling(row->name, 0), slot->layer, 0,
                  endings[slot->is_bias]);
    qn_spell_name(slot->checkpoint_name, sizeof(slot->checkpoint_name),
                  qn_spelling(row->checkpoint_name ? row->checkpoint_name : row->name, 0),
                  slot->stored_layer, 0, endings[slot->is_bias]);

    Hyper room;
    const Hyper *sizes = qn_layer_hyper(h, slot->layer, &room);
    slot->n_dims = 0;
    const int first_dim =
        slot->is_bias && row->dims[1] ? 1 : 0; /* a matrix's bias has no columns */
    for (int i = first_dim; i < GGUF_MAX_DIMS && row->dims[i]; i++)
        slot->dims[slot->n_dims++] = hyper_int(sizes, row->dims[i]);
    for (int i = slot->n_dims; i < GGUF_MAX_DIMS; i++) slot->dims[i] = 1;
    return true;
}

bool qn_any_layer_has(const Hyper *h, const Gguf *gguf, const char *name) {
    for (int layer = 0; layer < h->n_layers + h->n_mtp_layers; layer++) {
        char whole[GGUF_MAX_NAME + 1];
        snprintf(whole, sizeof(whole), "blk.%d.%s.weight", layer, name);
        if (qn_gguf_tensor(gguf, whole)) return true;
    }
    return false;
}

bool qn_next_slot(const Hyper *h, Slot *slot) {
    return next_slot(h, slot, -1, h->n_layers);
}

/* Of several prediction layers only the first drafts. */
bool qn_next_mtp_slot(const Hyper *h, Slot *slot) {
    return h->n_mtp_layers && h->family->mtp_layer &&
           next_slot(h, slot, h->n_layers, h->n_layers + 1);
}

static void spell_shape(char list[LIST_SIZE], int n_dims, const int64_t *dims) {
    for (int i = 0; i < n_dims; i++) {
        char number[24];
        snprintf(number, sizeof(number), "%" PRId64, dims[i]);
        qn_list_add(list, number);
    }
}

QuernStatus qn_check_shape(const char *name, int n_dims, const int64_t *dims, int n_wanted,
                           const int64_t *wanted, QuernError *err) {
    if (n_dims == n_wanted && !memcmp(dims, wanted, n_dims * sizeof(*dims))) return QUERN_OK;
    char has[LIST_SIZE] = "", needs[LIST_SIZE] = "";
    spell_shape(has, n_dims, dims);
    spell_shape(needs, n_wanted, wanted);
    return FAIL(err, QUERN_ERR_FORMAT, "%s: the shape is [%s], but the model's settings need [%s]",
                name, has, needs);
}

QuernStatus qn_refuse_tensor(const Hyper *h, const char *name, QuernError *err) {
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: a %s model of %d layers has no such tensor", name,
                h->family->name, h->n_layers);
}
