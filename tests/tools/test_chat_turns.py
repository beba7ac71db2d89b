"""Conversations: commands, interactive mode, the line editor and the terminal's state."""

import fcntl
import json
import os
import pty
import re
import select
import shlex
import signal
import subprocess
import termios
import time
from contextlib import contextmanager

import pytest
from checkpoint import END, Checkpoint
from conftest import BUILD, missing, need_program, quern
from test_generate import EXACT, byte_id, result

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}a:"
DIGITS = ["-s", 1, "--grammar", "root ::= [0-9]{6}"]
ENDLESS = ["-s", 1, "--grammar", "root ::= ([0-9]{200}){200}"]
PASTE_ON, PASTE_OFF = b"\x1b[?2004h", b"\x1b[?2004l"
PATIENCE = 60  # seconds, only so that a failure is not a hang
TOOLS = ["generate", "speculative"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = Checkpoint(max_position_embeddings=1 << 17)
    model.tokenizer_config["chat_template"] = TEMPLATE
    return model.save(tmp_path_factory.mktemp("model"))


def turns(model, typed, *args, tool="generate", status=0):
    done = quern(tool, "-m", model, *EXACT, "--json", *args, stdin=typed.encode(), status=status)
    assert status or not done.stderr
    return objects(done.stdout.decode())


def objects(text):
    found, decoder = [], json.JSONDecoder()
    while text := text.lstrip():
        value, end = decoder.raw_decode(text)
        found.append(value)
        text = text[end:]
    return found


def same(turn, model, text, *args):
    """Whether a turn is what a run of its own makes of this prompt."""
    alone = result(model, *args, stdin=text.encode())
    return (turn["n_prompt"], turn["tokens"]) == (alone["n_prompt"], alone["tokens"])


@pytest.mark.parametrize("tool", TOOLS)
def test_commands(model, tmp_path, tool):
    (tmp_path / "a b").write_text("file\n")
    typed = f"x\n/regen\n/y\n/clear\n/read {tmp_path}/a b \n/exit now\n/exit \nz\n"
    first, again, second, third = turns(model, typed, "-i", "-sys", "s", *DIGITS, tool=tool)
    opening, next_seed = f"s:s{END}u:x{END}a:", [*DIGITS[2:], "-s", 2]
    assert same(first, model, opening, *DIGITS) and same(again, model, opening, *next_seed)
    assert same(second, model, f"{opening}{again['text']}{END}u:/y{END}a:", *next_seed)
    assert same(third, model, f"s:s{END}u:file\n\n/exit now{END}a:", *next_seed)


@pytest.mark.parametrize("line", ["/regen", "/read", "/read -", "/read no/file", "b" * 99])
def test_a_script_ends_at_a_line_that_fails(model, line):
    assert turns(model, f"{line}\nx\n", "-i", "-c", 64, *DIGITS, status=1) == []


@pytest.mark.parametrize(
    ("typed", "args", "message"),
    [
        ("\ufeffa\\\r\nb\r\n", [], "a\nb"),
        (" \ra\\\rb\r\t\r", [], "a\nb"),
        ("a\n\nb\\\n", ["-mli"], "a\n\nb"),
        ("a\nb/\n", ["-mli", "--simple-io", "-co"], "a\nb"),
        ("a\\tb", ["-e"], "a\tb"),
        ("", ["-p", "p"], "p"),
        ("a\n", ["-if", "-p", "p"], "p\n\na"),
        ("a\nb\n", ["-st"], "a"),
    ],
)
def test_one_message(model, typed, args, message):
    (turn,) = turns(model, typed, "-i", *args, *DIGITS)
    assert same(turn, model, f"u:{message}{END}a:", *DIGITS)


@pytest.mark.parametrize("tool", TOOLS)
def test_turns_without_a_template(model, tool):
    args = ["-s", 1, "-r", "U:", "--grammar", 'root ::= [0-9]{4} "U:!"']
    affixes = ["-e", "--in-prefix", END, "--in-suffix", "\\nB:"]
    typed = "x\n\n/clear\ny\n"
    first, second, third, fourth = turns(model, typed, "-p", "p", *affixes, *args, tool=tool)
    assert first["ending"] == "stop" and same(first, model, "p", *args)
    text = f"p{first['text']}U:{END}x\nB:"
    assert same(second, model, text, *args)
    assert same(third, model, f"{text}{second['text']}U:", *args)
    assert same(fourth, model, f"p{END}y\nB:", *args)


def test_the_user_goes_on_from_a_reverse_prompt(model):
    args = [*DIGITS, "-r", "U:"]
    first, second = turns(model, "x\ny\n", "-i", "-no-cnv", "-p", "p U:\n", *args)
    assert same(first, model, "p U:x", *args)
    assert same(second, model, f"p U:x{first['text']}{END}U:y", *args)


def test_what_a_token_has_after_a_reverse_prompt_is_dropped(model):
    [the] = result(model, "-p", "a", "--grammar", 'root ::= "t"', "-n", 1)["tokens"]
    assert the == byte_id(ord("t"))
    for seed in range(99):
        args = ["-s", seed, "-r", "t", "--grammar", 'root ::= "th"']
        first, second = turns(model, "\n", "-i", "-no-cnv", "-p", "9", *args)
        assert second["n_prompt"] == 2 and same(second, model, "9t", *args)
        if first["tokens"] != [the]:
            return
    pytest.fail("no seed picks the longer token")


def test_a_shift_makes_room_for_the_users_text(model):
    greedy = [*DIGITS, "--temp", 0]  # the random stream goes on after a shift
    args = ["-if", "-no-cnv", "-c", 24, *greedy]
    assert len(turns(model, "987654321\n" * 4, *args, status=1)) == 1
    first, second, *_ = shifted = turns(model, "987654321\n" * 4, *args, "--context-shift")
    assert len(shifted) == 4
    assert same(second, model, f"987654321{first['text']}{END}987654321"[11:], *greedy)


def test_typed_text_spells_no_control_token(model):
    (turn,) = turns(model, END, "-if", "-no-cnv", "-n", 1)
    assert turn["n_prompt"] > 5


def test_bos_before_the_prefix(tmp_path):
    model = Checkpoint()
    model.tokenizer_config["bos_token"] = END
    model = model.save(tmp_path)
    (turn,) = turns(model, "x\n", "-if", "-p", "p", "--in-prefix-bos", "--in-prefix", "U", *DIGITS)
    assert same(turn, model, f"p{END}Ux", *DIGITS)


@pytest.mark.parametrize(
    "args",
    [
        ["-i", "--prompt-ids", 1],
        ["-i", "-f", "-"],
        ["-i", "-p", "a", "--grammar-file", "-"],
        ["--in-prefix", "a", "-sys", "b"],
        ["-rea", "maybe"],
        ["--reasoning-budget", 5],
    ],
)
def test_bad_usage(model, args):
    quern("generate", "-m", model, *args, status=2)


@pytest.mark.parametrize(
    ("args", "text"),
    [
        (["-rea", "auto"], "True<think>"),
        (["-rea", "off"], "False<think>"),
        (["--reasoning", "0"], "False<think>"),
        (["-rea", "on", "--reasoning-budget", -1], "True<think>"),
        (["--reasoning-preserve"], "TrueFalse<think>"),
        (["--no-reasoning-preserve"], "TrueTrue<think>"),
        (["--reasoning-budget", 0], "False<think>\n</think>\n\n"),
    ],
)
def test_reasoning(model, args, text):
    plain = ["-s", 1, "-n", 4]
    template = ["--chat-template", "{{ enable_thinking }}{{ clear_thinking }}<think>"]
    assert same(result(model, "-p", "a", *template, *args, *plain), model, text, *plain)


class Session:
    def __init__(self, process, keyboard):
        self.process, self.keyboard, self.screen, self.output = process, keyboard, b"", b""
        self.seen = 0

    def pump(self, typed=b""):
        """Takes what has been written, and returns how much of `typed` went in."""
        sources = [self.keyboard, *filter(None, [self.process.stdout])]
        ready, room, _ = select.select(sources, [self.keyboard] * bool(typed), [], 0.02)
        if self.keyboard in ready:
            self.screen += os.read(self.keyboard, 1 << 16)
        if self.process.stdout in ready:
            self.output += os.read(self.process.stdout.fileno(), 1 << 16)
        return os.write(self.keyboard, typed[:512]) if room else 0

    def until(self, condition):
        end = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < end, self.screen[-999:]
            self.pump()

    def expect(self, text):
        self.until(lambda: text in self.screen[self.seen :])
        self.seen = self.screen.index(text, self.seen) + len(text)

    def type(self, typed):
        while typed:
            assert self.process.poll() is None
            typed = typed[self.pump(typed) :]

    def end(self, typed=b"\x04"):
        self.type(typed)
        self.until(lambda: self.process.poll() is not None)
        self.pump()
        return self.process.returncode


def need_libedit():
    if "QN_HAVE_LIBEDIT 1" not in (BUILD / "config.h").read_text():
        missing("libedit")


def take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it


@contextmanager
def on_terminal(model, *args, tool="generate", redirected=True, **env):
    """However the tool ends, it must leave the terminal as it found it."""
    keyboard, terminal = pty.openpty()
    modes = termios.tcgetattr(terminal)
    with subprocess.Popen(
        [BUILD / f"quern-{tool}", *map(str, ["-m", model, *EXACT, *args])],
        stdin=terminal,
        stdout=subprocess.PIPE if redirected else terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "EDITRC": os.devnull, "NO_COLOR": ""} | env,
        start_new_session=True,
        preexec_fn=take_terminal,
    ) as process:
        try:
            yield (session := Session(process, keyboard))
            assert termios.tcgetattr(terminal) == modes
            assert session.screen.count(PASTE_ON) == session.screen.count(PASTE_OFF)
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)


