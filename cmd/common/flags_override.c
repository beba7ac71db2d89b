/* --override-kv and the RoPE flags, which change a model's keys for one run. */
#include <float.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "common/flags.h"
#include "model/hyper.h"
#include "model/source/override.h"
#include "tokenizer/keys.h"
#include "tokenizer/vocab.h"

static Gguf overrides;         /* lasts until the tool ends */
static Buffer typed_overrides; /* the same as they were given, each after a comma */
static RopeOverride rope;
static bool changes_rope;

/* llama.cpp reads most integers as u32, so that is the type wherever the value fits. */
static QuernStatus set_integer(Gguf *keys, const char *name, const char *text, QuernError *err) {
    int64_t wide;
    TRY(parse_integer(text, INT64_MIN, INT64_MAX, &wide, err));
    if (wide >= 0 && wide <= UINT32_MAX) return qn_gguf_set_u32(keys, name, wide, err);
    const int32_t narrow = (int32_t)wide;
    if (narrow == wide) return qn_gguf_set(keys, (GgufKey){name, GGUF_I32, false, 1, &narrow}, err);
    return qn_gguf_set(keys, (GgufKey){name, GGUF_I64, false, 1, &wide}, err);
}

static QuernStatus set_key(Gguf *keys, const char *name, const char *typed, QuernError *err) {
    double real;
    int32_t truth;
    if (!strncmp(name, "split.", 6))
        return FAIL(err, QUERN_ERR_ARGUMENT, "%.200s follows from how the file is split", name);
    if (!strncmp(typed, "str:", 4)) return qn_gguf_set_string(keys, name, typed + 4, err);
    if (!strncmp(typed, "int:", 4)) return set_integer(keys, name, typed + 4, err);
    if (!strncmp(typed, "float:", 6)) {
        TRY(parse_real(typed + 6, -FLT_MAX, FLT_MAX, &real, err));
        return qn_gguf_set_f32(keys, name, (float)real, err);
    }
    if (!strncmp(typed, "bool:", 5)) {
        TRY(parse_choice(typed + 5, CHOICES("false", "true"), &truth, err));
        return qn_gguf_set_bool(keys, name, truth, err);
    }
    return FAIL(err, QUERN_ERR_ARGUMENT,
                "'%.200s' does not start with int:, float:, bool: or str:", typed);
}

QuernStatus parse_key_override(void *keys, const char *text, QuernError *err) {
    const char *equals = strchr(text, '=');
    if (!equals || equals == text)
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%.200s' is not KEY=TYPE:VALUE", text);
    char *name = strndup(text, equals - text);
    const QuernStatus status = name ? set_key(keys, name, equals + 1, err) : FAIL_MEMORY(err);
    free(name);
    return status;
}

static bool starts_override(const char *text) {
    char type[8];
    int end = 0;
    sscanf(text, "%*[^=,]=%7[a-z]:%n", type, &end);
    return end && !parse_choice(type, CHOICES("int", "float", "bool", "str"), &(int32_t){0}, NULL);
}

/* A comma parts two overrides, or else belongs to a string. */
static QuernStatus take_overrides(void *keys, const char *text, QuernError *err) {
    buffer_add(&typed_overrides, ",", 1);
    buffer_add(&typed_overrides, text, strlen(text));
    if (typed_overrides.failed) return FAIL_MEMORY(err);
    for (;;) {
        const char *end = text + strcspn(text, ",");
        while (*end && !starts_override(end + 1)) end += 1 + strcspn(end + 1, ",");
        char *item = strndup(text, end - text);
        const QuernStatus status = item ? parse_key_override(keys, item, err) : FAIL_MEMORY(err);
        free(item);
        if (status || !*end) return status;
        text = end + 1;
    }
}

static QuernStatus take_scaling(void *target, const char *text, QuernError *err) {
    static const char *const names[] = {"none", "linear", "yarn", NULL};
    int32_t index;
    TRY(parse_choice(text, names, &index, err));
    *(const char **)target = names[index];
    changes_rope = true;
    return QUERN_OK;
}

