#include "task.h"

#include <math.h>
#include <stdlib.h>

#include "generate/infill.h"
#include "media.h"
#include "memory.h"

static void release(void *state) {
    Task *t = state;
    qn_job_close(t->job); /* first, since the engine uses the grammar and the pictures */
    for (size_t i = 0; i < t->n_choices; i++) qn_reply_free(t->choices[i].reply);
    for (size_t i = 0; i < t->n_inputs; i++) {
        free(t->inputs[i].ids.data);
        free(t->inputs[i].spans);
        free_pictures(t->inputs[i].pictures);
    }
    qn_grammar_free(t->grammar);
    json_decref(t->call_schema);
    free_settings(&t->settings);
    free(t->choices);
    free(t);
}

QuernStatus task_open(Task **task, Request *r, const Dialect *dialect, QuernError *err) {
    TRY(need_decoder(r, err));
    Task *t = r->state = *task = calloc(1, sizeof(*t));
    if (!t) return FAIL_MEMORY(err);
    r->release = release;
    t->request = r;
    t->dialect = dialect;
    TRY(read_settings(&t->settings, r->json, err));
    t->settings.completion.owner = r->key;
    t->settings.completion.account = &r->account;
    return QUERN_OK;
}

QuernStatus task_refuse_length(Task *t, size_t count, bool exact, QuernError *err) {
    const int32_t length = server.info.max_tokens;
    t->request->details =
        json_pack("{sI si}", "n_prompt_tokens", (json_int_t)count, "n_ctx", length);
    return FAIL(err, QUERN_ERR_FULL, "prompt: its %zu%s tokens exceed the context of %d", count,
                exact ? "" : " or more", length);
}

void input_take(Input *input, Prompt prompt) {
    input->ids = (Buffer){.data = (uint8_t *)prompt.ids, .size = prompt.length * sizeof(int32_t)};
    input->spans = prompt.spans;
    input->n_spans = prompt.n_spans;
}

static size_t count_markers(Text text) {
    const Text marker = TEXT(MEDIA_MARKER);
    size_t count = 0;
    for (size_t at = 0; at < text.size; at++)
        count += text.data[at] == *marker.data &&
                 text_starts((Text){text.data + at, text.size - at}, marker);
    return count;
}

/* The pictures' headers tell their length. */
static QuernStatus read_with_pictures(Input *input, Request *r, const json_t *object,
                                      IdField *field, QuernError *err) {
    TRY(read_listed_pictures(&input->pictures, r, object, err));
    Fields f = {.json = object, .err = err};
    Text text = TEXT("");
    field_is_needed(&f, "prompt_string");
    get_text(&f, "prompt_string", &text);
    const size_t n_markers = count_markers(text), rows = picture_rows(input->pictures);
    if (n_markers != input->pictures.count)
        field_fails(&f, "prompt_string",
                    "needs " MEDIA_MARKER " once for each picture: %zu, not %zu times",
                    input->pictures.count, n_markers);
    TRY(f.status);
    TRY(check_text_length(field, text, 0, err));
    Prompt prompt;
    const QuernStatus status =
        qn_layout_text(server.info.layout, text, field->token_flags, input->pictures,
                       server.info.max_tokens, &prompt, err);
    if (status == QUERN_ERR_FULL) field->least = rows;
    input_take(input, prompt);
    return status;
}

static QuernStatus read_prompt(Task *t, Input *input, const json_t *prompt, QuernError *err) {
    IdField field = {"prompt", QUERN_ADD_SPECIAL | QUERN_PARSE_SPECIAL,
                     .limit = server.info.max_tokens};
    input->text = json_is_string(prompt) ? prompt : NULL;
    const QuernStatus status = asks_for_something(json_object_get(prompt, "multimodal_data"))
                                   ? read_with_pictures(input, t->request, prompt, &field, err)
                                   : read_ids(&input->ids, prompt, &field, err);
    return field.least ? task_refuse_length(t, field.least, false, err) : status;
}

QuernStatus task_add_prompts(Task *t, QuernError *err) {
    Fields f = {.json = t->request->json, .err = err};
    field_is_needed(&f, "prompt");
    const json_t *prompts = get_any(&f, "prompt");
    t->listed = is_prompt_list(prompts);
    const size_t count = t->listed ? json_array_size(prompts) : 1;
    if (count * t->settings.n > MAX_CHOICES)
        field_fails(&f, "prompt", "asks for %zu results; the limit is %d", count * t->settings.n,
                    MAX_CHOICES);
    TRY(f.status);
    for (size_t i = 0; i < count; i++) {
        const json_t *prompt = t->listed ? json_array_get(prompts, i) : prompts;
        TRY(read_prompt(t, &t->inputs[t->n_inputs++], prompt, err));
    }
    return QUERN_OK;
}

