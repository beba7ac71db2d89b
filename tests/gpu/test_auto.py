"""Which device -dev auto takes, and the self-test that a GPU has to pass first.

The cards are stand-ins: cuda/runtime.cpp and vulkan/loader.c list what can be wrong with them. The
programs look for /dev and /proc in their working folder, so each test lays out its own machine.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import BUILD, FULL, OPTIONS, ROOT, STAND_INS, need_program, quern
from devices import CPU, generate, llama_model, opened, watched  # noqa: F401

INEXACT = {"EMULATED_FAULT": "inexact"}  # fails the first case, so it is quick to test
FAILED = b"cuda0 (host emulation) failed its self-test: embed f32 rows=5 cols=100 differs from"
UNFINISHED = b"cuda0 (host emulation) did not finish its self-test, which is due again in "
ON_THE_CPU = b"; running on the CPU"
NVIDIA_ON_THE_BUS = "0100\t10de2684\t8e\t        a0000000\t         1000000\t"


class Machine:
    def __init__(self, folder, model):
        self.folder, self.model, self.cache = folder, model, folder / "cache/quern"
        self.env = {"XDG_CACHE_HOME": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": "0,1"}

    def has(self, path, text=""):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)
        return self

    def tool(self, name, *args, status=0, **env):
        return quern(name, *args, status=status, env=self.env | env, cwd=self.folder)

    def generate(self, *args, status=0, **env):
        """Leaves the messages in `said`, and the number of CUDA's kernels in `kernels`."""
        env = self.env | {"EMULATED_COUNT": "1"} | env
        args = ["-n", 0, "--logits", "logits.npy", *args]
        done = generate(self.model, *args, n_tokens=2, status=status, env=env, cwd=self.folder)
        self.said = b"".join(re.findall(rb"^quern-generate: .*\n", done.stderr, re.M))
        self.kernels = int((re.findall(rb"(\d+) kernels", done.stderr) or [0])[0])
        return None if status else (self.folder / "logits.npy").read_bytes()

    def bench(self, tool, *args, **env):
        size = ["-p", 2, "-n", 0] if tool == "bench" else ["-npp", 2, "-ntg", 1, "-npl", 1]
        done = self.tool(tool, "-m", self.model, *size, "-r", 1, "-t", 1, "--json", *args, **env)
        return json.loads(done.stdout), done.stderr

    @property
    def verdicts(self):
        return sorted(self.cache.glob("self-test-*.txt"))

    @property
    def outcome(self):
        (path,) = self.verdicts
        return path.read_text().splitlines()[3].split()[:2]

    def let_pass(self, seconds):
        (path,) = self.verdicts
        lines = path.read_text().split("\n")
        *kept, then = lines[3].split()
        lines[3] = " ".join([*kept, str(int(then) - seconds)])
        path.write_text("\n".join(lines))


@pytest.fixture(scope="module")
def emulation(tmp_path_factory):
    with opened("emulated", tmp_path_factory):
        yield


@pytest.fixture
def bare(emulation, llama, tmp_path):
    return Machine(tmp_path, llama)


@pytest.fixture
def machine(bare):
    return bare.has("proc/driver/nvidia")


@pytest.fixture(scope="module")
def first_run(emulation, llama, tmp_path_factory):
    """A machine whose sound card has just been tested, and what that run printed."""
    machine = Machine(tmp_path_factory.mktemp("first"), llama).has("dev/nvidiactl")
    env = machine.env | {"EMULATED_COUNT": "2"}
    return machine, generate(llama, "-n", 0, "-v", n_tokens=1, env=env, cwd=machine.folder).stderr


@pytest.fixture
def passed(machine, first_run):
    shutil.copytree(first_run[0].cache, machine.cache)
    return machine


# Sound cards


def test_a_sound_card_is_tested_once_and_then_used(first_run, passed):
    assert b"cuda0 has 2 of 2 layers" in first_run[1] and passed.outcome == ["passed", "0"]
    named, kernels = passed.generate("-dev", "cuda0"), passed.kernels
    assert passed.generate() == named != passed.generate(*CPU)
    passed.generate()
    assert passed.kernels == kernels and not passed.said


