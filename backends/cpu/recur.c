/* The scan and delta ops, and the loop that takes a unit of any such op through its tokens. With
 * rollback a unit's state is followed by two earlier ones and a log of inputs; see ROLLBACK. */
#include "recur.h"

/* Scan: a unit is a span of channels. */

static int scan_channels(const Unit *u) {
    return MIN(SPAN, value_of(u->program, u->op->out)->width - u->index * SPAN);
}

static void scan_begin(const Unit *u) {
    const Scan *op = &u->op->scan;
    const size_t channels = value_of(u->program, u->op->out)->width;
    const float *a = vector_of(u->program, op->a) + u->index * SPAN;
    copy_padded(u->tables, vector_of(u->program, op->d) + u->index * SPAN, scan_channels(u));
    for (int n = 0; n < op->size; n++)
        copy_padded(u->tables + (1 + n) * SPAN, a + n * channels, scan_channels(u));
}

static void scan_gather(const Unit *u, int row, float *input) {
    const Scan *op = &u->op->scan;
    copy_padded(input, row_of(u, op->x, row) + u->index * SPAN, scan_channels(u));
    copy_padded(input + SPAN, row_of(u, op->step, row) + u->index * SPAN, scan_channels(u));
    memcpy(input + 2 * SPAN, row_of(u, op->b, row), op->size * sizeof(float));
    memcpy(input + 2 * SPAN + op->size, row_of(u, op->c, row), op->size * sizeof(float));
}

static void scan_step(const Unit *u, const float *input) {
    const int size = u->op->scan.size;
    const ScanToken token = {.x = input,
                             .step = input + SPAN,
                             .b = input + 2 * SPAN,
                             .c = input + 2 * SPAN + size,
                             .d = u->tables,
                             .a = u->tables + SPAN,
                             .size = size};
    u->program->kernels->scan(u->output, u->state, &token);
}

static void scan_store(const Unit *u, int row) {
    float gated[SPAN];
    copy_padded(gated, row_of(u, u->op->scan.gate, row) + u->index * SPAN, scan_channels(u));
    u->program->kernels->activate(gated, u->output, SPAN, ACT_SILU, (Curve){0});
    memcpy(stored_row(u->program, u->op->out, row) + u->index * SPAN, gated,
           scan_channels(u) * sizeof(float));
}

/* Delta: a unit is a value head. */

static void delta_gather(const Unit *u, int row, float *input) {
    const Delta *op = &u->op->delta;
    const size_t size = op->size;
    const float *in = row_of(u, op->in, row), *query = in + u->index % op->n_keys * size;
    copy_padded(input, in + (2 * op->n_keys + u->index) * size, op->size);
    input += ROUND_UP(size, SPAN);
    memcpy(input, query, size * sizeof(float));
    memcpy(input + size, query + op->n_keys * size, size * sizeof(float));
    input[2 * size] = row_of(u, op->alpha, row)[u->index];
    input[2 * size + 1] = row_of(u, op->beta, row)[u->index];
}

static void delta_step(const Unit *u, const float *input) {
    const Delta *op = &u->op->delta;
    const float *query = input + ROUND_UP(op->size, SPAN), *key = query + op->size;
    const DeltaToken token = {
        .query = query,
        .key = key,
        .value = input,
        .alpha = key[op->size] + vector_of(u->program, op->alpha_bias)[u->index],
        .beta = key[op->size + 1],
        .a = vector_of(u->program, op->a)[u->index],
        .epsilon = op->epsilon,
        .size = op->size,
    };
    u->program->kernels->delta(u->output, u->state, &token);
}

static void delta_store(const Unit *u, int row) {
    const size_t size = u->op->delta.size;
    memcpy(stored_row(u->program, u->op->out, row) + u->index * size, u->output,
           size * sizeof(float));
}

static const Rule scan_rule = {scan_begin, scan_gather, scan_step, scan_store};
static const Rule delta_rule = {NULL, delta_gather, delta_step, delta_store};

/* The state after a multiple of ROLLBACK tokens. */
static float *saved_state(const Unit *u, int length) {
    return u->state + (1 + length / ROLLBACK % 2) * u->sizes.state;
}

static float *logged_input(const Unit *u, int position) {
    return u->state + 3 * u->sizes.state + position % LOGGED * u->sizes.input;
}

/* Brings the state to where it stood before this token. */
static void resume(const Unit *u, const Rule *rule, const StepRow *token) {
    const size_t bytes = u->sizes.state * sizeof(float);
    const int from = token->rewound ? token->position / ROLLBACK * ROLLBACK : token->position;
    if (!from)
        memset(u->state, 0, bytes);
    else if (token->rewound)
        memcpy(u->state, saved_state(u, from), bytes);
    for (int position = from; position < token->position; position++)
        rule->step(u, logged_input(u, position));
}

static void advance(const Unit *u, const Rule *rule, int row) {
    const StepRow *token = &u->program->step->rows[row];
    const int done = token->position + 1;
    const bool logged = u->program->bound.plan->capacity.rollback && token->length - done < LOGGED;
    float *input = logged ? logged_input(u, token->position) : u->input;
    rule->gather(u, row, input);
    rule->step(u, input);
    rule->store(u, row);
    if (logged && done % ROLLBACK == 0)
        memcpy(saved_state(u, done), u->state, u->sizes.state * sizeof(float));
}

static void run_task(void *arg, int task, int thread) {
    Unit u = *(const Unit *)arg;
    const CpuProgram *p = u.program;
    const Rule *rule = u.rule;
    const int first_row = step_firsts(p->step)[task / u.sizes.units];
    const StepRow *first = &p->step->rows[first_row];
    u.index = task % u.sizes.units;
    u.state = state_of(p, u.op, first) + u.index * unit_floats(&p->bound.plan->capacity, u.sizes);
    u.input = thread_scratch(p, thread);
    u.output = u.input + u.sizes.input;
    u.tables = u.output + MAX_HEAD_SIZE;

    if (rule->begin) rule->begin(&u);
    resume(&u, rule, first);
    for (int row = first_row; row >= 0; row = p->step->rows[row].next) advance(&u, rule, row);
}

void qn_cpu_recur(CpuProgram *p, const Op *op, const Rule *rule) {
    Unit any = {.program = p, .op = op, .rule = rule, .sizes = qn_recurrence(p->bound.graph, op)};
    qn_pool_run(p->bound.pool, p->step->n_sequences * any.sizes.units, run_task, &any);
}

size_t qn_cpu_recur_scratch(const CpuProgram *p, const Op *op, size_t tables) {
    return (qn_recurrence(p->bound.graph, op).input + MAX_HEAD_SIZE + tables) * sizeof(float);
}

static void run(CpuProgram *p, const Op *op) {
    qn_cpu_recur(p, op, op->kind == OP_SCAN ? &scan_rule : &delta_rule);
}

static ScratchSize scratch(const CpuProgram *p, const Op *op) {
    const size_t tables = op->kind == OP_SCAN ? (1 + op->scan.size) * SPAN : 0;
    return (ScratchSize){.thread = qn_cpu_recur_scratch(p, op, tables)};
}

const CpuOp qn_cpu_scan = {.scratch = scratch, .run = run};
const CpuOp qn_cpu_delta = {.scratch = scratch, .run = run};
