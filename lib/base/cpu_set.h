/* Sets of CPUs, which are hardware threads under the system's numbers. */
#pragma once

#include "base/error.h"

enum { MAX_CPUS = 1024, CPU_MASK_SIZE = MAX_CPUS / 4 + 3 };

typedef struct CpuSet {
    uint64_t words[MAX_CPUS / 64];
} CpuSet;

static inline bool has_cpu(const CpuSet *set, int cpu) {
    return set->words[cpu / 64] >> cpu % 64 & 1;
}

static inline void add_cpu(CpuSet *set, int cpu) {
    set->words[cpu / 64] |= (uint64_t)1 << cpu % 64;
}

static inline int count_cpus(const CpuSet *set) {
    int count = 0;
    for (size_t i = 0; i < COUNT(set->words); i++) count += __builtin_popcountll(set->words[i]);
    return count;
}

static inline CpuSet common_cpus(CpuSet a, const CpuSet *b) {
    for (size_t i = 0; i < COUNT(a.words); i++) a.words[i] &= b->words[i];
    return a;
}

/* These add to the set. A mask is hexadecimal, with or without 0x, and its lowest bit is CPU 0. A
 * list is like "0-3,8,12-", where a range may leave out either end. */
QuernStatus qn_add_cpu_mask(CpuSet *set, const char *mask, QuernError *err);
QuernStatus qn_add_cpu_list(CpuSet *set, const char *list, QuernError *err);

void qn_write_cpu_mask(char mask[CPU_MASK_SIZE], const CpuSet *set);
