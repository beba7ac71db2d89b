"""Losses and gradients of adapters, through gradient_probe.c."""

import json
import math
import subprocess
from dataclasses import dataclass

import gguf_file
import numpy as np
from conftest import BUILD


@dataclass
class Text:
    tokens: list
    targets: list  # -1 where there is no loss


def texts(*lengths, seed=0):
    """A text's first quarter has no targets, and nor have some of the rest."""
    rng, made = np.random.default_rng(seed), []
    for n in lengths:
        tokens = rng.integers(1, 288, n + 1)
        counts = (np.arange(n) >= n // 4) & (np.arange(n) % 11 != 9)
        made.append(Text(tokens[:-1].tolist(), np.where(counts, tokens[1:], -1).tolist()))
    return made


def probe(model, batch, env=None, **settings):
    numbers = [len(batch), *(len(text.tokens) for text in batch)]
    numbers += [n for field in ("tokens", "targets") for t in batch for n in getattr(t, field)]
    words = [f"{name}={value}" for name, value in settings.items()]
    return subprocess.run(
        [BUILD / "tests/gradient-probe", model, *words],
        input=" ".join(map(str, numbers)).encode(),
        capture_output=True,
        env=env,
        timeout=600,
    )


class Gradients:
    """`values` and `gradients` are arrays, by their names in an adapter's file."""

    def __init__(self, model, batch, **settings):
        done = probe(model, batch, **settings)
        assert done.returncode == 0, done.stderr.decode()
        self.bytes = done.stdout
        line, floats = done.stdout.split(b"\n", 1)
        head = json.loads(line)
        self.loss, self.loss_alone = (float.fromhex(head[key]) for key in ("loss", "loss_alone"))
        self.alpha = float(head["alpha"])
        self.values, self.gradients = (
            {
                name: half[first : first + math.prod(dims)].reshape(dims[::-1])
                for name, first, dims in head["parameters"]
            }
            for half in np.frombuffer(floats, "<f4").reshape(2, -1)
        )


def write_adapter(path, family, values, alpha=6.0):
    keys = {"general.type": "adapter", "adapter.type": "lora", "general.architecture": family}
    tensors = [
        gguf_file.Tensor(name, list(x.shape[::-1]), "f32", x.astype("<f4").tobytes())
        for name, x in values.items()
    ]
    return gguf_file.write(path, keys | {"adapter.lora.alpha": alpha}, tensors)


def relative_error(ours, theirs):
    """The NMSE of a gradient, which must not be zero."""
    size = np.square(theirs, dtype=float).sum()
    assert ours.shape == theirs.shape and size > 0
    return np.square(ours - theirs, dtype=float).sum() / size
