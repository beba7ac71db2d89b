/* Records a range of ops once for each shape of step, and replays it. */
#include "program.h"

#include <stdlib.h>
#include <string.h>

#include "shaders/constants.h"

_Static_assert(sizeof(StepRow) == 14 * sizeof(int32_t), "common.glsl has its own StepRow");

/* The most that an op's arguments take, and each further dispatch of attention's. */
enum { OP_ARGS_BYTES = 4 * sizeof(ProductArgs), BLOCK_ARGS_BYTES = sizeof(AttendArgs) };

struct GpuProgram {
    Gpu *gpu;
    Bindings bound;
    Region *scratch, *args;
    uint8_t *staged_args;
    size_t args_bytes; /* of all ops for one shape; a range takes its own part of them */
    Recording *recordings;
    VkCommandBuffer *commands; /* one for each recording */
    ShaderWork *work;          /* likewise */
};

/* Of the ops before `end_op`. */
static size_t args_bytes(const Graph *g, const Capacity *c, int end_op) {
    size_t bytes = (size_t)end_op * OP_ARGS_BYTES;
    for (int i = 0; i < end_op; i++)
        if (g->ops[i].kind == OP_ATTEND)
            bytes += (size_t)qn_gpu_blocks(c->positions) / BLOCKS_AT_ONCE * BLOCK_ARGS_BYTES;
    return bytes;
}

static size_t args_offset(const GpuProgram *p, int recording) {
    const Bindings *b = &p->bound;
    const int first_op = b->ranges[recording / N_SHAPES].first;
    return recording % N_SHAPES * p->args_bytes +
           args_bytes(b->graph, &b->plan->capacity, first_op);
}

size_t qn_vk_program_bytes(const Graph *g, const Capacity *c) {
    return qn_gpu_scratch_bytes(g, c) + N_SHAPES * args_bytes(g, c, g->n_ops);
}

static QuernStatus allocate(GpuProgram *p, QuernError *err) {
    const Bindings *b = &p->bound;
    const size_t scratch = qn_gpu_scratch_bytes(b->graph, &b->plan->capacity);
    GpuBuffer *step = (GpuBuffer *)b->step;
    p->args_bytes = args_bytes(b->graph, &b->plan->capacity, b->graph->n_ops);
    p->staged_args = malloc(p->args_bytes);
    step->copy = malloc(b->plan->step_bytes);
    const int n = recording_count(b);
    p->recordings = calloc(n, sizeof(*p->recordings));
    p->commands = calloc(n, sizeof(VkCommandBuffer));
    p->work = calloc(n, sizeof(*p->work));
    if (!p->staged_args || !step->copy || !p->recordings || !p->commands || !p->work)
        return FAIL_MEMORY(err);
    TRY(qn_vk_region_new(p->gpu, &p->scratch, scratch, scratch, err));
    TRY(qn_vk_region_new(p->gpu, &p->args, N_SHAPES * p->args_bytes, p->args_bytes, err));
    return qn_vk_commands_new(p->gpu, p->commands, n, err);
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
    if (p->commands)
        qn_vk.FreeCommandBuffers(p->gpu->device, p->gpu->commands, recording_count(&p->bound),
                                 p->commands);
    qn_vk_region_free(p->scratch);
    qn_vk_region_free(p->args);
    free(p->staged_args);
    free(p->recordings);
    free(p->commands);
    free(p->work);
    free(p);
}

Gpu *qn_vk_program_gpu(const GpuProgram *p) {
    return p->gpu;
}

static void launch(Recorder *base, Kernel kernel, const void *args, size_t size, size_t n_groups) {
    CommandRecorder *r = (CommandRecorder *)base;
    const Grid grid = qn_vk_grid(base, kernel, args, n_groups);
    memcpy(r->args + r->args_size, args, size);
    base->push.args = r->args_address + r->args_size;
    r->args_size += size;
    qn_vk_count_groups(&r->work, kernel.id, grid, 0, n_groups);
    if (r->commands)
        qn_vk_dispatch(r->gpu, r->commands, kernel, base->push, n_groups);
    else
        qn_vk_queue_kernel(r->gpu, kernel, base->push, grid);
}

static void barrier(Recorder *base) {
    const CommandRecorder *r = (CommandRecorder *)base;
    if (r->commands)
        qn_vk_barrier(r->commands);
    else
        qn_vk_queue_barrier(r->gpu);
}

static CommandRecorder recorder_for(GpuProgram *p, int index, Shape shape) {
    const Piece args = qn_vk_locate(p->args, args_offset(p, index), NULL);
    return (CommandRecorder){
        .base = {launch, barrier, qn_vk_product, qn_vk_attend, p->gpu->limits.team, &p->bound,
                 shape, .scratch = p->scratch->base.spread.first},
        .gpu = p->gpu,
        .args_address = args.block->address + args.offset,
        .args = p->staged_args,
    };
}

static void record(GpuProgram *p, int index, Shape shape) {
    CommandRecorder r = recorder_for(p, index, shape);
    r.commands = p->commands[index];
    const VkCommandBufferBeginInfo begin = {VK_TYPE(COMMAND_BUFFER_BEGIN_INFO)};
    if (!ATTEMPT(p->gpu, qn_vk.BeginCommandBuffer(r.commands, &begin), "recording")) return;
    qn_gpu_record(&r.base);
    (void)ATTEMPT(p->gpu, qn_vk.EndCommandBuffer(r.commands), "recording");
    qn_vk_write(p->args, args_offset(p, index), r.args, r.args_size);
    p->recordings[index] = (Recording){shape, .n_freed_weights = p->gpu->n_freed_weights};
    p->work[index] = r.work;
}

/* Steps of one shape differ in how much history their rows see. */
static ShaderWork step_work(const GpuProgram *p, int index, Shape shape) {
    const Op *ops = p->bound.graph->ops;
    ShaderWork work = p->work[index];
    work.of[SHADER_ATTEND] = 0;
    for (int i = shape.first_op; i < shape.end_op; i++)
        if (ops[i].kind == OP_ATTEND)
            work.of[SHADER_ATTEND] += qn_vk_attend_work(&p->bound, &ops[i], 0, shape.n_blocks);
    work.certain[SHADER_ATTEND] = work.of[SHADER_ATTEND];
    return work;
}

/* A recording that is too long for one submission is not replayed. Its kernels are queued one by
 * one instead, with the arguments that it uploaded, and the stream cuts where it must. */
void qn_vk_run(GpuProgram *p, int first_op, int end_op) {
    const Shape shape = qn_gpu_shape(&p->bound, first_op, end_op);
    const int index = qn_gpu_find(&p->bound, p->recordings, shape);
    Recording *recording = &p->recordings[index];
    qn_vk_wait(p->gpu, recording->ticket);
    if (!qn_gpu_is_current(recording, shape, p->gpu->n_freed_weights)) record(p, index, shape);

    const ShaderWork work = step_work(p, index, shape);
    if (qn_vk_submissions(p->gpu, &work) <= 1) {
        qn_vk_queue(p->gpu, p->commands[index], &work);
    } else {
        CommandRecorder r = recorder_for(p, index, shape);
        qn_gpu_record(&r.base);
    }
    recording->ticket = qn_vk_ticket(p->gpu);
}
