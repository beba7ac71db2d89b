/* AArch64 with the dot-product extension, which takes signed bytes on both sides. */
#pragma once

#include <arm_neon.h>

#define LANES 4
#define PERMUTED_ENTRIES 0
#include "types.h"

enum { PANEL_VECTORS = 4, WIDE_OFFSET = 0, QUERY_TILE = 6, QUERY_ACCUMULATORS = 24 };

SIMD vfloat fused(vfloat a, vfloat b, vfloat c) {
    return vfmaq_f32(c, a, b);
}

SIMD vfloat maximum(vfloat a, vfloat b) {
    return vmaxnmq_f32(a, b);
}

SIMD vfloat load_f16(const void *halves) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(halves)));
}

SIMD void store_f16(uint16_t *halves, vfloat x) {
    vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

SIMD vint load_i8(const void *bytes) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(load_four(bytes))))));
}

SIMD vword load_u16(const void *halves) {
    return vmovl_u16(vreinterpret_u16_u8(vld1_u8(halves)));
}

SIMD vword look_up(const int8_t table[16], vword indexes) {
    return vreinterpretq_u32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_u32(indexes)));
}

SIMD vword look_up_low(const int8_t table[16], vword indexes) {
    return look_up(table, indexes & 0x0f0f0f0f);
}

SIMD TwoVectors gather_two(const uint32_t *table, const uint8_t *fields, int size) {
    TwoVectors both;
    gather_quads(both.of, table, fields, size);
    return both;
}

SIMD vword add_signed(int offset, vword magnitudes, vword signs, int bit) {
    const uint8x16_t center = vdupq_n_u8(offset), sizes = vreinterpretq_u8_u32(magnitudes);
    const uint8x16_t negative = vtstq_u8(vreinterpretq_u8_u32(signs), vdupq_n_u8(1 << bit));
    return vreinterpretq_u32_u8(vbslq_u8(negative, center - sizes, center + sizes));
}

SIMD int32_t dot_start(int low_pairs, int high_pairs) {
    return low_pairs + high_pairs;
}

SIMD int dot_steps(Reach reach) {
    (void)reach;
    return 8;
}

/* One load serves four steps, since the instruction can pick its inputs from a lane. */
SIMD vint dot_add(Reach reach, vint sum, vword codes, const int8_t *inputs, int step) {
    (void)reach;
    const int8x16_t w = vreinterpretq_s8_u32(codes), x = vld1q_s8(inputs + step / 4 * 16);
    switch (step % 4) {
    case 0: return vdotq_laneq_s32(sum, w, x, 0);
    case 1: return vdotq_laneq_s32(sum, w, x, 1);
    case 2: return vdotq_laneq_s32(sum, w, x, 2);
    default: return vdotq_laneq_s32(sum, w, x, 3);
    }
}

SIMD vint dot_finish(Reach reach, vint sum) {
    (void)reach;
    return sum;
}

/* The firsts fill one half of the vector, and the seconds the other. */
SIMD vword pair_up(vword first, vword second) {
    return vreinterpretq_u32_u16(
        vuzp1q_u16(vreinterpretq_u16_u32(first), vreinterpretq_u16_u32(second)));
}

SIMD vint pair_add(vint sum, vword pairs, const int16_t inputs[2]) {
    const int16x8_t w = vreinterpretq_s16_u32(pairs);
    const int16x4_t x = vreinterpret_s16_s32(vdup_n_s32(load_four((const int8_t *)inputs)));
    return vmlal_high_lane_s16(vmlal_lane_s16(sum, vget_low_s16(w), x, 0), w, x, 1);
}
