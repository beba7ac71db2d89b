"""A tiny chat model and data for the tests of quern-finetune."""

import json

import gguf_file
import numpy as np
from chatting import say
from checkpoint import Checkpoint
from conftest import quern

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
CONTROLS = ["<|im_start|>", "<|im_end|>", "<s>"]
WORDS = "the mill grinds thin grain in a stone quern".split()


def chat_model(controls=CONTROLS, template=CHATML, bos=False, **settings):
    """Two newlines are one token, as in most real vocabularies."""
    model = Checkpoint(**{"max_position_embeddings": 2048, "vocab_size": 384} | settings)
    tokenizer = model.tokenizer
    vocab, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    vocab["ĊĊ"] = len(vocab)
    tokenizer["model"]["merges"].append(["Ċ", "Ċ"])
    tokenizer["pre_tokenizer"] = tokenizer["pre_tokenizer"] | {"use_regex": False}
    added += [added[0] | {"id": len(vocab) + i, "content": c} for i, c in enumerate(controls)]
    model.tokenizer_config["chat_template"] = template
    if bos:
        start = {"id": "<s>", "ids": [len(vocab) + controls.index("<s>")], "tokens": ["<s>"]}
        single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A"}}]
        tokenizer["post_processor"] = {"type": "TemplateProcessing", "single": single}
        tokenizer["post_processor"] |= {"pair": single, "special_tokens": {"<s>": start}}
        model.tokenizer_config["bos_token"] = "<s>"
    return model


def jsonl(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def chat(*contents, **fields):
    """The user and the assistant take turns."""
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [say(r, c) for r, c in zip(roles, contents, strict=False)], **fields}


def pairs(count, seed=0):
    rng = np.random.default_rng(seed)
    some = [" ".join(rng.choice(WORDS, rng.integers(1, 4))) for _ in range(count)]
    return [{"prompt": f"{i}:", "completion": " " + words} for i, words in enumerate(some)]


def rows_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def dry_run(model, data, *flags):
    """The examples, of which none is held out unless the flags say so."""
    data = data if isinstance(data, bytes) else jsonl(data)
    flags = ["--val-split", 0, *flags, "--dry-run", "--json"]
    return rows_of(quern("finetune", "-m", model, "-f", "-", *flags, stdin=data))


def values_of(adapter):
    tensors = gguf_file.read(adapter)[1]
    return {t.name: np.frombuffer(t.data, "<f4").reshape(t.dims[::-1]) for t in tensors}
