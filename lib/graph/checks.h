/* What the files that add ops share. Each check says whether building can go on. */
#pragma once

#include "graph/graph.h"

/* Keeps the first failure only. */
#define REQUIRE(g, condition, ...)                                                                 \
    (!(g)->failure.status &&                                                                       \
     ((condition) || (qn_error_set(&(g)->failure, QUERN_ERR_FORMAT, __VA_ARGS__), false)))

/* Appends an op whose output has `width` values in a row, and a cache if it keeps state. */
ValueId qn_graph_add_op(Graph *g, const char *name, Op op, int64_t width);

/* These pass a weight of 0. A vector's `n` counts the values of all its rows. */
void qn_use_rows(Graph *g, WeightId id, WeightUse use, int cols);
void qn_use_vector(Graph *g, WeightId id, int64_t n);
void qn_use_norm(Graph *g, Norm norm, int width);

bool qn_check_width(Graph *g, const char *name, ValueId value, int64_t width);

static inline float scale_or_one(float scale) {
    return scale ? scale : 1;
}
