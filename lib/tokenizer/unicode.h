/* Characters, and the classes of them that tokenizers care about. */
#pragma once

#include <utf8proc.h>

#include "base/common.h"

enum { REPLACEMENT_CHAR = 0xfffd };

#define SPACE_MARK "\xe2\x96\x81" /* U+2581, SentencePiece's visible space */

typedef struct Char {
    int32_t code;
    uint32_t size;
} Char;

/* A byte that is not part of a valid character reads as a U+FFFD of size 1. */
static inline Char read_char(const uint8_t *text, size_t size) {
    if (*text < 0x80) return (Char){*text, 1};
    int32_t code;
    const utf8proc_ssize_t n = utf8proc_iterate(text, MIN(size, 4), &code);
    return n > 0 ? (Char){code, n} : (Char){REPLACEMENT_CHAR, 1};
}

static inline bool is_invalid(Char c) {
    return c.code == REPLACEMENT_CHAR && c.size == 1;
}

static inline bool is_continuation(uint8_t byte) {
    return (byte & 0xc0) == 0x80;
}

/* The character that ends `size` bytes of text. */
Char qn_last_char(const uint8_t *text, size_t size);

/* Every character has exactly one of these. */
typedef enum CharClass {
    CHAR_LETTER = 1,
    CHAR_MARK = 2,
    CHAR_NUMBER = 4,
    CHAR_NEWLINE = 8, /* CR and LF */
    CHAR_BLANK = 16,  /* the rest of White_Space */
    CHAR_OTHER = 32,
    CHAR_WHITE = CHAR_NEWLINE | CHAR_BLANK,
} CharClass;

CharClass qn_wide_class(int32_t code);

static inline CharClass char_class(int32_t code) {
    if (code >= 0x80) return qn_wide_class(code);
    if ((unsigned)(code | 32) - 'a' < 26) return CHAR_LETTER;
    if ((unsigned)code - '0' < 10) return CHAR_NUMBER;
    if (code == '\n' || code == '\r') return CHAR_NEWLINE;
    return code == ' ' || (unsigned)code - '\t' < 5 ? CHAR_BLANK : CHAR_OTHER;
}

typedef bool CharTest(int32_t code);

CharTest qn_is_white, qn_is_number, qn_is_chinese;
CharTest qn_is_word;        /* \w as Unicode defines it */
CharTest qn_is_punctuation; /* with every ASCII symbol */

/* Hugging Face's normalization follows Unicode 9, and its BERT categories Unicode 8. */
CharTest qn_is_punctuation_8, qn_is_after_9;
utf8proc_category_t qn_category_8(int32_t code);

/* Byte-level vocabularies spell each byte as a printable character. */
int32_t qn_byte_char(uint8_t byte);
int qn_char_byte(int32_t code); /* -1 if it spells none */
