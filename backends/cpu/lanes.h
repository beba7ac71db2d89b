/* Reading the fields of a panel's block, a vector of rows at a time. */
#pragma once

#include "vector.h"

enum { PANEL = PANEL_VECTORS * LANES, STEPS = SPAN / 4, MAX_BLOCK_SPANS = MAX_BLOCK_VALUES / SPAN };

/* What some types work out once for a whole block, before its spans are read. */
typedef struct Staged {
    vword words[MAX_BLOCK_SPANS][STEPS][PANEL_VECTORS];
} Staged;

/* One vector's worth of rows in a block. */
typedef struct Lanes {
    const uint8_t *block;
    const Staged *staged;
    int vector;
} Lanes;

SIMD Lanes lanes_of(Lanes l, int vector) {
    return (Lanes){l.block, l.staged, vector};
}

SIMD const uint8_t *field(Lanes l, size_t at, size_t size) {
    return l.block + at * PANEL + l.vector * LANES * size;
}

SIMD vword word(Lanes l, size_t at) {
    return (vword)load(field(l, at, 4));
}

SIMD vfloat half(Lanes l, size_t at) {
    return load_f16(field(l, at, 2));
}

SIMD vword shifted(vword w, int from, int to) {
    return from > to ? w >> (from - to) : w << (to - from);
}

/* Moves n bits of each byte from bit `from` to bit `to`, and clears the others. */
SIMD vword bits(vword w, int from, int n, int to) {
    return shifted(w, from, to) & (((1u << n) - 1) << to) * 0x01010101;
}

/* Four bits of each word, from bit `from` on, each as the lowest bit of a byte. */
SIMD vword spread_four(vword w, int from) {
    const vword four = w >> from & 15;
    return (four | four << 7 | four << 14 | four << 21) & 0x01010101;
}

SIMD vfloat unsigned_byte(vword w, int i) {
    return to_float((vint)(w >> 8 * i & 0xff));
}
