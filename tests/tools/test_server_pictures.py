"""Pictures in quern-server: answers, reuse and turns, then what it refuses."""

import base64
import json
import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import BUILD, FULL, SANITIZED, quern
from encoder import Encoder
from pictures import data_uri, draw, encode, noise
from PIL import Image
from serving import CHATS, HELLO, Server, asking, encoded, need_server, tiny_model, wait_until
from test_server_load import peak_mib
from towers import TOWERS, Seeing

pytestmark = pytest.mark.skipif(
    "QN_HAVE_IMAGES 0" in (BUILD / "config.h").read_text(), reason="a build without images"
)

# Several tiles; a window with two-way rows; RoPE on axes, with full attention and with recurrence.
KINDS = [k for k in TOWERS if FULL or k in ["idefics3", "gemma3", "qwen3_vl", "qwen3_5"]]
MARKER = "<__media__>"
MILL, OTHER = encode(draw(120, 90, 1)), encode(draw(120, 90, 2))
TALL = encode(draw(70, 160, 3), "JPEG")
GREEDY = {"temperature": 0, "ignore_eos": True, "n_predict": 12, "return_tokens": True}
LONG_TEXT = "the mill grinds slowly, " * 8  # longer than any tiny model's window or rollback


def as_base64(file):
    return base64.b64encode(file).decode()


def with_media(text, *files):
    return {"prompt_string": text, "multimodal_data": list(map(as_base64, files))}


def chat(server, *messages, key="", **fields):
    body = {"messages": messages, "logprobs": True} | GREEDY | fields
    return server.call(CHATS, body, headers={"X-Api-Key": key})


def bits(reply, choice=0):
    """The tokens with their logprobs, which show any change in a row or a position."""
    return [(t["id"], t["logprob"]) for t in reply["choices"][choice]["logprobs"]["content"]]


def tokens(reply):
    return [token for token, _ in bits(reply)]


def tiles(reply):
    return reply["timings"]["tiles_n"]


def cached(reply):
    return reply["timings"]["cache_n"]


def generate(folder, tmp_path, files, *args):
    for number, file in enumerate(files):
        (tmp_path / f"picture{number}").write_bytes(file)
        args += ("--image", tmp_path / f"picture{number}")
    flags = ["-m", folder, "-t", 1, "--temp", 0, "--ignore-eos", "--json"]
    return json.loads(quern("generate", *flags, *args).stdout)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")
    return {k: Seeing(k, max_position_embeddings=1 << 17).save(root / k) for k in KINDS}


@pytest.fixture(scope="module", params=KINDS)
def folder(request, folders):
    return folders[request.param]


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    saved = tmp_path_factory.mktemp("saved")
    with Server(folder, "-c", 4096, "--slot-save-path", saved) as running:
        running.saved = saved
        yield running


def test_every_route_agrees_with_quern_generate(server, folder, tmp_path):
    expected = generate(folder, tmp_path, [MILL, TALL], "-p", "What differs?", "-n", 12)
    messages = [asking(MILL, TALL, "What differs?")]
    before = server.metric("tiles_encoded_total")
    reply = chat(server, *messages, cache_prompt=False)
    assert tokens(reply) == expected["tokens"]
    assert tiles(reply) == expected["n_tiles"] == server.metric("tiles_encoded_total") - before

    count = server.call(f"{CHATS}/input_tokens", {"messages": messages})["input_tokens"]
    assert count == reply["usage"]["prompt_tokens"] == expected["n_prompt"]
    text = server.call("/apply-template", {"messages": messages})["prompt"]
    body = {"prompt": with_media(text, MILL, TALL)} | GREEDY
    native = server.call("/completion", body)
    assert (native["tokens"], native["tokens_evaluated"]) == (expected["tokens"], count)
    assert server.call("/v1/completions", body)["choices"][0]["text"] == native["content"]
    assert sum((e["tokens"] for e in server.stream("/completion", body)), []) == native["tokens"]


def test_bounds_on_tokens_are_those_of_quern_generate(folder, tmp_path):
    flags = ["-q", "-c", 512, "-ub", 8, "--image-min-tokens", 60]
    expected = generate(
        folder, tmp_path, [MILL], "-p", "?", "-n", 12, *flags, "--image-max-tokens", 70
    )
    with Server(folder, *flags, env={"LLAMA_ARG_IMAGE_MAX_TOKENS": "70"}) as bounded:
        reply = chat(bounded, asking(MILL, "?"))
        assert reply["usage"]["prompt_tokens"] == expected["n_prompt"]
        assert tokens(reply) == expected["tokens"]


