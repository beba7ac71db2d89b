#include "generate/speculate.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "generate/drafter.h"
#include "run/context.h"

_Static_assert(MAX_DRAFT < (int)ROLLBACK, "a wrong draft must be possible to cut off");

enum { MAX_DRAFTERS = 3 };

/* A step of the draft model that reads more rows is catching up with the text, and is not timed. */
enum { STEP_ROWS = 2 };

enum { IMPOSED_GRADE = 3 }; /* whose prior is about even */

/* What is kept for one sequence. */
typedef struct Lane {
    bool started;
    TrackRecord records[MAX_DRAFTERS];
    Guess guesses[MAX_DRAFT][MAX_DRAFTERS]; /* of the latest round, drafted or not */
    int n_guessed;
    QuernError failure; /* of its sampler, in the latest round */
} Lane;

struct Speculator {
    QuernContext *ctx;
    SpeculatorParams params;
    Drafter *drafters[MAX_DRAFTERS]; /* a costly one is last */
    int n_drafters;
    Prices prices;

    int32_t *tokens, *sequences; /* the batch */
    bool *wanted;
    Lane lanes[]; /* by sequence */
};

/* Lookup costs nothing, and is always asked. A draft model is asked only where it should beat the
 * best guess so far (`best_chance`, negative for none), and by enough to pay for its step. */
static bool worth_asking(const Speculator *s, int d, const TrackRecord *record, const Forecast *f,
                         double best_chance, int most) {
    if (!s->drafters[d]->costly) return true;
    const double chance = qn_next_chance(record);
    const double price = qn_step_price(&s->prices) / qn_pass_price(&s->prices, 1);
    if (best_chance >= 0 && chance - best_chance < 2 * price) return false;
    if (f->length < s->params.least) return true;
    const int steps_left = MIN(most, qn_reach(record)) - f->length;
    return qn_step_pays(f, &s->prices, chance, steps_left);
}

static QuernStatus ask(Speculator *s, int d, const Turn *turn, Forecast *f, Guess *guess,
                       QuernError *err) {
    Drafter *drafter = s->drafters[d];
    const double start = qn_seconds();
    TRY(drafter->guess(drafter, turn, f->length, guess, err));
    if (guess->token >= qn_context_graph(s->ctx)->vocab_size) guess->token = -1;
    if (!guess->rows) return QUERN_OK;
    if (s->params.impose) {
        guess->token = s->params.impose(s->params.impose_arg, turn, f->length);
        guess->grade = IMPOSED_GRADE;
    }
    if (guess->rows <= STEP_ROWS) qn_note_step(&s->prices, qn_seconds() - start);
    f->seconds += qn_step_price(&s->prices);
    return QUERN_OK;
}

/* Adds the likeliest of the drafters' guesses to the forecast, if there is one worth a row. */
static QuernStatus guess_one(Speculator *s, const Turn *turn, Forecast *f, int most,
                             QuernError *err) {
    Lane *lane = &s->lanes[turn->seq];
    Guess *guesses = lane->guesses[lane->n_guessed++];
    int32_t best = -1;
    double best_chance = -1;
    for (int d = 0; d < s->n_drafters; d++) {
        const TrackRecord *record = &lane->records[d];
        guesses[d] = (Guess){.token = -1};
        if (f->length >= MAX(qn_reach(record), s->params.least)) continue;
        if (worth_asking(s, d, record, f, best_chance, most))
            TRY(ask(s, d, turn, f, &guesses[d], err));
        const double chance = tally_chance(record->grades[guesses[d].grade]);
        if (guesses[d].token < 0 || chance <= best_chance) continue;
        best = guesses[d].token;
        best_chance = chance;
    }
    if (best < 0 || (s->params.vocab && quern_token_ends_text(s->params.vocab, best)))
        return QUERN_OK;
    assert(turn->n_tokens + f->length < turn->max_tokens);
    turn->tokens[turn->n_tokens + f->length] = best;
    f->chances[f->length++] = best_chance;
    return QUERN_OK;
}

static int longest_draft(const Speculator *s, const Turn *turn) {
    const int most = MIN(s->params.most, turn->max_tokens - turn->n_tokens - 1);
    /* A wrong guess across LongRoPE's switch would have the whole text computed twice more. */
    const int to_switch = qn_context_graph(s->ctx)->short_context - turn->n_tokens;
    return to_switch >= 0 ? MIN(most, to_switch) : most;
}

static QuernStatus draft(Speculator *s, Turn *turn, Forecast *f, QuernError *err) {
    Lane *lane = &s->lanes[turn->seq];
    const int most = longest_draft(s, turn);
    lane->n_guessed = 0;
    while (f->length < most) {
        TRY(guess_one(s, turn, f, most, err));
        if (f->length < lane->n_guessed) break; /* it found no guess to add */
    }
    turn->n_drafted = qn_settle_length(f, &s->prices, s->params.least);
    return QUERN_OK;
}

