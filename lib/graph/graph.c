/* The graph's lists, and what is worked out from them once they are whole. */
#include "graph/checks.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "graph/op_table.h"

/* Returns `items` with room for entry `count`. Capacity is implied: the next power of two. */
static void *grow(Graph *g, void *items, int count, size_t size) {
    if (g->failure.status || (count & (count - 1))) return items;
    void *grown = realloc(items, MAX(2 * (size_t)count, 2) * size);
    if (!grown) (void)FAIL_MEMORY(&g->failure);
    return grown ? grown : items;
}

static WeightId add_weight(Graph *g, const char *name, Weight weight) {
    const WeightId id = MAX(g->n_weights, 1);
    g->weights = grow(g, g->weights, id, sizeof(Weight));
    if (!REQUIRE(g, weight.cols > 0 && weight.rows > 0, "%s: the tensor is empty", name)) return 0;
    snprintf(weight.name, sizeof(weight.name), "%s", name);
    g->weights[0] = (Weight){0};
    g->weights[id] = weight;
    g->n_weights = id + 1;
    return id;
}

WeightId qn_graph_weight(Graph *g, const char *name, const WeightType *type, int cols, int rows,
                         const void *origin) {
    for (WeightId id = 1; id < g->n_weights; id++)
        if (g->weights[id].origin == origin) return id;
    return add_weight(g, name,
                      (Weight){.type = type, .cols = cols, .rows = rows, .origin = origin});
}

WeightId qn_graph_constant(Graph *g, const char *name, const float *values, int n) {
    const WeightId id =
        add_weight(g, name, (Weight){.type = qn_type(TYPE_F32), .cols = n, .rows = 1});
    if (!id) return 0;
    g->weights[id].constant = malloc(n * sizeof(float));
    if (g->weights[id].constant)
        memcpy(g->weights[id].constant, values, n * sizeof(float));
    else
        (void)FAIL_MEMORY(&g->failure);
    return id;
}

void qn_graph_adapt(Graph *g, Adapter adapter) {
    g->adapters = grow(g, g->adapters, g->n_adapters, sizeof(Adapter));
    if (!g->failure.status) g->adapters[g->n_adapters++] = adapter;
}

void qn_graph_begin_layer(Graph *g, ValueId in) {
    g->layers = grow(g, g->layers, g->n_layers, sizeof(Layer));
    if (g->failure.status) return;
    const CacheId next = MAX(g->n_caches, 1);
    g->layers[g->n_layers] =
        (Layer){.first_op = g->n_ops, .first_cache = next, .end_cache = next, .in = in};
    g->n_layers++;
    g->in_layer = true;
}

void qn_graph_end_layer(Graph *g, ValueId out) {
    if (!REQUIRE(g, out && g->values[out].whole == out, "a layer's output is not an op's")) return;
    g->layers[g->n_layers - 1].end_op = g->n_ops;
    g->layers[g->n_layers - 1].out = out;
    g->in_layer = false;
}

static ValueId add_value(Graph *g, Value value) {
    const ValueId id = MAX(g->n_values, 1);
    g->values = grow(g, g->values, id, sizeof(Value));
    if (g->failure.status) return 0;
    if (!value.whole) value.whole = id;
    g->values[0] = (Value){0};
    g->values[id] = value;
    g->n_values = id + 1;
    return id;
}

ValueId qn_slice(Graph *g, ValueId value, int first, int width) {
    if (!REQUIRE(g, value && first >= 0 && width > 0 && width <= g->values[value].width - first,
                 "a slice lies outside its value"))
        return 0;
    Value slice = g->values[value];
    slice.width = width;
    slice.first += first;
    return add_value(g, slice);
}

ValueId qn_graph_input(Graph *g, int width) {
    EntryPoint *entry = &g->entries[g->entry];
    if (!REQUIRE(g, entry->n_inputs < MAX_PORTS, "the model has more than %d inputs", MAX_PORTS) ||
        !REQUIRE(g, width > 0 && width <= MAX_VALUE_WIDTH, "an input of %d values", width))
        return 0;
    return entry->inputs[entry->n_inputs++] = add_value(g, (Value){.width = width, .layer = -1});
}

void qn_graph_output(Graph *g, ValueId value) {
    EntryPoint *entry = &g->entries[g->entry];
    const int index = MAX(entry->n_outputs, 1);
    if (!REQUIRE(g, value, "an output is missing") ||
        !REQUIRE(g, index < MAX_PORTS, "the model has more than %d outputs", MAX_PORTS))
        return;
    entry->outputs[index] = value;
    entry->n_outputs = index + 1;
}

