"""How quern-server starts, describes itself, tokenizes and saves slots, on tiny models."""

import re

from conftest import quern
from serving import (  # noqa: F401
    CHATS,
    HELLO,
    MODEL,
    Server,
    model_folder,
    need_server,
    running_server,
    tiny_model,
)
from vocab_files import ids_of


def test_what_a_model_lacks_is_said(tmp_path):
    with Server(tiny_model([], template=None).save(tmp_path)) as server:
        assert server.error("/infill", {}, 501) == "infill: the model has no prefix token"
        assert "template" in server.error(CHATS, {"messages": HELLO}, 501)
        assert "encoder" in server.error("/v1/embeddings", {"input": "a"}, 501)
        assert "reranker" in server.error("/v1/rerank", {"query": "a", "documents": ["b"]}, 501)
        assert "--slot-save-path" in server.error("/slots/0?action=save", {"filename": "a"}, 501)


def test_a_draft_with_two_tokens_swapped_is_refused(folder, tmp_path):
    need_server()
    swapped = tiny_model()
    vocab = swapped.tokenizer["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    done = quern("server", "-m", folder, "-md", swapped.save(tmp_path), "--port", 0, status=1)
    assert b"the vocabulary differs" in done.stderr and not done.stdout


def test_flags_set_the_defaults(server, folder):
    flags = "-n 5 -s 9 --temp 2 --ignore-eos -ctk f32 -ctv f32 --chat-template chatml --jinja"
    with Server(folder, *flags.split(), "--api-prefix", "/a", "-md", folder) as other:
        result = other.call("/a/completion", {"prompt": "a"})
        assert result["content"] == server.complete("a", 5, seed=9, temperature=2)["content"]
        prompt = other.call("/a/apply-template", {"messages": HELLO})
        assert prompt == server.call("/apply-template", {"messages": HELLO})
        assert other.url.endswith("/a") and other.error("/health", status=404)


def test_tokenize_and_back(server, folder):
    text = "the é\0<|im_end|>\r\n"
    assert server.ids(text) == ids_of(folder, text)
    assert server.ids(text, parse_special=False) == ids_of(folder, text, "--no-parse-special")
    assert server.call("/detokenize", {"tokens": server.ids(text)}) == {"content": text}
    pieces = [token["piece"] for token in server.ids("theé", with_pieces=True)]
    assert pieces == ["the", [0xC3], [0xA9]]
    assert server.call("/detokenize", {"tokens": [server.ids("é")[0], 287]})["content"] == "\ufffd"
    assert server.ids("") == [] and "288" in server.error("/detokenize", {"tokens": [288]})


def test_the_server_describes_itself(server, folder):
    assert server.call("/health") == server.call("/v1/health") == {"status": "ok"}
    (model,) = server.call("/v1/models")["data"]
    assert model == server.call("/v1/models/tiny") and server.error("/v1/models/x", status=404)
    assert model["meta"]["n_params"] == sum(tensor.size for tensor in MODEL.tensors.values())
    props = server.call("/props")
    assert props["default_generation_settings"]["n_ctx"] == 1024
    assert (props["model_path"], props["eos_token"]) == (str(folder), "<|endoftext|>")
    assert len(server.call("/slots")) == props["total_slots"] == 8
    assert server.call("/lora-adapters") == []

    before = server.metric("tokens_predicted_total")
    server.complete("a", 7)
    assert server.metric("tokens_predicted_total") == before + 7
    metric = r"# HELP ([\w:]+) .+\n# TYPE \1 (counter|gauge)\n\1 [\d.e+-]+\n"
    assert re.fullmatch(
        f"({metric})+".replace(r"\1", r"\2"), server.fetch("/metrics").data.decode()
    )


def test_slots_are_saved_and_restored(server, folder):
    def act(slot, action, name="slot é.bin", status=200):
        return server.call(f"/slots/{slot}?action={action}", {"filename": name}, status)

    prompt = list(range(100, 200))
    first = server.complete(prompt, id_slot=2)
    act(0, "save")  # to be replaced
    saved = act(2, "save")
    assert saved["n_written"] == (folder / "slot é.bin").stat().st_size
    assert act(2, "erase") == {"id_slot": 2, "n_erased": saved["n_saved"]}
    for slot in range(8):
        server.call(f"/slots/{slot}?action=erase", b"")
    assert act(5, "restore")["n_restored"] == saved["n_saved"] >= 100
    again = server.complete(prompt)
    assert again["tokens"] == first["tokens"] and again["tokens_cached"] == 99

    (folder / "cut").write_bytes((folder / "slot é.bin").read_bytes()[:-1])
    act(0, "restore", "cut", 400), act(0, "restore", "absent", 404)
    act(8, "save", status=400), act("x", "save", status=400), act(0, "copy", status=400)


def test_slot_files_stay_in_their_folder_and_replace_no_other(server, folder):
    outside = folder.parent / "outside"
    outside.write_text("mine")
    (folder / "link").symlink_to(outside)
    (folder / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()}
    names = ["../outside", str(outside), "..", "", "a\0b", "a\\b", "a" * 300, 5, None, "link"]
    for name in [*names, "notes.txt", "model.safetensors", "tokenizer.json"]:
        for action in ["save", "restore"]:
            server.error(f"/slots/0?action={action}", {"filename": name})
    assert before == {p: p.read_bytes() for p in folder.parent.rglob("*") if p.is_file()}


def test_logits_that_are_not_finite_fail_only_their_request(tmp_path):
    model = tiny_model()
    model.tensors["model.embed_tokens.weight"][5] = float("nan")
    with Server(model.save(tmp_path)) as server:
        expected = server.complete([6], temperature=0)["tokens"]
        message = server.error("/completion", {"prompt": [5], "n_predict": 2}, 500)
        assert "not finite" in message
        server.says = f"quern-server: warning: /completion: {message}\n".encode()
        assert server.complete([6], temperature=0, cache_prompt=False)["tokens"] == expected


def test_a_restored_slot_takes_the_room_of_idle_ones(folder, tmp_path):
    with Server(folder, "-np", 2, "-c", 512, "--slot-save-path", tmp_path) as server:
        first = server.complete([7] * 450, id_slot=0)
        server.call("/slots/0?action=save", {"filename": "a"})
        server.complete([8] * 450, id_slot=1)
        server.call("/slots/0?action=restore", {"filename": "a"})
        again = server.complete([7] * 450)
        assert again["tokens"] == first["tokens"] and again["tokens_cached"] == 449
