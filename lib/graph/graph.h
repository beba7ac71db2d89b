/* A model as a flat list of coarse ops, built once and run with any number of rows on any back end.
 *
 * Ops read and write values, which hold one row of floats per token. Values, weights and caches are
 * named by number, and 0 means none, so an op's optional parts can be left out of its initializer.
 */
#pragma once

#include "base/error.h"
#include "quant/types.h"

typedef int ValueId;
typedef int WeightId;
typedef int CacheId;

enum {
    MAX_PARTS = 3,         /* weights in one linear op */
    MAX_HEAD_SIZE = 512,   /* any even size up to this */
    MAX_LATENT_SIZE = 576, /* of a latent key, which has its value in it */
    MAX_PORTS = 8,         /* inputs of a model, and outputs */
    MAX_NAME = 64,
    MAX_EXPERTS = 1024,
    MAX_TAPS = 16,
    MAX_SUPPLIED = 16, /* parts of a supplied row */
    MAX_VALUE_WIDTH = 1 << 26,
};

/* How ops read a weight, which decides how a back end stores it. */
typedef enum WeightUse {
    USE_VECTOR = 1, /* a norm, bias or table of constants; reaches the back end as F32 rows */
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
    ValueId whole;    /* the input or op's output that this is a slice of; otherwise itself */
    int first;        /* where it starts in a row of that */
    int layer;        /* of the op that gives it; -1 outside the layers */
} Value;

/* Ops. A scale of 0 stands for 1, so that it too can be left out. */

typedef struct Norm {
    WeightId weight, bias; /* no weight, no norm */
    bool centered;         /* LayerNorm rather than RMSNorm */
    float epsilon;
} Norm;

/* The scaled row of `tokens` for each token, plus the rows for its segment and its position. */
typedef struct Embed {
    WeightId tokens, positions, segments;
    float scale;
} Embed;

/* Normalizes the input in groups as wide as the norm's weight. The output is
 * (normalized * SiLU(gate) + residual) * scale. */
typedef struct Normalize {
    ValueId in;
    Norm norm;
    ValueId gate, residual;
    float scale;
    int group; /* if set, groups are this wide instead, and each has its own part of the weight */
} Normalize;

/* Two values side by side. */
typedef struct Join {
    ValueId first, second;
} Join;

typedef enum Activation {
    ACT_NONE,
    ACT_SILU,
    ACT_GELU_TANH,
    ACT_GELU, /* the exact one */
    ACT_SIGMOID,
    ACT_SOFTPLUS,
    ACT_TANH,  /* limit * tanh(x / limit) */
    ACT_XIELU, /* linear * x, plus above * x^2 if x > 0, else below * (e^min(x, limit) - 1 - x) */
    /* Only gated: g * sigmoid(linear * g) * (u + 1), with g and |u| cut off at the limit. */
    ACT_CLAMPED_SILU,
    ACT_RELU,
    ACT_RELU_SQUARED,
    N_ACTIVATIONS
} Activation;

typedef struct Curve {
    float limit, linear, above, below;
} Curve;

/* Normalizes the input and multiplies it by each part: product * scale + extra + bias. The results
 * lie side by side and go through the activation; or, if gated, the output is activation(first) *
 * second, where a single part stands for its two halves, of whole spans. That is multiplied by
 * `times`, which may be one value wide, and the residual is added last. */
typedef struct Linear {
    ValueId in;
    Norm norm;
    struct LinearPart {
        WeightId weight, bias;
        ValueId extra; /* an adapter's share; the graph fills it in */
    } parts[MAX_PARTS];
    float scale;
    Activation activation;
    Curve curve;
    bool gated;
    ValueId times, residual;

    /* A product by heads: the one part holds a matrix for each, and the input and the output have
     * them side by side. It has no norm, gate or `times`. */
    int n_heads;
} Linear;

typedef struct Heads {
    int n_query, n_kv;
    int size;       /* of a query or a key */
    int value_size; /* 0 stands for the same */
} Heads;

/* Pairs first, first + step and so on, below `end`. */
typedef struct RopePairs {
    int first, end, step;
} RopePairs;

typedef struct Rope {
    WeightId frequencies; /* radians per position for each rotated pair; none, no rotation */
    bool adjacent;        /* pairs are (2i, 2i + 1) rather than (i, i + number of pairs) */
    float scale;          /* multiplies cosines and sines */

    /* LongRoPE: used instead, at every position, in a text of more than short_context tokens. */
    WeightId long_frequencies;
    int short_context;

    /* The pairs that turn by a row's y and by its x. The others turn by its t. */
    RopePairs y, x;
    bool by_halves; /* each half of the rotated dimensions is paired within itself */
} Rope;

