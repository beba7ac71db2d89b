#include "pace.h"

#include <math.h>

#define CAUTIOUS_RATE 1e10 /* multiply-adds a second */
#define MAX_SPEEDUP 8.0    /* from one timing */

void qn_vk_pace_init(Pace *pace) {
    for (int id = 0; id < N_SHADERS; id++) pace->seconds_each[id] = 1 / CAUTIOUS_RATE;
}

double qn_vk_predict(const Pace *pace, const ShaderWork *work) {
    double seconds = 0;
    for (int id = 0; id < N_SHADERS; id++) seconds += work->of[id] * pace->seconds_each[id];
    return seconds;
}

/* A submission mixes shaders, and only its whole time is known. If it was slow, any of them may be
 * to blame, so all are marked down. If it was quick, each gains by its share of the prediction, so
 * one that has hardly run keeps its cautious speed. */
void qn_vk_learn(Pace *pace, const ShaderWork *work, double seconds) {
    const double predicted = qn_vk_predict(pace, work);
    if (predicted <= 0 || seconds <= 0) return;
    const double ratio = fmax(seconds / predicted, 1 / MAX_SPEEDUP);
    /* A short submission is mostly fixed costs, which say nothing about long ones. */
    if (ratio > 1 && seconds < TARGET_SECONDS / 2) return;
    for (int id = 0; id < N_SHADERS; id++) {
        const double share = work->of[id] * pace->seconds_each[id] / predicted;
        if (share > 0) pace->seconds_each[id] *= ratio > 1 ? ratio : pow(ratio, share);
    }
}
