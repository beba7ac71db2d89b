/* Speculative decoding. Drafters guess the next tokens, one pass checks the guesses, and the tokens
 * that come out are those of plain decoding, because a row's logits do not depend on its batch and
 * only real tokens move the sampler. Guesses and timings decide only how soon they come.
 *
 * For each sequence: evaluate its prompt, call qn_speculator_start(), sample the first token as
 * usual, and then call qn_speculate() until the text ends. */
#pragma once

#include "generate/tuner.h"
#include "run/tile_span.h"
#include "sample/sampler.h"

typedef struct Speculator Speculator;

struct Turn;

/* Any mix of the drafters, but for a head with a model. What the pointers name must outlast the
 * speculator. */
typedef struct SpeculatorParams {
    bool lookup;           /* in each sequence's own text */
    const int32_t *corpus; /* tokens to look in as well */
    int32_t n_corpus;
    QuernModel *model; /* check it with qn_check_draft_vocab() */
    bool head;         /* that the target was loaded with; it learns from the passes that follow */

    /* For benchmarks: gives the token to draft in the place of each guess of the head or the model,
     * which runs all the same. Its confidence then counts for nothing. */
    int32_t (*impose)(void *arg, const struct Turn *turn, int depth);
    void *impose_arg;

    QuernContextParams context; /* those of the target's context; the draft model's follows them */
    const QuernVocab *vocab;    /* if given, drafts stop where the text would end */
    int32_t most_read;          /* of a new text's end, by the draft model; 0 for all of it */
    int32_t least, most;        /* bounds on a draft's length, from 0 to MAX_DRAFT */
} SpeculatorParams;

/* A sequence's part in a round. */
typedef struct Turn {
    QuernSampler *sampler;
    int32_t *tokens; /* the text, with room for max_tokens */
    int32_t n_tokens, max_tokens;
    int32_t seq;
    const TileSpan *spans; /* of the text's pictures, which a draft model passes over */
    int32_t n_spans;

    /* A round puts n_accept + 1 new tokens after the text, and leaves n_tokens to the caller, who
     * takes them all or ends the text. The logits of the first are in row first_row. */
    int32_t n_drafted, n_accept, first_row;

    /* If set, a failure of the sampler's matcher goes here, with n_accept at -1, and spares the
     * other turns. */
    QuernError *failure;
} Turn;

/* `ctx` must have been made with rollback, and must outlast the speculator. */
QuernStatus qn_speculator_new(Speculator **speculator, QuernContext *ctx,
                              const SpeculatorParams *params, QuernError *err);
void qn_speculator_free(Speculator *speculator);

/* Shows the drafters a new text for a sequence. */
QuernStatus qn_speculator_start(Speculator *speculator, const Turn *turn, QuernError *err);

/* Gives back the room that a sequence takes in the draft model's context. */
void qn_speculator_stop(Speculator *speculator, int32_t seq);

/* Runs one round for some distinct sequences, in one batch. Before and after it, the context holds
 * all of each text but its last token. The context's threads sample the turns, so no two may have
 * the same sampler. */
QuernStatus qn_speculate(Speculator *speculator, Turn *turns, int n_turns, QuernError *err);

/* Refuses a draft model whose ids stand for other tokens than the target's. */
QuernStatus qn_check_draft_vocab(const QuernVocab *target, const QuernVocab *draft,
                                 QuernError *err);