/* From a pair's first dimension to its second. Pairs come in blocks of this many. */
static inline int pair_distance(const Rope *rope, int n_pairs) {
    if (rope->adjacent) return 1;
    return rope->by_halves ? n_pairs / 2 : n_pairs;
}

static inline WeightId rope_frequencies(const Rope *rope, bool is_long) {
    return is_long && rope->long_frequencies ? rope->long_frequencies : rope->frequencies;
}

/* Takes queries, keys and values side by side. Normalizes each head, rotates queries and keys, and
 * stores the keys and values in a new cache, which qn_cache_of() names. The output is the queries.
 * With no key heads there are only queries, and nothing is stored; with no query heads there is
 * no output. */
typedef struct RopeStore {
    ValueId in;
    Heads heads;
    Norm query_norm, key_norm;
    Rope rope;
    Norm value_norm;
    bool gated; /* each query head is followed by a gate as wide, which is skipped */

    /* Latent attention has one key head, given here, whose first value_size dimensions are also its
     * value, and are what key_norm normalizes. Rope turns the rest, and as many at the end of each
     * query. `in` has only queries, of any size. The output is the unturned start of each, and then
     * the turned end of each. */
    ValueId latent;
} RopeStore;

/* The part of its sequence that a query of an encoder-decoder's decoder sees. */
typedef enum Scope { SEES_ALL, SEES_INPUT, SEES_ANSWER } Scope;

/* Attention of the queries over a KV cache, of this layer or an earlier one. */
typedef struct Attend {
    ValueId in;
    Heads heads;
    float scale;        /* multiplies the scores */
    int window;         /* a query sees only positions nearer to its own than this; 0: all */
    bool bidirectional; /* a query also sees the later rows that it is joined to (StepRow) */
    WeightId sinks;     /* for each query head, one more score, whose value is zero */
    ValueId gates;      /* the input of a gated rope_store; their sigmoids multiply the output */
    float score_limit;  /* a score s becomes limit * tanh(s / limit); 0: none */

    /* Added to the scores: [query head][key's position - query's], from -reach to reach. The two
     * ends stand for all that is further. */
    WeightId biases;
    int reach; /* the graph fills this in */

    /* The scale grows by the factor 1 + growth * ln(1 + floor(position / growth_step)). */
    float growth;
    int growth_step;

    Scope scope;

    /* Over a latent cache, `in` has value_size dimensions of each query, and this has the rest. */
    ValueId turned;

    /* As `bidirectional`, but the window only limits how far back a query sees. So a decoder stays
     * causal on text, and lets a picture's rows see each other. */
    bool sees_joined;
} Attend;

typedef enum Scoring {
    SCORE_SOFTMAX,
    SCORE_SIGMOID,
    SCORE_SOFTMAX_CHOSEN, /* chooses by the logits, then takes a softmax of the chosen */
} Scoring;

/* Turns a logit for each expert into a score, and chooses the best, ties going to the lower index.
 * The output is their weights and then their indexes, best first. A weight is its score, divided by
 * the sum of the chosen if `normalized`, times its expert's scale and the op's. */
typedef struct Route {
    ValueId in;
    int n_chosen;
    Scoring scoring;
    WeightId selection_bias; /* added to the scores for choosing only */
    bool normalized;
    WeightId expert_scales;
    float scale;

    /* The experts may form equal groups, of which only the best few are chosen from. A group counts
     * as the sum of its `n_summed` best scores, with their biases. */
    int n_groups, n_open_groups, n_summed;
} Route;

/* A linear op for each chosen expert. Weights and biases hold all experts, one after another.
 * The input is one for all of the chosen, or theirs side
 * by side. So is the output, unless `combined`: then it is their weighted sum, in the order chosen,
 * plus the residual. It has one part, or two if gated, and no `times`. */
typedef struct Experts {
    Linear linear;
    ValueId routes;
    bool combined;
    int n_experts, n_chosen; /* the graph fills these in */
} Experts;

/* SiLU of a causal convolution of each channel with its own taps. `taps` is a vector of
 * [tap][channel], the oldest first. */
typedef struct Conv {
    ValueId in;
    WeightId taps, bias;
    int n_taps;       /* the graph fills this in */
    ValueId in_gate;  /* multiplies the input */
    ValueId out_gate; /* multiplies the result, in place of SiLU */
} Conv;

/* Mamba's selective scan. For each channel, h = h * e^(step * a) + step * x * b over the state, and
 * the output is (h . c + d * x) * SiLU(gate). `a` is a vector of [state][channel]. */
