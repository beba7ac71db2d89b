/* Records the linear and experts ops. */
#include "program.h"

static bool is_quantized(const Recorder *r, WeightId id) {
    return weight_of(r, id)->type->unpack;
}

static bool takes_codes(const Recorder *r, int part) {
    const Linear *op = &r->op->linear;
    return r->n_rows <= FEW_ROWS && limits_of(r)->dot && is_quantized(r, op->parts[part].weight) &&
           is_quantized(r, partner(op, part)->weight);
}

static void prepare(Recorder *r, const ProductLayout *l) {
    PrepareArgs args = qn_gpu_prepare_args(r, l);
    for (int i = 0; i < linear_parts(&r->op->linear); i++)
        if (takes_codes(r, i)) args.forms = FORM_CODES;
    /* With few rows the wait counts, so workgroups share a row though each works out its norm. */
    if (r->n_rows <= FEW_ROWS) args.n_shares = DIV_UP(l->cols, 4 * THREADS);
    LAUNCH(r, (Kernel){.id = SHADER_PREPARE}, args,
           (size_t)r->n_rows * l->inputs_per_row * args.n_shares);
}

static void multiply(Recorder *r, const ProductLayout *l, int part, bool coop, size_t n_tiles) {
    const Linear *op = &r->op->linear;
    const ProductArgs args = qn_gpu_product_args(r, l, part);
    Kernel kernel = {coop ? SHADER_COOP : SHADER_TILE, type_of(r, op->parts[part].weight),
                     .type_b = type_of(r, partner(op, part)->weight)};
    if (r->n_rows > FEW_ROWS) {
        LAUNCH(r, kernel, args, n_tiles * DIV_UP(args.n_pairs, coop ? COOP_PAIRS : TILE_PAIRS));
        return;
    }
    const bool routed = r->op->kind == OP_EXPERTS;
    kernel.id = takes_codes(r, part) ? SHADER_MATVEC_DOT : SHADER_MATVEC;
    kernel.count = routed || r->n_rows == 1 ? 1 : r->n_rows <= 4 ? 4 : FEW_ROWS;
    LAUNCH(r, kernel, args, (routed ? l->n_items : 1) * DIV_UP(args.n_pairs, THREADS / r->team));
}

void qn_vk_product(Recorder *r) {
    const Linear *op = &r->op->linear;
    const ProductLayout l = qn_gpu_product_layout(r->bound->graph, r->op, r->n_rows);
    const bool coop = limits_of(r)->coop && qn_gpu_takes_halves(r, &l);
    prepare(r, &l);
    const size_t n_tiles =
        r->n_rows > FEW_ROWS ? qn_gpu_group(r, &l, coop ? COOP_ITEMS : TILE_ITEMS) : 0;
    r->barrier(r);
    for (int i = 0; i < (op->gated ? 1 : linear_parts(op)); i++) multiply(r, &l, i, coop, n_tiles);
    qn_gpu_combine(r, &l);
}
