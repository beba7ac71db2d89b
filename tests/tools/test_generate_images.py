"""Pictures in the prompts of quern-generate and quern-speculative, on tiny models."""

import json
import re
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pictures
import pytest
from checkpoint import Checkpoint, nmse
from conftest import BUILD, FULL, isas_present, peak_memory, quern
from heads import assistant_for
from test_peft import WRAPPER, Adapter
from test_prompt_cache import SAMPLING
from test_speculative import fixed
from towers import TOWERS, VOCAB, Seeing

pytestmark = pytest.mark.skipif(
    "QN_HAVE_IMAGES 0" in (BUILD / "config.h").read_text(), reason="a build without images"
)

# A grid of tiles; a two-way tile and a window; RoPE on axes and a recurrent state.
KINDS = ["idefics3", "gemma3", "qwen3_5"]
FAMILIES = [name for name in TOWERS if FULL or name in KINDS]
LONG = {"max_position_embeddings": 4096}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: Seeing(name, **LONG).save(folder / name) for name in FAMILIES}


@pytest.fixture(params=FAMILIES)
def model(models, request):
    return models[request.param]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The first two have one size."""
    folder = tmp_path_factory.mktemp("pictures")
    kinds = [("a.png", 90, 40), ("b.png", 90, 40), ("c.jpg", 50, 70)]
    return [pictures.save(folder / name, w, h, seed) for seed, (name, w, h) in enumerate(kinds)]


def images(*files):
    return [word for file in files for word in ("--image", file)]


def results(model, *args, tool="generate", **options):
    done = quern(tool, "-m", model, "-t", 1, *SAMPLING, "--json", *args, **options)
    assert done.stderr == b"" or "status" in options
    return [json.loads(line) for line in re.findall(rb"^\{.*?\}$", done.stdout, re.M | re.S)]


def result(model, *args, **options):
    (only,) = results(model, *args, **options)
    return only


def failure(model, *args, status=1, **options):
    done = quern("generate", "-m", model, "-t", 1, *args, status=status, **options)
    assert done.stdout == b""
    return done.stderr.decode()


def pieces(model, *args):
    done = quern("generate", "-m", model, "-t", 1, "-n", 0, "--verbose-prompt", *args)
    return re.findall(r"^ *\d+ -> '(.*)'$", done.stderr.decode(), re.M)


def test_the_bits_depend_on_no_setting_of_the_engine(model, files, tmp_path):
    out, seen = tmp_path / "logits.npy", set()
    settings = [[], ["-t", 3], ["-b", 7], ["-b", 40, "-ub", 5], ["-b", 1]]
    for flags in settings + [["--isa", isa] for isa in ["scalar", *isas_present()]]:
        got = result(model, *images(files[0], files[2]), "-p", "the mill", "--logits", out, *flags)
        assert got["n_tiles_encoded"] == got["n_tiles"] >= 2
        seen.add((out.read_bytes(), got["text"]))
    assert len(seen) == 1


def test_logits_of_a_two_way_tile_of_the_published_size(files, tmp_path):
    model = Seeing("gemma3", **LONG)
    model.config["mm_tokens_per_image"] = 256
    folder, out = model.save(tmp_path / "model"), tmp_path / "logits.npy"
    flags = [*images(files[0]), "-p", "x", "--temp", 0, "--repeat-penalty", 1]
    got = result(folder, *flags, "--logits", out, "-ub", 8)
    assert got["tokens"] == result(folder, *flags)["tokens"]
    logits = np.load(out)
    assert len(np.unique(logits, axis=0)) == got["n_prompt"] > 256
    assert logits[-1].argmax() == got["tokens"][0]


def test_every_way_to_name_pictures_and_a_tower(models, files, tmp_path):
    model, (a, b, _) = models["idefics3"], files
    expected = result(model, *images(a, b), "-p", "x")["tokens"]
    assert result(model, *images(b, a), "-p", "x")["tokens"] != expected
    odd = tmp_path / "a,b.png"
    odd.write_bytes(a.read_bytes())
    for flags in [images(f"{a},{b}"), images(odd, b), images("-", b), [*images(a, b), "--chat"]]:
        assert result(model, *flags, "-p", "x", stdin=a.read_bytes())["tokens"] == expected

    text, tower = tmp_path / "text.gguf", tmp_path / "mmproj.gguf"
    quern("convert", model, "-o", text, "--outtype", "f32")
    quern("convert", model, "-o", tower, "--outtype", "f32", "--mmproj")
    flags = [*images(a, b), "-p", "x"]
    assert result(text, *flags, "-mm", tower, "--no-mmproj-offload")["tokens"] == expected
    assert result(text, *flags, env={"LLAMA_ARG_MMPROJ": str(tower)})["tokens"] == expected
    assert "has no vision tower" in failure(text, *flags, env={"LLAMA_ARG_MMPROJ": ""})
    assert "--no-mmproj" in failure(model, *flags, env={"LLAMA_ARG_NO_MMPROJ": "1"})
    assert "vocabulary lacks" in failure(models["gemma3"], *flags, "-mm", tower)
    saved = tower.read_bytes()
    for output in [tower, a]:
        assert "input" in failure(text, *flags, "-mm", tower, "--logits", output)
    assert "input" in failure(text, "-p", "x", "-mm", tower, "--logits", tower)
    assert tower.read_bytes() == saved
    # A tower that no picture needs is not opened.
    assert "n_tiles" not in result(text, "-p", "x", env={"LLAMA_ARG_MMPROJ": "absent.gguf"})


def test_a_message_cannot_spell_a_place_for_a_picture(models, files):
    for family, spelled in [("idefics3", "<image>"), ("gemma3", "<start_of_image>")]:
        flags = [*images(files[0]), "--system", spelled, "-p"]
        plain = pieces(models[family], *flags, "x")
        got = pieces(models[family], *flags, f"x{spelled}<__media__>")
        assert got.count(spelled) == plain.count(spelled) > 0
        assert "".join(got).replace(f"x{spelled}<__media__>", "x") == "".join(plain)


def test_templates_that_take_only_text_or_only_lists(models, files):
    model, flags = models["idefics3"], ["--system", "s", "-p", "x", "--chat-template"]
    text = "{% for m in messages %}[{{ m.content + '' }}]{% endfor %}"
    lists = (
        "{% for m in messages %}[{% for part in m.content %}{% if part.type == 'image' %}<image>"
        "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}]{% endfor %}"
    )
    raw = pieces(model, *images(*files[:2]), "-no-cnv", "-p", "[s][<image><__media__>x]")
    for template in [text, lists]:
        assert pieces(model, *images(*files[:2]), *flags, template) == raw
        assert "".join(pieces(model, *flags, template)) == "[s][x]"
    assert "shows 0 of the 1 pictures" in failure(model, *images(files[0]), *flags, "{{ 'a' }}")


def test_idefics3_takes_its_processors_template(models, files, tmp_path):
    model, flags = Seeing("idefics3", **LONG), [*images(files[0]), "-p", "x"]
    own = {"chat_template": model.tokenizer_config["chat_template"]}
    model.tokenizer_config["chat_template"] = "{% for m in messages %}{{ m.content }}{% endfor %}"
    (model.save(tmp_path) / "chat_template.json").write_text(json.dumps(own))
    assert pieces(tmp_path, *flags) == pieces(models["idefics3"], *flags)


def test_a_conversation_encodes_each_picture_once(model, files):
    a, b, _ = files
    script = f"in\nthe\n/image {b}\n/regen\nmill\nagain\n/clear\n/image {a}\nin\n/clear\nin\n"
    turns = results(model, *images(a), "-i", "-n", 70, stdin=script.encode())
    each = turns[0]["n_tiles"]
    counts = [(turn.get("n_tiles"), turn.get("n_tiles_encoded")) for turn in turns]
    assert counts[:5] == [(each, each), (each, 0), (each, 0), (2 * each, each), (2 * each, 0)]
    assert counts[5:] == [(each, 0), (None, None)]
    assert turns[0]["tokens"] == result(model, *images(a), "-p", "in", "-n", 70)["tokens"]

    # The same messages, read afresh.
    messages = []
    for text, file, turn in [("in", a, 0), ("the", None, 2), ("mill", b, 3)]:
        shown = [{"type": "image_url", "image_url": {"url": f"file://{file}"}}] if file else []
        messages.append({"role": "user", "content": [*shown, {"type": "text", "text": text}]})
        messages.append({"role": "assistant", "content": turns[turn]["text"]})
    line = json.dumps({"messages": messages[:-1], "n_predict": 70, "seed": turns[3]["seed"]})
    assert result(model, "--prompts", "-", stdin=line.encode())["tokens"] == turns[3]["tokens"]


def test_a_first_picture_may_come_late_in_narrow_passes(models, files):
    script = f"in\n/image {files[0]}\nthe\n".encode()
    narrow, wide = (results(models["gemma3"], "-i", "-ub", n, stdin=script) for n in [4, 512])
    assert narrow[1]["n_tiles"] == 1 and narrow[1]["tokens"] == wide[1]["tokens"]


def test_lines_with_pictures_equal_runs_of_their_own(model, files):
    asked = [([0], "a"), ([0], "b"), ([1, 2], "c"), ([1], "a"), ([], "d")]
    lines = [{"prompt": text, "images": [str(files[i]) for i in which]} for which, text in asked]
    lines += [{"prompt": "x", "images": [name]} for name in ["absent.png", "data:,", "-", 3]]
    stdin = "".join(json.dumps(line) + "\n" for line in lines).encode()
    got = results(model, "--prompts", "-", "-np", 3, "-b", 9, stdin=stdin, status=1)
    for line, one in zip(lines[:5], got, strict=False):
        alone = result(model, *images(*line["images"]), "-p", line["prompt"])
        assert one["tokens"] == alone["tokens"] and one.get("n_tiles") == alone.get("n_tiles")
    assert got[0]["n_tiles_encoded"] > got[1]["n_tiles_encoded"] == 0
    causes = ["absent.png", "no URL is read", "name of a file", "name of a file"]
    assert all(cause in one["error"] for cause, one in zip(causes, got[5:], strict=True))


def test_the_prompt_cache_knows_pictures_by_their_content(model, files, tmp_path):
    a, b, c = files
    cache, renamed = tmp_path / "cache", tmp_path / "renamed"
    renamed.write_bytes(a.read_bytes())

    def run(*shown, text="the mill"):
        flags = [*images(*shown), "-p", text]
        got = result(model, *flags, "--prompt-cache", cache)
        assert got["tokens"] == result(model, *flags)["tokens"]
        return got

    first = run(a)
    assert first["n_tiles_encoded"] == first["n_tiles"] and cache.read_bytes()[8] == 3
    again = run(renamed)
    assert (again["n_tiles_encoded"], again["n_cached"]) == (0, first["n_prompt"] - 1)
    assert run(a, text="the wind")["n_tiles_encoded"] == 0
    resumed = result(model, "-p", "", "--prompt-cache", cache, "--prompt-cache-all")
    assert resumed["tokens"] == result(model, *images(a), "-p", "the wind")["tokens"]
    assert run(a, text="the wind")["n_tiles_encoded"] == 0
    assert run(b)["n_tiles_encoded"] == first["n_tiles"]
    both = run(b, c)
    assert both["n_tiles_encoded"] == both["n_tiles"] - first["n_tiles"]
    assert run(text="the mill")["n_cached"] < 9 and cache.read_bytes()[8] == 2


def test_a_cache_of_another_tower_or_with_unsound_spans_is_not_used(models, files, tmp_path):
    other = Seeing("idefics3", **LONG)
    other.tensors["model.vision_model.post_layernorm.bias"][0] += 1
    cache, model = tmp_path / "cache", models["idefics3"]
    flags = [*images(files[0]), "-p", "x", "-n", 1, "--json", "--prompt-cache", cache]
    count = 68 + 4 * result(model, *flags)["n_prompt"]
    good = cache.read_bytes()
    cases = [(other.save(tmp_path / "other"), good, "another vision tower")]
    # The count; then a span's start, width, tile, lead, trail and flags, and the next one's start.
    nonsense = [(0, 0), (0, 1 << 30), (4, -1), (4, 9999), (8, 0), (8, 1 << 30), (16, -1)]
    for at, value in nonsense + [(20, 99), (24, 2), (28, 4), (64, 3)]:
        data = good[: count + at] + struct.pack("<i", value) + good[count + at + 4 : -4]
        cases.append((model, data + struct.pack("<I", zlib.crc32(data)), "damaged"))
    for used, data, cause in cases:
        cache.write_bytes(data)
        done = quern("generate", "-m", used, "-t", 1, *flags)
        assert cause in done.stderr.decode() and json.loads(done.stdout)["n_cached"] == 0


def test_an_adapter_that_changes_the_tower_serves_only_text(models, files, tmp_path):
    model, tower = models["idefics3"], WRAPPER + "model.vision_model.encoder.layers.0.mlp.fc1"
    adapter = Adapter(Seeing(**LONG), {"model.text_model.layers.0.self_attn.q_proj": (4, 2)})
    folder, file, asked = tmp_path / "peft", tmp_path / "lora.gguf", [*images(files[0]), "-p", "x"]
    seen = result(model, *asked, "--lora", adapter.save(folder))["tokens"]
    read = result(model, "-p", "x", "--lora", folder)["tokens"]
    adapter.tensors[tower + ".lora_A.weight"] = np.ones((4, 8))
    adapter.tensors[tower + ".lora_B.weight"] = np.zeros((8, 4))  # as peft starts it
    assert result(model, *asked, "--lora", adapter.save(folder))["tokens"] == seen

    adapter.tensors[tower + ".lora_B.weight"][7, 3] = 1
    done = quern("convert", adapter.save(folder), "--base", model, "-o", file)
    assert b"vision tower" in done.stderr
    for path in folder, file:
        assert result(model, "-p", "x", "--lora", path)["tokens"] == read
        assert "also changes the vision tower" in failure(model, *asked, "--lora", path)
        done = quern("quantize", "--lora", path, model, tmp_path / "merged.gguf", "Q8_0")
        assert b"vision tower are not merged" in done.stderr


def test_speculation_and_shifts_change_nothing(model, files):
    flags = [*images(files[0], files[2]), "-p", "the mill, the mill", "-n", 60]
    n_prompt = result(model, *flags)["n_prompt"]
    shifting = ["-c", n_prompt + 9, "--context-shift", "--keep"]
    for more in [[], [*shifting, 0], [*shifting, 14]]:
        plain = result(model, *flags, *more)
        assert len(plain["tokens"]) == 60 and bool(more) == bool(plain.get("n_dropped"))
        for drafter in [["--lookup", "--verify"], ["-md", model, *fixed(4)]]:
            drafted = result(model, *flags, *more, *drafter, tool="speculative")
            assert drafted["tokens"] == plain["tokens"]
        assert drafted["n_drafted"] > 0


@pytest.mark.parametrize("family", ["gemma4", "gemma4-large"])
def test_gemma_4s_assistant_drafts_after_pictures(family, files, tmp_path):
    model = Seeing(family, **LONG)
    text = SimpleNamespace(config=model.config["text_config"])
    assistant = assistant_for(text, vocab_size=VOCAB)
    Seeing.add_tokens(assistant, model.tower.special_tokens)
    folder, head = model.save(tmp_path / "model"), assistant.save(tmp_path / "assistant")
    flags = [*images(files[0], files[2]), "-p", "the mill", "-n", 40]
    drafted = result(folder, *flags, "-md", head, *fixed(3), tool="speculative")
    assert drafted["tokens"] == result(folder, *flags)["tokens"] and drafted["n_drafted"] > 0


def test_a_shift_leaves_the_text_of_a_run_without_that_picture(models, files):
    """The kept tokens end inside the first picture, and the dropped ones inside the second."""
    a, b, _ = files
    capitals = [word for id in range(33, 59) for word in ("-l", f"{id}+100")]  # can be typed again
    model, flags = models["idefics3"], ["-no-cnv", "--temp", 0, *capitals, "-p"]
    both = [*images(a, b), *flags, "x<__media__>.<__media__>y"]
    shift = ["-c", result(model, *both)["n_prompt"] + 1, "--context-shift", "--keep", 6]
    shifted = result(model, *both, *shift)
    shorter = result(model, *images(a), *flags, "x<__media__>y" + shifted["text"][0])
    assert shifted["n_prompt"] + 1 - shifted["n_dropped"] == shorter["n_prompt"]
    assert shifted["tokens"][1:] == shorter["tokens"][:-1]


def test_bad_pictures_and_prompts_are_refused_with_the_cause(models, files, tmp_path):
    model, a = models["idefics3"], files[0]
    late = ["-p", "x", "--lora", a]  # which is refused only when the model loads
    assert f"{a}: " in failure(model, *images(files[1]), *late)
    (tmp_path / "cut.png").write_bytes(a.read_bytes()[:-200])
    (tmp_path / "text.png").write_text("a mill")
    for name in ["cut.png", "text.png", "absent.png", "."]:
        assert f"{tmp_path / name}: " in failure(model, *images(tmp_path / name), *late)

    asked = [*images(a), "-p", "x"]
    blind = Checkpoint().save(tmp_path / "blind")
    assert "has no vision tower" in failure(blind, *asked)
    assert "of which pictures take 48, exceed the context of 32" in failure(model, *asked, "-c", 32)
    twice = ["-no-cnv", "-p", "<image> <__media__>"]
    assert "number 2, and the pictures 1" in failure(model, *images(a), *twice)
    assert "chat template" in failure(model, *asked, "-i", "-no-cnv")
    assert "absent.png" in failure(model, "-i", stdin=b"/image absent.png\nx\n")
    for flags in [
        images("-"),
        [*images(a), "--prompt-ids", 1],
        [*images(a), "--prompts", "-"],
        [*asked, "--image-min-tokens", 9, "--image-max-tokens", 8],
    ]:
        failure(model, *flags, status=2)
    done = quern("generate", "-m", model, *asked, "-n", 0, "--image-max-tokens", 8)
    assert b"--image-max-tokens: no effect" in done.stderr


def test_memory_does_not_grow_with_the_tiles(tmp_path):
    """A tile has 442 kB of pixels, and four times that as floats, but only one row."""
    model = Seeing("idefics3", vision={"image_size": 384, "patch_size": 48}, **LONG)
    model.config["scale_factor"] = 8
    model.tensors["model.connector.modality_projection.proj.weight"] = model.tensors[
        "model.connector.modality_projection.proj.weight"
    ].repeat(16, 1)
    model.processor["image_seq_len"] = 1
    model.image_processor["max_image_size"] = {"longest_edge": 384}
    square, peaks = pictures.save(tmp_path / "square.png", 64, 64), {}
    for side in [2, 6]:
        model.image_processor["size"] = {"longest_edge": 384 * side}
        flags = ["-m", model.save(tmp_path / str(side)), "-t", 1, "-p", "x", "-n", 1, "--json"]
        out, peak = peak_memory("generate", *flags, *images(square))
        peaks[json.loads(out)["n_tiles_encoded"]] = peak
    assert peaks[37] - peaks[5] < 4 << 20


def test_an_f32_cache_keeps_a_tower_of_16_bits_in_floats(files, tmp_path):
    folder = Seeing("idefics3", **LONG).save(tmp_path / "model", "BF16")
    quern("convert", folder, "--mmproj", "--type", "f32", "-o", tmp_path / "f32.gguf")

    def logits(cache, *tower):
        flags = ["-ctk", cache, "-ctv", cache, "--logits", tmp_path / "logits.npy"]
        result(folder, *tower, *images(files[0]), "-p", "the mill", "-n", 1, *flags)
        return np.load(tmp_path / "logits.npy")

    wide = ["-mm", tmp_path / "f32.gguf"]
    assert np.array_equal(logits("f32"), logits("f32", *wide))
    assert 0 < nmse(logits("f16"), logits("f16", *wide)) < 1e-4
