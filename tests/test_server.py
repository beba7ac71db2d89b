"""What quern-server's routes give, on tiny models."""

import base64
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product

import numpy as np
import pytest
from checkpoint import softmax
from conftest import quern
from encoder import Encoder, unit, words
from serving import CHAT, INFILL, WEATHER, Server, need_server, tiny_model
from vocab_files import added, ids_of

MODEL = tiny_model()
PRE, SUF, MID, REPO, FILE = map(MODEL.ids.get, [*INFILL, "<|repo_name|>", "<|file_sep|>"])
HELLO = [{"role": "user", "content": "Hello"}]
CHATS = "/v1/chat/completions"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return MODEL.save(tmp_path_factory.mktemp("server") / "model")


@pytest.fixture(scope="module")
def server(folder):
    flags = ["-a", "tiny", "-b", 64, "-ctk", "f32", "-ctv", "f32", "--slot-save-path", folder]
    with Server(folder, *flags, threads=2) as running:
        yield running


def saying(text):
    """Fields that make any model write this text, and then end."""
    return {"grammar": "root ::= " + json.dumps(text, ensure_ascii=False), "ignore_eos": False}


# Completion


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
    "samplers": [["nope"], ["temperature", "top_k"], ["top_k", "top_k"], [1], 5],
    "response_fields": ["content", [1]],
    "response_format": ["json", {"type": "xml"}, {"type": "json_schema"}],
    "grammar": [5, "root ::= (", "root ::= other"],
    "json_schema": [{"type": "nope"}, 5],
    "mirostat": [2],
    "typical_p": [0.5],
    "dry_multiplier": [0.8],
    "post_sampling_probs": [True],
    "lora": [[{"id": 0, "scale": 1}]],
    "best_of": [2],
    "modalities": [["audio"]],
}


@pytest.mark.parametrize("path", ["/completion", "/v1/completions"])
def test_a_bad_field_is_named(server, path):
    for name, values in BAD_FIELDS.items():
        for value in values:
            request = {"prompt": "a", "n_predict": 1, name: value}
            assert server.error(path, request).startswith(f"{name}: "), value
    assert "288 is outside the vocabulary of 288" in server.error(path, {"prompt": [288]})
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


# Infill


def infill_prompt(server, **fields):
    result = server.call("/infill", {"n_predict": 0} | fields)
    return result["prompt"], result["truncated"]


def test_infill_layout(server):
    extra = [{"filename": "a.c", "text": "int a;\n"}, {"text": "<|fim_middle|>"}]
    request = {"input_prefix": "x\n", "input_suffix": "z", "prompt": " y", "input_extra": extra}
    parts = [REPO, "myproject\n", FILE, "a.c\n", "int a;\n", FILE, "tmp\n"]
    parts += [*server.ids("<|fim_middle|>", parse_special=False), FILE, "filename\n"]
    parts += [PRE, "x\n", " y", SUF, "z", MID]
    fields = {"seed": 1, "n_predict": 8, "n_probs": 2, "return_tokens": True}
    result = server.call("/infill", request | fields)
    expected = server.call("/completion", {"prompt": parts} | fields)
    for name in ["prompt", "tokens_evaluated", "tokens", "completion_probabilities"]:
        assert result[name] == expected[name]

    fields = {"seed": 1, "max_tokens": 8}
    (choice,) = server.call("/v1/completions", {"prompt": "x", "suffix": "z"} | fields)["choices"]
    plain = server.call("/infill", {"input_prefix": "x", "input_suffix": "z"} | fields)
    assert choice["text"] == plain["content"]


def test_infill_keeps_what_is_nearest(server):
    def kept(before, after):
        text, trimmed = infill_prompt(server, input_prefix=before, input_suffix=after)
        return *re.search(r"prefix\|>(.*)<\|fim_suffix\|>(.*)<\|fim_mid", text).groups(), trimmed

    assert kept("a" * 99 + "B", "C" + "d" * 99) == ("a" * 47 + "B", "C" + "d" * 15, True)
    assert kept("a" * 99, "d") == ("a" * 63, "d", True)
    assert kept("a", "d" * 99) == ("a", "d" * 63, True)
    assert kept("a" * 4, "d" * 60) == ("a" * 4, "d" * 60, False)
    extra = [{"filename": name, "text": "." * 400} for name in "ABC"]
    text, trimmed = infill_prompt(server, input_extra=extra)
    assert re.findall(r"sep\|>(\w+)", text) == ["B", "C", "filename"] and trimmed
    assert server.error("/infill", {"input_extra": ["a"]}).startswith("input_extra: ")
    assert server.error("/infill", {"input_prefix": 1}).startswith("input_prefix: ")


