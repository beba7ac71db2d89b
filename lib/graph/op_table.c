/* The table of ops: what each reads, keeps and costs. */
#include "graph/op_table.h"

#include <assert.h>
#include <math.h>
#include <stddef.h>
#include <string.h>

/* State */

static OpState stateless(const Graph *g, const Op *op, const Capacity *c) {
    (void)g, (void)op, (void)c;
    return (OpState){.kind = STATE_NONE};
}

static OpState store_state(const Graph *g, const Op *op, const Capacity *c) {
    (void)g, (void)c;
    return (OpState){.kind = op->rope_store.heads.n_kv ? STATE_FULL : STATE_NONE};
}

static OpState conv_state(const Graph *g, const Op *op, const Capacity *c) {
    const size_t channels = ROUND_UP(g->values[op->out].width, SPAN);
    return (OpState){.kind = STATE_RECURRENT, .slot_floats = conv_ring(c, &op->conv) * channels};
}

static OpState shift_state(const Graph *g, const Op *op, const Capacity *c) {
    const size_t channels = ROUND_UP(g->values[op->out].width, SPAN);
    return (OpState){.kind = STATE_RECURRENT, .slot_floats = shift_ring(c) * channels};
}

Recurrence qn_recurrence(const Graph *g, const Op *op) {
    if (op->kind == OP_SSD) { /* a span of a group's channels; step * x and the decay, then b */
        const Ssd *s = &op->ssd;
        const int spans = DIV_UP(s->n_heads / s->n_groups * s->head_size, SPAN);
        return (Recurrence){s->n_groups * spans, (size_t)s->size * SPAN,
                            2 * SPAN + ROUND_UP(s->size, SPAN)};
    }
    if (op->kind == OP_WKV) { /* a head; r, k, v, w and any a */
        const size_t size = op->wkv.heads.size, padded = ROUND_UP(size, SPAN);
        return (Recurrence){op->wkv.heads.n_query, size * padded, (op->wkv.a ? 5 : 4) * padded};
    }
    assert(op->kind == OP_SCAN || op->kind == OP_DELTA);
    if (op->kind == OP_SCAN) /* a span of channels; x and step, then b and c */
        return (Recurrence){DIV_UP(g->values[op->out].width, SPAN), (size_t)op->scan.size * SPAN,
                            2 * SPAN + ROUND_UP(2 * op->scan.size, SPAN)};
    /* A value head; its value, then the query, the key, alpha and beta. */
    const size_t size = op->delta.size, padded = ROUND_UP(size, SPAN);
    return (Recurrence){op->delta.n_values, size * padded, padded + ROUND_UP(2 * size + 2, SPAN)};
}

static OpState recurrent_state(const Graph *g, const Op *op, const Capacity *c) {
    const Recurrence r = qn_recurrence(g, op);
    return (OpState){.kind = STATE_RECURRENT, .slot_floats = r.units * unit_floats(c, r)};
}

static OpState whole_sequence(const Graph *g, const Op *op, const Capacity *c) {
    (void)g, (void)op, (void)c;
    return (OpState){.kind = STATE_NONE, .reads_all_rows = true};
}

/* Costs */

/* A few steps for each value, which vanish beside a product. */
static void negligible(OpCost *sum, const Graph *g, const Op *op, Workload load) {
    (void)sum, (void)g, (void)op, (void)load;
}

/* Each row takes `share` of every matrix: all of it, or its chosen experts, spread evenly. */
static void add_products(OpCost *sum, const Graph *g, const Linear *op, int rows, double share) {
    const double read = 1 - pow(1 - share, rows);
    for (int i = 0; i < linear_parts(op); i++) {
        const Weight *w = &g->weights[op->parts[i].weight];
        sum->bytes += (double)type_bytes(w->type, (size_t)w->cols) * w->rows * read;
        double *macs = w->type->block_values > 1 ? &sum->int8_macs : &sum->f32_macs;
        *macs += (double)w->cols * w->rows * rows * share;
    }
}

static void linear_cost(OpCost *sum, const Graph *g, const Op *op, Workload load) {
    add_products(sum, g, &op->linear, load.rows, 1);
}

