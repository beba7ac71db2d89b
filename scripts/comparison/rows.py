"""What is compared: the programs, and each row of the tables."""

from collections.abc import Iterator
from typing import NamedTuple

QUERN, QUERN_AVX2 = "quern", "quern --isa avx2"
LLAMA, IK, BINDING, OPENVINO = "llama.cpp", "ik_llama.cpp", "llama-cpp-python", "OpenVINO"
PEERS = (LLAMA, IK, BINDING, OPENVINO)
BUILT = (LLAMA, IK)  # the peers that have llama.cpp's tools

MAIN_MODEL = "llama-1b-Q4_K_M"
SMALL_SHAPE = "llama-0.2b"
SMALL_TYPES = """Q8_0 Q6_K Q5_K_M Q5_0 Q4_0 IQ4_NL IQ4_XS NVFP4 Q3_K_M IQ3_S IQ3_XXS Q2_K IQ2_M
IQ2_XXS Q2_0 TQ2_0 TQ1_0 IQ1_M Q1_0""".split()
BF16_MODEL, BF16_FLAGS = f"{SMALL_SHAPE}-BF16", "--bf16-inputs on"
REAL_MODEL = "SmolLM2-1.7B-Q4_K_M"
SHALLOW_MODEL = "llama-shallow-Q4_K_M"
DEPTH = 32768

Metrics = dict[str, float]


class Job(NamedTuple):
    """What one run of a program measures. It may give several rows."""

    kind: str
    model: str

    def __str__(self) -> str:
        return f"{self.kind}/{self.model}"


class Row(NamedTuple):
    name: str
    title: str
    job: Job
    metric: str
    ours: str = QUERN
    peers: tuple[str, ...] = (LLAMA, IK, BINDING)
    extra: bool = False  # slow, and so run only on request
    work: float = 1  # the share of the peers' work that quern does, if a real model has no such gap


def prompt(model: str, name: str = "") -> Row:
    return Row(f"prompt-{name or model}", "Prompt 512", Job("short", model), "prompt")


def decode(model: str, name: str = "") -> Row:
    return Row(f"decode-{name or model}", "Decoding", Job("short", model), "decode")


def usual_rows() -> Iterator[Row]:
    models = [MAIN_MODEL, "qwen3.5-0.8b-Q4_K_M", "gpt-oss-moe-MXFP4_MOE"]
    small = [f"{SMALL_SHAPE}-{preset}" for preset in SMALL_TYPES]
    yield from map(prompt, models)
    yield prompt(REAL_MODEL)._replace(peers=PEERS)
    yield from map(prompt, [BF16_MODEL, f"{SMALL_SHAPE}-F16", *small])
    yield from map(decode, [*models, "llama-1b-Q4_0", "llama-1b-Q8_0"])
    yield from (decode(model) for model in small if not model.endswith(("-Q4_0", "-Q8_0")))

    # In a prompt, quern stops at the last layer's keys and values, and this model has two layers.
    deep = Job("deep", SHALLOW_MODEL)
    yield Row("deep-prompt", f"Prompt 512 at depth {DEPTH}", deep, "prompt", work=0.5)
    yield Row("deep-decode", f"Decoding at depth {DEPTH}", deep, "decode")
    yield Row("pass-4", "Pass of 4 rows", Job("pass", MAIN_MODEL), "ratio", peers=())
    start = Job("start", MAIN_MODEL)
    yield Row("first-token", "Start to first token", start, "seconds", peers=BUILT)


def extra_rows() -> Iterator[Row]:
    models = ["qwen3-0.6b-Q4_K_M", "qwen3.5-moe-Q4_K_M", "llama-8b-Q4_K_M"]
    models += [f"llama-1b-{t}" for t in ("Q5_K_M", "Q6_K", "Q3_K_M", "Q2_K", "IQ4_XS")]
    yield from map(prompt, [*models, "llama-1b-Q4_0", "llama-1b-Q8_0"])
    yield from map(decode, models)
    yield prompt("qwen3-moe-Q4_K_M", "experts")
    yield decode("qwen3-moe-Q4_K_M", "experts")
    long, parallel = Job("long", MAIN_MODEL), Job("parallel", MAIN_MODEL)
    yield Row("long-prompt", "Prompt 4096", long, "prompt", peers=BUILT)
    yield Row("long-decode", "Decoding after 4096", long, "decode", peers=BUILT)
    for n in (8, 16):
        yield Row(f"sequences-{n}", f"{n} sequences", parallel, f"x{n}", peers=BUILT)
    title = "Prompt 512, `--isa avx2`"
    yield Row("avx2", title, Job("short", MAIN_MODEL), "prompt", QUERN_AVX2, (LLAMA,))


def family_rows() -> Iterator[Row]:
    """One shape for each op that Llama and Qwen3.5 lack. ik_llama.cpp has only the first."""
    latent = "glm-4.7-flash-Q4_K_M"
    yield prompt(latent, "op-latent")
    yield decode(latent, "op-latent")
    long = Job("long", latent)  # mostly attention, of which quern skips one layer in six
    yield Row("long-prompt-op-latent", "Prompt 4096", long, "prompt", peers=BUILT, work=5 / 6)
    yield Row("long-decode-op-latent", "Decoding after 4096", long, "decode", peers=BUILT)
    for name, shape in ("op-wkv", "rwkv7-shallow"), ("op-ssd", "mamba2-shallow"):
        for row in prompt, decode:
            yield row(f"{shape}-Q4_K_M", name)._replace(peers=(LLAMA, BINDING))


def all_rows() -> list[Row]:
    extra = [*extra_rows(), *family_rows()]
    return [*usual_rows(), *(row._replace(extra=True) for row in extra)]


def goodness(metric: str, value: float) -> float:
    return 1 / value if metric == "seconds" else value


# Metrics that no row is about, each with the one that it is measured beside.
COMES_WITH = {
    **dict.fromkeys(["peak", "int8_limit", "int8_share"], "prompt"),
    **dict.fromkeys(["bandwidth", "share"], "decode"),
    **dict.fromkeys(["one", "four"], "ratio"),
}


def only(metrics: Metrics, wanted: set[str]) -> Metrics:
    """The wanted metrics, and those that come with them."""
    return {name: value for name, value in metrics.items() if COMES_WITH.get(name, name) in wanted}
