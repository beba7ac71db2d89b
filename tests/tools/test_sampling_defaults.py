"""A model's own sampling settings apply wherever no flag or field is given."""

import json

import gguf_file
import pytest
from checkpoint import Checkpoint
from conftest import quern
from serving import Server

SETTINGS = {"temperature": 1.75, "top_k": 7, "top_p": 0.5, "min_p": 0.25, "repetition_penalty": 2}
AS_FLAGS = ["--temp", 1.75, "--top-k", 7, "--top-p", 0.5, "--min-p", 0.25, "--repeat-penalty", 2]


def saved(folder, **settings):
    Checkpoint().save(folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def with_keys(tmp_path, **keys):
    path = tmp_path / "keys.gguf"
    quern("convert", saved(tmp_path / "plain"), "-o", path)
    old, tensors = gguf_file.read(path)
    return gguf_file.write(path, old | {f"general.sampling.{k}": keys[k] for k in keys}, tensors)


def run(model, *flags, tool="generate", **options):
    flags = ["-t", 1, "-p", "rye", "-n", 80, "-s", 3, "--ignore-eos", "--json", *flags]
    return quern(tool, "-m", model, *flags, **options)


def tokens(model, *flags, **options):
    done = run(model, *flags, **options)
    assert done.stderr == b""
    return json.loads(done.stdout)["tokens"]


def test_settings_stand_in_for_flags(tmp_path):
    plain, own = saved(tmp_path / "plain"), saved(tmp_path / "own", **SETTINGS)
    flags, converted = [*AS_FLAGS, "--repeat-last-n", -1], tmp_path / "own.gguf"
    quern("convert", own, "-o", converted, "--type", "f32")
    wanted = tokens(plain, *flags)
    assert tokens(own) == tokens(converted) == tokens(own, tool="speculative") == wanted
    assert tokens(own, "--no-model-sampling") == tokens(plain) != wanted
    # A flag wins even where it repeats the usual default, and so does its variable.
    wanted = tokens(plain, *flags, "--top-k", 40, "--top-p", 0.95, "--min-p", 0)
    flags = ["--top-p", 0.95, "--min-p", 0]
    assert tokens(own, *flags, env={"LLAMA_ARG_TOP_K": "40"}) == wanted != tokens(own, *flags)


def test_the_server_puts_fields_before_flags_and_flags_before_the_model(tmp_path):
    with Server(saved(tmp_path, **SETTINGS), "--top-k", 9, "--min-p", 0.125) as server:
        shown = server.call("/props")["default_generation_settings"]["params"]
        used = server.complete("rye", min_p=0.5)["generation_settings"]
    names = ["temperature", "top_k", "top_p", "min_p", "repeat_penalty"]
    assert [shown[name] for name in names] == [1.75, 9, 0.5, 0.125, 2]
    assert [used[name] for name in names] == [1.75, 9, 0.5, 0.5, 2]


def test_a_sequence_leaves_stages_out(tmp_path):
    keys = {"sequence": "dry;top_k;typ_p;temperature", "top_p": 0.1, "top_k": ("i32", 30)}
    keys |= {"mirostat": ("i32", 0), "mirostat_tau": 5.0, "xtc_probability": 0.0}
    ours = tokens(with_keys(tmp_path, **keys))
    assert ours == tokens(with_keys(tmp_path), "--top-k", 30, "--top-p", 1, "--min-p", 0)
    # A flag turns such a stage on again, and an order takes the place of the model's.
    wanted = tokens(with_keys(tmp_path), "--top-k", 30, "--top-p", 0.5, "--min-p", 0)
    assert tokens(with_keys(tmp_path, **keys), "--top-p", 0.5) == wanted != ours
    wanted = tokens(with_keys(tmp_path), "--sampler-seq", "p", "--top-p", 0.1)
    assert tokens(with_keys(tmp_path, **keys), "--sampler-seq", "p") == wanted


@pytest.mark.parametrize(
    "settings, flags",
    [
        ({"typical_p": 0.3}, "--typical 0.3"),
        ({"xtc_probability": 1, "xtc_threshold": 0.03}, "--xtc-probability 1 --xtc-threshold 0.03"),
        (
            {"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.5},
            "--mirostat 2 --mirostat-ent 3 --mirostat-lr 0.5",
        ),
        ({"sequence": "temperature;top_p", "temperature": 0.3}, "--sampler-seq tp --temp 0.3"),
    ],
)
def test_a_model_may_ask_for_other_samplers(tmp_path, settings, flags):
    plain, own = saved(tmp_path / "plain"), saved(tmp_path / "own", **settings)
    assert tokens(own) == tokens(plain, *flags.split()) != tokens(plain)


@pytest.mark.parametrize(
    "keys",
    [
        {"mirostat": ("i32", 3)},
        {"xtc_probability": 1.5},
        {"typical_p": "[0.5]"},
        {"sequence": "top_k;;lottery"},
        {"no_repeat_ngram_size": "3"},
        {"top_p": 1.5},
        {"temp": float("nan")},
        {"temp": "warm"},
        {"top_k": 2.5},
    ],
    ids=str,
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, keys):
    model = with_keys(tmp_path, **keys)
    said = run(model, status=1).stderr.decode()
    assert f"general.sampling.{next(iter(keys))}: " in said and "--no-model-sampling" in said
    assert tokens(model, "--no-model-sampling")
    assert not tokens(model, "-n", 0)


def test_a_key_that_no_engine_reads_is_named(tmp_path):
    assert b"general.sampling.warmth: ignored" in run(with_keys(tmp_path, warmth=1.0)).stderr


def test_suppressed_tokens_are_never_picked(tmp_path):
    usual = tokens(saved(tmp_path / "plain"), "--temp", 0)
    model = saved(tmp_path / "own", suppress_tokens=usual[:5])
    assert not set(tokens(model, "--temp", 0)) & set(usual[:5])
