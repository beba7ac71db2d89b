/* Kernels that work along one row. */
#include <math.h>

#include "fixed.h"
#include "kernels.h"

static void norm(float *restrict out, const float *restrict in, int n, const NormArgs *args) {
    const float *restrict weight = args->weight, *restrict bias = args->bias;
    const float mean = args->centered ? row_sum(in, n, 0, false) / (float)n : 0;
    const float scale = 1 / sqrtf(row_sum(in, n, mean, true) / (float)n + args->epsilon);
    for (int i = 0; i < n; i++) out[i] = (in[i] - mean) * scale * weight[i];
    if (bias)
        for (int i = 0; i < n; i++) out[i] += bias[i];
}

/* Adds up a group's codes four at a time, in the 16-bit fields of one integer. */
SIMD void sum_groups(InputSpan *out, InputForm form, int group) {
    UNROLLED for (int g = 0; g < SPAN / group; g++) {
        uint64_t fields = 0;
        UNROLLED for (int i = 0; i < group; i += 8) {
            uint64_t eight;
            memcpy(&eight, out->code + g * group + i, sizeof(eight));
            eight ^= 0x8080808080808080;
            fields += (eight & 0x00ff00ff00ff00ff) + (eight >> 8 & 0x00ff00ff00ff00ff);
        }
        fields += fields >> 32;
        const int low = (uint16_t)fields - 64 * group, high = (uint16_t)(fields >> 16) - 64 * group;
        if (form.has_min)
            out->sum[g] = (float)(low + high);
        else if (form.narrow)
            out->start[g] = dot_start(-form.offset * low, -form.offset * high);
        else
            out->start[g] = -form.offset * (low + high);
    }
}

SIMD void round_span(InputSpan *out, InputForm form, const float *in) {
    out->scale = quantize_span(out->code, in);
    if (form.group == SPAN)
        sum_groups(out, form, SPAN);
    else
        sum_groups(out, form, SPAN / 2);
}

static void round_remainder(InputSpan *out, InputForm form, const InputSpan *rounded,
                            const float *in) {
    float left[SPAN];
    for (int i = 0; i < SPAN; i++) left[i] = fmaf(-rounded->scale, rounded->code[i], in[i]);
    round_span(out, form, left);
}

static inline uint32_t scale_bits(const InputSpan *span) {
    return f32_bits(span->scale) & 0x7fffffff;
}

/* The largest scale_bits() that needs no remainder. A float's bits are nearly its logarithm, times
 * 2^23, so their mean gives a geometric mean. Spans of zeros say nothing of a row's usual size. */
static int64_t usual_limit(const Input *in, int row, int n_spans) {
    int64_t sum = 0, count = 0;
    for (int s = 0; s < n_spans; s++) {
        const uint32_t bits = scale_bits(input_span(in, row, s, false));
        sum += bits;
        count += bits != 0;
    }
    return sum / MAX(count, 1) + (int64_t)in->form.margin * ((1 << 23) / MARGIN_UNITS);
}

static void prepare_spans(const Input *out, int row, const float *in, int n_spans) {
    const Input to = *out;
    for (int s = 0; s < n_spans; s++)
        round_span(input_span(&to, row, s, false), to.form, in + s * SPAN);

    const int64_t limit = usual_limit(&to, row, n_spans);
    for (int s = 0; s < n_spans; s++) {
        const InputSpan *rounded = input_span(&to, row, s, false);
        InputSpan *remainder = input_span(&to, row, s, true);
        const bool stands_out = scale_bits(rounded) > limit;
        if (stands_out)
            round_remainder(remainder, to.form, rounded, in + s * SPAN);
        else
            *remainder = (InputSpan){0};

        InputTile *tile = input_tile(&to, row, s);
        if (s % CHUNK == 0) tile->remainders[row % TILE_ROWS] = 0;
        tile->remainders[row % TILE_ROWS] |= (uint32_t)stands_out << s % CHUNK;
    }
}

static void prepare_bf16(const Input *out, int row, const float *in, int n) {
    for (int s = 0; s * SPAN < n; s++, in += SPAN) {
        uint16_t rounded[SPAN] = {0};
        const int count = MIN(SPAN, n - s * SPAN);
        for (int i = 0; i < count; i++) rounded[i] = f32_to_bf16(in[i]);
        if (out->form.floats == BF16_PAIRS) {
            PairTile *tile = input_tile(out, row, s);
            memcpy((*tile)[s % CHUNK][row % TILE_ROWS], rounded, sizeof(rounded));
        } else {
            float *floats = input_floats(out, row, s);
            for (int i = 0; i < SPAN; i++) floats[i] = bf16_to_f32(rounded[i]);
        }
    }
}

