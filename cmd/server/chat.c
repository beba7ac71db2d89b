/* /v1/chat/completions, and the routes that only apply the template. */
#include <stdlib.h>

#include "media.h"
#include "task.h"

const char *const reasoning_formats[] = {"none", "auto", "deepseek", NULL};

/* Replies */

static void add_text(json_t **message, const char *name, Text text) {
    if (text.size) object_add(message, name, json_bytes(text.data, text.size));
}

/* Mistral's templates refuse any other length. */
enum { CALL_ID_LETTERS = 9 };

static json_t *describe_calls(const Task *t, Choice *choice, const ReplyParts *parts) {
    json_t *calls = json_array();
    for (size_t i = 0; i < parts->n_calls && !(t->one_call && choice->n_calls); i++) {
        char id[ID_SIZE];
        json_t *call = make_id(id, "", CALL_ID_LETTERS, NULL)
                           ? NULL
                           : json_pack("{ss ss s{so so}}", "id", id, "type", "function", "function",
                                       "name", json_text(parts->calls[i].name), "arguments",
                                       json_text(parts->calls[i].arguments));
        if (t->settings.completion.stream)
            object_add(&call, "index", json_integer((json_int_t)choice->n_calls));
        choice->n_calls++;
        list_add(&calls, call);
    }
    return calls;
}

/* What an event adds to the assistant's message. */
static json_t *describe_message(const Task *t, Choice *choice, const Event *event) {
    ReplyParts parts;
    if (!choice->reply && qn_reply_new(&choice->reply, t->start, t->tools, NULL)) return NULL;
    if (qn_reply_feed(choice->reply, event->text, event->finish, &parts, NULL)) return NULL;
    json_t *message = json_object();
    if (!choice->begun) {
        object_add(&message, "role", json_string("assistant"));
        object_add(&message, "content", parts.n_calls ? json_null() : json_string(""));
    }
    add_text(&message, "content", parts.content);
    add_text(&message, "reasoning_content", parts.reasoning);
    if (parts.n_calls && !(t->one_call && choice->n_calls))
        object_add(&message, "tool_calls", describe_calls(t, choice, &parts));
    return message;
}

static json_t *describe_choice(const Task *t, const Choice *choice, const Event *event,
                               json_t *message) {
    const int32_t n_tokens = openai_shown_tokens(event);
    const bool stream = t->settings.completion.stream;
    const bool has_logprobs = t->settings.completion.params.n_probs && (n_tokens || !stream);
    json_t *logprobs = json_null();
    if (has_logprobs)
        logprobs =
            json_pack("{so}", "content", describe_position(event, n_tokens, t->n_alternatives));
    const bool calls_tools = choice->n_calls && event->finish == FINISH_EOS;
    json_t *reason = calls_tools ? json_string("tool_calls") : openai_finish_reason(event);
    return json_pack("{sI so so so}", "index", (json_int_t)event->index,
                     stream ? "delta" : "message", message, "logprobs", logprobs, "finish_reason",
                     reason);
}

static json_t *describe_result(Task *t, Choice *choice, const Event *event) {
    json_t *message = describe_message(t, choice, event);
    return describe_choice(t, choice, event, message);
}

/* The reason for the end comes in an event of its own. */
static QuernStatus stream_event(Task *t, Choice *choice, const Event *event, QuernError *err) {
    json_t *delta = describe_message(t, choice, event);
    if (!delta) return FAIL_MEMORY(err);
    Event part = *event;
    part.finish = FINISH_NOT_YET;
    if (json_object_size(delta) ||
        (t->settings.completion.params.n_probs && openai_shown_tokens(event)))
        TRY(openai_send(t, describe_choice(t, choice, &part, delta), &part, err));
    else
        json_decref(delta);
    if (!event->finish) return QUERN_OK;
    part = *event;
    part.n_tokens = 0;
    return openai_send(t, describe_choice(t, choice, &part, json_object()), &part, err);
}

static const Dialect chat = {describe_result, openai_reply, stream_event, openai_end_stream};

/* Requests */

enum { CHOOSE_AUTO, CHOOSE_NONE, CHOOSE_REQUIRED };

