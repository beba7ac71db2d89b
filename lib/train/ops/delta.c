/* The gated delta rule. With q and k normalized, a decay g and a rate b, each token does
 *
 *     e = v - g S'k        S = g S + k (b e)'        o = S'q
 *
 * No state is kept for the backward step, only each error e. The state's gradient D has a
 * recurrence of its own, from the last token to the first, in which S does not appear:
 *
 *     D = D + q do'        dv = b D'k        dk = D (b e)        D = g (D - k dv')
 *
 * Running S forward once more then gives dq = S do, and the rest of dk, which is -g S dv with the
 * state of the token before. Last, to scale the state at one token is to scale every output from
 * there on, and to divide every value. So the gradient of ln g sums o.do - v.dv over those tokens.
 *
 * Each column of a state goes its own way, so a task takes a span of them through a whole text,
 * while they lie in the nearest cache. A product on the other side takes the transposed state. */
#include <math.h>

#include "base/math.h"
#include "graph/row_kernels.h"
#include "train/ops/ops.h"

enum { ERRORS }; /* saved */
enum {
    UNITS,   /* the normalized queries and keys */
    FACTORS, /* see below */
    D_UNITS, /* for each value head, the gradient of its query; then of its key */
    D_VALUES /* D'k, until the rate is brought in */
};

/* Each has a float for each value head. The slopes are by alpha, of ln g, and by beta. */
enum { DECAY, RATE, DECAY_SLOPE, RATE_SLOPE, D_LOG_DECAY, N_FACTORS };

static OpNeeds needs(const Pass *p, const Op *op) {
    const Delta *d = &op->delta;
    const int width = width_of(p, op->out);
    return (OpNeeds){.saved = {[ERRORS] = width},
                     .temps = {[UNITS] = 2 * d->n_keys * d->size,
                               [FACTORS] = N_FACTORS * d->n_values,
                               [D_UNITS] = 2 * width,
                               [D_VALUES] = width},
                     .space = MAX((size_t)d->size * SPAN, (size_t)d->n_values),
                     .reads = {d->in, d->alpha, d->beta, op->out}};
}

/* Rows */

static float *factors(PassRow r, int which) {
    return temp(r, FACTORS) + which * r.p->op->delta.n_values;
}

/* The query heads come first among the units. */
static float unit_length(const Delta *d, int unit) {
    return unit < d->n_keys ? 1 / sqrtf((float)d->size) : 1;
}

static void prepare_row(PassRow r) {
    const Delta *d = &r.p->op->delta;
    for (int unit = 0; unit < 2 * d->n_keys; unit++) {
        const float *x = value(r, d->in) + unit * d->size;
        const float scale = unit_length(d, unit) / sqrtf(dot(x, x, d->size) + d->epsilon);
        set_scaled(temp(r, UNITS) + unit * d->size, x, scale, d->size);
    }
    const int n = d->n_values;
    const float *a = vector_of(r.p, d->a);
    float *decays = factors(r, DECAY);
    copy(r.space, value(r, d->alpha), n);
    add(r.space, vector_of(r.p, d->alpha_bias), n);
    qn_train_activate(r.p->trainer, decays, factors(r, DECAY_SLOPE), r.space, n, ACT_SOFTPLUS,
                      (Curve){0});
    for (int head = 0; head < n; head++) decays[head] = (float)qn_exp(a[head] * decays[head]);
    multiply(factors(r, DECAY_SLOPE), a, n);
    qn_train_activate(r.p->trainer, factors(r, RATE), factors(r, RATE_SLOPE), value(r, d->beta), n,
                      ACT_SIGMOID, (Curve){0});
}

/* Spans of a state */

typedef struct StateSpan {
    const Pass *p;
    int first_row, end_row;
    int head, size;
    int first, n; /* its columns */
    float *state; /* [size][SPAN] */
} StateSpan;

typedef void SpanStep(const StateSpan *s);

/* One token's vectors, for the head of a span. */
typedef struct HeadToken {
    const float *query, *key, *value;
    float *out, *error;
    float *d_query, *d_key, *d_value;
    float decay, rate;
} HeadToken;

