/* The ops that take a row at a time: embed, norm, gather, clamp and pool. */
#include "weights.cuh"

DEVICE void add_row(float sums[SPAN], uint32_t type, const uint8_t *row, uint32_t n_spans,
                    uint32_t span, float scale) {
    Codes codes = {};
    if (is_quantized(type)) codes = unpack(type, fetch(type, row, n_spans, span), span);
    UNROLLED for (uint32_t k = 0; k < 4; k++) {
        const Eight w =
            is_quantized(type) ? eight_of(codes, k) : load_eight(type, row, 4 * span + k);
        const float x[8] = {w.a.x, w.a.y, w.a.z, w.a.w, w.b.x, w.b.y, w.b.z, w.b.w};
        UNROLLED for (uint32_t i = 0; i < 8; i++) {
            sums[8 * k + i] += x[i] * scale;
        }
    }
}

/* A thread looks up one span. job.count is the type of the table of segments. */
KERNEL(embed, EmbedJob, THREADS, 1) {
    const EmbedArgs &args = job.args;
    const uint32_t n_spans = DIV_UP(args.width, SPAN), across = DIV_UP(n_spans, THREADS);
    const uint32_t row = block_index() / across;
    const uint32_t span = block_index() % across * THREADS + thread_index();
    if (span >= n_spans) return;
    const StepRow &token = token_of(push, row);
    const uint32_t n = MIN((uint32_t)SPAN, args.width - span * SPAN);
    float sums[SPAN] = {}, *result = row_of(push, args.result, row) + span * SPAN;
    ROLLED for (int t = 0; t < 3; t++) {
        const Spread &table = t == 0 ? args.tokens : (t == 1 ? args.segments : args.positions);
        const int index = t == 0 ? token.token : (t == 1 ? token.segment : token.position);
        const uint32_t type = t == 0 ? job.type_a : (t == 1 ? job.count : job.type_b);
        if (table.first)
            add_row(sums, type, unit_of(table, index), n_spans, span, t ? 1 : args.scale);
    }
    UNROLLED for (uint32_t i = 0; i < SPAN; i++) {
        if (i < n) result[i] = sums[i];
    }
}

/* A block has one group of one row. */
KERNEL(norm, NormJob, THREADS, 1) {
    const NormOpArgs &args = job.args;
    const uint32_t row = block_index() / args.n_groups;
    const uint32_t first = block_index() % args.n_groups * args.group;
    const Normalizer x =
        normalize<THREADS>(args.norm, row_of(push, args.source, row) + first, args.group);
    for (uint32_t i = thread_index(); i < args.group; i += THREADS) {
        float y = x[i];
        if (args.gate.address) y *= silu(row_of(push, args.gate, row)[first + i]);
        if (args.residual.address) y += row_of(push, args.residual, row)[first + i];
        row_of(push, args.result, row)[first + i] = y * args.scale;
    }
}

/* An encoder's sequence lies whole and in order in the pass. */
KERNEL(pool, PoolJob, THREADS, 1) {
    const PoolArgs &args = job.args;
    const uint32_t across = DIV_UP(args.width, THREADS), row = block_index() / across;
    const uint32_t i = block_index() % across * THREADS + thread_index();
    if (i >= args.width) return;
    const StepRow &token = token_of(push, row);
    const uint32_t first = at<uint32_t>(push.wanted)[row] - token.position +
                           (args.pooling == POOL_LAST ? token.length - 1 : 0);
    const uint32_t n = args.pooling == POOL_MEAN ? token.length : 1;
    float sum = 0;
    for (uint32_t r = first; r < first + n; r++) sum += row_of(push, args.source, r)[i];
    row_of(push, args.result, row)[i] = sum / n;
}

DEVICE float cut_off(float x, float low, float high) {
    const float raised = x < low ? low : x;
    return raised > high ? high : raised;
}

/* A thread makes one value. */
KERNEL(clamp, ClampJob, THREADS, 1) {
    const ClampArgs &args = job.args;
    const uint32_t across = DIV_UP(args.width, THREADS), row = block_index() / across;
    const uint32_t i = block_index() % across * THREADS + thread_index();
    if (i >= args.width) return;
    float x = cut_off(row_of(push, args.source, row)[i], args.low, args.high);
    if (args.times.address)
        x = gelu_tanh(x) *
            cut_off(row_of(push, args.times, row)[i], args.times_low, args.times_high);
    row_of(push, args.result, row)[args.first + i] = x;
}

/* A thread moves one value. */
KERNEL(gather, GatherJob, THREADS, 1) {
    const GatherArgs &args = job.args;
    const uint32_t across = DIV_UP(args.width, THREADS), row = block_index() / across;
    const uint32_t i = block_index() % across * THREADS + thread_index();
    if (i >= args.width) return;
    const uint32_t piece = (uint32_t)at<float>(args.order)[i / args.size];
    row_of(push, args.result, row)[i] =
        row_of(push, args.source, row)[piece * args.size + i % args.size];
}
