/* llama.cpp's names for the stages of sampling. */
#include "sample/sampler.h"

/* Those without a stage do nothing while their own settings are neutral, and any other value of
 * those is refused. */
static const struct {
    const char *names[3];
    char letter;
    unsigned stage;
} samplers[] = {
    {{"penalties"}, 'e', STAGE_PENALTIES},
    {{"top_k", "top-k"}, 'k', STAGE_TOP_K},
    {{"top_p", "top-p", "nucleus"}, 'p', STAGE_TOP_P},
    {{"min_p", "min-p"}, 'm', STAGE_MIN_P},
    {{"infill"}, 'i', STAGE_INFILL},
    {{"temperature", "temp"}, 't', STAGE_TEMPERATURE},
    {{"dry"}, 'd', 0},
    {{"typ_p", "typical_p", "typical"}, 'y', 0},
    {{"top_n_sigma", "top-n-sigma"}, 's', 0},
    {{"xtc"}, 'x', 0},
    {{"tfs_z"}, 'f', 0},
    {{"adaptive_p"}, 'a', 0},
};

static int find_sampler(Text name) {
    for (size_t i = 0; i < COUNT(samplers); i++) {
        if (name.size == 1 && *name.data == samplers[i].letter) return (int)i;
        for (size_t j = 0; j < COUNT(samplers[i].names) && samplers[i].names[j]; j++)
            if (text_equal(name, text_of(samplers[i].names[j]))) return (int)i;
    }
    return -1;
}

QuernStatus qn_add_sampler(unsigned *stages, Text name, QuernError *err) {
    const int found = find_sampler(name);
    if (found < 0)
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%.*s' is not the name of a sampler",
                    (int)MIN(name.size, 40), name.size ? name.data : "");
    const unsigned stage = samplers[found].stage;
    if (stage && stage <= *stages) /* it or a later one has come already */
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "the order is always penalties, top_k, top_p, min_p, infill, temperature");
    *stages |= stage;
    return QUERN_OK;
}

const char *qn_sampler_name(SamplerStage stage) {
    size_t i = 0;
    while (samplers[i].stage != stage) i++;
    return samplers[i].names[0];
}