def test_a_picture_is_encoded_once_and_known_by_its_content(server):
    picture, other = encode(draw(120, 90, 4)), encode(draw(120, 90, 5))
    first = asking(picture, LONG_TEXT)
    reply = chat(server, first)
    n_tiles, start = tiles(reply), reply["usage"]["prompt_tokens"] - len(LONG_TEXT)
    assert n_tiles > 0
    answer = {"role": "assistant", "content": "flour"}
    for messages, n_encoded, least_cached in [
        ([first], 0, reply["usage"]["prompt_tokens"] - 1),
        ([asking(picture, "And now?")], 0, start - 24),
        ([first, answer, asking("Why?")], 0, start),
        ([first, answer, asking("And this?", other), answer, asking(picture)], n_tiles, start),
        ([asking("First, ", picture, LONG_TEXT)], 0, 0),
    ]:
        warm, cold = chat(server, *messages), chat(server, *messages, cache_prompt=False)
        assert tiles(warm) == n_encoded and cached(warm) >= least_cached
        assert bits(warm) == bits(cold) and tiles(cold) >= n_tiles and cached(cold) == 0
    unlike = chat(server, asking(other, LONG_TEXT))
    assert cached(unlike) < 16 and bits(unlike) != bits(reply)


def test_choices_share_their_tiles_and_text_may_follow_in_the_slot(server):
    message, plain = asking(encode(draw(90, 120, 6)), LONG_TEXT), asking(LONG_TEXT)
    alone = chat(server, message, cache_prompt=False)
    text = bits(chat(server, plain, cache_prompt=False))
    message = asking(encode(draw(90, 120, 6), compress_level=1), LONG_TEXT)  # the same pixels
    before = server.metric("tiles_encoded_total")
    three = chat(server, message, n=3)
    assert [bits(three, i) for i in range(3)] == [bits(alone)] * 3
    assert server.metric("tiles_encoded_total") - before == tiles(alone)
    chat(server, message, id_slot=0)
    assert bits(chat(server, plain, id_slot=0)) == text


def test_narrow_passes_drafts_and_preemption_change_no_bit(server, folder):
    pictures = [MILL, OTHER, TALL]
    questions = [asking("a" * i, pictures[i], "b" * 9, pictures[i - 1], "?") for i in range(3)]
    expected = [chat(server, question, n_predict=220) for question in questions]
    length = max(reply["usage"]["total_tokens"] for reply in expected)
    flags = ["-c", length, "-ub", 5, "-np", 2, "-md", folder, "--draft-min", 2]
    with Server(folder, *flags) as tight, ThreadPoolExecutor(3) as pool:
        for _ in range(20):  # until they have come close enough together to compete
            replies = pool.map(lambda q: chat(tight, q, n_predict=220, n=2), questions)
            for reply, alone in zip(replies, expected, strict=True):
                assert bits(reply, 0) == bits(reply, 1) == bits(alone)
            if tight.metric("preemptions_total"):
                break
        assert tight.metric("preemptions_total") > 0
        assert tight.metric("spec_decode_num_draft_tokens_total") > 0


@pytest.mark.parametrize("keep", [0, 12])
def test_a_shift_is_that_of_quern_generate(server, folder, tmp_path, keep):
    text = f"a{MARKER}{LONG_TEXT}{MARKER}b"
    prompt = with_media(text, MILL, TALL)
    length = server.complete(prompt, 0)["tokens_evaluated"] + 9
    flags = ["-c", length, "--context-shift", "--keep", keep]
    expected = generate(folder, tmp_path, [MILL, TALL], "-no-cnv", "-p", text, "-n", 300, *flags)
    with Server(folder, *flags) as shifting:
        result = shifting.call("/completion", GREEDY | {"prompt": prompt, "n_predict": 300})
        assert result["truncated"] and result["tokens"] == expected["tokens"]
        assert tiles(result) == expected["n_tiles"]


