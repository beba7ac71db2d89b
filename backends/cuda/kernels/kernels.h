/* What the host code knows of the kernels. Each takes a Push and one record of arguments. */
#pragma once

#include "backends/gpu/args.h"
#include "graph/graph.h"

typedef struct CudaKernel {
    const void *function;
    int threads;
} CudaKernel;

enum { WARP = 32, PRODUCT_WARPS = 8, PRODUCT_THREADS = PRODUCT_WARPS * WARP };

// clang-format off
#define EACH_KERNEL(K) \
    K(embed) K(norm) K(route) K(gather) K(clamp) K(pool) K(group) K(combine) K(store) K(merge) \
    K(conv) K(scan) K(delta_small) K(delta_large) K(attend_floats) K(attend_halves) \
    K(prepare) K(matvec_1) K(matvec_4) K(matvec_16) K(tile) K(limit_read) K(limit_f32) K(limit_tensor)
// clang-format on

#ifdef __cplusplus
#define DECLARE_KERNEL(name) extern "C" const CudaKernel qn_cuda_##name;
#else
#define DECLARE_KERNEL(name) extern const CudaKernel qn_cuda_##name;
#endif
EACH_KERNEL(DECLARE_KERNEL)

/* The shared kernels' arguments, with the constants that another back end compiles in. */
#define SPECIALIZED(Name, Args)                                                                    \
    typedef struct Name {                                                                          \
        uint32_t type_a, type_b, size, count;                                                      \
        Args args;                                                                                 \
    } Name
SPECIALIZED(EmbedJob, EmbedArgs);
SPECIALIZED(NormJob, NormOpArgs);
SPECIALIZED(RouteJob, RouteArgs);
SPECIALIZED(GatherJob, GatherArgs);
SPECIALIZED(ClampJob, ClampArgs);
SPECIALIZED(PoolJob, PoolArgs);
SPECIALIZED(GroupJob, GroupArgs);
SPECIALIZED(CombineJob, CombineArgs);
SPECIALIZED(StoreJob, StoreArgs);
SPECIALIZED(AttendJob, AttendArgs);
SPECIALIZED(ConvJob, ConvArgs);
SPECIALIZED(ScanJob, ScanArgs);
SPECIALIZED(DeltaJob, DeltaArgs);

enum { SMALL_DELTA = 128 }; /* the largest head of delta_small */

/* All the parts of a product, which one launch works through. */
typedef struct ProductJob {
    ProductArgs parts[MAX_PARTS];
    uint32_t types[MAX_PARTS][2];
    uint32_t n_parts;
    uint32_t n_tasks;     /* over all parts: pairs, or tiles of COOP_PAIRS */
    uint32_t blocks_each; /* matvec's for some items, or tile's for one task */

    /* The rest is for the matvec kernels. */
    PrepareArgs input; /* if it has any forms, each block prepares its item in shared memory */
    StoreJob store;    /* if it has a result, the rope_store op that comes next */
} ProductJob;

/* After its first 16 bytes a prepared input has, for all spans: the codes' first halves, their
 * second halves, the scales, and then the floats or halves. So lanes read neighbouring bytes. */
#define CODES_BYTES(n_spans) (16 + (n_spans)*48)

/* Rows of halves in shared memory are 16 bytes longer than they need be, which puts any eight in
 * different banks. */
#define PADDED_ROW(n_halves) (2 * (n_halves) + 16)

enum {
    TILE_SPANS = 2, /* in a step along the rows */
    TILE_ROW = PADDED_ROW(TILE_SPANS * SPAN),
    TILE_SHARED = (2 * COOP_PAIRS + 2 * COOP_ITEMS) * TILE_ROW,
};

/* In attend_halves a warp has 16 queries, and a block so many dimensions of the values. */
enum { WARP_QUERIES = 16, MAX_QUERIES = THREADS / WARP * WARP_QUERIES, VALUE_SLICE = 128 };
#define ATTEND_SHARED(size, n_queries)                                                             \
    (MAX_QUERIES * 16 + ((n_queries) + PAGE) * PADDED_ROW(size) + PAGE * PADDED_ROW(VALUE_SLICE))
