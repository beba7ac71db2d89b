/* The ssd op. A unit is a span of one group's channels, whatever heads they belong to: so no lane
 * idles on an odd head size, and a state of 128 stays in the first-level cache through a prompt. */
#include "recur.h"

/* The shared scratch has each row's steps and then its decays, one for each head. */
static float *rates_of(const CpuProgram *p, const Ssd *op, int row) {
    return (float *)p->scratch + (size_t)row * 2 * ROUND_UP(op->n_heads, SPAN);
}

static void find_rates(const CpuProgram *p, const Op *op, int row, float *out, float *space) {
    const Ssd *s = &op->ssd;
    const int padded = ROUND_UP(s->n_heads, SPAN);
    const float *bias = vector_of(p, s->step_bias);
    float *steps = rates_of(p, s, row), *decays = steps + padded;
    (void)out, (void)space;
    copy_padded(steps, stored_row(p, s->step, row), s->n_heads);
    copy_padded(decays, vector_of(p, s->a), s->n_heads);
    for (int i = 0; i < s->n_heads; i++) steps[i] += bias[i];
    p->kernels->ssd_rates(steps, decays, padded, s->min_step, s->max_step);
}

typedef struct Tables {
    float c[MAX_HEAD_SIZE]; /* it gives only outputs, so it stays out of the log */
    float d[SPAN];
    int heads[SPAN];
    int first, n;   /* its channels */
    int b_at, c_at; /* in a row of the input */
} Tables;

static Tables *tables_of(const Unit *u) {
    return (Tables *)u->tables;
}

static void begin(const Unit *u) {
    const Ssd *op = &u->op->ssd;
    const int channels = op->n_heads * op->head_size, width = channels / op->n_groups;
    const int n_spans = DIV_UP(width, SPAN), group = u->index / n_spans;
    const int start = u->index % n_spans * SPAN;
    const float *d = vector_of(u->program, op->d);
    Tables *t = tables_of(u);
    t->first = group * width + start;
    t->n = MIN(SPAN, width - start);
    t->b_at = channels + group * op->size;
    t->c_at = t->b_at + op->n_groups * op->size;
    memset(t->c, 0, op->size * sizeof(float));
    for (int i = 0; i < t->n; i++) {
        t->heads[i] = (t->first + i) / op->head_size;
        t->d[i] = d[t->heads[i]];
    }
}

static void prefetch_floats(const float *first, int n) {
    for (int i = 0; i < n; i += CACHE_LINE / sizeof(float)) __builtin_prefetch(first + i);
    __builtin_prefetch(first + n - 1);
}

/* Rows lie too far apart for the processor to foresee them. */
static void prefetch_row(const Unit *u, int row) {
    const Ssd *op = &u->op->ssd;
    const Tables *t = tables_of(u);
    const float *in = row_of(u, op->in, row);
    prefetch_floats(in + t->first, t->n);
    prefetch_floats(in + t->b_at, op->size);
    prefetch_floats(in + t->c_at, op->size);
    prefetch_floats(row_of(u, op->gate, row) + t->first, t->n);
    prefetch_floats(row_of(u, u->op->out, row) + t->first, t->n);
}

/* The input is step * x and the decay for each channel, and then b. */
static void gather(const Unit *u, int row, float *input) {
    const Ssd *op = &u->op->ssd;
    Tables *t = tables_of(u);
    const float *in = row_of(u, op->in, row), *x = in + t->first;
    const float *steps = rates_of(u->program, op, row);
    const float *decays = steps + ROUND_UP(op->n_heads, SPAN);
    if (t->n < SPAN) memset(input, 0, 2 * SPAN * sizeof(float));
    for (int i = 0; i < t->n; i++) {
        input[i] = steps[t->heads[i]] * x[i];
        input[SPAN + i] = decays[t->heads[i]];
    }
    copy_padded(input + 2 * SPAN, in + t->b_at, op->size);
    memcpy(t->c, in + t->c_at, op->size * sizeof(float));

    const int next = u->program->step->rows[row].next;
    if (next >= 0) prefetch_row(u, next);
}

static void step(const Unit *u, const float *input) {
    const SsdToken token = {.push = input,
                            .decay = input + SPAN,
                            .b = input + 2 * SPAN,
                            .c = tables_of(u)->c,
                            .size = u->op->ssd.size};
    u->program->kernels->ssd(u->output, u->state, &token);
}

static void store(const Unit *u, int row) {
    const Tables *t = tables_of(u);
    const float *x = row_of(u, u->op->ssd.in, row) + t->first;
    float gated[SPAN];
    for (int i = 0; i < t->n; i++) u->output[i] += t->d[i] * x[i];
    copy_padded(gated, row_of(u, u->op->ssd.gate, row) + t->first, t->n);
    u->program->kernels->activate(gated, u->output, SPAN, ACT_SILU, (Curve){0});
    memcpy(stored_row(u->program, u->op->out, row) + t->first, gated, t->n * sizeof(float));
}

static void run(CpuProgram *p, const Op *op) {
    static const Rule rule = {begin, gather, step, store};
    qn_cpu_run_rows(p, op, find_rates);
    qn_cpu_recur(p, op, &rule);
}

static ScratchSize scratch(const CpuProgram *p, const Op *op) {
    const size_t rates = 2 * (size_t)ROUND_UP(op->ssd.n_heads, SPAN) * op_max_rows(p, op);
    return (ScratchSize){.shared = rates * sizeof(float),
                         .thread = qn_cpu_recur_scratch(p, op, sizeof(Tables) / sizeof(float))};
}

const CpuOp qn_cpu_ssd = {.scratch = scratch, .run = run};
