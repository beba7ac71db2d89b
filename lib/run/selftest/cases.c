/* Which cases there are. Checked sizes sit on both sides of every tile, strip, page and segment.
 * An op needs cases once it has a kernel for a GPU, or one of its own for an instruction set. */
#include "run/selftest/case.h"

#include "graph/cache_types.h"

#define EMBED .kind = OP_EMBED
#define LINEAR .kind = OP_LINEAR, .n_parts
#define HEADS(queries, keys, head_size)                                                            \
    { .n_query = (queries), .n_kv = (keys), .size = (head_size) }
#define LATENT(queries, key_size, values)                                                          \
    { .n_query = (queries), .n_kv = 1, .size = (key_size), .value_size = (values) }
#define STORE .kind = OP_ROPE_STORE, .heads
#define ATTEND .kind = OP_ATTEND, .heads
#define NORM .kind = OP_NORM, .norm
#define ROUTE(n, k) .kind = OP_ROUTE, .n_experts = (n), .n_chosen = (k)
#define EXPERTS(n, k) .kind = OP_EXPERTS, .n_experts = (n), .n_chosen = (k), .n_parts
#define CONV .kind = OP_CONV, .taps
#define SCAN .kind = OP_SCAN, .outputs
#define SSD(state) .kind = OP_SSD, .outputs = (state), .heads
#define DELTA .kind = OP_DELTA, .heads
#define GATHER .kind = OP_GATHER, .outputs
#define CLAMP .kind = OP_CLAMP, .outputs
#define WKV(name) .kind = OP_WKV, .rule = WKV_##name, .heads
#define POOL .kind = OP_POOL, .heads = HEADS(2, 2, 18), .bidirectional = true, .pooling
#define FIXED .fixed_point = true
#define ONCE .brief = ONE_TYPE
#define EACH .brief = EACH_TYPE

