/* A span of the columns of a recurrence's state. */
#include "tiles.h"

enum { VECTORS = SPAN / LANES };

static void update(float *state, int size, float decay, const float *a, const float *b) {
    vfloat along[VECTORS];
    EACH_SUM(r, 1, v, VECTORS) along[v] = load(b + v * LANES);
    for (int i = 0; i < size; i++, state += SPAN) {
        const vfloat factor = splat(a[i]);
        EACH_SUM(r, 1, v, VECTORS) {
            store(state + v * LANES, fused(factor, along[v], load(state + v * LANES) * decay));
        }
    }
}

/* Even and odd rows are summed apart, so that the additions do not wait for each other. */
static void recall(float *out, const float *state, int size, const float *x) {
    vfloat sums[2][VECTORS] = {0};
    int i = 0;
    for (; i + 2 <= size; i += 2) {
        EACH_SUM(r, 2, v, VECTORS) {
            sums[r][v] =
                fused(load(state + (i + r) * SPAN + v * LANES), splat(x[i + r]), sums[r][v]);
        }
    }
    EACH_SUM(r, 1, v, VECTORS) {
        if (i < size)
            sums[0][v] = fused(load(state + i * SPAN + v * LANES), splat(x[i]), sums[0][v]);
        store(out + v * LANES, sums[0][v] + sums[1][v]);
    }
}

void FOR_ISA(qn_cpu_state)(TrainKernels *k) {
    k->update = update;
    k->recall = recall;
}
