#include "graph/row_kernels.h"

#include "cpu.h"

static const Kernels *kernels_of(const Device *cpu) {
    return &((const CpuDevice *)cpu)->kernels;
}

void qn_row_norm(const Device *cpu, float *out, const float *in, int n, Norm norm,
                 const float *weight, const float *bias) {
    kernels_of(cpu)->norm(out, in, n, &(NormArgs){weight, bias, norm.centered, norm.epsilon});
}

void qn_row_angles(const Device *cpu, Rotation *r, const float *frequencies, int position,
                   float scale) {
    kernels_of(cpu)->angles(r->cosines, r->sines, frequencies, r->n_pairs, position, scale);
}

void qn_row_rotate(const Device *cpu, float *head, const Rotation *r) {
    kernels_of(cpu)->rotate(head, r->cosines, r->sines, r->n_pairs, r->adjacent);
}
