"""A quern-server on a free port of the loopback address, and a tiny model for it."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from checkpoint import Checkpoint
from conftest import BUILD, missing
from pictures import data_uri
from vocab_files import added

CHAT = ["<|im_start|>", "<|im_end|>"]
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
REPOSITORY = ["<|repo_name|>", "<|file_sep|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
HELLO = [{"role": "user", "content": "Hello"}]
CHATS = "/v1/chat/completions"

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if reasons and enable_thinking %}<think>\n{% endif %}{% endif %}"
)

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Oslo"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def tiny_model(specials=(*CHAT, *INFILL, *REPOSITORY, *TAGS), template=TEMPLATE, bos=False):
    """Its `ids` has those of the special tokens. Most other tokens are single bytes."""
    model = Checkpoint(max_position_embeddings=1024)
    first = len(model.tokenizer["model"]["vocab"])
    model.ids = {text: first + i for i, text in enumerate(specials)}
    model.tokenizer["added_tokens"] += [added(t, i, special=True) for t, i in model.ids.items()]
    if template:
        model.tokenizer_config["chat_template"] = template
    if bos:
        start = {"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}
        model.tokenizer["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [start, {"Sequence": {"id": "A", "type_id": 0}}],
            "special_tokens": {"<|endoftext|>": {"ids": [0]}},
        }
    return model


MODEL = tiny_model()


def saying(text):
    """Fields that make any model write this text, and then end."""
    return {"grammar": "root ::= " + json.dumps(text, ensure_ascii=False), "ignore_eos": False}


def asking(*parts, role="user"):
    """A message of texts, and of pictures' files or URLs, the latter each in a list."""

    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        url = data_uri(item) if isinstance(item, bytes) else item[0]
        return {"type": "image_url", "image_url": {"url": url}}

    return {"role": role, "content": list(map(part, parts))}


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


def events_of(data):
    """The events of a whole stream. [DONE] stays a string."""
    *events, rest = data.decode().split("\n\n")
    assert rest == "" and all(e.startswith("data: ") or e == ":" for e in events)
    return [e[6:] if e == "data: [DONE]" else json.loads(e[6:]) for e in events if e != ":"]


def encoded(path, body):
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


def need_server():
    program = BUILD / "quern-server"
    return program if program.exists() else missing("quern-server, which needs libmicrohttpd")


class Server:
    """Leaving it as a context checks that SIGTERM ends it cleanly, and that it said nothing."""

    def __init__(self, model, *args, env=None, threads=1):
        self.log = tempfile.TemporaryFile()
        self.says = b""
        inherited = {k: v for k, v in os.environ.items() if not k.endswith("_API_KEY")}
        command = [need_server(), "-m", model, "--port", 0, "-t", threads, "--json", *args]
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=inherited | (env or {}),
        )
        line = self.process.stdout.readline()
        assert line, self.stderr()
        ready = json.loads(line)
        self.url, self.port = ready["url"], ready["port"]

    def stderr(self):
        self.log.seek(0)
        return self.log.read()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.process.send_signal(signal.SIGKILL if failure else signal.SIGTERM)
        try:
            status = self.process.wait(60)
        finally:
            self.process.kill()
        said = self.stderr()
        self.process.stdout.close(), self.log.close()
        assert failure or (status, said) == (0, self.says), said.decode(errors="replace")

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def socket(self, data=b""):
        client = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        client.sendall(data)
        return client

    def fetch(self, path, body=None, method=None, headers=None):
        """The response, with its body in `data`. A dict is sent as JSON."""
        with self.connect() as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request(
                method or ("GET" if body is None else "POST"), path, data, headers or {}
            )
            response = connection.getresponse()
            response.data = response.read()
            return response

    def call(self, path, body=None, status=200, **options):
        response = self.fetch(path, body, **options)
        assert response.status == status, response.data
        assert response.headers["Content-Type"].startswith("application/json")
        return json.loads(response.data.decode())

    def error(self, path, body=None, status=400, **options):
        error = self.call(path, body, status, **options)["error"]
        assert error["code"] == status and error["type"].endswith("_error")
        return error["message"]

    def stream(self, path, body):
        response = self.fetch(path, body | {"stream": True})
        assert response.status == 200, response.data
        assert response.headers["Content-Type"] == "text/event-stream"
        return events_of(response.data)

    def complete(self, prompt, n_predict=12, **fields):
        defaults = {"seed": 1, "ignore_eos": True, "return_tokens": True}
        return self.call(
            "/completion", {"prompt": prompt, "n_predict": n_predict} | defaults | fields
        )

    def ids(self, text, **fields):
        return self.call("/tokenize", {"content": text} | fields)["tokens"]

    def metric(self, name):
        lines = self.fetch("/metrics").data.decode().splitlines()
        (value,) = [line.split()[1] for line in lines if line.split()[0].endswith(f":{name}")]
        return float(value)

    def await_connections(self, count):
        files = Path(f"/proc/{self.process.pid}/fd")
        wait_until(lambda: sum(map(Path.is_socket, files.iterdir())) == 1 + count)

    def await_load(self, running, waiting=0):
        names = ["requests_processing", "requests_deferred"]
        wait_until(lambda: list(map(self.metric, names)) == [running, waiting])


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


def read_response(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response


@pytest.fixture(scope="module", name="folder")
def model_folder(tmp_path_factory):
    return MODEL.save(tmp_path_factory.mktemp("server") / "model")


@pytest.fixture(scope="module", name="server")
def running_server(folder):
    flags = ["-a", "tiny", "-b", 64, "-ctk", "f32", "-ctv", "f32", "--slot-save-path", folder]
    with Server(folder, *flags, threads=2) as running:
        yield running
