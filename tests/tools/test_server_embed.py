"""quern-server's embeddings and reranking, on tiny encoders."""

import base64

import numpy as np
import pytest
from encoder import Encoder, unit, words
from serving import (
    Server,
)


def test_embeddings(tmp_path):
    model, texts = Encoder(), [words(5), words(40, 1), words(1, 2)]
    expected = unit(np.array([model.states(text).mean(0) for text in texts]))
    with Server(model.save(tmp_path), "--embeddings") as server:
        reply = server.call("/v1/embeddings", {"input": texts, "dimensions": 64})
        vectors = np.array([item["embedding"] for item in reply["data"]], "f4")
        assert vectors == pytest.approx(expected, abs=1e-4)
        assert reply["usage"] == {"prompt_tokens": 52, "total_tokens": 52}

        ids = [server.ids(text, add_special=True) for text in texts]
        packed = server.call("/v1/embeddings", {"input": ids, "encoding_format": "base64"})
        assert (
            b"".join(base64.b64decode(i["embedding"]) for i in packed["data"]) == vectors.tobytes()
        )
        native = server.call("/embedding", {"content": texts[1]})
        assert native == [{"index": 0, "embedding": [reply["data"][1]["embedding"]]}]

        for name, value in [("dimensions", 8), ("encoding_format", "hex"), ("embd_normalize", 1)]:
            assert server.error("/v1/embeddings", {"input": "a", name: value}).startswith(name)
        assert server.error("/embedding", {"content": "a", "image_data": [{}]}).startswith("image")
        for value in [None, 5, [], [[]], [9999], ["a"] * 2049]:
            assert server.error("/v1/embeddings", {"input": value}).startswith("input")
        assert "402 tokens" in server.error("/v1/embeddings", {"input": ["ba", words(400)]})
        assert "encoder" in server.error("/completion", {"prompt": "a"}, 501)


def test_embeddings_of_each_token(tmp_path):
    model, text = Encoder(), words(4)
    with Server(model.save(tmp_path), "--pooling", "none") as server:
        (result,) = server.call("/embeddings", {"input": text})
        assert np.array(result["embedding"]) == pytest.approx(model.states(text), abs=1e-3)
        assert "does not pool" in server.error("/v1/embeddings", {"input": text})


def test_reranking(tmp_path):
    model, query, texts = Encoder(labels=1), words(3), [words(9, seed) for seed in range(5)]
    scores = np.array([model.scores(text, query)[0] for text in texts])
    order = list(np.argsort(-scores))
    with Server(model.save(tmp_path), "--reranking", "--embd-normalize", "-1") as server:
        request = {"query": query, "documents": texts, "top_n": 3, "return_documents": True}
        results = server.call("/v1/rerank", request)["results"]
        assert [r["index"] for r in results] == order[:3]
        assert [r["relevance_score"] for r in results] == pytest.approx(scores[order[:3]], abs=1e-3)
        assert results[0]["document"] == {"text": texts[order[0]]}
        assert [
            r["index"] for r in server.call("/rerank", {"query": query, "texts": texts})
        ] == order
        assert server.call("/rerank", {"query": query, "documents": []})["results"] == []
        assert server.error("/rerank", {"query": query, "documents": [1]}).startswith("documents")
        assert server.error("/rerank", {"documents": texts}).startswith("query")
