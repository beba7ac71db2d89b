/* Builds the tokenizer that llama.cpp makes of a file's standard keys. */
#include <strings.h>

#include "tokenizer/vocab.h"

static TokenList one_if(bool wanted, int32_t id) {
    return (TokenList){{id}, wanted && id != NO_TOKEN};
}

static void read_affixes(QuernVocab *v, const Gguf *gguf, bool add_bos, bool add_eos) {
    v->before = one_if(qn_key_flag(gguf, GGML_KEY("add_bos_token"), add_bos), v->bos);
    v->after = one_if(qn_key_flag(gguf, GGML_KEY("add_eos_token"), add_eos), v->eos);
}

static QuernStatus load_spm(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    v->byte_fallback = true;
    read_affixes(v, gguf, true, false);
    if (qn_key_flag(gguf, GGML_KEY("add_space_prefix"), true)) {
        v->added_space = SPACE_AFTER_BREAKS;
        ADD_STEP(.run = qn_step_prefix, .text = TEXT(" "));
    }
    TRY(qn_vocab_add_step(v, qn_mark_spaces(v, TEXT(SPACE_MARK)), err));
    return qn_vocab_index(v, err);
}

static QuernStatus load_named_bpe(QuernVocab *v, const Gguf *gguf, Text name, QuernError *err) {
    const Pre *pre = qn_pre_named(name.size ? name : TEXT("default"));
    if (!pre) {
        qn_error_set(err, QUERN_ERR_UNSUPPORTED,
                     "splitter '%.*s' (%s): is not one that quern knows", (int)MIN(name.size, 80),
                     name.data, GGML_KEY("pre"));
        qn_error_hint(err, "use the model's tokenizer.json, or convert it with quern-convert");
        return QUERN_ERR_UNSUPPORTED;
    }
    v->whole = pre->flags & PRE_WHOLE;
    v->whole_lines = pre->flags & PRE_WHOLE_LINES;
    v->byte_fallback = pre->flags & PRE_CHARS;
    v->from_bytes = v->spells_bytes = !v->byte_fallback;
    v->unknown = NO_TOKEN; /* what has no token vanishes */
    read_affixes(v, gguf, pre->flags & PRE_BOS, false);
    if (v->whole_lines) v->before = one_if(true, v->bos);
    if (v->byte_fallback) TRY(qn_vocab_add_step(v, qn_mark_spaces(v, TEXT(SPACE_MARK)), err));
    for (int i = 0; i < MAX_PRE_PATTERNS && pre->patterns[i]; i++) {
        TextStep step;
        TRY(qn_pattern_step(&step, pre->patterns[i], true, err));
        TRY(qn_vocab_add_step(v, step, err));
    }
    TRY(qn_vocab_index(v, err));
    return qn_merges_load(v, gguf, false, err);
}

static QuernStatus load_bpe(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    return load_named_bpe(v, gguf, qn_key_text(gguf, GGML_KEY("pre")), err);
}

static QuernStatus load_gemma4(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    return load_named_bpe(v, gguf, TEXT("gemma4"), err);
}

static QuernStatus load_wordpiece(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    v->word_start = v->space = TEXT(SPACE_MARK);
    v->added_space = SPACE_FIRST;
    v->max_word_chars = SIZE_MAX;
    v->before = one_if(true, v->bos);
    const int32_t separator = qn_vocab_key_id(v, gguf, GGML_KEY("separator_token_id"), 102);
    v->after = one_if(true, qn_vocab_key_id(v, gguf, GGML_KEY("seperator_token_id"), separator));
    const bool lower = qn_key_flag(gguf, GGML_KEY("normalizer.lowercase"), true);
    if (qn_key_flag(gguf, GGML_KEY("normalizer.strip_accents"), lower))
        ADD_STEP(.run = qn_step_map, .map = qn_map_ggml_accents);
    ADD_STEP(.run = qn_step_map, .map = qn_map_ggml_clean);
    if (lower) ADD_STEP(.run = qn_step_map, .map = qn_map_ggml_lower);
    ADD_STEP(.run = qn_step_map, .map = qn_map_pad_chinese);
    ADD_STEP(.run = qn_step_split, .find = qn_find_char, .test = qn_is_white, .behavior = REMOVE);
    ADD_STEP(.run = qn_step_split, .find = qn_find_char, .test = qn_is_punctuation);
    return qn_vocab_index(v, err);
}

