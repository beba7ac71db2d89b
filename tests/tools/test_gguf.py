"""quern-gguf, and through it the GGUF reader and writer."""

import json
import os
import resource
import stat
import struct
import subprocess

import gguf_file
import pytest
from conftest import BUILD, SANITIZED, need_data, need_module, need_program, quern
from gguf_file import Tensor, encode, random_tensor, write

KEYS = {
    "general.architecture": ("string", "test"),
    "u8": ("u8", 255),
    "i8": ("i8", -128),
    "u16": ("u16", 65535),
    "i16": ("i16", -32768),
    "u32": ("u32", 2**32 - 1),
    "i32": ("i32", [-(2**31), 7]),
    "i64": ("i64", -(2**63)),
    "u64": ("u64", 2**63 - 1),
    "f32": ("f32", [1e-5, 500000.0]),
    "f64": ("f64", 0.1),
    "bool": ("bool", [True, False]),
    "words": ("string", ["", "é", "a\0b", "4", "5", "6"]),
}
TENSORS = [random_tensor(f"t{i}", 3 + 20 * i, 2) for i in range(7)]


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "model.gguf", KEYS, TENSORS)


def show(path):
    return json.loads(quern("gguf", "show", path, "--json").stdout)


def split(path, *flags, prefix="part"):
    done = quern("gguf", "split", path, path.parent / prefix, *flags)
    return [path.parent / line for line in done.stdout.decode().splitlines()]


def merged(path):
    return quern("gguf", "merge", path, "-").stdout


def refusal(*args, status=1, **options):
    done = quern("gguf", *args, status=status, **options)
    assert done.stdout == b"" and 1 <= done.stderr.count(b"\n") <= 2
    return done.stderr.decode()


def test_json_holds_every_value_and_locates_every_tensor(model):
    shown, data = show(model), model.read_bytes()
    assert shown["keys"] == {
        name: {"type": kind + "[]" * isinstance(value, list), "value": value}
        for name, (kind, value) in KEYS.items()
    }
    assert (shown["files"], shown["size"], shown["n_params"]) == ([str(model)], len(data), 882)
    for t, own in zip(TENSORS, shown["tensors"], strict=True):
        assert (own["name"], own["type"], own["dims"]) == (t.name, t.type, t.dims)
        assert data[own["offset"] :][: own["size"]] == t.data


def test_numbers_that_json_lacks_are_strings(tmp_path):
    keys = {"a": ("u64", 2**64 - 1), "b": float("nan"), "c": float("-inf"), "d": ("u8", [])}
    shown = show(write(tmp_path / "m.gguf", keys))["keys"]
    assert [key["value"] for key in shown.values()] == [str(2**64 - 1), "nan", "-inf", []]


def test_listing_is_brief_unless_asked(model):
    brief = quern("gguf", "show", model).stdout.decode()
    assert "13 keys, 7 tensors, 882 weights of 32.00 bits" in brief
    assert "1e-05, 500000\n" in brief and '"5", ...\n' in brief and "[123, 2]\n" in brief
    assert b'"5", "6"\n' in quern("gguf", "show", "-m", model, "--all").stdout


def test_one_key(tmp_path):
    path = write(tmp_path / "m.gguf", {"text": "a\r\n\\b", "list": ["a\nb", "c"], "n": 4})
    assert quern("gguf", "show", path, "-k", "text").stdout == b"a\r\n\\b"
    assert quern("gguf", "show", path, "-k", "list").stdout == b"a\\nb\nc\n"
    assert quern("gguf", "show", path, "-k", "n", "--json").stdout == b"4\n"
    assert "no key 'm'" in refusal("show", path, "-k", "m")


def test_text_from_a_file_cannot_drive_the_terminal(tmp_path):
    odd = b"\x1b[2J\n\xc2\x9b\xff"
    tensor = Tensor(odd, [1], "f32", b"abcd")
    path = write(tmp_path / "a\x1b.gguf", {odd: odd}, [tensor])
    twice = write(tmp_path / "twice.gguf", {}, [tensor, tensor])
    for text in quern("gguf", "show", path).stdout.decode(), refusal("show", twice):
        assert "[2J\\n" in text and text.replace("\n", "").isprintable()
    assert show(path)["tensors"][0]["name"] == odd.decode(errors="replace")


def one_tensor(dims, kind="f32", name="w", offset=None):
    return encode({}, [Tensor(name, dims, kind, b"data" * 8, offset)])


def raw_key(*fields):
    return encode({"k": ("raw", struct.pack(*fields) + b"rest")})


