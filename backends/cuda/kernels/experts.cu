/* Choosing experts, grouping rows by them, and summing what they give. */
#include "common.cuh"

/* Integers in the order of the floats, so that even NaNs leave every rank to one expert. */
DEVICE uint32_t ordered(float x) {
    const uint32_t bits = bits_of(x == 0 ? 0 : x);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

/* Each thread reads and writes only its own share. */
DEVICE void softmax(float *x, uint32_t n) {
    float top = NOTHING, sum = 0;
    for (uint32_t i = thread_index(); i < n; i += THREADS) top = fmaxf(top, x[i]);
    top = block_reduce<THREADS>(top, true);
    for (uint32_t i = thread_index(); i < n; i += THREADS) sum += expf(x[i] - top);
    sum = block_reduce<THREADS>(sum, false);
    for (uint32_t i = thread_index(); i < n; i += THREADS) x[i] = expf(x[i] - top) / sum;
}

/* A block routes one row. Each expert counts those that beat it, which is its rank. */
KERNEL(route, RouteJob, THREADS, 1) {
    SHARED float scores[MAX_EXPERTS], ranked[MAX_EXPERTS];
    SHARED uint32_t keys[MAX_EXPERTS], chosen[MAX_EXPERTS];
    const RouteArgs &args = job.args;
    const uint32_t n = args.n_experts, own = thread_index();
    const float *logits = row_of(push, args.source, block_index());
    const float *bias = at<float>(args.selection_bias), *scales = at<float>(args.expert_scales);
    for (uint32_t e = own; e < n; e += THREADS)
        scores[e] = args.scoring == SCORE_SIGMOID ? sigmoid(logits[e]) : logits[e];
    if (args.scoring == SCORE_SOFTMAX) softmax(scores, n);
    for (uint32_t e = own; e < n; e += THREADS) keys[e] = ordered(scores[e] + (bias ? bias[e] : 0));
    sync_block();
    for (uint32_t e = own; e < n; e += THREADS) {
        uint32_t rank = 0;
        for (uint32_t other = 0; other < n; other++)
            rank += keys[other] > keys[e] || (keys[other] == keys[e] && other < e);
        chosen[rank] = e;
        ranked[rank] = scores[e];
    }
    sync_block();
    if (args.scoring == SCORE_SOFTMAX_CHOSEN) softmax(ranked, args.n_chosen);
    float sum = 0, *result = row_of(push, args.result, block_index());
    for (uint32_t i = own; i < args.n_chosen; i += THREADS) sum += ranked[i];
    sum = args.normalized ? block_reduce<THREADS>(sum, false) : 0;
    for (uint32_t i = own; i < args.n_chosen; i += THREADS) {
        result[i] =
            ranked[i] / (sum != 0 ? sum : 1) * (scales ? scales[chosen[i]] : 1) * args.scale;
        result[args.n_chosen + i] = chosen[i];
    }
}

/* One block sorts the items by expert, and cuts each expert's into tiles. The order within an
 * expert varies from run to run, but no item's result depends on its neighbours. */
KERNEL(group, GroupJob, MAX_EXPERTS, 1) {
    SHARED uint32_t counts[MAX_EXPERTS], places[MAX_EXPERTS];
    const GroupArgs &args = job.args;
    const uint32_t e = thread_index();
    uint4 *tiles = at<uint4>(args.tiles);
    counts[e] = 0;
    sync_block();
    for (uint32_t i = e; i < args.n_items; i += MAX_EXPERTS)
        atomic_add(&counts[expert_of(push, args.routes, args.n_chosen, i)], 1);
    sync_block();
    if (e < args.n_experts) {
        uint32_t first = 0, tile = 0;
        for (uint32_t before = 0; before < e; before++) {
            first += counts[before];
            tile += DIV_UP(counts[before], args.tile_items);
        }
        places[e] = first;
        for (uint32_t done = 0; done < counts[e]; done += args.tile_items)
            tiles[tile++] = {e, first + done, MIN(counts[e] - done, args.tile_items), 0};
        while (e + 1 == args.n_experts && tile < args.n_tiles) tiles[tile++] = {};
    }
    sync_block();
    for (uint32_t i = e; i < args.n_items; i += MAX_EXPERTS)
        at<uint32_t>(
            args.order)[atomic_add(&places[expert_of(push, args.routes, args.n_chosen, i)], 1)] = i;
}

/* The weighted sum of a row's experts, in the order chosen. */
KERNEL(combine, CombineJob, THREADS, 1) {
    const CombineArgs &args = job.args;
    const uint32_t across = DIV_UP(args.width, THREADS), row = block_index() / across;
    const uint32_t i = block_index() % across * THREADS + thread_index();
    if (i >= args.width) return;
    const float *weights = row_of(push, args.routes, row),
                *outputs = row_of(push, args.source, row);
    float sum = 0;
    for (uint32_t rank = 0; rank < args.n_chosen; rank++)
        sum = fmaf(weights[rank], outputs[rank * args.width + i], sum);
    if (args.residual.address) sum += row_of(push, args.residual, row)[i];
    row_of(push, args.result, row)[i] = sum;
}