def test_infill_has_one_bos_and_may_put_the_suffix_first(tmp_path):
    with Server(tiny_model(INFILL, bos=True).save(tmp_path), "--spm-infill") as server:
        bare = "<|endoftext|><|fim_suffix|><|fim_prefix|><|fim_middle|>"
        assert infill_prompt(server) == (bare, False)
        assert infill_prompt(server, input_prefix="", input_suffix=None) == (bare, False)
        text, _ = infill_prompt(
            server, input_prefix="a", input_suffix="b", input_extra=[{"text": "c"}]
        )
        assert text == (
            "<|endoftext|>\n\n--- snippet ---\n\nc<|fim_suffix|>b<|fim_prefix|>a<|fim_middle|>"
        )
        assert server.complete(["a", 5, "b"])["prompt"] == "<|endoftext|>a%b"
        assert server.complete([5, "b"])["prompt"] == "%b"


def test_infill_with_either_side_empty_or_absent(tmp_path):
    model = tiny_model(INFILL, bos=True)
    pre, suf, mid = map(model.ids.get, INFILL)
    fields = {"n_predict": 1, "n_probs": 2, "seed": 1}
    with Server(model.save(tmp_path)) as server:
        for before, after in product(["a", "", None], ["b", "", None]):
            sides = {"input_prefix": before, "input_suffix": after}
            result = server.call(
                "/infill", {k: v for k, v in sides.items() if v is not None} | fields
            )
            ids = [0, pre, *server.ids(before or ""), suf, *server.ids(after or ""), mid]
            expected = server.call("/completion", {"prompt": ids} | fields)
            assert result["tokens_evaluated"] == len(ids)
            for name in ["prompt", "completion_probabilities"]:
                assert result[name] == expected[name]


def test_what_llama_vim_sends(server):
    extra = [{"text": "int other;\n" * 9, "time": [1, 2], "filename": "b.c"}]
    warm = {"id_slot": 0, "input_prefix": "", "input_suffix": "", "input_extra": extra}
    warm |= {"prompt": "", "n_predict": 0, "temperature": 0.0, "samplers": [], "stream": False}
    warm |= {"t_max_prompt_ms": 1, "t_max_predict_ms": 1, "response_fields": [""]}
    assert server.call("/infill", warm) == {}
    names = ["content", "timings/prompt_n", "timings/predicted_per_second", "tokens_cached"]
    asked = {"input_prefix": "int a;\n", "prompt": "in", "n_predict": 16, "stop": [], "n_indent": 0}
    asked |= {"samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500, "id_slot": 11}
    response = server.fetch("/infill", warm | asked | {"response_fields": names})
    assert response.data.startswith(b'{"content":"')  # the plugin looks for just this
    result = json.loads(response.data)
    assert list(result) == names and result["tokens_cached"] > 90 > result["timings/prompt_n"]


# Chat


def chat_both_ways(server, **fields):
    """The message and the reason for its end, which a stream must add up to."""
    request = {"messages": HELLO, "seed": 1, "max_tokens": 200} | fields
    (choice,) = server.call(CHATS, request)["choices"]
    *chunks, done = server.stream(CHATS, request)
    assert done == "[DONE]" and {c["object"] for c in chunks} == {"chat.completion.chunk"}
    assert len({chunk["id"] for chunk in chunks}) == 1
    parts, message = [chunk["choices"][0] for chunk in chunks], choice["message"]
    assert parts[0]["delta"]["role"] == message["role"] == "assistant"
    for name in ["content", "reasoning_content"]:
        assert "".join(p["delta"].get(name) or "" for p in parts) == (message.get(name) or "")
    calls = [call["function"] for p in parts for call in p["delta"].get("tool_calls", [])]
    assert calls == [call["function"] for call in message.get("tool_calls", [])]
    assert [p["finish_reason"] for p in parts] == [None] * len(parts[1:]) + [
        choice["finish_reason"]
    ]
    return message, choice["finish_reason"]


def test_chat_is_completion_of_the_template(server):
    prompt = server.call("/apply-template", {"messages": HELLO})["prompt"]
    assert prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    message, reason = chat_both_ways(server, max_tokens=12, ignore_eos=True)
    assert (message["content"], reason) == (server.complete(prompt)["content"], "length")
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    assert server.call("/apply-template", {"messages": begun})["prompt"] == prompt + "Well"


def test_a_users_special_text_stays_text(server):
    def count(content):
        request = {"messages": [{"role": "user", "content": content}]}
        return server.call(f"{CHATS}/input_tokens", request)["input_tokens"]

    assert count(CHAT[1]) - count("") == len(server.ids(CHAT[1], parse_special=False)) > 1


def test_chat_logprobs(server):
    request = {"messages": HELLO, "logprobs": True, "top_logprobs": 2} | saying("ok")
    items = server.call(CHATS, request)["choices"][0]["logprobs"]["content"]
    assert [(item["token"], len(item["top_logprobs"])) for item in items] == [("o", 2), ("k", 2)]
    odds = [chunk["choices"][0]["logprobs"] for chunk in server.stream(CHATS, request)[:-1]]
    assert [item for part in odds if part for item in part["content"]] == items


def test_reasoning(server):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}, "max_tokens": 3}
    thinking |= {"logit_bias": {"x": 100}}
    message, _ = chat_both_ways(server, **thinking)
    assert (message["reasoning_content"], message["content"]) == ("xxx", "")
    for off in [{"reasoning_effort": "none"}, {"reasoning_format": "none"}]:
        assert chat_both_ways(server, **thinking, **off)[0] == {
            "role": "assistant",
            "content": "xxx",
        }


