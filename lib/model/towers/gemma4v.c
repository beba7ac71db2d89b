/* Gemma 4's tower: layers like its text model's, with RoPE on two axes, and then the mean of each
 * block. E2B and E4B clamp each matrix's inputs and outputs, and the larger ones standardize the
 * means. */
#include <math.h>

#include "model/tower.h"

enum { QUERY, KEY, VALUE, OUT, GATE, UP, DOWN, N_MATRICES };
enum { INPUT_MIN, INPUT_MAX, OUTPUT_MIN, OUTPUT_MAX, N_LIMITS };
#define LIMIT(matrix, which) (Role)(FIRST_LIMIT + (matrix)*N_LIMITS + (which))
_Static_assert(LIMIT(N_MATRICES, 0) == LAST_LIMIT + 1, "each limit has a role");

static bool has_limits(const Builder *b) {
    for (Role role = FIRST_LIMIT; role <= LAST_LIMIT; role++)
        if (qn_has(b, role)) return true;
    return false;
}

/* The upper limit's role follows the lower's. */
static struct ClampPart limited(Builder *b, ValueId in, Role low) {
    struct ClampPart part = {.in = in, .low = -INFINITY, .high = INFINITY};
    qn_read_vector(b, low, &part.low, 1);
    qn_read_vector(b, low + 1, &part.high, 1);
    return part;
}

/* Multiplies `x` by the matrices from `first` to `last`. */
static ValueId clamped_products(Builder *b, const char *name, ValueId x, int first, int last) {
    static const Role roles[N_MATRICES] = {ATTN_Q,   ATTN_K, ATTN_V,  ATTN_OUTPUT,
                                           FFN_GATE, FFN_UP, FFN_DOWN};
    Clamp outputs = {.gated = first == GATE};
    for (int i = first; i <= last; i++) {
        const Clamp input = {.parts = {limited(b, x, LIMIT(i, INPUT_MIN))}};
        const Linear op = {.in = qn_clamp(b->g, "clamped", input), .parts = {qn_part(b, roles[i])}};
        outputs.parts[i - first] = limited(b, qn_linear(b->g, "product", op), LIMIT(i, OUTPUT_MIN));
    }
    return qn_clamp(b->g, name, outputs);
}

static ValueId attention_block(Builder *b, ValueId x, Rope rope) {
    if (!has_limits(b)) return qn_attention_block(b, x, rope, 0);
    x = qn_add_normed(b, "attn_in", x, ATTN_NORM, 0);
    x = qn_build_attention(b, clamped_products(b, "attn_qkv", x, QUERY, VALUE), rope);
    return clamped_products(b, "attn_out", x, OUT, OUT);
}

static ValueId ffn_block(Builder *b, ValueId x) {
    if (!has_limits(b)) return qn_ffn_block(b, x, 0);
    x = qn_add_normed(b, "ffn_in", x, FFN_NORM, 0);
    x = clamped_products(b, "ffn_hidden", x, GATE, UP);
    return clamped_products(b, "ffn_out", x, DOWN, DOWN);
}

static ValueId forward(Builder *b) {
    const Hyper *h = b->h;
    /* The first half of a head turns by x, and the second by y. */
    const Rope axial = qn_build_axial_rope(b);
    const Rope rope = {
        .frequencies = axial.frequencies, .y = axial.x, .x = axial.y, .by_halves = true};
    ValueId x = qn_embed_patches(b, qn_flattened(b, PATCH_EMBD, h->tower.patch_width));
    while (qn_next_layer(b, x)) {
        x = qn_add_normed(b, "attn_sum", attention_block(b, x, rope), ATTN_POST_NORM, x);
        x = qn_add_normed(b, "layer_out", ffn_block(b, x), FFN_POST_NORM, x);
    }
    return x;
}

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 16},
    {FIELD(width), 768},
    {FIELD(ffn_width), 3072},
    {FIELD(n_heads), 12},
    {FIELD(n_kv_heads), 12},
    {FIELD(head_size), 64},
    {FIELD(tower.n_places), 10240},
    {FIELD(tower.out_width), 2304},
    {FIELD(tower.mean), 0},
    {FIELD(tower.std), 1},
    {0},
};

static const Param params[] = {
    {PARAM(n_kv_heads), "vision.attention.head_count_kv", VISION("num_key_value_heads"), 0, 1,
     MAX_WIDTH},
    {PARAM(head_size), "vision.attention.head_dim", VISION("head_dim"), 0, 4, MAX_HEAD_SIZE},
    {PARAM(rope.base), "quern.rope_freq_base", AXIAL_ROPE_BASE, 100, 1, 1e12},
    {PARAM(tower.clamps), NULL, VISION("use_clipped_linears")},
    {PARAM(tower.standardizes), NULL, VISION("standardize")},
    {0},
};

