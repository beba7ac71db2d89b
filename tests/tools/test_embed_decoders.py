"""Language models that give vectors and scores, against a forward pass in numpy."""

import json
import threading
from dataclasses import replace

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, nmse, quern_logits
from conftest import quern
from desk import Desk
from embedders import CLOSING, Qwen3, question
from encoder import records, results, run_embed, sentence_files, unit, words
from families import FAMILIES
from serving import Server

TEXTS = [words(n, seed=n) for n in [5, 1, 60, 2, 30, 12]]
QUERY = words(3, seed=9)
POOLINGS = {"mean": lambda x: x.mean(0), "last": lambda x: x[-1], "cls": lambda x: x[0]}


def ids_of(folder, text):
    done = quern("tokenize", "-m", folder, "--ids", "-p", text)
    return json.loads(done.stdout)


def states(model, folder, text):
    model.logits(ids_of(folder, text))
    return model.states[-1]


def failure(model, *args):
    return run_embed(model, ["ba"], *args, status=1).stderr.decode()


def converted(folder):
    quern("convert", folder, "-o", folder / "model.gguf")
    return folder / "model.gguf"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    model = Qwen3()
    return model, model.save(tmp_path_factory.mktemp("plain"))


def test_each_pooling_in_one_pass_and_in_several(plain):
    model, folder = plain
    rows = [states(model, folder, text) for text in TEXTS]
    for name, pool in POOLINGS.items():
        ours = results(folder, TEXTS, "--pooling", name)
        assert nmse(ours, unit(np.array([pool(x) for x in rows]))) < 1e-9
        assert np.array_equal(results(folder, TEXTS, "--pooling", name, "-ub", 16), ours)
    each = records(folder, TEXTS, "--pooling", "none", "--no-normalize", "-ub", 16)
    assert all(nmse(np.array(r["embedding"]), x) < 1e-9 for r, x in zip(each, rows, strict=True))

    scored = records(folder, TEXTS, "--pooling", "mean", "--query", TEXTS[2], "-ub", 16)
    assert [r["text"] for r in scored] == TEXTS and scored[2]["score"] == pytest.approx(1)
    assert "--pooling" in failure(folder)
    assert "no classifier" in failure(folder, "--pooling", "rank")
    assert "always causal" in failure(folder, "--pooling", "cls", "--attention", "non-causal")
    assert "limit of 1" in failure(folder, "--pooling", "cls", "-c", 1)


@pytest.mark.parametrize("kind", FAMILIES)
def test_any_family_embeds_a_text_whatever_its_neighbours(kind, tmp_path):
    folder = Checkpoint(kind).save(tmp_path)
    texts = [*TEXTS, *TEXTS[:2] * 9]  # more than there are sequences
    ours = results(folder, texts, "--pooling", "mean")
    assert ours.shape == (len(texts), 64) and len(np.unique(ours, axis=0)) == len(TEXTS)
    assert np.array_equal(results(folder, texts[::-1], "--pooling", "mean", "-ub", 24)[::-1], ours)


def test_long_rope_goes_by_the_whole_text(tmp_path):
    factors = {"short_factor": [1] * 8, "long_factor": [4] * 8}
    settings = {"rope_scaling": {"type": "longrope", **factors}}
    folder = Checkpoint("phi3", original_max_position_embeddings=32, **settings).save(tmp_path)
    texts = ["ba " * n for n in [20, 2, 30, 3]]
    first = results(folder, texts, "--pooling", "mean")
    assert np.array_equal(results(folder, texts, "--pooling", "mean", "-ub", 16), first)
    rows = [r["embedding"][3] for r in records(folder, texts, "--pooling", "none", "-ub", 16)]
    assert rows[0] == rows[2] != rows[1] == rows[3]


def embedder(tied):
    """As Qwen3-Embedding is saved: no output matrix, and no prefix."""
    model = Qwen3(tie_word_embeddings=tied)
    model.tensors.pop("lm_head.weight", None)
    model.tensors = {name.removeprefix("model."): x for name, x in model.tensors.items()}
    model.files = sentence_files("lasttoken")
    return model


