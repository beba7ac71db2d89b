"""quern-convert-check tells sound files of real models from damaged ones, at every width.

QUERN_TEST_FULL=1 runs the whole matrix, and with -s each case prints its margins. If
QUERN_TEST_WORK names a folder, the files are kept there, and made only where they are missing.
"""

import functools
import json
import os
import shutil
from pathlib import Path

import damage
import gguf_file
import pytest
from conftest import BUILD, missing, need_data, need_model, quern
from quant_files import llama

FULL = os.environ.get("QUERN_TEST_FULL")
THREADS = ["-t", os.environ.get("OMP_NUM_THREADS", 2)]
GPT2, SMALL, LARGE = "gpt2", "SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct"
DISTILLED, ENCODER = "distilgpt2", "all-MiniLM-L6-v2"
OWNERS = {GPT2: "openai-community", DISTILLED: "distilbert", ENCODER: "sentence-transformers"}

# llama-quantize makes the "plain" and "imatrix" files, and quern-quantize the others.
COMMON = "plain-Q8_0 plain-Q4_K_M plain-Q2_K imatrix-Q4_K_M calibrated-Q4_K_M calibrated-Q2_K"
MATRIX = {
    GPT2: f"{COMMON} imatrix-Q4_0 imatrix-Q2_K imatrix-IQ2_XXS quern-IQ4_XS",
    SMALL: f"{COMMON} imatrix-IQ2_XS quern-Q5_0",
    LARGE: f"{COMMON} imatrix-Q2_K",
    DISTILLED: "plain-Q5_0 imatrix-Q3_K_M quern-Q6_K calibrated-Q4_0",
    ENCODER: "plain-Q4_1 plain-Q3_K_M quern-Q8_0",
}
QUICK = [(GPT2, "imatrix-Q2_K"), (SMALL, "plain-Q4_K_M"), (SMALL, "calibrated-Q4_K_M")]
CASES = [(model, kind) for model in MATRIX for kind in MATRIX[model].split()] if FULL else QUICK


def checkpoint(model):
    return need_model(f"{OWNERS.get(model, 'HuggingFaceTB')}/{model}")


class Files:
    """Makes each file once."""

    def __init__(self, folder):
        self.folder = folder

    def get(self, model, kind):
        path = self.folder / f"{model}-{kind}.gguf"
        if not path.exists():
            unfinished = self.folder / "unfinished.gguf"
            self.make(unfinished, model, *kind.split("-"))
            unfinished.rename(path)
        return path

    def make(self, path, model, maker, preset=None):
        if maker == "source":
            quern("convert", "-q", checkpoint(model), "--type", "f16", "-o", path)
            return
        source, text = self.get(model, "source"), need_data("wikitext-2-valid.txt")
        chunks = ["--chunks", 6 if FULL else 2]
        if maker == "importance":
            quern(
                "imatrix", "-q", "-m", source, "-f", text, *chunks, "--process-output", "-o", path
            )
        elif maker == "plain":
            llama("quantize", source, path, preset)
        elif maker == "imatrix":
            llama("quantize", "--imatrix", self.get(model, "importance"), source, path, preset)
        elif maker == "quern":
            quern("quantize", "-q", source, path, preset)
        elif "QN_HAVE_OPENBLAS 1" in (BUILD / "config.h").read_text():
            flags = chunks + ["--text-share", 1] + ["--rescale-norms"] * (maker == "rescaled")
            quern("quantize", "-q", "--calibrate", text, *flags, source, path, preset)
        else:
            missing("a build with OpenBLAS")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    yield Files(Path(os.environ.get("QUERN_TEST_WORK", folder)))
    shutil.rmtree(folder)
    tensors_of.cache_clear()


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@functools.lru_cache(1)
def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf_file.read(path)[1]}


def check(folder, path, *flags, status):
    done = quern("convert-check", "--json", *THREADS, folder, path, *flags, status=None)
    report = json.loads(done.stdout)
    assert done.returncode == status, report["first_failure"] or report["first_doubt"]
    return report


