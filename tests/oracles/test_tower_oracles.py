"""Vision towers against transformers, and their files in llama.cpp."""

import subprocess

import numpy as np
import pytest
from checkpoint import nmse, quern_logits
from conftest import need_model, need_module, need_program, quern
from towers import Seeing, encode


def features(model, pixels):
    """Of one normalized tile."""
    torch = need_module("torch")
    batch = torch.tensor(pixels.transpose(2, 0, 1)[None], dtype=torch.float32)
    with torch.no_grad():
        found = model.get_image_features(
            batch if model.config.model_type == "gemma3" else batch[None]
        )
    return found.pooler_output[0].numpy()


@pytest.mark.parametrize("kind", ["idefics3", "smolvlm", "gemma3"])
def test_a_checkpoint_that_transformers_saved(kind, tmp_path):
    model, folder = Seeing(kind), tmp_path / "model"
    reference, _ = model.save_by_transformers(folder)
    tile = model.tile()
    rows = encode(folder, [tile], text=folder)
    assert nmse(rows, features(reference, model.normalized(tile))) < 1e-10

    tokens = list(range(1, 40))
    logits = reference(input_ids=need_module("torch").tensor([tokens])).logits[0].numpy()
    assert nmse(quern_logits(folder, tokens, tmp_path), logits) < 1e-9


@pytest.mark.parametrize("kind, weights", [("idefics3", "f16"), ("gemma3", "q8_0")])
def test_llama_cpp_encodes_a_picture_with_our_file(kind, weights, tmp_path):
    model, text, tower = Seeing(kind), tmp_path / "text.gguf", tmp_path / "mmproj.gguf"
    folder, picture = model.save(tmp_path / "model"), tmp_path / "tile.png"
    quern("convert", folder, "-o", text)
    quern("convert", folder, "--mmproj", "--type", weights, "-o", tower)
    need_module("PIL.Image").fromarray(model.tile()).save(picture)
    flags = ["-m", text, "--mmproj", tower, "--image", picture, "-p", "the", "-n", 4, "-t", 1]
    flags += ["-c", 256, "--chat-template", "chatml", "--no-warmup"]
    command = [need_program("llama-mtmd-cli"), *map(str, flags)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=600)
    assert not done.returncode and b"encod" in done.stderr, done.stderr.decode(errors="replace")


def test_the_real_smolvlm():
    torch, transformers = need_module("torch"), need_module("transformers")
    torch.set_num_threads(1)
    folder = need_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    y, x = np.mgrid[:512, :512]
    disc = (x - 200) ** 2 + (y - 280) ** 2 < 120**2
    tile = np.stack([x // 2, 255 * disc, (x + y) // 24 % 2 * 200], -1).astype(np.uint8)
    assert nmse(encode(folder, [tile], text=folder), features(model, tile / 127.5 - 1)) < 1e-6
