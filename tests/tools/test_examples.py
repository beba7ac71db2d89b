"""The examples in the man pages, run as they stand on tiny files with the names that they use."""

import gzip
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import BUILD, ROOT, need_program, quern
from encoder import Encoder

MODELS = "model model-f16 f16 tuned-f16 large small smol".split()
TEXTS = "notes.txt prompt.txt text.txt wiki.test.raw sample.txt src/a.c docs/a.md".split()

# Flags that only make the work shorter.
BRIEF = """
quern-bench() { command quern-bench "$@" -r 1 $([[ $* == *--prompts* ]] || echo -p 2) -n 2; }
quern-batched-bench() { command quern-batched-bench "$@" -r 1; }
quern-ops() { command quern-ops "$@" $([[ $* =~ --type|--self-test ]] || echo --op norm); }
quern-server() { exec 3< <(exec quern-server "$@" --port 0) && read -r -u 3 && kill $!; }
"""


def examples(page):
    blocks = re.findall(
        r"^\.EX\n(.*?)^\.EE", page.read_text().partition(".SH EXAMPLES")[2], re.M | re.S
    )
    escapes = {
        r"\-": "-",
        r"\(aq": "'",
        r"\(dq": '"',
        r"\(ti": "~",
        r"\(ha": "^",
        r"\&": "",
        r"\e": "\\",
    }
    return [re.sub(r"\\(\(..|.)", lambda found: escapes[found[0]], block) for block in blocks]


def cache(folder, repo, model):
    place = folder / "hub" / f"models--{repo.replace('/', '--')}"
    model.save(place / "snapshots" / ("a" * 40))
    (place / "refs").mkdir()
    (place / "refs/main").write_text("a" * 40)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    model = Checkpoint(max_position_embeddings=4096, num_hidden_layers=1)
    model.tokenizer_config["chat_template"] = "{% for m in messages %}{{ m.content }}{% endfor %}"
    model.save(folder / "SmolLM2-135M")
    cache(folder, "HuggingFaceTB/SmolLM2-135M-Instruct", model)
    cache(folder, "sentence-transformers/all-MiniLM-L6-v2", Encoder())
    cache(folder, "cross-encoder/ms-marco-MiniLM-L6-v2", Encoder(labels=1))
    for name in TEXTS:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("the mill grinds thin grain\n" * (1 if "prompt" in name else 60))
    (folder / "corpus.txt.gz").write_bytes(gzip.compress(b"the mill\nthe grain\n"))
    (folder / "prompts.jsonl").write_text('{"prompt": "the mill"}\n')
    chat = [{"role": "user", "content": "the mill"}, {"role": "assistant", "content": "grinds"}]
    (folder / "chats.jsonl").write_text(json.dumps({"messages": chat}) + "\n")
    shutil.copy(folder / "SmolLM2-135M/tokenizer.json", folder)

    def make(tool, words):
        return quern(tool, *words.split(), cwd=folder).stdout

    for name in MODELS:
        make("convert", f"SmolLM2-135M -o {name}.gguf --type f16")
    for name in ["smol-Q4_K_M", "published", "q4"]:
        make("quantize", f"model.gguf {name}.gguf {'Q8_0' if name == 'q4' else 'Q4_K_M'}")
    for name in ["imatrix.gguf", "prose.gguf", "code.dat"]:
        make("imatrix", f"-m model.gguf -f text.txt -o {name}")
    (folder / "parts").mkdir()
    make("gguf", "split model.gguf parts/model --split-max-tensors 4")
    (folder / "before.json").write_bytes(make("bench", "-m model.gguf -p 2 -n 2 -r 1 -o json"))
    tokens = np.arange(20, 60)
    np.savez(folder / "smol.npz", tokens=tokens, logits=model.logits(tokens))
    (folder / "data").mkdir()
    tokens.astype("i4").tofile(folder / "data/pytorch-smol-tokens.bin")
    model.logits(tokens)[-1].astype("f4").tofile(folder / "data/pytorch-smol.bin")
    return folder


@pytest.mark.parametrize("page", sorted(ROOT.glob("man/*")), ids=lambda page: page.name)
def test_examples(page, files, tmp_path):
    folder = shutil.copytree(files, tmp_path / "files")
    env = os.environ | {"PATH": f"{BUILD}:{os.environ['PATH']}"}
    env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "hub")}
    assert examples(page)
    for example in examples(page):
        if "jq" in example:
            need_program("jq")
        command = ["bash", "-e", "-o", "pipefail", "-c", BRIEF + example]
        done = subprocess.run(command, cwd=folder, env=env, input=b"", capture_output=True)
        if "--self-test" in example:  # the tests hide every GPU; test_auto.py has stand-ins
            assert done.returncode == 1 and b"found no discrete GPU" in done.stderr
            continue
        # Whether a speed has fallen is for the clock to say.
        allowed = (0, 3) if "--max-regression" in example else (0,)
        assert done.returncode in allowed, f"{example}{done.stderr.decode()}"
