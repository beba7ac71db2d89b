/* The attend op: the gates around the back end's attention, and the sharing of caches. */
#include "train/ops/ops.h"

enum { LOG_SUMS, UNGATED };  /* saved */
enum { D_QUERIES, D_CACHE }; /* temporary, since other layers may add to the same gradients */

static int cache_width(Heads h) {
    return h.n_kv * (h.size + h.value_size);
}

static OpNeeds needs(const Pass *p, const Op *op) {
    const Attend *a = &op->attend;
    return (OpNeeds){
        .saved = {[LOG_SUMS] = a->heads.n_query, [UNGATED] = a->gates ? width_of(p, op->out) : 0},
        .temps = {[D_QUERIES] = width_of(p, a->in), [D_CACHE] = cache_width(a->heads)},
        .space = 2 * (size_t)a->heads.size,
        .reads = {a->in, a->gates ? a->gates : op->out}};
}

static const OpNode *cache_writer(const Pass *p) {
    return &p->nodes[p->g->caches[p->op->cache].writer];
}

static TextAttention attention_of(const Pass *p) {
    const Attend *a = &p->op->attend;
    const FloatRows cache = cache_writer(p)->buffers[BUF_CACHE];
    return (TextAttention){.heads = a->heads,
                           .scale = a->scale,
                           .score_limit = a->score_limit,
                           .window = a->window,
                           .sinks = vector_of(p, a->sinks),
                           .lengths = p->batch->lengths,
                           .n_texts = p->batch->n_texts,
                           .queries = values_of(p, a->in),
                           .keys = cache,
                           .values = rows_from(cache, 0, a->heads.n_kv * a->heads.size),
                           .out = a->gates ? saved_rows(p, UNGATED) : values_of(p, p->op->out),
                           .log_sums = saved_rows(p, LOG_SUMS).data};
}

/* Each query head is followed by its gate. */
static int gate_start(const Attend *a, int head) {
    return (2 * head + 1) * a->heads.size;
}

static void gate_row(PassRow r) {
    const Attend *a = &r.p->op->attend;
    float *out = value(r, r.p->op->out);
    for (int head = 0; head < a->heads.n_query; head++)
        qn_train_activate(r.p->trainer, out + head * a->heads.size, NULL,
                          value(r, a->gates) + gate_start(a, head), a->heads.size, ACT_SIGMOID,
                          (Curve){0});
    multiply(out, saved(r, UNGATED), width_of(r.p, r.p->op->out));
}

static QuernStatus forward(Pass *p) {
    const TextAttention attention = attention_of(p);
    TRY(qn_train_attend(p->trainer, &attention, p->err));
    if (p->op->attend.gates) qn_each_row(p, p->batch->n_rows, gate_row, NULL);
    return QUERN_OK;
}

static void gate_backward_row(PassRow r) {
    const Attend *a = &r.p->op->attend;
    const int size = a->heads.size;
    float *gates = r.space, *slopes = gates + size, *d_gates = gradient(r, a->gates);
    for (int head = 0; head < a->heads.n_query; head++) {
        float *d_out = gradient(r, r.p->op->out) + head * size;
        qn_train_activate(r.p->trainer, gates, slopes, value(r, a->gates) + gate_start(a, head),
                          size, ACT_SIGMOID, (Curve){0});
        multiply(slopes, saved(r, UNGATED) + head * size, size);
        if (d_gates) add_product(d_gates + gate_start(a, head), d_out, slopes, size);
        multiply(d_out, gates, size);
    }
}

static void collect_row(PassRow r) {
    const Attend *a = &r.p->op->attend;
    add(gradient(r, a->in), temp(r, D_QUERIES), width_of(r.p, a->in));
    add(row_of(cache_writer(r.p)->buffers[BUF_D_CACHE], r.index), temp(r, D_CACHE),
        cache_width(a->heads));
}

static QuernStatus backward(Pass *p) {
    const Heads h = p->op->attend.heads;
    const TextAttention attention = attention_of(p);
    const AttentionGradients d = {.out = gradients_of(p, p->op->out),
                                  .queries = temp_rows(p, D_QUERIES),
                                  .keys = temp_rows(p, D_CACHE),
                                  .values = rows_from(temp_rows(p, D_CACHE), 0, h.n_kv * h.size)};
    if (p->op->attend.gates) qn_each_row(p, p->batch->n_rows, gate_backward_row, NULL);
    TRY(qn_train_attend_backward(p->trainer, &attention, &d, p->err));
    qn_each_row(p, p->batch->n_rows, collect_row, NULL);
    return QUERN_OK;
}

const TrainOp qn_attend_steps = {.needs = needs, .forward = forward, .backward = backward};
