"""quern-server's completion routes, its own and OpenAI's, on a tiny model."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoint import softmax
from conftest import quern
from serving import MODEL, chat_both_ways, model_folder, running_server, saying  # noqa: F401


@pytest.mark.parametrize(
    "fields, flags",
    [
        ({"temperature": 0}, "--temp 0"),
        ({"seed": 7}, "-s 7"),
        ({"top_k": 0, "top_p": 0.7, "min_p": 0}, "--top-k 0 --top-p 0.7 --min-p 0"),
        ({"top_p": 0}, "--top-p 0"),
        ({"repeat_penalty": 3, "repeat_last_n": -1}, "--repeat-penalty 3 --repeat-last-n -1"),
        ({"repeat_penalty": 3, "repeat_last_n": 0}, ""),
        ({"presence_penalty": 2}, "--presence-penalty 2"),
        ({"frequency_penalty": -1}, "--frequency-penalty -1"),
        ({"samplers": ["dry", "top_k"], "top_k": 9}, "--top-k 9 --top-p 1 --min-p 0 --temp 1"),
        ({"samplers": "mt", "min_p": 0.3}, "--top-k 0 --top-p 1 --min-p 0.3"),
    ],
)
def test_completion_is_what_quern_generate_writes(server, folder, fields, flags):
    flags = f"-n 24 -s 1 -t 1 -ctk f32 -ctv f32 --ignore-eos --json {flags}".split()
    expected = json.loads(quern("generate", "-m", folder, "-p", "the mill", *flags).stdout)
    result = server.complete("the mill", 24, **fields)
    assert (result["tokens"], result["content"]) == (expected["tokens"], expected["text"])
    assert (result["stop_type"], result["tokens_predicted"], result["model"]) == (
        "limit",
        24,
        "tiny",
    )
    timings = result["timings"]
    assert timings["cache_n"] + timings["prompt_n"] == result["tokens_evaluated"]


def test_every_shape_of_prompt(server):
    ids = server.ids("the mill")
    forms = ["the mill", ids, [ids[0], " mill"], {"prompt_string": "the mill"}]
    alone = [server.complete(form) for form in forms]
    assert all((r["prompt"], r["tokens"]) == ("the mill", alone[0]["tokens"]) for r in alone)
    other = server.complete("grain")["tokens"]
    listed = server.complete([*forms, "grain"])
    assert [r["tokens"] for r in listed] == [alone[0]["tokens"]] * 4 + [other]
    assert [r["index"] for r in listed] == list(range(5))
    assert [r["tokens"] for r in server.complete(["grain"])] == [other]


def test_choices_take_consecutive_seeds(server):
    expected = [server.complete(p, seed=s)["tokens"] for p in "ab" for s in [5, 6, 7]]
    assert [r["tokens"] for r in server.complete(["a", "b"], seed=5, n_cmpl=3)] == expected
    first, second = server.complete(["a", "a"], 32, seed=-1)
    assert first["tokens"] != second["tokens"]
    again = server.complete("a", 32, seed=second["generation_settings"]["seed"])
    assert again["tokens"] == second["tokens"]


def test_a_seed_gives_one_text_alone_among_others_and_warm(server):
    rng = random.Random(1)
    prompt = rng.choices(range(1, 257), k=150)
    fields = {"seed": 3, "repeat_penalty": 1.5, "repeat_last_n": -1, "frequency_penalty": 0.2}
    cold = server.complete(prompt, 60, cache_prompt=False, **fields)
    warm = server.complete(prompt, 60, **fields)
    assert cold["timings"]["cache_n"] == 0 and warm["timings"]["cache_n"] == len(prompt) - 1
    others = [prompt[: rng.randrange(150)] + rng.choices(range(1, 257), k=20) for _ in range(15)]
    before = server.metric("n_decode_total")
    listed = server.complete([*others[:3], prompt, *others[3:]], 60, **fields)
    assert server.metric("n_decode_total") - before < 16 * 60 / 2  # so they did share passes
    with ThreadPoolExecutor(16) as pool:
        among = list(pool.map(lambda p: server.complete(p, 60, **fields), [*others, prompt]))
    assert cold["tokens"] == warm["tokens"] == among[-1]["tokens"] == listed[3]["tokens"]


def test_probabilities_are_the_models(server):
    prompt = server.ids("the mill")
    result = server.complete(prompt, 4, n_probs=3)
    logits = MODEL.logits(prompt + result["tokens"])[len(prompt) - 1 : -1]
    items = result["completion_probabilities"]
    assert server.complete(prompt, 4, logprobs=3)["completion_probabilities"] == items
    for token, item, row in zip(result["tokens"], items, np.log(softmax(logits)), strict=True):
        assert item["id"] == token and item["logprob"] == pytest.approx(row[token], abs=1e-3)
        assert [top["id"] for top in item["top_logprobs"]] == list(np.argsort(-row)[:3])
        assert item["token"] == bytes(item["bytes"]).decode(errors="replace")


def test_logit_bias(server):
    (x,) = server.ids("x")
    for bias in [[[x, 100]], [["x", 100]], {str(x): 100}, {"x": 100}]:
        assert server.complete("a", 3, logit_bias=bias)["content"] == "xxx"
    (best,) = server.complete("a", 1, temperature=0)["tokens"]
    assert server.complete("a", 1, temperature=0, logit_bias=[[best, False]])["tokens"] != [best]


@pytest.mark.parametrize(
    "fields, content, ending",
    [
        ({}, "é one\n  two\nthree", "eos"),
        ({"stop": ["two", "e\n "]}, "é on", "word"),
        ({"stop": "one!"}, "é one\n  two\nthree", "eos"),
        ({"n_indent": 2}, "é one\n  two\n", "limit"),
        ({"t_max_predict_ms": 1e-6}, "é one\n", "limit"),
        ({"n_predict": 1}, "\ufffd", "limit"),
        ({"n_predict": 0}, "", "limit"),
    ],
)
def test_endings_whole_and_streamed(server, fields, content, ending):
    request = {"prompt": "a", "seed": 1} | saying("é one\n  two\nthree") | fields
    whole = server.call("/completion", request)
    assert (whole["content"], whole["stop_type"]) == (content, ending)
    assert whole["stopping_word"] == ("e\n " if ending == "word" else "")
    *parts, last = server.stream("/completion", request)
    assert "".join(part["content"] for part in parts) == content
    assert not any(part["stop"] for part in parts) and last["stop"] and last["stop_type"] == ending


def test_streamed_text_equals_whole_text_whatever_the_bytes(server):
    request = {"prompt": ["a", "b"], "n": 4, "seed": 2, "n_predict": 50, "temperature": 5}
    whole = server.call("/completion", request | {"return_tokens": True})
    events = server.stream("/completion", request)
    assert any("\ufffd" in result["content"] for result in whole)
    for result in whole:
        own = [event for event in events if event["index"] == result["index"]]
        assert "".join(event["content"] for event in own) == result["content"]
        assert sum((event["tokens"] for event in own), []) == result["tokens"]


def test_the_context_is_never_passed_silently(server):
    error = server.call("/completion", {"prompt": [1] * 1025}, 400)["error"]
    assert error["type"] == "exceed_context_size_error"
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (1025, 1024)
    result = server.complete([1] * 1020, 100)
    assert result["truncated"] and result["tokens_predicted"] == 4


def test_response_fields(server):
    result = server.complete("a", response_fields=["stop", "timings/predicted_n", "no/such", ""])
    assert result == {"stop": True, "timings/predicted_n": 12}


def test_neutral_and_unknown_fields_change_nothing(server):
    neutral = {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "lora": [], "top_n_sigma": -1}
    neutral |= {"stop": None, "grammar": "", "top_k": 40.0, "user": "me", "n_keep": 4, "best_of": 1}
    neutral |= {"thinking_budget_tokens": -1, "verbosity": "medium", "multimodal_data": []}
    assert server.complete("a", **neutral)["tokens"] == server.complete("a")["tokens"]


BAD_FIELDS = {
    "prompt": [None, 5, [], "", [288], [-1], [1.5], [[1], True], [1, [2]], ["a"] * 257],
    "n_predict": ["5", 1.5, -3, 2**31],
    "temperature": ["hot", [], 1e300],
    "top_p": [1.5, True],
    "seed": ["1", 0.5],
    "stream": [1, "true"],
    "stop": [1, [1], ["a"] * 65, "a" * 1025],
    "n": [0, 257],
    "n_probs": [-1, 101],
    "id_slot": [-2, "0"],
    "logit_bias": [5, [1], [[288, 1]], {"288": 1}, [[1, "x"]], [[1, True]], {"a" * 65537: 1}],
    "samplers": [["nope"], ["top_k"] * 17, "kz", [1], 5],
    "response_fields": ["content", [1]],
    "response_format": ["json", {"type": "xml"}, {"type": "json_schema"}],
    "grammar": [5, "root ::= (", "root ::= other"],
    "json_schema": [{"type": "nope"}, 5],
    "mirostat": [3, -1, 0.5],
    "typical_p": ["1"],
    "tfs_z": [0.5],
    "dry_multiplier": [1e300],
    "dry_allowed_length": [-1],
    "dry_sequence_breakers": [1, [1], ["a"] * 129],
    "min_keep": [-1],
    "post_sampling_probs": [True],
    "lora": [[{"id": 0, "scale": 1}]],
    "best_of": [2],
    "modalities": [["audio"]],
    "multimodal_data": ["aGk=", ["aGk="]],
    "thinking_budget_tokens": [0],
    "preserved_tokens": [["<think>"]],
    "generation_prompt": ["a"],
    "chat_parser": ["{}"],
    "logprobs": [101, True],
}


@pytest.mark.parametrize("path", ["/completion", "/v1/completions"])
def test_a_bad_field_is_named(server, path):
    for name, values in BAD_FIELDS.items():
        for value in values:
            request = {"prompt": "a", "n_predict": 1, name: value}
            assert server.error(path, request).startswith(f"{name}: "), value
    assert "288 is outside the vocabulary of 288" in server.error(path, {"prompt": [288]})
    for media in ["aGk=", ["aGk="], {"data": "aGk="}]:
        prompt = {"prompt_string": "a", "multimodal_data": media}
        assert server.error(path, {"prompt": prompt}).startswith("multimodal_data: ")
    assert "conflicts" in server.error(path, {"prompt": "a", "json_schema": {}} | saying("a"))


def test_openai_completions(server):
    request = {"prompt": ["a", "the mill"], "n": 2, "seed": 1, "max_tokens": 5, "ignore_eos": True}
    native = server.call("/completion", request)
    reply = server.call("/v1/completions", request | {"echo": True})
    assert [c["text"] for c in reply["choices"]] == [r["prompt"] + r["content"] for r in native]
    assert {c["finish_reason"] for c in reply["choices"]} == {"length"}
    assert reply["usage"]["prompt_tokens"] == 7 and reply["usage"]["total_tokens"] == 27

    usage = {"echo": True, "stream_options": {"include_usage": True}}
    *chunks, last, done = server.stream("/v1/completions", request | usage)
    for choice in reply["choices"]:
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(c["text"] for c in own) == choice["text"]
        assert [c["finish_reason"] for c in own] == [None] * (len(own) - 1) + ["length"]
    assert (last["choices"], last["usage"]["total_tokens"], done) == ([], 27, "[DONE]")


@pytest.mark.parametrize("n, text", [(2, "a\ufffd"), (3, "a\ufffd\ufffd"), (4, "a€")])
def test_openai_routes_with_a_character_split_across_tokens_or_by_the_limit(server, n, text):
    fields = {"max_tokens": n, "seed": 1} | saying("a€b")
    (choice,) = server.call("/v1/completions", {"prompt": "a"} | fields)["choices"]
    *chunks, _ = server.stream("/v1/completions", {"prompt": "a"} | fields)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"] == text
    message, reason = chat_both_ways(server, **fields)
    assert (message["content"], reason) == (text, "length")


def test_openai_logprobs(server):
    request = {"prompt": "a", "logprobs": 0} | saying("xyz")
    (choice,) = server.call("/v1/completions", request)["choices"]
    odds = choice["logprobs"]
    assert (odds["tokens"], odds["text_offset"]) == (["x", "y", "z"], [0, 1, 2])
    assert odds["top_logprobs"] == [{}] * 3 and choice["finish_reason"] == "stop"
    ids = server.ids("axyz")
    expected = np.log(softmax(MODEL.logits(ids)))[range(3), ids[1:]]
    assert odds["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    assert server.error("/v1/completions", request | {"echo": True}).startswith("echo: ")
