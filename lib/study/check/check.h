/* Whether a GGUF file is faithful to its checkpoint, and where it is not. The checkpoint is opened
 * as the GGUF that it would convert to, so no stage knows one family from another. */
#pragma once

#include "format/gguf.h"

typedef enum Stage {
    STAGE_METADATA,
    STAGE_TOKENIZER,
    STAGE_TENSORS,
    STAGE_ACTIVATIONS,
    STAGE_LOGITS, /* of a vision file, the rows that the text model gets */
    N_STAGES
} Stage;

/* How a file's weights were rounded, by its own account. */
typedef enum Method { METHOD_PLAIN, METHOD_IMPORTANCE, METHOD_CALIBRATED, N_METHODS } Method;

enum { MAX_FINDINGS = 20, TOP_K = 10, MAX_CHECK_PROMPT = 1 << 20 };

typedef struct Finding {
    char name[96]; /* of a key, a tensor or a layer */
    char detail[416];
} Finding;

typedef struct Findings {
    size_t count; /* of which the first MAX_FINDINGS are kept */
    Finding kept[MAX_FINDINGS];
} Findings;

typedef struct StageResult {
    bool ran;
    size_t n_checked; /* keys, tokens, tensors, layers or positions */
    Findings faults;
    Findings doubts; /* where a sound file cannot be told from a damaged one */
    Findings notes;  /* differences that change no result */
} StageResult;

/* Errors are sums of squared differences over the sum of the checkpoint's squares. */
typedef struct TensorResult {
    char name[GGUF_MAX_NAME + 1];
    const WeightType *type;   /* in the file */
    const GgufTensor *source; /* the checkpoint's; only while the check runs */
    double error, fresh_error, limit;
    double worst, worst_limit; /* of any block */
    double loss;               /* of any one value, over the most that is allowed */
    int64_t n_misplaced;       /* groups that no rounding of the checkpoint gives */
    double scale; /* the factor that best turns the checkpoint's values into the file's */
    double least_scale, most_scale;
    bool source_is_quantized, failed;
} TensorResult;

static inline bool is_scaled(const TensorResult *t) {
    return t->error > 0 && (t->scale < t->least_scale || t->scale > t->most_scale);
}

/* The file against the reference if that has the values, and otherwise against the checkpoint. */
typedef struct Agreement {
    double nmse, fresh_nmse, limit;
    bool with_reference;
    double own_nmse, own_limit; /* if so, the checkpoint on our engine against the reference */
} Agreement;

typedef struct LayerResult {
    char name[32];       /* "embeddings", "blk.N" or "v.blk.N" */
    Agreement agreement; /* given the right input */
} LayerResult;

typedef struct LogitsResult {
    Agreement agreement;
    double worst_nmse;
    int32_t worst_position;

    bool are_distributions; /* an encoder's outputs are not, and lack these: */
    double divergence, fresh_divergence, divergence_limit, max_divergence;
    double shift, shift_nmse; /* the rms of what a position's logits all move by, and its share */
    double same_top, shared_top_k; /* the second is the mean share of the TOP_K likeliest */
} LogitsResult;

typedef struct CheckResult {
    StageResult stages[N_STAGES];
    TensorResult *tensors;
    LayerResult *layers;
    size_t n_tensors, n_layers;
    LogitsResult logits;
    Method method;
    bool is_rescaled; /* see rescale.h */
    bool is_vision;   /* the file is a vision file, which has no tokenizer */
    bool omits_tower; /* the checkpoint has one, and no check of it was asked for */
} CheckResult;

typedef struct CheckParams {
    const char *checkpoint, *file;
    const char *base; /* if set, the two are a PEFT folder and an adapter, of this model */
    bool vocab_only;  /* the file is to hold just the tokenizer */
    bool is_vision;   /* or else the tower, which takes no keys, reference or prompt */
    bool tower_apart; /* another check sees to the tower of this text model */
    const Gguf *keys; /* that were set over the checkpoint's on purpose; may be NULL */
    const char *const *references; /* .npz, .npy or raw files */
    size_t n_references;

    /* The prompt is the first of these that is given, or else a text of our own. */
    const int32_t *tokens;
    size_t n_tokens;
    Text text;
    int32_t length; /* of our own; 0 picks one that crosses every window */

    double max_nmse; /* for the logits; negative goes by a fresh rounding */
    bool calibrated; /* whatever the file's keys say */
    QuernModelParams model;
    void (*progress)(void *arg, Stage stage, double done, double total); /* may be NULL */
    void *arg;
} CheckParams;

/* Runs every stage that can run. A fault in the file is a finding; a failure means that the check
 * could not be made. Free the result either way. */
QuernStatus qn_check(const CheckParams *params, CheckResult *result, QuernError *err);
void qn_check_free(CheckResult *result);
