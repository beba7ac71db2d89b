/* A conversation's tokens, and which of them the assistant writes.
 *
 * Templates do not mark that, and many show a turn in another way once it is history. So each of
 * the assistant's turns gets the very prompt that it would at inference, and its answer is what the
 * template adds for it as the last message. Turns share a text for as long as each prompt starts
 * with the turn before. */
#include <stdlib.h>

#include "cli/json_out.h"
#include "data.h"
#include "tokenizer/encode.h"
#include "tokenizer/fields.h"

typedef struct Dialogue {
    DataReader *reader;
    const QuernVocab *vocab;
    json_t *messages, *variables;
    const json_t *tools;
    Buffer text; /* of tokens: the turns that can still be extended */
} Dialogue;

typedef struct AssistantTurn {
    size_t index;
    json_t *message;
    ChatPrompt prompt;
    Reply *reply; /* owns the next two, if the reasoning was in the content */
    Text reasoning, content;
    Buffer answer; /* of tokens */
} AssistantTurn;

static Ids ids_of(const ChatPrompt *prompt) {
    return (Ids){prompt->ids, prompt->n_ids};
}

static bool is_blank(Text text) {
    for (size_t i = 0; i < text.size; i++)
        if (!text.data[i] || !strchr(" \t\r\n", text.data[i])) return false;
    return true;
}

/* Renders the first `count` messages and then `more`, which may be NULL, as `request` says. */
static QuernStatus lay_out(const Dialogue *c, size_t count, json_t *more, ChatRequest request,
                           ChatPrompt *out, QuernError *err) {
    json_auto_t *messages = json_array();
    for (size_t i = 0; i < count; i++)
        list_add(&messages, json_incref(json_array_get(c->messages, i)));
    if (more) list_add(&messages, json_incref(more));
    if (!messages) return FAIL_MEMORY(err);
    request.messages = messages;
    request.tools = c->tools;
    request.variables = c->variables;
    return qn_chat_prompt(c->reader->chat, &request, out, err);
}

static QuernStatus lay_out_closed(const Dialogue *c, size_t count, json_t *last, ChatPrompt *out,
                                  QuernError *err) {
    if (!last) return FAIL_MEMORY(err);
    return lay_out(c, count, last, (ChatRequest){.ending = CHAT_CLOSED}, out, err);
}

/* Reasoning */

static QuernStatus divide_content(AssistantTurn *turn, ReplyStart start, QuernError *err) {
    ReplyParts parts;
    qn_reply_free(turn->reply);
    turn->reply = NULL;
    TRY(qn_reply_new(&turn->reply, start, NULL, err));
    TRY(qn_reply_feed(turn->reply, field_text(turn->message, "content"), true, &parts, err));
    if (!parts.reasoning.size || !parts.content.size) return QUERN_OK;
    turn->reasoning = parts.reasoning;
    turn->content = parts.content;
    return QUERN_OK;
}

/* It is in a field of its own, or in the content as a model wrote it. */
static QuernStatus find_reasoning(AssistantTurn *turn, QuernError *err) {
    static const char *const fields[] = {"reasoning_content", "reasoning", "thinking"};
    for (size_t i = 0; i < COUNT(fields) && !turn->reasoning.size; i++)
        turn->reasoning = field_text(turn->message, fields[i]);
    if (!turn->reasoning.size) TRY(divide_content(turn, REPLY_FRESH, err));
    if (!turn->reasoning.size && turn->prompt.start >= REPLY_REASONING)
        TRY(divide_content(turn, turn->prompt.start, err));
    return QUERN_OK;
}

static json_t *without_reasoning(const AssistantTurn *turn) {
    json_t *message = json_copy(turn->message);
    json_object_del(message, "reasoning_content");
    json_object_del(message, "reasoning");
    json_object_del(message, "thinking");
    if (turn->content.size)
        object_add(&message, "content", json_bytes(turn->content.data, turn->content.size));
    return message;
}

