"""Rows that stand in for tokens, as a picture's do. tests/oracles has transformers' side."""

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, quern_logits
from conftest import quern
from heads import with_head
from supplying import PLACEHOLDER, Prompt, with_deepstack

WIDTH = 64
PARTS = [3, (4, 5), 30, (6, 3), 5]
VISION = {"use_bidirectional_attention": "vision"}


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("llama", {}),
        ("granite", {"embedding_multiplier": 12.0}),
        ("qwen3_5_text", {}),
        ("qwen3_vl_text", {}),
    ],
)
def test_a_tokens_embedding_gives_its_bits(kind, settings, tmp_path):
    model, prompt = Checkpoint(kind, **settings), Prompt(PARTS, WIDTH)
    folder, tokens = model.save(tmp_path / "model"), np.array(prompt.tokens)
    tokens[prompt.supplied] = np.arange(len(prompt.rows))
    prompt.rows = model.tensors["model.embed_tokens.weight"][: len(prompt.rows)]
    assert np.array_equal(prompt.logits(folder), quern_logits(folder, tokens, tmp_path))


@pytest.mark.parametrize(
    "model, parts, axes",
    [
        (with_deepstack(Checkpoint("qwen3_vl_moe_text")), 3, True),
        (Checkpoint("qwen3_5_text", head_dim=64), 1, True),
        (Checkpoint("gemma3_text"), 1, False),
        (Checkpoint("gemma4_text", **VISION), 1, False),
    ],
)
def test_the_bits_do_not_depend_on_passes_threads_or_wanted_rows(model, parts, axes, tmp_path):
    """Gemma's second picture is longer than all the pages that its window needs."""
    prompt = Prompt([3, (4, 5), 140, (16, 10), 5], parts * WIDTH, axes)
    prompt.wanted[1::2] = False
    folder = model.save(tmp_path / "model")
    wanted = prompt.logits(folder)
    for options in {"pass_rows": 1}, {"pass_rows": 170, "threads": 3}, {"isa": "scalar"}:
        assert np.array_equal(prompt.logits(folder, **options), wanted)
    prompt.wanted[:-100] = False
    assert np.array_equal(prompt.logits(folder, pass_rows=7), wanted[-50:])


@pytest.mark.parametrize(
    "kind, settings, two_way",
    [
        ("gemma2", {}, False),
        ("gemma3_text", {}, True),
        ("gemma4_text", {}, False),
        ("gemma4_text", VISION, True),
        ("gemma4_text", {"hidden_size_per_layer_input": 0}, False),
        ("gemma4_text", {"hidden_size_per_layer_input": 0} | VISION, True),
    ],
)
def test_a_row_reaches_back_only_in_its_own_picture(kind, settings, two_way, tmp_path):
    path, prompt = tmp_path / "model.gguf", Prompt([2, (2, 3), (5, 4), 1], WIDTH)
    quern("convert", Checkpoint(kind, **settings).save(tmp_path / "model"), "-o", path)
    before = prompt.logits(path)
    prompt.rows[-1] += 1
    changed = (prompt.logits(path) != before).any(-1)
    assert list(np.flatnonzero(changed)) == list(range(8 if two_way else 27, 29))

    # Models like the published ones need no key, so llama.cpp's files of them are right.
    is_usual = kind != "gemma4_text" or two_way == ("hidden_size_per_layer_input" in settings)
    assert ("pictures.two_way" not in gguf_file.read(path)[0]) == is_usual


def test_the_placeholder_need_not_be_in_the_vocabulary(tmp_path):
    folder, prompt = Checkpoint("gemma4_text").save(tmp_path / "model"), Prompt(PARTS, WIDTH)
    wanted = prompt.logits(folder)
    prompt.tokens = [288 if token == PLACEHOLDER else token for token in prompt.tokens]
    assert np.array_equal(prompt.logits(folder), wanted)


def test_a_prediction_head_changes_nothing(tmp_path):
    folder, prompt = with_head().save(tmp_path / "model"), Prompt(PARTS, WIDTH, axes=True)
    prompt.wanted[:-6] = False
    assert np.array_equal(prompt.logits(folder, head=True, pass_rows=16), prompt.logits(folder))


def test_other_models_refuse_them(tmp_path):
    done = Prompt(PARTS, WIDTH).run(Checkpoint("mamba").save(tmp_path / "model"))
    assert done.returncode == 1 and b"row 3: the model takes only tokens" in done.stderr


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_qwen3_vl_takes_stacked_experts_either_way_round(axes, tmp_path):
    model = Checkpoint("qwen3_vl_moe_text", moe_intermediate_size=96)
    wanted = quern_logits(model.save(tmp_path / "apart"), range(9), tmp_path)
    for prefix in (f"model.layers.{layer}.mlp.experts." for layer in range(2)):
        gate, up, down = (
            np.stack([model.tensors.pop(f"{prefix}{i}.{name}_proj.weight") for i in range(5)])
            for name in ("gate", "up", "down")
        )
        model.tensors[prefix + "gate_up_proj"] = np.concatenate([gate, up], 1).transpose(axes)
        model.tensors[prefix + "down_proj"] = down.transpose(axes)
    assert np.array_equal(quern_logits(model.save(tmp_path / "model"), range(9), tmp_path), wanted)
