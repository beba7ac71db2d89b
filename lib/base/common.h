/* Small helpers that every part uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIV_UP(n, unit) (((n) + (unit)-1) / (unit))
#define ROUND_UP(n, unit) (DIV_UP(n, unit) * (unit))

#define PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))

/* Kernels are inlined and unrolled to live in registers. Where speed does not count, as under a
 * sanitizer, that would only cost minutes of compiling. */
#ifdef QN_ROLLED
#define ALWAYS_INLINE inline
#else
#define ALWAYS_INLINE inline __attribute__((always_inline))
#endif

/* Sizes that come from a file go through these. They return false on overflow. */
static inline bool checked_mul(size_t a, size_t b, size_t *product) {
    return !__builtin_mul_overflow(a, b, product);
}

static inline bool checked_add(size_t a, size_t b, size_t *sum) {
    return !__builtin_add_overflow(a, b, sum);
}

/* POSIX has this call, but macOS does not declare it. */
#ifdef __APPLE__
#include <stdlib.h>
#define reallocarray qn_reallocarray
static inline void *reallocarray(void *items, size_t count, size_t size) {
    return realloc(items, checked_mul(count, size, &size) ? size : SIZE_MAX);
}
#endif
