"""T5 against transformers, and our files against llama.cpp. -rP shows the measured figures."""

import json
import subprocess

import pytest
from checkpoint import nmse, quern_logits
from conftest import need_model, need_module, need_program, quern
from quant_files import llama_plan, planned
from t5 import T5, VARIANTS, text_of

REAL = ["google/flan-t5-small", "google-t5/t5-small"]
MILL = (
    "The mill at the edge of the village was built in 1820 and ground wheat for a century. "
    "After the war the river was diverted, the wheel stopped, and the building stood empty. Last "
    "year a group of neighbours raised the money to mend the roof, and it now opens every Sunday. "
)
PROMPTS = [
    "translate English to German: The house is wonderful.",
    "translate English to German: Where is the nearest railway station?",
    "translate English to German: I have ordered 12 sacks of flour for Tuesday.",
    "translate English to French: The river turns the wheel.",
    "translate English to French: She would have come, had she known.",
    "translate English to French: Café prices rose by 3.5% in May!",
    "translate English to Romanian: Bread is made from grain.",
    "translate English to Romanian: We are closed on Sundays.",
    "summarize: " + MILL,
    "summarize: " + MILL * 5,
    "question: When was the mill built? context: " + MILL,
    "question: Who mended the roof? context: " + MILL,
    "cola sentence: The books is on the table.",
    "sst2 sentence: A dull and lifeless film.",
    "stsb sentence1: A man is baking. sentence2: Someone makes bread.",
    "mnli premise: The mill is closed. hypothesis: The mill is open.",
    "The miller <extra_id_0> the grain into <extra_id_1>.",
    "Answer step by step. I had 7 apples and ate 2. How many are left?",
    "Write a sentence about a dog.",
    "What does <pad> stand for?",
]


@pytest.fixture(scope="module")
def torch():
    torch = need_module("torch")
    torch.set_num_threads(1)
    with torch.no_grad():
        yield torch


def load(folder):
    return need_module("transformers").AutoModelForSeq2SeqLM.from_pretrained(folder).eval()


def answer_logits(torch, model, ids, n_input):
    input_ids, answer = torch.tensor([ids[:n_input]]), torch.tensor([ids[n_input:]])
    return model(input_ids=input_ids, decoder_input_ids=answer).logits[0].numpy()


@pytest.mark.parametrize("name", VARIANTS)
def test_tiny_models_match_transformers(torch, tmp_path, name):
    folder, ids = T5(**VARIANTS[name]).save(tmp_path / "model"), text_of(300, 300)
    model = load(folder)
    expected = answer_logits(torch, model, ids, 300)
    model.save_pretrained(tmp_path / "saved")  # which spells its settings otherwise
    for path in [folder, tmp_path / "saved"]:
        error = nmse(quern_logits(path, ids, tmp_path)[300:], expected)
        print(name, error)
        assert error < 1e-6


@pytest.mark.parametrize("repo", REAL)
def test_real_models_give_the_greedy_text_of_transformers(torch, repo):
    folder = need_model(repo)
    tokenizer = need_module("transformers").AutoTokenizer.from_pretrained(folder)
    model, expected = load(folder), []
    for batch in [PROMPTS[:8], PROMPTS[8:12], PROMPTS[12:]]:
        inputs = tokenizer(batch, return_tensors="pt", padding=True)
        ids = model.generate(**inputs, max_new_tokens=24, do_sample=False)
        expected += tokenizer.batch_decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
    lines = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS).encode()
    done = quern("generate", "-m", folder, "--prompts", "-", "--temp", 0, "-n", 24, stdin=lines)
    assert [json.loads(line)["text"] for line in done.stdout.splitlines()] == expected


@pytest.mark.parametrize("repo", REAL)
def test_llama_cpp_runs_our_file(tmp_path, repo):
    program, file = need_program("llama-completion"), tmp_path / "model.gguf"
    quern("convert", need_model(repo), "-o", file, "--type", "f16")
    flags = ["-m", file, "-p", PROMPTS[1], "--temp", "0", "-n", "16", "-t", "1"]
    theirs = subprocess.run([program, *flags], capture_output=True, input=b"", check=True).stdout
    ours = quern("generate", *flags).stdout
    assert len(ours) > 20 and ours in theirs
    file.unlink()


@pytest.mark.parametrize("name", ["first", "flan"])
def test_presets_choose_the_types_of_llama_quantize(tmp_path, name):
    sizes = {"d_model": 256, "d_kv": 64, "d_ff": 256, "num_layers": 8, "num_decoder_layers": 8}
    file = tmp_path / "model.gguf"
    quern("convert", T5(**VARIANTS[name], **sizes).save(tmp_path / "model"), "-o", file)
    for preset in ["Q4_K_M", "Q3_K_M", "Q5_0"]:
        assert planned(file, preset) == llama_plan(file, preset), preset
