"""Small models and importance matrices for the quantizer's tests, as numpy arrays."""

import json
import re
import struct
import subprocess
from typing import NamedTuple

import gguf_file
import numpy as np
from conftest import need_program, quern

WRITABLE = """F32 F16 BF16 Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS
MXFP4_MOE Q3_K_L Q3_K_M Q3_K_S IQ3_M IQ3_S IQ3_XS IQ3_XXS Q2_K Q2_K_S IQ2_M IQ2_S IQ2_XS
IQ2_XXS NVFP4 Q2_0 TQ2_0 TQ1_0 IQ1_M IQ1_S Q1_0""".split()
MIXED_ROWS = {"width": 288, "hidden": 512}


class Tensor(NamedTuple):
    type: str
    shape: tuple  # as numpy has it: the contiguous axis last
    data: bytes


def write_gguf(path, keys, tensors):
    """Takes arrays or Tensors. A Tensor's missing bytes become a hole in the file."""
    records, end = [], 0
    for name, t in tensors.items():
        if not isinstance(t, Tensor):
            t = Tensor(f"f{8 * t.itemsize}", t.shape, t.tobytes())
        records.append(gguf_file.Tensor(name, t.shape[::-1], t.type, t.data, end))
        end -= -gguf_file.size_of(t.type, t.shape) // 32 * 32
    with open(path, "wb") as file:
        start = file.write(gguf_file.header(keys, records))
        start += -start % 32
        for record in records:
            file.seek(start + record.offset)
            file.write(record.data)
        file.truncate(start + end)
    return path


def read_gguf(path):
    """Its keys' bare values, and its Tensors."""
    keys, tensors = gguf_file.read(path)
    return (
        {name: x.decode() if isinstance(x, bytes) else x for name, (_, x) in keys.items()},
        {t.name: Tensor(t.type, tuple(t.dims[::-1]), t.data) for t in tensors},
    )


def with_prediction_block(model, path):
    """A copy with a last block that predicts further tokens, as llama.cpp's converter writes it."""
    keys, family = gguf_file.read(model)[0], read_gguf(model)[0]["general.architecture"]
    tensors, n = read_gguf(model)[1], keys[f"{family}.block_count"][1]
    keys |= {f"{family}.block_count": n + 1, f"{family}.nextn_predict_layers": 1}
    last, block = f"blk.{n - 1}.", f"blk.{n}."
    tensors |= {name.replace(last, block): t for name, t in tensors.items() if last in name}
    width = tensors["token_embd.weight"].shape[1]
    joiner = np.random.default_rng(3).normal(0, 0.05, (width, 2 * width)).astype("f4")
    return write_gguf(path, keys, tensors | {f"{block}nextn.eh_proj.weight": joiner})


def write_imatrix(path, means, count=512):
    """`means` has a row for each expert. A path that ends in .dat gets the old format."""
    means = {name: np.atleast_2d(x).astype("f4") for name, x in means.items()}
    if path.suffix == ".dat":
        parts = [struct.pack("<i", len(means))]
        for name, x in means.items():
            parts += [struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 2, x.size)]
            parts += [(2 * x).tobytes()]
        path.write_bytes(b"".join(parts) + struct.pack("<ii4s", 2, 4, b"text"))
        return path
    keys = {"general.type": "imatrix", "imatrix.datasets": ["text"]}
    keys |= {"imatrix.chunk_count": 1, "imatrix.chunk_size": count}
    tensors = {f"{name}.in_sum2": x * count for name, x in means.items()}
    tensors |= {f"{name}.counts": np.full((len(x), 1), count, "f4") for name, x in means.items()}
    return write_gguf(path, keys, tensors)


def read_imatrix(path):
    """Each entry's sums and counts, with a row for each expert."""
    tensors = {name: np.frombuffer(t.data, "f4") for name, t in read_gguf(path)[1].items()}
    counts = {name[:-7]: x[:, None] for name, x in tensors.items() if name.endswith(".counts")}
    return {name: (tensors[f"{name}.in_sum2"].reshape(len(x), -1), x) for name, x in counts.items()}


def random_means(path):
    """Importance for every matrix in a model's layers."""
    rng = np.random.default_rng(4)
    return {
        name: rng.lognormal(0, 1.5, (*t.shape[:-2], t.shape[-1])).astype("f4")
        for name, t in read_gguf(path)[1].items()
        if name.startswith("blk.") and len(t.shape) > 1
    }


def llama(program, *args):
    done = subprocess.run(
        [need_program(f"llama-{program}"), *map(str, args)],
        capture_output=True,
        text=True,
        errors="replace",
        stdin=subprocess.DEVNULL,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done


def llama_plan(path, preset, *options):
    log = llama("quantize", "--dry-run", *options, path, preset).stderr
    rows = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .*type = +(\w+), size.*?(?:\((\w+)\))?$", log, re.M)
    return {name: new or old for name, old, new in rows}


def dequantized(path):
    """Every tensor as floats, by quern's decoders."""
    wide = path.with_suffix(".f32")
    quern("quantize", path, wide, "F32", "--allow-requantize")
    return {n: np.frombuffer(t.data, "f4").reshape(t.shape) for n, t in read_gguf(wide)[1].items()}


def planned(path, *arguments):
    flags = ["--dry-run", "--no-errors", "--json"]
    plan = json.loads(quern("quantize", path, *arguments, *flags).stdout)
    return {tensor["name"]: tensor["type"] for tensor in plan["tensors"]}


def llama_keys(family, layers, width, hidden, heads, kv_heads):
    own = {
        "block_count": layers,
        "context_length": 512,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_epsilon": 1e-5,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "vocab_size": 64,
    }
    keys = {"general.architecture": family, "tokenizer.ggml.model": "none"}
    return keys | {f"{family}.{name}": value for name, value in own.items()}


def tiny_llama(path, width=256, hidden=256):
    shapes = {"token_embd": (64, width), "output_norm": (width,), "output": (64, width)}
    for layer in range(2):
        block = {f"attn_{x}": (width, width) for x in ("q", "k", "v", "output")}
        block |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width)}
        block |= {"ffn_down": (width, hidden), "attn_norm": (width,), "ffn_norm": (width,)}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    rng = np.random.default_rng(0)
    tensors = {f"{n}.weight": rng.normal(0, 0.05, s).astype("f4") for n, s in shapes.items()}
    heads = width // 32
    return write_gguf(path, llama_keys("llama", 2, width, hidden, heads, heads), tensors)
