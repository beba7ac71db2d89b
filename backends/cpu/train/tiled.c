/* Products that decode a tile of the weights once for many rows. Quantized weights are then rounded
 * again, in groups that run along the sum; float weights are used as they are.
 *
 * A transposed product sums over a matrix's outputs and has a result for each column, and a forward
 * one the reverse. Both are counted as the matrix counts them, so groups and spans lie on its
 * panels wherever an expert starts. Rows go in packs of SPAN. */
#include <math.h>

#include "train.h"

enum {
    TILE_SPANS = 4, /* of results */
    TILE_GROUPS = MAX_BLOCK_VALUES / GROUP,
    FLOAT_DEPTH = 128,
    MOST_PACKS = 20, /* of a task */
    LEAST_PACKS = 4,
    SAMPLED_ROWS = 32,
};

typedef struct TileSpace {
    float sums[MOST_PACKS][TILE_SPANS][SPAN * SPAN];
    float floats[TILE_SPANS * FLOAT_DEPTH * SPAN];
    Rounded weights[TILE_SPANS][TILE_GROUPS];
} TileSpace;

_Static_assert(MAX_BLOCK_VALUES <= TILE_SPANS * FLOAT_DEPTH, "a span of a block's depth fits");

typedef struct TiledJob {
    const Trainer *trainer;
    const Matrix *matrix;
    bool transposed;
    FloatRows from, to;
    Range terms, results; /* what the columns of those two stand for */
    int n_rows, n_packs;
    int origin, n_groups; /* the first term of the first group */
    Rounded *rounded;     /* [pack][group] of `from`; NULL with float weights */
    float *shrink, *grow; /* for each term, factors of `from` and of the weights; or NULL */
    int n_spans, n_cuts, n_blocks;
} TiledJob;

static Range overlap(Range a, Range b) {
    return (Range){MAX(a.first, b.first), MIN(a.end, b.end)};
}

static int pack_rows(const TiledJob *job, int pack) {
    return MIN(SPAN, job->n_rows - pack * SPAN);
}

/* Clears what the product does not sum over, of a group that is [GROUP][SPAN]. */
static void clear_others(const TiledJob *job, float *group, int first) {
    const Range own = overlap(job->terms, (Range){first, first + GROUP});
    memset(group, 0, (own.first - first) * sizeof(float[SPAN]));
    memset(group + (own.end - first) * SPAN, 0, (first + GROUP - own.end) * sizeof(float[SPAN]));
}

/* A model's activations have a few columns that are large in every row, and would take most of a
 * group's precision. Moving the square root of a column's size to its weights halves the error, and
 * more in the worst matrices. Gradients are left alone: those of logits have no usual size. */
static void balance(const TiledJob *job) {
    const int cols = job->terms.end, padded = job->n_groups * GROUP;
    float *restrict sizes = job->grow, *restrict shrink = job->shrink;
    memset(sizes, 0, padded * sizeof(float));
    for (int i = 0; i < SAMPLED_ROWS; i++) {
        const size_t row = (size_t)job->n_rows * (2 * i + 1) / (2 * (size_t)SAMPLED_ROWS);
        const float *restrict x = rows_from(job->from, row, 0).data;
        const float squares = job->trainer->kernels.dot(x, x, cols);
        if (!isnormal(squares)) continue;
        const float inverse = 1 / sqrtf(squares);
        for (int j = 0; j < cols; j++) sizes[j] += fabsf(x[j]) * inverse;
    }
    /* A column that is small in these rows may be large in others, so none is made much larger. */
    const float usual = sqrtf(job->trainer->kernels.dot(sizes, sizes, cols) / (float)cols);
    for (int j = 0; j < padded; j++) {
        sizes[j] = sqrtf(sizes[j] / (usual + 0x1p-20f) + 0.25f);
        shrink[j] = 1 / sizes[j];
    }
}

static const float *factors_at(const float *factors, int term) {
    return factors ? factors + term : NULL;
}

static void round_rows(void *arg, int task, int thread) {
    const TiledJob *job = arg;
    const TrainKernels *k = &job->trainer->kernels;
    const int n_runs = DIV_UP(job->n_groups, TILE_GROUPS), pack = task / n_runs;
    const int first_group = task % n_runs * TILE_GROUPS, n_rows = pack_rows(job, pack);
    float *floats = thread_space(job->trainer, thread);
    if (n_rows < SPAN) memset(floats, 0, sizeof(float[GROUP][SPAN]));
    for (int g = first_group; g < MIN(first_group + TILE_GROUPS, job->n_groups); g++) {
        const int first = job->origin + g * GROUP;
        const Range own = overlap(job->terms, (Range){first, first + GROUP});
        k->transpose((FloatRows){floats + (own.first - first) * SPAN, SPAN},
                     rows_from(job->from, pack * SPAN, own.first - job->terms.first), n_rows,
                     own.end - own.first);
        clear_others(job, floats, first);
        k->round(&job->rounded[(size_t)pack * job->n_groups + g], floats,
                 factors_at(job->shrink, first), false);
    }
}

