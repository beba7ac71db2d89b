/* Builds a case's model from seeded random numbers. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/math.h"
#include "run/selftest/case.h"

enum { POOL_BLOCKS = 251, MAX_BLOCK_BYTES = 256, MAX_WEIGHTS = 24 };

typedef struct Maker {
    Graph g;
    uint64_t seed;
    void *data[MAX_WEIGHTS];
    int n_data;
} Maker;

static float uniform(Maker *m) {
    return (float)(hash64(m->seed++) >> 40) * 0x1p-23f - 1;
}

static bool is_moderate(const WeightType *type, const uint8_t *block) {
    float values[MAX_BLOCK_VALUES];
    qn_decode(type, values, block, type->block_values);
    for (int i = 0; i < type->block_values; i++)
        if (!(fabsf(values[i]) < 1e3f) || (values[i] && fabsf(values[i]) < 1e-9f)) return false;
    return true;
}

/* Any bytes make a block, so draw until its scales are sane. Some blocks repeat one byte but for
 * their scales, which gives the extreme codes that could overflow a kernel's sums. */
static void random_block(uint64_t *seed, const WeightType *type, uint8_t *block, int index) {
    static const int extremes[] = {0x00, 0xff, 0x7f, 0x80};
    const int size = type->block_bytes;
    for (int try = 0;; try++) {
        const bool extreme = type->unpack && index % 3 == 0 && try < 4 * size;
        for (int i = 0; i < size; i++)
            block[i] = (uint8_t)(extreme ? (uint64_t)extremes[index % 4] : hash64((*seed)++));
        if (extreme) block[try % size] = block[(try + 2) % size] = 0x10;
        if (is_moderate(type, block)) return;
    }
}

void qn_case_blocks(uint8_t *blocks, size_t size, const WeightType *type, uint64_t *seed) {
    uint8_t pool[POOL_BLOCKS * MAX_BLOCK_BYTES];
    const size_t pool_bytes = (size_t)POOL_BLOCKS * type->block_bytes;
    for (int i = 0; i < POOL_BLOCKS; i++) random_block(seed, type, pool + i * type->block_bytes, i);
    for (size_t at = 0; at < size; at += pool_bytes)
        memcpy(blocks + at, pool, MIN(pool_bytes, size - at));
}

static void read_rows(const void *arg, int first_row, int n_rows, void *out) {
    const Weight *w = arg;
    const size_t bytes = type_bytes(w->type, w->cols);
    memcpy(out, (const uint8_t *)w->origin + first_row * bytes, n_rows * bytes);
}

QuernStatus qn_case_weight(DeviceWeight **out, Device *device, Pool *pool, const Weight *weight,
                           const void *blocks, QuernError *err) {
    static const Graph no_ops;
    Weight own = *weight;
    own.origin = blocks;
    const WeightData data = {.read = read_rows, .arg = &own, .pool = pool, .graph = &no_ops};
    return device->backend->weight_new(device, out, &own, &data, err);
}

static WeightId add_weight(Maker *m, const WeightType *type, int cols, int rows, uint8_t **data) {
    *data = m->data[m->n_data++] = calloc(rows, type_bytes(type, cols));
    if (!*data) (void)FAIL_MEMORY(&m->g.failure);
    return qn_graph_weight(&m->g, "weight", type, cols, rows, *data);
}

static WeightId matrix(Maker *m, const WeightType *type, int cols, int rows) {
    uint8_t *data;
    const WeightId id = add_weight(m, type, cols, rows, &data);
    if (data) qn_case_blocks(data, rows * type_bytes(type, cols), type, &m->seed);
    return id;
}

/* Uniform in (-1, 1), but that every fourth row is all 1 or all -1: the extreme inputs. */
static WeightId floats(Maker *m, int cols, int rows) {
    uint8_t *data;
    const WeightId id = add_weight(m, qn_type(TYPE_F32), cols, rows, &data);
    for (int i = 0; data && i < cols * rows; i++) {
        const int row = i / cols;
        ((float *)data)[i] = row % 4 != 1 ? uniform(m) : row % 8 == 1 ? 1 : -1;
    }
    return id;
}

