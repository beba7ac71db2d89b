#include "tokenizer/patterns.h"

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define ASCII_CONTRACTION "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define TRAILING "\\s+(?!\\S)|\\s+"
#define BLANKS "\\s*[\\r\\n]+|" TRAILING
#define LLAMA3(digits) CONTRACTION "|" LEAD "\\p{L}+|" digits "|" SYMBOLS "[\\r\\n]*|" BLANKS
#define CASED(upper, lower, after, digits)                                                         \
    LEAD upper "*" lower "+" after "|" LEAD upper "+" lower "*" after "|" digits "|" SYMBOLS       \
               "[\\r\\n/]*|" BLANKS
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define GGML_UPPER "[^\\P{L}a-z]"
#define GGML_LOWER "[^\\P{L}A-Z]"
#define KIMI(han, words) "[" han "]+|" words "|\\p{N}{1,3}|" SYMBOLS "[\\r\\n]*|" BLANKS
#define KIMI_WORDS(upper, lower)                                                                   \
    LEAD upper "*" lower "+" CONTRACTION "?|" LEAD upper "+" lower "*" CONTRACTION "?"
#define BUT_HAN(cased) "[" cased "\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define NOR_HAN(other_case) "[^" other_case "\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}\\p{Han}]"
#define GGML_HAN                                                                                   \
    "\\u3400-\\u4dbf\\u4e00-\\u9fff\\uf900-\\ufaff\\x{20000}-\\x{2a6df}\\x{2a700}-\\x{2ebef}"      \
    "\\x{2f800}-\\x{2fa1f}"
#define V3_AFFIX "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"

static const char llm_letters[] =
    "\\s?[A-Za-z"
    "\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5"
    "\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d"
    "\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3"
    "\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115"
    "\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149"
    "\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06"
    "\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
    "]+";

