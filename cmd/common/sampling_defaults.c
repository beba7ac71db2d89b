/* A model's own sampling settings, which stand in for the flags that were not given. */
#include <string.h>

#include "common/sampling.h"

#define PREFIX "general.sampling."

static const struct {
    const char *key, *flag;
} settings[] = {
    {"temp", "--temp"},
    {"top_k", "--top-k"},
    {"top_p", "--top-p"},
    {"min_p", "--min-p"},
    {"typical_p", "--typical"},
    {"penalty_repeat", "--repeat-penalty"},
    {"penalty_last_n", "--repeat-last-n"},
    {"xtc_probability", "--xtc-probability"},
    {"xtc_threshold", "--xtc-threshold"},
    {"mirostat", "--mirostat"},
    {"mirostat_tau", "--mirostat-ent"},
    {"mirostat_eta", "--mirostat-lr"},
};

/* For each stage of the usual order, a flag and the value at which it does nothing. */
static const struct {
    SamplerStage stage;
    const char *flag, *value;
} neutral[] = {
    {STAGE_PENALTIES, "--repeat-penalty", "1"},
    {STAGE_DRY, "--dry-multiplier", "0"},
    {STAGE_TOP_N_SIGMA, "--top-n-sigma", "-1"},
    {STAGE_TOP_K, "--top-k", "0"},
    {STAGE_TYPICAL, "--typical", "1"},
    {STAGE_TOP_P, "--top-p", "1"},
    {STAGE_MIN_P, "--min-p", "0"},
    {STAGE_XTC, "--xtc-probability", "0"},
    {STAGE_TEMPERATURE, "--temp", "1"},
};

/* The converter keeps as JSON strings the settings of transformers that llama.cpp has no key for,
 * such as typical_p. */
static QuernStatus take_setting(const GgufKey *key, const char *flag, QuernError *err) {
    char value[32];
    double number;
    Text text;
    if (qn_gguf_real(key, 0, &number)) {
        /* In llama.cpp a negative temperature or top_k means what 0 does. */
        if (number < 0 && (!strcmp(flag, "--temp") || !strcmp(flag, "--top-k"))) number = 0;
        snprintf(value, sizeof(value), "%.10g", number);
    } else if (qn_gguf_text(key, 0, &text) && text.size && text.size < sizeof(value)) {
        snprintf(value, sizeof(value), "%.*s", (int)text.size, text.data);
    } else {
        return FAIL(err, QUERN_ERR_FORMAT, "not a number");
    }
    return option_default(flag, value, err);
}

/* Puts a stage before the first that usually follows it. */
static QuernStatus insert_stage(SamplerOrder *order, SamplerStage stage, QuernError *err) {
    int at = 0;
    while (at < order->count && order->stages[at] < stage) at++;
    TRY(qn_add_sampler(order, text_of(qn_sampler_name(stage)), err));
    memmove(order->stages + at + 1, order->stages + at, order->count - 1 - at);
    order->stages[at] = (uint8_t)stage;
    return QUERN_OK;
}

/* A stage that the model leaves out is only made neutral, so that a flag or a request's field can
 * still turn it on. */
static QuernStatus take_sequence(const GgufKey *key, QuernError *err) {
    SamplerOrder *order = &sampling_flags.given.order;
    Text names;
    if (order->given) return QUERN_OK;
    if (!qn_gguf_text(key, 0, &names)) return FAIL(err, QUERN_ERR_FORMAT, "not a string");
    if (!names.size) return QUERN_OK;
    TRY(qn_read_samplers(order, names, false, err));
    for (size_t i = 0; i < COUNT(neutral); i++) {
        if (memchr(order->stages, (int)neutral[i].stage, order->count)) continue;
        TRY(option_default(neutral[i].flag, neutral[i].value, err));
        TRY(insert_stage(order, neutral[i].stage, err));
        if (neutral[i].stage == STAGE_PENALTIES) TRY(option_default("--repeat-last-n", "64", err));
    }
    return QUERN_OK;
}

static QuernStatus take_key(const GgufKey *key, QuernError *err) {
    const char *name = key->name + strlen(PREFIX);
    if (!strcmp(name, "sequence")) return QUERN_OK; /* it comes last */
    for (size_t i = 0; i < COUNT(settings); i++)
        if (!strcmp(name, settings[i].key)) return take_setting(key, settings[i].flag, err);
    if (key->type == GGUF_STRING)
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "the model asks for a way of sampling that quern lacks");
    report_warning("%s: ignored, as neither quern nor llama.cpp knows this key", key->name);
    return QUERN_OK;
}

static QuernStatus blame(const Source *source, const GgufKey *key, QuernError *err) {
    qn_error_prefix(err, key->name);
    qn_error_prefix(err, qn_source_name(source));
    qn_error_hint(err, "--no-model-sampling leaves out the model's sampling settings");
    return err->status;
}

QuernStatus take_sampling_defaults(const Source *source, QuernError *err) {
    if (sampling_flags.no_model_sampling) return QUERN_OK;
    const Gguf *gguf = qn_source_gguf(source);
    for (const GgufKey *key = gguf->keys; key < gguf->keys + gguf->n_keys; key++)
        if (text_starts(text_of(key->name), TEXT(PREFIX)) && take_key(key, err))
            return blame(source, key, err);
    const GgufKey *sequence = qn_gguf_key(gguf, PREFIX "sequence");
    return sequence && take_sequence(sequence, err) ? blame(source, sequence, err) : QUERN_OK;
}
