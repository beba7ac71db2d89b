"""The RWKV families and their tokenizer, against the rwkv package, the plain PyTorch recurrence of
flash-linear-attention, and llama.cpp."""

import functools
import json
import os
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from checkpoint import Checkpoint, nmse, quern_logits
from conftest import missing, need_module, quern
from families_rwkv import native
from quant_files import llama_plan, planned
from test_models import distance_from_llama_cpp, english, llama_cpp
from vocab_files import assert_same_ids, ids_of, mixed_texts, records_of, tokenize

VOCAB = "rwkv_vocab_v20230424.txt"
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
VARIANTS = {
    "rwkv6": ("rwkv6", WIDE | {"head_size": 64, "rescale_every": 0}),
    "rwkv6-rescaled": ("rwkv6", {"head_size": 32, "rescale_every": 1, "num_hidden_layers": 4}),
    "rwkv7": ("rwkv7", WIDE | {"head_dim": 64, "gate_low_rank_dim": 64}),
    "qwen2": ("rwkv6qwen2", WIDE),
    "qwen2-unshared": ("rwkv6qwen2", {"num_key_value_heads": 4, "attention_bias": False}),
    "qwen2-forgetful": ("rwkv6qwen2", {"rms_norm_eps": 1e-2}),  # llama.cpp lacks the decay's floor
}
TOKENS = np.random.default_rng(3).integers(288, size=300).tolist()


def package_file(name):
    return Path(need_module("rwkv").__file__).with_name(name)


def drawn(name):
    """Products keep their size, and decays range from a token to hundreds."""
    kind, settings = VARIANTS[name]
    model, rng = Checkpoint(kind, **settings), np.random.default_rng(5)
    for key, values in model.tensors.items():
        if key.endswith(("time_decay", "w_lora.lora.2.bias")):
            top = 3 if "forgetful" in name or kind != "rwkv6qwen2" else 0
            values[:] = rng.uniform(-6, top, values.shape)
        elif values.shape[0] == 1:  # a token shift's shares
            values[:] = rng.uniform(0, 1, values.shape)
        elif key.endswith(("k_k", "k_a", "r_k", "faaaa")):
            values *= 3
        elif "time_decay_w2" in key:
            values /= 4
        elif values.ndim == 2 and "embed" not in key:
            values *= 6 / np.sqrt(values.shape[key.endswith("weight")])
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = drawn(name).save(tmp_path_factory.mktemp(name))
        if name.startswith("rwkv"):
            lines = package_file(VOCAB).read_bytes().split(b"\n")
            (folder / VOCAB).write_bytes(b"\n".join(lines[:280]))
        quern("convert", folder, "-o", folder / "model.gguf")
        return folder

    return save


def package_logits(model, scratch):
    torch = need_module("torch")
    weights = {name: torch.tensor(x) for name, x in native(model.tensors).items()}
    torch.save(weights, scratch / "model.pth")
    settings = {
        "RWKV_JIT_ON": "0",
        "RWKV_V7_ON": str(int(model.config["model_type"] == "rwkv7")),
        "RWKV_RESCALE_LAYER": str(model.config.get("rescale_every", 0)),
    }
    with mock.patch.dict(os.environ, settings):
        oracle = runpy.run_path(package_file("model.py"))["RWKV"](f"{scratch}/model", "cpu fp32")
        return oracle.forward(TOKENS, None, full_output=True)[0].numpy()


