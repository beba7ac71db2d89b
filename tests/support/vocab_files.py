"""Vocabularies and texts for the tokenizer's tests."""

import json
import random
import unicodedata

import gguf_file
from conftest import quern

BYTE_CHARS = {b: chr(b) for b in [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]}
BYTE_CHARS |= {b: chr(256 + i) for i, b in enumerate(sorted(set(range(256)) - set(BYTE_CHARS)))}

FRAGMENTS = [
    *"the The THE quick brown foxes Hello world camelCase HTTPServer a I x aaaaaaa".split(),
    *"'s 'S 't 're 'RE 've 'm 'll 'Ll 'd ' '' '\u017f 0 7 42 123 2024 1234567 3.14".split(),
    *'. , ! ? ... -- / // ( ) [ ] { } < > = + ~ ^ | ` `` $ # ## _ @ \\ " -> ();'.split(),
    *[" "] * 30,
    *["  ", "   ", " " * 9, "\t", "\t\t", "\n", "\n", "\n\n", "\r\n", "\r", " \n", "\v", "\f"],
    *"\x00\x01\x1c\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u200d\u2028\u3000\ufeff\ufffd\u2581",
    *"é e\u0301 \u0301 \u0323\u0307 ß İ ΟΔΟΣ ǅ ¾ ² Ⅳ ٣٤ ﬁ Ａ ｶﾞ".split(),
    *"K ™".split(),
    *"¨ … “ ’ ， 。 € ≠ =\u0338".split(),
    *"привет Мир 中文 日本語 のカタ".split(),
    *"한국어 \u1112\u1161\u11ab हिन्दी ไทย عربي שָׁלוֹם".split(),
    *"😀 👩\u200d👩\u200d👧 🇫🇷 ❤\ufe0f 𝒜 𠀀".split(),
]
SPECIALS = "<s> </s> <unk> <mask> [CLS] [MASK] <|endoftext|> <|im_end|> <|end|> <td> <|".split()


def assigned(code):
    return unicodedata.ucd_3_2_0.category(chr(code)) not in ("Cn", "Cs", "Co")


def mixed_texts(seed, count, extra=SPECIALS):
    """Short texts in many scripts, dense with the cases on which tokenizers differ."""
    rng = random.Random(seed)
    pool = FRAGMENTS + list(extra)

    def fragment():
        code = rng.randrange(0x3400)
        return chr(code) if rng.random() < 0.05 and assigned(code) else rng.choice(pool)

    return ["".join(fragment() for _ in range(rng.randrange(16))) for _ in range(count)]


def tokenize(model, *args, **options):
    return quern("tokenize", "-m", model, *args, **options).stdout


def ids_of(model, text, *args):
    data = text if isinstance(text, bytes) else text.encode()
    return json.loads(tokenize(model, "--ids", *args, stdin=data))


def records_of(model, texts, *args):
    """The tokens of each text, from one run."""
    lines = "".join(t.replace("\\", "\\\\").replace("\n", "\\n") + "\n" for t in texts)
    out = tokenize(model, "--lines", "--escape", "--json", *args, stdin=lines.encode())
    return [json.loads(line)["tokens"] for line in out.splitlines()]


def assert_same_ids(ours, theirs):
    """Fails briefly: pytest would take minutes to compare long lists."""
    if ours != theirs:
        at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), -1)
        near = slice(max(at - 3, 0), at + 5)
        raise AssertionError(f"at {at} of {len(ours)}, {len(theirs)}: {ours[near]} {theirs[near]}")


def added(content, id=0, **flags):
    off = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": id, "content": content, **off, **flags}


def byte_level(**options):
    settings = {"add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return {"type": "ByteLevel", **settings, **options}


def tiny_bpe(**changes):
    """A tokenizer.json in which byte b has the id b, and the merges follow from 256."""
    merges = [["h", "e"], ["l", "l"], ["he", "ll"], ["hell", "o"], ["Ġ", "w"], ["a", "a"]]
    tokens = [BYTE_CHARS[b] for b in range(256)] + ["".join(pair) for pair in merges]
    return {
        "added_tokens": [added("<s>", 262, special=True), added("</s>", 263, special=True)],
        "pre_tokenizer": byte_level(),
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": merges},
        **changes,
    }


def save_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value), encoding="utf-8")
    return path


def vocab_gguf(path, model, **keys):
    """A vocabulary that llama-tokenize accepts."""
    if "token_type" in keys:
        keys["token_type"] = ("i32", keys["token_type"])
    sizes = ["context_length", "embedding_length", "feed_forward_length", "attention.head_count"]
    return gguf_file.write(
        path,
        {"general.architecture": "llama", "llama.block_count": 1}
        | {f"llama.{name}": 64 for name in sizes}
        | {f"tokenizer.ggml.{name}": value for name, value in ({"model": model} | keys).items()},
    )


def chunks_of(model, text, limit, overlap=0, *args):
    """The chunks of a text, checked for all that needs no tokenizer."""
    data = text.encode()
    out = tokenize(model, "--chunk", limit, "--overlap", overlap, *args, stdin=data)
    chunks = [json.loads(line) for line in out.splitlines()]
    start, end = -1, 0
    for chunk in chunks:
        assert chunk.keys() == {"text", "start", "end", "n_tokens"} and chunk["n_tokens"] <= limit
        assert start < chunk["start"] <= end < chunk["end"] and (overlap or chunk["start"] == end)
        start, end = chunk["start"], chunk["end"]
        assert data[start:end].decode() == chunk["text"]
    assert end == len(data)
    return chunks


def overlaps_of(chunks):
    pairs = zip(chunks, chunks[1:], strict=False)
    return [b["text"].encode()[: a["end"] - b["start"]].decode() for a, b in pairs]
