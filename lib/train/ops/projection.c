#include "train/ops/projection.h"

#include <math.h>

static int outputs_of(const Pass *p, const Op *op, int part) {
    const int rows = p->g->weights[op->linear.parts[part].weight].rows;
    return op->kind == OP_EXPERTS ? rows / op->experts.n_experts : rows;
}

/* An adapter of the table of tokens does not reach an output that is tied to it. */
static TrainedPair pair_of(const Pass *p, const Op *op, int part) {
    const WeightId id = op->linear.parts[part].weight;
    return p->g->weights[id].uses & USE_LOOKUP ? (TrainedPair){0} : p->pairs[id];
}

LinearSizes qn_linear_sizes(const Pass *p, const Op *op) {
    LinearSizes sizes = {.cols = p->g->weights[op->linear.parts[0].weight].cols};
    for (int part = 0; part < linear_parts(&op->linear); part++) {
        sizes.sums += outputs_of(p, op, part);
        sizes.low += pair_of(p, op, part).rank;
    }
    sizes.out = op->linear.gated ? sizes.sums / 2 : sizes.sums;
    return sizes;
}

OpNeeds qn_projection_needs(const Pass *p, const Op *op) {
    const LinearSizes n = qn_linear_sizes(p, op);
    const Linear *l = &op->linear;
    const int d_in = has_gradient(p, l->in) ? n.cols : 0;
    return (OpNeeds){.saved = {[SAVED_LOW] = n.low, [SAVED_SUMS] = n.sums},
                     .temps = {[TEMP_IN] = n.cols, [TEMP_D_IN] = d_in, [TEMP_D_LOW] = n.low},
                     .space = 3 * (size_t)n.out,
                     .reads = {reads_input(p, &n) || (l->norm.weight && d_in) ? l->in : 0}};
}

/* Adapters */

/* c += scale * a b. `form` has a letter for each of a and b, which is T if it lies transposed. */
static QuernStatus gemm(const Pass *p, const char *form, FloatRows c, float scale, FloatRows a,
                        FloatRows b, int m, int n, int k) {
    const Gemm product = {.a = a,
                          .b = b,
                          .c = c,
                          .a_transposed = form[0] == 'T',
                          .b_transposed = form[1] == 'T',
                          .m = m,
                          .n = n,
                          .k = k,
                          .scale = scale};
    return qn_train_gemm(p->trainer, &product, p->err);
}

QuernStatus qn_widen(const Pass *p, Widening w, FloatRows out) {
    return gemm(p, "NT", out, w.scale, w.low, (FloatRows){w.b, w.rank}, w.n_rows, w.width, w.rank);
}

QuernStatus qn_widen_backward(const Pass *p, Widening w, FloatRows d_low, FloatRows d_out) {
    const FloatRows b = {w.b, w.rank}, d_b = {w.d_b, w.rank};
    TRY(gemm(p, "NN", d_low, w.scale, d_out, b, w.n_rows, w.rank, w.width));
    return gemm(p, "TN", d_b, w.scale, d_out, w.low, w.width, w.rank, w.n_rows);
}

/* The first half of an adapter, or of several whose A's lie in a row. */
typedef struct Narrowing {
    FloatRows a, d_a;
    int first, rank; /* among the columns of `low` */
} Narrowing;

/* A projection, taken apart. */
typedef struct Factors {
    struct PartFactors {
        WeightProduct product;
        Widening widening;
        int first_low;
    } parts[MAX_PARTS];
    Narrowing narrowings[MAX_PARTS];
    int n_parts, n_narrowings, cols, low;
} Factors;

static void add_narrowing(Factors *f, const TrainedPair *pair, int expert) {
    const size_t first = (size_t)expert * pair->rank * f->cols;
    Narrowing *last = f->n_narrowings ? &f->narrowings[f->n_narrowings - 1] : NULL;
    if (last && row_of(last->a, last->rank) == pair->a + first)
        last->rank += pair->rank;
    else
        f->narrowings[f->n_narrowings++] = (Narrowing){
            {pair->a + first, f->cols}, {pair->d_a + first, f->cols}, f->low, pair->rank};
    f->low += pair->rank;
}

static Factors factors_of(const Pass *p, const Projection *x) {
    const Linear *l = &p->op->linear;
    const bool gives_logits = p->op->out == main_output(p->g);
    /* A pass for a gradient may round more coarsely than inference does. That goes furthest after
     * a layer's norms, where it saves most. Elsewhere outliers would make it bias the loss. */
    const bool rough = p->for_gradient && l->norm.weight && !gives_logits;
    Factors f = {.n_parts = linear_parts(l), .cols = p->g->weights[l->parts[0].weight].cols};
    for (int i = 0, first_sum = 0; i < f.n_parts; i++) {
        const int n = outputs_of(p, p->op, i);
        const TrainedPair pair = pair_of(p, p->op, i);
        f.parts[i].product = (WeightProduct){.weight = p->weights[l->parts[i].weight],
                                             .first_output = x->expert * n,
                                             .n_outputs = n,
                                             .in = x->in,
                                             .out = rows_from(x->sums, 0, first_sum),
                                             .n_rows = x->n_rows,
                                             .is_output = gives_logits && !p->for_gradient,
                                             .same_input = i > 0,
                                             .rough = rough};
        first_sum += n;
        if (!pair.rank) continue;
        const size_t first = (size_t)x->expert * n * pair.rank;
        f.parts[i].first_low = f.low;
        f.parts[i].widening = (Widening){.b = pair.b + first,
                                         .d_b = pair.d_b + first,
                                         .scale = pair.scale,
                                         .low = rows_from(x->low, 0, f.low),
                                         .rank = pair.rank,
                                         .width = n,
                                         .n_rows = x->n_rows};
        add_narrowing(&f, &pair, x->expert);
    }
    return f;
}

