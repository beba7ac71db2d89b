// What every shader starts with. It defines ARGS first, and perhaps GROUP_SIZE.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_shuffle : require

#include "../../gpu/args.h"
#include "constants.h"

#ifndef GROUP_SIZE
#define GROUP_SIZE THREADS
#endif
layout(local_size_x = GROUP_SIZE) in;

// A team is a subgroup, or an aligned part of one; its size is a power of two up to 32.
layout(constant_id = 0) const uint TEAM = 32;
layout(constant_id = 1) const uint TYPE_A = 0;
layout(constant_id = 2) const uint TYPE_B = 0;
layout(constant_id = 3) const uint SIZE = 32;
layout(constant_id = 4) const uint COUNT = 1;

layout(buffer_reference, buffer_reference_align = 4) buffer Floats {
    float at[];
};
layout(buffer_reference, buffer_reference_align = 4) buffer Words {
    uint at[];
};
layout(buffer_reference, buffer_reference_align = 4) buffer Ints {
    int at[];
};
layout(buffer_reference, buffer_reference_align = 8) buffer Pairs {
    uvec2 at[];
};
layout(buffer_reference, buffer_reference_align = 16) buffer Quads {
    uvec4 at[];
};
layout(buffer_reference, buffer_reference_align = 16) buffer Vectors {
    vec4 at[];
};
layout(buffer_reference, buffer_reference_align = 8) readonly buffer Addresses {
    uint64_t at[];
};
layout(buffer_reference, buffer_reference_align = 8) readonly buffer Arguments {
    ARGS all;
};

struct StepRow {
    int token, segment, sequence, position, rope_position, rope_dy, rope_dx, joined_end;
    int end, next, rewound, long_rope, full_table, window_table;
};
layout(buffer_reference, buffer_reference_align = 4) readonly buffer StepRows {
    StepRow at[];
};

layout(push_constant) uniform PushBlock {
    Push push;
};

#define UNROLLED [[unroll]]
#define NOTHING -3e38 // below any score, and safe to subtract from itself

ARGS args;
uint group_index, thread, team, lane;

void begin() {
    args = Arguments(push.args).all;
    group_index = push.first_group + gl_WorkGroupID.x;
    thread = gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID;
    team = thread / TEAM;
    lane = thread % TEAM;
}

uint div_up(uint n, uint unit) {
    return (n + unit - 1) / unit;
}

// packHalf2x16() may truncate, so this rounds first.
uvec2 to_halves(vec4 x) {
    const uvec4 bits = floatBitsToUint(x);
    x = uintBitsToFloat(bits + 0xfff + (bits >> 13 & 1) & ~0x1fffu);
    return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
}

// unpackHalf2x16() may flush subnormals, which the scales of small weights often are.
vec2 from_halves(uint both) {
    const uvec2 halves = uvec2(both, both >> 16);
    const vec2 tiny = vec2(halves & 0x3ff) * (1 - vec2(halves >> 14 & 2)) / 16777216;
    return mix(unpackHalf2x16(both), tiny, equal(halves & 0x7c00, uvec2(0)));
}

StepRow token_of(uint row) {
    return StepRows(push.rows).at[push.wanted_only != 0 ? Words(push.wanted).at[row] : row];
}

Floats floats_at(uint64_t address, uint index) {
    return Floats(address + 4 * uint64_t(index));
}

Floats row_of(Rows rows, uint row, uint first) {
    if (rows.picked != 0) row = Words(push.wanted).at[row];
    return floats_at(rows.address + 4 * uint64_t(row) * rows.stride, first);
}

uint64_t unit_of(Spread s, uint index) {
    if (index < s.per_piece) return s.first + uint64_t(index) * s.stride;
    return Addresses(s.table).at[index / s.per_piece] + uint64_t(index % s.per_piece) * s.stride;
}

// Shuffles fix the order of a sum, which subgroupAdd() leaves to the driver.
float team_sum(float x) {
    precise float sum = x;
    UNROLLED for (uint other = 1; other < TEAM; other *= 2) sum += subgroupShuffleXor(sum, other);
    return sum;
}

float team_max(float x) {
    UNROLLED for (uint other = 1; other < TEAM; other *= 2) {
        x = max(x, subgroupShuffleXor(x, other));
    }
    return x;
}
