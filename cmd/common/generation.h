/* What the tools that continue a prompt share: their flags, the set-up, and the output. A tool
 * brings only the loop that finds the next tokens. */
#pragma once

#include "base/file.h"
#include "common/flags.h"
#include "common/json_out.h"
#include "common/stream.h"

/* The model, the prompt, the sampler and the engine. */
extern const Option generation_options[];

typedef struct GenerationFlags {
    const char *prompt, *prompt_file, *prompt_ids, *logits_file;
    StringList stops;
    int32_t predict; /* or one of the two below */
    bool escape, ignore_eos;
    QuernSamplerParams sampling;
} GenerationFlags;

enum { PREDICT_TO_END = -1, PREDICT_TO_FULL = -2 };

extern GenerationFlags generation_flags;

typedef enum Ending { NOT_ENDED, ENDED_BY_MODEL, ENDED_BY_STOP, ENDED_BY_LIMIT, ENDED_FULL } Ending;

typedef struct Generation {
    EngineFlags engine;
    QuernModel *model;
    QuernVocab *vocab; /* NULL if the prompt is ids and the model has no usable vocabulary */
    QuernContext *ctx;
    QuernSampler *sampler;

    int32_t *tokens; /* the prompt, then what has been generated */
    int32_t n_prompt, n_tokens;
    int32_t max_tokens; /* where -n or the context ends the run */
    Ending ending;

    Bytes prompt;
    FileId prompt_id;
    Bytes *stops;
    TextStream stream;
    OutputFile *logits_file;
    double prompt_seconds, generation_seconds;
    json_t *extra; /* an object that the loop may set, to add fields to --json */
} Generation;

/* Starts with the prompt evaluated and its last logits in quern_logits(ctx, -1), and calls
 * generation_emit() until `ending` is set. */
typedef QuernStatus GenerationLoop(Generation *g, QuernError *err);

/* Does a whole run as the flags ask, and returns the exit status. */
int generation_main(GenerationLoop *loop);

/* Samples the token that follows `tokens`, appends it and shows its text. */
QuernStatus generation_emit(Generation *g, const float *logits, QuernError *err);

/* generation_setup.c, for generation_main() */

/* Returns an exit status. Whatever it is, call generation_close() after. */
int generation_open(Generation *g);
void generation_close(Generation *g);
