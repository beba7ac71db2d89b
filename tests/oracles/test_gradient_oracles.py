"""The gradients of adapters against PyTorch's, for every family that can be trained."""

import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import need_module
from family import rope, scaled
from gradients import Gradients, relative_error, texts
from test_peft_oracles import ATTENTION, LINEAR, STACKS

RANK = 4
EXPERTS = LINEAR | {"target_parameters": STACKS}
ROUTED = {"target_modules": ATTENTION, "target_parameters": [*STACKS, "mlp.gate.weight"]}
TABLES = {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}
LONG_ROPE = {
    "rope_parameters": rope(
        "longrope",
        short_factor=[1 + 0.1 * i for i in range(6)],
        long_factor=[1 + 0.9 * i for i in range(6)],
        partial_rotary_factor=0.75,
    ),
    "original_max_position_embeddings": 32,  # which lies between the texts' lengths
    "sliding_window": 12,
}

# The model's type, its settings, and the adapter's.
CASES = {
    "llama": ("llama", {"rope_parameters": scaled("yarn")}, LINEAR),
    "tables": ("llama", {}, TABLES),
    "tied": ("qwen3", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
    "mistral": ("mistral", {"sliding_window": 12}, LINEAR),
    "mixtral": ("mixtral", {}, ROUTED),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}, LINEAR),
    "qwen3": ("qwen3", {}, LINEAR),
    "qwen3 moe": ("qwen3_moe", {}, EXPERTS),
    "unnormalized": ("qwen3_moe", {"norm_topk_prob": False}, ROUTED),
    "qwen3.5": ("qwen3_5_text", {"linear_key_head_dim": 40, "linear_value_head_dim": 40}, LINEAR),
    "qwen3.5 moe": ("qwen3_5_moe_text", {}, EXPERTS),
    "qwen3-next": ("qwen3_next", {}, EXPERTS),
    "gemma2": ("gemma2", {"final_logit_softcapping": 3.0}, LINEAR),
    "gemma3": ("gemma3_text", {}, LINEAR),
    "gemma3 tables": ("gemma3_text", {"final_logit_softcapping": 3.0}, TABLES),
    "gemma4": ("gemma4_text", {"vocab_size_per_layer_input": 288}, EXPERTS),
    "phi3": ("phi3", LONG_ROPE, LINEAR),
    "gpt2": ("gpt2", {}, LINEAR | {"fan_in_fan_out": True}),
    "gpt-oss": ("gpt_oss", {}, {"target_modules": ATTENTION, "target_parameters": STACKS}),
    "granite": ("granite", {}, LINEAR),
    "granite moe": ("granitemoe", {}, {"target_modules": ATTENTION}),
    "smollm3": ("smollm3", {}, LINEAR),
}


def pytorch_gradients(base, settings, batch, folder):
    """Saves a seeded adapter, and its gradients as another. Returns the loss."""
    torch, transformers, peft = map(need_module, ["torch", "transformers", "peft"])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=6, **settings)).eval()
    halves = [values for name, values in model.named_parameters() if "lora_" in name]
    torch.manual_seed(0)
    for values in halves:
        values.data.uniform_(-0.15, 0.15)
    model.save_pretrained(folder / "adapter")

    total = 0
    for text in batch:
        logits = model(torch.tensor([text.tokens]), use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(
            logits, torch.tensor(text.targets), ignore_index=-1, reduction="sum"
        )
        loss.backward()
        total += loss.item()
    for values in halves:
        values.data = values.grad
    model.save_pretrained(folder / "gradients")
    return total


def as_in_peft(ours, name):
    """The chain rule, where a file's pairs are not peft's own."""
    values = ours.values[name]
    if name.endswith("lora_a"):  # weights that peft has as one share their A
        sharing = [other for other, x in ours.values.items() if np.array_equal(x, values)]
        return sum(ours.gradients[other] for other in sharing)
    # peft may double a stack's rank and alpha. Reading makes up for that in B, and in its gradient.
    return ours.gradients[name] * (values.shape[-1] / RANK) ** 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_every_gradient_agrees_with_pytorch(case, tmp_path, record_property):
    model_type, config, settings = CASES[case]
    base = Checkpoint(model_type, pad_token_id=0, **config).save(tmp_path / "base")
    # The longer batch has more targets than the loss takes at once.
    batch = texts(230, 190) if case in ("tables", "qwen3.5") else texts(45, 19)
    loss = pytorch_gradients(base, settings, batch, tmp_path)

    # Reading the gradients as an adapter gives them a file's layout.
    expected = Gradients(base, texts(1), start=tmp_path / "gradients", runs=0).values
    ours = Gradients(base, batch, start=tmp_path / "adapter", room=1)
    assert ours.loss == pytest.approx(loss, rel=1e-5)
    assert ours.gradients.keys() == expected.keys()
    has_stacks = any("_exps" in name for name in expected)
    assert has_stacks == ("target_parameters" in settings)

    errors = {name: relative_error(as_in_peft(ours, name), expected[name]) for name in expected}
    record_property("nmse", float(max(errors.values())))
    assert {name: error for name, error in errors.items() if not error < 1e-6} == {}
