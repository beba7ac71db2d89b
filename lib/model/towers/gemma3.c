/* Gemma 3: SigLIP on one square, the mean of each block, a norm and one matrix. */
#include <math.h>

#include "model/tower.h"

static ValueId project(Builder *b) {
    Linear op = {.in = qn_graph_input(b->g, b->h->width),
                 .norm = qn_norm(b, PROJECTOR_NORM),
                 .parts = {{.weight = qn_transposed_matrix(b, PROJECTOR)}}};
    op.norm.centered = false;
    return qn_linear(b->g, "rows", op);
}

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 12},
    {FIELD(width), 768},
    {FIELD(ffn_width), 3072},
    {FIELD(n_heads), 12},
    {FIELD(epsilon), 1e-6},
    {FIELD(tower.side), 224},
    {FIELD(tower.patch), 16},
    {FIELD(tower.out_width), 2304},
    {0},
};

static const Param params[] = {
    {PARAM(tower.merge), "vision.projector.scale_factor", NULL, 4, 1, 1 << 10},
    {PARAM(tower.n_rows), NULL, "mm_tokens_per_image", 256, 1, 1 << 16},
    {PARAM(tower.tile.width), NULL, "image_processor.size.width", 224, 1, 1 << 16},
    {PARAM(tower.tile.height), NULL, "image_processor.size.height", 224, 1, 1 << 16},
    {ONLY(GIVEN), NULL, "image_processor.size.shortest_edge"},
    {ONLY(BOOL), NULL, "image_processor.do_pan_and_scan", 0, 0, 0},
    {0},
};

/* The file holds the matrix as the checkpoint does, with a row for each input. llama.cpp transposes
 * it as it runs, which takes floats. */
static const TensorRow tensors[] = {
    {PROJECTOR_NORM, "mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm", VECTOR(width),
     GAIN},
    {PROJECTOR, "mm.input_projection", "multi_modal_projector.mm_input_projection_weight$",
     MATRIX(tower.out_width, width), KEEP_F32},
    {0},
};

static QuernStatus convert(Hyper *h, QuernError *err) {
    TRY(qn_check_tile_side(h, "size.width", h->tower.tile.width, err));
    TRY(qn_check_tile_side(h, "size.height", h->tower.tile.height, err));
    const int patches = h->tower.side / h->tower.patch, blocks = (int)sqrt(h->tower.n_rows);
    h->tower.merge = patches / blocks;
    if (patches && patches % blocks == 0 && blocks * blocks == h->tower.n_rows) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED,
                "mm_tokens_per_image: %d patches a side do not form %d equal blocks", patches,
                h->tower.n_rows);
}

static const Trait own = {.params = params, .tensors = tensors, .convert = convert};

static const Tower tower = {
    .projector = "gemma3",
    .text_families = "gemma3",
    .rule = TILING_SQUARE,
    .two_way = true,
    .averages = true,
    .position = qn_siglip_position,
    .project = project,
};

const Family qn_gemma3_tower = {
    .name = TOWER_ARCHITECTURE,
    .types = {{.name = "gemma3", .defaults = defaults}},
    .prefix = "model.vision_tower.|model.vision_tower.vision_model.|vision_tower.|"
              "vision_tower.vision_model.|model.",
    .ignored = {"language_model.*", "lm_head.*", "vision_tower*.head.*"},
    .gains_from_zero = true,
    .encoder = true,
    .traits = {&qn_tower, &qn_tower_layers, &qn_siglip, &own, &qn_tiles},
    .activation = ACT_GELU_TANH,
    .ungated = true,
    .forward = qn_siglip_forward,
    .tower = &tower,
};
