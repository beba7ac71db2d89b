"""Checkpoints with their GGUF files, and ways to run quern-convert-check on them."""

import copy
import json

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import quern

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
TOKENS = np.random.default_rng(0).integers(0, 288, 40)


def run(*args, **options):
    return quern("convert-check", "-t", 1, *args, **options)


def passes(*args):
    report = json.loads(run("--json", *args).stdout)
    assert report["ok"] is True and report["first_failure"] is None
    assert all(stage["ok"] for stage in report["stages"])
    return report


def fails(stage, name, detail, *args):
    report = json.loads(run("--json", *args, status=3).stdout)
    first = report["first_failure"]
    assert report["ok"] is False and (first["stage"], first["name"]) == (stage, name), first
    assert detail in first["detail"]
    return report


def refusal(*args, status=1):
    done = run(*args, status=status)
    assert done.stdout == b""
    return done.stderr.decode()


def convert(model, folder, preset=None):
    """Saves a checkpoint, and gives its folder and its GGUF file."""
    path = folder.with_suffix(".gguf")
    quern("convert", model.save(folder), "-o", path)
    return folder, quantize(path, preset) if preset else path


def quantize(path, preset, *flags):
    small = path.with_name(f"{path.stem}-{preset}.gguf")
    quern("quantize", "-q", "--pure", *flags, path, small, preset, 1)
    return small


class Edited:
    """An F32 GGUF file as keys and arrays, to be saved with changes."""

    def __init__(self, path):
        self.keys, tensors = gguf_file.read(path)
        self.tensors = {t.name: np.frombuffer(t.data, "<f4").reshape(t.dims[::-1]) for t in tensors}

    def as_llama_cpp_writes_it(self):
        self.keys = {name: x for name, x in self.keys.items() if ".quern." not in name}
        return self

    def set(self, name, value):
        self.keys[name] = self.keys[name][0], value

    def save(self, path):
        tensors = [
            gguf_file.Tensor(name, [*x.shape[::-1]], "f32", x.astype("<f4").tobytes())
            for name, x in self.tensors.items()
        ]
        return gguf_file.write(path, self.keys, tensors)


class Pair:
    def __init__(self, folder, model_type="qwen2", model=None, **settings):
        self.model = model or Checkpoint(model_type, **settings)
        self.model.tokenizer_config["chat_template"] = TEMPLATE
        self.folder, self.file = convert(self.model, folder / "model")
        self.contents = Edited(self.file)

    def edit(self):
        return copy.deepcopy(self.contents)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its weights are more like real ones: normally distributed, with an outlier in ffn_down."""
    model, rng = Checkpoint("qwen2", **WIDE, num_hidden_layers=3), np.random.default_rng(0)
    for name, values in model.tensors.items():
        if values.ndim == 2:
            values[:] = rng.normal(0, 0.03 if "layers" in name else 0.1, values.shape)
        if "down_proj" in name:
            values[20, 30] = 0.5
    return Pair(tmp_path_factory.mktemp("deep"), model=model)


def swap(values, a, b):
    values[a], values[b] = copy.copy(values[b]), copy.copy(values[a])
