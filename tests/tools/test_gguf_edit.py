"""quern-gguf set, remove and hash, and the command lines of llama-gguf-split."""

import hashlib
import json
import os
import random
import resource
import struct
import subprocess

import pytest
from checkpoint import Checkpoint
from conftest import BUILD, missing, quern
from gguf_file import CODES, encode, random_tensor, read, write
from quant_files import llama

KEYS = {"general.name": "old", "small": ("u8", 1), "ratio": 0.5, "ids": ("i16", [1, 2])}
TENSORS = [random_tensor(f"w{i}", 5 + i, 3) for i in range(6)]


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "m.gguf", KEYS, TENSORS)


@pytest.fixture
def shards(path):
    quern("gguf", "split", path, path.parent / "p", "--split-max-tensors", 2)
    return sorted(path.parent.glob("p-*"))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = Checkpoint().save(tmp_path_factory.mktemp("model"))
    quern("convert", folder, "-o", folder / "m.gguf")
    return (folder / "m.gguf").read_bytes()


def refused(command, path, *args, status, **options):
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    done = quern("gguf", command, path, *args, status=status, **options)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before
    return done.stderr.decode()


def test_an_edit_changes_only_its_keys(path):
    done = quern("gguf", "set", path, "general.name=a=b: c", "small=255", "ratio=2", "ids=[-3]")
    assert done.stdout + done.stderr == b""
    keys = {"general.name": "a=b: c", "small": ("u8", 255), "ratio": 2.0, "ids": ("i16", [-3])}
    assert path.read_bytes() == encode(keys, TENSORS)
    quern("gguf", "remove", path, "small", "ids")
    assert path.read_bytes() == encode({"general.name": "a=b: c", "ratio": 2.0}, TENSORS)


def test_types_are_named_or_conventional_or_guessed(path):
    cases = {
        "small=str:7": ("string", b"7"),
        "ids=int[]:[4]": ("i16", [4]),
        "ratio=f64:0.1": ("f64", 0.1),
        "general.name=@@me": ("string", b"@me"),
        "general.version=1.0": ("string", b"1.0"),
        "general.url=https://example.com": ("string", b"https://example.com"),
        "general.tags=[]": ("string", []),
        "general.sampling.temp=1": ("f32", 1.0),
        "general.sampling.top_k=40": ("i32", 40),
        "llama.rope.scaling.factor=4": ("f32", 4.0),
        "a=7": ("u32", 7),
        "b=-7": ("i32", -7),
        "c=4294967296": ("i64", 1 << 32),
        "d=18446744073709551615": ("u64", (1 << 64) - 1),
        "e=2.5e-1": ("f32", 0.25),
        "f=true": ("bool", True),
        "g=": ("string", b""),
        "h=nan": ("string", b"nan"),
        "i=2026-12-31": ("string", b"2026-12-31"),
        "j=[1, 2.5]": ("f32", [1, 2.5]),
        "k=[true]": ("bool", [True]),
        'l=["\\u00e9\\u0000"]': ("string", ["\u00e9\0".encode()]),
        "m=[1, 9007199254740993]": ("i64", [1, 9007199254740993]),
        "n=float:3": ("f32", 3.0),
    }
    quern("gguf", "set", path, *cases)
    assert read(path)[0] == {word.partition("=")[0]: typed for word, typed in cases.items()}


def test_what_show_prints_can_be_set(path, tmp_path):
    rng, keys = random.Random(1), {}
    for kind, code in CODES.items():
        if code not in ".?":
            size = struct.calcsize(code)
            values = [struct.unpack(code, rng.randbytes(size))[0] for _ in range(50)]
            keys[kind] = kind, [x for x in values if x == x]
    keys["f32"][1].append(float("-inf"))
    source = write(tmp_path / "source.gguf", keys, TENSORS)
    shown = json.loads(quern("gguf", "show", source, "--json").stdout)["keys"]
    words = [f"{name}={key['type']}:{json.dumps(key['value'])}" for name, key in shown.items()]
    quern("gguf", "set", write(path, {}, TENSORS), *words)
    assert path.read_bytes() == source.read_bytes()