QuernStatus task_add_infill(Task *t, Infill *infill, QuernError *err) {
    if (qn_infill_check(server.vocab, err)) {
        t->request->code = 501;
        return QUERN_ERR_UNSUPPORTED;
    }
    const int32_t length = server.info.max_tokens, wanted = t->settings.completion.params.n_predict;
    infill->room = length - (wanted < 0 ? length / 4 : MIN(wanted, length / 2));
    infill->window = server.batch;
    infill->suffix_first = flags.suffix_first;
    Input *input = &t->inputs[t->n_inputs++];
    int32_t *ids;
    size_t count;
    TRY(qn_infill_prompt(server.vocab, infill, &ids, &count, &input->trimmed, err));
    input->ids = (Buffer){.data = (uint8_t *)ids, .size = count * sizeof(*ids)};
    return QUERN_OK;
}

/* Starting */

/* The length must have been checked. */
static Prompt prompt_of(const Input *input) {
    return (Prompt){.ids = (int32_t *)input->ids.data,
                    .length = (int32_t)BUFFER_COUNT(input->ids, int32_t),
                    .spans = input->spans,
                    .n_spans = input->n_spans};
}

static QuernStatus check_length(Task *t, const Input *input, QuernError *err) {
    const size_t count = BUFFER_COUNT(input->ids, int32_t);
    if (count > (size_t)server.info.max_tokens) return task_refuse_length(t, count, true, err);
    TRY(qn_prompt_check_not_empty(prompt_of(input), err));
    return qn_account_charge(&t->request->account, input->ids.size, err);
}

/* With tools and a format, the reply is a call or an answer in that format. */
static QuernStatus allow_call_or_answer(Task *t, QuernError *err) {
    static const char root[] = "root ::= answer | \"<tool_call>\\n\" call \"\\n</tool_call>\"\n";
    Buffer gbnf = {0};
    buffer_add(&gbnf, root, strlen(root));
    QuernStatus status = qn_gbnf_add_schema(&gbnf, "answer", t->settings.schema, err);
    if (!status) status = qn_gbnf_add_schema(&gbnf, "call", t->call_schema, err);
    if (!status && gbnf.failed) status = FAIL_MEMORY(err);
    if (!status)
        status = qn_grammar_new(&t->grammar, server.lexicon, (char *)gbnf.data, gbnf.size, err);
    free(gbnf.data);
    return status;
}

static QuernStatus compile_call(Task *t, QuernError *err) {
    const QuernStatus status =
        t->must_call
            ? qn_grammar_from_schema(&t->grammar, server.lexicon, t->call_schema, NULL, NULL, err)
            : allow_call_or_answer(t, err);
    if (status) qn_error_prefix(err, t->must_call ? "tools" : "tools or response_format");
    return status;
}

static QuernStatus compile_constraint(Task *t, QuernError *err) {
    const Settings *s = &t->settings;
    const QuernStatus status =
        s->gbnf.size
            ? qn_grammar_new(&t->grammar, server.lexicon, s->gbnf.data, s->gbnf.size, err)
            : qn_grammar_from_schema(&t->grammar, server.lexicon, s->schema, NULL, NULL, err);
    if (status) qn_error_prefix(err, s->constraint);
    return status;
}

/* A trial matcher refuses a hopeless grammar before a stream has begun. */
static QuernStatus make_grammar(Task *t, QuernError *err) {
    TRY(t->call_schema ? compile_call(t, err) : compile_constraint(t, err));
    TRY(qn_account_charge(&t->request->account, qn_grammar_bytes(t->grammar), err));
    Matcher *trial;
    TRY(qn_matcher_new(&trial, t->grammar, err));
    qn_matcher_free(trial);
    return QUERN_OK;
}

static QuernStatus constrain(Task *t, QuernError *err) {
    if (!t->call_schema && !t->settings.constraint) return QUERN_OK;
    memory_begin_compiling();
    const QuernStatus status = make_grammar(t, err);
    memory_end_compiling();
    return status;
}

/* With a seed, a prompt gives the same choices wherever it stands in a list. */
static QuernStatus make_choice(Task *t, size_t index, CompletionRequest *completion,
                               QuernError *err) {
    const Settings *s = &t->settings;
    Choice *choice = &t->choices[index];
    choice->input = &t->inputs[index / s->n];
    choice->seed = s->sampling.base.seed + (s->seeded ? index % s->n : index);
    if (index % s->n == 0) TRY(check_length(t, choice->input, err));

    *completion = s->completion;
    completion->prompt = prompt_of(choice->input);
    completion->pictures = choice->input->pictures;
    completion->params.sampling.base.seed = choice->seed;
    completion->params.grammar = t->grammar;
    return QUERN_OK;
}

static QuernStatus submit(Task *t, QuernError *err) {
    TRY(constrain(t, err));
    const size_t count = t->n_inputs * t->settings.n;
    t->choices = calloc(count, sizeof(*t->choices));
    CompletionRequest *completions = calloc(count, sizeof(*completions));
    QuernStatus status = t->choices && completions ? QUERN_OK : FAIL_MEMORY(err);
    while (!status && t->n_choices < count) {
        const size_t index = t->n_choices++;
        status = make_choice(t, index, &completions[index], err);
    }
    for (size_t i = 0; i < t->n_inputs && !status; i++)
        status =
            check_pictures(t->inputs[i].pictures, t->request, t->settings.completion.cold, err);
    if (!status) status = qn_submit_completions(server.scheduler, &t->job, completions, count, err);
    free(completions);
    return scheduled(t->request, status);
}

