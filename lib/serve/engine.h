/* The inside of a scheduler, for the files of this folder.
 *
 * A job is a row of tasks. Its thread fills them in and hands them over through the inbox. From
 * then until qn_task_end() a task is the engine's, but for its Output, which the lock guards. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "base/buffer.h"
#include "base/output.h"
#include "generate/prompt_batch.h"
#include "run/state_file.h"
#include "serve/prefixes.h"
#include "serve/scheduler.h"

typedef enum TaskKind { TASK_PROMPT, TASK_TEXT, TASK_SAVE, TASK_RESTORE, TASK_ERASE } TaskKind;

/* A task that runs alone keeps the engine for at least this much work, counted in rows of a prompt.
 * A predicted token takes about as long as TOKEN_ROWS of those. */
enum { TURN_ROWS = 1024, TOKEN_ROWS = 8 };

typedef struct Output {
    Buffer tokens, logprobs, text;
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
    Task *next;      /* of those that wait in its job */
    uint64_t ticket; /* its job's, when it started; the lower, the older */
    TaskKind kind;

    /* Of a slot's action, only the slot and the owner are set. The prompt and the parameters have
     * moved to `gen`, and what those point to lies in `copies`. */
    CompletionRequest request;
    Generation gen;
    void *copies;
    bool long_rope; /* the sequence takes LongRoPE's long factors */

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

    int32_t readable;  /* how far it can read before a tile has to be encoded */
    int64_t last_tile; /* the number, among all that were encoded, of its latest */

    int64_t credit;  /* the work left in its turn; negative beyond that */
    int32_t n_read;  /* rows of prompt since it took its slot */
    int32_t reached; /* what its slot held when it was last preempted */

    size_t matcher_bytes, pixel_bytes, row_bytes; /* that its account was charged */
    Timings timings;
    double started; /* when it first took a slot; 0 until then */
    QuernError error;
    Output out;
};

struct Job {
    Scheduler *scheduler;
    atomic_bool cancelled;
    pthread_cond_t news;
    size_t n_tasks, n_live, n_unread;
    size_t cursor;                 /* the task to look at first */
    Buffer tokens, logprobs, text; /* of the latest event */
    LIST_ENTRY(Job) live;          /* while n_live is not 0 */

    /* The engine's own. */
    Job *next; /* in the inbox, or in the queue while it has tasks waiting */
    Task *waiting;
    uint64_t ticket; /* its place in the queue */
    uint64_t serial; /* its first ticket */
    int n_running;
    uint64_t crowded_until; /* it lost pages, and gets no more until n_ended reaches this */

    Task tasks[];
};

struct Scheduler {
    SchedulerParams params;
    SchedulerInfo info;
    QuernContext *ctx;  /* a decoder's */
    Embedder *embedder; /* an encoder's */
    pthread_t thread;
    bool has_thread;

    Vision *vision; /* or NULL */
    PictureLayout layout;

    pthread_mutex_t identity_lock;
    StateIdentity identity;
    uint32_t tower_identity;
    bool has_identity;

    pthread_mutex_t lock; /* guards these */
    pthread_cond_t wake;
    Job *inbox, **inbox_end;
    LIST_HEAD(, Job) live;
    size_t n_live;
    int64_t n_refused;
    bool has_cancels, aborting, closing;
    QuernError device_failure;
    SchedulerStats shown;
    SlotState shown_slots[MAX_SLOTS];

    /* The rest is the engine's own. */
    SchedulerStats stats;
    uint64_t n_tickets, n_ended;
    Job *queue;               /* by ticket */
    Task *running[MAX_SLOTS]; /* likewise */
    int n_running;
    Prefixes prefixes;
    Speculator *speculator;
    double row_seconds[2]; /* per row of recent prefill: without a long prompt, and with one */
    double owed_seconds;   /* that the others may run before a long prompt's next chunk */
    double owed_by_tower;  /* likewise before the next tile */
    TileEncoder *tiles;    /* NULL without a tower */

    /* Working space: the rows of a batch, and by how many each sequence is to grow. */
    PromptBatch batch;
    int32_t *growth;
    Turn turns[MAX_SLOTS];
    TokenLogprob logprobs[MAX_SLOTS][MAX_PROBS + 1]; /* by slot, of the token to be taken next */
    Task *members[MAX_SLOTS];                        /* of a pass */
    int n_members, n_embedded;
    Task *long_text; /* that is being embedded, a pass at a time; or NULL */
};

/* The bytes that one token takes in an Output: its logprobs, and all but its text. */

