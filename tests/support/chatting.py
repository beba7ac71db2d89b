"""Messages, tools and a small vocabulary for the tests of chat."""

import copy
import json

import pytest
from templates import drive
from vocab_files import added, save_json, tiny_bpe

PROMPT, CLOSED, CONTINUE, CALL = range(4)
FRESH, IN_CONTENT, IN_CALL, IN_REASONING, _, _, IN_CHANNEL = range(7)

CHATML = (
    "{{ bos_token }}{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}"
    "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|user|>", "</think>"]
PLAIN = ["<think>", "<tool_call>", "<tool_response>", "<|end|>", "<td>", "   "]
IDS = {token: 262 + i for i, token in enumerate(CONTROLS + PLAIN)}


def function(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    about = {"name": name, "description": f'Does "{name}" <well>.', "parameters": schema}
    return {"type": "function", "function": about}


TOOLS = [
    function(
        "weather",
        city={"type": "string", "description": "Où?", "enum": ["Zürich", "1"]},
        days={"type": "integer", "description": "How many", "default": 1},
        scale={"type": "number", "description": "Of the map", "minimum": 0.1},
    ),
    function(
        "note",
        lines={"type": "array", "description": "Text", "items": {"type": "string"}},
        urgent={"type": "boolean", "description": "Whether"},
    ),
]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, id="call00001", **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def folder_with(path, template):
    tokens = [added(token, id, special=token in CONTROLS) for token, id in IDS.items()]
    save_json(path / "tokenizer.json", tiny_bpe(added_tokens=tokens))
    save_json(path / "tokenizer_config.json", TOKENS | {"chat_template": template})
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return folder_with(tmp_path_factory.mktemp("chat"), CHATML)


def prompt(vocab, *messages, **job):
    return drive([{"messages": messages, **job}], vocab)[0]


def as_sent(messages):
    """As a client of OpenAI's has them."""
    messages = copy.deepcopy(messages)
    for message in messages:
        for entry in message.get("tool_calls", []):
            entry["function"]["arguments"] = json.dumps(entry["function"]["arguments"])
        message["content"] = message["content"] or None
    return messages
