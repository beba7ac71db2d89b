/* The keys of a GGUF that no row of its family reads. Any of them might change the results, so each
 * must be known to ask for nothing, or for what we do anyway. */
#include <fnmatch.h>
#include <string.h>
#include <strings.h>

#include "model/family.h"

typedef enum Condition {
    ANY_VALUE,
    IN_RANGE,   /* from `min` to `max` */
    SAME_AS,    /* `field`, or 0 */
    IF_WINDOWS, /* the same, if any layer has a window */
    IS_TEXT,
} Condition;

typedef struct InertKey {
    const char *pattern; /* follows the architecture's name */
    Condition condition;
    Field field;
    double min, max;
    const char *text;
} InertKey;

/* llama.cpp's converter writes a key for whatever it finds in config.json, whether the model has a
 * use for it or not. A row here counts only in the families that do not read its key. */
static const InertKey inert_keys[] = {
    /* Sizes, which the tensors' shapes would contradict. */
    {.pattern = "feed_forward_length"},
    {.pattern = "expert_feed_forward_length"},
    {.pattern = "expert_shared_feed_forward_length"},
    {.pattern = "attention.global_head_count_kv"},
    {.pattern = "classifier.output_labels"},
    {"embedding_length_out", SAME_AS, .field = FIELD(width)},
    {"attention.head_count", SAME_AS, .field = FIELD(n_heads)},
    {"attention.head_count_kv", SAME_AS, .field = FIELD(n_kv_heads)},
    {"attention.head_dim", SAME_AS, .field = FIELD(head_size)},
    {"attention.key_length", SAME_AS, .field = FIELD(head_size)},
    {"attention.value_length", SAME_AS, .field = FIELD(head_size)},

    /* Settings of a part that the family lacks: the other kind of norm, rope, experts. */
    {.pattern = "attention.layer_norm_epsilon"},
    {.pattern = "attention.layer_norm_rms_epsilon"},
    {.pattern = "rope.freq_base"},
    {.pattern = "expert_used_count"},
    {.pattern = "expert_group_used_count"},
    {.pattern = "expert_weights_norm"},
    {.pattern = "norm_top_k_prob"},

    /* For images and sound. Text has the same position on each of rope's axes. */
    {.pattern = "vision.*"},
    {.pattern = "audio.*"},
    {.pattern = "mm.*"},
    {.pattern = "mm_tokens_per_image"},
    {.pattern = "image_token_id"},
    {.pattern = "vision_*_token_id"},
    {.pattern = "rope.dimension_sections"},
    {.pattern = "*mrope_section"},
    {.pattern = "*mrope_sections"},
    {.pattern = "*mrope_interleaved"},

    /* History. Older converters gave any model the default of the first. */
    {.pattern = "use_parallel_residual"},
    {.pattern = "rope.scaling.finetuned"},
    {"tensor_data_layout", IS_TEXT, .text = "Meta AI original pth"},

    /* Settings that we lack, at the values that turn them off. */
    {"attention.causal", IN_RANGE, .min = 1, .max = 1},
    {"attention.sliding_window", IN_RANGE, .max = 0},
    {"attention.max_alibi_bias", IN_RANGE, .max = 0},
    {"attention.clamp_kqv", IN_RANGE, .max = 0},
    {"*_logit_softcapping", IN_RANGE, .max = 0},
    {"expert_count", IN_RANGE, .max = 0},
    {"expert_shared_count", IN_RANGE, .max = 0},
    {"expert_group_count", IN_RANGE, .max = 1},
    {"expert_gating_func", IN_RANGE, .max = 1}, /* softmax */
    {"expert_weights_scale", SAME_AS, .field = FIELD(one)},
    {"embedding_scale", SAME_AS, .field = FIELD(one)},
    {"residual_scale", SAME_AS, .field = FIELD(one)},
    {"logit_scale", SAME_AS, .field = FIELD(one)},
    {"rope.freq_scale", IN_RANGE, .min = 1, .max = 1},
    {"rope.partial_rotary_factor", IN_RANGE, .min = 1, .max = 1},
    {"rope.scaling.extrapolation_factor", IN_RANGE, .min = 1, .max = 1},
    {"rope.scaling.yarn_ext_factor", IN_RANGE, .min = 1, .max = 1},
    {"rope.scaling.yarn_log_multiplier", IN_RANGE, .max = 0},
    {"ssm.v_head_reordered", IN_RANGE, .min = 1, .max = 1},

    /* What llama.cpp lets sliding layers have for themselves. */
    {"attention.key_length_swa", IF_WINDOWS, .field = FIELD(head_size)},
    {"attention.value_length_swa", IF_WINDOWS, .field = FIELD(head_size)},
    {"rope.dimension_count_swa", IF_WINDOWS, .field = FIELD(rope.dims)},
    {"rope.freq_base_swa", IF_WINDOWS, .field = FIELD(rope.base)},
};