// clang-format off
#define LAYER(name, stored) "v.blk.#." name, "encoder.layers.#." stored
#define LIMIT_ROW(role, name, stored, ending) {role, LAYER(name ending, stored ending), VECTOR(one)}
#define CLAMPED(role, matrix, name, stored, cols, rows) \
    {role, LAYER(name, stored ".linear"), MATRIX(cols, rows)}, \
    LIMIT_ROW(LIMIT(matrix, INPUT_MIN), name, stored, ".input_min$"), \
    LIMIT_ROW(LIMIT(matrix, INPUT_MAX), name, stored, ".input_max$"), \
    LIMIT_ROW(LIMIT(matrix, OUTPUT_MIN), name, stored, ".output_min$"), \
    LIMIT_ROW(LIMIT(matrix, OUTPUT_MAX), name, stored, ".output_max$")
// clang-format on

static const TensorRow tensors[] = {
    {PATCH_EMBD, "v.patch_embd", "patch_embedder.input_proj",
     .dims = {FIELD(tower.patch), FIELD(tower.patch), FIELD(tower.colours), FIELD(width)},
     KERNEL | VALUES_MOVE | KEEP_F32, qn_by_pixel,
     .stored_dims = {FIELD(tower.patch_width), FIELD(width)}},
    {POSITION_EMBD, "v.position_embd", "patch_embedder.position_embedding_table$",
     .dims = {FIELD(width), FIELD(tower.n_places), FIELD(tower.two)}, KERNEL | KEEP_F32},
    {MEAN_BIAS, "v.std_bias$", "std_bias$", VECTOR(width)},
    {MEAN_SCALE, "v.std_scale$", "std_scale$", VECTOR(width)},
    {ATTN_NORM, LAYER("ln1", "input_layernorm"), VECTOR(width)},
    CLAMPED(ATTN_Q, QUERY, "attn_q", "self_attn.q_proj", width, q_width),
    CLAMPED(ATTN_K, KEY, "attn_k", "self_attn.k_proj", width, kv_width),
    CLAMPED(ATTN_V, VALUE, "attn_v", "self_attn.v_proj", width, kv_width),
    {ATTN_Q_NORM, LAYER("attn_q_norm", "self_attn.q_norm"), VECTOR(head_size)},
    {ATTN_K_NORM, LAYER("attn_k_norm", "self_attn.k_norm"), VECTOR(head_size)},
    CLAMPED(ATTN_OUTPUT, OUT, "attn_out", "self_attn.o_proj", q_width, width),
    {ATTN_POST_NORM, LAYER("attn_post_norm", "post_attention_layernorm"), VECTOR(width)},
    {FFN_NORM, LAYER("ln2", "pre_feedforward_layernorm"), VECTOR(width)},
    CLAMPED(FFN_GATE, GATE, "ffn_gate", "mlp.gate_proj", width, ffn_width),
    CLAMPED(FFN_UP, UP, "ffn_up", "mlp.up_proj", width, ffn_width),
    CLAMPED(FFN_DOWN, DOWN, "ffn_down", "mlp.down_proj", ffn_width, width),
    {FFN_POST_NORM, LAYER("ffn_post_norm", "post_feedforward_layernorm"), VECTOR(width)},
    {0},
};

/* A GGUF tells of clamps and of standardizing only by having their tensors. */
static Presence presence(const Hyper *h, int layer, Role role) {
    const bool is_limit = role >= FIRST_LIMIT && role <= LAST_LIMIT;
    (void)layer;
    if (!is_limit && role != MEAN_BIAS && role != MEAN_SCALE) return NEEDED;
    if (!h->config.given) return ALLOWED;
    return (is_limit ? h->tower.clamps : h->tower.standardizes) ? NEEDED : ABSENT;
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    h->attention_scale = 1;
    h->normed_values = true;
    h->tower.mean_scale = sqrtf((float)h->width);
    return QUERN_OK;
}

static const Trait own = {params, tensors, presence, .settle = settle};

static const Tower tower = {
    .projector = "gemma4v",
    .text_families = "gemma4",
    .rule = TILING_BUDGET,
    .two_way = true,
    .centres = true,
    .averages = true,
    .position = qn_gemma4_position,
    .project = qn_gemma4_project,
};

const Family qn_gemma4v_tower = {
    .name = TOWER_ARCHITECTURE,
    .types = {{.name = "gemma4", .defaults = defaults}},
    .prefix = "model.vision_tower.|vision_tower.|model.",
    .ignored = {"language_model.*", "lm_head.*", "audio_tower.*", "embed_audio.*"},
    .encoder = true,
    .traits = {&qn_tower, &qn_tower_layers, &qn_axial_rope, &qn_gemma4_pictures, &own, &qn_tiles},
    .activation = ACT_GELU_TANH,
    .forward = forward,
    .tower = &tower,
};
