"""The flags that quern-embed takes over from llama-embedding."""

import json

import numpy as np
import pytest
from conftest import quern
from encoder import results, run_embed, unit
from test_embed import QUERY, TEXTS, assert_close, failure, plain, ranker  # noqa: F401


@pytest.fixture(scope="module")
def model(plain):  # noqa: F811
    return plain[1]


@pytest.fixture(scope="module")
def scorer(ranker):  # noqa: F811
    return ranker[1]


def written(model, texts, layout, *args):
    return run_embed(model, texts, "--embd-output-format", layout, *args).stdout.decode()


def numbers(lines):
    return [[float(word) for word in line.split(":")[-1].split()] for line in lines.splitlines()]


def test_formats(model):
    expected = np.array(results(model, TEXTS))
    assert_close(json.loads(written(model, TEXTS, "array")), expected)
    assert_close(numbers(written(model, TEXTS, "raw")), expected)
    listed, more = (json.loads(written(model, TEXTS, name)) for name in ["json", "json+"])
    assert [row["index"] for row in listed["data"]] == [*range(len(TEXTS))]
    assert_close([row["embedding"] for row in listed["data"]], expected)
    vectors, cosines = written(model, TEXTS, "").split("\ncosine similarity matrix:\n\n")
    assert vectors.startswith("embedding 0: ")
    assert_close(numbers(vectors), expected)
    assert numbers(cosines) == more.pop("cosineSimilarity") and more == listed
    np.testing.assert_allclose(numbers(cosines), expected @ expected.T, atol=0.0051)

    each = [results(model, [text], "--pooling", "none")[0] for text in TEXTS]
    assert_close(json.loads(written(model, TEXTS, "array", "--pooling", "none")), np.vstack(each))
    nothing = quern("embed", "-m", model, "--embd-output-format", "json+").stdout
    assert json.loads(nothing) == {"object": "list", "data": []}


@pytest.mark.parametrize("norm", [0, 1, 2, 3, 9999])
def test_norms(model, norm):
    raw = np.array(results(model, TEXTS, "--no-normalize"))
    shares = raw / np.abs(raw).max(1, keepdims=True)
    lengths = np.linalg.norm(shares, norm, 1, keepdims=True) if norm else 1 / 32760
    np.testing.assert_allclose(
        results(model, TEXTS, "--embd-normalize", norm), shares / lengths, 1e-5
    )
    if not norm:
        assert "." not in written(model, TEXTS, "array", "--embd-normalize", 0)


def test_a_separator_in_the_place_of_lines(model):
    texts = [TEXTS[0] + "\n" + TEXTS[2], "", TEXTS[5]]
    expected = unit(np.array(results(model, [t.replace("\n", " ") for t in texts])))
    flags = ["-m", model, "--embd-separator", "<#sep#>", "--embd-output-format", "array"]
    joined = "<#sep#>".join(texts)
    assert_close(json.loads(quern("embed", *flags, "-p", joined).stdout), expected)
    astride = " " * (4093 - len(texts[0])) + joined  # the first separator spans two reads
    for data in [joined + "\r\n", joined + "<#sep#>\n", astride]:
        assert_close(json.loads(quern("embed", *flags, stdin=data.encode()).stdout), expected)


def test_a_separator_of_pairs(scorer):
    flags = ["--pooling", "rank", "--embd-normalize", -1, "--cls-separator", "<|>"]
    text = written(scorer, [f"{QUERY}<|>{text}" for text in TEXTS], "", *flags)
    expected = results(scorer, TEXTS, "--query", QUERY)
    assert text == "".join(f"rerank score {i}: {x:8.3f}\n" for i, x in enumerate(expected))
    assert "several separators" in failure(scorer, ["a<|>b<|>c"], *flags)


def test_verbose_prompt_lists_the_tokens(model):
    done = run_embed(model, [QUERY], "--verbose-prompt")
    assert done.stdout == run_embed(model, [QUERY]).stdout
    assert done.stderr == quern("tokenize", "-m", model, "-p", QUERY).stdout + b"\n"


def test_what_would_mislead(model):
    assert b"plain text" in quern("embed", "-m", model, "-p", "ba\\nba").stderr
    assert not quern("embed", "-m", model, "--no-escape", "-p", "ba\\nba").stderr
    assert "not scores" in failure(model, TEXTS, "--query", QUERY, "--embd-normalize", 1)
    for args in [
        ["--embd-output-format", "csv"],
        ["--embd-output-format", "json", "--output-format", "npy"],
        ["--embd-separator", ""],
        ["--cls-separator", "|"],
    ]:
        failure(model, TEXTS, *args, status=2)
