/* The engine alternates two kinds of pass: a piece of the prompts (chunked prefill), and a round of
 * decoding. Keeping them apart lets the speculator time its rounds, and keeps decoding within the
 * few rows for which a GPU gives the same bits. */
#include <assert.h>

#include "base/clock.h"
#include "serve/engine.h"

/* While others decode, a piece should take about this long, so that their streams do not stall. It
 * has a least size, since every pass reads all the weights however few its rows. */
static const double PIECE_SECONDS = 0.1;
enum { LEAST_PIECE = 64 };

/* Past so many rows a prompt is long. Its rows grow slow, so it leaves the others as much time as
 * it takes, and even alone keeps its pieces short enough to notice a new request. */
enum { LONG_PROMPT = 4096 };
static const double LONG_PIECE_SECONDS = 1;

/* Takes the token that was sampled from these logits, and hands it to the reader with its logprobs.
 */
static Finish publish_token(Scheduler *s, Task *task, const float *logits) {
    Generation *gen = &task->gen;
    if (qn_generation_take(gen, logits, false, &task->error)) return FINISH_FAILED;

    task->timings.n_predicted = gen->n_predicted;
    task->timings.prompt_seconds = gen->first_token - task->started;
    task->timings.predict_seconds = gen->predict_seconds;
    task->credit -= TOKEN_ROWS;
    s->stats.predicted_tokens++;
    return qn_task_show(s, task, s->logprobs[task->slot]) ? FINISH_FAILED : gen->finish;
}

/* After a pass that failed, what its sequences hold cannot be trusted. */
static void fail_members(Scheduler *s, const QuernError *err) {
    qn_check_device(s, err);
    for (int i = 0; i < s->n_members; i++) {
        Task *task = s->members[i];
        task->error = *err;
        quern_sequence_drop(s->ctx, task->slot);
        qn_task_end(s, task, FINISH_FAILED);
    }
}

/* Prefill */

/* Where a task's prefill has to end a pass. The cache of a windowed or recurrent model cannot be
 * cut back, so it is copied at each place that another prompt will start from. */
static int32_t next_halt(const Scheduler *s, const Task *task) {
    const int32_t length = cached_length(s, task);
    int32_t halt = task->gen.sequence.length;
    if (!s->prefixes.forgets) return halt;
    if (task->fork > length) halt = task->fork;
    for (int i = 0; i < s->n_running; i++)
        if (s->running[i]->leader == task) halt = MIN(halt, s->running[i]->n_shared);
    return halt;
}

static bool is_long(const Task *task) {
    return is_prefilling(task) && task->n_read > LONG_PROMPT;
}

typedef struct Piece {
    int rows;
    bool has_long; /* long prompts take part */
} Piece;

static Piece plan_piece(const Scheduler *s) {
    bool any_decodes = false, any_long = false, any_other = false;
    for (int i = 0; i < s->n_running; i++) {
        const Task *task = s->running[i];
        any_decodes |= task->decoding;
        any_long |= is_long(task);
        any_other |= !is_long(task) && !task->leader && !awaits_tile(s, task);
    }
    const bool long_must_wait = any_other && s->owed_seconds > 0;
    Piece piece = {.rows = qn_context_capacity(s->ctx)->rows,
                   .has_long = any_long && !long_must_wait};
    if (!any_decodes && !piece.has_long) return piece;

    /* As many rows as should fit in the time, at the speed of the last such piece. */
    const double seconds = any_other ? PIECE_SECONDS : LONG_PIECE_SECONDS;
    const double row_seconds = s->row_seconds[piece.has_long];
    const double rows = row_seconds > 0 ? seconds / row_seconds : 0;
    piece.rows = (int)MIN(MAX(rows, LEAST_PIECE), piece.rows);
    return piece;
}

/* The rows that a task could take beyond those that it has. */
static int32_t rows_wanted(const Scheduler *s, const Task *task, Piece piece) {
    if (!is_prefilling(task) || (is_long(task) && !piece.has_long)) return 0;
    return MIN(next_halt(s, task), task->readable) - cached_length(s, task) - task->n_rows;
}