def test_values_come_from_files_byte_for_byte(path, tmp_path):
    template = "{{ m }}\r\n\\n\u00e9 \n\n".encode()
    (tmp_path / "t").write_bytes(template)
    (tmp_path / "list").write_bytes(b"\xef\xbb\xbf[1,\r\n 5]\r\n")
    words = ["tokenizer.chat_template=@t", "ids=@list", "small=@-"]
    quern("gguf", "set", path, *words, stdin=b"9\n", cwd=tmp_path)
    keys = read(path)[0]
    assert keys["tokenizer.chat_template"] == ("string", template)
    assert keys["ids"] == ("i16", [1, 5]) and keys["small"] == ("u8", 9)
    assert "same file" in refused("set", path, "a=@t", "-o", "t", cwd=tmp_path, status=2)


@pytest.mark.parametrize(
    "words, message",
    [
        (["small=256"], "small: 256 is out of range: u8 holds 0 to 255"),
        (["small=-1"], "out of range"),
        (["small=1.5"], "not a whole number"),
        (["a=18446744073709551616"], "out of range"),
        (["ratio=1e39"], "out of range for f32"),
        (["ratio=1e-60"], "out of range for f32"),
        (["ids=[1, 40000]"], "ids: element 1: 40000 is out of range"),
        (["ids=1"], "takes a JSON array"),
        (["ids=[1,]"], "not a JSON array"),
        (["a=u64[]:[18446744073709551615]"], "goes in quotes"),
        (["ids=[[1]]"], "element 0"),
        (["a=[]"], "needs a type"),
        (["a=bool:yes"], "neither true nor false"),
        ([b"general.name=\xff"], "not UTF-8"),
        (["split.count=1"], "follows from how the file is split"),
        (["general.alignment=48"], "not a power of two"),
        (["general.name", "x"], "is not KEY=VALUE"),
        (["a=1", "a=2"], "set twice"),
    ],
)
def test_bad_values_change_nothing(path, words, message):
    assert message in refused("set", path, "fine=1", *words, status=2)


