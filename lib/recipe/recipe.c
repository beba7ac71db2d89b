/* Ranks a model's tensors by role and layer, then applies the user's options and the preset. */
#include "recipe/recipe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { FAMILY_SIZE = 64 };

/* Presets count the tensors of a role in the order of their layers, and then of their names. Those
 * with a prefix, such as T5's "enc.blk.", go by their names alone, as in llama-quantize. */
typedef struct Ranked {
    QuantRole role;
    int64_t layer;
    const GgufTensor *tensor;
} Ranked;

typedef struct Chooser {
    const Gguf *model;
    const Recipe *recipe;
    TensorFacts facts; /* those that all tensors share */
    int64_t n_layers;
    bool tied;
    int64_t *places;         /* each tensor's among those of its role */
    int64_t n_value_tensors; /* QUANT_VALUE tensors */
} Chooser;

/* A key that varies by layer gives its first value. */
static int64_t hyper(const Gguf *model, const char *family, const char *suffix, int64_t absent) {
    char name[128];
    int64_t value;
    snprintf(name, sizeof(name), "%s.%s", family, suffix);
    if (!qn_gguf_int(qn_gguf_key(model, name), 0, &value)) return absent;
    return MAX(0, MIN(value, INT32_MAX));
}

static void read_family(const Gguf *model, char family[FAMILY_SIZE]) {
    Text text;
    memset(family, 0, FAMILY_SIZE);
    if (qn_gguf_text(qn_gguf_key(model, "general.architecture"), 0, &text) && text.size)
        memcpy(family, text.data, MIN(text.size, FAMILY_SIZE - 1));
}

int32_t qn_first_prediction_layer(const Gguf *model) {
    char family[FAMILY_SIZE];
    read_family(model, family);
    const int64_t n_layers = hyper(model, family, "block_count", 0);
    const int64_t n_mtp_layers = hyper(model, family, "nextn_predict_layers", 0);
    return n_mtp_layers && n_mtp_layers <= n_layers ? (int32_t)(n_layers - n_mtp_layers)
                                                    : INT32_MAX;
}

static void read_facts(Chooser *c) {
    char family[FAMILY_SIZE];
    read_family(c->model, family);
    const int64_t heads = hyper(c->model, family, "attention.head_count", 0);
    const int64_t kv_heads = hyper(c->model, family, "attention.head_count_kv", heads);
    const bool grouped_llama = !strcmp(family, "llama") && heads != kv_heads;
    c->n_layers = hyper(c->model, family, "block_count", 0);
    c->tied = !qn_gguf_tensor(c->model, "output.weight");
    c->facts = (TensorFacts){
        .heads_per_kv = kv_heads ? heads / kv_heads : 0,
        .n_experts = hyper(c->model, family, "expert_count", 0),
        .is_70b = c->n_layers == 80 && (grouped_llama || !strcmp(family, "qwen2")),
        .is_falcon = !strcmp(family, "falcon"),
        .has_imatrix = c->recipe->has_imatrix,
    };
}

static int64_t layer_of(const GgufTensor *t) {
    const char *block = strstr(t->name, "blk.");
    const long layer = block ? strtol(block + 4, NULL, 10) : 0;
    return MAX(0, MIN(layer, INT32_MAX));
}

QuantRole qn_tensor_role(const GgufTensor *t) {
    const bool is_integer = t->type->id >= TYPE_I8 && t->type->id <= TYPE_I64;
    return is_integer ? QUANT_NEVER : qn_quant_role(t->name, t->dims);
}

static int compare_ranked(const void *a, const void *b) {
    const Ranked *x = a, *y = b;
    if (x->role != y->role) return x->role < y->role ? -1 : 1;
    if (x->layer != y->layer) return x->layer < y->layer ? -1 : 1;
    return strcmp(x->tensor->name, y->tensor->name);
}

static void find_places(Chooser *c, Ranked *ranked) {
    const GgufTensor *tensors = c->model->tensors;
    for (size_t i = 0; i < c->model->n_tensors; i++)
        ranked[i] =
            (Ranked){qn_tensor_role(&tensors[i]), qn_tensor_layer(tensors[i].name), &tensors[i]};
    qsort(ranked, c->model->n_tensors, sizeof(*ranked), compare_ranked);
    for (size_t i = 0, first = 0; i < c->model->n_tensors; i++) {
        if (ranked[i].role != ranked[first].role) first = i;
        c->places[ranked[i].tensor - tensors] = (int64_t)(i - first);
        if (ranked[i].role == QUANT_VALUE) c->n_value_tensors++;
    }
}

