"""Vision towers and their files, against numpy."""

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, nmse, quern_logits
from conftest import isas_present, quern
from towers import TOWERS, Seeing, describe, encode, probe

KINDS = [kind for kind, tower in TOWERS.items() if tower.rows]
LANCZOS, BICUBIC = 2, 1  # as tiling.h numbers them


def refusal(tower, tiles=(), **options):
    return probe(tower, tiles, status=1, **options).stderr.decode()


def vision_file(model, folder, *flags, dtype="F32"):
    path = folder / "mmproj.gguf"
    quern("convert", model.save(folder / "model", dtype), "--mmproj", "-o", path, *flags)
    return path


def rewritten(path, change):
    keys, tensors = gguf_file.read(path)
    change(keys, tensors)
    for tensor in tensors:
        tensor.offset = None
    return gguf_file.write(path.with_name("changed.gguf"), keys, tensors)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_the_definitions(kind, tmp_path):
    model = Seeing(kind)
    folder, tiles = model.save(tmp_path / "model"), [model.tile(1), model.tile(2)]
    rows = encode(folder, tiles, text=folder)
    assert nmse(rows, np.concatenate([model.rows(tile) for tile in tiles])) < 1e-10
    assert describe(folder)["caches"] == (kind != "gemma4_unified")  # which has no attention

    path = vision_file(model, tmp_path)
    assert encode(path, tiles).tobytes() == rows.tobytes()
    assert describe(path) == describe(folder)


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_vl", "gemma4"])
@pytest.mark.parametrize("weights, limit", [("f16", 2e-7), ("bf16", 2e-7), ("q8_0", 2e-3)])
def test_bits_depend_on_neither_threads_nor_instruction_set(kind, weights, limit, tmp_path):
    model = Seeing(kind)
    path, tiles = vision_file(model, tmp_path, "--type", weights), [model.tile()]
    rows = encode(path, tiles, isa="scalar")
    assert nmse(rows, model.rows(tiles[0])) < limit
    for isa in isas_present():
        for threads in [1, 5]:
            assert encode(path, tiles, isa=isa, threads=threads).tobytes() == rows.tobytes()


@pytest.mark.parametrize("kind", ["idefics3", "smolvlm"])
def test_the_text_part_is_a_llama(kind, tmp_path):
    folder, tokens = Seeing(kind).save(tmp_path / "model"), list(range(1, 30))
    done = quern("convert", folder, "-o", tmp_path / "text.gguf")
    assert b"--mmproj" in done.stderr
    expected = Checkpoint(vocab_size=352).logits(tokens)
    for model in [folder, tmp_path / "text.gguf"]:
        assert nmse(quern_logits(model, tokens, tmp_path), expected) < 1e-9


def test_a_vision_file_has_llama_cpps_names_and_types(tmp_path):
    folder = Seeing("gemma3").save(tmp_path / "Tiny", "BF16")
    done = quern("convert", folder, "--mmproj", "--type", "q8_0")
    (path,) = folder.glob("mmproj-Tiny*-Q8_0.gguf")
    assert done.stdout.decode().strip() == str(path) and b"run this again" not in done.stderr
    keys, tensors = gguf_file.read(path)
    assert keys["general.type"][1] == b"mmproj" and keys["clip.projector_type"][1] == b"gemma3"
    assert not [key for key in keys if key.startswith(("tokenizer.", "general.sampling"))]
    assert [key for key in keys if "quern" in key] == ["clip.quern.version"]
    found = {t.name: (t.dims, t.type) for t in tensors}
    assert found["v.patch_embd.weight"] == ([7, 7, 3, 96], "f32")
    assert found["v.position_embd.weight"] == ([96, 256], "f32")
    assert found["mm.input_projection.weight"] == ([64, 96], "f32")
    assert found["v.blk.1.ffn_up.weight"] == ([96, 80], "q8_0")
    assert found["v.blk.1.ffn_down.weight"] == ([80, 96], "f16")


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_llama_cpps_older_files_give_the_same_rows(kind, tmp_path):
    def age(keys, tensors):
        del keys["clip.quern.version"]
        keys.pop("clip.vision.preproc_image_size", None)
        keys |= {"general.type": "clip-vision", "clip.has_llava_projector": False}
        for t in tensors:
            other = ("ffn_up", "ffn_down") if "ffn_up" in t.name else ("ffn_down", "ffn_up")
            t.name = t.name.replace(*other)

    model = Seeing(kind)
    path, tiles = vision_file(model, tmp_path), [model.tile()]
    old = rewritten(path, age)
    assert encode(old, tiles).tobytes() == encode(path, tiles).tobytes()
    assert describe(old)["longest_edge"] == {"idefics3": 4 * 64, "gemma3": 0}[kind]


def test_the_processors_settings_reach_the_file(tmp_path):
    model = Seeing()
    usual = describe(vision_file(model, tmp_path))
    assert (usual["filter"], usual["longest_edge"], usual["unit"]) == (LANCZOS, 128, 16)

    # Those inside processor_config.json win.
    changes = {"resample": 3, "size": {"longest_edge": 192}, "image_mean": 0.25}
    model.processor["image_processor"] = model.image_processor | changes
    path = vision_file(model, tmp_path)
    changed = describe(path)
    assert (changed["filter"], changed["longest_edge"]) == (BICUBIC, 192)
    assert changed["identity"] != usual["identity"]
    model.image_processor["image_mean"] = 0.25
    assert nmse(encode(path, [model.tile()]), model.rows(model.tile())) < 1e-10

    model = Seeing()
    model.tensors["model.vision_model.post_layernorm.bias"][3] += 1
    assert describe(vision_file(model, tmp_path))["identity"] != usual["identity"]


