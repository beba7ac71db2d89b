"""Prediction heads against transformers, for the first guess and the later ones.

A multi-token prediction head is transformers' MtpLayer, fed as llama.cpp feeds it: each token goes
with the state before it, which is zeros for the first, and a later guess with the head's own
output. Gemma 4's assistant is fed as transformers' candidate generator feeds it.
"""

import copy
import runpy
import subprocess

import numpy as np
import pytest
from checkpoint import nmse
from conftest import ROOT, need_module, need_program, quern
from families import VARIANTS
from family import COMMON, VOCAB, gemma4
from heads import guesses, head_names

IDS = np.random.default_rng(5).integers(VOCAB, size=310)
DEPTH = 4
LENGTHS = [1, 30, 31, 200, 201, 300]
PLAN = "".join(f"r{n}g{DEPTH}" for n in np.diff([0, *LENGTHS]))


@pytest.fixture(scope="module")
def torch():
    module = need_module("torch")
    module.set_num_threads(1)
    with module.no_grad():
        yield module


@pytest.fixture(scope="module")
def script(torch):
    need_module("transformers")
    return runpy.run_path(ROOT / "scripts" / "tiny-model")


def seeded(script, folder, settings):
    transformers = need_module("transformers")
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    script["unsettle"](model)
    model.save_pretrained(folder)
    script["save_tokenizer"](folder, config.model_type)
    return model


def add_head(torch, script, folder, settings):
    """Its layer is the last one of a second model."""
    files = need_module("safetensors.torch")
    donor = seeded(script, folder / "donor", settings).model
    count = len(donor.layers)
    layer = need_module("transformers.modeling_layers").MtpLayer
    head = layer(donor.config, lambda *_: donor.layers[-1], type(donor.norm), 0)
    own = [head.eh_proj, head.enorm, head.hnorm, head.post_norm]
    for module in own:
        module.weight.normal_(float(module.weight.flatten()[0] == 1), 0.2)
    prefix, names = head_names(settings["model_type"], count)
    last = f"model.layers.{count - 1}."
    tensors = files.load_file(folder / "model.safetensors")
    tensors |= {name: module.weight for name, module in zip(names, own, strict=True)}
    for name, values in files.load_file(folder / "donor/model.safetensors").items():
        if name.startswith(last):
            tensors[name.replace(last, prefix)] = values
    files.save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
    return head


def head_logits(torch, model, head, length, states):
    states = torch.cat([torch.zeros_like(states[:, :1]), states[:, :length]], 1)
    for end in range(length + 1, length + 1 + DEPTH):
        embedded = model.model.embed_tokens(torch.tensor(IDS[None, :end]))
        positions = torch.arange(end)[None]
        has_axes = "qwen3_5" in model.config.model_type
        rope = model.model.rotary_emb(
            embedded, positions.expand(3, 1, -1) if has_axes else positions
        )
        mask = torch.full((end, end), -torch.inf).triu(1)[None, None]
        last = head(embedded, states, rope, mask, positions, None)[:, -1:]
        states = torch.cat([states, last], 1)
        yield model.lm_head(last)[0, 0].numpy()


@pytest.mark.parametrize("name", ["qwen35", "qwen35-moe", "qwen3-next", "glm4-moe", "deepseek-v3"])
def test_a_head_guesses_as_transformers_does(torch, script, tmp_path, name):
    torch.manual_seed(2)
    settings = COMMON | VARIANTS[name].config.get("text_config", VARIANTS[name].config)
    if name == "deepseek-v3":  # or by the fourth guess transformers' own rounding gives 5e-6
        settings["initializer_range"] = 0.08
    model = seeded(script, tmp_path, settings)
    head = add_head(torch, script, tmp_path, settings)
    states = model.model(torch.tensor(IDS[None]), use_cache=False).last_hidden_state
    expected = [row for n in LENGTHS for row in head_logits(torch, model, head, n, states)]

    file = tmp_path / "model.gguf"
    quern("convert", tmp_path, "-o", file)
    error = nmse(guesses(file, PLAN, ids=IDS, width=VOCAB), np.array(expected))
    print(f"NMSE {error:.1e}")
    assert error < 1e-6

    if name in ("qwen3-next", "deepseek-v3"):  # only recent builds of llama.cpp know their heads
        return
    flags = ["-m", file, "-p", "in the", "-n", 8, "-t", 1, "--temp", 0, "--ignore-eos"]
    command = [need_program("llama-completion"), *map(str, flags), "-no-cnv", "--no-warmup"]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    assert not done.returncode, done.stderr.decode(errors="replace")


def assistant_logits(torch, model, assistant, length):
    tokens = torch.tensor(IDS[None, :length])
    out = model.model(tokens, return_shared_kv_states=True)
    state, shared = out.last_hidden_state[:, -1:], dict(out.shared_kv_states)
    # What its cache would hold while decoding; after a prompt transformers passes on one more.
    window = model.config.sliding_window
    shared["sliding_attention"] = [x[:, :, -window:] for x in shared["sliding_attention"]]
    for token in IDS[length : length + DEPTH]:
        embedded = model.model.embed_tokens(torch.tensor([[token]]))
        out = assistant(
            inputs_embeds=torch.cat([embedded, state], -1),
            position_ids=torch.tensor([[length]]),
            shared_kv_states=shared,
        )
        state = out.last_hidden_state
        yield out.logits[0, 0].numpy()


@pytest.mark.parametrize("n_shared", [0, 2])
def test_an_assistant_guesses_as_transformers_does(torch, script, tmp_path, n_shared):
    torch.manual_seed(3)
    target, side = tmp_path / "target", tmp_path / "assistant"
    model = seeded(script, target, COMMON | gemma4("sfsf", num_kv_shared_layers=n_shared))
    bare = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text = COMMON | gemma4("ssf", hidden_size=64, **bare)
    outer = {"model_type": "gemma4_assistant", "backbone_hidden_size": COMMON["hidden_size"]}
    assistant = seeded(script, side, outer | {"text_config": text})
    expected = [row for n in LENGTHS for row in assistant_logits(torch, model, assistant, n)]

    quern("convert", side, "-o", side / "model.gguf")
    error = nmse(guesses(target, PLAN, side / "model.gguf", IDS, VOCAB), np.array(expected))
    print(f"NMSE {error:.1e}")
    assert error < 1e-6
