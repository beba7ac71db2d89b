#include <math.h>
#include <stdlib.h>
#include <sys/random.h>

#include "base/buffer.h"
#include "cli/escape.h"
#include "common/sampling.h"

static const Text usual_breakers[] = {{"\n", 1}, {":", 1}, {"\"", 1}, {"*", 1}};

SamplingFlags sampling_flags = {
    .given.dry = {.breakers = usual_breakers, .n_breakers = COUNT(usual_breakers)}};

static QuernStatus set_seed(void *target, const char *value, QuernError *err) {
    int64_t seed;
    TRY(parse_integer(value, -1, INT64_MAX, &seed, err));
    *(uint64_t *)target = seed;
    return QUERN_OK;
}

#define FLAG(field) (&sampling_flags.given.field)

static QuernStatus add_bias(void *target, const char *value, QuernError *err) {
    static Buffer biases;
    (void)target;
    char *sign;
    const long long id = strtoll(value, &sign, 10);
    double amount;
    if (sign == value || id < 0 || id > INT32_MAX || (*sign != '+' && *sign != '-') ||
        parse_real(sign + 1, -INFINITY, INFINITY, &amount, NULL))
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "'%.200s' is not a token's id and a bias, such as 15043+1 or 15043-inf", value);
    if (*sign == '-') amount = -amount;
    if (amount > -INFINITY) amount = MAX(MIN(amount, MAX_BIAS), -MAX_BIAS);
    buffer_add(&biases, &(LogitBias){(int32_t)id, (float)amount}, sizeof(LogitBias));
    if (biases.failed) return FAIL_MEMORY(err);
    sampling_flags.given.biases = (const LogitBias *)biases.data;
    sampling_flags.given.n_biases = BUFFER_COUNT(biases, LogitBias);
    return QUERN_OK;
}

/* The first takes the place of the usual ones. */
static QuernStatus add_breaker(void *target, const char *value, QuernError *err) {
    static Text breakers[MAX_BREAKERS];
    static char texts[MAX_BREAKERS][MAX_BREAKER_BYTES];
    (void)target;
    DryParams *dry = FLAG(dry);
    const bool none = !strcmp(value, "none");
    if (none || dry->breakers != breakers) dry->n_breakers = 0;
    dry->breakers = breakers;
    if (none) return QUERN_OK;
    if (dry->n_breakers == MAX_BREAKERS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "the limit is %d breakers", MAX_BREAKERS);
    char *copy = strdup(value);
    if (!copy) return FAIL_MEMORY(err);
    const size_t size = cut_breaker((Text){copy, unescape(copy, strlen(copy))}).size;
    breakers[dry->n_breakers] = (Text){memcpy(texts[dry->n_breakers], copy, size), size};
    dry->n_breakers++;
    free(copy);
    return QUERN_OK;
}

static QuernStatus set_names(void *order, const char *value, QuernError *err) {
    return qn_read_samplers(order, text_of(value), false, err);
}

static QuernStatus set_letters(void *order, const char *value, QuernError *err) {
    return qn_read_samplers(order, text_of(value), true, err);
}

