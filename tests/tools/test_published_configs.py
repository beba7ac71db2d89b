"""The settings of published models convert, and change nothing that they should not.

Each entry has a model's keys but for its sizes, as copies in public repositories give them. Those
in `same` must change nothing. Other families have theirs beside their other tests.
"""

import pytest
from checkpoint import Checkpoint
from conftest import quern
from desk import Desk

USUAL = {"initializer_range": 0.02, "use_cache": True, "torch_dtype": "bfloat16"}
YARN = {"rope_type": "yarn", "type": "yarn", "factor": 16.0, "rope_theta": 1e6}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}

PUBLISHED = {  # model_type, settings, same
    "gemma-2-9b": (
        "gemma2",
        {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "layer_types": None}
        | {"query_pre_attn_scalar": 256, "sliding_window": 4096, "rms_norm_eps": 1e-6},
        {"attention_bias": False, "attention_dropout": 0.0, "cache_implementation": "hybrid"}
        | {"hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh"}
        | {"sliding_window_size": 4096, "architectures": ["Gemma2ForCausalLM"]},
    ),
    "Ministral-3-3B": (
        "ministral3",
        {"rope_parameters": YARN, "max_position_embeddings": 262144, "tie_word_embeddings": True},
        {"hidden_act": "silu", "sliding_window": None, "attention_dropout": 0.0},
    ),
    "Qwen3-Embedding-0.6B": (
        "qwen3",
        {"rope_theta": 1000000, "rms_norm_eps": 1e-6, "tie_word_embeddings": True}
        | {"sliding_window": None, "use_sliding_window": False, "layer_types": None},
        {"attention_bias": False, "attention_dropout": 0.0, "hidden_act": "silu"}
        | {"max_window_layers": 28, "rope_scaling": None, "architectures": ["Qwen3ForCausalLM"]},
    ),
    "LFM2-8B-A1B": (
        "lfm2_moe",
        {"norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 128000},
        {"conv_bias": False, "norm_topk_prob": True, "use_expert_bias": True}
        | {"routed_scaling_factor": 1.0},
    ),
    "rwkv-6-world": (
        "rwkv6",
        {"rescale_every": 6},
        {"attention_hidden_size": 64, "head_size_divisor": 8, "num_attention_heads": 16}
        | {"tie_word_embeddings": False, "architectures": ["Rwkv6ForCausalLM"]},
    ),
    "rwkv7-world": (
        "rwkv7",
        {"max_position_embeddings": 2048},
        {"num_heads": None, "hidden_ratio": 1.5, "norm_bias": True, "norm_first": True}
        | {"hidden_act": "sqrelu", "attn": None, "attn_mode": "chunk"}
        | {"tie_word_embeddings": False, "architectures": ["RWKV7ForCausalLM"]},
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_settings_convert(tmp_path, name):
    kind, settings, same = PUBLISHED[name]
    desk = Desk(tmp_path)
    desk.convert(Checkpoint(kind, **settings))
    bare = desk.logits()
    folder = Checkpoint(kind, **settings, **same, **USUAL).save(tmp_path / "published")
    quern("convert", folder, "-o", tmp_path / "published.gguf")
    quern("convert-check", folder, tmp_path / "published.gguf")
    assert desk.logits(tmp_path / "published.gguf").tobytes() == bare.tobytes()
