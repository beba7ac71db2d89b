/* Launches the linear and experts ops. */
#include "card.h"

/* The most shared memory for an input. A launch gets 48 KiB without asking, statics included. */
enum { FUSED_BYTES = 47 << 10 };

/* As many as matvec's registers allow. Each prepares its own input, so more would be a waste. */
enum { BLOCKS_PER_MULTIPROCESSOR = 2 };

static ProductJob job_of(const Recorder *r, const ProductLayout *l, uint32_t task_pairs) {
    const Linear *op = &r->op->linear;
    ProductJob job = {.n_parts = op->gated ? 1 : linear_parts(op)};
    for (uint32_t i = 0; i < job.n_parts; i++) {
        job.parts[i] = qn_gpu_product_args(r, l, (int)i);
        job.types[i][0] = type_of(r, op->parts[i].weight);
        job.types[i][1] = type_of(r, partner(op, (int)i)->weight);
        job.n_tasks += DIV_UP(job.parts[i].n_pairs, task_pairs);
    }
    return job;
}

static void prepare(Recorder *r, const ProductLayout *l, uint32_t forms) {
    PrepareArgs args = qn_gpu_prepare_args(r, l);
    args.forms = forms;
    qn_cuda_launch(card_of(r), &qn_cuda_prepare, r->push, &args,
                   (size_t)r->n_rows * l->inputs_per_row, 0);
}

static void multiply_tiles(Recorder *r, const ProductLayout *l) {
    ProductJob job = job_of(r, l, COOP_PAIRS);
    prepare(r, l, FORM_HALVES);
    job.blocks_each = qn_gpu_group(r, l, COOP_ITEMS);
    qn_cuda_launch(card_of(r), &qn_cuda_tile, r->push, &job, (size_t)job.blocks_each * job.n_tasks,
                   TILE_SHARED);
}

/* A value's place may be one that the op before it was the last to read. */
static bool overlaps_inputs(const Recorder *r, ValueId out) {
    const Value *values = r->bound->graph->values;
    const size_t *offsets = r->bound->plan->offsets, row = sizeof(float) * r->shape.n_rows;
    ValueId inputs[MAX_INPUTS];
    for (int i = qn_op_inputs(r->op, inputs); i--;) {
        const ValueId in = values[inputs[i]].whole;
        if (in && offsets[in] < offsets[out] + row * values[out].width &&
            offsets[out] < offsets[in] + row * values[in].width)
            return true;
    }
    return false;
}

/* Whether the next op is a rope_store that needs no more than each pair of this one's outputs. */
static bool can_store(const Recorder *r, const ProductJob *job) {
    const Graph *g = r->bound->graph;
    const Capacity *c = &r->bound->plan->capacity;
    const Op *next = r->op + 1;
    if (next == g->ops + r->shape.end_op || next->kind != OP_ROPE_STORE) return false;
    if (r->op->kind != OP_LINEAR || r->op->linear.gated) return false;
    for (uint32_t i = 0; i < job->n_parts; i++)
        if (job->parts[i].n_outputs % 2) return false;
    const RopeStore *op = &next->rope_store;
    return op->in == r->op->out && op->heads.n_kv && op->heads.size % SPAN == 0 && !op->gated &&
           (op->rope.adjacent || !op->rope.frequencies) && !op->query_norm.weight &&
           !op->key_norm.weight && !op->value_norm.weight && !c->key_type->unpack &&
           !c->value_type->unpack && !overlaps_inputs(r, next->out);
}

static uint32_t forms_for(const Recorder *r) {
    const Linear *op = &r->op->linear;
    uint32_t forms = 0;
    for (int i = 0; i < linear_parts(op); i++)
        forms |= weight_of(r, op->parts[i].weight)->type->unpack ? FORM_CODES : FORM_FLOATS;
    return forms;
}

/* Returns the shared memory that the blocks need, if they are to prepare their own input. */
static size_t provide_input(Recorder *r, const ProductLayout *l, ProductJob *job, bool is_single) {
    const uint32_t forms = forms_for(r);
    const size_t n_spans = DIV_UP(l->cols, SPAN);
    const size_t bytes = forms & FORM_FLOATS ? INPUT_BYTES(n_spans) : CODES_BYTES(n_spans);
    if (!is_single || bytes > FUSED_BYTES) {
        prepare(r, l, forms);
        return 0;
    }
    job->input = qn_gpu_prepare_args(r, l);
    job->input.forms = forms;
    return bytes;
}

static void multiply_vectors(Recorder *r, const ProductLayout *l) {
    ProductJob job = job_of(r, l, 1);
    const int count = r->op->kind == OP_EXPERTS || r->n_rows == 1 ? 1
                      : r->n_rows <= 4                            ? 4
                                                                  : FEW_ROWS;
    const CudaKernel *kernel = count == 1   ? &qn_cuda_matvec_1
                               : count == 4 ? &qn_cuda_matvec_4
                                            : &qn_cuda_matvec_16;
    const size_t shared_bytes = provide_input(r, l, &job, count == 1);
    const size_t n_groups = DIV_UP(l->n_items, count);
    const size_t room = (size_t)card_of(r)->multiprocessors * BLOCKS_PER_MULTIPROCESSOR;
    job.blocks_each = DIV_UP(job.n_tasks, PRODUCT_WARPS);
    if (count == 1) job.blocks_each = MIN(job.blocks_each, MAX(room / n_groups, 1));
    const bool stores = can_store(r, &job);
    if (stores) {
        const Kernel types = qn_gpu_cache_kernel(r, KERNEL_STORE, r->op[1].rope_store.heads);
        job.store = (StoreJob){types.type_a, types.type_b, .args = qn_gpu_store_args(r, r->op + 1)};
    }
    qn_cuda_launch(card_of(r), kernel, r->push, &job, n_groups * job.blocks_each, shared_bytes);
    r->op += stores;
}

void qn_cuda_product(Recorder *r) {
    const ProductLayout l = qn_gpu_product_layout(r->bound->graph, r->op, r->n_rows);
    (qn_gpu_takes_halves(r, &l) ? multiply_tiles : multiply_vectors)(r, &l);
    qn_gpu_combine(r, &l);
}
