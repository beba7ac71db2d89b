/* Choosing the types with the least sum of prices within a budget, and holding that mixture against
 * the best preset that fits. */
#include "study/calibrate/survey.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "recipe/recipe.h"
#include "study/calibrate/allot.h"
#include "study/calibrate/rehearsal.h"

#define TYPE_BIT(ID) ((uint64_t)1 << TYPE_##ID)
#define ALL_TYPES UINT64_MAX

/* llama.cpp came to these last. So they are taken only where the others do not fit. */
#define RECENT_TYPES (TYPE_BIT(Q1_0) | TYPE_BIT(Q2_0))

/* Release 0.1.0 could write none of these. Its records have a cost of 0 for them. */
#define UNRELEASED_TYPES                                                                           \
    (RECENT_TYPES | TYPE_BIT(IQ1_S) | TYPE_BIT(IQ1_M) | TYPE_BIT(TQ1_0) | TYPE_BIT(TQ2_0) |        \
     TYPE_BIT(NVFP4))

/* A cost for each type in each tensor. */
typedef struct PriceList {
    const Gguf *model;
    const WeightType *const *fixed; /* NULL where the budget decides */
    Budget budget;
    double (*costs)[N_TYPE_IDS];
    bool *is_known;
    Offers *offers;
} PriceList;

static QuernStatus list_init(PriceList *list, const Gguf *model, const WeightType *const *types,
                             Budget budget, QuernError *err) {
    const size_t n = model->n_tensors;
    const WeightType **fixed = (const WeightType **)calloc(n, sizeof(*fixed));
    *list = (PriceList){.model = model,
                        .fixed = fixed,
                        .budget = budget,
                        .costs = calloc(n, sizeof(*list->costs)),
                        .is_known = calloc(n, sizeof(bool)),
                        .offers = calloc(n, sizeof(Offers))};
    if (!fixed || !list->costs || !list->is_known || !list->offers) return FAIL_MEMORY(err);
    memcpy((void *)fixed, (const void *)types, n * sizeof(*fixed));
    return QUERN_OK;
}

static void list_free(PriceList *list) {
    free((void *)list->fixed);
    free(list->costs);
    free(list->is_known);
    free(list->offers);
}

/* Each bit quarters the squared error. */
static double usual_cost(const WeightType *type) {
    return type ? exp2(-16.0 * type->block_bytes / type->block_values) : 0;
}

/* quern never uses a tensor that has no price, but another program may. It counts as an average
 * one. A type that no known tensor admits costs `otherwise`. */
static void fill_unknown(const PriceList *list, double otherwise) {
    for (int id = 0; id < N_TYPE_IDS; id++) {
        double mean = 0;
        int count = 0;
        for (size_t i = 0; i < list->model->n_tensors; i++)
            if (list->is_known[i] && isfinite(list->costs[i][id]))
                mean += (list->costs[i][id] - mean) / ++count;
        for (size_t i = 0; i < list->model->n_tensors; i++)
            if (!list->is_known[i])
                list->costs[i][id] = count ? mean : otherwise * usual_cost(qn_type(id));
    }
}

/* Where no loss is worth its bytes, F32 is still halved. */
static const WeightType *widest_type(const GgufTensor *t) {
    return t->type->id == TYPE_F32 ? qn_type(TYPE_F16) : t->type;
}

static void make_offers(Offers *o, const GgufTensor *t, const WeightType *fixed,
                        const double *costs, uint64_t allowed, size_t alignment) {
    *o = (Offers){0};
    for (int id = 0; id < N_TYPE_IDS; id++) {
        const WeightType *type = qn_type(id);
        if (type == (fixed ? fixed : widest_type(t)))
            o->costs[id] = 0;
        else if (fixed || !(allowed >> id & 1) || !qn_is_candidate(type, t->dims[0]))
            o->costs[id] = INFINITY;
        else
            o->costs[id] = costs ? costs[id] : 0;
        if (isfinite(o->costs[id])) o->bytes[id] = padded_bytes(t, type, alignment);
    }
}

const WeightType *qn_smallest_type(const GgufTensor *t) {
    Offers offers;
    make_offers(&offers, t, NULL, NULL, ALL_TYPES, 1);
    return qn_type(qn_smallest_offer(&offers));
}

