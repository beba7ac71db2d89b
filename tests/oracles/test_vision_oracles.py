"""From picture files to ids, logits and text, against the processors and models of transformers."""

import json
import re

import numpy as np
import pictures
import pytest
from checkpoint import nmse
from conftest import FULL, need_model, need_module, quern
from PIL import Image
from towers import TOWERS, Seeing

EXACT = ["-ctk", "f32", "-ctv", "f32", "--temp", 0, "--repeat-penalty", 1]
QUESTION = "the mill in the wind"


def ask(folder, files, scratch, *flags):
    """The prompt's ids, their logits, and the result."""
    out = scratch / "logits.npy"
    flags += (*EXACT, "--json", "--verbose-prompt", "--logits", out)
    done = quern("generate", "-m", folder, *(a for f in files for a in ("--image", f)), *flags)
    ids = [int(id) for id in re.findall(rb"^ *(\d+) -> ", done.stderr, re.M)]
    return ids, np.load(out), json.loads(done.stdout)


def laid_out(processor, n_pictures, question):
    parts = [{"type": "image"}] * n_pictures + [{"type": "text", "text": question}]
    messages = [{"role": "user", "content": parts}]
    template = processor.chat_template or processor.tokenizer.chat_template
    return processor.apply_chat_template(messages, template, add_generation_prompt=True)


def answer(model, processor, text, files, n_tokens):
    """The same three from transformers, but the new ids for the last."""
    torch = need_module("torch")
    images = [[Image.open(file) for file in files]]
    inputs = processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
    # It keeps only the last position's logits, so the others are made from their states.
    states = []
    hook = model.model.register_forward_hook(lambda _, __, out: states.append(out[0]))
    with torch.no_grad():
        whole = model.generate(**inputs, max_new_tokens=n_tokens, do_sample=False)[0].tolist()
        hook.remove()
        logits = model.lm_head(states[0][0])
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    ids = inputs["input_ids"][0].tolist()
    return ids, (cap * torch.tanh(logits / cap) if cap else logits).numpy(), whole[len(ids) :]


# The processor of the last needs a package for videos, and its prompts are those of idefics3.
@pytest.mark.parametrize("family", [name for name in TOWERS if name != "smolvlm"])
def test_tiny_models_give_the_ids_the_logits_and_the_answer(family, tmp_path):
    folder = tmp_path / "model"
    model, processor = Seeing(family, max_position_embeddings=2048).save_by_transformers(folder)
    files = [pictures.save(tmp_path / f"{w}.png", w, h) for w, h in [(150, 100), (60, 200)]]
    mark = getattr(processor, "vision_start_token", "") + processor.image_token
    mark += getattr(processor, "vision_end_token", "")
    raw = f"in\n{mark}\nthe {mark}{QUESTION}"
    for text, flags in [
        (laid_out(processor, 2, QUESTION), ["-p", QUESTION]),
        (raw, ["-no-cnv", "-p", raw]),
        (raw, ["-no-cnv", "-p", raw.replace(mark, "<__media__>")]),
        (2 * mark + QUESTION, ["-no-cnv", "-p", QUESTION]),
    ]:
        ids, logits, new = answer(model, processor, text, files, 6)
        got = ask(folder, files, tmp_path, *flags, "-n", 6, "-t", 1)
        assert got[0] == ids
        assert nmse(got[1], logits) < 1e-6
        assert got[2]["tokens"] == new


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    """Its published settings make up to 17 tiles of a picture, and these make three to five."""
    torch, transformers = need_module("torch"), need_module("transformers")
    need_module("torchvision")
    folder = need_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    if not FULL:
        published, folder = folder, tmp_path_factory.mktemp("smolvlm")
        for file in published.iterdir():
            (folder / file.name).symlink_to(file)
        file = folder / "preprocessor_config.json"
        settings = json.loads(file.read_text()) | {"size": {"longest_edge": 1024}}
        file.unlink()
        file.write_text(json.dumps(settings))
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return folder, model.eval(), transformers.AutoProcessor.from_pretrained(folder)


@pytest.mark.parametrize("shape", pictures.SHAPES if FULL else [(1000, 90)], ids=str)
def test_a_real_model_gives_the_same_text(smolvlm, shape, tmp_path):
    folder, model, processor = smolvlm
    suffix = ["png", "jpg", "webp"][pictures.SHAPES.index(shape) % 3]
    files = [pictures.save(tmp_path / f"picture.{suffix}", *shape)]
    question, n_tokens = "Describe this picture.", 32 if FULL else 12
    text = laid_out(processor, 1, question)
    ids, logits, new = answer(model, processor, text, files, n_tokens)
    got = ask(folder, files, tmp_path, "-p", question, "-n", n_tokens, "-t", 1)
    assert got[0] == ids
    print(
        f"{shape}: {got[2]['n_tiles']} tiles, NMSE {nmse(got[1], logits):.1e}, {got[2]['text']!r}"
    )
    assert nmse(got[1], logits) < 1e-5
    assert got[2]["tokens"] == new
    assert got[2]["text"] == processor.decode(new, skip_special_tokens=True)
