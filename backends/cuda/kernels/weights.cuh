/* One decoder for each weight type, in two steps, so that a kernel can work on one span while the
 * next is on its way. A row holds each field of all its blocks together; backends/gpu/weight.c has
 * their order. A type that is a constant leaves only its own case. */
#pragma once

#include "common.cuh"

/* The bytes that a span needs: its codes' low bits, their high bits, and its scales. */
struct Raw {
    uint4 low[2], high[2], scales;
};

/* Thirty-two weights: scale * code + offset, where each half has its own scale and offset. */
struct Codes {
    uint4 codes[2]; /* signed bytes */
    float scale[2], offset[2];
};

// clang-format off
#define EACH_QUANTIZED_TYPE(T) \
    T(TYPE_Q4_0) T(TYPE_Q4_1) T(TYPE_Q5_0) T(TYPE_Q5_1) T(TYPE_Q8_0) T(TYPE_IQ4_NL) T(TYPE_MXFP4) \
    T(TYPE_Q2_K) T(TYPE_Q3_K) T(TYPE_Q4_K) T(TYPE_Q5_K) T(TYPE_Q6_K) T(TYPE_IQ4_XS)
// clang-format on

DEVICE bool is_quantized(uint32_t type) {
    return type != TYPE_F32 && type != TYPE_F16 && type != TYPE_BF16;
}

DEVICE void load_two(uint4 out[2], const uint8_t *from) {
    out[0] = load_constant<uint4>(from);
    out[1] = load_constant<uint4>(from + 16);
}

/* Span i of n, in a type of small blocks. */
DEVICE void fetch_small(Raw &r, uint32_t type, const uint8_t *row, uint32_t n, uint32_t i) {
    const bool has_fifth = type == TYPE_Q5_0 || type == TYPE_Q5_1;
    const uint8_t *scales = row + (type == TYPE_Q8_0 ? 32 : has_fifth ? 20 : 16) * n;
    if (type == TYPE_Q8_0)
        load_two(r.low, row + 32 * i);
    else
        r.low[0] = load_constant<uint4>(row + 16 * i);
    if (has_fifth) r.high[0].x = load_constant<uint32_t>(row + 16 * n + 4 * i);
    if (type == TYPE_Q4_1 || type == TYPE_Q5_1)
        r.scales.x = load_constant<uint32_t>(scales + 4 * i);
    else if (type == TYPE_MXFP4)
        r.scales.x = load_constant<uint8_t>(scales + i);
    else
        r.scales.x = load_constant<uint16_t>(scales + 2 * i);
}

/* Span i of n_spans, of any type but F32. Halves fill `low` and then `high`. */
DEVICE Raw fetch(uint32_t type, const uint8_t *row, uint32_t n_spans, uint32_t i) {
    const uint32_t n = n_spans / 8, b = i / 8, j = i % 8;
    Raw r = {};
    switch (type) {
    case TYPE_F16:
    case TYPE_BF16:
        load_two(r.low, row + 64 * i);
        load_two(r.high, row + 64 * i + 32);
        break;
    case TYPE_Q2_K:
        load_two(r.low, row + 32 * (i / 4));
        r.scales.y = load_constant<uint16_t>(row + 64 * n + 2 * i);
        r.scales.x = load_constant<uint32_t>(row + 80 * n + 4 * b);
        break;
    case TYPE_Q3_K:
        load_two(r.low, row + 32 * (i / 4));
        load_two(r.high, row + 64 * n + 32 * b);
        r.scales = load_constant<uint4>(row + 96 * n + 16 * b);
        break;
    case TYPE_Q4_K:
        load_two(r.low, row + 32 * (i / 2));
        r.scales = load_constant<uint4>(row + 128 * n + 16 * b);
        break;
    case TYPE_Q5_K:
        load_two(r.low, row + 32 * (i / 2));
        load_two(r.high, row + 128 * n + 32 * b);
        r.scales = load_constant<uint4>(row + 160 * n + 16 * b);
        break;
    case TYPE_Q6_K:
        load_two(r.low, row + 64 * (i / 4) + 32 * (j % 2));
        load_two(r.high, row + 128 * n + 32 * (i / 4));
        r.scales.y = load_constant<uint16_t>(row + 192 * n + 2 * i);
        r.scales.x = load_constant<uint16_t>(row + 208 * n + 2 * b);
        break;
    case TYPE_IQ4_XS:
        r.low[0] = load_constant<uint4>(row + 16 * i);
        r.scales.x = load_constant<uint32_t>(row + 128 * n + 8 * b);
        r.scales.y = load_constant<uint32_t>(row + 128 * n + 8 * b + 4);
        break;
    default: fetch_small(r, type, row, n_spans, i);
    }
    return r;
}

