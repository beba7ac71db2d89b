"""What is particular to Vulkan. test_gpu.py has the rest."""

import os
import re
import subprocess

import pytest
from checkpoint import nmse
from conftest import BUILD
from gpu import (  # noqa: F401
    CPU,
    GPU,
    generate,
    hybrid_model,
    limited,
    llama_model,
    logits,
    opened,
    ops,
)


@pytest.fixture(scope="module", autouse=True)
def device(tmp_path_factory):
    with opened("vulkan", tmp_path_factory) as found:
        yield found


# Limits


@pytest.mark.parametrize(
    "limits", ["groups=3", "range=5000", "staging=4096", "work=100000", "allocation=1000000"]
)
def test_lower_limits_change_no_bit(hybrid, limits):
    args = [hybrid, *GPU, "-ub", 36]
    assert logits(*args, env=limited(limits)).tobytes() == logits(*args).tobytes()


def test_smaller_teams_and_less_shared_memory(llama):
    env = limited("team=4,shared=16384")
    assert nmse(logits(llama, *GPU, "-ub", 36, env=env), logits(llama, *CPU)) < 1e-8
    for op in ["delta", "route"]:
        ops("--op", op, env=limited("team=4"))
    ops("--op", "attend", "--type", "f32", "--rows", 11, env=limited("shared=16384"))


@pytest.mark.parametrize("limits", ["team=3", "groups=0", "groups", "shared=1k", "speed=1"])
def test_a_bad_limit_is_named(llama, limits):
    done = generate(llama, *GPU, status=1, env={"QUERN_VULKAN": limits})
    assert f"QUERN_VULKAN={limits}: not a list".encode() in done.stderr


def test_software_is_used_only_by_name(llama, device):
    on_cpu = logits(llama, *CPU).tobytes()
    assert (logits(llama).tobytes() == on_cpu) == ("llvmpipe" in device["description"])
    assert logits(llama, *GPU, "-ngl", 0).tobytes() == on_cpu


# The stream


def watched(**settings):
    paths = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout
    real = re.search(r"libvulkan\.so\.1 .*=> (.*)", paths)[1]
    return {"LD_LIBRARY_PATH": str(BUILD / "tests" / "vulkan"), "REAL_LOADER": real} | settings


def counted(model, n):
    done = generate(model, *GPU, "-n", n, "--ignore-eos", env=watched())
    return [int(count) for count in re.search(rb"(\d+) submitted, (\d+) rec", done.stderr).groups()]


def test_a_step_is_one_submission_of_commands_already_recorded(hybrid):
    submitted, recorded = counted(hybrid, 5)
    assert counted(hybrid, 25) == [submitted + 20, recorded]


def test_a_lost_device_is_an_error_at_any_time(llama):
    for last in range(counted(llama, 3)[0]):
        env = watched(LOSE_AFTER=str(last))
        done = generate(llama, *GPU, "-n", 3, "--ignore-eos", status=1, env=env)
        assert b"vulkan0: submitting work: the device was lost" in done.stderr


def test_a_damaged_pipeline_cache_is_made_anew(llama, tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path), "MESA_SHADER_CACHE_DIR": os.path.expanduser("~/.cache")}
    expected = logits(llama, *GPU, env=env).tobytes()
    (path,) = (tmp_path / "quern").iterdir()
    good = path.read_bytes()
    assert good.startswith(b"quernvk\0\1\0\0\0")
    for damaged in [b"", good[:20], good[:-1] + bytes([good[-1] ^ 1])]:
        path.write_bytes(damaged)
        assert logits(llama, *GPU, env=env).tobytes() == expected
        assert path.read_bytes() != damaged
