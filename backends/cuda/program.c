/* Runs ranges of ops. A step of few rows is captured once for each shape, and replayed as a graph.
 */
#include <stdlib.h>
#include <string.h>

#include "card.h"

typedef struct CardProgram {
    Card *card;
    Bindings bound;
    uint8_t *scratch;
    uint64_t n_runs;
    Recording *recordings;
    cudaGraphExec_t *graphs; /* one for each recording */
} CardProgram;

/* Room for any of the shared kernels' jobs. */
SPECIALIZED(AnyJob, ProductArgs);

static void launch_as(Recorder *r, const CudaKernel *function, Kernel kernel, const void *args,
                      size_t size, size_t n_blocks, size_t shared_bytes) {
    AnyJob job = {kernel.type_a, kernel.type_b, kernel.size, .count = kernel.count};
    memcpy(&job.args, args, size);
    qn_cuda_launch(card_of(r), function, r->push, &job, n_blocks, shared_bytes);
}

static void launch(Recorder *r, Kernel kernel, const void *args, size_t size, size_t n_blocks) {
    static const CudaKernel *const functions[N_SHARED_KERNELS] = {
        [KERNEL_COMBINE] = &qn_cuda_combine,   [KERNEL_CONV] = &qn_cuda_conv,
        [KERNEL_DELTA] = &qn_cuda_delta_small, [KERNEL_EMBED] = &qn_cuda_embed,
        [KERNEL_GROUP] = &qn_cuda_group,       [KERNEL_MERGE] = &qn_cuda_merge,
        [KERNEL_NORM] = &qn_cuda_norm,         [KERNEL_POOL] = &qn_cuda_pool,
        [KERNEL_ROUTE] = &qn_cuda_route,       [KERNEL_SCAN] = &qn_cuda_scan,
        [KERNEL_STORE] = &qn_cuda_store,       [KERNEL_GATHER] = &qn_cuda_gather,
        [KERNEL_CLAMP] = &qn_cuda_clamp,
    };
    const bool is_large = kernel.id == KERNEL_DELTA && kernel.size > SMALL_DELTA;
    launch_as(r, is_large ? &qn_cuda_delta_large : functions[kernel.id], kernel, args, size,
              n_blocks, 0);
}

/* A stream keeps its launches in order. */
static void barrier(Recorder *r) {
    (void)r;
}

static void attend(Recorder *r) {
    const Heads h = r->op->attend.heads;
    AttendArgs args = qn_gpu_attend_args(r);
    Kernel kernel = qn_gpu_cache_kernel(r, 0, h);
    if (kernel.type_a == TYPE_F32 || kernel.type_b == TYPE_F32) {
        launch_as(r, &qn_cuda_attend_floats, kernel, &args, sizeof(args),
                  (size_t)r->n_rows * h.n_query * args.n_parts, 0);
    } else {
        const uint32_t useful = args.by_row ? h.n_query / h.n_kv : MAX_QUERIES;
        kernel.count = MIN(ROUND_UP(useful, WARP_QUERIES), MAX_QUERIES);
        while (kernel.count > WARP_QUERIES &&
               ATTEND_SHARED(kernel.size, kernel.count) > (uint32_t)card_of(r)->shared_bytes)
            kernel.count -= WARP_QUERIES;
        qn_gpu_attend_tiles(&args, kernel.count);
        launch_as(r, &qn_cuda_attend_halves, kernel, &args, sizeof(args),
                  (size_t)h.n_kv * args.n_tiles * args.n_parts * DIV_UP(kernel.size, VALUE_SLICE),
                  ATTEND_SHARED(kernel.size, kernel.count));
    }
    qn_gpu_merge(r, &args);
}

static void record(CardProgram *p, Shape shape) {
    CardRecorder r = {
        {launch, barrier, qn_cuda_product, attend, WARP, &p->bound, shape,
         .scratch = (uintptr_t)p->scratch},
        p->card,
    };
    qn_gpu_record(&r.base);
}

/* The runtime keeps a graph until its launches are done. */
static void forget(CardProgram *p, int index) {
    if (p->graphs[index])
        qn_cuda_check(p->card, cudaGraphExecDestroy(p->graphs[index]), "recording");
    p->graphs[index] = NULL;
}

static void capture(CardProgram *p, int index, Shape shape) {
    Card *card = p->card;
    cudaGraph_t graph = NULL;
    forget(p, index);
    p->recordings[index] = (Recording){shape, .n_freed_weights = card->n_freed_weights};
    if (!ATTEMPT(card, cudaStreamBeginCapture(card->stream, cudaStreamCaptureModeThreadLocal),
                 "recording"))
        return;
    record(p, shape);
    if (!qn_cuda_check(card, cudaStreamEndCapture(card->stream, &graph), "recording")) return;
    (void)ATTEMPT(card, cudaGraphInstantiateWithFlags(&p->graphs[index], graph, 0), "recording");
    qn_cuda_check(card, cudaGraphDestroy(graph), "recording");
}

static void replay(CardProgram *p, Shape shape) {
    const int index = qn_gpu_find(&p->bound, p->recordings, shape);
    if (!qn_gpu_is_current(&p->recordings[index], shape, p->card->n_freed_weights))
        capture(p, index, shape);
    p->recordings[index].ticket = ++p->n_runs;
    (void)ATTEMPT(p->card, cudaGraphLaunch(p->graphs[index], p->card->stream), "starting a step");
}

/* The kernels of a larger pass outlast their launches, and its shapes seldom come twice. */
void qn_cuda_run(Program *program, int first_op, int end_op) {
    CardProgram *p = (CardProgram *)program;
    const Shape shape = qn_gpu_shape(&p->bound, first_op, end_op);
    qn_cuda_enter(&p->card->base);
    (shape.n_rows <= FEW_ROWS ? replay : record)(p, shape);
    qn_cuda_leave(p->card, QUERN_OK, NULL);
}

QuernStatus qn_cuda_program_new(Device *device, Program **out, const Bindings *bindings,
                                QuernError *err) {
    GpuBuffer *step = (GpuBuffer *)bindings->step;
    step->copy = malloc(bindings->plan->step_bytes);
    CardProgram *p = step->copy ? calloc(1, sizeof(*p)) : NULL;
    if (!p) return FAIL_MEMORY(err);
    p->bound = *bindings;
    p->recordings = calloc(recording_count(bindings), sizeof(*p->recordings));
    p->graphs = calloc(recording_count(bindings), sizeof(cudaGraphExec_t));
    p->card = qn_cuda_enter(device);
    const size_t size = qn_gpu_scratch_bytes(bindings->graph, &bindings->plan->capacity);
    QuernStatus status = p->recordings && p->graphs ? QUERN_OK : FAIL_MEMORY(err);
    if (!status) status = qn_cuda_allocate(p->card, &p->scratch, size, err);
    status = qn_cuda_leave(p->card, status, err);
    if (status)
        qn_cuda_program_free((Program *)p);
    else
        *out = (Program *)p;
    return status;
}

void qn_cuda_program_free(Program *program) {
    CardProgram *p = (CardProgram *)program;
    if (!p) return;
    qn_cuda_release(qn_cuda_enter(&p->card->base), p->scratch);
    for (int i = 0; p->graphs && i < recording_count(&p->bound); i++) forget(p, i);
    qn_cuda_leave(p->card, QUERN_OK, NULL);
    free(p->recordings);
    free(p->graphs);
    free(p);
}
