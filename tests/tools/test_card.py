"""The keys that quern-convert takes from a model's card and its name."""

import json
import random

import gguf_file
import pytest
from checkpoint import Checkpoint
from conftest import BUILD, missing, need_module, quern

CARD = """---
license: [apache-2.0, mit]
license_name: mill-licence
license_link: https://example.org/licence
model_creator: Année & fils
language:
- en
- no
tags: [flour, "a: b"]
pipeline_tag: text-generation
base_model:
- mill-works/quern-1.5b-chat-v2
- https://huggingface.co/Some/Other_model-7B
- https://example.org/third
- {name: Fourth, doi: 10.1/4}
datasets: wheat
model-index:
- name: unread
  results: [{value: 1}]
---
# Title
---
license: not this
"""
WORDS = """Llama qwen2.5 3 v0.1 V2 iter3 1.5 140K 0.14m 1b5 1_5b 8x7B A3B 128k 7B 32K mini Small xl
Instruct chat LoRA vision q4_k_m fp16 BF16 hf dpo_x 2nd é2e x""".split()


@pytest.fixture
def folder(tmp_path):
    if "QN_HAVE_YAML 1" not in (BUILD / "config.h").read_text():
        missing("a build with libyaml")
    return Checkpoint().save(tmp_path / "model", "BF16")


