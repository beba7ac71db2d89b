"""What is particular to a family's checkpoints and files, with numpy alone.

Whether the results are right is for test_models.py, but for mixtures, which numpy computes here.
"""

import json

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, nmse
from conftest import quern
from desk import Desk
from embedders import ENCODERS
from families import FAMILIES

LONG = {"short_factor": [1.5] * 8, "long_factor": [*range(2, 10)]}


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def renamed(model, old, new):
    model.tensors = {name.replace(old, new): t for name, t in model.tensors.items()}
    return model


def edit_file(desk, model, edit):
    """Converts a model and changes its file. Returns the logits from before."""
    desk.convert(model)
    before = desk.logits()
    keys, tensors = gguf_file.read(desk.out)
    edit(keys, tensors)
    gguf_file.write(desk.out, keys, tensors)
    return before


def test_no_architecture_is_missing_from_the_list_of_families(desk):
    listed = {"bert", "nomic-bert-moe", *ENCODERS}  # encoder.py and embedders.py have these
    listed.add("gemma4-assistant")  # and heads.py this one
    listed |= {"t5", "t5encoder"}  # and t5.py these
    for kind in FAMILIES:
        desk.convert(Checkpoint(kind))
        keys, tensors = gguf_file.read(desk.out)
        listed.add(keys["general.architecture"][1].decode())
    gguf_file.write(desk.out, keys | {"general.architecture": "unknown"}, tensors)
    said = quern("generate", "-m", desk.out, "-p", "a", status=1).stderr.decode()
    assert set(said.split("quern has ")[1].strip().split(", ")) == listed


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_saved_type_gives_one_model_as_a_folder_or_a_file(desk, kind):
    desk.convert(Checkpoint(kind))
    expected = desk.logits()
    assert np.isfinite(expected).all() and len(np.unique(expected.argmax(-1))) > 5
    folder = desk.folder(Checkpoint(kind), "BF16")
    desk.convert(folder)
    assert desk.logits(folder).tobytes() == desk.logits().tobytes() == expected.tobytes()


@pytest.mark.parametrize("count", [1, 8, 31, 40, 71, 128, 129])
def test_any_number_of_experts(desk, count):
    sizes = {"num_experts": count, "num_experts_per_tok": min(count, 2 + count % 7)}
    desk.check(Checkpoint("qwen3_moe", num_hidden_layers=1, norm_topk_prob=count > 31, **sizes))


def test_mixtral(desk):
    desk.check(Checkpoint("mixtral", intermediate_size=40))


def stack_experts(model, names):
    for router in [name for name in model.tensors if name.endswith(".gate.weight")]:
        prefix, count = router.replace("gate.weight", "experts."), len(model.tensors[router])
        gate, up, down = (
            np.stack([model.tensors.pop(f"{prefix}{i}.{name}.weight") for i in range(count)])
            for name in names
        )
        model.tensors[prefix + "gate_up_proj"] = np.concatenate([gate, up], 1)
        model.tensors[prefix + "down_proj"] = down
    return renamed(model, "block_sparse_moe", "mlp")


@pytest.mark.parametrize(
    "kind", ["mixtral", "qwen3_moe", "qwen3_5_moe_text", "glm4_moe", "qwen3_next"]
)
def test_experts_saved_one_by_one_or_stacked(desk, kind):
    names = ["w1", "w3", "w2"] if kind == "mixtral" else ["gate_proj", "up_proj", "down_proj"]
    assert desk.convert(stack_experts(Checkpoint(kind), names)) == desk.convert(Checkpoint(kind))


def test_a_missing_or_extra_expert_is_named(desk):
    model, name = Checkpoint("qwen3_moe"), "layers.1.mlp.experts.{}.up_proj.weight"
    model.tensors["model." + name.format(5)] = model.tensors["model." + name.format(3)]
    desk.refuse(model, name.format(5), "no such tensor")
    del model.tensors["model." + name.format(3)]
    desk.refuse(model, name.format(3), "missing")


