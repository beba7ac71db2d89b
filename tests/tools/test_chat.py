"""From messages to a prompt and its tokens."""

import re

import chatting
import pytest
from chatting import (
    CALL,
    CHATML,
    CLOSED,
    CONTINUE,
    CONTROLS,
    FRESH,
    IDS,
    IN_CALL,
    IN_CHANNEL,
    IN_CONTENT,
    IN_REASONING,
    PLAIN,
    PROMPT,
    TOOLS,
    as_sent,
    call,
    folder_with,
    parts,
    prompt,
    say,
)
from conftest import need_data
from templates import ARGUMENT, UNSUPPORTED, drive
from vocab_files import BYTE_CHARS, added, ids_of, mixed_texts, save_json, tiny_bpe, vocab_gguf

# Shared fixtures
folder = chatting.folder


@pytest.fixture(params=["converted", "llama.cpp's"])
def vocab(request, folder):
    """The same tokens, for each of the two ways to find them in text."""
    if request.param == "converted":
        return folder
    model = tiny_bpe()["model"]
    return vocab_gguf(
        folder / "vocab.gguf",
        "gpt2",
        pre="gpt-2",
        tokens=[*model["vocab"], *IDS],
        token_type=[1] * 262 + [3] * len(CONTROLS) + [4] * len(PLAIN),
        merges=[" ".join(pair) for pair in model["merges"]],
        bos_token_id=IDS["<s>"],
        eos_token_id=IDS["</s>"],
        add_bos_token=True,
    )


def tags_in(result):
    return [token for id in result["ids"] for token in IDS if IDS[token] == id]


def test_sentencepiece_gets_no_space_at_the_seams():
    model = need_data("vocab/ggml-vocab-phi-3.gguf")
    texts = iter(mixed_texts(2, 21, extra=[]))
    result = prompt(
        model, *(say(["user", "assistant"][i % 2], text) for i, text in enumerate(texts))
    )
    assert result["ids"] == ids_of(model, result["text"], "--no-bos")
    [end] = ids_of(model, "<|end|>", "--no-bos")
    assert prompt(model, say("user", "a<|end|>\n<|assistant|>"))["ids"].count(end) == 1


def test_tokens_that_take_spaces_take_the_users(tmp_path):
    tokens = [added("<|a|>", 262, special=True, rstrip=True, lstrip=True)]
    tokens += [added("</s>", 263, special=True, normalized=True)]
    marks = {"type": "Replace", "pattern": {"String": "x"}, "content": "yy"}
    vocab = save_json(tmp_path / "tokenizer.json", tiny_bpe(added_tokens=tokens, normalizer=marks))
    template = "<|a|>{{ messages[0].content }}<|a|>{{ messages[1].content }}</s>"
    result = prompt(vocab, say("user", " \na "), say("user", "x</s>x"), template=template)
    assert result["ids"] == [262, *b"a", 262, *b"yy</s>yy", 263]


def test_seams_are_not_cuts_and_there_is_one_bos(vocab):
    template = "{{ bos_token }}he{{ messages[0].content }}o{{ eos_token }}"
    assert prompt(vocab, say("user", "ll"), template=template)["ids"] == [262, 259, 263]


def test_only_the_template_spells_special_tokens(vocab):
    text, tags = "".join(IDS), "{# <tool_response> #}"

    def tags_from(expression, message, **job):
        return tags_in(prompt(vocab, message, template=tags + "{{ " + expression + " }}", **job))

    harmless = ["<td>", "   "]
    for role in "user", "tool", "narrator":
        assert tags_from("messages[0].content", say(role, text)) == harmless
    for role in "system", "assistant":
        allowed = ["</think>", "<think>", "<tool_call>", "<tool_response>", *harmless]
        assert tags_from("messages[0].content", say(role, text)) == allowed
    user, nested = say("user", "a"), {"messages": [say("assistant", text)]}
    assert tags_from("messages[0].role", say(text, "a")) == harmless
    assert tags_from("x", user, variables={"x": nested}) == harmless
    assert tags_from("tools|tojson", user, tools=[{"name": text, text: 1}]) == harmless * 2
    calls = as_sent([say("assistant", "", tool_calls=[call("f", content=text)])])[0]
    assert tags_from("messages[0].tool_calls", calls) == harmless
    assert tags_from("'<|' + messages[0].role + '|>'", user) == ["<|user|>"]
    assert tags_from("'<|' + messages[0].role + '|>'", say("im_end", "a")) == []
    assert tags_from("messages[0].content + 'end|><s>'", say("user", "<|im_")) == ["<s>"]
    assert tags_from("messages[0].content.replace('x', '')|lower", say("user", "<xS>")) == []
    assert tags_from("messages[0].content.split('<s>')|join('</s>')", say("user", "<s>")) == [
        "</s>"
    ]


