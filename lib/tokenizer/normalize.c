/* The normalizers that work on single characters, spaces and patterns. */
#include "tokenizer/steps.h"

void qn_step_map(Encoder *e, const TextStep *step, const Slice *slice) {
    Rewriter r = qn_rewrite_begin(e, step, slice);
    for (size_t at = 0; at < slice->size;) {
        const Char c = read_char(slice->data + at, slice->size - at);
        int32_t codes[3];
        const int n = step->map(c.code, codes);
        if (n != 1 || codes[0] != c.code) qn_rewrite_codes(&r, at, at + c.size, codes, n);
        at += c.size;
    }
    qn_rewrite_end(&r);
}

int qn_map_lower(int32_t code, int32_t out[3]) {
    out[0] = utf8proc_tolower(code);
    out[1] = 0x307; /* a dotted capital I keeps its dot */
    return code == 0x130 ? 2 : 1;
}

int qn_map_strip_marks(int32_t code, int32_t out[3]) {
    out[0] = code;
    if (code == 0x1cf2 || code == 0x1cf3) return 0; /* marks until Unicode 12 */
    if (code == 0x111c9) return 1;                  /* and no mark until 11 */
    return char_class(code) != CHAR_MARK || qn_is_after_9(code);
}

int qn_map_nmt(int32_t code, int32_t out[3]) {
    static const int32_t spaces[] = {9,      10,     12,     13,     0x1680, 0x200b, 0x200c, 0x200d,
                                     0x200e, 0x200f, 0x2028, 0x2029, 0x2581, 0xfeff, 0xfffd};
    for (size_t i = 0; i < COUNT(spaces); i++)
        if (code == spaces[i]) code = ' ';
    out[0] = code;
    return !((code > 0 && code < 0x20) || code == 0x7f || code == 0x8f || code == 0x9f);
}

int qn_map_pad_chinese(int32_t code, int32_t out[3]) {
    const bool chinese = qn_is_chinese(code);
    out[0] = out[2] = ' ';
    out[chinese] = code;
    return chinese ? 3 : 1;
}

static bool is_dirt(int32_t code, utf8proc_category_t category) {
    return code == REPLACEMENT_CHAR || category >= UTF8PROC_CATEGORY_CC;
}

int qn_map_bert_clean(int32_t code, int32_t out[3]) {
    out[0] = qn_is_white(code) ? ' ' : code;
    return code == '\t' || code == '\n' || code == '\r' || !is_dirt(code, qn_category_8(code));
}

int qn_map_bert_accents(int32_t code, int32_t out[3]) {
    out[0] = code;
    return qn_category_8(code) != UTF8PROC_CATEGORY_MN;
}

/* llama.cpp's versions of BERT's three. */

int qn_map_ggml_clean(int32_t code, int32_t out[3]) {
    out[0] = code;
    return qn_is_white(code) || !is_dirt(code, utf8proc_category(code));
}

int qn_map_ggml_accents(int32_t code, int32_t out[3]) {
    int32_t parts[8] = {code};
    if (code >= 0x80) utf8proc_decompose_char(code, parts, COUNT(parts), UTF8PROC_DECOMPOSE, NULL);
    out[0] = parts[0];
    return char_class(parts[0]) != CHAR_MARK;
}

int qn_map_ggml_lower(int32_t code, int32_t out[3]) {
    out[0] = utf8proc_tolower(code);
    return 1;
}

void qn_step_strip(Encoder *e, const TextStep *step, const Slice *slice) {
    size_t start = 0, end = slice->size;
    while (step->options & STRIP_LEFT && slice->flags & SLICE_BEGINS && start < end) {
        const Char c = read_char(slice->data + start, end - start);
        if (!qn_is_white(c.code)) break;
        start += c.size;
    }
    while (step->options & STRIP_RIGHT && start < end) {
        const Char c = qn_last_char(slice->data + start, end - start);
        if (!qn_is_white(c.code)) break;
        end -= c.size;
    }
    const Slice rest = slice_part(slice, start, end);
    pass_on(e, step, &rest);
}

/* Leaves one space between words, and none around them. */
void qn_step_squeeze(Encoder *e, const TextStep *step, const Slice *slice) {
    Rewriter r = qn_rewrite_begin(e, step, slice);
    for (size_t at = 0, end; at < slice->size; at = end + 1) {
        for (end = at; end < slice->size && slice->data[end] == ' ';) end++;
        const bool outside = end == slice->size || (!at && slice->flags & SLICE_BEGINS);
        if (at + !outside < end) qn_rewrite(&r, at, end - !outside, TEXT(""));
    }
    qn_rewrite_end(&r);
}

static bool is_blank(const Slice *slice) {
    for (size_t i = 0; i < slice->size; i++)
        if (slice->data[i] != ' ') return false;
    return true;
}

void qn_step_prefix(Encoder *e, const TextStep *step, const Slice *slice) {
    const unsigned needed = step->options & PREFIX_IF_FIRST ? SLICE_FIRST : SLICE_BEGINS;
    Rewriter r = qn_rewrite_begin(e, step, slice);
    if (slice->flags & needed &&
        !(step->options & PREFIX_IF_ABSENT && text_starts(slice_text(slice), step->text)) &&
        !(step->options & PREFIX_UNLESS_BLANK && is_blank(slice)))
        qn_rewrite(&r, 0, 0, step->text);
    qn_rewrite_end(&r);
}

static void replace_match(void *arg, Range range, bool is_match) {
    Rewriter *r = arg;
    if (is_match) qn_rewrite(r, range.start, range.end, r->step->with);
}

void qn_step_replace(Encoder *e, const TextStep *step, const Slice *slice) {
    Rewriter r = qn_rewrite_begin(e, step, slice);
    qn_each_match(e, step, slice, replace_match, &r);
    qn_rewrite_end(&r);
}

/* Needed only where later steps look at the spelling; otherwise BPE starts from the bytes. */
void qn_step_spell_bytes(Encoder *e, const TextStep *step, const Slice *slice) {
    Rewriter r = qn_rewrite_begin(e, step, slice);
    for (size_t at = 0; at < slice->size; at++) {
        const int32_t code = qn_byte_char(slice->data[at]);
        if (code >= 0x80) qn_rewrite_codes(&r, at, at + 1, &code, 1);
    }
    qn_rewrite_end(&r);
}