def with_mxfp4():
    """A gpt-oss with MXFP4 experts, and the same one with their values."""
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels, rng = np.concatenate([levels, 0 - levels]), np.random.default_rng(3)
    packed = Checkpoint("gpt_oss", quantization_config={"quant_method": "mxfp4"})
    plain = Checkpoint("gpt_oss")
    for name in [name for name, t in plain.tensors.items() if t.ndim == 3]:
        count, cols, rows = packed.tensors.pop(name).shape
        codes = rng.integers(16, size=(count, rows, cols // 32, 32), dtype=np.uint8)
        scales = rng.integers(120, 124, codes.shape[:3], dtype=np.uint8)
        packed.tensors[name + "_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        packed.tensors[name + "_scales"] = scales
        values = levels[codes] * 2.0 ** (scales[..., None].astype(int) - 127)
        plain.tensors[name] = values.reshape(count, rows, cols).swapaxes(1, 2)
    return packed, plain


def test_mxfp4_experts_keep_their_values_and_their_size(desk):
    packed, plain = with_mxfp4()
    folder, wide = desk.folder(packed), desk.path / "wide.gguf"
    desk.convert(plain)
    expected = desk.logits()
    assert json.loads(quern("convert", folder, "-o", desk.out, "--json").stdout)["type"] == "mxfp4"
    quern("quantize", "--allow-requantize", desk.out, wide, "F32")
    assert desk.logits(wide).tobytes() == expected.tobytes()
    assert desk.logits(folder).tobytes() == desk.logits().tobytes()
    desk.convert(folder, "--type", "q8_0")
    types = {t.type for t in gguf_file.read(desk.out)[1] if len(t.dims) == 3}
    assert types == {"mxfp4"}


def test_damaged_mxfp4_is_refused(desk):
    model, name = with_mxfp4()[0], "model.layers.0.mlp.experts.down_proj_scales"
    scales = model.tensors.pop(name)
    desk.refuse(model, "down_proj_scales", "missing")
    model.tensors[name] = scales[1:]
    desk.refuse(model, name, "[4, 64, 3]", "[5, 64, 3]")
    model.tensors[name] = scales.astype(float)
    desk.refuse(model, name, "F32", "U8")


@pytest.mark.parametrize(
    "kind, prefix, others",
    [
        ("gemma3", "language_model.model.", ["vision_tower.a", "multi_modal_projector.b"]),
        ("gemma4", "model.language_model.", ["model.audio_tower.a", "model.embed_vision.b"]),
        ("qwen3_5", "model.language_model.", ["model.visual.a", "mtp.layers.0.mlp.up_proj.weight"]),
        ("qwen3_5_moe", "model.language_model.", ["mtp.norm.weight"]),
    ],
)
def test_a_text_model_inside_a_larger_one(desk, kind, prefix, others):
    model = Checkpoint(kind + "_text", tie_word_embeddings=True)
    alone = desk.convert(model)
    text = model.config | {"tie_word_embeddings": False}
    model.config = {"model_type": kind, "text_config": text, "tie_word_embeddings": True}
    renamed(model, "model.", prefix).tensors |= dict.fromkeys(others, np.ones(3))
    assert desk.convert(model) == alone


LINEAR = {"rope_type": "linear", "factor": 8.0}
BY_TYPE = {"full_attention": LINEAR | {"rope_theta": 7e5}, "sliding_attention": {"rope_theta": 300}}
HEADS = {"head_dim": 32, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    "kind, older, newer",
    [
        (
            "gemma3_text",
            {"rope_scaling": LINEAR, "rope_theta": 7e5, "rope_local_base_freq": 300},
            {"rope_parameters": BY_TYPE},
        ),
        ("gemma3_text", {"layer_types": None, "sliding_window_pattern": 2}, {}),
        ("qwen3_5_text", {"layer_types": None, "full_attention_interval": 2}, {}),
        (
            "gemma4_text",
            {},
            {
                "per_layer_config": {"1": HEADS, "3": HEADS},
                "global_head_dim": None,
                "num_global_key_value_heads": None,
            },
        ),
        (
            "phi3",
            {"rope_scaling": {"type": "su", **LONG}},
            {"rope_parameters": {"rope_type": "longrope", **LONG}},
        ),
        ("mamba", {"time_step_rank": "auto"}, {"expand": 16, "intermediate_size": 128}),
        ("qwen3_moe", {"mlp_only_layers": []}, {"num_experts": None, "num_local_experts": 5}),
    ],
)
def test_spellings_of_one_setting(desk, kind, older, newer):
    models = Checkpoint(kind), Checkpoint(kind)
    models[0].config |= older
    models[1].config |= newer
    assert desk.convert(models[0]) == desk.convert(models[1])


def test_gemma4_layers_that_borrow_may_have_been_saved_with_keys(desk):
    model = Checkpoint("gemma4_text")
    expected = desk.logits(desk.folder(model))
    for name in ["k_proj", "v_proj", "k_norm"]:
        name = f"model.layers.{{}}.self_attn.{name}.weight"
        model.tensors[name.format(2)] = -model.tensors[name.format(0)]
    desk.convert(model)
    assert desk.logits().tobytes() == expected.tobytes()


@pytest.mark.parametrize("kind", ["apertus", "gpt_oss"])
def test_an_output_that_llama_cpp_cannot_tie_is_stored(desk, kind):
    desk.convert(Checkpoint(kind, tie_word_embeddings=True))
    data = {t.name: t.data for t in gguf_file.read(desk.out)[1]}
    assert data["output.weight"] == data["token_embd.weight"]


def test_gemma3_has_no_row_for_its_image_token(desk):
    model = Checkpoint("gemma3_text", vocab_size=261)
    alone, added = desk.convert(model), model.tokenizer["added_tokens"]
    added.append(added[0] | {"id": 261, "content": "<image_soft_token>"})
    assert desk.convert(model) == alone
    added[1]["content"] = "<other>"
    desk.refuse(model, "262 tokens", "261 rows")


def test_a_files_blocks_that_predict_further_tokens_are_skipped(desk):
    def edit(keys, tensors):
        keys |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
        tensors.append(gguf_file.random_tensor("blk.2.nextn.enorm.weight", 64))

    assert np.array_equal(edit_file(desk, Checkpoint("qwen3_5_text"), edit), desk.logits())


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "glm4_moe", "qwen3_next"])
def test_a_file_may_join_its_experts_gates_and_ups(desk, kind):
    def edit(_, tensors):
        for gate in [t for t in tensors if "gate_exps" in t.name]:
            up = tensors.pop(tensors.index(gate) + 1)
            halves = [np.frombuffer(t.data, "<f4").reshape(t.dims[::-1]) for t in (gate, up)]
            gate.name, gate.data = gate.name.replace("gate", "gate_up"), np.hstack(halves).tobytes()
            gate.dims[1] *= 2

    before = edit_file(desk, Checkpoint(kind), edit)
    assert nmse(desk.logits(), before) == 0


@pytest.mark.parametrize(
    "kind, settings, words",
    [
        ("mixtral", {"num_experts_per_tok": 5}, ["5 of 4 experts"]),
        ("mixtral", {"num_local_experts": 2000}, ["num_local_experts", "1024"]),
        ("qwen3_moe", {"mlp_only_layers": [0]}, ["mlp_only_layers"]),
        ("qwen3_moe", {"decoder_sparse_step": 2}, ["decoder_sparse_step"]),
        ("glm4_moe", {"n_group": 4}, ["6 experts", "4 equal groups"]),
        ("glm4_moe", {"n_group": 3, "num_experts_per_tok": 3}, ["3 experts from 1 of 3 groups"]),
        ("glm4_moe", {"n_group": 2, "topk_group": 3}, ["from 3 of 2 groups"]),
        ("glm4_moe", {"routed_scaling_factor": 0}, ["routed_scaling_factor"]),
        ("glm4_moe", {"use_qk_norm": False}, ["_norm.weight", "no such tensor"]),
        ("qwen3_next", {"mlp_only_layers": [0]}, ["mlp_only_layers"]),
        ("qwen3_5_text", {"linear_value_head_dim": 32}, ["keys of size 24"]),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, ["cannot share 3"]),
        ("qwen3_5_text", {"rope_parameters": {"mrope_section": [1] * 5}}, ["mrope_section", "4"]),
        ("qwen3_5_text", {"partial_rotary_factor": 0}, ["0 dimensions"]),
        ("phi3", {"rope_scaling": {"type": "longrope", "long_factor": [1]}}, ["needs 8 numbers"]),
        ("phi3", {"rope_scaling": {"type": "su", **LONG, "long_factor": 2}}, ["long_factor"]),
        ("apertus", {"hidden_act": "silu"}, ["hidden_act", "xielu"]),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, ["quantization_config"]),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, ["attn_logit_softcapping"]),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": LINEAR}}, ["'linear'"]),
        ("gemma3_text", {"rope_parameters": LINEAR}, ["full_attention"]),
        ("gemma3_text", {"rope_scaling": {"rope_type": "proportional"}}, ["'proportional'"]),
        ("gemma4_text", {"num_kv_shared_layers": 3}, ["layer 1 has no earlier"]),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, ["'all'"]),
        ("gemma4_text", {"per_layer_config": {"3": {"skip": []}}}, ["per_layer_config"]),
        ("gemma4_text", {"num_global_key_value_heads": 3}, ["cannot share 3"]),
        ("mamba", {"use_bias": True}, ["use_bias"]),
        ("mamba", {"conv_kernel": 3}, ["conv1d.weight", "[128, 1, 4]"]),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(desk, kind, settings, words):
    model = Checkpoint(kind)
    model.config |= settings
    desk.refuse(model, *words)


def test_an_activation_setting_that_is_not_a_number(desk):
    model = Checkpoint("apertus")
    model.tensors["model.layers.1.mlp.act_fn.beta"] = np.float32("nan")
    desk.refuse(model, "layers.1.mlp.act_fn.beta", "nan")
