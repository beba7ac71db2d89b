/* The engine takes turns at two kinds of pass: a piece of the prompts, and a round of decoding.
 * Keeping them apart lets the speculator price its rounds, and keeps decoding within the few rows
 * for which a GPU gives the same bits. */
#include <math.h>

#include "base/clock.h"
#include "serve/engine.h"

/* While others decode, a piece should take about this long; but a short one wastes the weights. */
static const double PIECE_SECONDS = 0.1;
enum { LEAST_PIECE = 64 };

/* Past so many rows a prompt is long. Its rows grow slow, so it leaves the others as much time as
 * it takes, and even alone keeps its pieces short enough to notice a new request. */
enum { LONG_PROMPT = 4096 };
static const double LONG_PIECE_SECONDS = 1;

static Finish limit_reached(const Task *task) {
    if (task->text.count < task->max_tokens) return FINISH_NOT_YET;
    return task->timings.n_predicted == task->prompt.n_predict ? FINISH_LIMIT : FINISH_CONTEXT;
}

static Text spell(const Scheduler *s, const Task *task, int32_t token) {
    if (task->prompt.spell) return task->prompt.spell(task->prompt.spell_arg, token);
    Text text = {0};
    if (s->params.vocab) text.data = quern_token_text(s->params.vocab, token, &text.size);
    return text;
}

/* Takes the token that lies after the text, and says whether that ends it. */
static Finish take_token(Scheduler *s, Task *task, const float *logits) {
    const int32_t token = task->text.ids[task->text.count];
    if (!isfinite(logits[token])) {
        /* Not QUERN_ERR_FORMAT, which would blame the request. */
        qn_error_set(&task->error, QUERN_ERR_IO, "position %d: the logits are not finite",
                     task->text.count - 1);
        qn_error_hint(&task->error, "the weights may be damaged; quern-gguf verify checks them");
        return FINISH_FAILED;
    }
    const double now = qn_seconds();
    if (!task->first_token) {
        task->first_token = now;
        task->timings.prompt_seconds = now - task->started;
    }
    task->timings.predict_seconds = now - task->first_token;
    task->timings.n_predicted++;
    task->text.count++;
    task->credit -= TOKEN_ROWS;
    s->stats.predicted_tokens++;

    TokenLogprob logprobs[MAX_PROBS + 1];
    const Prompt *p = &task->prompt;
    if (p->n_probs) qn_token_logprobs(logits, s->info.vocab_size, token, logprobs, p->n_probs);
    const bool ends = s->params.vocab && quern_token_ends_text(s->params.vocab, token);
    if ((!ends && qn_stream_add(&task->stream, spell(s, task, token), false, &task->error)) ||
        qn_task_show(s, task, logprobs))
        return FINISH_FAILED;

    if (ends) return FINISH_EOS;
    if (task->stream.stopped) return task->stream.stop ? FINISH_STOP : FINISH_INDENT;
    const bool late = p->max_predict_seconds > 0 && task->stream.has_newline &&
                      task->timings.predict_seconds > p->max_predict_seconds;
    return limit_reached(task) ? limit_reached(task) : late ? FINISH_TIME : FINISH_NOT_YET;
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

/* Prompts */

static bool is_reading(const Task *task) {
    return !task->decoding && !task->leader;
}

/* A model that cannot be cut back has to halt wherever another text will want to start from. */
static int32_t next_halt(const Scheduler *s, const Task *task) {
    const int32_t length = quern_sequence_length(s->ctx, task->slot);
    int32_t halt = task->text.count;
    if (!s->prefixes.forgets) return halt;
    if (task->fork > length) halt = task->fork;
    for (int i = 0; i < s->n_running; i++)
        if (s->running[i]->leader == task) halt = MIN(halt, s->running[i]->n_shared);
    return halt;
}

static bool is_long(const Task *task) {
    return is_reading(task) && task->n_read > LONG_PROMPT;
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
        any_other |= !is_long(task) && !task->leader;
    }
    Piece piece = {qn_context_capacity(s->ctx)->rows,
                   any_long && !(any_other && s->owed_seconds > 0)};
    if (!any_decodes && !piece.has_long) return piece;
    const double seconds = any_other ? PIECE_SECONDS : LONG_PIECE_SECONDS;
    const double row_seconds = s->row_seconds[piece.has_long];
    const double rows = row_seconds > 0 ? seconds / row_seconds : 0;
    piece.rows = (int)MIN(MAX(rows, LEAST_PIECE), piece.rows);
    return piece;
}