def counts(n_tensors, n_keys):
    return b"GGUF" + struct.pack("<Iqq", 3, n_tensors, n_keys) + b"x" * 64


FAULTS = {
    "is an empty file": b"",
    "is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "is an HTML page": b"\xef\xbb\xbf\r\n<!DOCTYPE html><html></html>",
    "is a safetensors file": struct.pack("<Q", 123) + b"{}".ljust(123),
    "is JSON text": b'{"error": "Entry not found"}',
    "is a big-endian GGUF file": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "is GGUF version 1;": b"GGUF" + struct.pack("<IQQ", 1, 0, 0),
    "is not a GGUF file": b"Entry not found",
    "key 'a' appears twice": encode([("a", 1), ("b", 1), ("a", 2)]),
    "tensor 't0' appears twice": encode({}, [*TENSORS, TENSORS[0]]),
    "tensor count is 1099511627776": counts(2**40, 0),
    "key count is 18446744073709551615": counts(0, -1),
    "key 'k' needs at least 1099511627": raw_key("<IQ", 8, 2**40),
    "key 'k' needs at least 18446744073709551615": raw_key("<IIQ", 9, 10, 2**61),
    "key 'k' needs at least 80000": raw_key("<IIQ", 9, 8, 10**9),
    "key 'k' holds nested arrays": raw_key("<IIQ", 9, 9, 1),
    "key 'k' has the unknown value type 13": raw_key("<I", 13),
    "the key at byte 24 has no valid name": encode({"a\0b": 1}),
    "'general.alignment' is 48": gguf_file.header({"general.alignment": 48}),
    "'general.alignment' is 0": gguf_file.header({"general.alignment": 0, "a": "b"}),
    "'general.alignment' is not a u32": gguf_file.header({"general.alignment": "64"}),
    "tensor 'w' is too large": one_tensor([2**32, 2**32]),
    "tensor 'w' has a dimension of -1": one_tensor([8, -1]),
    "tensor 'w' has a dimension of 0": one_tensor([0]),
    "tensor 'w' has 5 dimensions": one_tensor([1] * 5),
    "rows of 100 values, but q4_0 needs a multiple of 32": one_tensor([100], "q4_0"),
    "has a name of 64 bytes": one_tensor([8], name="n" * 64),
    "tensor 'w' starts at offset 32": one_tensor([8], offset=32),
    "unknown type 4; the known types are f32 f16 q4_0": one_tensor([8], 4),
    "it has 96 of 4000064 bytes, and lacks the end of tensor 'w'": one_tensor([10**6]),
    "must end in -00002-of-00003.gguf": encode({"split.no": 1, "split.count": 3}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_file_is_refused_by_name(tmp_path, message):
    path = tmp_path / "m.gguf"
    path.write_bytes(FAULTS[message])

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (50 << 20, 50 << 20))

    said = refusal("show", path, preexec_fn=None if SANITIZED else limit)
    assert said.startswith(f"quern-gguf: {path}: ") and message in said


def test_what_is_not_a_file_is_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "is a directory" in refusal("show", tmp_path)
    assert "is a pipe" in refusal("show", tmp_path / "pipe")


def verdicts(tmp_path, versions):
    paths = [tmp_path / f"{i}.gguf" for i in range(len(versions))]
    for path, data in zip(paths, versions, strict=True):
        path.write_bytes(data)
    lines = quern("gguf", "verify", "--json", *paths, status=3).stdout.splitlines()
    return [json.loads(line)["error"] for line in lines]


def test_a_file_cut_at_any_length_is_incomplete(tmp_path):
    data = encode(KEYS, TENSORS[:2])
    errors = verdicts(tmp_path, [data[:size] for size in range(1, len(data))])
    for size, error in zip(range(1, len(data)), errors, strict=True):
        assert "incomplete" in error and f"it has {size} " in error


@pytest.mark.parametrize("tensors", [TENSORS[:3], []])
def test_zeros_from_anywhere_in_the_header_are_incomplete(tmp_path, tensors):
    data = encode(KEYS, tensors)
    # Where a few strings end the file, zeros turn them into sound empty ones: stop before those.
    sizes = range(len(gguf_file.header(KEYS, tensors).rstrip(b"\0")))
    if not tensors:
        sizes = range(data.index(b"words") + 14)
    errors = verdicts(tmp_path, [data[:size].ljust(len(data), b"\0") for size in sizes])
    for size, error in zip(sizes, errors, strict=True):
        assert error and "incomplete" in error and f"{len(data)} bytes" in error, size


def test_verify_finds_bad_weights_and_goes_on(model, tmp_path):
    nan = Tensor("w", [5000, 3], "f32", struct.pack("<15000f", *[1] * 14999, float("nan")))
    scale = Tensor("q", [32], "q8_0", b"\x00\x7c" + b"\1" * 32)
    blank = Tensor("z", [1 << 19], "f32", bytes(1 << 21))
    bad = [write(tmp_path / f"{t.name}.gguf", {}, [t]) for t in (nan, scale, blank)]
    done = quern("gguf", "verify", *bad, model, status=3)
    assert [line.split()[-1] for line in done.stdout.splitlines()] == [b"FAILED"] * 3 + [b"OK"]
    for message in b"'w' holds NaN in row 2", b"'q' holds an infinity", b"'z' are all zeros":
        assert message in done.stderr
    assert quern("gguf", "verify", model).stderr == b""
    quern("gguf", "verify", tmp_path / "absent.gguf", bad[0], status=1)


@pytest.mark.parametrize("alignment", [None, 8, 64, 4096])
def test_splitting_and_merging_gives_the_same_bytes(tmp_path, alignment):
    keys = {**KEYS, "general.alignment": alignment} if alignment else KEYS
    path = write(tmp_path / "m.gguf", keys, TENSORS)
    shards = split(path, "--split-max-tensors", 3)
    assert [shard.name for shard in shards] == [f"part-0000{i}-of-00003.gguf" for i in (1, 2, 3)]
    assert [t["shard"] for t in show(shards[1])["tensors"]] == [0, 0, 0, 1, 1, 1, 2]
    for shard in shards:
        assert merged(shard) == path.read_bytes()
    last = gguf_file.read(shards[2])[0]
    assert last["split.no"] == ("u16", 2) and last["split.tensors.count"] == ("i32", 7)


@pytest.mark.parametrize("limit", [1200, 1500, 2048, 3000, 10**6])
def test_shards_keep_to_a_size(model, limit):
    shards = split(model, "--split-max-size", f"{limit / 1000}K")
    sizes = [shard.stat().st_size for shard in shards]
    assert max(sizes) <= limit and all(
        a + b > limit for a, b in zip(sizes, sizes[1:], strict=False)
    )
    assert merged(shards[0]) == model.read_bytes()


def test_a_tensor_over_the_size_gets_its_own_shard_and_a_warning(model):
    done = quern("gguf", "split", model, model.parent / "p", "--split-max-size", 1100, "--json")
    assert json.loads(done.stdout)["files"][-1]["n_tensors"] == 1
    assert b"t6 cannot be divided" in done.stderr and b"t5" not in done.stderr


def test_a_dry_run_and_a_bare_first_shard(model):
    planned = split(model, "--no-tensor-first-split", "--dry-run")
    assert os.listdir(model.parent) == [model.name]
    assert split(model, "--no-tensor-first-split") == planned
    assert {t["shard"] for t in show(planned[0])["tensors"]} == {1}


def test_a_dry_run_checks_its_output(model):
    assert "No such file" in refusal("split", model, model.parent / "no/part", "--dry-run")
    assert "same file" in refusal("merge", model, model, "--dry-run")
    assert quern("gguf", "merge", model, "-", "--dry-run").stdout == b""


def test_a_wrong_set_of_shards_is_named(model):
    first, second, third = split(model, "--split-max-tensors", 3)
    second.unlink()
    assert f"{second}: shard 2 of 3 is missing" in refusal("show", third)
    second.write_bytes(third.read_bytes())
    assert f"{second}: holds shard 3 of 3" in refusal("show", first)
    write(second, {"split.no": 1, "split.count": 3}, TENSORS[:1])
    assert "'t0' appears twice" in refusal("show", first)
    write(second, {"split.no": 1, "split.count": 3}, TENSORS[3:4])
    assert "hold 5 tensors, not 7" in refusal("show", first)


def test_thirty_thousand_keys_and_tensors(tmp_path):
    tensors = [Tensor(f"blk.{i}.w", [8], "f32", b"data" * 8) for i in range(30_000)]
    path = write(tmp_path / "m.gguf", {f"k{i}": i for i in range(30_000)}, tensors)
    assert merged(path) == path.read_bytes()


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_output_is_never_an_input(model, link):
    shards = split(model, "--split-max-tensors", 4)
    output, before = shards[1], shards[1].read_bytes()
    if link:
        link(shards[1], output := model.parent / "other.gguf")
    assert "same file as an input" in refusal("merge", shards[0], output)
    assert shards[1].read_bytes() == before


def test_a_failed_write_names_its_cause_and_changes_nothing(model, tmp_path):
    old = tmp_path / "old.gguf"
    old.write_bytes(b"old")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    assert "old.gguf: File too large" in refusal("merge", model, old, preexec_fn=limit)
    assert "No space left on device" in refusal("merge", model, "/dev/full")
    assert "no/m.gguf: No such file" in refusal("merge", model, tmp_path / "no/m.gguf")
    assert "Is a directory" in refusal("merge", model, tmp_path)
    (tmp_path / "p-00002-of-00002.gguf").mkdir()
    assert "Is a directory" in refusal("split", model, tmp_path / "p", "--split-max-tensors", 4)
    assert old.read_bytes() == b"old" and len(os.listdir(tmp_path)) == 3


def test_an_output_keeps_its_mode_and_its_link(model, tmp_path):
    (tmp_path / "store").mkdir()
    link, target = tmp_path / "link.gguf", tmp_path / "store/real.gguf"
    link.symlink_to("store/real.gguf")
    quern("gguf", "merge", model, link, umask=0o027)
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    target.write_bytes(b"old")
    target.chmod(0o604)
    quern("gguf", "merge", model, link)
    assert link.is_symlink() and target.read_bytes() == model.read_bytes()
    assert stat.S_IMODE(target.stat().st_mode) == 0o604


def test_streams_are_written_in_place(model, tmp_path):
    quern("gguf", "merge", model, "/dev/null")
    assert stat.S_ISCHR(os.stat("/dev/null").st_mode)
    log = tmp_path / "log"
    log.write_bytes(b"kept")
    with log.open("ab") as out:
        subprocess.run(
            [BUILD / "quern-gguf", "merge", model, "/dev/stdout"], stdout=out, check=True
        )
    assert log.read_bytes() == b"kept" + model.read_bytes()


@pytest.mark.parametrize(
    "words",
    [
        "show",
        "show a b",
        "list a",
        "merge a",
        "show a --dry-run",
        "merge a b --split-max-size 1G",
        "split a b --split-max-size 1Gx",
        "split a b --split-max-size 0",
        "split a -",
        "split a ./",
        "split a .",
        "merge a - --json",
        "show -m a b",
    ],
)
def test_bad_usage(words):
    refusal(*words.split(), status=2)


def test_the_gguf_package_reads_our_shards(tmp_path):
    gguf = need_module("gguf")
    path = write(tmp_path / "m.gguf", {**KEYS, "general.alignment": 64}, TENSORS)
    readers = [gguf.GGUFReader(shard) for shard in split(path, "--split-max-tensors", 3)]
    assert readers[0].fields["words"].contents() == KEYS["words"][1]
    tensors = [(t.name, t.data.tobytes()) for reader in readers for t in reader.tensors]
    assert tensors == [(t.name, t.data) for t in TENSORS]


def test_real_vocabularies_are_rewritten_unchanged():
    paths = sorted(need_data("vocab").glob("*.gguf"))
    assert paths
    for path in paths:
        assert merged(path)[8:].rstrip(b"\0") == path.read_bytes()[8:].rstrip(b"\0")


def tiny_llama(path):
    sizes = {"context_length": 64, "embedding_length": 32, "feed_forward_length": 32}
    sizes |= {"block_count": 1, "attention.head_count": 1, "vocab_size": 32}
    keys = {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    keys |= {f"llama.{name}": size for name, size in sizes.items()}
    keys["llama.attention.layer_norm_rms_epsilon"] = 1e-5
    matrices = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()
    tensors = [random_tensor(f"blk.0.{name}.weight", 32, 32) for name in matrices]
    tensors.append(random_tensor("token_embd.weight", 32, 32))
    for name in "blk.0.attn_norm", "blk.0.ffn_norm", "output_norm":
        tensors.append(random_tensor(f"{name}.weight", 32))
    return write(path, keys, tensors)


def test_shards_pass_to_and_from_llama_cpp(tmp_path):
    def run(program, *args):
        subprocess.run([need_program(program), *map(str, args)], check=True, capture_output=True)

    path = tiny_llama(tmp_path / "m.gguf")
    ours = split(path, "--split-max-tensors", 4)[0]
    quern("gguf", "merge", ours, tmp_path / "ours.gguf")
    for file in ours, tmp_path / "ours.gguf":
        run("llama-bench", "-m", file, "-p", 4, "-n", 0, "-r", 1, "-t", 1)

    run("llama-gguf-split", "--merge", ours, tmp_path / "theirs.gguf")
    run("llama-gguf-split", "--split-max-tensors", 4, path, tmp_path / "theirs")
    for name in "theirs.gguf", "theirs-00002-of-00003.gguf":
        assert merged(tmp_path / name) == path.read_bytes()
