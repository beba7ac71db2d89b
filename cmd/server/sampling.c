/* The fields that steer the choice of each token. */
#include <math.h>
#include <stdlib.h>
#include <sys/random.h>

#include "settings.h"

enum { MAX_BIASES = 1 << 16 };
enum { ALL_STAGES = 2 * STAGE_TEMPERATURE - 1 };

/* A list of names, or a string of their letters. */
static void read_samplers(Sampling *sampling, Fields *f) {
    const json_t *list = get_any(f, "samplers");
    if (!list) return;
    if (!json_is_string(list)) get_typed(f, "samplers", JSON_ARRAY);
    unsigned stages = 0;
    for (size_t i = 0; i < json_array_size(list) + json_string_length(list); i++) {
        const Text name = json_is_string(list) ? (Text){json_string_value(list) + i, 1}
                                               : text_of_json(json_array_get(list, i));
        QuernError err;
        if (!qn_add_sampler(&stages, name, &err)) continue;
        field_fails(f, "samplers", "item %zu: %s", i, err.message);
        return;
    }
    sampling->skipped = ALL_STAGES & ~stages;
    sampling->infill = stages & STAGE_INFILL;
}

json_t *describe_samplers(const Sampling *sampling) {
    const unsigned stages = (ALL_STAGES & ~sampling->skipped) | sampling->infill * STAGE_INFILL;
    json_t *list = json_array();
    for (unsigned stage = 1; stage <= ALL_STAGES; stage *= 2)
        if (stages & stage) list_add(&list, json_string(qn_sampler_name(stage)));
    return list;
}

/* `tokens` is an id, or a text whose every token gets the bias. */
static QuernStatus add_bias(Buffer *biases, const json_t *tokens, const json_t *amount,
                            QuernError *err) {
    if (!json_is_false(amount) && !json_is_number(amount))
        return FAIL(err, QUERN_ERR_ARGUMENT, "logit_bias: a bias must be a number, or false");
    const float bias =
        json_is_false(amount) ? -INFINITY : (float)fmax(fmin(json_number_value(amount), 1e9), -1e9);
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
    int64_t seed = (int64_t)s->sampler.seed;
    get_long(f, "seed", &seed);
    s->seeded = seed != -1 && seed != UINT32_MAX; /* llama.cpp's two ways to ask for any */
    uint32_t random = 0;
    if (!s->seeded && !f->status && getentropy(&random, sizeof(random)) != 0)
        f->status = FAIL_ERRNO(f->err, "random seed");
    s->sampler.seed = s->seeded ? (uint64_t)seed : random >> 1;
}

void read_sampling(Settings *s, Fields *f) {
    QuernSamplerParams *p = &s->sampler;
    Sampling *sampling = &s->completion.params.sampling;
    read_seed(s, f);
    get_real(f, "temperature", -1e6, 1e6, &p->temperature);
    get_int(f, "top_k", -1, INT32_MAX, &p->top_k);
    get_real(f, "top_p", 0, 1, &p->top_p);
    get_real(f, "min_p", 0, 1, &p->min_p);
    get_real(f, "repeat_penalty", 1e-6, 1e6, &p->repeat_penalty);
    get_int(f, "repeat_last_n", -1, INT32_MAX, &p->repeat_window);
    get_real(f, "presence_penalty", -1e6, 1e6, &sampling->presence_penalty);
    get_real(f, "frequency_penalty", -1e6, 1e6, &sampling->frequency_penalty);
    get_flag(f, "ignore_eos", &sampling->ignore_eos);
    read_samplers(sampling, f);

    const json_t *biases = get_any(f, "logit_bias");
    if (biases) f->status = read_biases(&s->biases, biases, f->err);
    sampling->biases = (const LogitBias *)s->biases.data;
    sampling->n_biases = BUFFER_COUNT(s->biases, LogitBias);
    if (sampling->n_biases > MAX_BIASES)
        field_fails(f, "logit_bias", "has %zu tokens; the limit is %d", sampling->n_biases,
                    MAX_BIASES);

    /* llama.cpp and quern.h give 0 and negative numbers different meanings. */
    sampling->base = *p;
    sampling->base.temperature = MAX(p->temperature, 0);
    sampling->base.top_k = MAX(p->top_k, 0);
    sampling->base.top_p = MAX(p->top_p, 1e-30f);
    sampling->base.repeat_window = MAX(p->repeat_window, 0);
    if (p->repeat_window == 0) sampling->skipped |= STAGE_PENALTIES;
}
