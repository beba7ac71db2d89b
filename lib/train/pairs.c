#include "train/pairs.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/math.h"
#include "model/adapter.h"
#include "model/source/peft.h"

static bool is_table(const Weight *w) {
    return w->uses & USE_LOOKUP;
}

/* Layout */

static QuernStatus add_half(Parameters *all, const Weight *w, char half, int rank,
                            QuernError *err) {
    const GgufTensor *base = w->origin;
    const int64_t cols = base->dims[0], rows = base->dims[1];
    Parameter *p = (Parameter *)&all->each[all->n++];
    *p = (Parameter){.n_dims = MAX(base->n_dims, 2),
                     .dims = {rank, rows, base->dims[2], base->dims[3]},
                     .first = all->count};
    if (half == 'b' && is_table(w)) p->dims[1] = cols;
    if (half == 'a' && !is_table(w)) p->dims[0] = cols, p->dims[1] = rank;
    p->count = p->dims[0] * p->dims[1] * p->dims[2] * p->dims[3];
    all->count += p->count;
    if (snprintf(p->name, sizeof(p->name), "%s.lora_%c", w->name, half) <= GGUF_MAX_NAME)
        return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: the name is too long for an adapter", w->name);
}

/* Where a weight's halves are among the parameters. */
typedef struct Halves {
    const Parameter *a, *b;
} Halves;

/* An op's matrices have their A's in a row, so that one product takes its input through all. */
static QuernStatus lay_out(TrainedAdapter *adapter, Halves *halves, const Graph *g,
                           QuernError *err) {
    Parameters *all = &adapter->parameters;
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++) {
        WeightId ids[MAX_OP_WEIGHTS];
        const int n = qn_op_tensors(op, ids);
        for (const char *half = "ab"; *half; half++) {
            for (int i = 0; i < n; i++) {
                const Parameter **place = *half == 'a' ? &halves[ids[i]].a : &halves[ids[i]].b;
                if (!adapter->pairs[ids[i]].rank || *place) continue;
                *place = &all->each[all->n];
                TRY(add_half(all, &g->weights[ids[i]], *half, adapter->pairs[ids[i]].rank, err));
            }
        }
    }
    return QUERN_OK;
}

/* Gives floats, all zero, to the pairs that have a rank. */
static QuernStatus allocate(TrainedAdapter *adapter, const Graph *g, QuernError *err) {
    Parameters *all = &adapter->parameters;
    Halves *halves = calloc(g->n_weights, sizeof(*halves));
    all->each = calloc(2 * (size_t)g->n_weights, sizeof(Parameter));
    QuernStatus status = halves && all->each ? lay_out(adapter, halves, g, err) : FAIL_MEMORY(err);
    if (!status) {
        all->values = calloc(all->count + 1, sizeof(float));
        all->gradients = calloc(all->count + 1, sizeof(float));
        if (!all->values || !all->gradients)
            status = FAIL(err, QUERN_ERR_MEMORY, "an adapter of %zu parameters: out of memory",
                          all->count);
    }
    for (WeightId id = 1; !status && id < g->n_weights; id++) {
        TrainedPair *pair = &adapter->pairs[id];
        if (!halves[id].a || !halves[id].b) continue;
        pair->a = all->values + halves[id].a->first;
        pair->b = all->values + halves[id].b->first;
        pair->d_a = all->gradients + halves[id].a->first;
        pair->d_b = all->gradients + halves[id].b->first;
    }
    free(halves);
    return status;
}

/* A new adapter */

/* Between -1 and 1. */
static float uniform(uint64_t counter) {
    return (float)(hash64(counter) >> 40) * 0x1p-23f - 1;
}

/* Twelve uniform numbers add up to nearly a normal one. */
static float normal(uint64_t counter) {
    float sum = 0;
    for (int i = 0; i < 12; i++) sum += uniform(12 * counter + i);
    return sum / 2;
}

/* The half that meets the model's width is drawn, and the other stays zero. The numbers depend on
 * the weight's name, and so not on what else is adapted. */
