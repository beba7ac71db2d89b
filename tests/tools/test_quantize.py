"""quern-quantize as a user meets it. These tests need no oracle."""

import gzip
import json
import os
import resource
import signal
import subprocess

import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import BUILD, missing, quern
from quant_files import (
    MIXED_ROWS,
    WRITABLE,
    Tensor,
    dequantized,
    planned,
    random_means,
    read_gguf,
    tiny_llama,
    write_gguf,
    write_imatrix,
)

UP = "blk.0.ffn_up.weight"


def noise(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("f4")


@pytest.fixture
def model(tmp_path):
    return tiny_llama(tmp_path / "in.gguf")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def guarded(tmp_path):
    """An existing output. After the test it must be intact, with nothing new beside it."""
    path = tmp_path / "outputs" / "old.gguf"
    path.parent.mkdir()
    path.write_bytes(b"precious")
    yield path
    assert path.read_bytes() == b"precious"
    assert list(path.parent.iterdir()) == [path]


def failure(*args, status=1, **options):
    done = quern("quantize", *args, status=status, **options)
    assert done.stdout == b""
    return done.stderr.decode()


def types_in(path):
    return {name: tensor.type for name, tensor in read_gguf(path)[1].items()}


def test_a_run_is_summed_up_on_stdout_alone(model, out):
    done = quern("quantize", model, out, "Q4_K_M")
    assert done.stderr == b""
    heading, *rows, summary = done.stdout.decode().splitlines()
    assert heading.split() == ["tensor", "from", "to", "MiB", "error"]
    assert {row.split()[0]: row.split()[2] for row in rows} == types_in(out)
    assert summary.startswith(f"{out}: Q4_K_M, {out.stat().st_size / 2**20:.2f} MiB")
    keys, tensors = read_gguf(out)
    old_keys, old_tensors = read_gguf(model)
    assert keys == {**old_keys, "general.file_type": 15, "general.quantization_version": 2}
    assert list(tensors) == list(old_tensors)
    assert tensors["output_norm.weight"] == old_tensors["output_norm.weight"]
    assert quern("quantize", "-q", model, out, "Q4_K_M").stdout == b""


def test_a_dry_run_predicts_the_file_and_writes_nothing(model, out):
    dry = json.loads(quern("quantize", model, out, "Q5_K_M", "--dry-run", "--json").stdout)
    assert UP.encode() in quern("quantize", model, "Q5_K_M", "--dry-run").stdout
    assert list(model.parent.iterdir()) == [model]
    real = json.loads(quern("quantize", model, out, "Q5_K_M", "--json").stdout)
    assert real == {**dry, "dry_run": False}
    assert real["size"] == out.stat().st_size
    assert {t["name"]: t["type"] for t in real["tensors"]} == types_in(out)


@pytest.mark.parametrize("preset", ["Q4_K_M", "Q5_0", "BF16", "IQ3_S"])
def test_bytes_and_errors_do_not_depend_on_threads(tmp_path, out, preset):
    tensors = {UP: noise(300, 512), "a.weight": noise(3, 5, 288), "b.weight": noise(2, 140032)}
    source = write_gguf(tmp_path / "in.gguf", {}, tensors)
    imatrix = write_imatrix(tmp_path / "m.gguf", random_means(source))
    results = set()
    for threads in (1, 2, 7):
        done = quern("quantize", source, out, preset, threads, "--json", "--imatrix", imatrix)
        results.add((done.stdout, out.read_bytes()))
    assert len(results) == 1


def test_reported_errors_are_those_of_the_file(tmp_path, out):
    """Rows and experts end in the middle of pieces, and each expert has its own importance."""
    weights = {UP: noise(3, 70, 768), "blk.0.a.weight": noise(9, 288), "b.weight": noise(3, 100)}
    source = write_gguf(tmp_path / "in.gguf", {}, weights | {"b.bias": noise(3)})
    means = random_means(source)
    imatrix = write_imatrix(tmp_path / "m.gguf", means)
    report = quern("quantize", source, out, "Q3_K_S", "--json", "--imatrix", imatrix).stdout
    rows, stored = {t["name"]: t for t in json.loads(report)["tensors"]}, dequantized(out)
    for name, x in weights.items():
        squares = np.square([stored[name] - x, x], dtype="f8")
        assert rows[name]["error"] == pytest.approx((squares[0].sum() / squares[1].sum()) ** 0.5)
        if name in means:
            errors, norm = (squares * means[name][..., None, :]).reshape(2, -1).sum(1)
            assert rows[name]["weighted_error"] == pytest.approx((errors / norm) ** 0.5)
            assert rows[name]["weighted_error"] < 0.9 * rows[name]["error"]
    assert rows["b.weight"]["weighted_error"] is None and rows["b.bias"]["error"] == 0


def test_rows_keep_their_places_across_pieces_and_batches(tmp_path, out):
    counting = np.arange(9_000_000, dtype="f4")
    tensors = {f"{i}.weight": noise(2, i + 1) for i in range(600)}
    tensors |= {"tall.weight": counting.reshape(-1, 1000), "wide.weight": counting.reshape(2, -1)}
    quern("quantize", write_gguf(tmp_path / "in.gguf", {}, tensors), out, "F32", 3)
    for name, tensor in read_gguf(out)[1].items():
        assert tensor.data == tensors[name].tobytes(), name


@pytest.mark.parametrize(
    ("length", "preset", "wanted", "stored"),
    [
        (288, "Q4_K_S", "q4_K", "q5_0"),
        (288, "Q5_K_S", "q5_K", "q5_1"),
        (288, "Q6_K", "q6_K", "q8_0"),
        (288, "Q3_K_S", "q3_K", "q4_0"),
        (288, "IQ3_S", "iq3_s", "iq4_nl"),
        (288, "IQ1_S", "iq1_s", "iq4_nl"),
        (320, "Q1_0", "q1_0", "q4_0"),
        (288, "NVFP4", "nvfp4", "q4_0"),
        (100, "IQ4_XS", "iq4_xs", "f16"),
        (100, "Q4_K_S", "q4_K", "f16"),
        (100, "Q8_0", "q8_0", "f16"),
        (1, "Q4_0", "q4_0", "f16"),
    ],
)
def test_odd_rows_fall_back_and_say_so(tmp_path, out, length, preset, wanted, stored):
    weights = noise(7, length)
    source = write_gguf(tmp_path / "in.gguf", {}, {UP: weights})
    said = f"1 tensor fell back from {wanted} to {stored}".encode()
    assert said in quern("quantize", source, out, preset).stdout
    assert said in quern("quantize", source, "-", preset).stderr
    (tensor,) = json.loads(quern("quantize", source, out, preset, "--json").stdout)["tensors"]
    assert (tensor["fallback_from"], tensor["type"]) == (wanted, stored)
    assert np.abs(dequantized(out)[UP] - weights).max() < 0.4


@pytest.mark.parametrize("preset", WRITABLE)
def test_zero_blocks_stay_zero_and_zero_importance_is_harmless(tmp_path, out, preset):
    weights = np.zeros((2, 3, 256), "f4")
    weights[:, 1] = noise(256)
    weights[:, 1, 32:64] = 0
    source = write_gguf(tmp_path / "in.gguf", {}, {UP: weights})
    imatrix = write_imatrix(tmp_path / "m.gguf", {UP: [np.zeros(256), np.arange(256) < 128]})
    quern("quantize", source, out, preset, "--imatrix", imatrix)
    result = dequantized(out)[UP]
    assert not result[:, ::2].any()
    lacks_zero = "IQ" in preset or preset == "Q1_0"
    assert lacks_zero or not result[weights == 0].any()
    most = {"TQ1_0": 0.25, "TQ2_0": 0.25, "IQ1_M": 0.25, "IQ1_S": 0.25, "Q1_0": 0.5}.get(
        preset, 0.2
    )
    assert np.square(result - weights).sum() < most * np.square(weights).sum()


@pytest.mark.parametrize(
    ("value", "preset", "why"),
    [
        (np.nan, "Q4_K_M", "is NaN"),
        (np.nan, "COPY", "is NaN"),
        (-np.inf, "BF16", "is infinite"),
        (65520, "F16", "is 65520, too large for f16"),
        (-1e9, "Q8_0", "is -1e+09, too large for q8_0"),
        (3.4e38, "BF16", "is 3.4e+38, too large for bf16"),
    ],
)
def test_the_first_bad_weight_is_named(tmp_path, guarded, value, preset, why):
    weights = noise(1200, 256)
    weights[700, 9] = weights[1199, 0] = value
    source = write_gguf(tmp_path / "in.gguf", {}, {"a.weight": noise(2, 256), UP: weights})
    said = failure(source, guarded, preset, 4)
    assert f"{source}: tensor {UP}: the weight at row 700, column 9 {why}" in said


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_input_is_never_the_output(model, out, link):
    before = model.read_bytes()
    if link:
        link(model, out)
    assert "input" in failure(model, out if link else model, "Q4_0", status=2)
    assert model.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *[(f"out {name}", "needs an importance matrix") for name in ["IQ1_S", "IQ1_M"]],
        ("out --recipe unweighted.json", "needs an importance matrix"),
        ("in.gguf Q4_0", "same file as an input"),
        ("missing/out Q4_0", "No such file"),
        ("missing/out Q4_0 --keep-split", "No such file"),
        (". Q4_0", "Is a directory"),
        ("out Q4_0 --save-recipe out", "OUT too"),
        ("- Q4_0 --json", "standard output"),
        ("out Q8_0", "File too large"),
    ],
)
def test_a_dry_run_refuses_what_the_real_one_would(model, arguments, cause):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    recipe = {"recipe_version": 1, "tensors": planned(model, "Q4_0") | {UP: "iq1_s"}}
    (model.parent / "unweighted.json").write_text(json.dumps(recipe))
    options = {"cwd": model.parent, "status": None, "preexec_fn": limit}
    real = quern("quantize", model, *arguments.split(), **options)
    assert real.returncode and cause in real.stderr.decode()
    for flags in (["--dry-run"], ["--dry-run", "--no-errors"]):
        dry = quern("quantize", model, *arguments.split(), *flags, **options)
        assert (dry.returncode, dry.stdout, dry.stderr) == (real.returncode, b"", real.stderr)
    assert len(list(model.parent.iterdir())) == 2


