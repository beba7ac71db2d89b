/* The search for IQ1_S and IQ1_M, compiled once for each instruction set. A run of eight codes is
 * an entry of -8, 0 and 8, plus a shift of 1 or -1 (the format's delta) that a unit shares.
 *
 * Each group first finds its scale as if any float could be stored. The block's half is chosen to
 * suit those, each group tries the nearest odd multiples of it, and least squares refits it. */
#include "quant/neighbours.h"
#include "quant/trial.h"

enum { RUN = 8, N_NEAR = RUN * NEIGHBOURS_PER_WEIGHT, UNIT_TRIES = 16 };

/* Beyond this, a step's square would drown the others of its run. */
#define MAX_STEPS 256.0f

/* Returns the cost. */
static ALWAYS_INLINE float round_run(const Codebook *book, float *codes, const float *steps,
                                     const float *importance, float shift) {
    float targets[RUN];
    int cell = 0;
    for (int i = 0; i < RUN; i += LANES)
        store_floats(targets + i,
                     clamp(load_floats(steps + i) - shift, splat(-MAX_STEPS), splat(MAX_STEPS)));
    for (int i = RUN - 1; i >= 0; i--) cell = 3 * cell + (targets[i] > -4) + (targets[i] > 4);

    const int8_t *near = book->neighbours + cell * RUN * N_NEAR;
    const Floats best = compare_neighbours(near, RUN, targets, importance);
    near += least_tag(best);
    for (int i = 0; i < RUN; i++) codes[i] = (float)near[i * N_NEAR] + shift;
    return least_lane(best)[0];
}

void FOR_THIS_ISA(qn_round_shifted)(const Codebook *book, float *codes, const float *steps,
                                    const float *importance, int n) {
    float lowered[SPAN], up = 0, down = 0;
    for (int i = 0; i < n; i += RUN) {
        up += round_run(book, codes + i, steps + i, importance + i, 1);
        down += round_run(book, lowered + i, steps + i, importance + i, -1);
    }
    if (down < up) memcpy(codes, lowered, n * sizeof(float));
}

typedef struct Block {
    const Scheme *scheme;
    const Codebook *book;
    int group;
    const float *x;
    float shares[MAX_BLOCK_VALUES];
} Block;

/* A group's codes. With them, a scale s has the error s * (s * squares - 2 * along) + a constant.
 */
typedef struct Coded {
    float codes[SPAN], along, squares;
} Coded;

static void code_group(Coded *c, const Block *b, int g, float scale) {
    const int n = b->group, unit = b->scheme->codes.unit;
    const float *x = b->x + g * n, *shares = b->shares + g * n;
    const Floats per_step = inverse(splat(scale));
    float steps[SPAN] = {0}, along[SPAN] = {0}, squares[SPAN] = {0};
    for (int i = 0; i < n; i += LANES) store_floats(steps + i, load_floats(x + i) * per_step);
    for (int i = 0; i < n; i += unit)
        FOR_THIS_ISA(qn_round_shifted)(b->book, c->codes + i, steps + i, shares + i, unit);
    for (int i = 0; i < n; i += LANES) {
        const Floats code = load_floats(c->codes + i), weighted = code * load_floats(shares + i);
        store_floats(along + i, weighted * load_floats(x + i));
        store_floats(squares + i, weighted * code);
    }
    c->along = sum_of(along, n);
    c->squares = sum_of(squares, n); /* never zero, as no code or share is */
}

/* The number whose odd multiples come closest to n scales. A lane holds a candidate. */
static float best_unit(const Scheme *scheme, const float *scales, const float *stiffness, int n) {
    float top = 0;
    for (int g = 0; g < n; g++) top = MAX(scales[g], top);
    const Floats highest = splat(scheme->highest_factor);
    float units[UNIT_TRIES];
    for (int k = 0; k < UNIT_TRIES; k++) units[k] = top / (2 * highest[0] + 0.3f * (float)k);
    Floats best = splat(INFINITY);
    for (int k = 0; k < UNIT_TRIES; k += LANES) {
        const Floats unit = load_floats(units + k), per_two = inverse(2 * unit);
        Floats cost = {0};
        for (int g = 0; g < n; g++) {
            const Floats factor = nearest(clamp(scales[g] * per_two - 0.5f, splat(0), highest));
            const Floats e = scales[g] - unit * (2 * factor + 1);
            cost += stiffness[g] * e * e;
        }
        best = lesser(tagged(cost, k), best);
    }
    return units[least_tag(best)];
}

/* Tries the factors around a scale, and returns the best one. */
static int best_factor(Coded *best, const Block *b, int g, float scale, float unit, int tries) {
    const float middle = unit > 0 ? scale / (2 * unit) - 0.5f : 0;
    const float lowest = middle + 1 - 0.5f * (float)tries;
    const int first = (int)MIN(MAX(lowest, 0), (float)(b->scheme->highest_factor + 1 - tries));
    float least = INFINITY;
    int chosen = first;
    for (int factor = first; factor < first + tries; factor++) {
        const float s = unit * (float)(2 * factor + 1);
        Coded c;
        code_group(&c, b, g, s);
        const float error = s * (s * c.squares - 2 * c.along);
        if (error >= least) continue;
        least = error;
        chosen = factor;
        *best = c;
    }
    return chosen;
}

void FOR_THIS_ISA(qn_search_iq1)(const WeightType *type, Found *found, const float *weights,
                                 const float *importance) {
    const Scheme *scheme = &qn_schemes[type->id];
    const int size = type->group, n_groups = MAX_BLOCK_VALUES / size;
    Block b = {.scheme = scheme, .book = qn_codebook(type->id), .group = size, .x = weights};
    load_shares(b.shares, importance, MAX_BLOCK_VALUES);

    Coded c = {0};
    float scales[MAX_GROUPS] = {0}, stiffness[MAX_GROUPS] = {0};
    for (int g = 0; g < n_groups; g++) {
        Weighted group;
        load_weighted(&group, weights + g * size, b.shares + g * size, size);
        code_group(&c, &b, g, ternary_scale(&group, false) / 8);
        scales[g] = c.along / c.squares;
        stiffness[g] = c.squares;
    }
    const float unit = best_unit(scheme, scales, stiffness, n_groups);

    const int tries = scheme->effort[importance != NULL].scale_tries;
    float along = 0, squares = 0;
    for (int g = 0; g < n_groups; g++) {
        const int factor = best_factor(&c, &b, g, scales[g], unit, tries);
        const float odd = (float)(2 * factor + 1);
        found->scale_factor[g] = (int8_t)factor;
        for (int i = 0; i < size; i++) found->code[g * size + i] = (int8_t)c.codes[i];
        along += odd * c.along;
        squares += odd * odd * c.squares;
    }
    found->d[0] = finite_half(along / squares / scheme->odd_unit);
    for (int g = 0; g < n_groups; g++) {
        found->scale[g] = scale_of_factor(scheme, found->d[0], found->scale_factor[g]);
        found->min[g] = 0;
    }
}