static float *at(FloatRows rows, int row, int column) {
    return rows.data + row * rows.stride + column;
}

static HeadToken token_of(const Pass *p, int row, int head) {
    const Delta *d = &p->op->delta;
    const int own = head * d->size, shared = head % d->n_keys * d->size, keys = d->n_keys * d->size;
    const float *own_factors = at(temp_rows(p, FACTORS), row, head);
    return (HeadToken){.query = at(temp_rows(p, UNITS), row, shared),
                       .key = at(temp_rows(p, UNITS), row, keys + shared),
                       .value = at(values_of(p, d->in), row, 2 * keys + own),
                       .out = at(values_of(p, p->op->out), row, own),
                       .error = at(saved_rows(p, ERRORS), row, own),
                       .d_query = at(temp_rows(p, D_UNITS), row, own),
                       .d_key = at(temp_rows(p, D_UNITS), row, d->n_values * d->size + own),
                       .d_value = at(temp_rows(p, D_VALUES), row, own),
                       .decay = own_factors[DECAY * d->n_values],
                       .rate = own_factors[RATE * d->n_values]};
}

/* Only the backward step has it. */
static const float *d_out_of(const Pass *p, int row, int head) {
    return at(p->node->buffers[BUF_D_OUT], row, head * p->op->delta.size);
}

/* state = decay * state + scale * a b'. Like all vectors here, `b` is a whole head's. */
static void update(const StateSpan *s, float decay, float scale, const float *a, const float *b) {
    float lanes[SPAN] = {0};
    set_scaled(lanes, b + s->first, scale, s->n);
    qn_train_update(s->p->trainer, s->state, s->size, decay, a, lanes);
}

/* out += scale * state'x */
static void recall(const StateSpan *s, float *out, float scale, const float *x) {
    float lanes[SPAN];
    qn_train_recall(s->p->trainer, lanes, s->state, s->size, x);
    add_scaled(out + s->first, lanes, scale, s->n);
}

typedef struct SpansJob {
    const Pass *p;
    SpanStep *step;
} SpansJob;

static void run_span(void *arg, int task, int thread) {
    const SpansJob *job = arg;
    const Pass *p = job->p;
    const int size = p->op->delta.size, n_spans = DIV_UP(size, SPAN), first = task % n_spans * SPAN;
    StateSpan s = {.p = p,
                   .head = task / n_spans,
                   .size = size,
                   .first = first,
                   .n = MIN(SPAN, size - first),
                   .state = thread_space(p, thread)};
    for (int text = 0; text < p->batch->n_texts; text++) {
        s.first_row = s.end_row;
        s.end_row += p->batch->lengths[text];
        clear(s.state, size * SPAN);
        job->step(&s);
    }
}

static void each_span(const Pass *p, SpanStep *step) {
    const Delta *d = &p->op->delta;
    qn_pool_run(p->pool, d->n_values * DIV_UP(d->size, SPAN), run_span, &(SpansJob){p, step});
}

/* Forward */

static void forward_span(const StateSpan *s) {
    for (int row = s->first_row; row < s->end_row; row++) {
        const HeadToken t = token_of(s->p, row, s->head);
        copy(t.error + s->first, t.value + s->first, s->n);
        recall(s, t.error, -t.decay, t.key);
        update(s, t.decay, t.rate, t.key, t.error);
        clear(t.out + s->first, s->n);
        recall(s, t.out, 1, t.query);
    }
}

static QuernStatus forward(Pass *p) {
    qn_each_row(p, p->batch->n_rows, prepare_row, NULL);
    each_span(p, forward_span);
    return QUERN_OK;
}

/* Backward */

/* The span is of D. */
static void values_backward_span(const StateSpan *s) {
    float decay = 0;
    for (int row = s->end_row; row-- > s->first_row;) {
        const HeadToken t = token_of(s->p, row, s->head);
        update(s, decay, 1, t.query, d_out_of(s->p, row, s->head));
        clear(t.d_value + s->first, s->n);
        recall(s, t.d_value, 1, t.key);
        update(s, 1, -t.rate, t.key, t.d_value);
        decay = t.decay;
    }
}

