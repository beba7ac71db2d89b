/* What the routes share. None of it changes once requests are let in. */
#pragma once

#include <time.h>

#include "body.h"
#include "chat/chat.h"
#include "cli/json_out.h"
#include "grammar/grammar.h"
#include "http.h"
#include "serve/scheduler.h"

enum {
    MAX_CHOICES = 256,     /* prompts in a request, times n */
    MAX_TEXTS = 2048,      /* to embed or rank */
    MAX_ITEMS = 1 << 20,   /* tokens, or their probabilities, in a reply that is not streamed */
    MAX_NUMBERS = 1 << 24, /* in a reply's vectors */
};

typedef enum Thinking { THINKING_AUTO, THINKING_ON, THINKING_OFF } Thinking;

typedef struct ServerFlags {
    HttpParams http;
    Access access;
    const char *key_file, *alias, *slot_folder, *media_folder;
    int32_t max_body_mib, max_memory_mib, drain_seconds, ping_seconds;
    SchedulerParams scheduler;
    int32_t slots, pooling;
    bool embeddings, reranking, suffix_first, cold, hides_slots;

    const char *template, *template_file;
    json_t *template_variables;
    int32_t thinking, reasoning_format;
    bool no_prefill;

    int32_t predict;
    bool ignore_eos;
} ServerFlags;

extern ServerFlags flags;
extern const Option server_options[];

/* The first leaves reasoning in the content; the others all part it from there. */
extern const char *const reasoning_formats[];

typedef struct Server {
    const char *path, *name; /* the model's; the second is what replies call it */
    time_t started;
    QuernModel *model, *draft;
    QuernVocab *vocab;
    Scheduler *scheduler;
    SchedulerInfo info;
    int32_t batch;
    Embedding embedding;
    bool unit_vectors, lowercases; /* an encoder's */

    /* For a decoder. Without a usable template, `chat` is NULL and `no_chat` says why. */
    Lexicon *lexicon;
    Chat *chat;
    QuernError no_chat;

    /* The scheduler takes the tower over. Without one that runs, `info.layout` is NULL. */
    Source *tower;
    QuernError no_pictures;
} Server;

extern Server server;

static inline double ratio(double a, double b) {
    return b > 0 ? a / b : 0;
}

/* load.c. The first reads no weights, and comes first. `draft` may be NULL. Unload even after a
 * failure. */
QuernStatus server_find_tower(const char *path, QuernError *err);
QuernStatus server_load(const char *path, const char *draft, QuernError *err);
void server_unload(void);

/* defaults.c, for -r, --grammar and its kin. The second needs the lexicon. */
QuernStatus defaults_read(QuernError *err);
QuernStatus defaults_check(QuernError *err);
void defaults_free(void);

/* presets.c: applies a flag such as --fim-qwen-3b-default, and returns an exit status. */
extern const Option preset_options[];
int apply_preset(void);

extern const Endpoint server_routes[];

Handler post_completion, post_infill;                                            /* native.c */
Handler post_openai_completion;                                                  /* openai.c */
Handler post_chat, post_apply_template, post_input_tokens;                       /* chat.c */
Handler post_embedding, post_openai_embedding, post_rerank;                      /* embed.c */
Handler post_tokenize, post_detokenize;                                          /* tokens.c */
Handler get_health, get_models, get_model, get_props, get_adapters, get_metrics; /* status.c */
Handler get_slots, post_slot;                                                    /* slots.c */

/* jobs.c */

/* Refuses a route that is for the other kind of model. */
QuernStatus need_decoder(Request *r, QuernError *err);

/* Passes on a status from the scheduler, with the HTTP code that it calls for. */
QuernStatus scheduled(Request *r, QuernStatus status);

/* qn_job_wait(), failing if the job does or the client leaves. */
QuernStatus await_event(Request *r, Job *job, double seconds, Event *event, Waited *waited,
                        QuernError *err);

/* tokens.c */

/* Whether a value is several prompts, rather than a string or one list of ids and strings. */
bool is_prompt_list(const json_t *value);

typedef struct IdField {
    const char *name;
    unsigned token_flags; /* only a string that starts the field gets QUERN_ADD_SPECIAL */
    size_t limit;
    size_t least; /* of its tokens, after QUERN_ERR_FULL */
} IdField;

/* Fails with QUERN_ERR_FULL if a large text is sure to take `n_before` tokens past the limit. */
QuernStatus check_text_length(IdField *field, Text text, size_t n_before, QuernError *err);

/* Appends the ids of one prompt. A large text that is sure to pass the limit is refused before it
 * is tokenized; the exact count is the caller's to check. */
QuernStatus read_ids(Buffer *ids, const json_t *prompt, IdField *field, QuernError *err);

/* Fails unless the value is an id that the model has. */
QuernStatus read_id(int32_t *id, const json_t *value, const char *name, QuernError *err);

/* With control tokens spelled out. */
json_t *detokenized(const int32_t *ids, size_t n_ids);
json_t *id_list(const int32_t *ids, size_t n_ids);
json_t *byte_list(Text text);
Text token_piece(int32_t id);
