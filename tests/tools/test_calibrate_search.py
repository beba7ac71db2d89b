"""The type search of --bpw and --size: its predictions, its check against a preset, its state."""

import json
import re
import shutil
import struct
import zlib

import calibrating
import numpy as np
import pytest
from calibrating import SHORT, Bench, gentle, types_of
from conftest import ROOT, quern

# Shared fixtures
built_with_openblas = calibrating.built_with_openblas
bench = calibrating.bench

RELEASED = ROOT / "tests/released/0.1.0"
HEADER, N_TYPES = 32, 43


def search(bench, *args, **options):
    """The chosen types, and what -v says."""
    done = bench.run("unused", "--dry-run", "--no-errors", "--json", "-v", *args, **options)
    return types_of(json.loads(done.stdout)), done.stderr.decode()


def forecasts(said):
    found = re.findall(r"divergence (\S+); without feedback (\S+), and measured (\S+)", said)
    assert len(found) == 2
    return [tuple(map(float, figures)) for figures in found]


def records(state):
    data, at = state.read_bytes(), HEADER
    while at < len(data):
        key, size = struct.unpack_from("<QQ", data, at)
        yield key, data[at + 24 : at + 24 + size]
        at += 24 + size


def rewrite(state, kept):
    data = state.read_bytes()[:HEADER]
    for key, body in kept:
        head = struct.pack("<QQ", key, len(body))
        data += head + struct.pack("<Q", zlib.crc32(head + body)) + body
    state.write_bytes(data)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe", "gemma4_text", "mamba"])
def test_predictions_hold_and_depend_on_neither_threads_nor_interruptions(kind, tmp_path):
    settings = {"enable_moe_block": False} if kind == "gemma4_text" else {}
    bench, state = Bench(tmp_path, gentle(kind, **settings)), tmp_path / "state"
    most = 3 if kind == "qwen3_moe" else 2  # no gradient shows that a router chooses otherwise
    size = bench.plain(tmp_path / "plain.gguf", "Q5_1").stat().st_size
    types, said = search(bench, "--size", size, "--state", state)
    for calibrated, plain, measured in forecasts(said):
        assert 0 < calibrated < 1.25 * plain and 0.5 < measured / plain < most
    whole = state.read_bytes()
    state.write_bytes(whole[: len(whole) // 2])
    assert search(bench, "--size", size, "--state", state, threads=3)[0] == types
    assert state.read_bytes() == whole


def test_a_preset_is_kept_where_the_prices_mislead(bench, tmp_path):
    state = tmp_path / "state"
    honest, said = search(bench, "--bpw", 6.5, "--state", state)
    assert "keeping the mixture" in said

    def inverted(body):
        values = np.frombuffer(body, "f4").copy()
        values[: 2 * N_TYPES] *= (1e-4 / values[2]) ** 2
        return values.tobytes()

    rewrite(state, [(key, inverted(body)) for key, body in records(state) if len(body) > 8])
    misled, said = search(bench, "--bpw", 6.5, "--state", state, "--tensor-type", "attn_v=q8_0")
    mixture, preset = forecasts(said)
    assert mixture[0] < preset[0] and mixture[2] > preset[2]
    assert re.search(r"keeping Q\d", said) and misled != honest
    assert misled["blk.0.attn_v.weight"] == "q8_0"
    assert not set(misled.values()) & {"mxfp4", "q4_0", "q4_1", "iq4_nl"}


def test_types_that_engines_may_lack_are_a_last_resort(bench):
    types, said = search(bench, "--bpw", 5.5)
    assert not set(types.values()) & {"q1_0", "q2_0", "nvfp4"} and "older" not in said
    types, said = search(bench, "--bpw", 4)
    assert "q2_0" in types.values() and "takes q2_0, which older" in said


def test_probes_do_not_multiply_with_the_layers(tmp_path):
    def n_probes(n_layers):
        folder = tmp_path / str(n_layers)
        folder.mkdir()
        bench = Bench(folder, gentle("mamba", num_hidden_layers=n_layers))
        search(bench, "--bpw", 8, "--chunks", 2, "--state", folder / "state")
        return sum(len(body) == 8 for _, body in records(folder / "state"))

    assert 4 < n_probes(4) == n_probes(8)


def test_released_measurements_choose_the_types_that_they_did(tmp_path):
    def choose(bits):
        flags = ["-t", 1, *SHORT, "--calibrate", RELEASED / "text.txt", "--state", state]
        flags += ["--dry-run", "--bpw", bits, "--save-recipe", tmp_path / "types.json"]
        quern("quantize", *flags, RELEASED / "llama.gguf", tmp_path / "out")
        return json.loads((tmp_path / "types.json").read_text())["tensors"]

    state = shutil.copy(RELEASED / "llama-budget.calibration", tmp_path)
    assert choose(5.5) == json.loads((RELEASED / "llama-budget.json").read_text())["tensors"]
