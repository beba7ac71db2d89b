"""Each flag of llama.cpp works, is ignored with one line, or is refused in one message."""

import functools
import json
import re
import subprocess

import pytest
from conftest import BUILD, ROOT, need_program, quern
from serving import MODEL, need_server

REPLACES = {
    "batched-bench": ["batched-bench"],
    "bench": ["bench"],
    "embed": ["embedding"],
    "finetune": ["finetune"],
    "generate": ["completion", "cli"],
    "gguf": ["gguf-split"],
    "imatrix": ["imatrix"],
    "perplexity": ["perplexity"],
    "quantize": ["quantize"],
    "server": ["server"],
    "speculative": ["speculative", "speculative-simple", "lookup"],
    "tokenize": ["tokenize"],
}
NAME = r"(?<![\w-])--?[A-Za-z][\w.-]*"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return MODEL.save(tmp_path_factory.mktemp("flags"))


def generate(model, *flags, **options):
    return quern(
        "generate", "-m", model, *"-p rye -s 1 -n 6 --ignore-eos".split(), *flags, **options
    )


def verdict(tool, line, status):
    """The first line on stderr, without the tool's name. --version spares loading a model."""
    if tool == "server":
        need_server()
    lines = quern(tool, *line.split(), "--version", status=status).stderr.decode().splitlines()
    assert len(lines) <= 1 + (status == 2)
    return lines[0].removeprefix(f"quern-{tool}: ") if lines else ""


def test_tuning_changes_nothing_and_is_named_once_in_one_line(model):
    flags = "--no-mmap -dio --poll 0 -fa 0 --fit off --cache-ram 0 --swa-full --draft-p-min 0.5"
    done = generate(model, *flags.split(), "--no-mmap", env={"LLAMA_ARG_CPU_MOE": "1"})
    assert done.stdout == generate(model).stdout
    names = ", ".join([*re.findall(NAME, flags), "LLAMA_ARG_CPU_MOE"])
    assert done.stderr.decode().splitlines() == [
        f"quern-generate: warning: {names}: ignored, as quern has no such setting"
    ]
    assert generate(model, *flags.split(), "-q").stderr == b""


def test_all_that_is_refused_is_in_one_message(model):
    flags = "--control-vector a --poll 1 --control-vector-layer-range 1 2 -ctk q5_1 -gan 4"
    done = generate(model, *flags.split(), env={"LLAMA_ARG_JINJA": "0"}, status=2)
    message, advice = done.stderr.decode().splitlines()
    names = "--control-vector, --control-vector-layer-range, -ctk q5_1, -gan, LLAMA_ARG_JINJA"
    assert (done.stdout, message) == (b"", f"quern-generate: {names}: not supported")
    assert advice.count("--lora") == 1 and "q8_0" in advice


@pytest.mark.parametrize(
    "tool, line",
    [
        ("generate", "-fa --mmap -fa on -fa=1 -gan 1 --adaptive-target -1.00 -sm none -lm mmap"),
        ("server", "--cors-headers * --no-cors-credentials --no-webui --sleep-idle-seconds -1"),
        ("bench", "-mmp 1 -dio 0 -nkvo 0 --no-host 0 -ts 0 -fa 1,auto"),
        ("batched-bench", "--mmap -fa -kvu --mmap 1 -nkvo 0 -embd 0"),
        ("perplexity", "--ppl-stride 0 --no-warmup -np 1"),
    ],
)
def test_a_value_that_asks_for_nothing_is_silent(tool, line):
    assert verdict(tool, line, 0) == ""


