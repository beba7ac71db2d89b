/* Products of many rows. A block multiplies 128 items by 64 pairs of weight rows on the tensor
 * cores, two spans at a time. While it does, the next inputs are copied and the next weights
 * fetched; each thread then turns one span of those into halves. */
#include "product.cuh"

enum { WARP_ITEMS = 64, WARP_ROWS = 32, WARPS_ACROSS = 2 * COOP_PAIRS / WARP_ROWS };
enum { INPUTS_BYTES = COOP_ITEMS * TILE_ROW, ROW_CHUNKS = TILE_SPANS * SPAN / 8 };
enum { COPIES = COOP_ITEMS * ROW_CHUNKS / PRODUCT_THREADS };

KERNEL(prepare, PrepareArgs, PRODUCT_THREADS, 1) {
    const size_t stride = INPUT_BYTES(DIV_UP(job.cols, SPAN));
    prepare(push, job, job.forms, block_index(), at<uint8_t>(job.inputs) + block_index() * stride);
}

/* Some items that share an expert. */
struct Tile {
    uint32_t expert, first, n_items;
};

DEVICE Tile tile_of(const ProductArgs &args, uint32_t index) {
    if (!args.tiles)
        return {0, index * COOP_ITEMS, MIN(COOP_ITEMS, args.n_items - index * COOP_ITEMS)};
    const uint4 grouped = at<uint4>(args.tiles)[index];
    return {grouped.x, grouped.y, grouped.z};
}

/* Places past the tile's end repeat its last item, so no padding is ever read. */
DEVICE uint32_t item_of(const ProductArgs &args, Tile tile, uint32_t index) {
    index = tile.first + MIN(index, tile.n_items - 1);
    return args.order ? at<uint32_t>(args.order)[index] : index;
}

/* A thread copies the same chunk of several inputs. */
DEVICE uint32_t copied_row(int i) {
    return (i * PRODUCT_THREADS + thread_index()) / ROW_CHUNKS;
}

DEVICE void copy_inputs(uint8_t *to, const ProductArgs &args, const uint32_t inputs[COPIES],
                        uint32_t first_span) {
    const uint32_t chunk = thread_index() % ROW_CHUNKS, n = args.n_spans;
    const uint8_t *from = at<uint8_t>(args.inputs) + CODES_BYTES(n) + 64 * first_span + 16 * chunk;
    UNROLLED for (int i = 0; i < COPIES; i++) {
        uint8_t *own = to + copied_row(i) * TILE_ROW + 16 * chunk;
        if (first_span + chunk / 4 < n)
            copy_async(own, from + (size_t)inputs[i] * INPUT_BYTES(n));
        else
            *(uint4 *)own = {};
    }
}

DEVICE void write_halves(uint4 *to, uint32_t type, const Raw &raw, uint32_t span) {
    if (is_quantized(type)) {
        const Codes codes = unpack(type, raw, span);
        UNROLLED for (int k = 0; k < 4; k++) {
            const Eight w = eight_of(codes, k);
            to[k] = eight_halves(w.a, w.b);
        }
        return;
    }
    UNROLLED for (int k = 0; k < 4; k++) {
        const uint4 bits = k < 2 ? raw.low[k % 2] : raw.high[k % 2];
        const Eight w = widen(TYPE_BF16, bits);
        to[k] = type == TYPE_F16 ? bits : eight_halves(w.a, w.b);
    }
}

/* A warp's share of the tile, in 16 x 8 matrices. */
struct Sums {
    float4 at[WARP_ITEMS / 16][WARP_ROWS / 8];
};

DEVICE void multiply_step(Sums &sums, const uint8_t *inputs, const uint8_t *weights, int n_items) {
    const uint32_t lane = lane_index();
    inputs += lane % 16 * TILE_ROW + lane / 16 * 16;
    weights += (lane % 8 + lane / 16 * 8) * TILE_ROW + lane / 8 % 2 * 16;
    UNROLLED for (int k = 0; k < 2 * TILE_SPANS * SPAN; k += 32) {
        const uint4 b[2] = {load_matrices(weights + k), load_matrices(weights + 16 * TILE_ROW + k)};
        UNROLLED for (int m = 0; m < WARP_ITEMS / 16; m++) {
            if (16 * m >= n_items) break;
            const uint4 a = load_matrices(inputs + 16 * m * TILE_ROW + k);
            UNROLLED for (int n = 0; n < 2; n++) {
                multiply_add(sums.at[m][2 * n], a, b[n].x, b[n].y);
                multiply_add(sums.at[m][2 * n + 1], a, b[n].z, b[n].w);
            }
        }
    }
}

