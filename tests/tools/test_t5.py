"""Encoder-decoders, in each tool."""

import json
from concurrent.futures import ThreadPoolExecutor

import gguf_file
import numpy as np
import pytest
from checkpoint import nmse, quern_logits, write_safetensors
from conftest import isas_present, quern
from desk import Desk
from quant_files import read_imatrix
from serving import Server, need_server
from t5 import EOS, FLAN, START, T5, VARIANTS, text_of

MODEL = T5(**FLAN)
SAMPLED = ["-n", 20, "-s", 1, "--ignore-eos", "-t", 1]
STORY = "The miller ground the grain in the mill by the river, and then he slept. "

# Some repeat, and some start with the whole input of another.
PROMPTS = [STORY, STORY + "Why?", STORY, "a", STORY + "<|endoftext|>more", STORY * 3, "a<pad>b", ""]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("t5"))
    desk.convert(MODEL)
    return desk.out


def generate(model, *args, tool="generate"):
    return json.loads(quern(tool, "-m", model, "--json", *args).stdout)


def listed(ids):
    return ",".join(map(str, ids))


@pytest.fixture(scope="module")
def alone(model):
    """What each of the prompts gives by itself."""
    return [generate(model, "-p", prompt, *SAMPLED)["tokens"] for prompt in PROMPTS]


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_follow_the_definition_from_a_folder_or_a_file(tmp_path, name):
    desk, checkpoint, ids = Desk(tmp_path), T5(**VARIANTS[name]), text_of(150, 140)
    folder = desk.folder(checkpoint)
    desk.convert(folder)
    logits = quern_logits(desk.out, ids, tmp_path)
    assert nmse(logits[150:], checkpoint.logits(ids)) < 1e-8
    assert logits[:150].argmax(-1).tolist() == [EOS] * 149 + [START]
    assert quern_logits(folder, ids, tmp_path).tobytes() == logits.tobytes()


@pytest.mark.parametrize("name", ["first", "flan"])
def test_a_file_without_querns_keys_is_told_by_its_tensors(tmp_path, name):
    desk, checkpoint, ids = Desk(tmp_path), T5(**VARIANTS[name]), text_of(9, 9)
    desk.convert(checkpoint)
    keys, tensors = gguf_file.read(desk.out)
    for key in ["feed_forward_activation", "scale_decoder_outputs", "input_end_token_id"]:
        del keys["t5." + key]
    gguf_file.write(desk.out, keys, tensors)
    assert nmse(quern_logits(desk.out, ids, tmp_path)[9:], checkpoint.logits(ids)) < 1e-8


def test_activations_beyond_the_range_of_f16_do_no_harm(tmp_path):
    desk, checkpoint, ids = Desk(tmp_path), T5(**FLAN), text_of(40, 20)
    for name, values in checkpoint.tensors.items():
        values *= 4096 if name.endswith(("wi_1.weight", "wo.weight")) else 1
    for kind, limit in [("f16", 1e-4), ("q8_0", 0.05)]:
        desk.convert(checkpoint, "--type", kind)
        logits = quern_logits(desk.out, ids, tmp_path, cache="f16")
        assert nmse(logits[40:], checkpoint.logits(ids)) < limit


@pytest.mark.parametrize("cache", ["f16", "q4_0"])
def test_the_bits_do_not_depend_on_how_a_text_is_run(model, cache):
    flags = ["-m", model, "--prompt-ids", listed(text_of(270, 40)), "-n", 0, "--logits", "-"]
    ways = [["-t", 3], ["-b", 1], ["-b", 271], ["-b", 45, "-ub", 7], ["--isa", "scalar"]]
    ways += [["--isa", isa] for isa in isas_present()]
    runs = [quern("generate", *flags, "-ctk", cache, "-ctv", cache, *way) for way in ways]
    assert len({run.stdout for run in runs}) == 1


def test_a_prompt_is_the_input_unless_it_starts_the_answer_too(model):
    ids, greedy = text_of(12, 1), ["--temp", 0, "--ignore-eos", "-n"]
    whole = generate(model, "--prompt-ids", listed(ids), *greedy, 8)
    logits = MODEL.logits(ids + whole["tokens"][:-1])
    assert whole["tokens"] == (logits[:, 1:].argmax(-1) + 1).tolist()
    for shorter in [ids[:-1], ids[:-2]]:
        result = generate(model, "--prompt-ids", listed(shorter), *greedy, 8)
        assert (result["tokens"], result["n_prompt"]) == (whole["tokens"], 13)
    begun = ids + whole["tokens"][:3] + [EOS]  # as a tokenizer would end it
    assert (
        generate(model, "--prompt-ids", listed(begun), *greedy, 5)["tokens"] == whole["tokens"][3:]
    )


