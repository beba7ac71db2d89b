"""Small models with texts to calibrate them on."""

import json
import random

import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import BUILD, missing, quern
from quant_files import dequantized

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
SHORT = ["-c", 64, "--chunks", 12]
DOWN = "blk.0.ffn_down.weight"


def need_openblas():
    if "QN_HAVE_OPENBLAS 1" not in (BUILD / "config.h").read_text():
        missing("a build with OpenBLAS")


@pytest.fixture(scope="module", autouse=True)
def built_with_openblas():
    need_openblas()


def words(count, seed):
    known = "the mill grinds thin grain in wind and water turns a stone".split()
    return " ".join(random.Random(seed).choices(known, k=count))


def gentle(model_type="llama", **settings):
    """With weights small enough that errors add up, as in a trained model."""
    model = Checkpoint(model_type, **settings)
    for values in model.tensors.values():
        values /= 4 if values.ndim > 1 else 1
    return model


class Bench:
    """A model, a text to calibrate it on, and another to judge by."""

    def __init__(self, folder, model):
        self.checkpoint = model.save(folder / "checkpoint")
        self.model, self.text, self.other = (folder / n for n in ["f32.gguf", "a.txt", "b.txt"])
        quern("convert", self.checkpoint, "-o", self.model)
        self.text.write_text(words(260, 1))
        self.other.write_text(words(260, 2))

    def run(self, out, *args, model=None, text=None, threads=1, **options):
        flags = ["-t", threads, *SHORT, "--text-share", 1, "--calibrate", text or self.text]
        return quern("quantize", *flags, model or self.model, out, *args, **options)

    def make(self, out, *args, **options):
        assert self.run(out, "-q", *args, **options).stderr == b""
        return out.read_bytes()

    def plain(self, out, *args):
        quern("quantize", "-t", 1, self.model, out, *args)
        return out

    def divergences(self, *paths):
        models = [word for path in paths for word in ("-m", path)]
        flags = ["-t", 1, "-c", 64, "--chunks", 6, "--json", "--base", self.model]
        lines = quern("perplexity", *flags, "-f", self.other, *models).stdout.splitlines()
        return [json.loads(line)["kld_mean"] for line in lines]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("calibrate"), gentle())


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows fit every type, and its matrices take several tiles."""
    model = gentle(**WIDE | {"intermediate_size": 512})
    return Bench(tmp_path_factory.mktemp("wide"), model)


def types_of(report):
    return {tensor["name"]: tensor["type"] for tensor in report["tensors"]}


def changed_vectors(model, path):
    before, after = dequantized(model), dequantized(path)
    moved = {n: np.flatnonzero(x != after[n]).tolist() for n, x in before.items() if x.ndim == 1}
    return {name: places for name, places in moved.items() if places}


def logits_of(path, text, scratch, *args):
    flags = ["-t", 1, "-n", 0, "--logits", scratch / "logits.npy", *args]
    quern("generate", "-m", path, "-p", text.read_text()[:100], *flags)
    return np.load(scratch / "logits.npy")


def rms(values):
    return np.sqrt(np.mean(np.square(values)))