typedef struct Scan {
    ValueId x, step, b, c, gate;
    WeightId a, d;
    int size; /* of a channel's state; the graph fills this in */
} Scan;

/* Mamba-2's scan, or state space duality: a Scan in which a head's channels share their step, `a`
 * and `d`, and a group's heads share b and c. `in` holds x, then each group's b, and then each
 * group's c. A head's step is softplus(step + step_bias), kept between the limits. */
typedef struct Ssd {
    ValueId in, step, gate;
    WeightId a, d, step_bias;
    int n_heads, head_size, n_groups;
    int size;                 /* of a channel's state */
    float min_step, max_step; /* 0: none */
} Ssd;

/* The gated delta rule. `in` holds queries and keys for each key head, and then values; value head
 * h uses key head h % n_keys. Queries and keys are divided by sqrt(sum of squares + epsilon), and
 * queries by sqrt(size) too. Each value head has a square state M, and outputs M q after
 *     M = M * e^(a * softplus(alpha + alpha_bias))
 *     M = M + sigmoid(beta) * (v - M k) k' */
typedef struct Delta {
    ValueId in, alpha, beta;
    WeightId a, alpha_bias;
    int n_keys, n_values, size;
    float epsilon;
} Delta;

/* Cuts the input into pieces of `size` values, and outputs those whose indexes the constant `order`
 * lists. A piece may be listed any number of times. */
typedef struct Gather {
    ValueId in;
    WeightId order;
    int size;
} Gather;

/* Cuts each part off at its limits. The results lie side by side; or, if gated, the output is
 * ACT_GELU_TANH of the first times the second. */
typedef struct Clamp {
    struct ClampPart {
        ValueId in;
        float low, high;
    } parts[MAX_PARTS];
    bool gated;
} Clamp;

/* Gives each token the row of the token before it, and zeros to a sequence's first. */
typedef struct Shift {
    ValueId in;
} Shift;

/* from + (to - from) * (share + shares + extra), where what is left out is zero. The last two may
 * be several times as wide as `from`, and the output then has as many mixtures side by side. */
typedef struct Mix {
    ValueId from, to, extra;
    WeightId shares;
    float share;
} Mix;

/* Each has a decay d for each row of the state S. N is the norm, and b the sum of r * k * bonus. */
typedef enum WkvRule {
    /* d = e^-e^w. The output is N(S'r + b v), and then S = d * S + k v'. */
    WKV_6,
    /* d = e^(-sigmoid(w) / sqrt(e)), u is k * k_k at length one, and k becomes
     * k * (1 + (a - 1) * k_a). S = d * S - (a * u) u'S + k v', and the output is N(S'r) + b v. */
    WKV_7,
    /* d = e^-min(e^w, 5). S = d * S + ((1 - d) * k) v', and the output is N(S'r / sqrt(size)). */
    WKV_GATED,
} WkvRule;

/* Linear attention with a square state for each head, as in RWKV. Heads share k and v as in Attend.
 * The weights, the norm's too, have values for each head in turn. The gate multiplies the output.
 */
typedef struct Wkv {
    WkvRule rule;
    ValueId r, k, v, w, a, gate;
    WeightId bonus, k_k, k_a;
    Norm norm;
    Heads heads;
} Wkv;

typedef enum Pooling { POOL_MEAN, POOL_FIRST, POOL_LAST } Pooling;

/* For each wanted row, sums up the rows of its sequence. Only an encoder has it. */
typedef struct Pooler {
    ValueId in;
    Pooling pooling;
} Pooler;

/* Every op: its kind, its name, which is also its member of Op, and its fields. For each, the build
 * wants a NAME_row in op_table.c and a qn_cpu_NAME in backends/cpu. A GPU's kernel is optional. */
#define EACH_OP(X)                                                                                 \
    X(OP_EMBED, embed, Embed)                                                                      \
    X(OP_NORM, norm, Normalize)                                                                    \
    X(OP_LINEAR, linear, Linear)                                                                   \
    X(OP_ROPE_STORE, rope_store, RopeStore)                                                        \
    X(OP_ATTEND, attend, Attend)                                                                   \
    X(OP_JOIN, join, Join)                                                                         \
    X(OP_ROUTE, route, Route)                                                                      \
    X(OP_EXPERTS, experts, Experts)                                                                \
    X(OP_CONV, conv, Conv)                                                                         \
    X(OP_SCAN, scan, Scan)                                                                         \
    X(OP_SSD, ssd, Ssd)                                                                            \
    X(OP_DELTA, delta, Delta)                                                                      \
    X(OP_GATHER, gather, Gather)                                                                   \
    X(OP_CLAMP, clamp, Clamp)                                                                      \
    X(OP_SHIFT, shift, Shift)                                                                      \
    X(OP_MIX, mix, Mix)                                                                            \
    X(OP_WKV, wkv, Wkv)                                                                            \
    X(OP_POOL, pool, Pooler)

