/* Turns Hugging Face's normalizers and pre-tokenizers into steps. */
#include "tokenizer/fields.h"
#include "tokenizer/vocab.h"

typedef QuernStatus StepLoader(QuernVocab *v, const Gguf *gguf, const json_t *json, TextStep step,
                               QuernError *err);

/* Each loader starts from its row's step. */
typedef struct StepKind {
    const char *type;
    StepLoader *load;
    TextStep step;
} StepKind;

#define LOADER(name)                                                                               \
    static QuernStatus name(QuernVocab *v, __attribute__((unused)) const Gguf *gguf,               \
                            __attribute__((unused)) const json_t *json,                            \
                            __attribute__((unused)) TextStep step, QuernError *err)

LOADER(load_plain) {
    return qn_vocab_add_step(v, step, err);
}

LOADER(load_strip) {
    step.options = (field_flag(json, "strip_left", false) ? STRIP_LEFT : 0) |
                   (field_flag(json, "strip_right", false) ? STRIP_RIGHT : 0);
    return qn_vocab_add_step(v, step, err);
}

LOADER(load_prepend) {
    step.text = field_text(json, "prepend");
    if (text_equal(step.text, TEXT(" ")) || text_equal(step.text, TEXT(SPACE_MARK)))
        v->added_space = SPACE_AFTER_BREAKS;
    return step.text.size ? qn_vocab_add_step(v, step, err) : QUERN_OK;
}

static QuernStatus read_pattern(const json_t *json, TextStep *step, QuernError *err) {
    const json_t *pattern = json_object_get(json, "pattern");
    const json_t *regex = json_object_get(pattern, "Regex");
    const json_t *text = regex ? regex : json_object_get(pattern, "String");
    if (!json_is_string(text)) return FAIL(err, QUERN_ERR_FORMAT, "has no pattern");
    step->text = json_as_text(text);
    step->find = regex ? qn_find_regex : qn_find_text;
    return regex ? qn_regex_compile(&step->regex, step->text, err) : QUERN_OK;
}

LOADER(load_replace) {
    TRY(read_pattern(json, &step, err));
    step.with = field_text(json, "content");
    if (text_equal(step.text, TEXT(" ")) && text_equal(step.with, TEXT(SPACE_MARK)))
        v->space = step.with;
    return qn_vocab_add_step(v, step, err);
}

LOADER(load_charsmap) {
    TRY(qn_key_charsmap(gguf, &step.text, err));
    return step.text.size ? qn_vocab_add_step(v, step, err) : QUERN_OK;
}

LOADER(load_bert_normalizer) {
    const bool lower = field_flag(json, "lowercase", true);
    if (field_flag(json, "clean_text", true))
        ADD_STEP(.run = qn_step_map, .map = qn_map_bert_clean);
    if (field_flag(json, "handle_chinese_chars", true))
        ADD_STEP(.run = qn_step_map, .map = qn_map_pad_chinese);
    if (field_flag(json, "strip_accents", lower)) {
        ADD_STEP(.run = qn_step_form);
        ADD_STEP(.run = qn_step_map, .map = qn_map_bert_accents);
    }
    if (lower) ADD_STEP(.run = qn_step_map, .map = qn_map_lower);
    return QUERN_OK;
}

/* Our own name for what a tokenizer.model asks for. */
LOADER(load_sentencepiece) {
    TRY(load_charsmap(v, gguf, json, step, err));
    if (field_flag(json, "remove_extra_whitespaces", false)) ADD_STEP(.run = qn_step_squeeze);
    if (field_flag(json, "add_dummy_prefix", false)) {
        v->added_space = SPACE_AFTER_BREAKS;
        ADD_STEP(.run = qn_step_prefix, .text = TEXT(" "));
    }
    return qn_vocab_add_step(v, qn_mark_spaces(v, TEXT(SPACE_MARK)), err);
}

LOADER(load_spell_bytes) {
    v->spells_bytes = true;
    return qn_vocab_add_step(v, (TextStep){.run = qn_step_spell_bytes}, err);
}

