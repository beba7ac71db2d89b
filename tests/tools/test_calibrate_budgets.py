"""quern-quantize --bpw and --size."""

import json
import random
import re

import calibrating
import gguf_file
import pytest
from calibrating import DOWN, WIDE, Bench, gentle, types_of, words
from conftest import quern
from encoder import Encoder, results, unit

# Shared fixtures
built_with_openblas = calibrating.built_with_openblas
bench = calibrating.bench
wide = calibrating.wide


@pytest.fixture(scope="module")
def choose(bench):
    """Reports on a budget without writing. The state keeps the measurements between calls."""
    flags = ["--state", bench.model.with_name("survey.state"), "--dry-run", "--no-errors", "--json"]
    return lambda *args: json.loads(bench.run("unused.gguf", *flags, *args).stdout)


def test_budgets_are_nearly_filled_and_never_passed(choose):
    for bits in [4.6, 5.5, 7]:
        assert bits - 0.05 < choose("--bpw", bits)["bpw"] <= bits
    for text, size in {"70000": 70000, "0.08MB": 80000, "90KiB": 92160}.items():
        assert size * 0.98 < choose("--size", text)["size"] <= size
    assert choose("--size", "150K", "--override-kv", "general.alignment=int:4096")["size"] <= 150000
    assert set(types_of(choose("--size", "1G")).values()) == {"f16", "f32"}


def test_the_least_size_is_named_and_can_be_had(bench, choose, tmp_path):
    said = bench.run(tmp_path / "out.gguf", "--size", 1000, status=2).stderr.decode()
    least = int(re.search(r"at least (\d+) bytes", said)[1])
    bench.run(tmp_path / "out.gguf", "--size", least - 1, status=2)
    assert choose("--size", least)["size"] == least
    assert not list(tmp_path.iterdir())


def test_options_for_types_win_over_a_budget(choose):
    report = choose("--bpw", 6, "--tensor-type", "ffn_down=q8_0", "--output-tensor-type", "q4_0")
    assert report["bpw"] <= 6
    assert (types_of(report)[DOWN], types_of(report)["output.weight"]) == ("q8_0", "q4_0")


def test_bits_go_where_they_matter(tmp_path):
    model = gentle(**WIDE)
    model.tensors["model.layers.0.self_attn.o_proj.weight"] /= 64
    bench = Bench(tmp_path, model)
    # With a few words, the layers would learn by heart what a coarse table loses of them.
    letters = [chr(code) for code in [*range(32, 127), *range(160, 0x800, 21)]]
    for seed, path in enumerate([bench.text, bench.other]):
        path.write_text("".join(random.Random(seed).choices(letters, k=600)), "utf-8")
    preset, fitted, recipe = (tmp_path / name for name in ["preset.gguf", "fit.gguf", "types.json"])
    size = len(bench.make(preset, "Q4_K_S"))
    written = bench.make(fitted, "--size", size, "--save-recipe", recipe)
    assert len(written) <= size
    types = json.loads(recipe.read_text())["tensors"]
    # They are so small that the budget's last few hundred bytes move them by a type or two.
    smallest = {"iq1_s", "iq1_m", "iq2_xxs", "iq2_xs"}
    assert {types["blk.0.attn_q.weight"], types["blk.0.attn_k.weight"]} <= smallest
    assert types["token_embd.weight"] in ["q5_K", "q6_K", "q8_0"]
    ours, theirs = bench.divergences(fitted, preset)
    assert ours < 0.6 * theirs


def test_an_encoder_fits_a_budget(tmp_path):
    bench, out = Bench(tmp_path, Encoder()), tmp_path / "out.gguf"
    size = bench.plain(out, "Q8_0").stat().st_size * 9 // 10
    flags = ["-q", "-t", 1, "-c", 32, "--chunks", 4, "--calibrate", bench.text, "--size", size]
    quern("quantize", *flags, bench.model, out)
    assert size * 0.95 < out.stat().st_size <= size
    ours, exact = (results(m, [words(9, 3)], "--pooling", "mean")[0] for m in (out, bench.model))
    assert unit(ours) @ unit(exact) > 0.99


def test_a_tensor_that_quern_never_uses_counts_as_an_average_one(wide, tmp_path):
    keys, tensors = gguf_file.read(wide.model)
    spare = gguf_file.random_tensor("blk.1.ffn_up.weight", 256, 256)
    keys |= {"llama.block_count": ("u32", 2), "llama.nextn_predict_layers": ("u32", 1)}
    for tensor in tensors:
        tensor.offset = None
    model = gguf_file.write(tmp_path / "spare.gguf", keys, [*tensors, spare])
    done = wide.run("unused", "--bpw", 6, "--dry-run", "--no-errors", "--json", model=model)
    assert types_of(json.loads(done.stdout))[spare.name] in ["q5_K", "q6_K", "q8_0"]
