/* The functions that are compiled once for each instruction set, and the data that they share.
 * Every version of a function gives the same bits; docs/architecture.md defines the arithmetic. */
#pragma once

#include "graph/cache_types.h"
#include "graph/plan.h"
#include "matrix.h"

/* Attention
 *
 * In a page each head has its keys and then its values, both as square tiles of PAGE positions by
 * SPAN dimensions. Keys are [dimension][position] and values [position][dimension], so that either
 * way a lane owns one sum. A tile of a scaled type ends with a 16-bit scale for each position.
 *
 * With q4_0 a value has dimensions i and i + 16 in the low and the high half of byte i. A key has
 * a word for each 8 dimensions, [word][position], with i and i + 4 in its byte i.
 *
 * A latent cache has only the keys. Their tiles are transposed into those of values as they are
 * used, which all the query heads share. */

_Static_assert((int)PAGE == (int)SPAN, "cache tiles are square");

typedef struct History {
    uint8_t *keys, *values; /* one head's, in page 0 */
    TypeId key_type, value_type;
    size_t page_bytes;
    const int32_t *pages;
    int key_size, value_size;
    bool latent; /* the values are the keys, in their type and layout */
} History;

static inline size_t tile_scales_at(TypeId type) {
    return PAGE * SPAN / 8 * cache_types[type].bits;
}

static inline size_t tile_bytes(TypeId type) {
    return tile_scales_at(type) + cache_types[type].scaled * PAGE * sizeof(uint16_t);
}

/* The padding keeps the rows of a tile out of each other's cache sets. */
enum { HEAD_STRIDE = MAX_LATENT_SIZE + 16 };
typedef float HeadRow[HEAD_STRIDE];

typedef struct Range {
    int first, end;
} Range;

/* A softmax over some positions: the largest score, and the sum of e^(score - max). */
typedef struct Softmax {
    float max, sum;
} Softmax;

enum {
    BUNDLE = 48, /* the most queries that go over a segment together */
    HEAD_SPANS = MAX_LATENT_SIZE / SPAN,
};

/* Thirty-two dimensions of a query, for keys of four bits. */
typedef struct QuerySpan {
    int8_t code[SPAN];
    float scale;
    int32_t sum; /* of the codes */
} QuerySpan;

/* Queries of one sequence against one segment. A query that sees none of it gets a sum of 0. */
typedef struct SegmentJob {
    History history;
    int segment, n_queries;
    Range seen[BUNDLE];                        /* positions */
    float score_limit;                         /* as in Attend */
    int reach;                                 /* of the biases; 0 if there are none */
    const float *biases[BUNDLE];               /* by distance, from -reach */
    int positions[BUNDLE];                     /* that distances are counted from */
    _Alignas(64) HeadRow queries[BUNDLE];      /* scaled */
    QuerySpan query_spans[BUNDLE][HEAD_SPANS]; /* the same, rounded, if the keys are q4_0 */

    Softmax softmax[BUNDLE];
    _Alignas(64) HeadRow weighted[BUNDLE];

    HeadRow scores[BUNDLE]; /* working space, as is the rest */
    float floats[HEAD_SPANS][PAGE * SPAN];
    uint8_t transposed[SEGMENT * SPAN * sizeof(float)]; /* a tile of each page */
} SegmentJob;

/* One head's whole history, of f32, and room for it as columns in fixed point. */
typedef struct WholeHead {
    History history;
    int n_keys;
    void *keys, *values;
} WholeHead;

enum { WHOLE_BUNDLE = 16 }; /* queries that go over it together */

typedef struct WholeJob {
    WholeHead head;
    int n_queries;
    float scale;
    const float *queries[WHOLE_BUNDLE];
    float *out[WHOLE_BUNDLE];

    /* Working space for each query: whole_stride() floats, and groups for its scores or itself. */
    float *floats;
    FixedTile *tiles;
} WholeJob;

