"""The binary, ternary, IQ1 and NVFP4 types, from quantizing to quern-convert-check."""

import json

import gguf_file
import numpy as np
import pytest
from calibrating import SHORT, Bench, gentle, need_openblas, types_of
from checking import WIDE, fails, passes, run
from conftest import quern
from quant_files import dequantized, planned, random_means, tiny_llama, write_imatrix

UP = "blk.0.ffn_up.weight"
FINE_ENDS = ["--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0"]
SMALLEST = "iq1_s iq1_m tq1_0 tq2_0 nvfp4 q1_0 q2_0".split()


def trained(folder, levels):
    """Each matrix of its layer has few levels, and a scale of its own."""
    model, rng = gentle(**WIDE, num_hidden_layers=1), np.random.default_rng(0)
    for name, values in model.tensors.items():
        if "layers" in name and values.ndim == 2:
            values[:] = rng.choice(levels, values.shape) * np.float16(rng.uniform(0.02, 0.04))
    return Bench(folder, model)


@pytest.fixture(scope="module")
def ternary(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("ternary"), [-1, 0, 1])


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("binary"), [-1, 1])


def assert_layers_are_exact(model, path):
    before, after = dequantized(model), dequantized(path)
    assert [n for n in before if "blk" in n and not np.array_equal(before[n], after[n])] == []


@pytest.mark.parametrize("preset", ["TQ1_0", "TQ2_0", "Q2_0", "Q1_0"])
def test_a_model_trained_for_the_type_is_stored_exactly(request, preset, tmp_path):
    bench = request.getfixturevalue("binary" if preset == "Q1_0" else "ternary")
    out, imatrix = tmp_path / "out.gguf", tmp_path / "i.gguf"
    assert planned(bench.model, preset)[UP] == preset.lower()
    assert_layers_are_exact(bench.model, bench.plain(out, preset))
    write_imatrix(imatrix, {name: x**8 for name, x in random_means(bench.model).items()})
    assert_layers_are_exact(bench.model, bench.plain(out, preset, "--imatrix", imatrix))
    need_openblas()
    bench.make(out, preset)
    assert_layers_are_exact(bench.model, out)


@pytest.mark.parametrize(("preset", "at", "weighted"), [("TQ2_0", 64, False), ("Q2_0", 0, True)])
def test_one_wrong_scale_shows_in_a_ternary_model(ternary, preset, at, weighted, tmp_path):
    flags = ["--imatrix", write_imatrix(tmp_path / "i.gguf", random_means(ternary.model))]
    path = ternary.plain(tmp_path / "out.gguf", preset, *FINE_ENDS, *flags * weighted)
    passes(ternary.checkpoint, path, "-c", 32)
    keys, tensors = gguf_file.read(path)
    (tensor,) = [t for t in tensors if t.name == UP]
    scale = np.frombuffer(tensor.data, "<f2", 1, at) * np.float16(1.25)
    tensor.data = tensor.data[:at] + scale.tobytes() + tensor.data[at + 2 :]
    gguf_file.write(path, keys, tensors)
    fails("tensors", UP, "1 of 256 rows differ", ternary.checkpoint, path, "-c", 4)


def share_out(model, recipe):
    """A recipe that gives each matrix of the layer another of the seven types."""
    kinds = dict(zip(random_means(model), SMALLEST, strict=True))
    recipe.write_text(json.dumps({"recipe_version": 1, "tensors": planned(model, "Q8_0") | kinds}))
    return kinds


def test_calibration_beats_an_importance_matrix_and_both_pass_the_check(tmp_path):
    need_openblas()
    wide = Bench(tmp_path, gentle(**WIDE, num_hidden_layers=1))
    ours, theirs, imatrix, recipe = (tmp_path / n for n in "a.gguf b.gguf i.gguf r.json".split())
    kinds = share_out(wide.model, recipe)
    report = json.loads(wide.run(ours, "--recipe", recipe, "--json").stdout)
    assert kinds.items() <= types_of(report).items()
    quern("imatrix", "-t", 1, *SHORT, "-m", wide.model, "-f", wide.text, "-o", imatrix)
    wide.plain(theirs, "--recipe", recipe, "--imatrix", imatrix)
    calibrated, weighted = wide.divergences(ours, theirs)
    assert calibrated < 0.6 * weighted

    for path in (ours, theirs):
        passes(wide.checkpoint, path, "-c", 32)
        keys, tensors = gguf_file.read(path)
        for t in [t for t in tensors if t.name in kinds]:
            rows = np.frombuffer(t.data, "u1").reshape(t.dims[1], -1)
            t.data = rows[[1, 0, *range(2, len(rows))]].tobytes()
        done = run("--json", wide.checkpoint, gguf_file.write(path, keys, tensors), status=3)
        assert {t["name"] for t in json.loads(done.stdout)["tensors"] if not t["ok"]} == set(kinds)


def test_only_embeddings_and_the_output_may_be_iq1_without_importance(tmp_path):
    model = tiny_llama(tmp_path / "in.gguf")
    flags = ["Q8_0", "--token-embedding-type", "iq1_s", "--output-tensor-type", "iq1_m"]
    assert set(planned(model, *flags).values()) == {"iq1_s", "iq1_m", "q8_0", "f32"}
    done = quern("quantize", model, *flags, "--tensor-type", "ffn_up=iq1_m", status=2)
    assert f"{UP}: iq1_m needs an importance matrix" in done.stderr.decode()
