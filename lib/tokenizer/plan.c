/* Works out from a tokenizer's steps where its text can be cut. A tokenizer that fits none of these
 * shapes gets no rules: it is slower, and no less exact. */
#include "tokenizer/vocab.h"

/* What the steps before the first splitter do around a space. */
typedef struct Front {
    const TextStep *splitter; /* or the end of the steps */
    Text space;               /* what a space has become */
    bool unknown;             /* they might do anything */
    bool alters;              /* they may change the class of a character beyond ASCII */
    bool composes;            /* they may join a character to the marks after it */
    bool needs_word;          /* they treat a space by its neighbours, so cut only after a word */
    bool marks_runs;          /* they turn a run of spaces into SPACE_MARK */
} Front;

static bool is_splitter(const TextStep *step) {
    return step->run == qn_step_split || step->run == qn_step_spell_bytes;
}

static bool is_visible_ascii(Text text) {
    for (size_t i = 0; i < text.size; i++)
        if (!(1 << qn_byte_class(text.data[i]) & VISIBLE)) return false;
    return text.size;
}

static void study_replace(Front *front, const TextStep *step) {
    const bool plain_spaces = text_equal(front->space, TEXT(" "));
    const bool gives_space =
        text_equal(step->with, TEXT(" ")) || text_equal(step->with, TEXT(SPACE_MARK));
    if (!step->regex && plain_spaces && text_equal(step->text, TEXT(" ")) && step->with.size) {
        front->space = step->with;
    } else if (step->regex && text_equal(step->text, TEXT(" {2,}")) && gives_space) {
        front->needs_word = true;
        front->marks_runs |= !text_equal(step->with, TEXT(" "));
    } else if (!step->regex && is_visible_ascii(step->text) && is_visible_ascii(step->with)) {
        front->needs_word = true;
    } else {
        front->unknown = true;
    }
}

/* Tokens that are matched after normalization must neither cross a cut nor look across it. */
static bool stay_in_words(const AddedSet *set, Text space) {
    const AddedToken *tokens = (const AddedToken *)set->tokens.data;
    for (size_t i = 0; i < BUFFER_COUNT(set->tokens, AddedToken); i++) {
        const Text text = tokens[i].text;
        for (size_t at = 1; at < text.size; at++)
            if (text_starts((Text){text.data + at, text.size - at}, space) &&
                1 << qn_byte_class(text.data[at - 1]) & VISIBLE)
                return false;
    }
    return !(set->flags & (ADDED_RSTRIP | ADDED_SINGLE_WORD));
}

static Front study_front(const QuernVocab *v) {
    Front front = {.space = TEXT(" ")};
    const TextStep *step = v->steps + v->first_inner;
    for (; step < v->steps + v->n_steps && !is_splitter(step); step++) {
        if (step->run == qn_step_replace) {
            study_replace(&front, step);
        } else if (step->run == qn_step_form && step->options == FORM_COMPOSE) {
            front.composes = true;
        } else if (step->run == qn_step_form || step->run == qn_step_map) {
            front.alters = true;
            front.composes |= step->options & FORM_COMPOSE;
            front.unknown |= !text_equal(front.space, TEXT(" "));
        } else if (step->run == qn_step_charsmap) {
            front.alters = front.composes = true;
            front.unknown |= !qn_charsmap_keeps_ascii(step->text);
        } else if (step->run == qn_step_added) {
            front.needs_word = true;
            front.unknown |= !stay_in_words(step->added, front.space);
        } else if (step->run != qn_step_prefix) {
            front.needs_word = true;
        }
    }
    front.splitter = step;
    return front;
}

