"""scripts/compare, run on stand-ins that report known speeds, and scripts/compare-grammar."""

import json
import os
import re
import subprocess
import sys

import pytest
from checkpoint import Checkpoint
from conftest import BUILD, ROOT

MODEL = "llama-1b-Q4_K_M"
TOOLS = ["quern/quern-bench", "llama/llama-bench", "ik/llama-bench", "ik/llama-sweep-bench"]
PYTHONS = "--llama-python binding/python --openvino openvino/python"

# llama.cpp's best is (110, 30) without -fa. ik_llama.cpp's is 200 without -rtr, and 32 with it.
# llama-cpp-python's is 150 without extra buffer types, and 35 with them.
STAND_IN = """#!/bin/sh
echo "$0 $*" >> "${0%/*}/../calls"
case "$0 $*" in
    */quern-*) pp=400 tg=40 ;;
    */llama/llama-*-TQ2_0.gguf*) echo "error: failed to load model" >&2; exit 1 ;;
    */ik/llama-*-TQ2_0.gguf*) kill -FPE $$ ;;
    *drive_openvino.py*SDPA*) pp=240 tg=1 ;;
    *drive_openvino.py*) pp=250 tg=1 ;;
    *drive_llama_cpp.py*"-fa 0"*) pp=50 tg=20 ;;
    *drive_llama_cpp.py*"--extra-bufts 0"*) pp=150 tg=28 ;;
    *drive_llama_cpp.py*) pp=75 tg=35 ;;
    */llama/llama-*"-fa 0"*) pp=110 tg=30 ;;
    */llama/llama-*) pp=100 tg=25 ;;
    *"-fa 0"*) echo "no such kernel" >&2; exit 1 ;;
    *-rtr*) pp=150 tg=32 ;;
    *) pp=200 tg=31 ;;
esac
own='"peak_memory": 1e8, "bytes_per_token": 1e9, "limit_bytes_per_second": 5e10'
own="$own"', "macs_per_token": 1e9, "limit_int8_macs_per_second": 8e11'
case "$0" in
    *-sweep-bench)
        for at in 4096 32256 32768 33280; do
            echo "{\\"n_kv\\": $at, \\"speed_pp\\": $pp, \\"speed_tg\\": $tg}"
        done
        exit ;;
esac
cat <<END
[
============ Repacked 113 tensors
  {
    "n_prompt": 512, "n_gen": 0, "avg_ts": $pp, "samples_ts": [$pp, 1, 999], $own
  },
  {"n_prompt": 0, "n_gen": 32, "avg_ts": $tg, "samples_ts": [$tg, 1, 999], $own}
]
END
"""


