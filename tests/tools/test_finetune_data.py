"""What quern-finetune makes of its data, as a dry run shows it."""

import gzip
import json
import re

import gguf_file
import pytest
from chatting import TOOLS, call, say
from conftest import need_data, quern
from finetuning import CHATML, CONTROLS, chat, chat_model, dry_run, jsonl, pairs
from templates import drive
from test_chat_templates import published

END = "<|endoftext|>"
TAGS = """<|start_header_id|> <|end_header_id|> <|eot_id|> <start_of_turn> <end_of_turn> <|user|>
    <|assistant|> <|end|> <think> </think>""".split()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(CONTROLS + TAGS).save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def with_bos(tmp_path_factory):
    return chat_model(bos=True).save(tmp_path_factory.mktemp("bos"))


def ids_of(model, text):
    return json.loads(quern("tokenize", "-m", model, "--ids", "-p", text).stdout)


def targets(rows):
    return [row["targets"] for row in rows]


def taught(rows):
    return [label for row in rows for label in row["labels"] if label >= 0]


def refusal(model, data, *flags):
    data = data if isinstance(data, bytes) else jsonl(data)
    done = quern("finetune", "-m", model, "-f", "-", "--dry-run", *flags, stdin=data, status=1)
    assert done.stdout == b""
    return done.stderr.decode().removeprefix("quern-finetune: standard input: ")


def check_prompts(model, rows, line, **job):
    """Each run of targets follows just the ids that the model would be given for that answer."""
    messages = line["messages"]
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    jobs = [{"messages": messages[:i], "tools": line.get("tools"), **job} for i in turns]
    ours = [
        row["tokens"][:i]
        for row in rows
        for i, label in enumerate(row["labels"])
        if label >= 0 and row["labels"][i - 1] < 0
    ]
    assert ours == [result["ids"] for result in drive(jobs, model)]


def test_the_three_kinds_of_line(model, with_bos):
    lines = [{"text": "a mill", "id": 7}, {"prompt": "Q:", "completion": " rye"}, chat("a", "b")]
    assert targets(dry_run(model, lines)) == [[" mill" + END], [" rye" + END], ["b<|im_end|>"]]
    text, spelled = dry_run(with_bos, [{"text": "a mill"}, {"text": "<s>a mill" + END}])
    assert text["targets"] == ["a mill" + END] and text["tokens"] == spelled["tokens"]
    shown = quern("finetune", "-m", model, "-f", "-", "--dry-run", stdin=jsonl(lines)).stdout
    assert r"line 3: <|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n«b<|im_end|>»" in (
        shown.decode()
    )


def test_a_prompt_keeps_its_own_ids_where_a_token_would_span_the_two(with_bos):
    (row,) = dry_run(with_bos, [{"prompt": "in th", "completion": "e mill"}])
    prompt = ids_of(with_bos, "in th")
    assert row["tokens"][: len(prompt)] == prompt != ids_of(with_bos, "in the mill")[: len(prompt)]
    assert row["labels"].count(-100) == len(prompt) and row["targets"] == ["e mill" + END]


def test_no_space_is_put_before_a_completion(tmp_path):
    vocab = need_data("vocab/ggml-vocab-llama-spm.gguf")
    model = tmp_path / "model.gguf"
    quern("convert", chat_model(vocab_size=32000).save(tmp_path / "folder"), "-o", model)
    keys, tensors = gguf_file.read(model)
    keys = {name: value for name, value in keys.items() if "tokenizer" not in name}
    keys |= {name: value for name, value in gguf_file.read(vocab)[0].items() if "tokenizer" in name}
    gguf_file.write(model, keys, tensors)
    lines = [{"prompt": "A: ", "completion": "Paris"}, {"prompt": "A:", "completion": " Paris"}]
    assert targets(dry_run(model, lines)) == [["Paris</s>"], [" Paris</s>"]]


@pytest.mark.parametrize("window", [2, 7, 16])
def test_windows_of_plain_text_drop_nothing(model, with_bos, window):
    text = "the mill grinds thin grain, é\n" * 3
    for folder in model, with_bos:
        rows, ids = dry_run(folder, text.encode(), "-c", window), ids_of(folder, text)
        assert taught(rows) == ids[1:]
        assert {len(row["tokens"]) for row in rows[:-1]} == {window + 1}
    assert {row["tokens"][0] for row in rows} == {ids[0]}


