/* What every unit test includes: cmocka, and seeded random numbers. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/error.h"
#include "base/math.h"

/* Fails with the library's message. `call` must report to a QuernError named `err`. */
#define assert_ok(call)                                                                            \
    do {                                                                                           \
        QuernError err = {0};                                                                      \
        if (call) {                                                                                \
            fail_msg("%s", err.message);                                                           \
            __builtin_unreachable();                                                               \
        }                                                                                          \
    } while (0)

#define TEST(name) static void name(void **state __attribute__((unused)))

static inline uint32_t random_below(uint64_t *seed, uint32_t limit) {
    return (uint32_t)(hash64((*seed)++) % limit);
}

/* Uniform in [-1, 1). */
static inline float random_float(uint64_t *seed) {
    return (float)random_below(seed, 1 << 24) * 0x1p-23f - 1;
}
