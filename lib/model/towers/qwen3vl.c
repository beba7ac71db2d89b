/* The tower of Qwen3-VL and Qwen3.5: SigLIP's layers on a tile of any size, with a table of
 * positions stretched to it and RoPE on two axes. A merger of two matrices makes each block a row.
 * In Qwen3-VL, further mergers take the outputs of some layers on the way, for deepstack. */
#include <math.h>

#include "model/tower.h"

/* The kernel takes two frames of a video, and a picture is both. */
static ValueId forward(Builder *b) {
    const Hyper *h = b->h;
    const Rope rope = qn_build_axial_rope(b);
    ValueId x = qn_embed_patches(
        b, qn_flattened_sum(b, PATCH_EMBD, PATCH_EMBD_LATER, h->tower.patch_width));
    while (qn_next_layer(b, x)) {
        x = qn_attention_block(b, x, rope, x);
        x = qn_ffn_block(b, x, x);
        if (h->tower.deepstack[b->layer]) qn_graph_output(b->g, x);
    }
    return qn_add_normed(b, "patches", x, OUTPUT_NORM, 0);
}

static ValueId merge(Builder *b, ValueId block, Norm norm, Role up, Role down) {
    const Linear op = {
        .in = block, .norm = norm, .parts = {qn_part(b, up)}, .activation = ACT_GELU};
    const ValueId hidden = qn_linear(b->g, "merger_hidden", op);
    return qn_linear(b->g, "rows", (Linear){.in = hidden, .parts = {qn_part(b, down)}});
}

/* The main output has to come last. */
static ValueId project(Builder *b) {
    const Hyper *h = b->h;
    const ValueId last = qn_graph_input(b->g, h->tower.block_width);
    for (b->layer = 0; b->layer < h->n_layers; b->layer++) {
        if (!h->tower.deepstack[b->layer]) continue;
        const ValueId block = qn_graph_input(b->g, h->tower.block_width);
        const Norm norm = qn_norm(b, DEEPSTACK_NORM);
        qn_graph_output(b->g, merge(b, block, norm, DEEPSTACK_UP, DEEPSTACK_DOWN));
    }
    b->layer = -1;
    return merge(b, last, (Norm){0}, PROJECTOR_UP, PROJECTOR);
}

/* A place between two of the table's, which are `side` along each axis. */
typedef struct Between {
    size_t at[2];
    float weights[2];
} Between;

/* The tile's corners meet the table's. */
static Between stretch(int index, int length, int side) {
    const float place = (float)index * (float)(side - 1) / (float)MAX(length - 1, 1);
    const int before = MIN((int)place, side - 1);
    const float share = place - (float)before;
    return (Between){{before, MIN(before + 1, side - 1)}, {1 - share, share}};
}

static void position(const Hyper *h, const float *table, Patch patch, float *row) {
    const int side = h->tower.side / h->tower.patch;
    const Between y = stretch(patch.y, patch.grid.height, side);
    const Between x = stretch(patch.x, patch.grid.width, side);
    memset(row, 0, h->width * sizeof(float));
    for (int corner = 0; corner < 4; corner++) {
        const float *values = table + (y.at[corner / 2] * side + x.at[corner % 2]) * h->width;
        const float weight = y.weights[corner / 2] * x.weights[corner % 2];
        for (int i = 0; i < h->width; i++) row[i] += weight * values[i];
    }
}

enum { USUAL_DEPTH = 27 };

static const ClassDefault defaults[] = {
    {FIELD(n_layers), USUAL_DEPTH},
    {FIELD(width), 1152},
    {FIELD(ffn_width), 4304},
    {FIELD(n_heads), 16},
    {FIELD(tower.patch), 16},
    {FIELD(tower.out_width), 3584},
    {FIELD(tower.min_pixels), 56 * 56},
    {FIELD(tower.max_pixels), 28 * 28 * 1280},
    {0},
};

#define INDEXES "deepstack_visual_indexes"

