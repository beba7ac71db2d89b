"""Tiny T5 checkpoints, and their results in float64, with numpy alone."""

import numpy as np
from checkpoint import END, Checkpoint, softmax
from vocab_files import added

EOS, START, VOCAB = 0, 261, 288

FIRST = {
    "model_type": "t5",
    "vocab_size": VOCAB,
    "d_model": 64,
    "d_kv": 24,
    "d_ff": 96,
    "num_heads": 4,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "layer_norm_epsilon": 1e-6,
    "feed_forward_proj": "relu",
    "eos_token_id": EOS,
    "pad_token_id": START,
    "decoder_start_token_id": START,
}
FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
VARIANTS = {
    "first": {},
    "flan": FLAN,
    "deep-decoder": FLAN | {"num_layers": 1, "num_decoder_layers": 3, "layer_norm_epsilon": 0.1},
    "deep-encoder": {"num_layers": 3, "num_decoder_layers": 1, "feed_forward_proj": "gated-silu"},
    "buckets": {"relative_attention_num_buckets": 14, "relative_attention_max_distance": 50},
    "mt5": FLAN | {"model_type": "mt5"},
}
CURVES = {
    "relu": lambda x: np.maximum(x, 0),
    "gated-silu": lambda x: x / (1 + np.exp(-x)),
    "gated-gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


def shapes(c):
    width, inner = c["d_model"], c["num_heads"] * c["d_kv"]
    found = {"shared": (c["vocab_size"], width)}
    if c.get("tie_word_embeddings") is False:
        found["lm_head"] = found["shared"]
    for stack, depth, kinds in [
        ("encoder", c["num_layers"], ["Self"]),
        ("decoder", c["num_decoder_layers"], ["Self", "EncDec"]),
    ]:
        found[f"{stack}.final_layer_norm"] = (width,)
        table = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        found[table] = (c["relative_attention_num_buckets"], c["num_heads"])
        for layer in (f"{stack}.block.{i}.layer" for i in range(depth)):
            found |= {f"{layer}.{i}.layer_norm": (width,) for i in range(len(kinds) + 1)}
            for i, kind in enumerate(kinds):
                found |= {f"{layer}.{i}.{kind}Attention.{x}": (inner, width) for x in "qkv"}
                found[f"{layer}.{i}.{kind}Attention.o"] = (width, inner)
            ffn = f"{layer}.{len(kinds)}.DenseReluDense"
            ups = ["wi_0", "wi_1"] if "gated" in c["feed_forward_proj"] else ["wi"]
            found |= {f"{ffn}.{up}": (c["d_ff"], width) for up in ups}
            found[f"{ffn}.wo"] = (width, c["d_ff"])
    return found


class T5(Checkpoint):
    def __init__(self, seed=1, **settings):
        super().__init__()
        self.config = FIRST | settings
        self.tokenizer["added_tokens"].append(added("<pad>", START, special=True))
        self.tokenizer["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [
                {"Sequence": {"id": "A", "type_id": 0}},
                {"SpecialToken": {"id": END, "type_id": 0}},
            ],
            "special_tokens": {END: {"ids": [EOS]}},
        }
        self.tokenizer_config = {"eos_token": END, "pad_token": "<pad>"}
        self.tensors = {}
        rng = np.random.default_rng(seed)
        for name, shape in shapes(self.config).items():
            # T5 does not scale its scores, so its queries are small.
            divisor = 16 if name.endswith("bias") else 512 if name.endswith(".q") else 128
            values = rng.integers(-40, 41, shape) / divisor + (len(shape) == 1)
            self.tensors[name + ".weight"] = values.astype(np.float32)

    def weight(self, name):
        return self.tensors[name + ".weight"].astype(float)

    def norm(self, x, name):
        size = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["layer_norm_epsilon"])
        return x / size * self.weight(name)

    def biases(self, stack, n):
        count = self.config["relative_attention_num_buckets"] // (1 + (stack == "encoder"))
        ahead = np.arange(n) - np.arange(n)[:, None]
        exact, far = count // 2, self.config["relative_attention_max_distance"]
        share = np.log(np.maximum(abs(ahead), 1) / exact) / np.log(far / exact)
        wide = np.minimum(exact + (share * (count - exact) + 1e-9).astype(int), count - 1)
        bucket = np.where(abs(ahead) < exact, abs(ahead), wide)
        table = self.weight(f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias")
        if stack == "encoder":
            return table[bucket + count * (ahead > 0)].transpose(2, 0, 1)
        return np.where(ahead > 0, -np.inf, table[bucket].transpose(2, 0, 1))

    def attend(self, name, x, seen, biases=0):
        q, k, v = (
            (rows @ self.weight(f"{name}.{part}").T).reshape(len(rows), -1, self.config["d_kv"])
            for rows, part in zip([x, seen, seen], "qkv", strict=True)
        )
        weights = softmax(np.einsum("qhd,khd->hqk", q, k) + biases)
        return (
            np.einsum("hqk,khd->qhd", weights, v).reshape(len(x), -1) @ self.weight(name + ".o").T
        )

    def states(self, tokens, encoded=None):
        """The encoder's last; or given those, the decoder's."""
        c, encodes = self.config, encoded is None
        stack = "encoder" if encodes else "decoder"
        x, biases = self.weight("shared")[tokens], self.biases(stack, len(tokens))
        for i in range(c["num_layers" if encodes else "num_decoder_layers"]):
            layer = f"{stack}.block.{i}.layer."
            h = self.norm(x, layer + "0.layer_norm")
            x = x + self.attend(layer + "0.SelfAttention", h, h, biases)
            if not encodes:
                h = self.norm(x, layer + "1.layer_norm")
                x = x + self.attend(layer + "1.EncDecAttention", h, encoded)
            last = layer + ("1." if encodes else "2.")
            h, ffn = self.norm(x, last + "layer_norm"), last + "DenseReluDense."
            curve = CURVES[c["feed_forward_proj"]]
            if "gated" in c["feed_forward_proj"]:
                h = curve(h @ self.weight(ffn + "wi_0").T) * (h @ self.weight(ffn + "wi_1").T)
            else:
                h = curve(h @ self.weight(ffn + "wi").T)
            x = x + h @ self.weight(ffn + "wo").T
        return self.norm(x, stack + ".final_layer_norm")

    def logits(self, tokens):
        """For the answer in `tokens`, from its start on."""
        n_input = list(tokens).index(START)
        x = self.states(tokens[n_input:], self.states(tokens[:n_input]))
        if "lm_head.weight" in self.tensors:
            return x @ self.weight("lm_head").T
        return x @ self.weight("shared").T / np.sqrt(self.config["d_model"])

    def encoder_alone(self):
        self.config["architectures"] = ["T5EncoderModel"]
        kept = ("shared", "encoder")
        self.tensors = {name: x for name, x in self.tensors.items() if name.startswith(kept)}
        return self


def text_of(n_input, n_answer, seed=0):
    """The ids of an input with its end, and of an answer with its start."""
    ids = np.random.default_rng(seed).integers(1, START, n_input + n_answer)
    ids[n_input - 1 : n_input + 1] = EOS, START
    return ids.tolist()
