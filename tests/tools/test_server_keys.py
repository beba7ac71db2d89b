"""What one API key of quern-server can learn of another, and the files of each."""

import hashlib
import re
import shutil
import stat
from pathlib import Path

import pytest
from conftest import ROOT
from serving import Server, encoded, model_folder  # noqa: F401

RELEASED = ROOT / "tests/released/0.1.0"
SECRET = list(range(100, 200))


class Caller:
    def __init__(self, server, key):
        self.server, self.headers = server, {"Authorization": f"Bearer {key}"} if key else {}

    def call(self, path, body=None, status=200):
        return self.server.call(path, body, status, headers=self.headers)

    def reused(self, prompt, **fields):
        return self.call("/completion", {"prompt": prompt, "n_predict": 0} | fields)[
            "tokens_cached"
        ]

    def act(self, action, name="chat", slot=0, status=200):
        return self.call(f"/slots/{slot}?action={action}", {"filename": name}, status)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_keys_share_no_prefix_slot_or_file(folder, tmp_path):
    with Server(folder, "--api-key", "ann,bob,ann", "--slot-save-path", tmp_path) as server:
        ann, bob = Caller(server, "ann"), Caller(server, "bob")
        empty = bob.call("/slots")
        absent = bob.act("restore", status=404)
        assert ann.reused(SECRET, id_slot=0) == 0 and ann.act("save")["n_saved"] == 100
        assert bob.call("/slots") == empty and ann.call("/slots")[0]["n_cached"] == 100
        assert bob.act("restore", status=404) == absent
        assert bob.act("save")["n_saved"] == bob.act("erase")["n_erased"] == 0
        assert bob.reused(SECRET[:50], id_slot=0) == 0
        assert ann.reused(SECRET, id_slot=1) == 100
        assert ann.act("restore")["n_restored"] == 100 and bob.act("restore")["n_restored"] == 0
        assert bob.reused(SECRET) <= 50
        assert server.call("/slots", headers={"X-Api-Key": "ann"}) == ann.call("/slots")

    # A folder follows from its key, as docs/slots.md says, and from no other.
    salt = (tmp_path / ".keys/salt").read_text().split()[-1]
    own = (
        tmp_path / ".keys" / hashlib.pbkdf2_hmac("sha256", b"ann", salt.encode(), 600000, 16).hex()
    )
    assert (mode_of(own), mode_of(own / "chat")) == (0o700, 0o600)
    for keys, status in [("cy,ann", 200), ("cy", 404), (None, 404)]:
        flags = ["--api-key", keys] if keys else []
        with Server(folder, *flags, "--slot-save-path", tmp_path) as server:
            caller = Caller(server, keys and keys.split(",")[-1])
            caller.act("restore", status=status)
            assert caller.reused(SECRET) == (100 if status == 200 else 0)


def test_a_running_request_shows_another_key_only_that_its_slot_is_busy(folder):
    endless = {"prompt": SECRET, "ignore_eos": True, "id_slot": 0}
    request = encoded("/completion", endless).replace(b"\r\n", b"\r\nX-Api-Key: ann\r\n", 1)
    with Server(folder, "--api-key", "ann,bob", "-c", 1 << 20) as server, server.socket(request):
        ann, bob = Caller(server, "ann"), Caller(server, "bob")
        idle = bob.call("/slots")[1]
        while not ann.call("/slots")[0]["next_token"][0]["n_decoded"]:
            continue
        assert bob.call("/slots")[0] == idle | {"id": 0, "is_processing": True}
        assert bob.act("erase")["n_erased"] == bob.reused(SECRET, id_slot=0) == 0


def test_a_file_of_no_key_goes_only_to_a_sole_key(tmp_path):
    old = Path(shutil.copy(RELEASED / "qwen35.slot", tmp_path / "chat"))
    content = old.read_bytes()
    (tmp_path / "notes").write_text("mine")
    flags = [RELEASED / "qwen35.gguf", "-c", 256, "--slot-save-path", tmp_path, "--api-key"]
    with Server(*flags, "ann,bob") as server:
        refusal = Caller(server, "bob").act("restore", status=404)
    assert old.read_bytes() == content
    with Server(*flags, "ann") as server:
        ann = Caller(server, "ann")
        ann.act("restore", "notes", status=400)
        n_tokens = ann.act("restore")["n_restored"]
        tokens = memoryview(content[64 : 64 + 4 * n_tokens]).cast("i").tolist()
        assert ann.reused([*tokens, 5]) == n_tokens > 0
    with Server(*flags, "bob,ann") as server:
        assert Caller(server, "bob").act("restore", status=404) == refusal
        assert Caller(server, "ann").act("restore")["n_restored"] == n_tokens
    (moved,) = tmp_path.glob(".keys/*/chat")
    assert moved.read_bytes() == content and mode_of(moved) == 0o600
    assert (tmp_path / "notes").read_text() == "mine" and not old.exists()


def test_a_file_is_private_whatever_it_replaces(folder, tmp_path):
    (tmp_path / "chat").touch(0o666)
    with Server(folder, "--slot-save-path", tmp_path) as server:
        Caller(server, None).act("save")
    assert mode_of(tmp_path / "chat") == 0o600 and not (tmp_path / ".keys").exists()


@pytest.mark.parametrize("salt", ["", "quern salt 1 00\n", "quern salt 2 " + "0" * 32])
def test_a_damaged_salt_is_never_replaced(folder, tmp_path, salt):
    (tmp_path / ".keys").mkdir()
    (tmp_path / ".keys/salt").write_text(salt)
    with Server(folder, "--api-key", "ann", "--slot-save-path", tmp_path) as server:
        assert "salt: damaged" in Caller(server, "ann").act("save", status=500)["error"]["message"]
        server.says = server.stderr()
    assert (tmp_path / ".keys/salt").read_text() == salt


def test_the_log_has_no_key_and_no_text(folder, tmp_path):
    with Server(folder, "-v", "--api-key", "hush1", "--slot-save-path", tmp_path) as server:
        caller = Caller(server, "hush1")
        caller.call("/completion?hush2", {"prompt": "hush3", "n_predict": 1})
        caller.call("/completion", {"prompt": "a", "grammar": "hush4"}, 400)
        caller.act("save", "hush5")
        Caller(server, "hush6").call("/props", status=401)
        server.await_connections(0)
        server.says = server.stderr()
    assert len(re.findall(rb"(GET|POST) /", server.says)) == 4 and b"hush" not in server.says
