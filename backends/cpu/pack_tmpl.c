/* Turns rows as a file has them into panels. */
#include "fields.h"

enum { MAX_BLOCK_BYTES = 256 };

typedef uint32_t Words __attribute__((vector_size(16), aligned(1), may_alias));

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

/* Writes word i of each of a panel's rows to out + (i * PANEL + row) * 4; n_words is 4 or more. */
static void transpose_words(uint8_t *out, const uint8_t *rows, size_t stride, int n_words) {
    for (int next = 0; next < n_words; next += 4) {
        const size_t i = MIN(next, n_words - 4); /* the last four may overlap those before */
        for (size_t row = 0; row < PANEL; row += 4)
            transpose_4x4(out + (i * PANEL + row) * 4, PANEL * 4, rows + row * stride + i * 4,
                          stride);
    }
}

SIMD void transpose_block(uint8_t *out, const Layout *l, const uint8_t *in, size_t stride) {
    if (l->n_words)
        transpose_words(out + l->words_at * PANEL, in + l->words_at, stride, l->n_words);
    const int size = l->words_at == 1 ? 1 : 2;
    for (int at = 0; at < l->block_bytes; at += size) {
        if (at == l->words_at) at += 4 * l->n_words;
        if (at == l->block_bytes) break;
        if (size == 1)
            for (int row = 0; row < PANEL; row++) out[row] = in[row * stride];
        else
            for (int row = 0; row < PANEL; row++)
                memcpy(out + at * PANEL + row * 2, in + row * stride + at, 2);
    }
}

SIMD vword six_bit_word(vword own, vword fourth, int i) {
    return own | bits(fourth, 2 * i, 2, 6);
}

/* Word i of a span: the inverse of step_of(). */
SIMD vword span_word(int n_bits, const vword s[STEPS], int i) {
    vword top = {0};
    switch (n_bits) {
    case 1: UNROLLED for (int k = 0; k < STEPS; k++) top |= s[k] << k; return top;
    case 2: return s[4 * i] | s[4 * i + 1] << 2 | s[4 * i + 2] << 4 | s[4 * i + 3] << 6;
    case 3: return six_bit_word(s[2 * i] | s[2 * i + 1] << 3, s[6] | s[7] << 3, i);
    case 4: return s[i] | s[i + 4] << 4;
    case 5:
        if (i) return bits(s[i - 1], 0, 4, 0) | bits(s[i + 3], 0, 4, 4);
        UNROLLED for (int k = 0; k < STEPS; k++) top |= bits(s[k], 4, 1, k);
        return top;
    default: return six_bit_word(s[i + i / 3], s[i / 3 * 4 + 3], i % 3);
    }
}

SIMD void regroup_codes(TypeId type, uint8_t *block) {
    const Layout *l = &layouts[type];
    const int spans = l->block_values / SPAN;
    for (int v = 0; v < PANEL_VECTORS; v++) {
        vword steps[MAX_BLOCK_VALUES / SPAN][STEPS];
        UNROLLED for (int j = 0; j < spans; j++) {
            UNROLLED for (int s = 0; s < STEPS; s++) steps[j][s] =
                file_step(type, (Lanes){block, .vector = v}, j, s);
        }
        uint8_t *out = block + l->codes_at * PANEL + v * sizeof(vword);
        for (int j = 0; j < spans; j++) {
            UNROLLED for (int i = 0; i < l->bits; i++, out += 4 * PANEL) {
                store(out, (vfloat)span_word(l->bits, steps[j], i));
            }
        }
    }
}

/* The word of signs that codebook.h describes, from a file's: `n_signs` for each eight weights. */
SIMD vword regrouped_signs(vword stored, int n_signs) {
    vword signs = {0};
    UNROLLED for (int s = 0; s < STEPS; s++) {
        signs |= spread_four(stored, s / 2 * n_signs + s % 2 * 4) << sign_bit(s);
    }
    return n_signs == 8 ? signs : (signs & 0x0fffffff) | (stored & 0xf0000000);
}

/* Takes IQ2_XS's four 16-bit fields of a span apart, into the two words that IQ2_XXS has. */
SIMD void split_fields(vword *indexes, vword *signs) {
    const vword words[2] = {*indexes, *signs};
    *indexes = *signs = (vword){0};
    UNROLLED for (int e = 0; e < 4; e++) {
        const vword own = words[e / 2] >> e % 2 * 16;
        *indexes |= (own & 0xff) << 8 * e;
        *signs |= (own >> 8 & 1) << (28 + e) | (own >> 9 & 0x7f) << 7 * e;
    }
}

SIMD void regroup_signs(TypeId type, uint8_t *block) {
    for (int j = 0; j < MAX_BLOCK_SPANS; j++)
        for (int v = 0; v < PANEL_VECTORS; v++) {
            uint8_t *indexes_out = block + indexes_at(type, j) * PANEL + v * sizeof(vword);
            uint8_t *signs_out = block + signs_at(type, j) * PANEL + v * sizeof(vword);
            vword indexes = (vword)load(indexes_out), signs = (vword)load(signs_out);
            if (type == TYPE_IQ2_XS) {
                split_fields(&indexes, &signs);
                store(indexes_out, (vfloat)indexes);
            }
            store(signs_out, (vfloat)regrouped_signs(signs, codebooks[type].seven_signs ? 7 : 8));
        }
}

SIMD void regroup(TypeId type, uint8_t *block) {
    if (has_codebook(type))
        regroup_signs(type, block);
    else
        regroup_codes(type, block);
}

/* Some types have their codes in the file as the kernels want them. */
#define REGROUP(ID, group, has_min, reach, needed, ...)                                            \
    case TYPE_##ID:                                                                                \
        if (needed) regroup(TYPE_##ID, out);                                                       \
        break;

static void pack_block(uint8_t *out, TypeId type, const uint8_t *in, size_t stride) {
    transpose_block(out, &layouts[type], in, stride);
    switch (type) {
        PACKED_TYPES(REGROUP)
    default: break;
    }
}

/* A block at the matrix's edge is padded with zeros. */
static void pack_edge(uint8_t *out, TypeId type, const uint8_t *in, size_t stride, int n_rows,
                      size_t n_bytes) {
    uint8_t padded[PANEL][MAX_BLOCK_BYTES] = {0};
    for (int row = 0; row < n_rows; row++) memcpy(padded[row], in + row * stride, n_bytes);
    pack_block(out, type, padded[0], MAX_BLOCK_BYTES);
}

void pack_rows(const Panels *p, int first_row, const uint8_t *rows, int n_rows) {
    const size_t stride = type_bytes(p->type, p->cols), bytes = layouts[p->type->id].block_bytes;
    size_t index = (size_t)(first_row / PANEL) * p->blocks;
    for (; n_rows > 0; n_rows -= PANEL, rows += PANEL * stride)
        for (size_t at = 0; at < stride; at += bytes) {
            uint8_t *out = panel_block(p, index++, bytes * PANEL);
            if (n_rows >= PANEL && at + bytes <= stride)
                pack_block(out, p->type->id, rows + at, stride);
            else
                pack_edge(out, p->type->id, rows + at, stride, MIN(n_rows, PANEL),
                          MIN(bytes, stride - at));
        }
}
