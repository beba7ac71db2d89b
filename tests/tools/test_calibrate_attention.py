"""Calibration puts the errors of attention's matrices where attention does not look."""

import calibrating
import numpy as np
import pytest
from calibrating import Bench, gentle
from conftest import quern
from quant_files import dequantized

# Shared fixtures
built_with_openblas = calibrating.built_with_openblas

HEAD = 16
EXACT_TABLES = ["--token-embedding-type", "f32", "--output-tensor-type", "f32"]


def first_layer(path):
    """The rows of its queries, keys and values."""
    tensors = dequantized(path)
    if "blk.0.attn_qkv.weight" in tensors:
        return np.split(tensors["blk.0.attn_qkv.weight"].reshape(-1, 64), 3)
    return [tensors[f"blk.0.attn_{part}.weight"].reshape(-1, 64) for part in "qkv"]


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt2"])
def test_the_rows_of_a_head_cancel_their_errors_along_its_other_side(model_type, tmp_path):
    """Twelve rows of each head, which RoPE hardly turns, share a large part. So queries and keys
    point along those rows' sum. Independent errors would add up there to their own squares."""
    model = gentle(model_type, **({} if model_type == "gpt2" else {"rope_theta": 1e14}))
    shared = np.random.default_rng(0).choice([-0.25, 0.25], 64).astype(np.float32)
    for name, values in model.tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "c_attn.weight")):
            rows = values.T if model_type == "gpt2" else values
            rows[np.arange(len(rows)) % 8 >= 2] += shared
    bench, ours = Bench(tmp_path, model), tmp_path / "ours.gguf"
    bench.make(ours, "Q4_0", *EXACT_TABLES)

    sums = []
    for before, after in zip(first_layer(bench.model), first_layer(ours), strict=True):
        errors = np.where(np.abs(before @ shared)[:, None] > 2, after - before, 0)
        sums.append(np.sum(errors.reshape(-1, HEAD, 64).sum(1) ** 2) / np.sum(errors**2))
    queries, keys, values = sums
    assert queries < 0.5 and keys < 0.5 and values > 0.7


def test_keys_that_serve_as_values_are_fitted_once(tmp_path):
    """Or a run that stopped between the two would keep the wrong one."""
    bench = Bench(tmp_path, gentle("gemma4_text"))
    done = bench.run(tmp_path / "ours.gguf", "-v", "COPY", "--tensor-type", "blk.1.attn_k=q4_0")
    assert "blk.1.attn_v.weight" not in dequantized(bench.model)
    assert done.stderr.count(b"of the error") == 1


def test_the_value_of_an_attention_sink_is_kept_best(tmp_path):
    model = gentle("gpt2")
    table = model.tensors["transformer.wpe.weight"]
    table[0] *= 100
    bench, ours = Bench(tmp_path, model), tmp_path / "ours.gguf"
    bench.make(ours, "Q4_0", *EXACT_TABLES)

    ids = quern("tokenize", "-m", bench.model, "--ids", "-f", bench.text).stdout
    tokens = np.array(ids.strip(b"[]\n").split(b","), int)[:64]
    x = model.tensors["transformer.wte.weight"][tokens] + table[:64]
    x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    x = (
        x * model.tensors["transformer.h.0.ln_1.weight"]
        + model.tensors["transformer.h.0.ln_1.bias"]
    )
    misses = np.sum((x @ (first_layer(ours)[2] - first_layer(bench.model)[2]).T) ** 2, 1)
    assert misses[0] < 0.25 * misses[1:].mean()
