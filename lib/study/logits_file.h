/* Files of a model's distributions over a text: a header, the chunks' tokens, and a record for each
 * position that is scored. Both kinds are read and written front to back, so pipes will do. */
#pragma once

#include <stdio.h>

#include "base/output.h"
#include "study/chunks.h"
#include "study/record.h"

/* Positions from this one to the last but one are scored, each against the token after it. */
static inline int32_t first_scored(const Chunks *chunks) {
    return chunks->stride ? chunks->length - 1 - chunks->stride : chunks->length / 2;
}

static inline size_t count_scored(const Chunks *chunks) {
    return (size_t)chunks->count * (chunks->length - 1 - first_scored(chunks));
}

typedef struct LogitsReader {
    FILE *stream;
    const char *name; /* for messages */
    FileId id;
    bool is_regular; /* so it can be opened again */
    LogitsFormat format;
    int32_t vocab_size;
    int32_t n_chunks;  /* in the file; the caller may lower chunks.count */
    uint32_t spelling; /* in ours alone */
    Chunks chunks;     /* llama.cpp's files leave `bos` to the model's vocabulary */
} LogitsReader;

/* "-" is standard input. `path` must outlast the reader. Close it even on failure. */
QuernStatus qn_logits_open(LogitsReader *reader, const char *path, QuernError *err);

/* A checksum of the text that the chunks' ids spell in a vocabulary. */
uint32_t qn_logits_spelling(const Chunks *chunks, const QuernVocab *vocab);

/* Whether the file's ids mean the same in this vocabulary, as far as the file can tell. */
bool qn_logits_suit(const LogitsReader *reader, const QuernVocab *vocab);

/* `record` has room for qn_record_limit() bytes. */
QuernStatus qn_logits_read(LogitsReader *reader, uint8_t *record, size_t *size, QuernError *err);

/* Accepts a zeroed struct. */
void qn_logits_close(LogitsReader *reader);

/* These fill a newly opened output, which the caller then commits. */
QuernStatus qn_logits_begin(OutputFile *file, LogitsFormat format, int32_t vocab_size,
                            const Chunks *chunks, uint32_t spelling, QuernError *err);
QuernStatus qn_logits_write(OutputFile *file, LogitsFormat format, const uint8_t *record,
                            size_t size, QuernError *err);