def pasted(text):
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


LARGE = "".join(f"\tline {i} é\\\n/exit\n" for i in range(3000))


@pytest.mark.parametrize(
    ("keys", "messages"),
    [
        ("é€x\x7f\x1b[D日\x01>\x05<\r", [">é日€<"]),
        ("one\rtwo\r\x1b[A\x1b[A!\r", ["one", "two", "one!"]),
        ("a b\x17\tc\x1b\rd\\\re\r\x1b[A\r", ["a \tc\nd\ne"] * 2),
        (f"({pasted('/exit' + chr(10) + chr(9) + 'é')})\r", ["(/exit\n\té)"]),
        ("\x1b[200~a\r\nb\nc\0\x1b[201~\r", ["a\nb\nc\0"]),
        (f"{pasted(LARGE)}?\r\x1b[A\x7f!\r", [LARGE + "?", LARGE + "!"]),
    ],
    ids=["editing", "history", "lines", "paste", "odd paste", "large paste"],
)
def test_keys_make_messages(model, tmp_path, keys, messages):
    need_libedit()
    checks = "{{ 'y' if messages[-1].content == wanted[messages|length // 2] else 'no' }}"
    (tmp_path / "template").write_text(f"{{% set wanted = {messages!r} %}}{checks}")
    args = ["--chat-template-file", tmp_path / "template", "-n", 1, "--json"]
    with on_terminal(model, *args, LC_ALL="C", HOME=str(tmp_path)) as session:
        session.expect(b"> ")
        assert session.end(keys.encode() + b"/exit\r") == 0
    assert [turn["n_prompt"] for turn in objects(session.output.decode())] == [1] * len(messages)
    assert len(session.screen) < 9999 and os.listdir(tmp_path) == ["template"]


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("plain", [[], ["--simple-io"]])
def test_ctrl_c_stops_the_answer_alone(model, tool, plain):
    with on_terminal(model, "--chat", *ENDLESS, *plain, tool=tool) as session:
        session.expect(b"> ")
        session.type(b"\x03")
        for message in [b"x\r", b"y\r"]:
            session.expect(b"> ")
            session.type(message)
            session.until(lambda: len(session.output.split(b"\n")[-1]) > 8)
            session.type(b"\x03")
            session.until(lambda: session.output.endswith(b"\n"))
        session.expect(b"> ")
        assert session.end() == 0
    first, second = session.output.decode().splitlines()
    text = f"u:x{END}a:{first}{END}u:y{END}a:"
    args = ["generate", "-m", model, *EXACT, *ENDLESS, "-n", len(second)]
    assert quern(*args, stdin=text.encode(), status=1).stdout.decode() == second


