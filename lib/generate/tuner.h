/* Decides how long a draft should be, from what passes have cost and how often guesses were right.
 * It reads no clock and runs no model: the caller reports both. */
#pragma once

#include <stdbool.h>

enum {
    MAX_DRAFT = 15,   /* with the token before it, as much as a sequence can be cut back */
    GRADES = 16,      /* kinds of guess that a drafter may tell apart */
    TIMED_ROWS = 128, /* a larger pass is taken to cost in proportion */
};

/* What things cost. */

typedef struct Timing {
    double seconds; /* at a pace of 1 */
    double weight;  /* of the samples behind it; fades */
} Timing;

typedef struct Prices {
    double pace; /* follows what slows every pass alike: a busy machine, a longer history */
    Timing passes[TIMED_ROWS + 1], step;
    double expected[TIMED_ROWS + 1]; /* for sizes that were not timed too */
} Prices;

void qn_prices_init(Prices *prices);

/* A pass is the target's, and a step is the draft model's guess at one token. */
void qn_note_pass(Prices *prices, int rows, double seconds);
void qn_note_step(Prices *prices, double seconds);
double qn_pass_price(const Prices *prices, int rows);
double qn_step_price(const Prices *prices);

/* How well one drafter has done on one sequence. */

typedef struct Tally {
    double hits, tries; /* both fade */
} Tally;

typedef struct TrackRecord {
    Tally grades[GRADES], overall;
    double trust;  /* its recent hits, which set its reach */
    double spell;  /* its hits since it last rested */
    double rested; /* seconds since it last guessed */
} TrackRecord;

/* `priors` has the chance of each grade, for use until there is evidence. */
void qn_record_init(TrackRecord *record, const float priors[GRADES]);

/* Counts a guess whose preceding tokens all proved right, whether or not it was drafted. */
void qn_note_guess(TrackRecord *record, int grade, bool hit);

/* Counts a pass for which the draft model was not asked. In time that earns it another trial. */
void qn_note_rest(TrackRecord *record, Prices *prices, int rows);

/* The chance of a guess that is yet to be made. Doubt raises it, as only a guess can settle it. */
double qn_next_chance(const TrackRecord *record);

/* How far into a draft the drafter may go. It starts at 1, so that a bad one wastes little. */
int qn_reach(const TrackRecord *record);

static inline double tally_chance(Tally tally) {
    return tally.hits / tally.tries;
}

/* A round as it is being put together. */
typedef struct Forecast {
    int rows;               /* in the pass, without this draft */
    double tokens, seconds; /* that those rows should yield, and that drafting has taken */

    int length;
    double chances[MAX_DRAFT]; /* of each guess, if those before it are right */
} Forecast;

/* Whether up to `most` more steps, each right with this chance, could make the round faster. */
bool qn_step_pays(const Forecast *forecast, const Prices *prices, double chance, int most);

/* Picks the length, of at least `least` if there are so many guesses, with the most expected tokens
 * per second. Adds that draft to the round, and leaves the forecast ready for another sequence. */
int qn_settle_length(Forecast *forecast, const Prices *prices, int least);
