"""Mamba-2, and the families that mix it or a short convolution with attention."""

import tensors
from family import (
    CALIBRATION,
    DECODER,
    DEFAULTS,
    DRAFTS,
    EXPERTS,
    IMATRIX,
    LAYERS,
    QUANTIZED,
    SAME_BITS,
    Family,
    Variant,
    decoder,
    experts,
    scaled,
    stack,
)
from tensors import norms, under


def mixer(c, heads, head_size, groups, state, taps):
    width, inner = c["hidden_size"], heads * head_size
    channels = inner + 2 * groups * state
    return {
        "in_proj.weight": (inner + channels + heads, width),
        "conv1d.weight": (channels, 1, taps),
        "conv1d.bias": (channels,),
        "dt_bias": (heads,),
        "A_log": (heads,),
        "D": (heads,),
        "norm.weight": (inner,),
        "out_proj.weight": (width, inner),
    }


def backbone(c, mixers):
    table = (c["vocab_size"], c["hidden_size"])
    shapes = {"embeddings.weight": table} | norms(c, "norm_f")
    for i, block in enumerate(mixers):
        shapes |= under(f"layers.{i}.", norms(c, "norm") | under("mixer.", block))
    output = {} if c["tie_word_embeddings"] else {"lm_head.weight": table}
    return under("backbone.", shapes) | output


def mamba2(c):
    sizes = (c[key] for key in ["num_heads", "head_dim", "n_groups", "state_size", "conv_kernel"])
    return backbone(c, [mixer(c, *sizes)] * c["num_hidden_layers"])


def ungated(width, size):
    return {"up_proj.weight": (size, width), "down_proj.weight": (width, size)}


def nemotron_experts(c):
    count, expert = c["n_routed_experts"], ungated(c["hidden_size"], c["moe_intermediate_size"])
    shared = ungated(c["hidden_size"], c["moe_shared_expert_intermediate_size"])
    bias = {"gate.e_score_correction_bias": (count,)}
    return tensors.mixture(c, count, expert) | bias | under("shared_experts.", shared)


def nemotron(c):
    keys = ["mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"]
    blocks = {
        "M": mixer(c, *(c[key] for key in keys)),
        "*": {name.removeprefix("self_attn."): x for name, x in tensors.attention(c).items()},
        "-": ungated(c["hidden_size"], c["intermediate_size"]),
    }
    pattern = c["hybrid_override_pattern"]
    return backbone(c, [blocks.get(letter) or nemotron_experts(c) for letter in pattern])


def granite_layer(c, i):
    width, shared, size = c["hidden_size"], c["shared_intermediate_size"], c["intermediate_size"]
    sizes = (c[f"mamba_{key}"] for key in ["n_heads", "d_head", "n_groups", "d_state", "d_conv"])
    attends = c["layer_types"][i] == "attention"
    shapes = tensors.attention(c) if attends else under("mamba.", mixer(c, *sizes))
    shapes["shared_mlp.input_linear.weight"] = (2 * shared, width)
    shapes["shared_mlp.output_linear.weight"] = (width, shared)
    if count := c["num_local_experts"]:
        shapes["block_sparse_moe.router.layer.weight"] = (count, width)
        shapes["block_sparse_moe.input_linear.weight"] = (count, 2 * size, width)
        shapes["block_sparse_moe.output_linear.weight"] = (count, width, size)
    return shapes | norms(c, "input_layernorm", "post_attention_layernorm")


def lfm2_layer(c, i):
    width, head, names = c["hidden_size"], c["head_dim"], ["w1", "w3", "w2"]
    attends = c["layer_types"][i] != "conv" if c.get("layer_types") else i in c["full_attn_idxs"]
    if attends:
        shapes = tensors.attention(c, "qkv") | {"self_attn.out_proj.weight": (width, width)}
        shapes |= {f"self_attn.{x}_layernorm.weight": (head,) for x in "qk"}
    else:
        shapes = {
            "conv.in_proj.weight": (3 * width, width),
            "conv.conv.weight": (width, 1, c["conv_L_cache"]),
            "conv.out_proj.weight": (width, width),
        }
    ffn = tensors.gated(c, c["intermediate_size"], names)
    if i >= c.get("num_dense_layers", i + 1):
        expert = tensors.gated(c, c["moe_intermediate_size"], names)
        ffn = tensors.mixture(c, c["num_experts"], expert) | {"expert_bias": (c["num_experts"],)}
    return shapes | under("feed_forward.", ffn) | norms(c, "operator_norm", "ffn_norm")


def lfm2(c):
    shapes = tensors.decoder(c, lfm2_layer)
    shapes["model.embedding_norm.weight"] = shapes.pop("model.norm.weight")
    return shapes


# Each ends with a recurrent layer, so that a GPU with one layer has to leave ops to the CPU.
MAMBA2 = {
    "vocab_size": 288,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_heads": 8,
    "head_dim": 16,
    "n_groups": 2,
    "state_size": 24,
    "conv_kernel": 4,
    "tie_word_embeddings": False,
}
NEMOTRON = DECODER | {
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "*-M",
    "mamba_num_heads": 8,
    "mamba_head_dim": 20,  # so that spans hold parts of heads, and groups end inside spans
    "n_groups": 2,
    "ssm_state_size": 24,
    "conv_kernel": 4,
}
NEMOTRON_MOE = NEMOTRON | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "*EM",
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.09,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GRANITE = {
    **DECODER,
    **MULTIPLIERS,
    "layer_types": ["attention", "mamba"],
    "intermediate_size": 32,
    "shared_intermediate_size": 64,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "mamba_n_heads": 4,
    "mamba_d_head": 32,
    "mamba_n_groups": 1,
    "mamba_d_state": 24,
    "mamba_d_conv": 4,
}
LFM2 = DECODER | {
    "layer_types": ["full_attention", "conv"],
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": False,
}


