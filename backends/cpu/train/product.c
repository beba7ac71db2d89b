/* The forward product, on the kernels of the linear op. */
#include "../slab.h"
#include "train.h"

enum { LEAST_BLOCK_ROWS = 64, MOST_STRIPS = 8 };

/* A task takes a block of rows through a run of strips. */
typedef struct ProductJob {
    const Trainer *trainer;
    const WeightProduct *product;
    const Matrix *matrix;
    Input in;
    Range strips;
    int block_rows, run_strips, n_runs;
} ProductJob;

static void prepare_tile(void *arg, int tile, int thread) {
    const ProductJob *job = arg;
    const WeightProduct *p = job->product;
    (void)thread;
    for (int row = tile * TILE_ROWS; row < MIN((tile + 1) * TILE_ROWS, p->n_rows); row++)
        job->trainer->inference->prepare(&job->in, row, rows_from(p->in, row, 0).data,
                                         job->matrix->cols);
}

static void multiply_block(void *arg, int task, int thread) {
    const ProductJob *job = arg;
    const WeightProduct *p = job->product;
    const int first_row = task / job->n_runs * job->block_rows;
    const int first_strip = job->strips.first + task % job->n_runs * job->run_strips;
    float *sums = thread_space(job->trainer, thread);
    Product block = {.out = sums,
                     .matrix = job->matrix,
                     .first_strip = first_strip,
                     .n_strips = MIN(job->run_strips, job->strips.end - first_strip),
                     .in = job->in,
                     .n_rows = MIN(job->block_rows, p->n_rows - first_row),
                     .scratch = (uint8_t *)(sums + SLAB * STRIP)};
    block.in.data += first_row / TILE_ROWS * input_tile_bytes(block.in.form);
    job->trainer->inference->matrix.multiply(&block);

    for (int i = 0; i < block.n_strips; i++, sums += block.n_rows * STRIP) {
        const int start = (first_strip + i) * STRIP - p->first_output, first = MAX(start, 0);
        copy_rows(rows_from(p->out, first_row, first), (FloatRows){sums + first - start, STRIP},
                  block.n_rows, MIN(start + STRIP, p->n_outputs) - first);
    }
}

static int divide(ProductJob *job) {
    const int n_strips = job->strips.end - job->strips.first, n_rows = job->product->n_rows;
    const int wanted = tasks_wanted(job->trainer);
    const int n_blocks = MAX(DIV_UP(n_rows, BAND), DIV_UP(wanted, n_strips));
    job->block_rows = ROUND_UP(DIV_UP(n_rows, n_blocks), LEAST_BLOCK_ROWS);
    job->run_strips = MIN(MIN(SLAB / job->block_rows, MOST_STRIPS), MAX(n_strips / wanted, 1));
    job->n_runs = DIV_UP(n_strips, job->run_strips);
    return job->n_runs * DIV_UP(n_rows, job->block_rows);
}

/* Rounding the weights again has to be shared by many rows, and gains little on the types whose
 * own kernels sum a whole span in 16 bits. The choice is the same on every instruction set. */
static bool gains_by_rounding(const WeightType *type, int n_rows) {
    const Layout *l = &layouts[type->id];
    return type->unpack && n_rows >= 96 && (l->reach != NARROW || l->group < SPAN);
}

QuernStatus qn_train_product(Trainer *t, const WeightProduct *p, QuernError *err) {
    const Matrix *m = matrix_in(p->weight);
    if (!p->n_rows) return QUERN_OK;
    if (p->rough && gains_by_rounding(m->type, p->n_rows))
        return qn_trainer_tiled(t, p, false, err);

    const InputForm form = qn_cpu_input_form(t->inference, m->type, p->is_output);
    const bool prepared =
        p->same_input && t->holds == HOLDS_SPANS && !memcmp(&form, &t->form, sizeof(form));
    t->holds = HOLDS_NOTHING;
    TRY(qn_trainer_reserve(&t->input, input_bytes(form, m->cols, p->n_rows), err));
    TRY(qn_trainer_reserve_threads(t, sizeof(float[SLAB][STRIP]) + product_scratch_bytes(m->cols),
                                   err));
    ProductJob job = {
        .trainer = t,
        .product = p,
        .matrix = m,
        .in = {t->input.data, form, DIV_UP(p->n_rows, TILE_ROWS)},
        .strips = {p->first_output / STRIP, DIV_UP(p->first_output + p->n_outputs, STRIP)},
    };
    if (!prepared) qn_pool_run(t->pool, job.in.n_tiles, prepare_tile, &job);
    t->holds = HOLDS_SPANS;
    t->form = form;
    qn_pool_run(t->pool, divide(&job), multiply_block, &job);
    return QUERN_OK;
}

QuernStatus qn_train_transposed(Trainer *t, const WeightProduct *product, QuernError *err) {
    return product->n_rows ? qn_trainer_tiled(t, product, true, err) : QUERN_OK;
}
