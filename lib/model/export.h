/* Writing a model to a GGUF file with new tensor types. Rows stream through in small pieces, so
 * memory does not grow with the model, and the bytes do not depend on the threads or the CPU. */
#pragma once

#include "model/source.h"
#include "quant/presets.h"

typedef struct ExportParams {
    const WeightType *const *types; /* one for each tensor, as from qn_choose_types(); NULL keeps */
    const Preset *preset;           /* for general.file_type; NULL keeps the source's */
    const GgufKey *keys;            /* set over the source's */
    size_t n_keys;
    bool keep_split; /* one shard for each of the source's, named after the path */
    int threads;     /* 0 for the default */

    /* Called from the caller's thread, with counts of weights. May be NULL. */
    void (*progress)(void *arg, uint64_t done, uint64_t total);
    void *progress_arg;
} ExportParams;

/* The output appears whole or not at all. A missing encoder, a path that cannot be written and one
 * that names an input are refused before any work. A weight that is not finite, or too large for
 * its new type, fails with its tensor and place. */
QuernStatus qn_export(const Source *source, const char *path, const ExportParams *params,
                      QuernError *err);

/* The size of what qn_export() would write, as one file. It needs no encoder. */
QuernStatus qn_export_size(const Source *source, const ExportParams *params, size_t *size,
                           QuernError *err);
