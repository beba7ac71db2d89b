"""The embedders beyond BERT against transformers and sentence-transformers, and our files in
llama.cpp. QUERN_TEST_FULL=1 adds ModernBERT's real weights, a download of 600 MB."""

from dataclasses import replace

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint, nmse
from conftest import need_model, need_module, quern
from embedders import ENCODERS, Gemma, ModernBert, NomicBert, Qwen3, grid, question
from encoder import results, sentence_files, words
from test_embed_oracles import QUERY, TEXTS, cosine, english, llama_embedding, torch  # noqa: F401
from test_models import FULL, llama_cpp

pytestmark = pytest.mark.usefixtures("torch")

BY_TYPE = {
    "layer_types": ["full_attention", "sliding_attention"] * 2,
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}


def pooling_qwen3():
    model = Qwen3(tie_word_embeddings=True)
    model.files = sentence_files("lasttoken")
    return model


VARIANTS = ENCODERS | {
    "modern-bert-by-type": lambda: ModernBert(norm_eps=0.01, **BY_TYPE),
    "modern-bert-silu": lambda: ModernBert(hidden_activation="silu"),
    "modern-bert-odd-window": lambda: ModernBert(local_attention=9, global_attn_every_n_layers=2),
    "gemma-odd-window": lambda: Gemma(sliding_window=9),
    "qwen3": pooling_qwen3,
}


def converted(model, folder):
    for module in model.files.get("modules.json", [])[1:2]:
        model.files[module["path"] + "/config.json"]["word_embedding_dimension"] = 64
    quern("convert", model.save(folder), "-o", folder / "model.gguf")
    return folder / "model.gguf"