def kernel_names():
    sources = "".join(path.read_text() for path in (ROOT / "backends/cuda/kernels").glob("*.cu"))
    return sorted(set(re.findall(r"^KERNEL\((?!limit_)(\w+)", sources, re.M)))


def test_the_self_test_launches_every_kernel(first_run):
    before_the_model = first_run[1].split(b"cuda0 has 2 of 2")[0].decode()
    assert sorted(set(re.findall(r"launched (\w+)", before_the_model))) == kernel_names()


# What `group` leaves undone would crash the kernel after it.
@pytest.mark.parametrize(
    "kernel", [k for k in kernel_names() if k != "group"] if FULL else ["tile"]
)
def test_one_faulty_kernel_fails_it(machine, kernel):
    done = machine.tool("ops", "--self-test", "--json", status=3, EMULATED_FAULT=kernel)
    assert json.loads(done.stdout)["outcome"] == "failed"


def test_the_second_card_runs_when_the_first_fails(machine):
    env = INEXACT | {"EMULATED_CARDS": "2"}
    got, said = machine.generate(**env), machine.said
    assert FAILED in said and b"; running on cuda1" in said
    assert got == machine.generate("-dev", "cuda1", **env) != machine.generate(*CPU)


def test_the_draft_model_and_the_benches_take_it_too(passed):
    (row,), said = passed.bench("bench")
    assert (row["backends"], row["gpu_info"], said) == ("CUDA", "host emulation", b"")
    args = ["-m", passed.model, "-md", passed.model, "--prompt-ids", "5,6", "-n", 2, "-v"]
    assert passed.tool("speculative", *args).stderr.count(b"cuda0 has 2 of 2") == 2


# Cards that compute wrongly


@pytest.mark.parametrize("flags", [[], ["-dev", "auto"], ["-ngl", 1], ["-ngl", "all"]])
def test_a_wrong_card_is_passed_over_and_not_tested_again(machine, flags):
    expected = machine.generate(*CPU)
    for tested in [True, False]:
        assert machine.generate(*flags, **INEXACT) == expected
        assert FAILED in machine.said and ON_THE_CPU in machine.said
        assert bool(machine.kernels) == tested


def test_a_named_card_is_used_as_asked(machine):
    expected = machine.generate(*CPU)
    assert machine.generate("-dev", "cuda0", **INEXACT) != expected and not machine.verdicts
    machine.generate(**INEXACT)
    assert machine.generate("-dev", "cuda0", **INEXACT) != expected and not machine.said


def test_bench_rows_say_what_ran(machine):
    rows, said = machine.bench("bench", "-dev", "auto,cuda0", "-ngl", "1,2", **INEXACT)
    assert [row["backends"] for row in rows] == ["CPU", "CPU", "CUDA", "CUDA"]
    assert [row["gpu_info"] for row in rows] == ["", "", *["host emulation"] * 2]
    assert said.count(FAILED) == 1
    (row,), said = machine.bench("batched-bench", **INEXACT)
    assert row["backends"] == "CPU" and FAILED in said


def test_a_bench_loads_a_model_once_for_its_rows_on_a_card(passed):
    rows, said = passed.bench("bench", "-ub", "1,2", "-v")
    assert [row["backends"] for row in rows] == ["CUDA"] * 2 and said.count(b"loading") == 1


def test_the_other_tools_say_why_too(machine):
    (machine.folder / "text").write_text("the thin thing in the tin, " * 9)
    machine.tool("convert", machine.model, "-o", "model.gguf")
    text = ["-m", machine.model, "-f", "text", "-c", 32]
    for tool, *args in [
        ["perplexity", *text],
        ["imatrix", *text, "-o", "imatrix.gguf"],
        ["convert-check", machine.model, "model.gguf", "-dev", "auto"],
        ["speculative", "-m", machine.model, "-md", machine.model, "--prompt-ids", "5,6", "-n", 2],
        ["ops", "-dev", "auto", "--op", "pool"],
    ]:
        assert machine.tool(tool, *args, **INEXACT).stderr.count(FAILED) == 1


