"""quern-convert-check passes faithful files of every type, and names planted faults."""

import copy
import io
import json
import os
import random
import runpy
import shutil
import subprocess
import zipfile

import damage
import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import BUILD, ROOT, missing, need_model, need_module, need_program, peak_memory, quern
from encoder import Encoder
from families import FAMILIES, LAYERS, variants_for
from quant_files import random_means, write_imatrix

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
TOKENS = np.random.default_rng(0).integers(0, 288, 40)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*args, **options):
    return quern("convert-check", "-t", 1, *args, **options)


def passes(*args):
    report = json.loads(run("--json", *args).stdout)
    assert report["ok"] is True and report["first_failure"] is None
    assert all(stage["ok"] for stage in report["stages"])
    return report


def fails(stage, name, detail, *args):
    report = json.loads(run("--json", *args, status=3).stdout)
    first = report["first_failure"]
    assert report["ok"] is False and (first["stage"], first["name"]) == (stage, name), first
    assert detail in first["detail"]
    return report


def is_unsure(stage, detail, *args):
    report = json.loads(run("--json", *args, status=1).stdout)
    assert (report["ok"], report["verdict"], report["first_failure"]) == (False, "unsure", None)
    assert report["first_doubt"]["stage"] == stage and detail in report["first_doubt"]["detail"]
    text = run(*args, status=1).stdout.decode()
    assert "faithful" not in text and "UNSURE" in text and "cannot tell" in text.splitlines()[-1]


def refusal(*args, status=1):
    done = run(*args, status=status)
    assert done.stdout == b""
    return done.stderr.decode()


def convert(model, folder, preset=None):
    """Saves a checkpoint, and gives its folder and its GGUF file."""
    path = folder.with_suffix(".gguf")
    quern("convert", model.save(folder), "-o", path)
    return folder, quantize(path, preset) if preset else path


def quantize(path, preset, *flags):
    small = path.with_name(f"{path.stem}-{preset}.gguf")
    quern("quantize", "-q", "--pure", *flags, path, small, preset, 1)
    return small


class Edited:
    """An F32 GGUF file as keys and arrays, to be saved with changes."""

    def __init__(self, path):
        self.keys, tensors = gguf_file.read(path)
        self.tensors = {t.name: np.frombuffer(t.data, "<f4").reshape(t.dims[::-1]) for t in tensors}

    def as_llama_cpp_writes_it(self):
        self.keys = {name: x for name, x in self.keys.items() if ".quern." not in name}
        return self

    def set(self, name, value):
        self.keys[name] = self.keys[name][0], value

    def save(self, path):
        tensors = [
            gguf_file.Tensor(name, [*x.shape[::-1]], "f32", x.astype("<f4").tobytes())
            for name, x in self.tensors.items()
        ]
        return gguf_file.write(path, self.keys, tensors)


