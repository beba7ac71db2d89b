/* Up to N items by a matrix, at the speed of memory. A warp takes a pair of weight rows, and each
 * lane every 32nd span. An item's arithmetic does not depend on N, so neither do its bits. */
#include "cache.cuh"
#include "product.cuh"

/* Two weight rows, and the prepared inputs that they meet. */
struct Operands {
    const uint8_t *rows[2], *inputs;
    uint32_t n_spans, n_items;
};

DEVICE int dot16(uint4 a, uint4 b, int sum) {
    return dot4(a.w, b.w, dot4(a.z, b.z, dot4(a.y, b.y, dot4(a.x, b.x, sum))));
}

DEVICE float add_codes(float sum, uint32_t type, const Codes &w, uint4 low, uint4 high, float4 x) {
    const bool has_halves = type == TYPE_Q2_K || type == TYPE_Q3_K || type == TYPE_Q6_K;
    const bool is_centered =
        type == TYPE_Q8_0 || type == TYPE_IQ4_NL || type == TYPE_IQ4_XS || type == TYPE_MXFP4;
    const int first = dot16(w.codes[0], low, 0);
    const float scaled = has_halves
                             ? fmaf(dot16(w.codes[1], high, 0), w.scale[1], first * w.scale[0])
                             : dot16(w.codes[1], high, first) * w.scale[0];
    sum = fmaf(scaled, x.x, sum);
    return is_centered ? sum : fmaf(w.offset[1], x.z, fmaf(w.offset[0], x.y, sum));
}

template <int N>
DEVICE void add_span(float2 sums[N], uint32_t type, const Operands &o, const Raw raw[2],
                     uint32_t span) {
    const Codes a = unpack(type, raw[0], span), b = unpack(type, raw[1], span);
    const uint4 *planes = (const uint4 *)(o.inputs + 16) + span;
    UNROLLED for (uint32_t i = 0; i < N; i++, planes += INPUT_BYTES(o.n_spans) / 16) {
        if (i && i >= o.n_items) break;
        const uint4 low = planes[0], high = planes[o.n_spans];
        const float4 x = *(const float4 *)(planes + 2 * o.n_spans);
        sums[i] = {add_codes(sums[i].x, type, a, low, high, x),
                   add_codes(sums[i].y, type, b, low, high, x)};
    }
}

/* Adds DEPTH spans of each row at a time, while so many are left. Nothing comes between their
 * loads, since the compiler would move a load behind any branch that guards its use. */
template <int N, int DEPTH>
DEVICE void add_spans(float2 sums[N], uint32_t type, const Operands &o, uint32_t &span) {
    ROLLED for (; span + (DEPTH - 1) * WARP < o.n_spans; span += DEPTH * WARP) {
        Raw raw[DEPTH][2];
        UNROLLED for (int i = 0; i < 2 * DEPTH; i++) {
            raw[i / 2][i % 2] = fetch(type, o.rows[i % 2], o.n_spans, span + i / 2 * WARP);
        }
        UNROLLED for (int i = 0; i < DEPTH; i++)
            add_span<N>(sums, type, o, raw[i], span + i * WARP);
    }
}

/* One item leaves the registers for two spans, unless the type has many planes. */
template <int N> DEVICE void add_quantized(float2 sums[N], uint32_t type, const Operands &o) {
    const bool is_bulky = type == TYPE_Q3_K || type == TYPE_Q5_K || type == TYPE_Q6_K;
    uint32_t span = lane_index();
    if (N == 1 && !is_bulky) add_spans<N, 2>(sums, type, o, span);
    add_spans<N, 1>(sums, type, o, span);
}

DEVICE float add_four(float sum, float4 w, float4 x) {
    return fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, sum))));
}

template <int N>
DEVICE void add_eight(float2 sums[N], const Operands &o, const Eight w[2], uint32_t k) {
    const float4 *x = (const float4 *)(o.inputs + CODES_BYTES(o.n_spans)) + 2 * k;
    UNROLLED for (uint32_t i = 0; i < N; i++, x += INPUT_BYTES(o.n_spans) / 16) {
        if (i && i >= o.n_items) break;
        sums[i] = {add_four(add_four(sums[i].x, w[0].a, x[0]), w[0].b, x[1]),
                   add_four(add_four(sums[i].y, w[1].a, x[0]), w[1].b, x[1])};
    }
}

/* Here a lane takes every 32nd eight. */
template <int N, int DEPTH>
DEVICE void add_eights(float2 sums[N], uint32_t type, const Operands &o, uint32_t &k) {
    ROLLED for (; k + (DEPTH - 1) * WARP < 4 * o.n_spans; k += DEPTH * WARP) {
        Eight w[DEPTH][2];
        UNROLLED for (int i = 0; i < 2 * DEPTH; i++) {
            w[i / 2][i % 2] = load_eight(type, o.rows[i % 2], k + i / 2 * WARP);
        }
        UNROLLED for (int i = 0; i < DEPTH; i++) add_eight<N>(sums, o, w[i], k + i * WARP);
    }
}

template <int N> DEVICE void add_floats(float2 sums[N], uint32_t type, const Operands &o) {
    uint32_t k = lane_index();
    if (N == 1) add_eights<N, 2>(sums, type, o, k);
    add_eights<N, 1>(sums, type, o, k);
}

/* Sums over the warp, and leaves item i with the lanes from i * 32 / N. A lane passes on half of
 * its items at each step while it has several, which adds in the same order as lanes_sum(). */
