/* NFC, NFD, NFKC and NFKD. utf8proc supplies the data, but its own driver cannot tell where each
 * character came from, sorts marks in quadratic time, and knows characters that Hugging Face's
 * Unicode 9 tables leave alone. */
#include "tokenizer/steps.h"

enum { MAX_PARTS = 18, HANGUL_NO_TRAIL = 0x11a7 };

static int combining_class(int32_t code) {
    const int value = code < 0x300 ? 0 : utf8proc_get_property(code)->combining_class;
    return value && !qn_is_after_9(code) ? value : 0;
}

/* Whether it may move past, or compose with, what precedes it. */
static bool leans_back(int32_t code) {
    return code >= 0x300 && (char_class(code) == CHAR_MARK || (code > 0x1160 && code < 0x11c3));
}

static size_t decompose(int32_t code, unsigned form, int32_t *parts) {
    const int options = UTF8PROC_DECOMPOSE | (form & FORM_COMPATIBLE ? UTF8PROC_COMPAT : 0);
    if (code >= 0x80) {
        const utf8proc_ssize_t n = utf8proc_decompose_char(code, parts, MAX_PARTS, options, NULL);
        if (n > 0 && n <= MAX_PARTS && (parts[0] == code || !qn_is_after_9(code))) return n;
    }
    parts[0] = code;
    return 1;
}

/* A stable counting sort by combining class. */
static void sort_marks(int32_t *marks, size_t count, int32_t *spare) {
    size_t starts[257] = {0};
    for (size_t i = 0; i < count; i++) starts[combining_class(marks[i]) + 1]++;
    for (size_t i = 1; i < COUNT(starts); i++) starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++) spare[starts[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, spare, count * sizeof(*marks));
}

static void reorder(int32_t *codes, size_t count, int32_t *spare) {
    for (size_t start = 0, end; start < count; start = end + 1) {
        bool sorted = true;
        int previous = 0;
        for (end = start; end < count; end++) {
            const int value = combining_class(codes[end]);
            if (!value) break;
            sorted &= value >= previous;
            previous = value;
        }
        if (!sorted) sort_marks(codes + start, end - start, spare);
    }
}

static bool compose_pair(int32_t *starter, int32_t code) {
    int32_t pair[2] = {*starter, code};
    if (code == HANGUL_NO_TRAIL ||
        utf8proc_normalize_utf32(pair, 2, UTF8PROC_COMPOSE | UTF8PROC_STABLE) != 1 ||
        qn_is_after_9(pair[0]))
        return false;
    *starter = pair[0];
    return true;
}

static size_t compose(int32_t *codes, size_t count) {
    int32_t *starter = NULL;
    int blocker = -1; /* the class of the latest character kept since the starter */
    size_t n = 0;
    for (size_t i = 0; i < count; i++) {
        const int value = combining_class(codes[i]);
        if (starter && blocker < value && compose_pair(starter, codes[i])) continue;
        if (!value) starter = &codes[n];
        blocker = value ? value : -1;
        codes[n++] = codes[i];
    }
    return n;
}

/* Normalizes a decomposed character and those that lean on it. */
static void finish_cluster(Rewriter *r, size_t start, size_t end) {
    Buffer *cluster = &r->out->other;
    size_t count = BUFFER_COUNT(*cluster, int32_t);
    int32_t *spare = buffer_room(cluster, cluster->size);
    int32_t *codes = (int32_t *)cluster->data;
    cluster->size = 0;
    if (!count || !spare) return;
    if (count > 1) {
        reorder(codes, count, spare);
        if (r->step->options & FORM_COMPOSE) count = compose(codes, count);
    }
    const Char first = read_char(r->slice->data + start, end - start);
    if (count > 1 || first.size < end - start || first.code != codes[0])
        qn_rewrite_codes(r, start, end, codes, count);
}

void qn_step_form(Encoder *e, const TextStep *step, const Slice *slice) {
    Rewriter r = qn_rewrite_begin(e, step, slice);
    const uint8_t *text = slice->data;
    size_t start = 0;
    for (size_t at = 0; at < slice->size;) {
        const Char c = read_char(text + at, slice->size - at);
        const bool plain = c.code < 0x80 && (at + 1 == slice->size || text[at + 1] < 0x80);
        int32_t parts[MAX_PARTS];
        const size_t n = plain || is_invalid(c) ? 0 : decompose(c.code, step->options, parts);
        if (!n || !leans_back(parts[0]) || !r.out->other.size) {
            if (r.out->other.size) finish_cluster(&r, start, at);
            start = at;
        }
        if (n) buffer_add(&r.out->other, parts, n * sizeof(*parts));
        at += c.size;
    }
    if (r.out->other.size) finish_cluster(&r, start, slice->size);
    qn_rewrite_end(&r);
}
