#include "graph/graph.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Keeps the first failure only, and says whether building can go on. */
#define REQUIRE(g, condition, ...)                                                                 \
    (!(g)->failure.status &&                                                                       \
     ((condition) || (qn_error_set(&(g)->failure, QUERN_ERR_FORMAT, __VA_ARGS__), false)))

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

void qn_graph_begin_layer(Graph *g, ValueId in) {
    g->layers = grow(g, g->layers, g->n_layers, sizeof(Layer));
    if (g->failure.status) return;
    g->layers[g->n_layers++] = (Layer){.first_op = g->n_ops, .in = in};
    g->in_layer = true;
}

void qn_graph_end_layer(Graph *g, ValueId out) {
    if (g->failure.status) return;
    g->layers[g->n_layers - 1].end_op = g->n_ops;
    g->layers[g->n_layers - 1].out = out;
    g->in_layer = false;
}

static ValueId add_op(Graph *g, const char *name, Op op, int width) {
    op.out = MAX(g->n_values, 1);
    op.layer = g->in_layer ? g->n_layers - 1 : -1;
    g->ops = grow(g, g->ops, g->n_ops, sizeof(Op));
    g->values = grow(g, g->values, op.out, sizeof(Value));
    if (g->failure.status) return 0;
    if (g->in_layer)
        snprintf(op.name, sizeof(op.name), "blk.%d.%s", op.layer, name);
    else
        snprintf(op.name, sizeof(op.name), "%s", name);
    g->ops[g->n_ops++] = op;
    g->values[0] = (Value){0};
    g->values[op.out] = (Value){.width = width};
    g->n_values = op.out + 1;
    return op.out;
}

static void use_weight(Graph *g, WeightId id, WeightUse use, int cols) {
    if (!id || g->failure.status) return;
    Weight *w = &g->weights[id];
    w->uses |= use;
    (void)REQUIRE(g, w->cols == cols, "%s: rows have %d values, not %d", w->name, w->cols, cols);
    (void)REQUIRE(g, use != USE_VECTOR || (w->rows == 1 && w->uses == use), "%s: not a vector",
                  w->name);
    (void)REQUIRE(g, use != USE_MATRIX || multiplies(w->type), "%s: a matrix cannot have type %s",
                  w->name, w->type->name);
}

static void use_norm(Graph *g, Norm norm, int width) {
    use_weight(g, norm.weight, USE_VECTOR, width);
    use_weight(g, norm.bias, USE_VECTOR, width);
}

static bool check_heads(Graph *g, const char *name, Heads h) {
    return REQUIRE(g, g->in_layer, "%s: attention outside a layer", name) &&
           REQUIRE(g, h.n_kv > 0 && h.n_query > 0 && h.n_query % h.n_kv == 0,
                   "%s: %d heads cannot share %d key heads", name, h.n_query, h.n_kv) &&
           REQUIRE(g, h.size > 0 && h.size <= MAX_HEAD_SIZE && h.size % 2 == 0,
                   "%s: the head size is %d, not an even number up to %d", name, h.size,
                   MAX_HEAD_SIZE);
}

static bool check_width(Graph *g, const char *name, ValueId value, int width) {
    return REQUIRE(g, value, "%s: no input", name) &&
           REQUIRE(g, g->values[value].width == width, "%s: an input has %d values, not %d", name,
                   g->values[value].width, width);
}

ValueId qn_embed(Graph *g, const char *name, Embed op) {
    if (!REQUIRE(g, op.tokens, "%s: no weight", name)) return 0;
    const int width = g->weights[op.tokens].cols;
    use_weight(g, op.tokens, USE_LOOKUP, width);
    use_weight(g, op.positions, USE_LOOKUP, width);
    g->vocab_size = g->weights[op.tokens].rows;
    g->max_positions = g->weights[op.positions].rows;
    return add_op(g, name, (Op){.kind = OP_EMBED, .embed = op}, width);
}

ValueId qn_linear(Graph *g, const char *name, Linear op) {
    const int n_parts = linear_parts(&op);
    if (!REQUIRE(g, op.in && n_parts, "%s: no input or no weight", name)) return 0;
    int width = 0;
    use_norm(g, op.norm, g->values[op.in].width);
    for (int i = 0; i < n_parts; i++) {
        const int rows = g->weights[op.parts[i].weight].rows;
        use_weight(g, op.parts[i].weight, USE_MATRIX, g->values[op.in].width);
        use_weight(g, op.parts[i].bias, USE_VECTOR, rows);
        width += rows;
    }
    if (op.gated) {
        (void)REQUIRE(g, n_parts == 2 && width == 2 * g->weights[op.parts[0].weight].rows,
                      "%s: a gate needs two weights of one shape", name);
        width /= 2;
    }
    if (op.residual) check_width(g, name, op.residual, width);
    return add_op(g, name, (Op){.kind = OP_LINEAR, .linear = op}, width);
}

ValueId qn_rope_store(Graph *g, const char *name, RopeStore op) {
    const Heads h = op.heads;
    if (!check_heads(g, name, h) || !check_width(g, name, op.in, (h.n_query + 2 * h.n_kv) * h.size))
        return 0;
    const int pairs = g->weights[op.rope.frequencies].cols;
    (void)REQUIRE(g, 2 * pairs <= h.size, "%s: %d rotated pairs in a head of %d", name, pairs,
                  h.size);
    use_weight(g, op.rope.frequencies, USE_VECTOR, pairs);
    use_norm(g, op.query_norm, h.size);
    use_norm(g, op.key_norm, h.size);
    g->layers[g->n_layers - 1].state = STATE_FULL;
    g->layers[g->n_layers - 1].heads = h;
    return add_op(g, name, (Op){.kind = OP_ROPE_STORE, .rope_store = op}, h.n_query * h.size);
}

ValueId qn_attend(Graph *g, const char *name, Attend op) {
    const int width = op.heads.n_query * op.heads.size;
    if (!check_heads(g, name, op.heads) || !check_width(g, name, op.in, width)) return 0;
    (void)REQUIRE(g, !memcmp(&g->layers[g->n_layers - 1].heads, &op.heads, sizeof(Heads)),
                  "%s: the layer stores no such heads", name);
    (void)REQUIRE(g, op.window >= 0, "%s: the window is %d", name, op.window);
    return add_op(g, name, (Op){.kind = OP_ATTEND, .attend = op}, width);
}

QuernStatus qn_graph_finish(Graph *g, ValueId logits, QuernError *err) {
    if (!REQUIRE(g, logits, "the model has no output")) {
        if (err) *err = g->failure;
        return g->failure.status;
    }
    g->logits = logits;
    g->values[logits].wanted_only = true;
    int tail = g->n_ops;
    while (tail && g->ops[tail - 1].kind != OP_ROPE_STORE) tail--;
    for (int i = tail; tail && i < g->n_ops; i++) g->values[g->ops[i].out].wanted_only = true;
    return QUERN_OK;
}

void qn_graph_free(Graph *g) {
    for (WeightId id = 1; id < g->n_weights; id++) free(g->weights[id].constant);
    free(g->ops);
    free(g->layers);
    free(g->values);
    free(g->weights);
    *g = (Graph){0};
}
