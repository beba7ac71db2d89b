#include "study/calibrate/pricer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/math.h"
#include "study/calibrate/balance.h"
#include "study/calibrate/feedback.h"
#include "study/calibrate/heads.h"
#include "study/calibrate/sums.h"
#include "study/calibrate/trials.h"
#include "study/inputs.h"

enum {
    TRIED_EXPERTS = 4, /* of a layer; their errors stand for the others' */
    TRIED_WEIGHTS = 1 << 15,
    FEWEST_TRIED_ROWS = 16,
    BALANCE_ROWS = 1024,
    BATCH = 256,
};

/* A token's input counts as at most this many times the geometric mean of their squared lengths.
 * The few with massive activations are alike, so feedback cancels their errors. */
#define LONGEST_INPUT 8.0

/* As so many other tokens. */
#define HEAVIEST_SINK 900.0

/* Types of under four bits shrink all rows alike, so their errors are not quite independent. Their
 * measured divergence is about this many times that of finer types with the same prediction. */
#define COARSE_EXCESS 1.25

/* All that is known of one weight. */
typedef struct Tally {
    TrialResults sums; /* over its matrices that were tried */
    int n_tried;
    double mass, tried_mass; /* of the tokens in all of its matrices, and in those */
    double lookup_cost;      /* for each unit of relative error in its rows */
} Tally;

/* One matrix of the op in hand. */
typedef struct Part {
    WeightId id; /* 0 if it gets no price */
    int first_row, n_rows;
    int first_gradient;
    float *energies, *row_masses; /* by row */
    float *token_weights;
} Part;

struct Pricer {
    const Survey *s;
    const OpRunner *runner;
    Tally *tallies; /* by WeightId */

    /* The op in hand. */
    const Op *op;
    int cols, n_parts, n_taken;
    Part parts[MAX_PARTS];
    float *lengths; /* squared, of each token's input */
    float *kept;    /* the inputs of the logits, which come in pieces and may be balanced */
    Moments moments;
    Metric metric;
    Balance balance;
    float *space;
};

QuernStatus qn_pricer_new(Pricer **pricer, const Survey *s, QuernError *err) {
    Pricer *p = *pricer = calloc(1, sizeof(*p));
    if (!p) return FAIL_MEMORY(err);
    *p = (Pricer){
        .s = s, .runner = &s->c->runner, .tallies = calloc(s->graph->n_weights, sizeof(Tally))};
    return p->tallies ? QUERN_OK : FAIL_MEMORY(err);
}

static void end_op(Pricer *p) {
    for (int i = 0; i < MAX_PARTS; i++) free(p->parts[i].energies);
    free(p->lengths);
    free(p->kept);
    free(p->space);
    qn_moments_free(&p->moments);
    qn_metric_free(&p->metric);
    qn_balance_free(&p->balance);
    *p = (Pricer){.s = p->s, .runner = p->runner, .tallies = p->tallies};
}

void qn_pricer_free(Pricer *p) {
    if (!p) return;
    end_op(p);
    free(p->tallies);
    free(p);
}

/* The sum of x^2, or of x^2 times a weight, in an order that makes vectors. */
static float sum_squares(const float *x, const float *weights, int n) {
    enum { PARTIALS = 16 };
    float sums[PARTIALS] = {0}, total = 0;
    int i = 0;
    for (; weights && i + PARTIALS <= n; i += PARTIALS)
        for (int k = 0; k < PARTIALS; k++) sums[k] += x[i + k] * x[i + k] * weights[i + k];
    for (; !weights && i + PARTIALS <= n; i += PARTIALS)
        for (int k = 0; k < PARTIALS; k++) sums[k] += x[i + k] * x[i + k];
    for (; i < n; i++) total += x[i] * x[i] * (weights ? weights[i] : 1);
    for (int k = 0; k < PARTIALS; k++) total += sums[k];
    return total;
}

static bool gives_logits(const Pricer *p) {
    return p->op->out == main_output(p->s->graph) && p->s->graph->kind == MODEL_DECODER;
}

/* Sums */

static QuernStatus begin_part(Pricer *p, Part *part, int n_tokens, QuernError *err) {
    part->energies = calloc(2 * (size_t)part->n_rows + n_tokens, sizeof(float));
    if (!part->energies) return FAIL_MEMORY(err);
    part->row_masses = part->energies + part->n_rows;
    part->token_weights = part->row_masses + part->n_rows;
    for (int first = 0; has_matrices(p->op) && first < part->n_rows; first += BATCH) {
        const int n = MIN(BATCH, part->n_rows - first);
        TRY(qn_weight_rows(p->runner->model, part->id, part->first_row + first, n, p->space, err));
        for (int i = 0; i < n; i++)
            part->energies[first + i] = sum_squares(p->space + (size_t)i * p->cols, NULL, p->cols);
    }
    return QUERN_OK;
}

