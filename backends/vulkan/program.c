/* Records a range of ops once for each shape of step, and replays it. */
#include "program.h"

#include <stdlib.h>
#include <string.h>

#include "shaders/constants.h"

_Static_assert(sizeof(StepRow) == 9 * sizeof(int32_t), "common.glsl has its own StepRow");

/* Speculation takes a shape for each of 16 draft lengths, and a split model one for each part. */
enum { N_RECORDINGS = 48 };

/* The most that an op's arguments take, and each further dispatch of attention's. */
enum { OP_ARGS_BYTES = 4 * sizeof(ProductArgs), BLOCK_ARGS_BYTES = sizeof(AttendArgs) };

typedef struct Recording {
    Shape shape;
    VkCommandBuffer commands;
    uint64_t n_freed_weights;
    uint64_t ticket; /* of its latest run; 0 if it is empty */
} Recording;

struct GpuProgram {
    Gpu *gpu;
    Bindings bound;
    Region *scratch, *args;
    uint8_t *staged_args;
    size_t args_bytes; /* of each recording */
    Recording recordings[N_RECORDINGS];
};

static const GpuOp *const ops[N_OP_KINDS] = {
    [OP_EMBED] = &qn_vk_embed,      [OP_NORM] = &qn_vk_norm,     [OP_LINEAR] = &qn_vk_product,
    [OP_ROPE_STORE] = &qn_vk_store, [OP_ATTEND] = &qn_vk_attend, [OP_ROUTE] = &qn_vk_route,
    [OP_EXPERTS] = &qn_vk_product,  [OP_CONV] = &qn_vk_conv,     [OP_SCAN] = &qn_vk_scan,
    [OP_DELTA] = &qn_vk_delta,      [OP_POOL] = &qn_vk_pool,
};

static int blocks_for(int length) {
    int n = 1;
    while (n * THREADS < length) n *= 2;
    return n;
}

static size_t scratch_bytes(const Graph *g, const Capacity *c) {
    size_t bytes = 1;
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++) {
        const int n_rows = g->values[op->out].wanted_only ? c->wanted : c->rows;
        if (ops[op->kind]->scratch) bytes = MAX(bytes, ops[op->kind]->scratch(g, op, n_rows));
    }
    return bytes;
}

static size_t args_bytes(const Graph *g, const Capacity *c) {
    size_t bytes = (size_t)g->n_ops * OP_ARGS_BYTES;
    for (int i = 0; i < g->n_ops; i++)
        if (g->ops[i].kind == OP_ATTEND)
            bytes += (size_t)blocks_for(c->positions) / BLOCKS_AT_ONCE * BLOCK_ARGS_BYTES;
    return bytes;
}

size_t qn_vk_program_bytes(const Graph *g, const Capacity *c) {
    return scratch_bytes(g, c) + N_RECORDINGS * args_bytes(g, c);
}

static QuernStatus allocate(GpuProgram *p, QuernError *err) {
    const Bindings *b = &p->bound;
    const size_t scratch = scratch_bytes(b->graph, &b->plan->capacity);
    Region *step = (Region *)b->step;
    p->args_bytes = args_bytes(b->graph, &b->plan->capacity);
    p->staged_args = malloc(p->args_bytes);
    step->copy = malloc(b->plan->step_bytes);
    if (!p->staged_args || !step->copy) return FAIL_MEMORY(err);
    TRY(qn_vk_region_new(p->gpu, &p->scratch, scratch, scratch, err));
    TRY(qn_vk_region_new(p->gpu, &p->args, N_RECORDINGS * p->args_bytes, p->args_bytes, err));
    for (int i = 0; i < N_RECORDINGS; i++)
        TRY(qn_vk_commands_new(p->gpu, &p->recordings[i].commands, 1, err));
    return QUERN_OK;
}

QuernStatus qn_vk_program_new(Gpu *gpu, GpuProgram **out, const Bindings *bindings,
                              QuernError *err) {
    GpuProgram *p = calloc(1, sizeof(*p));
    if (!p) return FAIL_MEMORY(err);
    p->gpu = gpu;
    p->bound = *bindings;
    const QuernStatus status = allocate(p, err);
    if (status)
        qn_vk_program_free(p);
    else
        *out = p;
    return status;
}

void qn_vk_program_free(GpuProgram *p) {
    qn_vk_finish(p->gpu);
    for (int i = 0; i < N_RECORDINGS; i++)
        qn_vk.FreeCommandBuffers(p->gpu->device, p->gpu->commands, 1, &p->recordings[i].commands);
    qn_vk_region_free(p->scratch);
    qn_vk_region_free(p->args);
    free(p->staged_args);
    free(p);
}

Gpu *qn_vk_program_gpu(const GpuProgram *p) {
    return p->gpu;
}