@pytest.mark.parametrize("model, kind", CASES)
def test_a_sound_file_passes(files, model, kind):
    prompt = [] if (model, kind) in QUICK else ["-c", 128]
    report = check(checkpoint(model), files.get(model, kind), *prompt, status=0)
    assert report["verdict"] == "faithful" and report["max_nmse"] < 1
    shares = {
        "tensors": max(map(damage.severity, report["tensors"])),
        "layers": max(layer["nmse"] / layer["max_nmse"] for layer in report["layers"]),
        "NMSE": report["nmse"] / report["max_nmse"],
        "KL": report["kld_mean"] / report["kld_limit"] if report["kld_limit"] else 0,
    }
    worst = max(report["tensors"], key=damage.severity)
    print(
        model,
        kind,
        worst["name"],
        "is closest; of the limits:",
        *(f"{name} {x:.2f}" for name, x in shares.items()),
    )


@pytest.mark.parametrize("model, kind", CASES)
def test_each_planted_fault_is_found(files, model, kind, scratch):
    """The prompt is short, since the first three stages have to find these."""
    path = scratch / "m.gguf"
    planted = damage.plant(files.get(model, kind), tensors_of(files.get(model, "source")), path)
    report = check(checkpoint(model), path, "-c", 4, status=3)
    assert damage.misjudged(report, planted) == {}
    graded = [t for t in report["tensors"] if not t["ok"] and not t["n_misplaced"]]
    closest = min(graded, key=damage.severity)
    margin = f"{planted[closest['name']]}, {damage.severity(closest):.2f} of its limit"
    print(model, kind, len(damage.blamed(report)), "of", len(planted), "found; closest:", margin)


@pytest.mark.skipif(not FULL, reason="needs QUERN_TEST_FULL=1")
@pytest.mark.parametrize("model, status", [(LARGE, 0), (GPT2, 3)])
def test_rescaled_norms(files, model, status):
    """They move SmolLM2's logits a little, and GPT-2's so far that a repeat penalty fails."""
    report = check(checkpoint(model), files.get(model, "rescaled-Q4_K_M"), "-c", 128, status=status)
    assert "moved scale" in report["stages"][2]["notes"][0]["detail"]
    assert not status or "all logits are moved alike" in report["first_failure"]["detail"]


def with_weights_of(base, model, folder):
    """A checkpoint that differs from the model's in its weights alone."""
    for path in checkpoint(model).iterdir():
        weights = path.suffix == ".safetensors"
        (folder / path.name).symlink_to(checkpoint(base) / path.name if weights else path)
    return folder


@pytest.mark.parametrize(
    "model, kind", [(m, kind) for m, kind in CASES if m == SMALL or (m == LARGE and "Q2" in kind)]
)
def test_a_fine_tune_is_not_its_base(files, model, kind, scratch):
    base = with_weights_of(model.removesuffix("-Instruct"), model, scratch)
    report = check(base, files.get(model, kind), "-c", 4, status=3)

    # Its norms differ too, but the matrices have to be enough.
    matrices = [t for t in report["tensors"] if t["type"] != "f32"]
    n_failed = sum(not t["ok"] for t in matrices)
    assert n_failed if "calibrated" in kind else n_failed == len(matrices)
    print(model, kind, n_failed, "of", len(matrices), "matrices fail")


@pytest.mark.parametrize(
    "model, kind", [case for case in CASES if case[1].endswith("Q4_K_M") and case[0] != LARGE]
)
def test_a_file_that_was_quantized_twice(files, model, kind, scratch):
    """It keeps the keys of the first time, and with them the widest limits."""
    path = scratch / "m.gguf"
    quern("quantize", "-q", "--allow-requantize", files.get(model, kind), path, "Q6_K")
    report = check(checkpoint(model), path, "-c", 4, status=3)
    print(model, kind, report["stages"][2]["n_failures"], "tensors fail")


def test_q5_0_made_from_q4_0(files, scratch):
    path = scratch / "m.gguf"
    llama("quantize", "--allow-requantize", files.get(SMALL, "plain-Q4_0"), path, "Q5_0")
    report = check(checkpoint(SMALL), path, "-c", 4, status=3)
    assert all(t["ok"] == (t["type"] != "q5_0") for t in report["tensors"])
    assert "from a quantized file" in report["first_failure"]["detail"]