@pytest.mark.parametrize(
    "name, end",
    [("chatml", "<|im_end|>"), ("llama3", "<|eot_id|>"), ("gemma", "<end_of_turn>")]
    + [("phi3", "<|end|>")],
)
def test_the_loss_is_on_the_assistants_turns_and_their_ends(model, name, end):
    line = chat("a", "rye", "b", "oats", "left over")
    line["messages"].insert(0, say("system", "Be brief."))
    rows = dry_run(model, [line], "--chat-template", name)
    assert targets(rows) == [["rye" + end, "oats" + end]]
    check_prompts(model, rows, line, template=name)


def looped(turn, opening="<|assistant|>"):
    """A template with this Jinja for the assistant's message `m`."""
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}<|assistant|>" + turn + "<|end|>"
        "{% else %}<|user|>{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}" + opening + "{% endif %}"
    )


THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
LAST_ONLY = "{% if loop.last %}" + THOUGHT + "{% endif %}{{ m.content }}"
REWRITERS = {
    "drops earlier reasoning": (
        looped(LAST_ONLY),
        [["<think>\nhm\n</think>\n\na<|end|>"], ["<think>\n\n</think>\n\nb<|end|>"]],
    ),
    "opens it too": (
        looped(LAST_ONLY, "<|assistant|>{{ '<think>\n' }}"),
        [["hm\n</think>\n\na<|end|>"], ["\n</think>\n\nb<|end|>"]],
    ),
    "opens it and never shows it": (
        looped("{{ m.content }}", "<|assistant|>{{ '<think>\n' }}"),
        [["hm\n</think>\n\na<|end|>"], ["\n</think>\n\nb<|end|>"]],
    ),
    "changes the last question": (
        looped("{{ m.content }}").replace("<|user|>", "<|user|>{{ 'Now: ' if loop.last }}"),
        [["a<|end|>"], ["b<|end|>"]],
    ),
    "ends a turn with the next": (
        looped("{{ m.content }}").replace("<|end|>", "").replace("<|user|>", "<|im_end|>"),
        [["a<|im_end|>", "b<|im_end|>"]],
    ),
    "has no end": (looped("{{ m.content }}").replace("<|end|>", ""), [["a" + END], ["b" + END]]),
}


@pytest.mark.parametrize("case", REWRITERS)
def test_templates_that_show_history_otherwise(model, case):
    template, expected = REWRITERS[case]
    line = chat("x", "a", "y", "b")
    line["messages"][1]["reasoning_content"] = "hm"
    rows = dry_run(model, [line], "--chat-template", template)
    assert targets(rows) == expected
    check_prompts(model, rows, line, template=template)


def test_reasoning_in_the_content_is_taught_where_the_prompt_opens_it(model):
    template = looped("{{ m.content.split('</think>')[-1] }}", "<|assistant|>{{ '<think>\n' }}")
    lines = [chat("x", "<think>\nhm\n</think>\n\na"), chat("x", "hm\n</think>\n\na")]
    rows = dry_run(model, lines, "--chat-template", template)
    assert targets(rows) == [["hm\n</think>\n\na<|end|>"]] * 2


def with_calls():
    messages = [
        say("user", "QUESTION"),
        say("assistant", "", tool_calls=[call("weather", city="ARGUMENT")]),
        say("tool", "RESULT", tool_call_id="call00001", name="weather"),
        say("assistant", "ANSWER"),
    ]
    return {"messages": messages, "tools": TOOLS}


def test_tool_calls_are_taught_and_their_results_are_not(model):
    template = looped("{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}")
    rows = dry_run(model, [with_calls()], "--chat-template", template)
    spelled = '{"name": "weather", "arguments": {"city": "ARGUMENT"}}<|end|>'
    assert targets(rows) == [[spelled, "ANSWER<|end|>"]]
    assert "messages[1]: the chat template leaves out its tool calls" in refusal(
        model, [with_calls()]
    )


def test_reasoning_that_a_template_lacks_is_not_dropped_in_silence(model):
    line = {"messages": [say("user", "a"), say("assistant", "b", reasoning_content="hm")]}
    done = quern("finetune", "-m", model, "-f", "-", "--dry-run", stdin=jsonl([line]))
    assert b"leaves out the reasoning of 1 answer" in done.stderr


