/* Measures a card's bandwidth and arithmetic. */
#include "backends/gpu/meter.h"

#include <math.h>

#include "base/clock.h"
#include "card.h"

typedef struct CardMeter {
    Meter base;
    Card *card;
    uint8_t *data;
} CardMeter;

static double seconds_for(Meter *base, uint32_t limit, size_t n_blocks, int repeats) {
    static const CudaKernel *const kernels[] = {[LIMIT_READ] = &qn_cuda_limit_read,
                                                [LIMIT_F32] = &qn_cuda_limit_f32,
                                                [LIMIT_INT8] = &qn_cuda_limit_tensor};
    const CardMeter *m = (const CardMeter *)base;
    const LimitArgs args = {(uintptr_t)m->data};
    qn_cuda_finish(m->card);
    const double start = qn_seconds();
    for (int i = 0; i < repeats; i++)
        qn_cuda_launch(m->card, kernels[limit], (Push){0}, &args, n_blocks, 0);
    qn_cuda_finish(m->card);
    return m->card->failure.status ? INFINITY : qn_seconds() - start;
}

QuernStatus qn_cuda_measure(Device *device, Pool *pool, DeviceLimits *limits, QuernError *err) {
    (void)pool;
    Card *card = qn_cuda_enter(device);
    size_t free_bytes = 0, total;
    (void)ATTEMPT(card, cudaMemGetInfo(&free_bytes, &total), "measuring");
    CardMeter m = {{seconds_for, qn_gpu_meter_bytes(free_bytes / 2)}, .card = card};
    const QuernStatus status = qn_cuda_allocate(card, &m.data, m.base.size, err);
    if (!status &&
        ATTEMPT(card, cudaMemsetAsync(m.data, 0, m.base.size, card->stream), "measuring"))
        *limits = qn_gpu_measure(&m.base);
    qn_cuda_release(card, m.data);
    return qn_cuda_leave(card, status, err);
}
