"""quern-generate, on tiny models whose continuations are known."""

import gzip
import json
import lzma
import os
import pty
import subprocess

import numpy as np
import pytest
from checkpoint import Checkpoint, byte_alphabet, nmse
from conftest import BUILD, quern

EXACT = ["-t", 1, "-ctk", "f32", "-ctv", "f32"]
END = 0


def byte_id(byte):
    """The tokenizer lists the bytes that stand for themselves first, then the rest in order."""
    plain = [ord(c) for c in byte_alphabet() if ord(c) < 256]
    return 1 + (plain + [b for b in range(256) if b not in plain]).index(byte)


def blank_model():
    """Its layers do nothing, so a token's embedding alone decides what follows."""
    model = Checkpoint()
    for name, values in model.tensors.items():
        values[:] = name.endswith("norm.weight")
    return model


def reciter(folder, tokens):
    """A model that answers each of these distinct tokens with the next."""
    model = blank_model()
    for i, (token, successor) in enumerate(zip(tokens, tokens[1:], strict=False)):
        model.tensors["model.embed_tokens.weight"][token, i] = 1
        model.tensors["lm_head.weight"][successor, i] = 8
    return model.save(folder)


@pytest.fixture(scope="module", name="recites")
def reciting_model(tmp_path_factory):
    """After ">" it says 'a€b "the\\0', a stray byte and 'z\\n', a byte at a time but for "the"."""
    tokens = [*map(byte_id, '>a€b "'.encode()), 258, *map(byte_id, b"\0\xffz\n"), END]
    return reciter(tmp_path_factory.mktemp("recites"), tokens)


RECITED = 'a€b "the\0\ufffdz\n'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Checkpoint().save(tmp_path_factory.mktemp("model"))


def result(model, *args, **options):
    return json.loads(quern("generate", "-m", model, *EXACT, "--json", *args, **options).stdout)


def failure(model, *args, status=1, **options):
    done = quern("generate", "-m", model, *args, status=status, **options)
    assert done.stdout == b"" and done.stderr.startswith(b"quern-generate: ")
    return done.stderr.decode()


def streamed_and_whole(model, *args):
    done = quern("generate", "-m", model, "-t", 1, *args)
    whole = result(model, *args)
    assert done.stderr == b"" and done.stdout.decode() == whole["text"]
    return whole


def test_prints_the_continuation_alone(recites):
    whole = streamed_and_whole(recites, "-p", ">")
    assert (whole["text"], whole["ending"], whole["tokens"][-1]) == (RECITED, "eos", END)
    assert whole["n_prompt"] == 1 and whole["prompt_ts"] > 0 and whole["gen_ts"] > 0


@pytest.mark.parametrize(
    "n, text", [*enumerate(["", "a", "a\ufffd", "a\ufffd\ufffd", "a€", "a€b"])]
)
def test_a_character_split_by_the_limit(recites, n, text):
    whole = streamed_and_whole(recites, "-p", ">", "-n", n)
    assert (whole["text"], len(whole["tokens"]), whole["ending"]) == (text, n, "limit")


@pytest.mark.parametrize(
    "stops, text",
    [
        (["€b"], "a"),
        (["a"], ""),
        (['"t'], "a€b "),
        (["h"], 'a€b "t'),
        (["z", "b"], "a€"),
        (["b", "€b"], "a"),
        (["the", "h"], 'a€b "t'),
        (["€b x", "\nnever"], RECITED),
    ],
)
def test_stop_strings_across_and_inside_tokens(recites, stops, text):
    whole = streamed_and_whole(recites, "-p", ">", *(f"--stop={stop}" for stop in stops))
    assert (whole["text"], whole["ending"]) == (text, "eos" if text == RECITED else "stop")


def test_backslashes_are_text_unless_asked(recites):
    assert result(recites, "-p", r"\x3e", "-n", 0)["n_prompt"] == 4
    assert result(recites, "-p", ">", "-r", r"z\n")["text"] == RECITED
    assert result(recites, "-p", r"\x3e", "-r", r"z\n", "-e")["text"] == RECITED[:-2]
    assert result(recites, "-p", r"\q\x4\\", "-e", "-n", 0)["n_prompt"] == 6


def test_text_leaves_as_it_is_made(recites):
    # A packet pipe keeps each write apart.
    ours, theirs = os.pipe2(os.O_DIRECT)
    command = [BUILD / "quern-generate", "-m", recites, "-t1", "-p>", "-n7", "--stop", "b x"]
    subprocess.run(command, stdout=theirs, check=True)
    os.close(theirs)
    writes = [chunk.decode() for chunk in iter(lambda: os.read(ours, 4096), b"")]
    os.close(ours)
    assert writes == ["a", "€", 'b "']