def test_penalties_do_not_count_the_input(model):
    flags = ["--prompt-ids", listed(range(1, START)), "--temp", 0, "-n", 1, "--ignore-eos"]
    first = generate(model, *flags)["tokens"]
    assert first[0] < START
    penalty = ["--presence-penalty", 1000, "--repeat-last-n", -1]
    assert generate(model, *flags, *penalty)["tokens"] == first


@pytest.mark.parametrize("flags", [["-np", 8], ["-np", 3, "-b", 37], ["-np", 4, "-c", 256]])
def test_many_prompts_give_what_each_gives_alone(model, alone, flags):
    lines = "".join(json.dumps({"prompt": prompt, "seed": 1}) + "\n" for prompt in PROMPTS)
    done = quern("generate", "-m", model, "--prompts", "-", *SAMPLED, *flags, stdin=lines.encode())
    assert [json.loads(line)["tokens"] for line in done.stdout.splitlines()] == alone
    assert len({tuple(tokens) for tokens in alone}) == len(set(PROMPTS))


def test_speculation_changes_nothing(model, alone):
    for drafter in [["--lookup"], ["-md", model]]:
        result = generate(
            model, "-p", STORY, *SAMPLED, *drafter, "--draft-min", 3, tool="speculative"
        )
        assert result["tokens"] == alone[0]
    assert result["n_accept"] >= 10


def test_a_prompt_cache_serves_only_the_same_input(model, alone, tmp_path):
    for index, hit in [(0, False), (2, True), (4, False), (1, False), (1, True)]:
        result = generate(model, "-p", PROMPTS[index], *SAMPLED, "--prompt-cache", tmp_path / "c")
        assert result["tokens"] == alone[index]
        assert result["n_cached"] == hit * (result["n_prompt"] - 1)


@pytest.mark.parametrize("flags", [[], ["-c", 256, "-b", 33, "--no-lookup"]])
def test_the_server_gives_many_clients_what_each_gets_alone(model, alone, flags):
    with Server(model, *flags) as server, ThreadPoolExecutor(12) as pool:
        replies = pool.map(lambda prompt: server.complete(prompt, 20), PROMPTS[:-1] * 3)
        assert [reply["tokens"] for reply in replies] == alone[:-1] * 3


def test_the_server_reuses_streams_constrains_and_saves(model, alone, tmp_path):
    def save(name):
        server.call("/slots/0?action=save", {"filename": name})
        return (tmp_path / name).read_bytes()

    with Server(model, "--slot-save-path", tmp_path) as server:
        first = server.complete(STORY, 20, id_slot=0)
        n_input, saved = first["tokens_evaluated"], save("first")
        assert server.complete(STORY)["timings"]["cache_n"] == n_input
        assert server.complete(PROMPTS[4])["timings"]["cache_n"] == 0

        request = {"prompt": STORY * 2, "max_tokens": 9, "seed": 5, "ignore_eos": True}
        choices = server.call("/v1/completions", request | {"n": 3})["choices"]
        for i, choice in enumerate(choices):
            *chunks, _ = server.stream("/v1/completions", request | {"seed": 5 + i})
            assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
        reply = server.complete("a", grammar='root ::= " yes"', ignore_eos=False)
        assert reply["content"] == " yes"
        assert "infill" in server.error("/infill", {"input_prefix": "a"}, 501).lower()

        server.complete(STORY, 20, id_slot=0, cache_prompt=False)
        assert save("again") == saved  # though other texts have been in its pages
    with Server(model, "--slot-save-path", tmp_path) as server:
        server.call("/slots/1?action=restore", {"filename": "first"})
        reply = server.complete(STORY, 20)
        assert (reply["tokens"], reply["timings"]["cache_n"]) == (alone[0], n_input)


def test_the_server_does_not_start_with_a_context_shift(model):
    need_server()
    done = quern("server", "-m", model, "--port", 0, "--context-shift", status=1)
    assert b"an encoder-decoder" in done.stderr


@pytest.mark.parametrize("whole", [True, False])
def test_the_encoder_alone_embeds(tmp_path, whole):
    desk, checkpoint = Desk(tmp_path), T5(**FLAN)
    folder = desk.folder(checkpoint if whole else checkpoint.encoder_alone())
    desk.convert(folder)
    quern("convert-check", folder, desk.out)
    with Server(desk.out, *["--embeddings"] * whole) as server:
        states = checkpoint.states(server.ids(STORY * 3, add_special=True))
        served = server.call("/v1/embeddings", {"input": ["a", STORY * 3]})["data"][1]
    mean = states.mean(0)
    assert np.allclose(served["embedding"], mean / np.linalg.norm(mean), atol=1e-5)
    for flags, expected in [([], mean), (["--pooling", "none"], states)]:
        done = quern("embed", "-m", desk.out, "-p", STORY * 3, "--no-normalize", *flags)
        assert np.allclose(json.loads(done.stdout)["embedding"], expected, atol=1e-4)
    if not whole:
        assert b"is an encoder" in quern("generate", "-m", desk.out, "-p", "a", status=1).stderr