/* It is padded as HEAD_STRIDE is. */
static inline size_t whole_stride(int n_keys) {
    return ROUND_UP(MAX(n_keys, MAX_HEAD_SIZE), PAGE) + 16;
}

/* Recurrences */

typedef struct ScanToken {
    const float *x, *step, *d; /* for a span of channels */
    const float *a;            /* laid out like the state */
    const float *b, *c;
    int size;
} ScanToken;

typedef struct SsdToken {
    const float *push, *decay; /* for a span of channels; the first is step * x */
    const float *b, *c;
    int size;
} SsdToken;

typedef struct DeltaToken {
    const float *query, *key, *value; /* the value is padded to whole spans */
    float alpha, beta, a, epsilon;
    int size;
} DeltaToken;

typedef struct WkvToken {
    WkvRule rule;
    const float *r, *k, *v, *w, *a; /* one head's, with zeros up to whole spans */
    const float *bonus, *k_k, *k_a; /* likewise */
    int size;
} WkvToken;

typedef struct NormArgs {
    const float *weight, *bias;
    bool centered;
    float epsilon;
} NormArgs;

typedef struct Kernels {
    const char *isa;
    MatrixKernels matrix;
    bool bf16_dot; /* products take BF16_PAIRS, and then give bits of their own */

    void (*norm)(float *out, const float *in, int n, const NormArgs *norm);
    /* x = activation(x) * times, where `times` may be NULL; n is a multiple of SPAN. */
    void (*activate)(float *x, const float *times, size_t n, Activation activation, Curve curve);
    void (*softmax)(float *x, int n); /* x needs room for n rounded up to a span */
    void (*prepare)(const Input *out, int row, const float *in, int n);

    /* Both outputs need room for n rounded up to a span. */
    void (*angles)(float *cosines, float *sines, const float *frequencies, int n, int position,
                   float scale);
    void (*rotate)(float *head, const float *cosines, const float *sines, int n, bool adjacent);
    void (*narrow)(uint16_t out[SPAN], const float in[SPAN]);

    void (*attend)(SegmentJob *job);
    /* Folds a later segment into a running result of n values, padded to a span. */
    void (*merge)(Softmax *total, float *out, Softmax part, const float *weighted, int n);

    /* The first fills in a head's keys and values, which the second reads. */
    void (*round_whole)(const WholeHead *head);
    void (*attend_whole)(const WholeJob *job);

    /* One token's step. A scan's state is [size][SPAN]; a delta's [span of values][key][SPAN]. */
    void (*scan)(float *out, float *state, const ScanToken *token);
    void (*ssd)(float *out, float *state, const SsdToken *token); /* its state is as a scan's */
    /* Turns whole spans of raw steps into Ssd's, and rates `a` into decays. */
    void (*ssd_rates)(float *steps, float *a, int n, float min_step, float max_step);
    void (*delta)(float *out, float *state, const DeltaToken *token);
    /* Its state is as a delta's. It leaves out the norm, and returns the b of WkvRule. */
    float (*wkv)(float *out, float *state, const WkvToken *token);

    /* Loops that find the machine's limits. Each returns the bytes or multiply-adds that it did. */
    double (*read_peak)(const uint8_t *data, size_t size, int streams);
    double (*int8_peak)(void), (*f32_peak)(void);
} Kernels;

/* Fills the table for an instruction set; NULL picks the best that this CPU has. */
QuernStatus qn_cpu_kernels(Kernels *kernels, const char *isa, QuernError *err);

#define DECLARE_ISA(isa)                                                                           \
    void qn_cpu_rows_##isa(Kernels *), qn_cpu_attend_##isa(Kernels *),                             \
        qn_cpu_curves_##isa(Kernels *), qn_cpu_wkv_##isa(Kernels *),                               \
        qn_cpu_whole_##isa(Kernels *), qn_cpu_limits_##isa(Kernels *)
DECLARE_ISA(scalar);
DECLARE_ISA(avx2);
DECLARE_ISA(avx512);
DECLARE_ISA(neon);
