"""quern-speculative against quern-generate, and quern-bench's sweep of speculation.

Draft lengths follow the clock, so a test that needs drafts fixes their length.
"""

import gzip
import json
import random
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import BUILD, ROOT, need_model, quern
from families import families_for
from family import DRAFTS
from test_bench import FORMATS, parse
from test_generate import END, RECITED, byte_id, reciter, reciting_model  # noqa: F401

PROMPT = ["-p", "in the rain, in the sun, in the"]
LONG = [*PROMPT, "-n", 100, "--ignore-eos"]
SHARED = ["text", "tokens", "n_prompt", "ending", "seed"]


def fixed(length):
    return ["--draft-min", length, "--draft-max", length]


def noisy(model, amount=0.012):
    """Agrees with the model as it was about half of the time."""
    rng = np.random.default_rng(2)
    for values in model.tensors.values():
        values += rng.normal(0, amount, values.shape).astype("f4")
    return model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Checkpoint().save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    return noisy(Checkpoint()).save(tmp_path_factory.mktemp("draft"))


def same_as_plain(model, flags, drafting, status=0, **options):
    """Checks that the two tools agree, and returns the speculative one's JSON."""
    flags = ["-m", model, "-t", 1, "-s", 1, "--json", *flags]
    plain = quern("generate", *flags, status=status)
    done = quern("speculative", *flags, *drafting, status=status, **options)
    assert done.stderr == plain.stderr.replace(b"generate", b"speculative")
    expected, result = json.loads(plain.stdout), json.loads(done.stdout)
    assert [result[key] for key in SHARED] == [expected[key] for key in SHARED]
    assert result["n_accept"] <= result["n_drafted"]
    return result


def failure(model, *args, status=1):
    done = quern("speculative", "-m", model, *args, status=status)
    assert done.stdout == b"" and done.stderr.startswith(b"quern-speculative: ")
    return done.stderr.decode()


# The same tokens


@pytest.mark.parametrize("length", range(16))
def test_any_length_seed_and_sampler_gives_plain_tokens(model, draft, length):
    rng = random.Random(length)
    flags = [*LONG, "-s", rng.getrandbits(60), "-ub", rng.choice([1, 3, 512])]
    for flag, values in {
        "--temp": [0, 0.3, 0.8, 2],
        "--top-k": [0, 3, 40],
        "--top-p": [0.5, 1],
        "--min-p": [0, 0.2],
        "--repeat-penalty": [1, 1.5],
        "--repeat-last-n": [2, -1],
        "-ctk": ["f16", "q8_0"],
        "--frequency-penalty": [0, 0.1],
    }.items():
        flags += [flag, rng.choice(values)]
    result = same_as_plain(model, flags, ["-md", draft, *fixed(length)])
    assert result["n_accept"] + result["n_rounds"] == 99
    assert 0 < result["n_accept"] < result["n_drafted"] if length else result["n_drafted"] == 0
    same_as_plain(model, flags, ["-md", draft, "--lookup", "--draft-max", length])


def test_a_q4_0_cache_forgets_wrong_drafts(model, draft):
    flags = [*LONG, "-s", 1, "-ctk", "q4_0", "-ctv", "q4_0"]
    result = same_as_plain(model, flags, ["-md", draft, *fixed(5)])
    assert 0 < result["n_accept"] < result["n_drafted"]


def test_the_draft_gets_the_targets_noise(model):
    flags = [*LONG, "--temp", 5, "--top-k", 0, "--repeat-penalty", 2]
    result = same_as_plain(model, flags, ["-md", model, *fixed(15)])
    assert (result["n_drafted"], result["n_accept"], result["n_rounds"]) == (92, 92, 7)


@pytest.mark.parametrize(
    "flags, ending, n_accept, status",
    [
        ([], "eos", 11, 0),
        (["--stop", "€b"], "stop", 4, 0),
        (["--stop", "h"], "stop", 7, 0),
        (["--stop", "a"], "stop", 0, 0),
        *((["-n", n], "limit", max(n - 2, 0), 0) for n in range(5)),
        (["-c", 1], "context", 0, 0),
        (["-c", 7], "context", 4, 0),
        (["-c", 7, "-n", 9], "context", 4, 1),
    ],
)
def test_the_text_ends_inside_a_draft(recites, flags, ending, n_accept, status):
    drafting = ["-md", recites, *fixed(15)]
    result = same_as_plain(recites, ["-p", ">", *flags], drafting, status)
    assert (result["ending"], result["n_accept"]) == (ending, n_accept)
    streamed = quern("speculative", "-m", recites, "-t1", "-p>", *flags, *drafting, status=status)
    assert streamed.stdout.decode() == result["text"]