def test_ignore_eos(recites):
    tokens = result(recites, "-p", "\n", "-n", 20, "--ignore-eos", "--temp", 0)["tokens"]
    assert len(tokens) == 20 and END not in tokens
    assert result(recites, "-p", "\n")["tokens"] == [END]


def test_greedy_tokens_match_numpy(model):
    tokens = [5, 6, 7]
    for _ in range(12):
        tokens.append(int(Checkpoint().logits(tokens)[-1, 1:].argmax()) + 1)
    for greedy in ["--temp=0", "--top-k=1", "--top-p=0", "--min-p=1"]:
        new = result(model, "--prompt-ids", "[5, 6, 7]", "-n12", "--ignore-eos", greedy)["tokens"]
        assert new == tokens[3:]


def test_a_seed_fixes_the_text(model):
    def run(*args):
        return result(model, "-p", "in the rain", "-n", 24, "--ignore-eos", *args)

    first = run()
    assert run("-s", first["seed"], "-t", 2, "-b", 3, "-ub", 2)["tokens"] == first["tokens"]
    assert run("-s", -1)["seed"] != first["seed"]
    assert run("-s", 1)["tokens"] != run("-s", 2)["tokens"]


def test_repeat_penalty_and_its_window(tmp_path):
    model = blank_model()
    model.tensors["model.embed_tokens.weight"][:, 0] = 1
    model.tensors["lm_head.weight"][[7, 8, 9], 0] = [3, 2, 1]
    model.save(tmp_path)
    for kind in ["repeat", "presence", "frequency"]:
        args = ["--prompt-ids", "7,8", "-n", 1, "--temp", 0, f"--{kind}-penalty", 100]
        picks = [result(tmp_path, *args, "--repeat-last-n", n)["tokens"] for n in (0, 1, 2, -1)]
        assert picks == [[7], [7], [9], [9]], kind


def test_every_source_of_the_prompt_is_taken_byte_for_byte(model, tmp_path):
    text = b"\xef\xbb\xbfC:\\new\r\n\xff\n"
    (tmp_path / "plain").write_bytes(text)
    (tmp_path / "packed").write_bytes(gzip.compress(text))
    args = ["-m", model, "-t", 1, "-n", 0, "--logits", "-"]
    ids = ",".join(str(byte_id(byte)) for byte in text)
    expected = quern("generate", *args, "--prompt-ids", ids).stdout
    for source in [["-p", text], ["-f", tmp_path / "plain"], ["-f", tmp_path / "packed"]]:
        assert quern("generate", *args, *source).stdout == expected
    assert quern("generate", *args, stdin=text).stdout == expected
    assert quern("generate", *args, "-f", "-", stdin=gzip.compress(text)).stdout == expected
    assert result(model, "-n", 0, stdin=b"x\0y")["n_prompt"] == 3


def test_unreadable_prompts(model, tmp_path):
    assert "Is a directory" in failure(model, "-f", tmp_path)
    assert "No such file" in failure(model, "-f", tmp_path / "absent")
    packed = gzip.compress(b"some text" * 9)
    assert "incomplete gzip" in failure(model, stdin=packed[:-9])
    assert "damaged gzip" in failure(model, stdin=packed[:-8] + bytes(8))
    assert "limit of 67108864 bytes" in failure(model, "-f", "/dev/zero")


def test_never_waits_for_a_terminal(model):
    ours, theirs = pty.openpty()
    command = [BUILD / "quern-generate", "-m", model]
    done = subprocess.run(command, stdin=theirs, capture_output=True, timeout=60)
    os.close(ours), os.close(theirs)
    assert done.returncode == 2 and b"no prompt" in done.stderr


@pytest.mark.parametrize("quiet", [[], ["-q"]])
def test_progress_on_a_terminal(model, quiet):
    ours, theirs = pty.openpty()
    command = [BUILD / "quern-generate", "-m", model, "-t1", "-b2", "-n0", "-pabcdef", *quiet]
    subprocess.run(command, stderr=theirs, check=True)
    os.write(theirs, b"end")
    shown = b""
    while not shown.endswith(b"end"):
        shown += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert shown == b"end" if quiet else b"0%  prompt" in shown and b"6 prompt tokens" in shown


def test_bad_prompts_are_errors_with_the_numbers(model):
    assert "0 tokens" in failure(model, "-p", "")
    assert "0 tokens" in failure(model, "--prompt-ids", "")
    assert "id 288 at position 1 is outside the vocabulary of 288" in failure(
        model, "--prompt-ids", "1,288"
    )
    assert "id -1 at position 0" in failure(model, "--prompt-ids", -1)
    assert "9 tokens exceed the context of 8" in failure(model, "-p", "x" * 9, "-c", 8)
    assert "257 tokens exceed the context of 256" in failure(model, "-p", "x" * 257)


