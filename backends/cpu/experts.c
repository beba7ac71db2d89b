/* The experts op: groups rows by the experts that they chose, so that each expert is read once. */
#include <string.h>

#include "slab.h"

/* Reading a strip takes about as long as multiplying it by this many rows. */
enum { READ_COST = 6 };

/* Rows that go through one expert together. Tasks divide the groups' summed cost. */
typedef struct Group {
    int expert, first_choice, n_rows;
    int64_t first_cost;
} Group;

typedef struct ExpertsJob {
    const CpuProgram *program;
    const Op *op;
    int first_row, n_rows;
    Choice *choices; /* sorted by expert */
    Group *groups;
    float *held;     /* each choice's outputs, if they are to be combined */
    uint8_t *inputs; /* the one row that all groups take, prepared once; or NULL */
    int n_groups;
    int n_strips; /* the most that an expert has */
    int64_t cost;
    Shares shares;         /* of the cost */
    uint64_t first_number; /* each group has one, for thread_mark() */
} ExpertsJob;

static size_t max_choices(const CpuProgram *p, const Op *op) {
    return (size_t)MIN(op_max_rows(p, op), BAND) * op->experts.n_chosen;
}

static size_t lists_bytes(const CpuProgram *p, const Op *op) {
    return ROUND_UP(max_choices(p, op) * (sizeof(Group) + sizeof(Choice)), CACHE_LINE);
}

static size_t held_at(const CpuProgram *p, const Op *op) {
    return lists_bytes(p, op) + inputs_bytes(p, op, 1);
}

static ScratchSize scratch(const CpuProgram *p, const Op *op) {
    const size_t held = op->experts.combined * max_choices(p, op) * value_of(p, op->out)->width;
    return (ScratchSize){.shared = held_at(p, op) + held * sizeof(float),
                         .thread = slab_space_bytes(p, op, MIN(op_max_rows(p, op), OWN_ROWS))};
}

static const float *routes_of(const ExpertsJob *job, int row) {
    return value_row(job->program, job->op, job->op->experts.routes, row);
}

static int expert_of(const ExpertsJob *job, int row, int rank) {
    return (int)routes_of(job, row)[job->op->experts.n_chosen + rank];
}

static void add_groups(ExpertsJob *job, int expert, int first, int count) {
    for (int left = DIV_UP(count, OWN_ROWS), n; left; left--, first += n, count -= n) {
        n = MIN(ROUND_UP(DIV_UP(count, left), TILE_ROWS), count);
        job->groups[job->n_groups++] = (Group){expert, first, n, job->cost};
        job->cost += (int64_t)(n + READ_COST) * job->n_strips;
    }
}

static void sort_choices(ExpertsJob *job) {
    const Experts *op = &job->op->experts;
    const int end_row = job->first_row + job->n_rows;
    int next[MAX_EXPERTS];
    memset(next, 0, op->n_experts * sizeof(*next));
    for (int row = job->first_row; row < end_row; row++)
        for (int rank = 0; rank < op->n_chosen; rank++) next[expert_of(job, row, rank)]++;
    for (int expert = 0, first = 0; expert < op->n_experts; expert++) {
        const int count = next[expert];
        add_groups(job, expert, first, count);
        next[expert] = first;
        first += count;
    }
    for (int row = job->first_row; row < end_row; row++)
        for (int rank = 0; rank < op->n_chosen; rank++)
            job->choices[next[expert_of(job, row, rank)]++] = (Choice){row, rank};
}

/* The first of a group's strips that starts at or after this much cost. */
static int strip_at(const ExpertsJob *job, const Group *group, int64_t cost) {
    const int64_t into = MAX(cost - group->first_cost, 0);
    return (int)MIN(DIV_UP(into, group->n_rows + READ_COST), job->n_strips);
}

