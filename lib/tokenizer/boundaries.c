#include "tokenizer/boundaries.h"

#include "tokenizer/unicode.h"

/* How far back white space and closing marks are followed. */
enum { LOOK_BACK = 64 };

enum { ZERO_WIDTH_SPACE = 0x200b, ZERO_WIDTH_JOINER = 0x200d, VIRAMA_CLASS = 9 };

/* Marks that end a sentence or a clause. The wide ones need no space after them. */
typedef struct Marks {
    const char *ascii;
    int32_t spaced[12], wide[8]; /* each ends with 0 */
} Marks;

static const Marks full_stops = {
    ".!?",
    /* an ellipsis, a doubled !, and those of Armenian, Arabic, Urdu, Devanagari and Ethiopic */
    {0x2026, 0x203c, 0x589, 0x61f, 0x6d4, 0x964, 0x965, 0x1362},
    /* those of Chinese and Japanese, Burmese and Khmer */
    {0x3002, 0xff01, 0xff0e, 0xff1f, 0xff61, 0x104b, 0x17d4},
};

static const Marks commas = {
    ",;:",
    {0x2013, 0x2014, 0x60c, 0x61b},           /* dashes, and those of Arabic */
    {0x3001, 0xff0c, 0xff1a, 0xff1b, 0xff64}, /* those of Chinese and Japanese */
};

static bool is_among(int32_t code, const int32_t *list) {
    while (*list && *list != code) list++;
    return *list;
}

static bool is_ascii_letter(uint8_t byte) {
    return (unsigned)(byte | 32) - 'a' < 26;
}

static Char char_before(const uint8_t *text, size_t at) {
    return text[at - 1] < 0x80 ? (Char){text[at - 1], 1} : qn_last_char(text, at);
}

/* White space at which a line may be broken. */
static bool is_space(int32_t code) {
    if (code == 0xa0 || code == 0x2007 || code == 0x202f) return false;
    return char_class(code) & CHAR_WHITE || code == ZERO_WIDTH_SPACE;
}

static bool is_alphanumeric(int32_t code) {
    return char_class(code) & (CHAR_LETTER | CHAR_MARK | CHAR_NUMBER);
}

static bool is_closer(int32_t code) {
    if (code < 0x80) /* with Markdown's emphasis */
        return code == '"' || code == '\'' || code == ')' || code == ']' || code == '*' ||
               code == '_';
    const utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_PE || category == UTF8PROC_CATEGORY_PF;
}

static bool is_flag_half(int32_t code) {
    return code >= 0x1f1e6 && code <= 0x1f1ff;
}

static bool parts_graphemes(const uint8_t *text, size_t at, int32_t left, int32_t right) {
    if (left < 0x80 && right < 0x80) return left != '\r' || right != '\n';
    if (is_flag_half(left) && is_flag_half(right)) {
        bool paired = true;
        for (; at && is_flag_half(char_before(text, at).code); at -= 4) paired = !paired;
        return paired;
    }
    /* These join the parts of an emoji, and the consonants of an Indic syllable. */
    const bool joins =
        left == ZERO_WIDTH_JOINER || utf8proc_get_property(left)->combining_class == VIRAMA_CLASS;
    return (!joins || is_space(right)) && utf8proc_grapheme_break(left, right);
}

static bool is_line_end(uint8_t byte) {
    return byte == '\n' || byte == '\r' || byte == '\f';
}

/* Takes the place after a line's end. */
static bool ends_blank_line(const uint8_t *text, size_t at) {
    if (text[--at] == '\f') return true;
    if (at && text[at] == '\n' && text[at - 1] == '\r') at--;
    const size_t least = at - MIN(at, LOOK_BACK);
    while (at > least && (text[at - 1] == ' ' || text[at - 1] == '\t')) at--;
    return at && is_line_end(text[at - 1]);
}

/* Takes the place of a period. Initials, "e.g." and titles are the usual false ends. */
static bool is_abbreviation(const uint8_t *text, size_t end) {
    static const char *const titles[] = {"Mr", "Mrs", "Ms", "Dr", "Prof", "St", "vs", "cf"};
    size_t start = end;
    while (start && end - start < 5 && is_ascii_letter(text[start - 1])) start--;
    if (start && (text[start - 1] >= 0x80 || (unsigned)text[start - 1] - '0' < 10)) return false;
    if (end - start == 1) return text[start] <= 'Z' || (start && text[start - 1] == '.');
    for (size_t i = 0; i < COUNT(titles); i++)
        if (text_equal(text_at(text + start, end - start), text_of(titles[i]))) return true;
    return false;
}

