"""Input past the limits in docs/limits.md is refused by its number, in little memory."""

import gzip
import os
import resource
import struct
from functools import partial

import gguf_file
import pytest
from checkpoint import Checkpoint
from conftest import SANITIZED, quern

# A sanitizer's own tables pass any such cap.
CAP = None if SANITIZED else partial(resource.setrlimit, resource.RLIMIT_DATA, (200 << 20,) * 2)


def refusal(folder, *args, status=1, **options):
    words = ["-m", folder, "-t", 1, "-n", 1, *args]
    return quern("generate", *words, status=status, preexec_fn=CAP, **options).stderr.decode()


@pytest.mark.parametrize(
    "key, limit",
    [
        ("num_hidden_layers", 512),
        ("hidden_size", 1 << 20),
        ("intermediate_size", 1 << 20),
        ("head_dim", 512),
        ("num_local_experts", 1024),
        ("vocab_size", 1 << 24),
    ],
)
@pytest.mark.parametrize("excess", [2, 1 << 40])
def test_sizes_of_a_model(key, limit, excess, tmp_path):
    model = Checkpoint("mixtral")
    model.config[key] = limit + excess
    message = refusal(model.save(tmp_path), "-p", "a")
    assert key in message and str(limit) in message


def test_sizes_of_a_run(tmp_path):
    model = Checkpoint().save(tmp_path)
    assert str(1 << 22) in refusal(model, "-p", "a", "-c", (1 << 22) + 1)
    assert "1024" in refusal(model, "-p", "a", "--threads", 1025, status=2)


def test_json_that_is_too_long_or_too_deep(tmp_path):
    config = Checkpoint().save(tmp_path) / "config.json"
    os.truncate(config, 1 << 32)
    assert str(256 << 20) in refusal(tmp_path, "-p", "a")
    config.write_text('{"a":' * 100_000)
    assert "config.json: is nested over 2048" in refusal(tmp_path, "-p", "a")
    config.write_text('{"a":[' + "{}," * 5_000_000)
    assert f"config.json: has over {10**7} values" in refusal(tmp_path, "-p", "a")


@pytest.mark.parametrize("counts", [(1 << 21, 0), (0, 1 << 21)])
def test_counts_in_a_file_large_enough_to_hold_them(counts, tmp_path):
    path = tmp_path / "many.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, *counts) + b"\1" * 64)
    os.truncate(path, 1 << 32)
    assert str(1 << 20) in refusal(path, "-p", "a")


def test_a_prompt_that_inflates_without_end(tmp_path):
    text = gzip.compress(b"a " * (1 << 20)) * 2000
    assert "64" in refusal(Checkpoint().save(tmp_path), stdin=text)


@pytest.mark.parametrize(
    "line, limit",
    [
        ("generate -f long", 64 << 20),
        ("speculative -p a --corpus long", 128 << 20),
        ("perplexity -f long", 1 << 30),
        ("imatrix -f long", 1 << 30),
    ],
)
def test_a_long_text_is_refused_unread(line, limit, tmp_path):
    (tmp_path / "long").touch()
    os.truncate(tmp_path / "long", limit + 1)
    model = Checkpoint().save(tmp_path / "model")
    done = quern(*line.split(), "-m", model, "-t1", status=None, cwd=tmp_path, preexec_fn=CAP)
    assert done.returncode in (1, 2) and f"long: longer than the limit of {limit}" in str(
        done.stderr
    )


def test_chat_templates_are_never_dropped(tmp_path):
    model, out = Checkpoint(), tmp_path / "out"
    listed = [{"name": name, "template": name} for name in [*map(str, range(40)), "default"]]
    model.tokenizer_config["chat_template"] = listed
    quern("convert", model.save(tmp_path / "model"), "-o", out)
    keys, _ = gguf_file.read(out)
    assert (keys["tokenizer.chat_template"][1], keys["tokenizer.chat_template.39"][1]) == (
        b"default",
        b"39",
    )
    listed *= 100
    done = quern("convert", model.save(tmp_path / "model"), "-o", out, status=1)
    assert b"more than 4096 templates" in done.stderr


@pytest.mark.parametrize(
    "value, limit",
    [
        (struct.pack("<IQ", 8, (1 << 30) + 1), 1 << 30),
        (struct.pack("<IIQ", 9, 0, (1 << 30) + 1), 1 << 30),
        (struct.pack("<IIQ", 9, 8, (1 << 24) + 1), 1 << 24),
    ],
    ids=["string", "numbers", "strings"],
)
def test_lengths_in_a_file_large_enough_to_hold_them(value, limit, tmp_path):
    path = tmp_path / "long.gguf"
    path.write_bytes(gguf_file.header({"k": ("raw", value)}))
    os.truncate(path, 1 << 32)
    assert f"the limit is {limit}" in refusal(path, "-p", "a")


def test_steps_of_a_tokenizer_and_the_nesting_of_its_patterns(tmp_path):
    model = Checkpoint()
    for patterns, cause in [(["a"] * 49, "48 steps"), (["(" * 65 + "a" + ")" * 65], "too deeply")]:
        steps = [{"type": "Replace", "pattern": {"Regex": p}, "content": "b"} for p in patterns]
        model.tokenizer["normalizer"] = {"type": "Sequence", "normalizers": steps}
        assert cause in refusal(model.save(tmp_path), "-p", "a")
