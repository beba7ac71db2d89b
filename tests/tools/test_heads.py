"""Prediction heads: converting, loading and drafting. test_head_oracles.py checks their logits."""

import json

import numpy as np
import pytest
from checkpoint import Checkpoint, nmse
from conftest import quern
from heads import IDS, KINDS, assistant_for, guesses, with_head
from quant_files import read_gguf
from serving import Server
from test_hub import hub  # noqa: F401
from test_speculative import LONG, fixed, same_as_plain

ALONE = ["--spec-type", "draft-mtp", *fixed(3)]


def converted(model, path, *flags):
    folder = model.save(path.with_suffix("")) if isinstance(model, Checkpoint) else model
    assert not quern("convert", folder, "-o", path, *flags).stderr
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return converted(with_head(), tmp_path_factory.mktemp("heads") / "model.gguf")


@pytest.fixture(scope="module")
def folder(model):
    return model.with_suffix("")


@pytest.fixture(scope="module")
def bare(folder):
    return converted(folder, folder.parent / "bare.gguf", "--no-mtp")


@pytest.fixture(scope="module")
def side(folder):
    return converted(folder, folder.parent / "side.gguf", "--mtp")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """The target, and its assistant."""
    path, target = tmp_path_factory.mktemp("gemma"), Checkpoint("gemma4_text")
    return target.save(path / "target"), converted(assistant_for(target), path / "assistant.gguf")


def refusal(*flags, status=1):
    return quern("speculative", "-p", "in", "-n", 4, *flags, status=status).stderr.decode()


# Files


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_converts_checks_and_drafts(tmp_path, kind):
    file = converted(with_head(kind), tmp_path / "model.gguf")
    keys, tensors = read_gguf(file)
    family = keys["general.architecture"]
    assert keys[f"{family}.block_count"] == 3 and keys[f"{family}.nextn_predict_layers"] == 1
    assert {"blk.2.nextn.eh_proj.weight", "blk.2.attn_output.weight"} <= set(tensors)
    quern("convert-check", tmp_path / "model", file, "-t", 1)
    result = same_as_plain(file, [*LONG, "--temp", 0.7], ALONE)
    assert 20 < result["n_accept"] < result["n_drafted"]


def test_a_head_is_the_same_from_the_model_its_folder_or_a_side_file(model, folder, bare, side):
    expected = guesses(model, "r40g3")
    assert len(expected) == 3
    for target, head in [(folder, "-"), (bare, side), (bare, folder), (bare, model)]:
        assert np.array_equal(guesses(target, "r40g3", head), expected)
    counts = [
        same_as_plain(target, LONG, flags)["n_accept"]
        for target, flags in [(folder, ALONE), (bare, ["-md", side, "--no-lookup", *fixed(3)])]
    ]
    assert counts[0] == counts[1] > 20


def test_leaving_the_head_out_gives_the_model_that_never_had_one(folder, bare, tmp_path):
    model = with_head()
    model.tensors = {name: x for name, x in model.tensors.items() if not name.startswith("mtp.")}
    model.config["mtp_num_hidden_layers"] = 1
    assert converted(model, tmp_path / "model.gguf").read_bytes() == bare.read_bytes()
    assert b"lacks the checkpoint's prediction head" in quern("convert-check", folder, bare).stdout
    assert (
        "has no prediction head"
        in quern("convert", tmp_path / "model", "--mtp", status=1).stderr.decode()
    )


def test_a_head_that_is_not_whole_is_left_out_with_a_warning(bare, tmp_path):
    model, out = with_head(), tmp_path / "out.gguf"
    del model.tensors["mtp.layers.0.mlp.up_proj.weight"]
    folder = model.save(tmp_path / "model")
    assert b"head is left out" in quern("convert", folder, "-o", out).stderr
    assert out.read_bytes() == bare.read_bytes()
    assert "no prediction head drafts" in refusal("-m", folder, status=0)
    assert "up_proj" in refusal("-m", folder, *ALONE)


