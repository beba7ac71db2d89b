"""LoRA adapters against weights merged in numpy, and against llama.cpp."""

import copy
import itertools
import json
import re

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, nmse
from conftest import isas_present, quern
from embedders import ENCODERS
from encoder import Encoder, results, words
from families import FAMILIES
from gguf_file import Tensor
from test_models import divergence, llama_logits

TOKENS = list(np.random.default_rng(0).integers(0, 288, 70))
KEYS = {"general.type": "adapter", "adapter.type": "lora"}
MATRICES = {
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ["gate", "up", "down"]},
}
LAYERS = {
    f"blk.{i}.{name}": f"model.layers.{i}.{stored}"
    for i in range(2)
    for name, stored in MATRICES.items()
}
EXPERTS = {"gate": "w1", "up": "w3", "down": "w2"}
TABLE, OUTPUT = {"token_embd": "model.embed_tokens"}, {"output": "lm_head"}


def tensor(name, values, kind="f32"):
    data = values.astype({"f32": "<f4", "f16": "<f2", "i8": "i1"}[kind]).tobytes()
    return Tensor(name, list(values.shape[::-1]), kind, data)


def both(name, a, b, kind="f32"):
    return [tensor(name + ".lora_a", a, kind), tensor(name + ".lora_b", b, kind)]


def halves(shape, rank, rng):
    """B and A, on a grid that F16 holds exactly."""
    *experts, rows, cols = shape
    shapes = (*experts, rows, rank), (*experts, rank, cols)
    return (rng.integers(-20, 21, s) / np.float32(128) for s in shapes)