/* Sums go through shared memory, 32 items at a time, so that lanes write neighbouring outputs. */
DEVICE void finish_sums(const Push &push, const ProductArgs &args, const Sums &sums, Tile tile,
                        uint32_t first_item, uint32_t first_pair) {
    enum { PAIRS = WARP_ROWS / 2, STRIDE = PAIRS + 4 };
    float2 *staged = (float2 *)shared_memory() + warp_index() * 32 * STRIDE;
    const uint32_t lane = lane_index();
    UNROLLED for (int half = 0; half < 2; half++, first_item += 32) {
        sync_warp();
        UNROLLED for (int i = 0; i < 8; i++) {
            const float4 c = sums.at[2 * half + i / 4][i % 4];
            float2 *to = staged + (i / 4 * 16 + lane / 4) * STRIDE + i % 4 * 4 + lane % 4;
            to[0] = {c.x, c.y};
            to[8 * STRIDE] = {c.z, c.w};
        }
        sync_warp();
        ROLLED for (uint32_t i = lane / PAIRS; i < 32 && first_item + i < tile.n_items; i += 2) {
            const uint32_t item = item_of(args, tile, first_item + i);
            const float unscale = *(const float *)input_of(args, item);
            const float2 own = staged[i * STRIDE + lane % PAIRS];
            finish(push, args, tile.expert, item, first_pair + lane % PAIRS,
                   {own.x * unscale, own.y * unscale});
        }
    }
}

/* Neighbouring blocks take the same weights, which then come from the cache. */
KERNEL(tile, ProductJob, PRODUCT_THREADS, 1) {
    uint32_t task = block_index() / job.blocks_each;
    const uint32_t part = part_of(job, task, COOP_PAIRS);
    const ProductArgs &args = job.parts[part];
    const Tile tile = tile_of(args, block_index() % job.blocks_each);
    if (!tile.n_items) return;

    /* A warp decodes one side of the pairs, since the sides may differ in type. */
    const uint32_t side = warp_index() % 2, own_span = thread_index() % TILE_SPANS;
    const uint32_t own_pair = warp_index() / 2 * (WARP / TILE_SPANS) + lane_index() / TILE_SPANS;
    const uint32_t type = job.types[part][side], last = args.n_spans - 1;
    const uint8_t *row = weight_row(args, tile.expert, task * COOP_PAIRS + own_pair, side);
    const uint32_t first_item = warp_index() / WARPS_ACROSS * WARP_ITEMS;
    const uint32_t first_row = warp_index() % WARPS_ACROSS * WARP_ROWS;
    uint8_t *inputs = shared_memory(), *weights = inputs + 2 * INPUTS_BYTES;
    uint32_t copied[COPIES];
    UNROLLED for (int i = 0; i < COPIES; i++) {
        copied[i] = input_index(args, item_of(args, tile, copied_row(i)));
    }

    /* Past the last span its weights come again, and meet inputs of zero. */
    Sums sums = {};
    Raw raw = fetch(type, row, args.n_spans, MIN(own_span, last));
    copy_inputs(inputs, args, copied, 0);
    ROLLED for (uint32_t span = 0, turn = 0; span <= last; span += TILE_SPANS, turn ^= 1) {
        write_halves((uint4 *)(weights + (2 * own_pair + side) * TILE_ROW) + 4 * own_span, type,
                     raw, MIN(span + own_span, last));
        await_copies();
        sync_block();
        if (span + TILE_SPANS <= last) {
            raw = fetch(type, row, args.n_spans, MIN(span + TILE_SPANS + own_span, last));
            copy_inputs(inputs + (turn ^ 1) * INPUTS_BYTES, args, copied, span + TILE_SPANS);
        }
        multiply_step(sums, inputs + turn * INPUTS_BYTES + first_item * TILE_ROW,
                      weights + first_row * TILE_ROW, (int)(tile.n_items - first_item));
        sync_block();
    }
    finish_sums(push, args, sums, tile, first_item, task * COOP_PAIRS + first_row / 2);
}
