/* From messages as OpenAI's clients send them to messages as a template wants them. Templates
 * differ in that and do not say, so where it matters this one is tried on a small conversation. */
#include <stdlib.h>
#include <time.h>

#include "chat/internal.h"

typedef enum Speaker { BY_SYSTEM, BY_USER, BY_ASSISTANT, BY_TOOL, N_SPEAKERS } Speaker;

static const struct {
    const char *name;
    Speaker speaker;
} roles[] = {
    {"system", BY_SYSTEM},       {"developer", BY_SYSTEM}, {"user", BY_USER},
    {"assistant", BY_ASSISTANT}, {"tool", BY_TOOL},        {"function", BY_TOOL},
    {"ipython", BY_TOOL},
};

/* N_SPEAKERS for a role that we do not know. */
static Speaker speaker_of(const json_t *message) {
    for (size_t i = 0; i < COUNT(roles); i++)
        if (field_is(message, "role", roles[i].name)) return roles[i].speaker;
    return N_SPEAKERS;
}

static bool is_key(const JsonPlace *place, const char *key) {
    return place->key && !strcmp(place->key, key);
}

/* A known role counts as the template's, since some build tokens of it: '<|' + role + '|>'. */
TextOrigin qn_chat_origin(const JsonPlace *place) {
    enum { PART_DEPTH = 5 };        /* of messages[i].content[j].text */
    const JsonPlace *path[3] = {0}; /* a variable, a message and a field, at best */
    for (int depth = 1; place->up; place = place->up, depth++) {
        if (depth > PART_DEPTH) return FROM_DATA;
        path[2] = path[1];
        path[1] = path[0];
        path[0] = place;
    }
    if (!path[2] || !is_key(path[0], "messages")) return FROM_DATA;
    const Speaker speaker = speaker_of(path[1]->value);
    if (is_key(path[2], "role")) return speaker == N_SPEAKERS ? FROM_DATA : FROM_TEMPLATE;
    const bool trusted = speaker == BY_ASSISTANT || speaker == BY_SYSTEM;
    return trusted && is_key(path[2], "content") ? FROM_ASSISTANT : FROM_DATA;
}

enum { CALL_NULL_CONTENT = 1, CALL_TEXT_ARGUMENTS = 2, N_CALL_STYLES = 4, UNTRIED = -1 };

/* The forms that a message's content may have. */
typedef enum ContentForm { AS_STRING, AS_PARTS, WITH_PICTURE, N_FORMS } ContentForm;

typedef struct TemplateProbe {
    const ChatTemplate *t;
    Text placeholder; /* of a picture */
    bool has_tools;
    bool knows_developer, knows_pictures, wants_thinking;
    bool tried[N_FORMS][N_SPEAKERS], takes[N_FORMS][N_SPEAKERS];
    int call_style;
    bool failed; /* for lack of memory */
} TemplateProbe;

static void set(TemplateProbe *a, json_t *object, const char *key, json_t *value) {
    a->failed |= json_object_set_new_nocheck(object, key, value) != 0;
}

/* Whether what the template makes of some messages has "q1x", `between` and then "q2x", but not the
 * JSON or Python of a list of parts among them. */
static bool shows(TemplateProbe *a, json_t *messages, Text between) {
    json_t *tools = a->has_tools ? json_pack("[{ss s{ss ss s{ss s{s{ss ss}} s[s]}}}]", "type",
                                             "function", "function", "name", "f", "description",
                                             "f", "parameters", "type", "object", "properties", "a",
                                             "type", "string", "description", "a", "required", "a")
                                 : json_null();
    json_t *variables =
        json_pack("{so so sb}", "messages", messages, "tools", tools, "add_generation_prompt", 1);
    Rendering out;
    const QuernStatus status =
        qn_template_render(a->t->compiled, a->t->tokens, variables, NULL, &out, NULL);
    a->failed |= !variables || status == QUERN_ERR_MEMORY;
    const char *first = status ? NULL : strstr(out.text, "q1x");
    const char *second = first ? strstr(first, "q2x") : NULL;
    const Text middle = {first, second ? second - first : 0};
    const bool shown =
        second && !text_find(middle, TEXT("text")) && (!between.size || text_find(middle, between));
    free(out.text);
    json_decref(variables);
    return shown;
}

static json_t *trial_message(const char *role, json_t *content) {
    return json_pack("{ss so}", "role", role, "content", content);
}

static json_t *trial_question(void) {
    return trial_message("user", json_string("a"));
}

