/* What each type would cost in each tensor. One tensor at a time is quantized to a trial type, and
 * the model then runs to its end on a little other text. The divergence that results is scaled by
 * each type's error in that tensor's own outputs. Small errors are nearly independent, so the costs
 * of tensors add up. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "study/calibrate/allot.h"
#include "study/calibrate/internal.h"
#include "study/divergence.h"
#include "study/inputs.h"

/* It fits every row that any type does, and its error stands well clear of the engine's own. */
#define TRIAL_TYPE TYPE_Q4_0

enum { TRIAL_TOKENS = 512, TRIAL_LENGTH = 256 };

typedef struct Survey {
    Calibration *c;
    const Graph *graph;
    const WeightType *const *types;
    Tape fitted;          /* the even chunks, on which tensors are quantized */
    Tape judged, outputs; /* a few odd ones: as far as the same op, and at the model's end */
    WeightOverride *overrides;
} Survey;

_Static_assert(N_TYPE_IDS == 43,
               "saved state has a cost for each id: keep reading shorter records");

static const uint8_t *find_costs(const Calibration *c, size_t tensor) {
    return qn_journal_find(c->journal, record_key(RECORD_COSTS, tensor, 0),
                           sizeof(double[N_TYPE_IDS]));
}

/* A table that is also a matrix is measured where it is the matrix. */
static bool is_pending(const Survey *s, int op, WeightId id) {
    const Weight *w = &s->graph->weights[id];
    const size_t tensor = tensor_of(s->c, id);
    return !s->types[tensor] && suits_rows(qn_type(TRIAL_TYPE), w->cols) &&
           (has_matrices(&s->graph->ops[op]) || !(w->uses & USE_MATRIX)) &&
           !find_costs(s->c, tensor);
}

static int count_pending(const Survey *s, int op) {
    WeightId ids[MAX_PARTS];
    int count = 0;
    for (int i = qn_op_weights(&s->graph->ops[op], ids); i--;)
        if (is_pending(s, op, ids[i])) count++;
    return count;
}

static QuernStatus start_judged(const Survey *s, Tape *tape, QuernError *err) {
    const int length = MIN(s->c->length, TRIAL_LENGTH), n = DIV_UP(TRIAL_TOKENS, length);
    return qn_calibration_tape(s->c, tape, 1, 2 * MAX(s->c->n_chunks / 2 / n, 1), n, length, err);
}

/* An encoder gives no probabilities, so there the squared distance stands in. */
static double divergence(const Survey *s, const Tape *trial) {
    const int width = output_width(s->graph);
    const float *base = s->outputs.values[main_output(s->graph)],
                *tested = trial->values[main_output(s->graph)];
    double sum = 0;
    for (size_t row = 0; row < tape_rows(trial); row++, base += width, tested += width) {
        if (s->graph->kind == MODEL_ENCODER) {
            for (int i = 0; i < width; i++)
                sum += (double)(base[i] - tested[i]) * (base[i] - tested[i]);
        } else {
            const Softmax p = qn_softmax(base, width), q = qn_softmax(tested, width);
            sum += qn_kl_divergence(&p, &q, -INFINITY);
        }
    }
    return sum / (double)tape_rows(trial);
}

static QuernStatus play_trial(Survey *s, Tape *trial, int op, WeightId id, QuernError *err) {
    const int first = s->graph->weights[id].uses & USE_LOOKUP ? 0 : op;
    TRY(start_judged(s, trial, err));
    trial->overrides = s->overrides;
    for (ValueId value = 1; first && value < s->graph->n_values; value++)
        if (s->judged.values[value]) TRY(qn_tape_copy(trial, &s->judged, value, err));
    return qn_tape_play(trial, first, s->graph->n_ops, err);
}

static QuernStatus measure(Survey *s, const Fitting *f, const FitPart *part, WeightId id,
                           QuernError *err) {
    const Weight *w = &s->graph->weights[id];
    memset(s->overrides, 0, s->graph->n_weights * sizeof(WeightOverride));
    s->overrides[id] = (WeightOverride){part->type, part->bytes, false};
    if (f->norm) {
        const Norm *norm = &s->graph->ops[f->op].linear.norm;
        s->overrides[norm->weight] = (WeightOverride){qn_type(TYPE_F32), (uint8_t *)f->norm, false};
        s->overrides[norm->bias] =
            (WeightOverride){qn_type(TYPE_F32), (uint8_t *)(f->norm + w->cols), false};
    }
    Tape trial;
    const QuernStatus status = play_trial(s, &trial, f->op, id, err);
    const double measured = status ? 0 : divergence(s, &trial);
    qn_tape_free(&trial);
    TRY(status);

    const double per_error = part->outcome.error > 0 ? MAX(measured, 0) / part->outcome.error : 0;
    if (!isfinite(measured) || !isfinite(part->outcome.error))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: the model's output on this text is not finite",
                    qn_source_name(s->c->source));
    double costs[N_TYPE_IDS];
    for (int type = 0; type < N_TYPE_IDS; type++) costs[type] = per_error * part->errors[type];
    return qn_journal_add(s->c->journal, record_key(RECORD_COSTS, tensor_of(s->c, id), 0), costs,
                          sizeof(costs), err);
}

static QuernStatus survey_op(Survey *s, int op, QuernError *err) {
    Fitting f = {
        .op = op, .tape = &s->fitted, .survey = true, .rescale_norms = s->c->params.rescale_norms};
    WeightId ids[MAX_PARTS];
    const int n = qn_op_weights(&s->graph->ops[op], ids);
    for (int i = 0; i < n; i++)
        if (is_pending(s, op, ids[i])) f.parts[i].type = qn_type(TRIAL_TYPE);
    QuernStatus status = qn_fit(&f, err);
    for (int i = 0; !status && i < n; i++)
        if (f.parts[i].type) status = measure(s, &f, &f.parts[i], ids[i], err);
    qn_fitting_free(&f);
    return status;
}

