"""Tiny Hugging Face checkpoints, and their logits, with numpy alone.

    model = Checkpoint("qwen3", head_dim=32)
    model.save(tmp_path / "model")

Its config, tensors, tokenizer, tokenizer_config and generation_config may be edited before saving.
families.py has the model types.
"""

import json
import struct

import numpy as np
from conftest import quern
from families import FAMILIES

END = "<|endoftext|>"
MERGES = [["t", "h"], ["th", "e"], ["\u0120", "the"], ["i", "n"]]


def byte_alphabet():
    kept = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    return [chr(c) for c in kept + list(range(0x100, 0x100 + 256 - len(kept)))]


def byte_level_tokenizer():
    tokens = [END, *byte_alphabet(), *(a + b for a, b in MERGES)]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": END, "special": True, **flags}],
        "normalizer": None,
        "pre_tokenizer": step,
        "post_processor": None,
        "decoder": step,
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": [list(pair) for pair in MERGES],
        },
    }


def write_safetensors(path, tensors, dtype="F32"):
    header, data = {}, bytearray()
    for name, values in tensors.items():
        kind = "U8" if values.dtype == np.uint8 else dtype
        if values.dtype.metadata:  # bytes that stand for another dtype
            kind, raw = values.dtype.metadata["dtype"], values.tobytes()
        elif kind == "BF16":
            raw = (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        else:
            raw = values.astype(
                {"F32": "<f4", "F16": "<f2", "I32": "<i4", "U8": "u1"}[kind]
            ).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": offsets}
        data += raw
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def attend(q, k, v, window=None):
    """Each is (position, head, size)."""
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    back = np.arange(len(q))[:, None] - np.arange(len(q))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[2])
    scores[:, (back < 0) | (back >= (window or len(q)))] = -np.inf
    return np.einsum("hqk,khd->qhd", softmax(scores), v).reshape(len(q), -1)


