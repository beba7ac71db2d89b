/* A model's hyper-parameters, and the table rows that say where each comes from. */
#pragma once

#include <jansson.h>

#include "format/gguf.h"
#include "graph/graph.h"
#include "model/embedding.h"

/* Loading holds every model to these, so that sums of a few widths fit an int. */
enum { MAX_LAYERS = 512, MAX_WIDTH = 1 << 20, MAX_VOCAB = 1 << 24, MAX_TRAINED_CONTEXT = 1 << 30 };

enum { MAX_PAIRS = MAX_HEAD_SIZE / 2 };

typedef enum RopeScaling {
    ROPE_NONE,
    ROPE_LINEAR,
    ROPE_YARN,
    /* A GGUF holds these as tensors of divisors. */
    ROPE_LLAMA3,
    ROPE_LONG,
    ROPE_PROPORTIONAL,
    N_ROPE_SCALINGS
} RopeScaling;

/* How a router's logits become scores, as a GGUF numbers the ways. Unset stands for a softmax. */
typedef enum Gating { GATING_UNSET, GATING_SOFTMAX, GATING_SIGMOID } Gating;

/* The layers in which a picture's rows see each other. Unset leaves it to the family. */
typedef enum TwoWay { TWO_WAY_UNSET, TWO_WAY_NONE, TWO_WAY_SLIDING, TWO_WAY_ALL } TwoWay;

