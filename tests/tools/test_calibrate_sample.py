"""A model writes its own text for --calibrate, and a user's text is blended with it."""

import re
import resource
import shutil
import struct
import zlib

import calibrating
import gguf_file
import numpy as np
import pytest
from calibrating import Bench, gentle, words
from checkpoint import END
from conftest import ROOT, SANITIZED, quern
from encoder import Encoder
from families import families_for
from family import CALIBRATION

# Shared fixtures
built_with_openblas = calibrating.built_with_openblas
bench = calibrating.bench

RELEASED = ROOT / "tests/released"
SMALL = ["-t", 1, "-c", 64, "--chunks", 6]
ONE_MATRIX = ["COPY", "--tensor-type", "blk.0.attn_q=q4_0"]
TOKENS_KEY = 2**32 - 1
LINES = "{% for m in messages %}" + END + "[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"


def sample(model, *args, text=None):
    flags = [*SMALL, "--dry-run", "--save-sample", "-", "--calibrate", *[text] * bool(text)]
    return quern("quantize", *flags, model, "Q8_0", *args).stdout.decode()


def chunks(model, state, *args, length=64, **options):
    """The tokens of a sample, which are the first record of its state."""
    sample(model, "--state", state, "-c", length, *args, **options)
    key, size, _ = struct.unpack_from("<3Q", state.read_bytes(), 32)
    assert key == TOKENS_KEY
    return np.frombuffer(state.read_bytes(), "<i4", size // 4, 56).reshape(-1, length).tolist()


def n_fitted(*args):
    return quern("quantize", "-v", *args).stderr.count(b"of the error")


def test_with_no_text_it_gains_on_a_text_that_it_never_saw(bench, tmp_path):
    ours, plain = tmp_path / "ours.gguf", bench.plain(tmp_path / "plain.gguf", "Q4_0")
    flags = [*SMALL, "--chunks", 16, "--calibrate"]
    assert quern("quantize", *flags, bench.model, ours, "Q4_0").stderr == b""
    assert gguf_file.read(ours)[0]["quantize.calibration.chunks_count"] == ("u32", 16)
    calibrated, rounded = bench.divergences(ours, plain)
    assert calibrated < 0.8 * rounded


def test_text_may_be_left_out_wherever_the_flag_stands(bench, tmp_path):
    def made(*args):
        quern("quantize", *SMALL, *args, *ONE_MATRIX[1:])
        return out.read_bytes()

    model, out, flag = bench.model, tmp_path / "out.gguf", "--calibrate"
    first = made(flag, model, out, "COPY")
    assert made(model, flag, out, "COPY") == made(model, out, flag, "COPY") == first
    assert made(model, out, "COPY", flag) == made(flag, bench.checkpoint, out, "COPY", 1) == first
    assert made(flag, bench.text, model, out, "COPY") != first
    quern("quantize", *SMALL, "--dry-run", model, "Q4_0", flag)
    for typo, *operands in [("tect", model, out), ("tect", model), ("folder/", tmp_path / "new")]:
        said = quern("quantize", flag, typo, *operands, "Q4_0", status=1, cwd=tmp_path).stderr
        assert f"{typo}: No such file" in said.decode()
    quern("quantize", flag, "", model, out, "Q4_0", status=1)
    pointer = shutil.copy(bench.text, tmp_path / "pointer.gguf")
    assert b"pointer.gguf" in quern("quantize", flag, pointer, model, "Q4_0", status=1).stderr


def test_a_chunk_depends_on_the_seed_and_not_on_the_threads_or_the_count(bench, tmp_path):
    few = chunks(bench.model, tmp_path / "a")
    many = chunks(bench.model, tmp_path / "b", "--chunks", 20, "-t", 3)
    assert len(many) == 20 and many[:5] == few[:5] and many[-1] == few[-1]
    assert len(set(map(tuple, many + chunks(bench.model, tmp_path / "c", "-s", 1)))) == 26


def test_a_text_gives_its_share_evenly_and_none_of_the_last_chunks(bench, tmp_path):
    def places(*args, text=bench.text):
        blend = chunks(bench.model, tmp_path / "state", "--chunks", 12, *args, text=text)
        kept = [chunk for chunk in blend if chunk in own]
        assert kept == own[: len(kept) - 1] + own[-1:] and len(blend) == 12
        return [i for i, chunk in enumerate(blend) if chunk not in own]

    own = chunks(bench.model, tmp_path / "own", "--chunks", 12)
    assert places() == [2, 5, 8, 10]
    assert places("--text-share", 0.99) == list(range(11))
    (tmp_path / "short").write_text(words(20, 3))
    assert places(text=tmp_path / "short") == [10]

    alone = sample(bench.model, "--text-share", 1, "--chunks", 999, text=bench.text)
    assert len(alone) > 1000 and bench.text.read_text().startswith(alone.replace("\n\n", ""))


def test_a_large_count_asks_for_all_of_a_text_and_no_endless_sample(bench, tmp_path):
    out = tmp_path / "out.gguf"
    flags = ["--calibrate", bench.text, "-c", 64, "--dry-run", "--json", bench.model, out, "Q4_0"]
    assert quern("quantize", *flags, "--chunks", 1 << 20).stdout == quern("quantize", *flags).stdout


def test_the_sample_has_every_kind_and_the_last_chunk_other_openers(tmp_path):
    model = gentle(max_position_embeddings=512, num_hidden_layers=1)
    model.tokenizer_config["chat_template"] = "{{ strftime_now('%Y') }}" + LINES
    text = sample(model.save(tmp_path), "-c", 512, "--chunks", 4)
    body, held = text.split(f"{END}[user]Outline a")
    assert f"2025{END}[user]Can you explain" in body and "[system]" in body
    for opener in ["The film opens", "def find_duplicates(", "Lemma 4.", "他推开门"]:
        assert opener in body and opener not in held
    for opener in ["The earliest written", "object WordCount", "A loan of", "Селото се"]:
        assert opener in held and opener not in body
    (tmp_path / "text").write_text(text)
    flags = ["-t", 1, "-c", 64, "--chunks", 2, "--parse-special", "-o", tmp_path / "imatrix.gguf"]
    quern("imatrix", "-m", tmp_path, "-f", tmp_path / "text", *flags)


def test_each_chunk_starts_with_the_bos_that_a_model_wants(tmp_path):
    keys, tensors = gguf_file.read(RELEASED / "0.1.0/llama.gguf")
    keys = {name: x for name, x in keys.items() if not name.startswith("tokenizer.quern.")}
    keys["tokenizer.ggml.add_bos_token"] = "bool", True
    model = gguf_file.write(tmp_path / "bos.gguf", keys, tensors)
    bos = keys["tokenizer.ggml.bos_token_id"][1]
    assert [chunk[0] for chunk in chunks(model, tmp_path / "state")] == [bos] * 6
    assert sample(model).count(END) == 5  # a reader adds the first


def test_what_a_template_refuses_is_done_without(tmp_path):
    def written(template):
        model.tokenizer_config["chat_template"] = template
        return sample(model.save(tmp_path), "-c", 128)

    model = gentle()
    text = written("{{ raise_exception('no') if messages[0].role == 'system' }}" + LINES)
    assert text.count("[assistant]") >= 4 and "[system]" not in text
    assert written("{{ raise_exception('no') }}") == written("{% broken") == written(None)


@pytest.mark.parametrize("token", [0, 70], ids=["ends", "loops"])
def test_a_model_that_only_ends_or_loops_gets_new_openers(token, tmp_path):
    model = gentle("gpt2", n_layer=1, n_positions=256)
    model.tensors["transformer.wte.weight"][token] = 1
    model.tensors["transformer.ln_f.bias"][:] = 1
    tokens = sum(chunks(model.save(tmp_path / "m"), tmp_path / "state", length=256), [])
    longest = max(map(len, re.findall("1*", "".join(str(int(t == token)) for t in tokens))))
    assert longest == (17 if token else 0) and len(set(tokens)) > 60


@pytest.mark.parametrize("family", families_for(CALIBRATION))
def test_every_kind_of_layer_writes_pieces_that_do_not_mix(family, tmp_path):
    model = gentle(family).save(tmp_path / "model")
    few, more = (chunks(model, tmp_path / str(n), "--chunks", n, length=32) for n in (2, 5))
    assert few == [more[0], more[-1]] and len(set(sum(more, []))) > 30


def test_an_encoder_needs_a_text(tmp_path):
    bench = Bench(tmp_path, Encoder())
    for flags in [[], [bench.text, "-s", 1], [bench.text, "--text-share", 0.5]]:
        done = quern("quantize", "--calibrate", *flags, bench.model, "Q8_0", status=2)
        assert b"cannot write a sample" in done.stderr


# State


def test_state_keeps_the_sample_whatever_would_be_written_now(bench, tmp_path):
    state = tmp_path / "state"
    first = chunks(bench.model, state)
    data = state.read_bytes()
    other = np.roll(np.array(first, "<i4"), 1).tobytes()
    state.write_bytes(data[:48] + struct.pack("<Q", zlib.crc32(data[32:48] + other)) + other)
    assert sum(chunks(bench.model, state), [])[1:] == sum(first, [])[:-1]

    flags = [*SMALL, "--state", state, bench.model, tmp_path / "{type}", *ONE_MATRIX, "--calibrate"]
    assert [n_fitted(*flags), n_fitted(*flags)] == [1, 0]
    assert state.read_bytes()[56:].startswith(other)
    text = [bench.text, "--text-share"]
    for change in [["-s", 1], [*text, 1], [bench.text], [bench.other], [*text, 0.5]]:
        assert [n_fitted(*flags, *change), n_fitted(*flags, *change)] == [1, 0]


def test_a_token_that_the_model_lacks_is_refused_before_the_pricing(tmp_path):
    model, state = gentle("mamba").save(tmp_path / "model"), tmp_path / "state"
    tokens = np.array(chunks(model, state), "<i4")
    tokens[:, 5] = 1 << 30
    data, other = state.read_bytes(), tokens.tobytes()
    state.write_bytes(data[:48] + struct.pack("<Q", zlib.crc32(data[32:48] + other)) + other)
    flags = [*SMALL, "--dry-run", "--state", state, "--bpw", 12, "--calibrate", model]
    assert b"has token 1073741824" in quern("quantize", *flags, status=1).stderr


@pytest.mark.parametrize("name", ["0.1.0/llama-long", "calibration/text-alone"])
def test_state_of_a_text_alone_outlasts_the_blend_and_the_default_count(name, tmp_path):
    """Each has 32,768 tokens of this text, with the first layer's queries done."""
    text, state = tmp_path / "text", tmp_path / "state"
    text.write_text((RELEASED / "0.1.0/text.txt").read_text() * 40)
    shutil.copy(RELEASED / f"{name}.calibration", state)
    flags = ["-t", 1, "-c", 64, "--state", state, "--calibrate", text]
    assert n_fitted(*flags, RELEASED / "0.1.0/llama.gguf", tmp_path / "out", *ONE_MATRIX) == 0


def test_stored_state_of_a_sample_is_resumed(tmp_path):
    state = shutil.copy(RELEASED / "calibration/sample.calibration", tmp_path / "state")
    flags = [*SMALL, "--state", state, "--calibrate", RELEASED / "0.1.0/llama.gguf"]
    assert n_fitted(*flags, tmp_path / "out", *ONE_MATRIX) == 0
    assert state.read_bytes() == (RELEASED / "calibration/sample.calibration").read_bytes()


# Refusals


@pytest.mark.parametrize(
    "args, message",
    [
        ("--seed 1", "needs --calibrate"),
        ("--save-sample s", "needs --calibrate"),
        ("--calibrate --text-share 0.5", "needs --calibrate TEXT"),
        ("--calibrate TEXT --text-share 0", "leave it out"),
        ("--calibrate TEXT --text-share 1 -s 2", "no sample"),
        ("--calibrate --save-sample out", "OUT too"),
        ("--calibrate --save-sample out.calibration", "the state too"),
        ("--calibrate --save-sample s --save-recipe s", "--save-recipe's file too"),
        ("--calibrate --save-sample - --json", "standard output"),
        ("--calibrate --save-sample IN", "input"),
        ("--calibrate TEXT --save-sample TEXT", "input"),
    ],
)
def test_bad_usage(bench, args, message, tmp_path):
    args = [{"TEXT": bench.text, "IN": bench.model}.get(word, word) for word in args.split()]
    done = quern("quantize", bench.model, "out", "Q4_0", *args, status=2, cwd=tmp_path)
    assert message in done.stderr.decode() and not list(tmp_path.iterdir())


@pytest.mark.skipif(SANITIZED, reason="a sanitizer's own tables pass any such limit")
def test_too_little_memory_to_write_shows_at_once(tmp_path):
    """The cache of one chunk takes 512 MiB, in the calibration and again in the writing."""
    model = gentle(num_hidden_layers=32, num_key_value_heads=4, max_position_embeddings=32768)
    flags = ["-t", 1, "-c", 32768, "--dry-run", "--no-errors", model.save(tmp_path), "Q8_0"]
    for mib in range(600, 3000, 100):
        limit = {"preexec_fn": lambda n=mib << 20: resource.setrlimit(resource.RLIMIT_AS, (n, n))}
        done = quern("quantize", "--calibrate", *flags, status=None, **limit)
        if b"writing a sample" in done.stderr or not done.returncode:
            break
    assert done.returncode == 1 and b"--text-share 1" in done.stderr