static const InertKey inert_tower_keys[] = {
    {.pattern = "projector_type"}, /* which has chosen the family */
    {.pattern = "vision.projector_type"},
    {.pattern = "has_*_encoder"},
    {.pattern = "audio.*"},
    {.pattern = "gen.audio.*"},
    {"has_llava_projector", IN_RANGE, .max = 0},
    {"vision.attention.head_count_kv", SAME_AS, .field = FIELD(n_kv_heads)},
    {"vision.attention.head_dim", SAME_AS, .field = FIELD(head_size)},
    {"vision.num_channels", SAME_AS, .field = FIELD(tower.colours)},
};

static bool number_is_inert(const Hyper *h, const InertKey *row, double value) {
    if (row->condition == IN_RANGE) return value >= row->min && value <= row->max;
    if (row->field == FIELD(rope.base)) return value == h->rope.base;
    return value == 0 || value == hyper_int(h, row->field);
}

static bool is_inert(const Hyper *h, const InertKey *row, const GgufKey *key) {
    if (row->condition == ANY_VALUE || (row->condition == IF_WINDOWS && !h->window)) return true;
    Text text;
    if (row->condition == IS_TEXT)
        return qn_gguf_text(key, 0, &text) && text_equal(text, text_of(row->text));
    double value;
    for (size_t i = 0; i < key->count; i++)
        if (!qn_gguf_real(key, i, &value) || !number_is_inert(h, row, value)) return false;
    return true;
}

static bool is_read(const Hyper *h, const char *name) {
    char spelled[KEY_SIZE];
    for (ParamWalk w = {0}; qn_next_param(h, &w);)
        for (int i = 0; qn_param_key(spelled, h, w.param, i); i++)
            if (!strcmp(spelled, name)) return true;
    return false;
}

QuernStatus qn_refuse_key(const GgufKey *key, const char *why, QuernError *err) {
    qn_error_set(err, QUERN_ERR_UNSUPPORTED, "%.200s: %s", key->name, why);
    qn_error_hint(err, "the results could be wrong; remove the key only if it changes nothing");
    return QUERN_ERR_UNSUPPORTED;
}

static QuernStatus check_own_key(const Hyper *h, const GgufKey *key, const char *name,
                                 QuernError *err) {
    if (!strcmp(name, MTP_LAYERS_KEY)) return QUERN_OK;
    const bool is_tower = h->family->tower;
    const InertKey *row = is_tower ? inert_tower_keys : inert_keys;
    const InertKey *const end = row + (is_tower ? COUNT(inert_tower_keys) : COUNT(inert_keys));
    while (row < end && fnmatch(row->pattern, name, 0) != 0) row++;
    if ((row < end && is_inert(h, row, key)) || is_read(h, key->name)) return QUERN_OK;
    return qn_refuse_key(key,
                         row < end ? "its value is not supported for this architecture"
                                   : "the key is not supported for this architecture",
                         err);
}

/* Under other prefixes anyone may note who made a file and how, so there is no list of harmless
 * keys. These words in a name say that the weights expect another computation. */
static bool names_computation(const char *name) {
    static const char *const words[] = {
        "hadamard", "walsh",     "wht",          "fwht",        "quarot",    "spinquant",
        "rotate",   "rotated",   "rotation",     "rotations",   "transform", "transforms",
        "permute",  "permuted",  "permutation",  "rope",        "attention", "softcapping",
        "alibi",    "diffusion", "permutations", "transformed",
    };
    for (size_t size; *name; name += size + (name[size] != 0)) {
        size = strcspn(name, "._-");
        for (size_t i = 0; i < COUNT(words); i++)
            if (strlen(words[i]) == size && !strncasecmp(name, words[i], size)) return true;
    }
    return false;
}

/* A zero could be a seed or a version, so only these say that there is none. */
static bool says_none(const GgufKey *key) {
    Text text;
    int64_t flag;
    if (key->is_array) return !key->count;
    if (qn_gguf_text(key, 0, &text)) return !text.size || text_equal(text, TEXT("none"));
    return key->type == GGUF_BOOL && qn_gguf_int(key, 0, &flag) && !flag;
}

QuernStatus qn_check_foreign_key(const GgufKey *key, QuernError *err) {
    const Text name = text_of(key->name);
    const bool elsewhere =
        text_starts(name, TEXT("tokenizer.")) || text_starts(name, TEXT("clip."));
    if (elsewhere || !names_computation(key->name) || says_none(key)) return QUERN_OK;
    return qn_refuse_key(key, "declares a transform or a setting that quern does not apply", err);
}

QuernStatus qn_check_unread_keys(const Hyper *h, const Gguf *gguf, QuernError *err) {
    const size_t size = strlen(h->family->name);
    for (const GgufKey *key = gguf->keys; key < gguf->keys + gguf->n_keys; key++) {
        const bool own = !strncmp(key->name, h->family->name, size) && key->name[size] == '.';
        TRY(own ? check_own_key(h, key, key->name + size + 1, err)
                : qn_check_foreign_key(key, err));
    }
    return QUERN_OK;
}
