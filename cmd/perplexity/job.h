/* A run of quern-perplexity, once its command line is understood. */
#pragma once

#include "common/flags.h"
#include "model/source/source.h"
#include "results.h"
#include "study/task_file.h"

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
    int32_t max_chunks, stride;
    bool text_is_raw; /* it was named by -bf */
    RunningStyle running;
    double max_divergence; /* negative if there is no limit */
    EngineFlags engine;

    /* For run_exam(), whose tasks are in `text`. */
    TaskKind task_kind;
    int32_t n_tasks, sequences; /* 0 or less: all, and the default */
} PerplexityJob;

/* Each scores every model that it can, prints the results, and returns the exit status. */
int run_job(const PerplexityJob *job);
int run_exam(const PerplexityJob *job);

/* Refuses an encoder. */
QuernStatus open_decoder(Source **source, const char *path, QuernError *err);

/* Refuses a length that the model has no positions for, and warns of one beyond its training. */
QuernStatus check_positions(const QuernModel *model, const char *path, const char *what,
                            int32_t length, QuernError *err);
