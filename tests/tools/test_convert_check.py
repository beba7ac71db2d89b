"""quern-convert-check passes faithful files of every family and type, and says when it cannot."""

import checking
import numpy as np
import pytest
from checking import Edited, Pair, convert, fails, passes, quantize, refusal, run, swap
from checkpoint import Checkpoint
from conftest import peak_memory, quern
from encoder import Encoder
from families import FAMILIES

# Shared fixtures
small = checking.small
deep = checking.deep


# Faithful files


@pytest.mark.parametrize("model_type", FAMILIES)
def test_an_exact_file_has_no_error(model_type, tmp_path):
    report = passes(*convert(Checkpoint(model_type), tmp_path / "m"))
    assert report["nmse"] == report["kld_max"] == 0 and report["same_top"] == report["top_10"] == 1
    assert [layer["name"] for layer in report["layers"]][:3] == ["embeddings", "blk.0", "blk.1"]


def test_an_encoder(tmp_path):
    folder, path = convert(Encoder(), tmp_path / "m")
    report = passes(folder, path)
    assert report["nmse"] == 0 and report["kld_mean"] is None
    edited = Edited(path)
    edited.tensors["blk.1.layer_output_norm.bias"] = edited.tensors["blk.0.layer_output_norm.bias"]
    report = fails("tensors", "blk.1.layer_output_norm.bias", "differ", folder, edited.save(path))
    assert [s["failures"][0]["name"] for s in report["stages"][3:]] == ["blk.1", "output"]


def test_experts_joined_as_some_converters_do(tmp_path):
    pair = Pair(tmp_path, "qwen3_5_moe_text")
    edited, path = pair.edit(), tmp_path / "m.gguf"
    for name in [name for name in edited.tensors if "gate_exps" in name]:
        halves = [edited.tensors.pop(name.replace("gate", part)) for part in ["gate", "up"]]
        edited.tensors[name.replace("gate", "gate_up")] = np.concatenate(halves, 1)
    assert passes(pair.folder, edited.save(path))["nmse"] == 0
    swap(edited.tensors["blk.1.ffn_gate_up_exps.weight"], 1, 2)
    fails("tensors", "blk.1.ffn_gate_up_exps.weight", "differ", pair.folder, edited.save(path))


def test_the_report_for_people(small):
    done = run(small.folder, small.file)
    lines = done.stdout.decode().splitlines()
    assert done.stderr == b"" and lines[-1] == "The file is faithful to the checkpoint."
    stages = [line.split()[:2] for line in lines if line[0].islower()]
    assert stages == [[s, "ok"] for s in "metadata tokenizer tensors activations logits".split()]
    assert run(small.folder, "-qm", small.file).stdout.decode().splitlines() == lines[-1:]
    assert b"blk.1.ffn_up.weight" in run(small.folder, small.file, "-v").stdout


@pytest.mark.parametrize(
    "preset", "F16 BF16 Q8_0 Q6_K Q5_K_S Q5_1 Q4_K_S Q4_0 IQ4_XS Q3_K_S IQ3_S Q2_K".split()
)
def test_every_type_passes_and_shows_swapped_rows(deep, preset, tmp_path):
    faithful = passes(deep.folder, quantize(deep.file, preset), "-c", 32)
    assert faithful["nmse"] > 0 or "F16" in preset
    edited = deep.edit()
    swap(edited.tensors["blk.0.ffn_up.weight"], 3, 200)
    faulty = quantize(edited.save(tmp_path / "m.gguf"), preset)
    detail = "row 3 holds what belongs in row 200; 2 of 256 rows differ"
    fails("tensors", "blk.0.ffn_up.weight", detail, deep.folder, faulty, "-c", 32)


def test_harmless_differences_pass(tmp_path):
    pair = Pair(tmp_path, "llama", tie_word_embeddings=True)
    edited = pair.edit().as_llama_cpp_writes_it()
    edited.keys["llama.rope.scaling.type"] = "none"
    edited.keys["llama.rope.scaling.original_context_length"] = 128
    edited.keys["llama.attention.sliding_window"] = 256
    edited.keys.pop("llama.vocab_size", None)
    del edited.keys["llama.rope.freq_base"]
    for name in ["tokenizer.ggml.tokens", "tokenizer.ggml.token_type"]:
        del edited.keys[name][1][270:]
    edited.keys["tokenizer.ggml.tokens"][1][265] = b"<unused>"
    edited.tensors["token_embd.weight"] = edited.tensors["token_embd.weight"][:270]
    edited.tensors["output.weight"] = edited.tensors["token_embd.weight"]
    assert passes(pair.folder, edited.save(tmp_path / "any name.bin"))["nmse"] == 0


def test_what_llama_cpps_keys_cannot_say_is_a_note(tmp_path):
    model = Checkpoint()
    model.tokenizer["normalizer"] = {"type": "NFC"}
    folder, path = convert(model, tmp_path / "m")
    assert passes(folder, path)["stages"][1]["notes"] == []
    report = passes(folder, Edited(path).as_llama_cpp_writes_it().save(path))
    assert "unnormalized text" in report["stages"][1]["notes"][0]["detail"]


def test_split_files(small, tmp_path):
    quern("gguf", "split", small.file, tmp_path / "part", "--split-max-tensors", 10)
    assert passes(small.folder, sorted(tmp_path.iterdir())[1])["nmse"] == 0


def test_the_prompt_crosses_the_window(tmp_path):
    settings = {"sliding_window": 700, "max_position_embeddings": 4096}
    folder, path = convert(Checkpoint("mistral", **settings), tmp_path / "m")
    edited = Edited(path)
    del edited.keys["llama.attention.sliding_window"]
    name = "llama.attention.sliding_window"
    report = fails("metadata", name, "lacks the key, but 700", folder, edited.save(path))
    assert report["worst_position"] >= 700 and not report["stages"][3]["ok"]


def test_checks_that_cannot_be_made(small, tmp_path):
    assert "not a folder" in refusal(small.file, small.folder)
    assert "a folder, not a GGUF file" in refusal(small.folder, small.folder)
    assert "config.json" in refusal(tmp_path, small.file)
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(small.file.read_bytes()[:-100])
    assert "incomplete" in refusal(small.folder, cut)
    assert "Is a directory" in refusal(small.folder, small.file, "-f", tmp_path)
    assert "a prompt of 0 tokens" in refusal(small.folder, small.file, "-p", "")
    for flags in [
        "",
        "a",
        "a b -m c",
        "a b -p x -c 4",
        "a b -c 4 --reference r",
        "a b --prompt-ids x",
    ]:
        refusal(*flags.split(), status=2)


def test_memory_does_not_grow_with_the_layers(tmp_path):
    """GPT-2's matrices are transposed as they are read, so none can stay in its file."""

    def peak(n_layers):
        pair = convert(Checkpoint("gpt2", n_embd=256, n_layer=n_layers), tmp_path / "m")
        return peak_memory("convert-check", "-t1", "-c4", *pair)[1], pair[1].stat().st_size

    (few, _), (many, size) = peak(2), peak(10)
    assert many - few < size / 4
