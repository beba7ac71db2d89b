"""The results file: each peer's trial of its flags, every sample, and what they cost."""

import json
import statistics
from pathlib import Path
from typing import Any

from .programs import Failure
from .rows import Job, Metrics, goodness

VERSION = 1


class Results:
    def __init__(self, path: Path, settings: dict[str, int]) -> None:
        self.path = path
        self.data: dict[str, Any] = {"version": VERSION, **settings}
        self.data |= {"trials": {}, "samples": {}, "refusals": {}, "seconds": {}}
        if not path.exists():
            return
        try:
            saved = json.loads(path.read_text("utf-8-sig"))
        except ValueError as why:
            raise Failure(f"{path}: not JSON: {why}") from None
        if not isinstance(saved, dict) or saved.get("version") != VERSION:
            raise Failure(f"{path}: not a results file of version {VERSION}")
        self.data |= saved

    def save(self) -> None:
        draft = self.path.with_name(self.path.name + ".new")
        draft.write_text(json.dumps(self.data, indent=1) + "\n")
        draft.replace(self.path)

    def trials(self, job: Job, peer: str) -> dict[str, Metrics]:
        found: dict[str, Metrics] = self.data["trials"].setdefault(f"{job}/{peer}", {})
        return found

    def samples(self, job: Job, program: str) -> dict[str, list[float]]:
        found: dict[str, list[float]] = self.data["samples"].setdefault(f"{job}/{program}", {})
        return found

    def add(self, job: Job, program: str, metrics: Metrics) -> None:
        for metric, value in metrics.items():
            self.samples(job, program).setdefault(metric, []).append(value)
        self.save()

    def refuse(self, job: Job, peer: str, why: str) -> None:
        self.data["refusals"][f"{job}/{peer}"] = why
        self.save()

    def refusal(self, job: Job, peer: str) -> str | None:
        why: str | None = self.data["refusals"].get(f"{job}/{peer}")
        return why

    def forget_refusal(self, job: Job, peer: str) -> None:
        self.data["refusals"].pop(f"{job}/{peer}", None)

    def spend(self, job: Job, seconds: float) -> None:
        self.data["seconds"][str(job)] = self.spent(job) + seconds

    def spent(self, job: Job) -> float:
        return float(self.data["seconds"].get(str(job), 0))

    def count(self, job: Job, program: str, metric: str) -> int:
        return len(self.samples(job, program).get(metric, []))

    def median(self, job: Job, program: str, metric: str) -> float | None:
        values = self.samples(job, program).get(metric)
        return statistics.median(values) if values else None

    def best_flags(self, job: Job, peer: str, metric: str) -> str | None:
        tried = {f: m[metric] for f, m in self.trials(job, peer).items() if metric in m}
        return max(tried, key=lambda flags: goodness(metric, tried[flags]), default=None)
