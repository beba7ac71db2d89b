/* Tokenized texts to train on, and those that are held out. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

/* Added to the id of a token that the loss falls on. */
enum { IS_TARGET = 1 << 30 };

enum { MAX_DATASET_TOKENS = 1 << 30 };

static inline int32_t id_of(int32_t token) {
    return token & ~IS_TARGET;
}

/* Its last token is a target and its first is not, so it takes one row less than its length. */
typedef struct TrainText {
    uint64_t group; /* texts with the same one fall on the same side of a split */
    uint32_t first, line;
    int32_t length, n_targets;
    bool is_held_out;
} TrainText;

/* A zeroed Dataset is an empty one. */
typedef struct Dataset {
    Buffer tokens, texts; /* of int32_t and TrainText */
} Dataset;

static inline size_t count_texts(const Dataset *data) {
    return BUFFER_COUNT(data->texts, TrainText);
}

static inline TrainText *text_number(const Dataset *data, size_t i) {
    return (TrainText *)data->texts.data + i;
}

static inline const int32_t *tokens_of(const Dataset *data, const TrainText *text) {
    return (const int32_t *)data->tokens.data + text->first;
}

/* Adds the tokens up to the last target, or nothing if none follows the first token. `origin` gives
 * the group, the line and the side. */
QuernStatus qn_dataset_add(Dataset *data, const int32_t *tokens, size_t count, TrainText origin,
                           QuernError *err);

/* Cuts a long text into texts of `rows` rows, so that each target is predicted once. Each starts
 * with the first `n_opening` tokens, such as BOS, which must be no more than `rows`. With a group
 * of 0, each gets its own. */
QuernStatus qn_dataset_add_windows(Dataset *data, const int32_t *tokens, size_t count,
                                   size_t n_opening, int32_t rows, TrainText origin,
                                   QuernError *err);

void qn_dataset_free(Dataset *data);

/* A group for these tokens, so that copies of an example are never on both sides. */
uint64_t qn_group_of(const int32_t *tokens, size_t count);

/* Holds out a share of the groups, drawn by the seed: at least one, and never all. A negative share
 * asks for a tenth, rounded down, but no more than 100 groups. */
QuernStatus qn_dataset_split(Dataset *data, double share, uint64_t seed, QuernError *err);

typedef struct DataTotals {
    size_t n_texts, n_rows, n_targets;
    int32_t longest; /* in rows */
    uint64_t digest;
} DataTotals;

DataTotals qn_dataset_totals(const Dataset *data, bool held_out);
