"""quern-perplexity against numpy, and against llama-perplexity and its files."""

import gzip
import json
import os
import random
import re
import resource
import shutil
import struct
import subprocess
import zlib
from itertools import combinations
from xml.etree import ElementTree

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import BUILD, STAND_INS, need_data, need_model, need_program, peak_memory, quern

LENGTH, CHUNKS = 64, 4  # llama-perplexity sums up only 100 positions or more
EXACT = ["-ctk", "f32", "-ctv", "f32"]


def words(count, seed=0):
    rng = random.Random(seed)
    return " ".join(rng.choices(["the", "mill", "grinds", "thin", "grain", "in"], k=count))


def run(*args, **options):
    return quern("perplexity", "-t", 1, *args, **options)


def figures(*args, **options):
    return [json.loads(line) for line in run("--json", *args, **options).stdout.splitlines()]


def refusal(*args, status=1, **options):
    done = run(*args, status=status, **options)
    assert done.stdout == b""
    return done.stderr.decode()


class Files:
    """A base, a model that is a little off it, a text, and the base's logits in both formats."""

    def __init__(self, folder):
        self.models = [Checkpoint(), Checkpoint()]
        self.models[1].tensors["model.norm.weight"][::2] *= 1.1
        self.base, self.near = folder / "base.gguf", folder / "near.gguf"
        for model, path in zip(self.models, [self.base, self.near], strict=True):
            model.tensors["lm_head.weight"] *= 3  # so that some tokens fall below the cutoff
            quern("convert", model.save(folder / path.stem), "-o", path)
        self.text = folder / "text.txt"
        self.text.write_text(words(120) + "\n")
        self.long_text = folder / "long.txt"
        self.long_text.write_text(words(160))
        self.flags = ["-f", self.text, "-c", LENGTH, "--chunks", CHUNKS]
        self.saved = {name: folder / f"{name}.logits" for name in ["quern", "llama"]}
        for name, path in self.saved.items():
            run(self.base, *self.flags, *EXACT, "--save-all-logits", path, "--logits-format", name)

    def chunks(self):
        ids = quern("tokenize", "-m", self.base, "--ids", "-p", self.text.read_text()[:-1]).stdout
        return np.array(json.loads(ids)[: CHUNKS * LENGTH]).reshape(CHUNKS, LENGTH)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("perplexity"))