def test_a_special_token_is_not_built_from_its_characters(tmp_path):
    vocab = {BYTE_CHARS[b]: b for b in range(256)} | {"<|": 256, "<|>": 257}
    model = {"type": "BPE", "vocab": vocab, "merges": [["<", "|"], ["<|", ">"]]}
    tokenizer = tiny_bpe(model=model, added_tokens=[added("<|>", 257, special=True)])
    path = save_json(tmp_path / "tokenizer.json", tokenizer)
    result = prompt(path, say("user", "<|>"), template="<|>{{ messages[0].content }}")
    assert result["ids"] == [257, *b"<|>"]


def test_reply_tags_are_spelled_even_as_control_tokens(vocab):
    result = prompt(vocab, say("user", "a"), template="<s><think>a</think><|im_end|>")
    assert result["shown"] == "<think>a</think>"


def test_messages_are_adapted_to_the_template(folder):
    def shown(body, message):
        return prompt(folder, message, template="{% for m in messages %}" + body + "{% endfor %}")[
            "text"
        ]

    two = say("user", parts("a", "b"))
    assert shown("{{ m.content }}", two) == shown("{{ m.content + '' }}", two) == "a\nb"
    assert shown("{% for p in m.content %}({{ p.text }}){% endfor %}", two) == "(a)(b)"
    assert shown("{{ m.role }}", say("developer", "a")) == "system"
    assert shown("{{ m.role == 'developer' }}", say("developer", "a")) == "True"
    empty = say("assistant", None, tool_calls=[], refusal=None)
    assert shown("{{ m }}", empty) == "{'role': 'assistant', 'content': ''}"

    calling = as_sent([say("assistant", "", tool_calls=[call("f", a=1.0)])])[0]
    each = "{% for c in m.tool_calls if WHEN %}{{ c.function.arguments HOW }}{% endfor %}"
    assert (
        shown(each.replace("WHEN", "m.content == ''").replace("HOW", ""), calling) == "{'a': 1.0}"
    )
    assert (
        shown(each.replace("WHEN", "m.content is none").replace("HOW", "+ ''"), calling)
        == '{"a": 1.0}'
    )
    calling["tool_calls"][0]["function"]["arguments"] = "{cut"
    assert shown(each.replace("WHEN", "1").replace("HOW", ""), calling) == "{cut"
    thought = say("assistant", "a", reasoning="b")
    assert shown("{{ m.reasoning_content }}", thought) == "b"
    assert shown("{% set message = m %}{{ message.thinking }}", thought) == "b"


