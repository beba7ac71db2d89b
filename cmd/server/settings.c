#include "settings.h"

#include <math.h>
#include <stdlib.h>

#include "common/generation.h"
#include "media.h"

static const char only_text[] = "quern writes only text", no_budget[] = "reasoning runs to its end",
                  own_parser[] = "replies are divided as the chat template says";

/* Fields that ask for what quern lacks, unless they are false, empty, or a number in the range. */
static const struct {
    const char *name, *why;
    double low, high;
} lacking[] = {
    {"tfs_z", "quern lacks this sampler, as llama.cpp now does", 1, INFINITY},
    {"post_sampling_probs", "probabilities are the model's own", 0, 0},
    {"return_progress", "a prompt's progress is not reported", 0, 0},
    {"grammar_lazy", "a grammar holds from the first token", 0, 0},
    {"grammar_triggers", "a grammar holds from the first token", 0, 0},
    {"reasoning_control", no_budget, 0, 0},
    {"reasoning_budget_tokens", no_budget, -1, -1},
    {"thinking_budget_tokens", no_budget, -1, -1},
    {"preserved_tokens", "control tokens are never spelled; use return_tokens", 0, 0},
    {"generation_prompt", own_parser, 0, 0},
    {"chat_parser", own_parser, 0, 0},
    {"lora", "the adapters are those that the server started with", 0, 0},
    {"functions", "use tools", 0, 0},
    {"function_call", "use tool_choice", 0, 0},
    {"audio", only_text, 0, 0},
};

static void refuse_lacking(Fields *f) {
    for (size_t i = 0; i < COUNT(lacking); i++) {
        const json_t *value = get_any(f, lacking[i].name);
        const double number = json_number_value(value);
        if (json_is_number(value) ? number < lacking[i].low || number > lacking[i].high
                                  : asks_for_something(value))
            field_fails(f, lacking[i].name, "is not supported: %s", lacking[i].why);
    }
    const json_t *search = get_any(f, "web_search_options"); /* even {} turns it on */
    if (json_is_object(search) || asks_for_something(search))
        field_fails(f, "web_search_options", "is not supported: the server calls no tools itself");
    Text verbosity;
    if (get_text(f, "verbosity", &verbosity) && !text_equal(verbosity, TEXT("medium")))
        field_fails(f, "verbosity", "is not supported: ask for it in a message");
    const json_t *kinds = get_typed(f, "modalities", JSON_ARRAY);
    for (size_t i = 0; i < json_array_size(kinds); i++)
        if (!text_equal(text_of_json(json_array_get(kinds, i)), TEXT("text")))
            field_fails(f, "modalities", "is not supported: %s", only_text);
}

Settings default_settings(void) {
    Sampling sampling = sampling_flags.given;
    sampling.ignore_eos = flags.ignore_eos;
    return (Settings){
        .sampling = sampling,
        .completion = {.params = {.n_predict = flags.predict,
                                  .sampling = translate_sampling(&sampling),
                                  .special = generation_flags.special,
                                  .shift.n_keep = generation_flags.keep},
                       .cold = flags.cold},
        .n = 1,
        .ping_seconds = flags.ping_seconds,
    };
}

static double get_seconds(Fields *f, const char *name) {
    float milliseconds = 0;
    get_real(f, name, -1, 1e30, &milliseconds);
    return MAX(milliseconds, 0) / 1e3;
}

static void read_endings(Settings *s, Fields *f) {
    static const char *const limits[] = {"max_tokens", "max_completion_tokens", "n_predict"};
    GenerationParams *p = &s->completion.params;
    for (size_t i = 0; i < COUNT(limits); i++) get_int(f, limits[i], -2, INT32_MAX, &p->n_predict);
    get_int(f, "n_indent", 0, INT32_MAX, &p->n_indent);
    get_int(f, "n_keep", -1, INT32_MAX, &p->shift.n_keep);
    get_int(f, "n_discard", 0, INT32_MAX, &p->shift.n_discard);
    p->shift.on = generation_flags.shift && p->n_predict != PREDICT_TO_FULL;
    s->completion.max_prompt_seconds = get_seconds(f, "t_max_prompt_ms");
    p->max_predict_seconds = get_seconds(f, "t_max_predict_ms");
    p->stops = s->stops = get_texts(f, "stop", MAX_STOPS, &p->n_stops);
    for (size_t i = 0; i < p->n_stops; i++)
        if (p->stops[i].size > MAX_STOP_BYTES)
            field_fails(f, "stop", "a string has over %d bytes", MAX_STOP_BYTES);
}