void qn_vk_launch(Recorder *r, Kernel kernel, const void *args, size_t size, size_t n_groups) {
    memcpy(r->args + r->args_size, args, size);
    r->push.args = r->args_address + r->args_size;
    r->args_size += size;
    qn_vk_dispatch(r->gpu, r->commands, kernel, r->push, n_groups);
}

static Push push_for(const Region *region) {
    const Step *step = (const Step *)region->copy;
    const uint64_t shift = region->spread.first - (uintptr_t)step;
    return (Push){.rows = shift + (uintptr_t)step->rows,
                  .wanted = shift + (uintptr_t)step_wanted(step),
                  .firsts = shift + (uintptr_t)step_firsts(step),
                  .pages = shift + (uintptr_t)step_pages(step)};
}

static void record(GpuProgram *p, Recording *recording, Shape shape) {
    const Graph *g = p->bound.graph;
    const size_t offset = (recording - p->recordings) * p->args_bytes;
    const Piece args = qn_vk_locate(p->args, offset, NULL);
    Recorder r = {p->gpu,
                  &p->bound,
                  shape,
                  p->scratch->spread.first,
                  recording->commands,
                  push_for((const Region *)p->bound.step),
                  args.block->address + args.offset,
                  .args = p->staged_args};
    const VkCommandBufferBeginInfo begin = {VK_TYPE(COMMAND_BUFFER_BEGIN_INFO)};
    if (!ATTEMPT(p->gpu, qn_vk.BeginCommandBuffer(r.commands, &begin), "recording")) return;
    for (r.op = g->ops + shape.first_op; r.op < g->ops + shape.end_op; r.op++) {
        r.push.wanted_only = g->values[r.op->out].wanted_only;
        r.n_rows = r.push.wanted_only ? shape.n_wanted : shape.n_rows;
        if (!r.n_rows) continue;
        ops[r.op->kind]->record(&r);
        qn_vk_barrier(r.commands);
    }
    (void)ATTEMPT(p->gpu, qn_vk.EndCommandBuffer(r.commands), "recording");
    qn_vk_write(p->args, offset, r.args, r.args_size);
    recording->shape = shape;
    recording->n_freed_weights = p->gpu->n_freed_weights;
}

static Shape shape_of(const Step *step, int first_op, int end_op) {
    int longest = 0;
    for (int i = 0; i < step->n_sequences; i++)
        longest = MAX(longest, step->rows[step_firsts(step)[i]].length);
    return (Shape){first_op,           end_op, step->n_rows, step->n_wanted, step->n_sequences,
                   blocks_for(longest)};
}

static bool has_shape(const Recording *recording, Shape shape) {
    return recording->ticket && memcmp(&recording->shape, &shape, sizeof(shape)) == 0;
}

/* The recording of this shape, or else the one that has waited longest. */
static Recording *find(GpuProgram *p, Shape shape) {
    Recording *oldest = p->recordings;
    for (Recording *r = p->recordings; r < p->recordings + N_RECORDINGS; r++) {
        if (has_shape(r, shape)) return r;
        if (r->ticket < oldest->ticket) oldest = r;
    }
    return oldest;
}

static void run_shape(GpuProgram *p, Shape shape) {
    Recording *recording = find(p, shape);
    qn_vk_wait(p->gpu, recording->ticket);
    if (!has_shape(recording, shape) || recording->n_freed_weights != p->gpu->n_freed_weights)
        record(p, recording, shape);
    recording->ticket = qn_vk_queue(p->gpu, recording->commands);
}

/* Roughly, and as if every row were wanted. */
static double multiply_adds(const Graph *g, const Op *op, Shape shape) {
    double each = 0;
    if (op->kind == OP_ATTEND) each = 2.0 * g->values[op->out].width * shape.n_blocks * THREADS;
    if (op->kind == OP_LINEAR || op->kind == OP_EXPERTS)
        for (int i = 0; i < linear_parts(&op->linear); i++) {
            const Weight *w = &g->weights[op->linear.parts[i].weight];
            each += (double)w->cols * w->rows;
        }
    if (op->kind == OP_EXPERTS) each *= (double)op->experts.n_chosen / op->experts.n_experts;
    return each * shape.n_rows;
}

/* Drivers reset a device whose submission takes seconds, so a long pass is cut into several. */
void qn_vk_run(GpuProgram *p, int first_op, int end_op) {
    const Graph *g = p->bound.graph;
    Shape shape = shape_of((const Step *)((const Region *)p->bound.step)->copy, first_op, first_op);
    for (; shape.end_op < end_op; shape.first_op = shape.end_op) {
        if (shape.n_rows <= FEW_ROWS) shape.end_op = end_op;
        for (double work = 0; shape.end_op < end_op && work < (double)p->gpu->limits.work;)
            work += multiply_adds(g, &g->ops[shape.end_op++], shape);
        run_shape(p, shape);
    }
}
