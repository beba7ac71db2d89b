// One decoder for each weight type. A row holds each field of all its blocks together, so that
// codes are read 16 aligned bytes at a time; weight.c has the order of the fields.

// Thirty-two weights: scale * code + offset, where each half has its own scale and offset.
struct Span {
    uvec4 low, high; // signed bytes
    vec2 scale, offset;
};

const uvec4 IQ4_CODES = uvec4(0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535);
const uvec4 FP4_CODES = uvec4(0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc); // doubled

uvec4 quad_at(uint64_t row, uint at) {
    return Quads(row).at[at / 16];
}

// The low bits are those at `at`.
uint bits_at(uint64_t row, uint at) {
    return Words(row).at[at / 4] >> 8 * (at % 4);
}

vec2 halves_at(uint64_t row, uint at) {
    return from_halves(bits_at(row, at));
}

uint field(uvec4 bytes, uint index, uint first, uint n) {
    return bytes[index / 4] >> (8 * (index % 4) + first) & ((1 << n) - 1);
}

// The same field of each byte.
uvec4 fields(uvec4 bytes, uint first, uint n) {
    return bytes >> first & ((1 << n) - 1) * 0x01010101u;
}

// Puts a field of each of 32 bytes into the codes, from bit `to` up.
void add_fields(inout Span s, uint64_t row, uint at, uint first, uint n, uint to) {
    s.low |= fields(quad_at(row, at), first, n) << to;
    s.high |= fields(quad_at(row, at + 16), first, n) << to;
}

void add_nibbles(inout Span s, uint64_t row, uint at) {
    const uvec4 bytes = quad_at(row, at);
    s.low = fields(bytes, 0, 4);
    s.high = fields(bytes, 4, 4);
}

void add_fifth_bits(inout Span s, uint bits) {
    const uvec4 fours = uvec4(bits) >> uvec4(0, 4, 8, 12);
    s.low |= ((fours & 15) * 0x00204081 & 0x01010101) << 4;
    s.high |= ((fours >> 16 & 15) * 0x00204081 & 0x01010101) << 4;
}

uvec4 look_up(uvec4 table, uvec4 indexes) {
    uvec4 codes = uvec4(0);
    UNROLLED for (uint shift = 0; shift < 32; shift += 8) {
        const uvec4 i = indexes >> shift;
        const bvec4 odd = notEqual(i & 4, uvec4(0)), upper = notEqual(i & 8, uvec4(0));
        const uvec4 words =
            mix(mix(table.xxxx, table.yyyy, odd), mix(table.zzzz, table.wwww, odd), upper);
        codes |= (words >> 8 * (i & 3) & 255) << shift;
    }
    return codes;
}

void set_scale(inout Span s, vec2 scale, float zero_code) {
    s.scale = scale;
    s.offset = -zero_code * scale;
}

void set_scale_and_min(inout Span s, vec2 both) {
    s.scale = both.xx;
    s.offset = both.yy;
}

// Q4_K and Q5_K: two halves, then six-bit scales and mins.
void set_k_scales(inout Span s, uvec4 head, uint j) {
    const uvec3 bytes = head.yzw >> 8 * (j % 4);
    const uvec2 six = j < 4 ? bytes.xy & 63 : (bytes.zz >> uvec2(0, 4) & 15) | (bytes.xy >> 2 & 48);
    set_scale_and_min(s, from_halves(head.x) * vec2(six) * vec2(1, -1));
}

float q3_scale(uvec4 tail, uint g) {
    return float(field(tail, g % 8, 4 * (g / 8), 4) + 16 * field(tail, 8 + g % 4, 2 * (g / 4), 2)) -
           32;
}

// Span i of n.
Span small_block(uint type, uint64_t row, uint n, uint i) {
    Span s = Span(uvec4(0), uvec4(0), vec2(0), vec2(0));
    if (type == TYPE_Q8_0) {
        add_fields(s, row, 32 * i, 0, 8, 0);
        s.scale = halves_at(row, 32 * n + 2 * i).xx;
        return s;
    }
    add_nibbles(s, row, 16 * i);
    if (type == TYPE_Q5_0 || type == TYPE_Q5_1) add_fifth_bits(s, bits_at(row, 16 * n + 4 * i));
    if (type == TYPE_Q4_0) set_scale(s, halves_at(row, 16 * n + 2 * i).xx, 8);
    if (type == TYPE_Q5_0) set_scale(s, halves_at(row, 20 * n + 2 * i).xx, 16);
    if (type == TYPE_Q4_1) set_scale_and_min(s, halves_at(row, 16 * n + 4 * i));
    if (type == TYPE_Q5_1) set_scale_and_min(s, halves_at(row, 20 * n + 4 * i));
    if (type == TYPE_IQ4_NL) s.scale = halves_at(row, 16 * n + 2 * i).xx;
    if (type == TYPE_MXFP4)
        s.scale = vec2(0.5 * uintBitsToFloat((bits_at(row, 16 * n + i) & 255) << 23));
    return s;
}