def run(folder, auto, *texts):
    """The first output of a class of transformers."""
    transformers = need_module("transformers")
    tokenizer = need_module("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
    model, report = getattr(transformers, auto).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    ids = (tokenizer.encode(*([t] if isinstance(t, str) else t)).ids for t in texts)
    return [model(need_module("torch").tensor([row]))[0][0].numpy() for row in ids]


@pytest.mark.parametrize("name", VARIANTS)
def test_tiny_embedders_match_everywhere(name, tmp_path):
    path, text = converted(VARIANTS[name](), tmp_path), words(101 if name == "qwen3" else 298)
    reference = run(tmp_path, "AutoModel", text)[0]
    error = nmse(results(path, [text], "--pooling", "none", "--no-normalize")[0], reference)

    model = need_module("sentence_transformers").SentenceTransformer(str(tmp_path), device="cpu")
    pooled = nmse(results(path, TEXTS), model.encode(TEXTS, batch_size=1))
    ours = results(path, TEXTS[-1:])[0]
    theirs = 1 - cosine(ours, llama_embedding(path, TEXTS[-1], tmp_path)[: len(ours)])
    print(f"{name}: NMSE {error:.1e}, pooled {pooled:.1e}; llama.cpp: 1 - cosine {theirs:.1e}")
    assert len(reference) >= 300 and error < 1e-6 and pooled < 1e-6
    assert theirs < 1e-4 or name == "modern-bert-silu"  # older releases ignore the activation
    if name == "gemma-embedding":
        short = model.encode(TEXTS, truncate_dim=16, normalize_embeddings=True)
        assert nmse(results(path, TEXTS, "--dimensions", 16), short) < 1e-6


@pytest.mark.parametrize("kind", ["mamba", "qwen3_5_text", "gemma3_text", "gpt2"])
def test_a_decoder_gives_the_last_hidden_states(kind, tmp_path):
    positions = {"n_positions" if kind == "gpt2" else "max_position_embeddings": 512}
    folder, text = Checkpoint(kind, **positions).save(tmp_path), words(101)
    model = need_module("transformers").AutoModelForCausalLM.from_pretrained(folder).base_model
    tokenizer = need_module("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference = model(need_module("torch").tensor([tokenizer.encode(text).ids]))[0][0].numpy()
    ours = results(folder, [text], "--pooling", "none", "--no-normalize", "-ub", 64)[0]
    assert len(reference) >= 300 and nmse(ours, reference) < 1e-6


@pytest.mark.parametrize("pooling, labels", [("mean", 1), ("cls", 3)])
def test_the_classifier_of_modern_bert(pooling, labels, tmp_path):
    path = converted(ModernBert(labels=labels, classifier_pooling=pooling), tmp_path)
    pairs = [(QUERY, text) for text in TEXTS]
    reference = np.squeeze(run(tmp_path, "AutoModelForSequenceClassification", *pairs))
    ours = results(path, TEXTS, "--query", QUERY, "--no-normalize")
    assert np.abs(ours - reference).max() < 1e-4 and reference.std() > 0.1
    if pooling == "mean":  # the only one that llama.cpp has
        alone = results(path, TEXTS[-1:], "--pooling", "rank", "--no-normalize")
        assert llama_embedding(path, TEXTS[-1], tmp_path)[:1] == pytest.approx(alone, abs=0.01)


@pytest.mark.parametrize("labels", [0, 1])
def test_both_forms_of_qwen3_reranker(labels, tmp_path):
    model, folder = Qwen3(labels), tmp_path / "Qwen3-Reranker"
    path, prompts = converted(model, folder), [question(QUERY, text) for text in TEXTS[:2]]
    if labels:
        odds = np.squeeze(run(folder, "AutoModelForSequenceClassification", *prompts))
    else:
        logits = run(folder, "AutoModelForCausalLM", *prompts)
        odds = np.array([rows[-1, model.yes] - rows[-1, model.no] for rows in logits])
    assert results(path, TEXTS[:2], "--query", QUERY) == pytest.approx(
        1 / (1 + np.exp(-odds)), abs=1e-5
    )
    alone = results(path, TEXTS[:1], "--pooling", "rank")
    assert llama_embedding(path, TEXTS[0], tmp_path)[:1] == pytest.approx(alone, abs=0.01)


def test_the_experts_of_nomic_agree_with_llama_cpp(tmp_path):
    """transformers lacks them, so the file is made from that of the first version."""
    keys, tensors = gguf_file.read(converted(NomicBert(), tmp_path))
    keys = {name.replace("nomic-bert", "nomic-bert-moe"): value for name, value in keys.items()}
    keys["general.architecture"] = ("string", "nomic-bert-moe")
    for name, value in ("moe_every_n_layers", 2), ("expert_count", 4), ("expert_used_count", 2):
        keys["nomic-bert-moe." + name] = ("u32", value)
    tensors = [t for t in tensors if "gate" not in t.name and not t.name.startswith("blk.1.ffn")]
    rng = np.random.default_rng(3)
    for name, dims in {
        "0.attn_qkv.bias": [192],
        "0.ffn_up.bias": [128],
        "1.ffn_gate_inp.weight": [64, 4],
        "1.ffn_up_exps.weight": [64, 128, 4],
        "1.ffn_down_exps.weight": [128, 64, 4],
    }.items():
        tensors.append(gguf_file.Tensor("blk." + name, dims, "f32", grid(rng, dims).tobytes()))
    path = gguf_file.write(
        tmp_path / "experts.gguf", keys, [replace(t, offset=None) for t in tensors]
    )
    ours = results(path, TEXTS[-1:])[0]
    assert cosine(ours, llama_embedding(path, TEXTS[-1], tmp_path)[:64]) > 1 - 1e-5


@pytest.mark.parametrize("name", ENCODERS)
def test_quantizing_chooses_the_types_of_llama_cpp(name, tmp_path):
    path = converted(ENCODERS[name](256), tmp_path)
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    quern("quantize", path, ours, "Q4_K_M", 1)
    llama_cpp("llama-quantize", path, theirs, "Q4_K_M", 1)
    types = [{t.name: t.type for t in gguf_file.read(file)[1]} for file in (ours, theirs)]
    assert types[0] == types[1]
    vector = results(ours, TEXTS)[-1]
    assert cosine(vector, llama_embedding(ours, TEXTS[-1], tmp_path)[:256]) > 0.99


def test_modern_bert_matches_transformers():
    folder, text = need_model("answerdotai/ModernBERT-base"), " ".join(english(0)[-1].split()[:270])
    reference = run(folder, "AutoModel", text)[0]
    error = nmse(results(folder, [text], "--pooling", "none")[0], reference)
    print(f"{len(reference)} positions: NMSE {error:.1e}")
    assert len(reference) >= 300 and error < 1e-6


test_modern_bert_matches_transformers.__test__ = FULL
