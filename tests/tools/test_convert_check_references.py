"""quern-convert-check against what other programs computed or wrote."""

import copy
import io
import json
import os
import random
import runpy
import shutil
import subprocess
import zipfile

import checking
import numpy as np
import pytest
from checking import (
    TOKENS,
    fails,
    passes,
    quantize,
    refusal,
    run,
)
from conftest import BUILD, ROOT, need_model, need_module, need_program, quern
from families import variants_for
from family import LAYERS

# Shared fixtures
small = checking.small

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


# References


def reference(model):
    logits = model.logits(TOKENS)
    return {"tokens": TOKENS, "logits": logits, "hidden_states": np.array(model.states)}


def save_zip64(path, **arrays):
    """As a file of over 4 GB is written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 1)
        np.savez_compressed(path, **arrays)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, save_zip64])
def test_npz_references(small, save, tmp_path):
    arrays, path = reference(small.model), tmp_path / "r.npz"
    save(path, prompt="unused", **arrays)
    report = passes(small.folder, small.file, "--reference", path)
    assert 0 < report["nmse"] < 1e-10 and 0 < report["checkpoint_nmse"] < 1e-10
    assert all(layer["checkpoint_nmse"] < 1e-10 for layer in report["layers"])
    save(path, input_ids=TOKENS[None].astype("i4"), logits=arrays["logits"][None].astype("f2"))
    assert 1e-9 < passes(small.folder, small.file, "--reference", path)["nmse"] < 1e-6


def test_npy_and_raw_references(small, tmp_path):
    arrays, flags = reference(small.model), [small.folder, small.file]
    for name, values in arrays.items():
        np.save(tmp_path / name, values)
    each = [f"--reference={tmp_path / name}.npy" for name in arrays]
    assert passes(*flags, *each)["layers"][1]["checkpoint_nmse"] > 0
    assert passes(*flags, each[1], "--prompt-ids", TOKENS.tolist())["nmse"] > 0
    assert "which tokens" in refusal(*flags, each[1])

    last, final = tmp_path / "pytorch-m.bin", tmp_path / "pytorch-m-embeddings.bin"
    arrays["logits"][-1].astype("f4").tofile(last)
    arrays["hidden_states"][-1].astype("f4").tofile(final)
    for path in [last, final]:
        TOKENS.astype("i4").tofile(tmp_path / f"{path.stem}-tokens.bin")
    assert passes(*flags, "--reference", last)["stages"][4]["n_checked"] == 1
    assert passes(*flags, "--reference", final)["layers"][2]["checkpoint_nmse"] > 0
    fails("logits", "logits", "from the reference", *flags, "--reference", last, "-p", "other")


@pytest.mark.parametrize("preset", [None, "Q4_0"])
def test_a_reference_shows_what_both_sides_get_wrong(small, preset, tmp_path):
    """As if quern ignored a setting: no type is coarse enough to hide that."""
    other = copy.deepcopy(small.model)
    other.config["rope_theta"] = 10100.0
    arrays, path = reference(other), tmp_path / "r.npz"
    flags = [small.folder, quantize(small.file, preset) if preset else small.file]
    np.savez(path, **arrays)
    fails("activations", "blk.0", "the checkpoint itself", *flags, "--reference", path)
    del arrays["hidden_states"]
    np.savez(path, **arrays)
    fails("logits", "logits", "the checkpoint itself", *flags, "--reference", path)
    passes(*flags, "--reference", path, "--max-nmse", 1)


def test_references_that_do_not_fit(small, tmp_path):
    arrays, path = reference(small.model), tmp_path / "r.npz"
    logits = arrays["logits"]
    for changes, cause in [
        ({"logits": logits[:, :-1]}, "287 wide, but the checkpoint's are 288"),
        ({"logits": np.asfortranarray(logits)}, "Fortran order"),
        ({"logits": logits.astype(">f4")}, "'>f4' is not supported"),
        ({"logits": logits * np.inf}, "not finite"),
        ({"tokens": TOKENS[:5]}, "40 positions, but 5 tokens"),
        ({"tokens": TOKENS + 288}, "the ids are 0 to 287"),
        ({"tokens": TOKENS * 1.0}, "array of integers"),
        ({"hidden_states": arrays["hidden_states"][:2]}, "80 rows of hidden states"),
    ]:
        np.savez(path, **arrays | changes)
        assert cause in refusal(small.folder, small.file, "--reference", path)
    np.savez(path, logits)
    assert "no array named" in refusal(small.folder, small.file, "--reference", path)


def test_damaged_references_are_refused(small, tmp_path):
    path, rng, packed, plain = tmp_path / "r", random.Random(1), io.BytesIO(), io.BytesIO()
    logits = small.model.logits(TOKENS[:1]).astype("f4")
    np.savez_compressed(packed, logits=logits)
    np.save(plain, logits)
    flags = ["--reference", path, "--prompt-ids", TOKENS[0], small.folder, small.file]
    for data in [packed.getvalue(), plain.getvalue()]:
        for size in [0, 7, 50, 200, len(data) - 1]:
            path.write_bytes(data[:size])
            refusal(*flags)
    for _ in range(25):
        data = bytearray(packed.getvalue())
        data[rng.randrange(-80, 100)] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        done = subprocess.run(
            [BUILD / "quern-convert-check", *map(str, flags)], capture_output=True
        )
        assert done.returncode == 0 or done.stderr.startswith(b"quern-convert-check: ")
        assert done.returncode in (0, 1)


# Other programs' files


@pytest.fixture(scope="module")
def dump():
    need_module("torch").set_num_threads(1)
    need_module("transformers")
    script = runpy.run_path(ROOT / "scripts" / "dump-reference")

    def save(folder, path, length, dtype="float32"):
        script["dump"](folder, path, script["TEXT"], length, dtype)
        return path

    return save


@pytest.mark.parametrize("name", variants_for(LAYERS))
def test_families_against_pytorch(dump, name, tmp_path):
    folder, path = tmp_path / name, tmp_path / "m.gguf"
    runpy.run_path(ROOT / "scripts" / "tiny-model")["save"](folder, name)
    quern("convert", folder, "-o", path)
    flags = ["--reference", dump(folder, tmp_path / "r.npz", 140)]
    report = passes(folder, path, *flags)
    assert all(0 <= layer["checkpoint_nmse"] < 1e-8 for layer in report["layers"])
    report = json.loads(run("--json", folder, quantize(path, "Q4_0"), *flags, status=None).stdout)
    assert report["verdict"] == ("faithful" if report["nmse"] <= 0.9 else "unsure")


def test_a_reference_in_bfloat16(dump, small, tmp_path):
    path = dump(small.folder, tmp_path / "r.npz", 64, "bfloat16")
    assert passes(small.folder, small.file, "--reference", path)["nmse"] > 1e-6


def test_llama_quantizes_files_of_a_real_model(dump, tmp_path):
    """QUERN_TEST_FULL=1 tries more types, which takes minutes."""
    full = os.environ.get("QUERN_TEST_FULL")
    folder, source, path = need_model(SMOL), tmp_path / "bf16.gguf", tmp_path / "small.gguf"
    quern("convert", folder, "-o", source)
    flags = ["--reference", dump(folder, tmp_path / "r.npz", 512 if full else 32)]
    for preset in ["Q8_0", "Q4_K_M", "Q2_K", "IQ4_XS"] if full else ["Q4_0"]:
        command = [need_program("llama-quantize"), source, path, preset, "2"]
        subprocess.run(command, capture_output=True, check=True)
        assert passes(folder, path, *flags)["checkpoint_nmse"] < 1e-8
    shutil.rmtree(tmp_path)