@pytest.fixture
def compare(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "compare", "--models", tmp_path]
    for name in ["quern", "llama", "ik"]:
        command += [f"--{name}", name]
    for name in [*TOOLS, "binding/python", "openvino/python"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    (tmp_path / f"{MODEL}.gguf").touch()

    def run(flags, status=0):
        """Returns the tables, and the folder of each program that ran."""
        (tmp_path / "calls").write_text("")
        done = subprocess.run([*command, *flags.split()], cwd=tmp_path, capture_output=True)
        assert done.returncode == status, done.stderr.decode()
        calls = (tmp_path / "calls").read_text().splitlines()
        return done.stdout.decode(), [call.split()[0].split("/")[-2] for call in calls]

    return run


def test_each_peer_counts_at_its_best_flags_for_each_test(compare, tmp_path):
    tables, _ = compare(f"*-{MODEL} --rounds 3")
    lines = tables.splitlines()
    assert f"| Prompt 512 | {MODEL} | 400.0 | 110.0 | 200.0 | 2.00× |" in lines
    assert f"| Decoding | {MODEL} | 40.0 | 30.0 | 32.0 | 1.25× |" in lines
    assert f"| {MODEL} | 50.0 | 80% |" in lines
    assert f"| {MODEL} | 800.0 | 50% |" in lines
    assert f"| Prompt 512 | {MODEL} | 100 |" in tables
    samples = json.loads((tmp_path / "compare.json").read_text())["samples"]
    assert samples[f"short/{MODEL}/quern"]["decode"] == [40] * 3
    assert samples[f"short/{MODEL}/llama.cpp"]["decode"] == [30] * 3
    assert samples[f"short/{MODEL}/ik_llama.cpp"]["decode"] == [32] * 3


def test_a_run_continues_from_its_saved_samples(compare, tmp_path):
    row = f"prompt-{MODEL}"
    tables, calls = compare(f"{row} --rounds 1")
    assert calls == ["quern"] + ["llama"] * 2 + ["ik"] * 3
    assert compare(f"{row} --rounds 1") == compare("--print") == (tables, [])
    assert compare(f"{row} --rounds 3")[1] == ["ik", "llama", "quern", "quern", "llama", "ik"]
    assert compare(f"{row} --rounds 4 --skip-slower")[1] == ["ik", "quern"]
    assert compare(f"{row} --rounds 1 --fresh")[1] == ["quern", "llama", "ik"]
    samples = json.loads((tmp_path / "compare.json").read_text())["samples"]
    assert samples[f"short/{MODEL}/quern"]["prompt"] == [400]


def test_failures_spoil_only_their_own_rows(compare, tmp_path):
    (tmp_path / "ik" / "llama-bench").unlink()
    tables, _ = compare("prompt-* --rounds 2", status=1)
    assert f"| Prompt 512 | {MODEL} | 400.0 | 110.0 |  | 3.64× |" in tables
    assert compare("prompt-* -t 3", status=1)[1] == []
    compare("no-such-row", status=2)
    compare("--rounds 0", status=2)


def test_bf16_prompts_have_rounded_inputs_and_say_so(compare, tmp_path):
    model = "llama-0.2b-BF16"
    (tmp_path / f"{model}.gguf").touch()
    tables, _ = compare(f"prompt-{model} prompt-{MODEL} --rounds 1")
    assert f"{model}: quern runs with `--bf16-inputs on`" in tables
    for call in (tmp_path / "calls").read_text().splitlines():
        assert ("--bf16-inputs on" in call) == ("/quern-bench " in call and f"{model}." in call)


def test_peers_run_under_their_own_pythons(compare, tmp_path):
    real = "SmolLM2-1.7B-Q4_K_M"
    (tmp_path / f"{real}.gguf").touch()
    tables, calls = compare(f"*-{MODEL} *-{real} --rounds 2 --costs {PYTHONS}")
    lines = tables.splitlines()
    assert "| llama.cpp | ik_llama.cpp | llama-cpp-python | OpenVINO | Speed-up |" in tables
    assert f"| Prompt 512 | {MODEL} | 400.0 | 110.0 | 200.0 | 150.0 |  | 2.00× |" in lines
    assert f"| Decoding | {MODEL} | 40.0 | 30.0 | 32.0 | 35.0 |  | 1.14× |" in lines
    assert f"| Prompt 512 | {real} | 400.0 | 110.0 | 200.0 | 150.0 | 250.0 | 1.60× |" in lines
    assert f"| prompt-{MODEL}, decode-{MODEL} | " in tables
    assert calls.count("openvino") == 3
    trials = json.loads((tmp_path / "compare.json").read_text())["trials"]
    assert list(trials[f"short/{real}/llama-cpp-python"]) == ["-fa 1", "-fa 1 --extra-bufts 0"]
    compare("--openvino absent/python", status=2)


def test_a_peer_that_cannot_take_a_model_is_left_out_with_a_note(compare, tmp_path):
    model = "llama-0.2b-TQ2_0"
    (tmp_path / f"{model}.gguf").touch()
    tables, _ = compare(f"*-{model} --rounds 1 {PYTHONS}")
    assert f"| Decoding | {model} | 40.0 |  |  | 35.0 | 1.14× |" in tables
    assert f"llama.cpp is left out where it cannot load the file: {model}." in tables
    assert f"ik_llama.cpp is left out where it crashes with SIGFPE: {model}." in tables
    assert set(compare(f"*-{model} --rounds 2 {PYTHONS}")[1]) == {"quern", "binding"}
    assert "llama" in compare(f"*-{model} --rounds 1 --fresh")[1]


def test_a_deep_cache_is_filled_once_for_all_rounds(compare, tmp_path):
    model = "llama-shallow-Q4_K_M"
    (tmp_path / f"{model}.gguf").touch()
    tables, _ = compare(f"deep-* --rounds 3 --skip-slower {PYTHONS}")
    assert f"| Prompt 512 at depth 32768 | {model} | 400.0 |  | 200.0 | 150.0 | 1.00× |" in tables
    assert f"| Decoding at depth 32768 | {model} | 40.0 |  | 31.0 | 35.0 | 1.14× |" in tables
    assert "its speed-up is multiplied by 0.5" in tables
    calls = (tmp_path / "calls").read_text().splitlines()
    fills = [
        call.split()[0].split("/")[-2] for call in calls if re.search("-d 32768|-c 33792", call)
    ]
    assert fills == ["quern", "ik", "binding", "binding"]
    samples = json.loads((tmp_path / "compare.json").read_text())["samples"]
    assert samples[f"deep/{model}/quern"] == {"prompt": [400, 1, 999], "decode": [40, 1, 999]}
    assert samples[f"deep/{model}/ik_llama.cpp"] == {"prompt": [200] * 3, "decode": [31] * 3}


def test_slow_rows_are_run_only_on_request(compare):
    row = "prompt-llama-8b-Q4_K_M"
    assert row not in compare("--list")[0] + compare("prompt-* --list")[0]
    assert row in compare("--list --all")[0] and row in compare(f"--list {row}")[0]
    compare("--list *-8b-*", status=2)


def test_openvino_is_imported_without_its_telemetry(tmp_path):
    """The stand-in imports its converter as OpenVINO does, and the converter would report."""
    files = {
        "openvino/__init__.py": "try: import openvino.tools.ovc\nexcept ImportError: pass",
        "openvino/tools/ovc.py": "raise SystemExit('reported')",
        "openvino_genai.py": "def LLMPipeline(*args, **kw): raise RuntimeError('no such type')",
    }
    (tmp_path / "openvino/tools").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, ROOT / "scripts/comparison/drive_openvino.py", "-m", "model.gguf"]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "failed to load model: no such type\n")


def test_constraints_are_timed_on_texts_that_the_limit_cuts_off(tmp_path):
    model = Checkpoint(max_position_embeddings=256)
    model.tokenizer_config["chat_template"] = "{% for m in messages %}{{ m.content }}{% endfor %}"
    command = [sys.executable, ROOT / "scripts/compare-grammar", "--quern", BUILD, "-t1", "-n4"]
    table = subprocess.check_output([*command, "-r1", model.save(tmp_path / "model")], text=True)
    ratios = [float(line.split("|")[-2]) for line in table.splitlines()[2:]]
    assert len(ratios) == 6 and min(ratios) > 0
    assert subprocess.run([*command, tmp_path / "absent"], capture_output=True).returncode == 1