static const Pre *known_splitters(const QuernVocab *v, const TextStep *step) {
    uint8_t patterns[MAX_PRE_PATTERNS] = {0};
    for (size_t n = 0; step < v->steps + v->n_steps; step++) {
        /* Falcon goes on splitting after it has spelled the bytes, but only around digits. */
        if (step->run == qn_step_spell_bytes && n &&
            (step + 1 == v->steps + v->n_steps || patterns[n - 1] == PATTERN_GPT2))
            continue;
        if (!step->pattern || n == MAX_PRE_PATTERNS) return NULL;
        patterns[n++] = step->pattern;
    }
    return qn_pre_splitting(patterns, v->whole);
}

/* Normal forms leave ASCII alone, and these splitters never part letters or a space from them. */
static bool keeps_words(const QuernVocab *v) {
    for (const TextStep *step = v->steps + v->first_inner; step < v->steps + v->n_steps; step++) {
        const bool by_class = step->find == qn_scan_gpt2 || step->find == qn_scan_llama3 ||
                              step->pattern == PATTERN_NUMBER;
        if (step->run != qn_step_form && !(by_class && step->behavior == ISOLATE)) return false;
    }
    return true;
}

static bool splits_before_spaces(const Front *front) {
    const TextStep *step = front->splitter;
    if (step->run != qn_step_split) return false;
    if (step->test == qn_is_white && step->behavior == REMOVE)
        return text_equal(front->space, TEXT(" "));
    return step->find == qn_find_text && !step->options && step->behavior == JOIN_NEXT &&
           text_equal(step->text, front->space) &&
           (!front->marks_runs || text_equal(front->space, TEXT(SPACE_MARK)));
}

/* BERT also sets each punctuation mark apart. */
static bool splits_like_bert(const QuernVocab *v, const Front *front) {
    const TextStep *next = front->splitter + 1;
    return next + 1 == v->steps + v->n_steps && front->splitter->test == qn_is_white &&
           (next->test == qn_is_punctuation || next->test == qn_is_punctuation_8) &&
           next->behavior == ISOLATE && !front->composes && !v->start_flags;
}

/* Merging can reach a token such as <0x0A> only through two parts, which are seldom there. */
static bool is_reachable(const QuernVocab *v, int32_t id) {
    if (v->flags[id] & TOKEN_HIDDEN) return false;
    if (v->model != qn_bpe || v->types[id] == TOKEN_NORMAL) return true;
    const Text text = v->spellings[id];
    const uint8_t *data = (const uint8_t *)text.data;
    if (text.size > MAX_ADDED_SIZE || (v->whole_lines && text_starts(text, TEXT("\n"))))
        return true;
    for (size_t at = 1; at < text.size; at++) {
        const size_t rest = text.size - at;
        if ((read_char(data, at).size == at || model_token(v, text_at(data, at)) != NO_TOKEN) &&
            (read_char(data + at, rest).size == rest ||
             model_token(v, text_at(data + at, rest)) != NO_TOKEN))
            return true;
    }
    return false;
}

static unsigned class_bit(uint8_t byte) {
    return byte < 0x80 ? 1u << qn_byte_class(byte) : NON_ASCII;
}

/* Fills `joined`, and finds the classes that follow each class inside some token. */
static void study_tokens(QuernVocab *v, Text space, unsigned follows[N_BYTE_CLASSES]) {
    unsigned bits[256], after[256] = {0}, after_space = 0, unused = 0;
    for (int byte = 0; byte < 256; byte++) bits[byte] = class_bit(byte);
    for (int32_t id = 0; id < v->n_tokens; id++) {
        if (!is_reachable(v, id)) continue;
        const Text text = v->spellings[id];
        const uint8_t *data = (const uint8_t *)text.data;
        for (size_t at = 1; at < text.size; at++) pair_set_add(&v->joined, data[at - 1], data[at]);
        unsigned *previous = &unused;
        for (size_t at = 0; at < text.size;) {
            const bool is_space = text.data[at] == space.data[0] &&
                                  text_starts(text_at(data + at, text.size - at), space);
            /* The mark in a token stands for a space or for itself. */
            *previous |= bits[data[at]] | (is_space ? SPACE : 0);
            previous = is_space ? &after_space : &after[data[at]];
            at += is_space ? space.size : 1;
        }
    }
    after[' '] |= after_space;
    after[(uint8_t)space.data[space.size - 1]] |= after_space;
    for (int byte = 0; byte < 256; byte++) follows[qn_byte_class(byte)] |= after[byte];
}