/* Gathering and fitting take about as long as running an op twice more. */
static double work_at(const Survey *s, int op) {
    const int n = count_pending(s, op);
    return (n ? 3 : 1) * (double)tape_rows(&s->fitted) * qn_ops_work(s->graph, op, op + 1) +
           n * (double)tape_rows(&s->judged) * qn_ops_work(s->graph, op, s->graph->n_ops);
}

static QuernStatus survey(Survey *s, QuernError *err) {
    const Calibration *c = s->c;
    int end = s->graph->n_ops;
    while (end && !count_pending(s, end - 1)) end--;
    if (!end) return QUERN_OK;
    s->overrides = calloc(s->graph->n_weights, sizeof(WeightOverride));
    if (!s->overrides) return FAIL_MEMORY(err);
    TRY(qn_calibration_tape(c, &s->fitted, 0, 2, c->n_chunks, c->length, err));
    TRY(start_judged(s, &s->judged, err));
    TRY(start_judged(s, &s->outputs, err));
    TRY(qn_tape_play(&s->outputs, 0, s->graph->n_ops, err));

    double done = 0, total = 0;
    for (int op = 0; op < end; op++) total += work_at(s, op);
    for (int op = 0; op < end; op++) {
        qn_calibration_progress(c, "measuring sensitivity", done, total);
        done += work_at(s, op);
        if (s->graph->ops[op].out != main_output(s->graph)) TRY(qn_tape_run(&s->fitted, op, err));
        if (count_pending(s, op)) TRY(survey_op(s, op, err));
        qn_tape_forget(&s->fitted, op);
        if (op < end - 1) TRY(qn_tape_play(&s->judged, op, op + 1, err));
    }
    return QUERN_OK;
}

/* Where no loss is worth its bytes, F32 is still halved. */
static const WeightType *widest_type(const GgufTensor *t) {
    return t->type->id == TYPE_F32 ? qn_type(TYPE_F16) : t->type;
}

/* For a tensor that was not measured. quern never uses it, but another program may. */
static void average_costs(const Calibration *c, Offers *mean) {
    int counts[N_TYPE_IDS] = {0};
    for (size_t i = 0; i < c->model->n_tensors; i++) {
        const uint8_t *costs = find_costs(c, i);
        if (!costs) continue;
        Offers o;
        memcpy(o.costs, costs, sizeof(o.costs));
        for (int id = 0; id < N_TYPE_IDS; id++)
            if (isfinite(o.costs[id]))
                mean->costs[id] += (o.costs[id] - mean->costs[id]) / ++counts[id];
    }
}

static void make_offers(Offers *o, const GgufTensor *t, const WeightType *fixed, const void *costs,
                        size_t alignment) {
    *o = (Offers){0};
    if (costs) memcpy(o->costs, costs, sizeof(o->costs));
    for (int id = 0; id < N_TYPE_IDS; id++) {
        const WeightType *type = qn_type(id);
        if (type == (fixed ? fixed : widest_type(t)))
            o->costs[id] = 0;
        else if (fixed || !suits_rows(type, t->dims[0]))
            o->costs[id] = INFINITY;
        if (isfinite(o->costs[id])) o->bytes[id] = padded_bytes(t, type, alignment);
    }
}

const WeightType *qn_smallest_type(const GgufTensor *t) {
    Offers offers;
    make_offers(&offers, t, NULL, NULL, 1);
    return qn_type(qn_smallest_offer(&offers));
}

/* A tensor that was not measured has the costs of `mean`. */
static QuernStatus allot(const Calibration *c, const WeightType **types, Budget budget,
                         const Offers *mean, QuernError *err) {
    const size_t n = c->model->n_tensors;
    Offers *offers = calloc(n, sizeof(Offers));
    if (!offers) return FAIL_MEMORY(err);
    for (size_t i = 0; i < n; i++) {
        const void *costs = c->journal ? find_costs(c, i) : NULL;
        make_offers(&offers[i], &c->model->tensors[i], types[i], costs ? costs : mean->costs,
                    budget.alignment);
    }
    const QuernStatus status = qn_allot(offers, n, budget.bytes, err);
    for (size_t i = 0; !status && i < n; i++) types[i] = qn_type(offers[i].chosen);
    free(offers);
    return status;
}

QuernStatus qn_calibration_guess(const Calibration *c, const WeightType **types, Budget budget,
                                 QuernError *err) {
    Offers usual = {0};
    for (int id = 0; id < N_TYPE_IDS; id++) {
        const WeightType *type = qn_type(id);
        /* Each bit quarters the squared error. */
        if (type) usual.costs[id] = exp2(-16.0 * type->block_bytes / type->block_values);
    }
    return allot(c, types, budget, &usual, err);
}

QuernStatus qn_calibration_choose(Calibration *c, const WeightType **types, Budget budget,
                                  QuernError *err) {
    Survey s = {.c = c, .graph = c->runner.graph, .types = types};
    QuernStatus status = survey(&s, err);
    qn_tape_free(&s.fitted);
    qn_tape_free(&s.judged);
    qn_tape_free(&s.outputs);
    free(s.overrides);
    TRY(status);

    Offers mean = {0};
    average_costs(c, &mean);
    return allot(c, types, budget, &mean, err);
}