def log_probabilities(model, chunks):
    """At each scored position, and for the token that follows it."""
    x = np.concatenate([model.logits(ids)[LENGTH // 2 : -1] for ids in chunks])
    x -= np.log(np.exp(x).sum(-1, keepdims=True))
    return x, x[np.arange(len(x)), chunks[:, LENGTH // 2 + 1 :].ravel()]


def standard_error(x):
    return x.std() / np.sqrt(len(x) - 1)


def test_figures_match_numpy(files):
    (p, p_next), (q, q_next) = (log_probabilities(m, files.chunks()) for m in files.models)
    assert 0.05 < (p <= -16).mean() < 0.95
    kld = np.where(p > -16, np.exp(p) * (p - q), 0).sum(-1)
    change = np.exp(q_next) - np.exp(p_next)
    (found,) = figures("-m", files.near, "--base", files.base, *files.flags, *EXACT)
    expected = {
        "n_scored": CHUNKS * (LENGTH // 2 - 1),
        "ppl": np.exp(-q_next.mean()),
        "ppl_error": np.exp(-q_next.mean()) * standard_error(q_next),
        "base_ppl": np.exp(-p_next.mean()),
        "ln_ppl_ratio": (p_next - q_next).mean(),
        "kld_mean": kld.mean(),
        "kld_error": standard_error(kld),
        "same_top": (p.argmax(-1) == q.argmax(-1)).mean(),
        "delta_p_mean": change.mean(),
        "delta_p_rms": np.sqrt(np.square(change).mean()),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=2e-4)
    assert found["ln_ppl_correlation"] == pytest.approx(np.corrcoef(p_next, q_next)[0, 1], 1e-5)
    for percent, value in found["delta_p_percentiles"].items():
        assert value == pytest.approx(np.percentile(change, float(percent)), rel=1e-3, abs=1e-6)
    assert len(found["kld_percentiles"]) == 11
    for percent, value in found["kld_percentiles"].items():
        assert value == pytest.approx(np.percentile(kld, float(percent)), rel=1e-3, abs=1e-6)


def test_a_stride_scores_the_end_of_overlapping_chunks(files):
    ids = quern("tokenize", "-m", files.base, "--ids", "-f", files.long_text).stdout
    ids, losses = np.array(json.loads(ids)), []
    for start in range(0, len(ids) - 256, 100):
        x = files.models[0].logits(ids[start : start + 256])[-101:-1]
        x -= np.log(np.exp(x).sum(-1, keepdims=True))
        losses.append(-x[np.arange(100), ids[start + 156 : start + 256]].mean())
    flags = [files.base, "-f", files.long_text, "-c", 200, "--ppl-stride", 100, *EXACT]
    running = re.findall(rb"\[\d+\]([\d.]+),", run(*flags).stdout)
    expected = np.exp(np.cumsum(losses) / np.arange(1, len(losses) + 1))
    assert len(losses) > 2 and list(map(float, running)) == pytest.approx(expected, rel=1e-4)
    (found,) = figures(*flags, "--base", files.base)
    assert (found["n_scored"], found["kld_mean"]) == (100 * len(losses), 0)


def test_bos_replaces_the_first_token_of_each_chunk(files, tmp_path):
    model = Checkpoint()
    model.tokenizer_config["add_bos_token"] = True
    chunks = np.insert(files.chunks().ravel(), 0, 0)[:-1].reshape(CHUNKS, LENGTH)
    chunks[:, 0] = 0
    expected = np.exp(-log_probabilities(model, chunks)[1].mean())
    saved = tmp_path / "saved"
    flags = [model.save(tmp_path / "model"), *EXACT]
    (found,) = figures(*flags, *files.flags, "--save-all-logits", saved, "--logits-format=llama")
    assert found["ppl"] == pytest.approx(expected, rel=1e-5)
    assert figures(*flags, "--kl-divergence-base", saved)[0]["ppl"] == found["ppl"]


def test_figures_and_files_do_not_depend_on_threads_or_batches(files, tmp_path):
    text = tmp_path / "text.gz"
    text.write_bytes(gzip.compress(words(300).encode()))
    flags = [files.near, "--base", files.base, "-f", "-", "-c", 301, "-q"]
    seen = set()
    for more in [[], ["-t", 3, "-b", 7], ["-ub", 50, "-b", 200]]:
        saved = tmp_path / "saved"
        done = run(*flags, *more, "--json", "--save-all-logits", saved, stdin=text.read_bytes())
        assert done.stderr == b""
        seen.add((done.stdout, saved.read_bytes()))
    assert len(seen) == 1


@pytest.mark.parametrize("kind", ["quern", "llama"])
def test_a_logits_file_stands_for_its_model(files, kind):
    (live,) = figures(files.near, "--base", files.base, *files.flags, *EXACT)
    near, same = figures(files.near, files.base, "--kl-divergence-base", files.saved[kind], *EXACT)
    assert near["ppl"] == live["ppl"] and near["same_top"] == live["same_top"]
    assert near["kld_mean"] == pytest.approx(live["kld_mean"], rel=2e-3)
    assert same["same_top"] == 1
    if kind == "quern":
        assert set(same["kld_percentiles"].values()) == {0} and same["ln_ppl_ratio"] == 0
    piped = files.saved[kind].read_bytes()
    assert figures(files.near, "--kl-divergence-base", "-", *EXACT, stdin=piped) == [near]
    fewer = figures(files.near, "--kl-divergence-base", files.saved[kind], "--chunks", 1)
    assert fewer[0]["n_chunks"] == 1


def test_part_of_a_logits_file_gives_the_text_of_another(files, tmp_path):
    part = ["--kl-divergence-base", files.saved["quern"], "--chunks", 2]
    run(files.near, *part, "--save-all-logits", tmp_path / "part")
    (found,) = figures(files.near, "--kl-divergence-base", tmp_path / "part")
    assert (found["n_chunks"], found["kld_mean"]) == (2, pytest.approx(0, abs=1e-9))


def test_our_format_is_as_documented(files):
    data = files.saved["quern"].read_bytes()
    magic, version, crc, bos, spelling, length, vocab, count = struct.unpack_from(
        "<8sIIiIiii", data
    )
    assert (magic, version, bos, length, vocab, count) == (b"QNLOGITS", 1, -1, LENGTH, 288, CHUNKS)
    spelled = quern("tokenize", "-m", files.base, "--decode", "-p", files.chunks().ravel().tolist())
    assert spelling == zlib.crc32(spelled.stdout)
    at = 36 + 4 * length * count
    assert crc == zlib.crc32(data[16:at]) and data[36:at] == files.chunks().astype("<i4").tobytes()
    for row, of_next in zip(*log_probabilities(files.models[0], files.chunks()), strict=True):
        (size,) = struct.unpack_from("<I", data, at)
        record, at = zlib.decompress(data[at + 4 : at + 4 + size]), at + 4 + size
        _, stored_next, top = struct.unpack_from("<dfi", record)
        rest = iter(record[16:])
        codes = np.array([b if b < 128 else (b - 128) << 8 | next(rest) for b in rest])
        assert top == row.argmax() and stored_next == pytest.approx(of_next, abs=1e-3)
        clear = np.abs(row + 16) > 1e-3
        assert np.abs(codes - 16384 * np.exp(row / 2) * (row > -16))[clear].max() < 1
    assert at == len(data) < files.saved["llama"].stat().st_size


@pytest.mark.parametrize(
    "flags",
    [
        ["--kl-divergence-base"],
        ["--kl-divergence", "--kl-divergence-base"],
        ["--kl-divergence", "--save-all-logits"],
    ],
)
def test_a_file_named_for_reading_is_never_overwritten(files, flags, tmp_path):
    saved = shutil.copy(files.saved["llama"], tmp_path / "saved")
    assert figures(files.near, *files.flags, *flags, saved)[0]["kld_mean"] > 0
    assert saved.read_bytes() == files.saved["llama"].read_bytes()
    saved.write_text("my notes")
    assert "not a logits file" in refusal(files.near, *files.flags, *flags, saved)
    assert saved.read_text() == "my notes"


def test_llama_perplexitys_two_commands_work(files, tmp_path):
    flags = [*files.flags, "--kl-divergence-base", tmp_path / "saved"]
    assert "No such file" in refusal("-m", files.near, *flags, "--kl-divergence")
    assert re.fullmatch(
        rb"Final estimate: PPL = [\d.]+ \+/- [\d.]+\n", run("-m", files.base, *flags).stdout
    )
    text = run("-m", files.near, *flags, "--kl-divergence").stdout.decode()
    for label in ["Mean    KLD:", "99.9%   KLD:", " 0.1%   KLD:", "Median  KLD:", "Same top p:"]:
        assert f"\n{label} " in text


@pytest.mark.parametrize("make_link", [os.symlink, os.link])
def test_no_input_can_be_the_output(files, make_link, tmp_path):
    folder = shutil.copytree(files.base.parent, tmp_path / "copy")
    link = tmp_path / "link"
    for flags, names in [
        (["--base", "base.gguf"], ["base.gguf", "text.txt", "near/tokenizer.json"]),
        (["--kl-divergence-base", "quern.logits"], ["quern.logits", "near/model.safetensors"]),
    ]:
        for name in names:
            before = (folder / name).read_bytes()
            link.unlink(missing_ok=True)
            make_link(folder / name, link)
            more = ["-f", "text.txt", "-c", LENGTH, "--save-all-logits", link]
            assert "same file as an input" in refusal("near", *flags, *more, cwd=folder)
            assert (folder / name).read_bytes() == before


def test_a_failed_save_leaves_the_old_file(files, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    saved = tmp_path / "saved"
    saved.write_text("old")
    flags = [files.base, *files.flags, "--save-all-logits"]
    assert "too large" in refusal(*flags, saved, preexec_fn=limit)
    assert saved.read_text() == "old" and os.listdir(tmp_path) == ["saved"]
    assert "No such file" in refusal(*flags, tmp_path / "missing" / "saved")


@pytest.mark.parametrize("kind", ["quern", "llama"])
def test_damaged_logits_files_are_refused(files, kind, tmp_path):
    data, path = files.saved[kind].read_bytes(), tmp_path / "damaged"
    cases = [(data[:size], "incomplete") for size in [10, 100, len(data) // 2, len(data) - 1]]
    cases += [(data[:-1000] + bytes(1000), "damaged"), (data[:40] + b"\xff" * 4 + data[44:], "dam")]
    if kind == "quern":
        cases += [(data[:8] + b"\2" + data[9:], "version 2"), (data[:-9] + b"!" * 9, "damaged")]
    for damaged, cause in cases:
        path.write_bytes(damaged)
        assert cause in refusal(files.near, "--kl-divergence-base", path)


def test_text_that_is_too_short_or_not_text(files, tmp_path):
    message = refusal(files.base, "-f", "-", "-c", 64, stdin=b"x" * 127 + b"\n")
    assert "it has 127 tokens, and a context of 64 needs at least 128" in message
    assert figures(files.base, "-f", "-", "-c", 64, stdin=b"x" * 128)[0]["n_chunks"] == 2
    assert "has 0 tokens" in refusal(files.base, "-f", "-")
    assert "directory" in refusal(files.base, "-f", tmp_path)


def test_models_that_cannot_be_compared(files, tmp_path):
    wider = Checkpoint(vocab_size=320).save(tmp_path / "wider")
    assert "320 tokens" in refusal(wider, "--base", files.base, *files.flags)
    assert "320 tokens" in refusal(wider, "--kl-divergence-base", files.saved["quern"])
    other = Checkpoint()
    vocab = other.tokenizer["model"]["vocab"]
    vocab["m"], vocab["z"] = vocab["z"], vocab["m"]
    assert "not spelled" in refusal(other.save(tmp_path / "o"), "--base", files.base, *files.flags)
    assert "not spelled" in refusal(tmp_path / "o", "--kl-divergence-base", files.saved["quern"])
    recorded = [files.near, "--kl-divergence-base", files.saved["quern"]]
    assert "context of 64, not 32" in refusal(*recorded, "-c", 32)
    assert "are not those in" in refusal(*recorded, "-f", "-", stdin=words(120, 1).encode())
    gpt2 = Checkpoint("gpt2").save(tmp_path / "gpt2")
    assert "only 256 positions" in refusal(gpt2, "-f", "-", stdin=b"x" * 1024)


@pytest.mark.parametrize("with_base", [False, True])
def test_one_table_whatever_fails(files, with_base, tmp_path):
    odd = shutil.copy(files.near, tmp_path / "a|b 'é\",.gguf")
    broken = Checkpoint()
    broken.tensors["model.norm.weight"][0] = np.nan
    models = [odd.name, "missing.gguf", broken.save(tmp_path / "broken").name, files.base]
    flags = [*models, *files.flags, *["--base", files.base] * with_base]
    done = run(*flags, status=1, cwd=tmp_path)
    assert b"missing.gguf: No such" in done.stderr and b"broken: its logits are not" in done.stderr
    lines = done.stdout.decode().splitlines()
    assert len(lines) == 4 and lines[2].startswith("| a\\|b 'é\",.gguf ")
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in lines} == {12 if with_base else 4}
    rows = figures(*flags, status=1, cwd=tmp_path)
    assert [row["model"] for row in rows] == [odd.name, str(files.base)]
    assert rows[0]["ppl"] == figures(odd, *files.flags)[0]["ppl"] != rows[1]["ppl"]


@pytest.fixture(scope="module")
def ladder(files):
    """Its last file is the first shard of several."""
    paths = [files.base.with_name(f"m-{name}.gguf") for name in ["Q4_0", "Q5_0", "Q8_0"]]
    for path in paths:
        quern("quantize", files.base, path, path.stem[2:])
    quern("gguf", "split", paths[-1], paths[-1].with_suffix(""), "--split-max-tensors", 8)
    return [*paths[:-1], *files.base.parent.glob("m-Q8_0-00001-*")]


def test_a_ladder_has_file_sizes_and_bits_per_weight(files, ladder):
    flags = ["--base", files.base, *files.flags, *ladder]
    lines = run(*flags).stdout.decode().splitlines()
    header, _, *table = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert header[:3] + header[-3:] == "model,MiB,PPL,same top,file size,bits/weight".split(",")
    n_weights = sum(x.size for x in files.models[0].tensors.values())
    for path, row, cells in zip(ladder, figures(*flags), table, strict=True):
        shards = list(path.parent.glob(path.name.replace("-00001-", "-*-")))
        assert (len(shards) > 1) == (path == ladder[-1])
        size = sum(shard.stat().st_size for shard in shards)
        stored = sum(len(t.data) for shard in shards for t in gguf_file.read(shard)[1])
        assert (row["file_size"], row["n_params"]) == (size, n_weights)
        assert row["bpw"] == pytest.approx(8 * stored / n_weights)
        assert cells[-2:] == [f"{size / 1e3:.2f} kB", f"{row['bpw']:.2f}"]


def test_the_base_runs_once_when_the_ladder_does_not_fit(files, ladder, tmp_path, monkeypatch):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    flags = ["--base", files.base, *files.flags, "--json", "-v", *ladder, *ladder, files.base]
    together = run(*flags)
    assert b"are kept" not in together.stderr
    monkeypatch.setitem(STAND_INS, "perplexity", BUILD / "tests/cramped-perplexity")
    done = run(*flags, env={"TMPDIR": str(tmp_path)})
    assert done.stdout == together.stdout and done.stderr.count(b"are kept") == 1
    for folder, options in [(tmp_path / "missing", {}), (tmp_path, {"preexec_fn": limit})]:
        done = run(*flags, env={"TMPDIR": str(folder)}, **options)
        assert done.stdout == together.stdout and b"the base runs again" in done.stderr
    assert not os.listdir(tmp_path)


def drawn(path):
    """Each dot's place by its model's name, and each label's text and place."""
    root = ElementTree.parse(path).getroot()
    dots = {
        dot[0].text.rpartition(": ")[0]: (float(dot.get("cx")), float(dot.get("cy")))
        for dot in root.findall("{*}circle")
    }
    labels = root.findall("{*}text[@class='label']")
    return dots, [(e.text, float(e.get("x")), float(e.get("y"))) for e in labels]


def test_the_plot_is_of_divergence_against_size(files, ladder, tmp_path):
    plot = tmp_path / "plot.svg"
    rows = figures("--base", files.base, *files.flags, *ladder, "--plot", plot)
    dots, labels = drawn(plot)
    assert [text for text, _, _ in labels] == ["Q4_0", "Q5_0", "Q8_0"]
    x, y = np.array([dots[row["model"]] for row in rows]).T
    assert np.corrcoef(x, [row["file_size"] for row in rows])[0, 1] > 0.99999
    assert np.corrcoef(y, np.log([row["kld_mean"] for row in rows]))[0, 1] < -0.99999
    run(files.base, "--kl-divergence-base", files.saved["quern"], "--plot", plot)
    assert len(drawn(plot)[0]) == 1 and not re.search(r"\b(nan|inf)\b", plot.read_text())


def test_labels_stay_text_and_apart(files, ladder, tmp_path):
    names = ["<b>&amp;'\".gguf", "é" * 100, *(f"copy-{i}" for i in range(10))]
    for i, name in enumerate(names):
        os.link([*ladder[:2], files.base][i % 3], tmp_path / name)
    run("--base", files.base, *files.flags, *names, "--plot", "p.svg", cwd=tmp_path)
    dots, labels = drawn(tmp_path / "p.svg")
    assert set(dots) == set(names)
    assert {text for text, _, _ in labels} == {"<b>&amp;'\"", "…" + "é" * 38, *names[2:]}
    boxes = [(x, y - 12, x + 7.2 * len(text), y + 3) for text, x, y in labels]
    assert all(box[0] > 0 and box[2] < 880 for box in boxes)
    boxes += [(x - 4, y - 4, x + 4, y + 4) for x, y in set(dots.values())]
    for a, b in combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


def test_the_plot_replaces_no_input(files, ladder, tmp_path):
    flags = ["--base", files.base, *files.flags, *ladder, "--plot"]
    for i, path in enumerate([files.base, files.text, *files.base.parent.glob("m-Q8_0-00002-*")]):
        os.symlink(path, tmp_path / f"{i}.svg")
        assert "same file as an input" in refusal(*flags, tmp_path / f"{i}.svg")
    assert "No such file" in refusal(*flags, tmp_path / "missing/plot.svg")


def test_max_kld(files):
    flags = [files.near, "--base", files.base, *files.flags]
    mean = figures(*flags)[0]["kld_mean"]
    run(*flags, "--max-kld", mean * 1.01)
    done = run(*flags, "--max-kld", mean * 0.99, status=3)
    assert b"above the limit" in done.stderr and b"Mean    KLD" in done.stdout
    run(files.base, "--base", files.base, *files.flags, "--max-kld", 0)


@pytest.mark.parametrize(
    "flags",
    [
        "-f t",
        "m",
        "m -f t --max-kld 1",
        "m -f t --kl-divergence",
        "m -f t --chunks 0",
        "m -f t -c 2",
        "m -f t --logits-format llama",
        "m n -f t --save-all-logits s",
        "m -f t --save-all-logits - --json",
        "m -f t --base b --kl-divergence-base s",
        "m -f t --plot p.svg",
        "m -f t -bf t",
        "m -f t --hellaswag --winogrande",
        "m -f t --hellaswag --base b",
        "m -f t --ppl-stride 8 --save-all-logits s",
        "m -f t --ppl-stride 600 -c 8",
        "m n -f t --ppl-output-type 1",
        "m -f t --base b --plot n.gguf",
        "m -f t --base b --plot -",
        "m -f t --base b --plot p.svg --save-all-logits ./p.svg",
    ],
)
def test_bad_usage(flags):
    refusal(*flags.split(), status=2)


def test_memory_does_not_grow_with_context_times_vocabulary(tmp_path):
    """At 32768 a chunk's logits are 10 GB, and more than an int can count. That takes some ten
    seconds, so it runs with the other slow tests."""
    length = 32768 if os.environ.get("QUERN_TEST_MODELS") else 1024
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    model = Checkpoint(vocab_size=150_000, max_position_embeddings=32768, **sizes, **heads)
    model.tensors["lm_head.weight"] *= 0
    text = tmp_path / "text"
    text.write_text("x" * 2 * length)
    flags = [model.save(tmp_path / "model"), "-f", text, "--chunks", 1, "--json", "-t", 2]
    _, small = peak_memory("perplexity", *flags, "-c", 260)
    output, large = peak_memory("perplexity", *flags, "-c", length)
    found = json.loads(output)
    assert found["n_scored"] == length // 2 - 1
    assert found["ppl"] == pytest.approx(150_000, rel=1e-5)
    assert large < small + 50e6


def test_nor_does_memory_grow_when_logits_are_saved_or_compared(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    model = Checkpoint(vocab_size=150_000, max_position_embeddings=32768, **sizes, **heads)
    model.tensors["lm_head.weight"] *= 0
    folder, text, saved = model.save(tmp_path / "model"), tmp_path / "text", tmp_path / "saved"
    text.write_text("x" * 1200)
    flags = [folder, "-f", text, "--chunks", 1, "--json", "-t", 1]
    for more in [["--base", folder, "--save-all-logits", saved], ["--kl-divergence-base", saved]]:
        peaks = []
        for length in [260, 600]:  # the further 170 rows of logits are 100 MB
            more[-1] = saved.with_suffix(f".{length}")
            output, peak = peak_memory("perplexity", *flags, *more, "-c", length)
            assert json.loads(output)["kld_mean"] == pytest.approx(0, abs=1e-6)
            peaks.append(peak)
        assert peaks[1] < peaks[0] + 30e6


def llama_perplexity(*args, last=r"(Final estimate|Same top p):.*\n"):
    """It can exit with 0 before the end of its log is written, and is then run again."""
    command = [need_program("llama-perplexity"), "-t", "2", "--no-warmup", *map(str, args)]
    for _ in range(30):
        done = subprocess.run(command, capture_output=True)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        text = (done.stdout + done.stderr).decode(errors="replace")
        if re.search(last, text):
            return text
    pytest.fail(f"llama-perplexity gave no result: {text[-2000:]}")


def labelled(text, label):
    return float(re.search(re.escape(label) + r" *[:=] *([^\s%]+)", text)[1])


def test_llama_perplexity_agrees_on_a_real_model(tmp_path):
    """QUERN_TEST_FULL=1 scores 20 times as much."""
    length, chunks = (512, 5) if os.environ.get("QUERN_TEST_FULL") else (64, 2)
    model, text, saved = tmp_path / "f16.gguf", tmp_path / "text", tmp_path / "saved"
    quern("convert", need_model("HuggingFaceTB/SmolLM2-135M-Instruct"), "-o", model, "--type=f16")
    text.write_text(need_data("wikitext-2-test.txt").read_text()[:20000])
    flags = ["-m", model, "-f", text, "-c", length, "-b", length, "--chunks", chunks]
    theirs = labelled(llama_perplexity(*flags, "--save-all-logits", saved), "Final estimate: PPL")
    (ours,) = figures(*flags, "--kl-divergence", "--kl-divergence-base", saved)
    model.unlink()
    print(f"PPL {ours['ppl']:.4f}, llama.cpp {theirs:.4f}; KL divergence {ours['kld_mean']:.1e}")
    assert ours["ppl"] == pytest.approx(theirs, rel=1e-3) and ours["kld_mean"] < 1e-4


@pytest.mark.parametrize("writer", ["llama.cpp", "quern"])
def test_llama_perplexity_agrees_on_divergence(files, writer, tmp_path):
    saved = files.saved["llama"]
    flags = ["-c", LENGTH, "-b", LENGTH, *EXACT]
    if writer == "llama.cpp":
        saved = tmp_path / "saved"
        more = ["-f", files.text, "--chunks", CHUNKS, "-fa", "off", "--save-all-logits", saved]
        llama_perplexity("-m", files.base, *flags, *more)
    flags += ["-m", files.near, "--kl-divergence", "--kl-divergence-base", saved]
    theirs, ours = llama_perplexity(*flags, "-fa", "off"), run(*flags).stdout.decode()
    labels = [line.split(":")[0].rstrip() for line in ours.splitlines()[:-1] if ":" in line]
    assert len(labels) == 34
    assert re.findall("=====.*", ours) == re.findall("=====.*", theirs)
    for label in labels:
        slack = 1.1e-3 if "Δp" in label else 3e-6  # the last digit that is printed
        assert labelled(ours, label) == pytest.approx(labelled(theirs, label), 1e-3, slack), label
    errors = (re.findall(r"± *(\S+)", text[text.index("======") :]) for text in (ours, theirs))
    ours, theirs = (list(map(float, found)) for found in errors)
    assert ours == pytest.approx(theirs, rel=5e-3, abs=1.1e-3)


@pytest.mark.parametrize("stride", [0, 40])
@pytest.mark.parametrize("style", [0, 1])
def test_llama_perplexity_agrees_on_running_figures(files, stride, style):
    flags = ["-m", files.base, "-f", files.long_text, "-c", LENGTH, "-b", LENGTH, *EXACT]
    flags += ["--chunks", CHUNKS, "--ppl-stride", stride, "--ppl-output-type", style]
    pattern = r"(?m)^ +\d+  .*\n" if style else r"\[\d+\][\d.]+,"
    theirs = llama_perplexity(*flags, "-fa", "off", last=r"\[4\].*,| (120|192)  \d.*\n")
    ours, theirs = (
        [float(x) for x in re.findall(r"[\d.]+", "".join(re.findall(pattern, text)))]
        for text in (run(*flags).stdout.decode(), theirs)
    )
    assert len(ours) >= 2 * CHUNKS and ours == pytest.approx(theirs, rel=1e-3)
