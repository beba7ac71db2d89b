/* Predicts how long work will take, from how long earlier submissions took. Drivers reset a device
 * whose submission runs for about two seconds, and cards differ a thousandfold in speed. */
#pragma once

#include "shaders.h"

/* What a submission should take at most. */
#define TARGET_SECONDS 0.1

/* Multiply-adds or their like, by shader. Each shader has a speed of its own. */
typedef struct ShaderWork {
    double of[N_SHADERS];
    double certain[N_SHADERS]; /* the part of that which is sure to be done */
} ShaderWork;

/* A dispatch, whose workgroups share its work evenly. The host does not know how rows are routed to
 * experts, so it provides for the worst, and workgroups after the certain ones may return at once.
 */
typedef struct Grid {
    size_t n_groups, n_certain;
    double work;
} Grid;

/* Adds that of `n` workgroups, from `first` on. */
void qn_vk_count_groups(ShaderWork *work, int shader, Grid grid, size_t first, size_t n);

typedef struct Pace {
    double seconds_each[N_SHADERS];
} Pace;

/* Until something is timed, it assumes the slowest of GPUs. */
void qn_vk_pace_init(Pace *pace);
double qn_vk_predict(const Pace *pace, const ShaderWork *work);
void qn_vk_learn(Pace *pace, const ShaderWork *work, double seconds);
