/* The adapter that is being trained: which weights it adapts, and its floats. */
#pragma once

#include "train/learner.h"

/* A LoraPair (model/adapter.h) in floats, with its gradients. A stack has them for each expert. */
typedef struct TrainedPair {
    float *a, *b, *d_a, *d_b;
    int rank; /* 0 if the weight is not adapted */
    float scale;
} TrainedPair;

typedef struct TrainedAdapter {
    TrainedPair *pairs; /* by WeightId */
    Parameters parameters;
} TrainedAdapter;

/* A new adapter, or a copy of params->start. Free it even on failure. */
QuernStatus qn_trained_adapter_init(TrainedAdapter *adapter, const Source *source, const Graph *g,
                                    const LearnerParams *params, QuernError *err);
void qn_trained_adapter_free(TrainedAdapter *adapter);

/* Sets `chosen`, by WeightId, for the weights that LearnerParams.targets names. */
QuernStatus qn_choose_targets(bool *chosen, const char *targets, const Source *source,
                              const Graph *g, QuernError *err);

/* The weight that an adapter of this tensor would change; 0 if it can have none. */
WeightId qn_adaptable_weight(const Graph *g, const char *name);
