/* A run of quern-perplexity, once its command line is understood. */
#pragma once

#include "common/flags.h"
#include "study/record.h"

typedef struct ModelName {
    const char *label; /* as given */
    const char *path;  /* NULL if it could not be fetched */
} ModelName;

typedef struct PerplexityJob {
    const ModelName *models;
    size_t n_models;
    const char *text, *base, *recorded, *saved, *plot; /* paths; each may be NULL */
    LogitsFormat saved_format;
    int32_t context; /* 0 takes a logits file's */
    int32_t max_chunks;
    double max_divergence; /* negative if there is no limit */
    EngineFlags engine;
} PerplexityJob;

/* Scores every model that it can, prints the results, and returns the exit status. */
int run_job(const PerplexityJob *job);
