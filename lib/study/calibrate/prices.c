/* Which text the type search takes, and what it keeps in the state. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "recipe/recipe.h"
#include "study/calibrate/survey.h"
#include "train/observer.h"

enum {
    PRICED_LENGTH = 256,
    FEWEST_PRICED = 1024,
    MOST_PRICED = 4096,
    JUDGED_LENGTH = 128,
    PROBED_TOKENS = 1024,
    JUDGED_TOKENS = 768,
};

/* For the input of each layer, which a backward pass keeps. */
#define KEPT_BYTES 2.2e9

/* Release 0.1.0's records of costs have 0 in the place of this. */
enum { PRICES_VERSION = 1 };

/* Stands for a tensor's number in the key of a divergence. */
enum { NO_TENSOR = INT32_MAX - 1 };

_Static_assert(N_TYPE_IDS == 43,
               "saved state has a cost for each id: keep reading shorter records");

bool qn_is_priced(const Survey *s, WeightId id) {
    const Weight *w = &s->graph->weights[id];
    return w->origin && w->uses & (USE_MATRIX | USE_LOOKUP) &&
           suits_rows(qn_type(TRIAL_TYPE), w->cols) && qn_tensor_role(w->origin) != QUANT_NEVER;
}

/* llama.cpp runs the ternary types on CPUs only. NVFP4 is as large as IQ4_NL, and coarser. */
bool qn_is_candidate(const WeightType *type, int64_t cols) {
    return suits_rows(type, cols) && type->id != TYPE_TQ1_0 && type->id != TYPE_TQ2_0 &&
           type->id != TYPE_NVFP4;
}

static Excerpt excerpt_of(const Calibration *c, int first, int most_texts, int length, int tokens) {
    length = MIN(length, c->length);
    return (Excerpt){first, MIN(DIV_UP(tokens, length), most_texts), length};
}

Survey qn_survey_plan(const Calibration *c) {
    const Graph *g = c->runner.graph;
    double kept = 1;
    for (int i = 0; i < g->n_layers; i++) kept += g->values[g->layers[i].in].width;
    const int tokens = (int)MAX(MIN(KEPT_BYTES / sizeof(float) / kept, MOST_PRICED), FEWEST_PRICED);
    const Excerpt priced =
        excerpt_of(c, 0, c->n_chunks - DIV_UP(c->n_chunks, 4), PRICED_LENGTH, tokens);
    const int left = c->n_chunks - priced.n_texts;
    /* The last ones, which no probe takes where there are enough. */
    Excerpt judged = excerpt_of(c, 0, left, JUDGED_LENGTH, JUDGED_TOKENS);
    judged.first = c->n_chunks - judged.n_texts;
    return (Survey){.c = c,
                    .graph = g,
                    .priced = priced,
                    .probed = excerpt_of(c, priced.n_texts, left, JUDGED_LENGTH, PROBED_TOKENS),
                    .judged = judged};
}

void qn_survey_free(Survey *s) {
    for (size_t i = 0; s->prices && i < s->c->model->n_tensors; i++) free(s->prices[i]);
    free((void *)s->prices);
    s->prices = NULL;
}

static int common_divisor(int a, int b) {
    return b ? common_divisor(b, a % b) : a;
}

/* Steps of the golden section visit every chunk once, and any few of them lie well spread, whether
 * the kinds of text come in blocks or by turns. */
QuernStatus qn_survey_tape(const Survey *s, Excerpt e, Tape *tape, QuernError *err) {
    const Calibration *c = s->c;
    int step = (int)(0.618 * c->n_chunks);
    while (common_divisor(c->n_chunks, step) != 1) step++;
    TRY(qn_tape_init(tape, &c->runner, e.n_texts, e.length, err));
    for (int64_t i = 0; i < e.n_texts; i++)
        memcpy(tape->tokens + i * e.length,
               c->tokens + (e.first + i) * step % c->n_chunks * c->length,
               e.length * sizeof(int32_t));
    return QUERN_OK;
}

static QuernStatus not_finite(const Survey *s, QuernError *err) {
    return FAIL(err, QUERN_ERR_FORMAT, "%s: the model's output on this text is not finite",
                qn_source_name(s->c->source));
}

bool qn_recall_divergence(const Survey *s, uint32_t digest, double *divergence) {
    const uint8_t *saved =
        qn_journal_find(s->c->journal, record_key(RECORD_COSTS, NO_TENSOR, digest), sizeof(double));
    if (saved) memcpy(divergence, saved, sizeof(double));
    return saved;
}

QuernStatus qn_keep_divergence(const Survey *s, uint32_t digest, double divergence,
                               QuernError *err) {
    if (!isfinite(divergence)) return not_finite(s, err);
    return qn_journal_add(s->c->journal, record_key(RECORD_COSTS, NO_TENSOR, digest), &divergence,
                          sizeof(divergence), err);
}

static size_t price_size(const Survey *s, WeightId id) {
    return sizeof(Price) + s->graph->weights[id].cols * sizeof(float);
}

static uint64_t price_key(const Survey *s, WeightId id) {
    return record_key(RECORD_COSTS, tensor_of(s->c, id), PRICES_VERSION);
}

static const uint8_t *saved_price(const Survey *s, WeightId id) {
    return qn_journal_find(s->c->journal, price_key(s, id), price_size(s, id));
}

/* One pass finds all prices, so it runs again unless all are saved. */
static QuernStatus find_prices(Survey *s, bool by_gradients, QuernError *err) {
    bool all_saved = true;
    for (WeightId id = 1; id < s->graph->n_weights; id++) {
        if (!qn_is_priced(s, id)) continue;
        if (!(s->prices[tensor_of(s->c, id)] = calloc(1, price_size(s, id))))
            return FAIL_MEMORY(err);
        if (!saved_price(s, id)) all_saved = false;
    }
    if (!all_saved) TRY((by_gradients ? qn_price_by_gradients : qn_price_locally)(s, err));
    for (WeightId id = 1; id < s->graph->n_weights; id++) {
        if (!qn_is_priced(s, id)) continue;
        Price *price = s->prices[tensor_of(s->c, id)];
        if (saved_price(s, id))
            memcpy(price, saved_price(s, id), price_size(s, id));
        else if (!isfinite(price->costs.calibrated[TRIAL_TYPE]))
            return not_finite(s, err);
        else
            TRY(qn_journal_add(s->c->journal, price_key(s, id), price, price_size(s, id), err));
    }
    return QUERN_OK;
}

QuernStatus qn_survey_price(Survey *s, QuernError *err) {
    const bool by_gradients = qn_can_observe(s->c->runner.model);
    s->prices = (Price **)calloc(s->c->model->n_tensors, sizeof(Price *));
    if (!s->prices) return FAIL_MEMORY(err);
    TRY(find_prices(s, by_gradients, err));
    return by_gradients ? QUERN_OK : qn_probe_prices(s, err);
}
