/* The fields that steer the choice of each token. */
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/random.h>

#include "common/sampling.h"
#include "settings.h"

/* Each choice of a reply repeats the settings, so few of the biases are shown. */
enum { MAX_BIASES = 1 << 16, SHOWN_BIASES = 256 };

#define REAL(field, low, high) offsetof(Sampling, field), false, low, high
#define ANY_REAL(field) REAL(field, -1e6, 1e6)
#define WHOLE(field, low, high) offsetof(Sampling, field), true, low, high

/* Clients send all sorts of values for samplers that are off, so the ranges are wide. */
static const struct {
    const char *name;
    size_t offset;
    bool whole;
    double min, max;
} numbers[] = {
    {"temperature", ANY_REAL(base.temperature)},
    {"dynatemp_range", ANY_REAL(dynatemp_range)},
    {"dynatemp_exponent", ANY_REAL(dynatemp_exponent)},
    {"top_k", WHOLE(base.top_k, -1, INT32_MAX)},
    {"top_p", REAL(base.top_p, 0, 1)},
    {"min_p", REAL(base.min_p, 0, 1)},
    {"top_n_sigma", ANY_REAL(top_n_sigma)},
    {"xtc_probability", ANY_REAL(xtc_probability)},
    {"xtc_threshold", ANY_REAL(xtc_threshold)},
    {"typical_p", ANY_REAL(typical_p)},
    {"repeat_last_n", WHOLE(base.repeat_window, -1, INT32_MAX)},
    {"repeat_penalty", REAL(base.repeat_penalty, 1e-6, 1e6)},
    {"presence_penalty", ANY_REAL(presence_penalty)},
    {"frequency_penalty", ANY_REAL(frequency_penalty)},
    {"dry_multiplier", ANY_REAL(dry.multiplier)},
    {"dry_base", ANY_REAL(dry.base)},
    {"dry_allowed_length", WHOLE(dry.allowed_length, 0, INT32_MAX)},
    {"dry_penalty_last_n", WHOLE(dry.window, -1, INT32_MAX)},
    {"mirostat", WHOLE(mirostat, 0, 2)},
    {"mirostat_tau", ANY_REAL(mirostat_tau)},
    {"mirostat_eta", ANY_REAL(mirostat_eta)},
    {"adaptive_target", ANY_REAL(adaptive_target)},
    {"adaptive_decay", ANY_REAL(adaptive_decay)},
    {"min_keep", WHOLE(min_keep, 0, INT32_MAX)},
};

static void read_numbers(Sampling *sampling, Fields *f) {
    for (size_t i = 0; i < COUNT(numbers); i++) {
        void *value = (char *)sampling + numbers[i].offset;
        if (numbers[i].whole)
            get_int(f, numbers[i].name, (int32_t)numbers[i].min, (int32_t)numbers[i].max, value);
        else
            get_real(f, numbers[i].name, numbers[i].min, numbers[i].max, value);
    }
    if (sampling->dry.base < 1) sampling->dry.base = sampling_flags.given.dry.base;
}

/* A list of names, or a string of their letters. */
static void read_samplers(SamplerOrder *order, Fields *f) {
    const json_t *list = get_any(f, "samplers");
    if (!list) return;
    if (!json_is_string(list)) get_typed(f, "samplers", JSON_ARRAY);
    *order = (SamplerOrder){.given = true};
    QuernError err;
    if (json_is_string(list) && qn_read_samplers(order, text_of_json(list), true, &err))
        field_fails(f, "samplers", "%s", err.message);
    for (size_t i = 0; i < json_array_size(list) && !f->status; i++)
        if (qn_add_sampler(order, text_of_json(json_array_get(list, i)), &err))
            field_fails(f, "samplers", "item %zu: %s", i, err.message);
}

static void read_breakers(Settings *s, Fields *f) {
    static const char name[] = "dry_sequence_breakers";
    DryParams *dry = &s->sampling.dry;
    if (get_any(f, name))
        dry->breakers = s->breakers = get_texts(f, name, MAX_BREAKERS, &dry->n_breakers);
}

/* `tokens` is an id, or a text whose every token gets the bias. */
static QuernStatus add_bias(Buffer *biases, const json_t *tokens, const json_t *amount,
                            QuernError *err) {
    if (!json_is_false(amount) && !json_is_number(amount))
        return FAIL(err, QUERN_ERR_ARGUMENT, "logit_bias: a bias must be a number, or false");
    const float bias = json_is_false(amount)
                           ? -INFINITY
                           : (float)fmax(fmin(json_number_value(amount), MAX_BIAS), -MAX_BIAS);
    Buffer ids = {0};
    int32_t id;
    IdField field = {"logit_bias", .limit = MAX_BIASES};
    QuernStatus status = json_is_string(tokens) ? read_ids(&ids, tokens, &field, err)
                                                : read_id(&id, tokens, "logit_bias", err);
    if (!status && !json_is_string(tokens)) buffer_add(&ids, &id, sizeof(id));
    for (size_t i = 0; i < BUFFER_COUNT(ids, int32_t); i++)
        buffer_add(biases, &(LogitBias){((int32_t *)ids.data)[i], bias}, sizeof(LogitBias));
    if (!status && (ids.failed || biases->failed)) status = FAIL_MEMORY(err);
    free(ids.data);
    return status;
}

