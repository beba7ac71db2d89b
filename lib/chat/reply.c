/* Dividing a reply as it streams. Each stage decides nothing until the text that it depends on has
 * come, and the cursor never goes back, so cuts do not matter and the time is linear. */
#include <assert.h>
#include <stdlib.h>

#include "chat/internal.h"
#include "tokenizer/regex.h"

const ReasoningTags qn_reasoning_tags[] = {
    {THINK_OPEN, THINK_CLOSE, false},
    {"[THINK]", "[/THINK]", false},
    {"<|inner_prefix|>", "<|inner_suffix|>", false},
    {"<|channel>thought", "<channel|>", false},
    {"<|channel|>analysis<|message|>", "<|end|><|start|>assistant", true},
    {"<|channel|>final<|message|>", "", false},
    {"<|channel|>final <|constrain|>json<|message|>", "", false},
};

/* Returns false when it needs more text, or has used the last of it. */
typedef bool Stage(Reply *r);

struct Reply {
    json_t *tools;
    Stage *stage;
    Buffer text;
    size_t done, at; /* what lies between these two is read but held back */
    const ReasoningTags *marks;
    bool skips_blanks; /* until something else has been given out */
    bool drops_held;   /* if the reply ends here */
    bool ended, failed;

    /* The call that is being read. */
    bool has_tags, quoted, escaped;
    size_t depth;      /* in its JSON */
    size_t part_start; /* of that, or of its latest name or value */
    Buffer parts;      /* a Range for the JSON, or for each name and value */

    Buffer reasoning, content;
    Buffer calls; /* of ToolCall, which owns its arguments */
};

static Stage at_start, in_reasoning, in_content, at_call, in_json, in_name, in_function, in_value,
    at_call_end;

typedef enum Match { MATCH_NO, MATCH_YES, MATCH_NOT_YET } Match;

/* Moves past `tag` if that is next. */
static Match take(Reply *r, const char *tag) {
    const Text rest = text_at(r->text.data + r->at, r->text.size - r->at), wanted = text_of(tag);
    if (!text_starts(rest, wanted))
        return !r->ended && text_starts(wanted, rest) ? MATCH_NOT_YET : MATCH_NO;
    r->at += wanted.size;
    return MATCH_YES;
}

static void pass_blanks(Reply *r) {
    while (r->at < r->text.size && is_blank(r->text.data[r->at])) r->at++;
}

/* Gives out the text that was held back. */
static void release(Reply *r, Buffer *out) {
    assert(r->done <= r->at && r->at <= r->text.size);
    while (r->skips_blanks && r->done < r->at && is_blank(r->text.data[r->done])) r->done++;
    buffer_add(out, r->text.data + r->done, r->at - r->done);
    if (r->done < r->at) r->skips_blanks = false;
    r->drops_held = false;
    r->done = r->at;
}

static bool go_to(Reply *r, Stage *stage) {
    r->stage = stage;
    return true;
}

/* Drops what is held, which was markup. */
static bool start_section(Reply *r, Stage *stage) {
    r->done = r->at;
    r->skips_blanks = !r->content.size;
    return go_to(r, stage);
}

static bool at_start(Reply *r) {
    pass_blanks(r);
    for (size_t i = 0; i < N_REASONING_TAGS; i++) {
        r->marks = &qn_reasoning_tags[i];
        const Match match = take(r, r->marks->open);
        if (match == MATCH_NOT_YET) return false;
        if (match == MATCH_YES) return start_section(r, in_reasoning);
    }
    return go_to(r, in_content);
}

/* Gives out the text before `tag`, except for blanks at its end. Returns whether the tag came. */
static bool copy_until(Reply *r, const char *tag, Buffer *out) {
    for (;;) {
        const Match match = take(r, tag);
        if (match != MATCH_NO || r->at == r->text.size) return match == MATCH_YES;
        if (!is_blank(r->text.data[r->at++])) release(r, out);
    }
}

