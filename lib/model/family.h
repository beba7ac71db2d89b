/* The family table. A family is a list of traits and a forward pass. A trait has rows for
 * hyper-parameters and for tensors, and most traits are shared. A row replaces that of an earlier
 * trait for the same role, field or key. Converting, loading and making a shape all walk these
 * rows, and know nothing else about a family.
 *
 * A new family is a file in families/ and a line in its list.h. Every list ends with a zeroed
 * entry.
 */
#pragma once

#include "model/hyper.h"

/* What a forward pass calls a tensor. */
typedef enum Role {
    TOKEN_EMBD = 1,
    POSITION_EMBD,
    ROPE_FREQS,
    ROPE_LONG_FREQS,
    OUTPUT_NORM,
    OUTPUT,
    ATTN_NORM,
    ATTN_Q,
    ATTN_K,
    ATTN_V,
    ATTN_QKV,
    ATTN_Q_NORM,
    ATTN_K_NORM,
    ATTN_Q_A,
    ATTN_Q_A_NORM,
    ATTN_Q_B,
    ATTN_KV_A,
    ATTN_KV_A_NORM,
    ATTN_K_B,
    ATTN_V_B,
    ATTN_SINKS,
    ATTN_BUCKETS,
    ATTN_OUTPUT,
    ATTN_POST_NORM,
    FFN_NORM,
    FFN_GATE,
    FFN_UP, /* with no FFN_GATE, it may hold the gate's rows first */
    FFN_DOWN,
    FFN_POST_NORM,
    ROUTER,
    ROUTER_NORM,
    SELECTION_BIAS,
    EXPERT_SCALES,
    EXPERTS_NORM,
    EXPERTS_GATE,
    EXPERTS_UP,
    EXPERTS_GATE_UP,
    EXPERTS_DOWN,
    EXPERTS_POST_NORM,
    EXPERTS_TO_LATENT,
    EXPERTS_FROM_LATENT,
    SHARED_ROUTER,
    SHARED_GATE,
    SHARED_UP,
    SHARED_DOWN,
    SHARED_POST_NORM,
    SSM_IN,
    SSM_GATE,
    SSM_IN_GATE,
    SSM_CONV,
    SSM_X,
    SSM_STEP,
    SSM_A,
    SSM_D,
    SSM_ALPHA,
    SSM_BETA,
    SSM_BETA_ALPHA,
    SSM_NORM,
    SSM_OUT,
    DECODER_ATTN_NORM,
    DECODER_ATTN_Q,
    DECODER_ATTN_K,
    DECODER_ATTN_V,
    DECODER_ATTN_OUTPUT,
    DECODER_ATTN_BUCKETS,
    DECODER_FFN_NORM,
    DECODER_FFN_GATE,
    DECODER_FFN_UP,
    DECODER_FFN_DOWN,
    DECODER_OUTPUT_NORM,
    CROSS_NORM,
    CROSS_Q,
    CROSS_K,
    CROSS_V,
    CROSS_OUTPUT,
    CROSS_BUCKETS,
    TIME_LERP_X, /* RWKV's, whose order rwkv.c relies on */
    TIME_LERPS,
    TIME_LERP_W,
    TIME_LERP_K,
    TIME_LERP_V,
    TIME_LERP_R,
    TIME_LERP_G,
    LERP_DOWN,
    LERP_UP,
    DECAY_DOWN,
    DECAY_UP,
    DECAY_BIAS,
    RATE_DOWN,
    RATE_UP,
    RATE_BIAS,
    VALUE_DOWN,
    VALUE_UP,
    VALUE_BIAS,
    SPARE_DOWN,
    SPARE_UP,
    SPARE_BIAS,
    GATE_DOWN,
    GATE_UP,
    TIME_GATE,
    TIME_BONUS,
    TIME_K_K,
    TIME_K_A,
    TIME_NORM,
    FFN_LERP_K,
    FFN_LERP_R,
    LAYER_EMBD,
    LAYER_EMBD_PROJ,
    LAYER_EMBD_NORM,
    LAYER_INPUT_GATE,
    LAYER_INPUT_PROJ,
    LAYER_INPUT_NORM,
    LAYER_SCALE,
    MTP_EMBD,
    MTP_EMBD_NORM,
    MTP_STATE_NORM,
    MTP_IN,
    MTP_NORM,
    MTP_OUTPUT,
    MTP_NEXT_STATE,
    SEGMENT_EMBD,
    EMBD_NORM,
    POOLER,
    POOLER_NORM,
    CLASSIFIER,
    DENSE_FIRST,
    DENSE_SECOND,
    PATCH_EMBD,
    PATCH_EMBD_LATER, /* for the second of two frames */
    PATCH_BIAS,
    PIXEL_NORM,
    PATCH_NORM,
    MEAN_BIAS,
    MEAN_SCALE,
    PROJECTOR_NORM,
    PROJECTOR_UP,
    PROJECTOR,
    DEEPSTACK_NORM,
    DEEPSTACK_UP,
    DEEPSTACK_DOWN,
    FIRST_LIMIT, /* four for each of the seven matrices in a layer of Gemma 4's tower */
    LAST_LIMIT = FIRST_LIMIT + 4 * 7 - 1,
    N_ROLES
} Role;

