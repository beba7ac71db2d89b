#include "request.h"

#include <math.h>
#include <stdlib.h>
#include <sys/random.h>

#include "common/conversation.h"
#include "format/json.h"
#include "run/context.h"
#include "tokenizer/length.h"

enum { MAX_LINE_VALUES = MAX_CONTEXT + (1 << 16), MAX_LINE_DEPTH = 512 };

/* The rest are the sampling flags that take a number. */
static const char *const own_fields[] = {
    "id",        "prompt",      "messages",
    "images",    "tools",       "chat_template_kwargs",
    "n_predict", "max_tokens",  "max_completion_tokens",
    "seed",      "stop",        "ignore_eos",
    "grammar",   "json_schema", "logit_bias",
};

/* Where llama-server's name for a setting is not its flag's. */
static const struct {
    const char *field, *flag;
} renamed[] = {
    {"dynatemp_exponent", "dynatemp_exp"},
    {"mirostat_eta", "mirostat_lr"},
    {"mirostat_tau", "mirostat_ent"},
};

#define BAD_FIELD(err, ...) FAIL(err, QUERN_ERR_FORMAT, __VA_ARGS__)

/* JSON's null counts as absent. */
static json_t *field(const Request *r, const char *name) {
    json_t *value = json_object_get(r->json, name);
    return json_is_null(value) ? NULL : value;
}

static QuernStatus read_integer(const json_t *value, const char *name, int64_t min, int64_t max,
                                int64_t *result, QuernError *err) {
    *result = json_integer_value(value);
    const bool is_whole = json_is_integer(value) || qn_json_int(value, result);
    if (is_whole && *result >= min && *result <= max) return QUERN_OK;
    return BAD_FIELD(err, "%s: must be a whole number from %lld to %lld", name, (long long)min,
                     (long long)max);
}

static QuernStatus parse_line(Request *r, Text line, QuernError *err) {
    TRY(qn_json_check_shape(line, MAX_LINE_VALUES, MAX_LINE_DEPTH, "JSON", err));
    json_error_t error;
    r->json = json_loadb(line.data, line.size,
                         JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &error);
    if (!r->json) return BAD_FIELD(err, "column %d: invalid JSON: %s", error.column, error.text);
    if (!json_is_object(r->json))
        return BAD_FIELD(err, "not an object, such as {\"prompt\": \"A quern is\"}");
    r->id = json_object_get(r->json, "id");
    return QUERN_OK;
}

/* Sampling */

/* Whether one of the flag's long names is this one, with dashes for its underscores. */
static bool has_name(const Option *option, const char *name) {
    for (const char *at = option->names; at && (at = strstr(at, "--")); at++) {
        size_t i = 0;
        while (name[i] && (at[2 + i] == '-' ? '_' : at[2 + i]) == name[i]) i++;
        if (!name[i] && (!at[2 + i] || at[2 + i] == ' ')) return true;
    }
    return false;
}

static const Option *number_flag(const Option *table, const char *name) {
    for (const Option *o = table; o->names || o->group || o->heading; o++) {
        const Option *inner = o->group ? number_flag(o->group, name) : NULL;
        if (inner) return inner;
        if ((o->kind == KIND_INT || o->kind == KIND_FLOAT) && has_name(o, name)) return o;
    }
    return NULL;
}

static QuernStatus set_flag(const char *name, const json_t *value, QuernError *err) {
    const char *flag = name;
    for (size_t i = 0; i < COUNT(renamed); i++)
        if (!strcmp(name, renamed[i].field)) flag = renamed[i].flag;
    const Option *o = number_flag(sampling_options, flag);
    if (!o) return BAD_FIELD(err, "%.100s: unknown field", name);
    if (json_is_null(value)) return QUERN_OK;
    if (o->kind == KIND_INT) {
        int64_t integer;
        TRY(read_integer(value, name, (int64_t)o->min, (int64_t)o->max, &integer, err));
        *o->to.integer = (int32_t)integer;
        return QUERN_OK;
    }
    const double real = json_number_value(value);
    if (!json_is_number(value) || real < o->min || real > o->max)
        return BAD_FIELD(err, "%s: must be a number from %g to %g", name, o->min, o->max);
    *o->to.real = (float)real;
    return QUERN_OK;
}

