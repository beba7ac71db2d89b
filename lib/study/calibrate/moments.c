/* Gathering a matrix's inputs from the tapes, and summing their outer products. */
#include "study/calibrate/moments.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/math.h"
#include "study/calibrate/balance.h"
#include "study/calibrate/heads.h"
#include "study/calibrate/sums.h"
#include "study/inputs.h"

/* Rows are summed in batches, which do not depend on the threads. */
enum { BATCH = MAX_SUMMED_ROWS / 2, HELD_ONE_IN = 16, DRIFT_SAMPLES = 64 };

/* The length of a sink's residual over a usual one; and the most by which its input is scaled. */
#define LEAST_SINK 4.0f
#define MOST_SINK_WEIGHT 30.0f

typedef struct Gatherer {
    Moments *m;
    const Op *op;
    int expert;
    const Tape *tape, *original;
    Summer summer;
    size_t n_summed;  /* tokens before those that are held */
    ValueId residual; /* by which tokens are weighed; may be 0 */

    float *rows, *targets; /* up to two batches that are not summed yet */
    int n_rows;
    float *in, *routes, *residuals, *bias; /* for one batch */
    Pick picks[BATCH];
} Gatherer;

static bool only_adds(const Graph *g, const Op *op) {
    const Linear *l = &op->linear;
    return op->kind == OP_LINEAR && !l->n_heads && l->residual && linear_parts(l) == 1 &&
           !l->gated && !l->activation && !l->times && (l->scale == 0 || l->scale == 1) &&
           op->out != main_output(g);
}

/* Whether the input is a residual that was just aimed, and is within a tenth of its energy of the
 * original's at most tokens. To aim at such an input again would fit more chance than error. */
static bool is_on_course(const Op *op, const Tape *tape, const Tape *original) {
    const Graph *g = tape->runner->graph;
    const Op *adder = op;
    while (adder > g->ops && adder->out != op->linear.in) adder--;
    if (adder->out != op->linear.in || !only_adds(g, adder)) return false;
    int n_near = 0;
    for (uint64_t i = 0; i < DRIFT_SAMPLES; i++) {
        const size_t token = hash64(i) % tape_rows(tape), width = g->values[adder->out].width;
        const float *wanted = qn_tape_read(original, adder->out, token, 1, NULL);
        const float *drifted = qn_tape_read(tape, adder->out, token, 1, NULL);
        double drift = 0;
        for (size_t k = 0; k < width; k++)
            drift += (double)(drifted[k] - wanted[k]) * (drifted[k] - wanted[k]);
        n_near += drift < 0.1 * qn_row_energy(wanted, 1, (int)width);
    }
    return n_near > DRIFT_SAMPLES / 2;
}

static Aim aim_for(const Op *op, const Tape *tape, const Tape *original) {
    if (!original) return AIM_NONE;
    if (only_adds(tape->runner->graph, op)) return AIM_OUTPUT;
    return is_on_course(op, tape, original) ? AIM_NONE : AIM_INPUT;
}

/* Rounding adds noise of about 3e-4 of a product's energy. The shifts of AIM_OUTPUT come from what
 * the product misses, so it has to miss by far more. It does once the residual has drifted by 3e-3
 * of that energy at most tokens, which with fine types or in the first layer it may not have. */
static bool bears_rounding(const Gatherer *g) {
    if (g->m->aim != AIM_OUTPUT) return true;
    const ValueId residual = g->op->linear.residual;
    int n_drifted = 0;
    for (uint64_t i = 0; i < DRIFT_SAMPLES; i++) {
        const size_t token = hash64(i) % tape_rows(g->tape);
        const float *out = qn_tape_read(g->original, g->op->out, token, 1, NULL);
        const float *before = qn_tape_read(g->original, residual, token, 1, g->targets);
        const float *drifted = qn_tape_read(g->tape, residual, token, 1, g->residuals);
        double product = 0, drift = 0;
        for (int k = 0; k < g->m->targets; k++) {
            product += (double)(out[k] - before[k]) * (out[k] - before[k]);
            drift += (double)(drifted[k] - before[k]) * (drifted[k] - before[k]);
        }
        n_drifted += drift > 3e-3 * product;
    }
    return n_drifted > DRIFT_SAMPLES / 2;
}

static void sum_rows(Gatherer *g) {
    qn_summer_add(&g->summer, g->rows, g->targets, g->n_rows);
    g->m->n_rows += g->n_rows;
    g->n_rows = 0;
}

static QuernStatus pick(Gatherer *g, const Tape *tape, size_t first, int n, float *rows,
                        int *n_picked, QuernError *err) {
    const float *in = qn_tape_read(tape, g->op->linear.in, first, n, g->in);
    const float *routes = g->op->kind == OP_EXPERTS
                              ? qn_tape_read(g->tape, g->op->experts.routes, first, n, g->routes)
                              : NULL;
    return qn_pick_inputs(tape->runner->model, g->op, g->expert, in, routes, n, rows, g->picks,
                          n_picked, err);
}