static json_t *trial_call(int style, const char *argument, json_t *result) {
    json_t *arguments = style & CALL_TEXT_ARGUMENTS ? json_sprintf("{\"a\": \"%s\"}", argument)
                                                    : json_pack("{ss}", "a", argument);
    return json_pack("[o {ss ss? s[{ss ss s{ss so}}]} {ss ss ss so}]", trial_question(), "role",
                     "assistant", "content", style & CALL_NULL_CONTENT ? NULL : "", "tool_calls",
                     "id", "abcdefghi", "type", "function", "function", "name", "f", "arguments",
                     arguments, "role", "tool", "tool_call_id", "abcdefghi", "name", "f", "content",
                     result);
}

/* The first way of writing a call that the template shows. */
static int call_style(TemplateProbe *a) {
    for (int style = 0; a->call_style == UNTRIED && style < N_CALL_STYLES; style++)
        if (shows(a, trial_call(style, "q1x q2x", json_string("a")), TEXT("")))
            a->call_style = style;
    if (a->call_style == UNTRIED) a->call_style = 0;
    return a->call_style;
}

static json_t *text_part(json_t *text) {
    return json_pack("{ss so}", "type", "text", "text", text);
}

/* This is how transformers has one. */
static json_t *picture_part(void) {
    return json_pack("{ss}", "type", "image");
}

static json_t *trial_content(ContentForm form) {
    if (form == AS_STRING) return json_string("q1x q2x");
    json_t *first = text_part(json_string("q1x")), *second = text_part(json_string("q2x"));
    return form == AS_PARTS ? json_pack("[oo]", first, second)
                            : json_pack("[ooo]", first, picture_part(), second);
}

static json_t *trial_conversation(TemplateProbe *a, Speaker speaker, json_t *parts) {
    if (speaker == BY_SYSTEM)
        return json_pack("[oo]", trial_message("system", parts), trial_question());
    if (speaker == BY_USER) return json_pack("[o]", trial_message("user", parts));
    if (speaker == BY_TOOL) return trial_call(call_style(a), "a", parts);
    return json_pack("[ooo]", trial_question(), trial_message("assistant", parts),
                     trial_question());
}

static bool takes(TemplateProbe *a, ContentForm form, Speaker speaker) {
    if (speaker == N_SPEAKERS) return false;
    if (!a->tried[form][speaker])
        a->takes[form][speaker] = shows(a, trial_conversation(a, speaker, trial_content(form)),
                                        form == WITH_PICTURE ? a->placeholder : TEXT(""));
    a->tried[form][speaker] = true;
    return a->takes[form][speaker];
}

static json_t *joined(const Text *texts, size_t count) {
    Buffer all = {0};
    for (size_t i = 0; i < count; i++) buffer_add(&all, texts[i].data, texts[i].size);
    json_t *string =
        all.failed ? NULL : json_stringn_nocheck(all.size ? (char *)all.data : "", all.size);
    free(all.data);
    return string;
}

/* Newlines part texts from each other, but not from pictures. */
static json_t *join_parts(const json_t *parts) {
    const size_t count = 2 * json_array_size(parts);
    Text *texts = calloc(count + 1, sizeof(*texts));
    for (size_t i = 0; texts && i < count; i += 2) {
        const json_t *part = json_array_get(parts, i / 2);
        const bool follows_text = i && !qn_chat_is_picture(json_array_get(parts, i / 2 - 1));
        texts[i] = follows_text && !qn_chat_is_picture(part) ? TEXT("\n") : TEXT("");
        texts[i + 1] = qn_chat_is_picture(part) ? TEXT(PICTURE_MARK) : field_text(part, "text");
    }
    json_t *string = texts ? joined(texts, count) : NULL;
    free(texts);
    return string;
}

/* Turns arguments that came as a string into an object. An empty string gives {}, and one that is
 * no JSON object stays a string. */
static void parse_arguments(TemplateProbe *a, json_t *function) {
    const json_t *given = json_object_get(function, "arguments");
    if (!json_is_absent(given) && !json_is_string(given)) return;
    const Text text = json_as_text(given).size ? json_as_text(given) : TEXT("{}");
    json_t *parsed = json_loadb(text.data, text.size, JSON_ALLOW_NUL, NULL);
    if (json_is_object(parsed))
        set(a, function, "arguments", parsed);
    else
        json_decref(parsed);
}

/* Also takes the URLs from its pictures. */
static ContentForm form_of_parts(TemplateProbe *a, json_t *parts) {
    ContentForm form = AS_PARTS;
    for (size_t i = 0; i < json_array_size(parts); i++) {
        if (!qn_chat_is_picture(json_array_get(parts, i))) continue;
        a->failed |= json_array_set_new(parts, i, picture_part()) != 0;
        form = WITH_PICTURE;
    }
    return form;
}