@pytest.mark.parametrize(
    "tool, line, named",
    [
        ("perplexity", "--temp 0.5 -s -1 -n 5 --ignore-eos", "--temp, -s, -n, --ignore-eos"),
        ("tokenize", "-ngl 99 -ctk q5_1 --lora a", "-ngl, -ctk, --lora"),
        ("batched-bench", "-nkvo -p text --no-mmap", "-nkvo, -p, --no-mmap"),
        ("bench", "-fa 0,1 -mmp 0,1 -lm dio,mmap -ts 1/1", "-fa 0, -mmp, -lm dio, -ts"),
        ("generate", "-md small.gguf --no_mmap -lm none", "-md, --no_mmap, -lm none"),
        ("convert", "--use-temp-file", "--use-temp-file"),
    ],
)
def test_ignored_flags_take_their_values_along(tool, line, named):
    assert verdict(tool, line, 0).startswith(f"warning: {named}: ignored")


@pytest.mark.parametrize(
    "flag, variable, value",
    [
        ("--ssl-key-file", "SSL_KEY_FILE", "key"),
        ("--ssl-cert-file", "SSL_CERT_FILE", "cert"),
        ("--cors-methods", "CORS_METHODS", "GET"),
        ("--cors-headers", "CORS_HEADERS", "Accept"),
        ("--cors-credentials", "CORS_CREDENTIALS", ""),
        ("--ui-mcp-proxy", "WEBUI_MCP_PROXY", ""),
        ("--tools", "TOOLS", "all"),
    ],
)
def test_nothing_about_access_is_ignored(flag, variable, value):
    assert verdict("server", f"{flag} {value}", 2) == f"{flag}: not supported"
    said = quern("server", env={f"LLAMA_ARG_{variable}": value or "1"}, status=2).stderr
    assert f"LLAMA_ARG_{variable}: not supported".encode() in said


def test_llama_cpps_syntax(model, tmp_path):
    spelled = generate(model, *"--top_k 2 --repeat_penalty=1.5 -fa -ub 2".split())
    assert spelled.stdout == generate(model, *"--top-k 2 --repeat-penalty 1.5".split()).stdout
    assert spelled.stdout != generate(model).stdout and spelled.stderr == b""
    for ours, theirs in [("--help", "--usage"), ("--completion=bash", "--completion-bash")]:
        assert quern("generate", ours).stdout == quern("generate", theirs).stdout
    for line, why in [
        ("--poll", "needs a value"),
        ("--control-vector-layer-range 1", "needs a value"),
        ("--no-mmap=1", "takes no value"),
    ]:
        assert why.encode() in quern("generate", *line.split(), status=2).stderr
    # Neither a value nor an operand is ever a flag.
    (tmp_path / "--no-mmap").write_text("--no-mmap")
    by_value = quern("tokenize", "-m", model, "-p", "--no-mmap")
    by_operand = quern("tokenize", "-m", model, "-fa", "--", "--no-mmap", cwd=tmp_path)
    assert by_value.stdout == by_operand.stdout != b"" and by_value.stderr == b""


def test_levels_of_verbosity(model):
    said = [generate(model, "--poll", 0, "-lv", level).stderr.count(b"\n") for level in (1, 3, 4)]
    assert said[:2] == [0, 1] and said[2] > 1


def test_a_log_gets_the_messages_of_each_run(model, tmp_path):
    log = tmp_path / "log"
    log.write_text("another program's log\n" * 100)
    done = generate(model, "--log-file", log, "--no-mmap")
    assert done.stderr and log.read_bytes().startswith(done.stderr)
    assert log.read_bytes().count(b"\n") > 1  # and the speeds, which a pipe is spared
    done = generate("absent.gguf", env={"LLAMA_ARG_LOG_FILE": str(log)}, status=1)
    assert log.read_bytes() == done.stderr
    assert b"/dev/full" in generate(model, "--log-file", "/dev/full", status=1).stderr
    assert generate(model, "--log-file", tmp_path / "no/log", status=1).stdout == b""