/* For a prompt that opens reasoning, in a template that never shows any. */
static QuernStatus append_reasoning(const Dialogue *c, AssistantTurn *turn, QuernError *err) {
    const ChatRequest closing = {.text_only = true, .closes_reasoning = true};
    ChatPrompt closed = {0};
    TRY(lay_out(c, turn->index, NULL, closing, &closed, err));
    const char *end = closed.text + MIN(turn->prompt.size, closed.size);
    const size_t n_blank = strspn(end, "\n");
    Buffer body = {0};
    buffer_add(&body, turn->reasoning.data, turn->reasoning.size);
    buffer_add(&body, end, n_blank);
    QuernStatus status =
        body.failed ? FAIL_MEMORY(err)
                    : append_sequel(&turn->answer, c->vocab, text_at(body.data, body.size), 0, err);
    if (!status)
        status = append_sequel(&turn->answer, c->vocab, text_of(end + n_blank), QUERN_PARSE_SPECIAL,
                               err);
    free(body.data);
    qn_chat_prompt_free(&closed);
    return status;
}

/* The answer */

/* Whether `whole` spells the prompt and more. It then gives the first id that is all new, and the
 * new part of the one before: a prompt's last newline may share a token with the answer's first. */
static bool follows(const QuernVocab *vocab, Ids prompt, Ids whole, size_t *next, Text *rest) {
    *next = shared_start(prompt, whole);
    *rest = TEXT("");
    for (size_t i = *next; i < prompt.count; i++) {
        const Text piece = qn_token_piece(vocab, prompt.at[i]);
        for (size_t at = 0; at < piece.size; at++, rest->data++, rest->size--) {
            while (!rest->size && *next < whole.count)
                *rest = qn_token_piece(vocab, whole.at[(*next)++]);
            if (!rest->size || *rest->data != piece.data[at]) return false;
        }
    }
    return true;
}

/* Where the template rewrites the prompt, the answer starts at the first token that changes with
 * the message. */
static QuernStatus append_what_varies(const Dialogue *c, AssistantTurn *turn, QuernError *err) {
    const bool reasons = turn->prompt.start >= REPLY_REASONING;
    if (reasons) TRY(append_reasoning(c, turn, err));
    json_auto_t *message = reasons ? without_reasoning(turn) : json_incref(turn->message);
    ChatPrompt whole = {0};
    QuernStatus status = lay_out_closed(c, turn->index, message, &whole, err);
    size_t start = whole.n_ids;
    for (const char *letter = "ab"; *letter && !status; letter++) { /* it may start with one */
        json_auto_t *other =
            json_pack("{ss ss%}", "role", "assistant", "content", letter, (size_t)1);
        ChatPrompt trial = {0};
        status = lay_out_closed(c, turn->index, other, &trial, err);
        start = MIN(start, shared_start(ids_of(&whole), ids_of(&trial)));
        qn_chat_prompt_free(&trial);
    }
    append_ids(&turn->answer, ids_of(&whole), start, IS_TARGET);
    qn_chat_prompt_free(&whole);
    return status;
}

/* The place of the first id that ends generation, or else their count. */
static size_t find_end(const QuernVocab *vocab, Ids ids, size_t from) {
    while (from < ids.count && !quern_token_ends_text(vocab, id_of(ids.at[from]))) from++;
    return from;
}