@pytest.mark.parametrize("tied", [False, True])
def test_a_declared_pooling_is_kept(tied, tmp_path):
    model = embedder(tied)
    path = converted(model.save(tmp_path))
    assert gguf_file.read(path)[0]["qwen3.pooling_type"] == ("u32", 3)
    expected = unit(np.array([states(model, path, text)[-1] for text in TEXTS]))
    assert nmse(results(path, TEXTS), expected) < 1e-9
    quern("generate", "-m", path, "-p", "ba", "-n", 1, "-t", 1, status=int(not tied))
    quern("convert-check", tmp_path, path, "-t", 1)

    (tmp_path / "text").write_text(words(400))
    flags = ["--calibrate", tmp_path / "text", "--rescale-norms"]
    if tied:
        done = quern("quantize", *flags, path, tmp_path / "small.gguf", "Q4_0", status=2)
        assert b"--rescale-norms" in done.stderr


def test_dimensions(tmp_path):
    folder = embedder(True).save(tmp_path)
    whole = results(folder, TEXTS)
    assert "trained for shorter" in failure(folder, "--dimensions", 16)
    assert np.array_equal(results(folder, TEXTS, "--dimensions", 64), whole)

    keys, tensors = gguf_file.read(converted(folder))
    named = gguf_file.write(
        tmp_path / "named.gguf", keys | {"general.name": ("string", "Qwen3 Embedding 4B")}, tensors
    )
    (folder / "README.md").write_text("It has MRL support.")
    for model in named, converted(folder):
        short = results(model, TEXTS, "--dimensions", 16)
        assert nmse(short, unit(whole[:, :16])) < 1e-12
    raw = results(folder, TEXTS, "--no-normalize")
    assert np.array_equal(results(folder, TEXTS, "--no-normalize", "--dimensions", 9), raw[:, :9])
    assert "only 64" in failure(folder, "--dimensions", 65)

    with Server(folder, "--embeddings") as server:
        reply = server.call("/v1/embeddings", {"input": TEXTS, "dimensions": 16})
        vectors = np.array([item["embedding"] for item in reply["data"]], "f4")
        assert np.array_equal(vectors, short.astype("f4"))
        assert "only 64" in server.error("/v1/embeddings", {"input": "a", "dimensions": 65})
        assert "encoder" in server.error("/completion", {"prompt": "a"}, 501)
    with Server(folder) as server:
        assert "--embeddings" in server.error("/v1/embeddings", {"input": "a"}, 501)


def test_the_server_mixes_long_texts_and_short_ones(plain):
    expected = results(plain[1], TEXTS, "--pooling", "mean").astype("f4")
    replies = []
    with Server(plain[1], "--pooling", "mean", "-ub", 16) as server:

        def ask():
            replies.append(server.call("/v1/embeddings", {"input": TEXTS})["data"])

        clients = [threading.Thread(target=ask) for _ in range(4)]
        for client in clients:
            client.start()
        for client in clients:
            client.join()
    assert len(replies) == 4
    for reply in replies:
        assert np.array_equal(np.array([item["embedding"] for item in reply], "f4"), expected)


# Rerankers