class Pair:
    def __init__(self, folder, model_type="qwen2", model=None, **settings):
        self.model = model or Checkpoint(model_type, **settings)
        self.model.tokenizer_config["chat_template"] = TEMPLATE
        self.folder, self.file = convert(self.model, folder / "model")
        self.contents = Edited(self.file)

    def edit(self):
        return copy.deepcopy(self.contents)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("wide"), **WIDE, num_hidden_layers=1)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its weights are more like real ones: normally distributed, with an outlier in ffn_down."""
    model, rng = Checkpoint("qwen2", **WIDE, num_hidden_layers=3), np.random.default_rng(0)
    for name, values in model.tensors.items():
        if values.ndim == 2:
            values[:] = rng.normal(0, 0.03 if "layers" in name else 0.1, values.shape)
        if "down_proj" in name:
            values[20, 30] = 0.5
    return Pair(tmp_path_factory.mktemp("deep"), model=model)


def swap(values, a, b):
    values[a], values[b] = copy.copy(values[b]), copy.copy(values[a])


# Faithful files


@pytest.mark.parametrize("model_type", FAMILIES)
def test_an_exact_file_has_no_error(model_type, tmp_path):
    report = passes(*convert(Checkpoint(model_type), tmp_path / "m"))
    assert report["nmse"] == report["kld_max"] == 0 and report["same_top"] == report["top_10"] == 1
    assert [layer["name"] for layer in report["layers"]][:3] == ["embeddings", "blk.0", "blk.1"]


def test_an_encoder(tmp_path):
    folder, path = convert(Encoder(), tmp_path / "m")
    report = passes(folder, path)
    assert report["nmse"] == 0 and report["kld_mean"] is None
    edited = Edited(path)
    edited.tensors["blk.1.layer_output_norm.bias"] = edited.tensors["blk.0.layer_output_norm.bias"]
    report = fails("tensors", "blk.1.layer_output_norm.bias", "differ", folder, edited.save(path))
    assert [s["failures"][0]["name"] for s in report["stages"][3:]] == ["blk.1", "output"]


def test_experts_joined_as_some_converters_do(tmp_path):
    pair = Pair(tmp_path, "qwen3_5_moe_text")
    edited, path = pair.edit(), tmp_path / "m.gguf"
    for name in [name for name in edited.tensors if "gate_exps" in name]:
        halves = [edited.tensors.pop(name.replace("gate", part)) for part in ["gate", "up"]]
        edited.tensors[name.replace("gate", "gate_up")] = np.concatenate(halves, 1)
    assert passes(pair.folder, edited.save(path))["nmse"] == 0
    swap(edited.tensors["blk.1.ffn_gate_up_exps.weight"], 1, 2)
    fails("tensors", "blk.1.ffn_gate_up_exps.weight", "differ", pair.folder, edited.save(path))


def test_the_report_for_people(small):
    done = run(small.folder, small.file)
    lines = done.stdout.decode().splitlines()
    assert done.stderr == b"" and lines[-1] == "The file is faithful to the checkpoint."
    stages = [line.split()[:2] for line in lines if line[0].islower()]
    assert stages == [[s, "ok"] for s in "metadata tokenizer tensors activations logits".split()]
    assert run(small.folder, "-qm", small.file).stdout.decode().splitlines() == lines[-1:]
    assert b"blk.1.ffn_up.weight" in run(small.folder, small.file, "-v").stdout


@pytest.mark.parametrize(
    "preset", "F16 BF16 Q8_0 Q6_K Q5_K_S Q5_1 Q4_K_S Q4_0 IQ4_XS Q3_K_S IQ3_S Q2_K".split()
)
def test_every_type_passes_and_shows_swapped_rows(deep, preset, tmp_path):
    faithful = passes(deep.folder, quantize(deep.file, preset), "-c", 32)
    assert faithful["nmse"] > 0 or "F16" in preset
    edited = deep.edit()
    swap(edited.tensors["blk.0.ffn_up.weight"], 3, 200)
    faulty = quantize(edited.save(tmp_path / "m.gguf"), preset)
    detail = "row 3 holds what belongs in row 200; 2 of 256 rows differ"
    fails("tensors", "blk.0.ffn_up.weight", detail, deep.folder, faulty, "-c", 32)


def test_harmless_differences_pass(tmp_path):
    pair = Pair(tmp_path, "llama", tie_word_embeddings=True)
    edited = pair.edit().as_llama_cpp_writes_it()
    edited.keys["llama.rope.scaling.type"] = "none"
    edited.keys["llama.rope.scaling.original_context_length"] = 128
    edited.keys["llama.attention.sliding_window"] = 256
    edited.keys.pop("llama.vocab_size", None)
    del edited.keys["llama.rope.freq_base"]
    for name in ["tokenizer.ggml.tokens", "tokenizer.ggml.token_type"]:
        del edited.keys[name][1][270:]
    edited.keys["tokenizer.ggml.tokens"][1][265] = b"<unused>"
    edited.tensors["token_embd.weight"] = edited.tensors["token_embd.weight"][:270]
    edited.tensors["output.weight"] = edited.tensors["token_embd.weight"]
    assert passes(pair.folder, edited.save(tmp_path / "any name.bin"))["nmse"] == 0


def test_what_llama_cpps_keys_cannot_say_is_a_note(tmp_path):
    model = Checkpoint()
    model.tokenizer["normalizer"] = {"type": "NFC"}
    folder, path = convert(model, tmp_path / "m")
    assert passes(folder, path)["stages"][1]["notes"] == []
    report = passes(folder, Edited(path).as_llama_cpp_writes_it().save(path))
    assert "unnormalized text" in report["stages"][1]["notes"][0]["detail"]


def test_split_files(small, tmp_path):
    quern("gguf", "split", small.file, tmp_path / "part", "--split-max-tensors", 10)
    assert passes(small.folder, sorted(tmp_path.iterdir())[1])["nmse"] == 0


def test_the_prompt_crosses_the_window(tmp_path):
    settings = {"sliding_window": 700, "max_position_embeddings": 4096}
    folder, path = convert(Checkpoint("mistral", **settings), tmp_path / "m")
    edited = Edited(path)
    del edited.keys["llama.attention.sliding_window"]
    name = "llama.attention.sliding_window"
    report = fails("metadata", name, "lacks the key, but 700", folder, edited.save(path))
    assert report["worst_position"] >= 700 and not report["stages"][3]["ok"]


# Planted faults


@pytest.mark.parametrize(
    "key, value, detail",
    [
        ("qwen2.rope.freq_base", 1e6, "1000000 in the file, but 10000"),
        ("qwen2.rope.scaling.factor", 2.0, "2 in the file, but 1"),
        ("qwen2.rope.dimension_count", 8, "8 in the file, but 16"),
        ("qwen2.attention.layer_norm_rms_epsilon", 1e-6, "1e-06 in the file, but 1e-05"),
        ("qwen2.attention.head_count", 3, "3 in the file, but 4"),
        ("qwen2.context_length", 128, "128 in the file, but 256"),
        ("qwen2.block_count", 1, "1 in the file, but 2"),
        ("qwen2.embedding_length", "64", "not a whole number"),
        ("general.architecture", "falcon", '"falcon" in the file, but "qwen2"'),
    ],
)
def test_wrong_settings(small, key, value, detail, tmp_path):
    edited = small.edit()
    edited.keys[key] = value
    path = edited.save(tmp_path / "m.gguf")
    fails("metadata", key, detail, small.folder, path)
    verdict = run(small.folder, path, status=3).stdout.decode().splitlines()[-1]
    assert f"First failure, in metadata: {key}: {detail}" in verdict


def test_dropped_rope_scaling(tmp_path):
    _, path = convert(Checkpoint(), tmp_path / "plain")
    scaling = {"factor": 4.0, "original_max_position_embeddings": 64}
    for kind, stage, name in [
        ("yarn", "metadata", "llama.rope.scaling.type"),
        ("llama3", "tensors", "rope_freqs.weight"),
    ]:
        folder = Checkpoint(rope_scaling={"rope_type": kind, **scaling}).save(tmp_path / kind)
        assert fails(stage, name, "lacks", folder, path)["nmse"] > 1e-4


def ggml(edited, name):
    return edited.keys[f"tokenizer.ggml.{name}"][1]


TOKENIZER_FAULTS = {
    "tokenizer.ggml.tokens": (lambda e: swap(ggml(e, "tokens"), 70, 90), 'token 70 is "z"'),
    "tokenizer.ggml.merges": (lambda e: swap(ggml(e, "merges"), 1, 3), 'merge 1 is "i n"'),
    "tokenizer.ggml.eos_token_id": (lambda e: e.set("tokenizer.ggml.eos_token_id", 5), "it is 5"),
    "tokenizer.ggml.add_bos_token": (
        lambda e: e.set("tokenizer.ggml.add_bos_token", True),
        "the file puts token 0 before a text",
    ),
    "tokenizer.chat_template": (
        lambda e: e.set("tokenizer.chat_template", TEMPLATE.replace("content", "text")),
        "from byte 28",
    ),
}


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("name", TOKENIZER_FAULTS)
def test_wrong_tokenizers(small, name, ours, tmp_path):
    edited = small.edit() if ours else small.edit().as_llama_cpp_writes_it()
    plant, detail = TOKENIZER_FAULTS[name]
    plant(edited)
    fails("tokenizer", name, detail, small.folder, edited.save(tmp_path / "m.gguf"))


@pytest.mark.parametrize("ours", [True, False])
def test_faults_that_only_a_probe_shows(ours, tmp_path):
    model = Checkpoint()
    model.tokenizer["model"]["vocab"] |= {"33": 261, "3333": 262}
    model.tokenizer["model"]["merges"] += [["3", "3"], ["33", "33"]]
    model.tokenizer["added_tokens"] += [
        model.tokenizer["added_tokens"][0] | {"id": 263, "content": "<turn>"}
    ]
    folder, path = convert(model, tmp_path / "m")
    faithful = Edited(path) if ours else Edited(path).as_llama_cpp_writes_it()
    passes(folder, faithful.save(path))

    edited = copy.deepcopy(faithful)
    edited.set("tokenizer.ggml.pre", "qwen2")
    fails("tokenizer", "probe", "numbers: at place", folder, edited.save(path))
    ggml(faithful, "token_type")[263] = 1
    fails("tokenizer", "tokenizer.ggml.token_type", '"<turn>"', folder, faithful.save(path))


def test_end_tokens(tmp_path):
    plain = Pair(tmp_path)
    eos = plain.contents.keys["tokenizer.ggml.eos_token_id"][1]
    folder = plain.model.save(tmp_path / "more")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [eos, 70]}))
    more, path = tmp_path / "more.gguf", tmp_path / "m.gguf"
    quern("convert", folder, "-o", more)
    passes(folder, more)
    missing, extra = (f'70 "f" ends a text in the {side}' for side in ["checkpoint", "file"])
    fails("tokenizer", "end tokens", missing, folder, plain.file)
    fails("tokenizer", "end tokens", extra, plain.folder, more)

    # Other converters have only the standard keys, and any of them will do.
    edited = plain.edit().as_llama_cpp_writes_it()
    fails("tokenizer", "end tokens", missing, folder, edited.save(path))
    edited.keys["tokenizer.ggml.eom_token_id"] = 70
    passes(folder, edited.save(path))
    fails("tokenizer", "end tokens", extra, plain.folder, path)
    edited.keys |= {"tokenizer.ggml.eos_token_id": 70, "tokenizer.ggml.eom_token_id": eos}
    passes(folder, edited.save(path))

    # But a template that writes EOS needs the right one.
    plain.model.tokenizer_config["chat_template"] += "{{ eos_token }}"
    (folder / "tokenizer_config.json").write_text(json.dumps(plain.model.tokenizer_config))
    edited.set("tokenizer.chat_template", plain.model.tokenizer_config["chat_template"])
    fails("tokenizer", "tokenizer.ggml.eos_token_id", "it is 70", folder, edited.save(path))


def test_an_end_token_that_llama_cpp_guesses_is_a_note(tmp_path):
    model = Checkpoint()
    model.tokenizer["model"]["vocab"]["[EOS]"] = 261
    folder, path = convert(model, tmp_path / "m")
    report = passes(folder, Edited(path).as_llama_cpp_writes_it().save(path))
    assert "by its spelling" in report["stages"][1]["notes"][0]["detail"]


def test_sampling_defaults(small, tmp_path):
    folder, path = small.model.save(tmp_path / "m"), tmp_path / "m.gguf"
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "num_beams": 2}')
    quern("convert", folder, "-o", path)
    passes(folder, path)
    name, edited = "general.sampling.temp", Edited(path)
    fails("metadata", name, "not set in the file, but 0.6", folder, small.file)
    fails("metadata", name, "0.6 in the file, but not set", small.folder, path)
    del edited.keys["general.sampling.num_beams"]
    assert passes(folder, edited.save(path))["stages"][0]["notes"]
    edited.set(name, 0.7)
    fails("metadata", name, "0.7 in the file, but 0.6", folder, edited.save(path))


def test_a_file_that_lacks_merges_or_tokens(small, tmp_path):
    for key, detail in [("merges", "merges, the checkpoint"), ("tokens", "tokens, the checkpoint")]:
        edited, name = small.edit().as_llama_cpp_writes_it(), f"tokenizer.ggml.{key}"
        for each in [name] + ["tokenizer.ggml.token_type"] * (key == "tokens"):
            edited.set(each, edited.keys[each][1][: -1 if key == "merges" else 260])
        report = json.loads(
            run("--json", small.folder, edited.save(tmp_path / "m.gguf"), status=3).stdout
        )
        assert detail in json.dumps(report["stages"])


def test_a_file_without_a_template_or_a_tokenizer(small, tmp_path):
    edited = small.edit()
    del edited.keys["tokenizer.chat_template"]
    path = edited.save(tmp_path / "m.gguf")
    fails("tokenizer", "tokenizer.chat_template", "lacks", small.folder, path)
    edited.keys = {name: x for name, x in edited.keys.items() if not name.startswith("tokenizer")}
    fails("tokenizer", "tokenizer", "has no vocabulary", small.folder, edited.save(path))


def permuted(x):
    return x.reshape(-1, 2, 32, x.shape[1]).swapaxes(1, 2).reshape(x.shape)


def with_zeros(x):
    x[17] = 0
    return x


TENSOR_FAULTS = {
    "blk.0.attn_norm.weight": (lambda x: x - 1, "the checkpoint's minus 1"),
    "blk.0.attn_q.bias": (None, "the file lacks it"),
    "blk.0.attn_q.weight": (permuted, "row 1 holds what belongs in row 32"),
    "blk.0.attn_output.weight": (lambda x: x.T, "256 of 256 rows differ"),
    "blk.0.ffn_gate.weight": (with_zeros, "1 of 256 rows differ, first row 17"),
    "blk.0.ffn_down.weight": (lambda x: x * 1.1, "the checkpoint's times 1."),
    "blk.0.attn_v.weight": (lambda x: x[:64], "the shape is [256, 64]"),
    "output.weight": (None, "the file lacks it"),
}


@pytest.mark.parametrize("preset", [None, "Q4_K_S"])
@pytest.mark.parametrize("name", TENSOR_FAULTS)
def test_wrong_tensors(wide, name, preset, tmp_path):
    edited = wide.edit()
    change, detail = TENSOR_FAULTS[name]
    values = edited.tensors.pop(name)
    if change:
        edited.tensors[name] = change(values)
    path = edited.save(tmp_path / "m.gguf")
    path = quantize(path, preset) if preset else path
    report = fails("tensors", name, detail, wide.folder, path, "-c", 32)
    assert report["stages"][2]["n_failures"] == 1


def test_one_wrong_value_and_the_layer_that_it_spoils(small, tmp_path):
    for value, detail in [(0.5, "1 of 96 rows differ, first row 7"), (np.nan, "not finite")]:
        edited = small.edit()
        edited.tensors["blk.1.ffn_up.weight"][7, 9] += value
        path = edited.save(tmp_path / "m.gguf")
        report = fails("tensors", "blk.1.ffn_up.weight", detail, small.folder, path)
        assert [f["name"] for f in report["stages"][3]["failures"]] == ["blk.1"]


def test_a_surplus_tensor(small, tmp_path):
    edited = small.edit()
    edited.tensors["blk.0.ffn_up.bias"] = np.ones(96)
    path = edited.save(tmp_path / "m.gguf")
    fails("tensors", "blk.0.ffn_up.bias", "the checkpoint has nothing", small.folder, path)


def test_a_large_weight_may_be_given_up(wide, tmp_path):
    """As an importance matrix has quantizers do, where its input is always small."""
    model = copy.deepcopy(wide.model)
    model.tensors["model.layers.0.mlp.up_proj.weight"][9] *= 0.01
    weights = model.tensors["model.layers.0.mlp.down_proj.weight"]
    weights[5, 9] = 2
    _, path = convert(model, tmp_path / "file")
    weights[5, 9] = 4
    flags = [model.save(tmp_path / "model"), "-c", 32]
    imatrix = ["--imatrix", write_imatrix(tmp_path / "i.gguf", random_means(path))]
    passes(*flags, quantize(path, "Q5_K_S", *imatrix))
    for preset in [["Q5_K_S"], ["Q8_0", *imatrix]]:
        fails("tensors", "blk.0.ffn_down.weight", "first row 5", *flags, quantize(path, *preset))


def test_scale_that_calibration_moved(tmp_path):
    pair = Pair(tmp_path, "gpt2")
    edited, path = pair.edit(), tmp_path / "m.gguf"
    edited.keys["quantize.calibration.chunks_count"] = 8
    for name in ["output_norm.weight", "output_norm.bias"]:
        edited.tensors[name][7] /= 3
    fails("tensors", "output_norm.weight", "differ", pair.folder, edited.save(path))
    edited.tensors["output.weight"] = edited.tensors["token_embd.weight"].copy()
    edited.tensors["output.weight"][:, 7] *= 3
    report = passes(pair.folder, edited.save(path))
    assert "from 1 of its channels" in report["stages"][2]["notes"][0]["detail"]
    edited.tensors["output.weight"][:, 7] -= 20
    fails("logits", "logits", "all logits are moved alike", pair.folder, edited.save(path))
    del edited.keys["quantize.calibration.chunks_count"]
    fails("tensors", "output_norm.weight", "differ", pair.folder, edited.save(path))


@pytest.mark.parametrize("preset", ["Q4_K_M", "Q2_K", "IQ2_XS"])
def test_calibrated_files_pass(deep, preset, tmp_path):
    if "QN_HAVE_OPENBLAS 1" not in (BUILD / "config.h").read_text():
        missing("a build with OpenBLAS")
    text, path = tmp_path / "text", tmp_path / "m.gguf"
    text.write_text("".join(random.Random(1).choices("the mill grinds", k=600)))
    quern("quantize", "-q", "--calibrate", text, "-c", 128, deep.file, path, preset, 1)
    assert passes(deep.folder, path, "-c", 32)["method"] == "calibrated"
    is_unsure("logits", "32 tokens or more", deep.folder, path, "-c", 31)

    keys, tensors = gguf_file.read(path)
    unmarked = {name: x for name, x in keys.items() if not name.startswith("quantize.")}
    flags = [deep.folder, gguf_file.write(path, unmarked, tensors), "-c", 32]
    assert "--calibrated" in json.dumps(json.loads(run("--json", *flags, status=3).stdout))
    passes(*flags, "--calibrated")


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "preset", "Q8_0 Q6_K Q5_0 Q4_1 Q4_K_S IQ4_NL Q3_K_S IQ3_S IQ3_XXS Q2_K IQ2_M IQ2_XXS".split()
)
def test_each_fault_shows_at_each_width(deep, preset, weighted, tmp_path):
    imatrix = write_imatrix(tmp_path / "i.gguf", random_means(deep.file))
    sound, path = quantize(deep.file, preset, *["--imatrix", imatrix] * weighted), tmp_path / "m"
    passes(deep.folder, sound, "-c", 64)
    planted = damage.plant(sound, {t.name: t for t in gguf_file.read(deep.file)[1]}, path)
    report = json.loads(run("--json", deep.folder, path, "-c", 4, status=3).stdout)
    assert damage.misjudged(report, planted) == {}


@pytest.mark.parametrize("preset", ["Q4_K_S", "Q2_K", "IQ3_S"])
def test_weights_that_differ_by_far_less_than_the_rounding(deep, preset, tmp_path):
    edited, name = deep.edit(), "blk.0.ffn_up.weight"
    values = edited.tensors[name]
    edited.tensors[name] = values + np.random.default_rng(1).normal(
        0, values.std() / 40, values.shape
    )
    path = quantize(edited.save(tmp_path / "m.gguf"), preset)
    report = fails("tensors", name, "no rounding of the checkpoint's", deep.folder, path, "-c", 32)
    (tensor,) = [t for t in report["tensors"] if not t["ok"]]
    assert tensor["error"] < 1.2 * tensor["fresh_error"]


@pytest.mark.parametrize("detour", ["F16", "BF16", "Q8_0"])
def test_a_detour_through_a_fine_type_is_no_fault(deep, detour):
    path = quantize(quantize(deep.file, detour), "Q4_K_S", "--allow-requantize")
    passes(deep.folder, path, "-c", 32)


def test_the_limits_are_those_of_a_fresh_rounding(wide, tmp_path):
    """quern-quantize rounds as the check does, with the embeddings of either type."""
    pair = Pair(tmp_path, "llama", **WIDE, tie_word_embeddings=True)
    edited = pair.edit()
    edited.tensors["output.weight"] = edited.tensors["token_embd.weight"]
    spelled_out = quantize(edited.save(tmp_path / "m.gguf"), "Q4_0", "--output-tensor-type", "q8_0")
    for folder, path in [(wide.folder, quantize(wide.file, "Q3_K_S")), (pair.folder, spelled_out)]:
        report = passes(folder, path)
        assert 0 < report["nmse"] == report["fresh_nmse"] < report["max_nmse"] < 1
        assert 0 < report["kld_mean"] == report["fresh_kld"] < report["kld_limit"]
        assert all(layer["nmse"] == layer["fresh_nmse"] for layer in report["layers"])
        for t in [t for t in report["tensors"] if t["type"] != "f32"]:
            assert t["error"] == pytest.approx(t["fresh_error"], rel=0.01)


def test_a_type_that_quern_cannot_write(wide, tmp_path):
    keys, tensors = gguf_file.read(wide.file)
    (tensor,) = [t for t in tensors if t.name == "blk.0.ffn_up.weight"]
    values = np.frombuffer(tensor.data, "<f4").reshape(-1, 128)
    scales = np.abs(values).mean(1, keepdims=True).astype("<f2")
    blocks = np.hstack([scales.view("u1"), np.packbits(values > 0, 1, bitorder="little")])
    tensor.type, tensor.data = "q1_0", blocks.tobytes()
    for each in tensors:
        each.offset = None
    path = gguf_file.write(tmp_path / "m.gguf", keys, tensors)
    is_unsure("tensors", "cannot write q1_0", wide.folder, path)
    tensor.data = blocks[::-1].tobytes()
    fails("tensors", tensor.name, "differ", wide.folder, gguf_file.write(path, keys, tensors))


def test_a_model_that_rounding_ruins(wide):
    """Its attention is so sharp that two bits leave nothing, sound or not."""
    is_unsure("logits", "that of a constant", wide.folder, quantize(wide.file, "Q2_K"), "-c", 32)


def test_figures_match_numpy(small, tmp_path):
    model = copy.deepcopy(small.model)
    model.tensors["model.layers.1.mlp.up_proj.weight"][:8] *= 2
    _, path = convert(model, tmp_path / "m")
    flags = [small.folder, path, "--prompt-ids", ",".join(map(str, TOKENS))]
    report = fails("tensors", "blk.1.ffn_up.weight", "8 of 96 rows", *flags)
    right, found = small.model.logits(TOKENS), model.logits(TOKENS)
    p, q = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (right, found))
    tops = zip(np.argsort(p)[:, -10:], np.argsort(q)[:, -10:], strict=True)
    expected = {
        "nmse": np.square(found - right).mean() / right.var(),
        "worst_position": np.square(found - right).mean(-1).argmax(),
        "kld_mean": (np.exp(p) * (p - q)).sum(-1).mean(),
        "same_top": (p.argmax(-1) == q.argmax(-1)).mean(),
        "top_10": np.mean([len({*a} & {*b}) / 10 for a, b in tops]),
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert json.loads(run("--json", *flags, "-t", 3, status=3).stdout) == report


def test_max_nmse(wide):
    flags = [wide.folder, quantize(wide.file, "Q8_0"), "-c", 32]
    nmse = passes(*flags)["nmse"]
    passes(*flags, "--max-nmse", nmse * 1.01)
    fails("logits", "logits", "over the limit", *flags, "--max-nmse", nmse * 0.99)


# References


def reference(model):
    logits = model.logits(TOKENS)
    return {"tokens": TOKENS, "logits": logits, "hidden_states": np.array(model.states)}


def save_zip64(path, **arrays):
    """As a file of over 4 GB is written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 1)
        np.savez_compressed(path, **arrays)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, save_zip64])