typedef struct Conversation {
    ChatRequest request;
    int32_t tool_choice;
    const char *tool_name; /* that must be called, or NULL */
    int32_t reasoning_format;
} Conversation;

static void read_tools(Task *t, Conversation *c, Fields *f) {
    c->request.tools = get_typed(f, "tools", JSON_ARRAY);
    const json_t *choice = get_any(f, "tool_choice");
    if (json_is_object(choice)) {
        c->tool_choice = CHOOSE_REQUIRED;
        c->tool_name =
            json_string_value(json_object_get(json_object_get(choice, "function"), "name"));
        if (!c->tool_name) field_fails(f, "tool_choice", "must have the name of a function");
    } else {
        get_choice(f, "tool_choice", CHOICES("auto", "none", "required"), &c->tool_choice);
    }

    const bool has_tools = json_array_size(c->request.tools);
    bool parallel = true;
    get_flag(f, "parallel_tool_calls", &parallel);
    t->one_call = !parallel;
    t->tools = has_tools && c->tool_choice != CHOOSE_NONE ? c->request.tools : NULL;
    if (c->tool_choice == CHOOSE_REQUIRED && !has_tools)
        field_fails(f, "tool_choice", "there are no tools");
    if (t->tools && t->settings.gbnf.size) field_fails(f, "grammar", "conflicts with tools");
}

/* As in llama.cpp, a last message from the assistant is the start of the reply. */
static ChatEnding read_ending(const Conversation *c, Fields *f) {
    const json_t *messages = c->request.messages;
    const json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    const Text role = text_of_json(json_object_get(last, "role"));
    const bool has_calls = json_array_size(json_object_get(last, "tool_calls")) > 0;

    /* By default an assistant's last message is the start of the answer. */
    bool continues = !flags.no_prefill && text_equal(role, TEXT("assistant")) && !has_calls;
    bool opens = true;
    if (get_flag(f, "add_generation_prompt", &opens)) continues = false;
    get_flag(f, "continue_final_message", &continues);
    if (c->tool_choice == CHOOSE_REQUIRED) return CHAT_CALL;
    if (continues) return CHAT_CONTINUE;
    return opens ? CHAT_PROMPT : CHAT_CLOSED;
}

/* The flags' variables under the request's. A reply that is held to a grammar cannot reason. */
static json_t *read_variables(const Task *t, const Conversation *c, Fields *f) {
    json_t *own = (json_t *)get_typed(f, "chat_template_kwargs", JSON_OBJECT);
    json_t *effort = (json_t *)get_typed(f, "reasoning_effort", JSON_STRING);
    json_t *variables =
        flags.template_variables ? json_copy(flags.template_variables) : json_object();
    if (flags.thinking != THINKING_AUTO)
        object_add(&variables, "enable_thinking", json_boolean(flags.thinking == THINKING_ON));
    const bool effortless = text_equal(text_of_json(effort), TEXT("none"));
    if (effort && !effortless) object_add(&variables, "reasoning_effort", json_incref(effort));
    const char *name;
    json_t *value;
    json_object_foreach(own, name, value) object_add(&variables, name, json_incref(value));
    if (effortless || t->settings.constraint || c->tool_choice == CHOOSE_REQUIRED)
        object_add(&variables, "enable_thinking", json_false());
    if (!variables && !f->status) f->status = FAIL_MEMORY(f->err);
    return variables;
}

static QuernStatus make_input(Task *t, const ChatRequest *request, ChatPrompt *rendered,
                              QuernError *err) {
    Input *input = &t->inputs[t->n_inputs++];
    TRY(read_chat_pictures(&input->pictures, t->request, request->messages, err));
    if (request->text_only && input->pictures.count)
        return render_with_markers(*request, input->pictures.count, rendered, err);
    Prompt prompt;
    TRY(qn_layout_chat(server.info.layout, server.chat, request, input->pictures, &prompt, rendered,
                       err));
    input_take(input, prompt);
    return QUERN_OK;
}

/* `c` starts with only the request's `text_only` and `max_tokens`. The ids go to the task's input.
 */
