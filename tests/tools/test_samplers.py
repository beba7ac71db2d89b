"""The samplers: against llama.cpp's, under speculation, and as flags and fields."""

import json
import random
import subprocess

import numpy as np
import pytest
from checkpoint import Checkpoint, softmax
from conftest import BUILD, quern
from llama_samplers import Llama
from serving import CHATS, HELLO, Server, model_folder, running_server, tiny_model  # noqa: F401

CHOICES = {
    "repeat-last-n": [8, 64],
    "repeat-penalty": [1.0, 1.3],
    "frequency-penalty": [0.0, 0.3],
    "presence-penalty": [0.0, -0.5],
    "dry-multiplier": [0.8, 0.05],
    "dry-base": [1.0, 1.1, 1.3],
    "dry-allowed-length": [0, 1, 2, 4],
    "dry-penalty-last-n": [12, 64, 4096],
    "dry-sequence-breaker": [
        [],
        ["\n", ":", '"', "*"],
        ["e mi", "d: "],
        ["ll gr", "rye\nthe", "@!"],
    ],
    "top-n-sigma": [0.7, 2.0],
    "top-k": [5, 40, 300],
    "typical": [0.0, 0.3, 0.9],
    "top-p": [0.5, 0.95],
    "min-p": [0.01, 0.3],
    "min-keep": [0, 0, 3, 20],
    "xtc-probability": [1.0],
    "xtc-threshold": [0.02, 0.1, 0.6],
    "temp": [0.6, 1.5],
    "dynatemp-range": [0.0, 0.4, 0.9],
    "dynatemp-exp": [0.5, 1.0, 2.0],
    "adaptive-target": [0.1, 0.6],
    "adaptive-decay": [0.5, 0.9],
    "mirostat-ent": [2.0, 5.0],
    "mirostat-lr": [0.1, 0.5],
}
PHRASES = ["the mill grinds rye", " the mill grinds", " and: the mill", "\nthe mill @!", " rye"]