/* Columns are rounded up to whole blocks of each type. */
static const Case checked[] = {
    {EMBED, .rows = 5, .cols = 100, EACH},
    {EMBED, .rows = 70, .cols = 800, .residual = true, ONCE},

    {NORM = RMS_NORM, .rows = 1, .cols = 1, .outputs = 1},
    {NORM = LAYER_NORM, .rows = 9, .cols = 100, .outputs = 100, .residual = true, ONCE},
    {NORM = RMS_NORM, .rows = 5, .cols = 132, .outputs = 33, .gated = true, .residual = true, ONCE},

    {LINEAR = 1, .rows = 1, .cols = 1, .outputs = 1},
    {LINEAR = 1, .rows = 1, .cols = 1100, .outputs = 257, EACH},
    {LINEAR = 1, .rows = 2, .cols = 288, .outputs = 31, .bias = true},
    {LINEAR = 2, .rows = 3, .cols = 520, .outputs = 33, .mixed = true, .norm = RMS_NORM},
    {LINEAR = 1, .rows = 4, .cols = 768, .outputs = 64, .residual = true, EACH},
    {LINEAR = 3, .rows = 5, .cols = 100, .outputs = 17, .mixed = true, .bias = true, ONCE},
    {LINEAR = 1, .rows = 6, .cols = 520, .outputs = 33},
    {LINEAR = 1, .rows = 7, .cols = 1100, .outputs = 40, EACH},
    {LINEAR = 1, .rows = 8, .cols = 1030, .outputs = 9},
    {LINEAR = 2, .rows = 10, .cols = 1030, .outputs = 70, .gated = true, .activation = ACT_SILU},
    {LINEAR = 1, .rows = 35, .cols = 545, .outputs = 100, .norm = LAYER_NORM, .bias = true,
     .activation = ACT_GELU_TANH, .residual = true, EACH},
    {LINEAR = 2, .rows = 517, .cols = 64, .outputs = 40, .gated = true, .activation = ACT_SILU},
    {LINEAR = 1, .rows = 3, .cols = 32, .outputs = 128, .gated = true, .activation = ACT_GELU,
     .times = true, .bias = true, ONCE},
    {LINEAR = 2, .rows = 1, .cols = 64, .outputs = 9, .gated = true, .mixed = true, EACH},
    {LINEAR = 2, .rows = 18, .cols = 96, .outputs = 70, .gated = true, .mixed = true, ONCE},
    {LINEAR = 3, .rows = 17, .cols = 32, .outputs = 131, .mixed = true, .bias = true, ONCE},
    {LINEAR = 1, .rows = 1, .cols = 1100, .outputs = 33, .outliers = true},
    {LINEAR = 1, .rows = 7, .cols = 1100, .outputs = 33, .outliers = true},
    {LINEAR = 1, .rows = 14, .cols = 1100, .outputs = 33, .outliers = true},
    {LINEAR = 1, .rows = 1, .cols = 64, .outputs = 70, .n_heads = 3},
    {LINEAR = 1, .rows = 131, .cols = 40, .outputs = 9, .n_heads = 2, .residual = true},
    {LINEAR = 1, .rows = 1, .cols = 32800, .outputs = 3, ONCE}, /* too wide for shared memory */
    {LINEAR = 1, .rows = 1, .cols = 5, .outputs = 3, FIXED},
    {LINEAR = 2, .rows = 7, .cols = 650, .outputs = 33, .mixed = true, .outliers = true, FIXED},
    {LINEAR = 1, .rows = 518, .cols = 128, .outputs = 17, .bias = true, .residual = true, FIXED},

    {STORE = HEADS(1, 1, 2), .rows = 1, .pairs = 1},
    {STORE = HEADS(6, 2, 64), .rows = 37, .pairs = 32, .adjacent = true, .history = 30, EACH},
    {STORE = HEADS(4, 4, 80), .rows = 9, .pairs = 10, .norm = RMS_NORM, .sequences = 3, ONCE},
    {STORE = HEADS(2, 1, 100), .rows = 3, .pairs = 50, .norm = LAYER_NORM, .history = 255, ONCE},
    {STORE = HEADS(2, 1, 32), .rows = 6, .pairs = 16, .long_rope = true, ONCE},
    {STORE = HEADS(2, 1, 32), .rows = 25, .pairs = 11, .axes = AXES_BY_TURNS, ONCE},
    {STORE = HEADS(2, 2, 36), .rows = 25, .pairs = 18, .axes = AXES_BY_HALVES, ONCE},
    {STORE = LATENT(3, 50, 40), .rows = 37, .norm = RMS_NORM, .adjacent = true, .history = 30},

    {ATTEND = HEADS(1, 1, 2), .rows = 1},
    {ATTEND = HEADS(2, 2, 32), .rows = 1, .history = 256},
    {ATTEND = HEADS(8, 2, 64), .rows = 1, .history = 530, .pairs = 32, EACH},
    {ATTEND = HEADS(3, 1, 80), .rows = 4, .history = 254, .pairs = 20},
    {ATTEND = HEADS(5, 1, 128), .rows = 7, .history = 63, .sequences = 7, ONCE},
    {ATTEND = HEADS(7, 1, 16), .rows = 270},
    {ATTEND = HEADS(2, 2, 100), .rows = 40, .history = 300, .window = 70, EACH},
    {ATTEND = HEADS(2, 1, 34), .rows = 60, .history = 230, .window = 3},
    {ATTEND = LATENT(5, 576, 512), .rows = 1, .history = 270, .norm = RMS_NORM},
    {ATTEND = LATENT(7, 50, 40), .rows = 30, .history = 250, .sequences = 2, .mixed = true},
    {ATTEND = HEADS(71, 1, 8), .rows = 3, .history = 260},
    {ATTEND = HEADS(2, 1, 512), .rows = 11, .history = 20, .sequences = 2, ONCE},
    {ATTEND = HEADS(6, 2, 40), .rows = 5, .history = 600, .window = 300, .sinks = true,
     .gated = true, ONCE},
    {ATTEND = HEADS(1, 1, 256), .rows = 20, .history = 4200},
    {ATTEND = HEADS(2, 2, 32), .rows = 1, .history = 8300},
    {ATTEND = HEADS(2, 2, 32), .rows = 300, .bidirectional = true},
    {ATTEND = HEADS(4, 2, 32), .rows = 40, .history = 250, .pairs = 16, .joined = true, ONCE},
    {ATTEND = HEADS(4, 2, 32), .rows = 40, .history = 250, .window = 7, .joined = true, ONCE},
    {ATTEND = HEADS(2, 1, 32), .rows = 11, .history = 250, .window = 126, .joined = true, ONCE},
    {ATTEND = HEADS(3, 3, 20), .rows = 11, .sequences = 3, .bidirectional = true, ONCE},
    {ATTEND = HEADS(4, 2, 72), .rows = 147, .bidirectional = true, FIXED},
    {ATTEND = HEADS(1, 1, 130), .rows = 5, .bidirectional = true, FIXED},
    {ATTEND = HEADS(1, 1, 32), .rows = 17, .history = 4100, ONCE},
    {ATTEND = HEADS(4, 2, 32), .rows = 2, .history = 40, .sequences = 2, .mixed = true,
     .copied = true, EACH},
    {ATTEND = HEADS(4, 2, 64), .rows = 3, .history = 9, .sequences = 2, .pairs = 32,
     .adjacent = true, .whole = true, EACH},
    {ATTEND = HEADS(2, 1, 32), .rows = 6, .pairs = 16, .adjacent = true, .long_rope = true,
     .whole = true, ONCE},

    {GATHER = 1, .rows = 1, .cols = 12},
    {GATHER = 24, .rows = 7, .cols = 264, ONCE},

    {CLAMP = 1, .rows = 1, .cols = 1},
    {CLAMP = 139, .rows = 7, .cols = 417, ONCE},
    {CLAMP = 150, .rows = 5, .cols = 300, .gated = true, ONCE},

    {ROUTE(1, 1), .rows = 1},
    {ROUTE(8, 2), .rows = 9, ONCE},
    {ROUTE(31, 31), .rows = 5, .scoring = SCORE_SIGMOID, .bias = true, ONCE},
    {ROUTE(40, 8), .rows = 5, .scoring = SCORE_SOFTMAX_CHOSEN},
    {ROUTE(71, 3), .rows = 5, .bias = true},
    {ROUTE(128, 8), .rows = 5, .scoring = SCORE_SIGMOID},
    {ROUTE(129, 33), .rows = 5, .scoring = SCORE_SOFTMAX_CHOSEN, .bias = true, ONCE},

    {EXPERTS(8, 2) = 2, .rows = 1, .cols = 64, .outputs = 64, .gated = true, .activation = ACT_SILU,
     .norm = RMS_NORM, ONCE},
    {EXPERTS(5, 3) = 2, .rows = 13, .cols = 40, .outputs = 45, .gated = true, .bias = true,
     .activation = ACT_CLAMPED_SILU, ONCE},
    {EXPERTS(3, 2) = 1, .rows = 6, .cols = 32, .outputs = 64, .gated = true},
    {EXPERTS(3, 2) = 2, .rows = 9, .cols = 96, .outputs = 20, .gated = true, FIXED},
    {EXPERTS(3, 2) = 1, .rows = 530, .cols = 32, .outputs = 7, .combined = true, .bias = true,
     .residual = true, ONCE},
    {EXPERTS(17, 1) = 1, .rows = 17, .cols = 64, .outputs = 5,
     EACH}, /* too sparse for large tiles */

    {CONV = 1, .rows = 3, .cols = 1},
    {CONV = 4, .rows = 2, .cols = 600, .bias = true},
    {CONV = 4, .rows = 50, .cols = 33, .history = 40, .sequences = 3, .rewound = true, ONCE},
    {CONV = 4, .rows = 3, .cols = 33, .history = 3, ONCE}, /* replays the history's step */
    {CONV = 3, .rows = 50, .cols = 530, .history = 40, .sequences = 2, .gated = true,
     .rewound = true},

    {SCAN = 1, .rows = 1, .cols = 1},
    {SCAN = 16, .rows = 40, .cols = 70, .history = 3, .sequences = 2, ONCE},
    {SCAN = 5, .rows = 3, .cols = 32, .history = 45, .rewound = true},
    {SCAN = 37, .rows = 3, .cols = 33, .history = 45, .rewound = true, ONCE},

    {SSD(1) = HEADS(1, 1, 1), .rows = 2},
    {SSD(128) = HEADS(4, 2, 80), .rows = 20, .history = 3, .sequences = 2},
    {SSD(37) = HEADS(33, 3, 5), .rows = 3, .history = 45, .rewound = true},

    {DELTA = HEADS(1, 1, 1), .rows = 2},
    {DELTA = HEADS(4, 2, 128), .rows = 20, .history = 3, .sequences = 2, ONCE},
    {DELTA = HEADS(3, 3, 37), .rows = 3, .history = 45, .rewound = true, ONCE},
    {DELTA = HEADS(1, 1, 130), .rows = 2, .history = 1, ONCE},

    {WKV(6) = HEADS(1, 1, 2), .rows = 2},
    {WKV(6) = HEADS(3, 3, 64), .rows = 20, .history = 3, .sequences = 2},
    {WKV(7) = HEADS(2, 2, 64), .rows = 20, .history = 3, .sequences = 2},
    {WKV(7) = HEADS(3, 3, 38), .rows = 3, .history = 45, .rewound = true},
    {WKV(GATED) = HEADS(4, 2, 130), .rows = 5, .history = 20, .rewound = true},

    {POOL = POOL_MEAN, .rows = 40, .sequences = 3, ONCE},
    {POOL = POOL_FIRST, .rows = 5, .sequences = 5, ONCE},
    {POOL = POOL_LAST, .rows = 7, .sequences = 2, ONCE},
};