const Option sampling_options[] = {
    {.names = "-s --seed",
     .value = "N",
     OPT_CALL(set_seed, FLAG(base.seed)),
     .initial = "-1",
     .help = "the seed, or -1 for a random one"},
    {.names = "--temp --temperature",
     .value = "X",
     OPT_FLOAT(FLAG(base.temperature), -1e6, 1e6),
     .initial = "0.8",
     .help = "the temperature; 0 or less always picks the likeliest token"},
    {.names = "--top-k",
     .value = "N",
     OPT_INT(FLAG(base.top_k), -1, INT32_MAX),
     .initial = "40",
     .help = "keep the N likeliest tokens; 0 or -1 keeps all"},
    {.names = "--top-p",
     .value = "X",
     OPT_FLOAT(FLAG(base.top_p), 0, 1),
     .initial = "0.95",
     .help = "keep the fewest tokens whose probabilities reach X; 1 keeps all"},
    {.names = "--min-p",
     .value = "X",
     OPT_FLOAT(FLAG(base.min_p), 0, 1),
     .initial = "0.05",
     .help = "keep tokens at least X times as likely as the best; 0 keeps all"},
    {.names = "--repeat-penalty",
     .value = "X",
     OPT_FLOAT(FLAG(base.repeat_penalty), 1e-6, 1e6),
     .initial = "1",
     .help = "divide the logits of recent tokens by X, or multiply negative ones"},
    {.names = "--presence-penalty",
     .value = "X",
     OPT_FLOAT(FLAG(presence_penalty), -1e6, 1e6),
     .initial = "0",
     .help = "take X from the logits of recent tokens"},
    {.names = "--frequency-penalty",
     .value = "X",
     OPT_FLOAT(FLAG(frequency_penalty), -1e6, 1e6),
     .initial = "0",
     .help = "take X for each time that they came"},
    {.names = "--repeat-last-n",
     .value = "N",
     OPT_INT(FLAG(base.repeat_window), -1, INT32_MAX),
     .initial = "64",
     .help = "how many tokens count as recent; -1 means all"},
    {.names = "-l --logit-bias",
     .value = "ID+X",
     OPT_CALL(add_bias, NULL),
     .help =
         "add X to a token's logit, as in 15043+1 or 15043-0.5; ID-inf bans it; may be repeated"},
    {.names = "--dry-multiplier",
     .value = "X",
     OPT_FLOAT(FLAG(dry.multiplier), -1e6, 1e6),
     .initial = "0",
     .help = "DRY: take X from the logit of a token that would go on with a repeat; 0 is off"},
    {.names = "--dry-base",
     .value = "X",
     OPT_FLOAT(FLAG(dry.base), -1e6, 1e6),
     .initial = "1.75",
     .help = "multiply that by X for each token of the repeat past the allowed length"},
    {.names = "--dry-allowed-length",
     .value = "N",
     OPT_INT(FLAG(dry.allowed_length), 0, INT32_MAX),
     .initial = "2",
     .help = "the longest repeat that costs nothing"},
    {.names = "--dry-penalty-last-n",
     .value = "N",
     OPT_INT(FLAG(dry.window), -1, INT32_MAX),
     .initial = "64",
     .help = "how many tokens DRY looks at; -1 means all"},
    {.names = "--dry-sequence-breaker",
     .value = "TEXT",
     OPT_CALL(add_breaker, NULL),
     .help = "a text that ends any repeat, or none; escapes are read; may be repeated (default: a "
             "newline, a colon, a double quote and an asterisk)"},
    {.names = "--top-n-sigma --top-nsigma",
     .value = "X",
     OPT_FLOAT(FLAG(top_n_sigma), -1e6, 1e6),
     .initial = "-1",
     .help = "keep logits within X standard deviations of the best; 0 or less keeps all"},
    {.names = "--typical --typical-p",
     .value = "X",
     OPT_FLOAT(FLAG(typical_p), 0, 1e6),
     .initial = "1",
     .help = "keep the tokens whose surprise is nearest the entropy, until their probabilities "
             "pass X; 1 keeps all"},
    {.names = "--xtc-probability",
     .value = "X",
     OPT_FLOAT(FLAG(xtc_probability), 0, 1),
     .initial = "0",
     .help = "XTC: how often to drop all likely tokens but the least likely of them"},
    {.names = "--xtc-threshold",
     .value = "X",
     OPT_FLOAT(FLAG(xtc_threshold), 0, 1),
     .initial = "0.1",
     .help = "the probability from which XTC counts a token as likely"},
    {.names = "--min-keep",
     .value = "N",
     OPT_INT(FLAG(min_keep), 0, INT32_MAX),
     .initial = "0",
     .help = "the fewest tokens that typical, top-p, min-p and XTC may leave"},
    {.names = "--dynatemp-range",
     .value = "X",
     OPT_FLOAT(FLAG(dynatemp_range), -1e6, 1e6),
     .initial = "0",
     .help = "let the temperature move by up to X either way, rising with the entropy"},
    {.names = "--dynatemp-exp",
     .value = "X",
     OPT_FLOAT(FLAG(dynatemp_exponent), -1e6, 1e6),
     .initial = "1",
     .help = "the power of the entropy that it follows"},
    {.names = "--adaptive-target",
     .value = "X",
     OPT_FLOAT(FLAG(adaptive_target), -1e6, 1),
     .initial = "-1",
     .help = "favour tokens whose probability is near X, if --samplers has adaptive_p; negative is "
             "off"},
    {.names = "--adaptive-decay",
     .value = "X",
     OPT_FLOAT(FLAG(adaptive_decay), 0, 0.99),
     .initial = "0.9",
     .help = "how slowly adaptive_p forgets the tokens that it picked"},
    {.names = "--mirostat",
     .value = "N",
     OPT_INT(FLAG(mirostat), 0, 2),
     .initial = "0",
     .help = "use Mirostat 1 or 2 in the place of all samplers but the temperature; 0 is off"},
    {.names = "--mirostat-ent",
     .value = "X",
     OPT_FLOAT(FLAG(mirostat_tau), -1e6, 1e6),
     .initial = "5",
     .help = "the surprise that Mirostat aims at (tau), in bits"},
    {.names = "--mirostat-lr",
     .value = "X",
     OPT_FLOAT(FLAG(mirostat_eta), -1e6, 1e6),
     .initial = "0.1",
     .help = "Mirostat's learning rate (eta)"},
    {.names = "--samplers",
     .value = "NAMES",
     OPT_CALL(set_names, FLAG(order)),
     .help = "the samplers to run, in order, as in 'top_k;temperature' (default: penalties, dry, "
             "top_n_sigma, top_k, typ_p, top_p, min_p, xtc, temperature)"},
    {.names = "--sampler-seq --sampling-seq",
     .value = "LETTERS",
     OPT_CALL(set_letters, FLAG(order)),
     .help = "the same, with a letter for each (default: edskypmxt)"},
    {.names = "--no-model-sampling",
     OPT_SET(&sampling_flags.no_model_sampling),
     .help = "keep the defaults above; otherwise the model's own, from generation_config.json or "
             "general.sampling.* keys, take their place"},
    {0},
};

