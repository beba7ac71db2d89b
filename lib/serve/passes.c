/* The engine takes turns at two kinds of pass: a piece of the prompts, and a round of decoding.
 * Keeping them apart lets the speculator price its rounds, and keeps decoding within the few rows
 * for which a GPU gives the same bits. */
#include <math.h>

#include "base/clock.h"
#include "serve/engine.h"

/* While others decode, a piece should take about this long; but a short one wastes the weights. */
static const double PIECE_SECONDS = 0.1;
enum { LEAST_PIECE = 64 };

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
    s->stats.predicted_tokens++;

    TokenOdds odds[MAX_PROBS + 1];
    const Prompt *p = &task->prompt;
    if (p->n_probs) qn_token_odds(logits, s->info.vocab_size, token, odds, p->n_probs);
    const bool ends = s->params.vocab && quern_token_ends_text(s->params.vocab, token);
    if ((!ends && qn_stream_add(&task->stream, spell(s, task, token), false, &task->error)) ||
        qn_task_show(s, task, odds))
        return FINISH_FAILED;

    if (ends) return FINISH_EOS;
    if (task->stream.stopped) return task->stream.stop ? FINISH_STOP : FINISH_INDENT;
    const bool late = p->max_predict_seconds > 0 && task->stream.has_newline &&
                      task->timings.predict_seconds > p->max_predict_seconds;
    return limit_reached(task) ? limit_reached(task) : late ? FINISH_TIME : FINISH_NOT_YET;
}

/* After a pass that failed, what its sequences hold cannot be trusted. */
static void fail_members(Scheduler *s, const QuernError *err) {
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

static int piece_rows(const Scheduler *s) {
    const int most = s->ctx->plan.capacity.rows;
    bool others_decode = false;
    for (int i = 0; i < s->n_running; i++) others_decode |= s->running[i]->decoding;
    if (!others_decode) return most;
    const double rows = s->row_seconds > 0 ? PIECE_SECONDS / s->row_seconds : 0;
    return (int)MIN(MAX(rows, LEAST_PIECE), most);
}

/* Short prompts may take up to half of a piece, so that they need not wait for a long one to end.
 * The rest goes to the oldest. */
static void share_piece(Scheduler *s) {
    const int rows = piece_rows(s);
    int left = rows / 2;
    for (int i = 0; i < s->n_running; i++) {
        Task *task = s->running[i];
        const int32_t wanted =
            is_reading(task) ? next_halt(s, task) - quern_sequence_length(s->ctx, task->slot) : 0;
        task->n_rows = wanted <= left ? wanted : 0;
        left -= task->n_rows;
    }
    left += rows - rows / 2;
    for (int i = 0; i < s->n_running; i++) {
        Task *task = s->running[i];
        if (!is_reading(task) || task->n_rows) continue;
        task->n_rows = MIN(left, next_halt(s, task) - quern_sequence_length(s->ctx, task->slot));
        left -= task->n_rows;
    }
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
    if (batch.n_rows >= LEAST_PIECE / 2) s->row_seconds = seconds / batch.n_rows;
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
    /* Drafts are worth an idle cache, but not another's place. */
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
    s->stats.predict_seconds += qn_seconds() - start;
    s->stats.decode_passes++;
    s->stats.decode_turns += s->n_members;
    for (int i = 0; i < s->n_members; i++) take_turn(s, s->members[i], &s->turns[i]);
}
