/* llama.cpp's names for the stages of sampling, and their usual order. */
#include <strings.h>

#include "sample/sampler.h"

static const struct {
    char letter;
    const char *names[6];
} samplers[] = {
    [STAGE_PENALTIES] = {'e', {"penalties"}},
    [STAGE_DRY] = {'d', {"dry"}},
    [STAGE_TOP_N_SIGMA] = {'s', {"top_n_sigma", "top-n-sigma", "topnsigma"}},
    [STAGE_TOP_K] = {'k', {"top_k", "top-k", "topk"}},
    [STAGE_TYPICAL] = {'y', {"typ_p", "typ-p", "typp", "typ", "typical_p", "typical"}},
    [STAGE_TOP_P] = {'p', {"top_p", "top-p", "topp", "nucleus"}},
    [STAGE_MIN_P] = {'m', {"min_p", "min-p", "minp"}},
    [STAGE_XTC] = {'x', {"xtc"}},
    [STAGE_INFILL] = {'i', {"infill"}},
    [STAGE_TEMPERATURE] = {'t', {"temperature", "temp"}},
    [STAGE_ADAPTIVE_P] = {'a', {"adaptive_p", "adaptive-p", "adaptivep"}},
    /* llama.cpp has dropped it, but clients still list it. It adds no stage. */
    [N_SAMPLER_STAGES] = {'f', {"tfs_z"}},
};

static int find_sampler(Text name) {
    for (size_t i = 0; i < COUNT(samplers); i++) {
        if (name.size == 1 && *name.data == samplers[i].letter) return (int)i;
        for (size_t j = 0; j < COUNT(samplers[i].names) && samplers[i].names[j]; j++) {
            const char *known = samplers[i].names[j];
            if (name.size == strlen(known) && !strncasecmp(name.data, known, name.size))
                return (int)i;
        }
    }
    return -1;
}

QuernStatus qn_add_sampler(SamplerOrder *order, Text name, QuernError *err) {
    const int stage = find_sampler(name);
    if (stage < 0)
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%.*s' is not the name of a sampler",
                    (int)MIN(name.size, 40), name.size ? name.data : "");
    order->given = true;
    if (stage == N_SAMPLER_STAGES) return QUERN_OK;
    if (order->count == MAX_SAMPLERS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "the limit is %d samplers", MAX_SAMPLERS);
    order->stages[order->count++] = (uint8_t)stage;
    return QUERN_OK;
}

QuernStatus qn_read_samplers(SamplerOrder *order, Text rest, bool letters, QuernError *err) {
    *order = (SamplerOrder){.given = true};
    while (rest.size) {
        const char *end = letters ? NULL : memchr(rest.data, ';', rest.size);
        const size_t size = letters ? 1 : end ? (size_t)(end - rest.data) : rest.size;
        if (size) TRY(qn_add_sampler(order, (Text){rest.data, size}, err));
        rest = (Text){rest.data + size + !!end, rest.size - size - !!end};
    }
    return QUERN_OK;
}

const char *qn_sampler_name(SamplerStage stage) {
    return samplers[stage].names[0];
}

SamplerOrder qn_sampler_order(const Sampling *sampling) {
    if (sampling->order.given) return sampling->order;
    SamplerOrder usual = {.given = true};
    for (int stage = 0; stage <= STAGE_TEMPERATURE; stage++)
        if (stage != STAGE_INFILL) usual.stages[usual.count++] = (uint8_t)stage;
    return usual;
}
