"""quern-server's /infill, on tiny models."""

import json
import re
from itertools import product

from serving import INFILL, MODEL, Server, model_folder, running_server, tiny_model  # noqa: F401

PRE, SUF, MID, REPO, FILE = map(MODEL.ids.get, [*INFILL, "<|repo_name|>", "<|file_sep|>"])


def infill_prompt(server, **fields):
    result = server.call("/infill", {"n_predict": 0} | fields)
    return result["prompt"], result["truncated"]


def test_infill_layout(server):
    extra = [{"filename": "a.c", "text": "int a;\n"}, {"text": "<|fim_middle|>"}]
    request = {"input_prefix": "x\n", "input_suffix": "z", "prompt": " y", "input_extra": extra}
    parts = [REPO, "myproject\n", FILE, "a.c\n", "int a;\n", FILE, "tmp\n"]
    parts += [*server.ids("<|fim_middle|>", parse_special=False), FILE, "filename\n"]
    parts += [PRE, "x\n", " y", SUF, "z", MID]
    fields = {"seed": 1, "n_predict": 8, "n_probs": 2, "return_tokens": True}
    result = server.call("/infill", request | fields)
    expected = server.call("/completion", {"prompt": parts} | fields)
    for name in ["prompt", "tokens_evaluated", "tokens", "completion_probabilities"]:
        assert result[name] == expected[name]

    fields = {"seed": 1, "max_tokens": 8}
    (choice,) = server.call("/v1/completions", {"prompt": "x", "suffix": "z"} | fields)["choices"]
    plain = server.call("/infill", {"input_prefix": "x", "input_suffix": "z"} | fields)
    assert choice["text"] == plain["content"]


def test_infill_keeps_what_is_nearest(server):
    def kept(before, after):
        text, trimmed = infill_prompt(server, input_prefix=before, input_suffix=after)
        return *re.search(r"prefix\|>(.*)<\|fim_suffix\|>(.*)<\|fim_mid", text).groups(), trimmed

    assert kept("a" * 99 + "B", "C" + "d" * 99) == ("a" * 47 + "B", "C" + "d" * 15, True)
    assert kept("a" * 99, "d") == ("a" * 63, "d", True)
    assert kept("a", "d" * 99) == ("a", "d" * 63, True)
    assert kept("a" * 4, "d" * 60) == ("a" * 4, "d" * 60, False)
    extra = [{"filename": name, "text": "." * 400} for name in "ABC"]
    text, trimmed = infill_prompt(server, input_extra=extra)
    assert re.findall(r"sep\|>(\w+)", text) == ["B", "C", "filename"] and trimmed
    assert server.error("/infill", {"input_extra": ["a"]}).startswith("input_extra: ")
    assert server.error("/infill", {"input_prefix": 1}).startswith("input_prefix: ")


def test_infill_has_one_bos_and_may_put_the_suffix_first(tmp_path):
    with Server(tiny_model(INFILL, bos=True).save(tmp_path), "--spm-infill") as server:
        bare = "<|endoftext|><|fim_suffix|><|fim_prefix|><|fim_middle|>"
        assert infill_prompt(server) == (bare, False)
        assert infill_prompt(server, input_prefix="", input_suffix=None) == (bare, False)
        text, _ = infill_prompt(
            server, input_prefix="a", input_suffix="b", input_extra=[{"text": "c"}]
        )
        assert text == (
            "<|endoftext|>\n\n--- snippet ---\n\nc<|fim_suffix|>b<|fim_prefix|>a<|fim_middle|>"
        )
        assert server.complete(["a", 5, "b"])["prompt"] == "<|endoftext|>a%b"
        assert server.complete([5, "b"])["prompt"] == "%b"


def test_infill_with_either_side_empty_or_absent(tmp_path):
    model = tiny_model(INFILL, bos=True)
    pre, suf, mid = map(model.ids.get, INFILL)
    fields = {"n_predict": 1, "n_probs": 2, "seed": 1}
    with Server(model.save(tmp_path)) as server:
        for before, after in product(["a", "", None], ["b", "", None]):
            sides = {"input_prefix": before, "input_suffix": after}
            result = server.call(
                "/infill", {k: v for k, v in sides.items() if v is not None} | fields
            )
            ids = [0, pre, *server.ids(before or ""), suf, *server.ids(after or ""), mid]
            expected = server.call("/completion", {"prompt": ids} | fields)
            assert result["tokens_evaluated"] == len(ids)
            for name in ["prompt", "completion_probabilities"]:
                assert result[name] == expected[name]


def test_what_llama_vim_sends(server):
    extra = [{"text": "int other;\n" * 9, "time": [1, 2], "filename": "b.c"}]
    warm = {"id_slot": 0, "input_prefix": "", "input_suffix": "", "input_extra": extra}
    warm |= {"prompt": "", "n_predict": 0, "temperature": 0.0, "samplers": [], "stream": False}
    warm |= {"t_max_prompt_ms": 1, "t_max_predict_ms": 1, "response_fields": [""]}
    assert server.call("/infill", warm) == {}
    names = ["content", "timings/prompt_n", "timings/predicted_per_second", "tokens_cached"]
    asked = {"input_prefix": "int a;\n", "prompt": "in", "n_predict": 16, "stop": [], "n_indent": 0}
    asked |= {"samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500, "id_slot": 11}
    response = server.fetch("/infill", warm | asked | {"response_fields": names})
    assert response.data.startswith(b'{"content":"')  # the plugin looks for just this
    result = json.loads(response.data)
    assert list(result) == names and result["tokens_cached"] > 90 > result["timings/prompt_n"]