def test_a_log_is_never_an_input_or_an_output(tmp_path):
    model = MODEL.save(tmp_path / "model")
    text, shard, linked = tmp_path / "text", tmp_path / "shard", tmp_path / "linked"
    text.write_text("rye")
    linked.hardlink_to(text)
    shard.write_bytes(b"GGUF\3\0\0\0")
    (model / "notes.txt").write_text("a\n")
    for log in [text, linked, shard, *model.iterdir()]:
        before = log.read_bytes()
        quern("tokenize", "-m", model, text, "--log-file", log, status=1)
        assert log.read_bytes() == before
    with text.open() as stdin:
        command = [BUILD / "quern-tokenize", "-m", model, "--log-file", text]
        assert subprocess.run(command, stdin=stdin, capture_output=True).returncode == 1
    assert text.read_text() == "rye"
    generate(model, "--logits", tmp_path / "new", "--log-file", tmp_path / "new", status=1)
    assert not (tmp_path / "new").exists()


@functools.cache
def manual(tool):
    """The names of a tool's own options, and those in each of its lists of llama.cpp's flags."""
    page = quern(tool, "--man").stdout.decode().replace("\\-", "-")
    own, *lists = page.split("\n.SH OPTIONS\n")[1].split("\n.SH ")[0].split(".SS Flags of llama")
    return [set(re.findall(r"\\fB(-[^\\]+)\\fR", part)) for part in [own, "".join(lists)]]


def test_no_row_of_the_table_is_dead():
    need_server()
    source = (ROOT / "cmd/cli/llama_flags.c").read_text().split("llama_flags[] = {")[1]
    rows = re.findall(r'^    \{((?:"[^"]*"\s*)+),(.*?)\},', source, re.M | re.S)
    own, listed = (set().union(*(manual(t)[i] for t in [*REPLACES, "convert"])) for i in (0, 1))
    dead = []
    for names, rest in rows:
        names = set(re.findall(NAME, names))
        _, tools, variable, *_ = (field.strip() for field in rest.split(","))
        if "OURS" in rest:
            dead += names - own
            # It is there for a variable, for tools that idle on it, or not to be read as letters.
            if variable == "NULL" and not re.search("SHARED|IDLE|ENGINE|SAMPLING|DRAFTING", tools):
                dead += [name for name in names if not re.fullmatch(r"-\w.+", name)]
        elif not re.search(r"lacking|CACHE", rest) and not re.fullmatch(r"SHARED|IDLE\S*", tools):
            dead += names - listed
    assert len(rows) > 150 and not dead, " ".join(dead)


@pytest.mark.parametrize("tool", REPLACES)
def test_every_flag_in_llama_cpps_help_is_known(tool):
    if tool == "server":
        need_server()
    names = set()
    for program in REPLACES[tool]:
        done = subprocess.run([need_program(f"llama-{program}"), "--help"], capture_output=True)
        for start in re.findall(r"^ {0,4}((?:-[\w.-]+,? *)+)", (done.stdout).decode(), re.M):
            names |= set(re.findall(NAME, start))
    assert len(names) > 5
    # With =, a flag takes no other word, and a switch says that it takes no value.
    words = {name: [f"{name}=?"] if len(name) > 2 else [name, "?"] for name in names}
    said = {name: quern(tool, *words[name], "--version", status=None).stderr for name in names}
    lacking = set().union(*manual(tool))
    assert [name for name in names if b"unknown option" in said[name]] == []
    # Whatever is refused has its reason in the manual.
    assert [n for n in names - lacking if said[n].count(f"{n}: not supported".encode())] == []


def test_a_sweep_has_one_row_for_what_really_ran(model):
    flags = "-p 2 -n 0 -r 1 -t 1 -fa 0,1 -mmp 0,1 --poll 0,50 -lm none,dio -sm row,layer --json"
    done = quern("bench", "-m", model, *flags.split())
    (row,) = json.loads(done.stdout)
    ran = [row[field] for field in ["flash_attn", "load_mode", "split_mode"]]
    assert ran == [1, "mmap", "layer"] and row["avg_ts"] > 0
    assert done.stderr.count(b"\n") == 1
