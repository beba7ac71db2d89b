"""The Vulkan back end on vulkan0, with the validation layers on, against the CPU.

A software driver spends most of its time compiling, so by default only some cases run.

QUERN_TEST_FULL    set to 1 to run them all, and a real model
QUERN_TEST_USES    the optional instructions that the device must be using, such as dot+coop
"""

import json
import os
import re
import subprocess

import numpy as np
import pytest
from checkpoint import Checkpoint, nmse
from conftest import BUILD, SYSTEM_DRIVERS, missing, need_data, need_model, quern
from encoder import Encoder, words
from layouts import CONFIGS
from test_lora import LAYERS, TABLE, adapt

FULL = bool(os.environ.get("QUERN_TEST_FULL"))
USES = os.environ.get("QUERN_TEST_USES")
CPU, GPU = ["-dev", "cpu"], ["-dev", "vulkan0"]
EXACT = ["-ctk", "f32", "-ctv", "f32", "-t", 1]
TYPES = set(
    "f32 f16 bf16 q4_0 q4_1 q5_0 q5_1 q8_0 q2_K q3_K q4_K q5_K q6_K iq4_nl iq4_xs mxfp4".split()
)


@pytest.fixture(scope="module", autouse=True)
def device(tmp_path_factory):
    """A complaint of the layers lands on stdout, where every test would trip over it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("VK_ICD_FILENAMES")
        settings = {
            "VK_ICD_FILENAMES": SYSTEM_DRIVERS,
            "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
            "XDG_RUNTIME_DIR": os.environ.get("XDG_RUNTIME_DIR", tmp_path_factory.mktemp("run")),
            "GALLIVM_PERF": "nopt",  # the software driver then compiles in half the time
            "ASAN_OPTIONS": os.getenv("ASAN_OPTIONS", "") + ":detect_leaks=0",  # the drivers' own
            "QUERN_VULKAN": "dot=2" if USES else None,
        }
        for name, value in settings.items():
            if value:
                patch.setenv(name, str(value))
        done = quern("ops", "--json", "--list-devices", env={"VK_LOADER_DEBUG": "layer"})
        found = [d for d in json.loads(done.stdout) if d["name"] == "vulkan0"]
        if not found or b'Insert instance layer "VK_LAYER_KHRONOS_validation"' not in done.stderr:
            missing("a Vulkan device and the validation layers")
        assert not USES or found[0]["isa"] == USES
        yield found[0]


def limited(limits):
    return {"QUERN_VULKAN": ",".join(filter(None, [os.getenv("QUERN_VULKAN"), limits]))}


def ops(*args, limits=""):
    done = quern("ops", *GPU, "--json", "-t", 1, *args, env=limited(limits))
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


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return Checkpoint("qwen3_5_moe_text").save(tmp_path_factory.mktemp("hybrid") / "model")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Checkpoint().save(tmp_path_factory.mktemp("llama") / "model")


# Ops


def test_every_type_decodes():
    assert {r["type"] for r in ops("--op", "embed", *["--rows", 5] * (not FULL))} == TYPES


@pytest.mark.parametrize("op", ["linear", "experts"])
def test_products(op):
    if FULL:
        assert {r["type"] for r in ops("--op", op)} == TYPES
    else:
        ops("--op", op, "--type", "q4_K")
        ops("--op", op, "--type", "f32")


@pytest.mark.parametrize("op", ["norm", "route", "conv", "scan", "delta", "pool", "rope_store"])
def test_ops_without_matrices(op):
    ops("--op", op, *["--type", "f32"] * (not FULL))


def test_attention():
    if FULL:
        assert {r["type"] for r in ops("--op", "attend")} == {"f32", "f16", "q8_0"}
    for kind, rows in [("f16", 1), ("q8_0", 4), ("q8_0", 5), ("f16", 60), ("f16", 20)]:
        ops("--op", "attend", "--type", kind, "--rows", rows)


def test_the_limits_can_be_measured():
    done = quern("ops", *GPU, "--json", "--perf", "--op", "route", env=limited("memory=100000000"))
    assert json.loads(done.stdout)["memory_share"] > 0


# Models


@pytest.mark.parametrize("kind", sorted(CONFIGS))
def test_each_family_agrees_with_the_cpu(kind, tmp_path):
    model = Checkpoint(kind).save(tmp_path / "model")
    expected = logits(model, *CPU)
    # Gemma 4's last two layers read the caches of its first two, so here the devices take turns.
    some, notice = (3, b"2 of 4 layers") if kind == "gemma4_text" else (1, b"")
    whole = logits(model, *GPU, "-ub", 36)
    part = logits(model, *GPU, "-ub", 36, "-ngl", some, notice=notice)
    assert 0 < nmse(whole, expected) < 1e-8 and 0 < nmse(part, expected) < 1e-8
    assert whole.tobytes() != part.tobytes()


@pytest.mark.parametrize("options", [{}, {"labels": 1}])
def test_encoders_agree_with_the_cpu(options, tmp_path):
    model = Encoder(**options).save(tmp_path)
    args = ["-m", model, *(["--query", words(3)] if options else ["--pooling", "mean"])]
    texts = "".join(words(n, seed=n) + "\n" for n in [5, 30, 12]).encode()

    def run(*where):
        lines = quern("embed", *args, *where, stdin=texts).stdout.splitlines()
        return [json.loads(line)["score" if options else "embedding"] for line in lines]

    for offload in [GPU, [*GPU, "-ngl", 1]]:
        np.testing.assert_allclose(run(*offload), run(*CPU), atol=1e-4)


def test_an_adapter_applies(llama, tmp_path):
    path = tmp_path / "adapter.gguf"
    adapt(Checkpoint(), path, LAYERS | TABLE)
    expected = logits(llama, "--lora", path, *CPU)
    assert (
        nmse(logits(llama, "--lora", path, *GPU), expected) < 1e-8 < nmse(logits(llama), expected)
    )


def test_one_to_sixteen_rows_get_the_same_bits(tmp_path):
    model = quantized(tmp_path, "qwen3_5_moe_text", "--pure", "Q8_0")
    runs = [logits(model, *GPU, "-ub", rows, n_tokens=140) for rows in (1, 3, 16)]
    assert len({run.tobytes() for run in runs}) == 1
    on_cpu = logits(model, "-ngl", 0, n_tokens=140)  # rounding may change a position's experts
    assert np.median(((runs[0] - on_cpu) ** 2).mean(1) / on_cpu.var(1)) < 1e-2
    assert logits(model, *GPU).tobytes() == logits(model, *GPU).tobytes()


@pytest.mark.parametrize("offload", [[], ["-ngl", 1]])
def test_speculation_is_lossless(hybrid, llama, offload):
    sampling = ["--prompt-ids", "5,6,7,5,6,7,5", "-n", 50, "-s", 1, "--temp", 1.5, "--ignore-eos"]
    drafts = ["-md", hybrid, "-ngld", 0, "--lookup", "--draft-min", 9, "--verify", "--json"]
    done = quern("speculative", "-m", hybrid, *GPU, *EXACT, *offload, *sampling, *drafts)
    assert json.loads(done.stdout)["n_accept"] > 0
    drafts[1] = llama
    done = quern("speculative", "-m", hybrid, *GPU, *EXACT, *offload, *sampling, *drafts)
    assert json.loads(done.stdout)["n_accept"] < json.loads(done.stdout)["n_drafted"]


@pytest.mark.skipif(not FULL, reason="QUERN_TEST_FULL=1; too slow for Debian's driver")
def test_a_real_model_keeps_its_perplexity(tmp_path, monkeypatch):
    monkeypatch.delenv("GALLIVM_PERF")
    model = tmp_path / "model.gguf"
    quern("quantize", need_model("HuggingFaceTB/SmolLM2-135M-Instruct"), model, "Q4_K_M")
    # The CPU's own rounding of inputs moves a sample of a few hundred tokens past the limit.
    size = ["-c", 256, "--chunks", 16]
    args = ["-m", model, "-f", need_data("wikitext-2-test.txt"), *size, "--json"]
    cpu, gpu = (json.loads(quern("perplexity", *args, *on).stdout) for on in (CPU, GPU))
    print(f"perplexity {cpu['ppl']:.4f} on the CPU, {gpu['ppl']:.4f} on the device")
    assert gpu["ppl"] == pytest.approx(cpu["ppl"], rel=0.005)


# Limits and placement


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
        ops("--op", op, limits="team=4")
    ops("--op", "attend", "--type", "f32", "--rows", 11, limits="shared=16384")


@pytest.mark.parametrize("limits", ["team=3", "groups=0", "groups", "shared=1k", "speed=1"])
def test_a_bad_limit_is_named(llama, limits):
    done = generate(llama, *GPU, status=1, env={"QUERN_VULKAN": limits})
    assert f"QUERN_VULKAN={limits}: not a list".encode() in done.stderr


def test_as_many_layers_as_fit(llama):
    expected, counts = logits(llama, *CPU), set()
    for kib in [64, 512, 1024, 1536, 2048, 3072, 4096, 16384]:
        path = llama.parent / "logits.npy"
        done = generate(llama, *GPU, "-n", 0, "--logits", path, env=limited(f"memory={kib << 10}"))
        assert nmse(np.load(path), expected) < 1e-8
        found = re.search(rb"vulkan0 has (\d) of 2 layers .* hold no more", done.stderr)
        counts.add(int(found[1]) if found else "all")
    assert counts >= {0, "all"}


def test_a_lack_of_memory_is_an_error(llama):
    done = generate(llama, *GPU, "-ngl", "all", status=1, env=limited("memory=65536"))
    assert b"out of device memory" in done.stderr and b"-ngl" in done.stderr


def test_a_layer_of_another_type_stays_on_the_cpu(tmp_path):
    folder = Checkpoint(hidden_size=256).save(tmp_path / "folder")
    model = tmp_path / "model.gguf"
    quern("quantize", "--tensor-type", "blk.1.ffn_up=iq3_s", folder, model, "F32")
    notice = (
        b"1 of 2 layers and the CPU runs the rest: it cannot run the type iq3_s of blk.1.ffn_up"
    )
    assert nmse(logits(model, *GPU, notice=notice), logits(model, "-ngl", 0)) < 1e-4


def test_an_embedder_leaves_room_for_its_own_context(tmp_path):
    args = ["-m", Encoder().save(tmp_path), *GPU, "--pooling", "mean", "-p", words(5)]
    runs = [quern("embed", *args, env=limited(f"memory={1 << n}")) for n in range(19, 28)]
    assert b"hold no more" in runs[0].stderr and not runs[-1].stderr


def test_software_is_used_only_by_name(llama, device):
    on_cpu = logits(llama, *CPU).tobytes()
    assert (logits(llama).tobytes() == on_cpu) == ("llvmpipe" in device["description"])
    assert logits(llama, *GPU, "-ngl", 0).tobytes() == on_cpu


def test_bench_names_the_device(llama, device):
    args = ["-m", llama, "-dev", "Vulkan0", "-ngl", "0,1,99", "-p", 0, "-n", 2, "-r", 1, *EXACT]
    rows = json.loads(quern("bench", *args, "-o", "json").stdout)
    assert [row["backends"] for row in rows] == ["CPU", "Vulkan", "Vulkan"]
    assert [row["gpu_info"] for row in rows] == ["", *[device["description"]] * 2]
    args = ["-m", llama, *GPU, "-npp", 4, "-ntg", 2, "-npl", 3, "-pps", "-r", 1, *EXACT]
    assert json.loads(quern("batched-bench", *args, "-o", "jsonl").stdout)["speed_tg"] > 0


def test_the_other_tools_take_a_device(llama, tmp_path):
    text, model = tmp_path / "text.txt", tmp_path / "model.gguf"
    text.write_text("the thin thing in the tin, " * 9)
    args = ["-m", llama, "-f", text, "-c", 32, *EXACT]
    cpu, gpu = (json.loads(quern("perplexity", *args, "--json", *on).stdout) for on in (CPU, GPU))
    assert gpu["ppl"] == pytest.approx(cpu["ppl"], rel=1e-4)
    assert not quern("imatrix", *args, *GPU, "-o", tmp_path / "imatrix.gguf").stderr
    quern("convert", llama, "-o", model)
    assert json.loads(quern("convert-check", llama, model, *GPU, "--json").stdout)["ok"]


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
