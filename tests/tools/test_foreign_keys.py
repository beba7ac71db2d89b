"""A GGUF's keys that quern did not write: each is honoured, known to change nothing, or refused."""

import functools
import json
import math

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, nmse, quern_logits
from conftest import need_module, quern
from desk import TOKENS
from encoder import Encoder, results, words
from families import FAMILIES

YARN = {"~rope.scaling.type": "yarn", "~rope.scaling.factor": 4.0}
YARN |= {"~rope.scaling.original_context_length": 64}
YARN_SCALE = 1 + 0.1 * math.log(4)


class Files:
    """Converted models with keys changed. "~" stands for the architecture's name and its dot, and
    None removes a key."""

    def __init__(self, folder):
        self.folder = folder
        self.converted = functools.cache(self.convert)

    def convert(self, kind):
        model = Encoder() if kind == "bert" else Checkpoint(kind)
        quern("convert", model.save(self.folder / kind), "-o", self.folder / "plain.gguf")
        return gguf_file.read(self.folder / "plain.gguf")

    def write(self, kind, changes):
        keys, tensors = self.converted(kind)
        own = keys["general.architecture"][1].decode() + "."
        keys = keys | {name.replace("~", own): value for name, value in changes.items()}
        keys = {name: value for name, value in keys.items() if value is not None}
        return gguf_file.write(self.folder / "edited.gguf", keys, tensors)

    def logits(self, kind, changes):
        return quern_logits(self.write(kind, changes), TOKENS[:40], self.folder)

    def refusal(self, kind, changes):
        tool = ["embed"] if kind == "bert" else ["generate", "-n", 1]
        return quern(*tool, "-m", self.write(kind, changes), "-p", "a", status=1).stderr.decode()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("files"))


@pytest.mark.parametrize("kind", [*FAMILIES, "bert"])
def test_an_unknown_key_of_the_architecture_is_refused(files, kind):
    assert ".novelty: the key is not supported" in files.refusal(kind, {"~novelty": 0})


@pytest.mark.parametrize(
    "kind, name, value",
    [
        ("qwen3_5_text", "prism.hadamard.block_size", 128),
        ("llama", "prism.hadamard.weight_names", ["output.weight"]),
        ("llama", "maker.weights.Rotation-Seed", 0),
        ("llama", "quantize.input_transform", "sign flip"),
        ("qwen2", "llama.rope.freq_base", 5e5),
        ("llama", "rope.freq_base", 5e5),
        ("llama", "~rope.theta", 5e5),
        ("llama", "~rope.freq_scale", 0.25),
        ("llama", "~rope.scaling.yarn_ext_factor", 0.5),
        ("llama", "~rope.scaling.yarn_log_multiplier", 0.1),
        ("llama", "~attention.max_alibi_bias", 8.0),
        ("llama", "~attention.head_dim", 8),
        ("llama", "~final_logit_softcapping", 30.0),
        ("llama", "~logit_scale", 8.0),
        ("llama", "~embedding_length_out", 32),
        ("llama", "~tensor_data_layout", "other"),
        ("mixtral", "~expert_group_count", 2),
        ("mixtral", "~expert_gating_func", 2),
        ("qwen3_moe", "~expert_weights_scale", 2.5),
        ("qwen3_5_text", "~ssm.v_head_reordered", False),
        ("gemma3_text", "~attn_logit_softcapping", 50.0),
        ("gemma3_text", "~rope.dimension_count_swa", 4),
        ("gpt_oss", "~rope.freq_base_swa", 50.0),
        ("apertus", "~attention.sliding_window", 8),
        ("gpt2", "~attention.causal", False),
        ("gpt2", "~attention.head_count_kv", [4, 2]),
        ("mamba", "~attention.causal", "no"),
        ("bert", "~attention.sliding_window", 8),
    ],
)
def test_a_key_that_changes_the_computation_is_refused_by_name(files, kind, name, value):
    assert name.removeprefix("~") + ": " in files.refusal(kind, {name: value})


