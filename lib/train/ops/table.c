/* The ops that can be trained through, and which of their fields. */
#include "graph/op_table.h"
#include "train/ops/ops.h"

/* The steps would ignore a field that was added after them, and give wrong gradients. So each
 * function lists all the fields of its op, and stops compiling when there is one more. List the new
 * one, and until the steps have it, return its name for an op that sets it. */
#pragma GCC diagnostic error "-Wmissing-field-initializers"
#define FIELDS(Type, ...) (void)((Type){__VA_ARGS__})

static const char *embed_lacks(const Op *op) {
    const Embed *e = &op->embed;
    FIELDS(Embed, e->tokens, e->positions, e->segments, e->scale);
    return e->segments ? "segments" : NULL;
}

static const char *norm_lacks(const Op *op) {
    const Normalize *n = &op->norm;
    FIELDS(Normalize, n->in, n->norm, n->gate, n->residual, n->scale, n->group);
    FIELDS(Norm, n->norm.weight, n->norm.bias, n->norm.centered, n->norm.epsilon);
    return n->group ? "groups" : NULL;
}

static const char *linear_lacks(const Op *op) {
    const Linear *l = &op->linear;
    FIELDS(Linear, l->in, l->norm, {l->parts[0]}, l->scale, l->activation, l->curve, l->gated,
           l->times, l->residual, l->n_heads);
    FIELDS(struct LinearPart, l->parts->weight, l->parts->bias, l->parts->extra);
    for (int i = 0; i < MAX_PARTS; i++)
        if (l->parts[i].extra) return "added product";
    return l->n_heads ? "heads" : NULL;
}

static const char *loss_lacks(const Op *op) {
    const Linear *l = &op->linear;
    if (linear_parts(l) > 1) return "parts";
    return l->gated || l->times || l->residual ? "gate or residual" : linear_lacks(op);
}

static const char *rope_store_lacks(const Op *op) {
    const RopeStore *s = &op->rope_store;
    const Rope *r = &s->rope;
    FIELDS(RopeStore, s->in, s->heads, s->query_norm, s->key_norm, s->rope, s->value_norm, s->gated,
           s->latent);
    FIELDS(Rope, r->frequencies, r->adjacent, r->scale, r->long_frequencies, r->short_context, r->y,
           r->x, r->by_halves);
    FIELDS(Heads, s->heads.n_query, s->heads.n_kv, s->heads.size, s->heads.value_size);
    if (s->latent) return "latent cache";
    if (r->by_halves) return "pairs by halves"; /* a text's rows have equal axes, so y and x pass */
    return s->heads.n_query ? NULL : "keys without queries";
}

static const char *attend_lacks(const Op *op) {
    const Attend *a = &op->attend;
    FIELDS(Attend, a->in, a->heads, a->scale, a->window, a->bidirectional, a->sinks, a->gates,
           a->score_limit, a->biases, a->reach, a->growth, a->growth_step, a->scope, a->turned,
           a->sees_joined); /* no rows of a text are joined */
    if (a->bidirectional) return "two-way attention";
    if (a->biases) return "position biases";
    if (a->growth) return "growing scale";
    if (a->scope) return "scope";
    return a->turned ? "latent cache" : NULL;
}

static const char *route_lacks(const Op *op) {
    const Route *r = &op->route;
    FIELDS(Route, r->in, r->n_chosen, r->scoring, r->selection_bias, r->normalized,
           r->expert_scales, r->scale, r->n_groups, r->n_open_groups, r->n_summed);
    if (r->scoring != SCORE_SOFTMAX && r->scoring != SCORE_SOFTMAX_CHOSEN) return "scoring";
    if (r->selection_bias) return "selection bias";
    return r->n_groups ? "groups" : NULL;
}

static const char *experts_lacks(const Op *op) {
    const Experts *e = &op->experts;
    FIELDS(Experts, e->linear, e->routes, e->combined, e->n_experts, e->n_chosen);
    return linear_lacks(op);
}

static const char *conv_lacks(const Op *op) {
    const Conv *c = &op->conv;
    FIELDS(Conv, c->in, c->taps, c->bias, c->n_taps, c->in_gate, c->out_gate);
    if (c->bias) return "bias";
    return c->in_gate || c->out_gate ? "gates" : NULL;
}

static const char *delta_lacks(const Op *op) {
    const Delta *d = &op->delta;
    FIELDS(Delta, d->in, d->alpha, d->beta, d->a, d->alpha_bias, d->n_keys, d->n_values, d->size,
           d->epsilon);
    return NULL;
}

static const char *gather_lacks(const Op *op) {
    FIELDS(Gather, op->gather.in, op->gather.order, op->gather.size);
    return NULL;
}

typedef struct TrainOpRow {
    const TrainOp *steps;
    const char *(*lacks)(const Op *op); /* the field that its steps cannot honor, or NULL */
} TrainOpRow;

static const TrainOpRow table[N_OP_KINDS] = {
    [OP_EMBED] = {&qn_embed_steps, embed_lacks},
    [OP_NORM] = {&qn_norm_steps, norm_lacks},
    [OP_LINEAR] = {&qn_linear_steps, linear_lacks},
    [OP_ROPE_STORE] = {&qn_rope_steps, rope_store_lacks},
    [OP_ATTEND] = {&qn_attend_steps, attend_lacks},
    [OP_ROUTE] = {&qn_route_steps, route_lacks},
    [OP_EXPERTS] = {&qn_experts_steps, experts_lacks},
    [OP_CONV] = {&qn_conv_steps, conv_lacks},
    [OP_DELTA] = {&qn_delta_steps, delta_lacks},
    [OP_GATHER] = {&qn_gather_steps, gather_lacks},
};

/* It takes the place of the product that gives the logits. */
static const TrainOpRow loss = {&qn_loss_steps, loss_lacks};

QuernStatus qn_find_train_ops(OpNode *nodes, const Graph *g, QuernError *err) {
    const Op *last = &g->ops[g->n_ops - 1];
    if (g->kind != MODEL_DECODER || g->entries[ENTRY_MAIN].n_inputs || last->kind != OP_LINEAR ||
        strcmp(last->name, "logits") != 0)
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "does not predict tokens from tokens, and so cannot be trained");
    for (const Op *op = g->ops; op <= last; op++) {
        const TrainOpRow *row = op == last ? &loss : &table[op->kind];
        if (!row->steps)
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "the %s op %s cannot be trained",
                        qn_op_names[op->kind], op->name);
        const char *field = row->lacks(op);
        if (field)
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "the %s of %s cannot be trained", field,
                        op->name);
        if (nodes) nodes[op - g->ops].steps = row->steps;
    }
    return QUERN_OK;
}