static Products products_of(const ExpertsJob *job, const Group *group) {
    Products products = {.program = job->program,
                         .op = job->op,
                         .first_row = job->first_row,
                         .n_rows = group->n_rows,
                         .choices = job->choices + group->first_choice,
                         .inputs = job->inputs,
                         .held = job->held};
    qn_cpu_lay_out(&products, group->expert, job->op->experts.n_experts);
    return products;
}

static void run_group(const ExpertsJob *job, int index, Range strips, int thread) {
    const CpuProgram *p = job->program;
    const Products products = products_of(job, &job->groups[index]);
    if (!job->inputs && *thread_mark(p, thread) != job->first_number + index)
        qn_cpu_prepare_rows(&products, (Range){0, products.n_rows}, thread_scratch(p, thread));
    *thread_mark(p, thread) = job->first_number + index;
    strips.end = MIN(strips.end, products.n_strips);
    qn_cpu_run_strips(&products, strips, thread_scratch(p, thread));
}

/* In decoding, the chosen experts' first products all read the same row. */
static void prepare_shared_row(ExpertsJob *job) {
    const CpuProgram *p = job->program;
    if (job->n_rows > 1 || value_of(p, job->op->linear.in)->width != linear_cols(p, job->op))
        return;
    job->inputs = p->scratch + lists_bytes(p, job->op);
    const Products products = products_of(job, job->groups);
    qn_cpu_prepare_rows(&products, (Range){0, 1}, thread_scratch(p, 0));
}

static void run_task(void *arg, int task, int thread) {
    const ExpertsJob *job = arg;
    const int64_t first = task_start(job->shares, task);
    const int64_t end = task_start(job->shares, task + 1);
    for (int i = 0; i < job->n_groups && job->groups[i].first_cost < end; i++) {
        const Range strips = {strip_at(job, &job->groups[i], first),
                              strip_at(job, &job->groups[i], end)};
        if (strips.first < strips.end) run_group(job, i, strips, thread);
    }
}

static void combine_row(void *arg, int index, int thread) {
    const ExpertsJob *job = arg;
    const Experts *op = &job->op->experts;
    const int row = job->first_row + index, width = value_of(job->program, job->op->out)->width;
    const float *weights = routes_of(job, row);
    const float *restrict in = job->held + (size_t)index * op->n_chosen * width;
    float *restrict out = value_row(job->program, job->op, job->op->out, row);
    (void)thread;
    for (int i = 0; i < width; i++) out[i] = weights[0] * in[i];
    for (int rank = 1; rank < op->n_chosen; rank++)
        for (int i = 0; i < width; i++) out[i] += weights[rank] * in[(size_t)rank * width + i];
    if (!op->linear.residual) return;
    const float *add = value_row(job->program, job->op, op->linear.residual, row);
    for (int i = 0; i < width; i++) out[i] += add[i];
}

static void run(CpuProgram *p, const Op *op) {
    const int threads = qn_pool_threads(p->bound.pool);
    const int width =
        value_of(p, op->out)->width / (op->experts.combined ? 1 : op->experts.n_chosen);
    for (int first = 0; first < op_rows(p, op); first += BAND) {
        ExpertsJob job = {
            .program = p,
            .op = op,
            .first_row = first,
            .n_rows = MIN(BAND, op_rows(p, op) - first),
            .groups = (Group *)p->scratch,
            .choices = (Choice *)(p->scratch + max_choices(p, op) * sizeof(Group)),
            .held = op->experts.combined ? (float *)(p->scratch + held_at(p, op)) : NULL,
            .n_strips = DIV_UP(width, STRIP) + (width % STRIP != 0),
            .first_number = p->n_jobs + 1,
        };
        sort_choices(&job);
        p->n_jobs += job.n_groups;
        prepare_shared_row(&job);
        job.shares = share_out(job.cost, threads);
        qn_pool_run(p->bound.pool, job.shares.n_shares * job.shares.tasks_each, run_task, &job);
        if (job.held) qn_pool_run(p->bound.pool, job.n_rows, combine_row, &job);
    }
}

const CpuOp qn_cpu_experts = {.scratch = scratch, .run = run};
