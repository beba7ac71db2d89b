/* Loops that find the device's limits. What they write is never the case, but keeps the compiler
 * from dropping the work. */
#include "common.cuh"

DEVICE void keep(const LimitArgs &args, uint32_t result) {
    if (result == 0x9e3779b9) *at<uint32_t>(args.data) = result;
}

KERNEL(limit_read, LimitArgs, THREADS, 8) {
    const uint8_t *own =
        at<uint8_t>(job.data) + (size_t)block_index() * THREADS * LIMIT_ROUNDS * 16;
    uint32_t sum = 0;
    ROLLED for (int first = 0; first < LIMIT_ROUNDS; first += 8) {
        UNROLLED for (int i = first; i < first + 8; i++) {
            const uint4 x = load_constant<uint4>(own + 16 * (i * THREADS + thread_index()));
            sum += x.x + x.y + x.z + x.w;
        }
    }
    keep(job, sum);
}

KERNEL(limit_f32, LimitArgs, THREADS, 8) {
    float sums[4] = {1, 2, 3, 4};
    ROLLED for (int round = 0; round < LIMIT_ROUNDS; round++) {
        UNROLLED for (int i = 0; i < LIMIT_MACS; i++) {
            sums[i % 4] = fmaf(sums[i % 4], 0.5f, thread_index());
        }
    }
    keep(job, bits_of(sums[0] + sums[1] + sums[2] + sums[3]));
}

/* Prompts multiply quantized weights on the tensor cores, so those stand for the 8-bit limit. */
KERNEL(limit_tensor, LimitArgs, THREADS, 8) {
    enum { LANE_MACS = 16 * 8 * 16 / WARP };
    const uint32_t x = thread_index();
    float4 sums[LIMIT_MACS / LANE_MACS] = {};
    ROLLED for (int round = 0; round < LIMIT_ROUNDS; round++) {
        UNROLLED for (uint32_t i = 0; i < COUNT(sums); i++)
            multiply_add(sums[i], {x, x, x, x}, i, x);
    }
    keep(job, bits_of(sums[0].x + sums[1].y + sums[2].z + sums[3].w));
}