/* Each activation is checked on one linear op. */
static const Case activated = {LINEAR = 2, .rows = 5, .cols = 40, .outputs = 70, .gated = true};

/* Few rows are timed on more data than a cache holds, as they would meet it in a model. */
static const Case timed[] = {
    {EMBED, .rows = 512, .cols = 4096},
    {LINEAR = 1, .rows = 1, .cols = 4096, .outputs = 1 << 17},
    {LINEAR = 1, .rows = 4, .cols = 4096, .outputs = 1 << 17},
    {LINEAR = 1, .rows = 16, .cols = 4096, .outputs = 1 << 16},
    {LINEAR = 1, .rows = 512, .cols = 4096, .outputs = 4096},
    {STORE = HEADS(32, 8, 128), .rows = 512, .pairs = 64},
    {ATTEND = HEADS(32, 8, 64), .rows = 32, .history = 4095, .sequences = 32},
    {ATTEND = HEADS(16, 8, 128), .rows = 32, .history = 2047, .sequences = 32},
    {ATTEND = HEADS(32, 8, 64), .rows = 512, .history = 2048},
    {ATTEND = HEADS(32, 8, 128), .rows = 1, .history = 32767},
    {ATTEND = HEADS(32, 8, 128), .rows = 24, .history = 32744},
    {ATTEND = LATENT(20, 576, 512), .rows = 1, .history = 32767},
    {ATTEND = LATENT(20, 576, 512), .rows = 48, .history = 4096},
    {NORM = RMS_NORM, .rows = 512, .cols = 4096, .outputs = 4096, .residual = true},
    {ROUTE(128, 8), .rows = 512},
    {GATHER = 128, .rows = 512, .cols = 8192},
    {CLAMP = 3072, .rows = 512, .cols = 6144, .gated = true},
    {EXPERTS(128, 8) = 2, .rows = 512, .cols = 2048, .outputs = 768, .gated = true,
     .activation = ACT_SILU, .norm = RMS_NORM},
    {EXPERTS(128, 8) = 1, .rows = 512, .cols = 768, .outputs = 2048, .combined = true},
    {CONV = 4, .rows = 512, .cols = 8192},
    {SCAN = 16, .rows = 512, .cols = 4096},
    {SSD(128) = HEADS(64, 1, 64), .rows = 512},
    {SSD(128) = HEADS(64, 1, 64), .rows = 32, .history = 1, .sequences = 32},
    {DELTA = HEADS(32, 16, 128), .rows = 512},
    {DELTA = HEADS(32, 16, 128), .rows = 32, .history = 1, .sequences = 32},
    {WKV(6) = HEADS(32, 32, 64), .rows = 512},
    {WKV(7) = HEADS(32, 32, 64), .rows = 512},
    {WKV(7) = HEADS(32, 32, 64), .rows = 32, .history = 1, .sequences = 32},
    {POOL = POOL_MEAN, .rows = 512, .sequences = 16},
};

