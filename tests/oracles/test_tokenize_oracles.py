"""Ids against Hugging Face tokenizers, llama.cpp and SentencePiece."""

import base64
import json
import random
import re
import subprocess
import unicodedata

import pytest
from conftest import ROOT, need_data, need_model, need_module, need_program, quern
from vocab_files import (
    BYTE_CHARS,
    SPECIALS,
    added,
    assert_same_ids,
    byte_level,
    chunks_of,
    ids_of,
    mixed_texts,
    overlaps_of,
    records_of,
    save_json,
    tokenize,
    vocab_gguf,
)

VOCABS = "bert-bge deepseek-coder falcon gpt-2 llama-spm phi-3 starcoder".split()
REAL = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "google-bert/bert-base-multilingual-cased",
    "sentence-transformers/all-MiniLM-L6-v2",
]
FAULTS = ["x\0y", "a\r\nb", "C:\\new\\table", "a</s><td>b", "e\u0301 ¾", "if a != b , 'x'"]
TEXTS = FAULTS + mixed_texts(1, 1500)
TRAINING = mixed_texts(2, 3000, extra=[])


def vocab_path(name):
    return need_data(f"vocab/ggml-vocab-{name}.gguf")


def real_json(repo):
    return need_model(repo, weights=False) / "tokenizer.json"


def hugging_face(path):
    oracle = need_module("tokenizers").Tokenizer.from_file(str(path))
    oracle.no_padding()
    oracle.no_truncation()
    return oracle


def llama_cpp(model, text, tmp_path, *args):
    (tmp_path / "text").write_bytes(text.encode())
    command = [need_program("llama-tokenize"), "-m", model, "--ids", "--no-escape", *args]
    done = subprocess.run([*command, "-f", tmp_path / "text"], capture_output=True, check=True)
    return json.loads(done.stdout)


def check_with_hugging_face(model, path, texts=TEXTS):
    oracle = hugging_face(path)
    for args in ([], ["--no-parse-special"]):
        oracle.encode_special_tokens = bool(args)
        for text, ours in zip(texts, records_of(model, texts, *args), strict=True):
            assert ours == oracle.encode(text).ids, ascii(text)
    return oracle


def check_with_llama_cpp(model, tmp_path, text, *args):
    assert_same_ids(ids_of(model, text, *args), llama_cpp(model, text, tmp_path, *args))


@pytest.mark.parametrize("name", VOCABS)
def test_published_vectors(name):
    path = vocab_path(name)
    texts = (
        path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    )
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    expected = [[int(id) for id in line.split()] for line in lines]
    assert records_of(path, texts, "--no-bos", "--no-parse-special") == expected


@pytest.mark.parametrize("name", VOCABS)
def test_gguf_like_llama_cpp(name, tmp_path):
    path, text = vocab_path(name), "".join(TEXTS)
    if name == "bert-bge" and llama_cpp(path, "e\u0301", tmp_path) != llama_cpp(
        path, "e", tmp_path
    ):
        text = "".join(c for c in text if not combines(c))  # older releases keep lone marks
    for args in ([], ["--no-parse-special"]):
        check_with_llama_cpp(path, tmp_path, text, *args)


@pytest.mark.parametrize("repo", REAL)
def test_real_tokenizers(repo):
    path = real_json(repo)
    english = need_data("wikitext-2-test.txt").read_text()[:60000]
    check_with_hugging_face(path, path, [*TEXTS, english])


def check_chunks(path, text):
    oracle = hugging_face(path)
    for limit, overlap in [(24, 0), (100, 20), (512, 0)]:
        chunks = chunks_of(path, text, limit, overlap)
        alone = oracle.encode_batch([chunk["text"] for chunk in chunks])
        assert [chunk["n_tokens"] for chunk in chunks] == [*map(len, alone)]
        assert sum(map(len, alone)) > 0.6 * limit * (len(chunks) - 1)
        repeated = oracle.encode_batch(overlaps_of(chunks), add_special_tokens=False)
        assert max(map(len, repeated)) <= overlap


@pytest.mark.parametrize("repo", [REAL[0], REAL[4], REAL[6]])  # BPE, Unigram and WordPiece
def test_chunks(repo):
    english = need_data("wikitext-2-test.txt").read_text()[:20000]
    check_chunks(real_json(repo), english + "".join(TEXTS[:600]) + "a" * 3000 + " " * 3000 + "b")


