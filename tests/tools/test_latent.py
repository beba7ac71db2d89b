"""Latent attention: the layouts that published files have, adapters, and published settings."""

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, nmse, quern_logits
from conftest import quern
from desk import TOKENS, Desk
from families import FAMILIES
from gguf_file import Tensor
from test_lora import logits
from test_peft import Adapter

KEY = "deepseek2.attention."


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def write(path, keys, tensors):
    return gguf_file.write(path, keys, [Tensor(t.name, t.dims, t.type, t.data) for t in tensors])


def rewrite(desk, model, layout):
    """The model's file as llama.cpp wrote it before April 2025, or as another program does."""
    desk.convert(model)
    keys, tensors = gguf_file.read(desk.out)
    for name in ("key_length", "value_length"):
        cached, keys[KEY + name] = keys[KEY + name], keys.pop(f"{KEY}{name}_mla")
        if layout == "ollama":
            keys[f"{KEY}{name}_mla"] = cached
    keys[KEY + "head_count_kv"] = keys[KEY + "head_count"]
    if layout == "ollama":
        keys = {name.replace("deepseek2.", "glm4moelite."): value for name, value in keys.items()}
        keys["general.architecture"] = "glm4moelite"
        return write(desk.path / "old.gguf", keys, tensors)

    del keys["deepseek2.expert_gating_func"]
    for t in [t for t in tensors if t.name.endswith(("k_b.weight", "v_b.weight"))]:
        t.dims = [t.dims[0], t.dims[1] * t.dims[2]]
        if layout != "ik":
            tensors.remove(t)
    for layer in range(2):
        x = model.tensors[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
        tensors.append(Tensor(f"blk.{layer}.attn_kv_b.weight", x.shape[::-1], "f32", x.tobytes()))
    return write(desk.path / "old.gguf", keys, tensors)


@pytest.mark.parametrize("layout", ["joined", "ik", "ollama"])
def test_other_layouts_give_the_same_bits(desk, layout):
    old = rewrite(desk, Checkpoint("deepseek_v3"), layout)
    assert desk.logits(old).tobytes() == desk.logits().tobytes()
    assert quern("generate", "-m", old, "-p", "a", "-n", 1, "--grammar", 'root ::= "b"').stdout


@pytest.mark.parametrize("groups", [8, 1])
def test_a_file_of_v3s_sizes_without_group_keys_has_v3s_groups(desk, groups):
    heads = {"num_attention_heads": 128, "num_key_value_heads": 128, "qk_nope_head_dim": 2}
    experts = {"n_routed_experts": 256, "num_experts_per_tok": 8, "topk_group": min(groups, 4)}
    desk.convert(Checkpoint("deepseek_v3", v_head_dim=2, n_group=groups, **heads, **experts))
    keys, tensors = gguf_file.read(desk.out)
    old = write(
        desk.path / "old.gguf", {k: v for k, v in keys.items() if "group" not in k}, tensors
    )
    assert (desk.logits(old).tobytes() == desk.logits().tobytes()) == (groups == 8)


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0", "q4_K"])
def test_a_joined_matrix_of_any_type(desk, kind):
    old = rewrite(desk, Checkpoint("deepseek_v3", kv_lora_rank=256), "joined")
    small, wide, mixed = (desk.path / f"{name}.gguf" for name in ("small", "wide", "mixed"))
    quern("quantize", "--pure", old, small, kind.upper())
    quern("quantize", "--allow-requantize", small, wide, "F32")
    keys, tensors = gguf_file.read(wide)
    joined = {t.name: t for t in gguf_file.read(small)[1] if "kv_b" in t.name}
    assert [t.type for t in joined.values()] == [kind] * 2
    write(mixed, keys, [joined.get(t.name, t) for t in tensors])
    ours, exact = desk.logits(mixed), desk.logits(wide)
    # A quantized product rounds its inputs, which may send a token to another expert.
    errors = [nmse(a, b) for a, b in zip(ours, exact, strict=True)]
    assert np.median(errors) < 1e-3 if kind[0] == "q" else max(errors) == 0


def test_a_joined_file_takes_its_own_importance_and_passes_the_check(desk):
    model = Checkpoint("deepseek_v3")
    old, text, matrix = rewrite(desk, model, "joined"), desk.path / "text", desk.path / "matrix"
    text.write_text(" ".join(f"the {i**5:x} thing" for i in range(40)))
    quern("imatrix", "-m", old, "-f", text, "-c", 64, "--chunks", 1, "-o", matrix)
    quern("quantize", "--imatrix", matrix, old, desk.path / "small.gguf", "Q4_0")
    quern("convert-check", desk.folder(model), old)
    done = quern("quantize", "--calibrate", text, old, desk.path / "no.gguf", "Q4_0", status=1)
    assert b"attn_kv_b" in done.stderr and b"quern-convert" in done.stderr


def test_a_joined_matrix_of_another_shape_is_named(desk):
    old = rewrite(desk, Checkpoint("deepseek_v3"), "joined")
    keys, tensors = gguf_file.read(old)
    write(old, keys | {KEY + "value_length": 32}, tensors)
    said = quern("generate", "-m", old, "-p", "a", status=1).stderr
    assert b"blk.0.attn_kv_b.weight: the shape is [64, 224]" in said


@pytest.mark.parametrize("interleaved", [True, False])
def test_an_adapter_of_attention_equals_merged_weights(desk, interleaved):
    model = Checkpoint("deepseek_v3", rope_interleave=interleaved)
    names = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    adapter = Adapter(model, {f"model.layers.0.self_attn.{name}": (4, 2) for name in names})
    desk.convert(model)
    folder, merged = adapter.save(desk.path / "adapter"), desk.path / "merged.gguf"
    expected = logits(desk.folder(adapter.merged), desk.path)
    assert nmse(logits(desk.out, desk.path, "--lora", folder), expected) < 1e-8
    assert nmse(logits(desk.out, desk.path), expected) > 1e-3
    quern("quantize", "--lora", folder, desk.out, merged, "F32")
    assert nmse(logits(merged, desk.path), expected) < 1e-8


def test_the_cache_has_the_type_of_keys_alone(desk):
    desk.convert(Checkpoint("deepseek_v3"))
    both = quern_logits(desk.out, TOKENS, desk.path, "q8_0")
    assert not np.array_equal(both, desk.logits())
    assert np.array_equal(both, logits(desk.out, desk.path, "-ctk", "q8_0", tokens=TOKENS))


def yarn(factor, mscale, beta_fast=32):
    betas = {"beta_fast": beta_fast, "beta_slow": 1, "original_max_position_embeddings": 4096}
    scales = {"factor": factor, "mscale": mscale, "mscale_all_dim": mscale}
    return {"rope_scaling": {"type": "yarn", **betas, **scales}}


COMMON = {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "aux_loss_alpha": 0.001,
    "ep_size": 1,
    "hidden_act": "silu",
    "moe_layer_freq": 1,
    "pretraining_tp": 1,
    "seq_aux": True,
    "torch_dtype": "bfloat16",
    "use_cache": True,
}
V2 = {
    "model_type": "deepseek_v2",
    "scoring_func": "softmax",
    "norm_topk_prob": False,
    **yarn(40, 0.707),
}
V3 = {"topk_method": "noaux_tc", "norm_topk_prob": True, "num_nextn_predict_layers": 1}
PUBLISHED = {  # the settings but for sizes; and the file's gating, groups and YaRN multiplier
    "V2-Lite": (
        V2 | {"topk_method": "greedy", "n_group": 1, "topk_group": 1, "q_lora_rank": None},
        (1, 0, 0.0707),
    ),
    "V2": (
        V2 | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0},
        (1, 3, 0.0707),
    ),
    "V3": (V3 | yarn(40, 1.0) | {"scoring_func": "sigmoid"}, (2, 3, 0.1)),
    "Kimi-K2": (
        V3
        | yarn(32.0, 1.0, 1.0)
        | {
            "model_type": "kimi_k2",
            "scoring_func": "sigmoid",
            "n_group": 1,
            "topk_group": 1,
            "num_nextn_predict_layers": 0,
        },
        (2, 0, 0.1),
    ),
    "GLM-4.7-Flash": (
        V3
        | {
            "model_type": "glm4_moe_lite",
            "partial_rotary_factor": 1.0,
            "rope_scaling": None,
            "n_group": 1,
            "topk_group": 1,
        },
        (2, 0, 0),
    ),
}