static void adapt_content(TemplateProbe *a, json_t *message, bool has_calls) {
    const Speaker speaker = speaker_of(message);
    json_t *content = json_object_get(message, "content");
    if (json_is_array(content) &&
        (!json_array_size(content) || !takes(a, form_of_parts(a, content), speaker)))
        set(a, message, "content", join_parts(content));
    content = json_object_get(message, "content");
    if (json_is_array(content) || json_as_text(content).size) return;
    const bool as_null = has_calls && call_style(a) & CALL_NULL_CONTENT;
    set(a, message, "content", as_null ? json_null() : json_string(""));
}

/* Some templates for pictures lose a text that is not in a list, and fail on an empty one. */
static void put_text_in_list(TemplateProbe *a, json_t *message) {
    json_t *content = json_object_get(message, "content");
    if (!a->knows_pictures || !json_is_string(content) || takes(a, AS_STRING, BY_USER)) return;
    if (takes(a, AS_PARTS, BY_USER) && !takes(a, AS_STRING, speaker_of(message)))
        set(a, message, "content", json_pack("[o]", text_part(json_incref(content))));
}

static void adapt_reasoning(TemplateProbe *a, json_t *message, bool has_calls) {
    json_t *reasoning = json_object_get(message, "reasoning_content");
    if (!reasoning) reasoning = json_object_get(message, "reasoning");
    if (!json_is_string(reasoning)) return;
    set(a, message, "reasoning_content", json_incref(reasoning));
    /* gpt-oss takes the content beside a call for its reasoning, and refuses to have both. */
    if (a->wants_thinking && !json_object_get(message, "thinking") &&
        !(has_calls && field_text(message, "content").size))
        set(a, message, "thinking", json_incref(reasoning));
}

/* Clients send fields that are null, and templates ask whether a field is there. */
static void adapt_message(TemplateProbe *a, json_t *message) {
    const char *key;
    size_t size;
    json_t *value;
    void *next;
    json_object_keylen_foreach_safe(message, next, key, size, value) {
        if (json_is_null(value) && strcmp(key, "content") != 0)
            json_object_deln(message, key, size);
    }
    json_t *calls = json_object_get(message, "tool_calls");
    const size_t n_calls = json_array_size(calls);
    if (!n_calls) json_object_del(message, "tool_calls");
    for (size_t i = 0; i < n_calls && !(call_style(a) & CALL_TEXT_ARGUMENTS); i++)
        parse_arguments(a, (json_t *)qn_tool_function(json_array_get(calls, i)));
    if (!a->knows_developer && field_is(message, "role", "developer"))
        set(a, message, "role", json_string("system"));
    adapt_content(a, message, n_calls);
    adapt_reasoning(a, message, n_calls);
    put_text_in_list(a, message);
}

static void mark_end(TemplateProbe *a, json_t *message) {
    const json_t *parts = json_object_get(message, "content");
    json_t *holder =
        json_is_array(parts) ? json_array_get(parts, json_array_size(parts) - 1) : message;
    const char *key = holder == message ? "content" : "text";
    set(a, holder, key, joined((Text[]){field_text(holder, key), TEXT(CONTINUE_MARK)}, 2));
}

static const char *fault_of(const json_t *message, bool sees) {
    if (!json_is_object(message)) return ": should be an object";
    if (!field_text(message, "role").size) return ".role: should be a name such as \"user\"";
    const json_t *content = json_object_get(message, "content");
    if (!json_is_absent(content) && !json_is_string(content) && !json_is_array(content))
        return ".content: should be a string, a list of parts or null";
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i);
        const bool is_text =
            field_is(part, "type", "text") && json_is_string(json_object_get(part, "text"));
        if (!is_text && !qn_chat_is_picture(part))
            return ".content: has a part that is not text or a picture";
        if (!is_text && !sees) return ".content: has a picture, which needs a vision tower";
    }
    if (!json_is_absent(json_object_get(message, "audio"))) return ".audio: quern takes no sound";
    if (json_array_size(json_object_get(message, "images")))
        return ".images: is not supported: use parts of the type image_url";
    if (!json_is_absent(json_object_get(message, "function_call")))
        return ".function_call: is not supported: use tool_calls";
    const json_t *calls = json_object_get(message, "tool_calls");
    if (!json_is_absent(calls) && !json_is_array(calls)) return ".tool_calls: should be a list";
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (!field_text(qn_tool_function(json_array_get(calls, i)), "name").size)
            return ".tool_calls: has a call without the name of a function";
    return NULL;
}

