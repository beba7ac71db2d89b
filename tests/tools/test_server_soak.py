"""Many mixed requests at once, with bad ones and dropped connections among them.

Under a sanitizer a finding fails the server's exit. With QUERN_TEST_FULL=1 there are 5,000.
"""

import json
import os
import random
import re
import socket
import struct
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import BUILD, FULL, SANITIZED
from encoder import Encoder, words
from pictures import data_uri, encode, noise
from serving import CHATS, WEATHER, Server, asking, encoded, tiny_model
from towers import Seeing

ODD_VALUES = [None, True, -1, 0, 3, 2**40, 0.5, "", "a\0é", [], [[]], [1, "a"], {}, {"type": 1}]
FIELDS = """prompt messages tools tool_choice stop seed n_probs logprobs top_logprobs logit_bias
    samplers grammar json_schema response_format response_fields id_slot n_indent input_extra
    input_prefix suffix echo stream_options temperature top_k top_p content tokens filename input
    query documents top_n chat_template_kwargs""".split()
PICTURES = [encode(noise(30, 20, i), kind) for i, kind in enumerate(["PNG", "JPEG", "WEBP"] * 2)]


def text_request(rng):
    text = rng.choice(["the mill grinds ", "int main() {\n"]) * rng.randrange(1, 9) + str(
        rng.random()
    )
    messages = [{"role": "user", "content": text}]
    path, body = rng.choice(
        [
            ("/completion", {"prompt": text, "n_probs": 3, "stop": ["a", "é"]}),
            ("/completion", {"prompt": [text, [1, 2, 3]], "n": 2, "id_slot": rng.randrange(-1, 9)}),
            ("/completion", {"prompt": text, "grammar": "root ::= [a-z]+"}),
            ("/v1/completions", {"prompt": text, "logprobs": 2, "logit_bias": {"5": 2}}),
            ("/infill", {"input_prefix": text, "input_extra": [{"text": text}], "samplers": "ki"}),
            ("/v1/chat/completions", {"messages": messages, "logprobs": True}),
            ("/v1/chat/completions", {"messages": messages, "json_schema": {"type": "array"}}),
            (
                "/chat/completions",
                {"messages": messages, "tools": [WEATHER], "tool_choice": "required"},
            ),
            ("/tokenize", {"content": text, "with_pieces": True}),
            ("/apply-template", {"messages": messages}),
            (f"/slots/1?action={rng.choice(['save', 'restore', 'erase'])}", {"filename": "slot"}),
        ]
    )
    return path, body | {"n_predict": rng.randrange(24), "stream": rng.random() < 0.5}


def picture_request(rng):
    files = rng.sample(PICTURES, rng.randrange(1, 4))
    messages = [asking(*files, str(rng.randrange(3)))]
    prompt = {"prompt_string": "<__media__>a" * len(files)}
    prompt["multimodal_data"] = list(map(data_uri, files))
    path, body = rng.choice(
        [
            (CHATS, {"messages": messages}),
            (CHATS, {"messages": messages, "n": 2, "cache_prompt": False}),
            ("/completion", {"prompt": [prompt, "the mill"], "id_slot": rng.randrange(-1, 4)}),
            ("/apply-template", {"messages": messages}),
            (f"/slots/1?action={rng.choice(['save', 'restore', 'erase'])}", {"filename": "slot"}),
        ]
    )
    return path, body | {"n_predict": rng.randrange(24), "stream": rng.random() < 0.5}


def encoder_request(rng):
    texts = [words(rng.randrange(1, 30), rng.random()) for _ in range(rng.randrange(1, 6))]
    if rng.random() < 0.5:
        return "/v1/rerank", {"query": texts[0], "documents": texts}
    return "/v1/embeddings", {"input": texts, "encoding_format": "base64"}


def visit(server, make_request, seed, probe):
    """One client. Returns the status that it got, or None if it left first."""
    rng = random.Random(seed)
    path, body = make_request(rng)
    kind = rng.choices(["good", "odd", "broken", "gone", "probe"], [10, 4, 1, 4, 1])[0]
    if kind == "probe":
        probe()
        return server.fetch(rng.choice(["/metrics", "/props", "/v1/models"])).status
    if kind == "gone":
        data = encoded(path, body | {"n_predict": 500, "ignore_eos": True})
        whole = rng.random() < 0.7
        with server.socket(data if whole else data[: rng.randrange(len(data))]) as client:
            if whole and body.get("stream"):
                client.recv(rng.randrange(1, 400), socket.MSG_WAITALL)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", seed % 2, 0))
        return None
    if kind == "odd":
        body |= {name: rng.choice(ODD_VALUES) for name in rng.sample([*body, *FIELDS], 2)}
        body["n_predict"] = 4
    data = json.dumps(body).encode()
    response = server.fetch(path, data[: rng.randrange(1, len(data))] if kind == "broken" else data)
    allowed = {"good": [200, 503], "broken": [400], "odd": [200, 400, 404, 503]}[kind]
    assert response.status in allowed, (path, body, response.data)
    assert kind != "good" or response.status != 200 or b'{"error"' not in response.data
    return response.status


def usage(server):
    """Bytes of memory and open files, once every client's thread has gone."""
    process = Path(f"/proc/{server.process.pid}")
    server.await_load(0)
    server.await_connections(0)
    kib = re.search(r"RssAnon:\s*(\d+)", (process / "status").read_text())[1]
    return int(kib) << 10, len(os.listdir(process / "fd"))


@pytest.mark.parametrize("kind", ["decoder", "encoder", "pictures"])
def test_soak(kind, tmp_path):
    if kind == "pictures" and "QN_HAVE_IMAGES 0" in (BUILD / "config.h").read_text():
        pytest.skip("a build without images")
    decodes = kind != "encoder"
    model, make, usual = {
        "decoder": (tiny_model, text_request, 500),
        "encoder": (lambda: Encoder(labels=1), encoder_request, 200),
        "pictures": (lambda: Seeing("gemma3"), picture_request, 150),
    }[kind]
    total = 5000 if FULL else usual
    folder = model().save(tmp_path / "model")
    flags = ["-np", 4, "--max-queue", 12 if decodes else 44, "--slot-save-path", tmp_path]
    with Server(folder, *flags, threads=2) as server, ThreadPoolExecutor(10) as pool:
        request = {"prompt": "the mill grinds ", "n_predict": 16, "seed": 1, "input": words(5)}
        if kind == "pictures":
            media = [data_uri(PICTURES[0])]
            request["prompt"] = {"prompt_string": "<__media__>a", "multimodal_data": media}
        path, field = ("/completion", "content") if decodes else ("/v1/embeddings", "data")
        expected = server.call(path, request)[field]
        if decodes:
            server.call("/slots/0?action=save", {"filename": "slot"})

        def probe():
            response = server.fetch(path, request)
            assert response.status == 503 or json.loads(response.data)[field] == expected

        def run(seeds):
            return list(pool.map(lambda seed: visit(server, make, seed, probe), seeds))

        statuses = run(range(total // 5))
        memory, files = usage(server)
        statuses += run(range(total // 5, total))
        memory_after, files_after = usage(server)
        print(f"{kind}: {memory >> 10} KiB, then {memory_after >> 10} KiB; {Counter(statuses)}")
        assert statuses.count(200) > total / 3 and 400 in statuses and None in statuses
        assert files_after == files and server.call(path, request)[field] == expected
        kept = server.metric("tiles_encoded_total") * 16 * 64 * 4  # their rows
        assert SANITIZED or memory_after - memory < (4 << 20) + kept