/* The residual that the op gives, or from which it makes the inputs of attention; otherwise 0. */
static ValueId find_residual(const Graph *g, const Op *op) {
    if (op->linear.residual && op->out != main_output(g)) return op->out;
    const ValueId in = op->linear.in;
    return qn_gives_heads(g, op) && g->values[in].whole == in ? in : 0;
}

static float residual_rms(const Gatherer *g, size_t token) {
    const Tape *tape = g->original ? g->original : g->tape;
    const size_t width = tape->runner->graph->values[g->residual].width;
    const float *x = qn_tape_read(tape, g->residual, token, 1, NULL);
    return (float)sqrt(qn_row_energy(x, 1, (int)width) / (double)width);
}

/* Later ops normalize the residual, so an error in it counts relative to its length. Without this
 * the few tokens with massive activations would rule the sums.
 *
 * But a text's first token, once it is massive, is an attention sink. Every later token reads its
 * key and value, so that it bears over half of what the values' errors cost. A held token is
 * never weighed so, or one or two would judge for all. */
static float token_weight(const Gatherer *g, size_t token) {
    const bool adds = g->residual == g->op->out;
    const bool is_first = token % g->tape->length == 0 && token < g->n_summed;
    if (!adds && !is_first) return 1;
    const float rms = residual_rms(g, token), weight = adds && rms > 0x1p-20f ? 1 / rms : 1;
    if (!is_first) return weight;
    const float usual = residual_rms(g, token + g->tape->length / 2);
    return rms > LEAST_SINK * usual ? weight * MIN(rms / usual, MOST_SINK_WEIGHT) : weight;
}

static void scale_rows(float *rows, size_t width, const Pick *picks, int n) {
    for (int i = 0; i < n; i++)
        for (size_t k = 0; picks[i].share != 1 && k < width; k++)
            rows[i * width + k] *= picks[i].share;
}

/* Appends the inputs and targets of n tokens, each times its weight. */
static QuernStatus take_tokens(Gatherer *g, size_t first, int n, float *rows, float *targets,
                               int *n_rows, QuernError *err) {
    const Moments *m = g->m;
    const size_t width = m->targets;
    int n_picked;
    rows += (size_t)*n_rows * m->cols;
    targets += *n_rows * width;
    TRY(pick(g, g->tape, first, n, rows, &n_picked, err));

    if (m->aim == AIM_INPUT) {
        TRY(pick(g, g->original, first, n, targets, &n_picked, err));
        for (size_t i = 0; i < n_picked * width; i++) targets[i] -= rows[i];
    } else if (m->aim == AIM_OUTPUT) {
        const float *outs = qn_tape_read(g->original, g->op->out, first, n, targets);
        const float *residuals =
            qn_tape_read(g->tape, g->op->linear.residual, first, n, g->residuals);
        for (size_t at = 0; at < n * width; at += width)
            for (size_t k = 0; k < width; k++)
                targets[at + k] = outs[at + k] - (residuals[at + k] + g->bias[k]);
    }
    for (int i = 0; g->residual && i < n_picked; i++)
        g->picks[i].share *= token_weight(g, first + g->picks[i].token);
    scale_rows(rows, m->cols, g->picks, n_picked);
    scale_rows(targets, width, g->picks, n_picked);
    *n_rows += n_picked;
    return QUERN_OK;
}

/* Threads take a batch in slices, each to its own part of every buffer. */
enum { SLICE = 32 };

typedef struct Taking {
    const Gatherer *gatherer;
    size_t first;
    int n;
    float *rows, *targets;
    int n_taken[BATCH / SLICE]; /* -1 for want of memory */
} Taking;

static void take_slice(void *arg, int slice, int thread) {
    Taking *t = arg;
    Gatherer g = *t->gatherer;
    const size_t at = (size_t)slice * SLICE;
    (void)thread;
    g.in += at * g.tape->runner->graph->values[g.op->linear.in].width;
    g.routes += g.op->kind == OP_EXPERTS ? at * 2 * g.op->experts.n_chosen : 0;
    g.residuals += at * g.m->targets;
    if (take_tokens(&g, t->first + at, MIN(SLICE, t->n - (int)at), t->rows + at * g.m->cols,
                    t->targets + at * g.m->targets, &t->n_taken[slice], NULL))
        t->n_taken[slice] = -1;
}

static void move_rows(float *rows, size_t width, size_t to, size_t from, size_t n) {
    if (to != from) memmove(rows + to * width, rows + from * width, n * width * sizeof(float));
}

