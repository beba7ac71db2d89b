/* Apertus: Qwen3 with no gate in its feed-forward block, whose activation each layer has learned.
 */
#include "base/math.h"
#include "model/builder.h"

static float softplus(double x) {
    return (float)(x > 20 ? x : qn_log(1 + qn_exp(x)));
}

static Curve xielu(const Hyper *h, int layer) {
    return (Curve){.limit = h->each.eps[layer],
                   .linear = h->each.beta[layer],
                   .above = softplus(h->each.alpha_p[layer]),
                   .below = softplus(h->each.alpha_n[layer]) + h->each.beta[layer]};
}

static ValueId forward(Builder *b) {
    Graph *g = b->g;
    const Rope rope = qn_build_rope(b);
    ValueId x = qn_embed(g, "embeddings", (Embed){.tokens = qn_weight(b, TOKEN_EMBD)});
    while (qn_next_layer(b, x)) {
        x = qn_attention_block(b, x, rope, x);
        const Linear up = {.in = x,
                           .norm = qn_norm(b, FFN_NORM),
                           .parts = {qn_part(b, FFN_UP)},
                           .activation = ACT_XIELU,
                           .curve = xielu(b->h, b->layer)};
        const ValueId hidden = qn_linear(g, "ffn_hidden", up);
        x = qn_linear(g, "ffn_out",
                      (Linear){.in = hidden, .parts = {qn_part(b, FFN_DOWN)}, .residual = x});
    }
    return qn_build_logits(b, x);
}

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 32},  {FIELD(context), 65536},   {FIELD(vocab), 131072},
    {FIELD(width), 4096},   {FIELD(ffn_width), 14336}, {FIELD(n_heads), 32},
    {FIELD(epsilon), 1e-5}, {FIELD(rope.base), 12e6},  {0},
};

static const char default_rope[] =
    "{\"rope_type\": \"llama3\", \"rope_theta\": 12e6, \"factor\": 8,"
    "\"original_max_position_embeddings\": 8192}";

#define XIELU(name) PARAM(each.name), "/xielu." #name, "layers.#.mlp.act_fn." #name "$"

static const Param params[] = {
    {ONLY(CHOICE), NULL, "hidden_act", .choices = "xielu"},
    {XIELU(alpha_n), 0, -1e30, 1e30, KEY_REQUIRED},
    {XIELU(alpha_p), 0, -1e30, 1e30, KEY_REQUIRED},
    {XIELU(beta), 0, -1e30, 1e30, KEY_REQUIRED},
    {XIELU(eps), 0, -1e30, 1e30, KEY_REQUIRED},
    {0},
};

static const TensorRow tensors[] = {
    {ATTN_NORM, "blk.#.attn_norm", "layers.#.attention_layernorm", VECTOR(width)},
    {FFN_NORM, "blk.#.ffn_norm", "layers.#.feedforward_layernorm", VECTOR(width)},
    {FFN_UP, "blk.#.ffn_up", "layers.#.mlp.up_proj", MATRIX(width, ffn_width)},
    {FFN_DOWN, "blk.#.ffn_down", "layers.#.mlp.down_proj", MATRIX(ffn_width, width)},
    {0},
};

static const Trait own = {.params = params, .tensors = tensors};

const Family qn_apertus = {
    .name = "apertus",
    .types = {{"apertus", defaults, .rope = default_rope}},
    .prefix = "model.",
    .traits = {&qn_decoder, &qn_own_output, &qn_attention, &qn_head_norms, &qn_rope,
               &qn_llama3_rope, &own},
    .forward = forward,
};