static void prepare_groups(const Input *out, int row, const float *in, int n) {
    int group = 0;
    for (; n >= FIXED_GROUP; n -= FIXED_GROUP, in += FIXED_GROUP)
        round_row(input_group(out, row, group++), row % TILE_ROWS, in, FIXED_GROUP);
    if (n) round_row(input_group(out, row, group), row % TILE_ROWS, in, n);
}

static void prepare(const Input *out, int row, const float *in, int n) {
    if (out->form.floats == FIXED_POINT) {
        prepare_groups(out, row, in, n);
        return;
    }
    if (out->form.floats != UNROUNDED) {
        prepare_bf16(out, row, in, n);
        return;
    }
    if (out->form.group) {
        prepare_spans(out, row, in, n / SPAN);
        return;
    }
    for (int i = 0; i < n; i += SPAN)
        memcpy(input_floats(out, row, i / SPAN), in + i, MIN(SPAN, n - i) * sizeof(float));
}

/* Reduces by quarter turns, with pi / 2 in three parts so that large angles keep their accuracy. */
SIMD void sin_cos(vfloat x, vfloat *sine, vfloat *cosine) {
    const vfloat rounded = fused(x, splat(0x1.45f306p-1f), splat(ROUNDER)), n = rounded - ROUNDER;
    vfloat r = fused(n, splat(-0x1.921fb6p0f), x);
    r = fused(n, splat(0x1.777a5cp-25f), r);
    r = fused(n, splat(0x1.ee59dap-50f), r);

    const vfloat r2 = r * r;
    vfloat s = splat(1.0f / 362880), c = splat(-1.0f / 3628800);
    s = fused(fused(fused(s, r2, splat(-1.0f / 5040)), r2, splat(1.0f / 120)), r2,
              splat(-1.0f / 6));
    c = fused(fused(fused(c, r2, splat(1.0f / 40320)), r2, splat(-1.0f / 720)), r2,
              splat(1.0f / 24));
    s = fused(s * r2, r, r);
    c = fused(fused(c, r2, splat(-0.5f)), r2, splat(1));

    const vword quarter = (vword)rounded;
    const vint odd = (quarter & 1) != 0;
    *sine = (vfloat)((vword)choose(odd, c, s) ^ (quarter & 2) << 30);
    *cosine = (vfloat)((vword)choose(odd, s, c) ^ ((quarter + 1) & 2) << 30);
}

static void angles(float *cosines, float *sines, const float *frequencies, int n, int position,
                   float scale) {
    for (int i = 0; i < n; i++) sines[i] = (float)position * frequencies[i];
    for (int i = n; i % LANES; i++) sines[i] = 0;
    for (int i = 0; i < n; i += LANES) {
        vfloat s, c;
        sin_cos(load(sines + i), &s, &c);
        store(sines + i, s * scale);
        store(cosines + i, c * scale);
    }
}

SIMD void rotate_pairs(float *restrict a, float *restrict b, int stride,
                       const float *restrict cosines, const float *restrict sines, int n) {
    for (int i = 0; i < n; i++) {
        const float x = a[i * stride], y = b[i * stride];
        a[i * stride] = fmaf(x, cosines[i], -y * sines[i]);
        b[i * stride] = fmaf(x, sines[i], y * cosines[i]);
    }
}

static void rotate(float *head, const float *cosines, const float *sines, int n, bool adjacent) {
    if (adjacent)
        rotate_pairs(head, head + 1, 2, cosines, sines, n);
    else
        rotate_pairs(head, head + n, 1, cosines, sines, n);
}

static void narrow(uint16_t out[SPAN], const float in[SPAN]) {
    for (int i = 0; i < SPAN; i += LANES) store_f16(out + i, load(in + i));
}

void FOR_ISA(qn_cpu_rows)(Kernels *k) {
    k->norm = norm;
    k->prepare = prepare;
    k->angles = angles;
    k->rotate = rotate;
    k->narrow = narrow;
}