static Norm norm(Maker *m, const Case *c, int width) {
    if (c->norm == NO_NORM) return (Norm){0};
    Norm n = {.weight = floats(m, width, 1), .centered = c->norm == LAYER_NORM, .epsilon = 1e-5f};
    if (n.centered) n.bias = floats(m, width, 1);
    return n;
}

static ValueId input(Maker *m, int width) {
    return qn_embed(&m->g, "input", (Embed){.tokens = floats(m, width, CASE_VOCAB)});
}

/* About one span in five has an outlier. Rows have theirs in different spans. */
static ValueId spiky_input(Maker *m, int width) {
    const ValueId id = input(m, width);
    float *values = m->data[m->n_data - 1];
    for (int i = 0; values && i < width * CASE_VOCAB; i++)
        if (hash64(m->seed++) % (5 * SPAN) == 0) values[i] *= 200;
    return id;
}

/* Values that 8 bits hold exactly, so that a device need not round them as the CPU does. */
static ValueId exact_input(Maker *m, int width) {
    const ValueId id = input(m, width);
    float *values = m->data[m->n_data - 1];
    for (int i = 0; values && i < width * CASE_VOCAB; i++)
        values[i] = i % width % SPAN == i / width % SPAN ? copysignf(1, values[i])
                                                         : roundf(values[i] * 127) / 127;
    return id;
}

/* Only scales a row and changes signs, which keeps it exact. */
static Norm exact_norm(Maker *m, int width) {
    const Norm n = {.weight = floats(m, width, 1), .epsilon = 1e-5f};
    float *values = m->data[m->n_data - 1];
    for (int i = 0; values && i < width; i++) values[i] = copysignf(1, values[i]);
    return n;
}

static ValueId head(Maker *m, ValueId in, WeightId weight) {
    return qn_linear(&m->g, "logits", (Linear){.in = in, .parts = {{.weight = weight}}});
}

/* The table is tied to the output, so that it is read from a matrix's storage. */
static ValueId build_embed(Maker *m, const Case *c) {
    Embed op = {.tokens = matrix(m, c->type, c->cols, CASE_VOCAB)};
    if (c->residual) {
        op.positions = matrix(m, c->type, c->cols, c->rows);
        op.segments = matrix(m, c->type, c->cols, 2);
        op.scale = 1.5f;
    }
    return head(m, qn_embed(&m->g, "tested", op), op.tokens);
}

/* Ends the model with the op that is tested. */
static ValueId finish(Maker *m, ValueId out) {
    return head(m, out, floats(m, out ? m->g.values[out].width : 1, 1));
}

static ValueId build_norm(Maker *m, const Case *c) {
    Normalize op = {.scale = 0.7f};
    op.in = qn_slice(&m->g, input(m, c->cols + 3), 2, c->cols);
    op.norm = norm(m, c, c->outputs);
    if (c->gated) op.gate = input(m, c->cols);
    if (c->residual) op.residual = input(m, c->cols);
    return finish(m, qn_normalize(&m->g, "tested", op));
}

static Linear linear(Maker *m, const Case *c) {
    const int width = c->n_parts * c->outputs * MAX(c->n_heads, 1) >> c->gated;
    const int n_experts = MAX(c->n_experts + c->n_heads, 1);
    Linear op = {.activation = c->activation, .curve = {3, 1.7f, 0.8f, 1.3f}, .gated = c->gated};
    if (c->activation == ACT_CLAMPED_SILU) op.scale = 1e-3f; /* or nearly all would be cut off */
    const int cols = c->cols * (c->combined ? c->n_chosen : MAX(c->n_heads, 1));
    op.n_heads = c->n_heads;
    if (c->exact)
        op.in = exact_input(m, cols);
    else
        op.in = c->outliers ? spiky_input(m, cols) : input(m, cols);
    op.norm = c->exact && c->norm ? exact_norm(m, c->cols) : norm(m, c, c->cols);
    if (c->times) op.times = input(m, width);
    if (c->residual) op.residual = input(m, width);
    for (int i = 0; i < c->n_parts; i++) {
        const WeightType *type = c->mixed && i == 1 ? qn_type(TYPE_F16) : c->type;
        op.parts[i].weight = matrix(m, type, c->cols, n_experts * c->outputs);
        if (c->bias) op.parts[i].bias = floats(m, c->outputs, n_experts);
    }
    return op;
}

