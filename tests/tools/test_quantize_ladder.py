"""Several outputs from one run of quern-quantize."""

import json
import os

import numpy as np
import pytest
from calibrating import bench, need_openblas  # noqa: F401
from conftest import quern
from quant_files import MIXED_ROWS, random_means, read_gguf, tiny_llama, write_gguf, write_imatrix

TYPES = ["COPY", "Q4_K_M", "F16", "Q4_K_S", "Q8_0"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("ladder") / "in.gguf", **MIXED_ROWS)


def reports(*args):
    return [json.loads(line) for line in quern("quantize", "--json", *args).stdout.splitlines()]


@pytest.mark.parametrize("weighted", [False, True])
def test_each_rung_is_a_lone_runs_file(model, tmp_path, weighted):
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", random_means(model))
    flags = ["--imatrix", imatrix] * weighted + ["--save-recipe", tmp_path / "{type}.json"]
    out = tmp_path / "{type}-{type}.gguf"
    types = TYPES[::-1] if weighted else TYPES
    dry = reports(model, out, ",".join(types).lower(), "--dry-run", *flags)
    assert [path.name for path in tmp_path.glob("*.gguf")] == ["imatrix.gguf"]
    ladder = reports(model, out, ",".join(types), 3, *flags)
    assert [report | {"dry_run": False} for report in dry] == ladder
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert len(files) == 1 + 2 * len(types) and tmp_path / "Q8_0-Q8_0.gguf" in files
    assert [reports(model, out, name, 1, *flags)[0] for name in types] == ladder
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_default_names_shards_and_summaries(model, tmp_path):
    first = quern("gguf", "split", model, tmp_path / "p", "--split-max-tensors", 12).stdout.split()
    lines = quern("quantize", first[0], "Q8_0,2", "--keep-split").stdout.decode().splitlines()
    for name, line in zip(["Q8_0", "Q4_0"], lines[-2:], strict=True):
        assert line.startswith(f"{tmp_path}/ggml-model-{name}.gguf: {name}, ")
        merged = quern("gguf", "merge", tmp_path / f"ggml-model-{name}-00002-of-00002.gguf", "-")
        assert merged.stdout == quern("quantize", model, "-", name).stdout


@pytest.mark.parametrize(
    "args, message",
    [
        ("out.gguf Q8_0,Q4_0", "put {type} in it"),
        ("- Q8_0,Q4_0", "one name for 2 files"),
        ("{type} Q8_0,Q4_0 --save-recipe r.json", "one name for 2 files"),
        ("{type} Q4_K,Q4_K_M", "Q4_K_M: is listed twice"),
        ("{type} Q8_0,", "an empty place"),
        ("{type} Q8_0,Q9", "Q9: no such type"),
        ("{type} Q8_0,IQ1_S", "needs an importance matrix"),
        ("{type} --recipe r.json", "no type stands for {type}"),
        ("{type} Q8_0,Q4_0 --calibrate t --size 1G", "an option chooses the types"),
    ],
)
def test_bad_ladders(model, tmp_path, args, message):
    assert (
        message in quern("quantize", model, *args.split(), status=2, cwd=tmp_path).stderr.decode()
    )
    assert not list(tmp_path.iterdir())


def test_no_rung_appears_unless_all_do(model, tmp_path):
    def failure(source, types, status=1):
        done = quern("quantize", source, tmp_path / "{type}.gguf", types, status=status)
        assert (tmp_path / "BF16.gguf").read_bytes() == b"old"
        assert not (tmp_path / "F32.gguf").exists()
        return done.stderr.decode()

    (tmp_path / "BF16.gguf").write_bytes(b"old")
    (tmp_path / "Q8_0.gguf").mkdir()
    (tmp_path / "Q4_0.gguf").symlink_to(model)
    (tmp_path / "Q5_0.gguf").symlink_to("BF16.gguf")
    (tmp_path / "Q4_1.gguf").symlink_to("/dev/full")
    assert "Is a directory" in failure(model, "F32,BF16,Q8_0")
    assert "same file as an input" in failure(model, "F32,BF16,Q4_0", 2)
    assert "is the same file as" in failure(model, "F32,BF16,Q5_0", 2)
    assert "No space left" in failure(model, "F32,BF16,Q4_1")
    huge = write_gguf(tmp_path / "huge", {}, {"blk.0.ffn_up.weight": np.full((2, 32), 1e9, "f4")})
    assert "too large for f16" in failure(huge, "F32,BF16,F16")


def test_threads_may_be_placed(model):
    mask = hex(1 << min(os.sched_getaffinity(0)))
    placed = quern("quantize", model, "-", "Q8_0", "-C", mask, "--cpu-strict", 1)
    assert placed.stdout == quern("quantize", model, "-", "Q8_0").stdout


def test_calibrated_rungs_are_lone_runs_files(bench, tmp_path):  # noqa: F811
    need_openblas()
    out = tmp_path / "{type}.gguf"
    bench.run(out, "Q4_0,F16,Q5_0")
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["F16", "Q4_0", "Q5_0"]
    lone = tmp_path / "lone"
    for name in ["Q4_0", "Q5_0"]:
        assert bench.make(lone, name) == (tmp_path / f"{name}.gguf").read_bytes()
    assert read_gguf(bench.plain(lone, "F16")) == read_gguf(tmp_path / "F16.gguf")
    bench.run(out, "--bpw", "7,5.5")
    assert bench.make(lone, "--bpw", 5.5) == (tmp_path / "5.5bpw.gguf").read_bytes()
    assert lone.stat().st_size < (tmp_path / "7bpw.gguf").stat().st_size
