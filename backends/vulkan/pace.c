#include "pace.h"

#include <math.h>

#define CAUTIOUS_RATE 1e10 /* multiply-adds a second */
#define MAX_SPEEDUP 8.0    /* from one timing */

void qn_vk_count_groups(ShaderWork *work, int shader, Grid grid, size_t first, size_t n) {
    if (!n) return;
    const double each = grid.work / (double)grid.n_groups;
    work->of[shader] += each * (double)n;
    if (first < grid.n_certain)
        work->certain[shader] += each * (double)MIN(n, grid.n_certain - first);
}

void qn_vk_pace_init(Pace *pace) {
    for (int id = 0; id < N_SHADERS; id++) pace->seconds_each[id] = 1 / CAUTIOUS_RATE;
}

static double seconds_for(const Pace *pace, const double *work) {
    double seconds = 0;
    for (int id = 0; id < N_SHADERS; id++) seconds += work[id] * pace->seconds_each[id];
    return seconds;
}

double qn_vk_predict(const Pace *pace, const ShaderWork *work) {
    return seconds_for(pace, work->of);
}

/* A submission mixes shaders, and only its whole time is known. If it was slow, any of them may be
 * to blame, so all are marked down. If it was quick, each gains by its share of the prediction, so
 * one that has hardly run keeps its cautious speed. Work that may not have been done proves no
 * speed. */
void qn_vk_learn(Pace *pace, const ShaderWork *work, double seconds) {
    const double most = seconds_for(pace, work->of), least = seconds_for(pace, work->certain);
    if (most <= 0 || seconds <= 0) return;
    if (seconds < least) {
        const double ratio = fmax(seconds / least, 1 / MAX_SPEEDUP);
        for (int id = 0; id < N_SHADERS; id++) {
            const double share = work->certain[id] * pace->seconds_each[id] / least;
            pace->seconds_each[id] *= pow(ratio, share);
        }
    }
    /* A short submission is mostly fixed costs, which say nothing about long ones. */
    if (seconds <= most || seconds < TARGET_SECONDS / 2) return;
    for (int id = 0; id < N_SHADERS; id++)
        if (work->of[id] > 0) pace->seconds_each[id] *= seconds / most;
}
