"""Files laid out as Ollama's are: each is the same model as the standard file, or is refused."""

import base64
import dataclasses
import json

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, quern_logits
from conftest import quern
from desk import TOKENS
from embedders import Gemma
from encoder import results, words
from gguf_file import random_tensor

BLOB = "blobs/sha256-" + "5a" * 32
VISION = ["v.blk.0.attn_q.weight", "mm.linear_1.weight"]


class File:
    """A converted model, to be laid out otherwise. "~" stands for its architecture and a dot."""

    def __init__(self, folder, model, **settings):
        self.folder, self.standard = folder, folder / "standard.gguf"
        model = Checkpoint(model, **settings) if isinstance(model, str) else model
        quern("convert", model.save(folder / "model"), "-o", self.standard)
        keys, self.tensors = gguf_file.read(self.standard)
        own = keys["general.architecture"][1].decode() + "."
        self.keys = {
            "~" + name.removeprefix(own) if name.startswith(own) else name: value
            for name, value in keys.items()
            if not name.startswith("tokenizer.quern.")
        }
        self.architecture = own[:-1]

    def change(self, changes):
        """None removes a key."""
        self.keys = {k: v for k, v in (self.keys | changes).items() if v is not None}

    def move(self, name, other):
        self.keys[other] = self.keys.pop(name)

    def rename(self, part, other):
        assert any(part in t.name for t in self.tensors)
        self.tensors = [
            dataclasses.replace(t, name=t.name.replace(part, other)) for t in self.tensors
        ]

    def bundle(self, *names):
        self.tensors[1:1] = [random_tensor(name, 32, 32) for name in names]

    def save(self):
        keys = {name.replace("~", self.architecture + "."): v for name, v in self.keys.items()}
        (self.folder / BLOB).parent.mkdir(exist_ok=True)
        keys["general.architecture"] = self.architecture
        tensors = [dataclasses.replace(t, offset=None) for t in self.tensors]
        return gguf_file.write(self.folder / BLOB, keys, tensors)

    def logits(self, path):
        return quern_logits(path, TOKENS[:40], self.folder)


def gptoss(folder):
    f = File(folder, "gpt_oss")
    f.architecture = "gptoss"
    f.change(dict.fromkeys(["~rope.scaling.type", "~feed_forward_length"]))
    f.change({"~expert_feed_forward_length": None})
    f.rename("attn_output", "attn_out")
    f.rename("attn_sinks.weight", "attn_sinks")
    f.rename("post_attention_norm", "ffn_norm")
    return f


def qwen35(folder, kind="qwen3_5_text"):
    f = File(folder, kind)
    f.change(
        {"~attention.head_count_kv": [0, 2], "~rope.dimension_sections": ("i32", [11, 11, 10])}
    )
    f.change({"~ssm.v_head_reordered": True, "~vision.block_count": 1, "~image_token_id": 5})
    f.rename("ssm_dt.bias", "ssm_dt")
    f.bundle(*VISION, "mtp.fc.weight")
    return f


def qwen35moe(folder):
    f = qwen35(folder, "qwen3_5_moe_text")
    f.change({"~norm_top_k_prob": True, "~feed_forward_length": 0})
    return f


def qwen3vlmoe(folder):
    f = File(folder, "qwen3_vl_moe_text")
    f.change(dict.fromkeys(["~rope.dimension_sections", "~n_deepstack_layers"]))
    f.change({"~rope.mrope_section": ("i32", [24, 20, 20]), "~expert_feed_forward_length": None})
    f.change({"~vision.block_count": 3, "~vision.deepstack_visual_indexes": ("i32", [0, 2])})
    f.bundle(*VISION)
    return f


def qwen3next(folder):
    f = File(folder, "qwen3_next", norm_topk_prob=False)
    f.change({"~attention.head_count_kv": [0, 2]})
    f.move("~expert_weights_norm", "~norm_top_k_prob")
    f.rename("ssm_dt.bias", "ssm_dt")
    return f


def gemma3(folder, **settings):
    f = File(folder, "gemma3_text", **{"rope_theta": 1e6, "rms_norm_eps": 1e-6} | settings)
    for name, value in [("tokens", b"<image_soft_token>"), ("token_type", 3)]:
        f.keys["tokenizer.ggml." + name][1].append(value)
    return f


def gemma3_1b(folder):
    f = gemma3(folder, num_hidden_layers=26, layer_types=None, rope_theta=5e5)
    f.move("~rope.freq_base", "~rope.global.freq_base")
    f.move("~rope.freq_base_swa", "~rope.local.freq_base")
    f.change({"~final_logit_softcapping": 30.0})
    return f


def gemma3_4b(folder):
    scaling = {"rope_type": "linear", "factor": 8}
    f = gemma3(folder, num_hidden_layers=34, layer_types=None, rope_scaling=scaling)
    f.change({name: None for name in f.keys if name.startswith("~rope.")})
    f.change({"~attention.layer_norm_rms_epsilon": None, "~mm.tokens_per_image": 256})
    f.bundle(*VISION)
    return f