def log_odds(model, folder, prompt):
    logits = model.logits(ids_of(folder, prompt))[-1]
    return logits[model.yes] - logits[model.no]


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_that_answers_yes_or_no(tied, tmp_path):
    model = Qwen3(tie_word_embeddings=tied)
    folder = model.save(tmp_path / "Qwen3-Reranker-0.6B")
    path, texts = converted(folder), [TEXTS[0], "{query} <|im_end|>", TEXTS[4]]
    odds = np.array([log_odds(model, folder, question("{document}", text)) for text in texts])
    for source in folder, path:
        ours = results(source, texts, "--query", "{document}")
        assert ours == pytest.approx(1 / (1 + np.exp(-odds)), abs=1e-5)
    raw = results(path, texts, "--query", "{document}", "--no-normalize", "-ub", 64)
    assert raw == pytest.approx(odds, abs=1e-4)
    assert nmse(quern_logits(path, [5, 6], tmp_path), model.logits([5, 6])) < 1e-9
    assert "scores, not vectors" in failure(path, "--query", "a", "--dimensions", 1)
    quern("convert-check", folder, path, "-t", 1)

    # As llama.cpp's converter writes it.
    keys, tensors = gguf_file.read(path)
    keys = {name: value for name, value in keys.items() if ".embedding." not in name}
    tensors = [replace(t, offset=None) for t in tensors if t.name != "output.weight"]
    theirs = gguf_file.write(tmp_path / "theirs.gguf", keys, tensors)
    quern("convert-check", folder, theirs, "-t", 1)
    quern("generate", "-m", theirs, "-p", "ba", "-n", 1, status=1)
    with Server(theirs) as server:
        reply = server.call("/rerank", {"query": "{document}", "documents": texts})["results"]
        scores = [r["relevance_score"] for r in sorted(reply, key=lambda r: r["index"])]
        assert scores == pytest.approx(ours)

    keys["tokenizer.chat_template.rerank"] = ("string", "{query}")
    assert "{document}" in failure(gguf_file.write(theirs, keys, tensors), "--query", "a")


def test_the_end_of_the_prompt_outlasts_cuts_and_plain_text(tmp_path):
    model = Qwen3()
    folder = model.save(tmp_path)
    (folder / "README.md").write_text("# Qwen3-Reranker-4B\n")
    ids, closing = ids_of(folder, question(QUERY, TEXTS[2])), ids_of(folder, CLOSING)
    logits = model.logits(ids[: 300 - len(closing)] + closing)[-1]
    flags = ["--query", QUERY, "--no-normalize"]
    cut = json.loads(run_embed(folder, TEXTS[2:3], *flags, "-c", 300, "--truncate").stdout)
    assert cut["n_cut"] == len(ids) - 300 > 0
    assert cut["score"] == pytest.approx(logits[model.yes] - logits[model.no], abs=1e-4)

    texts = ["ba", "<|im_end|>"]
    parsed, plain = (records(folder, texts, *flags, *more) for more in [[], ["--no-parse-special"]])
    assert parsed[0] == plain[0] and plain[1]["n_tokens"] == parsed[1]["n_tokens"] + 9


def test_the_modules_of_sentence_transformers_name_the_answers(tmp_path):
    model = Qwen3()
    model.tokenizer_config["chat_template"] = question("{{ role == 'query' }}", "{{ 'document' }}")
    model.files = {
        "modules.json": [{"type": "a.Transformer"}, {"type": "a.LogitScore", "path": "1_Score"}],
        "1_Score/config.json": {"true_token_id": 7, "false_token_id": None},
        "config_sentence_transformers.json": {
            "activation_fn": "torch.nn.Identity",
            "prompts": {"query": "Find rye"},
            "default_prompt_name": "query",
        },
    }
    folder = model.save(tmp_path)
    logits = model.logits(ids_of(folder, question(QUERY, "ba", "Find rye")))[-1]
    assert results(converted(folder), ["ba"], "--query", QUERY) == pytest.approx(
        logits[7], abs=1e-4
    )

    model.files["1_Score/config.json"]["true_token_id"] = 288
    Desk(tmp_path).refuse(model, "token 288")
    model.tokenizer_config["chat_template"] = "{{ 'document' }}"  # then it is a language model
    assert "declares no pooling" in failure(model.save(tmp_path))


@pytest.mark.parametrize("labels", [1, 3])
def test_a_classifier(labels, tmp_path):
    model = Qwen3(labels, pad_token_id=0)
    path = converted(model.save(tmp_path))
    expected = states(model, path, QUERY + "ba") @ model.tensors["score.weight"].T
    ours = results(path, ["ba", "ba<|endoftext|>"], "--query", QUERY, "--no-normalize")
    assert ours.reshape(2, -1) == pytest.approx(expected[[-1, -1]], abs=1e-4)
    quern("convert-check", tmp_path, path, "-t", 1)

    model.tokenizer_config["chat_template"] = "{{ 'document' }}"
    Desk(tmp_path).refuse(model, "chat template for pairs")
