/* BF16 weights by BF16 inputs, with AVX512-BF16's dot product of pairs. The instruction flushes
 * subnormals, and makers may sum a pair differently, so these are not the scalar code's bits. Each
 * output is still one chain in ascending order, whatever the threads and the rows beside it. */
#include "product.h"

/* The instruction takes 6 to 8 cycles, so it needs the 16 sums of two tiles to keep busy. */
_Static_assert(TALL_ROWS == 8 && PANEL_VECTORS == 2, "a tall tile has 16 sums");

enum { BLOCK_BYTES = PANEL * SPAN * sizeof(uint16_t) };

SIMD vfloat dot_pairs(vfloat sum, vword weights, const uint16_t *inputs) {
    const __m512i pair = _mm512_set1_epi32(load_four((const int8_t *)inputs));
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)pair);
}

/* A row's last span is padded with zeros, in the weights and in the inputs. */
SIMD void pair_tile(int rows, const ChunkJob *job, int row, Prefetcher *ahead) {
    const PairTile *in = (const PairTile *)job->in + row / TILE_ROWS;
    Tile t;
    tile_begin(&t, rows, job->out + row * STRIP, job->fresh);
    for (int span = 0; span * SPAN < job->n_values; span++) {
        const uint8_t *block = panel_block(job->panels, job->first_block + span, BLOCK_BYTES);
        for (int r = 0; r < rows && ahead->at < ahead->end; r += TILE_ROWS) prefetch(ahead);
#pragma GCC unroll 4
        for (int i = 0; i < SPAN; i += 2) {
            FOR_TILE(r, v, rows) {
                const vword weights = word((Lanes){block, .vector = v}, i * sizeof(uint16_t));
                const uint16_t *inputs = in[r / TILE_ROWS][span][r % TILE_ROWS];
                t.sums[r][v] = dot_pairs(t.sums[r][v], weights, inputs + i);
            }
        }
    }
    tile_end(&t, rows, job->out + row * STRIP);
}

void qn_cpu_chunk_bf16_pairs(const ChunkJob *job) {
    Prefetcher ahead = job->ahead;
    for (int row = 0; row < job->n_rows; row += TALL_ROWS)
        WITH_TALL_ROWS(MIN(job->n_rows - row, TALL_ROWS), pair_tile, job, row, &ahead)
}
