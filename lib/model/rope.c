/* Rotary position embeddings. Frequencies are rounded to float where transformers rounds them,
 * since an error in one grows with the position. */
#include <math.h>

#include "base/math.h"
#include "model/builder.h"

#define SETTING(name) "rope_parameters." name

static const Param rope_params[] = {
    {PARAM(rope.dims), "rope.dimension_count", NULL, 0, 2, MAX_HEAD_SIZE},
    {PARAM(rope.base), "rope.freq_base", SETTING("rope_theta|rope_theta"), 1e4, 2, 1e30, KEY_USUAL},
    {CHOICE(rope.scaling), "rope.scaling.type", NULL, ROPE_LINEAR, .choices = "none|linear|yarn"},
    {PARAM(rope.factor), "rope.scaling.factor|rope.scale_linear", NULL, 1, 0, 1e9},
    {PARAM(rope.original_context), "rope.scaling.original_context_length", NULL, 0, 0, MAX_CONTEXT},
    {PARAM(rope.attn_factor), "rope.scaling.attn_factor", NULL, 1, 1e-6, 1e6},
    {PARAM(rope.beta_fast), "rope.scaling.yarn_beta_fast", SETTING("beta_fast"), 0, 0, 1e9},
    {PARAM(rope.beta_slow), "rope.scaling.yarn_beta_slow", SETTING("beta_slow"), 0, 0, 1e9},
    {PARAM(rope.truncate), "rope.scaling.yarn_truncate", SETTING("truncate"), true},

    {CHOICE(config.rope_type), NULL, SETTING("rope_type|") SETTING("type"), ROPE_NONE,
     .choices = "default|linear|yarn|llama3"},
    {PARAM(config.rope_factor), NULL, SETTING("factor"), 0, 1e-3, 1e9},
    {PARAM(config.original_context), NULL,
     "original_max_position_embeddings|" SETTING("original_max_position_embeddings"), 0, 1,
     MAX_CONTEXT},
    {PARAM(config.attention_factor), NULL, SETTING("attention_factor"), 0, 1e-3, 1e3},
    {PARAM(config.mscale), NULL, SETTING("mscale"), 0, 0, 100},
    {PARAM(config.mscale_all_dim), NULL, SETTING("mscale_all_dim"), 0, 0, 100},
    {ONLY(GIVEN), NULL, SETTING("full_attention|") SETTING("sliding_attention")},
    {ONLY(REAL), NULL, SETTING("partial_rotary_factor|partial_rotary_factor"), 1, 1, 1},
    {0},
};

/* What YaRN multiplies cosines and sines by. */
static double yarn_scale(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * qn_log(factor) + 1;
}

/* A GGUF has no key that replaces YaRN's scale, but has one that multiplies it. */
static void convert_yarn(Hyper *h) {
    const double factor = h->rope.factor;
    double scale = h->config.attention_factor;
    if (!scale && h->config.mscale && h->config.mscale_all_dim)
        scale = yarn_scale(factor, h->config.mscale) / yarn_scale(factor, h->config.mscale_all_dim);
    if (scale) h->rope.attn_factor = (float)(scale / yarn_scale(factor, 1));
    h->rope.scaling = ROPE_YARN;
    h->rope.original_context = h->config.original_context;
}

static bool has_trait(const Family *family, const Trait *trait) {
    for (const Trait *const *t = family->traits; *t; t++)
        if (*t == trait) return true;
    return false;
}

static QuernStatus convert_rope(Hyper *h, QuernError *err) {
    const RopeScaling type = h->config.rope_type;
    if (type == ROPE_NONE) return QUERN_OK;
    if (type == ROPE_LLAMA3 && !has_trait(h->family, &qn_llama3_rope))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "rope_type 'llama3' is not supported for %s",
                    h->family->name);
    if (!h->config.original_context) h->config.original_context = h->context;
    if (type == ROPE_YARN && !h->config.rope_factor)
        h->config.rope_factor = (float)h->context / (float)h->config.original_context;
    if (!h->config.rope_factor)
        return FAIL(err, QUERN_ERR_FORMAT, SETTING("factor: a value is needed"));
    if (type != ROPE_LLAMA3) h->rope.factor = h->config.rope_factor;
    if (type == ROPE_YARN) convert_yarn(h);
    return QUERN_OK;
}

