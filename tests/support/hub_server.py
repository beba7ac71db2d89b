"""A stand-in for the Hugging Face hub on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

from conftest import quern

# Every variable that could lead a test to the real hub, or to its user's cache or token.
UNSET = dict.fromkeys(
    """HF_HUB_CACHE HUGGINGFACE_HUB_CACHE XDG_CACHE_HOME HF_TOKEN HUGGING_FACE_HUB_TOKEN
    HF_TOKEN_PATH HF_HUB_DISABLE_IMPLICIT_TOKEN HF_HUB_OFFLINE TRANSFORMERS_OFFLINE
    HF_HUB_DISABLE_SYMLINKS""".split(),
    "",
)
WEIGHTS = bytes(range(256)) * 400
CHECKPOINT = {
    "README.md": b"#",
    "config.json": b"{}",
    "tokenizer.json": b'{"a": 1}',
    "merges.txt": b"",
    "model.safetensors": WEIGHTS,
}
EXTRAS = {"NOTES.md": b"#", "pytorch_model.bin": b"x", "onnx/config.json": b"[]"}


def is_large(name):
    return name.endswith((".safetensors", ".gguf"))


def blob_name(name, data):
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Like the hub, it redirects to a second server for large files."""

    def reply(self, code, body=b"", headers=None, cut=None):
        self.send_response_only(code)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def send_file(self, name, headers):
        hub = self.server.hub
        data = hub.served.get(name, hub.files[name])
        size = hub.sizes.get(name, len(data))
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        asked = asked if hub.ranges else None
        start = int(asked[1]) if asked else 0
        end = int(asked[2]) + 1 if asked and asked[2] else size
        if end - start > hub.largest_reply:
            return self.reply(400, b"<h1>400</h1>")
        cut = None
        if self.command == "GET":
            hub.downloads.append((name, start))
            cut = hub.cuts.pop(0) if hub.cuts and is_large(name) else None
        if asked:
            start, end = start + hub.range_error, min(end, start + hub.longest_range)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self.reply(206 if asked else 200, data[start:end], headers, cut)

    def step(self):
        if self.path.startswith("/api/"):
            return "list"
        return self.command + (" store" if self.server is self.server.hub.store else "")

    def do_GET(self):
        hub = self.server.hub
        self.server.tokens.append(self.headers.get("Authorization"))
        hub.steps.append(self.step())
        if refusal := next(hub.refusals.get(self.step(), iter(())), None):
            return self.reply(refusal[0], b"<html>", refusal[1])
        if self.server is hub.store:
            return self.send_file(unquote(self.path[1:]), {"ETag": '"not-the-hash"'} | hub.claims)
        if hub.code != 200:
            return self.reply(hub.code, b"<html>")
        if self.path == f"/api/models/{hub.id}/revision/main":
            info = {"sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            return self.reply(200, json.dumps(info | {"gated": hub.gated}).encode())
        name = unquote(self.path).removeprefix(f"/{hub.id}/resolve/{hub.commit}/")
        if name not in hub.files:
            return self.reply(404)
        etag = f'"{hub.etag or blob_name(name, hub.files[name])}"'
        if not is_large(name):
            return self.send_file(name, {"ETag": "W/" + etag})
        linked = {"X-Linked-Etag": etag, "X-Linked-Size": hub.sizes.get(name, len(hub.files[name]))}
        self.reply(302, b"moved", {"Location": f"{hub.store.url}/{quote(name)}", **linked})

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


class Hub:
    def __init__(self, home):
        self.home = home
        self.folder = home / "hub/models--org--model"
        self.files, self.commit = {**CHECKPOINT, **EXTRAS}, "c" * 40
        self.code, self.ranges, self.etag = 200, True, None
        self.served = {}  # what to send in the place of a file
        self.claims = {}  # more headers from the store
        self.cuts = []  # the bytes after which each next large download breaks off
        self.id, self.gated = "org/model", False
        self.sizes = {}  # what to announce in the place of a file's size
        self.largest_reply, self.longest_range, self.range_error = 50e9, 2**63, 0
        self.refusals = {}  # by step, an iterator of the next (code, headers)
        self.downloads, self.steps = [], []
        self.site, self.store = self.serve(), self.serve()

    def serve(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.tokens = self, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        return server

    def close(self):
        for server in self.site, self.store:
            server.shutdown()
            server.server_close()

    def refuse(self, step, *replies):
        self.refusals[step] = iter(replies)

    def run(self, *args, tool="gguf", status=0, **env):
        own = {"HF_HOME": str(self.home), "HF_ENDPOINT": self.site.url + "/", "no_proxy": "*"}
        return quern(tool, *args, status=status, env=own | UNSET | env)

    def fetch(self, spec="org/model", *flags, **env):
        return Path(self.run("fetch", spec, *flags, **env).stdout.decode().rstrip("\n"))

    def refusal(self, spec="org/model", **env):
        return self.run("fetch", spec, status=1, **env).stderr.decode()

    def starts(self):
        return [start for name, start in self.downloads if is_large(name)]