typedef enum TensorFlags {
    OPTIONAL = 1 << 0,
    BIAS = 1 << 1,       /* comes with a bias, one value for each row */
    MAYBE_BIAS = 1 << 2, /* may do so */
    KEEP_F32 = 1 << 3,   /* as vectors always are */

    /* How the checkpoint differs. */
    TRANSPOSED = 1 << 4,
    GAIN = 1 << 5,             /* a norm's weight; see Family.gains_from_zero */
    LOG_RATE = 1 << 6,         /* it holds log(-x) */
    COLUMNS_MOVE = 1 << 7,     /* source_row applies to them instead */
    STACK_MOVES = 1 << 20,     /* or to the matrices of a stack */
    BARE_TRANSPOSED = 1 << 21, /* TRANSPOSED under the spellings that end with '$' */
    IN_ROWS = 1 << 22,         /* it holds a vector as rows of any length */
    RESCALED = 1 << 23,        /* it lacks the factor of qn_origin_factor() */
    KERNEL = 1 << 24,      /* as a convolution's, its rows run through all the later dimensions */
    VALUES_MOVE = 1 << 25, /* source_row applies to each value of a KERNEL instead */
    /* Where it stacks the experts, each has the rows of two tensors, in halves or by turns. */
    FIRST_OF_TWO = 1 << 8,
    SECOND_OF_TWO = 1 << 9,
    BY_TURNS = 1 << 10,
    FLAT = 1 << 11, /* it holds all the rows in one vector */
    /* It has one matrix, with stored_rows for each head in turn; this has a matrix for each. */
    BY_HEADS = 1 << 12,
    MAYBE_TRANSPOSED = 1 << 19, /* a stack is TRANSPOSED if only that fits its shape */
} TensorFlags;

#define VECTOR(size) .dims = {FIELD(size)}
#define MATRIX(cols, rows) .dims = {FIELD(cols), FIELD(rows)}
#define STACK(cols, rows) .dims = {FIELD(cols), FIELD(rows), FIELD(experts.count)}

typedef struct TensorRow {
    Role role;
    /* Without ".weight" and ".bias"; one that takes neither ends with '$'. A name with '#' stands
     * for one tensor in each layer. A checkpoint's may list spellings, as "first|second", and with
     * '@' stands for one tensor for each expert, or with "{abc}" for one for each letter. */
    const char *name, *checkpoint_name;
    Field dims[GGUF_MAX_DIMS];
    uint64_t flags; /* TensorFlags */

    /* The checkpoint's row that becomes this one, if they differ. It moves the bias too. A
     * negative one stands for zeros, in a matrix that is not transposed. */
    int64_t (*source_row)(const Hyper *h, int64_t row);
    size_t stored_rows;                   /* the FIELD with how many it has, if that differs */
    Field stored_dims[GGUF_MAX_DIMS + 2]; /* a KERNEL's shape there, if that differs */
    int (*stored_layer)(const Hyper *h, int layer); /* the number in its name there, likewise */

    /* For a vector that no checkpoint holds. Returns false if this model has none. */
    bool (*compute)(const Hyper *h, float *values);
} TensorRow;

typedef enum Presence { ABSENT, NEEDED, ALLOWED } Presence;

