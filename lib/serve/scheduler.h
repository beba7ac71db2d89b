/* Many threads' requests on one model. One engine thread owns the context and batches continuously;
 * the others submit jobs and read their events. The engine never waits for a reader.
 *
 * On the CPU a request's tokens depend on its own fields alone: not on the others, on what was
 * cached, or on speculation. Any thread may call these functions; a job serves one at a time.
 *
 * Every text has an owner, which is any number from 0 up. Nothing that was cached for one owner is
 * reused for another, shown to it, saved by it or erased by it. */
#pragma once

#include "generate/generation.h"
#include "generate/picture.h"
#include "run/embed.h"
#include "serve/budget.h"

typedef struct Scheduler Scheduler;
typedef struct Job Job;

enum { MAX_SLOTS = 256, MAX_PROBS = 100, MAX_STOPS = 64, MAX_STOP_BYTES = 1024 };

/* What the pointers name must outlast the scheduler. */
typedef struct SchedulerParams {
    /* `sequences` is the number of slots: requests that run at once, 4 by default. They share
     * `length`, and any one may use all of it. For an encoder, see EmbedParams. */
    QuernContextParams context;
    const QuernVocab *vocab; /* without one there is no text, and no token ends it */
    int max_waiting;         /* prompts or texts beyond what the slots take; 1024 by default */

    SpeculatorParams drafting; /* off while `most` is 0; `context` and `vocab` are filled in */

    /* If set, gives the parameters that a draft model's context has beside the target's. */
    QuernContextParams (*draft_context)(QuernContextParams target);

    /* For an encoder, as in EmbedParams. */
    Normalizing normalizing;
    bool truncate, literal;
} SchedulerParams;

/* The context that a scheduler makes for a decoder, for QuernModelParams.context. */
QuernContextParams qn_scheduler_context(const SchedulerParams *params);

/* Starts the engine, whose threads inherit the caller's signal mask. */
QuernStatus qn_scheduler_new(Scheduler **scheduler, QuernModel *model,
                             const SchedulerParams *params, QuernError *err);

/* Lets prompts have pictures. Call it before the first job. It takes over `tower`, and after a
 * failure the scheduler still serves text. The context's passes must be wide enough for a two-way
 * tile; see qn_allow_joins(). */
QuernStatus qn_scheduler_open_tower(Scheduler *scheduler, Source *tower, const VisionParams *params,
                                    QuernError *err);

/* The most that decoding a picture and encoding one of its tiles take, beside the tower's own. */
size_t qn_encoding_bytes(const Scheduler *scheduler, const Picture *picture);

/* Refuses new jobs from now on, and ends the others with FINISH_FAILED and QN_ERR_BUSY. It does not
 * wait for them. */
void qn_scheduler_abort(Scheduler *scheduler);

/* Every job must have been closed. Accepts NULL. */
void qn_scheduler_free(Scheduler *scheduler);

typedef struct SchedulerInfo {
    int slots;
    int32_t max_tokens; /* in a request, with its prompt; or in a text to embed */
    int32_t vocab_size;
    bool encoder;
    PoolingType pooling; /* an encoder's; POOLING_RANK gives scores */
    int width;           /* of an encoder's rows */

    /* NULL without a tower. */
    const Vision *vision;
    const PictureLayout *layout;
} SchedulerInfo;

const SchedulerInfo *qn_scheduler_info(const Scheduler *scheduler);

typedef struct SchedulerStats {
    int running, waiting; /* prompts or texts, now */
    int pages_used, pages;

    /* Since the start. */
    int64_t finished, cancelled, failed, refused; /* prompts or texts; refused: QN_ERR_BUSY */
    int64_t cached_tokens, prompt_tokens, predicted_tokens, drafted_tokens, accepted_tokens;
    int64_t prompt_passes, decode_passes, decode_turns; /* a turn is one request in one pass */
    int64_t evictions, preemptions;
    int64_t tiles;                          /* that were encoded */
    double prompt_seconds, predict_seconds; /* of the engine's time */
    double tile_seconds;                    /* the tower's part of the first */
} SchedulerStats;

SchedulerStats qn_scheduler_stats(Scheduler *scheduler);

/* Fails, with the cause, once a device has been lost. The scheduler has then aborted. */
QuernStatus qn_scheduler_health(Scheduler *scheduler, QuernError *err);

typedef struct SlotState {
    bool busy;
    int32_t owner;
    int32_t n_cached;              /* tokens that it holds */
    int32_t n_prompt, n_predicted; /* of the request in it */
} SlotState;

/* Fills in one for each slot. Of another owner's it says only whether it is busy. */
void qn_scheduler_slots(Scheduler *scheduler, int32_t owner, SlotState *slots);

