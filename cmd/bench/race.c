#include "race.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

enum { FAST, PLAIN, LEAST_FOR_LOOP = 32 };

typedef struct Track {
    QuernContext *ctx;
    const QuernVocab *vocab;
    Speculator *speculator;
    Turn turn;
    int32_t n_prompt;
} Track;

static bool is_looping(const int32_t *tokens, int32_t n) {
    const int32_t half = n / 2, *later = tokens + n - half;
    for (int32_t period = 1; period <= half && n >= LEAST_FOR_LOOP; period++)
        if (!memcmp(later, later - period, half * sizeof(*tokens))) return true;
    return false;
}

static bool has_ended(const Track *t) {
    return t->turn.n_tokens == t->turn.max_tokens ||
           quern_token_ends_text(t->vocab, t->turn.tokens[t->turn.n_tokens - 1]);
}

static QuernStatus plain_step(Track *t, QuernError *err) {
    const Turn *turn = &t->turn;
    const QuernBatch batch = {
        .n_rows = 1, .tokens = &turn->tokens[turn->n_tokens - 1], .sequences = &(int32_t){PLAIN}};
    TRY(quern_eval(t->ctx, &batch, err));
    const float *logits = quern_logits(t->ctx, -1);
    const int32_t token = quern_sample(turn->sampler, logits, turn->tokens, turn->n_tokens);
    if (token == turn->tokens[turn->n_tokens]) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "new token %d is %d, but plain decoding gives %d",
                turn->n_tokens - t->n_prompt + 1, turn->tokens[turn->n_tokens], token);
}

static QuernStatus run_round(Race *race, Track *t, QuernError *err) {
    const double start = qn_seconds();
    TRY(qn_speculate(t->speculator, &t->turn, 1, err));
    const double middle = qn_seconds();
    for (int i = 0; i <= t->turn.n_accept; i++, t->turn.n_tokens++) TRY(plain_step(t, err));
    race->plain_seconds += qn_seconds() - middle;
    race->seconds += middle - start;
    race->n_tokens += t->turn.n_accept + 1;
    race->n_drafted += t->turn.n_drafted;
    race->n_accept += t->turn.n_accept;
    return QUERN_OK;
}

static QuernStatus run(Race *race, Track *t, QuernError *err) {
    Turn *turn = &t->turn;
    TRY(quern_eval(t->ctx, &(QuernBatch){.n_rows = t->n_prompt, .tokens = turn->tokens}, err));
    TRY(qn_speculator_start(t->speculator, turn, err));
    turn->tokens[turn->n_tokens++] =
        quern_sample(turn->sampler, quern_logits(t->ctx, -1), turn->tokens, t->n_prompt);
    TRY(quern_sequence_copy(t->ctx, PLAIN, FAST, err));
    while (!has_ended(t)) TRY(run_round(race, t, err));
    race->looping = is_looping(turn->tokens + t->n_prompt, turn->n_tokens - t->n_prompt);
    return QUERN_OK;
}

static QuernStatus set_up(Track *t, Engine *engine, const Row *row, const json_t *prompt,
                          QuernError *err) {
    Turn *turn = &t->turn;
    const int n_gen = row_int(row, "n_gen");
    size_t count;
    TRY(quern_tokenize(t->vocab, json_string_value(prompt), json_string_length(prompt),
                       QUERN_ADD_SPECIAL | QUERN_PARSE_SPECIAL, &turn->tokens, &count, err));
    TRY(engine_start(engine, row, (int64_t)count + 2 * n_gen, 2, err));
    t->ctx = engine->ctx;
    t->n_prompt = turn->n_tokens = (int32_t)count;
    turn->max_tokens = t->n_prompt + n_gen;
    int32_t *tokens = realloc(turn->tokens, turn->max_tokens * sizeof(*tokens));
    if (!tokens) return FAIL_MEMORY(err);
    turn->tokens = tokens;

    /* Those of quern-generate -s 1. */
    const QuernSamplerParams sampling = {.seed = 1,
                                         .temperature = (float)row_real(row, "temperature"),
                                         .top_k = 40,
                                         .top_p = 0.95f,
                                         .min_p = 0.05f};
    return quern_sampler_new(&turn->sampler, quern_model_vocab_size(engine->model), &sampling, err);
}

QuernStatus race_run(Race *race, Engine *engine, const Row *row, const SpeculatorParams *params,
                     const json_t *prompt, QuernError *err) {
    *race = (Race){0};
    Track t = {.vocab = params->vocab, .turn.seq = FAST};
    QuernStatus status = set_up(&t, engine, row, prompt, err);
    if (!status) status = qn_speculator_new(&t.speculator, t.ctx, params, err);
    if (!status) status = run(race, &t, err);
    qn_speculator_free(t.speculator);
    quern_sampler_free(t.turn.sampler);
    free(t.turn.tokens);
    return status;
}
