"""quern-server's context shift, and the flags that stand in for a request's fields."""

import json

import pytest
from checkpoint import Checkpoint
from conftest import quern
from serving import (  # noqa: F401
    CHATS,
    HELLO,
    WEATHER,
    Server,
    encoded,
    model_folder,
    need_server,
    saying,
)
from test_context_shift import IDS, by_new_runs, listed
from test_generate import result
from test_speculative import fixed

EXACT = ["-ctk", "f32", "-ctv", "f32"]
GREEDY = {"temperature": 0, "repeat_penalty": 3, "repeat_last_n": 8}
LONG_ROPE = {
    "original_max_position_embeddings": 48,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
}


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", "mamba", "phi3"])
def test_a_shifted_text_is_that_of_new_runs(family, tmp_path):
    model = Checkpoint(family, **(LONG_ROPE if family == "phi3" else {})).save(tmp_path)
    flags = ["-c", 70, "--context-shift", "--keep", 5]
    with Server(model, *EXACT, *flags, "-np", 2, "-md", model, *fixed(6)) as server:
        for fields, kept, count in [
            ({}, 5, None),
            ({"n_keep": -1, "cache_prompt": False}, 20, None),
            ({"n_keep": 0, "n_discard": 29, "id_slot": 1}, 0, 29),
            ({"n_discard": 999}, 5, 63),
        ]:
            got = server.complete(IDS, 130, **GREEDY, **fields)
            assert got["tokens"] == by_new_runs(model, IDS, 70, kept, 130, count)
            assert got["truncated"] and got["tokens_predicted"] == 130
        assert not server.complete(IDS, 50)["truncated"]
        assert server.complete(IDS, -2)["tokens_predicted"] == 50

        # More texts than slots, each of which needs the whole context.
        for seed, got in enumerate(server.complete(IDS, 150, n=3, seed=0)):
            alone = result(model, *listed(IDS), *flags, "-n", 150, "-s", seed, "--ignore-eos")
            assert (got["tokens"], got["content"]) == (alone["tokens"], alone["text"])


@pytest.mark.parametrize("slots", [1, 4])
def test_endless_texts_take_turns_with_the_others(folder, slots):
    endless = {"prompt": "x", "stream": True, "ignore_eos": True, "n_discard": 1}
    with Server(folder, "-c", 256, "-np", slots, "--context-shift") as server:
        alone = server.complete([7] * 250, 40)["tokens"]
        clients = [server.socket(encoded("/completion", endless)) for _ in range(2)]
        for client in clients:
            with client.makefile("rb") as stream:
                while b'"tokens_predicted":300' not in (line := stream.readline()):
                    assert line
        assert server.complete([7] * 250, 40)["tokens"] == alone
        assert server.fetch("/completion", {"prompt": [7] * 257}).status == 400
        for client in clients:
            client.close()


def test_an_endless_text_keeps_to_the_memory_budget(folder):
    with Server(folder, "-c", 32, "--context-shift", "--max-memory", 1) as server:
        reply = server.fetch("/completion", {"prompt": "x", "ignore_eos": True, "n_probs": 50})
        assert reply.status == 400 and b"MiB" in reply.data
        assert len(server.complete("x", 40)["tokens"]) == 40


def test_a_slot_and_a_prompt_cache_are_one_format(tmp_path):
    model = Checkpoint("qwen3_5_text").save(tmp_path / "model")
    result(model, *listed(IDS), "-n", 0, "--prompt-cache", tmp_path / "a")
    with Server(model, *EXACT, "--slot-save-path", tmp_path) as server:
        assert server.fetch("/slots/0?action=restore", {"filename": "a"}).status == 200
        assert server.complete(IDS * 3, 1, id_slot=0)["tokens_cached"] == 20
        assert server.fetch("/slots/0?action=save", {"filename": "b"}).status == 200
    assert (
        result(model, *listed(IDS * 4), "-n", 1, "--prompt-cache", tmp_path / "b")["n_cached"] == 60
    )


def test_stop_strings_and_constraints_hold_unless_a_request_has_its_own(folder, tmp_path):
    free = {"ignore_eos": False}
    with Server(folder, "--grammar", 'root ::= "one two six"', "-r", " six", "-sp") as server:
        assert server.complete("x", 40, **free)["content"] == "one two"
        assert server.complete("x", 40, **free, stop=" two")["content"] == "one"
        own = server.complete("x", 40, **saying("ten"))
        assert own["content"].startswith("ten<|") and own["content"].endswith("|>")
        reply = json.loads(server.fetch(CHATS, {"messages": HELLO, **saying("ten")}).data)
        assert reply["choices"][0]["message"]["content"] == "ten"
        assert server.fetch(CHATS, {"messages": HELLO, "tools": [WEATHER]}).status == 400
    (tmp_path / "schema").write_text('{"const": 17}')
    with Server(folder, "-jf", tmp_path / "schema") as server:
        assert json.loads(server.complete("x", 40, **free)["content"]) == 17
    for flags in [["--grammar", "root ::= nothing"], ["-j", "{"], ["-r", ""]]:
        assert (
            flags[0] in quern("server", "-m", folder, "--port", 0, *flags, status=1).stderr.decode()
        )


def test_a_preset_gives_only_defaults(folder, tmp_path):
    need_server()
    empty = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    done = quern("server", "--fim-qwen-3b-default", "--offline", "--port", 0, status=1, env=empty)
    assert b"ggml-org/Qwen2.5-Coder-3B-Q8_0-GGUF" in done.stderr
    quern("server", "--fim-qwen-3b-default", "--fim-qwen-7b-spec", "--offline", status=2)
    with Server(folder, "--gpt-oss-20b-default", "--top-k", 5) as server:
        settings = server.complete("x", 1)["generation_settings"]
        assert (settings["temperature"], settings["top_p"], settings["top_k"]) == (1, 1, 5)
