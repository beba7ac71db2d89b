"""What every tool promises, and the pages and completions made from its option table."""

import json
import os
import pty
import re
import select
import shlex
import subprocess

import pytest
from conftest import BUILD, ROOT, need_program, quern

TARGETS = json.loads((BUILD / "meson-info/intro-targets.json").read_text())
TOOLS = sorted(t["name"][6:] for t in TARGETS if t["name"].startswith("quern-") and t["installed"])
GENERATED = {
    "man/quern-{}.1": ["--man"],
    "completions/bash/quern-{}": ["--completion", "bash"],
    "completions/zsh/_quern-{}": ["--completion", "zsh"],
    "completions/fish/quern-{}.fish": ["--completion=fish"],
}

every_tool = pytest.mark.parametrize("tool", TOOLS)


def usage_error(tool, *args):
    done = quern(tool, *args, status=2)
    lines = done.stderr.decode().split("\n")
    assert done.stdout == b""
    assert lines[0].startswith(f"quern-{tool}: ") and len(lines) == 3 and lines[2] == ""
    return lines[0].removeprefix(f"quern-{tool}: ")


def options(tool):
    """Each line of names in the help, with its value's name or ''."""
    text = quern(tool, "--help").stdout.decode()
    found = re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)(?: (\S+))?(?:  |$)", text, re.M)
    return [(names.split(", "), value) for names, value in found]


@every_tool
def test_help_and_version(tool):
    for flag, start in [("-h", "Usage: "), ("--help", "Usage: "), ("--version", "")]:
        done = quern(tool, flag)
        assert done.stdout.decode().startswith(f"{start}quern-{tool} ") and done.stderr == b""
    quern(tool, "-vq", "--json", "--log-disable", "--version")
    assert all(any(name[1] == "-" for name in names) for names, _ in options(tool))


@every_tool
def test_no_heading_stands_twice(tool):
    headings = re.findall(r"^\w[\w ]*:$", quern(tool, "--help").stdout.decode(), re.M)
    assert "General:" in headings and len(headings) == len(set(headings))


@every_tool
def test_bad_usage(tool):
    assert usage_error(tool, "--no-such-flag") == "--no-such-flag: unknown option"
    assert usage_error(tool, "--versio") == "--versio: unknown option"
    assert usage_error(tool, "-Zed") == "-Zed: unknown option"
    assert usage_error(tool, "--json=1") == "--json: takes no value"
    assert usage_error(tool, "--completion") == "--completion: needs a value"
    assert "bash, zsh, fish" in usage_error(tool, "--completion", "csh")


@every_tool
def test_every_name_reaches_its_option(tool):
    for names, value in options(tool):
        for name in names:
            if value.startswith("["):  # it may be left out
                assert quern(tool, name, "--version").stdout
            elif value:
                assert usage_error(tool, name) == f"{name}: needs a value"
            elif len(name) > 2:
                assert usage_error(tool, f"{name}=x") == f"{name}: takes no value"


def test_one_tools_flags_are_never_silently_read_as_letters_by_another():
    known = {tool: {name for names, _ in options(tool) for name in names} for tool in TOOLS}
    words = {name for names in known.values() for name in names if re.fullmatch(r"-\w.+", name)}
    for word in sorted(words - known["convert-check"]):
        assert usage_error("convert-check", word, "--version") == f"{word}: unknown option"
    assert usage_error("perplexity", "-m", "a", "-md", "b") == "-md: unknown option"


def test_a_long_name_with_one_dash_is_never_silently_read_as_letters():
    assert b"did you mean --help?" in quern("generate", "-help", status=2).stderr
    assert b"did you mean --output?" in quern("embed", "-output", "--version", status=2).stderr
    assert not quern("generate", "-pversion", "-vq", "-ub", 1, "--version").stderr


@pytest.mark.parametrize(
    "line",
    [
        "bench -sm layer -mg 0 -nkvo 0 -ncmoe 0 -nopo 0 -embd 0 -t 0 -t -1 -ngl auto",
        "generate -np 1 -sm none -mg 0",
        "embed --no-warmup --parse-special",
        "gguf --split-max-size 50MB --split-max-size 1.5GiB --split-max-size 1e9",
        "quantize --size 50MB --size 1.5GiB --size 1e9",
    ],
)
def test_spellings_that_ask_for_nothing_new(line):
    assert quern(*line.split(), "--version").stdout


def test_a_repository_given_as_a_path_gets_a_hint(tmp_path):
    said = quern("generate", "-m", "Some-one/model", "-p", "a", status=1, cwd=tmp_path).stderr
    assert b"No such file" in said and b"-hf Some-one/model" in said
    assert (
        b"-hf" not in quern("generate", "-m", "a/b.gguf", "-p", "a", status=1, cwd=tmp_path).stderr
    )


@every_tool
def test_numbers_are_strict(tool):
    for names, value in options(tool):
        if value in ("N", "X"):
            assert "4x" in usage_error(tool, names[0], "4x")


