"""Fixtures that all tests share. Outside things are found through the environment.

QUERN_BUILD        the build folder (default: build)
QUERN_TEST_DATA    outside test data
QUERN_TEST_MODELS  set to 1 to let tests download real models
QUERN_NO_SKIPS     set to 1 to fail, not skip, where an oracle, a model or the data is missing
QUERN_TEST_FULL    set to 1 for the long forms of some tests
QUERN_TEST_WORK    a folder in which to keep the quantized real models between runs
"""

import fnmatch
import functools
import importlib
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

pytest.register_assert_rewrite("calibrating", "checking")

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("QUERN_BUILD", ROOT / "build")).resolve()
FULL = bool(os.environ.get("QUERN_TEST_FULL"))
OPTIONS = json.loads((BUILD / "meson-info/intro-buildoptions.json").read_text())
OPTIONS = {option["name"]: option["value"] for option in OPTIONS}
SANITIZED = OPTIONS["b_sanitize"] != "none"

# Tools take a GPU where they find one. Only the tests of that get to see any.
# Parallel workers inherit the changed environment, so the system's values travel beside it.
VISIBLE = [os.environ.get(name) for name in ("VK_ICD_FILENAMES", "CUDA_VISIBLE_DEVICES")]
SYSTEM_DRIVERS, SYSTEM_CARDS = json.loads(
    os.environ.setdefault("QUERN_TEST_GPUS", json.dumps(VISIBLE))
)
os.environ["VK_ICD_FILENAMES"] = os.devnull
os.environ["CUDA_VISIBLE_DEVICES"] = ""

# What tools learn about devices must not reach the user's cache. Downloaded models stay there.
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(USER_CACHE / "huggingface"))
os.environ["XDG_CACHE_HOME"] = str(BUILD / "test-cache")

# The oracles' threads would otherwise spin while they wait, on cores that others need.
os.environ["OMP_WAIT_POLICY"] = "passive"

STAND_INS = {}  # programs to run in the place of tools, by the tool's name


def missing(what):
    if os.environ.get("QUERN_NO_SKIPS"):
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}")


def need_module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(f"the Python package {name}")


def need_program(name):
    return shutil.which(name) or missing(f"the program {name}")


def need_data(name):
    if "QUERN_TEST_DATA" not in os.environ:
        missing("QUERN_TEST_DATA")
    return Path(os.environ["QUERN_TEST_DATA"]) / name


@functools.cache
def need_model(repo, weights=True):
    """The folder of a real checkpoint, downloaded once into the hub's cache."""
    if not os.environ.get("QUERN_TEST_MODELS"):
        missing(f"QUERN_TEST_MODELS=1, to download {repo}")
    wanted = ["*.json", "*.txt", "*.model", "*.jinja"] + ["*.safetensors"] * weights
    hub = need_module("huggingface_hub")
    # File by file, since some mirrors list a branch but not its commit, as a snapshot needs.
    names = [name for name in hub.list_repo_files(repo) if "/" not in name]
    names = [name for pattern in wanted for name in fnmatch.filter(names, pattern)]
    (folder,) = {Path(hub.hf_hub_download(repo, name)).parent for name in names}
    return folder


def quern(tool, *args, status=0, stdin=b"", env=None, **options):
    """Runs quern-TOOL and checks its exit status, unless that is None. Its output is bytes."""
    program = STAND_INS.get(tool, BUILD / f"quern-{tool}")
    done = subprocess.run(
        [program, *(a if isinstance(a, bytes) else str(a) for a in args)],
        input=stdin,
        capture_output=True,
        env={**os.environ, **(env or {})},
        timeout=600,
        **options,
    )
    assert status in (None, done.returncode), done.stderr.decode(errors="replace")
    return done


def peak_memory(tool, *args):
    """A successful run's short stdout, and the most bytes seen in its anonymous memory."""
    command = [BUILD / f"quern-{tool}", *map(str, args)]
    env = os.environ | {"ASAN_OPTIONS": os.getenv("ASAN_OPTIONS", "") + ":quarantine_size_mb=1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as child:
        peak = 0
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text().splitlines()
            peak = max([peak] + [int(line.split()[1]) for line in status if "RssAnon" in line])
            time.sleep(0.002)
        assert child.returncode == 0 and peak
        return child.stdout.read(), peak * 1024


def isas_present():
    """The instruction sets of this machine, but for scalar if it has a better one."""
    best = json.loads(quern("ops", "--json", "--list-devices").stdout)[0]["isa"]
    return {"avx512": ["avx512", "avx2"]}.get(best, [best])