def test_learned_positions_bound_the_drafts_too(tmp_path):
    gpt2 = Checkpoint("gpt2").save(tmp_path)
    flags = [*PROMPT, "-n", -2, "-c", 1000, "--ignore-eos"]
    assert same_as_plain(gpt2, flags, ["-md", gpt2, *fixed(15)])["ending"] == "context"


@pytest.mark.parametrize("positions", [1, 2, 9, 40])
def test_a_draft_with_a_shorter_context_goes_on(model, tmp_path, positions):
    short = Checkpoint("gpt2", n_positions=positions).save(tmp_path)
    result = same_as_plain(model, [*LONG, "--temp", 9, "--top-k", 0], ["-md", short, *fixed(15)])
    assert result["n_drafted"] > 8 * result["n_rounds"] and result["n_accept"] > 0


@pytest.mark.parametrize("family", families_for(DRAFTS))
def test_recurrent_and_windowed_families_as_target_and_as_draft(family, tmp_path):
    exact = Checkpoint(family).save(tmp_path / "exact")
    rough = noisy(Checkpoint(family), 0.003).save(tmp_path / "rough")
    # An even draw among the best few, since some tiny models would only repeat one token.
    flags = [*LONG, "-n", 130, "--temp=50", "--top-k=8", "--top-p=1", "--min-p=0"]
    result = same_as_plain(exact, flags, ["-md", rough, *fixed(15)])
    assert 10 < result["n_accept"] < result["n_drafted"]
    result = same_as_plain(exact, flags, ["-md", exact, *fixed(15)])
    assert result["n_accept"] == result["n_drafted"] == 120


def test_a_real_model_is_drafted_by_its_quantized_self(tmp_path):
    folder = need_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    quern("quantize", folder, tmp_path / "draft.gguf", "Q8_0")
    drafting = ["-md", tmp_path / "draft.gguf", *fixed(4)]
    result = same_as_plain(folder, ["-p", "def add(a, b):", "-n", 24], drafting)
    assert result["n_accept"] >= 12


# Drafters


def test_lookup_is_the_default_and_reads_the_prompt(recites):
    flags = ["-p", 'a€b "the, >']
    assert same_as_plain(recites, flags, fixed(7))["n_accept"] == 7
    assert same_as_plain(recites, ["-p", ">"], fixed(7))["n_drafted"] == 0


def test_lookup_reads_the_new_text_too(tmp_path):
    loops = reciter(tmp_path, list(map(byte_id, b"abcdea")))
    result = same_as_plain(loops, ["-p", "a", "-n", 86], fixed(15))
    assert (result["text"][:6], result["n_accept"], result["n_rounds"]) == ("bcdeab", 75, 10)


def test_a_corpus_is_looked_up_plain_gzipped_or_piped(recites, tmp_path):
    text = 'a!\n>a€b "the'.encode() + b"\0\xffz\n, a?"
    (tmp_path / "plain").write_bytes(text)
    (tmp_path / "packed").write_bytes(gzip.compress(text))
    for path in [tmp_path / "plain", tmp_path / "packed", "-"]:
        drafting = ["--corpus", path, "--no-lookup", *fixed(15)]
        assert same_as_plain(recites, ["-p", ">"], drafting, stdin=text)["n_accept"] == 11
    assert "Is a directory" in failure(recites, "-p>", "--corpus", tmp_path)
    assert "is empty" in failure(recites, "-p>", "--corpus", "-")
    assert "limit of 134217728 bytes" in failure(recites, "-p>", "--corpus", "/dev/zero")


def test_a_draft_that_always_misses_is_dropped(tmp_path):
    target = reciter(tmp_path / "target", list(map(byte_id, b"abca")))
    wrong = reciter(tmp_path / "wrong", list(map(byte_id, b"acba")))
    result = same_as_plain(target, ["-p", "a", "-n", 250], ["-md", wrong])
    assert result["n_accept"] == 0 and result["n_drafted"] < 100


# Vocabularies


