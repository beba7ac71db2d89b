"""Encoders against transformers and sentence-transformers, and our files in llama.cpp.

Run pytest with -rP to see the measured figures. QUERN_TEST_FULL=1 adds XLM-RoBERTa's real weights,
a download of 1.1 GB.
"""

import functools
import json

import gguf_file
import numpy as np
import pytest
from checkpoint import nmse
from conftest import need_data, need_model, need_module, quern
from encoder import Encoder, results, run_embed, tokenizer_of, unit, words
from test_models import FULL, llama_cpp

MINI, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
XLM = "FacebookAI/xlm-roberta-base"

# Settings beyond those of encoder.py, and the class of transformers that saves the model.
VARIANTS = {
    "bert": ({"model_type": "bert"}, "AutoModel"),
    "bert-tanh": ({"model_type": "bert", "hidden_act": "gelu_new"}, "AutoModelForPreTraining"),
    "bert-ranker": ({"model_type": "bert", "num_labels": 1}, "AutoModelForSequenceClassification"),
    "roberta": ({"model_type": "roberta", "layer_norm_eps": 1e-2}, "AutoModelForMaskedLM"),
    "xlm-roberta": ({"model_type": "xlm-roberta"}, "AutoModel"),
    "xlm-roberta-labels": (
        {"model_type": "xlm-roberta", "num_labels": 3},
        "AutoModelForSequenceClassification",
    ),
}
CLASSIFIERS = ["bert-ranker", "xlm-roberta-labels"]
TEXTS, QUERY = [words(n, seed=n) for n in [3, 20, 70]], words(6, seed=9)


@pytest.fixture(scope="module")
def torch():
    module = need_module("torch")
    module.set_num_threads(1)
    with module.no_grad():
        yield module


@pytest.fixture(scope="module")
def tiny(torch, tmp_path_factory):
    """Gives a variant as transformers holds it, its tokenizer, and our conversion."""
    transformers, tokenizers = need_module("transformers"), need_module("tokenizers")

    @functools.cache
    def make(name):
        settings, auto = VARIANTS[name]
        sizes = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.2}
        torch.manual_seed(1)
        config = Encoder(settings["model_type"]).config | sizes | settings
        model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(**config))
        for role, values in model.eval().named_parameters():
            if values.ndim == 1:
                values.normal_(0 if role.endswith("bias") else 1, 0.2)
        folder = tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_of(config["model_type"])))
        tokenizer.save(str(folder / "tokenizer.json"))
        quern("convert", folder, "-o", folder / "model.gguf")

        def run(module, *texts):
            encoded = tokenizer.encode(*texts)
            segments = torch.tensor([encoded.type_ids]) * (config["model_type"] == "bert")
            return module(torch.tensor([encoded.ids]), token_type_ids=segments)[0][0].numpy()

        return model, run, folder / "model.gguf"

    return make


@pytest.mark.parametrize("name", VARIANTS)
def test_tiny_encoders_match_transformers(tiny, name):
    model, run, path = tiny(name)
    reference = run(model.base_model, words(298))
    assert len(reference) == 300
    error = nmse(results(path, [words(298)], "--pooling", "none", "--no-normalize")[0], reference)
    print(f"{name}: NMSE {error:.1e}")
    assert error < 1e-6


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_tiny_classifiers_match_transformers(tiny, name):
    model, run, path = tiny(name)
    reference = np.squeeze([run(model, QUERY, text) for text in TEXTS])
    ours = results(path, TEXTS, "--query", QUERY, "--no-normalize")
    assert np.abs(ours - reference).max() < 1e-3 < reference.std()


def llama_embedding(model, text, scratch):
    """Through llama-debug, since llama-embedding may exit before it has printed everything."""
    flags = "-t 1 -c 256 -b 256 -fa off --no-warmup --embedding --embd-normalize -1 --save-logits"
    llama_cpp(
        "llama-debug", "-m", model, "-p", text, *flags.split(), "--logits-output-dir", scratch
    )
    return np.fromfile(scratch / f"llamacpp-{model.stem}-embeddings.bin", "<f4")


def cosine(a, b):
    assert a.shape == b.shape
    return (unit(a) * unit(b)).sum(-1).min()


@pytest.mark.parametrize("name", VARIANTS)
def test_llama_cpp_runs_our_tiny_files(tiny, name, tmp_path):
    path, text = tiny(name)[2], TEXTS[-1]
    ours = results(path, [text], "--no-normalize", *["--pooling", "rank"] * (name in CLASSIFIERS))
    theirs = llama_embedding(path, text, tmp_path)[: ours.size]
    error = np.abs(theirs - ours.ravel()).max()
    print(f"{name}: within {error:.1e}")
    assert error < 0.01  # its GELU is the approximation, from a table of half floats