static bool in_reasoning(Reply *r) {
    return copy_until(r, r->marks->close, &r->reasoning) &&
           start_section(r, r->marks->ends_message ? at_start : in_content);
}

static bool in_content(Reply *r) {
    if (r->tools && copy_until(r, CALL_OPEN, &r->content)) return go_to(r, at_call);
    if (!r->tools) r->at = r->text.size;
    if (!r->tools || (r->ended && !r->drops_held)) release(r, &r->content);
    return false;
}

static bool give_up_call(Reply *r) {
    release(r, &r->content);
    return go_to(r, in_content);
}

static bool start_part(Reply *r, Stage *stage) {
    r->part_start = r->at;
    return go_to(r, stage);
}

static void end_part(Reply *r, size_t end) {
    buffer_add(&r->parts, &(Range){r->part_start, end}, sizeof(Range));
}

static bool at_call(Reply *r) {
    pass_blanks(r);
    r->parts.size = r->depth = 0;
    r->quoted = r->escaped = false;
    r->has_tags = r->at == r->text.size || r->text.data[r->at] != '{';
    if (!r->has_tags) return start_part(r, in_json);
    const Match match = take(r, "<function=");
    if (match == MATCH_NOT_YET) return false;
    return match == MATCH_YES ? start_part(r, in_name) : give_up_call(r);
}

/* Only finds where the object ends. A tag outside its strings shows early that it never will. */
static bool in_json(Reply *r) {
    while (r->at < r->text.size) {
        const uint8_t c = r->text.data[r->at];
        if (c == (r->quoted ? '\n' : '<')) return give_up_call(r);
        r->at++;
        if (c == '"' && !r->escaped) r->quoted = !r->quoted;
        r->escaped = r->quoted && c == '\\' && !r->escaped;
        if (r->quoted) continue;
        if (c == '{') r->depth++;
        if (c == '}') r->depth--;
        if (r->depth) continue;
        end_part(r, r->at);
        return go_to(r, at_call_end);
    }
    return r->ended && give_up_call(r);
}

/* Of the function or of a parameter. */
static bool in_name(Reply *r) {
    for (; r->at < r->text.size; r->at++) {
        const uint8_t c = r->text.data[r->at];
        if (c == '\n' || c == '<') return give_up_call(r);
        if (c != '>') continue;
        const bool is_first = !r->parts.size;
        end_part(r, r->at++);
        return start_part(r, is_first ? in_function : in_value);
    }
    return r->ended && give_up_call(r);
}

static bool in_function(Reply *r) {
    pass_blanks(r);
    Match match = take(r, "<parameter=");
    if (match == MATCH_YES) return start_part(r, in_name);
    if (match == MATCH_NO) match = take(r, "</function>");
    if (match == MATCH_NOT_YET) return false;
    return match == MATCH_YES ? go_to(r, at_call_end) : give_up_call(r);
}

static bool in_value(Reply *r) {
    for (; r->at < r->text.size; r->at++) {
        const size_t end = r->at;
        const Match match = take(r, "</parameter>");
        if (match == MATCH_NO) continue;
        if (match == MATCH_NOT_YET) return false;
        end_part(r, end);
        return go_to(r, in_function);
    }
    return r->ended && give_up_call(r);
}

static const json_t *read_call(const Reply *r, Buffer *arguments) {
    const Range *ranges = (const Range *)r->parts.data;
    const size_t count = BUFFER_COUNT(r->parts, Range);
    Text *parts = r->parts.failed ? NULL : calloc(count, sizeof(*parts));
    arguments->failed = !parts;
    if (!parts) return NULL;
    for (size_t i = 0; i < count; i++)
        parts[i] = text_at(r->text.data + ranges[i].start, ranges[i].end - ranges[i].start);
    const json_t *function = r->has_tags ? qn_call_from_tags(r->tools, parts, count, arguments)
                                         : qn_call_from_json(r->tools, parts[0], arguments);
    free(parts);
    return function;
}

