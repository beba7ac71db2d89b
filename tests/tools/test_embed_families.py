"""ModernBERT, Nomic's BERT and EmbeddingGemma. tests/oracles checks what they compute."""

from dataclasses import replace

import gguf_file
import numpy as np
import pytest
from checkpoint import nmse
from conftest import isas_present, quern
from desk import Desk
from embedders import ENCODERS, Gemma, ModernBert, NomicBert
from encoder import results, run_embed, unit, words

TEXTS = [words(n, seed=n) for n in [5, 0, 1, 90, 31, 12]]


@pytest.mark.parametrize("name", ENCODERS)
def test_a_file_gives_the_bits_of_its_folder_in_any_batch(name, tmp_path):
    desk, folder = Desk(tmp_path), ENCODERS[name]().save(tmp_path / "model")
    desk.convert(folder, "--sentence-transformers-dense-modules")
    assert gguf_file.read(desk.out)[0]["general.architecture"] == ("string", name.encode())
    texts = [*TEXTS, words(600)]  # longer than a pass of short ones
    ours = results(folder, texts)
    assert np.array_equal(results(desk.out, texts[::-1], "-t", 3, "-ub", 2048)[::-1], ours)
    for isa in isas_present():
        done = run_embed(desk.out, TEXTS[3:4], env={"QUERN_ISA": isa})
        assert done.stdout == run_embed(folder, TEXTS[3:4]).stdout
    quern("convert-check", folder, desk.out, "-t", 1)
    quern("generate", "-m", desk.out, "-p", "ba", status=1)


@pytest.mark.parametrize("name", ENCODERS)
def test_quantizing_with_importance_and_calibration(name, tmp_path):
    desk, folder = Desk(tmp_path), ENCODERS[name]().save(tmp_path / "model")
    desk.convert(folder)
    text, matrix, small = tmp_path / "text", tmp_path / "imatrix.gguf", tmp_path / "small.gguf"
    text.write_text(words(700))
    quern("imatrix", "-m", desk.out, "-f", text, "-c", 600, "-o", matrix, "-t", 1)
    exact = results(folder, TEXTS)
    for flags in ["--imatrix", matrix], ["--calibrate", text, "-c", 128]:
        quern("quantize", *flags, desk.out, small, "Q5_0", 1)
        assert 0.9 < (results(small, TEXTS) * exact).sum(1).mean() < 1 - 1e-7
        small.unlink()


def test_a_window_reaches_half_its_size_each_way(tmp_path):
    folder = Gemma(layer_types=["sliding_attention"] * 6, sliding_window=4).save(tmp_path)
    texts = ["ba " * 30 + word + " ba" * 30 for word in ["ko", "nu"]]
    a, b = results(folder, texts, "--pooling", "none")
    assert np.flatnonzero((a != b).any(1)).tolist() == list(range(31 - 12, 31 + 13))


def test_dense_modules_follow_the_pooling(tmp_path):
    desk, model = Desk(tmp_path), Gemma()
    desk.convert(model.save(tmp_path / "model"))
    rows = results(desk.out, TEXTS[:1], "--pooling", "none", "--no-normalize")[0]
    expected = rows.mean(0) @ model.dense["2_Dense"].T @ model.dense["3_Dense"].T
    assert nmse(results(desk.out, TEXTS[:1], "--dimensions", 16)[0], unit(expected[:16])) < 1e-10

    keys, tensors = gguf_file.read(desk.out)
    keys = {name: value for name, value in keys.items() if "dense" not in name}
    tensors = [replace(t, offset=None) for t in tensors if "dense" not in t.name]
    bare = gguf_file.write(tmp_path / "bare.gguf", keys, tensors)
    assert b"no Dense modules" in run_embed(bare, TEXTS).stderr


def test_nomic_centers_a_vector_before_cutting_it(tmp_path):
    model = NomicBert(is_matryoshka=True)
    whole = results(model.save(tmp_path), TEXTS)
    centered = whole - whole.mean(1, keepdims=True)
    assert nmse(results(tmp_path, TEXTS, "--dimensions", 16), unit(centered[:, :16])) < 1e-10


def test_nomic_under_its_own_names_alone(tmp_path):
    model = NomicBert()
    both = results(model.save(tmp_path), TEXTS)
    newer = "hidden_size intermediate_size num_attention_heads num_hidden_layers rope_parameters"
    for name in newer.split():
        del model.config[name]
    assert np.array_equal(results(model.save(tmp_path), TEXTS), both)
    model.config["rotary_emb_base"] = 500
    assert not np.array_equal(results(model.save(tmp_path), TEXTS), both)


def test_pruning_keeps_the_windows_of_modern_bert(tmp_path):
    desk = Desk(tmp_path)
    desk.convert(ModernBert().save(tmp_path / "model"))
    files = desk.out, tmp_path / "less.gguf", "Q8_0"
    assert b"gain a window" in quern("quantize", "--prune-layers", 1, *files, status=1).stderr
    quern("quantize", "--prune-layers", 3, *files)


@pytest.mark.parametrize(
    "kind, key, value",
    [
        (ModernBert, "layer_types", ["sliding_attention", "full_attention"] * 2),
        (ModernBert, "rope_scaling", {"rope_type": "linear", "factor": 2}),
        (ModernBert, "hidden_activation", "relu"),
        (ModernBert, "classifier_activation", "tanh"),
        (ModernBert, "norm_bias", True),
        (NomicBert, "prenorm", True),
        (NomicBert, "moe_every_n_layers", 2),
        (NomicBert, "activation_function", "gelu"),
        (NomicBert, "rotary_emb_fraction", 0.5),
        (NomicBert, "rotary_emb_interleaved", True),
    ],
)
def test_settings_that_we_lack_are_refused_by_name(kind, key, value, tmp_path):
    Desk(tmp_path).refuse(kind(**{key: value}).save(tmp_path / "model"), key)


@pytest.mark.parametrize(
    "key, value, named",
    [
        ("bias", True, "bias"),
        ("activation_function", "torch.nn.Tanh", "Tanh"),
        ("use_residual", True, "use_residual"),
        ("module_input_name", "token_embeddings", "module_input_name"),
        ("out_features", None, "out_features"),
        ("in_features", 32, "Dense module 3"),
        ("out_features", 32, "3_Dense/linear.weight"),
    ],
)
def test_other_dense_modules_are_refused(key, value, named, tmp_path):
    model = Gemma()
    model.files["3_Dense/config.json"][key] = value
    Desk(tmp_path).refuse(model.save(tmp_path / "model"), named)
