"""Runs image-probe. An answer is what was asked for, or the text of an error."""

import io
import subprocess
from typing import NamedTuple

import numpy as np
from conftest import BUILD

SQUARE, GRID, AREA, BUDGET = range(4)
BILINEAR, BICUBIC, LANCZOS = range(3)


class Tiling(NamedTuple):
    rule: int
    filter: int = BICUBIC
    side: int = 0
    longest_edge: int = 0
    no_splitting: int = 0
    unit: int = 0
    min_pixels: int = 0
    max_pixels: int = 0


class Plan(NamedTuple):
    width: int
    height: int
    n_tiles: int = 1
    rows: int = 0
    columns: int = 0


def _ask(command, numbers, requests):
    arguments = [BUILD / "tests/image-probe", command, *map(str, numbers)]
    done = subprocess.run(arguments, input=b"".join(requests), capture_output=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, b""), done.stderr.decode()
    output = io.BytesIO(done.stdout)
    for _ in requests:
        line = output.readline().decode().strip()
        if line.startswith("error "):
            yield line.removeprefix("error ")
            continue
        plan = Plan(*map(int, line.split()))
        if command == "plan":
            yield plan
        else:
            shape = plan.n_tiles, plan.height, plan.width, 3
            yield np.frombuffer(output.read(np.prod(shape)), np.uint8).reshape(shape)
    assert not output.read()


def _framed(files):
    return [b"%d\n%s" % (len(file), file) for file in files]


def decode(files):
    answers = _ask("decode", [], _framed(files))
    return [answer if isinstance(answer, str) else answer[0] for answer in answers]


def tiles(tiling, files, threads=0):
    return list(_ask("tiles", [threads, *tiling], _framed(files)))


def plans(tiling, sizes):
    return list(_ask("plan", [0, *tiling], [b"%d %d\n" % tuple(size) for size in sizes]))
