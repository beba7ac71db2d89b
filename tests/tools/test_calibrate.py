"""quern-quantize --calibrate brings models of every family closer to their originals."""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import calibrating
import numpy as np
import pytest
from calibrating import (
    DOWN,
    SHORT,
    WIDE,
    Bench,
    changed_vectors,
    gentle,
    logits_of,
    rms,
    types_of,
    words,
)
from conftest import BUILD, ROOT, missing, need_program, quern
from families import families_for
from family import CALIBRATION
from quant_files import dequantized, llama, planned, read_gguf, with_prediction_block, write_gguf

# Shared fixtures
built_with_openblas = calibrating.built_with_openblas
bench = calibrating.bench
wide = calibrating.wide


@pytest.mark.parametrize("preset", ["Q4_K_M", "IQ3_S"])
def test_it_comes_closer_than_an_importance_matrix_in_the_same_types(wide, preset, tmp_path):
    ours, imatrix = tmp_path / "ours.gguf", tmp_path / "imatrix.gguf"
    report = json.loads(wide.run(ours, preset, "--json").stdout)
    assert list(tmp_path.iterdir()) == [ours]
    quern("imatrix", "-t", 1, *SHORT, "-m", wide.model, "-f", wide.text, "-o", imatrix)
    assert types_of(report) == planned(wide.model, preset, "--imatrix", imatrix)
    theirs = wide.plain(tmp_path / "theirs.gguf", preset, "--imatrix", imatrix)
    calibrated, weighted = wide.divergences(ours, theirs)
    assert calibrated < 0.6 * weighted


def test_later_matrices_make_up_for_earlier_ones(bench, tmp_path):
    """Next to no rounding is left for feedback to improve, so any gain comes of aiming."""
    types = ["Q8_0", "--token-embedding-type", "mxfp4"]
    bench.make(tmp_path / "ours.gguf", *types)
    ours, plain = bench.divergences(
        tmp_path / "ours.gguf", bench.plain(tmp_path / "p.gguf", *types)
    )
    assert ours < 0.5 * plain


def test_a_matrix_that_adds_little_to_the_residual_is_not_remade(tmp_path):
    model = gentle()
    model.tensors["model.layers.1.self_attn.o_proj.weight"] /= 100
    bench, ours = Bench(tmp_path, model), tmp_path / "ours.gguf"
    bench.make(ours, "Q4_0")
    quern("convert-check", bench.checkpoint, ours)


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_moe_text", "mamba2"])
def test_neither_aiming_nor_feedback_takes_a_matrix_past_the_check(kind, tmp_path):
    """Aiming would shrink the first two, and feedback spoil the last one's quiet columns."""
    model, ours = gentle(kind).save(tmp_path / "model"), tmp_path / "ours.gguf"
    quern("quantize", "-t", 1, "--calibrate", "--chunks", 16, model, ours, "Q4_0")
    quern("convert-check", "-t", 1, model, ours)


# Outliers before the output matrix


def with_outlier(tied, **settings):
    """As in GPT-2: a huge channel of the last norm meets a column that is nearly constant."""
    model = gentle("gpt2", n_layer=1, **settings) if tied else gentle(num_hidden_layers=1)
    norm, matrix = ("transformer.ln_f", "transformer.wte") if tied else ("model.norm", "lm_head")
    model.tensors[f"{norm}.weight"][5] = 100
    rows = model.tensors[f"{matrix}.weight"]
    rows[:, 5] = rows[:, 5] / 32 - 0.1
    return model


@pytest.fixture(scope="module", params=["tied", "untied"])
def outlier(request, tmp_path_factory):
    """A model, and its files: calibrated by default, rescaled, and plainly rounded."""
    folder = tmp_path_factory.mktemp(request.param)
    bench = Bench(folder, with_outlier(request.param == "tied"))
    default, rescaled = folder / "default.gguf", folder / "rescaled.gguf"
    bench.make(default, "Q8_0")
    bench.make(rescaled, "Q8_0", "--rescale-norms")
    return bench, default, rescaled, bench.plain(folder / "plain.gguf", "Q8_0")


def test_a_calibrated_file_has_the_original_s_logits(outlier, tmp_path):
    bench, *files = outlier
    exact = logits_of(bench.model, bench.other, tmp_path)
    default, rescaled, plain = (rms(logits_of(f, bench.other, tmp_path) - exact) for f in files)
    assert default < 1.25 * plain < rescaled / 10
    assert changed_vectors(bench.model, files[0]) == {}
    assert bench.make(tmp_path / "kept.gguf", "Q8_0", "--keep-norms") == files[0].read_bytes()