def test_a_recipe_that_cannot_be_saved_leaves_the_old_output(model, out):
    out.write_bytes(b"old")
    assert "No space" in failure(model, out, "Q4_0", "--save-recipe", "/dev/full")
    assert out.read_bytes() == b"old"
    assert not quern("quantize", model, out / "in", "Q4_0", "--save-recipe", "-", status=1).stdout


def test_a_missing_folder_is_reported_before_the_work(tmp_path):
    source = write_gguf(tmp_path / "in.gguf", {}, {UP: np.full((2, 32), np.nan, "f4")})
    assert "No such file or directory" in failure(source, tmp_path / "no" / "out.gguf", "Q4_0")


def test_a_size_limit_leaves_the_old_output(model, guarded):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "File too large" in failure(model, guarded, "Q8_0", preexec_fn=limit)


def test_a_full_disk_is_named(model):
    with open("/dev/full", "wb") as full:
        command = [BUILD / "quern-quantize", model, "-", "Q8_0"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1
    assert b"No space left" in done.stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_midway_leaves_the_old_output(tmp_path, guarded, how):
    source = write_gguf(tmp_path / "in.gguf", {}, {UP: Tensor("f16", (1 << 14, 1 << 14), b"")})

    def written():
        with open(f"/proc/{process.pid}/io") as counters:
            return int(dict(line.split(":") for line in counters)["wchar"])

    with subprocess.Popen(
        [BUILD / "quern-quantize", source, guarded, "Q8_0", "1"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and written() < 1 << 20:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.01)
        process.send_signal(how)
    assert process.returncode == -how


def test_options_choose_types_even_after_the_operands(model):
    def chosen(*options):
        types = planned(model, "Q4_K_M", *options)
        return [types[name] for name in ("token_embd.weight", "output.weight", UP)]

    assert chosen() == ["q4_K", "q6_K", "q4_K"]
    assert chosen("--pure") == ["q4_K", "q4_K", "q4_K"]
    assert chosen("--leave-output-tensor") == ["q4_K", "f32", "q4_K"]
    assert chosen("--output-tensor-type", "Q8_0") == ["q4_K", "q8_0", "q4_K"]
    assert chosen("--token-embedding-type=bf16") == ["bf16", "q6_K", "q4_K"]
    patterns = ["--tensor-type", r"\.0\.ffn_(up|gate)=q5_1", "--tensor-type", "up|embd=f16"]
    assert chosen(*patterns) == ["f16", "q6_K", "q5_1"]
    assert planned(model, "COPY", *patterns)["blk.1.ffn_up.weight"] == "f16"
    assert planned(model, "COPY", *patterns)["blk.1.ffn_down.weight"] == "f32"


def test_leaving_an_output_that_is_tied_gets_a_warning(model, out, tmp_path):
    tied = write_gguf(tmp_path / "tied.gguf", {}, {"token_embd.weight": noise(2, 256)})
    assert (
        b"no output.weight" in quern("quantize", tied, out, "Q4_0", "--leave-output-tensor").stderr
    )
    assert quern("quantize", model, out, "Q4_0", "--leave-output-tensor").stderr == b""


@pytest.mark.parametrize(
    ("names", "arguments", "said"),
    [
        ("token_embd", "Q4_0 --token-embedding-type f16 --output-tensor-type q8_0", "--output-t"),
        ("token_embd", "Q4_0 --token-embedding-type f16 --output-tensor-type f16", None),
        ("token_embd", "Q4_0 --output-tensor-type q8_0", None),
        ("token_embd", "Q4_0 --output-tensor-type q8_0 --tensor-type embd=f16", "--output-t"),
        ("blk.0.up", "Q4_0 --output-tensor-type q8_0", "no output.weight"),
        ("output", "Q4_0 --token-embedding-type q8_0", "no token_embd.weight"),
        ("output", "Q4_0 --leave-output-tensor --tensor-type output=q8_0", "'output': no effect"),
        ("blk.0.up", "Q4_0 --tensor-type blk=f16 --tensor-type up=q8_0", "'up': no effect"),
        ("blk.0.up output", "Q4_0 --tensor-type up=f16 --tensor-type .=q8_0", None),
        ("blk.0.up", "F16 --imatrix m.gguf", "--imatrix: no effect"),
        ("blk.0.up output", "Q4_0 --imatrix m.gguf --include-weights output", "--imatrix: no"),
        ("blk.0.up", "Q4_0 --imatrix m.gguf", None),
        ("blk.0.up output_norm", "--recipe r.json", "output_norm.weight is never quantized"),
    ],
)
def test_an_option_that_decides_nothing_is_named(names, arguments, said, tmp_path):
    write_gguf(tmp_path / "in", {}, {f"{name}.weight": noise(2, 256) for name in names.split()})
    write_imatrix(tmp_path / "m.gguf", {"blk.0.up.weight": np.ones(256)})
    types = {f"{name}.weight": "q8_0" for name in names.split()}
    (tmp_path / "r.json").write_text(json.dumps({"recipe_version": 1, "tensors": types}))
    warnings = quern("quantize", "in", "out", *arguments.split(), cwd=tmp_path).stderr.decode()
    assert said in warnings if said else warnings == ""


def test_overrides_come_from_a_file(model, tmp_path):
    listing = tmp_path / "types.txt"
    listing.write_bytes(b"\xef\xbb\xbfffn_up=q5_1\r\n\r\nffn_down=q2_k  attn=iq4_xs\r\n")
    flags = ["--tensor-type=0.ffn_down=f16", "--tensor-type=ffn_up=q5_1"]
    flags += ["--tensor-type=ffn_down=q2_k", "--tensor-type=attn=iq4_xs"]
    expected = planned(model, "Q8_0", *flags)
    assert planned(model, "Q8_0", "--tensor-type-file", listing, flags[0]) == expected


# Importance


def test_both_imatrix_formats_give_one_file(model, tmp_path):
    files = []
    for name in ("m.gguf", "m.dat"):
        imatrix = write_imatrix(tmp_path / name, random_means(model))
        quern("quantize", model, tmp_path / "out", "Q2_K", "--imatrix", imatrix)
        keys, tensors = read_gguf(tmp_path / "out")
        assert (keys["quantize.imatrix.file"], keys["quantize.imatrix.dataset"]) == (name, "text")
        assert keys["quantize.imatrix.entries_count"] == 14
        files.append(tensors)
    assert files[0] == files[1]


def test_importance_can_be_limited_to_some_tensors(model, tmp_path):
    imatrix = write_imatrix(tmp_path / "m.gguf", random_means(model))

    def weighted(*flags):
        done = quern("quantize", model, "Q4_0", "--dry-run", "--json", "--imatrix", imatrix, *flags)
        return [t["name"] for t in json.loads(done.stdout)["tensors"] if t["weighted_error"]]

    assert weighted("--include-weights", "0.ffn_up") == [UP]
    assert len(weighted("--exclude-weights", "attn", "--exclude-weights", "blk.1.")) == 3
    assert "atn" in failure(model, "Q4_0", "--imatrix", imatrix, "--exclude-weights=atn", status=2)


@pytest.mark.parametrize("name", ["m.gguf", "m.dat"])
@pytest.mark.parametrize(
    ("entry", "said"),
    [
        (None, f"lacks tensor {UP}"),
        (np.ones(128), f"has 128 values for tensor {UP}, which needs 256"),
        (np.full(256, np.nan), f"entry {UP}: value 0 is nan"),
        (-np.ones(256), f"entry {UP}: value 0 is -"),
    ],
)
def test_a_faulty_imatrix_is_reported_before_the_work(tmp_path, guarded, name, entry, said):
    tensors = {"blk.0.a.weight": np.full((2, 256), np.nan, "f4"), UP: noise(2, 256)}
    source = write_gguf(tmp_path / "in.gguf", {}, tensors)
    means = {"blk.0.a.weight": np.ones(256)} | ({} if entry is None else {UP: entry})
    imatrix = write_imatrix(tmp_path / name, means)
    assert f"{imatrix}: {said}" in failure(source, guarded, "Q4_0", "--imatrix", imatrix)


def test_a_tensor_that_the_imatrix_lacks_can_be_excluded(model, tmp_path):
    means = random_means(model)
    del means[UP]
    imatrix = write_imatrix(tmp_path / "m.gguf", means)
    assert planned(model, "Q4_0", "--imatrix", imatrix, "--exclude-weights", UP)[UP] == "q4_0"


# Recipes


def test_a_recipe_replays_from_its_file_or_from_the_model(model, out, tmp_path):
    recipe, again = tmp_path / "recipe.json", tmp_path / "again.gguf"
    choices = ["Q3_K_M", "--tensor-type", "0.ffn_up=mxfp4", "--leave-output-tensor"]
    quern("quantize", model, out, *choices, "--save-recipe", recipe)
    saved = json.loads(recipe.read_text())
    assert (saved["recipe_version"], saved["preset"]) == (1, "Q3_K_M")
    assert saved["tensors"] == {n: t for n, t in types_in(out).items() if "norm" not in n}
    printed = quern("quantize", model, *choices, "--dry-run", "--save-recipe", "-").stdout
    assert printed == recipe.read_bytes()
    recipe.write_bytes(b"\xef\xbb\xbf" + printed.replace(b"\n", b"\r\n"))
    for given in (recipe, out):
        quern("quantize", "--recipe", given, model, again, 2)
        assert again.read_bytes() == out.read_bytes()
    for given, data in [("-", printed), ("/dev/stdin", gzip.compress(printed))]:
        again.unlink()
        quern("quantize", "--recipe", given, model, again, stdin=data)
        assert again.read_bytes() == out.read_bytes()
    assert planned(model, "--recipe", out, "--tensor-type", "up=q8_0")[UP] == "q8_0"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"recipe_version": 2}, "recipe_version is 2"),
        ({"recipe_version": None}, "is not a recipe"),
        ({"preset": "Q9"}, "there is no preset 'Q9'"),
        ({"tensors": []}, "'tensors' is not an object"),
        ({"tensors": {UP: "q9"}}, f"tensor {UP}: there is no type 'q9'"),
        ({"tensors": {}}, f"has no type for tensor {UP}"),
    ],
)
def test_a_faulty_recipe_is_named(tmp_path, guarded, change, said):
    source = write_gguf(tmp_path / "in.gguf", {}, {UP: noise(2, 256)})
    recipe = tmp_path / "recipe.json"
    recipe.write_text(json.dumps({"recipe_version": 1, "tensors": {UP: "q4_0"}} | change))
    assert f"{recipe}: {said}" in failure("--recipe", recipe, source, guarded)


