/* The family table. A family is a list of traits and a forward pass. A trait has rows for
 * hyper-parameters and for tensors, and most traits are shared. Converting, loading and making a
 * shape all walk these rows, and know nothing else about a family.
 *
 * A new family is a file in families/ and a line in family.c. Every list ends with a zeroed entry.
 */
#pragma once

#include "graph/graph.h"
#include "model/hyper.h"

/* What a forward pass calls a tensor. */
typedef enum Role {
    TOKEN_EMBD = 1,
    POSITION_EMBD,
    ROPE_FREQS,
    OUTPUT_NORM,
    OUTPUT,
    ATTN_NORM,
    ATTN_Q,
    ATTN_K,
    ATTN_V,
    ATTN_QKV,
    ATTN_Q_NORM,
    ATTN_K_NORM,
    ATTN_OUTPUT,
    FFN_NORM,
    FFN_GATE,
    FFN_UP,
    FFN_DOWN,
    N_ROLES
} Role;

typedef enum TensorFlags {
    OPTIONAL = 1,
    BIAS = 2,       /* comes with a bias, one value for each row */
    MAYBE_BIAS = 4, /* may do so */
    KEEP_F32 = 8,   /* as vectors always are */
    TRANSPOSED = 16 /* in the checkpoint */
} TensorFlags;

#define VECTOR(size) .dims = {FIELD(size)}
#define MATRIX(cols, rows) .dims = {FIELD(cols), FIELD(rows)}

typedef struct TensorRow {
    Role role;
    /* Without ".weight" and ".bias". A name with '#' stands for one tensor in each layer. */
    const char *name, *checkpoint_name;
    Field dims[GGUF_MAX_DIMS];
    uint64_t flags; /* TensorFlags */

    /* The checkpoint's row that becomes this one, if they differ. It moves the bias too. */
    int64_t (*source_row)(const Hyper *h, int64_t row);

    /* For a vector that no checkpoint holds. Returns false if this model has none. */
    bool (*compute)(const Hyper *h, float *values);
} TensorRow;

typedef struct Trait {
    const Param *params;
    const TensorRow *tensors;

    /* Turns what config.json said into what a GGUF would. */
    QuernStatus (*convert)(Hyper *h, QuernError *err);

    /* Works out the fields that follow from others, and checks that they agree. It runs after every
     * trait's convert, in the family's order. */
    QuernStatus (*settle)(Hyper *h, QuernError *err);
} Trait;

/* A configuration class of transformers. */
typedef struct ModelType {
    const char *name; /* "model_type" in config.json */
    const ClassDefault *defaults;
    void (*adjust)(Hyper *h); /* what it does otherwise than its family; runs before convert */
} ModelType;

typedef struct Builder Builder;

enum { MAX_TRAITS = 8, MAX_MODEL_TYPES = 4, MAX_IGNORED = 4 };

typedef struct Family {
    const char *name; /* general.architecture */
    ModelType types[MAX_MODEL_TYPES + 1];
    const char *prefix;                   /* that a checkpoint's names may start with */
    const char *ignored[MAX_IGNORED + 1]; /* endings of checkpoint tensors that are not weights */
    const Trait *traits[MAX_TRAITS + 1];
    bool adjacent_rope; /* see Rope.adjacent */
    ValueId (*forward)(Builder *b);
} Family;

/* Shared traits. */
extern const Trait qn_decoder;      /* sizes, heads and RMSNorm's epsilon, under their usual keys */
extern const Trait qn_llama_layers; /* Llama's tensors, under their usual names */
extern const Trait qn_head_norms;
extern const Trait qn_windows;
extern const Trait qn_rope;        /* plain, linear and YaRN */
extern const Trait qn_llama3_rope; /* in addition */

/* qn_decoder's settle, for families with other keys. */
QuernStatus qn_settle_heads(Hyper *h, QuernError *err);

/* The source_row of queries and keys: checkpoints pair dimension i with i + half a head. */
int64_t qn_rope_source_row(const Hyper *h, int64_t row);

/* Builds "a, b, c" for a message. */
enum { LIST_SIZE = 512 };
void qn_list_add(char list[LIST_SIZE], const char *item);

/* Each fails by naming what we have instead. */
QuernStatus qn_family_named(const Family **family, Text name, QuernError *err);
QuernStatus qn_family_of_type(const Family **family, const ModelType **type, const char *name,
                              QuernError *err);

/* One tensor that a model may have: a row of the table, for one layer, as a weight or a bias. */
typedef struct Slot {
    const TensorRow *row;
    int layer; /* -1 outside the layers */
    bool is_bias, optional;
    char name[GGUF_MAX_NAME + 1], checkpoint_name[128];
    int n_dims;
    int64_t dims[GGUF_MAX_DIMS]; /* as in GgufTensor */
    int trait;
} Slot;

/* Steps through them in file order: for (Slot slot = {0}; qn_next_slot(h, &slot);) */
bool qn_next_slot(const Hyper *h, Slot *slot);

/* Refuses a tensor of another shape, spelling both in the order that they are given in. */
QuernStatus qn_check_shape(const char *name, int n_dims, const int64_t *dims, int n_wanted,
                           const int64_t *wanted, QuernError *err);

/* For a tensor that no slot takes. It may be one that changes the results, so it is never skipped.
 */
QuernStatus qn_refuse_tensor(const Hyper *h, const char *name, QuernError *err);
