"""A calibration resumes from its state, and refuses ahead of the work what would stop it."""

import fcntl
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import calibrating
import gguf_file
import numpy as np
import pytest
from calibrating import (
    DOWN,
    SHORT,
    changed_vectors,
    gentle,
    logits_of,
    rms,
)
from conftest import BUILD, ROOT, SANITIZED, quern
from heads import with_head
from quant_files import read_gguf, write_gguf

# Shared fixtures
built_with_openblas = calibrating.built_with_openblas
bench = calibrating.bench

RELEASED = ROOT / "tests/released/0.1.0"


@pytest.fixture(scope="module")
def finished(bench):
    """A calibrated file, and the state that it was made with."""
    out, state = bench.model.with_name("done.gguf"), bench.model.with_name("done.state")
    return bench.make(out, "Q3_K_M", "--state", state), state.read_bytes()


def refitted(done):
    return re.findall(r"(\S+): [\d.]+ of the error", done.stderr.decode())


# Interruptions


def test_a_killed_run_goes_on_to_the_same_bytes(bench, finished, tmp_path):
    out, state = tmp_path / "out.gguf", tmp_path / "out.gguf.calibration"
    out.write_bytes(b"old")
    flags = ["-v", "-t", 1, *SHORT, "--calibrate", bench.text, bench.model, out, "Q3_K_M"]
    flags += ["--text-share", 1]
    # With room for only a few lines in its pipe, the tool cannot finish before it is killed.
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096) - 600))
    with subprocess.Popen([BUILD / "quern-quantize", *map(str, flags)], stderr=writer) as child:
        while child.poll() is None and not (state.exists() and state.stat().st_size > 16000):
            time.sleep(0.01)
        child.kill()
    os.close(reader)
    os.close(writer)
    assert child.returncode == -signal.SIGKILL
    assert out.read_bytes() == b"old" and sorted(tmp_path.iterdir()) == [out, state]

    again = refitted(bench.run(out, "Q3_K_M", "-v"))
    assert "output.weight" in again and "blk.0.attn_q.weight" not in again
    assert out.read_bytes() == finished[0] and not state.exists()


@pytest.mark.parametrize("share", [0.22, 0.999, 1])
def test_state_cut_anywhere_gives_the_same_bytes(bench, finished, share, tmp_path):
    state = tmp_path / "state"
    state.write_bytes(finished[1][: int(share * len(finished[1]))])
    assert bench.make(tmp_path / "out.gguf", "Q3_K_M", "--state", state) == finished[0]


