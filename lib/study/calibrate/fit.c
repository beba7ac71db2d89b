/* Each matrix is first tried on a sample of its rows, against tokens that its moments never saw.
 * That settles how far to move the weights towards the original's outputs, and whether to use
 * feedback at all. Then tiles.c quantizes all of its rows. */
#include "study/calibrate/fit.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/math.h"
#include "quant/encode.h"
#include "study/calibrate/blas.h"
#include "study/calibrate/tiles.h"
#include "study/check/vetting.h"
#include "study/inputs.h"

enum { LEAST_HELD = 8, MAX_ROUNDINGS = 6, DAMPING_STEP = 6 };

static QuernStatus read_sample(Fit *f, int limit, QuernError *err) {
    f->n_sampled = MIN(limit, f->n_rows);
    const int apart = f->n_rows / f->n_sampled;
    for (int i = 0; i < f->n_sampled; i++) {
        f->sampled[i] = i * apart + (int)(hash64(i) % apart);
        TRY(qn_weight_rows(f->runner->model, f->id, f->first_row + f->sampled[i], 1,
                           f->sample + (size_t)i * f->cols, err));
    }
    qn_balance_rows(&f->balance, f->sample, f->n_sampled, f->cols);
    return QUERN_OK;
}

/* out (held tokens by sampled rows) += factor * inputs * rows' */
static void add_outputs(const Fit *f, float *out, float factor, const float *inputs, int n_tokens,
                        const float *rows) {
    qn_add_product(out, f->n_sampled, n_tokens, f->n_sampled, f->cols, factor,
                   (Operand){inputs, f->cols, false}, (Operand){rows, f->cols, true});
}

/* Up to TILE_WIDTH held tokens from `first` on, less their products with `rows`. */
static void find_misses(const Fit *f, float *misses, const float *inputs, int first, int n,
                        const float *rows) {
    const int width = f->n_sampled;
    memcpy(misses, f->wanted + (size_t)first * width, (size_t)n * width * sizeof(float));
    add_outputs(f, misses, -1, inputs, n, rows);
    if (f->op->out != main_output(f->runner->graph) || f->runner->graph->kind == MODEL_ENCODER)
        return;
    /* What all logits miss alike costs nothing. */
    for (float *row = misses; row < misses + n * width; row += width) {
        float sum = 0;
        for (int i = 0; i < width; i++) sum += row[i];
        for (int i = 0; i < width; i++) row[i] -= sum / (float)width;
    }
}

/* As llama.cpp does for a matrix of this type. */
static void round_inputs(float *out, const float *in, size_t n, int block) {
    for (size_t first = 0; first < n; first += block) {
        float peak = 0x1p-60f;
        for (int i = 0; i < block; i++) peak = MAX(fabsf(in[first + i]), peak);
        for (size_t i = first; i < first + block; i++)
            out[i] = ((in[i] * (127 / peak) + 0x1.8p23f) - 0x1.8p23f) * (peak / 127);
    }
}

static void run_trial(void *arg, int task, int thread) {
    Fit *f = arg;
    const WeightType *type = f->part->type;
    Worker *w = &f->workers[thread];
    const size_t n_values = (size_t)f->n_sampled * f->cols;
    memcpy(w->rows, f->aimed, n_values * sizeof(float));
    qn_encode_rows(f, w, task && f->metric.usable, f->n_sampled, (uint8_t *)w->shifts);
    qn_decode(type, w->rows, w->shifts, n_values);

    double error = 0;
    for (size_t i = 0; i < n_values; i++)
        error += (double)(w->rows[i] - f->sample[i]) * (w->rows[i] - f->sample[i]);
    /* With no held tokens, a tiny multiple of the weights' own error still ranks the types. */
    f->trial_errors[task] = error * MAX(f->lookup_cost * f->moments.n_held, 1e-30);
    for (int first = 0; first < f->moments.n_held; first += TILE_WIDTH) {
        const int n = MIN(TILE_WIDTH, f->moments.n_held - first);
        float misses[TILE_WIDTH * SAMPLE_ROWS];
        round_inputs(w->shifts, f->moments.held + (size_t)first * f->cols, (size_t)n * f->cols,
                     input_block(type));
        find_misses(f, misses, w->shifts, first, n, w->rows);
        for (int i = 0; i < n * f->n_sampled; i++)
            f->trial_errors[task] += (double)misses[i] * misses[i];
    }
}