@pytest.mark.parametrize(
    "kind, name, value",
    [
        ("gemma3", "do_pan_and_scan", True),
        ("gemma3", "size", {"height": 224, "width": 224}),
        ("gemma3", "resample", 0),
        ("idefics3", "max_image_size", {"longest_edge": 32}),
        ("idefics3", "size", {"height": 64, "width": 64}),
        ("idefics3", "do_resize", False),
        ("idefics3", "rescale_factor", 1 / 256),
        ("idefics3", "image_std", [0.5, 0.5]),
        ("idefics3", "image_std", [0.5, 0.5, 0]),
    ],
)
def test_a_processors_setting_that_we_lack_is_named(kind, name, value, tmp_path):
    model = Seeing(kind)
    model.image_processor[name] = value
    assert f"image_processor.{name}" in refusal(model.save(tmp_path))


def test_a_checkpoint_that_is_not_whole_is_refused(tmp_path):
    model = Seeing()
    model.tensors["model.vision_model.adapter.weight"] = np.ones(4)
    assert "adapter.weight" in refusal(model.save(tmp_path / "more"))
    del model.tensors["model.vision_model.post_layernorm.bias"]
    assert "post_layernorm.bias: the tensor is missing" in refusal(model.save(tmp_path / "less"))
    model.image_processor = None
    assert "preprocessor_config.json" in refusal(model.save(tmp_path / "bare"))
    model.config["model_type"] = "llava"
    assert "'llava' is not supported" in refusal(model.save(tmp_path / "other"))


@pytest.mark.parametrize(
    "key, value, words",
    [
        ("clip.vision.feature_layer", [1], "feature_layer: the key is not supported"),
        ("clip.quern.version", 2, "clip.quern.version: 2 is not supported"),
        ("clip.projector_type", "pixtral", "'pixtral' is not supported; quern has gemma3"),
        ("clip.has_vision_encoder", False, "has no vision encoder"),
        ("clip.use_gelu", False, "use_gelu"),
        ("clip.vision.projector.scale_factor", 3, "not blocks of 3"),
        ("clip.vision.patch_size", 4, "v.patch_embd.weight: the shape is"),
        ("clip.vision.attention.head_count", 3, "head size"),
    ],
)
def test_a_key_that_we_cannot_honour_is_named(key, value, words, tmp_path):
    path = rewritten(vision_file(Seeing(), tmp_path), lambda keys, _: keys.update({key: value}))
    assert words in refusal(path)


def test_files_in_the_wrong_place_are_told_apart(tmp_path):
    path, folder, text = vision_file(Seeing(), tmp_path), tmp_path / "model", tmp_path / "text.gguf"
    quern("convert", folder, "-o", text)
    for tool, flags in [("generate", ["-p", "a"]), ("tokenize", ["-p", "a"]), ("bench", [])]:
        errors = quern(tool, "-m", path, *flags, status=1).stderr
        assert b"is a vision file" in errors and b"--mmproj" in errors
    assert "is not a vision file" in refusal(text)
    plain = Checkpoint().save(tmp_path / "plain")
    assert "has no vision tower" in refusal(plain)
    assert b"no vision tower" in quern("convert", plain, "--mmproj", status=1).stderr

    assert "for llama models" in refusal(path, text=Seeing("gemma3").save(tmp_path / "gemma"))
    wider = Checkpoint(hidden_size=96).save(tmp_path / "wider")
    assert "rows have 64 values, and the text model's embeddings 96" in refusal(path, text=wider)
    assert "the tower takes 64 x 64" in refusal(path, [np.zeros((64, 80, 3), np.uint8)])


def test_a_vision_file_is_quantized(tmp_path):
    model, small = Seeing("gemma3"), tmp_path / "small.gguf"
    path = vision_file(model, tmp_path)
    quern("quantize", path, small, "Q8_0")
    types = {t.name: t.type for t in gguf_file.read(small)[1]}
    assert types["v.blk.0.attn_q.weight"] == "q8_0"
    for name in ["v.patch_embd", "v.position_embd", "mm.input_projection"]:
        assert types[f"{name}.weight"] == "f32"
    assert nmse(encode(small, [model.tile()]), model.rows(model.tile())) < 2e-3

    text = tmp_path / "text.txt"
    text.write_text("the " * 999)
    for flag, value in [("--calibrate", text), ("--imatrix", path), ("--prune-layers", 1)]:
        errors = quern("quantize", flag, value, path, small, "Q4_0", status=2).stderr.decode()
        assert f"{flag}: does not apply to a vision file" in errors


def test_fixed_point_holds_operands_that_point_one_way(tmp_path):
    """Equal values, in a row and in a column, give the largest sum that a group can have."""
    model = Seeing(vision={"hidden_size": 256, "num_hidden_layers": 1})
    layer = "model.vision_model.encoder.layers.0."
    model.tensors[layer + "layer_norm2.weight"][:] = 0
    model.tensors[layer + "layer_norm2.bias"][:] = -3
    model.tensors[layer + "mlp.fc1.weight"][:] = np.resize([1, -1], 160)[:, None] / 256
    rows = encode(model.save(tmp_path, "BF16"), [model.tile()])
    assert nmse(rows, model.rows(model.tile())) < 2e-7
