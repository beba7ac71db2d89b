"""What quern-convert makes of the name of its output."""

import json

import gguf_file
import pytest
from checkpoint import Checkpoint
from conftest import need_module, quern
from families import FAMILIES

NAMES = {
    "x-{ftype}.gguf": "x-bf16.gguf",
    "{FTYPE}-{outtype}-{OUTTYPE}": "BF16-bf16-BF16",
    "x.{}.gguf": "x.bf16.gguf",
    "{0}.{0}": "bf16.bf16",
    "{{ftype}}-{{{ftype}}}": "{ftype}-{bf16}",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Checkpoint(num_hidden_layers=1).save(tmp_path_factory.mktemp("checkpoint"), "BF16")


@pytest.mark.parametrize("pattern", NAMES)
def test_fields_become_the_type(folder, pattern, tmp_path):
    done = quern("convert", folder, "-o", pattern, "--json", cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [NAMES[pattern]]
    assert json.loads(done.stdout)["output"] == NAMES[pattern]


def test_the_gguf_package_fills_them_alike():
    fill = need_module("gguf").fill_templated_filename
    assert {pattern: fill(pattern, "BF16") for pattern in NAMES} == NAMES


def test_only_the_last_part_is_filled(folder, tmp_path):
    (tmp_path / "{ftype}").mkdir()
    quern("convert", folder, "--outfile", tmp_path / "{ftype}/{FTYPE}.gguf", "--outtype", "q8_0")
    expected = quern("convert", folder, "-o", "-", "--type", "q8_0").stdout
    assert (tmp_path / "{ftype}/Q8_0.gguf").read_bytes() == expected


@pytest.mark.parametrize("name", ["x-{type}.gguf", "x-{Ftype}", "x{", "x}", "q8_0", "F16"])
def test_a_name_that_means_something_else_is_refused(folder, name, tmp_path):
    assert b"-o" in quern("convert", folder, "-o", name, status=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags, name",
    [
        ([], "Mill-140K-Chat-v2-BF16.gguf"),
        (["--outtype", "q8_0"], "Mill-140K-Chat-v2-Q8_0.gguf"),
        (["--vocab-only"], "Mill-Chat-v2-vocab.gguf"),
    ],
)
def test_a_file_in_a_folder_is_named_after_the_model(flags, name, tmp_path):
    folder = Checkpoint().save(tmp_path / "Mill-140K-Chat-v2", "BF16")
    assert quern("convert", folder, *flags).stdout.decode() == f"{folder / name}\n"
    quern("convert", folder, "-o", tmp_path, *flags)
    assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()


def test_a_card_cannot_send_the_file_elsewhere(tmp_path):
    folder = Checkpoint().save(tmp_path / "a/b")
    (folder / "README.md").write_text("---\nbasename: x/../../y\nversion: 1/../2\n---\n")
    quern("convert", folder)
    assert [path.parent for path in tmp_path.rglob("*.gguf")] == [folder]


@pytest.mark.parametrize(
    "flags", ["--split-max-tensors 5", "--split-max-size 50K", "--no-tensor-first-split"]
)
def test_shards_merge_into_the_whole_file(folder, flags, tmp_path):
    line = [folder, "-o", tmp_path / "m.gguf", *flags.split()]
    planned = quern("convert", *line, "--dry-run").stdout
    assert not list(tmp_path.iterdir())
    assert quern("convert", *line).stdout == planned
    shards = sorted(tmp_path.iterdir())
    assert planned.decode().split() == list(map(str, shards)) and len(shards) > 1
    counts = [len(gguf_file.read(shard)[1]) for shard in shards]
    if "tensors" in flags:
        assert counts == [5, 5, 2]
    elif "size" in flags:
        assert max(shard.stat().st_size for shard in shards) <= 50_000
    else:
        assert counts == [0, 12]
    quern("gguf", "merge", shards[0], tmp_path / "whole.gguf")
    assert (tmp_path / "whole.gguf").read_bytes() == quern("convert", folder, "-o", "-").stdout
    quern("convert-check", folder, shards[0], "-c", 8)


def test_limits_of_0_do_not_split(folder, tmp_path):
    flags = ["--split-max-size", 0, "--split-max-tensors", 0]
    quern("convert", folder, "-o", tmp_path / "m.gguf", *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["m.gguf"]
    quern("convert", folder, "-o", "-", "--split-max-tensors", 1, status=2)


def test_a_vocabulary_needs_no_weights_and_replaces_none(tmp_path):
    folder, out = Checkpoint().save(tmp_path / "model"), tmp_path / "vocab.gguf"
    quern("convert", folder, "--vocab-only", "-o", folder / "model.safetensors", status=1)
    (folder / "model.safetensors").unlink()
    quern("convert", folder, "--vocab-only", "-o", out)
    assert not gguf_file.read(out)[1]
    assert quern("tokenize", "-m", out, "--ids", "-p", "the").stdout == b"[258]\n"
    quern("convert-check", folder, out, "--vocab-only")
    other = Checkpoint()
    other.tokenizer["model"]["merges"].pop()
    quern("convert-check", other.save(tmp_path / "other"), out, "--vocab-only", status=3)


def test_the_supported_models_are_listed():
    listed = quern("convert", "--print-supported-models").stdout.decode().split()
    assert {Checkpoint(kind).config["model_type"] for kind in FAMILIES} <= set(listed)
