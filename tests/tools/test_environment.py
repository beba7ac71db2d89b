"""llama.cpp's LLAMA_ARG_* variables do what their flags do."""

import json

import pytest
from conftest import quern
from serving import HELLO, MODEL, Server, need_server


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return MODEL.save(tmp_path_factory.mktemp("environment"))


def named(**variables):
    return {f"LLAMA_ARG_{name}": str(value) for name, value in variables.items()}


def generate(*flags, status=0, **variables):
    flags = ["-p", "rye", "-s", 1, "--ignore-eos", "--json", *flags]
    return quern("generate", *flags, env=named(**variables), status=status)


def tokens(*flags, **variables):
    done = generate(*flags, **variables)
    assert done.stderr == b""
    return json.loads(done.stdout)["tokens"]


def test_a_variable_does_what_its_flag_does_unless_that_is_given(model):
    by_flags = tokens("-m", model, "-n", 9, "--top-k", 2)
    assert by_flags != tokens("-m", model, "-n", 9)
    assert tokens(MODEL=model, N_PREDICT=9, TOP_K=2) == by_flags
    others = {"MODEL": "absent", "HF_REPO": "a/b", "HF_FILE": "c", "N_PREDICT": 3, "TOP_K": "x"}
    assert tokens("-m", model, "-n", 9, "--top-k", 2, **others) == by_flags


def test_a_template_gives_way_to_flags_that_exclude_it(model):
    flags, template = ["-m", model, "-n", 5], "{{ messages[0].content }} and oats"
    assert tokens(*flags, CHAT_TEMPLATE=template) == tokens(*flags, "--chat-template", template)
    assert tokens(*flags, "-no-cnv", CHAT_TEMPLATE=template) == tokens(*flags)


def test_keys_come_from_the_variables_as_well_as_the_flags(model, tmp_path):
    (tmp_path / "keys").write_text("rye\n")

    def admitted(*flags, **more):
        with Server(model, *flags, env=named(API_KEY_FILE=tmp_path / "keys") | more) as server:
            server.error("/props", status=401)
            keys = ["rye", "oats", "barley"]
            replies = [server.fetch("/props", headers={"X-Api-Key": key}) for key in keys]
            return [key for key, reply in zip(keys, replies, strict=True) if reply.status == 200]

    assert admitted() == ["rye"]
    assert admitted("--api-key", "oats") == ["rye", "oats"]
    assert admitted(LLAMA_API_KEY="barley") == ["rye", "barley"]
    for path in ["", tmp_path / "absent"]:
        quern("server", "-m", model, "--port", 0, env=named(API_KEY_FILE=path), status=1)


@pytest.mark.parametrize("slots", [{"ENDPOINT_SLOTS": "Off"}, {"NO_ENDPOINT_SLOTS": ""}])
def test_the_server_takes_values_and_switches(model, slots):
    variables = named(CTX_SIZE=96, N_PARALLEL=2, ALIAS="quince", API_PREFIX="/mill", **slots)
    with Server(model, env=variables | named(REASONING="off", JINJA=1, RERANKING=0)) as server:
        props = server.call("/mill/props")
        assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (96, 2)
        assert server.call("/mill/v1/models")["data"][0]["id"] == "quince"
        assert "<think>" not in server.call("/mill/apply-template", {"messages": HELLO})["prompt"]
        server.error("/mill/slots", status=501)
    with Server(model, "--slots", env=named(**slots)) as server:
        server.call("/slots")


def test_what_would_change_results_or_access_is_refused_in_one_message(model):
    need_server()
    variables = named(SSL_KEY_FILE="key", GRP_ATTN_N=4, AGENT="true", JINJA=0)
    said = quern("server", "-m", model, "--port", 0, env=variables, status=2).stderr.decode()
    assert all(name in said.splitlines()[0] for name in variables)


def test_what_asks_for_nothing_or_is_for_another_tool_is_silent(model):
    neutral = {"ROPE_FREQ_BASE": 0, "CONTEXT_SHIFT": 0, "FLASH_ATTN": "auto", "MMAP": 1}
    assert tokens("-m", model, "-n", 2, **neutral, SSL_KEY_FILE="key", PORT="x", CACHE_RAM=1)
    for tool, flags in [("tokenize", ["-p", "a"]), ("bench", ["-p", 1, "-n", 0, "-r", 1])]:
        variables = named(CTX_SIZE="x", ROPE_SCALE=2, MLOCK=1)
        assert quern(tool, "-m", model, *flags, env=variables).stderr == b""
    assert quern("generate", "--help", env=named(CTX_SIZE="x")).stderr == b""


def test_an_empty_name_asks_for_nothing_but_for_that_of_the_keys(model):
    empty = dict.fromkeys(["HF_REPO", "HF_FILE", "MODEL_URL", "CHAT_TEMPLATE"], "")
    assert tokens("-n", 3, MODEL=model, **empty) == tokens("-n", 3, "-m", model)
    need_server()
    variables = named(SSL_KEY_FILE="", MMPROJ="", SPEC_DRAFT_MODEL="", STATIC_PATH="x")
    said = quern("server", "-m", model, "--port", 0, env=variables, status=2).stderr
    assert said.startswith(b"quern-server: LLAMA_ARG_STATIC_PATH: not supported")
    quern("server", "-m", model, "--port", 0, env=named(API_KEY_FILE=""), status=1)


def test_what_only_tunes_llama_cpp_is_named_in_one_line(model):
    variables = {"DIO": 1, "NO_MMAP": 1, "FLASH_ATTN": "off", "REPACK": 0, "NEW": 1}
    (line,) = generate("-m", model, "-n", 1, **variables).stderr.decode().splitlines()
    assert all(name in line for name in named(**variables))


@pytest.mark.parametrize(("name", "value"), [("CTX_SIZE", "4k"), ("JINJA", "maybe"), ("TOP_K", "")])
def test_a_bad_value_names_its_variable(model, name, value):
    said = generate("-m", model, status=2, **{name: value}).stderr
    assert said.startswith(f"quern-generate: LLAMA_ARG_{name}: ".encode())


def test_variables_are_no_flags_of_a_run_that_merges_matrices(model, tmp_path):
    first, merged = tmp_path / "first.gguf", tmp_path / "merged.gguf"
    variables = named(MODEL=model, THREADS=1, CTX_SIZE=16, BATCH=8, N_GPU_LAYERS=0)
    quern("imatrix", "-f", "-", "-o", first, stdin=b"Rye, oats or barley? " * 9, env=variables)
    quern("imatrix", "--in-file", first, "-o", merged, env=variables)
    assert merged.exists()