def test_a_side_file_is_named_checked_and_quantized(folder, bare, side, tmp_path):
    assert b"/mtp-" in quern("convert", folder, "--mtp", "-o", tmp_path).stdout
    assert not any(name.startswith("blk.0.") for name in read_gguf(side)[1])
    quern("convert-check", folder, side)
    quern("quantize", side, tmp_path / "small.gguf", "Q8_0")
    rounded, exact = (guesses(bare, "r40g3", head) for head in (tmp_path / "small.gguf", side))
    assert 0 < nmse(rounded, exact) < 1e-2


def test_convert_check_finds_a_wrong_head(model, tmp_path):
    other = with_head()
    other.tensors["mtp.fc.weight"] = np.roll(other.tensors["mtp.fc.weight"], 64, 1)
    done = quern("convert-check", other.save(tmp_path / "other"), model, status=3)
    assert b"blk.2.nextn.eh_proj.weight" in done.stdout


def test_a_low_bit_preset_needs_no_importance_for_the_head(tmp_path):
    folder = with_head(hidden_size=256).save(tmp_path / "model")
    text, matrix, out = (tmp_path / name for name in ("text", "imatrix.gguf", "out.gguf"))
    text.write_text("The miller weighs rye, then oats. " * 8)
    quern("imatrix", "-m", folder, "-f", text, "-c", 64, "-o", matrix, "-t", 1)
    quern("quantize", "--imatrix", matrix, folder, out, "IQ2_XS", 1)
    assert same_as_plain(out, LONG, ALONE)["n_accept"]


def test_a_recipe_that_was_made_without_the_head_still_serves(folder, tmp_path):
    recipe, out = tmp_path / "recipe", tmp_path / "out"
    quern("quantize", "--no-mtp", "--save-recipe", recipe, folder, out, "Q4_0")
    assert "blk.2.attn_q.weight" not in read_gguf(out)[1]
    quern("quantize", "--recipe", recipe, folder, out)
    assert (
        read_gguf(out)[1]["blk.2.attn_q.weight"].type
        == read_gguf(out)[1]["blk.1.attn_q.weight"].type
    )


def test_a_head_that_does_not_fit_is_refused(bare, side, gemma, tmp_path):
    assert "give it to -md" in refusal("-m", side) and "give it to -md" in refusal("-m", gemma[1])
    assert "for a gemma4 model" in refusal("-m", bare, "-md", gemma[1])
    wide = Checkpoint("qwen3_5_text", hidden_size=96).save(tmp_path / "wide")
    assert "64 wide, not 96" in refusal("-m", wide, "-md", side)
    narrow = Checkpoint("gemma4_text", sliding_window=8).save(tmp_path / "narrow")
    assert "no cache for it" in refusal("-m", narrow, "-md", gemma[1])


# The head's cache


@pytest.mark.parametrize("plan", ["r1" * 190, "r60g9r3w15r120w5r7", "r33f9r31f40r120w3f2r6"])
def test_guesses_depend_on_the_text_alone(model, gemma, plan):
    for target, head in [(model, "-"), gemma]:
        expected = guesses(target, "r190g15", head)
        assert len(expected) == 15
        assert np.array_equal(guesses(target, plan + "g15", head)[-15:], expected)


def test_a_restored_sequence_drafts_from_its_next_token_on(model, gemma):
    assert not len(guesses(model, "r100s1g2"))
    restored = guesses(model, "r100s1r20g2")
    assert 0 < nmse(restored, guesses(model, "r120g2")) < 0.05
    assert np.array_equal(guesses(model, "r100f200s1r20g2"), restored)
    # Its pages held another text, which has left no trace.
    assert np.array_equal(guesses(model, "r90w10r10s1r20g2"), restored)
    target, head = gemma
    assert np.array_equal(guesses(target, "r100s1r1g2", head), guesses(target, "r101g2", head))


def test_a_large_vocabulary_is_guessed_from_its_start_while_the_text_is(tmp_path):
    model = with_head(vocab_size=66000, hidden_size=32)
    model.tensors["lm_head.weight"][:32768] /= 8  # so the text is of rare tokens
    rare = model.save(tmp_path / "rare")
    whole, start = guesses(rare, "r9g2", width=66000), guesses(rare, "r9q2", width=32768)
    assert np.array_equal(whole[:, :32768], start)
    result = same_as_plain(rare, ["--prompt-ids", "1,2,3,4", "-n", 60, "--temp", 0], ALONE)
    assert min(result["tokens"]) >= 32768 and result["n_accept"] > 5


