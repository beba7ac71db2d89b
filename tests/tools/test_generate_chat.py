"""Chat and constraints in quern-generate and quern-speculative."""

import gzip
import json
import os
import pty
import re
import subprocess

import pytest
from checkpoint import END, Checkpoint
from conftest import BUILD, need_model, need_module, quern
from test_generate import byte_id, failure, result

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if enable_thinking is false %}!{% endif %}{{ opening }}a:"
)
WORDS = 'root ::= ("é" | "the" | [a-d] | "€"){12} "."'
SCHEMA = {
    "properties": {"n": {"type": "integer", "maximum": 9}, "s": {"maxLength": 5}},
    "required": ["n", "s"],
}


@pytest.fixture(scope="module")
def checkpoint():
    model = Checkpoint(max_position_embeddings=512)
    model.tokenizer_config["chat_template"] = TEMPLATE
    return model


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    return checkpoint.save(tmp_path_factory.mktemp("model"))


def test_a_grammar_bans_tokens_before_the_samplers(checkpoint, model):
    allowed, tokens = [*map(byte_id, b"0123456789")], [5, 6]
    for _ in range(6):
        tokens.append(max(allowed, key=checkpoint.logits(tokens)[-1].__getitem__))
    for narrow in [["--temp", 0], ["--top-k", 1], ["--min-p", 1], ["--top-p", 1e-6]]:
        done = result(model, "--prompt-ids", "5,6", "--grammar", "root ::= [0-9]{6}", *narrow)
        assert done["tokens"] == [*tokens[2:], 0] and done["ending"] == "eos"


@pytest.mark.parametrize("seed", range(4))
def test_speculation_is_lossless_under_a_grammar(model, seed):
    args = ["-m", model, "-t", 1, "-p", "aébé€the aébé", "-s", seed, "--grammar", WORDS]
    plain = quern("generate", *args).stdout.decode()
    assert re.fullmatch(r"(é|the|[a-d]|€){12}\.", plain)
    drafting = ["-md", model, "--lookup", "--draft-min", 3, "--verify", "--json"]
    fast = json.loads(quern("speculative", *args, *drafting).stdout)
    assert fast["text"] == plain and fast["verified"] and fast["n_drafted"]


@pytest.mark.parametrize(
    ("flag", "file_flag", "text"),
    [("--grammar", "--grammar-file", WORDS + "\n"), ("-j", "-jf", json.dumps(SCHEMA, indent=1))],
    ids=["grammar", "schema"],
)
def test_constraints_in_files_as_people_save_them(model, tmp_path, flag, file_flag, text):
    args, path = ["-p", "a", "-s", 1], tmp_path / "constraint"
    wanted = result(model, *args, flag, text)
    assert wanted["ending"] == "eos"
    if flag == "-j":
        value = json.loads(wanted["text"])
        assert list(value) == ["n", "s"] and value["n"] <= 9 and len(value["s"]) <= 5
    saved = text.replace("\n", "\r\n").encode("utf-8-sig")
    for content in [saved, gzip.compress(saved)]:
        path.write_bytes(content)
        assert result(model, *args, file_flag, path)["text"] == wanted["text"]
    assert result(model, *args, file_flag, "-", stdin=saved)["text"] == wanted["text"]
    assert "input" in failure(model, *args, file_flag, path, "--logits", path)
    path.write_bytes(text.encode("utf-16"))
    assert re.search(f"{path}: .*UTF-16", failure(model, *args, file_flag, path))


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--grammar", "root ::= x"], "--grammar: line 1, column 10: the rule x is not defined"),
        (["--grammar", b'root ::= "\xe9"'], "column 11: not valid UTF-8"),
        (["--grammar", ""], "the rule root is not defined"),
        (["-j", '{"type": '], "--json-schema: line 1, column 9: incomplete JSON"),
        (["-j", "schema.json"], "--json-schema-file reads a file"),
        (["-j", "[]"], "--json-schema: #: a schema is an object"),
        (["-j", '{"uniqueItems": true}'], "--json-schema: #/uniqueItems: not supported"),
        (["--chat-template", "llama9"], "'llama9' is neither Jinja nor one of these names: bail"),
        (["--chat-template", "{% if %}"], "line 1"),
        (["--chat-template-kwargs", "[]"], "not a JSON object"),
        (["--system", b"\xff"], "system message: not valid UTF-8"),
    ],
)
def test_bad_input(model, args, said):
    assert said in failure(model, "-p", "a", *args)


@pytest.mark.parametrize("tool", ["generate", "speculative"])
@pytest.mark.parametrize("constraint", [["--grammar", 'root ::= "987"'], ["-j", '{"const": 987}']])
def test_a_text_that_is_cut_off_is_a_failure(model, tool, constraint):
    args = [tool, "-m", model, "-t", 1, "--prompt-ids", 5, *constraint]
    for flags, cause in [(["-n", 2], b"-n"), (["-c", 3], b"context"), (["-c", 1], b"context")]:
        said = quern(*args, *flags, status=1).stderr
        assert b"cut off" in said and cause in said
    quern(*args, "-n", -2, "-c", 3, "--json", status=1)
    quern(*args, "--stop", "7", status=int("-j" in constraint))
    assert quern(*args, "-n", 0).stderr == quern(*args, "-n", 3).stderr == b""


