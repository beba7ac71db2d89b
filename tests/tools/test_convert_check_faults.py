"""quern-convert-check names planted faults, and no sound file is taken for one."""

import copy
import json
import random

import checking
import damage
import gguf_file
import numpy as np
import pytest
from checking import (
    TEMPLATE,
    TOKENS,
    WIDE,
    Edited,
    Pair,
    convert,
    fails,
    passes,
    quantize,
    run,
    swap,
)
from checkpoint import Checkpoint
from conftest import BUILD, missing, quern
from quant_files import random_means, write_imatrix

# Shared fixtures
small = checking.small
deep = checking.deep


def is_unsure(stage, detail, *args):
    report = json.loads(run("--json", *args, status=1).stdout)
    assert (report["ok"], report["verdict"], report["first_failure"]) == (False, "unsure", None)
    assert report["first_doubt"]["stage"] == stage and detail in report["first_doubt"]["detail"]
    text = run(*args, status=1).stdout.decode()
    assert "faithful" not in text and "UNSURE" in text and "cannot tell" in text.splitlines()[-1]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("wide"), **WIDE, num_hidden_layers=1)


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
    flags = ["-q", "--calibrate", text, "--text-share", 1, "-c", 128]
    quern("quantize", *flags, deep.file, path, preset, 1)
    assert passes(deep.folder, path, "-c", 32)["method"] == "calibrated"
    is_unsure("logits", "32 tokens or more", deep.folder, path, "-c", 31)

    keys, tensors = gguf_file.read(path)
    unmarked = {name: x for name, x in keys.items() if not name.startswith("quantize.")}
    flags = [deep.folder, gguf_file.write(path, unmarked, tensors), "-c", 32]
    assert "--calibrated" in json.dumps(json.loads(run("--json", *flags, status=3).stdout))
    passes(*flags, "--calibrated")


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "preset",
    "Q8_0 Q6_K Q5_0 Q4_1 Q4_K_S IQ4_NL NVFP4 Q3_K_S IQ3_S IQ3_XXS Q2_K IQ2_M IQ2_XXS".split(),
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


def test_a_binary_matrix_that_another_program_wrote(wide, tmp_path):
    keys, tensors = gguf_file.read(wide.file)
    (tensor,) = [t for t in tensors if t.name == "blk.0.ffn_up.weight"]
    values = np.frombuffer(tensor.data, "<f4").reshape(-1, 128)
    scales = np.abs(values).mean(1, keepdims=True).astype("<f2")
    blocks = np.hstack([scales.view("u1"), np.packbits(values > 0, 1, bitorder="little")])
    tensor.type, tensor.data = "q1_0", blocks.tobytes()
    for each in tensors:
        each.offset = None
    path = gguf_file.write(tmp_path / "m.gguf", keys, tensors)
    passes(wide.folder, path)
    tensor.data = blocks[::-1].tobytes()
    fails("tensors", tensor.name, "differ", wide.folder, gguf_file.write(path, keys, tensors))


def test_a_model_that_rounding_ruins(wide):
    """Its attention is so sharp that two bits leave nothing, sound or not."""
    is_unsure("logits", "that of a constant", wide.folder, quantize(wide.file, "Q2_K"), "-c", 64)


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
