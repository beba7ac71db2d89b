/* What the host tells a GPU's kernels. This file is C, CUDA and GLSL, whose layouts agree as long
 * as each record has its 64-bit members first and a size that is a multiple of eight bytes.
 *
 * Kernels reach memory by address. An address of 0 means none. */
#ifndef QN_GPU_ARGS_H
#define QN_GPU_ARGS_H

#ifdef VULKAN
#define uint32_t uint
#define RECORD(name) struct name
#else
#include <stdint.h>
#define RECORD(name)                                                                               \
    typedef struct name name;                                                                      \
    struct name
#endif

#define THREADS 128      /* in a workgroup; every device allows that many */
#define FEW_ROWS 16      /* up to this many rows, each gets the bits that it would get alone */
#define TILE_PAIRS 32    /* pairs of weight rows in a workgroup of the tile shader */
#define TILE_ITEMS 64    /* and rows of input */
#define COOP_THREADS 256 /* the same for cooperative matrices */
#define COOP_PAIRS 64
#define COOP_ITEMS 128
#define COOP_SHARED 20480 /* bytes */
#define MAX_SPLIT 64      /* parts that a query's history is shared out in */

/* What every kernel gets. The addresses after `args` lie in the Step. */
RECORD(Push) {
    uint64_t args, rows, wanted, firsts, pages;
    uint32_t first_group; /* a grid may take several dispatches */
    uint32_t wanted_only; /* the op runs for the wanted rows */
};

/* A value, as one op sees it. */
RECORD(Rows) {
    uint64_t address;
    uint32_t stride; /* in floats */
    uint32_t picked; /* the op's rows are the wanted ones among these */
};

/* Units of one size, such as rows or pages, in as many pieces as the device's limits ask for. */
RECORD(Spread) {
    uint64_t first, table; /* the first piece, and the addresses of them all */
    uint32_t per_piece, stride;
};

RECORD(NormRecord) {
    uint64_t weight, bias;
    uint32_t centered;
    float epsilon;
};

RECORD(EmbedArgs) {
    Spread tokens, positions, segments;
    Rows result;
    uint32_t width;
    float scale;
};

RECORD(NormOpArgs) {
    Rows source, gate, residual, result;
    NormRecord norm;
    uint32_t group, n_groups;
    float scale, unused;
};

RECORD(GatherArgs) {
    Rows source, result;
    uint64_t order;
    uint32_t width, size;
};

/* One part, which starts at `first` in the result; or with `times`, the two of a gate. */
RECORD(ClampArgs) {
    Rows source, times, result;
    float low, high, times_low, times_high;
    uint32_t width, first;
};

RECORD(PoolArgs) {
    Rows source, result;
    uint32_t width, pooling;
};

RECORD(RouteArgs) {
    Rows source, result;
    uint64_t selection_bias, expert_scales;
    uint32_t n_experts, n_chosen, scoring, normalized;
    float scale, unused;
};

/* Products. An item is a row, or one of its chosen experts: row * n_chosen + rank.
 *
 * A prepared input is 16 bytes that start with the power of two that brings it into the range of
 * halves. For each span it then has room for its floats, its int8 codes, and four floats that start
 * with the codes' scale and the scaled sums of their two halves, in an order of the back end's. */
#define FORM_CODES 1
#define FORM_FLOATS 2
#define FORM_HALVES 4
#define INPUT_BYTES(n_spans) (16 + (n_spans) * (128 + 32 + 16))

RECORD(PrepareArgs) {
    Rows source;
    NormRecord norm;
    uint64_t inputs;
    uint32_t cols, per_row, forms;
    uint32_t n_shares; /* workgroups for each input; only 1 finds the power of two */
};

RECORD(PartArgs) {
    Spread matrix;
    Rows extra;
    uint64_t bias;
    uint32_t first_row, unused; /* within an expert */
};

/* Weight rows go in pairs: a gate and what it multiplies, or two neighbours of `a`. */
RECORD(ProductArgs) {
    PartArgs a, b;
    Rows result, times, residual, routes;
    uint64_t inputs, order, tiles; /* the last two from the group shader */
    uint32_t n_spans, n_items, n_chosen, inputs_per_row;
    uint32_t n_outputs, n_pairs, first_output, expert_rows;
    uint32_t gated, activation, times_step;
    float scale, limit, linear, above, below;
};

RECORD(GroupArgs) {
    Rows routes;
    uint64_t order, tiles; /* items by expert; a uvec4 (expert, first, count) for each tile */
    uint32_t n_items, n_chosen, n_experts, n_tiles, tile_items, unused;
};

RECORD(CombineArgs) {
    Rows source, routes, residual, result;
    uint32_t width, n_chosen;
};

/* Attention */

RECORD(CacheArgs) {
    Spread pages;
    uint32_t key_bytes, value_bytes; /* of one head in a page */
    uint32_t kind, n_heads;
};

/* A RopePairs. */
RECORD(AxisArgs) {
    uint32_t first, end, step, unused;
};

RECORD(StoreArgs) {
    Rows source, result;
    CacheArgs cache;
    NormRecord query_norm, key_norm, value_norm;
    uint64_t frequencies, long_frequencies;
    AxisArgs y, x;
    uint32_t n_queries, size, query_stride, n_pairs, pair_distance;
    float scale;
};

/* A part is a vec4 that starts with its softmax's largest score and sum, and then its weighted
 * values. They are stored by row, head and part. */
RECORD(AttendArgs) {
    Rows source, gates, result;
    CacheArgs cache;
    uint64_t parts, sinks;
    uint32_t n_rows, n_queries, size, window, bidirectional;
    uint32_t n_tiles, by_row, n_parts;
    uint32_t first_block,
        end_block; /* of THREADS positions; later ranges add to the first's part */
    float scale, unused;
};

/* Recurrences */

RECORD(StateArgs) {
    Spread slots;
    uint64_t offset;
    uint32_t state_floats, input_floats, unit_floats, rollback, unused;
    uint32_t replay; /* only bring rewound sequences back to where they were cut */
};

RECORD(ConvArgs) {
    StateArgs state;
    Rows source, result;
    uint64_t taps, bias;
    uint32_t channels, ring;
};

RECORD(ScanArgs) {
    StateArgs state;
    Rows x, step, b, c, gate, result;
    uint64_t a, d;
    uint32_t channels, unused;
};

RECORD(DeltaArgs) {
    StateArgs state;
    Rows source, alpha, beta, result;
    uint64_t a, alpha_bias;
    uint32_t n_keys, n_values;
    float epsilon, unused;
};

#define LIMIT_READ 0
#define LIMIT_F32 1
#define LIMIT_INT8 2
#define LIMIT_ROUNDS 64 /* 16-byte loads by each invocation, or rounds of LIMIT_MACS */
#define LIMIT_MACS 256

RECORD(LimitArgs) {
    uint64_t data;
};

#endif
