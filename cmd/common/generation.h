/* What the tools that continue a prompt share: their flags, the set-up, and the output. A tool
 * brings the loop that finds the next tokens, and takes the steps below in their order. */
#pragma once

#include "base/file.h"
#include "common/flags.h"
#include "common/json_out.h"
#include "model/source.h"
#include "text/stream.h"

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

typedef struct Bytes {
    char *bytes;
    size_t size;
} Bytes;

typedef struct Generation {
    EngineFlags engine;
    const char *path;
    Source *source; /* until the model takes it */
    QuernModel *model;
    QuernVocab *vocab; /* NULL if the prompt is ids and the model has no usable vocabulary */
    QuernContext *ctx;
    QuernSampler *sampler;

    int32_t *tokens; /* the prompt, then what has been generated */
    int32_t n_prompt, n_tokens;
    int32_t max_tokens; /* where -n or the context ends the run */
    Ending ending;

    Bytes prompt;
    FileId *inputs; /* that --logits may not replace */
    size_t n_inputs;
    Text *stops;
    TextStream stream;
    OutputFile *logits_file;
    double prompt_seconds, generation_seconds;
    bool color;    /* show marked tokens in colour */
    json_t *extra; /* an object that the tool may set, to add fields to --json */
} Generation;

/* Checks the flags and reads the prompt, but no weights. Returns an exit status. Whatever it is,
 * call generation_close() in the end. */
int generation_open(Generation *g);

/* Names more of the run's inputs: files, or all that belong to a model. */
QuernStatus generation_protect(Generation *g, const FileId *files, size_t n_files, QuernError *err);
QuernStatus generation_protect_model(Generation *g, const Source *source, QuernError *err);

/* Makes the model, the sampler and the context, whose parameters end up in `engine`. */
QuernStatus generation_load(Generation *g, QuernError *err);

/* Leaves the prompt's last logits in quern_logits(ctx, -1). */
QuernStatus generation_read_prompt(Generation *g, QuernError *err);

/* Calls generation_emit() or generation_take() until `ending` is set. */
typedef QuernStatus GenerationLoop(Generation *g, QuernError *err);

/* Times the loop, and writes the rest of the text. */
QuernStatus generation_decode(Generation *g, GenerationLoop *loop, QuernError *err);

/* Writes the JSON and the closing messages, and returns the exit status. */
int generation_finish(const Generation *g);

void generation_close(Generation *g);

/* Appends a token that was sampled from these logits, and shows its text. */
QuernStatus generation_take(Generation *g, int32_t token, const float *logits, bool marked,
                            QuernError *err);

/* Samples the token that follows `tokens`, and takes it. */
QuernStatus generation_emit(Generation *g, const float *logits, QuernError *err);

/* New tokens per second, had they taken so long. */
double generation_rate(const Generation *g, double seconds);