def adapt(model, path, names, rank=4, alpha=None, scale=1, kind="f32"):
    """Writes a seeded adapter of these weights, and returns the model with it merged in."""
    merged, tensors, rng = copy.deepcopy(model), [], np.random.default_rng(rank)
    family = model.config["model_type"].replace("mixtral", "llama")
    for name, stored in names.items():
        weight = merged.tensors[stored + ".weight"]
        b, a = halves(weight.shape, rank, rng)
        weight += scale * (alpha / rank if alpha else 1) * (b @ a)
        if name == "token_embd":
            a, b = b, a.T
        if family == "llama" and name.endswith(("attn_q", "attn_k")):
            b = (
                b.reshape(-1, 2, model.config["head_dim"] // 2, rank)
                .swapaxes(1, 2)
                .reshape(b.shape)
            )
        tensors += both(name + ".weight", a, b, kind)
    keys = KEYS | {"general.architecture": family}
    if alpha is not None:
        keys["adapter.lora.alpha"] = float(alpha)
    gguf_file.write(path, keys, tensors)
    return merged


def generate(model, *args, tokens=TOKENS, **options):
    flags = ["-n", 0, "-t", 1, "-ctk", "f32", "-ctv", "f32", *args]
    return quern(
        "generate", "-m", model, "--prompt-ids", ",".join(map(str, tokens)), *flags, **options
    )


def logits(model, scratch, *args, **options):
    generate(model, "--logits", scratch / "logits.npy", *args, **options)
    return np.load(scratch / "logits.npy")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = Checkpoint()
    folder = model.save(tmp_path_factory.mktemp("base"))
    quern("convert", folder, "-o", folder / "model.gguf")
    return model, folder / "model.gguf"


@pytest.mark.parametrize(
    "names, options",
    [
        (LAYERS, {"alpha": 8}),
        (LAYERS | TABLE | OUTPUT, {"rank": 33, "alpha": 16, "kind": "f16"}),
        (TABLE, {"rank": 1}),
        (OUTPUT, {"alpha": 0}),
        ({"blk.1.attn_k": LAYERS["blk.1.attn_k"]}, {"rank": 16}),
        ({"blk.0.ffn_up": LAYERS["blk.0.ffn_up"]}, {"rank": 7}),
    ],
)
def test_an_adapter_equals_merged_weights(base, names, options, tmp_path):
    model, path = base
    adapter = tmp_path / "adapter.gguf"
    expected = adapt(model, adapter, names, **options).logits(TOKENS)
    assert nmse(model.logits(TOKENS), expected) > 1e-3
    ours = logits(path, tmp_path, "--lora", adapter)
    assert nmse(ours, expected) < 1e-8
    assert np.array_equal(logits(path.parent, tmp_path, "--lora", adapter), ours)


def test_an_adapter_of_the_tokens_leaves_a_tied_output_alone(tmp_path):
    model = Checkpoint("qwen3", tie_word_embeddings=True)
    merged = adapt(model, tmp_path / "adapter.gguf", TABLE)
    merged.tensors["lm_head.weight"] = model.tensors["model.embed_tokens.weight"]
    ours = logits(model.save(tmp_path), tmp_path, "--lora", tmp_path / "adapter.gguf")
    assert nmse(ours, merged.logits(TOKENS)) < 1e-8


def test_several_adapters_add_up(base, tmp_path):
    model, path = base
    one, two, odd = (tmp_path / name for name in ["one.gguf", "two.gguf", "a,b:c.gguf"])
    merged = adapt(adapt(model, one, LAYERS | TABLE), two, LAYERS | TABLE, 6, 3, scale=-0.5)
    ours = logits(path, tmp_path, "--lora", one, "--lora-scaled", f"{two}:-0.5")
    assert nmse(ours, merged.logits(TOKENS)) < 1e-8
    odd.symlink_to(one)
    for flags in [
        ["--lora-scaled", f"{one}:1,{two}:-.5"],
        ["--lora", odd, "--lora-scaled", f"{two}:-0.5,{one}:0"],
        ["--lora-scaled", f"{odd}:1", "--lora-scaled", f"{two}:-0.5"],
    ]:
        assert np.array_equal(logits(path, tmp_path, *flags), ours)
    twice = adapt(model, one, LAYERS, scale=2).logits(TOKENS)
    assert nmse(logits(path, tmp_path, "--lora", f"{one},{one}"), twice) < 1e-8
    unscaled = logits(path, tmp_path, "--lora-scaled", f"{one}:0")
    assert np.array_equal(unscaled, logits(path, tmp_path))


def test_adapted_logits_keep_their_bits(base, tmp_path):
    model, small = base[0], tmp_path / "small.gguf"
    merged = adapt(model, tmp_path / "adapter.gguf", LAYERS | TABLE | OUTPUT, rank=5, kind="f16")
    quern("convert", base[1].parent, "-o", small, "--type", "q8_0")
    lora = ["--lora", tmp_path / "adapter.gguf"]
    expected = logits(small, tmp_path, *lora, "--isa", "scalar")
    assert nmse(expected.ravel(), merged.logits(TOKENS).ravel()) < 0.01
    for flags in [["-ub", 1], ["-t", 3, "-ub", 13], *(["--isa", isa] for isa in isas_present())]:
        assert np.array_equal(logits(small, tmp_path, *lora, *flags), expected)


def adapt_experts(model, path, rank=3):
    """The same for every expert of a Mixtral, and its router."""
    merged = adapt(model, path, {"blk.1.ffn_gate_inp": "model.layers.1.block_sparse_moe.gate"})
    (keys, tensors), rng = gguf_file.read(path), np.random.default_rng(2)
    for layer, (name, stored) in itertools.product(range(2), EXPERTS.items()):
        prefix = f"model.layers.{layer}.block_sparse_moe.experts"
        weights = [merged.tensors[f"{prefix}.{i}.{stored}.weight"] for i in range(4)]
        b, a = halves(np.shape(weights), rank, rng)
        for weight, change in zip(weights, b @ a, strict=True):
            weight += change
        tensors += both(f"blk.{layer}.ffn_{name}_exps.weight", a, b)
    gguf_file.write(path, keys, tensors)
    return merged


def test_each_expert_has_its_own_adapter(tmp_path):
    model, adapter = Checkpoint("mixtral"), tmp_path / "adapter.gguf"
    expected = adapt_experts(model, adapter).logits(TOKENS)
    assert nmse(model.logits(TOKENS), expected) > 1e-3
    ours = logits(model.save(tmp_path), tmp_path, "--lora", adapter)
    assert nmse(ours, expected) < 1e-8
    flags = ["--lora", adapter, "-ub", 1, "--isa", "scalar"]
    assert np.array_equal(logits(tmp_path, tmp_path, *flags), ours)


def adapt_file(model, scratch):
    """Converts any model, adapts every matrix that it multiplies by, and merges in the file."""
    paths = [scratch / f"{name}.gguf" for name in ["plain", "adapter", "merged"]]
    quern("convert", model.save(scratch), "-o", paths[0])
    (keys, tensors), pairs, rng = gguf_file.read(paths[0]), [], np.random.default_rng(1)
    for t in tensors:
        is_table = re.search(r"_embd|token_types|conv1d|conv\.conv|ssm_norm", t.name)
        is_table = is_table or re.search(r"lerp_fused|mix_first|blk\.0\.time_mix_v[12]", t.name)
        if len(t.dims) > 1 and t.name.endswith(".weight") and not is_table:
            b, a = halves(t.dims[::-1], 3, rng)
            t.data = (np.frombuffer(t.data, "<f4") + (b @ a).ravel()).astype("<f4").tobytes()
            pairs += both(t.name, a, b)
    gguf_file.write(paths[1], KEYS | {"general.architecture": keys["general.architecture"]}, pairs)
    gguf_file.write(paths[2], keys, tensors)
    return paths


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_family_takes_adapters(kind, tmp_path):
    plain, adapter, merged = adapt_file(Checkpoint(kind), tmp_path)
    expected = logits(merged, tmp_path)
    assert nmse(logits(plain, tmp_path, "--lora", adapter), expected) < 1e-7
    assert nmse(logits(plain, tmp_path), expected) > 1e-3


@pytest.mark.parametrize("kind", ["bert", *ENCODERS])
def test_encoders_take_adapters(kind, tmp_path):
    model = Encoder(labels=3) if kind == "bert" else ENCODERS[kind]()
    plain, adapter, merged = adapt_file(model, tmp_path)
    texts = [words(5), words(40)]
    expected = results(merged, texts)
    assert nmse(results(plain, texts, "--lora", adapter), expected) < 1e-7
    assert nmse(results(plain, texts), expected) > 1e-3


def test_every_tool_takes_adapters(tmp_path):
    plain, adapter, merged = adapt_file(Checkpoint(), tmp_path)
    text, out = tmp_path / "text.txt", tmp_path / "out.gguf"
    text.write_text(words(100))

    def run(tool, model, *args, **options):
        return quern(tool, "-m", model, "-t", 1, *args, **options)

    def result(tool, model, *args):
        return json.loads(run(tool, model, "--json", *args).stdout)

    # An adapter that reached a draft of another family would be refused.
    draft = Checkpoint("qwen3").save(tmp_path / "draft")
    greedy = ["-p", "the", "-n", 12, "--temp", 0, "--ignore-eos"]
    ours = result("speculative", plain, "--lora", adapter, "-md", draft, *greedy)["tokens"]
    assert ours == result("generate", merged, *greedy)["tokens"]
    assert ours != result("generate", plain, *greedy)["tokens"]

    chunks = ["-f", text, "-c", 32, "-ctk", "f32", "-ctv", "f32"]
    ours = result("perplexity", plain, "--lora", adapter, "--base", merged, *chunks)
    assert ours["kld_mean"] < 1e-6

    sums = []
    for model, *flags in [[plain, "--lora", adapter], [merged]]:
        run("imatrix", model, *flags, *chunks, "-o", out)
        sums.append({t.name: np.frombuffer(t.data, "<f4") for t in gguf_file.read(out)[1]})
    assert sums[0].keys() == sums[1].keys()
    assert all(np.allclose(sums[0][name], sums[1][name], rtol=1e-3) for name in sums[0])

    for tool, *flags in [["bench", "-p", 4, "-n", 0], ["batched-bench", "-npp", 4, "-ntg", 2]]:
        rows = result(tool, plain, *flags, "-r", 1, "--lora-scaled", f"{adapter}:0.5")
        assert rows[0]["lora"] == f"{adapter}:0.5"
        assert b"general.type" in run(tool, plain, *flags, "--lora", merged, status=1).stderr

    for tool, flag in [["perplexity", "--save-all-logits"], ["imatrix", "-o"]]:
        done = run(tool, plain, "--lora", adapter, *chunks, flag, adapter, status=1)
        assert b"same file" in done.stderr


def pair(name="blk.0.attn_v.weight", a=(4, 64), b=(32, 4), kind="f32"):
    return both(name, np.ones(a), np.ones(b), kind)


@pytest.mark.parametrize(
    "keys, tensors, message",
    [
        ({"general.type": "model"}, pair(), "general.type: is 'model'"),
        ({"general.type": None}, pair(), "general.type: the key is missing"),
        ({"adapter.type": "control_vector"}, pair(), "adapter.type: is 'control_vector'"),
        ({"general.architecture": "qwen2"}, pair(), "is 'qwen2', but an adapter for this model"),
        ({"adapter.lora.alpha": "8"}, pair(), "adapter.lora.alpha"),
        ({"adapter.lora.alpha": float("nan")}, pair(), "adapter.lora.alpha"),
        ({"adapter.alora.invocation_tokens": [1, 2]}, pair(), "invocation_tokens"),
        ({"adapter.lora.use_rslora": True}, pair(), "adapter.lora.use_rslora"),
        ({"prism.hadamard.block_size": 128}, pair(), "prism.hadamard.block_size"),
        ({}, [], "holds no .lora_a"),
        ({}, pair()[:1], "attn_v.weight.lora_a: its .lora_b is missing"),
        ({}, pair()[1:], "attn_v.weight.lora_b: its .lora_a is missing"),
        ({}, [*pair(), tensor("output.weight", np.ones(2))], "output.weight: ends in neither"),
        ({}, pair("blk.2.attn_v.weight"), "blk.2.attn_v.weight.lora_a: the model has no such"),
        (
            {},
            pair(a=(4, 32)),
            "lora_a: the shape is [32, 4], but the model's settings need [64, 4]",
        ),
        ({}, pair(a=(5, 64)), "lora_a: the shape is [64, 5]"),
        ({}, pair(b=(64, 4)), "lora_b: the shape is [4, 64]"),
        ({}, pair(a=(2, 4, 64), b=(2, 32, 4)), "lora_a: the shape is [64, 4, 2]"),
        ({}, pair(b=(1, 4097)), "a rank of 4097"),
        ({}, pair("token_embd.weight", b=(288, 4)), "need [4, 288]"),
        ({}, pair(kind="i8"), "cannot have type i8"),
        ({}, pair("output_norm.weight", b=(1, 4)), "the weight cannot be adapted"),
    ],
)
def test_faulty_adapters_are_refused_by_name(base, keys, tensors, message, tmp_path):
    keys = KEYS | {"general.architecture": "llama"} | keys
    keys = {name: value for name, value in keys.items() if value is not None}
    path = gguf_file.write(tmp_path / "bad.gguf", keys, tensors)
    error = generate(base[1], "--lora", path, status=1).stderr.decode()
    assert f"{path}: " in error and message in error


def test_norms_in_an_adapter_are_skipped(base, tmp_path):
    keys, found = KEYS | {"general.architecture": "llama"}, []
    for more in [[], [tensor("blk.0.attn_norm.weight", np.ones(64))]]:
        path = gguf_file.write(tmp_path / "adapter.gguf", keys, pair() + more)
        found.append(logits(base[1], tmp_path, "--lora", path))
    assert np.array_equal(*found)


def test_notes_in_an_adapter_change_nothing(base, tmp_path):
    notes = {"adapter.lora.task_name": "a", "adapter.lora.prompt_prefix": "b", "maker.name": "c"}
    notes |= {"llama.attention.head_count": 4, "adapter.alora.invocation_tokens": ("u32", [])}
    keys, found = KEYS | {"general.architecture": "llama"}, []
    for more in [{}, notes]:
        path = gguf_file.write(tmp_path / "adapter.gguf", keys | more, pair())
        found.append(logits(base[1], tmp_path, "--lora", path))
    assert np.array_equal(*found)


def test_misused_files_and_flags(base, tmp_path):
    adapter = tmp_path / "adapter.gguf"
    adapt(base[0], adapter, LAYERS)
    whole = adapter.read_bytes()
    for model, flags, message in [
        (adapter, [], b"not a model"),
        (base[1], ["--lora", tmp_path / "absent"], b"No such file"),
        (base[1], ["--lora", base[1].parent / "model.safetensors"], b"safetensors"),
        (base[1], ["--lora", adapter, "--logits", adapter], b"same file"),
    ]:
        assert message in generate(model, *flags, status=1).stderr
    assert adapter.read_bytes() == whole
    adapter.write_bytes(whole[:-100])
    assert b"incomplete" in generate(base[1], "--lora", adapter, status=1).stderr
    for flags in [[adapter], [adapter, 0.5], [f"{adapter}:x"], [f"{adapter}:inf"], [":1"]]:
        generate(base[1], "--lora-scaled", *flags, status=2)
    generate(base[1], "--lora", f"{adapter},", status=2)
    generate(base[1], "--lora", ",".join("a" * 65), status=2)


def test_llama_cpp_applies_adapters_alike(base, tmp_path):
    model, path = base
    one, two = tmp_path / "one.gguf", tmp_path / "two.gguf"
    adapt(model, one, LAYERS | TABLE | OUTPUT, alpha=6)
    adapt(model, two, LAYERS, rank=8)
    flags = ["--lora", one, "--lora-scaled", f"{two}:0.5"]
    (tokens,), theirs = llama_logits(path, tmp_path, 128, 1, "f32", *flags)
    assert divergence(logits(path, tmp_path, *flags, tokens=tokens)[64:-1], theirs) < 1e-5
    assert divergence(logits(path, tmp_path, tokens=tokens)[64:-1], theirs) > 1e-2


def test_llama_cpp_applies_adapters_of_experts_alike(tmp_path):
    model, path, adapter = Checkpoint("mixtral"), tmp_path / "model.gguf", tmp_path / "adapter.gguf"
    adapt_experts(model, adapter)
    quern("convert", model.save(tmp_path), "-o", path)
    (tokens,), theirs = llama_logits(path, tmp_path, 128, 1, "f32", "--lora", adapter)
    assert (
        divergence(logits(path, tmp_path, "--lora", adapter, tokens=tokens)[64:-1], theirs) < 1e-5
    )
