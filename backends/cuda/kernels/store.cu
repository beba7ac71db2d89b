/* The rope_store op. A block has one query, key or value head of one row. */
#include "cache.cuh"

static_assert(4 * THREADS == MAX_HEAD_SIZE, "a thread stores four values");

DEVICE void store_head(const float *head, uint8_t *base, uint32_t type, uint32_t size,
                       int position) {
    const uint32_t d = 4 * thread_index(), index = position % PAGE * size + d;
    const float4 four = {head[d], head[d + 1], head[d + 2], head[d + 3]};
    const float top = type == TYPE_Q8_0 ? lanes_max(largest(four), 8) : 0;
    if (d >= size) return;
    if (type == TYPE_F32) {
        ((float4 *)base)[index / 4] = four;
    } else if (type == TYPE_F16) {
        ((uint2 *)base)[index / 4] = {to_halves(four.x, four.y), to_halves(four.z, four.w)};
    } else {
        ((uint32_t *)base)[index / 4] = to_codes(four, top);
        if (d % SPAN == 0) *scale_at(base, size, index) = (uint16_t)to_halves(top / 127, 0);
    }
}

KERNEL(store, StoreJob, THREADS, 1) {
    SHARED float head[MAX_HEAD_SIZE];
    const StoreArgs &args = job.args;
    const uint32_t n_kv = args.cache.n_heads, n_heads = args.n_queries + 2 * n_kv;
    const uint32_t row = block_index() / n_heads, index = block_index() % n_heads;
    const uint32_t n_before = MIN(index, args.n_queries), cached = index - n_before;
    const bool is_query = index < args.n_queries, is_value = !is_query && cached >= n_kv;
    const StepRow &token = token_of(push, row);

    const Normalizer x = normalize<THREADS>(
        is_query ? args.query_norm : (is_value ? args.value_norm : args.key_norm),
        row_of(push, args.source, row) + n_before * args.query_stride + cached * args.size,
        args.size);
    for (uint32_t i = thread_index(); i < MAX_HEAD_SIZE; i += THREADS)
        head[i] = i < args.size ? x[i] : 0;
    sync_block();
    for (uint32_t i = thread_index(); !is_value && i < args.n_pairs; i += THREADS) {
        const uint32_t a = 2 * i - i % args.pair_distance, b = a + args.pair_distance;
        const float2 turned = rotate({head[a], head[b]}, args, i, token);
        head[a] = turned.x;
        head[b] = turned.y;
    }
    sync_block();

    if (is_query) {
        float *result = row_of(push, args.result, row) + index * args.size;
        for (uint32_t i = thread_index(); i < args.size; i += THREADS) result[i] = head[i];
        return;
    }
    uint8_t *base = head_at(push, args.cache, table_of(args.cache, token), cached % n_kv,
                            token.position, !is_value);
    store_head(head, base, is_value ? job.type_b : job.type_a, job.size, token.position);
}
