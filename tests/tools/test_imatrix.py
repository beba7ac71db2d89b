"""quern-imatrix, against numpy and against llama.cpp."""

import gzip
import json
import os
import re
import resource

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import quern
from families import FAMILIES
from quant_files import (
    llama,
    planned,
    random_means,
    read_gguf,
    read_imatrix,
    tiny_llama,
    with_prediction_block,
    write_gguf,
    write_imatrix,
)

LENGTH = 40
TEXT = b" ".join(b"the %d thin things, in \xc3\xa9 or %x;" % (i**3, 7**i) for i in range(6))
NAMES = {
    "self_attn.q": "attn_q",
    "self_attn.k": "attn_k",
    "self_attn.v": "attn_v",
    "self_attn.o": "attn_output",
    "mlp.gate": "ffn_gate",
    "mlp.up": "ffn_up",
    "mlp.down": "ffn_down",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Checkpoint().save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def run(model, out, *args, text=TEXT, **options):
    flags = ["-f", "-", "-c", LENGTH, "-t", 1, "-ctk", "f32", "-ctv", "f32"]
    return quern("imatrix", "-m", model, "-o", out, *flags, *args, stdin=text, **options)


def failure(*args, status=1, **options):
    done = quern("imatrix", *args, status=status, **options)
    assert done.stdout == b""
    return done.stderr.decode()


def assert_close(ours, theirs, tolerance):
    assert sorted(ours) == sorted(theirs)
    for name, (sums, counts) in theirs.items():
        assert np.array_equal(ours[name][1], counts), name
        assert np.allclose(ours[name][0], sums, rtol=tolerance, atol=0), name


class Spy:
    """A matrix that sums the squares of what it multiplied last."""

    __array_ufunc__ = None

    def __init__(self, matrix):
        self.matrix, self.T, self.sums = matrix, self, 0

    def __rmatmul__(self, rows):
        self.sums = np.square(rows).sum(0)
        return rows @ self.matrix.T


def test_sums_are_those_of_each_matrix_s_inputs(model, out):
    checkpoint = Checkpoint()
    w = {name.removeprefix("model."): x.astype(float) for name, x in checkpoint.tensors.items()}
    names = {"lm_head.weight": "output.weight"}
    for i in range(checkpoint.config["num_hidden_layers"]):
        names |= {f"layers.{i}.{a}_proj.weight": f"blk.{i}.{b}.weight" for a, b in NAMES.items()}
    w |= {name: Spy(w[name]) for name in names}
    ids = json.loads(quern("tokenize", "-m", model, "--ids", stdin=TEXT).stdout)
    sums = dict.fromkeys(names, 0)
    for start in (0, LENGTH):
        checkpoint.run_decoder(w, ids[start : start + LENGTH])
        sums = {name: sums[name] + w[name].sums for name in names}
    expected = {ours: (sums[name], [[2 * LENGTH]]) for name, ours in names.items()}

    done = run(model, out, "--chunks", 2, "--process-output")
    assert done.stdout == f"{out}: {len(names)} tensors, from 2 chunks of 40 tokens\n".encode()
    assert done.stderr == b""
    assert_close(read_imatrix(out), expected, 1e-4)
    run(model, out, "--chunks", 2)
    del expected["output.weight"]
    assert_close(read_imatrix(out), expected, 1e-4)


def test_bytes_depend_on_nothing_but_the_model_and_the_text(model):
    expected = run(model, "-").stdout
    assert run(model, "-", "-t", 3, "-ub", 7, "--isa", "scalar").stdout == expected
    assert run(model, "-", text=gzip.compress(TEXT)).stdout == expected


@pytest.mark.parametrize("kind", ["gguf", "dat"])
def test_parts_merge_into_the_whole(model, out, tmp_path, kind):
    whole, first, rest = (tmp_path / name for name in ("whole", "first", "rest"))
    run(model, whole, "--chunks", 3)
    run(model, first, "--chunks", 1, "--output-format", kind)
    run(model, rest, "--from-chunk", 1, "--chunks", 2)
    quern("imatrix", "--in-file", rest, "--in-file", first, "-o", out)
    assert_close(read_imatrix(out), read_imatrix(whole), 1e-6)
    assert read_gguf(out)[0]["imatrix.chunk_count"] == 3
    run(model, out, "--in-file", first, "--from-chunk", 1, "--chunks", 2)
    assert_close(read_imatrix(out), read_imatrix(whole), 1e-6)


def test_the_old_format_merges_into_each_expert(out, tmp_path):
    means = np.arange(12.0).reshape(3, 4)
    new = write_imatrix(tmp_path / "m.gguf", {"a": means}, count=10)
    old = write_imatrix(tmp_path / "m.dat", {"a": means + 1})
    for files in [(new, old), (old, new)]:
        quern("imatrix", "-c", 10, "-o", out, *(f"--in-file={path}" for path in files))
        assert_close(read_imatrix(out), {"a": (30 * means + 20, [[30]] * 3)}, 0)


def test_files_of_other_models_are_refused(model, out, tmp_path):
    name = "blk.0.ffn_up.weight"
    a, b = (write_imatrix(tmp_path / f"{n}.gguf", {name: np.ones(n)}) for n in (5, 6))
    assert f"{b}: entry {name}: has 1 x 6" in failure("--in-file", a, "--in-file", b, "-o", out)
    assert f"no tensor {name} with 5 columns" in failure("--in-file", a, "-m", model, "-o", out)
    assert not out.exists()


def test_a_cut_file_is_incomplete(out, tmp_path):
    path = write_imatrix(tmp_path / "m.dat", {"a": np.ones(2), "b": np.ones(1)})
    data = path.read_bytes()
    optional = [len(data) - 12, len(data) - 8]  # old writers stop there
    for size in range(1, len(data)):
        path.write_bytes(data[:size])
        done = quern("imatrix", "--in-file", path, "-o", out, status=int(size not in optional))
        assert size in optional or b"incomplete" in done.stderr


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda path: path.write_bytes(b""), "an empty file"),
        (lambda path: path.write_bytes(b"version https://git-lfs"), "a Git LFS pointer"),
        (lambda path: path.write_bytes(TEXT), "not a sound importance matrix"),
        (tiny_llama, "not an importance matrix"),
        (lambda path: write_gguf(path, {}, {"a.in_sum2": np.ones(2, "f4")}), "a.counts is missing"),
    ],
)
def test_other_files_are_told_apart(out, tmp_path, make, said):
    make(tmp_path / "m")
    assert said in failure("--in-file", tmp_path / "m", "-o", out)


