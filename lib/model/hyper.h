/* A model's hyper-parameters, and the table rows that say where each comes from. */
#pragma once

#include <jansson.h>

#include "format/gguf.h"

/* Loading holds every model to these, so that sums of a few widths fit an int. */
enum { MAX_LAYERS = 512, MAX_WIDTH = 1 << 20, MAX_VOCAB = 1 << 24, MAX_CONTEXT = 1 << 30 };

typedef enum RopeScaling { ROPE_NONE, ROPE_LINEAR, ROPE_YARN, ROPE_LLAMA3 } RopeScaling;

typedef struct Hyper {
    const struct Family *family;
    int n_layers, context, vocab, width, ffn_width;
    float epsilon;
    bool centered_norms;

    int n_heads, n_kv_heads, head_size, value_size;
    int q_width, kv_width, qkv_width;

    int window;
    bool slides[MAX_LAYERS];

    struct {
        int dims, pairs;
        int scaling; /* a RopeScaling */
        int original_context;
        float base, factor, attn_factor, beta_fast, beta_slow;
        bool truncate;
    } rope;

    /* What only config.json says. Converting turns it into the fields above, or into tensors. */
    struct {
        bool tied, use_window, has_layer_types;
        int n_full_layers;
        int rope_type; /* a RopeScaling */
        int original_context;
        float rope_factor, attention_factor, mscale, mscale_all_dim, low_freq, high_freq;
    } config;
} Hyper;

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
    PARAM_LAYERS, /* a bool for each layer; config.json spells them as the two `choices` */
    PARAM_GIVEN,  /* a bool: whether config.json has the key, and not as null */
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
                     bool *: PARAM_LAYERS)
#define CHOICE(member) .field = FIELD(member), .kind = PARAM_CHOICE
#define GIVEN(member) .field = FIELD(member), .kind = PARAM_GIVEN
#define ONLY(what) .field = 0, .kind = PARAM_##what

typedef struct Param {
    Field field;
    ParamKind kind;
    /* Either may be NULL, or list spellings as "first|second". `key` follows the architecture's
     * name in a GGUF; a dot in `config` steps into an object. */
    const char *key, *config;
    double fallback; /* if absent or null; it may be out of range, as a 0 to be worked out later */
    double min, max; /* for numbers, and for a bool with no field */
    ParamNeed need;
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

/* For one made by hand: start from the defaults, set some fields, then settle the rest. */
void qn_hyper_init(Hyper *h, const struct Family *family);
QuernStatus qn_hyper_settle(Hyper *h, QuernError *err);

/* Sets general.architecture and that architecture's keys. */
QuernStatus qn_hyper_write(const Hyper *h, Gguf *gguf, QuernError *err);