def gemma4(folder):
    f = File(folder, "gemma4_text")
    f.rename("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    f.bundle(*VISION, "a.conv1d.0.weight", "model.vision_tower.std_bias")
    return f


def ministral(folder):
    f = File(folder, "ministral3")
    f.move("~attention.temperature_scale", "~rope.scaling_beta")
    f.move("~rope.scaling.yarn_log_multiplier", "~rope.scaling.mscale_all_dim")
    f.change({"~rope.scaling.mscale": 1.0, "~rope.scaling.beta_fast": 32.0})
    f.change({"~image_token_index": 10, "~spatial_merge_size": 2, "~mm.projector_bias": False})
    f.bundle(*VISION)
    return f


def ministral_without_beta(folder):
    f = ministral(folder)
    f.change({"~rope.scaling_beta": None})
    return f


def mistral_small(folder):
    f = File(folder, "ministral3", rope_parameters={"rope_type": "default"})
    f.change({"~rope.scaling.type": "", "~rope.scaling.factor": 0.0})
    f.change({"~rope.scaling.yarn_beta_fast": 0.0, "~rope.scaling.yarn_beta_slow": 0.0})
    return f


def llama(folder):
    f = File(folder, "llama", head_dim=32)
    f.change({"~attention.head_dim": 32, "~rope.dimension_count": 16})
    return f


def granite4(folder):
    """This one is llama.cpp's doing."""
    f = File(folder, "granite")
    f.change({"~attention.head_count_kv": [2, 2], "~rope.scaling.finetuned": True})
    f.change({"~ssm.conv_kernel": 4, "~ssm.state_size": 256, "~expert_count": 0})
    return f


def glm4moelite(folder):
    f = File(folder, "deepseek_v3")
    f.architecture = "glm4moelite"
    for name in "~attention.key_length", "~attention.value_length":
        f.change({name: f.keys[name + "_mla"], name + "_mla": f.keys[name]})
    f.change({"~attention.head_count_kv": 4, "tokenizer.ggml.pre": "default"})
    return f


def lfm2(folder):
    f = File(folder, "lfm2")
    f.rename("token_embd_norm", "output_norm")
    f.change({"~feed_forward_length": 144, "~attention.value_length": 16})
    return f


def nemotron_omni(folder):
    model = Checkpoint("nemotron_h_moe", moe_latent_size=64)
    for i in 1, 2:
        weights = np.random.default_rng(i).normal(0, 0.2, (64, 64))
        model.tensors[f"backbone.layers.1.mixer.fc{i}_latent_proj.weight"] = weights
    f = File(folder, model)
    f.architecture = "nemotron_h_omni"
    f.change({"~moe_latent_size": None, "~rope.freq_base": 1e4, "~audio.block_count": 1})
    f.rename("ffn_latent_down", "ffn_latent_in")
    f.rename("ffn_latent_up", "ffn_latent_out")
    f.bundle(*VISION, "a.blk.0.attn_q.weight", "mtp.layers.0.norm.weight")
    return f


LAYOUTS = [
    gptoss,
    qwen35,
    qwen35moe,
    qwen3vlmoe,
    qwen3next,
    gemma3_1b,
    gemma3_4b,
    gemma4,
    ministral,
    ministral_without_beta,
    mistral_small,
    llama,
    granite4,
    glm4moelite,
    lfm2,
    nemotron_omni,
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_runs_and_quantizes_as_the_standard_file_does(layout, tmp_path):
    f = layout(tmp_path)
    path = f.save()
    assert np.array_equal(f.logits(path), f.logits(f.standard))
    quern("generate", "-m", path, "-p", "a", "-n", 1)

    ours, wanted = tmp_path / "ours.gguf", tmp_path / "wanted.gguf"
    done = quern("quantize", path, ours, "Q8_0")
    quern("quantize", f.standard, wanted, "Q8_0")
    tensors = gguf_file.read(ours)[1]
    assert tensors == gguf_file.read(wanted)[1]
    assert (b"are left out" in done.stderr) == (len(f.tensors) > len(tensors))
    assert np.array_equal(f.logits(ours), f.logits(wanted))


def test_embeddinggemma_under_the_name_of_gemma3(tmp_path):
    f, texts = File(tmp_path, Gemma()), [words(30)]
    f.architecture = "gemma3"
    f.change({name: None for name in f.keys if name.startswith("~dense_")})
    f.move("~rope.freq_base_swa", "~rope.local.freq_base")
    for part, other in ("dense_2", "dense.0"), ("dense_3", "dense.1"), ("output_norm", "norm"):
        f.rename(part, other)
    keys = gguf_file.read(f.standard)[0]
    f.change({name: value for name, value in keys.items() if name.startswith("tokenizer.")})
    assert np.array_equal(results(f.save(), texts), results(f.standard, texts))


def test_qwen3vl_gets_the_keys_that_pictures_need(tmp_path):
    quern("quantize", qwen3vlmoe(tmp_path).save(), tmp_path / "out.gguf", "F32")
    keys = gguf_file.read(tmp_path / "out.gguf")[0]
    assert keys["qwen3vlmoe.n_deepstack_layers"] == ("u32", 2)
    assert keys["qwen3vlmoe.rope.dimension_sections"] == ("i32", [24, 20, 20, 0])


def test_a_split_file_loses_tensors_in_several_shards(tmp_path):
    f = qwen35(tmp_path)
    f.tensors.append(random_tensor("v.post_ln.weight", 32))
    quern("gguf", "split", "--split-max-tensors", 12, f.save(), tmp_path / "in")
    first = sorted(tmp_path.glob("in-*"))[0]
    quern("quantize", "--keep-split", first, tmp_path / "out.gguf", "F32")
    assert np.array_equal(f.logits(sorted(tmp_path.glob("out-*"))[0]), f.logits(f.standard))


def test_an_edit_keeps_the_layout_and_leaves_the_store_alone(tmp_path):
    path, out = qwen35(tmp_path).save(), tmp_path / "out.gguf"
    edit = ["gguf", "set", path, "general.name=x"]
    assert b"Ollama's store" in quern(*edit, status=2).stderr
    quern(*edit, "-o", out)
    assert gguf_file.read(out)[1] == gguf_file.read(path)[1]


@pytest.mark.parametrize(
    "layout, keys, tensor, named",
    [
        (gptoss, {}, "blk.0.ffn_gate_up_exps.weight", "ffn_gate_up_exps.weight: its gates"),
        (gptoss, {"gpt-oss.block_count": 2}, None, "gpt-oss.block_count: "),
        (qwen35, {}, "blk.0.ssm_dt.bias", "ssm_dt.bias: the file has it under two names"),
        (qwen35, {"~attention.head_count_kv": [1, 2]}, None, "head_count_kv: "),
        (ministral, {"~rope.scaling.mscale": 0.5}, None, "rope.scaling.mscale: "),
        (ministral, {"~rope.scaling.type": ""}, None, "rope.scaling.type: "),
        (llama, {}, "v.blk.0.attn_q.weight", "v.blk.0.attn_q.weight: "),
    ],
)
def test_what_no_layout_explains_is_refused(layout, keys, tensor, named, tmp_path):
    f = layout(tmp_path)
    f.change(keys)
    f.bundle(*filter(None, [tensor]))
    assert named in quern("generate", "-m", f.save(), "-p", "a", status=1).stderr.decode()


def write_vocab(path, architecture, model, splitter, tokens, more=()):
    keys = {"model": model, "pre": splitter, "tokens": tokens, "add_bos_token": False} | dict(more)
    keys = {"tokenizer.ggml." + name: value for name, value in keys.items()}
    return gguf_file.write(path, {"general.architecture": architecture} | keys)


def ids(path, text):
    return json.loads(quern("tokenize", "-m", path, "-p", text, "--ids").stdout)


@pytest.mark.parametrize("architecture", ["gptoss", "glm4moelite", "mistral3", "lfm2", "llama"])
def test_the_default_splitter_stands_for_the_familys(architecture, tmp_path):
    """Unlike it, these let a letter take the mark before it."""
    tokens = ["a", "(", "(a"]
    if architecture == "llama":
        tokens += [f"t{i}" for i in range(3, 128009)] + ["<|eot_id|>"]
    vocab = "gpt2", "default", tokens, {"merges": ["( a"]}
    assert ids(write_vocab(tmp_path / "a", "gpt2", *vocab), "(a") == [1, 0]
    assert ids(write_vocab(tmp_path / "b", architecture, *vocab), "(a") == [2]


def test_gemma4_has_merges_though_it_is_labelled_llama(tmp_path):
    more = {"merges": ["b c"], "scores": [0.0, 0.0, 0.0, 5.0, 1.0], "add_space_prefix": False}
    vocab = "llama", "gemma4", ["a", "b", "c", "ab", "bc"], more
    assert ids(write_vocab(tmp_path / "a", "llama", *vocab), "abc") == [3, 2]
    assert ids(write_vocab(tmp_path / "b", "gemma4", *vocab), "abc")[-2:] == [0, 4]


@pytest.mark.parametrize("size", [254, 255, 256])
def test_a_character_map_in_base64(size, tmp_path):
    name, data = "tokenizer.ggml.precompiled_charsmap", bytes(range(size))
    keys = {"general.architecture": "bert", name: list(base64.b64encode(data).decode())}
    path = gguf_file.write(tmp_path / "in", keys, [random_tensor("token_embd.weight", 32, 2)])
    quern("quantize", path, tmp_path / "out.gguf", "COPY")
    assert gguf_file.read(tmp_path / "out.gguf")[0][name] == ("u8", list(data))


def test_a_cache_saved_before_a_layout_was_known_still_fits(tmp_path):
    f = File(tmp_path, "gemma3_text", num_hidden_layers=26, layer_types=None)
    f.change({"~final_logit_softcapping": 30.0})
    flags = ["-p", "rye and oats", "-n", 1, "--prompt-cache", tmp_path / "cache"]
    as_stored = f.logits(f.save())
    quern("generate", "-m", f.save(), *flags)
    f.change({"tokenizer.ggml.add_padding_token": False})  # now it is known as Ollama's
    assert (f.logits(f.save()) != as_stored).any()
    assert not quern("generate", "-m", f.save(), *flags).stderr
