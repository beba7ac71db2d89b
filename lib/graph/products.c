/* Adding the ops that read matrices, each with the ops of its adapters before it. */
#include "graph/checks.h"

/* Loops with `adapter`. */
#define EACH_ADAPTER(g, weight)                                                                    \
    for (const Adapter *adapter = (g)->adapters;                                                   \
         adapter && adapter < (g)->adapters + (g)->n_adapters; adapter++)                          \
        if (adapter->base == (weight))

static ValueId add_embed(Graph *g, const char *name, Embed op) {
    if (!REQUIRE(g, op.tokens, "%s: no weight", name)) return 0;
    const Weight *table = &g->weights[op.tokens];
    if (!g->vocab_size) g->vocab_size = table->rows;
    (void)REQUIRE(g, table->rows >= g->vocab_size, "%s: %d rows for %d tokens", table->name,
                  table->rows, g->vocab_size);
    qn_use_rows(g, op.tokens, USE_LOOKUP, table->cols);
    qn_use_rows(g, op.positions, USE_LOOKUP, table->cols);
    qn_use_rows(g, op.segments, USE_LOOKUP, table->cols);
    if (op.positions) g->max_positions = g->weights[op.positions].rows;
    if (op.segments) g->n_segments = g->weights[op.segments].rows;
    return qn_graph_add_op(g, name, (Op){.kind = OP_EMBED, .embed = op}, table->cols);
}

ValueId qn_embed(Graph *g, const char *name, Embed op) {
    op.scale = scale_or_one(op.scale);
    ValueId out = add_embed(g, name, op);
    EACH_ADAPTER(g, op.tokens) {
        const Embed low = {.tokens = adapter->a, .scale = op.scale * adapter->scale};
        const ValueId in = add_embed(g, "lora_a", low);
        out = qn_linear(g, "lora_b",
                        (Linear){.in = in, .parts = {{.weight = adapter->b}}, .residual = out});
    }
    return out;
}

/* Checks the weights against the input, and returns the outputs of one expert. */
static int64_t check_parts(Graph *g, const char *name, const Linear *op, int cols, int n_experts) {
    const int n_parts = linear_parts(op), first = g->weights[op->parts[0].weight].rows / n_experts;
    int64_t width = 0;
    qn_use_norm(g, op->norm, cols);
    for (const struct LinearPart *part = op->parts; part < op->parts + n_parts; part++) {
        const Weight *w = &g->weights[part->weight];
        (void)REQUIRE(g, w->rows % n_experts == 0, "%s: %d rows for %d experts", w->name, w->rows,
                      n_experts);
        qn_use_rows(g, part->weight, USE_MATRIX, cols);
        qn_use_vector(g, part->bias, w->rows);
        if (part->extra && n_experts == 1) qn_check_width(g, w->name, part->extra, w->rows);
        width += w->rows / n_experts;
    }
    (void)REQUIRE(g, op->gated || op->activation != ACT_CLAMPED_SILU, "%s: no gate", name);
    if (!op->gated) return width;
    if (n_parts == 1)
        (void)REQUIRE(g, width % (2 * SPAN) == 0, "%s: halves of %d rows are not multiples of %d",
                      name, first, SPAN);
    else
        (void)REQUIRE(g, n_parts == 2 && width == 2 * (int64_t)first,
                      "%s: a gate needs two weights of one shape", name);
    return width / 2;
}

static int64_t check_heads(Graph *g, const char *name, const Linear *op) {
    const int cols = g->weights[op->parts[0].weight].cols;
    if (!REQUIRE(g,
                 op->n_heads > 0 && linear_parts(op) == 1 && !op->norm.weight && !op->gated &&
                     !op->times,
                 "%s: a product by heads has one weight, and no norm or gate", name))
        return 0;
    qn_check_width(g, name, op->in, (int64_t)op->n_heads * cols);
    return op->n_heads * check_parts(g, name, op, cols, op->n_heads);
}

static ValueId add_linear(Graph *g, const char *name, Linear op) {
    if (!REQUIRE(g, op.in && linear_parts(&op), "%s: no input or no weight", name)) return 0;
    const int64_t width = op.n_heads ? check_heads(g, name, &op)
                                     : check_parts(g, name, &op, g->values[op.in].width, 1);
    if (op.times && g->values[op.times].width != 1) qn_check_width(g, name, op.times, width);
    if (op.residual) qn_check_width(g, name, op.residual, width);
    return qn_graph_add_op(g, name, (Op){.kind = OP_LINEAR, .linear = op}, width);
}

static const Route *route_of(const Graph *g, ValueId routes) {
    for (int i = g->n_ops; i--;)
        if (g->ops[i].out == routes && g->ops[i].kind == OP_ROUTE) return &g->ops[i].route;
    return NULL;
}

static ValueId add_experts(Graph *g, const char *name, Experts op) {
    const Linear *l = &op.linear;
    const Route *route = route_of(g, op.routes);
    if (!REQUIRE(g,
                 l->in && route && linear_parts(l) && linear_parts(l) <= 1 + l->gated && !l->times,
                 "%s: experts need an input, routes and one weight or a gated pair", name))
        return 0;
    op.n_experts = g->values[route->in].width;
    op.n_chosen = route->n_chosen;
    const int cols = g->weights[l->parts[0].weight].cols;
    if (g->values[l->in].width != cols) qn_check_width(g, name, l->in, (int64_t)op.n_chosen * cols);
    const int64_t width =
        check_parts(g, name, l, cols, op.n_experts) * (op.combined ? 1 : op.n_chosen);
    if (l->residual) qn_check_width(g, name, l->residual, width);
    return qn_graph_add_op(g, name, (Op){.kind = OP_EXPERTS, .experts = op}, width);
}

static ValueId add_product(Graph *g, const char *name, Linear op, ValueId routes) {
    return routes ? add_experts(g, name, (Experts){.linear = op, .routes = routes})
                  : add_linear(g, name, op);
}

static void adapt(Graph *g, Linear *op, ValueId routes) {
    op->scale = scale_or_one(op->scale);
    for (struct LinearPart *part = op->parts; part < op->parts + linear_parts(op); part++) {
        /* An adapter of the table of tokens does not reach an output that is tied to it. */
        if (g->failure.status || g->weights[part->weight].uses & USE_LOOKUP) continue;
        EACH_ADAPTER(g, part->weight) {
            const Weight *base = &g->weights[part->weight], *b = &g->weights[adapter->b];
            (void)REQUIRE(g, b->rows == base->rows, "%s: %d rows, not %d", b->name, b->rows,
                          base->rows);
            const Linear down = {.in = op->in,
                                 .norm = op->norm,
                                 .parts = {{.weight = adapter->a}},
                                 .scale = op->scale * adapter->scale,
                                 .n_heads = op->n_heads};
            const Linear up = {.in = add_product(g, "lora_a", down, routes),
                               .parts = {{.weight = adapter->b}},
                               .scale = 1,
                               .residual = part->extra,
                               .n_heads = op->n_heads};
            part->extra = add_product(g, "lora_b", up, routes);
        }
    }
}

ValueId qn_linear(Graph *g, const char *name, Linear op) {
    adapt(g, &op, 0);
    return add_linear(g, name, op);
}

ValueId qn_experts(Graph *g, const char *name, Experts op) {
    adapt(g, &op.linear, op.routes);
    return add_experts(g, name, op);
}
