"""What is particular to CUDA: its host code, in emulation, and what the compiler made of its
kernels. test_gpu.py has the rest, and cuda/runtime.cpp lists the EMULATED_ variables.

With QUERN_TEST_DEVICES=cuda, those named on_any_card can run on a real one."""

import os
import re
import subprocess

import numpy as np
import pytest
from checkpoint import Checkpoint, nmse
from conftest import BUILD, OPTIONS, STAND_INS, missing, need_program, quern
from devices import (  # noqa: F401
    CPU,
    GPU,
    generate,
    hybrid_model,
    llama_model,
    logits,
    opened,
    ops,
)

BACKWARDS = {"EMULATED_BACKWARDS": "1"}
KIND = "cuda" if os.environ.get("QUERN_TEST_DEVICES") == "cuda" else "emulated"


@pytest.fixture(scope="module", autouse=True)
def device(tmp_path_factory):
    with opened(KIND, tmp_path_factory) as found:
        yield found


@pytest.mark.parametrize("kind", ["q4_K", "f16"])
def test_the_order_of_threads_changes_no_bit(kind):
    chosen = [["--op", "linear"], ["--op", "experts", "--rows", 13]]
    chosen += [["--op", "attend", "--rows", rows] for rows in (5, 40) if kind == "f16"]
    for args in chosen:
        assert ops("--type", kind, *args, env=BACKWARDS) == ops("--type", kind, *args)


def test_nor_does_it_in_a_model(hybrid):
    args = [hybrid, *GPU, "-ub", 36]
    assert logits(*args, env=BACKWARDS).tobytes() == logits(*args).tobytes()


def test_more_shared_memory_gives_the_same_attention():
    args = ["--op", "attend", "--type", "f16", "--rows", 20]
    assert ops(*args, env={"EMULATED_SHARED": "232448"}) == ops(*args)


def test_on_any_card_weights_larger_than_the_pinned_ring_arrive_whole(tmp_path):
    model = Checkpoint(vocab_size=40_000, hidden_size=256).save(tmp_path / "model")
    got, expected = (logits(model, *on, n_tokens=1) for on in (GPU, CPU))
    assert got.nbytes * 256 > 32 << 20 and nmse(got, expected) < 1e-8


def test_on_any_card_a_very_wide_input_is_prepared_apart(tmp_path):
    model = Checkpoint(intermediate_size=9000).save(tmp_path / "model")
    runs = [logits(model, *GPU, "-ub", rows, n_tokens=2) for rows in (1, 2)]
    assert np.array_equal(*runs) and nmse(runs[0], logits(model, *CPU, n_tokens=2)) < 1e-8


def counted(model, n):
    args = [*GPU, "-n", n, "--ignore-eos"]
    done = generate(model, *args, n_tokens=1, env={"EMULATED_COUNT": "1"})
    return {name.decode(): int(n) for n, name in re.findall(rb"(\d+) (\w+)", done.stderr)}


def test_a_step_is_one_graph_and_one_wait(hybrid):
    few, more = counted(hybrid, 3), counted(hybrid, 13)
    added = {name: more[name] - few[name] for name in ["kernels", "captures", "graphs", "waits"]}
    assert added == {"kernels": 0, "captures": 0, "graphs": 10, "waits": 10}


def test_a_llama_layer_is_six_kernels(tmp_path):
    """Norms, rotation, the cache, the activation and residuals all ride on the four products."""
    model = Checkpoint(head_dim=32).save(tmp_path / "model")
    counts = counted(model, 2)
    assert counts["kernels"] == counts["captures"] * (2 * 6 + 2)


def test_on_any_card_the_products_rotate_and_store(tmp_path):
    model = Checkpoint(head_dim=32).save(tmp_path / "model")
    for cache, limit in [("f32", 1e-8), ("f16", 1e-5)]:
        args = [model, "-ctk", cache, "-ctv", cache]
        runs = [logits(*args, *GPU, "-ub", rows) for rows in (1, 7)]
        assert np.array_equal(*runs) and nmse(runs[0], logits(*args, *CPU)) < limit


