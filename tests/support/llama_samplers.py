"""llama.cpp's own samplers, from the library beside its programs."""

import ctypes as C
from pathlib import Path

import numpy as np
from conftest import missing, need_program

ENTRY = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])
POINTER, INT, REAL, SIZE = C.c_void_p, C.c_int32, C.c_float, C.c_size_t


class Entries(C.Structure):
    _fields_ = [("data", POINTER), ("size", SIZE), ("selected", C.c_int64), ("sorted", C.c_bool)]


class ModelParams(C.Structure):
    """Only passed on, so its fields do not matter, as long as there is room for them."""

    _fields_ = [("room", C.c_uint64 * 32)]


class Llama:
    def __init__(self, model):
        prefix = Path(need_program("llama-cli")).resolve().parent.parent
        if not (prefix / "lib/libllama.so").exists():
            missing("libllama.so beside llama-cli")
        self.lib = C.CDLL(str(prefix / "lib/libllama.so"))
        # Later versions moved an argument from DRY to the penalties.
        header = (prefix / "include/llama.h").read_text()
        self.older = "n_ctx_train" in header.split("llama_sampler_init_dry(")[1].split(";")[0]
        self.lib.llama_backend_init()
        self.lib.llama_model_default_params.restype = ModelParams
        params = self.lib.llama_model_default_params()
        loaded = self.call("llama_model_load_from_file", bytes(model), params)
        self.vocab = self.call("llama_model_get_vocab", loaded)
        self.size = self.lib.llama_vocab_n_tokens(self.vocab)

    def call(self, name, *args):
        function = getattr(self.lib, name)
        function.restype = POINTER
        return POINTER(function(*(REAL(a) if isinstance(a, float) else a for a in args)))

    def stage(self, letter, s):
        """A sampler, from settings under the names of quern's flags."""
        keep = SIZE(s["min-keep"])
        breakers = [text.encode() for text in s["dry-sequence-breaker"]]
        penalties = [s[name] for name in ("repeat-last-n", "repeat-penalty")]
        penalties += [s["frequency-penalty"], s["presence-penalty"]]
        dry = [s[f"dry-{n}"] for n in ("multiplier", "base", "allowed-length", "penalty-last-n")]
        dry += [(C.c_char_p * len(breakers))(*breakers), SIZE(len(breakers))]
        name, *args = {
            "e": ["penalties", *([] if self.older else [self.size]), *penalties],
            "d": ["dry", self.vocab, *([4096] if self.older else []), *dry],
            "s": ["top_n_sigma", s["top-n-sigma"]],
            "k": ["top_k", s["top-k"]],
            "y": ["typical", s["typical"], keep],
            "p": ["top_p", s["top-p"], keep],
            "m": ["min_p", s["min-p"], keep],
            "x": ["xtc", s["xtc-probability"], s["xtc-threshold"], keep, 1],
            "t": ["temp_ext", s["temp"], s["dynatemp-range"], s["dynatemp-exp"]],
            "a": ["adaptive_p", s["adaptive-target"], s["adaptive-decay"], 1],
            "1": ["mirostat", self.size, 1, s["mirostat-ent"], s["mirostat-lr"], 100],
            "2": ["mirostat_v2", 1, s["mirostat-ent"], s["mirostat-lr"]],
        }[letter]
        return self.call(f"llama_sampler_init_{name}", *args)

    def narrow(self, stages, logits):
        """The entries that are left, and the token that the last stage picked, if it picks.
        Tokens that a stage rules out are dropped before the next, as quern does."""
        left = np.zeros(len(logits), ENTRY)
        left["id"], left["logit"] = np.arange(len(logits)), logits
        picked = None
        for stage in stages:
            entries = Entries(left.ctypes.data, len(left), -1, False)
            self.call("llama_sampler_apply", stage, C.byref(entries))
            left = np.frombuffer(C.string_at(entries.data, entries.size * ENTRY.itemsize), ENTRY)
            picked = int(left["id"][entries.selected]) if entries.selected >= 0 else None
            left = left[np.isfinite(left["logit"])]
        return left, picked

    def accept(self, stages, token):
        for stage in stages:
            self.call("llama_sampler_accept", stage, int(token))
