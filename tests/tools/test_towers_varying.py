"""The towers whose tiles vary in size: Qwen3-VL's and Gemma 4's. test_towers.py has their rows."""

import copy
import json

import gguf_file
import numpy as np
import pictures
import pytest
from checkpoint import nmse
from conftest import BUILD, peak_memory, quern
from test_towers import refusal, rewritten, vision_file
from towers import LIMITS, Seeing, describe, encode

needs_images = pytest.mark.skipif(
    "QN_HAVE_IMAGES 0" in (BUILD / "config.h").read_text(), reason="a build without images"
)
LONG = {"max_position_embeddings": 4096}


def n_rows(model, picture, *flags):
    args = ["-m", model, "-t", 1, "-n", 0, "--json", "-no-cnv", "-p", "x", "--image", picture]
    return json.loads(quern("generate", *args, *flags).stdout)["n_prompt"] - 3


def test_every_limit_of_a_layer_changes_the_rows():
    """Otherwise the comparisons could not tell one from another."""
    model = Seeing("gemma4", vision={"num_hidden_layers": 1})
    tile, tensors = model.tile(), model.tensors
    rows, limits = model.rows(tile), [name for name in tensors if name.endswith(tuple(LIMITS))]
    assert len(limits) == 28
    for name in limits:
        model.tensors = tensors | {name: tensors[name] * 9}
        assert nmse(model.rows(tile), rows) > 1e-6, name


def test_limits_may_be_infinite_or_left_out(tmp_path):
    def drop(_, tensors):
        tensors[:] = [t for t in tensors if not t.name.endswith("input_max")]

    model = Seeing("gemma4", vision={"num_key_value_heads": 2})
    tiles, without = [model.tile()], rewritten(vision_file(model, tmp_path), drop)
    for name in model.tensors:
        if name.endswith("input_max"):
            model.tensors[name] = np.array(np.inf)
    rows = encode(vision_file(model, tmp_path), tiles)
    assert nmse(rows, model.rows(tiles[0])) < 1e-10
    assert encode(without, tiles).tobytes() == rows.tobytes()

    model.tensors["model.vision_tower.encoder.layers.1.mlp.up_proj.output_min"] = np.array(np.nan)
    assert "ffn_hidden: a limit is NaN" in refusal(model.save(tmp_path / "nan"))


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma4-large", "gemma4_unified"])
def test_a_vision_file_quantizes(kind, tmp_path):
    model = Seeing(kind)
    small, tile = tmp_path / "small.gguf", model.tile()
    quern("quantize", vision_file(model, tmp_path, dtype="BF16"), small, "Q8_0")
    types = {t.name: t.type for t in gguf_file.read(small)[1]}
    assert types["v.patch_embd.weight"] == types["v.position_embd.weight"] == "f32"
    assert ("q8_0" in types.values()) == (kind != "gemma4_unified")
    assert nmse(encode(small, [tile]), model.rows(tile)) < 2e-3


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma4", "gemma4_unified"])
def test_llama_cpps_keys_and_an_encoder_of_sound(kind, tmp_path):
    def respell(keys, tensors):
        for key in list(keys):
            if key.endswith(("version", "_pixels", "soft_tokens", "head_dim", "head_count_kv")):
                del keys[key]
        if kind == "qwen3_vl":
            return
        keys.pop("clip.use_gelu", None)
        if kind == "gemma4_unified":
            del keys["clip.vision.projector.scale_factor"]
            keys["clip.vision.patch_size"] = 4
        keys["clip.vision.projector_type"] = keys.pop("clip.projector_type")
        keys["clip.has_audio_encoder"] = True
        keys |= {"clip.audio.projector_type": "gemma4a", "clip.audio.block_count": 1}
        for name in ["a.blk.0.attn_q.weight", "mm.a.input_projection.weight"]:
            tensors.append(copy.copy(tensors[0]))
            tensors[-1].name = name

    model = Seeing(kind)
    path, tiles = vision_file(model, tmp_path), [model.tile()]
    theirs = rewritten(path, respell)
    assert encode(theirs, tiles).tobytes() == encode(path, tiles).tobytes()


def test_qwens_tiles_of_one_block_and_larger_than_its_table(tmp_path):
    model, rng = Seeing("qwen3_vl"), np.random.default_rng(1)
    tiles = [
        rng.integers(0, 256, (*size, 3), np.uint8) for size in [(12, 12), (156, 144), (12, 96)]
    ]
    expected = np.concatenate([model.rows(tile) for tile in tiles])
    assert nmse(encode(model.save(tmp_path), tiles), expected) < 1e-10


def test_qwens_other_types_and_defaults(tmp_path):
    model = Seeing("qwen3_5")
    tile = model.tile()
    model.image_processor["image_mean"] = [0.48145466, 0.4578275, 0.40821073]
    model.image_processor["image_std"] = [0.26862954, 0.26130258, 0.27577711]
    expected = model.rows(tile)
    del model.image_processor["image_mean"], model.image_processor["image_std"]
    for kind, deepstack in [("qwen3_vl_moe", []), ("qwen3_5_moe", [8, 16, 24])]:
        model.config["model_type"] = kind
        model.config["vision_config"]["deepstack_visual_indexes"] = deepstack
        assert nmse(encode(model.save(tmp_path / kind), [tile]), expected) < 1e-10