static const StepKind normalizers[] = {
    {"NFD", load_plain, {.run = qn_step_form}},
    {"NFC", load_plain, {.run = qn_step_form, .options = FORM_COMPOSE}},
    {"NFKD", load_plain, {.run = qn_step_form, .options = FORM_COMPATIBLE}},
    {"NFKC", load_plain, {.run = qn_step_form, .options = FORM_COMPATIBLE | FORM_COMPOSE}},
    {"Lowercase", load_plain, {.run = qn_step_map, .map = qn_map_lower}},
    {"StripAccents", load_plain, {.run = qn_step_map, .map = qn_map_strip_marks}},
    {"Nmt", load_plain, {.run = qn_step_map, .map = qn_map_nmt}},
    {"Strip", load_strip, {.run = qn_step_strip}},
    {"Prepend", load_prepend, {.run = qn_step_prefix}},
    {"Replace", load_replace, {.run = qn_step_replace}},
    {"Precompiled", load_charsmap, {.run = qn_step_charsmap, .options = CHARSMAP_BY_GRAPHEME}},
    {"BertNormalizer", load_bert_normalizer, {0}},
    {"ByteLevel", load_spell_bytes, {0}},
    {"SentencePiece", load_sentencepiece, {.run = qn_step_charsmap}},
    {0},
};

static QuernStatus add_pattern(QuernVocab *v, PatternId id, QuernError *err) {
    TextStep step;
    TRY(qn_pattern_step(&step, id, false, err));
    return qn_vocab_add_step(v, step, err);
}

static QuernStatus read_behavior(const json_t *json, Behavior *behavior, QuernError *err) {
    static const char *const names[] = {"Isolated", "Removed", "MergedWithPrevious",
                                        "MergedWithNext", "Contiguous"};
    const Text name = field_text(json, "behavior");
    for (size_t i = 0; i < COUNT(names); i++) {
        *behavior = i;
        if (!name.size || text_equal(name, text_of(names[i]))) return QUERN_OK;
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "behavior '%.*s': is unknown", SHOWN(name));
}

LOADER(load_split) {
    TRY(read_behavior(json, &step.behavior, err));
    step.options = field_flag(json, "invert", false) ? SPLIT_INVERT : 0;
    const json_t *pattern = json_object_get(json, "pattern");
    const PatternId id = qn_pattern_id(field_text(pattern, "Regex"));
    /* Keeping only the matches is the same as isolating them, if they leave no gaps. */
    const bool gapless = id >= PATTERN_GPT2 && id <= PATTERN_GPT4O;
    if (id && (step.behavior == ISOLATE || (gapless && step.behavior == REMOVE && step.options)))
        return add_pattern(v, id, err);

    /* Gemma splits at spaces just after it has replaced them all. */
    const TextStep *last = &v->steps[v->n_steps - 1];
    if (field_is(pattern, "String", " ") && !step.options && last->run == qn_step_replace &&
        !last->regex && text_equal(last->text, TEXT(" ")) &&
        text_equal(last->with, TEXT(SPACE_MARK)))
        return QUERN_OK;
    TRY(read_pattern(json, &step, err));
    return qn_vocab_add_step(v, step, err);
}

LOADER(load_byte_level) {
    if (field_flag(json, "add_prefix_space", true)) {
        v->added_space = SPACE_FIRST;
        ADD_STEP(.run = qn_step_prefix, .text = TEXT(" "), .options = PREFIX_IF_ABSENT);
    }
    if (field_flag(json, "use_regex", true)) TRY(add_pattern(v, PATTERN_GPT2, err));
    return load_spell_bytes(v, gguf, json, step, err);
}