def test_npz_references(small, save, tmp_path):
    arrays, path = reference(small.model), tmp_path / "r.npz"
    save(path, prompt="unused", **arrays)
    report = passes(small.folder, small.file, "--reference", path)
    assert 0 < report["nmse"] < 1e-10 and 0 < report["checkpoint_nmse"] < 1e-10
    assert all(layer["checkpoint_nmse"] < 1e-10 for layer in report["layers"])
    save(path, input_ids=TOKENS[None].astype("i4"), logits=arrays["logits"][None].astype("f2"))
    assert 1e-9 < passes(small.folder, small.file, "--reference", path)["nmse"] < 1e-6


def test_npy_and_raw_references(small, tmp_path):
    arrays, flags = reference(small.model), [small.folder, small.file]
    for name, values in arrays.items():
        np.save(tmp_path / name, values)
    each = [f"--reference={tmp_path / name}.npy" for name in arrays]
    assert passes(*flags, *each)["layers"][1]["checkpoint_nmse"] > 0
    assert passes(*flags, each[1], "--prompt-ids", TOKENS.tolist())["nmse"] > 0
    assert "which tokens" in refusal(*flags, each[1])

    last, final = tmp_path / "pytorch-m.bin", tmp_path / "pytorch-m-embeddings.bin"
    arrays["logits"][-1].astype("f4").tofile(last)
    arrays["hidden_states"][-1].astype("f4").tofile(final)
    for path in [last, final]:
        TOKENS.astype("i4").tofile(tmp_path / f"{path.stem}-tokens.bin")
    assert passes(*flags, "--reference", last)["stages"][4]["n_checked"] == 1
    assert passes(*flags, "--reference", final)["layers"][2]["checkpoint_nmse"] > 0
    fails("logits", "logits", "from the reference", *flags, "--reference", last, "-p", "other")


