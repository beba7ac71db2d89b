"""Every family against transformers, and our files and results against llama.cpp's.

Run pytest with -rP to see the measured figures. QUERN_TEST_FULL=1 compares every quantized type on
the real model, which takes minutes; otherwise it gets Q4_K_M alone, on a short text.
"""

import functools
import json
import os
import runpy
import shutil
import subprocess

import numpy as np
import pytest
from checkpoint import Checkpoint, nmse, quern_logits
from conftest import FULL, ROOT, need_data, need_model, need_module, need_program, quern
from families import VARIANTS, variants_for
from family import DEFAULTS, IMATRIX, QUANTIZED
from quant_files import llama_plan, planned, read_imatrix

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PRESETS = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Gives a variant's folder, with its conversion in model.gguf."""
    need_module("torch").set_num_threads(1)
    need_module("transformers")
    script = runpy.run_path(ROOT / "scripts" / "tiny-model")

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        script["save"](folder, name)
        # llama.cpp looks for Phi-3's own tokens in any model that is named so.
        quern("convert", folder, "-o", folder / "model.gguf", "--no-card")
        return folder

    return make


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Gives a real model's F32 file."""
    folder = tmp_path_factory.mktemp("real")

    @functools.cache
    def convert(repo):
        path = folder / (repo.split("/")[1] + ".gguf")
        quern("convert", need_model(repo), "-o", path, "--type", "f32")
        return path

    yield convert
    for path in folder.iterdir():
        path.unlink()


def english(size):
    return need_data("wikitext-2-test.txt").read_text()[:size]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(base, other):
    """Mean KL divergence of rows of logits, both cut off as in llama.cpp's files."""
    p, q = (log_softmax(np.maximum(x, x.max(-1, keepdims=True) - 16)) for x in (base, other))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def llama_cpp(program, *args):
    done = subprocess.run([need_program(program), *map(str, args)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def llama_logits(model, scratch, length, chunks, cache, *more):
    """The chunks' tokens, and llama.cpp's logits (up to a constant) in the half that it scores."""
    text, out = scratch / "text.txt", scratch / "logits.bin"
    text.write_text(english(12 * length * chunks))
    flags = ["-c", length, "-b", length, "--chunks", chunks, "-ctk", cache, "-ctv", cache]
    flags += ["-t", 1, "--no-warmup", "-fa", "off", *more]
    llama_cpp("llama-perplexity", "-m", model, "-f", text, "--save-all-logits", out, *flags)
    data = out.read_bytes()
    out.unlink()
    vocab = np.frombuffer(data, "<i4", 3, 8)[1]
    tokens = np.frombuffer(data, "<i4", chunks * length, 20)
    row = np.dtype([("scale", "<f4"), ("floor", "<f4"), ("codes", "<u2", vocab + vocab % 2)])
    rows = np.frombuffer(data, row, offset=20 + tokens.nbytes)
    return tokens.reshape(chunks, length), rows["scale"][:, None] * rows["codes"][:, :vocab]


def scored_logits(model, chunks, scratch, cache):
    half = slice(chunks.shape[1] // 2, -1)
    return np.concatenate([quern_logits(model, ids, scratch, cache)[half] for ids in chunks])


def in_floats(folder, scratch):
    """A variant's file with any MXFP4 widened, since a quantized product rounds its inputs."""
    if "mxfp4" not in folder.name:
        return folder / "model.gguf"
    quern("quantize", "--allow-requantize", folder / "model.gguf", scratch / "wide.gguf", "F32")
    return scratch / "wide.gguf"


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
BY_TURNS = {"sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]}


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("mistral", BY_TURNS),
        ("mixtral", BY_TURNS),
        ("phi3", BY_TURNS | {"pad_token_id": 0}),
        ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 64}),
        ("gemma3_text", {"rope_scaling": YARN, "original_max_position_embeddings": 64}),
        ("gemma3_text", {"rope_scaling": YARN | {"truncate": False}}),
        ("gemma4_text", {"rope_local_base_freq": 33.0, "vocab_size_per_layer_input": 288}),
        ("gemma4_text", {"num_experts_per_tok": 1, "vocab_size_per_layer_input": 288}),
    ],
)
def test_keys_that_only_some_model_types_read(kind, settings, tmp_path):
    torch, model = need_module("torch"), Checkpoint(kind)
    model.config |= settings
    folder, tokens = model.save(tmp_path / "model"), list(range(3, 280, 5))
    oracle = need_module("transformers").AutoModelForCausalLM.from_pretrained(folder)
    reference = oracle(torch.tensor([tokens])).logits[0].detach().numpy()
    assert nmse(quern_logits(folder, tokens, tmp_path), reference) < 1e-6