static ValueId build_linear(Maker *m, const Case *c) {
    return finish(m, qn_linear(&m->g, "tested", linear(m, c)));
}

static ValueId route(Maker *m, const Case *c) {
    Route op = {.n_chosen = c->n_chosen, .scoring = c->scoring, .normalized = c->bias};
    op.in = input(m, c->n_experts);
    if (c->bias) op.selection_bias = op.expert_scales = floats(m, c->n_experts, 1);
    return qn_route(&m->g, "routes", op);
}

static ValueId build_route(Maker *m, const Case *c) {
    return finish(m, route(m, c));
}

/* Draws twice as many pieces as there are. */
/* The parts are slices of one input, and the last has no upper limit. */
static ValueId build_clamp(Maker *m, const Case *c) {
    static const float limits[MAX_PARTS][2] = {{-0.5f, 0.7f}, {-0.8f, 0.2f}, {0.1f, INFINITY}};
    const ValueId in = input(m, c->cols);
    Clamp op = {.gated = c->gated};
    for (int i = 0; i < c->cols / c->outputs; i++)
        op.parts[i] = (struct ClampPart){qn_slice(&m->g, in, i * c->outputs, c->outputs),
                                         limits[i][0], limits[i][1]};
    return finish(m, qn_clamp(&m->g, "tested", op));
}

static ValueId build_gather(Maker *m, const Case *c) {
    float order[256];
    const int n_pieces = c->cols / c->outputs;
    assert(2 * n_pieces <= (int)COUNT(order));
    for (int i = 0; i < 2 * n_pieces; i++) order[i] = (float)(hash64(m->seed++) % n_pieces);
    Gather op = {.in = input(m, c->cols), .size = c->outputs};
    op.order = qn_graph_constant(&m->g, "order", order, 2 * n_pieces);
    return finish(m, qn_gather(&m->g, "tested", op));
}

static ValueId build_experts(Maker *m, const Case *c) {
    Experts op = {.routes = route(m, c), .combined = c->combined};
    op.linear = linear(m, c);
    return finish(m, qn_experts(&m->g, "tested", op));
}

/* Queries, keys and values as a model makes them, which a device may fuse with their store. */
static ValueId projection(Maker *m, int width) {
    enum { COLS = 64 };
    Linear op = {.in = input(m, COLS), .scale = 1.0f / COLS};
    op.parts[0].weight = floats(m, COLS, width);
    return qn_linear(&m->g, "projection", op);
}

static RopeStore latent_store(Maker *m, const Case *c) {
    const Heads h = c->heads;
    RopeStore store = {.heads = h, .rope = {.adjacent = c->adjacent}};
    store.in = input(m, h.n_query * h.size);
    store.latent = input(m, h.size);
    store.key_norm = norm(m, c, h.value_size);
    store.rope.frequencies = floats(m, (h.size - h.value_size) / 2, 1);
    return store;
}

/* The queries' starts stand in for what a model absorbs into them. */
static ValueId build_latent(Maker *m, const Case *c) {
    const Heads h = c->heads;
    const int starts = h.n_query * h.value_size;
    const RopeStore store = latent_store(m, c);
    qn_graph_begin_layer(&m->g, store.in);
    ValueId out = qn_rope_store(&m->g, "queries", store);
    Attend attend = {.heads = h, .scale = 2 / sqrtf((float)h.size), .window = c->window};
    attend.in = qn_slice(&m->g, out, 0, starts);
    attend.turned = qn_slice(&m->g, out, starts, h.n_query * h.size - starts);
    if (c->kind == OP_ATTEND) out = qn_attend(&m->g, "attention", qn_cache_of(&m->g, out), attend);
    qn_rope_store(&m->g, "again", store);
    qn_graph_end_layer(&m->g, out);
    return finish(m, out);
}

