"""Downloads, against a stand-in for the hub on the loopback interface."""

import json
import os
import pwd
import random
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from itertools import repeat
from pathlib import Path

import pytest
from checkpoint import Checkpoint
from conftest import BUILD, ROOT, missing, need_module, quern
from embedders import Gemma
from encoder import Encoder, sentence_files
from gguf_file import encode, random_tensor
from hub_server import CHECKPOINT, UNSET, WEIGHTS, Hub, blob_name


@pytest.fixture
def hub(tmp_path):
    if "QN_HAVE_CURL 1" not in (BUILD / "config.h").read_text():
        missing("a build with libcurl and Nettle")
    hub = Hub(tmp_path / "home")
    yield hub
    hub.close()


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
        "README.md",
        "config.json",
        "tokenizer.json",
        "merges.txt",
    }
    assert "model.safetensors is not in the cache" in hub.refusal(HF_HUB_OFFLINE="1")


def test_every_file_that_the_converter_names_is_fetched(hub):
    sources = [*(ROOT / "lib/tokenizer").rglob("*.c"), *(ROOT / "lib/model").rglob("*.c")]
    text = "".join(path.read_text() for path in sources)
    names = set(re.findall(r'"(?:%s/)?(\w+\.(?:json|jinja|txt)|\w+(?:izer|piece)\.model)"', text))
    assert {"generation_config.json", "chat_template.jinja", "spiece.model"} <= names
    hub.files = dict.fromkeys(names, b"{}")
    assert set(contents(hub.fetch("org/model", "--vocab-only"))) == names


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


def test_llama_cpps_flags_name_the_file_and_the_token(hub):
    names = ["m-Q4_K_M.gguf", "odd/m 1.gguf"]
    hub.files = {name: encode({"general.name": name}, [random_tensor("t", 8)]) for name in names}
    flags = ["-hf", "org/model:Q4_K_M", "-hff", names[1], "-hft", "typed"]
    assert names[1].encode() in hub.run("show", *flags, HF_TOKEN="made-up").stdout
    assert set(hub.site.tokens) == {"Bearer typed"} and set(hub.store.tokens) == {None}
    assert b"other.gguf" in hub.run("show", *flags[:3], "other.gguf", status=1).stderr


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
    assert b"cached copy" in done.stderr and b"retry" not in done.stderr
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


# Side files


def gguf(*tensors, architecture="llama", **keys):
    keys = {"general." + name: ("string", value) for name, value in keys.items()}
    keys["general.architecture"] = ("string", architecture)
    return encode(keys, [random_tensor(name, 8) for name in tensors])


MODEL = gguf("token_embd.weight", "blk.0.attn_q.weight", "blk.1.nextn.eh_proj.weight")
HEAD = gguf("token_embd.weight", "blk.1.nextn.eh_proj.weight")
SHARDS = ["Q8_0/model-Q8_0-00001-of-00002.gguf", "Q8_0/model-Q8_0-00002-of-00002.gguf"]
SIDE_FILES = """model-mtp-Q8_0 mtp-model-Q8_0 model-Q8_0-MTP MTP/model-Q8_0 MTP/Q8_0 eagle3-m-Q8_0
    dflash-m-Q8_0 dspark-m-Q8_0 m-assistant.Q8_0 m-draft-Q8_0 mmproj-Q8_0 m.mmproj-Q8_0 mmproj/Q8_0
    imatrix-Q8_0 m-Q8_0.imatrix m-Q8_0-imatrix m-LoRA-Q8_0 m_adapter.Q8_0 m-Q8_0-vocab
    mtp-model-Q4_K_M m-Q4_K_M.imatrix""".split()


def name_in(hub, spec, **env):
    return str(hub.fetch(spec, **env)).partition(hub.commit + "/")[2]


def test_side_files_are_never_the_model_unless_named_whole(hub):
    sides = [f"{name}.gguf" for name in SIDE_FILES]
    hub.files = {name: name.encode() for name in sides + SHARDS}
    assert name_in(hub, "org/model") == name_in(hub, "org/model:Q8_0") == SHARDS[0]
    assert [name for name, _ in hub.downloads] == SHARDS
    for name in sides:
        assert name_in(hub, f"org/model:{name}") == name
    for offline in "01":
        assert name_in(hub, "org/model", HF_HUB_OFFLINE=offline) == SHARDS[0]
        assert name_in(hub, "org/model:q8_0", HF_HUB_OFFLINE=offline) == SHARDS[0]
        assert name_in(hub, "org/model:model-mtp-q8_0", HF_HUB_OFFLINE=offline) == sides[0]
        assert name_in(hub, f"org/model:{SHARDS[1]}", HF_HUB_OFFLINE=offline) == SHARDS[0]
        assert "Q4_K_M" in hub.refusal("org/model:Q4_K_M", HF_HUB_OFFLINE=offline)
    assert "whole name after the colon: mtp-model-Q4_K_M.gguf" in hub.refusal("org/model:Q4_K_M")


