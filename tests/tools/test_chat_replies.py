"""The schema of a forced call, and dividing a reply into reasoning, content and calls."""

import json
import random

from chatting import FRESH, IN_CALL, IN_CHANNEL, IN_CONTENT, IN_REASONING, TOOLS, function
from templates import ARGUMENT, drive

ANALYSIS = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"


def test_a_forced_call_keeps_literals_that_look_like_references():
    ref = {"$ref": "#/$defs/n"}
    tree = {"properties": {"a": {"const": ref}, "b": {"enum": [ref]}, "const": ref}}
    (schema,) = drive([{"tools": [{"name": "f", "parameters": tree}]}])
    moved = {"$ref": "#/anyOf/0/properties/arguments/$defs/n"}
    found = schema["anyOf"][0]["properties"]["arguments"]["properties"]
    assert found == tree["properties"] | {"const": moved}


def test_the_schema_of_a_forced_call():
    tree = {"$defs": {"n": {"type": "integer"}}, "properties": {"a": {"$ref": "#/$defs/n"}}}
    tools = [{"name": "bare"}, {"name": "tree", "parameters": tree}]
    jobs = [
        {"tools": tools},
        {"tools": tools, "choice": "tree"},
        {"tools": tools, "choice": "x"},
        {},
    ]
    every, one, unknown, without = drive(jobs)
    assert [c["properties"]["name"] for c in every["anyOf"]] == [
        {"const": "bare"},
        {"const": "tree"},
    ]
    assert len(one["anyOf"]) == 1 and unknown["status"] == without["status"] == ARGUMENT
    for schema in every, one:
        arguments = schema["anyOf"][-1]["properties"]["arguments"]
        target = schema
        for key in arguments["properties"]["a"]["$ref"].split("/")[1:]:
            target = target[int(key) if key.isdigit() else key]
        assert target == {"type": "integer"} and arguments["type"] == "object"