def test_an_adapter_of_every_matrix_fits_a_calibrated_file(outlier, tmp_path):
    bench, *files = outlier
    (keys, tensors), halves, rng = read_gguf(bench.model), {}, np.random.default_rng(2)
    for name, tensor in tensors.items():
        if len(tensor.shape) == 2 and name != "position_embd.weight":
            b, a = (rng.normal(0, 0.05, (n, 4)).astype("f4") for n in tensor.shape)
            a, b = (b, a) if name == "token_embd.weight" else (a.T.copy(), b)
            halves |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
    own = {"general.type": "adapter", "adapter.type": "lora"}
    own["general.architecture"] = keys["general.architecture"]
    adapter = write_gguf(tmp_path / "adapter.gguf", own, halves)

    def effect(path):
        adapted = logits_of(path, bench.other, tmp_path, "--lora", adapter)
        return adapted - logits_of(path, bench.other, tmp_path)

    exact = effect(bench.model)
    default, rescaled, plain = (rms(effect(path) - exact) for path in files)
    assert default < 1.25 * plain < rescaled / 2


def logits_rounded_once(path, text, scratch):
    """As from an engine that rounds the output matrix's inputs to 8 bits and drops the remainders.
    quern keeps them, so its logits give those inputs back."""
    tensors = dequantized(path)
    matrix = tensors.get("output.weight", tensors["token_embd.weight"]).astype("f8")
    inputs, _, rank, _ = np.linalg.lstsq(matrix, logits_of(path, text, scratch).T, rcond=None)
    assert rank == matrix.shape[1]
    spans = inputs.T.reshape(-1, 32)
    steps = np.abs(spans).max(1, keepdims=True) / 127
    return (np.round(spans / steps) * steps).reshape(-1, rank) @ matrix.T


def divergence(exact, logits):
    p, q = (x - np.logaddexp.reduce(x, 1, keepdims=True) for x in (exact.astype("f8"), logits))
    return (np.exp(p) * (p - q)).sum(1).mean()


def test_rescaling_tames_an_outlier_on_request(outlier, tmp_path):
    bench, default, rescaled, _ = outlier
    exact = logits_of(bench.model, bench.other, tmp_path)
    tamed, kept = (
        divergence(exact, logits_rounded_once(f, bench.other, tmp_path))
        for f in (rescaled, default)
    )
    assert tamed < 0.3 * kept
    norm = [name for name in read_gguf(bench.model)[1] if name.startswith("output_norm.")]
    assert changed_vectors(bench.model, rescaled) == dict.fromkeys(norm, [5])


def test_rescaling_that_has_nothing_to_do_says_so(bench, tmp_path):
    done = bench.run(tmp_path / "out.gguf", "Q8_0", "--rescale-norms", "--leave-output-tensor")
    assert b"--rescale-norms: no effect" in done.stderr


# Odd models and inputs


def test_rows_that_fit_no_large_block_or_none_at_all(tmp_path):
    bench = Bench(tmp_path, gentle(intermediate_size=100))
    report = json.loads(bench.run(tmp_path / "a.gguf", "Q4_K_M", "--json").stdout)
    assert types_of(report) == planned(bench.model, "Q4_K_M")
    report = json.loads(bench.run(tmp_path / "b.gguf", "--bpw", 10, "--json").stdout)
    assert report["bpw"] <= 10 and types_of(report)[DOWN] == "f16"


def test_a_matrix_whose_inputs_are_zero_falls_back(tmp_path):
    model = gentle()
    model.tensors["model.layers.0.mlp.up_proj.weight"][:] = 0
    bench = Bench(tmp_path, model)
    out, plain = tmp_path / "out.gguf", bench.plain(tmp_path / "plain.gguf", "Q5_0")
    said = bench.run(out, "Q5_0", "-v").stderr.decode()
    assert re.search(rf"{DOWN}: .* 1 of 1 matrix rounded without", said)
    assert re.search(r"blk.0.attn_q.weight: .* 0 of 1 matrix rounded without", said)
    assert bytes(read_gguf(out)[1][DOWN].data) == bytes(read_gguf(plain)[1][DOWN].data)


