#include "batcher.h"

#include <assert.h>
#include <stdlib.h>

#include "base/clock.h"
#include "run/context.h"

/* Fewer tokens than this cost less to compute again than to wait a batch for. */
enum { WORTH_WAITING = 16, NO_SEQUENCE = -1 };

typedef struct BatchSlot {
    Request *request;
    int32_t seq; /* NO_SEQUENCE until it starts */

    /* Recurrent and windowed models cannot cut a copy back to where two prompts part, so a prefill
     * stops at such a length, and leaves a copy there. `fork` is where it parted from an earlier
     * text, and `pause` the nearest place at which to stop in this batch. */
    int32_t fork, pause;
    int32_t n_rows, last_row; /* in this batch */
} BatchSlot;

typedef struct Sequence {
    const Request *request; /* that runs in it, or NULL */
    Prompt kept;            /* otherwise, its tokens; owned */
    uint64_t last_used;
} Sequence;

struct Batcher {
    QuernContext *ctx;
    int32_t n_parallel, n_sequences, batch_size;
    BatchSlot *slots; /* the oldest first */
    int32_t n_slots;
    int32_t n_allowed; /* only so many of them run; fewer than n_parallel once the cache filled */
    Sequence *sequences;
    uint64_t clock;

    PromptBatch batch;
    int32_t *growth; /* by sequence */
};

QuernStatus batcher_new(Batcher **batcher, QuernContext *ctx, int32_t n_parallel,
                        int32_t batch_size, QuernError *err) {
    Batcher *b = *batcher = malloc(sizeof(*b));
    if (!b) return FAIL_MEMORY(err);
    batch_size = MIN(batch_size, qn_context_capacity(ctx)->tokens);
    const int32_t n_sequences = n_parallel + KEPT_SEQUENCES;
    *b = (Batcher){
        .ctx = ctx,
        .n_parallel = n_parallel,
        .n_sequences = n_sequences,
        .batch_size = batch_size,
        .slots = calloc(n_parallel, sizeof(BatchSlot)),
        .n_allowed = n_parallel,
        .sequences = calloc(n_sequences, sizeof(Sequence)),
        .batch = {.ctx = ctx},
        .growth = calloc(n_sequences, sizeof(int32_t)),
    };
    return b->slots && b->sequences && b->growth ? QUERN_OK : FAIL_MEMORY(err);
}

void batcher_free(Batcher *b) {
    if (!b) return;
    for (int32_t seq = 0; b->sequences && seq < b->n_sequences; seq++)
        qn_prompt_free(&b->sequences[seq].kept);
    free(b->slots);
    free(b->sequences);
    qn_batch_free(&b->batch);
    free(b->growth);
    free(b);
}

int32_t batcher_count(const Batcher *b) {
    return b->n_slots;
}

void batcher_add(Batcher *b, Request *request) {
    assert(b->n_slots < b->n_parallel && !request_is_over(request));
    b->slots[b->n_slots++] = (BatchSlot){.request = request, .seq = NO_SEQUENCE};
}

static int32_t n_running(const Batcher *b) {
    return MIN(b->n_slots, b->n_allowed);
}

static Prompt text_of_slot(const BatchSlot *slot) {
    return slot->request->gen.sequence;
}

/* How many of its tokens are in the cache. */
static int32_t n_held(const Batcher *b, const BatchSlot *slot) {
    return slot->seq == NO_SEQUENCE ? 0 : quern_sequence_length(b->ctx, slot->seq);
}

/* Sequences */

static void drop(Batcher *b, int32_t seq) {
    quern_sequence_drop(b->ctx, seq);
    qn_tiles_leave(b->batch.tiles, seq);
    qn_prompt_free(&b->sequences[seq].kept);
    b->sequences[seq] = (Sequence){0};
}

/* Of the sequences that no request runs in, the one that was used longest ago. */
static int32_t stalest(const Batcher *b, bool with_tokens) {
    int32_t best = NO_SEQUENCE;
    for (int32_t seq = 0; seq < b->n_sequences; seq++) {
        const Sequence *s = &b->sequences[seq];
        if (s->request || (with_tokens && !s->kept.length)) continue;
        if (best == NO_SEQUENCE || s->last_used < b->sequences[best].last_used) best = seq;
    }
    return best;
}

static int32_t vacate_sequence(Batcher *b) {
    const int32_t seq = stalest(b, false);
    drop(b, seq);
    return seq;
}

