/* What the linear and experts ops need on any device: the input is prepared, each part multiplies
 * it, and experts may be combined. */
#include "record.h"

ProductLayout qn_gpu_product_layout(const Graph *g, const Op *op, size_t n_rows) {
    const bool routed = op->kind == OP_EXPERTS;
    ProductLayout l = {.n_experts = routed ? op->experts.n_experts : 1,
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

/* Halves would waste the precision of F32 weights, and a large tile most of its work on few items.
 */
bool qn_gpu_takes_halves(const Recorder *r, const ProductLayout *l) {
    const Linear *op = &r->op->linear;
    for (int i = 0; i < linear_parts(op); i++)
        if (type_of(r, op->parts[i].weight) == TYPE_F32) return false;
    return r->n_rows > FEW_ROWS && l->n_items > l->n_experts;
}

PrepareArgs qn_gpu_prepare_args(const Recorder *r, const ProductLayout *l) {
    const Linear *op = &r->op->linear;
    return (PrepareArgs){rows_of(r, op->in), norm_of(r, op->norm), r->scratch, l->cols,
                         l->inputs_per_row,  .n_shares = 1};
}

size_t qn_gpu_group(Recorder *r, const ProductLayout *l, uint32_t tile_items) {
    if (r->op->kind != OP_EXPERTS) return DIV_UP(l->n_items, tile_items);
    /* Each expert may end with a tile that is not full. */
    const size_t n_tiles = MIN(l->n_items / tile_items + l->n_experts, l->n_items);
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
    LAUNCH(r, (Kernel){.id = KERNEL_GROUP}, args, 1);
    return n_tiles;
}

static PartArgs part_args(const Recorder *r, const struct LinearPart *part) {
    return (PartArgs){spread_of(r, part->weight), rows_of(r, part->extra),
                      .bias = vector_of(r, part->bias)};
}

static Rows held_rows(const Recorder *r, const ProductLayout *l) {
    return (Rows){r->scratch + l->held_at, l->n_chosen * width_of(r, r->op->out), false};
}

ProductArgs qn_gpu_product_args(const Recorder *r, const ProductLayout *l, int part) {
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

void qn_gpu_combine(Recorder *r, const ProductLayout *l) {
    if (r->op->kind != OP_EXPERTS || !r->op->experts.combined) return;
    const CombineArgs args = {held_rows(r, l),
                              rows_of(r, r->op->experts.routes),
                              rows_of(r, r->op->linear.residual),
                              rows_of(r, r->op->out),
                              width_of(r, r->op->out),
                              l->n_chosen};
    r->barrier(r);
    LAUNCH(r, (Kernel){.id = KERNEL_COMBINE}, args,
           (size_t)r->n_rows * DIV_UP(args.width, THREADS));
}