def test_a_prediction_block_is_rounded_plainly(bench, tmp_path):
    model = with_prediction_block(bench.model, tmp_path / "mtp.gguf")
    ours, plain = tmp_path / "ours.gguf", tmp_path / "plain.gguf"
    bench.make(ours, "Q8_0", model=model)
    quern("quantize", model, plain, "Q8_0")
    ours, plain = read_gguf(ours)[1], read_gguf(plain)[1]
    same = {name for name, t in ours.items() if t.type == "q8_0" and t == plain[name]}
    assert same - {"token_embd.weight"} == {
        name for name, t in ours.items() if name.startswith("blk.2.") and len(t.shape) > 1
    }
    done = bench.run(tmp_path / "out", "Q8_0", "--rescale-norms", model=model, status=2)
    assert b"prediction block" in done.stderr


def test_bytes_depend_on_neither_threads_nor_how_the_input_comes(wide, tmp_path):
    packed = gzip.compress(wide.text.read_bytes())
    done = wide.run("-", "Q3_K_M", model=wide.checkpoint, text="-", stdin=packed, threads=3)
    assert done.stdout == wide.make(tmp_path / "out.gguf", "Q3_K_M")


# Every family


@pytest.fixture(scope="module", params=families_for(CALIBRATION))
def family(request, tmp_path_factory):
    """A model, with a plain file and a calibrated one that is no larger."""
    folder = tmp_path_factory.mktemp(request.param)
    bench = Bench(folder, gentle(request.param))
    plain = bench.plain(folder / "plain.gguf", "Q4_0")
    bench.make(folder / "ours.gguf", "--size", plain.stat().st_size)
    return bench, folder / "ours.gguf", plain


def test_every_kind_of_layer_runs_an_op_at_a_time(family):
    program = BUILD / "tests" / "test-calibrate"
    if not program.exists():
        missing("a build with the unit tests")
    subprocess.run([program, family[0].model], check=True)


def test_every_kind_of_layer_gains(family):
    bench, ours, plain = family
    calibrated, rounded = bench.divergences(ours, plain)
    print(f"KL divergence {calibrated:.2g}, against {rounded:.2g}")
    assert calibrated < 0.6 * rounded


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe", "mamba"])
def test_the_gain_holds_in_llama_cpp(kind, tmp_path):
    need_program("llama-perplexity")
    bench = Bench(tmp_path, gentle(kind, **WIDE if kind == "llama" else {}))
    ours, plain = tmp_path / "ours.gguf", bench.plain(tmp_path / "plain.gguf", "Q3_K_S")
    bench.make(ours, "--size", plain.stat().st_size)

    def logits(path):
        saved = path.with_suffix(".logits")
        flags = ["-f", bench.other, "-c", 64, "-b", 64, "--chunks", 4, "-t", 1]
        llama("perplexity", "-m", path, *flags, "--save-all-logits", saved)
        stored = np.fromfile(saved, "u2", offset=20 + 4 * 64 * 4).reshape(4 * 31, -1)
        scale, least = stored[:, :4].copy().view("f4").T
        return stored[:, 4:] * scale[:, None] + least[:, None]

    base = logits(bench.model)
    calibrated, rounded = (np.var(logits(path) - base, axis=1).mean() for path in (ours, plain))
    assert calibrated < 0.6 * rounded


def test_experts_that_the_text_misses_are_reported(tmp_path):
    model = gentle("gpt_oss")
    model.tensors["model.layers.0.mlp.router.bias"][1] = -1000
    said = Bench(tmp_path, model).run(tmp_path / "out.gguf", "Q4_0").stderr.decode()
    assert "never reached" in said


def test_the_comparison_script(tmp_path):
    bench = Bench(tmp_path, gentle(**WIDE, max_position_embeddings=512))
    bench.text.write_text(words(700, 1))
    bench.other.write_text(words(300, 2))
    model = bench.model.rename(tmp_path / "a<b.gguf")
    flags = ["--llama", Path(need_program("llama-perplexity")).parent, "--work", tmp_path / "work"]
    flags += ["--calibration", bench.text, "--text", f"words={bench.other}", "--judged", 1]
    flags += [
        "--chunks",
        6,
        "--presets",
        "Q4_0",
        "--bits",
        5,
        "--threads",
        1,
        "--svg",
        tmp_path / "plot.svg",
    ]
    flags += ["--variant", "Q4_0 --rescale-norms --output-tensor-type q5_1"]
    command = [sys.executable, ROOT / "scripts" / "compare-calibration", *map(str, flags), model]
    table = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    variant = "Q4_0 `--rescale-norms --output-tensor-type q5_1`"
    assert [row[1] for row in rows] == ["Q4_0", "`--bpw 5`", variant]
    assert all(float(row[-2].split()[2]) > 0 and float(row[-1]) < 0.8 for row in rows)
    assert "a&lt;b, words" in (tmp_path / "plot.svg").read_text()