/* llama.cpp's 0 and -1 leave a setting to the model. */
static QuernStatus take_real(void *target, const char *text, QuernError *err) {
    double value;
    TRY(parse_real(text, -1, 1e30, &value, err));
    if (value < 1e-9 && value != 0 && value != -1)
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%.200s' is too small", text);
    *(float *)target = (float)MAX(value, 0);
    changes_rope |= value > 0;
    return QUERN_OK;
}

static QuernStatus take_inverse(void *target, const char *text, QuernError *err) {
    float value;
    TRY(take_real(&value, text, err));
    *(float *)target = value ? 1 / value : 0;
    return QUERN_OK;
}

static QuernStatus take_ramp(void *target, const char *text, QuernError *err) {
    (void)target;
    double value;
    TRY(parse_real(text, -1, 1, &value, err));
    if (value > 0 && value < 1)
        return FAIL(err, QUERN_ERR_ARGUMENT, "not supported: a mixture between 0 and 1");
    if (value >= 0) rope.ramp = value ? RAMP_ON : RAMP_OFF;
    changes_rope |= value >= 0;
    return QUERN_OK;
}

const Option key_override_options[] = {
    {.names = "--override-kv",
     .value = "KEY=TYPE:VALUE",
     OPT_CALL(take_overrides, &overrides),
     .help = "replace a key of the model for this run; the types are int, float, bool and str; may "
             "be repeated, or a list with commas"},
    {0},
};

const Option override_options[] = {
    {.group = key_override_options},
    {.names = "--rope-scaling",
     .value = "TYPE",
     OPT_CALL(take_scaling, &rope.scaling),
     .choices = CHOICES("none", "linear", "yarn"),
     .help = "how RoPE is stretched (default: as the model says, or else linear)"},
    {.names = "--rope-scale",
     .value = "X",
     OPT_CALL(take_real, &rope.factor),
     .help = "stretch RoPE, and the model's context length, to X times the original"},
    {.names = "--rope-freq-scale",
     .value = "X",
     OPT_CALL(take_inverse, &rope.factor),
     .help = "the same as --rope-scale 1/X"},
    {.names = "--rope-freq-base",
     .value = "X",
     OPT_CALL(take_real, &rope.base),
     .help = "RoPE's base frequency"},
    {.names = "--yarn-orig-ctx",
     .value = "N",
     OPT_INT(&rope.original_context, 0, INT32_MAX),
     .help = "the context length that the model was trained on"},
    {.names = "--yarn-attn-factor",
     .value = "X",
     OPT_CALL(take_real, &rope.attn_factor),
     .help = "multiply the rotated parts of queries and keys by X"},
    {.names = "--yarn-beta-fast",
     .value = "X",
     OPT_CALL(take_real, &rope.beta_fast),
     .help = "YaRN keeps frequencies that turn more than X times in the original context"},
    {.names = "--yarn-beta-slow",
     .value = "X",
     OPT_CALL(take_real, &rope.beta_slow),
     .help = "and fully stretches those that turn fewer than X times"},
    {.names = "--yarn-ext-factor",
     .value = "0|1",
     OPT_CALL(take_ramp, NULL),
     .help = "1 makes the scaling YaRN, and 0 linear"},
    {0},
};

/* The tokenizer's single values, which a file may lack. */
static bool is_tokenizer_key(const char *name) {
    static const char *const patterns[] = {
        "tokenizer.chat_template*",
        GGML_KEY("add_[be]os_token"),
        GGML_KEY("add_sep_token"),
        GGML_KEY("add_space_prefix"),
        GGML_KEY("remove_extra_whitespaces"),
        GGML_KEY("normalizer.*"),
        GGML_KEY("*_token_id"),
        GGML_KEY("model"),
        GGML_KEY("pre"),
    };
    for (size_t i = 0; i < COUNT(patterns); i++)
        if (!fnmatch(patterns[i], name, 0)) return true;
    return false;
}

