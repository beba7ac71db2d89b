/* Rounding runs of weights to codebook entries. Compiled once for each instruction set. A lane
 * holds one of a cell's neighbours. */
#include <math.h>

#include "quant/neighbours.h"

enum { BATCH = 32 };

/* Beyond this, a step's square would drown the others of its run. */
#define MAX_STEPS 1024.0f

/* The analyzer cannot know that n is whole runs, and whole eights where signs must be even. */
// NOLINTBEGIN(clang-analyzer-core.UndefinedBinaryOperatorResult)

/* Where eight signs come out odd, the weight that loses least by it takes the wrong one. */
static ALWAYS_INLINE void make_signs_even(float *signs, float *targets, int *levels,
                                          const float *losses) {
    int cheapest = 0, negative = 0;
    for (int i = 0; i < 8; i++) {
        negative += signs[i] < 0;
        cheapest = losses[i] < losses[cheapest] ? i : cheapest;
    }
    /* -1 if the count is odd, and else 1. A branch here would be mispredicted half the time. */
    const float flip = (float)(1 - negative % 2 * 2);
    signs[cheapest] *= flip;
    targets[cheapest] *= flip;
    levels[cheapest] *= 1 - negative % 2;
}

static ALWAYS_INLINE void round_batch(const Codebook *book, int run, float *codes,
                                      const float *steps, const float *importance, int n) {
    const int n_near = run * NEIGHBOURS_PER_WEIGHT, n_levels = run == 4 ? 8 : 3;
    const float first = book->first, per_gap = book->per_gap, top = (float)n_levels - 1;
    float signs[BATCH], targets[BATCH], losses[BATCH];
    int levels[BATCH];
    for (int i = 0; i < n; i++) {
        const float size = fabsf(steps[i]), target = size < MAX_STEPS ? size : MAX_STEPS;
        const float level = (target - first) * per_gap + 0.5f; /* over -1, so it truncates to 0 */
        signs[i] = copysignf(1, steps[i]);
        targets[i] = target;
        levels[i] = MIN((int)level, (int)top);
        losses[i] = importance[i] * target * (target + 2 * first);
    }
    for (int i = 0; book->even_signs && i < n; i += 8)
        make_signs_even(signs + i, targets + i, levels + i, losses + i);

    for (int at = 0; at < n; at += run) {
        int cell = 0;
        for (int i = run - 1; i >= 0; i--) cell = cell * n_levels + levels[at + i];
        const int8_t *near = book->neighbours + cell * run * n_near;
        near += least_tag(compare_neighbours(near, run, targets + at, importance + at));
        for (int i = 0; i < run; i++) codes[at + i] = signs[at + i] * near[i * n_near];
    }
}
// NOLINTEND(clang-analyzer-core.UndefinedBinaryOperatorResult)

void FOR_THIS_ISA(qn_round_runs)(const Codebook *book, float *codes, const float *steps,
                                 const float *importance, int n) {
    for (int i = 0; i < n; i += BATCH) {
        if (book->run == 4)
            round_batch(book, 4, codes + i, steps + i, importance + i, MIN(n - i, BATCH));
        else
            round_batch(book, 8, codes + i, steps + i, importance + i, MIN(n - i, BATCH));
    }
}