/* Submitting. A job is taken whole or not at all, and all but grammars and pictures is copied.
 * Refusals:
 *
 *   QUERN_ERR_ARGUMENT     a bad field, or more than the queue or the budget could ever hold
 *   QUERN_ERR_FULL         a prompt or text is too long
 *   QUERN_ERR_UNSUPPORTED  the job is for the other kind of model
 *   QN_ERR_BUSY            the queue or the budget is full, or the scheduler is shutting down */

typedef struct CompletionRequest {
    Prompt prompt;
    Pictures pictures; /* that its spans name; they must outlast the job */

    /* An n_predict of 0 only warms the cache. The sampling's `vocab` is filled in, and empty stop
     * strings are ignored. The grammar must outlast the job. The engine's thread calls `spell`. */
    GenerationParams params;
    int32_t owner;

    /* 0 for none. A prefill that has taken longer ends with FINISH_TIME, keeping its cache, as soon
     * as a request that wants tokens is waiting behind it. */
    double max_prompt_seconds;

    /* Is charged for the copy, for a matcher, pixels and a tile's rows while they are in use, and
     * for results until they are read, if not NULL. It must outlast the job, and closing that
     * refunds nothing. */
    Account *account;

    int32_t slot; /* taken modulo the number of slots */
    bool pinned;  /* to `slot`, which it then waits for */
    bool cold;    /* reuse nothing from the cache */
    bool stream;  /* an event for each token, rather than one for all */
} CompletionRequest;

QuernStatus qn_submit_completions(Scheduler *scheduler, Job **job,
                                  const CompletionRequest *completions, size_t n_completions,
                                  QuernError *err);

/* Tokenizes on the calling thread. */
QuernStatus qn_submit_texts(Scheduler *scheduler, Job **job, const EmbedInput *texts,
                            size_t n_texts, QuernError *err);

/* Events */

typedef struct Timings {
    int32_t n_cached, n_prompt; /* of the prompt: reused, and computed */
    int32_t n_predicted;        /* with the token that ended the text */
    int32_t n_drafted, n_accepted;
    int32_t n_tiles; /* of its pictures, that were encoded for it */
    bool shifted;    /* the context filled, and tokens were dropped */
    double prompt_seconds, predict_seconds;
    double tile_seconds; /* the tower's part of the first */
} Timings;

/* What is new for one prompt or text; its events add up to its whole result. Pointers last until
 * the next call on the job. */
typedef struct Event {
    size_t index;    /* in the job */
    int32_t slot;    /* -1 if it has had none */
    Finish finish;   /* FINISH_EOS for a text that was embedded */
    Timings timings; /* so far */

    /* Without the stop string. It never ends inside a character that a later token completes, but a
     * model can write bytes that are not UTF-8. */
    Text text;
    const int32_t *tokens;
    int32_t n_tokens;

    /* If n_probs was asked for, 1 + n_probs for each token: itself, then the likeliest in order.
     * They are the model's own, before any sampling. */
    const TokenLogprob *logprobs;
    int32_t n_probs; /* no more than the vocabulary has */

    Text stop;               /* with FINISH_STOP, the string */
    const QuernError *error; /* with FINISH_FAILED */
    Embedded embedded;       /* for a text */
} Event;

typedef enum Waited {
    WAITED_EVENT,
    WAITED_TIMEOUT,
    WAITED_ALL, /* every prompt's or text's last event has been read */
} Waited;

/* Events of different prompts come in any order. */
Waited qn_job_wait(Job *job, double seconds, Event *event);

/* Cancels what is left of the job, and frees it. It waits for at most the tile and the passes that
 * are due. What was computed stays cached. Accepts NULL. */
void qn_job_close(Job *job);

/* A slot's cache. These wait while their owner has a request running in it, and restoring while
 * anyone has. Beside QN_ERR_BUSY and QUERN_ERR_IO they give
 * QUERN_ERR_ARGUMENT for a slot that does not exist, QUERN_ERR_FORMAT for a file that is damaged or
 * of another model, and QUERN_ERR_FULL if running requests leave no room for it. After a failure
 * the slot and the file are as they were. */

typedef struct SlotReport {
    int32_t n_tokens;
    size_t n_bytes; /* of the file */
    double seconds;
} SlotReport;

typedef struct SlotAction {
    int32_t slot, owner;
    const char *path; /* to save or restore */

    /* Asked now and then while the slot is busy, unless it is NULL. A failure calls the action off.
     */
    QuernStatus (*check)(void *arg, QuernError *err);
    void *arg;
} SlotAction;

QuernStatus qn_slot_save(Scheduler *scheduler, const SlotAction *action, SlotReport *report,
                         QuernError *err);
QuernStatus qn_slot_restore(Scheduler *scheduler, const SlotAction *action, SlotReport *report,
                            QuernError *err);
QuernStatus qn_slot_erase(Scheduler *scheduler, const SlotAction *action, SlotReport *report,
                          QuernError *err);
