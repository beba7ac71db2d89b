"""The flags that count and place threads."""

import json
import os

import pytest
from checkpoint import Checkpoint
from conftest import BUILD, quern

CPUS = sorted(os.sched_getaffinity(0))
FIRST, LAST = hex(1 << CPUS[0]), hex(1 << CPUS[-1])
binding = pytest.mark.skipif(
    not list(BUILD.glob("lib/libquern.a.p/base_os_linux*")), reason="POSIX cannot bind threads"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")
    quern("quantize", Checkpoint("llama").save(folder / "llama"), folder / "model.gguf", "Q8_0")
    return folder / "model.gguf"


def generate(model, *flags, **options):
    fixed = ["--prompt-ids", "1,2,3,4,5,6,7,8,9", "-n", 12, "-s", 1, "--ignore-eos", "--json"]
    return quern("generate", "-m", model, *fixed, *flags, **options)


def tokens(model, *flags, **options):
    return json.loads(generate(model, *flags, **options).stdout)["tokens"]


@binding
def test_no_placing_changes_the_tokens(model):
    expected = tokens(model, "-t", 1)
    two_nodes = {"HWLOC_SYNTHETIC": f"numa:2 core:{CPUS[-1] // 2 + 1} pu:1"}
    for flags in [
        "-t 1 -tb 3",
        "-t 3 -tb 1",
        "-t 1 -tb -1",
        f"-C {LAST} -Crb {CPUS[0]}- --cpu-strict-batch 1",
        f"-t 2 -Cr {CPUS[0]}-{CPUS[-1]} --cpu-strict 1 -Cb {FIRST}",
        "--numa distribute",
        "--numa isolate",
        "--numa numactl",
    ]:
        assert tokens(model, *flags.split(), env=two_nodes) == expected, flags


@binding
@pytest.mark.parametrize(
    "flags, cause",
    [
        ("-C 0xfg", b"not a hexadecimal mask"),
        ("-Cr 3-1", b"not a range of CPUs"),
        ("-Crb 0-5000", b"goes past CPU 1023"),
        ("-Cr 1023-1023", b"may use none of those"),
        ("-Crb 1023-1023", b"may use none of those"),
        ("--numa all", b"distribute"),
    ],
)
def test_bad_places_are_refused(model, flags, cause):
    done = generate(model, *flags.split(), status=None)
    assert done.returncode in (1, 2) and cause in done.stderr


def test_the_variable_sets_the_numa_mode(model):
    assert b"LLAMA_ARG_NUMA" in generate(model, env={"LLAMA_ARG_NUMA": "all"}, status=2).stderr
    assert generate(model, env={"LLAMA_ARG_NUMA": "numactl"}).stderr == b""


def test_hwloc_is_not_opened_where_it_cannot_help(model):
    assert b"hwloc" not in generate(model, "-t", 1, env={"LD_DEBUG": "files"}).stderr


@binding
@pytest.mark.parametrize(
    "tool, test", [("bench", "-p 4 -n 0"), ("batched-bench", "-npp 4 -ntg 1 -npl 1")]
)
def test_the_benchmarks_sweep_and_record_places(model, tool, test):
    def rows(*flags):
        done = quern(tool, "-m", model, *test.split(), "-r", 1, "-o", "json", *flags)
        return json.loads(done.stdout)

    swept = rows("-C", FIRST, "-Cr", f"{CPUS[-1]}-{CPUS[-1]}", "--cpu-strict", "0,1", "-tb", "1,2")
    assert [(r["cpu_mask"], r["cpu_strict"], r["n_threads_batch"]) for r in swept] == [
        (mask, strict, n) for mask in (FIRST, LAST) for strict in (False, True) for n in (1, 2)
    ]
    assert all(r["n_threads"] == 1 and r["error"] is None for r in swept)
    assert [r["numa"] for r in rows("--numa", "numactl")] == ["numactl"]
    assert "numa" not in rows("-t", 1)[0]  # so that such rows fit the tables of older releases