#define AS_KIND(kind, name, Type) kind,
#define AS_MEMBER(kind, name, Type) Type name;

typedef enum OpKind { EACH_OP(AS_KIND) N_OP_KINDS } OpKind;

typedef struct Op {
    OpKind kind;
    char name[MAX_NAME]; /* "blk.3.ffn_out" in a layer, "logits" outside */
    int layer;           /* -1 outside the layers */
    ValueId out;
    CacheId cache; /* that it writes or reads */
    union {        /* `linear` is valid in an experts op too */
        EACH_OP(AS_MEMBER)
    };
} Op;

/* What a sequence keeps between steps. The first two are kinds of pages. */
typedef enum StateKind { STATE_FULL, STATE_WINDOW, STATE_RECURRENT, STATE_NONE } StateKind;
#define N_PAGE_KINDS STATE_RECURRENT

/* A pass runs the ops of one entry point. They share the weights with the others, but no values.
 *
 * An encoder-decoder's sequence is its input, which ends with `input_end`, then `answer_start`, and
 * then the answer. The encoder leaves its keys and values at the input's positions, in the caches
 * that the main entry goes on to fill. */
typedef enum EntryKind { ENTRY_MAIN, ENTRY_ENCODER, N_ENTRIES } EntryKind;

typedef struct EntryPoint {
    int first_op, end_op;       /* equal if the graph has no such entry */
    ValueId inputs[MAX_PORTS];  /* rows of floats that a batch brings, beside any tokens */
    ValueId outputs[MAX_PORTS]; /* kept for the wanted rows; the first is the main one */
    int n_inputs, n_outputs;
} EntryPoint;

/* The keys and values of one rope_store op, or the states of all the recurrent ops of a layer. A KV
 * cache is STATE_WINDOW, and lets go of old pages, if every op that reads it has a window. */
typedef struct GraphCache {
    StateKind kind;
    int writer;  /* the first op that writes it */
    Heads heads; /* of a KV cache */
    bool latent; /* its values are the start of its keys, and are not stored again */
    bool is_read;
    CacheId borrowed; /* its number in another graph, which writes it; `writer` only reads it */
} GraphCache;

/* A run of ops. Most read only the layer's input, its own caches and values from before the first
 * layer, and such a layer can run alone; qn_first_source() tells. */
typedef struct Layer {
    int first_op, end_op;
    CacheId first_cache, end_cache; /* those that it writes */
    ValueId in, out;
} Layer;

/* A low-rank addition to a weight: scale * b(a x). For a table of tokens `a` has a row for each. */
typedef struct Adapter {
    WeightId base, a, b;
    float scale;
} Adapter;

/* Where rows from outside, such as a picture's, enter in place of tokens. Each has so many parts,
 * as wide as an embedding. The first is scaled and replaces its value; the others add to theirs. */
typedef struct Supply {
    int n_parts;                  /* 0 if the model takes no such rows */
    ValueId values[MAX_SUPPLIED]; /* ops' whole outputs; 0 for a later part that goes nowhere */
    float scale;                  /* 0 stands for 1 */
    int32_t token;                /* that any other table gives such a row */
} Supply;

typedef enum ModelKind {
    MODEL_DECODER, /* gives logits for the next token of a sequence that grows */
    MODEL_ENCODER, /* takes each sequence whole, in one pass, and gives vectors or scores */
} ModelKind;