def test_a_recipe_for_a_larger_model_gets_a_warning(model, out, tmp_path):
    small = write_gguf(tmp_path / "small.gguf", {}, {UP: noise(2, 256)})
    assert (
        b"15 tensors that the model lacks"
        in quern("quantize", "--recipe", model, small, out).stderr
    )


def test_no_output_replaces_an_input_or_the_other_output(model, out, tmp_path):
    imatrix = write_imatrix(tmp_path / "m.gguf", random_means(model))
    recipe, listing = tmp_path / "recipe.json", tmp_path / "types.txt"
    planned(model, "Q8_0", "--save-recipe", recipe)
    listing.write_text("up=q4_0")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    flags = ["--imatrix", imatrix, "--recipe", recipe, "--tensor-type-file", listing, model]
    for path in before:
        assert "input" in failure(*flags, path, status=2)
        assert "input" in failure(*flags, out, "--save-recipe", path, status=2)
    assert "OUT too" in failure(*flags, out, "--save-recipe", f"{tmp_path}/./{out.name}", status=2)
    assert "No such file" in failure(*flags, out, "--save-recipe", tmp_path / "no" / "recipe")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_requantizing_must_be_asked_for(model, out, tmp_path):
    quern("quantize", model, out, "Q8_0")
    again = tmp_path / "again.gguf"
    assert "--allow-requantize" in failure(out, again, "Q4_0")
    quern("quantize", out, again, "Q8_0")
    assert again.read_bytes() == out.read_bytes()
    quern("quantize", out, again, "Q4_0", "--allow-requantize")
    assert types_in(again)[UP] == "q4_0"


