"""The checkpoints and files of GLM-4 MoE and Qwen3-Next, as they are published."""

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import quern
from desk import Desk

# The settings of GLM-4.5-Air and Qwen3-Next-80B-A3B, but for their sizes.
COMMON = {"attention_dropout": 0.0, "hidden_act": "silu", "initializer_range": 0.02}
COMMON |= {"norm_topk_prob": True, "rope_scaling": None, "use_cache": True}
PUBLISHED = {
    "glm4_moe": {
        "architectures": ["Glm4MoeForCausalLM"],
        "attention_bias": True,
        "eos_token_id": [151329, 151336, 151338],
        "n_group": 1,
        "num_nextn_predict_layers": 1,
        "pad_token_id": 151329,
        "partial_rotary_factor": 0.5,
        "rope_theta": 1000000,
        "routed_scaling_factor": 1.0,
        "topk_group": 1,
        "torch_dtype": "bfloat16",
        "use_qk_norm": False,
    },
    "qwen3_next": {
        "architectures": ["Qwen3NextForCausalLM"],
        "attention_bias": False,
        "bos_token_id": 151643,
        "decoder_sparse_step": 1,
        "dtype": "bfloat16",
        "eos_token_id": 151645,
        "full_attention_interval": 2,
        "mlp_only_layers": [],
        "output_router_logits": False,
        "partial_rotary_factor": 0.25,
        "rope_theta": 5000000,
        "router_aux_loss_coef": 0.001,
        "use_sliding_window": False,
    },
}


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


@pytest.mark.parametrize("kind", PUBLISHED)
def test_published_settings_convert(desk, kind):
    settings = COMMON | PUBLISHED[kind]
    desk.convert(Checkpoint(kind, **settings))
    keys = {name.partition(".")[2]: key[1] for name, key in gguf_file.read(desk.out)[0].items()}
    assert keys["rope.freq_base"] == settings["rope_theta"]
    assert keys["rope.dimension_count"] == 16 * settings["partial_rotary_factor"]
    assert np.isfinite(desk.logits()).all()


def test_a_layer_past_glms_last_must_be_one_that_predicts(desk):
    model = Checkpoint("glm4_moe", num_nextn_predict_layers=1)
    model.tensors["model.layers.3.enorm.weight"] = np.ones(64)
    desk.refuse(model, "layers.3.enorm", "no such tensor")


def test_glms_end_tokens_get_the_keys_that_llama_cpp_reads(desk):
    model = Checkpoint("glm4_moe")
    added = model.tokenizer["added_tokens"]
    for content in ["<|user|>", "<|observation|>"]:
        added.append(added[0] | {"id": 260 + len(added), "content": content})
    for stops, expected in [([0, 261, 262], [261, 262]), ([0], [])]:
        model.generation_config = {"eos_token_id": stops}
        desk.convert(model)
        keys = gguf_file.read(desk.out)[0]
        names = [f"tokenizer.ggml.{role}_token_id" for role in ("eot", "eom")]
        assert [keys[name][1] for name in names if name in keys] == expected


@pytest.mark.parametrize("gating", [None, 0])
def test_glm_scores_by_sigmoid_where_its_file_does_not_say(desk, gating):
    desk.convert(Checkpoint("glm4_moe"))
    expected, (keys, tensors) = desk.logits(), gguf_file.read(desk.out)
    del keys["glm4moe.expert_gating_func"]
    unset = {} if gating is None else {"glm4moe.expert_gating_func": gating}
    gguf_file.write(desk.out, keys | unset, tensors)
    assert np.array_equal(desk.logits(), expected)
    gguf_file.write(desk.out, keys | {"glm4moe.expert_gating_func": 1}, tensors)
    assert not np.array_equal(desk.logits(), expected)


def test_qwen3_next_may_have_its_gates_with_its_keys_as_the_checkpoint_does(desk):
    model = Checkpoint("qwen3_next")
    desk.convert(model)
    expected, (keys, tensors) = desk.logits(), gguf_file.read(desk.out)
    tensors = [t for t in tensors if t.name != "blk.0.attn_gate.weight"]
    (joined,) = (t for t in tensors if t.name == "blk.0.attn_qkv.weight")
    rows = model.tensors["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    joined.name, joined.data, joined.dims[1] = "blk.0.ssm_in.weight", rows.tobytes(), len(rows)
    gguf_file.write(desk.out, keys, tensors)
    assert np.array_equal(desk.logits(), expected)
    assert b"faithful" in quern("convert-check", desk.folder(model), desk.out).stdout
