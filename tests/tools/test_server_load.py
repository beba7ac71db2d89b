"""Large requests to quern-server: they take turns, and their memory is bounded."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from checkpoint import Checkpoint
from conftest import SANITIZED
from devices import GPU, opened
from encoder import Encoder, words
from serving import CHATS, Server, encoded, events_of, model_folder, read_response  # noqa: F401
from test_vulkan import watched

LONG, MOST_CHOICES = 1 << 20, 256
ENDLESS = {"prompt": "a", "ignore_eos": True}
LETTERS = "a" * (1_500_000 if SANITIZED else 8_000_000)
MANY_ODDS = {"prompt": "a", "n_probs": 100, "ignore_eos": True}


def peak_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10


@pytest.mark.parametrize("slots", [1, 8])
@pytest.mark.parametrize(
    "large",
    [ENDLESS | {"n": MOST_CHOICES}, {"prompt": "b" * (LONG - 1)}],
    ids=["choices", "prompt"],
)
def test_others_are_answered_beside_a_request_that_never_ends(folder, large, slots):
    with Server(folder, "-c", LONG, "-np", slots, "--max-queue", 255) as server:
        prompts = ["the mill", "c" * 700]
        expected = [server.complete(prompt)["tokens"] for prompt in prompts]
        with server.socket(encoded("/completion", large)):
            n = large.get("n", 1)
            server.await_load(min(n, slots), n - min(n, slots))
            assert [server.complete(p, cache_prompt=False)["tokens"] for p in prompts] == expected
            assert server.metric("finished_total") == 4


@pytest.mark.parametrize(
    ("kind", "cached"),
    [("llama", True), ("llama", False), ("gemma3_text", True), ("qwen3_5_text", True)],
)
def test_a_paused_prompt_reads_no_token_twice(tmp_path, kind, cached):
    model = Checkpoint(kind, max_position_embeddings=LONG).save(tmp_path)
    length = 5000
    with Server(model, "-c", 2 * length, "-np", 1) as server, ThreadPoolExecutor(1) as pool:
        long = pool.submit(server.complete, "b" * length, 1, cache_prompt=cached)
        others = []
        while not long.done():  # each borrows a little from the cache of the one before
            others.append(server.complete(f"hi {len(others) % 10}" * 20, 1))
        assert (long.result()["tokens_cached"], long.result()["timings"]["prompt_n"]) == (0, length)
        theirs = sum(other["timings"]["prompt_n"] for other in others)
        assert server.metric("prompt_tokens_total") == length + theirs


def test_a_large_text_is_refused_before_it_is_tokenized(folder):
    requests = [
        ("/completion", {"prompt": LETTERS}),
        ("/completion", {"prompt": ["a", [1, LETTERS]]}),
        ("/v1/completions", {"prompt": LETTERS}),
        (CHATS, {"messages": [{"role": "user", "content": LETTERS}]}),
        ("/tokenize", {"content": LETTERS}),
        (f"{CHATS}/input_tokens", {"messages": [{"role": "user", "content": LETTERS}]}),
        ("/completion", {"prompt": "a", "logit_bias": [[LETTERS, 1]]}),
        ("/completion", {"prompt": " " * len(LETTERS)}),
    ]
    with Server(folder) as server, ThreadPoolExecutor(8) as pool:
        errors = list(pool.map(lambda r: server.call(*r, 400)["error"], requests))
        assert all("or more tokens exceed" in error["message"] for error in errors)
        assert all(1024 == e["n_ctx"] < e["n_prompt_tokens"] <= 8_000_050 for e in errors[:4])

        # Infill keeps what is nearest, as it does of a text that is just too long.
        def infill(text):
            fields = dict.fromkeys(["input_prefix", "input_suffix"], text) | {"n_predict": 0}
            extra = [{"text": "b"}, {"text": text}, {"text": "c"}]
            result = server.call("/infill", fields | {"input_extra": extra})
            return result["prompt"], result["truncated"]

        assert infill(LETTERS[: len(LETTERS) // 4]) == infill(LETTERS[:2000])
        assert SANITIZED or peak_mib(server) < 220


def test_an_encoder_refuses_only_what_is_too_long(tmp_path):
    with Server(Encoder().save(tmp_path)) as server:
        assert "or more tokens" in server.error("/v1/embeddings", {"input": words(100_000)})
        for text in [" " * 1_000_000 + words(3), LETTERS[:1_000_000]]:
            assert server.call("/v1/embeddings", {"input": text})["usage"]["prompt_tokens"] <= 5


def test_many_probabilities_take_little_more_than_their_text(folder):
    n = 2 if SANITIZED else 20
    with Server(folder) as server:
        response = server.fetch("/completion", MANY_ODDS | {"n": n, "n_predict": 100})
        assert response.data.count(b'"logprob"') == n * 100 * 101
        assert SANITIZED or peak_mib(server) < 25 + 3 * (len(response.data) >> 20)


def test_a_request_past_its_share_fails_and_gives_all_back(folder):
    with Server(folder, "--max-memory", 4, "-c", LONG) as server:
        fits = {"content": "a", "more": "b" * 500_000}
        for path, body in [
            ("/tokenize", {"content": "a", "more": "b" * 4_000_000}),
            ("/tokenize", {"content": "a", "more": [{}] * 50_000}),
            ("/tokenize", {"content": "a b" * 30_000, "with_pieces": True}),
            ("/completion", {"prompt": "a" * 10_000, "n": 100}),
            ("/completion", MANY_ODDS | {"n": 8}),
        ]:
            assert "one request may hold 3 MiB" in server.error(path, body)
            assert server.call("/tokenize", fits)["tokens"]

        # A stream that nobody reads.
        with server.socket(encoded("/completion", MANY_ODDS | {"stream": True})) as client:
            failed = server.metric("failed_total")
            while server.metric("failed_total") == failed:
                assert server.call("/tokenize", {"content": "a"})["tokens"]
            assert "--max-memory" in events_of(read_response(client).read())[-1]["error"]["message"]


def test_grammars_and_their_matchers_count_against_the_budget(folder):
    def wide(n):
        calls = "|".join(f'r{i} "x"' for i in range(n))
        return f"root ::= ({calls})+\n" + "".join(f"r{i} ::= [a-z]\n" for i in range(n))

    with Server(folder, "--max-memory", 4, "-np", 2) as server:
        # The matchers of all these choices would not fit at once.
        assert len(server.complete("a", 1, grammar=wide(1000), n=64)) == 64
        for grammar in [wide(10_000), f'root ::= "{"a" * 400_000}"']:
            body = {"prompt": "a", "n_predict": 2, "grammar": grammar}
            assert "one request may hold 3 MiB" in server.error("/completion", body)

        # One that starts small, and remembers a mask for each new place.
        growing = {"prompt": "a", "n": 2, "grammar": wide(1000).replace(")+", "){1000}")}
        assert server.call("/completion", growing | {"n_predict": 1})
        assert "one request may hold 3 MiB" in server.error("/completion", growing)


def test_requests_together_stay_within_the_budget(folder):
    request = encoded("/tokenize", {"content": "a", "more": "b" * 3_000_000})
    modest = {"content": "a", "more": "b" * 400_000}
    with Server(folder, "--max-memory", 4) as server:
        # If a modest request is under way as its bytes come, the holder is the one that is refused.
        for _ in range(20):
            holder = server.socket(request[:-1])
            if any(server.fetch("/tokenize", modest).status != 200 for _ in range(50)):
                break
            holder.close()
        with holder:
            assert "hold all 4 MiB" in server.error("/tokenize", modest, 503)
            assert server.complete("a")["tokens"]
            holder.shutdown(socket.SHUT_RDWR)
        server.await_connections(0)
        assert server.call("/tokenize", modest)["tokens"]


def test_a_lost_device_ends_the_server(folder, tmp_path_factory):
    with opened("vulkan", tmp_path_factory):
        server = Server(folder, *GPU, env=watched(LOSE_AFTER="100"))
    try:
        with server.socket(encoded("/tokenize", {"content": "a"})[:-1]):  # so that it lingers
            assert server.call("/health") == {"status": "ok"}
            assert "the device was lost" in server.error("/completion", ENDLESS, 500)
            assert json.loads(server.fetch("/health").data)["error"]["code"] == 503
        assert server.process.wait(60) == 1
        assert re.search(rb"quern-server: vulkan0: .*the device was lost", server.stderr())
    finally:
        server.process.kill()
        server.process.wait(), server.process.stdout.close(), server.log.close()
