#include "meter.h"

#include "args.h"

enum { GROUP_BYTES = THREADS * LIMIT_ROUNDS * 16 };

/* Several times any GPU's caches. */
#define DATA_BYTES ((size_t)1 << 30)

size_t qn_gpu_meter_bytes(size_t room) {
    return MAX(MIN(DATA_BYTES, room) / GROUP_BYTES, 1) * GROUP_BYTES;
}

/* Groups a second. The work doubles until it takes long enough to time. */
static double rate_of(Meter *m, uint32_t limit) {
    const size_t all = m->size / GROUP_BYTES;
    size_t n_groups = 1;
    int repeats = 1;
    m->seconds_for(m, limit, 1, 1); /* a driver may compile it only now */
    for (;;) {
        const double seconds = m->seconds_for(m, limit, n_groups, repeats);
        if (seconds > 0.1) return (double)n_groups * repeats / seconds;
        if (n_groups < all)
            n_groups = MIN(2 * n_groups, all);
        else
            repeats *= 2;
    }
}

DeviceLimits qn_gpu_measure(Meter *m) {
    const double macs = (double)THREADS * LIMIT_ROUNDS * LIMIT_MACS;
    return (DeviceLimits){.bytes_per_second = GROUP_BYTES * rate_of(m, LIMIT_READ),
                          .int8_macs_per_second = macs * rate_of(m, LIMIT_INT8),
                          .f32_macs_per_second = macs * rate_of(m, LIMIT_F32)};
}