static Task *shortest_prompt(const Scheduler *s, Piece piece) {
    Task *shortest = NULL;
    int32_t least = INT32_MAX;
    for (int i = 0; i < s->n_running; i++) {
        const int32_t wanted = rows_wanted(s, s->running[i], piece);
        if (!wanted || wanted >= least) continue;
        shortest = s->running[i];
        least = wanted;
    }
    return shortest;
}

/* It gives more than `most` rather than split a two-way tile. No halt lies inside one. */
static int give_rows(const Scheduler *s, Task *task, Piece piece, int most) {
    const int32_t wanted = rows_wanted(s, task, piece);
    if (!wanted || most <= 0) return 0;
    const int32_t first = cached_length(s, task) + task->n_rows;
    int32_t end = first + MIN(wanted, most);
    if (qn_prompt_boundary(task->gen.sequence, end) < end)
        end = span_end(qn_prompt_next_span(task->gen.sequence, end));
    const int32_t rows = end - first;
    task->n_rows += rows;
    return rows;
}

/* Half of a piece goes to the shortest prompts, so that they need not wait for a longer one to end.
 * The rest goes to the oldest. */
static void share_piece(Scheduler *s) {
    const Piece piece = plan_piece(s);
    for (int i = 0; i < s->n_running; i++) s->running[i]->n_rows = 0;
    int left = piece.rows / 2;
    for (Task *task; left > 0 && (task = shortest_prompt(s, piece));)
        left -= give_rows(s, task, piece, left);
    left = MAX(left, 0) + piece.rows - piece.rows / 2;
    for (int i = 0; i < s->n_running; i++) left -= give_rows(s, s->running[i], piece, left);
}

static void fill_piece(Scheduler *s) {
    PromptBatch *batch = &s->batch;
    qn_batch_clear(batch);
    s->n_members = 0;
    for (int i = 0; i < s->n_running; i++) {
        Task *task = s->running[i];
        if (!task->n_rows) continue;
        const PromptPiece piece = qn_next_piece(s, task, task->n_rows);
        task->n_rows = qn_batch_add_piece(batch, &piece);
        assert(piece.first + task->n_rows == piece.end);
        task->last_row = batch->n_rows - 1;
        task->halts = piece.end == next_halt(s, task);
        s->members[s->n_members++] = task;

        /* One that only warms the cache needs no logits. */
        if (task->gen.finish && !batch->wanted.failed) batch->wanted.data[task->last_row] = false;
    }
}

static void run_piece(Scheduler *s) {
    fill_piece(s);
    const int32_t n_rows = s->batch.n_rows;
    if (!n_rows) return;
    QuernError err;
    const double start = qn_seconds();
    if (qn_batch_eval(&s->batch, &err)) {
        fail_members(s, &err);
        return;
    }
    const double seconds = qn_seconds() - start;
    bool has_long = false;
    for (int i = 0; i < s->n_members; i++) {
        Task *task = s->members[i];
        task->credit -= task->n_rows;
        task->n_read += task->n_rows;
        has_long |= is_long(task);
    }
    if (n_rows >= LEAST_PIECE / 2) s->row_seconds[has_long] = seconds / n_rows;
    s->owed_seconds = has_long ? seconds : s->owed_seconds - seconds;
    s->owed_by_tower -= seconds;
    s->stats.prompt_seconds += seconds;
    s->stats.prompt_tokens += n_rows;
    s->stats.prompt_passes++;

    for (int i = 0; i < s->n_members; i++) {
        Task *task = s->members[i];
        if (task->gen.n_predicted) continue;
        task->timings.n_prompt += task->n_rows;
        const bool is_fork = cached_length(s, task) < reusable(task).prompt.length;
        if (task->halts) qn_prefixes_keep(&s->prefixes, task->slot, is_fork);
    }
}

/* Samples the token that follows a prefill, unless the task was only to warm the cache. */
static Finish end_prefill(Scheduler *s, Task *task) {
    if (task->gen.finish) return task->gen.finish;
    const float *logits = quern_logits(s->ctx, task->last_row);
    task->decoding = true;
    qn_release_tiles(s, task);
    if (qn_generation_sample(&task->gen, logits, &task->error)) return FINISH_FAILED;
    qn_generation_logprobs(&task->gen, logits, s->logprobs[task->slot]);
    return publish_token(s, task, logits);
}

