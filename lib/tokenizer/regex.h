/* Splitter patterns, run by PCRE2. */
#pragma once

#include "format/gguf.h"

typedef struct Regex Regex;
typedef struct RegexScratch RegexScratch;

typedef struct Range {
    size_t start, end;
} Range;

/* Takes a pattern as Hugging Face does, in Oniguruma's Ruby syntax. */
QuernStatus qn_regex_compile(Regex **regex, Text pattern, QuernError *err);
void qn_regex_free(Regex *regex);

/* Finds the first match at or after `from` in valid UTF-8. Returns 1, 0 if there is none, or -1 if
 * memory or PCRE2's limits ran out. *scratch starts as NULL and belongs to one thread. */
int qn_regex_find(const Regex *regex, RegexScratch **scratch, const uint8_t *text, size_t size,
                  size_t from, Range *match);
void qn_regex_scratch_free(RegexScratch *scratch);