def test_chunks_without_a_splitter(unsplit, over_characters, tmp_path):
    for tokenizer in unsplit, over_characters:
        check_chunks(save_json(tmp_path / "tokenizer.json", tokenizer), "".join(TEXTS[:600]))


@pytest.mark.parametrize("repo", REAL[:2])
def test_converted_models(repo, tmp_path):
    folder, model = need_model(repo), tmp_path / "model.gguf"
    quern("convert", folder, "-o", model)
    check_with_hugging_face(model, folder / "tokenizer.json")
    assert records_of(folder, TEXTS) == records_of(model, TEXTS)
    # Where a byte has no token, only Hugging Face merges across the gap.
    text = re.sub("[\0-\x08\x0e-\x1f]", "", "".join(TEXTS))
    check_with_llama_cpp(model, tmp_path, text)
    model.unlink()


def combines(char):
    return unicodedata.category(char)[0] == "M" or "JUNGSEONG" in unicodedata.name(char, "")


def test_offsets_like_hugging_face():
    path = real_json(REAL[-1])
    # Where characters combine, each token of ours gets the range of them all.
    texts = [t for t in mixed_texts(3, 600) if not any(map(combines, t))]
    oracle = hugging_face(path)
    for text, ours in zip(texts, records_of(path, texts, "--offsets", "--no-bos"), strict=True):
        theirs = oracle.encode(text, add_special_tokens=False).offsets
        spans = [text.encode()[t["start"] : t["end"]].decode() for t in ours]
        assert spans == [text[start:end] for start, end in theirs], ascii(text)


def train(kind, pre_tokenizer=None, normalizer=None, size=900, **options):
    """Trains with the given steps, as a dict in the form of tokenizer.json."""
    hf = need_module("tokenizers")
    empty = json.loads(hf.Tokenizer(getattr(hf.models, kind)()).to_str())
    tokenizer = hf.Tokenizer.from_str(
        json.dumps(empty | {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer})
    )
    trainer = getattr(hf.trainers, {"BPE": "Bpe"}.get(kind, kind) + "Trainer")(
        vocab_size=size, show_progress=False, special_tokens=["<unk>", "<s>", "</s>"], **options
    )
    tokenizer.train_from_iterator(TRAINING, trainer)
    return json.loads(tokenizer.to_str())


@pytest.fixture(scope="module")
def unsplit():
    """A byte-level vocabulary trained with no splitter, so that any wrong split shows."""
    alphabet = list(BYTE_CHARS.values())
    return train("BPE", byte_level(use_regex=False), size=3000, initial_alphabet=alphabet)


