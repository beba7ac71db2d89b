"""The decoders, encoders and presets against the gguf package and llama.cpp."""

import json
import os

import numpy as np
import pytest
from conftest import need_data, need_model, need_module, quern
from gguf_file import TYPES
from quant_files import (
    MIXED_ROWS,
    WRITABLE,
    Tensor,
    dequantized,
    llama,
    llama_keys,
    llama_plan,
    planned,
    random_means,
    read_gguf,
    read_imatrix,
    tiny_llama,
    write_gguf,
    write_imatrix,
)

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], "f4")


# Decoders. The types that the gguf package lacks are read here, a row of `blocks` to a block.


def read_mxfp4(blocks):
    codes = np.hstack([blocks[:, 1:] & 15, blocks[:, 1:] >> 4])
    return np.ldexp(FP4[codes], blocks[:, :1].astype("i4") - 127)


def read_nvfp4(blocks):
    exponent, fraction = (blocks[:, :4] >> 3 & 15).astype("i4"), blocks[:, :4] & 7
    scale = np.where(exponent, (1 + fraction / 8) * 2.0 ** (exponent - 7), fraction / 512)
    scale[blocks[:, :4] == 0x7F] = 0
    qs = blocks[:, 4:].reshape(-1, 4, 8)
    return scale[:, :, None] * FP4[np.concatenate([qs & 15, qs >> 4], axis=2)]


def read_bits(blocks, width):
    codes = blocks[:, 2:, None] >> np.arange(0, 8, width) & (2**width - 1)
    return blocks[:, :2].copy().view("f2")[:, :, None].astype("f4") * (codes * (3 - width) - 1)


READERS = {
    "mxfp4": read_mxfp4,
    "nvfp4": read_nvfp4,
    "q1_0": lambda blocks: read_bits(blocks, 1),
    "q2_0": lambda blocks: read_bits(blocks, 2),
}


def reference_decode(kind, data):
    number, values, size = TYPES[kind]
    blocks = np.frombuffer(data, "u1").reshape(-1, size)
    with np.errstate(all="ignore"):
        if kind in READERS:
            return READERS[kind](blocks).astype("f4").reshape(-1, values)
        gguf = need_module("gguf")
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType(number))


@pytest.mark.parametrize("kind", [kind for kind in TYPES if kind != "i8"])
def test_random_blocks_decode_exactly(tmp_path, kind):
    blocks = np.random.default_rng(2).integers(0, 256, (3000, TYPES[kind][2]), "u1")
    expected = reference_decode(kind, blocks.tobytes())
    finite = np.isfinite(expected).all(axis=1)
    assert finite.sum() > 2500
    tensor = Tensor(kind, expected[finite].shape, blocks[finite].tobytes())
    decoded = dequantized(write_gguf(tmp_path / "in.gguf", {}, {"a.weight": tensor}))
    assert np.array_equal(decoded["a.weight"], expected[finite])


# Presets

SPLIT = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()
FUSED = "attn_qkv attn_output ffn_up ffn_down".split()
EXPERTS = SPLIT[:4] + "ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps".split()

# family, layers, row length, heads to a KV head, experts, a layer's matrices, the other matrices
OUTLINES = {
    "grouped": ("llama", 32, 256, 4, 0, SPLIT, ["token_embd", "output"]),
    "tied and ragged": ("llama", 30, 384, 2, 0, SPLIT, ["token_embd"]),
    "70b": ("llama", 80, 256, 8, 0, SPLIT, ["token_embd", "output"]),
    "8 experts": ("llama", 17, 256, 1, 8, EXPERTS, ["token_embd", "output"]),
    "4 experts": ("llama", 9, 256, 1, 4, EXPERTS, ["token_embd"]),
    "shared experts": ("llama", 24, 256, 1, 16, [*EXPERTS, "ffn_down_shexp"], ["token_embd"]),
    "fused": ("gpt2", 12, 256, 1, 0, FUSED, ["token_embd", "position_embd"]),
    "falcon": ("falcon", 32, 256, 8, 0, FUSED, ["token_embd", "output"]),
}