static OpState state_of(const Graph *g, const Op *op) {
    return qn_op_state(g, op, &(Capacity){0});
}

/* The cache that the op being added will write; 0 on failure. */
static CacheId cache_for(Graph *g, const char *name, StateKind kind) {
    if (!REQUIRE(g, g->in_layer, "%s: state outside a layer", name)) return 0;
    Layer *layer = &g->layers[g->n_layers - 1];
    if (kind == STATE_RECURRENT) {
        g->recurrent = true;
        for (CacheId id = layer->first_cache; id < layer->end_cache; id++)
            if (g->caches[id].kind == STATE_RECURRENT) return id;
    }
    const CacheId id = layer->end_cache;
    g->caches = grow(g, g->caches, id, sizeof(GraphCache));
    if (g->failure.status) return 0;
    g->caches[0] = (GraphCache){.kind = STATE_NONE};
    g->caches[id] = (GraphCache){.kind = kind, .writer = g->n_ops};
    g->n_caches = layer->end_cache = id + 1;
    return id;
}

CacheId qn_graph_borrow_cache(Graph *g, const Graph *owner, CacheId id) {
    const CacheId own = cache_for(g, "a borrowed cache", owner->caches[id].kind);
    if (!own) return 0;
    g->caches[own] = owner->caches[id];
    g->caches[own].writer = g->n_ops;
    g->caches[own].borrowed = id;
    return own;
}

CacheId qn_cache_of(const Graph *g, ValueId value) {
    for (int i = g->n_ops; i--;)
        if (g->ops[i].out == value) return g->ops[i].cache;
    return 0;
}

ValueId qn_graph_add_op(Graph *g, const char *name, Op op, int64_t width) {
    if (!REQUIRE(g, width <= MAX_VALUE_WIDTH, "%s: %lld outputs are more than %d", name,
                 (long long)width, MAX_VALUE_WIDTH))
        return 0;
    op.layer = g->in_layer ? g->n_layers - 1 : -1;
    g->ops = grow(g, g->ops, g->n_ops, sizeof(Op));
    op.out = add_value(g, (Value){.width = (int)width, .layer = op.layer});
    if (!op.out) return 0;
    const StateKind state = state_of(g, &op).kind;
    if (state != STATE_NONE && !op.cache) op.cache = cache_for(g, name, state);
    if (g->failure.status) return 0;
    if (g->in_layer)
        snprintf(op.name, sizeof(op.name), "blk.%d.%s", op.layer, name);
    else
        snprintf(op.name, sizeof(op.name), "%s", name);
    g->ops[g->n_ops++] = op;
    return op.out;
}

void qn_use_rows(Graph *g, WeightId id, WeightUse use, int cols) {
    if (!id || g->failure.status) return;
    Weight *w = &g->weights[id];
    w->uses |= use;
    (void)REQUIRE(g, w->cols == cols, "%s: rows have %d values, not %d", w->name, w->cols, cols);
    (void)REQUIRE(g, !(w->uses & USE_VECTOR), "%s: not a matrix", w->name);
    (void)REQUIRE(g, use != USE_MATRIX || multiplies(w->type), "%s: a matrix cannot have type %s",
                  w->name, w->type->name);
}

void qn_use_vector(Graph *g, WeightId id, int64_t n) {
    if (!id || g->failure.status) return;
    Weight *w = &g->weights[id];
    const long long size = (long long)w->cols * w->rows;
    w->uses |= USE_VECTOR;
    (void)REQUIRE(g, w->uses == USE_VECTOR, "%s: not a vector", w->name);
    (void)REQUIRE(g, size == n, "%s: it has %lld values, not %lld", w->name, size, (long long)n);
}

void qn_use_norm(Graph *g, Norm norm, int width) {
    qn_use_vector(g, norm.weight, width);
    qn_use_vector(g, norm.bias, width);
}

bool qn_check_width(Graph *g, const char *name, ValueId value, int64_t width) {
    return REQUIRE(g, value, "%s: no input", name) &&
           REQUIRE(g, g->values[value].width == width, "%s: an input has %d values, not %lld", name,
                   g->values[value].width, (long long)width);
}

