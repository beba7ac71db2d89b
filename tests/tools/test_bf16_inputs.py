"""--bf16-inputs: where it is on, where it never is, and what files from the other setting do."""

import json

import calibrating
import numpy as np
import pytest
from calibrating import gentle, logits_of, rms
from conftest import isas_present, quern
from encoder import Encoder, words
from serving import Server

ON, OFF = ["--bf16-inputs", "on"], ["--bf16-inputs", "off"]

bench = calibrating.bench


@pytest.fixture(scope="module")
def bf16(tmp_path_factory):
    return gentle().save(tmp_path_factory.mktemp("bf16"), "BF16")


def test_it_is_off_by_default_and_touches_only_bf16_weights(bench, bf16, tmp_path):
    exact = logits_of(bench.model, bench.text, tmp_path)
    assert np.array_equal(logits_of(bench.model, bench.text, tmp_path, *ON), exact)
    assert np.array_equal(logits_of(bf16, bench.text, tmp_path), exact)
    assert 1e-4 < rms(logits_of(bf16, bench.text, tmp_path, *ON) - exact) / rms(exact) < 2e-2


@pytest.mark.parametrize("env", [{}, {"QUERN_PACK_BYTES": "0"}])
def test_bits_depend_on_neither_threads_nor_passes(bench, bf16, tmp_path, env, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    scalar = logits_of(bf16, bench.text, tmp_path, *ON, "--isa", "scalar")
    for isa in isas_present():
        flags = [bf16, bench.text, tmp_path, *ON, "--isa", isa]
        whole = logits_of(*flags)
        assert isa == "avx512" or np.array_equal(whole, scalar)
        for rows in (1, 7):
            assert np.array_equal(logits_of(*flags, "-ub", rows, "-tb", 3), whole)


def test_embeddings_follow_it(tmp_path):
    model = tmp_path / "model.gguf"
    quern("convert", Encoder().save(tmp_path / "encoder"), "-o", model, "--type", "bf16")

    def vector(*flags):
        return quern("embed", "-m", model, "-t", 1, "-p", words(8, seed=1), *flags).stdout

    assert vector() == vector(*OFF) != vector(*ON)


def test_an_importance_matrix_has_it_by_default(bench, bf16):
    def matrix(model, *flags):
        text = ["-f", bench.text, "-c", 32, "--chunks", 2]
        return quern("imatrix", "-m", model, "-t", 1, "-o", "-", *text, *flags).stdout

    assert matrix(bf16) == matrix(bf16, *ON) != matrix(bf16, *OFF) == matrix(bench.model)


def test_calibration_has_it_by_default_and_resumes_state_from_either(bench, bf16, tmp_path):
    calibrating.need_openblas()

    def made(*flags):
        return bench.make(tmp_path / "out.gguf", "Q4_0", *flags, model=bf16)

    state = ["--state", tmp_path / "state"]
    exact = made(*OFF, *state)
    assert made() == made(*ON) != exact == made(*state)
    done = quern("quantize", *ON, bf16, tmp_path / "plain.gguf", "Q4_0", status=2)
    assert b"--bf16-inputs: needs --calibrate" in done.stderr


def test_a_reference_is_never_rounded(bench, bf16, tmp_path):
    def divergence(model, base):
        done = quern("perplexity", "-m", model, "--base", base, "--json", *flags)
        return json.loads(done.stdout)["kld_mean"]

    flags = ["-t", 1, "-f", bench.text, "-c", 32, "--chunks", 2, *ON]
    assert divergence(bf16, bf16) == divergence(bf16, bench.model)
    assert divergence(bf16, bf16) != divergence(bench.model, bf16)
    saved = tmp_path / "base.logits"
    for flag in ("--save-all-logits", "--kl-divergence-base"):
        done = quern("perplexity", "-m", bf16, flag, saved, *flags, status=2)
        assert b"never rounded" in done.stderr and not saved.exists()


@pytest.mark.parametrize("rounds", [True, False])
def test_a_slot_needs_its_own_setting_where_that_matters(bench, bf16, tmp_path, rounds):
    flags = [bf16 if rounds else bench.model, "-c", 64, "--slot-save-path", tmp_path]
    for own in ("off", "on"):
        with Server(*flags, "--bf16-inputs", own) as server:
            server.complete([3, 4, 5], 1, id_slot=0)
            server.call("/slots/0?action=save", {"filename": own})
    for own, other in [("off", "on"), ("on", "off")]:
        with Server(*flags, "--bf16-inputs", own) as server:
            assert server.call("/slots/0?action=restore", {"filename": own})["n_restored"] == 3
            status = 400 if rounds else 200
            reply = server.call("/slots/0?action=restore", {"filename": other}, status=status)
            assert (f"saved with --bf16-inputs {other}" in str(reply)) == rounds


@pytest.mark.parametrize(
    "tool, test", [("bench", "-p 4 -n 0"), ("batched-bench", "-npp 4 -ntg 1 -npl 1")]
)
def test_the_benchmarks_sweep_and_record_it(bf16, tool, test):
    def rows(*flags):
        done = quern(tool, "-m", bf16, *test.split(), "-t", 1, "-r", 1, "-o", "json", *flags)
        return json.loads(done.stdout)

    swept = rows("--bf16-inputs", "off,on")
    assert [(r["bf16_inputs"], r["error"]) for r in swept] == [(False, None), (True, None)]
    assert "bf16_inputs" not in rows()[0]
