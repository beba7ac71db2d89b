/* Idefics3 and SmolVLM: SigLIP on a grid of tiles, a pixel shuffle and one matrix. */
#include "model/tower.h"

static ValueId project(Builder *b) {
    const ValueId block = qn_graph_input(b->g, b->h->tower.block_width);
    return qn_linear(b->g, "rows", (Linear){.in = block, .parts = {qn_part(b, PROJECTOR)}});
}

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 12},          {FIELD(width), 1152},
    {FIELD(ffn_width), 3072},       {FIELD(n_heads), 16},
    {FIELD(epsilon), 1e-6},         {FIELD(tower.side), 224},
    {FIELD(tower.patch), 32},       {FIELD(tower.out_width), 4096},
    {FIELD(tower.merge), 2},        {FIELD(tower.longest_edge), 1456},
    {FIELD(tower.tile.width), 364}, {0},
};

static const Param params[] = {
    {PARAM(tower.merge), "vision.projector.scale_factor", "scale_factor", 0, 1, 64, KEY_REQUIRED},
    {PARAM(tower.longest_edge), "vision.preproc_image_size", "image_processor.size.longest_edge", 0,
     1, 1 << 16, KEY_USUAL},
    {ONLY(GIVEN), NULL, "image_processor.size.height"},
    {PARAM(tower.tile.width), NULL, "image_processor.max_image_size.longest_edge", 0, 1, 1 << 16},
    {PARAM(tower.resample), "quern.resample", "image_processor.resample", 1, 1, 3},
    {PARAM(tower.splits), "quern.image_splitting", "image_processor.do_image_splitting", true},
    {0},
};

static const TensorRow tensors[] = {
    {PROJECTOR, "mm.model.fc", "connector.modality_projection.proj",
     MATRIX(tower.block_width, tower.out_width)},
    {0},
};

static QuernStatus convert(Hyper *h, QuernError *err) {
    return qn_check_tile_side(h, "max_image_size.longest_edge", h->tower.tile.width, err);
}

/* llama.cpp's first files have no key for it. The published models all take four tiles. */
static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    if (!h->tower.longest_edge) h->tower.longest_edge = 4 * h->tower.side;
    return QUERN_OK;
}

static const Trait own = {
    .params = params, .tensors = tensors, .convert = convert, .settle = settle};

static const Tower tower = {
    .projector = "idefics3",
    .text_families = "llama",
    .rule = TILING_GRID,
    .position = qn_siglip_position,
    .project = project,
};

const Family qn_idefics3_tower = {
    .name = TOWER_ARCHITECTURE,
    .types = {{.name = "idefics3|smolvlm", .defaults = defaults}},
    .prefix = "model.vision_model.|vision_model.|model.",
    .ignored = {"text_model.*", "lm_head.*"},
    .encoder = true,
    .traits = {&qn_tower, &qn_tower_layers, &qn_siglip, &own, &qn_tiles},
    .activation = ACT_GELU_TANH,
    .ungated = true,
    .forward = qn_siglip_forward,
    .tower = &tower,
};