def test_keys_are_overridden(model, out):
    values = {"a": "int:7", "b": "int:-7", "c": "int:5000000000", "d": "float:0.5"}
    values |= {"e": "bool:true", "f": "str:x=y:é", "general.alignment": "int:4096"}
    flags = [f"--override-kv={key}={value}" for key, value in values.items()]
    quern("quantize", model, out, "F32", *flags)
    keys = read_gguf(out)[0]
    assert [keys[key] for key in values] == [7, -7, 5000000000, 0.5, True, "x=y:é", 4096]
    assert all(np.array_equal(x, dequantized(out)[name]) for name, x in dequantized(model).items())


def test_shards_are_kept_on_request(model, out, tmp_path):
    quern("quantize", model, tmp_path / "whole.gguf", "Q4_K_M")
    keys, tensors = read_gguf(model)
    parts = [list(tensors)[:5], list(tensors)[5:]]
    for number, names in enumerate(parts):
        split = {"split.no": ("u16", number), "split.count": ("u16", 2)}
        split["split.tensors.count"] = ("i32", len(tensors))
        shard = tmp_path / f"part-0000{number + 1}-of-00002.gguf"
        write_gguf(shard, split if number else keys | split, {n: tensors[n] for n in names})

    quern("quantize", shard, out, "Q4_K_M")
    assert out.read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    quern("quantize", shard, out, "Q4_K_M", "--keep-split")
    whole = read_gguf(out)[1]
    for number, names in enumerate(parts):
        shard = tmp_path / f"out-0000{number + 1}-of-00002.gguf"
        assert read_gguf(shard)[1] == {name: whole[name] for name in names}


