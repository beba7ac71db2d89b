/* Checkpoint folders, for those who need less or more of one than qn_source_open() gives. */
#pragma once

#include "model/family.h"
#include "model/source/source.h"

/* As qn_source_open(), but the folder need have no weights, and the source gets no tensors. */
QuernStatus qn_source_settings(Source **source, const char *folder, unsigned flags,
                               QuernError *err);

/* NULL for a source of another kind. */
const Hyper *qn_checkpoint_hyper(const Source *source);

/* Whether a matrix is stored in FP8. Such a one is BF16 in a source that is opened to be run, and
 * F32 with SOURCE_VOCAB, so that converting rounds it only once. */
bool qn_checkpoint_is_fp8(const Source *source, const GgufTensor *tensor);

/* Whether a checkpoint has a prediction head, however it was opened. The second says why
 * SOURCE_HEAD left that out, or is NULL. */
bool qn_checkpoint_has_head(const Source *source);
const char *qn_checkpoint_head_fault(const Source *source);

/* Whether a checkpoint's tensor belongs to a part that text does not need. */
bool qn_checkpoint_ignores(const Family *family, const char *name);