static QuernStatus settle_rope(Hyper *h, QuernError *err) {
    if (!h->rope.dims) h->rope.dims = h->head_size;
    if (!h->rope.factor || h->rope.scaling == ROPE_NONE) h->rope.factor = 1;
    if (h->rope.dims % 2 || h->rope.dims > h->head_size)
        return FAIL(err, QUERN_ERR_FORMAT, "rope cannot turn %d dimensions of a head of %d",
                    h->rope.dims, h->head_size);
    h->rope.pairs = h->rope.dims / 2;
    return QUERN_OK;
}

const Trait qn_rope = {.params = rope_params, .convert = convert_rope, .settle = settle_rope};

int64_t qn_rope_source_row(const Hyper *h, int64_t row) {
    if (!h->family->adjacent_rope) return row;
    const int64_t i = row % h->head_size;
    return row - i + i / 2 + i % 2 * (h->head_size / 2);
}

/* Positions per radian, before any scaling. */
static float period(const Hyper *h, int pair) {
    return (float)qn_pow(h->rope.base, (float)(2 * pair) / (float)h->rope.dims);
}

static double clamp_unit(double x) {
    return x < 0 ? 0 : MIN(x, 1);
}

/* Llama 3 slows the pairs that turn few times in the original context. A GGUF holds the result, as
 * a divisor for each frequency. */
static bool llama3_divisors(const Hyper *h, float *divisors) {
    if (h->config.rope_type != ROPE_LLAMA3) return false;
    const double low = h->config.low_freq, high = h->config.high_freq;
    for (int i = 0; i < h->rope.pairs; i++) {
        const double turns = h->config.original_context / (2 * M_PI * period(h, i));
        const double kept = high > low ? clamp_unit((turns - low) / (high - low)) : turns >= low;
        divisors[i] = (float)(1 / ((1 - kept) / h->config.rope_factor + kept));
    }
    return true;
}

static const Param llama3_params[] = {
    {PARAM(config.low_freq), NULL, SETTING("low_freq_factor"), 1, 1e-6, 1e9},
    {PARAM(config.high_freq), NULL, SETTING("high_freq_factor"), 4, 1e-6, 1e9},
    {0},
};

static const TensorRow llama3_tensors[] = {
    {ROPE_FREQS, "rope_freqs", NULL, VECTOR(rope.pairs), OPTIONAL, .compute = llama3_divisors},
    {0},
};

const Trait qn_llama3_rope = {.params = llama3_params, .tensors = llama3_tensors};

/* The pair, not always a whole one, that turns so many times in the original context. */
static double pair_with_turns(const Hyper *h, double turns) {
    const int context = h->rope.original_context ? h->rope.original_context : h->context;
    return h->rope.dims * qn_log(context / (turns * 2 * M_PI)) / (2 * qn_log(h->rope.base));
}

/* YaRN keeps fast pairs as they are, scales slow ones, and blends those between. */
static float yarn_frequency(const Hyper *h, int pair) {
    double low = pair_with_turns(h, h->rope.beta_fast ? h->rope.beta_fast : 32);
    double high = pair_with_turns(h, h->rope.beta_slow ? h->rope.beta_slow : 1);
    low = MAX(h->rope.truncate ? floor(low) : low, 0);
    high = MIN(h->rope.truncate ? ceil(high) : high, h->rope.dims - 1);
    if (low == high) high += 0.001;
    const float kept = 1 - (float)clamp_unit((pair - low) / (high - low));
    return 1 / (h->rope.factor * period(h, pair)) * (1 - kept) + 1 / period(h, pair) * kept;
}

Rope qn_build_rope(Builder *b) {
    const Hyper *h = b->h;
    const bool yarn = h->rope.scaling == ROPE_YARN;
    float frequencies[MAX_HEAD_SIZE / 2], divisors[MAX_HEAD_SIZE / 2];
    const bool divided = qn_read_vector(b, ROPE_FREQS, divisors, h->rope.pairs);
    for (int i = 0; i < h->rope.pairs; i++) {
        frequencies[i] = yarn ? yarn_frequency(h, i) : 1 / period(h, i) / h->rope.factor;
        if (divided) frequencies[i] /= divisors[i];
        if (!(frequencies[i] >= 0 && frequencies[i] <= 1e3f) && !b->g->failure.status)
            qn_error_set(&b->g->failure, QUERN_ERR_FORMAT, "rope: pair %d has the frequency %g", i,
                         frequencies[i]);
    }
    return (Rope){
        .frequencies = qn_graph_constant(b->g, "rope_frequencies", frequencies, h->rope.pairs),
        .adjacent = h->family->adjacent_rope,
        .scale = (float)(h->rope.attn_factor * (yarn ? yarn_scale(h->rope.factor, 1) : 1)),
    };
}
