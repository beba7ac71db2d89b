"""Adapters that peft saved, against the models that it merges them into."""

import numpy as np
import pytest
from checkpoint import Checkpoint, nmse
from conftest import need_module, quern
from test_lora import TOKENS, logits
from test_models import divergence, llama_logits

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
LINEAR = {"target_modules": "all-linear"}
PATTERNS = {
    "rank_pattern": {"k_proj": 7, r"^model\.layers\.1\.mlp\..*": 2, "proj": 5},
    "alpha_pattern": {"layers.0.self_attn.q_proj": 3, "(q|up)_proj": 11.5, "v_proj": 0},
}
CASES = {
    "llama": ("llama", LINEAR),
    "patterns": ("llama", LINEAR | PATTERNS),
    "rslora": ("qwen3", LINEAR | PATTERNS | {"use_rslora": True}),
    "tables": ("llama", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "gpt2": ("gpt2", LINEAR | {"fan_in_fan_out": True}),
    "phi3": ("phi3", LINEAR),
    "gemma3": ("gemma3_text", LINEAR),
    "gemma4": ("gemma4_text", LINEAR),
    "mamba": ("mamba", {"target_modules": ["in_proj", "x_proj", "dt_proj"]}),
    "mamba2": ("mamba2", {"target_modules": ["in_proj"]}),
    "nemotron": ("nemotron_h", {"target_modules": [*ATTENTION, "in_proj", "up_proj", "down_proj"]}),
    "granite 4": ("granitemoehybrid", LINEAR | {"target_parameters": STACKS}),
    "lfm2 moe": ("lfm2_moe", LINEAR | {"target_parameters": STACKS}),
    "qwen3.5": ("qwen3_5_text", LINEAR),
    "qwen3.5 moe": ("qwen3_5_moe_text", LINEAR | {"target_parameters": STACKS}),
    "qwen3-next": ("qwen3_next", LINEAR | {"target_parameters": STACKS}),
    "glm": ("glm4_moe", LINEAR | {"target_parameters": STACKS}),
    "mixtral": ("mixtral", {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]}),
    "one stack": ("qwen3_moe", {"target_modules": [], "target_parameters": STACKS[:1]}),
    "the other": ("qwen3_moe", {"target_modules": [], "target_parameters": STACKS[1:]}),
    "latent": ("deepseek_v3", {"target_modules": r".*self_attn\..*proj.*"}),
    "gpt-oss": ("gpt_oss", {"target_modules": ATTENTION, "target_parameters": STACKS}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_an_adapter_agrees_with_the_merged_model(case, tmp_path):
    torch, transformers, peft = map(need_module, ["torch", "transformers", "peft"])
    model_type, settings = CASES[case]
    checkpoint = Checkpoint(model_type, pad_token_id=0, vocab_size_per_layer_input=288)
    base, adapter = checkpoint.save(tmp_path / "base"), tmp_path / "adapter"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager"
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    torch.manual_seed(0)
    with torch.no_grad():
        for name, values in model.named_parameters():
            if "lora_" in name:
                values.uniform_(-0.15, 0.15)
        model.save_pretrained(adapter)
        expected = model.merge_and_unload().eval()(torch.tensor([TOKENS])).logits[0].numpy()

    assert nmse(logits(base, tmp_path), expected) > 1e-3
    ours = logits(base, tmp_path, "--lora", adapter)
    assert nmse(ours, expected) < 1e-7

    converted = tmp_path / "base.gguf"
    quern("convert", base, "-o", converted)
    assert np.array_equal(logits(converted, tmp_path, "--lora", adapter), ours)
    quern("convert", adapter, "-o", tmp_path / "adapter.gguf")  # its settings name the base
    assert np.array_equal(logits(converted, tmp_path, "--lora", tmp_path / "adapter.gguf"), ours)
    assert bytes(tmp_path) not in (tmp_path / "adapter.gguf").read_bytes()
    quern("convert-check", adapter, tmp_path / "adapter.gguf", "--base", base)

    if case in ("rslora", "tables", "mixtral"):
        flags = ["--lora", tmp_path / "adapter.gguf"]
        (tokens,), theirs = llama_logits(converted, tmp_path, 128, 1, "f32", *flags)
        assert divergence(logits(converted, tmp_path, *flags, tokens=tokens)[64:-1], theirs) < 1e-5
