"""Plants faults in a quantized GGUF file, each in a tensor or key of its own.

quern-convert-check judges every tensor by itself, so one run shows whether it finds each fault, and
whether it blames anything else.
"""

import re

import gguf_file
import numpy as np
from conftest import quern
from quant_files import Tensor, llama_keys, read_gguf, write_gguf

# Where a block's 16-bit scales lie, unless it starts with its only one.
SCALES = {"q4_1": [0, 2], "q5_1": [0, 2], "q4_K": [0, 2], "q5_K": [0, 2], "q2_K": [80, 82],
          "q3_K": [108], "q6_K": [208]}  # fmt: skip

# NVFP4's scales, by their byte.
E4M3 = np.array(
    [(i & 7) / 512 if i < 8 else (8 + (i & 7)) * 2.0 ** (i // 8 - 10) for i in range(127)]
)


def floats(tensor):
    if tensor.type == "bf16":
        values = (np.frombuffer(tensor.data, "<u2").astype("<u4") << 16).view("<f4")
    else:
        values = np.frombuffer(tensor.data, {"f32": "<f4", "f16": "<f2"}[tensor.type]).astype("f4")
    return values.reshape(-1, tensor.dims[0])


class Matrix:
    """A quantized tensor as rows of blocks of bytes, beside the values that it was made from."""

    def __init__(self, tensor, source, rounder, calibrated):
        self.tensor, self.source, self.rounder = tensor, source, rounder
        self.calibrated = calibrated
        _, self.block_values, block_bytes = gguf_file.TYPES[tensor.type]
        self.bits = int(re.search(r"\d", tensor.type)[0])
        tensor.data = bytearray(tensor.data)
        self.blocks = np.frombuffer(tensor.data, "u1").reshape(tensor.dims[1], -1, block_bytes)

    def scale(self, blocks, factor):
        if self.tensor.type == "nvfp4":
            # They lie an eighth apart, so a small factor can hold only on average.
            places = np.interp(E4M3[blocks[..., :4]] * factor, E4M3, range(len(E4M3)))
            blocks[..., :4] = places + np.random.default_rng(0).random(places.shape)
            return
        for at in SCALES.get(self.tensor.type, [0]):
            blocks[..., at : at + 2].view("<f2")[...] *= factor

    def set(self, values, row, column, value):
        """Rounds one block again, as if the value had been wrong before the file was quantized."""
        index = column // self.block_values
        block = values[row].reshape(-1, self.block_values)[index].copy()
        block[column % self.block_values] = value
        self.rounder.add(self.tensor.type, block, self.blocks[row, index])

    def set_all(self, values):
        self.rounder.add(self.tensor.type, values, self.blocks)


class Rounder:
    """Gathers values to be quantized, so that it takes one run for each type."""

    def __init__(self):
        self.jobs = {}

    def add(self, kind, values, out):
        self.jobs.setdefault(kind, []).append((values.ravel(), out))

    def run(self, path):
        for kind, jobs in self.jobs.items():
            values = np.concatenate([values for values, _ in jobs]).astype("<f4")
            values = np.pad(values, (0, -len(values) % 512)).reshape(-1, 256)
            tensor = Tensor("f32", values.shape, values.tobytes())
            plain = path.with_suffix(".plain")
            write_gguf(
                plain, llama_keys("llama", 1, 256, 256, 8, 8), {"blk.0.ffn_up.weight": tensor}
            )
            quern("quantize", "-q", "--tensor-type", f"ffn_up={kind}", plain, path, "Q8_0", 1)
            plain.unlink()
            (rounded,) = read_gguf(path)[1].values()
            assert rounded.type == kind
            data = np.frombuffer(rounded.data, "u1")
            for _, out in jobs:
                out[...], data = data[: out.size].reshape(out.shape), data[out.size :]


def zero_largest_weight(m):
    values = floats(m.source)
    m.set(values, *np.unravel_index(np.abs(values).argmax(), values.shape), 0)


def add_an_outlier(m):
    values = floats(m.source)
    m.set(values, 5, np.abs(values[5]).argmin(), 100 * values.std())


def zero_a_row(m):
    m.scale(m.blocks[7], 0)


def swap_two_rows(m):
    m.blocks[[3, 90]] = m.blocks[[90, 3]]


def zero_a_block(m):
    m.scale(m.blocks[11, -1], 0)


def triple_a_block(m):
    m.scale(m.blocks[13, -1], 3)


def overwrite_a_block(m):
    m.blocks[17, -1] = m.blocks[60, 0]


def scale_up(m):
    """Calibration may have shrunk it by 3% before."""
    m.scale(m.blocks, 1.3 if m.bits < 3 else 1.15 if m.bits < 4 else 1.05 if m.calibrated else 1.03)


def scale_down(m):
    m.scale(m.blocks, 0.6 if m.bits < 3 else 0.8 if m.bits < 4 else 0.9 if m.calibrated else 0.95)


def round_twice(m):
    """As if it were made from a file with a bit less: Q5_0 from Q4_0, say."""
    groups = floats(m.source).reshape(-1, 32)
    step = np.abs(groups).max(1, keepdims=True) / 2 ** (m.bits - 2) + 1e-20
    m.set_all(np.round(groups / step) * step)


def fine_tune(m):
    """A change of low rank, as large as those between SmolLM2 and SmolLM2-Instruct."""
    values, rng = floats(m.source), np.random.default_rng(0)
    change = rng.normal(size=(len(values), 8)) @ rng.normal(size=(8, values.shape[1]))
    m.set_all(values + change * (0.005 * values.var() / change.var()) ** 0.5)


LOCAL_FAULTS = [add_an_outlier, zero_a_row, swap_two_rows, zero_a_block, triple_a_block,
                overwrite_a_block, scale_up, scale_down]  # fmt: skip

# Calibration moves the weights of one matrix as far as these do. Only a whole model's outputs tell.
SLIGHT_FAULTS = [round_twice, fine_tune]


def plant_in_keys(keys):
    family = keys["general.architecture"][1].decode()
    epsilon = next(name for name in keys if name.endswith("epsilon"))
    keys[epsilon] = "f32", 1e-7
    planted = {epsilon: "other epsilon"}
    if family != "bert":
        keys["general.sampling.temp"] = "f32", 1.5
        keys["tokenizer.ggml.eom_token_id"] = "u32", 100
        planted |= {"general.sampling.temp": "other sampling", "end tokens": "extra end token"}
    if "tokenizer.chat_template" in keys:
        keys["tokenizer.chat_template"] = "string", keys["tokenizer.chat_template"][1] + b"\n"
        planted["tokenizer.chat_template"] = "other template"
    return planted


def plant(sound, sources, path):
    """Writes a damaged copy of a file, and gives the fault that it has under each name. `sources`
    has the tensors that the file was made from."""
    keys, tensors = gguf_file.read(sound)
    planted, rounder, by_name = plant_in_keys(keys), Rounder(), {t.name: t for t in tensors}
    calibrated = "quantize.calibration.chunks_count" in keys

    def apply(fault, tensor):
        fault(Matrix(tensor, sources[tensor.name], rounder, calibrated))
        planted[tensor.name] = fault.__name__.replace("_", " ")

    # The coarsest first, since those hide the most.
    matrices = [t for t in tensors if t.name.startswith("blk.") and len(t.dims) == 2]
    matrices.sort(key=lambda t: (gguf_file.size_of(t.type, [256]), t.name))
    for tensor in [t for t in matrices if "ffn_down" in t.name]:
        apply(zero_largest_weight, tensor)

    a, b = (by_name[f"blk.{layer}.attn_output.weight"] for layer in [0, 1])
    a.name, b.name = b.name, a.name
    planted |= dict.fromkeys([a.name, b.name], "swapped layers")

    norm = next(
        t for t in tensors if t.name.startswith("blk.1.") and t.name.endswith("norm.weight")
    )
    norm.data = (floats(norm) * np.float32(1.001)).tobytes()
    planted[norm.name] = "scaled norm"

    faults = LOCAL_FAULTS + SLIGHT_FAULTS * (not calibrated)
    others = [t for t in matrices if t.name not in planted]
    assert len(others) > len(faults)
    for fault, tensor in zip(faults * 3, others[:-1], strict=False):
        apply(fault, tensor)

    rounder.run(path)
    gguf_file.write(path, keys, tensors)
    return planted


def blamed(report):
    """The names of all the keys and tensors that a report finds fault with."""
    names = {fault["name"] for stage in report["stages"][:2] for fault in stage["failures"]}
    return names | {tensor["name"] for tensor in report["tensors"] if not tensor["ok"]}


def misjudged(report, planted):
    """The faults that a report misses, and the names that it blames wrongly, with None.

    In IQ2, and under 4 bits with calibration, rounding too can lose a largest weight that hardly
    stands out. Zeroing one in each layer has to show in most of them."""
    wrong = {name: planted.get(name) for name in blamed(report) ^ planted.keys()}
    peaks = [t for t in report["tensors"] if planted.get(t["name"]) == "zero largest weight"]
    hidden = [t for t in peaks if t["ok"] and t["type"].startswith(("iq2", "q2", "q3"))]
    hidden = [t for t in hidden if report["method"] == "calibrated" or t["type"][0] == "i"]
    for tensor in hidden if 2 * len(hidden) < len(peaks) else []:
        del wrong[tensor["name"]]
    return wrong


def severity(tensor):
    """A tensor's worst figure, as a share of its limit."""
    bound = tensor["max_scale" if tensor["scale"] > 1 else "min_scale"]
    return max(
        tensor["error"] / tensor["limit"],
        tensor["stretch_error"] / (tensor["stretch_limit"] or 1),
        tensor["value_loss"],
        (tensor["scale"] - 1) / (bound - 1),
    )
