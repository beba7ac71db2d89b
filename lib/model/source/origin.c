/* Reading a checkpoint's tensor in its GGUF's layout. Each transform happens as rows are read, so
 * nothing is held in memory. */
#include "model/source/origin.h"

#include <math.h>
#include <string.h>

#include "base/half.h"
#include "base/math.h"
#include "model/source/maker.h"
#include "quant/blocks.h"
#include "quant/encode.h"

enum { CHANGES_VALUES = GAIN | LOG_RATE | COLUMNS_MOVE | RESCALED };

/* Some rows of one expert. */
typedef struct RowRange {
    const Origin *o;
    const Hyper *h;
    const WeightType *from, *to;
    const uint8_t *data; /* the piece's */
    int64_t rows_before; /* this expert's, in the piece */
    int64_t first, count;
} RowRange;

float qn_origin_factor(const Hyper *h, const Slot *slot) {
    const int every = h->rwkv.rescale_every;
    return slot->row->flags & RESCALED && every ? ldexpf(1, -(slot->layer / every)) : 1;
}

const uint8_t *qn_origin_mapped(const Origin *o, const GgufTensor *t) {
    if (o->n_pieces != 1 || o->row->source_row || o->rows != o->stored_rows ||
        o->flags & (TRANSPOSED | CHANGES_VALUES))
        return NULL;
    const SafeTensor *stored = o->pieces[0];
    const bool as_is = stored->type == t->type;
    return as_is && (uintptr_t)stored->data % t->type->block_bytes == 0 ? stored->data : NULL;
}

/* Where a row is stored, if the checkpoint joins two tensors in one. */
static int64_t unpair(const Origin *o, int64_t row) {
    const bool second = o->flags & SECOND_OF_TWO;
    if (o->flags & BY_TURNS) return second ? 2 * row + 1 : 2 * row;
    return second ? row + o->rows : row;
}

int64_t qn_origin_row(const Origin *o, const Hyper *h, int64_t row) {
    const bool moves = o->row->source_row && !(o->flags & (COLUMNS_MOVE | STACK_MOVES));
    return unpair(o, moves ? o->row->source_row(h, row) : row);
}

int64_t qn_origin_col(const Origin *o, const Hyper *h, int64_t col) {
    return o->flags & COLUMNS_MOVE ? o->row->source_row(h, col) : col;
}

static int64_t stored_row(const RowRange *r, int64_t i) {
    return qn_origin_row(r->o, r->h, r->first + i);
}

static float change_value(const Origin *o, float value) {
    if (o->flags & GAIN) value += 1;
    if (o->flags & RESCALED) value *= o->factor;
    return o->flags & LOG_RATE ? (float)-qn_exp(value) : value;
}

/* A value either keeps its type or is widened to F32, as all are that change, but for BF16's
 * halves. */
static void copy_value(const RowRange *r, uint8_t *out, const uint8_t *in) {
    float value;
    if (r->to->id != TYPE_F32) {
        uint16_t bits;
        memcpy(&bits, in, sizeof(bits));
        if (r->o->flags & RESCALED) bits = f32_to_bf16(bf16_to_f32(bits) * r->o->factor);
        memcpy(out, &bits, sizeof(bits));
        return;
    }
    if (r->from == r->to)
        memcpy(&value, in, sizeof(value));
    else
        qn_decode(r->from, &value, in, 1);
    value = change_value(r->o, value);
    memcpy(out, &value, sizeof(value));
}

/* source_row never moves rows far, so these are the pages that the run has read. */
static void release_rows(const RowRange *r, const uint8_t *data, size_t row_size) {
    const int64_t first = unpair(r->o, r->first);
    const int64_t last = MIN(unpair(r->o, r->first + r->count - 1), r->o->stored_rows - 1);
    qn_release_behind(data, (r->rows_before + first) * row_size, (last - first + 1) * row_size);
}

static void read_rows(const RowRange *r, uint8_t *out) {
    const Origin *o = r->o;
    const size_t in_size = type_bytes(r->from, o->cols), out_size = type_bytes(r->to, o->cols);
    for (int64_t i = 0; i < r->count; i++, out += out_size) {
        if (stored_row(r, i) < 0) {
            memset(out, 0, out_size);
            continue;
        }
        const uint8_t *in = r->data + (r->rows_before + stored_row(r, i)) * in_size;
        if (r->to == r->from && !(o->flags & CHANGES_VALUES)) {
            memcpy(out, in, out_size);
            continue;
        }
        for (int64_t col = 0; col < o->cols; col++) {
            const int64_t at = qn_origin_col(o, r->h, col);
            copy_value(r, out + col * r->to->block_bytes, in + at * r->from->block_bytes);
        }
    }
    release_rows(r, r->data, in_size);
}

