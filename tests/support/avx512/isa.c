/* Takes the place of the library's choice of kernels, giving the emulated ones unless scalar is
 * asked for. */
#include <string.h>

#include "backends/cpu/train/train.h"

QuernStatus qn_cpu_kernels(Kernels *k, const char *isa, QuernError *err) {
    const bool scalar = isa && strcmp(isa, "scalar") == 0;
    (void)err;
    *k = (Kernels){.isa = scalar ? "scalar" : "avx512", .bf16_dot = !scalar};
    qn_cpu_limits_scalar(k);
    (scalar ? qn_cpu_rows_scalar : qn_cpu_rows_avx512)(k);
    (scalar ? qn_cpu_attend_scalar : qn_cpu_attend_avx512)(k);
    (scalar ? qn_cpu_curves_scalar : qn_cpu_curves_avx512)(k);
    (scalar ? qn_cpu_whole_scalar : qn_cpu_whole_avx512)(k);
    (scalar ? qn_cpu_wkv_scalar : qn_cpu_wkv_avx512)(k);
    (scalar ? qn_cpu_product_scalar : qn_cpu_product_avx512)(&k->matrix);
    return QUERN_OK;
}

void qn_cpu_train_kernels(TrainKernels *k, const char *isa) {
    (strcmp(isa, "scalar") == 0 ? fill_train_scalar : fill_train_avx512)(k);
}