def test_a_user_can_have_it_tested_again(passed):
    done = passed.tool("ops", "--self-test", status=3, **INEXACT)
    assert done.stdout.startswith(b"cuda0: host emulation: failed: embed f32")
    passed.generate()
    assert FAILED in passed.said and b"quern-ops --self-test" in passed.said
    assert passed.tool("ops", "--self-test").stdout == b"cuda0: host emulation: passed\n"
    assert passed.outcome == ["passed", "0"]


def test_self_test_refuses_what_it_cannot_do(bare):
    assert (
        b"no discrete GPU" in bare.tool("ops", "--self-test", status=1, EMULATED_CARDS="0").stderr
    )
    for flags in [CPU, ["--perf"], ["--op", "norm"]]:
        assert b"--self-test: " in bare.tool("ops", "--self-test", *flags, status=2).stderr


# What a verdict is for


def test_another_card_or_driver_is_tested_anew(passed):
    library = passed.folder / "libcuda.so.1"
    shutil.copy(BUILD / "tests/libfailing.so", library)  # any library will do
    released = {"LD_LIBRARY_PATH": str(passed.folder)}
    changes = [{"EMULATED_SERIAL": "7"}, {"EMULATED_DRIVER": "13010"}, released, released]
    for n, change in enumerate(changes):
        os.utime(library, (n, n))
        passed.generate(**INEXACT, **change)
        assert FAILED in passed.said and len(passed.verdicts) == 2 + n
    passed.generate()
    assert not passed.said


def test_so_is_another_build(passed):
    (path,) = passed.verdicts
    digest = re.search(r'"(\w{32})"', (BUILD / "lib/build_digest.c").read_text())[1]
    assert digest in path.read_text()
    path.write_text(path.read_text().replace(digest, digest[::-1]))
    passed.generate(**INEXACT)
    assert FAILED in passed.said


def test_every_kernel_counts_in_the_builds_digest():
    command = [need_program("ninja"), "-C", BUILD, "-t", "inputs", "lib/build_digest.c"]
    inputs = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    built = {"gpu": "*.c", "cpu": "*_tmpl.c", "../lib/run/selftest": "*.c"}
    if (BUILD / "backends/vulkan/matvec.inc").exists():
        built |= {"vulkan": "*.c", "vulkan/shaders": "[!c]*.comp"}  # coop.comp may be left out
    if (BUILD / "backends/cuda/cuda_tile.o").exists():
        built |= {"cuda": "*.c", "cuda/kernels": "*.cu"}
    wanted = {
        p.resolve() for at, names in built.items() for p in (ROOT / "backends" / at).glob(names)
    }
    assert len(wanted) > 15 and not wanted - {(BUILD / name).resolve() for name in inputs}


# The cache


def test_a_damaged_verdict_is_no_verdict(passed):
    (path,) = passed.verdicts
    good = path.read_bytes()
    assert good.startswith(b"quern self-test 1\n")
    changes = [(b"test 1", b"test 2"), (b"passed", b"pass"), (b"passed 0", b"passed -1")]
    changes += [(b"passed 0 ", b"passed 0 " + b"9" * 30), (b"\n\n", b"\n\0\n"), (b"\n", b"\r\n")]
    damaged = [good.replace(*change) for change in changes] + [good + b"x" * 5000, bytes(len(good))]
    for text in damaged + [good[:n] for n in [0, 30, *range(len(good) - 24, len(good))]]:
        path.write_bytes(text)
        passed.generate(**INEXACT)
        assert FAILED in passed.said and passed.outcome == ["failed", "0"], text


def test_with_no_place_for_a_verdict_each_process_tests_once(machine, first_run):
    machine.has("cache")
    rows, said = machine.bench("bench", "-ngl", "1,2", EMULATED_COUNT="2")
    assert [row["backends"] for row in rows] == ["CUDA"] * 2
    assert said.count(b"launched delta_large") == first_run[1].count(b"launched delta_large")
    assert re.search(rb"passed its self-test, but every run will repeat.*Not a directory", said)
    machine.generate(XDG_CACHE_HOME="", HOME="", **INEXACT)
    assert FAILED in machine.said


