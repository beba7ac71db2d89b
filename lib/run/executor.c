#include "run/executor.h"

#include <assert.h>
#include <stdlib.h>

/* Loops with `s`. */
#define EACH_DEVICE(e)                                                                             \
    for (DeviceState *s = (e)->devices; s < (e)->devices + MAX_DEVICES; s++)                       \
        if (s->device)

/* Another entry's cache is empty, but back ends want a buffer for each. */
enum { LEAST_CACHE_BYTES = 256 };

static QuernStatus make_caches(Executor *e, QuernError *err) {
    for (CacheId id = 1; id < e->graph->n_caches; id++) {
        Device *device = cache_device(e, id);
        const size_t unit = cache_unit(e->plan, e->graph, id);
        const size_t size = unit ? cache_bytes(e->plan, e->graph, id) : LEAST_CACHE_BYTES;
        const CacheId borrowed = e->graph->caches[id].borrowed;
        if (borrowed)
            e->caches[id] = e->lender->caches[borrowed];
        else
            TRY(device->backend->buffer_new(device, &e->caches[id], size, unit ? unit : size, err));
    }
    return QUERN_OK;
}

/* The end of the run of ops, from `first` up to at most `limit`, that lie on one device and in
 * one entry. */
static int range_end(const Executor *e, int first, int limit) {
    const uint8_t *op_devices = e->placement->op_devices;
    for (const EntryPoint *entry = e->graph->entries; entry < e->graph->entries + N_ENTRIES;
         entry++)
        if (entry->end_op > first) limit = MIN(limit, entry->end_op);
    int end = first + 1;
    while (end < limit && op_devices[end] == op_devices[first]) end++;
    return end;
}

static QuernStatus list_ranges(const Executor *e, DeviceState *s, int device, QuernError *err) {
    s->ranges = calloc(DIV_UP(e->graph->n_ops, 2) + N_ENTRIES, sizeof(OpRange));
    if (!s->ranges) return FAIL_MEMORY(err);
    for (int first = 0, end; first < e->graph->n_ops; first = end) {
        end = range_end(e, first, e->graph->n_ops);
        if (e->placement->op_devices[first] == device)
            s->ranges[s->n_ranges++] = (OpRange){first, end};
    }
    return QUERN_OK;
}

static QuernStatus make_device_state(Executor *e, const QuernModel *model, int device, Pools pools,
                                     QuernError *err) {
    DeviceState *s = &e->devices[device];
    const Backend *backend = s->device->backend;
    const Plan *plan = e->plan;
    TRY(list_ranges(e, s, device, err));
    TRY(backend->buffer_new(s->device, &s->values, plan->value_bytes, plan->value_bytes, err));
    TRY(backend->buffer_new(s->device, &s->step, plan->step_bytes, plan->step_bytes, err));
    const Bindings bindings = {
        .graph = e->graph,
        .plan = plan,
        .ranges = s->ranges,
        .n_ranges = s->n_ranges,
        .weights = qn_model_weights(model, device),
        .caches = e->caches,
        .values = s->values,
        .step = s->step,
        .pools = pools,
    };
    return backend->program_new(s->device, &s->program, &bindings, err);
}

QuernStatus qn_executor_init(Executor *e, const QuernModel *model, const Plan *plan, Pools pools,
                             QuernError *err) {
    e->graph = qn_model_graph(model);
    e->plan = plan;
    e->placement = qn_model_placement(model);
    e->caches = calloc(MAX(e->graph->n_caches, 1), sizeof(*e->caches));
    e->holders = calloc(e->graph->n_values, sizeof(*e->holders));
    for (int i = 0; i < e->placement->n_devices; i++)
        e->devices[i].device = qn_model_device(model, i);
    const bool is_split = __builtin_popcount(e->placement->in_use) > 1;
    if (is_split) e->carried = malloc(plan->value_bytes);
    if (!e->caches || !e->holders || (is_split && !e->carried)) return FAIL_MEMORY(err);

    TRY(make_caches(e, err));
    for (int i = 0; i < e->placement->n_devices; i++)
        if (e->devices[i].device) TRY(make_device_state(e, model, i, pools, err));
    return QUERN_OK;
}

void qn_executor_free(Executor *e) {
    EACH_DEVICE(e) {
        s->device->backend->program_free(s->program);
        s->device->backend->buffer_free(s->device, s->values);
        s->device->backend->buffer_free(s->device, s->step);
        free(s->ranges);
    }
    for (CacheId id = 1; e->caches && id < e->graph->n_caches; id++) {
        Device *device = cache_device(e, id);
        if (e->caches[id] && !e->graph->caches[id].borrowed)
            device->backend->buffer_free(device, e->caches[id]);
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
    if (e->failure.status) {
        if (err) *err = e->failure;
        return e->failure.status;
    }
    /* The host comes first, and is the cheapest to read. */
    assert(e->holders[value]);
    const DeviceState *s = &e->devices[__builtin_ctz(e->holders[value])];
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

static void carry(Executor *e, ValueId value, int to) {
    if (!e->holders[value] || has_device(e->holders[value], to)) return;
    const Value *v = &e->graph->values[value];
    const size_t n_rows = v->wanted_only ? e->step->n_wanted : e->step->n_rows;
    const size_t size = n_rows * v->width * sizeof(float);
    if (qn_executor_read(e, value, 0, e->carried, size, &e->failure)) return;
    const DeviceState *s = &e->devices[to];
    s->device->backend->write(s->values, e->plan->offsets[value], e->carried, size);
    e->holders[value] |= only_device(to);
}

/* Whatever these ops read from before them is alive now, so it can all be carried over first. */
static void run_range(Executor *e, int first_op, int end_op) {
    const int device = e->placement->op_devices[first_op];
    for (const Op *op = e->graph->ops + first_op; op < e->graph->ops + end_op; op++) {
        ValueId inputs[MAX_INPUTS];
        for (int n = e->carried ? qn_op_inputs(op, inputs) : 0; n--;)
            carry(e, e->graph->values[inputs[n]].whole, device);
        e->holders[op->out] = only_device(device);
    }
    const DeviceState *s = &e->devices[device];
    if (!e->failure.status) s->device->backend->run(s->program, first_op, end_op);
}

void qn_execute(Executor *e, int first_op, int end_op) {
    for (int first = first_op, end; first < end_op; first = end) {
        end = range_end(e, first, end_op);
        run_range(e, first, end);
    }
}

void qn_executor_copy(Executor *e, StateKind kind, int to, int from) {
    for (CacheId id = 1; id < e->graph->n_caches; id++) {
        const size_t size = cache_unit(e->plan, e->graph, id);
        if (e->graph->caches[id].kind != kind || e->graph->caches[id].borrowed || !size) continue;
        cache_device(e, id)->backend->copy(e->caches[id], to * size, from * size, size);
    }
}