@pytest.mark.parametrize("tool", TOOLS)
def test_a_message_without_an_answer_is_dropped(model, tmp_path, tool):
    (tmp_path / "long").write_text("9" * 100000)
    read = f"/read {tmp_path}/long\r".encode()
    with on_terminal(model, "--chat", "--json", *DIGITS, tool=tool) as session:
        session.expect(b"> ")
        session.type(b"x\r" + read * 2 + b"?\r")
        session.expect(b"exceed the context")
        session.type(read + b"?\r")
        session.until(lambda: re.search(rb"left  prompt", session.screen))
        session.type(b"\x03")
        session.expect(b"as it was")
        session.expect(b"> ")
        assert session.end(b"y\r/exit\r") == 0
    first, stopped, second = objects(session.output.decode())
    assert (stopped["ending"], stopped["tokens"]) == ("interrupted", [])
    assert same(second, model, f"u:x{END}a:{first['text']}{END}u:y{END}a:", *DIGITS)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE])
@pytest.mark.parametrize("typed", [b"", b"x\r"])
def test_a_signal_leaves_the_terminal_as_it_was(model, number, typed):
    with on_terminal(model, "--chat", *ENDLESS) as session:
        session.expect(b"> ")
        session.type(typed)
        session.until(lambda: session.output or not typed)
        session.process.send_signal(number)
        assert session.end(b"") == -number


