/* A sequence's tokens and cache in a file, as described in docs/slots.md. */
#pragma once

#include "base/output.h"
#include "run/context.h"
#include "run/extent.h"
#include "run/tile_span.h"

/* All that decides what a cache's bytes mean. */
typedef struct StateIdentity {
    uint32_t weights, adapters; /* checksums */
    union {
        uint32_t bf16_inputs; /* 1 if any product rounds its inputs to BF16 */
        uint32_t old_rope;    /* in version 1 */
    };
    uint32_t layout; /* a checksum */
    uint32_t key_type, value_type;
} StateIdentity;

/* Reads every weight. Like the next two, it may be called while the context runs. */
QuernStatus qn_state_identify(const QuernContext *ctx, StateIdentity *identity, QuernError *err);

/* Both refuse a path that leads to anything but a saved cache or an empty file. The first gives the
 * size of what is there, or 0, and the second starts an output. */
QuernStatus qn_state_check_path(const char *path, size_t *size, QuernError *err);
QuernStatus qn_state_create(OutputFile **file, const char *path, QuernError *err);

/* A file holds one text. Its first sequence has all of it. The others are checkpoints, which have
 * ever shorter starts of it, for a model that cannot be cut back to there. */
enum { MAX_SAVED = 16 };

typedef struct SavedExtents {
    Extent each[MAX_SAVED];
    int count;
} SavedExtents;

/* The pictures of a text, without their pixels. */
typedef struct SavedPictures {
    const TileSpan *spans;
    int32_t n_spans;
    uint32_t tower; /* qn_vision_identity() of the one that gave their rows */
} SavedPictures;

typedef struct StateFile {
    MappedFile mapped; /* the caller unmaps it */
    const int32_t *tokens;
    int32_t n_tokens;
    int32_t n_input; /* of those, that an encoder has read */
    SavedPictures pictures;
    SavedExtents extents;
    const uint8_t *cache;
} StateFile;

/* Checks all of a file, and that an empty context like this one could hold it. */
QuernStatus qn_state_open(StateFile *file, const char *path, const QuernContext *ctx,
                          const StateIdentity *identity, QuernError *err);

/* The same for a file of any length, of which only a start will be loaded. */
QuernStatus qn_state_open_long(StateFile *file, const char *path, const QuernContext *ctx,
                               const StateIdentity *identity, QuernError *err);

/* Checks only that a file is whole, and finds its tokens and pictures, which may be any model's. */
QuernStatus qn_state_open_text(StateFile *file, const char *path, QuernError *err);

/* Refuses an open file if it has pictures of another tower. `tower` is NULL if there is none. */
QuernStatus qn_state_check_tower(const StateFile *file, const char *path, const uint32_t *tower,
                                 QuernError *err);

/* Fills empty sequences with the file's first `n_seqs`. They share their pages, of which the cache
 * must have enough to spare for the first. */
void qn_state_load(QuernContext *ctx, const int32_t *seqs, int n_seqs, const StateFile *file);

/* The same, with each cut to at most `length` tokens, which must not be 0 unless the file's text is
 * empty. Those that cannot be cut so far are passed over, so some or all of `seqs` may stay empty.
 */
void qn_state_load_start(QuernContext *ctx, const int32_t *seqs, int n_seqs, const StateFile *file,
                         int32_t length);

/* A sequence, and a length that it can be cut to. */
typedef struct SavedSequence {
    int32_t seq, length;
} SavedSequence;

/* Writes 1 to MAX_SAVED sequences, the longest first. `pictures` may be NULL, and spans that start
 * after the first sequence's end are left out. The caller commits the file. */
QuernStatus qn_state_write(QuernContext *ctx, const SavedSequence *seqs, int n_seqs,
                           const int32_t *tokens, const SavedPictures *pictures,
                           const StateIdentity *identity, OutputFile *file, size_t *size,
                           QuernError *err);
