"""quern-finetune's runs: their results, their files, and how they stop and go on."""

import contextlib
import fcntl
import json
import os
import pty
import resource
import shutil
import signal
import struct
import subprocess
import xml.etree.ElementTree as ElementTree
import zlib

import gguf_file
import numpy as np
import pytest
from checkpoint import nmse
from conftest import BUILD, isas_present, quern
from finetuning import CHATML, chat, chat_model, dry_run, jsonl, pairs, rows_of, values_of
from test_lora import logits

SMALL = {"num_hidden_layers": 1}
RUN = "-m model.gguf -f data.jsonl -o out.gguf -t 1 --lr 0.01".split()
LONG = ["--steps", 60, "--batch", 1]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    for name, seed in ("model", 1), ("other", 2):
        checkpoint = chat_model(seed=seed, **SMALL).save(tmp_path_factory.mktemp(name))
        quern("convert", checkpoint, "-o", folder / f"{name}.gguf")
    (folder / "data.jsonl").write_bytes(jsonl(pairs(20)))
    (folder / "more.jsonl").write_bytes(jsonl(pairs(20, seed=1)))
    return folder


@pytest.fixture
def here(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    return tmp_path / "files"


def with_flags(*flags):
    """A flag that names a file takes the place of the usual one."""
    usual = dict(zip(RUN[::2], RUN[1::2], strict=True))
    return [*(w for pair in usual.items() if pair[0] not in flags for w in pair), *flags]


def train(*flags, **options):
    return quern("finetune", *with_flags(*flags), **options)


def steps(*flags, **options):
    return rows_of(train("--json", *flags, **options))


def untimed(rows):
    return [{k: v for k, v in row.items() if "second" not in k} for row in rows]


def mean_loss(here, rows, *flags):
    """As inference gives it."""
    total = []
    for row in rows:
        scores = logits("model.gguf", here, *flags, tokens=row["tokens"]).astype(float)
        scores -= np.log(np.exp(scores).sum(-1, keepdims=True))
        total += [-scores[i - 1, label] for i, label in enumerate(row["labels"]) if label >= 0]
    return np.mean(total)


def test_one_command_teaches_an_answer(here):
    (here / "chats.jsonl").write_bytes(jsonl([chat("a", "rye"), chat("b", "oats")]))
    done = train("-f", "chats.jsonl", "--steps", 60)
    assert done.stderr == b"" and done.stdout.endswith(b"out.gguf: the adapter of step 60\n")
    for question, answer in ("a", b"rye"), ("b", b"oats"):
        flags = ["--lora", "out.gguf", "--chat", "-p", question, "--temp", 0, "-n", 9]
        assert quern("generate", "-m", "model.gguf", *flags).stdout.strip() == answer
    quern("quantize", "--lora", "out.gguf", "model.gguf", "merged.gguf", "F32")
    adapted = logits("model.gguf", here, "--lora", "out.gguf")
    assert nmse(logits("merged.gguf", here), adapted) < 1e-7
    keys = {"general.architecture", "general.type", "adapter.type", "adapter.lora.alpha"}
    assert set(gguf_file.read(here / "out.gguf")[0]) == keys
    assert not list(here.glob("out.gguf.*"))


def test_the_lines_of_json_and_the_best_adapter(here):
    flags = ["--epochs", 12, "--lr", 0.03, "--val-split", 0.2, "--eval-every", 5]
    rows = steps(*flags)
    examples = dry_run("model.gguf", pairs(20), "--val-split", 0.2)
    held = [row for row in examples if row["held_out"]]
    assert [row["step"] for row in rows] == list(range(1, 49)) and rows[-1]["epoch"] == 12
    assert all(row["tokens_per_second"] > 0 for row in rows)
    n_rows = sum(len(row["tokens"]) - 1 for row in examples if not row["held_out"])
    epochs = np.reshape([row["tokens"] for row in rows], (12, 4))
    assert set(epochs.sum(1)) == {n_rows} and len({tuple(epoch) for epoch in epochs}) > 6

    judged = {row["step"]: row["val_loss"] for row in rows if "val_loss" in row}
    best = min(judged, key=judged.get)
    assert list(judged) == [*range(5, 48, 5), 48] and rows[-1]["kept_step"] == best < 48
    assert mean_loss(here, held) == pytest.approx(rows[0]["start_val_loss"], 1e-4)
    assert mean_loss(here, held, "--lora", "out.gguf") == pytest.approx(judged[best], 1e-4)
    train(*flags, "--keep", "last", "-o", "last.gguf")
    assert mean_loss(here, held, "--lora", "last.gguf") == pytest.approx(judged[48], 1e-4)

    again = steps("--lora", "out.gguf", "-o", "next.gguf", "--val-split", 0.2, "--steps", 1)
    assert again[0]["start_val_loss"] == judged[best]


def test_a_held_out_file_and_a_run_that_does_no_good(here):
    done = train("--val-file", "more.jsonl", "--lr", 0, "--steps", 2)
    assert b"20 examples" in done.stdout and b"20 more held out" in done.stdout
    assert b"step 0  held-out loss" in done.stdout and b"never fell" in done.stderr


def test_the_bytes_depend_on_the_seed_alone(here):
    def adapter(*flags):
        return train("--steps", 6, "-o", "-", *flags).stdout

    first = adapter("-s", 5)
    assert first.startswith(b"GGUF") and adapter("-s", 6) != first
    assert {adapter("-s", 5, "-t", 3, "--isa", isa) for isa in ["scalar", *isas_present()]} == {
        first
    }
    drawn = train("--steps", 6, "-o", "-", "-s", -1, "-v")
    assert adapter("-s", drawn.stderr.split(b"the seed is ")[1].split()[0]) == drawn.stdout


def test_passes_do_not_change_a_step(here):
    flags = ["--steps", 3, "--batch", 9, "--opt", "sgd", "--keep", "last"]
    whole, cut = steps(*flags), steps(*flags, "-ub", 1, "-o", "cut.gguf")
    for field in "loss", "grad_norm":
        assert [row[field] for row in cut] == pytest.approx([row[field] for row in whole], 1e-5)
    for ours, theirs in zip(
        *(values_of(here / n).values() for n in ("out.gguf", "cut.gguf")), strict=True
    ):
        assert np.allclose(ours, theirs, atol=1e-7)


def test_steps_can_be_filled_by_tokens(here):
    rows = steps("-b", 50, "--epochs", 1, "--val-split", 0, "--no-shuffle")
    expected = [0]
    for row in dry_run("model.gguf", pairs(20)):
        if expected[-1] + len(row["tokens"]) - 1 > 50:
            expected.append(0)
        expected[-1] += len(row["tokens"]) - 1
    assert [row["tokens"] for row in rows] == expected
    assert b"--batch counts examples" in train("-b", 4, "--steps", 1, "-o", "b.gguf").stderr


@contextlib.contextmanager
def under_way(*flags):
    """A run, its output and its first five lines. A small pipe keeps it from ending."""
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    command = [BUILD / "quern-finetune", "--json", *map(str, with_flags(*flags))]

    def obey():  # a job in the background starts with SIGINT ignored
        for each in signal.SIGINT, signal.SIGHUP:
            signal.signal(each, signal.SIG_DFL)

    with subprocess.Popen(command, stdout=writer, preexec_fn=obey) as child:
        os.close(writer)
        with open(reader, "rb", buffering=0) as lines:
            yield child, lines, [lines.readline() for _ in range(5)]


def interrupt(number, *flags):
    """Returns the run's steps."""
    with under_way(*flags) as (child, lines, seen):
        child.send_signal(number)
        seen += lines.read().splitlines()
    assert child.returncode == -number
    return [json.loads(line) for line in seen]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_resumes_to_the_same_bytes(here, number):
    more = {
        signal.SIGINT: ["--eval-every", 1],
        signal.SIGTERM: ["--val-split", 0, "--opt", "sgd", "--momentum", 0.9],
        signal.SIGKILL: ["--save-every", 2],
    }
    flags = [*LONG, *more[number]]
    whole = steps(*flags, "-o", "whole.gguf", "--plot", "whole.svg")
    before = interrupt(number, *flags, "--resume")
    assert values_of(here / "out.gguf") and 5 <= len(before) < 60
    before += interrupt(number, *flags, "--resume")
    after = steps(*flags, "--resume", "-t", 2, "--plot", "out.svg")
    assert after[0]["step"] > 5 and untimed(after) == untimed(whole[-len(after) :])
    if number != signal.SIGKILL:
        assert untimed(before + after) == untimed(whole)
    for ending in "gguf", "svg":
        assert (here / f"out.{ending}").read_bytes() == (here / f"whole.{ending}").read_bytes()
    assert not list(here.glob("out.gguf.*"))


def test_a_run_whose_reader_has_gone_is_saved(here):
    with under_way(*LONG) as (child, lines, _):
        lines.close()
    assert child.returncode == -signal.SIGPIPE
    assert steps(*LONG, "--resume")[0]["step"] > 5


def test_two_runs_do_not_share_a_file(here):
    with under_way(*LONG) as (child, lines, _):
        for flags in [
            "--restart",
            "--resume",
            "-o ../files/out.gguf --state other",
            "-o next.gguf --state out.gguf.state",
        ]:
            assert b"another run is writing it" in train(*flags.split(), status=1).stderr
        train(*LONG, "-o", "next.gguf")
        lines.read()
    assert child.returncode == 0
    assert (here / "out.gguf").read_bytes() == (here / "next.gguf").read_bytes()


def test_state_is_neither_misused_nor_lost(here):
    interrupt(signal.SIGTERM, *LONG)
    state = here / "out.gguf.state"
    saved = state.read_bytes()

    def refusal(*flags):
        before = state.read_bytes()
        said = train(*LONG, *flags, status=1).stderr.decode()
        assert state.read_bytes() == before
        return said

    assert "--resume" in refusal() and "--restart" in refusal()
    for flags, cause in [
        ("-m other.gguf", "another model"),
        ("--rope-freq-base 77", "another model"),
        ("-f more.jsonl", "other data"),
        ("--lr 0.02", "--lr 0.01, not 0.02"),
        ("--steps 61", "--steps 60, not 61"),
        ("-s 1", "--seed 0, not 1"),
        ("--rank 4", "--rank 8, not 4"),
        ("--targets attn_q", "--targets"),
        ("--val-split 0.5", "--val-split"),
        ("-wd 0.1", "--weight-decay"),
    ]:
        assert cause in refusal("--resume", *flags.split())
    newer = saved[:8] + struct.pack("<I", 2) + saved[12:]
    flipped = saved[:-99] + bytes([saved[-99] ^ 1]) + saved[-98:]
    for data, cause in (newer, "version 2"), (flipped, "damaged"), (saved[:-1], "incomplete"):
        state.write_bytes(data)
        assert cause in refusal("--resume")
    assert steps("--steps", 1, "--restart")[0]["step"] == 1 and not state.exists()
    state.write_text("my notes")
    assert "is not the state" in refusal("--restart")


@pytest.mark.parametrize("date", ["{{ date_string }}", "{{ strftime_now('%Y') }}"])
def test_a_template_gets_the_date_on_which_the_run_began(here, date):
    (here / "chats.jsonl").write_bytes(jsonl([chat("a", "rye")]))
    flags = [*LONG, "-f", "chats.jsonl", "--chat-template", date + CHATML]
    interrupt(signal.SIGTERM, *flags)
    state = here / "out.gguf.state"
    saved = state.read_bytes()
    earlier = saved[:32] + struct.pack("<q", 10**9) + saved[40:-4]
    state.write_bytes(earlier + struct.pack("<I", zlib.crc32(earlier)))
    assert b"other data" in train(*flags, "--resume", status=1).stderr


def test_an_earlier_adapter_stays_until_the_run_has_ended(here):
    train("--steps", 2)
    earlier = (here / "out.gguf").read_bytes()
    interrupt(signal.SIGINT, *LONG)
    assert (here / "out.gguf").read_bytes() == earlier and values_of(here / "out.gguf.partial_1")
    assert b"will be replaced" in train(*LONG, "--resume").stderr
    assert (here / "out.gguf").read_bytes() != earlier and not list(here.glob("out.gguf.*"))


def test_a_run_that_resumes_to_another_name_spares_what_is_there(here):
    interrupt(signal.SIGTERM, *LONG, "--state", "run")
    (here / "next.gguf").write_text("an earlier one")
    interrupt(signal.SIGTERM, *LONG, "--state", "run", "--resume", "-o", "next.gguf")
    assert (here / "next.gguf").read_text() == "an earlier one"


@pytest.mark.parametrize("flags", ["--steps 1", "--steps 5", "--steps 5 --val-split 0.2"])
def test_a_loss_that_is_not_finite_keeps_the_last_good_adapter(here, flags):
    train("--steps", 3, "-o", "good.gguf", "--keep", "last")
    flags = ["--lora", "good.gguf", "--lr", "1e30", "--val-split", 0, *flags.split()]
    said = train(*flags, status=1).stderr
    assert b"is not finite" in said and b"step 0 is kept in out.gguf" in said
    assert (here / "out.gguf").read_bytes() == (here / "good.gguf").read_bytes()
    (here / "out.gguf").write_text("an earlier one")
    assert b"out.gguf.partial_1" in train(*flags, status=1).stderr
    assert (here / "out.gguf").read_text() == "an earlier one"


def test_the_advice_to_a_diverged_run_can_be_followed(here):
    said = train("--lr", "1e30", "--steps", 20, "--save-every", 1, status=1).stderr
    assert b"try --restart with a lower --lr" in said
    train("--restart", "--steps", 2)


def test_outputs_are_checked_first_and_are_never_inputs(here):
    train("--steps", 1, "-o", "start.gguf")
    (here / "link").hardlink_to("start.gguf")
    before = {path: path.read_bytes() for path in here.iterdir()}
    for flags in [
        "-o model.gguf",
        "-o data.jsonl",
        "-o link --lora start.gguf",
        "--plot more.jsonl --val-file more.jsonl",
        "--plot out.gguf",
        "--plot out.gguf.state",
        "--state out.gguf",
        "--state data.jsonl --restart",
        "-o no/out.gguf",
        "--plot no/loss.svg",
        "--lora start.gguf --rank 4",
        "--lora start.gguf --alpha 3",
        "--targets nothing",
    ]:
        assert train("--json", *flags.split(), status=1).stdout == b"", flags

    def cramp():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert train("--json", status=1, preexec_fn=cramp).stdout == b""
    assert {path: path.read_bytes() for path in here.iterdir()} == before


@pytest.mark.parametrize(
    "flags",
    ["--batch 2 -b 64", "--resume --restart", "-o - --json", "-o - --resume", "--type Q8_0"]
    + ["--shape llama-1b", "-f - --val-file -", "--decay-epochs 2", "--lora-scaled a:2"],
)
def test_bad_usage(here, flags):
    assert train(*flags.split(), status=2).stdout == b""


def test_llama_finetunes_command_line(here):
    flags = "-c 64 -b 64 -ub 64 -epochs 1 -lr 1e-4 -wd 1e-9 -opt sgd -val-split 0.1 -lr-min -1"
    done = train(*flags.split(), "-ngl", 999, "-fa", "off", "-ctk", "f32", "--keep", "last")
    assert done.stderr.splitlines() == [
        b"quern-finetune: warning: -ngl, -fa: ignored, as quern has no such setting"
    ]


def test_a_shape_needs_no_file(tmp_path):
    flags = "--shape llama-shallow --type Q4_0 -c 4 --batch 2 --steps 1 --rank 1 --json -t 1"
    (row,) = rows_of(quern("finetune", *flags.split(), cwd=tmp_path))
    assert row["tokens"] == row["targets"] == 8 and row["loss"] > 0
    assert not list(tmp_path.iterdir())


def test_the_plot_and_the_bar(here):
    ours, theirs = pty.openpty()
    command = [BUILD / "quern-finetune", *RUN, "--steps", "4", "--json", "--plot", "loss.svg"]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    shown = os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert b" left, loss " in shown and b"step 3/4" in shown and b"held-out loss starts" in shown
    curves = ElementTree.parse("loss.svg").findall("{*}polyline")
    assert [len(curve.get("points").split()) for curve in curves] == [4, 5]