def mamba2_variant(**settings):
    sizes = {"num_heads": 8, "head_dim": 64, "n_groups": 1, "state_size": 32, "chunk_size": 32}
    return {"model_type": "mamba2"} | sizes | settings


def nemotron_variant(pattern, **settings):
    sizes = {"mamba_num_heads": 16, "mamba_head_dim": 48, "n_groups": 4, "ssm_state_size": 32}
    # llama.cpp has no least step.
    sizes |= {"head_dim": 64, "chunk_size": 32, "time_step_min": 1e-9}
    layers = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    return decoder("nemotron_h", **sizes | layers | settings)


def nemotron_moe_variant(pattern, **settings):
    sizes = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    sizes["moe_shared_expert_intermediate_size"] = 256
    return nemotron_variant(pattern, **sizes | settings)


def granite_variant(pattern, **settings):
    types = [{"m": "mamba", "a": "attention"}[letter] for letter in pattern]
    sizes = {"num_hidden_layers": len(pattern), "layer_types": types, "mamba_chunk_size": 32}
    sizes |= {"mamba_n_heads": 16, "mamba_d_state": 32, "shared_intermediate_size": 256}
    sizes |= {"num_local_experts": 0, "num_experts_per_tok": 0}
    return decoder("granitemoehybrid", **sizes | MULTIPLIERS | settings)


def lfm2_layers(pattern):
    types = [{"c": "conv", "f": "full_attention"}[letter] for letter in pattern]
    return {"num_hidden_layers": len(pattern), "layer_types": types}


FAMILIES = {
    "mamba2": Family(
        MAMBA2,
        mamba2,
        {
            "mamba2": Variant(mamba2_variant(), DEFAULTS | LAYERS),
            "mamba2-limits": Variant(
                mamba2_variant(
                    n_groups=4, time_step_limit=[0.2, 1.5], conv_kernel=3, tie_word_embeddings=True
                ),
                beyond_llama_cpp=True,
            ),
        },
        cpu_ops=True,
    ),
    "nemotron_h": Family(
        NEMOTRON,
        nemotron,
        {
            "nemotron-h": Variant(nemotron_variant("M-*M", mlp_bias=True), QUANTIZED),
            "nemotron-h-least-step": Variant(
                nemotron_variant("M*", time_step_min=0.09), beyond_llama_cpp=True
            ),
        },
        SAME_BITS | DRAFTS,
        cpu_ops=True,
    ),
    "nemotron_h_moe": Family(
        NEMOTRON_MOE,
        nemotron,
        {
            "nemotron-h-moe": Variant(
                nemotron_moe_variant("ME*", routed_scaling_factor=2.5), DEFAULTS | IMATRIX
            ),
            "nemotron-h-latent": Variant(
                nemotron_moe_variant(
                    "*EM", moe_latent_size=64, n_group=3, topk_group=2, norm_topk_prob=False
                )
            ),
        },
        CALIBRATION,
        cpu_ops=True,
    ),
    "granitemoehybrid": Family(
        GRANITE,
        stack(granite_layer),
        {
            "granite-hybrid": Variant(
                granite_variant("mam", position_embedding_type="nope", tie_word_embeddings=True)
            ),
            "granite-hybrid-moe": Variant(
                granite_variant(
                    "ma",
                    position_embedding_type="rope",
                    attention_bias=True,
                    intermediate_size=32,
                    num_local_experts=9,
                    num_experts_per_tok=3,
                ),
                DEFAULTS | IMATRIX,
            ),
            "granite-hybrid-attention": Variant(
                granite_variant("aa", position_embedding_type="rope")
            ),
            "granite-hybrid-attention-moe": Variant(
                granite_variant(
                    "aa", intermediate_size=32, num_local_experts=4, num_experts_per_tok=2
                )
            ),
            "granite-hybrid-groups": Variant(
                granite_variant("ma", mamba_n_groups=2, time_step_limit=[0.1, 2.0]),
                beyond_llama_cpp=True,
            ),
        },
        cpu_ops=True,
    ),
    "lfm2": Family(
        LFM2,
        lfm2,
        {
            "lfm2": Variant(
                decoder("lfm2", **lfm2_layers("cfc"), block_ffn_dim_multiplier=1.5), DEFAULTS
            ),
            "lfm2-untied": Variant(
                decoder(
                    "lfm2",
                    full_attn_idxs=[0],
                    conv_L_cache=5,
                    block_auto_adjust_ff_dim=False,
                    tie_word_embeddings=False,
                    norm_eps=1e-2,
                    rope_parameters=scaled("yarn"),
                )
            ),
        },
        SAME_BITS | DRAFTS,
        cpu_ops=True,
    ),
    "lfm2_moe": Family(
        LFM2 | EXPERTS | {"num_dense_layers": 1},
        lfm2,
        {
            "lfm2-moe": Variant(experts("lfm2_moe", 9, 4, **lfm2_layers("cfc")), DEFAULTS),
            "lfm2-moe-raw": Variant(
                experts(
                    "lfm2_moe",
                    9,
                    2,
                    **lfm2_layers("cf"),
                    num_dense_layers=0,
                    norm_topk_prob=False,
                    routed_scaling_factor=1.5,
                ),
                beyond_llama_cpp=True,
            ),
        },
        cpu_ops=True,
    ),
}
