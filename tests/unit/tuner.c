/* The choice of draft lengths, on a simulated machine whose costs and odds are known. */
#include "generate/tuner.h"

#include <math.h>

#include "check.h"

typedef struct Machine {
    double tile, row; /* what each of the first 4 rows adds to a plain pass, and each later one */
    double step;      /* 0 for a drafter that is free */
    double chance;
    double noise; /* how far timings stray, drift, and are now and then interrupted */
} Machine;

typedef struct Run {
    Prices prices;
    TrackRecord record;
    uint64_t seed;
    int rounds;
} Run;

static double pass_cost(const Machine *m, int rows) {
    return 1 + m->tile * (MIN(rows, 4) - 1) + m->row * MAX(rows - 4, 0);
}

static double timed(Run *run, const Machine *m, double cost) {
    const double drift = 1 + m->noise * 3 * sin(run->rounds / 40.0);
    const double interruption = m->noise && !random_below(&run->seed, 40) ? 8 : 0;
    return 0.03 * (cost * drift * (1 + m->noise * random_float(&run->seed)) + interruption);
}

/* The drafter is as sure of itself as can be, whatever its real chance. */
static Run new_run(uint64_t seed) {
    static const float priors[GRADES] = {0.98f};
    Run run = {.seed = seed << 32};
    qn_prices_init(&run.prices);
    qn_record_init(&run.record, priors);
    return run;
}

static void make_guesses(Run *run, const Machine *m, Forecast *f) {
    const int most = MIN(qn_reach(&run->record), MAX_DRAFT);
    while (f->length < most) {
        const double chance = qn_next_chance(&run->record);
        if (m->step && !qn_step_pays(f, &run->prices, chance, most - f->length)) return;
        if (m->step) qn_note_step(&run->prices, timed(run, m, m->step));
        if (m->step) f->seconds += qn_step_price(&run->prices);
        f->chances[f->length++] = tally_chance(run->record.grades[0]);
    }
}

/* Returns the speed over that of plain decoding. */
static double simulate(Run *run, const Machine *m, int n_tokens) {
    double cost = 0;
    int done = 0;
    for (; done < n_tokens; run->rounds++) {
        Forecast f = {.rows = 1, .tokens = 1};
        make_guesses(run, m, &f);
        const int guessed = f.length, length = qn_settle_length(&f, &run->prices, 0);
        qn_note_pass(&run->prices, f.rows, timed(run, m, pass_cost(m, f.rows)));
        cost += guessed * m->step + pass_cost(m, 1 + length);
        done++;
        for (int i = 0; i < MIN(guessed, length + 1); i++) {
            const bool hit = (random_float(&run->seed) + 1) / 2 < m->chance;
            qn_note_guess(&run->record, 0, hit);
            if (!hit) break;
            done += i < length;
        }
        if (!guessed) qn_note_rest(&run->record, &run->prices, 1);
    }
    return done / cost;
}

static double best_fixed_length(const Machine *m) {
    double best = 0, tokens = 0;
    for (int length = 0; length <= MAX_DRAFT; length++) {
        tokens += pow(m->chance, length);
        best = MAX(best, tokens / (length * m->step + pass_cost(m, 1 + length)));
    }
    return best;
}

static void assert_at_least(double value, double least, const Machine *m) {
    if (!(value >= least))
        fail_msg("%.3f is below %.3f: tile %g, row %g, step %g, chance %g, noise %g", value, least,
                 m->tile, m->row, m->step, m->chance, m->noise);
}

/* Bound by arithmetic from 4 rows on; by memory throughout; by arithmetic throughout. */
static const Machine SHAPES[] = {
    {.tile = 0.12, .row = 0.3}, {.tile = 0.01, .row = 0.01}, {.tile = 0.95, .row = 0.95}};

TEST(comes_near_the_best_fixed_length) {
    static const double steps[] = {0, 0.1, 0.3}, chances[] = {0.6, 0.8, 0.98};
    for (int i = 0; i < 3 * 3 * 3 * 2; i++) {
        Machine m = SHAPES[i % 3];
        m.step = steps[i / 3 % 3];
        m.chance = chances[i / 9 % 3];
        m.noise = i < 27 ? 0 : 0.1;
        double mean = 0;
        for (int seed = 0; seed < 4; seed++) {
            Run run = new_run(4 * i + seed);
            mean += simulate(&run, &m, 2000) / 4;
        }
        assert_at_least(mean, 0.92 * best_fixed_length(&m), &m);
    }
}

