"""quern-convert and checkpoint folders, on checkpoints written with numpy."""

import json
import os
import resource
import subprocess

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, nmse, write_safetensors
from conftest import BUILD, quern
from desk import TOKENS, Desk

YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
KINDS = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "head_dim": 24}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {}),
}


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def make(kind):
    return Checkpoint(KINDS[kind][0], **KINDS[kind][1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
def test_a_folder_and_its_file_give_the_reference_logits(desk, kind, dtype):
    model = make(kind)
    folder = desk.folder(model, dtype)
    desk.convert(folder)
    assert nmse(desk.logits(), model.logits(TOKENS)) < 1e-9
    assert desk.logits(folder).tobytes() == desk.logits().tobytes()


def test_greedy_generation_follows_the_reference(desk):
    model, tokens = Checkpoint(), [5, 200, 31]
    for _ in range(12):
        tokens.append(int(model.logits(tokens)[-1].argmax()))
    assert 0 not in tokens
    desk.convert(model)
    flags = ["--prompt-ids", "5,200,31", "-n", 12, "--temp", 0, "-ctk", "f32", "-ctv", "f32"]
    done = quern("generate", "-m", desk.out, "--json", *flags)
    assert json.loads(done.stdout)["tokens"] == tokens[3:]


@pytest.mark.parametrize("kind", ["llama-biases", "gpt2"])
@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
def test_the_type_is_the_checkpoints_unless_one_is_named(desk, kind, dtype):
    kept = desk.convert(desk.folder(make(kind), dtype))
    for other in ["F32", "F16", "BF16"]:
        assert desk.convert(desk.folder(make(kind), other), "--type", dtype.lower()) == kept


def test_q8_0_is_close_and_reported(desk):
    model = Checkpoint()
    done = quern("convert", desk.folder(model), "-o", desk.out, "--type=q8_0", "--json")
    sizes = [
        (t.size, t.size * 4 if t.ndim == 1 else t.size // 32 * 34) for t in model.tensors.values()
    ]
    assert json.loads(done.stdout) == {
        "output": str(desk.out),
        "architecture": "llama",
        "type": "q8_0",
        "n_files": 1,
        "n_tensors": len(sizes),
        "n_params": sum(count for count, _ in sizes),
        "tensor_bytes": sum(size for _, size in sizes),
    }
    assert 1e-7 < nmse(desk.logits(), model.logits(TOKENS)) < 1e-2


def test_rows_that_do_not_fit_q8_0_are_reported(desk):
    folder = desk.folder(Checkpoint(intermediate_size=100))
    done = quern("convert", folder, "-o", desk.out, "--type", "q8_0")
    assert b"f16" in done.stderr and b"blk.0.ffn_down.weight" in done.stderr
    assert np.isfinite(desk.logits()).all()


def test_a_type_may_be_in_capitals(desk):
    folder = desk.folder(Checkpoint())
    assert desk.convert(folder, "--type", "Q8_0") == desk.convert(folder, "--type", "q8_0")


def test_threads_and_standard_output_give_the_same_bytes(desk):
    folder = desk.folder(Checkpoint("gpt2", n_embd=320))
    first = desk.convert(folder, "-t1")
    assert desk.convert(folder, "-t3") == first == quern("convert", "-m", folder, "-o", "-").stdout


def test_a_name_can_be_given_or_left_out(desk):
    assert b"general.name" not in desk.convert(Checkpoint(), "--no-card")
    assert "petit modèle".encode() in desk.convert(Checkpoint(), "--name", "petit modèle")


def test_a_later_shard_runs_the_model_and_a_missing_one_is_named(desk):
    desk.convert(Checkpoint())
    quern("gguf", "split", desk.out, desk.path / "part", "--split-max-tensors", 8)
    first, second, third = sorted(desk.path.glob("part-*"))
    assert desk.logits(third).tobytes() == desk.logits().tobytes()
    assert quern("tokenize", "-m", third, "--ids", "-p", "the").stdout == b"[258]\n"
    second.unlink()
    for shard in first, third:
        assert second.name.encode() in quern("generate", "-m", shard, "-pa", status=1).stderr


@pytest.mark.parametrize("alignment", [64, 4096])
def test_an_aligned_file_runs_and_is_quantized(desk, alignment):
    desk.convert(Checkpoint())
    keys, tensors = gguf_file.read(desk.out)
    keys["general.alignment"] = alignment
    for tensor in tensors:
        tensor.offset = None
    aligned = gguf_file.write(desk.path / "aligned.gguf", keys, tensors)
    assert desk.logits(aligned).tobytes() == desk.logits().tobytes()
    plain, small = desk.path / "plain.gguf", desk.path / "small.gguf"
    quern("quantize", desk.out, plain, "Q8_0")
    quern("quantize", aligned, small, "Q8_0")
    assert gguf_file.read(small)[0]["general.alignment"] == ("u32", alignment)
    assert desk.logits(small).tobytes() == desk.logits(plain).tobytes()


def test_memory_does_not_grow_with_the_model(desk):
    def peak_mib(model):
        command = [BUILD / "quern-convert", desk.folder(model), "-o", "-", "-t2"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            peak = 0
            while child.stdout.read(1 << 20):
                with open(f"/proc/{child.pid}/status") as status:
                    peak = max([peak] + [int(x.split()[1]) for x in status if "VmHWM" in x])
        assert child.returncode == 0 and peak
        return peak / 1024

    wide = {"hidden_size": 1024, "intermediate_size": 1024, "head_dim": 256}
    small, large = (peak_mib(Checkpoint(num_hidden_layers=n, **wide)) for n in (1, 3))
    assert large - small < 12  # the two more layers take 48 MiB


# Spellings of one checkpoint


def test_rope_scaling_and_rope_parameters(desk):
    old = Checkpoint(rope_theta=5e5, rope_scaling={"type": "yarn", **YARN})
    new = Checkpoint(rope_parameters={"rope_type": "yarn", "rope_theta": 5e5, **YARN})
    del new.config["rope_theta"]
    assert desk.convert(old) == desk.convert(new) != desk.convert(Checkpoint(rope_theta=5e5))
    for nothing in [None, {}, {"rope_type": "default", "factor": 2.0}]:
        assert desk.convert(Checkpoint(rope_scaling=nothing)) == desk.convert(Checkpoint())


def test_merges_as_strings_or_pairs(desk):
    joined = Checkpoint()
    joined.tokenizer["model"]["merges"] = [" ".join(m) for m in joined.tokenizer["model"]["merges"]]
    assert desk.convert(joined) == desk.convert(Checkpoint())


def test_chat_template_inline_or_in_a_file(desk):
    template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    inline, apart = Checkpoint(), desk.folder(Checkpoint())
    inline.tokenizer_config["chat_template"] = template
    (apart / "chat_template.jinja").write_text(template)
    assert desk.convert(inline) == desk.convert(apart)
    assert template.encode() in desk.out.read_bytes()


def test_crlf_and_byte_order_marks(desk):
    folder = desk.folder(Checkpoint())
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert desk.convert(folder) == desk.convert(Checkpoint())


def test_a_huge_model_max_length(desk):
    model = Checkpoint()
    model.tokenizer_config["model_max_length"] = 1000000000000000019884624838656
    assert desk.convert(model) == desk.convert(Checkpoint())


def test_only_the_index_counts(desk):
    model = Checkpoint()
    folder = desk.folder(Checkpoint(seed=9))  # its model.safetensors is now a stray
    places = {
        name: ["b part.weights", "a.safetensors"][i % 2] for i, name in enumerate(model.tensors)
    }
    for shard in set(places.values()):
        write_safetensors(
            folder / shard, {n: t for n, t in model.tensors.items() if places[n] == shard}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert desk.convert(folder) == desk.convert(model)


@pytest.mark.parametrize(
    "kind, prefix, buffer",
    [
        ("llama", "model.", "layers.0.self_attn.rotary_emb.inv_freq"),
        ("gpt2", "transformer.", "h.1.attn.bias"),
    ],
)
def test_bare_names_and_saved_buffers(desk, kind, prefix, buffer):
    model = make(kind)
    model.tensors = {name.removeprefix(prefix): t for name, t in model.tensors.items()}
    model.tensors[buffer] = np.ones(8)
    assert desk.convert(model) == desk.convert(make(kind))


@pytest.mark.parametrize(
    "model_type, defaults",
    [
        ("llama", {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}),
        ("llama", {"num_key_value_heads": 4, "head_dim": 16, "tie_word_embeddings": False}),
        ("mistral", {"max_position_embeddings": 131072, "sliding_window": 4096}),
        ("qwen2", {"max_position_embeddings": 32768, "use_sliding_window": False}),
        ("qwen3", {"head_dim": 128, "rms_norm_eps": 1e-6}),
        ("gpt2", {"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}),
    ],
)
def test_keys_left_out_get_the_defaults(desk, model_type, defaults):
    model = Checkpoint(model_type, **defaults)
    full = desk.convert(model)
    for key in defaults:
        del model.config[key]
    assert desk.convert(model) == full


def test_null_is_not_the_same_as_left_out(desk):
    model = Checkpoint("mistral", num_key_value_heads=4, sliding_window=None)
    model.config["num_key_value_heads"] = None
    assert b"sliding_window" not in desk.convert(model)
    del model.config["num_key_value_heads"]
    desk.refuse(model, "4 heads cannot share 8")


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_a_window_that_transformers_ignores_is_ignored(desk, model_type):
    leftover = Checkpoint(model_type, sliding_window=8, max_window_layers=0)
    assert desk.convert(leftover) == desk.convert(Checkpoint(model_type))


def test_tied_embeddings(desk):
    model = Checkpoint(tie_word_embeddings=True)
    desk.check(model)
    once = desk.out.read_bytes()
    model.tensors["lm_head.weight"] = model.tensors["model.embed_tokens.weight"]
    assert desk.convert(model) == once
    embeddings = model.tensors.pop("model.embed_tokens.weight")
    assert desk.convert(model) == once
    model.tensors["model.embed_tokens.weight"] = embeddings[::-1]
    desk.check(model)


def test_spare_embedding_rows_are_padded(desk):
    assert b"[PAD261]" in desk.convert(Checkpoint()) and b"[PAD287]" in desk.out.read_bytes()


def test_a_new_vocabulary_with_a_known_splitter(desk):
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    assert b"qwen2" in desk.convert(with_splitter(pattern))


# Refusals


def with_splitter(pattern):
    model = Checkpoint()
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    steps = [split, model.tokenizer["pre_tokenizer"] | {"use_regex": False}]
    model.tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    return model


def test_an_unknown_splitter(desk):
    model = Checkpoint()
    model.tokenizer["pre_tokenizer"] = {"type": "UnicodeScripts"}
    desk.refuse(model, "UnicodeScripts")


def test_fewer_embedding_rows_than_tokens(desk):
    desk.refuse(Checkpoint(vocab_size=256), "256", "261")


@pytest.mark.parametrize(
    "kind, settings, words",
    [
        ("llama", {"model_type": "falcon"}, ["'falcon'", "llama, mistral, mixtral"]),
        ("llama", {"model_type": None}, ["model_type"]),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, ["'dynamic'", "yarn"]),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, ["'longrope'"]),
        ("llama", {"rope_parameters": {"full_attention": {}}}, ["full_attention"]),
        ("llama", {"rope_scaling": {"type": "linear"}}, ["factor"]),
        ("llama", {"rope_scaling": "yarn"}, ["rope_scaling"]),
        ("llama", {"partial_rotary_factor": 0.5}, ["partial_rotary_factor", "0.5"]),
        ("llama", {"hidden_act": "gelu"}, ["hidden_act", "'gelu'"]),
        ("llama", {"is_causal": False}, ["is_causal"]),
        ("gpt2", {"is_causal": False}, ["is_causal"]),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 0.5}}}, ["per_layer_config"]),
        ("llama", {"transformers_weights": "b.safetensors"}, ["transformers_weights"]),
        ("gpt2", {"configuration_files": ["config.4.0.0.json"]}, ["configuration_files"]),
        ("llama", {"quantization_config": {"bits": 4}}, ["quantization_config"]),
        ("llama", {"hidden_size": 2**40}, ["hidden_size", "1048576"]),
        ("llama", {"hidden_size": 64.5}, ["hidden_size", "whole number"]),
        ("llama", {"hidden_size": "64"}, ["hidden_size", "whole number"]),
        ("llama", {"hidden_size": None}, ["hidden_size"]),
        ("llama", {"num_attention_heads": 0}, ["num_attention_heads"]),
        ("llama", {"num_attention_heads": 2**20}, ["wider than"]),
        ("llama", {"head_dim": 15}, ["head size is 15"]),
        ("llama", {"rms_norm_eps": -1}, ["rms_norm_eps"]),
        ("llama", {"intermediate_size": 128}, ["gate_proj.weight", "[96, 64]", "[128, 64]"]),
        ("llama", {"num_hidden_layers": 3}, ["layers.2.input_layernorm.weight", "missing"]),
        ("llama", {"num_hidden_layers": 1}, ["model.layers.1.", "no such tensor"]),
        ("qwen2", {"rope_scaling": {"type": "llama3", **YARN}}, ["'llama3'", "qwen2"]),
        ("qwen2", {"layer_types": ["full_attention"]}, ["layer_types", "2 layers"]),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, ["'linear_attention'"]),
        ("qwen3", {"tie_word_embeddings": False}, ["lm_head.weight", "tie_word_embeddings"]),
        ("qwen3", {"model_type": "qwen2"}, ["k_norm.weight", "no such tensor"]),
        ("gpt2", {"activation_function": "relu"}, ["activation_function", "'relu'"]),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, ["scale_attn_by_inverse_layer_idx"]),
        ("gpt2", {"scale_attn_weights": False}, ["scale_attn_weights"]),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(desk, kind, settings, words):
    model = make(kind)
    model.config |= settings
    desk.refuse(model, *words)


def test_an_adapter_beside_the_weights(desk):
    folder = desk.folder(Checkpoint())
    (folder / "adapter_config.json").write_text("{}")
    write_safetensors(folder / "adapter_model.safetensors", {"a": np.ones(2)})
    desk.refuse(folder, "adapter_config.json", "merge")


def test_weights_that_are_not_floats(desk):
    desk.refuse(desk.folder(Checkpoint(), "I32"), "embed_tokens", "I32")


def test_what_is_not_a_checkpoint(desk):
    desk.refuse(desk.path, "config.json")
    desk.refuse(desk.path / "absent", "absent", "No such file")
    desk.convert(Checkpoint())
    desk.refuse(desk.out, "not a folder", "quern-quantize")


def test_a_nan_leaves_the_old_output(desk):
    model = Checkpoint()
    old = desk.convert(model)
    model.tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = np.nan
    folder = desk.folder(model)
    before = sorted(desk.path.iterdir())
    assert b"blk.1.ffn_up.weight" in quern("convert", folder, "-o", desk.out, status=1).stderr
    assert desk.out.read_bytes() == old and sorted(desk.path.iterdir()) == before


def test_a_size_limit_leaves_the_old_output(desk):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    folder = desk.folder(Checkpoint())
    desk.out.write_bytes(b"old")
    done = quern("convert", folder, "-o", desk.out, status=1, preexec_fn=limit)
    assert b"File too large" in done.stderr
    assert desk.out.read_bytes() == b"old" and set(desk.path.iterdir()) == {folder.parent, desk.out}


def test_a_missing_folder_is_reported_before_the_work(desk):
    model = Checkpoint()
    model.tensors["model.embed_tokens.weight"][0, 0] = np.nan
    done = quern("convert", desk.folder(model), "-o", desk.path / "no/out.gguf", status=1)
    assert b"no/out.gguf: No such file" in done.stderr


def test_no_input_is_replaced(desk):
    folder = desk.folder(Checkpoint())
    for path in list(folder.iterdir()):
        link, contents = desk.path / f"{path.name}.gguf", path.read_bytes()
        os.link(path, link)
        os.symlink(path, symlink := link.with_suffix(".link"))
        for out in [path, link, symlink]:
            quern("convert", folder, "-o", out, status=1)
            assert out.read_bytes() == contents


@pytest.mark.parametrize(
    "args",
    ["", "-o x", "a b -o x", "a -m b -o x", "a -o x --type q4_0", "a -o - --json"],
)
def test_bad_usage(args):
    assert quern("convert", *args.split(), status=2).stdout == b""