def test_every_matrix_gets_its_importance_and_the_result_is_checked(model, tmp_path):
    folder, text, matrix = MODEL.save(tmp_path / "m"), tmp_path / "text", tmp_path / "i.gguf"
    text.write_text(STORY * 9)
    quern("imatrix", "-m", model, "-f", text, "-c", 64, "-o", matrix)
    weighed = set(read_imatrix(matrix))
    names = [tensor.name for tensor in gguf_file.read(model)[1] if "blk" in tensor.name]
    assert {name for name in names if "norm" not in name and "rel_b" not in name} <= weighed
    quern("quantize", "--imatrix", matrix, model, tmp_path / "q.gguf", "Q4_K_M")
    for file in [model, tmp_path / "q.gguf"]:
        quern("convert-check", folder, file)

    keys, tensors = gguf_file.read(model)
    del keys["t5.scale_decoder_outputs"]
    gguf_file.write(tmp_path / "wrong.gguf", keys | {"t5.scale_decoder_outputs": True}, tensors)
    quern("convert-check", folder, tmp_path / "wrong.gguf", status=3)


def test_an_adapter_applies_to_both_stacks(model, tmp_path):
    merged, ids, factors, rng = T5(**FLAN), text_of(20, 9), {}, np.random.default_rng(0)
    for name, weight in merged.tensors.items():
        if name.endswith((".q.weight", ".v.weight")):
            a, b = rng.normal(0, 0.1, (4, weight.shape[1])), rng.normal(0, 0.1, (len(weight), 4))
            stem = "base_model.model." + name.removesuffix("weight")
            factors |= {stem + "lora_A.weight": a, stem + "lora_B.weight": b}
            weight += 2 * b @ a
    config = {"peft_type": "LORA", "task_type": "SEQ_2_SEQ_LM", "r": 4, "lora_alpha": 8}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    write_safetensors(tmp_path / "adapter_model.safetensors", factors)
    quern("convert", tmp_path, "--base", MODEL.save(tmp_path / "base"), "-o", tmp_path / "a.gguf")
    flags = ["--prompt-ids", listed(ids), "-n", 0, "--logits", tmp_path / "l.npy"]
    quern("generate", "-m", model, "--lora", tmp_path / "a.gguf", *flags)
    logits = np.load(tmp_path / "l.npy")[20:]
    assert nmse(logits, merged.logits(ids)) < 1e-4 < nmse(logits, MODEL.logits(ids))


def test_the_benchmarks_run_both_stacks(model):
    flags = ["-p", 1, "-p", 40, "-n", 4, "-d", "0,9", "-pg", "8,2", "-r", 2, "-t", 1, "-o", "json"]
    rows = json.loads(quern("bench", "-m", model, *flags).stdout)
    assert len(rows) == 8 and all(row["avg_ts"] > 0 for row in rows)
    quern("batched-bench", "-m", model, "-npp", 8, "-ntg", 3, "-npl", "1,2", "-t", 1)


def test_what_cannot_apply_is_refused_by_name(model, tmp_path):
    text = tmp_path / "text"
    text.write_text(STORY * 30)
    for tool, *flags in [
        ["generate", "-m", model, "-p", "a", "--context-shift"],
        ["generate", "-m", model, "-i"],
        ["perplexity", "-m", model, "-f", text, "-c", 64],
        ["imatrix", "-m", model, "-f", text, "-c", 64, "-o", tmp_path / "i.gguf", "--ppl"],
        ["quantize", "--calibrate", text, model, tmp_path / "q.gguf", "Q4_0"],
        ["quantize", "--prune-layers", 1, model, tmp_path / "q.gguf", "Q4_0"],
    ]:
        assert b"an encoder-decoder" in quern(tool, *flags, status=1).stderr


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"feed_forward_proj": "gated-mish"}, "feed_forward_proj"),
        ({"relative_attention_max_distance": 16}, "32 buckets"),
        ({"decoder_start_token_id": 288}, "start token 288"),
        ({"num_decoder_layers": 3}, "decoder.block.2"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, settings, words):
    checkpoint = T5()
    checkpoint.config |= settings
    Desk(tmp_path).refuse(checkpoint, words)
