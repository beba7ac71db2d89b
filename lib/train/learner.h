/* A frozen model with a LoRA adapter, and the gradient of its loss with respect to that adapter. */
#pragma once

#include "model/source/source.h"

typedef struct Learner Learner;

typedef struct LearnerParams {
    QuernModelParams model; /* its threads and instruction set; it runs on the CPU */
    int32_t max_rows;       /* of a TrainBatch */

    /* While all activations fit in this many bytes, layers keep theirs rather than run twice. It
     * changes no result. 0 stands for 256 MiB. */
    size_t room;

    /* A new adapter is drawn from the seed as PEFT draws it, and changes nothing yet. */
    int rank;
    float alpha;
    uint64_t seed;

    /* GGUF's or PEFT's names, or their last parts, with commas. "all", as NULL does, stands for the
     * layers' matrices but for routers. */
    const char *targets;

    const char *start; /* an adapter to go on from instead, with its own ranks and targets */
} LearnerParams;

/* A or B, as a LoraPair has it (model/adapter.h). */
typedef struct Parameter {
    char name[GGUF_MAX_NAME + 1]; /* in an adapter's file */
    int n_dims;
    int64_t dims[GGUF_MAX_DIMS];
    size_t first, count; /* its part of `values` and `gradients` */
} Parameter;

typedef struct Parameters {
    const Parameter *each;
    int n;
    float alpha;               /* for the adapter's file */
    float *values, *gradients; /* the caller may change both between runs */
    size_t count;
} Parameters;

/* Whole texts, one after another. None sees another, and each starts at position 0. */
typedef struct TrainBatch {
    int32_t n_rows, n_texts;
    const int32_t *lengths; /* of each text */
    const int32_t *tokens;
    const int32_t *targets; /* the token that each row should predict; -1 if it has no loss */
} TrainBatch;

/* Takes over `source`, even on failure. Refuses by name a family or a target that cannot be
 * trained. */
QuernStatus qn_learner_new(Learner **learner, Source *source, const LearnerParams *params,
                           QuernError *err);
void qn_learner_free(Learner *learner);

Parameters *qn_learner_parameters(Learner *learner);

/* Both give the sum of the targets' cross-entropies, in nats. The second also adds the gradient of
 * `weight` times that sum to `gradients`. The bits depend on neither threads nor instruction set.
 * With quantized weights the second rounds more coarsely, so its loss differs a little. */
QuernStatus qn_learner_loss(Learner *learner, const TrainBatch *batch, double *loss,
                            QuernError *err);
QuernStatus qn_learner_backward(Learner *learner, const TrainBatch *batch, float weight,
                                double *loss, QuernError *err);
