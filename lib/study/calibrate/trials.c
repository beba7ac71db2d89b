#include "study/calibrate/trials.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "quant/encode.h"
#include "study/calibrate/balance.h"
#include "study/calibrate/blas.h"
#include "study/calibrate/feedback.h"

/* A metric from few tokens does better on those, and worse on others, than the one that a run makes
 * from many. This is the held texts' share in the estimate of that. */
#define HELD_SHARE (2.0 / 3)

/* Each type has two trials in a row: a plain one, and one with feedback. */
enum { MAX_TRIALS = 2 * N_TYPE_IDS };

static const int input_blocks[2] = {SPAN, MAX_BLOCK_VALUES};

/* What one text adds to a trial. The last two sum g e'x over its tokens: the squares, and before
 * squaring. */
typedef struct TextCost {
    double cost, apart, together;
} TextCost;

typedef struct TextCosts {
    TextCost trials[MAX_TRIALS];
    double inputs[2], mass;
} TextCosts;

typedef struct TrialSpace {
    Rounder *rounder;
    float *rows, *products;
} TrialSpace;

typedef struct Trials {
    const TrialRows *rows;
    const TrialTokens *tokens;
    const Metric *metric;
    int n_trials, n_texts;
    const WeightType *types[N_TYPE_IDS];
    double own[MAX_TRIALS];
    double energies[MAX_TRIED_ROWS];
    float *errors; /* each trial's rows, and then the rows themselves */
    TextCosts *texts;
    TrialSpace *spaces;
} Trials;

static float *errors_of(const Trials *t, int trial) {
    return t->errors + (size_t)trial * t->rows->n * t->rows->cols;
}

static void center(const TrialRows *rows, float *values) {
    for (size_t j = 0; rows->centered && j < (size_t)rows->cols; j++) {
        float sum = 0;
        for (size_t i = 0; i < (size_t)rows->n; i++) sum += values[i * rows->cols + j];
        for (size_t i = 0; i < (size_t)rows->n; i++)
            values[i * rows->cols + j] -= sum / (float)rows->n;
    }
}

static void round_rows(void *arg, int trial, int thread) {
    Trials *t = arg;
    const TrialSpace *space = &t->spaces[thread];
    const WeightType *type = t->types[trial / 2];
    const size_t n = t->rows->n, cols = t->rows->cols;
    const bool usable = t->metric && t->metric->usable;
    float *errors = errors_of(t, trial);
    uint8_t *blocks = (uint8_t *)space->rows;
    for (size_t i = 0; i < n * cols; i++)
        errors[i] = MAX(MIN(t->rows->weights[i], type->limit), -type->limit);
    if (usable && trial % 2)
        qn_round_rows(space->rounder, t->metric, type, errors, (int)n, blocks);
    else
        for (size_t i = 0; i < n; i++)
            qn_encode_weighted(type, blocks + type_bytes(type, i * cols), errors + i * cols,
                               usable ? t->metric->importance : NULL, cols);
    qn_decode(type, errors, blocks, n * cols);
    for (size_t i = 0; i < n * cols; i++) errors[i] -= t->rows->weights[i];
    for (size_t i = 0; i < n; i++)
        t->own[trial] +=
            qn_row_energy(errors + i * cols, 1, (int)cols) / t->energies[i] / (double)n;
    center(t->rows, errors);
}

/* `products` has a row of n tokens for each tried row. */
static TextCost text_cost(const Trials *t, const float *products, int first, int n) {
    const TrialRows *rows = t->rows;
    const float *weights = rows->token_weights + first;
    TextCost total = {0};
    for (int i = 0; i < rows->n; i++, products += n) {
        double cost = 0, apart = 0, together = 0;
        for (int k = 0; k < n; k++) cost += (double)products[k] * products[k] * weights[k];
        total.cost += cost / t->energies[i] / rows->n;

        const double mass = rows->row_masses[rows->indexes[i]];
        if (!rows->gradients.data || !(mass > 0)) continue;
        const float *g = rows->gradients.data + first * rows->gradients.stride + rows->indexes[i];
        for (int k = 0; k < n; k++) {
            const double term = (double)g[k * rows->gradients.stride] * products[k];
            apart += term * term;
            together += term;
        }
        total.apart += apart / mass;
        total.together += together * together / mass;
    }
    return total;
}

