/* Rewriting a slice while keeping track of where each byte came from. */
#include "tokenizer/steps.h"

Rewriter qn_rewrite_begin(Encoder *e, const TextStep *step, const Slice *slice) {
    StepScratch *out = qn_step_scratch(e, step);
    out->text.size = out->sources.size = 0;
    return (Rewriter){.e = e, .step = step, .slice = slice, .out = out, .flags = slice->flags};
}

static void keep_until(Rewriter *r, size_t end) {
    if (end <= r->done) return;
    buffer_add(&r->out->text, r->slice->data + r->done, end - r->done);
    for (size_t i = r->done; r->e->wants_ranges && i < end; i++) {
        const Range source = slice_source(r->slice, i, i + 1);
        buffer_add(&r->out->sources, &source, sizeof(source));
    }
    r->done = end;
}

void qn_rewrite(Rewriter *r, size_t start, size_t end, Text with) {
    keep_until(r, start);
    r->done = end;
    r->changed = true;
    buffer_add(&r->out->text, with.data, with.size);
    if (!r->out->text.size) r->flags &= ~SLICE_FIRST;
    if (!r->e->wants_ranges) return;
    const Range source = slice_source(r->slice, start, end);
    for (size_t i = 0; i < with.size; i++) buffer_add(&r->out->sources, &source, sizeof(source));
}

void qn_rewrite_codes(Rewriter *r, size_t start, size_t end, const int32_t *codes, size_t count) {
    if (!count) qn_rewrite(r, start, end, TEXT(""));
    for (size_t i = 0; i < count; i++) {
        uint8_t bytes[4];
        qn_rewrite(r, start, end, text_at(bytes, utf8proc_encode_char(codes[i], bytes)));
    }
}

void qn_rewrite_end(Rewriter *r) {
    if (!r->changed) {
        pass_on(r->e, r->step, r->slice);
        return;
    }
    keep_until(r, r->slice->size);
    const StepScratch *out = r->out;
    if (out->text.failed || out->sources.failed) return;
    const Range *sources = r->e->wants_ranges ? (const Range *)out->sources.data : NULL;
    pass_on(r->e, r->step, &(Slice){out->text.data, out->text.size, sources, 0, r->flags});
}
