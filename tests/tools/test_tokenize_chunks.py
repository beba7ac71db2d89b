"""quern-tokenize --chunk and --chat. In the tiny vocabulary most bytes are one token each."""

import gzip
import json
import random

import pytest
from checkpoint import Checkpoint
from conftest import quern
from test_generate import result
from test_generate_chat import TEMPLATE
from test_tokenize import WRAPPED, refusal
from vocab_files import (
    chunks_of,
    ids_of,
    mixed_texts,
    overlaps_of,
    records_of,
    save_json,
    tiny_bpe,
    tokenize,
)

MIXED = "".join(mixed_texts(7, 1500, extra=["hello", "<s>", ". ", "\n\n"]))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_json(tmp_path_factory.mktemp("plain") / "tokenizer.json", tiny_bpe())


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    path = tmp_path_factory.mktemp("wrapped") / "tokenizer.json"
    return save_json(path, tiny_bpe(post_processor=WRAPPED))


def texts_of(*args):
    return [chunk["text"] for chunk in chunks_of(*args)]


@pytest.mark.parametrize(
    "limit, marked",
    [
        (24, "on to it and by\n\n|it\nis. So, it is"),
        (24, "on to it and\r\n \r\n|it\r\nis. So, it"),
        (24, "on\n\nto it and by it\n|is. So, it is"),  # that paragraph is not near
        (24, "on to it and by. |So, it is as it is"),
        (24, 'on to it and by?" |So, it is as it is'),
        (24, "on to it and by, |Dr. J. Ro is in"),
        (24, "on to it and by; |e.g. 3.14 is pi"),
        (24, "on to it and by it is |not so"),
        (24, "on |" + "x" * 23),
        (24, "abcdefg/abcdefg/abcde/|fghij"),
        (30, "一二三四五。」|六，七八九十"),
        (30, "一二三四五六、|七八九十一"),
        (10, "一二三|四五六|七"),
        (5, "abcd|\r\nefg"),
        (5, "abcd|e\u0301"),
        (20, "🇫🇷🇩🇪|🇮🇹🇪🇸|🇵🇹"),
        (20, "😀|👩\u200d👩\u200d👧|😀"),
        (12, "कक|क्षक"),
        (4, "e\u0301|\u0301\u0301"),  # a grapheme that cannot fit
        (9, "ab cd\n\nef"),
    ],
)
def test_the_best_nearby_boundary(model, limit, marked):
    assert texts_of(model, marked.replace("|", ""), limit) == marked.split("|")


@pytest.mark.parametrize(
    "limit, overlap", [(6, 0), (9, 3), (40, 0), (40, 37), (300, 50), (5000, 0)]
)
@pytest.mark.parametrize("flags", [[], ["--no-bos", "--no-parse-special"]])
def test_counts_are_those_of_each_chunk_alone(wrapped, limit, overlap, flags):
    chunks = chunks_of(wrapped, MIXED, limit, overlap, *flags)
    alone = records_of(wrapped, [chunk["text"] for chunk in chunks], *flags)
    assert [chunk["n_tokens"] for chunk in chunks] == [*map(len, alone)]
    assert sum(map(len, alone)) > 0.6 * limit * (len(chunks) - 1)
    repeated = [*map(len, records_of(wrapped, overlaps_of(chunks), "--no-bos", *flags))]
    assert 0.4 * overlap * len(repeated) <= sum(repeated) and max(repeated) <= overlap


def test_a_chunk_takes_every_paragraph_that_fits(model):
    rng = random.Random(1)
    words = ["hello", "x", "world.", "aaaaaaaa", "it,"]
    paragraphs = [" ".join(rng.choices(words, k=rng.randrange(1, 20))) + "\n\n" for _ in range(900)]
    texts = texts_of(model, "".join(paragraphs), 400)
    longer = [a + b[: b.index("\n\n") + 2] for a, b in zip(texts, texts[1:], strict=False)]
    assert all(text.endswith("\n\n") for text in texts)
    assert min(map(len, records_of(model, longer))) > 400


def test_an_overlap_starts_at_a_boundary(model):
    text = "One is so. Two is up. Six is on. Ten is in."
    assert texts_of(model, text, 25, 13) == [text[:22], text[11:33], text[22:]]


