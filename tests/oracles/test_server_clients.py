"""OpenAI's own Python client, on real models."""

import json
import os
import shutil

import numpy as np
import pytest
from conftest import need_model, need_module
from encoder import results
from pictures import encode
from PIL import Image, ImageDraw
from serving import WEATHER, Server, asking

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
ASK_WEATHER = [{"role": "user", "content": "What is the weather like in Oslo today?"}]

# SmolLM2's own template has no tools. This one shows them in the Hermes style.
WITH_TOOLS = """
{%- if tools %}<|im_start|>system
You can call these functions: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content or '' }}{% for call in m.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.fixture(scope="module")
def openai():
    return need_module("openai")


def connect(openai, server, key="secret"):
    direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=direct
    )


@pytest.fixture(scope="module")
def smol(openai):
    model = need_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    with Server(model, "--api-key", "secret", "-a", "smol", threads=2) as server:
        yield server


@pytest.fixture(scope="module")
def client(openai, smol):
    with connect(openai, smol) as opened:
        yield opened


def test_chat_whole_and_streamed(client):
    request = {"model": "any", "messages": FRANCE, "temperature": 0, "max_tokens": 30}
    reply = client.chat.completions.create(**request, logprobs=True, top_logprobs=2)
    type(reply).model_validate(reply.to_dict())  # the client itself checks no types
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert "".join(item.token for item in choice.logprobs.content) == choice.message.content

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**request, **options)
    for chunk in [*chunks, last]:
        type(chunk).model_validate(chunk.to_dict())
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == choice.message.content
    assert len(chunks) > 5 and chunks[-1].choices[0].finish_reason == choice.finish_reason
    assert last.usage.total_tokens == reply.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 1


def test_json_schema(client):
    pydantic = need_module("pydantic")

    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)
        is_large: bool

    reply = client.chat.completions.parse(
        model="smol", messages=FRANCE, response_format=Capital, temperature=0, max_tokens=60
    )
    assert "Paris" in reply.choices[0].message.parsed.city


def test_completions_and_models(client):
    request = {"model": "smol", "prompt": "1, 2, 3,", "temperature": 0, "stop": " 6", "n": 2}
    reply = client.completions.create(**request, logprobs=1)
    type(reply).model_validate(reply.to_dict())
    assert [(c.text, c.finish_reason) for c in reply.choices] == [(" 4, 5,", "stop")] * 2
    assert [model.id for model in client.models.list()] == [client.models.retrieve("smol").id]


def test_errors(openai, smol, client):
    with connect(openai, smol, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.models.list()
    with pytest.raises(openai.BadRequestError, match="exceed the context of 8192"):
        client.completions.create(model="smol", prompt=[5] * 8193)


def call_and_answer(client, **options):
    """Has the model call the tool, whole and streamed, and returns what it says of the result."""
    request = {"model": "any", "tools": [WEATHER], "temperature": 0, "max_tokens": 32}
    reply = client.chat.completions.create(messages=ASK_WEATHER, **request, **options)
    type(reply).model_validate(reply.to_dict())
    with client.chat.completions.stream(messages=ASK_WEATHER, **request, **options) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in [streamed.choices, reply.choices]:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing."}
    messages = [*ASK_WEATHER, choice.message, result]
    reply = client.chat.completions.create(messages=messages, tool_choice="none", **request)
    return reply.choices[0].message


def test_a_required_tool_call(openai):
    model = need_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    with Server(model, "--chat-template", WITH_TOOLS, threads=2) as server:
        with connect(openai, server) as client:
            assert call_and_answer(client, tool_choice="required").content


def test_embeddings(openai):
    model = need_model("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["A quern grinds grain.", "Flour is milled from wheat.", "The train is late."]
    with Server(model) as server, connect(openai, server) as client:
        packed = client.embeddings.create(model="any", input=texts)  # the client asks for base64
        plain = client.embeddings.create(model="any", input=texts, encoding_format="float")
    vectors = np.array([item.embedding for item in packed.data], "f4")
    assert (vectors == np.array([item.embedding for item in plain.data], "f4")).all()
    assert (vectors == results(model, texts).astype("f4")).all()
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.2


def test_two_questions_about_a_picture(openai, tmp_path):
    real, folder = need_model("HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path / "model"
    name, one_tile = "preprocessor_config.json", {"size": {"longest_edge": 512}}
    shutil.copytree(real, folder, ignore=shutil.ignore_patterns(name), copy_function=os.symlink)
    (folder / name).write_text(json.dumps(json.loads((real / name).read_text()) | one_tile))
    picture = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(picture).ellipse([170, 90, 470, 390], fill="red")
    file = encode(picture, "JPEG")

    with Server(folder, threads=2) as server, connect(openai, server) as client:

        def ask(*messages):
            request = {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 16}
            reply = client.chat.completions.create(**request)
            return reply.choices[0].message.content, reply.timings["tiles_n"], reply.usage

        question = asking(file, "What color is the shape?")
        answer, tiles, usage = ask(question)
        assert "red" in answer.lower() and tiles == 1 and 64 < usage.prompt_tokens < 100
        turns = [question, {"role": "assistant", "content": answer.strip()}]
        for before, parts in [(turns, []), ([], [file])]:
            answer, tiles, usage = ask(*before, asking(*parts, "What shape is it?"))
            assert "circle" in answer.lower() and tiles == 0
            assert usage.prompt_tokens_details.cached_tokens > 64
        assert server.metric("tiles_encoded_total") == 1
