/* The rope_store op. Its cache is a buffer with a row for each token. */
#include "graph/row_kernels.h"
#include "train/ops/ops.h"

static OpNeeds needs(const Pass *p, const Op *op) {
    const RopeStore *s = &op->rope_store;
    const bool has_norms = s->query_norm.weight || s->key_norm.weight || s->value_norm.weight;
    (void)p;
    return (OpNeeds){.reads = {has_norms ? s->in : 0}};
}

/* The queries, the keys or the values of one row. */
typedef struct HeadRun {
    int n_heads, size;
    int first_in, stride_in;
    float *out; /* or its gradient */
    Norm norm;
    bool turns;
} HeadRun;

enum { N_RUNS = 3 };

static void find_runs(HeadRun runs[N_RUNS], PassRow r, BufferKind out, BufferKind cache) {
    const RopeStore *s = &r.p->op->rope_store;
    const Heads h = s->heads;
    const int query_stride = h.size * (1 + s->gated);
    const int first_key = h.n_query * query_stride, keys = h.n_kv * h.size;
    const int first_value = first_key + keys;
    const bool turns = s->rope.frequencies;
    const FloatRows stored = rows_from(r.p->node->buffers[cache], r.index, 0);
    float *queries = row_of(r.p->node->buffers[out], r.index);
    float *values = rows_from(stored, 0, keys).data;
    runs[0] = (HeadRun){h.n_query, h.size, 0, query_stride, queries, s->query_norm, turns};
    runs[1] = (HeadRun){h.n_kv, h.size, first_key, h.size, stored.data, s->key_norm, turns};
    runs[2] =
        (HeadRun){h.n_kv, h.value_size, first_value, h.value_size, values, s->value_norm, false};
}

static void find_rotation(Rotation *rotation, PassRow r) {
    const Rope *rope = &r.p->op->rope_store.rope;
    const TextPlace place = r.p->places[r.index];
    const WeightId frequencies = rope_frequencies(rope, place.length > rope->short_context);
    rotation->n_pairs = r.p->g->weights[frequencies].cols;
    rotation->adjacent = rope->adjacent;
    qn_train_angles(r.p->trainer, rotation, vector_of(r.p, frequencies), place.position,
                    rope->scale);
}

static void forward_row(PassRow r) {
    const float *in = value(r, r.p->op->rope_store.in);
    HeadRun runs[N_RUNS];
    Rotation rotation;
    find_runs(runs, r, BUF_OUT, BUF_CACHE);
    find_rotation(&rotation, r);
    for (const HeadRun *run = runs; run < runs + N_RUNS; run++) {
        for (int head = 0; head < run->n_heads; head++) {
            const int at = run->first_in + head * run->stride_in;
            float *out = run->out + head * run->size;
            qn_norm_forward(r.p, run->norm, out, in + at, run->size);
            if (run->turns) qn_train_rotate(r.p->trainer, out, &rotation);
        }
    }
}

/* The gradient turns the other way. */
static void backward_row(PassRow r) {
    const float *in = value(r, r.p->op->rope_store.in);
    float *d_in = gradient(r, r.p->op->rope_store.in);
    HeadRun runs[N_RUNS];
    Rotation rotation;
    find_runs(runs, r, BUF_D_OUT, BUF_D_CACHE);
    find_rotation(&rotation, r);
    scale_by(rotation.sines, -1, rotation.n_pairs);
    for (const HeadRun *run = runs; run < runs + N_RUNS; run++) {
        for (int head = 0; head < run->n_heads; head++) {
            const int at = run->first_in + head * run->stride_in;
            float *d_out = run->out + head * run->size;
            if (run->turns) qn_train_rotate(r.p->trainer, d_out, &rotation);
            qn_norm_backward(r.p, run->norm, d_in + at, d_out, in + at, run->size);
        }
    }
}

const TrainOp qn_rope_steps = {
    .needs = needs, .forward_row = forward_row, .backward_row = backward_row};