/* Results */

static Choice *note_event(Task *t, const Event *event) {
    Choice *choice = &t->choices[event->index];
    choice->timings = event->timings;
    choice->has_newline |= event->text.size && memchr(event->text.data, '\n', event->text.size);
    return choice;
}

static QuernStatus stream_next(Request *r, bool *done, QuernError *err) {
    Task *t = r->state;
    const int32_t ping = t->settings.ping_seconds;
    Event event;
    Waited waited;
    TRY(await_event(r, t->job, ping > 0 ? (double)ping : INFINITY, &event, &waited, err));
    if (waited == WAITED_TIMEOUT) {
        send_raw(r, ":\n\n"); /* a comment, so that proxies keep the connection */
        return QUERN_OK;
    }
    *done = waited == WAITED_ALL;
    if (*done) return t->dialect->end_stream ? t->dialect->end_stream(t, err) : QUERN_OK;
    Choice *choice = note_event(t, &event);
    TRY(t->dialect->stream(t, choice, &event, err));
    choice->begun = true;
    return QUERN_OK;
}

static QuernStatus collect(Task *t, json_t *results, QuernError *err) {
    for (size_t n_logprobs = 0;;) {
        Event event;
        Waited waited;
        TRY(await_event(t->request, t->job, INFINITY, &event, &waited, err));
        if (waited == WAITED_ALL) return QUERN_OK;
        n_logprobs += (size_t)event.n_tokens * event.n_probs;
        if (n_logprobs > MAX_ITEMS)
            return FAIL(err, QUERN_ERR_ARGUMENT, "n_probs: a reply of over %d must be streamed",
                        MAX_ITEMS);
        json_t *result = t->dialect->result(t, note_event(t, &event), &event);
        if (json_array_set_new(results, event.index, result)) return FAIL_MEMORY(err);
    }
}

QuernStatus task_run(Task *t, QuernError *err) {
    TRY(submit(t, err));
    if (t->settings.completion.stream) {
        reply_stream(t->request, stream_next);
        return QUERN_OK;
    }
    json_t *results = json_array();
    for (size_t i = 0; i < t->n_choices; i++) list_add(&results, json_null());
    const QuernStatus status = collect(t, results, err);
    if (!status) return reply_json(t->request, t->dialect->reply(t, results), err);
    json_decref(results);
    return status;
}

json_t *describe_timings(const Timings *t) {
    /* clang-format off */
    json_t *json = json_pack("{si si sf sf sf si sf sf sf}",
        "cache_n", t->n_cached,
        "prompt_n", t->n_prompt,
        "prompt_ms", 1e3 * t->prompt_seconds,
        "prompt_per_token_ms", ratio(1e3 * t->prompt_seconds, t->n_prompt),
        "prompt_per_second", ratio(t->n_prompt, t->prompt_seconds),
        "predicted_n", t->n_predicted,
        "predicted_ms", 1e3 * t->predict_seconds,
        "predicted_per_token_ms", ratio(1e3 * t->predict_seconds, t->n_predicted),
        "predicted_per_second", ratio(t->n_predicted, t->predict_seconds));
    /* clang-format on */
    if (server.info.layout) {
        object_add(&json, "tiles_n", json_integer(t->n_tiles));
        object_add(&json, "tiles_ms", json_real(1e3 * t->tile_seconds));
    }
    if (!t->n_drafted) return json;
    object_add(&json, "draft_n", json_integer(t->n_drafted));
    object_add(&json, "draft_n_accepted", json_integer(t->n_accepted));
    return json;
}

static json_t *describe_token(TokenLogprob token) {
    const Text piece = token_piece(token.id);
    return json_pack("{si so so sf}", "id", token.id, "token", json_bytes(piece.data, piece.size),
                     "bytes", byte_list(piece), "logprob", token.logprob);
}

json_t *describe_token_logprobs(const Event *event, int32_t index, int32_t n_alternatives) {
    const TokenLogprob *logprobs = event->logprobs + (size_t)index * (1 + event->n_probs);
    json_t *token = describe_token(*logprobs), *others = json_array();
    for (int32_t i = 1; i <= MIN(n_alternatives, event->n_probs); i++)
        list_add(&others, describe_token(logprobs[i]));
    object_add(&token, "top_logprobs", others);
    return token;
}

json_t *describe_position(const Event *event, int32_t n_tokens, int32_t n_alternatives) {
    json_t *list = json_array();
    for (int32_t i = 0; i < n_tokens && list; i++)
        list_add(&list, frozen(describe_token_logprobs(event, i, n_alternatives)));
    return list;
}
