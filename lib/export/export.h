/* Writing a model to a GGUF file with new tensor types. Rows stream through in small pieces, so
 * memory does not grow with the model, and the bytes do not depend on the threads or the CPU. */
#pragma once

#include "base/affinity.h"
#include "model/source/source.h"
#include "quant/presets.h"

/* Sums over a tensor of the squares of its weights, and of their errors once they are encoded. */
typedef struct TensorError {
    double weights, errors;
    double important_weights, important_errors; /* each term times its importance, if it has one */
} TensorError;

typedef struct ExportParams {
    const WeightType *const *types; /* one for each tensor, as from qn_choose_types(); NULL keeps */
    const Preset *preset;           /* for general.file_type; NULL keeps the source's */
    const GgufKey *keys;            /* set over the source's */
    size_t n_keys;
    const FileId *inputs; /* files besides the source's that the output may not replace */
    size_t n_inputs;
    bool keep_split;          /* one shard for each of the source's, named after the path */
    int threads;              /* 0 for the default */
    const Affinity *affinity; /* unless NULL, in their place */

    const size_t *shard_tensors; /* other shards, as in GgufWriteParams */
    size_t n_shards;

    /* For each tensor, NULL or the importance of each column of each of its dims[2] matrices. The
     * list itself may be NULL. */
    const float *const *importance;

    /* Offers finished bytes in the place of the encoder's: whole rows of tensor number `tensor`, in
     * its new type, from `offset` in it. Returns false if it has none for this tensor. Threads call
     * it at once, and it cannot fail, so it suits a mapped file. May be NULL. */
    bool (*supply)(void *arg, size_t tensor, size_t offset, size_t size, void *out);
    void *supply_arg;

    TensorError *errors; /* unless NULL, gets an entry for each tensor; zero for copied ones */

    /* Called from the caller's thread, with counts of weights. May be NULL. */
    void (*progress)(void *arg, uint64_t done, uint64_t total);
    void *progress_arg;
} ExportParams;

/* The output appears whole or not at all. A missing encoder, a path that cannot be written and one
 * that names an input are refused before any work. A weight that is not finite, or too large for
 * its new type, fails with its tensor and place. A NULL path does all but the writing. */
QuernStatus qn_export(const Source *source, const char *path, const ExportParams *params,
                      QuernError *err);

/* Refuses what qn_export() would refuse before its work, and leaves nothing behind. */
QuernStatus qn_export_check(const Source *source, const char *path, const ExportParams *params,
                            QuernError *err);

typedef struct ExportTarget {
    const char *path;
    const ExportParams *params;
} ExportTarget;

/* The same two for several outputs, each with the bytes that it would have alone. The source is
 * read once, and a tensor is encoded once for all that give it one type and one list of importance.
 * No file is put in place until all are whole. The threads and the progress are the first one's. */
QuernStatus qn_export_all(const Source *source, const ExportTarget *targets, int n_targets,
                          QuernError *err);
QuernStatus qn_export_check_all(const Source *source, const ExportTarget *targets, int n_targets,
                                QuernError *err);

/* The size of what qn_export() would write, as one file. It needs no encoder. */
QuernStatus qn_export_size(const Source *source, const ExportParams *params, size_t *size,
                           QuernError *err);

/* Every file that no output may replace; NULL if memory ran out. Release it with free(). */
FileId *qn_export_inputs(const Source *source, const ExportParams *params, size_t *n_inputs);