/* Returns whether the smallest of them fit. */
static bool offer(const PriceList *list, uint64_t allowed) {
    size_t least = 0;
    for (size_t i = 0; i < list->model->n_tensors; i++) {
        Offers *o = &list->offers[i];
        make_offers(o, &list->model->tensors[i], list->fixed[i], list->costs[i], allowed,
                    list->budget.alignment);
        least += o->bytes[qn_smallest_offer(o)];
    }
    return least <= list->budget.bytes;
}

static QuernStatus allot(const PriceList *list, const WeightType **types, QuernError *err) {
    TRY(qn_allot(list->offers, list->model->n_tensors, list->budget.bytes, err));
    for (size_t i = 0; i < list->model->n_tensors; i++) types[i] = qn_type(list->offers[i].chosen);
    return QUERN_OK;
}

/* Infinite if the types are not on offer, or do not fit. */
static double total_cost(const PriceList *list, const WeightType *const *types) {
    double cost = 0;
    size_t bytes = 0;
    for (size_t i = 0; i < list->model->n_tensors; i++) {
        cost += list->offers[i].costs[types[i]->id];
        bytes += list->offers[i].bytes[types[i]->id];
    }
    return bytes <= list->budget.bytes ? cost : INFINITY;
}

/* The preset */

static QuernStatus preset_types(const PriceList *list, const Preset *preset,
                                const WeightType **types, QuernError *err) {
    const Recipe recipe = {.preset = preset, .has_imatrix = true};
    TRY(qn_choose_types(list->model, &recipe, types, NULL, err));
    for (size_t i = 0; i < list->model->n_tensors; i++)
        if (list->fixed[i]) types[i] = list->fixed[i];
    return QUERN_OK;
}

/* *best is NULL if none fits. */
static QuernStatus find_preset(const PriceList *list, const WeightType **types, const Preset **best,
                               QuernError *err) {
    double least = INFINITY;
    *best = NULL;
    for (const Preset *preset = qn_presets; preset->name; preset++) {
        TRY(preset_types(list, preset, types, err));
        if (!(total_cost(list, types) < least)) continue;
        least = total_cost(list, types);
        *best = preset;
    }
    return preset_types(list, *best, types, err);
}

static Forecast forecast(const Survey *s, const WeightType *const *types) {
    Forecast f = {0};
    for (size_t i = 0; i < s->c->model->n_tensors; i++) {
        const TypeId id = types[i]->id;
        if (!s->prices[i] || types[i] == s->c->model->tensors[i].type) continue;
        if (!isfinite(s->prices[i]->costs.plain[id])) continue;
        f.calibrated += s->prices[i]->costs.calibrated[id];
        f.plain += s->prices[i]->costs.plain[id];
    }
    return f;
}

static QuernStatus measure(const Survey *s, Rehearsal runs[2], QuernError *err) {
    const uint32_t digests[2] = {qn_types_digest(s->c, runs[0].types),
                                 qn_types_digest(s->c, runs[1].types)};
    if (qn_recall_divergence(s, digests[0], &runs[0].divergence) &&
        qn_recall_divergence(s, digests[1], &runs[1].divergence))
        return QUERN_OK;
    Tape original;
    QuernStatus status = qn_survey_tape(s, s->judged, &original, err);
    if (!status) status = qn_tape_play(&original, 0, s->graph->n_ops, err);
    for (int i = 0; i < 2 && !status; i++)
        status = qn_survey_tape(s, s->judged, &runs[i].tape, err);
    if (!status) status = qn_rehearse(s, runs, 2, 0, &original, "checking the types", err);
    for (int i = 0; i < 2; i++) {
        if (!status) status = qn_keep_divergence(s, digests[i], runs[i].divergence, err);
        qn_tape_free(&runs[i].tape);
    }
    qn_tape_free(&original);
    return status;
}

/* A mixture counts on feedback, which the measurement lacks. So it has to lose both as it was
 * measured and after the gain that is predicted of feedback. */
static bool is_worse(const Forecast *a, const Forecast *b) {
    return a->measured > b->measured &&
           a->measured * a->calibrated * b->plain >= b->measured * b->calibrated * a->plain;
}

