/* The flags that steer the choice of each token. */
#pragma once

#include "cli/tool.h"
#include "model/source/source.h"
#include "sample/sampler.h"

extern const Option sampling_options[];
extern const char sampling_manual[];

/* Gives the sampling flags that were not given the model's own values. Refuses a setting of the
 * model's that quern lacks. */
QuernStatus take_sampling_defaults(const Source *source, QuernError *err);

/* Names, in one line, the flags that ask for a stage which will not run. */
void warn_of_idle_samplers(void);

/* Picks a seed, unless one was given. */
QuernStatus choose_seed(QuernError *err);

/* All that the flags ask for; `ignore_eos` is the caller's to set. What the result points to lasts
 * as long as the program. `vocab` may be NULL. */
Sampling flag_sampling(const QuernVocab *vocab);

/* The rest is for the server, whose requests start from the flags. */

typedef struct SamplingFlags {
    Sampling given; /* with llama.cpp's meanings of 0 and of negative numbers */
    bool no_model_sampling;
} SamplingFlags;

/* Takes settings that have llama.cpp's meanings, and gives them the library's. */
Sampling translate_sampling(const Sampling *given);

enum { MAX_BIAS = 1000000000 }; /* a larger one counts as this */

extern SamplingFlags sampling_flags;
