/* What each kind of op reads. */
#include <string.h>

#include "graph/graph.h"

#define LIST(...)                                                                                  \
    (memcpy(ids, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})),                              \
     (int)COUNT(((int[]){__VA_ARGS__})))
#define BOTH(x) (x).weight, (x).bias

int qn_op_inputs(const Op *op, ValueId ids[MAX_INPUTS]) {
    const Linear *l = &op->linear;
    switch (op->kind) {
    case OP_NORM: return LIST(op->norm.in, op->norm.gate, op->norm.residual);
    case OP_LINEAR:
    case OP_EXPERTS:
        return LIST(l->in, l->parts[0].extra, l->parts[1].extra, l->parts[2].extra, l->times,
                    l->residual, op->kind == OP_EXPERTS ? op->experts.routes : 0);
    case OP_ROPE_STORE: return LIST(op->rope_store.in);
    case OP_ATTEND: return LIST(op->attend.in, op->attend.gates);
    case OP_ROUTE: return LIST(op->route.in);
    case OP_CONV: return LIST(op->conv.in);
    case OP_SCAN: return LIST(op->scan.x, op->scan.step, op->scan.b, op->scan.c, op->scan.gate);
    case OP_DELTA: return LIST(op->delta.in, op->delta.alpha, op->delta.beta);
    case OP_POOL: return LIST(op->pool.in);
    default: return 0;
    }
}

int qn_op_tensors(const Op *op, WeightId ids[MAX_OP_WEIGHTS]) {
    const Linear *l = &op->linear;
    const RopeStore *s = &op->rope_store;
    switch (op->kind) {
    case OP_EMBED: return LIST(op->embed.tokens, op->embed.positions, op->embed.segments);
    case OP_NORM: return LIST(BOTH(op->norm.norm));
    case OP_LINEAR:
    case OP_EXPERTS:
        return LIST(BOTH(l->norm), BOTH(l->parts[0]), BOTH(l->parts[1]), BOTH(l->parts[2]));
    case OP_ROPE_STORE:
        return LIST(BOTH(s->query_norm), BOTH(s->key_norm), BOTH(s->value_norm),
                    s->rope.frequencies, s->rope.long_frequencies);
    case OP_ATTEND: return LIST(op->attend.sinks);
    case OP_ROUTE: return LIST(op->route.selection_bias, op->route.expert_scales);
    case OP_CONV: return LIST(op->conv.taps, op->conv.bias);
    case OP_SCAN: return LIST(op->scan.a, op->scan.d);
    case OP_DELTA: return LIST(op->delta.a, op->delta.alpha_bias);
    default: return 0;
    }
}
