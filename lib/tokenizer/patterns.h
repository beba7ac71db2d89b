/* The splitter patterns that we know by sight, and llama.cpp's names for lists of them. */
#pragma once

#include "tokenizer/cuts.h"
#include "tokenizer/steps.h"

typedef enum PatternId {
    PATTERN_NONE,
    PATTERN_GPT2,
    PATTERN_LLAMA3,
    PATTERN_QWEN2,
    PATTERN_QWEN35,
    PATTERN_TEKKEN,
    PATTERN_GPT4O,
    PATTERN_NUMBER,
    PATTERN_NUMBERS,
    PATTERN_UP_TO_3_NUMBERS,
    PATTERN_3_DIGITS,
    PATTERN_PUNCTUATION,
    PATTERN_DEFAULT_PUNCTUATION,
    PATTERN_FALCON_PUNCTUATION,
    PATTERN_NEWLINE,
    PATTERN_LINES,
    PATTERN_CJK,
    PATTERN_CODER_LETTERS,
    PATTERN_CODER_PUNCTUATION,
    PATTERN_LLM_LETTERS,
    PATTERN_LLM_PUNCTUATION,
    PATTERN_TRAILING_WHITE,
    PATTERN_V3_CJK,
    PATTERN_V3,
    PATTERN_KIMI,
    N_PATTERNS
} PatternId;

typedef struct Pattern {
    const char *spelling; /* as tokenizer.json has it */
    const char *ggml;     /* what llama.cpp runs for it, if that differs */
    TextStep fast;        /* if it has a finder, it does the same without PCRE2 */
    const char *compiled; /* the same as the spelling, where PCRE2 would be slow on that or fail */
} Pattern;

extern const Pattern qn_patterns[N_PATTERNS];

PatternId qn_pattern_id(Text spelling);

/* Makes a step that isolates a pattern's matches, as llama.cpp or as Hugging Face reads it. */
QuernStatus qn_pattern_step(TextStep *step, PatternId id, bool ggml, QuernError *err);

enum { MAX_PRE_PATTERNS = 6 };

enum {
    PRE_WHOLE = 1,       /* a piece that is a token is not merged */
    PRE_BOS = 2,         /* the default for add_bos_token */
    PRE_CHARS = 4,       /* over characters, with marked spaces and byte fallback */
    PRE_WHOLE_LINES = 8, /* nor is a run of newlines that is a token */
};

typedef struct Pre {
    const char *names; /* separated by spaces; conversion writes the first */
    uint8_t patterns[MAX_PRE_PATTERNS];
    unsigned flags;
    const CutRule *cuts; /* MAX_CUT_RULES of them, or NULL */
} Pre;

extern const Pre qn_pres[]; /* ends with {0} */

/* Each returns NULL if there is none. The second prefers a row that agrees about PRE_WHOLE. */
const Pre *qn_pre_named(Text name);
const Pre *qn_pre_splitting(const uint8_t patterns[MAX_PRE_PATTERNS], bool whole);
