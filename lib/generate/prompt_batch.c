#include "generate/prompt_batch.h"

#include <assert.h>
#include <stdlib.h>

#define BATCH_ARRAYS(b)                                                                            \
    {                                                                                              \
        &(b)->tokens, &(b)->sequences, &(b)->wanted, &(b)->supplied, &(b)->rope_positions,         \
            &(b)->joined                                                                           \
    }

void qn_batch_clear(PromptBatch *b) {
    Buffer *const arrays[] = BATCH_ARRAYS(b);
    for (size_t i = 0; i < COUNT(arrays); i++) {
        arrays[i]->size = 0;
        arrays[i]->failed = false;
    }
    b->n_rows = 0;
    b->has_supplied = false;
    b->tile_flags = 0;
}

void qn_batch_free(PromptBatch *b) {
    Buffer *const arrays[] = BATCH_ARRAYS(b);
    for (size_t i = 0; i < COUNT(arrays); i++) free(arrays[i]->data);
    *b = (PromptBatch){0};
}

static void add_row(PromptBatch *b, const PromptPiece *piece, int32_t at, const float *supplied,
                    RopePosition position, bool joined) {
    const bool wanted = piece->wants_all || at == piece->prompt.length - 1;
    buffer_add(&b->tokens, &piece->prompt.ids[at], sizeof(int32_t));
    buffer_add(&b->sequences, &piece->seq, sizeof(piece->seq));
    buffer_add(&b->wanted, &wanted, sizeof(wanted));
    buffer_add(&b->supplied, (const void *)&supplied, sizeof(supplied));
    buffer_add(&b->rope_positions, &position, sizeof(position));
    buffer_add(&b->joined, &joined, sizeof(joined));
    b->n_rows++;
}

/* Each of these two returns the position that it has reached. */
static int32_t add_tokens(PromptBatch *b, const PromptPiece *piece, int32_t at, int32_t end) {
    const int32_t offset = qn_prompt_rope_offset(piece->prompt, at);
    for (; at < end; at++)
        add_row(b, piece, at, NULL, (RopePosition){at + offset, at + offset, at + offset}, false);
    return at;
}

static int32_t add_tile(PromptBatch *b, const PromptPiece *piece, int32_t at,
                        const TileSpan *span) {
    const float *rows = qn_tiles_rows(b->tiles, piece, span);
    const bool two_way = span->flags & TILE_TWO_WAY;
    if (!rows || (two_way && at > piece->first && span_end(span) > piece->end)) return at;

    const int32_t end = two_way ? span_end(span) : MIN(span_end(span), piece->end);
    const int32_t t = span->start + qn_prompt_rope_offset(piece->prompt, span->start);
    const size_t width = qn_supplied_width(qn_context_graph(b->ctx));
    assert(end <= piece->prompt.length);
    for (; at < end; at++) {
        const int32_t i = at - span->start;
        const RopePosition position =
            span->flags & TILE_HAS_AXES
                ? (RopePosition){t, t + i / span->width, t + i % span->width}
                : (RopePosition){t + i, t + i, t + i};
        add_row(b, piece, at, rows + i * width, position, two_way && at + 1 < end);
    }
    b->has_supplied = true;
    b->tile_flags |= span->flags;
    if (end == span_end(span)) qn_tiles_release(b->tiles, piece->seq);
    return at;
}

int32_t qn_batch_add_piece(PromptBatch *b, const PromptPiece *piece) {
    int32_t at = piece->first;
    while (at < piece->end) {
        const TileSpan *span = qn_prompt_next_span(piece->prompt, at);
        const int32_t reached =
            span && span->start <= at
                ? add_tile(b, piece, at, span)
                : add_tokens(b, piece, at, MIN(piece->end, span ? span->start : INT32_MAX));
        if (reached == at) break;
        at = reached;
    }
    qn_sequence_set_rope_offset(b->ctx, piece->seq, qn_prompt_rope_offset(piece->prompt, at));
    return at - piece->first;
}

/* A batch of text alone has none of the optional arrays, which some models do not take. */
QuernStatus qn_batch_eval(PromptBatch *b, QuernError *err) {
    Buffer *const arrays[] = BATCH_ARRAYS(b);
    for (size_t i = 0; i < COUNT(arrays); i++)
        if (arrays[i]->failed) return FAIL_MEMORY(err);
    Batch batch = {.n_rows = b->n_rows,
                   .tokens = (const int32_t *)b->tokens.data,
                   .sequences = (const int32_t *)b->sequences.data,
                   .wanted = (const bool *)b->wanted.data};
    if (b->has_supplied) batch.supplied = (const float *const *)b->supplied.data;
    if (b->tile_flags & TILE_TWO_WAY) batch.joined = (const bool *)b->joined.data;
    if (b->tile_flags & TILE_HAS_AXES)
        batch.rope_positions = (const RopePosition *)b->rope_positions.data;
    return qn_eval(b->ctx, &batch, err);
}
