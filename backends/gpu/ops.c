/* Whatever this file does not list runs on the CPU. */
#include "ops.h"

#include <assert.h>

#include "graph/op_table.h"
#include "weight.h"

/* A kernel would ignore a field that was added after it, and give a wrong result. So each function
 * lists all the fields of its op, and stops compiling when there is one more. List the new one, and
 * until the kernels have it, return its name for an op that sets it. */
#pragma GCC diagnostic error "-Wmissing-field-initializers"
#define FIELDS(Type, ...) (void)((Type){__VA_ARGS__})

static const char *any_norm_lacks(Norm n) {
    FIELDS(Norm, n.weight, n.bias, n.centered, n.epsilon);
    return NULL;
}

static const char *heads_lack(Heads h) {
    FIELDS(Heads, h.n_query, h.n_kv, h.size, h.value_size);
    return h.value_size != h.size ? "value size" : NULL;
}

static const char *embed_lacks(const Op *op) {
    const Embed *e = &op->embed;
    FIELDS(Embed, e->tokens, e->positions, e->segments, e->scale);
    return NULL;
}

static const char *norm_lacks(const Op *op) {
    const Normalize *n = &op->norm;
    FIELDS(Normalize, n->in, n->norm, n->gate, n->residual, n->scale, n->group);
    return n->group ? "weights by group" : any_norm_lacks(n->norm);
}

static const char *linear_lacks(const Op *op) {
    const Linear *l = &op->linear;
    FIELDS(Linear, l->in, l->norm, {l->parts[0]}, l->scale, l->activation, l->curve, l->gated,
           l->times, l->residual, l->n_heads);
    FIELDS(struct LinearPart, l->parts->weight, l->parts->bias, l->parts->extra);
    FIELDS(Curve, l->curve.limit, l->curve.linear, l->curve.above, l->curve.below);
    if (l->n_heads) return "heads";
    return l->activation > ACT_RELU_SQUARED ? "activation" : any_norm_lacks(l->norm);
}

static const char *rope_store_lacks(const Op *op) {
    const RopeStore *s = &op->rope_store;
    const Rope *r = &s->rope;
    FIELDS(RopeStore, s->in, s->heads, s->query_norm, s->key_norm, s->rope, s->value_norm, s->gated,
           s->latent);
    FIELDS(Rope, r->frequencies, r->adjacent, r->scale, r->long_frequencies, r->short_context, r->y,
           r->x, r->by_halves);
    if (s->latent) return "latent cache";
    const char *lack = s->heads.n_query ? heads_lack(s->heads) : "keys without queries";
    if (!lack) lack = any_norm_lacks(s->query_norm);
    if (!lack) lack = any_norm_lacks(s->key_norm);
    if (!lack) lack = any_norm_lacks(s->value_norm);
    return lack;
}

static const char *attend_lacks(const Op *op) {
    const Attend *a = &op->attend;
    FIELDS(Attend, a->in, a->heads, a->scale, a->window, a->bidirectional, a->sinks, a->gates,
           a->score_limit, a->biases, a->reach, a->growth, a->growth_step, a->scope, a->turned,
           a->sees_joined);
    if (a->turned) return "latent cache";
    if (a->window && a->bidirectional) return "two-way window";
    if (a->score_limit) return "score limit";
    if (a->biases) return "position biases";
    if (a->scope) return "scope";
    if (a->growth) return "growing scale";
    return heads_lack(a->heads);
}

static const char *route_lacks(const Op *op) {
    const Route *r = &op->route;
    FIELDS(Route, r->in, r->n_chosen, r->scoring, r->selection_bias, r->normalized,
           r->expert_scales, r->scale, r->n_groups, r->n_open_groups, r->n_summed);
    if (r->n_groups) return "groups";
    return r->scoring > SCORE_SOFTMAX_CHOSEN ? "scoring" : NULL;
}

