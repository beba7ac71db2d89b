#include "generate/tuner.h"

#include <assert.h>
#include <math.h>

#include "base/common.h"

/* Until they are timed, a further row and a step are taken to cost these shares of a plain pass. */
static const double ROW_SHARE = 0.2, STEP_SHARE = 0.1;

/* A single timing is believed for 100 passes, and a full weight of them for 450. After that its
 * size may be tried again, so that no unlucky sample rules one out for good. */
static const double TIMING_FADE = 0.993, FRESH = 0.5, FULL_WEIGHT = 12;

/* A timing this far above what was expected may have been interrupted. */
static const double SURPRISE = 1.3;

static const double GRADE_FADE = 0.98, GRADE_WEIGHT = 8;
static const double OVERALL_FADE = 0.96;
static const Tally HOPEFUL = {2.4, 3};

/* Catching up and failing another trial take about 15 steps, so trials cost 1% of the time. A model
 * that had a good spell probably stopped by bad luck, and is tried again sooner. */
static const double REST_STEPS = 1500, GOOD_SPELL = 6;

/* Of many noisy prices one will look low, so a draft has to promise this many tokens more. */
static const double LEAST_GAIN = 0.05;

/* Gains are judged against the plain pass, which counts as cheaper while it has few timings. */
static const double PLAIN_DOUBT = 0.25;

/* What a row adds to a plain pass, going by all fresh timings and by one row of the usual share. */
static double row_share(const Timing *passes) {
    double added = ROW_SHARE, rows = 1;
    for (int i = 2; i <= TIMED_ROWS && passes[1].weight; i++) {
        if (passes[i].weight < FRESH) continue;
        added += passes[i].weight * MAX(passes[i].seconds / passes[1].seconds - 1, 0);
        rows += passes[i].weight * (i - 1);
    }
    return added / rows;
}

/* Kernels take rows in fours, and part of a further four costs more than its share. */
static double effective_rows(int rows) {
    const int padded = rows <= 4 ? rows : ROUND_UP(rows, 4);
    return (rows + padded) / 2.0;
}

/* From the nearest sizes that were timed lately, of which either may be 0 for none. It errs low,
 * since only a size that looks good gets timed. */
static double interpolate(const Timing *passes, int size, int below, int above, double share) {
    const double low = passes[below].seconds, high = passes[above].seconds;
    const double further = effective_rows(size) - effective_rows(below);
    if (below && above)
        return low * pow(high / low, further / (effective_rows(above) - effective_rows(below)));
    if (above) return high * size / above;
    if (!below) return 1 + share * (further - 1);
    const double usual = 1 + share * (below - 1);
    const double plain = passes[1].weight ? passes[1].seconds : low / usual;
    return MIN(low, SURPRISE * usual * plain) + plain * share * further;
}

/* Prices each size of pass, from the largest down, so that none costs more than a larger one.
 * `below` and `above` are the nearest sizes with a fresh timing. */
static void fill_expected(Prices *p) {
    const double share = row_share(p->passes);
    for (int rows = TIMED_ROWS, above = 0, below = rows; rows > 0; rows--) {
        const Timing *t = &p->passes[rows];
        while (below > rows || (below && p->passes[below].weight < FRESH)) below--;
        if (below == rows) above = rows;
        double seconds =
            below == rows ? t->seconds : interpolate(p->passes, rows, below, above, share);
        if (t->weight) seconds = MIN(seconds, t->seconds);
        p->expected[rows] = rows < TIMED_ROWS ? MIN(seconds, p->expected[rows + 1]) : seconds;
    }
    p->expected[1] *= 1 - PLAIN_DOUBT / (1 + p->passes[1].weight);
}

void qn_prices_init(Prices *p) {
    *p = (Prices){.pace = 1};
    fill_expected(p);
}

/* A running mean that distrusts slow samples, since an interruption may add any amount of time. */
static void add_sample(Timing *t, double seconds) {
    if (!t->weight)
        t->seconds = seconds;
    else if (t->weight < FRESH)
        t->seconds = MIN(SURPRISE * t->seconds, seconds);
    else if (t->weight <= 1)
        t->seconds = MIN(t->seconds, seconds);
    else
        t->seconds += (MIN(SURPRISE * t->seconds, seconds) - t->seconds) / (t->weight + 1);
    t->weight = t->weight < FRESH ? 1 : MIN(t->weight + 1, FULL_WEIGHT);
}

