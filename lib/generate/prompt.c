#include "generate/prompt.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "run/context.h"

QuernStatus qn_prompt_check_not_empty(Prompt prompt, QuernError *err) {
    if (prompt.length > 0) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "prompt: it has 0 tokens, and needs at least 1");
}

QuernStatus qn_prompt_check(Prompt prompt, int32_t vocab_size, int32_t context_length,
                            QuernError *err) {
    TRY(qn_prompt_check_not_empty(prompt, err));
    TRY(qn_check_ids(prompt.ids, prompt.length, vocab_size, "prompt", err));
    if (prompt.length <= context_length) return QUERN_OK;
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
    return prompt;
}

int32_t qn_prompt_common(Prompt a, Prompt b) {
    const int32_t shorter = MIN(a.length, b.length);
    int32_t common = 0;
    while (common < shorter && a.ids[common] == b.ids[common]) common++;
    return a.n_input == b.n_input && common >= a.n_input ? common : 0;
}

void qn_prompt_remove(Prompt *prompt, int32_t first, int32_t count) {
    assert(first >= 0 && count >= 0 && count <= prompt->length - first);
    prompt->length -= count;
    int32_t *gap = prompt->ids + first;
    memmove(gap, gap + count, (prompt->length - first) * sizeof(*gap));
}

size_t qn_prompt_bytes(Prompt prompt) {
    return prompt.length * sizeof(*prompt.ids);
}

QuernStatus qn_prompt_copy(Prompt *copy, Prompt prompt, QuernError *err) {
    *copy = (Prompt){0};
    TRY(qn_prompt_reserve(copy, prompt.length, err));
    if (prompt.length) memcpy(copy->ids, prompt.ids, prompt.length * sizeof(*prompt.ids));
    copy->length = prompt.length;
    copy->n_input = prompt.n_input;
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
    *prompt = (Prompt){0};
}