@pytest.fixture(scope="module", name="peer")
def llama_with_a_vocabulary(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("samplers") / "tiny.gguf"
    quern("convert", folder, "-o", path)
    ids = [json.loads(quern("tokenize", "-m", path, "-p", p, "--ids").stdout) for p in PHRASES]
    return Llama(path), path, ids


def compare(peer, letters, rng):
    """Takes both through one text, under random settings."""
    llama, path, phrases = peer
    s = {name: rng.choice(values) for name, values in CHOICES.items()}
    picks, mirostat = letters[-1] in "a12", letters[-1] in "12"
    if mirostat:
        s["dynatemp-range"] = 0.0
    flags = ["--mirostat", letters[-1]] if mirostat else ["--sampler-seq", letters]
    for name, value in s.items():
        for item in (value or ["none"]) if isinstance(value, list) else [value]:
            flags += [f"--{name}", str(item)]

    text = [token for _ in range(40) for token in rng.choice(phrases)]
    prompt, stages = text[:40], [llama.stage(letter, s) for letter in letters]
    for token in prompt:
        llama.accept(stages, token)
    noise = np.random.default_rng(rng.getrandbits(32))
    steps, wanted = [np.int32(prompt).tobytes()], []
    for token in text[40:70]:
        logits = (noise.normal(size=llama.size) * rng.choice([1, 2, 3])).astype("f4")
        if letters[-1] == "1":  # on a flat head llama.cpp's k overflows an int
            logits = (logits / 20 - 2 * np.log(1 + noise.permutation(llama.size))).astype("f4")
        left, picked = llama.narrow(stages, logits)
        llama.accept(stages, picked if picks else token)
        steps += [logits.tobytes(), np.int32(picked if picks else token).tobytes()]
        wanted.append(np.sort(left, order="id"))

    command = [BUILD / "tests/sampler-probe", *flags, str(llama.size), "40", path]
    done = subprocess.run(command, input=b"".join(steps), capture_output=True, check=True)
    for line, theirs in zip(done.stdout.splitlines(), wanted, strict=True):
        ours = np.array(line.split(), float).reshape(-1, 2)
        ours = ours[np.argsort(ours[:, 0])]
        assert ours[:, 0].tolist() == theirs["id"].tolist(), flags
        chances = softmax(theirs["logit"].astype(float))
        np.testing.assert_allclose(softmax(ours[:, 1]), chances, 2e-3, 1e-9, err_msg=str(flags))


@pytest.mark.parametrize("letters", [*"edskypmxta", "t1", "t2", "edskypmxt", "edkpmt", "ma"])
def test_each_stage_leaves_what_llama_cpp_does(peer, letters):
    rng = random.Random(letters)
    for _ in range(40 if letters == "d" else 6):
        compare(peer, letters, rng)


def test_any_order_leaves_what_llama_cpp_does(peer):
    rng = random.Random(1)
    for _ in range(60):
        compare(peer, "".join(rng.choices("edskypmxt", k=rng.randint(2, 6))), rng)


def tokens(folder, flags, *more, tool="generate", **options):
    flags = f"-n 48 -s 1 -t 1 -ctk f32 -ctv f32 --json {flags}".split()
    done = quern(tool, "-m", folder, "-p", "the mill the mill", *flags, *more, **options)
    return json.loads(done.stdout)


@pytest.fixture(scope="module", name="draft")
def a_model_that_is_often_wrong(tmp_path_factory):
    model, noise = tiny_model(), np.random.default_rng(1)
    for name, values in model.tensors.items():
        scatter = 1 + 0.15 * noise.normal(size=values.shape)
        model.tensors[name] = (values * scatter).astype(values.dtype)
    path = tmp_path_factory.mktemp("draft")
    model.save(path)
    return path


CASES = [
    (
        {"dry_multiplier": 3, "dry_allowed_length": 0, "dry_base": 2, "dry_penalty_last_n": -1},
        "--dry-multiplier 3 --dry-allowed-length 0 --dry-base 2 --dry-penalty-last-n -1",
    ),
    (
        {"dry_multiplier": -3, "dry_allowed_length": 1, "dry_sequence_breakers": ["m", "\n"]},
        r"--dry-multiplier -3 --dry-allowed-length 1 --dry-sequence-breaker \x6d "
        r"--dry-sequence-breaker \n",
    ),
    ({"xtc_probability": 0.5, "xtc_threshold": 0.03}, "--xtc-probability 0.5 --xtc-threshold 0.03"),
    ({"typical_p": 0.2, "min_keep": 9}, "--typical-p 0.2 --min-keep 9"),
    ({"top_n_sigma": 0.5}, "--top-nsigma 0.5"),
    ({"dynatemp_range": 0.75, "dynatemp_exponent": 3}, "--dynatemp-range 0.75 --dynatemp-exp 3"),
    ({"mirostat": 1, "mirostat_tau": 3}, "--mirostat 1 --mirostat-ent 3"),
    ({"mirostat": 2, "mirostat_eta": 0.5}, "--mirostat 2 --mirostat-lr 0.5"),
    (
        {"samplers": ["min_p", "adaptive_p"], "adaptive_target": 0.25, "adaptive_decay": 0.5},
        "--sampling-seq ma --adaptive-target 0.25 --adaptive-decay 0.5",
    ),
    (
        {"samplers": ["temperature", "top_p"], "temperature": 0.25, "top_p": 0.5},
        "--samplers Temp;top-p --temp 0.25 --top-p 0.5",
    ),
    ({"logit_bias": [[70, 4.5], [71, False], [70, -1]]}, "-l 70+4.5 -l 71-inf --logit-bias 70-1"),
]


@pytest.mark.parametrize("fields, flags", CASES, ids=[flags for _, flags in CASES])
def test_flags_fields_and_speculation_give_one_text(server, folder, draft, fields, flags):
    plain = tokens(folder, flags, "--ignore-eos")["tokens"]
    result = server.complete("the mill the mill", 48, **fields)
    assert result["tokens"] == plain != server.complete("the mill the mill", 48)["tokens"]
    shown = result["generation_settings"]
    for name in fields.keys() - {"logit_bias"}:
        assert shown[name] == pytest.approx(fields[name])
    drafts = ["-md", draft, "--draft-min", 4, "--draft-max", 4]
    drafted = tokens(folder, flags, "--ignore-eos", *drafts, tool="speculative")
    assert drafted["tokens"] == plain and 0 < drafted["n_accept"] < drafted["n_drafted"]
    grammar = ["--grammar", "root ::= [a-m ]{40}"]
    held = tokens(folder, flags, *grammar)["tokens"]
    assert tokens(folder, flags, *grammar, *drafts, tool="speculative")["tokens"] == held


def test_the_servers_flags_are_the_defaults_of_every_route(server, folder):
    flags = ["--mirostat", 2, "-l", "70+3", "-l", "71-inf", "--sampler-seq", "tk"]
    fields = {"mirostat": 2, "logit_bias": {"70": 3, "71": False}}
    chat = {"messages": HELLO, "max_tokens": 16, "seed": 1}
    with Server(folder, *flags, "--dry-sequence-breaker", "none") as own:
        shown = own.call("/props")["default_generation_settings"]["params"]
        assert own.complete("a")["tokens"] == server.complete("a", **fields)["tokens"]
        assert (
            own.complete("a", mirostat=0, logit_bias=[], samplers="kpmt")["tokens"]
            == (server.complete("a")["tokens"])
        )
        assert own.call(CHATS, chat)["choices"] == server.call(CHATS, chat | fields)["choices"]
    assert shown["logit_bias"] == [{"bias": 3, "token": 70}, {"bias": None, "token": 71}]
    assert (shown["samplers"], shown["dry_sequence_breakers"]) == (["temperature", "top_k"], [])


@pytest.mark.parametrize(
    "flags",
    ["-l 5", "-l 5+", "-l x+1", "-l -5+1", "-l 5+nan", "-l 5*2", "--mirostat 3", "--samplers top_q"]
    + ["--sampler-seq kz", "--sampler-seq " + "k" * 17, "--dry-sequence-breaker a " * 129],
    ids=lambda flags: flags[:30],
)
def test_a_bad_flag_is_named(folder, flags):
    said = quern("generate", "-m", folder, "-p", "a", *flags.split(), status=2).stderr.decode()
    assert flags.split()[0] in said


def test_a_bias_outside_the_vocabulary_is_refused(folder):
    said = quern("generate", "-m", folder, "-p", "a", "-l", "288+1", status=1).stderr
    assert b"288 is outside the vocabulary" in said


@pytest.mark.parametrize(
    "flags, warning",
    [
        ("--mirostat 2 --temp 2 --repeat-penalty 1.2 --top-k 3", "--repeat-penalty, --top-k: no"),
        ("--samplers top_k --top-k 3 --dry-multiplier 1 --temp 0", "--dry-multiplier, --temp: no"),
        ("--adaptive-target 0.3", "--adaptive-target: no effect unless --samplers"),
        ("--mirostat 2 --top-k 0 --top-p 1", ""),
        ("--sampler-seq ka --adaptive-target 0.3", ""),
    ],
)
def test_a_flag_whose_stage_does_not_run_is_named(tmp_path, flags, warning):
    model = Checkpoint().save(tmp_path)
    said = quern("generate", "-m", model, "-p", "the", "-n", 1, *flags.split()).stderr.decode()
    assert f"warning: {warning}" in said if warning else not said
