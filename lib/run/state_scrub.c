#include "run/state_scrub.h"

#include <string.h>

#include "graph/cache_types.h"
#include "graph/op_table.h"

/* What lies where in a back end's cache. A head's keys or values are a row of tiles. A tile has
 * stripes of numbers, then any stripes of scales, and a stripe has some dimensions of each of
 * the page's positions in turn. Sizes count dimensions, and 0 stands for the whole head. */
typedef struct CacheLayout {
    const char *backend;
    int tile, key_stripe, scale_stripe; /* a stripe of values is as wide as its tile */
    bool pads_rows;                     /* of recurrent state, to whole spans */
} CacheLayout;

static const CacheLayout layouts[] = {
    {"CPU", .tile = SPAN, .key_stripe = 1, .scale_stripe = SPAN, .pads_rows = true},
    {"Vulkan", .key_stripe = 4, .scale_stripe = SPAN},
    {.backend = "CUDA"},
};

static QuernStatus find_layout(const CacheLayout **layout, const QuernContext *ctx, CacheId id,
                               QuernError *err) {
    const char *backend =
        op_backend_name(qn_model_placement(ctx->model), ctx->graph->caches[id].writer);
    for (*layout = layouts; *layout < layouts + COUNT(layouts); ++*layout)
        if (!strcmp((*layout)->backend, backend)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: its cache cannot be saved", backend);
}

typedef struct Copy {
    uint8_t *out;
    const uint8_t *in;
    size_t at; /* in both */
} Copy;

/* Pages */

static void keep_stripes(Copy *c, int n_stripes, size_t position_bytes, int n_positions) {
    for (int i = 0; i < n_stripes; i++, c->at += PAGE * position_bytes)
        memcpy(c->out + c->at, c->in + c->at, n_positions * position_bytes);
}

static void keep_head(Copy *c, const CacheLayout *layout, const WeightType *type, int size,
                      bool is_key, int n_positions) {
    const CacheType *t = &cache_types[type->id];
    const int tile = layout->tile ? layout->tile : size;
    const int stripe = is_key && layout->key_stripe ? MAX(layout->key_stripe, t->key_group) : tile;
    const int scale_stripe = layout->scale_stripe ? layout->scale_stripe : tile;
    for (int first = 0; first < size; first += tile) {
        keep_stripes(c, tile / stripe, stripe * t->bits / 8, n_positions);
        if (t->scaled)
            keep_stripes(c, tile / scale_stripe, scale_stripe / SPAN * sizeof(uint16_t),
                         n_positions);
    }
}

QuernStatus qn_scrub_page(const QuernContext *ctx, CacheId id, int n_positions, uint8_t *out,
                          const uint8_t *in, QuernError *err) {
    const CacheLayout *layout;
    TRY(find_layout(&layout, ctx, id, err));
    const Capacity *capacity = &ctx->plan.capacity;
    const Heads heads = ctx->graph->caches[id].heads;
    const int key_size = ROUND_UP(heads.size, SPAN), value_size = ROUND_UP(heads.value_size, SPAN);
    Copy c = {memset(out, 0, cache_unit(&ctx->plan, ctx->graph, id)), in, 0};
    for (int head = 0; head < heads.n_kv; head++) {
        keep_head(&c, layout, capacity->key_type, key_size, true, n_positions);
        if (!ctx->graph->caches[id].latent)
            keep_head(&c, layout, capacity->value_type, value_size, false, n_positions);
    }
    return QUERN_OK;
}

/* Recurrent slots; see ROLLBACK. Places count floats, from the start of an op's share. */

static void keep_floats(const Copy *c, size_t first, size_t count) {
    const size_t at = c->at + first * sizeof(float);
    memcpy(c->out + at, c->in + at, count * sizeof(float));
}

static void keep_conv(const Copy *c, const QuernContext *ctx, const CacheLayout *layout,
                      const Op *op, const Extent *extent) {
    const size_t channels = ctx->graph->values[op->out].width;
    const size_t stride = layout->pads_rows ? ROUND_UP(channels, SPAN) : channels;
    const int ring = conv_ring(&ctx->plan.capacity, &op->conv);
    const int oldest = MAX(extent->floor - (op->conv.n_taps - 1), 0);
    for (int position = oldest; position < extent->length; position++)
        keep_floats(c, position % ring * stride, channels);
}

static void keep_shift(const Copy *c, const QuernContext *ctx, const Op *op, const Extent *extent) {
    const size_t channels = ctx->graph->values[op->out].width;
    const int ring = shift_ring(&ctx->plan.capacity);
    for (int position = MAX(extent->floor - 1, 0); position < extent->length; position++)
        keep_floats(c, position % ring * ROUND_UP(channels, SPAN), channels);
}

/* One unit of a scan, ssd, delta or wkv op. An ssd's and a wkv's are padded with zeros. */
typedef struct Unit {
    const Op *op;
    size_t width; /* a scan's channels; or the stride of a delta's rows */
} Unit;

static void keep_state(const Copy *c, Unit u, size_t first) {
    if (u.op->kind == OP_SSD) {
        keep_floats(c, first, u.op->ssd.size * u.width);
        return;
    }
    if (u.op->kind == OP_WKV) {
        keep_floats(c, first, u.op->wkv.heads.size * u.width);
        return;
    }
    if (u.op->kind == OP_DELTA) {
        keep_floats(c, first, u.op->delta.size * u.width);
        return;
    }
    for (int n = 0; n < u.op->scan.size; n++) keep_floats(c, first + n * SPAN, u.width);
}

/* A scan's c gives only outputs, which a replay discards. A GPU logs no query, for the same reason.
 */
static void keep_input(const Copy *c, const CacheLayout *layout, Unit u, size_t first) {
    if (u.op->kind == OP_SSD) {
        keep_floats(c, first, 2 * u.width + u.op->ssd.size);
        return;
    }
    if (u.op->kind == OP_WKV) {
        keep_floats(c, first, (u.op->wkv.a ? 5 : 4) * u.width);
        return;
    }
    if (u.op->kind == OP_DELTA) {
        keep_floats(c, first, u.width + (1 + layout->pads_rows) * u.op->delta.size + 2);
        return;
    }
    keep_floats(c, first, u.width);
    keep_floats(c, first + SPAN, u.width);
    keep_floats(c, first + 2 * SPAN, u.op->scan.size);
}

static Unit unit_of(const Graph *g, const CacheLayout *layout, const Op *op, int index) {
    if (op->kind == OP_SSD) return (Unit){op, SPAN};
    if (op->kind == OP_SCAN) return (Unit){op, MIN(SPAN, g->values[op->out].width - index * SPAN)};
    if (op->kind == OP_WKV) return (Unit){op, ROUND_UP(op->wkv.heads.size, SPAN)};
    return (Unit){op, layout->pads_rows ? ROUND_UP(op->delta.size, SPAN) : op->delta.size};
}

static void keep_recurrence(const Copy *c, const QuernContext *ctx, const CacheLayout *layout,
                            const Op *op, const Extent *extent) {
    const Capacity *capacity = &ctx->plan.capacity;
    const Recurrence r = qn_recurrence(ctx->graph, op);
    const int oldest = extent->floor / ROLLBACK * ROLLBACK;
    for (int index = 0; index < r.units; index++) {
        const Unit u = unit_of(ctx->graph, layout, op, index);
        const size_t first = index * unit_floats(capacity, r);
        if (!extent->rewound) keep_state(c, u, first);
        if (!capacity->rollback) continue;
        for (int length = MAX(oldest, ROLLBACK); length <= extent->length; length += ROLLBACK)
            keep_state(c, u, first + (1 + length / ROLLBACK % 2) * r.state);
        for (int position = oldest; position < extent->length; position++)
            keep_input(c, layout, u, first + 3 * r.state + position % LOGGED * r.input);
    }
}

QuernStatus qn_scrub_slot(const QuernContext *ctx, CacheId id, const Extent *extent, uint8_t *out,
                          const uint8_t *in, QuernError *err) {
    const CacheLayout *layout;
    TRY(find_layout(&layout, ctx, id, err));
    const Graph *g = ctx->graph;
    memset(out, 0, cache_unit(&ctx->plan, g, id));
    for (int i = g->caches[id].writer; i < g->n_ops; i++) {
        const Op *op = &g->ops[i];
        if (op->cache != id) continue;
        const Copy c = {out, in, ctx->plan.state_offsets[i]};
        if (op->kind == OP_CONV)
            keep_conv(&c, ctx, layout, op, extent);
        else if (op->kind == OP_SHIFT)
            keep_shift(&c, ctx, op, extent);
        else if (op->kind == OP_SCAN || op->kind == OP_SSD || op->kind == OP_DELTA ||
                 op->kind == OP_WKV)
            keep_recurrence(&c, ctx, layout, op, extent);
        else
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: the state of a %s op cannot be saved",
                        op->name, qn_op_names[op->kind]);
    }
    return QUERN_OK;
}
