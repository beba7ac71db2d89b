/* Measures the two ceilings of this machine: reading memory, and multiplying. */
#include <string.h>

#include "base/clock.h"
#include "base/pages.h"
#include "cpu.h"

/* Far larger than any cache that one process gets. */
static const size_t MEMORY_BYTES = (size_t)1 << 30;
enum { TRIES = 6, MAX_STREAMS = 8, ARITHMETIC_REPEATS = 4 };

typedef struct Trial {
    const Kernels *kernels;
    uint8_t *data;
    size_t share;
    int streams;
    double (*arithmetic)(void);
    double work[MAX_THREADS];
} Trial;

static void fill(void *arg, int task, int thread) {
    const Trial *t = arg;
    (void)thread;
    memset(t->data + task * t->share, 1, t->share);
}

static void work(void *arg, int task, int thread) {
    Trial *t = arg;
    (void)thread;
    t->work[task] = 0;
    if (t->arithmetic)
        for (int i = 0; i < ARITHMETIC_REPEATS; i++) t->work[task] += t->arithmetic();
    else
        t->work[task] = t->kernels->read_peak(t->data + task * t->share, t->share, t->streams);
}

static double best_rate(Pool *pool, Trial *t) {
    double best = 0;
    for (int i = 0; i < TRIES; i++) {
        const double start = qn_seconds();
        qn_pool_run(pool, qn_pool_threads(pool), work, t);
        const double rate = t->work[0] * qn_pool_threads(pool) / (qn_seconds() - start);
        best = MAX(best, rate);
    }
    return best;
}

QuernStatus qn_cpu_measure(Device *device, Pool *pool, DeviceLimits *limits, QuernError *err) {
    CpuDevice *cpu = (CpuDevice *)device;
    const size_t spare = qn_memory_available() / 2, size = MIN(MEMORY_BYTES, spare);
    Trial t = {.kernels = &cpu->kernels, .share = size / qn_pool_threads(pool) / 4096 * 4096};
    t.data = t.share ? qn_pages_alloc(size) : NULL;
    if (!t.data) return FAIL_MEMORY(err);
    qn_pool_run(pool, qn_pool_threads(pool), fill, &t);
    *limits = (DeviceLimits){0};
    for (t.streams = 2; t.streams <= MAX_STREAMS; t.streams *= 2) {
        const double rate = best_rate(pool, &t);
        limits->bytes_per_second = MAX(limits->bytes_per_second, rate);
    }
    qn_pages_free(t.data, size);

    t.arithmetic = cpu->kernels.int8_peak;
    limits->int8_macs_per_second = best_rate(pool, &t);
    t.arithmetic = cpu->kernels.f32_peak;
    limits->f32_macs_per_second = best_rate(pool, &t);
    return QUERN_OK;
}
