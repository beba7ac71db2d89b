/* As in llama-completion, each part of a turn is tokenized by itself, and the model's tokens stay
 * as it wrote them. The flags may spell control tokens, and what the user types may not. */
#include <stdlib.h>

#include "common/conversation.h"
#include "tokenizer/vocab.h"

static Text as_text(Bytes bytes) {
    return (Text){bytes.size ? bytes.bytes : "", bytes.size};
}

static Prompt as_prompt(Buffer ids) {
    return (Prompt){.ids = (int32_t *)ids.data, .length = (int32_t)BUFFER_COUNT(ids, int32_t)};
}

static void add_ids(Buffer *ids, Prompt more) {
    if (more.ids) buffer_add(ids, more.ids, more.length * sizeof(*more.ids));
}

static QuernStatus set_ids(Buffer *ids, Prompt prompt, QuernError *err) {
    ids->size = 0;
    add_ids(ids, prompt);
    return ids->failed ? FAIL_MEMORY(err) : QUERN_OK;
}

static QuernStatus add_text(Buffer *ids, const QuernVocab *vocab, Text text, unsigned flags,
                            QuernError *err) {
    int32_t *more;
    size_t count;
    TRY(quern_tokenize(vocab, text.data, text.size, flags, &more, &count, err));
    buffer_add(ids, more, count * sizeof(*more));
    free(more);
    return ids->failed ? FAIL_MEMORY(err) : QUERN_OK;
}

static Text final_stop(const Generator *g, Text text) {
    for (size_t i = 0; i < g->n_stops; i++)
        if (text_ends(text, g->stops[i])) return g->stops[i];
    return (Text){0};
}

static QuernStatus copy_flag(Bytes *copy, const char *text, QuernError *err) {
    TRY(generation_copy_text(copy, text ? text : "", err));
    copy->bytes[copy->size] = 0;
    return QUERN_OK;
}

QuernStatus transcript_open(Transcript *t, const Generator *g, QuernError *err) {
    if (chat_flags.in_prefix_bos && g->vocab->bos == NO_TOKEN)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "--in-prefix-bos: the model has no BOS token");
    TRY(copy_flag(&t->prefix, chat_flags.in_prefix, err));
    TRY(copy_flag(&t->suffix, chat_flags.in_suffix, err));

    /* A file that ends with "User:" has a newline after that, which would part it from the user's
     * words. */
    Text text = as_text(g->prompt_text), line = text;
    line.size -= text_ends(line, TEXT("\n"));
    line.size -= text_ends(line, TEXT("\r"));
    if (!final_stop(g, text).size && final_stop(g, line).size) text = line;
    t->opening_cue = final_stop(g, text);
    TRY(add_text(&t->opening, g->vocab, text, QUERN_ADD_SPECIAL | QUERN_PARSE_SPECIAL, err));
    return transcript_clear(t, err);
}

void transcript_free(Transcript *t) {
    free(t->opening.data);
    free(t->asked.data);
    free(t->ids.data);
    free(t->prefix.bytes);
    free(t->suffix.bytes);
}

QuernStatus transcript_clear(Transcript *t, QuernError *err) {
    t->cue = t->opening_cue;
    t->asked.size = 0;
    t->n_dropped = 0;
    return set_ids(&t->ids, as_prompt(t->opening), err);
}

static QuernStatus add_input(Buffer *ids, const Transcript *t, const Generator *g,
                             QuernError *err) {
    if (chat_flags.in_prefix_bos) buffer_add(ids, &g->vocab->bos, sizeof(g->vocab->bos));
    TRY(add_text(ids, g->vocab, as_text(t->prefix), QUERN_PARSE_SPECIAL, err));
    TRY(add_text(ids, g->vocab, as_text(g->prompt_text), 0, err));
    return add_text(ids, g->vocab, as_text(t->suffix), QUERN_PARSE_SPECIAL, err);
}

QuernStatus transcript_ask(const Transcript *t, Generator *g, QuernError *err) {
    Buffer ids = {0};
    QuernStatus status = set_ids(&ids, as_prompt(t->ids), err);
    if (!status && g->prompt_text.size) status = add_input(&ids, t, g, err);
    qn_prompt_free(&g->prompt);
    g->prompt = as_prompt(ids);
    TRY(status);
    g->shift.n_dropped = t->n_dropped;
    if (t->asked.size) return generator_make_room(g, as_prompt(t->ids).length, err);
    g->shift.n_prompt = g->prompt.length; /* --keep counts in the first turn */
    return QUERN_OK;
}

QuernStatus transcript_ask_again(const Transcript *t, Generator *g, QuernError *err) {
    qn_prompt_free(&g->prompt);
    g->shift.n_dropped = t->n_dropped_from_asked;
    return qn_prompt_copy(&g->prompt, as_prompt(t->asked), err);
}

static Text token_text(const QuernVocab *vocab, int32_t id) {
    Text text;
    text.data = quern_token_text(vocab, id, &text.size);
    return text;
}

/* The last token may run past the reverse prompt, as ":\n" does past "User:". Nobody saw that part,
 * so it goes. */
static QuernStatus end_at_cue(Transcript *t, const Generator *g, QuernError *err) {
    const Prompt all = g->gen.sequence;
    const int32_t n_new = MIN(g->gen.n_predicted, all.length);
    Buffer written = {0};
    Text last = {0};
    for (int32_t i = all.length - n_new; i < all.length; i++) {
        last = token_text(g->vocab, all.ids[i]);
        buffer_add(&written, last.data, last.size);
    }
    const size_t from = written.size - MIN(written.size, last.size + t->cue.size - 1);
    const uint8_t *cue =
        written.size ? memmem(written.data + from, written.size - from, t->cue.data, t->cue.size)
                     : NULL;
    const size_t excess = cue ? written.size - (cue - written.data) - t->cue.size : 0;
    free(written.data);
    if (written.failed) return FAIL_MEMORY(err);
    if (!excess) return QUERN_OK;
    t->ids.size -= sizeof(int32_t);
    return add_text(&t->ids, g->vocab, (Text){last.data, last.size - excess}, 0, err);
}

QuernStatus transcript_remember_answer(Transcript *t, const Generator *g, QuernError *err) {
    TRY(set_ids(&t->asked, g->prompt, err));
    TRY(set_ids(&t->ids, g->gen.sequence, err));
    t->n_dropped_from_asked = g->shift.n_dropped;
    t->n_dropped = g->gen.n_dropped;
    t->cue = (Text){0};
    if (g->gen.finish == FINISH_STOP) {
        t->cue = *g->gen.stream.stop;
        return end_at_cue(t, g, err);
    }
    if (g->gen.finish != FINISH_EOS || !g->n_stops) return QUERN_OK;
    t->cue = g->stops[0]; /* the model ended its turn without opening the user's */
    return add_text(&t->ids, g->vocab, t->cue, QUERN_PARSE_SPECIAL, err);
}
