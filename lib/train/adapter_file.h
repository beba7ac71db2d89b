/* A trained adapter as a GGUF file, in F32. It has only the keys that a reader needs, so nothing in
 * it tells of the data or of the machine. */
#pragma once

#include "format/gguf_write.h"
#include "train/learner.h"

/* These fill a zeroed Gguf, in turn. The first has to come before a learner takes the source. */
QuernStatus qn_adapter_file_keys(Gguf *file, const Source *model, QuernError *err);
QuernStatus qn_adapter_file_tensors(Gguf *file, const Parameters *parameters, QuernError *err);

/* `values` are laid out as the parameters' own. */
QuernStatus qn_adapter_file_write(const Gguf *file, const Parameters *parameters,
                                  const float *values, const char *path,
                                  const GgufWriteParams *params, QuernError *err);
