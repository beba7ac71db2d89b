// Many rows by a matrix, on cooperative matrices of halves with sums in floats. A span of 128
// weight rows and of 128 inputs goes through shared memory at a time.
#version 460
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define ARGS ProductArgs
#define GROUP_SIZE COOP_THREADS
#include "common.glsl"
#include "product.glsl"

layout(constant_id = 5) const uint SUBGROUP = 32;
layout(constant_id = 6) const uint M = 16; // weight rows in a fragment
layout(constant_id = 7) const uint N = 16; // inputs
layout(constant_id = 8) const uint K = 16;

// A subgroup has two fragments of each side, by some fragments of inputs.
const uint ROW_GROUPS = COOP_PAIRS / (2 * M);
const uint COLUMNS = COOP_ITEMS / N / (COOP_THREADS / SUBGROUP / ROW_GROUPS);

// A row for each invocation: first sides, second sides, inputs. Padding spreads them over the
// banks.
const uint STRIDE = 5;
shared uvec4 staged[COOP_SHARED / 16];

#define Fragment(type, rows, columns, use) coopmat<type, gl_ScopeSubgroup, rows, columns, use>
#define Sums Fragment(float, M, N, gl_MatrixUseAccumulator)
Sums sums[4 * COLUMNS]; // by column, fragment of pairs and side

void multiply(uint first_pair, uint first_item) {
    UNROLLED for (uint k = 0; k < SPAN / 8; k += K / 8) {
        Fragment(float16_t, M, K, gl_MatrixUseA) w[4];
        UNROLLED for (uint i = 0; i < 4; i++) {
            const uint row = i % 2 * COOP_PAIRS + first_pair + i / 2 * M;
            coopMatLoad(w[i], staged, row * STRIDE + k, STRIDE, gl_CooperativeMatrixLayoutRowMajor);
        }
        UNROLLED for (uint c = 0; c < COLUMNS; c++) {
            Fragment(float16_t, K, N, gl_MatrixUseB) x;
            const uint row = 2 * COOP_PAIRS + first_item + c * N;
            coopMatLoad(x, staged, row * STRIDE + k, STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
            UNROLLED for (uint i = 0; i < 4; i++) {
                sums[4 * c + i] = coopMatMulAdd(w[i], x, sums[4 * c + i]);
            }
        }
    }
}

float staged_sum(uint at) {
    return uintBitsToFloat(staged[at / 4][at % 4]);
}

// A fragment's layout is the driver's secret, so each goes through shared memory.
void finish_all(Tile tile, uint first_pair, uint first_item) {
    const uint own = gl_SubgroupID * 2 * M * N;
    for (uint f = 0; f < 2 * COLUMNS; f++) {
        barrier();
        UNROLLED for (uint i = 0; i < 4 * COLUMNS; i++) {
            if (i / 2 == f)
                coopMatStore(sums[i], staged, (own + i % 2 * M * N) / 4, M / 4,
                             gl_CooperativeMatrixLayoutColumnMajor);
        }
        barrier();
        for (uint i = gl_SubgroupInvocationID; i < M * N; i += SUBGROUP) {
            const uint index = first_item + f / 2 * N + i / M;
            if (index >= tile.n_items) break;
            const uint item = item_of(tile, index);
            const vec2 both = vec2(staged_sum(own + i), staged_sum(own + M * N + i));
            finish(tile.expert, item, tile.first_pair + first_pair + f % 2 * M + i % M,
                   both / Floats(input_of(item)).at[0]);
        }
    }
}

void main() {
    begin();
    const Tile tile = tile_of(COOP_PAIRS, COOP_ITEMS);
    if (tile.n_items == 0) return;
    const uint side = thread / COOP_PAIRS;
    const uint first_pair = gl_SubgroupID % ROW_GROUPS * 2 * M;
    const uint first_item = gl_SubgroupID / ROW_GROUPS * COLUMNS * N;
    const uint64_t source =
        side < 2 ? weight_row(tile.expert, tile.first_pair + thread % COOP_PAIRS, side)
                 : input_of(item_of(tile, thread - 2 * COOP_PAIRS));
    const float factor = side < 2 ? 1 : Floats(source).at[0];
    UNROLLED for (uint i = 0; i < 4 * COLUMNS; i++) sums[i] = Sums(0);

    // The next span is on its way while this one is multiplied.
    for (uint span = 0; span <= args.n_spans; span++) {
        vec4 next[8];
        if (side < 2)
            decode_side(side, source, min(span, args.n_spans - 1), next);
        else
            decode_floats(TYPE_F32, source + 16, args.n_spans, min(span, args.n_spans - 1), next);
        if (span > 0 && first_item < tile.n_items) multiply(first_pair, first_item);
        barrier();
        UNROLLED for (uint i = 0; i < 4; i++) {
            staged[thread * STRIDE + i] =
                uvec4(to_halves(next[2 * i] * factor), to_halves(next[2 * i + 1] * factor));
        }
        barrier();
    }
    finish_all(tile, first_pair, first_item);
}
