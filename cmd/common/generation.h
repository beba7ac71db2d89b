/* What the tools that continue a prompt share: their flags, the set-up, and the output. A tool
 * brings the loop that finds the next tokens, and takes the steps below in their order. */
#pragma once

#include "base/output.h"
#include "chat/chat.h"
#include "cli/json_out.h"
#include "common/flags.h"
#include "common/input.h"
#include "generate/stream.h"
#include "grammar/grammar.h"
#include "model/source/source.h"

/* The model, the prompt, the sampler and the engine. */
extern const Option generation_options[];
extern const Option sampling_options[]; /* that part of them */

typedef struct GenerationFlags {
    const char *prompt, *prompt_file, *prompt_ids, *logits_file;
    const char *grammar, *grammar_file, *schema, *schema_file;
    const char *system, *system_file, *template, *template_file, *template_variables;
    StringList stops;
    int32_t predict; /* or one of the two below */
    bool escape, ignore_eos, chat, no_chat, single_turn, no_model_sampling;
    QuernSamplerParams sampling;
    float presence_penalty, frequency_penalty;
} GenerationFlags;

enum { MAX_PROMPT_BYTES = 64 << 20 };
enum { PREDICT_TO_END = -1, PREDICT_TO_FULL = -2 };

extern GenerationFlags generation_flags;

/* Gives the sampling flags that were not given the model's own values. Refuses a setting of the
 * model's that quern lacks. */
QuernStatus take_sampling_defaults(const Source *source, QuernError *err);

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

    Lexicon *lexicon; /* these three are NULL without a constraint */
    Grammar *grammar;
    Matcher *matcher;

    Chat *chat;                   /* NULL without --chat */
    json_t *messages, *variables; /* for its template */
    ReplyStart reply_start;
    bool converses;   /* takes turns with a terminal */
    int32_t n_cached; /* of the prompt's tokens, those that the context holds already */

    int32_t *tokens; /* the prompt, then what has been generated */
    int32_t n_prompt, n_tokens;
    int32_t length;     /* of the context */
    int32_t max_tokens; /* where -n or the context ends the run */
    Ending ending;

    Bytes prompt, constraint;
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

/* How many of the flags above want standard input. */
int generation_stdin_readers(void);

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

/* Reads the prompt, decodes and finishes, and returns the exit status. */
typedef int GenerationTurn(Generation *g);

/* Takes one turn, or in a conversation one for each message. Returns the exit status. */
int generation_take_turns(Generation *g, GenerationTurn *turn);

void generation_close(Generation *g);

/* Appends a token that was sampled from these logits, and shows its text. */
QuernStatus generation_take(Generation *g, int32_t token, const float *logits, bool marked,
                            QuernError *err);

/* Samples the token that follows `tokens`, and takes it. */
QuernStatus generation_emit(Generation *g, const float *logits, QuernError *err);

/* New tokens per second, had they taken so long. */
double generation_rate(const Generation *g, double seconds);

/* The rest is for the files that share this header's name. */

/* Reads a whole text, and protects its file. Release it with free(). */
QuernStatus generation_read_file(Generation *g, ReadWhole *reader, const char *path, size_t limit,
                                 Bytes *text, QuernError *err);

/* Copies a flag's text, with -e applied. */
QuernStatus generation_copy_text(Bytes *copy, const char *text, QuernError *err);

/* Checks that the prompt fits, and makes room for the new tokens. */
QuernStatus generation_fit_prompt(Generation *g, QuernError *err);

/* The first reads the grammar or the schema, if there is one. The second needs the vocabulary. */
QuernStatus generation_read_constraint(Generation *g, QuernError *err);
QuernStatus generation_compile_constraint(Generation *g, QuernError *err);

/* The first reads the template and the system message. The second makes `prompt` the user's next
 * message, and `tokens` the whole conversation. */
QuernStatus generation_open_chat(Generation *g, QuernError *err);
QuernStatus generation_ask(Generation *g, QuernError *err);