/* OpenAI's form: a key is an id in decimal, or else a text. */
static QuernStatus read_bias_object(Buffer *biases, json_t *object, QuernError *err) {
    const char *key;
    json_t *amount;
    json_object_foreach(object, key, amount) {
        int64_t id;
        const bool is_id = !parse_integer(key, INT64_MIN, INT64_MAX, &id, NULL);
        json_t *tokens = is_id ? json_integer(id) : json_string(key);
        const QuernStatus status =
            tokens ? add_bias(biases, tokens, amount, err) : FAIL_MEMORY(err);
        json_decref(tokens);
        TRY(status);
    }
    return QUERN_OK;
}

static QuernStatus read_biases(Buffer *biases, const json_t *json, QuernError *err) {
    if (json_is_object(json)) return read_bias_object(biases, (json_t *)json, err);
    bool pairs = json_is_array(json);
    for (size_t i = 0; pairs && i < json_array_size(json); i++) {
        const json_t *pair = json_array_get(json, i);
        pairs = json_array_size(pair) == 2;
        if (pairs) TRY(add_bias(biases, json_array_get(pair, 0), json_array_get(pair, 1), err));
    }
    return pairs
               ? QUERN_OK
               : FAIL(err, QUERN_ERR_ARGUMENT, "logit_bias: must be an object or a list of pairs");
}

static void read_seed(Settings *s, Fields *f) {
    int64_t seed = (int64_t)s->sampling.base.seed;
    get_long(f, "seed", &seed);
    s->seeded = seed != -1 && seed != UINT32_MAX; /* llama.cpp's two ways to ask for any */
    uint32_t random = 0;
    if (!s->seeded && !f->status && getentropy(&random, sizeof(random)) != 0)
        f->status = FAIL_ERRNO(f->err, "random seed");
    s->sampling.base.seed = s->seeded ? (uint64_t)seed : random >> 1;
}

/* A request's biases take the place of the flags'. */
static void read_logit_bias(Settings *s, Fields *f) {
    const json_t *biases = get_any(f, "logit_bias");
    if (!biases) return;
    f->status = read_biases(&s->biases, biases, f->err);
    s->sampling.biases = (const LogitBias *)s->biases.data;
    s->sampling.n_biases = BUFFER_COUNT(s->biases, LogitBias);
    if (s->sampling.n_biases > MAX_BIASES)
        field_fails(f, "logit_bias", "has %zu tokens; the limit is %d", s->sampling.n_biases,
                    MAX_BIASES);
}

void read_sampling(Settings *s, Fields *f) {
    read_seed(s, f);
    read_numbers(&s->sampling, f);
    get_flag(f, "ignore_eos", &s->sampling.ignore_eos);
    read_samplers(&s->sampling.order, f);
    read_breakers(s, f);
    read_logit_bias(s, f);
    s->completion.params.sampling = translate_sampling(&s->sampling);
}

void describe_sampling(json_t **object, const Sampling *s) {
    for (size_t i = 0; i < COUNT(numbers); i++) {
        const void *value = (const char *)s + numbers[i].offset;
        object_add(object, numbers[i].name,
                   numbers[i].whole ? json_integer(*(const int32_t *)value)
                                    : json_real(*(const float *)value));
    }
    object_add(object, "ignore_eos", json_boolean(s->ignore_eos));

    json_t *names = json_array(), *breakers = json_array(), *biases = json_array();
    const SamplerOrder order = qn_sampler_order(s);
    for (int i = 0; i < order.count; i++)
        list_add(&names, json_string(qn_sampler_name(order.stages[i])));
    for (size_t i = 0; i < s->dry.n_breakers; i++) {
        const Text breaker = cut_breaker(s->dry.breakers[i]);
        list_add(&breakers, json_bytes(breaker.data, breaker.size));
    }
    for (size_t i = 0; i < MIN(s->n_biases, SHOWN_BIASES); i++) {
        const LogitBias b = s->biases[i];
        json_t *amount = isfinite(b.bias) ? json_real(b.bias) : json_null();
        list_add(&biases, json_pack("{so si}", "bias", amount, "token", b.id));
    }
    object_add(object, "samplers", names);
    object_add(object, "dry_sequence_breakers", breakers);
    object_add(object, "logit_bias", biases);
}