def test_a_full_context_is_said(recites):
    args = ["-m", recites, "-t", 1, "-p", ">", "-c", 6]
    for n, status, said in [(5, 0, b""), (-2, 0, b""), (-1, 0, b"warning"), (6, 1, b"5 of the 6")]:
        done = quern("generate", *args, "-n", n, status=status)
        assert done.stdout.decode() == "a€b"
        assert said in done.stderr and (b"context: full at 6" in done.stderr) == bool(said)
    assert result(recites, "-p", ">", "-c", 1)["ending"] == "context"


@pytest.mark.parametrize(
    "args, said",
    [
        (["-p", "a", "--prompt-ids", 1], "only one"),
        (["-p", "a", "-p", "b"], "given twice"),
        (["-hf", "a/b"], "only one"),
        (["stray"], "stray: unexpected operand; expected (-m PATH"),
        (["--", "-ngl"], "-ngl: unexpected operand"),
        (["--prompt-ids", "1,,2"], "not a whole number"),
        (["--prompt-ids", "1,2x"], "'2x'"),
        (["-n", " 4"], "not a whole number"),
        (["-n", 2**31], "not between"),
        (["--temp", "nan"], "not a number"),
        (["--top-p", 1.5], "not between 0 and 1"),
        (["--stop", ""], "empty"),
        (["--logits", "-"], "-n 0"),
        (["-ctk", "q4_1"], "f32, f16, q8_0, q4_0"),
        (["-dev", "gpu9"], "no device 'gpu9'"),
        (["-cnv", "-no-cnv"], "-no-cnv: conflicts with --chat"),
        (["--system", "a", "--prompt-ids", 1], "--prompt-ids: conflicts with --chat"),
        (["-sys", "a", "-sysf", "b"], "only one"),
        (["-j", "{}", "--grammar", "a"], "only one"),
        (["-j", "{}", "--ignore-eos"], "--ignore-eos: conflicts"),
        (["--grammar-file", "-"], "standard input can hold only one"),
    ],
)
def test_bad_usage(model, args, said):
    assert said in failure(model, *args, status=2)


def test_flags_of_llama_cpp(recites):
    flags = "-ngl 99 -ngl=all -fa on -no-cnv --no-display-prompt --log-disable -dev none -ub 4"
    assert streamed_and_whole(recites, *flags.split(), "-p", ">")["text"] == RECITED
    assert result(recites, "-p", "-ngl", "-n0")["n_prompt"] == 4


def test_list_devices():
    assert quern("generate", "--list-devices").stdout.startswith(b"cpu: ")
    assert json.loads(quern("generate", "--list-devices", "--json").stdout)[0]["name"] == "cpu"


def test_logits_of_every_position(model, tmp_path):
    tokens = list(range(1, 41))
    args = ["--prompt-ids", ",".join(map(str, tokens)), "-b", 7, "-n", 3, "-s", 1]
    new = result(model, *args, "--logits", tmp_path / "out.npy")["tokens"]
    logits = np.load(tmp_path / "out.npy")
    assert logits.dtype == np.float32 and nmse(logits, Checkpoint().logits(tokens)) < 1e-9
    assert new == result(model, *args)["tokens"]


def test_logits_need_no_memory_by_position(tmp_path):
    wide = Checkpoint(vocab_size=50_000, tie_word_embeddings=True, max_position_embeddings=1000)
    wide.save(tmp_path)

    def peak(n_prompt):
        command = [BUILD / "quern-generate", "-m", tmp_path, "-t1", "-n0", "--logits", "-"]
        with subprocess.Popen([*command, "-p", "x" * n_prompt], stdout=subprocess.PIPE) as tool:
            # The tool cannot end while its last rows are unread.
            for _ in range(n_prompt - 2):
                assert len(tool.stdout.read(200_000)) == 200_000
            with open(f"/proc/{tool.pid}/status") as status:
                fields = dict(line.split(":", 1) for line in status)
            assert len(tool.stdout.read()) == 400_128
        return int(fields["VmHWM"].split()[0]) << 10

    assert peak(700) - peak(200) < 25e6  # 500 rows of logits are 100 MB


def test_logits_never_replace_an_input_or_appear_in_part(tmp_path):
    model = Checkpoint().save(tmp_path / "model")
    prompt, old = tmp_path / "prompt", tmp_path / "old.npy"
    prompt.write_text("abc")
    old.write_text("old")
    os.link(prompt, hard := tmp_path / "hard")
    os.symlink(prompt, soft := tmp_path / "soft")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for target in [prompt, hard, soft, model / "model.safetensors", model / "tokenizer.json"]:
        assert "input" in failure(model, "-f", prompt, "--logits", target)
    assert "No such file" in failure(model, "-p", "a", "--logits", tmp_path / "absent/x.npy")
    assert "exceed" in failure(model, "-p", "abc", "-c", 2, "--logits", old)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_ids_run_without_a_vocabulary(model, tmp_path):
    (Checkpoint().save(tmp_path) / "tokenizer.json").unlink()
    args = ["--prompt-ids", "5,6,7", "-n", 4, "--temp", 0]
    tokens = result(model, *args)["tokens"]
    assert result(tmp_path, *args)["tokens"] == tokens
    printed = quern("generate", "-m", tmp_path, *EXACT, *args).stdout.decode()
    assert printed == ",".join(map(str, tokens)) + "\n"
    assert "tokenizer" in failure(tmp_path, "-p", "text")
    assert "tokenizer" in failure(tmp_path, *args, "--stop", "x")


