/* The tensors and the ops that prediction heads have in common. */
#include "model/builder.h"
#include "model/head.h"

/* Qwen keeps a head under "mtp.", and DeepSeek and GLM in the layer after the last. */
static const TensorRow tensors[] = {
    {MTP_IN, "blk.#.nextn.eh_proj", "mtp.fc|layers.#.eh_proj", MATRIX(mtp.joined_width, width)},
    {MTP_EMBD_NORM, "blk.#.nextn.enorm", "mtp.pre_fc_norm_embedding|layers.#.enorm", VECTOR(width),
     GAIN},
    {MTP_STATE_NORM, "blk.#.nextn.hnorm", "mtp.pre_fc_norm_hidden|layers.#.hnorm", VECTOR(width),
     GAIN},
    {MTP_NORM, "blk.#.nextn.shared_head_norm", "mtp.norm|layers.#.shared_head.norm", VECTOR(width),
     GAIN | OPTIONAL},
    {MTP_EMBD, "blk.#.nextn.embed_tokens", "layers.#.embed_tokens", MATRIX(width, vocab), OPTIONAL},
    {MTP_OUTPUT, "blk.#.nextn.shared_head_head", "layers.#.shared_head.head", MATRIX(width, vocab),
     OPTIONAL},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    (void)role;
    return layer >= h->n_layers ? NEEDED : ABSENT;
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    h->mtp.width = h->width;
    h->mtp.joined_width = 2 * h->width;
    return QUERN_OK;
}

const Trait qn_mtp = {.tensors = tensors, .presence = presence, .settle = settle};

/* The same tensor as one of the target's weights, so that a device need hold it only once. */
static WeightId share(Builder *b, WeightId id) {
    const Weight *w = &b->target->weights[id];
    return id ? qn_graph_weight(b->g, w->name, w->type, w->cols, w->rows, w->origin) : 0;
}

static const Linear *target_logits(const Builder *b) {
    return &b->target->ops[b->target->n_ops - 1].linear;
}

static Norm target_norm(Builder *b) {
    Norm norm = target_logits(b)->norm;
    norm.weight = share(b, norm.weight);
    norm.bias = share(b, norm.bias);
    return norm;
}

static ValueId normed_by(Builder *b, const char *name, ValueId x, Role role) {
    return qn_has(b, role) ? qn_add_normed(b, name, x, role, 0) : x;
}

ValueId qn_build_head_input(Builder *b) {
    Graph *g = b->g;
    const Normalize last = {.in = qn_graph_input(g, b->h->mtp.width), .norm = target_norm(b)};
    const ValueId state = qn_normalize(g, "mtp_state", last);

    Embed embed = b->target->ops[0].embed;
    embed.tokens = qn_has(b, MTP_EMBD) ? qn_weight(b, MTP_EMBD) : share(b, embed.tokens);
    Join join;
    join.first = normed_by(b, "mtp_token", qn_embed(g, "embeddings", embed), MTP_EMBD_NORM);
    join.second = normed_by(b, "mtp_hidden", state, MTP_STATE_NORM);
    const ValueId joined = qn_join(g, "mtp_joined", join);
    return qn_linear(g, "mtp_in", (Linear){.in = joined, .parts = {qn_part(b, MTP_IN)}});
}

static WeightId first_rows(Graph *g, WeightId whole, int n_rows) {
    const Weight w = g->weights[whole];
    const WeightId id = qn_graph_weight(g, w.name, w.type, w.cols, n_rows, g); /* tied to none */
    if (id) g->weights[id].origin = w.origin;
    return id;
}

ValueId qn_build_head_logits(Builder *b, ValueId normed, ValueId state, WeightId output) {
    Graph *g = b->g;
    if (!output) output = share(b, target_logits(b)->parts[0].weight);
    qn_graph_output(g, state);
    if (output && g->weights[output].rows > 2 * FREQUENT_IDS) {
        const Linear part = {.in = normed,
                             .parts = {{.weight = first_rows(g, output, FREQUENT_IDS)}}};
        qn_graph_output(g, qn_linear(g, "frequent_logits", part));
    }
    return qn_linear(g, "logits", (Linear){.in = normed, .parts = {{.weight = output}}});
}

ValueId qn_mtp_layer(Builder *b, ValueId x) {
    x = qn_attention_block(b, x, qn_build_rope(b), x);
    return qn_feed_forward(b, x, x);
}

/* The next guess takes the state after the head's norm, as the first takes it after the model's. */
ValueId qn_mtp_forward(Builder *b) {
    b->layer = b->whole->n_layers;
    b->h = qn_layer_hyper(b->whole, b->layer, &b->varied);
    ValueId x = qn_build_head_input(b);
    qn_graph_begin_layer(b->g, x);
    x = b->h->family->mtp_layer(b, x);
    qn_graph_end_layer(b->g, x);
    const Norm norm = qn_has(b, MTP_NORM) ? qn_norm(b, MTP_NORM) : target_norm(b);
    const ValueId state = qn_normalize(b->g, "mtp_out", (Normalize){.in = x, .norm = norm});
    return qn_build_head_logits(b, state, state, qn_weight(b, MTP_OUTPUT));
}

CacheId qn_target_cache(Builder *b) {
    const Graph *target = b->target;
    const int window = b->h->slides[b->layer] ? b->h->window : 0;
    for (const Op *op = target->ops + target->n_ops; op-- > target->ops;) {
        if (op->kind != OP_ATTEND || !op->attend.window != !window) continue;
        if (window > op->attend.window) break; /* the target lets go of what lies further back */
        return qn_graph_borrow_cache(b->g, target, op->cache);
    }
    BUILD_FAIL(b, "layer %d: the model has no cache for it to read", b->layer);
    return 0;
}