/* From rows as the file has them. */
static void decode_plain(const WeightTile *tile, const Matrix *m) {
    const Range cols = tile->cols;
    const int unit = m->type->block_values, first = cols.first / unit * unit;
    float decoded[2 * MAX_BLOCK_VALUES];
    const float *row = decoded + (cols.first - first);
    for (int i = 0; i < tile->outputs.end - tile->outputs.first; i++) {
        const uint8_t *blocks = m->plain + (tile->outputs.first + i) * type_bytes(m->type, m->cols);
        qn_decode(m->type, decoded, blocks + type_bytes(m->type, first),
                  ROUND_UP(cols.end, unit) - first);
        const int n = cols.end - cols.first;
        if (tile->transposed)
            for (int j = 0; j < n; j += SPAN)
                memcpy(tile->floats + j / SPAN * tile->span_stride + i * SPAN, row + j,
                       MIN(SPAN, n - j) * sizeof(float));
        else
            for (int j = 0; j < n; j++)
                tile->floats[i / SPAN * tile->span_stride + j * SPAN + i % SPAN] = row[j];
    }
}

static void decode(const TiledJob *job, TileSpace *space, Range results, int first, int depth) {
    const Range terms = {first, MIN(first + depth, job->terms.end)};
    const WeightTile tile = {.floats = space->floats,
                             .span_stride = depth * SPAN,
                             .outputs = job->transposed ? terms : results,
                             .cols = job->transposed ? results : terms,
                             .transposed = job->transposed};
    if (job->matrix->plain)
        decode_plain(&tile, job->matrix);
    else
        job->trainer->kernels.decode(&tile, &job->matrix->panels);
}

static int spans_in(Range results) {
    return DIV_UP(results.end - results.first, SPAN);
}

/* A piece is decoded along the matrix's rows, and rounded while it is in the nearest cache. */
static void round_weights(const TiledJob *job, TileSpace *space, Range results, int first,
                          int n_groups) {
    const int spans = job->transposed ? spans_in(results) : 1;
    const int groups = job->transposed ? 1 : n_groups;
    for (int s = 0; s < spans_in(results); s += spans)
        for (int g = 0; g < n_groups; g += groups) {
            const int start = results.first + s * SPAN;
            const Range piece = {start, MIN(start + spans * SPAN, results.end)};
            decode(job, space, piece, first + g * GROUP, groups * GROUP);
            for (int i = 0; i < spans * groups; i++) {
                float *floats = space->floats + i * GROUP * SPAN;
                const int term = first + (g + i % groups) * GROUP;
                clear_others(job, floats, term);
                job->trainer->kernels.round(&space->weights[s + i / groups][g + i % groups], floats,
                                            factors_at(job->grow, term), true);
            }
        }
}

static void store_sums(const TiledJob *job, float *sums, int pack, int first) {
    const Range own = overlap(job->results, (Range){first, first + SPAN});
    const FloatRows to = rows_from(job->to, pack * SPAN, own.first - job->results.first);
    const FloatRows from = {sums + (own.first - first), SPAN};
    if (job->transposed)
        job->trainer->kernels.add_scaled(to, from, pack_rows(job, pack), own.end - own.first, 1);
    else
        copy_rows(to, from, pack_rows(job, pack), own.end - own.first);
}

static void multiply_floats(const TiledJob *job, float *sums, int pack, const float *weights,
                            int first) {
    const Range own = overlap(job->terms, (Range){first, first + FLOAT_DEPTH});
    job->trainer->kernels.multiply(&(FloatBlock){
        .a = rows_from(job->from, pack * SPAN, own.first - job->terms.first).data,
        .a_row = job->from.stride,
        .a_step = 1,
        .b = weights + (own.first - first) * SPAN,
        .b_stride = SPAN,
        .c = sums,
        .c_stride = SPAN,
        .m = pack_rows(job, pack),
        .n = SPAN,
        .k = own.end - own.first,
    });
}