static void draw(const TrainedPair *pair, const Weight *w, uint64_t seed) {
    uint64_t start = hash64(seed);
    for (const char *c = w->name; *c; c++) start = hash64(start ^ (uint8_t)*c);
    const GgufTensor *base = w->origin;
    const size_t n = (size_t)pair->rank * w->cols * base->dims[2];
    const float bound = 1 / sqrtf((float)w->cols);
    for (size_t i = 0; i < n; i++) {
        if (is_table(w))
            pair->b[i] = normal(start + i);
        else
            pair->a[i] = bound * uniform(start + i);
    }
}

static QuernStatus start_anew(TrainedAdapter *adapter, const Source *source, const Graph *g,
                              const LearnerParams *params, QuernError *err) {
    if (params->rank < 1 || params->rank > MAX_LORA_RANK)
        return FAIL(err, QUERN_ERR_ARGUMENT, "a rank of %d is not between 1 and %d", params->rank,
                    MAX_LORA_RANK);
    if (!isnormal(params->alpha) || params->alpha < 0)
        return FAIL(err, QUERN_ERR_ARGUMENT, "alpha is %g, not a positive number", params->alpha);
    bool *chosen = calloc(g->n_weights, sizeof(bool));
    if (!chosen) return FAIL_MEMORY(err);
    const QuernStatus status = qn_choose_targets(chosen, params->targets, source, g, err);
    const TrainedPair pair = {.rank = params->rank,
                              .scale = (float)((double)params->alpha / params->rank)};
    for (WeightId id = 1; id < g->n_weights; id++)
        if (chosen[id]) adapter->pairs[id] = pair;
    free(chosen);
    TRY(status);

    adapter->parameters.alpha = params->alpha;
    TRY(allocate(adapter, g, err));
    for (WeightId id = 1; id < g->n_weights; id++)
        if (adapter->pairs[id].rank) draw(&adapter->pairs[id], &g->weights[id], params->seed);
    return QUERN_OK;
}

/* An adapter to go on from */

static void widen(float *out, const GgufTensor *t) {
    qn_decode(t->type, out, t->data, t->dims[0] * tensor_rows(t));
}

static QuernStatus copy_pairs(TrainedAdapter *adapter, const Lora *lora, const Graph *g,
                              QuernError *err) {
    const LoraPair *const end = lora->pairs + lora->n_pairs;
    for (const LoraPair *given = lora->pairs; given < end; given++) {
        const WeightId id = qn_adaptable_weight(g, given->base->name);
        if (!id)
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: %s: the weight cannot be adapted",
                        qn_source_name(lora->source), given->a->name);
        adapter->pairs[id] = (TrainedPair){.rank = (int)given->b->dims[0], .scale = given->scale};
    }
    TRY(allocate(adapter, g, err));
    for (const LoraPair *given = lora->pairs; given < end; given++) {
        const TrainedPair *pair = &adapter->pairs[qn_adaptable_weight(g, given->base->name)];
        widen(pair->a, given->a);
        widen(pair->b, given->b);
    }
    double alpha = 0;
    qn_gguf_real(qn_gguf_key(qn_source_gguf(lora->source), "adapter.lora.alpha"), 0, &alpha);
    adapter->parameters.alpha = (float)alpha;
    return QUERN_OK;
}

QuernStatus qn_trained_adapter_init(TrainedAdapter *adapter, const Source *source, const Graph *g,
                                    const LearnerParams *params, QuernError *err) {
    *adapter = (TrainedAdapter){.pairs = calloc(g->n_weights, sizeof(TrainedPair))};
    if (!adapter->pairs) return FAIL_MEMORY(err);
    if (!params->start) return start_anew(adapter, source, g, params, err);
    Lora lora;
    const QuernAdapter start = {.path = params->start, .scale = 1};
    QuernStatus status = qn_adapter_open(&lora, start, source, err);
    if (!status) status = copy_pairs(adapter, &lora, g, err);
    qn_adapter_close(&lora);
    return status;
}

void qn_trained_adapter_free(TrainedAdapter *adapter) {
    free(adapter->pairs);
    free((void *)adapter->parameters.each);
    free(adapter->parameters.values);
    free(adapter->parameters.gradients);
    *adapter = (TrainedAdapter){0};
}
