/* /completion and /infill, in llama.cpp's words. */
#include <stdlib.h>

#include "generate/infill.h"
#include "task.h"

static const char *stop_type(Finish finish) {
    return finish == FINISH_EOS ? "eos" : finish == FINISH_STOP ? "word" : "limit";
}

static const json_t *follow_path(const json_t *json, const char *path) {
    for (size_t size;; path += size + 1) {
        size = strcspn(path, "/");
        json = json_object_getn(json, path, size);
        if (!path[size]) return json;
    }
}

/* Takes over `whole`. A path such as "timings/prompt_n" becomes one name. */
static json_t *pick_fields(json_t *whole, const json_t *paths) {
    if (!whole || !json_array_size(paths)) return whole;
    json_t *picked = json_object();
    for (size_t i = 0; i < json_array_size(paths); i++) {
        const char *path = json_string_value(json_array_get(paths, i));
        json_t *value = (json_t *)follow_path(whole, path);
        if (value) object_add(&picked, path, json_incref(value));
    }
    json_decref(whole);
    return picked;
}

/* The fields of every event. */
static json_t *describe_news(const Task *t, const Choice *choice, const Event *event, bool stop) {
    const Settings *s = &t->settings;
    const int32_t n_ids = s->return_tokens || s->completion.stream ? event->n_tokens : 0;
    /* clang-format off */
    json_t *json = json_pack("{sI so so si sb si sI}",
        "index", (json_int_t)event->index,
        "content", json_bytes(event->text.data, event->text.size),
        "tokens", id_list(event->tokens, n_ids),
        "id_slot", event->slot,
        "stop", stop,
        "tokens_predicted", event->timings.n_predicted,
        "tokens_evaluated", (json_int_t)BUFFER_COUNT(choice->input->ids, int32_t));
    /* clang-format on */
    if (stop || s->timings_per_token)
        object_add(&json, "timings", describe_timings(&event->timings));
    if (s->completion.params.n_probs && event->n_tokens)
        object_add(&json, "completion_probabilities",
                   describe_position(event, event->n_tokens, s->completion.params.n_probs));
    return json;
}

static json_t *describe_result(Task *t, Choice *choice, const Event *event) {
    const Input *input = choice->input;
    const bool filled = event->finish == FINISH_CONTEXT || event->timings.shifted;
    json_t *json = describe_news(t, choice, event, true);
    object_add(&json, "model", json_text(server.name));
    object_add(&json, "generation_settings", describe_settings(&t->settings, choice->seed));
    object_add(&json, "prompt",
               detokenized((int32_t *)input->ids.data, BUFFER_COUNT(input->ids, int32_t)));
    object_add(&json, "has_new_line", json_boolean(choice->has_newline));
    object_add(&json, "truncated", json_boolean(input->trimmed || filled));
    object_add(&json, "stop_type", json_string(stop_type(event->finish)));
    object_add(&json, "stopping_word", json_bytes(event->stop.data, event->stop.size));
    object_add(&json, "tokens_cached", json_integer(event->timings.n_cached));
    return pick_fields(json, t->settings.response_fields);
}

static json_t *make_reply(Task *t, json_t *results) {
    if (t->listed || t->n_choices > 1) return results;
    json_t *only = json_incref(json_array_get(results, 0));
    json_decref(results);
    return only;
}

/* The last event has no text, since some clients do not look for any there. */
static QuernStatus stream_event(Task *t, Choice *choice, const Event *event, QuernError *err) {
    if (event->text.size || event->n_tokens)
        TRY(send_event(t->request, describe_news(t, choice, event, false), err));
    if (!event->finish) return QUERN_OK;
    Event last = *event;
    last.text.size = last.n_tokens = 0;
    return send_event(t->request, describe_result(t, choice, &last), err);
}

static const Dialect native = {describe_result, make_reply, stream_event, NULL};

/* llama.cpp takes `logprobs` as another name of `n_probs`. */
static QuernStatus open_native(Task **task, Request *r, QuernError *err) {
    TRY(task_open(task, r, &native, err));
    Fields f = {.json = r->json, .err = err};
    if (!get_any(&f, "n_probs") && !json_is_false(get_any(&f, "logprobs")))
        get_int(&f, "logprobs", 0, MAX_PROBS, &(*task)->settings.completion.params.n_probs);
    return f.status;
}

QuernStatus post_completion(Request *r, QuernError *err) {
    Task *t;
    TRY(open_native(&t, r, err));
    TRY(task_add_prompts(t, err));
    return task_run(t, err);
}

static QuernStatus read_chunk(InfillChunk *chunk, const json_t *json, QuernError *err) {
    Fields f = {.json = json, .err = err};
    chunk->name = TEXT("tmp");
    field_is_needed(&f, "text");
    get_text(&f, "text", &chunk->text);
    get_text(&f, "filename", &chunk->name);
    if (f.status) qn_error_prefix(err, "input_extra");
    return f.status;
}

QuernStatus post_infill(Request *r, QuernError *err) {
    Task *t;
    TRY(open_native(&t, r, err));
    Fields f = {.json = r->json, .err = err};
    Infill infill = {0};
    get_text(&f, "input_prefix", &infill.prefix);
    get_text(&f, "input_suffix", &infill.suffix);
    get_text(&f, "prompt", &infill.line);
    const json_t *extra = get_typed(&f, "input_extra", JSON_ARRAY);
    infill.n_chunks = json_array_size(extra);
    if (infill.n_chunks > MAX_TEXTS)
        field_fails(&f, "input_extra", "has %zu items; the limit is %d", infill.n_chunks,
                    MAX_TEXTS);
    TRY(f.status);

    InfillChunk *chunks = calloc(infill.n_chunks + 1, sizeof(*chunks));
    QuernStatus status = chunks ? QUERN_OK : FAIL_MEMORY(err);
    for (size_t i = 0; !status && i < infill.n_chunks; i++)
        status = read_chunk(&chunks[i], json_array_get(extra, i), err);
    infill.chunks = chunks;
    if (!status) status = task_add_infill(t, &infill, err);
    free(chunks);
    return status ? status : task_run(t, err);
}
