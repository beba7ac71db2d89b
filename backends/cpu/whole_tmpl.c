/* Attention in fixed point, where every query sees every key: two products and a softmax. */
#include "curves.h"
#include "fixed.h"

_Static_assert(WHOLE_BUNDLE % TILE_ROWS == 0 && PAGE % FIXED_COLUMNS == 0, "");

static const float *tile_of(const History *h, const uint8_t *head, int position, int dimension) {
    const uint8_t *page = head + h->pages[position / PAGE] * h->page_bytes;
    return (const float *)(page + dimension / SPAN * tile_bytes(TYPE_F32));
}

/* A column is a key. Those past the last may hold anything, and their scores are not used. */
static void round_keys(const WholeHead *head) {
    const History *h = &head->history;
    FixedLine *out = head->keys;
    FloatLines lines;
    for (int key = 0; key < head->n_keys; key += FIXED_COLUMNS) {
        for (int first = 0; first < h->key_size; first += FIXED_GROUP) {
            const int n = MIN(h->key_size - first, FIXED_GROUP);
            for (int d = first; d < first + n; d++)
                memcpy(lines[d - first], tile_of(h, h->keys, key, d) + d % SPAN * PAGE + key % PAGE,
                       sizeof(*lines));
            out = round_columns(out, lines, n);
        }
    }
}

/* A column is one dimension of all the values. */
static void round_values(const WholeHead *head) {
    const History *h = &head->history;
    FixedLine *out = head->values;
    FloatLines lines;
    for (int d = 0; d < h->value_size; d += FIXED_COLUMNS) {
        for (int first = 0; first < head->n_keys; first += FIXED_GROUP) {
            const int n = MIN(head->n_keys - first, FIXED_GROUP);
            for (int at = first; at < first + n; at++)
                memcpy(lines[at - first],
                       tile_of(h, h->values, at, d) + at % PAGE * SPAN + d % SPAN, sizeof(*lines));
            out = round_columns(out, lines, n);
        }
    }
}

static void round_whole(const WholeHead *head) {
    round_keys(head);
    round_values(head);
}

/* Of whole tiles of rows, each with the groups of n values, by so many columns. */
static void multiply(float *out, size_t stride, const FixedTile *in, int n_rows, const FixedLine *w,
                     int n, int n_columns) {
    for (int column = 0; column < n_columns; column += FIXED_COLUMNS, w += fixed_lines(n))
        for (int row = 0; row < n_rows; row += TILE_ROWS)
            fixed_tile(TILE_ROWS, out + row * stride + column, stride,
                       in + row / TILE_ROWS * DIV_UP(n, FIXED_GROUP), w, n, true);
}

static void round_rows(FixedTile *tiles, int row, const float *in, int n) {
    FixedTile *tile = tiles + row / TILE_ROWS * DIV_UP(n, FIXED_GROUP);
    for (; n >= FIXED_GROUP; n -= FIXED_GROUP, in += FIXED_GROUP)
        round_row(tile++, row % TILE_ROWS, in, FIXED_GROUP);
    if (n) round_row(tile, row % TILE_ROWS, in, n);
}

static void attend_whole(const WholeJob *job) {
    const WholeHead *head = &job->head;
    const int n_keys = head->n_keys, padded = ROUND_UP(n_keys, PAGE);
    const int key_size = head->history.key_size, value_size = head->history.value_size;
    const int n_rows = ROUND_UP(job->n_queries, TILE_ROWS); /* the last query fills up its tile */
    const size_t stride = whole_stride(n_keys);

    for (int q = 0; q < n_rows; q++) {
        float scaled[MAX_HEAD_SIZE];
        const float *query = job->queries[MIN(q, job->n_queries - 1)];
        for (int d = 0; d < key_size; d++) scaled[d] = query[d] * job->scale;
        round_rows(job->tiles, q, scaled, key_size);
    }
    multiply(job->floats, stride, job->tiles, n_rows, head->keys, key_size, n_keys);

    float sums[WHOLE_BUNDLE];
    for (int q = 0; q < n_rows; q++) {
        float *scores = job->floats + q * stride;
        for (int i = n_keys; i < padded; i++) scores[i] = -INFINITY;
        sums[q] = exponentiate(scores, (Range){0, padded}).sum;
        round_rows(job->tiles, q, scores, n_keys);
    }
    multiply(job->floats, stride, job->tiles, n_rows, head->values, n_keys, value_size);

    for (int q = 0; q < n_rows && q < job->n_queries; q++) {
        const float *restrict weighted = job->floats + q * stride, scale = 1 / sums[q];
        float *restrict out = job->out[q];
        for (int d = 0; d < value_size; d++) out[d] = weighted[d] * scale;
    }
}

void FOR_ISA(qn_cpu_whole)(Kernels *k) {
    k->round_whole = round_whole;
    k->attend_whole = attend_whole;
}