def test_the_cache_is_under_home_by_default(machine):
    machine.generate(XDG_CACHE_HOME="relative", HOME=str(machine.folder / "new/home"), **INEXACT)
    assert list(machine.folder.glob("new/home/.cache/quern/self-test-*.txt"))


def test_runs_that_start_together_share_one_test(machine):
    def start(**env):
        command = [STAND_INS["generate"], "-m", machine.model, "--prompt-ids", "5", "-n", "0"]
        env = os.environ | machine.env | {"EMULATED_COUNT": "2"} | env
        return subprocess.Popen(command, env=env, cwd=machine.folder, stderr=subprocess.PIPE)

    def waits_for_the_lock(child):
        try:
            return any(
                f.resolve().suffix == ".lock" for f in Path(f"/proc/{child.pid}/fd").iterdir()
            )
        except OSError:
            return False

    first = start(EMULATED_FAULT="stall", EMULATED_FAIL="60")
    os.waitpid(first.pid, os.WUNTRACED)
    try:
        assert machine.outcome == ["unfinished", "1"]
        others = [start() for _ in range(3)]
        while not all(waits_for_the_lock(child) or child.poll() is not None for child in others):
            time.sleep(0.01)
    finally:
        first.send_signal(signal.SIGCONT)
    assert b"planted fault" in first.communicate()[1]
    for child in others:
        said = child.communicate()[1]
        assert child.returncode == 0 and b"planted fault" in said and b"launched" not in said


# Tests that do not finish


def test_after_a_crash_the_cpu_runs_and_the_test_waits_ever_longer(machine):
    crash, expected = {"EMULATED_FAULT": "crash"}, machine.generate(*CPU)
    for minutes in [1, 10, 60, 1440, 10080, 10080]:
        machine.generate(status=-signal.SIGKILL, **crash)
        assert machine.generate(**crash) == expected
        assert UNFINISHED + b"%d min: the process ended during it" % minutes in machine.said
        machine.let_pass(60 * minutes)
    machine.generate(**INEXACT)
    assert FAILED in machine.said


def test_a_verdict_from_the_future_does_not_hold_the_test_off(machine):
    machine.generate(status=-signal.SIGKILL, EMULATED_FAULT="crash")
    machine.let_pass(-(10**9))
    machine.generate(**INEXACT)
    assert FAILED in machine.said


def test_a_card_that_hangs_is_left_behind(machine):
    expected = machine.generate(*CPU)
    for _ in range(2):
        assert machine.generate(EMULATED_FAULT="hang") == expected
        assert UNFINISHED + b"1 min: the device stopped answering" + ON_THE_CPU in machine.said


def test_a_lost_card_is_tested_again_later(machine):
    assert machine.generate(EMULATED_FAIL="40") == machine.generate(*CPU)
    machine.generate()
    assert UNFINISHED in machine.said and b"planted fault" in machine.said and not machine.kernels
    machine.let_pass(60)
    machine.generate(**INEXACT)
    assert FAILED in machine.said


def test_a_lack_of_memory_is_not_held_against_a_card(machine):
    expected = machine.generate(*CPU)
    assert machine.generate(EMULATED_MEMORY="1000") == expected
    assert re.search(rb"could not be tested: .*out of device memory" + ON_THE_CPU, machine.said)
    machine.generate(**INEXACT)
    assert FAILED in machine.said


# Cards that are not tested


def test_a_machine_with_no_gpu_is_silent_and_wakes_no_driver(bare):
    others = "0008\t1af410de\t0\tvirtio-pci\n"
    others += "".join(NVIDIA_ON_THE_BUS + driver + "\n" for driver in ["pcieport", "vfio-pci"])
    bare.has("proc/bus/pci/devices", others)
    assert bare.generate(*CPU) == bare.generate("-ngl", 99)
    assert not bare.said and not bare.cache.exists()


