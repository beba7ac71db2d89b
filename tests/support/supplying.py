"""Prompts in which seeded rows stand for pictures, and the logits that quern gives them."""

import subprocess

import numpy as np
from conftest import BUILD

PLACEHOLDER = 280


class Prompt:
    """Each part is a number of tokens, or the (height, width) of a picture. With `axes` a picture's
    rows get places as in Qwen3-VL. `rows` and `wanted` may be edited."""

    def __init__(self, parts, width, axes=False):
        rng = np.random.default_rng(5)
        self.tokens, self.places, self.joined, self.grids = [], [], [], []
        start = 0
        for part in parts:
            if isinstance(part, int):
                self.tokens += list(rng.integers(1, 256, part))
                self.joined += [False] * part
                places = [(i, i, i) for i in range(part)]
            else:
                self.grids.append(part)
                cells = list(np.ndindex(part))
                self.tokens += [PLACEHOLDER] * len(cells)
                self.joined += [True] * (len(cells) - 1) + [False]
                self.n_placed = len(self.tokens)
                places = [(0, *cell) if axes else (i, i, i) for i, cell in enumerate(cells)]
            self.places += list(start + np.array(places))
            start += np.max(places) + 1
        self.rope_offset = start - len(self.tokens)
        self.supplied = np.array(self.tokens) == PLACEHOLDER
        self.rows = rng.standard_normal((self.supplied.sum(), width), np.float32)
        self.wanted = np.ones(len(self.tokens), bool)

    def run(self, model, pass_rows=0, threads=1, isa="-", device=None, layers=999, head=False):
        """supply_probe.c explains the input."""
        longest = max(height * width for height, width in self.grids)
        header = [len(self.tokens), self.n_placed, self.rope_offset, longest]
        table = np.c_[self.tokens, self.supplied, self.joined, self.wanted, self.places]
        data = (
            np.r_[header, table.ravel()].astype("i4").tobytes() + self.rows.astype("f4").tobytes()
        )
        folder = "tests/gpu/cuda" if device and device["kind"] == "emulated" else "tests"
        name = device["name"] if device else "cpu"
        args = [model, name, layers, isa, threads, pass_rows, *["head"] * head]
        command = [BUILD / folder / "supply-probe", *map(str, args)]
        return subprocess.run(command, input=data, capture_output=True, timeout=600)

    def logits(self, model, **options):
        done = self.run(model, **options)
        assert not done.returncode and not done.stderr, done.stderr
        return np.frombuffer(done.stdout, np.float32).reshape(self.wanted.sum(), -1)


def with_deepstack(model, count=2):
    """Puts a Qwen3-VL text model inside one whose tower has so many such layers."""
    outer = {"model_type": model.config["model_type"].removesuffix("_text")}
    tower = {"deepstack_visual_indexes": list(range(count))}
    model.config = outer | {"text_config": model.config, "vision_config": tower}
    return model
