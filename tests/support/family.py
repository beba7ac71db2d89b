"""What the tests know of a family, and the pieces that its configs are made of."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tensors

# The slow tests of a checkpoint
SAME_BITS = 1 << 0  # it has the scalar bits with every instruction set and size of pass
CALIBRATION = 1 << 1  # calibration improves it
DRAFTS = 1 << 2  # it works as a target and as a draft
# and of a variant.
QUANTIZED = 1 << 3  # llama.cpp agrees on its quantized file
DEFAULTS = 1 << 4  # keys that are left out get the defaults of transformers
IMATRIX = 1 << 5  # llama.cpp finds the same importance, and chooses the same types
LAYERS = 1 << 6  # quern-convert-check agrees with PyTorch on each layer
ALL = -1


class Variant(NamedTuple):
    config: dict  # for transformers, over COMMON
    slow_tests: int = 0
    beyond_llama_cpp: bool = False  # it runs the file, but ignores its window or a finer setting


class Family(NamedTuple):
    config: dict  # of the checkpoint that numpy writes
    tensor_shapes: Callable  # of such a config
    variants: dict[str, Variant]  # one for each setting that changes the result
    slow_tests: int = 0
    cpu_ops: bool = False  # whether it has ops that GPUs lack


# Checkpoints that numpy writes

DECODER = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOW = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 24,
}
MAMBA = {
    "vocab_size": 288,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "state_size": 16,
    "conv_kernel": 4,
    "time_step_rank": 4,
}
GEMMA4 = DECODER | {
    "num_hidden_layers": 4,
    "layer_types": WINDOW["layer_types"] * 2,
    "sliding_window": 12,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "final_logit_softcapping": 30.0,
}
GPT2 = {
    "vocab_size": 288,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 256,
    "layer_norm_epsilon": 1e-5,
}


def stack(layer, **options):
    """A decoder's tensors, with those of `layer` in each layer."""
    return functools.partial(tensors.decoder, layer=layer, **options)


# Variants that transformers saves

VOCAB, CONTEXT = 320, 1024
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": VOCAB - 1,
}


def decoder(model_type, **settings):
    return {"model_type": model_type, "intermediate_size": 512, "num_key_value_heads": 2} | settings


def rope(rope_type, **settings):
    return {"rope_type": rope_type, "rope_theta": 20000.0} | settings


def scaled(rope_type, **settings):
    return rope(rope_type, factor=16.0, original_max_position_embeddings=64) | settings


def llama(rope_parameters):
    return decoder("llama", rope_parameters=rope_parameters)


def layers(pattern):
    names = {"f": "full_attention", "s": "sliding_attention", "l": "linear_attention"}
    return {"num_hidden_layers": len(pattern), "layer_types": [names[c] for c in pattern]}


def experts(model_type, count, chosen, **settings):
    sizes = {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": 32}
    return decoder(model_type, **sizes | settings)


def gemma(model_type, pattern, **settings):
    sizes = {"head_dim": 64, "sliding_window": 40, "intermediate_size": 256}
    return decoder(model_type, **sizes | layers(pattern) | settings)


def gemma4(pattern, **settings):
    sizes = {"global_head_dim": 128, "vocab_size_per_layer_input": VOCAB}
    return gemma("gemma4_text", pattern, **sizes | settings)


def phi3_long(original, share):
    pairs = range(int(32 * share))
    short, long = ([1 + step * i for i in pairs] for step in (0.03, 0.7))
    settings = rope("longrope", short_factor=short, long_factor=long, partial_rotary_factor=share)
    return decoder(
        "phi3",
        rope_parameters=settings,
        original_max_position_embeddings=original,
        max_position_embeddings=4096,
    )


def gpt_oss(count, **settings):
    sizes = {"intermediate_size": 64, "head_dim": 64, "sliding_window": 40}
    return decoder("gpt_oss", num_local_experts=count, **sizes | settings)


def delta(pattern, keys, values):
    return layers(pattern) | {
        "head_dim": 128,
        "linear_num_key_heads": keys,
        "linear_num_value_heads": values,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    }


def seeing(model_type, text, **vision):
    """A text model inside one with a vision tower."""
    tower = {"hidden_size": 32, "intermediate_size": 32} | vision
    return {"model_type": model_type, "text_config": COMMON | text, "vision_config": tower}


LLAMA3 = {"low_freq_factor": 1.5, "high_freq_factor": 5.0}
TOWER = {"num_hidden_layers": 1, "num_attention_heads": 2}
