/* Adding the ops that read no matrix. */
#include <math.h>

#include "graph/checks.h"

static int width_of(const Graph *g, ValueId value) {
    return value ? g->values[value].width : 0;
}

static int64_t size_of(const Graph *g, WeightId id) {
    return id ? (int64_t)g->weights[id].cols * g->weights[id].rows : 0;
}

ValueId qn_normalize(Graph *g, const char *name, Normalize op) {
    if (!REQUIRE(g, op.in && op.norm.weight, "%s: no input or no weight", name)) return 0;
    const int width = width_of(g, op.in);
    const int group = op.group ? op.group : g->weights[op.norm.weight].cols;
    (void)REQUIRE(g, width % group == 0, "%s: %d values in groups of %d", name, width, group);
    qn_use_norm(g, op.norm, op.group ? width : group);
    if (op.gate) qn_check_width(g, name, op.gate, width);
    if (op.residual) qn_check_width(g, name, op.residual, width);
    op.scale = scale_or_one(op.scale);
    return qn_graph_add_op(g, name, (Op){.kind = OP_NORM, .norm = op}, width);
}

ValueId qn_join(Graph *g, const char *name, Join op) {
    if (!REQUIRE(g, op.first && op.second, "%s: no input", name)) return 0;
    const int64_t width = (int64_t)width_of(g, op.first) + width_of(g, op.second);
    return qn_graph_add_op(g, name, (Op){.kind = OP_JOIN, .join = op}, width);
}

static bool check_head_size(Graph *g, const char *name, int size, int most) {
    return REQUIRE(g, size > 0 && size <= most && size % 2 == 0,
                   "%s: the head size is %d, not an even number up to %d", name, size, most);
}

static bool settle_heads(Graph *g, const char *name, Heads *h, bool latent) {
    if (!h->value_size) h->value_size = h->size;
    return REQUIRE(g, g->in_layer, "%s: attention outside a layer", name) &&
           REQUIRE(g,
                   MIN(h->n_kv, h->n_query) >= 0 && (h->n_query || h->n_kv) &&
                       h->n_query % MAX(h->n_kv, 1) == 0,
                   "%s: %d heads cannot share %d key heads", name, h->n_query, h->n_kv) &&
           check_head_size(g, name, h->size, latent ? MAX_LATENT_SIZE : MAX_HEAD_SIZE) &&
           check_head_size(g, name, h->value_size, MAX_HEAD_SIZE);
}

/* These check a store's inputs and norms, and return the width of its output. */

static int64_t check_stored_heads(Graph *g, const char *name, const RopeStore *op) {
    const Heads h = op->heads;
    const int64_t queries = (int64_t)h.n_query * h.size, gates = op->gated ? queries : 0;
    const int64_t stored = (int64_t)h.n_kv * (h.size + h.value_size);
    qn_check_width(g, name, op->in, queries + gates + stored);
    qn_use_norm(g, op->query_norm, h.size);
    qn_use_norm(g, op->key_norm, h.size);
    qn_use_norm(g, op->value_norm, h.value_size);
    return queries;
}

static int64_t check_stored_latent(Graph *g, const char *name, const RopeStore *op) {
    const Heads h = op->heads;
    const int turned = h.size - h.value_size, queries = width_of(g, op->in);
    (void)REQUIRE(g, h.n_kv == 1 && !op->gated && !op->query_norm.weight && !op->value_norm.weight,
                  "%s: a latent has one key head, one norm and no gates", name);
    (void)REQUIRE(g, turned > 0 && turned == 2 * size_of(g, op->rope.frequencies),
                  "%s: rope does not turn the last %d dimensions of the key", name, turned);
    (void)REQUIRE(g, h.n_query && queries % h.n_query == 0 && queries / h.n_query > turned,
                  "%s: %d values are not %d queries of more than %d", name, queries, h.n_query,
                  turned);
    qn_check_width(g, name, op->latent, h.size);
    qn_use_norm(g, op->key_norm, h.value_size);
    return queries;
}

static bool settle_axis(RopePairs *set, int64_t n_pairs) {
    set->step = MAX(set->step, 1);
    return set->first >= 0 && set->end >= 0 && set->end <= n_pairs;
}

static bool holds_heads(const Graph *g, CacheId id, Heads h, bool latent) {
    if (id < 1 || id >= g->n_caches || g->caches[id].kind >= N_PAGE_KINDS) return false;
    const Heads held = g->caches[id].heads;
    return g->caches[id].latent == latent && held.n_kv == h.n_kv && held.size == h.size &&
           held.value_size == h.value_size;
}

