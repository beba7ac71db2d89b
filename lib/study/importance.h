/* Making an importance matrix by running a model on a text. */
#pragma once

#include "format/imatrix.h"
#include "model/source/source.h"
#include "study/chunks.h"

typedef struct ImportanceParams {
    int32_t first_chunk;
    bool with_output; /* the matrices outside the layers too */

    /* May be NULL. It is called before the first chunk and after each, and may read the matrix. */
    void (*progress)(void *arg, size_t done, size_t total);
    void *progress_arg;
} ImportanceParams;

/* Adds to `imatrix` what the chunks give, each run alone in sequence 0 of a context that can hold
 * it. The sums depend on neither the threads nor the size of a pass. An entry that does not fit the
 * model is refused before the work. */
QuernStatus qn_gather_importance(Imatrix *imatrix, QuernContext *ctx, const Chunks *chunks,
                                 const ImportanceParams *params, QuernError *err);

/* Sets an entry of `needed` for each of the model's tensors: whether it is a layer's matrix that a
 * run reaches, so that any whole importance matrix has it. */
QuernStatus qn_needed_importance(const Source *source, bool *needed, QuernError *err);

/* Fails unless each entry is for one of the model's tensors, and of its size. */
QuernStatus qn_check_importance(const Imatrix *imatrix, const Source *source, QuernError *err);
