"""Tiny BERT and RoBERTa checkpoints, and what they compute, with numpy alone.

    model = Encoder("bert", labels=1)
    model.save(tmp_path / "model")

Its config, tensors, tokenizer and the further JSON in `files` may be edited before saving. Texts
are made of WORDS, each of which is one token.
"""

import itertools
import json
import math
import random

import numpy as np
from checkpoint import byte_alphabet, softmax, write_safetensors
from conftest import quern
from vocab_files import added, byte_level

WORDS = ["".join(pair) for pair in itertools.product("bdfgklmnpr", "aeiou")]


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def tokenizer_of(kind):
    """A tokenizer.json of the kind that "bert", "roberta" or "xlm-roberta" has."""
    if kind == "bert":
        specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tokens = [*specials, *WORDS, "[", "]", "SEP"]
        flags = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
        parts = {
            "normalizer": {"type": "BertNormalizer", "lowercase": False, **flags},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        }
        model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
        model["max_input_chars_per_word"] = 100
    else:
        specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        ends = {"type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]}
        parts = {"post_processor": ends | {"trim_offsets": False, "add_prefix_space": False}}
    if kind == "roberta":
        merges = [list(w) for w in WORDS] + [["\u0120", w] for w in WORDS]
        tokens = [*specials, *byte_alphabet(), *map("".join, merges)]
        parts["pre_tokenizer"] = byte_level()
        model = {"type": "BPE", "merges": merges}
    if kind == "xlm-roberta":
        tokens = [*specials, *("\u2581" + w for w in WORDS)]
        marks = {"replacement": "\u2581", "prepend_scheme": "always", "split": True}
        parts["pre_tokenizer"] = {"type": "Metaspace", **marks}
        model = {"type": "Unigram", "unk_id": 3, "vocab": [[t, -1.0] for t in tokens]}
    model.setdefault("vocab", {token: i for i, token in enumerate(tokens)})
    listed = [added(token, i, special=True) for i, token in enumerate(specials)]
    return {"version": "1.0", "added_tokens": listed, "model": model, **parts}


def sentence_files(pooling="mean_tokens", normalize=True, **settings):
    """What sentence-transformers keeps beside a checkpoint."""
    names = ["Transformer", "Pooling"] + ["Normalize"] * normalize
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{name}" if i else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for i, name in enumerate(names)
    ]
    modes = {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": False}
    return {
        "modules.json": modules,
        "1_Pooling/config.json": modes | {f"pooling_mode_{pooling}": True},
        "sentence_bert_config.json": settings,
    }


def save_files(folder, files):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(value, indent=1))