@pytest.mark.parametrize("preset", ["Q8_0", "Q4_K_M"])
def test_quantized_files_pass_between_the_programs(tiny, preset, tmp_path):
    path, ours, theirs = tiny("bert")[2], tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    quern("quantize", path, ours, preset, 1)
    llama_cpp("llama-quantize", path, theirs, preset, 1)
    types = [{t.name: t.type for t in gguf_file.read(file)[1]} for file in (ours, theirs)]
    assert types[0] == types[1]
    for file in (ours, theirs):
        assert cosine(results(file, TEXTS)[-1], llama_embedding(file, TEXTS[-1], tmp_path)) > 0.99


# Real models


def english(count):
    """Short and long lines, the last of which is beyond any model's limit."""
    text = need_data("wikitext-2-test.txt").read_text()[:20000]
    sentences = [s.strip() for s in text.replace("\n", " ").split(" . ")][:count]
    odd = ["", "  Naïve CAFÉ, 中文 and [SEP] 😀 ", "What is a quern?"]
    return [*odd, *sentences, " ".join(text.split()[:600])]


def real_folder(repo):
    folder = need_model(repo)
    if (folder / "modules.json").exists():
        need_module("huggingface_hub").hf_hub_download(repo, "1_Pooling/config.json")
    return folder


def converted(folder, scratch, kind="f32"):
    quern("convert", folder, "-o", scratch / "model.gguf", "--type", kind)
    return scratch / "model.gguf"


def test_embeddings_match_sentence_transformers(torch, tmp_path):
    folder, texts = real_folder(MINI), english(12)
    model = need_module("sentence_transformers").SentenceTransformer(str(folder), device="cpu")
    reference = model.encode(texts, batch_size=1)
    for kind in ["f16", "f32"]:
        ours = results(converted(folder, tmp_path, kind), texts, "--truncate")
        print(f"{kind}: 1 - cosine {1 - cosine(ours, reference.astype(float)):.1e}")
        assert cosine(ours, reference) > 0.9999
    assert np.abs(ours - reference).max() < 1e-5
    assert cosine(llama_embedding(tmp_path / "model.gguf", texts[4], tmp_path), ours[4]) > 0.9999

    model.save(str(tmp_path / "saved"), create_model_card=False)  # in this release's own layout
    assert np.array_equal(results(tmp_path / "saved", texts[-2:], "--truncate"), ours[-2:])
    fetched = quern("embed", "-hf", MINI, "-p", texts[2], "-t", 1, env={"HF_HUB_OFFLINE": "1"})
    assert fetched.stdout == run_embed(folder, texts[2:3]).stdout


def test_a_quantized_encoder_loses_no_more_than_in_llama_cpp(tmp_path):
    # Short ones: from 32 rows up, a llama.cpp with BLAS leaves its quantized arithmetic unused.
    folder, texts = real_folder(MINI), [" ".join(t.split()[:15]) for t in english(8)[2:-1]]
    path, exact = converted(folder, tmp_path, "q8_0"), results(folder, texts)
    ours, theirs = (
        1 - (unit(np.array(vectors)) * exact).sum(1).mean()
        for vectors in (results(path, texts), [llama_embedding(path, t, tmp_path) for t in texts])
    )
    print(f"1 - mean cosine: quern {ours:.1e}, llama.cpp {theirs:.1e}")
    assert 0 < ours <= 1.1 * theirs


def test_scores_match_sentence_transformers(torch, tmp_path):
    folder, texts, query = real_folder(MARCO), english(12), "Who is Robert Boulter?"
    model = need_module("sentence_transformers").CrossEncoder(str(folder), device="cpu")
    reference = model.predict([(query, text) for text in texts], batch_size=1)
    for kind, most in [("f16", 0.02), ("f32", 1e-3)]:
        ours = results(converted(folder, tmp_path, kind), texts, "--query", query, "--truncate")
        print(f"{kind}: scores within {np.abs(ours - reference).max():.1e}")
        assert np.abs(ours - reference).max() < most
    assert np.ptp(reference) > 10

    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert np.array_equal(results(tmp_path / "saved", texts[:5], "--query", query), ours[:5])


def test_xlm_roberta_matches_transformers(torch):
    transformers, folder = need_module("transformers"), need_model(XLM)
    text = "Eine Handmühle. 手磨を回す。 Ручная мельница. " + " ".join(english(0)[-1].split()[:220])
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    reference = transformers.AutoModel.from_pretrained(folder)(**inputs)[0][0].numpy()
    error = nmse(results(folder, [text], "--pooling", "none")[0], reference)
    print(f"{len(reference)} positions: NMSE {error:.1e}")
    assert len(reference) >= 300 and error < 1e-6


test_xlm_roberta_matches_transformers.__test__ = FULL