@pytest.mark.parametrize("name", VARIANTS)
def test_tiny_models_match_transformers(tiny, name, tmp_path):
    reference = np.load(tiny(name) / "reference.npz")
    assert len(reference["tokens"]) == 600
    logits = quern_logits(in_floats(tiny(name), tmp_path), reference["tokens"], tmp_path)
    error = nmse(logits, reference["logits"])
    print(f"{name}: NMSE {error:.1e}")
    assert error < 1e-6


@pytest.mark.parametrize("name", variants_for(DEFAULTS))
def test_keys_left_out_get_the_defaults_of_transformers(tiny, name, tmp_path):
    folder = shutil.copytree(tiny(name), tmp_path / tiny(name).name, copy_function=os.symlink)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    defaults = need_module("transformers").AutoConfig.for_model(text["model_type"]).to_dict()
    needless = {key for key in text if text[key] == defaults.get(key, ...)} - {"model_type"}
    assert len(needless) > 3
    for key in needless:
        del text[key]
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config))
    again = quern("convert", folder, "-o", "-", "--no-card").stdout
    assert again == (folder / "model.gguf").read_bytes()


# At a few positions GPT-2 magnifies rounding: transformers in float32 is 2e-7 from itself in
# float64 there, so it cannot vouch for less.
@pytest.mark.parametrize("repo, worst_limit", [(SMOL, 1e-8), (GPT2, 1e-5)])
def test_real_models_match_transformers(real, repo, worst_limit, tmp_path):
    torch, transformers = need_module("torch"), need_module("transformers")
    folder = need_model(repo)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(english(3500))["input_ids"][:600]
    assert len(tokens) == 600
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        reference = model(torch.tensor([tokens])).logits[0].numpy()
    logits = quern_logits(real(repo), tokens, tmp_path)
    overall, worst = nmse(logits.ravel(), reference.ravel()), nmse(logits, reference)
    print(f"{repo}: NMSE {overall:.1e}, {worst:.1e} at the worst position")
    assert overall < 1e-8 and worst < worst_limit


def llama_cpp_version():
    return subprocess.run(
        [need_program("llama-perplexity"), "--version"], capture_output=True
    ).stderr


def distance_from_llama_cpp(model, scratch, length):
    chunks, theirs = llama_logits(model, scratch, length, 1, "f32")
    return divergence(scored_logits(model, chunks, scratch, "f32"), theirs)


@pytest.mark.parametrize("name", VARIANTS)
def test_llama_cpp_runs_our_tiny_files(tiny, name, tmp_path):
    if name.startswith("mamba2") and b"(3c585b3)" in llama_cpp_version():
        pytest.skip("this llama.cpp leaves the heads out of ssm_in, and so loads no Mamba-2")
    distance = distance_from_llama_cpp(in_floats(tiny(name), tmp_path), tmp_path, 256)
    print(f"{name}: KL divergence {distance:.1e}")
    assert np.isfinite(distance) if VARIANTS[name].beyond_llama_cpp else distance < 1e-5


@pytest.mark.parametrize("repo", [SMOL, GPT2])
def test_llama_cpp_runs_our_real_files(real, repo, tmp_path):
    distance = distance_from_llama_cpp(real(repo), tmp_path, 32)
    print(f"{repo}: KL divergence {distance:.1e}")
    assert distance < 1e-5


def has_blas():
    program = need_program("llama-perplexity")
    return b"ggml-blas" in subprocess.run(["ldd", program], capture_output=True).stdout


def compare_quantized(model, preset, scratch, length, n_chunks):
    """On one file from llama-quantize, how far each program lands from the F32 model."""
    small = scratch / "small.gguf"
    llama_cpp("llama-quantize", model, small, preset, 2)
    # From 32 rows up, a llama.cpp built with BLAS expands the weights to F32 and leaves its
    # quantized arithmetic unused. docs/models.md has the figures for that path too.
    chunks, theirs = llama_logits(
        small, scratch, length, n_chunks, "f16", *["-ub", 16] * has_blas()
    )
    base = scored_logits(model, chunks, scratch, "f32")
    ours = divergence(base, scored_logits(small, chunks, scratch, "f16"))
    small.unlink()
    limit = divergence(base, theirs)
    print(f"{preset}: quern {ours:.5f}, llama.cpp {limit:.5f}, ratio {ours / limit:.3f}")
    assert 0 < ours <= 1.1 * limit


