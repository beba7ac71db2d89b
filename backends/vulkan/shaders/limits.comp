// Loops that find the device's limits; COUNT says which. What they write is never the case, but
// keeps the compiler from dropping the work.
#version 460
#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#define ARGS LimitArgs
#include "common.glsl"

uvec4 read_all() {
    Quads own = Quads(args.data + uint64_t(group_index) * THREADS * LIMIT_ROUNDS * 16);
    uvec4 sum = uvec4(0);
    for (uint first = 0; first < LIMIT_ROUNDS; first += 8) {
        UNROLLED for (uint i = 0; i < 8; i++) sum += own.at[(first + i) * THREADS + thread];
    }
    return sum;
}

uvec4 multiply(uvec4 seed) {
    vec4 floats[2] = {vec4(seed), vec4(seed + 4)};
    ivec4 ints = ivec4(seed);
    for (uint round = 0; round < LIMIT_ROUNDS; round++) {
#ifdef INTEGER_DOT
        UNROLLED for (uint i = 0; COUNT == LIMIT_INT8 && i < LIMIT_MACS / 4; i++) {
            ints[i % 4] += dotPacked4x8EXT(ints[i % 4], int(seed.x));
        }
#endif
        UNROLLED for (uint i = 0; COUNT == LIMIT_F32 && i < LIMIT_MACS / 4; i++) {
            floats[i % 2] = fma(floats[i % 2], vec4(0.5), vec4(seed));
        }
    }
    return floatBitsToUint(floats[0] + floats[1]) + ints;
}

void main() {
    begin();
    const uvec4 result = COUNT == LIMIT_READ ? read_all() : multiply(thread + uvec4(1, 2, 3, 4));
    if (result.x + result.y + result.z + result.w == 0x9e3779b9u) Quads(args.data).at[0] = result;
}
