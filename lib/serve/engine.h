/* The inside of a scheduler, for the files of this folder.
 *
 * A job is a row of tasks. Its thread fills them in and hands them over through the inbox. From
 * then until qn_task_end() a task is the engine's, but for its Output, which the lock guards. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/output.h"
#include "run/state_file.h"
#include "serve/prefixes.h"
#include "serve/scheduler.h"
#include "text/buffer.h"
#include "text/stream.h"

typedef enum TaskKind { TASK_PROMPT, TASK_TEXT, TASK_SAVE, TASK_RESTORE, TASK_ERASE } TaskKind;

typedef struct Output {
    Buffer tokens, odds, text;
    Buffer text_ends; /* of size_t: how much text there was after each token */
    Embedded embedded;
    Timings timings;
    Finish finish;
    Text stop;
    int32_t slot;

    size_t n_read, text_read;
    bool all_read;
} Output;

typedef struct Task Task;
struct Task {
    Job *job;
    Task *next;      /* in the inbox or the queue */
    uint64_t ticket; /* counts tasks as they come */
    TaskKind kind;
    Prompt prompt; /* what it points to is in `copies`, but for the ids */
    void *copies;

    Tokens text; /* the prompt, then what was predicted */
    int32_t max_tokens;
    EmbedTokens to_embed;
    float *values; /* that it was embedded as */
    OutputFile *to_save;
    const StateFile *to_restore;
    SlotReport report;

    int slot;      /* -1 while it waits */
    bool decoding; /* its slot holds all of the text but the last token */
    bool drafting; /* the speculator knows the text */
    Task *leader;  /* an earlier task that is about to compute the first n_shared tokens */
    int32_t n_shared;
    int32_t fork;             /* where it parts from a text that could not be cut there; or 0 */
    int32_t n_rows, last_row; /* of the pass */
    bool halts;               /* the pass ends at a fork, or at the end of the prompt */

    QuernSampler *sampler;
    TextStream stream;
    Timings timings;
    double started, first_token; /* 0 until then */
    QuernError error;
    Output out;
};

struct Job {
    Scheduler *scheduler;
    atomic_bool cancelled;
    pthread_cond_t news;
    size_t n_tasks, n_live, n_unread;
    size_t cursor;             /* the task to look at first */
    Buffer tokens, odds, text; /* of the latest event */
    Task tasks[];
};

struct Scheduler {
    SchedulerParams params;
    SchedulerInfo info;
    QuernContext *ctx;  /* a decoder's */
    Embedder *embedder; /* an encoder's */
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t identity_lock;
    StateIdentity identity;
    bool has_identity;

    pthread_mutex_t lock; /* guards these */
    pthread_cond_t wake;
    Task *inbox, **inbox_end;
    size_t n_live;
    int64_t n_refused;
    bool has_cancels, aborting, closing;
    SchedulerStats shown;
    SlotState shown_slots[MAX_SLOTS];

    /* The rest is the engine's own. */
    SchedulerStats stats;
    uint64_t n_tickets;
    Task *queue;              /* by ticket */
    Task *running[MAX_SLOTS]; /* likewise */
    int n_running;
    bool crowded; /* a task was pre-empted, and none has ended since */
    Prefixes prefixes;
    Speculator *speculator;
    double row_seconds; /* in recent prompts */

    /* Working space. */
    int32_t *tokens, *sequences, *growth;
    bool *wanted;
    Turn turns[MAX_SLOTS];
    Task *members[MAX_SLOTS]; /* of a pass */
    int n_members, n_embedded;
};

/* job.c */

/* Makes blank tasks, unless the queue has no room for them. */
QuernStatus qn_job_new(Scheduler *s, Job **job, TaskKind kind, size_t n_tasks, QuernError *err);

/* Hands the job to the engine, unless `status` is a failure. If either fails, it frees the job. */
QuernStatus qn_job_start(Job **job, QuernStatus status, QuernError *err);

/* Says which of the job's inputs a failure is about. */
void qn_name_input(const Job *job, size_t index, QuernError *err);

/* scheduler.c */

/* Brings what other threads see of the counters and slots up to date. */
void qn_show_stats(Scheduler *s);

/* Gives the newest token to the reader, with its odds and the text that is now safe. */
QuernStatus qn_task_show(Scheduler *s, Task *task, const TokenOdds *odds);

/* For a task that is running or has left the queue. Its job may be freed at once. With
 * FINISH_FAILED, its `error` says why. */
void qn_task_end(Scheduler *s, Task *task, Finish finish);

/* admit.c */

/* Moves tasks from the queue into slots. */
void qn_admit(Scheduler *s);

/* Frees a task's slot, which keeps its text. */
void qn_vacate(Scheduler *s, Task *task);

/* Starts each task that waits for a leader that has got far enough, or has gone. */
void qn_catch_up(Scheduler *s);

/* Evicts until each running task can grow by its n_rows; false if that is not enough. */
bool qn_make_room(Scheduler *s);

/* Sends the youngest running task back to the queue. */
void qn_preempt(Scheduler *s);

/* The start of a task's text that it could take from the cache: logits need a row to be run. */
static inline Tokens reusable(const Task *task) {
    return (Tokens){task->text.ids, task->text.count - (task->text.count < task->max_tokens)};
}

/* passes.c: each runs one pass, if it has anything to do. */
void qn_read_prompts(Scheduler *s);
void qn_decode_round(Scheduler *s);

/* texts.c */
QuernStatus qn_texts_init(Scheduler *s, QuernModel *model, QuernError *err);
void qn_embed_texts(Scheduler *s);

/* slots.c: saves, restores or erases an idle slot. */
QuernStatus qn_slot_act(Scheduler *s, Task *task);