const Pattern qn_patterns[N_PATTERNS] = {
    [PATTERN_GPT2] = {"'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+|" SYMBOLS "|" TRAILING,
                      .fast = {.find = qn_scan_gpt2}},
    [PATTERN_LLAMA3] = {LLAMA3("\\p{N}{1,3}"),
                        .fast = {.find = qn_scan_llama3, .options = SCAN_THREE_DIGITS}},
    [PATTERN_QWEN2] = {LLAMA3("\\p{N}"), .fast = {.find = qn_scan_llama3}},
    [PATTERN_QWEN35] = {CONTRACTION "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}|"
                                    " ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" BLANKS,
                        .fast = {.find = qn_scan_llama3, .options = SCAN_MARKS}},
    [PATTERN_TEKKEN] = {CASED(UPPER, LOWER, "", "\\p{N}"),
                        .ggml = CASED(GGML_UPPER, GGML_LOWER, "", "\\p{N}")},
    [PATTERN_GPT4O] = {CASED(UPPER, LOWER, CONTRACTION "?", "\\p{N}{1,3}"),
                       .ggml = CASED(GGML_UPPER, GGML_LOWER, ASCII_CONTRACTION "?", "\\p{N}{1,3}")},
    [PATTERN_NUMBER] = {"\\p{N}", .fast = {.find = qn_find_char, .test = qn_is_number}},
    [PATTERN_NUMBERS] = {.spelling = "\\p{N}+"},
    [PATTERN_UP_TO_3_NUMBERS] = {.spelling = "\\p{N}{1,3}"},
    [PATTERN_3_DIGITS] = {.spelling = "[0-9][0-9][0-9]"},
    [PATTERN_DEFAULT_PUNCTUATION] = {.spelling = "[\\p{P}\\$\\+<=>\\^~\\|]+"},
    [PATTERN_FALCON_PUNCTUATION] = {.spelling = "[\\p{P}\\$\\+<=>\\^~\\|`]+"},
    [PATTERN_NEWLINE] = {.spelling = "[\r\n]"},
    [PATTERN_LINES] = {.spelling = "[^\\n]+|\\n+"},
    /* In llama.cpp, a range never takes in white space beyond ASCII. */
    [PATTERN_CJK] = {"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
                     .ggml = "[^\\s\\x00-\\u07ff\\u9fa6-\\uabff\\ue000-\\x{10ffff}]+"},
    [PATTERN_CODER_LETTERS] = {.spelling = "\\s?\\p{L}+"},
    [PATTERN_CODER_PUNCTUATION] = {.spelling = "\\s?\\p{P}+"},
    [PATTERN_LLM_LETTERS] = {.spelling = llm_letters},
    [PATTERN_LLM_PUNCTUATION] =
        {"\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
         .ggml = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"},
    /* As it is spelled, this starts over at every character of a run. */
    [PATTERN_TRAILING_WHITE] = {"\\s+$", .ggml = "(?<!\\s)\\s++\\z",
                                .compiled = "(?:\\G|(?<!\\s))\\s+$"},
    [PATTERN_V3_CJK] = {.spelling = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"},
    /* And its \p{S} lacks the tilde. */
    [PATTERN_V3] = {V3_AFFIX "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
                             " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|" TRAILING,
                    .ggml = V3_AFFIX "|(?:[^\r\n\\p{L}\\p{P}\\p{S}]|~)?[\\p{L}\\p{M}]+|"
                                     " ?[^\\p{L}\\p{M}\\p{N}\\p{Z}\\p{C}~]+[\r\n]*|" BLANKS},
    /* llama.cpp's words know nothing of case or marks. */
    [PATTERN_KIMI] = {KIMI("\\p{Han}", KIMI_WORDS(BUT_HAN("\\p{Lu}\\p{Lt}"), BUT_HAN("\\p{Ll}"))),
                      .ggml = KIMI(GGML_HAN, LEAD "[^\\P{L}" GGML_HAN "]+" ASCII_CONTRACTION "?"),
                      .compiled = KIMI("\\p{Han}",
                                       KIMI_WORDS(NOR_HAN("\\p{Ll}"), NOR_HAN("\\p{Lu}\\p{Lt}")))},
};

PatternId qn_pattern_id(Text spelling) {
    for (int id = 0; id < N_PATTERNS; id++)
        if (qn_patterns[id].spelling && text_equal(spelling, text_of(qn_patterns[id].spelling)))
            return id;
    return PATTERN_NONE;
}

QuernStatus qn_pattern_step(TextStep *step, PatternId id, bool ggml, QuernError *err) {
    const Pattern *pattern = &qn_patterns[id];
    *step = pattern->fast;
    step->run = qn_step_split;
    step->pattern = id;
    if (step->find == qn_scan_llama3 && !ggml) step->options |= SCAN_LONG_S;
    if (step->find) return QUERN_OK;
    step->find = qn_find_regex;
    const char *spelling = pattern->compiled ? pattern->compiled : pattern->spelling;
    if (ggml && pattern->ggml) spelling = pattern->ggml;
    return qn_regex_compile(&step->regex, text_of(spelling), err);
}

/* The unit tests try each list of rules on every short text. */

static const CutRule gpt2_cuts[MAX_CUT_RULES] = {
    {LETTER, ASCII & ~LETTER, ANY},      {DIGIT, ASCII & ~DIGIT, ANY}, {SYMBOL, DIGIT | WHITE, ANY},
    {SYMBOL & ~APOSTROPHE, LETTER, ANY}, {ANY, WHITE, SOLID},          {WHITE & ~SPACE, SOLID, ANY},
};

static const CutRule lone_digit_cuts[MAX_CUT_RULES] = {
    {LETTER, ASCII & ~LETTER, ANY},
    {DIGIT, ASCII, ANY},
    {ANY, DIGIT, ANY},
    {SYMBOL, WHITE, ANY},
    {SYMBOL & ~APOSTROPHE, LETTER, ANY},
    {ANY, WHITE, LETTER | SYMBOL},
    {WHITE & ~SPACE, LETTER | SYMBOL, ANY},
};

static const CutRule falcon_cuts[MAX_CUT_RULES] = {
    {LETTER, ASCII & ~LETTER, ANY},
    {DIGIT, ASCII & ~DIGIT, ANY},
    {PUNCTUATION, LETTER | DIGIT | WHITE, ANY},
    {ANY, WHITE, LETTER | DIGIT},
    {WHITE & ~SPACE, LETTER | DIGIT, ANY},
};

#define LLAMA3_CUTS                                                                                \
    {SYMBOL, DIGIT | (WHITE & ~NEWLINE), ANY}, {ANY, WHITE & ~NEWLINE, SOLID}, {                   \
        DIGIT, ASCII & ~DIGIT, ANY                                                                 \
    }

static const CutRule llama3_cuts[MAX_CUT_RULES] = {
    LLAMA3_CUTS,
    {LETTER, ASCII & ~LETTER, ANY},
    {NEWLINE, SOLID, ANY},
};

static const CutRule qwen2_cuts[MAX_CUT_RULES] = {
    LLAMA3_CUTS,
    {LETTER, ASCII & ~LETTER, ANY},
    {NEWLINE, SOLID, ANY},
    {DIGIT, DIGIT, ANY},
};

static const CutRule cased_cuts[MAX_CUT_RULES] = {
    LLAMA3_CUTS,
    {LETTER, ASCII & ~LETTER & ~APOSTROPHE, ANY},
    {NEWLINE, LETTER | DIGIT, ANY},
};

static const CutRule deepseek_cuts[MAX_CUT_RULES] = {
    {LETTER, ASCII & ~LETTER, ANY},
    {ANY, SPACE, LETTER},
    {NEWLINE, LETTER | DIGIT | PUNCTUATION, ANY},
};

const Pre qn_pres[] = {
    {"gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum "
     "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
     {PATTERN_GPT2},
     0,
     gpt2_cuts},
    {"llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano",
     {PATTERN_LLAMA3},
     PRE_WHOLE | PRE_BOS,
     llama3_cuts},
    {"smaug-bpe dbrx glm4 chatglm-bpe", {PATTERN_LLAMA3}, 0, llama3_cuts},
    {"qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2",
     {PATTERN_QWEN2},
     0,
     qwen2_cuts},
    {"qwen35", {PATTERN_QWEN35}, 0, qwen2_cuts},
    {"smollm command-r starcoder refact codeshell exaone minerva-7b mellum2",
     {PATTERN_NUMBER, PATTERN_GPT2},
     0,
     lone_digit_cuts},
    {"falcon", {PATTERN_FALCON_PUNCTUATION, PATTERN_GPT2, PATTERN_3_DIGITS}, 0, falcon_cuts},
    /* The same, as its tokenizer.json has it. */
    {"falcon",
     {PATTERN_PUNCTUATION, PATTERN_GPT2, PATTERN_NUMBERS, PATTERN_3_DIGITS},
     0,
     falcon_cuts},
    {"default",
     {PATTERN_DEFAULT_PUNCTUATION, PATTERN_GPT2, PATTERN_NUMBERS, PATTERN_3_DIGITS},
     0,
     falcon_cuts},
    {"deepseek-coder",
     {PATTERN_NEWLINE, PATTERN_CODER_LETTERS, PATTERN_CODER_PUNCTUATION, PATTERN_CJK,
      PATTERN_NUMBER},
     0,
     deepseek_cuts},
    {"deepseek-llm",
     {PATTERN_NEWLINE, PATTERN_LLM_LETTERS, PATTERN_LLM_PUNCTUATION, PATTERN_TRAILING_WHITE,
      PATTERN_CJK, PATTERN_NUMBERS},
     0,
     deepseek_cuts},
    {"deepseek-v3 hunyuan-dense joyai-llm",
     {PATTERN_UP_TO_3_NUMBERS, PATTERN_V3_CJK, PATTERN_V3},
     0,
     deepseek_cuts},
    {"tekken", {PATTERN_TEKKEN}, PRE_WHOLE | PRE_BOS, cased_cuts},
    {"gpt-4o llama4 kanana2 talkie minimax-m2", {PATTERN_GPT4O}, 0, cased_cuts},
    {"kimi-k2", {PATTERN_KIMI}, 0, cased_cuts},
    {"gemma4 granite-embed-multi-311m", {PATTERN_LINES}, PRE_CHARS | PRE_WHOLE_LINES, NULL},
    {"sarvam-moe", {PATTERN_LINES}, PRE_CHARS, NULL},
    {0},
};

const Pre *qn_pre_named(Text name) {
    for (const Pre *pre = qn_pres; pre->names; pre++) {
        for (const char *word = pre->names; *word;) {
            const size_t size = strcspn(word, " ");
            if (text_equal(name, (Text){word, size})) return pre;
            word += size + (word[size] == ' ');
        }
    }
    return NULL;
}

const Pre *qn_pre_splitting(const uint8_t patterns[MAX_PRE_PATTERNS], bool whole) {
    const Pre *found = NULL;
    for (const Pre *pre = qn_pres; pre->names; pre++)
        if (!(pre->flags & PRE_CHARS) && !memcmp(pre->patterns, patterns, MAX_PRE_PATTERNS) &&
            (!found || whole == !!(pre->flags & PRE_WHOLE)))
            found = pre;
    return found;
}
