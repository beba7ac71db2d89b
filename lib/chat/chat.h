/* Conversations: from messages to a prompt by the model's own template, and from what the model
 * writes back to content, reasoning and tool calls. docs/chat.md has the rules and the limits.
 *
 * JSON has the shapes of OpenAI's chat API. Parse it without JSON_DECODE_INT_AS_REAL, so not with
 * format/json.h: templates print 1 and 1.0 differently. Nothing here changes what it is given. */
#pragma once

#include <jansson.h>

#include "base/buffer.h"
#include "format/gguf.h"

/* A model's compiled templates. Any number of threads may use one at once. */
typedef struct Chat Chat;

/* Compiles `source`, or if its data is NULL the templates that came with a vocabulary from
 * quern_vocab_open(). The vocabulary must outlast the result. A model without a template, or a
 * construct that we lack, gives QUERN_ERR_UNSUPPORTED; bad syntax gives QUERN_ERR_FORMAT. Either
 * text may be the name of one of llama.cpp's built-in templates, such as "chatml". */
QuernStatus qn_chat_open(Chat **chat, const QuernVocab *vocab, Text source, QuernError *err);
void qn_chat_close(Chat *chat);

bool qn_chat_has_template(const QuernVocab *vocab);

/* Refuses, with the list of names, a source that is no name and has no Jinja in it. */
QuernStatus qn_chat_check_name(Text source, QuernError *err);

/* The text of the default template. */
Text qn_chat_source(const Chat *chat);

typedef enum ChatEnding {
    CHAT_PROMPT,   /* open the assistant's turn: add_generation_prompt */
    CHAT_CLOSED,   /* end with the last message */
    CHAT_CONTINUE, /* leave the last message, the assistant's, open: continue_final_message */
    CHAT_CALL,     /* open the assistant's turn and a tool call; see qn_chat_call_schema() */
} ChatEnding;

/* Whether a part of a message's content is a picture, and its URL, which may be empty. The caller
 * finds the bytes: nothing here fetches any. */
bool qn_chat_is_picture(const json_t *part);
Text qn_chat_picture_url(const json_t *part);

/* Counts those parts, and lists them in order unless `parts` is NULL. It takes any JSON. */
size_t qn_chat_pictures(const json_t *messages, const json_t **parts);

/* The text that stands for each picture; see generate/picture.h. */
typedef struct PictureFrames {
    Text placeholder;   /* what a template writes for a picture, and a frame replaces */
    Text before, after; /* what it writes around that */
    Text *each;
    size_t count;
} PictureFrames;

/* Appends a frame, with what a template would put around it. */
void qn_add_picture(Buffer *out, const PictureFrames *frames, size_t index);

/* Appends a text with the next picture at each placeholder or marker, and returns how many of those
 * it has. If it has `origins`, only a template's placeholders count, and `out_origins` is filled.
 */
size_t qn_place_pictures(Buffer *out, Buffer *out_origins, Text text, const uint8_t *origins,
                         Text marker, const PictureFrames *frames);

/* All but `messages` may be zero, and JSON's null counts as absent. */
typedef struct ChatRequest {
    const json_t *messages;  /* content is a string, null or a list of text and picture parts */
    const json_t *tools;     /* an empty list counts as absent */
    const json_t *variables; /* chat_template_kwargs: an object of more names for the template */
    const char *variant;     /* a named template; otherwise "tool_use" for tools, or the default */
    const PictureFrames *pictures; /* one for each such part; without it they are refused */
    ChatEnding ending;
    bool text_only;        /* leave the prompt without ids */
    bool closes_reasoning; /* if the template opens some, so that the model answers at once */

    /* Unless it is 0, a large prompt that is sure to have more is not tokenized. That gives
     * QUERN_ERR_FULL, with the least that it has in n_ids. */
    size_t max_tokens;
} ChatRequest;

/* What a prompt leaves the model in the middle of. REPLY_REASONING + i is for the i-th kind of
 * marks. */
typedef enum ReplyStart { REPLY_FRESH, REPLY_CONTENT, REPLY_CALL, REPLY_REASONING } ReplyStart;

typedef struct ChatPrompt {
    char *text; /* terminated, though it may hold zeros */
    size_t size;
    int32_t *ids; /* complete, so add no BOS; special tokens come from the template alone */
    size_t n_ids;
    ReplyStart start;
} ChatPrompt;

/* QUERN_ERR_MEMORY aside, a failure is the request's: it is malformed, the template refuses it, or
 * it passes a limit. A failure leaves nothing in `prompt` to free. */
QuernStatus qn_chat_prompt(const Chat *chat, const ChatRequest *request, ChatPrompt *prompt,
                           QuernError *err);
void qn_chat_prompt_free(ChatPrompt *prompt);

/* To force a tool call, end the prompt with CHAT_CALL and hold the whole reply to this JSON Schema.
 * It allows one call of the function `name`, or of any of the tools if that is NULL. Release it
 * with json_decref(). */
QuernStatus qn_chat_call_schema(json_t **schema, const json_t *tools, const char *name,
                                QuernError *err);

/* Like quern_token_text(), but it spells the tags that a Reply looks for even in a vocabulary that
 * has them as control tokens. Make the text of a reply with this. */
Text qn_chat_token_text(const Chat *chat, int32_t id);

/* Divides what a model writes, as it comes. However the text is cut, the pieces add up to the same.
 * One serves one thread at a time. */
typedef struct Reply Reply;

/* Only calls of `tools` are calls, so with NULL all of them stay content. It keeps no pointer. */
QuernStatus qn_reply_new(Reply **reply, ReplyStart start, const json_t *tools, QuernError *err);
void qn_reply_free(Reply *reply);

/* A call is given once it is whole and known to be well formed. Its id is the caller's to make. */
typedef struct ToolCall {
    const char *name;
    const char *arguments; /* a JSON object, as text */
} ToolCall;

typedef struct ReplyParts {
    Text reasoning, content; /* never NULL; cut inside a character only where the input was */
    const ToolCall *calls;
    size_t n_calls;
} ReplyParts;

/* Takes more text and gives what is newly settled, which lasts until the next call. `last` ends the
 * reply and releases what was held back. Only memory can fail. */
QuernStatus qn_reply_feed(Reply *reply, Text text, bool last, ReplyParts *news, QuernError *err);

/* Everything that has been settled so far, with the same lifetime. */
ReplyParts qn_reply_whole(const Reply *reply);