/* Whether one of the marks comes before this place, but for closing marks and white space. */
static bool follows_mark(const uint8_t *text, size_t at, int32_t right, const Marks *marks) {
    const size_t end = at, least = at - MIN(at, LOOK_BACK);
    Char c = char_before(text, at);
    while (is_space(c.code) && (at -= c.size) > least) c = char_before(text, at);
    const bool spaced = at < end;
    while (is_closer(c.code) && (at -= c.size) > least) c = char_before(text, at);
    if (c.code < 0x80)
        return spaced && c.code && strchr(marks->ascii, c.code) &&
               !(c.code == '.' && is_abbreviation(text, at - 1));
    if (is_among(c.code, marks->wide)) return !is_closer(right) && !is_among(right, marks->wide);
    return spaced && is_among(c.code, marks->spaced);
}

/* For a place that may_be_boundary() has let through, which settles all of a line's. */
static bool is_boundary(Text whole, Boundary kind, size_t at) {
    const uint8_t *text = (const uint8_t *)whole.data;
    const int32_t left = char_before(text, at).code;
    const int32_t right = read_char(text + at, whole.size - at).code;
    bool holds = true;
    switch (kind) {
    case BOUNDARY_SENTENCE:
        holds = follows_mark(text, at, right, &full_stops) && !is_space(right);
        break;
    case BOUNDARY_CLAUSE: holds = follows_mark(text, at, right, &commas) && !is_space(right); break;
    case BOUNDARY_WORD: holds = is_space(left) && !is_space(right); break;
    case BOUNDARY_SPACE: holds = is_space(left) || is_space(right); break;
    case BOUNDARY_SYMBOL: holds = !is_alphanumeric(left) || !is_alphanumeric(right); break;
    case BOUNDARY_CHARACTER: return true;
    default: break;
    }
    return holds && parts_graphemes(text, at, left, right);
}

/* Rules out most places by their bytes alone. */
static ALWAYS_INLINE bool may_be_boundary(const uint8_t *text, Boundary kind, size_t at) {
    const uint8_t left = text[at - 1];
    if (kind <= BOUNDARY_LINE)
        return is_line_end(left) && (kind == BOUNDARY_LINE || ends_blank_line(text, at));
    if (is_continuation(text[at])) return false;
    if (kind > BOUNDARY_SYMBOL) return true;
    if (kind > BOUNDARY_WORD) return !is_ascii_letter(left) || !is_ascii_letter(text[at]);
    if (left >= 0x80) /* all wide marks and spaces are of three bytes, and none is an ideograph */
        return at < 3 || text[at - 3] < 0xe4 || text[at - 3] > 0xed;
    if (kind == BOUNDARY_WORD) return left <= ' ';
    return left <= ' ' && !(at > 1 && is_ascii_letter(text[at - 2]));
}

/* Lines and sentences are long, so eight places are ruled out at a time. This gives a set byte for
 * each that is not, from `at` on, which must be at least 2. */
static ALWAYS_INLINE uint64_t likely_places(const uint8_t *text, Boundary kind, size_t at) {
    typedef uint8_t Bytes __attribute__((vector_size(8)));
    Bytes left, before;
    memcpy(&left, text + at - 1, sizeof(left));
    memcpy(&before, text + at - 2, sizeof(before));
    if (kind <= BOUNDARY_LINE) return (uint64_t)(left <= '\r');
    return (uint64_t)(((left <= ' ') & ((Bytes)((before | 32) - 'a') >= 26)) | (left >= 0x80));
}

/* These two pass over such places, but not beyond `limit`. */
static size_t skip_forward(const uint8_t *text, Boundary kind, size_t at, size_t limit) {
    for (; kind <= BOUNDARY_CLAUSE && at >= 2 && at + 8 <= limit; at += 8) {
        const uint64_t found = likely_places(text, kind, at);
        if (found) return at + __builtin_ctzll(found) / 8;
    }
    return at;
}

static size_t skip_back(const uint8_t *text, Boundary kind, size_t at, size_t limit) {
    for (; kind <= BOUNDARY_CLAUSE && at >= limit + 8; at -= 8) {
        const uint64_t found = likely_places(text, kind, at - 7);
        if (found) return at - __builtin_clzll(found) / 8;
    }
    return at;
}

size_t qn_first_boundary(Text text, Boundary kind, size_t after, size_t until) {
    const uint8_t *data = (const uint8_t *)text.data;
    until = MIN(until, MAX(text.size, 1) - 1);
    for (size_t at = after + 1; at <= until; at++) {
        at = skip_forward(data, kind, at, until);
        if (may_be_boundary(data, kind, at) && is_boundary(text, kind, at)) return at;
    }
    return 0;
}

size_t qn_last_boundary(Text text, Boundary kind, size_t after, size_t until) {
    const uint8_t *data = (const uint8_t *)text.data;
    for (size_t at = MIN(until, MAX(text.size, 1) - 1); at > after; at--) {
        at = skip_back(data, kind, at, after + 1);
        if (may_be_boundary(data, kind, at) && is_boundary(text, kind, at)) return at;
    }
    return 0;
}
