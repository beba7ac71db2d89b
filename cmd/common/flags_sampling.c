#include "common/generation.h"

static QuernStatus set_seed(void *target, const char *value, QuernError *err) {
    int64_t seed;
    TRY(parse_integer(value, -1, INT64_MAX, &seed, err));
    *(uint64_t *)target = seed;
    return QUERN_OK;
}

#define FLAG(field) (&generation_flags.field)

const Option sampling_options[] = {
    {.names = "-s --seed",
     .value = "N",
     OPT_CALL(set_seed, FLAG(sampling.seed)),
     .initial = "-1",
     .help = "the seed, or -1 for a random one"},
    {.names = "--temp --temperature",
     .value = "X",
     OPT_FLOAT(FLAG(sampling.temperature), 0, 1e6),
     .initial = "0.8",
     .help = "the temperature; 0 always picks the likeliest token"},
    {.names = "--top-k",
     .value = "N",
     OPT_INT(FLAG(sampling.top_k), 0, INT32_MAX),
     .initial = "40",
     .help = "keep the N likeliest tokens; 0 keeps all"},
    {.names = "--top-p",
     .value = "X",
     OPT_FLOAT(FLAG(sampling.top_p), 0, 1),
     .initial = "0.95",
     .help = "keep the fewest tokens whose probabilities reach X; 1 keeps all"},
    {.names = "--min-p",
     .value = "X",
     OPT_FLOAT(FLAG(sampling.min_p), 0, 1),
     .initial = "0.05",
     .help = "keep tokens at least X times as likely as the best; 0 keeps all"},
    {.names = "--repeat-penalty",
     .value = "X",
     OPT_FLOAT(FLAG(sampling.repeat_penalty), 1e-6, 1e6),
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
     OPT_INT(FLAG(sampling.repeat_window), -1, INT32_MAX),
     .initial = "64",
     .help = "how many tokens count as recent; -1 means all"},
    {.names = "--no-model-sampling",
     OPT_SET(FLAG(no_model_sampling)),
     .help = "keep the defaults above; otherwise the model's own, from generation_config.json or "
             "general.sampling.* keys, take their place"},
    {0},
};

const char sampling_manual[] =
    "The order is llama.cpp's: the penalties, top-k, top-p, min-p, then temperature. On the "
    "CPU one seed gives one text, whatever the threads, batch sizes or instruction set. It is not "
    "the text that llama.cpp gives for that seed.";
