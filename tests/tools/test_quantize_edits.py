"""quern-quantize --lora and --prune-layers."""

import re

import gguf_file
import numpy as np
import pytest
import test_failing
from calibrating import bench, need_openblas  # noqa: F401
from checkpoint import Checkpoint, nmse
from conftest import SANITIZED, quern
from families import FAMILIES
from quant_files import random_means, read_gguf, with_prediction_block, write_imatrix
from test_failing import inputs  # noqa: F401
from test_lora import LAYERS, OUTPUT, TABLE, TOKENS, adapt, adapt_file, logits

S, F, R = "sliding_attention", "full_attention", "linear_attention"


def made(*args, **options):
    return quern("quantize", args[0], "-", *args[1:], "-q", **options).stdout


def refusal(*args, status=1):
    return quern("quantize", args[0], "-", *args[1:], status=status).stderr.decode()


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_family_merges(kind, tmp_path):
    plain, adapter, merged = adapt_file(Checkpoint(kind), tmp_path)
    assert made(plain, "COPY", "--lora", adapter) == merged.read_bytes()


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
def test_sums_are_rounded_once(dtype, tmp_path):
    """The weights and adapters lie on a grid, so that numpy's sums are exact in f32."""
    model, one, two = Checkpoint(intermediate_size=288), tmp_path / "one", tmp_path / "two"
    merged = adapt(model, one, LAYERS | TABLE | OUTPUT, alpha=8, kind="f16")
    merged = adapt(merged, two, LAYERS | TABLE, rank=7, scale=-0.5)
    base, exact = model.save(tmp_path / "base", dtype), merged.save(tmp_path / "exact/base")
    flags = ["--lora", one, "--lora-scaled", f"{two}:-0.5"]
    quern("quantize", base, tmp_path / "{type}.gguf", "F32,F16,Q4_0,COPY", *flags, "-t", 3)
    quern("quantize", exact, exact / "{type}.gguf", "F32,F16,BF16,Q4_0")
    for name in ["F32", "F16", "Q4_0", "COPY"]:
        expected = exact / f"{name.replace('COPY', dtype)}.gguf"
        assert read_gguf(tmp_path / f"{name}.gguf")[1] == read_gguf(expected)[1]


def test_adapted_embeddings_leave_a_tied_output(tmp_path):
    model, adapter = Checkpoint("qwen3", tie_word_embeddings=True), tmp_path / "adapter.gguf"
    adapt(model, adapter, TABLE)
    base, out = model.save(tmp_path / "base"), tmp_path / "out.gguf"
    quern("quantize", base, out, "F32", "--lora", adapter)
    assert nmse(logits(out, tmp_path), logits(base, tmp_path, "--lora", adapter)) < 1e-9
    assert made(base, "F32", "--lora-scaled", f"{adapter}:0") == made(base, "F32")


def test_what_a_merge_refuses(tmp_path):
    model, adapter, small = Checkpoint(), tmp_path / "adapter.gguf", tmp_path / "small.gguf"
    merged = adapt(model, adapter, LAYERS)
    quern("quantize", model.save(tmp_path / "base"), small, "Q8_0")
    for name in ["Q8_0", "COPY", "F32"]:
        assert "already quantized, as q8_0" in refusal(small, name, "--lora", adapter)
    flags = ["--lora", adapter, "--allow-requantize"]
    assert b"same file" in quern("quantize", small, adapter, "F32", *flags, status=2).stderr
    quern("quantize", small, tmp_path / "out.gguf", "COPY", *flags)
    assert (tmp_path / "out.gguf").stat().st_size == small.stat().st_size
    assert (
        nmse(logits(tmp_path / "out.gguf", tmp_path).ravel(), merged.logits(TOKENS).ravel()) < 0.02
    )
    other = Checkpoint("qwen3").save(tmp_path / "other")
    assert "general.architecture" in refusal(other, "F32", "--lora", adapter)