@pytest.mark.parametrize(
    "kind, where, name, value",
    [
        ("qwen3_vl", "vision_config", "deepstack_visual_indexes", [2, 1]),
        ("qwen3_vl", "vision_config", "deepstack_visual_indexes", [1, 3]),
        ("qwen3_vl", "vision_config", "deepstack_visual_indexes", "1"),
        ("qwen3_vl", "vision_config", "hidden_act", "silu"),
        ("qwen3_vl", "vision_config", "temporal_patch_size", 1),
        ("qwen3_vl", "vision_config", "in_channels", 4),
        ("qwen3_vl", "vision_config", "num_position_embeddings", 24),
        ("qwen3_vl", "vision_config", "rope_parameters", {"rope_type": "yarn"}),
        ("qwen3_vl", "image_processor", "patch_size", 14),
        ("qwen3_vl", "image_processor", "merge_size", 1),
        ("qwen3_vl", "image_processor", "size", {"height": 48, "width": 48}),
        ("gemma4", "vision_config", "hidden_activation", "gelu"),
        ("gemma4", "vision_config", "rope_scaling", {"rope_type": "linear", "factor": 2}),
        ("gemma4", "image_processor", "pooling_kernel_size", 3),
        ("gemma4_unified", "image_processor", "patch_size", 16),
        ("gemma4_unified", "image_processor", "do_resize", False),
    ],
)
def test_a_setting_that_we_cannot_honour_is_named(kind, where, name, value, tmp_path):
    model = Seeing(kind)
    model.config.get(where, model.image_processor)[name] = value
    assert f"{where}.{name}" in refusal(model.save(tmp_path))


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma4"])
def test_the_base_of_rope_reaches_the_file(kind, tmp_path):
    model = Seeing(kind, vision={"rope_parameters": {"rope_type": "axial", "rope_theta": 7.0}})
    tile = model.tile()
    assert nmse(encode(vision_file(model, tmp_path), [tile]), model.rows(tile)) < 1e-10


def test_what_does_not_fit_is_refused(tmp_path):
    stacked, plain = (Seeing(kind).save(tmp_path / kind) for kind in ["qwen3_vl", "qwen3_5"])
    assert describe(stacked, text=stacked)["row_width"] == 3 * 64
    assert "has 2 deepstack layers, and the text model takes 0" in refusal(stacked, text=plain)
    assert "has 0 deepstack layers, and the text model takes 2" in refusal(plain, text=stacked)

    unified = Seeing("gemma4_unified").save(tmp_path / "unified")
    assert len(encode(unified, [np.zeros((12, 70 * 12, 3), np.uint8)])) == 70
    words = refusal(unified, [np.zeros((71 * 12, 12, 3), np.uint8)])
    assert "a side of 71 patches" in words and "--image-max-tokens" in words


@needs_images
def test_the_tokens_of_a_picture_follow_the_processor_and_the_flags(tmp_path):
    small, large = (pictures.save(tmp_path / f"{n}.png", n, n) for n in [12, 240])
    qwen, gemma = Seeing("qwen3_vl", **LONG), Seeing("gemma4", **LONG)
    folder = qwen.save(tmp_path / "qwen")
    assert (n_rows(folder, small), n_rows(folder, large)) == (4, 25)
    assert n_rows(folder, small, "--image-min-tokens", 49) == 49
    assert n_rows(folder, large, "--image-max-tokens", 110) == 100
    done = quern("generate", "-m", folder, "-p", "x", "--image", large, "-c", 32, status=1)
    assert b"raise -c, or lower --image-max-tokens" in done.stderr
    qwen.image_processor["max_pixels"] = 10 * 12**2  # the older key wins
    assert n_rows(folder, large, "-mm", vision_file(qwen, tmp_path)) == 9

    qwen.image_processor["max_pixels"] = 20000 * 12**2
    args = ["-m", qwen.save(tmp_path / "vast"), "-p", "x", "--image", small]
    assert b"--image-max-tokens 16384 or less" in quern("generate", *args, status=1).stderr

    folder = gemma.save(tmp_path / "gemma")
    assert n_rows(folder, small) == n_rows(folder, large) == 64
    assert n_rows(folder, small, "--image-max-tokens", 30) == 25
    gemma.image_processor["max_soft_tokens"] = 140
    assert n_rows(folder, small, "-mm", vision_file(gemma, tmp_path)) == 121


@needs_images
def test_memory_is_linear_in_a_tiles_patches(tmp_path):
    """The scores of one head would take 4,096 floats for each patch of the larger."""
    sizes = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
    model = Seeing("qwen3_5", vision=sizes, **LONG).save(tmp_path / "model")
    args = ["-m", model, "-t", 1, "-n", 1, "-c", 2048, "-p", "x", "--image-max-tokens", 1024]
    peaks = [
        peak_memory("generate", *args, "--image", pictures.save(tmp_path / "a.png", n, n))[1]
        for n in [24 * 12, 32 * 12]
    ]
    assert peaks[1] - peaks[0] < 4 * (32**2 - 24**2) * 8000
