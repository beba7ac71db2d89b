"""quern-quantize --calibrate, --bpw and --size."""

import fcntl
import gzip
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import BUILD, ROOT, SANITIZED, missing, need_program, quern
from encoder import Encoder, results, unit
from families import CALIBRATION, families_for
from quant_files import dequantized, llama, planned, read_gguf, with_prediction_block, write_gguf

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
SHORT = ["-c", 64, "--chunks", 12]
DOWN = "blk.0.ffn_down.weight"
RELEASED = ROOT / "tests/released/0.1.0"


@pytest.fixture(scope="module", autouse=True)
def built_with_openblas():
    if "QN_HAVE_OPENBLAS 1" not in (BUILD / "config.h").read_text():
        missing("a build with OpenBLAS")


def words(count, seed):
    known = "the mill grinds thin grain in wind and water turns a stone".split()
    return " ".join(random.Random(seed).choices(known, k=count))


def gentle(model_type="llama", **settings):
    """With weights small enough that errors add up, as in a trained model."""
    model = Checkpoint(model_type, **settings)
    for values in model.tensors.values():
        values /= 4 if values.ndim > 1 else 1
    return model


class Bench:
    """A model, a text to calibrate it on, and another to judge by."""

    def __init__(self, folder, model):
        self.checkpoint = model.save(folder / "checkpoint")
        self.model, self.text, self.other = (folder / n for n in ["f32.gguf", "a.txt", "b.txt"])
        quern("convert", self.checkpoint, "-o", self.model)
        self.text.write_text(words(260, 1))
        self.other.write_text(words(260, 2))

    def run(self, out, *args, model=None, text=None, threads=1, **options):
        flags = ["-t", threads, *SHORT, "--calibrate", text or self.text]
        return quern("quantize", *flags, model or self.model, out, *args, **options)

    def make(self, out, *args, **options):
        assert self.run(out, "-q", *args, **options).stderr == b""
        return out.read_bytes()

    def plain(self, out, *args):
        quern("quantize", "-t", 1, self.model, out, *args)
        return out

    def divergences(self, *paths):
        models = [word for path in paths for word in ("-m", path)]
        flags = ["-t", 1, "-c", 64, "--chunks", 6, "--json", "--base", self.model]
        lines = quern("perplexity", *flags, "-f", self.other, *models).stdout.splitlines()
        return [json.loads(line)["kld_mean"] for line in lines]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("calibrate"), gentle())


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows fit every type, and its matrices take several tiles."""
    model = gentle(**WIDE | {"intermediate_size": 512})
    return Bench(tmp_path_factory.mktemp("wide"), model)


@pytest.fixture(scope="module")
def finished(bench):
    """A calibrated file, and the state that it was made with."""
    out, state = bench.model.with_name("done.gguf"), bench.model.with_name("done.state")
    return bench.make(out, "Q3_K_M", "--state", state), state.read_bytes()


def types_of(report):
    return {tensor["name"]: tensor["type"] for tensor in report["tensors"]}


def refitted(done):
    return re.findall(r"(\S+): [\d.]+ of the error", done.stderr.decode())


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


def changed_vectors(model, path):
    before, after = dequantized(model), dequantized(path)
    moved = {n: np.flatnonzero(x != after[n]).tolist() for n, x in before.items() if x.ndim == 1}
    return {name: places for name, places in moved.items() if places}


def logits_of(path, text, scratch, *args):
    flags = ["-t", 1, "-n", 0, "--logits", scratch / "logits.npy", *args]
    quern("generate", "-m", path, "-p", text.read_text()[:100], *flags)
    return np.load(scratch / "logits.npy")


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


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


def test_rescaling_tames_an_outlier_on_request(outlier):
    bench, default, rescaled, _ = outlier
    tamed, kept = bench.divergences(rescaled, default)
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


# Budgets


@pytest.fixture(scope="module")
def choose(bench):
    """Reports on a budget without writing. The state keeps the measurements between calls."""
    flags = ["--state", bench.model.with_name("survey.state"), "--dry-run", "--no-errors", "--json"]
    return lambda *args: json.loads(bench.run("unused.gguf", *flags, *args).stdout)


def test_budgets_are_nearly_filled_and_never_passed(choose):
    for bits in [4.6, 5.5, 7]:
        assert bits - 0.05 < choose("--bpw", bits)["bpw"] <= bits
    for text, size in {"70000": 70000, "0.08MB": 80000, "90KiB": 92160}.items():
        assert size * 0.98 < choose("--size", text)["size"] <= size
    assert choose("--size", "150K", "--override-kv", "general.alignment=int:4096")["size"] <= 150000
    assert set(types_of(choose("--size", "1G")).values()) == {"f16", "f32"}


def test_the_least_size_is_named_and_can_be_had(bench, choose, tmp_path):
    said = bench.run(tmp_path / "out.gguf", "--size", 1000, status=2).stderr.decode()
    least = int(re.search(r"at least (\d+) bytes", said)[1])
    bench.run(tmp_path / "out.gguf", "--size", least - 1, status=2)
    assert choose("--size", least)["size"] == least
    assert not list(tmp_path.iterdir())


def test_options_for_types_win_over_a_budget(choose):
    report = choose("--bpw", 6, "--tensor-type", "ffn_down=q8_0", "--output-tensor-type", "q4_0")
    assert report["bpw"] <= 6
    assert (types_of(report)[DOWN], types_of(report)["output.weight"]) == ("q8_0", "q4_0")


def test_bits_go_where_they_matter(tmp_path):
    model = gentle(**WIDE)
    model.tensors["model.layers.0.self_attn.o_proj.weight"] /= 64
    bench = Bench(tmp_path, model)
    preset, fitted, recipe = (tmp_path / name for name in ["preset.gguf", "fit.gguf", "types.json"])
    size = len(bench.make(preset, "Q4_K_S"))
    written = bench.make(fitted, "--size", size, "--save-recipe", recipe)
    assert len(written) <= size
    types = json.loads(recipe.read_text())["tensors"]
    assert types["blk.0.attn_q.weight"] == types["blk.0.attn_k.weight"] == "iq2_xxs"
    assert types["token_embd.weight"] in ["q5_K", "q6_K", "q8_0"]
    ours, theirs = bench.divergences(fitted, preset)
    assert ours < 0.6 * theirs


def test_an_encoder_fits_a_budget(tmp_path):
    bench, out = Bench(tmp_path, Encoder()), tmp_path / "out.gguf"
    size = bench.plain(out, "Q8_0").stat().st_size * 9 // 10
    flags = ["-q", "-t", 1, "-c", 32, "--chunks", 4, "--calibrate", bench.text, "--size", size]
    quern("quantize", *flags, bench.model, out)
    assert size * 0.95 < out.stat().st_size <= size
    ours, exact = (results(m, [words(9, 3)], "--pooling", "mean")[0] for m in (out, bench.model))
    assert unit(ours) @ unit(exact) > 0.99


def test_a_tensor_that_quern_never_uses_counts_as_an_average_one(wide, tmp_path):
    keys, tensors = gguf_file.read(wide.model)
    spare = gguf_file.random_tensor("blk.1.ffn_up.weight", 256, 256)
    keys |= {"llama.block_count": ("u32", 2), "llama.nextn_predict_layers": ("u32", 1)}
    for tensor in tensors:
        tensor.offset = None
    model = gguf_file.write(tmp_path / "spare.gguf", keys, [*tensors, spare])
    done = wide.run("unused", "--bpw", 6, "--dry-run", "--no-errors", "--json", model=model)
    assert types_of(json.loads(done.stdout))[spare.name] in ["q5_K", "q6_K", "q8_0"]


# Interruptions


def test_a_killed_run_goes_on_to_the_same_bytes(bench, finished, tmp_path):
    out, state = tmp_path / "out.gguf", tmp_path / "out.gguf.calibration"
    out.write_bytes(b"old")
    flags = ["-v", "-t", 1, *SHORT, "--calibrate", bench.text, bench.model, out, "Q3_K_M"]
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
        words += [bench.model, out, *args]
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
        (["--calibrate", "TEXT", "--bpw", 1.5], "at least 4."),
        (["--calibrate", "TEXT", "-c", 512, "Q4_0"], "at most 256"),
        *[(["--calibrate", "TEXT", "--size", s], "not a size") for s in ["4x", "-1", "0", "1.2.3"]],
    ],
)
def test_bad_usage(bench, args, message, tmp_path):
    args = [bench.text if word == "TEXT" else word for word in args]
    done = quern("quantize", bench.model, tmp_path / "out.gguf", *args, status=2)
    assert message in done.stderr.decode()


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
    flags = ["--llama", Path(need_program("llama-imatrix")).parent, "--work", tmp_path / "work"]
    flags += ["--calibration", bench.text, "--text", f"words={bench.other}", "--judged", 1]
    flags += ["--presets", "Q4_0", "--bits", 5, "--threads", 1, "--svg", tmp_path / "plot.svg"]
    flags += ["--variant", "Q4_0 --rescale-norms --output-tensor-type q5_1"]
    command = [sys.executable, ROOT / "scripts" / "compare-calibration", *map(str, flags), model]
    table = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    variant = "Q4_0 `--rescale-norms --output-tensor-type q5_1`"
    assert [row[1] for row in rows] == ["Q4_0", "`--bpw 5`", variant]
    assert all(float(row[-2]) > 0 and float(row[-1]) < 0.8 for row in rows)
    assert "a&lt;b, words" in (tmp_path / "plot.svg").read_text()