template <int N> DEVICE float2 sum_items(float2 sums[N]) {
    UNROLLED for (int step = 0; N >> step > 1; step++) {
        const int mask = WARP / 2 >> step, n = N / 2 >> step;
        const bool upper = lane_index() & mask;
        UNROLLED for (int i = 0; i < N / 2; i++) {
            if (i >= n) break;
            const float2 low = sums[i], high = sums[i + n];
            sums[i] = {(upper ? high.x : low.x) + shuffle_xor(upper ? low.x : high.x, mask),
                       (upper ? high.y : low.y) + shuffle_xor(upper ? low.y : high.y, mask)};
        }
    }
    return {lanes_sum(sums[0].x, WARP / N), lanes_sum(sums[0].y, WARP / N)};
}

template <int N> DEVICE float2 multiply(uint32_t type, const Operands &o) {
    float2 sums[N] = {};
#define QUANTIZED_CASE(constant)                                                                   \
    case constant: add_quantized<N>(sums, constant, o); break;
    switch (type) {
        EACH_QUANTIZED_TYPE(QUANTIZED_CASE)
    case TYPE_F16: add_floats<N>(sums, TYPE_F16, o); break;
    case TYPE_BF16: add_floats<N>(sums, TYPE_BF16, o); break;
    default: add_floats<N>(sums, TYPE_F32, o);
    }
    return sum_items<N>(sums);
}

/* A gate and what it multiplies may differ in type, and then each has a turn. */
template <int N>
DEVICE float2 multiply_pair(const ProductArgs &args, const uint32_t types[2], uint32_t expert,
                            uint32_t pair, Operands o) {
    const bool same = types[0] == types[1];
    float2 sums = {};
    ROLLED for (int turn = 0; turn < 2 - same; turn++) {
        o.rows[0] = weight_row(args, expert, pair, turn);
        o.rows[1] = weight_row(args, expert, pair, turn | same);
        const float2 own = multiply<N>(types[turn], o);
        sums = {turn ? sums.x : own.x, own.y};
    }
    return sums;
}

/* The rope_store op for two neighbours of its input, where it has no more to do than this. */
DEVICE void store_pair(const Push &push, const StoreJob &job, uint32_t row, uint32_t index,
                       float2 y) {
    const StoreArgs &args = job.args;
    const StepRow &token = token_of(push, row);
    const uint32_t head = index / args.size, d = index % args.size, n_kv = args.cache.n_heads;
    const bool is_value = head >= args.n_queries + n_kv;
    if (!is_value && d / 2 < args.n_pairs) y = rotate(y, args, d / 2, token);
    if (head < args.n_queries) {
        *(float2 *)(row_of(push, args.result, row) + index) = y;
        return;
    }
    uint8_t *base = head_at(push, args.cache, table_of(args.cache, token),
                            (head - args.n_queries) % n_kv, token.position, !is_value);
    const uint32_t to = (token.position % PAGE * args.size + d) / 2;
    if ((is_value ? job.type_b : job.type_a) == TYPE_F32)
        ((float2 *)base)[to] = y;
    else
        ((uint32_t *)base)[to] = to_halves(y.x, y.y);
}

/* Sets a warp's first rows on their way from memory while the block prepares its input. */
DEVICE void prefetch_task(const ProductJob &job, uint32_t expert, uint32_t task) {
    if (task >= job.n_tasks) return;
    const ProductArgs &args = job.parts[part_of(job, task, 1)];
    UNROLLED for (int side = 0; side < 2; side++) {
        if (128 * lane_index() < (side ? args.b : args.a).matrix.stride)
            prefetch(weight_row(args, expert, task, side) + 128 * lane_index());
    }
}

template <int N>
DEVICE void run_task(const Push &push, const ProductJob &job, uint32_t task, uint32_t expert,
                     const uint8_t *inputs) {
    const uint32_t part = part_of(job, task, 1), first_item = block_index() / job.blocks_each * N;
    const ProductArgs &args = job.parts[part];
    const Operands o = {{}, inputs, args.n_spans, MIN(N, args.n_items - first_item)};
    const float2 sums = multiply_pair<N>(args, job.types[part], expert, task, o);
    const uint32_t item = first_item + lane_index() * N / WARP;
    if (lane_index() % (WARP / N) || item >= args.n_items) return;
    const float2 y = finish(push, args, expert, item, task, sums);
    if (job.store.args.result.address)
        store_pair(push, job.store, item, args.first_output + 2 * task, y);
}

DEVICE uint32_t first_task(const ProductJob &job) {
    return block_index() % job.blocks_each * PRODUCT_WARPS + warp_index();
}

/* With one item a warp takes many tasks, since its block may first have to prepare the input. */
KERNEL(matvec_1, ProductJob, PRODUCT_THREADS, 2) {
    const ProductArgs &any = job.parts[0];
    const uint32_t item = block_index() / job.blocks_each;
    const uint32_t expert =
        any.routes.address ? expert_of(push, any.routes, any.n_chosen, item) : 0;
    const uint8_t *input = job.input.forms ? shared_memory() : input_of(any, item);
    if (job.input.forms) {
        prefetch_task(job, expert, first_task(job));
        prepare(push, job.input, job.input.forms & ~FORM_HALVES, input_index(any, item),
                shared_memory());
        sync_block();
    }
    for (uint32_t task = first_task(job); task < job.n_tasks;
         task += job.blocks_each * PRODUCT_WARPS)
        run_task<1>(push, job, task, expert, input);
}

template <int N> DEVICE void matvec(const Push &push, const ProductJob &job) {
    const uint8_t *inputs = input_of(job.parts[0], block_index() / job.blocks_each * N);
    if (first_task(job) < job.n_tasks) run_task<N>(push, job, first_task(job), 0, inputs);
}

KERNEL(matvec_4, ProductJob, PRODUCT_THREADS, 2) {
    matvec<4>(push, job);
}

KERNEL(matvec_16, ProductJob, PRODUCT_THREADS, 2) {
    matvec<FEW_ROWS>(push, job);
}
