"""RWKV's tokenizer on small vocabularies. tests/oracles/test_rwkv_oracles.py has the real one."""

import json
import random

import pytest
from conftest import quern
from vocab_files import chunks_of, ids_of, save_json, tokenize, vocab_gguf

NAME = "rwkv_vocab_v20230424.txt"
WORDS = ["\n\n", "ab", "abc", "abcab", "b c", " " * 7, "'\"", "a'", "\\n", "é", "\x85", "\u200b"]
TOKENS = [bytes([b]) for b in range(256)] + [w.encode() for w in WORDS] + [b"\xe4\xb8", b"\xa9a"]


def literal(token):
    try:
        return repr(token.decode())
    except UnicodeDecodeError:
        return repr(token)


def save(folder, tokens=TOKENS, end="\n", start=""):
    lines = [f"{i} {literal(token)} {len(token)}{end}" for i, token in enumerate(tokens, 1)]
    (folder / NAME).write_bytes((start + "".join(lines)).encode())
    return folder / NAME


def longest_first(data):
    ids, at = [], 0
    while at < len(data):
        token = max((t for t in TOKENS[256:] if data.startswith(t, at)), key=len, default=None)
        ids.append(TOKENS.index(token) + 1 if token else data[at] + 1)
        at += len(token or b".")
    return ids


def random_bytes(seed, count):
    rng = random.Random(seed)
    pool = TOKENS[256:] + [c.encode() for c in "abc  \n中"] + [b"\0", b"\xff", b"\xc3"]
    return b"".join(rng.choices(pool, k=count))


@pytest.mark.parametrize("end, start", [("\n", ""), ("\r\n", "\ufeff"), (" \r\r", "")])
def test_the_longest_token_wins_and_any_bytes_come_back(end, start, tmp_path):
    vocab, data = save(tmp_path, end=end, start=start), random_bytes(1, 4000)
    ids = ids_of(vocab, data)
    assert ids == ids_of(tmp_path, data) == longest_first(data)
    assert tokenize(vocab, "--decode", stdin=json.dumps(ids).encode()) == data


def test_streams_and_chunks_give_the_ids_of_the_whole(tmp_path):
    vocab, piece = save(tmp_path), random_bytes(2, 3000) + b"\0"
    assert ids_of(vocab, piece * 400, "-t", 3) == longest_first(piece) * 400
    text = piece.decode(errors="ignore")
    for chunk in chunks_of(vocab, text, 50, 8):
        assert chunk["n_tokens"] == len(longest_first(chunk["text"].encode()))


def test_a_gguf_spells_bytes_with_escapes(tmp_path):
    tokens = ["<s>", "\\x00", "\\\\", "\\n", "\\xc3\\xa9", "\\'", "<", "s", ">", "[PAD9]"]
    path = vocab_gguf(tmp_path / "v.gguf", "rwkv", tokens=tokens, token_type=[3] + [1] * 8 + [5])
    assert ids_of(path, "\0\\\né'<s>[PAD9]") == [1, 2, 3, 4, 5, 0]
    assert ids_of(path, "<s>", "--no-parse-special") == [6, 7, 8]
    for bad, words in [("a\\", "escape"), ("\\x4", "escape"), ("a" * 1025, "limit is 1024")]:
        path = vocab_gguf(tmp_path / "v.gguf", "rwkv", tokens=["a", bad])
        said = quern("tokenize", "-m", path, "-p", "a", status=1).stderr.decode()
        assert "token 1" in said and words in said


def test_chats_have_the_layout_of_rwkv_world(tmp_path):
    expected = longest_first(b"User: abc\n\nAssistant:")
    assert ids_of(save(tmp_path), " abc ", "--chat") == [0, *expected]
    tokens = ["[PAD0]"] + [repr(token)[2:-1] for token in TOKENS]
    assert (
        ids_of(vocab_gguf(tmp_path / "v.gguf", "rwkv", tokens=tokens), "abc", "--chat") == expected
    )


def test_settings_name_the_free_ids(tmp_path):
    save(tmp_path)
    names = {0: "<|end|>", 98: "not a", 300: "\n\n", 301: "<tool>"}
    added = {i: {"content": name, "special": True} for i, name in names.items()}
    settings = {"added_tokens_decoder": added, "chat_template": "<|end|>{{ messages[0].content }}"}
    save_json(tmp_path / "tokenizer_config.json", settings)
    assert ids_of(tmp_path, "a\n\n<tool>") == [98, 257, 301]
    assert ids_of(tmp_path, "a", "--chat") == [0, 98]


@pytest.mark.parametrize(
    "text, words",
    [
        ("\n", "no tokens"),
        ("1 'a' 1\n3 'b' 1\n", "line 2: the id is 3"),
        ("1 'é' 1\n", "line 1: the token has 2 bytes"),
        ("1 'a 1\n", "line 1: not an id"),
        ("1 '' 0\n", "line 1: not an id"),
        ("1 '\\q' 1\n", "line 1: not an id"),
        ("1 'a' 1 x\n", "line 1: not an id"),
        (f"1 '{'a' * 1025}' 1025\n", "1 to 1024 bytes"),
        ("1 'a' 1\n2 b'a' 1\n", "same token"),
    ],
    ids=range(9),
)
def test_bad_vocabularies(text, words, tmp_path):
    (tmp_path / NAME).write_text(text)
    assert words in quern("tokenize", "-m", tmp_path, "-p", "a", status=1).stderr.decode()
