"""Who may call quern-server, its limits, clients that leave, and how it starts and stops."""

import json
import signal

import pytest
from conftest import quern
from serving import Server, encoded, events_of, need_server, read_response, tiny_model, wait_until

# In a context of LONG tokens, neither of these ends while a test runs.
LONG = 1 << 20
ENDLESS = {"prompt": "a", "ignore_eos": True}
IN_ORDER = {"id_slot": 0}  # requests for one slot wait for each other, rather than take turns
LONG_PROMPT = {"prompt": "ab" * 400_000, "n_predict": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    need_server()
    return tiny_model().save(tmp_path_factory.mktemp("http"))


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "-c", LONG, "-np", 2, "--max-queue", 2, "--max-body", 1) as running:
        yield running


def test_it_listens_on_loopback(server):
    assert server.url == f"http://127.0.0.1:{server.port}"


def test_a_port_that_is_taken_is_named(server, folder):
    done = quern("server", "-m", folder, "--port", server.port, status=1)
    assert f"port {server.port}: Address already in use" in done.stderr.decode()


@pytest.mark.parametrize(
    "flags, status, message",
    [
        (["--api-key", ""], 2, "empty"),
        (["--api-key", "a,,b"], 2, "empty"),
        (["--api-key-file", "/dev/null"], 1, "holds no key"),
        (["--cors-origins", "example.org"], 2, "not an origin"),
        (["--slot-save-path", "/dev/null"], 1, "Not a directory"),
        (["--chat-template", "llama9"], 2, "chatml"),
        (["--chat-template", "{% if %}"], 1, "line 1"),
        (["--embeddings"], 1, "not an encoder"),
        (["--control-vector", "v.gguf"], 2, "--control-vector"),
    ],
)
def test_bad_flags(folder, flags, status, message):
    done = quern("server", "-m", folder, "--port", 0, *flags, status=status)
    assert message in done.stderr.decode() and not done.stdout


def test_routes_and_methods(server):
    assert "no such route" in server.error("/healthy", status=404)
    assert "takes POST" in server.error("/completion", status=405)
    assert server.fetch("/health", {}).headers["Allow"] == "GET"
    assert server.fetch("/health", method="HEAD").status == 200
    with server.connect() as connection:
        for stream in [False, True, False]:  # on one connection
            request = {"prompt": "a", "n_predict": 2, "stream": stream}
            connection.request("POST", "/completions", json.dumps(request))
            assert b'"stop":true' in connection.getresponse().read()


def test_web_pages_are_kept_out(server):
    for origin in ["https://example.org", "null", server.url, ""]:
        for method, path in [
            ("POST", "/completion"),
            ("OPTIONS", "/completion"),
            ("GET", "/props"),
        ]:
            response = server.fetch(path, method=method, headers={"Origin": origin})
            assert response.status == 403 and "Access-Control-Allow-Origin" not in response.headers
    for host in ["example.org", "localhost.example.org:80", "127.0.0.1.example.org", "[::1]x"]:
        assert "--allow-host" in server.error("/props", status=403, headers={"Host": host})
    for host in ["localhost", "LOCALHOST:1", "127.0.0.1", "[::1]:8"]:
        server.call("/health", headers={"Host": host})


def test_origins_and_hosts_that_were_asked_for(folder):
    flags = ["--cors-origins", "https://example.org/, localhost", "--allow-host", "proxy.test"]
    with Server(folder, *flags, "--api-key", "k") as server:
        for origin in ["https://example.org", "http://localhost:3000", "http://[::1]"]:
            asking = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
            first = server.fetch("/completion", method="OPTIONS", headers=asking)
            assert first.status == 200
            assert first.headers["Access-Control-Allow-Headers"] == "authorization"
            refused = server.fetch("/props", headers={"Origin": origin})
            assert (refused.status, refused.headers["Access-Control-Allow-Origin"]) == (401, origin)
        for origin in ["http://example.org", "https://example.org.test", "http://localhost.test"]:
            server.error("/health", status=403, headers={"Origin": origin})
        server.call("/health", headers={"Host": "proxy.test:443"})


@pytest.mark.parametrize("source", ["flag", "file", "QUERN_API_KEY", "LLAMA_API_KEY"])
def test_api_keys(folder, tmp_path, source):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbffirst\r\n# note\r\n\r\n second")
    flags = {"flag": ["--api-key", "first,second"], "file": ["--api-key-file", tmp_path / "keys"]}
    with Server(folder, *flags.get(source, []), env={source: "first,second"}) as server:
        server.call("/health")
        for path in ["/props", "/v1/models", "/metrics", "/slots", "/absent"]:
            assert server.error(path, status=401) == "Invalid API Key"
        for key in ["", "firs", "first1", "FIRST", "# note", "first,second", "x" * 600]:
            server.error("/tokenize", {}, 401, headers={"Authorization": f"Bearer {key}"})
        server.call("/props", headers={"Authorization": "bearer first"})
        server.call("/props", headers={"X-Api-Key": "second"})


def test_bodies(server):
    for body in [b"{", b"[]", b"5", b'{"a": "\xff"}', b'{"a": "\\ud800"}', b"{} x", b"\0"]:
        assert server.error("/tokenize", body).startswith("body: ")
    assert "nested over 64" in server.error("/tokenize", b'{"a":' + b"[" * 100_000)
    assert server.ids('[\\"' * 100) and server.error("/tokenize", b"") == "content: is required"
    assert server.call("/tokenize", b'\xef\xbb\xbf{\r\n"content": "a"}\r\n')["tokens"] == [65]
    server.error("/tokenize", b"{}", 415, headers={"Content-Encoding": "gzip"})
    assert server.fetch("/health", headers={"X-Long": "a" * 70_000}).status == 431