def test_response_format(server):
    schema = WEATHER["function"]["parameters"]
    for wanted in [
        {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": schema}},
        {"type": "json_object", "schema": schema},
    ]:
        message, reason = chat_both_ways(server, response_format=wanted)
        assert json.loads(message["content"])["city"] in ["Paris", "Oslo"] and reason == "stop"
    closing = {"logit_bias": {"}": 100}, "response_format": {"type": "json_object"}}
    assert json.loads(chat_both_ways(server, **closing)[0]["content"]) == {}


def test_tool_choice(server):
    other = {"type": "function", "function": WEATHER["function"] | {"name": "other"}}
    named = {"type": "function", "function": {"name": "other"}}
    for choice, tools in [("required", [other]), (named, [WEATHER, other])]:
        message, reason = chat_both_ways(server, tools=tools, tool_choice=choice)
        (call,) = message["tool_calls"]
        assert (reason, message["content"], call["function"]["name"]) == (
            "tool_calls",
            None,
            "other",
        )
        assert json.loads(call["function"]["arguments"])["city"] in ["Paris", "Oslo"]


def reciting(*texts):
    """A model that follows a newline with these texts, each of which is one token."""
    model = tiny_model()
    listed, chain = model.tokenizer["added_tokens"], [model.tokenizer["model"]["vocab"]["Ċ"]]
    for text in texts:
        if text not in model.ids:
            listed.append(added(text, listed[-1]["id"] + 1))
        chain.append(model.ids.get(text, listed[-1]["id"]))
    for name, tensor in model.tensors.items():
        tensor[:] = "norm" in name
    for place, (token, following) in enumerate(pairwise(chain)):
        model.tensors["model.embed_tokens.weight"][token, place] = 1
        model.tensors["lm_head.weight"][following, place] = 10
    return model


def test_a_model_that_reasons_and_calls_tools(tmp_path):
    paris, oslo = (f'{{"name":"get_weather","arguments":{{"city":"{c}"}}}}' for c in "PO")
    texts = ["<think>", "Hm.", "</think>", "Wait.", "<tool_call>", paris, "</tool_call>"]
    texts += [f"<tool_call>{oslo}</tool_call>", "<|im_end|>"]
    with Server(reciting(*texts).save(tmp_path)) as server:
        for parallel, cities in [(True, ["P", "O"]), (False, ["P"])]:
            message, reason = chat_both_ways(server, tools=[WEATHER], parallel_tool_calls=parallel)
            assert (message["reasoning_content"], message["content"]) == ("Hm.", "Wait.")
            calls = message["tool_calls"]
            assert [json.loads(call["function"]["arguments"])["city"] for call in calls] == cities
            assert len({call["id"] for call in calls}) == len(cities) and reason == "tool_calls"
            assert all(len(call["id"]) == 9 and call["id"].isalnum() for call in calls)
        message, reason = chat_both_ways(server, tools=[WEATHER], tool_choice="none")
        assert (message["content"], reason) == ("".join(texts[3:-1]), "stop")
        message, _ = chat_both_ways(server, tools=[WEATHER], reasoning_format="none")
        assert message["content"] == "<think>Hm.</think>Wait." and len(message["tool_calls"]) == 2


def test_tools_beside_a_format(server):
    fields = {"tools": [WEATHER], "json_schema": {"const": 7}}
    assert chat_both_ways(server, **fields, logit_bias=[["7", 100]])[0]["content"] == "7"
    message, reason = chat_both_ways(server, **fields, logit_bias={"<": 100})
    assert reason == "tool_calls" and message["tool_calls"][0]["function"]["name"] == "get_weather"


def test_a_bad_chat_is_named(server):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    for name, values in {
        "messages": [None, "hi", [], [5], [{"content": "no role"}], picture],
        "tools": [{}, [5]],
        "tool_choice": ["required", "some", {}, 5],
        "logprobs": [2],
        "top_logprobs": [2],
        "chat_template_kwargs": [[]],
        "functions": [[WEATHER["function"]]],
    }.items():
        for value in values:
            assert server.error(CHATS, {"messages": HELLO, name: value}).startswith(name), value
    absent = {"tools": [WEATHER], "tool_choice": {"function": {"name": "absent"}}}
    assert "absent" in server.error(CHATS, {"messages": HELLO} | absent)


def test_what_a_model_lacks_is_said(tmp_path):
    with Server(tiny_model([], template=None).save(tmp_path)) as server:
        assert server.error("/infill", {}, 501) == "infill: the model has no prefix token"
        assert "template" in server.error(CHATS, {"messages": HELLO}, 501)
        assert "encoder" in server.error("/v1/embeddings", {"input": "a"}, 501)
        assert "reranker" in server.error("/v1/rerank", {"query": "a", "documents": ["b"]}, 501)
        assert "--slot-save-path" in server.error("/slots/0?action=save", {"filename": "a"}, 501)


def test_a_draft_with_two_tokens_swapped_is_refused(folder, tmp_path):
    need_server()
    swapped = tiny_model()
    vocab = swapped.tokenizer["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    done = quern("server", "-m", folder, "-md", swapped.save(tmp_path), "--port", 0, status=1)
    assert b"the vocabulary differs" in done.stderr and not done.stdout


def test_flags_set_the_defaults(server, folder):
    flags = "-n 5 -s 9 --temp 2 --ignore-eos -ctk f32 -ctv f32 --chat-template chatml --jinja"
    with Server(folder, *flags.split(), "--api-prefix", "/a", "-md", folder) as other:
        result = other.call("/a/completion", {"prompt": "a"})
        assert result["content"] == server.complete("a", 5, seed=9, temperature=2)["content"]
        prompt = other.call("/a/apply-template", {"messages": HELLO})
        assert prompt == server.call("/apply-template", {"messages": HELLO})
        assert other.url.endswith("/a") and other.error("/health", status=404)


# The other routes


def test_tokenize_and_back(server, folder):
    text = "the é\0<|im_end|>\r\n"
    assert server.ids(text) == ids_of(folder, text)
    assert server.ids(text, parse_special=False) == ids_of(folder, text, "--no-parse-special")
    assert server.call("/detokenize", {"tokens": server.ids(text)}) == {"content": text}
    pieces = [token["piece"] for token in server.ids("theé", with_pieces=True)]
    assert pieces == ["the", [0xC3], [0xA9]]
    assert server.call("/detokenize", {"tokens": [server.ids("é")[0], 287]})["content"] == "\ufffd"
    assert server.ids("") == [] and "288" in server.error("/detokenize", {"tokens": [288]})


def test_the_server_describes_itself(server, folder):
    assert server.call("/health") == server.call("/v1/health") == {"status": "ok"}
    (model,) = server.call("/v1/models")["data"]
    assert model == server.call("/v1/models/tiny") and server.error("/v1/models/x", status=404)
    assert model["meta"]["n_params"] == sum(tensor.size for tensor in MODEL.tensors.values())
    props = server.call("/props")
    assert props["default_generation_settings"]["n_ctx"] == 1024
    assert (props["model_path"], props["eos_token"]) == (str(folder), "<|endoftext|>")
    assert len(server.call("/slots")) == props["total_slots"] == 8
    assert server.call("/lora-adapters") == []

    before = server.metric("tokens_predicted_total")
    server.complete("a", 7)
    assert server.metric("tokens_predicted_total") == before + 7
    metric = r"# HELP ([\w:]+) .+\n# TYPE \1 (counter|gauge)\n\1 [\d.e+-]+\n"
    assert re.fullmatch(
        f"({metric})+".replace(r"\1", r"\2"), server.fetch("/metrics").data.decode()
    )


def test_slots_are_saved_and_restored(server, folder):
    def act(slot, action, name="slot é.bin", status=200):
        return server.call(f"/slots/{slot}?action={action}", {"filename": name}, status)

    prompt = list(range(100, 200))
    first = server.complete(prompt, id_slot=2)
    act(0, "save")  # to be replaced
    saved = act(2, "save")
    assert saved["n_written"] == (folder / "slot é.bin").stat().st_size
    assert act(2, "erase") == {"id_slot": 2, "n_erased": saved["n_saved"]}
    for slot in range(8):
        server.call(f"/slots/{slot}?action=erase", b"")
    assert act(5, "restore")["n_restored"] == saved["n_saved"] >= 100
    again = server.complete(prompt)
    assert again["tokens"] == first["tokens"] and again["tokens_cached"] == 99

    (folder / "cut").write_bytes((folder / "slot é.bin").read_bytes()[:-1])
    act(0, "restore", "cut", 400), act(0, "restore", "absent", 404)
    act(8, "save", status=400), act("x", "save", status=400), act(0, "copy", status=400)


def test_slot_files_stay_in_their_folder_and_replace_no_other(server, folder):
    outside = folder.parent / "outside"
    outside.write_text("mine")
    (folder / "link").symlink_to(outside)
    (folder / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()}
    names = ["../outside", str(outside), "..", "", "a\0b", "a\\b", "a" * 300, 5, None, "link"]
    for name in [*names, "notes.txt", "model.safetensors", "tokenizer.json"]:
        for action in ["save", "restore"]:
            server.error(f"/slots/0?action={action}", {"filename": name})
    assert before == {p: p.read_bytes() for p in folder.parent.rglob("*") if p.is_file()}


def test_embeddings(tmp_path):
    model, texts = Encoder(), [words(5), words(40, 1), words(1, 2)]
    expected = unit(np.array([model.states(text).mean(0) for text in texts]))
    with Server(model.save(tmp_path), "--embeddings") as server:
        reply = server.call("/v1/embeddings", {"input": texts, "dimensions": 64})
        vectors = np.array([item["embedding"] for item in reply["data"]], "f4")
        assert vectors == pytest.approx(expected, abs=1e-4)
        assert reply["usage"] == {"prompt_tokens": 52, "total_tokens": 52}

        ids = [server.ids(text, add_special=True) for text in texts]
        packed = server.call("/v1/embeddings", {"input": ids, "encoding_format": "base64"})
        assert (
            b"".join(base64.b64decode(i["embedding"]) for i in packed["data"]) == vectors.tobytes()
        )
        native = server.call("/embedding", {"content": texts[1]})
        assert native == [{"index": 0, "embedding": [reply["data"][1]["embedding"]]}]

        for name, value in [("dimensions", 8), ("encoding_format", "hex"), ("embd_normalize", 1)]:
            assert server.error("/v1/embeddings", {"input": "a", name: value}).startswith(name)
        for value in [None, 5, [], [[]], [9999], ["a"] * 2049]:
            assert server.error("/v1/embeddings", {"input": value}).startswith("input")
        assert "402 tokens" in server.error("/v1/embeddings", {"input": ["ba", words(400)]})
        assert "encoder" in server.error("/completion", {"prompt": "a"}, 501)


def test_embeddings_of_each_token(tmp_path):
    model, text = Encoder(), words(4)
    with Server(model.save(tmp_path), "--pooling", "none") as server:
        (result,) = server.call("/embeddings", {"input": text})
        assert np.array(result["embedding"]) == pytest.approx(model.states(text), abs=1e-3)
        assert "does not pool" in server.error("/v1/embeddings", {"input": text})


def test_reranking(tmp_path):
    model, query, texts = Encoder(labels=1), words(3), [words(9, seed) for seed in range(5)]
    scores = np.array([model.scores(text, query)[0] for text in texts])
    order = list(np.argsort(-scores))
    with Server(model.save(tmp_path), "--reranking", "--embd-normalize", "-1") as server:
        request = {"query": query, "documents": texts, "top_n": 3, "return_documents": True}
        results = server.call("/v1/rerank", request)["results"]
        assert [r["index"] for r in results] == order[:3]
        assert [r["relevance_score"] for r in results] == pytest.approx(scores[order[:3]], abs=1e-3)
        assert results[0]["document"] == {"text": texts[order[0]]}
        assert [
            r["index"] for r in server.call("/rerank", {"query": query, "texts": texts})
        ] == order
        assert server.call("/rerank", {"query": query, "documents": []})["results"] == []
        assert server.error("/rerank", {"query": query, "documents": [1]}).startswith("documents")
        assert server.error("/rerank", {"documents": texts}).startswith("query")
