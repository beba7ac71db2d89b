"""Each GPU back end against the CPU: Vulkan with the validation layers on, and CUDA on the host.

A software driver spends most of its time compiling, so by default it runs only some cases.

QUERN_TEST_DEVICES  which of vulkan, emulated and cuda to test (default: the first two)
QUERN_TEST_FULL     set to 1 to run all cases, and a real model
QUERN_TEST_USES     the optional instructions that Vulkan must be using, such as dot+coop
"""

import json
import os
import re

import numpy as np
import pytest
from checkpoint import Checkpoint, nmse
from conftest import FULL, need_data, need_model, quern
from devices import (  # noqa: F401
    CPU,
    EXACT,
    GPU,
    generate,
    hybrid_model,
    limited,
    llama_model,
    logits,
    opened,
    ops,
    quantized,
)
from embedders import ENCODERS, ModernBert
from encoder import Encoder, words
from families import FAMILIES
from heads import assistant_for, guesses, with_head
from supplying import Prompt, with_deepstack
from t5 import FLAN, T5
from test_lora import LAYERS, TABLE, adapt
from towers import Seeing, probe

KINDS = os.environ.get("QUERN_TEST_DEVICES", "vulkan emulated").split()
TYPES = set(
    "f32 f16 bf16 q4_0 q4_1 q5_0 q5_1 q8_0 q2_K q3_K q4_K q5_K q6_K iq4_nl iq4_xs mxfp4".split()
)


@pytest.fixture(scope="module", autouse=True, params=KINDS)
def device(request, tmp_path_factory):
    with opened(request.param, tmp_path_factory) as found:
        yield found


@pytest.fixture
def full(device):
    return FULL or device["kind"] != "vulkan"


def little_memory(size):
    return limited(f"memory={size}") | {"EMULATED_MEMORY": str(size)}


@pytest.fixture
def memory(device):
    if device["kind"] == "cuda":
        pytest.skip("a card's memory cannot be lowered")
    return little_memory


# Ops


def test_every_type_decodes(full):
    assert {r["type"] for r in ops("--op", "embed", *["--rows", 5] * (not full))} == TYPES


@pytest.mark.parametrize("op", ["linear", "experts"])
def test_products(op, full):
    if full:
        assert {r["type"] for r in ops("--op", op)} == TYPES
    else:
        ops("--op", op, "--type", "q4_K")
        ops("--op", op, "--type", "f32")


@pytest.mark.parametrize(
    "op", ["norm", "route", "gather", "conv", "scan", "delta", "pool", "rope_store"]
)
def test_ops_without_matrices(op, full):
    ops("--op", op, *["--type", "f32"] * (not full))


def test_attention(full):
    if full:
        assert {r["type"] for r in ops("--op", "attend")} == {"f32", "f16", "q8_0"}
    for kind, rows in [("f16", 1), ("q8_0", 4), ("q8_0", 5), ("f16", 60), ("f16", 20)]:
        ops("--op", "attend", "--type", kind, "--rows", rows)


def test_the_limits_can_be_measured():
    done = quern("ops", *GPU, "--json", "--perf", "--op", "route", env=little_memory(100_000_000))
    assert json.loads(done.stdout)["memory_share"] > 0


# Models


@pytest.mark.parametrize("kind, layers", [("qwen", 1), ("qwen", 99), ("gemma", 99)])
def test_supplied_rows_agree_with_the_cpu(device, full, kind, layers, tmp_path):
    if not full and layers == 1:
        pytest.skip("slow on a software driver")
    if kind == "qwen":
        model, width = with_deepstack(Checkpoint("qwen3_vl_text")), 3 * 64
    else:
        model, width = Checkpoint("gemma3_text"), 64
    folder = model.save(tmp_path / "model")
    prompt = Prompt([3, (4, 5), 1, (2, 3), 2], width, axes=kind == "qwen")
    assert nmse(prompt.logits(folder, device=device, layers=layers), prompt.logits(folder)) < 1e-8