def test_stale_state_is_never_used(bench, finished, tmp_path):
    def fitted(*args, **options):
        (tmp_path / "out.gguf.calibration").write_bytes(finished[1])
        return len(refitted(bench.run(tmp_path / "out.gguf", *args, "-v", **options)))

    edited = bytearray(bench.model.read_bytes())
    edited[len(edited) // 8 * 4] ^= 1
    (tmp_path / "edited.gguf").write_bytes(edited)
    assert fitted("Q3_K_M") == 0
    assert fitted("Q3_K_M", model=tmp_path / "edited.gguf") == 15
    keys, tensors = gguf_file.read(bench.model)[0], read_gguf(bench.model)[1]
    turned = write_gguf(tmp_path / "turned.gguf", dict(reversed(keys.items())), tensors)
    assert fitted("Q3_K_M", model=turned) == 0
    other = write_gguf(tmp_path / "other.gguf", keys | {"llama.rope.freq_base": 500.0}, tensors)
    assert fitted("Q3_K_M", model=other) == 15
    assert fitted("Q3_K_M", text=bench.other) == 15
    assert fitted("Q3_K_M", "--token-embedding-type", "q5_1") == 15


def test_state_is_not_shared_between_rescaling_and_the_default(bench, finished, tmp_path):
    state = tmp_path / "state"
    bench.make(tmp_path / "out.gguf", "Q3_K_M", "--rescale-norms", "--state", state)
    assert bench.make(tmp_path / "out.gguf", "Q3_K_M", "--state", state) == finished[0]


def resume_released(folder, *args):
    """Release 0.1.0 rescaled this model by default, and was stopped before its last matrix."""
    out = folder / "out.gguf"
    flags = ["-v", "-t", 1, *SHORT, "--calibrate", RELEASED / "text.txt", *args]
    return refitted(quern("quantize", *flags, RELEASED / "outlier.gguf", out, "Q8_0")), out


def test_released_state_keeps_all_but_a_matrix_that_was_rescaled(tmp_path):
    model, text = RELEASED / "outlier.gguf", RELEASED / "text.txt"
    state = shutil.copy(RELEASED / "outlier.calibration", tmp_path)
    redone, out = resume_released(tmp_path, "--state", state)
    assert redone == ["token_embd.weight", DOWN]
    assert changed_vectors(Path(shutil.copy(model, tmp_path)), out) == {}
    quern("quantize", model, tmp_path / "plain.gguf", "Q8_0")
    exact, ours, plain = (
        logits_of(m, text, tmp_path) for m in (model, out, tmp_path / "plain.gguf")
    )
    assert rms(ours - exact) < 1.25 * rms(plain - exact)

    written = out.read_bytes()
    assert resume_released(tmp_path, "--state", state)[0] == [] and out.read_bytes() == written


def test_released_state_resumes_whole_when_rescaling_is_asked_for(tmp_path):
    shutil.copy(RELEASED / "outlier.calibration", tmp_path / "out.gguf.calibration")
    redone, out = resume_released(tmp_path, "--rescale-norms")
    assert redone == [DOWN]
    model = Path(shutil.copy(RELEASED / "outlier.gguf", tmp_path))
    assert changed_vectors(model, out) == {"output_norm.weight": [5], "output_norm.bias": [5]}


def test_released_state_of_a_checkpoint_outlasts_its_new_keys(tmp_path):
    """This state was made with --keep-norms, from a folder with these generation settings."""
    model = shutil.copytree(RELEASED / "llama", tmp_path / "llama")
    settings = {"eos_token_id": [0, 7], "temperature": 0.5, "suppress_tokens": [9]}
    (model / "generation_config.json").write_text(json.dumps(settings))
    flags = ["-v", "-t", 1, *SHORT, "--calibrate", RELEASED / "text.txt", model, tmp_path / "out"]
    for args, n_redone in [(["--keep-norms"], 0), ([], 0), (["--rescale-norms"], 15)]:
        shutil.copy(RELEASED / "llama-folder.calibration", tmp_path / "out.calibration")
        assert len(refitted(quern("quantize", *flags, "Q4_0", *args))) == n_redone


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_released_state_of_a_checkpoint_outlasts_the_order_of_its_keys(family, tmp_path):
    state = shutil.copy(RELEASED / f"{family}-folder.calibration", tmp_path)
    flags = ["-v", "-t", 1, *SHORT, "--calibrate", RELEASED / "text.txt", "--state", state]
    types = ["COPY", "--tensor-type", "attn_q=q4_0"]
    assert not refitted(quern("quantize", *flags, RELEASED / family, tmp_path / "out", *types))


def test_state_of_a_checkpoint_serves_with_and_without_its_head(tmp_path):
    folder, out = with_head().save(tmp_path / "model"), tmp_path / "out"
    flags = ["-v", "-t", 1, *SHORT, "--calibrate", RELEASED / "text.txt", folder, out, "Q4_0"]
    flags += ["--state", tmp_path / "state"]
    assert refitted(quern("quantize", "--no-mtp", *flags))
    assert not refitted(quern("quantize", *flags))
    assert "blk.2.nextn.eh_proj.weight" in read_gguf(out)[1]


def test_state_never_replaces_another_file(bench, tmp_path):
    before = bench.text.read_bytes()
    said = bench.run(tmp_path / "out.gguf", "Q4_0", "--state", bench.text, status=1).stderr
    assert b"left alone" in said
    assert b"input" in bench.run(bench.text, "Q4_0", status=2).stderr
    assert bench.text.read_bytes() == before

    with (tmp_path / "out.gguf.calibration").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert b"another calibration" in bench.run(tmp_path / "out.gguf", "Q4_0", status=1).stderr


def test_faults_show_before_the_work(bench, tmp_path):
    def refusal(out, status=1, **options):
        done = bench.run(tmp_path / out, "Q4_0", "-v", status=status, **options)
        assert not refitted(done) and not list(tmp_path.glob("out*"))
        return done.stderr.decode()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30000, 30000))

    broken = gentle()
    broken.tensors["model.layers.1.mlp.down_proj.weight"][3, 4] = np.nan
    assert "row 3, column 4 is NaN" in refusal("out.gguf", model=broken.save(tmp_path / "nan"))
    assert "No such file" in refusal("missing/out.gguf")
    assert "too large" in refusal("out.gguf", preexec_fn=limit)
    recipe = ["--save-recipe", tmp_path / "out.calibration"]
    assert b"holds the work" in bench.run(tmp_path / "out", "Q4_0", *recipe, status=2).stderr
    assert "directory" in refusal("out.gguf", text=tmp_path)
    assert "128" in refusal("out.gguf", text="-", stdin=b"too short")


def test_a_dry_run_refuses_what_the_real_one_would(bench, finished, tmp_path):
    def refusal(*args, **options):
        dry, real = (bench.run(out, *args, *f, status=None, **options) for f in (["--dry-run"], []))
        assert dry.returncode == real.returncode != 0 and dry.stderr == real.stderr
        return dry.stderr.decode()

    out, state = tmp_path / "out.gguf", tmp_path / "out.gguf.calibration"
    broken = gentle()
    broken.tensors["model.layers.1.mlp.down_proj.weight"][3, 4] = np.nan
    assert "is NaN" in refusal("Q4_0", model=broken.save(tmp_path / "nan"))
    assert "OUT too" in refusal("Q4_0", "--state", out)
    assert "No such file" in refusal("Q4_0", "--state", tmp_path / "missing/state")
    state.write_text("notes")
    assert "left alone" in refusal("Q4_0") and "left alone" in refusal("--bpw", 6)

    state.write_bytes(finished[1])
    bench.run(out, "Q4_0", "--dry-run", text=bench.other)
    assert state.read_bytes() == finished[1] and not out.exists()