/* Puts n bits of each byte, from `first` up, into the codes' bits from `to` up. */
DEVICE void add_field(uint4 &codes, uint4 bytes, uint32_t first, int n, int to) {
    const uint32_t mask = ((1u << n) - 1) * 0x01010101;
    codes.x |= (bytes.x >> first & mask) << to;
    codes.y |= (bytes.y >> first & mask) << to;
    codes.z |= (bytes.z >> first & mask) << to;
    codes.w |= (bytes.w >> first & mask) << to;
}

DEVICE void add_fields(Codes &c, const uint4 bytes[2], uint32_t first, int n, int to) {
    add_field(c.codes[0], bytes[0], first, n, to);
    add_field(c.codes[1], bytes[1], first, n, to);
}

DEVICE void add_nibbles(Codes &c, uint4 bytes) {
    add_field(c.codes[0], bytes, 0, 4, 0);
    add_field(c.codes[1], bytes, 4, 4, 0);
}

DEVICE void add_fifth_bits(Codes &c, uint32_t bits) {
    const uint32_t spread = 0x00204081; /* four bits into four bytes */
    UNROLLED for (int half = 0; half < 2; half++, bits >>= 16) {
        const uint4 bytes = {(bits & 15) * spread, (bits >> 4 & 15) * spread,
                             (bits >> 8 & 15) * spread, (bits >> 12 & 15) * spread};
        add_field(c.codes[half], bytes, 0, 1, 4);
    }
}

DEVICE uint32_t look_up_four(uint4 table, uint32_t indexes) {
    const uint32_t nibbles = permute(indexes | indexes >> 4, 0, 0x4420);
    return permute(permute(table.x, table.y, nibbles & 0x7777),
                   permute(table.z, table.w, nibbles & 0x7777), 0x3210 | (nibbles & 0x8888) >> 1);
}

DEVICE void look_up_nibbles(Codes &c, uint4 bytes, uint4 table) {
    add_nibbles(c, bytes);
    UNROLLED for (uint4 &i : c.codes) {
        i = {look_up_four(table, i.x), look_up_four(table, i.y), look_up_four(table, i.z),
             look_up_four(table, i.w)};
    }
}

DEVICE void set_scales(Codes &c, float first, float second, int zero_code) {
    c.scale[0] = first;
    c.scale[1] = second;
    c.offset[0] = zero_code ? -zero_code * first : 0;
    c.offset[1] = zero_code ? -zero_code * second : 0;
}

DEVICE void set_scale_and_min(Codes &c, float scale, float min) {
    c.scale[0] = c.scale[1] = scale;
    c.offset[0] = c.offset[1] = min;
}

/* Q4_K and Q5_K: two halves, then six-bit scales and mins. */
DEVICE void set_k_scales(Codes &c, uint4 head, uint32_t j) {
    const uint32_t shift = 8 * (j % 4), a = head.y >> shift, b = head.z >> shift;
    const uint32_t scale = j < 4 ? a & 63 : (head.w >> shift & 15) | (a >> 2 & 48);
    const uint32_t min = j < 4 ? b & 63 : (head.w >> shift >> 4 & 15) | (b >> 2 & 48);
    set_scale_and_min(c, from_half(head.x) * scale, -from_half(head.x >> 16) * min);
}

DEVICE float q3_scale(uint4 tail, uint32_t g) {
    const uint32_t low = (g & 4 ? tail.y : tail.x) >> (8 * (g % 4) + 4 * (g / 8)) & 15;
    const uint32_t high = tail.z >> (8 * (g % 4) + 2 * (g / 4)) & 3;
    return from_half(tail.w) * ((int)(low + 16 * high) - 32);
}

