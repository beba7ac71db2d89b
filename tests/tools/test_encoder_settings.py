"""The finer settings in the files of sentence-transformers."""

import gguf_file
import pytest
from desk import Desk
from encoder import Encoder, sentence_files

MODULE, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"


def saved(tmp_path, files, **config):
    model = Encoder(**config)
    model.files = {name: value for name, value in (sentence_files() | files).items() if value}
    return model.save(tmp_path / "model")


@pytest.mark.parametrize(
    "files",
    [
        {"sentence_roberta_config.json": {"max_seq_length": 40}},
        {"sentence_xlm-roberta_config.json": {"max_seq_length": 40}},
        {MODULE: {"max_seq_length": 90, "tokenizer_args": {"model_max_length": 40}}},
        {MODULE: {"processor_kwargs": {"model_max_length": 40}, "processing_kwargs": {}}},
        {MODULE: {"max_seq_length": 40}, MODEL: {"truncate_dim": 64}},
    ],
)
def test_each_place_of_the_token_limit(files, tmp_path):
    desk = Desk(tmp_path)
    desk.convert(saved(tmp_path, files))
    assert gguf_file.read(desk.out)[0]["bert.embedding.max_tokens"] == ("u32", 40)


@pytest.mark.parametrize(
    "files, named",
    [
        ({MODEL: {"truncate_dim": 32}}, "truncate_dim"),
        ({MODULE: {"config_args": {"hidden_act": "relu"}}}, "config_args"),
        ({MODULE: {"tokenizer_args": {"do_lower_case": True}}}, "do_lower_case"),
        ({MODULE: {"processing_kwargs": {"text": {"max_length": 8}}}}, "processing_kwargs"),
        ({MODULE: {"tokenizer_name_or_path": "other"}}, "tokenizer_name_or_path"),
        ({MODULE: {"transformer_task": "fill-mask"}}, "transformer_task"),
        ({"modules.json": [{"type": "a.Transformer", "path": "0_Transformer"}]}, "0_Transformer"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(files, named, tmp_path):
    Desk(tmp_path).refuse(saved(tmp_path, files), named)


def test_a_causal_encoder_is_refused(tmp_path):
    Desk(tmp_path).refuse(saved(tmp_path, {}, is_causal=True), "is_causal: true")


def test_the_padding_id_as_digits(tmp_path):
    desk = Desk(tmp_path)
    number, digits = (
        desk.convert(saved(tmp_path, {}, model_type="roberta", pad_token_id=id)) for id in (3, "3")
    )
    assert number == digits != desk.convert(saved(tmp_path, {}, model_type="roberta"))