def gated_attention(config, w, x):
    """One layer's, around the recurrence of flash-linear-attention. That is kept off Python's
    path, where transformers would take it for its kernels."""
    torch, path = need_module("torch"), Path(sys.prefix, "share/fla/fla/ops/gla/naive.py")
    recur = runpy.run_path(path if path.exists() else missing(path))["naive_recurrent_gla"]
    size = config["hidden_size"] // config["num_attention_heads"]
    back = torch.cat([0 * x[:, :1], x[:, :-1]], 1) - x
    lows = torch.tanh((x + back * w["time_maa_x"]) @ w["time_maa_w1"]).chunk(5, -1)
    mixed = {
        name: x + back * (w[f"time_maa_{name}"] + low @ up)
        for name, low, up in zip("rkvwg", lows, w["time_maa_w2"], strict=True)
    }

    def heads(name, source):
        y = mixed[source] @ w[f"{name}_proj.weight"].T + w.get(f"{name}_proj.bias", 0)
        return y.unflatten(-1, (-1, size)).repeat_interleave(x.shape[-1] // y.shape[-1], 2)

    rates = w["time_decay"] + torch.tanh(mixed["w"] @ w["time_decay_w1"]) @ w["time_decay_w2"]
    logs = -rates.exp().clamp(max=5).unflatten(-1, (-1, size))
    y = recur(heads("q", "r"), heads("k", "k") * (1 - logs.exp()), heads("v", "v"), logs)[0]
    return y.flatten(2) * torch.sigmoid(mixed["g"] @ w["gate.weight"].T) @ w["o_proj.weight"].T


def qwen2_logits(model):
    """The rest of the model is the Qwen2 of transformers."""
    torch, transformers = need_module("torch"), need_module("transformers")
    settings = {key: value for key, value in model.config.items() if key != "model_type"}
    oracle = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**settings)).eval()
    weights = {name: torch.tensor(x) for name, x in model.tensors.items()}
    oracle.load_state_dict(weights, strict=False)
    for i, layer in enumerate(oracle.model.layers):
        own = {name.removeprefix(f"model.layers.{i}.self_attn."): x for name, x in weights.items()}
        layer.self_attn.forward = lambda hidden_states, w=own, **_: (
            gated_attention(model.config, w, hidden_states),
            None,
        )
    return oracle(torch.tensor([TOKENS]), use_cache=False).logits[0].detach().numpy()


@pytest.mark.parametrize("name", VARIANTS)
def test_tiny_models_match_their_oracles(saved, name, tmp_path):
    need_module("torch").set_num_threads(1)
    model = drawn(name)
    reference = package_logits(model, tmp_path) if "rwkv" in name else qwen2_logits(model)
    error = nmse(quern_logits(saved(name) / "model.gguf", TOKENS, tmp_path), reference)
    print(f"{name}: NMSE {error:.1e}")
    assert error < 1e-6


@pytest.mark.parametrize("name", [name for name in VARIANTS if "forgetful" not in name])
def test_llama_cpp_runs_our_files(saved, name, tmp_path):
    distance = distance_from_llama_cpp(saved(name) / "model.gguf", tmp_path, 128)
    print(f"{name}: KL divergence {distance:.1e}")
    assert distance < 1e-5


@pytest.mark.parametrize("name", ["rwkv6", "rwkv7", "qwen2"])
def test_types_are_those_of_llama_quantize(saved, name, tmp_path):
    model, text, imatrix = saved(name) / "model.gguf", tmp_path / "text", tmp_path / "imatrix.gguf"
    text.write_text(english(400))
    quern("imatrix", "-m", model, "-f", text, "-c", 48, "--chunks", 1, "-t", 1, "-o", imatrix)
    for flags in [["Q4_K_M"], ["Q3_K_M", "--imatrix", imatrix], ["IQ3_XXS", "--imatrix", imatrix]]:
        assert planned(model, *flags) == llama_plan(model, *flags), flags


def test_the_world_tokenizer_agrees_in_all_three_programs(tmp_path):
    oracle = need_module("rwkv.rwkv_tokenizer").TRIE_TOKENIZER(package_file(VOCAB))
    folder = Checkpoint("rwkv7", vocab_size=65536, num_hidden_layers=1).save(tmp_path)
    shutil.copy(package_file(VOCAB), folder)
    quern("convert", folder, "-o", model := tmp_path / "model.gguf", "--type", "f16")

    texts = mixed_texts(1, 2000)
    for ours, text in zip(records_of(model, texts, "--no-parse-special"), texts, strict=True):
        assert ours == oracle.encode(text), text
    data = english(100_000).encode() + b"".join(oracle.idx2token.values())
    expected = oracle.encodeBytes(data)
    assert_same_ids(ids_of(package_file(VOCAB), data, "--no-parse-special"), expected)
    assert tokenize(model, "--decode", stdin=json.dumps(expected).encode()) == data

    (tmp_path / "text").write_bytes(text := (english(3000) + "".join(texts[:300])).encode())
    flags = ["-m", model, "--ids", "--no-escape", "-f", tmp_path / "text"]
    assert_same_ids(ids_of(model, text), json.loads(llama_cpp("llama-tokenize", *flags)))
