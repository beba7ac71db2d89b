/* What the parts of the type search share. Small errors are nearly independent, so each tensor has
 * a price for each type, and the prices of a model's tensors add up to its divergence. */
#pragma once

#include "study/calibrate/internal.h"

/* It fits every row that any type does, and its error stands well clear of the engine's own. */
#define TRIAL_TYPE TYPE_Q4_0

/* The state holds these for each tensor, and after them its importance. A type that was not tried
 * costs infinitely much. */
typedef struct TypeCosts {
    float calibrated[N_TYPE_IDS], plain[N_TYPE_IDS]; /* as in a Forecast */
} TypeCosts;

typedef struct Price {
    TypeCosts costs;
    float importance[]; /* by column */
} Price;

/* Pieces of text, one from the start of each of some chunks. */
typedef struct Excerpt {
    int first, n_texts, length;
} Excerpt;

typedef struct Survey {
    const Calibration *c;
    const Graph *graph;
    Excerpt priced, probed, judged; /* the first shares no chunk with the others */
    Price **prices;                 /* by tensor; NULL for one that no run reaches */
} Survey;

static inline int excerpt_tokens(Excerpt e) {
    return e.n_texts * e.length;
}

/* Whether a table or a matrix gets a price. */
bool qn_is_priced(const Survey *s, WeightId id);

/* Whether the search tries a type at all. */
bool qn_is_candidate(const WeightType *type, int64_t cols);

/* prices.c */

/* Settles which text each step takes. Free the survey even if it only got this far. */
Survey qn_survey_plan(const Calibration *c);
void qn_survey_free(Survey *s);

/* Fills in the prices, from the state if it has them. */
QuernStatus qn_survey_price(Survey *s, QuernError *err);

/* Starts a tape on an excerpt. Free it even on failure. */
QuernStatus qn_survey_tape(const Survey *s, Excerpt excerpt, Tape *tape, QuernError *err);

/* The state also keeps each measured divergence, under a digest of what was measured. */
bool qn_recall_divergence(const Survey *s, uint32_t digest, double *divergence);
QuernStatus qn_keep_divergence(const Survey *s, uint32_t digest, double divergence,
                               QuernError *err);

/* fisher.c: whole prices, for a model that qn_can_observe(). */
QuernStatus qn_price_by_gradients(Survey *s, QuernError *err);

/* probes.c: for any other. The first leaves prices that are right but for a factor, which the
 * second measures. */
QuernStatus qn_price_locally(Survey *s, QuernError *err);
QuernStatus qn_probe_prices(Survey *s, QuernError *err);

/* room.c: refuses a survey that would not fit in memory. */
QuernStatus qn_survey_check(const Survey *s, QuernError *err);