/* Each turn has a row for the last token of its text, and one for each drafted token. */
static QuernStatus run_pass(Speculator *s, Turn *turns, int n_turns, QuernError *err) {
    QuernBatch batch = {.tokens = s->tokens, .sequences = s->sequences, .wanted = s->wanted};
    for (Turn *turn = turns; turn < turns + n_turns; turn++) {
        turn->first_row = batch.n_rows;
        for (int i = -1; i < turn->n_drafted; i++) {
            s->tokens[batch.n_rows] = turn->tokens[turn->n_tokens + i];
            s->sequences[batch.n_rows++] = turn->seq;
        }
    }
    const double start = qn_seconds();
    TRY(quern_eval(s->ctx, &batch, err));
    qn_note_pass(&s->prices, batch.n_rows, qn_seconds() - start);
    return QUERN_OK;
}

typedef struct Round {
    Speculator *speculator;
    Turn *turns;
} Round;

/* Samples from each of a turn's rows, up to the first token that differs from the draft. A
 * matcher's failure is reported only at the first row: at a later one it will recur in the next
 * round, if the text gets that far. */
static void sample_turn(void *arg, int index, int thread) {
    const Round *round = arg;
    Speculator *s = round->speculator;
    Turn *turn = &round->turns[index];
    int32_t *fresh = turn->tokens + turn->n_tokens;
    int n = 0;
    (void)thread;
    for (bool hit = true; hit; n++) {
        const float *logits = quern_logits(s->ctx, turn->first_row + n);
        int32_t token;
        if (qn_sample_next(turn->sampler, logits, turn->tokens, turn->n_tokens + n, &token,
                           &s->lanes[turn->seq].failure))
            break;
        hit = n < turn->n_drafted && fresh[n] == token;
        fresh[n] = token;
    }
    turn->n_accept = n - 1;
}

/* Cuts the rest of the draft from the KV cache. */
static QuernStatus accept(Speculator *s, const Turn *turn, QuernError *err) {
    const QuernError *failure = &s->lanes[turn->seq].failure;
    quern_sequence_cut(s->ctx, turn->seq, turn->n_tokens + turn->n_accept);
    if (turn->n_accept >= 0) return QUERN_OK;
    if (err) *err = *failure;
    return failure->status;
}

/* Tells each drafter's record which of its guesses were right. */
static void learn(Speculator *s, const Turn *turn) {
    Lane *lane = &s->lanes[turn->seq];
    for (int d = 0; d < s->n_drafters; d++) {
        bool guessed = false;
        for (int i = 0; i < MIN(lane->n_guessed, turn->n_accept + 1); i++) {
            const Guess *guess = &lane->guesses[i][d];
            if (guess->token < 0) continue;
            qn_note_guess(&lane->records[d], guess->grade,
                          guess->token == turn->tokens[turn->n_tokens + i]);
            guessed = true;
        }
        if (s->drafters[d]->costly && !guessed)
            qn_note_rest(&lane->records[d], &s->prices, qn_context_batch_rows(s->ctx));
    }
}

static QuernStatus check_turn(const Speculator *s, const Turn *turn, QuernError *err) {
    const int n_sequences = qn_context_capacity(s->ctx)->sequences;
    if (turn->seq < 0 || turn->seq >= n_sequences)
        return FAIL(err, QUERN_ERR_ARGUMENT, "sequence %d: the context has 0 to %d", turn->seq,
                    n_sequences - 1);
    if (turn->n_tokens > 0 && turn->n_tokens < turn->max_tokens) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "sequence %d: %d tokens leave nothing to do within %d",
                turn->seq, turn->n_tokens, turn->max_tokens);
}

static QuernStatus check_round(const Speculator *s, const Turn *turns, int n_turns,
                               QuernError *err) {
    for (const Turn *turn = turns; turn < turns + n_turns; turn++) {
        TRY(check_turn(s, turn, err));
        bool ready = s->lanes[turn->seq].started &&
                     quern_sequence_length(s->ctx, turn->seq) == turn->n_tokens - 1;
        for (const Turn *other = turns; other < turn; other++) ready &= other->seq != turn->seq;
        if (!ready)
            return FAIL(err, QUERN_ERR_ARGUMENT,
                        "sequence %d: not started, given twice, or not one token behind its text",
                        turn->seq);
    }
    return QUERN_OK;
}

