/* Cases for the steps of training, which only the CPU has. They are no part of a GPU's self-test.
 */
#pragma once

#include "graph/gradients.h"
#include "run/selftest/case.h"

typedef enum TrainStep {
    STEP_PRODUCT,
    STEP_TRANSPOSED,
    STEP_GEMM,
    STEP_CAUSAL,
    STEP_CAUSAL_BACKWARD,
    STEP_SLOPES,
    N_TRAIN_STEPS
} TrainStep;

extern const char *const train_step_names[N_TRAIN_STEPS];

typedef struct TrainCase {
    const WeightType *type;
    TrainStep step;
    int rows, cols, outputs; /* a GEMM's m, k and n */
    int first_output;
    bool rough, unpacked;
    bool a_transposed, b_transposed;

    Heads heads;
    int window, second_text; /* how many of the rows that has */
    bool sinks, limited;

    Activation activation;
} TrainCase;

typedef bool TrainVisit(const TrainCase *c, void *arg);

/* These four are as their like in case.h. */
bool each_train_case(CaseSet set, TrainVisit *visit, void *arg);
void train_case_describe(const TrainCase *c, char *text, size_t size);
CaseCost train_case_cost(const TrainCase *c);
QuernStatus train_case_check(CaseResult *result, const TrainCase *c, const QuernModelParams *params,
                             QuernError *err);

/* A case with its seeded operands. Free it even if making it fails. */
typedef struct TrainRun TrainRun;

QuernStatus train_run_new(TrainRun **run, const TrainCase *c, const QuernModelParams *params,
                          QuernError *err);
QuernStatus train_run_step(TrainRun *run, QuernError *err);
void train_run_free(TrainRun *run);
