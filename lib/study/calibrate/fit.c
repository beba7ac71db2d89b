/* Each matrix is first tried on a sample of its rows, against tokens that its moments never saw.
 * That settles how far to move the weights towards the original's outputs, and whether to use
 * feedback at all. Then its rows are quantized in tiles, which do not depend on the threads. */
#include "study/calibrate/fit.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/math.h"
#include "quant/encode.h"
#include "study/calibrate/balance.h"
#include "study/calibrate/blas.h"
#include "study/calibrate/feedback.h"
#include "study/calibrate/heads.h"
#include "study/inputs.h"

enum { SAMPLE_ROWS = 64, BALANCE_ROWS = 1024, LEAST_HELD = 8 };

typedef struct Worker {
    Rounder *rounder;
    float *rows, *shifts; /* TILE_WIDTH rows each */
    QuernError failure;
} Worker;

typedef struct Trial {
    const WeightType *type;
    bool feedback;
    double error;
} Trial;

typedef struct Fit {
    Fitting *job;
    const OpRunner *runner;
    const Op *op;
    Worker *workers;
    Moments moments;   /* zero for a table */
    bool cross_solved; /* the moments' cross sums have been multiplied by H's inverse */
    Metric metric;
    Balance balance;
    HeadFeeds heads; /* zero unless the op gives queries and keys */

    /* The matrix in hand. */
    FitPart *part;
    WeightId id;
    int first_row, n_rows, cols;
    int first_output;   /* of the op's */
    double lookup_cost; /* of an error in a weight, as if of that in one token's output */
    float shift_share;  /* the share of its shift that a weight gets */
    bool feedback;

    int n_sampled, sampled[BALANCE_ROWS];
    float *sample, *aimed; /* its weights as they are, and shifted */
    float *wanted;         /* for each held token, the products that the sample should give */
    Trial trials[2];
} Fit;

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

/* How rows would have to change for the least error in their products, with the damping holding
 * them back. `indexes` counts from `first`; NULL means 0, 1, 2 and so on. */
static void find_shifts(const Fit *f, Worker *w, const float *rows, int n, int first,
                        const int *indexes) {
    const Moments *m = &f->moments;
    const size_t cols = f->cols;
    if (m->aim == AIM_INPUT) {
        memset(w->shifts, 0, n * cols * sizeof(float));
        qn_add_product(w->shifts, f->cols, n, f->cols, f->cols, 1, (Operand){rows, f->cols, false},
                       (Operand){m->cross, f->cols, false});
    }
    for (int i = 0; m->aim == AIM_OUTPUT && i < n; i++) {
        const float *cross = m->cross + (first + (indexes ? indexes[i] : i)) * cols;
        for (size_t j = 0; j < cols; j++)
            w->shifts[i * cols + j] = cross[j] + rows[i * cols + j] * f->metric.added[j];
    }
    if (!f->cross_solved) qn_metric_solve(&f->metric, w->shifts, n, qn_rounder_tile(w->rounder));
    for (size_t i = 0; m->aim == AIM_OUTPUT && i < n * cols; i++) w->shifts[i] -= rows[i];
}

static void shift_rows(const Fit *f, float *rows, const float *shifts, int n) {
    for (size_t i = 0; f->shift_share > 0 && i < (size_t)n * f->cols; i++)
        if (isfinite(shifts[i])) rows[i] += f->shift_share * shifts[i];
}