static const Param params[] = {
    {PARAM(n_layers), "vision.block_count", VISION("depth"), 0, 1, MAX_LAYERS, KEY_REQUIRED},
    {PARAM(n_heads), "vision.attention.head_count",
     VISION("num_heads|") VISION("num_attention_heads"), 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(epsilon), "vision.attention.layer_norm_epsilon", NULL, 1e-6, 0, 1, KEY_USUAL},
    {PARAM(rope.base), "quern.rope_freq_base", AXIAL_ROPE_BASE, 1e4, 1, 1e12},
    {PARAM(tower.side), "vision.image_size", NULL, 0, 1, 1 << 16, KEY_REQUIRED},
    {PARAM(tower.n_positions), NULL, VISION("num_position_embeddings"), 2304, 1, 1 << 18},
    {PARAM(tower.merge), "vision.spatial_merge_size", VISION("spatial_merge_size"), 2, 1, 64,
     KEY_USUAL},
    {PARAM(tower.out_width), "vision.projection_dim", VISION("out_hidden_size"), 0, 1, MAX_WIDTH,
     KEY_REQUIRED},
    {PARAM(tower.deepstack), "vision.is_deepstack_layers", "is_deepstack", .need = KEY_REQUIRED},
    {PARAM(tower.colours), NULL, VISION("in_channels"), 3, 3, 3},
    {ONLY(INT), NULL, VISION("temporal_patch_size"), 2, 2, 2},

    {PARAM(tower.min_pixels), "vision.image_min_pixels",
     PROCESSOR("min_pixels|") PROCESSOR("size.shortest_edge"), 0, 1, INT32_MAX, KEY_USUAL},
    {PARAM(tower.max_pixels), "vision.image_max_pixels",
     PROCESSOR("max_pixels|") PROCESSOR("size.longest_edge"), 0, 1, INT32_MAX, KEY_USUAL},
    {ONLY(GIVEN), NULL, PROCESSOR("size.height")},
    {PARAM(tower.resample), "quern.resample", PROCESSOR("resample"), PILLOW_BICUBIC, PILLOW_LANCZOS,
     PILLOW_BICUBIC},
    {PARAM(tower.processor_patch), NULL, PROCESSOR("patch_size"), 14, 1, MAX_PATCH_SIDE},
    {PARAM(tower.processor_merge), NULL, PROCESSOR("merge_size"), 2, 1, 64},
    {ONLY(INT), NULL, PROCESSOR("temporal_patch_size"), 2, 2, 2},
    {0},
};

/* The checkpoint has both frames of a colour together. */
static int64_t first_frame(const Hyper *h, int64_t row) {
    return row + row / h->tower.patch * h->tower.patch;
}

static int64_t second_frame(const Hyper *h, int64_t row) {
    return first_frame(h, row) + h->tower.patch;
}

/* It counts its mergers, where a GGUF names each by its layer. */
static int merger_of(const Hyper *h, int layer) {
    int before = 0;
    for (int i = 0; i < layer; i++) before += h->tower.deepstack[i];
    return before;
}

#define SQUARE FIELD(tower.patch), FIELD(tower.patch)
#define FRAME(frame)                                                                               \
    "patch_embed.proj",                                                                            \
        .dims = {SQUARE, FIELD(tower.colours), FIELD(width)}, KERNEL | KEEP_F32, frame,            \
        .stored_dims = {SQUARE, FIELD(tower.two), FIELD(tower.colours), FIELD(width)}
#define LAYER(name, stored) "v.blk.#." name, "blocks.#." stored
#define DEEPSTACK(name, stored, dims)                                                              \
    "v.deepstack.#." name, "deepstack_merger_list.#." stored, dims, BIAS, .stored_layer = merger_of

static const TensorRow tensors[] = {
    {PATCH_EMBD, "v.patch_embd", FRAME(first_frame)},
    {PATCH_EMBD_LATER, "v.patch_embd.weight.1$", FRAME(second_frame)},
    {PATCH_BIAS, "v.patch_embd.bias$", "patch_embed.proj.bias$", VECTOR(width)},
    {POSITION_EMBD, "v.position_embd", "pos_embed", MATRIX(width, tower.n_positions), KEEP_F32},
    {OUTPUT_NORM, "v.post_ln", "merger.norm", VECTOR(width), BIAS},
    {PROJECTOR_UP, "mm.0", "merger.linear_fc1", MATRIX(tower.block_width, tower.block_width), BIAS},
    {PROJECTOR, "mm.2", "merger.linear_fc2", MATRIX(tower.block_width, tower.out_width), BIAS},
    {ATTN_NORM, LAYER("ln1", "norm1"), VECTOR(width), BIAS},
    {ATTN_QKV, LAYER("attn_qkv", "attn.qkv"), MATRIX(width, qkv_width), BIAS},
    {ATTN_OUTPUT, LAYER("attn_out", "attn.proj"), MATRIX(width, width), BIAS},
    {FFN_NORM, LAYER("ln2", "norm2"), VECTOR(width), BIAS},
    {FFN_UP, LAYER("ffn_up", "mlp.linear_fc1"), MATRIX(width, ffn_width), BIAS},
    {FFN_DOWN, LAYER("ffn_down", "mlp.linear_fc2"), MATRIX(ffn_width, width), BIAS},
    {DEEPSTACK_NORM, DEEPSTACK("norm", "norm", VECTOR(tower.block_width))},
    {DEEPSTACK_UP, DEEPSTACK("fc1", "linear_fc1", MATRIX(tower.block_width, tower.block_width))},
    {DEEPSTACK_DOWN, DEEPSTACK("fc2", "linear_fc2", MATRIX(tower.block_width, tower.out_width))},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    const bool is_deepstack = role >= DEEPSTACK_NORM && role <= DEEPSTACK_DOWN;
    return !is_deepstack || h->tower.deepstack[layer] ? NEEDED : ABSENT;
}

