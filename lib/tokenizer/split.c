/* Splitting a slice at the matches of a text, a class of characters or a pattern. */
#include "tokenizer/vocab.h"

bool qn_find_text(Encoder *e, const TextStep *step, Text text, size_t from, Range *match) {
    (void)e;
    const Text wanted = step->text;
    const char *found = memmem(text.data + from, text.size - from, wanted.data, wanted.size);
    if (!found || !wanted.size) return false;
    *match = (Range){found - text.data, found - text.data + wanted.size};
    return true;
}

bool qn_find_char(Encoder *e, const TextStep *step, Text text, size_t from, Range *match) {
    (void)e;
    while (from < text.size) {
        const Char c = read_char((const uint8_t *)text.data + from, text.size - from);
        *match = (Range){from, from + c.size};
        if (step->test(c.code)) return true;
        from += c.size;
    }
    return false;
}

bool qn_find_regex(Encoder *e, const TextStep *step, Text text, size_t from, Range *match) {
    if (e->trouble) return false;
    const int found =
        qn_regex_find(step->regex, &e->regex, (const uint8_t *)text.data, text.size, from, match);
    if (found < 0) e->trouble = "its pattern needs too much time or memory for this text";
    return found > 0;
}

/* PCRE2 needs valid UTF-8, so it sees the control character SUB in the place of each bad byte. */
static Text mended(Buffer *copy, const Slice *slice) {
    copy->size = 0;
    for (size_t at = 0; at < slice->size;) {
        const Char c = read_char(slice->data + at, slice->size - at);
        if (is_invalid(c)) {
            if (!copy->size) buffer_add(copy, slice->data, slice->size);
            if (!copy->size) return TEXT("");
            copy->data[at] = 0x1a;
        }
        at += c.size;
    }
    return copy->size ? text_at(copy->data, copy->size) : slice_text(slice);
}

void qn_each_match(Encoder *e, const TextStep *step, const Slice *slice, MatchVisitor *visit,
                   void *arg) {
    const Text text =
        step->regex ? mended(&qn_step_scratch(e, step)->other, slice) : slice_text(slice);
    size_t done = 0;
    bool any = false;
    Range match;
    for (size_t from = 0; from < text.size && step->find(e, step, text, from, &match);) {
        from = match.end;
        if (match.start == match.end) {
            if (from < text.size) from += read_char(slice->data + from, text.size - from).size;
            if (any && match.start == done) continue; /* as Oniguruma's callers do */
        }
        if (done < match.start) visit(arg, (Range){done, match.start}, false);
        visit(arg, match, true);
        done = match.end;
        any = true;
    }
    if (done < text.size) visit(arg, (Range){done, text.size}, false);
}

static void pass_piece(Encoder *e, const TextStep *step, const Slice *slice, Range range) {
    Slice piece = slice_part(slice, range.start, range.end);
    piece.flags |= SLICE_BEGINS;
    pass_on(e, step, &piece);
}

typedef struct Splitter {
    Encoder *e;
    const TextStep *step;
    const Slice *slice;
    Range held; /* the piece that may yet grow */
    bool after_match;
} Splitter;

static void split_at(void *arg, Range range, bool is_match) {
    Splitter *s = arg;
    const Behavior behavior = s->step->behavior;
    is_match ^= s->step->options & SPLIT_INVERT;
    const bool joins = (behavior == JOIN_PREVIOUS && is_match && !s->after_match) ||
                       (behavior == JOIN_NEXT && !is_match && s->after_match) ||
                       (behavior == JOIN_ALIKE && is_match == s->after_match);
    if (!joins) {
        pass_piece(s->e, s->step, s->slice, s->held);
        s->held.start = behavior == REMOVE && is_match ? range.end : range.start;
    }
    s->held.end = range.end;
    s->after_match = is_match;
}

void qn_step_split(Encoder *e, const TextStep *step, const Slice *slice) {
    if (step->behavior == ISOLATE && (step->find == qn_scan_gpt2 || step->find == qn_scan_llama3)) {
        /* Their matches follow one another, and none is empty. */
        for (Range match = {0}; match.end < slice->size;) {
            step->find(e, step, slice_text(slice), match.end, &match);
            pass_piece(e, step, slice, match);
        }
        return;
    }
    Splitter s = {.e = e, .step = step, .slice = slice};
    qn_each_match(e, step, slice, split_at, &s);
    pass_piece(e, step, slice, s.held);
}

/* For tokenizers with no splitter. No token can cross between two bytes that are side by side in
 * none, so the model may take the parts one by one, and they are short enough to cache. */
void qn_step_unjoined(Encoder *e, const TextStep *step, const Slice *slice) {
    const uint8_t *text = slice->data;
    size_t start = 0;
    for (size_t at = 1; at < slice->size && e->unit_size == SIZE_MAX; at++) {
        if (is_continuation(text[at]) || pair_set_has(&e->vocab->joined, text[at - 1], text[at]))
            continue;
        pass_piece(e, step, slice, (Range){start, at});
        start = at;
    }
    pass_piece(e, step, slice, (Range){start, slice->size});
}