/* Leaves a sequence, which holds the start of this text, for later requests to copy. */
static QuernStatus keep(Batcher *b, int32_t seq, Prompt text, QuernError *err) {
    Sequence *s = &b->sequences[seq];
    *s = (Sequence){.last_used = ++b->clock};
    const Prompt held = qn_prompt_prefix(text, quern_sequence_length(b->ctx, seq));
    return qn_prompt_copy(&s->kept, held, err);
}

/* Sharing */

typedef struct Donor {
    int32_t seq;
    int32_t length;  /* of the prefix that a copy of it gives */
    int32_t longest; /* that any sequence has in common with the text, whether it can give it */
} Donor;

/* The last token is always run, for its logits. */
static int32_t shareable(Prompt text, Prompt other) {
    return qn_prompt_common(qn_prompt_prefix(text, text.length - 1), other);
}

static Donor find_donor(const Batcher *b, Prompt text) {
    Donor best = {.seq = NO_SEQUENCE};
    for (int32_t seq = 0; seq < b->n_sequences; seq++) {
        const Sequence *s = &b->sequences[seq];
        if (qn_sequence_is_long(b->ctx, seq) != qn_text_is_long(b->ctx, text.length)) continue;
        const Prompt whole = s->request ? s->request->gen.sequence : s->kept;
        const int32_t held = quern_sequence_length(b->ctx, seq);
        const int32_t common = shareable(text, qn_prompt_prefix(whole, held));
        best.longest = MAX(best.longest, common);
        if (common <= best.length || common < qn_sequence_floor(b->ctx, seq)) continue;
        best.seq = seq;
        best.length = common;
    }
    return best;
}

/* If an older request is about to compute much more of this one's text than `at_hand`, tells it to
 * pause there. */
static bool waits_for_older(Batcher *b, const BatchSlot *slot, int32_t at_hand) {
    const Prompt text = text_of_slot(slot);
    BatchSlot *leader = NULL;
    int32_t most = at_hand + WORTH_WAITING - 1;
    for (BatchSlot *older = b->slots; older < slot; older++) {
        const Prompt other = text_of_slot(older);
        if (qn_text_is_long(b->ctx, other.length) != qn_text_is_long(b->ctx, text.length)) continue;
        const int32_t common = shareable(text, other);
        if (common <= most || common <= n_held(b, older)) continue;
        leader = older;
        most = common;
    }
    if (leader) leader->pause = MIN(leader->pause, most);
    return leader;
}

static QuernStatus try_to_start(Batcher *b, BatchSlot *slot, QuernError *err) {
    const Prompt text = text_of_slot(slot);
    const Donor donor = find_donor(b, text);
    if (waits_for_older(b, slot, donor.length)) return QUERN_OK;
    if (donor.length) b->sequences[donor.seq].last_used = ++b->clock;
    slot->seq = vacate_sequence(b);
    b->sequences[slot->seq].request = slot->request;
    if (donor.length) TRY(quern_sequence_copy(b->ctx, slot->seq, donor.seq, err));
    quern_sequence_cut(b->ctx, slot->seq, donor.length);
    qn_sequence_expect(b->ctx, slot->seq, text.length);
    slot->fork = donor.longest >= donor.length + WORTH_WAITING ? donor.longest : 0;
    return QUERN_OK;
}

static QuernStatus start_requests(Batcher *b, QuernError *err) {
    for (BatchSlot *slot = b->slots; slot < b->slots + n_running(b); slot++) {
        if (slot->seq == NO_SEQUENCE) TRY(try_to_start(b, slot, err));
        slot->pause = slot->fork > n_held(b, slot) ? slot->fork : INT32_MAX;
    }
    return QUERN_OK;
}

/* Batches */

/* What a request would read next. The one row of a request that is decoding needs no budget. */
static PromptPiece next_piece(const Batcher *b, const BatchSlot *slot, int32_t budget) {
    const Prompt text = text_of_slot(slot);
    const int32_t held = n_held(b, slot), left = MIN(text.length, slot->pause) - held;
    return (PromptPiece){.prompt = text,
                         .pictures = pictures_in(&slot->request->pictures),
                         .first = held,
                         .end = held + (left > 1 ? MIN(left, budget) : left),
                         .seq = slot->seq};
}

