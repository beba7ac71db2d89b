"""quern-generate --prompts: each result is that of a run of its own."""

import gzip
import json
import random
import re
import select
import subprocess
import zlib

import pytest
from checkpoint import Checkpoint
from conftest import BUILD, peak_memory, quern
from families import FAMILIES
from test_generate import result
from test_generate_chat import SCHEMA, TEMPLATE, WORDS
from test_long_rope import ORIGINAL, saved

SHORT = ["-s", 1, "-n", 4]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = Checkpoint(max_position_embeddings=512)
    model.tokenizer_config["chat_template"] = TEMPLATE
    return model.save(tmp_path_factory.mktemp("model"))


def jsonl(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def untimed(record):
    return {key: value for key, value in record.items() if not key.endswith("_ts")}


def run(model, lines, *args, **options):
    """The results, and what was said on stderr."""
    data = lines if isinstance(lines, bytes) else jsonl(lines)
    done = quern("generate", "-m", model, "-t", 1, "--prompts", "-", *args, stdin=data, **options)
    return [untimed(json.loads(line)) for line in done.stdout.splitlines()], done.stderr.decode()


def lone(model, *args, **options):
    return untimed(result(model, "-ctk", "f16", "-ctv", "f16", *args, **options))


def n_computed(said):
    return int(re.search(r"(\d+) of them computed", said)[1])


def ids(rng, count):
    return [rng.randrange(1, 256) for _ in range(count)]


def branching(seed, count, lengths):
    """Lines whose prompts leave earlier ones at any place, or repeat or extend them."""
    rng = random.Random(seed)
    prompts = [ids(rng, max(lengths))]
    while len(prompts) < count:
        start = rng.choice(prompts)[: rng.choice(lengths)]
        prompts.append(start + ids(rng, rng.choice([0, 1, 5, 20])))
    return [
        {"prompt": prompt, "seed": i, "n_predict": rng.choice([1, 3, 12, 30])}
        for i, prompt in enumerate(prompts)
    ]


def check_like_lone_runs(model, lines, *settings):
    flags = ["--temp", 1, "--repeat-penalty", 1.2]
    expected = [
        lone(
            model,
            *["--prompt-ids", json.dumps(line["prompt"]), *flags],
            *["-s", line["seed"], "-n", line["n_predict"]],
        )
        for line in lines
    ]
    for setting in settings:
        assert run(model, lines, *flags, *setting)[0] == expected, setting


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_results_of_lone_runs(family, tmp_path):
    model = Checkpoint(family).save(tmp_path)
    lines = branching(1, 7, [17, 33, 64, 90])
    check_like_lone_runs(model, lines, ["-np", 4, "-t", 2], ["-np", 2, "-b", 23])


def test_long_rope_on_both_sides_of_its_switch(tmp_path):
    lines = branching(2, 16, [18, ORIGINAL - 2, ORIGINAL, ORIGINAL + 1, 70])
    check_like_lone_runs(saved(tmp_path), lines, ["-np", 1], ["-np", 5, "-b", 16], ["-np", 16])


@pytest.mark.parametrize("family", ["mistral", "mamba"])
def test_lines_take_turns_when_the_cache_is_full(family, tmp_path):
    """Without -c the cache has 8192 tokens for each, and these need more."""
    small = {"max_position_embeddings": 1 << 15, "sliding_window": 40, "num_hidden_layers": 1}
    model, rng = Checkpoint(family, **small).save(tmp_path), random.Random(3)
    lines = [{"prompt": ids(rng, 8500), "n_predict": 3}, {"prompt": ids(rng, 8500)}]
    assert run(model, lines, *SHORT, "-np", 2)[0] == run(model, lines, *SHORT, "-np", 1)[0]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mamba", "qwen3_5_text"])
def test_a_shared_prefix_is_computed_once(family, tmp_path):
    model, rng = Checkpoint(family).save(tmp_path), random.Random(4)
    prefixes = [[i + 1, *ids(rng, 99)] for i in range(2)]
    lines = [{"prompt": prefixes[i % 2] + [i + 1, *ids(rng, 59)]} for i in range(40)]
    assert n_computed(run(model, lines, *SHORT, "-v")[1]) == 2 * 100 + 40 * 60
    # One at a time, a model that cannot go back learns only from the second where prompts part.
    times = 1 if family == "llama" else 2
    assert n_computed(run(model, lines, *SHORT, "-v", "-np", 1)[1]) == times * 200 + 40 * 60


@pytest.mark.parametrize(
    "fields, flags",
    [
        ({}, []),
        ({"seed": 7, "max_tokens": 9, "stop": None}, ["-s", 7, "-n", 9]),
        ({"max_completion_tokens": 0}, ["-n", 0]),
        ({"temperature": 0, "repeat_penalty": 3}, ["--temp", 0, "--repeat-penalty", 3]),
        ({"temp": 2, "top_k": 0, "top_p": 1.0}, ["--temp", 2, "--top-k", 0, "--top-p", 1]),
        ({"logit_bias": {"70": 4}}, ["-l", "70+4"]),
        ({"logit_bias": [[70, 9], [71, False]]}, ["-l", "70+9", "-l", "71-inf"]),
        ({"mirostat": 2, "mirostat_tau": 2}, ["--mirostat", 2, "--mirostat-ent", 2]),
        ({"typical_p": 0.3, "dry_multiplier": 2}, ["--typical", 0.3, "--dry-multiplier", 2]),
        ({"top_p": 0}, ["--top-p", 0]),
        (
            {"repeat_last_n": 0, "presence_penalty": -9},
            ["--repeat-last-n", 0, "--presence-penalty", -9],
        ),
        ({"presence_penalty": -9}, ["--presence-penalty", -9]),
        ({"grammar": WORDS, "stop": ["d", "€"]}, ["--grammar", WORDS, "-r", "d", "-r", "€"]),
        ({"json_schema": SCHEMA, "n_predict": -1}, ["-j", json.dumps(SCHEMA), "-n", -1]),
        ({"ignore_eos": True, "n_predict": -2}, ["--ignore-eos", "-n", -2]),
    ],
)
def test_a_field_means_what_its_flag_does_and_only_on_its_line(model, fields, flags):
    common, plain = ["-s", 1, "-n", 40, "-c", 200], {"prompt": "the mill"}
    ours, said = run(model, [plain | fields, plain], *common)
    expected = [lone(model, "-p", "the mill", *common, *extra) for extra in (flags, [])]
    assert ours == expected and said == ""


def test_messages_and_chat(model):
    system, user = {"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}
    bare, told = (lone(model, "-p", "Hi", *SHORT, *f) for f in (["--chat"], ["--system", "S"]))
    lines = [{"messages": [user]}, {"messages": [system, user]}, {"prompt": "Hi"}]
    assert run(model, lines, *SHORT)[0] == [bare, told, lone(model, "-p", "Hi", *SHORT)]
    assert run(model, lines, *SHORT, "--system", "S")[0] == [told] * 3

    for flags in [["--special"], ["--reasoning-budget", 0]]:
        flags += ["-s", 1, "-l", "0+99"]
        assert run(model, lines[:1], *flags)[0] == [lone(model, "--chat", "-p", "Hi", *flags)]

    line = {"messages": [user], "chat_template_kwargs": {"opening": "oh"}, "grammar": WORDS}
    flags = ["--chat-template-kwargs", '{"opening": "oh"}', "--grammar", WORDS, "-s", 1]
    assert run(model, [line], "-s", 1)[0] == [lone(model, "-p", "Hi", *flags)]
    begun = {"messages": [user, {"role": "assistant", "content": "He"}]}
    assert run(model, [begun], *SHORT)[0][0]["n_prompt"] == bare["n_prompt"] + 2


def test_each_line_draws_a_seed_that_repeats_it(model):
    ours = run(model, [{"prompt": "a"}] * 3, "-n", 8)[0]
    assert len({record["seed"] for record in ours}) == 3
    assert ours[2] == lone(model, "-p", "a", "-n", 8, "-s", ours[2]["seed"])


BAD_LINES = {
    b'{"prompt": "a"': "invalid JSON",
    b'{"prompt": "\xff"}': "invalid JSON",
    b'{"prompt": "a", "prompt": "b"}': "duplicate",
    b'"a"': "not an object",
    b"[" * 5000: "nested",
    b"{}": '"prompt" or "messages"',
    b'{"prompt": "a", "messages": []}': '"prompt" or "messages"',
    b'{"prompt": ""}': "0 tokens",
    b'{"prompt": 1}': "must be a string",
    b'{"prompt": [1, 99999]}': "outside the vocabulary",
    b'{"prompt": ["a"]}': "whole number",
    b'{"prompt": "%s"}' % (b"a" * 600): "exceed the context of 512",
    b'{"prompt": "%s"}' % (b"a" * (1 << 20)): "or more tokens exceed",
    b'{"messages": "a"}': "must be a list",
    b'{"messages": [1]}': "messages",
    b'{"prompt": "a", "tools": [{}]}': "--chat",
    b'{"prompt": "a", "temprature": 1}': "temprature: unknown field",
    b'{"prompt": "a", "Max_Tokens": 1}': "Max_Tokens: unknown field",
    b'{"prompt": "a", "temperature": "1"}': "must be a number",
    b'{"prompt": "a", "top_k": 1.5}': "whole number",
    b'{"prompt": "a", "n_predict": 1, "max_tokens": 2}': "only one",
    b'{"prompt": "a", "logit_bias": {"the": 1}}': "with ids below",
    b'{"prompt": "a", "stop": [""]}': "not empty",
    b'{"prompt": "a", "grammar": "root ::= x"}': "grammar: ",
    b'{"prompt": "a", "json_schema": {}, "ignore_eos": true}': "conflicts",
}


def test_a_bad_line_gives_an_error_and_the_rest_run(model):
    good = b'{"prompt": "a", "id": {"n": [9007199254740993, 0.1]}}'
    data = b"".join(b"%s\n\n%s\n" % (line, good) for line in BAD_LINES)
    ours, said = run(model, data, *SHORT, status=1)
    expected = {"id": json.loads(good)["id"]} | lone(model, "-p", "a", *SHORT)
    assert ours[1::2] == [expected] * len(BAD_LINES)
    for i, (record, why) in enumerate(zip(ours[::2], BAD_LINES.values(), strict=True)):
        assert record.keys() == {"error", "line"} and why in record["error"]
        assert record["line"] == 3 * i + 1 and f": line {3 * i + 1}: " in said


def test_a_text_that_is_cut_short_is_an_error_beside_its_result(model):
    lines = [
        {"prompt": "a", "json_schema": SCHEMA, "n_predict": 2, "id": "x"},
        {"prompt": "a", "ignore_eos": True, "n_predict": 99},
    ]
    schema, full = run(model, lines, "-c", 20, status=1)[0]
    assert (schema["id"], schema["line"], len(schema["tokens"])) == ("x", 1, 2)
    assert "cut off" in schema["error"] and "after 19 of the 99" in full["error"]
    (record,), said = run(model, [{"prompt": "a"}], "-c", 20, "--ignore-eos")
    assert record["ending"] == "context" and "line 1: context: full" in said


def test_files_as_people_save_them(model, tmp_path):
    clean = jsonl({"prompt": "é" * i, "x": 1} if i == 2 else {"prompt": "é" * i} for i in (1, 2, 3))
    expected = run(model, clean, *SHORT, status=1)[0]
    for data in [
        b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n"),
        clean.replace(b"\n", b"\r"),
        clean[:-1],
        clean + b" \t\n\n",
        gzip.compress(clean[:20]) + gzip.compress(clean[20:] + b"\n" * 300000),
    ]:
        assert run(model, data, *SHORT, status=1)[0] == expected
    assert run(model, b"") == ([], "")
    ours, said = run(model, clean.decode().encode("utf-16"), status=1)
    assert not ours and "UTF-16" in said
    ours, said = run(model, gzip.compress(clean)[:-4], *SHORT, status=1)
    assert ours == expected and "incomplete gzip" in said


def test_an_endless_line_is_passed_over(model):
    data = b"a" * ((64 << 20) + 70000) + b'\n{"prompt": "a"}\n'
    long, good = run(model, data, *SHORT, status=1)[0]
    assert long["line"] == 1 and "longer than" in long["error"] and good["n_prompt"] == 1


@pytest.mark.parametrize("zipped", [False, True])
def test_a_result_does_not_wait_for_more_input(model, zipped):
    command = [BUILD / "quern-generate", "-m", model, "-t", "1", "-n", "3", "--prompts", "-"]
    packer = zlib.compressobj(wbits=31)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        for piece, answer in [
            (b'{"prompt": "a", "id": 1}\n{"prom', {"id": 1}),
            (b'pt": "b", "id": 2}\r', {"id": 2}),
            (b"\nbad\n", {"line": 3}),
        ]:
            packed = packer.compress(piece) + packer.flush(zlib.Z_SYNC_FLUSH)
            child.stdin.write(packed if zipped else piece)
            child.stdin.flush()
            assert select.select([child.stdout], [], [], 60)[0]
            assert json.loads(child.stdout.readline()).items() >= answer.items()
        child.stdin.close()
        assert child.wait() == 1


def test_input_is_not_read_far_beyond_a_slow_line(model, tmp_path):
    """A warning comes as a line ends, so its place among the errors shows how far reading got."""
    data = b'{"prompt": "a", "ignore_eos": true}\n' + b"bad\n" * 10000
    (tmp_path / "in").write_bytes(data)
    done = quern("generate", "-m", model, "-t", 1, "--prompts", tmp_path / "in", status=1)
    said = done.stderr.decode().splitlines()
    assert "line 1: context: full" in said[4095]
    records = [json.loads(line) for line in done.stdout.splitlines()]
    assert [record.get("line") for record in records] == [None, *range(2, 10002)]


def test_memory_does_not_grow_with_the_input(model, tmp_path):
    def peak(count):
        line = json.dumps({"prompt": "a"}).encode() + b" " * (1 << 16) + b"\n"
        (tmp_path / "in").write_bytes(line * count)
        return peak_memory("generate", "-m", model, "-t", 1, *SHORT, "--prompts", tmp_path / "in")

    assert peak(200)[1] < peak(40)[1] + (6 << 20)


@pytest.mark.parametrize(
    "flags",
    [
        "-p a",
        "-f a",
        "--prompt-ids 1",
        "--logits a.npy",
        "-np 0",
        "-jf -",
        "--context-shift",
        "--keep 4",
        "--prompt-cache a",
        "--display-prompt",
        "-i",
    ],
)
def test_flags_that_cannot_apply(model, flags):
    assert run(model, [{"prompt": "a"}], *flags.split(), status=2)[0] == []


def test_parallel_without_prompts_only_warns(model):
    lone = ["generate", "-m", model, "-p", "a", "-n", 4, "-s", 1]
    done = quern(*lone, "-np", 2)
    assert b"no effect without --prompts" in done.stderr and done.stdout == quern(*lone).stdout
