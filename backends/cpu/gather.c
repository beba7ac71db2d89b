/* The gather op. */
#include <string.h>

#include "cpu.h"

static void gather_row(const CpuProgram *p, const Op *op, int row, float *out, float *space) {
    const float *in = value_row(p, op, op->gather.in, row), *order = vector_of(p, op->gather.order);
    const size_t size = op->gather.size, n = value_of(p, op->out)->width / size;
    (void)space;
    for (size_t i = 0; i < n; i++)
        memcpy(out + i * size, in + (size_t)order[i] * size, size * sizeof(float));
}

const CpuOp qn_cpu_gather = {.row = gather_row};
