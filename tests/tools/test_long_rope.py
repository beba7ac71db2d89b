"""LongRoPE takes its short factors until the text passes the original length, then the long."""

import json

import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import need_module, quern
from serving import Server

ORIGINAL = 40
PROMPT = [3 + i * 7 % 23 for i in range(30)]
EXACT = ["-t", 1, "-ctk", "f32", "-ctv", "f32"]


def saved(folder, short=1.5, long=9):
    rope = {"type": "longrope", "short_factor": [short] * 8, "long_factor": [long] * 8}
    settings = {"original_max_position_embeddings": ORIGINAL, "pad_token_id": 0}
    return Checkpoint("phi3", rope_scaling=rope, **settings).save(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("long-rope"))


def greedy(model, prompt, *flags, tool="generate"):
    flags = [*EXACT, "--temp", 0, "--ignore-eos", "--json", *flags]
    done = quern(tool, "-m", model, "--prompt-ids", ",".join(map(str, prompt)), *flags)
    return json.loads(done.stdout)["tokens"]


def test_each_token_is_that_of_transformers_for_the_text_so_far(model):
    torch = need_module("torch")
    loader = need_module("transformers").AutoModelForCausalLM
    reference, text = loader.from_pretrained(model, dtype=torch.float32), list(PROMPT)
    for _ in range(30):
        with torch.no_grad():
            logits = reference(torch.tensor([text])).logits[0, -1]
        text.append(1 + int(logits[1:].argmax()))  # 0 ends the text
    assert PROMPT + greedy(model, PROMPT, "-n", 30) == text


def test_no_limit_batch_or_draft_changes_the_tokens(model):
    whole = greedy(model, PROMPT, "-n", -2)
    assert len(whole) == 256 - len(PROMPT)
    for flags in [["-n", 8], ["-n", 8, "-c", 200], ["-n", -2, "-c", 41], ["-n", 20, "-b", 7]]:
        tokens = greedy(model, PROMPT, *flags)
        assert len(tokens) >= 8 and tokens == whole[: len(tokens)]
    for drafter in [["-md", model], ["--lookup"]]:
        flags = ["-n", 60, "--draft-min", 7, *drafter]
        assert greedy(model, PROMPT, *flags, tool="speculative") == whole[:60]
    for cut in [9, 10, 11, 12]:
        assert greedy(model, PROMPT + whole[:cut], "-n", 5, "-b", 16) == whole[cut : cut + 5]


def test_the_length_of_a_prompt_picks_the_factors_of_all_its_logits(tmp_path):
    def first_logits(length, short, long):
        ids, out = ",".join(map(str, range(length))), tmp_path / "logits.npy"
        flags = ["--prompt-ids", ids, "-n", 0, "-c", 200, "-b", 16, "--logits", out]
        quern("generate", "-m", saved(tmp_path / "model", short, long), *flags)
        return np.load(out)[:ORIGINAL].tobytes()

    short = first_logits(ORIGINAL, 1, 3)
    assert short == first_logits(ORIGINAL, 1, 9) == first_logits(ORIGINAL + 1, 3, 1)
    assert short != first_logits(ORIGINAL + 1, 1, 3)


def test_the_length_of_a_chunk_picks_the_factors_of_its_perplexity(tmp_path):
    def perplexity(length, short, long):
        model = saved(tmp_path / "model", short, long)
        flags = ["-f", "-", "-c", length, "-b", 16, "--chunks", 2, "--json"]
        done = quern("perplexity", "-m", model, *flags, stdin=b"Rye, oats or barley? " * 20)
        return json.loads(done.stdout)["ppl"]

    assert perplexity(ORIGINAL, 1, 3) == perplexity(ORIGINAL, 1, 9) != perplexity(ORIGINAL, 3, 3)
    assert perplexity(48, 1, 3) == perplexity(48, 9, 3) != perplexity(48, 1, 9)


def served(server, prompt, n_predict, **fields):
    return server.complete(prompt, n_predict, temperature=0, **fields)


@pytest.mark.parametrize("flags", [[], ["-c", 100, "-np", 3], ["--draft-min", 5]], ids=str)
def test_the_server_gives_the_same_tokens_whatever_it_has_cached(model, flags):
    whole = greedy(model, PROMPT, "-n", 40)
    with Server(model, *EXACT[2:], *flags) as server:
        assert [r["tokens"] for r in served(server, PROMPT, 40, n=4)] == [whole] * 4
        for cut in [30, 5, 10, 11, 9, 20, 0]:
            assert served(server, PROMPT + whole[:cut], 10)["tokens"] == whole[cut : cut + 10]


def test_a_saved_slot_keeps_its_factors_and_can_switch(model, tmp_path):
    whole = greedy(model, PROMPT, "-n", 40)
    flags = [*EXACT[2:], "--slot-save-path", tmp_path]
    for length in [5, 20]:
        with Server(model, *flags) as server:
            served(server, PROMPT, length, id_slot=0)
            server.call("/slots/0?action=save", {"filename": "saved"})
        with Server(model, *flags, "-c", 100) as server:
            server.call("/slots/0?action=restore", {"filename": "saved"})
            reply = served(server, PROMPT + whole[:length], 40 - length)
        assert reply["tokens_cached"] == len(PROMPT) + length - 1
        assert reply["tokens"] == whole[length:]
