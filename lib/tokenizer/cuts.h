/* Cuts are places where text can be divided without changing its ids, told from the three bytes
 * around them. They give the units that the cache remembers, which are mostly single pre-tokens,
 * and the chunks that streams and threads work on. */
#pragma once

#include "base/common.h"

typedef enum ByteClass {
    BYTE_CONTROL,
    BYTE_LETTER,
    BYTE_DIGIT,
    BYTE_APOSTROPHE,
    BYTE_PUNCTUATION,
    BYTE_SPACE,
    BYTE_TAB,
    BYTE_NEWLINE,
    BYTE_FEED,        /* vertical tab and form feed */
    BYTE_MAYBE_WHITE, /* starts some of Unicode's white space, among other characters */
    BYTE_HIGH,
    N_BYTE_CLASSES
} ByteClass;

/* Sets of classes. */
enum {
    LETTER = 1 << BYTE_LETTER,
    DIGIT = 1 << BYTE_DIGIT,
    APOSTROPHE = 1 << BYTE_APOSTROPHE,
    PUNCTUATION = 1 << BYTE_PUNCTUATION | APOSTROPHE,
    SYMBOL = PUNCTUATION | 1 << BYTE_CONTROL,
    VISIBLE = LETTER | DIGIT | PUNCTUATION,
    SPACE = 1 << BYTE_SPACE,
    TAB = 1 << BYTE_TAB,
    NEWLINE = 1 << BYTE_NEWLINE,
    WHITE = SPACE | TAB | NEWLINE | 1 << BYTE_FEED,
    ASCII = LETTER | DIGIT | SYMBOL | WHITE,
    SOLID = LETTER | DIGIT | SYMBOL | 1 << BYTE_HIGH, /* surely not white space */
    NON_ASCII = 1 << BYTE_MAYBE_WHITE | 1 << BYTE_HIGH,
    ANY = ASCII | NON_ASCII,
};

/* There is a cut between `left` and `right` when `next` follows. A rule may rely on a cut just
 * before it if `left` is white space; see qn_is_cut(). */
typedef struct CutRule {
    uint16_t left, right, next;
} CutRule;

enum { MAX_CUT_RULES = 8 };

/* For each class, the rules that accept it in each place, as bits. */
typedef struct Cuts {
    uint8_t left[16], right[16], next[16];
    uint8_t classes[256];
    uint16_t places[256][8]; /* the bits that are set in each byte */
    bool any, simd;
} Cuts;

ByteClass qn_byte_class(uint8_t byte);
void qn_cuts_init(Cuts *cuts, const CutRule rules[MAX_CUT_RULES]);

/* Whether the text can be cut before byte `at`, with no other cut made. */
bool qn_is_cut(const Cuts *cuts, const uint8_t *text, size_t size, size_t at);

enum { CUT_BLOCK = 4096, CUT_SLACK = 128 };

/* Lists the cuts before each of up to CUT_BLOCK bytes, and returns how many there are. It reads one
 * byte before the text and CUT_SLACK after it, and needs room for size + CUT_SLACK results. */
size_t qn_list_cuts(const Cuts *cuts, const uint8_t *text, size_t size, uint16_t *list);