/* GLM's turns have no end but the next one's header. Where that stops nothing either, EOS does. */
static QuernStatus append_end(const Dialogue *c, AssistantTurn *turn, Ids whole, QuernError *err) {
    const bool calls = json_array_size(json_object_get(turn->message, "tool_calls"));
    json_auto_t *next = json_pack("{ss ss}", "role", calls ? "tool" : "user", "content", "a");
    ChatPrompt longer = {0};
    if (lay_out_closed(c, turn->index + 1, next, &longer, NULL) == QUERN_ERR_MEMORY)
        return FAIL_MEMORY(err);
    const Ids ids = ids_of(&longer);
    size_t ours = find_end(c->vocab, whole, 0), theirs = find_end(c->vocab, ids, 0);
    for (; ours < whole.count; ours = find_end(c->vocab, whole, ours + 1))
        theirs = find_end(c->vocab, ids, theirs + 1);
    const int32_t end = theirs < ids.count ? ids.at[theirs] : qn_vocab_eos(c->vocab);
    if (end >= 0) append_ids(&turn->answer, (Ids){&end, 1}, 0, IS_TARGET);
    qn_chat_prompt_free(&longer);
    return QUERN_OK;
}

static bool contains(Text text, Text wanted) {
    return text.size && memmem(text.data, text.size, wanted.data, wanted.size);
}

/* A template that passes over a part of the message would teach the model to say nothing. */
static QuernStatus check_shown(const Dialogue *c, const AssistantTurn *turn, Text shown,
                               QuernError *err) {
    const json_t *calls = json_object_get(turn->message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i), *inner = json_object_get(call, "function");
        if (contains(shown, field_text(inner ? inner : call, "name"))) continue;
        qn_error_set(err, QUERN_ERR_FORMAT, "the chat template leaves out its tool calls");
        qn_error_hint(err, "--chat-template-file gives the model another");
        return QUERN_ERR_FORMAT;
    }
    if (is_blank(shown)) return BAD_DATA(err, "the chat template leaves it out");

    Text word = turn->reasoning;
    while (word.size && is_blank((Text){word.data, 1})) word = (Text){word.data + 1, word.size - 1};
    size_t size = 0;
    while (size < word.size && !is_blank((Text){word.data + size, 1})) size++;
    if (size && !contains(shown, (Text){word.data, size})) c->reader->tally.n_lost_reasoning++;
    return QUERN_OK;
}

/* The answer stops where generation would. What the template puts after that is the next prompt's.
 */
static QuernStatus end_answer(const Dialogue *c, AssistantTurn *turn, Ids whole, QuernError *err) {
    const Ids answer = ids_in(&turn->answer);
    const size_t end = find_end(c->vocab, answer, 0);
    Buffer shown = {0};
    for (size_t i = 0; i < end; i++) {
        const Text piece = qn_token_piece(c->vocab, id_of(answer.at[i]));
        buffer_add(&shown, piece.data, piece.size);
    }
    const QuernStatus status = shown.failed || turn->answer.failed
                                   ? FAIL_MEMORY(err)
                                   : check_shown(c, turn, text_at(shown.data, shown.size), err);
    free(shown.data);
    if (status) return status;
    if (end == answer.count) return append_end(c, turn, whole, err);
    turn->answer.size = (end + 1) * sizeof(int32_t);
    return QUERN_OK;
}

static QuernStatus find_answer(const Dialogue *c, AssistantTurn *turn, QuernError *err) {
    ChatPrompt whole = {0};
    TRY(lay_out(c, turn->index, NULL, (ChatRequest){.ending = CHAT_PROMPT}, &turn->prompt, err));
    if (turn->prompt.n_ids > MAX_EXAMPLE_TOKENS)
        return BAD_DATA(err, "its prompt passes the limit of %d tokens", MAX_EXAMPLE_TOKENS);
    TRY(find_reasoning(turn, err));
    TRY(lay_out_closed(c, turn->index, turn->message, &whole, err));
    size_t next;
    Text rest;
    QuernStatus status;
    if (follows(c->vocab, ids_of(&turn->prompt), ids_of(&whole), &next, &rest)) {
        status = append_sequel(&turn->answer, c->vocab, rest, 0, err);
        append_ids(&turn->answer, ids_of(&whole), next, IS_TARGET);
    } else {
        status = append_what_varies(c, turn, err);
    }
    if (!status) status = end_answer(c, turn, ids_of(&whole), err);
    qn_chat_prompt_free(&whole);
    return status;
}