static QuernStatus begin_op(Pricer *p, const Op *op, int expert, int n_tokens, QuernError *err) {
    const Weight *weights = p->s->graph->weights;
    WeightId ids[MAX_PARTS] = {0};
    p->op = op;
    p->n_parts = qn_op_weights(op, ids);
    p->cols = weights[ids[0]].cols;
    const size_t row_bytes = p->cols * sizeof(float);
    p->lengths = calloc(n_tokens, 2 * sizeof(float));
    p->space = malloc((gives_logits(p) ? BALANCE_ROWS : BATCH) * row_bytes);
    if (gives_logits(p) && !(p->kept = malloc(n_tokens * row_bytes))) return FAIL_MEMORY(err);
    if (!p->lengths || !p->space) return FAIL_MEMORY(err);
    for (int i = 0, first_gradient = 0; i < p->n_parts; i++) {
        const int n_rows = weights[ids[i]].rows / (has_matrices(op) ? op_experts(op) : 1);
        p->parts[i] = (Part){.id = qn_is_priced(p->s, ids[i]) ? ids[i] : 0,
                             .first_row = expert * n_rows,
                             .n_rows = n_rows,
                             .first_gradient = first_gradient};
        first_gradient += n_rows;
        if (p->parts[i].id) TRY(begin_part(p, &p->parts[i], n_tokens, err));
    }
    return QUERN_OK;
}

/* Cuts the lengths off at LONGEST_INPUT. */
static void limit_lengths(float *limited, const float *lengths, int n) {
    double logs = 0;
    int n_positive = 0;
    for (int t = 0; t < n; t++) {
        if (lengths[t] > 0) logs += qn_log(lengths[t]), n_positive++;
    }
    const float most = (float)(LONGEST_INPUT * qn_exp(logs / MAX(n_positive, 1)));
    for (int t = 0; t < n; t++) limited[t] = MIN(lengths[t], most);
}

typedef struct Weighing {
    const Part *part;
    FloatRows gradients;
    const float *lengths;
    float *token_weights, scale;
    int n;
} Weighing;

static void weigh_token(void *arg, int token, int thread) {
    const Weighing *w = arg;
    (void)thread;
    w->token_weights[token] =
        w->scale * sum_squares(w->gradients.data + token * w->gradients.stride, w->part->energies,
                               w->part->n_rows);
}

static void weigh_rows(void *arg, int task, int thread) {
    const Weighing *w = arg;
    const int first = task * BATCH, n = MIN(BATCH, w->part->n_rows - first);
    float sums[BATCH] = {0};
    (void)thread;
    for (int token = 0; token < w->n; token++) {
        const float *g = w->gradients.data + token * w->gradients.stride + first;
        for (int i = 0; i < n; i++) sums[i] += g[i] * g[i] * w->lengths[token];
    }
    for (int i = 0; i < n; i++)
        w->part->row_masses[first + i] += sums[i] * w->part->energies[first + i];
}

/* Noise of variance v in all logits costs about v / 2, which puts a tied table's two uses on one
 * scale. Any other matrix gets the relative error of its products. */
static void weigh_alike(const Pricer *p, const Weighing *w) {
    const Part *part = w->part;
    const double scale = p->op->linear.scale != 0 ? p->op->linear.scale : 1;
    double energy = 0;
    for (int i = 0; i < part->n_rows; i++) energy += part->row_masses[i] = part->energies[i];
    for (int t = 0; t < w->n; t++) {
        const double relative = w->lengths[t] > 0x1p-60f ? p->cols / (double)w->lengths[t] : 0;
        w->token_weights[t] =
            (float)(w->scale *
                    (gives_logits(p) ? scale * scale * energy / part->n_rows : relative));
    }
}

