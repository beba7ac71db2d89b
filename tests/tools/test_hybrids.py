"""The checkpoints and files of Mamba-2, Nemotron-H, Granite's hybrids and LFM2, with numpy alone.

Whether their results are right is for test_models.py.
"""

import math

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import quern
from desk import Desk
from test_families import edit_file, renamed

# Keys of published models that the tiny ones lack, and that change nothing. They are those of
# Codestral Mamba, Nemotron 3 Nano, Granite 4.0 H Tiny and LFM2-1.2B.
IDLE_KEYS = {
    "mamba2": {
        "chunk_size": 256,
        "expand": 2,
        "intermediate_size": 128,
        "layer_norm_epsilon": 1e-5,
        "norm_before_gate": True,
        "rms_norm": True,
        "time_step_limit": [0.0, math.inf],
        "use_bias": False,
        "use_conv_bias": True,
    },
    "nemotron_h_moe": {
        "attention_bias": False,
        "attention_dropout": 0.0,
        "auto_map": {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"},
        "chunk_size": 128,
        "expand": 2,
        "hidden_dropout": 0.0,
        "layer_norm_epsilon": 1e-5,
        "mamba_hidden_act": "silu",
        "mamba_proj_bias": False,
        "mamba_ssm_cache_dtype": "float32",
        "mlp_bias": False,
        "mlp_hidden_act": "relu2",
        "n_group": 1,
        "n_shared_experts": 1,
        "norm_eps": 1e-5,
        "norm_topk_prob": True,
        "num_logits_to_keep": 1,
        "partial_rotary_factor": 1.0,
        "rescale_prenorm_residual": True,
        "residual_in_fp32": False,
        "sliding_window": None,
        "time_step_floor": 1e-4,
        "time_step_max": 0.1,
        "time_step_min": 0.001,
        "topk_group": 1,
        "use_bias": False,
    },
    "granitemoehybrid": {
        "attention_bias": False,
        "attention_dropout": 0.0,
        "hidden_act": "silu",
        "mamba_chunk_size": 256,
        "mamba_conv_bias": True,
        "mamba_expand": 2,
        "mamba_proj_bias": False,
        "normalization_function": "rmsnorm",
        "output_router_logits": False,
        "position_embedding_type": "nope",
        "rope_scaling": None,
        "router_aux_loss_coef": 0.0,
    },
    "lfm2": {
        "block_auto_adjust_ff_dim": True,
        "block_dim": 64,
        "block_ff_dim": 130,  # of which two thirds are rounded up
        "block_ffn_dim_multiplier": 1.0,
        "block_mlp_init_scale": 1.0,
        "block_multiple_of": 32,
        "block_norm_eps": 1e-5,
        "block_out_init_scale": 1.0,
        "block_use_swiglu": True,
        "block_use_xavier_init": True,
        "conv_bias": False,
        "conv_dim": 64,
        "conv_dim_out": 64,
        "conv_use_xavier_init": True,
        "full_attn_idxs": [0],
        "layer_types": None,
        "norm_eps": 1e-5,
        "num_heads": 4,
        "use_pos_enc": True,
    },
}


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def with_settings(kind, settings):
    model = Checkpoint(kind)
    model.config |= settings
    return model


@pytest.mark.parametrize(
    "kind, settings",
    [
        *IDLE_KEYS.items(),
        ("mamba2", {"time_step_limit": [0.0, {"__float__": "Infinity"}]}),
        ("nemotron_h", {"time_step_limit": [0.5, 0.6], "num_hidden_layers": 9}),
        ("nemotron_h", {"layers_block_type": ["attention", "mlp", "mamba"]}),
        ("nemotron_h", {"layers_block_type": ["full_attention", "mlp", "linear_attention"]}),
        ("nemotron_h", {"mamba_n_groups": 2, "n_groups": 4, "num_experts_per_tok": 2}),
        ("granitemoehybrid", {"layer_types": ["full_attention", "linear_attention"]}),
        ("granitemoehybrid", {"mamba_d_head": "auto", "moe_intermediate_size": 7}),
        ("lfm2", {"tie_embedding": False, "tie_word_embeddings": True}),
        ("lfm2_moe", {"use_expert_bias": True, "norm_topk_prob": True, "conv_bias": False}),
    ],
)
def test_settings_that_give_the_same_file(desk, kind, settings):
    assert desk.convert(with_settings(kind, settings)) == desk.convert(Checkpoint(kind))


@pytest.mark.parametrize(
    "kind, settings, words",
    [
        ("mamba2", {"use_bias": True}, ["use_bias"]),
        ("mamba2", {"n_groups": 3}, ["8 Mamba heads in 3 groups"]),
        ("mamba2", {"time_step_limit": [2, 1]}, ["time_step_limit"]),
        ("mamba2", {"time_step_limit": [0, 0]}, ["time_step_limit"]),
        ("mamba2", {"time_step_limit": [math.inf, math.inf]}, ["time_step_limit"]),
        ("mamba2", {"time_step_limit": [0, math.nan]}, ["config.json: line", "NaN"]),
        ("mamba2", {"layer_norm_epsilon": math.inf}, ["layer_norm_epsilon"]),
        ("mamba2", {"hidden_act": "Infinity", "a": [-math.inf]}, ["hidden_act: 'Infinity'"]),
        ("nemotron_h", {"hybrid_override_pattern": "M?-"}, ["letter 2"]),
        ("nemotron_h", {"hybrid_override_pattern": "M" * 999}, ["1 to 512 layers"]),
        ("nemotron_h", {"hybrid_override_pattern": None}, ["hybrid_override_pattern"]),
        ("nemotron_h", {"hybrid_override_pattern": "ME-"}, ["layers_block_type: 'mlp'"]),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, ["mlp_hidden_act"]),
        ("nemotron_h", {"use_conv_bias": False}, ["use_conv_bias"]),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, ["position_embedding_type"]),
        ("granitemoehybrid", {"mamba_expand": 3}, ["mamba_expand"]),
        ("granitemoehybrid", {"mamba_d_head": 8}, ["mamba_d_head"]),
        ("granitemoehybrid", {"mamba_proj_bias": True}, ["mamba_proj_bias"]),
        ("lfm2", {"conv_bias": True}, ["conv_bias"]),
        ("lfm2", {"layer_types": None, "full_attn_idxs": ["1"]}, ["full_attn_idxs"]),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}, ["sliding_attention"]),
        ("lfm2_moe", {"use_expert_bias": False}, ["use_expert_bias"]),
    ],
)
def test_refused_settings_are_named(desk, kind, settings, words):
    desk.refuse(with_settings(kind, settings), *words)


