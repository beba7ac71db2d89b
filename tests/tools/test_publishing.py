"""The commands of docs/publishing.md, run as they stand on a tiny model."""

import json
import os
import re
import subprocess
from xml.etree import ElementTree

import numpy as np
from calibrating import gentle, words
from checkpoint import nmse, quern_logits, write_safetensors
from conftest import BUILD, ROOT, missing
from quant_files import read_gguf

TYPES = ["Q3_K_M", "Q4_K_M", "Q6_K", "Q8_0"]


def save_adapter(model, folder):
    """As peft saves one. It is also merged into the model."""
    rng, tensors = np.random.default_rng(0), {}
    for name, weight in model.tensors.items():
        if name.endswith(("q_proj.weight", "v_proj.weight")):
            a, b = (rng.normal(0, 0.1, s) for s in [(4, weight.shape[1]), (len(weight), 4)])
            weight += 2 * b @ a
            stem = "base_model.model." + name.removesuffix(".weight")
            tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    write_safetensors(folder / "adapter_model.safetensors", tensors)


def test_the_page_publishes_a_ladder(tmp_path):
    if "QN_HAVE_CURL 1" not in (BUILD / "config.h").read_text():
        missing("a build with Nettle")
    model = gentle(max_position_embeddings=512)
    model.save(tmp_path / "base")
    save_adapter(model, tmp_path / "adapter")
    (tmp_path / "train.txt").write_text(words(400, 1))
    (tmp_path / "test.txt").write_text(words(400, 2))
    blocks = re.findall(
        r"^```sh\n(.*?)^```", (ROOT / "docs/publishing.md").read_text(), re.M | re.S
    )
    env = os.environ | {"PATH": f"{BUILD}:{os.environ['PATH']}"}
    command = ["bash", "-e", "-c", "".join(blocks)]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.endswith(b"tuned-Q4_K_M.gguf: OK\n")

    tokens = list(range(20, 60))
    ours = quern_logits(tmp_path / "tuned-F16.gguf", tokens, tmp_path)
    assert nmse(ours, model.logits(tokens)) < 1e-5
    assert nmse(ours, quern_logits(tmp_path / "base.gguf", tokens, tmp_path)) > 1e-3
    table = (tmp_path / "ladder.md").read_text()
    for name in TYPES:
        keys = read_gguf(tmp_path / f"tuned-{name}.gguf")[0]
        assert keys["general.name"] == "My Model" and keys["quantize.imatrix.entries_count"] == 14
        assert re.search(rf"^\| tuned-{name}\.gguf ", table, re.M)
    assert ElementTree.parse(tmp_path / "ladder.svg").getroot().tag.endswith("svg")
    assert len((tmp_path / "tensors.sha256").read_text().splitlines()) == 1 + len(TYPES)