@pytest.mark.parametrize(
    "repo, name, side",
    [
        ("m-MTP-GGUF", "Q8_0/m-MTP-Q8_0", "mtp-m-Q8_0"),
        ("m-MTP-GGUF", "Q8_0/m-MTP-Q8_0", "m-MTP-mtp-Q8_0"),
        ("m-MTP-GGUF", "m-MTP-Q8_0/m-MTP-Q8_0", "mmproj-Q8_0"),
        ("m-MTP-GGUF", "Q8_0/long/m-Q8_0", "m-MTP-Q8_0"),
        ("m-GGUF", "Q8_0/m-MTP-Q8_0", "mtp-m-Q8_0"),
        ("Eagle-7B-GGUF", "Eagle-7B-Q8_0", "eagle3-Q8_0"),
        ("m-GGUF", "m-lora-merged-Q8_0", "m.imatrix"),
        ("m-GGUF", "Smtp-Flora-Drafty-Q8_0", "mtp-Q8_0"),
        ("m-GGUF", "m-IQ2XXS-imatrix", "m-imatrix"),
        ("m-GGUF", "m-imatrix-Q8_0", "m-MTP-Q8_0"),
        ("m-Imatrix-GGUF", "m-Imatrix-BF16", "m-BF16-imatrix"),
        ("m-Imatrix-GGUF", "m-Imatrix-fp16", "m-imatrix"),
        ("m-GGUF", "m-imatrix-TQ2_0", "m-imatrix"),
        ("m-GGUF", "m-MXFP4-imatrix", "m-imatrix"),
    ],
)
def test_a_model_may_have_such_a_word_in_its_own_name(hub, repo, name, side):
    hub.id, hub.files = f"org/{repo}", {f"{side}.gguf": HEAD, f"{name}.gguf": MODEL}
    assert name_in(hub, hub.id) == f"{name}.gguf" and len(hub.downloads) == 1
    assert name_in(hub, hub.id, HF_HUB_OFFLINE="1") == f"{name}.gguf"
    hub.fetch(f"{hub.id}:{side}.gguf")
    assert name_in(hub, hub.id, HF_HUB_OFFLINE="1") == f"{name}.gguf"


def test_a_type_may_spell_the_word_of_a_whole_model(hub):
    hub.files = {"m-Q8_0.gguf": MODEL, "m-MTP-Q8_0.gguf": MODEL, "m-MTP-F16.gguf": HEAD}
    assert name_in(hub, "org/model:Q8_0") == "m-Q8_0.gguf"
    assert name_in(hub, "org/model:MTP-Q8_0") == "m-MTP-Q8_0.gguf"
    assert "is a drafter" in hub.refusal("org/model:MTP-F16")


