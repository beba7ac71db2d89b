/* Runs the chat interface for test_templates.py: a JSON object in and one out, line by line.
 *
 * With "source", it renders that over "variables". With "messages", it makes a prompt, for the
 * vocabulary that is its argument. With "pieces", it reads a reply. With "choice", it gives a
 * schema. */
#include <stdio.h>
#include <stdlib.h>

#include "chat/internal.h"

static json_t *failure(const QuernError *err) {
    return json_pack("{si ss}", "status", err->status, "error", err->message);
}

static json_t *string_of(Text text) {
    return json_stringn(text.data, text.size);
}

static TextOrigin all_data(const JsonPlace *place) {
    (void)place;
    return FROM_DATA;
}

static json_t *render(const json_t *job) {
    QuernError err;
    Template *t;
    Rendering out;
    if (qn_template_compile(&t, field_text(job, "source"), &err)) return failure(&err);
    const QuernStatus status =
        qn_template_render(t, NULL, json_object_get(job, "variables"), all_data, &out, &err);
    qn_template_free(t);
    if (status) return failure(&err);
    for (size_t i = 0; i < out.size; i++) out.origins[i] = out.origins[i] ? '^' : '.';
    json_t *result = json_pack("{so so}", "text", string_of((Text){out.text, out.size}), "origins",
                               string_of(text_at(out.origins, out.size)));
    free(out.text);
    return result;
}

static json_t *describe(const Chat *chat, const ChatPrompt *prompt) {
    json_t *ids = json_array();
    Buffer shown = {0};
    buffer_room(&shown, 1);
    for (size_t i = 0; i < prompt->n_ids; i++) {
        const Text text = qn_chat_token_text(chat, prompt->ids[i]);
        buffer_add(&shown, text.data, text.size);
        json_array_append_new(ids, json_integer(prompt->ids[i]));
    }
    json_t *result =
        json_pack("{so so so? si}", "text", string_of((Text){prompt->text, prompt->size}), "ids",
                  ids, "shown", string_of(text_at(shown.data, shown.size)), "start", prompt->start);
    free(shown.data);
    return result;
}

static json_t *make_prompt(const QuernVocab *vocab, const json_t *job) {
    const ChatRequest request = {
        .messages = json_object_get(job, "messages"),
        .tools = json_object_get(job, "tools"),
        .variables = json_object_get(job, "variables"),
        .variant = json_string_value(json_object_get(job, "variant")),
        .ending = json_integer_value(json_object_get(job, "ending")),
        .max_tokens = json_integer_value(json_object_get(job, "max_tokens")),
    };
    const Text source = json_object_get(job, "template") ? field_text(job, "template") : (Text){0};
    QuernError err;
    Chat *chat;
    ChatPrompt prompt;
    if (qn_chat_open(&chat, vocab, source, &err)) return failure(&err);
    json_t *result =
        qn_chat_prompt(chat, &request, &prompt, &err) ? failure(&err) : describe(chat, &prompt);
    qn_chat_prompt_free(&prompt);
    qn_chat_close(chat);
    return result;
}

static json_t *parts_as_json(ReplyParts parts) {
    json_t *calls = json_array();
    for (size_t i = 0; i < parts.n_calls; i++)
        json_array_append_new(calls,
                              json_pack("[ss]", parts.calls[i].name, parts.calls[i].arguments));
    return json_pack("[ooo]", string_of(parts.reasoning), string_of(parts.content), calls);
}

static json_t *read_reply(const json_t *job) {
    const json_t *pieces = json_object_get(job, "pieces");
    QuernError err;
    Reply *reply;
    if (qn_reply_new(&reply, json_integer_value(json_object_get(job, "start")),
                     json_object_get(job, "tools"), &err))
        return failure(&err);
    json_t *steps = json_array();
    for (size_t i = 0, count = json_array_size(pieces); i < count; i++) {
        ReplyParts news;
        if (qn_reply_feed(reply, json_as_text(json_array_get(pieces, i)), i + 1 == count, &news,
                          &err))
            break;
        json_array_append_new(steps, parts_as_json(news));
    }
    json_t *result =
        json_pack("{so so}", "steps", steps, "whole", parts_as_json(qn_reply_whole(reply)));
    qn_reply_free(reply);
    return result;
}

static json_t *make_schema(const json_t *job) {
    QuernError err;
    json_t *schema;
    const char *name = json_string_value(json_object_get(job, "choice"));
    if (qn_chat_call_schema(&schema, json_object_get(job, "tools"), name, &err))
        return failure(&err);
    return schema;
}

int main(int argc, char **argv) {
    QuernError err;
    QuernVocab *vocab = NULL;
    if (argc > 1 && quern_vocab_open(&vocab, argv[1], &err)) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    char *line = NULL;
    size_t room;
    while (getline(&line, &room, stdin) > 0) {
        json_t *job = json_loads(line, JSON_ALLOW_NUL, NULL);
        json_t *result = json_object_get(job, "source")     ? render(job)
                         : json_object_get(job, "pieces")   ? read_reply(job)
                         : json_object_get(job, "messages") ? make_prompt(vocab, job)
                                                            : make_schema(job);
        json_dumpf(result, stdout, 0);
        putchar('\n');
        json_decref(result);
        json_decref(job);
    }
    free(line);
    quern_vocab_close(vocab);
    return 0;
}
