"""What is particular to Vulkan. test_gpu.py has the rest."""

import os
import re

import pytest
from checkpoint import Checkpoint, nmse
from conftest import quern
from devices import (  # noqa: F401
    CPU,
    GPU,
    generate,
    hybrid_model,
    limited,
    llama_model,
    logits,
    opened,
    ops,
    watched,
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
    assert "llvmpipe" not in device["description"] or logits(llama).tobytes() == on_cpu
    assert logits(llama, *GPU, "-ngl", 0).tobytes() == on_cpu


def test_a_portability_driver_is_found_and_opened(llama):
    portable = logits(llama, *GPU, notice=b"submitted", env=watched(PORTABLE="1"))
    assert portable.tobytes() == logits(llama, *GPU).tobytes()


# The stream


def counts(done):
    return [int(count) for count in re.search(rb"(\d+) submitted, (\d+) rec", done.stderr).groups()]


def counted(model, n):
    return counts(generate(model, *GPU, "-n", n, "--ignore-eos", env=watched()))


def test_a_step_is_one_submission_of_commands_already_recorded(hybrid):
    submitted, recorded = counted(hybrid, 5)
    assert counted(hybrid, 25) == [submitted + 20, recorded]


# The stand-in's clock counts workgroups, so these see the same times on any machine.


def milliseconds(done):
    return [int(ns) / 1e6 for ns in re.findall(rb"^(\d+) ns$", done.stderr, re.M)]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows are of one length, since the stand-in takes as long for every workgroup."""
    model = Checkpoint(hidden_size=512, intermediate_size=512, num_hidden_layers=8)
    return model.save(tmp_path_factory.mktemp("wide") / "model")


def paced(model, *args, **settings):
    """How long each submission of a benchmark would take, with nothing computed."""
    args = ["-m", model, *GPU, "-t", 1, "--no-warmup", *args]
    return milliseconds(quern("bench", *args, env=watched(IDLE="1", **settings)))


@pytest.mark.parametrize(
    "test, group_ns",
    [
        (["-p", 512, "-n", 0], 100_000),
        (["-p", 16, "-n", 0], 1_000_000),
        (["-p", 0, "-n", 1], 1_000_000),
    ],
)
def test_a_slow_card_gets_submissions_of_a_tenth_of_a_second(wide, test, group_ns):
    times = paced(wide, *test, "-r", 6, GROUP_NS=str(group_ns), CLOCK_BITS="36")
    settled = times[len(times) // 2 :]
    assert sum(times) / 6 > 500 and max(settled) < 200 and sum(settled) / len(settled) > 40


def test_the_start_is_cautious_and_a_quick_card_soon_gets_whole_passes(wide):
    args = [wide, "-p", 512, "-n", 0, "-r", 12]
    times = paced(*args, GROUP_NS="10")
    whole = sum(times) / 12
    assert times[0] < whole / 2 and times[-6:] == pytest.approx([whole] * 6)
    assert max(paced(*args, GROUP_NS="10", CLOCK_BITS="0")) < whole / 2


@pytest.mark.parametrize("rows", [5, 17])
def test_attention_is_cut_at_every_dispatch_and_keeps_its_bits(rows):
    args = [*GPU, "--json", "-t", 1, "--op", "attend", "--type", "f16", "--rows", rows]
    whole, cut = (quern("ops", *args, env=watched() | limited(x)) for x in ["", "work=1"])
    (few, dispatches), (many, recorded) = counts(whole), counts(cut)
    assert whole.stdout == cut.stdout and few < dispatches < recorded - dispatches <= many


def test_the_pace_changes_no_bit(hybrid):
    args = [hybrid, *GPU, "-ub", 36]  # a pass of many rows, and one of few
    slow = logits(*args, env=watched(GROUP_NS="50000000"), notice=b" ns")
    assert slow.tobytes() == logits(*args).tobytes()


def test_a_lost_device_is_an_error_at_any_time(llama):
    for last in range(counted(llama, 3)[0]):
        env = watched(LOSE_AFTER=str(last))
        done = generate(llama, *GPU, "-n", 3, "--ignore-eos", status=1, env=env)
        assert b"vulkan0: submitting work: the device was lost" in done.stderr


def test_a_damaged_pipeline_cache_is_made_anew(llama, tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path), "MESA_SHADER_CACHE_DIR": os.environ["XDG_CACHE_HOME"]}
    expected = logits(llama, *GPU, env=env).tobytes()
    (path,) = (tmp_path / "quern").iterdir()
    good = path.read_bytes()
    assert good.startswith(b"quernvk\0\1\0\0\0")
    for damaged in [b"", good[:20], good[:-1] + bytes([good[-1] ^ 1])]:
        path.write_bytes(damaged)
        assert logits(llama, *GPU, env=env).tobytes() == expected
        assert path.read_bytes() != damaged