static QuernStatus load_unigram(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    v->fuse_unknown = true;
    read_affixes(v, gguf, false, true);
    Text charsmap;
    TRY(qn_key_charsmap(gguf, &charsmap, err));
    if (charsmap.size) ADD_STEP(.run = qn_step_charsmap, .text = charsmap);
    const bool squeeze = qn_key_flag(gguf, GGML_KEY("remove_extra_whitespaces"), false);
    if (squeeze) ADD_STEP(.run = qn_step_squeeze);
    if (squeeze || qn_key_flag(gguf, GGML_KEY("add_space_prefix"), false)) {
        v->added_space = SPACE_FIRST;
        ADD_STEP(.run = qn_step_prefix, .text = TEXT(" "), .options = PREFIX_UNLESS_BLANK);
    }
    TRY(qn_vocab_add_step(v, qn_mark_spaces(v, TEXT(SPACE_MARK)), err));
    for (int32_t id = 0; id < v->n_tokens; id++) {
        const TokenType type = v->types[id];
        if (type == TOKEN_USER) v->scores[id] = 0;
        if (type != TOKEN_NORMAL && type != TOKEN_USER && type != TOKEN_UNUSED)
            v->flags[id] |= TOKEN_HIDDEN;
    }
    return qn_vocab_index(v, err);
}

static QuernStatus load_rwkv(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    read_affixes(v, gguf, false, false);
    return qn_rwkv_load(v, err);
}

static const struct {
    const char *name;
    ModelRun *model;
    QuernStatus (*load)(QuernVocab *v, const Gguf *gguf, QuernError *err);
    int32_t bos, eos, unknown;
} kinds[] = {
    {"llama", qn_bpe, load_spm, 1, 2, 0},
    {"gpt2", qn_bpe, load_bpe, 11, 11, NO_TOKEN},
    {"gemma4", qn_bpe, load_gemma4, NO_TOKEN, NO_TOKEN, NO_TOKEN},
    {"bert", qn_wordpiece, load_wordpiece, 101, NO_TOKEN, 100},
    {"t5", qn_unigram, load_unigram, NO_TOKEN, 1, 2},
    {"rwkv", qn_rwkv, load_rwkv, NO_TOKEN, NO_TOKEN, NO_TOKEN},
};

static bool key_mentions(const Gguf *gguf, const char *key, const char *word) {
    const Text text = qn_key_text(gguf, key);
    const size_t size = strlen(word);
    for (size_t at = 0; at + size <= text.size; at++)
        if (!strncasecmp(text.data + at, word, size)) return true;
    return false;
}

/* GGUF cannot say which tokens take the white space beside them, so llama.cpp goes by names. */
static QuernStatus add_tokens(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    const bool jina = key_mentions(gguf, GGML_KEY("pre"), "jina-v2-") ||
                      key_mentions(gguf, "general.architecture", "nomic-bert-moe") ||
                      key_mentions(gguf, "general.architecture", "jina-bert-v3");
    const bool phi3 = !jina && (key_mentions(gguf, "general.name", "phi-3") ||
                                key_mentions(gguf, "general.name", "phi3"));
    const bool modern_bert = !jina && !phi3 && key_mentions(gguf, "general.name", "modern-bert");
    v->added.by_length = true;
    for (int32_t id = 0; id < v->n_tokens; id++) {
        const TokenType type = v->types[id];
        if (type != TOKEN_USER && type != TOKEN_CONTROL && type != TOKEN_UNKNOWN) continue;
        const Text text = v->spellings[id];
        unsigned flags = type == TOKEN_USER ? 0 : ADDED_SPECIAL;
        if ((jina && text_equal(text, TEXT("<mask>"))) ||
            (modern_bert && text_equal(text, TEXT("[MASK]"))))
            flags |= ADDED_LSTRIP;
        if (phi3 && !text_equal(text, TEXT("<unk>")) && !text_equal(text, TEXT("<s>")) &&
            !text_equal(text, TEXT("<|endoftext|>")))
            flags |= ADDED_RSTRIP;
        v->flags[id] |= TOKEN_BREAKS;
        TRY(qn_added_add(&v->added, text, id, flags, err));
    }
    return QUERN_OK;
}

QuernStatus qn_load_ggml(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    const Text name = qn_key_text(gguf, GGML_KEY("model"));
    for (size_t i = 0; i < COUNT(kinds); i++) {
        if (!text_equal(name, text_of(kinds[i].name))) continue;
        v->model = kinds[i].model;
        v->bos = qn_vocab_key_id(v, gguf, GGML_KEY("bos_token_id"), kinds[i].bos);
        v->eos = qn_vocab_key_id(v, gguf, GGML_KEY("eos_token_id"), kinds[i].eos);
        v->unknown = qn_vocab_key_id(v, gguf, GGML_KEY("unknown_token_id"), kinds[i].unknown);
        ADD_STEP(.run = qn_step_added, .added = &v->added);
        ADD_STEP(.run = qn_step_units);
        TRY(kinds[i].load(v, gguf, err));
        qn_mark_stops(v, gguf, true);
        return add_tokens(v, gguf, err);
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED,
                "tokenizer '%.*s': is not one of llama, gpt2, gemma4, bert, t5 and rwkv",
                (int)MIN(name.size, 80), name.data);
}
