/* Moving and rounding the rows of a matrix, in the way that fit.c has settled on. */
#pragma once

#include "study/calibrate/balance.h"
#include "study/calibrate/feedback.h"
#include "study/calibrate/fit.h"
#include "study/calibrate/heads.h"

enum { SAMPLE_ROWS = 64, BALANCE_ROWS = 1024 };

typedef struct Worker {
    Rounder *rounder;
    float *rows, *shifts; /* TILE_WIDTH rows each */
    QuernError failure;
} Worker;

/* What keeps a matrix near its original, once quern-convert-check has found it too far off. */
typedef struct Restraint {
    float most_share; /* of its shift */
    float damping;    /* times the usual share of the median entry */
    bool is_plain;    /* no feedback */
} Restraint;

#define NO_RESTRAINT ((Restraint){.most_share = 1, .damping = 1})

typedef struct Fit {
    Fitting *job;
    const OpRunner *runner;
    const Op *op;
    Worker *workers;
    Moments moments;   /* zero for a table */
    bool cross_solved; /* the moments' cross sums have been multiplied by H's inverse */
    Metric metric;
    Balance balance;
    HeadFeeds heads; /* zero unless the op gives queries and keys */

    /* The matrix in hand. */
    FitPart *part;
    WeightId id;
    int first_row, n_rows, cols;
    int first_output;   /* of the op's */
    double lookup_cost; /* of an error in a weight, as if of that in one token's output */
    float shift_share;  /* the share of its shift that a weight gets */
    bool feedback;
    Restraint restraint;

    int n_sampled, sampled[BALANCE_ROWS];
    float *sample, *aimed;  /* its weights as they are, and shifted */
    float *wanted;          /* for each held token, the products that the sample should give */
    double trial_errors[2]; /* without feedback, and with it */
} Fit;

/* Leaves in w->shifts how rows would have to change for the least error in their products, with the
 * damping holding them back. `indexes` counts from `first`; NULL means 0, 1, 2 and so on. */
void qn_find_shifts(const Fit *f, Worker *w, const float *rows, int n, int first,
                    const int *indexes);
void qn_shift_rows(const Fit *f, float *rows, const float *shifts, int n);

/* The first n of w->rows, which are clamped to the type's limit. */
void qn_encode_rows(const Fit *f, Worker *w, bool feedback, int n, uint8_t *out);

/* Writes the bytes of the matrix in hand. */
QuernStatus qn_quantize_rows(Fit *f, QuernError *err);
