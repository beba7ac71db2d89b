/* Finding the weights to adapt, by their names in a GGUF file or in a checkpoint. */
#include <stdio.h>

#include "model/family.h"
#include "train/pairs.h"

WeightId qn_adaptable_weight(const Graph *g, const char *name) {
    for (WeightId id = 1; id < g->n_weights; id++) {
        const Weight *w = &g->weights[id];
        if (strcmp(w->name, name) != 0) continue;
        return w->uses == USE_MATRIX || !strcmp(name, "token_embd.weight") ? id : 0;
    }
    return 0;
}

/* Whether `name` is `ending`, or has it after a dot. */
static bool ends_with_parts(Text name, Text ending) {
    return text_ends(name, ending) &&
           (name.size == ending.size || name.data[name.size - ending.size - 1] == '.');
}

static Text without_suffix(Text name) {
    if (text_ends(name, TEXT(".weight"))) name.size -= TEXT(".weight").size;
    return name;
}

typedef bool Matcher(const Slot *slot, Text target);

/* Routers stay as they are, since a change to one moves tokens between experts at a stroke. */
static bool is_default(const Slot *slot, Text target) {
    const Role role = slot->row->role;
    return (text_equal(target, TEXT("all")) || text_equal(target, TEXT("all-linear"))) &&
           slot->layer >= 0 && role != ROUTER && role != SHARED_ROUTER;
}

static bool has_gguf_name(const Slot *slot, Text target) {
    return ends_with_parts(without_suffix(text_of(slot->name)), target);
}

/* The table's names lack the checkpoint's prefix, which a target may have. */
static bool has_peft_name(const Slot *slot, Text target) {
    char name[CHECKPOINT_NAME_SIZE];
    Text pattern;
    for (int i = 0; (pattern = qn_spelling(slot->row->checkpoint_name, i)).data; i++) {
        qn_spell_name(name, sizeof(name), pattern, slot->layer, 0, (const char *[]){"", ""});
        if (ends_with_parts(text_of(name), target)) return true;
        if (text_starts(target, TEXT("model.")) || text_starts(target, TEXT("transformer.")))
            if (ends_with_parts(target, text_of(name))) return true;
    }
    return false;
}

/* llama.cpp loads an adapter of Gemma 4's projection to the layers' inputs, but leaves it out. */
static WeightId weight_of(const Graph *g, const Slot *slot) {
    return slot->row->role == LAYER_EMBD_PROJ ? 0 : qn_adaptable_weight(g, slot->name);
}

static bool choose(bool *chosen, Text target, const Hyper *h, const Graph *g) {
    static Matcher *const matchers[] = {is_default, has_gguf_name, has_peft_name};
    bool found = false;
    for (size_t i = 0; i < COUNT(matchers) && !found; i++) {
        for (Slot slot = {0}; qn_next_slot(h, &slot);) {
            const WeightId id = matchers[i](&slot, target) ? weight_of(g, &slot) : 0;
            if (id) found = chosen[id] = true;
        }
    }
    return found;
}

static QuernStatus refuse(Text target, const Hyper *h, const Graph *g, QuernError *err) {
    const int size = (int)MIN(target.size, 100);
    char list[LIST_SIZE] = "";
    for (Slot slot = {0}; qn_next_slot(h, &slot);) {
        if (slot.row->role == OUTPUT &&
            (has_gguf_name(&slot, target) || has_peft_name(&slot, target)))
            return FAIL(err, QUERN_ERR_UNSUPPORTED,
                        "target '%.*s': the model's output is tied to its embeddings, and cannot "
                        "be adapted",
                        size, target.data);
        if (!weight_of(g, &slot)) continue;
        const char *kind = slot.row->name + (slot.layer < 0 ? 0 : TEXT("blk.#.").size);
        char listed[LIST_SIZE + 2], item[GGUF_MAX_NAME + 3];
        snprintf(listed, sizeof(listed), " %s,", list);
        snprintf(item, sizeof(item), " %s,", kind);
        if (!strstr(listed, item)) qn_list_add(list, kind);
    }
    return FAIL(err, QUERN_ERR_ARGUMENT,
                "target '%.*s': is not among the matrices that can be adapted: %s", size,
                target.data, list);
}

QuernStatus qn_choose_targets(bool *chosen, const char *targets, const Source *source,
                              const Graph *g, QuernError *err) {
    Hyper h;
    TRY(qn_hyper_from_gguf(&h, qn_source_gguf(source), err));
    for (const char *at = targets ? targets : "all";; at++) {
        at += strspn(at, " ");
        Text target = {at, strcspn(at, ",")};
        at += target.size;
        while (text_ends(target, TEXT(" "))) target.size--;
        target = without_suffix(target);
        if (!choose(chosen, target, &h, g)) return refuse(target, &h, g, err);
        if (!*at) return QUERN_OK;
    }
}
