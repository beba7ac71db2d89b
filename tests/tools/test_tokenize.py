"""quern-tokenize as a tool. These need no oracle."""

import gzip
import json
import random
import resource
import struct
import subprocess

import gguf_file
import pytest
from conftest import BUILD, quern
from vocab_files import (
    BYTE_CHARS,
    added,
    assert_same_ids,
    byte_level,
    ids_of,
    mixed_texts,
    save_json,
    tiny_bpe,
    tokenize,
    vocab_gguf,
)

HELLO, SPACE_W, AA, BOS, EOS = 259, 260, 261, 262, 263
WRAPPED = {"type": "BertProcessing", "cls": ["<s>", BOS], "sep": ["</s>", EOS]}
LONG = "".join(mixed_texts(6, 3000, extra=["hello", "<s>"])).encode() * 12  # several parts


@pytest.fixture
def model(tmp_path):
    return save_json(tmp_path / "tokenizer.json", tiny_bpe())


@pytest.fixture
def wrapped(tmp_path):
    return save_json(tmp_path / "wrapped.json", tiny_bpe(post_processor=WRAPPED))


def refusal(model, *args, status=1, **options):
    return quern("tokenize", "-m", model, *args, status=status, **options).stderr.decode()


def named_splitter(path, pre):
    model = tiny_bpe()["model"]
    merges = [" ".join(pair) for pair in model["merges"]]
    keys = {"tokens": list(model["vocab"]), "merges": merges, "add_bos_token": False}
    return vocab_gguf(path, "gpt2", pre=pre, **keys)


@pytest.mark.parametrize(
    ("args", "text", "expected"),
    [
        (
            "",
            b"hello\n\\\xff",
            b"   259 -> 'hello'\n    10 -> '\\n'\n    92 -> '\\\\'\n   255 -> '\\xff'\n",
        ),
        ("--ids --show-count", b"hello w", b"[259, 260]\nTotal number of tokens: 2\n"),
        ("--ids --stdin --log-disable", b"", b"[]\n"),
        ("--count", b"hello w", b"2\n"),
        ("--offsets", b"hello w", b"   259 -> 'hello'\t0\t5\n   260 -> ' w'\t5\t7\n"),
        ("--lines", b"hello\n\na\r\nb", b"[259]\n[]\n[97, 13]\n[98]\n"),
        ("--lines --count", b"hello w\n\n", b"2\n0\n"),
        ("--lines", b"", b""),
        ("--json", b"hello w", b'{"tokens": [259, 260], "count": 2}\n'),
        ("--json --offsets", b"a", b'{"tokens": [{"id": 97, "start": 0, "end": 1}], "count": 1}\n'),
        ("--binary u16", b"hello w", struct.pack("<2H", HELLO, SPACE_W)),
        ("--binary u32", b"hello w", struct.pack("<2I", HELLO, SPACE_W)),
        ("--ids", b"x\0y\\n\r\n", b"[120, 0, 121, 92, 110, 13, 10]\n"),
        ("--ids --escape", rb"\n\x41\q\\\x4", b"[10, 65, 92, 113, 92, 92, 120, 52]\n"),
        ("--ids", b"a</s>", b"[97, 263]\n"),
        ("--ids --no-parse-special", b"<s>", b"[60, 115, 62]\n"),
    ],
)
def test_layouts(model, args, text, expected):
    done = quern("tokenize", "-m", model, *args.split(), stdin=text)
    assert (done.stdout, done.stderr) == (expected, b"")


def test_added_around(wrapped):
    assert tokenize(wrapped, "-p", "a", "--ids", "--append-eos") == b"[262, 97, 263]\n"
    assert ids_of(wrapped, "a", "--no-bos") == [97]
    assert ids_of(wrapped, "a", "--no-bos", "--append-eos") == [97, EOS]
    assert tokenize(wrapped, "--decode", "--no-bos", "-p", "262 97 263") == b"<s>a</s>"


def test_color(model):
    shown = tokenize(model, "--color", "-p", "hello w\033", env={"NO_COLOR": ""})
    assert shown.count(b"\033[0m") == 3 and b"\\x1b" in shown
    assert (
        tokenize(model, "--color", "-p", "hello w", env={"NO_COLOR": "1"}).decode() == "hello│ w│\n"
    )


