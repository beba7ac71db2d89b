"""quern-embed and the BERT family, against a forward pass in numpy."""

import gzip
import io
import json
import os
import resource
import select
import subprocess
import threading
from pathlib import Path

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, nmse
from conftest import BUILD, isas_present, peak_memory, quern
from encoder import Encoder, records, results, run_embed, sentence_files, unit, words

KINDS = ["bert", "roberta", "xlm-roberta"]
TEXTS = [words(n, seed=n) for n in [5, 0, 1, 40, 31, 12]]
QUERY = words(4, seed=99)


def assert_close(ours, reference):
    np.testing.assert_allclose(ours, reference, atol=1e-4)
    assert np.shape(ours) == np.shape(reference)


def converted(model, folder, *args):
    quern("convert", model.save(folder), "-o", folder / "model.gguf", *args)
    return folder / "model.gguf"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """An embedding model that was tuned for 48 tokens, and its file."""
    model = Encoder()
    model.files = sentence_files(max_seq_length=48)
    return model, converted(model, tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    model = Encoder(labels=1, sbert_ce_default_activation_function="torch.nn.Identity")
    return model, converted(model, tmp_path_factory.mktemp("ranker"))


def vectors(model, texts):
    return unit(np.array([model.states(t).mean(0) for t in texts]))


def failure(model, texts, *args, status=1):
    return run_embed(model, texts, *args, status=status).stderr.decode()


# The family


@pytest.mark.parametrize("kind", KINDS)
def test_every_position_matches(kind, tmp_path):
    model, text = Encoder(kind), words(318)
    path = converted(model, tmp_path)
    ours = results(path, [text], "--pooling", "none")[0]
    assert nmse(ours, model.states(text)) < 1e-9
    assert np.array_equal(results(tmp_path, [text], "--pooling", "none")[0], ours)
    keys = gguf_file.read(path)[0]
    assert keys["bert.context_length"] == ("u32", 320)
    assert keys["bert.attention.causal"] == ("bool", False)
    assert keys["tokenizer.ggml.add_sep_token"] == ("bool", kind != "bert")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("labels", [1, 3])
def test_pairs_are_scored(kind, labels, tmp_path):
    model = Encoder(kind, labels)
    path = converted(model, tmp_path)
    raw = np.array([model.scores(t, QUERY) for t in TEXTS]).squeeze()
    declared = 1 / (1 + np.exp(-raw)) if labels == 1 else raw
    assert_close(results(path, TEXTS, "--query", QUERY), declared)
    assert_close(results(path, TEXTS, "--query", QUERY, "--no-normalize"), raw)
    alone = np.array([model.scores(t) for t in TEXTS]).squeeze()
    assert_close(results(path, TEXTS, "--pooling", "rank", "--no-normalize"), alone)
    names = gguf_file.read(path)[0]["bert.classifier.output_labels"]
    assert names == ("string", [b"kind %d" % i for i in range(labels)])


def test_names_of_pretraining_checkpoints(tmp_path):
    model = Encoder()
    expected = results(model.save(tmp_path / "new"), TEXTS)
    model.tensors = {
        "bert." + k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for k, x in model.tensors.items()
    }
    for name in ["cls.predictions.bias", "cls.seq_relationship.weight"]:
        model.tensors[name] = np.zeros(2)
    model.tensors["bert.embeddings.position_ids"] = np.zeros((1, 320))
    assert np.array_equal(results(model.save(tmp_path / "old"), TEXTS), expected)


POOLINGS = {"mean": lambda x: x.mean(0), "cls": lambda x: x[0], "last": lambda x: x[-1]}


@pytest.mark.parametrize(
    "files, pooling, normalized",
    [
        ({}, "mean", False),
        (sentence_files(), "mean", True),
        (sentence_files("cls_token", normalize=False), "cls", False),
        (sentence_files("lasttoken"), "last", True),
        (sentence_files() | {"1_Pooling/config.json": {"pooling_mode": "cls"}}, "cls", True),
    ],
)
def test_pooling_is_as_declared(files, pooling, normalized, tmp_path):
    model = Encoder()
    model.files = files
    expected = np.array([POOLINGS[pooling](model.states(t)) for t in TEXTS])
    ours = results(converted(model, tmp_path), TEXTS)
    assert_close(ours, unit(expected) if normalized else expected)


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("flag", ["--no-normalize", "--embd-normalize=-1"])
def test_overrides(plain, pooling, flag):
    expected = [POOLINGS[pooling](plain[0].states(t)) for t in TEXTS]
    assert_close(results(plain[1], TEXTS, "--pooling", pooling, flag), expected)


def test_lowercasing_is_as_declared(tmp_path):
    model = Encoder()
    model.files = sentence_files(do_lower_case=True)
    assert_close(results(converted(model, tmp_path), ["BA De"]), vectors(model, ["ba de"]))


def with_module(kind, path):
    return [*sentence_files(normalize=False)["modules.json"], {"type": kind, "path": path}]


@pytest.mark.parametrize(
    "config, files, named",
    [
        ({"position_embedding_type": "relative_key"}, {}, "relative_key"),
        ({"hidden_act": "relu"}, {}, "relu"),
        ({"is_decoder": True}, {}, "is_decoder"),
        ({"num_attention_heads": 5}, {}, "5 heads"),
        ({"model_type": "roberta", "pad_token_id": 400}, {}, "pad_token_id"),
        ({}, sentence_files("max_tokens"), "max"),
        ({}, {"1_Pooling/config.json": {"pooling_mode": ["cls", "mean"]}}, "2 kinds"),
        ({}, {"modules.json": with_module("sentence_transformers.models.Dense", "2")}, "Dense"),
        ({}, {"modules.json": with_module("Pooling", "../x")}, "Pooling"),
        ({}, {"modules.json": {}}, "modules.json"),
        ({}, {"sentence_bert_config.json": {"max_seq_length": "many"}}, "max_seq_length"),
        (
            {},
            {
                "config_sentence_transformers.json": {
                    "default_prompt_name": "q",
                    "prompts": {"q": "query: "},
                }
            },
            "default_prompt_name",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(config, files, named, tmp_path):
    model = Encoder()
    model.config |= config
    model.files = sentence_files() | files
    done = quern("convert", model.save(tmp_path), "-o", tmp_path / "out.gguf", status=1)
    assert named in done.stderr.decode().replace(str(tmp_path), "")


def test_other_heads_are_refused(tmp_path):
    model = Encoder(labels=3)
    model.config["architectures"] = ["BertForTokenClassification"]
    assert "classifier." in failure(model.save(tmp_path), TEXTS)
    model = Encoder(labels=1, sentence_transformers={"activation_fn": "torch.nn.Tanh"})
    assert "Tanh" in failure(model.save(tmp_path), TEXTS, "--query", QUERY)


@pytest.mark.parametrize("name", ["modules.json", "1_Pooling/config.json", "tokenizer.json"])
def test_outputs_spare_the_files_of_a_checkpoint(plain, name):
    folder = plain[1].parent
    assert "same file" in failure(folder, TEXTS, "-o", folder / name)
    assert b"same file" in quern("convert", folder, "-o", folder / name, status=1).stderr


def test_files_as_llama_cpp_converts_them(plain, ranker, tmp_path):
    def strip(path):
        keys, tensors = gguf_file.read(path)
        ours = ("bert.embedding.", "tokenizer.quern.", "bert.classifier.", "bert.pooling_type")
        keys = {name: value for name, value in keys.items() if not name.startswith(ours)}
        tensors = [
            gguf_file.Tensor(t.name, t.dims[: 1 if t.dims[1:] == [1] else 2], t.type, t.data)
            for t in tensors
            if t.name not in ("cls.weight", "cls.bias")
        ]
        return gguf_file.write(tmp_path / "theirs.gguf", keys, tensors)

    texts = [*TEXTS, words(100)]  # nothing says that it was tuned for fewer
    assert_close(results(strip(plain[1]), texts), vectors(plain[0], texts))
    done = run_embed(strip(ranker[1]), TEXTS[:1], "--query", QUERY)
    unpooled = ranker[0].linear(ranker[0].states(TEXTS[0], QUERY)[0], "classifier")
    assert_close([json.loads(done.stdout)["score"]], unpooled)
    assert b"warning" in done.stderr and b"no pooler" in done.stderr


def test_quantized_files_run(tmp_path):
    model = Encoder(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    path, reference = converted(model, tmp_path), vectors(model, TEXTS)
    for preset, least in [("Q8_0", 0.995), ("Q4_K_M", 0.8)]:
        quern("quantize", path, tmp_path / "small.gguf", preset, 1)
        ours = unit(results(tmp_path / "small.gguf", TEXTS))
        assert least < (ours * reference).sum(1).min() < 1 - 1e-7


def test_language_models_and_encoders_do_not_mix(plain, tmp_path):
    decoder = Checkpoint().save(tmp_path)
    assert "not an encoder" in failure(decoder, TEXTS)
    text = tmp_path / "text.txt"
    text.write_text(words(200))
    for tool, *args in [
        ("generate", "-m", plain[1], "-p", "ba"),
        ("speculative", "-m", plain[1], "-p", "ba"),
        ("speculative", "-m", decoder, "-md", plain[1], "-p", "ba"),
        ("perplexity", "-m", plain[1], "-f", text, "-c", 32),
    ]:
        done = quern(tool, *args, status=1)
        assert b"is an encoder" in done.stderr and b"quern-embed" in done.stderr


def test_bench_times_an_encoders_prompts(plain):
    flags = ["-m", plain[1], "-r", 2, "-t", 1, "-o", "json"]
    done = quern("bench", *flags, "-p", "16,300", "-n", 4, "-ub", 64, status=1)
    short, long, generating = json.loads(done.stdout)
    assert short["avg_ts"] > 0 and long["avg_ts"] > 0 and "cannot generate" in generating["error"]
    done = quern("batched-bench", *flags, "-npp", 10, "-ntg", 0, "-npl", 7, "-b", 32)
    assert json.loads(done.stdout)[0]["speed_pp"] > 0


def test_an_importance_matrix_serves_an_encoder(plain, tmp_path):
    text, matrix = tmp_path / "text.txt", tmp_path / "imatrix.gguf"
    text.write_text(words(200))
    quern("imatrix", "-m", plain[1], "-f", text, "-c", 48, "-o", matrix, "-t", 1)
    quern("quantize", "--imatrix", matrix, plain[1], tmp_path / "small.gguf", "Q5_0", 1)
    assert (results(tmp_path / "small.gguf", TEXTS) * vectors(plain[0], TEXTS)).sum(1).min() > 0.95


# Batches


def test_the_help_does_not_offer_a_batch_size_that_nothing_reads():
    assert b"no effect: a batch is one pass" in quern("embed", "-b", 8, "--help").stdout
    quern("embed", "-b", "8x", "--help", status=2)


def test_results_do_not_depend_on_batches(plain):
    texts = [words(n * 7 % 47, seed=n) for n in range(40)] + ["ba"] * 150
    expected = run_embed(plain[1], texts).stdout
    found = [json.loads(line) for line in expected.splitlines()]
    assert [r["index"] for r in found] == list(range(len(texts)))
    assert [r["n_tokens"] for r in found] == [len(t.split()) + 2 for t in texts]
    assert_close([r["embedding"] for r in found[:41]], vectors(plain[0], texts[:41]))
    settings = [["-ub", 1], ["-ub", 4096, "-b", 4096], ["-t", 3], ["--line-buffered"]]
    for flags in settings + [["--isa", isa] for isa in {"scalar", *isas_present()}]:
        assert run_embed(plain[1], texts, *flags).stdout == expected, flags


def test_a_long_line_is_an_error_after_the_earlier_results(plain):
    done = run_embed(plain[1], [words(46), words(47), words(3)], status=1)
    assert len(done.stdout.splitlines()) == 1
    assert b"standard input: line 2: its 49 tokens exceed the limit of 48\n" in done.stderr
    assert b"up to 320" in done.stderr and b"--truncate" in done.stderr
    assert_close(results(plain[1], [words(47)], "-c", 49), vectors(plain[0], [words(47)]))
    assert "3 to 320" in failure(plain[1], TEXTS, "-c", 321)
    assert "--query: its 52 tokens" in failure(plain[1], TEXTS, "--query", words(50))


def start(text, count):
    return " ".join(text.split()[:count])


def test_truncation_keeps_the_start(plain):
    (record,) = records(plain[1], [words(100)], "--truncate")
    assert (record["n_tokens"], record["n_cut"]) == (48, 54)
    assert_close([record["embedding"]], vectors(plain[0], [start(words(100), 46)]))


@pytest.mark.parametrize(
    "lengths, kept",
    [((3, 30), (3, 14)), ((30, 3), (14, 3)), ((20, 20), (8, 9)), ((21, 20), (9, 8))],
)
def test_the_longer_of_a_pair_is_cut_first(ranker, lengths, kept):
    query, text = words(lengths[0], 1), words(lengths[1], 2)
    assert "with the query's" in failure(ranker[1], [text], "--query", query, "-c", 20)
    ours = results(ranker[1], [text], "--query", query, "-c", 20, "--truncate")
    assert_close(ours, ranker[0].scores(start(text, kept[1]), start(query, kept[0])))


def test_each_line_can_be_answered_before_the_next(plain):
    command = [BUILD / "quern-embed", "-m", plain[1], "-t", "1", "--line-buffered"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tool:
        for index in range(3):
            tool.stdin.write(b"ba de\n")
            tool.stdin.flush()
            assert select.select([tool.stdout], [], [], 60)[0]
            assert json.loads(tool.stdout.readline())["index"] == index
    assert tool.returncode == 0


# Input


def test_files_as_people_save_them(tmp_path):
    model = Encoder("roberta").save(tmp_path / "model")  # its tokenizer drops no byte
    texts = TEXTS * 20  # several reads' worth
    expected, plain_text = run_embed(model, texts).stdout, "\n".join(texts).encode()
    windows = b"\xef\xbb\xbf" + plain_text.replace(b"\n", b"\r\n") + b"\r\n"
    for data in [plain_text, windows, gzip.compress(windows)]:
        assert run_embed(model, data).stdout == expected
    assert run_embed(model, b"", "-p", plain_text).stdout == expected
    first, last = tmp_path / "first", tmp_path / "last"
    first.write_text("\n".join(texts[:3]))
    last.write_text("\n".join(texts[5:]))
    assert run_embed(model, texts[3:5], "-f", first, "-", last).stdout == expected
    assert run_embed(model, b"").stdout == b""


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_other_encodings_are_named(plain, encoding):
    assert "line 1: is not UTF-8" in failure(plain[1], "ba caf\xe9\n".encode(encoding))


def test_bad_inputs(plain, tmp_path):
    assert "directory" in failure(plain[1], b"", tmp_path)
    done = run_embed(plain[1], TEXTS, "-", tmp_path / "absent", status=1)
    assert done.stdout == b"" and b"absent: No such file" in done.stderr
    assert "longer than the limit" in failure(plain[1], b"a" * (17 << 20), "--truncate")
    assert "CR alone" in failure(plain[1], b"ba\rde\r")
    assert "gzip" in failure(plain[1], gzip.compress(b"ba\n")[:-4])


def test_escapes_and_control_tokens(plain):
    def count(text, *args):
        return records(plain[1], [text], *args)[0]["n_tokens"] - 2

    assert (count(r"ba\nde"), count(r"ba\nde", "-e")) == (3, 2)
    assert (count("[SEP]"), count("[SEP]", "--no-parse-special")) == (1, 3)


# Output


def test_npy_holds_the_same_values(plain, ranker, tmp_path):
    out = tmp_path / "out.npy"
    for model, *args in [[plain[1]], [ranker[1], "--query", QUERY], [plain[1], "--query", QUERY]]:
        assert run_embed(model, TEXTS, *args, "-o", out).stdout == b""
        assert np.array_equal(np.load(out), results(model, TEXTS, *args).astype(np.float32))
        assert run_embed(model, TEXTS, *args, "--output-format", "npy").stdout == out.read_bytes()
    rows = [r["embedding"] for r in records(plain[1], TEXTS, "--pooling", "none")]
    data = run_embed(plain[1], TEXTS, "--pooling", "none", "--output-format", "npy").stdout
    assert np.array_equal(np.load(io.BytesIO(data)), np.concatenate(rows).astype(np.float32))
    run_embed(plain[1], b"", "-o", out)
    assert np.load(out).shape == (0, 64)


@pytest.mark.parametrize("name", ["out.npy", "out.jsonl"])
def test_a_file_is_whole_or_untouched(plain, name, tmp_path):
    out = tmp_path / name
    out.write_text("ba\n")
    failure(plain[1], [*TEXTS, words(99)], "-o", out)
    assert "same file" in failure(plain[1], b"", out, "-o", out)
    for make_link in [Path.symlink_to, Path.hardlink_to]:
        make_link(link := tmp_path / "link", out)
        assert "same file" in failure(plain[1], b"", out, "-o", link)
        link.unlink()
    assert "No such file" in failure(plain[1], [words(99)], "-o", tmp_path / "no" / name)
    assert out.read_text() == "ba\n" and list(tmp_path.iterdir()) == [out]
    assert "No space" in failure(plain[1], TEXTS, "-o", "/dev/full")


@pytest.fixture(scope="module")
def tripwire(tmp_path_factory):
    """A reranker that fails on the first line that it runs."""
    model = Encoder(labels=1)
    model.tensors["encoder.layer.1.output.dense.bias"][0] = np.inf
    return model.save(tmp_path_factory.mktemp("tripwire"))


GOOD = (words(20) + "\n").encode() * 200
BAD_ENDINGS = {
    "line 201: its 3": GOOD + words(330).encode(),
    "line 201: is not UTF-8": GOOD + b"caf\xe9\n",
    "incomplete gzip": gzip.compress(GOOD + words(3000).replace(" ", "\n").encode())[:-4],
}


@pytest.mark.parametrize("message", BAD_ENDINGS)
@pytest.mark.parametrize(
    "flags",
    ["--pooling mean -o out.npy", "--pooling none -o out", "--query ba --top 3"]
    + ["--query ba -o out.jsonl", "--query ba --output-format npy"],
)
def test_a_bad_line_is_refused_before_the_work(tripwire, message, flags, tmp_path):
    (tmp_path / "good").write_bytes(GOOD)
    (tmp_path / "bad").write_bytes(BAD_ENDINGS[message])
    for inputs, cause in (["-"], message), (["good", "bad"], message), (["good"], "not finite"):
        args = [*flags.split(), *inputs]
        done = run_embed(tripwire, BAD_ENDINGS[message], *args, status=1, cwd=tmp_path)
        assert cause in done.stderr.decode() and (cause != message or not done.stdout)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad", "good"]


@pytest.mark.parametrize("name", ["out.npy", "out.jsonl"])
def test_too_little_room_is_refused_before_the_work(tripwire, name, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40000, 40000))

    args = ["--pooling", "mean", "-o", tmp_path / name]
    assert b"too large" in run_embed(tripwire, GOOD, *args, status=1, preexec_fn=limit).stderr
    done = run_embed(tripwire, GOOD * 9, *args, status=1, preexec_fn=limit, env={"TMPDIR": ""})
    assert f"keeping a copy in {tmp_path}: File too large".encode() in done.stderr


def test_checking_first_changes_no_result(plain, tmp_path):
    first, empty, out = tmp_path / "first.gz", tmp_path / "empty", tmp_path / "out"
    first.write_bytes(gzip.compress(b"\xef\xbb\xbfba\\nde\r\n\r\nde"))
    empty.touch()
    args, piped = ["-e", first, empty, "-", first], gzip.compress(GOOD + b"ba\\\\n")
    run_embed(plain[1], piped, *args, "-o", out)
    assert out.read_bytes() == run_embed(plain[1], piped, *args).stdout
    assert len(out.read_bytes().splitlines()) == 207
    done = run_embed(plain[1], piped, "-o", out, status=1, env={"TMPDIR": str(tmp_path / "no")})
    assert b"keeping a copy" in done.stderr


def test_the_check_of_a_pipe_takes_bounded_memory(plain, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    peaks = []
    for count in 400, 800:  # the first fills the sanitizer's own pools
        data = (b"ba" + b" " * 50000 + b"\n") * count
        threading.Thread(target=pipe.write_bytes, args=(data,), daemon=True).start()
        peaks.append(peak_memory("embed", "-m", plain[1], "-t1", pipe, "-o", tmp_path / "o.npy")[1])
        assert np.load(tmp_path / "o.npy").shape == (count, 64)
    assert peaks[1] - peaks[0] < len(data) / 8


def test_a_name_is_not_taken_for_another_format(plain, tmp_path):
    for name in ["json", "JSON", "json+", "npy", "jsonl", "raw", "a.csv", "a.npz", "a.jsonl.gz"]:
        done = run_embed(plain[1], TEXTS, "-o", name, status=2, cwd=tmp_path)
        assert b"--output-format" in done.stderr
    assert not list(tmp_path.iterdir())
    for name, *args in [["./json"], ["a.csv", "--output-format", "jsonl"], ["a.json"]]:
        run_embed(plain[1], TEXTS, "-o", name, *args, cwd=tmp_path)
        assert (tmp_path / name).read_bytes() == run_embed(plain[1], TEXTS).stdout
    run_embed(plain[1], TEXTS, "-o", tmp_path / "A.NPY")
    assert np.load(tmp_path / "A.NPY").shape == (len(TEXTS), 64)


def test_a_tab_parts_a_pair_as_in_llama_embedding(ranker):
    flags = ["--pooling", "rank", "--embd-normalize", -1]
    expected = [ranker[0].scores(text, QUERY)[0] for text in TEXTS]
    assert_close(results(ranker[1], [f"{QUERY}\t{text}" for text in TEXTS], *flags), expected)
    assert_close(results(ranker[1], b"", "-e", "-p", rf"{QUERY}\t{TEXTS[0]}", *flags), expected[:1])
    assert "line 1: has several tabs" in failure(ranker[1], ["ba\tde\tba"], *flags)
    assert "not vectors" in failure(ranker[1], TEXTS, "--query", QUERY, "--embd-normalize", 2)


def test_top_ranks_the_lines(ranker):
    texts = [words(3, seed) for seed in range(20)] * 2 + ['"é\\\t']
    every = records(ranker[1], texts, "--query", QUERY)
    assert [r["text"] for r in every] == texts
    ranked = sorted(every, key=lambda r: -r["score"])
    for top in [1, 5, 100]:
        assert records(ranker[1], texts, "--query", QUERY, "--top", top) == ranked[:top]


def test_an_embedding_model_scores_by_cosine(plain):
    expected = vectors(plain[0], TEXTS) @ vectors(plain[0], [QUERY])[0]
    assert_close(results(plain[1], TEXTS, "--query", QUERY), expected)
    assert records(plain[1], TEXTS, "--query", TEXTS[3], "--top", 1)[0]["index"] == 3


def test_values_that_are_not_finite_are_an_error(tmp_path):
    model = Encoder()
    model.tensors["encoder.layer.1.output.dense.bias"][0] = np.inf
    assert "not finite" in failure(model.save(tmp_path), TEXTS)


def test_requests_that_make_no_sense(plain, ranker):
    assert "no --query" in failure(ranker[1], TEXTS)
    assert "no classifier" in failure(plain[1], TEXTS, "--pooling", "rank")
    assert "give --query" in failure(plain[1], TEXTS, "--top", 1)
    assert "cosines" in failure(plain[1], TEXTS, "--query", QUERY, "--no-normalize")
    for args in [
        ["-p", "ba", "-"],
        ["--query", QUERY, "--pooling", "none"],
        ["--query", QUERY, "--top", 1, "--output-format", "npy"],
        ["--embd-normalize", -2],
        ["--line-buffered", "-o", plain[1].parent / "out.jsonl"],
        ["--line-buffered", "--query", QUERY, "--top", 1],
    ]:
        failure(plain[1], TEXTS, *args, status=2)
