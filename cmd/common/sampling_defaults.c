/* A model's own sampling settings, which stand in for the flags that were not given. */
#include <string.h>

#include "common/sampling.h"

#define PREFIX "general.sampling."

/* `neutral` is the value at which a flag's stage does nothing. */
static const struct {
    const char *key, *flag;
    SamplerStage stage;
    const char *neutral;
} settings[] = {
    {"temp", "--temp", STAGE_TEMPERATURE, "1"},
    {"top_k", "--top-k", STAGE_TOP_K, "0"},
    {"top_p", "--top-p", STAGE_TOP_P, "1"},
    {"min_p", "--min-p", STAGE_MIN_P, "0"},
    {"penalty_repeat", "--repeat-penalty", STAGE_PENALTIES, "1"},
    {"penalty_last_n", "--repeat-last-n", STAGE_PENALTIES, "64"},
};

/* These only adjust samplers that quern lacks, which other keys turn on. */
static const char *const dependent[] = {"xtc_threshold", "mirostat_tau", "mirostat_eta"};

static QuernStatus take_setting(const GgufKey *key, size_t index, QuernError *err) {
    double number;
    if (!qn_gguf_real(key, 0, &number)) return FAIL(err, QUERN_ERR_FORMAT, "not a number");
    /* In llama.cpp a negative temperature or top_k means what 0 does. */
    if (number < 0 && settings[index].stage & (STAGE_TEMPERATURE | STAGE_TOP_K)) number = 0;
    char value[32];
    snprintf(value, sizeof(value), "%.10g", number);
    return option_default(settings[index].flag, value, err);
}

/* Names parted by semicolons. A stage that they leave out is made neutral. */
static QuernStatus take_sequence(const GgufKey *key, QuernError *err) {
    Text rest;
    if (!qn_gguf_text(key, 0, &rest)) return FAIL(err, QUERN_ERR_FORMAT, "not a string");
    if (!rest.size) return QUERN_OK;
    unsigned stages = 0;
    while (rest.size) {
        const char *end = memchr(rest.data, ';', rest.size);
        const size_t size = end ? (size_t)(end - rest.data) : rest.size, taken = size + !!end;
        TRY(qn_add_sampler(&stages, (Text){rest.data, size}, err));
        rest = (Text){rest.data + taken, rest.size - taken};
    }
    if (stages & STAGE_INFILL)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "infill: not supported here");
    for (size_t i = 0; i < COUNT(settings); i++)
        if (!(stages & settings[i].stage))
            TRY(option_default(settings[i].flag, settings[i].neutral, err));
    return QUERN_OK;
}

static QuernStatus take_key(const GgufKey *key, QuernError *err) {
    const char *name = key->name + strlen(PREFIX);
    if (!strcmp(name, "sequence")) return QUERN_OK; /* it comes last */
    for (size_t i = 0; i < COUNT(settings); i++)
        if (!strcmp(name, settings[i].key)) return take_setting(key, i, err);
    for (size_t i = 0; i < COUNT(dependent); i++)
        if (!strcmp(name, dependent[i])) return QUERN_OK;

    /* The converter keeps as strings the settings of transformers that have no key. */
    double number;
    const bool is_switch = !strcmp(name, "mirostat") || !strcmp(name, "xtc_probability");
    if (is_switch && qn_gguf_real(key, 0, &number) && number == 0) return QUERN_OK;
    if (!is_switch && key->type != GGUF_STRING) {
        report_warning("%s: ignored, as neither quern nor llama.cpp knows this key", key->name);
        return QUERN_OK;
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED,
                "the model asks for a way of sampling that quern lacks");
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