ValueId qn_rope_store_in(Graph *g, const char *name, CacheId cache, RopeStore op) {
    if (!settle_heads(g, name, &op.heads, op.latent)) return 0;
    const Heads h = op.heads;
    const int64_t queries = (op.latent ? check_stored_latent : check_stored_heads)(g, name, &op);
    (void)REQUIRE(g, !cache || holds_heads(g, cache, h, op.latent),
                  "%s: its cache stores no such heads", name);
    const int64_t pairs = size_of(g, op.rope.frequencies);
    (void)REQUIRE(g, 2 * pairs <= h.size, "%s: %lld rotated pairs in a head of %d", name,
                  (long long)pairs, h.size);
    (void)REQUIRE(g, settle_axis(&op.rope.y, pairs) && settle_axis(&op.rope.x, pairs),
                  "%s: an axis lies outside the %lld rotated pairs", name, (long long)pairs);
    (void)REQUIRE(g, !op.rope.by_halves || pairs % 2 == 0, "%s: %lld rotated pairs have no halves",
                  name, (long long)pairs);
    qn_use_vector(g, op.rope.frequencies, pairs);
    qn_use_vector(g, op.rope.long_frequencies, pairs);
    if (op.rope.long_frequencies) g->short_context = op.rope.short_context;
    op.rope.scale = scale_or_one(op.rope.scale);
    const ValueId out = qn_graph_add_op(
        g, name, (Op){.kind = OP_ROPE_STORE, .cache = cache, .rope_store = op}, queries);
    if (!out || !h.n_kv) return out;
    GraphCache *written = &g->caches[qn_cache_of(g, out)];
    written->heads = h;
    written->latent = op.latent;
    return out;
}

ValueId qn_rope_store(Graph *g, const char *name, RopeStore op) {
    return qn_rope_store_in(g, name, 0, op);
}

ValueId qn_attend(Graph *g, const char *name, CacheId cache, Attend op) {
    if (!settle_heads(g, name, &op.heads, op.turned)) return 0;
    const Heads h = op.heads;
    const int64_t queries = (int64_t)h.n_query * (op.turned ? h.value_size : h.size);
    if (op.turned) qn_check_width(g, name, op.turned, (int64_t)h.n_query * h.size - queries);
    if (!qn_check_width(g, name, op.in, queries) ||
        !REQUIRE(g, h.n_query && holds_heads(g, cache, h, op.turned),
                 "%s: its cache stores no such heads", name))
        return 0;
    (void)REQUIRE(g, op.window >= 0, "%s: the window is %d", name, op.window);
    (void)REQUIRE(g, !op.scope || has_entry(g, ENTRY_ENCODER), "%s: there is no encoder", name);
    (void)REQUIRE(g, !op.growth || op.growth_step > 0, "%s: the scale has no step to grow by",
                  name);
    op.reach = (int)(size_of(g, op.biases) / h.n_query / 2);
    (void)REQUIRE(g, !op.biases || op.reach, "%s: too few biases", name);
    qn_use_vector(g, op.biases, (2 * (int64_t)op.reach + 1) * h.n_query);
    (void)REQUIRE(g, !op.gates || (width_of(g, op.gates) >= 2 * queries && h.value_size == h.size),
                  "%s: the gates do not match the heads", name);
    qn_use_vector(g, op.sinks, h.n_query);

    GraphCache *read = &g->caches[cache];
    const bool others_have_windows = !read->is_read || read->kind == STATE_WINDOW;
    read->kind = op.window && others_have_windows ? STATE_WINDOW : STATE_FULL;
    read->is_read = true;
    g->window = MAX(g->window, op.window);
    g->two_way |= op.bidirectional || op.sees_joined;
    op.scale = scale_or_one(op.scale);
    return qn_graph_add_op(g, name, (Op){.kind = OP_ATTEND, .cache = cache, .attend = op},
                           (int64_t)h.n_query * h.value_size);
}

