"""Reads and writes GGUF files with the standard library alone, faulty ones included.

    write(path, {"general.name": "x", "n": ("u16", 3), "ids": ("i32", [1, 2])},
          [Tensor("w", [32, 2], "f32", data)])

A bare int is a u32, a float an f32; str, bytes, bool and lists of these are as expected. Keys may
also be a list of pairs, which can repeat a name.
"""

import math
import random
import struct
from dataclasses import dataclass
from pathlib import Path

VALUE_TYPES = "u8 i8 u16 i16 u32 i32 f32 bool string array u64 i64 f64".split()
CODES = dict(zip(VALUE_TYPES, "BbHhIif?..Qqd", strict=True))
BARE_TYPES = {bool: "bool", int: "u32", float: "f32", str: "string", bytes: "string"}

# name: id, values in a block, bytes in a block
TYPES = {
    "f32": (0, 1, 4), "f16": (1, 1, 2), "bf16": (30, 1, 2), "i8": (24, 1, 1),
    "q4_0": (2, 32, 18), "q4_1": (3, 32, 20), "q5_0": (6, 32, 22), "q5_1": (7, 32, 24),
    "q8_0": (8, 32, 34), "q2_K": (10, 256, 84), "q3_K": (11, 256, 110), "q4_K": (12, 256, 144),
    "q5_K": (13, 256, 176), "q6_K": (14, 256, 210), "iq2_xxs": (16, 256, 66),
    "iq2_xs": (17, 256, 74), "iq3_xxs": (18, 256, 98), "iq1_s": (19, 256, 50),
    "iq4_nl": (20, 32, 18), "iq3_s": (21, 256, 110), "iq2_s": (22, 256, 82),
    "iq4_xs": (23, 256, 136), "iq1_m": (29, 256, 56), "tq1_0": (34, 256, 54),
    "tq2_0": (35, 256, 66), "mxfp4": (39, 32, 17), "nvfp4": (40, 64, 36), "q1_0": (41, 128, 18),
    "q2_0": (42, 64, 18),
}  # fmt: skip


@dataclass
class Tensor:
    name: str | bytes
    dims: list  # the contiguous one first
    type: str | int
    data: bytes
    offset: int | None = None  # to record a wrong one


def size_of(kind, dims):
    return math.prod(dims) // TYPES[kind][1] * TYPES[kind][2]


def random_tensor(name, *dims):
    """Seeded f32 values."""
    count = math.prod(dims)
    rng = random.Random(name)
    data = struct.pack(f"<{count}f", *(rng.uniform(-1, 1) for _ in range(count)))
    return Tensor(name, list(dims), "f32", data)


def string(text):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def value(typed):
    """A value's type and contents. ("raw", bytes) stands for itself."""
    if not isinstance(typed, tuple):
        typed = BARE_TYPES[type(typed[0] if isinstance(typed, list) else typed)], typed
    kind, content = typed
    if kind == "raw":
        return content
    number = VALUE_TYPES.index(kind)
    pack = string if kind == "string" else struct.Struct("<" + CODES[kind]).pack
    if isinstance(content, list):
        return struct.pack("<IIQ", 9, number, len(content)) + b"".join(map(pack, content))
    return struct.pack("<I", number) + pack(content)


def header(keys=(), tensors=(), alignment=32):
    pairs = list(keys.items() if isinstance(keys, dict) else keys)
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(pairs))]
    parts += [string(name) + value(typed) for name, typed in pairs]
    offset = 0
    for t in tensors:
        number = TYPES[t.type][0] if t.type in TYPES else t.type
        start = offset if t.offset is None else t.offset
        fields = struct.pack(f"<I{len(t.dims)}qIQ", len(t.dims), *t.dims, number, start)
        parts.append(string(t.name) + fields)
        offset += len(t.data) + -len(t.data) % alignment
    return b"".join(parts)


def encode(keys=(), tensors=()):
    alignment = dict(keys).get("general.alignment", 32)
    parts = [header(keys, tensors, alignment), *(t.data for t in tensors)]
    return b"".join(part + bytes(-len(part) % alignment) for part in parts)


def write(path, keys=(), tensors=()):
    path.write_bytes(encode(keys, tensors))
    return path


def read(path):
    """A file's keys as {name: (type, value)}, with strings as bytes, and its tensors."""
    data, at = Path(path).read_bytes(), 8
    assert data[:at] == b"GGUF\3\0\0\0"

    def take(kind):
        nonlocal at
        size = take("u64") if kind == "string" else struct.calcsize(CODES[kind])
        piece, at = data[at : at + size], at + size
        return piece if kind == "string" else struct.unpack("<" + CODES[kind], piece)[0]

    keys, n_tensors = {}, take("u64")
    for _ in range(take("u64")):
        name, kind = take("string").decode(), VALUE_TYPES[take("u32")]
        if kind == "array":
            kind = VALUE_TYPES[take("u32")]
            keys[name] = kind, [take(kind) for _ in range(take("u64"))]
        else:
            keys[name] = kind, take(kind)
    names = {row[0]: name for name, row in TYPES.items()}
    tensors = []
    for _ in range(n_tensors):
        name, dims = take("string").decode(), [take("u64") for _ in range(take("u32"))]
        tensors.append(Tensor(name, dims, names[take("u32")], b"", take("u64")))
    at += -at % keys.get("general.alignment", (0, 32))[1]
    for t in tensors:
        t.data = data[at + t.offset : at + t.offset + size_of(t.type, t.dims)]
    return keys, tensors