def stack_experts(model, parts):
    """Joins each layer's experts into the tensors that transformers holds in memory."""
    for router in [name for name in model.tensors if name.endswith(".gate.weight")]:
        prefix, count = router.replace("gate.weight", "experts."), len(model.tensors[router])
        for whole, names in parts.items():
            experts = [
                [model.tensors.pop(f"{prefix}{i}.{x}.weight") for x in names] for i in range(count)
            ]
            model.tensors[prefix + whole] = np.stack([np.concatenate(x) for x in experts])
    return model


def test_tensors_under_the_names_that_transformers_has_in_memory(desk):
    lfm2 = stack_experts(
        Checkpoint("lfm2_moe"), {"gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]}
    )
    assert desk.convert(lfm2) == desk.convert(Checkpoint("lfm2_moe"))

    nemotron = renamed(Checkpoint("nemotron_h_moe"), "backbone.", "model.")
    stack_experts(nemotron, {name: [name] for name in ["up_proj", "down_proj"]})
    nemotron.tensors["mtp.layers.0.enorm.weight"] = np.ones(64)
    assert desk.convert(nemotron) == desk.convert(Checkpoint("nemotron_h_moe"))

    granite = renamed(Checkpoint("granitemoehybrid"), "router.layer", "router")
    renamed(granite, "moe.input_linear.weight", "moe.experts.gate_up_proj")
    renamed(granite, "moe.output_linear.weight", "moe.experts.down_proj")
    assert desk.convert(granite) == desk.convert(Checkpoint("granitemoehybrid"))


def test_a_file_that_does_not_say_otherwise_normalizes_each_group(desk):
    """As llama.cpp's own files do. The variants of Nemotron-H show that such norms are right."""
    key = "mamba2.ssm.norm_group_count"
    whole = edit_file(desk, Checkpoint("mamba2"), lambda keys, _: keys.pop(key))
    by_default = desk.logits()
    edit_file(desk, Checkpoint("mamba2"), lambda keys, _: keys.update({key: ("u32", 2)}))
    assert desk.logits().tobytes() == by_default.tobytes() != whole.tobytes()


def test_each_layer_has_its_own_heads_and_width(desk):
    """Repeating a layer's key heads, or giving it neurons of zeros, changes nothing."""

    def widen(keys, tensors):
        keys["nemotron_h.attention.head_count_kv"] = ("i32", [0, 2, 0, 4, 0])
        keys["nemotron_h.feed_forward_length"] = ("i32", [0, 0, 96, 0, 128])
        for t in tensors:
            values = np.frombuffer(t.data, "<f4").reshape(t.dims[::-1])
            if t.name in ["blk.3.attn_k.weight", "blk.3.attn_v.weight"]:
                values = values.reshape(2, -1).repeat(2, 0).reshape(-1, 64)
            elif t.name.startswith("blk.4.ffn"):
                values = np.pad(values, [(0, 32 * (size == 96)) for size in values.shape])
            t.dims, t.data, t.offset = values.shape[::-1], values.tobytes(), None

    before = edit_file(desk, Checkpoint("nemotron_h", hybrid_override_pattern="M*-*-"), widen)
    assert np.array_equal(desk.logits(), before)


def test_pruning_keeps_the_kind_of_each_layer(desk):
    model, out = Checkpoint("nemotron_h", hybrid_override_pattern="M*-M-"), desk.path / "less.gguf"
    desk.convert(model)
    quern("quantize", "--prune-layers", "0,2", desk.out, out, "F32")
    assert list(gguf_file.read(out)[0]["nemotron_h.feed_forward_length"][1]) == [0, 0, 96]
    model.config["hybrid_override_pattern"] = "*M-"
    model.tensors = {k: t for k, t in model.tensors.items() if not ("s.0." in k or "s.2." in k)}
    for new, old in enumerate([1, 3, 4]):
        renamed(model, f"layers.{old}.", f"layers.{new}.")
    assert desk.logits(out).tobytes() == desk.logits(desk.folder(model)).tobytes()


@pytest.mark.parametrize("count, architecture", [(0, "granite"), (5, "granitemoe")])
def test_granite_without_mamba_layers_is_an_older_granite(desk, count, architecture):
    """With the keys that llama.cpp's converter gives it, too."""

    def edit(keys, _):
        keys[f"{architecture}.attention.head_count_kv"] = ("i32", [2, 2])
        keys[f"{architecture}.expert_shared_feed_forward_length"] = ("u32", 64)
        keys[f"{architecture}.ssm.state_size"] = ("u32", 128)

    model = Checkpoint("granitemoehybrid", layer_types=["attention"] * 2, num_local_experts=count)
    before = edit_file(desk, model, edit)
    assert gguf_file.read(desk.out)[0]["general.architecture"][1].decode() == architecture
    assert desk.logits().tobytes() == before.tobytes()
    quern("convert-check", desk.folder(model), desk.out)


@pytest.mark.parametrize(
    "rope, length, status", [("nope", 20, 0), ("nope", 19, 3), ("rope", 20, 3)]
)
def test_the_check_allows_the_context_that_llama_cpp_gives_without_rope(desk, rope, length, status):
    model = Checkpoint("granitemoehybrid", position_embedding_type=rope)
    key = {"granitehybrid.context_length": ("u32", 1 << length)}
    edit_file(desk, model, lambda keys, _: keys.update(key))
    quern("convert-check", desk.folder(model), desk.out, status=status)