static bool is_own_field(const char *name) {
    for (size_t i = 0; i < COUNT(own_fields); i++)
        if (!strcmp(name, own_fields[i])) return true;
    return false;
}

/* A line's settings take the place of the flags for a moment, so that they mean just the same. */
static QuernStatus read_sampling(const Request *r, const Generator *g, GenerationParams *params,
                                 QuernError *err) {
    const SamplingFlags flags = sampling_flags;
    QuernStatus status = QUERN_OK;
    const char *name;
    json_t *value;
    json_object_foreach(r->json, name, value) {
        if (!status && !is_own_field(name)) status = set_flag(name, value, err);
    }
    *params = generator_params(g);
    sampling_flags = flags;
    return status;
}

/* Without a seed each line draws its own, as a run of its own would. */
static QuernStatus read_seed(const Request *r, uint64_t *seed, QuernError *err) {
    int64_t given = option_given("--seed") ? (int64_t)*seed : -1;
    if (field(r, "seed")) TRY(read_integer(field(r, "seed"), "seed", -1, INT64_MAX, &given, err));
    uint32_t random = 0; /* small enough for any reader of JSON */
    if (given < 0 && getentropy(&random, sizeof(random)) != 0)
        return FAIL_ERRNO(err, "random seed");
    *seed = given < 0 ? random : (uint64_t)given;
    return QUERN_OK;
}