class Checkpoint:
    """Weights lie on a grid that F16 and BF16 hold exactly, so all three types give one model."""

    def __init__(self, model_type="llama", seed=1, **settings):
        self.is_gpt2 = model_type == "gpt2"
        family = FAMILIES[model_type]
        self.config = {"model_type": model_type, **family.config, **settings}
        self.tokenizer = byte_level_tokenizer()
        self.tokenizer_config = {"bos_token": END, "eos_token": END}
        self.generation_config = None
        self.tensors = {}
        rng = np.random.default_rng(seed)
        for name, shape in family.tensor_shapes(self.config).items():
            is_gain = len(shape) == 1 and name.endswith(("weight", "scale", "scalar"))
            self.tensors[name] = rng.integers(-40, 41, shape, np.int8) / np.float32(128) + is_gain

    def save(self, folder, dtype="F32"):
        folder.mkdir(parents=True, exist_ok=True)
        for name in ["config", "tokenizer", "tokenizer_config", "generation_config"]:
            if getattr(self, name) is not None:
                (folder / f"{name}.json").write_text(json.dumps(getattr(self, name), indent=1))
        write_safetensors(folder / "model.safetensors", self.tensors, dtype)
        return folder

    def logits(self, tokens):
        """In float64, for GPT-2, Llama's types and Qwen up to 3, with plain rope. Where there is
        rope, it also leaves in self.states what transformers calls the hidden states."""
        w = {name.removeprefix("model."): x.astype(float) for name, x in self.tensors.items()}
        w = {name.removeprefix("transformer."): x for name, x in w.items()}
        return (self.run_gpt2 if self.is_gpt2 else self.run_decoder)(w, tokens)

    def run_decoder(self, w, tokens):
        c, n = self.config, len(tokens)
        head = c["head_dim"]
        angles = np.arange(n)[:, None, None] * c["rope_theta"] ** (-np.arange(0, head, 2) / head)

        def norm(x, name):
            if name + ".weight" not in w:
                return x
            size = np.sqrt((x * x).mean(-1, keepdims=True) + c["rms_norm_eps"])
            return x / size * w[name + ".weight"]

        def linear(x, name):
            return x @ w[name + "_proj.weight"].T + w.get(name + "_proj.bias", 0)

        def gated(x, prefix, names=("gate_proj", "up_proj", "down_proj")):
            gate, up, down = (w[f"{prefix}{name}.weight"].T for name in names)
            return (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down

        def mixture(x, layer):
            is_mixtral = c["model_type"] == "mixtral"
            prefix = layer + ("block_sparse_moe." if is_mixtral else "mlp.")
            names = [["w1", "w3", "w2"]] * is_mixtral
            scores = softmax(x @ w[prefix + "gate.weight"].T)
            scores[(-scores).argsort(kind="stable").argsort() >= c["num_experts_per_tok"]] = 0
            if c.get("norm_topk_prob", is_mixtral):
                scores /= scores.sum(-1, keepdims=True)
            outputs = [gated(x, f"{prefix}experts.{i}.", *names) for i in range(scores.shape[1])]
            return np.einsum("pe,epw->pw", scores, outputs)

        def rotate(x):
            turned = (x[..., : head // 2] + 1j * x[..., head // 2 :]) * np.exp(1j * angles)
            return np.concatenate([turned.real, turned.imag], -1)

        x, self.states = w["embed_tokens.weight"][tokens], []
        for layer in (f"layers.{i}." for i in range(c["num_hidden_layers"])):
            self.states.append(x)
            h, attn = norm(x, layer + "input_layernorm"), layer + "self_attn."
            q, k, v = (linear(h, attn + name).reshape(n, -1, head) for name in "qkv")
            q, k = rotate(norm(q, attn + "q_norm")), rotate(norm(k, attn + "k_norm"))
            window = c.get("sliding_window") if c["model_type"] == "mistral" else None
            x = x + linear(attend(q, k, v, window), attn + "o")
            h = norm(x, layer + "post_attention_layernorm")
            x = x + (mixture(h, layer) if "num_experts_per_tok" in c else gated(h, layer + "mlp."))
        self.states.append(norm(x, "norm"))
        return self.states[-1] @ w.get("lm_head.weight", w["embed_tokens.weight"]).T

    def run_gpt2(self, w, tokens):
        c, n = self.config, len(tokens)

        def norm(x, name):
            size = np.sqrt(x.var(-1, keepdims=True) + c["layer_norm_epsilon"])
            return (x - x.mean(-1, keepdims=True)) / size * w[name + ".weight"] + w[name + ".bias"]

        def linear(x, name):
            return x @ w[name + ".weight"] + w[name + ".bias"]

        x = w["wte.weight"][tokens] + w["wpe.weight"][:n]
        for layer in (f"h.{i}." for i in range(c["n_layer"])):
            qkv = linear(norm(x, layer + "ln_1"), layer + "attn.c_attn")
            heads = attend(*qkv.reshape(n, 3, c["n_head"], -1).swapaxes(0, 1))
            x = x + linear(heads, layer + "attn.c_proj")
            h = linear(norm(x, layer + "ln_2"), layer + "mlp.c_fc")
            h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
            x = x + linear(h, layer + "mlp.c_proj")
        return norm(x, "ln_f") @ w["wte.weight"].T


def quern_logits(model, tokens, scratch, cache="f32"):
    """What quern computes at every position, from a folder or a GGUF file."""
    out = scratch / "logits.npy"
    ids = ",".join(map(str, tokens))
    flags = ["-n", 0, "-t", 1, "-ctk", cache, "-ctv", cache]
    quern("generate", "-m", model, "--prompt-ids", ids, "--logits", out, *flags)
    logits = np.load(out)
    out.unlink()
    return logits


def nmse(logits, reference):
    """Mean squared error over the reference's variance, at the position where it is worst."""
    assert logits.shape == reference.shape
    return float((np.square(logits - reference).mean(-1) / reference.var(-1)).max())