def test_no_input_is_replaced(model, tmp_path):
    text, old = tmp_path / "text", tmp_path / "old"
    text.write_bytes(TEXT)
    run(model, old)
    for path in (text, old, model / "model.safetensors", model / "tokenizer.json"):
        before = path.read_bytes()
        os.link(path, hard := tmp_path / f"{path.name}.hard")
        os.symlink(path, soft := tmp_path / f"{path.name}.soft")
        for out in (path, hard, soft):
            assert "input" in failure("-m", model, "-f", text, "-c", 8, "--in-file", old, "-o", out)
            assert out.read_bytes() == before


def test_a_directory_is_not_an_empty_text(model, out, tmp_path):
    assert "Is a directory" in failure("-m", model, "-f", tmp_path, "-o", out)


def test_a_size_limit_leaves_the_old_output(model, out, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    out.write_bytes(b"old")
    assert b"File too large" in run(model, out, status=1, preexec_fn=limit).stderr
    assert out.read_bytes() == b"old" and list(tmp_path.iterdir()) == [out]


def test_faults_leave_no_output(model, out, tmp_path):
    assert b"40" in run(model, out, text=b"short", status=1).stderr
    broken = Checkpoint()
    broken.tensors["model.layers.0.mlp.up_proj.weight"][3, 4] = np.inf
    broken = broken.save(tmp_path / "broken")
    assert b"blk.0.ffn_down.weight is not finite" in run(broken, out, status=1).stderr
    assert b"No such file" in run(broken, tmp_path / "no" / "out", status=1).stderr
    assert not out.exists()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("-m a", "-f"),
        ("-f a", "-m"),
        ("--in-file a --chunks 2", "--chunks"),
        ("--in-file a -m a --lora a", "--lora"),
        ("-m a -f a --chunks 0", "--chunks"),
        ("--in-file a -o - --json", "--json"),
        ("-m a -f a -o - -ofreq 2", "--output-frequency"),
        ("-m a -f a --show-statistics", "--in-file"),
        ("--in-file a --ppl", "--ppl"),
    ],
)
def test_bad_usage_is_named(arguments, named):
    assert named in failure(*arguments.split(), status=2)