@pytest.mark.parametrize(
    "name, data, kind",
    [
        ("model-mtp-Q8_0", HEAD, "a drafter"),
        ("small-Q8_0", gguf("blk.0.a", architecture="gemma4-assistant"), "a drafter"),
        ("eagle3-Q8_0", gguf("blk.0.a", architecture="eagle3"), "a drafter"),
        ("style-Q8_0", gguf("blk.0.a.lora_a", type="adapter"), "an adapter"),
        ("vision-Q8_0", gguf("v.blk.0.a", architecture="clip"), "a projector"),
        ("words-Q8_0", gguf(), "a vocabulary alone"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_side_file_that_is_alone_is_known_by_its_header(hub, name, data, kind):
    hub.files = {f"{name}.gguf": data}
    assert hub.fetch(f"org/model:{name}.gguf").read_bytes() == data
    for offline in "01":
        assert f"{name}.gguf is {kind}, not a model" in hub.refusal(HF_HUB_OFFLINE=offline)


def test_a_cached_drafter_does_not_stand_in_when_the_hub_fails(hub):
    hub.files = {"model-mtp-Q8_0.gguf": HEAD, "model-long-Q8_0.gguf": MODEL}
    hub.fetch("org/model:model-mtp-Q8_0.gguf")
    hub.refuse("list", (503, {"Retry-After": 0}))
    assert hub.fetch().read_bytes() == MODEL


# What a tool can use


def test_a_fetched_checkpoint_converts_as_its_folder_does(hub, tmp_path):
    decoder = Checkpoint().save(tmp_path / "decoder")
    (decoder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    (decoder / "chat_template.jinja").write_text("{{ messages }}")
    (decoder / "additional_chat_templates").mkdir()
    (decoder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    (decoder / "README.md").write_text("---\nlicense: mit\n---\n")
    encoder = Encoder()
    encoder.files = sentence_files("cls_token", max_seq_length=48)
    encoder.files["modules.json"][1]["path"] = "pool"
    encoder.files["pool/config.json"] = encoder.files.pop("1_Pooling/config.json")
    folders = decoder, encoder.save(tmp_path / "encoder"), Gemma().save(tmp_path / "dense")
    for digit, folder in zip("abc", folders, strict=True):
        hub.commit, hub.files = digit * 40, contents(folder)
        fetched = hub.run("-hf", "org/model", "-o", "-", tool="convert").stdout
        named_alike = tmp_path / digit / "models--org--model/snapshots"
        named_alike.mkdir(parents=True)
        assert fetched == quern("convert", folder.rename(named_alike / "x"), "-o", "-").stdout
        assert contents(hub.fetch()) == hub.files


def test_weights_that_could_not_be_used_are_not_downloaded(hub, tmp_path):
    def refusal(tool, *args, status=1):
        said = hub.run(*args, tool=tool, status=status).stderr.decode()
        assert not hub.starts()
        return said

    out, repo = tmp_path / "out.gguf", ["-hf", "org/model"]
    hub.files = contents(Checkpoint().save(tmp_path / "model"))
    assert "quern-convert makes one" in refusal("gguf", "show", *repo)
    assert "a checkpoint is needed" in refusal("convert", "-hf", "a/b:Q8_0", "-o", out, status=2)
    hub.commit, hub.files["tokenizer.json"] = "d" * 40, b"{}"
    assert "tokenizer.json" in refusal("convert", *repo, "-o", out)
    hub.commit, hub.files["config.json"] = "e" * 40, b'{"model_type": "made_up"}'
    assert "made_up" in refusal("convert", *repo, "-o", out)
    assert "made_up" in refusal("generate", *repo, "-p", "a")
    hub.commit, hub.files = "f" * 40, {"m-Q8_0.gguf": MODEL}
    assert "holds no checkpoint" in refusal("convert", *repo, "-o", out)


@pytest.mark.parametrize(
    "words",
    [
        "convert -o ABSENT",
        "embed ABSENT",
        "embed -p a -o ABSENT",
        "gguf merge ABSENT",
        "gguf split ABSENT",
        "tokenize --decode ABSENT",
        "perplexity -f ABSENT",
        "perplexity -f - --base ABSENT",
        "perplexity -f - --save-all-logits ABSENT",
        "perplexity --kl-divergence-base ABSENT",
    ],
)
def test_local_files_are_checked_before_a_download(hub, tmp_path, words):
    tool, *args = words.replace("ABSENT", str(tmp_path / "no/file")).split()
    assert b"No such file" in hub.run(*args, "-hf", "org/model", tool=tool, status=1).stderr
    assert not hub.steps


def test_a_missing_shard_is_found_before_the_first_is_downloaded(hub):
    hub.files = {SHARDS[0]: WEIGHTS}
    said = hub.refusal()
    assert f"{SHARDS[1]}: not found" in said and "check the name" not in said
    assert not hub.downloads


def test_shards_that_the_disk_cannot_hold_together_are_refused_at_once(hub, tmp_path):
    hub.files = {name: name.encode() for name in SHARDS}
    hub.sizes = dict.fromkeys(SHARDS, shutil.disk_usage(tmp_path).free * 3 // 4)
    assert "has room for" in hub.refusal() and not hub.downloads


# A busy hub, and large files


@pytest.mark.parametrize("step", ["list", "HEAD", "GET", "GET store"])
def test_a_busy_hub_is_asked_again(hub, step):
    codes = [429, 500, 502, 503, 504]
    hub.refuse(step, *((code, {"Retry-After": 0}) for code in codes))
    lines = hub.run("fetch", "org/model").stderr.decode().splitlines()
    assert contents(hub.fetch()) == CHECKPOINT
    for number, (code, line) in enumerate(zip(codes, lines, strict=True), 1):
        assert f"HTTP {code}" in line and line.endswith(f"retry {number} of 5 in 0 s")


def test_retries_are_counted_and_other_refusals_get_none(hub):
    for code, tries in (429, 6), (400, 1), (403, 1), (404, 1), (501, 1):
        hub.refusals["list"] = repeat((code, {"Retry-After": 0}))
        hub.steps.clear()
        assert f"HTTP {code}" in hub.refusal() and len(hub.steps) == tries


@pytest.mark.parametrize("headers", [{"Retry-After": 1}, {"Retry-After": "soon"}])
def test_the_wait_is_kept(hub, headers):
    def for_a_second():
        end = time.monotonic() + 1
        while time.monotonic() < end:
            yield 503, headers

    hub.refusals["list"] = for_a_second()
    assert hub.run("fetch", "org/model").stderr.endswith(b"retry 1 of 5 in 1 s\n")
    assert hub.steps.count("list") == 2


THEN = formatdate(1e9, usegmt=True)


@pytest.mark.parametrize(
    "headers, seconds",
    [
        ({"retry-after": 601}, 601),
        ({"Retry-After": "9" * 30}, 2**63 - 1),
        ({"Retry-After": formatdate(1e9 + 900, usegmt=True), "Date": THEN}, 900),
        ({"Retry-After": time.asctime(time.gmtime(1e9 + 800)), "Date": THEN}, 800),
        ({"RateLimit": '"api";r=0;t=700'}, 701),
        ({"RateLimit": '"pages";r=5;t=900, "api"; t=700; r=0', "Retry-After": 3}, 701),
        ({"RateLimit": '"api";r=1;t=700', "Retry-After": 0}, 0),
        ({"Retry-After": THEN}, 0),
    ],
)
def test_the_wait_is_what_the_hub_asks_for_up_to_a_bound(hub, headers, seconds):
    hub.refuse("list", (429, headers))
    said = hub.run("fetch", "org/model", status=1 if seconds else 0).stderr.decode()
    assert (f"asks for a wait of {seconds} s" if seconds else "retry 1 of 5 in 0 s") in said


def test_a_large_file_comes_in_bounded_ranges(hub):
    """It is announced as more than the store sends at once, and ends early."""
    hub.sizes["model.safetensors"], hub.largest_reply = 2**30 + 2 * len(WEIGHTS), 2**30
    hub.longest_range = 40000
    assert f"incomplete: {len(WEIGHTS)} of" in hub.refusal()
    assert hub.starts() == [0, 40000, 80000, len(WEIGHTS)]
    assert next(hub.folder.glob("blobs/*.incomplete")).read_bytes() == WEIGHTS


def test_ranges_are_joined_and_must_start_where_asked(hub):
    hub.cuts, hub.longest_range, hub.range_error = [1000], 60000, 1
    assert "another range" in hub.refusal()
    hub.range_error = 0
    assert contents(hub.fetch()) == CHECKPOINT and hub.starts()[-2:] == [1000, 61000]


# Access


@pytest.mark.parametrize(
    "code, env, advice",
    [
        (401, {}, "set HF_TOKEN"),
        (403, {"HF_TOKEN": "made-up"}, "the token in HF_TOKEN"),
        (401, {"HF_TOKEN": "made-up", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, "unset HF_HUB_DIS"),
    ],
)
@pytest.mark.parametrize("listed", [False, True])
def test_a_gated_model_has_its_own_hint(hub, code, env, advice, listed):
    hub.gated = listed and "manual"
    hub.refuse("HEAD", (code, {} if listed else {"X-Error-Code": "GatedRepo"}))
    said = hub.refusal(**env)
    assert "is gated" in said and f"ask for access at {hub.site.url}/org/model" in said
    assert advice in said and "check the name" not in said


def test_no_message_holds_a_secret(hub):
    echo = {"X-Error-Message": "Invalid credentials: hush", "X-Error-Code": "hush"}
    hub.refuse("list", (401, echo))
    said = [hub.refusal(HF_TOKEN="hush")]
    assert "the token is not valid" in said[0] and "replace the token in HF_TOKEN" in said[0]
    for token in "hush\x01", "hush\u00a0", "hush" * 2000:
        said.append(hub.refusal(HF_TOKEN=token))
        assert "HF_TOKEN: is no token" in said[-1]
    assert len(hub.steps) == 1

    mirror = hub.site.url.replace("//", "//me:hush@")
    hub.served["model.safetensors"] = WEIGHTS[::-1]
    said += [hub.refusal(HF_ENDPOINT=mirror), hub.refusal("org/other", HF_ENDPOINT=mirror)]
    assert hub.site.tokens[-1] == "Basic bWU6aHVzaA==" and set(hub.store.tokens) == {None}
    hub.site.RequestHandlerClass = lambda *args: None  # hangs up without a reply
    said += [hub.refusal(HF_ENDPOINT=mirror), hub.refusal(HF_ENDPOINT=mirror[2:])]
    assert "hush" not in "".join(said)


def test_retries_and_ranges_keep_the_token_from_the_store(hub):
    hub.cuts = [1000]
    hub.refuse("GET store", (503, {"Retry-After": 0}))
    hub.fetch(HF_TOKEN="made-up")
    assert set(hub.site.tokens) == {"Bearer made-up"} and set(hub.store.tokens) == {None}


def test_a_token_file_as_people_save_it(hub):
    path = hub.home / "token"
    path.mkdir(parents=True)
    assert b"so no token is sent" in hub.run("fetch", "org/model").stderr
    path.rmdir()
    path.write_bytes(b"\xef\xbb\xbf\r\n saved \r\n")
    hub.fetch()
    assert hub.site.tokens[-1] == "Bearer saved"
    shutil.rmtree(hub.folder)
    path.write_text("saved", "utf-16")
    assert f"{path}: is no token" in hub.refusal()


def test_a_cache_without_symbolic_links_keeps_older_snapshots_whole(hub):
    older = hub.fetch()
    hub.commit, hub.files["config.json"] = "d" * 40, b"{ }"
    newer = hub.fetch(HF_HUB_DISABLE_SYMLINKS="1")
    assert not any(path.is_symlink() for path in newer.iterdir())
    assert contents(older) == CHECKPOINT and contents(newer) == CHECKPOINT | {"config.json": b"{ }"}


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_timeout_is_a_whole_number(hub, name):
    assert f"{name}: '1m' is not" in hub.refusal(**{name: "1m"})
    hub.fetch(**{name: " 60 "})


ORACLE = """
import importlib, json, os, sys
from huggingface_hub import constants
from huggingface_hub.utils import get_token_to_send
for env in json.load(sys.stdin):
    os.environ.clear()
    os.environ.update(env)
    importlib.reload(constants)
    print(json.dumps([constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE, get_token_to_send(None)]))
"""


def test_variables_are_read_as_huggingface_hub_reads_them(hub, tmp_path):
    need_module("huggingface_hub")
    me = pwd.getpwuid(os.getuid())
    by_name = f"~{me.pw_name}/{os.path.relpath(tmp_path, os.path.realpath(me.pw_dir))}/named"
    folders = ["~", "~/a", "$ROOT/b", "${ROOT}/c/", "$ROOT/$NONE${NONE}$/${d", "~/$LOOP", "e/~"]
    folders += ["~no-such-user/f", by_name]
    truths = ["1", "0", "on", "TRUE", "Yes", "no", " 1", "y"]
    tokens = ["one", " two\r\n", "th\nree", " ", "fo ur\t"]
    choices = {
        **dict.fromkeys(["HF_HOME", "XDG_CACHE_HOME", "HF_HUB_CACHE"], folders),
        **dict.fromkeys(["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"], [*truths, "0", "0"]),
        **dict.fromkeys(["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"], tokens),
        "HUGGINGFACE_HUB_CACHE": folders,
        "HF_TOKEN_PATH": ["~/a/token", "$ROOT/b/token", "~/absent"],
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": truths,
    }
    for folder in "user", "user/a", "b", "c", "user/.cache/huggingface", "b/huggingface", "named":
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "token").write_text(f"\n in-{folder}\n")
    base = {"HOME": f"{tmp_path}/user/", "ROOT": str(tmp_path), "LOOP": "$ROOT", "no_proxy": "*"}
    base["HF_ENDPOINT"] = hub.site.url
    rng = random.Random(1)
    cases = [
        base | {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.3}
        for _ in range(100)
    ]
    command = [sys.executable, "-c", ORACLE]
    oracle = subprocess.check_output(command, input=json.dumps(cases), text=True, cwd=tmp_path)

    hub.files = {"m.gguf": MODEL}
    for number, (env, line) in enumerate(zip(cases, oracle.splitlines(), strict=True)):
        cache, offline, token = json.loads(line)
        hub.id, hub.site.tokens = f"org/m{number}", []
        env = UNSET | {"HF_HOME": ""} | env
        done = quern("gguf", "fetch", hub.id, status=int(offline), env=env, cwd=tmp_path)
        assert f"{cache}/models--org--m{number}".encode() in done.stdout + done.stderr, env
        assert set(hub.site.tokens) == (set() if offline else {token and f"Bearer {token}"}), env
