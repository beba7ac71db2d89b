"""Mistral 3, Gemma 2, Granite and SmolLM3."""

import tensors
from family import (
    CALIBRATION,
    DECODER,
    DEFAULTS,
    IMATRIX,
    LAYERS,
    QUANTIZED,
    SAME_BITS,
    TOWER,
    WINDOW,
    Family,
    Variant,
    decoder,
    gemma,
    rope,
    scaled,
    seeing,
    stack,
)

MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.07,
    "logits_scaling": 1.7,
}


def gemma2_layer(c, i):
    return {name: shape for name, shape in tensors.gemma_layer(c, i).items() if "_norm" not in name}


def granite_experts(c):
    count, width, ffn = c["num_local_experts"], c["hidden_size"], c["intermediate_size"]
    shapes = {
        "router.layer.weight": (count, width),
        "input_linear.weight": (count, 2 * ffn, width),
        "output_linear.weight": (count, width, ffn),
    }
    return tensors.under("block_sparse_moe.", shapes)


def growing(**settings):
    return scaled("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1) | settings


def ministral(rope_parameters, **settings):
    return decoder("ministral3", rope_parameters=rope_parameters, **{"head_dim": 64} | settings)


def gemma2(pattern, **settings):
    """Only the eager attention of transformers limits the scores."""
    return gemma("gemma2", pattern, attn_implementation="eager", **settings)


def granite_moe(model_type, **settings):
    sizes = {"intermediate_size": 256, "num_local_experts": 4, "num_experts_per_tok": 2}
    return decoder(model_type, **sizes | MULTIPLIERS | settings)


FAMILIES = {
    "ministral3": Family(
        DECODER | {"rope_parameters": growing(original_max_position_embeddings=16)},
        stack(tensors.llama_layer),
        {
            "ministral3": Variant(
                seeing("mistral3", ministral(growing()), head_dim=16, **TOWER),
                QUANTIZED | DEFAULTS | LAYERS,
            ),
            "ministral3-mscale": Variant(
                ministral(growing(mscale=0.7, mscale_all_dim=1.3, llama_4_scaling_beta=0.3)),
                DEFAULTS,
            ),
            "mistral3": Variant(
                seeing(
                    "mistral3",
                    decoder("mistral", sliding_window=None, rope_parameters=rope("default")),
                    head_dim=16,
                    **TOWER,
                )
                | {"tie_word_embeddings": False},
                DEFAULTS,
            ),
        },
        cpu_ops=True,
    ),
    "gemma2": Family(
        DECODER | WINDOW | {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0},
        stack(gemma2_layer),
        {
            "gemma2": Variant(
                gemma2(
                    "sf",
                    query_pre_attn_scalar=64,
                    attn_logit_softcapping=8.0,
                    final_logit_softcapping=6.0,
                ),
                QUANTIZED | DEFAULTS | LAYERS,
            ),
            "gemma2-scales": Variant(
                gemma2("fs", query_pre_attn_scalar=40), DEFAULTS, beyond_llama_cpp=True
            ),
        },
        SAME_BITS,
        cpu_ops=True,
    ),
    "granite": Family(
        DECODER | MULTIPLIERS,
        stack(tensors.llama_layer),
        {
            "granite": Variant(
                decoder("granite", attention_bias=True, mlp_bias=True, **MULTIPLIERS),
                QUANTIZED | DEFAULTS | LAYERS,
            ),
        },
        CALIBRATION,
    ),
    "granitemoe": Family(
        DECODER | MULTIPLIERS | {"num_local_experts": 4, "num_experts_per_tok": 2},
        stack(tensors.llama_layer, ffn=granite_experts),
        {
            "granite-moe": Variant(granite_moe("granitemoe", tie_word_embeddings=True), DEFAULTS),
            "granite-moe-shared": Variant(
                granite_moe("granitemoeshared", shared_intermediate_size=512), QUANTIZED | IMATRIX
            ),
        },
    ),
    "smollm3": Family(
        DECODER | {"no_rope_layer_interval": 2},
        stack(tensors.llama_layer),
        {
            "smollm3": Variant(
                decoder("smollm3", num_hidden_layers=4, intermediate_size=256), DEFAULTS
            ),
            "smollm3-window": Variant(
                decoder(
                    "smollm3", no_rope_layers=[0, 1], use_sliding_window=True, sliding_window=50
                ),
                beyond_llama_cpp=True,
            ),
        },
    ),
}