/* Adds the terms from `first` to `end`. Sums are cleared and stored while they are in cache. */
static void sum_tile(const TiledJob *job, TileSpace *space, Range results, Range packs, int first,
                     int end) {
    const int n_groups = DIV_UP(end - first, GROUP);
    if (job->rounded)
        round_weights(job, space, results, first, n_groups);
    else
        decode(job, space, results, first, FLOAT_DEPTH);
    for (int pack = packs.first; pack < packs.end; pack++) {
        const size_t group = (size_t)pack * job->n_groups + (first - job->origin) / GROUP;
        for (int s = 0; s < spans_in(results); s++) {
            float *sums = space->sums[pack - packs.first][s];
            if (first == job->origin) memset(sums, 0, sizeof(float[SPAN][SPAN]));
            if (job->rounded)
                job->trainer->kernels.multiply_rounded(
                    sums, job->rounded + group, space->weights[s], n_groups, pack_rows(job, pack));
            else
                multiply_floats(job, sums, pack, space->floats + s * FLOAT_DEPTH * SPAN, first);
            if (end == job->terms.end) store_sums(job, sums, pack, results.first + s * SPAN);
        }
    }
}

static Range part_of(int total, int part, int n_parts) {
    return (Range){(int)((int64_t)total * part / n_parts),
                   (int)((int64_t)total * (part + 1) / n_parts)};
}

static void run_task(void *arg, int task, int thread) {
    const TiledJob *job = arg;
    TileSpace *space = thread_space(job->trainer, thread);
    const Range spans = part_of(job->n_spans, task % job->n_cuts, job->n_cuts);
    const Range packs = part_of(job->n_packs, task / job->n_cuts, job->n_blocks);
    const int start = job->results.first / SPAN * SPAN;
    const Range results = {start + spans.first * SPAN,
                           MIN(start + spans.end * SPAN, job->results.end)};
    const int depth = job->rounded ? TILE_GROUPS * GROUP : FLOAT_DEPTH;
    for (int first = job->origin; first < job->terms.end; first += depth)
        sum_tile(job, space, results, packs, first, MIN(first + depth, job->terms.end));
}

/* Each block of rows decodes the weights again, so the results are cut first. */
static int divide(TiledJob *job) {
    const int wanted = tasks_wanted(job->trainer);
    job->n_spans = DIV_UP(job->results.end, SPAN) - job->results.first / SPAN;
    const int n_cuts = MAX(DIV_UP(job->n_spans, TILE_SPANS), wanted);
    job->n_cuts = MIN(ROUND_UP(n_cuts, job->trainer->n_threads), job->n_spans);
    job->n_blocks = MAX(DIV_UP(job->n_packs, MOST_PACKS),
                        MIN(DIV_UP(wanted, job->n_cuts), job->n_packs / LEAST_PACKS));
    return job->n_cuts * job->n_blocks;
}

static QuernStatus round_input(Trainer *t, TiledJob *job, bool same_input, QuernError *err) {
    const bool is_rounded = !job->transposed && same_input && t->holds == HOLDS_GROUPS;
    const size_t bytes = sizeof(Rounded) * job->n_packs * job->n_groups;
    const size_t n_terms = (size_t)job->n_groups * GROUP;
    t->holds = HOLDS_NOTHING;
    TRY(qn_trainer_reserve(&t->input, bytes + 2 * n_terms * sizeof(float), err));
    job->rounded = (Rounded *)t->input.data;
    if (!job->transposed) {
        job->shrink = (float *)(t->input.data + bytes);
        job->grow = job->shrink + n_terms;
        t->holds = HOLDS_GROUPS;
        if (is_rounded) return QUERN_OK;
        balance(job);
    }
    qn_pool_run(t->pool, job->n_packs * DIV_UP(job->n_groups, TILE_GROUPS), round_rows, job);
    return QUERN_OK;
}

QuernStatus qn_trainer_tiled(Trainer *t, const WeightProduct *p, bool transposed, QuernError *err) {
    const Matrix *m = matrix_in(p->weight);
    const Range outputs = {p->first_output, p->first_output + p->n_outputs}, cols = {0, m->cols};
    TiledJob job = {.trainer = t,
                    .matrix = m,
                    .transposed = transposed,
                    .from = transposed ? p->out : p->in,
                    .to = transposed ? p->in : p->out,
                    .terms = transposed ? outputs : cols,
                    .results = transposed ? cols : outputs,
                    .n_rows = p->n_rows,
                    .n_packs = DIV_UP(p->n_rows, SPAN)};
    job.origin = job.terms.first / GROUP * GROUP;
    job.n_groups = DIV_UP(job.terms.end - job.origin, GROUP);
    TRY(qn_trainer_reserve_threads(t, sizeof(TileSpace), err));
    if (m->type->unpack) TRY(round_input(t, &job, p->same_input, err));
    qn_pool_run(t->pool, divide(&job), run_task, &job);
    return QUERN_OK;
}
