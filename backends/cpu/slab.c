#include "slab.h"

#include <math.h>
#include <string.h>

/* Remainders cost time, and help only while rounding the inputs loses about as much as rounding the
 * weights did. So finer weights get more of them, and so does the output matrix, whose errors reach
 * the logits undiluted. A margin of 4 is a factor of 2.5. */
static const struct {
    double weight_error; /* up to this */
    int in_layers, at_output;
} margins[] = {
    {1e-4, 4, ALL_REMAINDERS}, /* Q8_0 */
    {1e-3, 6, 4},              /* Q6_K */
    {INFINITY, 9, 4},
};

static int margin_for(const WeightType *type, bool is_output) {
    size_t i = 0;
    while (type->loss.error > margins[i].weight_error) i++;
    return is_output ? margins[i].at_output : margins[i].in_layers;
}

InputForm qn_cpu_input_form(const Kernels *k, const WeightType *type, bool is_output) {
    const Layout *l = &layouts[type->id];
    if (!type->unpack) return (InputForm){0};
    assert(l->group == type->group); /* it has a row in PACKED_TYPES */
    return (InputForm){
        .group = l->group,
        .offset = l->reach == WIDE ? k->matrix.wide_offset : l->offset,
        .has_min = l->has_min,
        .narrow = l->reach == NARROW && !l->has_min,
        .margin = margin_for(type, is_output),
    };
}

static InputForm form_for(const Products *job, const WeightType *type) {
    const bool to_bf16 = type->id == TYPE_BF16 && job->program->bound.plan->capacity.bf16_inputs;
    if (to_bf16 && job->program->kernels->bf16_dot) return (InputForm){.floats = BF16_PAIRS};
    if (job->program->bound.graph->fixed_point && takes_fixed_point(type->id))
        return (InputForm){.floats = FIXED_POINT};
    if (to_bf16) return (InputForm){.floats = BF16_FLOATS};
    return qn_cpu_input_form(job->program->kernels, type,
                             job->op->out == main_output(job->program->bound.graph));
}

void qn_cpu_lay_out(Products *job, int expert, int n_experts) {
    const Linear *linear = &job->op->linear;
    const bool halves = linear->gated && linear_parts(linear) == 1;
    size_t input_end = 0;
    job->n_parts = linear_parts(linear) + halves;
    job->cols = linear_cols(job->program, job->op);
    job->n_tiles = DIV_UP(job->n_rows, TILE_ROWS);
    job->n_strips = job->width = 0;
    for (int i = 0; i < job->n_parts; i++) {
        const struct LinearPart *given = &linear->parts[halves ? 0 : i];
        const Matrix *m = matrix_of(job->program, given->weight);
        const int own = m->rows / n_experts, n = own >> halves,
                  first = expert * own + halves * i * n;
        Part *part = &job->parts[i], *twin = job->parts;
        *part = (Part){
            .matrix = m,
            .bias = vector_of(job->program, given->bias),
            .extra = given->extra,
            .rows = {first, first + n},
            .extra_rows = {expert * own, (expert + 1) * own},
            .first_strip = job->n_strips,
            .n_strips = DIV_UP(first + n, STRIP) - first / STRIP,
            .first_output = job->width,
            .form = form_for(job, m->type),
            .input_at = input_end,
        };
        while (memcmp(&twin->form, &part->form, sizeof(InputForm)) != 0) twin++;
        part->input_at = twin->input_at;
        part->prepares = twin == part;
        if (part->prepares) input_end += input_bytes(part->form, job->cols, job->n_rows);
        if (i && linear->gated) break;
        job->width += n;
        job->n_strips += part->n_strips;
    }
}

static Choice choice_of(const Products *job, int row) {
    return job->choices ? job->choices[row] : (Choice){job->first_row + row, job->head};
}

/* A value is `width` wide, or has that much for each chosen expert or each head. */
static float *operand(const Products *job, ValueId id, int row, int width) {
    const Choice c = choice_of(job, row);
    float *values = value_row(job->program, job->op, id, c.row);
    return value_of(job->program, id)->width > width ? values + (size_t)c.rank * width : values;
}

static float *output(const Products *job, int row) {
    if (!job->held) return operand(job, job->op->out, row, job->width);
    const Choice c = choice_of(job, row);
    const size_t index = (size_t)(c.row - job->first_row) * job->op->experts.n_chosen + c.rank;
    return job->held + index * job->width;
}

static Input input_of(const Products *job, const Part *part, SlabSpace *space) {
    uint8_t *inputs = job->inputs ? job->inputs : space->rest + product_scratch_bytes(job->cols);
    inputs += part->input_at + job->first_tile * input_tile_bytes(part->form);
    return (Input){inputs, part->form, job->n_tiles};
}

void qn_cpu_prepare_rows(const Products *job, Range rows, SlabSpace *space) {
    const Kernels *k = job->program->kernels;
    const NormArgs norm = norm_args(job->program, job->op->linear.norm);
    for (int row = rows.first; row < rows.end; row++) {
        const float *x = operand(job, job->op->linear.in, row, job->cols);
        if (norm.weight) {
            k->norm((float *)space->rest, x, job->cols, &norm);
            x = (float *)space->rest;
        }
        for (const Part *part = job->parts; part < job->parts + job->n_parts; part++) {
            const Input in = input_of(job, part, space);
            if (part->prepares) k->prepare(&in, row, x, job->cols);
        }
    }
}