class Encoder:
    def __init__(self, model_type="bert", labels=0, seed=1, **settings):
        self.is_bert = model_type == "bert"
        self.tokenizer = tokenizer_of(model_type)
        self.config = {
            "model_type": model_type,
            "vocab_size": 384,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "max_position_embeddings": 320 if self.is_bert else 322,
            "type_vocab_size": 2 if self.is_bert else 1,
            "layer_norm_eps": 1e-5,
            **settings,
        }
        if labels:
            self.config["architectures"] = [f"{model_type.title()}ForSequenceClassification"]
            self.config["id2label"] = {str(i): f"kind {i}" for i in range(labels)}
        self.head = ["pooler.dense", "classifier"]
        if not self.is_bert:
            self.head = ["classifier.dense", "classifier.out_proj"]
        self.files = {}
        self.tensors = {}
        rng = np.random.default_rng(seed)
        for name, shape in self.shapes(labels):
            is_gain = name.endswith("LayerNorm.weight")
            self.tensors[name] = rng.integers(-40, 41, shape, np.int8) / np.float32(128) + is_gain

    def shapes(self, labels):
        c = self.config
        width, ffn = c["hidden_size"], c["intermediate_size"]
        yield "embeddings.word_embeddings.weight", (c["vocab_size"], width)
        yield "embeddings.position_embeddings.weight", (c["max_position_embeddings"], width)
        yield "embeddings.token_type_embeddings.weight", (c["type_vocab_size"], width)
        shapes = {"embeddings.LayerNorm": (width,)}
        for layer in (f"encoder.layer.{i}." for i in range(c["num_hidden_layers"])):
            for name in ["self.query", "self.key", "self.value", "output.dense"]:
                shapes[f"{layer}attention.{name}"] = (width, width)
            shapes[layer + "intermediate.dense"] = (ffn, width)
            shapes[layer + "output.dense"] = (width, ffn)
            shapes[layer + "attention.output.LayerNorm"] = (width,)
            shapes[layer + "output.LayerNorm"] = (width,)
        if labels or self.is_bert:
            shapes[self.head[0]] = (width, width)
        if labels:
            shapes[self.head[1]] = (labels, width)
        for name, shape in shapes.items():
            yield name + ".weight", shape
            yield name + ".bias", shape[:1]

    def save(self, folder):
        own = {"config.json": self.config, "tokenizer.json": self.tokenizer}
        save_files(folder, own | self.files)
        write_safetensors(folder / "model.safetensors", self.tensors)
        return folder

    def ids(self, text):
        vocab = self.tokenizer["model"]["vocab"]
        if isinstance(vocab, list):
            return [[token for token, _ in vocab].index("\u2581" + w) for w in text.split()]
        space = "" if self.is_bert else "\u0120"
        return [vocab[space * bool(i) + w] for i, w in enumerate(text.split())]

    def linear(self, x, name):
        return x @ self.tensors[name + ".weight"].T + self.tensors[name + ".bias"]

    def norm(self, x, name):
        size = np.sqrt(x.var(-1, keepdims=True) + self.config["layer_norm_eps"])
        x = (x - x.mean(-1, keepdims=True)) / size
        return x * self.tensors[name + ".LayerNorm.weight"] + self.tensors[name + ".LayerNorm.bias"]

    def states(self, text, query=None):
        """The last layer's row for each token, in float64."""
        start, end = (self.tokenizer["post_processor"][name][1] for name in ["cls", "sep"])
        first, second = [start], [*self.ids(text), end]
        if query is not None:
            first += self.ids(query) + [end] * (1 if self.is_bert else 2)
        segments = [0] * len(first) + [int(self.is_bert and query is not None)] * len(second)
        n = len(segments)
        rows = {
            "word": first + second,
            "position": np.arange(n) + (0 if self.is_bert else 2),
            "token_type": segments,
        }
        x = sum(self.tensors[f"embeddings.{k}_embeddings.weight"][i] for k, i in rows.items())
        x = self.norm(x.astype(float), "embeddings")
        for layer in (f"encoder.layer.{i}." for i in range(self.config["num_hidden_layers"])):
            q, k, v = (
                self.linear(x, f"{layer}attention.self.{name}")
                .reshape(n, self.config["num_attention_heads"], -1)
                .swapaxes(0, 1)
                for name in ["query", "key", "value"]
            )
            heads = softmax(q @ k.swapaxes(1, 2) / math.sqrt(q.shape[2])) @ v
            out = layer + "attention.output"
            x = self.norm(x + self.linear(heads.swapaxes(0, 1).reshape(n, -1), out + ".dense"), out)
            h = self.linear(x, layer + "intermediate.dense")
            h = h / 2 * (1 + np.vectorize(math.erf)(h / math.sqrt(2)))
            x = self.norm(x + self.linear(h, layer + "output.dense"), layer + "output")
        return x

    def scores(self, text, query=None):
        pooled = np.tanh(self.linear(self.states(text, query)[0], self.head[0]))
        return self.linear(pooled, self.head[1])


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def run_embed(model, texts, *args, **options):
    data = texts if isinstance(texts, bytes) else "".join(t + "\n" for t in texts).encode()
    return quern("embed", "-m", model, "-t", 1, *args, stdin=data, **options)


def records(model, texts, *args):
    done = run_embed(model, texts, *args)
    assert done.stderr == b""
    return [json.loads(line) for line in done.stdout.splitlines()]


def results(model, texts, *args):
    """The vector, score or scores of each text."""
    names = ["embedding", "score", "scores"]
    return np.array([r[k] for r in records(model, texts, *args) for k in names if k in r])
