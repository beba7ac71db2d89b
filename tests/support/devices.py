"""What the tests of the GPU back ends share. While a device is open, GPU has its flags."""

import json
import os
import re
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import BUILD, STAND_INS, SYSTEM_CARDS, SYSTEM_DRIVERS, missing, quern

USES = os.environ.get("QUERN_TEST_USES")
CPU, GPU = ["-dev", "cpu"], []
EXACT = ["-ctk", "f32", "-ctv", "f32", "-t", 1]


def find(name, **env):
    done = quern("ops", "--json", "--list-devices", env=env)
    return next((d for d in json.loads(done.stdout) if d["name"] == name), None), done.stderr


def open_vulkan(patch, folder):
    """A complaint of the layers lands on stdout, where every test would trip over it."""
    patch.delenv("VK_ICD_FILENAMES")
    settings = {
        "VK_ICD_FILENAMES": SYSTEM_DRIVERS,
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "XDG_RUNTIME_DIR": os.environ.get("XDG_RUNTIME_DIR", folder),
        "GALLIVM_PERF": "nopt",  # the software driver then compiles in half the time
        "ASAN_OPTIONS": os.getenv("ASAN_OPTIONS", "") + ":detect_leaks=0",  # the drivers' own
        "QUERN_VULKAN": "dot=2" if USES else None,
    }
    for name, value in settings.items():
        if value:
            patch.setenv(name, str(value))
    found, log = find("vulkan0", VK_LOADER_DEBUG="layer")
    if not found or b'Insert instance layer "VK_LAYER_KHRONOS_validation"' not in log:
        missing("a Vulkan device and the validation layers")
    assert not USES or found["isa"] == USES
    return found


def open_emulation(patch, _):
    for program in (BUILD / "tests/gpu/cuda").glob("quern-*"):
        if program.is_file():
            patch.setitem(STAND_INS, program.name.removeprefix("quern-"), program)
    return find("cuda0")[0] or missing("a C++ compiler for x86-64, to emulate CUDA")


def open_card(patch, _):
    patch.setenv("CUDA_VISIBLE_DEVICES", SYSTEM_CARDS or "0")
    return find("cuda0")[0] or missing("a CUDA device")


OPENERS = {"vulkan": open_vulkan, "emulated": open_emulation, "cuda": open_card}


@contextmanager
def opened(kind, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        found = OPENERS[kind](patch, tmp_path_factory.mktemp("run"))
        GPU[:] = ["-dev", found["name"]]
        yield found | {"kind": kind}


def limited(limits):
    return {"QUERN_VULKAN": ",".join(filter(None, [os.getenv("QUERN_VULKAN"), limits]))}


def watched(**settings):
    """The environment that puts vulkan/loader.c in front of the driver."""
    paths = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout
    real = re.search(r"libvulkan\.so\.1 .*=> (.*)", paths)[1]
    return {"LD_LIBRARY_PATH": str(BUILD / "tests/gpu/vulkan"), "REAL_LOADER": real} | settings


def ops(*args, env=None):
    done = quern("ops", *GPU, "--json", "-t", 1, *args, env=env)
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert results and all(r["ok"] for r in results) and not done.stderr
    return results


def generate(model, *args, n_tokens=40, **options):
    ids = ",".join(str(1 + i * i % 251) for i in range(n_tokens))
    return quern("generate", "-m", model, "--prompt-ids", ids, *EXACT, *args, **options)


def logits(model, *args, notice=b"", **options):
    path = model.parent / "logits.npy"
    done = generate(model, "-n", 0, "--logits", path, *args, **options)
    assert not done.stdout.strip() and (notice in done.stderr if notice else not done.stderr)
    return np.load(path)


def quantized(folder, kind, *args):
    quern("quantize", Checkpoint(kind).save(folder / kind), folder / "model.gguf", *args)
    return folder / "model.gguf"


@pytest.fixture(scope="module", name="hybrid")
def hybrid_model(tmp_path_factory):
    return Checkpoint("qwen3_5_moe_text").save(tmp_path_factory.mktemp("hybrid") / "model")


@pytest.fixture(scope="module", name="llama")
def llama_model(tmp_path_factory):
    return Checkpoint().save(tmp_path_factory.mktemp("llama") / "model")
