"""scripts/compare, run on stand-ins that report known speeds, and scripts/compare-grammar."""

import json
import subprocess
import sys

import pytest
from checkpoint import Checkpoint
from conftest import BUILD, ROOT

MODEL = "llama-1b-Q4_K_M"

# llama.cpp's best is (110, 30) without -fa. ik_llama.cpp's is 200 without -rtr, and 32 with it.
STAND_IN = """#!/bin/sh
echo "$0 $*" >> "${0%/*}/../calls"
case "$0 $*" in
    */quern-*) pp=400 tg=40 ;;
    */llama/llama-*"-fa 0"*) pp=110 tg=30 ;;
    */llama/llama-*) pp=100 tg=25 ;;
    *"-fa 0"*) echo "no such kernel" >&2; exit 1 ;;
    *-rtr*) pp=150 tg=32 ;;
    *) pp=200 tg=31 ;;
esac
own='"peak_memory": 1e8, "bytes_per_token": 1e9, "limit_bytes_per_second": 5e10'
cat <<END
[
============ Repacked 113 tensors
  {
    "n_prompt": 512, "n_gen": 0, "avg_ts": $pp, $own
  },
  {"n_prompt": 0, "n_gen": 32, "avg_ts": $tg, $own}
]
END
"""


@pytest.fixture
def compare(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "compare", "--models", tmp_path]
    for name in ["quern", "llama", "ik"]:
        (tmp_path / name).mkdir()
        program = tmp_path / name / ("quern-bench" if name == "quern" else "llama-bench")
        program.write_text(STAND_IN)
        program.chmod(0o755)
        command += [f"--{name}", name]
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


def test_constraints_are_timed_on_texts_that_the_limit_cuts_off(tmp_path):
    model = Checkpoint(max_position_embeddings=256)
    model.tokenizer_config["chat_template"] = "{% for m in messages %}{{ m.content }}{% endfor %}"
    command = [sys.executable, ROOT / "scripts/compare-grammar", "--quern", BUILD, "-t1", "-n4"]
    table = subprocess.check_output([*command, "-r1", model.save(tmp_path / "model")], text=True)
    ratios = [float(line.split("|")[-2]) for line in table.splitlines()[2:]]
    assert len(ratios) == 6 and min(ratios) > 0
    assert subprocess.run([*command, tmp_path / "absent"], capture_output=True).returncode == 1