# The tools


def test_the_head_drafts_by_default_and_spec_type_chooses(model, bare):
    def drafted(target, *flags):
        return same_as_plain(target, ["-p", "in", "-n", 3], [*fixed(1), *flags])["n_drafted"]

    assert drafted(model) == drafted(model, "--spec-type", "ngram-mod,draft-mtp") == 1
    assert drafted(bare) == drafted(model, "--spec-type", "none") == 0
    assert drafted(model, "--spec-type", "ngram-simple") == 0
    assert "has no prediction head" in refusal("-m", bare, *ALONE)
    assert "draft-eagle3" in refusal("-m", model, "--spec-type", "draft-eagle3", status=2)


def test_shifts_and_prompt_caches_leave_the_tokens_alone(model, folder, gemma, tmp_path):
    shifting = [*LONG, "-c", 48, "--context-shift"]
    assert same_as_plain(model, shifting, [*ALONE, "--verify"])["n_accept"] > 20
    assert same_as_plain(gemma[0], shifting, ["-md", gemma[1], *fixed(4)])["n_drafted"] > 100
    for target in (model, folder):
        for _ in range(2):
            cache = ["--prompt-cache", tmp_path / f"{target.name}.cache"]
            assert same_as_plain(target, LONG, [*ALONE, *cache])["n_accept"] > 20


def test_the_server_drafts_with_shared_and_restored_caches(model, tmp_path):
    prompt = IDS[:70].tolist()

    def session(*flags):
        with Server(model, "-np", 2, "--slot-save-path", tmp_path, *flags) as server:
            replies = [server.complete(prompt, 30, id_slot=0) for _ in range(2)]
            replies.append(server.complete(prompt + replies[0]["tokens"] + [5], 30, id_slot=0))
            replies += server.complete(prompt[:50], 30, n_cmpl=3)
            if not (tmp_path / "slot").exists():
                server.call("/slots/0?action=save", {"filename": "slot"})
            server.call("/slots/1?action=restore", {"filename": "slot"})
            return replies + [server.complete(prompt[:50] + replies[3]["tokens"], 30, id_slot=1)]

    plain, drafted = session("--spec-type", "none"), session("--no-lookup", *fixed(3))
    assert [r["tokens"] for r in drafted] == [r["tokens"] for r in plain]
    assert not any("draft_n" in r["timings"] for r in plain)
    accepted = [r["timings"]["draft_n_accepted"] for r in drafted]
    assert min(accepted) > 5 and accepted[0] == accepted[1]
    assert drafted[1]["timings"]["cache_n"] and drafted[2]["timings"]["cache_n"]


def test_the_hub_gives_the_head_beside_a_model(hub, model, bare, side):  # noqa: F811
    def accepted(*flags):
        done = hub.run(*flags, *LONG, "--json", "-s", 1, *fixed(3), tool="speculative")
        return json.loads(done.stdout)["n_accept"]

    hub.files = {"m-Q8_0.gguf": bare.read_bytes(), "mtp-m-Q4_K_M.gguf": b"not this one"}
    hub.files["mtp-m-Q8_0.gguf"] = side.read_bytes()
    expected = accepted("-m", model, "--no-lookup")
    assert accepted("-hf", "org/model", "--no-lookup") == expected > 20
    assert accepted("-m", bare, "-hfd", "org/model", "--spec-type", "draft-mtp") == expected


@pytest.mark.parametrize("rate", [0, 0.8, 1])
def test_the_bench_imposes_a_rate(model, tmp_path, rate):
    (tmp_path / "prompts").write_text('{"prompt": "in the"}\n' * 2)
    flags = ["--prompts", tmp_path / "prompts", "--drafter", "head", "--acceptance", rate]
    done = quern("bench", "-m", model, *flags, *fixed(1), "-n", 200, "-t", 1, "-o", "jsonl")
    row = json.loads(done.stdout)
    assert row["n_drafted"] > 50
    assert row["n_accept"] / row["n_drafted"] == pytest.approx(rate, abs=0.1 * (0 < rate < 1))
