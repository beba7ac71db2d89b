"""The one list of the families that generate text, from which the tests take their cases.

Each model type has a checkpoint that numpy alone writes (checkpoint.py), and variants that
transformers saves with its logits (scripts/tiny-model). Quick tests run on all of them, and each
slow test on those that ask for it. encoder.py has the encoders.
"""

import families_dense
import families_hybrid
import families_latent
import families_moe
import families_rwkv
import tensors
from family import (
    ALL,
    CALIBRATION,
    CONTEXT,
    DECODER,
    DEFAULTS,
    DELTA,
    DRAFTS,
    EXPERTS,
    GEMMA4,
    GPT2,
    IMATRIX,
    LAYERS,
    LLAMA3,
    MAMBA,
    QUANTIZED,
    SAME_BITS,
    TOWER,
    WINDOW,
    Family,
    Variant,
    decoder,
    delta,
    experts,
    gemma,
    gemma4,
    gpt_oss,
    llama,
    phi3_long,
    rope,
    scaled,
    seeing,
    stack,
)

QWEN_TOWER = {"depth": 1, "num_heads": 2, "out_hidden_size": 256, "deepstack_visual_indexes": [0]}

# By model_type.
FAMILIES = {
    "llama": Family(
        DECODER,
        stack(tensors.llama_layer),
        {
            "llama": Variant(decoder("llama")),
            "llama-tied": Variant(
                decoder("llama", tie_word_embeddings=True, head_dim=128, num_key_value_heads=1)
            ),
            "llama-biases": Variant(
                decoder("llama", attention_bias=True, mlp_bias=True, rms_norm_eps=1e-2)
            ),
            "llama-linear": Variant(llama(rope("linear", factor=3.0))),
            "llama-llama3": Variant(llama(scaled("llama3", **LLAMA3))),
            "llama-yarn": Variant(llama(scaled("yarn"))),
            "llama-yarn-factor": Variant(llama(scaled("yarn", attention_factor=0.9))),
            "llama-yarn-mscale": Variant(llama(scaled("yarn", mscale=0.7, mscale_all_dim=1.3))),
            "llama-yarn-betas": Variant(
                llama(scaled("yarn", beta_fast=6.0, beta_slow=0.5, truncate=False)),
                beyond_llama_cpp=True,
            ),
        },
    ),
    "mistral": Family(
        DECODER,
        stack(tensors.llama_layer),
        {
            "mistral": Variant(decoder("mistral", sliding_window=None)),
            "mistral-window": Variant(decoder("mistral", sliding_window=50), beyond_llama_cpp=True),
        },
    ),
    "mixtral": Family(
        DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
        stack(tensors.llama_layer, ffn=tensors.mixtral_experts),
        {"mixtral": Variant(decoder("mixtral", intermediate_size=256, num_local_experts=8), ALL)},
        SAME_BITS,
    ),
    "qwen2": Family(
        DECODER,
        stack(tensors.llama_layer, biased="qkv"),
        {
            "qwen2": Variant(decoder("qwen2")),
            "qwen2-yarn": Variant(
                decoder("qwen2", rope_parameters=scaled("yarn"), tie_word_embeddings=True)
            ),
            "qwen2-window": Variant(
                decoder("qwen2", use_sliding_window=True, sliding_window=70, max_window_layers=1),
                beyond_llama_cpp=True,
            ),
        },
    ),
    "qwen3": Family(
        DECODER,
        stack(tensors.llama_layer, normed=True),
        {
            "qwen3": Variant(decoder("qwen3", head_dim=128)),
            "qwen3-window": Variant(
                decoder(
                    "qwen3",
                    head_dim=64,
                    use_sliding_window=True,
                    sliding_window=33,
                    layer_types=["sliding_attention", "full_attention"],
                ),
                beyond_llama_cpp=True,
            ),
        },
    ),
    "qwen3_moe": Family(
        DECODER | EXPERTS | {"norm_topk_prob": True},
        stack(tensors.llama_layer, normed=True, ffn=tensors.qwen_experts),
        {
            "qwen3-moe": Variant(
                experts("qwen3_moe", 128, 8, norm_topk_prob=True), QUANTIZED | DEFAULTS | IMATRIX
            ),
            "qwen3-moe-raw": Variant(
                experts("qwen3_moe", 31, 3, use_sliding_window=True, sliding_window=45),
                DEFAULTS,
                beyond_llama_cpp=True,
            ),
        },
    ),
    "qwen3_vl_text": Family(
        DECODER,
        stack(tensors.llama_layer, normed=True),
        {
            "qwen3-vl": Variant(
                seeing("qwen3_vl", decoder("qwen3_vl_text", head_dim=128), **QWEN_TOWER), DEFAULTS
            ),
        },
    ),
    "qwen3_vl_moe_text": Family(
        DECODER | EXPERTS,
        stack(tensors.llama_layer, normed=True, ffn=tensors.qwen_experts),
        {
            "qwen3-vl-moe": Variant(
                seeing("qwen3_vl_moe", experts("qwen3_vl_moe_text", 60, 4), **QWEN_TOWER), DEFAULTS
            ),
        },
    ),
    "qwen3_5_text": Family(
        DECODER | DELTA,
        stack(tensors.qwen35_layer),
        {
            "qwen35": Variant(
                seeing(
                    "qwen3_5", decoder("qwen3_5_text", **delta("lllf", 2, 8)), depth=1, num_heads=2
                ),
                QUANTIZED | DEFAULTS,
            ),
        },
    ),
    "qwen3_5_moe_text": Family(
        DECODER | DELTA | EXPERTS | {"shared_expert_intermediate_size": 64},
        stack(tensors.qwen35_layer, ffn=tensors.qwen_experts),
        {
            "qwen35-moe": Variant(
                experts(
                    "qwen3_5_moe_text",
                    129,
                    6,
                    shared_expert_intermediate_size=256,
                    **delta("lf", 8, 8),
                ),
                ALL,
            ),
        },
        ALL,
    ),
    "phi3": Family(
        DECODER,
        stack(tensors.phi3_layer),
        {
            "phi3": Variant(decoder("phi3", sliding_window=47), beyond_llama_cpp=True),
            "phi3-long": Variant(phi3_long(100, 0.75), QUANTIZED | DEFAULTS | LAYERS),
            "phi3-short": Variant(phi3_long(CONTEXT, 1.0), IMATRIX),
        },
        SAME_BITS | CALIBRATION,
    ),
    "apertus": Family(
        DECODER,
        stack(tensors.apertus_layer),
        {"apertus": Variant(decoder("apertus", rope_parameters=scaled("llama3", **LLAMA3)), ALL)},
        SAME_BITS | CALIBRATION,
    ),
    "gpt_oss": Family(
        DECODER | WINDOW | {"num_local_experts": 5, "num_experts_per_tok": 2},
        stack(tensors.gpt_oss_layer),
        {
            "gpt-oss": Variant(
                gpt_oss(40, rope_parameters=scaled("yarn", truncate=False)),
                IMATRIX | LAYERS,
                beyond_llama_cpp=True,
            ),
            "gpt-oss-mxfp4": Variant(
                gpt_oss(8, rope_parameters=rope("default"), tie_word_embeddings=True),
                QUANTIZED | DEFAULTS,
            ),
        },
        ALL,
    ),
    "gemma3_text": Family(
        DECODER | WINDOW | {"query_pre_attn_scalar": 16},
        stack(tensors.gemma_layer),
        {
            "gemma3": Variant(
                seeing(
                    "gemma3",
                    gemma(
                        "gemma3_text",
                        "ssf",
                        query_pre_attn_scalar=64,
                        rope_parameters={
                            "full_attention": rope("linear", factor=8.0),
                            "sliding_attention": rope("default", rope_theta=500.0),
                        },
                    ),
                    **TOWER,
                ),
                QUANTIZED | DEFAULTS | LAYERS,
            ),
            "gemma3-scales": Variant(
                gemma(
                    "gemma3_text", "fsssfs", query_pre_attn_scalar=40, final_logit_softcapping=6.0
                ),
                beyond_llama_cpp=True,
            ),
        },
        DRAFTS,
    ),
    "gemma4_text": Family(
        GEMMA4,
        stack(tensors.gemma4_layer),
        {
            "gemma4": Variant(
                seeing(
                    "gemma4",
                    gemma4("sfsf", num_kv_shared_layers=2, use_double_wide_mlp=True),
                    **TOWER,
                ),
                ALL,
            ),
            "gemma4-moe": Variant(
                gemma4(
                    "sf",
                    hidden_size_per_layer_input=0,
                    attention_k_eq_v=True,
                    num_global_key_value_heads=1,
                    enable_moe_block=True,
                    num_experts=71,
                    top_k_experts=4,
                    moe_intermediate_size=32,
                    final_logit_softcapping=9.0,
                ),
                QUANTIZED | DEFAULTS | IMATRIX,
            ),
            "gemma4-unified": Variant(
                gemma("gemma4_unified_text", "sf", global_head_dim=128), DEFAULTS
            ),
        },
        ALL,
    ),
    "mamba": Family(
        MAMBA,
        tensors.mamba,
        {"mamba": Variant({"model_type": "mamba"}, ALL)},
        CALIBRATION | DRAFTS,
    ),
    "falcon_mamba": Family(
        MAMBA,
        tensors.mamba,
        {
            "falcon-mamba": Variant(
                {
                    "model_type": "falcon_mamba",
                    "tie_word_embeddings": False,
                    "conv_kernel": 3,
                    "time_step_rank": 32,
                },
                DEFAULTS,
            ),
        },
        SAME_BITS,
    ),
    "gpt2": Family(
        GPT2,
        tensors.gpt2,
        {
            "gpt2": Variant({"model_type": "gpt2"}),
            "gpt2-untied": Variant(
                {"model_type": "gpt2", "n_inner": 512, "tie_word_embeddings": False}
            ),
        },
        CALIBRATION,
    ),
}
FAMILIES |= families_dense.FAMILIES
FAMILIES |= families_moe.FAMILIES
FAMILIES |= families_hybrid.FAMILIES
FAMILIES |= families_rwkv.FAMILIES
FAMILIES |= families_latent.FAMILIES

VARIANTS = {name: v for family in FAMILIES.values() for name, v in family.variants.items()}


def families_for(test):
    return [name for name, family in FAMILIES.items() if family.slow_tests & test]


def variants_for(test):
    return [name for name, variant in VARIANTS.items() if variant.slow_tests & test]
