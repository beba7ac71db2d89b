"""Sorts the files that the tests left, and the texts in their source, into seeds for each target.

python3 tests/fuzz/seeds.py TEST_FILES SEEDS
"""

import ast
import contextlib
import gzip
import hashlib
import json
import re
import struct
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(TESTS), str(TESTS / "support")]

import gguf_file  # noqa: E402
import picture_files  # noqa: E402
import towers  # noqa: E402
from checkpoint import Checkpoint  # noqa: E402
from conftest import quern  # noqa: E402
from encoder import Encoder  # noqa: E402
from pictures import data_uri, encode, noise  # noqa: E402
from serving import CHATS, Server, asking, tiny_model  # noqa: E402
from towers import Seeing  # noqa: E402

LARGEST_FILE, LARGEST_SEED, MOST_SEEDS = 1 << 20, 1 << 15, 200
BY_NAME = {
    "npz": r"\.np[yz]$",
    "tasks": r"\.tasks$",
    "imatrix": r"imatrix|\.dat$",
    "spm": r"^tokenizer\.model$",
    "rwkv": r"^rwkv_vocab",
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
        short = {k: v for k, v in keys.items() if "token" not in k or isinstance(v[1], int)}
        header = gguf_file.header(short, tensors)
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError, struct.error):
        yield "model", data
        return
    if "imatrix.chunk_count" in keys:
        yield "imatrix", data
    elif tensors:
        yield "adapter" if "adapter.type" in keys else "model", header
    if "tokenizer.ggml.tokens" in keys:
        yield "vocab", gguf_file.encode({k: v for k, v in keys.items() if k != "general.alignment"})


def converted(folder):
    """Most families are tested as checkpoints, and so leave no GGUF file."""
    with tempfile.NamedTemporaryFile() as out:
        if not quern("convert", "-t", 1, folder, "-o", out.name, status=None).returncode:
            yield from from_gguf(Path(out.name), b"")


def from_file(path):
    data = path.read_bytes()
    if data.startswith(b"GGUF"):
        yield from from_gguf(path, data)
    elif data.startswith((b"QNLOGITS", b"_logits_")):
        yield "logits", data[:LARGEST_SEED]
    elif path.name == "model.safetensors":
        header = data[: 8 + int.from_bytes(data[:8], "little")]
        yield "checkpoint", beside(path, "config.json") + b"\0" + header
        yield from converted(path.parent)
    elif path.name == "adapter_model.safetensors":
        header = data[: 8 + int.from_bytes(data[:8], "little")]
        yield "peft", beside(path, "adapter_config.json") + b"\0" + header
    elif path.name == "README.md":
        yield "card", data[:LARGEST_SEED] + b"\0" + beside(path, "metadata.json")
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


def with_pictures(saved):
    """A file of version 2 as one of version 3, with a two-way tile and one that has axes."""
    (n_tokens,), (size,) = struct.unpack_from("<i", saved, 36), struct.unpack_from("<Q", saved, 56)
    spans = [struct.pack("<7i32x", 2 + 9 * i, 2, 3, i, 1, i, 1 + i) for i in range(2)]
    added = struct.pack("<Ii", 1, len(spans)) + b"".join(spans)
    header = saved[:8] + struct.pack("<I", 3) + saved[12:56] + struct.pack("<Q", size + len(added))
    return header + saved[64 : 64 + 4 * n_tokens] + added + saved[64 + 4 * n_tokens :]


def chats_with_pictures():
    parts = [{"type": "image_url", "image_url": {"url": "a"}}, {"type": "text", "text": "<image>"}]
    request = json.dumps({"messages": [{"role": "user", "content": parts * 2}]})
    for template in ["chatml", towers.IDEFICS3_TEMPLATE]:
        yield "template", f"{template}\0{request}".encode()


def saved_caches(out):
    """Only what comes before the cache, since the target makes up the rest."""
    for path in TESTS.glob("released/*/*.slot"):
        yield "cache", path.read_bytes()[:1024]
    for name in "windowed", "hybrid":
        with Server(out / f"{name}.gguf", "-np", 1, "--slot-save-path", out) as server:
            for length in 3, 70, 200:
                server.complete([length] * length, 50)
                server.call("/slots/0?action=save", {"filename": "saved"})
                saved = (out / "saved").read_bytes()[: 128 + 4 * (length + 50)]
                yield from [("cache", saved), ("cache", with_pictures(saved))]