static void values_backward_row(PassRow r) {
    const Delta *d = &r.p->op->delta;
    float *d_beta = gradient(r, d->beta), *d_in = gradient(r, d->in);
    for (int head = 0; head < d->n_values; head++) {
        const HeadToken t = token_of(r.p, r.index, head);
        if (d_beta) d_beta[head] += dot(t.d_value, t.error, d->size) * factors(r, RATE_SLOPE)[head];
        scale_by(t.d_value, t.rate, d->size);
        factors(r, D_LOG_DECAY)[head] =
            dot(t.out, d_out_of(r.p, r.index, head), d->size) - dot(t.value, t.d_value, d->size);
    }
    if (d_in) add(d_in + 2 * d->n_keys * d->size, temp(r, D_VALUES), d->n_values * d->size);
}

/* The first token of a text has no state to decay. */
static void decays_backward(const Pass *p) {
    const Delta *d = &p->op->delta;
    for (int head = 0; head < d->n_values; head++) {
        double sum = 0;
        for (PassRow r = {.p = p, .index = p->batch->n_rows}; r.index--;) {
            sum = p->places[r.index].position ? sum + factors(r, D_LOG_DECAY)[head] : 0;
            gradient(r, d->alpha)[head] += (float)sum * factors(r, DECAY_SLOPE)[head];
        }
    }
}

/* The span is of D transposed, and then of S transposed. */
static void units_backward_span(const StateSpan *s) {
    float decay = 0;
    for (int row = s->end_row; row-- > s->first_row;) {
        const HeadToken t = token_of(s->p, row, s->head);
        update(s, decay, 1, d_out_of(s->p, row, s->head), t.query);
        clear(t.d_key + s->first, s->n);
        recall(s, t.d_key, t.rate, t.error);
        update(s, 1, -1, t.d_value, t.key);
        decay = t.decay;
    }
    clear(s->state, s->size * SPAN);
    for (int row = s->first_row; row < s->end_row; row++) {
        const HeadToken t = token_of(s->p, row, s->head);
        recall(s, t.d_key, -t.decay, t.d_value);
        update(s, t.decay, t.rate, t.error, t.key);
        clear(t.d_query + s->first, s->n);
        recall(s, t.d_query, 1, d_out_of(s->p, row, s->head));
    }
}

static void units_backward_row(PassRow r) {
    const Delta *d = &r.p->op->delta;
    const int size = d->size;
    for (int unit = 0; unit < 2 * d->n_keys; unit++) {
        const float *each_head = temp(r, D_UNITS) + unit / d->n_keys * d->n_values * size;
        float *d_unit = r.space;
        clear(d_unit, size);
        for (int head = unit % d->n_keys; head < d->n_values; head += d->n_keys)
            add(d_unit, each_head + head * size, size);

        const float *x = value(r, d->in) + unit * size;
        const float square = dot(x, x, size) + d->epsilon;
        add_scaled(d_unit, x, -dot(x, d_unit, size) / square, size);
        add_scaled(gradient(r, d->in) + unit * size, d_unit, unit_length(d, unit) / sqrtf(square),
                   size);
    }
}

static QuernStatus backward(Pass *p) {
    const Delta *d = &p->op->delta;
    qn_each_row(p, p->batch->n_rows, prepare_row, NULL);
    each_span(p, values_backward_span);
    qn_each_row(p, p->batch->n_rows, values_backward_row, NULL);
    if (has_gradient(p, d->alpha)) decays_backward(p);
    if (!has_gradient(p, d->in)) return QUERN_OK;
    each_span(p, units_backward_span);
    qn_each_row(p, p->batch->n_rows, units_backward_row, NULL);
    return QUERN_OK;
}

const TrainOp qn_delta_steps = {.needs = needs, .forward = forward, .backward = backward};