def test_tools_that_only_copy_or_show_a_file_keep_such_a_key(files):
    path = files.write("llama", {"prism.hadamard.block_size": 128, "~novelty": 1})
    assert b"hadamard" in quern("gguf", "show", path).stdout
    quern("tokenize", "-m", path, "-p", "a")
    quern("quantize", path, files.folder / "small.gguf", "Q8_0")
    assert {"prism.hadamard.block_size", "llama.novelty"} < set(
        gguf_file.read(files.folder / "small.gguf")[0]
    )


PROVENANCE = {
    "general.quantized_by": "someone",
    "general.base_model.0.name": "Rope Rotation",
    "general.tags": ["transformers"],
    "quantize.imatrix.file": "hadamard.dat",
    "maker.transformers_version": "5.0",
    "maker.europe.quantized_at": "noon",
    "maker.rotation": "none",
    "prism.hadamard.enabled": False,
    "clip.vision.attention.head_count": 12,
}
# llama.cpp's converter writes these for any model whose config.json has the setting.
STRAYS = {
    "~rope.dimension_sections": ("i32", [2, 1, 1, 0]),
    "~rope.scaling.finetuned": True,
    "~expert_group_count": 1,
    "~expert_group_used_count": 1,
    "~expert_gating_func": 1,
    "~pooling_type": 3,
    "~classifier.output_labels": ["yes", "no"],
}
HARMLESS = {
    "llama": {
        "~attention.layer_norm_epsilon": 1e-3,
        "~attention.head_dim": 16,
        "~rope.freq_base_swa": 50.0,
        "~rope.scaling.yarn_attn_factor": 1.5,
        "~tensor_data_layout": "Meta AI original pth",
    },
    "qwen2": {"~use_parallel_residual": True, "~rope.mrope_section": ("i32", [4, 2, 2])},
    "qwen3": {"~expert_count": 0, "~expert_used_count": 0, "~norm_top_k_prob": True},
    "qwen3_moe": {"~expert_shared_feed_forward_length": 0},
    "qwen3_5_text": {
        "~mrope_sections": ("i32", [1, 1]),
        "~rope.mrope_interleaved": True,
        "~ssm.v_head_reordered": True,
        "~image_token_id": 7,
        "~vision_start_token_id": 8,
        "~vision.rope.freq_base": 100.0,
    },
    "gemma3_text": {"~mm.tokens_per_image": 256, "~rope.scaling.extrapolation_factor": 1.0},
    "gemma4_text": {"~audio.block_count": 12},
    "gpt2": {"~attention.head_count_kv": 4, "~attention.key_length": 16, "~rope.freq_base": 1e4},
    "mamba": {"~feed_forward_length": 0, "~attention.head_count": 0},
}


@pytest.mark.parametrize("kind", HARMLESS)
def test_keys_that_change_nothing_load(files, kind):
    edited = files.logits(kind, PROVENANCE | STRAYS | HARMLESS[kind])
    assert np.array_equal(edited, files.logits(kind, {}))


@pytest.mark.parametrize(
    "kind, usual, other, value",
    [
        ("gemma3_text", "rope.freq_base_swa", "rope.local.freq_base", 70.0),
        ("gemma3_text", "rope.freq_base", "rope.global.freq_base", 70.0),
        ("qwen3_moe", "expert_weights_norm", "norm_top_k_prob", False),
        ("llama", "rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast", 2.0),
        ("llama", "rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow", 0.5),
        ("llama", "rope.scaling.factor", "rope.scale_linear", 6.0),
    ],
)
def test_another_writers_spelling_is_honoured(files, kind, usual, other, value):
    usual, other, different = "~" + usual, "~" + other, not value or value * 4
    wanted = files.logits(kind, YARN | {usual: value})
    assert not np.array_equal(wanted, files.logits(kind, YARN | {usual: different}))
    assert np.array_equal(wanted, files.logits(kind, YARN | {usual: None, other: value}))
    assert np.array_equal(wanted, files.logits(kind, YARN | {usual: value, other: value}))
    assert "disagrees with" in files.refusal(kind, YARN | {usual: different, other: value})


def test_a_scale_of_attention_scores_in_any_family(files):
    model = Checkpoint()
    for name in [name for name in model.tensors if "q_proj" in name]:
        model.tensors[name] *= 0.1 * math.sqrt(model.config["head_dim"])
    assert nmse(files.logits("llama", {"~attention.scale": 0.1}), model.logits(TOKENS[:40])) < 1e-9


