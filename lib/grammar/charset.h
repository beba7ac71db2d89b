/* Sets of characters, kept as buffers of ranges, and the bytes that spell them. */
#pragma once

#include "grammar/intern.h"

enum { MAX_CODE = 0x10ffff, FIRST_SURROGATE = 0xd800, LAST_SURROGATE = 0xdfff };

typedef struct CodeRange {
    uint32_t low, high;
} CodeRange;

static inline void charset_add(Buffer *set, uint32_t low, uint32_t high) {
    BUFFER_PUSH(set, CodeRange, {low, high});
}

/* Sorts and joins the ranges from byte `start` of the buffer on, and may negate them. */
void qn_charset_finish(Buffer *set, size_t start, bool negate);

/* The UTF-8 of some characters: any byte from low[i] to high[i] in each place. */
typedef struct ByteRanges {
    uint8_t low[4], high[4];
    int size;
} ByteRanges;

/* Takes the next characters off a range, without surrogates. Returns false once it is empty. */
bool qn_take_utf8(CodeRange *range, ByteRanges *bytes);

/* Reads just so many hexadecimal digits, and moves past them. */
bool qn_read_hex(const char **at, const char *end, int n_digits, uint32_t *value);

/* Reads any decimal digits. A number past GRAMMAR_MAX_REPEAT gives one more than that. */
bool qn_read_count(const char **at, const char *end, uint32_t *value);
