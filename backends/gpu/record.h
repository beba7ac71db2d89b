/* Turns ops into launches of kernels, as far as that is the same on every GPU back end. */
#pragma once

#include "args.h"
#include "graph/backend.h"
#include "graph/step.h"

/* The kernels that take the same arguments and the same grid everywhere. */
typedef enum KernelId {
    KERNEL_CLAMP,
    KERNEL_COMBINE,
    KERNEL_CONV,
    KERNEL_DELTA,
    KERNEL_EMBED,
    KERNEL_GATHER,
    KERNEL_GROUP,
    KERNEL_MERGE,
    KERNEL_NORM,
    KERNEL_POOL,
    KERNEL_ROUTE,
    KERNEL_SCAN,
    KERNEL_STORE,
    N_SHARED_KERNELS
} KernelId;

/* A kernel, and the constants that it is specialized for. */
typedef struct Kernel {
    uint32_t id, type_a, type_b, size, count;
} Kernel;

/* What a back end's DeviceBuffer starts with. */
typedef struct GpuBuffer {
    Spread spread;
    uint8_t *copy; /* if not NULL, gets what is written */
} GpuBuffer;

typedef struct GpuWeight {
    GpuBuffer *buffer;
    const WeightType *type;
} GpuWeight;

/* All that a recording assumes. Tokens, positions and pages it reads from the step as it runs. */
typedef struct Shape {
    int first_op, end_op;
    int n_rows, n_wanted, n_sequences;
    int n_blocks; /* of THREADS positions: a power of two that covers the longest sequence */
} Shape;

/* Each of a device's ranges of ops keeps recordings of this many shapes. Speculation alone takes
 * one for each of 16 draft lengths. */
enum { N_SHAPES = 48 };

static inline int recording_count(const Bindings *bound) {
    return bound->n_ranges * N_SHAPES;
}

typedef struct Recording {
    Shape shape;
    uint64_t n_freed_weights; /* when it was made; it may point at one freed since */
    uint64_t ticket;          /* grows with each run; 0 if it is empty */
} Recording;

/* A back end extends this. */
typedef struct Recorder Recorder;
struct Recorder {
    void (*launch)(Recorder *r, Kernel kernel, const void *args, size_t size, size_t n_groups);
    void (*barrier)(Recorder *r); /* between launches that depend on each other */
    void (*product)(Recorder *r);
    void (*attend)(Recorder *r);
    uint32_t team; /* lanes that work together */

    const Bindings *bound;
    Shape shape;
    uint64_t scratch;
    Push push;
    const Op *op;
    int n_rows; /* the op's */
};

#define LAUNCH(r, kernel, args, n_groups) (r)->launch(r, kernel, &(args), sizeof(args), n_groups)

/* record.c */
int qn_gpu_blocks(int length);
size_t qn_gpu_scratch_bytes(const Graph *graph, const Capacity *capacity);
Shape qn_gpu_shape(const Bindings *bound, int first_op, int end_op);

/* The index of this shape's recording, or else of the one of its range that has waited longest. */
int qn_gpu_find(const Bindings *bound, const Recording *recordings, Shape shape);
bool qn_gpu_is_current(const Recording *recording, Shape shape, uint64_t n_freed_weights);

/* Launches the ops of r->shape. */
void qn_gpu_record(Recorder *r);

/* rows.c and states.c */
void qn_gpu_embed(Recorder *r);
void qn_gpu_norm(Recorder *r);
void qn_gpu_route(Recorder *r);
void qn_gpu_gather(Recorder *r);
void qn_gpu_clamp(Recorder *r);
void qn_gpu_pool(Recorder *r);
void qn_gpu_conv(Recorder *r);
void qn_gpu_scan(Recorder *r);
void qn_gpu_delta(Recorder *r);

/* attention.c */
Kernel qn_gpu_cache_kernel(const Recorder *r, uint32_t id, Heads heads);
StoreArgs qn_gpu_store_args(const Recorder *r, const Op *op);
void qn_gpu_store(Recorder *r);
size_t qn_gpu_attend_scratch(const Op *op, size_t n_rows);

/* Many rows go in tiles of several, unless most neighbours are of different sequences. */
static inline bool attends_by_row(int n_rows, int n_sequences) {
    return n_rows <= FEW_ROWS || 4 * n_sequences > n_rows;
}

/* All but the tiles, which qn_gpu_attend_tiles() sets for so many queries in each. */
AttendArgs qn_gpu_attend_args(const Recorder *r);
void qn_gpu_attend_tiles(AttendArgs *args, uint32_t tile_queries);
void qn_gpu_merge(Recorder *r, const AttendArgs *args);

/* products.c. A linear op is one expert, which every row chooses. */
typedef struct ProductLayout {
    uint32_t n_experts, n_chosen, cols, inputs_per_row;
    size_t n_items, n_tiles;
    size_t order_at, tiles_at, held_at, size; /* in the scratch, after the prepared inputs */
} ProductLayout;

ProductLayout qn_gpu_product_layout(const Graph *graph, const Op *op, size_t n_rows);
bool qn_gpu_takes_halves(const Recorder *r, const ProductLayout *l);
PrepareArgs qn_gpu_prepare_args(const Recorder *r, const ProductLayout *l);
ProductArgs qn_gpu_product_args(const Recorder *r, const ProductLayout *l, int part);

/* Cuts the items into tiles, by expert if they are routed, and returns the number of those. */
size_t qn_gpu_group(Recorder *r, const ProductLayout *l, uint32_t tile_items);

/* Does nothing unless the op is of combined experts. */
void qn_gpu_combine(Recorder *r, const ProductLayout *l);

/* The part whose rows go with this one's: what a gate multiplies, or its own. */
static inline const struct LinearPart *partner(const Linear *op, int part) {
    return &op->parts[op->gated ? linear_parts(op) - 1 : part];
}

static inline uint32_t width_of(const Recorder *r, ValueId id) {
    return r->bound->graph->values[id].width;
}

static inline Rows rows_of(const Recorder *r, ValueId id) {
    if (!id) return (Rows){0};
    const Value *value = &r->bound->graph->values[id];
    const uint64_t start = ((const GpuBuffer *)r->bound->values)->spread.first;
    return (Rows){start + r->bound->plan->offsets[value->whole] + value->first * sizeof(float),
                  width_of(r, value->whole), r->push.wanted_only && !value->wanted_only};
}

static inline const GpuWeight *weight_of(const Recorder *r, WeightId id) {
    return (const GpuWeight *)r->bound->weights[id];
}

static inline Spread spread_of(const Recorder *r, WeightId id) {
    return id ? weight_of(r, id)->buffer->spread : (Spread){0};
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

static inline Spread cache_of(const Recorder *r, CacheId id) {
    return ((const GpuBuffer *)r->bound->caches[id])->spread;
}