def write_outline(path, family, layers, row, grouping, experts, matrices, others):
    """A model's keys and tensor names, with two rows to a matrix."""
    keys = llama_keys(family, layers, row, row, 8, 8 // grouping)
    if experts:
        keys |= {f"{family}.expert_count": experts, f"{family}.expert_used_count": 2}
    # In the order of the text, as checkpoints are: layer 10 comes before layer 2.
    names = sorted(others + [f"blk.{i}.{name}" for i in range(layers) for name in matrices])
    shapes = {name: (2, 2, row) if "exps" in name else (2, row) for name in names}
    tensors = {f"{name}.weight": Tensor("f32", shape, b"") for name, shape in shapes.items()}
    return write_gguf(path, keys, tensors)


@pytest.mark.parametrize("outline", OUTLINES)
def test_presets_choose_as_llama_quantize_does(tmp_path, outline):
    path = write_outline(tmp_path / "in.gguf", *OUTLINES[outline])
    # llama-quantize has no NVFP4, and ours is older than Q2_0, which has the ternary types' rules.
    for preset in [name for name in WRITABLE if name not in ["NVFP4", "Q2_0", "IQ1_M", "IQ1_S"]]:
        assert planned(path, preset) == llama_plan(path, preset), preset
    flag = ["--imatrix", write_imatrix(tmp_path / "m.gguf", random_means(path))]
    for preset in ["Q4_0", "Q5_0", "Q4_K_M", "IQ4_NL", "IQ4_XS", "IQ3_XXS", "IQ2_M", "IQ1_M"]:
        assert planned(path, preset, *flag) == llama_plan(path, preset, *flag), preset


# The weights in each matrix of quern-bench's qwen3-moe, which has 4 layers and 128 experts.
MOE_WEIGHTS = {
    **dict.fromkeys(["token_embd", "output"], 16384 * 2048),
    **dict.fromkeys(["attn_q", "attn_output"], 4096 * 2048),
    **dict.fromkeys(["attn_k", "attn_v"], 512 * 2048),
    **dict.fromkeys(["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"], 128 * 768 * 2048),
    "ffn_gate_inp": 128 * 2048,
}
MOE_NORM_BYTES = 4 * (2048 + 4 * 2 * (2048 + 128))


@pytest.mark.parametrize("preset", ["TQ1_0", "IQ1_S"])
def test_a_bench_s_shapes_have_llama_quantize_s_size(tmp_path, preset):
    outline = ("qwen3moe", 4, 256, 8, 128, EXPERTS, ["token_embd", "output"])
    size = MOE_NORM_BYTES
    for name, kind in llama_plan(write_outline(tmp_path / "in.gguf", *outline), preset).items():
        _, block_values, block_bytes = TYPES[kind]
        size += MOE_WEIGHTS[name.split(".")[-2]] // block_values * block_bytes
    flags = f"--shape qwen3-moe --type {preset} -p 0 -n 1 -r 1 --no-warmup -t 1 --json".split()
    (row,) = json.loads(quern("bench", *flags).stdout)
    assert row["model_size"] == size


@pytest.mark.parametrize("outline", ["grouped", "4 experts"])
@pytest.mark.parametrize(
    "options",
    [
        "--pure",
        "--leave-output-tensor --token-embedding-type q5_0",
        "--output-tensor-type q4_1",
        r"--tensor-type [1-3]\.attn_v=q5_k --tensor-type attn=q8_0",
    ],
)
def test_options_choose_as_llama_quantize_does(tmp_path, outline, options):
    path = write_outline(tmp_path / "in.gguf", *OUTLINES[outline])
    assert planned(path, "Q4_K_M", *options.split()) == llama_plan(path, "Q4_K_M", *options.split())


# Encoders


# llama-quantize needs an importance matrix for the last six, and a long time for the last five.
ENCODED = """q8_0 q6_K q5_K q5_1 q5_0 q4_K q4_1 q4_0 iq4_nl iq4_xs mxfp4 nvfp4 q3_K iq3_s q2_K tq2_0
tq1_0 q1_0 iq3_xxs iq2_s iq2_xs iq2_xxs iq1_m iq1_s""".split()
COMPARED = {False: ENCODED[:-6], True: ENCODED if os.getenv("QUERN_TEST_FULL") else ENCODED[:-5]}

# A sample is some rows of 256 weights from each of several matrices, and their columns' importance.


def random_samples(_folder):
    rng, shape = np.random.default_rng(3), (8, 8, 256)
    weights = {
        "normal": rng.normal(0, 0.02, shape),
        "uniform": rng.uniform(-1, 1, shape),
        "heavy": rng.standard_t(3, shape),
        "skewed": rng.normal(1, 1, shape),
        "positive": rng.uniform(0.5, 1, shape),
        "negative": -rng.lognormal(0, 1, shape),
        "sparse": rng.normal(0, 1, shape) * (rng.random(shape) < 0.1),
        "tiny": rng.normal(0, 1e-4, shape),
        "columns": rng.normal(0, 1, shape) * rng.lognormal(0, 1, 256),
    }
    return {name: (x, rng.lognormal(0, 1, (8, 256))) for name, x in weights.items()}


def real_samples(folder):
    samples = {}
    for repo, n_rows in {
        "HuggingFaceTB/SmolLM2-135M-Instruct": 2,
        "openai-community/gpt2": 8,
    }.items():
        model, imatrix = folder / "model.gguf", folder / "real.gguf"
        quern("convert", need_model(repo), "-o", model, "--type", "f16")
        text = need_data("wikitext-2-valid.txt").read_bytes()[:4000]
        quern("imatrix", "-m", model, *"-f - -c 256 --chunks 1 -o".split(), imatrix, stdin=text)
        tensors, weights, importance = read_gguf(model)[1], [], []
        for name, (sums, _) in read_imatrix(imatrix).items():
            matrix = np.frombuffer(tensors[name].data, "f2").reshape(tensors[name].shape)
            weights.append(matrix[:: len(matrix) // n_rows, 256:512][:n_rows].astype("f4"))
            # So that each matrix counts the same.
            importance.append(sums[0, 256:512] / (sums[0, 256:512] * weights[-1] ** 2).sum())
        samples[repo.split("/")[1]] = np.array(weights), np.array(importance)
    return samples


def error_ratios(folder, samples, weighted):
    """Our squared error over llama-quantize's, for each type and sample."""
    kinds = COMPARED[weighted]
    names = {(kind, s): f"blk.0.{s}.{kind.lower()}.weight" for kind in kinds for s in samples}
    tensors = {name: samples[s][0].astype("f4") for (_, s), name in names.items()}
    source = write_gguf(folder / "in.gguf", llama_keys("llama", 1, 256, 256, 8, 8), tensors)
    flags = [word for kind in kinds for word in ("--tensor-type", rf"\.{kind}\.={kind}")]
    means = {name: samples[s][1] ** weighted for (_, s), name in names.items()}
    flags += ["--imatrix", write_imatrix(folder / "m.gguf", means)] * weighted
    quern("quantize", *flags, source, folder / "ours.gguf", "Q8_0")
    llama("quantize", *flags, source, folder / "theirs.gguf", "Q8_0", 1)
    ours, theirs = (read_gguf(folder / f"{side}.gguf")[1] for side in ("ours", "theirs"))

    def error(stored, kind, name):
        assert stored[name].type == kind
        decoded = reference_decode(kind, stored[name].data).reshape(tensors[name].shape)
        return (np.square(decoded - tensors[name], dtype="f8") * means[name][:, None]).sum()

    return {
        kind: [
            error(ours, kind, names[kind, s]) / error(theirs, kind, names[kind, s]) for s in samples
        ]
        for kind in kinds
    }


@pytest.mark.parametrize("make_samples", [random_samples, real_samples])
def test_our_error_is_no_higher(tmp_path, make_samples):
    samples, worst = make_samples(tmp_path), 0
    for weighted in (False, True):
        print("\nweighted:" if weighted else "\nplain:", *samples)
        for kind, row in error_ratios(tmp_path, samples, weighted).items():
            print(f"{kind:8}", *(f"{ratio:.2f}" for ratio in row))
            worst = max(worst, *row)
    assert worst <= 1


@pytest.mark.parametrize("preset", ["F16", "BF16"])
def test_halves_round_as_llama_quantize_does(tmp_path, preset):
    source = tiny_llama(tmp_path / "in.gguf")
    quern("quantize", source, tmp_path / "ours.gguf", preset)
    llama("quantize", source, tmp_path / "theirs.gguf", preset, 1)
    assert read_gguf(tmp_path / "ours.gguf") == read_gguf(tmp_path / "theirs.gguf")


# Exchange


@pytest.mark.parametrize("sizes", [{}, MIXED_ROWS])
def test_llama_cpp_runs_every_type(tmp_path, sizes):
    """Two files share the types out among their matrices, and others have whole presets."""
    source = tiny_llama(tmp_path / "in.gguf", **sizes)
    names, kinds = list(random_means(source)), [*ENCODED, "bf16", "f16"]
    choices = [["Q4_K_M"], ["IQ3_XXS"]]
    imatrix = write_imatrix(tmp_path / "m.gguf", random_means(source))
    for some in (kinds[::2], kinds[1::2]):
        flags = [f"--tensor-type={name}={kind}" for name, kind in zip(names, some, strict=False)]
        choices.append([*flags, "--imatrix", imatrix, "Q8_0"])
    files = [str(tmp_path / f"{i}.gguf") for i in range(len(choices))]
    for path, choice in zip(files, choices, strict=True):
        quern("quantize", source, path, *choice)
    done = llama("bench", "-m", ",".join(files), *"-p 4 -n 0 -r 1 -t 1 -o json".split())
    assert [row["model_filename"] for row in json.loads(done.stdout)] == files


def test_llama_cpp_talks_sense_from_a_quantized_checkpoint(tmp_path):
    out = tmp_path / "out.gguf"
    quern("quantize", need_model("HuggingFaceTB/SmolLM2-135M-Instruct"), out, "Q4_K_M")
    flags = "-n 3 -c 64 -t 1 --temp 0 -no-cnv --no-warmup".split()
    assert (
        "Paris" in llama("completion", "-m", out, "-p", "The capital of France is", *flags).stdout
    )