@pytest.mark.parametrize("operands", [["q4_k"], ["15", "2"], ["Q4_K_M", "0"]])
def test_the_output_has_a_default_name(model, operands):
    quern("quantize", model, *operands)
    assert read_gguf(model.parent / "ggml-model-Q4_K_M.gguf")[0]["general.file_type"] == 15


def test_mixed_rows_fall_back_one_tensor_at_a_time(tmp_path):
    types = planned(tiny_llama(tmp_path / "in.gguf", **MIXED_ROWS), "Q4_K_M")
    assert (types[UP], types["blk.0.ffn_down.weight"]) == ("q5_0", "q4_K")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("Q4_KM", "Q4_KM"),
        ("Q4_KM 8", "Q4_KM"),
        ("out.gguf", "out.gguf: TYPE must follow"),
        ("IQ1_M", "--imatrix"),
        ("Q4_0 4x", "4x"),
        ("Q4_0 2 -t 3", "--threads"),
        ("out.gguf Q4_0 2 extra", "extra"),
        ("Q4_0 --include-weights up", "--imatrix"),
        ("Q4_0 --imatrix m --include-weights up --exclude-weights down", "only one"),
        ("out.gguf Q4_0 --recipe r.json", "--save-recipe"),
        ("out.gguf --recipe r.json --pure", "--pure"),
        ("COPY --pure", "--pure"),
        ("Q4_0 -o out.gguf", "-o: not supported"),
        ("Q4_0 --leave-output-tensor --output-tensor-type q8_0", "only one"),
        ("--recipe r.json", "IN OUT"),
        ("- Q4_0 --save-recipe -", "--save-recipe"),
        ("Q4_0 --tensor-type attn", "REGEX=TYPE"),
        ("Q4_0 --tensor-type attn=i8", "i8"),
        ("Q4_0 --tensor-type atn=q8_0", "atn"),
        ("Q4_0 --tensor-type norm=q8_0", "norm"),
        ("Q4_0 --tensor-type (=q8_0", "parenthesis"),
        ("Q4_0 --output-tensor-type q9", "q9"),
        ("Q4_0 --override-kv a=int:1x", "1x"),
        ("Q4_0 --override-kv a=u8:1", "u8:1"),
        ("Q4_0 --override-kv split.count=int:1", "split.count"),
        ("Q4_0 --override-kv general.alignment=int:3", "general.alignment"),
        ("- Q4_0 --json", "--json"),
        ("Q4_0 --calibrate text --state -", "named file"),
        ("out.gguf Q4_0 --calibrate text --state ./out.gguf", "OUT too"),
        ("Q4_0 --calibrate text --state kept --save-recipe kept", "--save-recipe"),
    ],
)
def test_bad_usage_is_named(model, arguments, named):
    assert named in failure(model, *arguments.split(), status=2, cwd=model.parent)
    assert list(model.parent.iterdir()) == [model]


