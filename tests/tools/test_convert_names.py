"""What quern-convert makes of the name of its output."""

import json

import pytest
from checkpoint import Checkpoint
from conftest import need_module, quern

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


def test_a_folder_is_refused_with_a_name_to_try(folder, tmp_path):
    said = quern("convert", folder, "-o", tmp_path, status=1).stderr.decode()
    assert f"-o '{tmp_path}/model-{{FTYPE}}.gguf'" in said and not list(tmp_path.iterdir())