@pytest.mark.skipif(SANITIZED, reason="a sanitizer's own tables pass any such limit")
@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
@pytest.mark.parametrize("threads", [1, 3])
def test_too_little_memory_shows_before_the_work(bench, finished, kind, threads, tmp_path):
    """OpenBLAS never returns if it cannot map a buffer, which the limit on CPU time would show."""

    def limit(mib):
        resource.setrlimit(kind, (mib << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    out, n_refused = tmp_path / "out.gguf", 0
    for mib in range(100, 2000, 24):
        options = {"threads": threads, "status": None, "preexec_fn": partial(limit, mib)}
        done = bench.run(out, "Q3_K_M", "-v", **options)
        if not done.returncode:
            break
        assert done.returncode == 1 and not refitted(done) and not list(tmp_path.iterdir())
        assert re.search(rb"out of memory|starting \d threads", done.stderr)
        n_refused += 1
    assert n_refused and out.read_bytes() == finished[0]


@pytest.fixture
def on_small_disk(bench, tmp_path):
    """Calibrates on a file system of the run's own that starts with `seeds`."""
    disk = tmp_path / "disk"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=$0 none "$1" && cd "$1" && cp -r ../seeds/. . && shift && '
    script += 'TMPDIR=. "$@" >stdout'
    trial = ["unshare", "-rm", "mount", "-t", "tmpfs", "none", disk]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs to mount a file system in a namespace")
    (tmp_path / "seeds").mkdir()

    def run(size, *args, out="out"):
        words = ["unshare", "-rm", "sh", "-c", script, int(size), disk]
        words += [BUILD / "quern-quantize", "-v", "-t", 1, *SHORT, "--calibrate", bench.text]
        words += ["--text-share", 1, bench.model, out, *args]
        return subprocess.run(list(map(str, words)), capture_output=True)

    return run


def test_state_and_output_have_to_fit_together(on_small_disk, finished, tmp_path):
    output, state = map(len, finished)
    for args in (["Q3_K_M"], ["--size", output], ["Q3_K_M", "--dry-run"]):
        done = on_small_disk(output + state / 2, *args)
        assert done.returncode == 1 and b"calibrating" not in done.stderr
        assert b"No space left" in done.stderr and b"beside the calibration's state" in done.stderr
    done = on_small_disk(output + state / 2, "Q3_K_M", out="-")
    assert done.returncode == 1 and b"No space left" in done.stderr and not refitted(done)
    assert on_small_disk(output + state / 2, "Q3_K_M", "--state", tmp_path / "s").returncode == 0

    enough = output + state + 4 * resource.getpagesize()
    assert on_small_disk(enough, "Q3_K_M").returncode == 0
    (tmp_path / "seeds/out.calibration").write_bytes(finished[1][: state * 3 // 4])
    resumed = on_small_disk(enough, "Q3_K_M")
    assert resumed.returncode == 0 and 0 < len(refitted(resumed)) < 15
    # The work for other types stays in the file, and takes up its room.
    other = on_small_disk(enough, "Q4_0")
    assert other.returncode == 1 and b"No space left" in other.stderr and not refitted(other)


@pytest.mark.parametrize(
    "args, message",
    [
        (["--bpw", 4], "needs --calibrate"),
        (["Q4_0", "--chunks", 4], "needs --calibrate"),
        (["Q4_0", "--rescale-norms"], "needs --calibrate"),
        (["--calibrate", "TEXT", "--bpw", 4, "Q4_0"], "an option chooses the types"),
        (["--calibrate", "TEXT", "--bpw", 4, "--size", "1G"], "only one"),
        (["--calibrate", "TEXT", "--imatrix", "x", "Q4_0"], "only one"),
        (["--calibrate", "TEXT", "-c", 64, "F16"], "no tensor gets a new quantized type"),
        (["--calibrate", "TEXT", "--bpw", 1.5], "at least 2.60"),
        (["--calibrate", "TEXT", "-c", 512, "Q4_0"], "at most 256"),
        *[(["--calibrate", "TEXT", "--size", s], "not a size") for s in ["4x", "-1", "0", "1.2.3"]],
    ],
)
def test_bad_usage(bench, args, message, tmp_path):
    args = [bench.text if word == "TEXT" else word for word in args]
    done = quern("quantize", bench.model, tmp_path / "out.gguf", *args, status=2)
    assert message in done.stderr.decode()
