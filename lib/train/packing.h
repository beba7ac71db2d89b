/* Which texts make up each step, and how they are packed into passes. */
#pragma once

#include "train/dataset.h"
#include "train/learner.h"

typedef struct TextList {
    const uint32_t *numbers;
    size_t count;
} TextList;

/* A step ends at either limit or with its epoch, but has at least one text. */
typedef struct StepLimits {
    int32_t n_texts, n_rows;
} StepLimits;

/* Goes through one side of a dataset, epoch after epoch. */
typedef struct Loader {
    const Dataset *data;
    uint32_t *order;
    size_t count, at;
    int32_t n_epochs; /* that are complete */
    bool shuffles;
    uint64_t draws;
} Loader;

/* It gives the texts in the file's order, unless `seed` is given. Release `order` with free(). */
QuernStatus qn_loader_init(Loader *loader, const Dataset *data, bool held_out, const uint64_t *seed,
                           QuernError *err);

/* The list lasts until the next call. */
TextList qn_loader_next(Loader *loader, StepLimits limits);

typedef struct Packer {
    int32_t max_rows;
    int32_t *lengths, *tokens, *targets;
} Packer;

/* No text may have more rows. Release `lengths` with free(). */
QuernStatus qn_packer_init(Packer *packer, int32_t max_rows, QuernError *err);

/* Takes from the front of the list as many texts as fit in a pass, which lasts until the next call.
 */
TrainBatch qn_pack(const Packer *packer, const Dataset *data, TextList *list);