@pytest.mark.parametrize("preset", [None, "Q4_0"])
def test_a_reference_shows_what_both_sides_get_wrong(small, preset, tmp_path):
    """As if quern ignored a setting: no type is coarse enough to hide that."""
    other = copy.deepcopy(small.model)
    other.config["rope_theta"] = 10100.0
    arrays, path = reference(other), tmp_path / "r.npz"
    flags = [small.folder, quantize(small.file, preset) if preset else small.file]
    np.savez(path, **arrays)
    fails("activations", "blk.0", "the checkpoint itself", *flags, "--reference", path)
    del arrays["hidden_states"]
    np.savez(path, **arrays)
    fails("logits", "logits", "the checkpoint itself", *flags, "--reference", path)
    passes(*flags, "--reference", path, "--max-nmse", 1)


def test_references_that_do_not_fit(small, tmp_path):
    arrays, path = reference(small.model), tmp_path / "r.npz"
    logits = arrays["logits"]
    for changes, cause in [
        ({"logits": logits[:, :-1]}, "287 wide, but the checkpoint's are 288"),
        ({"logits": np.asfortranarray(logits)}, "Fortran order"),
        ({"logits": logits.astype(">f4")}, "'>f4' is not supported"),
        ({"logits": logits * np.inf}, "not finite"),
        ({"tokens": TOKENS[:5]}, "40 positions, but 5 tokens"),
        ({"tokens": TOKENS + 288}, "the ids are 0 to 287"),
        ({"tokens": TOKENS * 1.0}, "array of integers"),
        ({"hidden_states": arrays["hidden_states"][:2]}, "80 rows of hidden states"),
    ]:
        np.savez(path, **arrays | changes)
        assert cause in refusal(small.folder, small.file, "--reference", path)
    np.savez(path, logits)
    assert "no array named" in refusal(small.folder, small.file, "--reference", path)