def test_a_saved_slot_has_its_pictures(server, folder):
    picture = encode(draw(100, 100, 7))
    first = asking(picture, LONG_TEXT)
    chat(server, first, id_slot=1)
    server.call("/slots/1?action=save", {"filename": "seen"})
    later = [first, {"role": "assistant", "content": "flour"}, asking("Why?")]
    with Server(folder, "-c", 4096, "--slot-save-path", server.saved) as fresh:
        fresh.call("/slots/0?action=restore", {"filename": "seen"})
        for messages in later, [asking(picture, "And now?")]:
            reply = chat(fresh, *messages)
            assert tiles(reply) == 0 and bits(reply) == bits(chat(server, *messages))
        assert tiles(chat(fresh, asking(encode(draw(100, 100, 8)), LONG_TEXT))) > 0
    with Server(folder, "-c", 4096, "--slot-save-path", server.saved, "--no-mmproj") as blind:
        assert "no vision tower" in blind.error("/slots/0?action=restore", {"filename": "seen"})


def test_keys_share_no_picture(folders):
    with Server(folders["idefics3"], "-c", 4096, "--api-key", "ann,bob") as server:
        ann, bob, again = (chat(server, asking(MILL), key=key) for key in ["ann", "bob", "bob"])
        assert tiles(ann) == tiles(bob) > 0 == tiles(again) == cached(bob)
        assert bits(ann) == bits(bob)


@pytest.mark.parametrize("slots", [1, 2])
def test_others_take_turns_between_tiles_and_leaving_stops_them(folders, slots):
    many = [encode(noise(8, 8, seed)) for seed in range(1000)]  # of five tiles each
    request = encoded("/completion", {"prompt": with_media(MARKER * len(many), *many)})
    with Server(folders["idefics3"], "-np", slots) as server:
        expected = bits(chat(server, asking(MILL, "?"), cache_prompt=False))
        with server.socket(request):
            wait_until(lambda: server.metric("tiles_encoded_total") > 10)
            assert bits(chat(server, asking(MILL, "?"))) == expected
            assert server.complete("the mill")["tokens_predicted"] == 12
        server.await_load(0)
        assert server.metric("cancelled_total") == 1
        assert server.metric("tiles_encoded_total") < 5 * len(many)


@pytest.mark.skipif(SANITIZED, reason="the sanitizers hold on to freed memory")
def test_a_client_that_leaves_in_a_picture_leaves_no_pixels(tmp_path):
    model = Seeing("idefics3", max_position_embeddings=1 << 17)
    model.image_processor["size"] = {"longest_edge": 4096}  # 4,097 tiles
    flat = encode(Image.new("1", (4096, 4096)))  # 48 MiB of pixels
    with Server(model.save(tmp_path)) as server:

        def resident_mib():
            pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]
            return int(pages) * os.sysconf("SC_PAGE_SIZE") >> 20

        with server.socket(encoded("/completion", {"prompt": with_media(MARKER, flat)})):
            wait_until(lambda: server.metric("tiles_encoded_total") > 1)
            during = resident_mib()
        server.await_load(0)
        assert server.metric("tiles_encoded_total") < 4097 and resident_mib() < during - 32


# Flags and sources


def sees(server):
    vision = server.call("/props")["modalities"]["vision"]
    (model,) = server.call("/v1/models")["models"]
    assert model["capabilities"] == ["completion"] + ["multimodal"] * vision
    return vision


def test_a_vision_file_goes_with_a_gguf_model(folders, tmp_path):
    folder, model, tower = folders["gemma3"], tmp_path / "model.gguf", tmp_path / "mmproj.gguf"
    quern("convert", folder, "-o", model, "--outtype", "f32")
    quern("convert", folder, "-o", tower, "--outtype", "f32", "--mmproj")
    expected = generate(model, tmp_path, [MILL], "-mm", tower, "-p", "?", "-n", 12)["tokens"]
    for flags, env in [(["-mm", tower], {}), ([], {"LLAMA_ARG_MMPROJ": str(tower)})]:
        with Server(model, "-c", 512, "--no-mmproj-offload", *flags, env=env) as server:
            assert sees(server) and server.call("/props")["media_marker"] == MARKER
            assert tokens(chat(server, asking(MILL, "?"))) == expected
    for path, env, hint in [(model, {}, "-mm"), (folder, {"LLAMA_ARG_NO_MMPROJ": "1"}, "--no-mm")]:
        with Server(path, "-c", 512, env=env) as server:
            assert not sees(server) and hint in server.error(CHATS, {"messages": [asking(MILL)]})
            assert hint in server.error("/completion", {"prompt": with_media(MARKER, MILL)})

    need_server()
    for path, flags, cause in [
        (tiny_model().save(tmp_path / "text"), ["-mm", tower], "is a tower for"),
        (Encoder().save(tmp_path / "encoder"), ["-mm", tower], "is an encoder"),
        (model, ["-mm", tmp_path / "absent"], "absent"),
        (model, ["--media-path", tmp_path / "absent"], "absent"),
    ]:
        done = quern("server", "-m", path, "--port", 0, "-c", 512, *flags, status=1)
        assert cause in done.stderr.decode()


