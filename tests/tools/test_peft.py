"""PEFT folders written with numpy: running, converting and refusing them."""

import copy
import json

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, nmse, write_safetensors
from conftest import quern
from test_lora import LAYERS, TOKENS, generate, halves, logits

Q = "model.layers.0.self_attn.q_proj"
WRAPPER = "base_model.model."


class Adapter:
    """`modules` gives each one's rank and scale."""

    def __init__(self, model, modules, **settings):
        self.config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, **settings}
        self.merged, self.tensors, rng = copy.deepcopy(model), {}, np.random.default_rng(3)
        for module, (rank, scale) in modules.items():
            weight = self.merged.tensors[module + ".weight"]
            b, a = halves(weight.shape, rank, rng)
            weight += scale * (b @ a)
            pair = {".lora_A.weight": a, ".lora_B.weight": b}
            if "embed" in module:
                pair = {".lora_embedding_A": b.T, ".lora_embedding_B": a.T}
            self.tensors |= {WRAPPER + module + ending: x for ending, x in pair.items()}

    def save(self, folder, dtype="F32"):
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(self.config))
        write_safetensors(folder / "adapter_model.safetensors", self.tensors, dtype)
        return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = Checkpoint()
    return model, model.save(tmp_path_factory.mktemp("base"))


def refuse(base, folder, word):
    assert word in generate(base, "--lora", folder, status=1).stderr.decode()
    out = folder / "no.gguf"
    assert word in quern("convert", folder, "--base", base, "-o", out, status=1).stderr.decode()
    assert not out.exists()


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
def test_a_folder_and_its_file_equal_merged_weights(base, dtype, tmp_path):
    model, path = base
    modules = dict.fromkeys([*LAYERS.values(), "model.embed_tokens", "lm_head"], (4, 2))
    adapter = Adapter(model, modules)
    folder, out = adapter.save(tmp_path / "adapter", dtype), tmp_path / "out.gguf"
    ours = logits(path, tmp_path, "--lora", folder)
    assert nmse(ours, adapter.merged.logits(TOKENS)) < 1e-8
    quern("convert", folder, "--base", path, "-o", out)
    assert np.array_equal(logits(path, tmp_path, "--lora", out), ours)
    assert gguf_file.read(out)[0]["adapter.lora.alpha"] == ("f32", 8)


def test_experts_saved_one_by_one_may_differ_in_rank_or_be_left_out(tmp_path):
    model, stem = Checkpoint("mixtral"), "model.layers.0.block_sparse_moe.experts."
    modules = {stem + "1.w1": (4, 2), stem + "2.w1": (2, 4), stem + "0.w2": (4, 2)}
    adapter = Adapter(model, modules, rank_pattern={r"2\.w1": 2})
    ours = logits(model.save(tmp_path / "base"), tmp_path, "--lora", adapter.save(tmp_path / "a"))
    assert nmse(ours, adapter.merged.logits(TOKENS)) < 1e-8 < nmse(ours, model.logits(TOKENS))


def test_an_alpha_of_0_adds_nothing(base, tmp_path):
    folder = Adapter(base[0], {Q: (4, 0)}, lora_alpha=0).save(tmp_path / "adapter")
    assert nmse(logits(base[1], tmp_path, "--lora", folder), base[0].logits(TOKENS)) < 1e-9


def test_any_form_of_the_base_gives_the_same_file(base, tmp_path):
    model, path = base
    adapter = Adapter(model, {Q: (4, 2)}, base_model_name_or_path=str(path))
    folder, bare = adapter.save(tmp_path / "adapter"), tmp_path / "bare"
    bare.mkdir()
    packed = model.config | {"quantization_config": {"quant_method": "bitsandbytes"}}
    (bare / "config.json").write_text(json.dumps(packed))
    quern("convert", path, "-o", tmp_path / "base.gguf", "--type", "q8_0")
    expected = quern("convert", folder, "-o", "-").stdout
    for other in [path, bare, tmp_path / "base.gguf"]:
        assert quern("convert", folder, "--base", other, "-o", "-").stdout == expected
    assert quern("convert", folder).stdout.endswith(b"/Adapter-F32-LoRA.gguf\n")

    adapter.config["base_model_name_or_path"] = "/gone/away"
    assert b"--base" in quern("convert", adapter.save(folder), status=1).stderr