/* Leaves each tensor its type in the preset, and those that are larger. */
static void offer_more_than(const PriceList *list, const WeightType *const *preset) {
    for (size_t i = 0; i < list->model->n_tensors; i++) {
        Offers *o = &list->offers[i];
        for (int id = 0; id < N_TYPE_IDS; id++)
            if (id != (int)preset[i]->id && o->bytes[id] <= o->bytes[preset[i]->id])
                o->costs[id] = INFINITY;
    }
}

static QuernStatus compare(const Survey *s, const PriceList *list, const WeightType **types,
                           const WeightType **stock, Choice *choice, QuernError *err) {
    const Preset *preset;
    TRY(find_preset(list, stock, &preset, err));
    choice->mixture = forecast(s, types);
    if (!preset || qn_types_digest(s->c, types) == qn_types_digest(s->c, stock)) return QUERN_OK;
    Rehearsal runs[2] = {{.types = types}, {.types = stock}};
    TRY(measure(s, runs, err));
    choice->preset = forecast(s, stock);
    choice->preset_name = preset->name;
    choice->mixture.measured = runs[0].divergence;
    choice->preset.measured = runs[1].divergence;
    choice->keeps_preset = is_worse(&choice->mixture, &choice->preset);
    if (!choice->keeps_preset) return QUERN_OK;
    offer_more_than(list, stock);
    return allot(list, types, err);
}

static QuernStatus search(Survey *s, const PriceList *list, const WeightType **types,
                          Choice *choice, QuernError *err) {
    const size_t n = list->model->n_tensors;
    TRY(qn_survey_price(s, err));
    for (size_t i = 0; i < n; i++) {
        list->is_known[i] = s->prices[i];
        for (int id = 0; s->prices[i] && id < N_TYPE_IDS; id++)
            list->costs[i][id] = s->prices[i]->costs.calibrated[id];
    }
    fill_unknown(list, 1);
    if (!offer(list, ~RECENT_TYPES)) offer(list, ALL_TYPES);
    TRY(allot(list, types, err));

    const WeightType **stock = (const WeightType **)calloc(n, sizeof(*stock));
    const QuernStatus status =
        stock ? compare(s, list, types, stock, choice, err) : FAIL_MEMORY(err);
    free((void *)stock);
    for (size_t i = 0; i < n; i++)
        if (!list->fixed[i] && RECENT_TYPES >> types[i]->id & 1) choice->recent = types[i];
    return status;
}

/* State from release 0.1.0 has a double for each type in each tensor that was measured. If that is
 * all that a budget needs, it gets that release's types, and so keeps the tensors that are done. */
static bool offer_released(const Survey *s, const PriceList *list) {
    for (size_t i = 0; i < list->model->n_tensors; i++) {
        const uint8_t *costs =
            qn_journal_find(s->c->journal, record_key(RECORD_COSTS, i, 0), sizeof(list->costs[i]));
        list->is_known[i] = costs;
        if (costs) memcpy(list->costs[i], costs, sizeof(list->costs[i]));
    }
    for (WeightId id = 1; id < s->graph->n_weights; id++) {
        if (!qn_is_priced(s, id)) continue;
        if (!list->fixed[tensor_of(s->c, id)] && !list->is_known[tensor_of(s->c, id)]) return false;
    }
    fill_unknown(list, 0);
    return offer(list, ~UNRELEASED_TYPES);
}

QuernStatus qn_calibration_choose(Calibration *c, const WeightType **types, Budget budget,
                                  Choice *choice, QuernError *err) {
    Survey s = qn_survey_plan(c);
    PriceList list;
    *choice = (Choice){0};
    QuernStatus status = list_init(&list, c->model, types, budget, err);
    if (!status)
        status = offer_released(&s, &list) ? allot(&list, types, err)
                                           : search(&s, &list, types, choice, err);
    list_free(&list);
    qn_survey_free(&s);
    return status;
}

QuernStatus qn_calibration_guess(const Calibration *c, const WeightType **types, Budget budget,
                                 QuernError *err) {
    const Survey s = qn_survey_plan(c);
    PriceList list;
    TRY(qn_survey_check(&s, err));
    QuernStatus status = list_init(&list, c->model, types, budget, err);
    if (!status) {
        fill_unknown(&list, 1);
        if (!offer(&list, ~RECENT_TYPES)) offer(&list, ALL_TYPES);
        status = allot(&list, types, err);
    }
    list_free(&list);
    return status;
}