/* Of a quantized type. */
DEVICE Codes unpack(uint32_t type, const Raw &r, uint32_t i) {
    const uint4 iq4 = {0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535};
    const uint4 doubled_fp4 = {0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc};
    const uint32_t j = i % 8, bytes = r.scales.y;
    const float d = from_half(r.scales.x), m = from_half(r.scales.x >> 16);
    Codes c = {{}, {d, d}, {0, 0}};
    switch (type) {
    case TYPE_Q8_0: add_fields(c, r.low, 0, 8, 0); break;
    case TYPE_Q5_0: add_fifth_bits(c, r.high[0].x); [[fallthrough]];
    case TYPE_Q4_0:
        add_nibbles(c, r.low[0]);
        set_scales(c, d, d, type == TYPE_Q4_0 ? 8 : 16);
        break;
    case TYPE_Q5_1: add_fifth_bits(c, r.high[0].x); [[fallthrough]];
    case TYPE_Q4_1:
        add_nibbles(c, r.low[0]);
        set_scale_and_min(c, d, m);
        break;
    case TYPE_IQ4_NL: look_up_nibbles(c, r.low[0], iq4); break;
    case TYPE_MXFP4:
        look_up_nibbles(c, r.low[0], doubled_fp4);
        set_scale_and_min(c, 0.5f * float_of(r.scales.x << 23), 0);
        break;
    case TYPE_IQ4_XS:
        look_up_nibbles(c, r.low[0], iq4);
        set_scale_and_min(
            c, d * ((int)((bytes >> 4 * j & 15) | (r.scales.x >> (16 + 2 * j) & 3) << 4) - 32), 0);
        break;
    case TYPE_Q2_K:
        add_fields(c, r.low, 2 * (j % 4), 2, 0);
        set_scales(c, d * (bytes & 15), d * (bytes >> 8 & 15), 0);
        c.offset[0] = -m * (bytes >> 4 & 15);
        c.offset[1] = -m * (bytes >> 12);
        break;
    case TYPE_Q3_K:
        add_fields(c, r.low, 2 * (j % 4), 2, 0);
        add_fields(c, r.high, j, 1, 2);
        set_scales(c, q3_scale(r.scales, 2 * j), q3_scale(r.scales, 2 * j + 1), 4);
        break;
    case TYPE_Q5_K: add_fields(c, r.high, j, 1, 4); [[fallthrough]];
    case TYPE_Q4_K:
        add_fields(c, r.low, 4 * (j % 2), 4, 0);
        set_k_scales(c, r.scales, j);
        break;
    default: /* Q6_K */
        add_fields(c, r.low, 4 * (j / 2 % 2), 4, 0);
        add_fields(c, r.high, 2 * (j % 4), 2, 4);
        set_scales(c, d * (int8_t)bytes, d * (int8_t)(bytes >> 8), 32);
    }
    return c;
}

struct Eight {
    float4 a, b;
};

/* The k-th eight of a span. */
DEVICE Eight eight_of(const Codes &c, int k) {
    const uint4 codes = c.codes[k / 2];
    return {from_codes(k % 2 ? codes.z : codes.x, c.scale[k / 2], c.offset[k / 2]),
            from_codes(k % 2 ? codes.w : codes.y, c.scale[k / 2], c.offset[k / 2])};
}

DEVICE float4 widen_four(uint32_t type, uint32_t a, uint32_t b) {
    if (type == TYPE_F16)
        return {from_half(a), from_half(a >> 16), from_half(b), from_half(b >> 16)};
    return {float_of(a << 16), float_of(a & 0xffff0000), float_of(b << 16),
            float_of(b & 0xffff0000)};
}

/* Of F16 or BF16. */
DEVICE Eight widen(uint32_t type, uint4 bits) {
    return {widen_four(type, bits.x, bits.y), widen_four(type, bits.z, bits.w)};
}

/* The k-th eight of a row that is not quantized. */
DEVICE Eight load_eight(uint32_t type, const uint8_t *row, uint32_t k) {
    if (type != TYPE_F32) return widen(type, load_constant<uint4>(row + 16 * k));
    return {load_constant<float4>(row + 32 * k), load_constant<float4>(row + 32 * k + 16)};
}