def test_a_draft_with_two_tokens_swapped_is_refused_before_any_weights_load(model, tmp_path):
    swapped = Checkpoint()
    vocab = swapped.tokenizer["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    quern("convert", swapped.save(tmp_path / "folder"), "-o", tmp_path / "file.gguf")
    for path in [tmp_path / "folder", tmp_path / "file.gguf"]:
        done = quern(
            "speculative", "-m", model, "-md", path, "-pa", status=1, env={"QUERN_PACK_BYTES": "x"}
        )
        said = f"{path}: the vocabulary differs: token {vocab['y']} is 'y', but the target's is 'x'"
        assert said in done.stderr.decode() and done.stdout == b""


def test_the_sweep_refuses_a_draft_with_two_tokens_swapped(model, tmp_path):
    swapped = Checkpoint()
    vocab = swapped.tokenizer["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    (row,) = sweep(model, "-n", 4, "--drafter", "model", "-md", swapped.save(tmp_path), status=1)
    assert "the vocabulary differs" in row["error"]


@pytest.mark.parametrize("rows", [261, 1000])
def test_a_draft_that_differs_only_in_padding_is_accepted(model, tmp_path, rows):
    padded = Checkpoint()
    padded.config["vocab_size"] = rows
    for name in ["model.embed_tokens.weight", "lm_head.weight"]:
        padded.tensors[name] = np.vstack([padded.tensors[name], np.zeros((rows, 64))])[:rows]
    quern("convert", padded.save(tmp_path / "folder"), "-o", tmp_path / "file.gguf")
    for pair in [(model, tmp_path / "file.gguf"), (tmp_path / "folder", model)]:
        assert same_as_plain(pair[0], LONG, ["-md", pair[1], *fixed(4)])["n_accept"] > 10


@pytest.mark.parametrize("n_added, status", [(128, 0), (129, 1)])
def test_a_few_added_tokens_are_allowed(model, tmp_path, n_added, status):
    larger = Checkpoint(vocab_size=400)
    added = larger.tokenizer["added_tokens"]
    added += [{**added[0], "id": 261 + i, "content": f"<|{i}|>"} for i in range(n_added)]
    done = quern(
        "speculative", "-m", model, "-md", larger.save(tmp_path), "-pa", "-n9", "-t1", status=status
    )
    assert (b"129 tokens are in only one" in done.stderr) == bool(status)


def test_ids_run_without_vocabularies(model, tmp_path):
    (Checkpoint().save(tmp_path) / "tokenizer.json").unlink()
    flags = ["--prompt-ids", "5,6,7", "-n", 20]
    assert same_as_plain(tmp_path, flags, ["-md", tmp_path, *fixed(3)])["n_accept"] == 14
    assert "no vocabulary" in failure(tmp_path, *flags, "--corpus", __file__)
    assert "tokenizer" in failure(model, "-md", tmp_path, "-pa")


def test_damaged_weights_matter_only_in_the_target(model, tmp_path):
    broken = Checkpoint()
    broken.tensors["model.norm.weight"][0] = np.nan
    broken.save(tmp_path)
    same_as_plain(model, LONG, ["-md", tmp_path, *fixed(3)])
    assert "finite" in failure(tmp_path, "-md", model, "-pa")


# What the tool says


def test_verify_prints_the_speed_up(model, draft):
    flags = ["-m", model, "-md", draft, "-t", 1, "-s", 1, *LONG, "--verify"]
    done = quern("speculative", *flags)
    assert re.fullmatch(rb"quern-speculative: the same 100 tokens .* speed-up \d.*\n", done.stderr)
    assert quern("speculative", *flags, "-q").stderr == b""
    result = same_as_plain(model, LONG, ["-md", draft, "--verify"])
    assert result["verified"] is True and done.stdout.decode() == result["text"]
    assert result["speedup"] == pytest.approx(result["gen_ts"] / result["plain_ts"], 1e-3)
    assert same_as_plain(model, [*PROMPT, "-n0"], ["--verify"])["verified"] is True


def test_verify_exits_3_on_a_difference(recites):
    command = [BUILD / "tests/faulty-speculative", "-m", recites, "-t1", "-p>", "-n9", "--verify"]
    done = subprocess.run([*command, "--json"], capture_output=True)
    right = byte_id("€".encode()[2])
    assert done.returncode == 3 and json.loads(done.stdout)["verified"] is False
    assert f"token 4 is {right ^ 1}, but plain decoding gives {right}" in done.stderr.decode()


def test_counts_are_said_with_v_and_a_pipe_is_silent(recites):
    flags = ["-m", recites, "-md", recites, "-t1", "-p>", *fixed(15)]
    assert quern("speculative", *flags).stderr == b""
    assert b"11 drafted, 11 accepted, in 1 rounds" in quern("speculative", *flags, "-v").stderr


def test_color_marks_accepted_tokens_and_never_splits_a_character(recites):
    def shown(length, no_color=""):
        flags = ["-m", recites, "-md", recites, "-t1", "-p>", "--color", "--stop", 'b "x']
        text = quern("speculative", *flags, *fixed(length), env={"NO_COLOR": no_color}).stdout
        text = text.decode().replace("\x1b[0m\x1b[36m", "")
        return text.replace("\x1b[36m", "<").replace("\x1b[0m", ">")

    assert shown(15) == f"a<{RECITED[1:]}>"
    assert shown(1) == 'a<€>b< >"<the>\0<\ufffd>z<\n>'
    assert shown(0) == shown(15, no_color="1") == RECITED


def test_logits_never_replace_the_draft_or_the_corpus(model, tmp_path):
    small, corpus = Checkpoint().save(tmp_path / "small"), tmp_path / "corpus"
    corpus.write_text("text")
    for path in [corpus, small / "model.safetensors", small / "tokenizer.json"]:
        before = path.read_bytes()
        assert "input" in failure(model, "-pa", "-md", small, "--corpus", corpus, "--logits", path)
        assert path.read_bytes() == before


def test_bad_prompts_are_errors_with_the_numbers(model, draft):
    for flags, said in [
        (["-p", ""], "0 tokens"),
        (["--prompt-ids", "1,288"], "id 288 at position 1 is outside the vocabulary of 288"),
        (["-p", "x" * 9, "-c", 8], "9 tokens exceed the context of 8"),
    ]:
        assert said in failure(model, "-md", draft, *flags)


def test_flags_of_llama_cpp(model):
    drafting = ["--model-draft", model, "-ngld", 99, "--spec-draft-n-min", 15]
    assert same_as_plain(model, LONG, [*drafting, "--spec-draft-n-max", 16])["n_rounds"] == 7


@pytest.mark.parametrize(
    "args, said",
    [
        (["-pa", "--draft-min", 5, "--draft-max", 4], "more than --draft-max"),
        (["-pa", "--draft-min", 16], "not between 0 and 15"),
        (["-pa", "--draft-max", -1], "not between"),
        (["-pa", "--no-lookup"], "no drafter"),
        (["-pa", "--color", "--json"], "conflicts"),
        (["-pa", "-md", "a", "-hfd", "a/b"], "only one"),
        (["--corpus", "-"], "standard input too"),
    ],
)
def test_bad_usage(model, args, said):
    assert said in failure(model, *args, status=2)


# quern-bench --prompts

RECORDS = b'{"prompt": "in the rain"}\n{"prompt": "one\\ntwo", "id": 2}\n'


def sweep(model, *args, kind="json", stdin=RECORDS, status=0):
    flags = ["-m", model, "-t", 1, "--prompts", "-", "-o", kind, *args]
    return parse(quern("bench", *flags, stdin=stdin, status=status).stdout, kind)


def test_the_sweep_runs_each_drafter_on_what_generate_would_write(model, draft, tmp_path):
    flags = ["-n", 24, "--temp", 0.8]
    (tmp_path / "corpus").write_text("some text")
    inputs = ["-md", f"{model},{draft}", "--corpus", tmp_path / "corpus"]
    rows = sweep(model, *flags, *inputs, "--draft-min", 15, "--draft-max", "0,3", "-r", 2)
    names = ["lookup", "model", "model", "both", "both", "corpus"]
    assert [(r["drafter"], r["draft_max"]) for r in rows] == [(d, n) for d in names for n in (0, 3)]

    runs = [
        same_as_plain(model, ["-p", p, *flags], ["-md", draft, *fixed(3)])
        for p in ["in the rain", "one\ntwo"]
    ]
    assert rows[5]["draft_filename"] == str(draft)
    for key in ["n_drafted", "n_accept"]:
        assert rows[5][key] == sum(run[key] for run in runs) > 0
    for row in rows:
        assert (row["n_prompts"], row["n_looping"], row["temperature"]) == (2, 0, 0.8)
        assert row["n_tokens"] == sum(len(run["tokens"]) - 1 for run in runs)
        assert row["avg_ts"] == pytest.approx(np.mean(row["samples_ts"]))
        assert 0 < row["worst_speedup"] <= row["speedup"]


def test_the_sweep_leaves_out_runs_that_only_loop(tmp_path):
    tokens = [*map(byte_id, b"wxyz0123456789"), END, *map(byte_id, b"abca")]
    records = b'[{"prompt": "a"}, {"prompt": "w"}]'
    (row,) = sweep(reciter(tmp_path, tokens), "-n", 40, stdin=records)
    assert (row["n_prompts"], row["n_looping"], row["n_tokens"]) == (1, 1, 13)
    (row,) = sweep(tmp_path, "-n", 40, stdin=b'{"prompt": "a"}')
    assert (row["n_prompts"], row["n_looping"], row["speedup"]) == (0, 1, None)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_missing_draft_spoils_only_its_own_row(model, kind):
    flags = ["-n", 4, "--drafter", "model", "-md", f"it's|absent,{model}"]
    bad, good = sweep(model, *flags, kind=kind, status=1)
    said = "t/s" if kind == "md" else "error"
    assert "it's|absent: No such file" in bad[said] and "absent" not in str(good[said])


def test_prompts_as_people_save_them(model):
    for text in [b"\xef\xbb\xbf" + RECORDS.replace(b"\n", b"\r\n\r\n"), gzip.compress(RECORDS)]:
        assert sweep(model, "-n", 4, stdin=text)[0]["n_prompts"] == 2
    for text, said in [
        (RECORDS + b"plain text\n", b"line 3: not JSON"),
        (RECORDS + b'{"text": "a"}', b'record 3: has no text in "prompt"'),
        (RECORDS.decode().encode("utf-16"), b"UTF-16"),
        (b"\n", b"holds no prompts"),
    ]:
        assert said in quern("bench", "-m", model, "--prompts", "-", stdin=text, status=1).stderr


def test_the_sweep_is_plotted_but_never_over_an_input(model, draft, tmp_path):
    prompts, plot = tmp_path / "prompts", tmp_path / "plot.svg"
    prompts.write_bytes(RECORDS)
    flags = ["-m", model, "-md", draft, "-t1", "-n4", "--prompts", prompts, "--draft-max", "1,2"]
    quern("bench", *flags, "--plot", plot)
    assert {"lookup", "model", "both"} <= set(ElementTree.parse(plot).getroot().itertext())
    for path in [prompts, draft / "model.safetensors"]:
        assert b"input" in quern("bench", *flags, "--plot", path, status=1).stderr


@pytest.mark.parametrize(
    "flags, said",
    [
        ("-md x", "-md: needs --prompts"),
        ("--prompts - -p 8", "-p: conflicts"),
        ("--prompts - -n 1", "at least 2"),
        ("--prompts - --drafter both", "needs -md"),
        ("--prompts - --drafter corpus", "needs --corpus"),
        ("--prompts - --drafter lookup -md x", "no --drafter uses it"),
        ("--prompts - --corpus -", "standard input too"),
        ("--prompts - --draft-max 16", "15"),
    ],
)
def test_bad_usage_of_the_sweep(model, flags, said):
    assert said in quern("bench", "-m", model, *flags.split(), status=2).stderr.decode()


def test_the_comparison_script_prints_its_tables(tmp_path):
    model, peer = tmp_path / "model.gguf", tmp_path / "peer"
    quern("convert", Checkpoint().save(tmp_path / "folder"), "-o", model)
    peer.write_text("#!/bin/sh\necho 'decoded   90 tokens in    2.000 seconds' >&2\n")
    peer.chmod(0o755)
    command = [sys.executable, ROOT / "scripts/compare-speculation", model, model, "--quern", BUILD]
    flags = ["--llama", peer, "-t1", "--limit=2", "--only", "code", "useless"]
    ours, theirs = subprocess.check_output([*command, *flags]).split(b"\n\n")
    code, useless = parse(ours, "md")
    assert (code["Prompts"], useless["Prompts"]) == ("2", "2")
    (row,) = parse(theirs, "md")
    assert (row["quern"], row["llama.cpp"]) == (code["Speculative t/s"], "45.0")


def test_the_draft_models_own_settings_change_only_its_guesses(model):
    def accepted(*flags):
        return same_as_plain(model, LONG, ["-md", model, *fixed(4), *flags])["n_accept"]

    most = accepted()
    assert accepted("-td", 2, "-tbd", 1, "-devd", "none", "-cd", 0) == most
    assert accepted("-cd", 8) < most
    assert accepted("-ctkd", "q4_0", "-ctvd", "q4_0") < most


def test_color_takes_a_mode(model):
    run = ["speculative", "-m", model, *LONG, "-s", 1, "-md", model, *fixed(3), "--color"]
    shown = [b"\033[36m" in quern(*run, mode).stdout for mode in ["on", "off", "auto"]]
    assert shown == [True, False, False]
