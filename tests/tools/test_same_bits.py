"""Whole model files give the same logits however they are run."""

import pytest
from checkpoint import Checkpoint
from conftest import isas_present, need_model, quern
from families import families_for
from family import SAME_BITS


def logits(model, scratch, n_tokens, *flags, env=None):
    ids = ",".join(str(1 + i * i % 251) for i in range(n_tokens))
    path = scratch / "logits.npy"
    quern("generate", "-m", model, "--prompt-ids", ids, "-n", 0, "--logits", path, *flags, env=env)
    return path.read_bytes()


def quantized(folder, scratch, preset):
    quern("quantize", folder, scratch / "model.gguf", preset)
    return scratch / "model.gguf"


@pytest.mark.parametrize(
    "family, preset",
    [("llama", "Q4_K_M"), ("qwen2", "Q5_1"), ("qwen3", "BF16"), ("gpt2", "Q8_0"), ("llama", "F32")],
)
def test_each_family_has_the_scalar_bits_packed_or_left_in_the_file(tmp_path, family, preset):
    model = quantized(Checkpoint(family).save(tmp_path / "folder"), tmp_path, preset)
    expected = logits(model, tmp_path, 60, "--isa", "scalar", "-t", 1)
    for isa in isas_present():
        for rows, threads in [(1, 2), (7, 3), (512, 1)]:
            for env in ({}, {"QUERN_PACK_BYTES": "0"}, {"QUERN_PACK_BYTES": "20000"}):
                flags = ["--isa", isa, "-ub", rows, "-t", threads]
                assert logits(model, tmp_path, 60, *flags, env=env) == expected


@pytest.mark.parametrize("family", families_for(SAME_BITS))
def test_experts_recurrence_and_windows_have_the_scalar_bits(tmp_path, family):
    model = quantized(Checkpoint(family).save(tmp_path / "folder"), tmp_path, "Q4_K_M")
    expected = logits(model, tmp_path, 80, "--isa", "scalar", "-t", 1)
    for isa in isas_present():
        for rows, threads, env in [(1, 2, {}), (7, 3, {"QUERN_PACK_BYTES": "0"}), (512, 1, {})]:
            flags = ["--isa", isa, "-ub", rows, "-t", threads]
            assert logits(model, tmp_path, 80, *flags, env=env) == expected


def test_a_real_model_has_the_same_bits_for_any_threads_and_rows(tmp_path):
    model = quantized(need_model("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path, "Q4_K_M")
    expected = logits(model, tmp_path, 300, "-t", 1)
    for rows, threads in [(1, 2), (5, 4), (100, 3)]:
        assert logits(model, tmp_path, 300, "-ub", rows, "-t", threads) == expected


def test_a_pack_limit_with_a_suffix_is_refused(tmp_path):
    folder = Checkpoint().save(tmp_path)
    done = quern("generate", "-m", folder, "-p", "a", status=1, env={"QUERN_PACK_BYTES": "4G"})
    assert b"QUERN_PACK_BYTES=4G" in done.stderr