static void take_tokens(Pricer *p, FloatRows inputs, FloatRows gradients, int n, int total) {
    float *lengths = p->lengths + p->n_taken, *limited = lengths + total;
    for (size_t t = 0; t < (size_t)n; t++) {
        const float *x = inputs.data + t * inputs.stride;
        lengths[t] = sum_squares(x, NULL, p->cols);
        if (p->kept) memcpy(p->kept + (p->n_taken + t) * p->cols, x, p->cols * sizeof(float));
    }
    limit_lengths(limited, lengths, n);
    for (const Part *part = p->parts; part < p->parts + p->n_parts; part++) {
        if (!part->id) continue;
        Weighing w = {.part = part,
                      .lengths = limited,
                      .token_weights = part->token_weights + p->n_taken,
                      .scale = 0.5f / (float)excerpt_tokens(p->s->priced),
                      .n = n};
        if (!gradients.data) {
            weigh_alike(p, &w);
            continue;
        }
        w.gradients = (FloatRows){gradients.data + part->first_gradient, gradients.stride};
        qn_pool_run(p->runner->pool, n, weigh_token, &w);
        qn_pool_run(p->runner->pool, DIV_UP(part->n_rows, BATCH), weigh_rows, &w);
    }
    p->n_taken += n;
}

/* Trials */

static QuernStatus read_rows(Pricer *p, const Part *part, const int *indexes, int n,
                             QuernError *err) {
    for (int i = 0; i < n; i++) {
        const int row = indexes ? indexes[i] : (int)((int64_t)i * part->n_rows / n);
        TRY(qn_weight_rows(p->runner->model, part->id, part->first_row + row, 1,
                           p->space + (size_t)i * p->cols, err));
    }
    return QUERN_OK;
}

/* One row from each of equal shares of the mass. */
static QuernStatus draw_rows(Pricer *p, const Part *part, TrialRows *rows, QuernError *err) {
    const int usual = MAX(MIN(TRIED_WEIGHTS / p->cols, MAX_TRIED_ROWS / 2), FEWEST_TRIED_ROWS);
    *rows = (TrialRows){.n = gives_logits(p) ? MAX_TRIED_ROWS : usual,
                        .cols = p->cols,
                        .weights = p->space,
                        .centered = gives_logits(p),
                        .token_weights = part->token_weights,
                        .row_masses = part->row_masses};
    double total = 0, passed = 0;
    for (int row = 0; row < part->n_rows; row++) total += part->row_masses[row];
    for (int i = 0, row = 0; i < rows->n; i++) {
        const double place = (i + (double)(hash64(i) >> 11) * 0x1p-53) * total / rows->n;
        while (row < part->n_rows - 1 && passed + part->row_masses[row] <= place)
            passed += part->row_masses[row++];
        rows->indexes[i] = row;
    }
    TRY(read_rows(p, part, rows->indexes, rows->n, err));
    qn_balance_rows(&p->balance, p->space, rows->n, p->cols);
    return QUERN_OK;
}

static void add_errors(TypeErrors *sums, const TypeErrors *more) {
    for (int id = 0; id < N_TYPE_IDS; id++) {
        sums->plain[id] += more->plain[id];
        sums->fed[id] += more->fed[id];
    }
}

static QuernStatus try_part(Pricer *p, const Part *part, const TrialRows *rows,
                            const TrialTokens *tokens, QuernError *err) {
    Tally *tally = &p->tallies[part->id];
    TrialResults results;
    TRY(qn_run_trials(&results, p->runner->pool, rows, tokens, tokens ? &p->metric : NULL, err));
    if (part->first_gradient + part->n_rows <= qn_head_outputs(p->s->graph, p->op))
        for (int id = 0; id < N_TYPE_IDS; id++) results.products.fed[id] *= HEAD_COST_LEFT;
    add_errors(&tally->sums.own, &results.own);
    add_errors(&tally->sums.products, &results.products);
    for (int b = 0; b < 2; b++) tally->sums.inputs[b] += results.inputs[b];
    tally->n_tried++;

    float *importance = p->s->prices[tensor_of(p->s->c, part->id)]->importance;
    for (int j = 0; p->metric.usable && j < p->cols; j++) importance[j] += p->metric.importance[j];
    return QUERN_OK;
}

/* A run gives the first token of a text far more weight where it is an attention sink. Here its
 * gradients tell. */
static float sink_weight(const Pricer *p, int n_tokens) {
    const int length = p->s->priced.length;
    if (n_tokens != excerpt_tokens(p->s->priced)) return 1;
    double first = 0, others = 0;
    for (const Part *part = p->parts; part < p->parts + p->n_parts; part++)
        for (int t = 0; part->id && t < n_tokens; t++)
            *(t % length ? &others : &first) += part->token_weights[t];
    return others > 0 ? (float)sqrt(MAX(MIN(first * (length - 1) / others, HEAVIEST_SINK), 1)) : 1;
}

