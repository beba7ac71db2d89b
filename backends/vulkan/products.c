/* Records the linear and experts ops: the input is prepared, each part multiplies it, and experts
 * may be combined. */
#include "program.h"

/* A linear op is one expert, which every row chooses. */
typedef struct Layout {
    uint32_t n_experts, n_chosen, cols, inputs_per_row;
    size_t n_items, n_tiles;
    size_t order_at, tiles_at, held_at, size; /* in the scratch, after the prepared inputs */
} Layout;

static Layout layout_of(const Graph *g, const Op *op, size_t n_rows) {
    const bool routed = op->kind == OP_EXPERTS;
    Layout l = {.n_experts = routed ? op->experts.n_experts : 1,
                .n_chosen = routed ? op->experts.n_chosen : 1,
                .cols = g->weights[op->linear.parts[0].weight].cols};
    l.inputs_per_row = g->values[op->linear.in].width / l.cols;
    l.n_items = n_rows * l.n_chosen;
    l.n_tiles = routed ? l.n_items / TILE_ITEMS + l.n_experts : 0;
    l.order_at = n_rows * l.inputs_per_row * INPUT_BYTES((size_t)DIV_UP(l.cols, SPAN));
    l.tiles_at = l.order_at + ROUND_UP(routed * l.n_items * sizeof(uint32_t), 16);
    l.size = l.held_at = l.tiles_at + l.n_tiles * 4 * sizeof(uint32_t);
    if (routed && op->experts.combined)
        l.size += l.n_items * g->values[op->out].width * sizeof(float);
    return l;
}

static size_t scratch(const Graph *g, const Op *op, size_t n_rows) {
    return layout_of(g, op, n_rows).size;
}

static bool is_quantized(const Recorder *r, WeightId id) {
    return weight_of(r, id)->type->unpack;
}

/* The weight whose rows go with a part's: what a gate multiplies, or its own. */
static const struct LinearPart *partner(const Linear *op, int part) {
    return &op->parts[op->gated ? linear_parts(op) - 1 : part];
}

static bool takes_codes(const Recorder *r, int part) {
    const Linear *op = &r->op->linear;
    return r->n_rows <= FEW_ROWS && r->gpu->limits.dot && is_quantized(r, op->parts[part].weight) &&
           is_quantized(r, partner(op, part)->weight);
}

/* Halves would waste the precision of F32 weights, and a large tile most of its work on few items.
 */
static bool takes_coop(const Recorder *r, const Layout *l) {
    const Linear *op = &r->op->linear;
    for (int i = 0; i < linear_parts(op); i++)
        if (type_of(r, op->parts[i].weight) == TYPE_F32) return false;
    return r->gpu->limits.coop && l->n_items > l->n_experts;
}

static void prepare(Recorder *r, const Layout *l) {
    const Linear *op = &r->op->linear;
    PrepareArgs args = {rows_of(r, op->in), norm_of(r, op->norm), r->scratch, l->cols,
                        .per_row = l->inputs_per_row};
    for (int i = 0; i < linear_parts(op); i++) args.with_codes |= takes_codes(r, i);
    /* With few rows the wait counts, so workgroups share a row though each then works out its norm.
     */
    args.n_shares = r->n_rows <= FEW_ROWS ? DIV_UP(l->cols, 4 * THREADS) : 1;
    LAUNCH(r, (Kernel){.shader = SHADER_PREPARE}, args,
           (size_t)r->n_rows * l->inputs_per_row * args.n_shares);
}

static void group(Recorder *r, const Layout *l, uint32_t tile_items, size_t n_tiles) {
    const GroupArgs args = {
        .routes = rows_of(r, r->op->experts.routes),
        .order = r->scratch + l->order_at,
        .tiles = r->scratch + l->tiles_at,
        .n_items = l->n_items,
        .n_chosen = l->n_chosen,
        .n_experts = l->n_experts,
        .n_tiles = n_tiles,
        .tile_items = tile_items,
    };
    LAUNCH(r, (Kernel){.shader = SHADER_GROUP}, args, 1);
}

static PartArgs part_args(const Recorder *r, const struct LinearPart *part) {
    return (PartArgs){spread_of(r, part->weight), rows_of(r, part->extra),
                      .bias = vector_of(r, part->bias)};
}

static Rows held_rows(const Recorder *r, const Layout *l) {
    return (Rows){r->scratch + l->held_at, l->n_chosen * width_of(r, r->op->out), false};
}

