// Routes one row. Each expert counts those that beat it, which is its rank; nothing is sorted.
#version 460
#define ARGS RouteArgs
#include "common.glsl"
#include "curves.glsl"
#include "reduce.glsl"

shared float scores[MAX_EXPERTS];
shared uint keys[MAX_EXPERTS], chosen[MAX_EXPERTS];

// Integers in the order of the floats, so that even NaNs leave every rank to one expert.
uint ordered(float x) {
    const uint bits = floatBitsToUint(x == 0 ? 0 : x);
    return bits >= 0x80000000u ? ~bits : bits | 0x80000000u;
}

float score_at(uint i, bool of_chosen) {
    return scores[of_chosen ? chosen[i] : i];
}

void softmax(uint n, bool of_chosen) {
    float top = NOTHING, sum = 0;
    for (uint i = thread; i < n; i += THREADS) top = max(top, score_at(i, of_chosen));
    top = group_reduce(top, true);
    for (uint i = thread; i < n; i += THREADS) sum += exp(score_at(i, of_chosen) - top);
    sum = group_reduce(sum, false);
    for (uint i = thread; i < n; i += THREADS)
        scores[of_chosen ? chosen[i] : i] = exp(score_at(i, of_chosen) - top) / sum;
}

void main() {
    begin();
    const uint n = args.n_experts;
    Floats logits = row_of(args.source, group_index, 0),
           result = row_of(args.result, group_index, 0);
    for (uint e = thread; e < n; e += THREADS)
        scores[e] = args.scoring == SCORE_SIGMOID ? sigmoid(logits.at[e]) : logits.at[e];
    if (args.scoring == SCORE_SOFTMAX) softmax(n, false);
    for (uint e = thread; e < n; e += THREADS)
        keys[e] =
            ordered(scores[e] + (args.selection_bias != 0 ? Floats(args.selection_bias).at[e] : 0));
    barrier();
    for (uint e = thread; e < n; e += THREADS) {
        uint rank = 0;
        for (uint other = 0; other < n; other++)
            rank += uint(keys[other] > keys[e] || (keys[other] == keys[e] && other < e));
        chosen[rank] = e;
    }
    barrier();
    if (args.scoring == SCORE_SOFTMAX_CHOSEN) softmax(args.n_chosen, true);
    float sum = 0;
    for (uint i = thread; i < args.n_chosen; i += THREADS) sum += scores[chosen[i]];
    sum = args.normalized != 0 ? group_reduce(sum, false) : 0;
    for (uint i = thread; i < args.n_chosen; i += THREADS) {
        const float own = args.expert_scales != 0 ? Floats(args.expert_scales).at[chosen[i]] : 1;
        result.at[i] = scores[chosen[i]] / (sum != 0 ? sum : 1) * own * args.scale;
        result.at[args.n_chosen + i] = chosen[i];
    }
}