def test_the_converters_name_for_yarns_scale(files):
    name, plain = "~rope.scaling.yarn_attn_factor", files.logits("llama", YARN)
    rope = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    folder = Checkpoint(rope_scaling=rope | {"attention_factor": 1.5}).save(files.folder / "yarn")
    wanted = quern_logits(folder, TOKENS[:40], files.folder)
    assert nmse(files.logits("llama", YARN | {name: 1.5}), wanted) < 1e-9 < nmse(plain, wanted)
    for attn_factor in [1.0, 1 / YARN_SCALE]:
        assert np.array_equal(files.logits("llama", YARN | {name: attn_factor}), plain)
    both = YARN | {name: 1.5, "~rope.scaling.attn_factor": 0.5}
    assert "disagrees with" in files.refusal("llama", both)


def test_ollamas_larger_gemma3_files_leave_out_their_scaling(tmp_path):
    model = Checkpoint("gemma3_text", num_hidden_layers=34, layer_types=None)
    model.config["rope_scaling"] = {"rope_type": "linear", "factor": 8}
    path = tmp_path / "model.gguf"
    quern("convert", model.save(tmp_path), "-o", path)
    wanted = quern_logits(path, TOKENS[:20], tmp_path)
    keys, tensors = gguf_file.read(path)
    del keys["gemma3.rope.scaling.factor"]
    keys["gemma3.rope.local.freq_base"] = keys.pop("gemma3.rope.freq_base_swa")
    gguf_file.write(path, keys, tensors)
    assert np.array_equal(quern_logits(path, TOKENS[:20], tmp_path), wanted)


@pytest.mark.parametrize("unit", [False, True])
def test_ollamas_key_for_unit_vectors(files, unit):
    path = files.write("bert", {"~embedding.unit_length": None, "~normalize_embeddings": unit})
    assert np.isclose(np.linalg.norm(results(path, [words(5)])[0]), 1) == unit


@pytest.mark.parametrize("version", [None, 1])
def test_ollamas_list_of_end_tokens(files, version):
    def greedy(changes):
        path = files.write("llama", changes | {"tokenizer.quern.version": version})
        flags = ["--prompt-ids", "5,200,31", "-n", 8, "--temp", 0, "--json"]
        return json.loads(quern("generate", "-m", path, *flags).stdout)["tokens"]

    text = greedy({})
    assert len(text) == 8
    ended = greedy({"tokenizer.ggml.eos_token_ids": ("i32", [-1, text[3]])})
    assert ended in (text[:3], text[:4])


def test_no_key_that_gguf_py_names_is_passed_over(files):
    """At a value that asks for something, each changes the logits or is refused, but for these."""
    groups = vars(need_module("gguf").Keys).values()
    names = {v for g in groups if isinstance(g, type) for v in vars(g).values() if type(v) is str}
    names = sorted(name.replace("{arch}.", "~") for name in names if name.startswith("{arch}."))
    keys, plain, silent = YARN | {"~context_length": 256}, files.logits("mixtral", YARN), set()
    assert len(names) > 70
    for name in names:
        path, out = files.write("mixtral", keys | {name: 3}), files.folder / "out.npy"
        flags = ["--prompt-ids", ",".join(map(str, TOKENS[:40])), "-ctk", "f32", "-ctv", "f32"]
        done = quern("generate", "-m", path, "-n", 0, "--logits", out, *flags, status=None)
        assert done.returncode in (0, 1)
        if not done.returncode and np.array_equal(np.load(out), plain):
            silent.add(name[1:])
    assert silent <= {
        *["attention.layer_norm_epsilon", "attention.sliding_window_pattern", "pooling_type"],
        *["classifier.output_labels", "expert_shared_feed_forward_length", "feed_forward_length"],
        *["rope.dimension_sections", "rope.scaling.finetuned", "expert_group_used_count"],
        *["attention.key_length_swa", "attention.value_length_swa"],
        *["rope.dimension_count_swa", "rope.freq_base_swa", "use_parallel_residual"],
    }