/* A misspelt key, or one under another architecture's name, is a common slip that nothing reads. */
static void warn_of_strays(const Source *source) {
    const Gguf *gguf = qn_source_gguf(source);
    Text family = TEXT("");
    qn_gguf_text(qn_gguf_key(gguf, "general.architecture"), 0, &family);
    if (qn_gguf_key(&overrides, "general.architecture")) return;
    for (const GgufKey *key = overrides.keys; key < overrides.keys + overrides.n_keys; key++) {
        const Text prefix = {key->name, strcspn(key->name, ".")};
        if (qn_gguf_key(gguf, key->name) || text_equal(prefix, family) ||
            text_equal(prefix, TEXT("general")) || is_tokenizer_key(key->name))
            continue;
        if (text_equal(prefix, TEXT("tokenizer")))
            report_warning("--override-kv %s: ignored, as tokenizers have no such key", key->name);
        else
            report_warning("--override-kv %s: ignored, as the model's keys start with '%.*s.'",
                           key->name, (int)MIN(family.size, 64), family.data);
    }
}

/* Some RoPE flags count only beside others, or beside the model's own settings. */
static void warn_of_idle_rope(const Source *source) {
    Hyper h;
    if (qn_hyper_from_gguf(&h, qn_source_gguf(source), NULL)) return; /* loading will say why */
    const bool scales = h.rope.scaling != ROPE_NONE;
    if (rope.factor && rope.factor != 1 && !scales)
        report_warning("--rope-scale: no effect with --rope-scaling none");
    if (rope.scaling && scales && !rope.factor && (!h.rope.factor || h.rope.factor == 1))
        report_warning("--rope-scaling: stretches nothing without --rope-scale");
    if ((rope.beta_fast || rope.beta_slow) && h.rope.scaling != ROPE_YARN)
        report_warning("--yarn-beta-%s: no effect without --rope-scaling yarn",
                       rope.beta_fast ? "fast" : "slow");
}

QuernStatus override_model(Source *source, QuernError *err) {
    if (overrides.n_keys) {
        warn_of_strays(source);
        TRY(qn_source_override(source, &overrides, err));
    }
    if (!changes_rope && !rope.original_context) return QUERN_OK;
    bool applies;
    TRY(qn_source_override_rope(source, rope, &applies, err));
    if (applies)
        warn_of_idle_rope(source);
    else
        report_warning("%s: has no RoPE, so its flags are ignored", qn_source_name(source));
    return QUERN_OK;
}

QuernStatus open_model_source(Source **source, const char *path, QuernError *err) {
    TRY(qn_source_open(source, path, 0, err));
    const QuernStatus status = override_model(*source, err);
    if (status) {
        qn_source_close(*source);
        *source = NULL;
    }
    return status;
}

QuernStatus open_model_vocab(QuernVocab **vocab, const char *path, QuernError *err) {
    return qn_vocab_open(vocab, path, &overrides, err);
}

char *describe_overrides(void) {
    const struct {
        const char *flag;
        double value;
    } numbers[] = {
        {"--rope-scale", rope.factor},
        {"--rope-freq-base", rope.base},
        {"--yarn-orig-ctx", rope.original_context},
        {"--yarn-attn-factor", rope.attn_factor},
        {"--yarn-beta-fast", rope.beta_fast},
        {"--yarn-beta-slow", rope.beta_slow},
    };
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (!out) return NULL;
    if (typed_overrides.size)
        fprintf(out, " --override-kv %.*s", (int)typed_overrides.size - 1,
                (const char *)typed_overrides.data + 1);
    if (rope.scaling) fprintf(out, " --rope-scaling %s", rope.scaling);
    if (rope.ramp != RAMP_AS_SCALING) fprintf(out, " --yarn-ext-factor %d", rope.ramp == RAMP_ON);
    for (size_t i = 0; i < COUNT(numbers); i++)
        if (numbers[i].value) fprintf(out, " %s %.8g", numbers[i].flag, numbers[i].value);
    if (!fclose(out) && size) return memmove(text, text + 1, size);
    free(text);
    return NULL;
}
