/* Rotary position embeddings. Frequencies are rounded to float where transformers rounds them,
 * since an error in one grows with the position. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "base/math.h"
#include "model/builder.h"

#define SETTING(name) "rope_parameters." name
#define ROPE_TYPES "default|linear|yarn|llama3|longrope|proportional"
#define ROTARY_SHARE SETTING("partial_rotary_factor|partial_rotary_factor")

static const Param rope_params[] = {
    {PARAM(rope.dims), "rope.dimension_count", NULL, 0, 2, MAX_HEAD_SIZE},
    {PARAM(rope.base), "rope.freq_base|rope.global.freq_base", SETTING("rope_theta|rope_theta"),
     1e4, 2, 1e30, KEY_USUAL},
    {CHOICE(rope.scaling), "rope.scaling.type", NULL, ROPE_LINEAR, .choices = ROPE_SCALINGS},
    {PARAM(rope.factor), "rope.scaling.factor|rope.scale_linear", NULL, 1, 0, 1e9},
    {PARAM(rope.original_context), "rope.scaling.original_context_length", NULL, 0, 0,
     MAX_TRAINED_CONTEXT},
    {PARAM(rope.attn_factor), "rope.scaling.attn_factor", NULL, 1, 1e-6, 1e6},
    {ONLY(REAL), YARN_SCALE_KEY, NULL, 0, 1e-6, 1e6},
    {PARAM(rope.beta_fast), "rope.scaling.yarn_beta_fast|rope.scaling.beta_fast",
     SETTING("beta_fast"), 0, 0, 1e9},
    {PARAM(rope.beta_slow), "rope.scaling.yarn_beta_slow|rope.scaling.beta_slow",
     SETTING("beta_slow"), 0, 0, 1e9},
    {PARAM(rope.truncate), "rope.scaling.yarn_truncate", SETTING("truncate"), true},

    {CHOICE(config.rope_type), NULL, SETTING("rope_type|") SETTING("type"), ROPE_NONE,
     .choices = ROPE_TYPES},
    {PARAM(config.rope_factor), NULL, SETTING("factor"), 0, 1e-3, 1e9},
    {PARAM(config.original_context), NULL,
     "original_max_position_embeddings|" SETTING("original_max_position_embeddings"), 0, 1,
     MAX_TRAINED_CONTEXT},
    {PARAM(config.attention_factor), NULL, SETTING("attention_factor"), 0, 1e-3, 1e3},
    {PARAM(config.mscale), NULL, SETTING("mscale"), 0, 0, 100},
    {PARAM(config.mscale_all_dim), NULL, SETTING("mscale_all_dim"), 0, 0, 100},
    {ONLY(GIVEN), NULL, SETTING("full_attention|") SETTING("sliding_attention")},
    {PARAM(config.rotary_share), NULL, ROTARY_SHARE, 1, 1, 1},
    {0},
};

/* What YaRN multiplies cosines and sines by. */
static double yarn_scale(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * qn_log(factor) + 1;
}

/* The scale that attn_factor multiplies. DeepSeek has moved it to the scores. */
static double usual_scale(const Hyper *h) {
    return h->rope.score_growth ? 1 : yarn_scale(h->rope.factor, 1);
}

/* llama.cpp reads no key that replaces YaRN's scale, but reads one that multiplies it. */
static void convert_yarn(Hyper *h) {
    const double factor = h->rope.factor;
    double scale = h->config.attention_factor;
    if (!scale && h->config.mscale && h->config.mscale_all_dim)
        scale = yarn_scale(factor, h->config.mscale) / yarn_scale(factor, h->config.mscale_all_dim);
    if (!scale) scale = yarn_scale(factor, 1);
    h->rope.attn_factor = (float)(scale / usual_scale(h));
    h->rope.scaling = ROPE_YARN;
    h->rope.original_context = h->config.original_context;
}

/* llama.cpp's converter writes this key for attention_factor, which replaces YaRN's scale. It also
 * does for attn_factor, which transformers ignores, and which models give as 1 or as the inverse of
 * that scale. */