typedef struct Trait {
    const Param *params;
    const TensorRow *tensors;

    /* For tensors that only some models or layers have. Outside the layers, `layer` is -1. */
    Presence (*presence)(const Hyper *h, int layer, Role role);

    /* Turns what config.json said into what a GGUF would. */
    QuernStatus (*convert)(Hyper *h, QuernError *err);

    /* Finds what a GGUF says by its tensors rather than its keys. */
    QuernStatus (*inspect)(Hyper *h, const Gguf *gguf, QuernError *err);

    /* Works out the fields that follow from others, and checks that they agree. It runs after every
     * trait's convert or inspect, in the family's order. */
    QuernStatus (*settle)(Hyper *h, QuernError *err);
} Trait;

/* A configuration class of transformers. */
typedef struct ModelType {
    const char *name; /* "model_type" in config.json, or several as "first|second" */
    const ClassDefault *defaults;
    void (*adjust)(Hyper *h); /* what it does otherwise than its family; runs before convert */
    const char *rope;         /* its default rope_parameters, in JSON */
    /* Where two families share a type: whether a config.json, or NULL, is for this one. */
    bool (*fits)(const json_t *config);
} ModelType;

typedef struct Builder Builder;
typedef struct Source Source;

/* The prefixes of a text model, which may be part of one that also sees or hears. */
#define TEXT_PREFIXES "model.|model.language_model.|language_model.model.|language_model."

enum { MAX_TRAITS = 16, MAX_MODEL_TYPES = 4, MAX_IGNORED = 8 };

typedef struct Family {
    const char *name; /* general.architecture */
    ModelType types[MAX_MODEL_TYPES + 1];
    const ClassDefault *defaults; /* that its types share */
    const char *prefix;           /* that a checkpoint's names may start with, as "first|second" */
    /* Endings, perhaps with wildcards, of the checkpoint's tensors that text does not need. */
    const char *ignored[MAX_IGNORED + 1];
    bool gains_from_zero; /* checkpoints hold each GAIN less one */
    bool encoder;         /* every token sees every other, and the result is a vector or a score */

    /* Each may change config.json before the rows read it: the first with the folder's other files,
     * the second in a copy of its text settings. */
    QuernStatus (*gather)(json_t *config, Source *source, QuernError *err);
    QuernStatus (*respell)(json_t *config, QuernError *err);

    const Trait *traits[MAX_TRAITS + 1];

    /* Gives a copy of the settled Hyper the sizes of one layer. */
    QuernStatus (*vary)(Hyper *h, int layer, QuernError *err);

    bool adjacent_rope;    /* see Rope.adjacent */
    Activation activation; /* of feed-forward blocks and experts; SiLU unless set */
    bool ungated;          /* they have no gate, and the activation applies to `up` */
    Curve curve;
    ValueId (*forward)(Builder *b);

    /* With qn_mtp: the layer of its prediction head, which is built as the one after its last. */
    ValueId (*mtp_layer)(Builder *b, ValueId x);
    const char *assists; /* for one that is only a head: the family of its target */

    const struct Tower *tower; /* for a vision tower; see model/tower.h */
} Family;

/* Shared traits. */
extern const Trait qn_decoder;   /* sizes, heads, embeddings and norms, under their usual names */
extern const Trait qn_attention; /* queries, keys, values and the output, in layers that attend */
extern const Trait qn_unbiased;  /* in addition, where llama.cpp could not load their biases */
extern const Trait qn_head_norms;
extern const Trait qn_latent_attention; /* in place of qn_attention; it follows qn_rope */
extern const Trait qn_own_output;       /* where llama.cpp cannot tie it */
extern const Trait qn_silu_ffn;         /* in the layers that have no experts */
extern const Trait qn_windows;
extern const Trait qn_mtp; /* what a prediction head has beside a layer's usual tensors */
/* Granite's, of the embeddings, scores, blocks' results and logits. Its classes have the default
 * {FIELD(attention_scale), 1}. */
extern const Trait qn_multipliers;
extern const Trait qn_granite_experts; /* their names, with the shared one; follows qn_mixture */
extern const Trait qn_rope;            /* plain, linear and YaRN; the others are in addition */
extern const Trait qn_partial_rope, qn_llama3_rope, qn_long_rope, qn_proportional_rope;
extern const Trait qn_divided_yarn;
extern const Trait qn_rope_axes; /* Qwen's, for pictures; the family's settle calls the next */
void qn_default_sections(Hyper *h, int t, int y, int x);
extern const Trait qn_delta_net;     /* Qwen's layers: delta nets, and attention with gated heads */
extern const Trait qn_qwen_routing;  /* the keys that Qwen3 adds to qn_mixture's */
extern const Trait qn_shared_router; /* the weight and width of Qwen's shared expert */
extern const Trait qn_gemma_layers, qn_gemma_ffn;