static void find_wanted(Fit *f) {
    const Moments *m = &f->moments;
    const size_t width = f->n_sampled;
    for (size_t t = 0; t < (size_t)m->n_held; t++)
        for (size_t i = 0; i < width; i++)
            f->wanted[t * width + i] =
                m->aim == AIM_OUTPUT ? m->held_targets[t * m->targets + f->sampled[i]] : 0;
    if (m->aim != AIM_OUTPUT) add_outputs(f, f->wanted, 1, m->held, m->n_held, f->sample);
    if (m->aim == AIM_INPUT) add_outputs(f, f->wanted, 1, m->held_targets, m->n_held, f->sample);
}

/* The shifts partly fit chance in the text. This is the share of them that suits the held tokens.
 */
static float best_shift_share(const Fit *f, const float *shifts) {
    double along = 0, squares = 0;
    for (int first = 0; first < f->moments.n_held; first += TILE_WIDTH) {
        const int n = MIN(TILE_WIDTH, f->moments.n_held - first);
        const float *inputs = f->moments.held + (size_t)first * f->cols;
        float misses[TILE_WIDTH * SAMPLE_ROWS], moves[TILE_WIDTH * SAMPLE_ROWS] = {0};
        find_misses(f, misses, inputs, first, n, f->sample);
        add_outputs(f, moves, 1, inputs, n, shifts);
        for (int i = 0; i < n * f->n_sampled; i++) {
            along += (double)misses[i] * moves[i];
            squares += (double)moves[i] * moves[i];
        }
    }
    return along > 0 && squares > 0 ? (float)MIN(along / squares, 1) : 0;
}

/* A matrix that adds little to a large residual would be remade whole to cancel that residual's
 * error, and no check could tell it from a wrong one. This stays inside qn_tensor_limit(). Only a
 * rescaled table of tokens needs more. */
static float largest_shift_share(const Fit *f, const float *shifts) {
    if (f->job->rescale_norms) return 1;
    const double most = MIN(8 * f->job->coarsest, 0.25);
    const double moved = qn_row_energy(shifts, f->n_sampled, f->cols);
    const double own = qn_row_energy(f->sample, f->n_sampled, f->cols);
    return moved > most * own ? (float)sqrt(most * own / moved) : 1;
}

static void aim_sample(Fit *f) {
    Worker *w = &f->workers[0];
    memcpy(f->aimed, f->sample, (size_t)f->n_sampled * f->cols * sizeof(float));
    f->shift_share = 0;
    if (!f->moments.aim || !f->metric.usable || f->moments.n_held < LEAST_HELD) return;
    if (qn_is_trained_for(f->part->type, f->sample, (size_t)f->n_sampled * f->cols)) return;
    qn_find_shifts(f, w, f->sample, f->n_sampled, 0, f->sampled);
    f->shift_share = fminf(best_shift_share(f, w->shifts), largest_shift_share(f, w->shifts));
    f->shift_share = fminf(f->shift_share, f->restraint.most_share);
    qn_shift_rows(f, f->aimed, w->shifts, f->n_sampled);
}

static void try_sample(Fit *f) {
    const bool usable = f->metric.usable && !f->restraint.is_plain;
    find_wanted(f);
    aim_sample(f);
    /* The error that aiming left is no rounding's doing, and its noise would drown the trials. */
    memset(f->wanted, 0, sizeof(float) * f->moments.n_held * f->n_sampled);
    add_outputs(f, f->wanted, 1, f->moments.held, f->moments.n_held, f->aimed);
    qn_pool_run(f->runner->pool, COUNT(f->trial_errors), run_trial, f);

    f->feedback =
        usable && (f->moments.n_held < LEAST_HELD || f->trial_errors[1] < f->trial_errors[0]);
}

static void prepare_metric(Fit *f, Grain grain) {
    const Moments *m = &f->moments;
    if (!memcmp(&grain, &f->metric.grain, sizeof(grain))) return;
    Damping damping =
        qn_usual_damping(f->cols, m->n_rows, (float)(f->lookup_cost * (double)m->n_rows));
    damping.shared *= f->restraint.damping;
    qn_metric_factor(&f->metric, m->square, damping, grain);
}

static void solve_cross_tile(void *arg, int task, int thread) {
    const Fit *f = arg;
    const int first = task * TILE_WIDTH;
    qn_metric_solve(&f->metric, f->moments.cross + (size_t)first * f->cols,
                    MIN(TILE_WIDTH, f->cols - first), qn_rounder_tile(f->workers[thread].rounder));
}

/* Where an op has more rows than columns, one solve for each column replaces that of each row. Its
 * grain is no part's own, since a resumed run may start with another part. */