@pytest.mark.parametrize(
    "env, why",
    [
        ({"EMULATED_FAULT": "integrated"}, b"is not a discrete card"),
        ({"EMULATED_FAULT": "foreign"}, b"cannot be used: this build has no code for its arch"),
        ({"EMULATED_DRIVER": "9000"}, b"cannot be used: old driver"),
        ({"EMULATED_DRIVER": "0"}, b"cannot be used: its driver's library, libcuda.so.1, was not"),
        ({"EMULATED_CARDS": "0"}, b"an NVIDIA card cannot be used: no device"),
    ],
)
def test_an_nvidia_card_is_never_passed_over_in_silence(machine, env, why):
    assert machine.generate(*CPU) == machine.generate(**env)
    assert why in machine.said and machine.said.endswith(ON_THE_CPU + b"\n")
    assert machine.said.count(b";") == 1 and not machine.verdicts


def test_unless_the_user_hid_it(machine):
    for hidden in ["", "-1"]:
        machine.generate(EMULATED_CARDS="0", CUDA_VISIBLE_DEVICES=hidden)
        assert not machine.said


@pytest.fixture
def plain(llama, tmp_path, monkeypatch):
    """With this build's own back ends, and no emulated CUDA."""
    monkeypatch.setitem(STAND_INS, "generate", BUILD / "tests/rooted-generate")
    return Machine(tmp_path, llama)


@pytest.mark.parametrize(
    "paths",
    [
        "proc/driver/nvidia",
        "dev/nvidiactl",
        "proc/bus/pci/devices",
        "dev/dxg usr/lib/wsl/lib/libcuda.so.1",
    ],
)
def test_nor_is_one_that_this_build_cannot_reach(plain, paths):
    for path in paths.split():
        plain.has(path, NVIDIA_ON_THE_BUS + "\n")
    plain.generate(CUDA_VISIBLE_DEVICES="99")
    assert b"an NVIDIA card cannot be used: " in plain.said
    assert OPTIONS["cuda"] != "disabled" or b"this build of quern has no CUDA" in plain.said


# Vulkan

INTEGRATED, DISCRETE, VIRTUAL = "123"


@pytest.fixture
def vulkan(plain, tmp_path_factory):
    with opened("vulkan", tmp_path_factory):
        plain.env |= watched(IDLE="1", CUDA_VISIBLE_DEVICES="")
        yield plain.has("dev/dri")


def test_vulkan_tests_only_discrete_cards(vulkan):
    expected = vulkan.generate(*CPU)
    for kind in [INTEGRATED, VIRTUAL]:
        assert vulkan.generate(DEVICE_TYPE=kind) == expected and not vulkan.said
        assert vulkan.generate("-ngl", 1, DEVICE_TYPE=kind) == expected
        assert b"is not a discrete card: it is used only if -dev names it" in vulkan.said
    assert not vulkan.verdicts
    assert vulkan.generate(DEVICE_TYPE=DISCRETE) == expected
    assert re.search(rb"vulkan0 .* failed its self-test: embed", vulkan.said)


def test_vulkan_tests_anew_for_another_driver_or_other_paths(vulkan):
    changes = [{}, {"DRIVER_VERSION": "5"}, {"VENDOR": "0x1002"}, {"QUERN_VULKAN": "team=4"}]
    for n, change in enumerate(changes):
        vulkan.generate(DEVICE_TYPE=DISCRETE, **change)
        assert len(vulkan.verdicts) == 1 + n


def test_vulkan_may_lose_the_device_in_the_test(vulkan):
    assert vulkan.generate(*CPU) == vulkan.generate(DEVICE_TYPE=DISCRETE, LOSE_AFTER="0")
    assert re.search(rb"did not finish .* the device was lost", vulkan.said)


@pytest.mark.skipif(not FULL, reason="QUERN_TEST_FULL=1; a software driver compiles slowly")
def test_vulkan_takes_a_sound_card_and_then_does_not_miss_cuda(vulkan):
    env = {"DEVICE_TYPE": DISCRETE, "VENDOR": "0x10de", "IDLE": "0", "CUDA_VISIBLE_DEVICES": "99"}
    got = vulkan.has("dev/nvidiactl").generate(**env)
    assert not vulkan.said and vulkan.outcome == ["passed", "0"]
    assert got == vulkan.generate("-dev", "vulkan0", **env) != vulkan.generate(*CPU)