/* The layer that has to run for a value, in a run that is given the input of layer `start`. */
static int source_layer(const Graph *g, ValueId id, int start) {
    const Value *value = &g->values[id];
    const bool is_at_hand = !id || value->layer < 0 || value->whole == g->layers[start].in;
    return is_at_hand ? start : value->layer;
}

int qn_first_source(const Graph *g, int layer, int end_op) {
    const Layer *start = &g->layers[layer];
    int first = layer;
    for (const EntryPoint *entry = g->entries; entry < g->entries + N_ENTRIES; entry++)
        for (int i = 0; end_op == entry->end_op && i < entry->n_outputs; i++)
            first = MIN(first, source_layer(g, entry->outputs[i], layer));
    for (const Op *op = g->ops + start->first_op; op < g->ops + end_op; op++) {
        if (op->cache) first = MIN(first, g->ops[g->caches[op->cache].writer].layer);
        ValueId inputs[MAX_INPUTS];
        for (int i = qn_op_inputs(op, inputs); i--;)
            first = MIN(first, source_layer(g, inputs[i], layer));
    }
    return first;
}

static bool keeps_state(const Graph *g, const Op *op) {
    return state_of(g, op).kind != STATE_NONE;
}

/* The first op after which no row matters to another; 0 if none ever does. */
static int tail_start(const Graph *g, const EntryPoint *entry) {
    for (int i = entry->end_op; i-- > entry->first_op;) {
        if (state_of(g, &g->ops[i]).reads_all_rows) return i;
        if (keeps_state(g, &g->ops[i])) return i + 1;
    }
    return 0;
}

#ifndef NDEBUG
/* Whether the ops' rows in the table list values that exist by then, and every weight that the ops
 * use. A weight that no row lists would reach no device. */
static bool operands_are_listed(const Graph *g) {
    bool *listed = calloc(g->n_weights + 1, sizeof(bool)), ok = true;
    if (!listed) return true;
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++) {
        ValueId inputs[MAX_INPUTS];
        WeightId weights[MAX_OP_WEIGHTS];
        for (int i = qn_op_inputs(op, inputs); i--;) ok &= inputs[i] >= 0 && inputs[i] < op->out;
        for (int i = qn_op_tensors(op, weights); i--;) listed[weights[i]] = true;
    }
    for (WeightId id = 1; id < g->n_weights; id++) ok &= listed[id] || !g->weights[id].uses;
    free(listed);
    return ok;
}
#endif

static void end_entry(Graph *g, ValueId output) {
    EntryPoint *entry = &g->entries[g->entry];
    entry->end_op = g->n_ops;
    if (g->entry == ENTRY_ENCODER) return;
    if (!REQUIRE(g, has_entry(g, g->entry) && output == g->ops[g->n_ops - 1].out,
                 "the model's output is not its last op's") ||
        !REQUIRE(g, !keeps_state(g, &g->ops[g->n_ops - 1]), "the model's output keeps state"))
        return;
    entry->outputs[0] = output;
    entry->n_outputs = MAX(entry->n_outputs, 1);
    g->values[output].wanted_only = true;
    for (int i = tail_start(g, entry); i && i < g->n_ops; i++)
        g->values[g->ops[i].out].wanted_only = true;
}

void qn_graph_next_entry(Graph *g, ValueId output, EntryKind next) {
    if (g->n_ops > g->entries[g->entry].first_op) end_entry(g, output);
    if (!REQUIRE(g, !g->in_layer && !has_entry(g, next), "an entry is out of place")) return;
    g->entry = next;
    g->entries[next] = (EntryPoint){.first_op = g->n_ops, .end_op = g->n_ops};
}

QuernStatus qn_graph_finish(Graph *g, ValueId output, QuernError *err) {
    end_entry(g, output);
    if (!REQUIRE(g, main_output(g), "the model has no output")) {
        if (err) *err = g->failure;
        return g->failure.status;
    }
    assert(operands_are_listed(g));
    for (Value *v = g->values; v < g->values + g->n_values; v++)
        v->wanted_only = g->values[v->whole].wanted_only;
    return QUERN_OK;
}

void qn_graph_free(Graph *g) {
    for (WeightId id = 1; id < g->n_weights; id++) free(g->weights[id].constant);
    free(g->ops);
    free(g->layers);
    free(g->values);
    free(g->weights);
    free(g->caches);
    free(g->adapters);
    *g = (Graph){0};
}