/* Turns */

static QuernStatus flush_text(Dialogue *c, Dataset *texts, QuernError *err) {
    const Ids ids = ids_in(&c->text);
    c->text.size = 0;
    return c->text.failed ? FAIL_MEMORY(err)
                          : qn_dataset_add(texts, ids.at, ids.count, (TrainText){0}, err);
}

static QuernStatus add_turn(Dialogue *c, Dataset *texts, size_t index, QuernError *err) {
    AssistantTurn turn = {.index = index, .message = json_array_get(c->messages, index)};
    QuernStatus status = find_answer(c, &turn, err);
    if (!status && turn.answer.failed) status = FAIL_MEMORY(err);
    const Ids prompt = ids_of(&turn.prompt);
    if (!status && shared_start(ids_in(&c->text), prompt) < ids_in(&c->text).count)
        status = flush_text(c, texts, err);
    append_ids(&c->text, prompt, ids_in(&c->text).count, 0);
    append_ids(&c->text, ids_in(&turn.answer), 0, IS_TARGET);
    qn_chat_prompt_free(&turn.prompt);
    qn_reply_free(turn.reply);
    free(turn.answer.data);
    return status;
}

/* A turn is mere context with OpenAI's weight of 0, or with either of Axolotl's flags. */
static bool is_taught(const json_t *message) {
    const json_t *weight = json_object_get(message, "weight");
    return field_is(message, "role", "assistant") &&
           !json_is_false(json_object_get(message, "train")) &&
           !json_is_false(json_object_get(message, "training")) &&
           (json_is_absent(weight) || json_number_value(weight) == 1);
}

/* Most templates print any role, so that "User" or "human" would teach a header that no prompt has.
 */
static bool is_known_role(const Chat *chat, Text role) {
    static const char *const usual[] = {"system", "developer", "user",   "assistant",
                                        "tool",   "function",  "ipython"};
    for (size_t i = 0; i < COUNT(usual); i++)
        if (text_equal(role, text_of(usual[i]))) return true;
    for (const char *quote = "'\""; *quote; quote++) {
        char quoted[96];
        snprintf(quoted, sizeof(quoted), "%c%.*s%c", *quote, SHOWN(role), *quote);
        if (contains(qn_chat_source(chat), text_of(quoted))) return true;
    }
    return false;
}

static const char *fault_of(const Chat *chat, const json_t *message) {
    const Text role = field_text(message, "role");
    const json_t *content = json_object_get(message, "content");
    if (!role.size || (json_is_absent(content) && !text_equal(role, TEXT("assistant"))))
        return "must be an object with a role and content";
    if (!is_known_role(chat, role))
        return "its role must be system, user, assistant, tool or one that the template names";
    const json_t *weight = json_object_get(message, "weight");
    bool says_something = !is_blank(json_as_text(content));
    if (!json_is_absent(content) && !json_is_string(content) && !json_is_array(content))
        return "its content must be a string or a list of parts";
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i);
        if (!field_is(part, "type", "text")) return "has a part that is not text";
        says_something |= !is_blank(field_text(part, "text"));
    }
    if (json_array_size(json_object_get(message, "images"))) return "has a part that is not text";
    const double factor = json_is_number(weight) ? json_number_value(weight) : -1;
    if (!json_is_absent(weight) && factor != 0 && factor != 1) return "its weight must be 0 or 1";
    if (is_taught(message) && !says_something &&
        !json_array_size(json_object_get(message, "tool_calls")))
        return "is empty, so there is nothing to learn";
    return NULL;
}

