#include "run/executor.h"

#include <stdlib.h>

/* Loops with `s`. */
#define EACH_DEVICE(e)                                                                             \
    for (DeviceState *s = (e)->devices; s < (e)->devices + N_SIDES; s++)                           \
        if (s->device)

static QuernStatus make_caches(Executor *e, QuernError *err) {
    for (CacheId id = 1; id < e->graph->n_caches; id++) {
        Device *device = cache_device(e, id);
        TRY(device->backend->buffer_new(device, &e->caches[id], cache_bytes(e->plan, e->graph, id),
                                        cache_unit(e->plan, e->graph, id), err));
    }
    return QUERN_OK;
}

static QuernStatus make_device_state(Executor *e, DeviceState *s, DeviceWeight *const *weights,
                                     int threads, QuernError *err) {
    const Backend *backend = s->device->backend;
    const Plan *plan = e->plan;
    TRY(backend->buffer_new(s->device, &s->values, plan->value_bytes, plan->value_bytes, err));
    TRY(backend->buffer_new(s->device, &s->step, plan->step_bytes, plan->step_bytes, err));
    const Bindings bindings = {e->graph, plan, weights, e->caches, s->values, s->step, threads};
    return backend->program_new(s->device, &s->program, &bindings, err);
}

QuernStatus qn_executor_init(Executor *e, const QuernModel *model, const Plan *plan, int threads,
                             QuernError *err) {
    e->graph = qn_model_graph(model);
    e->plan = plan;
    e->placement = qn_model_placement(model);
    e->caches = calloc(MAX(e->graph->n_caches, 1), sizeof(*e->caches));
    e->holders = calloc(e->graph->n_values, 1);
    for (Side side = 0; side < N_SIDES; side++)
        e->devices[side].device = qn_model_device(model, side);
    const bool is_split = e->devices[HOST].device && e->devices[OFFLOAD].device;
    if (is_split) e->carried = malloc(plan->value_bytes);
    if (!e->caches || !e->holders || (is_split && !e->carried)) return FAIL_MEMORY(err);

    TRY(make_caches(e, err));
    EACH_DEVICE(e)
    TRY(make_device_state(e, s, qn_model_weights(model, s - e->devices), threads, err));
    return QUERN_OK;
}

void qn_executor_free(Executor *e) {
    EACH_DEVICE(e) {
        s->device->backend->program_free(s->program);
        s->device->backend->buffer_free(s->device, s->values);
        s->device->backend->buffer_free(s->device, s->step);
    }
    for (CacheId id = 1; e->caches && id < e->graph->n_caches; id++) {
        Device *device = cache_device(e, id);
        if (e->caches[id]) device->backend->buffer_free(device, e->caches[id]);
    }
    free(e->caches);
    free(e->holders);
    free(e->carried);
}

void qn_executor_start(Executor *e, const Step *step) {
    const size_t size = step_bytes(step->n_rows, step->n_wanted, step->n_sequences, step->n_pages);
    e->step = step;
    EACH_DEVICE(e) s->device->backend->write(s->step, 0, step, size);
}

QuernStatus qn_executor_read(Executor *e, ValueId value, size_t offset, void *data, size_t size,
                             QuernError *err) {
    const DeviceState *s = &e->devices[e->holders[value] >> HOST & 1 ? HOST : OFFLOAD];
    if (e->failure.status) {
        if (err) *err = e->failure;
        return e->failure.status;
    }
    return s->device->backend->read(s->values, e->plan->offsets[value] + offset, data, size, err);
}

/* A device that has failed fails every later read. */
bool qn_executor_is_healthy(Executor *e) {
    float value;
    EACH_DEVICE(e) {
        if (s->device->backend->read(s->values, 0, &value, sizeof(value), NULL)) return false;
    }
    return !e->failure.status;
}

void qn_executor_write(Executor *e, ValueId value, size_t offset, const void *data, size_t size) {
    EACH_DEVICE(e)
    s->device->backend->write(s->values, e->plan->offsets[value] + offset, data, size);
    e->holders[value] = e->placement->in_use;
}

static void carry(Executor *e, ValueId value, Side to) {
    const Value *v = &e->graph->values[value];
    const DeviceState *s = &e->devices[to];
    const size_t size =
        sizeof(float) * v->width * (v->wanted_only ? e->step->n_wanted : e->step->n_rows);
    const Side from = to == HOST ? OFFLOAD : HOST;
    const bool is_only_elsewhere = e->holders[value] == 1 << from;
    if (!is_only_elsewhere) return;
    if (qn_executor_read(e, value, 0, e->carried, size, &e->failure)) return;
    s->device->backend->write(s->values, e->plan->offsets[value], e->carried, size);
    e->holders[value] |= 1 << to;
}

/* Whatever these ops read from before them is alive now, so it can all be carried over first. */
static void run_on(Executor *e, Side side, int first_op, int end_op) {
    for (const Op *op = e->graph->ops + first_op; op < e->graph->ops + end_op; op++) {
        ValueId inputs[MAX_INPUTS];
        for (int n = e->carried ? qn_op_inputs(op, inputs) : 0; n--;)
            carry(e, e->graph->values[inputs[n]].whole, side);
        e->holders[op->out] = 1 << side;
    }
    const DeviceState *s = &e->devices[side];
    if (!e->failure.status) s->device->backend->run(s->program, first_op, end_op);
}

void qn_execute(Executor *e, int first_op, int end_op) {
    const uint8_t *sides = e->placement->sides;
    for (int first = first_op, end = first; first < end_op; first = end) {
        while (end < end_op && sides[end] == sides[first]) end++;
        run_on(e, sides[first], first, end);
    }
}

void qn_executor_copy(Executor *e, StateKind kind, int to, int from) {
    for (CacheId id = 1; id < e->graph->n_caches; id++) {
        if (e->graph->caches[id].kind != kind) continue;
        const size_t size = cache_unit(e->plan, e->graph, id);
        cache_device(e, id)->backend->copy(e->caches[id], to * size, from * size, size);
    }
}