static QuernStatus inspect_yarn(Hyper *h, const Gguf *gguf, QuernError *err) {
    char name[KEY_SIZE];
    double scale;
    qn_param_key(name, h, &(Param){.key = YARN_SCALE_KEY}, 0);
    if (h->rope.scaling != ROPE_YARN || !qn_gguf_real(qn_gguf_key(gguf, name), 0, &scale))
        return QUERN_OK;
    const double usual = yarn_scale(h->rope.factor, 1);
    if (scale == 1 || fabs(scale * usual - 1) < 1e-3) return QUERN_OK;
    const double factor = scale / usual_scale(h);
    if (h->rope.attn_factor != 1 && fabs(h->rope.attn_factor - factor) > 1e-5 * factor)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: disagrees with rope.scaling.attn_factor", name);
    h->rope.attn_factor = (float)factor;
    return QUERN_OK;
}

static bool has_trait(const Family *family, const Trait *trait) {
    for (const Trait *const *t = family->traits; *t; t++)
        if (*t == trait) return true;
    return false;
}

static QuernStatus convert_rope(Hyper *h, QuernError *err) {
    static const Trait *const needs[N_ROPE_SCALINGS] = {[ROPE_LLAMA3] = &qn_llama3_rope,
                                                        [ROPE_LONG] = &qn_long_rope,
                                                        [ROPE_PROPORTIONAL] =
                                                            &qn_proportional_rope};
    const RopeScaling type = h->config.rope_type;
    const Text name = qn_spelling(ROPE_TYPES, type);
    if (needs[type] && !has_trait(h->family, needs[type]))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "rope_type '%.*s' is not supported for %s",
                    (int)name.size, name.data, h->family->name);
    if (type == ROPE_NONE || type == ROPE_PROPORTIONAL) return QUERN_OK;
    if (!h->config.original_context) h->config.original_context = h->context;
    if ((type == ROPE_YARN || type == ROPE_LONG) && !h->config.rope_factor)
        h->config.rope_factor = (float)h->context / (float)h->config.original_context;
    if (!h->config.rope_factor)
        return FAIL(err, QUERN_ERR_FORMAT, SETTING("factor: a value is needed"));
    if (!needs[type]) h->rope.factor = h->config.rope_factor;
    if (has_trait(h->family, &qn_latent_attention))
        h->rope.score_growth = (float)(0.1 * h->config.mscale_all_dim);
    if (type == ROPE_YARN) convert_yarn(h);
    return QUERN_OK;
}

static QuernStatus settle_rope(Hyper *h, QuernError *err) {
    const float share = h->config.rope_type == ROPE_PROPORTIONAL ? 1 : h->config.rotary_share;
    if (!h->rope.dims) h->rope.dims = (int)((float)h->head_size * share);
    if (!h->rope.factor || h->rope.scaling == ROPE_NONE) h->rope.factor = 1;
    if (!h->rope.dims || h->rope.dims % 2 || h->rope.dims > h->head_size)
        return FAIL(err, QUERN_ERR_FORMAT, "rope cannot turn %d dimensions of a head of %d",
                    h->rope.dims, h->head_size);
    h->rope.pairs = h->rope.dims / 2;
    return QUERN_OK;
}

const Trait qn_rope = {
    .params = rope_params, .convert = convert_rope, .inspect = inspect_yarn, .settle = settle_rope};