def test_counts_read_like_wc(model, tmp_path):
    odd = 'it\'s "é"\n.gz'
    (tmp_path / "a").write_bytes(b"b" * 100)
    (tmp_path / odd).write_bytes(gzip.compress(b"hello"))
    done = quern("tokenize", "-m", model, "--count", "a", "gone", ".", odd, cwd=tmp_path, status=1)
    rows = [line.split(maxsplit=1) for line in done.stdout.decode().splitlines()]
    assert rows == [["100", "a"], ["1", odd.replace("\n", "\\n")], ["101", "total"]]
    assert b"gone: No such file" in done.stderr and b".: Is a directory" in done.stderr
    listed = tokenize(model, "--count", "--json", "-f", odd, cwd=tmp_path)
    assert json.loads(listed) == {"file": odd, "count": 1}


@pytest.mark.parametrize("lines", [[], ["--lines"]])
@pytest.mark.parametrize(
    "layout", ["", "--ids --show-count", "--offsets --show-count", "--json", "--json --offsets"]
)
def test_decodes_its_own_output(wrapped, layout, lines):
    data = b"a\xe2\x82 \xf6\x94\x85\x94\xc0\xaf\n\nif a != b , 'x' -> [1]<s>\n"
    data += random.Random(7).randbytes(2000) + b"\n"
    listing = tokenize(wrapped, *layout.split(), *lines, stdin=data)
    assert tokenize(wrapped, "--decode", *lines, stdin=listing) == data
    assert tokenize(wrapped, "--decode", stdin=listing) == data
    if not lines:
        assert tokenize(wrapped, "--decode", stdin=listing.replace(b"\n", b"\r")) == data
    saved = b"\xef\xbb\xbf" + listing.replace(b"\n", b"\r\n")
    assert tokenize(wrapped, "--decode", stdin=gzip.compress(saved)) == data


@pytest.mark.parametrize("width", ["u16", "u32"])
def test_decodes_binary(wrapped, width):
    args = ["--binary", width, "--lines", "--append-eos"]
    assert (
        tokenize(wrapped, "--decode", *args, stdin=tokenize(wrapped, *args, stdin=b"a\n\nb\n"))
        == b"a\n\nb\n"
    )
    assert "middle of an id" in refusal(wrapped, "--decode", *args, stdin=b"a")


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ("[1, 264]", "264: is outside the vocabulary of 264"),
        ("[1, 2", "incomplete"),
        ("1\n-2", "line 2"),
        ("[1.5]", "'.'"),
        ("4x", "'x'"),
        ('{"tokens": ["1"]}', "string"),
        ('{"count": 3}', "tokens"),
    ],
)
def test_bad_ids(model, listing, message):
    assert message in refusal(model, "--decode", "-p", listing)


@pytest.mark.parametrize(
    "args",
    ["--ids --count", "-p a b", "-p a --stdin", "--binary u8", "--decode --offsets", "-t 2x"],
)
def test_bad_usage(model, args):
    assert refusal(model, *args.split(), status=2)


def test_decoding_refuses_at_once_what_it_cannot_do(model, tmp_path):
    assert "only one" in refusal(model, "--decode", "--no-parse-special", status=2)
    args = ["-m", model, "--decode", "-", tmp_path / "absent"]
    done = quern("tokenize", *args, stdin=b"97", status=1)
    assert b"No such file" in done.stderr and not done.stdout


def test_a_backslash_in_a_prompt_is_text_unless_escapes_are_asked_for(model):
    for flags, ids in ([], b"92, 110"), (["--no-escape"], b"92, 110"), (["-e"], b"10"):
        done = quern("tokenize", "-m", model, "--ids", "-p", r"\n", *flags)
        assert (done.stdout, done.stderr) == (b"[%s]\n" % ids, b"")


def test_bad_streams(model, tmp_path):
    assert "incomplete gzip" in refusal(model, stdin=gzip.compress(LONG)[:-100])
    (tmp_path / "in").write_bytes(b"a")
    for target, message in [("/dev/full", b"No space"), (tmp_path / "in", b"also the output")]:
        with open(target, "ab") as out:
            command = [BUILD / "quern-tokenize", "-m", model, tmp_path / "in"]
            done = subprocess.run(command, stdout=out, stderr=subprocess.PIPE)
        assert done.returncode == 1 and message in done.stderr