void qn_read_prompts(Scheduler *s) {
    qn_catch_up(s);
    qn_encode_tile(s);
    share_piece(s);
    while (!qn_make_room(s)) {
        qn_preempt(s);
        share_piece(s);
    }
    run_piece(s);
    qn_catch_up(s); /* followers copy a leader's cache before it starts to decode */
    for (int i = s->n_running; i-- > 0;) {
        Task *task = s->running[i];
        if (task->decoding || cached_length(s, task) < task->gen.sequence.length) continue;
        const Finish finish = end_prefill(s, task);
        if (finish)
            qn_task_end(s, task, finish);
        else if (qn_generation_is_full(&task->gen))
            qn_shift_text(s, task);
    }
}

/* Decoding */

static bool has_room_to_decode(Scheduler *s, int n_drafted) {
    for (int i = 0; i < s->n_running; i++) {
        Task *task = s->running[i];
        const int32_t room = task->gen.max_length - task->gen.sequence.length;
        task->n_rows = task->decoding ? MIN(1 + n_drafted, room) : 0;
    }
    return qn_make_room(s);
}

static void gather_turns(Scheduler *s) {
    s->n_members = 0;
    for (int i = 0; i < s->n_running; i++) {
        Task *task = s->running[i];
        if (!task->decoding) continue;
        Turn *turn = &s->turns[s->n_members];
        assert(cached_length(s, task) == task->gen.sequence.length - 1);
        *turn = qn_generation_turn(&task->gen, task->slot);
        turn->failure = &task->error;
        if (!task->drafting && qn_speculator_start(s->speculator, turn, &task->error)) {
            qn_task_end(s, task, FINISH_FAILED);
            i--;
            continue;
        }
        task->drafting = true;
        s->members[s->n_members++] = task;
    }
}

/* Those of a turn's first token, which is its only one without speculation. */
static void find_logprobs(void *arg, int member, int thread) {
    Scheduler *s = arg;
    const Task *task = s->members[member];
    const Turn *turn = &s->turns[member];
    (void)thread;
    if (turn->n_accept < 0) return;
    qn_generation_logprobs(&task->gen, quern_logits(s->ctx, turn->first_row),
                           s->logprobs[task->slot]);
}

static void take_turn(Scheduler *s, Task *task, const Turn *turn) {
    Finish finish = turn->n_accept < 0 ? FINISH_FAILED : FINISH_NOT_YET;
    task->timings.n_drafted += turn->n_drafted;
    s->stats.drafted_tokens += turn->n_drafted;
    for (int i = 0; i <= turn->n_accept && !finish; i++) {
        const bool was_drafted = i < turn->n_accept;
        task->timings.n_accepted += was_drafted;
        s->stats.accepted_tokens += was_drafted;
        const float *logits = quern_logits(s->ctx, turn->first_row + i);
        if (i) qn_generation_logprobs(&task->gen, logits, s->logprobs[task->slot]);
        finish = publish_token(s, task, logits);
    }
    if (!finish && qn_generation_is_full(&task->gen)) qn_shift_text(s, task);
    if (!finish) return;

    /* The round may have run drafts beyond the end of the text. */
    quern_sequence_cut(s->ctx, task->slot, task->gen.sequence.length - 1);
    qn_task_end(s, task, finish);
}

void qn_decode_round(Scheduler *s) {
    qn_switch_factors(s);

    /* Evict idle caches to make room for drafts, but never a running request. */
    if (!has_room_to_decode(s, s->params.drafting.most))
        while (!has_room_to_decode(s, 0)) qn_preempt(s);
    const double start = qn_seconds();
    gather_turns(s);
    if (!s->n_members) return;

    QuernError err;
    if (qn_speculate(s->speculator, s->turns, s->n_members, &err)) {
        fail_members(s, &err);
        return;
    }
    const double seconds = qn_seconds() - start;
    s->owed_seconds -= seconds;
    s->owed_by_tower -= seconds;
    s->stats.predict_seconds += seconds;
    s->stats.decode_passes++;
    s->stats.decode_turns += s->n_members;
    qn_pool_run(qn_context_pool(s->ctx), s->n_members, find_logprobs, s);
    for (int i = 0; i < s->n_members; i++) take_turn(s, s->members[i], &s->turns[i]);
}