static const char *experts_lacks(const Op *op) {
    const Experts *e = &op->experts;
    FIELDS(Experts, e->linear, e->routes, e->combined, e->n_experts, e->n_chosen);
    return linear_lacks(op);
}

static const char *conv_lacks(const Op *op) {
    const Conv *c = &op->conv;
    FIELDS(Conv, c->in, c->taps, c->bias, c->n_taps, c->in_gate, c->out_gate);
    return c->in_gate || c->out_gate ? "gates" : NULL;
}

static const char *scan_lacks(const Op *op) {
    const Scan *s = &op->scan;
    FIELDS(Scan, s->x, s->step, s->b, s->c, s->gate, s->a, s->d, s->size);
    return NULL;
}

static const char *delta_lacks(const Op *op) {
    const Delta *d = &op->delta;
    FIELDS(Delta, d->in, d->alpha, d->beta, d->a, d->alpha_bias, d->n_keys, d->n_values, d->size,
           d->epsilon);
    return NULL;
}

static const char *gather_lacks(const Op *op) {
    const Gather *g = &op->gather;
    FIELDS(Gather, g->in, g->order, g->size);
    return NULL;
}

static const char *clamp_lacks(const Op *op) {
    const Clamp *c = &op->clamp;
    FIELDS(Clamp, {c->parts[0]}, c->gated);
    FIELDS(struct ClampPart, c->parts->in, c->parts->low, c->parts->high);
    return NULL;
}

static const char *pool_lacks(const Op *op) {
    const Pooler *p = &op->pool;
    FIELDS(Pooler, p->in, p->pooling);
    return p->pooling > POOL_LAST ? "pooling" : NULL;
}

/* Each back end has its own kernels for these two. */

static void product(Recorder *r) {
    r->product(r);
}

static void attend(Recorder *r) {
    r->attend(r);
}

static const struct GpuOp {
    void (*record)(Recorder *r);
    const char *(*lacks)(const Op *op); /* the field that its kernels cannot honor, or NULL */
} ops[N_OP_KINDS] = {
    [OP_EMBED] = {qn_gpu_embed, embed_lacks}, [OP_NORM] = {qn_gpu_norm, norm_lacks},
    [OP_LINEAR] = {product, linear_lacks},    [OP_ROPE_STORE] = {qn_gpu_store, rope_store_lacks},
    [OP_ATTEND] = {attend, attend_lacks},     [OP_ROUTE] = {qn_gpu_route, route_lacks},
    [OP_EXPERTS] = {product, experts_lacks},  [OP_CONV] = {qn_gpu_conv, conv_lacks},
    [OP_SCAN] = {qn_gpu_scan, scan_lacks},    [OP_DELTA] = {qn_gpu_delta, delta_lacks},
    [OP_POOL] = {qn_gpu_pool, pool_lacks},    [OP_GATHER] = {qn_gpu_gather, gather_lacks},
    [OP_CLAMP] = {qn_gpu_clamp, clamp_lacks},
};

#define REFUSE(why, ...) (qn_error_set(why, QUERN_ERR_UNSUPPORTED, __VA_ARGS__), false)

bool qn_gpu_supports(const Graph *g, const Op *op, QuernError *why) {
    if (!ops[op->kind].record)
        return REFUSE(why, "it cannot run the %s op %s", qn_op_names[op->kind], op->name);
    const char *field = ops[op->kind].lacks(op);
    if (field) return REFUSE(why, "it cannot run the %s of %s", field, op->name);

    WeightId ids[MAX_OP_WEIGHTS];
    for (int i = qn_op_tensors(op, ids); i--;) {
        if (!ids[i]) continue;
        const Weight *w = &g->weights[ids[i]];
        if (!qn_gpu_has_type(w))
            return REFUSE(why, "it cannot run the type %s of %s", w->type->name, w->name);
    }
    return true;
}

void qn_gpu_record_op(Recorder *r) {
    assert(qn_gpu_supports(r->bound->graph, r->op, NULL));
    ops[r->op->kind].record(r);
}