@pytest.fixture(scope="module")
def over_characters():
    marks = replace("String", " ", "▁")
    result = train("BPE", normalizer=marks, size=2500, limit_alphabet=150)
    vocab = result["model"]["vocab"]
    vocab |= {f"<0x{b:02X}>": len(vocab) + b for b in range(256)}
    result["model"] |= {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    return result


def pre_names():
    source = (ROOT / "lib/tokenizer/patterns.c").read_text()
    rows = re.findall(r'\{((?:"[^"]+"\s*)+),\s*\{PATTERN', source[source.index("qn_pres[]") :])
    return sorted({name for row in rows for name in row.replace('"', " ").split()})


@pytest.mark.parametrize("pre", pre_names())
def test_every_splitter_name(pre, unsplit, over_characters, tmp_path):
    by_character = pre in ("gemma4", "granite-embed-multi-311m", "sarvam-moe")
    model = (over_characters if by_character else unsplit)["model"]
    tokens = [*model["vocab"], "<mask>", "<td>", "td><", "<|end|>"]
    path = vocab_gguf(
        tmp_path / "v.gguf",
        "gpt2",
        pre=pre,
        tokens=tokens,
        token_type=[2, 3, 3] + [1] * (len(tokens) - 7) + [3, 4, 4, 1],
        merges=[" ".join(pair) for pair in model["merges"][:-200]],
        bos_token_id=1,
    )
    text = "".join(TEXTS[:700])
    try:
        check_with_llama_cpp(path, tmp_path, text)
    except subprocess.CalledProcessError as error:
        # A packaged llama.cpp may not know the newest names yet.
        assert b"unknown pre-tokenizer" in error.stderr
        assert pre not in "gpt-2 llama-bpe qwen2 smollm falcon deepseek-v3 tekken gpt-4o".split()
        assert ids_of(path, text)


@pytest.mark.parametrize("squeeze", [False, True])
def test_unigram_gguf_like_llama_cpp(squeeze, tmp_path):
    t5 = json.loads(real_json("google-t5/t5-small").read_text())
    tokens, scores = zip(*t5["model"]["vocab"], strict=True)
    path = vocab_gguf(
        tmp_path / "v.gguf",
        "t5",
        tokens=list(tokens),
        scores=[float(score) for score in scores],
        token_type=[3, 3, 2] + [1] * (len(tokens) - 3),
        precompiled_charsmap=(
            "u8",
            list(base64.b64decode(t5["normalizer"]["precompiled_charsmap"])),
        ),
        add_space_prefix=True,
        remove_extra_whitespaces=squeeze,
    )
    check_with_llama_cpp(path, tmp_path, "".join(TEXTS), "--no-bos")


def kind(name, **fields):
    return {"type": name, **fields}


def replace(how, pattern, content):
    return kind("Replace", pattern={how: pattern}, content=content)


def split(pattern, behavior="Isolated", invert=False, how="Regex"):
    return kind("Split", pattern={how: pattern}, behavior=behavior, invert=invert)


def metaspace(scheme, split):
    return kind("Metaspace", replacement="▁", prepend_scheme=scheme, split=split)


def steps(normalizers=(), splitters=()):
    return {
        "normalizer": kind("Sequence", normalizers=list(normalizers)),
        "pre_tokenizer": kind("Sequence", pretokenizers=list(splitters)),
    }


def check_variant(base, tmp_path, texts=TEXTS[:500], long=False, **changes):
    path = save_json(tmp_path / "tokenizer.json", base | changes)
    oracle = check_with_hugging_face(path, path, texts)
    if long:  # more than one part
        text = "".join(TEXTS) * 8
        assert len(text.encode()) > 1 << 18
        assert_same_ids(ids_of(path, text, "--no-parse-special"), oracle.encode(text).ids)


CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
QWEN2 = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{BLANKS}"
GPT4O = (
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{BLANKS}"
)
KIMI = r"[\p{Han}]+|" + GPT4O.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("/]", "]")
BEHAVIORS = ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
SPLITTERS = {
    "qwen2": [split(QWEN2)],
    "llama3": [split(QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))],
    "gpt-4o": [split(GPT4O, "Removed", invert=True)],
    "kimi-k2": [split(KIMI)],
    "bloom": [split(r" ?[^(\s|[.,!?…。，、।۔،])]+")],
    "repeated count": [split(r"\p{N}{1,2}+|[a-z]{,3}")],
    "empty matches": [split(r"(?=(\d{3})+(?!\d))")],
    "words": [split(r"\b\w{2}|\p{Han}+|\h\u0041")],
    "line ends": [split(r"\s+$"), split(r"^\S")],
    "counting": [split(r"[\s\S]{1,7}")],
    "digits": [kind("Digits", individual_digits=False)],
    "whitespace": [kind("Whitespace")],
    "delimiter": [kind("CharDelimiterSplit", delimiter="e")],
    "punctuation": [kind("Punctuation", behavior="MergedWithPrevious")],
    **{f"{b} {i}": [split(r"[ e.]", b, i)] for b in BEHAVIORS for i in (False, True)},
}


@pytest.mark.parametrize("name", SPLITTERS)
def test_splitters(name, unsplit, tmp_path):
    changes = steps([], [*SPLITTERS[name], byte_level(use_regex=False)])
    check_variant(unsplit, tmp_path, long=name in ("bloom", "counting", "gpt-4o"), **changes)


def strip(left, right):
    return kind("Strip", strip_left=left, strip_right=right)


BERT = kind("BertNormalizer", clean_text=True, handle_chinese_chars=True, lowercase=True)
NORMALIZERS = {
    **{name: [kind(name)] for name in "NFC NFD NFKC NFKD Lowercase StripAccents Nmt".split()},
    "bert": [BERT],
    "strip": [strip(True, True)],
    "replace": [replace("String", "``", '"'), replace("Regex", " {2,}", " ")],
    "replace anything": [replace("Regex", r"\s+", "_")],
    "prepend": [kind("Prepend", prepend="\t")],
}


@pytest.mark.parametrize("name", NORMALIZERS)
def test_normalizers(name, unsplit, tmp_path):
    check_variant(unsplit, tmp_path, **steps(NORMALIZERS[name], [byte_level()]))


