/* Predicts how long work will take, from how long earlier submissions took. Drivers reset a device
 * whose submission runs for about two seconds, and cards differ a thousandfold in speed. */
#pragma once

#include "shaders.h"

/* What a submission should take at most. */
#define TARGET_SECONDS 0.1

/* Multiply-adds or their like, by shader. Each shader has a speed of its own. */
typedef struct ShaderWork {
    double of[N_SHADERS];
} ShaderWork;

typedef struct Pace {
    double seconds_each[N_SHADERS];
} Pace;

/* Until something is timed, it assumes the slowest of GPUs. */
void qn_vk_pace_init(Pace *pace);
double qn_vk_predict(const Pace *pace, const ShaderWork *work);
void qn_vk_learn(Pace *pace, const ShaderWork *work, double seconds);
