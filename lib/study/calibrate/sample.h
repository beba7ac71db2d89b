/* A broad sample of text that a model writes itself, in chunks of a few short pieces. */
#pragma once

#include "study/calibrate/internal.h"

/* Whether the graph gives logits for a next token. */
bool qn_can_write(const Source *source, const Graph *graph);

/* The memory that writing takes, all of which is given back. */
size_t qn_sample_bytes(const Calibration *c);

/* Fills `chunks`, of which the last `n_held` are of other subjects and languages than the rest.
 * Each depends only on the model, the seed, the length and its number among the former or, from the
 * end, among the latter. */
QuernStatus qn_write_sample(const Calibration *c, int32_t *const *chunks, int n_chunks, int n_held,
                            QuernError *err);
