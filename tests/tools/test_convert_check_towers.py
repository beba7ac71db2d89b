"""quern-convert-check on vision files: sound ones pass, and planted faults are named."""

import json

import numpy as np
import pytest
from checking import Edited, fails, passes, quantize, refusal, run, swap
from conftest import quern
from towers import TOWERS, Seeing

STAGES = ["metadata", "tensors", "activations", "rows"]


class Converted:
    def __init__(self, kind, scratch, **options):
        self.kind, self.model = kind, Seeing(kind, **options)
        self.folder, self.scratch = self.model.save(scratch / "model"), scratch
        self.file = self.convert("f32")

    def convert(self, weights):
        path = self.scratch / f"mmproj-{weights}.gguf"
        quern("convert", self.folder, "--mmproj", "--type", weights, "-o", path)
        return path

    def fails(self, edited, stage, name, detail=""):
        return fails(stage, name, detail, self.folder, edited.save(self.scratch / "edited.gguf"))


@pytest.fixture(scope="module", params=[kind for kind in TOWERS if kind != "smolvlm"])
def each(request, tmp_path_factory):
    return Converted(request.param, tmp_path_factory.mktemp("each"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Its projector is square, so that it still fits when it is transposed."""
    return Converted("gemma3", tmp_path_factory.mktemp("small"), vision={"hidden_size": 64})


def failed_layers(report):
    return [layer["name"] for layer in report["layers"] if layer["nmse"] > layer["max_nmse"]]


def test_sound_files_pass(each):
    report = passes(each.folder, each.file)
    assert [stage["stage"] for stage in report["stages"]] == STAGES
    assert report["nmse"] == 0 and report["kld_mean"] is None
    assert len(report["tensors"]) == len(Edited(each.file).tensors)
    for weights in ["f16", "bf16", "q8_0"]:
        passes(each.folder, each.convert(weights))
    for preset in ["Q4_0", "Q4_K_M"]:
        report = passes(each.folder, quantize(each.file, preset))
        assert report["nmse"] == pytest.approx(report["fresh_nmse"])
        assert (report["nmse"] > 0) == (each.kind != "gemma4_unified")  # its two matrices stay


def test_another_models_tower_fails(each, tmp_path):
    other = Converted(each.kind, tmp_path, seed=2)
    report = json.loads(run("--json", each.folder, other.file, status=3).stdout)
    assert [stage["ok"] for stage in report["stages"]] == [True, False, False, False]
    assert len(failed_layers(report)) == len(report["layers"]) and report["nmse"] > 0.01


def test_a_tower_of_another_family_or_size_fails(small, tmp_path):
    other = Converted("idefics3", tmp_path / "a")
    fails("metadata", "clip.projector_type", '"idefics3" in the file', small.folder, other.file)
    wider = Converted("gemma3", tmp_path / "b")
    fails("metadata", "clip.vision.embedding_length", "96 in the file", small.folder, wider.file)


@pytest.mark.parametrize(
    "key, value, detail, layers",
    [
        ("vision.attention.layer_norm_epsilon", 0.1, "but 1e-06", ["v.blk.0", "v.blk.1"]),
        ("vision.image_mean", ("f32", [0.5] * 3), "entry 1 is 0.5 in the file", ["embeddings"]),
        ("vision.image_std", ("f32", [0.5] * 3), "but 0.3", ["embeddings"]),
        ("vision.projector.scale_factor", 2, "2 in the file, but 4", []),
        ("vision.image_size", 224, "224 in the file, but 112", []),
        ("quern.resample", 3, "3 in the file, but 2", []),
        ("use_gelu", False, "false", []),
        ("use_silu", True, "", []),
    ],
)
def test_a_wrong_setting_is_named(small, key, value, detail, layers):
    edited = Edited(small.file)
    edited.keys[f"clip.{key}"] = value
    assert failed_layers(small.fails(edited, "metadata", f"clip.{key}", detail)) == layers


def test_a_filter_that_the_file_has_no_key_for(tmp_path):
    model = Seeing()
    model.image_processor["resample"] = 3
    usual = Converted("idefics3", tmp_path)
    fails(
        "metadata", "clip.quern.resample", "lacks the key", model.save(tmp_path / "m"), usual.file
    )


def test_a_transposed_projector_shows_only_in_the_rows(small):
    edited, name = Edited(small.file), "mm.input_projection.weight"
    edited.tensors[name] = edited.tensors[name].T
    report = small.fails(edited, "tensors", name)
    assert not failed_layers(report) and report["stages"][-1]["failures"][0]["name"] == "projector"


def test_swapped_layers(small):
    edited = Edited(small.file)
    for name in [name for name in edited.tensors if name.startswith("v.blk.0.")]:
        swap(edited.tensors, name, name.replace(".0.", ".1."))
    report = small.fails(edited, "tensors", "v.blk.0.ln1.weight")
    assert failed_layers(report) == ["v.blk.0", "v.blk.1"]


@pytest.mark.parametrize(
    "name, layer",
    [("v.patch_embd.bias", "embeddings"), ("v.position_embd.weight", "embeddings")]
    + [(f"v.blk.{i}.ffn_up.bias", f"v.blk.{i}") for i in range(2)],
)
def test_a_zeroed_tensor_shows_in_its_own_layer_alone(small, name, layer):
    edited = Edited(small.file)
    edited.tensors[name] = np.zeros_like(edited.tensors[name])
    assert failed_layers(small.fails(edited, "tensors", name)) == [layer]
    rounded = quantize(small.scratch / "edited.gguf", "Q8_0")
    assert failed_layers(fails("tensors", name, "", small.folder, rounded)) == [layer]


def test_tensors_that_are_missing_or_extra(small):
    edited = Edited(small.file)
    edited.tensors["v.pre_ln.weight"] = edited.tensors["v.post_ln.weight"]
    small.fails(edited, "tensors", "v.pre_ln.weight", "the checkpoint has nothing")
    del edited.tensors["v.post_ln.bias"]
    small.fails(edited, "tensors", "v.post_ln.bias", "the file lacks it")


def test_open_clamps_and_an_encoder_of_sound(tmp_path):
    gemma, stored = Converted("gemma4", tmp_path), "model.vision_tower.encoder.layers.1.mlp.up_proj"
    closed, name = Edited(gemma.file), "v.blk.1.ffn_up.input_max"
    gemma.model.tensors[f"{stored}.input_max"] = np.array(np.inf)
    gemma.model.save(gemma.folder)
    gemma.fails(closed, "tensors", name)

    edited = Edited(gemma.convert("f32"))
    edited.keys["clip.vision.projector_type"] = edited.keys.pop("clip.projector_type")
    del edited.keys["clip.quern.max_soft_tokens"]
    edited.tensors |= dict.fromkeys(["a.blk.0.ln1.weight", "mm.a.fc.weight"], np.ones(4))
    report = passes(gemma.folder, edited.save(tmp_path / "hears.gguf"))
    notes = [note["name"] for stage in report["stages"] for note in stage["notes"]]
    assert notes == ["clip.quern.max_soft_tokens", "a.*"]
    edited.tensors[name] = np.array([-np.inf])
    gemma.fails(edited, "tensors", name)


def test_beside_the_text_model(small, tmp_path):
    text = tmp_path / "text.gguf"
    quern("convert", small.folder, "-o", text)
    args = ["-c", 16, small.folder, text]
    alone = passes(*args)
    assert "mmproj" not in alone and "tower is not checked" in json.dumps(alone["stages"])
    assert run("-q", *args).stdout.endswith(b"Its vision tower was not checked.\n")

    both = passes(*args, "--mmproj", small.file)
    assert both["mmproj"] == passes(small.folder, "--mmproj", small.file)
    assert both["layers"] == alone["layers"] and "not checked" not in json.dumps(both)
    assert run("-q", *args, "-mm", small.file).stdout.startswith(b"Both files are faithful")

    edited, name = Edited(small.file), "v.post_ln.bias"
    edited.tensors[name] = edited.tensors[name][::-1]
    args += ["--mmproj", edited.save(tmp_path / "bad.gguf")]
    report = fails("tensors", name, "", *args)
    assert all(stage["ok"] for stage in report["stages"]) and not report["mmproj"]["ok"]
    verdict = run(*args, status=3).stdout.decode().splitlines()[-1]
    assert verdict.startswith(f"The vision file fails the check. First failure, in tensors: {name}")

    for flags, words in [
        ([text, "--mmproj", text], "is not a vision file"),
        ([small.file, "--mmproj", small.file], "names another"),
        ([small.file, "--reference", "a.npz"], "cannot check a vision file"),
        ([small.file, "-p", "a"], "-p: does not apply"),
        ([text, "--mmproj", small.file, "--vocab-only"], "stands alone"),
    ]:
        assert words in refusal(small.folder, *flags, status=2)
    assert "none.gguf" in refusal(small.folder, text, "--mmproj", tmp_path / "none.gguf")
