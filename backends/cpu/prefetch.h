/* Keeps the weights coming from memory while a product computes. */
#pragma once

#include "vector.h"

enum { PREFETCH_LEAD = 512 }; /* bytes in each stream, beyond one block */

/* Walks all the streams of a matrix abreast, a little ahead of the blocks in use. */
typedef struct Prefetcher {
    const uint8_t *at, *end; /* in the first stream */
    size_t stream_bytes, step;
} Prefetcher;

/* Covers n_blocks from `block` on, in at most n_calls. */
SIMD Prefetcher prefetcher(const Panels *w, size_t block_bytes, size_t block, size_t n_blocks,
                           size_t n_calls) {
    const size_t share = block_bytes / STREAMS, size = n_blocks * share;
    const uint8_t *at = w->data + block * share + block_bytes + PREFETCH_LEAD;
    return (Prefetcher){at, at + size, w->stream_bytes, DIV_UP(size, n_calls)};
}

SIMD void prefetch(Prefetcher *p) {
    size_t i = 0;
#pragma GCC unroll 1
    do {
        UNROLLED for (int s = 0; s < STREAMS; s++) {
            __builtin_prefetch(p->at + i + s * p->stream_bytes);
        }
    } while ((i += CACHE_LINE) < p->step);
    p->at += p->step;
}