static bool takes(OpKind kind, const WeightType *type) {
    if (kind == OP_EMBED || kind == OP_LINEAR || kind == OP_EXPERTS) return multiplies(type);
    return takes_cache_types(kind) ? is_cache_type(type->id) : type->id == TYPE_F32;
}

/* The type of a ONE_TYPE case. Quantized weights take the longer path. */
static int usual_type(OpKind kind) {
    if (kind == OP_EMBED || kind == OP_LINEAR || kind == OP_EXPERTS) return TYPE_Q8_0;
    return takes_cache_types(kind) ? TYPE_F16 : TYPE_F32;
}

static bool is_in(CaseSet set, const Case *c, int type) {
    if (c->fixed_point && c->kind == OP_ATTEND && type != TYPE_F32) return false;
    if (c->fixed_point && c->kind != OP_ATTEND && !takes_fixed_point(type)) return false;
    if (set != CASES_BRIEF) return true;
    if (c->brief == EACH_TYPE) return !(takes_cache_types(c->kind) && cache_types[type].cpu_only);
    return c->brief == ONE_TYPE && type == usual_type(c->kind);
}

static bool visit_as(Case c, const WeightType *type, CaseVisit *visit, void *arg) {
    c.type = type;
    c.cols = ROUND_UP(c.cols, type->block_values);
    c.sequences = MAX(c.sequences, 1);
    return visit(&c, arg);
}

