"""Text models against transformers, where both get the same rows in place of a tower's."""

import copy
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoint import nmse
from conftest import ROOT, need_module, quern
from family import COMMON, TOWER, decoder, delta, experts, gemma, gemma4, rope, seeing
from supplying import PLACEHOLDER, Prompt

WIDTH = COMMON["hidden_size"]
VISION = {"use_bidirectional_attention": "vision"}
NO_LAYER_INPUTS = {"hidden_size_per_layer_input": 0}


def qwen(kind, text, **tower):
    return seeing(kind, text, depth=3, num_heads=2, out_hidden_size=WIDTH, **tower)


# Gemma's windows are 40 tokens, and the second picture is longer.
MODELS = {
    "qwen3-vl": qwen(
        "qwen3_vl",
        decoder("qwen3_vl_text", head_dim=128, num_hidden_layers=3),
        deepstack_visual_indexes=[0, 2],
    ),
    "qwen3-vl-moe": qwen(
        "qwen3_vl_moe",
        experts(
            "qwen3_vl_moe_text", 5, 2, rope_parameters=rope("default", mrope_section=[24, 2, 6])
        ),
        deepstack_visual_indexes=[0, 1, 2],
    ),
    "qwen35": qwen("qwen3_5", decoder("qwen3_5_text", **delta("lflf", 2, 4))),
    "qwen35-moe": qwen(
        "qwen3_5_moe",
        experts("qwen3_5_moe_text", 5, 2, shared_expert_intermediate_size=32, **delta("fl", 2, 2)),
    ),
    "gemma3": seeing("gemma3", gemma("gemma3_text", "sfs"), **TOWER),
    "gemma4-small": seeing("gemma4", gemma4("sfsf", num_kv_shared_layers=2), **TOWER),
    "gemma4-large": seeing("gemma4", gemma4("sfsf", **NO_LAYER_INPUTS | VISION), **TOWER),
    "gemma4-both": seeing("gemma4", gemma4("sfsf", num_kv_shared_layers=2, **VISION), **TOWER),
}


def reference(model, prompt, torch):
    """The model scatters the rows, and works out its own masks and places."""
    is_gemma3 = model.config.model_type == "gemma3"
    first, *deepstack = torch.from_numpy(prompt.rows).split(WIDTH, 1)
    features = SimpleNamespace(
        pooler_output=first if is_gemma3 else [first], deepstack_features=deepstack
    )
    model.model.get_image_features = lambda *args, **options: features
    kinds = torch.from_numpy(prompt.supplied).long()[None]
    inputs = {"token_type_ids" if is_gemma3 else "mm_token_type_ids": kinds}
    if "qwen" in model.config.model_type:
        inputs["image_grid_thw"] = torch.tensor([(1, 2 * y, 2 * x) for y, x in prompt.grids])
    tokens = torch.from_numpy(np.array([prompt.tokens]))
    return model(tokens, pixel_values=torch.zeros(1), use_cache=False, **inputs).logits[0].numpy()


@pytest.mark.parametrize("name", MODELS)
def test_two_pictures_and_text_after_them(name, tmp_path):
    torch, transformers = need_module("torch"), need_module("transformers")
    script = runpy.run_path(ROOT / "scripts" / "tiny-model")
    torch.set_num_threads(1)
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(MODELS[name]))
    config.image_token_id = PLACEHOLDER
    n_parts = 1 + len(MODELS[name]["vision_config"].get("deepstack_visual_indexes", []))
    prompt = Prompt([5, (3, 7), 1, (9, 6), 8], n_parts * WIDTH, axes="qwen" in name)
    with torch.no_grad():
        model = transformers.AutoModelForImageTextToText.from_config(config).float().eval()
        script["unsettle"](model)
        model.save_pretrained(tmp_path / "model")
        wanted = reference(model, prompt, torch)
    script["save_tokenizer"](tmp_path / "model", name)
    quern("convert", tmp_path / "model", "-o", tmp_path / "model.gguf")
    error = nmse(prompt.logits(tmp_path / "model.gguf"), wanted)
    print(f"{name}: NMSE {error:.1e}")
    assert error < 1e-6
