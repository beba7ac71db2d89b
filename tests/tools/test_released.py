"""Files that earlier releases wrote open whole.

released/VERSION holds what that release wrote, with tiny seeded models. Those files never change:
a new version of a format adds a folder, and a test that fails here calls for a migration.
"""

import json
import shutil

import gguf_file
import pytest
from conftest import BUILD, ROOT, missing, quern
from serving import Server
from vocab_files import ids_of, tokenize

FILES = ROOT / "tests/released/0.1.0"
SAVED = [3 + i * 7 % 37 for i in range(70)]


def next_logprobs(server, prompt, **fields):
    reply = server.complete(prompt, 1, n_probs=96, temperature=0, **fields)
    (first,) = reply["completion_probabilities"]
    return {top["id"]: top["logprob"] for top in first["top_logprobs"]}, reply["tokens_cached"]


@pytest.mark.parametrize(
    ("slot", "model", "tokens"),
    [
        ("llama.slot", "llama", SAVED),
        ("gemma3.slot", "gemma3.gguf", SAVED),
        ("qwen35.slot", "qwen35.gguf", SAVED),
        ("phi3-long.slot", "phi3.gguf", SAVED + SAVED[:40]),
        ("phi3-short.slot", "phi3.gguf", SAVED),
        ("phi3-long-early.slot", "phi3.gguf", SAVED),  # long factors, on a text that is not yet
    ],
)
def test_a_saved_slot_continues_as_its_text_does(slot, model, tokens, tmp_path):
    prompt = tokens + [5] * (40 if "early" in slot else 1)
    shutil.copy(FILES / slot, tmp_path)
    with Server(FILES / model, "-c", 256, "--slot-save-path", tmp_path) as server:
        restored = server.call("/slots/0?action=restore", {"filename": slot})
        warm, n_reused = next_logprobs(server, prompt, id_slot=0)
        cold, _ = next_logprobs(server, prompt, cache_prompt=False)
    assert restored["n_restored"] == n_reused == len(tokens)
    # Same bits is a promise within a release, so this allows for other rounding.
    both = warm.keys() & cold.keys()
    assert len(both) > 90 and max(abs(warm[id] - cold[id]) for id in both) < 0.02


def test_a_slot_of_version_2_opens_with_its_checkpoint():
    saved = FILES.parent / "slots-2/gemma3.slot"
    assert saved.read_bytes()[8] == 2
    for ids, reused in [(SAVED + [5], 70), (SAVED[:6] + [5], 6)]:
        flags = ["-m", FILES / "gemma3.gguf", "--prompt-ids", ",".join(map(str, ids))]
        flags += ["-n", 4, "--temp", 0, "--json"]
        warm = quern("generate", *flags, "--prompt-cache", saved, "--prompt-cache-ro")
        warm, cold = json.loads(warm.stdout), json.loads(quern("generate", *flags).stdout)
        assert warm["n_cached"] == reused and warm["tokens"] == cold["tokens"]


def test_a_logits_file_gives_the_perplexity_that_it_was_saved_with():
    flags = ["--kl-divergence-base", FILES / "llama.logits", "--kl-divergence", "--json"]
    result = json.loads(quern("perplexity", "-m", FILES / "llama.gguf", *flags).stdout)
    assert (result["n_chunks"], result["n_scored"]) == (2, 14)
    assert result["base_ppl"] == pytest.approx(369.242605, rel=1e-7)
    assert abs(result["kld_mean"]) < 1e-6


def test_a_recipe_gives_each_tensor_its_type(tmp_path):
    out = tmp_path / "out.gguf"
    done = quern("quantize", "--recipe", FILES / "recipe.json", FILES / "llama.gguf", out)
    wanted = json.loads((FILES / "recipe.json").read_text())["tensors"]
    assert done.stderr == b"" and set(wanted.values()) == {"q4_0", "q8_0"}
    assert {t.name: t.type for t in gguf_file.read(out)[1] if len(t.dims) > 1} == wanted


def test_calibration_state_spares_all_of_the_work(tmp_path):
    if "QN_HAVE_OPENBLAS 1" not in (BUILD / "config.h").read_text():
        missing("a build with OpenBLAS")
    state, out = shutil.copy(FILES / "llama.calibration", tmp_path), tmp_path / "out.gguf"
    flags = ["-v", "-t", 1, "-c", 64, "--chunks", 12, "--calibrate", FILES / "text.txt"]
    done = quern("quantize", *flags, "--state", state, FILES / "llama.gguf", out, "Q4_0")
    assert b"of the error" not in done.stderr
    assert gguf_file.read(out)[1] == gguf_file.read(FILES / "calibrated.gguf")[1]


# What the tokenizers package gave for the tokenizer.json of each.
@pytest.mark.parametrize(
    ("model", "own_key", "ids"),
    [
        ("gemma3", "scores", "32 33 34 36 7 22 3 9 36 8 34 35 1 3 31 3 36 32 37 36 7 3 2 30"),
        (
            "qwen35",
            "merges",
            "37 12 15 15 3 10 21 35 7 22 3 2 17 8 3 10 21 4 35 1 31 3 35 3 34 26 35 7 3 2 30",
        ),
        ("phi3", "tokens", "59 60 9 48 61 49 2 9 48 31 39 44 1 30 11 44 59 25 61 7 29"),
    ],
)
def test_tokenizer_keys_give_the_ids_and_the_end_tokens(model, own_key, ids):
    path = FILES / f"{model}.gguf"
    assert f"tokenizer.quern.{own_key}" in gguf_file.read(path)[0]
    text = "The mill grinds \ufb01ne grain <mask>, in the wind \u00e9."
    assert ids_of(path, text) == list(map(int, ids.split()))
    assert b"mill" in tokenize(path, "--decode", stdin=ids.encode())
    with Server(path) as server:
        forced = {"ignore_eos": False, "logit_bias": [[1, 1000]]}
        assert server.complete([5], **forced)["stop_type"] == "eos"