static QuernStatus check_request(const ChatRequest *request, QuernError *err) {
    static const char *const ours[] = {"messages", "tools", "add_generation_prompt"};
    const size_t count = json_array_size(request->messages);
    if (!count) return FAIL(err, QUERN_ERR_ARGUMENT, "messages: should be a list of at least one");
    for (size_t i = 0; i < count; i++) {
        const char *fault = fault_of(json_array_get(request->messages, i), request->pictures);
        if (fault) return FAIL(err, QUERN_ERR_ARGUMENT, "messages[%zu]%s", i, fault);
    }
    if (request->ending == CHAT_CONTINUE &&
        speaker_of(json_array_get(request->messages, count - 1)) != BY_ASSISTANT)
        return FAIL(err, QUERN_ERR_ARGUMENT, "messages: only the assistant's can be continued");
    if (!json_is_absent(request->variables) && !json_is_object(request->variables))
        return FAIL(err, QUERN_ERR_ARGUMENT, "chat_template_kwargs: should be an object");
    for (size_t i = 0; i < COUNT(ours); i++)
        if (json_object_get(request->variables, ours[i]))
            return FAIL(err, QUERN_ERR_ARGUMENT, "chat_template_kwargs: cannot set '%s'", ours[i]);
    /* To a template, "false" is true. */
    if (json_is_string(json_object_get(request->variables, "enable_thinking")))
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "chat_template_kwargs: enable_thinking should be true or false, not a string");
    return qn_tools_check(request->tools, err);
}

static bool mentions(const ChatTemplate *t, const char *word) {
    return text_find(t->source, text_of(word));
}

static void set_default(TemplateProbe *a, json_t *variables, const char *name, json_t *value) {
    if (json_is_absent(json_object_get(variables, name)))
        set(a, variables, name, value);
    else
        json_decref(value);
}

static json_t *today(const json_t *variables, const char *format) {
    char text[32];
    struct tm now;
    const time_t seconds = qn_template_time(variables);
    return json_stringn(
        text, localtime_r(&seconds, &now) ? strftime(text, sizeof(text), format, &now) : 0);
}

/* Templates that are written for llama.cpp count on the variables that it always sets, and on its
 * one switch for their several ways to keep earlier reasoning. */
static void set_defaults(TemplateProbe *a, json_t *variables) {
    static const struct {
        const char *name;
        bool preserves;
    } switches[] = {
        {"preserve_thinking", true},
        {"clear_thinking", false},
        {"drop_thinking", false},
        {"truncate_history_thinking", false},
    };
    set_default(a, variables, "documents", json_null());
    /* Apertus deliberates only on request, in llama.cpp as in transformers. */
    set_default(a, variables, "enable_thinking", json_boolean(!mentions(a->t, "<|inner_prefix|>")));
    set_default(a, variables, "date_string", today(variables, "%d %b %Y"));
    set_default(a, variables, "datetime", today(variables, "%b %d %Y"));
    const json_t *preserve = json_object_get(variables, "preserve_reasoning");
    for (size_t i = 0; json_is_boolean(preserve) && i < COUNT(switches); i++)
        set_default(a, variables, switches[i].name,
                    json_boolean(json_is_true(preserve) == switches[i].preserves));
}

QuernStatus qn_chat_variables(json_t **variables, const ChatTemplate *t, const ChatRequest *request,
                              QuernError *err) {
    TRY(check_request(request, err));
    TemplateProbe a = {
        .t = t,
        .placeholder = request->pictures ? request->pictures->placeholder : TEXT(""),
        .has_tools = json_array_size(request->tools),
        .knows_developer = mentions(t, "'developer'") || mentions(t, "\"developer\""),
        .wants_thinking = mentions(t, "message.thinking") && !mentions(t, "reasoning_content"),
        .knows_pictures = mentions(t, "image"),
        .call_style = UNTRIED,
    };
    json_t *messages = json_deep_copy(request->messages);
    const size_t count = json_array_size(messages);
    for (size_t i = 0; i < count; i++) adapt_message(&a, json_array_get(messages, i));
    if (count && request->ending == CHAT_CONTINUE)
        mark_end(&a, json_array_get(messages, count - 1));

    const bool prompts = request->ending == CHAT_PROMPT || request->ending == CHAT_CALL;
    *variables =
        json_is_object(request->variables) ? json_deep_copy(request->variables) : json_object();
    set(&a, *variables, "messages", messages);
    set(&a, *variables, "tools", a.has_tools ? json_deep_copy(request->tools) : json_null());
    set(&a, *variables, "add_generation_prompt", json_boolean(prompts));
    set_defaults(&a, *variables);
    return a.failed ? FAIL_MEMORY(err) : QUERN_OK;
}