def test_flags_for_a_run_are_named_when_nothing_runs(out, tmp_path):
    path = write_imatrix(tmp_path / "m.gguf", {"a": np.ones(2)})
    assert b"-ctk: no effect" in quern("imatrix", "--in-file", path, "-o", out, "-ctk=f32").stderr


def test_commas_part_the_names_of_files(out, tmp_path):
    for name in ["a", "b", "c,d"]:
        write_imatrix(tmp_path / name, {name: np.ones(2)})
    quern("imatrix", "--in-file", "a,b", "--in-file", "c,d", "-o", out, cwd=tmp_path)
    assert sorted(read_imatrix(out)) == ["a", "b", "c,d"]
    assert "same file" in failure("--in-file", "a,b", "-o", "b", cwd=tmp_path)


def test_ppl_is_that_of_the_chunks_that_ran(model, out):
    def loss(*flags):
        return np.log(json.loads(run(model, out, "--ppl", "--json", *flags).stdout)["ppl"])

    flags = ["-f", "-", "-c", LENGTH, "--chunks", 2, "-ctk", "f32", "-ctv", "f32"]
    line = quern("perplexity", model, *flags, stdin=TEXT).stdout
    assert run(model, out, "--ppl", "--chunks", 2).stdout.startswith(line)
    halves = loss("--chunks", 1), loss("--chunk", 1, "--chunks", 1)
    assert np.mean(halves) == pytest.approx(loss("--chunks", 2))


# Saves during a run


@pytest.mark.parametrize("kind", ["gguf", "dat"])
def test_each_copy_is_the_file_of_a_shorter_run(model, out, tmp_path, kind):
    out.write_text("old")
    flags = ["--output-format", kind, "--chunks"]
    assert run(model, out, *flags, 3, "--save-frequency", 1, "-ofreq", 1).stderr == b""
    names = [out.name, *(f"{out.name}.at_{n}" for n in (1, 2, 3))]
    assert sorted(os.listdir(tmp_path)) == names
    for name, chunks in zip(names, [3, 1, 2, 3], strict=True):
        assert (tmp_path / name).read_bytes() == run(model, "-", *flags, chunks).stdout


def test_a_run_that_fails_keeps_its_save_and_every_older_file(model, out, tmp_path):
    broken = Checkpoint()
    broken.tensors["model.embed_tokens.weight"][broken.tokenizer["model"]["vocab"]["Z"]] = np.nan
    broken = broken.save(tmp_path / "broken")
    text = b"x" * 3 * LENGTH + b"Z" * LENGTH
    run(broken, out, text=text, status=1)
    assert not out.exists()
    expected = {}
    for suffix, chunks in [("", 2), (".partial_1", 3), (".partial_2", 2)]:
        run(broken, out, "-ofreq", chunks, text=text, status=1)
        expected[out.name + suffix] = run(model, "-", "--chunks", chunks, text=text).stdout
        assert {path.name: path.read_bytes() for path in tmp_path.glob("out*")} == expected

    more = ["--in-file", f"{out}.partial_1", "--chunk", 3, "-ofreq", 1, "--save-frequency", 2]
    run(model, out, *more, text=text)
    run(model, tmp_path / "whole", text=text)
    for path in [out, tmp_path / f"{out.name}.at_4"]:
        assert_close(read_imatrix(path), read_imatrix(tmp_path / "whole"), 1e-6)