/* The sums of some strips of a part, as [strip][row][STRIP]. */
typedef struct Slab {
    const Part *part;
    float *sums;
    int first_strip, n_strips; /* of the matrix */
} Slab;

/* What a strip holds of a part, for one row. An expert may start or end inside a strip. */
typedef struct Piece {
    float *restrict sums;
    int first, n; /* rows of the matrix */
} Piece;

static Piece piece_of(const Products *job, const Slab *slab, int strip, int row) {
    const int start = (slab->first_strip + strip) * STRIP,
              first = MAX(start, slab->part->rows.first);
    return (Piece){slab->sums + (strip * job->n_rows + row) * STRIP + first - start, first,
                   MIN(start + STRIP, slab->part->rows.end) - first};
}

/* `values` start at the matrix's row `first`. */
static void add_to_row(const Products *job, const Slab *slab, int row, const float *values,
                       int first) {
    for (int strip = 0; strip < slab->n_strips; strip++) {
        const Piece p = piece_of(job, slab, strip, row);
        for (int i = 0; i < p.n; i++) p.sums[i] += values[p.first - first + i];
    }
}

static void add_bias(const Products *job, const Slab *slab) {
    for (int strip = 0; strip < slab->n_strips; strip++) {
        const Piece p = piece_of(job, slab, strip, 0);
        const float *restrict bias = slab->part->bias + p.first;
        for (int row = 0; row < job->n_rows; row++)
            for (int i = 0; i < p.n; i++) p.sums[row * STRIP + i] += bias[i];
    }
}

static Slab multiply(const Products *job, const Part *part, Range strips, float *sums,
                     SlabSpace *space) {
    const Slab slab = {part, sums, part->rows.first / STRIP + strips.first,
                       strips.end - strips.first};
    job->program->kernels->matrix.multiply(&(Product){
        .out = sums,
        .matrix = part->matrix,
        .first_strip = slab.first_strip,
        .n_strips = slab.n_strips,
        .in = input_of(job, part, space),
        .n_rows = job->n_rows,
        .scratch = space->rest,
    });
    const float scale = job->op->linear.scale;
    for (int i = 0; scale != 1 && i < slab.n_strips * job->n_rows * STRIP; i++) sums[i] *= scale;
    const Range extra = part->extra_rows;
    for (int row = 0; part->extra && row < job->n_rows; row++)
        add_to_row(job, &slab, row, operand(job, part->extra, row, extra.end - extra.first),
                   extra.first);
    if (part->bias) add_bias(job, &slab);
    return slab;
}

static void store_row(const Products *job, const Slab *slab, int row) {
    const Linear *op = &job->op->linear;
    float *restrict out = output(job, row);
    const float *times = op->times ? operand(job, op->times, row, job->width) : NULL;
    const float *add =
        op->residual && !job->held ? operand(job, op->residual, row, job->width) : NULL;
    const bool one_factor = times && value_of(job->program, op->times)->width == 1;
    for (int strip = 0; strip < slab->n_strips; strip++) {
        const Piece p = piece_of(job, slab, strip, row);
        const int at = slab->part->first_output + p.first - slab->part->rows.first;
        for (int i = 0; times && i < p.n; i++) p.sums[i] *= times[one_factor ? 0 : at + i];
        if (add)
            for (int i = 0; i < p.n; i++) out[at + i] = p.sums[i] + add[at + i];
        else
            memcpy(out + at, p.sums, p.n * sizeof(float));
    }
}

/* A slab has only a few cache lines of each row, which the hardware does not see coming. */
enum { ROWS_AHEAD = 8 };

static void prefetch_row(const Products *job, const Slab *slab, int row) {
    const ValueId residual = job->held ? 0 : job->op->linear.residual;
    const int first = MAX(slab->first_strip * STRIP - slab->part->rows.first, 0);
    const int at = slab->part->first_output + first;
    const float *out = output(job, row) + at;
    const float *add = residual ? operand(job, residual, row, job->width) + at : out;
    for (int i = 0; i < MIN(slab->n_strips, 4) * STRIP; i += CACHE_LINE / sizeof(float)) {
        __builtin_prefetch(out + i, 1);
        __builtin_prefetch(add + i);
    }
}

static void run_slab(const Products *job, const Part *part, Range strips, SlabSpace *space) {
    const Linear *op = &job->op->linear;
    const Slab slab = multiply(job, part, strips, space->sums[0], space);
    const float *gate =
        op->gated ? multiply(job, part + 1, strips, space->sums[1], space).sums : NULL;
    job->program->kernels->activate(slab.sums, gate, (size_t)slab.n_strips * job->n_rows * STRIP,
                                    op->activation, op->curve);
    for (int row = 0; row < job->n_rows; row++) {
        if (row + ROWS_AHEAD < job->n_rows) prefetch_row(job, &slab, row + ROWS_AHEAD);
        store_row(job, &slab, row);
    }
}

void qn_cpu_run_strips(const Products *job, Range strips, SlabSpace *space) {
    const Part *part = job->parts;
    for (int strip = strips.first, n; strip < strips.end; strip += n) {
        while (strip >= part->first_strip + part->n_strips) part++;
        const int first = strip - part->first_strip;
        n = MIN(MIN(strips.end - strip, part->n_strips - first), SLAB / job->n_rows);
        run_slab(job, part, (Range){first, first + n}, space);
    }
}