def decoded(value):
    if isinstance(value, list):
        return [decoded(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value


def read_keys(path):
    own = ["architecture", "type", "file_type", "quantization_version"]
    keys = {k[8:]: v[1] for k, v in gguf_file.read(path)[0].items() if k.startswith("general.")}
    return {name: decoded(value) for name, value in keys.items() if name not in own}


def convert(folder, *flags, card=None, **options):
    if card is not None:
        (folder / "README.md").write_bytes(card if isinstance(card, bytes) else card.encode())
    done = quern("convert", folder, "-o", folder.parent / "out.gguf", "-t1", *flags, **options)
    return done.stderr.decode() if done.returncode else read_keys(folder.parent / "out.gguf")


def by_gguf_package(folder, metadata=None):
    gguf, out = need_module("gguf"), folder.parent / "theirs.gguf"
    writer = gguf.GGUFWriter(out, "llama")
    counter = gguf.GGUFWriter(None, "llama")
    for t in gguf_file.read(folder.parent / "out.gguf")[1]:
        counter.add_tensor_info(t.name, t.dims[::-1], need_module("numpy").dtype("f4"), 0)
    counts = counter.get_total_parameter_count()
    found = gguf.Metadata.load(metadata, folder, None, counts[0])
    found.size_label = found.size_label or gguf.size_label(*counts)
    found.set_gguf_meta_model(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return read_keys(out)


def test_a_card_gives_its_keys(folder):
    keys = convert(folder, card=CARD)
    assert keys["license"] == "apache-2.0,mit" and keys["author"] == "Année & fils"
    assert keys["languages"] == ["en", "no"]
    assert keys["tags"] == ["flour", "a: b", "text-generation"]
    assert keys["base_model.count"] == 4 and keys["base_model.0.name"] == "Quern 1.5b Chat v2"
    assert keys["base_model.0.repo_url"] == "https://huggingface.co/mill-works/quern-1.5b-chat-v2"
    assert keys["dataset.0.name"] == "Wheat" and keys["name"] == "Model"
    quern("convert-check", folder, folder.parent / "out.gguf", "-c", 8)


def test_the_gguf_package_reads_cards_and_metadata_alike(folder):
    metadata = folder / "metadata.json"
    given = {
        "general.author": "A",
        "general.tags": ["t"],
        "general.license.link": None,
        "general.datasets": [{"name": "D", "url": "u"}],
    }
    metadata.write_text(json.dumps(given))
    assert convert(folder, card=CARD) == by_gguf_package(folder)
    assert convert(folder, "--metadata", metadata) == by_gguf_package(folder, metadata)
    experts = Checkpoint("mixtral", _name_or_path="mill/tiny-chat").save(folder)
    assert convert(experts, card="") == by_gguf_package(experts)


def test_the_gguf_package_reads_names_alike(folder):
    need_module("gguf")
    rng = random.Random(5)
    for _ in range(150):
        own, other = ("-".join(rng.choices(WORDS, k=rng.randint(1, 6))) for _ in range(2))
        folder = folder.rename(folder.with_name(own))
        card = f"---\nbase_model: an-owner/{other}\n---\n"
        assert convert(folder, card=card) == by_gguf_package(folder), (own, other)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("---\n", "--- \n"),
        lambda text: text.replace("\n  results", "\n\tresults"),
        lambda text: text[: text.index("\n# Title")],
        lambda text: text.encode() + b"\xff\0",
        lambda text: text.replace("language:\n- en\n- no", "x: &l [en, no]\n<<: {language: *l}"),
    ],
)
def test_a_card_as_people_save_it(folder, save):
    assert convert(folder, card=save(CARD)) == convert(folder, card=CARD)


@pytest.mark.parametrize("card", ["", "# Title\n---\nlicense: mit\n---\n", "---\n---\n"])
def test_a_card_without_front_matter_adds_nothing(folder, card):
    plain = convert(folder)
    assert convert(folder, card=card) == plain and set(plain) == {"name", "size_label"}


def test_scalars_stay_as_they_are_written(folder):
    keys = convert(folder, card="---\nlanguage: no\nversion: 1.10\ntags: [2024, ~]\nlicense:\n---")
    assert (keys["languages"], keys["version"], keys["tags"]) == (["no"], "1.10", ["2024"])
    assert "license" not in keys


def test_aliases_are_not_expanded(folder):
    levels = "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(40))
    assert convert(folder, card=f"---\na0: &a0 x\n{levels}license: *a0\n---")["license"] == "x"


DAMAGED = {
    "line 3": "---\na: b\n c: d\n---\n",
    "no closing line": "---\nlicense: mit\n# Title\n",
    "KEY: VALUE": "---\n- a\n---\n",
    "tags: needs text": "---\ntags: [{a: b}]\n---\n",
    "alias": "---\na: &a [*a]\n---\n",
    "too deeply": "---\na: " + "[" * 100000 + "\n---\n",
    "the values pass": f"---\na: &a {'x' * 5000}\ntags: [{'*a,' * 4000}]\n---\n",
    "not UTF-8": b"---\nname: \xe9t\xe9\n---\n",
    "UTF-16": CARD.encode("utf-16"),
}


@pytest.mark.parametrize("word", DAMAGED)
def test_a_damaged_card_is_named(folder, word):
    said = convert(folder, card=DAMAGED[word], status=1)
    assert "README.md: " in said and word in said
    assert convert(folder, "--no-card") == {}


@pytest.mark.parametrize(
    "path", ["/home/secret/x", "/secret", "./secret", "~/secret", "C:\\secret", "a/secret/b"]
)
def test_no_local_path_reaches_the_file(folder, path):
    folder = Checkpoint(_name_or_path=path).save(folder.parent / "secret/model")
    card = f"---\nbase_model: {path}\ndatasets: {path}\ntags:\n- base_model:adapter:{path}\n---\n"
    assert set(convert(folder, card=card)) == {"name", "size_label"}
    assert b"secret" not in (folder.parent / "out.gguf").read_bytes().lower()


def test_any_path_to_a_folder_gives_its_name(folder):
    expected = quern("convert", folder, "-o", "-").stdout
    for path in [".", "./", "../model//"]:
        assert quern("convert", path, "-o", "-", cwd=folder).stdout == expected


def test_flags_replace_the_card_and_the_check_takes_them_too(folder):
    metadata, out = folder / "metadata.json", folder.parent / "out.gguf"
    given = {"general.name": "A", "general.license": "mit", "general.sampling.temp": 0.25}
    metadata.write_text("\ufeff" + json.dumps(given))
    keys = convert(folder, "--metadata", metadata, "--model-name", "B", card=CARD)
    assert (keys["name"], keys["license"], keys["sampling.temp"]) == ("B", "mit", 0.25)
    quern("convert-check", folder, out, "-c", 8, "--metadata", metadata)
    quern("convert-check", folder, out, "-c", 8, status=3)
    for path in [metadata, folder / "README.md"]:
        quern("convert", folder, "--metadata", metadata, "-o", path, status=1)


@pytest.mark.parametrize(
    "key, value",
    [
        ("general.licence", "mit"),
        ("name", "A"),
        ("general.version", 1),
        ("general.sampling.top_k", 0.5),
        ("general.base_models", [{"nmae": "A"}]),
    ],
)
def test_bad_metadata_is_named(folder, key, value):
    (folder / "metadata.json").write_text(json.dumps({key: value}))
    assert f": {key}: " in convert(folder, "--metadata", folder / "metadata.json", status=1)