typedef struct Hyper {
    const struct Family *family;
    int n_layers, context, vocab, width, ffn_width;
    int one; /* for the shape of a tensor with one value */
    int double_ffn_width;
    float epsilon, logit_limit;
    bool centered_norms;

    /* Each is 0 for none. The second multiplies what a block adds to the residual. */
    float embedding_scale, residual_scale, logit_divisor;

    int n_heads, n_kv_heads, head_size, value_size;
    int q_width, kv_width, qkv_width, gated_q_width;
    float attention_scale; /* 0 for one over the root of the head size */
    float score_limit;     /* see Attend */
    float scale_growth;    /* likewise; its step is the original context */
    bool gated_queries, normed_values;
    bool normed_heads; /* where a family leaves that open */
    int n_kv_shared;   /* last layers, which read the cache of an earlier one */
    int layers_back;   /* to that one, in a layer's Hyper */

    /* Latent attention. head_size is the part of a query or key that rope turns. */
    struct {
        int query_rank, rank;
        int plain_size, head_size, value_size; /* of a head; the second is a whole query's */
        int key_length, value_length;          /* of the cached key, and of its value */
        int q_width, out_width, expanded_size;
        float epsilon;
        bool interleaved; /* the checkpoint's rope pairs neighbours, as a GGUF's does */
    } latent;

    int window;
    bool slides[MAX_LAYERS], recurrent[MAX_LAYERS];
    bool has_rope[MAX_LAYERS]; /* where a family leaves that open for each layer */

    struct RopeSettings {
        int dims, pairs;
        int scaling; /* a RopeScaling */
        int original_context;
        float base, factor, attn_factor, beta_fast, beta_slow;
        float score_growth; /* DeepSeek's YaRN scales scores by (1 + this * ln(factor))^2 */
        bool truncate;
        float mscale_all_dim; /* Mistral divides YaRN's scale by one with this weight */
        bool applied;         /* where a family leaves that open */
        int sections[4];      /* how many pairs each of the axes t, y and x has */
        bool has_axes;        /* those take turns, a pair each */
    } rope;

    /* What sliding layers have instead, where a family tells them apart. */
    struct {
        int head_size, value_size, rope_dims;
        float rope_base;
    } local;

    struct {
        int count, n_chosen, width, double_width;
        int n_shared, shared_width; /* those that every token uses run as one */
        int latent_width, in_width; /* the second is the first, or else the model's width */
        int n_dense;                /* leading layers, which have none */
        bool none_in[MAX_LAYERS];   /* for any other choice of layers */
        int gating;                 /* a Gating */
        int n_groups, n_open_groups;
        float scale; /* of the chosen experts' weights; 0 for 1 */
        bool normalized;
        bool fused; /* gates and ups are one tensor */
    } experts;

    struct {
        int taps, channels, state, inner;
        int rank, in_width, x_width; /* Mamba's */
        bool normed;
        float epsilon;
        int n_heads, n_groups, group_width; /* Mamba-2's */
        int n_norm_groups;                  /* 0 for as many */
        float step_limits[2];               /* the least and the most; 0 for none */
        int n_keys, n_values;               /* a delta net's heads */
        bool grouped;                       /* value heads that share a key head are neighbours */
        int n_rates;                        /* two for each value head */
        bool fused; /* its gates are one tensor with its queries, keys and values */
    } ssm;

    /* T5's. `n_layers` is the greater of its two depths. */
    struct {
        int n_encoding, n_decoding; /* layers */
        int n_buckets, max_distance;
        int input_end, answer_start; /* tokens */
        int activation;              /* as config.json's feed_forward_proj lists them */
        bool scaled;                 /* the logits, by one over the root of the width */
    } t5;

    struct {
        int n_lerps, lerp_rank, lerp_width; /* of the token shift before time mixing */
        int decay_rank, rate_rank, value_rank, gate_rank;
        int n_shifts;      /* in a layer */
        int rescale_every; /* after each so many layers the residual is halved */
        float head_epsilon, head_divisor;
        bool lerps_apart; /* each input's shares are a tensor of their own */
    } rwkv;

    /* Embeddings that each layer has for itself. */
    struct {
        int width, total;
    } layer_input;

    /* How it takes a picture's rows. */
    struct {
        int n_deepstack; /* first layers, after each of which a further part of them is added */
        int two_way;     /* a TwoWay */
        int pad_token;   /* whose embeddings for each layer they get */
    } pictures;

    Embedding embedding; /* an encoder's */

    /* Values for each layer. */
    struct {
        int ffn_width[MAX_LAYERS], kv_heads[MAX_LAYERS];
        float alpha_n[MAX_LAYERS], alpha_p[MAX_LAYERS], beta[MAX_LAYERS], eps[MAX_LAYERS];
    } each;

    /* What only config.json says. Converting turns it into the fields above, or into tensors. */
    struct {
        bool given; /* this Hyper comes from one */
        bool tied, use_window, has_layer_types;
        bool keys_are_values, double_wide, has_experts, two_way;
        int n_full_layers, global_kv_heads, value_size;
        float query_scalar, expand, min_step;
        bool narrow_ffn; /* LFM2's, with the next two */
        float ffn_multiplier;
        int ffn_multiple;
        int has_rope;       /* 0 or 1 */
        int sigmoid_scores; /* 0 or 1 */
        int rope_type;      /* a RopeScaling */
        int original_context;
        float rope_factor, attention_factor, mscale, mscale_all_dim, low_freq, high_freq;
        float rotary_share, long_factors[MAX_PAIRS], short_factors[MAX_PAIRS];
    } config;

    /* A vision tower's. Sizes are in pixels, and `merge` in patches. */
    struct {
        int side, patch, merge; /* of a tile, of a patch and of a block; see model/tower.h */
        int colours, n_positions;
        int n_places; /* along each axis, where each has a table of positions; or 0 */
        int two;      /* for the shapes of such tables, and of kernels for two frames */
        int patch_width, block_width, out_width; /* values */
        int longest_edge, min_pixels, max_pixels;
        int n_rows;                 /* of a tile, or the most */
        float mean_scale;           /* multiplies the mean of a block; 0 for 1 */
        bool deepstack[MAX_LAYERS]; /* layers whose outputs are projected too */
        int resample;               /* Pillow's number of a filter */
        float mean[3], std[3];
        bool splits; /* a picture into tiles */
        bool is_present, uses_gelu;
        int version; /* of the keys that llama.cpp lacks */

        /* What only a checkpoint says. */
        struct {
            int width, height;
        } tile;
        int processor_patch, processor_merge;
        bool normalizes, clamps, standardizes;
    } tower;

    int n_mtp_layers; /* multi-token prediction: they follow in a file, and run only to draft */

    /* Of the hidden state that a prediction head takes, and of that joined to an embedding. */
    struct {
        int width, joined_width;
        int n_layers; /* an assistant's files count all their layers as such */
    } mtp;
} Hyper;

#define ROPE_SCALINGS "none|linear|yarn" /* as a GGUF spells them */
#define YARN_SCALE_KEY "rope.scaling.yarn_attn_factor"
#define MTP_LAYERS_KEY "nextn_predict_layers"

/* A member of Hyper, by its offset; 0 is none. */
typedef unsigned Field;
#define FIELD(member) offsetof(Hyper, member)

static inline int hyper_int(const Hyper *h, Field field) {
    return *(const int *)((const char *)h + field);
}