def test_a_folder_whose_tower_cannot_run_serves_text(folders, tmp_path):
    model = Seeing("gemma3", max_position_embeddings=1 << 17)
    model.tensors = {name: x for name, x in model.tensors.items() if "post_layernorm" not in name}
    with (
        Server(model.save(tmp_path), "-c", 512, "-q") as server,
        Server(folders["gemma3"], "-c", 512) as whole,
    ):
        assert not sees(server) and bits(chat(server, *HELLO)) == bits(chat(whole, *HELLO))
        assert "post_l" in server.error(CHATS, {"messages": [asking(MILL)]})


def test_an_embedder_that_also_sees_serves_text(tmp_path):
    model = Seeing("qwen3_5", tie_word_embeddings=False)
    del model.tensors["lm_head.weight"]
    folder = model.save(tmp_path)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    modules = [{"path": p, "type": f"sentence_transformers.models.{t}"} for p, t in modules]
    (folder / "modules.json").write_text(json.dumps(modules))
    for flags in [], ["--embeddings"]:
        with Server(folder, *flags, env={"LLAMA_ARG_MMPROJ": ""}) as server:
            assert server.call("/v1/embeddings", {"input": "rye"})["data"][0]["embedding"]


@pytest.fixture(scope="module")
def guarded(folders, tmp_path_factory):
    root = tmp_path_factory.mktemp("outside")
    media = root / "media"
    (media / "a b").mkdir(parents=True)
    for path in [root / "secret.png", media / "a b/mill.png"]:
        path.write_bytes(MILL)
    (media / "link.png").symlink_to(root / "secret.png")
    (media / "dangling.png").symlink_to(root / "absent.png")
    (media / "up").symlink_to(root)
    os.mkfifo(media / "fifo")
    with open(media / "sparse", "wb") as file:
        file.truncate(1 << 30)
    with Server(folders["idefics3"], "-c", 512, "--media-path", media) as running:
        running.root = root
        yield running


def refusal(server, url):
    return server.error(CHATS, {"messages": [asking([url])]}).removeprefix("messages: picture 1: ")


def test_the_ways_to_give_a_picture(guarded):
    expected = bits(chat(guarded, asking(MILL)))
    plain = as_base64(MILL)
    lines = base64.encodebytes(MILL).decode().replace("\n", "\r\n")
    for url in [plain, plain.rstrip("="), f"DATA:image/jpeg;BASE64,{lines}", "file://a b/mill.png"]:
        reply = chat(guarded, asking([url]))
        assert bits(reply) == expected and tiles(reply) == 0
    result = [*HELLO, {"role": "assistant", "content": "a"}, asking(OTHER, role="tool")]
    assert tiles(chat(guarded, *result)) == 5
    assert tiles(chat(guarded, asking(f"{MARKER} and <image> are text"))) == 0


def test_no_name_leads_out_of_the_media_folder(guarded, folders):
    for name in ["../{}", "a b/../../{}", f"{guarded.root}/{{}}", "up/{}", "%2e%2e/{}", "..\\{}"]:
        there, absent = (name.format(file) for file in ["secret.png", "absent.png"])
        message = refusal(guarded, f"file://{there}")
        assert "--media-path" in message and message == refusal(guarded, f"file://{absent}")
    for name in ["link.png", "dangling.png", "fifo", "fifo/a", "a b", "a%20b/mill.png", "a" * 300]:
        assert refusal(guarded, f"file://{name}") == refusal(guarded, "file://absent.png")
    for name in ["", ".", "a b/mill.png\0", "a/" * 3000 + "b"]:
        assert "must be relative" in refusal(guarded, f"file://{name}")
    assert "256 MiB" in refusal(guarded, "file://sparse")
    with Server(folders["idefics3"], "-c", 512) as closed:
        assert "needs --media-path" in refusal(closed, f"file://{guarded.root}/secret.png")


