/* What quern-perplexity prints. */
#pragma once

#include "study/perplexity.h"

typedef struct Result {
    const char *model; /* as the command line named it */
    size_t bytes;      /* of its tensors */
    int32_t context, n_chunks;
    Scores scores;
} Result;

/* JSON lines with --json; otherwise a table, or the lines that llama-perplexity ends with. */
QuernStatus print_results(const Result *results, size_t count, bool against_base, bool as_table,
                          QuernError *err);
