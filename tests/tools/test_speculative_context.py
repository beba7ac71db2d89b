"""The default context of quern-speculative, on a machine with little memory."""

import json

import pytest
from checkpoint import Checkpoint
from conftest import BUILD, STAND_INS, quern

TRAINED = 8192
PROMPT = ["--prompt-ids", "1,2,3"]


@pytest.fixture
def speculative(tmp_path, monkeypatch):
    """Runs a copy of the tool that finds room for only a part of the model's context."""
    monkeypatch.setitem(STAND_INS, "speculative", BUILD / "tests/cramped-speculative")
    Checkpoint(max_position_embeddings=TRAINED).save(tmp_path / "model")

    def run(*args, status=0):
        common = ["-m", "model", "-dev", "cpu", "-t", 1, "-s", 1, "--ignore-eos", "--json"]
        return quern("speculative", *common, *args, status=status, cwd=tmp_path)

    return run


def fill(speculative, *args):
    """The length of the context, and the tokens that filled it."""
    result = json.loads(speculative(*PROMPT, "-n", -2, *args).stdout)
    assert result["ending"] == "context"
    return result["n_prompt"] + len(result["tokens"]), result["tokens"]


def test_the_default_context_leaves_room_for_the_draft_models(speculative):
    alone, plain = fill(speculative)
    beside, tokens = fill(speculative, "-md", "model")
    assert alone < TRAINED and 256 <= beside <= alone // 2
    assert tokens == plain[: len(tokens)]

    # -c is the user's own choice.
    assert fill(speculative, "-md", "model", "-c", alone)[0] == alone

    # A prompt that fits only without the draft model is refused, and told what to do.
    prompt = ["--prompt-ids", ",".join(["1"] * (beside + 1)), "-n", 1]
    speculative(*prompt)
    said = speculative(*prompt, "-md", "model", status=1).stderr.decode()
    assert f"exceed the context of {beside}" in said and "raise -c" in said