/* The end of the reply does as well as the closing tag, which a forced call never gets to write. */
static bool at_call_end(Reply *r) {
    pass_blanks(r);
    const Match match = r->ended && r->at == r->text.size ? MATCH_YES : take(r, CALL_CLOSE);
    if (match == MATCH_NOT_YET) return false;
    if (match == MATCH_NO) return give_up_call(r);
    Buffer arguments = {0};
    const json_t *function = read_call(r, &arguments);
    buffer_add(&arguments, "", 1);
    r->failed |= arguments.failed || !buffer_room(&r->calls, sizeof(ToolCall));
    if (!function || r->failed) {
        free(arguments.data);
        return give_up_call(r);
    }
    const ToolCall call = {field_text(function, "name").data, (const char *)arguments.data};
    buffer_add(&r->calls, &call, sizeof(call));
    r->drops_held = true;
    return start_section(r, in_content);
}

QuernStatus qn_reply_new(Reply **reply, ReplyStart start, const json_t *tools, QuernError *err) {
    static Stage *const stages[] = {
        [REPLY_FRESH] = at_start,
        [REPLY_CONTENT] = in_content,
        [REPLY_REASONING] = in_reasoning,
        [REPLY_CALL] = at_call,
    };
    Reply *r = *reply = calloc(1, sizeof(*r));
    if (!r) return FAIL_MEMORY(err);
    r->stage = stages[MIN(start, REPLY_REASONING)];
    r->skips_blanks = start >= REPLY_REASONING;
    if (r->skips_blanks) r->marks = &qn_reasoning_tags[start - REPLY_REASONING];
    if (json_array_size(tools)) r->tools = json_deep_copy(tools);
    if (buffer_room(&r->text, 1) && (r->tools || !json_array_size(tools))) return QUERN_OK;
    qn_reply_free(r);
    *reply = NULL;
    return FAIL_MEMORY(err);
}

void qn_reply_free(Reply *r) {
    if (!r) return;
    const ReplyParts whole = qn_reply_whole(r);
    for (size_t i = 0; i < whole.n_calls; i++) free((char *)whole.calls[i].arguments);
    void *const blocks[] = {r->text.data, r->parts.data, r->reasoning.data, r->content.data,
                            r->calls.data};
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    json_decref(r->tools);
    free(r);
}

static Text text_after(const Buffer *buffer, size_t start) {
    return buffer->size > start ? text_at(buffer->data + start, buffer->size - start) : TEXT("");
}

static ReplyParts parts_after(const Reply *r, ReplyParts old) {
    const size_t n_calls = BUFFER_COUNT(r->calls, ToolCall) - old.n_calls;
    return (ReplyParts){text_after(&r->reasoning, old.reasoning.size),
                        text_after(&r->content, old.content.size),
                        n_calls ? (const ToolCall *)r->calls.data + old.n_calls : NULL, n_calls};
}

ReplyParts qn_reply_whole(const Reply *reply) {
    return parts_after(reply, (ReplyParts){0});
}

QuernStatus qn_reply_feed(Reply *r, Text text, bool last, ReplyParts *news, QuernError *err) {
    const ReplyParts old = qn_reply_whole(r);
    buffer_add(&r->text, text.data, text.size);
    r->ended = last;
    while (r->stage(r)) continue;
    *news = parts_after(r, old);
    const bool failed = r->failed || r->text.failed || r->reasoning.failed || r->content.failed;
    return failed ? FAIL_MEMORY(err) : QUERN_OK;
}

bool qn_reply_looks_for(Text token) {
    static const char calls[] = CALL_OPEN CALL_CLOSE "<function=</function><parameter=</parameter>";
    if (!text_starts(token, TEXT("<")) && !text_starts(token, TEXT("["))) return false;
    bool found = text_find(TEXT(calls), token);
    for (const ReasoningTags *m = qn_reasoning_tags; m < qn_reasoning_tags + N_REASONING_TAGS; m++)
        found = found || text_find(text_of(m->open), token) || text_find(text_of(m->close), token);
    return found;
}
