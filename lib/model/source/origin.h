/* Where in a checkpoint one tensor of its GGUF comes from. */
#pragma once

#include "format/safetensors.h"
#include "model/family.h"
#include "model/source/fp8.h"

/* Each expert, or the whole of another tensor, is taken as a matrix. A vector is one column, so
 * that a bias moves like its weight's rows. */
typedef struct Origin {
    const TensorRow *row;
    const SafeTensor **pieces; /* one, or one for each expert */
    int n_pieces;
    const SafeTensor *scales; /* if the one piece holds MXFP4 codes */
    Fp8Tensor *fp8;           /* for each piece, if any of them is FP8 */
    float *computed;          /* if nothing is stored */
    int64_t cols, rows, stored_rows;
    int64_t stored_cols; /* may differ from `cols` if TRANSPOSED */
    uint64_t flags;      /* those of the row's that apply to it */
    float factor;        /* if RESCALED */
} Origin;

/* Where the residual is halved every few layers, what is added to it has to shrink too. */
float qn_origin_factor(const Hyper *h, const Slot *slot);

/* Where a row or a column of one matrix is stored. */
int64_t qn_origin_row(const Origin *o, const Hyper *h, int64_t row);
int64_t qn_origin_col(const Origin *o, const Hyper *h, int64_t col);

/* As qn_source_mapped() and qn_source_read(). */
const uint8_t *qn_origin_mapped(const Origin *o, const GgufTensor *t);
void qn_origin_read(const Origin *o, const Hyper *h, const GgufTensor *t, int64_t first_row,
                    int64_t n_rows, uint8_t *out);
