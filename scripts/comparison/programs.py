"""Running each program, and reading what it prints."""

import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .rows import (
    BF16_FLAGS,
    BF16_MODEL,
    BINDING,
    DEPTH,
    IK,
    LLAMA,
    OPENVINO,
    QUERN,
    QUERN_AVX2,
    SMALL_SHAPE,
    Job,
    Metrics,
)

DRIVERS = {BINDING: "drive_llama_cpp.py", OPENVINO: "drive_openvino.py"}
ATTENTION = ("-fa 1", "-fa 0")
TRIAL_DEPTH = 4096
CRASHES = (signal.SIGABRT, signal.SIGFPE, signal.SIGSEGV)


def flag_choices(job: Job, peer: str) -> list[tuple[str, str]]:
    """The two settings of each flag worth trying, with the peer's default first."""
    if job.kind == "start":
        return [("", "--no-repack")] if peer == LLAMA else []
    if peer == OPENVINO:
        return [("", "--attention SDPA")]
    if peer == BINDING:
        return [ATTENTION, ("", "--extra-bufts 0")]
    if job.kind == "deep":  # where each further setting would cost a fill
        return [ATTENTION]
    if peer == IK:
        return [ATTENTION, ("", "-rtr 1" if job.kind == "short" else "-rtr")]
    return [ATTENTION, ("", "-kvu")] if job.kind == "parallel" else [ATTENTION]


class Failure(Exception):
    pass


class Refusal(Failure):
    """The program cannot take this model: it says so, or it crashes."""


class Output(NamedTuple):
    text: str
    seconds: float
    peak: float

    def objects(self) -> list[dict[str, Any]]:
        """The rows of JSON output. ik_llama.cpp prints other lines between them."""
        starts = re.finditer(r'^ *(?=\{\s*")', self.text, re.M)
        return [json.JSONDecoder().raw_decode(self.text, start.end())[0] for start in starts]

    def table(self) -> dict[tuple[int, int], list[float]]:
        """The rows of a batched benchmark's table, by prompt length and number of sequences."""
        lines = re.findall(r"^\|((?: *[\d.]+ \|){10})", self.text, re.M)
        rows = [[float(cell) for cell in line.split("|")[:-1]] for line in lines]
        return {(int(row[0]), int(row[2])): row for row in rows}


def execute(command: list[str]) -> Output:
    # ik_llama.cpp leaves a log in its working folder.
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "stdout"), Path(folder, "stderr")
        with out.open("wb") as stdout, err.open("wb") as stderr:
            start = time.perf_counter()
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, cwd=folder
            )
            try:
                _, status, usage = os.wait4(child.pid, 0)
            except KeyboardInterrupt:
                child.kill()
                raise
            seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        text, errors = (path.read_text("utf-8", "replace") for path in (out, err))
    if child.returncode:
        last = errors.strip().rpartition("\n")[2]
        if "failed to load model" in errors:
            raise Refusal("it cannot load the file")
        if -child.returncode in CRASHES:
            raise Refusal(f"it crashes with {signal.Signals(-child.returncode).name}")
        raise Failure(f"{shlex.join(command)}: status {child.returncode}: {last}")
    return Output(f"{text}\n{errors}", seconds, usage.ru_maxrss * 1024.0)


