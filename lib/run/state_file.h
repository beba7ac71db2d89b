/* A sequence's tokens and cache in a file, as described in docs/files.md. */
#pragma once

#include "base/output.h"
#include "run/context.h"

/* All that decides what a cache's bytes mean. The first four are checksums. */
typedef struct StateIdentity {
    uint32_t weights, adapters, settings, layout;
    uint32_t key_type, value_type;
} StateIdentity;

/* Reads every weight. Like the next two, it may be called while the context runs. */
QuernStatus qn_state_identify(const QuernContext *ctx, StateIdentity *identity, QuernError *err);

/* Starts an output, unless it would replace anything but a saved cache or an empty file. */
QuernStatus qn_state_create(OutputFile **file, const char *path, QuernError *err);

typedef struct StateFile {
    MappedFile mapped; /* the caller unmaps it */
    const int32_t *tokens;
    int32_t n_tokens;
} StateFile;

/* Checks all of a file, and that an empty context like this one could hold it. */
QuernStatus qn_state_open(StateFile *file, const char *path, const QuernContext *ctx,
                          const StateIdentity *identity, QuernError *err);

/* Fills an empty sequence. The cache must have the pages to spare. */
void qn_state_load(QuernContext *ctx, int32_t seq, const StateFile *file);

/* The caller commits the file. */
QuernStatus qn_state_write(QuernContext *ctx, int32_t seq, const int32_t *tokens,
                           const StateIdentity *identity, OutputFile *file, size_t *size,
                           QuernError *err);