def test_damaged_references_are_refused(small, tmp_path):
    path, rng, packed, plain = tmp_path / "r", random.Random(1), io.BytesIO(), io.BytesIO()
    logits = small.model.logits(TOKENS[:1]).astype("f4")
    np.savez_compressed(packed, logits=logits)
    np.save(plain, logits)
    flags = ["--reference", path, "--prompt-ids", TOKENS[0], small.folder, small.file]
    for data in [packed.getvalue(), plain.getvalue()]:
        for size in [0, 7, 50, 200, len(data) - 1]:
            path.write_bytes(data[:size])
            refusal(*flags)
    for _ in range(25):
        data = bytearray(packed.getvalue())
        data[rng.randrange(-80, 100)] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        done = subprocess.run(
            [BUILD / "quern-convert-check", *map(str, flags)], capture_output=True
        )
        assert done.returncode == 0 or done.stderr.startswith(b"quern-convert-check: ")
        assert done.returncode in (0, 1)


def test_checks_that_cannot_be_made(small, tmp_path):
    assert "not a folder" in refusal(small.file, small.folder)
    assert "a folder, not a GGUF file" in refusal(small.folder, small.folder)
    assert "config.json" in refusal(tmp_path, small.file)
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(small.file.read_bytes()[:-100])
    assert "incomplete" in refusal(small.folder, cut)
    assert "Is a directory" in refusal(small.folder, small.file, "-f", tmp_path)
    assert "a prompt of 0 tokens" in refusal(small.folder, small.file, "-p", "")
    for flags in [
        "",
        "a",
        "a b -m c",
        "a b -p x -c 4",
        "a b -c 4 --reference r",
        "a b --prompt-ids x",
    ]:
        refusal(*flags.split(), status=2)


