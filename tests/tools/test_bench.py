"""quern-bench and quern-batched-bench. Nothing here depends on how fast they run."""

import csv
import gzip
import io
import json
import os
import re
import shutil
import signal
import sqlite3
import statistics
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from conftest import BUILD, SANITIZED, need_program, quern
from quant_files import llama_keys, write_gguf

LLAMA_FIELDS = """build_commit build_number cpu_info gpu_info backends model_filename model_type
model_size model_n_params n_batch n_ubatch n_threads cpu_mask cpu_strict poll type_k type_v
n_gpu_layers n_cpu_moe split_mode main_gpu no_kv_offload flash_attn devices tensor_split
tensor_buft_overrides load_mode embeddings no_op_offload no_host fit_target fit_min_ctx n_prompt
n_gen n_depth test_time avg_ns stddev_ns avg_ts stddev_ts""".split()
BATCHED_COLUMNS = "PP|TG|B|N_KV|T_PP s|S_PP t/s|T_TG s|S_TG t/s|T s|S t/s".split("|")
FORMATS = ["md", "csv", "json", "jsonl", "sql"]
SMALL = {"bench": "-p 8 -n 2 -r 2 -t 1", "batched-bench": "-npp 8 -ntg 2 -npl 1,2 -r 2 -t 1"}
SPEED = {"bench": "avg_ts", "batched-bench": "speed"}
CACHE_BYTES = 2 * 2 * 1 * 32 * 2  # layers, keys and values, heads, head size, f16
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "/nonexistent"}
SVG = "{http://www.w3.org/2000/svg}"

both_tools = pytest.mark.parametrize("tool", SMALL)