def with_settings(settings):
    model = Checkpoint("deepseek_v3", **{k: v for k, v in settings.items() if k != "model_type"})
    model.config |= settings
    shapes = FAMILIES["deepseek_v3"].tensor_shapes(model.config)
    model.tensors = {name: model.tensors[name] for name in shapes}
    return model


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_settings_convert(desk, name):
    settings, expected = PUBLISHED[name]
    desk.convert(with_settings(COMMON | settings))
    keys = gguf_file.read(desk.out)[0]
    names = ["expert_gating_func", "expert_group_count", "rope.scaling.yarn_log_multiplier"]
    assert [keys.get("deepseek2." + name, (0, 0))[1] for name in names] == pytest.approx(expected)
    assert "deepseek2.rope.scaling.attn_factor" not in keys
    assert np.isfinite(desk.logits()).all()


@pytest.mark.parametrize(
    "settings, word",
    [
        ({"attention_bias": True}, "attention_bias"),
        ({"topk_method": "other"}, "topk_method"),
        ({"mlp_layer_types": ["sparse", "dense"]}, "mlp_layer_types"),
        ({"model_type": "deepseek_v2", "norm_topk_prob": True}, "norm_topk_prob"),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 66}, "up to 576"),
    ],
)
def test_settings_that_are_refused(desk, settings, word):
    desk.refuse(with_settings(settings), word)
