/* The clamp op. */
#include <string.h>

#include "cpu.h"

/* Returns the part's width. A NaN stays one. */
static int clamp_part(const CpuProgram *p, const Op *op, int index, int row, float *restrict out) {
    const struct ClampPart part = op->clamp.parts[index];
    if (!part.in) return 0;
    const float *in = value_row(p, op, part.in, row);
    const int width = value_of(p, part.in)->width;
    for (int i = 0; i < width; i++) {
        const float raised = in[i] < part.low ? part.low : in[i];
        out[i] = raised > part.high ? part.high : raised;
    }
    return width;
}

static void clamp_row(const CpuProgram *p, const Op *op, int row, float *out, float *space) {
    if (!op->clamp.gated) {
        for (int i = 0; i < MAX_PARTS; i++) out += clamp_part(p, op, i, row, out);
        return;
    }
    const size_t width = value_of(p, op->out)->width, padded = ROUND_UP(width, SPAN);
    clamp_part(p, op, 0, row, space);
    clamp_part(p, op, 1, row, space + padded);
    p->kernels->activate(space, space + padded, padded, ACT_GELU_TANH, (Curve){0});
    memcpy(out, space, width * sizeof(float));
}

static ScratchSize two_rows(const CpuProgram *p, const Op *op) {
    return (ScratchSize){.thread = 2 * sizeof(float) * ROUND_UP(value_of(p, op->out)->width, SPAN)};
}

const CpuOp qn_cpu_clamp = {.scratch = two_rows, .row = clamp_row};