static void solve_cross(Fit *f) {
    const Linear *l = &f->op->linear;
    int rows = 0;
    for (int i = 0; i < linear_parts(l); i++)
        rows += f->runner->graph->weights[l->parts[i].weight].rows / op_experts(f->op);
    if (f->cross_solved || f->moments.aim != AIM_INPUT || rows < f->cols + f->cols / 2 ||
        f->moments.n_held < LEAST_HELD)
        return;
    prepare_metric(f, COARSEST_GRAIN);
    f->cross_solved = f->metric.usable;
    if (f->cross_solved)
        qn_pool_run(f->runner->pool, DIV_UP(f->cols, TILE_WIDTH), solve_cross_tile, f);
}

static QuernStatus balance(Fit *f, QuernError *err) {
    const Norm *norm = &f->op->linear.norm;
    TRY(read_sample(f, BALANCE_ROWS, err));
    TRY(qn_balance_init(&f->balance, f->op, &f->moments, f->part->type, f->sample, f->n_sampled,
                        err));
    qn_moments_divide(&f->moments, f->balance.factors);

    float *values = f->job->norm = calloc(f->cols, 2 * sizeof(float));
    if (!values) return FAIL_MEMORY(err);
    TRY(qn_weight_rows(f->runner->model, norm->weight, 0, 1, values, err));
    if (norm->bias) TRY(qn_weight_rows(f->runner->model, norm->bias, 0, 1, values + f->cols, err));
    for (int j = 0; j < 2 * f->cols; j++) values[j] /= f->balance.factors[j % f->cols];
    return QUERN_OK;
}

static QuernStatus vet(const Fit *f, TensorResult *verdict, QuernError *err) {
    const GgufTensor *t = f->runner->graph->weights[f->id].origin;
    /* The graph may see the tensor in another shape. */
    const RoundedRows rows = {.source = qn_model_source(f->runner->model),
                              .tensor = t,
                              .first = (int64_t)f->first_row * f->cols / t->dims[0],
                              .count = (int64_t)f->n_rows * f->cols / t->dims[0],
                              .type = f->part->type,
                              .bytes = f->part->bytes,
                              .coarsest = f->job->coarsest};
    return rows.count ? qn_vet_rows(verdict, &rows, f->runner->pool, err) : QUERN_OK;
}

/* A fit to noisy inputs shrinks the weights, in proportion to the share of its shift. Any other
 * excess may also be feedback's, which heaps errors on columns whose inputs are tiny. */
static void restrain(Fit *f, const TensorResult *verdict) {
    Restraint *r = &f->restraint;
    const bool has_shrunk = verdict->scale < verdict->least_scale && f->shift_share > 0;
    const double allowed = has_shrunk ? (1 - verdict->least_scale) / (1 - verdict->scale) : 1;
    r->most_share = f->shift_share * (float)(0.8 * allowed);
    if (has_shrunk) return;
    r->damping *= DAMPING_STEP;
    f->metric.grain = (Grain){0};
}

/* Rounds the matrix until quern-convert-check would pass it, at last as an importance matrix would
 * have it. A rescaled norm changes weights on purpose. */
static QuernStatus round_matrix(Fit *f, QuernError *err) {
    for (int n = 1;; n++) {
        if (n == MAX_ROUNDINGS)
            f->restraint = (Restraint){.damping = f->restraint.damping, .is_plain = true};
        if (has_matrices(f->op)) prepare_metric(f, qn_grain(f->part->type));
        try_sample(f);
        TRY(qn_quantize_rows(f, err));
        if (f->job->rescale_norms || (!f->feedback && !(f->shift_share > 0))) return QUERN_OK;
        TensorResult verdict = {0};
        TRY(vet(f, &verdict, err));
        if (!verdict.failed) return QUERN_OK;
        restrain(f, &verdict);
    }
}

static QuernStatus quantize_matrix(Fit *f, QuernError *err) {
    const Graph *g = f->runner->graph;
    if (f->job->rescale_norms && qn_can_balance(g, f->op)) TRY(balance(f, err));
    TRY(read_sample(f, SAMPLE_ROWS, err));

    /* A resumed run may start with this part, so nothing of an earlier one's restraint may stay. */
    if (f->restraint.damping != 1) f->metric.grain = (Grain){0};
    f->restraint = NO_RESTRAINT;
    if (has_matrices(f->op)) {
        const double scale = f->op->linear.scale != 0 ? f->op->linear.scale : 1;
        const double energy = scale * scale * qn_row_energy(f->sample, f->n_sampled, f->cols);
        f->lookup_cost =
            g->weights[f->id].uses & USE_LOOKUP && energy > 0 ? 2 * LOOKUP_COST / energy : 0;
        solve_cross(f);
    }
    TRY(round_matrix(f, err));

    Outcome *outcome = &f->part->outcome;
    outcome->plain_error += f->trial_errors[0];
    outcome->error += f->trial_errors[f->feedback];
    if (!has_matrices(f->op)) return QUERN_OK;
    outcome->n_matrices++;
    if (!f->feedback) outcome->n_plain++;
    if (!f->moments.n_rows) outcome->n_unreached++;
    return QUERN_OK;
}