static bool spells_everything(const QuernVocab *v) {
    for (int byte = 0; byte < 256; byte++)
        if (v->byte_ids[byte] == NO_TOKEN) return false;
    return v->byte_fallback;
}

/* With no splitter, text can be cut wherever no token could lie across. */
static QuernStatus plan_by_tokens(QuernVocab *v, Front *front, const unsigned *follows,
                                  CutRule *rules, QuernError *err) {
    static const uint16_t groups[] = {LETTER,
                                      DIGIT,
                                      PUNCTUATION,
                                      SPACE,
                                      NEWLINE,
                                      TAB,
                                      ASCII & ~(VISIBLE | SPACE | NEWLINE | TAB),
                                      NON_ASCII};
    if (v->model == qn_wordpiece || v->whole || v->inexact_sums || v->from_bytes ||
        v->word_inner.size || v->word_end.size)
        return QUERN_OK;
    /* Unknown characters join their neighbours, unless a known one comes between. */
    const bool complete = spells_everything(v);
    if (!complete && model_token(v, front->space) == NO_TOKEN) return QUERN_OK;
    front->needs_word |= !complete || front->composes;
    for (size_t i = 0; i < COUNT(groups); i++) {
        unsigned joins = groups[i] == NON_ASCII ? NON_ASCII : 0;
        for (int c = 0; c < N_BYTE_CLASSES; c++)
            if (groups[i] >> c & 1) joins |= follows[c];
        /* Runs of newlines may be looked up whole. */
        if (groups[i] == NEWLINE && v->whole_lines) joins |= NEWLINE;
        rules[i] = (CutRule){groups[i], ANY & ~joins, ANY};
    }
    if (v->whole_lines) pair_set_add(&v->joined, '\n', '\n');
    return complete ? qn_vocab_add_step(v, (TextStep){.run = qn_step_unjoined}, err) : QUERN_OK;
}

QuernStatus qn_plan_cuts(QuernVocab *v, QuernError *err) {
    CutRule rules[MAX_CUT_RULES] = {{0}};
    unsigned follows[N_BYTE_CLASSES] = {0};
    Front front = study_front(v);
    const TextStep *end = v->steps + v->n_steps;
    const bool unsplit = front.splitter == end ||
                         (front.splitter + 1 == end && front.splitter->pattern == PATTERN_LINES);
    if (unsplit || v->model == qn_unigram) study_tokens(v, front.space, follows);

    v->pre = known_splitters(v, front.splitter);
    if (v->pre) {
        memcpy(rules, v->pre->cuts, sizeof(rules));
        front.unknown |= !text_equal(front.space, TEXT(" ")) || front.marks_runs;
        front.needs_word |= front.alters;
    } else if (unsplit) {
        TRY(plan_by_tokens(v, &front, follows, rules, err));
        front.unknown |= front.marks_runs && !text_equal(front.space, TEXT(SPACE_MARK));
        front.needs_word |= front.alters;
    } else if (splits_before_spaces(&front)) {
        rules[0] = (CutRule){ANY, SPACE, ANY};
        if (splits_like_bert(v, &front)) {
            rules[1] = (CutRule){ANY, TAB | NEWLINE | PUNCTUATION, ANY};
            rules[2] = (CutRule){TAB | NEWLINE | PUNCTUATION, ASCII, ANY};
        }
    }
    for (int i = 0; i < MAX_CUT_RULES && (front.needs_word || front.unknown); i++) {
        rules[i].left &= front.unknown ? 0 : VISIBLE;
        rules[i].right &= SPACE;
    }
    qn_cuts_init(&v->cuts, rules);
    v->keeps_words = keeps_words(v);
    return QUERN_OK;
}