def test_calibration_sees_the_changed_model(bench, tmp_path):  # noqa: F811
    need_openblas()
    adapt(Checkpoint(), tmp_path / "adapter.gguf", LAYERS)
    flags = ["--lora", tmp_path / "adapter.gguf", "--prune-layers", 0]
    changed = bench.plain(tmp_path / "changed.gguf", "COPY", *flags)
    expected = bench.make(tmp_path / "a.gguf", "Q4_0", model=changed)
    assert bench.make(tmp_path / "b.gguf", "Q4_0", *flags) == expected


def pruned_by_hand(kind, settings, layers):
    """A checkpoint, and the same without some layers."""
    count = "n_layer" if kind == "gpt2" else "num_hidden_layers"
    n = len(settings.get("layer_types", "1234"))
    model = Checkpoint(kind, **settings | {count: n})
    kept = [i for i in range(n) if i not in layers]
    settings = settings | {count: len(kept)}
    if "layer_types" in model.config:
        settings["layer_types"] = [model.config["layer_types"][i] for i in kept]
    if shared := model.config.get("num_kv_shared_layers"):
        settings["num_kv_shared_layers"] = sum(i >= n - shared for i in kept)
    if n_dense := settings.get("first_k_dense_replace"):
        settings["first_k_dense_replace"] = sum(i < n_dense for i in kept)
    small = Checkpoint(kind, **settings)
    for name in small.tensors:
        old = re.sub(r"\b(layers|h)\.(\d+)", lambda m: f"{m[1]}.{kept[int(m[2])]}", name)
        values = model.tensors[old]
        if "embed_tokens_per_layer" in name:
            values = values.reshape(len(values), n, -1)[:, kept].reshape(len(values), -1)
        if "per_layer_model_projection" in name:
            values = values.reshape(n, -1, values.shape[1])[kept].reshape(-1, values.shape[1])
        small.tensors[name] = values
    return model, small


PRUNINGS = [
    ("llama", {}, [1, 2]),
    ("gpt2", {}, [0]),
    ("mamba", {}, [3, 1]),
    ("apertus", {}, [1]),
    ("qwen3_moe", {}, [2]),
    ("glm4_moe", {"first_k_dense_replace": 2}, [1, 3]),
    ("deepseek_v3", {"first_k_dense_replace": 1}, [0]),
    ("gemma3_text", {"layer_types": [S, S, F] * 2}, [0, 4]),
    ("gemma3_text", {"layer_types": [S, S, F] * 2}, [2, 3, 4]),
    ("gemma3_text", {"layer_types": [S, S, F] * 2}, [5]),
    ("gpt_oss", {"layer_types": [S, F] * 3}, [1, 2]),
    ("qwen3_5_text", {"layer_types": [R, R, F] * 2}, [0, 3]),
    ("gemma4_text", {"layer_types": [S, S, F, S, S, F], "num_kv_shared_layers": 3}, [0, 4]),
]
# llama.cpp has no windows in Qwen2, and only newer releases read a list of recurrent layers.
LISTS = [
    ("qwen2", {"layer_types": [F, S, F, S], "use_sliding_window": True, "sliding_window": 9}, [2]),
    ("qwen3_5_text", {"layer_types": [R, R, F] * 2}, [1]),
]


@pytest.mark.parametrize("kind, settings, layers", PRUNINGS + LISTS)
def test_pruning_equals_a_smaller_checkpoint(kind, settings, layers, tmp_path):
    model, small = pruned_by_hand(kind, settings, layers)
    base, out, whole = model.save(tmp_path / "base"), tmp_path / "out.gguf", tmp_path / "whole.gguf"
    flags = ["--prune-layers", ",".join(map(str, layers))]
    quern("quantize", base, out, "COPY", *flags)
    assert np.array_equal(logits(out, tmp_path), logits(small.save(tmp_path / "small"), tmp_path))
    quern("quantize", base, whole, "COPY")
    assert made(whole, "COPY", *flags) == out.read_bytes()


