/* One run of quern-embed. main.c sets it up, and feed.c takes the lines through it. */
#pragma once

#include <stdio.h>

#include "results.h"

typedef struct Input {
    const char *path; /* NULL for the text of -p */
    const char *name; /* for messages */
    size_t n_lines;   /* that were checked */
    FILE *copy;       /* of a pipe, between the check and the run */
} Input;

typedef struct EmbedJob {
    Input *inputs;
    FileId *input_ids;
    size_t n_inputs;
    Text query; /* its data is NULL without one */

    Embedding kind;
    QuernModel *model;
    QuernVocab *vocab;
    Embedder *embedder;
    bool awaits_query; /* the next result is the query's own vector */
    /* Set where a bad line would lose all the results, so every line is checked before any runs. */
    bool checks_first;
    int64_t n_rows; /* of the results, as the check counted them */
    Results results;
} EmbedJob;

/* Runs every line, and completes the output. */
QuernStatus feed_lines(EmbedJob *job, QuernError *err);
