/* SigLIP's encoder: learned positions, LayerNorms and an ungated GELU. */
#include "model/tower.h"

ValueId qn_siglip_forward(Builder *b) {
    ValueId x = qn_embed_patches(b, qn_flattened(b, PATCH_EMBD, b->h->tower.patch_width));
    while (qn_next_layer(b, x)) {
        x = qn_attention_block(b, x, (Rope){0}, x);
        x = qn_ffn_block(b, x, x);
    }
    return qn_add_normed(b, "patches", x, OUTPUT_NORM, 0);
}

void qn_siglip_position(const Hyper *h, const float *table, Patch patch, float *row) {
    const size_t index = (size_t)patch.y * patch.grid.width + patch.x;
    memcpy(row, table + index * h->width, h->width * sizeof(float));
}

#define LAYER(name, stored) "v.blk.#." name, "encoder.layers.#." stored

static const TensorRow tensors[] = {
    {PATCH_EMBD, "v.patch_embd", "embeddings.patch_embedding",
     .dims = {FIELD(tower.patch), FIELD(tower.patch), FIELD(tower.colours), FIELD(width)},
     KERNEL | KEEP_F32},
    {PATCH_BIAS, "v.patch_embd.bias$", "embeddings.patch_embedding.bias$", VECTOR(width)},
    {POSITION_EMBD, "v.position_embd", "embeddings.position_embedding",
     MATRIX(width, tower.n_positions), KEEP_F32},
    {OUTPUT_NORM, "v.post_ln", "post_layernorm", VECTOR(width), BIAS},
    {ATTN_NORM, LAYER("ln1", "layer_norm1"), VECTOR(width), BIAS},
    {ATTN_Q, LAYER("attn_q", "self_attn.q_proj"), MATRIX(width, width), BIAS},
    {ATTN_K, LAYER("attn_k", "self_attn.k_proj"), MATRIX(width, width), BIAS},
    {ATTN_V, LAYER("attn_v", "self_attn.v_proj"), MATRIX(width, width), BIAS},
    {ATTN_OUTPUT, LAYER("attn_out", "self_attn.out_proj"), MATRIX(width, width), BIAS},
    {FFN_NORM, LAYER("ln2", "layer_norm2"), VECTOR(width), BIAS},
    {FFN_UP, LAYER("ffn_up", "mlp.fc1"), MATRIX(width, ffn_width), BIAS},
    {FFN_DOWN, LAYER("ffn_down", "mlp.fc2"), MATRIX(ffn_width, width), BIAS},
    {0},
};

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    h->centered_norms = true;
    return QUERN_OK;
}

const Trait qn_siglip = {.tensors = tensors, .settle = settle};