def hermes(arguments, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def tagged(name, **values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


EXACT = '{"scale": 0.1,"days":123456789012345678901234567890, "city": "}\\"</tool_call>\\\\"}'
MALFORMED = [
    hermes("{}", "unknown"),
    hermes("[1]"),
    hermes("{'a': 1}"),
    hermes('{"a": 1, "a": 2}'),
    hermes("{}")[:30],
    hermes("{}")[:-3],
    hermes("{}").replace("}\n", "} and\n"),
    tagged("unknown"),
    tagged("note", lines="a").replace("</parameter>", ""),
    "a <tool_call> b </tool_call> ",
    "<tool_call>",
]
REPLIES = [
    (FRESH, " a < b <thin \n", "", " a < b <thin \n", []),
    (FRESH, "\n<think>\n a\n\nb \n</think>\n\nc </think>\n", "a\n\nb", "c </think>\n", []),
    (FRESH, "<think>cut </thi", "cut </thi", "", []),
    (FRESH, "a<think>b</think>", "", "a<think>b</think>", []),
    (FRESH, "<|channel>thought\na<channel|>b", "a", "b", []),
    (FRESH, "<|channel|>final<|message|>b", "", "b", []),
    (IN_CHANNEL, "a</think><channel|>b", "a</think>", "b", []),
    (FRESH, ANALYSIS + "<|channel|>final<|message|>b", "a", "b", []),
    (FRESH, ANALYSIS + "<|channel|>final <|constrain|>json<|message|>{}", "a", "{}", []),
    (FRESH, ANALYSIS + "<|channel|>commentary to=f", "a", "<|channel|>commentary to=f", []),
    (IN_CONTENT, "<think>a", "", "<think>a", []),
    (IN_REASONING, hermes("{}") + "</think>b", hermes("{}"), "b", []),
    (FRESH, "So.\n" + hermes(EXACT) + "\n", "", "So.", [["weather", EXACT]]),
    (
        FRESH,
        f"{hermes('{}')}\n{hermes('{ }', 'note')}\nOK",
        "",
        "OK",
        [["weather", "{}"], ["note", "{ }"]],
    ),
    (FRESH, hermes(json.dumps('{"a": 1}')), "", "", [["weather", '{"a": 1}']]),
    (
        FRESH,
        '<tool_call>{"parameters":{"a":1},"name":"note"}</tool_call>',
        "",
        "",
        [["note", '{"a":1}']],
    ),
    (
        FRESH,
        '<tool_call>{"a": <tool_call>{"name": "note"}',
        "",
        '<tool_call>{"a": ',
        [["note", "{}"]],
    ),
    (IN_CALL, '{"name": "note", "arguments": {}}', "", "", [["note", "{}"]]),
    (IN_CALL, '{"name": "no', "", '{"name": "no', []),
    (
        IN_REASONING,
        "a\n</think>\n\n"
        + tagged("weather", city=1, days=2, scale="x", more=' "é"\n</tool_call>\n'),
        "a",
        "",
        [
            [
                "weather",
                '{"city": "1", "days": 2, "scale": "x", "more": " \\"é\\"\\n</tool_call>\\n"}',
            ]
        ],
    ),
    (
        FRESH,
        tagged("note", lines='["a"]', urgent=True),
        "",
        "",
        [["note", '{"lines": ["a"], "urgent": true}']],
    ),
    *[(FRESH, text, "", text, []) for text in MALFORMED],
]


def read_replies(cases, rng):
    """What each reply holds. Cut in any way, it must give the same, piece by piece."""

    def ways(text):
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        return (
            [text],
            [*text, ""],
            [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)],
        )

    jobs = [
        {"pieces": p, "start": start, "tools": TOOLS} for start, text in cases for p in ways(text)
    ]
    results = drive(jobs)
    for i, (job, result) in enumerate(zip(jobs, results, strict=True)):
        reasoning, content, calls = zip(*result["steps"], strict=True)
        streamed = ["".join(reasoning), "".join(content), sum(calls, [])]
        assert streamed == result["whole"] == results[i - i % 3]["whole"], job
    return [result["whole"] for result in results[::3]]


def test_replies():
    wholes = read_replies([case[:2] for case in REPLIES], random.Random(1))
    for (_, text, *expected), whole in zip(REPLIES, wholes, strict=True):
        assert whole == expected, text


def test_random_replies_do_not_depend_on_cuts():
    rng = random.Random(2)
    pool = [case[1] for case in REPLIES] + ["<think>", "</think>", " ", "\n"] * 3

    def fragment():
        text = rng.choice(pool)
        return rng.choice(
            [text, text, text[: rng.randrange(len(text))], text[rng.randrange(len(text)) :]]
        )

    cases = [(rng.randrange(4), fragment() + fragment() + fragment()) for _ in range(300)]
    calls = [entry for whole in read_replies(cases, rng) for entry in whole[2]]
    assert calls and all(isinstance(json.loads(arguments), dict) for _, arguments in calls)


def test_text_is_not_held_longer_than_it_must_be():
    pieces = ["Hi ", "a <", "b", "<tool_call>", "no", ""]
    with_tools, without = drive([{"pieces": pieces, "tools": TOOLS}, {"pieces": pieces}])
    assert [step[1] for step in with_tools["steps"]] == ["Hi", " a", " <b", "", "<tool_call>no", ""]
    assert [step[1] for step in without["steps"]] == pieces
    assert drive([{"pieces": [hermes("{}")]}])[0]["whole"] == ["", hermes("{}"), []]


def test_a_tagged_value_is_text_wherever_its_schema_allows_text():
    text, number = {"type": "string"}, {"type": "integer"}
    tool = function(
        "f",
        a={"type": ["null", "string"]},
        b={"anyOf": [text, {"type": "null"}]},
        c={"oneOf": [number]},
    )
    (result,) = drive([{"pieces": [tagged("f", a=1, b=2, c=3)], "start": FRESH, "tools": [tool]}])
    assert result["whole"][2] == [["f", '{"a": "1", "b": "2", "c": 3}']]
