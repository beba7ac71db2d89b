/* Functions whose results reach logits or sampled tokens. libm's vary with the CPU and the library
 * version; these use only correctly rounded operations, so they give the same bits everywhere. */
#pragma once

#include <stdint.h>

double qn_exp(double x);
double qn_log(double x);

/* For a positive base. */
double qn_pow(double base, double exponent);

/* A stateless random number: SplitMix64's output for a counter. */
static inline uint64_t hash64(uint64_t x) {
    x = (x + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}