static inline size_t logprobs_bytes(const Task *task) {
    const int32_t n_probs = task->gen.params.n_probs;
    return n_probs ? (n_probs + 1) * sizeof(TokenLogprob) : 0;
}

static inline size_t unread_bytes(const Task *task) {
    return sizeof(int32_t) + sizeof(size_t) + logprobs_bytes(task);
}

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

/* Gives the newest token to the reader, with its logprobs and the text that is now safe. */
QuernStatus qn_task_show(Scheduler *s, Task *task, const TokenLogprob *logprobs);

/* For a task that is running or has left the queue. Its job may be freed at once. With
 * FINISH_FAILED, its `error` says why. */
void qn_task_end(Scheduler *s, Task *task, Finish finish);

/* After a pass that failed: aborts if that was the device, on which every later one would too. */
void qn_check_device(Scheduler *s, const QuernError *failure);

/* queue.c */

/* Puts a job in line by its ticket. */
void qn_queue_add(Scheduler *s, Job *job);

/* Takes a job's next task, and sends the job to the back of the line. */
Task *qn_queue_take(Scheduler *s, Job *job);

/* Moves tasks from the queue into slots. */
void qn_admit(Scheduler *s);

/* Sends a running task back to the queue, for lack of pages. */
void qn_preempt(Scheduler *s);

/* Likewise with each text that has grown into LongRoPE's long factors. It is then read as a prompt
 * is: in pieces, between the passes of others, and from any cache that has those factors. */
void qn_switch_factors(Scheduler *s);

/* Shifts a task whose text fills the context, and sends it to the back of the line: an endless text
 * so gives way each time that it has had all the pages. What is left is read as a prompt is. */
void qn_shift_text(Scheduler *s, Task *task);

static inline bool is_crowded(const Scheduler *s, const Job *job) {
    return s->n_ended < job->crowded_until;
}

/* admit.c */

/* Whether a task that waits has room in the cache. */
bool qn_fits(Scheduler *s, const Task *task);

/* Charges a task's account for what its matcher has grown by. */
QuernStatus qn_charge_matcher(Task *task);

/* Starts a task in an idle slot. */
QuernStatus qn_seat(Scheduler *s, Task *task, int slot);

/* Frees the slot of a task that is preempted, and will go on later. */
void qn_unseat(Scheduler *s, Task *task);

/* Frees the slot of a task that has ended. The slot takes over its sequence. */
void qn_vacate(Scheduler *s, Task *task);

/* Starts each task that waits for a leader that has got far enough, or has gone. */
void qn_catch_up(Scheduler *s);

/* Evicts until each running task can grow by its n_rows; false if that is not enough. */
bool qn_make_room(Scheduler *s);

static inline CacheKey cache_key(const Task *task) {
    return (CacheKey){task->gen.sequence, task->request.owner, task->long_rope};
}

/* The part of a task's sequence that it could take from the cache. If it is to predict, its last
 * token has to be run, for the logits. */
static inline CacheKey reusable(const Task *task) {
    CacheKey key = cache_key(task);
    if (!task->gen.finish) key.prompt = qn_prompt_prefix(key.prompt, key.prompt.length - 1);
    return key;
}

/* The tokens that a running task's slot holds. */
static inline int32_t cached_length(const Scheduler *s, const Task *task) {
    return quern_sequence_length(s->ctx, task->slot);
}

static inline bool is_prefilling(const Task *task) {
    return !task->decoding && !task->leader;
}

/* tiles.c */

/* Encodes at most one tile, and sets `readable` for each task that is not decoding. */
void qn_encode_tile(Scheduler *s);

static inline bool awaits_tile(const Scheduler *s, const Task *task) {
    return is_prefilling(task) && task->readable < task->gen.sequence.length &&
           task->readable == cached_length(s, task);
}

/* The next rows of a running task's prompt. */
PromptPiece qn_next_piece(const Scheduler *s, const Task *task, int32_t n_rows);

/* For a running task that has read its prompt, or is giving up its slot. */
void qn_release_tiles(Scheduler *s, Task *task);

/* Refuses pictures that no pass could take. Any thread may call it. */
QuernStatus qn_check_spans(const Scheduler *s, Prompt prompt, QuernError *err);

void qn_close_tower(Scheduler *s);

/* passes.c: each runs one pass, if it has anything to do. */
void qn_read_prompts(Scheduler *s);
void qn_decode_round(Scheduler *s);

/* texts.c */
QuernStatus qn_texts_init(Scheduler *s, QuernModel *model, QuernError *err);
void qn_embed_texts(Scheduler *s);

/* slots.c: saves, restores or erases an idle slot. */
QuernStatus qn_slot_act(Scheduler *s, Task *task);