def test_failures_change_nothing(path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    assert "has no key 'x'" in refused("remove", path, "small", "x", status=1)
    assert "No such file" in refused("set", path, "a=@absent", status=1)
    assert "File too large" in refused("set", path, "a=1", status=1, preexec_fn=limit)
    assert "same file" in refused("set", path, "a=1", "-o", path, status=2)
    assert refused("set", path, "a=1", "--dry-run", status=0) == ""


def test_a_new_alignment_moves_the_tensors(path, shards):
    expected = encode(KEYS | {"general.alignment": 256}, TENSORS)
    for file in [path, shards[1]]:
        quern("gguf", "set", file, "general.alignment=256")
        assert quern("gguf", "merge", file, "-").stdout == expected
        quern("gguf", "remove", file, "general.alignment")
        assert quern("gguf", "merge", file, "-").stdout == encode(KEYS, TENSORS)


def test_only_the_first_shard_is_written_again(shards, tmp_path):
    inodes = [shard.stat().st_ino for shard in shards]
    quern("gguf", "set", shards[2], "small=3")
    assert [shard.stat().st_ino in inodes for shard in shards] == [False, True, True]
    assert quern("gguf", "merge", shards[0], "-").stdout == encode(
        KEYS | {"small": ("u8", 3)}, TENSORS
    )
    names = quern("gguf", "set", shards[0], "small=1", "-o", tmp_path / "q.gguf").stdout.split()
    assert len(names) == 3 and quern("gguf", "merge", names[0], "-").stdout == encode(KEYS, TENSORS)


def test_links_and_modes(path, tmp_path):
    old, soft, hard = path.read_bytes(), tmp_path / "soft", tmp_path / "hard"
    soft.symlink_to(path.name)
    os.link(path, hard)
    path.chmod(0o640)
    assert b"hard links keep the old keys" in quern("gguf", "set", soft, "small=2").stderr
    assert soft.is_symlink() and hard.read_bytes() == old
    assert read(path)[0]["small"] == ("u8", 2) and path.stat().st_mode & 0o777 == 0o640


def test_the_hubs_cache_is_not_edited(tmp_path):
    (tmp_path / "models--a--b/blobs").mkdir(parents=True)
    blob = write(tmp_path / "models--a--b/blobs/0123", KEYS, TENSORS)
    (tmp_path / "m.gguf").symlink_to(blob)
    assert b"hub's cache" in quern("gguf", "set", tmp_path / "m.gguf", "a=1", status=2).stderr
    quern("gguf", "set", tmp_path / "m.gguf", "a=1", "-o", tmp_path / "copy.gguf")
    assert blob.read_bytes() == encode(KEYS, TENSORS)


def test_edits_at_once_all_count(path):
    edits = [subprocess.Popen([BUILD / "quern-gguf", "set", path, f"k{i}=1"]) for i in range(8)]
    assert [edit.wait(60) for edit in edits] == [0] * 8
    assert len(read(path)[0]) == len(KEYS) + 8


@pytest.mark.parametrize(
    "command, word, cause",
    [
        ("set", "llama.block_count=3", "blk.2"),
        ("set", "llama.blok_count=2", "llama.blok_count"),
        ("set", "llama.context_length=i64:9", "expects the type u32"),
        ("set", "tokenizer.chat_template={% if %}", "tokenizer.chat_template"),
        ("set", "tokenizer.chat_template=chat.jinja", "neither Jinja nor"),
        ("set", "tokenizer.chat_template=", "neither Jinja nor"),
        ("set", "tokenizer.ggml.eos_token_id=99999", "99999 is not among the ids"),
        ("set", "tokenizer.ggml.eos_token_ids=[1, -1]", "-1 is not among the ids"),
        ("remove", "general.architecture", "general.architecture"),
        ("remove", "tokenizer.ggml.tokens", "tokenizer.ggml.tokens"),
    ],
)
def test_an_edit_that_breaks_the_model_needs_force(converted, path, command, word, cause):
    path.write_bytes(converted)
    message = refused(command, path, word, status=1)
    assert cause in message and "--force" in message
    quern("gguf", command, path, word, "--force")
    assert path.read_bytes() != converted


def test_a_templates_name_and_a_tokens_id_are_taken(converted, path):
    path.write_bytes(converted)
    quern("gguf", "set", path, "tokenizer.chat_template=chatml", "tokenizer.ggml.eos_token_id=5")
    quern("generate", "-m", path, "--chat", "-p", "a", "-n", 1)


@pytest.mark.parametrize("tool", ["gguf", "quantize"])
def test_a_changed_tokenizer_key_counts_in_a_converted_file(converted, path, tool):
    def edited(*words):
        out = path.with_name("out.gguf")
        words = [f"tokenizer.ggml.{word}" for word in words]
        if tool == "gguf":
            quern("gguf", "set", path, *words, "-o", out)
        else:
            quern("quantize", *(f"--override-kv={word}" for word in words), path, out, "COPY")
        return out

    def ids(model):
        return json.loads(quern("tokenize", "-m", model, "-p", "the", "--ids").stdout)

    path.write_bytes(converted)
    pre = read(path)[0]["tokenizer.ggml.pre"][1].decode()
    for harmless in [f"pre=str:{pre}", "eos_token_id=int:5", "bos_token_id=int:5"]:
        assert "tokenizer.quern.version" in read(edited(harmless))[0]
    keys = read(edited("pre=str:qwen2"))[0]
    assert "tokenizer.quern.version" not in keys and "tokenizer.quern.pipeline" in keys

    plain = ids(path)
    pipeline = json.loads(keys["tokenizer.quern.pipeline"][1]) | {"before": [0]}
    words = [
        f"tokenizer.quern.pipeline={json.dumps(pipeline)}",
        "tokenizer.ggml.add_bos_token=true",
    ]
    quern("gguf", "set", path, *words)
    assert ids(path) == [0, *plain]
    assert ids(edited("bos_token_id=int:7")) == [7, *plain]


def test_a_values_file_is_never_the_log(path, tmp_path):
    (tmp_path / "licence").write_text("Anyone may grind.")
    words = ["general.license=str:@licence", "--log-file", "licence"]
    assert "also an input" in refused("set", path, *words, cwd=tmp_path, status=1)


def test_a_broken_model_can_be_mended(converted, path):
    path.write_bytes(converted)
    quern("gguf", "set", path, "llama.block_count=3", "llama.context_length=9", "--force")
    quern("gguf", "set", path, "llama.block_count=2")
    quern("gguf", "set", path, "llama.context_length=256")
    assert path.read_bytes() == converted


def test_another_architecture_keeps_its_keys(path):
    write(path, {"general.architecture": "other", "other.block_count": 2}, TENSORS)
    assert "may depend on" in refused("remove", path, "other.block_count", status=1)
    quern("gguf", "set", path, "other.block_count=3")


def hashed(*args, **options):
    done = quern("gguf", "hash", *args, status=None, **options)
    if b"without Nettle" in done.stderr:
        missing("a build with Nettle")
    return done


def test_hashes_are_of_the_tensors_alone(path, shards):
    whole = hashlib.sha256(b"".join(t.data for t in TENSORS)).hexdigest()
    each = [{"name": t.name, "sha256": hashlib.sha256(t.data).hexdigest()} for t in TENSORS]
    quern("gguf", "set", path, "general.alignment=128")
    for file in [path, shards[1]]:
        found = json.loads(hashed(file, "--json").stdout)
        assert found == {"file": str(file), "sha256": whole, "tensors": each}
    assert hashed(path, "--no-layer").stdout.decode() == f"sha256    {whole}  {path}\n"


def test_hashes_are_llama_cpps(path):
    assert hashed("--sha256", path).stdout.decode() == llama("gguf-hash", "--sha256", path).stdout
    assert hashed(path, "-c", "-", stdin=llama("gguf-hash", "--all", path).stdout.encode()).stdout


def test_a_manifest_is_checked(path, tmp_path):
    def check(manifest, file=path):
        done = hashed(file, "--check", "-", stdin=manifest)
        assert done.stdout.endswith({0: b": OK\n", 3: b": FAILED\n"}.get(done.returncode, b""))
        return done.returncode, done.stderr.decode().rpartition(": ")[2].strip()

    full, short = hashed(path).stdout, hashed(path.name, "--no-layer", cwd=tmp_path).stdout
    lines = full.splitlines(keepends=True)
    assert check(full) == check(short) == check(full.replace(b"\n", b" \r\n")) == (0, "")
    assert check(b"".join(lines[:2])) == (3, "tensor 'w2' is not in the manifest")
    assert check(b"")[0] == check(short, write(tmp_path / "am.gguf", KEYS, TENSORS))[0] == 3
    assert check(full + b"sha256 12 m.gguf\n")[0] == 1
    write(path, KEYS, [*TENSORS[:5], random_tensor("w5", 3, 3)])
    assert check(full) == (3, "tensor 'w5' differs from the manifest")
    assert check(short) == (3, "its tensors differ from the manifest")
    write(path, KEYS, TENSORS[:5])
    assert check(full) == (3, "lacks tensor 'w5'")


@pytest.mark.parametrize(
    "flags, count",
    [
        ([], 1),
        (["--split"], 1),
        (["--split-max-tensors", 4], 2),
        (["--split-max-tensors", 4, "--no-tensor-first-split"], 3),
        (["--split", "--split-max-size", "500M"], 1),
    ],
)
def test_the_lines_of_llama_gguf_split(path, tmp_path, flags, count):
    names = quern("gguf", *flags, path, tmp_path / "part").stdout.split()
    assert len(names) == count
    merged = tmp_path / "merged.gguf"
    quern("gguf", "--merge", "--delete-splits", "--dry-run", names[0], merged)
    quern("gguf", "--merge", "--delete-splits", names[0], tmp_path / "no/m.gguf", status=1)
    quern("gguf", "--merge", "--delete-splits", names[0], "-", status=2)
    quern("gguf", "--merge", "--delete-splits", names[0], merged)
    assert merged.read_bytes() == path.read_bytes()
    assert len(list(tmp_path.glob("part-*"))) == (count == 1)


def test_a_misspelt_command_splits_nothing(path):
    assert "command: " in refused("shwo", path, status=2, cwd=path.parent)
    assert "does not apply" in refused("--merge", path, "x", "--split", status=2, cwd=path.parent)
