/* Records the recurrent ops: conv, scan and delta. */
#include "record.h"

static StateArgs state_args(const Recorder *r) {
    const Plan *plan = r->bound->plan;
    StateArgs args = {cache_of(r, r->op->cache), plan->state_offsets[r->op - r->bound->graph->ops],
                      .rollback = plan->capacity.rollback};
    if (r->op->kind == OP_CONV) return args;
    const Recurrence sizes = qn_recurrence(r->bound->graph, r->op);
    args.state_floats = sizes.state;
    args.input_floats = sizes.input;
    args.unit_floats = unit_floats(&plan->capacity, sizes);
    return args;
}

/* `state` starts the shader's arguments, which take `size` bytes. */
static void recur(Recorder *r, Kernel kernel, StateArgs *state, size_t size, size_t groups_each) {
    for (int replay = (int)state->rollback; replay >= 0; replay--) {
        state->replay = replay;
        r->launch(r, kernel, state, size, r->shape.n_sequences * groups_each);
        if (replay) r->barrier(r);
    }
}

void qn_gpu_conv(Recorder *r) {
    const Conv *op = &r->op->conv;
    const ConvArgs args = {
        .state = state_args(r),
        .source = rows_of(r, op->in),
        .result = rows_of(r, r->op->out),
        .taps = vector_of(r, op->taps),
        .bias = vector_of(r, op->bias),
        .channels = width_of(r, op->in),
        .ring = conv_ring(&r->bound->plan->capacity, op),
    };
    const Kernel kernel = {KERNEL_CONV, .count = op->n_taps};
    LAUNCH(r, kernel, args, (size_t)r->shape.n_sequences * DIV_UP(args.channels, THREADS));
}

void qn_gpu_scan(Recorder *r) {
    const Scan *op = &r->op->scan;
    ScanArgs args = {
        .state = state_args(r),
        .x = rows_of(r, op->x),
        .step = rows_of(r, op->step),
        .b = rows_of(r, op->b),
        .c = rows_of(r, op->c),
        .gate = rows_of(r, op->gate),
        .result = rows_of(r, r->op->out),
        .a = vector_of(r, op->a),
        .d = vector_of(r, op->d),
        .channels = width_of(r, op->x),
    };
    recur(r, (Kernel){KERNEL_SCAN, .size = op->size}, &args.state, sizeof(args),
          DIV_UP(args.channels, THREADS));
}

void qn_gpu_delta(Recorder *r) {
    const Delta *op = &r->op->delta;
    DeltaArgs args = {
        .state = state_args(r),
        .source = rows_of(r, op->in),
        .alpha = rows_of(r, op->alpha),
        .beta = rows_of(r, op->beta),
        .result = rows_of(r, r->op->out),
        .a = vector_of(r, op->a),
        .alpha_bias = vector_of(r, op->alpha_bias),
        .n_keys = op->n_keys,
        .n_values = op->n_values,
        .epsilon = op->epsilon,
    };
    recur(r, (Kernel){KERNEL_DELTA, .size = op->size}, &args.state, sizeof(args),
          op->n_values * DIV_UP(op->size, THREADS / r->team));
}