def test_a_copy_that_cannot_be_written_costs_neither_an_input_nor_the_run(model, out, tmp_path):
    text = tmp_path / f"{out.name}.at_1"
    text.write_bytes(TEXT)
    flags = ["-m", model, "-f", text, "-c", LENGTH, "-o", out, "--save-frequency", 1]
    assert b"same file as an input" in quern("imatrix", *flags, status=1).stderr
    assert text.read_bytes() == TEXT and read_imatrix(out)


# Statistics


def test_statistics_match_numpy(tmp_path):
    rng = np.random.default_rng(0)
    sizes = {"blk.0.a": 50, "blk.1.a": 50, "blk.1.b": 20, "blk.2.b": 30, "output": 1}
    means = {f"{name}.weight": rng.random(size) ** 8 for name, size in sizes.items()}
    path = write_imatrix(tmp_path / "m.gguf", means)
    done = quern("imatrix", "--in-file", path, "--show-statistics", "--json", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert os.listdir(tmp_path) == [path.name] and len(found["tensors"]) == len(means)
    first, second = means["blk.0.a.weight"], means["blk.1.a.weight"]
    cosine = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    for tensor in found["tensors"]:
        x = means[tensor["name"]]
        entropy = -(x / x.sum() * np.log2(x / x.sum())).sum()
        expected = {"n": x.size, "sum": x.sum(), "min": x.min(), "max": x.max(), "mean": x.mean()}
        expected |= {"stddev": x.std(), "active": (x > 1e-5).mean(), "entropy": entropy}
        expected |= {"zd": (x - x.mean() > x.std()).mean(), "cossim": cosine * (x is second)}
        assert {key: tensor[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert [layer["layer"] for layer in found["layers"]] == [0, 1, 2]
    assert found["layers"][1]["cossim"] == pytest.approx(cosine * 50 / 70)


def test_statistics_leave_out_unreached_experts(out, tmp_path):
    run(Checkpoint("mixtral").save(tmp_path / "model"), out, "--chunks", 1, "-c", 1)
    entries = read_imatrix(out)
    assert any(0 in counts for _, counts in entries.values())
    text = quern("imatrix", "--in-file", out, "--show-statistics").stdout.decode()
    _, *rows = (line.split() for line in text.partition("\n\n")[0].splitlines())
    assert len(rows) == len(entries)
    assert rows == sorted(rows, key=lambda row: (row[1], -float(row[2])))
    for layer, role, total, *_, count, _, _, _, _ in rows:
        sums, counts = entries[f"blk.{layer}.{role}.weight"]
        assert int(count) == np.size(sums) * np.mean(counts)
        assert float(total) == pytest.approx(np.sum(sums), abs=0.006)


# What no run reaches


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_quantizes_with_its_own_matrix(family, out, tmp_path):
    model = Checkpoint(family).save(tmp_path / "model")
    run(model, out, "--chunks", 1)
    assert "q4_0" in planned(model, "Q4_0", "--imatrix", out).values()


def unweighted(model, imatrix):
    """The layers' tensors that are quantized without importance."""
    done = quern("quantize", model, "Q4_0", "--imatrix", imatrix, "--dry-run", "--json")
    assert done.stderr == b""
    tensors = [t for t in json.loads(done.stdout)["tensors"] if t["name"].startswith("blk.")]
    return {t["name"] for t in tensors if t["error"] and t["weighted_error"] is None}


@pytest.mark.parametrize("kind", ["gguf", "dat"])
def test_a_prediction_block_needs_no_entries(model, out, tmp_path, kind):
    quern("convert", model, "-o", tmp_path / "plain.gguf")
    model = with_prediction_block(tmp_path / "plain.gguf", tmp_path / "mtp.gguf")
    run(model, out, "--output-format", kind)
    block = {f"blk.2.{name}.weight" for name in [*NAMES.values(), "nextn.eh_proj"]}
    assert unweighted(model, out) == block

    # Nor does it where quern cannot run the model. The layers before it still do.
    keys, tensors = gguf_file.read(model)[0], read_gguf(model)[1]
    keys = {name.replace("llama.", "other."): value for name, value in keys.items()}
    other = write_gguf(tmp_path / "other.gguf", keys | {"general.architecture": "other"}, tensors)
    assert unweighted(other, out) == block
    means = {n: x for n, x in random_means(model).items() if n.startswith("blk.0.")}
    partial = write_imatrix(tmp_path / "partial.gguf", means)
    for path in (model, other):
        done = quern("quantize", path, "Q4_0", "--imatrix", partial, status=1)
        assert re.search(rb"lacks tensor blk\.1\.\S+ and 6 more", done.stderr)


def test_the_keys_of_a_layer_that_shares_a_cache_need_no_entry(out, tmp_path):
    path = tmp_path / "model.gguf"
    quern("convert", Checkpoint("gemma4_text").save(tmp_path / "model"), "-o", path)
    keys, tensors = gguf_file.read(path)[0], read_gguf(path)[1]
    unused = {f"blk.2.attn_{x}.weight": tensors[f"blk.0.attn_{x}.weight"] for x in "kv"}
    path = write_gguf(tmp_path / "full.gguf", keys, tensors | unused)
    run(path, out)
    assert unweighted(path, out) == set(unused)


# Experts


def tied_mixture(folder):
    """Its four experts always tie, so the first two are chosen."""
    model = Checkpoint("mixtral")
    for name, values in model.tensors.items():
        values *= not name.endswith("moe.gate.weight")
    return model.save(folder)


@pytest.mark.parametrize("kind", ["gguf", "dat"])
def test_unreached_experts_are_reported_and_still_quantized(out, tmp_path, kind):
    model = tied_mixture(tmp_path / "model")
    done = run(model, out, "--chunks", 1)
    assert b"blk.0.ffn_down_exps.weight: 2 of 4 experts never reached: 2 3\n" in done.stdout
    assert b"never reached" in done.stderr
    entries = json.loads(run(model, out, "--chunks", 1, "--json", "--output-format", kind).stdout)[
        "entries"
    ]
    for entry in entries:
        expected = ([40, 40, 0, 0], [2, 3]) if "exps" in entry["name"] else ([40], [])
        assert (entry["counts"], entry["unreached"]) == expected
    report = quern("quantize", model, "Q4_0", "--dry-run", "--json", "--imatrix", out).stdout
    experts = [t for t in json.loads(report)["tensors"] if "exps" in t["name"]]
    assert experts and all(t["error"] < 0.1 and t["weighted_error"] < 0.1 for t in experts)


# llama.cpp


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_files_are_exchanged_with_llama_cpp(tmp_path, out, family):
    folder, model, text = (tmp_path / name for name in ("folder", "model.gguf", "text"))
    Checkpoint(family).save(folder)
    quern("convert", folder, "-o", model, "--type", "f32")
    text.write_bytes(TEXT)
    flags = ["-m", model, "-f", text, "-c", LENGTH, "--chunks", 2, "-t", 1, "--no-ppl"]
    flags += ["-ctk", "f32", "-ctv", "f32"]
    for kind in ("gguf", "dat"):
        ours, theirs = tmp_path / f"ours.{kind}", tmp_path / f"theirs.{kind}"
        quern("imatrix", *flags, "--output-format", kind, "-o", ours)
        llama("imatrix", *flags, "--output-format", kind, "-o", theirs, "-fa", "off")
        log = llama("quantize", "--imatrix", ours, model, out, "Q4_0", 1).stderr
        assert "did not find weights for blk" not in log
        read = []
        for path in (ours, theirs):
            quern("imatrix", "--in-file", path, "-o", out)
            read.append(read_imatrix(out))
        assert_close(*read, 0.01)
