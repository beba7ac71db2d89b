/* The linear op: prepares the input, shares out strips of output, and finishes them while they are
 * still in cache. */
#include <string.h>

#include "cpu.h"

enum {
    BAND = 512,      /* rows that go through a matrix together */
    SLAB = BAND * 2, /* rows times strips that are multiplied before they are finished */
    TASKS_PER_THREAD = 6,
};

typedef struct Part {
    const Matrix *matrix;
    const float *bias;
    int first_strip, n_strips; /* numbered through all parts */
    int first_output;
    InputForm form;
    size_t input_at;
    bool prepares; /* false if an earlier part takes the same form of input */
} Part;

typedef struct Job {
    const CpuProgram *program;
    const Op *op;
    Part parts[MAX_PARTS];
    int n_parts, n_strips, n_tasks;
    int cols, first_row, n_rows;
    /* With a single tile of rows, each thread prepares its own input, which saves a barrier. */
    bool private_input;
    uint64_t number;
} Job;

typedef struct Space {
    float sums[2][SLAB * STRIP];
    uint8_t rest[]; /* the product's scratch, which first holds a normalized row; private input */
} Space;

static size_t inputs_bytes(int n_parts, int cols, int n_rows) {
    return n_parts * input_bytes((InputForm){0}, cols, n_rows);
}

static ScratchSize scratch(const CpuProgram *p, const Op *op) {
    const int cols = value_of(p, op->linear.in)->width, n_parts = linear_parts(&op->linear);
    return (ScratchSize){
        .shared = inputs_bytes(n_parts, cols, MIN(op_max_rows(p, op), BAND)),
        .thread =
            sizeof(Space) + product_scratch_bytes(cols) + inputs_bytes(n_parts, cols, TILE_ROWS),
    };
}

static Input input_of(const Job *job, const Part *part, Space *space) {
    uint8_t *inputs =
        job->private_input ? space->rest + product_scratch_bytes(job->cols) : job->program->scratch;
    return (Input){inputs + part->input_at, part->form, DIV_UP(job->n_rows, TILE_ROWS)};
}

static void prepare_tile(void *arg, int tile, int thread) {
    const Job *job = arg;
    const CpuProgram *p = job->program;
    const NormArgs norm = norm_args(p, job->op->linear.norm);
    Space *space = thread_scratch(p, thread);
    for (int row = tile * TILE_ROWS; row < MIN((tile + 1) * TILE_ROWS, job->n_rows); row++) {
        const float *x = value_row(p, job->op, job->op->linear.in, job->first_row + row);
        if (norm.weight) {
            p->kernels->norm((float *)space->rest, x, job->cols, &norm);
            x = (float *)space->rest;
        }
        for (const Part *part = job->parts; part < job->parts + job->n_parts; part++) {
            const Input in = input_of(job, part, space);
            if (part->prepares) p->kernels->prepare(&in, row, x, job->cols);
        }
    }
}

static void multiply(const Job *job, const Part *part, Range strips, float *restrict sums,
                     Space *space) {
    job->program->kernels->multiply(&(Product){
        .out = sums,
        .matrix = part->matrix,
        .first_strip = strips.first,
        .n_strips = strips.end - strips.first,
        .in = input_of(job, part, space),
        .n_rows = job->n_rows,
        .scratch = space->rest,
    });
    for (int strip = strips.first; part->bias && strip < strips.end; strip++) {
        const int n = MIN(STRIP, part->matrix->rows - strip * STRIP);
        for (int row = 0; row < job->n_rows; row++, sums += STRIP)
            for (int i = 0; i < n; i++) sums[i] += part->bias[strip * STRIP + i];
    }
}

static void store_slab(const Job *job, const Part *part, Range strips, const float *sums) {
    const CpuProgram *p = job->program;
    const ValueId residual = job->op->linear.residual;
    for (int row = 0; row < job->n_rows; row++) {
        const int op_row = job->first_row + row;
        float *restrict out = value_row(p, job->op, job->op->out, op_row) + part->first_output;
        const float *add =
            residual ? value_row(p, job->op, residual, op_row) + part->first_output : NULL;
        for (int strip = strips.first; strip < strips.end; strip++) {
            const float *in = sums + ((strip - strips.first) * job->n_rows + row) * STRIP;
            const int at = strip * STRIP, n = MIN(STRIP, part->matrix->rows - at);
            if (add)
                for (int i = 0; i < n; i++) out[at + i] = in[i] + add[at + i];
            else
                memcpy(out + at, in, n * sizeof(float));
        }
    }
}