def test_a_base_is_found_in_the_hubs_cache(base, tmp_path):
    repo, commit = tmp_path / "hub/models--mill--tiny", "a" * 40
    base[0].save(repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    adapter = Adapter(base[0], {Q: (4, 2)}, base_model_name_or_path="mill/tiny")
    line = ["convert", adapter.save(tmp_path / "adapter"), "-o", "-", "--offline"]
    env = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    expected = quern(*line, "--base", base[1]).stdout
    assert quern(*line, env=env).stdout == expected
    assert quern(*line, "--base-model-id", "mill/tiny", env=env).stdout == expected

    done = quern("convert", "--remote", "mill/tiny", "--offline", env=env, cwd=tmp_path)
    assert done.stdout == b"mill-tiny-f32.gguf\n"
    done = quern("convert", "-hf", "mill/tiny", "--offline", "-o", "-", env=env)
    assert commit.encode() not in done.stdout and b"Tiny" in done.stdout


@pytest.mark.parametrize("kind", ["f32", "f16", "bf16", "q8_0"])
def test_the_check_passes_each_type_and_no_other_adapter(base, kind, tmp_path):
    adapter, out = Adapter(base[0], {Q: (4, 2)}), tmp_path / "out.gguf"
    folder = adapter.save(tmp_path / "adapter")
    quern("convert", folder, "--base", base[1], "--outfile", out, "--outtype", kind)
    assert gguf_file.read(out)[1][0].type == kind
    quern("convert-check", folder, out, "--base", base[1])
    for other in [Adapter(base[0], {Q: (4, 2)}, use_rslora=True), adapter]:
        quern("convert-check", other.save(folder), out, "--base", base[1], status=3)
        adapter.tensors[f"{WRAPPER}{Q}.lora_B.weight"][3] += 1


@pytest.mark.parametrize(
    "key, value",
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("peft_type", "IA3"),
        ("peft_type", None),
        ("init_lora_weights", "pissa_niter_4"),
        ("alora_invocation_tokens", [1]),
        ("layer_replication", [[0, 2]]),
        ("trainable_token_indices", [0]),
        ("some_new_variant", {"on": 1}),
        ("lora_alpha", "8"),
        ("r", 1e9),
        ("rank_pattern", {"(": 2}),
        ("alpha_pattern", [1]),
    ],
)
def test_a_setting_is_refused_by_name(base, key, value, tmp_path):
    refuse(base[1], Adapter(base[0], {Q: (4, 2)}, **{key: value}).save(tmp_path), f": {key}: ")


@pytest.mark.parametrize(
    "name, shape",
    [
        (Q + ".lora_magnitude_vector", [64]),
        (Q + ".lora_B.bias", [64]),
        (Q + ".lora_A.weight", [5, 64]),
        ("model.layers.0.mlp.up_proj.lora_B.weight", [8, 4]),
        ("model.layers.9.mlp.up_proj.lora_A.weight", [4, 64]),
        ("model.norm.weight", [64]),
        ("lm_head.weight", [288, 64]),
        ("model.embed_tokens.base_layer.weight", [290, 64]),
    ],
)
def test_a_tensor_is_refused_by_name(base, name, shape, tmp_path):
    adapter = Adapter(base[0], {Q: (4, 2)})
    adapter.tensors[WRAPPER + name] = np.ones(shape)
    refuse(base[1], adapter.save(tmp_path), name)


def test_saved_embeddings_must_be_the_models_own(base, tmp_path):
    adapter, small = Adapter(base[0], {"model.embed_tokens": (4, 2)}), tmp_path / "small.gguf"
    saved = base[0].tensors["model.embed_tokens.weight"].copy()
    adapter.tensors[WRAPPER + "model.embed_tokens.base_layer.weight"] = saved
    quern("quantize", base[1], small, "Q4_0")
    generate(small, "--lora", adapter.save(tmp_path / "adapter"))
    saved[280] = saved[:280].mean(0)  # as for a new token
    for model in [base[1], small]:
        refuse(model, adapter.save(tmp_path / "adapter"), "differs from the model's")


def test_a_tied_output_and_a_pickle_are_refused(base, tmp_path):
    folder = Adapter(base[0], {"lm_head": (4, 2)}).save(tmp_path / "adapter")
    refuse(Checkpoint(tie_word_embeddings=True).save(tmp_path / "tied"), folder, "tied")
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    refuse(base[1], folder, "adapter_model.bin")


def test_no_output_replaces_a_file_of_the_adapter_or_its_base(base, tmp_path):
    folder = Adapter(base[0], {Q: (4, 2)}).save(tmp_path)
    for path in [*folder.iterdir(), *base[1].iterdir()]:
        contents = path.read_bytes()
        quern("convert", folder, "--base", base[1], "-o", path, status=1)
        generate(base[1], "--lora", folder, "--logits", path, status=1)
        assert path.read_bytes() == contents