def claiming(width, height):
    """A PNG file whose header promises pixels that it lacks."""
    header = b"IHDR" + struct.pack(">II", width, height) + MILL[24:29]
    return MILL[:12] + header + struct.pack(">I", zlib.crc32(header)) + MILL[33:]


def test_what_is_no_picture_is_refused_before_it_is_queued(guarded):
    before = [guarded.metric(name) for name in ["failed_total", "tiles_encoded_total"]]
    for url, cause in [
        (f"{guarded.url}/health", "fetches no URL; send the picture itself, as data:"),
        (f"https://127.0.0.1:{guarded.port}/health", "fetches no URL"),
        ("", "has no data"),
        ("mill.png", "is not base64"),
        ("data:image/png,abc", "must be in base64"),
        ("data:image/png;base64,", "an empty file"),
        ("data:audio/wav;base64,UklGRg==", "not a JPEG, PNG or WebP"),
        (as_base64(MILL[: len(MILL) // 2]), "PNG"),
        (as_base64(TALL[:-400]), "JPEG"),
        (as_base64(claiming(500, 500)), "PNG"),
        (as_base64(claiming(20_000, 20_000)), "the limit is"),
    ]:
        assert cause in refusal(guarded, url), url
        body = {"prompt": {"prompt_string": MARKER, "multimodal_data": [url]}, "stream": True}
        assert cause in guarded.error("/completion", body)
    for kind in ["input_audio", "input_video", "video_url", "file"]:
        message = {"role": "user", "content": [{"type": kind, kind: {"data": "aGk="}}]}
        assert "not text or a picture" in guarded.error(CHATS, {"messages": [message]})
    for text in ["", MARKER * 2, "<image>"]:
        assert "once for each" in guarded.error("/completion", {"prompt": with_media(text, MILL)})
    assert "limit is 1024" in guarded.error(CHATS, {"messages": [asking(*[["a"]] * 1025)]})
    assert before == [guarded.metric(name) for name in ["failed_total", "tiles_encoded_total"]]


def test_other_routes_refuse_pictures(guarded, tmp_path):
    prompt, beside = with_media(MARKER, MILL), {"multimodal_data": [as_base64(MILL)]}
    with Server(Encoder(labels=1).save(tmp_path)) as encoder:
        for server, path, body in [
            (guarded, "/tokenize", {"content": prompt}),
            (guarded, "/tokenize", {"content": MARKER} | beside),
            (guarded, "/completion", {"prompt": MARKER} | beside),
            (guarded, "/infill", {"input_prefix": MARKER} | beside),
            (encoder, "/embedding", {"content": [prompt]}),
            (encoder, "/v1/rerank", {"query": "a", "documents": [{"text": "a", "image": "aGk="}]}),
        ]:
            assert "is not supported here" in server.error(path, body)


@pytest.mark.parametrize("count", [6, 20], ids=["with its text", "alone"])
def test_a_long_prompt_is_refused_from_its_headers(guarded, count):
    files = [claiming(10_000, 10_000)] * count  # decoding would find them damaged
    for path, body in [
        (CHATS, {"messages": [asking(*([as_base64(file)] for file in files))]}),
        ("/completion", {"prompt": with_media(MARKER * count, *files)}),
    ]:
        error = guarded.call(path, body, 400)["error"]
        assert error["type"] == "exceed_context_size_error"
        assert error["n_ctx"] == 512 < error["n_prompt_tokens"]


def test_a_body_may_hold_a_large_photo(guarded):
    photo = TALL + bytes(7 << 20)  # as a phone appends a video; in base64 it passes 8 MiB
    assert bits(chat(guarded, asking(photo))) == bits(chat(guarded, asking(TALL)))


def test_pixels_count_against_the_budget(folders):
    flat = encode(Image.new("1", (2000, 2000)))
    with Server(folders["idefics3"], "-c", 4096, "--max-memory", 64) as server:
        huge = as_base64(claiming(10_000, 10_000))
        assert "one request may hold 48 MiB" in refusal(server, huge)

        def status(number):
            message = asking([data_uri(flat + bytes(number))])
            return server.fetch(CHATS, {"messages": [message], "n_predict": 1}).status

        before = peak_mib(server)
        with ThreadPoolExecutor(16) as pool:
            assert set(pool.map(status, range(16))) <= {200, 503}
        assert SANITIZED or peak_mib(server) - before < 64
        server.await_connections(0)
        assert [status(16), status(17)] == [200, 200]