/* Experts; qn_experts_block() runs whatever these give a layer. The others follow qn_mixture.
 *
 * qn_mixture has the router and the experts, if there are any, and routes as Mixtral does.
 * qn_routing adds DeepSeek's keys: leading dense layers, the gating, normalization (off unless the
 * key is there), the weights' scale, groups, the number of shared experts, and an optional
 * selection bias. A class that scores by sigmoid has the default {FIELD(config.sigmoid_scores), 1}.
 * No key says how groups are ranked: with a sigmoid it is by their best two, as in DeepSeek V3, and
 * otherwise by their best, as in V2.
 * qn_shared_expert is experts.shared_width wide, or as wide as experts.n_shared of the others, or
 * absent. A row for SHARED_ROUTER gives it a weight.
 *
 * A family may also set experts.none_in and experts.gating, and experts.latent_width (before
 * qn_mixture settles) with rows for EXPERTS_TO_LATENT and EXPERTS_FROM_LATENT. Its own rows for any
 * of these roles can use qn_experts_presence(). */
extern const Trait qn_mixture, qn_routing, qn_shared_expert;
bool qn_has_experts(const Hyper *h, int layer);
Presence qn_experts_presence(const Hyper *h, int layer, Role role);

/* Every family has these rows too, after its own, which replace them. */
extern const Param qn_embedding_params[];

/* Pieces of those, for families that combine them otherwise. */
extern const TensorRow qn_ffn_tensors[], qn_gemma_norms[];
QuernStatus qn_settle_heads(Hyper *h, QuernError *err);
void qn_settle_gemma_scale(Hyper *h, int layers_of_27b);
void qn_always_slide(Hyper *h);
QuernStatus qn_split_rope(json_t *config, QuernError *err);

/* The source_row of queries and keys: checkpoints pair dimension i with i + half a head. */
int64_t qn_rope_source_row(const Hyper *h, int64_t row);

/* Whether a file has the weight "blk.N.`name`.weight" for some layer. */
bool qn_any_layer_has(const Hyper *h, const Gguf *gguf, const char *name);

/* Entry `index` of "first|second"; its data is NULL past the end. */
Text qn_spelling(const char *list, int index);

/* Builds "a, b, c" for a message. */
enum { LIST_SIZE = 896 };
void qn_list_add(char list[LIST_SIZE], const char *item);

/* NULL past the last. */
const Family *qn_family_at(size_t index);

/* Each fails by naming what we have instead. */
QuernStatus qn_family_named(const Family **family, Text name, QuernError *err);
QuernStatus qn_family_of_config(const Family **family, const ModelType **type, const json_t *config,
                                QuernError *err);

/* NULL for a key that is absent or null. */
json_t *qn_config_get(const json_t *config, const char *name);

enum { CHECKPOINT_NAME_SIZE = 128 };

/* One tensor that a model may have: a row of the table, for one layer, as a weight or a bias. */
typedef struct Slot {
    const TensorRow *row;
    int layer;        /* -1 outside the layers */
    int stored_layer; /* in the checkpoint's name */
    bool is_bias, optional;
    char name[GGUF_MAX_NAME + 1], checkpoint_name[CHECKPOINT_NAME_SIZE]; /* its first spelling */
    int n_dims;
    int64_t dims[GGUF_MAX_DIMS]; /* as in GgufTensor */
    int trait;
} Slot;

/* Steps through them in file order: for (Slot slot = {0}; qn_next_slot(h, &slot);) */
bool qn_next_slot(const Hyper *h, Slot *slot);

/* Likewise, through those of its prediction head, which follow the others. */
bool qn_next_mtp_slot(const Hyper *h, Slot *slot);

/* Spells a row's name for a layer and an expert. `endings` are for one with no '$', and with it. */
void qn_spell_name(char *out, size_t size, Text pattern, int layer, int expert,
                   const char *const endings[2]);

/* Refuses a tensor of another shape, spelling both in the order that they are given in. */
QuernStatus qn_check_shape(const char *name, int n_dims, const int64_t *dims, int n_wanted,
                           const int64_t *wanted, QuernError *err);

/* For a tensor that no slot takes. It may be one that changes the results, so it is never skipped.
 */
QuernStatus qn_refuse_tensor(const Hyper *h, const char *name, QuernError *err);