def training_files():
    answer = {"role": "assistant", "content": "<think>a</think>b", "weight": 1}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    lines = [{"text": "the mill " * 9}, {"prompt": "th", "completion": "e mill"}]
    lines += [{"messages": [{"role": "user", "content": "a"}, m] * 2} for m in (answer, call)]
    template = "{% for m in messages %}{{ m }}{% endfor %}{{ '<think>' if add_generation_prompt }}"
    for head in "a", "f", "o", "g" + template:
        for text in "the mill\r\n" * 9, *map(json.dumps, lines):
            yield "examples", f"{head}\0{text}\n".encode()
    header = struct.pack("<8s2I2Q24x4i48x", b"QNTRAIN\n", 1, 1, 2, 2, 1, 1, 0, 0)
    yield "saved-run", header + struct.pack("32s64s", b"--lr", b"1") + bytes(2 * 16 + 4 * 8)


def picture_requests(out):
    Seeing("gemma3").save(out / "checkpoints/seeing")
    files = [encode(noise(4, 3), kind) for kind in ["PNG", "JPEG", "WEBP"]]
    (out / "media/in").mkdir(parents=True, exist_ok=True)
    (out / "media/in/a.png").write_bytes(files[0])
    for url in [*map(data_uri, files), data_uri(files[0]).split(",")[1], "file://in/a.png"]:
        prompt = {"prompt_string": "a<__media__>b<__media__>", "multimodal_data": [url] * 2}
        messages = [asking("a", [url]), asking([url], role="tool")]
        body = {"prompt": [prompt, "a"], "messages": messages, "n": 2, "n_predict": 3}
        for route in ["/completion", CHATS, f"{CHATS}/input_tokens", "/apply-template"]:
            yield "picture-request", f"{route}\0{json.dumps(body)}".encode()


def tower_files(out):
    for name in towers.TOWERS:
        model = Seeing(name)
        own = model.tower.tensor_shapes(model.config)
        model.tensors = {key: x for key, x in model.tensors.items() if key in own}
        folder = model.save(out / "checkpoints" / f"tower-{name}", "F16")
        data = (folder / "model.safetensors").read_bytes()
        stems = ["config", "preprocessor_config", "processor_config"]
        parts = [(folder / f"{stem}.json").read_bytes() for stem in stems]
        yield "tower", b"\0".join([*parts, data[: 8 + int.from_bytes(data[:8], "little")]])
        quern("convert", folder, "--mmproj", "-o", folder / "mmproj.gguf")
        yield "tower", gguf_file.header(*gguf_file.read(folder / "mmproj.gguf"))


def likeness(target, data):
    """Thousands of files are nearly alike. Models differ by their names, and the rest by length."""
    return frozenset(re.findall(rb"[a-z][a-z_.]{7,}", data)) if target == "model" else len(data)


def main(files, out):
    paths = [p for p in files.rglob("*") if p.is_file() and p.stat().st_size <= LARGEST_FILE]
    make_models(out)
    seeds = {}
    for found in [
        *map(from_file, paths),
        *map(from_source, TESTS.glob("*/*.py")),
        *map(requests_in, TESTS.glob("*/test_server*.py")),
        chats_with_pictures(),
        saved_caches(out),
        training_files(),
        picture_requests(out),
        tower_files(out),
        [("image", file) for file in picture_files.samples()],
        [("prompts", b'{"prompt": "a", "id": 1, "top_k": 2, "stop": ["b"], "json_schema": {}}\n')],
        [("prompts", gzip.compress(b'{"messages": [{"role": "user", "content": "a"}]}', mtime=0))],
        [("passages", "\t\3Dr. A, b.\r\n\r\n一。」e\u0301 🇫🇷🇫🇷 the mill".encode() * 9)],
        [("rerank-template", b"0<|im_start|>Is {document} about {query}?<|im_end|>\n<think>")],
        [("samplers", b"dry;top_k;typ_p;xtc;infill;temp;adaptive_p\0ab\0\n\0abc abc ab")],
        [("key-value", b'u16:7\0-3\0f32[]:[1, 2.5e3, "inf"]\0str[]:["a", "\\u00e9"]')],
        [("manifest", b"# note\r\nxxh64 0 a\nsha256    " + b"0f" * 32 + b"  a.gguf:output\n")],
        [("cpus", b"0xF0f\0-3,8,12-15,1000-")],
        [("hub", b"~/$HOME/${x}\0o/m-MTP\0Q8_0\0mtp-m-Q8_0.gguf\0Q8_0/m-00001-of-00002.gguf")],
    ]:
        for target, data in found:
            if len(data) <= LARGEST_SEED:
                seeds.setdefault(target, {})[hashlib.sha1(data).hexdigest()] = data
    for target, by_hash in seeds.items():
        (out / target).mkdir(parents=True, exist_ok=True)
        unlike = {likeness(target, by_hash[name]): name for name in sorted(by_hash)}
        chosen = sorted(by_hash if len(by_hash) <= MOST_SEEDS else unlike.values())
        for name in chosen[:MOST_SEEDS]:
            (out / target / name).write_bytes(by_hash[name])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