static void read_placement(CompletionRequest *c, Fields *f) {
    bool reuse = !c->cold;
    get_flag(f, "cache_prompt", &reuse);
    c->cold = !reuse;
    c->pinned = get_int(f, "id_slot", -1, INT32_MAX, &c->slot) && c->slot >= 0;
}

static void read_output(Settings *s, Fields *f) {
    int32_t best_of;
    get_int(f, "n", 1, MAX_CHOICES, &s->n);
    get_int(f, "n_cmpl", 1, MAX_CHOICES, &s->n);
    if (get_int(f, "best_of", 1, INT32_MAX, &best_of) && best_of > s->n)
        field_fails(f, "best_of", "is not supported: choices are not ranked");
    get_int(f, "n_probs", 0, MAX_PROBS, &s->completion.params.n_probs);
    get_flag(f, "stream", &s->completion.stream);
    get_int(f, "sse_ping_interval", -1, INT32_MAX, &s->ping_seconds);
    get_flag(f, "return_tokens", &s->return_tokens);
    get_flag(f, "timings_per_token", &s->timings_per_token);
    get_typed(f, "model", JSON_STRING);

    s->response_fields = get_typed(f, "response_fields", JSON_ARRAY);
    for (size_t i = 0; i < json_array_size(s->response_fields); i++)
        if (!json_is_string(json_array_get(s->response_fields, i)))
            field_fails(f, "response_fields", "must be a list of strings");

    Fields options = {.json = get_typed(f, "stream_options", JSON_OBJECT), .err = f->err};
    get_flag(&options, "include_usage", &s->include_usage);
    if (options.status) f->status = options.status;
}

static void name_constraint(Settings *s, Fields *f, const char *name) {
    if (s->constraint) field_fails(f, name, "conflicts with %s", s->constraint);
    s->constraint = name;
}

static QuernStatus read_format(Settings *s, const json_t *format, QuernError *err) {
    enum { PLAIN, OBJECT, SCHEMA };
    Fields f = {.json = format, .err = err};
    int32_t type = PLAIN;
    get_choice(&f, "type", CHOICES("text", "json_object", "json_schema"), &type);
    if (type == PLAIN) return f.status;

    /* OpenAI has the schema one level deeper than llama.cpp. */
    const json_t *wrapper = get_typed(&f, "json_schema", JSON_OBJECT);
    if (wrapper) f.json = wrapper;
    if (type == SCHEMA) field_is_needed(&f, "schema");
    s->schema = get_any(&f, "schema");
    s->any_object = !s->schema;
    return f.status;
}

static void read_constraint(Settings *s, Fields *f) {
    const json_t *format = get_typed(f, "response_format", JSON_OBJECT);
    if (format && (f->status = read_format(s, format, f->err)))
        qn_error_prefix(f->err, "response_format");
    if (s->schema || s->any_object) name_constraint(s, f, "response_format");
    if (get_any(f, "json_schema")) {
        s->schema = get_any(f, "json_schema");
        name_constraint(s, f, "json_schema");
    }
    if (get_text(f, "grammar", &s->gbnf) && s->gbnf.size) name_constraint(s, f, "grammar");
}

QuernStatus read_settings(Settings *s, const json_t *request, QuernError *err) {
    *s = default_settings();
    Fields f = {.json = request, .err = err};
    refuse_lacking(&f);
    refuse_media(&f);
    read_endings(s, &f);
    read_placement(&s->completion, &f);
    read_output(s, &f);
    read_constraint(s, &f);
    defaults_apply(s);
    read_sampling(s, &f);
    return f.status;
}

void free_settings(Settings *s) {
    free(s->stops);
    free(s->breakers);
    free(s->biases.data);
}

json_t *describe_settings(const Settings *s, uint64_t seed) {
    const GenerationParams *p = &s->completion.params;
    json_t *stops = json_array();
    for (size_t i = 0; i < p->n_stops; i++)
        list_add(&stops, json_bytes(p->stops[i].data, p->stops[i].size));
    /* clang-format off */
    json_t *json = json_pack("{sI so si si si si sb si sb}",
                             "seed", (json_int_t)seed,
                             "stop", stops,
                             "max_tokens", p->n_predict,
                             "n_predict", p->n_predict,
                             "n_keep", p->shift.n_keep,
                             "n_discard", p->shift.n_discard,
                             "stream", s->completion.stream,
                             "n_probs", p->n_probs,
                             "timings_per_token", s->timings_per_token);
    /* clang-format on */
    describe_sampling(&json, &s->sampling);
    return json;
}
