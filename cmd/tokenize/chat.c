/* --chat: a record as a conversation, laid out by the model's template. */
#include <ctype.h>

#include "format/json.h"
#include "tokenize/job.h"

enum { MAX_DEPTH = 512 };

/* Takes the next byte that is not white space, or gives 0. */
static char take_mark(Text *text) {
    while (text->size) {
        const char byte = *text->data++;
        text->size--;
        if (!isspace((uint8_t)byte)) return byte;
    }
    return 0;
}

bool is_blank(Text text) {
    text = without_bom(text);
    return !take_mark(&text) && !text.size;
}

/* Whether it starts as an object or a list of them does. If so it has to be one: a typo must not
 * turn a conversation into a single message. */
static bool looks_like_json(Text text) {
    const char first = take_mark(&text), second = take_mark(&text);
    if (!second) return first == '{' || first == '['; /* indented JSON, read with --lines */
    return (first == '{' && second == '"') || (first == '[' && second == '{');
}

static QuernStatus read_conversation(Text text, json_t **json, QuernError *err) {
    const Text bare = without_bom(text);
    if (!looks_like_json(bare)) {
        *json = json_pack("[{ss ss%}]", "role", "user", "content", text.data, text.size);
        return *json ? QUERN_OK : FAIL(err, QUERN_ERR_FORMAT, "user message: not valid UTF-8");
    }
    TRY(qn_json_check_shape(bare, JSON_MAX_VALUES, MAX_DEPTH, "JSON", err));
    json_error_t error;
    *json = json_loadb(bare.data, bare.size, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &error);
    if (*json) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "byte %d: invalid JSON: %s", error.position, error.text);
}

QuernStatus encode_chat(const Chat *chat, Text text, ChatPrompt *prompt, QuernError *err) {
    json_auto_t *json = NULL;
    TRY(read_conversation(text, &json, err));
    const json_t *messages = json_is_array(json) ? json : json_object_get(json, "messages");
    if (!json_array_size(messages))
        return FAIL(err, QUERN_ERR_FORMAT, "messages: must be a list that is not empty");

    const json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    const json_t *opens = json_object_get(json, "add_generation_prompt");
    if (opens && !json_is_boolean(opens))
        return FAIL(err, QUERN_ERR_FORMAT, "add_generation_prompt: must be true or false");
    const bool is_closed =
        opens ? json_is_false(opens)
              : text_equal(text_of_json(json_object_get(last, "role")), TEXT("assistant"));
    const ChatRequest request = {.messages = messages,
                                 .tools = json_object_get(json, "tools"),
                                 .variables = json_object_get(json, "chat_template_kwargs"),
                                 .ending = is_closed ? CHAT_CLOSED : CHAT_PROMPT};
    return qn_chat_prompt(chat, &request, prompt, err);
}
