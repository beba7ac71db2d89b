#include "tokenizer/unicode.h"

typedef struct CodeRange {
    int32_t first, last;
} CodeRange;

/* When marks, punctuation, format characters and characters with decompositions entered Unicode,
 * up to version 14. The ranges say nothing of other characters that they happen to span. */
static const CodeRange new_in_9[] = {
    {0x8d4, 0x8e2},     {0x1dfb, 0x1dfb},   {0x2e43, 0x2e44},   {0xa8c5, 0xa8c5},
    {0x1123e, 0x1123e}, {0x11435, 0x1144f}, {0x1145b, 0x1145d}, {0x11660, 0x1166c},
    {0x11c2f, 0x11cb6}, {0x1e000, 0x1e02a}, {0x1e944, 0x1e95f}, {0x1f23b, 0x1f23b},
};
static const CodeRange new_after_9[] = {
    {0x61d, 0x61d},     {0x7fd, 0x7fd},     {0x890, 0x8d3},     {0x9fd, 0x9fe},
    {0xa76, 0xa76},     {0xafa, 0xaff},     {0xb55, 0xb55},     {0xc04, 0xc3c},
    {0xc77, 0xc77},     {0xc84, 0xc84},     {0xd00, 0xd00},     {0xd3b, 0xd3c},
    {0xd81, 0xd81},     {0xeba, 0xeba},     {0x1715, 0x1715},   {0x180f, 0x180f},
    {0x1abf, 0x1ace},   {0x1b7d, 0x1b7e},   {0x1cf7, 0x1cf7},   {0x1df6, 0x1dfa},
    {0x2e45, 0x2e5d},   {0x32ff, 0x32ff},   {0xa7f2, 0xa7f4},   {0xa82c, 0xa82c},
    {0xa8ff, 0xa8ff},   {0xab69, 0xab69},   {0x10781, 0x107ba}, {0x10d24, 0x10f89},
    {0x11070, 0x11074}, {0x110c2, 0x110cd}, {0x11145, 0x11146}, {0x111ce, 0x111cf},
    {0x1133b, 0x1133b}, {0x1145a, 0x1145a}, {0x1145e, 0x1145e}, {0x116b9, 0x116b9},
    {0x1182c, 0x11aa2}, {0x11d31, 0x11fff}, {0x12ff1, 0x13438}, {0x16e97, 0x16f4f},
    {0x16f7f, 0x16f87}, {0x16fe2, 0x16ff1}, {0x1cf00, 0x1cf46}, {0x1e130, 0x1e2ef},
    {0x1f16c, 0x1f16c}, {0x1fbf0, 0x1fbf9},
};

/* BERT's ideographs, with the gap from 2B820 to 2B91F that its ports share. */
static const CodeRange chinese[] = {
    {0x3400, 0x4dbf},   {0x4e00, 0x9fff},   {0xf900, 0xfaff},   {0x20000, 0x2a6df},
    {0x2a700, 0x2b81f}, {0x2b920, 0x2ceaf}, {0x2f800, 0x2fa1f},
};

/* The joiners, and the symbols that count as alphabetic. */
static const CodeRange other_word[] = {
    {0x200c, 0x200d}, {0x24b6, 0x24e9}, {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189},
};

static bool in_ranges(int32_t code, const CodeRange *ranges, size_t count) {
    if (code < ranges[0].first) return false;
    while (count > 1) {
        const size_t half = count / 2;
        if (code >= ranges[half].first) ranges += half;
        count -= half;
    }
    return code <= ranges->last;
}

#define IN(code, ranges) in_ranges(code, ranges, COUNT(ranges))

Char qn_last_char(const uint8_t *text, size_t size) {
    size_t n = 1;
    while (n < MIN(size, 4) && is_continuation(text[size - n])) n++;
    const Char c = read_char(text + size - n, n);
    return c.size == n ? c : (Char){REPLACEMENT_CHAR, 1};
}

CharClass qn_wide_class(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    if (category == UTF8PROC_CATEGORY_CN) return CHAR_OTHER;
    if (category <= UTF8PROC_CATEGORY_LO) return CHAR_LETTER;
    if (category <= UTF8PROC_CATEGORY_ME) return CHAR_MARK;
    if (category <= UTF8PROC_CATEGORY_NO) return CHAR_NUMBER;
    const bool separator = category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
    return separator || code == 0x85 ? CHAR_BLANK : CHAR_OTHER;
}

bool qn_is_white(int32_t code) {
    return char_class(code) & CHAR_WHITE;
}

bool qn_is_number(int32_t code) {
    return char_class(code) == CHAR_NUMBER;
}

bool qn_is_chinese(int32_t code) {
    return IN(code, chinese);
}

bool qn_is_word(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || IN(code, other_word);
}

static bool punctuates(int32_t code, utf8proc_category_t category) {
    const utf8proc_category_t last = code < 0x80 ? UTF8PROC_CATEGORY_SO : UTF8PROC_CATEGORY_PO;
    return category >= UTF8PROC_CATEGORY_PC && category <= last;
}

bool qn_is_punctuation(int32_t code) {
    return punctuates(code, utf8proc_category(code));
}

bool qn_is_punctuation_8(int32_t code) {
    return punctuates(code, qn_category_8(code));
}

bool qn_is_after_9(int32_t code) {
    return IN(code, new_after_9);
}

utf8proc_category_t qn_category_8(int32_t code) {
    switch (code) {
    case 0x166d:
    case 0x111c9: return UTF8PROC_CATEGORY_PO;
    case 0x1734:
    case 0x1171e: return UTF8PROC_CATEGORY_MN;
    case 0x1885:
    case 0x1886: return UTF8PROC_CATEGORY_LO;
    case 0xa9bd: return UTF8PROC_CATEGORY_MC;
    default:
        return IN(code, new_in_9) || IN(code, new_after_9) ? UTF8PROC_CATEGORY_CN
                                                           : utf8proc_category(code);
    }
}

/* The 68 bytes that do not print are, in order, U+0100 and up. */
int32_t qn_byte_char(uint8_t byte) {
    if (byte <= 0x20) return 0x100 + byte;
    if (byte >= 0x7f && byte <= 0xa0) return 0x121 + byte - 0x7f;
    return byte == 0xad ? 0x143 : byte;
}

int qn_char_byte(int32_t code) {
    if (code < 0x100) return qn_byte_char(code) == code ? code : -1;
    if (code <= 0x120) return code - 0x100;
    if (code < 0x143) return code - 0x121 + 0x7f;
    return code == 0x143 ? 0xad : -1;
}
