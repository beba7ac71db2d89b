/* What the attention kernels share. */
#pragma once

#include "cache.cuh"

/* The positions that a query sees in one part of its history, and its sequence's table. */
struct alignas(16) View {
    int first, end, table;
};

/* How a history is shared out depends on its own length alone, which keeps a row's bits its own. */
DEVICE View view_of(const Push &push, const AttendArgs &args, uint32_t row, int part) {
    const StepRow &token = token_of(push, row);
    const int end = args.bidirectional ? token.joined_end : token.position + 1;
    View view = {args.window ? MAX(token.position + 1 - (int)args.window, 0) : 0, end,
                 table_of(args.cache, token)};
    if (args.n_parts == 1) return view;
    const int skipped = view.first / THREADS;
    const int share = DIV_UP(DIV_UP(end, THREADS) - skipped, MAX_SPLIT);
    return {MAX(view.first, (skipped + part * share) * THREADS),
            MIN(end, (skipped + (part + 1) * share) * THREADS), view.table};
}

/* Queries are numbered by row and then head. */
DEVICE const float *query_at(const Push &push, const AttendArgs &args, uint32_t query) {
    return row_of(push, args.source, query / args.n_queries) + query % args.n_queries * args.size;
}

DEVICE float *part_at(const AttendJob &job, uint32_t query, uint32_t part) {
    return at<float>(job.args.parts) + ((size_t)query * job.args.n_parts + part) * (4 + job.size);
}