static void run_slab(const Job *job, const Part *part, Range strips, Space *space) {
    const Linear *linear = &job->op->linear;
    const size_t n = (size_t)(strips.end - strips.first) * job->n_rows * STRIP;
    multiply(job, part, strips, space->sums[0], space);
    job->program->kernels->activate(space->sums[0], n, linear->activation);
    if (linear->gated) {
        multiply(job, part + 1, strips, space->sums[1], space);
        for (size_t i = 0; i < n; i++) space->sums[0][i] *= space->sums[1][i];
    }
    store_slab(job, part, strips, space->sums[0]);
}

/* Tasks shrink steadily: long ones read memory well, and short ones let threads end together. */
static int task_start(const Job *job, int task) {
    const int64_t left = job->n_tasks - task, all = job->n_tasks;
    return job->n_strips - (int)(left + (job->n_strips - all) * left * left / (all * all));
}

static void run_task(void *arg, int task, int thread) {
    Job *job = arg;
    uint64_t *prepared = thread_mark(job->program, thread);
    if (job->private_input && *prepared != job->number) {
        prepare_tile(job, 0, thread);
        *prepared = job->number;
    }
    const Part *part = job->parts;
    const int end = task_start(job, task + 1);
    for (int strip = task_start(job, task), n; strip < end; strip += n) {
        while (strip >= part->first_strip + part->n_strips) part++;
        const int first = strip - part->first_strip;
        n = MIN(MIN(end - strip, part->n_strips - first), SLAB / job->n_rows);
        run_slab(job, part, (Range){first, first + n}, thread_scratch(job->program, thread));
    }
}

static InputForm form_for(const Kernels *k, const WeightType *type) {
    const Layout *l = &layouts[type->id];
    if (!type->unpack) return (InputForm){0};
    const bool wide = !has_layout(type) || l->reach == WIDE;
    return (InputForm){type->group, wide ? k->wide_offset : l->offset, type->has_min};
}

static void lay_out_parts(Job *job) {
    const Linear *linear = &job->op->linear;
    size_t input_end = 0;
    for (int i = 0, strip = 0, output = 0; i < job->n_parts; i++) {
        const Matrix *m = matrix_of(job->program, linear->parts[i].weight);
        Part *part = &job->parts[i], *twin = job->parts;
        *part = (Part){
            .matrix = m,
            .bias = vector_of(job->program, linear->parts[i].bias),
            .first_strip = strip,
            .n_strips = DIV_UP(m->rows, STRIP),
            .first_output = output,
            .form = form_for(job->program->kernels, m->type),
            .input_at = input_end,
        };
        while (memcmp(&twin->form, &part->form, sizeof(InputForm)) != 0) twin++;
        part->input_at = twin->input_at;
        part->prepares = twin == part;
        if (part->prepares) input_end += input_bytes(part->form, job->cols, job->n_rows);
        output += m->rows;
        strip += part->n_strips;
        job->n_strips = linear->gated ? part->n_strips : strip;
    }
}

static void run(CpuProgram *p, const Op *op) {
    const int threads = qn_pool_threads(p->pool);
    for (int first = 0; first < op_rows(p, op); first += BAND) {
        Job job = {
            .program = p,
            .op = op,
            .number = ++p->n_jobs,
            .n_parts = linear_parts(&op->linear),
            .cols = value_of(p, op->linear.in)->width,
            .first_row = first,
            .n_rows = MIN(BAND, op_rows(p, op) - first),
        };
        job.private_input = job.n_rows <= TILE_ROWS;
        lay_out_parts(&job);
        job.n_tasks = threads > 1 ? MIN(threads * TASKS_PER_THREAD, job.n_strips) : 1;
        if (!job.private_input)
            qn_pool_run(p->pool, DIV_UP(job.n_rows, TILE_ROWS), prepare_tile, &job);
        qn_pool_run(p->pool, job.n_tasks, run_task, &job);
    }
}

const CpuOp qn_cpu_linear = {scratch, run};
