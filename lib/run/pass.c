#include "run/pass.h"

#include <assert.h>

#include "run/head.h"

static int pass_end(QuernContext *ctx, const Batch *batch, const int32_t *outputs, int first) {
    const Capacity *c = &ctx->plan.capacity;
    int32_t *growth = cleared_per_sequence(ctx);
    int end = first;
    for (int wanted = 0; end < batch->n_rows && end - first < c->rows; end++) {
        const int seq = sequence_of(batch, end);
        if (outputs && outputs[end] >= 0 && wanted++ == c->wanted) break;
        if (end > first && switches_rope(&ctx->cache, seq, ctx->cache.lengths[seq] + growth[seq]))
            break;
        growth[seq]++;
    }
    while (is_joined(ctx->graph, batch, end - 1)) end--;
    assert(end > first); /* qn_check_batch() has seen that joined rows fit a pass */
    return end;
}

void qn_append_token(QuernContext *ctx, int seq, int32_t token) {
    PageCopy copies[N_PAGE_KINDS];
    qn_cache_append(&ctx->cache, seq, token, copies);
    for (int kind = 0; kind < ctx->cache.n_kinds; kind++) {
        const PageCopy copy = copies[kind];
        if (copy.to == copy.from) continue;
        qn_executor_copy(&ctx->executor, kind, copy.to, copy.from);
        if (ctx->head) qn_head_copy_page(ctx->head, kind, copy.to, copy.from);
    }
}

/* Chains the rows of each sequence, and lists where the chains start. */
static void link_rows(QuernContext *ctx) {
    Step *step = ctx->step;
    int32_t *after_latest = cleared_per_sequence(ctx);
    for (int i = 0; i < step->n_rows; i++) {
        int32_t *after = &after_latest[step->rows[i].sequence];
        if (*after)
            step->rows[*after - 1].next = i;
        else
            step_firsts(step)[step->n_sequences++] = i;
        *after = i + 1;
    }
}

/* Once its tables are in the step, a sequence can let go of pages: no other takes them in this
 * pass.
 */
static void describe_sequence(QuernContext *ctx, int first_row) {
    Step *step = ctx->step;
    Cache *cache = &ctx->cache;
    const int seq = step->rows[first_row].sequence, n_pages = DIV_UP(cache->lengths[seq], PAGE);
    for (int i = first_row; i >= 0; i = step->rows[i].next) {
        step->rows[i].length = cache->lengths[seq];
        step->rows[i].rewound = cache->rewound[seq];
        step->rows[i].long_rope = is_long_sequence(cache, seq);
        for (int kind = 0; kind < cache->n_kinds; kind++)
            step->rows[i].tables[kind] = step->n_pages + kind * n_pages;
    }
    for (int kind = 0; kind < cache->n_kinds; kind++, step->n_pages += n_pages)
        memcpy(step_pages(step) + step->n_pages, cache_table(cache, kind, seq),
               n_pages * sizeof(int32_t));
    qn_cache_settle(cache, seq);
}

static void place_for_rope(StepRow *row, RopePosition at) {
    row->rope_position = at.t;
    row->rope_dy = at.y - at.t;
    row->rope_dx = at.x - at.t;
}

void qn_start_pass(QuernContext *ctx, const Batch *batch, const int32_t *outputs, int first) {
    const Graph *g = ctx->graph;
    Step *step = ctx->step;
    *step = (Step){.n_rows = pass_end(ctx, batch, outputs, first) - first};
    for (int i = 0; i < step->n_rows; i++) {
        const int row = first + i, seq = sequence_of(batch, row);
        const int position = ctx->cache.lengths[seq];
        step->rows[i] = (StepRow){
            .token = batch->tokens ? batch->tokens[row] : 0,
            .segment = batch->segments ? batch->segments[row] : 0,
            .sequence = seq,
            .position = position,
            .rope_position = rope_position_of(&ctx->cache, seq, position),
            .joined_end = position + 1,
            .next = -1,
        };
        if (is_supplied(batch, row)) step->rows[i].token = g->supply.token;
        if (batch->rope_positions) place_for_rope(&step->rows[i], batch->rope_positions[row]);
        if (encoded_length(&ctx->cache, seq))
            step->rows[i].n_input = encoded_length(&ctx->cache, seq);
        if (outputs && outputs[row] >= 0) step_wanted(step)[step->n_wanted++] = i;
        qn_append_token(ctx, seq, step->rows[i].token);
    }
    for (int i = step->n_rows - 2; i >= 0; i--)
        if (is_joined(g, batch, first + i)) step->rows[i].joined_end = step->rows[i + 1].joined_end;
    link_rows(ctx);
    for (int i = 0; i < step->n_sequences; i++) describe_sequence(ctx, step_firsts(step)[i]);
    qn_executor_start(&ctx->executor, step);
    for (int i = 0; i < ctx->entry->n_inputs; i++) {
        const ValueId in = ctx->entry->inputs[i];
        qn_pass_write(ctx, in, batch->inputs[i] + (size_t)first * g->values[in].width);
    }
}
