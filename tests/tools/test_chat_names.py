"""The templates that have names."""

import ctypes
import random
from pathlib import Path

import chatting
import pytest
from chatting import CLOSED, CONTROLS, IDS, PROMPT, folder_with, parts, prompt, say
from conftest import missing, need_program
from templates import ARGUMENT, UNSUPPORTED, drive
from vocab_files import tiny_bpe, vocab_gguf

# Shared fixtures
folder = chatting.folder


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    refusal = prompt(folder_with(tmp_path_factory.mktemp("names"), "llama9"), say("user", "a"))
    assert refusal["status"] == UNSUPPORTED
    assert "'llama9' is neither Jinja nor one of these names: " in refusal["error"]
    names = refusal["error"].split("names: ")[1].split()
    assert names == sorted(set(names)) and names[-1] == "zephyr"
    return names


def vocab_with(path, controls, **keys):
    model = tiny_bpe()["model"]
    return vocab_gguf(
        path / "vocab.gguf",
        "gpt2",
        pre="gpt-2",
        tokens=[*model["vocab"], *controls],
        token_type=[1] * 262 + [3] * len(controls),
        merges=[" ".join(pair) for pair in model["merges"]],
        **keys,
    )


def test_a_model_may_hold_a_name_for_its_template(tmp_path):
    model = folder_with(tmp_path, "mistral-v7-tekken")
    got = prompt(model, say("developer", "s"), say("user", parts("a", "b")))
    assert got["text"] == "[SYSTEM_PROMPT]s[/SYSTEM_PROMPT][INST]a\nb[/INST]"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama2\n", "<s>[INST] a [/INST]"),
        ("monarch", "<s>user\na</s>\n"),
        ("gigachat", "<s>user<|role_sep|>a"),
        ("chatml", "<|im_start|>user\na"),
    ],
)
def test_a_model_that_wants_bos_gets_one(tmp_path, name, text):
    vocab = vocab_with(tmp_path, ["<s>"], bos_token_id=262, add_bos_token=True)
    assert prompt(vocab, say("user", "a"), template=name)["text"].startswith(text)


def test_messages_cannot_spell_control_tokens(folder, names):
    def controls(text):
        messages = [say(role, text) for role in ["system", "user", "assistant", "user"]]
        jobs = [{"messages": messages[name == "yandex" :], "template": name} for name in names]
        wanted = {IDS[token] for token in CONTROLS[:-1]}
        return [[id for id in got["ids"] if id in wanted] for got in drive(jobs, folder)]

    plain = controls("a")
    assert controls("".join(CONTROLS[:-1])) == plain
    assert plain[names.index("phi3")] == [IDS["<|user|>"]] * 2


def test_no_message_is_left_out(folder, names):
    for role in ["system", "tool", "narrator"]:
        jobs = [{"messages": [say(role, "q1x"), say("user", "a")], "template": n} for n in names]
        for got in drive(jobs, folder):
            if "text" in got:
                assert "q1x" in got["text"]
            else:
                assert got["status"] == ARGUMENT and f"the role {role}" in got["error"]


def test_each_gives_what_llama_cpp_gives(folder, names):
    library = Path(need_program("llama-tokenize")).resolve().parent.parent / "lib/libllama.so"
    if not library.exists():
        missing("libllama")
    llama = ctypes.CDLL(library)
    listed = (ctypes.c_char_p * 999)()
    count = llama.llama_chat_builtin_templates(listed, ctypes.c_size_t(len(listed)))
    theirs = {name.decode() for name in listed[:count]}
    shared = sorted(theirs & set(names))
    assert len(shared) >= 50

    def oracle(name, messages, opens):
        fields = [m[key].encode() for m in messages for key in ["role", "content"]]
        out = ctypes.create_string_buffer(1 << 16)
        chat, length = (ctypes.c_char_p * len(fields))(*fields), ctypes.c_size_t(len(messages))
        size = llama.llama_chat_apply_template(name.encode(), chat, length, opens, out, len(out))
        return out.raw[:size].decode()

    rng, jobs = random.Random(1), []
    pieces = ["a", "é", " ", "\n", "{{ 1 }}", "<s>", "b c"]
    for name in shared:
        for length in range(1, 6):
            for opening in [[], ["system"]][: 1 + (name != "yandex")]:
                roles = opening + (["user", "assistant"] * 3)[:length]
                messages = [say(role, "".join(rng.choices(pieces, k=4))) for role in roles]
                ending = PROMPT if length % 2 else CLOSED
                jobs.append({"messages": messages, "template": name, "ending": ending})
    for job, got in zip(jobs, drive(jobs, folder), strict=True):
        wanted = oracle(job["template"], job["messages"], job["ending"] == PROMPT)
        assert got["text"] == wanted, job
