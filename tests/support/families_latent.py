"""DeepSeek V2 and V3, and GLM-4.7-Flash."""

import tensors
from family import (
    CALIBRATION,
    DECODER,
    DEFAULTS,
    DRAFTS,
    IMATRIX,
    LAYERS,
    QUANTIZED,
    SAME_BITS,
    Family,
    Variant,
    decoder,
    rope,
    scaled,
    stack,
)

LATENT = DECODER | {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 3,
    "topk_group": 2,
}


def latent_attention(c):
    width, heads, rank = c["hidden_size"], c["num_attention_heads"], c["kv_lora_rank"]
    plain, turned, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    shapes = {
        "kv_a_proj_with_mqa": (rank + turned, width),
        "kv_a_layernorm": (rank,),
        "kv_b_proj": (heads * (plain + value), rank),
        "o_proj": (width, heads * value),
    }
    if low := c["q_lora_rank"]:
        shapes |= {"q_a_proj": (low, width), "q_a_layernorm": (low,)}
    shapes["q_b_proj" if low else "q_proj"] = (heads * (plain + turned), low or width)
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}


def latent_layer(c, i):
    shapes = tensors.norms(c, "input_layernorm", "post_attention_layernorm") | latent_attention(c)
    if i < c["first_k_dense_replace"]:
        return shapes | tensors.dense(c)
    count, size = c["n_routed_experts"], c["moe_intermediate_size"]
    mlp = tensors.mixture(c, count, tensors.gated(c, size))
    mlp |= tensors.under("shared_experts.", tensors.gated(c, size * c["n_shared_experts"]))
    if c["model_type"] != "deepseek_v2":
        mlp["gate.e_score_correction_bias"] = (count,)
    return shapes | tensors.under("mlp.", mlp)


def latent(model_type, **settings):
    sizes = {
        "num_key_value_heads": 4,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
    }
    return decoder(model_type, **sizes | settings)


SMALL = {"kv_lora_rank": 64, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 40}

FAMILIES = {
    "deepseek_v3": Family(
        LATENT,
        stack(latent_layer),
        {
            "deepseek-v2-lite": Variant(
                latent(
                    "deepseek_v2",
                    q_lora_rank=None,
                    n_group=4,
                    topk_group=1,
                    rope_parameters=scaled("yarn", mscale=0.707, mscale_all_dim=0.707),
                ),
                DEFAULTS,
            ),
            "deepseek-v2": Variant(
                latent(
                    "deepseek_v2",
                    q_lora_rank=48,
                    topk_method="group_limited_greedy",
                    n_group=4,
                    topk_group=2,
                    routed_scaling_factor=16.0,
                    rms_norm_eps=1e-2,
                    rope_parameters=scaled("yarn"),
                    **SMALL,
                ),
                beyond_llama_cpp=True,
            ),
            "deepseek-v3": Variant(
                latent(
                    "deepseek_v3",
                    q_lora_rank=256,
                    n_routed_experts=16,
                    moe_intermediate_size=256,
                    rope_parameters=scaled("yarn", mscale=1.0, mscale_all_dim=1.0),
                ),
                QUANTIZED | DEFAULTS | IMATRIX | LAYERS,
            ),
            "deepseek-v3-halves": Variant(
                latent(
                    "deepseek_v3",
                    q_lora_rank=None,
                    rope_interleave=False,
                    n_group=1,
                    topk_group=1,
                    **SMALL,
                )
            ),
            "deepseek-v3-mscale": Variant(
                latent(
                    "deepseek_v3",
                    q_lora_rank=32,
                    rope_interleave=False,
                    n_group=2,
                    topk_group=1,
                    rope_parameters=scaled("yarn", mscale=1.3, mscale_all_dim=0.6),
                    **SMALL,
                ),
                beyond_llama_cpp=True,
            ),
            "glm4-moe-lite": Variant(
                latent(
                    "glm4_moe_lite",
                    q_lora_rank=96,
                    num_hidden_layers=3,
                    mlp_layer_types=["dense", "dense", "sparse"],
                    rope_parameters=rope("default"),
                ),
                DEFAULTS,
            ),
        },
        SAME_BITS | CALIBRATION | DRAFTS,
        cpu_ops=True,
    ),
}