static void experts_cost(OpCost *sum, const Graph *g, const Op *op, Workload load) {
    const Experts *e = &op->experts;
    add_products(sum, g, &e->linear, load.rows, (double)e->n_chosen / e->n_experts);
}

/* The positions that the first `n` queries of a sequence see, added up. */
static double positions_seen(double n, double window) {
    const double growing = window ? MIN(n, window) : n;
    return growing * (growing + 1) / 2 + (n - growing) * window;
}

/* The queries share one read of the cache. */
static void attend_cost(OpCost *sum, const Graph *g, const Op *op, Workload load) {
    const Attend *a = &op->attend;
    const Heads h = a->heads;
    const int rows = load.rows, length = load.length;
    const double causal_pairs =
        positions_seen(length, a->window) - positions_seen(length - rows, a->window);
    const double both_ways = a->window ? MIN(length, 2.0 * a->window - 1) : length;
    const double pairs = a->bidirectional ? rows * both_ways : causal_pairs;
    const double positions = a->window ? MIN(length, a->window - 1.0 + rows) : length;
    (void)g;
    sum->f32_macs += pairs * h.n_query * (h.size + h.value_size);
    const int stored_values = a->turned ? 0 : h.value_size;
    sum->bytes += positions * h.n_kv * (load.key_bytes * h.size + load.value_bytes * stored_values);
}

static void add_recurrence(OpCost *sum, Recurrence r, int rows, int macs_each) {
    const double state = (double)r.units * (double)r.state;
    sum->bytes += state * sizeof(float);
    sum->f32_macs += state * rows * macs_each;
}

static void scan_cost(OpCost *sum, const Graph *g, const Op *op, Workload load) {
    add_recurrence(sum, qn_recurrence(g, op), load.rows, 2);
}

static void delta_cost(OpCost *sum, const Graph *g, const Op *op, Workload load) {
    add_recurrence(sum, qn_recurrence(g, op), load.rows, 3);
}

static void wkv_cost(OpCost *sum, const Graph *g, const Op *op, Workload load) {
    add_recurrence(sum, qn_recurrence(g, op), load.rows, op->wkv.rule == WKV_7 ? 4 : 2);
}

/* The table */

/* Inputs and weights are the offsets of ids in an Op. A list ends at 0, where the kind lies. */
typedef struct OpRow {
    uint16_t inputs[MAX_INPUTS], weights[MAX_OP_WEIGHTS];
    OpState (*state)(const Graph *g, const Op *op, const Capacity *c);
    void (*add_cost)(OpCost *sum, const Graph *g, const Op *op, Workload load);
} OpRow;

_Static_assert(offsetof(Op, kind) == 0, "0 ends a list of offsets");

#define AT(field) offsetof(Op, field)
#define WITH_BIAS(field) AT(field) + offsetof(Norm, weight), AT(field) + offsetof(Norm, bias)
#define PART(i) AT(linear.parts[i].weight), AT(linear.parts[i].bias)
#define NONE 0

#define LINEAR_INPUTS                                                                              \
    AT(linear.in), AT(linear.parts[0].extra), AT(linear.parts[1].extra),                           \
        AT(linear.parts[2].extra), AT(linear.times), AT(linear.residual)
#define LINEAR_WEIGHTS WITH_BIAS(linear.norm), PART(0), PART(1), PART(2)

/* No column has a default. The rows name no fields, so that leaving one out is an error. */
#pragma GCC diagnostic error "-Wmissing-field-initializers"

static const OpRow embed_row = {
    {NONE},
    {AT(embed.tokens), AT(embed.positions), AT(embed.segments)},
    stateless,
    negligible,
};

static const OpRow norm_row = {
    {AT(norm.in), AT(norm.gate), AT(norm.residual)},
    {WITH_BIAS(norm.norm)},
    stateless,
    negligible,
};

static const OpRow join_row = {
    {AT(join.first), AT(join.second)},
    {NONE},
    stateless,
    negligible,
};

static const OpRow linear_row = {
    {LINEAR_INPUTS},
    {LINEAR_WEIGHTS},
    stateless,
    linear_cost,
};

static const OpRow rope_store_row = {
    {AT(rope_store.in), AT(rope_store.latent)},
    {WITH_BIAS(rope_store.query_norm), WITH_BIAS(rope_store.key_norm),
     WITH_BIAS(rope_store.value_norm), AT(rope_store.rope.frequencies),
     AT(rope_store.rope.long_frequencies)},
    store_state,
    negligible,
};

