#include "train.h"

void qn_cpu_train_kernels(TrainKernels *kernels, const char *isa) {
    if (!strcmp(isa, "scalar")) fill_train_scalar(kernels);
#if defined(__x86_64__)
    if (!strcmp(isa, "avx2")) fill_train_avx2(kernels);
    if (!strcmp(isa, "avx512")) fill_train_avx512(kernels);
#elif defined(__aarch64__)
    if (!strcmp(isa, "neon")) fill_train_neon(kernels);
#endif
}