@pytest.mark.parametrize("path", [pytest.param(path, id=path.stem) for path in published()])
def test_published_template(path, tmp_path):
    source = path.read_text(encoding="utf-8")
    tags = re.findall(r"<[|｜][^<>\s'\"{]+>|<\w+\|>|</?think>|<\w+_of_turn>|\[/?INST\]", source)
    model = chat_model(sorted(set(tags) - {END}), source, max_position_embeddings=1 << 15)
    model.save(tmp_path)
    line = chat(
        "QUESTION", "ANSWER", "QUESTION 2", "ANSWER 2", tools=TOOLS * ("tool_" in path.stem)
    )
    line["messages"].insert(0, say("system", "RULES"))
    variables = {"functions": "[]", "additional_special_tokens": ["<a>", "<b>"]}
    flags = ["-c", 1 << 15, "--chat-template-kwargs", json.dumps(variables)]
    if "error" in drive([{"messages": line["messages"][:2], "variables": variables}], tmp_path)[0]:
        del line["messages"][0]  # it takes no system message
    (calls,) = drive([with_calls() | {"variables": variables}], tmp_path)
    for each in [line] + [with_calls()] * ("ARGUMENT" in calls.get("text", "")):
        rows = dry_run(tmp_path, [each], *flags)
        check_prompts(tmp_path, rows, each, variables=variables)
        first, second = (span for row in rows for span in row["targets"])
        assert re.search("ANSWER|ARGUMENT", first) and "ANSWER" in second
        assert not re.search("QUESTION|RULES|RESULT", first + second)


def test_the_spelling_of_a_control_token_is_read_as_at_inference(model):
    text = "a<|im_end|>b"
    (end,) = ids_of(model, "<|im_end|>")
    line = chat(text, text)
    (row,) = dry_run(model, [line])
    assert row["tokens"].count(end) == 2 and row["targets"] == [text + "<|im_end|>"]
    check_prompts(model, [row], line)
    raw = [{"text": text}, {"prompt": text, "completion": "c<|im_end|>"}]
    assert [row["tokens"].count(end) for row in dry_run(model, raw)] == [1, 2]
    assert not any(end in row["tokens"] for row in dry_run(model, raw, "--no-parse-special"))


def test_other_ways_to_write_a_conversation(model):
    question, answer = chat("a", "b")["messages"]
    (expected,) = dry_run(model, [{"messages": [say("system", "s"), question, answer]}])
    for line in [
        {"prompt": "a", "completion": "b"},
        {"prompt": [question], "completion": [answer]},
        {"prompt": "a", "messages": [question, say("assistant", [{"type": "text", "text": "b"}])]},
    ]:
        assert dry_run(model, [line], "--system", "s") == [expected]
    line = chat("a", "b", "c", "d")
    line["messages"][1]["weight"] = 0
    line["messages"].insert(0, say("assistant", "Hello"))
    assert targets(dry_run(model, [line])) == [["d<|im_end|>"]]
    line["messages"][1]["role"] = "notes"
    assert dry_run(model, [line], "--chat-template", "{# 'notes' #}" + CHATML)
    template = "{{ enable_thinking }}{{ x }}" + CHATML
    flags = ["--chat-template", template, "-rea", "off", "--chat-template-kwargs", '{"x": 1}']
    rows = dry_run(model, [chat("a", "b"), chat("a", "b", chat_template_kwargs={"x": 2})], *flags)
    assert [row["tokens"][:6] for row in rows] == [ids_of(model, f"False{x}") for x in (1, 2)]


def test_other_trainers_fields_are_not_passed_over(model):
    expected = dry_run(model, [chat("a", "b")], "--system", "own")
    pair = {"prompt": "a", "completion": "b"}
    for line in chat("a", "b"), pair:
        assert dry_run(model, [line | {"system": "own"}], "--system", "other") == expected
        assert dry_run(model, [line | {"system": ""}], "--system", "own") == expected
    assert "give --chat" in refusal(model, jsonl([pair | {"system": "own"}]))
    assert "system: must be a string" in refusal(model, jsonl([chat("a", "b", system=[1])]))
    for flag in "train", "training":
        line = chat("a", "b", "c", "d")
        line["messages"][1][flag], line["messages"][3][flag] = False, True
        assert targets(dry_run(model, [line])) == [["d<|im_end|>"]]