QuernStatus qn_speculate(Speculator *s, Turn *turns, int n_turns, QuernError *err) {
    TRY(check_round(s, turns, n_turns, err));
    Forecast forecast = {.rows = n_turns, .tokens = n_turns};
    for (int i = 0; i < n_turns; i++) TRY(draft(s, &turns[i], &forecast, err));

    QuernStatus status = run_pass(s, turns, n_turns, err);
    if (status == QUERN_ERR_FULL) { /* drafts must not take the room that plain decoding needs */
        for (int i = 0; i < n_turns; i++) turns[i].n_drafted = 0;
        status = run_pass(s, turns, n_turns, err);
    }
    TRY(status);
    qn_pool_run(qn_context_pool(s->ctx), n_turns, sample_turn, &(Round){s, turns});
    for (int i = 0; i < n_turns; i++) {
        status = accept(s, &turns[i], turns[i].failure ? turns[i].failure : err);
        if (!turns[i].failure) TRY(status);
        learn(s, &turns[i]);
    }
    return QUERN_OK;
}

QuernStatus qn_speculator_start(Speculator *s, const Turn *turn, QuernError *err) {
    TRY(check_turn(s, turn, err));
    Lane *lane = &s->lanes[turn->seq];
    lane->started = false;
    for (int d = 0; d < s->n_drafters; d++) {
        Drafter *drafter = s->drafters[d];
        qn_record_init(&lane->records[d], drafter->priors);
        if (drafter->start) TRY(drafter->start(drafter, turn, err));
    }
    lane->started = true;
    return QUERN_OK;
}

void qn_speculator_stop(Speculator *s, int32_t seq) {
    s->lanes[seq].started = false;
    for (int d = 0; d < s->n_drafters; d++)
        if (s->drafters[d]->stop) s->drafters[d]->stop(s->drafters[d], seq);
}

static QuernStatus set_up(Speculator *s, int n_sequences, QuernError *err) {
    const SpeculatorParams *p = &s->params;
    const size_t rows = (size_t)n_sequences * (MAX_DRAFT + 1);
    s->tokens = calloc(rows, sizeof(*s->tokens));
    s->sequences = calloc(rows, sizeof(*s->sequences));
    s->wanted = malloc(rows * sizeof(*s->wanted));
    if (!s->tokens || !s->sequences || !s->wanted) return FAIL_MEMORY(err);
    memset(s->wanted, true, rows * sizeof(*s->wanted));
    qn_prices_init(&s->prices);

    if (p->lookup) TRY(qn_lookup_drafter(&s->drafters[s->n_drafters++], n_sequences, err));
    if (p->n_corpus > 0)
        TRY(qn_corpus_drafter(&s->drafters[s->n_drafters++], p->corpus, p->n_corpus, err));
    if (p->head) TRY(qn_head_drafter(&s->drafters[s->n_drafters++], s->ctx, err));
    if (p->model) TRY(qn_model_drafter(&s->drafters[s->n_drafters++], s->ctx, p, err));
    return QUERN_OK;
}

QuernStatus qn_speculator_new(Speculator **out, QuernContext *ctx, const SpeculatorParams *params,
                              QuernError *err) {
    *out = NULL;
    if (params->least < 0 || params->least > params->most || params->most > MAX_DRAFT)
        return FAIL(err, QUERN_ERR_ARGUMENT, "drafts of %d to %d tokens: the range is 0 to %d",
                    params->least, params->most, MAX_DRAFT);
    if (qn_context_graph(ctx)->kind == MODEL_ENCODER ||
        (params->model && qn_model_graph(params->model)->kind == MODEL_ENCODER))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "speculation: an encoder predicts no next token");
    if (params->head && (params->model || !qn_model_head(qn_context_model(ctx))))
        return FAIL(err, QUERN_ERR_ARGUMENT, "speculation: %s",
                    params->model ? "a head cannot draft beside a model" : "the model has no head");
    if (qn_context_graph(ctx)->recurrent && !qn_context_capacity(ctx)->rollback)
        return FAIL(err, QUERN_ERR_ARGUMENT, "speculation: the context was made without rollback");
    const int n_sequences = qn_context_capacity(ctx)->sequences;
    Speculator *s = calloc(1, sizeof(*s) + n_sequences * sizeof(Lane));
    if (!s) return FAIL_MEMORY(err);
    s->ctx = ctx;
    s->params = *params;
    const QuernStatus status = set_up(s, n_sequences, err);
    if (status)
        qn_speculator_free(s);
    else
        *out = s;
    return status;
}

void qn_speculator_free(Speculator *s) {
    if (!s) return;
    for (int d = 0; d < s->n_drafters; d++)
        if (s->drafters[d]) s->drafters[d]->free(s->drafters[d]);
    free(s->tokens);
    free(s->sequences);
    free(s->wanted);
    free(s);
}
