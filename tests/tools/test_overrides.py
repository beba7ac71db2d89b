"""Flags that change a model's keys for one run, and the flags for memory and priority."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from checkpoint import Checkpoint, nmse
from conftest import BUILD, SANITIZED, quern
from desk import TOKENS
from encoder import Encoder
from test_perplexity import figures, llama_perplexity

ORIGINAL = 64
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": ORIGINAL}
TEXT = b"Rye, oats or barley? The quern grinds them all. " * 12


def logits(model, *flags):
    out = model.parent / "logits.npy"
    ids = ",".join(map(str, TOKENS[:60]))
    exact = ["-n", 0, "-ctk", "f32", "-ctv", "f32"]
    done = quern("generate", "-m", model, "--prompt-ids", ids, "--logits", out, *exact, *flags)
    assert not done.stderr
    return np.load(out)


def saved(folder, kind="llama", **settings):
    return Checkpoint(kind, **settings).save(folder)


def converted(folder):
    path = folder.with_suffix(".gguf")
    quern("convert", folder, "-o", path, "--outtype", "f32")
    return path


ROPE_CASES = {
    "base": ("--rope-freq-base 500", {"rope_theta": 500.0}),
    "linear": ("--rope-scale 4", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "inverse": ("--rope-freq-scale 0.25", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "yarn": ("--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 64", {"rope_scaling": YARN}),
    "yarn of the whole context": (
        "--rope-scaling yarn --rope-scale 4",
        {"rope_scaling": YARN | {"original_max_position_embeddings": 256}},
    ),
    "betas": (
        "--yarn-ext-factor 1 --rope-scale 4 --yarn-orig-ctx 64 --yarn-beta-fast 4"
        " --yarn-beta-slow 0.25",
        {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 0.25}},
    ),
    "magnitude": (
        "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 64 --yarn-attn-factor 1.5",
        {"rope_scaling": YARN | {"attention_factor": 1.5 * (1 + 0.1 * np.log(4))}},
    ),
}


@pytest.mark.parametrize("case", ROPE_CASES)
def test_rope_flags_give_the_model_that_its_config_would(tmp_path, case):
    flags, settings = ROPE_CASES[case]
    plain, wanted = saved(tmp_path / "plain"), logits(saved(tmp_path / "wanted", **settings))
    assert nmse(logits(plain), wanted) > 1e-4
    for model in plain, converted(plain):
        assert nmse(logits(model, *flags.split()), wanted) < 1e-10


def test_rope_flags_undo_or_leave_a_models_own_scaling(tmp_path):
    yarn = converted(saved(tmp_path / "yarn", rope_scaling=YARN))
    linear = saved(tmp_path / "linear", rope_scaling={"rope_type": "linear", "factor": 4.0})
    assert (logits(yarn, "--rope-scaling", "none") == logits(saved(tmp_path / "plain"))).all()
    assert (logits(yarn, "--yarn-ext-factor", 0) == logits(linear)).all()
    neutral = "--rope-freq-base 0 --rope-freq-scale 0 --yarn-orig-ctx 0 --yarn-ext-factor -1"
    neutral += " --yarn-attn-factor -1 --yarn-beta-slow -1 --yarn-beta-fast -1"
    assert (logits(yarn, *neutral.split()) == logits(yarn)).all()


@pytest.mark.parametrize("case", ["base", "linear", "yarn", "betas"])
def test_llama_cpp_reads_the_rope_flags_alike(tmp_path, case):
    model = converted(saved(tmp_path / "model"))
    (tmp_path / "text").write_bytes(TEXT)
    common = ["-m", model, "-f", tmp_path / "text", "-c", "128", "--chunks", "2", "-t", "1"]
    flags = ROPE_CASES[case][0].split()
    theirs = tmp_path / "theirs"
    llama_perplexity(*common, *flags, "--save-all-logits", theirs, last="")
    against = ["--kl-divergence", "--kl-divergence-base", theirs]
    (plain,), (ours,) = (figures(*common, *against, *more) for more in ([], flags))
    assert ours["kld_mean"] < 0.01 * plain["kld_mean"]


def test_a_factor_stretches_the_default_context(tmp_path):
    flags = ["-m", saved(tmp_path / "model"), "--prompt-ids", "1", "-n", -2, "--ignore-eos"]
    done = quern("generate", *flags, "--json", "--rope-scale", 2)
    assert len(json.loads(done.stdout)["tokens"]) == 2 * 256 - 1 and not done.stderr


def test_a_model_without_rope_says_so(tmp_path):
    flags = ["-m", saved(tmp_path / "model", "gpt2"), "-p", "a", "-n", 4, "--temp", 0]
    done = quern("generate", *flags, "--rope-scale", 2)
    assert b"has no RoPE" in done.stderr and done.stdout == quern("generate", *flags).stdout


def test_a_key_changes_the_model_for_one_run(tmp_path):
    model = converted(saved(tmp_path / "model", "qwen3_moe"))
    before = model.read_bytes()
    wanted = saved(tmp_path / "wanted", "qwen3_moe", num_experts_per_tok=3, rms_norm_eps=0.5)
    keys = ["expert_used_count=int:3", "attention.layer_norm_rms_epsilon=float:0.5"]
    listed = ",".join(f"qwen3moe.{key}" for key in keys) + ",general.name=str:a,b=c"
    assert (logits(model, "--override-kv", listed) == logits(wanted)).all()
    assert model.read_bytes() == before


def test_a_key_replaces_its_other_spellings(tmp_path):
    model = saved(tmp_path / "model", rope_scaling={"rope_type": "linear", "factor": 4.0})
    respelled = logits(model, "--override-kv", "llama.rope.scale_linear=float:1")
    assert (respelled == logits(saved(tmp_path / "plain"))).all()


@pytest.mark.parametrize("kind", ["folder", "file"])
def test_tokenizer_keys_apply_too(tmp_path, kind):
    model = saved(tmp_path / "model")
    model = converted(model) if kind == "file" else model

    def n_prompt(*flags):
        done = quern("generate", "-m", model, "-p", "the", "-n", 0, "--json", *flags)
        return json.loads(done.stdout)["n_prompt"]

    def ids(*keys):
        flags = [f"--override-kv=tokenizer.ggml.{key}" for key in keys]
        return json.loads(quern("tokenize", "-m", model, "-p", "the", "--ids", *flags).stdout)

    assert n_prompt("--override-kv", "tokenizer.ggml.add_bos_token=bool:true") == n_prompt() + 1
    assert ids("add_bos_token=bool:true", "bos_token_id=int:7") == [7, *ids()]


@pytest.mark.parametrize(
    "flag, value, status, message",
    [
        ("--override-kv", "llama.block_count", 2, "is not KEY=TYPE:VALUE"),
        ("--override-kv", "llama.block_count=2", 2, "does not start with int:"),
        ("--override-kv", "llama.block_count=int:2x", 2, "2x"),
        ("--override-kv", "llama.block_count=str:two", 1, "llama.block_count"),
        ("--override-kv", "llama.block_count=int:3", 1, "blk.2"),
        ("--override-kv", "llama.novelty=int:3", 1, "llama.novelty"),
        ("--override-kv", "qwen2.block_count=int:1", 0, "ignored, as the model's keys start with"),
        ("--override-kv", "tokenizer.ggml.add_bos=bool:true", 0, "have no such key"),
        ("--rope-scale", "-0.5", 2, "too small"),
        ("--rope-freq-base", "1", 1, "rope.freq_base"),
        ("--yarn-ext-factor", "0.5", 2, "not supported"),
    ],
)
def test_a_bad_override_is_named(tmp_path, flag, value, status, message):
    model = saved(tmp_path / "model")
    done = quern("generate", "-m", model, "-p", "a", "-n", 1, flag, value, status=status)
    assert message in done.stderr.decode()


@pytest.mark.parametrize(
    "tool", ["embed", "generate", "imatrix", "perplexity", "server", "speculative"]
)
def test_every_tool_that_takes_an_override_applies_it(tmp_path, tool):
    text = ["-f", "-", "-c", 32]
    rest = {
        "imatrix": [*text, "-o", tmp_path / "out.gguf"],
        "perplexity": text,
        "server": ["--port", 0],
    }.get(tool, [])
    flags = ["-m", saved(tmp_path / "model"), "--override-kv", "llama.novelty=int:1", *rest]
    assert b"llama.novelty" in quern(tool, *flags, stdin=TEXT, status=1).stderr


def test_a_batched_bench_runs_and_records_overrides(tmp_path):
    def row(*flags, status=0):
        test = ["-npp", 2, "-ntg", 1, "-npl", 1, "-r", 1, "-t", 1, "-o", "jsonl"]
        return json.loads(quern("batched-bench", "-m", model, *test, *flags, status=status).stdout)

    model = saved(tmp_path / "model")
    assert "overrides" not in row()
    flags = "--override-kv llama.context_length=int:99 --rope-scaling yarn --rope-scale 4"
    assert row(*flags.split())["overrides"] == flags
    assert "llama.novelty" in row("--override-kv", "llama.novelty=int:1", status=1)["error"]


@pytest.mark.parametrize(
    "flags", ["--rope-scale 2 --rope-scaling none", "--rope-scaling yarn", "--yarn-beta-fast 4"]
)
def test_a_rope_flag_that_needs_another_says_so(tmp_path, flags):
    done = quern("generate", "-m", saved(tmp_path), "--prompt-ids", 1, "-n", 0, *flags.split())
    assert f"warning: {flags.split()[0]}: ".encode() in done.stderr


def while_running(model, *flags, read):
    """What `read` finds in the /proc folder of a tool that has loaded its model."""
    command = [BUILD / "quern-embed", "-m", model, "--line-buffered", "--pooling", "mean", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdin.write(b"rye\n")
        child.stdin.flush()
        assert child.stdout.readline()
        found = read(Path(f"/proc/{child.pid}"))
        child.stdin.close()
    return found


@pytest.fixture
def encoder(tmp_path):
    return converted(Encoder().save(tmp_path / "encoder"))


@pytest.mark.skipif(SANITIZED, reason="the sanitizer turns mlock() off")
def test_mlock_locks_the_weights(encoder):
    def locked(folder):
        return int((folder / "status").read_text().split("VmLck:")[1].split()[0]) * 1024

    assert not while_running(encoder, read=locked)
    for flags in ["--mlock"], ["-lm", "mmap+mlock"]:
        assert while_running(encoder, *flags, read=locked) > 0.8 * encoder.stat().st_size


def test_prio_reaches_every_thread(encoder):
    def nice_values(folder):
        return {os.getpriority(os.PRIO_PROCESS, int(t.name)) for t in (folder / "task").iterdir()}

    if os.nice(0) > 5:
        pytest.skip("the priority is lower already")
    assert while_running(encoder, "--prio", "-1", "-t", "2", read=nice_values) == {5}
