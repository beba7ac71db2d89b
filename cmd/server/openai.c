/* /v1/completions, and the envelope that it shares with chat. */
#include <stdlib.h>
#include <sys/random.h>

#include "generate/infill.h"
#include "task.h"
#include "tokenizer/unicode.h"

enum { ID_LETTERS = 24 };

QuernStatus make_id(char id[ID_SIZE], const char *prefix, int n_letters, QuernError *err) {
    static const char letters[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
    uint8_t random[ID_LETTERS];
    if (getentropy(random, sizeof(random)) != 0) return FAIL_ERRNO(err, "random id");
    for (size_t i = 0; i < sizeof(random); i++) random[i] = letters[random[i] % strlen(letters)];
    snprintf(id, ID_SIZE, "%s%.*s", prefix, n_letters, random);
    return QUERN_OK;
}

QuernStatus openai_begin(Task *t, const char *prefix, const char *object, QuernError *err) {
    t->object = object;
    t->created = time(NULL);
    return make_id(t->id, prefix, ID_LETTERS, err);
}

int32_t openai_shown_tokens(const Event *event) {
    const int32_t n = event->n_tokens;
    return n - (n && quern_token_ends_text(server.vocab, event->tokens[n - 1]));
}

json_t *openai_finish_reason(const Event *event) {
    if (!event->finish) return json_null();
    const bool ended = event->finish == FINISH_EOS || event->finish == FINISH_STOP;
    return json_string(ended ? "stop" : "length");
}

static json_t *envelope(const Task *t, json_t *choices) {
    return json_pack("{ss ss sI so ss+ so}", "id", t->id, "object", t->object, "created",
                     (json_int_t)t->created, "model", json_text(server.name), "system_fingerprint",
                     "quern-", quern_version(), "choices", choices);
}

/* A prompt counts once, however many choices it has. */
static json_t *describe_usage(const Task *t) {
    json_int_t prompt = 0, cached = 0, completion = 0;
    for (size_t i = 0; i < t->n_choices; i++) {
        const Choice *choice = &t->choices[i];
        completion += choice->timings.n_predicted;
        if (i % t->settings.n) continue;
        prompt += (json_int_t)BUFFER_COUNT(choice->input->ids, int32_t);
        cached += choice->timings.n_cached;
    }
    return json_pack("{sI sI sI s{sI}}", "prompt_tokens", prompt, "completion_tokens", completion,
                     "total_tokens", prompt + completion, "prompt_tokens_details", "cached_tokens",
                     cached);
}

json_t *openai_reply(Task *t, json_t *choices) {
    json_t *reply = envelope(t, choices);
    object_add(&reply, "usage", describe_usage(t));
    object_add(&reply, "timings", describe_timings(&t->choices->timings));
    return reply;
}

QuernStatus openai_send(Task *t, json_t *choice, const Event *event, QuernError *err) {
    json_t *chunk = envelope(t, json_pack("[o]", choice));
    if (event->finish || t->settings.timings_per_token)
        object_add(&chunk, "timings", describe_timings(&event->timings));
    return send_event(t->request, chunk, err);
}

QuernStatus openai_end_stream(Task *t, QuernError *err) {
    if (t->settings.include_usage) TRY(send_event(t->request, openai_reply(t, json_array()), err));
    send_raw(t->request, "data: [DONE]\n\n");
    return QUERN_OK;
}

/* Text completions */

static size_t count_characters(Text text) {
    size_t count = 0;
    for (size_t i = 0; i < text.size; i++) count += !is_continuation(text.data[i]);
    return count;
}

/* Where several tokens read alike, the likeliest stands. */
static json_t *logprobs_by_token(const json_t *alternatives) {
    json_t *object = json_object();
    for (size_t i = 0; i < json_array_size(alternatives); i++) {
        const json_t *item = json_array_get(alternatives, i);
        const char *token = json_string_value(json_object_get(item, "token"));
        if (!json_object_get(object, token))
            object_add(&object, token, json_incref(json_object_get(item, "logprob")));
    }
    return object;
}

/* OpenAI's four lists, and llama.cpp's one. */
static json_t *describe_logprobs(const Task *t, Choice *choice, const Event *event) {
    if (!t->settings.completion.params.n_probs) return json_null();
    json_t *content = json_array();
    json_t *tokens = json_array(), *logprobs = json_array(), *top = json_array(),
           *at = json_array();
    for (int32_t i = 0; i < openai_shown_tokens(event) && content; i++) {
        json_t *item = describe_token_logprobs(event, i, t->n_alternatives);
        list_add(&tokens, json_incref(json_object_get(item, "token")));
        list_add(&logprobs, json_incref(json_object_get(item, "logprob")));
        list_add(&top, frozen(logprobs_by_token(json_object_get(item, "top_logprobs"))));
        list_add(&at, json_integer((json_int_t)choice->offset));
        choice->offset += count_characters(token_piece(event->tokens[i]));
        list_add(&content, frozen(item));
    }
    return json_pack("{so so so so so}", "tokens", tokens, "token_logprobs", logprobs,
                     "top_logprobs", top, "text_offset", at, "content", content);
}

static json_t *echo_before(const Input *input, Text text) {
    json_t *prompt =
        input->text ? json_incref((json_t *)input->text)
                    : detokenized((int32_t *)input->ids.data, BUFFER_COUNT(input->ids, int32_t));
    Buffer both = {.failed = !prompt};
    buffer_add(&both, json_string_value(prompt), json_string_length(prompt));
    buffer_add(&both, text.data, text.size);
    json_t *string = both.failed ? NULL : json_bytes((const char *)both.data, both.size);
    json_decref(prompt);
    free(both.data);
    return string;
}

static json_t *describe_choice(Task *t, Choice *choice, const Event *event) {
    json_t *text = t->echo && !choice->begun ? echo_before(choice->input, event->text)
                                             : json_bytes(event->text.data, event->text.size);
    return json_pack("{sI so so so}", "index", (json_int_t)event->index, "text", text, "logprobs",
                     describe_logprobs(t, choice, event), "finish_reason",
                     openai_finish_reason(event));
}

static QuernStatus stream_event(Task *t, Choice *choice, const Event *event, QuernError *err) {
    return openai_send(t, describe_choice(t, choice, event), event, err);
}

static const Dialect completions = {describe_choice, openai_reply, stream_event, openai_end_stream};

QuernStatus post_openai_completion(Request *r, QuernError *err) {
    Task *t;
    TRY(task_open(&t, r, &completions, err));
    TRY(openai_begin(t, "cmpl-", "text_completion", err));
    Fields f = {.json = r->json, .err = err};
    GenerationParams *params = &t->settings.completion.params;
    t->n_alternatives = params->n_probs;
    if (!json_is_false(get_any(&f, "logprobs")) &&
        get_int(&f, "logprobs", 0, MAX_PROBS, &t->n_alternatives))
        params->n_probs = MAX(t->n_alternatives, 1);
    if (get_flag(&f, "echo", &t->echo) && t->echo && params->n_probs)
        field_fails(&f, "echo", "is not supported with logprobs: a prompt's are not computed");

    Infill infill = {0};
    if (get_text(&f, "suffix", &infill.suffix) && infill.suffix.size) {
        get_text(&f, "prompt", &infill.prefix);
        if (t->echo) field_fails(&f, "echo", "conflicts with suffix");
    }
    TRY(f.status);
    TRY(infill.suffix.size ? task_add_infill(t, &infill, err) : task_add_prompts(t, err));
    return task_run(t, err);
}