/* Hybrid models have attention, or a dense feed-forward block, in some layers only. */
static const WeightType *preset_choice(const Chooser *c, const GgufTensor *t, QuantRole role) {
    TensorFacts facts = c->facts;
    const bool by_place = role == QUANT_VALUE || (role == QUANT_DOWN && facts.n_experts <= 1);
    facts.role = role;
    facts.dims = t->dims;
    facts.place = c->places[t - c->model->tensors];
    facts.index = by_place ? facts.place : layer_of(t);
    facts.count = role == QUANT_VALUE ? c->n_value_tensors : c->n_layers;
    return qn_preset_type(c->recipe->preset, &facts);
}

static const WeightType *kept_type(const Gguf *model, const Recipe *r, const GgufTensor *t) {
    return r->kept ? r->kept[t - model->tensors] : t->type;
}

/* NULL unless one of the options that win over patterns is for this tensor. */
static const WeightType *named_choice(const Gguf *model, const Recipe *r, const GgufTensor *t) {
    const QuantRole role = qn_tensor_role(t);
    if (role == QUANT_OUTPUT) return r->leave_output ? kept_type(model, r, t) : r->output;
    return role == QUANT_EMBEDDING ? r->embedding : NULL;
}

/* `matched` is the type from named_choice() or the first override that matches, if there is one. */
static const WeightType *choose(const Chooser *c, const GgufTensor *t, const WeightType *matched) {
    const Recipe *r = c->recipe;
    QuantRole role = qn_tensor_role(t);
    if (role == QUANT_NEVER) return kept_type(c->model, r, t);
    if (matched) return matched;
    if (role == QUANT_EMBEDDING && c->tied) role = QUANT_OUTPUT;
    if (role == QUANT_OUTPUT && r->output) return r->output;
    if (r->listed && r->listed[t - c->model->tensors]) return r->listed[t - c->model->tensors];
    if (!r->preset) return kept_type(c->model, r, t);
    return r->pure ? qn_type(r->preset->base) : preset_choice(c, t, role);
}

static QuernStatus pattern_failure(const char *pattern, int problem, QuernError *err) {
    if (problem == PCRE2_ERROR_HEAP_FAILED || problem == PCRE2_ERROR_NOMEMORY)
        return FAIL_MEMORY(err);
    PCRE2_UCHAR why[128];
    pcre2_get_error_message(problem, why, sizeof(why));
    return FAIL(err, QUERN_ERR_ARGUMENT, "pattern '%s': %s", pattern, (char *)why);
}

/* Sets the entries of `matched` that are still NULL and whose tensors the override covers. */
static QuernStatus apply_override(const Gguf *model, const Recipe *recipe,
                                  const TypeOverride *override, const WeightType **matched,
                                  QuernError *err) {
    int problem;
    PCRE2_SIZE offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR) override->pattern, PCRE2_ZERO_TERMINATED,
                                     PCRE2_CASELESS, &problem, &offset, NULL);
    if (!code) return pattern_failure(override->pattern, problem, err);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    size_t n_covered = 0, n_met = 0;
    problem = match ? 0 : PCRE2_ERROR_NOMEMORY;
    for (size_t i = 0; problem >= PCRE2_ERROR_NOMATCH && i < model->n_tensors; i++) {
        const GgufTensor *t = &model->tensors[i];
        if (qn_tensor_role(t) == QUANT_NEVER) continue;
        problem = pcre2_match(code, (PCRE2_SPTR)t->name, strlen(t->name), 0, 0, match, NULL);
        if (problem < 0) continue;
        if (!matched[i]) matched[i] = override->type;
        n_covered++;
        if (matched[i] == override->type) n_met++;
    }
    pcre2_code_free(code);
    pcre2_match_data_free(match);
    if (problem < PCRE2_ERROR_NOMATCH) return pattern_failure(override->pattern, problem, err);
    if (n_covered && !n_met && recipe->report_idle) recipe->report_idle(override->pattern);
    if (n_covered) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "pattern '%s': matches no tensor that can be quantized",
                override->pattern);
}

QuernStatus qn_choose_types(const Gguf *model, const Recipe *recipe, const WeightType **types,
                            const WeightType **wanted, QuernError *err) {
    for (size_t i = 0; i < model->n_tensors; i++)
        types[i] = named_choice(model, recipe, &model->tensors[i]);
    for (size_t i = 0; i < recipe->n_overrides; i++)
        TRY(apply_override(model, recipe, &recipe->overrides[i], types, err));

    Chooser c = {.model = model, .recipe = recipe};
    read_facts(&c);
    Ranked *ranked = calloc(model->n_tensors + 1, sizeof(*ranked));
    c.places = ranked ? calloc(model->n_tensors + 1, sizeof(*c.places)) : NULL;
    if (c.places) find_places(&c, ranked);
    free(ranked);
    if (!c.places) return FAIL_MEMORY(err);
    for (size_t i = 0; i < model->n_tensors; i++) {
        const WeightType *choice = choose(&c, &model->tensors[i], types[i]);
        if (wanted) wanted[i] = choice;
        types[i] = qn_fit_type(choice, model->tensors[i].dims[0]);
    }
    free(c.places);
    return QUERN_OK;
}
