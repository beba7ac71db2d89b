/* What the files behind chat.h share. */
#pragma once

#include "base/buffer.h"
#include "chat/chat.h"
#include "jinja/template.h"
#include "tokenizer/fields.h"

#define THINK_OPEN "<think>"
#define THINK_CLOSE "</think>"

/* How reasoning starts and ends. */
typedef struct ReasoningTags {
    const char *open, *close;
    bool ends_message; /* so the next one has a header too */
} ReasoningTags;

enum { N_REASONING_TAGS = 7 };
extern const ReasoningTags qn_reasoning_tags[N_REASONING_TAGS];

#define CALL_OPEN "<tool_call>"
#define CALL_CLOSE "</tool_call>"

typedef struct ChatTemplate {
    Text source;
    Template *compiled;
    const json_t *tokens; /* bos_token and its kin */
} ChatTemplate;

struct Chat {
    const QuernVocab *vocab;
    char *copy; /* of a source that was given, or made for a name */
    ChatTemplate usual;
    json_t *tokens;
    uint8_t *tolerances; /* for each id, the least trusted TextOrigin that may spell it */
};

static inline const char *text_find(Text text, Text wanted) {
    return text.size ? memmem(text.data, text.size, wanted.data, wanted.size) : NULL;
}

static inline bool is_blank(uint8_t byte) {
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

/* messages.c */

/* Checks a request, and makes the variables that the template wants for it. */
QuernStatus qn_chat_variables(json_t **variables, const ChatTemplate *t, const ChatRequest *request,
                              QuernError *err);
OriginRule qn_chat_origin;

/* Follows the text of a message that is to be continued. As in transformers, whether the space
 * survives tells whether the template trims. */
#define CONTINUE_MARK "QUERN_CONTINUES_HERE "

/* pictures.c */

/* Stands for a picture in a template that takes only text. No message can spell it, since it is not
 * UTF-8. */
#define PICTURE_MARK "<\xff>"

QuernStatus qn_chat_frame_pictures(Rendering *rendering, const PictureFrames *frames,
                                   QuernError *err);

/* named.c */

/* Appends the Jinja of the template that has this name, and returns whether there is one. */
bool qn_chat_write_named(Buffer *jinja, Text name, const QuernVocab *vocab);

/* tokens.c */

/* `tolerances` has room for every id. */
void qn_chat_tolerances(const QuernVocab *vocab, uint8_t *tolerances);

/* Keeps data from spelling the tokens that are tags in a template's source. */
void qn_chat_guard_tags(const QuernVocab *vocab, Text source, uint8_t *tolerances);

/* Sets the prompt's ids. It changes the origins. */
QuernStatus qn_chat_encode(const Chat *chat, const Rendering *rendering, size_t max_tokens,
                           ChatPrompt *prompt, QuernError *err);

/* calls.c */

/* A tool's name, description and parameters, with or without OpenAI's wrapping. */
const json_t *qn_tool_function(const json_t *tool);
QuernStatus qn_tools_check(const json_t *tools, QuernError *err);

/* Each returns the function that is called and appends its arguments as JSON, or returns NULL if
 * the call is malformed or does not fit a strict tool. The parts are the name, and then keys and
 * values in turn. */
const json_t *qn_call_from_json(const json_t *tools, Text text, Buffer *out);
const json_t *qn_call_from_tags(const json_t *tools, const Text *parts, size_t n_parts,
                                Buffer *out);

/* strict.c */
bool qn_arguments_fit(const json_t *schema, const json_t *arguments);

/* reply.c */
bool qn_reply_looks_for(Text token);