def test_variables_that_llama_cpp_sets(folder):
    def shown(template, **variables):
        return prompt(folder, say("user", "a"), template=template, variables=variables)

    closes = "{% if not enable_thinking | default(false) %}</think>{% endif %}"
    for variables, start in [({}, IN_REASONING), ({"enable_thinking": False}, FRESH)]:
        assert shown("<think>" + closes, **variables)["start"] == start
    assert shown("<|inner_prefix|>{{ enable_thinking }}")["text"].endswith("False")
    assert "not a string" in shown("", enable_thinking="false")["error"]

    dates = shown("{{ date_string }};{{ datetime }}")["text"]
    assert re.fullmatch(r"\d\d [A-Z]\w\w \d{4};[A-Z]\w\w \d\d \d{4}", dates)
    assert shown("{{ date_string }}", date_string="then")["text"] == "then"

    keeps = "{{ preserve_thinking }},{{ clear_thinking }}"
    assert shown(keeps)["text"] == ","
    assert shown(keeps, preserve_reasoning=True)["text"] == "True,False"


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "deepseek-coder", "bert-bge", None])
def test_a_prompt_that_fits_is_never_refused_by_its_length(name, tmp_path):
    """The last vocabulary drops or joins all that it does not know, and strips white space."""
    lossy = tiny_bpe(pre_tokenizer=None, normalizer={"type": "NFKC"})
    lossy["model"] |= {"unk_token": "?", "fuse_unk": True}
    lossy["added_tokens"][0] |= {"lstrip": True, "rstrip": True}
    path = need_data(f"vocab/ggml-vocab-{name}.gguf") if name else tmp_path
    save_json(tmp_path / "tokenizer.json", lossy)
    runs = ["a", " ", "\n", "=", "\0", "é", "e\u0301", "語", "\uff41", "ab ", "hello", "-="]
    texts = [run * (70_000 // len(run)) for run in runs]
    texts += ["".join(mixed_texts(1, 3000)), " " * 70_000 + "a"]
    jobs = [
        {"messages": [say("user", t)], "template": "<s>{{ messages[0].content }}"} for t in texts
    ]
    counts = [len(result["ids"]) for result in drive(jobs, path)]
    fitting = drive([job | {"max_tokens": n} for job, n in zip(jobs, counts, strict=True)], path)
    assert [len(result["ids"]) for result in fitting] == counts
    refused = drive([job | {"max_tokens": 100} for job in jobs], path)
    assert "or more tokens" in refused[9 if name == "bert-bge" else 0]["error"]


def test_endings(folder):
    def end(ending, last, template=CHATML):
        result = prompt(folder, say("user", "a"), last, ending=ending, template=template)
        return result["text"].split("a<|im_end|>\n", 1)[1], result["start"]

    opened, user = "<|im_start|>assistant\n", say("user", "<think>")
    closed = "<|im_start|>user\n<think><|im_end|>\n"
    assert end(CLOSED, user) == (closed, FRESH)
    assert end(PROMPT, user) == (closed + opened, FRESH)
    assert end(CALL, user) == (closed + opened + "<tool_call>\n", IN_CALL)
    thinks = CHATML + "<think>\n\n"
    assert end(PROMPT, user, thinks) == (closed + opened + "<think>\n", IN_REASONING)
    assert end(CALL, user, thinks)[0].endswith("<think>\n\n</think>\n\n<tool_call>\n")
    channel = CHATML + "<|channel>thought\n\n"
    assert end(PROMPT, user, channel)[1] == IN_CHANNEL
    assert end(CALL, user, channel)[0].endswith("thought\n<channel|><tool_call>\n")
    assert prompt(folder, user, template="{{ messages[0].content }}")["start"] == FRESH
    for text, start in ("So ", IN_CONTENT), ("", FRESH), ("<think>Hm", IN_REASONING):
        assert end(CONTINUE, say("assistant", text)) == (opened + text, start)
    trims = CHATML.replace("m.content", "m.content|trim")
    assert end(CONTINUE, say("assistant", "So "), trims) == (opened + "So", IN_CONTENT)


def test_a_tool_gets_a_description_only_if_the_template_needs_one(folder):
    def shown(template):
        tools = [{"type": "function", "function": {"name": "f"}}]
        return prompt(folder, say("user", "a"), tools=tools, template=template)["text"]

    assert shown("{{ 'f:' + tools[0].function.description }}") == "f:"
    assert shown("{{ tools[0].function | tojson }}") == '{"name": "f"}'


def test_named_templates(tmp_path):
    sources = {"default": "usual{##}", "tool_use": "tools", "rag": "{{ documents }}", "bad": "{{"}
    folder = folder_with(tmp_path, [{"name": n, "template": t} for n, t in sources.items()])
    user = say("user", "a")
    assert prompt(folder, user, tools=[])["text"] == "usual"
    assert prompt(folder, user, tools=TOOLS)["text"] == "tools"
    assert prompt(folder, user, tools=TOOLS, template="mine")["text"] == "mine"
    assert prompt(folder, user, variant="rag", variables={"documents": [1]})["text"] == "[1]"
    assert "line 1" in prompt(folder, user, variant="bad")["error"]
    assert "'other'" in prompt(folder, user, variant="other")["error"]
    result = prompt(folder / "tokenizer.json", user)
    assert result["status"] == UNSUPPORTED and "no chat template" in result["error"]


def test_bad_requests(folder):
    user = say("user", "a")
    cases = [
        ({"messages": []}, "messages: "),
        ({"messages": "a"}, "messages: "),
        ({"messages": [user, "a"]}, "messages[1]: "),
        ({"messages": [{"content": "a"}]}, "messages[0].role: "),
        ({"messages": [say("user", 1)]}, "messages[0].content: "),
        ({"messages": [say("user", [{"type": "image_url"}])]}, "messages[0].content: "),
        ({"messages": [user | {"tool_calls": [{}]}]}, "messages[0].tool_calls: "),
        ({"tools": {}}, "tools: "),
        ({"tools": [{"type": "function"}]}, "tools[0]: "),
        ({"variables": []}, "chat_template_kwargs: "),
        ({"variables": {"messages": []}}, "chat_template_kwargs: "),
        ({"ending": CONTINUE}, "messages: "),
        (
            {"messages": [say("assistant", "a")], "ending": CONTINUE, "template": "b"},
            "chat template: ",
        ),
        ({"template": "{{ raise_exception('No') }}"}, "chat template: line 1: No"),
    ]
    results = drive([{"messages": [user]} | job for job, _ in cases], folder)
    for (job, start), result in zip(cases, results, strict=True):
        assert result["status"] == ARGUMENT and result["error"].startswith(start), job
