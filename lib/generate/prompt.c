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

Prompt qn_prompt_prefix(Prompt prompt, int32_t length) {
    assert(length >= 0 && length <= prompt.length);
    prompt.length = length;
    return prompt;
}

int32_t qn_prompt_common(Prompt a, Prompt b) {
    const int32_t shorter = MIN(a.length, b.length);
    int32_t common = 0;
    while (common < shorter && a.ids[common] == b.ids[common]) common++;
    return common;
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
