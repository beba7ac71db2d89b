/* Attention in floats, for caches of f32, and the merge that ends either kind. */
#include "attend.cuh"

DEVICE float cached(uint32_t type, uint8_t *head, uint32_t size, uint32_t index) {
    if (type == TYPE_F32) return ((const float *)head)[index];
    if (type == TYPE_F16) return from_half(((const uint16_t *)head)[index]);
    return (int8_t)head[index] * from_half(*scale_at(head, size, index));
}

/* A warp has one part of one query's history. Each lane scores a position of a page, and then
 * weighs every 32nd dimension. */
KERNEL(attend_floats, AttendJob, WARP, 1) {
    SHARED float weights[PAGE];
    const AttendArgs &args = job.args;
    const uint32_t query = block_index() / args.n_parts, part = block_index() % args.n_parts;
    const uint32_t head = query % args.n_queries / (args.n_queries / args.cache.n_heads);
    const int lane = (int)lane_index();
    const View view = view_of(push, args, query / args.n_queries, part);
    const float *x = query_at(push, args, query);
    float top = NOTHING, sum = 0, weighted[MAX_HEAD_SIZE / WARP] = {};
    for (int page = view.first & -PAGE; page < view.end && view.first < view.end; page += PAGE) {
        const int first = MAX(view.first - page, 0), end = MIN(view.end - page, PAGE);
        const bool seen = lane >= first && lane < end;
        uint8_t *keys = head_at(push, args.cache, view.table, head, page, true);
        float score = 0;
        for (uint32_t d = 0; seen && d < args.size; d++)
            score = fmaf(x[d], cached(job.type_a, keys, job.size, lane * job.size + d), score);
        score = seen ? score * args.scale : NOTHING;
        const float highest = fmaxf(top, lanes_max(score)), kept = expf(top - highest);
        top = highest;
        sync_warp();
        weights[lane] = seen ? expf(score - top) : 0;
        sum = fmaf(sum, kept, weights[lane]);
        sync_warp();
        uint8_t *values = keys + args.cache.key_bytes;
        UNROLLED for (uint32_t i = 0; i < MAX_HEAD_SIZE / WARP; i++) {
            if (i * WARP >= job.size) break;
            weighted[i] *= kept;
            ROLLED for (int slot = first; slot < end; slot++) {
                const uint32_t index = slot * job.size + i * WARP + lane;
                weighted[i] =
                    fmaf(weights[slot], cached(job.type_b, values, job.size, index), weighted[i]);
            }
        }
    }
    float *result = part_at(job, query, part);
    sum = lanes_sum(sum);
    if (!lane) *(float2 *)result = {top, sum};
    UNROLLED for (uint32_t i = 0; i < MAX_HEAD_SIZE / WARP; i++) {
        if (i * WARP < job.size) result[4 + i * WARP + lane] = weighted[i];
    }
}

/* For one query: merges its parts and its sink, and applies its gate. */
KERNEL(merge, AttendJob, THREADS, 1) {
    const AttendArgs &args = job.args;
    const uint32_t row = block_index() / args.n_queries, head = block_index() % args.n_queries;
    const float sink = args.sinks ? at<float>(args.sinks)[head] : NOTHING;
    float top = sink;
    for (uint32_t p = 0; p < args.n_parts; p++) top = fmaxf(top, *part_at(job, block_index(), p));
    for (uint32_t d = thread_index(); d < args.size; d += THREADS) {
        float sum = args.sinks ? expf(sink - top) : 0, y = 0;
        for (uint32_t p = 0; p < args.n_parts; p++) {
            const float *part = part_at(job, block_index(), p), factor = expf(part[0] - top);
            sum = fmaf(part[1], factor, sum);
            y = fmaf(part[4 + d], factor, y);
        }
        y /= sum;
        if (args.gates.address)
            y *= sigmoid(row_of(push, args.gates, row)[(2 * head + 1) * args.size + d]);
        row_of(push, args.result, row)[head * args.size + d] = y;
    }
}
