/* A backward pass with no adapter, which shows the gradient at every table and matrix. Each label
 * is drawn from the model's own prediction, so the squares of the gradients estimate the Fisher
 * information: how far a small change there would move the predictions. */
#pragma once

#include "graph/gradients.h"
#include "run/model.h"
#include "train/learner.h"

/* The rows that went through an op, or through one expert, in the batch's order. Those of the op
 * that gives the logits come a piece at a time. */
typedef struct Observation {
    const Op *op;
    int expert, n_rows;
    FloatRows in;  /* after the op's norm; an embed op has none */
    FloatRows out; /* the gradient of its parts' products side by side, or of embeddings */
} Observation;

/* Ops are seen from last to first, on the caller's thread, while the pool is idle. */
typedef struct Observer {
    /* Before each step of an op, with `needed`, and after it without. A model that is too large for
     * memory can load the op's weights here. */
    QuernStatus (*hold)(void *arg, const Op *op, bool needed, QuernError *err);
    QuernStatus (*see)(void *arg, const Observation *seen, QuernError *err);
    void *arg;
    uint64_t seed;
} Observer;

bool qn_can_observe(const QuernModel *model);

/* The most that a pass over so many rows allocates for its values and their gradients. */
QuernStatus qn_observing_bytes(const QuernModel *model, int32_t n_rows, size_t *bytes,
                               QuernError *err);

/* The model is on the CPU. Every row has a loss, and the batch's targets are not read. */
QuernStatus qn_observe(QuernModel *model, Pool *pool, const TrainBatch *batch,
                       const Observer *observer, QuernError *err);
