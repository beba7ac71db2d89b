"""FP8 checkpoints, against the same weights multiplied out."""

import copy
import re

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, nmse
from conftest import need_module, quern
from desk import TOKENS, Desk

UP = "model.layers.0.mlp.up_proj.weight"


def compressed(strategy, **more):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, **more}
    groups = {"config_groups": {"group_0": {"weights": weights}}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", **groups}


BLOCKS = {"quant_method": "fp8", "weight_block_size": [24, 40]}
FORMS = {  # the settings, the scale's name, and a block's rows and columns
    "blocks": (BLOCKS, "_scale_inv", (24, 40)),
    "tensor": ({"quant_method": "fp8"}, "_scale", (9999, 9999)),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "_scale", (1, 9999)),
    "channel": (compressed("channel"), "_scale", (1, 9999)),
    "structure": (compressed("block", block_structure=[16, 16]), "_scale", (16, 16)),
}


def values_of(codes, dtype):
    """E5M2 is the top byte of an F16. E4M3 becomes one with a shift, but for its bias."""
    wide = codes.astype("u2")
    if dtype == "F8_E5M2":
        return (wide << 8).view("f2").astype("f4")
    return ((wide & 128) << 8 | (wide & 127) << 7).view("f2").astype("f4") * 256


def in_fp8(model, form="blocks", dtype="F8_E4M3"):
    """The model with random FP8 matrices in its layers, and its twin in F32."""
    settings, ending, (rows, cols) = FORMS[form]
    packed, plain, rng = copy.deepcopy(model), copy.deepcopy(model), np.random.default_rng(4)
    packed.config["quantization_config"] = settings
    for name, x in model.tensors.items():
        if x.ndim < 2 or "bias" in name or not re.search(r"_proj|\.c_|experts\.", name):
            continue
        codes = rng.integers(0, 124, x.shape, "u1") | rng.integers(0, 2, x.shape, "u1") << 7
        values = values_of(codes, dtype)
        grid = (*x.shape[:-2], -(-x.shape[-2] // rows), -(-x.shape[-1] // cols))
        scales = (rng.uniform(0.2, 0.6, grid) / values.max()).astype("f4")
        down, across = np.arange(x.shape[-2]) // rows, np.arange(x.shape[-1]) // cols
        plain.tensors[name] = values * scales[..., down, :][..., across]
        packed.tensors[name] = codes.view(np.dtype("u1", metadata={"dtype": dtype}))
        packed.tensors[name + ending] = scales.reshape(()) if scales.size == 1 else scales
    return packed, plain


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


@pytest.mark.parametrize(
    "model_type, form, dtype",
    [
        *(("llama", form, "F8_E4M3") for form in FORMS),
        ("llama", "blocks", "F8_E5M2"),
        *(
            (model_type, form, "F8_E4M3")
            for model_type in [
                "gpt2",
                "mixtral",
                "gpt_oss",
                "qwen3_5_moe_text",
                "phi3",
                "deepseek_v3",
            ]
            for form in ["blocks", "tensor"]
        ),
    ],
)
def test_it_converts_as_its_values_do(desk, model_type, form, dtype):
    packed, plain = in_fp8(Checkpoint(model_type), form, dtype)
    assert len(packed.tensors) > len(plain.tensors)
    assert desk.convert(packed, "--type", "f32") == desk.convert(plain, "--type", "f32")


def test_every_tool_takes_the_folder(desk):
    packed, plain = in_fp8(Checkpoint("qwen3"))
    packed.tensors["model.layers.0.mlp.up_proj.input_scale"] = np.ones(())
    folder, small = desk.folder(packed), desk.path / "small.gguf"
    for flags, kind in [(["--fp8-as-q8"], "q8_0"), ([], "bf16")]:
        desk.convert(folder, *flags)
        types = {t.name: t.type for t in gguf_file.read(desk.out)[1]}
        assert (types["blk.0.ffn_up.weight"], types["token_embd.weight"]) == (kind, "f32")
        quern("convert-check", folder, desk.out, "-c", 16)
    assert desk.logits(folder).tobytes() == desk.logits().tobytes()
    assert nmse(desk.logits(), plain.logits(TOKENS)) < 1e-3
    quern("quantize", folder, small, "Q4_0")
    quern("convert-check", folder, small, "-c", 16)
    quern("quantize", desk.folder(plain), desk.out, "Q4_0")
    assert small.read_bytes() == desk.out.read_bytes()


@pytest.mark.parametrize(
    "settings, word",
    [
        ({"quant_method": "gptq"}, "quant_method gptq"),
        (compressed("channel", type="int"), "type int"),
        (compressed("group"), "strategy group"),
        (compressed("channel") | {"format": "pack-quantized"}, "pack-quantized"),
        (compressed("channel") | {"transform_config": {"a": 1}}, "transform_config"),
        (BLOCKS | {"weight_block_size": [0, 1]}, "weight_block_size"),
        (BLOCKS | {"weight_block_size": [128, 128]}, "weight_scale_inv"),
        (None, "F8_E4M3"),
    ],
)
def test_other_settings_are_refused_by_name(desk, settings, word):
    packed, _ = in_fp8(Checkpoint())
    packed.config["quantization_config"] = settings
    desk.refuse(packed, word)


def test_damaged_tensors_are_refused_by_name(desk):
    packed, _ = in_fp8(Checkpoint())
    packed.tensors[UP][5, 6] = 0x7F
    desk.refuse(packed, "blk.0.ffn_up.weight", "row 5, column 6 is NaN")
    packed.tensors[UP + "_zero_point"] = np.ones(())
    desk.refuse(packed, UP + "_zero_point")
    del packed.tensors[UP + "_scale_inv"]
    desk.refuse(packed, UP + "_scale_inv", "missing")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_transformers_dequantizes_alike(desk, model_type, monkeypatch):
    torch, transformers = need_module("torch"), need_module("transformers")
    codes = np.arange(124, dtype="u1")
    for dtype, kind in [("F8_E4M3", torch.float8_e4m3fn), ("F8_E5M2", torch.float8_e5m2)]:
        assert np.array_equal(values_of(codes, dtype), torch.tensor(codes).view(kind).float())

    # It takes no ragged blocks.
    even = BLOCKS | {"weight_block_size": [16, 8], "activation_scheme": "dynamic"}
    monkeypatch.setitem(FORMS, "even", (even, "_scale_inv", (16, 8)))
    folder = desk.folder(in_fp8(Checkpoint(model_type), "even")[0])
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=settings
    )
    with torch.no_grad():
        expected = model(torch.tensor(TOKENS[None])).logits[0].numpy()
    desk.convert(folder, "--type", "f32")
    assert nmse(desk.logits(), expected) < 1e-8
