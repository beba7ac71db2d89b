"""Pruned models against llama.cpp, and merged ones against peft."""

import pytest
from checkpoint import Checkpoint, nmse, quern_logits
from conftest import need_module, quern
from test_lora import TOKENS
from test_models import divergence, llama_logits, scored_logits
from test_quantize_edits import PRUNINGS, pruned_by_hand

# What llama.cpp needs of a model that is this small.
ROPES = {
    "gpt_oss": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "qwen3_5_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 0]}},
}


@pytest.mark.parametrize("kind, settings, layers", PRUNINGS)
def test_llama_cpp_runs_a_pruned_model_alike(kind, settings, layers, tmp_path):
    model, out = pruned_by_hand(kind, settings | ROPES.get(kind, {}), layers)[0], tmp_path / "out"
    flags = ["--prune-layers", ",".join(map(str, layers))]
    quern("quantize", model.save(tmp_path), out, "F32", *flags)
    chunks, theirs = llama_logits(out, tmp_path, 64, 1, "f32")
    assert divergence(scored_logits(out, chunks, tmp_path, "f32"), theirs) < 1e-4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind, settings",
    [
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "q_proj", "k_proj", "up_proj"]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("qwen3_moe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_a_merge_agrees_with_pefts(kind, settings, tmp_path):
    torch, transformers, peft = map(need_module, ["torch", "transformers", "peft"])
    base, adapter, out = Checkpoint(kind).save(tmp_path / "base"), tmp_path / "a", tmp_path / "out"
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    config = peft.LoraConfig(r=4, lora_alpha=6, **{"target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(model, config)
    torch.manual_seed(0)
    with torch.no_grad():
        for values in (x for name, x in model.named_parameters() if "lora_" in name):
            values.normal_(0, 0.1)
        model.save_pretrained(adapter)
        expected = model.merge_and_unload().eval()(torch.tensor([TOKENS])).logits[0].numpy()
    quern("quantize", "--lora", adapter, base, out, "F32")
    assert nmse(quern_logits(out, TOKENS, tmp_path), expected) < 1e-7
    assert nmse(quern_logits(base, TOKENS, tmp_path), expected) > 1e-3