/* Takes a band of rows at a time, so that each cache line is fetched once. */
static void read_transposed(const RowRange *r, uint8_t *out) {
    enum { BAND = 32 };
    const Origin *o = r->o;
    const uint8_t *in = r->data + type_bytes(r->from, r->rows_before * o->stored_cols);
    for (int64_t band = 0; band < r->count; band += BAND)
        for (int64_t col = 0; col < o->cols; col++)
            for (int64_t i = band; i < MIN(band + BAND, r->count); i++)
                copy_value(r, out + (i * o->cols + col) * r->to->block_bytes,
                           in + (col * o->stored_rows + stored_row(r, i)) * r->from->block_bytes);
    /* Any range of rows touches every page, and they will be needed again until the last. */
    if (r->first + r->count == o->rows)
        qn_file_release(in, type_bytes(r->from, o->stored_rows * o->cols));
}

/* Scales belong to the stored layout, so each weight is decoded where it is stored. */
static void read_fp8(const RowRange *r, const Fp8Tensor *fp8, uint8_t *out) {
    enum { STEP = 512 };
    const Origin *o = r->o;
    const int64_t start = r->rows_before * o->stored_cols;
    const bool in_order = !(o->flags & (TRANSPOSED | COLUMNS_MOVE));
    for (int64_t i = 0; i < r->count; i++) {
        const int64_t row = stored_row(r, i);
        for (int64_t first = 0, n; first < o->cols; first += n, out += type_bytes(r->to, n)) {
            float values[STEP];
            n = MIN(STEP, o->cols - first);
            if (row < 0)
                memset(values, 0, sizeof(values));
            else if (in_order)
                qn_fp8_decode(fp8, values, start + row * o->cols + first, n);
            for (int64_t j = 0; !in_order && j < n; j++) {
                const int64_t col = qn_origin_col(o, r->h, first + j);
                const int64_t at =
                    o->flags & TRANSPOSED ? col * o->stored_rows + row : row * o->cols + col;
                qn_fp8_decode(fp8, &values[j], start + at, 1);
            }
            for (int64_t j = 0; o->flags & (GAIN | LOG_RATE | RESCALED) && j < n; j++)
                values[j] = change_value(o, values[j]);
            qn_encode_weighted(r->to, out, values, NULL, n);
        }
    }
    if (!(o->flags & TRANSPOSED))
        release_rows(r, r->data, o->cols);
    else if (r->first + r->count == o->rows)
        qn_file_release(r->data + start, o->stored_rows * o->cols);
}

/* A checkpoint's byte holds neighbouring codes; a block's holds codes that are 16 apart. */
static void read_mxfp4(const RowRange *r, uint8_t *out) {
    enum { HALF = SPAN / 2 };
    const int64_t n_blocks = r->o->cols / SPAN;
    BlockMXFP4 *block = (BlockMXFP4 *)out;
    for (int64_t i = 0; i < r->count; i++) {
        const int64_t first = (r->rows_before + stored_row(r, i)) * n_blocks;
        for (int64_t at = first; at < first + n_blocks; at++, block++) {
            const uint8_t *codes = r->data + at * HALF;
            block->e = r->o->scales->data[at];
            for (int j = 0; j < HALF; j += 2) {
                const uint8_t low = codes[j / 2], high = codes[(HALF + j) / 2];
                block->qs[j] = (uint8_t)((low & 0x0f) | high << 4);
                block->qs[j + 1] = (uint8_t)(low >> 4 | (high & 0xf0));
            }
        }
    }
    release_rows(r, r->data, n_blocks * HALF);
    release_rows(r, r->o->scales->data, n_blocks);
}

void qn_origin_read(const Origin *o, const Hyper *h, const GgufTensor *t, int64_t first_row,
                    int64_t n_rows, uint8_t *out) {
    if (o->computed) {
        memcpy(out, o->computed, n_rows * t->size);
        return;
    }
    const int64_t per_row = t->dims[0] / o->cols, end = (first_row + n_rows) * per_row;
    for (int64_t row = first_row * per_row; row < end;) {
        const int64_t expert =
            o->flags & STACK_MOVES ? o->row->source_row(h, row / o->rows) : row / o->rows;
        const SafeTensor *piece = o->pieces[expert % o->n_pieces];
        const RowRange run = {.o = o,
                              .h = h,
                              .from = piece->type,
                              .to = t->type,
                              .data = piece->data,
                              .rows_before = expert / o->n_pieces * o->stored_rows,
                              .first = row % o->rows,
                              .count = MIN(end - row, o->rows - row % o->rows)};
        if (o->scales)
            read_mxfp4(&run, out);
        else if (!piece->type)
            read_fp8(&run, &o->fp8[expert % o->n_pieces], out);
        else if (o->flags & TRANSPOSED)
            read_transposed(&run, out);
        else
            read_rows(&run, out);
        out += run.count * type_bytes(t->type, o->cols);
        row += run.count;
    }
}
