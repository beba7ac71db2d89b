/* GLM-4.5 and its successors: Llama's attention with rope over half of each head, and DeepSeek V3's
 * experts. */
#include "model/builder.h"

static const ClassDefault defaults[] = {
    {FIELD(n_layers), 46},
    {FIELD(context), 131072},
    {FIELD(vocab), 151552},
    {FIELD(width), 4096},
    {FIELD(ffn_width), 10944},
    {FIELD(n_heads), 96},
    {FIELD(n_kv_heads), 8},
    {FIELD(epsilon), 1e-5},
    {FIELD(config.rotary_share), 0.5},
    {FIELD(experts.count), 128},
    {FIELD(experts.n_chosen), 8},
    {FIELD(experts.width), 1408},
    {FIELD(experts.n_shared), 1},
    {FIELD(experts.n_dense), 1},
    {FIELD(experts.n_open_groups), 1},
    {FIELD(experts.normalized), true},
    {FIELD(n_mtp_layers), 1},
    {0},
};

static const ClassDefault seeing_defaults[] = {
    {FIELD(context), 65536}, {FIELD(vocab), 151424}, {0}};

static const Param params[] = {
    {PARAM(experts.count), "expert_count", "n_routed_experts|num_local_experts", 0, 1, MAX_EXPERTS,
     KEY_REQUIRED},
    {PARAM(experts.gating), "expert_gating_func", NULL, GATING_SIGMOID, GATING_UNSET,
     GATING_SIGMOID, KEY_USUAL},
    {PARAM(normed_heads), NULL, "use_qk_norm"},
    {PARAM(n_mtp_layers), NULL, "num_nextn_predict_layers|num_mtp_layers", 0, 0, MAX_LAYERS},
    {PARAM(rope.sections), "rope.dimension_sections", "rope_parameters.mrope_section", 0, 0,
     MAX_PAIRS, .length = 4},
    {0},
};

static const TensorRow tensors[] = {
    {ATTN_Q_NORM, "blk.#.attn_q_norm", "layers.#.self_attn.q_norm", VECTOR(head_size)},
    {ATTN_K_NORM, "blk.#.attn_k_norm", "layers.#.self_attn.k_norm", VECTOR(head_size)},
    {FFN_NORM, "blk.#.post_attention_norm", "layers.#.post_attention_layernorm", VECTOR(width)},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    (void)layer;
    return role == FFN_NORM || h->normed_heads ? NEEDED : ABSENT;
}

static QuernStatus inspect(Hyper *h, const Gguf *gguf, QuernError *err) {
    (void)err;
    h->normed_heads = qn_any_layer_has(h, gguf, "attn_q_norm");
    if (h->experts.gating == GATING_UNSET) h->experts.gating = GATING_SIGMOID;
    return QUERN_OK;
}

static const Trait own = {params, tensors, presence, .inspect = inspect};

/* The model that sees has no norms on its heads, whatever its config says. */
static void adjust_seeing(Hyper *h) {
    h->normed_heads = false;
}

const Family qn_glm4moe = {
    .name = "glm4moe",
    .types = {{.name = "glm4_moe"},
              {"glm4v_moe|glm4v_moe_text", seeing_defaults, .adjust = adjust_seeing}},
    .defaults = defaults,
    .prefix = TEXT_PREFIXES,
    .ignored = {"visual.*"},
    .traits = {&qn_decoder, &qn_attention, &qn_silu_ffn, &qn_rope, &qn_partial_rope, &qn_mixture,
               &qn_routing, &qn_shared_expert, &qn_mtp, &own},
    .forward = qn_llama_forward,
    .mtp_layer = qn_mtp_layer,
};