@pytest.mark.parametrize("preset", PRESETS)
def test_quantized_tiny_files_lose_no_more_than_in_llama_cpp(tiny, preset, tmp_path):
    compare_quantized(tiny("qwen3") / "model.gguf", preset, tmp_path, 256, 8)


@pytest.mark.parametrize("preset", PRESETS if FULL else ["Q4_K_M"])
def test_quantized_real_files_lose_no_more_than_in_llama_cpp(real, preset, tmp_path):
    compare_quantized(real(GPT2), preset, tmp_path, *((256, 6) if FULL else (48, 1)))


@pytest.mark.parametrize("type_name", ["f16", "bf16", "q8_0"])
@pytest.mark.parametrize("name", ["llama-llama3", "gpt2"])
def test_llama_cpp_runs_every_converted_type(tiny, name, type_name, tmp_path):
    out = tmp_path / "out.gguf"
    quern("convert", tiny(name), "-o", out, "--type", type_name, "--no-card")
    chunks, theirs = llama_logits(out, tmp_path, 128, 1, "f32")
    base = scored_logits(tiny(name) / "model.gguf", chunks, tmp_path, "f32")
    distance = divergence(base, theirs)
    print(f"{name} {type_name}: KL divergence {distance:.1e}")
    assert distance < 0.1


@pytest.mark.parametrize("name", variants_for(QUANTIZED))
def test_llama_cpp_agrees_on_each_family_quantized(tiny, name, tmp_path):
    """The programs round activations differently, but far less than quantizing rounds weights."""
    small = tiny(name) / "model.gguf"
    if "mxfp4" not in name:
        quern("quantize", small, small := tmp_path / "small.gguf", "Q4_K_M")
    chunks, theirs = llama_logits(small, tmp_path, 256, 1, "f32")
    ours = scored_logits(small, chunks, tmp_path, "f32")
    base = scored_logits(in_floats(tiny(name), tmp_path), chunks, tmp_path, "f32")
    lost, their_loss = divergence(base, ours), divergence(base, theirs)
    print(f"{name}: quern {lost:.5f}, llama.cpp {their_loss:.5f}")
    assert 0 < lost <= 1.1 * their_loss and divergence(ours, theirs) < lost / 4


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_gemma_tokenizers_agree_in_all_three_programs(tiny, name, tmp_path):
    text = "  the thin\n\n\n<|channel>caf\u00e9 in\n" + english(300)
    (tmp_path / "text").write_text(text)
    flags = ["-m", tiny(name) / "model.gguf", "--ids", "-f", tmp_path / "text"]
    reference = need_module("tokenizers").Tokenizer.from_file(str(tiny(name) / "tokenizer.json"))
    assert json.loads(quern("tokenize", *flags).stdout) == reference.encode(text).ids
    assert json.loads(llama_cpp("llama-tokenize", *flags)) == reference.encode(text).ids


@pytest.mark.parametrize("name", variants_for(IMATRIX))
def test_families_are_quantized_as_by_llama_cpp(tiny, name, tmp_path):
    model, text = tiny(name) / "model.gguf", tmp_path / "text"
    text.write_text(" ".join(f"the {i**5:x} thing" for i in range(20)))
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    flags = ["-m", model, "-f", text, "-c", 48, "--chunks", 1, "-t", 1, "--no-ppl"]
    flags += ["-ctk", "f32", "-ctv", "f32"]
    quern("imatrix", *flags, "-o", ours)
    llama_cpp("llama-imatrix", *flags, "-fa", "off", "-o", theirs)
    a, b = read_imatrix(ours), read_imatrix(theirs)
    assert sorted(a) == sorted(b)
    for entry, (sums, counts) in b.items():
        # Routers are never quantized, and quern may scale their outputs instead of their inputs.
        if not VARIANTS[name].beyond_llama_cpp and "gate_inp" not in entry:
            # llama.cpp's GELU is in half precision, so a near tie may send one row elsewhere.
            moved, same = a[entry][1] - counts, (a[entry][1] == counts)[:, 0]
            assert moved.sum() == 0 and abs(moved).sum() <= 2 * ("gemma" in name), entry
            assert np.linalg.norm((a[entry][0] - sums)[same]) < 0.01 * np.linalg.norm(sums), entry
    for preset in ["Q4_K_M", "Q3_K_M", "IQ3_XXS"] + ["MXFP4_MOE"] * (name != "mamba"):
        expected = llama_plan(model, preset, "--imatrix", ours)
        assert planned(model, preset, "--imatrix", theirs) == expected, preset