QuernStatus choose_seed(QuernError *err) {
    uint64_t *seed = FLAG(base.seed);
    if (option_given("--seed") && *seed != UINT64_MAX) return QUERN_OK;
    uint32_t random; /* small enough for any reader of JSON */
    if (getentropy(&random, sizeof(random)) != 0) return FAIL_ERRNO(err, "random seed");
    *seed = random;
    return QUERN_OK;
}

static bool runs_stage(const Sampling *s, SamplerStage stage) {
    if (s->mirostat) return false;
    return s->order.given ? memchr(s->order.stages, (int)stage, s->order.count) != NULL
                          : stage != STAGE_ADAPTIVE_P;
}

void warn_of_idle_samplers(void) {
    const Sampling *s = &sampling_flags.given;
    const struct {
        const char *flag;
        SamplerStage stage;
        bool is_on;
    } settings[] = {
        {"--repeat-penalty", STAGE_PENALTIES, s->base.repeat_penalty != 1},
        {"--presence-penalty", STAGE_PENALTIES, s->presence_penalty != 0},
        {"--frequency-penalty", STAGE_PENALTIES, s->frequency_penalty != 0},
        {"--dry-multiplier", STAGE_DRY, s->dry.multiplier != 0},
        {"--top-n-sigma", STAGE_TOP_N_SIGMA, s->top_n_sigma > 0},
        {"--top-k", STAGE_TOP_K, s->base.top_k > 0},
        {"--typical", STAGE_TYPICAL, s->typical_p < 1},
        {"--top-p", STAGE_TOP_P, s->base.top_p < 1},
        {"--min-p", STAGE_MIN_P, s->base.min_p > 0},
        {"--xtc-probability", STAGE_XTC, s->xtc_probability > 0},
        {"--temp", STAGE_TEMPERATURE, s->base.temperature != 1 && !s->mirostat},
        {"--dynatemp-range", STAGE_TEMPERATURE, s->dynatemp_range > 0},
        {"--adaptive-target", STAGE_ADAPTIVE_P, s->adaptive_target >= 0},
    };
    char idle[256]; /* holds them all */
    size_t size = 0;
    for (size_t i = 0; i < COUNT(settings); i++)
        if (settings[i].is_on && option_typed(settings[i].flag) &&
            !runs_stage(s, settings[i].stage))
            size += snprintf(idle + size, sizeof(idle) - size, "%s%s", size ? ", " : "",
                             settings[i].flag);
    if (size)
        report_warning("%s: no effect %s", idle,
                       s->mirostat ? "with Mirostat" : "unless --samplers lists the stage");
}

Sampling translate_sampling(const Sampling *given) {
    const float next_to_nothing = 1e-30f;
    Sampling s = *given;
    s.base.temperature = MAX(s.base.temperature, 0);
    s.base.top_k = MAX(s.base.top_k, 0);
    s.base.top_p = MAX(s.base.top_p, next_to_nothing);
    s.typical_p = MAX(s.typical_p, next_to_nothing);
    if (s.base.repeat_window == 0)
        s.base.repeat_penalty = s.presence_penalty = s.frequency_penalty = 0;
    s.base.repeat_window = MAX(s.base.repeat_window, 0);
    if (s.dry.window == 0) s.dry.multiplier = 0;
    s.dry.window = MAX(s.dry.window, 0);
    if (s.dry.base < 1) s.dry.base = 1.75f;
    return s;
}

Sampling flag_sampling(const QuernVocab *vocab) {
    Sampling sampling = translate_sampling(&sampling_flags.given);
    sampling.vocab = vocab;
    return sampling;
}

const char sampling_manual[] =
    "The samplers and their order are llama.cpp's. After the biases come penalties (e), dry (d), "
    "top_n_sigma (s), top_k (k), typ_p (y), top_p (p), min_p (m), xtc (x) and temperature (t). "
    "--samplers and --sampler-seq choose others, among which may be infill (i) and adaptive_p (a). "
    "On the "
    "CPU one seed gives one text, whatever the threads, batch sizes or instruction set. It is not "
    "the text that llama.cpp gives for that seed.";
