/* Importance matrices, in llama.cpp's two file formats: for each column of each weight matrix, the
 * sum of the squares of the inputs that it met. */
#pragma once

#include "format/gguf.h"

enum { MAX_IMATRIX_ENTRIES = 1 << 14 };

typedef struct ImatrixEntry {
    char name[GGUF_MAX_NAME + 1]; /* the weight's */
    size_t n_sums, n_counts;      /* a count for each expert, or one for all */
    double *sums, *counts;        /* all finite and not negative */
} ImatrixEntry;

/* A zeroed one is empty. */
typedef struct Imatrix {
    ImatrixEntry *entries;
    char **datasets; /* the names of the texts */
    size_t n_entries, n_datasets;
    double n_tokens;
    int32_t chunk_size; /* 0 until a file or the caller sets it */
} Imatrix;

void qn_imatrix_free(Imatrix *imatrix);

/* NULL if there is none. */
ImatrixEntry *qn_imatrix_find(const Imatrix *imatrix, const char *name);

/* Finds or adds an entry, with at least this many counts. One of another size is an error. Adding
 * moves the others. */
QuernStatus qn_imatrix_entry(Imatrix *imatrix, const char *name, size_t n_sums, size_t n_counts,
                             ImatrixEntry **entry, QuernError *err);

QuernStatus qn_imatrix_add_dataset(Imatrix *imatrix, Text name, QuernError *err);

/* The tokens as a number of chunks. */
uint32_t qn_imatrix_chunks(const Imatrix *imatrix);

/* The mean square of value i; 1 for an expert that met no input. */
double qn_imatrix_mean(const ImatrixEntry *entry, size_t i);

/* Adds the sums and counts of a file in either format. The old one does not say how long its chunks
 * were, so they are taken to have chunk_size tokens, or 512. */
QuernStatus qn_imatrix_merge(Imatrix *imatrix, const char *path, QuernError *err);

typedef enum ImatrixFormat { IMATRIX_GGUF, IMATRIX_DAT } ImatrixFormat;

/* Puts the entries in the order of their names. The file appears whole or not at all. */
QuernStatus qn_imatrix_write(Imatrix *imatrix, const char *path, ImatrixFormat format,
                             const FileId *inputs, size_t n_inputs, QuernError *err);