static const OpRow attend_row = {
    {AT(attend.in), AT(attend.gates), AT(attend.turned)},
    {AT(attend.sinks), AT(attend.biases)},
    stateless, /* it only reads the cache */
    attend_cost,
};

static const OpRow route_row = {
    {AT(route.in)},
    {AT(route.selection_bias), AT(route.expert_scales)},
    stateless,
    negligible,
};

static const OpRow experts_row = {
    {LINEAR_INPUTS, AT(experts.routes)},
    {LINEAR_WEIGHTS},
    stateless,
    experts_cost,
};

static const OpRow conv_row = {
    {AT(conv.in), AT(conv.in_gate), AT(conv.out_gate)},
    {AT(conv.taps), AT(conv.bias)},
    conv_state,
    negligible,
};

static const OpRow scan_row = {
    {AT(scan.x), AT(scan.step), AT(scan.b), AT(scan.c), AT(scan.gate)},
    {AT(scan.a), AT(scan.d)},
    recurrent_state,
    scan_cost,
};

static const OpRow ssd_row = {
    {AT(ssd.in), AT(ssd.step), AT(ssd.gate)},
    {AT(ssd.a), AT(ssd.d), AT(ssd.step_bias)},
    recurrent_state,
    scan_cost,
};

static const OpRow delta_row = {
    {AT(delta.in), AT(delta.alpha), AT(delta.beta)},
    {AT(delta.a), AT(delta.alpha_bias)},
    recurrent_state,
    delta_cost,
};

static const OpRow gather_row = {
    {AT(gather.in)},
    {AT(gather.order)},
    stateless,
    negligible,
};

static const OpRow clamp_row = {
    {AT(clamp.parts[0].in), AT(clamp.parts[1].in), AT(clamp.parts[2].in)},
    {NONE},
    stateless,
    negligible,
};

static const OpRow shift_row = {
    {AT(shift.in)},
    {NONE},
    shift_state,
    negligible,
};

static const OpRow mix_row = {
    {AT(mix.from), AT(mix.to), AT(mix.extra)},
    {AT(mix.shares)},
    stateless,
    negligible,
};

static const OpRow wkv_row = {
    {AT(wkv.r), AT(wkv.k), AT(wkv.v), AT(wkv.w), AT(wkv.a), AT(wkv.gate)},
    {AT(wkv.bonus), AT(wkv.k_k), AT(wkv.k_a), WITH_BIAS(wkv.norm)},
    recurrent_state,
    wkv_cost,
};

static const OpRow pool_row = {
    {AT(pool.in)},
    {NONE},
    whole_sequence,
    negligible,
};

#define ROW(kind, name, Type) [kind] = &name##_row,
static const OpRow *const table[N_OP_KINDS] = {EACH_OP(ROW)};

#define NAME(kind, name, Type) [kind] = #name,
const char *const qn_op_names[N_OP_KINDS] = {EACH_OP(NAME)};

static const OpRow *row_of(const Op *op) {
    assert((unsigned)op->kind < N_OP_KINDS);
    return table[op->kind];
}

static int list_ids(int *ids, const Op *op, const uint16_t *offsets, int most) {
    int n = 0;
    for (; n < most && offsets[n]; n++) memcpy(&ids[n], (const char *)op + offsets[n], sizeof(int));
    return n;
}

int qn_op_inputs(const Op *op, ValueId ids[MAX_INPUTS]) {
    return list_ids(ids, op, row_of(op)->inputs, MAX_INPUTS);
}

int qn_op_tensors(const Op *op, WeightId ids[MAX_OP_WEIGHTS]) {
    return list_ids(ids, op, row_of(op)->weights, MAX_OP_WEIGHTS);
}

OpState qn_op_state(const Graph *g, const Op *op, const Capacity *capacity) {
    const OpState state = row_of(op)->state(g, op, capacity);
    assert((state.kind == STATE_RECURRENT) == (state.slot_floats > 0));
    return state;
}

void qn_op_add_cost(OpCost *sum, const Graph *g, const Op *op, Workload load) {
    row_of(op)->add_cost(sum, g, op, load);
}
