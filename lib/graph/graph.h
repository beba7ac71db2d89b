/* A model as a flat list of coarse ops, built once and run with any number of rows on any back end.
 *
 * Ops read and write values, which hold one row of floats per token. Values and weights are named
 * by number, and 0 means none, so an op's optional parts can be left out of its initializer. */
#pragma once

#include "base/error.h"
#include "quant/types.h"

typedef int ValueId;
typedef int WeightId;

enum {
    MAX_PARTS = 3,       /* weights in one linear op */
    MAX_HEAD_SIZE = 512, /* any even size up to this */
    MAX_NAME = 64,
};

/* How ops read a weight, which decides how a back end stores it. */
typedef enum WeightUse {
    USE_VECTOR = 1, /* a norm, bias or table of constants; reaches the back end as F32 */
    USE_LOOKUP = 2, /* a row at a time */
    USE_MATRIX = 4, /* in a product */
} WeightUse;

typedef struct Weight {
    char name[MAX_NAME];
    const WeightType *type;
    int cols, rows;
    unsigned uses;      /* filled in as ops are added */
    const void *origin; /* tells the loader where the data is; NULL for a constant */
    float *constant;    /* owned by the graph */
} Weight;

typedef struct Value {
    int width;
    bool wanted_only; /* has rows only for the tokens whose logits are wanted */
} Value;

typedef struct Norm {
    WeightId weight, bias; /* no weight, no norm */
    bool centered;         /* LayerNorm rather than RMSNorm */
    float epsilon;
} Norm;

/* The row of `tokens` for each token, plus the row of `positions` for its position. */
typedef struct Embed {
    WeightId tokens, positions;
} Embed;

typedef enum Activation { ACT_NONE, ACT_SILU, ACT_GELU_TANH } Activation;

/* Normalizes the input, multiplies it by each part and adds that part's bias. The results lie side
 * by side and go through the activation; or, if gated, the output is activation(first) * second.
 * The residual is added last. */
typedef struct Linear {
    ValueId in;
    Norm norm;
    struct LinearPart {
        WeightId weight, bias;
    } parts[MAX_PARTS];
    Activation activation;
    bool gated;
    ValueId residual;
} Linear;

typedef struct Heads {
    int n_query, n_kv, size;
} Heads;

typedef struct Rope {
    WeightId frequencies; /* radians per position for each rotated pair; none, no rotation */
    bool adjacent;        /* pairs are (2i, 2i + 1) rather than (i, i + number of pairs) */
    float scale;          /* multiplies cosines and sines */
} Rope;

/* Takes queries, keys and values side by side. Normalizes each query and key head, rotates it, and
 * stores the keys and values in the layer's cache. The output is the queries. */
typedef struct RopeStore {
    ValueId in;
    Heads heads;
    Norm query_norm, key_norm;
    Rope rope;
} RopeStore;

/* Causal attention of the queries over the layer's cache. */
typedef struct Attend {
    ValueId in;
    Heads heads;
    float scale; /* multiplies the scores */
    int window;  /* the most positions that a query sees, its own included; 0: all */
} Attend;

typedef enum OpKind { OP_EMBED, OP_LINEAR, OP_ROPE_STORE, OP_ATTEND, N_OP_KINDS } OpKind;

typedef struct Op {
    OpKind kind;
    char name[MAX_NAME]; /* "blk.3.ffn_out" in a layer, "logits" outside */
    int layer;           /* -1 outside the layers */
    ValueId out;
    union {
        Embed embed;
        Linear linear;
        RopeStore rope_store;
        Attend attend;
    };
} Op;

/* What a sequence keeps in a layer between steps. */
typedef enum StateKind { STATE_NONE, STATE_FULL } StateKind;

/* A run of ops that reads one value from before it, so that any range of layers can run alone. */
typedef struct Layer {
    int first_op, end_op;
    ValueId in, out;
    StateKind state;
    Heads heads;
} Layer;

typedef struct Graph {
    Op *ops;
    Layer *layers;
    Value *values;   /* entry 0 is unused */
    Weight *weights; /* likewise */
    int n_ops, n_layers, n_values, n_weights;
    ValueId logits;
    int vocab_size;
    int max_positions; /* rows in the table of positions; 0 if there is none */

    bool in_layer;
    QuernError failure;
} Graph;

/* Building starts from a zeroed Graph. The first failure, such as a shape that does not fit, is
 * kept for qn_graph_finish() and turns later calls into no-ops, so a forward pass checks nothing.
 */

/* Gives the same id for the same origin, which ties weights. */
WeightId qn_graph_weight(Graph *g, const char *name, const WeightType *type, int cols, int rows,
                         const void *origin);
WeightId qn_graph_constant(Graph *g, const char *name, const float *values, int n);

void qn_graph_begin_layer(Graph *g, ValueId in);
void qn_graph_end_layer(Graph *g, ValueId out);

ValueId qn_embed(Graph *g, const char *name, Embed op);
ValueId qn_linear(Graph *g, const char *name, Linear op);
ValueId qn_rope_store(Graph *g, const char *name, RopeStore op);
ValueId qn_attend(Graph *g, const char *name, Attend op);

/* Ops after the last one that stores state are marked to run for the wanted rows only. */
QuernStatus qn_graph_finish(Graph *g, ValueId logits, QuernError *err);
void qn_graph_free(Graph *g);

static inline int linear_parts(const Linear *op) {
    int n = 0;
    while (n < MAX_PARTS && op->parts[n].weight) n++;
    return n;
}

/* Whether a matrix can have this type. */
static inline bool multiplies(const WeightType *type) {
    return type->unpack || type->id == TYPE_F32 || type->id == TYPE_F16 || type->id == TYPE_BF16;
}