def test_nan_logits_are_an_error(tmp_path):
    model = Checkpoint()
    model.tensors["model.norm.weight"][0] = np.nan
    assert "finite" in failure(model.save(tmp_path), "-p", "a")


def test_a_failed_write_ends_the_run(recites):
    with open("/dev/full", "w") as full:
        command = [BUILD / "quern-generate", "-m", recites, "-t1", "-p>"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1
    assert done.stderr == b"quern-generate: standard output: No space left on device\n"


def test_learned_positions_bound_a_larger_context(tmp_path):
    folder = Checkpoint("gpt2").save(tmp_path)
    made = result(folder, "--prompt-ids", "1,2", "-n", -2, "-c", 1000, "--ignore-eos")
    assert len(made["tokens"]) == 256 - 2


def test_a_model_cannot_come_from_stdin():
    assert b"must be a named file" in quern("generate", "-m", "-", "-p", "a", status=1).stderr


@pytest.mark.parametrize(
    "data, kind", [("{{ 1 }}".encode("utf-16"), b"UTF-16 text"), (lzma.compress(b"a"), b"an xz")]
)
def test_text_in_another_form_is_named(model, data, kind, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(data)
    done = quern("generate", "-m", model, "-n", 0, "-f", path, "--json")
    assert kind in done.stderr and json.loads(done.stdout)["n_prompt"] == len(data)
    assert kind in quern("perplexity", "-m", model, "-c", 4, "-f", path).stderr
    for flag in "--chat-template-file", "--grammar-file", "-jf":
        assert kind in quern("generate", "-m", model, "-p", "a", flag, path, status=1).stderr


def test_logits_replace_no_file_of_the_checkpoint(tmp_path):
    template = Checkpoint().save(tmp_path) / "additional_chat_templates/a.jinja"
    template.parent.mkdir()
    template.write_text("{{ 1 }}")
    assert "same file as an input" in failure(tmp_path, "-p", "a", "--logits", template)
    assert template.read_text() == "{{ 1 }}"


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_each_of_a_list_of_end_tokens_ends_the_text(name, tmp_path):
    folder = reciter(tmp_path / "model", [*map(byte_id, b">abc")])
    settings = json.loads((folder / "config.json").read_text())
    (folder / name).write_text(json.dumps(settings | {"eos_token_id": [END, byte_id(ord("c"))]}))
    quern("convert", folder, "-o", tmp_path / "model.gguf")
    for model in folder, tmp_path / "model.gguf":
        done = result(model, "-p", ">", "--temp", 0, "-n", 9)
        assert (done["text"], done["ending"]) == ("ab", "eos")


def test_the_text_of_p_comes_before_the_file(model, tmp_path):
    (tmp_path / "rest").write_bytes(gzip.compress(b" mill\n"))
    shown = ["generate", "-m", model, "-n", 0, "--display-prompt"]
    assert quern(*shown, "-f", tmp_path / "rest", "-p", "the").stdout == b"the mill\n"
    assert quern(*shown, "-p", "the", "-f", "-", stdin=b"se").stdout == b"these"
    assert quern(*shown, "-bf", tmp_path / "rest").stdout.startswith(b"\x1f")
    failure(model, "-f", tmp_path / "rest", "-bf", tmp_path / "rest", status=2)


def test_control_tokens_the_prompt_and_the_speeds_are_shown_when_asked(recites):
    run = ["generate", "-m", recites, "-p", "<|endoftext|>>"]
    assert quern(*run, "--display-prompt").stdout.decode() == ">" + RECITED
    assert quern(*run, "--display-prompt", "--no-display-prompt").stdout.decode() == RECITED
    both = quern(*run, "--display-prompt", "-sp").stdout.decode()
    assert both == f"<|endoftext|>>{RECITED}<|endoftext|>"
    done = quern(*run, "--verbose-prompt", "--perf")
    _, first, second, speeds = done.stderr.decode().splitlines()
    assert (first, second) == ("     0 -> '<|endoftext|>'", f"{byte_id(ord('>')):6} -> '>'")
    assert "2 prompt tokens at" in speeds and done.stdout.decode() == RECITED
    failure(recites, "-p", ">", "--display-prompt", "--json", status=2)