LOADER(load_metaspace) {
    step.text = field_text(json, "replacement");
    if (!step.text.size) return FAIL(err, QUERN_ERR_FORMAT, "has no replacement");
    TRY(qn_vocab_add_step(v, qn_mark_spaces(v, step.text), err));
    if (field_flag(json, "add_prefix_space", true) && !field_is(json, "prepend_scheme", "never")) {
        const unsigned scope = field_is(json, "prepend_scheme", "first") ? PREFIX_IF_FIRST : 0;
        v->added_space = SPACE_FIRST;
        ADD_STEP(.run = qn_step_prefix, .text = step.text, .options = PREFIX_IF_ABSENT | scope);
    }
    return field_flag(json, "split", true) ? qn_vocab_add_step(v, step, err) : QUERN_OK;
}

LOADER(load_digits) {
    const bool each = field_flag(json, "individual_digits", false);
    return add_pattern(v, each ? PATTERN_NUMBER : PATTERN_NUMBERS, err);
}

LOADER(load_punctuation) {
    TRY(read_behavior(json, &step.behavior, err));
    if (step.behavior == JOIN_ALIKE) step.pattern = PATTERN_PUNCTUATION;
    return qn_vocab_add_step(v, step, err);
}

#define SPLIT_AT(char_test) .run = qn_step_split, .find = qn_find_char, .test = (char_test)

/* The row's step divides what lies between runs of white space. */
LOADER(load_words) {
    ADD_STEP(SPLIT_AT(qn_is_white), .behavior = REMOVE);
    return step.run ? qn_vocab_add_step(v, step, err) : QUERN_OK;
}

LOADER(load_delimiter) {
    step.text = field_text(json, "delimiter");
    return qn_vocab_add_step(v, step, err);
}

static const StepKind pre_tokenizers[] = {
    {"ByteLevel", load_byte_level, {0}},
    {"Split", load_split, {.run = qn_step_split}},
    {"Metaspace",
     load_metaspace,
     {.run = qn_step_split, .find = qn_find_text, .behavior = JOIN_NEXT}},
    {"Digits", load_digits, {0}},
    {"Punctuation", load_punctuation, {SPLIT_AT(qn_is_punctuation_8)}},
    {"WhitespaceSplit", load_words, {0}},
    {"Whitespace", load_words, {SPLIT_AT(qn_is_word), .behavior = JOIN_ALIKE}},
    {"BertPreTokenizer", load_words, {SPLIT_AT(qn_is_punctuation_8)}},
    {"CharDelimiterSplit",
     load_delimiter,
     {.run = qn_step_split, .find = qn_find_text, .behavior = REMOVE}},
    {0},
};

static QuernStatus load_tree(QuernVocab *v, const Gguf *gguf, const json_t *json,
                             const StepKind *kinds, const char *list_name, QuernError *err) {
    if (json_is_absent(json)) return QUERN_OK;
    const Text type = field_text(json, "type");
    if (text_equal(type, TEXT("Sequence"))) {
        const json_t *list = json_object_get(json, list_name);
        if (!json_is_array(list))
            return FAIL(err, QUERN_ERR_FORMAT, "Sequence: has no %s", list_name);
        for (size_t i = 0; i < json_array_size(list); i++)
            TRY(load_tree(v, gguf, json_array_get(list, i), kinds, list_name, err));
        return QUERN_OK;
    }
    for (const StepKind *kind = kinds; kind->type; kind++) {
        if (!text_equal(type, text_of(kind->type))) continue;
        const QuernStatus status = kind->load(v, gguf, json, kind->step, err);
        if (status) qn_error_prefix(err, kind->type);
        return status;
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s '%.*s': is not one that quern has",
                kinds == normalizers ? "normalizer" : "pre-tokenizer", SHOWN(type));
}

QuernStatus qn_load_normalizer(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    const json_t *json = json_object_get(v->pipeline, "normalizer");
    return load_tree(v, gguf, json, normalizers, "normalizers", err);
}

QuernStatus qn_load_pre_tokenizer(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    const json_t *json = json_object_get(v->pipeline, "pre_tokenizer");
    return load_tree(v, gguf, json, pre_tokenizers, "pretokenizers", err);
}