static void encode_tiles(Batcher *b) {
    TileEncoder *tiles = b->batch.tiles;
    for (BatchSlot *slot = b->slots; tiles && slot < b->slots + n_running(b); slot++) {
        if (slot->seq == NO_SEQUENCE) continue;
        Request *r = slot->request;
        const PromptPiece piece = next_piece(b, slot, b->batch_size);
        const int64_t before = qn_tiles_encoded(tiles);
        const double start = qn_seconds();
        qn_tiles_prepare(tiles, &piece, &r->err);
        r->prompt_seconds += qn_seconds() - start;
        r->n_encoded += qn_tiles_encoded(tiles) - before;
    }
}

/* Every request that is decoding gets its row, and prompts share `batch_size` more. */
static void fill_batch(Batcher *b) {
    memset(b->growth, 0, b->n_sequences * sizeof(*b->growth));
    qn_batch_clear(&b->batch);
    int32_t budget = b->batch_size;
    for (BatchSlot *slot = b->slots; slot < b->slots + n_running(b); slot++) {
        slot->n_rows = 0;
        if (slot->seq == NO_SEQUENCE || request_is_over(slot->request)) continue;
        const PromptPiece piece = next_piece(b, slot, budget);
        slot->n_rows = qn_batch_add_piece(&b->batch, &piece);
        if (slot->n_rows > 1) budget = MAX(budget - slot->n_rows, 0);
        slot->last_row = b->batch.n_rows - 1;
        b->growth[slot->seq] = slot->n_rows;
    }
}

/* Drops what was only kept, or else puts the youngest request back until another is over. */
static bool make_room(Batcher *b) {
    const int32_t idle = stalest(b, true);
    if (idle != NO_SEQUENCE) {
        drop(b, idle);
        return true;
    }
    if (n_running(b) == 1) return false;
    b->n_allowed = n_running(b) - 1;
    BatchSlot *youngest = &b->slots[b->n_allowed];
    if (youngest->seq != NO_SEQUENCE) drop(b, youngest->seq);
    *youngest = (BatchSlot){.request = youngest->request, .seq = NO_SEQUENCE};
    return true;
}

static void sample(void *arg, int task, int thread) {
    (void)thread;
    const Batcher *b = arg;
    const BatchSlot *slot = &b->slots[task];
    const float *logits = slot->n_rows ? quern_logits(b->ctx, slot->last_row) : NULL;
    Request *r = slot->request;
    if (logits && !qn_generation_sample(&r->gen, logits, &r->err))
        qn_generation_take(&r->gen, logits, false, &r->err);
}

static QuernStatus note_prefill(Batcher *b, const BatchSlot *slot, double seconds,
                                QuernError *err) {
    Request *r = slot->request;
    if (slot->n_rows && !r->gen.n_predicted) {
        r->n_computed += slot->n_rows;
        r->prompt_seconds += seconds;
    }
    if (!slot->n_rows || n_held(b, slot) != slot->pause) return QUERN_OK;
    const int32_t copy = vacate_sequence(b);
    TRY(quern_sequence_copy(b->ctx, copy, slot->seq, err));
    return keep(b, copy, text_of_slot(slot), err);
}

static QuernStatus release_finished(Batcher *b, QuernError *err) {
    int32_t n_left = 0;
    for (const BatchSlot *slot = b->slots; slot < b->slots + b->n_slots; slot++) {
        if (request_is_over(slot->request)) {
            TRY(keep(b, slot->seq, text_of_slot(slot), err));
            b->n_allowed = MIN(b->n_allowed + 1, b->n_parallel);
        } else {
            b->slots[n_left++] = *slot;
        }
    }
    b->n_slots = n_left;
    return QUERN_OK;
}

QuernStatus batcher_step(Batcher *b, TileEncoder *tiles, QuernError *err) {
    b->batch.tiles = tiles;
    TRY(start_requests(b, err));
    encode_tiles(b);
    do fill_batch(b);
    while (!qn_context_has_room(b->ctx, b->growth) && make_room(b));

    const double start = qn_seconds();
    if (b->batch.n_rows) TRY(qn_batch_eval(&b->batch, err));
    const double seconds = qn_seconds() - start;
    for (int32_t i = 0; i < n_running(b); i++) TRY(note_prefill(b, &b->slots[i], seconds, err));
    qn_pool_run(qn_context_pool(b->ctx), n_running(b), sample, b);
    return release_finished(b, err);
}
