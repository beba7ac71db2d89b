/* Joining and negating ranges of characters, cutting them into ranges of UTF-8 bytes, and reading
 * the numbers in escapes. */
#include "grammar/charset.h"

#include <utf8proc.h>

#include "grammar/grammar.h"

void qn_charset_finish(Buffer *set, size_t start, bool negate) {
    if (!buffer_room(set, sizeof(CodeRange))) return;
    qn_sort_rows(set, start, 2);
    CodeRange *ranges = (CodeRange *)(set->data + start);
    const size_t count = (set->size - start) / sizeof(*ranges);
    size_t n = 0;
    for (size_t i = 0; i < count; i++) {
        if (n && ranges[i].low <= ranges[n - 1].high + 1)
            ranges[n - 1].high = MAX(ranges[n - 1].high, ranges[i].high);
        else
            ranges[n++] = ranges[i];
    }
    if (negate) {
        const size_t n_joined = n;
        uint32_t low = 0;
        n = 0;
        for (size_t i = 0; i < n_joined; i++) {
            const CodeRange range = ranges[i];
            if (range.low > low) ranges[n++] = (CodeRange){low, range.low - 1};
            low = range.high + 1;
        }
        if (low <= MAX_CODE) ranges[n++] = (CodeRange){low, MAX_CODE};
    }
    set->size = start + n * sizeof(*ranges);
}

bool qn_take_utf8(CodeRange *range, ByteRanges *bytes) {
    static const uint32_t ends[] = {0x7f, 0x7ff, FIRST_SURROGATE - 1, 0xffff};
    uint32_t low = range->low, high = range->high;
    if (low >= FIRST_SURROGATE && low <= LAST_SURROGATE) low = LAST_SURROGATE + 1;
    if (low > high) return false;
    for (size_t i = 0; i < COUNT(ends); i++)
        if (low <= ends[i]) high = MIN(high, ends[i]);
    /* Where one byte varies, all those after it must run through their 64 values. */
    for (uint32_t tail = 63; low > 0x7f && (low | tail) < high; tail = tail << 6 | 63) {
        if (low & tail)
            high = low | tail;
        else if (~high & tail)
            high = (high & ~tail) - 1;
    }
    bytes->size = (int)utf8proc_encode_char(low, bytes->low);
    utf8proc_encode_char(high, bytes->high);
    range->low = high + 1;
    return true;
}

bool qn_read_hex(const char **at, const char *end, int n_digits, uint32_t *value) {
    if (end - *at < n_digits) return false;
    *value = 0;
    for (int i = 0; i < n_digits; i++) {
        const unsigned digit = (*at)[i] - '0', letter = ((*at)[i] | 32) - 'a';
        if (digit > 9 && letter > 5) return false;
        *value = *value << 4 | (digit <= 9 ? digit : letter + 10);
    }
    *at += n_digits;
    return true;
}

bool qn_read_count(const char **at, const char *end, uint32_t *value) {
    const char *start = *at;
    uint64_t count = 0;
    for (; *at < end && **at >= '0' && **at <= '9'; ++*at)
        count = MIN(count * 10 + (**at - '0'), GRAMMAR_MAX_REPEAT + 1);
    if (*at > start) *value = count;
    return *at > start;
}