@pytest.mark.parametrize("layers", [1, 99])
def test_prediction_heads_agree_with_the_cpu(device, full, layers, tmp_path):
    if not full:
        pytest.skip("slow on a software driver")
    gemma, plan = Checkpoint("gemma4_text"), "r30g4f3w2r3g2s1r1g2"
    assistant = assistant_for(gemma).save(tmp_path / "assistant")
    for model, head in [(with_head(), "-"), (gemma, assistant)]:
        folder = model.save(tmp_path / "model")
        found = guesses(folder, plan, head, device=device, layers=layers)
        assert len(found) == 8 and 0 < nmse(found, guesses(folder, plan, head)) < 1e-8


@pytest.mark.parametrize("kind", sorted(FAMILIES))
def test_each_family_agrees_with_the_cpu(kind, tmp_path):
    model = Checkpoint(kind).save(tmp_path / "model")
    expected = logits(model, *CPU)
    # Gemma 4's last two layers read the caches of its first two, so here the devices take turns.
    lacking = b"leaves some ops to the CPU" if FAMILIES[kind].cpu_ops else b""
    some, notice = (3, b"2 of 4 layers") if kind == "gemma4_text" else (1, lacking)
    whole = logits(model, *GPU, "-ub", 36, notice=lacking)
    part = logits(model, *GPU, "-ub", 36, "-ngl", some, notice=notice)
    assert 0 < nmse(whole, expected) < 1e-8 and 0 < nmse(part, expected) < 1e-8
    assert whole.tobytes() != part.tobytes()


@pytest.mark.parametrize("kind, limit", [("f32", 1e-8), ("f16", 1e-4), ("q8_0", 1e-2)])
def test_an_encoder_decoder_with_huge_activations_agrees_with_the_cpu(kind, limit, tmp_path):
    checkpoint, model = T5(**FLAN), tmp_path / "model.gguf"
    checkpoint.tensors["encoder.block.0.layer.1.DenseReluDense.wi_1.weight"] *= 65536
    quern("convert", checkpoint.save(tmp_path / "model"), "-o", model, "--type", kind)
    expected = logits(model, *CPU)[-1:]
    found = logits(model, *GPU, notice=b"leaves some ops to the CPU")[-1:]
    assert 0 < nmse(found, expected) < limit


@pytest.mark.parametrize(
    "kind, options",
    [(kind, {}) for kind in [Encoder, *ENCODERS.values()]]
    + [(kind, {"labels": 1}) for kind in [Encoder, ModernBert]],
)
def test_encoders_agree_with_the_cpu(kind, options, full, tmp_path):
    if kind is not Encoder and not full:
        pytest.skip("slow on a software driver")
    model = kind(**options).save(tmp_path)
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


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_a_narrow_cache_keeps_the_same_bits(cache, tmp_path):
    # With scores as sharp as random weights give, one near tie would decide the worst position.
    checkpoint, model = Checkpoint(), tmp_path / "model.gguf"
    for name, values in checkpoint.tensors.items():
        values /= 4 if name.endswith("q_proj.weight") else 1
    quern("quantize", checkpoint.save(tmp_path / "llama"), model, "--pure", "Q4_0")
    args = [model, "-ctk", cache, "-ctv", cache]
    runs = [logits(*args, *GPU, "-ub", rows, n_tokens=140) for rows in (1, 16, 140)]
    assert runs[0].tobytes() == runs[1].tobytes()
    on_cpu = logits(*args, *CPU, n_tokens=140)
    assert nmse(runs[0], on_cpu) < 5e-3 and nmse(runs[2], on_cpu) < 5e-3


