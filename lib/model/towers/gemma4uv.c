/* Gemma 4's unified models have no transformer in their tower: one matrix takes a whole block's
 * pixels, between LayerNorms. */
#include "model/tower.h"

/* These are PyTorch's own, and rms_norm_eps does not reach them. */
static Norm layer_norm(Builder *b, Role role) {
    const LinearPart part = qn_part(b, role);
    return (Norm){.weight = part.weight, .bias = part.bias, .centered = true, .epsilon = 1e-5f};
}

static ValueId forward(Builder *b) {
    const ValueId pixels = qn_graph_input(b->g, b->h->tower.patch_width);
    const ValueId positions = qn_graph_input(b->g, b->h->width);
    Linear dense = {.in = pixels, .norm = layer_norm(b, PIXEL_NORM)};
    dense.parts[0] = qn_part(b, PATCH_EMBD);
    ValueId x = qn_linear(b->g, "embeddings", dense);
    x = qn_normalize(
        b->g, "placed",
        (Normalize){.in = x, .norm = layer_norm(b, PATCH_NORM), .residual = positions});
    return qn_normalize(b->g, "patches", (Normalize){.in = x, .norm = layer_norm(b, OUTPUT_NORM)});
}

static const ClassDefault defaults[] = {
    {FIELD(width), 3840},   {FIELD(tower.n_places), 1120}, {FIELD(tower.out_width), 2304},
    {FIELD(tower.mean), 0}, {FIELD(tower.std), 1},         {0},
};

static const Param params[] = {
    {PARAM(width), "vision.embedding_length", VISION("mm_embed_dim"), 0, 1, MAX_WIDTH,
     KEY_REQUIRED},
    {PARAM(n_layers), "vision.block_count", .need = KEY_USUAL},
    {PARAM(ffn_width), "vision.feed_forward_length", .need = KEY_USUAL},
    {PARAM(n_heads), "vision.attention.head_count", .need = KEY_USUAL},
    {0},
};

/* The checkpoint has the two axes' rows by turns. */
static int64_t position_row(const Hyper *h, int64_t row) {
    return row % h->tower.n_places * 2 + row / h->tower.n_places;
}

static const TensorRow tensors[] = {
    {PIXEL_NORM, "v.patch_norm.1", "patch_ln1", VECTOR(tower.patch_width), BIAS, qn_by_pixel},
    {PATCH_EMBD, "v.patch_embd", "patch_dense", MATRIX(tower.patch_width, width),
     BIAS | KEEP_F32 | COLUMNS_MOVE, qn_by_pixel},
    {PATCH_NORM, "v.patch_norm.2", "patch_ln2", VECTOR(width), BIAS},
    {POSITION_EMBD, "v.position_embd", "pos_embedding$",
     .dims = {FIELD(width), FIELD(tower.n_places), FIELD(tower.two)}, KERNEL | KEEP_F32,
     position_row, .stored_dims = {FIELD(width), FIELD(tower.two), FIELD(tower.n_places)}},
    {OUTPUT_NORM, "v.patch_norm.3", "pos_norm", VECTOR(width), BIAS},
    {0},
};

/* What the settings call a block is its patch. */
static QuernStatus settle(Hyper *h, QuernError *err) {
    h->tower.patch *= h->tower.merge;
    h->tower.merge = 1;
    if (h->tower.patch <= MAX_PATCH_SIDE) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "patches of %d pixels a side: the most is %d",
                h->tower.patch, MAX_PATCH_SIDE);
}

static const Trait own = {.params = params, .tensors = tensors, .settle = settle};

static const Tower tower = {
    .projector = "gemma4uv",
    .text_families = "gemma4",
    .rule = TILING_BUDGET,
    .two_way = true,
    .position = qn_gemma4_position,
    .project = qn_gemma4_project,
};

const Family qn_gemma4uv_tower = {
    .name = TOWER_ARCHITECTURE,
    .types = {{.name = "gemma4_unified", .defaults = defaults}},
    .prefix = "model.vision_embedder.|model.embed_vision.|vision_embedder.|model.",
    .ignored = {"language_model.*", "lm_head.*", "embed_audio.*"},
    .encoder = true,
    .traits = {&qn_tower, &qn_gemma4_pictures, &own, &qn_tiles},
    .forward = forward,
    .tower = &tower,
};