def test_a_dry_run_gives_no_errors_for_weights_that_it_did_not_calibrate(tmp_path):
    if "QN_HAVE_OPENBLAS 1" not in (BUILD / "config.h").read_text():
        missing("a build with OpenBLAS")
    flags = ["--calibrate", "-", "-c", 16, "--dry-run", "--json"]
    done = quern(
        "quantize", *flags, Checkpoint("llama").save(tmp_path / "in"), "Q4_0", stdin=b"mill " * 64
    )
    tensors = json.loads(done.stdout)["tensors"]
    assert {t["error"] for t in tensors} == {None} and "q4_0" in {t["type"] for t in tensors}


def test_the_input_can_be_given_by_flag(tmp_path):
    source, by_operand, by_flag = (tmp_path / name for name in ("in.gguf", "a.gguf", "b.gguf"))
    tiny_llama(source)
    quern("quantize", source, by_operand, "Q8_0")
    quern("quantize", "-m", source, by_flag, "Q8_0")
    assert by_flag.read_bytes() == by_operand.read_bytes()
    quern("quantize", "-m", source, source, by_flag, "Q8_0", 2, status=2)
    done = quern("quantize", "-hf", "a/b", "Q8_0", status=2, env={"HF_HUB_OFFLINE": "1"})
    assert b"give OUT" in done.stderr
