#include "cost.h"

#include "graph/op_table.h"

void cost_add_pass(Cost *cost, const CostModel *model, int depth, int rows, int wanted) {
    const Graph *g = model->graph;
    OpCost pass = {0};
    const bool encodes = has_entry(g, ENTRY_ENCODER) && rows > 1;
    const EntryPoint *entry = &g->entries[encodes ? ENTRY_ENCODER : ENTRY_MAIN];
    for (const Op *op = g->ops + entry->first_op; op < g->ops + entry->end_op; op++) {
        const int n = g->values[op->out].wanted_only ? wanted : rows;
        if (n)
            qn_op_add_cost(&pass, g, op,
                           (Workload){n, depth + rows, model->key_bytes, model->value_bytes});
    }

    const DeviceLimits *limits = &model->limits;
    const double reading = pass.bytes / limits->bytes_per_second;
    const double computing =
        pass.int8_macs / limits->int8_macs_per_second + pass.f32_macs / limits->f32_macs_per_second;
    *(reading > computing ? &cost->memory_seconds : &cost->compute_seconds) +=
        MAX(reading, computing);
    cost->bytes += pass.bytes;
    cost->int8_macs += pass.int8_macs;
    cost->f32_macs += pass.f32_macs;
}