static QuernStatus fit_expert(Fit *f, int expert, QuernError *err) {
    Fitting *job = f->job;
    const int n_experts = op_experts(f->op);
    if (has_matrices(f->op)) {
        qn_moments_free(&f->moments);
        TRY(qn_moments_gather(&f->moments, f->op, expert, job->tape, job->original, err));
        f->metric.grain = (Grain){0};
        f->cross_solved = false;
    }
    /* This makes room for the factor, whose pages are not touched yet. */
    if (job->original && expert == n_experts - 1) qn_tape_forget(job->original, job->op);

    WeightId ids[MAX_PARTS];
    f->first_output = 0;
    for (int i = 0, n = qn_op_weights(f->op, ids); i < n; i++) {
        f->part = &job->parts[i];
        f->id = ids[i];
        f->n_rows = f->runner->graph->weights[f->id].rows / n_experts;
        f->first_row = expert * f->n_rows;
        if (f->part->type) TRY(quantize_matrix(f, err));
        f->first_output += f->n_rows;
    }
    return QUERN_OK;
}

static QuernStatus allocate(Fit *f, QuernError *err) {
    const Weight *weights = f->runner->graph->weights;
    WeightId ids[MAX_PARTS] = {0};
    const int n_parts = qn_op_weights(f->op, ids);
    f->cols = weights[ids[0]].cols;
    for (int i = 0; i < n_parts; i++) {
        FitPart *part = &f->job->parts[i];
        if (part->type &&
            !(part->bytes = calloc(weights[ids[i]].rows, type_bytes(part->type, f->cols))))
            return FAIL_MEMORY(err);
    }
    const size_t row_bytes = f->cols * sizeof(float);
    f->sample = calloc(BALANCE_ROWS, row_bytes);
    f->aimed = calloc(SAMPLE_ROWS, row_bytes);
    f->wanted = calloc(MAX_HELD, SAMPLE_ROWS * sizeof(float));
    f->workers = calloc(qn_pool_threads(f->runner->pool), sizeof(Worker));
    if (!f->sample || !f->aimed || !f->wanted || !f->workers) return FAIL_MEMORY(err);
    for (Worker *w = f->workers; w < f->workers + qn_pool_threads(f->runner->pool); w++) {
        w->rounder = qn_rounder_new(f->cols);
        w->rows = calloc(TILE_WIDTH, row_bytes);
        w->shifts = calloc(TILE_WIDTH, row_bytes);
        if (!w->rounder || !w->rows || !w->shifts) return FAIL_MEMORY(err);
    }
    return has_matrices(f->op) ? qn_metric_init(&f->metric, f->cols, f->runner->pool, err)
                               : QUERN_OK;
}

QuernStatus qn_fit(Fitting *fitting, QuernError *err) {
    const OpRunner *runner = fitting->tape->runner;
    Fit f = {.job = fitting, .runner = runner, .op = &runner->graph->ops[fitting->op]};
    QuernStatus status = allocate(&f, err);
    if (!status && fitting->original && qn_gives_heads(runner->graph, f.op))
        status = qn_head_feeds_init(&f.heads, f.op, fitting->original, err);
    for (int expert = 0; !status && expert < op_experts(f.op); expert++)
        status = fit_expert(&f, expert, err);

    for (int i = 0; f.workers && i < qn_pool_threads(runner->pool); i++) {
        qn_rounder_free(f.workers[i].rounder);
        free(f.workers[i].rows);
        free(f.workers[i].shifts);
    }
    free(f.workers);
    free(f.sample);
    free(f.aimed);
    free(f.wanted);
    qn_moments_free(&f.moments);
    qn_metric_free(&f.metric);
    qn_balance_free(&f.balance);
    qn_head_feeds_free(&f.heads);
    return status;
}

void qn_fitting_free(Fitting *fitting) {
    for (int i = 0; i < MAX_PARTS; i++) free(fitting->parts[i].bytes);
    free(fitting->norm);
}