/* A second store keeps the op from being run for the wanted rows only. */
static ValueId build_attention(Maker *m, const Case *c) {
    const Heads h = c->heads;
    if (h.value_size) return build_latent(m, c);
    RopeStore store = {
        .heads = h, .rope = {.adjacent = c->adjacent, .scale = 1.25f}, .gated = c->gated};
    store.in =
        (c->whole ? projection : input)(m, ((1 + c->gated) * h.n_query + 2 * h.n_kv) * h.size);
    store.query_norm = norm(m, c, h.size);
    store.key_norm = store.value_norm = norm(m, c, h.size);
    if (c->pairs) store.rope.frequencies = floats(m, c->pairs, 1);
    if (c->axes == AXES_BY_TURNS) {
        store.rope.y = (RopePairs){1, c->pairs, 3};
        store.rope.x = (RopePairs){2, c->pairs - 3, 3};
    } else if (c->axes == AXES_BY_HALVES) {
        store.rope.x = (RopePairs){0, c->pairs / 2, 1};
        store.rope.y = (RopePairs){c->pairs / 2, c->pairs, 1};
        store.rope.by_halves = true;
    }
    if (c->long_rope) {
        store.rope.long_frequencies = floats(m, c->pairs, 1);
        store.rope.short_context = 1;
    }

    if (c->bidirectional) m->g.kind = MODEL_ENCODER;
    qn_graph_begin_layer(&m->g, store.in);
    const Attend attend = {
        .in = qn_rope_store(&m->g, "queries", store),
        .heads = h,
        .scale = 2 / sqrtf((float)h.size),
        .window = c->window,
        .bidirectional = c->bidirectional,
        .sees_joined = c->joined,
        .sinks = c->sinks ? floats(m, h.n_query, 1) : 0,
        .gates = c->gated ? store.in : 0,
    };
    ValueId out = c->kind == OP_ROPE_STORE
                      ? attend.in
                      : qn_attend(&m->g, "attention", qn_cache_of(&m->g, attend.in), attend);
    if (!c->whole) qn_rope_store(&m->g, "again", store);
    qn_graph_end_layer(&m->g, out);
    if (c->whole) return head(m, out, floats(m, h.n_query * h.size, CASE_VOCAB));
    if (c->kind == OP_POOL) out = qn_pool(&m->g, "tested", (Pooler){out, c->pooling});
    return finish(m, out);
}

/* Rates of decay, which have to be negative. */
static WeightId rates(Maker *m, int n) {
    const WeightId id = floats(m, n, 1);
    float *values = m->data[m->n_data - 1];
    for (int i = 0; values && i < n; i++) values[i] = -fabsf(values[i]);
    return id;
}

static ValueId conv(Maker *m, const Case *c, ValueId in) {
    Conv op = {.in = in, .taps = floats(m, c->taps * c->cols, 1)};
    if (c->bias) op.bias = floats(m, c->cols, 1);
    if (c->gated) op.in_gate = input(m, c->cols);
    if (c->gated) op.out_gate = input(m, c->cols);
    return qn_conv(&m->g, "tested", op);
}

static ValueId scan(Maker *m, const Case *c, ValueId in) {
    Linear step = {.in = input(m, 2), .activation = ACT_SOFTPLUS};
    step.parts[0].weight = floats(m, 2, c->cols);
    Scan op = {.x = in, .step = qn_linear(&m->g, "step", step)};
    op.b = input(m, c->outputs);
    op.c = input(m, c->outputs);
    op.gate = input(m, c->cols);
    op.a = rates(m, c->outputs * c->cols);
    op.d = floats(m, c->cols, 1);
    return qn_scan(&m->g, "tested", op);
}

static ValueId delta(Maker *m, const Case *c, ValueId in) {
    const Heads h = c->heads;
    Delta op = {
        .in = in, .n_keys = h.n_kv, .n_values = h.n_query, .size = h.size, .epsilon = 1e-6f};
    op.alpha = input(m, h.n_query);
    op.beta = input(m, h.n_query);
    op.a = rates(m, h.n_query);
    op.alpha_bias = floats(m, h.n_query, 1);
    return qn_delta(&m->g, "tested", op);
}

