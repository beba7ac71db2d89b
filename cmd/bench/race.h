/* Continues one prompt twice, by speculation and plainly. The two take turns after every round, so
 * that a machine whose speed drifts slows both alike. */
#pragma once

#include "generate/speculate.h"
#include "harness/engine.h"

typedef struct Race {
    int64_t n_tokens; /* after the first, which the prompt's pass yields */
    int64_t n_drafted, n_accept;
    double seconds, plain_seconds;
    bool looping; /* the later half of the new tokens only repeats earlier ones */
} Race;

/* What random weights lack: a drafter that is often right, and a text of common tokens. */
typedef struct Imposition {
    bool has_rate;
    float rate;    /* of right guesses, each by its own draw */
    int32_t n_ids; /* that may be sampled; 0 for all */
} Imposition;

/* Runs in a new context of the engine, for the row's n_gen and temperature. The parameters need a
 * vocabulary. Tokens that differ are a failure. */
QuernStatus race_run(Race *race, Engine *engine, const Row *row, const SpeculatorParams *params,
                     Imposition imposed, const json_t *prompt, QuernError *err);