def test_parts_and_threads_do_not_show(model):
    whole = ids_of(model, LONG, "-t1")
    assert_same_ids(ids_of(model, gzip.compress(LONG), "-t5"), whole)
    # The added token moves every cut, and a line that is unescaped is never cut.
    assert_same_ids(ids_of(model, b"</s>" + LONG, "-t2")[1:], whole)
    escaped = LONG.replace(b"\\", b"\\\\").replace(b"\n", b"\\x0a")
    assert_same_ids(ids_of(model, escaped, "--escape", "--lines"), whole)
    assert_same_ids(ids_of(model, escaped, "--escape"), whole)

    tokens = json.loads(tokenize(model, "--json", "--offsets", stdin=LONG))["tokens"]
    assert_same_ids([t["id"] for t in tokens], whole)
    assert_same_ids([0] + [t["end"] for t in tokens], [t["start"] for t in tokens] + [len(LONG)])


def tangled_merges(rng, letters):
    """Merges in no order: one may come before those that make its parts, or come twice."""
    tokens, merges = [BYTE_CHARS[b] for b in b"".join(letters) + b" "], []
    while len(merges) < 1000:
        pair = [tokens[int(len(tokens) * rng.random() ** 3)] for _ in range(2)]
        merges.append(" ".join(pair))
        tokens = sorted({*tokens, "".join(pair)}, key=lambda token: (len(token), token))
    rng.shuffle(merges)
    return tokens, merges


@pytest.mark.parametrize("pre", ["gpt-2", "llama-bpe", "falcon"])
def test_words_merge_in_batches_as_they_do_alone(pre, tmp_path):
    """--offsets uses neither the cache nor batches."""
    rng = random.Random(pre)
    letters, marks = [b"a", b"b", b"c", "é".encode()], [b"\xff", "×".encode(), b"\0"]
    tokens, merges = tangled_merges(rng, letters + marks)
    keys = {"tokens": tokens, "merges": merges, "add_bos_token": False}
    model = vocab_gguf(tmp_path / "v.gguf", "gpt2", pre=pre, **keys)

    def new_word():
        if rng.random() < 0.1:  # many pieces with no cut between them
            return b"".join(letters[3] + rng.choice(marks) for _ in range(rng.randrange(45)))
        spelled = letters + [b"z"] * (rng.random() < 0.1)  # which has no token
        return b"".join(rng.choices(spelled, k=rng.choice([2, 5, 9, 13, 24])))

    # These fill the first batch in the middle of a unit, where it cannot be emptied.
    words = [letter * n for letter in letters[:2] for n in range(1, 30)]
    words.append((letters[3] + marks[0]) * 40 + letters[3] * 2)
    for _ in range(6000):
        words.append(rng.choice(words[-20:]) if rng.random() < 0.3 else new_word())
    text = b" ".join(words)
    alone = json.loads(tokenize(model, "--json", "--offsets", stdin=text))["tokens"]
    assert len(alone) < 0.8 * len(text)
    assert_same_ids(ids_of(model, text, "-t1"), [token["id"] for token in alone])


def test_ids_of_every_length(tmp_path):
    ids = [n for power in range(1, 7) for n in (10**power - 1, 10**power)] + [0]
    letters = "abcdefghijklm"
    tokens = [f"#{n}" for n in range(max(ids) + 1)]
    for id, letter in zip(ids, letters, strict=True):
        tokens[id] = letter
    model = vocab_gguf(tmp_path / "v.gguf", "gpt2", pre="gpt-2", tokens=tokens, merges=["a b"])
    assert tokenize(model, "--ids", "-p", letters * 3) == f"{ids * 3}\n".encode()


def test_long_lines(model):
    line = LONG.replace(b"\n", b"")
    records = tokenize(model, "--lines", "-t3", stdin=b"a\n" + line + b"\nb\n" + line).splitlines()
    assert records[::2] == [b"[97]", b"[98]"] and len(records) == 4
    for record in records[1::2]:
        assert_same_ids(json.loads(record), ids_of(model, line))


