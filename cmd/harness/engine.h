/* The model and context that rows run on, each kept for as long as the rows allow. */
#pragma once

#include "cost.h"
#include "row.h"
#include "vision/vision.h"

typedef struct Engine {
    Row *model_row;    /* the row that the model was loaded for */
    DeviceInfo device; /* that it runs on; with no name if none was found */
    QuernModel *model; /* NULL for a vision file alone */
    QuernError load_failure;
    int64_t load_peak;
    bool is_locked;

    QuernContext *ctx;
    int32_t *tokens, *sequences;
    int n_sequences, batch_rows;
    uint64_t seed;
} Engine;

/* Has the row's model ready, and describes it and the device in the row. A model that failed to
 * load fails again at once. */
QuernStatus engine_load(Engine *engine, Row *row, QuernError *err);

/* Opens the row's draft model, which the caller closes. */
QuernStatus engine_load_draft(const Engine *engine, QuernModel **model, const Row *row,
                              QuernError *err);

/* Opens a tower beside the context, if there is one, and describes it and its device in the row.
 * It takes over `source`. The caller closes it before the context is replaced. */
QuernStatus engine_load_tower(const Engine *engine, Vision **vision, Source *source, Row *row,
                              QuernError *err);

QuernContextParams engine_context_params(const Row *row);

/* Replaces the context with an empty one, of the size that -c gave or else of `length`. */
QuernStatus engine_start(Engine *engine, const Row *row, int64_t length, int sequences,
                         QuernError *err);
void engine_stop(Engine *engine);

/* Appends `count` random tokens to each of the first `sequences`, in batches. */
QuernStatus engine_feed(Engine *engine, int sequences, int count, QuernError *err);

/* Appends one to that sequence alone. */
QuernStatus engine_step(Engine *engine, int32_t sequence, QuernError *err);

/* Sets cache_size for so many tokens, and peak_memory: the most that loading took or that the
 * context has since it started. */
void engine_note_memory(const Engine *engine, Row *row, int64_t tokens);

/* Measures the ceilings of the row's device and threads. */
QuernStatus engine_limits(const Engine *engine, const Row *row, DeviceLimits *limits,
                          QuernError *err);
QuernStatus engine_tower_limits(const Vision *vision, const Row *row, DeviceLimits *limits,
                                QuernError *err);
CostModel engine_cost_model(const Engine *engine, const Row *row, DeviceLimits limits);

void engine_free(Engine *engine);

int rows_per_pass(const Row *row);
