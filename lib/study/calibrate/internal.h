/* What the parts of a calibration share. */
#pragma once

#include "study/calibrate/calibrate.h"
#include "study/calibrate/journal.h"

struct Calibration {
    const Source *source;
    const Gguf *model;
    CalibrationParams params;
    int32_t *tokens; /* of all chunks, from qn_calibration_resume() on */
    int n_chunks, length;
    OpRunner runner;
    Journal *journal;          /* NULL until qn_calibration_resume() */
    WeightOverride *overrides; /* by WeightId: those that are finished */
    const uint8_t **supplies;  /* the same by tensor */
};

/* The journal has a record for each tensor's bytes, keyed by the types of all tensors too, and one
 * for its costs. */
typedef enum RecordKind { RECORD_BYTES, RECORD_COSTS } RecordKind;

static inline uint64_t record_key(RecordKind kind, size_t tensor, uint32_t types_digest) {
    return (uint64_t)types_digest << 32 | (uint64_t)kind << 31 | tensor;
}

/* Where the model wrote some of the tokens, one more record has them all, as 32-bit ids. */
#define TOKENS_KEY record_key(RECORD_COSTS, INT32_MAX, 0)

static inline bool has_sample(const Calibration *c) {
    return c->params.n_text_chunks < c->n_chunks;
}

static inline size_t tokens_bytes(const Calibration *c) {
    return (size_t)c->n_chunks * c->length * sizeof(int32_t);
}

/* Fills c->tokens, once the journal is open. */
QuernStatus qn_find_tokens(Calibration *c, QuernError *err);

/* One of `n_taken` chunks that are evenly spread over a text. */
void qn_spread_chunk(const Chunks *text, int index, int n_taken, int32_t *tokens);

/* Refuses a sample that there is no memory to write. */
QuernStatus qn_check_sample_room(const Calibration *c, QuernError *err);

/* The number of the tensor that a weight of an op comes from. */
static inline size_t tensor_of(const Calibration *c, WeightId id) {
    return (const GgufTensor *)c->runner.graph->weights[id].origin - c->model->tensors;
}

/* Whether a run with these types quantizes this table or matrix. */
static inline bool is_fitted(const Calibration *c, const WeightType *const *types, WeightId id) {
    const size_t tensor = tensor_of(c, id);
    return types[tensor] != c->model->tensors[tensor].type &&
           suits_rows(types[tensor], c->runner.graph->weights[id].cols);
}

uint32_t qn_types_digest(const Calibration *c, const WeightType *const *types);

/* ChunkLimits.former_tokens. Saved state depends on this rule, so it has to stay. */
int32_t qn_former_tokens(const Graph *g);

/* The multiply-adds of the ops from `first` to before `end`, for one token. */
double qn_ops_work(const Graph *g, int first, int end);

void qn_calibration_progress(const Calibration *c, const char *stage, double done, double total);
