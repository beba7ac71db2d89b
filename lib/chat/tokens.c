/* Tokenizing a prompt in one piece, so that only the template can spell special tokens. */
#include <stdlib.h>

#include "chat/internal.h"
#include "tokenizer/length.h"
#include "tokenizer/vocab.h"

enum { MAX_TAG = 64 };

/* Some files type tokens such as <|end|> as plain added ones, so that they get printed. */
static bool has_bars(Text text) {
    return text_starts(text, TEXT("<|")) || text_ends(text, TEXT("|>")) ||
           text_starts(text, TEXT("<\uff5c"));
}

static void guard_set(const QuernVocab *v, const AddedSet *set, uint8_t *tolerances) {
    const AddedToken *tokens = (const AddedToken *)set->tokens.data;
    for (size_t i = 0; i < BUFFER_COUNT(set->tokens, AddedToken); i++)
        if (tokens[i].flags & ADDED_SPECIAL || has_bars(v->spellings[tokens[i].id]))
            tolerances[tokens[i].id] = FROM_TEMPLATE;
}

/* Other added tokens, such as runs of spaces and HTML's tags, are ordinary text. */
void qn_chat_tolerances(const QuernVocab *v, uint8_t *tolerances) {
    static const char *const models_own[] = {THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE};
    for (int32_t id = 0; id < v->n_tokens; id++)
        tolerances[id] = v->types[id] == TOKEN_CONTROL ? FROM_TEMPLATE : FROM_DATA;
    guard_set(v, &v->added, tolerances);
    guard_set(v, &v->added_later, tolerances);
    for (size_t i = 0; i < COUNT(models_own); i++) {
        const int32_t id = qn_index_find(&v->index, text_of(models_own[i]));
        if (id != NO_TOKEN && v->types[id] != TOKEN_NORMAL) tolerances[id] = FROM_ASSISTANT;
    }
}

void qn_chat_guard_tags(const QuernVocab *v, Text source, uint8_t *tolerances) {
    for (size_t at = 0; at < source.size; at++) {
        const char *start = source.data + at;
        if (*start != '<' && *start != '[') continue;
        const char *end = memchr(start, *start == '<' ? '>' : ']', MIN(source.size - at, MAX_TAG));
        const int32_t id =
            end ? qn_index_find(&v->index, (Text){start, end + 1 - start}) : NO_TOKEN;
        if (id != NO_TOKEN && v->types[id] == TOKEN_USER)
            tolerances[id] = MIN(tolerances[id], FROM_ASSISTANT);
    }
}

/* A few vocabularies can also build a special token from its characters, like any other. */
static void add_checked(Buffer *ids, const Encoder *e, int32_t id, Range range, const char *text) {
    const QuernVocab *v = e->vocab;
    if (id == v->unknown || encoder_allows(e, id, range)) {
        buffer_add(ids, &id, sizeof(id));
        return;
    }
    for (size_t at = range.start; at < range.end; at++) {
        const uint8_t byte = text[at];
        const int32_t choices[] = {v->from_bytes ? NO_TOKEN : v->lone_ids[byte], v->byte_ids[byte],
                                   v->unknown};
        size_t i = 0;
        while (i < COUNT(choices) && choices[i] == NO_TOKEN) i++;
        if (i < COUNT(choices)) buffer_add(ids, &choices[i], sizeof(id));
    }
}

static QuernStatus encode(Encoder *e, Text text, size_t max_tokens, ChatPrompt *prompt,
                          QuernError *err) {
    if (max_tokens) TRY(qn_encoder_least(e, text, max_tokens, &prompt->n_ids, err));
    if (prompt->n_ids > max_tokens)
        return FAIL(err, QUERN_ERR_FULL,
                    "messages: their %zu or more tokens exceed the limit of %zu", prompt->n_ids,
                    max_tokens);
    Encoded result;
    Buffer ids = {0};
    TRY(qn_encode(e, (Chunk){text, true, true}, &result, err));
    for (size_t i = 0; i < result.count; i++)
        add_checked(&ids, e, result.ids[i], result.ranges[i], text.data);
    prompt->ids = (int32_t *)ids.data;
    prompt->n_ids = BUFFER_COUNT(ids, int32_t);
    return ids.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

QuernStatus qn_chat_encode(const Chat *chat, const Rendering *rendering, size_t max_tokens,
                           ChatPrompt *prompt, QuernError *err) {
    /* The template's tokens may take in the white space beside them, whoever wrote that. */
    const uint8_t *text = (const uint8_t *)rendering->text;
    for (size_t at = 0; at < rendering->size;) {
        const Char c = read_char(text + at, rendering->size - at);
        if (char_class(c.code) & CHAR_WHITE) memset(rendering->origins + at, FROM_TEMPLATE, c.size);
        at += c.size;
    }
    Encoder *e;
    TRY(qn_encoder_new(&e, chat->vocab, NULL, QUERN_PARSE_SPECIAL | ENCODE_RANGES, err));
    e->origins = rendering->origins;
    e->tolerances = chat->tolerances;
    const QuernStatus status =
        encode(e, (Text){rendering->text, rendering->size}, max_tokens, prompt, err);
    qn_encoder_free(e);
    return status;
}