static ProductArgs product_args(const Recorder *r, const Layout *l, int part) {
    const Linear *op = &r->op->linear;
    const bool routed = r->op->kind == OP_EXPERTS, combined = routed && r->op->experts.combined;
    const bool halves = op->gated && linear_parts(op) == 1;
    const uint32_t expert_rows =
        r->bound->graph->weights[op->parts[part].weight].rows / l->n_experts;
    ProductArgs args = {
        .a = part_args(r, &op->parts[part]),
        .b = part_args(r, partner(op, part)),
        .result = combined ? held_rows(r, l) : rows_of(r, r->op->out),
        .times = rows_of(r, op->times),
        .residual = rows_of(r, combined ? 0 : op->residual),
        .routes = rows_of(r, routed ? r->op->experts.routes : 0),
        .inputs = r->scratch,
        .order = routed ? r->scratch + l->order_at : 0,
        .tiles = routed ? r->scratch + l->tiles_at : 0,
        .n_spans = DIV_UP(l->cols, SPAN),
        .n_items = l->n_items,
        .n_chosen = l->n_chosen,
        .inputs_per_row = l->inputs_per_row,
        .n_outputs = expert_rows >> halves,
        .expert_rows = expert_rows,
        .gated = op->gated,
        .activation = op->activation,
        .times_step = width_of(r, op->times) > 1,
        .scale = op->scale,
        .limit = op->curve.limit,
        .linear = op->curve.linear,
        .above = op->curve.above,
        .below = op->curve.below,
    };
    args.n_pairs = op->gated ? args.n_outputs : DIV_UP(args.n_outputs, 2);
    args.b.first_row = halves * args.n_outputs;
    for (int i = 0; i < part; i++)
        args.first_output += r->bound->graph->weights[op->parts[i].weight].rows;
    return args;
}

static void multiply(Recorder *r, const Layout *l, int part, bool coop, size_t n_tiles) {
    const Linear *op = &r->op->linear;
    const ProductArgs args = product_args(r, l, part);
    Kernel kernel = {coop ? SHADER_COOP : SHADER_TILE, type_of(r, op->parts[part].weight),
                     .type_b = type_of(r, partner(op, part)->weight)};
    if (r->n_rows > FEW_ROWS) {
        LAUNCH(r, kernel, args, n_tiles * DIV_UP(args.n_pairs, coop ? COOP_PAIRS : TILE_PAIRS));
        return;
    }
    const bool routed = r->op->kind == OP_EXPERTS;
    kernel.shader = takes_codes(r, part) ? SHADER_MATVEC_DOT : SHADER_MATVEC;
    kernel.count = routed || r->n_rows == 1 ? 1 : r->n_rows <= 4 ? 4 : FEW_ROWS;
    LAUNCH(r, kernel, args,
           (routed ? l->n_items : 1) * DIV_UP(args.n_pairs, THREADS / r->gpu->limits.team));
}

static void combine(Recorder *r, const Layout *l) {
    const CombineArgs args = {held_rows(r, l),
                              rows_of(r, r->op->experts.routes),
                              rows_of(r, r->op->linear.residual),
                              rows_of(r, r->op->out),
                              width_of(r, r->op->out),
                              l->n_chosen};
    qn_vk_barrier(r->commands);
    LAUNCH(r, (Kernel){.shader = SHADER_COMBINE}, args,
           (size_t)r->n_rows * DIV_UP(args.width, THREADS));
}

static void record(Recorder *r) {
    const Linear *op = &r->op->linear;
    const Layout l = layout_of(r->bound->graph, r->op, r->n_rows);
    const bool routed = r->op->kind == OP_EXPERTS, coop = takes_coop(r, &l);
    const uint32_t tile_items = coop ? COOP_ITEMS : TILE_ITEMS;
    /* Each expert may end with a tile that is not full. */
    const size_t n_tiles = routed ? MIN(l.n_items / tile_items + l.n_experts, l.n_items)
                                  : DIV_UP(l.n_items, tile_items);
    prepare(r, &l);
    if (routed && r->n_rows > FEW_ROWS) group(r, &l, tile_items, n_tiles);
    qn_vk_barrier(r->commands);
    for (int i = 0; i < (op->gated ? 1 : linear_parts(op)); i++) multiply(r, &l, i, coop, n_tiles);
    if (routed && r->op->experts.combined) combine(r, &l);
}

const GpuOp qn_vk_product = {record, scratch};
