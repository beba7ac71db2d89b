"""What the tools show when their output is a terminal."""

import os
import pty
import select
import subprocess
import tty
import unicodedata
from contextlib import contextmanager, suppress

import gguf_file
import pytest
from checkpoint import Checkpoint
from conftest import BUILD, quern

CONTROLS = "\x1b]0;hi\x07\x7f\x9b"
ODD = f"a{CONTROLS}.gguf"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("terminal")
    quern("convert", Checkpoint().save(folder / "checkpoint"), "-o", folder / ODD)
    (folder / "model.gguf").symlink_to(ODD)
    (folder / "text").write_text("the thin thing in the tin, " * 9)
    (folder / f"text{CONTROLS}").symlink_to("text")
    gguf_file.write(folder / "keys.gguf", {f"key{CONTROLS}": CONTROLS})
    gguf_file.write(
        folder / "tensor.gguf", {}, [gguf_file.random_tensor("0;hi\x1b\x9b.weight", 32, 2)]
    )
    return folder


@contextmanager
def on_terminal(folder, line, raw=False):
    """Gives the process, and our end of the terminal that has all its streams."""
    ours, theirs = pty.openpty()
    if raw:
        tty.setraw(theirs)
    tool, *args = line.split(" ")
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    env = os.environ | {"NO_COLOR": "1"}
    command = [BUILD / f"quern-{tool}", "-q", *args]
    with subprocess.Popen(command, cwd=folder, env=env, **streams) as process:
        os.close(theirs)
        try:
            yield process, ours
        finally:
            process.kill()
            os.close(ours)


def shown(folder, line):
    with on_terminal(folder, line) as (process, terminal):
        data = b""
        with suppress(OSError):  # as a terminal says that it has closed
            while piece := os.read(terminal, 1 << 16):
                data += piece
        return process.wait(), data.decode()


@pytest.mark.parametrize(
    "line",
    [
        "gguf show keys.gguf",
        "quantize --dry-run --save-recipe - tensor.gguf Q8_0",
        "gguf show keys.gguf --json",
        f"gguf merge model.gguf new{ODD} --dry-run",
        f"tokenize -m model.gguf --count --json text text{CONTROLS}",
        f"perplexity -t1 -c16 -f text {ODD} model.gguf",
        f'generate -t1 -m model.gguf -p a --grammar root::="{CONTROLS}"',
        *(f"bench -t1 -m {ODD},model.gguf -p2 -n0 -r1 -o {o}" for o in "md csv sql jsonl".split()),
    ],
    ids=lambda line: line.replace(CONTROLS, ""),
)
def test_no_control_from_a_file_gets_through(folder, line):
    status, text = shown(folder, line)
    assert status == 0 and "0;hi" in text
    assert {c for c in text if unicodedata.category(c) == "Cc"} <= set("\t\r\n")


@pytest.mark.parametrize(
    "line",
    [
        "convert checkpoint -o -",
        "quantize model.gguf - Q8_0",
        "gguf merge model.gguf -",
        "imatrix -m model.gguf -f text -c16 -o -",
        "perplexity -m model.gguf -f text -c16 --save-all-logits -",
        "generate -m model.gguf -p a -n0 --logits -",
        "tokenize -m model.gguf -p a --binary u16",
    ],
)
def test_binary_output_is_refused(folder, line):
    status, text = shown(folder, line)
    assert status in (1, 2) and "not for a terminal" in text and "\0" not in text


def test_a_raw_terminal_takes_binary_output(folder):
    line = "tokenize -m model.gguf -p a --binary u16"
    with on_terminal(folder, line, raw=True) as (_, terminal):
        assert os.read(terminal, 99) == quern(*line.split(), cwd=folder).stdout


def test_a_conversation_asks_before_it_waits(folder):
    with on_terminal(folder, "generate -t1 -m model.gguf --chat-template chatml") as (_, terminal):
        data = b""
        while not data.endswith(b"> "):
            assert select.select([terminal], [], [], 60)[0]
            data += os.read(terminal, 99)
        assert data.removeprefix(b"\x1b[?2004h") == b"> "