/* Turns the list of deepstack's layers into a flag for each layer. */
static QuernStatus flag_layers(json_t *config, const json_t *listed, double depth,
                               QuernError *err) {
    json_t *flags = json_array();
    if (json_object_set_new(config, "is_deepstack", flags)) return FAIL_MEMORY(err);
    size_t n_found = 0;
    for (int layer = 0; layer < MIN(depth, MAX_LAYERS); layer++) {
        const json_t *next = json_array_get(listed, n_found);
        const bool is_next = json_is_number(next) && json_number_value(next) == layer;
        if (json_array_append_new(flags, json_integer(is_next))) return FAIL_MEMORY(err);
        n_found += is_next;
    }
    if (!listed || (json_is_array(listed) && n_found == json_array_size(listed))) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, VISION(INDEXES) ": not a rising list of its layers");
}

/* Adds the defaults that are lists. Qwen3.5 has no deepstack, whatever its settings say. */
static QuernStatus respell(json_t *config, QuernError *err) {
    json_t *vision = json_object_get(config, "vision_config");
    json_t *usual = json_pack("{s{s[iii]} s{s[fff] s[fff]}}", "vision_config", INDEXES, 8, 16, 24,
                              "image_processor", "image_mean", 0.48145466, 0.4578275, 0.40821073,
                              "image_std", 0.26862954, 0.26130258, 0.27577711);
    bool failed = !usual;
    const char *name;
    json_t *settings;
    json_object_foreach(usual, name, settings) {
        failed |= json_object_update_missing(json_object_get(config, name), settings) != 0;
    }
    json_decref(usual);
    if (failed) return FAIL_MEMORY(err);

    const char *type = json_string_value(json_object_get(config, "model_type"));
    const bool stacks = text_starts(text_of(type), TEXT("qwen3_vl"));
    const json_t *depth = json_object_get(vision, "depth");
    return flag_layers(config, stacks ? json_object_get(vision, INDEXES) : NULL,
                       json_is_number(depth) ? json_number_value(depth) : USUAL_DEPTH, err);
}

static QuernStatus convert(Hyper *h, QuernError *err) {
    const int side = (int)sqrt(h->tower.n_positions);
    h->tower.side = side * h->tower.patch;
    if (side * side == h->tower.n_positions) return qn_check_patches(h, "merge_size", err);
    return FAIL(err, QUERN_ERR_UNSUPPORTED, VISION("num_position_embeddings: %d is not a square"),
                h->tower.n_positions);
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    const int side = h->tower.side / h->tower.patch;
    if (side < 1 || side > 1 << 9)
        return FAIL(err, QUERN_ERR_FORMAT, "a table of %d positions a side: the range is 1 to %d",
                    side, 1 << 9);
    h->tower.n_positions = side * side;

    /* llama.cpp's files have no bounds on the area, and get the published models' in patches. */
    const int area = h->tower.patch * h->tower.patch;
    if (!h->tower.min_pixels) h->tower.min_pixels = 256 * area;
    if (!h->tower.max_pixels) h->tower.max_pixels = 65536 * area;
    h->centered_norms = true;
    return QUERN_OK;
}

static const Trait own = {params, tensors, presence, convert, .settle = settle};

static const Tower tower = {
    .projector = "qwen3vl_merger",
    .text_families = "qwen3vl|qwen3vlmoe|qwen35|qwen35moe",
    .rule = TILING_AREA,
    .has_axes = true,
    .position = position,
    .project = project,
};

const Family qn_qwen3vl_tower = {
    .name = TOWER_ARCHITECTURE,
    .types = {{.name = "qwen3_vl|qwen3_vl_moe"}, {.name = "qwen3_5|qwen3_5_moe"}},
    .defaults = defaults,
    .prefix = "model.visual.|visual.",
    .ignored = {"language_model.*", "lm_head.*", "mtp.*"},
    .encoder = true,
    .respell = respell,
    .traits = {&qn_tower, &qn_tower_layers, &qn_axial_rope, &own, &qn_tiles},
    .activation = ACT_GELU_TANH,
    .ungated = true,
    .forward = forward,
    .tower = &tower,
};
