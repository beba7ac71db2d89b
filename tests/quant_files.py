"""Small GGUF files for the quantizer's tests, read and written with numpy alone."""

import io
import json
import math
import struct
from typing import NamedTuple

import numpy as np
from conftest import quern

WRITABLE = "F32 F16 BF16 Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0".split()
MIXED_ROWS = {"width": 288, "hidden": 512}

# name: id, values in a block, bytes in a block
TYPES = {
    "f32": (0, 1, 4), "f16": (1, 1, 2), "bf16": (30, 1, 2),
    "q4_0": (2, 32, 18), "q4_1": (3, 32, 20), "q5_0": (6, 32, 22), "q5_1": (7, 32, 24),
    "q8_0": (8, 32, 34), "q2_K": (10, 256, 84), "q3_K": (11, 256, 110), "q4_K": (12, 256, 144),
    "q5_K": (13, 256, 176), "q6_K": (14, 256, 210), "iq2_xxs": (16, 256, 66),
    "iq2_xs": (17, 256, 74), "iq3_xxs": (18, 256, 98), "iq1_s": (19, 256, 50),
    "iq4_nl": (20, 32, 18), "iq3_s": (21, 256, 110), "iq2_s": (22, 256, 82),
    "iq4_xs": (23, 256, 136), "iq1_m": (29, 256, 56), "tq1_0": (34, 256, 54),
    "tq2_0": (35, 256, 66), "mxfp4": (39, 32, 17), "nvfp4": (40, 64, 36), "q1_0": (41, 128, 18),
    "q2_0": (42, 64, 18),
}  # fmt: skip
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q"}
STRING, ARRAY = 8, 9


class Tensor(NamedTuple):
    type: str
    shape: tuple  # as numpy has it: the contiguous axis last
    data: bytes


def counted(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def packed(value):
    if isinstance(value, str):
        return struct.pack("<I", STRING) + counted(value)
    kind = {int: 4, float: 6, np.uint16: 2, np.int32: 5}[type(value)]
    return struct.pack("<I" + SCALARS[kind], kind, value)


def size_of(kind, shape):
    return math.prod(shape) // TYPES[kind][1] * TYPES[kind][2]


def write_gguf(path, keys, tensors):
    """A Tensor's missing bytes become a hole in the file."""
    header = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys))
    header += b"".join(counted(name) + packed(value) for name, value in keys.items())
    pieces, end = [], 0
    for name, t in tensors.items():
        if not isinstance(t, Tensor):
            t = Tensor(f"f{8 * t.itemsize}", t.shape, t.tobytes())
        n = len(t.shape)
        header += counted(name) + struct.pack(f"<I{n}QIQ", n, *t.shape[::-1], TYPES[t.type][0], end)
        pieces.append((end, t.data))
        end -= -size_of(t.type, t.shape) // 32 * 32
    start = len(header) + -len(header) % 32
    with open(path, "wb") as file:
        file.write(header)
        for offset, data in pieces:
            file.seek(start + offset)
            file.write(data)
        file.truncate(start + end)
    return path


def read_gguf(path):
    """Its keys and its tensors."""
    file = io.BytesIO(path.read_bytes())

    def take(code):
        return struct.unpack("<" + code, file.read(struct.calcsize("<" + code)))[0]

    def value(kind):
        if kind == ARRAY:
            kind = take("I")
            return [value(kind) for _ in range(take("Q"))]
        return file.read(take("Q")).decode() if kind == STRING else take(SCALARS[kind])

    assert file.read(8) == b"GGUF\3\0\0\0"
    n_tensors, n_keys = take("Q"), take("Q")
    keys = {value(STRING): value(take("I")) for _ in range(n_keys)}
    records = [
        (value(STRING), [take("Q") for _ in range(take("I"))], take("I"), take("Q"))
        for _ in range(n_tensors)
    ]
    start = file.tell() + -file.tell() % keys.get("general.alignment", 32)
    names = {row[0]: name for name, row in TYPES.items()}
    tensors = {}
    for name, dims, kind, offset in records:
        file.seek(start + offset)
        tensors[name] = Tensor(
            names[kind], tuple(dims[::-1]), file.read(size_of(names[kind], dims))
        )
    return keys, tensors


def dequantized(path):
    """Every tensor as floats, by quern's decoders."""
    wide = path.with_suffix(".f32")
    quern("quantize", path, wide, "F32", "--allow-requantize")
    return {n: np.frombuffer(t.data, "f4").reshape(t.shape) for n, t in read_gguf(wide)[1].items()}


def planned(path, *arguments):
    plan = json.loads(quern("quantize", path, *arguments, "--dry-run", "--json").stdout)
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