/* The rows that a task could take beyond those that it has. */
static int32_t rows_wanted(const Scheduler *s, const Task *task, Piece piece) {
    if (!is_reading(task) || (is_long(task) && !piece.has_long)) return 0;
    return next_halt(s, task) - quern_sequence_length(s->ctx, task->slot) - task->n_rows;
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

static int give_rows(const Scheduler *s, Task *task, Piece piece, int most) {
    const int32_t wanted = rows_wanted(s, task, piece), rows = MIN(wanted, most);
    task->n_rows += rows;
    return rows;
}

/* Half of a piece goes to the shortest prompts, so that they need not wait for a longer one to end.
 * The rest goes to the oldest. */
static void share_piece(Scheduler *s) {
    const Piece piece = plan_piece(s);
    for (int i = 0; i < s->n_running; i++) s->running[i]->n_rows = 0;
    int left = piece.rows / 2;
    for (Task *task; left && (task = shortest_prompt(s, piece));)
        left -= give_rows(s, task, piece, left);
    left += piece.rows - piece.rows / 2;
    for (int i = 0; i < s->n_running; i++) left -= give_rows(s, s->running[i], piece, left);
}

static int fill_piece(Scheduler *s) {
    int n = s->n_members = 0;
    for (int i = 0; i < s->n_running; i++) {
        Task *task = s->running[i];
        if (!task->n_rows) continue;
        const int32_t first = quern_sequence_length(s->ctx, task->slot);
        for (int32_t at = first; at < first + task->n_rows; at++, n++) {
            s->tokens[n] = task->text.ids[at];
            s->sequences[n] = task->slot;
            s->wanted[n] = at == reusable(task).count;
        }
        task->last_row = n - 1;
        task->halts = first + task->n_rows == next_halt(s, task);
        s->members[s->n_members++] = task;
    }
    return n;
}

static void run_piece(Scheduler *s) {
    const QuernBatch batch = {.n_rows = fill_piece(s),
                              .tokens = s->tokens,
                              .sequences = s->sequences,
                              .wanted = s->wanted};
    if (!batch.n_rows) return;
    QuernError err;
    const double start = qn_seconds();
    if (quern_eval(s->ctx, &batch, &err)) {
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
    if (batch.n_rows >= LEAST_PIECE / 2) s->row_seconds[has_long] = seconds / batch.n_rows;
    s->owed_seconds = has_long ? seconds : s->owed_seconds - seconds;
    s->stats.prompt_seconds += seconds;
    s->stats.prompt_tokens += batch.n_rows;
    s->stats.prompt_passes++;

    for (int i = 0; i < s->n_members; i++) {
        Task *task = s->members[i];
        if (task->first_token) continue;
        task->timings.n_prompt += task->n_rows;
        const bool is_fork = quern_sequence_length(s->ctx, task->slot) < reusable(task).count;
        if (task->halts) qn_prefixes_keep(&s->prefixes, task->slot, is_fork);
    }
}

static Finish end_prompt(Scheduler *s, Task *task) {
    if (limit_reached(task)) return limit_reached(task);
    const float *logits = quern_logits(s->ctx, task->last_row);
    const Tokens text = task->text;
    task->decoding = true;
    if (qn_sample_next(task->sampler, logits, text.ids, text.count, &text.ids[text.count],
                       &task->error))
        return FINISH_FAILED;
    return take_token(s, task, logits);
}

void qn_read_prompts(Scheduler *s) {
    qn_catch_up(s);
    for (share_piece(s); !qn_make_room(s); share_piece(s)) qn_preempt(s);
    run_piece(s);
    qn_catch_up(s); /* before a leader moves on */
    for (int i = s->n_running; i-- > 0;) {
        Task *task = s->running[i];
        if (task->decoding || quern_sequence_length(s->ctx, task->slot) < task->text.count)
            continue;
        const Finish finish = end_prompt(s, task);
        if (finish) qn_task_end(s, task, finish);
    }
}

/* Decoding */

static bool has_room_to_decode(Scheduler *s, int n_drafted) {
    for (int i = 0; i < s->n_running; i++) {
        Task *task = s->running[i];
        task->n_rows = task->decoding ? MIN(1 + n_drafted, task->max_tokens - task->text.count) : 0;
    }
    return qn_make_room(s);
}

static void gather_turns(Scheduler *s) {
    s->n_members = 0;
    for (int i = 0; i < s->n_running; i++) {
        Task *task = s->running[i];
        if (!task->decoding) continue;
        Turn *turn = &s->turns[s->n_members];
        *turn = (Turn){.sampler = task->sampler,
                       .tokens = task->text.ids,
                       .n_tokens = task->text.count,
                       .max_tokens = task->max_tokens,
                       .seq = task->slot,
                       .failure = &task->error};
        if (!task->drafting && qn_speculator_start(s->speculator, turn, &task->error)) {
            qn_task_end(s, task, FINISH_FAILED);
            i--;
            continue;
        }
        task->drafting = true;
        s->members[s->n_members++] = task;
    }
}

static void take_turn(Scheduler *s, Task *task, const Turn *turn) {
    Finish finish = turn->n_accept < 0 ? FINISH_FAILED : FINISH_NOT_YET;
    task->timings.n_drafted += turn->n_drafted;
    s->stats.drafted_tokens += turn->n_drafted;
    for (int i = 0; i <= turn->n_accept && !finish; i++) {
        task->timings.n_accepted += i < turn->n_accept;
        s->stats.accepted_tokens += i < turn->n_accept;
        finish = take_token(s, task, quern_logits(s->ctx, turn->first_row + i));
    }
    if (!finish) return;
    quern_sequence_cut(s->ctx, task->slot, task->text.count - 1);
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
    s->stats.predict_seconds += seconds;
    s->stats.decode_passes++;
    s->stats.decode_turns += s->n_members;
    for (int i = 0; i < s->n_members; i++) take_turn(s, s->members[i], &s->turns[i]);
}
