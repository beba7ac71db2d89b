/* RWKV-6, or Finch: linear attention whose decays and token shifts depend on the tokens. */
#include "model/rwkv.h"

static ValueId forward(Builder *b) {
    const int every = b->h->rwkv.rescale_every;
    ValueId x = qn_rwkv_embed(b);
    while (qn_next_layer(b, x)) {
        x = qn_channel_block(b, qn_finch_block(b, x, WKV_6));
        if (every && (b->layer + 1) % every == 0)
            x = qn_mix(b->g, "halved", (Mix){.from = x, .share = 0.5f});
    }
    return qn_build_logits(b, x);
}

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 24},  {FIELD(vocab), 65536},          {FIELD(width), 768},
    {FIELD(head_size), 64}, {FIELD(rwkv.rescale_every), 6}, {0},
};

static const Param params[] = {
    {PARAM(rwkv.rescale_every), "rescale_every_n_layers", "rescale_every", 0, 0, MAX_WIDTH,
     KEY_USUAL},
    {PARAM(rwkv.head_divisor), NULL, "head_size_divisor", 8, 1, 256},
    {0},
};

static const TensorRow tensors[] = {
    FINCH_ROWS(TIME),
    {LERP_DOWN, "blk.#.time_mix_w1", TIME("time_maa_w1$"), MATRIX(width, rwkv.lerp_width),
     TRANSPOSED},
    {LERP_UP, "blk.#.time_mix_w2", TIME("time_maa_w2$"), LERP_STACK, TRANSPOSED},
    {TIME_BONUS, "blk.#.time_mix_first", TIME("time_faaaa$"), MATRIX(head_size, n_heads), KEEP_F32},
    {FFN_LERP_R, "blk.#.channel_mix_lerp_r", CHANNEL("time_maa_r$"), VECTOR(width)},
    {FFN_GATE, "blk.#.channel_mix_receptance", CHANNEL("receptance"), MATRIX(width, width)},
    /* Older files have these in the place of TIME_LERPS. */
    {TIME_LERP_W, "blk.#.time_mix_lerp_w", NULL, VECTOR(width)},
    {TIME_LERP_K, "blk.#.time_mix_lerp_k", NULL, VECTOR(width)},
    {TIME_LERP_V, "blk.#.time_mix_lerp_v", NULL, VECTOR(width)},
    {TIME_LERP_R, "blk.#.time_mix_lerp_r", NULL, VECTOR(width)},
    {TIME_LERP_G, "blk.#.time_mix_lerp_g", NULL, VECTOR(width)},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    (void)layer;
    const bool is_apart = role >= TIME_LERP_W && role <= TIME_LERP_G;
    return (h->rwkv.lerps_apart ? role == TIME_LERPS : is_apart) ? ABSENT : NEEDED;
}

static QuernStatus convert(Hyper *h, QuernError *err) {
    (void)err;
    if (!h->ffn_width) h->ffn_width = h->width * 7 / 2 / 32 * 32;
    h->rwkv.head_epsilon = 1e-5f * h->rwkv.head_divisor * h->rwkv.head_divisor;
    return QUERN_OK;
}

static QuernStatus inspect(Hyper *h, const Gguf *gguf, QuernError *err) {
    (void)err;
    h->rwkv.lerps_apart = qn_gguf_tensor(gguf, "blk.0.time_mix_lerp_w.weight");
    return QUERN_OK;
}

static const Trait own = {params, tensors, presence, convert, .inspect = inspect};

const Family qn_rwkv6 = {
    .name = "rwkv6",
    .types = {{.name = "rwkv6", .defaults = defaults}},
    .prefix = RWKV_PREFIXES,
    .traits = {&qn_rwkv_sizes, &qn_rwkv_world, &qn_rwkv_finch, &own},
    .forward = forward,
};