/* As take_tokens(). An expert gets only some of a slice's tokens, which leaves gaps to close. */
static QuernStatus take_batch(const Gatherer *g, size_t first, int n, float *rows, float *targets,
                              int *n_rows, QuernError *err) {
    const size_t cols = g->m->cols, width = g->m->targets, start = *n_rows;
    Taking t = {.gatherer = g,
                .first = first,
                .n = n,
                .rows = rows + start * cols,
                .targets = targets + start * width};
    qn_pool_run(g->tape->runner->pool, DIV_UP(n, SLICE), take_slice, &t);
    for (size_t slice = 0; slice * SLICE < (size_t)n; slice++) {
        if (t.n_taken[slice] < 0) return FAIL_MEMORY(err);
        move_rows(rows, cols, *n_rows, start + slice * SLICE, t.n_taken[slice]);
        move_rows(targets, width, *n_rows, start + slice * SLICE, t.n_taken[slice]);
        *n_rows += t.n_taken[slice];
    }
    return QUERN_OK;
}

static QuernStatus gather(Gatherer *g, QuernError *err) {
    const size_t n_summed = g->n_summed;
    Moments *m = g->m;
    const WeightId bias = g->op->linear.parts[0].bias;
    if (m->aim == AIM_OUTPUT && bias)
        TRY(qn_weight_rows(g->tape->runner->model, bias, 0, 1, g->bias, err));
    const OuterSums sums = {m->cols, m->targets, m->square, m->cross};
    Device *cpu = bears_rounding(g) ? qn_model_device(g->tape->runner->model, HOST) : NULL;
    TRY(qn_summer_init(&g->summer, sums, cpu, g->tape->runner->pool, err));
    for (size_t first = 0; first < n_summed; first += BATCH) {
        const int n = (int)MIN(BATCH, n_summed - first);
        TRY(take_batch(g, first, n, g->rows, g->targets, &g->n_rows, err));
        if (g->n_rows >= BATCH) sum_rows(g);
    }
    sum_rows(g);
    qn_summer_flush(&g->summer);
    for (size_t first = n_summed; first < tape_rows(g->tape); first += BATCH) {
        const int n = (int)MIN(BATCH, tape_rows(g->tape) - first);
        TRY(take_batch(g, first, n, m->held, m->held_targets, &m->n_held, err));
    }
    return QUERN_OK;
}

static float *new_floats(size_t rows, size_t cols, bool *failed) {
    float *values = calloc(rows * cols + 1, sizeof(float));
    *failed |= !values;
    return values;
}

QuernStatus qn_moments_gather(Moments *m, const Op *op, int expert, const Tape *tape,
                              const Tape *original, QuernError *err) {
    const Graph *graph = tape->runner->graph;
    const Weight *w = &graph->weights[op->linear.parts[0].weight];
    const Aim aim = aim_for(op, tape, original);
    int targets = 0;
    if (aim == AIM_OUTPUT) targets = w->rows;
    if (aim == AIM_INPUT) targets = w->cols;
    const size_t n_held = MIN(MAX_HELD, tape_rows(tape) / HELD_ONE_IN);
    bool failed = false;
    *m = (Moments){
        .aim = aim,
        .cols = w->cols,
        .targets = targets,
        .square = new_floats(w->cols, w->cols, &failed),
        .cross = new_floats(targets, w->cols, &failed),
        .held = new_floats(n_held, w->cols, &failed),
        .held_targets = new_floats(n_held, targets, &failed),
    };
    Gatherer g = {
        .m = m,
        .op = op,
        .expert = expert,
        .tape = tape,
        .original = original,
        .n_summed = tape_rows(tape) - n_held,
        .residual = find_residual(graph, op),
        .rows = new_floats(2 * BATCH, w->cols, &failed),
        .targets = new_floats(2 * BATCH, targets, &failed),
        .in = new_floats(BATCH, graph->values[op->linear.in].width, &failed),
        .routes = new_floats(BATCH, op->kind == OP_EXPERTS ? 2 * op->experts.n_chosen : 0, &failed),
        .residuals = new_floats(BATCH, targets, &failed),
        .bias = new_floats(1, targets, &failed),
    };
    const QuernStatus status = failed ? FAIL_MEMORY(err) : gather(&g, err);
    qn_summer_free(&g.summer);
    free(g.rows);
    free(g.targets);
    free(g.in);
    free(g.routes);
    free(g.residuals);
    free(g.bias);
    return status;
}

void qn_moments_free(Moments *m) {
    free(m->square);
    free(m->cross);
    free(m->held);
    free(m->held_targets);
    *m = (Moments){0};
}

static void divide_columns(float *matrix, size_t rows, size_t cols, const float *divisors) {
    for (size_t i = 0; i < rows; i++)
        for (size_t j = 0; j < cols; j++) matrix[i * cols + j] /= divisors[j];
}

static void divide_both_ways(float *square, size_t n, const float *divisors) {
    for (size_t i = 0; i < n; i++)
        for (size_t j = 0; j < n; j++) square[i * n + j] /= divisors[i] * divisors[j];
}

void qn_moments_divide(Moments *m, const float *divisors) {
    divide_both_ways(m->square, m->cols, divisors);
    divide_columns(m->held, m->n_held, m->cols, divisors);
    if (m->aim != AIM_INPUT) return;
    divide_both_ways(m->cross, m->cols, divisors);
    divide_columns(m->held_targets, m->n_held, m->cols, divisors);
}