def test_large_bodies(server, folder):
    fits = b'{"content": "a"}'.ljust(1 << 20)
    assert server.call("/tokenize", fits) == server.call("/tokenize", iter([fits]))
    for body in [fits + b" ", fits * 16, iter([fits, b" "])]:
        assert "1048576 bytes" in server.error("/tokenize", body, 413)
    with server.socket(b"POST /tokenize HTTP/1.1\r\nContent-Length: 9999999999\r\n\r\n") as client:
        assert read_response(client).status == 413
    with Server(folder) as roomy:
        assert "values" in roomy.error("/tokenize", b'{"a": [' + b"[]," * (1 << 20) + b"0]}")


def test_a_full_queue_is_refused_at_once(server):
    assert server.error("/completion", {"prompt": ["a"] * 5})
    with server.socket(encoded("/completion", ENDLESS | {"n": 4})):
        server.await_load(2, 2)
        response = server.fetch("/completion", {"prompt": "a", "n": 3, "stream": True})
        assert response.status == 503 and response.headers["Retry-After"]
        server.error("/slots?fail_on_no_slot=1", status=503)
        server.call("/health")
    server.await_load(0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prompt", "text"])
def test_a_client_that_leaves_stops_only_its_request(server, stage, stream):
    leaving = (LONG_PROMPT if stage == "prompt" else ENDLESS) | {"stream": stream, "id_slot": 1}
    others = ENDLESS | {"stream": True, "n": 1 + (stage == "queued"), "seed": 1}
    others |= {} if stage == "queued" else {"id_slot": 0}
    expected = server.complete("a", 40)["tokens"]
    cancelled = server.metric("cancelled_total")
    with server.socket(encoded("/completion", others)) as stays:
        server.await_load(others["n"])
        with server.socket(encoded("/completion", leaving)):
            server.await_load(2, stage == "queued")
        server.await_load(others["n"])
        assert server.metric("cancelled_total") == cancelled + 1
        predicted = server.metric("tokens_predicted_total")
        wait_until(lambda: server.metric("tokens_predicted_total") > predicted)
        response, tokens = read_response(stays), []
        while len(tokens) < 40:
            (event,) = events_of(response.readline() + response.readline())
            tokens += event["tokens"] * (event["index"] == 0)
        assert tokens[:40] == expected
        response.close()
    server.await_load(0)


def test_idle_clients_are_dropped_and_surplus_ones_told(folder):
    flags = ["-c", LONG, "-np", 1, "--timeout", 1, "--max-connections", 4]
    with Server(folder, *flags, "--sse-ping-interval", 1) as server:
        busy = server.socket(encoded("/completion", ENDLESS | IN_ORDER))
        server.await_load(1)
        server.await_connections(1)
        patient = server.socket(
            encoded("/completion", {"prompt": "a", "n_predict": 1, "stream": True} | IN_ORDER)
        )
        response = read_response(patient)
        idle = [server.socket(), server.socket(encoded("/tokenize", {"content": "a"})[:-1])]
        assert "4 connections" in server.error("/health", status=503)
        for client in idle:
            with client:
                assert json.load(read_response(client))["error"]["code"] == 408

        # Waiting for the server is not idling.
        assert response.readline() + response.readline() == b":\n\n"
        busy.close()
        assert events_of(response.read())[-1]["stop"]
        patient.close()


def test_sigterm_drains(folder):
    with Server(folder, "-c", LONG, "-np", 1) as server:
        busy = server.socket(encoded("/completion", ENDLESS | IN_ORDER))
        server.await_load(1)
        with server.socket(encoded("/completion", ENDLESS | IN_ORDER | {"n_predict": 9})) as queued:
            server.await_load(1, 1)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: server.fetch("/health").status == 503)
            assert "shutting down" in server.error("/completion", ENDLESS, 503)
            busy.close()
            assert json.load(read_response(queued))["tokens_predicted"] == 9
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("flags", [[], ["--drain-timeout", 0]])
def test_a_second_signal_or_the_time_limit_ends_a_drain(folder, flags):
    with Server(folder, "-c", LONG, *flags) as server:
        server.says = b"quern-server: warning: stopping with 2 requests unfinished\n"
        whole = server.socket(encoded("/completion", LONG_PROMPT))
        streamed = server.socket(
            encoded("/completion", LONG_PROMPT | {"stream": True, "prompt": "c" * 200_000})
        )
        server.await_load(2)
        server.await_connections(2)
        server.process.send_signal(signal.SIGINT)
        if not flags:
            wait_until(lambda: server.fetch("/health").status == 503)
            server.process.send_signal(signal.SIGTERM)
        with whole, streamed:
            assert read_response(whole).status == 503
            assert events_of(read_response(streamed).read())[-1]["error"]["code"] == 503
        assert server.process.wait(60) == 0


def test_a_slot_action_is_called_off_when_its_client_leaves(server):
    with server.socket(encoded("/completion", ENDLESS | {"id_slot": 0, "stream": True})):
        server.await_load(1)
        with server.socket(encoded("/slots/0?action=erase", {})):
            server.await_load(1, 1)
        server.await_load(1)
    server.await_load(0)
    assert server.call("/slots/0?action=erase", {})["n_erased"] > 0


def test_an_integer_that_is_too_large_is_named(server):
    assert "past 64 bits" in server.error("/completion", {"prompt": "a", "seed": 1 << 64})
