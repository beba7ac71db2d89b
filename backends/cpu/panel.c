#include "panel.h"

#include <string.h>

enum { MAX_BLOCK_BYTES = 256 };

typedef uint32_t Words __attribute__((vector_size(16), aligned(1), may_alias));

Panels qn_panels(const WeightType *type, int width, int cols, int rows) {
    const Layout *l = &layouts[type->id];
    const int blocks = DIV_UP(cols, l->block_values);
    const size_t per_stream = DIV_UP((size_t)blocks * DIV_UP(rows, width), STREAMS);
    /* Regions start at different places in a page, or they would compete for the same cache sets.
     */
    const size_t bytes = ROUND_UP(per_stream * l->block_bytes * width, 4096) + 4096 / STREAMS;
    return (Panels){
        .type = type, .width = width, .cols = cols, .blocks = blocks, .stream_bytes = bytes};
}

static void transpose_4x4(uint8_t *out, size_t out_stride, const uint8_t *in, size_t in_stride) {
    const Words a = *(const Words *)in, b = *(const Words *)(in + in_stride);
    const Words c = *(const Words *)(in + 2 * in_stride), d = *(const Words *)(in + 3 * in_stride);
    const Words ab0 = __builtin_shufflevector(a, b, 0, 4, 1, 5);
    const Words ab1 = __builtin_shufflevector(a, b, 2, 6, 3, 7);
    const Words cd0 = __builtin_shufflevector(c, d, 0, 4, 1, 5);
    const Words cd1 = __builtin_shufflevector(c, d, 2, 6, 3, 7);
    *(Words *)out = __builtin_shufflevector(ab0, cd0, 0, 1, 4, 5);
    *(Words *)(out + out_stride) = __builtin_shufflevector(ab0, cd0, 2, 3, 6, 7);
    *(Words *)(out + 2 * out_stride) = __builtin_shufflevector(ab1, cd1, 0, 1, 4, 5);
    *(Words *)(out + 3 * out_stride) = __builtin_shufflevector(ab1, cd1, 2, 3, 6, 7);
}

void qn_transpose_words(uint8_t *out, const uint8_t *rows, size_t stride, int width, int n_words) {
    for (int next = 0; next < n_words; next += 4) {
        const size_t i = MIN(next, n_words - 4); /* the last four may overlap those before */
        for (int row = 0; row < width; row += 4)
            transpose_4x4(out + (i * width + row) * 4, width * 4, rows + row * stride + i * 4,
                          stride);
    }
}

/* The size of the field that starts at a byte of a block. */
static int field_bytes(const Layout *l, int at) {
    if (at >= l->words_at && at < l->words_at + 4 * l->n_words) return 4;
    return l->words_at == 1 ? 1 : 2;
}

/* Moves bit 4s + b to bit s of byte b, so that one shift lines up the bits of four weights. */
static Words spread_fifth_bits(Words bits) {
    Words spread = {0};
    for (int s = 0; s < 8; s++) {
        const Words four = bits >> 4 * s & 15;
        spread |= ((four | four << 7 | four << 14 | four << 21) & 0x01010101) << s;
    }
    return spread;
}

static void gather_fifth_bits(uint8_t *word) {
    uint32_t bits = 0;
    for (int i = 0; i < 32; i++) bits |= (uint32_t)(word[i % 4] >> i / 4 & 1) << i;
    memcpy(word, &bits, sizeof(bits));
}

static void pack_block(uint8_t *out, const Layout *l, const uint8_t *in, size_t stride, int width) {
    for (int at = 0; at < l->block_bytes;) {
        const int size = field_bytes(l, at);
        uint8_t *to = out + at * width;
        if (size == 4)
            qn_transpose_words(to, in + at, stride, width, l->n_words);
        else if (size == 2)
            for (int row = 0; row < width; row++) memcpy(to + 2 * row, in + row * stride + at, 2);
        else
            for (int row = 0; row < width; row++) to[row] = in[row * stride + at];
        at += size == 4 ? 4 * l->n_words : size;
    }
    Words *fifth = (Words *)(out + l->fifth_bits_at * width);
    for (int i = 0; l->fifth_bits_at && i < width / 4; i++) fifth[i] = spread_fifth_bits(fifth[i]);
}

/* A block at the matrix's edge is padded with zeros. */
static void pack_edge(uint8_t *out, const Layout *l, const uint8_t *in, size_t stride, int width,
                      int n_rows, size_t n_bytes) {
    uint8_t padded[MAX_PANEL][MAX_BLOCK_BYTES] = {0};
    for (int row = 0; row < n_rows; row++) memcpy(padded[row], in + row * stride, n_bytes);
    pack_block(out, l, padded[0], MAX_BLOCK_BYTES, width);
}

static void pack_panel(const Panels *p, int panel, const uint8_t *rows, int n_rows) {
    const Layout *l = &layouts[p->type->id];
    const size_t stride = type_bytes(p->type, p->cols), bytes = l->block_bytes;
    for (size_t b = 0; b < (size_t)p->blocks; b++) {
        uint8_t *out = panel_block(p, (size_t)panel * p->blocks + b, bytes * p->width);
        const size_t present = MIN(bytes, stride - b * bytes);
        if (n_rows == p->width && present == bytes)
            pack_block(out, l, rows + b * bytes, stride, p->width);
        else
            pack_edge(out, l, rows + b * bytes, stride, p->width, n_rows, present);
    }
}

void qn_panels_pack(const Panels *p, int first_row, const uint8_t *rows, int n_rows) {
    for (int i = 0; i < n_rows; i += p->width)
        pack_panel(p, (first_row + i) / p->width, rows + i * type_bytes(p->type, p->cols),
                   MIN(p->width, n_rows - i));
}

void qn_panels_row(const Panels *p, int row, uint8_t *out) {
    const Layout *l = &layouts[p->type->id];
    const size_t size = type_bytes(p->type, p->cols), bytes = l->block_bytes;
    const size_t first = (size_t)(row / p->width) * p->blocks, lane = row % p->width;
    for (size_t b = 0; b < (size_t)p->blocks; b++) {
        const uint8_t *in = panel_block(p, first + b, bytes * p->width);
        uint8_t block[MAX_BLOCK_BYTES + 4];
        for (int at = 0; at < l->block_bytes; at += field_bytes(l, at))
            memcpy(block + at, in + at * p->width + lane * field_bytes(l, at), 4);
        if (l->fifth_bits_at) gather_fifth_bits(block + l->fifth_bits_at);
        memcpy(out + b * bytes, block, MIN(bytes, size - b * bytes));
    }
}