@pytest.mark.parametrize("clean", [jsonl(pairs(3)), "the mill\ngrinds é\n".encode()])
def test_files_as_people_save_them(model, clean):
    def tokens(data):
        return [row["tokens"] for row in dry_run(model, data)]

    forms = [gzip.compress(clean), b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n")]
    forms += [clean.replace(b"\n", b"\r")]
    if clean.startswith(b"{"):
        forms += [clean.replace(b"\n", gap) for gap in (b"\n \n\n", b"\n\xef\xbb\xbf")]
        forms += [b"\n\n\n\n " + clean.rstrip()]
    assert [tokens(form) for form in forms] == [tokens(clean)] * len(forms)


@pytest.mark.parametrize(
    "data, cause",
    [
        (json.dumps(pairs(2)).encode(), "JSON array"),
        (json.dumps(pairs(2), indent=1).encode(), "JSON array"),
        (json.dumps(pairs(1)[0], indent=1).encode(), "an object on one line"),
        (b"# my data\n" + jsonl(pairs(2)), "line 1: column 1: invalid JSON"),
        (b"{'text': 'a'}\n", "line 1: column"),
        (jsonl(pairs(2)).decode().encode("utf-16"), "UTF-16"),
        ("a\nmill é".encode("latin-1"), "line 2: is not UTF-8"),
        (gzip.compress(jsonl(pairs(9)))[:-9], "incomplete gzip"),
        (b'["a mill", "a quern"]', "JSON array"),
        (b"PAR1\x15\x04", "is a table"),
        (b"", "nothing to learn"),
        (b"\n \n", "nothing to learn"),
    ],
    ids=range(12),
)
def test_a_file_of_another_kind_is_named(model, data, cause):
    assert cause in refusal(model, data)


def test_prose_that_starts_with_a_bracket_is_prose(model):
    for text in [b"{{Infobox mill}}", b"[1] A mill"]:
        assert dry_run(model, text)[0]["line"] is None
    assert dry_run(model, b'{"a": 1}', "--format", "text")[0]["line"] is None


@pytest.mark.parametrize(
    "line, cause",
    [
        ('{"text": "a"', "invalid JSON"),
        ('{"text": "a", "text": "b"}', "duplicate"),
        ("7", "not an object"),
        ({"instruction": "a", "output": "b"}, 'needs "messages"'),
        ({"prompt": "a"}, '"completion"'),
        ({"text": 1}, "text: must be a string"),
        ({"text": ""}, "nothing to learn"),
        ({"prompt": "a", "completion": ""}, "nothing to learn"),
        ({"prompt": 1, "completion": "a"}, "prompt: must be"),
        ({"messages": []}, "not empty"),
        ({"messages": [{"from": "human", "value": "a"}]}, "messages[0]: must be an object"),
        ({"messages": [say("User", "a"), say("assistant", "b")]}, "messages[0]: its role"),
        (chat(None, "b"), "messages[0]: must be an object with a role and content"),
        (chat("a"), "nothing to learn"),
        (chat("a", " "), "messages[1]: is empty"),
        (chat([{"type": "image_url", "image_url": {"url": "a"}}], "b"), "not text"),
        ({"messages": [say("user", "a"), say("assistant", "b", weight=0.5)]}, "0 or 1"),
        (chat(*"ab" * 513), "limit of 1024"),
    ],
    ids=range(18),
)
def test_a_bad_line_is_named_by_its_number(model, line, cause):
    bad = line if isinstance(line, str) else json.dumps(line)
    said = refusal(model, jsonl(pairs(2)).replace(b"\n", b"\r\n") + b"\n" + bad.encode())
    assert said.startswith("line 4: ") and cause in said


def test_an_overlong_example_is_never_cut_in_silence(model):
    lines = [{"text": "abc"}, {"text": "x" * 20}, {"prompt": "y" * 5, "completion": "z" * 25}]
    said = refusal(model, lines, "-c", 8)
    assert said.startswith("line 2: its 21 tokens") and "-c 31" in said and "--overlong" in said
    whole = dry_run(model, lines, "-c", 31)
    assert dry_run(model, lines, "-c", 8, "--overlong", "skip") == whole[:1]
    cut = dry_run(model, lines, "-c", 8, "--overlong", "truncate")
    assert [row["tokens"] for row in cut] == [row["tokens"][:8] for row in whole]
    split = dry_run(model, lines, "-c", 8, "--overlong", "split")
    assert taught(split) == taught(whole) and max(len(row["tokens"]) for row in split) == 8
    for mode in "skip", "truncate", "split":
        flags = ["--dry-run", "-c", 8, "--overlong", mode]
        done = quern("finetune", "-m", model, "-f", "-", *flags, stdin=jsonl(lines))
        assert b"2 examples of over 8 tokens, from line 2" in done.stderr
    assert "line 3: has nothing to learn" in refusal(model, lines, "-c", 5, "--overlong=truncate")


def test_the_split_is_seeded_and_keeps_copies_together(model):
    def held(lines, *flags):
        rows = dry_run(model, lines, "--val-split", 0.25, *flags)
        return sorted(row["tokens"] for row in rows if row["held_out"])

    lines = pairs(20)
    assert len(held(lines)) == 5 and held(lines) == held(lines[::-1]) != held(lines, "-s", 1)
    assert held(lines * 2) == sorted(held(lines) * 2)
    assert [len(held(lines[:n], "--val-split", 0.99)) for n in (1, 2)] == [0, 1]
    for count, n_held in (9, 0), (25, 2), (1200, 100):
        done = quern("finetune", "-m", model, "-f", "-", "--dry-run", stdin=jsonl(pairs(count)))
        assert done.stdout.count(b", held out: ") == n_held