def test_only_cnv_on_a_terminal_goes_on_after_its_prompt(model):
    for args, redirected in [(["--chat"], False), (["-cnv", "-st"], False), (["-cnv"], True)]:
        with on_terminal(model, *args, "-p", "x", *DIGITS, redirected=redirected) as session:
            assert session.end(b"") == 0
    answer = session.output
    for color, no_color in [([], ""), (["auto"], ""), (["on"], "1"), (["off"], "")]:
        args = ["-cnv", "-co", *color, "-p", "x", *DIGITS]
        with on_terminal(model, *args, redirected=False, NO_COLOR=no_color) as session:
            session.expect(answer)
            session.expect(b"> ")
            assert session.end() == 0
        assert (b"\x1b[32m" in session.screen) == (color != ["off"] and not no_color)


def test_in_tmux(model, tmp_path):
    need_libedit()
    program = [need_program("tmux"), "-u", "-f", os.devnull, "-S", "socket"]

    def tmux(*args, **options):
        done = subprocess.run([*program, *args], cwd=tmp_path, capture_output=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def expect(pattern):
        end = time.monotonic() + PATIENCE
        while not re.search(pattern + r"\s*\Z", pane := tmux("capture-pane", "-p", "-J"), re.S):
            assert time.monotonic() < end, pane
            time.sleep(0.02)

    command = [BUILD / "quern-generate", "-q", *EXACT, "-m", model, "--chat", *DIGITS]
    # Unlike bash, dash does not put the terminal right after a job that stops.
    shell = ["env", "PS1=% ", f"EDITRC={os.devnull}", need_program("dash"), "-i"]
    tmux("new-session", "-d", "-x", "80", "-y", "40", *shell)
    try:
        expect("%")
        tmux("send-keys", f"modes=$(stty -g); {shlex.join(map(str, command))}", "Enter")
        expect("\n>")
        tmux("load-buffer", "-", input="é\n\tb".encode())
        tmux("paste-buffer", "-p")
        expect(r"\n> é *\n\s+b")
        tmux("send-keys", "C-z")
        expect("Stopped.*%")
        tmux("send-keys", 'test "$modes" = "$(stty -g)" && fg', "Enter")
        expect(r"&& fg.*\n> é *\n\s+b")
        tmux("send-keys", "!", "Enter")
        answer = result(model, *DIGITS, stdin=f"u:é\n\tb!{END}a:".encode())["text"]
        expect(f"b! *\n{answer}\n>")
        tmux("send-keys", "/exit", "Enter")
        expect("%")
        tmux("send-keys", 'test "$modes" = "$(stty -g)" && echo restored', "Enter")
        expect("\nrestored\n%")
    finally:
        tmux("kill-server")