// Span j of block b of n.
Span large_block(uint type, uint64_t row, uint n, uint b, uint j) {
    Span s = Span(uvec4(0), uvec4(0), vec2(0), vec2(0));
    if (type == TYPE_Q2_K || type == TYPE_Q3_K)
        add_fields(s, row, 64 * b + 32 * (j / 4), 2 * (j % 4), 2, 0);
    if (type == TYPE_Q4_K || type == TYPE_Q5_K)
        add_fields(s, row, 128 * b + 32 * (j / 2), 4 * (j % 2), 4, 0);

    if (type == TYPE_Q2_K) {
        const uvec2 bytes = uvec2(bits_at(row, 64 * n + 16 * b + 2 * j)) >> uvec2(0, 8);
        const vec2 d = halves_at(row, 80 * n + 4 * b);
        s.scale = d.x * vec2(bytes & 15);
        s.offset = -d.y * vec2(bytes >> 4 & 15);
    } else if (type == TYPE_Q3_K) {
        add_fields(s, row, 64 * n + 32 * b, j, 1, 2);
        const uvec4 tail = quad_at(row, 96 * n + 16 * b);
        set_scale(s, from_halves(tail.w).x * vec2(q3_scale(tail, 2 * j), q3_scale(tail, 2 * j + 1)),
                  4);
    } else if (type == TYPE_Q4_K) {
        set_k_scales(s, quad_at(row, 128 * n + 16 * b), j);
    } else if (type == TYPE_Q5_K) {
        add_fields(s, row, 128 * n + 32 * b, j, 1, 4);
        set_k_scales(s, quad_at(row, 160 * n + 16 * b), j);
    } else if (type == TYPE_Q6_K) {
        add_fields(s, row, 128 * b + 64 * (j / 4) + 32 * (j % 2), 4 * (j / 2 % 2), 4, 0);
        add_fields(s, row, 128 * n + 64 * b + 32 * (j / 4), 2 * (j % 4), 2, 4);
        const ivec2 factors = ivec2(bits_at(row, 192 * n + 16 * b + 2 * j)) << ivec2(24, 16) >> 24;
        set_scale(s, halves_at(row, 208 * n + 2 * b).x * vec2(factors), 32);
    } else { // IQ4_XS
        add_nibbles(s, row, 128 * b + 16 * j);
        const uvec2 head = Pairs(row).at[16 * n + b];
        const uint six = (head.y >> 4 * j & 15) | (head.x >> (16 + 2 * j) & 3) << 4;
        s.scale = vec2(from_halves(head.x).x * (float(six) - 32));
    }
    return s;
}

bool is_quantized(uint type) {
    return type != TYPE_F32 && type != TYPE_F16 && type != TYPE_BF16;
}

Span decode(uint type, uint64_t row, uint n_spans, uint index) {
    const bool large = (type >= TYPE_Q2_K && type <= TYPE_Q6_K) || type == TYPE_IQ4_XS;
    Span s;
    if (large)
        s = large_block(type, row, n_spans / 8, index / 8, index % 8);
    else
        s = small_block(type, row, n_spans, index);
    if (type == TYPE_IQ4_NL || type == TYPE_IQ4_XS || type == TYPE_MXFP4) {
        const uvec4 table = type == TYPE_MXFP4 ? FP4_CODES : IQ4_CODES;
        s.low = look_up(table, s.low);
        s.high = look_up(table, s.high);
    }
    return s;
}

vec4 signed_bytes(uint word) {
    return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24);
}

vec4 widen(uint type, uvec2 four) {
    if (type == TYPE_F16) return vec4(unpackHalf2x16(four.x), unpackHalf2x16(four.y));
    return uintBitsToFloat(four.xxyy << uvec4(16, 0, 16, 0) & 0xffff0000u);
}

void decode_floats(uint type, uint64_t row, uint n_spans, uint index, out vec4 w[8]) {
    if (is_quantized(type)) {
        const Span s = decode(type, row, n_spans, index);
        UNROLLED for (uint i = 0; i < 4; i++) {
            precise vec4 low = fma(signed_bytes(s.low[i]), s.scale.xxxx, s.offset.xxxx);
            precise vec4 high = fma(signed_bytes(s.high[i]), s.scale.yyyy, s.offset.yyyy);
            w[i] = low;
            w[i + 4] = high;
        }
    } else if (type == TYPE_F32) {
        UNROLLED for (uint i = 0; i < 8; i++) w[i] = Vectors(row).at[8 * index + i];
    } else {
        UNROLLED for (uint i = 0; i < 4; i++) {
            const uvec4 eight = Quads(row).at[4 * index + i];
            w[2 * i] = widen(type, eight.xy);
            w[2 * i + 1] = widen(type, eight.zw);
        }
    }
}