def test_a_failure_of_any_call_is_an_error(llama):
    """Until the last token is out, after which only freeing is left."""
    args = [*GPU, "-n", 2, "-s", 1, "--ignore-eos"]
    whole = generate(llama, *args, n_tokens=1).stdout
    for call in range(counted(llama, 2)["calls"]):
        env = {"EMULATED_FAIL": str(call)}
        done = generate(llama, *args, n_tokens=1, status=None, env=env)
        if done.returncode == 0:
            break
        assert done.returncode == 1 and re.search(rb"cuda0: .*: planted fault", done.stderr)
    assert call > 50 and done.stdout == whole


def test_placement_counts_what_allocations_are_rounded_to(tmp_path):
    """Each of the large matrices is just over 1 MiB, and takes 2."""
    model = Checkpoint(intermediate_size=4128).save(tmp_path / "model")
    args, notices = [model, *GPU, "-n", 1, "-c", 32, "-ub", 2], set()
    for mib in range(4, 26, 2):
        done = generate(*args, n_tokens=1, env={"EMULATED_MEMORY": str(mib << 20)})
        notices |= set(re.findall(rb"has (\d) of 2", done.stderr) or [b"2"])
    assert notices == {b"0", b"1", b"2"}


def test_an_old_driver_is_named_and_no_driver_is_no_device(llama):
    old, none = {"EMULATED_DRIVER": "9000"}, {"EMULATED_DRIVER": "0"}
    assert b"cuda0: old driver" in generate(llama, *GPU, status=1, env=old).stderr
    assert b"old driver" in quern("ops", "--list-devices", env=old).stdout
    assert b"cuda" not in quern("ops", "--list-devices", env=none).stdout


def test_only_the_tests_have_the_emulation(llama, monkeypatch):
    for tool in list(STAND_INS):
        monkeypatch.delitem(STAND_INS, tool)
    assert b"cuda" not in quern("ops", "--list-devices").stdout
    assert b"there is no device 'cuda0'" in generate(llama, *GPU, status=2).stderr
    assert logits(llama).tobytes() == logits(llama, *CPU).tobytes()


# The compiler's work

INSTRUCTIONS = {
    "matvec": dict.fromkeys(["matvec_1", "matvec_4", "matvec_16"], ["IDP.4A", "LDG.E.128"]),
    "tile": {"tile": ["HMMA", "LDSM", "LDG.E.128", "LDGSTS"]},
    "attend_halves": {"attend_halves": ["HMMA", "LDSM.16.MT88", "LDGSTS"]},
}


def disassemble(path, *args):
    if OPTIONS["cuda"] == "disabled":
        pytest.skip("this build has no CUDA")
    if not path.exists():
        missing("nvcc")
    command = [need_program("cuobjdump"), *args, path]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("source", INSTRUCTIONS)
@pytest.mark.parametrize("arch", OPTIONS["cuda-archs"])
def test_hot_kernels_have_their_instructions_and_no_local_memory(source, arch):
    listing = disassemble(BUILD / f"backends/cuda/cuda_{source}.o", "-sass", "-arch", f"sm_{arch}")
    _, *parts = re.split(r"Function : qn_kernel_(\w+)", listing)
    code = dict(zip(parts[::2], parts[1::2], strict=True))
    for kernel, wanted in INSTRUCTIONS[source].items():
        lacking = {name for name in wanted if name not in code[kernel]}
        assert lacking == ({"LDGSTS"} & set(wanted) if int(arch) < 80 else set())
        assert not re.search(r"\b(STL|LDL)\b", code[kernel])


def test_later_cards_get_ptx():
    listing = disassemble(BUILD / "backends/cuda/cuda_tile.o", "-lptx")
    assert f"sm_{OPTIONS['cuda-archs'][-1]}.ptx" in listing