static void sum_inputs(Pricer *p, Summer *summer, const TrialTokens *tokens) {
    const size_t cols = p->cols;
    const float sink = sink_weight(p, tokens->n);
    for (int t = 0, n = 0; t < tokens->n; t++) {
        const float *x = tokens->inputs.data + t * tokens->inputs.stride;
        const float length = p->lengths[t], limited = p->lengths[tokens->n + t];
        if (!is_held(tokens, t)) {
            float scale = length > limited ? sqrtf(limited / length) : 1;
            if (t % p->s->priced.length == 0) scale *= sink;
            for (size_t j = 0; j < cols; j++) p->space[n * cols + j] = scale * x[j];
            n++;
        }
        if (n < BATCH && t < tokens->n - 1) continue;
        qn_summer_add(summer, p->space, p->space, n);
        p->moments.n_rows += n;
        n = 0;
    }
    qn_summer_flush(summer);
}

static QuernStatus sum_moments(Pricer *p, const TrialTokens *tokens, QuernError *err) {
    float *square = calloc(p->cols, p->cols * sizeof(float));
    if (!square) return FAIL_MEMORY(err);
    p->moments = (Moments){.cols = p->cols, .square = square};
    Summer summer;
    const QuernStatus status =
        qn_summer_init(&summer, (OuterSums){.cols = p->cols, .square = square},
                       qn_model_device(p->runner->model, HOST), p->runner->pool, err);
    if (!status) sum_inputs(p, &summer, tokens);
    qn_summer_free(&summer);
    return status;
}

/* As a run will, if it is asked to rescale norms. */
static QuernStatus balance(Pricer *p, int n_tokens, QuernError *err) {
    const int n_rows = MIN(BALANCE_ROWS, p->parts[0].n_rows);
    TRY(read_rows(p, p->parts, NULL, n_rows, err));
    TRY(qn_balance_init(&p->balance, p->op, &p->moments, qn_type(TRIAL_TYPE), p->space, n_rows,
                        err));
    qn_moments_divide(&p->moments, p->balance.factors);
    for (size_t i = 0; i < (size_t)n_tokens * p->cols; i++)
        p->kept[i] /= p->balance.factors[i % p->cols];
    return QUERN_OK;
}

/* A table that is also this matrix has to stay near its own rows too. */
static float lookup_damping(const Pricer *p) {
    const Part *part = p->parts;
    if (!part->id || !(p->s->graph->weights[part->id].uses & USE_LOOKUP)) return 0;
    const double scale = p->op->linear.scale != 0 ? p->op->linear.scale : 1;
    double energy = 0;
    for (int i = 0; i < part->n_rows; i++)
        energy += scale * scale * part->energies[i] / part->n_rows;
    return energy > 0 ? (float)(2 * LOOKUP_COST / energy * (double)p->moments.n_rows) : 0;
}

static QuernStatus make_metric(Pricer *p, const TrialTokens *tokens, QuernError *err) {
    TRY(sum_moments(p, tokens, err));
    if (p->s->c->params.rescale_norms && qn_can_balance(p->s->graph, p->op))
        TRY(balance(p, tokens->n, err));
    TRY(qn_metric_init(&p->metric, p->cols, p->runner->pool, err));
    const Damping damping = qn_usual_damping(p->cols, p->moments.n_rows, lookup_damping(p));
    qn_metric_factor(&p->metric, p->moments.square, damping, COARSEST_GRAIN);
    return QUERN_OK;
}

static QuernStatus try_matrices(Pricer *p, int expert, FloatRows inputs, FloatRows gradients,
                                QuernError *err) {
    const int n = p->n_taken;
    const TrialTokens tokens = {p->kept ? (FloatRows){p->kept, p->cols} : inputs, n,
                                MIN(p->s->priced.length, MAX(n / 4, 1))};
    const int due = 1 + expert * TRIED_EXPERTS / op_experts(p->op);
    for (const Part *part = p->parts; part < p->parts + p->n_parts; part++) {
        if (!part->id) continue;
        Tally *tally = &p->tallies[part->id];
        double mass = 0;
        for (int t = 0; t < n; t++) mass += (double)part->token_weights[t] * p->lengths[n + t];
        tally->mass += mass;
        if (tally->n_tried >= due && tally->tried_mass > 0) continue;
        tally->tried_mass += mass;

        TrialRows rows;
        if (!p->metric.cols) TRY(make_metric(p, &tokens, err));
        TRY(draw_rows(p, part, &rows, err));
        rows.token_lengths = p->lengths + n;
        /* The logits of different tokens share nothing. */
        if (gradients.data && !p->kept)
            rows.gradients = (FloatRows){gradients.data + part->first_gradient, gradients.stride};
        TRY(try_part(p, part, &rows, &tokens, err));
    }
    return QUERN_OK;
}