int64_t qn_rope_source_row(const Hyper *h, int64_t row) {
    if (!h->family->adjacent_rope) return row;
    const int64_t i = row % h->head_size;
    const int64_t head_start = row - i, pair = i / 2;
    return head_start + (i % 2 ? pair + h->head_size / 2 : pair);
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

static const Param partial_params[] = {
    {PARAM(config.rotary_share), NULL, ROTARY_SHARE, 1, 0, 1},
    {0},
};

const Trait qn_partial_rope = {.params = partial_params};

/* Mistral's files keep mscale_all_dim, so that the scale follows a factor that is changed later. */
static const Param divided_params[] = {
    {PARAM(rope.mscale_all_dim), "rope.scaling.yarn_log_multiplier", NULL, 0, 0, 100},
    {0},
};

static QuernStatus convert_divided(Hyper *h, QuernError *err) {
    (void)err;
    const double factor = h->rope.factor;
    if (h->rope.scaling != ROPE_YARN || h->config.attention_factor) return QUERN_OK;
    if (!h->config.mscale || !h->config.mscale_all_dim) return QUERN_OK;
    h->rope.mscale_all_dim = h->config.mscale_all_dim;
    h->rope.attn_factor = (float)(yarn_scale(factor, h->config.mscale) / yarn_scale(factor, 1));
    return QUERN_OK;
}

const Trait qn_divided_yarn = {.params = divided_params, .convert = convert_divided};

/* LongRoPE lists its divisors: one set for contexts up to the original, and one for longer. */
static bool copy_divisors(const Hyper *h, float *divisors, const float *given) {
    memcpy(divisors, given, h->rope.pairs * sizeof(float));
    return h->config.rope_type == ROPE_LONG;
}

static bool short_divisors(const Hyper *h, float *divisors) {
    return copy_divisors(h, divisors, h->config.short_factors);
}

static bool long_divisors(const Hyper *h, float *divisors) {
    return copy_divisors(h, divisors, h->config.long_factors);
}

static const Param long_params[] = {
    {PARAM(config.short_factors), NULL, SETTING("short_factor"), 0, 1e-3, 1e9, .length = MAX_PAIRS},
    {PARAM(config.long_factors), NULL, SETTING("long_factor"), 0, 1e-3, 1e9, .length = MAX_PAIRS},
    {0},
};

static const TensorRow long_tensors[] = {
    {ROPE_LONG_FREQS, "rope_factors_long", NULL, VECTOR(rope.pairs), OPTIONAL,
     .compute = long_divisors},
    {ROPE_FREQS, "rope_factors_short", NULL, VECTOR(rope.pairs), OPTIONAL,
     .compute = short_divisors},
    {0},
};

static QuernStatus convert_long(Hyper *h, QuernError *err) {
    (void)err;
    const double factor = h->config.rope_factor, context = MAX(h->config.original_context, 2);
    h->rope.original_context = h->config.original_context;
    if (h->config.rope_type != ROPE_LONG) return QUERN_OK;
    if (h->config.attention_factor)
        h->rope.attn_factor = h->config.attention_factor;
    else if (factor > 1)
        h->rope.attn_factor = (float)sqrt(1 + qn_log(factor) / qn_log(context));
    return QUERN_OK;
}

static QuernStatus settle_long(Hyper *h, QuernError *err) {
    if (h->config.rope_type != ROPE_LONG) return QUERN_OK;
    for (int i = 0; i < MAX_PAIRS; i++) {
        const bool wanted = i < h->rope.pairs;
        const bool has_short = h->config.short_factors[i] != 0,
                   has_long = h->config.long_factors[i] != 0;
        if (has_short != wanted || has_long != wanted)
            return FAIL(err, QUERN_ERR_FORMAT,
                        "short_factor and long_factor: each needs %d numbers", h->rope.pairs);
    }
    return QUERN_OK;
}

const Trait qn_long_rope = {long_params, long_tensors, .convert = convert_long,
                            .settle = settle_long};

/* Proportional rope has the frequencies of a whole head, but turns only the first pairs. A GGUF
 * stops the others with this divisor. */
static const float NEVER_TURNS = 1e30f;

static bool proportional_divisors(const Hyper *h, float *divisors) {
    const bool applies = h->config.rope_type == ROPE_PROPORTIONAL;
    const int turning = (int)((float)h->rope.dims * h->config.rotary_share) / 2;
    const float factor = h->config.rope_factor ? h->config.rope_factor : 1;
    for (int i = 0; i < h->rope.pairs; i++) {
        if (applies)
            divisors[i] = i < turning ? factor : NEVER_TURNS;
        else
            divisors[i] = 1;
    }
    return true;
}

static const TensorRow proportional_tensors[] = {
    {ROPE_FREQS, "rope_freqs", NULL, VECTOR(rope.pairs), .compute = proportional_divisors},
    {0},
};

const Trait qn_proportional_rope = {.params = partial_params, .tensors = proportional_tensors};

static const Param axes_params[] = {
    {PARAM(rope.sections), "rope.dimension_sections", SETTING("mrope_section"), 0, 0, MAX_PAIRS,
     KEY_USUAL, .length = 4},
    {0},
};

const Trait qn_rope_axes = {.params = axes_params};

void qn_default_sections(Hyper *h, int t, int y, int x) {
    h->rope.has_axes = true;
    if (!h->rope.sections[0])
        memcpy(h->rope.sections, (int[]){t, y, x, 0}, sizeof(h->rope.sections));
}

/* The axes take turns, until each but t has had its section. */
static RopePairs pairs_of_axis(const Hyper *h, int axis) {
    return (RopePairs){axis, MIN(3 * h->rope.sections[axis], h->rope.pairs), 3};
}

/* Gemma keeps settings for each type of layer. Those of full attention take the usual place, and
 * the others go to "sliding_attention". */
QuernStatus qn_split_rope(json_t *config, QuernError *err) {
    json_t *both = qn_config_get(config, "rope_parameters");
    json_t *full = qn_config_get(both, "full_attention");
    json_t *sliding = qn_config_get(both, "sliding_attention");
    json_t *scaling = qn_config_get(config, "rope_scaling");
    if (both && !full && !sliding)
        return FAIL(err, QUERN_ERR_FORMAT, "rope_parameters: has no full_attention");
    if (sliding && json_object_set(config, "sliding_attention", sliding)) return FAIL_MEMORY(err);
    if (json_is_object(full) && json_is_object(scaling)) {
        if (json_object_update(full, scaling)) return FAIL_MEMORY(err);
        json_object_del(config, "rope_scaling");
    }
    /* transformers reads these two only where all layers have one rope. */
    json_object_del(config, "original_max_position_embeddings");
    json_object_del(full ? full : scaling, "truncate");
    return json_object_set(config, "rope_parameters", full ? full : json_null()) ? FAIL_MEMORY(err)
                                                                                 : QUERN_OK;
}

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

/* `divisors` is 0 for none. */
static WeightId build_frequencies(Builder *b, const Hyper *h, const char *name, Role divisors) {
    float frequencies[MAX_PAIRS], by[MAX_PAIRS];
    assert(h->rope.pairs <= MAX_PAIRS);
    const bool divided = qn_read_vector(b, divisors, by, h->rope.pairs);
    for (int i = 0; i < h->rope.pairs; i++) {
        frequencies[i] =
            h->rope.scaling == ROPE_YARN ? yarn_frequency(h, i) : 1 / period(h, i) / h->rope.factor;
        if (divided) frequencies[i] = by[i] == NEVER_TURNS ? 0 : frequencies[i] / by[i];
        if (!(frequencies[i] >= 0 && frequencies[i] <= 1e3f))
            BUILD_FAIL(b, "rope: pair %d has the frequency %g", i, frequencies[i]);
    }
    return qn_graph_constant(b->g, name, frequencies, h->rope.pairs);
}

Rope qn_build_rope(Builder *b) {
    const Hyper *h = b->h;
    const bool yarn = h->rope.scaling == ROPE_YARN;
    Rope rope = {
        .frequencies = build_frequencies(b, h, "rope_frequencies", ROPE_FREQS),
        .adjacent = h->family->adjacent_rope,
        .scale = (float)(h->rope.attn_factor * (yarn ? usual_scale(h) : 1)),
    };
    if (yarn) rope.scale /= (float)yarn_scale(h->rope.factor, h->rope.mscale_all_dim);
    if (h->rope.has_axes) {
        rope.y = pairs_of_axis(h, 1);
        rope.x = pairs_of_axis(h, 2);
    }
    if (qn_has(b, ROPE_LONG_FREQS)) {
        rope.long_frequencies = build_frequencies(b, h, "long_rope_frequencies", ROPE_LONG_FREQS);
        rope.short_context = h->rope.original_context ? h->rope.original_context : h->context;
    }
    return rope;
}

Rope qn_build_axial_rope(Builder *b) {
    Hyper axis = *b->h;
    const int n = axis.head_size / 4;
    float frequencies[MAX_PAIRS];
    axis.rope.dims = 2 * n;
    if (axis.head_size % 4)
        BUILD_FAIL(b, "rope cannot share a head size of %d between two axes", axis.head_size);
    for (int i = 0; i < n; i++) frequencies[i] = frequencies[n + i] = 1 / period(&axis, i);
    return (Rope){.frequencies = qn_graph_constant(b->g, "rope_frequencies", frequencies, 2 * n),
                  .y = {.first = 0, .end = n},
                  .x = {.first = n, .end = 2 * n}};
}

Rope qn_build_local_rope(Builder *b) {
    Hyper local = *b->h;
    const int dims = local.local.rope_dims ? local.local.rope_dims : local.rope.dims;
    local.rope = (struct RopeSettings){dims, dims / 2, .base = local.local.rope_base, .factor = 1};
    return (Rope){.frequencies = build_frequencies(b, &local, "local_rope_frequencies", 0),
                  .adjacent = local.family->adjacent_rope,
                  .scale = 1};
}
