/* The least work that a model's passes take, and so the most speed that a machine could give. */
#pragma once

#include "graph/devices.h"
#include "graph/graph.h"

typedef struct Cost {
    double bytes, int8_macs, f32_macs;
    double memory_seconds, compute_seconds; /* each pass adds to the one that bounds it */
} Cost;

typedef struct CostModel {
    const Graph *graph;
    double key_bytes, value_bytes; /* of one dimension in the KV cache */
    DeviceLimits limits;
} CostModel;

/* Adds one pass that appends `rows` tokens to a sequence of `depth`, and wants the outputs of
 * the last `wanted`. */
void cost_add_pass(Cost *cost, const CostModel *model, int depth, int rows, int wanted);