/* `first_taught` moves past a greeting: the model is never asked for what precedes the user. */
static QuernStatus check_messages(const Chat *chat, const json_t *messages, size_t *first_taught,
                                  QuernError *err) {
    const size_t count = json_array_size(messages);
    if (!count) return BAD_DATA(err, "messages: must be a list that is not empty");
    if (count > MAX_MESSAGES)
        return BAD_DATA(err, "messages: there are more than the limit of %d", MAX_MESSAGES);
    size_t first_asked = count;
    for (size_t i = 0; i < count; i++) {
        const json_t *message = json_array_get(messages, i);
        const char *fault = fault_of(chat, message);
        if (fault) return BAD_DATA(err, "messages[%zu]: %s", i, fault);
        if (field_is(message, "role", "user")) first_asked = MIN(first_asked, i);
    }
    *first_taught = MAX(*first_taught, first_asked < count ? first_asked : 1);
    return QUERN_OK;
}

/* The line's own system message may stand beside the others, as in Anthropic's format. */
static QuernStatus add_system(Dialogue *c, const json_t *line, const json_t *first,
                              QuernError *err) {
    json_t *own = json_object_get(line, "system");
    if (field_is(first, "role", "system") || field_is(first, "role", "developer")) return QUERN_OK;
    if (!json_is_absent(own) && !json_is_string(own))
        return BAD_DATA(err, "system: must be a string");
    if (!json_string_length(own) && !c->reader->system) return QUERN_OK;
    json_t *content = json_string_length(own) ? json_incref(own) : json_text(c->reader->system);
    list_add(&c->messages, json_pack("{ss so}", "role", "system", "content", content));
    return QUERN_OK;
}

static QuernStatus gather(Dialogue *c, const json_t *line, const json_t *messages,
                          QuernError *err) {
    json_t *kwargs = json_object_get(line, "chat_template_kwargs");
    if (!json_is_absent(kwargs) && !json_is_object(kwargs))
        return BAD_DATA(err, "chat_template_kwargs: must be an object");
    c->tools = json_object_get(line, "tools");
    c->variables = c->reader->variables ? json_copy(c->reader->variables) : json_object();
    if (json_is_object(kwargs) && json_object_update(c->variables, kwargs)) return FAIL_MEMORY(err);
    c->messages = json_array();
    TRY(add_system(c, line, json_array_get(messages, 0), err));
    if (json_array_extend(c->messages, (json_t *)messages) || !c->variables)
        return FAIL_MEMORY(err);
    return QUERN_OK;
}

static QuernStatus add_turns(Dialogue *c, Dataset *texts, const json_t *messages,
                             size_t first_taught, QuernError *err) {
    const size_t n_added = json_array_size(c->messages) - json_array_size(messages);
    for (size_t i = first_taught; i < json_array_size(messages); i++) {
        if (!is_taught(json_array_get(messages, i))) continue;
        const QuernStatus status = add_turn(c, texts, n_added + i, err);
        if (!status) continue;
        char place[40];
        snprintf(place, sizeof(place), "messages[%zu]", i);
        qn_error_prefix(err, place);
        return status;
    }
    TRY(flush_text(c, texts, err));
    if (count_texts(texts)) return QUERN_OK;
    return BAD_DATA(err, "messages: none is an answer with the role \"assistant\", so there is "
                         "nothing to learn");
}

QuernStatus read_conversation(DataReader *reader, Dataset *texts, const json_t *line,
                              const json_t *messages, size_t first_taught, QuernError *err) {
    if (!reader->chat && qn_chat_open(&reader->chat, reader->vocab, (Text){0}, err)) {
        qn_error_hint(err, "--chat-template or --chat-template-file gives it one");
        return err->status;
    }
    TRY(check_messages(reader->chat, messages, &first_taught, err));
    reader->tally.n_conversations++;
    Dialogue c = {.reader = reader, .vocab = reader->vocab};
    QuernStatus status = gather(&c, line, messages, err);
    if (!status) status = add_turns(&c, texts, messages, first_taught, err);
    json_decref(c.messages);
    json_decref(c.variables);
    free(c.text.data);
    return status;
}