typedef struct Graph {
    ModelKind kind; /* a forward pass sets it before its first op */
    Op *ops;
    Layer *layers;
    Value *values;      /* entry 0 is unused */
    Weight *weights;    /* likewise */
    GraphCache *caches; /* likewise */
    Adapter *adapters;
    int n_ops, n_layers, n_values, n_weights, n_caches, n_adapters;
    EntryPoint entries[N_ENTRIES];
    int32_t input_end, answer_start; /* tokens, if it has ENTRY_ENCODER */
    int vocab_size;                  /* 0 if it takes no tokens */
    int max_positions;               /* rows in the table of positions; 0 if there is none */
    int n_segments;                  /* likewise */
    int window;                      /* the widest of the attend ops' */
    int short_context;               /* of the ropes that have long frequencies; 0 if none has */
    Supply supply;
    bool two_way; /* some attend op lets a query see the rows that it is joined to */
    /* The CPU may round the operands of its linear ops and its attention to 16 bits. */
    bool fixed_point;
    bool recurrent;
    bool repeats_tail; /* the ops for wanted rows may run again after a pass, for other rows */

    EntryKind entry; /* that is being built */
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

/* Building starts in ENTRY_MAIN. This ends the current entry, as qn_graph_finish() does the last,
 * and starts another. Only an encoder, or an entry that has no ops yet, has an `output` of 0. */
void qn_graph_next_entry(Graph *g, ValueId output, EntryKind next);

/* Applies to the ops added after it. A weight may have several. */
void qn_graph_adapt(Graph *g, Adapter adapter);

/* An entry's inputs and further outputs are numbered in the order of these calls, from 0 and 1. */
ValueId qn_graph_input(Graph *g, int width);
void qn_graph_output(Graph *g, ValueId value);

/* Part of each row, at no cost. Any op can read one, but it cannot be a layer's output. */
ValueId qn_slice(Graph *g, ValueId value, int first, int width);

ValueId qn_embed(Graph *g, const char *name, Embed op);
ValueId qn_normalize(Graph *g, const char *name, Normalize op);
ValueId qn_join(Graph *g, const char *name, Join op);
ValueId qn_linear(Graph *g, const char *name, Linear op);
ValueId qn_rope_store(Graph *g, const char *name, RopeStore op);
ValueId qn_attend(Graph *g, const char *name, CacheId cache, Attend op);
ValueId qn_route(Graph *g, const char *name, Route op);
ValueId qn_experts(Graph *g, const char *name, Experts op);
ValueId qn_conv(Graph *g, const char *name, Conv op);
ValueId qn_scan(Graph *g, const char *name, Scan op);
ValueId qn_ssd(Graph *g, const char *name, Ssd op);
ValueId qn_delta(Graph *g, const char *name, Delta op);
ValueId qn_gather(Graph *g, const char *name, Gather op);
ValueId qn_clamp(Graph *g, const char *name, Clamp op);
ValueId qn_shift(Graph *g, const char *name, Shift op);
ValueId qn_mix(Graph *g, const char *name, Mix op);
ValueId qn_wkv(Graph *g, const char *name, Wkv op);
ValueId qn_pool(Graph *g, const char *name, Pooler op);

/* A rope_store op that writes to an earlier one's cache, or with 0 to a new one. */
ValueId qn_rope_store_in(Graph *g, const char *name, CacheId cache, RopeStore op);

/* Another graph's KV cache, for the op that is added next to read. */
CacheId qn_graph_borrow_cache(Graph *g, const Graph *owner, CacheId id);

/* The cache of the op that gave this value. */
CacheId qn_cache_of(const Graph *g, ValueId value);

/* An entry's ops after its last that stores state are marked to run for the wanted rows only. */
QuernStatus qn_graph_finish(Graph *g, ValueId output, QuernError *err);
void qn_graph_free(Graph *g);

/* These list the values and the weights that an op reads, and return their number. Some may be 0.
 */
enum { MAX_INPUTS = 8, MAX_OP_WEIGHTS = 8 };
int qn_op_inputs(const Op *op, ValueId ids[MAX_INPUTS]);
int qn_op_tensors(const Op *op, WeightId ids[MAX_OP_WEIGHTS]);

/* The earliest layer that the ops from the start of `layer` up to `end_op` depend on, through a
 * cache or any value but that layer's input. It is `layer` itself if they can run alone. A run
 * to the last op depends on all the outputs too. */
int qn_first_source(const Graph *g, int layer, int end_op);

static inline bool has_entry(const Graph *g, EntryKind kind) {
    return g->entries[kind].first_op < g->entries[kind].end_op;
}

/* A decoder's logits, or an encoder's vectors or scores. */
static inline ValueId main_output(const Graph *g) {
    return g->entries[ENTRY_MAIN].outputs[0];
}

static inline int output_width(const Graph *g) {
    return g->values[main_output(g)].width;
}

static inline size_t weight_bytes(const Weight *w) {
    return w->rows * type_bytes(w->type, w->cols);
}

static inline int linear_parts(const Linear *op) {
    int n = 0;
    while (n < MAX_PARTS && op->parts[n].weight) n++;
    return n;
}

/* F32 is for exact results, and the types of fewer bits have faster kernels of their own. */
static inline bool takes_fixed_point(TypeId type) {
    return type == TYPE_F16 || type == TYPE_BF16 || type == TYPE_Q8_0;
}

/* Whether a matrix can have this type. */
static inline bool multiplies(const WeightType *type) {
    return type->unpack || type->id == TYPE_F32 || type->id == TYPE_F16 || type->id == TYPE_BF16;
}
