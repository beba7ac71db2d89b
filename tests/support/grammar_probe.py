"""Drives grammar_probe.c, with a vocabulary whose tokens cut across characters and syntax."""

import json
import subprocess

from checkpoint import byte_alphabet, byte_level_tokenizer
from conftest import BUILD

PIECES = [
    *b'ab abc aa bb ba ", ": ":" "} ]} [{ {" }, 00 12 -1 true null The x_1 \\n \\u00 \\"'.split(),
    *[b" and", b"\n  ", b"a" * 16, b"a" * 17, "é中".encode(), "€".encode() * 16],
    *[b"\xe2\x82", b"a\xe2", b"\xaca", b"\x82\xac\xe2", b"\xf0\x9f", b"\x98\x80", b"\xed\xa0"],
]
ADDED = {"<think>": True, "</think>": True, "<|im_end|>": True, "<call>": False, "b a": False}


def save_vocab(folder):
    """Returns the bytes of each token. "b a" is there twice, as an added token and a plain one."""
    tokenizer = byte_level_tokenizer()
    vocab = tokenizer["model"]["vocab"]
    plain = [ord(c) for c in byte_alphabet() if ord(c) < 256]
    order = plain + [b for b in range(256) if b not in plain]
    spelling = dict(zip(order, byte_alphabet(), strict=True))
    for piece in [*PIECES, b"b a"]:
        vocab["".join(spelling[b] for b in piece)] = len(vocab)
    byte = {c: b for b, c in spelling.items()}
    pieces = [bytes(byte[c] for c in token) for token in vocab]
    for content, special in ADDED.items():
        changes = {"id": len(pieces), "content": content, "special": special}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | changes)
        pieces.append(content.encode())
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return pieces


class Probe:
    def __init__(self, folder):
        self.pieces = save_vocab(folder)
        command = [BUILD / "tests/grammar-probe", folder / "tokenizer.json"]
        self.child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.communicate()
        assert self.child.returncode == 0

    def ask(self, **request):
        self.child.stdin.write(json.dumps(request).encode() + b"\n")
        self.child.stdin.flush()
        return json.loads(self.child.stdout.readline())

    def error(self, **request):
        return self.ask(**request)["error"]

    def accepted(self, texts, **request):
        reply = self.ask(texts=texts, **request)
        assert "error" not in reply, (reply["error"], request)
        return [text for text, taken in zip(texts, reply["accepted"], strict=True) if taken]

    def texts(self, reply):
        """Decoding is strict, so each text is valid UTF-8."""
        return [b"".join(self.pieces[i] for i in ids[:-1]).decode() for ids in reply["walks"]]

    def walks(self, count, **request):
        reply = self.ask(walks=count, **request)
        assert "error" not in reply and reply["walks"], (reply.get("error"), request)
        return self.texts(reply)