static void encode(const Fit *f, Worker *w, const WeightType *type, bool feedback, int n,
                   uint8_t *out) {
    const size_t cols = f->cols;
    for (size_t i = 0; i < n * cols; i++)
        w->rows[i] = MAX(MIN(w->rows[i], type->limit), -type->limit);
    if (feedback) qn_round_rows(w->rounder, &f->metric, type, w->rows, n, out);
    for (int i = 0; !feedback && i < n; i++)
        qn_encode_weighted(type, out + type_bytes(type, i * cols), w->rows + i * cols,
                           f->metric.usable ? f->metric.importance : NULL, cols);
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
    Trial *trial = &f->trials[task];
    Worker *w = &f->workers[thread];
    const size_t n_values = (size_t)f->n_sampled * f->cols;
    memcpy(w->rows, f->aimed, n_values * sizeof(float));
    encode(f, w, trial->type, trial->feedback, f->n_sampled, (uint8_t *)w->shifts);
    qn_decode(trial->type, w->rows, w->shifts, n_values);

    double error = 0;
    for (size_t i = 0; i < n_values; i++)
        error += (double)(w->rows[i] - f->sample[i]) * (w->rows[i] - f->sample[i]);
    /* With no held tokens, a tiny multiple of the weights' own error still ranks the types. */
    trial->error = error * MAX(f->lookup_cost * f->moments.n_held, 1e-30);
    for (int first = 0; first < f->moments.n_held; first += TILE_WIDTH) {
        const int n = MIN(TILE_WIDTH, f->moments.n_held - first);
        float misses[TILE_WIDTH * SAMPLE_ROWS];
        round_inputs(w->shifts, f->moments.held + (size_t)first * f->cols, (size_t)n * f->cols,
                     input_block(trial->type));
        find_misses(f, misses, w->shifts, first, n, w->rows);
        for (int i = 0; i < n * f->n_sampled; i++) trial->error += (double)misses[i] * misses[i];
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

static float largest_shift_share(const Fit *f, const float *shifts) {
    const double moved = qn_row_energy(shifts, f->n_sampled, f->cols);
    const double own = qn_row_energy(f->sample, f->n_sampled, f->cols);
    return moved > f->job->most_shift * own ? (float)sqrt(f->job->most_shift * own / moved) : 1;
}

static void aim_sample(Fit *f) {
    Worker *w = &f->workers[0];
    memcpy(f->aimed, f->sample, (size_t)f->n_sampled * f->cols * sizeof(float));
    f->shift_share = 0;
    if (!f->moments.aim || !f->metric.usable || f->moments.n_held < LEAST_HELD) return;
    if (qn_is_trained_for(f->part->type, f->sample, (size_t)f->n_sampled * f->cols)) return;
    find_shifts(f, w, f->sample, f->n_sampled, 0, f->sampled);
    f->shift_share = fminf(best_shift_share(f, w->shifts), largest_shift_share(f, w->shifts));
    shift_rows(f, f->aimed, w->shifts, f->n_sampled);
}

static void try_sample(Fit *f) {
    FitPart *part = f->part;
    const bool usable = f->metric.usable;
    int n = 0;
    find_wanted(f);
    aim_sample(f);
    /* The error that aiming left is no rounding's doing, and its noise would drown the trials. */
    memset(f->wanted, 0, sizeof(float) * f->moments.n_held * f->n_sampled);
    add_outputs(f, f->wanted, 1, f->moments.held, f->moments.n_held, f->aimed);
    /* Trial 0 is plain rounding, and trial 1 has feedback. */
    f->trials[n++] = (Trial){part->type, false, 0};
    f->trials[n++] = (Trial){part->type, usable, 0};
    qn_pool_run(f->runner->pool, n, run_trial, f);

    f->feedback =
        usable && (f->moments.n_held < LEAST_HELD || f->trials[1].error < f->trials[0].error);
    part->outcome.plain_error += f->trials[0].error;
    part->outcome.error += f->trials[f->feedback ? 1 : 0].error;
}

static void read_aimed(const Fit *f, Worker *w, float *rows, int first, int n) {
    if (qn_weight_rows(f->runner->model, f->id, f->first_row + first, n, rows, &w->failure)) return;
    qn_balance_rows(&f->balance, rows, n, f->cols);
    if (f->shift_share > 0) find_shifts(f, w, rows, n, first, NULL);
    shift_rows(f, rows, w->shifts, n);
}

static void quantize_tile(void *arg, int task, int thread) {
    const Fit *f = arg;
    Worker *w = &f->workers[thread];
    const int first = task * TILE_WIDTH, n = MIN(TILE_WIDTH, f->n_rows - first);
    read_aimed(f, w, w->rows, first, n);
    encode(f, w, f->part->type, f->feedback, n,
           f->part->bytes + type_bytes(f->part->type, (size_t)(f->first_row + first) * f->cols));
}

/* A wave has an eighth of the rows, so its tiles are narrower, to leave work for more threads. */
enum { WAVE_TILE = TILE_WIDTH / 2 };

typedef struct Wave {
    const Fit *fit;
    float *matrix; /* each row's aimed weights, and once it is rounded, its errors */
    int *rows, n_rows;
} Wave;

static void aim_tile(void *arg, int task, int thread) {
    const Wave *wave = arg;
    const Fit *f = wave->fit;
    const int first = task * TILE_WIDTH;
    read_aimed(f, &f->workers[thread], wave->matrix + (size_t)first * f->cols, first,
               MIN(TILE_WIDTH, f->n_rows - first));
}

static void quantize_wave_tile(void *arg, int task, int thread) {
    const Wave *wave = arg;
    const Fit *f = wave->fit;
    const WeightType *type = f->part->type;
    Worker *w = &f->workers[thread];
    const int *rows = wave->rows + task * WAVE_TILE;
    const size_t n = MIN(WAVE_TILE, wave->n_rows - task * WAVE_TILE), cols = f->cols;
    const size_t row_bytes = type_bytes(type, cols);
    uint8_t *blocks = (uint8_t *)w->shifts;
    for (size_t i = 0; i < n; i++) {
        const float *aimed = wave->matrix + rows[i] * cols;
        memcpy(w->rows + i * cols, aimed, cols * sizeof(float));
        qn_head_pull(&f->heads, f->first_output + rows[i], w->rows + i * cols, aimed, f->cols);
    }
    encode(f, w, type, true, (int)n, blocks);
    qn_decode(type, w->rows, blocks, n * cols);
    for (size_t i = 0; i < n; i++) {
        memcpy(f->part->bytes + rows[i] * row_bytes, blocks + i * row_bytes, row_bytes);
        for (size_t j = 0; j < cols; j++) wave->matrix[rows[i] * cols + j] -= w->rows[i * cols + j];
    }
}

static QuernStatus quantize_in_waves(const Fit *f, QuernError *err) {
    Pool *pool = f->runner->pool;
    Wave wave = {.fit = f,
                 .matrix = calloc(f->n_rows, f->cols * sizeof(float)),
                 .rows = calloc(f->n_rows, sizeof(int))};
    const bool allocated = wave.matrix && wave.rows;
    if (allocated) qn_pool_run(pool, DIV_UP(f->n_rows, TILE_WIDTH), aim_tile, &wave);
    for (int index = 0; allocated && index < N_WAVES; index++) {
        wave.n_rows = 0;
        for (int row = 0; row < f->n_rows; row++)
            if (f->heads.rows[f->first_output + row].wave == index) wave.rows[wave.n_rows++] = row;
        if (wave.n_rows)
            qn_pool_run(pool, DIV_UP(wave.n_rows, WAVE_TILE), quantize_wave_tile, &wave);
    }
    free(wave.matrix);
    free(wave.rows);
    return allocated ? QUERN_OK : FAIL_MEMORY(err);
}

static void prepare_metric(Fit *f, Grain grain) {
    const Moments *m = &f->moments;
    if (!memcmp(&grain, &f->metric.grain, sizeof(grain))) return;
    const Damping damping =
        qn_usual_damping(f->cols, m->n_rows, (float)(f->lookup_cost * (double)m->n_rows));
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

static QuernStatus quantize_matrix(Fit *f, QuernError *err) {
    const Graph *g = f->runner->graph;
    if (f->job->rescale_norms && qn_can_balance(g, f->op)) TRY(balance(f, err));
    TRY(read_sample(f, SAMPLE_ROWS, err));
    if (has_matrices(f->op)) {
        const double scale = f->op->linear.scale != 0 ? f->op->linear.scale : 1;
        const double energy = scale * scale * qn_row_energy(f->sample, f->n_sampled, f->cols);
        f->lookup_cost =
            g->weights[f->id].uses & USE_LOOKUP && energy > 0 ? 2 * LOOKUP_COST / energy : 0;
        solve_cross(f);
        prepare_metric(f, qn_grain(f->part->type));
    }
    try_sample(f);
    if (has_matrices(f->op)) {
        Outcome *outcome = &f->part->outcome;
        outcome->n_matrices++;
        if (!f->feedback) outcome->n_plain++;
        if (!f->moments.n_rows) outcome->n_unreached++;
    }

    if (f->feedback && f->heads.size)
        TRY(quantize_in_waves(f, err));
    else
        qn_pool_run(f->runner->pool, DIV_UP(f->n_rows, TILE_WIDTH), quantize_tile, f);
    for (int i = 0; i < qn_pool_threads(f->runner->pool); i++)
        if (f->workers[i].failure.status) return FAIL_MEMORY(err);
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
