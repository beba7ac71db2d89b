"""Downloads, against a stand-in for the hub on the loopback interface."""

import hashlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

import pytest
from conftest import BUILD, missing, need_module, quern
from gguf_file import encode, random_tensor

WEIGHTS = bytes(range(256)) * 400
CHECKPOINT = {
    "config.json": b"{}",
    "tokenizer.json": b'{"a": 1}',
    "merges.txt": b"",
    "model.safetensors": WEIGHTS,
}
EXTRAS = {"README.md": b"#", "pytorch_model.bin": b"x", "onnx/config.json": b"[]"}


def is_large(name):
    return name.endswith((".safetensors", ".gguf"))


def blob_name(name, data):
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Like the hub, it redirects to a second server for large files."""

    def reply(self, code, body=b"", headers=None, cut=None):
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def send_file(self, name, headers):
        hub = self.server.hub
        data = hub.served.get(name, hub.files[name])
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.ranges else 0
        cut = None
        if self.command == "GET":
            hub.downloads.append((name, start))
            cut = hub.cuts.pop(0) if hub.cuts and is_large(name) else None
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.reply(206 if start else 200, data[start:], headers, cut)

    def do_GET(self):
        hub = self.server.hub
        self.server.tokens.append(self.headers.get("Authorization"))
        if self.server is hub.store:
            return self.send_file(unquote(self.path[1:]), {"ETag": '"not-the-hash"'} | hub.claims)
        if hub.code != 200:
            return self.reply(hub.code, b"<html>")
        if self.path == "/api/models/org/model/revision/main":
            info = {"sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            return self.reply(200, json.dumps(info).encode())
        name = unquote(self.path).removeprefix(f"/org/model/resolve/{hub.commit}/")
        if name not in hub.files:
            return self.reply(404)
        etag = f'"{hub.etag or blob_name(name, hub.files[name])}"'
        if not is_large(name):
            return self.send_file(name, {"ETag": "W/" + etag})
        linked = {"X-Linked-Etag": etag, "X-Linked-Size": len(hub.files[name])}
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
        self.downloads = []
        self.site, self.store = self.serve(), self.serve()

    def serve(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.tokens = self, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        return server

    def run(self, *args, status=0, **env):
        own = {"HF_HOME": str(self.home), "HF_ENDPOINT": self.site.url + "/", "no_proxy": "*"}
        unset = {"HF_HUB_CACHE": "", "HF_TOKEN": "", "HF_HUB_OFFLINE": ""}
        return quern("gguf", *args, status=status, env=own | unset | env)

    def fetch(self, spec="org/model", *flags, **env):
        return Path(self.run("fetch", spec, *flags, **env).stdout.decode().rstrip("\n"))

    def refusal(self, spec="org/model", **env):
        return self.run("fetch", spec, status=1, **env).stderr.decode()

    def starts(self):
        return [start for name, start in self.downloads if is_large(name)]


@pytest.fixture
def hub(tmp_path):
    if "QN_HAVE_CURL 1" not in (BUILD / "config.h").read_text():
        missing("a build with libcurl and Nettle")
    hub = Hub(tmp_path / "home")
    yield hub
    for server in hub.site, hub.store:
        server.shutdown()
        server.server_close()


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_checkpoint_lands_in_the_standard_layout_once(hub):
    folder = hub.fetch()
    assert folder == hub.folder / "snapshots" / hub.commit and contents(folder) == CHECKPOINT
    assert (hub.folder / "refs/main").read_text() == hub.commit
    for name, data in CHECKPOINT.items():
        assert os.readlink(folder / name) == "../../blobs/" + blob_name(name, data)

    hub.downloads.clear()
    assert hub.fetch() == folder and not hub.downloads
    hub.commit, hub.files["config.json"] = "d" * 40, b"{ }"
    assert contents(hub.fetch()) == {**CHECKPOINT, "config.json": b"{ }"}
    assert hub.downloads == [("config.json", 0)]


def test_huggingface_hub_finds_what_we_fetched(hub):
    module = need_module("huggingface_hub")
    folder = hub.fetch()
    found = module.try_to_load_from_cache("org/model", "model.safetensors", hub.home / "hub")
    assert Path(found) == folder / "model.safetensors"
    assert not module.scan_cache_dir(hub.home / "hub").warnings


def test_a_vocabulary_needs_no_weights(hub):
    assert set(contents(hub.fetch("org/model", "--vocab-only"))) == {
        "config.json",
        "tokenizer.json",
        "merges.txt",
    }
    assert "model.safetensors is not in the cache" in hub.refusal(HF_HUB_OFFLINE="1")


def test_only_the_index_chooses_weights(hub):
    index = {"weight_map": {"a": "x/odd #1?.safetensors", "b": "two.safetensors"}}
    shards = {name: name.encode() for name in index["weight_map"].values()}
    wanted = {"config.json": b"{}", "model.safetensors.index.json": json.dumps(index).encode()}
    hub.files = wanted | shards | {"model.safetensors": b"stray"}
    assert contents(hub.fetch()) == wanted | shards


def test_a_repository_without_usable_weights(hub):
    del hub.files["model.safetensors"]
    assert "has no safetensors or GGUF weights" in hub.refusal()
    assert "leave out ':Q8_0'" in hub.refusal("org/model:Q8_0")


GGUF_NAMES = ["mmproj-F16", "m-BF16", "m.f16", "m-Q4_K_M", "m-x-Q4_K_M", "m-IQ4_XS", "m-Q4_0_4_4"]


@pytest.mark.parametrize(
    "suffix, name",
    [("", "m-Q4_K_M"), (":F16", "m.f16"), (":bf16", "m-BF16"), (":m-x-Q4_K_M.gguf", "m-x-Q4_K_M")],
)
def test_a_type_picks_one_gguf(hub, suffix, name):
    hub.files = {f"{n}.gguf": n.encode() for n in GGUF_NAMES} | {"config.json": b"{}"}
    assert hub.fetch("org/model" + suffix).read_bytes() == name.encode()
    assert len(hub.downloads) == 1


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "Q4_XS"])
def test_an_absent_type_lists_the_others(hub, kind):
    hub.files = {f"{name}.gguf": b"x" for name in GGUF_NAMES}
    assert f"type {kind}; it has m-BF16.gguf m.f16.gguf" in hub.refusal(f"org/model:{kind}")


def test_every_shard_is_fetched_and_opens(hub):
    hub.files = {
        f"Q8_0/m-0000{i + 1}-of-00002.gguf": encode(
            {"split.no": i, "split.count": 2}, [random_tensor(f"t{i}", 8)]
        )
        for i in (1, 0)
    }
    assert hub.fetch("org/model", "--vocab-only").name == "m-00001-of-00002.gguf"
    assert len(hub.downloads) == 1
    for offline in "0", "true":
        done = hub.run("show", "-hf", "org/model:Q8_0", "--json", HF_HUB_OFFLINE=offline)
        assert [t["name"] for t in json.loads(done.stdout)["tensors"]] == ["t0", "t1"]


def test_a_download_resumes_within_a_run_and_across_runs(hub):
    hub.cuts = [1000, 2000, 0]
    assert "run it again to resume" in hub.refusal()
    assert not list(hub.folder.glob("snapshots/*/model.safetensors"))
    assert contents(hub.fetch()) == CHECKPOINT and hub.starts() == [0, 1000, 3000, 3000]


def test_a_server_that_ignores_ranges(hub):
    hub.cuts, hub.ranges = [1000], False
    assert contents(hub.fetch()) == CHECKPOINT


@pytest.mark.parametrize("size", [10, len(WEIGHTS), len(WEIGHTS) + 1])
def test_a_damaged_partial_file_is_fetched_again(hub, size):
    (hub.folder / "blobs").mkdir(parents=True)
    partial = hub.folder / "blobs" / (blob_name("model.safetensors", WEIGHTS) + ".incomplete")
    partial.write_bytes(b"?" * size)
    assert contents(hub.fetch()) == CHECKPOINT and not partial.exists()


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("model.safetensors", WEIGHTS[::-1], "arrived damaged"),
        ("model.safetensors", WEIGHTS + b"!", "longer than the 102400 bytes"),
        ("config.json", b"[]", "arrived damaged"),
    ],
    ids=["sha256", "size", "sha1"],
)
def test_wrong_bytes_are_not_kept(hub, name, data, message):
    hub.served[name] = data
    assert message in hub.refusal()
    assert not list(hub.folder.glob(f"blobs/{blob_name(name, hub.files[name])}*"))
    assert not (hub.folder / "refs").exists()


def test_a_deleted_blob_is_fetched_again(hub):
    (hub.fetch() / "model.safetensors").resolve().unlink()
    assert contents(hub.fetch()) == CHECKPOINT


def test_processes_share_one_download(hub):
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: hub.fetch(), range(4)))
    assert [contents(folder) for folder in folders] == [CHECKPOINT] and hub.starts() == [0]


def test_names_from_the_server_stay_inside_the_cache(hub):
    hub.etag = "../../x"
    assert "lacks the file's size or hash" in hub.refusal()
    hub.etag, hub.files = None, {"../../x.gguf": b"x"}
    assert "leads outside" in hub.refusal()
    hub.commit = "../" + "c" * 37
    assert "names no commit" in hub.refusal()
    assert not hub.home.exists()


@pytest.mark.parametrize("spec", ["", "../x", "a/b/c", "a/", "a/b:", "a b", "a--b/c", "a/b?x"])
def test_a_malformed_name_is_bad_usage(hub, spec):
    assert b"OWNER/NAME" in hub.run("fetch", spec, status=2).stderr and not hub.site.tokens


def test_the_token_goes_to_the_hub_alone(hub):
    hub.fetch(HF_TOKEN="made-up\r\n")
    assert set(hub.site.tokens) == {"Bearer made-up"} and set(hub.store.tokens) == {None}
    (hub.home / "token").write_text("saved\n")
    hub.fetch()
    assert hub.site.tokens[-1] == "Bearer saved"


def test_a_refusal_says_what_to_do(hub):
    assert "org/other: not found" in hub.refusal("org/other")
    hub.code = 401
    assert "HF_TOKEN" in hub.refusal()


def test_the_cache_serves_when_the_hub_does_not(hub):
    assert "unset HF_HUB_OFFLINE" in hub.refusal(HF_HUB_OFFLINE="1") and not hub.site.tokens
    folder = hub.fetch()
    hub.commit, hub.files["model.safetensors"], hub.cuts = "d" * 40, b"newer", [0]
    hub.refusal()
    hub.code = 503
    done = hub.run("fetch", "org/model")
    assert done.stdout.decode() == f"{folder}\n" and b"HTTP 503" in done.stderr
    hub.site.RequestHandlerClass = lambda *args: None  # hangs up without a reply
    assert hub.fetch() == folder


def test_where_the_cache_is(hub, tmp_path):
    home = {"HOME": str(tmp_path), "HF_HOME": "", "XDG_CACHE_HOME": ""}
    for env, cache in [
        ({}, ".cache/huggingface/hub"),
        ({"XDG_CACHE_HOME": str(tmp_path / "x")}, "x/huggingface/hub"),
        ({"HF_HOME": "~/y"}, "y/hub"),
        ({"HF_HOME": "~/y", "HF_HUB_CACHE": str(tmp_path / "z")}, "z"),
    ]:
        assert hub.fetch(**home | env).parents[2] == tmp_path / cache


@pytest.mark.parametrize("other", [WEIGHTS[::-1], b"short"], ids=["hash", "size"])
def test_the_store_cannot_overrule_the_hub(hub, other):
    name = "model.safetensors"
    hub.served[name] = other
    hub.claims = {"X-Linked-Etag": blob_name(name, other), "X-Linked-Size": len(other)}
    assert name in hub.refusal() and not list(hub.folder.rglob(name))


def test_a_name_with_a_control_character_is_refused(hub):
    hub.files = {"a\n\x1b.gguf": WEIGHTS}
    assert "'a\\n\\x1b.gguf' has a control character" in hub.refusal() and not hub.downloads
