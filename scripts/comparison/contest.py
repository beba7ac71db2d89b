"""Who runs when, and with which flags."""

import argparse
import sys
import time

from .programs import ATTENTION, KINDS, Failure, Refusal, Run, flag_choices
from .results import Results
from .rows import (
    BINDING,
    BUILT,
    IK,
    LLAMA,
    MAIN_MODEL,
    OPENVINO,
    PEERS,
    QUERN,
    QUERN_AVX2,
    REAL_MODEL,
    SMALL_SHAPE,
    Job,
    Metrics,
    Row,
    goodness,
    only,
)

CLEARLY_SLOWER = 0.85
SAME_HEADS = ("llama-1b-", SMALL_SHAPE, REAL_MODEL)  # all of size 64


def say(message: str) -> None:
    print(f"compare: {message}", file=sys.stderr)


class Contest:
    """Takes the samples that the chosen rows still lack."""

    def __init__(self, args: argparse.Namespace, rows: list[Row], results: Results) -> None:
        self.args, self.rows, self.results = args, rows, results
        homes = {QUERN: args.quern, QUERN_AVX2: args.quern, LLAMA: args.llama, IK: args.ik}
        homes |= {BINDING: args.llama_python, OPENVINO: args.openvino}
        # Links stay, since a virtual environment's Python is one.
        self.homes = {program: home.absolute() for program, home in homes.items() if home}
        self.failed: set[tuple[Job, str]] = set()

    def measure(
        self,
        job: Job,
        program: str,
        flags: str,
        wanted: set[str],
        count: int = 1,
        trial: bool = False,
    ) -> list[Metrics]:
        """Returns no samples if the program fails. A peer's Refusal passes, in a trial."""
        model = (self.args.models / f"{job.model}.gguf").absolute()
        words = ["-t", str(self.args.threads), *flags.split()]
        run = Run(program, self.homes[program], model, words, self.args.gen, wanted, count, trial)
        who = f"{job}, {program} {flags}".rstrip()
        start = time.perf_counter()
        try:
            with model.open("rb", buffering=0) as file:  # into the page cache
                while file.read(1 << 20):
                    pass
            samples = KINDS[job.kind](run)
        except (Failure, OSError) as why:
            if trial and isinstance(why, Refusal):
                raise
            say(f"{who}: {why}")
            return []
        except (LookupError, ValueError) as why:
            say(f"{who}: unexpected output: {why!r}")
            return []
        finally:
            self.results.spend(job, time.perf_counter() - start)
        for metrics in samples if sys.stderr.isatty() or self.args.verbose else []:
            say(f"{who}: " + ", ".join(f"{m} {metrics[m]:.4g}" for m in sorted(wanted)))
        return [only(metrics, wanted) for metrics in samples]

    def inherited_attention(self, job: Job, peer: str, metric: str) -> str | None:
        """Attention does not read the weights, so one trial of -fa serves all with such heads."""
        if job.model == MAIN_MODEL or not job.model.startswith(SAME_HEADS):
            return None
        for model in (MAIN_MODEL, *(row.job.model for row in self.rows)):
            flags = self.results.best_flags(Job(job.kind, model), peer, metric)
            if flags and flags.startswith(ATTENTION) and model.startswith(SAME_HEADS):
                return " ".join(flags.split()[:2])
        return None

    def try_flags(self, job: Job, peer: str, wanted: set[str]) -> dict[str, Metrics]:
        """Changes one flag at a time, and keeps the change where it helps."""
        tried: dict[str, Metrics] = {}
        refusals: dict[str, Refusal] = {}

        def score(settings: list[str], metric: str) -> float:
            flags = " ".join(filter(None, settings))
            if flags not in tried:
                tried[flags] = {}
                try:
                    for sample in self.measure(job, peer, flags, wanted, trial=True):
                        tried[flags] = sample
                except Refusal as why:
                    refusals[flags] = why
            return goodness(metric, tried[flags][metric]) if tried[flags] else 0

        for metric in sorted(wanted):
            choices = flag_choices(job, peer)
            if inherited := self.inherited_attention(job, peer, metric):
                choices[0] = (inherited, inherited)
            best = [default for default, _ in choices]
            score(best, metric)
            for i, (_, other) in enumerate(choices):
                changed = [*best[:i], other, *best[i + 1 :]]
                if score(changed, metric) > score(best, metric):
                    best = changed
        if refusals.keys() == tried.keys():
            self.results.refuse(job, peer, str(next(iter(refusals.values()))))
            return {}
        for flags, refusal in refusals.items():
            say(f"{job}, {peer} {flags}: {refusal}")
        # Only a whole trial is kept, or an interrupt would settle on the first flags.
        for flags, metrics in tried.items():
            self.results.trials(job, peer).setdefault(flags, {}).update(metrics)
        return tried

    def settle_flags(self, job: Job, peer: str, number: int) -> None:
        """The winning trial is also the first sample, unless it ran at a smaller depth."""
        results = self.results
        wanted = self.lacking(job, peer, number) if peer in PEERS else set()
        new = {metric for metric in wanted if results.best_flags(job, peer, metric) is None}
        if not new:
            return
        trial = self.try_flags(job, peer, new)
        for metric in sorted(new) if trial else []:
            flags = results.best_flags(job, peer, metric)
            if flags is None:
                self.failed.add((job, peer))
            elif job.kind != "deep":
                results.add(job, peer, only(trial[flags], {metric}))
        results.save()

    def take_turn(self, job: Job, program: str, wanted: set[str]) -> None:
        groups: dict[str, set[str]] = {}
        for metric in sorted(wanted):
            flags = self.results.best_flags(job, program, metric) if program in PEERS else ""
            if flags is not None:
                groups.setdefault(flags, set()).add(metric)
        for flags, group in groups.items():
            count = self.args.rounds - min(self.results.count(job, program, m) for m in group)
            samples = self.measure(job, program, flags, group, count)
            for metrics in samples:
                self.results.add(job, program, metrics)
            if not samples:
                self.failed.add((job, program))

    def outclassed(self, row: Row, peer: str) -> bool:
        if row.job.kind == "deep":  # of the peers that need minutes for a fill, only the best
            trials = {p: self.results.trials(row.job, p).values() for p in BUILT if p in self.homes}
            best = {p: max((t.get(row.metric, 0) for t in trials[p]), default=0) for p in trials}
            return peer in best and 0 < best[peer] < max(best.values())
        medians = {p: self.results.median(row.job, p, row.metric) for p in row.peers}
        scores = {p: goodness(row.metric, median) for p, median in medians.items() if median}
        return peer in scores and scores[peer] < CLEARLY_SLOWER * max(scores.values())

    def lacking(self, job: Job, program: str, samples: int) -> set[str]:
        if (job, program) in self.failed or self.results.refusal(job, program):
            return set()
        return {
            row.metric
            for row in self.rows
            if row.job == job
            and program in (row.ours, *row.peers)
            and self.results.count(job, program, row.metric) < samples
            and not (self.args.skip_slower and self.outclassed(row, program))
        }

    def run(self) -> None:
        programs = list(self.homes)
        for number in range(1, self.args.rounds + 1):
            for job in dict.fromkeys(row.job for row in self.rows):
                order = programs if number % 2 else programs[::-1]
                for program in order if job.kind == "deep" else []:  # trials decide who fills
                    self.settle_flags(job, program, number)
                for program in order:
                    self.settle_flags(job, program, number)
                    self.take_turn(job, program, self.lacking(job, program, number))
