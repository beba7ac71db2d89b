"""quern-finetune against peft, PyTorch's optimizers and transformers' schedules, and llama.cpp."""

import numpy as np
import pytest
from checkpoint import Checkpoint, nmse
from conftest import need_model, need_module, quern
from finetuning import WORDS, chat_model, dry_run, jsonl, pairs, rows_of, values_of
from test_lora import logits
from test_models import divergence, llama_logits


def start_peft(base, folder, **settings):
    torch, transformers, peft = map(need_module, ["torch", "transformers", "peft"])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **settings))
    model.save_pretrained(folder)
    return model.eval()


def follow(model, optimizer, schedule, batches, clip):
    """Yields each step's loss, rate and gradient norm."""
    torch = need_module("torch")
    for batch in batches:
        width = max(len(row["tokens"]) for row in batch)
        ids, labels = (
            torch.tensor([row[field] + [padding] * (width - len(row[field])) for row in batch])
            for field, padding in (("tokens", 0), ("labels", -100))
        )
        loss = model(input_ids=ids, labels=labels).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
        yield loss.item(), schedule.get_last_lr()[0], norm.item()
        optimizer.step(), schedule.step(), optimizer.zero_grad()


def train(base, start, out, lines, flags):
    fixed = ["--json", "--no-shuffle", "--val-split", 0, "-t", 1, *flags.split()]
    done = quern(
        "finetune", "-m", base, "-f", "-", "--lora", start, "-o", out, *fixed, stdin=jsonl(lines)
    )
    return [(row["loss"], row["lr"], row["grad_norm"]) for row in rows_of(done)]


# Our flags; PyTorch's optimizer; transformers' schedule with its warm-up; the gradient's limit.
RECIPES = {
    "defaults": ("", ("AdamW", {"lr": 1e-3, "weight_decay": 0}), ("cosine", 1, {}), 1),
    "adamw": (
        "--lr 0.004 -wd 2 --adam-beta1 0.8 --adam-beta2 0.9 --adam-epsilon 1e-4 --clip 0.3 -ub 1 "
        "--warmup-steps 3 --lr-min 0.001",
        ("AdamW", {"lr": 0.004, "weight_decay": 2, "betas": (0.8, 0.9), "eps": 1e-4}),
        ("cosine_with_min_lr", 3, {"min_lr": 0.001}),
        0.3,
    ),
    "sgd": (
        "--opt sgd --lr 0.02 -wd 0.5 --clip 0 --schedule linear --warmup-steps 0 -ub 24",
        ("SGD", {"lr": 0.02, "weight_decay": 0.5}),
        ("linear", 0, {}),
        0,
    ),
    "momentum": (
        "--opt sgd --lr 0.05 --momentum 0.9 --schedule constant --warmup-steps 2",
        ("SGD", {"lr": 0.05, "momentum": 0.9}),
        ("constant_with_warmup", 2, {}),
        1,
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_is_pytorchs(recipe, tmp_path):
    torch, transformers = map(need_module, ["torch", "transformers"])
    flags, (kind, settings), (decay, n_warmup, more), clip = RECIPES[recipe]
    base, lines = chat_model().save(tmp_path / "base"), pairs(14)
    model = start_peft(base, tmp_path / "start", r=4, lora_alpha=6)
    ours = train(base, tmp_path / "start", tmp_path / "ours.gguf", lines, flags)

    rows = dry_run(base, lines)
    batches = [rows[i : i + 4] for i in range(0, len(rows), 4)] * 3
    optimizer = getattr(torch.optim, kind)(model.parameters(), **settings)
    schedule = transformers.get_scheduler(decay, optimizer, n_warmup, len(batches), more)
    assert np.allclose(ours, list(follow(model, optimizer, schedule, batches, clip)), 1e-4, 0)

    model.save_pretrained(tmp_path / "theirs")
    for name in "start", "theirs":
        quern("convert", tmp_path / name, "-o", tmp_path / f"{name}.gguf")
    start, ours, theirs = (values_of(tmp_path / f"{n}.gguf") for n in ("start", "ours", "theirs"))
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        assert np.square(ours[name] - values).sum() < 1e-6 * np.square(values - start[name]).sum()


@pytest.mark.filterwarnings("ignore")
def test_thirty_steps_of_a_real_model_follow_peft(tmp_path):
    torch, transformers = map(need_module, ["torch", "transformers"])
    base, rng = need_model("HuggingFaceTB/SmolLM2-135M"), np.random.default_rng(0)
    lines = [
        {"prompt": "Words:", "completion": " " + " ".join(rng.choice(WORDS, 6))} for _ in range(30)
    ]
    model = start_peft(base, tmp_path / "start", r=8, lora_alpha=16)
    ours = train(base, tmp_path / "start", tmp_path / "ours.gguf", lines, "--batch 1 --epochs 1")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    schedule = transformers.get_scheduler("cosine", optimizer, 3, 30)
    theirs = list(follow(model, optimizer, schedule, [[row] for row in dry_run(base, lines)], 1))
    ours, theirs = np.array(ours)[:, 0], np.array(theirs)[:, 0]
    assert theirs[-5:].mean() < theirs[:5].mean() / 2 and np.allclose(ours, theirs, 0.005, 0)


TIED = {"tie_word_embeddings": True}
FURTHER = "all,token_embd,output,ffn_gate_inp"


@pytest.mark.parametrize(
    "kind, settings, targets",
    [
        ("llama", {}, "all"),
        ("qwen2", TIED, "all"),
        ("qwen3_moe", {}, FURTHER),
        ("qwen3_next", {}, FURTHER),
        ("gemma2", TIED, "all"),
        ("gemma4_text", {}, FURTHER),
        ("phi3", {}, "all"),
        ("granitemoe", {}, "all"),
        ("gpt2", {}, "all"),
        ("gemma3_text", TIED, "all,token_embd"),
    ],
)
def test_llama_cpp_and_a_merge_agree_on_the_adapter(kind, settings, targets, tmp_path):
    model, adapter, merged = (tmp_path / f"{name}.gguf" for name in ("model", "adapter", "merged"))
    quern("convert", Checkpoint(kind, **settings).save(tmp_path / "base"), "-o", model, "--no-card")
    flags = [
        "-f",
        "-",
        "-o",
        adapter,
        "--lr",
        0.01,
        "--rank",
        4,
        "--alpha",
        6,
        "--targets",
        targets,
    ]
    said = quern("finetune", "-m", model, "-t", 1, *flags, stdin=jsonl(pairs(9))).stderr
    quern("quantize", "--lora", adapter, model, merged, "F32")
    needs_merge = settings == TIED and "token_embd" in targets
    assert (b"llama.cpp will run this adapter only once" in said) == needs_merge

    given, more = (merged, []) if needs_merge else (model, ["--lora", adapter])
    (tokens,), theirs = llama_logits(given, tmp_path, 128, 1, "f32", *more)
    ours = logits(model, tmp_path, "--lora", adapter, tokens=tokens)
    assert divergence(ours[64:-1], theirs) < 1e-5
    assert divergence(logits(model, tmp_path, tokens=tokens)[64:-1], theirs) > 1e-2
    assert nmse(logits(merged, tmp_path, tokens=tokens), ours) < 1e-7
