"""Checkpoints with prediction heads, and the logits that quern's heads give."""

import subprocess

import numpy as np
from checkpoint import Checkpoint
from conftest import BUILD

KINDS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "deepseek_v3"]
IDS = np.random.default_rng(3).integers(1, 288, 400, np.int32)


def head_names(model_type, n_layers):
    """Where published checkpoints keep a head's layer, and the rest of it."""
    if model_type.startswith("qwen"):
        own = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
        return "mtp.layers.0.", [f"{name}.weight" for name in own]
    layer = f"model.layers.{n_layers}."
    return layer, [f"{layer}{n}.weight" for n in ["eh_proj", "enorm", "hnorm", "shared_head.norm"]]


def with_head(kind="qwen3_5_text", **settings):
    """Its layers add little, so a head that passes the embedding on is often right."""
    model, donor = (Checkpoint(kind, seed, **settings) for seed in (1, 2))
    count, width = model.config["num_hidden_layers"], model.config["hidden_size"]
    layer, (joiner, *norms) = head_names(kind, count)
    last = f"model.layers.{count - 1}."
    own = {name: x for name, x in donor.tensors.items() if name.startswith(last)}
    model.tensors |= {name.replace(last, layer): x for name, x in own.items()}
    noise = np.random.default_rng(4).integers(-4, 5, (width, 2 * width)) / 512
    model.tensors[joiner] = np.eye(width, 2 * width) / 4 + noise
    model.tensors |= {name: model.tensors["model.norm.weight"] for name in norms}
    model.tensors[norms[0]] = np.full(width, float(not kind.startswith("qwen")))
    for name, values in model.tensors.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            values /= 512
    return model


def assistant_for(target, **settings):
    """Gemma 4's, for a Checkpoint."""
    narrow = {"hidden_size": 32, "num_kv_shared_layers": 4, "tie_word_embeddings": True}
    plain = {"enable_moe_block": False, "use_double_wide_mlp": False} | settings
    model = Checkpoint("gemma4_text", 5, hidden_size_per_layer_input=0, **narrow, **plain)
    width, rng = target.config["hidden_size"], np.random.default_rng(6)
    model.tensors["pre_projection.weight"] = rng.normal(0, 0.2, (32, 2 * width))
    model.tensors["post_projection.weight"] = rng.normal(0, 0.2, (width, 32))
    model.tensors["masked_embedding.centroids.weight"] = np.ones((4, 32))
    outer = {"model_type": "gemma4_assistant", "backbone_hidden_size": width}
    model.config = outer | {"text_config": model.config}
    return model


def guesses(model, plan, head="-", ids=IDS, width=288, device=None, layers=999):
    """head_probe.c explains the plan."""
    folder = "tests/gpu/cuda" if device and device["kind"] == "emulated" else "tests"
    name = device["name"] if device else "cpu"
    command = [BUILD / folder / "head-probe", model, head, name, str(layers), plan]
    data = np.asarray(ids, np.int32).tobytes()
    done = subprocess.run(command, input=data, capture_output=True, cwd=model.parent, timeout=600)
    assert not done.returncode, done.stderr
    return np.frombuffer(done.stdout, np.float32).reshape(-1, width)