static ValueId build_recurrent(Maker *m, const Case *c) {
    const Heads h = c->heads;
    const ValueId in = input(m, h.size ? (h.n_query + 2 * h.n_kv) * h.size : c->cols);
    qn_graph_begin_layer(&m->g, in);
    const ValueId out = (c->kind == OP_CONV ? conv : c->kind == OP_SCAN ? scan : delta)(m, c, in);
    qn_graph_end_layer(&m->g, out);
    return finish(m, out);
}

static ValueId build_ssd(Maker *m, const Case *c) {
    const Heads h = c->heads;
    Ssd op = {.n_heads = h.n_query, .head_size = h.size, .n_groups = h.n_kv, .size = c->outputs};
    op.min_step = 0.3f;
    op.max_step = 1.5f;
    op.in = input(m, h.n_query * h.size + 2 * h.n_kv * c->outputs);
    op.step = input(m, h.n_query);
    op.gate = input(m, h.n_query * h.size);
    op.a = rates(m, h.n_query);
    op.d = floats(m, h.n_query, 1);
    op.step_bias = floats(m, h.n_query, 1);
    qn_graph_begin_layer(&m->g, op.in);
    const ValueId out = qn_ssd(&m->g, "tested", op);
    qn_graph_end_layer(&m->g, out);
    return finish(m, out);
}

/* The inputs are slices of one, and the receptance goes through a token shift. */
static ValueId build_wkv(Maker *m, const Case *c) {
    Graph *g = &m->g;
    const int width = c->heads.n_query * c->heads.size, shared = c->heads.n_kv * c->heads.size;
    const ValueId in = input(m, 5 * width);
    Wkv op = {.rule = c->rule, .heads = c->heads, .w = qn_slice(g, in, 0, width)};
    op.k = qn_slice(g, in, width, shared);
    op.v = qn_slice(g, in, 2 * width, shared);
    op.gate = qn_slice(g, in, 3 * width, width);
    if (c->rule != WKV_GATED) {
        op.bonus = floats(m, width, 1);
        op.norm = norm(m, &(Case){.norm = LAYER_NORM}, width);
    }
    if (c->rule == WKV_7) {
        op.k_k = floats(m, width, 1);
        op.k_a = floats(m, width, 1);
        /* Rates must lie between 0 and 1, or the state would grow without bound. */
        Linear rates = {.in = input(m, 2), .activation = ACT_SIGMOID};
        rates.parts[0].weight = floats(m, 2, width);
        op.a = qn_linear(g, "rates", rates);
    }
    qn_graph_begin_layer(g, in);
    Mix mix = {.from = qn_slice(g, in, 4 * width, width), .shares = floats(m, width, 1)};
    mix.to = qn_shift(g, "shift", (Shift){mix.from});
    op.r = qn_mix(g, "mix", mix);
    const ValueId out = qn_wkv(g, "tested", op);
    qn_graph_end_layer(g, out);
    return finish(m, out);
}

QuernStatus qn_case_model(QuernModel **model, const Case *c, const QuernModelParams *params,
                          QuernError *err) {
    static ValueId (*const builders[N_OP_KINDS])(Maker *, const Case *) = {
        [OP_EMBED] = build_embed,      [OP_NORM] = build_norm,
        [OP_LINEAR] = build_linear,    [OP_ROPE_STORE] = build_attention,
        [OP_ATTEND] = build_attention, [OP_ROUTE] = build_route,
        [OP_EXPERTS] = build_experts,  [OP_CONV] = build_recurrent,
        [OP_SCAN] = build_recurrent,   [OP_DELTA] = build_recurrent,
        [OP_SSD] = build_ssd,          [OP_WKV] = build_wkv,
        [OP_POOL] = build_attention,   [OP_GATHER] = build_gather,
        [OP_CLAMP] = build_clamp,
    };
    assert(builders[c->kind]);
    Maker m = {.g.fixed_point = c->fixed_point};
    QuernStatus status = qn_graph_finish(&m.g, builders[c->kind](&m, c), err);
    if (!status) status = qn_model_from_graph(model, &m.g, params, err);
    qn_graph_free(&m.g);
    for (int i = 0; i < m.n_data; i++) free(m.data[i]);
    return status;
}