def test_a_four_bit_cache_leaves_attention_to_the_cpu(tmp_path):
    model = quantized(tmp_path, "llama", "--pure", "F32")
    args = [model, "-ctk", "q4_0", "-ctv", "q4_0"]
    split = logits(*args, *GPU, n_tokens=40, notice=b"cannot run attention over a q4_0 cache")
    assert nmse(split, logits(*args, *CPU, n_tokens=40)) < 1e-3
    quern("bench", "-m", model, *GPU, "-ctk", "f16,q4_0", "-p", 4, "-n", 0, "-r", 1)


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
    monkeypatch.delenv("GALLIVM_PERF", raising=False)
    model = tmp_path / "model.gguf"
    quern("quantize", need_model("HuggingFaceTB/SmolLM2-135M-Instruct"), model, "Q4_K_M")
    # The CPU's own rounding of inputs moves a sample of a few hundred tokens past the limit.
    size = ["-c", 256, "--chunks", 16]
    args = ["-m", model, "-f", need_data("wikitext-2-test.txt"), *size, "--json"]
    cpu, gpu = (json.loads(quern("perplexity", *args, *on).stdout) for on in (CPU, GPU))
    print(f"perplexity {cpu['ppl']:.4f} on the CPU, {gpu['ppl']:.4f} on the device")
    assert gpu["ppl"] == pytest.approx(cpu["ppl"], rel=0.005)


# Limits and placement


def test_as_many_layers_as_fit(llama, memory):
    expected, counts = logits(llama, *CPU), set()
    for kib in [64, 512, 1024, 1536, 2048, 3072, 4096, 16384]:
        path = llama.parent / "logits.npy"
        done = generate(llama, *GPU, "-n", 0, "--logits", path, env=memory(kib << 10))
        assert nmse(np.load(path), expected) < 1e-8
        found = re.search(rb"0 has (\d) of 2 layers .* hold no more", done.stderr)
        counts.add(int(found[1]) if found else "all")
    assert counts >= {0, "all"}


def test_a_lack_of_memory_is_an_error(llama, memory):
    done = generate(llama, *GPU, "-ngl", "all", status=1, env=memory(65536))
    assert b"out of device memory" in done.stderr and b"-ngl" in done.stderr


def test_a_layer_of_another_type_stays_on_the_cpu(tmp_path):
    folder = Checkpoint(hidden_size=256).save(tmp_path / "folder")
    model = tmp_path / "model.gguf"
    quern("quantize", "--tensor-type", "blk.1.ffn_up=iq3_s", folder, model, "F32")
    notice = (
        b"1 of 2 layers and the CPU runs the rest: it cannot run the type iq3_s of blk.1.ffn_up"
    )
    assert nmse(logits(model, *GPU, notice=notice), logits(model, "-ngl", 0)) < 1e-4


def test_an_embedder_leaves_room_for_its_own_context(tmp_path, memory):
    args = ["-m", Encoder().save(tmp_path), *GPU, "--pooling", "mean", "-p", words(5)]
    runs = [quern("embed", *args, env=memory(1 << n)) for n in range(19, 28)]
    assert b"hold no more" in runs[0].stderr and not runs[-1].stderr


def test_bench_names_the_device(llama, device):
    name = device["name"].title()
    args = ["-m", llama, "-dev", name, "-ngl", "0,1,99", "-p", 0, "-n", 2, "-r", 1, *EXACT]
    rows = json.loads(quern("bench", *args, "-o", "json").stdout)
    assert [row["backends"] for row in rows] == ["CPU", *[device["backend"]] * 2]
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


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_vl", "gemma4", "gemma4_unified"])
def test_a_vision_tower_runs_whole(kind, device, tmp_path):
    model = Seeing(kind)
    folder, tiles = model.save(tmp_path), [model.tile(1), model.tile(2)][: 1 + (kind == "idefics3")]
    done = probe(folder, tiles, device=device)
    assert json.loads(done.stderr)["device"] == device["name"]
    expected = np.concatenate([model.rows(tile) for tile in tiles])
    assert nmse(np.frombuffer(done.stdout, np.float32).reshape(expected.shape), expected) < 1e-6