def test_memory_does_not_grow_with_the_layers(tmp_path):
    """GPT-2's matrices are transposed as they are read, so none can stay in its file."""

    def peak(n_layers):
        pair = convert(Checkpoint("gpt2", n_embd=256, n_layer=n_layers), tmp_path / "m")
        return peak_memory("convert-check", "-t1", "-c4", *pair)[1], pair[1].stat().st_size

    (few, _), (many, size) = peak(2), peak(10)
    assert many - few < size / 4


# Other programs' files


@pytest.fixture(scope="module")
def dump():
    need_module("torch").set_num_threads(1)
    need_module("transformers")
    script = runpy.run_path(ROOT / "scripts" / "dump-reference")

    def save(folder, path, length, dtype="float32"):
        script["dump"](folder, path, script["TEXT"], length, dtype)
        return path

    return save


@pytest.mark.parametrize("name", variants_for(LAYERS))
def test_families_against_pytorch(dump, name, tmp_path):
    folder, path = tmp_path / name, tmp_path / "m.gguf"
    runpy.run_path(ROOT / "scripts" / "tiny-model")["save"](folder, name)
    quern("convert", folder, "-o", path)
    flags = ["--reference", dump(folder, tmp_path / "r.npz", 140)]
    report = passes(folder, path, *flags)
    assert all(0 <= layer["checkpoint_nmse"] < 1e-8 for layer in report["layers"])
    report = json.loads(run("--json", folder, quantize(path, "Q4_0"), *flags, status=None).stdout)
    assert report["verdict"] == ("faithful" if report["nmse"] <= 0.9 else "unsure")


def test_a_reference_in_bfloat16(dump, small, tmp_path):
    path = dump(small.folder, tmp_path / "r.npz", 64, "bfloat16")
    assert passes(small.folder, small.file, "--reference", path)["nmse"] > 1e-6


def test_llama_quantizes_files_of_a_real_model(dump, tmp_path):
    """QUERN_TEST_FULL=1 tries more types, which takes minutes."""
    full = os.environ.get("QUERN_TEST_FULL")
    folder, source, path = need_model(SMOL), tmp_path / "bf16.gguf", tmp_path / "small.gguf"
    quern("convert", folder, "-o", source)
    flags = ["--reference", dump(folder, tmp_path / "r.npz", 512 if full else 32)]
    for preset in ["Q8_0", "Q4_K_M", "Q2_K", "IQ4_XS"] if full else ["Q4_0"]:
        command = [need_program("llama-quantize"), source, path, preset, "2"]
        subprocess.run(command, capture_output=True, check=True)
        assert passes(folder, path, *flags)["checkpoint_nmse"] < 1e-8
    shutil.rmtree(tmp_path)