static void multiply(const Trials *t, float *products, const float *rows, int n_rows,
                     FloatRows inputs, int n) {
    const int cols = t->rows->cols;
    memset(products, 0, (size_t)n_rows * n * sizeof(float));
    qn_add_product(products, n, n_rows, n, cols, 1, (Operand){rows, cols, false},
                   (Operand){inputs.data, (int)inputs.stride, true});
}

/* What llama.cpp loses of a matrix's input. */
static void input_errors(float *out, const float *in, int n, int block) {
    for (int first = 0; first < n; first += block) {
        float peak = 0x1p-60f;
        for (int i = first; i < first + block; i++) peak = MAX(fabsf(in[i]), peak);
        const float step = peak / 127, per_step = 127 / peak;
        for (int i = first; i < first + block; i++)
            out[i] = ((in[i] * per_step + 0x1.8p23f) - 0x1.8p23f) * step - in[i];
    }
}

/* Half of the texts are enough: those that are held, and as many others. */
static bool is_tried(const Trials *t, int text) {
    return text % 2 || t->n_texts < 8;
}

static void try_text(void *arg, int text, int thread) {
    const Trials *t = arg;
    const TrialSpace *space = &t->spaces[thread];
    const TrialTokens *tokens = t->tokens;
    const int first = text * tokens->text_length, n = MIN(tokens->text_length, tokens->n - first);
    const int n_rows = t->rows->n, cols = t->rows->cols;
    const FloatRows in = {tokens->inputs.data + first * tokens->inputs.stride,
                          tokens->inputs.stride};
    TextCosts *costs = &t->texts[text];
    for (int k = first; k < first + n; k++)
        costs->mass += (double)t->rows->token_weights[k] * t->rows->token_lengths[k];
    if (!is_tried(t, text)) return;
    multiply(t, space->products, t->errors, t->n_trials * n_rows, in, n);
    for (int trial = 0; trial < t->n_trials; trial++)
        costs->trials[trial] = text_cost(t, space->products + (size_t)trial * n_rows * n, first, n);

    for (int b = 0; b < 2 && cols % input_blocks[b] == 0; b++) {
        for (size_t k = 0; k < (size_t)n; k++)
            input_errors(space->rows + k * cols, in.data + k * in.stride, cols, input_blocks[b]);
        multiply(t, space->products, errors_of(t, t->n_trials), n_rows,
                 (FloatRows){space->rows, cols}, n);
        costs->inputs[b] = text_cost(t, space->products, first, n).cost;
    }
}

static TextCost trial_cost(const Trials *t, int trial, const double factors[2]) {
    TextCost total = {0};
    for (int text = 0; text < t->n_texts; text++) {
        const TextCost *cost = &t->texts[text].trials[trial];
        const double factor = factors[is_held(t->tokens, text * t->tokens->text_length)];
        total.cost += factor * cost->cost;
        total.apart += factor * cost->apart;
        total.together += factor * cost->together;
    }
    return total;
}

/* A row's error is the same in every token, so its effects may add up, as where attention averages
 * values, or cancel. This is the factor by which they do. */
static double coherence(TextCost cost) {
    return cost.apart > 0 ? cost.together / cost.apart : 1;
}

static double *error_of(TypeErrors *errors, const Trials *t, int trial) {
    return &(trial % 2 ? errors->fed : errors->plain)[t->types[trial / 2]->id];
}

/* Takes every other trial from `first` on. One trial's coherence is too noisy to tell types apart
 * by, so they share their mean. */