QuernStatus qn_price_matrices(Pricer *p, const Op *op, int expert, FloatRows inputs,
                              FloatRows gradients, int n, int total, QuernError *err) {
    if (!p->op) TRY(begin_op(p, op, expert, total, err));
    take_tokens(p, inputs, gradients, n, total);
    if (p->n_taken < total) return QUERN_OK;
    TRY(try_matrices(p, expert, inputs, gradients, err));
    end_op(p);
    return QUERN_OK;
}

/* Tables */

/* A token has the same error wherever it comes in a text, so its gradients add up. Their sum goes
 * to its first place. */
static double lookup_gradient(const Pricer *p, const int32_t *tokens, FloatRows gradients, int at) {
    const int length = p->s->priced.length, first = at / length * length;
    const double scale = p->op->embed.scale != 0 ? p->op->embed.scale : 1;
    float *sum = memset(p->space, 0, p->cols * sizeof(float));
    for (int t = first; t < first + length; t++) {
        if (tokens[t] != tokens[at]) continue;
        if (t < at) return 0;
        for (int j = 0; j < p->cols; j++) sum[j] += gradients.data[t * gradients.stride + j];
    }
    return 0.5 * scale * scale * sum_squares(sum, NULL, p->cols) / p->cols;
}

static QuernStatus try_table(Pricer *p, const int32_t *tokens, FloatRows gradients,
                             QuernError *err) {
    const Part *part = p->parts;
    const int n = excerpt_tokens(p->s->priced);
    for (int t = 0; t < n; t++) {
        double cost = LOOKUP_COST / n;
        if (gradients.data) {
            TRY(read_rows(p, part, &(int){tokens[t]}, 1, err));
            cost = sum_squares(p->space, NULL, p->cols);
            cost *= lookup_gradient(p, tokens, gradients, t) / n;
        }
        part->row_masses[tokens[t]] += (float)cost;
        p->tallies[part->id].lookup_cost += cost;
    }
    /* A table that is also a matrix is rounded as that. */
    if (p->s->graph->weights[part->id].uses & USE_MATRIX) return QUERN_OK;
    TrialRows rows;
    TRY(draw_rows(p, part, &rows, err));
    return try_part(p, part, &rows, NULL, err);
}

QuernStatus qn_price_table(Pricer *p, const Op *op, const int32_t *tokens, FloatRows gradients,
                           QuernError *err) {
    TRY(begin_op(p, op, 0, 1, err));
    if (p->parts[0].id) TRY(try_table(p, tokens, gradients, err));
    end_op(p);
    return QUERN_OK;
}

/* Prices */

static void write_costs(TypeCosts *costs, const Tally *t, int cols) {
    const double products = t->tried_mass > 0 ? t->mass / t->tried_mass : 1;
    const double lookups = t->lookup_cost / MAX(t->n_tried, 1);
    for (int id = 0; id < N_TYPE_IDS; id++) {
        costs->calibrated[id] = costs->plain[id] = INFINITY;
        if (!qn_is_candidate(qn_type(id), cols)) continue;
        const WeightType *type = qn_type(id);
        const double excess = 8 * type->block_bytes < 4 * type->block_values ? COARSE_EXCESS : 1;
        const TrialResults *sums = &t->sums;
        const double fed = products * sums->products.fed[id] + lookups * sums->own.fed[id];
        const double plain = products * sums->products.plain[id] + lookups * sums->own.plain[id];
        const double inputs = sums->inputs[input_block(type) > SPAN];
        /* A run drops feedback where it does not help. */
        costs->calibrated[id] = (float)(excess * MIN(fed, plain) + products * inputs);
        costs->plain[id] = (float)(excess * plain);
    }
}

void qn_pricer_finish(const Pricer *p) {
    for (WeightId id = 1; id < p->s->graph->n_weights; id++)
        if (qn_is_priced(p->s, id))
            write_costs(&p->s->prices[tensor_of(p->s->c, id)]->costs, &p->tallies[id],
                        p->s->graph->weights[id].cols);
}