def write_model(path, layers=2, width=64, ffn=96, heads=2, vocab=288):
    shapes = {"token_embd": (vocab, width), "output_norm": (width,)}
    block = {"attn_q": (width, width), "attn_output": (width, width), "ffn_down": (width, ffn)}
    block |= dict.fromkeys(["attn_k", "attn_v"], (width // 2, width))
    block |= dict.fromkeys(["ffn_gate", "ffn_up"], (ffn, width))
    block |= dict.fromkeys(["attn_norm", "ffn_norm"], (width,))
    shapes |= {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    keys = llama_keys("llama", layers, width, ffn, heads, heads // 2)
    keys |= {"llama.vocab_size": vocab, "general.file_type": 0}
    return write_gguf(path, keys, {f"{n}.weight": np.full(s, 0.1, "f4") for n, s in shapes.items()})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("bench") / "tiny.gguf")


def markdown_rows(text):
    lines = [line for line in text.split("\n") if line.startswith("|")]
    cells = [re.findall(r"((?:\\.|[^\\|])*)\|", line[1:]) for line in lines]
    header, rule, *rows = [[re.sub(r"\\(.)", r"\1", c.strip()) for c in row] for row in cells]
    assert all(re.fullmatch("-+:?", cell) for cell in rule) and len(rule) == len(header)
    return [dict(zip(header, row, strict=True)) for row in rows]


def sql_rows(text):
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    db.executescript(text)
    (table,) = db.execute("SELECT name FROM sqlite_master").fetchall()
    return [dict(row) for row in db.execute(f"SELECT * FROM {table['name']}")]


def parse(output, kind):
    return {
        "md": markdown_rows,
        "csv": lambda text: list(csv.DictReader(io.StringIO(text, newline=""), strict=True)),
        "json": json.loads,
        "jsonl": lambda text: [json.loads(line) for line in text.split("\n")[:-1]],
        "sql": sql_rows,
    }[kind](output.decode())


def results(tool, model, flags, *more, kind="json", **options):
    return parse(
        quern(tool, "-m", model, *flags.split(), *more, "-o", kind, **options).stdout, kind
    )


def pick(rows, fields):
    return [tuple(row[field] for field in fields.split()) for row in rows]


# Sweeps and formats


def test_defaults_are_llama_benchs(model):
    done = quern("bench", "-m", model, "--json")
    rows = parse(done.stdout, "json")
    assert pick(rows, "n_prompt n_gen n_batch n_ubatch") == [
        (512, 0, 2048, 512),
        (0, 128, 2048, 512),
    ]
    assert done.stderr == b""
    for row in rows:
        speeds = [1e9 * (row["n_prompt"] + row["n_gen"]) / ns for ns in row["samples_ns"]]
        assert len(speeds) == 5 and row["samples_ts"] == pytest.approx(speeds)
        assert row["avg_ts"] == pytest.approx(statistics.mean(speeds))
        assert row["stddev_ts"] == pytest.approx(statistics.stdev(speeds))
        assert row["avg_ns"] == pytest.approx(statistics.mean(row["samples_ns"]), abs=1)
        assert row["stddev_ns"] == pytest.approx(statistics.stdev(row["samples_ns"]), abs=1)


def test_lists_and_ranges_form_a_cross_product(model):
    flags = "-p 2-8*2 -p 0 -n 1-5+4 -pg 3,2 -d 0,5 -t 1-2 -ctk f16,f32 -b 3 -r 1"
    tests = [(2, 0), (4, 0), (8, 0), (0, 1), (0, 5), (3, 2)]
    assert pick(results("bench", model, flags), "type_k n_threads n_depth n_prompt n_gen") == [
        (k, t, d, *test) for k in ("f16", "f32") for t in (1, 2) for d in (0, 5) for test in tests
    ]


def test_all_layers_may_be_asked_for_by_that_word(model):
    rows = results("bench", model, "-p 2 -n 0 -r 1 -dev cpu -ngl 0-1,all")
    assert [row["n_gpu_layers"] for row in rows] == [0, 1, -1]


def test_fields_come_in_llama_benchs_order(model):
    def names(kind, *more):
        return list(results("bench", model, SMALL["bench"], *more, kind=kind)[0])

    assert names("sql") == LLAMA_FIELDS
    assert names("json")[:42] == [*LLAMA_FIELDS, "samples_ns", "samples_ts"]
    assert names("jsonl") == names("json")
    assert names("csv") == names("sql", "--extra-fields") == LLAMA_FIELDS + names("json")[42:]
    assert names("md") == ["model", "size", "params", "backend", "threads", "test", "t/s"]


def test_output_equals_llama_benchs_but_for_the_measurements(model):
    flags = ["-m", model, *"-p 8 -n 2 -pg 4,2 -d 0,3 -ub 4 -ngl 0 -r 2 -t 1 -oe jsonl".split()]
    theirs = subprocess.run([need_program("llama-bench"), *flags], capture_output=True, check=True)
    ours = quern("bench", *flags)
    rows = [re.findall(rb"^\{.*\n", done.stderr, re.M) for done in (theirs, ours)]
    varying = ("build_", "test_time", "avg_", "stddev_", "samples_", "backends", "cpu_info")
    for old, new in zip(*(parse(b"".join(lines), "jsonl") for lines in rows), strict=True):
        del old["flash_attn"]  # a boolean in older versions
        for field in old.keys() & new.keys():
            assert type(old[field]) is type(new[field]), field
            assert field.startswith(varying) or old[field] == new[field], field
        assert len(old.keys() & new.keys()) > 35
    old, new = (parse(done.stdout, "md") for done in (theirs, ours))
    columns = "model size params threads n_ubatch test"
    assert pick(old, columns) == pick(new, columns)


def test_a_second_format_goes_to_stderr(model):
    done = quern("bench", "-m", model, *SMALL["bench"].split(), "-o", "sql", "-oe", "json")
    assert pick(parse(done.stdout, "sql"), "avg_ns") == pick(parse(done.stderr, "json"), "avg_ns")


def test_a_model_loads_once_and_a_depth_fills_once(model):
    said = quern("bench", "-m", model, *"-p 4 -n 2 -d 70 -t 1,2 -v --progress".split()).stderr
    assert said.count(b"loading") == 1 and said.count(b"depth run") == 2
    assert b"quern-bench: benchmark 4/4: generation run 5/5\n" in said


def test_instruction_sets_are_swept(model):
    best = results("bench", model, SMALL["bench"])[0]["isa"]
    absent = "avx2" if best == "neon" else "neon"
    rows = results("bench", model, f"-p 4 -n 0 -r 1 --isa scalar,{absent},{best}", status=1)
    assert [(r["isa"], not r["error"]) for r in rows] == [("scalar", 1), (absent, 0), (best, 1)]


def test_a_shape_needs_no_file_and_rows_report_their_memory(model):
    flags = "--shape qwen3-0.6b --type q4_0 -p 0 -n 1 -r 1 --no-warmup".split()
    (big,) = parse(quern("bench", *flags, "--json").stdout, "json")
    assert pick([big], "model_type model_n_params") == [("qwen3 0.6B Q4_0", 596049920)]
    assert (
        big["peak_memory"] > big["model_size"] * 0.9 and big["cache_size"] == 28 * 2 * 8 * 128 * 2
    )

    rows = results("bench", model, "-p 4 -n 0 -d 20,0 -r 1")
    assert pick(rows, "cache_size") == [(24 * CACHE_BYTES,), (4 * CACHE_BYTES,)]


@pytest.mark.parametrize(
    "shape, preset, label",
    [
        ("qwen3.5-0.8b", "Q4_0", "qwen35"),
        ("llama-0.2b", "NVFP4", "llama"),
        ("llama-0.2b", "IQ1_M", "llama"),
    ],
)
def test_shapes_run_with_recurrent_layers_and_in_types_that_have_no_encoder(shape, preset, label):
    flags = f"--shape {shape} --type {preset} -p 0 -n 1 -r 1 --no-warmup --json".split()
    (row,) = parse(quern("bench", *flags).stdout, "json")
    assert row["avg_ts"] > 0 and re.match(f"{label} .* {preset}", row["model_type"])


def test_a_saved_shape_is_a_model_that_llama_cpp_runs_too(tmp_path):
    flags = "--shape llama-0.2b --type q1_0,iq1_m -t 1,2 --save-shapes".split()
    assert quern("bench", *flags, tmp_path).stdout == b""
    paths = sorted(tmp_path.iterdir())
    assert [path.name for path in paths] == ["llama-0.2b-IQ1_M.gguf", "llama-0.2b-Q1_0.gguf"]
    quern("gguf", "verify", paths[1])
    quern("generate", "-m", paths[1], *"-p Hello -n 1 -c 64".split())
    quern("bench", *flags, tmp_path / "absent", status=1)
    command = [need_program("llama-bench"), "-m", paths[0], *"-p 1 -n 0 -r 1 -t 1 -o json".split()]
    (row,) = json.loads(subprocess.check_output([*command, "--no-warmup"]))
    assert row["model_n_params"] == 223372800


def test_memory_does_not_grow_with_context_times_vocabulary(tmp_path):
    wide = write_model(tmp_path / "wide.gguf", layers=1, width=32, heads=2, vocab=150000)
    (row,) = results("bench", wide, "-p 32768 -b 32768 -n 0 -r 1 --no-warmup")
    assert row["avg_ts"] > 0 and row["peak_memory"] < 32768 * 150000 * 4 / 50
    (row,) = results("batched-bench", wide, "-c 32768 -npp 8192 -ntg 1 -npl 3 -r 1")
    assert row["speed"] > 0 and row["peak_memory"] < 32768 * 150000 * 4 / 50


def test_each_row_has_its_own_peak_of_memory(model, tmp_path):
    wide = write_model(tmp_path / "wide.gguf", vocab=200000)
    big, small = results("bench", f"{wide},{model}", "-p 4 -n 0 -r 1")
    assert big["peak_memory"] - small["peak_memory"] > big["model_size"] / 2


def test_ceilings_follow_from_the_models_shape(model):
    prompt, gen = results("bench", model, "-p 4 -n 1 -d 9 -r 1 -t 1 --limits")
    qkv, rest, output, pair = 64 * 128, 64 * 64 + 3 * 64 * 96, 288 * 64, 2 * 2 * 32
    weights = 2 * (qkv + rest) + output
    assert gen["bytes_per_token"] == 4 * weights + 10 * CACHE_BYTES
    assert gen["macs_per_token"] == weights + 2 * 10 * pair
    assert 4 * prompt["macs_per_token"] == 8 * qkv + 5 * rest + output + (46 + 13) * pair
    reading = gen["limit_bytes_per_second"] / gen["bytes_per_token"]
    computing = gen["limit_f32_macs_per_second"] / gen["macs_per_token"]
    assert gen["ceiling_ts"] == pytest.approx(min(reading, computing))
    assert gen["ceiling_bound"] == ("memory" if reading < computing else "compute")
    assert gen["ceiling_share"] == pytest.approx(gen["avg_ts"] / gen["ceiling_ts"])


# Faults


@both_tools
@pytest.mark.parametrize("kind", FORMATS)
def test_a_missing_model_spoils_only_its_own_rows(tool, kind, model):
    done = quern(tool, "-m", f"gone.gguf,{model}", *SMALL[tool].split(), "-o", kind, status=1)
    assert done.stderr.count(b"\n") == 1 and b"gone.gguf" in done.stderr
    rows = parse(done.stdout, kind)
    if kind == "md":
        speeds = [row.get("t/s") or row["S t/s"] for row in rows]
        assert [speed.startswith("error: gone.gguf") for speed in speeds] == [1, 1, 0, 0]
    else:
        assert [bool(row[SPEED[tool]]) for row in rows] == [0, 0, 1, 1]
        assert kind == "sql" or [bool(row["error"]) for row in rows] == [1, 1, 0, 0]


@both_tools
def test_a_cache_type_that_quern_lacks_spoils_only_its_own_rows(tool, model):
    rows = results(tool, model, SMALL[tool], "-ctk", "q5_1,f16", status=1)
    assert [(row["type_k"], row["error"], bool(row[SPEED[tool]])) for row in rows[::2]] == [
        ("q5_1", "-ctk q5_1: not supported", False),
        ("f16", None, True),
    ]


def test_only_an_encoder_is_timed_for_embeddings(model):
    rows = results("bench", model, "-p 2 -n 0 -r 1 -embd 0,1", status=1)
    assert [(row["embeddings"], bool(row["error"])) for row in rows] == [(False, 0), (True, 1)]


@pytest.mark.skipif(SANITIZED, reason="the sanitizers make mlock do nothing")
def test_a_row_says_whether_its_weights_were_locked(model):
    flags = "-p 2 -n 0 -r 1 -lm mmap,mlock,mmap+mlock --prio -1 --json".split()
    done = quern("bench", "-m", model, *flags)
    second = "mmap" if b"--mlock" in done.stderr else "mmap+mlock"
    assert [row["load_mode"] for row in json.loads(done.stdout)] == ["mmap", second]


def test_sequences_may_generate_one_after_another(model):
    flags = "-npp 8 -ntg 4 -npl 3 -r 2 -c 36"
    (together,), (apart,) = (results("batched-bench", model, flags + f) for f in ["", " -tgs"])
    assert "is_tg_separate" not in together and apart["is_tg_separate"] == 1
    assert apart["speed_tg"] == pytest.approx(12 / apart["t_tg"]) and apart["n_kv"] == 36


def test_a_model_that_cannot_be_fetched_spoils_only_its_own_rows(model):
    rows = results("bench", model, SMALL["bench"], "-hf", "a/b", status=1, env=OFFLINE)
    assert [bool(row["error"]) for row in rows] == [0, 0, 1, 1]


@both_tools
@pytest.mark.parametrize("kind", FORMATS)
def test_any_file_name_stays_text(tool, kind, model, tmp_path):
    names = ["a'); DROP TABLE x;--\"b,é|c\\|*<i>&.gguf".encode(), b"line\nbreak\xff.gguf"]
    for name in names:
        shutil.copy(model, tmp_path / os.fsdecode(name))
    rows = results(tool, b",".join(names), SMALL[tool], kind=kind, cwd=tmp_path)
    expected = [name.decode(errors="replace") for name in names]
    if kind == "md":
        assert [row["file"] for row in rows[::2]] == [n.replace("\n", "\ufffd") for n in expected]
        alone = quern(tool, "-m", names[0], *SMALL[tool].split(), cwd=tmp_path).stdout.decode()
        assert f"file: {expected[0]}\n" in re.sub(r"\\(.)", r"\1", alone)
    else:
        assert [row["model_filename"] for row in rows[::2]] == expected


@pytest.mark.parametrize(
    "tool, flags",
    [("bench", f) for f in ["-p 8-4", "-r 0", "-n 4x", "-p 1,,2", "-p -1", "-p 0 -n 0", "-pg 4"]]
    + [("bench", f) for f in ["-pg 1-2,3", "-t -2", "-o xml", "-ctk q4_1", "-fa=2", "-hff a"]]
    + [("bench", f) for f in ["--type Q4_0", "--shape llama-1b --type Q9", "--shape x", "extra"]]
    + [("bench", f) for f in ["--max-regression 5", "--json -o csv", "--plot -", "-hf a/b/c"]]
    + [("bench", f) for f in ["--save-shapes .", "--shape llama-1b --save-shapes ."]]
    + [("bench", "-p 1-1000 -d 1-1000"), ("bench", "--baseline b --max-regression 5x")]
    + [("batched-bench", f) for f in ["-npp 4k", "-npl 0", "-r 0", "-npp 0 -ntg 0", "-ctv x"]],
)
def test_bad_usage(tool, flags, model):
    done = quern(tool, "-m", model, *flags.split(), status=2, env=OFFLINE)
    assert done.stdout == b"" and done.stderr.startswith(f"quern-{tool}: ".encode())


def test_a_row_that_exceeds_the_context_says_so(model):
    flags = "-c 40 -npp 8 -ntg 4 -npl 4,2 -r 1"
    too_big, fits = results("batched-bench", model, flags, status=1)
    assert "48 tokens" in too_big["error"] and "40" in too_big["error"] and fits["speed"] > 0
    rows = results("bench", model, "-c 16 -p 4,9,8 -n 0 -d 8 -r 1", status=1)
    assert [bool(row["error"]) for row in rows] == [0, 1, 0]
    (row,) = results("batched-bench", model, "-npp 16777216 -npl 65536", status=1)
    assert row["n_kv"] == 65536 * (16777216 + 32) and str(row["n_kv"]) in row["error"]


@pytest.mark.parametrize(
    "kind, number", [(kind, signal.SIGINT) for kind in FORMATS] + [("json", signal.SIGTERM)]
)
def test_an_interrupt_inside_one_long_batch_leaves_valid_output(kind, number, model, tmp_path):
    plot = tmp_path / "old.svg"
    plot.write_text("old")
    flags = f"-p 4,1000000 -b 1000000 -n 0 -r 1 -t 1 --isa scalar --progress -o {kind}".split()
    with subprocess.Popen(
        [BUILD / "quern-bench", "-m", model, *flags, "--plot", plot],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        try:
            assert any(b"2/2: prompt run" in line for line in child.stderr)
            child.send_signal(number)
            assert child.wait(60) == -number
        finally:
            child.kill()
        assert len(parse(child.stdout.read(), kind)) == 1
    assert plot.read_text() == "old" and list(tmp_path.iterdir()) == [plot]


@both_tools
def test_a_failed_write_fails(tool, model):
    with open("/dev/full", "wb") as full:
        command = [BUILD / f"quern-{tool}", "-m", model, *SMALL[tool].split()]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1 and b"No space left" in done.stderr


# Baselines


def old_row(model, speed, **fields):
    settings = {"model_filename": f"elsewhere/{model.name}", "n_prompt": 8, "n_gen": 0}
    samples = [0.9 * speed, speed, 1.1 * speed]
    return settings | {"avg_ts": speed, "stddev_ts": 0.1 * speed, "samples_ts": samples} | fields


def against(model, baseline, *more, **options):
    data = baseline if isinstance(baseline, bytes) else json.dumps(baseline).encode()
    flags = "-p 8 -n 0 -r 3 -t 1 --baseline -".split()
    return quern("bench", "-m", model, *flags, "--json", *more, stdin=data, **options)


def test_a_baseline_gives_ratios_and_a_verdict(model):
    done = against(model, [old_row(model, 1e-3)], "--max-regression", "5%")
    (row,) = parse(done.stdout, "json")
    assert row["ratio"] == pytest.approx(row["avg_ts"] / 1e-3) and done.stderr == b""
    assert row["ratio_low"] < row["ratio"] < row["ratio_high"]

    against(model, [old_row(model, 1e12)])
    done = against(model, [old_row(model, 1e12)], "--max-regression", "5", status=3)
    assert b"pp8: 100.0% slower" in done.stderr and parse(done.stdout, "json")


def test_the_likest_and_then_the_fastest_row_is_the_baseline(model):
    (own,) = results("bench", model, "-p 8 -n 0 -r 1 -t 1")
    renamed = own | {"model_filename": "renamed.gguf", "avg_ts": 9}
    unlike = [old_row(model, 50, **{field: 7}) for field in ("n_threads", "n_depth", "n_gen")]
    flash = [old_row(model, speed, flash_attn=i) for i, speed in enumerate([2, 4, 3])]
    for baseline, speed in [([renamed], 9), ([renamed, *unlike, *flash], 4), (unlike, None)]:
        done = against(model, baseline)
        assert parse(done.stdout, "json")[0]["baseline_ts"] == speed
        assert (b"not in the baseline" in done.stderr) == (speed is None)
    assert b"no row could" in against(model, unlike, "--max-regression", "5", status=1).stderr


def test_a_baseline_is_read_however_it_was_saved(model):
    rows = [old_row(model, 1) | {"avg_ts": None}, old_row(model, 2)]
    pretty = json.dumps(rows, indent=2).encode()
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    windows = b"\xef\xbb\xbf" + pretty.replace(b"\n", b"\r\n")
    reals = lines.replace(b'"n_prompt": 8', b'"n_prompt": 8.0')
    for data in [lines, windows, reals, gzip.compress(lines), pretty + b"\n" + pretty]:
        assert parse(against(model, data).stdout, "json")[0]["baseline_ts"] == 2
    for data, why in [
        (b"", b"no results"),
        (pretty[:-1], b"not JSON"),
        (lines + b"| model |", b"line 3"),
        (b"[1]", b"not benchmark results"),
        (pretty.decode().encode("utf-16"), b"UTF-16"),
    ]:
        done = against(model, data, status=1)
        assert why in done.stderr and done.stdout == b""


# Parallel sequences


@pytest.mark.parametrize("shared", [False, True])
def test_batched_rows_add_up(shared, model):
    flags = "-npp 70,0 -ntg 4 -npl 1-5+4 -b 32 -r 3" + " -pps" * shared
    rows = parse(
        quern("batched-bench", "-m", model, *flags.split(), "--output-format", "jsonl").stdout,
        "jsonl",
    )
    assert pick(rows, "pp tg pl") == [(70, 4, 1), (70, 4, 5), (0, 4, 1), (0, 4, 5)]
    for row in rows:
        prompt, gen = row["pp"] * (1 if shared else row["pl"]), 4 * row["pl"]
        assert row["n_kv"] == prompt + gen == row["cache_size"] / CACHE_BYTES
        assert row["t_tg"] == pytest.approx(statistics.mean(row["samples_t_tg"]))
        assert row["t"] == pytest.approx(row["t_pp"] + row["t_tg"])
        assert row["speed_pp"] * row["t_pp"] == pytest.approx(prompt)
        assert row["speed_tg"] * row["t_tg"] == pytest.approx(gen)
        assert row["speed"] * row["t"] == pytest.approx(prompt + gen)
        assert 0 < row["step_p50_ms"] <= row["step_p99_ms"] <= 1e3 * max(row["samples_t_tg"])


def test_batched_columns(model):
    rows = results("batched-bench", model, "-npp 4 -ntg 2 -npl 3 -t 1,2 -ngl 99 -fa on", kind="md")
    assert list(rows[0]) == [*BATCHED_COLUMNS, "P50 ms", "P99 ms", "threads"]
    assert pick(rows, "N_KV threads") == [("18", "1"), ("18", "2")]


# Plots


def plotted(tool, models, flags, path, **options):
    quern(tool, "-m", models, *flags.split(), "--plot", path, **options)
    svg = ElementTree.parse(path).getroot()
    assert not re.search(r"\b(nan|inf)\b", path.read_text())
    errors = [p for p in svg.iter(SVG + "path") if "error" in p.get("class", "")]
    return svg, [text.text for text in svg.iter(SVG + "text")], len(errors)


def test_a_sweep_is_drawn_as_lines_and_a_single_setting_as_bars(model, tmp_path):
    odd = shutil.copy(model, tmp_path / "<a>&'b'.gguf")
    plain = shutil.copy(model, tmp_path)
    flags = "-p 4 -n 2 -d 0,8,16 -r 3"
    svg, texts, errors = plotted(
        "bench", f"{plain},{odd},{tmp_path}/gone", flags, tmp_path / "a.svg", status=1
    )
    assert [len(line.get("points").split()) for line in svg.iter(SVG + "polyline")] == [3] * 4
    assert errors == 12
    assert {"<a>&'b'.gguf", "tiny.gguf", "tokens already in the context"} <= set(texts)

    svg, texts, errors = plotted("bench", model, "-p 4 -n 2 -r 3", tmp_path / "a.svg")
    assert errors == 2 and svg.find(f".//{SVG}polyline") is None

    svg, texts, errors = plotted("batched-bench", model, "-npp 4 -ntg 3", tmp_path / "a.svg")
    assert errors == 8 and {"sequences", "median", "99th percentile"} <= set(texts)


@both_tools
def test_a_plot_never_replaces_an_input_and_is_checked_first(tool, model, tmp_path):
    before = model.read_bytes()
    (tmp_path / "link.svg").symlink_to(model)
    for path in [model, tmp_path / "link.svg", tmp_path / "absent" / "a.svg"]:
        assert quern(tool, "-m", model, "--plot", path, status=1).stdout == b""
    assert model.read_bytes() == before


def test_a_cache_larger_than_memory_spoils_only_its_own_row(model):
    sweep = "-npp 1,500000 -ntg 1 -npl 4096 -r 1"
    fits, too_large = results("batched-bench", model, sweep, status=1)
    assert not fits["error"] and "MiB are free" in too_large["error"]


def test_no_threads_means_the_default(model):
    rows = results("bench", model, "-p 1 -n 0 -r 1 -t 0,-1")
    (usual,) = json.loads(quern("bench", "-m", model, "-p1", "-n0", "-r1", "--json").stdout)
    assert [row["n_threads"] for row in rows] == [usual["n_threads"]] * 2