/* A product with BF16 weights is run again with its inputs rounded, which only the CPU does. */
static bool visit_in(CaseSet set, Case c, const WeightType *type, CaseVisit *visit, void *arg) {
    if (!visit_as(c, type, visit, arg)) return false;
    c.bf16_inputs = set != CASES_BRIEF && c.n_parts && type->id == TYPE_BF16 && !c.fixed_point;
    return !c.bf16_inputs || visit_as(c, type, visit, arg);
}

bool qn_each_case(CaseSet set, CaseVisit *visit, void *arg) {
    const Case *list = set == CASES_TIMED ? timed : checked;
    const size_t count = set == CASES_TIMED ? COUNT(timed) : COUNT(checked);
    for (OpKind kind = 0; kind < N_OP_KINDS; kind++)
        for (int id = 0; id < N_TYPE_IDS; id++) {
            if (!qn_type(id) || !takes(kind, qn_type(id))) continue;
            for (const Case *c = list; c < list + count; c++)
                if (c->kind == kind && is_in(set, c, id) &&
                    !visit_in(set, *c, qn_type(id), visit, arg))
                    return false;
        }
    for (Case c = activated; set != CASES_TIMED && c.activation < N_ACTIVATIONS; c.activation++)
        if (!visit_as(c, qn_type(TYPE_F32), visit, arg)) return false;
    return true;
}