static double at_unit_pace(const Prices *p, double seconds) {
    return MAX(seconds, 1e-9) / p->pace; /* a coarse clock may say 0 */
}

void qn_note_pass(Prices *p, int rows, double seconds) {
    const int size = MIN(rows, TIMED_ROWS);
    const double sample = at_unit_pace(p, seconds * size / rows);
    Timing *t = &p->passes[size];
    if (t->weight > 1) {
        /* The pace follows a part of the way, and no further for an outlier. */
        const double ratio = MAX(MIN(sample / t->seconds, SURPRISE), 1 / SURPRISE);
        p->pace *= pow(ratio, 0.3);
    }
    for (int i = 1; i <= TIMED_ROWS; i++)
        if (p->passes[i].weight >= FRESH) p->passes[i].weight *= TIMING_FADE;
    add_sample(t, sample);
    /* No batch is much slower than its rows one at a time, whatever the clock said. */
    for (int i = 2; i <= TIMED_ROWS && p->passes[1].weight; i++)
        p->passes[i].seconds = MIN(p->passes[i].seconds, 1.1 * i * p->passes[1].seconds);
    fill_expected(p);
}

void qn_note_step(Prices *p, double seconds) {
    add_sample(&p->step, at_unit_pace(p, seconds));
}

double qn_pass_price(const Prices *p, int rows) {
    const int size = MIN(rows, TIMED_ROWS);
    return p->pace * p->expected[size] * rows / size;
}

double qn_step_price(const Prices *p) {
    return p->step.weight > 1 ? p->pace * p->step.seconds : STEP_SHARE * qn_pass_price(p, 1);
}

void qn_record_init(TrackRecord *r, const float priors[GRADES]) {
    *r = (TrackRecord){.overall = HOPEFUL};
    for (int i = 0; i < GRADES; i++) r->grades[i] = (Tally){priors[i] * GRADE_WEIGHT, GRADE_WEIGHT};
}

static void count(Tally *t, double fade, bool hit) {
    *t = (Tally){t->hits * fade + hit, t->tries * fade + 1};
}

void qn_note_guess(TrackRecord *r, int grade, bool hit) {
    assert(grade >= 0 && grade < GRADES);
    count(&r->grades[grade], GRADE_FADE, hit);
    count(&r->overall, OVERALL_FADE, hit);
    r->trust = r->trust * OVERALL_FADE + hit;
    r->spell += hit;
    r->rested = 0;
}

void qn_note_rest(TrackRecord *r, Prices *p, int rows) {
    r->rested += qn_pass_price(p, rows);
    if (r->rested * (1 + r->spell / GOOD_SPELL) < REST_STEPS * qn_step_price(p)) return;
    if (tally_chance(r->overall) < tally_chance(HOPEFUL)) r->overall = HOPEFUL;
    p->step.weight = 0;
    r->rested = r->spell = 0;
}

double qn_next_chance(const TrackRecord *r) {
    const double chance = tally_chance(r->overall);
    return MIN(chance + 0.6 * sqrt(chance * (1 - chance) / r->overall.tries), 1);
}

int qn_reach(const TrackRecord *r) {
    return 1 + (int)(2 * r->trust);
}

typedef struct Choice {
    int length;
    double tokens, rate;
} Choice;

/* Guesses past those that have been made each take a step, and are right with `chance`. */
static Choice best_choice(const Forecast *f, const Prices *p, int least, int most, double chance) {
    Choice best = {0};
    double tokens = f->tokens, all_right = 1;
    for (int length = 0; length <= most; length++) {
        if (length) {
            /* A guess yields a token only if it and all before it are right. */
            all_right *= length <= f->length ? f->chances[length - 1] : chance;
            tokens += all_right;
        }
        const double drafting = f->seconds + MAX(length - f->length, 0) * qn_step_price(p);
        const double seconds = drafting + qn_pass_price(p, f->rows + length);
        const double rate = (length ? tokens : tokens + LEAST_GAIN) / seconds;
        if (length >= least && rate > best.rate) best = (Choice){length, tokens, rate};
    }
    return best;
}

bool qn_step_pays(const Forecast *f, const Prices *p, double chance, int most) {
    return best_choice(f, p, 0, f->length + most, chance).length > f->length;
}

int qn_settle_length(Forecast *f, const Prices *p, int least) {
    const Choice best = best_choice(f, p, MIN(least, f->length), f->length, 0);
    *f = (Forecast){.rows = f->rows + best.length, .tokens = best.tokens, .seconds = f->seconds};
    return best.length;
}
