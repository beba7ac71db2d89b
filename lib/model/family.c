#include "model/family.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

extern const Family qn_gpt2, qn_llama, qn_qwen2, qn_qwen3;

static const Family *const families[] = {
    &qn_gpt2,
    &qn_llama,
    &qn_qwen2,
    &qn_qwen3,
};

void qn_list_add(char list[LIST_SIZE], const char *item) {
    const size_t used = strlen(list);
    snprintf(list + used, LIST_SIZE - used, "%s%s", used ? ", " : "", item);
}

QuernStatus qn_family_named(const Family **family, Text name, QuernError *err) {
    char known[LIST_SIZE] = "";
    for (size_t i = 0; i < COUNT(families); i++) {
        *family = families[i];
        if (strlen(families[i]->name) == name.size &&
            !memcmp(families[i]->name, name.data, name.size))
            return QUERN_OK;
        qn_list_add(known, families[i]->name);
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "architecture '%.*s' is not supported; quern has %s",
                (int)MIN(name.size, 64), name.data, known);
}

QuernStatus qn_family_of_type(const Family **family, const ModelType **type, const char *name,
                              QuernError *err) {
    char known[LIST_SIZE] = "";
    for (size_t i = 0; i < COUNT(families); i++) {
        *family = families[i];
        for (*type = families[i]->types; (*type)->name; ++*type) {
            if (!strcmp((*type)->name, name)) return QUERN_OK;
            qn_list_add(known, (*type)->name);
        }
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "model_type '%.64s' is not supported; quern has %s",
                name, known);
}

/* Moves to the next row of any trait, and round to the next layer after the last. */
static bool next_row(const Hyper *h, Slot *slot) {
    const Trait *const *traits = h->family->traits;
    if (slot->row)
        slot->row++;
    else
        *slot = (Slot){.row = traits[0]->tensors, .layer = -1};
    while (!slot->row || !slot->row->role) {
        if (!traits[++slot->trait]) {
            slot->trait = 0;
            slot->layer++;
        }
        if (slot->layer == h->n_layers) return false;
        slot->row = traits[slot->trait]->tensors;
    }
    return true;
}

static bool in_layers(const TensorRow *row) {
    return strchr(row->name, '#');
}

static void spell_name(char *out, size_t size, const char *pattern, const Slot *slot) {
    const char *mark = strchr(pattern, '#'), *suffix = slot->is_bias ? "bias" : "weight";
    if (mark)
        snprintf(out, size, "%.*s%d%s.%s", (int)(mark - pattern), pattern, slot->layer, mark + 1,
                 suffix);
    else
        snprintf(out, size, "%s.%s", pattern, suffix);
}

bool qn_next_slot(const Hyper *h, Slot *slot) {
    slot->is_bias = slot->row && !slot->is_bias && slot->row->flags & (BIAS | MAYBE_BIAS);
    for (bool found = slot->is_bias; !found; found = in_layers(slot->row) == (slot->layer >= 0))
        if (!next_row(h, slot)) return false;

    const TensorRow *row = slot->row;
    slot->optional = row->flags & OPTIONAL || (slot->is_bias && row->flags & MAYBE_BIAS);
    spell_name(slot->name, sizeof(slot->name), row->name, slot);
    spell_name(slot->checkpoint_name, sizeof(slot->checkpoint_name),
               row->checkpoint_name ? row->checkpoint_name : row->name, slot);
    slot->n_dims = 0;
    for (int i = slot->is_bias && row->dims[1]; i < GGUF_MAX_DIMS && row->dims[i]; i++)
        slot->dims[slot->n_dims++] = hyper_int(h, row->dims[i]);
    for (int i = slot->n_dims; i < GGUF_MAX_DIMS; i++) slot->dims[i] = 1;
    return true;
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