@pytest.mark.parametrize(
    "kind, settings, layers, message, status",
    [
        ("llama", {}, "2", "layer 2: the model's layers are 0 to 1", 2),
        ("llama", {}, "0-1", "no layer would be left", 2),
        ("llama", {}, "1,", "--prune-layers", 2),
        ("llama", {}, "1-0", "--prune-layers", 2),
        ("llama", {}, "-1", "--prune-layers", 2),
        ("gpt_oss", {"num_hidden_layers": 4, "layer_types": [S, F] * 2}, "0", "runs of 2", 1),
        ("rwkv7", {"v_low_rank_dim": 12}, "0", "mixes in its values", 1),
        ("gemma3_text", {}, "1", "a layer of each kind", 1),
        ("gemma4_text", {}, "1", "layer 1: later layers read its KV cache", 1),
    ],
)
def test_what_pruning_refuses(kind, settings, layers, message, status, tmp_path):
    folder = Checkpoint(kind, **settings).save(tmp_path)
    assert message in refusal(folder, "COPY", "--prune-layers", layers, status=status)


def test_a_setting_that_goes_by_depth_is_not_changed(tmp_path):
    settings = {"num_hidden_layers": 62, "layer_types": [S, F] * 31, "head_dim": 8}
    folder = Checkpoint("gemma3_text", **settings, intermediate_size=8).save(tmp_path)
    assert "attention scale is known from" in refusal(folder, "COPY", "--prune-layers", "60,61")


def test_importance_shards_and_prediction_blocks_follow(tmp_path):
    plain, small = tmp_path / "plain.gguf", tmp_path / "small.gguf"
    quern("convert", Checkpoint(num_hidden_layers=3).save(tmp_path), "-o", plain)
    means = random_means(plain)
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", means)
    ours = made(plain, "Q4_0", "--imatrix", imatrix, "--prune-layers", "0-1")
    quern("quantize", plain, small, "COPY", "--prune-layers", 0, "--prune-layers", 1)
    write_imatrix(imatrix, {k.replace(".2.", ".0."): x for k, x in means.items() if ".2." in k})
    assert made(small, "Q4_0", "--imatrix", imatrix) == ours

    shards = quern("gguf", "split", plain, tmp_path / "p", "--split-max-tensors", 7).stdout.split()
    quern("quantize", shards[0], tmp_path / "q", "COPY", "--prune-layers", "0,1", "--keep-split")
    merged = quern("gguf", "merge", shards[0].replace(b"/p-", b"/q-"), "-")
    assert merged.stdout == small.read_bytes()

    predicting = with_prediction_block(plain, tmp_path / "mtp.gguf")
    quern("quantize", predicting, small, "COPY", "--prune-layers", 1)
    assert "blk.2.nextn.eh_proj.weight" in read_gguf(small)[1]
    quern("quantize", predicting, small, "COPY", "--prune-layers", 3)
    assert np.array_equal(logits(small, tmp_path), logits(plain, tmp_path))
    assert len(gguf_file.read(small)[1]) == len(gguf_file.read(plain)[1])


@pytest.mark.skipif(SANITIZED, reason="ASan cannot start behind another malloc")
@pytest.mark.parametrize(
    "job",
    [
        "quantize -q -t 1 --lora adapter model.gguf out Q8_0",
        "quantize -q -t 1 --dry-run --json --prune-layers 0 two.gguf Q8_0,Q4_0",
        'gguf set model.gguf a=["b"] general.description=@prompt.txt -o out',
    ],
)
def test_each_allocation_and_write_may_fail(inputs, job):  # noqa: F811
    quern("convert", Checkpoint().save(inputs / "two"), "-o", inputs / "two.gguf")
    test_failing.test_each_allocation_and_write_may_fail(inputs, job)