def test_memory_stays_bounded(model):
    """Words that never repeat fill the cache again and again."""
    letters = bytes(32 if b % 9 == 0 else 97 + b % 26 for b in range(256))
    command = [BUILD / "quern-tokenize", "-m", model, "--count", "-t2"]
    rng = random.Random(8)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tool:
        for _ in range(24):
            tool.stdin.write(rng.randbytes(1 << 20).translate(letters))
        with open(f"/proc/{tool.pid}/status") as status:
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        count = int(tool.communicate()[0])
    assert 23 << 20 < count < 24 << 20
    assert peak < 200_000 or b"__asan" in command[0].read_bytes()


def small_stack_and_little_time():
    resource.setrlimit(resource.RLIMIT_STACK, (256 << 10, 256 << 10))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


SPLITTERS = "gpt-2 llama-bpe qwen2 qwen35 smollm falcon default tekken gpt-4o kimi-k2".split()


@pytest.mark.parametrize("pre", [*SPLITTERS, "deepseek-coder", "deepseek-llm", "deepseek-v3"])
def test_megabyte_runs(pre, tmp_path):
    model, size = named_splitter(tmp_path / "v.gguf", pre), 1 << 20
    for byte in b"aA7. \n":
        text = bytes([byte]) * size + b"!"
        out = tokenize(model, "--binary", "u16", stdin=text, preexec_fn=small_stack_and_little_time)
        run = struct.pack("<H", AA) * (size // 2) if byte == 97 else struct.pack("<H", byte) * size
        assert (out == run + b"!\0") is True


def with_byte_fallback(path, pre=None):
    """Byte b has the id b. It is SentencePiece's kind, or BPE over characters if `pre` is given."""
    tokens = [f"<0x{b:02X}>" for b in range(256)] + ["<unk>", "<s>", "</s>", "▁", "a", "aa"]
    keys = {"tokens": tokens, "token_type": [6] * 256 + [2, 3, 3, 1, 1, 1], "add_bos_token": False}
    keys |= {"unknown_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
    if pre:
        return vocab_gguf(path, "gpt2", pre=pre, merges=["a a"], **keys)
    return vocab_gguf(path, "llama", scores=[0.0] * len(tokens), **keys)


@pytest.mark.parametrize("pre", [None, "gemma4", "sarvam-moe"])
def test_megabyte_runs_with_byte_fallback(pre, tmp_path):
    model, size = with_byte_fallback(tmp_path / "v.gguf", pre), 1 << 20
    mark, limits = struct.pack("<H", 259), {"preexec_fn": small_stack_and_little_time}
    runs = {b"a": struct.pack("<H", 261) * (size // 2), b" ": mark * size}
    start = {None: mark, "gemma4": struct.pack("<H", 257)}.get(pre, b"")  # gemma4 always has BOS
    for byte in [b"a", b"7", b".", b" ", b"\n"]:
        out = tokenize(model, "--binary", "u16", stdin=byte * size, **limits)
        assert (out == start + runs.get(byte, (byte + b"\0") * size)) is True


@pytest.mark.parametrize(
    "data",
    [b"a\xe2\x82", b"\xf6\x94\x85\x94", b"\xc0\xaf", b"x\0y", b"a\r\nb", rb"C:\new\table"]
    + [b"if a != b , 'x'"],
)
def test_a_file_of_odd_bytes_comes_back(model, tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert json.loads(tokenize(model, "--ids", tmp_path / "text")) == list(data)
    for vocab in [model, with_byte_fallback(tmp_path / "v.gguf")]:
        ids = tokenize(vocab, "--ids", "-f", tmp_path / "text")
        assert tokenize(vocab, "--decode", stdin=ids) == data


def test_forms_of_one_tokenizer(tmp_path):
    joined = tiny_bpe()
    joined["model"]["merges"] = [" ".join(pair) for pair in joined["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_bytes(
        b"\xef\xbb\xbf" + json.dumps(joined, indent=1).replace("\n", "\r\n").encode()
    )
    config = {"model_max_length": int(1e30), "bos_token": {"content": "<s>"}, "add_bos_token": True}
    save_json(tmp_path / "tokenizer_config.json", config)
    assert ids_of(tmp_path, "hello w") == [BOS, HELLO, SPACE_W]
    assert ids_of(tmp_path / "tokenizer.json", "hello w") == [HELLO, SPACE_W]


def test_zero_in_a_token(tmp_path):
    vocab = {"\0": 0, "\\u0000": 1, "a": 2, "a\0": 3}
    model = {"type": "BPE", "vocab": vocab, "merges": [["a", "\0"]]}
    assert ids_of(save_json(tmp_path / "t.json", {"model": model}), "\0a\0") == [0, 3]


def test_offsets_through_a_normalizer(tmp_path):
    changes = {"normalizer": {"type": "NFKC"}, "pre_tokenizer": byte_level(add_prefix_space=True)}
    model = save_json(
        tmp_path / "t.json", tiny_bpe(added_tokens=[added("!", lstrip=True)], **changes)
    )
    tokens = json.loads(tokenize(model, "--json", "--offsets", "-p", "ｈeﬁ  !"))["tokens"]
    assert [(t["start"], t["end"]) for t in tokens] == [(0, 0), (0, 4), (4, 7), (4, 7), (7, 10)]


def regex(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"normalizer": {"type": "Shout"}}, "normalizer 'Shout'"),
        ({"pre_tokenizer": {"type": "UnicodeScripts"}}, "'UnicodeScripts'"),
        ({"pre_tokenizer": regex("[a-z&&[^e]]")}, "[a-z&&[^e]]"),
        ({"pre_tokenizer": regex("(a")}, "parenthesis"),
        ({"post_processor": {"type": "Odd"}}, "'Odd'"),
        ({"model": {"type": "WordLevel"}}, "'WordLevel'"),
        ({"model": {"vocab": {"a": 0}, "merges": ["a b"]}}, "merge 'a b'"),
        ({"model": {"vocab": {"a": 1 << 40}, "merges": []}}, "token 'a'"),
        ({"model": None}, "no model"),
    ],
)
def test_refused_by_name(tmp_path, changes, message):
    assert message in refusal(save_json(tmp_path / "t.json", tiny_bpe(**changes)))


def test_bad_models(tmp_path):
    assert "no tokenizer.json" in refusal(tmp_path)
    assert "'novel'" in refusal(named_splitter(tmp_path / "v.gguf", "novel"))
    assert "'plamo2'" in refusal(vocab_gguf(tmp_path / "v.gguf", "plamo2", tokens=["a"]))
    keys = {"tokenizer.ggml.tokens": ["a"], "tokenizer.quern.version": 2}
    assert "version: is 2" in refusal(gguf_file.write(tmp_path / "v.gguf", keys))
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x03\n\x01a\n\x05\n")
    assert "incomplete" in refusal(tmp_path)


def test_binary_ids_that_look_like_gzip_are_decoded(tmp_path):
    tokenizer = tiny_bpe()
    vocab = tokenizer["model"]["vocab"]
    tokenizer["added_tokens"] = []
    vocab |= {f"word{i}": i for i in range(len(vocab), 0x8B20)}
    model = save_json(tmp_path / "large.json", tokenizer)
    assert tokenize(model, "--decode", "--binary", "u16", stdin=b"\x1f\x8b") == b"word35615"


@pytest.mark.parametrize("as_json", [[], ["--json"]])
def test_a_count_goes_on_past_a_damaged_file(model, tmp_path, as_json):
    (tmp_path / "a").write_bytes(b"hello")
    (tmp_path / "cut.gz").write_bytes(gzip.compress(LONG)[:-100])
    words = ["-m", model, "--count", *as_json, "a", "cut.gz", "gone", "a"]
    done = quern("tokenize", *words, status=1, cwd=tmp_path)
    assert [line.split(b": ")[1] for line in done.stderr.splitlines()] == [b"cut.gz", b"gone"]
    if as_json:
        assert [*map(json.loads, done.stdout.splitlines())] == [{"file": "a", "count": 1}] * 2
    else:
        assert done.stdout.split() == b"1 a 1 a 2 total".split()


@pytest.mark.parametrize("layout, byte", [("--offsets", b"7 "), ("--lines", b"\n\n")])
def test_wordy_layouts_stay_bounded_on_many_threads(model, tmp_path, layout, byte):
    path = tmp_path / ("long-name-" * 8)
    path.write_bytes(byte * (1 << 20))
    command = [BUILD / "quern-tokenize", "-m", model, "--json", layout, "-t16", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tool:
        for _ in range(64):
            assert len(tool.stdout.read(1 << 20)) == 1 << 20
        with open(f"/proc/{tool.pid}/status") as status:
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        tool.kill()
    assert peak < 100_000 or b"__asan" in command[0].read_bytes()
