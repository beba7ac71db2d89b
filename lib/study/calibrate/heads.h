/* Feedback between the rows of a query or key head.
 *
 * An error in a query matters only as far as it lies along the keys, and the other way round. Those
 * point in few directions, so one row's error can be made up for by the head's other rows, as one
 * column's is by other columns. Rows are rounded in waves, each pulled by those before it. */
#pragma once

#include "study/calibrate/tape.h"

enum { N_WAVES = 8 };

/* About what this leaves of the cost of such rows' errors. */
#define HEAD_COST_LEFT 0.55

typedef struct HeadRow {
    int wave;
    int first; /* of its head's rows, counted from this one */
} HeadRow;

/* For the outputs of one op, its parts side by side. */
typedef struct HeadFeeds {
    int size;      /* of a head */
    HeadRow *rows; /* a row of no such head is in wave 0, and has no feeds */
    float *feeds;  /* for each row, the share that it takes of each error in its head */
} HeadFeeds;

/* Whether this op gives the queries and keys of one attention. */
bool qn_gives_heads(const Graph *g, const Op *op);

/* How many of an op's outputs, from its first on, are those of such heads. */
int qn_head_outputs(const Graph *g, const Op *op);

/* `tape` has such an op's output. Free the feeds even on failure. */
QuernStatus qn_head_feeds_init(HeadFeeds *h, const Op *op, const Tape *tape, QuernError *err);
void qn_head_feeds_free(HeadFeeds *h);

/* Adds to a row of weights what its head's earlier waves ask of it. `errors` is the row's own place
 * in a matrix where each finished row holds its weights less their rounding. */
void qn_head_pull(const HeadFeeds *h, int output, float *row, const float *errors, int cols);
