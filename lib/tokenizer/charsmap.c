/* SentencePiece's precompiled normalization rules: the size of a double-array trie, the trie, and
 * the terminated replacements that its leaves point to. */
#include "tokenizer/steps.h"

typedef struct Trie {
    const char *units, *replacements;
    size_t n_units, replacements_size;
} Trie;

static uint32_t read_u32(const char *data) {
    uint32_t value;
    memcpy(&value, data, sizeof(value));
    return value;
}

static Trie open_trie(Text charsmap) {
    const size_t size = read_u32(charsmap.data);
    return (Trie){charsmap.data + 4, charsmap.data + 4 + size, size / 4, charsmap.size - 4 - size};
}

QuernStatus qn_charsmap_check(Text charsmap, QuernError *err) {
    if (charsmap.size < 9 || read_u32(charsmap.data) >= charsmap.size - 4 ||
        charsmap.data[charsmap.size - 1])
        return FAIL(err, QUERN_ERR_FORMAT, "precompiled_charsmap: is damaged or incomplete");
    return QUERN_OK;
}

/* Out of range, it gives a unit that no byte leads to. */
static uint32_t unit_at(const Trie *trie, size_t index) {
    return index < trie->n_units ? read_u32(trie->units + 4 * index) : UINT32_MAX;
}

static uint32_t children(uint32_t unit) {
    return unit >> 10 << (unit & 0x200 ? 8 : 0);
}

static bool has_label(uint32_t unit, uint8_t byte) {
    return (unit & 0x800000ff) == byte;
}

/* The size of the longest or the shortest rule that starts the text; 0 if none does. */
static size_t match(const Trie *trie, const uint8_t *text, size_t size, bool longest, Text *with) {
    size_t found = 0, node = children(unit_at(trie, 0));
    for (size_t i = 0; i < MIN(size, 256) && text[i] && (longest || !found); i++) {
        node ^= text[i];
        const uint32_t unit = unit_at(trie, node);
        if (!has_label(unit, text[i])) break;
        node ^= children(unit);
        const size_t offset = unit_at(trie, node) & 0x7fffffff;
        if (unit & 0x100 && offset < trie->replacements_size) {
            *with = text_of(trie->replacements + offset);
            found = i + 1;
        }
    }
    return found;
}

bool qn_charsmap_keeps_ascii(Text charsmap) {
    const Trie trie = open_trie(charsmap);
    const size_t root = children(unit_at(&trie, 0));
    if (has_label(unit_at(&trie, root ^ ' '), ' ')) return false;
    Text with;
    for (int first = '!'; first <= '~'; first++)
        for (int second = ' '; second <= '~'; second++)
            if (match(&trie, (const uint8_t[]){first, second}, 2, false, &with)) return false;
    return true;
}

static size_t grapheme_end(const Slice *slice, size_t at) {
    int32_t state = 0;
    Char c = read_char(slice->data + at, slice->size - at);
    for (at += c.size; at < slice->size; at += c.size) {
        const int32_t previous = c.code;
        c = read_char(slice->data + at, slice->size - at);
        if (utf8proc_grapheme_break_stateful(previous, c.code, &state)) break;
    }
    return at;
}

/* Hugging Face replaces a short grapheme whole if any rule starts it, and otherwise goes by its
 * characters. */
static void map_graphemes(Rewriter *r, const Trie *trie) {
    const uint8_t *text = r->slice->data;
    Text with;
    for (size_t at = 0, end; at < r->slice->size; at = end) {
        end = grapheme_end(r->slice, at);
        if (end - at < 6 && match(trie, text + at, end - at, false, &with)) {
            qn_rewrite(r, at, end, with);
            continue;
        }
        for (size_t size; at < end; at += size) {
            size = read_char(text + at, end - at).size;
            if (match(trie, text + at, size, false, &with)) qn_rewrite(r, at, at + size, with);
        }
    }
}

static void map_longest(Rewriter *r, const Trie *trie) {
    const Slice *slice = r->slice;
    for (size_t at = 0; at < slice->size;) {
        Text with;
        const size_t size = match(trie, slice->data + at, slice->size - at, true, &with);
        if (size) qn_rewrite(r, at, at + size, with);
        at += size ? size : read_char(slice->data + at, slice->size - at).size;
    }
}

void qn_step_charsmap(Encoder *e, const TextStep *step, const Slice *slice) {
    const Trie trie = open_trie(step->text);
    Rewriter r = qn_rewrite_begin(e, step, slice);
    (step->options & CHARSMAP_BY_GRAPHEME ? map_graphemes : map_longest)(&r, &trie);
    qn_rewrite_end(&r);
}
