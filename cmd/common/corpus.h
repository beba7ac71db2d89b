/* The text that a model is measured or calibrated on. */
#pragma once

#include "study/chunks.h"

typedef struct Corpus {
    char *text;
    size_t size;
    const char *name; /* for messages */
    FileId id;        /* so that no output replaces it */
} Corpus;

/* Reads a whole file, plain or gzipped, or standard input for "-". `path` must outlast the corpus.
 * Release `text` with free(). */
QuernStatus corpus_read(Corpus *corpus, const char *path, QuernError *err);

/* Reads one, and cuts it with the vocabulary of a GGUF file or a checkpoint folder. *id is as in a
 * Corpus. */
QuernStatus read_chunks(Chunks *chunks, FileId *id, const char *path, const char *model,
                        const ChunkParams *params, QuernError *err);