typedef enum ParamKind {
    PARAM_INT,
    PARAM_REAL,
    PARAM_BOOL,
    PARAM_CHOICE, /* one of `choices`, kept in an int as its index */
    /* A bool for each layer; config.json spells them as the two `choices`. One number n, as in the
     * fallback, stands for false in every n-th layer and true in the rest. */
    PARAM_LAYERS,
    PARAM_GIVEN, /* a bool: whether config.json has the key, and not as null or an empty list */
    /* A value for each layer, or one for all; or, with a `length`, a list that zeros fill up. */
    PARAM_INTS,
    PARAM_REALS,
} ParamKind;

typedef enum ParamNeed {
    KEY_RARE,     /* written only where it differs from the default */
    KEY_USUAL,    /* always written */
    KEY_REQUIRED, /* and a file without it is refused */
} ParamNeed;

/* A row starts with PARAM(member), whose type gives the kind, with CHOICE or GIVEN; or with
 * ONLY(kind) for a setting that we do not implement, which is checked and dropped. */
#define PARAM(member)                                                                              \
    .field = FIELD(member),                                                                        \
    .kind = _Generic(((Hyper *)0)->member, int: PARAM_INT, float: PARAM_REAL, bool: PARAM_BOOL,   \
                     bool *: PARAM_LAYERS, int *: PARAM_INTS, float *: PARAM_REALS)
#define CHOICE(member) .field = FIELD(member), .kind = PARAM_CHOICE
#define GIVEN(member) .field = FIELD(member), .kind = PARAM_GIVEN
#define ONLY(what) .field = 0, .kind = PARAM_##what

typedef struct Param {
    Field field;
    ParamKind kind;
    /* Either may be NULL, or list spellings as "first|second"; those in one GGUF must agree, but
     * for a pattern of layers. `key` follows the architecture's name in a GGUF, unless it starts
     * with a slash. A dot in `config` steps into an object; with a
     * '#' it names instead a tensor of one value in each layer of the checkpoint. */
    const char *key, *config;
    double fallback; /* if absent or null; it may be out of range, as a 0 to be worked out later */
    double min, max; /* for numbers, and for a bool with no field */
    ParamNeed need;
    int length;
    const char *choices; /* "first|second" */
} Param;

/* What transformers assumes where a model type's config.json leaves a key out. */
typedef struct ClassDefault {
    Field field;
    double value;
} ClassDefault;

/* Each gives a checked and complete Hyper, of whatever family the model names. */
QuernStatus qn_hyper_from_gguf(Hyper *h, const Gguf *gguf, QuernError *err);
QuernStatus qn_hyper_from_config(Hyper *h, const json_t *config, QuernError *err);

/* The same, once the family is known. */
struct ModelType;
QuernStatus qn_hyper_of_family(Hyper *h, const struct Family *family, const Gguf *gguf,
                               QuernError *err);
QuernStatus qn_hyper_of_type(Hyper *h, const struct Family *family, const struct ModelType *type,
                             const json_t *config, QuernError *err);

/* Refuses a key that no row reads, unless it is known to change nothing. The first is part of
 * qn_hyper_from_gguf(); the second is its rule for keys outside the architecture's own. */
QuernStatus qn_check_unread_keys(const Hyper *h, const Gguf *gguf, QuernError *err);
QuernStatus qn_check_foreign_key(const GgufKey *key, QuernError *err);
QuernStatus qn_refuse_key(const GgufKey *key, const char *why, QuernError *err);

/* For one made by hand: start from the defaults, set some fields, then settle the rest. */
void qn_hyper_init(Hyper *h, const struct Family *family);
QuernStatus qn_hyper_settle(Hyper *h, QuernError *err);

/* Sets general.architecture and that architecture's keys. */
QuernStatus qn_hyper_write(const Hyper *h, Gguf *gguf, QuernError *err);

/* A settled Hyper with the sizes of one layer: `h` itself where they never vary, or else `room`. */
const Hyper *qn_layer_hyper(const Hyper *h, int layer, Hyper *room);

/* Whether a file's tensor belongs to one of its multi-token prediction layers. */
bool qn_is_mtp_tensor(const Hyper *h, const char *name);

/* Steps through the rows that apply: for (ParamWalk w = {0}; qn_next_param(h, &w);) */
typedef struct ParamWalk {
    const Param *param;
    int trait;
} ParamWalk;

bool qn_next_param(const Hyper *h, ParamWalk *walk);

/* How many values a row has, and one of them. */
int qn_param_count(const Hyper *h, const Param *p);
double qn_param_value(const Hyper *h, const Param *p, int index);

/* Spells a row's whole GGUF key, or returns false if it has no such spelling. */
enum { KEY_SIZE = 128 };
bool qn_param_key(char name[KEY_SIZE], const Hyper *h, const Param *p, int spelling);