@dataclass
class Run:
    """One run of one program. Each method is a kind of job, and returns its samples."""

    program: str
    home: Path  # the folder of its tools, or its Python
    model: Path
    flags: list[str]
    gen: int
    wanted: set[str]
    repetitions: int  # that are still lacking; only deep() takes more than one
    trial: bool

    @property
    def ours(self) -> bool:
        return self.program in (QUERN, QUERN_AVX2)

    def tool(self, name: str, arguments: str) -> Output:
        if self.program in DRIVERS:
            command = [self.home, Path(__file__).resolve().with_name(DRIVERS[self.program])]
        else:
            command = [self.home / f"{'quern' if self.ours else 'llama'}-{name}"]
        words = [*command, "-m", self.model, *self.program.split()[1:], *self.flags]
        if self.ours and self.model.stem == BF16_MODEL:
            words += BF16_FLAGS.split()
        return execute([*map(str, words), *arguments.split()])

    def bench(self, arguments: str) -> Output:
        # ik_llama.cpp keeps its own warm-up: without it, the timed steps run every expert.
        cold = "" if self.program == IK else "--no-warmup"
        return self.tool("bench", arguments + f" -o json {cold}" * (self.program not in DRIVERS))

    def memory(self, out: Output) -> Metrics:
        """Peak memory, from a run that had a prompt. quern's leaves out what --limits takes."""
        if not self.ours:
            return {"peak": out.peak}
        return {"peak": max(row["peak_memory"] for row in out.objects())}

    @property
    def steps(self) -> int:
        return self.gen if "decode" in self.wanted else 0

    def short(self) -> list[Metrics]:
        # The programs warm up in different ways, so each gets a prompt of 16 tokens instead.
        prompts = "16,512" if "prompt" in self.wanted else "16"
        # Measuring the machine takes as long as the small shape's tests do.
        limits = self.ours and not self.model.name.startswith(SMALL_SHAPE)
        out = self.bench(f"-p {prompts} -n {self.steps} -r 1" + " --limits" * limits)
        rows = {(row["n_prompt"], row["n_gen"]): row for row in out.objects()}
        metrics: Metrics = {}
        if "prompt" in self.wanted:
            row = rows[512, 0]
            metrics |= {"prompt": row["avg_ts"], **self.memory(out)}
            if limits:
                limit = metrics["int8_limit"] = row["limit_int8_macs_per_second"]
                metrics["int8_share"] = row["avg_ts"] * row["macs_per_token"] / limit
        if self.steps:
            row = rows[0, self.steps]
            metrics["decode"] = row["avg_ts"]
            if limits:
                limit = metrics["bandwidth"] = row["limit_bytes_per_second"]
                metrics["share"] = row["avg_ts"] * row["bytes_per_token"] / limit
        return [metrics]

    def deep(self) -> list[Metrics]:
        """Every sample comes from one fill of the cache, which takes far longer than they do."""
        depth = TRIAL_DEPTH if self.trial else DEPTH
        if self.program == IK:
            return self.sweep(depth)
        prompt = 512 if "prompt" in self.wanted else 0
        out = self.bench(f"-d {depth} -p {prompt} -n {self.steps} -r {self.repetitions}")
        rates = {"prompt" if row["n_prompt"] else "decode": row for row in out.objects()}
        return [
            {metric: rates[metric]["samples_ts"][i] for metric in self.wanted}
            for i in range(self.repetitions)
        ]

    def sweep(self, depth: int) -> list[Metrics]:
        """ik_llama.cpp's llama-bench has no depth. Its sweep gives a sample every 512 tokens."""
        first = max(depth - 512 * (self.repetitions // 2), 0)
        end = first + 512 * self.repetitions
        arguments = f"-c {end} -ub 512 -n {self.steps or 1} --output-format jsonl"
        rows = {row["n_kv"]: row for row in self.tool("sweep-bench", arguments).objects()}
        return [
            {"prompt": rows[at]["speed_pp"], "decode": rows[at]["speed_tg"]}
            for at in range(first, end, 512)
        ]

    def batched(self, arguments: str) -> Output:
        return self.tool("batched-bench", arguments + " -r 1 -oe jsonl" * self.ours)

    @property
    def spare(self) -> str:
        """Adds a short last row for llama.cpp, which may exit before it has printed that one."""
        return ",1" if self.program == LLAMA else ""

    def long(self) -> list[Metrics]:
        out = self.batched(f"-c {4096 + self.gen} -npp 4096{self.spare} -ntg {self.gen} -npl 1")
        row = out.table()[4096, 1]
        return [{"prompt": row[5], "decode": row[7], **self.memory(out)}]

    def parallel(self) -> list[Metrics]:
        counts = sorted(int(metric[1:]) for metric in self.wanted)
        context = max(counts) * max(256, 16 + self.gen)
        listed = ",".join(map(str, counts)) + self.spare
        table = self.batched(f"-c {context} -npp 16 -ntg {self.gen} -npl {listed}").table()
        return [{f"x{n}": table[16, n][7] for n in counts}]

    def one_pass(self) -> list[Metrics]:
        rows = self.batched(f"-npp 16 -ntg {self.gen} -npl 1,4").objects()
        one, four = (row["step_p50_ms"] for row in rows)
        return [{"one": one, "four": four, "ratio": four / one}]

    def start(self) -> list[Metrics]:
        name, own = {
            QUERN: ("generate", ""),
            LLAMA: ("completion", "--no-warmup -no-cnv -fit off"),
            IK: ("cli", "--no-warmup"),
        }[self.program]
        return [{"seconds": self.tool(name, f"-p Hello -n 1 -c 512 --temp 0 {own}").seconds}]


KINDS: dict[str, Callable[[Run], list[Metrics]]] = {
    "short": Run.short,
    "deep": Run.deep,
    "long": Run.long,
    "parallel": Run.parallel,
    "pass": Run.one_pass,
    "start": Run.start,
}
