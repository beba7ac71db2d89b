/* One position's distribution as the bytes of a logits file, in quern's format or llama.cpp's.
 * docs/checking.md defines both. */
#pragma once

#include "base/error.h"
#include "study/divergence.h"

typedef enum LogitsFormat { LOGITS_QUERN, LOGITS_LLAMA } LogitsFormat;

/* The distribution that a model is compared with. */
typedef struct BaseRow {
    Softmax softmax;
    double offset;       /* what rounding adds to a divergence from it */
    double next_logprob; /* ln P of the token that follows in the text */
} BaseRow;

typedef struct RecordCodec RecordCodec;

/* Has working space for each of `threads`, which may then pack and unpack at once. */
QuernStatus qn_codec_new(RecordCodec **codec, LogitsFormat format, int32_t vocab_size, int threads,
                         QuernError *err);
void qn_codec_free(RecordCodec *codec);

/* The size of each of llama.cpp's records; a bound on the size of ours. */
size_t qn_record_limit(LogitsFormat format, int32_t vocab_size);

/* Takes finite logits. Returns the record's size, or 0 if memory ran out. */
size_t qn_record_pack(RecordCodec *codec, int thread, const Softmax *s, int32_t next,
                      uint8_t *record);

/* Returns false for a damaged record. The row lasts until the thread's next call. */
bool qn_record_unpack(RecordCodec *codec, int thread, const uint8_t *record, size_t size,
                      int32_t next, BaseRow *row);
