/* Quantizing a model with the help of a text: its weights are rounded so that its outputs stay
 * close to the original's, and its types can be chosen by what each costs. The results depend on
 * neither the threads nor interruptions. docs/calibration.md has the method. */
#pragma once

#include "base/output.h"
#include "study/calibrate/fit.h"
#include "study/chunks.h"

typedef struct Calibration Calibration;

typedef struct CalibrationParams {
    const QuernVocab *vocab;
    int n_chunks, length; /* at least two chunks, within qn_chunk_limits() */

    /* Some chunks may be taken from a text, evenly spread: all of them, or up to qn_text_chunks().
     * The model writes the others. */
    const Chunks *text;
    int n_text_chunks;
    uint64_t seed;

    /* If not 0, state is taken over that an earlier release made of so many chunks of the text. */
    int n_former_chunks;

    bool rescale_norms; /* as balance.h describes; otherwise only quantized tensors change */
    bool bf16_inputs;   /* as in QuernContextParams; state is taken over under either setting */
    int threads;        /* 0 for the default */

    /* Called from the caller's thread. Either may be NULL. */
    void (*progress)(void *arg, const char *stage, double done, double total);
    void (*report)(void *arg, const GgufTensor *tensor, const Outcome *outcome);
    void *arg;
} CalibrationParams;

typedef struct ChunkLimits {
    int32_t longest;       /* tokens in a chunk */
    int32_t former_tokens; /* the default of release 0.1.0, by which its state is found */
    int32_t usual_tokens;  /* the default */
    bool can_write;        /* a sample; an encoder cannot */
} ChunkLimits;

/* Fails if calibration is not built in, or if quern cannot run this model. */
QuernStatus qn_chunk_limits(const Source *source, ChunkLimits *limits, QuernError *err);

/* How many of the chunks a text gives for a share below 1. The last ones are always the model's. */
int qn_text_chunks(int n_chunks, double share);

/* The source, the vocabulary and the text have to outlast the calibration. The weights have to be
 * finite. */
QuernStatus qn_calibration_open(Calibration **calibration, const Source *source,
                                const CalibrationParams *params, QuernError *err);

/* `state` is the file that keeps finished work, or NULL for a temporary one. */

/* Refuses what would stop a run with these types midway: too little memory, or state that cannot be
 * used or would not fit its disk. It changes no file. *room takes up as much of that disk as the
 * state still will, so that the output can be tried beside it; close it even on failure. A NULL
 * `room` leaves the disk out. */
QuernStatus qn_calibration_check(const Calibration *calibration, const char *state,
                                 const WeightType *const *types, OutputFile **room,
                                 QuernError *err);

/* Takes over the work that `state` has for this model and text, and discards any other. The model
 * then writes its sample, unless that is among the work. All that needs tokens comes after this. */
QuernStatus qn_calibration_resume(Calibration *calibration, const char *state, QuernError *err);

/* Writes all the chunks as UTF-8, with control tokens spelled out. */
QuernStatus qn_calibration_save_text(const Calibration *calibration, OutputFile *file,
                                     QuernError *err);

/* Accepts NULL. */
void qn_calibration_close(Calibration *calibration, bool remove_state);

typedef struct Budget {
    size_t bytes;     /* for all tensors */
    size_t alignment; /* to which each one's size is rounded up */
} Budget;

static inline size_t padded_bytes(const GgufTensor *t, const WeightType *type, size_t alignment) {
    return ROUND_UP(type_bytes(type, tensor_rows(t) * t->dims[0]), alignment);
}

/* Of those that may be chosen for a tensor. */
const WeightType *qn_smallest_type(const GgufTensor *tensor);

/* The mean KL divergence that a set of types gives; for an encoder, the squared distance. */
typedef struct Forecast {
    double calibrated;      /* predicted, with feedback and llama.cpp's rounding of activations */
    double plain, measured; /* with the columns' importance alone: predicted, and on other text */
} Forecast;

typedef struct Choice {
    Forecast mixture, preset;
    const char *preset_name;  /* the best that fits; NULL if nothing was measured against one */
    bool keeps_preset;        /* with any spare bytes spent on wider types */
    const WeightType *recent; /* a type that was chosen although older engines lack it, or NULL */
} Choice;

/* `types` has an entry for each tensor. This fills in the NULL ones, for the least divergence
 * within the budget. */
QuernStatus qn_calibration_choose(Calibration *calibration, const WeightType **types, Budget budget,
                                  Choice *choice, QuernError *err);

/* The same at once, without measuring. Only the total size is near that of the real choice. It
 * refuses a measurement that would not fit in memory. */
QuernStatus qn_calibration_guess(const Calibration *calibration, const WeightType **types,
                                 Budget budget, QuernError *err);

/* Quantizes the tensors that get a new quantized type. */
QuernStatus qn_calibration_run(Calibration *calibration, const WeightType *const *types,
                               QuernError *err);

/* Whether such a run has anything to do for CalibrationParams.rescale_norms. */
bool qn_calibration_rescales(const Calibration *calibration, const WeightType *const *types);

/* Afterwards this serves as ExportParams.supply. */
bool qn_calibration_supply(void *calibration, size_t tensor, size_t offset, size_t size, void *out);
