"""GLM-4 MoE and Qwen3-Next."""

import tensors
from family import (
    CALIBRATION,
    DECODER,
    DEFAULTS,
    DELTA,
    DRAFTS,
    EXPERTS,
    IMATRIX,
    LAYERS,
    QUANTIZED,
    SAME_BITS,
    Family,
    Variant,
    decoder,
    delta,
    experts,
    rope,
    scaled,
    seeing,
    stack,
)

GLM = DECODER | {
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "use_qk_norm": True,
}


def glm_experts(c):
    count, size = c["n_routed_experts"], c["moe_intermediate_size"]
    shapes = tensors.mixture(c, count, tensors.gated(c, size))
    shapes |= tensors.under("shared_experts.", tensors.gated(c, size * c["n_shared_experts"]))
    return tensors.under("mlp.", shapes | {"gate.e_score_correction_bias": (count,)})


def glm_layer(c, i):
    ffn = tensors.dense if i < c["first_k_dense_replace"] else glm_experts
    shapes = tensors.llama_layer(c, i, ffn, normed=c["use_qk_norm"], biased="qkv")
    return {name: shape for name, shape in shapes.items() if not name.endswith("o_proj.bias")}


def qwen3_next_layer(c, i):
    shapes = tensors.qwen35_layer(c, i, tensors.qwen_experts)
    name = "linear_attn.in_proj_{}.weight".format
    for first, second in [("qkv", "z"), ("b", "a")] * (name("z") in shapes):
        rows = shapes.pop(name(first))[0] + shapes.pop(name(second))[0]
        shapes[name(first + second)] = (rows, c["hidden_size"])
    return shapes


def glm(count, chosen, model_type="glm4_moe", **settings):
    sizes = {"n_routed_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": 32}
    return decoder(model_type, **sizes | settings)


FAMILIES = {
    "glm4_moe": Family(
        GLM | {"attention_bias": True},
        stack(glm_layer),
        {
            "glm4-moe": Variant(
                glm(
                    8,
                    3,
                    moe_intermediate_size=256,
                    head_dim=128,
                    attention_bias=True,
                    use_qk_norm=True,
                    routed_scaling_factor=2.5,
                ),
                QUANTIZED | DEFAULTS | IMATRIX | LAYERS,
            ),
            "glm4-moe-groups": Variant(
                glm(
                    24,
                    5,
                    n_group=6,
                    topk_group=2,
                    n_shared_experts=2,
                    first_k_dense_replace=0,
                    norm_topk_prob=False,
                    rope_parameters=scaled("yarn", partial_rotary_factor=0.75),
                )
            ),
            "glm4v-moe": Variant(
                seeing(
                    "glm4v_moe",
                    glm(
                        8,
                        2,
                        "glm4v_moe_text",
                        rope_parameters=rope("default", mrope_section=[4, 6, 6]),
                    ),
                    depth=1,
                    num_heads=2,
                    out_hidden_size=256,
                )
            ),
        },
        CALIBRATION,
    ),
    "qwen3_next": Family(
        DECODER | DELTA | EXPERTS | {"shared_expert_intermediate_size": 64},
        stack(qwen3_next_layer),
        {
            "qwen3-next": Variant(
                experts(
                    "qwen3_next", 20, 4, shared_expert_intermediate_size=256, **delta("llf", 4, 8)
                ),
                QUANTIZED | DEFAULTS | IMATRIX | LAYERS,
            ),
            "qwen3-next-raw": Variant(
                experts("qwen3_next", 7, 2, norm_topk_prob=False, **delta("lf", 2, 6)),
                beyond_llama_cpp=True,
            ),
        },
        SAME_BITS | CALIBRATION | DRAFTS,
    ),
}
