"""What a checkpoint says of generating: its end tokens, and its defaults for sampling."""

import json

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import need_module, quern
from desk import Desk

PROMPT = [5, 200, 31]


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def with_settings(generation, **config):
    model = Checkpoint(**config)
    model.generation_config = generation
    return model


def greedy(path):
    ids = ",".join(map(str, PROMPT))
    done = quern("generate", "-m", path, "--prompt-ids", ids, "-n", 8, "--temp", 0, "--json")
    return json.loads(done.stdout)["tokens"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """What the model writes if nothing ends it. Its fourth token is new."""
    tokens = greedy(Checkpoint().save(tmp_path_factory.mktemp("plain")))
    assert len(tokens) == 8 and tokens[3] not in tokens[:3]
    return tokens


def keys_of(desk, model, prefix):
    desk.convert(model)
    keys = gguf_file.read(desk.out)[0].items()
    return {name.removeprefix(prefix): value for name, value in keys if name.startswith(prefix)}


def sampling(desk, generation, **config):
    return keys_of(desk, with_settings(generation, **config), "general.sampling.")


def f32(value):
    return "f32", float(np.float32(value))


SPELLINGS = {
    "number": lambda id: id,
    "real": float,
    "digits": str,
    "list": lambda id: [0, id],
    "list of digits": lambda id: [str(id), 10**6],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("place", ["generation_config", "config"])
def test_an_end_token_in_any_spelling(desk, text, spelling, place):
    model = with_settings({"bos_token_id": 0})
    getattr(model, place)["eos_token_id"] = SPELLINGS[spelling](text[3])
    folder = desk.folder(model)
    desk.convert(folder)
    for path in folder, desk.out:
        assert greedy(path) in (text[:3], text[:4])


def test_an_overridden_end_token_that_is_text_does_not_end(desk, text):
    model = with_settings({"eos_token_id": 0}, eos_token_id=text[3])
    assert greedy(desk.folder(model)) == text
    model.tokenizer_config = {}
    assert greedy(desk.folder(model)) == text


@pytest.mark.parametrize("spell", [int, str, lambda id: [id]])
@pytest.mark.parametrize("place", ["generation_config", "config"])
def test_the_other_ids_likewise(desk, spell, place):
    model = with_settings({})
    model.tokenizer_config = {}
    ids = {"bos_token_id": spell(7), "eos_token_id": spell(8), "pad_token_id": spell(9)}
    getattr(model, place).update(ids)
    keys = keys_of(desk, model, "tokenizer.ggml.")
    assert [keys[f"{role}_token_id"][1] for role in ("bos", "eos", "padding")] == [7, 8, 9]


def test_ids_that_no_token_has_mean_nothing(desk):
    ids = {"pad_token_id": -1, "eos_token_id": 50256, "bos_token_id": None, "suppress_tokens": []}
    assert desk.convert(with_settings(ids, **ids)) == desk.convert(Checkpoint())


@pytest.mark.parametrize("value", ["</s>", "", "3 ", 2.5, True, [[2]], {"id": 2}])
def test_what_is_no_id_is_refused(desk, value):
    desk.refuse(with_settings({"eos_token_id": value}), "generation_config.json: eos_token_id")
    desk.refuse(Checkpoint(bos_token_id=value), " config.json: bos_token_id")


def test_suppressed_tokens_get_their_key(desk):
    keys = keys_of(desk, with_settings({"suppress_tokens": [7, "9", 10**6]}), "tokenizer.ggml.")
    assert keys["suppress_tokens"] == ("i32", [7, 9])


def test_a_suppressed_token_is_never_sampled(desk, text):
    folder = desk.folder(with_settings({"suppress_tokens": [text[3]]}))
    desk.convert(folder)
    for path in folder, desk.out:
        tokens = greedy(path)
        assert tokens[:3] == text[:3] and len(tokens) > 3 and text[3] not in tokens


def test_sampling_settings_get_the_names_and_types_of_llama_cpp(desk):
    given = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0}
    given |= {"mirostat": 2, "xtc_threshold": 0.2, "sequence": "top_k;temperature"}
    assert sampling(desk, given | {"max_new_tokens": 9, "cache_implementation": "hybrid"}) == {
        "temp": f32(0.6),
        "top_k": ("i32", 20),
        "top_p": f32(0.9),
        "min_p": f32(0),
        "mirostat": ("i32", 2),
        "xtc_threshold": f32(0.2),
        "sequence": ("string", b"top_k;temperature"),
    }


def test_the_repetition_penalty_covers_the_whole_context(desk):
    found = sampling(desk, {"repetition_penalty": 1.1}, max_position_embeddings=300)
    assert found == {"penalty_repeat": f32(1.1), "penalty_last_n": ("i32", 300)}
    assert sampling(desk, {"repetition_penalty": 1}) == {"penalty_repeat": f32(1)}
    found = sampling(desk, {"repetition_penalty": 1.1, "penalty_last_n": 32})
    assert found["penalty_last_n"] == ("i32", 32)


def test_no_sampling_is_a_temperature_of_zero(desk):
    given = {"do_sample": False, "temperature": 0.7, "top_k": 5}
    assert sampling(desk, given) == {"temp": f32(0), "top_k": ("i32", 5)}
    assert sampling(desk, {"temperature": 0.7, "top_k": None}) == {"temp": f32(0.7)}


def test_config_json_counts_only_alone_and_not_for_its_dumped_defaults(desk):
    dumped = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "num_beams": 1}
    dumped |= {"repetition_penalty": 1.0, "typical_p": 1.0, "min_length": 0, "bad_words_ids": None}
    assert sampling(desk, None, **dumped) == {}
    assert sampling(desk, None, **dumped | {"top_k": 9}) == {"top_k": ("i32", 9)}
    assert sampling(desk, {}, top_k=9) == {}


def test_settings_that_we_lack_stay_in_the_file(desk):
    given = {"num_beams": 4, "bad_words_ids": [[3, 4]], "stop_strings": "END", "typical_p": 0.9}
    given |= {"forced_bos_token_id": 0}
    found = sampling(desk, given | {"token_healing": False, "begin_suppress_tokens": []})
    assert {name: json.loads(text) for name, (_, text) in found.items()} == given


def test_every_default_of_transformers_asks_for_nothing(desk):
    defaults = need_module("transformers").GenerationConfig._get_default_generation_params()
    assert sampling(desk, None, **defaults) == {}
    assert set(sampling(desk, defaults)) == {"temp", "top_k", "top_p", "penalty_repeat"}


@pytest.mark.parametrize(
    "name, value",
    [
        ("temperature", "hot"),
        ("temperature", -1),
        ("top_k", 2.5),
        ("top_k", 1e12),
        ("top_p", 1.5),
        ("repetition_penalty", 0),
        ("do_sample", "false"),
    ],
)
def test_a_bad_setting_is_refused_by_name(desk, name, value):
    desk.refuse(with_settings({name: value}), f"generation_config.json: {name}: ")
