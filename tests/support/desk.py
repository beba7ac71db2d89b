"""Converting checkpoints in a test's folder."""

import numpy as np
from checkpoint import Checkpoint, nmse, quern_logits
from conftest import quern

TOKENS = np.random.default_rng(2).integers(288, size=90)


class Desk:
    """Saves each checkpoint in a folder of its own, and converts it."""

    def __init__(self, path):
        self.path, self.out, self.count = path, path / "out.gguf", 0

    def folder(self, model, dtype="F32"):
        self.count += 1
        is_saved = not isinstance(model, Checkpoint)
        return model if is_saved else model.save(self.path / f"{self.count}/model", dtype)

    def convert(self, model, *flags):
        done = quern("convert", self.folder(model), "-o", self.out, *flags)
        assert done.stdout == done.stderr == b""
        return self.out.read_bytes()

    def refuse(self, model, *words):
        done = quern("convert", self.folder(model), "-o", self.path / "no.gguf", status=1)
        assert done.stdout == b"" and not (self.path / "no.gguf").exists()
        assert done.stderr.startswith(b"quern-convert: ")
        for word in words:
            assert word in done.stderr.decode()

    def logits(self, path=None):
        return quern_logits(path or self.out, TOKENS, self.path)

    def check(self, model):
        self.convert(model)
        assert nmse(self.logits(), model.logits(TOKENS)) < 1e-9