/* Products */

QuernStatus qn_project_low(const Pass *p, const Projection *x) {
    const Factors f = factors_of(p, x);
    for (int row = 0; f.low && row < x->n_rows; row++) clear(row_of(x->low, row), f.low);
    for (const Narrowing *n = f.narrowings; n < f.narrowings + f.n_narrowings; n++)
        TRY(gemm(p, "NT", rows_from(x->low, 0, n->first), 1, x->in, n->a, x->n_rows, n->rank,
                 f.cols));
    return QUERN_OK;
}

QuernStatus qn_project_forward(const Pass *p, const Projection *x) {
    const Factors f = factors_of(p, x);
    TRY(qn_project_low(p, x));
    for (const struct PartFactors *part = f.parts; part < f.parts + f.n_parts; part++) {
        TRY(qn_train_product(p->trainer, &part->product, p->err));
        if (part->widening.rank) TRY(qn_widen(p, part->widening, part->product.out));
    }
    return QUERN_OK;
}

QuernStatus qn_adapters_backward(const Pass *p, const Projection *x) {
    const Observation seen = {p->op, x->expert, x->n_rows, x->in, x->sums};
    if (p->observer) return p->observer->see(p->observer->arg, &seen, p->err);
    const Factors f = factors_of(p, x);
    for (int row = 0; f.low && row < x->n_rows; row++) clear(row_of(x->d_low, row), f.low);
    for (const struct PartFactors *part = f.parts; part < f.parts + f.n_parts; part++) {
        const FloatRows d_low = rows_from(x->d_low, 0, part->first_low);
        if (part->widening.rank)
            TRY(qn_widen_backward(p, part->widening, d_low, part->product.out));
    }
    for (const Narrowing *n = f.narrowings; n < f.narrowings + f.n_narrowings; n++) {
        const FloatRows d_low = rows_from(x->d_low, 0, n->first);
        TRY(gemm(p, "TN", n->d_a, 1, d_low, x->in, n->rank, f.cols, x->n_rows));
        if (x->d_in.data) TRY(gemm(p, "NN", x->d_in, 1, d_low, n->a, x->n_rows, f.cols, n->rank));
    }
    return QUERN_OK;
}

QuernStatus qn_weights_backward(const Pass *p, const Projection *x) {
    Factors f = factors_of(p, x);
    for (int i = 0; x->d_in.data && i < f.n_parts; i++) {
        f.parts[i].product.in = x->d_in;
        TRY(qn_train_transposed(p->trainer, &f.parts[i].product, p->err));
    }
    return QUERN_OK;
}

QuernStatus qn_project_backward(const Pass *p, const Projection *x) {
    TRY(qn_adapters_backward(p, x));
    return qn_weights_backward(p, x);
}

/* From sums to outputs */

void qn_bias_sums(const Pass *p, float *sums, int expert) {
    const Linear *l = &p->op->linear;
    for (int part = 0; part < linear_parts(l); part++) {
        const int n = outputs_of(p, p->op, part);
        const float *bias = vector_of(p, l->parts[part].bias);
        scale_by(sums, l->scale, n);
        if (bias) add(sums, bias + (size_t)expert * n, n);
        sums += n;
    }
}

/* What ACT_CLAMPED_SILU makes of its second factor. */
static float clamped(float up, float limit) {
    const float capped = MIN(limit, up);
    return MAX(-limit, capped) + 1;
}

void qn_activate_sums(const Pass *p, const LinearSizes *sizes, float *out, const float *sums) {
    const Linear *l = &p->op->linear;
    const int n = sizes->out;
    const float limit = l->curve.limit;
    if (l->activation)
        qn_train_activate(p->trainer, out, NULL, sums, n, l->activation, l->curve);
    else if (out != sums)
        copy(out, sums, n);
    if (l->activation == ACT_CLAMPED_SILU)
        for (int i = 0; i < n; i++) out[i] *= clamped(sums[n + i], limit);
    else if (l->gated)
        multiply(out, sums + n, n);
}

static void gate_backward(float *restrict gate, float *restrict up, const float *restrict d_out,
                          const float *restrict activated, const float *restrict slopes, int n) {
    for (int i = 0; i < n; i++) {
        gate[i] = d_out[i] * up[i] * slopes[i];
        up[i] = d_out[i] * activated[i];
    }
}

void qn_sums_backward(const Pass *p, const LinearSizes *sizes, float *sums, const float *d_out,
                      float *space) {
    const Linear *l = &p->op->linear;
    const int n = sizes->out;
    const float limit = l->curve.limit;
    float *activated = space, *slopes = space + n, *up = sums + n;
    if (l->activation || l->gated)
        qn_train_activate(p->trainer, activated, slopes, sums, n, l->activation, l->curve);
    for (int i = 0; l->activation == ACT_CLAMPED_SILU && i < n; i++) {
        activated[i] = fabsf(up[i]) > limit ? 0 : activated[i];
        up[i] = clamped(up[i], limit);
    }
    if (l->gated)
        gate_backward(sums, up, d_out, activated, slopes, n);
    else if (l->activation)
        for (int i = 0; i < n; i++) sums[i] = d_out[i] * slopes[i];
    else if (sums != d_out)
        copy(sums, d_out, n);
    scale_by(sums, l->scale, sizes->sums);
}
