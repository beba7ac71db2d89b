"""--context-shift, against new runs on the shortened text."""

import json
import os
import subprocess

import pytest
from checkpoint import Checkpoint
from conftest import BUILD, quern
from families import DRAFTS, FAMILIES, families_for
from serving import tiny_model
from test_generate import blank_model, failure, result
from test_generate_chat import converse
from test_speculative import fixed, noisy, same_as_plain

IDS = list(range(3, 23))
GREEDY = ["--temp", 0, "--repeat-penalty", 3, "--repeat-last-n", 8, "--ignore-eos"]


def listed(ids):
    return ["--prompt-ids", ",".join(map(str, ids))]


def by_new_runs(model, ids, length, kept, n, count=None):
    """Each run fills the context, and the next gets what llama.cpp would leave of its text."""
    count = count or (length - 1 - kept) // 2
    tokens = []
    while len(tokens) < n:
        wanted = min(length - len(ids), n - len(tokens))
        new = result(model, *listed(ids), *GREEDY, "-n", wanted)["tokens"]
        tokens += new
        ids = (ids + new)[:kept] + (ids + new)[kept + count :]
    return tokens


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model().save(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_goes_on_as_from_the_shortened_text(family, tmp_path):
    model = Checkpoint(family).save(tmp_path)
    got = result(model, *listed(IDS), *GREEDY, "-c", 70, "-n", 100, "--context-shift", "--keep", 5)
    assert got["tokens"] == by_new_runs(model, IDS, 70, 5, 100)
    assert (got["ending"], got["n_prompt"], got["n_dropped"]) == ("limit", 20, 64)


def test_a_text_that_falls_back_below_the_length_of_long_rope(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"original_max_position_embeddings": 48, "rope_scaling": {"type": "longrope", **factors}}
    model = Checkpoint("phi3", **rope).save(tmp_path)
    flags = [*listed(IDS), *GREEDY, "-c", 70, "-n", 120, "--context-shift", "--keep", 5]
    assert result(model, *flags)["tokens"] == by_new_runs(model, IDS, 70, 5, 120)
    same_as_plain(model, flags, ["-md", model, *fixed(7)])


@pytest.mark.parametrize(
    "bos, keep, kept", [(0, 0, 0), (1, 0, 1), (1, 7, 8), (0, -1, 20), (1, -1, 20), (1, 999, 20)]
)
def test_what_is_kept(tmp_path, bos, keep, kept):
    model = tiny_model(bos=bos).save(tmp_path)
    flags = [*listed(IDS), *GREEDY, "-c", 40, "-n", 50, "--context-shift", "--keep", keep]
    got = result(model, *flags)
    assert got["tokens"] == by_new_runs(model, IDS, 40, kept, 50)
    assert got["tokens"] != by_new_runs(model, IDS, 40, kept + 1, 50)


def test_the_random_stream_and_the_text_go_on(tmp_path):
    """A blank model's draws do not depend on the text, so a shift must not change them."""
    model = blank_model().save(tmp_path)
    flags = ["-p", "x", "-s", 3, "--top-k", 0, "--top-p", 1, "--ignore-eos", "-n", 250]
    whole, shifting = result(model, *flags), [*flags, "-c", 8, "--context-shift"]
    assert result(model, *shifting)["tokens"] == whole["tokens"]
    assert quern("generate", "-m", model, *shifting).stdout.decode() == whole["text"]
    stop = next(s for i in range(150, 240) if (s := whole["text"][i : i + 3]).isascii())
    done = quern("generate", "-m", model, *shifting, f"--stop={stop}".replace("\0", r"\x00"), "-e")
    assert done.stdout.decode() == whole["text"].split(stop)[0]


@pytest.mark.parametrize("family", ["llama", *families_for(DRAFTS)])
def test_speculation_gives_the_same_tokens(family, tmp_path):
    exact = Checkpoint(family).save(tmp_path / "exact")
    rough = noisy(Checkpoint(family), 0.003).save(tmp_path / "rough")
    flags = [*listed(IDS), "-n", 120, "-c", 48, "--context-shift", "--keep", 3, "--ignore-eos"]
    flags += ["--temp=50", "--top-k=8", "--top-p=1", "--min-p=0"]
    got = same_as_plain(exact, flags, ["-md", rough, "--lookup", *fixed(9), "--verify"])
    assert got["verified"] and 10 < got["n_accept"] < got["n_drafted"]
    got = same_as_plain(exact, flags, ["-md", exact, *fixed(15)])
    assert got["n_accept"] == got["n_drafted"] > 90


def test_a_prompt_is_never_cut(model):
    flags = [*listed(IDS), *GREEDY, "--context-shift"]
    assert "20 tokens exceed the context of 19" in failure(model, *flags, "-c", 19)
    assert "after 0 of the 5" in failure(model, *flags, "-c", 20, "-n", 5)
    for more in [["-c", 22, "--keep", -1], ["-c", 30, "-n", -2]]:
        got = result(model, *flags, *more)
        assert (got["ending"], len(got["tokens"])) == ("context", more[1] - 20)
    assert len(result(model, *flags, "-c", 23, "--keep", -1, "-n", 9)["tokens"]) == 9
    said = quern("generate", "-m", model, "-p", "x", "-n", 1, "--keep", 4).stderr
    assert b"no effect without --context-shift" in said


def test_an_endless_text_ends_with_its_reader(model):
    flags = ["-m", model, "-p", "x", "-t", "1", "-c", "16", "--context-shift", "--ignore-eos"]
    with subprocess.Popen([BUILD / "quern-generate", *flags], stdout=subprocess.PIPE) as run:
        assert len(run.stdout.read(2000)) == 2000
        run.stdout.close()
        assert run.wait(60) != os.EX_OK


@pytest.mark.parametrize("tool", ["generate", "speculative"])
def test_a_conversation_keeps_its_first_turn_and_its_latest_message(model, tool):
    template = "{% for m in messages %}{{ m.content }};{% endfor %}"
    digits = ["--grammar", "root ::= [0-9]{9}", "--temp", 0]
    flags = ["-m", model, "--chat-template", template, "--json", "-c", 40, *digits]
    flags += ["--context-shift", "--keep", -1]
    messages = [letter * 4 for letter in "ABCDEFGH"]
    done = converse(tool, "\n".join([*messages, ""]).encode(), *flags)
    turns = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 0 and len(turns) == 8

    text, compared = "", 0
    for message, turn in zip(messages, turns, strict=True):
        text += message + ";"
        dropped = len(text) - turn["n_prompt"]
        assert dropped == 17 * max(0, -((39 - len(text)) // 17))
        if dropped == turn["n_dropped"]:
            alone = result(
                model, "-p", text[:5] + text[5 + dropped :], *digits, "-ctk=f16", "-ctv=f16"
            )
            assert turn["text"] == alone["text"]
            compared += dropped > 0
        text += turn["text"] + ";"
    assert compared

    done = converse(tool, b"A\n" + b"B" * 37 + b"\n", *flags)
    assert done.returncode == 1 and b"fill the context of 40" in done.stderr


def test_interactive_mode_without_a_template(model):
    flags = ["-m", model, "-t", 1, "--json", "-c", 40, "--context-shift", "--keep", -1, "-s", 2]
    flags += ["--grammar", "root ::= [0-9]{9}", "-n", 9]
    messages = [letter * 4 for letter in "ABCDEFGH"]
    typed = "\n".join([*messages, ""]).encode()
    done = quern("generate", *flags, "-if", "-no-cnv", "-p", "start", stdin=typed)
    text = "start"
    for message, line in zip(messages, done.stdout.splitlines(), strict=True):
        turn = json.loads(line)
        text += message
        assert len(text) - turn["n_prompt"] == 15 * max(0, -((39 - len(text)) // 15))
        text += turn["text"]
        assert turn["n_dropped"] == 15 * max(0, -((40 - len(text)) // 15))
    assert turn["n_dropped"] > 40