@every_tool
def test_options_may_follow_operands(tool):
    assert quern(tool, "word", "--version", env={"POSIXLY_CORRECT": "1"}).stdout


@every_tool
def test_errors_escape_control_characters(tool):
    message = usage_error(tool, "--completion", b"a\n\x1b[2J\xc2\x9b\xff\xc3\xa9")
    assert r"'a\n\x1b[2J\xc2\x9b\xffé'" in message


@every_tool
@pytest.mark.parametrize("redirect", [">/dev/full", ">&-"])
def test_a_failed_write_is_a_failure(tool, redirect):
    command = f"{shlex.quote(str(BUILD / f'quern-{tool}'))} --help {redirect}"
    done = subprocess.run(command, shell=True, capture_output=True)
    assert done.returncode == 1
    assert done.stderr.decode().startswith(f"quern-{tool}: standard output: ")


@every_tool
@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_on_terminals_unless_no_color(tool, no_color):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": no_color}
    subprocess.run([BUILD / f"quern-{tool}", "--nope"], stderr=theirs, env=env)
    shown = os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert b"--nope" in shown and (b"\x1b[" in shown) == (not no_color)


@pytest.mark.parametrize("pattern", GENERATED)
def test_committed_pages_and_completions_are_fresh(pattern):
    expected = {ROOT / pattern.format(t): quern(t, *GENERATED[pattern]).stdout for t in TOOLS}
    committed = {path: path.read_bytes() for path in ROOT.glob(pattern.format("*"))}
    stale = [p.name for p in {*expected, *committed} if expected.get(p) != committed.get(p)]
    assert not stale, "run scripts/generate-docs"


def test_overview_names_every_tool():
    page = (ROOT / "man/quern.7").read_text().replace("\\-", "-")
    assert sorted(re.findall(r"^\.BR quern-(\S+) \(1\)", page, re.M)) == TOOLS


def test_pages_are_clean_roff():
    # Whether the date has come depends on the clock, so it is no fault of a page.
    done = subprocess.run(
        [need_program("mandoc"), "-T", "lint", *ROOT.glob("man/*")], capture_output=True, text=True
    )
    assert [line for line in (done.stdout + done.stderr).splitlines() if "future" not in line] == []


# Each shell types a line, presses Tab once, and gives the line's last word as it then stands.


def press_tab(command, setup, line, folder):
    ours, theirs = pty.openpty()
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "TERM": "dumb", "INPUTRC": "/dev/null"}
    tool = line.split()[0]
    script = folder / "setup"
    script.write_text(f'{setup}\n{tool}() {{ for w; do :; done; echo "<<""$w>>"; }}\n')
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **streams) as shell:

        def type_and_await(keys, pattern):
            os.write(ours, keys.encode())
            shown = ""
            while not (found := re.search(pattern, shown)):
                assert select.select([ours], [], [], 30)[0], shown
                shown += os.read(ours, 4096).decode(errors="replace")
            return found

        try:
            type_and_await("source ./setup; PS1=re''ady:\n", "ready:")
            return type_and_await(f"{line}\t\n", "<<(.*)>>")[1]
        finally:
            shell.kill()
            os.close(ours), os.close(theirs)


def bash_completes(line, folder):
    setup = f"source {shlex.quote(str(ROOT))}/completions/bash/{line.split()[0]}"
    return press_tab(["bash", "--norc", "--noprofile", "-i"], setup, line, folder)


def zsh_completes(line, folder):
    setup = f"fpath+=({shlex.quote(str(ROOT))}/completions/zsh); autoload compinit; compinit -u"
    return press_tab([need_program("zsh"), "-fi"], setup, line, folder)


def fish_completes(line, folder):
    script = ROOT / f"completions/fish/{line.split()[0]}.fish"
    command = [need_program("fish"), "-c", "source $argv[1]; complete -C $argv[2]", script, line]
    env = {"PATH": f"{BUILD}:{os.environ['PATH']}", "HOME": str(folder / ".home")}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.stderr == ""
    (word,) = {entry.split("\t")[0] for entry in done.stdout.splitlines()}
    return word


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("completion")
    for name in ["my model.gguf", "my notes.txt", "prompt.txt", "weights/a"]:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).touch()
    return path


@pytest.mark.parametrize("completes", [bash_completes, zsh_completes, fish_completes])
@pytest.mark.parametrize(
    "line, word",
    [
        ("quern-generate --ignore-e", "--ignore-eos"),
        ("quern-generate -de", "-dev"),
        ("quern-generate -ctk q8", "q8_0"),
        ("quern-generate --isa=sc", "--isa=scalar"),
        ("quern-generate -m my", "my model.gguf"),
        ("quern-generate --model=my", "--model=my model.gguf"),
        ("quern-generate -m we", "weights"),
        ("quern-generate -f pr", "prompt.txt"),
        ("quern-gguf ver", "verify"),
        ("quern-gguf verify my", "my model.gguf"),
        ("quern-quantize in.gguf Q6", "Q6_K"),
    ],
)
def test_shells_complete(completes, line, word, folder):
    assert completes(line, folder).rstrip("/") == word
