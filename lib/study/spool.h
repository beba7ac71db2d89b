/* A base's distributions in a temporary file, so that it runs once however many rounds of models
 * follow. Unlike a logits file it rounds nothing: a divergence from it has the live one's bits. */
#pragma once

#include "base/error.h"
#include "study/record.h"

typedef struct Spool Spool;

/* The file has no name, and takes at most half of the room that the folder has. */
QuernStatus qn_spool_open(Spool **spool, const char *folder, int32_t vocab_size, QuernError *err);
void qn_spool_close(Spool *spool);

/* A failure is kept for qn_spool_rewind() to report, so that it does not cost the run. */
void qn_spool_write(Spool *spool, const Softmax *softmax, int32_t next);
QuernStatus qn_spool_rewind(Spool *spool, QuernError *err);

/* The row points into `logits`, which has room for the vocabulary. */
QuernStatus qn_spool_read(Spool *spool, float *logits, BaseRow *row, QuernError *err);