ValueId qn_route(Graph *g, const char *name, Route op) {
    const int n_experts = width_of(g, op.in);
    if (!REQUIRE(g, op.n_chosen > 0 && op.n_chosen <= n_experts && n_experts <= MAX_EXPERTS,
                 "%s: cannot choose %d of %d experts; the most is %d", name, op.n_chosen, n_experts,
                 MAX_EXPERTS))
        return 0;
    const int per_group = n_experts / MAX(op.n_groups, 1);
    if (!REQUIRE(g,
                 !op.n_groups || (per_group * op.n_groups == n_experts && op.n_summed > 0 &&
                                  op.n_summed <= per_group && op.n_open_groups > 0 &&
                                  op.n_open_groups <= op.n_groups &&
                                  op.n_chosen <= op.n_open_groups * per_group),
                 "%s: cannot choose %d of %d experts from %d of %d groups", name, op.n_chosen,
                 n_experts, op.n_open_groups, op.n_groups))
        return 0;
    qn_use_vector(g, op.selection_bias, n_experts);
    qn_use_vector(g, op.expert_scales, n_experts);
    op.scale = scale_or_one(op.scale);
    return qn_graph_add_op(g, name, (Op){.kind = OP_ROUTE, .route = op}, 2 * op.n_chosen);
}

/* A table with `*n` values for each channel of `in`. */
static bool use_table(Graph *g, const char *name, ValueId in, WeightId table, int *n, int limit) {
    if (!REQUIRE(g, in && table, "%s: no input or no weight", name)) return false;
    const int64_t count = size_of(g, table) / width_of(g, in);
    if (!REQUIRE(g, count > 0 && count <= limit, "%s: %lld values for a channel, not 1 to %d",
                 g->weights[table].name, (long long)count, limit))
        return false;
    *n = (int)count;
    qn_use_vector(g, table, count * width_of(g, in));
    return true;
}

ValueId qn_conv(Graph *g, const char *name, Conv op) {
    if (!use_table(g, name, op.in, op.taps, &op.n_taps, MAX_TAPS)) return 0;
    qn_use_vector(g, op.bias, width_of(g, op.in));
    if (op.in_gate) qn_check_width(g, name, op.in_gate, width_of(g, op.in));
    if (op.out_gate) qn_check_width(g, name, op.out_gate, width_of(g, op.in));
    return qn_graph_add_op(g, name, (Op){.kind = OP_CONV, .conv = op}, width_of(g, op.in));
}

ValueId qn_scan(Graph *g, const char *name, Scan op) {
    if (!use_table(g, name, op.x, op.a, &op.size, MAX_HEAD_SIZE)) return 0;
    const int channels = width_of(g, op.x);
    (void)REQUIRE(g, op.d, "%s: no weight", name);
    qn_use_vector(g, op.d, channels);
    qn_check_width(g, name, op.step, channels);
    qn_check_width(g, name, op.gate, channels);
    qn_check_width(g, name, op.b, op.size);
    qn_check_width(g, name, op.c, op.size);
    return qn_graph_add_op(g, name, (Op){.kind = OP_SCAN, .scan = op}, channels);
}

ValueId qn_ssd(Graph *g, const char *name, Ssd op) {
    if (!REQUIRE(g, op.a && op.d && op.step_bias, "%s: no weight", name) ||
        !REQUIRE(g, op.n_heads > 0 && op.n_groups > 0 && op.n_heads % op.n_groups == 0,
                 "%s: %d heads cannot form %d groups", name, op.n_heads, op.n_groups) ||
        !REQUIRE(g, op.head_size > 0 && op.size > 0 && op.size <= MAX_HEAD_SIZE,
                 "%s: heads of %d channels with a state of %d; the largest state is %d", name,
                 op.head_size, op.size, MAX_HEAD_SIZE))
        return 0;
    const int64_t channels = (int64_t)op.n_heads * op.head_size;
    qn_check_width(g, name, op.in, channels + 2 * (int64_t)op.n_groups * op.size);
    qn_check_width(g, name, op.step, op.n_heads);
    qn_check_width(g, name, op.gate, channels);
    qn_use_vector(g, op.a, op.n_heads);
    qn_use_vector(g, op.d, op.n_heads);
    qn_use_vector(g, op.step_bias, op.n_heads);
    if (!op.max_step) op.max_step = INFINITY;
    return qn_graph_add_op(g, name, (Op){.kind = OP_SSD, .ssd = op}, channels);
}

ValueId qn_delta(Graph *g, const char *name, Delta op) {
    if (!REQUIRE(g, op.a && op.alpha_bias, "%s: no weight", name) ||
        !REQUIRE(g, op.n_keys > 0 && op.n_values > 0 && op.size > 0 && op.size <= MAX_HEAD_SIZE,
                 "%s: %d key heads and %d value heads of size %d; the largest size is %d", name,
                 op.n_keys, op.n_values, op.size, MAX_HEAD_SIZE))
        return 0;
    qn_check_width(g, name, op.in, (2 * (int64_t)op.n_keys + op.n_values) * op.size);
    qn_check_width(g, name, op.alpha, op.n_values);
    qn_check_width(g, name, op.beta, op.n_values);
    qn_use_vector(g, op.a, op.n_values);
    qn_use_vector(g, op.alpha_bias, op.n_values);
    return qn_graph_add_op(g, name, (Op){.kind = OP_DELTA, .delta = op},
                           (int64_t)op.n_values * op.size);
}