@pytest.mark.parametrize("limit, overlap", [(400, 0), (500, 150)])
def test_several_parts_on_any_threads(model, limit, overlap, tmp_path):
    text = MIXED * (2_300_000 // len(MIXED.encode()))
    chunks = chunks_of(model, text, limit, overlap, "-t", 3)
    seams = [
        c for c in chunks if c["end"] % (1 << 20) > (1 << 20) - 5000 or c["end"] % (1 << 20) < 5000
    ]
    assert [c["n_tokens"] for c in seams] == [
        *map(len, records_of(model, [c["text"] for c in seams]))
    ]
    assert not overlap or all(overlaps_of(chunks))
    (tmp_path / "text.gz").write_bytes(gzip.compress(text.encode(), 1))
    flags = ["--chunk", limit, "--overlap", overlap, "-t", 1, "text.gz"]
    again = tokenize(model, *flags, cwd=tmp_path).splitlines()
    assert len(again) == len(chunks) and json.loads(again[-1]) == chunks[-1] | {"file": "text.gz"}


def test_output_far_larger_than_the_text_keeps_its_order(model):
    text = "".join(f"{i:0499d} " for i in range(2400))
    assert len(chunks_of(model, text, 4000, 3600, "-t", 2)) > 2300


@pytest.mark.parametrize("char", ["a", "7", " ", "\n", "中", "\u0301", "🇫"])
def test_a_megabyte_of_one_character(model, char):
    chunks = chunks_of(model, char * (1_100_000 // len(char.encode())), 512)
    assert sum(chunk["n_tokens"] < 512 * 15 / 16 for chunk in chunks) <= 2


def test_each_file_is_cut_apart(model, tmp_path):
    for name, text in {"a": "ab cd", "b": "", "c": "\x7f\x9b\0"}.items():
        (tmp_path / name).write_text(text)
    out = tokenize(model, "--chunk", 4, *"abzc", cwd=tmp_path, status=1)
    assert b"\\u007f\\u009b\\u0000" in out
    assert [[*json.loads(line).values()] for line in out.splitlines()] == [
        ["a", "ab ", 0, 3, 3],
        ["a", "cd", 3, 5, 2],
        ["c", "\x7f\x9b\0", 0, 4, 4],
    ]


@pytest.mark.parametrize(
    "bad", [b"\xff", b"\xe2\x82", b"\xc0\xaf", b"\xed\xa0\x80", b"\x80" * (2 << 20)], ids=len
)
def test_invalid_text_is_an_error_after_the_chunks_before_it(model, bad):
    done = quern("tokenize", "-m", model, "--chunk", 4, stdin=b"ab cd" + bad + b"ef", status=1)
    assert [json.loads(line)["text"] for line in done.stdout.splitlines()] == ["ab ", "cd"]
    assert b"standard input: byte 5: " in done.stderr and b"UTF-8" in done.stderr


def test_limits_that_cannot_be_kept(model, wrapped):
    assert "byte 1: one character makes 3 tokens" in refusal(model, "--chunk", 2, "-p", "a中")
    assert "--no-bos" in refusal(wrapped, "--chunk", 2, "-p", "a")
    for flags in ["--chunk 0", "--overlap 1", "--chunk 4 --overlap 4", "--chunk 4 --ids"]:
        refusal(model, *flags.split(), status=2)


# --chat


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    model = Checkpoint()
    opening = "{% if add_generation_prompt %}{{ opening }}a:{% endif %}"
    model.tokenizer_config["chat_template"] = TEMPLATE.replace("{{ opening }}a:", opening)
    return model.save(tmp_path_factory.mktemp("chatty"))


def test_chat(chatty):
    end, user, answer = (
        "<|endoftext|>",
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Yo"},
    )
    cases = {
        "Hi": f"u:Hi{end}a:",
        "[Hi]": f"u:[Hi]{end}a:",
        json.dumps([user]): f"u:Hi{end}a:",
        json.dumps({"messages": [user, answer], "source": 1}): f"u:Hi{end}a:Yo{end}",
        json.dumps({"messages": [user], "add_generation_prompt": False}): f"u:Hi{end}",
        json.dumps({"messages": [user], "chat_template_kwargs": {"opening": "!"}}): f"u:Hi{end}!a:",
    }
    expected = records_of(chatty, cases.values())
    assert records_of(chatty, [*cases, "", "\r"], "--chat") == expected
    assert ids_of(chatty, "\ufeff" + json.dumps([user], indent=1) + "\r\n", "--chat") == expected[0]
    count = tokenize(chatty, "--chat", "--count", "-p", f"a{end}")
    assert int(count) == result(chatty, "--chat", "-n", 0, "-p", f"a{end}")["n_prompt"]


def test_chat_failures(chatty, model, tmp_path):
    lines = (b"Hi" * 100 + b"\n\n") * 2000 + b'{"messages": [}\nHi\n'
    done = quern("tokenize", "-m", chatty, "--chat", "--lines", "--count", stdin=lines, status=1)
    assert len(done.stdout.splitlines()) == 2000 and b"input: line 4001: " in done.stderr
    assert "must be a list" in refusal(chatty, "--chat", "-p", '{"prompt": "a"}')
    assert "line 1: " in refusal(chatty, "--chat", "--lines", "-p", json.dumps([{}], indent=1))
    assert "--chat-template-file" in refusal(model, "--chat", "-p", "a")
    refusal(chatty, "--chat", "--offsets", status=2)
    (tmp_path / "own").write_text("{{ messages[0].content }}!")
    assert ids_of(model, "a", "--chat-template-file", tmp_path / "own") == [*b"a!"]
