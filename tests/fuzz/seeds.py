"""Sorts the files that the tests left, and the texts in their source, into seeds for each target.

python3 tests/fuzz/seeds.py TEST_FILES SEEDS
"""

import ast
import contextlib
import hashlib
import json
import re
import struct
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(TESTS))

import gguf_file  # noqa: E402
from checkpoint import Checkpoint  # noqa: E402
from conftest import quern  # noqa: E402
from encoder import Encoder  # noqa: E402
from serving import Server, tiny_model  # noqa: E402

LARGEST_FILE, LARGEST_SEED, MOST_SEEDS = 1 << 20, 1 << 15, 150
BY_NAME = {
    "npz": r"\.np[yz]$",
    "imatrix": r"imatrix|\.dat$",
    "spm": r"^tokenizer\.model$",
    "template": r"\.jinja$",
    "grammar": r"\.gbnf$",
}
BY_TEXT = {"template": r"\{[{%]", "grammar": r'::=|^\{"type"'}

# For a field of a body, the routes that take it.
BY_FIELD = {
    "prompt": ("request", "/completion", "/v1/completions"),
    "temperature": ("request", "/completion"),
    "messages": ("request", "/v1/chat/completions", "/apply-template"),
    "input_prefix": ("request", "/infill"),
    "content": ("request", "/tokenize"),
    "tokens": ("request", "/detokenize"),
    "input": ("embed-request", "/v1/embeddings", "/embedding"),
    "query": ("embed-request", "/v1/rerank"),
}


def beside(path, name):
    other = path.with_name(name)
    return other.read_bytes() if other.is_file() else b""


def from_gguf(path, data):
    try:
        keys, tensors = gguf_file.read(path)
        header = gguf_file.header({k: v for k, v in keys.items() if "token" not in k}, tensors)
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError, struct.error):
        yield "model", data
        return
    if "imatrix.chunk_count" in keys:
        yield "imatrix", data
    elif tensors:
        yield "model", header
    if "tokenizer.ggml.tokens" in keys:
        yield "vocab", gguf_file.encode({k: v for k, v in keys.items() if k != "general.alignment"})


def from_file(path):
    data = path.read_bytes()
    if data.startswith(b"GGUF"):
        yield from from_gguf(path, data)
    elif data.startswith((b"QNLOGITS", b"_logits_")):
        yield "logits", data[:LARGEST_SEED]
    elif path.name == "model.safetensors":
        header = data[: 8 + int.from_bytes(data[:8], "little")]
        yield "checkpoint", beside(path, "config.json") + b"\0" + header
    elif path.suffix == ".json" and b'"vocab"' in data:
        yield "tokenizer", data + b"\0" + beside(path, "tokenizer_config.json")
    else:
        yield from ((name, data) for name in BY_NAME if re.search(BY_NAME[name], path.name))


def from_source(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Constant | ast.Dict):
            try:
                value = ast.literal_eval(node)
                text = value if isinstance(value, str) else json.dumps(value)
            except (TypeError, ValueError):
                continue
            data = text.encode(errors="replace")
            yield from ((name, data) for name in BY_TEXT if re.search(BY_TEXT[name], text))


def requests_in(path):
    """The tests give a body's fields as a dictionary or as keywords, of which some are literal."""
    for node in ast.walk(ast.parse(path.read_text())):
        pairs = [(k.arg, k.value) for k in getattr(node, "keywords", [])]
        if isinstance(node, ast.Dict):
            pairs = [
                (getattr(k, "value", None), v) for k, v in zip(node.keys, node.values, strict=True)
            ]
        body = {}
        for key, value in pairs:
            with contextlib.suppress(TypeError, ValueError):
                body |= json.loads(json.dumps({key: ast.literal_eval(value)}))
        if body and not body.keys() & BY_FIELD.keys():
            body |= {"prompt": "the mill", "messages": [{"role": "user", "content": "flour"}]}
        for field in body.keys() & BY_FIELD.keys():
            target, *routes = BY_FIELD[field]
            yield from ((target, f"{route}\0{json.dumps(body)}".encode()) for route in routes)


def make_models(out):
    models = {
        "model": Checkpoint(),
        "served": tiny_model(),
        "encoder": Encoder(),
        "windowed": Checkpoint("gemma3_text"),
        "hybrid": Checkpoint("qwen3_5_text"),
    }
    for name, model in models.items():
        quern("convert", model.save(out / "checkpoints" / name), "-o", out / f"{name}.gguf")


def saved_caches(out):
    """Only the header and the tokens, since the target makes up the rest."""
    for name in "windowed", "hybrid":
        with Server(out / f"{name}.gguf", "-np", 1, "--slot-save-path", out) as server:
            for length in 3, 70, 200:
                server.complete([length] * length, 0)
                server.call("/slots/0?action=save", {"filename": "saved"})
                yield "cache", (out / "saved").read_bytes()[: 64 + 4 * length]


def main(files, out):
    paths = [p for p in files.rglob("*") if p.is_file() and p.stat().st_size <= LARGEST_FILE]
    make_models(out)
    seeds = {}
    for found in [
        *map(from_file, paths),
        *map(from_source, TESTS.glob("*.py")),
        *map(requests_in, TESTS.glob("test_server*.py")),
        saved_caches(out),
    ]:
        for target, data in found:
            if len(data) <= LARGEST_SEED:
                seeds.setdefault(target, {})[hashlib.sha1(data).hexdigest()] = data
    for target, by_hash in seeds.items():
        (out / target).mkdir(parents=True, exist_ok=True)
        # Thousands of damaged files are nearly alike, so prefer one of each length.
        by_size = {len(by_hash[name]): name for name in sorted(by_hash)}
        for name in sorted(by_hash if len(by_hash) <= MOST_SEEDS else by_size.values())[
            :MOST_SEEDS
        ]:
            (out / target / name).write_bytes(by_hash[name])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
