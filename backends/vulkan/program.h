/* Programs, and what the files that record ops work with. */
#pragma once

#include "gpu.h"
#include "graph/step.h"

/* All that a recording assumes. Tokens, positions and pages it reads from the step as it runs. */
typedef struct Shape {
    int first_op, end_op;
    int n_rows, n_wanted, n_sequences;
    int n_blocks; /* of THREADS positions: a power of two that covers the longest sequence */
} Shape;

typedef struct Recorder {
    Gpu *gpu;
    const Bindings *bound;
    Shape shape;
    uint64_t scratch;
    VkCommandBuffer commands;
    Push push;
    uint64_t args_address; /* where `args` will be uploaded */
    uint8_t *args;
    size_t args_size;

    const Op *op;
    int n_rows; /* the op's */
} Recorder;

/* An op records its dispatches, with a barrier between those that depend on each other. It may say
 * how much scratch it needs for up to so many rows. */
typedef struct GpuOp {
    void (*record)(Recorder *r);
    size_t (*scratch)(const Graph *graph, const Op *op, size_t n_rows);
} GpuOp;

extern const GpuOp qn_vk_embed, qn_vk_norm, qn_vk_route, qn_vk_pool, qn_vk_product, qn_vk_store,
    qn_vk_attend, qn_vk_conv, qn_vk_scan, qn_vk_delta;

/* Positions that one dispatch of attention covers. The software driver gives up on a shader
 * after 65,535 rounds of its loops. */
enum { BLOCKS_AT_ONCE = 32 };

typedef struct GpuProgram GpuProgram;

size_t qn_vk_program_bytes(const Graph *graph, const Capacity *capacity);
QuernStatus qn_vk_program_new(Gpu *gpu, GpuProgram **out, const Bindings *bindings,
                              QuernError *err);
void qn_vk_program_free(GpuProgram *program);
Gpu *qn_vk_program_gpu(const GpuProgram *program);
void qn_vk_run(GpuProgram *program, int first_op, int end_op);

void qn_vk_launch(Recorder *r, Kernel kernel, const void *args, size_t size, size_t n_groups);
#define LAUNCH(r, kernel, args, n_groups) qn_vk_launch(r, kernel, &(args), sizeof(args), n_groups)

static inline uint32_t width_of(const Recorder *r, ValueId id) {
    return r->bound->graph->values[id].width;
}

static inline Rows rows_of(const Recorder *r, ValueId id) {
    if (!id) return (Rows){0};
    const Value *value = &r->bound->graph->values[id];
    const uint64_t start = ((const Region *)r->bound->values)->spread.first;
    return (Rows){start + r->bound->plan->offsets[value->whole] + value->first * sizeof(float),
                  width_of(r, value->whole), r->push.wanted_only && !value->wanted_only};
}

static inline const GpuWeight *weight_of(const Recorder *r, WeightId id) {
    return (const GpuWeight *)r->bound->weights[id];
}

static inline Spread spread_of(const Recorder *r, WeightId id) {
    return id ? weight_of(r, id)->region->spread : (Spread){0};
}

static inline uint32_t type_of(const Recorder *r, WeightId id) {
    return id ? weight_of(r, id)->type->id : TYPE_F32;
}

static inline uint64_t vector_of(const Recorder *r, WeightId id) {
    return spread_of(r, id).first;
}

static inline NormRecord norm_of(const Recorder *r, Norm norm) {
    return (NormRecord){vector_of(r, norm.weight), vector_of(r, norm.bias), norm.centered,
                        norm.epsilon};
}

static inline Spread cache_of(const Recorder *r, int layer) {
    return ((const Region *)r->bound->caches[layer])->spread;
}