static void sum_trials(const Trials *t, int first, const double factors[2], TypeErrors *errors) {
    double shared = 0;
    for (int trial = first; trial < t->n_trials; trial += 2)
        shared += coherence(trial_cost(t, trial, factors)) * 2 / t->n_trials;
    for (int trial = first; trial < t->n_trials; trial += 2)
        *error_of(errors, t, trial) = trial_cost(t, trial, factors).cost * shared;
}

static void sum_texts(const Trials *t, TrialResults *results) {
    double total = 0, tried[2] = {0};
    for (int text = 0; text < t->n_texts; text++) {
        total += t->texts[text].mass;
        if (is_tried(t, text))
            tried[is_held(t->tokens, text * t->tokens->text_length)] += t->texts[text].mass;
    }
    const double even = tried[0] + tried[1] > 0 ? total / (tried[0] + tried[1]) : 1;
    double factors[2] = {even, even};
    sum_trials(t, 0, factors, &results->products);
    for (int text = 0; text < t->n_texts; text++)
        for (int b = 0; b < 2; b++) results->inputs[b] += even * t->texts[text].inputs[b];

    for (int held = 0; held < 2 && tried[0] > 0 && tried[1] > 0; held++)
        factors[held] = (held ? HELD_SHARE : 1 - HELD_SHARE) * total / tried[held];
    sum_trials(t, 1, factors, &results->products);
}

static bool allocate(Trials *t, int n_threads) {
    const size_t n = t->rows->n, cols = t->rows->cols;
    const size_t length = t->tokens ? t->tokens->text_length : 1;
    t->errors = malloc((t->n_trials + 1) * n * cols * sizeof(float));
    t->texts = calloc(t->n_texts + 1, sizeof(TextCosts));
    t->spaces = calloc(n_threads, sizeof(TrialSpace));
    if (!t->errors || !t->texts || !t->spaces) return false;
    for (TrialSpace *space = t->spaces; space < t->spaces + n_threads; space++) {
        space->rounder = qn_rounder_new((int)cols);
        space->rows = malloc(MAX(n, length) * cols * sizeof(float));
        space->products = malloc(t->n_trials * n * length * sizeof(float));
        if (!space->rounder || !space->rows || !space->products) return false;
    }
    return true;
}

static void run(Trials *t, Pool *pool, TrialResults *results) {
    const size_t cols = t->rows->cols;
    for (int i = 0; i < t->rows->n; i++)
        t->energies[i] = MAX(qn_row_energy(t->rows->weights + i * cols, 1, (int)cols), 0x1p-100);
    qn_pool_deal(pool, t->n_trials, round_rows, t);
    for (int trial = 0; trial < t->n_trials; trial++)
        *error_of(&results->own, t, trial) = t->own[trial];
    if (!t->tokens) return;

    center(t->rows,
           memcpy(errors_of(t, t->n_trials), t->rows->weights, t->rows->n * cols * sizeof(float)));
    qn_pool_run(pool, t->n_texts, try_text, t);
    sum_texts(t, results);
}

QuernStatus qn_run_trials(TrialResults *results, Pool *pool, const TrialRows *rows,
                          const TrialTokens *tokens, const Metric *metric, QuernError *err) {
    Trials t = {.rows = rows,
                .tokens = tokens,
                .metric = metric,
                .n_texts = tokens ? DIV_UP(tokens->n, tokens->text_length) : 0};
    for (int id = 0; id < N_TYPE_IDS; id++) {
        if (!qn_is_candidate(qn_type(id), rows->cols)) continue;
        t.types[t.n_trials / 2] = qn_type(id);
        t.n_trials += 2;
    }
    *results = (TrialResults){0};
    const bool allocated = allocate(&t, qn_pool_threads(pool));
    if (allocated) run(&t, pool, results);

    for (int i = 0; t.spaces && i < qn_pool_threads(pool); i++) {
        qn_rounder_free(t.spaces[i].rounder);
        free(t.spaces[i].rows);
        free(t.spaces[i].products);
    }
    free(t.spaces);
    free(t.texts);
    free(t.errors);
    return allocated ? QUERN_OK : FAIL_MEMORY(err);
}
