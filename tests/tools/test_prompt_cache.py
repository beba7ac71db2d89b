"""--prompt-cache, against runs without one."""

import json
import os
import random

import pytest
from checkpoint import Checkpoint
from conftest import quern
from families import DRAFTS, families_for
from test_context_shift import listed
from test_generate import EXACT, failure, result
from test_speculative import fixed, noisy

# An even draw among the best few, which any change in their order shows in.
SAMPLING = ["-s", 1, "-n", 12, "--ignore-eos", "--temp=50", "--top-k=8", "--top-p=1", "--min-p=0"]
TEXT = random.Random(1).choices(range(1, 256), k=400)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Checkpoint().save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def cached(model, cache, ids, *flags, tool="generate", more=()):
    """Checks a run against one without the cache, and returns its JSON."""
    flags = [*listed(ids), *SAMPLING, *flags]
    done = quern(tool, "-m", model, *EXACT, "--json", *flags, "--prompt-cache", cache, *more)
    got = json.loads(done.stdout)
    assert got["tokens"] == result(model, *flags)["tokens"] and done.stderr == b""
    return got


def test_the_longest_common_prefix_is_reused_to_the_bit(model, cache, tmp_path):
    steps = [(TEXT[:100], 0), (TEXT[:100], 99), (TEXT[:150], 100), (TEXT[:9], 8), (TEXT[:1], 0)]
    for ids, reused in [*steps, (TEXT[:150], 149), (TEXT[:77] + TEXT[200:230], 77)]:
        assert cached(model, cache, ids)["n_cached"] == reused
    assert cache.stat().st_mode & 0o777 == 0o600
    cached(model, tmp_path / "fresh", ids)
    assert cache.read_bytes() == (tmp_path / "fresh").read_bytes()


@pytest.mark.parametrize("family", families_for(DRAFTS))
def test_recurrent_and_windowed_models_go_on_from_checkpoints(family, cache, tmp_path):
    model = Checkpoint(family, max_position_embeddings=512).save(tmp_path / "model")
    assert cached(model, cache, TEXT)["n_cached"] == 0
    assert cached(model, cache, TEXT)["n_cached"] == 399
    assert 144 <= cached(model, cache, TEXT[:230] + [257] * 150)["n_cached"] <= 230
    for last in [256, 258]:  # where two prompts have parted, so will the next
        assert cached(model, cache, TEXT[:230] + [last] * 150)["n_cached"] == 230


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_any_series_of_prompts(family, cache, tmp_path):
    model = Checkpoint(family, max_position_embeddings=1024).save(tmp_path / "model")
    rng, ids, reused = random.Random(family), TEXT[:50], 0
    for _ in range(16):
        ids = ids[: rng.choice([len(ids), len(ids) - 5, rng.randint(0, len(ids))])][:500]
        ids += rng.choices(range(1, 256), k=rng.choice([1, 20, 90, 300]))
        more = rng.choice([[], [], ["--prompt-cache-all"], ["--prompt-cache-ro"]]) if reused else []
        tool, drafting = rng.choice([("generate", []), ("speculative", ["-md", model, *fixed(5)])])
        got = cached(model, cache, ids, "-b", rng.choice([7, 512]), tool=tool, more=more + drafting)
        reused += got["n_cached"]
        ids += got["tokens"]
    assert reused > 1000


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_all_of_the_text_is_saved_when_asked(family, cache, tmp_path):
    model = Checkpoint(family).save(tmp_path / "model")
    ids = TEXT[:40]
    new = cached(model, cache, ids, "-n", 80, more=["--prompt-cache-all"])["tokens"]
    saved = cache.read_bytes()
    for prompt, reused in [(ids + new + [5], 120), (ids, 39)]:
        assert cached(model, cache, prompt, more=["--prompt-cache-ro"])["n_cached"] == reused
    resumed = result(model, "-p", "", *SAMPLING, "--prompt-cache", cache)
    assert resumed["tokens"] == result(model, *listed(ids + new), *SAMPLING)["tokens"]
    assert resumed["n_cached"] == 119 and cache.read_bytes() == saved

    cached(model, cache, ids, "-n", 90, "-c", 64, "--context-shift", more=["--prompt-cache-all"])
    assert cache.read_bytes() == saved


def test_a_cache_does_not_cross_the_length_of_long_rope(cache, tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"original_max_position_embeddings": 48, "rope_scaling": {"type": "longrope", **factors}}
    model = Checkpoint("phi3", **rope).save(tmp_path / "model")
    for length, reused in [(40, 0), (44, 40), (60, 0), (70, 60), (40, 0)]:
        assert cached(model, cache, TEXT[:length])["n_cached"] == reused


def test_logits_are_those_of_the_whole_prompt(model, cache, tmp_path):
    for name in "ab":
        result(
            model, "-p", "the mill", "-n", 0, "--prompt-cache", cache, "--logits", tmp_path / name
        )
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    saved = cache.read_bytes()
    failure(model, "-p", "x", "--prompt-cache", cache, "--logits", cache)
    failure(model, "-p", "x", "--prompt-cache", tmp_path / "new", "--logits", tmp_path / "new")
    assert not (tmp_path / "new").exists()
    assert cache.read_bytes() == saved


def test_a_cache_that_does_not_fit_is_named_and_not_used(model, cache, tmp_path):
    other = noisy(Checkpoint()).save(tmp_path / "other")
    cached(model, cache, TEXT[:50])
    good = cache.read_bytes()
    flipped = good[:-99] + bytes([good[-99] ^ 1]) + good[-98:]
    for saved, used, flags, cause in [
        (good, other, [], "another model"),
        (good, model, ["-ctk", "f16"], "saved with f32 keys"),
        (good, model, ["--rope-freq-base", 500], "another model"),
        (good[:-1], model, [], "incomplete"),
        (flipped, model, [], "damaged"),
    ]:
        cache.write_bytes(saved)
        assert cause in failure(used, *EXACT, *flags, "-p", "", "--prompt-cache", cache)
        args = ["-m", used, *EXACT, "--json", *listed(TEXT[:50]), *SAMPLING, *flags]
        for more in [["--prompt-cache-ro"], []]:
            assert cache.read_bytes() == saved
            done = quern("generate", *args, "--prompt-cache", cache, *more)
            assert f"{cache}: " in done.stderr.decode() and cause in done.stderr.decode()
            assert json.loads(done.stdout)["n_cached"] == 0
        assert cached(used, cache, TEXT[:50], *flags)["n_cached"] == 49


@pytest.mark.parametrize("data", [b"nsgg\x09\0\0\0" + bytes(99), b"notes\n", b"Q"])
def test_no_other_file_is_replaced(model, cache, data):
    cache.write_bytes(data)
    assert "not a cache that quern saved" in failure(model, "-p", "x", "--prompt-cache", cache)
    assert cache.read_bytes() == data


def test_paths_that_cannot_be_the_cache(model, cache, tmp_path):
    cache.write_text("QUERNSEQ is how a cache starts")
    os.link(cache, tmp_path / "link")
    assert "an input" in failure(model, "-f", tmp_path / "link", "--prompt-cache", cache)
    assert cache.read_text() == "QUERNSEQ is how a cache starts"
    for path in ["-", "", tmp_path, tmp_path / "missing" / "cache", model / "config.json"]:
        failure(model, "-p", "x", "--prompt-cache", path)
