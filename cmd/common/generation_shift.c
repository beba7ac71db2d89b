/* --context-shift. Cached keys are never rotated into new places, which would only approximate the
 * shorter text, and which recurrent layers cannot do. What is left of the text is read again. */
#include "common/conversation.h"
#include "run/context.h"

QuernStatus generator_read_up_to(Generator *g, int32_t end, QuernError *err) {
    const Prompt text = g->gen.sequence;
    qn_sequence_expect(g->ctx, 0, text.length);
    for (int32_t done; (done = quern_sequence_length(g->ctx, 0)) < end;)
        TRY(generator_read_piece(g, done + MIN(end - done, g->engine.batch), false, err));
    qn_sequence_set_rope_offset(g->ctx, 0, qn_prompt_rope_offset(text, end)); /* if none was read */
    return QUERN_OK;
}

QuernStatus generator_shift(Generator *g, QuernError *err) {
    const Discard discard = g->gen.discard;
    report_detail("context: full, so the %d tokens after the first %d are dropped", discard.count,
                  discard.first);
    qn_generation_shift(&g->gen);
    quern_sequence_cut(g->ctx, 0, discard.first);
    prompt_cache_cut(g, discard.first);
    return generator_read_up_to(g, g->gen.sequence.length - 1, err);
}

QuernStatus generator_step(Generator *g, QuernError *err) {
    if (qn_generation_is_full(&g->gen)) TRY(generator_shift(g, err));
    const int32_t token = qn_generation_last(&g->gen);
    return quern_eval(g->ctx, &(QuernBatch){.n_rows = 1, .tokens = &token}, err);
}

/* The latest message starts where the prompt differs from one in which that message is empty. */
static QuernStatus find_message(const Generator *g, int32_t *start, QuernError *err) {
    json_t *messages = json_copy(g->messages);
    json_t *empty = json_pack("{ss ss}", "role", "user", "content", "");
    Prompt other;
    const QuernStatus status = json_array_set_new(messages, json_array_size(messages) - 1, empty)
                                   ? FAIL_MEMORY(err)
                                   : generator_render(g, messages, &other, &(ReplyStart){0}, err);
    json_decref(messages);
    TRY(status);
    *start = qn_prompt_common(g->prompt, other);
    qn_prompt_free(&other);
    return QUERN_OK;
}

static bool is_too_long(const Generator *g) {
    return g->shift.on && g->prompt.length >= g->length;
}

/* Every shift drops as many tokens from the same place. So to drop in the same steps gives the
 * text that shifts along the way would have left, and that the KV cache has. */
QuernStatus generator_make_room(Generator *g, int32_t message, QuernError *err) {
    if (!is_too_long(g)) return QUERN_OK;
    const Discard discard = qn_shift_discard(&g->shift, g->prompt, g->vocab, g->length);
    const int32_t excess = g->prompt.length - (g->length - 1), most = message - discard.first;
    if (!discard.count || most < excess)
        return FAIL(err, QUERN_ERR_FULL,
                    "message: its %d tokens and the %d that are kept fill the context of %d",
                    g->prompt.length - message, discard.first, g->length);
    int32_t end = discard.first;
    while (end - discard.first < excess)
        end = qn_prompt_past_picture(g->prompt, end + discard.count);
    const int32_t count = MIN(end - discard.first, most);
    qn_prompt_remove(&g->prompt, discard.first, count);
    g->shift.n_dropped += count;
    return QUERN_OK;
}

QuernStatus generator_shorten_conversation(Generator *g, QuernError *err) {
    const bool is_first_turn = json_array_size(g->messages) <= 2; /* with a system message */
    if (is_first_turn) g->shift.n_prompt = g->prompt.length;
    g->shift.n_dropped = 0; /* the template lays out all of it again */
    if (is_first_turn || !is_too_long(g)) return QUERN_OK;
    int32_t message;
    TRY(find_message(g, &message, err));
    return generator_make_room(g, message, err);
}