@pytest.mark.parametrize("name", ["NFC", "NFKC", "StripAccents", "bert"])
def test_every_character(name, unsplit, tmp_path):
    """Hugging Face's tables are of several ages."""
    plain = ("Cn", "Cs", "Co", "Lo", "So")
    chars = [chr(code) for code in range(0x20000)]
    chars = [
        c for c in chars if unicodedata.category(c) not in plain or unicodedata.decomposition(c)
    ]
    if unicodedata.unidata_version != "14.0.0":
        chars = [c for c in chars if unicodedata.ucd_3_2_0.category(c) != "Cn"]
    texts = [f"a\u0345{c}\u0334 {unicodedata.normalize('NFD', c)}s" for c in chars]
    splitters = [kind("BertPreTokenizer")] * (name == "bert") + [byte_level(add_prefix_space=True)]
    path = save_json(tmp_path / "t.json", unsplit | steps(NORMALIZERS[name], splitters))
    for text, ours, theirs in zip(
        texts, records_of(path, texts), hugging_face(path).encode_batch(texts), strict=True
    ):
        assert ours == theirs.ids, ascii(text)


def test_steps_after_byte_spelling(unsplit, tmp_path):
    """As in Falcon, where some bytes are spelled with characters that count as digits."""
    splitters = [
        kind("Punctuation", behavior="Contiguous"),
        byte_level(),
        kind("Digits", individual_digits=False),
        split("[0-9][0-9][0-9]"),
    ]
    check_variant(unsplit, tmp_path, **steps([], splitters))


MARKS = replace("String", " ", "▁")
SPM_STYLES = {
    "legacy": steps([kind("Prepend", prepend="▁"), MARKS]),
    "gemma": steps([MARKS], [split(" ", "MergedWithPrevious", how="String")]),
    "first": steps([], [metaspace("first", False)]),
    "always": steps([], [metaspace("always", False)]),
    "never": steps([], [metaspace("never", True)]),
    "stripped": steps([strip(True, False), kind("NFKC")], [metaspace("first", True)]),
    "squeezed": steps(
        [strip(False, True), replace("Regex", " {2,}", "▁")], [metaspace("always", True)]
    ),
}


@pytest.mark.parametrize("name", SPM_STYLES)
def test_byte_fallback(name, over_characters, tmp_path):
    check_variant(over_characters, tmp_path, long=name == "legacy", **SPM_STYLES[name])


@pytest.mark.parametrize("style", ["legacy", "first"])
def test_byte_fallback_with_word_tokens(style, tmp_path):
    """As in Llama 2, where no token crosses into the next word and text is cut into words."""
    base = train("BPE", metaspace("always", True), size=1200, limit_alphabet=150)
    vocab = base["model"]["vocab"]
    vocab |= {f"<0x{b:02X}>": len(vocab) + b for b in range(256)}
    base["model"] |= {"byte_fallback": True, "unk_token": "<unk>"}
    check_variant(base, tmp_path, TEXTS, long=True, **SPM_STYLES[style])


@pytest.mark.parametrize(
    "options",
    [
        {"byte_fallback": False},
        {"byte_fallback": False, "fuse_unk": False},
        {"byte_fallback": False, "unk_token": None},
        {"ignore_merges": True},
    ],
)
def test_bpe_options(options, over_characters, tmp_path):
    model = over_characters["model"]
    model = model | {"merges": model["merges"][:-500]} | options
    check_variant(over_characters, tmp_path, model=model, **SPM_STYLES["never"])


def test_bpe_with_word_marks(tmp_path):
    marks = {"end_of_word_suffix": "</w>", "continuing_subword_prefix": "##"}
    check_variant(train("BPE", kind("Whitespace"), size=2000, **marks), tmp_path)


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("style", ["squeezed", "first"])
def test_unigram(style, fallback, over_characters, tmp_path):
    rng = random.Random(4)
    vocab = [[token, -rng.randrange(8, 80) / 7] for token in over_characters["model"]["vocab"]]
    model = kind("Unigram", vocab=vocab, unk_id=0, byte_fallback=fallback)
    check_variant(over_characters, tmp_path, model=model, **SPM_STYLES[style])


@pytest.mark.parametrize("normalizer", [[], [kind("Lowercase")], [kind("Prepend", prepend=" ")]])
@pytest.mark.parametrize("seed", range(3))
def test_added_tokens(seed, normalizer, unsplit, tmp_path):
    rng = random.Random(seed)
    contents = [*SPECIALS, "The", "world", "ello w", "é", "42", "td>"]
    flags = ["lstrip", "normalized", "special"] + ["rstrip", "single_word"] * (seed > 0)
    tokens = [added(text, **{flag: rng.random() < 0.4 for flag in flags}) for text in contents]
    changes = steps(normalizer, [byte_level(add_prefix_space=seed == 1)])
    check_variant(unsplit, tmp_path, TEXTS, long=seed == 2, added_tokens=tokens, **changes)


