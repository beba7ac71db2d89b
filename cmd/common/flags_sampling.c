#include <sys/random.h>

#include "common/sampling.h"

SamplingFlags sampling_flags;

static QuernStatus set_seed(void *target, const char *value, QuernError *err) {
    int64_t seed;
    TRY(parse_integer(value, -1, INT64_MAX, &seed, err));
    *(uint64_t *)target = seed;
    return QUERN_OK;
}

#define FLAG(field) (&sampling_flags.given.field)

const Option sampling_options[] = {
    {.names = "-s --seed",
     .value = "N",
     OPT_CALL(set_seed, FLAG(base.seed)),
     .initial = "-1",
     .help = "the seed, or -1 for a random one"},
    {.names = "--temp --temperature",
     .value = "X",
     OPT_FLOAT(FLAG(base.temperature), 0, 1e6),
     .initial = "0.8",
     .help = "the temperature; 0 always picks the likeliest token"},
    {.names = "--top-k",
     .value = "N",
     OPT_INT(FLAG(base.top_k), 0, INT32_MAX),
     .initial = "40",
     .help = "keep the N likeliest tokens; 0 keeps all"},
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

Sampling flag_sampling(const QuernVocab *vocab) {
    Sampling sampling = sampling_flags.given;
    sampling.vocab = vocab;

    /* llama.cpp's flags and quern.h give 0 different meanings. */
    QuernSamplerParams *p = &sampling.base;
    if (p->top_p == 0) p->top_k = 1;
    if (p->repeat_window == 0) sampling.skipped = STAGE_PENALTIES;
    if (p->repeat_window < 0) p->repeat_window = 0;
    return sampling;
}

const char sampling_manual[] =
    "The order is llama.cpp's: the penalties, top-k, top-p, min-p, then temperature. On the "
    "CPU one seed gives one text, whatever the threads, batch sizes or instruction set. It is not "
    "the text that llama.cpp gives for that seed.";
