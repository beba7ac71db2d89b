"""The layouts and settings of RWKV's checkpoints and files."""

import json

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, nmse, write_safetensors
from conftest import quern
from desk import Desk
from families_rwkv import native
from test_lora import logits


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def with_tensors(kind, tensors):
    model = Checkpoint(kind)
    model.tensors = tensors
    return model


@pytest.mark.parametrize("kind", ["rwkv6", "rwkv7"])
def test_the_names_of_pth_files_give_the_same_model(desk, kind):
    own = native(Checkpoint(kind).tensors)
    if kind == "rwkv7":  # some have tensors that the first layer does not use
        own |= {f"blocks.0.att.v{i}": own[f"blocks.1.att.v{i}"] for i in range(3)}
    assert desk.convert(with_tensors(kind, own)) == desk.convert(Checkpoint(kind))


def test_rwkv7_with_stacked_shares_or_the_names_of_transformers(desk):
    model = Checkpoint("rwkv7")
    expected, own = desk.convert(model), native(model.tensors)
    for prefix in ["model.layers.0.attn.x_", "model.layers.1.attn.x_"]:
        model.tensors[prefix + "x"] = np.stack(
            [model.tensors.pop(prefix + x)[0, 0] for x in "rwkvag"]
        )
    assert desk.convert(model) == expected
    for old, new in [
        (".att.", ".attention."),
        (".ffn.", ".feed_forward."),
        ("blocks", "model.blocks"),
    ]:
        own = {name.replace(old, new): values for name, values in own.items()}
    assert desk.convert(with_tensors("rwkv7", own)) == expected


def test_older_rwkv6_files_have_their_shares_apart(desk):
    desk.convert(Checkpoint("rwkv6"))
    expected, (keys, tensors) = desk.logits(), gguf_file.read(desk.out)
    for fused in [t for t in tensors if "lerp_fused" in t.name]:
        tensors.remove(fused)
        for x, values in zip("wkvrg", np.frombuffer(fused.data, "<f4").reshape(5, -1), strict=True):
            name = fused.name.replace("fused", x)
            tensors.append(gguf_file.Tensor(name, [64, 1, 1], fused.type, values.tobytes()))
    for t in tensors:
        t.offset = None
    gguf_file.write(desk.out, keys | {"rwkv6.attention.head_count": 0}, tensors)
    assert desk.logits().tobytes() == expected.tobytes()


def test_rescaling_changes_only_what_the_epsilon_does(desk):
    def scaled(dtype="F32", **settings):
        model = Checkpoint("rwkv6", num_hidden_layers=4, layer_norm_epsilon=0, **settings)
        return desk.logits(desk.folder(model, dtype))

    expected = scaled(rescale_every=0)
    for dtype in ["F32", "F16", "BF16"]:
        assert nmse(scaled(dtype, rescale_every=2), expected) < 1e-12
    assert nmse(scaled(head_size_divisor=200), expected) > 1e-6


# A GGUF holds the first at half its size, and the second twice.
@pytest.mark.parametrize(
    "kind, module",
    [("rwkv6", "rwkv.blocks.1.attention.output"), ("rwkv7", "model.layers.0.attn.a_lora.lora.0")],
)
def test_adapters_follow_their_weights(desk, kind, module, tmp_path):
    merged, name = Checkpoint(kind), f"{module}.weight"
    a, b = np.random.default_rng(1).integers(-4, 5, (2, 2, 64)) / np.float32(16)
    b = b.T[: len(merged.tensors[name])]
    merged.tensors[name] += b @ a
    pair = {f"base_model.model.{module}.lora_{x}.weight": half for x, half in [("A", a), ("B", b)]}
    write_safetensors(tmp_path / "adapter_model.safetensors", pair)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": [module]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    adapted = logits(desk.folder(Checkpoint(kind)), tmp_path, "--lora", tmp_path)
    assert nmse(adapted, logits(desk.folder(merged), tmp_path)) < 1e-7


def test_rescaled_layers_keep_their_places(desk):
    desk.convert(Checkpoint("rwkv6", num_hidden_layers=4, rescale_every=2))
    quern("quantize", desk.out, "-", "COPY", "--prune-layers", 3)
    done = quern("quantize", desk.out, "-", "COPY", "--prune-layers", 1, status=1)
    assert b"rescale_every_n_layers" in done.stderr


# What the families' configuration classes write, beside the sizes.
FLA = {
    "attn": None,
    "attn_mode": "chunk",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "fuse_cross_entropy": True,
    "fuse_norm": False,
    "hidden_act": "sqrelu",
    "hidden_ratio": 1.5,
    "intermediate_size": None,
    "max_position_embeddings": 2048,
    "norm_bias": True,
    "norm_first": True,
    "num_heads": 32,
    "tie_word_embeddings": False,
    "value_dim": [64, 64],
}
FINCH = {"attention_hidden_size": 64, "head_size_divisor": 8, "num_attention_heads": 16}
QWEN2 = {"hidden_act": "silu", "rope_theta": 1e6, "use_rope": False, "gate_rank_type": 1}


@pytest.mark.parametrize("kind, keys", [("rwkv7", FLA), ("rwkv6", FINCH), ("rwkv6qwen2", QWEN2)])
def test_whole_configs_convert(desk, kind, keys):
    model = Checkpoint(kind)
    expected = desk.logits(desk.folder(model))
    model.config |= keys
    desk.convert(model)
    assert desk.logits().tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "kind, key, value",
    [
        ("rwkv7", "attn", {"layers": [1]}),
        ("rwkv7", "norm_first", False),
        ("rwkv7", "hidden_act", "relu"),
        ("rwkv6qwen2", "use_rope", True),
        ("rwkv6qwen2", "balance_state", False),
        ("rwkv6qwen2", "num_attention_heads", 5),
    ],
)
def test_other_settings_are_refused_by_name(desk, kind, key, value):
    model = Checkpoint(kind)
    model.config[key] = value
    desk.refuse(model, key)
