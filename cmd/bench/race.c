#include "race.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/math.h"
#include "run/context.h"

enum { LEAST_FOR_LOOP = 32 };

typedef struct Track {
    QuernContext *ctx;
    const QuernVocab *vocab;
    Speculator *speculator;
    Turn turn;
    int32_t n_prompt;
    Imposition imposed;
    uint64_t n_draws;

    /* Plain decoding has a context of its own, so that it pays for neither rollback nor a head. It
     * stays a draft ahead, and so knows the right guesses. */
    QuernContext *plain_ctx;
    int32_t *plain, n_plain;
} Track;

static bool is_looping(const int32_t *tokens, int32_t n) {
    const int32_t half = n / 2, *later = tokens + n - half;
    for (int32_t period = 1; period <= half && n >= LEAST_FOR_LOOP; period++)
        if (!memcmp(later, later - period, half * sizeof(*tokens))) return true;
    return false;
}

static bool has_ended(const Track *t, const int32_t *tokens, int32_t n) {
    return n == t->turn.max_tokens || quern_token_ends_text(t->vocab, tokens[n - 1]);
}

static int32_t impose(void *arg, const Turn *turn, int depth) {
    Track *t = arg;
    const int32_t right = t->plain[MIN(turn->n_tokens + depth, t->n_plain - 1)];
    const bool hits = (double)hash64(++t->n_draws) < t->imposed.rate * 0x1p64;
    return hits ? right : abs(right - 1);
}

static QuernStatus plain_step(Track *t, int32_t n_rows, QuernError *err) {
    const QuernBatch batch = {.n_rows = n_rows, .tokens = t->plain + t->n_plain - n_rows};
    TRY(quern_eval(t->plain_ctx, &batch, err));
    const float *logits = quern_logits(t->plain_ctx, -1);
    t->plain[t->n_plain] = quern_sample(t->turn.sampler, logits, t->plain, t->n_plain);
    t->n_plain++;
    return QUERN_OK;
}

static QuernStatus take_tokens(Track *t, int n, QuernError *err) {
    for (Turn *turn = &t->turn; n--; turn->n_tokens++) {
        const int32_t at = turn->n_tokens;
        if (turn->tokens[at] != t->plain[at])
            return FAIL(err, QUERN_ERR_FORMAT, "new token %d is %d, but plain decoding gives %d",
                        at - t->n_prompt + 1, turn->tokens[at], t->plain[at]);
    }
    return QUERN_OK;
}

static QuernStatus run_round(Race *race, Track *t, QuernError *err) {
    const double start = qn_seconds();
    while (t->n_plain <= t->turn.n_tokens + MAX_DRAFT && !has_ended(t, t->plain, t->n_plain))
        TRY(plain_step(t, 1, err));
    const double middle = qn_seconds();
    TRY(qn_speculate(t->speculator, &t->turn, 1, err));
    race->seconds += qn_seconds() - middle;
    race->plain_seconds += middle - start;
    race->n_tokens += t->turn.n_accept + 1;
    race->n_drafted += t->turn.n_drafted;
    race->n_accept += t->turn.n_accept;
    return take_tokens(t, t->turn.n_accept + 1, err);
}

static QuernStatus run(Race *race, Track *t, QuernError *err) {
    Turn *turn = &t->turn;
    TRY(quern_eval(t->ctx, &(QuernBatch){.n_rows = t->n_prompt, .tokens = turn->tokens}, err));
    TRY(qn_speculator_start(t->speculator, turn, err));
    turn->tokens[t->n_prompt] =
        quern_sample(turn->sampler, quern_logits(t->ctx, -1), turn->tokens, t->n_prompt);
    TRY(plain_step(t, t->n_prompt, err));
    TRY(take_tokens(t, 1, err));
    while (!has_ended(t, turn->tokens, turn->n_tokens)) TRY(run_round(race, t, err));
    race->looping = !t->imposed.has_rate &&
                    is_looping(turn->tokens + t->n_prompt, turn->n_tokens - t->n_prompt);
    return QUERN_OK;
}

static QuernStatus set_up(Track *t, Engine *engine, const Row *row, const json_t *prompt,
                          QuernError *err) {
    Turn *turn = &t->turn;
    const int n_gen = row_int(row, "n_gen");
    size_t count;
    TRY(quern_tokenize(t->vocab, json_string_value(prompt), json_string_length(prompt),
                       QUERN_ADD_SPECIAL | QUERN_PARSE_SPECIAL, &t->plain, &count, err));
    TRY(engine_start(engine, row, (int64_t)count + n_gen, 1, err));
    t->ctx = engine->ctx;
    t->n_prompt = t->n_plain = turn->n_tokens = (int32_t)count;
    turn->max_tokens = t->n_prompt + n_gen;
    int32_t *tokens = realloc(t->plain, 2 * (size_t)turn->max_tokens * sizeof(*tokens));
    if (!tokens) return FAIL_MEMORY(err);
    t->plain = tokens;
    turn->tokens = memcpy(tokens + turn->max_tokens, tokens, count * sizeof(*tokens));

    QuernContextParams plain = engine_context_params(row);
    plain.length = turn->max_tokens;
    plain.rollback = false;
    TRY(qn_context_beside(&t->plain_ctx, engine->model, &plain, t->ctx, err));

    /* Those of quern-generate -s 1. */
    const QuernSamplerParams sampling = {.seed = 1,
                                         .temperature = (float)row_real(row, "temperature"),
                                         .top_k = 40,
                                         .top_p = 0.95f,
                                         .min_p = 0.05f};
    int32_t n_ids = quern_model_vocab_size(engine->model);
    if (t->imposed.n_ids) n_ids = MIN(n_ids, t->imposed.n_ids);
    return quern_sampler_new(&turn->sampler, n_ids, &sampling, err);
}

QuernStatus race_run(Race *race, Engine *engine, const Row *row, const SpeculatorParams *params,
                     Imposition imposed, const json_t *prompt, QuernError *err) {
    static uint64_t n_races; /* each has other draws */
    *race = (Race){0};
    Track t = {.vocab = params->vocab, .imposed = imposed, .n_draws = n_races++ << 32};
    SpeculatorParams own = *params;
    own.impose = imposed.has_rate ? impose : NULL;
    own.impose_arg = &t;
    QuernStatus status = set_up(&t, engine, row, prompt, err);
    if (!status) status = qn_speculator_new(&t.speculator, t.ctx, &own, err);
    if (!status) status = run(race, &t, err);
    qn_speculator_free(t.speculator);
    quern_context_free(t.plain_ctx);
    quern_sampler_free(t.turn.sampler);
    free(t.plain);
    return status;
}