@pytest.mark.parametrize("tool", ["generate", "speculative"])
def test_the_first_digits_of_a_number_are_no_value(model, tool):
    def run(*flags, status):
        return quern(tool, "-m", model, "-t", 1, "--prompt-ids", 5, *flags, status=status)

    assert b"cut off" in run("-j", '{"enum": [98, 987]}', "-n", 2, status=1).stderr
    assert b"cut off" in run("-j", '{"enum": [98, 987]}', "-n", -2, "-c", 3, status=1).stderr
    assert run("-j", '{"enum": [98, 987]}', "-n", 3, status=0).stdout in (b"98", b"987")
    assert run("--grammar", 'root ::= "98" "7"?', "-n", 2, status=0).stdout == b"98"


def test_padding_rows_are_never_picked(tmp_path):
    padded = Checkpoint(vocab_size=400).save(tmp_path)
    assert max(result(padded, "-p", "a", "--grammar", "root ::= .{20}")["tokens"]) < 261


def ids_of(model, *parts):
    """Each text as text, with the end token between them."""
    texts = [quern("tokenize", "-m", model, "--no-parse-special", "--ids", "-p", p) for p in parts]
    return ",0,".join(text.stdout.decode().strip("[]\n") for text in texts)


@pytest.mark.parametrize(
    ("args", "parts"),
    [
        (["--chat"], [f"u:x{END}\n", "a:"]),
        (["-cnv", "-st", "--jinja", "-e", "-sys", "b\\t"], ["s:b\t", f"u:x{END}\n", "a:"]),
        (["--chat-template-kwargs", '{"opening": 1.0}'], [f"u:x{END}\n", "1.0a:"]),
        (["--chat-template", "{{ messages[0].role }}"], ["user"]),
    ],
)
def test_one_turn(model, args, parts):
    got = result(model, *args, "-s", 1, "-n", 8, stdin=f"x{END}\n".encode())
    wanted = result(model, "--prompt-ids", ids_of(model, *parts), "-s", 1, "-n", 8)
    assert (got["n_prompt"], got["tokens"]) == (wanted["n_prompt"], wanted["tokens"])


def test_the_system_message_and_the_template_from_files(model, tmp_path):
    (tmp_path / "system").write_text("b")
    (tmp_path / "template").write_text("?" + TEMPLATE)
    files = ["-sysf", tmp_path / "system", "--chat-template-file", tmp_path / "template"]
    assert result(model, *files, "-p", "x", "-n", 0)["n_prompt"] == len("?s:b_u:x_a:")


def test_a_model_without_a_template(tmp_path):
    bare = Checkpoint().save(tmp_path)
    assert "--chat-template-file" in failure(bare, "--chat", "-p", "x")
    laid_out = "<|im_start|>user\nx<|im_end|>\n<|im_start|>assistant\n"
    got = result(bare, "--chat-template", "chatml", "-p", "x", "-s", 1, "-n", 4)
    assert got["tokens"] == result(bare, "-p", laid_out, "-s", 1, "-n", 4)["tokens"]


def converse(tool, typed, *args):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed + b"\x04")
    command = [BUILD / f"quern-{tool}", "-t", "1", "--chat", *map(str, args)]
    done = subprocess.run(command, stdin=terminal, capture_output=True, timeout=60)
    os.close(keyboard)
    os.close(terminal)
    return done


@pytest.mark.parametrize("tool", ["generate", "speculative"])
def test_a_conversation_keeps_its_cache(model, tool):
    args = ["-m", model, "-s", 1, "--grammar", "root ::= [0-9]{5}"]
    done = converse(tool, b"one\n\ntw\\\no\n", *args, "-v")
    first, second = done.stdout.decode().splitlines()
    assert done.returncode == 0
    whole = ids_of(model, "u:one", f"a:{first}", "u:tw\no", "!a:")
    assert quern("generate", "-t", 1, *args, "--prompt-ids", whole).stdout.decode() == second
    read = [int(n) for n in re.findall(r"(\d+) prompt tokens", done.stderr.decode())]
    assert read == [len("u:one_!a:"), whole.count(",") + 1 - len("u:one_")]
    assert converse(tool, b"one\ntwo\n", *args, "-st").stdout.decode() == first + "\n"


def test_a_conversation_that_outgrows_the_context(model):
    done = converse("generate", b"a\n" + b"b" * 40 + b"\n", "-m", model, "-c", 32, "-n", 2)
    assert done.returncode == 1 and b"exceed the context of 32" in done.stderr


def test_a_real_model_answers_in_json():
    model = need_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    schema = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
    args = ["--chat", "-p", "What is the capital of France?", "--temp", 0, "-n", 30]
    value = json.loads(quern("generate", "-m", model, *args, "-j", json.dumps(schema)).stdout)
    need_module("jsonschema").validate(value, schema)
    assert "Paris" in value["city"]
