/* What the tools that continue a prompt share: their flags, the set-up, and the output. A tool
 * brings the loop that finds the next tokens, and takes the steps below in their order. The tokens,
 * the text and the finish reason are the library's Generation. */
#pragma once

#include "base/output.h"
#include "chat/chat.h"
#include "cli/json_out.h"
#include "common/flags.h"
#include "common/input.h"
#include "common/sampling.h"
#include "generate/generation.h"
#include "generate/prompt_batch.h"
#include "model/source/source.h"
#include "run/state_file.h"

/* The model, the prompt, the sampler and the engine. */
extern const Option generation_options[];

/* Parts of them, and their sections of the man page. */
extern const Option chat_options[];
extern const char chat_manual[];

/* The server has these too: --context-shift and --keep, and --grammar and its kin. */
extern const Option shift_options[], constraint_options[];

/* Checks those flags, and returns an exit status. */
int check_shift_and_constraint(bool ignore_eos);

typedef struct GenerationFlags {
    const char *prompt, *prompt_file, *prompt_ids, *logits_file;
    const char *prompts_file; /* quern-generate's: the prompts are read later, a line at a time */
    const char *grammar, *grammar_file, *schema, *schema_file;
    const char *system, *system_file, *template, *template_file, *template_variables;
    StringList stops, images;
    int32_t predict; /* or one of the two below */
    bool escape, ignore_eos, chat, no_chat, single_turn;

    const char *cache_file;
    int32_t keep;
    bool shift, cache_all, cache_read_only;
    bool binary_prompt, display_prompt, verbose_prompt, special, timings;
} GenerationFlags;

enum { MAX_PROMPT_BYTES = 64 << 20 };
enum { PREDICT_TO_END = -1, PREDICT_TO_FULL = -2 };

extern GenerationFlags generation_flags;

typedef struct Bytes {
    char *bytes;
    size_t size;
} Bytes;

typedef struct PromptCache {
    StateIdentity identity;
    uint32_t tower; /* its identity, once has_tower is set */
    bool has_tower;
    int32_t n_common; /* tokens at the start of both the file's text and the prompt */
    bool exists, was_read;
    bool gave_prompt; /* the prompt was empty, and is the file's text */
    bool has_prompt;  /* the file needs no update for the prompt's sake */
    bool will_save;
} PromptCache;

/* Pictures that own their files' bytes and names. A zeroed list is empty. */
typedef struct PictureList {
    Buffer each;
} PictureList;

/* It is all zero until there is a picture. */
typedef struct LazyTower {
    Source *source; /* until `vision` takes it */
    VisionInfo info;
    PictureLayout layout;
    Vision *vision; /* these two come when the picture is to be read */
    TileEncoder *tiles;
} LazyTower;

typedef struct Generator {
    EngineFlags engine;
    const char *path;
    Source *source; /* until the model takes it */
    QuernModel *model;
    QuernVocab *vocab; /* NULL if the prompt is ids and the model has no usable vocabulary */
    QuernContext *ctx;

    Lexicon *lexicon; /* these two are NULL without a constraint */
    Grammar *grammar;

    Chat *chat;                   /* NULL without --chat */
    json_t *messages, *variables; /* for its template */
    ReplyStart reply_start;
    struct Conversation *conversation;
    bool converses;   /* takes turns with the user */
    bool interrupted; /* Ctrl-C ended this turn */
    int32_t n_cached; /* of the prompt's tokens, those that the context holds already */

    Prompt prompt;       /* owned; in a conversation, all of it so far */
    Generation gen;      /* that continues it; zeroed until the first message of a conversation */
    int32_t length;      /* the most tokens that the context may hold */
    bool default_length; /* -c did not set it */
    ContextShift shift;
    PromptCache cache;

    PictureList pictures; /* the prompt's, and then any that wait for the next message */
    LazyTower tower;
    int64_t n_encoded; /* tiles, for this turn's prompt */
    PromptBatch batch;

    Bytes prompt_text, constraint;
    FileId *inputs; /* that --logits may not replace */
    size_t n_inputs;
    Text *stops;
    size_t n_stops;
    OutputFile *logits_file;
    double prompt_seconds, generation_seconds;
    json_t *extra; /* an object that the tool may set, to add fields to --json */
} Generator;

/* Checks the flags and reads the prompt, but no weights. Returns an exit status. Whatever it is,
 * call generator_close() in the end. */
int generator_open(Generator *g);

/* How many of the flags above want standard input. */
int generation_stdin_readers(void);

/* Names more of the run's inputs: files, or all that belong to a model. */
QuernStatus generator_protect(Generator *g, const FileId *files, size_t n_files, QuernError *err);
QuernStatus generator_protect_model(Generator *g, const Source *source, QuernError *err);

/* Makes the model, the generation and the context, whose parameters end up in `engine`. */
QuernStatus generator_load(Generator *g, QuernError *err);

/* Shortens a context of the default length, if a draft model's would not fit beside it. */
QuernStatus generator_leave_room(Generator *g, const QuernModel *draft, QuernError *err);

/* Leaves the prompt's last logits in quern_logits(ctx, -1). */
QuernStatus generator_read_prompt(Generator *g, QuernError *err);

/* Runs the token that was taken last, after a shift if the context is full. */
QuernStatus generator_step(Generator *g, QuernError *err);

/* Shifts a full generation. The context then holds all of its text but the last token. */
QuernStatus generator_shift(Generator *g, QuernError *err);

/* Calls generator_emit(), or generator_show() after each token that it takes, until `gen.finish`
 * is set. */
typedef QuernStatus GeneratorLoop(Generator *g, QuernError *err);

