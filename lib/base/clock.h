#pragma once

#include <time.h>

/* From an arbitrary start; never goes back. */
static inline double qn_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