static QuernStatus render(Task **task, Request *r, Conversation *c, ChatPrompt *prompt,
                          QuernError *err) {
    TRY(task_open(task, r, &chat, err));
    if (!server.chat)
        return REFUSE(r, 501, err, "%s; see --chat-template-file", server.no_chat.message);
    Fields f = {.json = r->json, .err = err};
    c->reasoning_format = flags.reasoning_format;
    if (asks_for_something(get_any(&f, "echo")))
        field_fails(&f, "echo", "is not supported: a reply has only what is new");
    field_is_needed(&f, "messages");
    c->request.messages = get_typed(&f, "messages", JSON_ARRAY);
    get_choice(&f, "reasoning_format", reasoning_formats, &c->reasoning_format);
    read_tools(*task, c, &f);
    c->request.ending = read_ending(c, &f);
    json_t *variables = read_variables(*task, c, &f);
    ChatRequest request = c->request;
    request.variables = variables;
    if (!f.status) f.status = make_input(*task, &request, prompt, err);
    json_decref(variables);
    return f.status;
}

static QuernStatus constrain_calls(Task *t, const Conversation *c, QuernError *err) {
    t->must_call = c->tool_choice == CHOOSE_REQUIRED;
    if (!t->must_call && !(t->tools && t->settings.constraint)) return QUERN_OK;
    return qn_chat_call_schema(&t->call_schema, t->tools, c->tool_name, err);
}

static QuernStatus read_logprobs(Task *t, QuernError *err) {
    Fields f = {.json = t->request->json, .err = err};
    int32_t *n_probs = &t->settings.completion.params.n_probs;
    bool wanted = *n_probs;
    t->n_alternatives = *n_probs;
    get_flag(&f, "logprobs", &wanted);
    if (get_int(&f, "top_logprobs", 0, MAX_PROBS, &t->n_alternatives) && t->n_alternatives &&
        !wanted)
        field_fails(&f, "top_logprobs", "needs logprobs to be true");
    *n_probs = wanted ? MAX(t->n_alternatives, 1) : 0;
    return f.status;
}

static Text spell(const void *arg, int32_t id) {
    return qn_chat_token_text(arg, id);
}

QuernStatus post_chat(Request *r, QuernError *err) {
    Task *t;
    Conversation c = {.request.max_tokens = server.info.max_tokens};
    ChatPrompt prompt = {0};
    const QuernStatus status = render(&t, r, &c, &prompt, err);
    if (status) return prompt.n_ids ? task_refuse_length(t, prompt.n_ids, false, err) : status;
    const bool unparted = !c.reasoning_format || t->settings.constraint;
    t->start = unparted && prompt.start != REPLY_CALL ? REPLY_CONTENT : prompt.start;
    qn_chat_prompt_free(&prompt);

    t->settings.completion.params.spell = spell;
    t->settings.completion.params.spell_arg = server.chat;
    const bool stream = t->settings.completion.stream;
    TRY(openai_begin(t, "chatcmpl-", stream ? "chat.completion.chunk" : "chat.completion", err));
    TRY(read_logprobs(t, err));
    TRY(constrain_calls(t, &c, err));
    return task_run(t, err);
}

static QuernStatus describe_prompt(Request *r, bool as_text, QuernError *err) {
    Task *t;
    Conversation c = {
        .request = {.text_only = as_text, .max_tokens = MAX(server.info.max_tokens, MAX_ITEMS)}};
    ChatPrompt prompt;
    TRY(render(&t, r, &c, &prompt, err));
    json_t *reply = as_text
                        ? json_pack("{so}", "prompt", json_bytes(prompt.text, prompt.size))
                        : json_pack("{ss sI}", "object", "response.input_tokens", "input_tokens",
                                    (json_int_t)BUFFER_COUNT(t->inputs->ids, int32_t));
    qn_chat_prompt_free(&prompt);
    return reply_json(r, reply, err);
}

QuernStatus post_apply_template(Request *r, QuernError *err) {
    return describe_prompt(r, true, err);
}

QuernStatus post_input_tokens(Request *r, QuernError *err) {
    return describe_prompt(r, false, err);
}
