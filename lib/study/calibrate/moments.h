/* Sums over the inputs of one matrix, or of one expert's. */
#pragma once

#include "study/calibrate/tape.h"

/* How the original model enters the sums. With x an input as the quantized model has it: */
typedef enum Aim {
    AIM_NONE,
    AIM_INPUT,  /* the target is the original's input, less x */
    AIM_OUTPUT, /* it is the product that would bring the residual back to the original's */
} Aim;

enum { MAX_HELD = 1024 };

typedef struct Moments {
    Aim aim;
    int cols, targets; /* values in an input, and in a target */
    size_t n_rows;
    float *square; /* the sum of x x', in its lower triangle */
    float *cross;  /* the sum of target x' */

    /* The last tokens stay out of the sums, to test what is made of them. */
    float *held, *held_targets;
    int n_held;
} Moments;

/* `original`, or `tape` if that is NULL, has run the op unless it gives the output. Free the
 * moments even on failure. */
QuernStatus qn_moments_gather(Moments *moments, const Op *op, int expert, const Tape *tape,
                              const Tape *original, QuernError *err);
void qn_moments_free(Moments *moments);

/* As if every input's column j had been divided by divisors[j]. Not for AIM_OUTPUT. */
void qn_moments_divide(Moments *moments, const float *divisors);
