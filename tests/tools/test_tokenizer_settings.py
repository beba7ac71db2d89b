"""The files beside a tokenizer that change its ids, against transformers."""

import json

import pytest
from checkpoint import END, Checkpoint
from conftest import need_module, quern
from desk import Desk
from encoder import Encoder, save_files, tokenizer_of
from vocab_files import added, ids_of, records_of

MARK = "\u2581"
TEXTS = [
    "the thin",
    " the",
    "a <new> b<old>c <more>",
    f"x {END} in",
    "Ba be É 中文",
    "[SEP] </s> ba",
]


def described(id, content, **flags):
    entry = added(content, **flags)
    del entry["id"]
    return {str(id): entry}


def byte_level(config, **files):
    model = Checkpoint()
    model.tokenizer_config |= {"tokenizer_class": "PreTrainedTokenizerFast"} | config
    return model, {f"{name}.json": value for name, value in files.items()}


def listing(*tokens):
    entries = described(0, END, special=True)
    for token in tokens:
        entries |= token
    return {"added_tokens_decoder": entries}


def encoder(kind, **config):
    model = Encoder(kind)
    if kind == "xlm-roberta":  # whose class splits at white space first
        steps = [{"type": "WhitespaceSplit"}, model.tokenizer["pre_tokenizer"]]
        model.tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    if kind == "bert":
        model.tokenizer["model"]["vocab"] |= {"e": 58, "中": 59}
    return model, {"tokenizer_config.json": config}


def like_llama(form, **config):
    """A tokenizer over characters, in the older form with a normalizer or the newer one."""
    model = Checkpoint()
    tokens = ["<unk>", "<s>", "</s>", MARK, *"theina", MARK + "t", "he"]
    tokens += [f"<0x{byte:02X}>" for byte in range(256)]
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": MARK}
    older = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": MARK}, spaces]}
    newer = {"type": "Metaspace", "replacement": MARK, "prepend_scheme": form, "split": False}
    model.tokenizer = {
        "added_tokens": [added(token, i, special=True) for i, token in enumerate(tokens[:3])],
        **({"normalizer": older} if form == "older" else {"pre_tokenizer": newer}),
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": [[MARK, "t"], ["h", "e"]],
        },
    }
    model.tokenizer_config = {"tokenizer_class": "LlamaTokenizer", **config}
    return model, {}


CASES = {
    "new tokens": lambda: byte_level(listing(described(262, "<old>"), described(261, "<new>"))),
    "a token at another id": lambda: byte_level(listing(described(7, "<new>"))),
    "other flags": lambda: byte_level(listing(described(0, END, special=True, lstrip=True))),
    "a token of the model": lambda: byte_level(listing(described(257, "th"))),
    "added_tokens.json": lambda: byte_level({}, added_tokens={"<new>": 262, "<old>": 261}),
    "roles": lambda: byte_level({"pad_token": "<new>", "unk_token": "<old>", "a_token": "<more>"}),
    "further": lambda: byte_level({"additional_special_tokens": ["<old>", "in"]}),
    "further by name": lambda: byte_level({"extra_special_tokens": {"b_token": "<old>"}}),
    "the map": lambda: byte_level(
        {"pad_token": "<old>"}, special_tokens_map={"pad_token": {"content": "<new>"}}
    ),
    "a prefix": lambda: byte_level({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    "roberta": lambda: encoder("roberta", add_prefix_space=True),
    "xlm-roberta": lambda: encoder("xlm-roberta", add_prefix_space=False),
    "lower case": lambda: encoder("bert", do_lower_case=True),
    "accents": lambda: encoder("bert", do_lower_case=True, strip_accents=False),
    "chinese": lambda: encoder("bert", do_lower_case=False, tokenize_chinese_chars=False),
    "older llama": lambda: like_llama("older", add_prefix_space=False),
    "newer llama": lambda: like_llama("first", add_prefix_space=False),
    "llama's prefix": lambda: like_llama("never", add_prefix_space=True),
    "legacy llama": lambda: like_llama("never", add_prefix_space=True, legacy=True),
}


@pytest.mark.parametrize("case", CASES)
def test_settings_give_the_ids_of_transformers(case, tmp_path):
    model, files = CASES[case]()
    folder, converted = model.save(tmp_path / "model"), tmp_path / "model.gguf"
    save_files(folder, files)
    quern("convert", folder, "-o", converted)
    ours = records_of(folder, TEXTS)
    assert records_of(converted, TEXTS) == ours != records_of(folder / "tokenizer.json", TEXTS)
    oracle = need_module("transformers").AutoTokenizer.from_pretrained(folder)
    assert ours == oracle(TEXTS).input_ids


def test_a_class_that_takes_the_file_as_it_is(tmp_path):
    model, _ = byte_level({"add_prefix_space": True})
    assert ids_of(model.save(tmp_path), "the") == [258]
    save_files(tmp_path, {"tokenizer.json": tokenizer_of("bert")})
    config = {"tokenizer_class": "TokenizersBackend", "do_lower_case": True}
    save_files(tmp_path, {"tokenizer_config.json": config})
    assert ids_of(tmp_path, "Ba") == [2, 1, 3]


def test_a_named_token_with_no_row_stays_text(tmp_path):
    desk, model = Desk(tmp_path), Checkpoint(vocab_size=261)
    plain = desk.convert(model)
    model.tokenizer_config["pad_token"] = "<new>"
    assert desk.convert(model) == plain
    assert ids_of(desk.folder(model), "<new>") == ids_of(desk.out, "<new>")


def test_an_end_token_that_only_the_settings_have(tmp_path):
    model, _ = byte_level(listing(described(261, "<new>", special=True)) | {"eos_token": "<new>"})
    done = quern("tokenize", "-m", model.save(tmp_path), "--ids", "--append-eos", "-p", "the")
    assert json.loads(done.stdout) == [258, 261]


@pytest.mark.parametrize(
    "name, value", [("split_special_tokens", True), ("fast_tokenizer_files", ["tokenizer.4.json"])]
)
def test_what_cannot_be_honoured_is_refused_by_name(name, value, tmp_path):
    Desk(tmp_path).refuse(byte_level({name: value})[0], f"tokenizer_config.json: {name}")