static QuernStatus add_bias(Request *r, int64_t id, const json_t *amount, QuernError *err) {
    if (!json_is_false(amount) && !json_is_number(amount))
        return BAD_FIELD(err, "logit_bias: a bias must be a number, or false");
    const double bounded = fmax(fmin(json_number_value(amount), MAX_BIAS), -MAX_BIAS);
    const LogitBias bias = {(int32_t)id, json_is_false(amount) ? -INFINITY : (float)bounded};
    buffer_add(&r->biases, &bias, sizeof(bias));
    return r->biases.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

/* OpenAI's object, or llama.cpp's list of pairs. */
static QuernStatus read_biases(Request *r, int32_t vocab_size, Sampling *sampling,
                               QuernError *err) {
    json_t *biases = field(r, "logit_bias"), *amount;
    if (!biases) return QUERN_OK;
    bool is_valid = json_is_object(biases) || json_is_array(biases);
    const char *key;
    int64_t id;
    json_object_foreach(biases, key, amount) {
        is_valid &= !parse_integer(key, 0, vocab_size - 1, &id, NULL);
        if (is_valid) TRY(add_bias(r, id, amount, err));
    }
    for (size_t i = 0; is_valid && i < json_array_size(biases); i++) {
        const json_t *pair = json_array_get(biases, i);
        is_valid = json_array_size(pair) == 2 && qn_json_int(json_array_get(pair, 0), &id) &&
                   id >= 0 && id < vocab_size;
        if (is_valid) TRY(add_bias(r, id, json_array_get(pair, 1), err));
    }
    if (!is_valid)
        return BAD_FIELD(err,
                         "logit_bias: must be {\"ID\": BIAS} or [[ID, BIAS]], with ids below %d",
                         vocab_size);
    sampling->biases = (const LogitBias *)r->biases.data;
    sampling->n_biases = BUFFER_COUNT(r->biases, LogitBias);
    return QUERN_OK;
}

/* Endings */

static QuernStatus read_limit(const Request *r, int32_t *n_predict, QuernError *err) {
    static const char *const names[] = {"n_predict", "max_tokens", "max_completion_tokens"};
    const char *given = NULL;
    for (size_t i = 0; i < COUNT(names); i++) {
        int64_t limit;
        if (!field(r, names[i])) continue;
        TRY(read_integer(field(r, names[i]), names[i], PREDICT_TO_FULL, INT32_MAX, &limit, err));
        if (given && limit != *n_predict)
            return BAD_FIELD(err, "%s and %s: give only one of them", given, names[i]);
        given = names[i];
        *n_predict = (int32_t)limit;
    }
    return QUERN_OK;
}

static QuernStatus read_stops(Request *r, GenerationParams *params, QuernError *err) {
    const json_t *stop = field(r, "stop");
    if (!stop) return QUERN_OK;
    params->n_stops = json_is_array(stop) ? json_array_size(stop) : 1;
    params->stops = r->stops = calloc(params->n_stops + 1, sizeof(*r->stops));
    if (!r->stops) return FAIL_MEMORY(err);
    for (size_t i = 0; i < params->n_stops; i++) {
        r->stops[i] = text_of_json(json_is_array(stop) ? json_array_get(stop, i) : stop);
        if (!r->stops[i].size)
            return BAD_FIELD(err, "stop: must be a string that is not empty, or a list of such");
    }
    return QUERN_OK;
}

static QuernStatus read_constraint(Request *r, const RequestReader *reader,
                                   GenerationParams *params, QuernError *err) {
    Generator *g = reader->g;
    const json_t *gbnf = field(r, "grammar"), *schema = field(r, "json_schema");
    r->has_schema = schema || (!gbnf && (generation_flags.schema || generation_flags.schema_file));
    if (!gbnf && !schema) return QUERN_OK;
    if (gbnf && schema) return BAD_FIELD(err, "grammar and json_schema: give only one of them");
    if (gbnf && !json_is_string(gbnf)) return BAD_FIELD(err, "grammar: must be a string");
    if (!g->lexicon) TRY(qn_lexicon_new(&g->lexicon, g->vocab, reader->vocab_size, err));
    const Text text = text_of_json(gbnf);
    const QuernStatus status =
        schema ? qn_grammar_from_schema(&r->grammar, g->lexicon, schema, NULL, NULL, err)
               : qn_grammar_new(&r->grammar, g->lexicon, text.data, text.size, err);
    if (status) qn_error_prefix(err, schema ? "json_schema" : "grammar");
    params->grammar = r->grammar;
    return status;
}

static QuernStatus read_params(Request *r, const RequestReader *reader, GenerationParams *params,
                               QuernError *err) {
    TRY(read_sampling(r, reader->g, params, err));
    TRY(read_seed(r, &params->sampling.base.seed, err));
    TRY(read_biases(r, reader->vocab_size, &params->sampling, err));
    TRY(read_limit(r, &params->n_predict, err));
    TRY(read_stops(r, params, err));
    TRY(read_constraint(r, reader, params, err));
    const json_t *ignore_eos = field(r, "ignore_eos");
    if (ignore_eos && !json_is_boolean(ignore_eos))
        return BAD_FIELD(err, "ignore_eos: must be true or false");
    if (ignore_eos) params->sampling.ignore_eos = json_is_true(ignore_eos);
    if (params->grammar && params->sampling.ignore_eos)
        return BAD_FIELD(err, "ignore_eos: conflicts with a grammar, which says where text ends");
    return QUERN_OK;
}

/* Prompts */

static QuernStatus too_long(size_t least, int32_t length, QuernError *err) {
    return FAIL(err, QUERN_ERR_FULL, "prompt: its %zu or more tokens exceed the context of %d",
                least, length);
}

static QuernStatus tokenize(const Generator *g, Text text, Prompt *prompt, QuernError *err) {
    const unsigned flags = QUERN_ADD_SPECIAL | QUERN_PARSE_SPECIAL;
    size_t count;
    TRY(qn_least_tokens(g->vocab, text, flags, g->length, &count, err));
    if (count > (size_t)g->length) return too_long(count, g->length, err);
    TRY(quern_tokenize(g->vocab, text.data, text.size, flags, &prompt->ids, &count, err));
    prompt->length = (int32_t)MIN(count, INT32_MAX);
    return QUERN_OK;
}

static QuernStatus add_picture(Request *r, Generator *g, Text name, QuernError *err) {
    if (text_starts(name, TEXT("file://"))) name = (Text){name.data + 7, name.size - 7};
    if (!name.size || text_equal(name, TEXT("-")) || strlen(name.data) != name.size)
        return BAD_FIELD(err, "a picture must have the name of a file");
    if (text_starts(name, TEXT("data:")) || strstr(name.data, "://"))
        return BAD_FIELD(err, "%.40s: a picture must be a file, and no URL is read", name.data);
    return generator_add_picture(g, &r->pictures, name.data, err);
}

static QuernStatus read_pictures(Request *r, Generator *g, QuernError *err) {
    const json_t *names = field(r, "images"), *messages = field(r, "messages");
    if (names && !json_is_array(names)) return BAD_FIELD(err, "images: must be a list of files");
    if (json_array_size(names) && !json_is_string(field(r, "prompt")))
        return BAD_FIELD(err, "images: needs a \"prompt\" that is a string");
    const size_t count = json_array_size(names) + qn_chat_pictures(messages, NULL);
    if (!count) return QUERN_OK;
    const json_t **parts = (const json_t **)calloc(count, sizeof(json_t *));
    if (!parts) return FAIL_MEMORY(err);
    qn_chat_pictures(messages, parts);
    QuernStatus status = QUERN_OK;
    for (size_t i = 0; i < count && !status; i++) {
        const Text name =
            parts[i] ? qn_chat_picture_url(parts[i]) : text_of_json(json_array_get(names, i));
        status = add_picture(r, g, name, err);
    }
    free((void *)parts);
    return status ? status : generator_load_tower(g, err);
}

static QuernStatus read_ids(const json_t *list, Prompt *prompt, QuernError *err) {
    TRY(qn_prompt_reserve(prompt, (int32_t)json_array_size(list), err));
    for (size_t i = 0; i < json_array_size(list); i++) {
        int64_t id;
        TRY(read_integer(json_array_get(list, i), "prompt: an id", 0, INT32_MAX, &id, err));
        prompt->ids[prompt->length++] = (int32_t)id;
    }
    return QUERN_OK;
}

/* The system message of the flags comes first, unless the line has its own. */
static json_t *whole_conversation(const Request *r, const Generator *g) {
    json_t *own = field(r, "messages");
    const Text role = text_of_json(json_object_get(json_array_get(own, 0), "role"));
    const bool has_system = text_equal(role, TEXT("system")) || text_equal(role, TEXT("developer"));
    json_t *all = has_system ? json_array() : json_copy(g->messages);
    if (!own)
        list_add(&all, message_with_pictures(json_incref(field(r, "prompt")),
                                             pictures_in(&r->pictures).count));
    for (size_t i = 0; i < json_array_size(own); i++)
        list_add(&all, json_incref(json_array_get(own, i)));
    return all;
}

/* A constraint holds from the first token, so the template must not leave a thought open. */
static json_t *template_variables(const Request *r, const Generator *g) {
    json_t *all = json_copy(g->variables);
    if (r->grammar &&
        (chat_flags.reasoning == SWITCH_ON || !json_object_get(all, "enable_thinking")))
        object_add(&all, "enable_thinking", json_false());
    const char *name;
    json_t *value;
    json_object_foreach(field(r, "chat_template_kwargs"), name, value) {
        object_add(&all, name, json_incref(value));
    }
    return all;
}

static QuernStatus apply_template(const Request *r, const Generator *g, Prompt *prompt,
                                  QuernError *err) {
    const json_t *own = field(r, "messages"), *kwargs = field(r, "chat_template_kwargs");
    if (own && !json_array_size(own))
        return BAD_FIELD(err, "messages: must be a list that is not empty");
    if (kwargs && !json_is_object(kwargs))
        return BAD_FIELD(err, "chat_template_kwargs: must be an object");
    json_auto_t *messages = whole_conversation(r, g), *variables = template_variables(r, g);
    if (!messages || !variables) return FAIL_MEMORY(err);

    /* As in the server, the model goes on with a last message that is its own. */
    const json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    const bool goes_on = text_equal(text_of_json(json_object_get(last, "role")), TEXT("assistant"));
    const ChatRequest request = {.messages = messages,
                                 .tools = field(r, "tools"),
                                 .variables = variables,
                                 .ending = goes_on ? CHAT_CONTINUE : CHAT_PROMPT,
                                 .closes_reasoning = chat_flags.reasoning_budget == 0,
                                 .max_tokens = g->length};
    ChatPrompt laid_out;
    const QuernStatus status = qn_layout_chat(&g->tower.layout, g->chat, &request,
                                              pictures_in(&r->pictures), prompt, &laid_out, err);
    if (status) return status == QUERN_ERR_FULL ? too_long(laid_out.n_ids, g->length, err) : status;
    qn_chat_prompt_free(&laid_out);
    return QUERN_OK;
}

/* Messages need the template even without --chat. */
static QuernStatus open_chat(Generator *g, QuernError *err) {
    generation_flags.chat = true;
    const QuernStatus status = generator_open_chat(g, err);
    generation_flags.chat = false;
    return status;
}

static QuernStatus read_prompt(Request *r, Generator *g, GenerationParams *params, Prompt *prompt,
                               QuernError *err) {
    const json_t *text = field(r, "prompt"), *messages = field(r, "messages");
    const bool asks_of_pictures = json_array_size(field(r, "images")) && !generation_flags.no_chat;
    const bool chats =
        generation_flags.chat || (asks_of_pictures && qn_chat_has_template(g->vocab));
    if (!text == !messages) return BAD_FIELD(err, "needs either \"prompt\" or \"messages\"");
    if (text && !json_is_string(text) && (chats || !json_is_array(text)))
        return BAD_FIELD(err, "prompt: must be a string%s", chats ? "" : " or a list of ids");
    TRY(read_pictures(r, g, err));
    if (messages || chats) {
        if (!g->chat) TRY(open_chat(g, err));
        params->spell = generator_params(g).spell;
        params->spell_arg = g->chat;
        return apply_template(r, g, prompt, err);
    }
    params->spell = NULL;
    if (field(r, "tools") || field(r, "chat_template_kwargs"))
        return BAD_FIELD(err, "%s: needs \"messages\" or --chat",
                         field(r, "tools") ? "tools" : "chat_template_kwargs");
    if (pictures_in(&r->pictures).count)
        return qn_layout_text(&g->tower.layout, text_of_json(text), QUERN_ADD_SPECIAL,
                              pictures_in(&r->pictures), g->length, prompt, err);
    return json_is_array(text) ? read_ids(text, prompt, err)
                               : tokenize(g, text_of_json(text), prompt, err);
}

QuernStatus request_read(Request *r, RequestReader *reader, Text line, QuernError *err) {
    const int32_t length = reader->g->length;
    GenerationParams params;
    TRY(parse_line(r, line, err));
    TRY(read_params(r, reader, &params, err));
    Prompt prompt = {0};
    QuernStatus status = read_prompt(r, reader->g, &params, &prompt, err);
    if (!status) status = qn_prompt_start_answer(&prompt, reader->graph, err);
    if (!status) status = qn_prompt_check(prompt, reader->vocab_size, length, err);
    if (!status)
        status = qn_generation_init(&r->gen, prompt, &params, reader->vocab_size, length, err);
    qn_prompt_free(&prompt);
    return status ? status : qn_generation_start(&r->gen, err);
}

void request_free(Request *r) {
    qn_generation_free(&r->gen);
    qn_grammar_free(r->grammar);
    pictures_keep(&r->pictures, 0);
    free(r->stops);
    free(r->biases.data);
    json_decref(r->json);
    *r = (Request){0};
}
