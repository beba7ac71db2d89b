"""Running out of memory or disk at each step in turn, and files that shrink or are cut short.

Of the calls that come from one place, the first and the last fail; with QUERN_TEST_FULL=1, all.
"""

import os
import resource
import subprocess
from functools import partial

import pytest
from checkpoint import Checkpoint
from conftest import BUILD, FULL, SANITIZED, quern
from finetuning import jsonl, pairs
from heads import with_head
from quant_files import random_means, tiny_llama, write_imatrix
from test_card import CARD
from test_peft import Adapter
from vocab_files import mixed_texts

OLD = b"the earlier output"
CAUSES = {"memory": (b"out of memory", b"Cannot allocate memory"), "disk": (b"No space left",)}
GENERATE = "generate -m model.gguf -f prompt.txt -n 3 -s 1"
JOBS = [
    "convert checkpoint -o out --type q8_0",
    *["convert adapter --base checkpoint -o out"] * FULL,
    "quantize -t 1 --json --imatrix imatrix --tensor-type attn=q5_0 model.gguf out Q4_K_M",
    "quantize -t 2 checkpoint out Q8_0",
    "tokenize -t 1 -m checkpoint --json text.txt",
    "tokenize -t 2 -m model.gguf --ids text.txt",
    "tokenize -m model.gguf --decode -p 5,270,17",
    f"{GENERATE} -t 2 --stop xyz --logits out",
    f"{GENERATE} -t 1 --repeat-penalty 1.2 --json",
    "speculative -m headed -p mill -n 4 -s 1 -t 1 --draft-min 2",
    "generate -m checkpoint -p mill -n 1 -s 1 -t 1 --logits out",
    "finetune -q -t 1 -m model.gguf -f data.jsonl -o out --steps 2 --save-every 1 --val-split 0.5",
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failing")
    checkpoint = Checkpoint(num_hidden_layers=1).save(folder / "checkpoint")
    quern("convert", checkpoint, "-o", folder / "model.gguf")
    modules = {"model.layers.0.self_attn.q_proj": (4, 2)}
    adapter = Adapter(Checkpoint(), modules, alpha_pattern={"q_proj": 8}).save(folder / "adapter")
    (adapter / "README.md").write_text(CARD)
    write_imatrix(folder / "imatrix", random_means(folder / "model.gguf"))
    with_head().save(folder / "headed")
    (folder / "prompt.txt").write_text("the thin mill")
    (folder / "text.txt").write_text(" ".join(mixed_texts(1, 20)))
    (folder / "data.jsonl").write_bytes(jsonl([{"text": "mill"}, *pairs(1)]))
    return folder


class Run:
    def __init__(self, job, folder, at):
        tool, *words = job.split()
        out, log = folder / "out", folder.with_suffix(".log")
        out.write_bytes(OLD)
        before = set(folder.iterdir())
        env = os.environ | {"LD_PRELOAD": str(BUILD / "tests/libfailing.so")}
        env |= {"FAILING_AT": str(at), "FAILING_LOG": str(log)}
        command = [BUILD / f"quern-{tool}", *words]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, timeout=60)
        assert done.returncode in (0, 1), (at, done.stderr.decode(errors="replace"))
        if done.returncode and tool == "finetune":  # it keeps its work, to go on from
            for saved in "out.state", "out.partial_1":
                (folder / saved).unlink(missing_ok=True)
        assert set(folder.iterdir()) == before
        *self.calls, (_, live, _) = map(str.split, log.read_text().splitlines())
        self.failed, self.live, self.stderr = done.returncode, int(live), done.stderr
        self.file, self.stdout = out.read_bytes(), done.stdout.split(b'"prompt_ts"')[0]


def chosen(calls):
    if FULL:
        return calls
    last, first = ({call[2]: call for call in order} for order in (calls, calls[::-1]))
    return [call for call in calls if call is first[call[2]] or call is last[call[2]]]


@pytest.mark.skipif(SANITIZED, reason="ASan cannot start behind another malloc")
@pytest.mark.parametrize("job", JOBS)
def test_each_allocation_and_write_may_fail(inputs, job):
    whole = Run(job, inputs, 0)
    assert not whole.failed and len(whole.calls) > 20
    assert ("out" in job.split()) == any(kind == "disk" for kind, _, _ in whole.calls)
    faults, n_failed = [], 0
    for kind, at, _ in chosen(whole.calls):
        run = Run(job, inputs, at)
        n_failed += run.failed
        if not run.failed:  # it found another way, as qsort does
            right = (run.file, run.stdout) == (whole.file, whole.stdout)
        else:
            # A report that fails comes after the file is in place.
            right = run.file in (OLD, whole.file) and run.stderr.startswith(b"quern-")
            right &= any(cause in run.stderr for cause in CAUSES[kind])
        if not right or run.live > whole.live:
            faults.append((kind, at, run.failed, run.live - whole.live, run.stderr))
    assert not faults
    assert n_failed > 10


@pytest.mark.parametrize("job", ["tokenize -m model.gguf text.txt", f"{GENERATE} --json"])
def test_standard_output_may_fill_up_anywhere(inputs, job, tmp_path):
    tool, *words = job.split()
    size = len(quern(tool, *words, cwd=inputs).stdout.split(b'"prompt_ts"')[0])
    for room in range(0, size, size // 8):
        with open(tmp_path / "out", "wb") as out:
            done = subprocess.run(
                [BUILD / f"quern-{tool}", *words],
                cwd=inputs,
                stdout=out,
                stderr=subprocess.PIPE,
                preexec_fn=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room)),
            )
        assert done.returncode == 1 and b"standard output: File too large" in done.stderr


@pytest.mark.parametrize(
    "job",
    [
        "quantize -q -t 2 {} - Q8_0",
        "quantize -q -t 2 {} - COPY",
        "generate -m {} -t 2 -b 1 -n 0 --logits - --prompt-ids " + ",".join(["7"] * 200),
    ],
)
def test_a_model_that_shrinks_while_mapped_is_named(job, tmp_path):
    """The tool waits on a full pipe while its model is cut."""
    model = tiny_llama(tmp_path / "my model.gguf", hidden=4096)
    tool, *words = (word.format(model) for word in job.split())
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "pipesize": 4096}
    env = os.environ | {"QUERN_PACK_BYTES": "0"}
    with subprocess.Popen([BUILD / f"quern-{tool}", *words], env=env, **pipes) as child:
        os.read(child.stdout.fileno(), 1)
        os.truncate(model, 4096)
        message = child.communicate(timeout=60)[1].decode()
    assert child.returncode == 1 and message.count("\n") == 1
    assert f"{model}: shrank while in use" in message or "input shrank while in use" in message