/* Times the loop, and writes the rest of the text. */
QuernStatus generator_decode(Generator *g, GeneratorLoop *loop, QuernError *err);

/* Writes the JSON and the closing messages, and returns the exit status. */
int generator_finish(const Generator *g);

/* Reads the prompt, decodes and finishes, and returns the exit status. */
typedef int GeneratorTurn(Generator *g);

/* Takes one turn, or in a conversation one for each message. Returns the exit status. */
int generator_take_turns(Generator *g, GeneratorTurn *turn);

void generator_close(Generator *g);

/* Writes what the token that was just taken adds to the output. */
QuernStatus generator_show(Generator *g, bool marked, QuernError *err);

/* Samples the next token, takes it and shows it. */
QuernStatus generator_emit(Generator *g, const float *logits, QuernError *err);

/* New tokens per second, had they taken so long. */
double generator_rate(const Generator *g, double seconds);

/* What the flags ask of each generation. */
GenerationParams generator_params(const Generator *g);

/* What --json says of a finished generation, or NULL if memory ran out. */
json_t *generation_result(const Generation *gen, double prompt_ts, double gen_ts);

/* What it adds for a prompt with pictures. */
void add_tile_counts(json_t **result, int32_t n_tiles, int64_t n_encoded);

/* Fails if a finished generation, not yet stopped, gave less than was asked of it. */
QuernStatus generation_check_ending(const Generation *gen, bool has_schema, QuernError *err);

/* The rest is for the files that share this header's name. */

/* Reads a whole text, and protects its file. Release it with free(). */
QuernStatus generator_read_file(Generator *g, ReadWhole *reader, const char *path, size_t limit,
                                Bytes *text, QuernError *err);

/* Copies a flag's text, with -e applied. */
QuernStatus generation_copy_text(Bytes *copy, const char *text, QuernError *err);

/* Checks that the prompt fits, and starts a new generation from it. */
QuernStatus generator_restart(Generator *g, QuernError *err);

/* Runs the generation's next tokens, up to `end` at most, and encodes a tile if they need that. */
QuernStatus generator_read_piece(Generator *g, int32_t end, bool wants_all, QuernError *err);

/* Runs the generation's tokens that the context lacks, up to `end`. */
QuernStatus generator_read_up_to(Generator *g, int32_t end, QuernError *err);

/* With --context-shift, these take from the middle of a conversation's `prompt` what does not fit.
 * The first spares the latest message, which starts at `message`. The second finds that place in a
 * prompt that the template laid out. */
QuernStatus generator_make_room(Generator *g, int32_t message, QuernError *err);
QuernStatus generator_shorten_conversation(Generator *g, QuernError *err);

/* Without --prompt-cache these do nothing. The first checks what the file is, once the prompt has
 * been read. The second checks that it can be written and is none of the inputs. The third sets
 * n_cached, before a prompt is run. */
QuernStatus prompt_cache_open(Generator *g, QuernError *err);
QuernStatus prompt_cache_claim(Generator *g, QuernError *err);
QuernStatus prompt_cache_load(Generator *g, QuernError *err);

/* Where to stop for the next checkpoint, after `done` of the prompt's tokens; at most its end. */
int32_t prompt_cache_next_halt(const Generator *g, int32_t done);
void prompt_cache_checkpoint(Generator *g);

/* Cuts the checkpoints, when the text has been cut to this length. */
void prompt_cache_cut(Generator *g, int32_t length);

/* For after the prompt, and after the new tokens. Each writes the file only if the flags ask. */
QuernStatus prompt_cache_save_prompt(Generator *g, QuernError *err);
QuernStatus prompt_cache_save_text(Generator *g, QuernError *err);

Pictures pictures_in(const PictureList *list);

/* Drops all but the first so many. With 0 the list holds no memory. */
void pictures_keep(PictureList *list, size_t count);

/* The first reads the files of --image. The second reads and checks one file, "-" for standard
 * input, and the tower's settings if it is the first. */
QuernStatus generator_read_pictures(Generator *g, QuernError *err);
QuernStatus generator_add_picture(Generator *g, PictureList *list, const char *path,
                                  QuernError *err);

/* A user's message of so many pictures and then a text, which it takes over; NULL on failure. */
json_t *message_with_pictures(json_t *text, size_t n_pictures);

/* Between loading the model and making its context, leaves room for a tower that is known by then,
 * and widens the passes for two-way tiles. */
void generator_allow_pictures(Generator *g);

/* The first does nothing if there has been no picture, or if it has been done. The second must come
 * before the context is freed. */
QuernStatus generator_load_tower(Generator *g, QuernError *err);
void generator_unload_tower(Generator *g);

/* Parses the text of -j or -jf, which messages call `name`. */
QuernStatus generation_parse_schema(json_t **schema, Bytes text, const char *name, QuernError *err);

/* The first reads the grammar or the schema, if there is one. The second needs the vocabulary. */
QuernStatus generator_read_constraint(Generator *g, QuernError *err);
QuernStatus generator_compile_constraint(Generator *g, QuernError *err);

/* Checks the flags of chat, and sets `converses`. Returns an exit status. */
int generator_check_chat(Generator *g);

/* If Ctrl-C was pressed in this turn of a conversation, ends the generation and returns true. */
bool generator_check_interrupt(Generator *g);

/* How many of the prompt's tokens to run next, at most `limit`. */
int32_t generator_batch_size(const Generator *g, int32_t limit);

void generator_close_chat(Generator *g);

/* The first reads the template and the system message, if this is a chat. The second makes
 * `prompt_text` and the pictures that wait the user's next message, and `prompt` the whole
 * conversation. */
QuernStatus generator_open_chat(Generator *g, QuernError *err);
QuernStatus generator_ask(Generator *g, QuernError *err);
