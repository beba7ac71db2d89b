#include "generate/prompt.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "run/state_file.h"

Prompt qn_prompt_of_file(const StateFile *file) {
    return (Prompt){.ids = (int32_t *)file->tokens,
                    .length = file->n_tokens,
                    .n_input = file->n_input,
                    .spans = (TileSpan *)file->pictures.spans,
                    .n_spans = file->pictures.n_spans};
}

QuernStatus qn_prompt_check_not_empty(Prompt prompt, QuernError *err) {
    if (prompt.length > 0) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "prompt: it has 0 tokens, and needs at least 1");
}

QuernStatus qn_prompt_check(Prompt prompt, int32_t vocab_size, int32_t context_length,
                            QuernError *err) {
    TRY(qn_prompt_check_not_empty(prompt, err));
    TRY(qn_check_ids(prompt.ids, prompt.length, vocab_size, "prompt", err));
    if (prompt.length <= context_length) return QUERN_OK;
    int64_t rows = 0;
    for (int32_t i = 0; i < prompt.n_spans; i++) rows += span_rows(&prompt.spans[i]);
    if (rows)
        return FAIL(err, QUERN_ERR_FULL,
                    "prompt: its %d tokens, of which pictures take %lld, exceed the context of %d",
                    prompt.length, (long long)rows, context_length);
    return FAIL(err, QUERN_ERR_FULL, "prompt: its %d tokens exceed the context of %d",
                prompt.length, context_length);
}

QuernStatus qn_prompt_start_answer(Prompt *p, const Graph *g, QuernError *err) {
    if (!has_entry(g, ENTRY_ENCODER) || p->n_input || !p->length) return QUERN_OK;
    const bool is_ended = p->ids[p->length - 1] == g->input_end;
    p->n_input = qn_input_length(g, p->ids, p->length);
    if (p->n_input) {
        if (is_ended && p->length > p->n_input + 1) p->length--;
        return QUERN_OK;
    }
    if (p->length > MAX_CONTEXT) return QUERN_OK; /* it is refused for its length */
    TRY(qn_prompt_reserve(p, p->length + 2, err));
    if (!is_ended) p->ids[p->length++] = g->input_end;
    p->n_input = p->length;
    p->ids[p->length++] = g->answer_start;
    return QUERN_OK;
}

Prompt qn_prompt_prefix(Prompt prompt, int32_t length) {
    assert(length >= 0 && length <= prompt.length);
    prompt.length = length;
    while (prompt.n_spans && prompt.spans[prompt.n_spans - 1].start >= length) prompt.n_spans--;
    return prompt;
}

static bool same_tile(const TileSpan *a, const TileSpan *b) {
    return a->start == b->start && a->width == b->width && a->height == b->height &&
           a->tile == b->tile && a->flags == b->flags &&
           !memcmp(a->digest, b->digest, sizeof(a->digest));
}

/* Where the first span starts that only one of them has. */
static int32_t first_other_tile(Prompt a, Prompt b) {
    int32_t i = 0;
    while (i < MIN(a.n_spans, b.n_spans) && same_tile(&a.spans[i], &b.spans[i])) i++;
    return MIN(i < a.n_spans ? a.spans[i].start : INT32_MAX,
               i < b.n_spans ? b.spans[i].start : INT32_MAX);
}

int32_t qn_prompt_common(Prompt a, Prompt b) {
    const int32_t tiles_differ = first_other_tile(a, b);
    const int32_t most = MIN(MIN(a.length, b.length), tiles_differ);
    int32_t common = 0;
    while (common < most && a.ids[common] == b.ids[common]) common++;
    return a.n_input == b.n_input && common >= a.n_input ? qn_prompt_boundary(a, common) : 0;
}

const TileSpan *qn_prompt_next_span(Prompt prompt, int32_t position) {
    for (int32_t i = 0; i < prompt.n_spans; i++)
        if (span_end(&prompt.spans[i]) > position) return &prompt.spans[i];
    return NULL;
}

int32_t qn_prompt_boundary(Prompt prompt, int32_t length) {
    const TileSpan *span = qn_prompt_next_span(prompt, length);
    return span && span->flags & TILE_TWO_WAY ? MIN(span->start, length) : length;
}

/* A later tile's lead reaches back to the tile before it, so the length moves from end to end. */
int32_t qn_prompt_past_picture(Prompt prompt, int32_t length) {
    for (int32_t i = 0; i < prompt.n_spans; i++) {
        const TileSpan *span = &prompt.spans[i];
        const int32_t start = span->start - span->lead, end = span_end(span) + span->trail;
        const bool has_begun = span->tile ? length >= start : length > start;
        if (has_begun && length < end) length = MIN(end, prompt.length);
    }
    return length;
}

int32_t qn_prompt_rope_offset(Prompt prompt, int32_t position) {
    int32_t offset = 0;
    for (int32_t i = 0; i < prompt.n_spans && span_end(&prompt.spans[i]) <= position; i++) {
        const TileSpan *span = &prompt.spans[i];
        if (span->flags & TILE_HAS_AXES) offset += MAX(span->width, span->height) - span_rows(span);
    }
    return offset;
}

void qn_prompt_remove(Prompt *prompt, int32_t first, int32_t count) {
    assert(first >= 0 && count >= 0 && count <= prompt->length - first);
    prompt->length -= count;
    int32_t *gap = prompt->ids + first;
    memmove(gap, gap + count, (prompt->length - first) * sizeof(*gap));

    int32_t n_left = 0;
    for (int32_t i = 0; i < prompt->n_spans; i++) {
        TileSpan span = prompt->spans[i];
        if (span.start >= first && span.start < first + count) continue;
        if (span.start >= first) span.start -= count;
        prompt->spans[n_left++] = span;
    }
    prompt->n_spans = n_left;
}

size_t qn_prompt_bytes(Prompt prompt) {
    return prompt.length * sizeof(*prompt.ids) + prompt.n_spans * sizeof(*prompt.spans);
}

QuernStatus qn_prompt_copy(Prompt *copy, Prompt prompt, QuernError *err) {
    *copy = (Prompt){0};
    TRY(qn_prompt_reserve(copy, prompt.length, err));
    if (prompt.length) memcpy(copy->ids, prompt.ids, prompt.length * sizeof(*prompt.ids));
    copy->length = prompt.length;
    copy->n_input = prompt.n_input;
    if (!prompt.n_spans) return QUERN_OK;
    copy->spans = malloc(prompt.n_spans * sizeof(*prompt.spans));
    if (!copy->spans) {
        qn_prompt_free(copy);
        return FAIL_MEMORY(err);
    }
    memcpy(copy->spans, prompt.spans, prompt.n_spans * sizeof(*prompt.spans));
    copy->n_spans = prompt.n_spans;
    return QUERN_OK;
}

QuernStatus qn_prompt_reserve(Prompt *prompt, int32_t length, QuernError *err) {
    assert(length >= prompt->length);
    int32_t *ids = realloc(prompt->ids, MAX(length, 1) * sizeof(*ids));
    if (!ids) return FAIL_MEMORY(err);
    prompt->ids = ids;
    return QUERN_OK;
}

void qn_prompt_free(Prompt *prompt) {
    free(prompt->ids);
    free(prompt->spans);
    *prompt = (Prompt){0};
}
