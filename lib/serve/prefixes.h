/* Which tokens each sequence of a context holds, so that a prompt can start from any of them.
 *
 * The first sequences are the slots. The rest are spares, which hold what would otherwise be lost:
 * a slot's last text when another takes its place; or, with a model that cannot be cut back far,
 * copies made where prompts end and where they part. */
#pragma once

#include "generate/prompt.h"
#include "run/state_file.h"

/* All that the KV cache of a text depends on, or may be shared by. */
typedef struct CacheKey {
    Prompt prompt;
    int32_t owner;
    bool long_rope; /* the whole text takes LongRoPE's long factors */
} CacheKey;

/* The sequence holds a prefix of one of its two prompts: `live` while a task runs in it, and else
 * `kept`. */
typedef struct CachedPrefix {
    const Prompt *live; /* the task's, which grows */
    Prompt kept;        /* owned */
    int32_t owner;
    uint64_t used; /* the clock at its last use, for evicting the least recently used */
    int slot;      /* that a spare came from */
    bool busy;
    bool is_fork; /* a spare that was made where two prompts part */
} CachedPrefix;

typedef struct Prefixes {
    QuernContext *ctx;
    CachedPrefix *cached; /* by sequence */
    bool *seen;           /* by page */
    int n_slots, n_sequences;
    bool forgets; /* the model is windowed or recurrent, so a deep cut keeps nothing */
    uint64_t clock;
} Prefixes;

QuernStatus qn_prefixes_init(Prefixes *p, QuernContext *ctx, int n_slots, QuernError *err);
void qn_prefixes_free(Prefixes *p);

/* Texts of different owners or factors have nothing in common. All reuse goes through here. */
int32_t qn_common_length(CacheKey a, CacheKey b);

/* What a sequence holds. */
CacheKey qn_prefixes_held(const Prefixes *p, int seq);

typedef struct Match {
    int seq;        /* that can give the most; -1 if none has anything to give */
    int32_t length; /* that it can give */
    int32_t common; /* the most that any sequence has in common, even if it cannot be cut there */
} Match;

Match qn_prefixes_match(const Prefixes *p, CacheKey key, bool busy_only);

/* Counts the cache that this text would start from as just used. */
void qn_prefixes_refresh(Prefixes *p, CacheKey key);

/* The idle slot that has least to lose to this text; -1 if all are busy. */
int qn_prefixes_choose(const Prefixes *p, CacheKey key);

/* Makes a slot busy, holding the part of `live` that was matched. The slot borrows `live`, which is
 * the prompt of `key`, until it is released. */
void qn_prefixes_claim(Prefixes *p, int slot, CacheKey key, const Prompt *live, Match match);

/* Moves a busy slot on to a longer match. */
void qn_prefixes_adopt(Prefixes *p, int slot, Match match);

/* Copies a busy slot to a spare, if the model needs that and no spare does the job already. */
void qn_prefixes_keep(Prefixes *p, int slot, bool is_fork);

/* Makes a slot idle, and takes over `kept`, which starts with what the slot holds. */
void qn_prefixes_release(Prefixes *p, int slot, Prompt kept);

/* What is left of an owner's text in a slot: the slot, or else the latest spare that came from it.
 * -1 if there is nothing. The owner may not be running there, here or in the next two. */
int qn_prefixes_find(const Prefixes *p, int slot, int32_t owner);

/* Drops what an owner has in a slot, and in the spares that came from it. */
void qn_prefixes_erase(Prefixes *p, int slot, int32_t owner);

/* Lists a sequence, and the spares from which a start of its text can go on where it cannot itself.
 * Returns their number. */
int qn_prefixes_gather(const Prefixes *p, int slot, int seq, SavedSequence list[MAX_SAVED]);

/* Puts a file in an idle slot, and its checkpoints in as many spares as there are. The file must
 * fit in qn_prefixes_room(). Only memory can fail, and then nothing has changed. */
QuernStatus qn_prefixes_restore(Prefixes *p, int slot, int32_t owner, const StateFile *file,
                                int64_t *n_evictions, QuernError *err);

/* Cuts the end off the idle sequence that was used longest ago; false if all are empty. */
bool qn_prefixes_evict(Prefixes *p);

/* The pages that are free, or that evicting would free. */
int qn_prefixes_room(Prefixes *p);