def test_post_processors(unsplit, tmp_path):
    def special(name):
        return {"SpecialToken": {"id": name, "type_id": 0}}

    single = [special("a"), {"Sequence": {"id": "A", "type_id": 0}}, special("b"), special("a")]
    tokens = {
        "a": {"id": "a", "ids": [1, 9], "tokens": ["x", "y"]},
        "b": {"id": "b", "ids": [2], "tokens": ["z"]},
    }
    template = kind("TemplateProcessing", single=single, pair=single, special_tokens=tokens)
    bert = kind("BertProcessing", cls=["<s>", 1], sep=["</s>", 2])
    for processor in (bert, kind("Sequence", processors=[byte_level(), template])):
        check_variant(unsplit, tmp_path, ["", "a b"], post_processor=processor)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_tokenizer_model(model_type, normalize, tmp_path):
    spm = need_module("sentencepiece")
    with open(tmp_path / "tokenizer.model", "wb") as file:
        spm.SentencePieceTrainer.train(
            sentence_iterator=iter(TRAINING),
            model_writer=file,
            model_type=model_type,
            vocab_size=800,
            hard_vocab_limit=False,
            character_coverage=0.98,
            byte_fallback=not normalize,
            normalization_rule_name="nmt_nfkc" if normalize else "identity",
            remove_extra_whitespaces=normalize,
            user_defined_symbols=["<td>"],
            num_threads=1,
            minloglevel=2,
        )
    oracle = spm.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    # With spaces squeezed, SentencePiece also drops a literal mark that ends the text.
    texts = [text for text in TEXTS if not (normalize and "▁" in text)]
    records = records_of(tmp_path, texts, "--no-bos", "--no-parse-special")
    for text, ours in zip(texts, records, strict=True):
        theirs = oracle.encode(text)
        if ours != theirs:  # it sums in single precision, which breaks ties its own way
            assert model_type == "unigram", ascii(text)
            assert oracle.decode(ours) == oracle.decode(theirs)
            scores = [sum(map(oracle.get_score, ids)) for ids in (ours, theirs)]
            assert scores[0] == pytest.approx(scores[1], rel=1e-6), ascii(text)


def test_tokens_added_beside_a_tokenizer_model(tmp_path):
    spm = need_module("sentencepiece")
    with open(tmp_path / "tokenizer.model", "wb") as file:
        settings = {
            "vocab_size": 2000,
            "hard_vocab_limit": False,
            "num_threads": 1,
            "minloglevel": 2,
        }
        spm.SentencePieceTrainer.train(
            sentence_iterator=iter(TRAINING), model_writer=file, **settings
        )
    n = spm.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model")).vocab_size()
    described = {
        2: {"content": "</s>", "special": True},
        n + 1: {"content": "<|end|>", "special": True, "rstrip": True},
    }
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<plain>": n, "<|end|>": n + 1}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": described}))
    texts = ["<plain><|end|>  </s>", "<plain>", "<|end|>"]
    assert records_of(tmp_path, texts, "--no-bos") == [[n, n + 1, 2], [n], [n + 1]]
    _, plain, literal = records_of(tmp_path, texts, "--no-bos", "--no-parse-special")
    assert plain == [n] and n + 1 not in literal


RUNS = ["a", "7", ".", " ", "\n"]


@pytest.mark.parametrize("repo", [REAL[0], REAL[1], REAL[4], REAL[6]])
def test_long_runs_like_hugging_face(repo):
    """test_tokenize.py has the megabyte runs; the oracle takes too long over those."""
    path = real_json(repo)
    texts = [char * 30001 + end for char in RUNS for end in ("", "x")]
    oracle = hugging_face(path)
    for text, ours in zip(texts, records_of(path, texts), strict=True):
        assert_same_ids(ours, oracle.encode(text).ids)


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_any_bytes_come_back(name):
    rng = random.Random(5)
    data = b" a\xe2\x82 \xf6\x94\x85\x94\xc0\xaf a</s>b <s> if a != b , 'x'" + rng.randbytes(50000)
    ids = tokenize(vocab_path(name), "--ids", stdin=data)
    assert tokenize(vocab_path(name), "--decode", stdin=ids) == data
