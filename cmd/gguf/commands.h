/* The commands of quern-gguf. Each returns an exit status, and has reported any failure. */
#pragma once

#include "cli/report.h"
#include "format/gguf.h"

/* `all` lifts the limit on how much of a long value is listed. */
int show_file(const char *path, bool all);
int show_key(const char *path, const char *name);

int verify_file(const char *path);

typedef struct SplitLimits {
    size_t tensors, bytes; /* in one shard */
    bool bare_first;       /* the first shard holds only keys */
} SplitLimits;

/* Splits a model, or with NULL limits writes it as one file. */
int rewrite_file(const char *input, const char *output, const SplitLimits *limits, bool dry_run);
