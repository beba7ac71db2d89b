"""quern-server's chat routes, on tiny models."""

import json
from itertools import pairwise

from serving import (  # noqa: F401
    CHAT,
    CHATS,
    HELLO,
    WEATHER,
    Server,
    chat_both_ways,
    model_folder,
    running_server,
    saying,
    tiny_model,
)
from vocab_files import added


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
    thinking = {"chat_template_kwargs": {"reasons": True}, "max_tokens": 3}
    thinking |= {"logit_bias": {"x": 100}}
    message, _ = chat_both_ways(server, **thinking)
    assert (message["reasoning_content"], message["content"]) == ("xxx", "")
    unasked = {"chat_template_kwargs": {"reasons": True, "enable_thinking": False}}
    for off in [{"reasoning_effort": "none"}, {"reasoning_format": "none"}, unasked]:
        assert chat_both_ways(server, **thinking | off)[0] == {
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


def test_a_call_that_does_not_fit_a_strict_tool_is_content(tmp_path):
    arguments = {"b": [1, {"c": None}], "a": 2.0}
    call = json.dumps({"name": "f", "arguments": arguments})
    values = '<parameter=b>[1, {"c": null}]</parameter><parameter=a>2.0</parameter>'
    tags = f"<function=f>{values}</function>"

    def member(name, schema, **more):
        return {"properties": {name: schema}} | more

    both = {"properties": {"a": {}, "b": {}}, "required": ["a", "b"]}
    defs = {"$defs": {"n": {"type": "number"}, "s": {"type": "string"}}}
    pairs = [
        (both | {"additionalProperties": False}, member("a", {}, additionalProperties=False)),
        (both, {"required": ["c"]}),
        (member("a", {"type": ["null", "integer"]}), member("a", {"type": ["null", "boolean"]})),
        (member("a", {"enum": [1, 2]}), member("a", {"enum": [1, "2"]})),
        (member("b", {"const": [1, {"c": None}]}), member("b", {"const": [1, {"d": None}]})),
        (member("a", {"minimum": 2, "maximum": 2}), member("a", {"exclusiveMaximum": 2})),
        (member("b", {"maxItems": 2}), member("b", {"minItems": 3})),
        (
            member("b", {"prefixItems": [True], "items": {"type": "object"}}),
            member("b", {"items": {"type": "object"}}),
        ),
        (member("a", {"$ref": "#/$defs/n"}, **defs), member("a", {"$ref": "#/$defs/s"}, **defs)),
        ({"anyOf": [False, both]}, {"allOf": [False, both]}),
        ({}, {"anyOf": [{"$ref": "#"}] * 2}),
    ]
    for i, text in enumerate([call, tags]):
        model = reciting("<tool_call>", text, "</tool_call>", "<|im_end|>")
        with Server(model.save(tmp_path / str(i))) as server:
            for fitting, unfitting in pairs:
                for schema, strict in [(fitting, True), (unfitting, False), (unfitting, True)]:
                    function = {"name": "f", "parameters": schema, "strict": strict}
                    message, reason = chat_both_ways(server, tools=[{"function": function}])
                    if strict and schema is unfitting:
                        assert reason == "stop" and text in message["content"], schema
                    else:
                        (made,) = message["tool_calls"]
                        assert json.loads(made["function"]["arguments"]) == arguments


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
        "chat_template_kwargs": [[], {"enable_thinking": "false"}],
        "echo": [True],
        "thinking_budget_tokens": [0, 100],
        "verbosity": ["low"],
        "web_search_options": [{}],
        "functions": [[WEATHER["function"]]],
    }.items():
        for value in values:
            assert server.error(CHATS, {"messages": HELLO, name: value}).startswith(name), value
    for name in ["audio", "images", "function_call"]:
        messages = [HELLO[0] | {name: ["x"]}]
        assert server.error(CHATS, {"messages": messages}).startswith(f"messages[0].{name}: ")
    absent = {"tools": [WEATHER], "tool_choice": {"function": {"name": "absent"}}}
    assert "absent" in server.error(CHATS, {"messages": HELLO} | absent)