ValueId qn_gather(Graph *g, const char *name, Gather op) {
    if (!REQUIRE(g, op.in && op.order && g->weights[op.order].constant && op.size > 0,
                 "%s: no input, constant order or size", name))
        return 0;
    const Weight *order = &g->weights[op.order];
    const int n_pieces = width_of(g, op.in) / op.size, n = order->cols;
    for (int i = 0; i < n; i++)
        if (!REQUIRE(g, order->constant[i] >= 0 && order->constant[i] < (float)n_pieces,
                     "%s: no piece %g among %d", name, order->constant[i], n_pieces))
            return 0;
    qn_use_vector(g, op.order, n);
    return qn_graph_add_op(g, name, (Op){.kind = OP_GATHER, .gather = op}, (int64_t)n * op.size);
}

ValueId qn_clamp(Graph *g, const char *name, Clamp op) {
    if (!REQUIRE(g, op.parts[0].in, "%s: no input", name)) return 0;
    int64_t width = 0;
    for (const struct ClampPart *part = op.parts; part < op.parts + MAX_PARTS; part++) {
        (void)REQUIRE(g, !isnan(part->low) && !isnan(part->high), "%s: a limit is NaN", name);
        width += width_of(g, part->in);
    }
    if (op.gated) {
        width = width_of(g, op.parts[0].in);
        qn_check_width(g, name, op.parts[1].in, width);
        (void)REQUIRE(g, !op.parts[2].in, "%s: a gate needs two parts", name);
    }
    return qn_graph_add_op(g, name, (Op){.kind = OP_CLAMP, .clamp = op}, width);
}

ValueId qn_shift(Graph *g, const char *name, Shift op) {
    if (!REQUIRE(g, op.in, "%s: no input", name)) return 0;
    return qn_graph_add_op(g, name, (Op){.kind = OP_SHIFT, .shift = op}, width_of(g, op.in));
}

ValueId qn_mix(Graph *g, const char *name, Mix op) {
    if (!REQUIRE(g, op.from, "%s: no input", name)) return 0;
    const int width = width_of(g, op.from);
    const int64_t total = ROUND_UP(MAX(size_of(g, op.shares), width_of(g, op.extra)), width);
    if (op.to) qn_check_width(g, name, op.to, width);
    if (op.extra) qn_check_width(g, name, op.extra, total);
    qn_use_vector(g, op.shares, total);
    return qn_graph_add_op(g, name, (Op){.kind = OP_MIX, .mix = op}, MAX(total, width));
}

ValueId qn_wkv(Graph *g, const char *name, Wkv op) {
    const bool is_7 = op.rule == WKV_7;
    if (!settle_heads(g, name, &op.heads, false) ||
        !REQUIRE(g, op.heads.n_kv && op.heads.value_size == op.heads.size,
                 "%s: the state is not square", name) ||
        !REQUIRE(g,
                 !op.bonus == (op.rule == WKV_GATED) && !op.a != is_7 && !op.k_k != is_7 &&
                     !op.k_a != is_7,
                 "%s: the operands are not those of its rule", name))
        return 0;
    const int64_t width = (int64_t)op.heads.n_query * op.heads.size;
    qn_check_width(g, name, op.r, width);
    qn_check_width(g, name, op.k, (int64_t)op.heads.n_kv * op.heads.size);
    qn_check_width(g, name, op.v, (int64_t)op.heads.n_kv * op.heads.size);
    qn_check_width(g, name, op.w, width);
    if (op.a) qn_check_width(g, name, op.a, width);
    qn_check_width(g, name, op.gate, width);
    qn_use_vector(g, op.bonus, width);
    qn_use_vector(g, op.k_k, width);
    qn_use_vector(g, op.k_a, width);
    qn_use_norm(g, op.norm, (int)width);
    return qn_graph_add_op(g, name, (Op){.kind = OP_WKV, .wkv = op}, width);
}

ValueId qn_pool(Graph *g, const char *name, Pooler op) {
    if (!REQUIRE(g, op.in && g->kind == MODEL_ENCODER, "%s: only an encoder can be pooled", name))
        return 0;
    return qn_graph_add_op(g, name, (Op){.kind = OP_POOL, .pool = op}, width_of(g, op.in));
}