TEST(a_useless_drafter_costs_little_even_in_a_short_text) {
    static const double steps[] = {0, 0.02, 0.1, 1};
    for (int i = 0; i < 3 * 4 * 2; i++) {
        Machine m = SHAPES[i % 3];
        m.step = steps[i / 3 % 4];
        m.noise = i < 12 ? 0 : 0.1;
        Run run = new_run(i);
        assert_at_least(simulate(&run, &m, 128), 0.95, &m);
        assert_at_least(simulate(&run, &m, 4000), 0.98, &m);
    }
}

TEST(a_perfect_draft_as_slow_as_the_target_is_left_alone) {
    const Machine m = {.tile = 0.12, .row = 0.3, .step = 1, .chance = 1};
    Run run = new_run(0);
    assert_at_least(simulate(&run, &m, 2000), 0.99, &m);
}

TEST(a_drafter_that_becomes_useful_is_taken_up_again) {
    for (int costly = 0; costly <= 1; costly++) {
        Machine m = {.tile = 0.12, .row = 0.3, .step = 0.1 * costly};
        Run run = new_run(0);
        simulate(&run, &m, 1000);
        m.chance = 0.9;
        simulate(&run, &m, 200);
        assert_at_least(simulate(&run, &m, 1000), 0.92 * best_fixed_length(&m), &m);
    }
}

TEST(an_unlucky_first_timing_is_forgotten) {
    const Machine m = {.tile = 0.12, .row = 0.3, .step = 0.1, .chance = 0.8};
    for (int rows = 1; rows <= 4; rows++) {
        Run run = new_run(rows);
        qn_note_pass(&run.prices, rows, 5);
        qn_note_step(&run.prices, 5);
        simulate(&run, &m, 300);
        assert_at_least(simulate(&run, &m, 2000), 0.92 * best_fixed_length(&m), &m);
    }
}

TEST(one_slow_size_does_not_hide_the_larger_ones) {
    const Machine m = {.tile = 0.12, .row = 0.3, .chance = 1};
    for (int slow = 2; slow <= 4; slow++) {
        Run run = new_run(0);
        for (int rows = slow; rows > 0; rows--)
            qn_note_pass(&run.prices, rows, rows == slow ? 5 : 0.03);
        assert_at_least(simulate(&run, &m, 128), 0.85 * best_fixed_length(&m), &m);
    }
}

static int length_for(const Prices *prices, int rows, double chance, int least) {
    Forecast f = {.rows = rows, .tokens = rows, .length = MAX_DRAFT};
    for (int i = 0; i < MAX_DRAFT; i++) f.chances[i] = chance;
    const int length = qn_settle_length(&f, prices, least);
    assert_int_equal(f.rows, rows + length);
    return length;
}

TEST(drafts_fill_the_cheap_rows_that_other_sequences_leave) {
    Prices prices;
    qn_prices_init(&prices);
    for (int rows = 1; rows <= 2 * TIMED_ROWS; rows += 1 + rows / 32)
        qn_note_pass(&prices, rows, MAX(rows, 8));
    assert_int_equal(length_for(&prices, 1, 0.7, 0), 7);
    assert_int_equal(length_for(&prices, 5, 0.7, 0), 3);
    assert_int_equal(length_for(&prices, 8, 0.7, 0), 0);
    assert_int_equal(length_for(&prices, 500, 0.7, 0), 0);
    assert_int_equal(length_for(&prices, 1, 0, 0), 0);
    assert_int_equal(length_for(&prices, 8, 0, 6), 6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(comes_near_the_best_fixed_length),
        cmocka_unit_test(a_useless_drafter_costs_little_even_in_a_short_text),
        cmocka_unit_test(a_perfect_draft_as_slow_as_the_target_is_left_alone),
        cmocka_unit_test(a_drafter_that_becomes_useful_is_taken_up_again),
        cmocka_unit_test(an_unlucky_first_timing_is_forgotten),
        cmocka_unit_test(one_slow_size_does_not_hide_the_larger_ones),
        cmocka_unit_test(drafts_fill_the_cheap_rows_that_other_sequences_leave),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
